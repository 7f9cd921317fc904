//! A file that preallocates disk space, so that the daemon can still save a change when the disk is
//! full.

use std::{
    fs::File,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Mutex, PoisonError},
};

use rustix::fs::{FallocateFlags, fallocate};

const RESERVE_BYTES: u64 = 2 << 20;
const ALLOCATION_STEP_BYTES: u64 = 16 << 10;

static RESERVE_FILE: Mutex<Option<File>> = Mutex::new(None);

/// Allocates the reserve file at `path`. On failure, the daemon runs without a reserve.
pub fn allocate_disk_reserve_file(path: &Path) {
    let file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .open(path)
        .ok();
    file.iter().for_each(refill_disk_reserve_file);
    *RESERVE_FILE.lock().unwrap_or_else(PoisonError::into_inner) = file;
}

/// Runs `write`. If `is_full` matches the error, frees the reserve and retries once. Then
/// reallocates as much of the reserve as fits.
pub fn retry_write_if_disk_full<T, E>(
    mut write: impl FnMut() -> Result<T, E>,
    is_full: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let first_result = write();
    let reserve = RESERVE_FILE.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(file) = reserve.as_ref() else {
        return first_result;
    };
    let result = match first_result {
        Err(error) if is_full(&error) && file.set_len(0).is_ok() => write(),
        first_result => first_result,
    };
    refill_disk_reserve_file(file);
    result
}

fn refill_disk_reserve_file(file: &File) {
    let allocate = |start, bytes| fallocate(file, FallocateFlags::empty(), start, bytes).is_ok();
    let allocated_bytes = file
        .metadata()
        .map_or(RESERVE_BYTES, |metadata| metadata.size());
    if allocated_bytes < RESERVE_BYTES
        && !allocate(allocated_bytes, RESERVE_BYTES - allocated_bytes)
    {
        (allocated_bytes..RESERVE_BYTES)
            .step_by(ALLOCATION_STEP_BYTES as usize)
            .all(|start| allocate(start, ALLOCATION_STEP_BYTES));
    }
}
