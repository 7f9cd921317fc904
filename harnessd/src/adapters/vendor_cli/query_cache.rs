//! Runs a short query of one of the owner's programs, and caches the output until the program's
//! file changes.

use std::{
    collections::BTreeMap,
    env, fs,
    io::Read,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::sandbox::{ProgramSearchPath, SandboxProcessSpec};

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// A query that gave no output is not repeated for this long.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: u64 = 4096;

/// Keyed by the program and the arguments. A query runs under the lock, and so runs only once.
type QueryCache = BTreeMap<(PathBuf, String), CachedQuery>;
static QUERY_CACHE: Mutex<QueryCache> = Mutex::new(BTreeMap::new());

struct CachedQuery {
    fingerprint: FileFingerprint,
    finished_at: Instant,
    output: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct FileFingerprint {
    inode: (u64, u64),
    size: u64,
    modified_at: (i64, i64),
}

impl FileFingerprint {
    pub fn read_from_path(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self {
            inode: (metadata.dev(), metadata.ino()),
            size: metadata.size(),
            modified_at: (metadata.mtime(), metadata.mtime_nsec()),
        })
    }
}

/// Makes the next query notice a change behind an unchanged shim or script. Blocks.
pub fn clear_cli_query_cache() {
    lock_query_cache().clear();
}

fn lock_query_cache() -> MutexGuard<'static, QueryCache> {
    QUERY_CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the standard output of `program`. A cached output is used only if `is_current` holds.
pub fn query_program(
    program: &Path,
    arguments: &[&str],
    trusted_path: &ProgramSearchPath,
    is_current: impl Fn(&str) -> bool,
) -> Option<String> {
    let fingerprint = FileFingerprint::read_from_path(program)?;
    let key = (program.to_owned(), arguments.join(" "));
    let mut cache = lock_query_cache();
    if let Some(cached) = cache.get(&key)
        && cached.fingerprint == fingerprint
        && (cached.output.as_deref())
            .map_or(cached.finished_at.elapsed() < FAILURE_LIFETIME, is_current)
    {
        return cached.output.clone();
    }
    let output = run_query(program, arguments, trusted_path);
    let entry = CachedQuery {
        fingerprint,
        finished_at: Instant::now(),
        output: output.clone(),
    };
    cache.insert(key, entry);
    output
}

fn run_query(
    program: &Path,
    arguments: &[&str],
    trusted_path: &ProgramSearchPath,
) -> Option<String> {
    let home = env::home_dir()?;
    let job = SandboxProcessSpec::new_for_host_program(Vec::new(), trusted_path, &home);
    let mut child = Command::new(program)
        .args(arguments)
        .env_clear()
        .envs(job.env)
        .current_dir(home)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let (sender, receiver) = mpsc::sync_channel(1);
    if let Some(stdout) = child.stdout.take() {
        let read_output = move || {
            let mut output = String::new();
            stdout
                .take(MAX_OUTPUT_BYTES)
                .read_to_string(&mut output)
                .ok();
            sender.send(output).ok();
        };
        thread::Builder::new().spawn(read_output).ok();
    }
    let output = receiver.recv_timeout(QUERY_TIMEOUT).ok();
    kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
    child.wait().ok();
    output.filter(|output| !output.is_empty())
}
