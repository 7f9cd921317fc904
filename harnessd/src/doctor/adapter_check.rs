//! The `adapter` check: whether the vendor's CLI or the adapter is installed, and which one runs.

use harness_proto::{Error, names::CheckResult};

use crate::{domain::status::DoctorCheckResult, rooms::RoomSpec, sandbox::HostContext};

/// Performs file I/O.
pub fn check_agent_installation(
    spec: &RoomSpec,
    lacks_node: bool,
    machine: &HostContext,
) -> DoctorCheckResult {
    let Some(choice) = spec.choose_engine(true) else {
        return check_adapter_installation(spec, lacks_node, machine);
    };
    let Err(reason) = &choice.cli else {
        return DoctorCheckResult::ok("adapter", choice.format_description());
    };
    let mut check = check_adapter_installation(spec, lacks_node, machine);
    if check.result != CheckResult::Fail {
        let reason = choice.info.format_adapter_reason(reason);
        check.detail = format!("{}. The adapter runs because {reason}", check.detail);
    } else if spec.settings.command.is_none() {
        // The vendor's CLI is the simpler fix, since that CLI needs no Node.
        let error = choice.info.create_unavailable_error(reason);
        check = DoctorCheckResult {
            fix_command: choice.info.build_fix_command(reason),
            ..DoctorCheckResult::fail("adapter", &error)
        };
    }
    check
}

fn check_adapter_installation(
    spec: &RoomSpec,
    lacks_node: bool,
    machine: &HostContext,
) -> DoctorCheckResult {
    let info = spec.get_adapter_info();
    if lacks_node
        && info.needs_node
        && (spec.settings.command.is_none() || spec.read_adapter_version().is_some())
    {
        let message = format!(
            "The {} adapter needs Node 22 or later, which a room lacks",
            spec.settings.adapter
        );
        let hint =
            "Install Node, then run `harnessctl start` from a shell with that Node first on PATH.";
        return DoctorCheckResult::fail("adapter", &Error::failed(message).with_hint(hint));
    }
    let program = match spec.find_adapter_executable() {
        Ok(program) => program.display().to_string(),
        Err(error) => {
            let package = info.package.filter(|_| {
                spec.settings.command.is_none()
                    && spec.get_program_search_path().find_program("npm").is_some()
            });
            let prefix = format!("--prefix={}", machine.paths.home.join(".local").display());
            let command = package
                .iter()
                .flat_map(|package| {
                    [
                        "npm",
                        "install",
                        "--global",
                        "--ignore-scripts",
                        &prefix,
                        package,
                    ]
                })
                .filter(|argument| *argument != "--ignore-scripts" || !info.needs_install_script)
                .map(Into::into)
                .collect();
            return DoctorCheckResult {
                fix_command: command,
                ..DoctorCheckResult::fail("adapter", &error)
            };
        }
    };
    match spec.read_adapter_version() {
        Some(version) if info.tested_versions.contains(&version.as_str()) => DoctorCheckResult::ok(
            "adapter",
            format!("{program}, version {version}, which is tested"),
        ),
        Some(version) => {
            let message = format!(
                "{program} is version {version}, and the tested versions are {}",
                info.tested_versions.join(" and ")
            );
            DoctorCheckResult::warn(
                "adapter",
                &Error::failed(message).with_hint(info.install_hint),
            )
        }
        None => DoctorCheckResult::ok("adapter", program),
    }
}
