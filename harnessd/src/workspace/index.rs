//! The Git indexes that `rooms diff` keeps outside each room.
//!
//! An index caches file metadata, so that unchanged files are not read. A room could forge the
//! clone's index to hide a change.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use harness_proto::{ErrorContext, Result};

use super::AgentWorkspace;
use crate::{domain::scope::ScopeId, util::files};

impl AgentWorkspace {
    pub fn git_index_directory(&self, room: &ScopeId) -> PathBuf {
        self.root()
            .join(".indexes")
            .join(self.get_directory_name(room))
    }

    /// Saves the index of the new clone `clone_directory`. The room must not have had access to
    /// that clone yet.
    pub fn save_initial_git_index(&self, room: &ScopeId, clone_directory: &Path) -> Result<()> {
        let directory = self.git_index_directory(room);
        files::create_private_directory(&directory)?;
        let source = clone_directory.join(".git/index");
        let copy_index = || {
            let copy = tempfile::NamedTempFile::new_in(&directory)?;
            fs::copy(&source, &copy)?;
            // Git rereads each file that is not older than the index.
            let file: File = copy.persist(directory.join("index"))?;
            file.set_modified(fs::metadata(&source)?.modified()?)
        };
        copy_index().context("Cannot save the clone's index")
    }
}
