//! Finds changed paths by comparing file metadata before and after. No symlink is followed.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use harness_proto::{Error, Result};
use jiff::Timestamp;

use super::tree;
use crate::tasks::definition::deadline::TaskRunDeadline;

const MAX_PATHS: usize = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileChangeKind {
    Created,
    Modified,
    Deleted,
}

pub type ChangedPaths = Vec<(PathBuf, FileChangeKind)>;

/// A file's identity and change time. Any write alters the fingerprint, which cannot be forged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileMetadataFingerprint {
    inode: u64,
    mode: u32,
    size: u64,
    ctime: (i64, u32),
}

impl FileMetadataFingerprint {
    pub fn read_file_fingerprint(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().map(Self::from)
    }
}

impl From<fs::Metadata> for FileMetadataFingerprint {
    fn from(metadata: fs::Metadata) -> Self {
        // A directory's size and times depend on the entries, which are compared separately.
        let (size, ctime) = match metadata.is_dir() {
            true => (0, (0, 0)),
            false => (
                metadata.len(),
                (metadata.ctime(), metadata.ctime_nsec() as u32),
            ),
        };
        Self {
            inode: metadata.ino(),
            mode: metadata.mode(),
            size,
            ctime,
        }
    }
}

/// Whether `path` exists and has a ctime at or after `time`.
pub fn has_file_changed_since(path: &Path, time: Timestamp) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| match metadata.ctime_nsec() {
            // The file system stores whole seconds.
            0 => metadata.ctime() >= time.as_second(),
            nanoseconds => {
                (metadata.ctime(), nanoseconds)
                    >= (time.as_second(), time.subsec_nanosecond().into())
            }
        })
}

type FingerprintedDirectoryEntry = (Box<OsStr>, FileMetadataFingerprint);

/// Each directory's entries, sorted by name. The roots are the entries of the empty path.
pub struct FileMetadataSnapshot {
    roots: Vec<PathBuf>,
    hidden_paths: Vec<PathBuf>,
    directories: BTreeMap<PathBuf, Box<[FingerprintedDirectoryEntry]>>,
}

impl FileMetadataSnapshot {
    /// Reads the metadata under `roots`, and does not enter the directories in `hidden_paths`.
    pub fn capture_metadata_snapshot(
        roots: &[PathBuf],
        hidden_paths: &[PathBuf],
        deadline: &TaskRunDeadline,
    ) -> Result<Self> {
        let mut snapshot = Self {
            roots: tree::retain_outermost_paths(roots.into()),
            hidden_paths: hidden_paths.into(),
            directories: BTreeMap::new(),
        };
        let mut pending = snapshot.roots.clone();
        let root_entries = pending.iter().filter_map(|root| {
            Some((
                root.as_os_str().into(),
                FileMetadataFingerprint::read_file_fingerprint(root)?,
            ))
        });
        snapshot.insert_sorted_directory_entries(PathBuf::new(), root_entries.collect());
        pending.retain(|root| !root.is_symlink());
        let mut path_count = 0;
        while let Some(directory) = pending.pop() {
            deadline.check_deadline_not_expired()?;
            let mut entries = Vec::new();
            for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
                let Ok(metadata) = entry.metadata() else {
                    continue;
                };
                let subdirectory = metadata.is_dir().then(|| entry.path());
                pending.extend(subdirectory.filter(|path| !hidden_paths.contains(path)));
                entries.push((entry.file_name().into(), metadata.into()));
                path_count += 1;
                if path_count > MAX_PATHS {
                    let message = format!("`reach.paths` contains more than {MAX_PATHS} paths");
                    return Err(Error::failed(message).with_hint("List smaller directories."));
                }
            }
            snapshot.insert_sorted_directory_entries(directory, entries);
        }
        Ok(snapshot)
    }

    /// Returns the paths that have changed since this snapshot, and the current snapshot.
    pub fn find_paths_changed_since_snapshot(
        &self,
        deadline: &TaskRunDeadline,
    ) -> Result<(ChangedPaths, Self)> {
        let mut changes = Vec::new();
        let current = self.visit_changes(deadline, |change| changes.push(change))?;
        Ok((changes, current))
    }

    /// Calls `on_change` for each changed path, without holding all paths in memory. Returns the
    /// current snapshot.
    pub fn visit_changes(
        &self,
        deadline: &TaskRunDeadline,
        on_change: impl FnMut((PathBuf, FileChangeKind)),
    ) -> Result<Self> {
        let current = Self::capture_metadata_snapshot(&self.roots, &self.hidden_paths, deadline)?;
        let written = current
            .find_differing_paths(self)
            .map(|(path, existed)| match existed {
                true => (path, FileChangeKind::Modified),
                false => (path, FileChangeKind::Created),
            });
        let deleted = self
            .find_differing_paths(&current)
            .filter(|(_, exists)| !exists);
        let changes = written.chain(deleted.map(|(path, _)| (path, FileChangeKind::Deleted)));
        changes.for_each(on_change);
        Ok(current)
    }

    fn insert_sorted_directory_entries(
        &mut self,
        directory: PathBuf,
        mut entries: Vec<FingerprintedDirectoryEntry>,
    ) {
        entries.sort_unstable_by(|left, right| left.0.cmp(&right.0));
        if !entries.is_empty() {
            self.directories.insert(directory, entries.into());
        }
    }

    /// Returns each path whose fingerprint `other` lacks, and whether `other` has the path at all.
    fn find_differing_paths<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (PathBuf, bool)> {
        self.directories.iter().flat_map(|(directory, entries)| {
            let mut others = other
                .directories
                .get(directory)
                .into_iter()
                .flatten()
                .peekable();
            entries.iter().filter_map(move |(name, fingerprint)| {
                while others.next_if(|other| other.0 < *name).is_some() {}
                let other = others.next_if(|other| other.0 == *name);
                let differs = other.is_none_or(|other| other.1 != *fingerprint);
                differs.then(|| (directory.join(&**name), other.is_some()))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::btree_set, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::testing::create_proptest_config() })]
        #[test]
        fn snapshot_overlapping_roots_list_each_change_once(
            initial in btree_set("([ab]/){0,2}[x-z]", 0..12),
            written in btree_set("([ab]/){0,2}[x-z]", 0..12),
            removed in btree_set("([ab]/){0,2}[x-z]", 0..12),
        ) {
            let root = tempfile::tempdir().unwrap();
            let locate = |name: &str| root.path().join(name);
            for directory in ["a/a", "a/b", "b/a", "b/b"] {
                fs::create_dir_all(locate(directory)).unwrap();
            }
            initial.iter().for_each(|file| fs::write(locate(file), "").unwrap());
            let deadline = TaskRunDeadline::new(600, &Default::default());
            let roots = [root.path().into(), locate("a"), locate("b/x"), locate("a")];
            let before = FileMetadataSnapshot::capture_metadata_snapshot(&roots, &[], &deadline).unwrap();
            written.iter().for_each(|file| fs::write(locate(file), "longer").unwrap());
            removed.iter().for_each(|file| _ = fs::remove_file(locate(file)));

            let written = &written - &removed;
            let attach_kind = |files: BTreeSet<String>, kind| {
                Vec::from_iter(files.iter().map(|file| (locate(file), kind)))
            };
            let mut expected = [
                attach_kind(&written - &initial, FileChangeKind::Created),
                attach_kind(&written & &initial, FileChangeKind::Modified),
                attach_kind(&initial & &removed, FileChangeKind::Deleted),
            ]
            .concat();
            let mut actual = before.find_paths_changed_since_snapshot(&deadline).unwrap().0;
            expected.sort();
            actual.sort();
            prop_assert_eq!(actual, expected);
        }
    }
}
