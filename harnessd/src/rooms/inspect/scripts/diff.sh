# Prints the work in the clone CLONE, relative to the branch BASE of MIRROR. FORMAT is `--patch` or
# `--stat`. INDEX_DIRECTORY keeps the indexes between runs. Then prints the work in each other
# repository that is an argument.

# Prints the output of the diff command $2... under the heading $1, unless it is empty.
print_section() {
  heading=$1
  shift
  if [ -n "$heading" ]; then
    ! "$@" --quiet || return 0
    printf '# %s\n' "$heading"
  fi
  "$@" "$FORMAT" --src-prefix="a/$prefix" --dst-prefix="b/$prefix"
}

# Like `print_section`, but only if it has a path that the work tree's section does not have.
print_reverted_section() {
  heading=$1
  shift
  "$@" --name-only --no-renames >"$view/paths"
  [ -s "$view/paths" ] || return 0
  [ -e "$view/printed-paths" ] ||
    diff_work_tree --name-only --no-renames >"$view/printed-paths"
  if awk 'FILENAME == ARGV[1] { is_printed[$0]; next } !($0 in is_printed) { is_missing = 1 }
    END { exit !is_missing }' "$view/printed-paths" "$view/paths"; then
    print_section "$heading" "$@"
  fi
}

diff_work_tree() {
  git diff --ignore-submodules=dirty "$@" "$base" --
}

# Compares the commits $1 and $2.
diff_commits() {
  old_commit=$1 new_commit=$2
  shift 2
  git diff --ignore-submodules=dirty "$@" "$old_commit" "$new_commit" --
}

# Adds untracked files to the index with no cached metadata, so that Git reads them from the work
# tree and stores no object. An ignore file is listed even if it ignores itself.
add_untracked_files() {
  run_strictly git ls-files --others --exclude-standard --exclude='!.gitignore' >"$view/untracked"
  awk -v blob="$empty_blob" '!/\/"?$/ { print "100644 " blob "\t" $0 }' "$view/untracked" \
    >"$view/entries"
  [ ! -s "$view/entries" ] || run_strictly git update-index --index-info <"$view/entries"
}

# Prints the branches, tags, stash entries and detached commits that HEAD does not contain.
print_other_tips() {
  case $kind in
  clone) omit_upstream_tags ;;
  nested) list_foreign_commits >"$view/excluded" ;;
  esac
  printf '%s\n' "${head:-$empty_tree}" $tips >>"$view/excluded"
  filter_new_tips "$view/excluded"
  while read -r commit ref _; do
    case $ref in
    refs/stashes/*)
      heading="${prefix:+$prefix: }stash@{${ref##*/}}"
      # A stash also keeps the commits that it was made on.
      fork_point=$(git merge-base "$commit" ${head:+"$head"} $tips 2>/dev/null) || fork_point=$base
      print_section "$heading" diff_commits "$fork_point" "$commit"
      if untracked_commit=$(git rev-parse --quiet --verify "$commit^3"); then
        print_section "$heading, untracked files" diff_commits "$empty_tree" "$untracked_commit"
      fi
      ;;
    *)
      fork_point=$(git merge-base "$commit" ${tips:-$base} 2>/dev/null) || fork_point=$empty_tree
      print_section "${prefix:+$prefix: }$ref" diff_commits "$fork_point" "$commit"
      ;;
    esac
  done <"$view/new-tips"
}

# Prints the submodules and untracked repositories in the work tree.
print_nested_repositories() {
  git ls-files --stage >"$view/entries"
  {
    sed -n 's/^160000 [0-9a-f]* 0.//p' "$view/entries"
    sed -n 's|/\("\{0,1\}\)$|\1|p' "$view/untracked"
  } >"$view/nested"
  while IFS= read -r path; do
    case $path in \"*) fail "Cannot compare the nested repository $path: rename it" ;; esac
    if [ -d "./$path" ] && [ ! -L "./$path" ] && [ -n "$(ls -A "./$path" 2>&1)" ] &&
      ! grep -qsxF "worktree $PWD/$path" "$view/worktrees"; then
      pinned_commit=$(git rev-parse --quiet --verify "$base:$path") || pinned_commit=
      print_repository nested "./$path" "$prefix$path/" "$pinned_commit"
    fi
  done <"$view/nested"
}

# Prints the uncommitted changes in the directories that `git worktree add` created.
print_linked_work_trees() {
  sed -n '1!s/^worktree //p' "$view/worktrees" >"$view/linked"
  while IFS= read -r path; do
    if [ -f "$path/.git" ] && [ "$path" != "$PWD" ]; then
      relative_path=${path#"$room_directory/"}
      case $path in
      "$clone_directory"/*) relative_path=${path#"$clone_directory/"} ;;
      "$room_directory"/*) relative_path=../$relative_path ;;
      esac
      print_repository linked "$path" "$relative_path/" ""
    fi
  done <"$view/linked"
}

# Prints the commits that BASE has or had, as far as the view has them. A commit that was removed
# from BASE is not the room's work.
list_former_base_tips() {
  list_base_tips
  [ -f "$MIRROR/former-tips" ] || return 0
  awk '$2 == "refs/heads/" ENVIRON["BASE"] { print $1 }' "$MIRROR/former-tips" | tail -n 1000 |
    git cat-file --batch-check | awk '$2 == "commit" { print $1 }'
}

# Sets `tips` to the newest commits that the repository has received from an upstream.
find_received_tips() {
  list_tips
  list_foreign_commits >"$view/excluded"
  filter_new_tips "$view/excluded"
  if is_unrelated_to_mirrors; then
    list_downloaded_commits >"$view/excluded"
    filter_new_tips "$view/excluded"
  fi
  tips=$(sed -n 's/^-//p' "$view/new-commits")
  grep -qxF "$head" "$view/new-commits" || tips="$tips $head"
}

# Prints the repository at the path $1 in the room, unless it has been printed.
print_other_repository() (
  kind=other prefix=../$1
  case $1 in "$CLONE"/*) prefix=${1#"$CLONE/"} ;; esac
  cd -P "./$1"
  create_view
  open_current_directory
  ! is_visited || return 0
  if [ -e .git ]; then
    print_repository other . "$prefix/" ""
  else
    find_received_tips
    prefix=$prefix/ base=$empty_tree head=
    print_other_tips
  fi
)

# $1 is the kind: clone, nested, linked or other. $2 is the directory, and $3 its prefix in the
# output. $4 is the commit that the base pins, if it is a submodule.
print_repository() (
  kind=$1 prefix=$3 pinned_commit=$4
  cd -P "$2"
  create_view
  if [ "$kind" = clone ] || [ -e .git ]; then
    open_repository "$PWD/.git"
    mark_visited
  fi

  index_file= tips=$base_tip
  if [ "$kind" = clone ]; then
    index_file=$INDEX_DIRECTORY/index
    tips=$(list_former_base_tips)
    base=$(git merge-base "${head:-$base_tip}" $tips) || base=$base_tip
  elif [ -n "$pinned_commit" ] && git cat-file -e "$pinned_commit" 2>/dev/null; then
    index_file=$INDEX_DIRECTORY/$(printf %s "$prefix" | git hash-object --stdin)
    base=$pinned_commit tips=
  else
    [ "$kind" != other ] || find_received_tips
    base=$(git merge-base "${head:-$empty_tree}" $tips 2>/dev/null) || base=$empty_tree tips=
  fi
  export GIT_ATTR_SOURCE="$base"
  [ "$kind" != linked ] || base=${head:-$empty_tree}

  load_index "$index_file"
  # The saved index is only a cache, so a full disk does not fail the diff.
  if [ -n "$index_file" ]; then
    { cp -p "$GIT_DIR/index" "$index_file.$run_id" && mv -f "$index_file.$run_id" "$index_file"; } \
      2>/dev/null || rm -f "$index_file.$run_id"
  fi
  skip_sparse_files
  add_untracked_files
  print_section "$prefix" diff_work_tree
  if [ -n "$git_directory" ]; then
    print_reverted_section "${prefix:+$prefix: }staged" diff_staged_changes
    print_reverted_section "${prefix:+$prefix: }HEAD" diff_commits "$base" "${head:-$base}"
    list_tips
    if [ "$kind" != linked ]; then
      print_other_tips
      print_linked_work_trees
    fi
  fi
  print_nested_repositories
)

run_id=${temporary_directory##*/}
room_directory=$(pwd -P)
clone_directory=$room_directory/$CLONE
base_tip=$(find_base_tip)
print_repository clone "./$CLONE" "" ""
for directory; do
  [ "$directory" = "$CLONE" ] || print_other_repository "$directory"
done
