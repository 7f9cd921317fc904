//! Measuring, copying and removing directory trees.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use harness_proto::{ErrorContext, Result};
use walkdir::WalkDir;

use crate::{
    tasks::definition::deadline::TaskRunDeadline,
    workspace::directory::entry::{FilesystemNodeState, NoFollowDirectoryEntry},
};

/// The bytes that each path counts against `limits.undo-bytes`, in addition to the file size.
pub const PATH_OVERHEAD_BYTES: u64 = 1024;

/// Whether a copy omits the existing `path`, which is the case if an agent cannot change `path`.
pub fn is_excluded_from_copy(path: &Path, hidden_paths: &[PathBuf]) -> bool {
    path.ends_with(".git") || hidden_paths.iter().any(|hidden_path| hidden_path == path)
}

/// Returns `paths` sorted, without each path that is under another.
pub fn retain_outermost_paths(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    paths
}

/// Whether a copy of `roots` takes at most `max_bytes`.
pub fn is_tree_within_size_limit(
    roots: &[PathBuf],
    hidden_paths: &[PathBuf],
    max_bytes: u64,
) -> bool {
    let entries = roots.iter().flat_map(|root| {
        let walk = WalkDir::new(root).follow_root_links(false).into_iter();
        walk.filter_entry(|entry| !is_excluded_from_copy(entry.path(), hidden_paths))
    });
    entries
        .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len() + PATH_OVERHEAD_BYTES))
        .try_fold(max_bytes, u64::checked_sub)
        .is_some()
}

/// Copies the real path `source`, if present, to `target`. For each omitted path and special file,
/// calls `create_placeholder` with the target path and whether the source is a directory.
pub fn copy_directory_tree(
    source: &Path,
    target: &Path,
    hidden_paths: &[PathBuf],
    deadline: &TaskRunDeadline,
    create_placeholder: fn(&Path, bool) -> io::Result<()>,
) -> Result<()> {
    deadline.check_deadline_not_expired()?;
    let copy_node = || {
        let entry = NoFollowDirectoryEntry::open(source)?;
        let Some(metadata) = entry.read_metadata()? else {
            return Ok(None);
        };
        if is_excluded_from_copy(source, hidden_paths) {
            create_placeholder(target, metadata.is_dir())?;
        } else if metadata.is_dir() {
            fs::create_dir(target)?;
            let mode = cap_std::fs::MetadataExt::mode(&metadata);
            return Ok(Some((entry.list_child_names()?, mode)));
        } else if metadata.is_file() {
            NoFollowDirectoryEntry::open(target)?.copy_file_from(&entry)?;
        } else if metadata.is_symlink() {
            NoFollowDirectoryEntry::open(target)?.create_symlink(fs::read_link(source)?)?;
        } else if let FilesystemNodeState::Fifo { mode } = entry.read_node_state()? {
            NoFollowDirectoryEntry::open(target)?.create_fifo(mode)?;
        } else {
            create_placeholder(target, false)?;
        }
        io::Result::Ok(None)
    };
    let message = format!("Cannot copy {}", source.display());
    let directory = match copy_node() {
        // Another process has just removed `source`.
        Err(error) if error.kind() == ErrorKind::NotFound && !source.exists() => None,
        copied => copied.context(&message)?,
    };
    let Some((names, mode)) = directory else {
        return Ok(());
    };
    for name in names {
        let (source, target) = (source.join(&name), target.join(&name));
        copy_directory_tree(&source, &target, hidden_paths, deadline, create_placeholder)?;
    }
    copy_directory_metadata(source, target);
    fs::set_permissions(target, Permissions::from_mode(mode & 0o7777)).context(&message)
}

/// Calls [`NoFollowDirectoryEntry::copy_directory_metadata`] for the real paths `source` and `target`.
pub fn copy_directory_metadata(source: &Path, target: &Path) {
    if let (Ok(source), Ok(target)) = (
        NoFollowDirectoryEntry::open(source),
        NoFollowDirectoryEntry::open(target),
    ) {
        target.copy_directory_metadata(&source);
    }
}

/// Syncs each of `paths` and the parent directory to disk. Missing paths are skipped.
pub fn fsync_paths_and_parents(paths: &[PathBuf]) -> io::Result<()> {
    /// Above this many paths, one `syncfs` is faster than an `fsync` of each.
    #[cfg(target_os = "linux")]
    const MAX_SEPARATE_SYNCS: usize = 256;

    let with_parents = paths.iter().flat_map(|path| path.ancestors().take(2));
    let files = std::collections::BTreeSet::from_iter(with_parents)
        .into_iter()
        .filter_map(|path| {
            NoFollowDirectoryEntry::open(path)
                .ok()?
                .open_for_reading()
                .ok()
        })
        .filter(|file| {
            file.metadata()
                .is_ok_and(|metadata| metadata.is_file() || metadata.is_dir())
        });
    #[cfg(target_os = "linux")]
    if paths.len() > MAX_SEPARATE_SYNCS {
        let mut devices = std::collections::BTreeSet::new();
        for file in files {
            if devices.insert(std::os::unix::fs::MetadataExt::dev(&file.metadata()?)) {
                rustix::fs::syncfs(&file)?;
            }
        }
        return Ok(());
    }
    files.into_iter().try_for_each(|file| file.sync_all())
}
