//! Measures the memory, CPU time and I/O of a process tree.

#[cfg(target_os = "linux")]
mod storage;

use std::{
    fs::{File, Metadata},
    time::Duration,
};

pub use platform::{find_parent_pid, read_total_memory_bytes};

#[derive(Debug, Default)]
pub struct ResourceSample {
    /// The root process is first.
    pub pids: Vec<u32>,
    /// Memory that the kernel cannot evict and reload from a file. A shared page counts once for
    /// each process.
    pub memory_bytes: u64,
    pub cpu: Duration,
    pub disk_written_bytes: u64,
    /// Bytes written to any destination, including pipes and in-memory file systems.
    pub written_bytes: u64,
    /// The files that the processes have open and that no directory lists.
    pub unlinked_files: Vec<Metadata>,
    /// A running thread of each process. An exited main thread has no memory or descriptors.
    #[cfg(target_os = "linux")]
    thread_ids: Vec<u32>,
    #[cfg(target_os = "linux")]
    storage: storage::MemoryBackedStorageUsage,
}

impl ResourceSample {
    /// `ipc_tables` list the System V IPC objects of the sandbox that `root` runs.
    pub fn measure_process_tree(root: u32, ipc_tables: &[File]) -> Self {
        platform::sample_tree(root, ipc_tables)
    }

    /// Slower to read than `memory_bytes`, and counts a shared page once.
    pub fn measure_exact_memory_bytes(&self) -> u64 {
        platform::measure_exact_memory_bytes(self)
    }

    /// Kills every process except the root, which detects the exits and cleans up.
    pub fn kill_descendants(&self) {
        let pids = self
            .pids
            .iter()
            .skip(1)
            .filter_map(|pid| rustix::process::Pid::from_raw(pid.cast_signed()));
        pids.for_each(|pid| _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL));
    }
}

#[cfg(target_os = "linux")]
mod platform {
    use std::{fs::File, time::Duration};

    use procfs::{
        Current, Meminfo,
        process::{Process, Status},
    };

    use super::{ResourceSample, storage::MemoryBackedStorageUsage};

    pub fn read_total_memory_bytes() -> Option<u64> {
        Meminfo::current().ok().map(|memory| memory.mem_total)
    }

    pub fn find_parent_pid(pid: u32) -> Option<u32> {
        let parent = Process::new(pid.cast_signed())
            .ok()?
            .stat()
            .ok()?
            .ppid
            .cast_unsigned();
        // An orphan's parent is init, whose tree would be the whole machine.
        Some(parent).filter(|&parent| parent > 1)
    }

    /// The counters of a process include the counters of the reaped children.
    pub fn sample_tree(root: u32, ipc_tables: &[File]) -> ResourceSample {
        let mut sample = ResourceSample::default();
        let mut pending_pids = vec![root];
        while let Some(pid) = pending_pids.pop() {
            let Ok(process) = Process::new(pid.cast_signed()) else {
                continue;
            };
            sample.pids.push(pid);
            let threads = process.tasks().into_iter().flatten().flatten();
            pending_pids.extend(
                threads
                    .filter_map(|thread| thread.children().ok())
                    .flatten(),
            );
            if let Some((thread_id, status)) = find_running_thread(&process) {
                sample.thread_ids.push(thread_id);
                sample.memory_bytes +=
                    [status.rssanon, status.rssshmem, status.vmswap, status.vmpte]
                        .iter()
                        .flatten()
                        .sum::<u64>()
                        << 10;
            }
            if let Ok(stat) = process.stat() {
                let ticks = stat.utime
                    + stat.stime
                    + stat.cutime.unsigned_abs()
                    + stat.cstime.unsigned_abs();
                sample.cpu += Duration::from_millis(ticks * 1000 / procfs::ticks_per_second());
            }
            if let Ok(io) = process.io() {
                sample.disk_written_bytes +=
                    io.write_bytes.saturating_sub(io.cancelled_write_bytes);
                sample.written_bytes += io.wchar;
            }
        }
        sample.storage =
            MemoryBackedStorageUsage::measure_memory_backed_storage(&sample.thread_ids, ipc_tables);
        sample.memory_bytes += sample.storage.sum_memory_bytes();
        sample.unlinked_files = sample.storage.unlinked_files.values().cloned().collect();
        sample
    }

    fn find_running_thread(process: &Process) -> Option<(u32, Status)> {
        process.tasks().ok()?.flatten().find_map(|thread| {
            let status = thread.status().ok()?;
            status.rssanon.map(|_| (thread.tid.cast_unsigned(), status))
        })
    }

    pub fn measure_exact_memory_bytes(sample: &ResourceSample) -> u64 {
        let storage = &sample.storage;
        let mut process_bytes = 0;
        let mut double_counted_bytes = 0;
        let threads = sample.thread_ids.iter();
        for process in threads.flat_map(|id| Process::new(id.cast_signed())) {
            let Ok(status) = process.status() else {
                continue;
            };
            let proportional_bytes = process.smaps_rollup().ok().and_then(|rollup| {
                let fields = &rollup.memory_map_rollup.0.first()?.extension.map;
                ["Pss_Anon", "Pss_Shmem", "SwapPss"]
                    .iter()
                    .map(|&field| fields.get(field).copied())
                    .sum::<Option<u64>>()
            });
            process_bytes += proportional_bytes.unwrap_or(status.rssanon.unwrap_or(0) << 10);
            process_bytes += status.vmpte.unwrap_or(0) << 10;
            if proportional_bytes.is_some() && status.rssshmem > Some(0) {
                let mappings = process.smaps().into_iter().flatten();
                double_counted_bytes += mappings
                    .filter(|mapping| storage.already_counts_memory_mapping(mapping))
                    .filter_map(|mapping| mapping.extension.map.get("Pss").copied())
                    .sum::<u64>();
            }
        }
        process_bytes
            + storage
                .sum_memory_bytes()
                .saturating_sub(double_counted_bytes)
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::{fs::File, process::Command, time::Duration};

    use super::ResourceSample;

    fn capture_stdout(program: &str, arguments: &[&str]) -> String {
        let output = Command::new(program).args(arguments).output();
        output
            .map(|output| String::from_utf8_lossy(&output.stdout).into())
            .unwrap_or_default()
    }

    pub fn read_total_memory_bytes() -> Option<u64> {
        capture_stdout("/usr/sbin/sysctl", &["-n", "hw.memsize"])
            .trim()
            .parse()
            .ok()
    }

    /// Outside Linux, a container runs in a virtual machine, whose pids are not visible.
    pub fn find_parent_pid(_pid: u32) -> Option<u32> {
        None
    }

    /// `ps` does not report bytes written, so a room that fills the disk is detected only by new
    /// files.
    pub fn sample_tree(root: u32, _ipc_tables: &[File]) -> ResourceSample {
        let table = capture_stdout("/bin/ps", &["-A", "-o", "pid=,ppid=,rss=,time="]);
        let parse_row = |line: &str| {
            let [pid, parent, kibibytes, time] = line
                .split_whitespace()
                .collect::<Vec<_>>()
                .try_into()
                .ok()?;
            let seconds = time.split(':').try_fold(0.0, |sum, part| {
                Some(sum * 60.0 + part.parse::<f64>().ok()?)
            })?;
            Some((
                pid.parse::<u32>().ok()?,
                parent.parse::<u32>().ok()?,
                kibibytes.parse::<u64>().ok()?,
                seconds,
            ))
        };
        let processes: Vec<_> = table.lines().filter_map(parse_row).collect();
        let mut sample = ResourceSample::default();
        let mut pending: Vec<_> = processes
            .iter()
            .filter(|process| process.0 == root)
            .collect();
        while let Some(&(pid, _, kibibytes, seconds)) = pending.pop() {
            sample.pids.push(pid);
            sample.memory_bytes += kibibytes << 10;
            sample.cpu += Duration::try_from_secs_f64(seconds).unwrap_or_default();
            pending.extend(processes.iter().filter(|process| process.1 == pid));
        }
        sample
    }

    pub fn measure_exact_memory_bytes(sample: &ResourceSample) -> u64 {
        sample.memory_bytes
    }
}
