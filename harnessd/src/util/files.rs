//! Reading and writing the daemon's own files: bounded, private and durable.

use std::{
    fs::{
        DirBuilder, File, {self},
    },
    io::{
        Read, Write, {self},
    },
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorContext, Result};

use crate::util::{disk_reserve, paths, turn_thread};

/// The maximum size of a settings, pairing or task file.
const MAX_TEXT_BYTES: u64 = 4 << 20;

/// Creates the directory `path` and any missing parents with mode 0700.
#[track_caller]
pub fn create_private_directory(path: &Path) -> Result<()> {
    turn_thread::assert_file_io_allowed();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .context(format_args!("Cannot create {}", path.display()))
}

/// Reads the UTF-8 file at `path` and strips a byte order mark. Returns `None` if the file does not
/// exist.
#[track_caller]
pub fn read_optional_text_file(path: &Path) -> Result<Option<String>> {
    turn_thread::assert_file_io_allowed();
    let path_display = path.display();
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        metadata_result => metadata_result.context(format_args!("Cannot read {path_display}"))?,
    };
    if !metadata.is_file() || metadata.len() > MAX_TEXT_BYTES {
        return Err(Error::invalid_usage(format!(
            "{path_display} is not a regular file of at most {} MiB",
            MAX_TEXT_BYTES >> 20
        )));
    }
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes))
        .context(format_args!("Cannot read {path_display}"))?;
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => {
            Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
        }
        _ => Err(
            Error::invalid_usage(format!("{path_display} is not UTF-8 text"))
                .with_hint("Save it with the UTF-8 encoding."),
        ),
    }
}

/// Atomically replaces the file at `path` with mode 0600, and syncs the file and the parent
/// directory. If `path` is a symlink, replaces the target.
#[track_caller]
pub fn write_file_durably(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    turn_thread::assert_file_io_allowed();
    let path = paths::resolve_path_symlinks(path);
    let directory = path.parent().unwrap_or(&path);
    create_private_directory(directory)?;
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        File::open(directory)?.sync_all()
    };
    let is_full = |error: &io::Error| {
        matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        )
    };
    disk_reserve::retry_write_if_disk_full(write, is_full)
        .context(format_args!("Cannot write {}", path.display()))
}

/// Checks that `directory` is writable by writing and syncing a small temporary file.
#[track_caller]
pub fn check_directory_writable(directory: &Path) -> Result<()> {
    turn_thread::assert_file_io_allowed();
    create_private_directory(directory)?;
    let write = || {
        let mut file = tempfile::tempfile_in(directory)?;
        file.write_all(&[1; 16 << 10])?;
        file.sync_all()
    };
    write().context(format_args!("Cannot write in {}", directory.display()))
}

/// Removes the file or directory tree at `path`. Succeeds if `path` does not exist.
#[track_caller]
pub fn remove_path_recursively(path: &Path) -> Result<()> {
    turn_thread::assert_file_io_allowed();
    let removed = match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    };
    removed.context(format_args!("Cannot remove {}", path.display()))
}

/// Expands a leading `~` in `path` to `home`, and joins a relative `path` to `directory`.
pub fn expand_to_absolute_path(path: impl AsRef<Path>, directory: &Path, home: &Path) -> PathBuf {
    let path = path.as_ref();
    path.strip_prefix("~")
        .map_or_else(|_| directory.join(path), |rest| home.join(rest))
        .components()
        .collect()
}

/// A temporary directory. On drop, deletion runs on the blocking pool, not on the turns' thread.
pub struct TempDirectory(Option<tempfile::TempDir>);

impl TempDirectory {
    #[track_caller]
    pub fn new_in(parent: &Path, prefix: &str) -> Result<Self> {
        turn_thread::assert_file_io_allowed();
        let directory = tempfile::Builder::new().prefix(prefix).tempdir_in(parent);
        directory
            .map(|directory| Self(Some(directory)))
            .context("Cannot create a temporary directory")
    }

    pub fn path(&self) -> &Path {
        self.0
            .as_ref()
            .map_or(Path::new(""), tempfile::TempDir::path)
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        let directory = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(|| drop(directory));
        }
    }
}

/// Runs `operation` on the blocking pool, so that file I/O does not block the turns' thread.
pub async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(operation)
        .await
        .context("A background job stopped")?
}

/// Whether `path` exists. Runs on the blocking pool.
pub async fn path_exists(path: impl AsRef<Path>) -> bool {
    tokio::fs::try_exists(path).await.unwrap_or(false)
}
