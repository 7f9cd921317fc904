# Gives a claimed spare the thread's branch $2 at the newest commit of the base branch $1, and
# prints the changed paths, each terminated by NUL. On failure the thread gets a new clone instead.
set -eu
base=$1 branch=$2
export GIT_LITERAL_PATHSPECS=1

fail() {
  printf '%s\n' "$1" >&2
  exit 1
}

run_git() {
  git -c core.hooksPath=/dev/null -c gc.auto=0 -c maintenance.auto=false "$@"
}

old_commit=$(git rev-parse --verify HEAD)
run_git fetch --quiet --prune --no-recurse-submodules origin
new_commit=$(git rev-parse --verify "refs/remotes/origin/$base")
! git show-ref --quiet --verify "refs/remotes/origin/$branch" || fail "The upstream has $branch"
git merge-base --is-ancestor "$old_commit" "$new_commit" || fail "$base was rewritten"
! git diff-tree -r "$old_commit" "$new_commit" |
  grep -Eq '^:([0-7]+ )?160000 |[[:space:]]\.gitmodules$' || fail "A submodule changed"
# A merge does not convert the unchanged files to the new line endings or filters.
! git diff-tree -r --name-only "$old_commit" "$new_commit" |
  grep -Eq '(^|/)\.gitattributes"?$' || fail "A .gitattributes file changed"
run_git branch --move "$branch"
run_git merge --quiet --ff-only "$new_commit" >&2
run_git update-ref "refs/heads/$base" "$new_commit"
git diff-tree -r -z --name-only "$old_commit" "$new_commit"
