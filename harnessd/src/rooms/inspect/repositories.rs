//! Finds the Git repositories in a room's directory.

use std::path::{Path, PathBuf};

use harness_proto::{Error, Result, names::AdapterKind};
use strum::VariantArray;
use walkdir::WalkDir;

use crate::{adapters, workspace::prepare::HOME_DIRECTORY};

const MAX_REPOSITORY_COUNT: usize = 1000;

/// Returns the work trees and bare repositories under `start`, relative to `room_directory`.
///
/// Skips the adapters' state, and directories that are caches by the XDG Base Directory or the
/// Cache Directory Tagging specification. In the work tree `skipped_work_tree`, searches only
/// `.git`. The Git directories of submodules come last.
pub(super) fn find_room_git_repositories(
    room_directory: &Path,
    start: &Path,
    skipped_work_tree: Option<&Path>,
) -> Result<Vec<String>> {
    let skipped_directories: Vec<PathBuf> = AdapterKind::VARIANTS
        .iter()
        .filter_map(|&adapter| {
            Some(
                adapters::get_adapter_driver(adapter)
                    .get_adapter_info()
                    .get_per_room_state_layout()?
                    .directory,
            )
        })
        .chain([".cache"])
        .map(|name| room_directory.join(HOME_DIRECTORY).join(name))
        .collect();
    let mut repositories: Vec<String> = Vec::new();
    let mut entries = WalkDir::new(start).follow_root_links(false).into_iter();
    while let Some(entry) = entries.next() {
        let Some(entry) = entry.ok().filter(|entry| entry.file_type().is_dir()) else {
            continue;
        };
        let directory = entry.path();
        let has_entry = |name: &str| directory.join(name).symlink_metadata().is_ok();
        let is_work_tree = has_entry(".git");
        let is_cache = !is_work_tree && entry.depth() > 0 && has_entry("CACHEDIR.TAG");
        let is_dot_git = entry.file_name() == ".git";
        let is_object_store =
            entry.file_name() == "objects" && ["../HEAD", "../refs"].into_iter().all(has_entry);
        if is_cache
            || is_object_store
            || !is_dot_git && directory.parent() == skipped_work_tree
            || skipped_directories.iter().any(|path| path == directory)
        {
            entries.skip_current_dir();
        } else if !is_dot_git
            && (is_work_tree || ["HEAD", "objects", "refs"].into_iter().all(has_entry))
        {
            let path = directory.strip_prefix(room_directory).unwrap_or(directory);
            repositories.push(match path.to_string_lossy() {
                path if path.is_empty() => ".".into(),
                path => path.into_owned(),
            });
        }
        if repositories.len() > MAX_REPOSITORY_COUNT {
            return Err(Error::failed(format!(
                "it has more than {MAX_REPOSITORY_COUNT} repositories, the most that are checked"
            )));
        }
    }
    repositories.sort_by_key(|path| path.split('/').any(|name| name == ".git"));
    Ok(repositories)
}
