//! Records how a run ended.

use harness_proto::{
    Error, ErrorCategory, Result,
    names::{EventKind, RunOutcome},
};
use jiff::Timestamp;

use super::{
    definition::state::PersistentTaskState,
    execution::context::{TaskRunContext, TaskRunDisposition},
};
use crate::{
    domain::task_run::{TaskRun, redact_secrets_and_url_credentials},
    util::{log, sha256::compute_sha256_hex},
};

/// Stores the run's outcome, and notifies the owner unless an earlier scheduled run has reported
/// the same failure.
pub async fn record_run_outcome_and_notify(
    context: &TaskRunContext,
    result: Result<TaskRunDisposition>,
    failure_digest: &str,
) -> TaskRun {
    let (journal, executor) = (context.journal(), context.executor());
    let mut run = context.recorder().lock_task_run_record().clone();
    let (error, should_notify) = match result {
        Ok(TaskRunDisposition::Converged) => {
            journal.delete_task_proposal_and_rejection(run.task.clone());
            let clear_failures = |state: &mut PersistentTaskState| {
                (state.notified_failure, state.unrepaired_failure) = (None, None);
            };
            context
                .update_persistent_task_state(clear_failures)
                .await
                .unwrap_or_else(log::warn);
            (None, false)
        }
        Ok(TaskRunDisposition::AwaitingApproval {
            proposal_id,
            reason,
            is_new,
        }) => {
            let hint = format!(
                "See it with `harnessctl proposals show {proposal_id}`, then `approve` or \
                 `reject` it."
            );
            run.proposal = proposal_id;
            (Some(Error::action_required(reason).with_hint(hint)), is_new)
        }
        Ok(TaskRunDisposition::KnownFailure(error)) => (Some(error), false),
        Err(error) if executor.plan().is_scheduled => {
            let reason = error.message.replace(char::is_numeric, "");
            let digest = compute_sha256_hex(format!("{failure_digest} {reason}"));
            let is_new = context
                .update_persistent_task_state(|state| {
                    state.notified_failure.replace(digest.clone()) != Some(digest)
                })
                .await;
            (Some(error), is_new.unwrap_or(true))
        }
        Err(error) => (Some(error), true),
    };
    run.outcome = match &error {
        None => RunOutcome::Converged,
        Some(_) if executor.deadline().is_interrupted() => RunOutcome::Interrupted,
        Some(error) if error.kind == ErrorCategory::ActionRequired => {
            RunOutcome::HumanActionRequired
        }
        Some(_) => RunOutcome::Failed,
    };
    run.ended_ms = Some(Timestamp::now().as_millisecond());
    if let Some(error) = error {
        run.reason = redact_secrets_and_url_credentials(&error.message);
        run.fix = redact_secrets_and_url_credentials(&error.hint.unwrap_or_default());
    }
    if should_notify {
        journal.events().send_alert("run", &run);
    }
    let summary = format!("Run {} of task {}: {}", run.id, run.task, run.outcome);
    log::info(&summary);
    journal.store_task_run(&run).await;
    journal
        .events()
        .broadcast_host_event(EventKind::Done, &summary);
    run
}
