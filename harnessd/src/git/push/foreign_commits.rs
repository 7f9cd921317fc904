//! Refuses a push that drops a change which someone else pushed to the scope's branch.
//!
//! A commit is foreign if the commit reached the branch through no push of the scope. Names and
//! emails decide nothing, because the owner is the committer of the scope's commits too. A commit
//! that replaces a foreign commit in a rebase or a squash becomes foreign.

use std::collections::{BTreeSet, HashMap};

use harness_proto::{Error, Result, text};

use super::{quarantine::QuarantineRepository, record::BranchRecord};
use crate::git::packet::{NULL_OBJECT_ID, RefUpdate};

const MAX_REWRITTEN_COMMIT_COUNT: usize = 500;
const MAX_NAMED_COMMIT_COUNT: usize = 5;
const MAX_COMPARED_COPY_COUNT: usize = 5;

/// The change that one commit makes.
struct CommitChange {
    /// Has at most one parent.
    commit: String,
    /// The files whose conflicts a merge commit resolved, and a rebase resolves again.
    resolved_paths: BTreeSet<String>,
}

impl QuarantineRepository<'_> {
    /// Returns the branch's foreign commits after `update`, or fails if `update` drops a change.
    pub async fn check_foreign_commits(
        &self,
        update: &RefUpdate,
        record: &BranchRecord,
    ) -> Result<BTreeSet<String>> {
        let (old, new) = (update.old_id.as_str(), update.new_id.as_str());
        if old == NULL_OBJECT_ID {
            return Ok(BTreeSet::new());
        }
        let list_old_commits = async |excluded: Option<&str>| {
            let excluded = [excluded, record.merged_head.as_deref()];
            let commits = self.list_branch_commits(&[], old, &excluded);
            commits.await.map(BTreeSet::from_iter)
        };
        let mut foreign = list_old_commits(record.pushed_tip.as_deref()).await?;
        if !record.foreign_commits.is_empty() {
            foreign.extend(&list_old_commits(None).await? & &record.foreign_commits);
        }
        if foreign.is_empty() {
            return Ok(foreign);
        }
        let rewritten = &foreign & &list_old_commits(Some(new)).await?;
        if rewritten.is_empty() {
            return Ok(foreign);
        }
        if rewritten.len() > MAX_REWRITTEN_COMMIT_COUNT {
            return Err(Error::invalid_usage(format!(
                "this push rewrites {} commits that someone else pushed, and the limit is \
                 {MAX_REWRITTEN_COMMIT_COUNT}; merge instead",
                rewritten.len()
            )));
        }
        let successors = self.find_successors(old, new, &rewritten).await?;
        Ok(&(&foreign - &rewritten) | &successors)
    }

    /// Returns the commits of `new` that have the changes of the `rewritten` commits of `old`.
    async fn find_successors(
        &self,
        old: &str,
        new: &str,
        rewritten: &BTreeSet<String>,
    ) -> Result<BTreeSet<String>> {
        let old_labels: HashMap<_, _> = self.list_commit_labels(old, new).await?.collect();
        let new_labels = self.list_commit_labels(new, old).await?;
        let mut copies_by_label: HashMap<String, Vec<String>> = HashMap::new();
        for (commit, label) in new_labels {
            copies_by_label.entry(label).or_default().push(commit);
        }
        let new_tree = self.resolve_tree(new).await?;
        let contains_old = self.merge_commits(old, new).await == Some(new_tree);
        let fork_point = self.find_fork_point(new).await;

        let (mut successors, mut dropped) = (BTreeSet::new(), Vec::new());
        let mut is_squashed = false;
        for commit in rewritten {
            let Some(change) = self.extract_commit_change(commit, new).await? else {
                continue;
            };
            let CommitChange {
                commit: source,
                resolved_paths,
            } = &change;
            let label = old_labels.get(commit).map_or("", String::as_str);
            let copies = copies_by_label.get(label).map_or(&[][..], Vec::as_slice);
            if let Some(copy) = self.find_rebased_copy(source, copies).await? {
                successors.insert(copy.clone());
            } else if let Some(fork_point) = &fork_point
                && self
                    .contains_change(fork_point, source, resolved_paths)
                    .await?
            {
                // The base has the change, so the branch needs no successor.
            } else if contains_old || self.contains_change(new, source, resolved_paths).await? {
                is_squashed = true;
            } else {
                let description = label.split_once(' ').unwrap_or_default().1;
                let description = text::truncate_chars(description, 80);
                dropped.push(format!("{commit} ({description})"));
            }
        }
        if !dropped.is_empty() {
            let count = text::format_pluralized_count(dropped.len(), "commit");
            dropped.truncate(MAX_NAMED_COMMIT_COUNT);
            return Err(Error::invalid_usage(format!(
                "this push drops the change of {count} that someone else pushed: {}; run `git \
                 pull --rebase`, or restore each commit and add a new commit, then push again",
                dropped.join(", ")
            )));
        }
        if is_squashed {
            let excluded = [Some(old)];
            let new_commits = self.list_branch_commits(&["--no-merges"], new, &excluded);
            successors.extend(new_commits.await?);
        }
        Ok(successors)
    }

    /// The change of a merge commit is the difference from the automatic merge of the parents.
    /// Returns `None` for a merge commit that has no change which `new` must keep.
    async fn extract_commit_change(&self, commit: &str, new: &str) -> Result<Option<CommitChange>> {
        let parents = self.list_parents(commit).await?;
        let [first, second, ..] = &parents[..] else {
            return Ok(Some(CommitChange {
                commit: commit.into(),
                resolved_paths: BTreeSet::new(),
            }));
        };
        let Some(merge) = self.compute_merge(first, second).await else {
            return Ok(None);
        };
        let mut resolved_paths = merge.conflicted_paths;
        if let Some(base_tip) = self.base_tip
            && self.is_ancestor(second, base_tip).await
            && !self.is_ancestor(second, new).await
        {
            // `new` lacks the merged commit of the base, so the conflicts were not resolved again.
            resolved_paths.clear();
        }
        let changed_paths = self.list_changed_paths(&merge.tree, commit).await?;
        if changed_paths.is_subset(&resolved_paths) {
            return Ok(None);
        }
        let automatic_merge = self.create_commit(&merge.tree, &[]).await?;
        Ok(Some(CommitChange {
            commit: self.create_commit(commit, &[automatic_merge]).await?,
            resolved_paths,
        }))
    }

    /// Returns the one of `copies` that has the change of `commit`, except in the files where a
    /// rebase of `commit` has a conflict.
    async fn find_rebased_copy<'a>(
        &self,
        commit: &str,
        copies: &'a [String],
    ) -> Result<Option<&'a String>> {
        for copy in copies.iter().take(MAX_COMPARED_COPY_COUNT) {
            let conflicted_paths = match self.apply_commit(commit, &format!("{copy}^")).await {
                Ok(Some(rebase)) => rebase.conflicted_paths,
                // A Git older than 2.38 cannot compare the changes.
                Ok(None) => return Ok(Some(copy)),
                // `copy` is a root commit.
                Err(_) => BTreeSet::new(),
            };
            if self
                .contains_change(copy, commit, &conflicted_paths)
                .await?
            {
                return Ok(Some(copy));
            }
        }
        Ok(None)
    }

    /// Lists each commit of `tip` that `excluded` lacks, with the fields that a rebase preserves.
    async fn list_commit_labels(
        &self,
        tip: &str,
        excluded: &str,
    ) -> Result<impl Iterator<Item = (String, String)> + use<>> {
        let exclusion = format!("^{excluded}");
        let format = "--format=%H %at %an: %s";
        let arguments = ["rev-list", format, tip, &exclusion];
        let listing = self.run_git(&arguments).await?;
        let labels: Vec<(String, String)> = listing
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(id, _)| *id != "commit")
            .map(|(id, label)| (id.into(), label.into()))
            .collect();
        Ok(labels.into_iter())
    }
}
