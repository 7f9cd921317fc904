//! Finds the files of a scope that are in no repository, and of which no other copy is known.

use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::{rooms::turn::attachments::ATTACHMENTS_DIRECTORY, workspace::prepare::HOME_DIRECTORY};

/// The directories of a home, other than hidden ones, in which tools keep downloads.
const VISIBLE_CACHE_DIRECTORIES: [&str; 3] = ["go/pkg", "go/bin", "Library"];

/// Returns the relative path of a file in `scope_directory` that is outside every Git work tree and
/// is not a cache, a tool's state in the home, or an attachment. An unreadable entry counts too.
pub fn find_loose_file(scope_directory: &Path) -> Option<PathBuf> {
    let home = scope_directory.join(HOME_DIRECTORY);
    let is_skipped = |entry: &DirEntry| {
        let path = entry.path();
        let has_entry = |name: &str| path.join(name).symlink_metadata().is_ok();
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        is_hidden && path.parent() == Some(&home)
            || entry.file_type().is_dir()
                && (path == scope_directory.join(ATTACHMENTS_DIRECTORY)
                    || VISIBLE_CACHE_DIRECTORIES
                        .iter()
                        .any(|name| path == home.join(name))
                    || has_entry(".git")
                    || has_entry("CACHEDIR.TAG"))
    };
    let entries = WalkDir::new(scope_directory)
        .follow_root_links(false)
        .into_iter();
    let path = entries
        .filter_entry(|entry| !is_skipped(entry))
        .find_map(|entry| match entry {
            Ok(entry) => entry.file_type().is_file().then(|| entry.into_path()),
            Err(error) => error
                .path()
                .filter(|path| path.exists())
                .map(Path::to_path_buf),
        })?;
    Some(path.strip_prefix(scope_directory).unwrap_or(&path).into())
}
