//! The `doctor` check of the owner's Git version.

use std::sync::Arc;

use harness_proto::Error;

use crate::{
    domain::status::DoctorCheckResult, git::HostGitRunner, rooms::AgentConfig, sandbox::HostContext,
};

/// The first version with `GIT_CONFIG_GLOBAL`.
const MINIMUM_GIT_VERSION: (u32, u32) = (2, 32);
/// The first version with `merge-tree --write-tree`.
const RECOMMENDED_GIT_VERSION: (u32, u32) = (2, 38);

pub async fn check_git_installation(
    config: &AgentConfig,
    host: &Arc<HostContext>,
) -> DoctorCheckResult {
    let mut room_repos = config.settings.rooms.values().map(|room| &room.repo);
    if config.settings.repo.is_none() && !room_repos.any(Option::is_some) {
        let (major, minor) = MINIMUM_GIT_VERSION;
        return DoctorCheckResult::ok(
            "git",
            format!("--repo will need version {major}.{minor} or later"),
        );
    }
    let read_version = async {
        let writable_directories = config.host_paths.list_sandbox_writable_directories();
        let git = HostGitRunner::new(host, &config.trusted_path, &writable_directories).await?;
        git.read_git_version().await
    };
    match read_version.await {
        Ok(version) => check_git_version(&version),
        Err(error) => DoctorCheckResult::fail(
            "git",
            &error.with_hint(format_install_hint(MINIMUM_GIT_VERSION)),
        ),
    }
}

fn format_install_hint((major, minor): (u32, u32)) -> String {
    format!("Install Git {major}.{minor} or later, then run `harnessctl start`.")
}

fn check_git_version(version: &str) -> DoctorCheckResult {
    let mut numbers = version.split('.').map(|part| part.parse::<u32>().ok());
    let parsed = numbers.next().flatten().zip(numbers.next().flatten());
    let (major, minor) = MINIMUM_GIT_VERSION;
    let detail = format!("version {version}; the minimum is {major}.{minor}");
    match parsed {
        Some(parsed) if parsed >= RECOMMENDED_GIT_VERSION => DoctorCheckResult::ok("git", detail),
        Some(parsed) if parsed >= MINIMUM_GIT_VERSION => {
            let message =
                format!("{detail}, but this version counts squash-merged work as unpushed");
            let hint = format_install_hint(RECOMMENDED_GIT_VERSION);
            DoctorCheckResult::warn("git", &Error::failed(message).with_hint(hint))
        }
        _ => {
            let hint = format_install_hint(MINIMUM_GIT_VERSION);
            DoctorCheckResult::fail("git", &Error::failed(detail).with_hint(hint))
        }
    }
}

#[cfg(test)]
mod tests {
    use harness_proto::names::CheckResult::{Fail, Ok, Warn};

    use super::*;

    #[test]
    fn git_version_of_each_vendor_is_compared_numerically() {
        for (version, expected) in [
            ("2.39.5 (Apple Git-154)", Ok),
            ("2.100.0", Ok),
            ("3.0.0.rc1", Ok),
            ("2.34.1", Warn),
            ("2.9.5", Fail),
            ("", Fail),
        ] {
            assert_eq!(check_git_version(version).result, expected, "{version}");
        }
    }
}
