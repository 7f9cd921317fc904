//! The agent's part of a run: request an answer, validate, attempt, and retry after a failure.

use harness_proto::{
    Error, ErrorCategory, Result,
    names::{MachinePolicy, StepKind},
    text,
};

use super::{
    attempt::{AttemptResult, RepairAttempt},
    changes::{AttemptRollbackStrategy, RepairValidationResult, validate_harness_response},
    context::{TaskRunContext, TaskRunDisposition},
    conversation::HarnessRepairConversation,
    proposal,
    steps::{ProofAndActionRunner, ProofFailure},
};
use crate::{
    domain::task_run::{TaskRunStep, redact_secrets_and_url_credentials},
    secrets::Redactor,
    settings::TaskHarnessSettings,
    tasks::{
        authorization::{bounds::TaskAgentPermissions, protected_paths::AgentWriteProtectedPaths},
        definition::{answer::HarnessRepairResponse, plan, services, state::UnrepairedFailure},
    },
    util::sha256::compute_sha256_hex,
};

const MAX_LOG_BYTES: usize = 4000;

struct AgentRepairRetryLoop<'a> {
    context: &'a TaskRunContext,
    steps: &'a ProofAndActionRunner<'a>,
    failure: &'a ProofFailure,
    bounds: &'a TaskAgentPermissions,
    policy: MachinePolicy,
}

/// Why the attempts ended with no repair and no proposal.
enum RepairError {
    /// A conflict, which may not recur in another run.
    Transient(Error),
    Other(Error),
}

impl From<Error> for RepairError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub async fn repair_with_agent(
    context: &TaskRunContext,
    steps: &ProofAndActionRunner<'_>,
    failure: &ProofFailure,
    harness: &TaskHarnessSettings,
    policy: MachinePolicy,
) -> Result<TaskRunDisposition> {
    let plan = context.executor().plan();
    let bounds = build_task_agent_permissions(context, harness.clone()).await?;
    if plan.approved.is_some() {
        let changes = proposal::revalidate_proposal(context, &bounds, plan).await?;
        steps.confirm_proof_fails_in_sandbox(failure).await?;
        return match RepairAttempt::new(context, steps, &bounds, changes)
            .run_repair_transaction()
            .await?
        {
            AttemptResult::Converged => Ok(TaskRunDisposition::Converged),
            AttemptResult::Failed(error) | AttemptResult::Conflict(error) => Err(error),
            AttemptResult::NeedsApproval => Err(plan::build_stale_proposal_error(
                "its changes have grown too large",
            )),
        };
    }
    bounds.check_permissions_allow_any_change()?;
    let digest = compute_sha256_hex(format!("{} {policy} {harness:?}", failure.digest()));
    let mut pending_proposal = None;
    if plan.is_scheduled {
        if let Some(error) = find_previously_reported_failure(context, failure, &digest).await? {
            return Ok(TaskRunDisposition::KnownFailure(error));
        }
        pending_proposal = proposal::find_reusable_task_proposal(context, &bounds, failure).await?;
    }
    steps.confirm_proof_fails_in_sandbox(failure).await?;
    let repair = AgentRepairRetryLoop {
        context,
        steps,
        failure,
        bounds: &bounds,
        policy,
    };
    let mut conversation = HarnessRepairConversation::new(context, harness, &bounds);
    let error = match repair
        .run_repair_attempts(&mut conversation, pending_proposal)
        .await
    {
        Ok(result) => return Ok(result),
        Err(RepairError::Transient(error)) => return Err(error),
        Err(RepairError::Other(error)) => error,
    };
    if plan.is_scheduled
        && conversation.has_model_answered()
        && !context.executor().deadline().is_cancelled()
    {
        let unrepaired = UnrepairedFailure {
            digest,
            needs_human: error.kind == ErrorCategory::ActionRequired,
            reason: redact_secrets_and_url_credentials(&error.message),
        };
        context
            .update_persistent_task_state(|state| state.unrepaired_failure = Some(unrepaired))
            .await?;
    }
    Err(error)
}

async fn build_task_agent_permissions(
    context: &TaskRunContext,
    harness: TaskHarnessSettings,
) -> Result<TaskAgentPermissions> {
    let build = move |context: &TaskRunContext| {
        let (task, scope) = (context.task(), context.executor().scope());
        scope.check_task_paths_not_hidden(task)?;
        let bounds = TaskAgentPermissions::from_task(task, &harness, scope);
        let guard = AgentWriteProtectedPaths::from_task(task, &harness, scope, bounds.paths())?;
        Ok(bounds.with_protected_paths(guard))
    };
    context.run_blocking(build).await
}

/// Returns the error for a `failure` whose proposal was rejected, or that an earlier run with the
/// same `digest` could not repair.
async fn find_previously_reported_failure(
    context: &TaskRunContext,
    failure: &ProofFailure,
    digest: &str,
) -> Result<Option<Error>> {
    let task = context.task();
    let rejection = context
        .journal()
        .find_task_proposal_rejection(task.name.to_string())
        .await?;
    let unrepaired = context
        .update_persistent_task_state(|state| state.unrepaired_failure.clone())
        .await?;
    let error = match unrepaired.filter(|unrepaired| unrepaired.digest == digest) {
        _ if rejection.as_deref() == Some(failure.digest()) => {
            Error::action_required("The proof fails as it did when you rejected the proposal")
        }
        Some(UnrepairedFailure {
            needs_human,
            reason,
            ..
        }) => Error::new(
            if needs_human {
                ErrorCategory::ActionRequired
            } else {
                ErrorCategory::Failed
            },
            format!("The proof fails as before, so no agent is asked again. Last time: {reason}"),
        ),
        None => return Ok(None),
    };
    let source = task.source.to_string_lossy();
    let source = shell_words::quote(&source);
    let hint = format!("Repair it manually, or retry with `harnessctl task run {source}`.");
    Ok(Some(error.with_hint(hint)))
}

impl AgentRepairRetryLoop<'_> {
    /// Runs up to `limits.attempts` attempts. `pending_proposal` is the id and answer of a stored
    /// proposal, which replaces the first harness request.
    async fn run_repair_attempts(
        &self,
        conversation: &mut HarnessRepairConversation<'_>,
        mut pending_proposal: Option<(String, HarnessRepairResponse)>,
    ) -> Result<TaskRunDisposition, RepairError> {
        let context = self.context;
        let mut failed_answers: Vec<HarnessRepairResponse> = Vec::new();
        let mut last_error = Error::failed("No attempt was made");
        while failed_answers.len() < context.task().limits.attempts.get().into() {
            let (pending_id, answer) = match pending_proposal.take() {
                Some((id, answer)) => (Some(id), answer),
                None => {
                    self.record_service_log_steps().await?;
                    (None, conversation.request_repair_from_harness().await?)
                }
            };
            if failed_answers
                .iter()
                .any(|failed| failed.has_same_actions_and_edits(&answer))
            {
                break;
            }
            failed_answers.push(answer.clone());
            let changes = match validate_harness_response(context, self.bounds, answer).await? {
                RepairValidationResult::Valid(changes) => changes,
                RepairValidationResult::EditMismatch(reason) => {
                    let mut step = TaskRunStep::new(StepKind::Edit, &[]);
                    (step.exit_code, step.has_failed) = (Some(1), true);
                    step.stderr = redact_secrets_and_url_credentials(&reason);
                    last_error = Error::failed(&step.stderr);
                    context.recorder().record_step_finished(step).await;
                    continue;
                }
            };
            let result = match (self.policy, changes.strategy()) {
                (MachinePolicy::AgentPropose, _) | (_, AttemptRollbackStrategy::TooLarge) => {
                    AttemptResult::NeedsApproval
                }
                _ => {
                    RepairAttempt::new(context, self.steps, self.bounds, changes.clone())
                        .run_repair_transaction()
                        .await?
                }
            };
            match result {
                AttemptResult::Converged => return Ok(TaskRunDisposition::Converged),
                AttemptResult::Conflict(error) => return Err(RepairError::Transient(error)),
                AttemptResult::Failed(error) if changes.can_undo() => last_error = error,
                AttemptResult::Failed(error) => return Err(error.into()),
                AttemptResult::NeedsApproval => {
                    let is_new = pending_id.is_none();
                    let proposal_id = match pending_id {
                        Some(id) => id,
                        None => {
                            proposal::store_task_repair_proposal(context, &changes, self.failure)
                                .await?
                        }
                    };
                    let reason = match (self.policy, changes.can_undo()) {
                        (MachinePolicy::AgentPropose, _) => "",
                        (_, true) => {
                            ", since the files that it replaces are over `limits.undo-bytes`"
                        }
                        (_, false) => {
                            ", since the reach is over `limits.undo-bytes` and cannot be saved"
                        }
                    };
                    return Ok(TaskRunDisposition::AwaitingApproval {
                        proposal_id,
                        reason: format!("A proposal waits for you{reason}"),
                        is_new,
                    });
                }
            }
        }
        Err(last_error.into())
    }

    /// Records the log tail of each service in `reach.services` as a step for the agent's prompt.
    async fn record_service_log_steps(&self) -> Result<()> {
        let executor = self.context.executor();
        for name in &self.context.task().reach.services {
            let Some(argv) = services::build_journalctl_tail_argv(name) else {
                continue;
            };
            let mut step = TaskRunStep::new(StepKind::Log, &argv);
            let finished = executor.run_trusted_host_command(argv, 1 << 20).await?;
            step.exit_code = finished.exit.status.and_then(|status| status.code());
            let log =
                redact_secrets_and_url_credentials(&String::from_utf8_lossy(&finished.stdout));
            let log = Redactor::for_all_live_secrets().redact_truncated_text(&log);
            let max_bytes = MAX_LOG_BYTES.min(executor.get_remaining_output_quota() / 4);
            step.stdout = text::truncate_to_last_bytes(&log, max_bytes).into();
            executor.charge_agent_output_limit(step.stdout.len())?;
            self.context.recorder().record_step_finished(step).await;
        }
        Ok(())
    }
}
