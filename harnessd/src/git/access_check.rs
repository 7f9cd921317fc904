//! Checks that the owner's Git can use an upstream, and finds the cause of a failed fetch.

use std::{path::Path, sync::Arc, time::Duration};

use harness_proto::{Error, Result};

use super::{
    GitUpstream, HostGitRunner,
    mirror::store::{self, GitRefsSnapshot, format_branch_ref},
    upstream::ACCESS_HINT,
};
use crate::{domain::condition::ConditionKind, sandbox::HostContext, util::files};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

impl HostGitRunner {
    /// Returns the output of `git --version`, without the program's name.
    pub async fn read_git_version(&self) -> Result<String> {
        let command = self.build_git_command(Path::new("/"), &["--version"]);
        let output = command.run_for_stdout().await?;
        Ok(output.trim().trim_start_matches("git version ").into())
    }
}

impl GitUpstream {
    /// Returns the base branch, if the owner's Git can read that branch.
    pub async fn check_read_access(
        &self,
        git: &HostGitRunner,
        base: Option<&str>,
    ) -> Result<String> {
        let branches = self.list_branch_refs(git).await;
        git.record_access(self, ConditionKind::GitFetch, &branches);
        let branches =
            branches.map_err(|error| git.explain_ignored_config(error.with_hint(ACCESS_HINT)))?;
        if branches.is_empty() {
            return Err(create_empty_repository_error());
        }
        let base = match base {
            Some(base) => base.to_owned(),
            None => self.read_default_branch(git).await?,
        };
        if !branches.contains(&format_branch_ref(&base)) {
            let message = format!("the repository has no branch {base}");
            return Err(Error::action_required(message).with_hint("The owner can check --base."));
        }
        if let Some(path) = self.local_path()
            && self.is_partial_clone(git).await
            && lacks_objects(git, path, &base).await
        {
            return Err(create_partial_clone_error());
        }
        Ok(base)
    }

    /// Starts a push of no refs, which the upstream refuses unless the owner may write.
    pub async fn check_write_access(
        &self,
        git: &HostGitRunner,
        host: &Arc<HostContext>,
    ) -> Result<()> {
        let host = host.clone();
        let repository = files::run_blocking(move || {
            let repository = host.create_temp_directory()?;
            store::create_bare_repository(repository.path(), &GitRefsSnapshot::default())?;
            Ok(repository)
        })
        .await?;
        let refspec = "refs/heads/*:refs/heads/*";
        let arguments = [
            "push",
            "--dry-run",
            "--no-verify",
            "--no-signed",
            "origin",
            refspec,
        ];
        let result = git
            .build_git_command(repository.path(), &arguments)
            .with_origin_remote(self)
            .with_timeout(CHECK_TIMEOUT)
            .run_for_stdout()
            .await;
        git.record_access(self, ConditionKind::GitPush, &result);
        result.map(drop)
    }

    /// Replaces `error` of a fetch if the repository is empty or a partial clone.
    pub(super) async fn explain_fetch_error(&self, git: &HostGitRunner, error: Error) -> Error {
        // A remote upstream that has just failed is not asked again.
        let has_responded = self.local_path().is_some() || error.hint.is_some();
        if has_responded
            && let Ok(branches) = self.list_branch_refs(git).await
            && branches.is_empty()
        {
            return create_empty_repository_error();
        }
        if error.hint.is_none() && self.is_partial_clone(git).await {
            return create_partial_clone_error().with_context(error.message);
        }
        error
    }

    async fn list_branch_refs(&self, git: &HostGitRunner) -> Result<Vec<String>> {
        let listing = git
            .build_git_command(Path::new("/"), &["ls-remote", "--heads", "origin"])
            .with_origin_remote(self)
            .with_timeout(CHECK_TIMEOUT)
            .run_for_stdout()
            .await?;
        Ok(store::parse_refs(&listing).into_keys().collect())
    }

    async fn is_partial_clone(&self, git: &HostGitRunner) -> bool {
        let pattern = r"^(remote\..*\.promisor|extensions\.partialclone)$";
        let arguments = ["--local", "--get-regexp", pattern];
        self.local_path().is_some()
            && !git
                .query_owner_config(Some(self), &arguments)
                .await
                .is_empty()
    }
}

async fn lacks_objects(git: &HostGitRunner, repository: &Path, branch: &str) -> bool {
    let ref_name = format_branch_ref(branch);
    let arguments = [
        "rev-list",
        "--objects",
        "--quiet",
        "--missing=print",
        &ref_name,
    ];
    let listing = git
        .build_git_command(repository, &arguments)
        .run_for_stdout();
    !listing.await.is_ok_and(|listing| listing.is_empty())
}

fn create_empty_repository_error() -> Error {
    Error::action_required("the repository is empty")
        .with_hint("A room needs a branch to start from. The owner can add a first commit.")
}

fn create_partial_clone_error() -> Error {
    Error::action_required("the repository is a partial clone, which lacks part of the history")
        .with_hint(
            "The owner can give the upstream's URL as --repo, or download the rest with `git \
             fetch --refetch --no-filter`.",
        )
}
