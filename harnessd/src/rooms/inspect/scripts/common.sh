# Prepended to each script in this directory.
#
# A room controls the configuration, hooks and attributes of its repositories. Git therefore only
# lists refs in them. All other commands run in a view: a temporary repository that has default
# configuration and borrows the objects.
#
# MIRRORS: Git directories whose refs are or were in an upstream, one per line.
set -eu
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
unset GIT_CONFIG_GLOBAL
# With no protocol allowed, a repository that claims to be a partial clone starts no fetch.
export HOME="$temporary_directory" GIT_CONFIG_NOSYSTEM=1 GIT_ALLOW_PROTOCOL=none \
  GIT_OPTIONAL_LOCKS=0 GIT_NO_REPLACE_OBJECTS=1 GIT_LITERAL_PATHSPECS=1 LC_ALL=C
cat >"$HOME/.gitconfig" <<END
[core]
quotePath = false
safecrlf = false
protectNTFS = false
warnAmbiguousRefs = false
[init]
defaultBranch = view
[lfs]
storage = "$temporary_directory/lfs"
END
if command -v git-lfs >/dev/null; then
  git config --global filter.lfs.process 'git-lfs filter-process'
fi
empty_tree=4b825dc642cb6eb9a060e54bf8d69288fbee4904
empty_blob=e69de29bb2d1d6434b8b29ae775ad8c2e48c5391

fail() {
  printf '%s\n' "$1" >&2
  exit 1
}

# Runs a command, and treats a warning as a failure. Git only warns when it skips an unreadable
# directory or a corrupt ref.
run_strictly() {
  "$@" 2>"$temporary_directory/stderr" && [ ! -s "$temporary_directory/stderr" ] ||
    fail "$(head -n 10 "$temporary_directory/stderr")"
}

run_room_git() {
  git --git-dir="$git_directory" "$@"
}

# Creates a view of the work tree in the current directory, with no objects but the mirrors'.
create_view() {
  unset GIT_DIR GIT_WORK_TREE GIT_ATTR_SOURCE
  view=$(mktemp -d "$temporary_directory/XXXXXX")
  git init --quiet --template= "$view"
  export GIT_DIR="$view/.git" GIT_WORK_TREE="$PWD"
  mkdir "$GIT_DIR/info"
  echo '* !diff' >"$GIT_DIR/info/attributes"
  cp "$temporary_directory/alternates" "$GIT_DIR/objects/info/alternates"
  [ ! -e "$temporary_directory/shallow" ] || cp "$temporary_directory/shallow" "$GIT_DIR/shallow"
  git_directory= common_directory= head=
}

# Adds the objects of the Git directory $1 to the view. Sets `head`, which is empty if HEAD is on
# a branch with no commits.
open_repository() {
  git_directory=$(git --git-dir="$1" rev-parse --absolute-git-dir)
  common_directory=$(run_room_git rev-parse --git-common-dir)
  printf '%s\n' "$common_directory/objects" >>"$GIT_DIR/objects/info/alternates"
  [ ! -f "$common_directory/shallow" ] || cat "$common_directory/shallow" >>"$GIT_DIR/shallow"
  head=$(run_room_git rev-parse --quiet --verify HEAD) ||
    run_room_git symbolic-ref --quiet HEAD >/dev/null || fail "HEAD of $git_directory is corrupt"
}

# Writes "COMMIT REF OBJECT" to $view/tips for each ref, stash entry and detached HEAD. OBJECT
# differs from COMMIT for an annotated tag. Remote-tracking refs record fetches, and are omitted.
list_tips() {
  commit_format='%(if)%(*objectname)%(then)%(*objectname)%(else)%(objectname)%(end)'
  run_strictly run_room_git for-each-ref --format="$commit_format %(refname) %(objectname)" \
    >"$view/refs"
  run_strictly run_room_git worktree list --porcelain >"$view/worktrees"
  : >"$view/stashes"
  if grep -q ' refs/stash ' "$view/refs"; then
    run_room_git rev-list --walk-reflogs refs/stash -- >"$view/stashes"
    [ -s "$view/stashes" ] || run_room_git rev-parse refs/stash >"$view/stashes"
  fi
  {
    awk '$2 !~ /^refs\/(remotes\/|stash$)/' "$view/refs"
    awk '{ print $1, "refs/stashes/" NR - 1, $1 }' "$view/stashes"
    awk '$1 == "HEAD" { commit = $2 }
      $1 == "detached" { print commit, "refs/detached/" count++, commit }' "$view/worktrees"
  } >"$view/tips"
}

# Writes to $view/new-tips the tips that no commit in the file $1 can reach. $view/new-commits
# gets all such commits, and the excluded parents of those commits with the prefix "-".
filter_new_tips() {
  { cut -d ' ' -f 1 "$view/tips" && sed 's/^/^/' "$1"; } >"$view/revisions"
  git rev-list --boundary --stdin <"$view/revisions" >"$view/new-commits"
  awk 'FILENAME == ARGV[1] { is_new[$1]; next } $1 in is_new' "$view/new-commits" "$view/tips" \
    >"$view/new-tips"
}

# Makes the view's index equal to HEAD, and refreshes its cached file metadata. Git reads only the
# files whose metadata differs from the index file $1, which need not exist.
load_index() {
  [ ! -f "$1" ] || cp -p "$1" "$GIT_DIR/index"
  if ! git read-tree --reset "${head:-$empty_tree}" 2>/dev/null; then
    rm -f "$GIT_DIR/index"
    git read-tree "${head:-$empty_tree}"
  fi
  git update-index -q --ignore-submodules --refresh
}

# Marks the files that a sparse checkout omits, so that Git does not report a deletion. A file that
# exists is always compared.
skip_sparse_files() {
  [ -f "$git_directory/info/sparse-checkout" ] || return 0
  run_with_room_index ls-files -t >"$view/flags"
  git ls-files --deleted >"$view/deleted"
  awk 'FILENAME == ARGV[1] { is_flagged[$0]; next } ("S " $0) in is_flagged' \
    "$view/flags" "$view/deleted" | git update-index --skip-worktree --stdin
}

run_with_room_index() {
  [ -f "$git_directory/index" ] || return 0
  for shared_index in "$git_directory"/sharedindex.*; do
    [ ! -f "$shared_index" ] || ln -sf "$shared_index" "$GIT_DIR"
  done
  GIT_INDEX_FILE="$git_directory/index" git "$@"
}

# Runs `git diff` from HEAD to the room's own index. That index can add work to a result, and is
# never used to decide that a file is unchanged.
diff_staged_changes() {
  run_with_room_index diff --cached --ignore-submodules=dirty "$@" "${head:-$empty_tree}" --
}

# Prints "OBJECT REF" for each ref of the Git directory $1. Unless $1 is `current_upstream`, omits
# the refs that contain a branch of the room, because the upstream may have deleted those refs.
list_upstream_refs() {
  filters=
  if [ "$1" != "$current_upstream" ]; then
    filters=$(git --git-dir="$1" for-each-ref --format='--no-contains=%(objectname)' \
      "refs/heads/$BRANCH" "refs/heads/$BRANCH--*" "refs/heads/$BRANCH--*/**")
  fi
  git --git-dir="$1" for-each-ref --format='%(objectname) %(refname)' $filters
  if [ -z "$filters" ] && mirror_head=$(git --git-dir="$1" rev-parse --quiet --verify HEAD); then
    echo "$mirror_head HEAD"
  fi
}

# Writes "OBJECT REF" to $temporary_directory/upstream-refs for each ref of each mirror. A mirror
# that has been deleted is skipped, so its commits count as the room's.
read_mirrors() {
  : >"$temporary_directory/alternates"
  : >"$temporary_directory/upstream-refs"
  while IFS= read -r mirror; do
    [ -d "$mirror/objects" ] || continue
    printf '%s\n' "$mirror/objects" >>"$temporary_directory/alternates"
    [ ! -f "$mirror/shallow" ] || cat "$mirror/shallow" >>"$temporary_directory/shallow"
    list_upstream_refs "$mirror" >>"$temporary_directory/upstream-refs"
  done <<END
$MIRRORS
END
}

# Prints the newest commit of BASE in MIRROR, or of the default branch if BASE has been deleted.
find_base_tip() {
  git --git-dir="$MIRROR" rev-parse --quiet --verify "refs/heads/$BASE" ||
    git --git-dir="$MIRROR" rev-parse --quiet --verify HEAD ||
    fail "The mirror has no branch $BASE"
}

# Prints the commits that the branch BASE has in MIRROR and in the snapshots.
list_base_tips() {
  find_base_tip
  awk '$2 == "refs/heads/" ENVIRON["BASE"] { print $1 }' "$temporary_directory/upstream-refs"
}

# Removes from $view/tips the tags that the upstream has. A clone gets those without any work.
omit_upstream_tags() {
  awk 'FILENAME == ARGV[1] { if ($2 ~ /^refs\/tags\//) is_upstream[$0]; next }
    !(($3 " " $2) in is_upstream)' "$temporary_directory/upstream-refs" "$view/tips" >"$view/own"
  mv "$view/own" "$view/tips"
}

# Prints the upstream's commits, without the branches that start with the room's BRANCH.
list_foreign_commits() {
  awk 'index($2, "refs/heads/" ENVIRON["BRANCH"]) != 1 { print $1 }' \
    "$temporary_directory/upstream-refs"
}

# Succeeds if, after `filter_new_tips`, the repository has no commit in common with any mirror.
is_unrelated_to_mirrors() {
  ! grep -q '^-' "$view/new-commits" &&
    [ "$(wc -l <"$view/tips")" = "$(wc -l <"$view/new-tips")" ]
}

# Prints the remote-tracking commits of the remotes that are on another host. A remote with a local
# path may be inside the room.
list_downloaded_commits() {
  run_room_git config --local --get-regexp '^remote\..*\.url$' >"$view/remotes" || return 0
  awk 'FILENAME == ARGV[1] {
      if ($2 ~ /^[^\/]+:/ && $2 !~ /^file:/)
        prefixes["refs/remotes/" substr($1, 8, length($1) - 11) "/"]
      next
    }
    { for (prefix in prefixes) if (index($2, prefix) == 1) print $1 }' \
    "$view/remotes" "$view/refs"
}

# Opens the work tree or bare repository in the current directory. Fails the script if neither.
open_current_directory() {
  if [ -e .git ]; then open_repository "$PWD/.git"; else open_repository "$PWD"; fi
}

# Succeeds if the Git directory was opened earlier, such as that of a submodule with a work tree.
is_visited() {
  grep -qsxF "$git_directory" "$temporary_directory/visited"
}

mark_visited() {
  printf '%s\n' "$git_directory" >>"$temporary_directory/visited"
}

current_upstream=${UPSTREAM-${MIRROR-}}
read_mirrors
