//! Conversions for Agent Tasks and proposals.

use harness_proto::v1;

use super::common::{convert_vec_items, to_string_or_empty, to_strings};
use crate::{
    domain::{
        proposal::{FlatProposal, Proposal},
        task_run::{TaskRun, TaskRunEvent, TaskRunStep, TaskSchedule, TaskSummary},
    },
    settings::{CliCallerEnvironment, SettingEdit, TaskHarnessSettings},
};

/// Builds an edit for every key of `[harness]`, so that `bounds` replaces the whole section.
pub fn build_harness_setting_edits(
    bounds: v1::HarnessBounds,
    caller: &CliCallerEnvironment,
) -> Vec<SettingEdit> {
    let edits = [
        ("kind", vec![bounds.kind]),
        ("executable", vec![bounds.executable]),
        ("model", Vec::from_iter(bounds.model)),
        ("model-url", Vec::from_iter(bounds.model_url)),
        ("allow-path", bounds.allow_path),
        ("allow-leaf-executable", bounds.allow_leaf_executable),
        ("allow-origin", bounds.allow_origin),
        ("allow-capability", bounds.allow_capability),
        (
            "maximum-input-bytes",
            Vec::from_iter(bounds.maximum_input_bytes.map(|bytes| bytes.to_string())),
        ),
        (
            "allow-edit",
            Vec::from_iter(bounds.allow_edit.then(|| "true".into())),
        ),
        ("path", vec![caller.search_path.clone()]),
    ];
    edits
        .into_iter()
        .map(|(key, values)| SettingEdit {
            key: key.into(),
            values,
        })
        .collect()
}

impl From<TaskHarnessSettings> for v1::HarnessBounds {
    fn from(harness: TaskHarnessSettings) -> Self {
        Self {
            kind: harness.kind.to_string(),
            executable: harness.executable.display().to_string(),
            allow_path: harness
                .allow_path
                .iter()
                .map(|path| path.display().to_string())
                .collect(),
            allow_leaf_executable: harness.allow_leaf_executable,
            allow_origin: to_strings(&harness.allow_origin),
            allow_capability: to_strings(&harness.allow_capability),
            maximum_input_bytes: Some(harness.maximum_input_bytes.0 as u64),
            allow_edit: harness.allow_edit,
            model: harness.model,
            model_url: harness.model_url.map(|url| url.0.into()),
        }
    }
}

impl From<Proposal> for v1::Proposal {
    fn from(proposal: Proposal) -> Self {
        let FlatProposal {
            id,
            kind,
            agent,
            room,
            sender,
            task,
            summary,
            detail,
            created_ms,
        } = proposal.into();
        Self {
            sender,
            id,
            kind: kind.to_string(),
            agent,
            room,
            task,
            summary,
            detail,
            created_ms,
        }
    }
}

impl From<TaskRun> for v1::Run {
    fn from(
        TaskRun {
            id,
            task,
            started_ms,
            ended_ms,
            outcome,
            reason,
            fix,
            proposal,
            steps,
            tokens,
        }: TaskRun,
    ) -> Self {
        Self {
            id,
            task,
            started_ms,
            ended_ms,
            outcome: outcome.to_string(),
            reason,
            fix,
            proposal,
            steps: convert_vec_items(steps),
            tokens,
        }
    }
}

impl From<TaskRunStep> for v1::Step {
    fn from(
        TaskRunStep {
            kind,
            command,
            exit_code,
            stdout,
            stderr,
            created,
            modified,
            deleted,
            unlisted,
            has_failed,
        }: TaskRunStep,
    ) -> Self {
        Self {
            kind: kind.to_string(),
            command,
            exit_code,
            stdout,
            stderr,
            created,
            modified,
            deleted,
            unlisted,
            failed: has_failed,
        }
    }
}

impl From<TaskSchedule> for v1::Schedule {
    fn from(
        TaskSchedule {
            task,
            recurrence: when,
            file,
            ..
        }: TaskSchedule,
    ) -> Self {
        Self { task, when, file }
    }
}

impl From<TaskRunEvent> for v1::RunEvent {
    fn from(event: TaskRunEvent) -> Self {
        let empty = Self::default();
        match event {
            TaskRunEvent::Started(step) => Self {
                started: Some(step.into()),
                ..empty
            },
            TaskRunEvent::Finished(step) => Self {
                finished: Some(step.into()),
                ..empty
            },
            TaskRunEvent::Ended(run) => Self {
                run: Some(run.into()),
                ..empty
            },
        }
    }
}

impl From<TaskSummary> for v1::TaskSummary {
    fn from(
        TaskSummary {
            name,
            last_run: last,
            next_run_ms: next_ms,
            has_missed_run: has_missed,
        }: TaskSummary,
    ) -> Self {
        let last = last.as_ref();
        Self {
            name,
            result: to_string_or_empty(last.map(|(result, ..)| result)),
            run: to_string_or_empty(last.map(|(_, id, _)| id)),
            last_ms: last.map(|&(.., started_ms)| started_ms),
            next_ms,
            missed: has_missed,
        }
    }
}
