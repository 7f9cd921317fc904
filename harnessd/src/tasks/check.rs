//! The checks of `task check` and `doctor`: which parts of a run the task or the harness would
//! deny. No model is called.

use harness_proto::{
    Error, Result,
    names::{MachinePolicy, TaskCapability},
};

use super::{
    authorization::{
        bounds::TaskAgentPermissions,
        leaf_executables::LeafExecutable,
        protected_paths::{self, AgentWriteProtectedPaths},
        provenance::{AgentChangedPathsByTask, TaskSandboxingReason, build_trusted_search_path},
        scope::{
            CommandSandboxPermissions, CommandWithWorkingDirectory, ResolvedTaskPaths,
            check_command_capabilities_not_forbidden,
        },
    },
    definition::{
        file::TaskDefinition,
        settings::{MachineTaskSettings, authorize_task_repair_agent},
        state::PersistentTaskState,
    },
    execution::{executor::TaskCommandExecutor, harness, recorder::format_redacted_paths},
};
use crate::{
    domain::status::DoctorCheckResult, secrets::Redactor, settings::TaskHarnessSettings,
    util::paths,
};

/// Returns the results of `task check` for the task of `executor`. Performs blocking file I/O.
pub fn build_task_preflight_checks(
    executor: &TaskCommandExecutor,
    settings: &MachineTaskSettings,
    changes: &AgentChangedPathsByTask,
    state: &PersistentTaskState,
) -> Vec<DoctorCheckResult> {
    let (task, scope) = (&executor.plan().task, executor.scope());
    let reason = TaskSandboxingReason::from_task(task, scope, changes);
    let (search_path, visibility) = match reason {
        Some(_) => (
            scope.search_path().clone(),
            scope.check_task_paths_not_hidden(task),
        ),
        None => (build_trusted_search_path(scope, changes), Ok(())),
    };
    let commands = task
        .list_action_and_proof_commands()
        .try_for_each(|command| {
            check_command_capabilities_not_forbidden(task, command)?;
            protected_paths::check_program_installed(command, &search_path)
        });
    let mut checks = vec![
        DoctorCheckResult::from_result(
            "reach",
            visibility.and_then(|()| task.check_task_paths_exist()),
            "each path exists",
        ),
        DoctorCheckResult::from_result("commands", commands, "the task's commands may run"),
    ];
    checks.push(match reason {
        None => DoctorCheckResult::ok(
            "sandbox",
            "the task's commands run unsandboxed, as your user",
        ),
        Some(reason) => {
            let problem = Error::action_required(format!("commands are sandboxed, since {reason}"));
            match executor.sandbox() {
                Err(error) => {
                    DoctorCheckResult::fail("sandbox", &problem.with_hint(error.to_string()))
                }
                Ok(_) if reason == TaskSandboxingReason::Requested => {
                    DoctorCheckResult::ok("sandbox", problem.message)
                }
                Ok(_) => {
                    let error = match reason.check_applicable(task, scope, state) {
                        Ok(()) => problem.with_hint(reason.describe_unsandboxing_hint()),
                        Err(refusal) => reason.annotate_error(refusal),
                    };
                    DoctorCheckResult::warn("sandbox", &error)
                }
            }
        }
    });
    let policy = task.resolve_effective_policy(settings.policy);
    let authorized =
        authorize_task_repair_agent(policy, settings.harness.clone(), executor.sandbox());
    checks.push(
        match authorized.and_then(|_| scope.check_task_paths_not_hidden(task)) {
            Ok(()) => {
                DoctorCheckResult::ok("agent", format!("the policy {policy} allows an agent"))
            }
            Err(problem) => DoctorCheckResult::warn("agent", &problem),
        },
    );
    checks.extend(
        settings
            .harness
            .iter()
            .flat_map(|harness| build_agent_permission_checks(task, harness, scope)),
    );
    checks
}

/// Runs the proof command of `executor`, which queries the version of `harness`, unless the policy
/// is `deterministic-only`. Returns the check's detail text.
pub async fn probe_harness_in_sandbox(
    executor: &TaskCommandExecutor,
    harness: &TaskHarnessSettings,
    settings: &MachineTaskSettings,
) -> Result<String> {
    let (checked_harness, host_paths) = (harness.clone(), settings.host_paths.clone());
    let validate = move |_: &TaskCommandExecutor| {
        harness::validate_harness_settings(&checked_harness, &host_paths)?;
        Ok(host_paths.build_trusted_search_path(checked_harness.path.as_deref()))
    };
    let trusted_path = executor.run_blocking(validate).await?;
    if settings.policy == MachinePolicy::DeterministicOnly {
        let kind = harness.kind;
        return Ok(format!(
            "{kind} is set, and was not started under deterministic-only"
        ));
    }
    let host_context = executor.scope().host();
    harness::load_harness_model_account(harness, &settings.variables, trusted_path, host_context)
        .await?;
    let command = CommandWithWorkingDirectory {
        argv: executor.plan().task.proof.command.0.clone(),
        directory: "/".into(),
    };
    let process_exit = executor
        .run_sandboxed_command(
            &command,
            &CommandSandboxPermissions::default(),
            &[],
            1 << 16,
        )
        .await?
        .exit;
    if process_exit.status.is_some_and(|status| status.success()) {
        return Ok(format!("{} starts, and has credentials", harness.kind));
    }
    let exit_description = process_exit.format_exit_summary(&Redactor::for_all_live_secrets());
    Err(Error::failed(format!(
        "In its sandbox, {} {exit_description}",
        command.argv[0]
    ))
    .with_hint("Run `harnessctl agent harness` again, from a shell in which the CLI works."))
}

/// Returns a passing check if `is_allowed`, or a warning that names the `flag` that grants
/// `subject`.
fn build_harness_permission_check(
    name: &str,
    subject: &str,
    is_allowed: bool,
    flag: &str,
) -> DoctorCheckResult {
    if is_allowed {
        return DoctorCheckResult::ok(name, subject);
    }
    let error = Error::action_required(format!("the harness does not allow {subject}"));
    DoctorCheckResult::warn(
        name,
        &error.with_hint(format!(
            "Set the harness again with {flag} added to the current flags."
        )),
    )
}

fn build_agent_permission_checks(
    task: &TaskDefinition,
    harness: &TaskHarnessSettings,
    scope: &ResolvedTaskPaths,
) -> Vec<DoctorCheckResult> {
    let bounds = TaskAgentPermissions::from_task(task, harness, scope);
    let check_value = |name: &str, flag: &str, value: &str, is_allowed: bool| {
        build_harness_permission_check(
            name,
            value,
            is_allowed,
            &format!("{flag} {}", shell_words::quote(value)),
        )
    };
    let mut checks = Vec::new();
    for root in scope.writable_roots() {
        let is_allowed = paths::is_path_under_any_root(root, bounds.paths());
        checks.push(check_value(
            "path",
            "--allow-path",
            &root.to_string_lossy(),
            is_allowed,
        ));
    }
    for name in &task.reach.executables {
        checks.push(
            match LeafExecutable::resolve_leaf_executable(name, scope.search_path()) {
                Ok(leaf) => {
                    let is_allowed = bounds.find_allowed_executable(&leaf.program).is_some();
                    check_value("executable", "--allow-leaf-executable", name, is_allowed)
                }
                Err(reason) => {
                    let error = Error::action_required(format!(
                        "no agent may run `{name}`, which {reason}"
                    ));
                    DoctorCheckResult::warn("executable", &error)
                }
            },
        );
    }
    for origin in task
        .reach
        .origins
        .iter()
        .filter_map(|origin| origin.as_https())
    {
        let is_allowed = bounds.origins().contains(origin);
        checks.push(check_value(
            "origin",
            "--allow-origin",
            &origin.to_string(),
            is_allowed,
        ));
    }
    for service in &task.reach.services {
        let subject = format!("a restart of {service}");
        checks.push(if task.forbid.contains(&TaskCapability::Restart) {
            let error = Error::action_required(format!("the task forbids {subject}"));
            DoctorCheckResult::warn(
                "service",
                &error.with_hint("Set `forbid` without \"restart\"."),
            )
        } else {
            let is_allowed = harness.allow_capability.contains(&TaskCapability::Restart);
            build_harness_permission_check(
                "service",
                &subject,
                is_allowed,
                "--allow-capability restart",
            )
        });
    }
    checks.push(match task.reach.edit {
        true => build_harness_permission_check(
            "edit",
            "reading and editing files",
            harness.allow_edit,
            "--allow-edit",
        ),
        false => DoctorCheckResult::ok(
            "edit",
            "the task allows no reading or editing; `reach.edit = true` would",
        ),
    });
    checks.push(
        match AgentWriteProtectedPaths::from_task(task, harness, scope, bounds.paths()) {
            Ok(guard) if guard.scripts().is_empty() => DoctorCheckResult::ok(
                "proof",
                "the agent may change any file in the reach that the proof reads",
            ),
            Ok(guard) => {
                let scripts = format_redacted_paths(guard.scripts()).join(", ");
                DoctorCheckResult::ok(
                    "proof",
                    format!("the agent may change any file in the reach except {scripts}"),
                )
            }
            Err(error) => DoctorCheckResult::fail("proof", &error),
        },
    );
    if let Err(error) = bounds.check_permissions_allow_any_change() {
        checks.push(DoctorCheckResult::warn(
            "bounds",
            &Error::action_required(error.message),
        ));
    }
    checks
}
