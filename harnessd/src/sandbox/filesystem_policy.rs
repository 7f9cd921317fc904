//! The filesystem policy of a process: an allowlist of paths, which are the same inside and outside
//! the sandbox.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use harness_proto::Result;

use super::launcher::overlay::MountSubstitutions;
use crate::util::paths::{
    SymlinkResolution, {self},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathAccess {
    /// A symlink in the resolution of a granted path, with the unresolved target.
    Symlink(PathBuf),
    Read,
    Write,
    Hidden,
}

/// The contents of a sandbox's root file system, apart from the grants.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RootFilesystemMode {
    /// A private `/tmp`.
    #[default]
    PrivateTmp,
    /// Nothing, so that no write outside the grants can appear to succeed.
    Empty,
    /// The names of all host files and processes are visible, so that a proof never reports one as
    /// missing. The process reads only granted paths, and opens no named socket.
    HostReadOnly,
}

/// A path gets the access of the nearest ancestor entry. If one path is added twice, the later
/// variant of [`PathAccess`] takes precedence.
#[derive(Clone, Debug, Default)]
pub struct FilesystemPolicy {
    /// Keyed by real path, so that parents sort before children.
    entries: BTreeMap<PathBuf, PathAccess>,
    /// The real directories that any sandbox can write. A symlink in one is not followed for a
    /// grant, since a sandbox may have created the symlink.
    untrusted_directories: Vec<PathBuf>,
    /// The hidden paths that were added by [`Self::hide_path_until_replaced`].
    masked_paths: BTreeSet<PathBuf>,
    /// The symlinks that resolve to a hidden path. The host can replace one with a private file.
    pub(super) private_symlinks: Vec<PathBuf>,
    /// Whether a granted directory is shared with other processes, which may bind sockets there.
    pub(super) has_shared_directories: bool,
    /// The real paths of the owner's directories that are granted.
    pub(super) mounted_directories: BTreeSet<PathBuf>,
    pub(super) credential_locations: Vec<CredentialLocation>,
    pub root_mode: RootFilesystemMode,
    pub substitutions: MountSubstitutions,
}

/// A path that holds secrets.
#[derive(Clone, Debug)]
pub(super) struct CredentialLocation {
    pub path: PathBuf,
    /// The number of directory levels under `path` that are searched for symlinks.
    pub search_depth: usize,
}

impl CredentialLocation {
    pub fn new(path: PathBuf, search_depth: usize) -> Self {
        Self { path, search_depth }
    }
}

impl FilesystemPolicy {
    /// A policy with no grants, which keeps the real paths `private_paths` hidden under any grant.
    pub fn new(
        private_paths: impl IntoIterator<Item = PathBuf>,
        untrusted_directories: Vec<PathBuf>,
    ) -> Self {
        let mut policy = Self {
            untrusted_directories,
            ..Self::default()
        };
        private_paths
            .into_iter()
            .for_each(|path| policy.insert_path_access_entry(path, PathAccess::Hidden));
        policy
    }

    pub(super) fn is_in_untrusted_directory(&self, real_path: &Path) -> bool {
        paths::is_path_under_any_root(real_path, &self.untrusted_directories)
    }

    /// Whether `real_path` is, or contains, a directory that is mounted or that a sandbox writes.
    pub(super) fn contains_shared_directory(&self, real_path: &Path) -> bool {
        let mut directories = self
            .mounted_directories
            .iter()
            .chain(&self.untrusted_directories);
        directories.any(|directory| directory.starts_with(real_path))
    }

    /// Whether `real_path` is accessible through a mounted ancestor, and no nearer grant, such as a
    /// program's.
    pub(super) fn is_granted_only_by_mount(&self, real_path: &Path) -> bool {
        self.find_nearest_entry(real_path)
            .is_some_and(|(path, access)| {
                *access != PathAccess::Hidden && self.mounted_directories.contains(path)
            })
    }

    /// Makes the existing `file` read-only, if the policy would allow writes.
    pub fn make_file_read_only(&mut self, file: &Path) {
        let is_real = fs::canonicalize(file).is_ok_and(|real_path| real_path == file);
        if is_real && *self.get_path_access(file) == PathAccess::Write {
            self.insert_path_access_entry(file.into(), PathAccess::Read);
        }
    }

    /// Hides `path`, even if the host creates or replaces the path later.
    pub fn hide_path_permanently(&mut self, path: &Path) {
        self.insert_path_access_entry(paths::resolve_path_symlinks(path), PathAccess::Hidden);
    }

    /// Hides the existing `path` until the host replaces the path. Unlike [`Self::hide_path_permanently`], this
    /// lets the sandbox create entries in the parent directory.
    pub fn hide_path_until_replaced(&mut self, path: &Path) {
        let real_path = paths::resolve_path_symlinks(path);
        if self.entries.insert(real_path.clone(), PathAccess::Hidden) != Some(PathAccess::Hidden) {
            self.masked_paths.insert(real_path);
        }
    }

    /// The paths that must stay hidden after creation or replacement by the host.
    pub(super) fn list_permanently_hidden_paths(&self) -> impl Iterator<Item = &Path> {
        self.entries
            .iter()
            .filter(|(path, access)| {
                **access == PathAccess::Hidden && !self.masked_paths.contains(*path)
            })
            .map(|(path, _)| path)
            .chain(&self.private_symlinks)
            .map(PathBuf::as_path)
    }

    /// The path prefixes of the temporary and backup copies of private files in granted
    /// directories, such as `.git-credentials.lock` and `.netrc~`.
    pub(super) fn list_private_file_backup_prefixes(&self) -> Vec<PathBuf> {
        let is_in_grant = |path: &&Path| {
            path.parent()
                .is_some_and(|parent| *self.get_path_access(parent) != PathAccess::Hidden)
        };
        let add_suffixes = |path: &Path| {
            [".", "~"].map(|suffix| {
                let mut prefix = path.to_owned();
                prefix.as_mut_os_string().push(suffix);
                prefix
            })
        };
        self.list_permanently_hidden_paths()
            .filter(is_in_grant)
            .filter(|path| !path.is_dir())
            .flat_map(add_suffixes)
            .collect()
    }

    /// Grants the existing `path` and the symlinks in the path's resolution. Returns the real path.
    pub fn grant_path_access(&mut self, path: &Path, access: PathAccess) -> Option<PathBuf> {
        let real_path = self.resolve_path_and_grant_symlinks(path)?;
        self.insert_path_access_entry(real_path.clone(), access);
        Some(real_path)
    }

    /// Grants one of the owner's directories. In a writable directory, the files that control which
    /// programs Git runs stay read-only.
    pub fn grant_directory_protecting_repositories(
        &mut self,
        path: &Path,
        access: PathAccess,
    ) -> Result<Option<PathBuf>> {
        let Some(real_path) = self.grant_path_access(path, access.clone()) else {
            return Ok(None);
        };
        self.has_shared_directories = true;
        self.mounted_directories.insert(real_path.clone());
        if access == PathAccess::Write {
            self.make_git_metadata_read_only(&real_path)?;
        }
        Ok(Some(real_path))
    }

    /// Grants a directory that is otherwise hidden, such as the state that an adapter's rooms
    /// share.
    pub fn unhide_and_grant_writable_directory(&mut self, path: &Path) -> Result<()> {
        let Some(real_path) = self.resolve_path_and_grant_symlinks(path) else {
            return Ok(());
        };
        self.entries.remove(&real_path);
        self.grant_directory_protecting_repositories(&real_path, PathAccess::Write)?;
        self.mounted_directories.remove(&real_path);
        Ok(())
    }

    /// Makes `real_path` read-only, recursively.
    pub(super) fn make_read_only(&mut self, real_path: &Path) {
        if *self.get_path_access(real_path) == PathAccess::Write {
            self.entries.insert(real_path.into(), PathAccess::Read);
        }
    }

    /// Returns the process's access to the real path `path`.
    pub fn get_path_access(&self, path: &Path) -> &PathAccess {
        self.find_nearest_ancestor_access(path)
            .unwrap_or(&PathAccess::Hidden)
    }

    fn find_nearest_ancestor_access(&self, path: &Path) -> Option<&PathAccess> {
        self.find_nearest_entry(path).map(|(_, access)| access)
    }

    fn find_nearest_entry(&self, path: &Path) -> Option<(&PathBuf, &PathAccess)> {
        path.ancestors().find_map(|path| {
            self.entries
                .get_key_value(path)
                .filter(|(_, access)| !matches!(access, PathAccess::Symlink(_)))
        })
    }

    /// Returns the entries whose access differs from the parent's, parents first.
    ///
    /// The directories between a writable directory and a protected descendant get entries too.
    /// Each becomes a mount point, and so cannot be renamed and recreated.
    pub(super) fn compute_mount_point_access(&self) -> BTreeMap<&Path, &PathAccess> {
        let mut layout = BTreeMap::new();
        for (path, access) in &self.entries {
            let parent_access = path
                .parent()
                .map_or(&PathAccess::Hidden, |parent| self.get_path_access(parent));
            let changes_access = match (access, parent_access) {
                (PathAccess::Symlink(_), parent_access) => *parent_access == PathAccess::Hidden,
                (access, parent_access) => access != parent_access,
            };
            if changes_access {
                let writable_ancestors = path
                    .ancestors()
                    .skip(1)
                    .take_while(|directory| *self.get_path_access(directory) == PathAccess::Write);
                layout.extend(
                    writable_ancestors
                        .filter(|directory| directory.is_dir())
                        .map(|directory| (directory, &PathAccess::Write)),
                );
                layout.insert(path.as_path(), access);
            }
        }
        layout
    }

    /// Hides the named sockets that are currently bound in any shared directory. A read-only mount
    /// does not prevent `connect`.
    pub(super) fn hide_bound_sockets(&mut self) {
        if self.has_shared_directories {
            let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap_or_default())
                .into_owned();
            let socket_paths = table
                .lines()
                .filter_map(|line| line.find(" /").map(|offset| Path::new(&line[offset + 1..])));
            socket_paths
                .filter(|path| path.exists())
                .for_each(|path| self.hide_path_until_replaced(path));
        }
    }

    fn insert_path_access_entry(&mut self, path: PathBuf, access: PathAccess) {
        let entry = self.entries.entry(path).or_insert(access.clone());
        *entry = access.max(entry.clone());
    }

    /// Resolves the existing `path` and adds each traversed symlink to the policy. Returns `None`
    /// if a sandbox could have created one of the symlinks.
    pub fn resolve_path_and_grant_symlinks(&mut self, path: &Path) -> Option<PathBuf> {
        self.grant_traversed_symlinks(SymlinkResolution::trace_symlink_resolution(
            path,
            &self.untrusted_directories,
        ))
    }

    /// Like `resolve_path`, but also follows a symlink whose target is in the same untrusted
    /// directory.
    pub(super) fn resolve_path_for_read_grant(&mut self, path: &Path) -> Option<PathBuf> {
        let resolved_path = SymlinkResolution::trace_symlink_resolution(path, &[]);
        let mut crossed_roots = self
            .untrusted_directories
            .iter()
            .filter(|root| {
                resolved_path
                    .symlinks
                    .iter()
                    .any(|(symlink_path, _)| symlink_path.starts_with(root))
            })
            .peekable();
        let is_private =
            self.find_nearest_ancestor_access(&resolved_path.path) == Some(&PathAccess::Hidden);
        let is_safe = crossed_roots.peek().is_none()
            || !is_private && crossed_roots.all(|root| resolved_path.path.starts_with(root));
        if is_safe {
            self.grant_traversed_symlinks(resolved_path)
        } else {
            None
        }
    }

    pub(super) fn grant_traversed_symlinks(
        &mut self,
        SymlinkResolution {
            path: final_path,
            symlinks,
            is_blocked,
        }: SymlinkResolution,
    ) -> Option<PathBuf> {
        if is_blocked || !final_path.is_absolute() || !final_path.exists() {
            return None;
        }
        symlinks.into_iter().for_each(|(symlink_path, target)| {
            self.insert_path_access_entry(symlink_path, PathAccess::Symlink(target))
        });
        Some(final_path)
    }
}

#[cfg(test)]
impl FilesystemPolicy {
    /// Builds a policy from real paths that need not exist.
    pub(super) fn from_entries(entries: &[(&str, PathAccess)]) -> Self {
        Self {
            entries: entries
                .iter()
                .map(|(path, access)| (path.into(), access.clone()))
                .collect(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn create_directory_tree(directories: &[&str]) -> (tempfile::TempDir, PathBuf) {
        let temp_directory = tempfile::tempdir().unwrap();
        let root = temp_directory.path().canonicalize().unwrap();
        directories
            .iter()
            .for_each(|directory| fs::create_dir_all(root.join(directory)).unwrap());
        (temp_directory, root)
    }

    fn format_mount_point_access(policy: &FilesystemPolicy, root: &Path) -> Vec<String> {
        policy
            .compute_mount_point_access()
            .iter()
            .map(|(path, access)| {
                format!("{} {access:?}", path.strip_prefix(root).unwrap().display())
            })
            .collect()
    }

    #[test]
    fn layout_under_writable_mount_hides_private_directory() {
        let (_temp_directory, root) =
            create_directory_tree(&["home/.config/harnessd", "elsewhere"]);
        let mut policy = FilesystemPolicy::new(
            [root.join("home/.config/harnessd"), root.join("elsewhere")],
            Vec::new(),
        );
        policy
            .grant_directory_protecting_repositories(&root.join("home"), PathAccess::Write)
            .unwrap();
        policy.grant_path_access(&root.join("elsewhere"), PathAccess::Read);
        assert_eq!(
            format_mount_point_access(&policy, &root),
            [
                "home Write",
                "home/.config Write",
                "home/.config/harnessd Hidden"
            ]
        );
    }

    #[test]
    fn grant_through_symlink_adds_symlink_but_not_parent() {
        let (_temp_directory, root) = create_directory_tree(&["bin", "lib/tool"]);
        symlink("../lib/tool", root.join("bin/tool")).unwrap();
        let mut policy = FilesystemPolicy::default();
        assert_eq!(
            policy.grant_path_access(&root.join("bin/tool"), PathAccess::Read),
            Some(root.join("lib/tool"))
        );
        assert_eq!(
            format_mount_point_access(&policy, &root),
            ["bin/tool Symlink(\"../lib/tool\")", "lib/tool Read"]
        );
    }

    #[test]
    fn grant_through_untrusted_symlink_adds_nothing() {
        let (_temp_directory, root) = create_directory_tree(&["mount", "secret"]);
        symlink(root.join("secret"), root.join("mount/inner")).unwrap();
        let mut policy = FilesystemPolicy::new([], vec![root.join("mount")]);
        policy
            .grant_directory_protecting_repositories(&root.join("mount"), PathAccess::Write)
            .unwrap();
        policy.grant_read_access(&root.join("mount/inner"));
        assert_eq!(
            policy.grant_directory_protecting_repositories(
                &root.join("mount/inner"),
                PathAccess::Write
            ),
            Ok(None)
        );
        assert_eq!(format_mount_point_access(&policy, &root), ["mount Write"]);
    }
}
