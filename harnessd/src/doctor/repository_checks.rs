//! The `doctor` checks of each repository, made with the owner's Git and credentials.

use harness_proto::{Error, Result};

use crate::{
    domain::status::DoctorCheckResult,
    git::{GitUpstream, HostGitRunner},
    rooms::{AgentConfig, SharedRoomServices},
};

#[derive(PartialEq)]
struct RepositoryUse {
    upstream: GitUpstream,
    base: Option<String>,
    can_push: bool,
}

/// Returns no check if no room has a repository, or if Git is not installed.
pub async fn run_repository_checks(
    config: &AgentConfig,
    services: &SharedRoomServices,
) -> Vec<DoctorCheckResult> {
    let mut uses = Vec::new();
    for repository in config.list_repositories() {
        let repository_use = RepositoryUse {
            upstream: GitUpstream::from_repo(&repository.source),
            base: repository.base,
            can_push: repository.can_push,
        };
        if !uses.contains(&repository_use) {
            uses.push(repository_use);
        }
    }
    if uses.is_empty() {
        return Vec::new();
    }
    let writable_directories = config.host_paths.list_sandbox_writable_directories();
    let git = HostGitRunner::new(&services.host, &config.trusted_path, &writable_directories);
    let Ok(git) = git.await else {
        return Vec::new();
    };
    let git = git.with_access_conditions(&services.journal, &config.agent);
    let checks = Vec::from_iter(
        uses.iter()
            .map(|entry| check_repository(services, &git, entry)),
    );
    let mut checks = futures_util::future::join_all(checks).await;

    let mut signed_names = std::collections::BTreeSet::new();
    let mut names_without_identity = std::collections::BTreeSet::new();
    for RepositoryUse { upstream, .. } in &uses {
        if !git.has_committer_identity(upstream).await {
            names_without_identity.insert(upstream.get_repository_name());
        }
        if git.is_commit_signing_enabled(upstream).await {
            signed_names.insert(upstream.get_repository_name());
        }
    }
    checks.extend(names_without_identity.into_iter().map(|name| {
        let message =
            format!("Your Git lacks user.name or user.email for {name}, so a room's commits fail");
        let hint = "Set both with `git config --global`.";
        DoctorCheckResult::warn("committer", &Error::failed(message).with_hint(hint))
    }));
    checks.extend(signed_names.into_iter().map(|name| {
        let message = format!("You sign your commits to {name}, and a room's commits are unsigned");
        let hint = "A room holds no signing key. If the upstream requires signatures, exempt the \
                    rooms' branches and squash-merge.";
        DoctorCheckResult::warn("signing", &Error::failed(message).with_hint(hint))
    }));
    checks
}

async fn check_repository(
    services: &SharedRoomServices,
    git: &HostGitRunner,
    repository: &RepositoryUse,
) -> DoctorCheckResult {
    let upstream = &repository.upstream;
    let name = upstream.get_repository_name();
    let check = async {
        let base = upstream
            .check_read_access(git, repository.base.as_deref())
            .await
            .map_err(|error| error.with_context(format!("Cannot fetch {name}")))?;
        if !repository.can_push {
            return Ok(format!("your Git can fetch {base} of {name}"));
        }
        upstream
            .check_write_access(git, &services.host)
            .await
            .map_err(|error| {
                error
                    .with_context(format!("Cannot push to {name}"))
                    .with_hint("Give your Git credential write access, or turn --push off.")
            })?;
        Ok(format!("your Git can fetch {base} of {name}, and push"))
    };
    let result: Result<String> = check.await;
    result.map_or_else(
        |error| DoctorCheckResult::fail("repo", &error),
        |detail| DoctorCheckResult::ok("repo", detail),
    )
}
