//! The undo store: one private directory for each run that has changed files.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use harness_proto::{ErrorContext, Result};
use jiff::Timestamp;

use super::{
    backup::{PreAttemptFileBackup, RECORD_FILE},
    commit::{FileRollbackReport, MANIFEST_FILE, UndoableFileTransaction},
};
use crate::{
    util::{files, paths},
    workspace::directory::force_remove_directory_tree,
};

#[derive(Clone)]
pub struct TaskRunUndoStore {
    /// A real path.
    state_directory: PathBuf,
    /// The real paths that are hidden from every sandbox.
    hidden_paths: Vec<PathBuf>,
}

/// The data that a run has stored for undo.
pub enum UndoRecord {
    Commit(UndoableFileTransaction),
    Backup(PreAttemptFileBackup),
}

impl UndoRecord {
    pub fn list_affected_root_paths(&self) -> Vec<PathBuf> {
        match self {
            Self::Commit(commit) => commit.list_outermost_changed_paths(),
            Self::Backup(backup) => backup.list_backup_root_paths(),
        }
    }

    fn is_confirmed(&self) -> bool {
        match self {
            Self::Commit(commit) => commit.is_commit_confirmed(),
            Self::Backup(backup) => backup.is_backup_of_converged_run(),
        }
    }

    pub fn undo_file_changes(self) -> Result<FileRollbackReport> {
        match self {
            Self::Commit(commit) => commit.undo_if_files_unmodified(),
            Self::Backup(backup) => backup.into_commit()?.roll_back_file_changes(),
        }
    }
}

impl TaskRunUndoStore {
    pub fn new(state_directory: &Path, hidden_paths: Vec<PathBuf>) -> Self {
        Self {
            state_directory: paths::resolve_path_symlinks(state_directory),
            hidden_paths,
        }
    }

    pub fn locate_run_undo_directory(&self, run_id: &str) -> PathBuf {
        self.state_directory.join("undo").join(run_id)
    }

    /// Returns an unused path for a private view or an overlay probe.
    pub fn allocate_staging_directory_path(&self) -> Result<PathBuf> {
        let views = self.state_directory.join("views");
        files::create_private_directory(&views)
            .map(|()| views.join(crate::domain::ids::generate_short_id()))
    }

    /// Removes the views that a killed daemon has left. No run may be in progress.
    pub fn remove_leftover_staging_directories(&self) -> Result<()> {
        force_remove_directory_tree(&self.state_directory.join("views"))
            .context("Cannot remove old views")
    }

    pub fn load_undo_record(&self, run_id: &str) -> Result<Option<UndoRecord>> {
        let directory = self.locate_run_undo_directory(run_id);
        match UndoableFileTransaction::load_stored_commit(&directory)? {
            // A kill during `Backup::into_commit` leaves both records.
            Some(commit) => files::remove_path_recursively(&directory.join(RECORD_FILE))
                .map(|()| Some(UndoRecord::Commit(commit))),
            None => Ok(
                PreAttemptFileBackup::load_stored_backup(&directory, &self.hidden_paths)?
                    .map(UndoRecord::Backup),
            ),
        }
    }

    /// Returns the ids of the runs that have a record.
    pub fn list_undoable_runs(&self) -> Vec<String> {
        let has_record = |run_id: &String| {
            let directory = self.locate_run_undo_directory(run_id);
            [MANIFEST_FILE, RECORD_FILE]
                .iter()
                .any(|name| directory.join(name).exists())
        };
        self.list_stored_run_ids().filter(has_record).collect()
    }

    /// Returns the ids of the runs whose changes are neither confirmed nor rolled back.
    pub fn list_runs_needing_rollback(&self) -> Vec<String> {
        self.list_stored_run_ids()
            .filter(|run_id| self.run_needs_rollback(run_id))
            .collect()
    }

    /// Removes the directories of the runs before `cutoff`, except for unfinished runs.
    pub fn delete_expired_undo_data(&self, cutoff: Timestamp) -> Result<()> {
        for run_id in self.list_stored_run_ids() {
            let directory = self.locate_run_undo_directory(&run_id);
            let metadata = directory.symlink_metadata();
            if metadata.is_ok_and(|found| found.mtime() < cutoff.as_second())
                && !self.run_needs_rollback(&run_id)
            {
                force_remove_directory_tree(&directory)
                    .context("Cannot remove expired undo data")?;
            }
        }
        Ok(())
    }

    /// An unreadable record counts as unfinished, so that the run's backup is never deleted.
    fn run_needs_rollback(&self, run_id: &str) -> bool {
        let record = self.load_undo_record(run_id);
        !record.is_ok_and(|record| record.is_none_or(|record| record.is_confirmed()))
    }

    fn list_stored_run_ids(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(self.state_directory.join("undo"));
        let entries = entries.into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }
}
