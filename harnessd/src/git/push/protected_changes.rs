//! Finds the changes of a push to the files that `--protect` covers.
//!
//! A change counts if a new commit makes the change, even if a later commit reverts the change, or
//! if the pushed commit differs from the base at the fork point. The second rule finds a merge that
//! discards the base's version. A version that the base or the branch already has does not count.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use harness_proto::{Error, Result};

use super::{path_patterns::ProtectedPathMatcher, quarantine::QuarantineRepository};
use crate::settings::GlobPattern;

const EMPTY_TREE_ID: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";
const SYMLINK_MODE: &str = "120000";
const GITLINK_MODE: &str = "160000";
const DELETED_MODE: &str = "000000";
const MAX_SYMLINK_COUNT: usize = 1000;
const MAX_DIFF_BYTES: usize = 1 << 20;
/// With more paths, the proposal shows the diff of all files.
const MAX_PATHSPEC_COUNT: usize = 200;

/// The mode and the object id of a path.
type TreeEntry = (String, String);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct FileChange {
    path: String,
    /// `None` for a deletion.
    entry: Option<TreeEntry>,
    /// Whether the path is a symlink or a submodule, before or after the change.
    is_link: bool,
}

pub(super) struct ProtectedChanges {
    pub paths: BTreeSet<String>,
    /// Whether a commit has a version of a path that differs from the pushed commit's version.
    has_intermediate_versions: bool,
    fork_point: String,
}

impl QuarantineRepository<'_> {
    /// Returns `None` if moving a branch from `old` to `new` needs no approval.
    pub async fn find_protected_changes(
        &self,
        patterns: &[GlobPattern],
        old: Option<&str>,
        new: &str,
    ) -> Result<Option<ProtectedChanges>> {
        if patterns.is_empty() || old == Some(new) {
            return Ok(None);
        }
        let base_tip = self.base_tip.unwrap_or(EMPTY_TREE_ID);
        let fork_point = self.find_fork_point(new).await;
        let fork_point = fork_point.unwrap_or_else(|| base_tip.into());
        let base_tree = self.read_tree(base_tip).await?;
        let trees = [&base_tree, &self.read_tree(new).await?];
        let matcher = self.build_path_matcher(patterns, trees).await?;

        let mut tip_changes = self.diff_trees(&fork_point, new).await?;
        let mut commit_changes = self.list_commit_changes(new, old).await?;
        let is_candidate = |change: &FileChange| {
            base_tree.get(&change.path) != change.entry.as_ref()
                && matcher.is_protected(&change.path, change.is_link)
        };
        tip_changes.retain(is_candidate);
        commit_changes.retain(is_candidate);
        if let Some(old) = old.filter(|_| !tip_changes.is_empty() || !commit_changes.is_empty()) {
            let old_fork_point = self.find_fork_point(old).await;
            let old_fork_point = old_fork_point.as_deref().unwrap_or(base_tip);
            let branch_changes = self.diff_trees(old_fork_point, old).await?;
            tip_changes = &tip_changes - &branch_changes;
            commit_changes = &commit_changes - &branch_changes;
            commit_changes = &commit_changes - &self.list_commit_changes(old, None).await?;
            // The branch and the base may have changed different lines of one file.
            if let Some(merged_tree) = self.merge_commits(old, &fork_point).await {
                let tree = self.read_tree(&merged_tree).await?;
                let is_new = |change: &FileChange| tree.get(&change.path) != change.entry.as_ref();
                tip_changes.retain(is_new);
                commit_changes.retain(is_new);
            }
        }
        let changes = tip_changes.union(&commit_changes);
        let paths: BTreeSet<_> = changes.map(|change| change.path.clone()).collect();
        let covers_every_push = patterns.iter().any(|pattern| pattern.as_str() == "**");
        Ok(
            (covers_every_push || !paths.is_empty()).then(|| ProtectedChanges {
                paths,
                has_intermediate_versions: !commit_changes.is_subset(&tip_changes),
                fork_point,
            }),
        )
    }

    /// Renders `changes` for the owner's review.
    pub async fn render_protected_diff(
        &self,
        changes: &ProtectedChanges,
        old: Option<&str>,
        new: &str,
    ) -> Result<String> {
        let mut pathspecs: Vec<_> = changes.paths.iter().map(String::as_str).collect();
        let is_inexact = |path: &&str| path.contains(char::REPLACEMENT_CHARACTER);
        if pathspecs.len() > MAX_PATHSPEC_COUNT || pathspecs.iter().any(is_inexact) {
            pathspecs.clear();
        }
        let mut commits = Vec::new();
        if changes.has_intermediate_versions {
            commits = self
                .list_branch_commits(&["--reverse"], new, &[old])
                .await?;
        }
        let render = async |format: &str| -> Result<String> {
            let options = ["diff-tree", "-r", "--ignore-submodules=none", "-p", format];
            let range = [changes.fork_point.as_str(), new, "--"];
            let arguments = [&options[..], &range, &pathspecs].concat();
            let mut diff = self.run_git(&arguments).await?;
            if !commits.is_empty() {
                let range = ["--stdin", "--root", "--cc", "--pretty=medium", "--"];
                let command = self.build_command(&[&options[..], &range, &pathspecs].concat());
                diff += "\n\n# The new commits, one by one\n\n";
                diff += &command.with_stdin_lines(&commits).run_for_stdout().await?;
            }
            Ok(diff.trim_start().into())
        };
        // Without `--text`, one NUL byte would hide a file's content from the owner.
        if let Ok(diff) = render("--text").await
            && diff.len() <= MAX_DIFF_BYTES
        {
            return Ok(diff);
        }
        let diff = render("--stat").await?;
        Ok(format!(
            "# This diff is incomplete: the whole diff is over {} MiB. `harnessctl rooms bundle` \
             has the commits.\n\n{}",
            MAX_DIFF_BYTES >> 20,
            &diff[..diff.floor_char_boundary(MAX_DIFF_BYTES)]
        ))
    }

    /// Extends `patterns` with the target of each protected symlink in `trees`.
    async fn build_path_matcher(
        &self,
        patterns: &[GlobPattern],
        trees: [&BTreeMap<String, TreeEntry>; 2],
    ) -> Result<ProtectedPathMatcher> {
        let mut matcher = ProtectedPathMatcher::new(patterns);
        let is_symlink = |(_, (mode, _)): &(&String, &TreeEntry)| mode == SYMLINK_MODE;
        let mut symlinks: BTreeSet<_> = trees.into_iter().flatten().filter(is_symlink).collect();
        let mut followed_count = 0;
        loop {
            let is_protected = |(path, _): &(&String, _)| matcher.is_protected(path, true);
            let protected: Vec<_> = symlinks.extract_if(.., is_protected).collect();
            if protected.is_empty() || patterns.iter().any(|pattern| pattern.as_str() == "**") {
                return Ok(matcher);
            }
            followed_count += protected.len();
            if followed_count > MAX_SYMLINK_COUNT {
                return Err(Error::invalid_usage(format!(
                    "--protect covers over {MAX_SYMLINK_COUNT} symlinks, which is the limit"
                )));
            }
            for (path, (_, id)) in protected {
                matcher.add_symlink_target(path, &self.run_git(&["cat-file", "blob", id]).await?);
            }
        }
    }

    async fn read_tree(&self, revision: &str) -> Result<BTreeMap<String, TreeEntry>> {
        let listing = self.run_git(&["ls-tree", "-r", "-z", revision]).await?;
        let parse_entry = |line: &str| {
            let (fields, path) = line.split_once('\t')?;
            let (mode, id) = (fields.split(' ').next()?, fields.rsplit(' ').next()?);
            Some((path.into(), (mode.into(), id.into())))
        };
        Ok(listing.split('\0').filter_map(parse_entry).collect())
    }

    async fn diff_trees(&self, old: &str, new: &str) -> Result<HashSet<FileChange>> {
        self.run_raw_diff(&[old, new], Vec::new()).await
    }

    /// For a merge, lists the paths that differ from every parent.
    async fn list_commit_changes(
        &self,
        tip: &str,
        excluded: Option<&str>,
    ) -> Result<HashSet<FileChange>> {
        let commits = self.list_branch_commits(&[], tip, &[excluded]).await?;
        self.run_raw_diff(&["--stdin", "--root", "-c", "--no-commit-id"], commits)
            .await
    }

    async fn run_raw_diff(
        &self,
        arguments: &[&str],
        input: Vec<String>,
    ) -> Result<HashSet<FileChange>> {
        let options = [
            "diff-tree",
            "-r",
            "-z",
            "--raw",
            "--no-abbrev",
            "--no-renames",
            "--ignore-submodules=none",
        ];
        let command = self.build_command(&[&options, arguments].concat());
        parse_raw_diff(&command.with_stdin_lines(input).run_for_stdout().await?)
            .ok_or_else(|| Error::failed("cannot parse the output of `git diff-tree`"))
    }
}

/// Each record has a colon for each parent, the modes, the object ids, a status, and the path.
fn parse_raw_diff(listing: &str) -> Option<HashSet<FileChange>> {
    let mut changes = HashSet::new();
    let mut tokens = listing.split_terminator('\0');
    while let Some(header) = tokens.next() {
        let fields = header.strip_prefix(':')?.trim_start_matches(':');
        let parent_count = header.len() - fields.len();
        let fields: Vec<_> = fields.split(' ').collect();
        let modes = fields.get(..=parent_count)?;
        let (mode, id) = (modes[parent_count], *fields.get(2 * parent_count + 1)?);
        changes.insert(FileChange {
            path: tokens.next()?.into(),
            entry: (mode != DELETED_MODE).then(|| (mode.into(), id.into())),
            is_link: modes.contains(&SYMLINK_MODE) || modes.contains(&GITLINK_MODE),
        });
    }
    Some(changes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SAMPLE_DIFF: &str =
        ":120000 000000 a 0 D\0:link\0::100644 100644 100755 a b c MM\0two words\0";

    #[test]
    fn raw_diff_of_merge_and_deletion_gives_final_entries() {
        let create_change = |path: &str, entry, is_link| FileChange {
            path: path.into(),
            entry,
            is_link,
        };
        let expected = [
            create_change(":link", None, true),
            create_change("two words", Some(("100755".into(), "c".into())), false),
        ];
        assert_eq!(parse_raw_diff(SAMPLE_DIFF), Some(expected.into()));
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_git_raw_diffs(bytes in crate::testing::mutate_bytes(SAMPLE_DIFF.into())) {
            let listing = String::from_utf8_lossy(&bytes);
            for change in crate::testing::require_accepted(parse_raw_diff(&listing))? {
                prop_assert!(listing.split('\0').any(|token| token == change.path));
            }
        }
    }
}
