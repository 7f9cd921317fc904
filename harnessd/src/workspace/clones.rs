//! The record of each room's clone. Stored outside the room, so that the room cannot modify the
//! record.

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use harness_proto::{ErrorContext, Result};
use serde::{Deserialize, Serialize};

use super::AgentWorkspace;
use crate::{
    domain::scope::ScopeId,
    util::{files, log},
};

/// Held while a record changes, and while mirrors are removed.
static CLONE_RECORDS_LOCK: Mutex<()> = Mutex::new(());

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RoomCloneRecord {
    pub current: Option<RoomCloneMetadata>,
    /// The mirrors and snapshots that the room's clones depend on, kept clones included.
    pub mirrors: BTreeSet<PathBuf>,
    /// Whether `--setup` must still run in the current clone.
    #[serde(default)]
    pub is_setup_pending: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RoomCloneMetadata {
    /// The upstream's URL, without credentials.
    pub source: String,
    pub base: String,
    /// Whether `base` was the upstream's default, and not a setting.
    pub is_default_base: bool,
    /// The clone's name in the room's directory.
    #[serde(rename = "folder")]
    pub directory_name: String,
    /// Has the upstream's current refs.
    pub mirror: PathBuf,
    /// The repository whose objects the clone borrows. `None` for a clone of 0.1.0, which borrows
    /// nothing, and in a record of 0.2.0, whose clone borrows from `mirror`.
    #[serde(default)]
    pub snapshot: Option<PathBuf>,
}

impl AgentWorkspace {
    pub fn mirrors_directory(&self) -> PathBuf {
        self.root().join(".mirrors")
    }

    /// Contains the records of which room pushed each branch.
    pub fn branch_owners_directory(&self) -> PathBuf {
        self.root().join(".branches")
    }

    /// Contains the temporary repositories of clones and pushes in progress.
    pub fn staging_directory(&self) -> PathBuf {
        self.root().join(".staging")
    }

    pub fn read_clone_record(&self, room: &ScopeId) -> Result<RoomCloneRecord> {
        let file = self.clone_record_file(room);
        let Some(text) = files::read_optional_text_file(&file)? else {
            return Ok(RoomCloneRecord::default());
        };
        serde_json::from_str(&text).context(format_args!("Cannot read {}", file.display()))
    }

    pub fn update_clone_record<T>(
        &self,
        room: &ScopeId,
        update: impl FnOnce(&mut RoomCloneRecord) -> Result<T>,
    ) -> Result<T> {
        let _guard = CLONE_RECORDS_LOCK
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let old = self.read_clone_record(room)?;
        let mut new = old.clone();
        let result = update(&mut new)?;
        if new != old {
            files::write_file_durably(
                &self.clone_record_file(room),
                serde_json::to_vec(&new).context("Cannot record the clone")?,
            )?;
        }
        Ok(result)
    }

    /// Deletes the entries that a killed daemon left in the staging directory.
    pub fn clean_staging_directory(&self) {
        let entries: Vec<_> = fs::read_dir(self.staging_directory())
            .into_iter()
            .flatten()
            .flatten()
            .collect();
        for entry in entries {
            tokio::task::spawn_blocking(move || {
                files::remove_path_recursively(&entry.path()).unwrap_or_else(log::warn)
            });
        }
    }

    pub fn remove_unused_mirrors(&self) -> Result<()> {
        let _guard = CLONE_RECORDS_LOCK
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let mut used = BTreeSet::new();
        // The spares are listed first, so that a spare that is claimed concurrently is not missed.
        let spares = self
            .list_spare_records()
            .into_iter()
            .map(|spare| spare.get_scope());
        for room in spares.chain(self.list_scopes()) {
            used.extend(self.read_clone_record(&room)?.mirrors);
        }
        // Read second, so that a room that is moved to the trash concurrently is not missed.
        for entry in self.list_trashed_rooms() {
            used.extend(entry.read_clone_record()?.mirrors);
        }
        let mirrors = fs::read_dir(self.mirrors_directory())
            .into_iter()
            .flatten()
            .flatten();
        let is_used =
            |mirror: &fs::DirEntry| used.iter().any(|path| path.ends_with(mirror.file_name()));
        mirrors
            .filter(|mirror| !is_used(mirror))
            .try_for_each(|mirror| files::remove_path_recursively(&mirror.path()))
    }

    pub(super) fn clone_record_file(&self, room: &ScopeId) -> PathBuf {
        let name = self.get_directory_name(room);
        self.root().join(format!(".clones/{name}.json"))
    }
}
