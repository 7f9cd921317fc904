//! Measures the resource usage of live rooms, and stops a room that exhausts memory or disk space.
//!
//! Sampling runs on a dedicated thread, which exists only while there is a room to measure.

use std::{
    collections::HashMap,
    fs::File,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
    thread,
    time::{Duration, Instant, SystemTime},
};

use bytesize::ByteSize;
use harness_proto::{Error, names::EventKind};
use tokio::sync::watch;

use super::RoomSpec;
use crate::{
    domain::{history::HistoryEventScope, ids::AgentId, scope::ScopeId, status::RoomResourceUsage},
    sandbox::{
        MountedEntriesSnapshot, SandboxedProcess,
        usage::{self, ResourceSample},
    },
    store::Journal,
    util::{disk, log},
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// A room that has written fewer bytes than this is never stopped for filling the disk.
const MIN_SIGNIFICANT_BYTES: u64 = 256 << 10;

#[derive(Clone)]
pub struct ResourceMonitor {
    journal: Journal,
    /// Not empty for as long as the thread runs.
    rooms: Arc<Mutex<Vec<Weak<MonitoredProcessTree>>>>,
}

/// One process tree of a room: the adapter, or a `rooms exec` command. Sampled until dropped.
pub struct MonitoredProcessTree {
    origin: watch::Receiver<HistoryEventScope>,
    root_pid: u32,
    ipc_tables: Arc<[File]>,
    mount_snapshot: Arc<MountedEntriesSnapshot>,
    memory_limit: Option<u64>,
    last_measurement: Mutex<ResourceUsageMeasurement>,
    stop_reason: OnceLock<Error>,
}

#[derive(Clone)]
struct ResourceUsageMeasurement {
    measured_at: Instant,
    cpu: Duration,
    usage: Option<RoomResourceUsage>,
    disks: Vec<DiskUsageBaseline>,
}

/// A directory that the room can write, and the counters at the last check that passed.
#[derive(Clone)]
struct DiskUsageBaseline {
    directory: PathBuf,
    since: SystemTime,
    free_bytes: u64,
    disk_written_bytes: u64,
    written_bytes: u64,
}

impl ResourceMonitor {
    pub fn new(journal: Journal) -> Self {
        Self {
            journal,
            rooms: Arc::default(),
        }
    }

    /// Applies the limits of `spec` to `process`, together with the room's other processes.
    pub fn monitor_process_resource_limits(
        &self,
        origin: watch::Receiver<HistoryEventScope>,
        process: &SandboxedProcess,
        spec: &RoomSpec,
    ) -> Result<Arc<MonitoredProcessTree>, Error> {
        let root_pid = process
            .get_root_pid()
            .ok_or_else(|| Error::failed("The sandbox exited immediately"))?;
        let mounts = spec.settings.mount.iter();
        let disks = mounts
            .filter(|mount| mount.writable)
            .map(|mount| mount.path.to_path_buf())
            .chain([spec.get_room_directory()])
            .map(|directory| {
                DiskUsageBaseline::measure_disk_baseline(directory, &ResourceSample::default())
            })
            .collect();
        let last = Mutex::new(ResourceUsageMeasurement {
            measured_at: Instant::now(),
            cpu: Duration::ZERO,
            usage: None,
            disks,
        });
        let room = Arc::new(MonitoredProcessTree {
            origin,
            root_pid,
            ipc_tables: process.ipc_tables().clone(),
            mount_snapshot: process.mount_snapshot().clone(),
            memory_limit: spec.settings.room_memory.map(|size| size.0),
            last_measurement: last,
            stop_reason: OnceLock::new(),
        });
        let mut rooms = lock_ignoring_poison(&self.rooms);
        if rooms.is_empty() {
            let monitor = self.clone();
            if let Err(error) = thread::Builder::new()
                .name("monitor".into())
                .spawn(move || monitor.run_resource_sampling_loop())
            {
                log::warn(format_args!("Cannot start the resource monitor: {error}"));
                return Ok(room);
            }
        }
        rooms.push(Arc::downgrade(&room));
        Ok(room)
    }

    /// Returns the sum of the last measurements of the process trees of `room`.
    pub fn get_room_resource_usage(
        &self,
        agent: &AgentId,
        room: &ScopeId,
    ) -> Option<RoomResourceUsage> {
        let is_in_room = |live: &Arc<MonitoredProcessTree>| {
            let origin = live.origin.borrow();
            origin.agent == *agent && origin.get_scope().as_ref() == Some(room)
        };
        lock_ignoring_poison(&self.rooms)
            .iter()
            .filter_map(Weak::upgrade)
            .filter(is_in_room)
            .filter_map(|tree| lock_ignoring_poison(&tree.last_measurement).usage)
            .reduce(|sum, usage| RoomResourceUsage {
                memory_bytes: sum.memory_bytes + usage.memory_bytes,
                cpu_percent: sum.cpu_percent + usage.cpu_percent,
                written_bytes: sum.written_bytes + usage.written_bytes,
            })
    }

    fn run_resource_sampling_loop(&self) {
        loop {
            thread::sleep(SAMPLE_INTERVAL);
            let mut rooms = lock_ignoring_poison(&self.rooms);
            rooms.retain(|room| room.strong_count() > 0);
            if rooms.is_empty() {
                return;
            }
            let mut trees_by_room = HashMap::<_, Vec<_>>::new();
            for tree in rooms.iter().filter_map(Weak::upgrade) {
                let origin = tree.origin.borrow().clone();
                trees_by_room
                    .entry((origin.get_scope(), origin.agent))
                    .or_default()
                    .push(tree);
            }
            drop(rooms);
            trees_by_room
                .values()
                .for_each(|trees| self.enforce_room_resource_limits(trees));
        }
    }

    /// If `trees` together exceed the room's memory limit, stops the largest tree.
    fn enforce_room_resource_limits(&self, trees: &[Arc<MonitoredProcessTree>]) {
        static DEFAULT_MEMORY_LIMIT: LazyLock<u64> =
            LazyLock::new(|| usage::read_total_memory_bytes().unwrap_or(u64::MAX) / 2);
        // The newest tree has the current settings.
        let limit = trees
            .last()
            .and_then(|tree| tree.memory_limit)
            .unwrap_or_else(|| *DEFAULT_MEMORY_LIMIT);
        let mut samples: Vec<_> = trees
            .iter()
            .map(|tree| {
                (
                    tree,
                    ResourceSample::measure_process_tree(tree.root_pid, &tree.ipc_tables),
                )
            })
            .filter(|(_, sample)| !sample.pids.is_empty())
            .collect();
        let mut total_bytes: u64 = samples.iter().map(|(_, sample)| sample.memory_bytes).sum();
        if total_bytes > limit {
            total_bytes = 0;
            for (_, sample) in &mut samples {
                sample.memory_bytes = sample.measure_exact_memory_bytes();
                total_bytes += sample.memory_bytes;
            }
        }
        if total_bytes > limit
            && let Some((tree, sample)) =
                samples.iter().max_by_key(|(_, sample)| sample.memory_bytes)
        {
            let error = Error::failed(format!(
                "The room was stopped: it used {} of memory, and may use {}",
                ByteSize(total_bytes),
                ByteSize(limit)
            ))
            .with_hint("The owner can raise the limit with `harnessctl start --room-memory`.");
            self.kill_process_tree_with_reason(tree, sample, &error);
        }
        for (tree, sample) in &samples {
            if let Err(error) = tree
                .record_usage_and_check_disks(sample)
                .and_then(|()| tree.check_for_discarded_mount_writes(sample))
            {
                self.kill_process_tree_with_reason(tree, sample, &error);
            }
        }
    }

    fn kill_process_tree_with_reason(
        &self,
        tree: &MonitoredProcessTree,
        sample: &ResourceSample,
        error: &Error,
    ) {
        if tree.stop_reason.set(error.clone()).is_ok() {
            let origin = tree.origin.borrow().clone();
            self.journal
                .record_history_event(&origin, EventKind::Stopped, &error.to_string());
        }
        sample.kill_descendants();
    }
}

impl MonitoredProcessTree {
    /// The reason for which the monitor killed the processes, if any.
    pub fn stop_reason(&self) -> Option<&Error> {
        self.stop_reason.get()
    }

    /// Fails if the tree wrote a mounted file that the host had replaced.
    fn check_for_discarded_mount_writes(&self, sample: &ResourceSample) -> Result<(), Error> {
        let sandboxed_pid = sample.pids.get(1);
        match sandboxed_pid.and_then(|&pid| self.mount_snapshot.find_write_to_replaced_file(pid)) {
            Some(path) => Err(Error::failed(format!(
                "The room was stopped: its write to {} was not saved, because that file was \
                 replaced outside the room",
                path.display()
            ))
            .with_hint("Repeat the request. The next turn uses the current file.")),
            None => Ok(()),
        }
    }

    /// Stores the usage in `sample`. Fails if the tree is filling a disk.
    fn record_usage_and_check_disks(&self, sample: &ResourceSample) -> Result<(), Error> {
        let ResourceUsageMeasurement {
            measured_at,
            cpu,
            mut disks,
            ..
        } = lock_ignoring_poison(&self.last_measurement).clone();
        let cpu_percent = (100.0
            * sample
                .cpu
                .saturating_sub(cpu)
                .div_duration_f32(measured_at.elapsed())) as u32;
        let usage = Some(RoomResourceUsage {
            memory_bytes: sample.memory_bytes,
            cpu_percent,
            written_bytes: sample.disk_written_bytes,
        });
        let space_result = disks
            .iter_mut()
            .try_for_each(|disk| disk.check_room_not_filling_disk(sample));
        *lock_ignoring_poison(&self.last_measurement) = ResourceUsageMeasurement {
            measured_at: Instant::now(),
            cpu: sample.cpu,
            usage,
            disks,
        };
        space_result
    }
}

impl DiskUsageBaseline {
    fn measure_disk_baseline(directory: PathBuf, sample: &ResourceSample) -> Self {
        let ResourceSample {
            disk_written_bytes,
            written_bytes,
            ..
        } = *sample;
        // File times come from a coarser clock, which lags.
        let since = SystemTime::now() - Duration::from_millis(20);
        Self {
            free_bytes: disk::read_free_and_reserved_space(&directory).0,
            directory,
            since,
            disk_written_bytes,
            written_bytes,
        }
    }

    /// Fails if free space has fallen under the reserve, and this room contributed significantly.
    fn check_room_not_filling_disk(&mut self, sample: &ResourceSample) -> Result<(), Error> {
        let (free, reserve) = disk::read_free_and_reserved_space(&self.directory);
        if free < reserve && free <= self.free_bytes {
            let decrease_bytes = self.free_bytes - free;
            let threshold_bytes = (reserve / 16)
                .min(self.free_bytes / 2)
                .max(MIN_SIGNIFICANT_BYTES);
            if decrease_bytes < threshold_bytes {
                return Ok(());
            }
            if self.estimate_added_disk_bytes(sample) >= threshold_bytes.max(decrease_bytes / 16) {
                let cause = format!(
                    "The room was stopped: it was filling the disk, which has {} left",
                    ByteSize(free)
                );
                return Err(Error::failed(cause).with_hint(
                    "Delete the room's new files, or ask the owner to free disk space.",
                ));
            }
        }
        *self = Self::measure_disk_baseline(self.directory.clone(), sample);
        Ok(())
    }

    /// Estimates the bytes that the room has added since the baseline. The kernel's count of disk
    /// writes misses `fallocate` and in-memory file systems, so file sizes are also summed.
    fn estimate_added_disk_bytes(&self, sample: &ResourceSample) -> u64 {
        let is_recent =
            |time: std::io::Result<SystemTime>| time.is_ok_and(|time| time >= self.since);
        let mut new_file_bytes = 0;
        let mut changed_file_bytes = 0;
        let entries = walkdir::WalkDir::new(&self.directory).into_iter().flatten();
        let named_files = entries.filter_map(|entry| std::fs::symlink_metadata(entry.path()).ok());
        let device = std::fs::metadata(&self.directory)
            .map(|metadata| metadata.dev())
            .ok();
        let unlinked_files = sample
            .unlinked_files
            .iter()
            .filter(|file| Some(file.dev()) == device);
        for metadata in named_files.chain(unlinked_files.cloned()) {
            if is_recent(metadata.created()) {
                new_file_bytes += metadata.blocks() * 512;
            } else if is_recent(metadata.modified()) {
                changed_file_bytes += metadata.blocks() * 512;
            }
        }
        let appended_bytes =
            changed_file_bytes.min(sample.written_bytes.saturating_sub(self.written_bytes));
        (new_file_bytes + appended_bytes).max(
            sample
                .disk_written_bytes
                .saturating_sub(self.disk_written_bytes),
        )
    }
}

fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
