//! The daemon's handle to a running sandbox.

use std::{
    fs::File,
    os::{
        fd::OwnedFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use harness_proto::{Error, ErrorContext, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf, pipe},
    },
    process::Child,
    sync::{mpsc, watch},
    task::JoinHandle,
    time::timeout,
};

use super::{
    launcher::protocol::{
        LaunchPlan, SandboxFileDescriptors, {self},
    },
    mount_plan::MountedEntriesSnapshot,
    placeholders::PlaceholderDirectoryGuard,
};
use crate::{
    secrets::Redactor,
    util::files::{self, TempDirectory},
};

/// The bytes of standard error that are retained to explain an exit.
const STDERR_TAIL_BYTES: usize = 64 << 10;
/// Long enough for a container engine to remove a container.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(15);

pub struct StdioPipes {
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
}

/// Dropping this kills the whole process tree. [`SandboxedProcess::shut_down`] also waits for the
/// tree to exit.
pub struct SandboxedProcess {
    leader: ProcessGroupLeader,
    /// When this socket closes, a supervising launcher kills the program.
    liveness_socket: OwnedWriteHalf,
    stderr: JoinHandle<StderrCapture>,
    stderr_bytes: watch::Receiver<usize>,
    /// A container's processes descend from the engine, and not from `leader`.
    pub(super) container_init_pid: Option<u32>,
    pub(super) ipc_tables: Arc<[File]>,
    pub(super) mount_snapshot: Arc<MountedEntriesSnapshot>,
    _temp_directory: Option<TempDirectory>,
}

/// The daemon's direct child, which leads a process group.
struct ProcessGroupLeader {
    child: Child,
    /// Whether `child` is a supervising launcher, which must survive to clean up.
    is_supervisor: bool,
}

impl ProcessGroupLeader {
    /// Kills the whole group: if only bwrap were killed during startup, bwrap's child would wait
    /// forever.
    fn kill_led_process_group(&self) {
        if let Some(group) = self
            .child
            .id()
            .filter(|_| !self.is_supervisor)
            .and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

impl Drop for ProcessGroupLeader {
    fn drop(&mut self) {
        self.kill_led_process_group();
    }
}

#[derive(Default)]
struct StderrCapture {
    tail: Vec<u8>,
    total_bytes: usize,
}

pub struct ProcessExit {
    pub status: Option<ExitStatus>,
    /// The tail of standard error, not yet redacted.
    pub stderr: String,
    pub stderr_bytes: usize,
}

impl SandboxedProcess {
    /// Must be called on the daemon's main thread: `bwrap --die-with-parent` monitors the spawning
    /// thread.
    pub(super) async fn spawn_launcher(
        mut command: Command,
        plan: &LaunchPlan,
        temp_directory: Option<TempDirectory>,
        placeholders: PlaceholderDirectoryGuard,
        stderr_sender: Option<mpsc::Sender<Vec<u8>>>,
    ) -> Result<(Self, StdioPipes, SandboxFileDescriptors)> {
        let error_context = format!("Cannot start {}", command.get_program().display());
        let (daemon_socket, launcher_socket) =
            std::os::unix::net::UnixStream::pair().context(&error_context)?;
        command.env_clear().current_dir("/").process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(OwnedFd::from(launcher_socket));
        let mut leader = ProcessGroupLeader {
            child: tokio::process::Command::from(command)
                .spawn()
                .context(&error_context)?,
            is_supervisor: plan.mode.is_supervisor(),
        };
        let mut open_pipes = || {
            let (stdin, stdout) = leader
                .child
                .stdin
                .take()
                .zip(leader.child.stdout.take())
                .ok_or(std::io::ErrorKind::BrokenPipe)?;
            let stdin = pipe::Sender::from_owned_fd(stdin.into_owned_fd()?)?;
            let stdout = pipe::Receiver::from_owned_fd(stdout.into_owned_fd()?)?;
            daemon_socket
                .set_nonblocking(true)
                .map(|()| StdioPipes { stdin, stdout })
        };
        let pipes = open_pipes().context(&error_context)?;
        let mut control_socket = UnixStream::from_std(daemon_socket).context(&error_context)?;

        // If the write fails, the process has exited, and the process's standard error explains
        // more than the write error.
        control_socket
            .write_all(&plan.encode_launch_plan_frame().context(&error_context)?)
            .await
            .ok();
        let mut stderr_capture = StderrCapture::default();
        let handles = loop {
            match protocol::receive_byte_with_descriptors(&control_socket).await {
                Ok((Some(protocol::READY_BYTE), handles)) => break Some(handles),
                Ok((Some(byte), _)) => stderr_capture.append_to_stderr_tail(&[byte]),
                Ok((None, _)) | Err(_) => break None,
            }
        };
        let (stderr, liveness_socket) = control_socket.into_split();
        let (byte_count_sender, stderr_bytes) = watch::channel(0);
        // Standard error closes when the sandbox's last process exits. Only then may the
        // placeholders be removed.
        let drain = async move {
            let _placeholders = placeholders;
            stderr_capture
                .capture_stderr_until_eof(stderr, byte_count_sender, stderr_sender)
                .await
        };
        let process = Self {
            leader,
            liveness_socket,
            stderr: tokio::spawn(drain),
            stderr_bytes,
            container_init_pid: None,
            ipc_tables: Arc::default(),
            mount_snapshot: Arc::default(),
            _temp_directory: temp_directory,
        };
        match handles {
            Some(handles) => Ok((process, pipes, handles)),
            None => Err(process.into_start_error().await),
        }
    }

    /// Waits for the startup `step`, and fails if the process exits first.
    pub(super) async fn wait_for_startup_step<T>(
        mut self,
        step: impl Future<Output = Result<T>>,
    ) -> Result<(Self, T)> {
        tokio::select! {
            biased;
            result = step => result.map(|result| (self, result)),
            () = self.wait_for_exit() => Err(self.into_start_error().await),
        }
    }

    async fn into_start_error(self) -> Error {
        // No program of a room has run yet, so a room cannot influence this text.
        let process_exit = self
            .wait_then_kill_process_tree(Duration::from_secs(1))
            .await
            .format_exit_summary(&Redactor::for_all_live_secrets());
        Error::failed(format!("The sandbox did not start: it {process_exit}"))
    }

    /// Returns the pid of the ancestor of all sandboxed processes, unless that process has exited.
    pub fn get_root_pid(&self) -> Option<u32> {
        self.container_init_pid.or(self.leader.child.id())
    }

    /// The files that list the sandbox's System V IPC objects.
    pub fn ipc_tables(&self) -> &Arc<[File]> {
        &self.ipc_tables
    }

    pub fn mount_snapshot(&self) -> &Arc<MountedEntriesSnapshot> {
        &self.mount_snapshot
    }

    /// Whether the mounts differ from the host's current files, which requires a new sandbox.
    pub async fn has_outdated_mounts(&self) -> Result<bool> {
        if self.mount_snapshot.is_empty() {
            return Ok(false);
        }
        let snapshot = self.mount_snapshot.clone();
        files::run_blocking(move || Ok(snapshot.have_host_entries_changed())).await
    }

    /// Returns when the program has exited. Cancel-safe.
    pub async fn wait_for_exit(&mut self) {
        self.leader.child.wait().await.ok();
    }

    /// Waits up to `grace_period` for the program to exit, then kills the process tree.
    pub async fn wait_then_kill_process_tree(mut self, grace_period: Duration) -> ProcessExit {
        timeout(grace_period, self.wait_for_exit()).await.ok();
        self.kill_process_tree().await
    }

    async fn kill_process_tree(mut self) -> ProcessExit {
        let status = self.leader.child.try_wait().ok().flatten();
        drop(self.liveness_socket);
        self.leader.kill_led_process_group();
        // Standard error reaches EOF when the last process that holds the descriptor has exited.
        let wait_for_teardown = async {
            self.leader.child.wait().await.ok();
            (&mut self.stderr).await.unwrap_or_default()
        };
        let StderrCapture { tail, total_bytes } = timeout(TEARDOWN_TIMEOUT, wait_for_teardown)
            .await
            .unwrap_or_default();
        self.stderr.abort();
        let is_truncated = total_bytes > tail.len();
        let tail = String::from_utf8_lossy(&tail);
        // A truncated line could hold the end of a secret.
        let whole_lines = if is_truncated {
            tail.split_once('\n').map_or("", |(_, rest)| rest)
        } else {
            &tail
        };
        ProcessExit {
            status,
            stderr: whole_lines.into(),
            stderr_bytes: total_bytes,
        }
    }

    /// Writes `input`, closes standard input, and reads standard output until the program exits,
    /// `stop_signal` resolves, or both output streams together exceed `max_output_bytes`. Then
    /// kills the process tree.
    pub async fn run_to_completion(
        mut self,
        StdioPipes { mut stdin, stdout }: StdioPipes,
        input: &[u8],
        max_output_bytes: usize,
        stop_signal: impl Future<Output = ()>,
    ) -> (Vec<u8>, ProcessExit) {
        let mut output = Vec::new();
        let mut stdout = stdout.take(max_output_bytes as u64 + 1);
        let write_input = async move {
            stdin.write_all(input).await.ok();
            drop(stdin);
            std::future::pending().await
        };
        let mut stderr_bytes = self.stderr_bytes.clone();
        let read_output = async {
            while output.len() + *stderr_bytes.borrow_and_update() <= max_output_bytes {
                tokio::select! {
                    Ok(1..) = stdout.read_buf(&mut output) => {}
                    Ok(()) = stderr_bytes.changed() => {}
                    else => std::future::pending().await,
                }
            }
        };
        tokio::select! {
            () = self.wait_for_exit() => {}
            () = stop_signal => {}
            () = write_input => {}
            () = read_output => {}
        }
        let process_exit = self.kill_process_tree().await;
        timeout(TEARDOWN_TIMEOUT, stdout.read_to_end(&mut output))
            .await
            .ok();
        (output, process_exit)
    }
}

impl StderrCapture {
    fn append_to_stderr_tail(&mut self, bytes: &[u8]) {
        self.total_bytes += bytes.len();
        self.tail.extend_from_slice(bytes);
        if self.tail.len() > 2 * STDERR_TAIL_BYTES {
            self.tail.drain(..self.tail.len() - STDERR_TAIL_BYTES);
        }
    }

    async fn capture_stderr_until_eof(
        mut self,
        mut stderr: OwnedReadHalf,
        byte_count_sender: watch::Sender<usize>,
        stderr_sender: Option<mpsc::Sender<Vec<u8>>>,
    ) -> Self {
        let mut buffer = Vec::with_capacity(4096);
        while stderr
            .read_buf(&mut buffer)
            .await
            .is_ok_and(|bytes| bytes > 0)
        {
            self.append_to_stderr_tail(&buffer);
            byte_count_sender.send_replace(self.total_bytes);
            if let Some(stderr_sender) = &stderr_sender {
                stderr_sender.send(buffer.clone()).await.ok();
            }
            buffer.clear();
        }
        self
    }
}

impl ProcessExit {
    /// Describes the exit as the predicate of a sentence whose subject is the program's name.
    pub fn format_exit_summary(&self, redactor: &Redactor) -> String {
        let status_text = match self.status.map(|status| (status.code(), status.signal())) {
            Some((Some(code), _)) => format!("exited with status {code}"),
            Some((_, Some(signal))) => format!("was killed by signal {signal}"),
            _ => "was stopped".into(),
        };
        let redacted_stderr = redactor.redact_text(self.stderr.trim());
        match harness_proto::text::truncate_to_last_bytes(&redacted_stderr, 600) {
            "" => status_text,
            tail => format!("{status_text}; stderr: {tail}"),
        }
    }
}
