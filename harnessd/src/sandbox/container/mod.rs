//! Enforces a filesystem policy with a Docker or Podman container and bind mounts.
//!
//! Killing an engine's client leaves the container running. Each container therefore has a name, by
//! which the launcher removes the container, and a label, by which the next daemon removes any
//! container left by a power failure or a killed launcher.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use harness_proto::{Error, ErrorContext, Result};
use rustix::process::{getgid, getuid};
use tokio::{net::UnixListener, process::Command, time::timeout};

use super::{
    HostContext, PathAccess, ProgramSearchPath, SandboxProcessSpec,
    launcher::protocol::{
        LaunchPlan, LauncherMode, SandboxFileDescriptors, {self},
    },
    mount_plan::{MountPlan, MountedEntriesSnapshot, PlannedMount},
    usage,
};
use crate::{
    domain::ids,
    util::{
        env::{EnvVariableMap, read_daemon_environment_variables},
        files, sha256,
    },
};

const HANDOFF_SCRIPT: &str = include_str!("handoff.py");
const HANDOFF_MOUNT_POINT: &str = "/run/harnessd-handoff";
const ENGINE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub struct ContainerEngine {
    program: PathBuf,
    image: String,
    /// Distinguishes this daemon's containers from all others.
    label: String,
    /// The flags that map the user, and that set the limits which this engine can enforce.
    flags: Vec<String>,
    is_podman: bool,
    search_path: ProgramSearchPath,
}

impl ContainerEngine {
    /// Returns the first of Podman and Docker that responds and has `image`. No image is pulled.
    pub async fn detect_container_engine(
        host: &HostContext,
        trusted_path: &ProgramSearchPath,
        image: &str,
    ) -> Result<Self> {
        let owner_hash = sha256::compute_short_sha256_hex(
            host.paths.state_directory.as_os_str().as_encoded_bytes(),
        );
        let mut first_error = Error::failed("Neither podman nor docker is installed");
        let search_path = trusted_path.clone();
        let find_programs =
            move || Ok(["podman", "docker"].map(|name| search_path.find_program(name)));
        let programs = files::run_blocking(find_programs).await?;
        for (index, program) in programs.into_iter().flatten().enumerate() {
            let label = format!("harnessd.owner={owner_hash}");
            let mut engine = Self {
                program,
                image: image.into(),
                label,
                flags: Vec::new(),
                is_podman: false,
                search_path: trusted_path.clone(),
            };
            match engine.probe_container_engine_features().await {
                Ok(()) => return Ok(engine),
                Err(error) if index == 0 => first_error = error,
                Err(_) => {}
            }
        }
        Err(first_error)
    }

    async fn probe_container_engine_features(&mut self) -> Result<()> {
        let info: serde_json::Value = serde_json::from_str(
            &self
                .run_container_engine_command(&["info", "--format", "{{json .}}"])
                .await?,
        )
        .unwrap_or_default();
        self.run_container_engine_command(&[
            "image",
            "inspect",
            "--format",
            "{{.Id}}",
            &self.image,
        ])
        .await
        .map_err(|_| {
            Error::failed(format!(
                "{} has no image `{}`",
                self.program.display(),
                self.image
            ))
            .with_hint(
                "Build one with python3 and the adapter from packaging/Containerfile, and name \
                 it with --container-image.",
            )
        })?;
        let has_controller = |podman: &str, docker: &str| {
            info["host"]["cgroupControllers"]
                .as_array()
                .is_some_and(|controllers| controllers.contains(&podman.into()))
                || info[docker] == true
        };
        let memory_bytes = info["host"]["memTotal"]
            .as_u64()
            .or(info["MemTotal"].as_u64())
            .filter(|_| has_controller("memory", "MemoryLimit"));
        // Rootless Docker maps the user to root; rootless Podman can preserve the user's uid.
        let user_flag = if info["SecurityOptions"].to_string().contains("rootless") {
            "--user=0:0".into()
        } else if info["host"]["security"]["rootless"] == true {
            "--userns=keep-id".into()
        } else {
            format!("--user={}:{}", getuid().as_raw(), getgid().as_raw())
        };
        self.flags.push(user_flag);
        self.flags
            .extend(memory_bytes.map(|total| format!("--memory={}", total / 2)));
        self.flags
            .extend(has_controller("pids", "PidsLimit").then(|| "--pids-limit=4096".into()));
        self.is_podman = info["host"].is_object();
        if self.is_podman {
            // Podman would copy the host's proxy variables, including passwords, and add tmpfs
            // mounts with no size limit.
            self.flags
                .extend(["--http-proxy=false", "--read-only-tmpfs=false"].map(Into::into));
        }
        Ok(())
    }

    /// Removes the containers that an earlier run of this daemon left.
    pub async fn remove_stale_containers(&self) -> Result<()> {
        let arguments = [
            "ps",
            "--all",
            "--format",
            "{{.Names}}",
            "--filter",
            &format!("label={}", self.label),
        ];
        let names = self.run_container_engine_command(&arguments).await?;
        for name in names
            .split_whitespace()
            .filter(|name| !name.starts_with(get_container_name_prefix()))
        {
            self.run_container_engine_command(&["rm", "--force", name])
                .await?;
        }
        Ok(())
    }

    async fn run_container_engine_command(&self, arguments: &[&str]) -> Result<String> {
        let error_context = format!("`{} {}` failed", self.program.display(), arguments[0]);
        let mut command = Command::new(&self.program);
        command
            .args(arguments)
            .env_clear()
            .envs(self.build_container_cli_env())
            .current_dir("/")
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = timeout(ENGINE_TIMEOUT, command.output())
            .await
            .context(&error_context)?
            .context(&error_context)?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Err(Error::failed(format!(
            "{error_context}: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        )))
    }

    /// Returns the variables that the client needs to find the engine, and none of the daemon's
    /// keys.
    fn build_container_cli_env(&self) -> EnvVariableMap {
        let is_client_variable = |name: &str| {
            ["HOME", "USER", "XDG_", "DOCKER_", "CONTAINER", "DBUS_"]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        };
        let path = format!("{}:/usr/sbin:/sbin", self.search_path.to_env_value());
        read_daemon_environment_variables(is_client_variable)
            .into_iter()
            .chain([("PATH".into(), path)])
            .collect()
    }

    pub(super) fn build_container_launch_plan(
        &self,
        job: SandboxProcessSpec,
        ports: &[u16],
        temp_directory: &Path,
    ) -> Result<(LaunchPlan, MountedEntriesSnapshot)> {
        let SandboxProcessSpec {
            mut policy,
            argv,
            mut env,
            working_directory: directory,
            network,
            ..
        } = job;
        policy.hide_bound_sockets();
        env.insert("TMPDIR".into(), "/tmp".into());
        let program = self.program.display().to_string();
        let name = format!(
            "{}{}",
            get_container_name_prefix(),
            ids::generate_short_id()
        );
        let fixed_arguments = [
            "run",
            "--rm",
            "--interactive",
            "--init",
            "--read-only",
            "--pull=never",
            "--cap-drop=ALL",
            "--stop-timeout=0",
            "--log-driver=none",
            "--security-opt=no-new-privileges",
            "--security-opt=label=disable",
            "--tmpfs=/tmp:rw,exec,size=2g,mode=1777",
            "--entrypoint=",
        ];
        let mut run_argv: Vec<String> = [program.as_str()]
            .into_iter()
            .chain(fixed_arguments)
            .map(Into::into)
            .collect();
        run_argv.extend(self.flags.iter().cloned());
        run_argv.extend([
            format!("--name={name}"),
            format!("--label={}", self.label),
            format!(
                "--network={}",
                if network.is_isolated { "none" } else { "host" }
            ),
            format!("--workdir={}", directory.display()),
            format!(
                "--env-file={}",
                write_container_env_file(&env, temp_directory)?.display()
            ),
        ]);
        let snapshot = MountedEntriesSnapshot::from_policy(&policy)?;
        let mounts =
            build_mount_flags(&snapshot.build_mount_plan(), &temp_directory.join("mounts"));
        run_argv.extend(mounts.context("Cannot create the container's mount points")?);
        if ports.is_empty() {
            run_argv.push(self.image.clone());
        } else {
            let ports = ports
                .iter()
                .map(u16::to_string)
                .collect::<Vec<_>>()
                .join(",");
            run_argv.push(format_bind_mount_flag(
                &ContainerDescriptorListener::get_handoff_socket_path(temp_directory),
                Path::new(HANDOFF_MOUNT_POINT),
                &PathAccess::Write,
            ));
            // `-I` keeps Python from importing anything that the room could have written.
            run_argv.extend(
                [
                    &self.image,
                    "python3",
                    "-I",
                    "-c",
                    HANDOFF_SCRIPT,
                    HANDOFF_MOUNT_POINT,
                    &ports,
                ]
                .map(Into::into),
            );
        }
        run_argv.extend(argv);
        let cleanup = vec![program, "rm".into(), "--force".into(), name];
        let plan = LaunchPlan {
            umask: None,
            argv: run_argv,
            env: self.build_container_cli_env(),
            directory: "/".into(),
            mode: LauncherMode::SuperviseEngine { cleanup },
        };
        Ok((plan, snapshot))
    }
}

/// Returns the `--mount` flags for `plan`. An engine cannot create symlinks, or mount points in a
/// read-only mount, so each enumerated or masked directory is built under `staging_directory`.
fn build_mount_flags(plan: &MountPlan, staging_directory: &Path) -> io::Result<Vec<String>> {
    let mut flags = Vec::new();
    // An engine's flags must be UTF-8.
    for (path, mount) in plan.iter().filter(|(path, _)| path.to_str().is_some()) {
        let staged_path = staging_directory.join(path.strip_prefix("/").unwrap_or(path));
        let enclosing_mount = path.ancestors().skip(1).find_map(|parent| plan.get(parent));
        let is_staged = matches!(
            enclosing_mount,
            Some(PlannedMount::EnumeratedDirectory | PlannedMount::MaskedDirectory)
        );
        if is_staged {
            fs::create_dir_all(staged_path.parent().unwrap_or(staging_directory))?;
            match mount {
                PlannedMount::Symlink(target) => symlink(target, &staged_path)?,
                _ if path.is_dir() => fs::create_dir(&staged_path)?,
                _ => fs::write(&staged_path, "")?,
            }
        }
        match mount {
            PlannedMount::Bind { is_writable, .. } => {
                let access = if *is_writable {
                    PathAccess::Write
                } else {
                    PathAccess::Read
                };
                flags.push(format_bind_mount_flag(path, path, &access));
            }
            PlannedMount::MaskedFile => flags.push(format_bind_mount_flag(
                Path::new("/dev/null"),
                path,
                &PathAccess::Read,
            )),
            PlannedMount::EnumeratedDirectory | PlannedMount::MaskedDirectory if !is_staged => {
                fs::create_dir_all(&staged_path)?;
                flags.push(format_bind_mount_flag(
                    &staged_path,
                    path,
                    &PathAccess::Read,
                ));
            }
            PlannedMount::EnumeratedDirectory
            | PlannedMount::MaskedDirectory
            | PlannedMount::Symlink(_) => {}
        }
    }
    Ok(flags)
}

/// Returns the prefix of this run's container names. Unlike a pid, the prefix differs between any
/// two runs.
fn get_container_name_prefix() -> &'static str {
    static PREFIX: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| format!("harnessd-{}-", ids::generate_short_id()));
    &PREFIX
}

fn format_bind_mount_flag(source: &Path, destination: &Path, access: &PathAccess) -> String {
    let mode = if *access == PathAccess::Write {
        ""
    } else {
        ",readonly"
    };
    format!(
        "--mount=type=bind,{},{}{mode}",
        format_csv_field("source", source),
        format_csv_field("destination", destination)
    )
}

/// The value of `--mount` is a line of CSV.
fn format_csv_field(key: &str, path: &Path) -> String {
    format!(
        "\"{key}={}\"",
        path.display().to_string().replace('"', "\"\"")
    )
}

fn write_container_env_file(env: &EnvVariableMap, temp_directory: &Path) -> Result<PathBuf> {
    if let Some((name, _)) = env.iter().find(|(_, value)| value.contains(['\n', '\r'])) {
        return Err(Error::invalid_usage(format!(
            "The value of {name} has several lines, which a container's env file cannot hold"
        ))
        .with_hint("Store it on one line, or in a file named by --mount."));
    }
    let file = temp_directory.join("env");
    let lines: String = env
        .iter()
        .map(|(name, value)| format!("{name}={value}\n"))
        .collect();
    fs::write(&file, lines).context("Cannot write the container's environment")?;
    Ok(file)
}

/// The socket over which the launcher in a container sends the listeners, because an engine does
/// not pass file descriptors.
pub(super) struct ContainerDescriptorListener(UnixListener);

impl ContainerDescriptorListener {
    fn get_handoff_socket_path(temp_directory: &Path) -> PathBuf {
        temp_directory.join("s")
    }

    pub(super) fn bind_handoff_socket(temp_directory: &Path) -> Result<Self> {
        UnixListener::bind(Self::get_handoff_socket_path(temp_directory))
            .map(Self)
            .context("Cannot open the container's handoff socket")
    }

    /// Also returns the pid of the container's init process, if visible from the host.
    pub(super) async fn receive_container_descriptors(
        self,
    ) -> Result<(SandboxFileDescriptors, Option<u32>)> {
        let received = async {
            let (stream, _) = self.0.accept().await?;
            let launcher_pid = stream.peer_cred()?.pid();
            let init_pid = launcher_pid.and_then(|pid| usage::find_parent_pid(pid.cast_unsigned()));
            protocol::receive_byte_with_descriptors(&stream)
                .await
                .map(|(_, handles)| (handles, init_pid))
        };
        received
            .await
            .context("The container did not send the gateway's listener")
    }
}
