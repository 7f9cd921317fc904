//! The `doctor` checks, run in the daemon's environment. Each failure has a hint. Only the result
//! `fail` means that a required feature does not work.

mod adapter_check;
mod agent_checks;
mod git_version;
mod report;
mod repository_checks;

use harness_proto::{Error, RESTART_HINT, Result, VERSION, names::MachinePolicy, service_manager};
pub use report::{BugReport, build_bug_report};

use crate::{
    daemon::{AgentSelector, Daemon},
    domain::{policy, status::DoctorCheckResult},
    util::files,
};

pub async fn run_doctor_checks(
    daemon: &Daemon,
    selector: AgentSelector,
    client_version: &str,
    client_variable_names: &[String],
) -> Result<Vec<DoctorCheckResult>> {
    let mut checks = vec![check_client_matches_daemon_version(client_version)];
    checks.extend(files::run_blocking(|| Ok(check_service_installation())).await?);
    checks.push(DoctorCheckResult::from_result(
        "settings",
        daemon.validate_settings_file().await,
        "the file is valid",
    ));
    checks.extend(
        daemon
            .services
            .journal
            .check_database_integrity()
            .await
            .err()
            .map(|error| DoctorCheckResult::fail("database", &error)),
    );
    checks.extend(
        daemon
            .resolve_notify_command()
            .await
            .err()
            .map(|error| DoctorCheckResult::fail("notify", &error)),
    );
    checks.push(match daemon.get_settings().await?.policy {
        MachinePolicy::DeterministicOnly => {
            DoctorCheckResult::warn("policy", &policy::create_agents_disabled_error())
        }
        policy => DoctorCheckResult::ok("policy", policy.to_string()),
    });
    checks.extend(daemon.run_harness_doctor_check().await);
    for handle in daemon.list_agents(selector).await? {
        let checks_of_agent =
            agent_checks::run_agent_doctor_checks(&handle, &daemon.services, client_variable_names)
                .await?;
        checks.extend(checks_of_agent.into_iter().map(|check| DoctorCheckResult {
            agent: Some(handle.id.clone()),
            ..check
        }));
    }
    Ok(checks)
}

fn check_client_matches_daemon_version(client_version: &str) -> DoctorCheckResult {
    if client_version == VERSION {
        return DoctorCheckResult::ok("daemon", format!("harnessd {VERSION} responds"));
    }
    DoctorCheckResult::fail(
        "daemon",
        &Error::failed(format!(
            "harnessd is {VERSION} and harnessctl is {client_version}"
        ))
        .with_hint(RESTART_HINT),
    )
}

fn check_service_installation() -> Vec<DoctorCheckResult> {
    if !service_manager::is_daemon_service_installed() {
        return vec![DoctorCheckResult::warn(
            "service",
            &Error::failed("harnessd does not start automatically at login")
                .with_hint("Run `harnessctl service install`."),
        )];
    }
    let linger_check =
        (!service_manager::USES_LAUNCHD).then(
            || match service_manager::is_systemd_linger_enabled() {
                true => {
                    DoctorCheckResult::ok("lingering", "harnessd keeps running after you log out")
                }
                false => DoctorCheckResult {
                    fix_command: vec!["loginctl".into(), "enable-linger".into()],
                    ..DoctorCheckResult::warn(
                        "lingering",
                        &Error::failed("harnessd stops when you log out")
                            .with_hint("Run `loginctl enable-linger`."),
                    )
                },
            },
        );
    [DoctorCheckResult::ok("service", "starts at login")]
        .into_iter()
        .chain(linger_check)
        .collect()
}
