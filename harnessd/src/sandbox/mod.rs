//! Runs a program in a sandbox.
//!
//! [`FilesystemPolicy`] is the single description of the paths that a process may access, and each
//! backend enforces that policy. With any backend, a [`SandboxedProcess`] has no capabilities and
//! inherits no environment. The whole process tree is killed on drop or when the daemon exits.

mod bwrap;
mod container;
mod credentials;
mod etc;
pub mod file_writer;
mod filesystem_policy;
mod host_context;
pub mod launcher;
mod mount_plan;
mod placeholders;
mod process;
mod programs;
pub mod read_tools;
mod repositories;
mod seatbelt;
mod toolchains;
pub mod usage;

use std::{
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

pub use container::ContainerEngine;
pub use filesystem_policy::{FilesystemPolicy, PathAccess, RootFilesystemMode};
use harness_proto::{ErrorContext, Result};
pub use host_context::HostContext;
use launcher::protocol::LaunchPlan;
pub use mount_plan::MountedEntriesSnapshot;
use placeholders::PlaceholderDirectoryGuard;
pub use process::{ProcessExit, SandboxedProcess, StdioPipes};
pub use programs::{ProgramSearchPath, find_installation_root, read_npm_package_version};

use crate::util::{
    env::{EnvVariableMap, read_daemon_environment_variables},
    files,
    files::TempDirectory,
    paths::SymlinkResolution,
};

/// The gateway's port inside a network namespace, where no other process can have bound the port.
const PRIVATE_GATEWAY_PORT: u16 = 47470;

/// The stored variables that relocate a credential directory.
pub const CREDENTIAL_DIRECTORY_VARIABLES: [&str; 2] = ["CLAUDE_CONFIG_DIR", "CODEX_HOME"];

/// The directories that the settings make private or writable, with symlinks resolved.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfiguredHostDirectories {
    pub workspaces: Vec<PathBuf>,
    /// Credential directories that a stored variable has relocated.
    pub credential_directories: Vec<PathBuf>,
    /// The owner's directories that a room or a task may write.
    pub shared_directories: Vec<PathBuf>,
    /// The entries of `shared_directories` that a room may write.
    pub room_directories: Vec<PathBuf>,
    /// The entries of `shared_directories` that contain the whole home, and that only tasks write.
    /// Programs in these directories stay read-only to an agent.
    pub whole_home_directories: Vec<PathBuf>,
}

impl ConfiguredHostDirectories {
    /// Returns the directories in which a sandbox could create a program.
    pub fn list_untrusted_directories(&self) -> Vec<PathBuf> {
        let mut directories = self.list_sandbox_writable_directories();
        directories.retain(|directory| !self.whole_home_directories.contains(directory));
        directories
    }

    /// Returns `recorded_path` without untrusted directories, for programs that run outside a
    /// sandbox or are trusted inside one.
    pub fn build_trusted_search_path(&self, recorded_path: Option<&str>) -> ProgramSearchPath {
        ProgramSearchPath::new(recorded_path)
            .exclude_directories(&self.list_untrusted_directories())
    }
    pub fn list_sandbox_writable_directories(&self) -> Vec<PathBuf> {
        [&self.workspaces[..], &self.shared_directories].concat()
    }

    pub fn list_hidden_paths(&self, host: &HostContext) -> Vec<PathBuf> {
        let private_paths = [
            &host.list_daemon_and_credential_paths()[..],
            &self.workspaces,
            &self.credential_directories,
        ];
        SymlinkResolution::trace_all_paths(&private_paths.concat())
            .into_iter()
            .map(|resolution| resolution.path)
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum SandboxBackend {
    Bwrap(bwrap::BubblewrapBackend),
    Seatbelt,
    Container(ContainerEngine),
    /// No filesystem or network isolation.
    Unsandboxed,
}

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub backend: SandboxBackend,
    host: Arc<HostContext>,
    /// Whether a process under bubblewrap gets the copies of the files in `/etc`.
    has_etc_copies: bool,
}

/// The backend-specific command and launch plan of a job.
struct PreparedSandboxCommand {
    command: Command,
    plan: LaunchPlan,
    /// Must exist for as long as the sandbox does.
    temp_directory: Option<TempDirectory>,
    handoff: Option<container::ContainerDescriptorListener>,
    mount_snapshot: MountedEntriesSnapshot,
}

pub struct SandboxProcessSpec {
    pub policy: FilesystemPolicy,
    pub argv: Vec<String>,
    pub env: EnvVariableMap,
    pub working_directory: PathBuf,
    pub network: SandboxNetwork,
    /// `None` inherits the daemon's umask.
    pub umask: Option<u16>,
    /// Receives standard error incrementally.
    pub stderr: Option<tokio::sync::mpsc::Sender<Vec<u8>>>,
}

/// How a process reaches the network.
pub struct SandboxNetwork {
    /// Whether the process can reach only the gateway and the forwarded ports.
    pub is_isolated: bool,
    /// The gateway's port first, then the forwarded ones.
    ports: Vec<u16>,
    /// The gateway's listener, when the process shares the host's loopback.
    listener: Option<TcpListener>,
}

impl SandboxProcessSpec {
    /// A job for one of the owner's programs, with the daemon's environment and no sandbox.
    pub fn new_for_host_program(
        argv: Vec<String>,
        trusted_path: &ProgramSearchPath,
        directory: &Path,
    ) -> Self {
        let mut env = read_daemon_environment_variables(|name| {
            !name.starts_with("NOTIFY_") && !name.starts_with("WATCHDOG_")
        });
        env.insert("PATH".into(), trusted_path.to_env_value());
        Self {
            policy: FilesystemPolicy::default(),
            argv,
            env,
            working_directory: directory.into(),
            network: SandboxNetwork::HOST,
            umask: None,
            stderr: None,
        }
    }
}

impl SandboxNetwork {
    /// No network access, if the backend can enforce that.
    pub const DISABLED: Self = Self {
        is_isolated: true,
        ports: Vec::new(),
        listener: None,
    };
    /// The host's network, and no gateway.
    pub const HOST: Self = Self {
        is_isolated: false,
        ports: Vec::new(),
        listener: None,
    };

    pub fn get_gateway_port(&self) -> u16 {
        self.ports.first().copied().unwrap_or_default()
    }
}

impl Sandbox {
    fn new(backend: SandboxBackend, host: &Arc<HostContext>) -> Self {
        Self {
            backend,
            host: host.clone(),
            has_etc_copies: true,
        }
    }

    pub fn new_unsandboxed(host: &Arc<HostContext>) -> Self {
        Self::new(SandboxBackend::Unsandboxed, host)
    }

    /// For a process that reads no configuration, and must not wait for the copies of `/etc`.
    #[must_use]
    pub fn without_etc_copies(self) -> Self {
        Self {
            has_etc_copies: false,
            ..self
        }
    }

    /// Finds this platform's native sandbox, without running the self-test.
    pub async fn detect_native_sandbox(
        host: &Arc<HostContext>,
        trusted_path: &ProgramSearchPath,
    ) -> Result<Self> {
        let backend = if cfg!(target_os = "macos") {
            SandboxBackend::Seatbelt
        } else {
            SandboxBackend::Bwrap(
                bwrap::BubblewrapBackend::detect_bubblewrap_installation(trusted_path).await?,
            )
        };
        Ok(Self::new(backend, host))
    }

    pub fn from_container_engine(host: &Arc<HostContext>, engine: ContainerEngine) -> Self {
        Self::new(SandboxBackend::Container(engine), host)
    }

    /// Whether a process runs the host's programs. A container runs the image's programs.
    pub fn runs_host_programs(&self) -> bool {
        !matches!(self.backend, SandboxBackend::Container(_))
    }

    pub fn is_sandboxed(&self) -> bool {
        self.backend != SandboxBackend::Unsandboxed
    }

    /// Whether the gateway can be made a process's only network.
    pub fn can_isolate_network(&self) -> bool {
        self.is_sandboxed() && self.can_reach_gateway()
    }

    /// Outside Linux, a container runs in a virtual machine that shares neither the host's sockets
    /// nor the host's loopback interface.
    pub fn can_reach_gateway(&self) -> bool {
        self.runs_host_programs() || cfg!(target_os = "linux")
    }

    /// Creates a network with a gateway port. The network is isolated if `should_isolate` is set
    /// and the backend supports isolation.
    pub fn create_sandbox_network(
        &self,
        should_isolate: bool,
        forwarded_ports: &[u16],
    ) -> Result<SandboxNetwork> {
        let is_isolated = should_isolate && self.can_isolate_network();
        let listener = (!is_isolated || self.backend == SandboxBackend::Seatbelt)
            .then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
            .transpose()
            .context("Cannot open the gateway's port")?;
        let port = match &listener {
            Some(listener) => listener
                .local_addr()
                .context("Cannot open the gateway's port")?
                .port(),
            None => (PRIVATE_GATEWAY_PORT..)
                .find(|port| !forwarded_ports.contains(port))
                .unwrap_or(PRIVATE_GATEWAY_PORT),
        };
        Ok(SandboxNetwork {
            is_isolated,
            ports: [&[port], forwarded_ports].concat(),
            listener,
        })
    }

    /// Starts `job`. Also returns the listeners that the gateway must serve for the process.
    pub async fn spawn_sandbox_process(
        &self,
        mut job: SandboxProcessSpec,
    ) -> Result<(SandboxedProcess, StdioPipes, Vec<TcpListener>)> {
        let host_listener = job.network.listener.take();
        let stderr = job.stderr.take();
        let namespace_ports = if host_listener.is_none() {
            job.network.ports.clone()
        } else {
            Vec::new()
        };
        let sandbox = self.clone();
        let umask = job.umask;
        let render = move || {
            let placeholders = match sandbox.is_sandboxed() {
                true => sandbox.host.protect_private_paths(&mut job.policy)?,
                false => PlaceholderDirectoryGuard::default(),
            };
            Ok((
                placeholders,
                sandbox.prepare_sandbox_command(job, namespace_ports)?,
            ))
        };
        let (placeholders, rendered) = files::run_blocking(render).await?;
        let PreparedSandboxCommand {
            command,
            plan,
            temp_directory,
            handoff,
            mount_snapshot,
        } = rendered;
        let plan = LaunchPlan { umask, ..plan };
        let (mut process, pipes, mut handles) =
            SandboxedProcess::spawn_launcher(command, &plan, temp_directory, placeholders, stderr)
                .await?;
        if let Some(handoff) = handoff {
            let init_pid;
            (process, (handles, init_pid)) = process
                .wait_for_startup_step(handoff.receive_container_descriptors())
                .await?;
            process.container_init_pid = init_pid;
        }
        process.ipc_tables = handles.ipc_tables.into();
        process.mount_snapshot = mount_snapshot.into();
        Ok((
            process,
            pipes,
            host_listener.into_iter().chain(handles.listeners).collect(),
        ))
    }

    fn prepare_sandbox_command(
        &self,
        job: SandboxProcessSpec,
        namespace_ports: Vec<u16>,
    ) -> Result<PreparedSandboxCommand> {
        let mut supervisor_command = Command::new(&self.host.launcher);
        supervisor_command.arg(launcher::LAUNCH_FLAG);
        let mut temp_directory = None;
        let mut handoff = None;
        let (command, plan, mount_snapshot) = match &self.backend {
            SandboxBackend::Bwrap(bwrap) => {
                let etc = etc::SandboxEtcDirectory::new(
                    self,
                    &job,
                    temp_directory
                        .insert(self.host.create_temp_directory()?)
                        .path(),
                )?;
                bwrap.build_bubblewrap_command(&self.host.launcher, job, namespace_ports, &etc)?
            }
            SandboxBackend::Seatbelt => {
                let temp_path = temp_directory
                    .insert(self.host.create_temp_directory()?)
                    .path();
                let mount_snapshot = MountedEntriesSnapshot::without_enumeration(&job.policy);
                (
                    supervisor_command,
                    seatbelt::build_seatbelt_launch_plan(job, temp_path),
                    mount_snapshot,
                )
            }
            SandboxBackend::Unsandboxed => (
                supervisor_command,
                LaunchPlan::new_supervised(job.argv, job.env, job.working_directory),
                MountedEntriesSnapshot::default(),
            ),
            SandboxBackend::Container(engine) => {
                let temp_path = temp_directory
                    .insert(self.host.create_temp_directory()?)
                    .path();
                handoff = (!namespace_ports.is_empty())
                    .then(|| container::ContainerDescriptorListener::bind_handoff_socket(temp_path))
                    .transpose()?;
                let (plan, mount_snapshot) =
                    engine.build_container_launch_plan(job, &namespace_ports, temp_path)?;
                (supervisor_command, plan, mount_snapshot)
            }
        };
        Ok(PreparedSandboxCommand {
            command,
            plan,
            temp_directory,
            handoff,
            mount_snapshot,
        })
    }
}
