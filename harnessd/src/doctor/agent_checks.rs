//! The `doctor` checks of one agent.

use std::sync::Arc;

use harness_proto::{
    Error, ErrorCategory, Result,
    names::{CheckResult, IsolationMode, MachinePolicy},
};

use super::adapter_check::check_agent_installation;
use crate::{
    adapters::{self, CredentialSource},
    agent::{
        AgentHandle, HubConnectionState, {self},
    },
    domain::{condition::ConditionKind, status::DoctorCheckResult},
    rooms::{self, AgentConfig, RoomSpec, SandboxSelfTestReport, SharedRoomServices},
    sandbox::HostContext,
    util::files,
};

/// Prints `NAME=INSTALL_COMMAND` for each missing dependency of skill scripts, then `end`.
const SKILL_DEPENDENCY_SCRIPT: &str = r#"
command -v bash >/dev/null || echo 'bash=sudo apt install bash'
python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' || echo 'python3 3.9=sudo apt install python3'
python3 -c 'import requests' || echo 'requests=sudo apt install python3-requests'
node -e 'process.exit(+(parseInt(process.versions.node) < 22))' || echo 'Node 22=nvm install 22'
for package in @privos_ai/skill-sdk axios; do
    node -e "require.resolve('$package')" || echo "$package=npm install -g $package"
done
echo end"#;

/// The install command of each package manager, used to install bubblewrap.
const INSTALL_COMMANDS: [&str; 5] = [
    "apt-get install -y",
    "dnf install -y",
    "pacman -S --noconfirm",
    "zypper install -y",
    "apk add",
];

/// Runs all checks of `agent`. `client_variable_names` lists the variables in the client's
/// environment.
pub async fn run_agent_doctor_checks(
    agent: &AgentHandle,
    services: &SharedRoomServices,
    client_variable_names: &[String],
) -> Result<Vec<DoctorCheckResult>> {
    let machine = &services.host;
    let config = agent.get_config();
    let isolation = rooms::resolve_isolation(&config, machine).await;
    let spec = config.build_default_room_spec();
    let (wrap_test, container_test) = tokio::join!(
        rooms::run_sandbox_self_test(&config, IsolationMode::Wrap, machine),
        rooms::run_sandbox_self_test(&config, IsolationMode::Container, machine)
    );
    let is_sandboxed = isolation
        .as_ref()
        .is_ok_and(|isolation| isolation.sandbox.is_sandboxed());
    let missing_dependencies =
        rooms::run_script_in_temporary_room(&config, SKILL_DEPENDENCY_SCRIPT, machine).await;
    let lacks_node = missing_dependencies
        .as_ref()
        .is_ok_and(|output| output.contains("Node 22"));
    let is_in_image = isolation
        .as_ref()
        .is_ok_and(|isolation| !isolation.sandbox.runs_host_programs());
    let check_host = {
        let (config, machine) = (config.clone(), machine.clone());
        move || {
            let spec = config.build_default_room_spec();
            adapters::clear_cli_query_cache();
            let adapter_check = match is_in_image {
                true => DoctorCheckResult::ok("adapter", "in the container's image"),
                false => check_agent_installation(&spec, lacks_node, &machine),
            };
            let checks = vec![
                build_isolation_doctor_check(&config, IsolationMode::Wrap, wrap_test, is_sandboxed),
                build_isolation_doctor_check(
                    &config,
                    IsolationMode::Container,
                    container_test,
                    is_sandboxed,
                ),
                adapter_check,
            ];
            Ok((
                checks,
                check_mounts(&config),
                spec.find_engine_cli_or_adapter().err(),
            ))
        }
    };
    let (mut checks, mount_checks, program_error) = files::run_blocking(check_host).await?;
    checks.push(check_model_credential(&spec, machine, client_variable_names).await);
    let can_run_agent = config.policy != MachinePolicy::DeterministicOnly;
    if can_run_agent
        && isolation.is_ok()
        && checks.iter().all(|check| check.result != CheckResult::Fail)
    {
        checks.push(DoctorCheckResult::from_result(
            "session",
            rooms::probe_adapter_in_temporary_room(&config, services).await,
            "the adapter starts in a room and opens a session",
        ));
    }
    let subscription_warning = agent.find_shared_subscription_warning().await;
    checks.extend(subscription_warning.map(|error| DoctorCheckResult::warn("terms", &error)));
    checks.extend(mount_checks);
    let service_errors = rooms::list_http_service_errors(&config).into_iter();
    checks.extend(service_errors.map(|error| DoctorCheckResult::fail("services", &error)));
    checks.extend(agent.run_forge_checks().await);
    checks.push(super::git_version::check_git_installation(&config, machine).await);
    checks.extend(super::repository_checks::run_repository_checks(&config, services).await);
    // The checks above report a missing adapter and a failing fetch.
    let conditions = agent.refresh_and_list_conditions().await?.into_iter();
    checks.extend(
        conditions
            .filter(|condition| {
                !matches!(
                    condition.key.kind,
                    ConditionKind::Adapter | ConditionKind::GitFetch
                )
            })
            .map(|condition| DoctorCheckResult::warn("condition", &condition.to_error())),
    );
    for (name, probe_result) in rooms::probe_mcp_servers(&config, machine).await {
        checks.push(probe_result.map_or_else(
            |error| DoctorCheckResult::fail("mcp", &error.with_context(&name)),
            |()| DoctorCheckResult::ok("mcp", format!("{name} responds")),
        ));
    }
    if !agent.id.is_local() {
        checks.push(check_hub_connection(agent).await);
    }
    if isolation.is_ok() {
        checks.push(check_skill_dependencies(missing_dependencies));
    }
    let notes = agent::collect_agent_config_warnings(config.clone())
        .await?
        .into_iter()
        .filter(|note| {
            program_error
                .as_ref()
                .is_none_or(|program_error| program_error.to_string() != note.text)
        });
    checks.extend(notes.map(|note| DoctorCheckResult::warn("note", &Error::failed(note.text))));
    Ok(checks)
}

fn check_mounts(config: &AgentConfig) -> Vec<DoctorCheckResult> {
    let missing_mounts = config
        .settings
        .iter_all_mounts()
        .filter(|mount| !mount.path.exists());
    missing_mounts
        .map(|mount| {
            DoctorCheckResult::fail(
                "mount",
                &Error::failed(format!("{} does not exist", mount.path.display()))
                    .with_hint("Create the path, or change --mount."),
            )
        })
        .collect()
}

fn build_isolation_doctor_check(
    config: &AgentConfig,
    backend: IsolationMode,
    mut self_test: SandboxSelfTestReport,
    is_sandboxed: bool,
) -> DoctorCheckResult {
    let name = backend.to_string();
    let configured = config.settings.isolation;
    let probes = std::mem::take(&mut self_test.probes);
    let is_required = configured == backend
        || (configured, backend, is_sandboxed) == (IsolationMode::Auto, IsolationMode::Wrap, false);
    let check = match &self_test.result {
        Err(error) if !is_required => DoctorCheckResult::ok(
            &name,
            format!("not needed, and not usable: {}", error.message),
        ),
        _ => self_test.into_sandbox().map_or_else(
            |error| DoctorCheckResult::fail(&name, &error),
            |_| DoctorCheckResult::ok(&name, "passed its self-test"),
        ),
    };
    let lacks_bwrap = backend == IsolationMode::Wrap
        && check.result == CheckResult::Fail
        && config.trusted_path.find_program("bwrap").is_none();
    let install_command = INSTALL_COMMANDS.iter().find(|line| {
        lacks_bwrap
            && line
                .split(' ')
                .next()
                .is_some_and(|program| config.trusted_path.find_program(program).is_some())
    });
    let sudo = if rustix::process::getuid().is_root() {
        ""
    } else {
        "sudo"
    };
    let command = install_command
        .iter()
        .flat_map(|line| [sudo, line, "bubblewrap"])
        .flat_map(str::split_whitespace)
        .map(Into::into)
        .collect();
    DoctorCheckResult {
        probes,
        fix_command: command,
        ..check
    }
}

async fn check_model_credential(
    spec: &RoomSpec,
    machine: &Arc<HostContext>,
    client_variable_names: &[String],
) -> DoctorCheckResult {
    let name = spec.settings.adapter;
    let info = spec.get_adapter_info();
    let credential = match spec.find_model_credential(machine).await {
        Ok(Some(credential)) => credential,
        Ok(None) => {
            let unknown_state = Error::failed(format!(
                "harnessd cannot determine whether {name} is logged in"
            ));
            return DoctorCheckResult::warn("login", &unknown_state.with_hint(info.login_hint));
        }
        Err(mut error) => {
            let key_in_shell = info
                .list_api_key_variables()
                .find(|key| client_variable_names.iter().any(|name| name == key));
            let build_store_command = |key: &str| {
                [
                    "harnessctl",
                    "env",
                    "set",
                    key,
                    "--agent",
                    spec.agent.as_str(),
                ]
                .map(String::from)
            };
            let mut command = Vec::from_iter(
                info.find_api_key_variable()
                    .into_iter()
                    .flat_map(build_store_command),
            );
            if let Some(key) = key_in_shell {
                let pipeline = format!("printenv {key} | {}", build_store_command(key).join(" "));
                error = error.with_hint(format!(
                    "{key} is set in this shell, which harnessd does not see. Store the variable \
                    with `{pipeline}`."
                ));
                command = vec!["sh".into(), "-c".into(), pipeline];
            }
            return DoctorCheckResult {
                fix_command: command,
                ..DoctorCheckResult::fail("login", &error)
            };
        }
    };
    match credential.source {
        _ if let Some(origin) = credential.origin => DoctorCheckResult::ok("login", origin),
        CredentialSource::Variable(variable) => DoctorCheckResult::ok("login", variable),
        CredentialSource::KeyFile => {
            DoctorCheckResult::ok("login", format!("the API key in your {name} login file"))
        }
        CredentialSource::TokenFile => DoctorCheckResult::ok(
            "login",
            format!("your own {name} login, which harnessd refreshes"),
        ),
    }
}

async fn check_hub_connection(agent: &AgentHandle) -> DoctorCheckResult {
    let state = agent.get_hub_connection_info().state;
    if let (HubConnectionState::Broken(error), false) = (&state, agent.has_hub_credentials()) {
        return DoctorCheckResult::fail("hub", error);
    }
    match (agent.verify_hub_accepts_token().await, state) {
        (Ok(()), HubConnectionState::Connected) => {
            DoctorCheckResult::ok("hub", "connected, so the token is valid")
        }
        (Ok(()), HubConnectionState::Ended(reason)) => DoctorCheckResult::fail(
            "hub",
            &Error::failed(format!(
                "The token is valid, but the connection ended. {reason}"
            )),
        ),
        (Ok(()), state) => DoctorCheckResult::warn(
            "hub",
            &Error::failed(format!(
                "The token is valid, and the agent is {}",
                state.to_connection_status()
            ))
            .with_hint("Run `harnessctl start`."),
        ),
        (Err(error), _) if error.kind == ErrorCategory::Busy => {
            DoctorCheckResult::warn("hub", &error)
        }
        (Err(error), _) => DoctorCheckResult::fail("hub", &error),
    }
}

fn check_skill_dependencies(script_output: Result<String>) -> DoctorCheckResult {
    let error = match script_output
        .as_ref()
        .map(|script_output| script_output.strip_suffix("end\n"))
    {
        Ok(Some("")) => {
            return DoctorCheckResult::ok("skills", "a room has all dependencies of skill scripts");
        }
        Ok(Some(missing)) => {
            let (names, commands): (Vec<_>, Vec<_>) = missing
                .lines()
                .filter_map(|line| line.split_once('='))
                .unzip();
            Error::failed(format!(
                "Skill scripts need, and a room lacks: {}",
                names.join(", ")
            ))
            .with_hint(format!(
                "Run `{}`, then `harnessctl start`.",
                commands.join("; ")
            ))
        }
        Ok(None) => Error::failed("The check did not finish in a room"),
        Err(error) => error.clone(),
    };
    DoctorCheckResult::warn("skills", &error)
}
