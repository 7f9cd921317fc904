//! Resolves an agent's isolation, by running each sandbox's self-test in a temporary room.

use std::{fs, sync::Arc, time::Duration};

use harness_proto::{
    Error, ErrorCategory, ErrorContext, Result,
    names::{IsolationMode, PermissionMode},
};

use super::{
    AgentConfig, ResolvedIsolation, process::mounts::build_launch_spec_with_mounts,
    source::SKILL_PACKAGES, spec::RoomSpec,
};
use crate::{
    domain::{ids, status::IsolationProbeResult},
    gateway::GatewayRuntime,
    launch::{
        LaunchSpec, launch_command,
        selftest::{self, SelfTestCanaryPaths},
    },
    sandbox::{ContainerEngine, HostContext, Sandbox},
    util::{files, paths::SymlinkResolution},
    workspace::AgentWorkspace,
};

const WRAP_HINT: &str = if cfg!(target_os = "macos") {
    "Check that /usr/bin/sandbox-exec runs, then run `harnessctl start`."
} else {
    "Install bubblewrap (`sudo apt install bubblewrap`). On Ubuntu 24.04 and later also load \
     the AppArmor profile packaging/apparmor/harnessd-bwrap. Then run `harnessctl start`."
};

/// The result of a sandbox's self-test.
pub struct SandboxSelfTestReport {
    pub probes: Vec<IsolationProbeResult>,
    isolation: IsolationMode,
    pub result: Result<Sandbox>,
}

impl SandboxSelfTestReport {
    /// Returns the sandbox, or an error with a hint on how to make the sandbox work.
    pub fn into_sandbox(self) -> Result<Sandbox> {
        let default_hint = match self.isolation {
            IsolationMode::Container => "See docs/security.md for the image and the engine.",
            _ => WRAP_HINT,
        };
        self.result.map_err(|error| {
            let hint = error.hint.clone().unwrap_or_else(|| default_hint.into());
            let error =
                error.with_context(format!("Isolation {} failed its self-test", self.isolation));
            error
                .with_kind(ErrorCategory::ActionRequired)
                .with_hint(hint)
        })
    }
}

impl AgentConfig {
    /// Reuses the isolation of `old` if the inputs are unchanged, so that no room restarts.
    pub fn reuse_isolation_cache(&mut self, old: &Self) {
        let get_isolation_inputs = |config: &Self| {
            (
                config.settings.isolation,
                config.settings.container_image.clone(),
                config.trusted_path.to_env_value(),
            )
        };
        if get_isolation_inputs(self) == get_isolation_inputs(old)
            && old
                .isolation_cache
                .get_cached_isolation()
                .is_none_or(|isolation| isolation.fallback_reason.is_none())
        {
            self.isolation_cache = old.isolation_cache.clone();
        }
    }
}

/// Returns the effective isolation, and runs the self-test on first use. If `--isolation` names a
/// backend that fails the self-test, that is an error and never a downgrade.
pub async fn resolve_isolation<'a>(
    config: &'a AgentConfig,
    host: &Arc<HostContext>,
) -> Result<&'a ResolvedIsolation> {
    let select = async {
        let build_sandboxed = |sandbox| ResolvedIsolation {
            sandbox,
            is_prompt_isolation: false,
            fallback_reason: None,
        };
        let build_unsandboxed = |is_prompt_isolation, fallback_reason| ResolvedIsolation {
            sandbox: Sandbox::new_unsandboxed(host),
            is_prompt_isolation,
            fallback_reason,
        };
        match config.settings.isolation {
            IsolationMode::None => Ok(build_unsandboxed(false, None)),
            IsolationMode::Prompt => Ok(build_unsandboxed(true, None)),
            backend @ (IsolationMode::Wrap | IsolationMode::Container) => {
                run_sandbox_self_test(config, backend, host)
                    .await
                    .into_sandbox()
                    .map(build_sandboxed)
            }
            IsolationMode::Auto => Ok(
                match run_sandbox_self_test(config, IsolationMode::Wrap, host)
                    .await
                    .into_sandbox()
                {
                    Ok(sandbox) => build_sandboxed(sandbox),
                    Err(wrap_error) => {
                        run_sandbox_self_test(config, IsolationMode::Container, host)
                            .await
                            .into_sandbox()
                            .map_or_else(
                                |_| build_unsandboxed(true, Some(wrap_error)),
                                build_sandboxed,
                            )
                    }
                },
            ),
        }
    };
    config
        .isolation_cache
        .0
        .get_or_try_init(|| Box::pin(select))
        .await
}

/// Runs the self-test for `container`, or else for `wrap`.
pub async fn run_sandbox_self_test(
    config: &AgentConfig,
    isolation: IsolationMode,
    host: &Arc<HostContext>,
) -> SandboxSelfTestReport {
    let mut probes = Vec::new();
    let test_sandbox = async {
        let sandbox = if isolation == IsolationMode::Container {
            let engine = ContainerEngine::detect_container_engine(
                host,
                &config.trusted_path,
                &config.settings.container_image.0,
            )
            .await?;
            engine.remove_stale_containers().await?;
            Sandbox::from_container_engine(host, engine)
        } else {
            Sandbox::detect_native_sandbox(host, &config.trusted_path).await?
        };
        probes =
            run_sandbox_self_test_probes(config.build_default_room_spec(), &sandbox, host).await?;
        let failed: Vec<_> = probes
            .iter()
            .filter(|probe| !probe.passed)
            .map(|probe| probe.name.as_str())
            .collect();
        match failed.join(", ") {
            names if names.is_empty() => Ok(sandbox),
            failed => Err(Error::failed(format!(
                "these probes of a room failed: {failed}"
            ))),
        }
    };
    let result = test_sandbox.await;
    SandboxSelfTestReport {
        probes,
        isolation,
        result,
    }
}

/// Runs the shell `script` in a temporary room, and returns the standard output.
pub async fn run_script_in_temporary_room(
    config: &AgentConfig,
    script: &str,
    host: &Arc<HostContext>,
) -> Result<String> {
    let sandbox = &resolve_isolation(config, host).await?.sandbox;
    let spec = config.build_default_room_spec();
    let (_temporary_directory, mut launch_spec) =
        build_temporary_room_launch_spec(spec, sandbox, host, SKILL_PACKAGES).await?;
    launch_spec.argv = vec!["/bin/sh".into(), "-c".into(), script.into()];
    let running = launch_command(&GatewayRuntime::default(), launch_spec).await?;
    Ok(String::from_utf8_lossy(
        &running
            .run_to_completion(&[], 1 << 16, tokio::time::sleep(Duration::from_secs(30)))
            .await
            .stdout,
    )
    .into())
}

/// Creates a temporary room for `spec`. Returns the directory and a launch spec for that room.
pub(super) async fn build_temporary_room_launch_spec(
    spec: RoomSpec,
    sandbox: &Sandbox,
    host: &Arc<HostContext>,
    packages: &'static [&'static str],
) -> Result<(files::TempDirectory, LaunchSpec)> {
    let (sandbox, host) = (sandbox.clone(), host.clone());
    files::run_blocking(move || {
        let (temporary_directory, spec) = create_temporary_room(spec, &host)?;
        Ok((
            temporary_directory,
            build_launch_spec_with_mounts(&spec, &sandbox, &host, packages)?,
        ))
    })
    .await
}

/// Creates a temporary workspace with one room, which is sandboxed in the same way as real rooms.
/// Blocks on file I/O.
pub(super) fn create_temporary_room(
    mut spec: RoomSpec,
    host: &HostContext,
) -> Result<(files::TempDirectory, RoomSpec)> {
    let temporary_directory = host.create_temp_directory()?;
    spec.workspace = AgentWorkspace::new(temporary_directory.path());
    spec.settings.permissions = PermissionMode::Auto;
    // A mount that cannot be granted fails the real room, and must not fail the self-test.
    spec.settings.mount.retain(|mount| {
        mount.path.exists()
            && !SymlinkResolution::trace_symlink_resolution(
                &mount.path,
                &spec.host_paths.shared_directories,
            )
            .is_blocked
    });
    spec.settings
        .mount
        .iter_mut()
        .for_each(|mount| mount.writable = false);
    spec.workspace.create_workspace_directory_layout()?;
    files::create_private_directory(&spec.get_room_directory())?;
    Ok((temporary_directory, spec))
}

async fn run_sandbox_self_test_probes(
    spec: RoomSpec,
    sandbox: &Sandbox,
    host: &Arc<HostContext>,
) -> Result<Vec<IsolationProbeResult>> {
    let prepare = {
        let (sandbox, host) = (sandbox.clone(), host.clone());
        move || {
            let (temporary_directory, spec) = create_temporary_room(spec, &host)?;
            let canaries = write_sandbox_canary_files(&spec, &sandbox, &host)?;
            Ok((
                temporary_directory,
                build_launch_spec_with_mounts(&spec, &sandbox, &host, &[])?,
                canaries,
            ))
        }
    };
    let (_temporary_directory, launch_spec, canaries) = files::run_blocking(prepare).await?;
    selftest::run_sandbox_self_test(launch_spec, host, &canaries).await
}

fn write_sandbox_canary_files(
    spec: &RoomSpec,
    sandbox: &Sandbox,
    host: &HostContext,
) -> Result<SelfTestCanaryPaths> {
    let root = spec.workspace.root();
    let canaries = SelfTestCanaryPaths {
        room: spec.get_room_directory(),
        skill: spec
            .workspace
            .shared_skills_directory()
            .join("skills/canary"),
        identity: spec.workspace.identity_file(),
        sibling: root.join("rooms/sibling"),
        secret: host.paths.database_file(),
        outside: root.join(ids::generate_short_id()),
        // A missing adapter is reported separately, when a turn needs the adapter.
        adapter: (!sandbox.runs_host_programs() || spec.find_adapter_executable().is_ok())
            .then(|| spec.build_adapter_argv().ok())
            .flatten()
            .map(|argv| argv[0].clone()),
    };
    for file in [&canaries.skill, &canaries.identity, &canaries.sibling] {
        fs::write(file, "canary\n")
            .context(format_args!("Cannot write the canary {}", file.display()))?;
    }
    Ok(canaries)
}
