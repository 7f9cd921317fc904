//! The database schema and schema migrations.

use std::{fs, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use rusqlite::Connection;

/// Entry `n` migrates version `n` to `n + 1`. A released entry never changes.
const MIGRATIONS: [&str; 4] = [
    include_str!("migrations/v1.sql"),
    include_str!("migrations/v2.sql"),
    include_str!("migrations/v3.sql"),
    include_str!("migrations/v4.sql"),
];
pub const SCHEMA_VERSION: u32 = MIGRATIONS.len() as u32;

/// With these settings, a process crash loses no commit. A power failure may lose the latest
/// commits, but causes no corruption.
const CONNECTION_PRAGMAS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;
                      PRAGMA wal_autocheckpoint = 200; PRAGMA journal_size_limit = 1000000;";

/// Opens and migrates the database at `path`, and returns the resulting schema version. A database
/// from a newer harnessd is not modified.
pub fn open_and_migrate_database(path: &Path) -> rusqlite::Result<(Connection, u32)> {
    open_database_at_schema_version(path, SCHEMA_VERSION)
}

/// Opens the database at `path` and migrates up to `target_version`.
pub fn open_database_at_schema_version(
    path: &Path,
    target_version: u32,
) -> rusqlite::Result<(Connection, u32)> {
    // Errors are ignored: SQLite then fails too, and reports the cause.
    fs::File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)
        .ok();
    let mut connection = Connection::open(path)?;
    let current_version = read_schema_version(&connection)?;
    if current_version > target_version {
        return Ok((connection, current_version));
    }
    if current_version == 0 {
        connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    }
    connection.execute_batch(CONNECTION_PRAGMAS)?;
    for version in current_version + 1..=target_version {
        let transaction = connection.transaction()?;
        transaction.execute_batch(MIGRATIONS[version as usize - 1])?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    // A write that finds the database locked is retried later, so the thread never blocks.
    connection.busy_timeout(Duration::ZERO)?;
    Ok((connection, target_version))
}

pub fn read_schema_version(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schema_migration_from_any_version_yields_same_tables() {
        let migrate_and_dump_schema = |initial_version: usize| -> String {
            let file = tempfile::NamedTempFile::new().unwrap();
            let old = Connection::open(file.path()).unwrap();
            old.execute_batch(&format!(
                "{} PRAGMA user_version = {initial_version};",
                MIGRATIONS[..initial_version].concat()
            ))
            .unwrap();
            open_and_migrate_database(file.path())
                .unwrap()
                .0
                .query_row("SELECT group_concat(sql) FROM sqlite_schema", [], |row| {
                    row.get(0)
                })
                .unwrap()
        };
        assert!(migrate_and_dump_schema(0).contains("CREATE TABLE sessions"));
        assert!(
            (1..=MIGRATIONS.len()).all(|initial_version| migrate_and_dump_schema(initial_version)
                == migrate_and_dump_schema(0))
        );
    }

    #[test]
    fn schema_newer_version_is_rejected_unmodified() {
        let file = tempfile::NamedTempFile::new().unwrap();
        Connection::open(file.path())
            .unwrap()
            .pragma_update(None, "user_version", 99)
            .unwrap();
        let before = fs::read(file.path()).unwrap();
        assert!(
            crate::store::Journal::open(file.path())
                .is_err_and(|error| error.message.contains("newer"))
        );
        assert_eq!(fs::read(file.path()).unwrap(), before);
    }
}
