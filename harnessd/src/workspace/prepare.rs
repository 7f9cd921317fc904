//! Writes the daemon's files into a room's directory, and removes credentials and untrusted
//! configuration, before the adapter starts.

use std::{collections::BTreeMap, io, path::Path};

use harness_proto::names::AdapterKind;
use strum::VariantArray;

use super::{AgentWorkspace, directory::NoFollowDirectory};
use crate::{
    adapters::{
        AdapterStateLayout, {self},
    },
    domain::ids,
    util::sha256,
};

pub const HOME_DIRECTORY: &str = ".home";
/// Receives configuration that could run a program without approval. No entry is ever deleted.
const QUARANTINE_DIRECTORY: &str = ".set-aside";
/// The digests of the files that the daemon last wrote, for detecting changes by the room.
const WRITTEN_DIGESTS_FILE: &str = ".harnessd-written.json";
/// Files in a home directory that a shell, Git or a JavaScript runtime loads when an adapter
/// starts.
const STARTUP_FILES: &[&str] = &[
    ".bashrc",
    ".bash_profile",
    ".bash_login",
    ".profile",
    ".zshenv",
    ".zprofile",
    ".zshrc",
    ".zlogin",
    ".gitconfig",
    ".env",
    ".bunfig.toml",
    ".node_modules",
    ".node_libraries",
    ".claude.json",
    ".agents",
];

pub struct RoomDirectorySetup<'a> {
    pub workspace: &'a AgentWorkspace,
    /// Pairs of a path, relative to the home directory, and the file's contents.
    pub files: &'a [(String, String)],
    /// Symlinks from the home directory to the owner's shared state.
    pub state_symlinks: &'a [(String, &'a Path)],
    /// The adapter's state directory, if settings that an earlier turn wrote there must be
    /// quarantined.
    pub state_to_quarantine: Option<&'a AdapterStateLayout>,
}

pub fn prepare_room_directory(
    room: &NoFollowDirectory,
    room_files: &RoomDirectorySetup,
) -> io::Result<()> {
    let home = room.ensure_subdirectory(HOME_DIRECTORY)?;
    remove_credential_files(room)?;
    let written_digests = read_generated_file_digests(room).unwrap_or_default();
    let home_files = room_files
        .files
        .iter()
        .map(|(path, contents)| (format!("{HOME_DIRECTORY}/{path}"), contents.as_str()));
    let files: BTreeMap<_, _> = home_files.collect();
    for path in files.keys() {
        remove_or_quarantine_generated_file(room, path, written_digests.get(path))?;
    }
    if let Some(state) = room_files.state_to_quarantine {
        quarantine_startup_config(&home, state)?;
    }
    let shared = room_files.workspace.shared_skills_directory();
    for (symlink_path, target) in [
        (".privos/skills", "skills"),
        (".privos/skill-sdk", "skill-sdk"),
        (".claude/skills", "skills"),
    ] {
        room.create_symlink(symlink_path, &shared.join(target))?;
    }
    for (symlink_path, target) in room_files.state_symlinks {
        home.create_symlink(symlink_path, target)?;
    }
    let digests: BTreeMap<_, _> = files
        .iter()
        .map(|(path, contents)| (path, sha256::compute_sha256_hex(contents)))
        .collect();
    home.write_file(WRITTEN_DIGESTS_FILE, serde_json::to_vec(&digests)?)?;
    files
        .iter()
        .try_for_each(|(path, contents)| room.write_file(path, contents))
}

/// Returns the digest of each file that the daemon last wrote in `room`, by path, or `None` if
/// there is no such record.
pub fn read_generated_file_digests(room: &NoFollowDirectory) -> Option<BTreeMap<String, String>> {
    serde_json::from_str(
        &room
            .open_subdirectory(HOME_DIRECTORY)?
            .read_small_text_file(WRITTEN_DIGESTS_FILE)?,
    )
    .ok()
}

/// Removes the file at `path` if the contents match `written_digest`, and otherwise quarantines the
/// file.
pub fn remove_or_quarantine_generated_file(
    room: &NoFollowDirectory,
    path: &str,
    written_digest: Option<&String>,
) -> io::Result<()> {
    let (parent, name) = path.rsplit_once('/').unwrap_or((".", path));
    let Some(directory) = room
        .open_subdirectory(parent)
        .filter(|directory| directory.has_entry(name))
    else {
        return Ok(());
    };
    if written_digest.is_some()
        && directory
            .read_small_text_file(name)
            .map(sha256::compute_sha256_hex)
            .as_ref()
            == written_digest
    {
        return directory.remove_file_or_directory_tree(name);
    }
    move_entry_to_quarantine(room, &directory, name)
}

/// Moves the entry `name` of `directory` to the quarantine directory of `room`.
pub fn move_entry_to_quarantine(
    room: &NoFollowDirectory,
    directory: &NoFollowDirectory,
    name: &str,
) -> io::Result<()> {
    directory.move_directory_entry(
        name,
        &room.ensure_subdirectory(&format!(
            "{HOME_DIRECTORY}/{QUARANTINE_DIRECTORY}/{}",
            ids::generate_short_id()
        ))?,
    )
}

/// Removes every adapter's credential file from the home directory of `room`.
pub fn remove_credential_files(room: &NoFollowDirectory) -> io::Result<()> {
    for state in AdapterKind::VARIANTS.iter().filter_map(|&adapter| {
        adapters::get_adapter_driver(adapter)
            .get_adapter_info()
            .get_per_room_state_layout()
    }) {
        let directory = room.open_subdirectory(&format!("{HOME_DIRECTORY}/{}", state.directory));
        if let Some(directory) = directory.filter(|directory| {
            directory
                .read_small_text_file(state.credential_file)
                .is_some()
        }) {
            directory.remove_file_or_directory_tree(state.credential_file)?;
        }
    }
    Ok(())
}

/// Quarantines every entry of `home` that could run a program at startup. Conversation history is
/// kept.
fn quarantine_startup_config(
    home: &NoFollowDirectory,
    state: &AdapterStateLayout,
) -> io::Result<()> {
    let quarantine_path = format!("{QUARANTINE_DIRECTORY}/{}", ids::generate_short_id());
    for name in STARTUP_FILES.iter().filter(|name| home.has_entry(name)) {
        home.move_directory_entry(name, &home.ensure_subdirectory(&quarantine_path)?)?;
    }
    let directory = home.ensure_subdirectory(state.directory)?;
    let has_any_prefix =
        |name: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    for name in directory
        .list_entry_names()?
        .iter()
        .filter(|name| !has_any_prefix(name, state.history_prefixes))
    {
        if has_any_prefix(name, state.disposable_prefixes) {
            directory.remove_file_or_directory_tree(name)?;
        } else {
            directory.move_directory_entry(
                name,
                &home.ensure_subdirectory(&format!("{quarantine_path}/{}", state.directory))?,
            )?;
        }
    }
    Ok(())
}
