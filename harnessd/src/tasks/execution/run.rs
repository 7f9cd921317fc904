//! The order of a run: the proof, the owner's actions, the proof again, and then an agent.

use harness_proto::{Error, Result, names::MachinePolicy};
use tokio::sync::watch;

use super::{
    context::{TaskRunContext, TaskRunDisposition},
    repair::repair_with_agent,
    steps::{ProofAndActionRunner, ProofFailure, ProofRunPhase},
};
use crate::tasks::definition::settings::{MachineTaskSettings, authorize_task_repair_agent};

/// Runs the task of `context`. If the proof fails, sets `failure_digest` to the failure's digest.
pub async fn execute_task_run(
    context: &TaskRunContext,
    settings: watch::Receiver<MachineTaskSettings>,
    failure_digest: &mut String,
) -> Result<TaskRunDisposition> {
    let plan = context.executor().plan();
    let check_preconditions = |context: &TaskRunContext| {
        let executor = context.executor();
        if executor.plan().approved.is_some() {
            executor
                .plan()
                .check_task_file_unchanged(executor.scope().home())?;
        }
        context.task().check_task_paths_exist()?;
        context.open_task_state_store().read_task_state()
    };
    let state = context.run_blocking(check_preconditions).await?;
    let steps = ProofAndActionRunner::new(context);
    let has_actions = !plan.task.actions.is_empty();
    // An unfinished action's partial output, such as an empty archive, could satisfy the proof.
    let must_repeat_actions = has_actions && state.has_unfinished_actions;
    let mut failure = None;
    if !must_repeat_actions {
        failure = steps.run_and_record_proof(ProofRunPhase::Initial).await?;
    }
    if must_repeat_actions || has_actions && failure.is_some() && plan.approved.is_none() {
        steps.run_task_file_actions().await?;
        failure = steps
            .run_and_record_proof(ProofRunPhase::AfterChange)
            .await?;
    }
    let Some(failure) = failure else {
        return Ok(TaskRunDisposition::Converged);
    };
    failure.digest().clone_into(failure_digest);
    run_agent_repair_phase(context, &steps, &failure, settings).await
}

/// Runs an agent to repair `failure`, and cancels the repair if the policy or the harness changes.
async fn run_agent_repair_phase(
    context: &TaskRunContext,
    steps: &ProofAndActionRunner<'_>,
    failure: &ProofFailure,
    mut settings: watch::Receiver<MachineTaskSettings>,
) -> Result<TaskRunDisposition> {
    let executor = context.executor();
    let MachineTaskSettings {
        policy, harness, ..
    } = settings.borrow_and_update().clone();
    let policy = context.task().resolve_effective_policy(policy);
    let harness =
        authorize_task_repair_agent(policy, harness, executor.sandbox()).map_err(|error| {
            Error::action_required(format!("The proof does not hold, and {}", error.message))
                .with_hint(error.hint.unwrap_or_default())
        })?;
    let required_policy = match executor.plan().approved {
        Some(_) => MachinePolicy::AgentPropose,
        None => policy,
    };
    let mut were_settings_changed = false;
    let cancel_on_change = async {
        let is_stricter = |current: &MachineTaskSettings| {
            current.policy < required_policy || current.harness.as_ref() != Some(&harness)
        };
        were_settings_changed = settings.wait_for(is_stricter).await.is_ok();
        executor.deadline().cancel();
        std::future::pending().await
    };
    // The repair is cancelled but never dropped, so that committed changes are rolled back.
    let result = tokio::select! {
        biased;
        never = cancel_on_change => never,
        result = Box::pin(repair_with_agent(context, steps, failure, &harness, policy)) => result,
    };
    match result {
        Err(_) if were_settings_changed => {
            let error =
                Error::action_required("The policy or the harness was changed during the run");
            Err(error.with_hint("Run the task again."))
        }
        result => result,
    }
}
