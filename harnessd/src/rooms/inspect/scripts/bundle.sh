# Writes a Git bundle of the repository CLONE to standard output. If MIRROR is set, the bundle
# omits the history of its branch BASE.
cd -P "./$CLONE"
create_view
open_current_directory
list_tips
base_tip=
: >"$view/excluded"
if [ -n "${MIRROR-}" ]; then
  base_tip=$(find_base_tip)
  list_base_tips >"$view/excluded"
  omit_upstream_tags
fi
filter_new_tips "$view/excluded"
[ -s "$view/new-tips" ] ||
  fail "$CLONE has no commits of its own. \`rooms diff\` shows other work in the room."
awk '{ print "create", $2, $3 }' "$view/new-tips" | git update-ref --stdin
# With HEAD in the bundle, `git fetch FILE` needs no ref name.
if grep -qxF "$head" "$view/new-commits"; then
  git update-ref --no-deref HEAD "$head"
fi
# A bundle has only the id of a submodule's commit.
sed '/^-/d' "$view/new-commits" | git diff-tree --stdin -r -m --root >"$view/changes"
sed -n 's/^:[0-9]* 160000 [0-9a-f]* \([0-9a-f]*\) [A-Z]./\1 /p' "$view/changes" |
  while read -r commit path; do
    git cat-file -e "$commit" 2>/dev/null ||
      printf 'The bundle lacks the commits of a submodule. `--directory %s` saves them.\n' \
        "$CLONE/$path"
  done | sort -u >&2
git bundle create --quiet - --all ${base_tip:+"^$base_tip"}
