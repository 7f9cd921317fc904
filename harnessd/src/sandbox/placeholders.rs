//! Empty directories at missing credential paths in a task's writable reach. Such a reach is not
//! enumerated (see `mount_plan`), and only an existing directory can be masked. A placeholder that
//! is still empty is removed when the last dependent sandbox exits.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

/// The number of sandboxes that need each placeholder directory.
static REFERENCE_COUNTS: Mutex<BTreeMap<PathBuf, usize>> = Mutex::new(BTreeMap::new());

/// The placeholder directories that one sandbox needs.
#[derive(Default)]
pub(super) struct PlaceholderDirectoryGuard {
    /// Parents first.
    directories: Vec<PathBuf>,
    /// The file that lists the placeholders of all sandboxes.
    list_file: PathBuf,
}

/// Removes the placeholders in `list_file`, which a killed daemon left behind.
pub(super) fn remove_stale_placeholder_directories(list_file: &Path) {
    let list_text = fs::read_to_string(list_file).unwrap_or_default();
    list_text
        .lines()
        .rev()
        .for_each(|directory| drop(fs::remove_dir(directory)));
}

impl PlaceholderDirectoryGuard {
    pub fn from_list_file(list_file: PathBuf) -> Self {
        Self {
            directories: Vec::new(),
            list_file,
        }
    }

    fn write_placeholder_list_file(&self, reference_counts: &BTreeMap<PathBuf, usize>) {
        let lines: String = reference_counts
            .keys()
            .map(|directory| format!("{}\n", directory.display()))
            .collect();
        fs::write(&self.list_file, lines).ok();
    }

    /// Ensures that `directory` exists until `self` is dropped.
    pub fn acquire_placeholder_directory(&mut self, directory: &Path) {
        let mut reference_counts = REFERENCE_COUNTS
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        for directory in Vec::from_iter(directory.ancestors()).into_iter().rev() {
            let create_directory = || DirBuilder::new().mode(0o700).create(directory).is_ok();
            if !directory.exists() && create_directory() || reference_counts.contains_key(directory)
            {
                *reference_counts.entry(directory.into()).or_default() += 1;
                self.directories.push(directory.into());
                self.write_placeholder_list_file(&reference_counts);
            }
        }
    }
}

impl Drop for PlaceholderDirectoryGuard {
    fn drop(&mut self) {
        if self.directories.is_empty() {
            return;
        }
        let mut reference_counts = REFERENCE_COUNTS
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        for directory in self.directories.iter().rev() {
            if let Some(count @ 2..) = reference_counts.get_mut(directory) {
                *count -= 1;
            } else {
                reference_counts.remove(directory);
                fs::remove_dir(directory).ok();
            }
        }
        self.write_placeholder_list_file(&reference_counts);
    }
}
