//! The inputs of a task run. A stored proposal is a run plan that includes the response to apply.

use std::path::Path;

use harness_proto::{Error, ErrorContext, Result};
use serde::{Deserialize, Serialize};

use super::{answer::HarnessRepairResponse, file::TaskDefinition};
use crate::{
    settings::{CliCallerEnvironment, DEFAULT_UMASK},
    util::sha256::compute_sha256_hex,
};

/// The JSON encoding is a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct TaskRunInputs {
    pub task: TaskDefinition,
    /// The owner's PATH.
    pub path: String,
    #[serde(default = "default_umask")]
    pub umask: u16,
    /// The response that the owner approved, and the commands as displayed for approval.
    pub approved: Option<(HarnessRepairResponse, String)>,
    #[serde(default)]
    pub basis: ProposalPreconditions,
    #[serde(skip)]
    pub is_scheduled: bool,
    /// The creation time of an approved or pending proposal.
    #[serde(skip)]
    pub proposed_at: Option<jiff::Timestamp>,
}

/// The state at a proposal's creation, which must be unchanged when the proposal is applied.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ProposalPreconditions {
    /// A digest of the proof's failure.
    pub failure: String,
    /// A digest of the original task file. For a schedule, the original may differ from the copy.
    pub terms: Option<String>,
    /// The fingerprint of the files that the proposal edits.
    pub edited: String,
    /// Whether the proposal was presented to the owner as reversible.
    pub can_undo: bool,
}

fn default_umask() -> u16 {
    DEFAULT_UMASK
}

impl TaskRunInputs {
    pub fn new(task: TaskDefinition, caller: CliCallerEnvironment) -> Self {
        Self {
            task,
            path: caller.search_path,
            umask: caller.umask,
            approved: None,
            basis: ProposalPreconditions::default(),
            is_scheduled: false,
            proposed_at: None,
        }
    }

    pub fn from_json(payload: &str) -> Result<Self> {
        serde_json::from_str(payload).context("The stored proposal is corrupt")
    }

    /// Returns the current digest of the task file, or `None` if the file is missing. Blocking.
    pub fn read_task_file_digest(&self, home: &Path) -> Option<String> {
        let source = Some(&self.task.source).filter(|source| source.exists())?;
        Some(
            TaskDefinition::load_task_file(source, home)
                .map(|task| compute_task_digest(&task))
                .unwrap_or_default(),
        )
    }

    /// Fails if the task file has changed since the proposal was created. Blocking.
    pub fn check_task_file_unchanged(&self, home: &Path) -> Result<()> {
        let expected_digest = self
            .basis
            .terms
            .clone()
            .unwrap_or_else(|| compute_task_digest(&self.task));
        match self.read_task_file_digest(home) {
            None if self.basis.terms.is_some() => Err(build_stale_proposal_error(&format!(
                "{} no longer exists",
                self.task.source.display()
            ))),
            Some(current_digest) if current_digest != expected_digest => Err(
                build_stale_proposal_error(&format!("{} has changed", self.task.source.display())),
            ),
            _ => Ok(()),
        }
    }
}

/// Returns a digest of every field of `task` except `goal` and `evidence`.
fn compute_task_digest(task: &TaskDefinition) -> String {
    compute_sha256_hex(serde_json::json!(task.without_goal_and_evidence()).to_string())
}

pub fn build_stale_proposal_error(reason: &str) -> Error {
    Error::action_required(format!("The proposal is void, since {reason}"))
        .with_hint("Run the task again.")
}
