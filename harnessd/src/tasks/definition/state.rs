//! State that persists between a task's runs, in one private directory per task name.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use harness_proto::{ErrorContext, Result};
use serde::{Deserialize, Serialize};

use crate::{domain::ids::TaskName, util::files};

/// The JSON encoding is a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistentTaskState {
    /// The task file that owns this name.
    pub source: Option<PathBuf>,
    /// Whether one of the owner's actions failed or was interrupted, and may have left partial
    /// results that satisfy the proof.
    pub has_unfinished_actions: bool,
    /// Whether the owner's latest command ran outside the sandbox.
    pub was_unconfined: bool,
    /// The digest of the last failure that a scheduled run sent a notification for.
    pub notified_failure: Option<String>,
    /// The failure that a scheduled run's agent could not repair.
    pub unrepaired_failure: Option<UnrepairedFailure>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct UnrepairedFailure {
    /// A digest of the task, the proof's output, the policy and the harness.
    pub digest: String,
    pub needs_human: bool,
    pub reason: String,
}

/// Each variant has separate temporary files and caches, so that code left there by a discarded
/// attempt never runs on the live tree. The files of `Attempt` are removed before each attempt.
#[derive(Clone, Copy)]
pub enum SandboxStorageOwner {
    Owner,
    Attempt,
}

/// All methods but `new` and `locate_sandbox_directory` block.
#[derive(Clone)]
pub struct TaskStateStore {
    directory: PathBuf,
}

impl TaskStateStore {
    pub fn new(state_directory: &Path, name: &TaskName) -> Self {
        Self {
            directory: state_directory.join("tasks").join(name),
        }
    }

    pub fn read_task_state(&self) -> Result<PersistentTaskState> {
        let file = self.directory.join("state.json");
        let json = files::read_optional_text_file(&file)?.unwrap_or_else(|| "{}".into());
        serde_json::from_str(&json).context(format_args!("Cannot read {}", file.display()))
    }

    /// The caller must hold the task's lock. Writes only if `update` changes the state.
    pub fn update_task_state<T>(
        &self,
        update: impl FnOnce(&mut PersistentTaskState) -> T,
    ) -> Result<T> {
        let original = self.read_task_state()?;
        let mut state = original.clone();
        let output = update(&mut state);
        if state != original {
            let json = serde_json::to_vec(&state).context("Cannot encode the task's state")?;
            files::write_file_durably(&self.directory.join("state.json"), json)?;
        }
        Ok(output)
    }

    /// Returns the parent of `tmp`, `shm` and `caches`, which the task's sandboxed commands write.
    pub fn locate_sandbox_storage_directory(&self, user: SandboxStorageOwner) -> PathBuf {
        self.directory.join(match user {
            SandboxStorageOwner::Owner => "sandbox",
            SandboxStorageOwner::Attempt => "attempt-sandbox",
        })
    }
}

/// Returns the entries of every task's `tmp`, `shm` and `caches` that last changed before `cutoff`.
pub fn list_expired_sandbox_files(state_directory: &Path, cutoff: jiff::Timestamp) -> Vec<PathBuf> {
    let list_directory = |directory: PathBuf| {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    };
    list_directory(state_directory.join("tasks"))
        .flat_map(list_directory)
        .flat_map(list_directory)
        .flat_map(list_directory)
        .filter(|path| {
            path.symlink_metadata()
                .is_ok_and(|metadata| metadata.ctime() < cutoff.as_second())
        })
        .collect()
}
