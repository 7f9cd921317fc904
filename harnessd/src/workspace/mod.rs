//! An agent's workspace: the files that all rooms share read-only, and the room directories.

pub mod clones;
pub mod directory;
mod index;
pub mod prepare;
mod spares;
pub mod threads;
pub mod trash;

use std::{
    fs,
    io::Write,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{ErrorContext, Result};

use crate::{
    domain::{ids::RoomId, scope::ScopeId},
    util::{files, paths},
    workspace::{directory::NoFollowDirectory, threads::ThreadRegistry},
};

const IDENTITY_FILE: &str = "IDENTITY.md";
const SHARED_DIRECTORY: &str = ".privos";

#[derive(Clone, Debug)]
pub struct AgentWorkspace {
    root: PathBuf,
    threads: Arc<ThreadRegistry>,
}

impl PartialEq for AgentWorkspace {
    fn eq(&self, other: &Self) -> bool {
        self.root == other.root
    }
}

impl AgentWorkspace {
    pub fn new(root: &Path) -> Self {
        let root = paths::resolve_path_symlinks(root);
        Self {
            threads: ThreadRegistry::open_shared_registry(&root),
            root,
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Contains the skills. Rooms mount this directory instead of the subdirectories, so that a
    /// replaced subdirectory is visible in running rooms.
    pub fn shared_skills_directory(&self) -> PathBuf {
        self.root.join(SHARED_DIRECTORY)
    }

    pub fn identity_file(&self) -> PathBuf {
        self.root.join(IDENTITY_FILE)
    }

    /// Node's compile cache for the adapter. Read-only for rooms.
    pub fn compile_cache_directory(&self) -> PathBuf {
        self.root.join(".compiled")
    }

    pub fn resolve_rooms_directory(&self) -> PathBuf {
        paths::resolve_path_symlinks(&self.root.join("rooms"))
    }

    pub fn room_directory(&self, room: &ScopeId) -> PathBuf {
        self.root.join("rooms").join(self.get_directory_name(room))
    }

    /// Creates the shared directories and files that are missing.
    pub fn create_workspace_directory_layout(&self) -> Result<()> {
        // Adapters read instruction files from each ancestor directory up to the nearest `.git`. An
        // empty `.git` stops the search before the owner's home directory.
        [
            ".privos/skills",
            ".privos/skill-sdk",
            ".staging",
            "rooms/.git",
            "rooms/.gemini",
        ]
        .iter()
        .try_for_each(|relative_path| {
            files::create_private_directory(&self.root.join(relative_path))
        })?;
        // Gemini reads the nearest `.gemini/.env`, which must not be the owner's.
        for file in [self.root.join("rooms/.gemini/.env"), self.identity_file()] {
            let result = fs::File::options().create(true).append(true).open(&file);
            result.context(format_args!("Cannot write {}", file.display()))?;
        }
        Ok(())
    }

    /// Overwrites the existing inode, because running rooms have the file bind-mounted.
    pub fn write_identity_file(&self, identity: &str) -> Result<()> {
        let file = self.identity_file();
        let text = format!("{identity}\n");
        if fs::read(&file).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        let write = |mut file: fs::File| {
            file.write_all(text.as_bytes())
                .and_then(|()| file.set_len(text.len() as u64))
        };
        fs::File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&file)
            .and_then(write)
            .context("Cannot write IDENTITY.md")
    }

    /// Returns the rooms that have a directory, sorted by id.
    pub fn list_rooms_with_directories(&self) -> Vec<RoomId> {
        let entries = fs::read_dir(self.root.join("rooms"))
            .into_iter()
            .flatten()
            .flatten();
        let mut rooms: Vec<RoomId> = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        rooms.sort();
        rooms
    }

    pub fn measure_room_disk_usage(&self, room: &ScopeId) -> u64 {
        let entries = walkdir::WalkDir::new(self.room_directory(room))
            .into_iter()
            .flatten();
        entries
            .filter_map(|entry| fs::symlink_metadata(entry.path()).ok())
            .map(|metadata| metadata.blocks() * 512)
            .sum()
    }

    /// Permanently deletes `room`, which must have no process.
    pub fn delete_room(&self, room: &ScopeId) -> Result<()> {
        self.delete_scope_files(room)?;
        self.delete_thread_record(room)
    }

    /// Like [`Self::delete_room`], but keeps the thread's record.
    pub fn delete_scope_files(&self, room: &ScopeId) -> Result<()> {
        NoFollowDirectory::open_or_create(&self.resolve_rooms_directory())
            .and_then(|rooms| rooms.remove_file_or_directory_tree(self.get_directory_name(room)))
            .context(format_args!("Cannot remove room {room}"))?;
        self.delete_index_and_clone_record(room)
    }

    fn delete_scope_records(&self, room: &ScopeId) -> Result<()> {
        self.delete_index_and_clone_record(room)?;
        self.delete_thread_record(room)
    }

    fn delete_index_and_clone_record(&self, room: &ScopeId) -> Result<()> {
        files::remove_path_recursively(&self.git_index_directory(room))?;
        files::remove_path_recursively(&self.clone_record_file(room))
    }
}
