//! Starts a run's programs, on the host or in the sandbox, under one deadline.

mod launch_spec;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use harness_proto::{Error, Result, service_manager::SYSTEM_PATH};
use tokio::{io::AsyncReadExt, sync::mpsc};

use super::output::HeadTailOutputBuffer;
use crate::{
    domain::task_run::{TaskRunStep, redact_secrets_and_url_credentials},
    gateway::{GatewayEvent, GatewayRuntime},
    launch::{
        AgentLaunchSpec, LaunchSpec, LaunchedCommand, ProcessOutput, launch_agent, launch_command,
    },
    sandbox::{
        FilesystemPolicy, ProgramSearchPath, RootFilesystemMode, Sandbox, SandboxProcessSpec,
        launcher::overlay::{OverlayFsMount, SubstituteMountSource},
    },
    tasks::{
        authorization::scope::{
            CommandSandboxPermissions, CommandWithWorkingDirectory, ResolvedTaskPaths,
        },
        definition::{
            deadline::TaskRunDeadline, plan::TaskRunInputs, services::AllowedServiceManagerCommand,
        },
    },
    util::{
        env::read_daemon_environment_variables,
        files::{self, TempDirectory},
    },
};

/// The daemon's variables that describe the owner's session, and that an unconfined command gets.
const SESSION_VARIABLES: [&str; 8] = [
    "USER",
    "LOGNAME",
    "SHELL",
    "LANG",
    "TZ",
    "TMPDIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "SSH_AUTH_SOCK",
];
/// The minimum capture size for each stream of an owner's command, regardless of the output limit.
const MIN_CAPTURE_BYTES: usize = 512;
const MAX_REPORTED_DENIALS: usize = 10;
/// Limits the wait for EOF when a descendant process survives the kill and holds a pipe open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Where one of the owner's commands runs.
#[derive(Clone)]
pub enum CommandIsolation {
    /// Unconfined, with this PATH.
    Host(ProgramSearchPath),
    Sandbox(CommandSandboxPermissions),
}

#[derive(Clone)]
pub struct TaskCommandExecutor {
    plan: Arc<TaskRunInputs>,
    scope: Arc<ResolvedTaskPaths>,
    gateway: Arc<GatewayRuntime>,
    /// A sandbox that passed the self-test, or the error that explains why none is available.
    sandbox: Result<Sandbox>,
    deadline: TaskRunDeadline,
    /// The total output of the agent's answers and commands. Exceeding the limit fails the run.
    agent_output_bytes: Arc<AtomicUsize>,
}

impl TaskCommandExecutor {
    pub fn new(
        plan: Arc<TaskRunInputs>,
        scope: ResolvedTaskPaths,
        gateway: Arc<GatewayRuntime>,
        sandbox: Result<Sandbox>,
        deadline: TaskRunDeadline,
    ) -> Self {
        Self {
            plan,
            scope: scope.into(),
            gateway,
            sandbox,
            deadline,
            agent_output_bytes: Arc::default(),
        }
    }

    pub fn plan(&self) -> &TaskRunInputs {
        &self.plan
    }

    pub fn scope(&self) -> &ResolvedTaskPaths {
        &self.scope
    }

    pub fn sandbox(&self) -> &Result<Sandbox> {
        &self.sandbox
    }

    pub fn deadline(&self) -> &TaskRunDeadline {
        &self.deadline
    }

    /// Runs `operation` on a blocking thread.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let executor = self.clone();
        files::run_blocking(move || operation(&executor)).await
    }

    pub async fn create_temporary_directory(&self) -> Result<TempDirectory> {
        self.run_blocking(|executor| executor.scope.host().create_temp_directory())
            .await
    }

    pub fn get_remaining_output_quota(&self) -> usize {
        let limit = self.plan.task.limits.output_bytes as usize;
        limit.saturating_sub(self.agent_output_bytes.load(Ordering::Relaxed))
    }

    /// Counts `bytes` of the agent's output. Fails past `limits.output-bytes` or the deadline.
    pub fn charge_agent_output_limit(&self, bytes: usize) -> Result<()> {
        let limit = self.plan.task.limits.output_bytes;
        let total = self.agent_output_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.deadline.check_deadline_not_expired()?;
        if total > limit as usize {
            let message = format!("The run went over its limit of {limit} bytes of output");
            return Err(
                Error::failed(message).with_hint("Raise `limits.output-bytes` in the task.")
            );
        }
        Ok(())
    }

    /// Runs an agent's `command` with `input` on stdin, and fills in `step`. Fails if a limit is
    /// exceeded, the run is cancelled, or the sandbox fails.
    pub async fn run_agent_command(
        &self,
        command: &CommandWithWorkingDirectory,
        confinement: &CommandSandboxPermissions,
        input: &[u8],
        step: &mut TaskRunStep,
    ) -> Result<()> {
        self.charge_agent_output_limit(0)?;
        let limit = self.get_remaining_output_quota();
        let ProcessOutput {
            stdout,
            exit: ended,
        } = match AllowedServiceManagerCommand::parse(&command.argv) {
            Some(service_command) => {
                self.run_service_manager_command(&service_command, limit)
                    .await?
            }
            None => {
                self.run_sandboxed_command(command, confinement, input, limit)
                    .await?
            }
        };
        let output_bytes = stdout.len() + ended.stderr_bytes;
        step.exit_code = ended.status.and_then(|status| status.code());
        let is_complete = step.exit_code.is_some() && output_bytes <= limit;
        [step.stdout, step.stderr] = [&stdout[..], ended.stderr.as_bytes()].map(|bytes| {
            let mut capture = HeadTailOutputBuffer::new(limit);
            capture.push_bytes(bytes);
            capture.render_redacted_output(is_complete)
        });
        self.charge_agent_output_limit(output_bytes)
    }

    /// Runs one of the owner's commands to completion, with no output limit, and fills in `step`
    /// with the head and tail. `on_stdout` receives all of stdout. Returns both streams without
    /// digits.
    pub async fn run_owner_command(
        &self,
        command: &CommandWithWorkingDirectory,
        isolation: &CommandIsolation,
        step: &mut TaskRunStep,
        mut on_stdout: impl FnMut(&[u8]) + Send,
    ) -> Result<String> {
        self.deadline.check_deadline_not_expired()?;
        // A quarter of the limit for each stream, and less in a task with many actions.
        let share_count = self.plan.task.actions.len().max(4);
        let max_bytes = self.plan.task.limits.output_bytes as usize / share_count;
        let [mut stdout, mut stderr] =
            [(); 2].map(|()| HeadTailOutputBuffer::new(max_bytes.max(MIN_CAPTURE_BYTES)));
        let mut push_stdout = |bytes: &[u8]| {
            on_stdout(bytes);
            stdout.push_bytes(bytes);
        };
        let status = match AllowedServiceManagerCommand::parse(&command.argv) {
            Some(service_command) => {
                let finished = self
                    .run_service_manager_command(&service_command, 1 << 20)
                    .await?;
                push_stdout(&finished.stdout);
                stderr.push_bytes(finished.exit.stderr.as_bytes());
                finished.exit.status
            }
            None => {
                self.run_command_streaming_output(command, isolation, push_stdout, &mut stderr)
                    .await?
            }
        };
        step.exit_code = status.and_then(|status| status.code());
        step.stdout = stdout.render_redacted_output(step.exit_code.is_some());
        step.stderr = stderr.render_redacted_output(step.exit_code.is_some());
        self.deadline.check_deadline_not_expired()?;
        Ok(format!(
            "{}\0{}",
            stdout.fingerprint_output_ignoring_digits(&step.stdout),
            stderr.fingerprint_output_ignoring_digits(&step.stderr)
        ))
    }

    async fn run_command_streaming_output(
        &self,
        command: &CommandWithWorkingDirectory,
        isolation: &CommandIsolation,
        mut on_stdout: impl FnMut(&[u8]) + Send,
        stderr: &mut HeadTailOutputBuffer,
    ) -> Result<Option<std::process::ExitStatus>> {
        let (stderr_sender, mut stderr_chunks) = mpsc::channel(16);
        let (mut process, pipes, mut gateway, _temporary_directory) = match isolation {
            CommandIsolation::Host(path) => {
                let mut job = self
                    .build_unsandboxed_job(command.clone(), path.clone())
                    .await?;
                job.stderr = Some(stderr_sender);
                let (process, pipes) =
                    Sandbox::spawn_unsandboxed_as_owner(self.scope.host(), job).await?;
                (process, pipes, None, None)
            }
            CommandIsolation::Sandbox(confinement) => {
                let (mut launch_spec, temporary_directory) = self
                    .prepare_task_command_launch_spec(command, confinement)
                    .await?;
                launch_spec.stderr = Some(stderr_sender);
                let running = self.start_command(launch_spec).await?;
                (
                    running.process,
                    running.pipes,
                    running.gateway,
                    Some(temporary_directory),
                )
            }
        };
        drop(pipes.stdin);
        let mut stdout_pipe = pipes.stdout;
        let mut denied_destinations = Vec::new();
        let mut status = None;
        let collect_denials = async {
            while let Some((_, notices)) = &mut gateway
                && let Some(notice) = notices.receive_event().await
            {
                if let GatewayEvent::Refused {
                    description: what, ..
                } = notice
                    && denied_destinations.len() < MAX_REPORTED_DENIALS
                {
                    denied_destinations.push(redact_secrets_and_url_credentials(&what));
                }
            }
            std::future::pending::<()>().await;
        };
        let read_stdout = async {
            let mut buffer = vec![0; 16 << 10];
            while let Ok(length @ 1..) = stdout_pipe.read(&mut buffer).await {
                on_stdout(&buffer[..length]);
                tokio::task::yield_now().await;
            }
        };
        let read_stderr = async {
            while let Some(chunk) = stderr_chunks.recv().await {
                stderr.push_bytes(&chunk);
                tokio::task::yield_now().await;
            }
        };
        let (exit_sender, exit_receiver) = tokio::sync::oneshot::channel::<()>();
        let wait_for_exit = async {
            self.deadline
                .run_until_deadline(process.wait_for_exit())
                .await
                .ok();
            status = process
                .wait_then_kill_process_tree(Duration::ZERO)
                .await
                .status;
            drop(exit_sender);
        };
        let drain_timeout = async {
            exit_receiver.await.ok();
            tokio::time::sleep(OUTPUT_DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            () = collect_denials => {}
            _ = async { tokio::join!(read_stdout, read_stderr, wait_for_exit) } => {}
            () = drain_timeout => {}
        }
        for destination in denied_destinations {
            let destination = harness_proto::text::truncate_chars(&destination, 300);
            stderr.push_bytes(format!("harnessd refused {destination}\n").as_bytes());
        }
        Ok(status)
    }

    async fn build_unsandboxed_job(
        &self,
        command: CommandWithWorkingDirectory,
        path: ProgramSearchPath,
    ) -> Result<SandboxProcessSpec> {
        self.run_blocking(move |executor| {
            let mut job =
                SandboxProcessSpec::new_for_host_program(command.argv, &path, &command.directory);
            job.env = read_daemon_environment_variables(|name| {
                SESSION_VARIABLES.contains(&name)
                    || ["XDG_", "LC_"]
                        .iter()
                        .any(|prefix| name.starts_with(prefix))
                    || name.to_ascii_lowercase().ends_with("_proxy")
            });
            job.env.extend(
                FilesystemPolicy::default().grant_ca_certificate_access(executor.scope.variables()),
            );
            job.env
                .insert("HOME".into(), executor.scope.home().display().to_string());
            job.env.extend(executor.plan.task.env.clone());
            job.env.insert("PATH".into(), path.to_env_value());
            job.umask = Some(executor.plan.umask);
            Ok(job)
        })
        .await
    }

    /// Runs `command` in the sandbox, and kills the process after `max_bytes` of output. The output
    /// does not count against `limits.output-bytes`.
    pub async fn run_sandboxed_command(
        &self,
        command: &CommandWithWorkingDirectory,
        confinement: &CommandSandboxPermissions,
        input: &[u8],
        max_bytes: usize,
    ) -> Result<ProcessOutput> {
        let (launch_spec, _temporary_directory) = self
            .prepare_task_command_launch_spec(command, confinement)
            .await?;
        let command = self.start_command(launch_spec).await?;
        let stop = self.wait_for_stop(std::future::pending());
        Ok(command.run_to_completion(input, max_bytes, stop).await)
    }

    /// Runs `agent` until the process exits, the deadline expires, `stop` completes, or the output
    /// exceeds `max_bytes`. No descendant process survives.
    pub async fn run_agent(
        &self,
        launch_spec: LaunchSpec,
        agent: AgentLaunchSpec,
        input: &[u8],
        max_bytes: usize,
        stop: impl Future<Output = ()>,
    ) -> Result<ProcessOutput> {
        let launch = launch_agent(&self.gateway, launch_spec, agent);
        let agent = self.deadline.run_until_deadline(launch).await??;
        Ok(agent
            .run_to_completion(input, max_bytes, self.wait_for_stop(stop))
            .await)
    }

    async fn start_command(&self, launch_spec: LaunchSpec) -> Result<LaunchedCommand> {
        let launch = launch_command(&self.gateway, launch_spec);
        self.deadline.run_until_deadline(launch).await?
    }

    /// Waits until `stop` completes or the deadline expires.
    async fn wait_for_stop(&self, stop: impl Future<Output = ()>) {
        self.deadline.run_until_deadline(stop).await.unwrap_or(());
    }

    /// Whether a sandbox starts with `overlay` mounted on the real path `target`.
    pub async fn can_mount_overlay(&self, target: PathBuf, overlay: OverlayFsMount) -> bool {
        if !self
            .sandbox
            .as_ref()
            .is_ok_and(Sandbox::supports_mount_substitutions)
        {
            return false;
        }
        let command = CommandWithWorkingDirectory {
            argv: ["/bin/sh", "-c", ":"].map(Into::into).into(),
            directory: "/".into(),
        };
        let confinement = CommandSandboxPermissions {
            private: vec![target.clone()],
            sources: vec![(target, SubstituteMountSource::Overlay(overlay))],
            view: RootFilesystemMode::Empty,
            ..CommandSandboxPermissions::default()
        };
        let finished = self
            .run_sandboxed_command(&command, &confinement, &[], 1 << 16)
            .await;
        finished.is_ok_and(|finished| finished.exit.status.is_some_and(|status| status.success()))
    }

    async fn run_service_manager_command(
        &self,
        command: &AllowedServiceManagerCommand<'_>,
        max_bytes: usize,
    ) -> Result<ProcessOutput> {
        if let Some(preparation) = command.build_reset_failed_argv() {
            self.run_trusted_host_command(preparation, max_bytes)
                .await?;
        }
        self.run_trusted_host_command(command.build_argv(), max_bytes)
            .await
    }

    /// Runs `argv`, which harnessd itself has built, on the host.
    pub async fn run_trusted_host_command(
        &self,
        argv: Vec<String>,
        max_bytes: usize,
    ) -> Result<ProcessOutput> {
        let job = SandboxProcessSpec::new_for_host_program(
            argv,
            &ProgramSearchPath::new(Some(SYSTEM_PATH)),
            Path::new("/"),
        );
        let (process, pipes, _) = Sandbox::new_unsandboxed(self.scope.host())
            .spawn_sandbox_process(job)
            .await?;
        let stop = self.deadline.wait_for_deadline_or_cancellation();
        let (stdout, ended) = process.run_to_completion(pipes, &[], max_bytes, stop).await;
        Ok(ProcessOutput {
            stdout,
            exit: ended,
        })
    }
}
