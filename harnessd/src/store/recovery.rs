//! Rebuilds a corrupt database from the rows that are still readable.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, params_from_iter, types::Value};

use super::schema;

const BACKUP_SUFFIX: &str = ".damaged-";

/// Replaces the database at `path`, which must not be open. Returns the path of a backup of the
/// corrupt file, in the same directory.
pub fn rebuild_database(path: &Path) -> io::Result<PathBuf> {
    let rebuilt_path = append_path_suffix(path, ".rebuilt");
    fs::remove_file(&rebuilt_path).ok();
    copy_rows_from_corrupt_database(path, &rebuilt_path).map_err(io::Error::other)?;
    let backup_path = append_path_suffix(
        path,
        &format!("{BACKUP_SUFFIX}{}", jiff::Timestamp::now().as_millisecond()),
    );
    fs::hard_link(path, &backup_path)?;
    for suffix in ["-wal", "-shm"] {
        fs::rename(
            append_path_suffix(path, suffix),
            append_path_suffix(&backup_path, suffix),
        )
        .ok();
    }
    fs::rename(&rebuilt_path, path).map(|()| backup_path)
}

/// Returns the newest backup that [`rebuild_database`] made and the owner has not deleted.
pub fn find_latest_corrupt_database_backup(file: &Path) -> Option<PathBuf> {
    let prefix = append_path_suffix(file, BACKUP_SUFFIX)
        .into_os_string()
        .into_string()
        .ok()?;
    let is_backup = |path: &PathBuf| {
        let timestamp = path.to_str().and_then(|path| path.strip_prefix(&prefix));
        timestamp.is_some_and(|timestamp| timestamp.parse::<u64>().is_ok())
    };
    fs::read_dir(file.parent()?)
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .filter(is_backup)
        .max()
}

fn append_path_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn copy_rows_from_corrupt_database(
    corrupt_path: &Path,
    rebuilt_path: &Path,
) -> rusqlite::Result<()> {
    let source = Connection::open(corrupt_path)?;
    let version = schema::read_schema_version(&source)
        .ok()
        .filter(|version| (1..=schema::SCHEMA_VERSION).contains(version));
    let (destination, _) = schema::open_database_at_schema_version(
        rebuilt_path,
        version.unwrap_or(schema::SCHEMA_VERSION),
    )?;
    let tables: Vec<(String, bool)> = destination
        .prepare("SELECT name, wr FROM pragma_table_list WHERE name NOT LIKE 'sqlite%'")?
        .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
        .collect::<Result<_, _>>()?;
    destination.execute_batch("BEGIN")?;
    for (table, has_no_rowid) in tables {
        let mut last_rowid = 0;
        if has_no_rowid {
            copy_table_rows(
                &source,
                &destination,
                &table,
                &format!("SELECT 0, * FROM {table}"),
                &mut last_rowid,
            )
            .ok();
            continue;
        }
        // A corrupt page ends a scan. The next scan skips `skip_count` rowids, which doubles each
        // time that no row is read.
        let mut skip_count = 1_i64;
        while skip_count < 1 << 32 {
            let previous_rowid = last_rowid;
            let select = format!(
                "SELECT rowid, * FROM {table} WHERE rowid >= {} ORDER BY rowid",
                last_rowid + skip_count
            );
            if copy_table_rows(&source, &destination, &table, &select, &mut last_rowid).is_ok() {
                break;
            }
            skip_count = if last_rowid > previous_rowid {
                1
            } else {
                skip_count * 2
            };
        }
    }
    destination.execute_batch("COMMIT")
}

/// Copies rows into `table`. `select` must return the rowid followed by the columns. `last_rowid`
/// is set to the highest rowid read.
fn copy_table_rows(
    source: &Connection,
    destination: &Connection,
    table: &str,
    select: &str,
    last_rowid: &mut i64,
) -> rusqlite::Result<()> {
    let mut select = source.prepare(select)?;
    let column_count = select.column_count();
    let mut insert = destination.prepare(&format!(
        "REPLACE INTO {table} VALUES ({})",
        vec!["?"; column_count - 1].join(",")
    ))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        *last_rowid = row.get::<_, i64>(0)?.clamp(*last_rowid, 1 << 48);
        let values = (1..column_count)
            .map(|column| row.get::<_, Value>(column))
            .collect::<Result<Vec<_>, _>>();
        // A corrupt row violates the column types and is skipped.
        values
            .and_then(|values| insert.execute(params_from_iter(values)))
            .ok();
    }
    Ok(())
}
