//! Starts a room's adapter: builds the launch spec, and records the gateway's events.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{
    ErrorContext, Result,
    names::{CredentialMode, EventKind, NetworkAccess, PermissionMode},
};
use tokio::sync::watch;

use super::{
    adapter::AdapterProcess,
    engine_choice,
    mcp::RoomMcpServers,
    mounts, preamble,
    project::{self, RoomCloneWithMirror},
    services::build_http_service_proxies,
    tool_versions,
};
use crate::{
    acp::AcpConnection,
    adapters::{AdapterLaunchConfig, AdapterLaunchContext},
    domain::{history::HistoryEventScope, ids::RoomId},
    gateway::{DenialRemedy, EgressPolicy, GatewayEvent, GatewayService, ModelCallObserver},
    git::{GitProgressSender, GitTurnTracker},
    launch::{
        AgentLaunchSpec, GatewayEventReceiver, LaunchSpec, LaunchedAgent, PathGrant,
        SandboxGatewayConfig, launch_agent,
    },
    rooms::{
        ResolvedIsolation, RoomSpec, SharedRoomServices, hosts::RoomHostAccess, pull_requests,
        source::SKILL_PACKAGES,
    },
    sandbox::{HostContext, PathAccess, Sandbox},
    store::Journal,
    util::{env::EnvVariableMap, files, net::NetworkDestination, paths},
    workspace::{
        directory::NoFollowDirectory,
        prepare::{self, HOME_DIRECTORY, RoomDirectorySetup},
    },
};

/// Builds the launch spec for a process of the room, without a program or model access.
///
/// Creates the room's directory and clone if missing.
pub async fn build_room_launch_spec(
    services: &SharedRoomServices,
    spec: &Arc<RoomSpec>,
    sandbox: &Sandbox,
    progress: &GitProgressSender,
) -> Result<LaunchSpec> {
    let launch_future =
        build_customized_room_launch_spec(services, spec, sandbox, progress, None, |_| Ok(()));
    Ok(launch_future.await?.0)
}

/// Like [`build_room_launch_spec`], and also applies `complete`. `complete` may block, because the
/// launch's file I/O runs in the same closure.
async fn build_customized_room_launch_spec<T: Send + 'static>(
    services: &SharedRoomServices,
    spec: &Arc<RoomSpec>,
    sandbox: &Sandbox,
    progress: &GitProgressSender,
    git_turns: Option<GitTurnTracker>,
    complete: impl FnOnce(&mut LaunchSpec) -> Result<T> + Send + 'static,
) -> Result<(LaunchSpec, T)> {
    let host = &services.host;
    create_room_directory(spec.clone()).await?;
    let project =
        RoomCloneWithMirror::ensure_room_git_clone(services, spec, sandbox, progress).await?;
    let git_identity =
        project::build_git_identity_variables(services, spec, git_turns.is_some()).await;
    let source = spec.source.build_hub_access_setup(
        &spec.agent,
        &spec.room,
        &spec.settings,
        services,
        uses_gateway_credentials(spec, sandbox),
    );
    let build = {
        let (spec, sandbox, host) = (spec.clone(), sandbox.clone(), host.clone());
        move || {
            let mut launch_spec =
                mounts::build_launch_spec_with_mounts(&spec, &sandbox, &host, SKILL_PACKAGES)?;
            launch_spec.working_directory = project::get_clone_path(&spec);
            launch_spec.env.extend(git_identity);
            if sandbox.runs_host_programs() {
                launch_spec
                    .env
                    .extend(tool_versions::prepare_version_managers(&spec, &host)?);
            }
            merge_stored_variables_into_environment(&mut launch_spec.env, &spec.variables);
            launch_spec.env.extend(source.variables);
            let mut gateway_services = source.services;
            gateway_services.extend(build_http_service_proxies(&spec)?);
            launch_spec.network = Some(build_gateway_access(
                &spec,
                source.destinations,
                gateway_services,
            ));
            complete(&mut launch_spec).map(|output| (launch_spec, output))
        }
    };
    let (mut launch_spec, output) = files::run_blocking(build).await?;
    if let Some(network) = &mut launch_spec.network {
        network.egress_policy.extension = Some(Arc::new(RoomHostAccess::new(services, spec)));
    }
    if let Some(project) = project {
        project
            .grant_git_repository_access(services, spec, git_turns, &mut launch_spec)
            .await?;
    }
    Ok((launch_spec, output))
}

pub struct AdapterStartOptions<'a> {
    /// Identifies the currently running turn.
    pub origin: watch::Receiver<HistoryEventScope>,
    pub progress: &'a GitProgressSender,
    pub observer: Arc<dyn ModelCallObserver>,
    /// The directory of Node's compile cache, and the adapter's access to that directory.
    pub compile_cache: (PathBuf, PathAccess),
}

/// Starts the adapter. The permissions in `spec` must already be capped by `isolation`.
pub async fn start_adapter(
    services: &SharedRoomServices,
    spec: &Arc<RoomSpec>,
    isolation: &ResolvedIsolation,
    options: AdapterStartOptions<'_>,
) -> Result<AdapterProcess> {
    let AdapterStartOptions {
        origin,
        progress,
        observer,
        compile_cache: (cache, access),
    } = options;
    let settings = &spec.settings;
    let sandbox = &isolation.sandbox;
    let host = &services.host;
    let mut vendor_cli = None;
    if sandbox.runs_host_programs() {
        // Checked first, so that a missing adapter does not cost a clone.
        let (key, lookup_spec) = (spec.build_adapter_condition_key(), spec.clone());
        let lookup = files::run_blocking(move || lookup_spec.find_engine_cli_or_adapter()).await;
        services.journal.update_condition(&spec.agent, key, &lookup);
        vendor_cli = lookup?.map(Arc::new);
    }
    let account = spec.build_model_account(host)?;
    let (mut servers, mut server_apis) = RoomMcpServers::from_spec(spec, host)?;
    let add_adapter = {
        let (spec, isolation) = (spec.clone(), isolation.clone());
        let (vendor_cli, launcher) = (vendor_cli.clone(), host.launcher.clone());
        move |launch_spec: &mut LaunchSpec| {
            match vendor_cli {
                Some(cli) => engine_choice::set_engine_command(launch_spec, &spec, &launcher, &cli),
                None => launch_spec.argv = spec.build_adapter_argv()?,
            }
            launch_spec.working_directory = project::get_session_working_directory(&spec);
            let plugin_directories =
                mounts::prepare_plugin_directories_to_hide(&spec, &isolation.sandbox)?;
            let hidden = plugin_directories.into_iter().map(PathGrant::Hidden);
            launch_spec.mounts.grants.extend(hidden);
            let knowledge = preamble::build_preamble_instructions_section(
                &spec,
                isolation.sandbox.is_sandboxed(),
            )?;
            let preamble = preamble::build_preamble_room_section(&spec, &isolation) + &knowledge;
            Ok((preamble, build_adapter_context(&spec, &isolation)))
        }
    };
    let git_turns = GitTurnTracker::new(origin.clone());
    let (mut launch_spec, (preamble, context)) = build_customized_room_launch_spec(
        services,
        spec,
        sandbox,
        progress,
        Some(git_turns.clone()),
        add_adapter,
    )
    .await?;
    if spec.get_adapter_info().needs_node && sandbox.runs_host_programs() && vendor_cli.is_none() {
        launch_spec
            .env
            .insert("NODE_COMPILE_CACHE".into(), cache.display().to_string());
        launch_spec
            .mounts
            .grants
            .push(PathGrant::Managed(cache, access));
    }
    let forge_scope = pull_requests::build_forge_scope(services, spec).await?;
    let forge_turns = forge_scope.map(|scope| servers.add_forge_server(scope, &mut server_apis));
    if let Some(network) = &mut launch_spec.network {
        network.services.extend(server_apis);
        // Under `deny`, `--allow-host` applies only to reach an unknown model service.
        if settings.permissions == PermissionMode::Deny && account.has_model_endpoint() {
            network.egress_policy = EgressPolicy::default();
        }
    }
    let agent = AgentLaunchSpec {
        observer: Some(observer),
        account,
        uses_proxy_token: uses_gateway_credentials(spec, sandbox),
        context,
        prepare_home: {
            let spec = spec.clone();
            let host = host.clone();
            Box::new(move |setup| write_adapter_setup_files(&spec, &host, setup))
        },
    };

    let LaunchedAgent {
        env,
        gateway_port,
        process,
        pipes,
        gateway,
        gateway_events,
        lease,
        setup,
        redactor,
    } = launch_agent(&services.gateway, launch_spec, agent).await?;
    tokio::spawn(record_gateway_events(
        services.journal.clone(),
        gateway_events,
        origin.clone(),
    ));
    let monitored = services
        .monitor
        .monitor_process_resource_limits(origin, &process, spec)?;
    let commands: Vec<_> = mounts::list_adapter_and_mcp_commands(spec)
        .flatten()
        .collect();
    Ok(AdapterProcess {
        spec: spec.clone(),
        connection: AcpConnection::new(pipes.stdin, pipes.stdout, settings.verbose),
        capabilities: Default::default(),
        setup,
        preamble,
        mcp_servers: servers.into_acp_json(&env, gateway_port),
        sessions: Vec::new(),
        forge_turns,
        vendor_cli,
        process,
        lease,
        is_prompt_isolation: isolation.is_prompt_isolation,
        gateway,
        redactor: redactor.with_secrets_found_in_texts(commands.iter().map(String::as_str)),
        monitored,
        git_turns,
    })
}

fn uses_gateway_credentials(spec: &RoomSpec, sandbox: &Sandbox) -> bool {
    spec.settings.credentials == CredentialMode::Gateway && sandbox.can_reach_gateway()
}

pub async fn create_room_directory(spec: Arc<RoomSpec>) -> Result<()> {
    files::run_blocking(move || {
        spec.workspace.create_workspace_directory_layout()?;
        spec.workspace
            .update_thread_record(&spec.get_scope(), |_| {})?;
        NoFollowDirectory::open_or_create(&spec.get_room_directory())
            .and_then(|room| room.ensure_subdirectory(HOME_DIRECTORY))
            .map(drop)
            .context(format_args!(
                "Cannot prepare {}",
                spec.get_room_directory().display()
            ))
    })
    .await
}

fn merge_stored_variables_into_environment(env: &mut EnvVariableMap, stored: &EnvVariableMap) {
    for (name, value) in stored {
        // The skills' directories stay first in these two search paths.
        let value = match env.get(name) {
            Some(existing_value) if name == "PYTHONPATH" || name == "NODE_PATH" => {
                format!("{existing_value}:{value}")
            }
            _ => value.clone(),
        };
        env.insert(name.clone(), value);
    }
}

/// Builds the room's network access, apart from the model service.
pub fn build_gateway_access(
    spec: &RoomSpec,
    source_destinations: Vec<NetworkDestination>,
    services: Vec<Box<dyn GatewayService>>,
) -> SandboxGatewayConfig {
    let settings = &spec.settings;
    let allowed = settings.allow_host.clone();
    let reach = match settings.permissions {
        PermissionMode::Deny => EgressPolicy {
            allows_public_web: false,
            allowed_destinations: allowed,
            extension: None,
        },
        _ => EgressPolicy {
            allows_public_web: settings.network != NetworkAccess::Listed,
            allowed_destinations: [allowed, source_destinations].concat(),
            extension: None,
        },
    };
    SandboxGatewayConfig {
        is_isolated: settings.network != NetworkAccess::Host
            || settings.permissions == PermissionMode::Deny,
        egress_policy: reach,
        services,
    }
}

fn build_adapter_context(spec: &RoomSpec, isolation: &ResolvedIsolation) -> AdapterLaunchContext {
    let directory = spec.get_room_directory();
    let mounts_ancestor = spec
        .settings
        .mount
        .iter()
        .any(|mount| directory.starts_with(paths::resolve_path_symlinks(&mount.path)));
    AdapterLaunchContext {
        home: directory.join(HOME_DIRECTORY),
        directory: project::get_session_working_directory(spec),
        is_sandboxed: isolation.sandbox.is_sandboxed(),
        has_mcp_servers: spec.has_mcp_servers(),
        effort: spec.settings.effort.clone(),
        permissions: spec.settings.permissions,
        uses_builtin_sandbox: isolation.is_prompt_isolation,
        can_read_ancestors: mounts_ancestor || !isolation.sandbox.is_sandboxed(),
        model: spec.settings.model.clone(),
    }
}

fn write_adapter_setup_files(
    spec: &RoomSpec,
    host: &HostContext,
    setup: &AdapterLaunchConfig,
) -> Result<()> {
    let state = mounts::find_shared_adapter_state_directories(spec, host);
    let to_home_relative = |directory: &Path| {
        Some(
            directory
                .strip_prefix(&host.paths.home)
                .ok()?
                .to_str()?
                .to_owned(),
        )
    };
    let state_symlinks: Vec<_> = state
        .iter()
        .filter_map(|directory| Some((to_home_relative(directory)?, directory.as_path())))
        .collect();
    let room_files = RoomDirectorySetup {
        workspace: &spec.workspace,
        files: &setup.files,
        state_symlinks: &state_symlinks,
        state_to_quarantine: spec
            .get_adapter_info()
            .get_per_room_state_layout()
            .filter(|_| spec.settings.permissions != PermissionMode::Auto),
    };
    NoFollowDirectory::open_or_create(&spec.get_room_directory())
        .and_then(|room| prepare::prepare_room_directory(&room, &room_files))
        .context(format_args!(
            "Cannot prepare {}",
            spec.get_room_directory().display()
        ))
}

pub async fn record_gateway_events(
    journal: Journal,
    mut gateway_events: GatewayEventReceiver,
    mut origins: watch::Receiver<HistoryEventScope>,
) {
    let mut origin = origins.borrow_and_update().clone();
    loop {
        // Gateway events have priority, so that events still queued at the end of a turn are
        // attributed to that turn.
        let event = tokio::select! {
            biased;
            event = gateway_events.receive_event() => event,
            Ok(()) = origins.changed() => {
                origin = origins.borrow_and_update().clone();
                gateway_events.clear_reported_denials();
                continue;
            }
        };
        match event {
            Some(GatewayEvent::Called(call)) => {
                journal.record_history_event(&origin, EventKind::Call, &call)
            }
            Some(GatewayEvent::Refused {
                description: detail,
                remedy,
            }) => {
                journal.record_refused_operation(
                    &origin,
                    &detail,
                    remedy.map(|remedy| format_denial_remedy_command(&remedy, &origin)),
                );
            }
            None => return,
        }
    }
}

fn format_denial_remedy_command(remedy: &DenialRemedy, origin: &HistoryEventScope) -> String {
    let room = origin.room.as_ref().map_or("", RoomId::as_str);
    let arguments = match remedy {
        DenialRemedy::AllowHost(host) => vec!["allow", room, host],
        DenialRemedy::Push => vec!["set", room, "--push"],
        DenialRemedy::HubAccessAll => vec!["set", room, "--hub-access", "all"],
    };
    shell_words::join(
        [
            &["harnessctl", "rooms"],
            &arguments[..],
            &["--agent", origin.agent.as_str()],
        ]
        .concat(),
    )
}
