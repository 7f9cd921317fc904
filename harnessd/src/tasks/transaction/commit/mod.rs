//! Applies a change list to the live tree, and rolls the changes back.
//!
//! A run's directory holds `before/`, with a copy of each replaced file under the file's absolute
//! path, and `commit.json`, which is written once the copies are durable. Each path changes by one
//! rename, so after a kill the path is in the old or the new state; a path in any other state was
//! changed by another process, and is skipped. A rollback is therefore idempotent. A rollback moves
//! the files that are replaced to `kept/N/`.

mod applier;

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorContext, Result};
use serde::{Deserialize, Serialize};

use self::applier::{CommitOrRollback, FileChangeApplier};
use super::tree;
use crate::{
    tasks::definition::deadline::TaskRunDeadline,
    util::files,
    workspace::directory::{
        entry::{FilesystemNodeState, NoFollowDirectoryEntry, OWNER_RWX, nest_absolute_path_under},
        force_remove_directory_tree,
    },
};

pub const MANIFEST_FILE: &str = "commit.json";
pub const BACKUP_DIRECTORY: &str = "before";

/// One path's state before and after a commit. The JSON encoding is a stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathStateTransition {
    /// A real path.
    path: OsString,
    before: FilesystemNodeState,
    after: FilesystemNodeState,
    /// Whether another process may have made the change. A rollback skips foreign changes.
    #[serde(default)]
    is_foreign: bool,
    /// A real path with which the file shares an inode, before and after the commit.
    #[serde(default)]
    before_link: Option<OsString>,
    #[serde(default)]
    after_link: Option<OsString>,
}

/// The contents of `commit.json`. The JSON encoding is a stored format.
#[derive(Serialize, Deserialize)]
struct FileTransactionManifest {
    /// While `false`, recovery rolls the changes back.
    is_confirmed: bool,
    /// Sorted by path.
    changes: Vec<PathStateTransition>,
}

pub struct UndoableFileTransaction {
    directory: PathBuf,
    manifest: FileTransactionManifest,
}

pub enum FileCommitOutcome {
    Committed(UndoableFileTransaction),
    /// Another process has changed or opened one of the paths, so the live tree is unchanged.
    Conflict(Error),
}

#[derive(Default)]
pub struct FileRollbackReport {
    pub restored: Vec<PathBuf>,
    /// Paths that the commit had created.
    pub removed: Vec<PathBuf>,
    /// Paths that another process has changed since the commit, and that the rollback did not
    /// modify.
    pub skipped: Vec<PathBuf>,
    /// Holds the version of each file that is not in the live tree, if any was preserved.
    pub preserved_directory: Option<PathBuf>,
}

#[cfg(test)]
thread_local! {
    /// Runs between a commit's file operations, to simulate a concurrent writer or a kill.
    pub static FAULT_HOOK: std::cell::RefCell<Box<dyn FnMut()>> =
        std::cell::RefCell::new(Box::new(|| ()));
}

fn run_fault_injection_hook() {
    #[cfg(test)]
    FAULT_HOOK.with_borrow_mut(|hook| hook());
}

impl PathStateTransition {
    pub fn new(path: &Path, before: FilesystemNodeState, after: FilesystemNodeState) -> Self {
        Self {
            path: path.into(),
            before,
            after,
            is_foreign: false,
            before_link: None,
            after_link: None,
        }
    }

    pub fn with_hard_links(self, before: Option<PathBuf>, after: Option<PathBuf>) -> Self {
        Self {
            before_link: before.map(Into::into),
            after_link: after.map(Into::into),
            ..self
        }
    }

    pub fn into_external_change(self) -> Self {
        Self {
            is_foreign: true,
            ..self
        }
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    /// Whether this entry only records the mode of a read-only directory with a changed child.
    fn is_directory_mode_only_entry(&self) -> bool {
        self.before.is_directory() && self.before == self.after
    }
}

impl UndoableFileTransaction {
    /// `directory` is the run's directory in the undo store. Nothing is written yet.
    pub fn new(directory: PathBuf, mut changes: Vec<PathStateTransition>) -> Self {
        let paths: BTreeSet<_> = changes
            .iter()
            .map(|change| change.path().to_owned())
            .collect();
        let parents: BTreeSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
        for parent in parents
            .into_iter()
            .filter(|parent| !paths.contains(*parent))
        {
            if let Ok(state @ FilesystemNodeState::Directory { mode }) =
                FilesystemNodeState::read_node_state(parent)
                && mode & OWNER_RWX != OWNER_RWX
            {
                changes.push(PathStateTransition::new(parent, state.clone(), state));
            }
        }
        changes.sort_by(|left, right| left.path().cmp(right.path()));
        let manifest = FileTransactionManifest {
            is_confirmed: false,
            changes,
        };
        Self {
            directory,
            manifest,
        }
    }

    /// Returns the commit stored in `directory`, if there is one.
    pub fn load_stored_commit(directory: &Path) -> Result<Option<Self>> {
        let file = directory.join(MANIFEST_FILE);
        let manifest = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        Ok(Some(Self {
            manifest: manifest.context(format_args!("Cannot read {}", file.display()))?,
            directory: directory.into(),
        }))
    }

    pub fn is_commit_confirmed(&self) -> bool {
        self.manifest.is_confirmed
    }

    pub fn list_path_changes(&self) -> impl Iterator<Item = &PathStateTransition> {
        let changes = self.manifest.changes.iter();
        changes.filter(|change| !change.is_directory_mode_only_entry())
    }

    /// Returns the outermost changed paths.
    pub fn list_outermost_changed_paths(&self) -> Vec<PathBuf> {
        tree::retain_outermost_paths(
            self.list_path_changes()
                .map(|change| change.path().into())
                .collect(),
        )
    }

    /// Returns the size of the backup, as counted against `limits.undo-bytes`.
    pub fn measure_backup_bytes(&self) -> u64 {
        let sizes = self
            .list_path_changes()
            .filter(|change| change.before != FilesystemNodeState::Absent);
        sizes
            .filter_map(|change| change.path().symlink_metadata().ok())
            .map(|metadata| metadata.len() + tree::PATH_OVERHEAD_BYTES)
            .sum()
    }

    /// Backs up the files to be replaced, and applies the changes. `locate_source` maps a live path
    /// to the file with the new contents. `find_conflict` runs after the backup.
    ///
    /// The commit stays unconfirmed. After a conflict or an error, the live tree is unchanged.
    pub fn apply_changes_to_live_files(
        mut self,
        locate_source: &dyn Fn(&Path) -> PathBuf,
        find_conflict: &dyn Fn(&Self) -> Option<PathBuf>,
        deadline: &TaskRunDeadline,
    ) -> Result<FileCommitOutcome> {
        if self.manifest.changes.is_empty() {
            return Ok(FileCommitOutcome::Committed(self));
        }
        let saved = self.back_up_replaced_files(deadline);
        let conflict = match find_conflict(&self) {
            Some(path) => Some(build_file_conflict_error(
                &path,
                "changed during the attempt",
            )),
            None => self.check_not_open_for_writing().err(),
        };
        if let Some(conflict) = conflict {
            return self
                .remove_undo_data()
                .map(|()| FileCommitOutcome::Conflict(conflict));
        }
        if let Err(problem) = saved.and_then(|()| self.write_commit_manifest()) {
            return self.remove_undo_data().and(Err(problem));
        }
        let mut attempted = BTreeSet::new();
        let pass = FileChangeApplier::new(&self, CommitOrRollback::Forward(locate_source));
        let result = match pass.apply_all_path_changes(&mut attempted) {
            Ok(conflicts) if conflicts.is_empty() => return Ok(FileCommitOutcome::Committed(self)),
            Ok(conflicts) => {
                attempted.remove(&conflicts[0]);
                let path = self.manifest.changes[conflicts[0]].path();
                Ok(FileCommitOutcome::Conflict(build_file_conflict_error(
                    path,
                    "changed during the attempt",
                )))
            }
            Err(error) => Err(Error::failed(format!(
                "Cannot commit the attempt, so nothing was changed: {error}"
            ))),
        };
        for (index, change) in self.manifest.changes.iter_mut().enumerate() {
            change.is_foreign = !attempted.contains(&index) && !change.before.is_directory();
        }
        self.roll_back_file_changes().and(result)
    }

    /// Marks the commit as permanent, so that recovery does not roll the changes back.
    pub fn mark_commit_permanent(&mut self) -> Result<()> {
        if self.manifest.changes.is_empty() {
            return Ok(());
        }
        self.manifest.is_confirmed = true;
        self.write_commit_manifest()
    }

    /// Rolls back on the owner's request. Fails if a path of a confirmed commit has changed since.
    pub fn undo_if_files_unmodified(mut self) -> Result<FileRollbackReport> {
        if self.manifest.is_confirmed {
            let paths =
                BTreeSet::from_iter(self.list_path_changes().map(PathStateTransition::path));
            let has_changed = |change: &&PathStateTransition| {
                let state = FilesystemNodeState::read_node_state(change.path());
                let has_parent = change
                    .path()
                    .parent()
                    .is_some_and(|parent| paths.contains(parent))
                    || NoFollowDirectoryEntry::open(change.path()).is_ok();
                !has_parent
                    || !state.is_ok_and(|state| change.after.matches_actual_node_state(&state))
            };
            if let Some(change) = self.list_path_changes().find(has_changed) {
                return Err(build_stale_undo_error(change.path(), &self.directory));
            }
            self.check_not_open_for_writing()
                .map_err(|error| error.with_kind(harness_proto::ErrorCategory::Busy))?;
            self.manifest.is_confirmed = false;
            self.write_commit_manifest()?;
        }
        self.roll_back_file_changes()
    }

    /// Restores each path that is unchanged since the commit. After an error, the manifest remains
    /// for the next recovery.
    pub fn roll_back_file_changes(self) -> Result<FileRollbackReport> {
        let pass = FileChangeApplier::new(&self, CommitOrRollback::Backward);
        let backup_directory = self.directory.join(BACKUP_DIRECTORY);
        let conflicts = pass
            .apply_all_path_changes(&mut BTreeSet::new())
            .context("Cannot roll back every change")
            .map_err(|error| error.with_hint(format_backup_location_hint(&self.directory)))?;
        let conflicts = BTreeSet::from_iter(conflicts);
        let mut report = FileRollbackReport::default();
        for (index, change) in self.manifest.changes.iter().enumerate() {
            let list = match change.before {
                _ if change.is_directory_mode_only_entry() => continue,
                _ if conflicts.contains(&index) => &mut report.skipped,
                FilesystemNodeState::Absent => &mut report.removed,
                _ => &mut report.restored,
            };
            list.push(change.path().into());
        }
        for path in &report.skipped {
            let saved = NoFollowDirectoryEntry::open_if_parent_exists(&nest_absolute_path_under(
                &backup_directory,
                path,
            ));
            if let Ok(Some(saved)) = saved
                && saved
                    .read_metadata()
                    .is_ok_and(|found| found.is_some_and(|metadata| metadata.is_file()))
            {
                let preserved = pass.preserve_displaced_file(&saved, path);
                preserved.context(format_args!("Cannot keep the backup of {}", path.display()))?;
            }
        }
        report.preserved_directory =
            Some(pass.preserved_directory).filter(|preserved| preserved.exists());
        self.remove_undo_data().map(|()| report)
    }

    pub fn write_commit_manifest(&self) -> Result<()> {
        let json = serde_json::to_vec(&self.manifest).context("Cannot encode the commit")?;
        run_fault_injection_hook();
        files::write_file_durably(&self.directory.join(MANIFEST_FILE), json)
    }

    fn back_up_replaced_files(&self, deadline: &TaskRunDeadline) -> Result<()> {
        files::create_private_directory(&self.directory)?;
        let backup_directory = self.directory.join(BACKUP_DIRECTORY);
        let mut saved_paths = Vec::new();
        for change in self
            .list_path_changes()
            .filter(|change| change.before.is_file())
        {
            deadline.check_deadline_not_expired()?;
            let saved = nest_absolute_path_under(&backup_directory, change.path());
            let copy = || {
                saved.parent().map(fs::create_dir_all).transpose()?;
                NoFollowDirectoryEntry::open(&saved)?
                    .copy_file_from(&NoFollowDirectoryEntry::open(change.path())?)
            };
            copy().context(format_args!(
                "Nothing was changed, since {} cannot be saved",
                change.path().display()
            ))?;
            saved_paths.push(saved);
            run_fault_injection_hook();
        }
        let is_removed_directory = |change: &&PathStateTransition| {
            change.before.is_directory() && !change.after.is_directory()
        };
        for change in self
            .manifest
            .changes
            .iter()
            .rev()
            .filter(is_removed_directory)
        {
            let saved = nest_absolute_path_under(&backup_directory, change.path());
            fs::create_dir_all(&saved).context("Cannot save a directory's attributes")?;
            tree::copy_directory_metadata(change.path(), &saved);
        }
        tree::fsync_paths_and_parents(&saved_paths).context("Cannot save the replaced files")
    }

    /// Fails if a process has a replaced file open for writing, because later writes to that
    /// descriptor would be lost.
    fn check_not_open_for_writing(&self) -> Result<()> {
        use std::os::unix::fs::MetadataExt;

        let replaced: BTreeSet<_> = self
            .list_path_changes()
            .map(PathStateTransition::path)
            .collect();
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let descriptors = processes
            .filter(|process| process.file_name().as_encoded_bytes()[0].is_ascii_digit())
            .flat_map(|process| {
                fs::read_dir(process.path().join("fd"))
                    .into_iter()
                    .flatten()
            })
            .flatten();
        for descriptor in descriptors {
            if let Ok(target) = fs::read_link(descriptor.path())
                && replaced.contains(&*target)
                && descriptor
                    .metadata()
                    .is_ok_and(|link| link.mode() & 0o200 != 0)
            {
                return Err(build_file_conflict_error(
                    &target,
                    "is open for writing in another process",
                )
                .with_hint("Stop that process, and try again."));
            }
        }
        Ok(())
    }

    fn remove_undo_data(self) -> Result<()> {
        run_fault_injection_hook();
        files::remove_path_recursively(&self.directory.join(MANIFEST_FILE))?;
        force_remove_directory_tree(&self.directory.join(BACKUP_DIRECTORY))
            .context("Cannot remove the saved files")?;
        // The removal fails, as intended, if the directory contains `kept/`.
        fs::remove_dir(&self.directory).ok();
        Ok(())
    }
}

/// The error for a conflict. `predicate` completes a sentence that starts with `path`.
pub fn build_file_conflict_error(path: &Path, predicate: &str) -> Error {
    Error::action_required(format!(
        "Conflict: {} {predicate}, so nothing was changed",
        path.display()
    ))
    .with_hint("Run the task again.")
}

/// The error for an undo of the run in `directory`, after `path` has changed.
pub fn build_stale_undo_error(path: &Path, directory: &Path) -> Error {
    let path = path.display();
    Error::busy(format!(
        "{path} has changed since that run, so nothing was undone"
    ))
    .with_hint(format_backup_location_hint(directory))
}

fn format_backup_location_hint(directory: &Path) -> String {
    let backup_directory = directory.join(BACKUP_DIRECTORY);
    format!(
        "The earlier files are under {}.",
        backup_directory.display()
    )
}
