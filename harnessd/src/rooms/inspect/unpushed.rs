//! Finds the work in a room that the upstream does not have.

use std::{collections::HashMap, time::Duration};

use harness_proto::{Error, Result, text};
use tokio::time::timeout;

use super::{
    git_script::{build_git_script_launch_spec, resolve_git_inspection_sandbox},
    repositories::find_room_git_repositories,
};
use crate::{
    domain::scope::ScopeId,
    git::{GitUpstream, HostGitRunner, LfsObjectPointer, UpstreamState},
    launch::{PathGrant, launch_command},
    rooms::{AgentConfig, RoomSpec, SharedRoomServices},
    sandbox::PathAccess,
    util::files,
    workspace::clones::RoomCloneRecord,
};

const UNPUSHED_SCRIPT: &str = include_str!("scripts/unpushed.sh");
const CHECK_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const MAX_SUMMARY_CHARACTERS: usize = 1000;

/// Checks rooms for one command, and contacts each upstream at most once.
pub struct UnpushedWorkFinder<'a> {
    services: &'a SharedRoomServices,
    config: &'a AgentConfig,
    /// By the upstream's URL.
    upstream_states: HashMap<String, Result<Option<UpstreamState>>>,
}

impl<'a> UnpushedWorkFinder<'a> {
    pub fn new(services: &'a SharedRoomServices, config: &'a AgentConfig) -> Self {
        Self {
            services,
            config,
            upstream_states: HashMap::new(),
        }
    }

    /// Describes the unpushed work in all repositories of `room`, or why the check failed.
    pub async fn describe_unpushed_work_in_room(&mut self, room: &ScopeId) -> Option<String> {
        self.describe_unpushed_work_in_directory(room, "").await
    }

    /// Like [`Self::describe_unpushed_work_in_room`], for one directory of the room.
    pub async fn describe_unpushed_work_in_directory(
        &mut self,
        room: &ScopeId,
        directory: &str,
    ) -> Option<String> {
        let result = self.run_unpushed_work_check(room, directory).await;
        result.unwrap_or_else(|error| Some(error.message))
    }

    async fn run_unpushed_work_check(
        &mut self,
        room: &ScopeId,
        directory: &str,
    ) -> Result<Option<String>> {
        let spec = self.config.build_scope_spec(room);
        let (workspace, room_id) = (spec.workspace.clone(), room.clone());
        let start = spec.get_room_directory().join(directory);
        let repositories = files::run_blocking(move || {
            find_room_git_repositories(&workspace.room_directory(&room_id), &start, None)
        })
        .await?;
        if repositories.is_empty() {
            return Ok(None);
        }
        let (workspace, room_id) = (spec.workspace.clone(), room.clone());
        let RoomCloneRecord {
            current,
            mut mirrors,
            ..
        } = files::run_blocking(move || workspace.read_clone_record(&room_id)).await?;
        let (clone_directory, base) = current
            .map(|clone| (clone.directory_name, clone.base))
            .unwrap_or_default();
        let upstream_result = self.get_upstream_state(&spec, &base).await;
        let upstream = upstream_result.as_ref().ok().and_then(Option::as_ref);
        mirrors.extend(upstream.map(|upstream| upstream.git_directory.clone()));

        let sandbox = resolve_git_inspection_sandbox(self.services, self.config).await?;
        let mut launch_spec =
            build_git_script_launch_spec(self.services, &spec, &sandbox, UNPUSHED_SCRIPT, &mirrors)
                .await?;
        if let Some(upstream) = upstream {
            let git_directory = upstream.git_directory.display().to_string();
            launch_spec.env.insert("UPSTREAM".into(), git_directory);
            let alternates = upstream.alternates.iter().cloned();
            let grants = alternates.map(|path| PathGrant::Managed(path, PathAccess::Read));
            launch_spec.mounts.grants.extend(grants);
        }
        let index_directory = spec.workspace.git_index_directory(room);
        launch_spec.argv.extend(repositories);
        launch_spec.env.extend([
            ("CLONE".into(), clone_directory),
            ("BASE".into(), base),
            (
                "INDEX_DIRECTORY".into(),
                index_directory.display().to_string(),
            ),
        ]);
        let grant = PathGrant::Managed(index_directory, PathAccess::Read);
        launch_spec.mounts.grants.push(grant);
        let finished = launch_command(&self.services.gateway, launch_spec)
            .await?
            .run_to_completion(&[], MAX_OUTPUT_BYTES, tokio::time::sleep(CHECK_TIMEOUT))
            .await;

        let stdout = String::from_utf8_lossy(&finished.stdout);
        let (lfs_lines, mut findings): (Vec<_>, Vec<_>) =
            stdout.lines().partition(|line| line.starts_with('/'));
        let lfs_check = timeout(CHECK_TIMEOUT, has_lfs_objects(upstream, &lfs_lines));
        if !lfs_check.await.unwrap_or(false) {
            findings.push("it has LFS objects that are not pushed (`git lfs push --all origin`)");
        }
        let findings = findings.join("; ");
        let summary =
            text::escape_to_single_line(text::truncate_chars(&findings, MAX_SUMMARY_CHARACTERS));
        match (finished.exit.status, upstream_result) {
            (Some(status), _) if summary.is_empty() && status.success() => Ok(None),
            _ if summary.is_empty() => Err(Error::failed("its repositories cannot be checked")),
            (_, Ok(_)) => Ok(Some(summary)),
            (_, Err(_)) => Ok(Some(format!(
                "{summary}, as far as is known: the upstream cannot be reached"
            ))),
        }
    }

    async fn get_upstream_state(
        &mut self,
        spec: &RoomSpec,
        base: &str,
    ) -> Result<Option<UpstreamState>> {
        let Some(upstream) = spec.settings.repo.as_ref().map(GitUpstream::from_repo) else {
            return Ok(None);
        };
        let url = upstream.build_url_without_credentials();
        if let Some(result) = self.upstream_states.get(&url) {
            return result.clone();
        }
        let SharedRoomServices { host, mirrors, .. } = self.services;
        let git = HostGitRunner::new(
            host,
            &spec.trusted_path,
            &spec.host_paths.list_sandbox_writable_directories(),
        )
        .await?;
        let (parent, staging) = (
            spec.workspace.mirrors_directory(),
            spec.workspace.staging_directory(),
        );
        let result = mirrors
            .read_upstream_state(&git, upstream, base, &parent, &staging)
            .await;
        self.upstream_states.insert(url, result.clone());
        result
    }
}

/// Whether `upstream` has the LFS object of each of `lines`, which have the form `/OID/SIZE`.
async fn has_lfs_objects(upstream: Option<&UpstreamState>, lines: &[&str]) -> bool {
    for line in lines {
        let Some((upstream, object)) = upstream.zip(LfsObjectPointer::from_url_path(&line[1..]))
        else {
            return false;
        };
        if !upstream.has_lfs_object(&object).await {
            return false;
        }
    }
    true
}
