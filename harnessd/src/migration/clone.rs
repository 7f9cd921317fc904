//! Adopts a clone that 0.1.0 made, which has no clone record.

use std::io;

use crate::workspace::{clones::RoomCloneMetadata, directory::NoFollowDirectory};

/// Returns whether the repository in `directory` is a clone of `expected.source`. If so, makes
/// `branch` track `expected.base`, and the caller must record the clone.
///
/// This is not part of `migrate_workspace`, because only the upstream can name the base branch.
pub fn adopt_unrecorded_clone(
    directory: &NoFollowDirectory,
    expected: &RoomCloneMetadata,
    branch: &str,
) -> io::Result<bool> {
    let is_expected_origin = |line: &str| {
        line.trim()
            .strip_prefix("url = ")
            .is_some_and(|url| url.trim_matches('"') == expected.source)
    };
    let config = directory
        .open_subdirectory(".git")
        .and_then(|git| git.read_small_text_file("config"));
    let Some(config) = config.filter(|text| text.lines().any(is_expected_origin)) else {
        return Ok(false);
    };
    let section = format!("[branch \"{branch}\"]");
    if !config.contains(&section) {
        let base = expected.base.replace('"', "\\\"");
        directory.write_file(
            ".git/config",
            format!("{config}\n{section}\n\tremote = origin\n\tmerge = \"refs/heads/{base}\"\n"),
        )?;
    }
    Ok(true)
}
