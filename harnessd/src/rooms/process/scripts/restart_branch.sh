# Restarts BRANCH from the newest commit of BASE, after MERGED_HEAD was merged into BASE.
#
# The result is first computed as Git objects. Before a file changes, a backup branch gets the old
# state and a plan file gets the result, so the next run completes a run that was killed.
#
# Prints "carried COUNT", and "backup BRANCH" and "conflict PATH" if the work did not apply cleanly.
set -eu
export GIT_LITERAL_PATHSPECS=1 LC_ALL=C GIT_CONFIG_COUNT=3 \
  GIT_CONFIG_KEY_0=core.hooksPath GIT_CONFIG_VALUE_0=/dev/null \
  GIT_CONFIG_KEY_1=core.fsmonitor GIT_CONFIG_VALUE_1=false \
  GIT_CONFIG_KEY_2=core.quotePath GIT_CONFIG_VALUE_2=false \
  GIT_AUTHOR_NAME=harnessd GIT_AUTHOR_EMAIL=harnessd@localhost \
  GIT_COMMITTER_NAME=harnessd GIT_COMMITTER_EMAIL=harnessd@localhost
git_directory=$(git rev-parse --absolute-git-dir)
plan_file=$git_directory/harnessd-restart-$MERGED_HEAD
conflicts_file=$git_directory/harnessd-conflicts
temporary_index=$git_directory/harnessd-index

fail() {
  printf '%s\n' "$1" >&2
  exit 1
}

run_with_temporary_index() {
  GIT_INDEX_FILE=$temporary_index git "$@"
}

# Prints a new commit with the tree of $1 and the options that follow.
create_commit() {
  source_tree=$1
  shift
  git commit-tree --no-gpg-sign -m "Work before the restart of $BRANCH" "$@" "$source_tree^{tree}"
}

# Sets `tree` to the merge of the commits $1 and $2. Returns 1 on a conflict: `tree` then has
# conflict markers, and `conflicts` has the paths.
merge_commits() {
  status=0
  output=$(git merge-tree --write-tree --name-only --no-messages "$1" "$2") || status=$?
  [ "$status" -le 1 ] && [ -n "$output" ] || fail "Carrying work over needs Git 2.38 or later"
  tree=$(printf '%s\n' "$output" | sed -n 1p)
  conflicts=$(printf '%s\n' "$output" | sed 1d)
  return "$status"
}

# Like merge_commits, for the change from commit $1 to tree $2, applied to tree $3.
apply_change() {
  conflicts=
  if [ "$(git rev-parse "$1^{tree}")" = "$(git rev-parse "$2^{tree}")" ]; then
    tree=$(git rev-parse "$3^{tree}") || exit 1
  else
    merge_commits "$(create_commit "$2" -p "$1")" "$(create_commit "$3" -p "$1")"
  fi
}

# Copies the commits of the arguments of `git rev-list` onto `new_tip`. Returns 1 on a conflict.
replay_commits() {
  commits=$(git rev-list --reverse --topo-order --no-merges "$@" "^$MERGED_HEAD" "^$base_tip") ||
    exit 1
  for commit in $commits; do
    git rev-parse --quiet --verify "$commit^" >/dev/null || return 1
    apply_change "$commit^" "$commit" "$new_tip" || return 1
    # A commit whose change the base already has is omitted.
    [ "$tree" != "$(git rev-parse "$new_tip^{tree}")" ] ||
      git diff-tree --quiet "$commit^" "$commit" || continue
    new_tip=$(
      read_field() { git log -1 --no-show-signature --date=raw --format="format:$1" "$commit"; }
      read_field %B | GIT_AUTHOR_NAME=$(read_field %an) GIT_AUTHOR_EMAIL=$(read_field %ae) \
        GIT_AUTHOR_DATE=$(read_field %ad) GIT_COMMITTER_NAME=$(read_field %cn) \
        GIT_COMMITTER_EMAIL=$(read_field %ce) git commit-tree --no-gpg-sign -p "$new_tip" "$tree"
    ) || exit 1
  done
}

# Succeeds unless a merge commit of `old_tip` has a change of its own, which a replay omits.
is_replay_complete() {
  [ -n "$(git rev-list --merges "$old_tip" "^$MERGED_HEAD" "^$base_tip")" ] || return 0
  merge_commits "$old_tip" "$merged_base" && [ "$tree" = "$(git rev-parse "$new_tip^{tree}")" ]
}

# Loads the work tree into the temporary index, and prints the tree.
snapshot_work_tree() {
  rm -f "$temporary_index" "$temporary_index.lock"
  cp -p "$git_directory/index" "$temporary_index" || exit 1
  # Git cannot add a nested repository that has no commit. `read-tree` overwrites no such file.
  run_with_temporary_index add --all --ignore-errors 2>/dev/null || true
  # `read-tree` does overwrite an ignored file whose path the base now has.
  git diff-tree -r -z --name-only --diff-filter=A "$old_tip" "$new_tip" |
    run_with_temporary_index update-index --add --remove -z --stdin 2>/dev/null || true
  run_with_temporary_index write-tree
}

# Sets the variables that the plan file stores.
compute_plan() {
  merged_base=$(create_commit "$base_tip" -p "$base_tip" -p "$MERGED_HEAD")
  new_tip=$base_tip is_clean=true is_replayed=true
  if ! { replay_commits "$old_tip" && is_replay_complete &&
    replay_commits "${UPSTREAM_TIP:-$old_tip}" "^$old_tip"; }; then
    new_tip=$base_tip is_clean=false is_replayed=false
  fi
  old_work=$old_tip new_index=$new_tip new_work=$new_tip
  : >"$conflicts_file"
  $is_checked_out || return 0
  tree=$(snapshot_work_tree)
  old_index=$(git write-tree)
  old_index=$(create_commit "$old_index" -p "$old_tip")
  old_work=$(create_commit "$tree" -p "$old_index")
  if $is_replayed; then
    if apply_change "$old_tip" "$old_index" "$new_tip"; then new_index=$tree; else is_clean=false; fi
    apply_change "$old_tip" "$old_work" "$new_tip" || is_clean=false
  else
    merge_commits "$old_work" "$merged_base" || true
  fi
  new_work=$tree
  printf '%s\n' "$conflicts" >"$conflicts_file"
}

# Changes the files from `old_work` to `new_work`, and keeps each edit made after the plan.
update_work_tree() {
  current_work=$(snapshot_work_tree)
  if ! apply_change "$old_work" "$current_work" "$new_work"; then
    is_clean=false
    printf '%s\n' "$conflicts" >>"$conflicts_file"
    commit=$(create_commit "$current_work" -p "$old_work")
    git update-ref "refs/heads/$backup_branch" "$commit"
  fi
  run_with_temporary_index read-tree -m -u "$current_work" "$tree"
  run_with_temporary_index read-tree --reset "$new_index"
  run_with_temporary_index update-index -q --refresh >/dev/null || true
  mv "$temporary_index" "$git_directory/index"
  git update-ref -m "restart from $BASE" "refs/heads/$BRANCH" "$new_tip" "$current_tip"
  git diff-tree -r "$old_work" "$new_work" | grep '^:[0-7]* 160000 ' | cut -f 2- |
    while IFS= read -r path; do
      git submodule --quiet update --init --recursive -- "$path" </dev/null || true
    done
}

restart_branch() {
  for marker in MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD BISECT_LOG rebase-merge rebase-apply; do
    [ ! -e "$git_directory/$marker" ] || fail "A Git operation is in progress ($marker exists)"
  done
  is_checked_out=false
  [ "$(git symbolic-ref --quiet HEAD)" != "refs/heads/$BRANCH" ] || is_checked_out=true
  old_tip= new_tip=
  [ ! -f "$plan_file" ] ||
    read -r old_tip new_tip old_work new_index new_work is_clean backup_branch <"$plan_file" || true
  if ! $is_checked_out || { [ "$current_tip" != "$old_tip" ] && [ "$current_tip" != "$new_tip" ]; }
  then
    old_tip=$current_tip
    compute_plan
    backup_branch=$BRANCH--backup-$(git rev-parse --short "$old_work")
    git update-ref "refs/heads/$backup_branch" "$old_work"
    if $is_checked_out; then
      echo "$old_tip $new_tip $old_work $new_index $new_work $is_clean $backup_branch" \
        >"$plan_file.new"
      mv "$plan_file.new" "$plan_file"
    fi
  fi
  if $is_checked_out; then
    update_work_tree
  else
    git branch --quiet --no-track --force "$BRANCH" "$new_tip"
  fi
  git config "branch.$BRANCH.remote" origin
  git config --replace-all "branch.$BRANCH.merge" "refs/heads/$BASE"
  echo "carried $(git rev-list --count "$new_tip" "^$base_tip")"
  rm -f "$plan_file"
  if $is_clean; then
    git update-ref -d "refs/heads/$backup_branch"
  else
    echo "backup $backup_branch"
    sort -u "$conflicts_file" | sed -n '1,100s/^./conflict &/p'
  fi
  rm -f "$conflicts_file"
}

git fetch --quiet --no-recurse-submodules --no-auto-gc origin \
  "+refs/heads/$BASE:refs/remotes/origin/$BASE"
base_tip=$(git rev-parse --verify "refs/remotes/origin/$BASE")
for commit in "$MERGED_HEAD" $UPSTREAM_TIP; do
  git cat-file -e "$commit" ||
    git fetch --quiet --no-recurse-submodules --no-auto-gc origin "$commit"
done
if current_tip=$(git rev-parse --quiet --verify "refs/heads/$BRANCH"); then
  restart_branch
fi
git update-ref -d "refs/remotes/origin/$BRANCH"
