//! Enforces a filesystem policy with Linux namespaces, built by bubblewrap.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use harness_proto::{Error, ErrorContext, Result};

use super::{
    FilesystemPolicy, PathAccess, ProgramSearchPath, RootFilesystemMode, SandboxProcessSpec,
    etc::SandboxEtcDirectory,
    launcher,
    launcher::protocol::{LandlockRestriction, LaunchPlan, LauncherMode},
    mount_plan::{MountPlan, MountedEntriesSnapshot, PlannedMount, build_masking_mount_plan},
};
use crate::util::files;

const TMPFS_SIZE_BYTES: u64 = 2 << 30;
const HARMLESS_DEVICES: [&str; 5] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
];
/// bubblewrap takes at most 9,000 arguments.
const MAX_SHM_ENTRIES: usize = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct BubblewrapBackend {
    program: PathBuf,
    /// Whether bwrap can limit the size of a tmpfs: from version 0.7, unless setuid.
    pub supports_tmpfs_size: bool,
    /// Whether bwrap can set a directory's mode: from version 0.5.
    supports_perms: bool,
}

impl BubblewrapBackend {
    pub(super) async fn detect_bubblewrap_installation(
        trusted_path: &ProgramSearchPath,
    ) -> Result<Self> {
        let search_path = trusted_path.clone();
        let (program, is_setuid) = files::run_blocking(move || {
            let program = search_path
                .find_program("bwrap")
                .ok_or_else(|| Error::failed("bubblewrap (`bwrap`) is not installed"))?;
            let is_setuid =
                fs::metadata(&program).is_ok_and(|metadata| metadata.mode() & 0o4000 != 0);
            Ok((program, is_setuid))
        })
        .await?;
        let help = tokio::process::Command::new(&program)
            .arg("--help")
            .output()
            .await
            .context("Cannot run bwrap")?;
        let help = String::from_utf8_lossy(&help.stdout);
        Ok(Self {
            program,
            supports_tmpfs_size: !is_setuid && help.contains("--size"),
            supports_perms: help.contains("--perms"),
        })
    }

    pub(super) fn build_bubblewrap_command(
        &self,
        launcher: &Path,
        job: SandboxProcessSpec,
        ports: Vec<u16>,
        etc: &SandboxEtcDirectory,
    ) -> Result<(Command, LaunchPlan, MountedEntriesSnapshot)> {
        let SandboxProcessSpec {
            mut policy,
            argv,
            mut env,
            working_directory: directory,
            network,
            ..
        } = job;
        policy.grant_system_path_access();
        policy.grant_read_access(launcher);
        let root_mode = policy.root_mode;
        if root_mode != RootFilesystemMode::HostReadOnly {
            policy.hide_bound_sockets();
        }
        let snapshot = MountedEntriesSnapshot::from_policy(&policy)?;
        let mut plan = snapshot.build_mount_plan();
        let restriction = if root_mode == RootFilesystemMode::HostReadOnly {
            // The host's directories stay mounted, and Landlock permits only the planned entries.
            let readable = plan
                .into_iter()
                .filter(|(_, mount)| matches!(mount, PlannedMount::Bind { .. }))
                .map(|(path, _)| path)
                .chain(["/proc", "/dev", "/sys", "/etc"].map(Into::into))
                .collect();
            policy.grant_path_access(Path::new("/"), PathAccess::Read);
            plan = build_masking_mount_plan(&policy);
            LandlockRestriction::HostReadOnly { readable }
        } else if policy.has_shared_directories {
            LandlockRestriction::SocketsOnlyIn(vec!["/tmp".into(), directory.clone()])
        } else {
            LandlockRestriction::None
        };

        let mut bwrap = policy.substitutions.build_bwrap_command(&self.program);
        bwrap.args([
            "--unshare-user",
            "--unshare-ipc",
            "--unshare-uts",
            "--unshare-cgroup-try",
        ]);
        bwrap
            .args(["--new-session", "--cap-drop", "ALL"])
            .args(network.is_isolated.then_some("--unshare-net"));
        // In the host's PID namespace, the launcher kills the process tree instead.
        if root_mode != RootFilesystemMode::HostReadOnly {
            bwrap.args(["--unshare-pid", "--die-with-parent"]);
        }
        bwrap.args(["--uid", &etc.uid.to_string(), "--gid", &etc.gid.to_string()]);
        // The root is mounted first, since a root mount would shadow all earlier mounts.
        if let Some((root, PlannedMount::Bind { is_writable, .. })) =
            plan.remove_entry(Path::new("/"))
        {
            let (flag, source) = select_bind_source(&policy, &root, is_writable);
            bwrap.arg(flag).args([source, root]);
        }
        bwrap.args(["--proc", "/proc"]);
        self.add_device_and_tmpfs_arguments(root_mode, &mut bwrap);
        etc.add_etc_mount_arguments(&policy, &mut plan, &mut bwrap)?;
        let read_only_directories = self.add_planned_mount_arguments(&plan, &policy, &mut bwrap);
        if *policy.get_path_access(&directory) == PathAccess::Hidden {
            bwrap.arg("--dir").arg(&directory);
        }
        for path in read_only_directories {
            bwrap.arg("--remount-ro").arg(path);
        }
        bwrap.arg("--").arg(launcher).arg(launcher::LAUNCH_FLAG);

        if root_mode == RootFilesystemMode::PrivateTmp {
            env.insert("TMPDIR".into(), "/tmp".into());
        }
        Ok((
            bwrap,
            LaunchPlan {
                argv,
                env,
                directory,
                umask: None,
                mode: LauncherMode::Exec { ports, restriction },
            },
            snapshot,
        ))
    }

    /// Returns the directories to remount read-only once all nested mount points exist.
    fn add_planned_mount_arguments<'a>(
        &self,
        plan: &'a MountPlan,
        policy: &FilesystemPolicy,
        bwrap: &mut Command,
    ) -> Vec<&'a Path> {
        let mut read_only_directories = vec![Path::new("/"), Path::new("/dev")];
        for (path, mount) in plan {
            match mount {
                PlannedMount::Symlink(target) => bwrap.arg("--symlink").args([target, path]),
                PlannedMount::Bind {
                    is_writable,
                    is_optional,
                } => {
                    let (flag, source) = select_bind_source(policy, path, *is_writable);
                    let suffix = if *is_optional { "-try" } else { "" };
                    bwrap.arg(format!("{flag}{suffix}")).args([&source, path])
                }
                PlannedMount::MaskedFile => bwrap.args(["--ro-bind", "/dev/null"]).arg(path),
                PlannedMount::EnumeratedDirectory | PlannedMount::MaskedDirectory => {
                    read_only_directories.push(path);
                    if policy.root_mode == RootFilesystemMode::HostReadOnly && self.supports_perms {
                        // Listing the directory then fails, instead of returning no entries.
                        bwrap.args(["--perms", "0111"]);
                    }
                    bwrap.arg("--tmpfs").arg(path)
                }
            };
        }
        read_only_directories
    }

    fn add_device_and_tmpfs_arguments(&self, root_mode: RootFilesystemMode, bwrap: &mut Command) {
        let tmpfs_paths: &[_] = match root_mode {
            RootFilesystemMode::PrivateTmp => &["/tmp", "/dev/shm"],
            RootFilesystemMode::Empty => &[],
            RootFilesystemMode::HostReadOnly => &["/dev/shm"],
        };
        if root_mode == RootFilesystemMode::HostReadOnly {
            // The other devices are visible, but cannot be opened.
            bwrap.args(["--ro-bind", "/dev", "/dev"]);
            for device in HARMLESS_DEVICES {
                bwrap.args(["--dev-bind", device, device]);
            }
        } else {
            bwrap.args(["--dev", "/dev"]);
        }
        for tmpfs_path in tmpfs_paths {
            if self.supports_tmpfs_size {
                bwrap.args(["--size", &TMPFS_SIZE_BYTES.to_string()]);
            }
            bwrap.args(["--tmpfs", tmpfs_path]);
        }
        if root_mode == RootFilesystemMode::HostReadOnly {
            let shm_entries = fs::read_dir("/dev/shm").into_iter().flatten().flatten();
            for entry in shm_entries.take(MAX_SHM_ENTRIES) {
                bwrap.arg("--dir").arg(entry.path());
            }
        }
    }
}

/// Returns the bubblewrap flag and the host path that provide `target` in the sandbox.
fn select_bind_source(
    policy: &FilesystemPolicy,
    target: &Path,
    is_writable: bool,
) -> (&'static str, PathBuf) {
    if is_writable {
        (
            "--bind",
            policy.substitutions.resolve_bind_mount_source(target),
        )
    } else {
        ("--ro-bind", target.into())
    }
}
