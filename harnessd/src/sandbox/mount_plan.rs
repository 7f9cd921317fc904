//! Translates a [`FilesystemPolicy`] into the mounts that bubblewrap and container engines create.
//!
//! A mount over a hidden path needs that path to exist, and the kernel detaches the mount when the
//! host replaces the path. A granted directory that contains a hidden path, at any depth, is
//! therefore *enumerated*: the sandbox gets a read-only directory with one mount for each permitted
//! entry. An entry that the host creates later is not visible, and creating one in the sandbox
//! fails with `EROFS`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use harness_proto::{Error, Result};

use super::{FilesystemPolicy, PathAccess, RootFilesystemMode};

/// bubblewrap accepts 9,000 arguments, and a mount takes three.
const MAX_ENUMERATED_ENTRIES: usize = 2500;
/// Entries of an enumerated `/` that the backend provides.
const BACKEND_DIRECTORIES: [&str; 3] = ["/proc", "/dev", "/tmp"];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum PlannedMount {
    Bind {
        is_writable: bool,
        /// Whether the launch continues if the source has been deleted since the enumeration.
        is_optional: bool,
    },
    Symlink(PathBuf),
    /// A read-only directory that contains only the nested mounts.
    EnumeratedDirectory,
    /// Likewise, over a hidden directory whose parent is not enumerated.
    MaskedDirectory,
    /// `/dev/null`, over a hidden file whose parent is not enumerated.
    MaskedFile,
}

/// The mounts of one sandbox by path, so that parents sort first.
pub(super) type MountPlan = BTreeMap<PathBuf, PlannedMount>;

#[derive(Debug, PartialEq)]
enum MountedEntryIdentity {
    Directory { inode: u64 },
    File { inode: u64 },
    Symlink { target: PathBuf },
}

/// The permitted entries of a sandbox's enumerated directories at launch.
#[derive(Debug, Default)]
pub struct MountedEntriesSnapshot {
    policy: FilesystemPolicy,
    directories: BTreeSet<PathBuf>,
    entries: BTreeMap<PathBuf, MountedEntryIdentity>,
}

impl MountedEntriesSnapshot {
    /// Fails if the directories have more than `MAX_ENUMERATED_ENTRIES` entries in total.
    pub(super) fn from_policy(policy: &FilesystemPolicy) -> Result<Self> {
        let directories = find_directories_mounted_per_entry(policy);
        let entries = list_permitted_directory_entries(policy, &directories);
        if entries.len() > MAX_ENUMERATED_ENTRIES {
            let count_entries = |directory: &&PathBuf| {
                let is_child = |path: &&PathBuf| path.parent() == Some(directory.as_path());
                entries.keys().filter(is_child).count()
            };
            let largest = directories.iter().max_by_key(count_entries);
            return Err(Error::action_required(format!(
                "{} contains a hidden path, so each of its entries needs a mount, and the \
                 sandbox would exceed the limit of {MAX_ENUMERATED_ENTRIES} such mounts",
                largest.cloned().unwrap_or_default().display()
            ))
            .with_hint("The owner can name the required subdirectories with --mount instead."));
        }
        Ok(Self {
            policy: policy.clone(),
            directories,
            entries,
        })
    }

    /// For a backend that hides paths by name, with no mounts.
    pub(super) fn without_enumeration(policy: &FilesystemPolicy) -> Self {
        Self {
            policy: policy.clone(),
            ..Self::default()
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.directories.is_empty() && self.policy.mounted_directories.is_empty()
    }

    /// Whether the host has created, replaced or deleted a permitted entry since the launch, or has
    /// made a visible path a credential.
    pub(super) fn have_host_entries_changed(&self) -> bool {
        let is_visible = |path: &PathBuf| {
            self.entries.contains_key(path)
                || !path
                    .parent()
                    .is_some_and(|parent| self.directories.contains(parent))
        };
        list_permitted_directory_entries(&self.policy, &self.directories) != self.entries
            || self
                .policy
                .find_exposed_credentials()
                .iter()
                .any(is_visible)
    }

    /// Returns a file that the sandbox of process `pid` wrote after the host had replaced the file.
    /// The mount still refers to the deleted inode, so the host does not have that write.
    pub fn find_write_to_replaced_file(&self, pid: u32) -> Option<&Path> {
        let is_discarded = |path: &&Path| {
            let mut sandbox_path = PathBuf::from(format!("/proc/{pid}/root"));
            sandbox_path.as_mut_os_string().push(path);
            // Unlinking sets only the change time. A write sets both times to the same value.
            fs::symlink_metadata(sandbox_path).is_ok_and(|file| {
                file.nlink() == 0
                    && (file.mtime(), file.mtime_nsec()) == (file.ctime(), file.ctime_nsec())
            })
        };
        self.entries
            .iter()
            .filter(|(_, entry)| matches!(entry, MountedEntryIdentity::File { .. }))
            .map(|(path, _)| path.as_path())
            .filter(|path| *self.policy.get_path_access(path) == PathAccess::Write)
            .find(is_discarded)
    }

    pub(super) fn build_mount_plan(&self) -> MountPlan {
        let mut plan = build_masking_mount_plan(&self.policy);
        plan.retain(|path, mount| {
            let is_mask = matches!(
                mount,
                PlannedMount::MaskedDirectory | PlannedMount::MaskedFile
            );
            !is_mask
                || !path
                    .parent()
                    .is_some_and(|parent| self.directories.contains(parent))
        });
        for (path, entry) in &self.entries {
            plan.entry(path.clone()).or_insert_with(|| match entry {
                MountedEntryIdentity::Symlink { target } => PlannedMount::Symlink(target.clone()),
                MountedEntryIdentity::Directory { .. } | MountedEntryIdentity::File { .. } => {
                    PlannedMount::Bind {
                        is_writable: *self.policy.get_path_access(path) == PathAccess::Write,
                        is_optional: true,
                    }
                }
            });
        }
        for directory in &self.directories {
            plan.insert(directory.clone(), PlannedMount::EnumeratedDirectory);
        }
        plan
    }
}

/// The mounts for `policy` with no directory enumerated: each existing hidden path is masked.
pub(super) fn build_masking_mount_plan(policy: &FilesystemPolicy) -> MountPlan {
    let to_mount = |(path, access): (&Path, &PathAccess)| {
        let mount = match access {
            PathAccess::Symlink(target) => PlannedMount::Symlink(target.clone()),
            PathAccess::Read | PathAccess::Write => PlannedMount::Bind {
                is_writable: *access == PathAccess::Write,
                is_optional: false,
            },
            PathAccess::Hidden if path.is_dir() => PlannedMount::MaskedDirectory,
            PathAccess::Hidden if path.exists() => PlannedMount::MaskedFile,
            PathAccess::Hidden => return None,
        };
        Some((path.to_owned(), mount))
    };
    policy
        .compute_mount_point_access()
        .into_iter()
        .filter_map(to_mount)
        .collect()
}

fn find_directories_mounted_per_entry(policy: &FilesystemPolicy) -> BTreeSet<PathBuf> {
    // A task's command must be able to create entries anywhere in the task's reach.
    let can_enumerate = |directory: &&Path| {
        policy.root_mode == RootFilesystemMode::PrivateTmp
            || *policy.get_path_access(directory) == PathAccess::Read
    };
    let granted_ancestors = |path| {
        Path::ancestors(path)
            .skip(1)
            .take_while(|directory| *policy.get_path_access(directory) != PathAccess::Hidden)
    };
    let candidates: BTreeSet<_> = policy
        .list_permanently_hidden_paths()
        .flat_map(granted_ancestors)
        .collect();
    candidates
        .into_iter()
        .filter(can_enumerate)
        .filter(|directory| fs::symlink_metadata(directory).is_ok_and(|metadata| metadata.is_dir()))
        .map(Path::to_owned)
        .collect()
}

/// Omits sockets, FIFOs and devices, and stops one entry past `MAX_ENUMERATED_ENTRIES`.
fn list_permitted_directory_entries(
    policy: &FilesystemPolicy,
    directories: &BTreeSet<PathBuf>,
) -> BTreeMap<PathBuf, MountedEntryIdentity> {
    let copy_prefixes = policy.list_private_file_backup_prefixes();
    let is_permitted = |path: &PathBuf| {
        let bytes = path.as_os_str().as_encoded_bytes();
        *policy.get_path_access(path) != PathAccess::Hidden
            && !BACKEND_DIRECTORIES.map(Path::new).contains(&path.as_path())
            && !copy_prefixes
                .iter()
                .any(|prefix| bytes.starts_with(prefix.as_os_str().as_encoded_bytes()))
    };
    let read_entry = |path: PathBuf| {
        let metadata = fs::symlink_metadata(&path).ok()?;
        let inode = metadata.ino();
        let entry = if metadata.is_dir() {
            MountedEntryIdentity::Directory { inode }
        } else if metadata.is_file() {
            MountedEntryIdentity::File { inode }
        } else {
            let target = fs::read_link(&path).ok()?;
            MountedEntryIdentity::Symlink { target }
        };
        Some((path, entry))
    };
    directories
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(is_permitted)
        .filter_map(read_entry)
        .take(MAX_ENUMERATED_ENTRIES + 1)
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn plan_with_hidden_paths_binds_exactly_the_permitted_files(
            files in prop::collection::vec("([ab]/){0,3}[xy]", 1..8),
            hidden_paths in prop::collection::vec("([ab]/){0,3}[abxy]", 1..4),
        ) {
            let directory = tempfile::tempdir().unwrap();
            let root = directory.path().canonicalize().unwrap();
            let files: Vec<_> = files.iter().map(|file| root.join(file)).collect();
            for file in &files {
                fs::create_dir_all(file.parent().unwrap()).unwrap();
                fs::write(file, "").unwrap();
            }
            let hidden_paths: Vec<_> = hidden_paths.iter().map(|path| root.join(path)).collect();
            let mut policy = FilesystemPolicy::new(hidden_paths.clone(), Vec::new());
            policy.grant_path_access(&root, PathAccess::Write);
            let plan = MountedEntriesSnapshot::from_policy(&policy).unwrap().build_mount_plan();
            let is_bound = |path: &Path| {
                path.ancestors().any(|path| matches!(plan.get(path), Some(PlannedMount::Bind { .. })))
            };
            prop_assert!(!hidden_paths.iter().any(|path| is_bound(path)));
            for file in &files {
                let is_hidden = hidden_paths.iter().any(|path| file.starts_with(path));
                prop_assert_eq!(is_bound(file), !is_hidden);
            }
        }
    }

    #[test]
    fn snapshot_with_too_many_entries_names_the_directory() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        for index in 0..=MAX_ENUMERATED_ENTRIES {
            fs::write(root.join(index.to_string()), "").unwrap();
        }
        let mut policy = FilesystemPolicy::new([root.join(".ssh")], Vec::new());
        policy.grant_path_access(&root, PathAccess::Read);
        let message = MountedEntriesSnapshot::from_policy(&policy)
            .unwrap_err()
            .to_string();
        assert!(message.contains(root.to_str().unwrap()) && message.contains("2500"));
    }
}
