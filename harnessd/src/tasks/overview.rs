//! Summarizes each task: the last result and the next scheduled run time.

use std::collections::BTreeMap;

use harness_proto::{
    Result,
    names::{RunOutcome, StepKind, TaskResult},
};
use jiff::{Timestamp, tz::TimeZone};

use super::schedule::recurrence::TaskRecurrence;
use crate::{
    domain::task_run::{TaskRun, TaskSummary},
    store::Journal,
};

pub async fn summarize_tasks(journal: &Journal) -> Result<Vec<TaskSummary>> {
    let mut tasks = BTreeMap::<_, TaskSummary>::new();
    let pending_proposals = journal.list_stored_proposals().await?;
    for run in journal.list_latest_runs_by_task().await? {
        let has_pending_proposal = pending_proposals
            .iter()
            .any(|proposal| proposal.get_task_name() == Some(&run.task));
        let last = Some((
            classify_task_run_result(&run, has_pending_proposal),
            run.id,
            run.started_ms,
        ));
        tasks.insert(
            run.task.clone(),
            TaskSummary {
                name: run.task,
                last_run: last,
                ..Default::default()
            },
        );
    }
    for schedule in journal.list_task_schedules().await? {
        let task = tasks.entry(schedule.task.clone()).or_default();
        let recurrence: TaskRecurrence = schedule.recurrence.parse()?;
        let next = recurrence.compute_next_run_time(schedule.last_run_at, TimeZone::system());
        task.name = schedule.task;
        task.next_run_ms = next.map(Timestamp::as_millisecond);
        task.has_missed_run =
            next.is_some_and(|next| recurrence.is_scheduled_run_missed(next, Timestamp::now()));
    }
    Ok(tasks.into_values().collect())
}

fn classify_task_run_result(run: &TaskRun, has_pending_proposal: bool) -> TaskResult {
    match (run.outcome, &run.steps[..]) {
        (RunOutcome::Converged, [.., last]) if last.kind == StepKind::Undo => TaskResult::Undone,
        (RunOutcome::Converged, [] | [_]) => TaskResult::Fine,
        (RunOutcome::Converged, _) => TaskResult::Repaired,
        (RunOutcome::Running, _) => TaskResult::Running,
        _ if has_pending_proposal => TaskResult::Waiting,
        _ => TaskResult::Failed,
    }
}
