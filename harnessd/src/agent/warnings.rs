//! Warnings about an agent's active settings, where these are weaker than the defaults.

use std::sync::Arc;

use harness_proto::{
    Result,
    names::{AdapterKind, CredentialMode, MachinePolicy, NetworkAccess, PermissionMode},
};

use crate::{
    domain::status::SettingsNotice,
    rooms::{AgentConfig, ResolvedIsolation},
    sandbox::SandboxBackend,
    settings::AgentSettings,
    util::{files, paths},
};

pub async fn collect_agent_config_warnings(
    config: Arc<AgentConfig>,
) -> Result<Vec<SettingsNotice>> {
    files::run_blocking(move || Ok(check_settings(&config))).await
}

fn check_settings(config: &AgentConfig) -> Vec<SettingsNotice> {
    let settings = &config.settings;
    let spec = config.build_default_room_spec();
    let isolation = config.isolation_cache.get_cached_isolation();
    let mut warnings = Vec::from_iter(
        isolation.and_then(|isolation| find_weak_isolation_warning(isolation, settings.network)),
    );
    if isolation.is_some_and(|isolation| isolation.sandbox.runs_host_programs()) {
        warnings.extend(
            spec.find_engine_cli_or_adapter()
                .err()
                .map(|error| SettingsNotice::warning(error.to_string())),
        );
    }
    if spec
        .get_adapter_info()
        .get_per_room_state_layout()
        .is_none()
        && (settings.adapter != AdapterKind::Custom || !settings.state_dir.is_empty())
    {
        warnings.push(SettingsNotice::warning(format!(
            "Every room shares your own {} state directories: a room can read the credentials \
             there, and change the code that your own {0} runs.",
            settings.adapter
        )));
    }
    warnings.extend(
        spec.check_adapter_supports_approval()
            .err()
            .map(|error| SettingsNotice::warning(error.to_string())),
    );
    let room_specs = settings
        .rooms
        .keys()
        .map(|room| config.build_room_spec(room));
    if room_specs
        .chain([spec.clone()])
        .any(|spec| spec.settings.permissions == PermissionMode::Ask && !spec.has_shell())
    {
        warnings.push(SettingsNotice::info(
            "Codex has no shell under ask, because Codex cannot be made to ask before each \
             command: the agent can read and edit files, but cannot run tests, commit or push.",
        ));
    }
    if settings.adapter == AdapterKind::Opencode && settings.model.is_none() {
        warnings.push(SettingsNotice::warning(
            "No model is set, so OpenCode chooses one. Set one with --model.",
        ));
    }
    let is_restricted = settings.network == NetworkAccess::Listed
        || spec.settings.permissions == PermissionMode::Deny;
    let can_run_agent = config.policy != MachinePolicy::DeterministicOnly;
    if spec.get_adapter_info().providers.is_empty()
        && is_restricted
        && can_run_agent
        && settings.model_url.is_none()
    {
        warnings.push(SettingsNotice::info(format!(
            "harnessd does not know the model service of {}: add the host with --allow-host.",
            settings.adapter
        )));
    }
    warnings.extend(
        settings
            .iter_all_mounts()
            .filter_map(|mount| find_unmounted_repository_warning(&mount.path, settings)),
    );
    if settings.credentials == CredentialMode::Direct {
        warnings.push(SettingsNotice::warning(
            "With credentials direct, rooms hold the real bot token and \
                                  model key, and can print them.",
        ));
    }
    warnings.extend(
        settings
            .iter_all_mounts()
            .filter(|mount| mount.writable)
            .map(|mount| {
                SettingsNotice::warning(format!(
                    "{} is mounted writable: a room can change files there that you later run.",
                    mount.path.display()
                ))
            }),
    );
    warnings
}

/// Warns if `mount` is a Git worktree whose main repository is outside every mount. A worktree's
/// `.git` is only a file with the repository's path.
fn find_unmounted_repository_warning(
    mount: &std::path::Path,
    settings: &AgentSettings,
) -> Option<SettingsNotice> {
    let git_file = Some(mount.join(".git")).filter(|file| file.is_file())?;
    let contents = files::read_optional_text_file(&git_file).ok()??;
    let git_directory =
        paths::resolve_path_symlinks(&mount.join(contents.strip_prefix("gitdir:")?.trim()));
    let repository = git_directory
        .ancestors()
        .find(|directory| directory.join("objects").is_dir())?;
    let is_mounted = settings
        .iter_all_mounts()
        .any(|mount| repository.starts_with(paths::resolve_path_symlinks(&mount.path)));
    (!is_mounted).then(|| {
        SettingsNotice::warning(format!(
            "{} is a Git worktree, and Git will not work there without its main repository. Add \
         --mount {}, or use --repo.",
            mount.display(),
            repository.display()
        ))
    })
}

fn find_weak_isolation_warning(
    isolation: &ResolvedIsolation,
    network: NetworkAccess,
) -> Option<SettingsNotice> {
    if let Some(reason) = &isolation.fallback_reason {
        return Some(SettingsNotice::warning(format!(
            "No sandbox works here, so isolation is prompt and rooms use no tools. {reason} To \
             accept the risk instead, run `harnessctl start --isolation prompt`."
        )));
    }
    Some(match &isolation.sandbox.backend {
        SandboxBackend::Unsandboxed if isolation.is_prompt_isolation => SettingsNotice::warning(
            "Isolation prompt: only the agent's own sandbox and its instructions keep a room \
             from your files and network. --network is not enforced.",
        ),
        SandboxBackend::Unsandboxed => SettingsNotice::danger(
            "Isolation none: whoever can prompt this agent can run any command as you. \
             --network is not enforced.",
        ),
        _ if !isolation.sandbox.can_reach_gateway() => SettingsNotice::warning(
            "A container on this platform cannot use the gateway: rooms hold the real keys, and \
             --network is not enforced.",
        ),
        _ if network == NetworkAccess::Host => SettingsNotice::warning(
            "Network host: rooms reach every service on this machine and its LAN.",
        ),
        SandboxBackend::Bwrap(bwrap) if !bwrap.supports_tmpfs_size => SettingsNotice::info(
            "This bubblewrap is setuid or older than 0.7, so a room's /tmp has no size limit.",
        ),
        SandboxBackend::Seatbelt => SettingsNotice::info(
            "Seatbelt limits neither memory nor processes, and one that leaves its process \
             group can outlive its room.",
        ),
        _ => return None,
    })
}
