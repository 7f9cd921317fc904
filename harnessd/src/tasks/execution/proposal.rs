//! Stores and revalidates proposals: an agent's changes that await the owner's approval.

use std::{fmt::Write, sync::Arc};

use harness_proto::{Error, ErrorContext, Result, text};

use super::{
    changes::{
        AttemptRollbackStrategy, RepairValidationResult, ValidatedRepairPlan,
        validate_harness_response,
    },
    context::TaskRunContext,
    steps::ProofFailure,
};
use crate::{
    domain::{
        proposal::{Proposal, ProposalSubject},
        task_run::{TaskRunStep, redact_secrets_and_url_credentials},
    },
    secrets,
    tasks::{
        authorization::bounds::{AuthorizedAgentCommand, TaskAgentPermissions},
        definition::{
            answer::HarnessRepairResponse,
            plan::{ProposalPreconditions, TaskRunInputs, build_stale_proposal_error},
            services::describe_irreversible_effect,
        },
        transaction::snapshot::has_file_changed_since,
    },
};

const MAX_PROOF_OUTPUT_BYTES: usize = 1500;
const MAX_DESCRIPTION_CHARACTERS: usize = 1000;

/// Stores `changes` as the task's proposal, and returns the proposal id.
pub async fn store_task_repair_proposal(
    context: &TaskRunContext,
    changes: &ValidatedRepairPlan,
    failure: &ProofFailure,
) -> Result<String> {
    let task = context.task();
    let detail = format_proposal_review_text(&task.goal, failure.step(), changes);
    let proposal = Proposal::new(
        ProposalSubject::Task {
            name: task.name.to_string(),
        },
        redact_and_truncate_text(&changes.answer().summary),
        detail,
    );
    let read_terms = |context: &TaskRunContext| {
        let executor = context.executor();
        Ok(executor
            .plan()
            .read_task_file_digest(executor.scope().home()))
    };
    let answer = HarnessRepairResponse {
        summary: String::new(),
        ..changes.answer().clone()
    };
    let plan = TaskRunInputs {
        task: task.without_goal_and_evidence(),
        basis: ProposalPreconditions {
            failure: failure.digest().into(),
            terms: context.run_blocking(read_terms).await?,
            edited: changes.files().hash_original_file_contents(),
            can_undo: changes.can_undo(),
        },
        approved: Some((answer, format_proposed_commands(changes.actions()))),
        ..context.executor().plan().clone()
    };
    let payload = serde_json::to_string(&plan).context("Cannot store the proposal")?;
    if secrets::contains_secret(&serde_json::json!(plan)) {
        return Err(Error::action_required(
            "The task or the proposed changes hold a secret or a URL's password, so they cannot \
             be stored",
        )
        .with_hint("Have the command read the secret from a file."));
    }
    context
        .proposals()
        .store_task_proposal(proposal, payload)
        .await
}

/// Returns the id and answer of the task's stored proposal, if the proposal matches `failure` and
/// is still valid.
pub async fn find_reusable_task_proposal(
    context: &TaskRunContext,
    bounds: &TaskAgentPermissions,
    failure: &ProofFailure,
) -> Result<Option<(String, HarnessRepairResponse)>> {
    let journal = context.journal();
    let Some((id, payload)) = journal
        .find_proposal_by_task_name(context.task().name.to_string())
        .await?
    else {
        return Ok(None);
    };
    let mut stored_plan = TaskRunInputs::from_json(&payload)?;
    stored_plan.proposed_at = journal.get_proposal_creation_time(id.clone()).await?;
    let plan = stored_plan.clone();
    let check_terms = move |context: &TaskRunContext| {
        plan.check_task_file_unchanged(context.executor().scope().home())
    };
    if stored_plan.basis.failure != failure.digest()
        || context.run_blocking(check_terms).await.is_err()
    {
        return Ok(None);
    }
    let changes = revalidate_proposal(context, bounds, &stored_plan).await;
    Ok(changes.ok().map(|changes| (id, changes.answer().clone())))
}

/// Returns the changes of the proposal in `stored_plan`. Fails if the changes differ from the
/// version that was displayed to the owner.
pub async fn revalidate_proposal(
    context: &TaskRunContext,
    bounds: &TaskAgentPermissions,
    stored_plan: &TaskRunInputs,
) -> Result<Arc<ValidatedRepairPlan>> {
    let (answer, displayed_commands) = stored_plan
        .approved
        .as_ref()
        .ok_or_else(|| build_stale_proposal_error("it is damaged"))?;
    let changes = match validate_harness_response(context, bounds, answer.clone()).await? {
        RepairValidationResult::Valid(changes)
            if changes.files().hash_original_file_contents() == stored_plan.basis.edited =>
        {
            changes
        }
        _ => {
            return Err(build_stale_proposal_error(
                "a file that it edits has changed",
            ));
        }
    };
    if format_proposed_commands(changes.actions()) != *displayed_commands {
        return Err(build_stale_proposal_error(
            "its actions would no longer run as they were shown",
        ));
    }
    if stored_plan.basis.can_undo && !changes.can_undo() {
        return Err(build_stale_proposal_error(
            "the reach has grown too large to be saved",
        ));
    }
    let proposed_at = stored_plan.proposed_at.unwrap_or(jiff::Timestamp::MAX);
    let check_targets = move |_: &TaskRunContext| {
        let edited_paths = changes.files().list_edited_paths();
        // In a private view, the attempt checks the exact paths under a directory.
        let max_depth = match changes.strategy() {
            AttemptRollbackStrategy::PrivateView(_) => 0,
            _ => usize::MAX,
        };
        let changed_file = changes
            .list_paths_written_by_actions()
            .flat_map(|path| {
                walkdir::WalkDir::new(path)
                    .follow_root_links(false)
                    .max_depth(max_depth)
            })
            .flatten()
            .filter(|entry| entry.depth() > 0 || !entry.file_type().is_dir())
            .map(walkdir::DirEntry::into_path)
            .find(|path| !edited_paths.contains(path) && has_file_changed_since(path, proposed_at));
        match changed_file {
            Some(path) => Err(build_stale_proposal_error(&format!(
                "{} has changed",
                path.display()
            ))),
            None => Ok(changes),
        }
    };
    context.run_blocking(check_targets).await
}

fn redact_and_truncate_text(description: &str) -> String {
    text::truncate_chars(
        &redact_secrets_and_url_credentials(description),
        MAX_DESCRIPTION_CHARACTERS,
    )
    .into()
}

/// Returns the proposal's detail text for the owner's review. Text from the agent or the proof is
/// indented or escaped, to prevent forged headings.
fn format_proposal_review_text(
    goal: &str,
    proof: &TaskRunStep,
    changes: &ValidatedRepairPlan,
) -> String {
    let mut detail = format!(
        "Goal: {}\n\nThe proof fails: {}\n",
        text::escape_to_single_line(&redact_and_truncate_text(goal)),
        text::escape_to_single_line(&shell_words::join(&proof.command))
    );
    let output = [proof.stdout.trim_end(), proof.stderr.trim_end()].join("\n");
    for line in text::truncate_to_last_bytes(output.trim(), MAX_PROOF_OUTPUT_BYTES).lines() {
        writeln!(detail, "  | {line}").ok();
    }
    if !changes.files().is_empty() {
        write!(detail, "\nEdits:\n{}", changes.files().diff()).ok();
    }
    if !changes.actions().is_empty() {
        detail += "\nCommands:\n";
    }
    for action in changes.actions() {
        detail += &format_proposed_commands(std::slice::from_ref(action));
        let lasting_effect = describe_irreversible_effect(&action.command.argv);
        for effect in action.destructive_effects.iter().chain(&lasting_effect) {
            writeln!(detail, "  {}", text::escape_to_single_line(effect)).ok();
        }
    }
    detail
        + match changes.strategy() {
            AttemptRollbackStrategy::PrivateView(_) | AttemptRollbackStrategy::Backup(_) => {
                "\nThe changes are kept only if the proof then passes.\n"
            }
            AttemptRollbackStrategy::UndoDisabled => {
                "\nThis cannot be undone: the task sets `undo = false`.\n"
            }
            AttemptRollbackStrategy::TooLarge => {
                "\nThis cannot be undone: the reach is over `limits.undo-bytes`.\n"
            }
        }
}

/// Returns one line for each of `actions`. A proposal stores this text for comparison on approval.
fn format_proposed_commands(actions: &[AuthorizedAgentCommand]) -> String {
    let format_line = |AuthorizedAgentCommand { command, .. }: &AuthorizedAgentCommand| {
        let (directory, argv) = (
            command.directory.display(),
            shell_words::join(&command.argv),
        );
        text::escape_to_single_line(&format!("in {directory}: {argv}")) + "\n"
    };
    actions.iter().map(format_line).collect()
}
