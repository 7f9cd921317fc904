//! The sandbox in which the scripts in `scripts/` run Git on a room's repositories.

use std::{collections::BTreeSet, path::PathBuf};

use harness_proto::Result;

use crate::{
    launch::{LaunchSpec, PathGrant},
    rooms::{self, AgentConfig, RoomSpec, SharedRoomServices, process::mounts},
    sandbox::{PathAccess, Sandbox},
};

const COMMON_SCRIPT: &str = include_str!("scripts/common.sh");

/// Returns the rooms' own sandbox, or the system's if the rooms have none.
pub(super) async fn resolve_git_inspection_sandbox(
    services: &SharedRoomServices,
    config: &AgentConfig,
) -> Result<Sandbox> {
    match &rooms::resolve_isolation(config, &services.host)
        .await?
        .sandbox
    {
        sandbox if sandbox.is_sandboxed() => Ok(sandbox.clone()),
        _ => Sandbox::detect_native_sandbox(&services.host, &config.trusted_path)
            .await
            .map_err(|error| error.with_context("Git runs on a room's clone only in a sandbox")),
    }
}

/// Builds a launch spec that runs `script` with no network. The script can read the room and the
/// Git directories `mirrors`, and can write only a private temporary directory.
pub(super) async fn build_git_script_launch_spec(
    services: &SharedRoomServices,
    spec: &RoomSpec,
    sandbox: &Sandbox,
    script: &str,
    mirrors: &BTreeSet<PathBuf>,
) -> Result<LaunchSpec> {
    let script = format!("{COMMON_SCRIPT}{script}");
    let mut launch_spec =
        mounts::build_readonly_script_launch_spec(spec, sandbox, &services.host, &script, &[])
            .await?;
    let grants = &mut launch_spec.mounts.grants;
    grants.retain(|grant| {
        !matches!(
            grant,
            PathGrant::Managed(_, PathAccess::Write) | PathGrant::SharedState(_)
        )
    });
    let to_grant = |mirror: &PathBuf| PathGrant::Managed(mirror.clone(), PathAccess::Read);
    grants.extend(mirrors.iter().map(to_grant));

    let mirror_paths: Vec<_> = mirrors.iter().map(|path| path.to_string_lossy()).collect();
    launch_spec.env.extend([
        ("MIRRORS".into(), mirror_paths.join("\n")),
        ("BRANCH".into(), spec.get_branch_name()),
    ]);
    Ok(launch_spec)
}
