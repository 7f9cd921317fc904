//! Tests whether two commits of the upstream merge cleanly, without changing the mirror.

use harness_proto::{Error, Result};

use super::GitMirror;

impl GitMirror {
    /// Whether a merge of `commits`, which are full object ids, conflicts. Fetches if the mirror
    /// lacks a commit. Needs Git 2.38.
    pub async fn detect_merge_conflict(&self, commits: &[String; 2]) -> Result<bool> {
        if let Some(has_conflict) = self.run_test_merge(commits).await? {
            return Ok(has_conflict);
        }
        self.schedule_mirror_fetch().await?;
        let result = self.run_test_merge(commits).await?;
        result.ok_or_else(|| Error::failed("`git merge-tree --write-tree` failed"))
    }

    /// Returns `None` if Git cannot attempt the merge.
    async fn run_test_merge(&self, [base, head]: &[String; 2]) -> Result<Option<bool>> {
        let ref_state = self.read_mirror_refs_and_objects().await?.ref_state;
        let repository = self.create_temporary_repository(ref_state).await?;
        let arguments = [
            "merge-tree",
            "--write-tree",
            "--name-only",
            "--no-messages",
            base,
            head,
        ];
        let command = self.git.build_git_command(repository.path(), &arguments);
        let output = command.run_and_capture_output().await?;
        // After a conflict, Git fails and still prints the id of a tree.
        Ok((!output.stdout.is_empty()).then_some(!output.succeeded))
    }
}
