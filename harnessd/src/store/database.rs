//! The SQLite connection and the queues of pending writes. Recovers automatically from a lock, a
//! full disk and corruption.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorContext, Result};
use rusqlite::{Connection, ErrorCode};
use tokio::sync::watch;

use super::{cache::DatabaseStateCache, recovery, schema};
use crate::util::{disk_reserve, log};

/// Maximum history writes deferred by a lock or a full disk. The oldest are dropped first.
const MAX_PENDING_HISTORY_WRITES: usize = 10_000;

/// A write that can be retried.
pub type DatabaseWriteOperation = Box<dyn Fn(&Connection) -> rusqlite::Result<usize> + Send>;

pub struct DatabaseWorker {
    path: PathBuf,
    connection: Connection,
    /// Writes that later turns and commands depend on. Never dropped; may use the disk reserve.
    pub state_writes: VecDeque<DatabaseWriteOperation>,
    pub history_writes: VecDeque<DatabaseWriteOperation>,
    /// The error that is deferring writes, if any.
    pub write_error: watch::Sender<Option<Error>>,
}

impl DatabaseWorker {
    pub fn open(path: &Path) -> Result<(Self, DatabaseStateCache)> {
        let load = || {
            let (connection, version) = schema::open_and_migrate_database(path)?;
            let cache = if version > schema::SCHEMA_VERSION {
                Err(version)
            } else {
                Ok(DatabaseStateCache::load(&connection)?)
            };
            Ok((connection, cache))
        };
        let mut loaded = disk_reserve::retry_write_if_disk_full(load, is_disk_full_error);
        if loaded.as_ref().is_err_and(is_database_corruption_error) {
            rebuild_corrupt_database(path)?;
            loaded = load();
        }
        let (connection, cache) =
            loaded.context(format_args!("Cannot open the database {}", path.display()))?;
        let cache = cache.map_err(|version| {
            Error::invalid_usage(format!(
                "{} is format {version}, from a newer harnessd",
                path.display()
            ))
            .with_hint("Reinstall the newer version of harnessd. The file was not changed.")
        })?;
        let (state_writes, history_writes, write_error) = Default::default();
        Ok((
            Self {
                path: path.into(),
                connection,
                state_writes,
                history_writes,
                write_error,
            },
            cache,
        ))
    }

    pub fn has_pending_writes(&self) -> bool {
        !self.state_writes.is_empty() || !self.history_writes.is_empty()
    }

    pub fn flush_pending_writes(&mut self) {
        if !self.has_pending_writes() {
            return;
        }
        let state_writes = std::mem::take(&mut self.state_writes);
        let mut history_writes = std::mem::take(&mut self.history_writes);
        let commit_result = self.run_with_corruption_recovery(|connection| {
            commit_writes_in_transaction(connection, state_writes.iter().chain(&history_writes))
        });
        if let Err(error) = &commit_result {
            let should_retry_state = is_disk_full_error(error) && !state_writes.is_empty();
            if !should_retry_state
                || disk_reserve::retry_write_if_disk_full(
                    || commit_writes_in_transaction(&self.connection, state_writes.iter()),
                    is_disk_full_error,
                )
                .is_err()
            {
                self.state_writes = state_writes;
            }
            history_writes.drain(
                ..history_writes
                    .len()
                    .saturating_sub(MAX_PENDING_HISTORY_WRITES),
            );
            self.history_writes = history_writes;
        }
        let write_error = commit_result
            .err()
            .map(|error| self.convert_sqlite_error(&error));
        if *self.write_error.borrow() != write_error {
            write_error.iter().for_each(log::warn);
            self.write_error.send_replace(write_error);
        }
    }

    /// Tries to commit the pending writes, then runs `operation`.
    pub fn run_query<T>(
        &mut self,
        operation: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.flush_pending_writes();
        let result = self.run_with_corruption_recovery(|connection| {
            disk_reserve::retry_write_if_disk_full(|| operation(connection), is_disk_full_error)
        });
        result.map_err(|error| self.convert_sqlite_error(&error))
    }

    /// Reads every page, and rebuilds the database if corrupt. Returns an error while a backup of a
    /// corrupt database exists.
    pub fn check_database_integrity(&mut self) -> Result<()> {
        self.run_query(|connection| {
            let check_result: String =
                connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            let corruption_error = rusqlite::Error::SqliteFailure(
                rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_CORRUPT),
                None,
            );
            if check_result == "ok" {
                Ok(())
            } else {
                Err(corruption_error)
            }
        })?;
        let Some(backup_path) = recovery::find_latest_corrupt_database_backup(&self.path) else {
            return Ok(());
        };
        Err(Error::action_required(
            "The database was damaged, and harnessd rebuilt it from all that could be read",
        )
        .with_hint(format!(
            "Some history or conversations may be missing, and an agent may need `harnessctl \
             start`. The damaged file is {}: delete the file when no longer needed.",
            backup_path.display()
        )))
    }

    /// Runs `operation`. On corruption, rebuilds the database and retries once.
    fn run_with_corruption_recovery<T>(
        &mut self,
        operation: impl Fn(&Connection) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let first_result = operation(&self.connection);
        if !first_result
            .as_ref()
            .is_err_and(is_database_corruption_error)
        {
            return first_result;
        }
        self.connection = Connection::open_in_memory()?;
        let rebuilt = rebuild_corrupt_database(&self.path).map_err(log::warn);
        self.connection = schema::open_and_migrate_database(&self.path)?.0;
        if rebuilt.is_ok() {
            operation(&self.connection)
        } else {
            first_result
        }
    }

    fn convert_sqlite_error(&self, error: &rusqlite::Error) -> Error {
        let hint = match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => {
                "Close the program that holds the database lock. Turns continue meanwhile."
            }
            _ if is_disk_full_error(error) => {
                "Free some disk space, for example with `harnessctl rooms prune`."
            }
            _ => "Run `harnessctl doctor` to check the database.",
        };
        Error::failed(format!(
            "Cannot use the database {}: {error}",
            self.path.display()
        ))
        .with_hint(hint)
    }
}

fn commit_writes_in_transaction<'a>(
    connection: &Connection,
    writes: impl Iterator<Item = &'a DatabaseWriteOperation>,
) -> rusqlite::Result<()> {
    let transaction =
        rusqlite::Transaction::new_unchecked(connection, rusqlite::TransactionBehavior::Immediate)?;
    for write in writes {
        match write(&transaction) {
            Err(error) if is_disk_full_error(&error) || is_database_corruption_error(&error) => {
                return Err(error);
            }
            // Skip the write: a retry would fail again and block all later writes.
            Err(error) => log::warn(format_args!("Cannot write to the journal: {error}")),
            Ok(_) => {}
        }
    }
    transaction.commit()
}

fn rebuild_corrupt_database(path: &Path) -> Result<()> {
    let backup_path = recovery::rebuild_database(path).context(format_args!(
        "Cannot rebuild the damaged database {}",
        path.display()
    ))?;
    log::warn(format_args!(
        "The database was damaged and has been rebuilt. The old file is {}.",
        backup_path.display()
    ));
    Ok(())
}

/// SQLite reports a full disk with one of three codes, depending on which file could not grow.
fn is_disk_full_error(error: &rusqlite::Error) -> bool {
    matches!(
        error.sqlite_error_code(),
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::CannotOpen)
    )
}

fn is_database_corruption_error(error: &rusqlite::Error) -> bool {
    matches!(
        error.sqlite_error_code(),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
    )
}
