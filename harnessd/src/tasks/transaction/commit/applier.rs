//! Moves each path of a commit from one state to the other, with one rename for each path.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    BACKUP_DIRECTORY, PathStateTransition, UndoableFileTransaction, run_fault_injection_hook,
};
use crate::{
    tasks::transaction::tree,
    workspace::directory::entry::{
        FilesystemNodeState, NoFollowDirectoryEntry, OWNER_RWX, copy_ownership_and_xattrs,
        nest_absolute_path_under, prefix_error_with_path,
    },
};

#[derive(Clone, Copy)]
pub(super) enum CommitOrRollback<'a> {
    /// With a function from a live path to the file that holds its new contents.
    Forward(&'a dyn Fn(&Path) -> PathBuf),
    Backward,
}

/// One pass over a commit's changes.
pub(super) struct FileChangeApplier<'a> {
    commit: &'a UndoableFileTransaction,
    direction: CommitOrRollback<'a>,
    pub preserved_directory: PathBuf,
}

impl<'a> FileChangeApplier<'a> {
    pub(super) fn new(
        commit: &'a UndoableFileTransaction,
        direction: CommitOrRollback<'a>,
    ) -> Self {
        let mut candidates = (1..).map(|number| commit.directory.join(format!("kept/{number}")));
        Self {
            commit,
            direction,
            preserved_directory: candidates.find(|path| !path.exists()).unwrap_or_default(),
        }
    }

    fn is_rollback(&self) -> bool {
        matches!(self.direction, CommitOrRollback::Backward)
    }

    /// Returns the source and target states of `change` for the direction of this pass.
    fn get_source_and_target_states<'c>(
        &self,
        change: &'c PathStateTransition,
    ) -> (&'c FilesystemNodeState, &'c FilesystemNodeState) {
        match self.direction {
            CommitOrRollback::Forward(_) => (&change.before, &change.after),
            CommitOrRollback::Backward => (&change.after, &change.before),
        }
    }

    /// Returns the indices of the changes whose path is in an unexpected state. A forward pass
    /// stops at the first such change. Adds the index of each started change to `attempted`.
    pub(super) fn apply_all_path_changes(
        &self,
        attempted: &mut BTreeSet<usize>,
    ) -> io::Result<Vec<usize>> {
        let changes = &self.commit.manifest.changes;
        for change in changes {
            self.update_directory_mode(change, |mode| mode | OWNER_RWX)?;
        }
        if self.is_rollback() {
            for (index, change) in changes.iter().enumerate() {
                self.remove_temporary_swap_files(index, change)?;
            }
        }
        let (deletions, others): (Vec<_>, Vec<_>) = (0..changes.len()).partition(|&index| {
            *self.get_source_and_target_states(&changes[index]).1 == FilesystemNodeState::Absent
        });
        let mut conflicts = Vec::new();
        for index in deletions.into_iter().rev().chain(others) {
            attempted.insert(index);
            let change = &changes[index];
            if !self
                .apply_single_path_change(index, change)
                .map_err(prefix_error_with_path(change.path()))?
            {
                conflicts.push(index);
                if !self.is_rollback() {
                    return Ok(conflicts);
                }
            }
        }
        let skipped = BTreeSet::from_iter(conflicts.iter().copied());
        for (index, change) in changes.iter().enumerate().rev() {
            if let (from, &FilesystemNodeState::Directory { mode }) =
                self.get_source_and_target_states(change)
            {
                if !from.is_directory() && !change.is_foreign && !skipped.contains(&index) {
                    tree::copy_directory_metadata(&self.locate_source(change), change.path());
                }
                self.update_directory_mode(change, |_| mode)?;
            }
        }
        let paths = changes.iter().map(|change| change.path().to_owned());
        tree::fsync_paths_and_parents(&paths.collect::<Vec<_>>()).map(|()| conflicts)
    }

    fn update_directory_mode(
        &self,
        change: &PathStateTransition,
        update: impl Fn(u32) -> u32,
    ) -> io::Result<()> {
        if !change.is_foreign
            && (change.before.is_directory() || change.after.is_directory())
            && let state @ FilesystemNodeState::Directory { mode } =
                FilesystemNodeState::read_node_state(change.path())?
            && (change.before.matches_actual_node_state(&state)
                || change.after.matches_actual_node_state(&state))
            && update(mode) != mode
        {
            run_fault_injection_hook();
            let entry = NoFollowDirectoryEntry::open(change.path())?;
            entry
                .set_permission_bits(update(mode))
                .map_err(prefix_error_with_path(change.path()))?;
        }
        Ok(())
    }

    /// Moves the path of `change` to the target state. Returns `false` if another process has
    /// changed the path.
    fn apply_single_path_change(
        &self,
        index: usize,
        change: &PathStateTransition,
    ) -> io::Result<bool> {
        use FilesystemNodeState::{Absent, Directory, File, Special};

        let (from, to) = self.get_source_and_target_states(change);
        run_fault_injection_hook();
        let Some(live) = NoFollowDirectoryEntry::open_if_parent_exists(change.path())? else {
            return Ok(self.is_rollback() && *to == Absent);
        };
        let actual = live.read_node_state()?;
        if change.is_foreign || !from.matches_actual_node_state(&actual) {
            return Ok(self.is_rollback() && to.matches_actual_node_state(&actual));
        }
        let temporary = self.to_temporary_entry(&live, index);
        // An update in place would also change the file's other hard links.
        let has_other_links = live
            .read_metadata()?
            .is_some_and(|metadata| cap_std::fs::MetadataExt::nlink(&metadata) > 1);
        let can_update_in_place =
            change.after_link.is_none() && (self.is_rollback() || !has_other_links);
        let is_updated = match (from, to) {
            (Directory { .. }, Directory { .. }) | (Absent, Absent | Special) => return Ok(true),
            (File { sha256: old, .. }, File { sha256: new, mode })
                if old == new && can_update_in_place =>
            {
                let modified = self
                    .open_replacement_contents_entry(change)?
                    .open_for_reading()?
                    .metadata()?
                    .modified()?;
                live.open_for_reading()?.set_modified(modified)?;
                return live.set_permission_bits(*mode).map(|()| true);
            }
            (Directory { .. }, _) if !live.list_child_names()?.is_empty() => return Ok(false),
            (_, Absent | Special) => {
                run_fault_injection_hook();
                map_error_kind_to_false(live.rename_no_replace(&temporary), ErrorKind::NotFound)?
                    && (is_displaced_file_unmodified(&temporary, from)? || {
                        map_error_kind_to_false(
                            temporary.rename_no_replace(&live),
                            ErrorKind::AlreadyExists,
                        )?;
                        false
                    })
            }
            (Absent, _) => {
                self.create_replacement_filesystem_node(&temporary, change, None)?;
                map_error_kind_to_false(
                    temporary.rename_no_replace(&live),
                    ErrorKind::AlreadyExists,
                )?
            }
            _ => {
                self.create_replacement_filesystem_node(
                    &temporary,
                    change,
                    from.is_file().then_some(&live),
                )?;
                map_error_kind_to_false(temporary.swap_paths_with(&live), ErrorKind::NotFound)?
                    && (is_displaced_file_unmodified(&temporary, from)? || {
                        map_error_kind_to_false(
                            temporary.swap_paths_with(&live),
                            ErrorKind::NotFound,
                        )?;
                        false
                    })
            }
        };
        run_fault_injection_hook();
        self.remove_temporary_swap_files(index, change)
            .map(|()| is_updated)
    }

    fn open_replacement_contents_entry(
        &self,
        change: &PathStateTransition,
    ) -> io::Result<NoFollowDirectoryEntry> {
        NoFollowDirectoryEntry::open(&self.locate_source(change))
    }

    fn locate_source(&self, change: &PathStateTransition) -> PathBuf {
        match self.direction {
            CommitOrRollback::Forward(locate_source) => locate_source(change.path()),
            CommitOrRollback::Backward => nest_absolute_path_under(
                &self.commit.directory.join(BACKUP_DIRECTORY),
                change.path(),
            ),
        }
    }

    /// Creates `temporary` as the hard link that `change` records. Returns `false` if there is
    /// none, or if a rollback cannot restore the link.
    fn create_recorded_link(
        &self,
        temporary: &NoFollowDirectoryEntry,
        change: &PathStateTransition,
    ) -> io::Result<bool> {
        let target = match self.direction {
            CommitOrRollback::Forward(_) => &change.after_link,
            CommitOrRollback::Backward => &change.before_link,
        };
        let Some(target) = target.as_deref().map(Path::new) else {
            return Ok(false);
        };
        let create_link = || {
            let entry = NoFollowDirectoryEntry::open(target)?;
            if entry.read_node_state()? != *self.get_source_and_target_states(change).1 {
                return Err(io::Error::other("the target of a hard link has changed"));
            }
            temporary.create_hard_link(&entry)
        };
        match create_link() {
            Err(_) if self.is_rollback() => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Creates the next state of `change` at `temporary`. A file inherits the owner, group, ACL and
    /// extended attributes of `replaced_file`.
    fn create_replacement_filesystem_node(
        &self,
        temporary: &NoFollowDirectoryEntry,
        change: &PathStateTransition,
        replaced_file: Option<&NoFollowDirectoryEntry>,
    ) -> io::Result<()> {
        match self.get_source_and_target_states(change).1 {
            FilesystemNodeState::Directory { mode } => {
                temporary.create_directory(mode | OWNER_RWX)?
            }
            FilesystemNodeState::Symlink(target) => temporary.create_symlink(target)?,
            FilesystemNodeState::Fifo { mode } => temporary.create_fifo(*mode)?,
            FilesystemNodeState::File { .. } if self.create_recorded_link(temporary, change)? => {}
            FilesystemNodeState::File { mode, .. } => {
                let source = self.open_replacement_contents_entry(change)?;
                let file = match temporary.copy_file_from(&source) {
                    // On a full disk, hard-link the backup file, which needs no space.
                    Err(error) if self.is_rollback() => {
                        temporary.create_hard_link(&source).map_err(|_| error)?;
                        temporary.open_for_reading()?
                    }
                    file => file?,
                };
                if let Some(replaced_file) = replaced_file {
                    temporary.set_permission_bits(0o600)?;
                    let inherited = replaced_file
                        .open_for_reading()
                        .and_then(|replaced| copy_ownership_and_xattrs(&replaced, &file));
                    if self.is_rollback() {
                        // With the old mtime, a build would reuse output from the agent's version.
                        file.set_modified(SystemTime::now())?;
                    } else {
                        inherited
                            .inspect_err(|_| drop(temporary.remove_file_or_empty_directory()))?;
                    }
                    file.sync_all()?;
                }
                temporary.set_permission_bits(*mode)?;
            }
            FilesystemNodeState::Absent | FilesystemNodeState::Special => {}
        }
        run_fault_injection_hook();
        Ok(())
    }

    fn to_temporary_entry(
        &self,
        live: &NoFollowDirectoryEntry,
        index: usize,
    ) -> NoFollowDirectoryEntry {
        let run_id = self.commit.directory.file_name().unwrap_or_default();
        live.to_sibling_entry(format!(".harnessd-{}-{index}", run_id.display()))
    }

    /// Removes the displaced or unused temporary entries of `update_path`. A file is moved to
    /// `preserved_directory`, unless a copy is known to exist.
    fn remove_temporary_swap_files(
        &self,
        index: usize,
        change: &PathStateTransition,
    ) -> io::Result<()> {
        let Some(live) = NoFollowDirectoryEntry::open_if_parent_exists(change.path())? else {
            return Ok(());
        };
        let temporary = self.to_temporary_entry(&live, index);
        for entry in [temporary.to_swap_temporary_entry(), temporary] {
            let state = entry.read_node_state()?;
            let is_agent_version = state == change.after && state != change.before;
            if state.is_file() && is_agent_version && self.is_rollback() {
                // A full disk must not stop the rollback.
                self.preserve_displaced_file(&entry, change.path()).ok();
            } else if state.is_file() && ![&change.before, &change.after].contains(&&state) {
                self.preserve_displaced_file(&entry, change.path())?;
            }
            map_error_kind_to_false(
                entry.remove_file_or_empty_directory(),
                ErrorKind::DirectoryNotEmpty,
            )?;
        }
        Ok(())
    }

    /// Moves or copies the file `entry`, which is a version of `path`, to `preserved_directory`.
    pub(super) fn preserve_displaced_file(
        &self,
        entry: &NoFollowDirectoryEntry,
        path: &Path,
    ) -> io::Result<()> {
        let mut preserved_path = nest_absolute_path_under(&self.preserved_directory, path);
        preserved_path
            .parent()
            .map(fs::create_dir_all)
            .transpose()?;
        while preserved_path.symlink_metadata().is_ok() {
            preserved_path.as_mut_os_string().push("~");
        }
        let preserved = NoFollowDirectoryEntry::open(&preserved_path)?;
        entry
            .rename_no_replace(&preserved)
            .or_else(|_| preserved.copy_file_from(entry).map(drop))
    }
}

/// Whether `displaced`, just renamed from the live path, is in the state `expected`. Checking after
/// the rename leaves no window in which a concurrent save could be overwritten.
fn is_displaced_file_unmodified(
    displaced: &NoFollowDirectoryEntry,
    expected: &FilesystemNodeState,
) -> io::Result<bool> {
    run_fault_injection_hook();
    Ok(
        expected.matches_actual_node_state(&displaced.read_node_state()?)
            && displaced.list_child_names()?.is_empty(),
    )
}

/// Returns whether `result` is `Ok`, and propagates any error whose kind is not `tolerated_kind`.
fn map_error_kind_to_false(result: io::Result<()>, tolerated_kind: ErrorKind) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == tolerated_kind => Ok(false),
        result => result.map(|()| true),
    }
}
