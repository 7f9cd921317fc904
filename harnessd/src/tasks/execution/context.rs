//! The services and stores that every part of a run uses.

use harness_proto::{Error, Result};

use super::{executor::TaskCommandExecutor, recorder::TaskRunRecorder};
use crate::{
    approvals::ProposalRegistry,
    store::Journal,
    tasks::{
        authorization::provenance::AgentChangedPathStore,
        definition::{
            file::TaskDefinition,
            state::{PersistentTaskState, TaskStateStore},
        },
        transaction::store::TaskRunUndoStore,
    },
    util::files,
};

/// The result of a run that ended without an error.
pub enum TaskRunDisposition {
    Converged,
    /// `is_new` is `false` if an earlier scheduled run stored the proposal.
    AwaitingApproval {
        proposal_id: String,
        reason: String,
        is_new: bool,
    },
    /// A scheduled run found a failure that was already reported, and called no model.
    KnownFailure(Error),
}

#[derive(Clone)]
pub struct TaskRunContext {
    executor: TaskCommandExecutor,
    recorder: TaskRunRecorder,
    journal: Journal,
    proposals: ProposalRegistry,
    provenance: AgentChangedPathStore,
}

impl TaskRunContext {
    pub fn new(
        executor: TaskCommandExecutor,
        recorder: TaskRunRecorder,
        journal: Journal,
        proposals: ProposalRegistry,
        provenance: AgentChangedPathStore,
    ) -> Self {
        Self {
            executor,
            recorder,
            journal,
            proposals,
            provenance,
        }
    }

    pub fn executor(&self) -> &TaskCommandExecutor {
        &self.executor
    }

    pub fn recorder(&self) -> &TaskRunRecorder {
        &self.recorder
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn proposals(&self) -> &ProposalRegistry {
        &self.proposals
    }

    pub fn provenance(&self) -> &AgentChangedPathStore {
        &self.provenance
    }

    pub fn task(&self) -> &TaskDefinition {
        &self.executor.plan().task
    }

    pub fn open_task_state_store(&self) -> TaskStateStore {
        TaskStateStore::new(
            &self.executor.scope().host().paths.state_directory,
            &self.task().name,
        )
    }

    /// Performs blocking file I/O.
    pub fn open_undo_store(&self) -> TaskRunUndoStore {
        let scope = self.executor.scope();
        TaskRunUndoStore::new(
            &scope.host().paths.state_directory,
            scope.hidden_paths().into(),
        )
    }

    /// Runs `operation` on a blocking thread.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.clone();
        files::run_blocking(move || operation(&context)).await
    }

    pub async fn update_persistent_task_state<T: Send + 'static>(
        &self,
        update: impl FnOnce(&mut PersistentTaskState) -> T + Send + 'static,
    ) -> Result<T> {
        self.run_blocking(|context| context.open_task_state_store().update_task_state(update))
            .await
    }
}
