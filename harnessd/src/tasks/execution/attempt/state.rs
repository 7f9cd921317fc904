//! The state of an attempt's transaction, and the blocking steps that advance the state.

use std::path::PathBuf;

use harness_proto::Result;

use crate::{
    domain::task_run::TaskRunStep,
    tasks::{
        authorization::provenance::NewlyRecordedAgentPaths,
        execution::{context::TaskRunContext, recorder::build_rollback_step_record},
        transaction::{
            backup::PreAttemptFileBackup,
            commit::UndoableFileTransaction,
            snapshot::{ChangedPaths, FileMetadataSnapshot},
            view::StagedFilesystemView,
        },
    },
};

/// The current location of the attempt's changes.
#[derive(Default)]
pub enum AttemptTransactionState {
    #[default]
    Empty,
    Private(StagedFilesystemView),
    /// In the live tree. The snapshot covers the paths that are backed up or guarded.
    InPlace(
        Option<PreAttemptFileBackup>,
        FileMetadataSnapshot,
        NewlyRecordedAgentPaths,
    ),
    /// In the live tree, and not yet confirmed.
    Committed(UndoableFileTransaction, NewlyRecordedAgentPaths),
}

pub fn locate_undo_directory(context: &TaskRunContext) -> PathBuf {
    let run_id = context.recorder().lock_task_run_record().id.clone();
    context.open_undo_store().locate_run_undo_directory(&run_id)
}

/// Returns the paths that have changed since the previous scan.
pub fn scan_attempt_changed_paths(
    context: &TaskRunContext,
    stage: &mut AttemptTransactionState,
) -> Result<ChangedPaths> {
    let deadline = context.executor().deadline();
    match stage {
        AttemptTransactionState::Private(view) => view.scan_newly_changed_paths(deadline),
        AttemptTransactionState::InPlace(_, snapshot, _) => {
            let changes;
            (changes, *snapshot) = snapshot.find_paths_changed_since_snapshot(deadline)?;
            Ok(changes)
        }
        AttemptTransactionState::Empty | AttemptTransactionState::Committed(..) => Ok(Vec::new()),
    }
}

/// Converts an in-place attempt with a backup to a commit.
pub fn convert_backup_to_commit(stage: &mut AttemptTransactionState) -> Result<()> {
    *stage = match std::mem::take(stage) {
        AttemptTransactionState::InPlace(Some(backup), _, recorded_paths) => {
            AttemptTransactionState::Committed(backup.into_commit()?, recorded_paths)
        }
        other => other,
    };
    Ok(())
}

pub fn confirm_attempt_changes(
    context: &TaskRunContext,
    stage: &mut AttemptTransactionState,
) -> Result<()> {
    context.provenance().record_identities()?;
    convert_backup_to_commit(stage)?;
    match stage {
        AttemptTransactionState::Committed(commit, _) => commit.mark_commit_permanent(),
        _ => Ok(()),
    }
}

/// Discards or rolls back the attempt, and returns the undo step to record.
pub fn revert_attempt_changes(
    context: &TaskRunContext,
    stage: &mut AttemptTransactionState,
) -> Result<Option<TaskRunStep>> {
    convert_backup_to_commit(stage)?;
    let report = match std::mem::take(stage) {
        AttemptTransactionState::Empty | AttemptTransactionState::InPlace(..) => return Ok(None),
        AttemptTransactionState::Private(_) => None,
        AttemptTransactionState::Committed(commit, recorded_paths) => {
            let report = commit.roll_back_file_changes()?;
            if report.skipped.is_empty() {
                context
                    .provenance()
                    .retract_agent_changed_paths(recorded_paths)?;
            }
            Some(report)
        }
    };
    Ok(Some(build_rollback_step_record(
        report.as_ref(),
        &context.recorder().lock_task_run_record().steps,
    )))
}
