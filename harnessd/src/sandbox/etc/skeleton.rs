//! The directory that is mounted at a sandbox's `/etc`. The directory has only symlinks and mount
//! points, so sandboxes with equal entries share one. bubblewrap would otherwise create each symlink
//! at each start.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use harness_proto::{ErrorContext, Result};

use super::copy;
use crate::{sandbox::HostContext, util::files::TempDirectory};

#[derive(Clone, PartialEq)]
pub(super) enum SkeletonEntry {
    Symlink(PathBuf),
    File,
    Directory,
}

/// The entries by path in the sandbox, so that parents sort first.
pub(super) type SkeletonEntries = BTreeMap<PathBuf, SkeletonEntry>;

/// Every directory built so far. A running sandbox can have any of the directories mounted.
static SKELETONS: Mutex<Vec<(SkeletonEntries, TempDirectory)>> = Mutex::new(Vec::new());

impl SkeletonEntry {
    /// Returns the mount point for a mount of `source`.
    pub fn from_mount_source(source: &Path) -> Self {
        if source.is_dir() {
            Self::Directory
        } else {
            Self::File
        }
    }
}

pub(super) fn get_or_build_skeleton(
    host: &HostContext,
    entries: SkeletonEntries,
) -> Result<PathBuf> {
    let mut skeletons = SKELETONS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, directory)) = skeletons.iter().rfind(|(cached_entries, directory)| {
        *cached_entries == entries && directory.path().exists()
    }) {
        return Ok(directory.path().join("etc"));
    }
    let directory = host.create_temp_directory()?;
    let path = directory.path().join("etc");
    write_entries(&entries, &path).context(format_args!("Cannot create {}", path.display()))?;
    skeletons.push((entries, directory));
    Ok(path)
}

fn write_entries(entries: &SkeletonEntries, output_directory: &Path) -> io::Result<()> {
    for (path, entry) in entries {
        // A mount covers a nested entry, and a symlink must not be followed on the host.
        if path
            .ancestors()
            .skip(1)
            .any(|parent| entries.contains_key(parent))
        {
            continue;
        }
        let output_path = copy::to_output_path(path, output_directory);
        copy::create_parent_directory(&output_path)?;
        match entry {
            SkeletonEntry::Symlink(target) => symlink(target, output_path),
            SkeletonEntry::File => fs::write(output_path, ""),
            SkeletonEntry::Directory => fs::create_dir(output_path),
        }?;
    }
    Ok(())
}
