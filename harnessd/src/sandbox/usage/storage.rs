//! Memory and disk space that a process tree holds outside address spaces and named files.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Metadata},
    io::{self, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use procfs::process::{MMPermissions, MMapPath, MemoryMap, MountInfo, Process};
use rustix::fs::{makedev, statfs};

/// The `f_type` of tmpfs, ramfs and hugetlbfs.
const MEMORY_FILESYSTEM_TYPES: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6];
/// The approximate kernel memory of one inode and one directory entry.
const INODE_BYTES: u64 = 1024;
/// The maximum number of files visited in a file system that does not report usage.
const MAX_WALKED_FILES: usize = 200_000;
/// The columns of `/proc/sysvipc/*` that count memory, with the bytes for each unit.
const IPC_COLUMNS: [(&str, u64); 5] = [
    ("rss", 1),
    ("swap", 1),
    ("cbytes", 1),
    ("qnum", 64),
    ("nsems", 64),
];

/// A device number and an inode number.
type DeviceAndInode = (u64, u64);

#[derive(Debug, Default)]
pub(super) struct MemoryBackedStorageUsage {
    /// The used bytes of each memory file system that the host has not mounted, by device number.
    filesystem_bytes: HashMap<u64, u64>,
    /// The bytes of each open memory file outside `filesystem_bytes`, such as a memfd.
    file_bytes: HashMap<DeviceAndInode, u64>,
    ipc_bytes: u64,
    pub unlinked_files: HashMap<DeviceAndInode, Metadata>,
}

impl MemoryBackedStorageUsage {
    /// `pids` has one running thread of each process. `ipc_tables` are the files in
    /// `/proc/sysvipc`, opened in the sandbox's IPC namespace.
    pub fn measure_memory_backed_storage(pids: &[u32], ipc_tables: &[File]) -> Self {
        let host_devices: HashSet<_> = read_process_mountinfo(std::process::id())
            .iter()
            .filter_map(parse_mount_device_number)
            .collect();
        let mut storage = Self {
            ipc_bytes: ipc_tables.iter().flat_map(read_sysv_ipc_memory_bytes).sum(),
            ..Self::default()
        };
        let mut namespaces: HashSet<_> = fs::read_link("/proc/self/ns/mnt").into_iter().collect();
        for &pid in pids {
            let process = PathBuf::from(format!("/proc/{pid}"));
            if fs::read_link(process.join("ns/mnt")).is_ok_and(|id| namespaces.insert(id)) {
                storage.count_private_tmpfs_mounts(pid, &host_devices);
            }
            // The working directory, like a descriptor, keeps an unmounted file system alive.
            let descriptors = fs::read_dir(process.join("fd")).into_iter().flatten();
            let paths = descriptors.flatten().map(|entry| entry.path());
            for path in paths.chain([process.join("cwd")]) {
                storage.count_open_file_storage(&path, &host_devices);
            }
        }
        let filesystems = &storage.filesystem_bytes;
        storage
            .file_bytes
            .retain(|(device, _), _| !filesystems.contains_key(device));
        storage
    }

    pub fn sum_memory_bytes(&self) -> u64 {
        let sizes = self
            .filesystem_bytes
            .values()
            .chain(self.file_bytes.values());
        sizes.sum::<u64>() + self.ipc_bytes
    }

    /// Whether `sum_memory_bytes` already counts the pages of `mapping`.
    pub fn already_counts_memory_mapping(&self, mapping: &MemoryMap) -> bool {
        let (major, minor) = mapping.dev;
        let device = makedev(major.cast_unsigned(), minor.cast_unsigned());
        mapping.perms.contains(MMPermissions::SHARED)
            && (self.filesystem_bytes.contains_key(&device)
                || self.file_bytes.contains_key(&(device, mapping.inode))
                || self.ipc_bytes > 0 && matches!(mapping.pathname, MMapPath::Vsys(_)))
    }

    fn count_private_tmpfs_mounts(&mut self, pid: u32, host_devices: &HashSet<u64>) {
        for mount in read_process_mountinfo(pid) {
            if matches!(mount.fs_type.as_str(), "tmpfs" | "ramfs")
                && parse_mount_device_number(&mount)
                    .is_some_and(|device| !host_devices.contains(&device))
            {
                let mount_point = unescape_mount_point(&mount.mount_point);
                let path = format!("/proc/{pid}/root{mount_point}/.");
                self.count_open_file_storage(Path::new(&path), host_devices);
            }
        }
    }

    fn count_open_file_storage(&mut self, path: &Path, host_devices: &HashSet<u64>) {
        let Ok(metadata) = fs::metadata(path) else {
            return;
        };
        let device = metadata.dev();
        let is_unlinked = metadata.is_file() && metadata.nlink() == 0;
        let is_private = !host_devices.contains(&device);
        if !(metadata.is_file() || metadata.is_dir())
            || !(is_unlinked || is_private)
            || self.filesystem_bytes.contains_key(&device)
        {
            return;
        }
        let id = (device, metadata.ino());
        if let Ok(filesystem) = statfs(path)
            && MEMORY_FILESYSTEM_TYPES.contains(&(filesystem.f_type as u32))
        {
            if is_private && filesystem.f_blocks > 0 {
                let block_count = filesystem.f_blocks.saturating_sub(filesystem.f_bfree);
                let inode_count = filesystem.f_files.saturating_sub(filesystem.f_ffree);
                let bytes = block_count * filesystem.f_bsize as u64 + inode_count * INODE_BYTES;
                self.filesystem_bytes.insert(device, bytes);
            } else if metadata.is_dir() {
                self.count_directory_tree_memory(path);
            } else {
                self.count_memory_backed_file(&metadata);
            }
        }
        if is_unlinked {
            self.unlinked_files.insert(id, metadata);
        }
    }

    /// For a ramfs, or a tmpfs with `size=0`, whose `statfs` reports no usage.
    fn count_directory_tree_memory(&mut self, root: &Path) {
        let entries = walkdir::WalkDir::new(root).same_file_system(true);
        for entry in entries.into_iter().take(MAX_WALKED_FILES).flatten() {
            if let Ok(metadata) = fs::symlink_metadata(entry.path()) {
                self.count_memory_backed_file(&metadata);
            }
        }
    }

    fn count_memory_backed_file(&mut self, file: &Metadata) {
        let bytes = file.blocks() * 512 + INODE_BYTES;
        self.file_bytes.insert((file.dev(), file.ino()), bytes);
    }
}

fn read_process_mountinfo(pid: u32) -> Vec<MountInfo> {
    let table = Process::new(pid.cast_signed())
        .and_then(|process| process.open_relative("mountinfo"))
        .map(|mut file| {
            let mut bytes = Vec::new();
            io::copy(&mut file, &mut bytes).ok();
            bytes
        });
    // Line by line, so that one mount point that is not UTF-8 does not hide the other mounts.
    String::from_utf8_lossy(&table.unwrap_or_default())
        .lines()
        .flat_map(MountInfo::from_line)
        .collect()
}

fn parse_mount_device_number(mount: &MountInfo) -> Option<u64> {
    let (major, minor) = mount.majmin.split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// Reverses the four octal escapes of `/proc/PID/mountinfo`.
fn unescape_mount_point(mount_point: &Path) -> String {
    mount_point
        .to_string_lossy()
        .replace("\\040", " ")
        .replace("\\011", "\t")
        .replace("\\012", "\n")
        .replace("\\134", "\\")
}

fn read_sysv_ipc_memory_bytes(mut table: &File) -> io::Result<u64> {
    table.rewind()?;
    let text = io::read_to_string(table)?;
    let mut rows = text.lines().map(str::split_whitespace);
    let find_unit_bytes = |name: &str| {
        let column = IPC_COLUMNS.iter().find(|(column, _)| *column == name);
        column.map_or(0, |(_, unit_bytes)| *unit_bytes)
    };
    let units: Vec<_> = rows
        .next()
        .into_iter()
        .flatten()
        .map(find_unit_bytes)
        .collect();
    Ok(rows
        .flat_map(|row| row.zip(&units))
        .map(|(count, unit_bytes)| count.parse::<u64>().unwrap_or(0) * unit_bytes)
        .sum())
}
