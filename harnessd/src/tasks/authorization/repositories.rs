//! Protects Git repositories on an overlay by checking the change list instead of the whole reach.

use std::{
    collections::BTreeSet,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use harness_proto::Result;

use super::scope::ResolvedTaskPaths;
use crate::{
    sandbox::{FilesystemPolicy, PathAccess},
    tasks::transaction::view::StagedFilesystemView,
    util::paths,
};

/// Returns the `.git` of each of `roots`, and of `directory` and the ancestors under `roots`. A
/// read-only mount of these stops Git from refreshing the index in the view. Blocking.
pub fn list_nearest_git_directories(roots: &[PathBuf], directory: &Path) -> Vec<PathBuf> {
    let directory = paths::resolve_path_symlinks(directory);
    directory
        .ancestors()
        .chain(roots.iter().map(PathBuf::as_path))
        .filter(|path| paths::is_path_under_any_root(path, roots))
        .map(|path| path.join(".git"))
        .filter(|path| path.exists() && !path.is_symlink())
        .collect()
}

/// Returns a changed path of `view` that an enclosing repository protects. An executable file may
/// be the hook of any repository, so a change to one causes a search of `roots`. Blocking.
pub fn find_protected_change(
    view: &StagedFilesystemView,
    roots: &[PathBuf],
    scope: &ResolvedTaskPaths,
) -> Result<Option<PathBuf>> {
    let has_executable = view.list_changed_paths().any(|path| {
        let staged = view.locate_staged_path(path).symlink_metadata();
        staged.is_ok_and(|metadata| !metadata.is_dir() && metadata.mode() & 0o111 != 0)
    });
    let mut policy = FilesystemPolicy::new(scope.hidden_paths().to_vec(), Vec::new());
    for root in roots {
        match has_executable {
            true => policy.grant_directory_protecting_repositories(root, PathAccess::Write)?,
            false => policy.grant_path_access(root, PathAccess::Write),
        };
    }
    let directories = view.list_changed_paths().flat_map(|path| path.ancestors());
    let mut directories = BTreeSet::from_iter(directories);
    directories.retain(|path| path.is_dir() && paths::resolve_path_symlinks(path) == **path);
    policy.protect_repositories_at(directories)?;
    let mut changed_paths = view.list_changed_paths();
    Ok(changed_paths
        .find(|path| *policy.get_path_access(path) != PathAccess::Write)
        .cloned())
}
