//! Finds recorded paths by inode, after the owner has moved a file or a parent directory.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use walkdir::{WalkDir, os::unix::DirEntryExt};

use crate::tasks::transaction::tree;

/// The limits of the search below each touched directory.
const MAX_SEARCH_DEPTH: usize = 3;
const MAX_SEARCHED_ENTRIES: usize = 20_000;

/// The JSON encoding is a stored format. The device number is omitted, because a reboot can change
/// that number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileIdentity {
    inode: u64,
    /// Distinguishes a reused inode number.
    birth_time: Option<SystemTime>,
}

/// Each recorded path and ancestor, with every identity that was observed at that path.
pub type PathIdentities = BTreeSet<(OsString, FileIdentity)>;

impl FileIdentity {
    fn read(path: &Path) -> Option<Self> {
        let metadata = path.symlink_metadata().ok()?;
        let birth_time = metadata.created().ok();
        Some(Self {
            inode: metadata.ino(),
            birth_time: birth_time.filter(|time| *time >= SystemTime::UNIX_EPOCH),
        })
    }
}

/// Returns the entries of `known` that `recorded_paths` still need, and the current identities.
pub fn refresh_identities<'a>(
    known: &PathIdentities,
    recorded_paths: impl Iterator<Item = &'a PathBuf>,
) -> PathIdentities {
    let paths = BTreeSet::from_iter(recorded_paths.flat_map(|path| path.ancestors()));
    let retained = known
        .iter()
        .filter(|(path, _)| paths.contains(Path::new(path)));
    let current = paths
        .iter()
        .filter_map(|path| Some((path.as_os_str().to_owned(), FileIdentity::read(path)?)));
    retained.cloned().chain(current).collect()
}

/// Returns the old and the new path of each entry of `known` that is now at, above or below one of
/// `touched_paths`.
pub fn find_moves(known: &PathIdentities, touched_paths: &[PathBuf]) -> Vec<(PathBuf, PathBuf)> {
    let mut displaced = BTreeMap::<u64, Vec<_>>::new();
    for (path, identity) in known {
        if FileIdentity::read(Path::new(path)) != Some(*identity) {
            let entries = displaced.entry(identity.inode).or_default();
            entries.push((path, *identity));
        }
    }
    if displaced.is_empty() {
        return Vec::new();
    }
    let ancestors = touched_paths.iter().flat_map(|path| path.ancestors());
    let mut candidates = BTreeSet::from_iter(ancestors.map(Path::to_owned));
    for root in tree::retain_outermost_paths(touched_paths.into()) {
        let entries = WalkDir::new(root).max_depth(MAX_SEARCH_DEPTH).into_iter();
        let entries = entries.flatten().take(MAX_SEARCHED_ENTRIES);
        let matches = entries.filter(|entry| displaced.contains_key(&entry.ino()));
        candidates.extend(matches.map(walkdir::DirEntry::into_path));
    }
    let mut moves = Vec::new();
    for new_path in candidates {
        let Some(current) = FileIdentity::read(&new_path) else {
            continue;
        };
        for (old_path, identity) in displaced.get(&current.inode).into_iter().flatten() {
            if *identity == current {
                moves.push((PathBuf::from(old_path), new_path.clone()));
            }
        }
    }
    moves
}
