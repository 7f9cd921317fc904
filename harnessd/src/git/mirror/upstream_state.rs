//! Reads the current state of an upstream, to decide which work is pushed.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use harness_proto::{ErrorContext, Result};

use super::{GitMirror, GitMirrorRegistry, RequiredMirrorRevision};
use crate::git::{GitUpstream, HostGitRunner, LfsObjectPointer};

const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct UpstreamState {
    /// Has the upstream's current refs. For a local path this is the repository itself, because the
    /// mirror has only the base branch.
    pub git_directory: PathBuf,
    /// The object directories from which `git_directory` borrows.
    pub alternates: Vec<PathBuf>,
    mirror: GitMirror,
}

impl UpstreamState {
    /// Downloads `object`, unless an earlier download has shown that the upstream has the object.
    pub async fn has_lfs_object(&self, object: &LfsObjectPointer) -> bool {
        self.mirror.download_lfs_object(object).await.is_ok()
    }
}

impl GitMirrorRegistry {
    /// For a URL, fetches the mirror under `parent`. Returns `None` if there is no such mirror.
    pub async fn read_upstream_state(
        &self,
        git: &HostGitRunner,
        upstream: GitUpstream,
        base: &str,
        parent: &Path,
        staging: &Path,
    ) -> Result<Option<UpstreamState>> {
        let tip = match upstream.local_path() {
            Some(_) => RequiredMirrorRevision::Branch(base.into()),
            None => RequiredMirrorRevision::DefaultBranch,
        };
        let mirror = self.open_mirror(git, upstream.clone(), tip, parent, staging);
        if let Some(path) = upstream.local_path() {
            let command = git.build_git_command(path, &["rev-parse", "--git-common-dir"]);
            let git_directory = path.join(command.run_for_stdout().await?.trim_end_matches('\n'));
            let command = git.build_git_command(path, &["count-objects", "--verbose"]);
            let command = command.with_git_config("core.quotePath", "false");
            let listing = command.run_for_stdout().await?;
            let parse_alternate = |line: &str| Some(path.join(line.strip_prefix("alternate: ")?));
            return Ok(Some(UpstreamState {
                git_directory,
                alternates: listing.lines().filter_map(parse_alternate).collect(),
                mirror,
            }));
        }
        if !mirror.exists().await {
            return Ok(None);
        }
        tokio::time::timeout(FETCH_TIMEOUT, mirror.schedule_mirror_fetch())
            .await
            .context("Cannot fetch the mirror")??;
        Ok(Some(UpstreamState {
            git_directory: mirror.directory.clone(),
            alternates: Vec::new(),
            mirror,
        }))
    }
}
