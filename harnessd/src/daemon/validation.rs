//! Rejects settings that are valid individually, but together would allow a sandbox escape.

use std::path::{Path, PathBuf};

use harness_proto::{Error, Result, app_paths::AppPaths};

use crate::{
    adapters::get_adapter_driver,
    domain::ids::AgentId,
    rooms::{AgentConfig, read_owner_instructions_file},
    sandbox::{ConfiguredHostDirectories, HostContext},
    settings::{AgentSettings, DaemonSettings, RepoSource},
    util::{
        files,
        paths::{self, is_path_under_any_root, resolve_path_symlinks},
    },
};

pub fn resolve_workspace_path(
    id: &AgentId,
    settings: &AgentSettings,
    app_paths: &AppPaths,
) -> PathBuf {
    resolve_path_symlinks(
        &settings
            .workspace
            .as_deref()
            .map_or_else(|| app_paths.workspaces_directory().join(id), Path::to_owned),
    )
}

pub fn build_host_paths_from_settings(
    settings: &DaemonSettings,
    app_paths: &AppPaths,
) -> ConfiguredHostDirectories {
    let agents = settings.agents.values();
    let mounts = agents
        .clone()
        .flat_map(AgentSettings::iter_all_mounts)
        .filter(|mount| mount.writable)
        .map(|mount| &mount.path);
    let state_directories = agents.clone().flat_map(|agent| &agent.state_dir);
    let vendor_state_directories = agents
        .clone()
        .flat_map(|agent| {
            get_adapter_driver(agent.adapter)
                .get_adapter_info()
                .get_shared_state_directories()
        })
        .map(|directory| app_paths.home.join(directory));
    let room_paths: Vec<_> = mounts
        .chain(state_directories)
        .map(|path| path.to_path_buf())
        .chain(vendor_state_directories)
        .collect();
    // The parent of the default workspaces covers every one, so that pairing one agent does
    // not restart the rooms of other agents.
    let workspaces = agents
        .filter_map(|agent| agent.workspace.as_deref())
        .map(resolve_path_symlinks)
        .chain([resolve_path_symlinks(&app_paths.workspaces_directory())]);
    let task_paths = settings
        .harness
        .iter()
        .flat_map(|harness| &harness.allow_path);
    let writable_paths = room_paths
        .iter()
        .map(PathBuf::as_path)
        .chain(task_paths.map(|path| &**path));
    let shared = paths::resolve_writable_roots(writable_paths, &[]);
    let (room_paths, task_paths) = shared.split_at(room_paths.len());
    let home = resolve_path_symlinks(&app_paths.home);
    let is_whole_home = |root: &&PathBuf| home.starts_with(root) && !room_paths.contains(root);
    ConfiguredHostDirectories {
        workspaces: workspaces.collect(),
        credential_directories: Vec::new(),
        whole_home_directories: task_paths.iter().filter(is_whole_home).cloned().collect(),
        room_directories: room_paths.to_vec(),
        shared_directories: shared,
    }
}

/// Validates `settings`. Symlinks that a room could create are not followed, so a room cannot make
/// the settings invalid.
pub fn validate_settings(settings: &DaemonSettings, host: &HostContext) -> Result<()> {
    let app_paths = &host.paths;
    let host_paths = build_host_paths_from_settings(settings, &host.paths);
    let is_inside = |path: &Path, roots: &[PathBuf]| {
        is_path_under_any_root(
            &paths::resolve_trusted_symlinks(path, &host_paths.shared_directories),
            roots,
        )
    };
    let private = host
        .list_daemon_and_credential_paths()
        .into_iter()
        .map(|path| paths::resolve_trusted_symlinks(&path, &host_paths.shared_directories));
    let hidden = private
        .chain(host_paths.workspaces.iter().cloned())
        .collect::<Vec<_>>();
    let writable = host_paths.list_sandbox_writable_directories();
    let daemon_directories = [
        app_paths.config_directory(),
        app_paths.state_directory.clone(),
        app_paths.runtime_directory.clone(),
        app_paths.pairings_directory(),
        app_paths.workspaces_directory(),
    ]
    .map(|path| resolve_path_symlinks(&path));

    for (id, agent) in &settings.agents {
        let reject = |path: &Path, reason: &str, hint: &str| {
            Err(
                Error::invalid_usage(format!("Agent {id}: {} {reason}", path.display()))
                    .with_hint(hint),
            )
        };
        let other_agents = || settings.agents.iter().filter(|(other, _)| *other != id);
        let root = resolve_workspace_path(id, agent, app_paths);
        if other_agents()
            .map(|(other, other_settings)| resolve_workspace_path(other, other_settings, app_paths))
            .chain(daemon_directories.clone())
            .any(|path| path.starts_with(&root))
        {
            return reject(
                &root,
                "cannot be the workspace, since it contains another agent's workspace or \
                 harnessd's own files",
                "Set --workspace to a dedicated directory.",
            );
        }
        if let Some(mount) = agent
            .iter_all_mounts()
            .find(|mount| is_inside(&mount.path, &hidden))
        {
            return reject(
                &mount.path,
                "cannot be mounted, since it contains credentials, rooms, or harnessd's own files",
                "Mount a copy of the files that the rooms need.",
            );
        }
        if let Some(directory) = agent
            .state_dir
            .iter()
            .find(|directory| is_inside(directory, &daemon_directories))
        {
            return reject(
                directory,
                "cannot be a --state-dir, since it is in one of harnessd's own directories",
                "Set --state-dir to the adapter's own directory.",
            );
        }
        let repos = agent
            .rooms
            .iter()
            .map(|(room, overrides)| {
                (
                    format!("room {room}"),
                    overrides.repo.as_ref().unwrap_or(&None),
                )
            })
            .chain([("its rooms".into(), &agent.repo)]);
        for (repo_owner, repo) in repos {
            if let Some(RepoSource::Local(path)) = repo
                && is_inside(path, &writable)
            {
                let reason = format!(
                    "is the --repo of {repo_owner}, and Git must not run where a room or task can \
                     write to it"
                );
                return reject(
                    path,
                    &reason,
                    "Drop the :rw mount, or clone from its remote.",
                );
            }
        }
        let Some(name) = &agent.name else { continue };
        if name == "local"
            || other_agents().any(|(other, other_settings)| {
                other.as_str() == name || other_settings.name == agent.name
            })
        {
            return Err(Error::invalid_usage(format!(
                "`{name}` is the name of agent {id}, and also the name or id of another agent"
            ))
            .with_hint(format!(
                "Choose another with --name. The settings file identifies an agent by id: \
                 [agents.{id}]."
            )));
        }
    }
    Ok(())
}

/// Fails if the agent's `--instructions` file would fail a turn.
pub async fn validate_instructions_file(config: &AgentConfig) -> Result<()> {
    let (settings, host_paths) = (config.settings.clone(), config.host_paths.clone());
    files::run_blocking(move || read_owner_instructions_file(&settings, &host_paths).map(drop))
        .await
}

/// Checks the paths in `agent`. Called only when the settings are changed: a path that is deleted
/// later must not prevent the daemon from starting.
pub fn check_configured_paths_exist(agent: &AgentSettings) -> Result<()> {
    if let Some(path) = agent
        .mount
        .iter()
        .map(|mount| &mount.path)
        .chain(&agent.state_dir)
        .chain(&agent.instructions)
        .find(|path| !path.exists())
    {
        return Err(
            Error::invalid_usage(format!("{} does not exist", path.display()))
                .with_hint("Create the path, or correct the setting."),
        );
    }
    match &agent.repo {
        Some(RepoSource::Local(path))
            if ![".git", "HEAD"]
                .iter()
                .any(|marker| path.join(marker).exists()) =>
        {
            Err(
                Error::invalid_usage(format!("{} is not a Git repository", path.display()))
                    .with_hint("Set --repo to the repository's root directory, or use --mount."),
            )
        }
        _ => Ok(()),
    }
}
