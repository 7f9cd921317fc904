//! The steps that run the owner's commands: the proof, the control run, and the actions.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use harness_proto::{Error, Result, names::StepKind};
use tokio::time::{Instant, sleep};

use super::{
    context::TaskRunContext,
    executor::CommandIsolation,
    output::{ProofStdoutMatcher, build_failed_command_error, find_sandbox_denial_hint},
    owner::OwnerCommandSandboxBuilder,
    recorder::add_changed_paths_to_step,
};
use crate::{
    domain::task_run::{TaskRunStep, redact_secrets_and_url_credentials},
    tasks::{
        authorization::{
            provenance::TaskSandboxingReason,
            scope::{
                CommandSandboxPermissions, CommandWithWorkingDirectory,
                check_command_capabilities_not_forbidden,
            },
        },
        definition::{
            file::CommandArgv, services::AllowedServiceManagerCommand, state::SandboxStorageOwner,
        },
        transaction::snapshot::FileMetadataSnapshot,
    },
    util::sha256::compute_sha256_hex,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The defaults of `proof.wait` and `proof.stable-for`, once the run has started a service.
const SERVICE_START_TIMEOUT: Duration = Duration::from_secs(10);
const SERVICE_STABILITY_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum ProofRunPhase {
    /// Nothing has changed in this run, so `proof.wait` does not apply.
    Initial,
    AfterChange,
}

/// How the owner's proof failed.
#[derive(Clone)]
pub struct ProofFailure {
    step: TaskRunStep,
    digest: String,
    was_sandboxed: bool,
}

pub struct ProofAndActionRunner<'a> {
    context: &'a TaskRunContext,
    environment: OwnerCommandSandboxBuilder<'a>,
    has_started_service: AtomicBool,
}

impl ProofFailure {
    pub fn step(&self) -> &TaskRunStep {
        &self.step
    }

    /// The digest of the task and the proof's output, excluding digits, which differ between runs.
    pub fn digest(&self) -> &str {
        &self.digest
    }
}

impl<'a> ProofAndActionRunner<'a> {
    pub fn new(context: &'a TaskRunContext) -> Self {
        Self {
            context,
            environment: OwnerCommandSandboxBuilder::new(context, SandboxStorageOwner::Owner),
            has_started_service: AtomicBool::new(false),
        }
    }

    /// Must be called before `argv` runs, so that the proof waits for a service that `argv` starts.
    pub fn track_service_start_command(&self, argv: &[String]) {
        let is_start = AllowedServiceManagerCommand::parse(argv)
            .is_some_and(|command| command.is_service_start_or_restart());
        self.has_started_service
            .fetch_or(is_start, Ordering::Relaxed);
    }

    /// Returns the sandbox for the proof of an agent's attempt, with no files of earlier attempts.
    pub async fn build_proof_sandbox_permissions(&self) -> Result<CommandSandboxPermissions> {
        OwnerCommandSandboxBuilder::new(self.context, SandboxStorageOwner::Attempt)
            .build_command_sandbox_permissions(&self.context.task().proof.command)
            .await
    }

    /// Runs and records the proof on the live tree. Returns the failure, or `None` on success.
    pub async fn run_and_record_proof(
        &self,
        timing: ProofRunPhase,
    ) -> Result<Option<ProofFailure>> {
        let task = self.context.task();
        check_command_capabilities_not_forbidden(task, &task.proof.command)?;
        let (isolation, reason) = self
            .environment
            .select_command_isolation(&task.proof.command)
            .await?;
        let (step, output) = self.poll_proof_until_stable(&isolation, timing).await;
        self.record_step(step.clone(), reason.as_ref()).await;
        let failure = serde_json::json!([task, (step.exit_code, output?)]);
        Ok(step.has_failed.then(|| ProofFailure {
            step,
            digest: compute_sha256_hex(failure.to_string()),
            was_sandboxed: reason.is_some(),
        }))
    }

    /// Runs the proof in the sandbox on the unchanged tree, after the unsandboxed `failure`. Fails
    /// if the proof passes there, because every attempt would then be accepted as a repair.
    pub async fn confirm_proof_fails_in_sandbox(&self, failure: &ProofFailure) -> Result<()> {
        if failure.was_sandboxed
            || AllowedServiceManagerCommand::parse(&self.context.task().proof.command.0).is_some()
        {
            return Ok(());
        }
        let argv = &self.context.task().proof.command;
        let confinement = self
            .environment
            .build_command_sandbox_permissions(argv)
            .await?;
        let isolation = CommandIsolation::Sandbox(confinement.clone());
        let (mut step, output) = self
            .poll_proof_until_stable(&isolation, ProofRunPhase::Initial)
            .await;
        let has_passed = !step.has_failed;
        if output.is_err() || step.exit_code != failure.step.exit_code || has_passed {
            step.stderr += "harnessd: this was the control run in the sandbox\n";
            self.context.recorder().record_step_finished(step).await;
        }
        output?;
        if has_passed {
            let error = Error::action_required(
                "The sandbox cannot judge this task, so no agent is asked: the proof fails on \
                 this machine, and passes in the sandbox",
            );
            return Err(error.with_hint(
                "Add the proof's input files to `reach.read` and its endpoints to \
                 `reach.origins`, or repair it manually.",
            ));
        }
        self.environment
            .check_inputs_readable(argv, &confinement)
            .await
    }

    /// Repeats the proof until success has lasted for `stable-for`, or `wait` expires without
    /// success. Returns the last step, which the caller records, and the output without digits.
    pub async fn poll_proof_until_stable(
        &self,
        isolation: &CommandIsolation,
        timing: ProofRunPhase,
    ) -> (TaskRunStep, Result<String>) {
        let proof = &self.context.task().proof;
        let (default_wait, default_stable_for) =
            match self.has_started_service.load(Ordering::Relaxed) {
                true => (SERVICE_START_TIMEOUT, SERVICE_STABILITY_PERIOD),
                false => (Duration::ZERO, Duration::ZERO),
            };
        let wait_deadline = match timing {
            ProofRunPhase::Initial => Instant::now(),
            ProofRunPhase::AfterChange => {
                Instant::now() + proof.wait.map_or(default_wait, Into::into)
            }
        };
        let stable_for = proof.stable_for.map_or(default_stable_for, Into::into);
        let command = self.to_command_in_task_directory(&proof.command);
        let executor = self.context.executor();
        let mut step = TaskRunStep::new(StepKind::Verify, &command.argv);
        self.context.recorder().publish_current_step(&step);
        let mut passing_since = None;
        loop {
            let now = Instant::now();
            let mut matcher = ProofStdoutMatcher::new(proof);
            let on_stdout = |bytes: &[u8]| matcher.push_bytes(bytes);
            let output = executor
                .run_owner_command(&command, isolation, &mut step, on_stdout)
                .await;
            let mismatch = matcher.describe_stdout_mismatch().unwrap_or_default();
            step.has_failed = output.is_err()
                || !mismatch.is_empty()
                || step.exit_code != Some(proof.exit_code.into());
            passing_since = (!step.has_failed).then(|| passing_since.unwrap_or(now));
            if output.is_err()
                || passing_since.map_or(now >= wait_deadline, |since| now >= since + stable_for)
            {
                step.stderr += &mismatch;
                return (
                    step,
                    output.map(|text| text + &mismatch.replace(char::is_numeric, "")),
                );
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Runs the owner's actions in order, and stops at the first failure.
    pub async fn run_task_file_actions(&self) -> Result<()> {
        let (context, task) = (self.context, self.context.task());
        for action in &task.actions {
            check_command_capabilities_not_forbidden(task, action.command())?;
        }
        let executor = context.executor();
        let mut snapshot = executor
            .run_blocking(|executor| {
                let scope = executor.scope();
                FileMetadataSnapshot::capture_metadata_snapshot(
                    scope.writable_roots(),
                    scope.hidden_paths(),
                    executor.deadline(),
                )
            })
            .await?;
        context
            .update_persistent_task_state(|state| state.has_unfinished_actions = true)
            .await?;
        for action in &task.actions {
            let command = self.to_command_in_task_directory(action.command());
            let (isolation, reason) = self
                .environment
                .select_command_isolation(action.command())
                .await?;
            let mut step = TaskRunStep::new(StepKind::Deterministic, &command.argv);
            context.recorder().record_step_started(&step).await;
            self.track_service_start_command(&command.argv);
            let output = executor
                .run_owner_command(&command, &isolation, &mut step, |_| ())
                .await;
            let exit_codes = action.accepted_exit_codes();
            step.has_failed = !exit_codes
                .iter()
                .any(|&code| step.exit_code == Some(code.into()));
            let mut scanned_step = step.clone();
            let scanned = executor
                .run_blocking(move |executor| {
                    let on_change =
                        |change| add_changed_paths_to_step(&mut scanned_step, &[change]);
                    let current = snapshot.visit_changes(executor.deadline(), on_change)?;
                    Ok((scanned_step, current))
                })
                .await;
            if let Ok((scanned_step, _)) = &scanned {
                step = scanned_step.clone();
            }
            self.record_step(step.clone(), reason.as_ref()).await;
            output?;
            if step.has_failed {
                return Err(match reason.zip(find_sandbox_denial_hint(&step)) {
                    Some((reason, hint)) => {
                        reason.annotate_error(build_failed_command_error(&step).with_hint(hint))
                    }
                    None => build_failed_command_error(&step),
                });
            }
            snapshot = scanned?.1;
        }
        context
            .update_persistent_task_state(|state| state.has_unfinished_actions = false)
            .await
    }

    /// Records `step`, with a note if the command was sandboxed for `reason`.
    async fn record_step(&self, mut step: TaskRunStep, reason: Option<&TaskSandboxingReason>) {
        if let Some(reason) = reason {
            if !step.stderr.is_empty() && !step.stderr.ends_with('\n') {
                step.stderr.push('\n');
            }
            step.stderr += &redact_secrets_and_url_credentials(&format!(
                "harnessd: sandboxed, since {reason}\n"
            ));
        }
        self.context.recorder().record_step_finished(step).await;
    }

    fn to_command_in_task_directory(&self, argv: &CommandArgv) -> CommandWithWorkingDirectory {
        CommandWithWorkingDirectory {
            argv: argv.0.clone(),
            directory: self.context.task().directory.clone(),
        }
    }
}
