//! The URL of an upstream repository, and the lookup of the default branch.

use std::path::Path;

use harness_proto::{Error, Result};

use super::{
    HostGitRunner,
    command::{GitCommand, TRANSFER_TIMEOUT},
};
use crate::{settings::RepoSource, util::files};

pub(super) const ACCESS_HINT: &str = "The owner can check --repo and --base, and that Git can \
                                      access the repository without a password prompt.";

/// The default branch candidates, in order, for a local repository with no `origin/HEAD`.
const DEFAULT_BRANCH_CANDIDATES: [&str; 4] = ["main", "master", "trunk", "develop"];

#[derive(Clone, PartialEq)]
pub struct GitUpstream {
    /// A URL, which may contain credentials, or an absolute path.
    pub(super) url: String,
    /// Whether `url` comes from the `.gitmodules` of a remote repository.
    pub(super) is_named_by_remote: bool,
}

impl GitCommand {
    /// Configures `upstream` as the remote `origin` for this command only. The URL may contain a
    /// password, and so is never written to disk.
    pub fn with_origin_remote(self, upstream: &GitUpstream) -> Self {
        // With `GIT_PROTOCOL_FROM_USER=0`, Git restricts the protocols as for any URL that came
        // from a repository instead of the user.
        let from_user = if upstream.is_named_by_remote {
            "0"
        } else {
            "1"
        };
        self.with_git_config("remote.origin.url", &upstream.url)
            .with_env("GIT_PROTOCOL_FROM_USER", from_user)
            .with_timeout(TRANSFER_TIMEOUT)
    }
}

impl GitUpstream {
    pub fn from_repo(repo: &RepoSource) -> Self {
        let url = match repo {
            RepoSource::Local(path) => path.display().to_string(),
            RepoSource::Remote(url, _) => url.clone(),
        };
        Self {
            url,
            is_named_by_remote: false,
        }
    }

    pub(super) fn local_path(&self) -> Option<&Path> {
        Some(Path::new(self.url.trim_start_matches("file://"))).filter(|path| path.is_absolute())
    }

    /// Returns the URL without credentials, which a room's clone has as `origin`.
    pub fn build_url_without_credentials(&self) -> String {
        match url::Url::parse(&self.url) {
            Ok(mut url) if url.scheme().starts_with("http") || url.password().is_some() => {
                url.set_password(None).ok();
                if url.scheme().starts_with("http") {
                    url.set_username("").ok();
                }
                url.into()
            }
            _ => self.url.clone(),
        }
    }

    /// Returns the repository's name, which `git clone` would use for the directory.
    pub fn get_repository_name(&self) -> &str {
        let path = self
            .url
            .trim_end_matches('/')
            .trim_end_matches(".git")
            .trim_end_matches('/');
        path.rsplit(['/', ':']).next().unwrap_or_default()
    }

    /// For a local repository with a work tree, the result does not depend on the checked-out
    /// branch.
    pub(super) async fn read_default_branch(&self, git: &HostGitRunner) -> Result<String> {
        let branch = match self.local_path() {
            Some(path) => read_local_default_branch(git, path).await?,
            None => {
                let command = git.build_git_command(
                    Path::new("/"),
                    &["ls-remote", "--symref", "origin", "HEAD"],
                );
                let listing = command
                    .with_origin_remote(self)
                    .with_idle_timeout()
                    .run_for_stdout()
                    .await?;
                listing.lines().find_map(|line| {
                    Some(
                        line.strip_prefix("ref: refs/heads/")?
                            .split_once('\t')?
                            .0
                            .into(),
                    )
                })
            }
        };
        branch.ok_or_else(|| {
            Error::action_required("the repository has no default branch")
                .with_hint("The owner can name a branch with `harnessctl start --base`.")
        })
    }
}

async fn read_local_default_branch(git: &HostGitRunner, path: &Path) -> Result<Option<String>> {
    let arguments = [
        "for-each-ref",
        "--format=%(refname) %(symref) %(HEAD)",
        "refs/heads",
        "refs/remotes/origin/HEAD",
    ];
    let listing = git
        .build_git_command(path, &arguments)
        .run_for_stdout()
        .await?;
    let is_bare = !files::path_exists(path.join(".git")).await;
    let mut branches = Vec::new();
    let mut origin_head = None;
    for line in listing.lines() {
        let mut fields = line.split(' ');
        match fields
            .next()
            .and_then(|name| name.strip_prefix("refs/heads/"))
        {
            Some(branch) if is_bare && line.ends_with('*') => return Ok(Some(branch.into())),
            Some(branch) => branches.push(branch),
            None => {
                origin_head = fields
                    .next()
                    .and_then(|target| target.strip_prefix("refs/remotes/origin/"))
            }
        }
    }
    let candidate = origin_head
        .into_iter()
        .chain(DEFAULT_BRANCH_CANDIDATES)
        .find(|branch| branches.contains(branch));
    Ok(candidate
        .or(branches.first().copied().filter(|_| branches.len() == 1))
        .map(Into::into))
}
