//! A full backup, for an attempt that writes in place. Version 0.2.0 stored every attempt this way.
//!
//! `before/` holds a copy of each root under the root's absolute path, and `record.json` is written
//! once the copy is durable. Comparing the copy with the live tree converts the backup to a commit.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs,
    io::{self, ErrorKind},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use harness_proto::{ErrorContext, Result};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::{
    commit::{self, BACKUP_DIRECTORY, PathStateTransition, UndoableFileTransaction},
    tree,
};
use crate::{
    tasks::definition::deadline::TaskRunDeadline,
    util::{files, sha256::Sha256Hasher},
    workspace::directory::{
        entry::{
            FilesystemNodeState, NoFollowDirectoryEntry, OWNER_RWX, list_child_names,
            nest_absolute_path_under,
        },
        force_remove_directory_tree,
    },
};

pub const RECORD_FILE: &str = "record.json";
/// The interval at which an attempt updates the modification time of `record.json`. After a crash,
/// a change later than the last heartbeat is not attributed to the agent.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The target of the symlink that a backup has for each omitted path.
const OMITTED_MARKER: &str = "(not saved by harnessd)";

#[derive(Clone)]
pub struct PreAttemptFileBackup {
    directory: PathBuf,
    hidden_paths: Vec<PathBuf>,
    record: BackupManifest,
    /// After a crash, the last second in which the attempt could have changed anything.
    crash_second: Option<i64>,
}

/// The contents of `record.json`. The JSON encoding is a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct BackupManifest {
    /// Real paths, none under another. A root that is missing from the copy did not exist.
    roots: Vec<OsString>,
    /// Written by 0.2.0: if set, only changes to these paths are the agent's.
    edited: Option<Vec<OsString>>,
    state: BackupState,
}

/// The JSON encoding is a stored format.
#[derive(Clone, Serialize, Deserialize)]
enum BackupState {
    Attempt,
    /// Written by 0.2.0, with the digest of each root at the end of the run.
    Converged {
        digests: Vec<String>,
    },
}

impl PreAttemptFileBackup {
    /// Copies the real paths `roots`, which need not exist, to the run's `directory`.
    pub fn create_full_backup(
        directory: PathBuf,
        roots: &[PathBuf],
        hidden_paths: &[PathBuf],
        deadline: &TaskRunDeadline,
    ) -> Result<Self> {
        let widen_to_first_missing = |root: &PathBuf| {
            let missing = root
                .ancestors()
                .take_while(|path| path.symlink_metadata().is_err());
            missing.last().unwrap_or(root).to_owned()
        };
        let roots =
            tree::retain_outermost_paths(roots.iter().map(widen_to_first_missing).collect());
        let backup_directory = directory.join(BACKUP_DIRECTORY);
        let record = BackupManifest {
            roots: roots.iter().map(Into::into).collect(),
            edited: None,
            state: BackupState::Attempt,
        };
        let save = || {
            for root in &roots {
                let target = nest_absolute_path_under(&backup_directory, root);
                files::create_private_directory(target.parent().unwrap_or(&target))?;
                let mark_omitted = |path: &Path, _| symlink(OMITTED_MARKER, path);
                tree::copy_directory_tree(root, &target, hidden_paths, deadline, mark_omitted)?;
            }
            let copies = WalkDir::new(&backup_directory).into_iter().flatten();
            tree::fsync_paths_and_parents(&Vec::from_iter(
                copies.map(walkdir::DirEntry::into_path),
            ))
            .context("Cannot save the backup")?;
            let json = serde_json::to_vec(&record).context("Cannot encode the backup's record")?;
            files::write_file_durably(&directory.join(RECORD_FILE), json)
        };
        save().inspect_err(|_| drop(force_remove_directory_tree(&backup_directory)))?;
        Ok(Self {
            directory,
            hidden_paths: hidden_paths.into(),
            record,
            crash_second: None,
        })
    }

    /// Returns the backup stored in `directory`, if there is one.
    pub fn load_stored_backup(directory: &Path, hidden_paths: &[PathBuf]) -> Result<Option<Self>> {
        let file = directory.join(RECORD_FILE);
        let read = || {
            let record: BackupManifest = serde_json::from_slice(&fs::read(&file)?)?;
            let last_second =
                fs::metadata(&file)?.mtime() + 2 * HEARTBEAT_INTERVAL.as_secs().cast_signed();
            io::Result::Ok(Self {
                directory: directory.into(),
                hidden_paths: hidden_paths.into(),
                crash_second: matches!(record.state, BackupState::Attempt).then_some(last_second),
                record,
            })
        };
        match read() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            backup => backup
                .map(Some)
                .context(format_args!("Cannot read {}", file.display())),
        }
    }

    pub fn is_backup_of_converged_run(&self) -> bool {
        matches!(self.record.state, BackupState::Converged { .. })
    }

    pub fn list_backup_root_paths(&self) -> Vec<PathBuf> {
        self.record.roots.iter().map(Into::into).collect()
    }

    pub fn touch_backup_heartbeat(&self) -> Result<()> {
        let record = fs::File::options()
            .write(true)
            .open(self.directory.join(RECORD_FILE));
        let updated = record.and_then(|record| record.set_modified(SystemTime::now()));
        updated.context("Cannot update the time of the backup's record")
    }

    /// Returns the differences from the live tree as an applied, unconfirmed commit. Refuses a
    /// converged record whose roots have changed since.
    pub fn into_commit(self) -> Result<UndoableFileTransaction> {
        let roots = self.list_backup_root_paths();
        if let BackupState::Converged { digests } = &self.record.state {
            for (root, expected) in roots.iter().zip(digests) {
                let mut hasher = Sha256Hasher::default();
                // As in 0.2.0, the digest of an unreadable tree covers the entries before the
                // error.
                self.hash_tree_in_legacy_format(root, &mut hasher).ok();
                if hasher.into_hex() != *expected {
                    return Err(commit::build_stale_undo_error(root, &self.directory));
                }
            }
        }
        let mut changes = Vec::new();
        for root in &roots {
            let compared = self.collect_changes_since_backup(root, &mut changes);
            compared.context("Cannot compare the backup with the live files")?;
        }
        let backup_directory = self.directory.join(BACKUP_DIRECTORY);
        let required_paths: BTreeSet<_> = changes
            .iter()
            .map(|change| nest_absolute_path_under(&backup_directory, change.path()))
            .collect();
        let commit = UndoableFileTransaction::new(self.directory.clone(), changes);
        if !required_paths.is_empty() {
            commit.write_commit_manifest()?;
        }
        files::remove_path_recursively(&self.directory.join(RECORD_FILE))?;
        prune_unneeded_backup_files(&backup_directory, &required_paths)
            .context("Cannot prune the backup")?;
        Ok(commit)
    }

    fn collect_changes_since_backup(
        &self,
        path: &Path,
        changes: &mut Vec<PathStateTransition>,
    ) -> io::Result<()> {
        let saved_path = nest_absolute_path_under(&self.directory.join(BACKUP_DIRECTORY), path);
        let before = FilesystemNodeState::read_node_state(&saved_path)?;
        if before == FilesystemNodeState::Symlink(OMITTED_MARKER.into())
            || self.hidden_paths.contains(&path.into())
        {
            return Ok(());
        }
        let after = FilesystemNodeState::read_node_state(path)?;
        if before != after {
            let is_agent_change =
                after == FilesystemNodeState::Absent || self.could_be_agent_change(path);
            let change = PathStateTransition::new(path, before, after);
            changes.push(match is_agent_change {
                true => change,
                false => change.into_external_change(),
            });
        }
        for name in list_child_names(&saved_path)?.union(&list_child_names(path)?) {
            self.collect_changes_since_backup(&path.join(name), changes)?;
        }
        Ok(())
    }

    fn could_be_agent_change(&self, path: &Path) -> bool {
        let is_edited = |edited: &Vec<OsString>| edited.iter().any(|file| path.starts_with(file));
        let change_second = path
            .symlink_metadata()
            .map_or(0, |metadata| metadata.ctime());
        self.record.edited.as_ref().is_none_or(is_edited)
            && self
                .crash_second
                .is_none_or(|second| change_second <= second)
    }

    /// Hashes the tree at `path` in the digest format of 0.2.0's converged records.
    fn hash_tree_in_legacy_format(&self, path: &Path, hasher: &mut Sha256Hasher) -> io::Result<()> {
        let entry = NoFollowDirectoryEntry::open(path)?;
        if tree::is_excluded_from_copy(path, &self.hidden_paths) {
            return Ok(());
        }
        hasher.update(path.as_os_str().as_bytes());
        match entry.read_metadata()? {
            None => hasher.update("\0absent\0"),
            Some(metadata) if metadata.is_symlink() => {
                let target = fs::read_link(path)?;
                hasher.update([b"\0link ", target.as_os_str().as_bytes(), b"\0"].concat());
            }
            Some(metadata) => {
                let mode = cap_std::fs::MetadataExt::mode(&metadata) & 0o7777;
                if metadata.is_file() {
                    hasher.update(format!("\0file {mode} {}\0", metadata.len()));
                    entry.hash_file_contents(hasher)?;
                } else if metadata.is_dir() {
                    hasher.update(format!("\0folder {mode}\0"));
                } else {
                    hasher.update("\0special\0");
                }
            }
        }
        let mut names = entry.list_child_names()?.into_iter();
        names.try_for_each(|name| self.hash_tree_in_legacy_format(&path.join(name), hasher))
    }
}

/// Removes the tree at `path`, except for `required_paths` and the ancestors of each.
fn prune_unneeded_backup_files(path: &Path, required_paths: &BTreeSet<PathBuf>) -> io::Result<()> {
    let next_required = required_paths.range(path.to_owned()..).next();
    if !next_required.is_some_and(|next| next.starts_with(path)) {
        return force_remove_directory_tree(path);
    }
    if path
        .symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir())
    {
        fs::set_permissions(path, fs::Permissions::from_mode(OWNER_RWX))?;
    }
    let mut names = list_child_names(path)?.into_iter();
    names.try_for_each(|name| prune_unneeded_backup_files(&path.join(name), required_paths))
}
