//! The record of an Agent Task's run. The JSON form is stored in the database, and is passed to the
//! `notify` command.

use harness_proto::names::{RunOutcome, StepKind, TaskResult};
use serde::{Deserialize, Serialize};

use super::ids::{self, TaskName};
use crate::secrets;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRun {
    pub id: String,
    pub task: String,
    pub started_ms: i64,
    pub ended_ms: Option<i64>,
    pub outcome: RunOutcome,
    pub reason: String,
    pub fix: String,
    /// The id of the proposal that this run recorded, if any.
    pub proposal: String,
    #[serde(default)]
    pub steps: Vec<TaskRunStep>,
    /// The harness's token usage, counted as for a token limit.
    #[serde(default)]
    pub tokens: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskRunStep {
    pub kind: StepKind,
    pub command: Vec<String>,
    /// `None` if the program did not exit normally.
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub created: Vec<String>,
    pub modified: Vec<String>,
    pub deleted: Vec<String>,
    /// The number of changed paths that the lists omit.
    pub unlisted: u64,
    /// Whether the proof failed, or the command had an unexpected exit status.
    #[serde(default)]
    pub has_failed: bool,
}

/// The steps of a run in progress.
#[derive(Default)]
pub struct TaskRunProgress {
    pub finished: Vec<TaskRunStep>,
    pub current: Option<TaskRunStep>,
}

/// An event sent to the subscribers of a run.
#[derive(Clone)]
pub enum TaskRunEvent {
    Started(TaskRunStep),
    Finished(TaskRunStep),
    Ended(TaskRun),
}

#[derive(Default)]
pub struct TaskSummary {
    pub name: String,
    /// The result, id and start time of the task's latest run.
    pub last_run: Option<(TaskResult, String, i64)>,
    pub next_run_ms: Option<i64>,
    /// Whether `next_run_ms` has passed without a run.
    pub has_missed_run: bool,
}

pub struct TaskSchedule {
    pub task: String,
    /// Such as `every 1h`.
    pub recurrence: String,
    /// The path of the task file that was copied.
    pub file: String,
    /// The time of the last run, or else of the schedule's creation.
    pub last_run_at: jiff::Timestamp,
}

/// Hides stored secrets and the credentials in URLs, in any text that a task records or sends.
pub fn redact_secrets_and_url_credentials(text: &str) -> String {
    secrets::redact_url_userinfo(&secrets::redact_all_live_secrets(text))
}

impl TaskRun {
    pub fn new(task: &TaskName) -> Self {
        Self {
            id: ids::generate_short_id(),
            task: task.to_string(),
            started_ms: jiff::Timestamp::now().as_millisecond(),
            ended_ms: None,
            outcome: RunOutcome::Running,
            reason: String::new(),
            fix: String::new(),
            proposal: String::new(),
            steps: Vec::new(),
            tokens: 0,
        }
    }
}

impl TaskRunStep {
    pub fn new(kind: StepKind, command: &[String]) -> Self {
        Self {
            kind,
            command: command
                .iter()
                .map(|argument| redact_secrets_and_url_credentials(argument))
                .collect(),
            exit_code: None,
            stdout: String::new(),
            stderr: String::new(),
            created: Vec::new(),
            modified: Vec::new(),
            deleted: Vec::new(),
            unlisted: 0,
            has_failed: false,
        }
    }
}
