# Clones a snapshot, whose objects the clone borrows. A submodule or an LFS object that is not
# available fails nothing: the error goes to standard error, and the other files are checked out.
#
# Prints "unmerged" if the upstream already has the branch, with changes that the base lacks.
set -eu
snapshot=$1 directory=$2 origin=$3 base=$4 branch=$5
export GIT_LFS_SKIP_SMUDGE=1

# Downloads the LFS files of the current repository in one batch, then checks out each submodule.
complete_checkout() {
  if command -v git-lfs >/dev/null && [ -n "$(git ls-files ':(attr:filter=lfs)' | head -n 1)" ]; then
    git lfs pull >/dev/null || echo "Not checked out: LFS files of $1, left as pointers" >&2
  fi
  [ -e .gitmodules ] || return 0
  git ls-files --stage -z | LC_ALL=C tr '\0' '\n' | LC_ALL=C sed -n 's/^160000 [0-9a-f]* 0.//p' |
    while IFS= read -r path; do
      if ! git --literal-pathspecs submodule --quiet update --init -- "$path" </dev/null; then
        echo "Not checked out: the submodule $1/$path" >&2
      elif [ -e "$path/.git" ]; then
        (cd "./$path" && complete_checkout "$1/$path" </dev/null)
      fi
    done
}

git clone --quiet --shared --no-checkout --template= --branch="$base" -- "$snapshot" "$directory"
cd "./$directory"
git config remote.origin.url "$origin"
git checkout --quiet -B "$branch" --track "refs/remotes/origin/$base"
complete_checkout "$directory"
if git show-ref --quiet --verify "refs/remotes/origin/$branch" &&
  ! git merge-base --is-ancestor "refs/remotes/origin/$branch" HEAD; then
  merged_tree=$(git merge-tree --write-tree HEAD "refs/remotes/origin/$branch" 2>/dev/null) || true
  [ "$merged_tree" = "$(git rev-parse 'HEAD^{tree}')" ] || echo unmerged
fi
