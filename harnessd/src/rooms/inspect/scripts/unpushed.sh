# Prints one line for each kind of unpushed work in each repository that is an argument. BASE is
# the branch into which work is merged. INDEX_DIRECTORY has the index of the repository CLONE.
# UPSTREAM, if set, is the one of MIRRORS that has the upstream's current refs.
#
# Also prints "/OID/SIZE" for each LFS object that the caller must look for in the upstream.

# The number of base commits that are tested as the merge of one branch, oldest first.
max_merge_candidates=100

# Writes the changed and untracked paths to $view/changes.
list_uncommitted_changes() {
  if [ "$directory" = "$CLONE" ]; then load_index "$INDEX_DIRECTORY/index"; else load_index ""; fi
  skip_sparse_files
  git diff-files --name-only --ignore-submodules=dirty >"$view/changes"
  diff_staged_changes --name-only >>"$view/changes"
  run_strictly git ls-files --others --exclude-standard >"$view/untracked"
  # A nested repository is listed as a directory, and is checked separately.
  sed '/\/"\{0,1\}$/d' "$view/untracked" >>"$view/changes"
}

# Succeeds if merging the commit $1 would change nothing in $2 or in one of its ancestors. That is
# the result of a squash merge or a rebase. Any failure of Git means "not merged".
is_merged_into() {
  fork_point=$(git merge-base "$1" "$2") &&
    git diff-tree -r --name-only "$fork_point" "$1" >"$view/paths" || return 1
  if [ ! -s "$view/paths" ]; then
    # If the room merged the base back after a squash merge, test the commit before that merge.
    previous_commit=$(git rev-list -n 1 --no-merges "$1" "^$2") &&
      [ -n "$previous_commit" ] && [ "$previous_commit" != "$1" ] &&
      is_merged_into "$previous_commit" "$2"
    return
  fi
  candidates=$({ echo -- && cat "$view/paths"; } |
    git rev-list --reverse "$fork_point..$2" --stdin | head -n "$max_merge_candidates")
  for candidate in "$2" $candidates; do
    merged_tree=$(git merge-tree --write-tree "$candidate" "$1" 2>/dev/null) &&
      [ "$merged_tree" = "$(git rev-parse "$candidate^{tree}")" ] && return
  done
  return 1
}

is_merged() {
  for base_tip in $base_tips; do
    ! is_merged_into "$1" "$base_tip" || return 0
  done
  return 1
}

# Prints the LFS objects that the repository stores and has committed, and that no mirror has.
list_lfs_objects() {
  [ -d "$common_directory/lfs/objects" ] || return 0
  (cd "$common_directory/lfs/objects" && find . -type f) >"$view/lfs-files"
  while IFS= read -r file; do
    while IFS= read -r objects; do
      [ ! -f "${objects%/objects}/lfs/objects/$file" ] || continue 2
    done <"$temporary_directory/alternates"
    printf 'oid sha256:%s\n' "${file##*/}"
  done <"$view/lfs-files" >"$view/lfs-oids"
  [ -s "$view/lfs-oids" ] || return 0
  cut -d ' ' -f 1 "$view/tips" |
    git rev-list --objects --no-object-names --filter=blob:limit=1024 --stdin >"$view/objects"
  git cat-file --batch-check <"$view/objects" >"$view/types"
  awk '$2 == "blob" { print $1 }' "$view/types" | git cat-file --batch >"$view/blobs"
  tr -d '\000\r' <"$view/blobs" | awk 'FILENAME == ARGV[1] { is_stored[$0]; next }
    oid && $1 == "size" { print "/" oid "/" $2 }
    { oid = ($0 in is_stored) ? substr($2, 8) : "" }' "$view/lfs-oids" -
}

check_repository() {
  cd -P "./$directory"
  create_view
  open_current_directory
  [ -e .git ] || ! is_visited || return 0
  mark_visited
  if [ -e .git ]; then
    export GIT_ATTR_SOURCE="${head:-$empty_tree}"
    list_uncommitted_changes
    [ ! -s "$view/changes" ] || printf '%s has changes that are not committed\n' "$directory"
  fi
  list_tips
  cut -d ' ' -f 1 "$temporary_directory/upstream-refs" >"$view/excluded"
  filter_new_tips "$view/excluded"
  # No mirror can answer for another project, such as one that a tool has cloned.
  if [ "$directory" != "$CLONE" ] && is_unrelated_to_mirrors; then
    list_downloaded_commits >"$view/excluded"
    filter_new_tips "$view/excluded"
  else
    list_lfs_objects
  fi
  while read -r commit ref _; do
    case $ref in refs/stashes/*) ;; *) ! is_merged "$commit" || continue ;; esac
    printf '%s has commits that are not pushed (%s)\n' "$directory" "${ref#refs/}"
    break
  done <"$view/new-tips"
}

base_tips=$(awk '$2 == "HEAD" || $2 == "refs/heads/" ENVIRON["BASE"] { print $1 }' \
  "$temporary_directory/upstream-refs" | sort -u)
# `set -e` has no effect in a command whose status is tested, so the status is read afterwards.
set +e
for directory; do
  (
    set -e
    check_repository
  )
  [ $? = 0 ] || printf '%s cannot be checked\n' "$directory"
done
