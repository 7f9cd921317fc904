//! Records a run's steps in the store, and streams progress to the client that follows the run.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use harness_proto::names::StepKind;
use tokio::sync::watch;

use crate::{
    domain::{
        ids::{AgentId, RoomId},
        task_run::{TaskRun, TaskRunProgress, TaskRunStep},
        token_usage::TokenUsage,
        turn::MessageSender,
    },
    secrets,
    store::Journal,
    tasks::{
        definition::services::describe_irreversible_effect,
        transaction::{commit::FileRollbackReport, snapshot::FileChangeKind},
    },
};

/// The limit for each kind of change in one step. Further paths are only counted.
const MAX_LISTED_PATHS: usize = 200;

#[derive(Clone)]
pub struct TaskRunRecorder {
    journal: Journal,
    run: Arc<Mutex<TaskRun>>,
    /// Weak, so that the client's stream ends with the run even if a clone of the recorder remains.
    progress: std::sync::Weak<watch::Sender<TaskRunProgress>>,
}

impl TaskRunRecorder {
    pub async fn start_recording_task_run(
        journal: Journal,
        run: TaskRun,
        progress: &Arc<watch::Sender<TaskRunProgress>>,
    ) -> Self {
        journal.store_task_run(&run).await;
        Self {
            journal,
            run: Arc::new(Mutex::new(run)),
            progress: Arc::downgrade(progress),
        }
    }

    /// The guard must not be held across an `await`.
    pub fn lock_task_run_record(&self) -> MutexGuard<'_, TaskRun> {
        self.run.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notifies the following client that `step` is in progress.
    pub fn publish_current_step(&self, step: &TaskRunStep) {
        self.publish_run_progress(|progress| progress.current = Some(step.clone()));
    }

    /// Announces and stores `step`, so that a run interrupted by a crash shows the active step.
    pub async fn record_step_started(&self, step: &TaskRunStep) {
        self.publish_current_step(step);
        let mut run = self.lock_task_run_record().clone();
        run.steps.push(step.clone());
        self.journal.store_task_run(&run).await;
    }

    pub async fn record_step_finished(&self, step: TaskRunStep) {
        self.publish_run_progress(|progress| {
            progress.current = None;
            progress.finished.push(step.clone());
        });
        self.lock_task_run_record().steps.push(step);
        let run = self.lock_task_run_record().clone();
        self.journal.store_task_run(&run).await;
    }

    /// Adds `tokens` to the run, and to the usage of the agent `local`.
    pub fn record_run_token_usage(&self, tokens: TokenUsage) {
        let mut run = self.lock_task_run_record();
        run.tokens += tokens.compute_weighted_token_total();
        let sender = MessageSender {
            id: format!("task:{}", run.task),
            username: Some(run.task.clone()),
            name: None,
        };
        drop(run);
        self.journal
            .record_token_usage(&AgentId::local(), &RoomId::for_tasks(), &sender, tokens);
    }

    fn publish_run_progress(&self, update: impl FnOnce(&mut TaskRunProgress)) {
        if let Some(progress) = self.progress.upgrade() {
            progress.send_modify(update);
        }
    }
}

/// Returns the first [`MAX_LISTED_PATHS`] of `paths`, redacted.
pub fn format_redacted_paths(paths: &[PathBuf]) -> Vec<String> {
    paths
        .iter()
        .take(MAX_LISTED_PATHS)
        .map(|path| format_redacted_path(path))
        .collect()
}

fn format_redacted_path(path: &Path) -> String {
    secrets::redact_all_live_secrets(&path.to_string_lossy()).into()
}

pub fn add_changed_paths_to_step(step: &mut TaskRunStep, changes: &[(PathBuf, FileChangeKind)]) {
    for (path, kind) in changes {
        let list = match kind {
            FileChangeKind::Created => &mut step.created,
            FileChangeKind::Modified => &mut step.modified,
            FileChangeKind::Deleted => &mut step.deleted,
        };
        match list.len() {
            MAX_LISTED_PATHS.. => step.unlisted += 1,
            _ => list.push(format_redacted_path(path)),
        }
    }
}

/// Returns the undo step for the rollback in `report`, or for a discarded view if `report` is
/// `None`. The step also lists the irreversible effects of the last attempt in `steps`.
pub fn build_rollback_step_record(
    report: Option<&FileRollbackReport>,
    steps: &[TaskRunStep],
) -> TaskRunStep {
    let mut step = TaskRunStep::new(StepKind::Undo, &[]);
    let mut lines = Vec::new();
    match report {
        None => lines.push("The attempt is discarded. Your files were not changed.".to_owned()),
        Some(report) => {
            let restored = report
                .restored
                .iter()
                .map(|path| (path.clone(), FileChangeKind::Modified));
            let removed = report
                .removed
                .iter()
                .map(|path| (path.clone(), FileChangeKind::Deleted));
            add_changed_paths_to_step(&mut step, &Vec::from_iter(restored.chain(removed)));
            for path in format_redacted_paths(&report.skipped) {
                lines.push(format!("{path} has changed too, and is left as it is."));
            }
            if let Some(directory) = &report.preserved_directory {
                lines.push(format!(
                    "The other version of each is kept in {}.",
                    directory.display()
                ));
            }
        }
    }
    let attempt_steps = steps
        .iter()
        .rev()
        .take_while(|step| step.kind != StepKind::Harness);
    let actions = attempt_steps.filter(|step| step.kind == StepKind::Agent);
    let effects = actions.filter_map(|step| describe_irreversible_effect(&step.command));
    lines.extend(effects.collect::<BTreeSet<_>>());
    step.exit_code = Some(0);
    step.stdout = lines.join("\n");
    step
}
