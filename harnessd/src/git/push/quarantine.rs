//! The temporary repository in which a push is checked, and the queries that the checks share.

use std::{collections::BTreeSet, path::Path};

use harness_proto::Result;

use crate::git::{HostGitRunner, command::GitCommand};

pub(super) struct QuarantineRepository<'a> {
    pub git: &'a HostGitRunner,
    pub directory: &'a Path,
    /// The newest commit of the base. `None` if the upstream has deleted the base.
    pub base_tip: Option<&'a str>,
}

pub(super) struct MergeResult {
    /// A conflicted text file has conflict markers.
    pub tree: String,
    pub conflicted_paths: BTreeSet<String>,
}

impl QuarantineRepository<'_> {
    pub fn build_command(&self, arguments: &[&str]) -> GitCommand {
        self.git
            .build_git_command(self.directory, arguments)
            .with_env("GIT_LITERAL_PATHSPECS", "1")
    }

    /// Returns standard output without the final newline.
    pub async fn run_git(&self, arguments: &[&str]) -> Result<String> {
        let stdout = self.build_command(arguments).run_for_stdout().await?;
        Ok(stdout.trim_end_matches('\n').into())
    }

    /// Runs `git rev-list` with `options` on the commits that `tip` reaches, and that neither the
    /// base nor one of `excluded` reaches. An excluded commit may be missing.
    pub async fn list_branch_commits(
        &self,
        options: &[&str],
        tip: &str,
        excluded: &[Option<&str>],
    ) -> Result<Vec<String>> {
        let exclusions = excluded.iter().chain([&self.base_tip]).flatten();
        let arguments = [&["rev-list", tip, "--ignore-missing", "--stdin"], options].concat();
        let exclusions: Vec<_> = exclusions.map(|id| format!("^{id}")).collect();
        let command = self.build_command(&arguments).with_stdin_lines(exclusions);
        let listing = command.run_for_stdout().await?;
        Ok(listing.lines().map(Into::into).collect())
    }

    pub async fn is_ancestor(&self, ancestor: &str, commit: &str) -> bool {
        let arguments = ["merge-base", "--is-ancestor", ancestor, commit];
        self.run_git(&arguments).await.is_ok()
    }

    /// Returns the newest commit of the base that `commit` contains.
    pub async fn find_fork_point(&self, commit: &str) -> Option<String> {
        let arguments = ["merge-base", commit, self.base_tip?];
        self.run_git(&arguments).await.ok()
    }

    pub async fn resolve_tree(&self, commit: &str) -> Result<String> {
        self.run_git(&["rev-parse", "--verify", &format!("{commit}^{{tree}}")])
            .await
    }

    /// Returns the merged tree. Returns `None` on a conflict, and with a Git older than 2.38.
    pub async fn merge_commits(&self, first: &str, second: &str) -> Option<String> {
        let merge = self.compute_merge(first, second).await?;
        merge.conflicted_paths.is_empty().then_some(merge.tree)
    }

    /// Returns `None` with a Git older than 2.38.
    pub async fn compute_merge(&self, first: &str, second: &str) -> Option<MergeResult> {
        let arguments = [
            "merge-tree",
            "--write-tree",
            "--allow-unrelated-histories",
            "--name-only",
            "--no-messages",
            "-z",
            first,
            second,
        ];
        let command = self.build_command(&arguments);
        let output = command.run_and_capture_output().await.ok()?;
        let mut fields = split_null_terminated(&output.stdout);
        let tree = fields.next()?;
        let mut conflicted_paths: BTreeSet<_> = fields.collect();
        if !output.succeeded && conflicted_paths.is_empty() {
            // A conflict between directory renames names no file.
            conflicted_paths.insert(".".into());
        }
        Some(MergeResult {
            tree,
            conflicted_paths,
        })
    }

    pub async fn list_parents(&self, commit: &str) -> Result<Vec<String>> {
        let listing = self.run_git(&["rev-parse", &format!("{commit}^@")]).await?;
        Ok(listing.lines().map(Into::into).collect())
    }

    /// Creates a commit with the files of `revision`, which is a commit or a tree.
    pub async fn create_commit(&self, revision: &str, parents: &[String]) -> Result<String> {
        let tree = format!("{revision}^{{tree}}");
        let mut arguments = vec!["commit-tree", "--no-gpg-sign", "-m", "temporary", &tree];
        arguments.extend(parents.iter().flat_map(|parent| ["-p", parent.as_str()]));
        let mut command = self.build_command(&arguments);
        for role in ["AUTHOR", "COMMITTER"] {
            command = command
                .with_env(&format!("GIT_{role}_NAME"), "harnessd")
                .with_env(&format!("GIT_{role}_EMAIL"), "harnessd@localhost");
        }
        Ok(command.run_for_stdout().await?.trim().into())
    }

    /// Cherry-picks `commit` onto `target`. Returns `None` with a Git older than 2.38.
    pub async fn apply_commit(&self, commit: &str, target: &str) -> Result<Option<MergeResult>> {
        let parents = self.list_parents(commit).await?;
        let sibling = self.create_commit(target, &parents).await?;
        Ok(self.compute_merge(&sibling, commit).await)
    }

    pub async fn list_changed_paths(&self, old: &str, new: &str) -> Result<BTreeSet<String>> {
        let arguments = [
            "diff-tree",
            "-r",
            "-z",
            "--name-only",
            "--ignore-submodules=none",
            old,
            new,
        ];
        Ok(split_null_terminated(&self.run_git(&arguments).await?).collect())
    }

    /// Whether the files of `target`, except `ignored_paths`, have the change that `commit` makes.
    pub async fn contains_change(
        &self,
        target: &str,
        commit: &str,
        ignored_paths: &BTreeSet<String>,
    ) -> Result<bool> {
        let Some(merge) = self.apply_commit(commit, target).await? else {
            return Ok(false);
        };
        let changed_paths = self.list_changed_paths(target, &merge.tree).await?;
        Ok((&changed_paths | &merge.conflicted_paths).is_subset(ignored_paths))
    }
}

fn split_null_terminated(listing: &str) -> impl Iterator<Item = String> {
    let fields = listing.split('\0').filter(|field| !field.is_empty());
    fields.map(String::from)
}
