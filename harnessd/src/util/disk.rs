//! Free disk space, and the reserve that rooms and the trash must leave.

use std::path::Path;

const MAX_RESERVE_BYTES: u64 = 2 << 30;

/// Returns the free bytes and the reserve of the disk that holds `directory`. The reserve is a
/// tenth of the disk, up to `MAX_RESERVE_BYTES`.
pub fn read_free_and_reserved_space(directory: &Path) -> (u64, u64) {
    rustix::fs::statvfs(directory).map_or((0, 0), |disk| {
        (
            disk.f_bavail * disk.f_frsize,
            (disk.f_blocks * disk.f_frsize / 10).min(MAX_RESERVE_BYTES),
        )
    })
}
