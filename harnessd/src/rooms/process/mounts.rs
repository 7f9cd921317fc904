//! Decides a room's mounts: the host paths that the room can read or write.

use std::{path::PathBuf, sync::Arc};

use harness_proto::{Error, ErrorContext, Result, names::PermissionMode};

use crate::{
    launch::{LaunchSpec, PathGrant, SandboxFilesystemSpec},
    rooms::RoomSpec,
    sandbox::{HostContext, PathAccess, Sandbox, launcher::overlay::MountSubstitutions},
    settings::McpServer,
    util::{env::read_daemon_environment_variables, files, paths},
    workspace::{directory::NoFollowDirectory, prepare::HOME_DIRECTORY},
};

/// Builds a launch spec with the room's mounts, and no program or network.
///
/// `packages` are the global npm packages that the room must be able to import.
pub fn build_launch_spec_with_mounts(
    spec: &RoomSpec,
    sandbox: &Sandbox,
    host: &HostContext,
    packages: &[&str],
) -> Result<LaunchSpec> {
    let directory = spec.get_room_directory();
    let shared = spec.workspace.shared_skills_directory();
    // A room without write permission gets read-only mounts, whichever commands the adapter runs.
    let max_access = if spec.settings.permissions >= PermissionMode::Ask {
        PathAccess::Write
    } else {
        PathAccess::Read
    };
    let mut grants = vec![
        PathGrant::Managed(directory.clone(), max_access.clone()),
        PathGrant::Managed(directory.join(HOME_DIRECTORY), PathAccess::Write),
        PathGrant::Managed(shared.clone(), PathAccess::Read),
        PathGrant::Managed(spec.workspace.identity_file(), PathAccess::Read),
    ];
    for mount in &spec.settings.mount {
        let cause = format!(
            "The mount {} does not exist, or is reached by a link that a room could have made",
            mount.path.display()
        );
        grants.push(PathGrant::Configured {
            path: mount.path.to_path_buf(),
            access: if mount.writable {
                max_access.clone()
            } else {
                PathAccess::Read
            },
            is_protected: true,
            missing_error: Error::action_required(cause)
                .with_hint("The owner can create the path, or change --mount."),
        });
    }
    grants.extend(
        find_shared_adapter_state_directories(spec, host)
            .into_iter()
            .map(PathGrant::SharedState),
    );

    let mut node_path = vec![shared.join("node_modules")];
    if sandbox.runs_host_programs() {
        let package_directories = find_global_npm_package_directories(spec, packages);
        grants.extend(
            find_adapter_and_mcp_programs(spec)
                .into_iter()
                .map(PathGrant::Program),
        );
        grants.extend(
            spec.get_adapter_info()
                .install_directories
                .iter()
                .map(|directory| PathGrant::Readable(host.paths.home.join(directory))),
        );
        grants.extend(package_directories.iter().cloned().map(PathGrant::Readable));
        node_path.extend(package_directories);
    } else {
        // The image provides the programs, but not the owner's scripts.
        let scripts = find_files_in_command_arguments(spec)
            .filter(|file| !file.starts_with("/usr") && !file.starts_with("/bin"));
        grants.extend(scripts.map(PathGrant::Readable));
        node_path.push("/usr/local/lib/node_modules".into());
    }

    let mut env = read_daemon_environment_variables(|name| {
        ["LANG", "LANGUAGE", "TZ"].contains(&name) || name.starts_with("LC_")
    });
    env.insert(
        "HOME".into(),
        directory.join(HOME_DIRECTORY).display().to_string(),
    );
    env.insert(
        "NODE_PATH".into(),
        std::env::join_paths(node_path)
            .unwrap_or_default()
            .to_string_lossy()
            .into(),
    );
    env.insert(
        "PYTHONPATH".into(),
        shared.join("skill-sdk").display().to_string(),
    );
    let mounts = SandboxFilesystemSpec {
        hidden_paths: spec.host_paths.list_hidden_paths(host),
        untrusted_directories: [
            &spec.host_paths.shared_directories[..],
            &[paths::resolve_path_symlinks(&directory)],
        ]
        .concat(),
        root_mode: crate::sandbox::RootFilesystemMode::PrivateTmp,
        grants,
        substitutions: MountSubstitutions::default(),
        search_path: sandbox
            .runs_host_programs()
            .then(|| spec.get_program_search_path()),
        stored_env: spec.variables.clone(),
    };
    Ok(LaunchSpec {
        umask: None,
        sandbox: sandbox.clone(),
        argv: Vec::new(),
        working_directory: directory,
        mounts,
        env,
        network: None,
        stderr: None,
    })
}

/// Builds a launch spec for the daemon's shell `script`, with the room mounted read-only and the
/// room's global Git configuration ignored.
pub async fn build_readonly_script_launch_spec(
    spec: &RoomSpec,
    sandbox: &Sandbox,
    host: &Arc<HostContext>,
    script: &str,
    arguments: &[&str],
) -> Result<LaunchSpec> {
    let mut restricted_spec = spec.clone();
    restricted_spec.settings.permissions = PermissionMode::Safe;
    restricted_spec.settings.mount.clear();
    let (sandbox, host) = (sandbox.clone(), host.clone());
    let build = move || build_launch_spec_with_mounts(&restricted_spec, &sandbox, &host, &[]);
    let mut launch = files::run_blocking(build).await?;
    let arguments = arguments.iter().map(ToString::to_string);
    launch.argv = ["/bin/sh", "-c", script, "sh"]
        .map(Into::into)
        .into_iter()
        .chain(arguments)
        .collect();
    launch
        .env
        .insert("GIT_CONFIG_GLOBAL".into(), "/dev/null".into());
    Ok(launch)
}

/// Returns the owner's state directories that all rooms of this adapter share.
pub fn find_shared_adapter_state_directories(spec: &RoomSpec, host: &HostContext) -> Vec<PathBuf> {
    if spec
        .get_adapter_info()
        .get_per_room_state_layout()
        .is_some()
    {
        return Vec::new();
    }
    let default_directories = spec
        .get_adapter_info()
        .get_shared_state_directories()
        .iter()
        .map(|directory| host.paths.home.join(directory));
    let configured_directories = spec
        .settings
        .state_dir
        .iter()
        .map(|directory| directory.to_path_buf());
    default_directories
        .chain(configured_directories)
        .filter(|directory| directory.exists())
        .collect()
}

/// Returns the plugin directories to hide, because the adapter would run their contents without
/// approval. Fails if one cannot be hidden. A settings file with that effect is quarantined
/// instead.
pub fn prepare_plugin_directories_to_hide(
    spec: &RoomSpec,
    sandbox: &Sandbox,
) -> Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for name in spec.get_unapproved_autorun_paths() {
        if name.contains(".json") {
            let quarantine_file = |room: NoFollowDirectory| {
                if room.has_entry(name) {
                    crate::workspace::prepare::move_entry_to_quarantine(&room, &room, name)
                } else {
                    Ok(())
                }
            };
            NoFollowDirectory::open_or_create(&spec.get_room_directory())
                .and_then(quarantine_file)
                .context("Cannot prepare the room")?;
        } else if sandbox.is_sandboxed() {
            // Only an existing directory can be hidden. Hiding also prevents later creation.
            NoFollowDirectory::open_or_create(&spec.get_room_directory())
                .and_then(|room| room.ensure_subdirectory(name))
                .context("Cannot prepare the room")?;
        }
        directories.extend(
            Some(spec.get_room_directory().join(name)).filter(|directory| directory.exists()),
        );
    }
    match directories.iter().find(|&directory| {
        !sandbox.is_sandboxed() || paths::resolve_path_symlinks(directory) != *directory
    }) {
        Some(directory) => {
            let cause = format!(
                "The adapter would run the contents of {} without asking",
                directory.display()
            );
            Err(Error::action_required(cause).with_hint("The owner can move or delete that path."))
        }
        None => Ok(directories),
    }
}

/// Returns the paths of the adapter, the MCP servers, and Node.
fn find_adapter_and_mcp_programs(spec: &RoomSpec) -> Vec<PathBuf> {
    let path = spec.get_program_search_path();
    let command_paths =
        list_adapter_and_mcp_commands(spec).filter_map(|argv| path.find_program(argv.first()?));
    command_paths
        .chain(path.find_program("node"))
        .chain(find_files_in_command_arguments(spec))
        .collect()
}

fn find_global_npm_package_directories(spec: &RoomSpec, packages: &[&str]) -> Vec<PathBuf> {
    let path = spec.get_program_search_path();
    let directories = path
        .directories()
        .iter()
        .map(|bin| bin.with_file_name("lib/node_modules"));
    directories
        .filter(|directory| packages.iter().any(|name| directory.join(name).is_dir()))
        .collect()
}

pub fn list_adapter_and_mcp_commands(spec: &RoomSpec) -> impl Iterator<Item = Vec<String>> {
    let servers = spec
        .settings
        .mcp_servers
        .values()
        .filter_map(|server| match server {
            McpServer::Command { command, .. } => Some(command.to_argv()),
            McpServer::Url { .. } => None,
        });
    spec.build_adapter_argv().into_iter().chain(servers)
}

fn find_files_in_command_arguments(spec: &RoomSpec) -> impl Iterator<Item = PathBuf> {
    list_adapter_and_mcp_commands(spec)
        .flatten()
        .map(PathBuf::from)
        .filter(|argument| argument.is_absolute() && argument.is_file())
}
