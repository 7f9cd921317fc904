//! The launcher: the `harnessd` binary, executed as the first process in a sandbox.

#[cfg(target_os = "linux")]
mod linux;
pub mod overlay;
mod owner;
pub(super) mod protocol;

use std::{
    ffi::OsString,
    fs::File,
    io,
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::AsFd,
        unix::{
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Command, ExitCode, Stdio},
    sync::mpsc,
    thread,
};

#[cfg(target_os = "linux")]
pub use linux::drop_linux_capabilities;
use protocol::{LaunchPlan, LauncherMode, SandboxFileDescriptors};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Signal, WaitOptions, kill_process_group, wait},
};

use super::{read_tools, read_tools::READ_TOOLS_FLAG};

pub(super) const LAUNCH_FLAG: &str = "--internal-launch";
pub const CONNECT_FLAG: &str = "--internal-connect";
/// The exit code of `CONNECT_FLAG` for a refused connection. No failure to execute gives this code.
pub const CONNECT_REFUSED_EXIT_CODE: u8 = 42;
const CANNOT_RUN_EXIT_CODE: u8 = 127;
const IPC_TABLES: [&str; 3] = [
    "/proc/sysvipc/shm",
    "/proc/sysvipc/msg",
    "/proc/sysvipc/sem",
];

/// Runs the internal command that `arguments` selects. Returns `None` for any other command line.
pub fn run_internal_command(arguments: &[OsString]) -> Option<ExitCode> {
    match arguments {
        [_, flag] if flag == LAUNCH_FLAG => Some(run_sandbox_launcher().unwrap_or_else(|error| {
            eprintln!("{error}");
            CANNOT_RUN_EXIT_CODE.into()
        })),
        [_, flag, socket] if flag == CONNECT_FLAG => Some(
            UnixStream::connect(socket)
                .map_or(CONNECT_REFUSED_EXIT_CODE.into(), |_| ExitCode::SUCCESS),
        ),
        [_, flag, roots @ ..] if flag == READ_TOOLS_FLAG => Some(
            read_tools::serve_read_tools_over_stdio(roots.iter().map(Into::into)),
        ),
        [_, flag] if flag == super::file_writer::WRITE_FILES_FLAG => {
            Some(super::file_writer::write_files_from_stdin())
        }
        _ => None,
    }
}

fn run_sandbox_launcher() -> io::Result<ExitCode> {
    let control_socket = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let plan = LaunchPlan::read_launch_plan_frame(&control_socket)?;
    let mut command = build_command_from_launch_plan(&plan.argv, &plan)?;
    let add_program_context =
        |error: io::Error| io::Error::other(format!("cannot run {}: {error}", plan.argv[0]));
    reset_ignored_signals();
    #[cfg(target_os = "linux")]
    linux::apply_sandbox_process_restrictions(&plan.mode)?;
    if let Some(mask) = plan.umask {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(mask as _));
    }
    let mut handles = SandboxFileDescriptors::default();
    if let LauncherMode::Exec { ports, .. } = &plan.mode {
        let bind = |&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        handles.listeners = ports.iter().map(bind).collect::<Result<_, _>>()?;
        handles.ipc_tables = IPC_TABLES.iter().flat_map(File::open).collect();
    }
    protocol::send_ready_with_descriptors(&control_socket, handles)?;
    if !plan.mode.is_supervisor() {
        return Err(add_program_context(command.exec()));
    }

    // A separate thread applies the signal scope, so that the scope also prevents the program from
    // signalling this process.
    let spawn = || {
        #[cfg(target_os = "linux")]
        linux::restrict_signal_scope(&plan.mode)?;
        command
            .process_group(0)
            .spawn()
            .map_err(add_program_context)
    };
    let spawned = thread::scope(|threads| threads.spawn(spawn).join());
    let program_pid = Pid::from_child(&spawned.map_err(|_| io::ErrorKind::Other)??);
    let status = wait_for_exit_or_disconnect(program_pid, control_socket);
    kill_process_group(program_pid, Signal::KILL).ok();
    #[cfg(target_os = "linux")]
    if !matches!(plan.mode, LauncherMode::SuperviseEngine { .. }) {
        linux::kill_descendants();
    }
    if let LauncherMode::SuperviseEngine { cleanup } = &plan.mode {
        self::build_command_from_launch_plan(cleanup, &plan)?
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()?;
    }
    Ok(status.into())
}

/// A program inherits ignored signals, such as a background job's SIGINT, but no handler.
/// Registering a handler therefore restores the default disposition after `exec`.
fn reset_ignored_signals() {
    use signal_hook::consts::{
        SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGUSR1, SIGUSR2,
    };
    for signal in [
        SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU,
    ] {
        signal_hook::flag::register(
            signal,
            std::sync::Arc::<std::sync::atomic::AtomicBool>::default(),
        )
        .ok();
    }
}

fn build_command_from_launch_plan(argv: &[String], plan: &LaunchPlan) -> io::Result<Command> {
    let (program, arguments) = argv
        .split_first()
        .ok_or_else(|| io::Error::other("the launch plan's argv is empty"))?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .envs(&plan.env)
        .current_dir(&plan.directory);
    Ok(command)
}

/// Waits until `program_pid` exits or the daemon closes `control_socket`. Returns the exit code
/// that a shell would report.
fn wait_for_exit_or_disconnect(program_pid: Pid, control_socket: File) -> u8 {
    const SIGNAL_EXIT_BASE: i32 = 128;
    let (exit_sender, status_receiver) = mpsc::sync_channel(2);
    let disconnect_sender = exit_sender.clone();
    thread::spawn(move || {
        while poll(&mut [PollFd::new(&control_socket, PollFlags::IN)], None)
            == Err(rustix::io::Errno::INTR)
        {}
        disconnect_sender.send(SIGNAL_EXIT_BASE + Signal::KILL.as_raw())
    });
    thread::spawn(move || {
        // Orphans are reparented to this process, and must be reaped.
        while let Ok(Some((pid, status))) = wait(WaitOptions::empty()) {
            if pid == program_pid {
                let status = std::process::ExitStatus::from_raw(status.as_raw());
                exit_sender
                    .send(
                        status
                            .code()
                            .unwrap_or(SIGNAL_EXIT_BASE + status.signal().unwrap_or(0)),
                    )
                    .ok();
                break;
            }
        }
    });
    status_receiver
        .recv()
        .ok()
        .and_then(|status| u8::try_from(status).ok())
        .unwrap_or(CANNOT_RUN_EXIT_CODE)
}
