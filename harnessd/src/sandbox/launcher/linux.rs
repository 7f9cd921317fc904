//! The privileges that the launcher drops on Linux before running a program.

use std::{collections::BTreeMap, fs, io, path::PathBuf};

use caps::CapSet;
use landlock::{
    AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, path_beneath_rules,
};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getrlimit, kill_process,
    set_child_subreaper, setrlimit, wait,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::protocol::{LandlockRestriction, LauncherMode};

/// The limit on processes and threads in one sandbox. The kernel counts by user namespace.
const MAX_TASKS: u64 = 4096;

/// Drops this thread's capabilities. Threads spawned afterwards inherit the empty sets.
pub fn drop_linux_capabilities() -> io::Result<()> {
    [
        CapSet::Ambient,
        CapSet::Inheritable,
        CapSet::Effective,
        CapSet::Permitted,
    ]
    .into_iter()
    .try_for_each(|set| caps::clear(None, set))
    .map_err(io::Error::other)
}

pub(super) fn apply_sandbox_process_restrictions(mode: &LauncherMode) -> io::Result<()> {
    // The owner's own command runs as under cron, where `sudo` and other setuid programs work.
    if matches!(mode, LauncherMode::KeepOwner) {
        return Ok(set_child_subreaper(Some(getpid()))?);
    }
    // An engine's client needs privileges, and the engine restricts the container.
    if matches!(mode, LauncherMode::SuperviseEngine { .. }) {
        return Ok(());
    }
    // When memory runs out, the kernel then picks a sandbox before any of the owner's programs.
    fs::write("/proc/self/oom_score_adj", "1000").ok();
    // The owner's programs also get CPU priority.
    rustix::process::nice(5).ok();
    drop_linux_capabilities()?;
    rustix::thread::set_no_new_privs(true)?;
    if mode.is_supervisor() {
        set_child_subreaper(Some(getpid()))?;
    }
    let LauncherMode::Exec { restriction, .. } = mode else {
        return Ok(());
    };
    let task_limit = getrlimit(Resource::Nproc)
        .maximum
        .map_or(MAX_TASKS, |maximum| maximum.min(MAX_TASKS));
    setrlimit(
        Resource::Nproc,
        Rlimit {
            current: Some(task_limit),
            maximum: Some(task_limit),
        },
    )?;
    install_seccomp_deny_filter(matches!(
        restriction,
        LandlockRestriction::HostReadOnly { .. }
    ))
    .map_err(io::Error::other)?;
    keep_processes_dumpable().map_err(io::Error::other)?;
    match restriction {
        LandlockRestriction::None => Ok(()),
        LandlockRestriction::SocketsOnlyIn(directories) => {
            apply_landlock_path_rules(directories, AccessFs::ResolveUnix)
        }
        LandlockRestriction::HostReadOnly { readable } => {
            apply_landlock_path_rules(readable, AccessFs::ReadFile)
        }
    }
    .map_err(io::Error::other)
}

/// Limits the sandboxed processes that this thread spawns to signalling each other. Requires
/// Landlock ABI 6.
pub(super) fn restrict_signal_scope(mode: &LauncherMode) -> io::Result<()> {
    let apply_scope = || {
        Ruleset::default()
            .scope(landlock::Scope::Signal)?
            .create()?
            .restrict_self()
    };
    match mode {
        LauncherMode::Exec { .. } => apply_scope().map(drop).map_err(io::Error::other),
        LauncherMode::Supervise
        | LauncherMode::KeepOwner
        | LauncherMode::SuperviseEngine { .. } => Ok(()),
    }
}

/// The kernel's keyrings belong to no namespace, and may hold the owner's Kerberos tickets or disk
/// keys.
fn install_seccomp_deny_filter(has_host_root: bool) -> seccompiler::Result<()> {
    let mut calls = BTreeMap::from(
        [libc::SYS_add_key, libc::SYS_keyctl, libc::SYS_request_key].map(|call| (call, Vec::new())),
    );
    if has_host_root {
        // `prlimit` could lower the resource limits of the owner's processes.
        let is_other_process =
            SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, 0)?;
        calls.insert(
            libc::SYS_prlimit64,
            vec![SeccompRule::new(vec![is_other_process])?],
        );
        let is_unix = SeccompCondition::new(
            0,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            libc::AF_UNIX.unsigned_abs().into(),
        )?;
        // One end of a datagram socket pair can send to any named socket.
        let match_socket_type = |socket_type: i32| {
            SeccompRule::new(vec![SeccompCondition::new(
                1,
                SeccompCmpArgLen::Dword,
                SeccompCmpOp::MaskedEq(0xf),
                socket_type.unsigned_abs().into(),
            )?])
        };
        calls.insert(
            libc::SYS_socketpair,
            vec![
                match_socket_type(libc::SOCK_DGRAM)?,
                match_socket_type(libc::SOCK_RAW)?,
            ],
        );
        // io_uring can make sockets without the `socket` call.
        calls.extend([
            (libc::SYS_socket, vec![SeccompRule::new(vec![is_unix])?]),
            (libc::SYS_io_uring_setup, Vec::new()),
        ]);
    }
    install_seccomp_errno_filter(calls, libc::ENOSYS.unsigned_abs())
}

/// Makes `prctl(PR_SET_DUMPABLE)` succeed with no effect. An unprivileged daemon cannot list the
/// descriptors of a non-dumpable process, and so could not measure the memory behind the
/// descriptors.
fn keep_processes_dumpable() -> seccompiler::Result<()> {
    let option = libc::PR_SET_DUMPABLE.unsigned_abs().into();
    let condition = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, option)?;
    let rules = vec![SeccompRule::new(vec![condition])?];
    install_seccomp_errno_filter(BTreeMap::from([(libc::SYS_prctl, rules)]), 0)
}

/// Makes the system calls that match `calls` return `errno` without running.
fn install_seccomp_errno_filter(
    calls: BTreeMap<i64, Vec<SeccompRule>>,
    errno: u32,
) -> seccompiler::Result<()> {
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        SeccompAction::Errno(errno),
        std::env::consts::ARCH.try_into()?,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

/// Allows `access` only under `paths`. Does nothing unless the kernel's Landlock supports `access`:
/// reading needs ABI 2, sockets ABI 9.
fn apply_landlock_path_rules(
    paths: &[PathBuf],
    access: AccessFs,
) -> Result<(), landlock::RulesetError> {
    // A ruleset that does not grant `Refer` forbids moving files between directories.
    Ruleset::default()
        .set_compatibility(CompatLevel::SoftRequirement)
        .handle_access(access | AccessFs::Refer)?
        .create()?
        .set_compatibility(CompatLevel::BestEffort)
        .add_rules(path_beneath_rules(paths, access))?
        .add_rules(path_beneath_rules(["/"], AccessFs::Refer))?
        .restrict_self()
        .map(drop)
}

/// Kills children until none remains. As the subreaper, this process inherits the children of each
/// killed process.
pub(super) fn kill_descendants() {
    loop {
        let threads = fs::read_dir("/proc/self/task")
            .into_iter()
            .flatten()
            .flatten();
        let child_pids: String = threads
            .filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok())
            .collect();
        for child in child_pids
            .split_whitespace()
            .filter_map(|pid| Pid::from_raw(pid.parse().ok()?))
        {
            kill_process(child, Signal::KILL).ok();
        }
        // The launcher's other thread may reap the killed children first, so a blocking wait could
        // hang on an orphan that was inherited after the lists were read.
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => std::thread::sleep(std::time::Duration::from_millis(2)),
            Err(_) => return,
        }
    }
}
