//! The trash, from which removed rooms can be restored.
//!
//! An entry is the directory `rooms/.trash/MILLISECONDS-ROOM[+THREAD]`, on the rooms' file system.
//! Renaming the room's directory into or out of the entry is the commit point. A directory in the
//! trash that contains no room, or has a malformed name, was left by an interrupted operation.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use harness_proto::{Error, ErrorContext, Result};
use jiff::{SignedDuration, Timestamp};

use super::{AgentWorkspace, clones::RoomCloneRecord, directory::NoFollowDirectory, threads};
use crate::{domain::scope::ScopeId, util::files};

pub const RETENTION_DAYS: i64 = 7;
const ROOM_DIRECTORY: &str = "room";
const CLONE_RECORD_FILE: &str = "clone.json";
const THREAD_RECORD_FILE: &str = "thread.json";
const SESSIONS_FILE: &str = "sessions.json";

/// Held while the trash changes. Acquired before the lock on the clone records.
static TRASH_LOCK: Mutex<()> = Mutex::new(());

pub struct TrashedRoom {
    pub room: ScopeId,
    removed_at: Timestamp,
    directory: PathBuf,
}

impl TrashedRoom {
    fn from_directory(directory: PathBuf) -> Option<Self> {
        let (milliseconds, room) = directory.file_name()?.to_str()?.split_once('-')?;
        let entry = Self {
            room: room.replacen('+', "/", 1).parse().ok()?,
            removed_at: Timestamp::from_millisecond(milliseconds.parse().ok()?).ok()?,
            directory,
        };
        let has_room = entry.room_directory().symlink_metadata().is_ok();
        has_room.then_some(entry)
    }

    pub fn room_directory(&self) -> PathBuf {
        self.directory.join(ROOM_DIRECTORY)
    }

    pub(super) fn read_clone_record(&self) -> Result<RoomCloneRecord> {
        let file = self.directory.join(CLONE_RECORD_FILE);
        match files::read_optional_text_file(&file)? {
            Some(text) => {
                serde_json::from_str(&text).context(format_args!("Cannot read {}", file.display()))
            }
            None => Ok(RoomCloneRecord::default()),
        }
    }

    fn delete_trash_entry(&self) -> Result<()> {
        // After the rename, a partly deleted room cannot be restored. The rename may fail on a full
        // disk.
        let renamed = self.directory.join("deleted");
        fs::rename(self.room_directory(), renamed).ok();
        delete_directory_tree(&self.directory)
    }
}

impl AgentWorkspace {
    pub fn trash_directory(&self) -> PathBuf {
        self.resolve_rooms_directory().join(".trash")
    }

    /// Returns the entries, oldest first.
    pub fn list_trashed_rooms(&self) -> Vec<TrashedRoom> {
        let directories = self.list_trash_directories();
        let mut entries: Vec<_> = directories
            .filter_map(TrashedRoom::from_directory)
            .collect();
        entries.sort_by_key(|entry| entry.removed_at);
        entries
    }

    /// Returns the entry of the last removal of `room`.
    fn find_room_in_trash(&self, room: &ScopeId) -> Option<TrashedRoom> {
        let mut entries = self.list_trashed_rooms().into_iter();
        entries.rfind(|entry| entry.room == *room)
    }

    /// Returns the scopes within `scope` that the last removal moved to the trash together. For a
    /// room whose own directory is in the trash, that is the removal of the room.
    pub fn list_last_removed_scopes(&self, scope: &ScopeId) -> Vec<ScopeId> {
        let mut entries = self.list_trashed_rooms();
        entries.retain(|entry| scope.contains(&entry.room));
        let is_absent = self.room_directory(scope).symlink_metadata().is_err();
        let own_entry = entries
            .iter()
            .rfind(|entry| entry.room == *scope && is_absent);
        let removed_at = own_entry.or(entries.last()).map(|entry| entry.removed_at);
        entries.retain(|entry| Some(entry.removed_at) == removed_at);
        entries.into_iter().map(|entry| entry.room).collect()
    }

    /// Moves `room`, which must have no process, to the trash. [`Self::restore_room`] returns
    /// `sessions`.
    ///
    /// Returns `None`, and leaves the room, if the disk has no space for the entry.
    pub fn move_room_to_trash(
        &self,
        room: &ScopeId,
        sessions: &str,
        removed_at: Timestamp,
    ) -> Result<Option<TrashedRoom>> {
        let _guard = lock_trash();
        let name = format!("{}-{room}", removed_at.as_millisecond()).replacen('/', "+", 1);
        let entry = TrashedRoom {
            room: room.clone(),
            removed_at,
            directory: self.trash_directory().join(name),
        };
        let move_room = || -> io::Result<()> {
            fs::create_dir_all(&entry.directory)?;
            write_and_fsync_file(&entry.directory.join(SESSIONS_FILE), sessions.as_bytes())?;
            let directory_name = self.get_directory_name(room);
            for (file, copy_name) in [
                (self.clone_record_file(room), CLONE_RECORD_FILE),
                (
                    self.get_thread_record_file(&directory_name),
                    THREAD_RECORD_FILE,
                ),
            ] {
                match fs::read(file) {
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    record => write_and_fsync_file(&entry.directory.join(copy_name), &record?)?,
                }
            }
            // A directory can be renamed to another parent only if the directory is writable.
            NoFollowDirectory::open_or_create(&self.resolve_rooms_directory())?
                .open_subdirectory(&directory_name);
            fs::rename(self.room_directory(room), entry.room_directory())
        };
        let result = move_room().inspect_err(|_| drop(fs::remove_dir_all(&entry.directory)));
        match result.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => return Ok(None),
            _ => result.context(format_args!("Cannot move room {room} to the trash"))?,
        }
        self.delete_scope_records(room)?;
        Ok(Some(entry))
    }

    /// Reverses the last removal of `room`, which must have no process. Returns the room's
    /// sessions.
    pub fn restore_room_from_trash(&self, room: &ScopeId) -> Result<Option<String>> {
        let _guard = lock_trash();
        let Some(entry) = self.find_room_in_trash(room) else {
            let entries = self.list_trashed_rooms();
            let rooms: Vec<_> = entries.iter().map(|entry| entry.room.to_string()).collect();
            let hint = match rooms.join(", ") {
                rooms if rooms.is_empty() => "The trash is empty.".into(),
                rooms => format!("The trash has: {rooms}."),
            };
            return Err(
                Error::invalid_usage(format!("Room {room} is not in the trash")).with_hint(hint),
            );
        };
        if self.room_directory(room).symlink_metadata().is_ok() {
            let message = format!("Room {room} has been used again since it was removed");
            return Err(Error::action_required(message).with_hint(format!(
                "Copy the files that you need from {}, or first delete the new room with \
                 `harnessctl rooms remove {room} --force`.",
                entry.room_directory().display()
            )));
        }
        let sessions = files::read_optional_text_file(&entry.directory.join(SESSIONS_FILE))?;
        let thread_file = entry.directory.join(THREAD_RECORD_FILE);
        if let Some(stored_thread) = threads::read_thread_record_file(&thread_file)? {
            self.delete_scope_records(room)?;
            self.update_thread_record(room, |record| *record = stored_thread)?;
        }
        let stored_record = entry.read_clone_record()?;
        self.update_clone_record(room, |record| {
            *record = stored_record;
            Ok(())
        })?;
        // The lock on the records keeps the deletion of unused mirrors from missing the room.
        self.update_clone_record(room, |_| {
            fs::rename(entry.room_directory(), self.room_directory(room))
                .context(format_args!("Cannot restore room {room}"))
        })?;
        // `rooms prune` uses this time for a room that has had no turn.
        let update_time = |directory: File| directory.set_modified(SystemTime::now());
        File::open(self.room_directory(room))
            .and_then(update_time)
            .ok();
        delete_directory_tree(&entry.directory).map(|()| sessions)
    }

    /// Deletes every entry of `room`, and of the threads of `room`.
    pub fn delete_room_from_trash(&self, room: &ScopeId) -> Result<()> {
        let _guard = lock_trash();
        let entries = self.list_trashed_rooms();
        let mut entries = entries.iter().filter(|entry| room.contains(&entry.room));
        entries.try_for_each(TrashedRoom::delete_trash_entry)
    }

    /// Deletes the expired entries, and then the oldest for as long as `is_disk_low`. An entry that
    /// cannot be deleted does not stop the deletion of the others.
    pub fn purge_expired_or_excess_trash(&self, is_disk_low: impl Fn() -> bool) -> Result<()> {
        let _guard = lock_trash();
        let mut result = Ok(());
        for directory in self.list_trash_directories() {
            if TrashedRoom::from_directory(directory.clone()).is_none() {
                result = result.and(delete_directory_tree(&directory));
            }
        }
        let retention = SignedDuration::from_hours(24 * RETENTION_DAYS);
        for entry in self.list_trashed_rooms() {
            if Timestamp::now().duration_since(entry.removed_at) >= retention || is_disk_low() {
                result = result.and(entry.delete_trash_entry());
            }
        }
        result
    }

    fn list_trash_directories(&self) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.trash_directory()).into_iter().flatten();
        entries.flatten().map(|entry| entry.path())
    }
}

fn lock_trash() -> MutexGuard<'static, ()> {
    TRASH_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_and_fsync_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::write(path, contents)?;
    File::open(path)?.sync_all()
}

fn delete_directory_tree(path: &Path) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    NoFollowDirectory::open_or_create(path.parent().unwrap_or(path))
        .and_then(|parent| parent.remove_file_or_directory_tree(&*name))
        .context(format_args!("Cannot delete {}", path.display()))
}
