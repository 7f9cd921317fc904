//! Streams a room's changes against the base branch, as a diff or as a Git bundle.

use std::{sync::Arc, time::Duration};

use harness_proto::{Error, Result};
use tokio::sync::mpsc;

use super::{
    git_script::{build_git_script_launch_spec, resolve_git_inspection_sandbox},
    output::{RoomCommandOutput, spawn_and_stream_command_output},
    repositories::find_room_git_repositories,
};
use crate::{
    domain::scope::ScopeId,
    git::GitProgressSender,
    launch::{LaunchSpec, PathGrant},
    rooms::{
        AgentConfig, RoomSpec, SharedRoomServices,
        process::{project::RoomCloneWithMirror, start},
    },
    sandbox::{PathAccess, Sandbox},
    util::files,
    workspace::clones::{RoomCloneMetadata, RoomCloneRecord},
};

const DIFF_SCRIPT: &str = include_str!("scripts/diff.sh");
const BUNDLE_SCRIPT: &str = include_str!("scripts/bundle.sh");
/// Allows for reading a large work tree that has no saved index yet.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub enum DiffFormat {
    Patch,
    /// The names of the files, and the number of lines changed in each.
    Stat,
}

/// Streams the work in the room's repositories. A non-zero exit code means that the output is
/// incomplete.
pub async fn stream_room_git_diff(
    services: &SharedRoomServices,
    config: &AgentConfig,
    room: &ScopeId,
    format: DiffFormat,
) -> Result<mpsc::Receiver<RoomCommandOutput>> {
    let sandbox = resolve_git_inspection_sandbox(services, config).await?;
    let spec = Arc::new(config.build_scope_spec(room));
    let mut launch_spec =
        build_clone_script_launch_spec(services, &spec, &sandbox, DIFF_SCRIPT).await?;
    let room_directory = spec.get_room_directory();
    let clone_name = launch_spec.env.get("CLONE");
    let clone = clone_name.map(|name| room_directory.join(name));
    let repositories = files::run_blocking(move || {
        find_room_git_repositories(&room_directory, &room_directory, clone.as_deref())
    });
    launch_spec.argv.extend(repositories.await?);
    let index_directory = spec.workspace.git_index_directory(room);
    let format_option = match format {
        DiffFormat::Patch => "--patch",
        DiffFormat::Stat => "--stat",
    };
    launch_spec.env.extend([
        ("FORMAT".into(), format_option.into()),
        (
            "INDEX_DIRECTORY".into(),
            index_directory.display().to_string(),
        ),
    ]);
    let grant = PathGrant::Managed(index_directory.clone(), PathAccess::Write);
    launch_spec.mounts.grants.push(grant);
    // On a full disk this fails, and the diff runs without a saved index.
    let create_directory =
        files::run_blocking(move || files::create_private_directory(&index_directory));
    create_directory.await.ok();
    let input = futures_util::stream::empty();
    spawn_and_stream_command_output(services, &spec, launch_spec, input, IDLE_TIMEOUT).await
}

/// Streams a bundle of the commits that the room's clone adds to the base branch. With `directory`,
/// streams the whole history of the repository at that path in the room.
pub async fn stream_room_git_bundle(
    services: &SharedRoomServices,
    config: &AgentConfig,
    room: &ScopeId,
    directory: Option<String>,
) -> Result<mpsc::Receiver<RoomCommandOutput>> {
    let sandbox = resolve_git_inspection_sandbox(services, config).await?;
    let spec = Arc::new(config.build_scope_spec(room));
    let launch_spec = match directory {
        Some(directory) => {
            let mirrors = read_clone_record(&spec).await?.mirrors;
            let mut launch_spec =
                build_git_script_launch_spec(services, &spec, &sandbox, BUNDLE_SCRIPT, &mirrors)
                    .await?;
            launch_spec.env.insert("CLONE".into(), directory);
            launch_spec
        }
        None => build_clone_script_launch_spec(services, &spec, &sandbox, BUNDLE_SCRIPT).await?,
    };
    let input = futures_util::stream::empty();
    spawn_and_stream_command_output(services, &spec, launch_spec, input, IDLE_TIMEOUT).await
}

/// Builds a launch spec that runs `script` on the room's current clone, even if the settings now
/// name another repository. Creates the clone if there is none.
async fn build_clone_script_launch_spec(
    services: &SharedRoomServices,
    spec: &Arc<RoomSpec>,
    sandbox: &Sandbox,
    script: &str,
) -> Result<LaunchSpec> {
    let mut record = read_clone_record(spec).await?;
    if record.current.is_none() {
        start::create_room_directory(spec.clone()).await?;
        RoomCloneWithMirror::ensure_room_git_clone(
            services,
            spec,
            sandbox,
            &GitProgressSender::default(),
        )
        .await?;
        record = read_clone_record(spec).await?;
    }
    let Some(RoomCloneMetadata {
        base,
        directory_name: directory,
        mirror,
        ..
    }) = record.current
    else {
        let message = format!("Room {} has no repository", spec.get_scope());
        return Err(Error::invalid_usage(message).with_hint("Set a repository with --repo."));
    };
    let mut launch_spec =
        build_git_script_launch_spec(services, spec, sandbox, script, &record.mirrors).await?;
    launch_spec.env.extend([
        ("CLONE".into(), directory),
        ("BASE".into(), base),
        ("MIRROR".into(), mirror.display().to_string()),
    ]);
    Ok(launch_spec)
}

async fn read_clone_record(spec: &Arc<RoomSpec>) -> Result<RoomCloneRecord> {
    let spec = spec.clone();
    files::run_blocking(move || spec.workspace.read_clone_record(&spec.get_scope())).await
}
