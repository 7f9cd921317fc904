//! A private view of the reach: an overlay or a copy of each root, mounted in the sandbox at the
//! root's path. Dropping the view discards all changes.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use harness_proto::{Error, ErrorContext, Result};
use jiff::Timestamp;

use super::{
    commit::{FileCommitOutcome, PathStateTransition, UndoableFileTransaction},
    snapshot::{
        ChangedPaths, FileChangeKind, FileMetadataFingerprint, FileMetadataSnapshot,
        has_file_changed_since,
    },
    tree,
};
use crate::{
    sandbox::launcher::overlay::{OverlayFsMount, SubstituteMountSource},
    tasks::definition::deadline::TaskRunDeadline,
    util::{log, paths},
    workspace::directory::{
        entry::{
            FilesystemNodeState, NoFollowDirectoryEntry, list_child_names, prefix_error_with_path,
        },
        force_remove_directory_tree,
    },
};

/// File times come from a clock that lags by up to one scheduler tick, which is at most 10 ms.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(12);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StagingLayerKind {
    Overlay,
    Copy,
}

enum StagingLayerStorage {
    Overlay(OverlayFsMount),
    /// Holds the snapshot of the copy, captured before the attempt.
    Copy(FileMetadataSnapshot),
}

struct StagedRootLayer {
    root: PathBuf,
    /// The host path of the attempt's version of `root`.
    staged_root: PathBuf,
    storage: StagingLayerStorage,
}

pub struct StagedFilesystemView {
    directory: PathBuf,
    layers: Vec<StagedRootLayer>,
    hidden_paths: Vec<PathBuf>,
    /// A live path modified at or after this time conflicts with the attempt's change to that path.
    start_time: Timestamp,
    /// The changed paths of the last scan, each with the fingerprint of the staged version.
    changes: BTreeMap<PathBuf, (FileChangeKind, Option<FileMetadataFingerprint>)>,
    /// The live fingerprint of each changed path, read by the first scan that found the change.
    live_fingerprints: BTreeMap<PathBuf, Option<FileMetadataFingerprint>>,
}

impl StagedFilesystemView {
    /// Creates a view of `roots` in `directory`. No root may be under another.
    pub fn create_staged_view(
        directory: PathBuf,
        roots: &[(PathBuf, StagingLayerKind)],
        hidden_paths: &[PathBuf],
        deadline: &TaskRunDeadline,
    ) -> Result<Self> {
        let mut view = Self {
            directory,
            layers: Vec::new(),
            hidden_paths: hidden_paths.into(),
            start_time: Timestamp::now(),
            changes: BTreeMap::new(),
            live_fingerprints: BTreeMap::new(),
        };
        std::thread::sleep(FILE_CLOCK_LAG);
        fs::create_dir(&view.directory).context("Cannot create the private view")?;
        for (index, (root, kind)) in roots.iter().enumerate() {
            let path = view.directory.join(index.to_string());
            let (staged_root, storage) = match kind {
                StagingLayerKind::Overlay => {
                    let overlay =
                        OverlayFsMount::create(&path, root).context("Cannot create an overlay")?;
                    (
                        overlay.upper_directory(),
                        StagingLayerStorage::Overlay(overlay),
                    )
                }
                StagingLayerKind::Copy => {
                    tree::copy_directory_tree(
                        root,
                        &path,
                        hidden_paths,
                        deadline,
                        create_mount_point,
                    )?;
                    std::thread::sleep(FILE_CLOCK_LAG);
                    let snapshot = FileMetadataSnapshot::capture_metadata_snapshot(
                        std::slice::from_ref(&path),
                        &[],
                        deadline,
                    )?;
                    (path, StagingLayerStorage::Copy(snapshot))
                }
            };
            view.layers.push(StagedRootLayer {
                root: root.clone(),
                staged_root,
                storage,
            });
        }
        Ok(view)
    }

    /// Returns each root, with the source that a sandbox must mount at that root.
    pub fn list_mount_sources(&self) -> Vec<(PathBuf, SubstituteMountSource)> {
        let to_source = |layer: &StagedRootLayer| match &layer.storage {
            StagingLayerStorage::Overlay(overlay) => {
                SubstituteMountSource::Overlay(overlay.clone())
            }
            StagingLayerStorage::Copy(_) => SubstituteMountSource::Path(layer.staged_root.clone()),
        };
        Vec::from_iter(
            self.layers
                .iter()
                .map(|layer| (layer.root.clone(), to_source(layer))),
        )
    }

    /// Scans the view, and returns the paths that have changed since the previous scan.
    pub fn scan_newly_changed_paths(&mut self, deadline: &TaskRunDeadline) -> Result<ChangedPaths> {
        let mut changed_paths = Vec::new();
        for layer in &self.layers {
            match &layer.storage {
                StagingLayerStorage::Overlay(_) => {
                    collect_overlay_upper_changes(
                        &layer.staged_root,
                        &layer.root,
                        false,
                        &mut changed_paths,
                    )
                    .context("Cannot list the attempt's changes")?;
                }
                StagingLayerStorage::Copy(snapshot) => {
                    let (changes, _) = snapshot.find_paths_changed_since_snapshot(deadline)?;
                    let to_live = |(path, kind): (PathBuf, _)| {
                        (
                            replace_path_prefix(&path, &layer.staged_root, &layer.root),
                            kind,
                        )
                    };
                    changed_paths.extend(changes.into_iter().map(to_live));
                }
            }
        }
        // The mount points that mask the hidden paths are empty.
        let is_hidden_write = |path: &&PathBuf| {
            let staged = self.locate_staged_path(path).symlink_metadata();
            paths::is_path_under_any_root(path, &self.hidden_paths)
                && staged.is_ok_and(|metadata| !metadata.is_dir() && metadata.len() > 0)
        };
        if let Some(path) = changed_paths
            .iter()
            .map(|(path, _)| path)
            .find(is_hidden_write)
        {
            return Err(Error::action_required(format!(
                "The attempt wrote {}, which no agent may change",
                path.display()
            )));
        }
        changed_paths.retain(|(path, _)| !paths::is_path_under_any_root(path, &self.hidden_paths));
        changed_paths.sort();
        let mut current = BTreeMap::new();
        for (path, kind) in changed_paths.into_iter().rev() {
            // In a copy, bubblewrap creates the parent directories of the masked hidden paths.
            let next_path = current.keys().next();
            let has_changed_child = next_path.is_some_and(|next: &PathBuf| next.starts_with(&path));
            let staged_path = self.locate_staged_path(&path);
            if kind == FileChangeKind::Created
                && !has_changed_child
                && staged_path.is_dir()
                && self
                    .hidden_paths
                    .iter()
                    .any(|masked| masked.starts_with(&path))
            {
                continue;
            }
            let live = FileMetadataFingerprint::read_file_fingerprint(&path);
            self.live_fingerprints.entry(path.clone()).or_insert(live);
            let staged = FileMetadataFingerprint::read_file_fingerprint(&staged_path)
                .filter(|_| kind != FileChangeKind::Deleted);
            current.insert(path, (kind, staged));
        }
        let previous = std::mem::replace(&mut self.changes, current);
        let updated = self.changes.iter().filter_map(|(path, change)| {
            let kind = match (previous.get(path), change.0) {
                (Some(earlier), _) if earlier == change => return None,
                (None, kind) | (_, kind @ FileChangeKind::Deleted) => kind,
                (Some((FileChangeKind::Deleted, _)), _) => FileChangeKind::Created,
                _ => FileChangeKind::Modified,
            };
            Some((path.clone(), kind))
        });
        let reverted_paths = previous
            .keys()
            .filter(|path| !self.changes.contains_key(*path));
        let reverted_paths = reverted_paths.map(|path| (path.clone(), FileChangeKind::Deleted));
        Ok(updated.chain(reverted_paths).collect())
    }

    pub fn list_changed_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.changes.keys()
    }

    /// Returns the changes of the last scan as a commit, for the run's undo `directory`.
    pub fn build_commit_from_staged_changes(
        &self,
        directory: PathBuf,
        deadline: &TaskRunDeadline,
    ) -> Result<UndoableFileTransaction> {
        let mut entries = Vec::new();
        for (path, (kind, _)) in &self.changes {
            deadline.check_deadline_not_expired()?;
            let staged_path = self.locate_staged_path(path);
            let read_states = || {
                let after = match (kind, FilesystemNodeState::read_node_state(&staged_path)?) {
                    (FileChangeKind::Deleted, _) | (_, FilesystemNodeState::Special) => {
                        FilesystemNodeState::Absent
                    }
                    (_, state) => state,
                };
                io::Result::Ok((FilesystemNodeState::read_node_state(path)?, after))
            };
            let (before, after) = read_states().context("Cannot read the attempt's changes")?;
            let read_mtime = |path: &Path| path.symlink_metadata().ok()?.modified().ok();
            let is_changed =
                before != after || before.is_file() && read_mtime(path) != read_mtime(&staged_path);
            let staged_inode = read_shared_inode(&staged_path).filter(|_| after.is_file());
            entries.push((
                is_changed,
                path,
                staged_inode,
                PathStateTransition::new(path, before, after),
            ));
        }
        // The first path of each inode is the link target: an unchanged file, or else the path that
        // the commit writes first.
        entries.sort_by_key(|(is_changed, ..)| *is_changed);
        let (mut staged_targets, mut live_targets) = (BTreeMap::new(), BTreeMap::new());
        let mut changes = Vec::new();
        for (is_changed, path, staged_inode, change) in entries {
            let find_target = |targets: &mut BTreeMap<(u64, u64), PathBuf>, inode| {
                let target = targets.entry(inode).or_insert_with(|| path.clone());
                (target != path).then(|| target.clone())
            };
            let after_link = staged_inode.and_then(|inode| find_target(&mut staged_targets, inode));
            if is_changed || after_link.is_some() {
                let before_link =
                    read_shared_inode(path).and_then(|inode| find_target(&mut live_targets, inode));
                changes.push(change.with_hard_links(before_link, after_link));
            }
        }
        Ok(UndoableFileTransaction::new(directory, changes))
    }

    /// Applies `commit` to the live tree, unless a live path of `commit` changed during the
    /// attempt.
    pub fn commit_to_live_files(
        &self,
        commit: UndoableFileTransaction,
        deadline: &TaskRunDeadline,
    ) -> Result<FileCommitOutcome> {
        let find_conflict = |commit: &UndoableFileTransaction| {
            let mut paths = commit.list_path_changes().map(PathStateTransition::path);
            paths
                .find(|path| self.has_live_path_conflict(path))
                .map(Path::to_owned)
        };
        commit.apply_changes_to_live_files(
            &|path| self.locate_staged_path(path),
            &find_conflict,
            deadline,
        )
    }

    fn has_live_path_conflict(&self, path: &Path) -> bool {
        let live = FileMetadataFingerprint::read_file_fingerprint(path);
        let was_present = !matches!(self.changes.get(path), Some((FileChangeKind::Created, _)));
        has_file_changed_since(path, self.start_time)
            || self.live_fingerprints.get(path) != Some(&live)
            || was_present && live.is_none()
    }

    pub fn locate_staged_path(&self, path: &Path) -> PathBuf {
        let layer = self
            .layers
            .iter()
            .find(|layer| path.starts_with(&layer.root));
        layer.map_or_else(PathBuf::new, |layer| {
            replace_path_prefix(path, &layer.root, &layer.staged_root)
        })
    }
}

impl Drop for StagedFilesystemView {
    fn drop(&mut self) {
        let removed = force_remove_directory_tree(&self.directory);
        removed
            .context("Cannot remove a private view")
            .unwrap_or_else(log::warn);
    }
}

/// Returns the device and inode of `path`, if `path` is a file with several hard links.
fn read_shared_inode(path: &Path) -> Option<(u64, u64)> {
    let metadata = path.symlink_metadata().ok()?;
    (metadata.is_file() && metadata.nlink() > 1).then(|| (metadata.dev(), metadata.ino()))
}

fn replace_path_prefix(path: &Path, old_root: &Path, new_root: &Path) -> PathBuf {
    let relative = path.strip_prefix(old_root).unwrap_or(path);
    new_root.components().chain(relative.components()).collect()
}

fn create_mount_point(path: &Path, is_directory: bool) -> io::Result<()> {
    match is_directory {
        true => fs::create_dir(path),
        false => fs::write(path, ""),
    }
}

/// Appends the changes that the upper directory's entry `upper` makes to the real path `live`.
/// `is_parent_opaque` is set below a directory that was deleted and created again.
fn collect_overlay_upper_changes(
    upper: &Path,
    live: &Path,
    is_parent_opaque: bool,
    changes: &mut ChangedPaths,
) -> io::Result<()> {
    let staged = upper
        .symlink_metadata()
        .map_err(prefix_error_with_path(upper))?;
    let is_whiteout = staged.file_type().is_char_device() && staged.rdev() == 0;
    if is_whiteout {
        return collect_deleted_paths(live, changes);
    }
    let live_metadata = match NoFollowDirectoryEntry::open_if_parent_exists(live)? {
        Some(entry) => entry.read_metadata()?,
        None => None,
    };
    match live_metadata.map(|metadata| cap_std::fs::MetadataExt::mode(&metadata)) {
        None => changes.push((live.into(), FileChangeKind::Created)),
        Some(mode) if staged.is_dir() && mode == staged.mode() => {}
        Some(_) => changes.push((live.into(), FileChangeKind::Modified)),
    }
    let mut marker = [0; 1];
    let is_opaque = is_parent_opaque
        || !staged.is_dir()
        || rustix::fs::lgetxattr(upper, "user.overlay.opaque", &mut marker[..]).is_ok()
            && marker == *b"y";
    let staged_names = list_child_names(upper)?;
    if is_opaque {
        for name in list_child_names(live)?.difference(&staged_names) {
            collect_deleted_paths(&live.join(name), changes)?;
        }
    }
    let mut names = staged_names.iter();
    names.try_for_each(|name| {
        collect_overlay_upper_changes(&upper.join(name), &live.join(name), is_opaque, changes)
    })
}

/// Appends a deletion of the real path `live` and of each descendant to `changes`.
fn collect_deleted_paths(live: &Path, changes: &mut ChangedPaths) -> io::Result<()> {
    if let Some(entry) = NoFollowDirectoryEntry::open_if_parent_exists(live)?
        && entry.read_metadata()?.is_some()
    {
        changes.push((live.into(), FileChangeKind::Deleted));
        for name in entry
            .list_child_names()
            .map_err(prefix_error_with_path(live))?
        {
            collect_deleted_paths(&live.join(name), changes)?;
        }
    }
    Ok(())
}
