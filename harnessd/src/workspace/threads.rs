//! The record of each thread's directory. Stored outside every sandbox.
//!
//! A thread's directory is `rooms/ROOM-thread-DIGEST`, beside the room's own directory. A spare is
//! set up in the final directory before the thread is known, so only the record in `.threads/`
//! names the thread. The record is written before the directory is created, and is deleted after
//! the directory. Replacing the record is the commit point of each change.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use harness_proto::{ErrorContext, Result};
use serde::{Deserialize, Serialize};

use super::AgentWorkspace;
use crate::{
    domain::{
        ids::{self, RoomId},
        scope::{ScopeId, ThreadKey},
    },
    util::{files, log, sha256},
};

const RECORDS_DIRECTORY: &str = ".threads";

/// By workspace root. Each reload of the settings creates a new `AgentWorkspace`.
static REGISTRIES: Mutex<BTreeMap<PathBuf, Weak<ThreadRegistry>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThreadRecord {
    pub room: RoomId,
    pub key: ThreadKey,
    /// The directory's name in `rooms/`.
    pub directory_name: String,
    /// The hub's `threadId`, unmodified. `None` until a turn has started.
    pub thread_id: Option<String>,
    /// The start of the first message, redacted.
    pub first_message: String,
    pub stage: CheckoutStage,
}

/// No prompt reaches a directory before the stage `InUse`, so a directory in any other stage holds
/// no work and can be deleted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckoutStage {
    /// A spare that is being built, updated or deleted.
    Unfinished,
    ReadySpare(SpareBuildRecord),
    /// A thread has claimed the spare, which is still on the spare's branch and base commit.
    ClaimedSpare(SpareBuildRecord),
    #[default]
    InUse,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpareBuildRecord {
    /// A digest of the settings and variables under which the spare was built.
    pub fingerprint: String,
    /// The lines that the history gets for the setup command.
    pub setup_log: Vec<String>,
    /// The notices about the checkout that the thread's agent must get.
    pub agent_notices: Vec<String>,
}

impl ThreadRecord {
    pub fn is_ready_spare(&self, fingerprint: &str) -> bool {
        matches!(&self.stage, CheckoutStage::ReadySpare(build) if build.fingerprint == fingerprint)
    }

    pub fn get_scope(&self) -> ScopeId {
        ScopeId {
            room: self.room.clone(),
            thread: Some(self.key.clone()),
        }
    }
}

/// An in-memory copy of a workspace's thread records, so that a lookup does no I/O.
#[derive(Debug)]
pub(super) struct ThreadRegistry {
    records: Mutex<BTreeMap<ScopeId, ThreadRecord>>,
    /// Held during file I/O, unlike `records`.
    write_lock: Mutex<()>,
}

impl ThreadRegistry {
    pub(super) fn open_shared_registry(root: &Path) -> Arc<Self> {
        let mut registries = lock_ignoring_poison(&REGISTRIES);
        registries.retain(|_, registry| registry.strong_count() > 0);
        if let Some(registry) = registries.get(root).and_then(Weak::upgrade) {
            return registry;
        }
        let entries = fs::read_dir(root.join(RECORDS_DIRECTORY));
        let records = (entries.into_iter().flatten().flatten())
            .map(|entry| entry.path())
            .filter(|file| file.extension().is_some_and(|suffix| suffix == "json"))
            .filter_map(|file| read_thread_record_file(&file).map_err(log::warn).ok()?)
            .map(|record| (record.get_scope(), record));
        let registry = Arc::new(Self {
            records: Mutex::new(records.collect()),
            write_lock: Mutex::default(),
        });
        registries.insert(root.into(), Arc::downgrade(&registry));
        registry
    }
}

impl AgentWorkspace {
    /// Returns the name of the directory of `scope` in `rooms/`. Does no I/O.
    pub fn get_directory_name(&self, scope: &ScopeId) -> String {
        let Some(key) = &scope.thread else {
            return scope.room.to_string();
        };
        match self.lock_thread_records().get(scope) {
            Some(record) => record.directory_name.clone(),
            None => {
                let digest = sha256::compute_sha256_hex(key.as_str());
                ids::format_thread_directory_name(&scope.room, &digest)
            }
        }
    }

    /// Returns `None` if `scope` is a room, or a thread that has no directory. Does no I/O.
    pub fn get_thread_record(&self, scope: &ScopeId) -> Option<ThreadRecord> {
        self.lock_thread_records().get(scope).cloned()
    }

    /// Returns the recorded threads, sorted, without the spares. Does no I/O.
    pub fn list_threads(&self) -> Vec<ScopeId> {
        let records = self.lock_thread_records();
        let threads = records.values().filter(|record| !record.key.is_spare());
        threads.map(ThreadRecord::get_scope).collect()
    }

    /// Returns each room that has a directory and each recorded thread, sorted.
    pub fn list_scopes(&self) -> Vec<ScopeId> {
        let rooms = self.list_rooms_with_directories().into_iter();
        let mut scopes: Vec<_> = rooms.map(ScopeId::from).collect();
        scopes.extend(self.list_threads());
        scopes.sort();
        scopes
    }

    /// Like [`Self::list_scopes`], with the scopes in the trash.
    pub fn list_scopes_including_trash(&self) -> Vec<ScopeId> {
        let mut scopes = self.list_scopes();
        scopes.extend(
            self.list_trashed_rooms()
                .into_iter()
                .map(|entry| entry.room),
        );
        scopes
    }

    /// Applies `update` to the record of `scope`, which is created if missing. Does nothing if
    /// `scope` is a room.
    pub fn update_thread_record(
        &self,
        scope: &ScopeId,
        update: impl FnOnce(&mut ThreadRecord),
    ) -> Result<()> {
        let Some(key) = &scope.thread else {
            return Ok(());
        };
        let guard = self.lock_thread_record_files();
        let old = self.get_thread_record(scope);
        let mut new = old.clone().unwrap_or_else(|| ThreadRecord {
            room: scope.room.clone(),
            key: key.clone(),
            directory_name: self.get_directory_name(scope),
            thread_id: None,
            first_message: String::new(),
            stage: CheckoutStage::default(),
        });
        update(&mut new);
        if old.as_ref() == Some(&new) {
            return Ok(());
        }
        self.replace_thread_record(&guard, scope, new)
    }

    /// Replaces the record of `scope` with `new`, which has the same directory.
    pub(super) fn replace_thread_record(
        &self,
        _guard: &MutexGuard<'_, ()>,
        scope: &ScopeId,
        new: ThreadRecord,
    ) -> Result<()> {
        let json = serde_json::to_vec(&new).context("Cannot record the thread")?;
        files::write_file_durably(&self.get_thread_record_file(&new.directory_name), json)?;
        let mut records = self.lock_thread_records();
        records.remove(scope);
        records.insert(new.get_scope(), new);
        Ok(())
    }

    pub(super) fn delete_thread_record(&self, scope: &ScopeId) -> Result<()> {
        let _guard = self.lock_thread_record_files();
        if let Some(record) = self.get_thread_record(scope) {
            files::remove_path_recursively(&self.get_thread_record_file(&record.directory_name))?;
            self.lock_thread_records().remove(scope);
        }
        Ok(())
    }

    pub(super) fn get_thread_record_file(&self, directory_name: &str) -> PathBuf {
        let directory = self.root().join(RECORDS_DIRECTORY);
        directory.join(format!("{directory_name}.json"))
    }

    pub(super) fn lock_thread_record_files(&self) -> MutexGuard<'_, ()> {
        lock_ignoring_poison(&self.threads.write_lock)
    }

    pub(super) fn lock_thread_records(&self) -> MutexGuard<'_, BTreeMap<ScopeId, ThreadRecord>> {
        lock_ignoring_poison(&self.threads.records)
    }
}

pub(super) fn read_thread_record_file(file: &Path) -> Result<Option<ThreadRecord>> {
    let text = files::read_optional_text_file(file)?;
    let record = text.map(|text| serde_json::from_str(&text)).transpose();
    record.context(format_args!("Cannot read {}", file.display()))
}

fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
