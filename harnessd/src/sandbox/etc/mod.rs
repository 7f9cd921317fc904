//! Builds a Linux sandbox's `/etc`, apart from the few system files that are bind-mounted.
//!
//! The sandbox gets a generated `passwd` and `group`, the certificates and alternatives, and the
//! files that are identical to the packaged versions.

mod certificates;
mod copy;
mod filtered_paths;
mod packages;
mod skeleton;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

pub(super) use filtered_paths::FILTERED_PATHS;
use harness_proto::{ErrorContext, Result};
use rustix::process::{getgid, getuid};
use skeleton::{SkeletonEntries, SkeletonEntry};

use super::{
    FilesystemPolicy, HostContext, PathAccess, RootFilesystemMode, Sandbox, SandboxProcessSpec,
    mount_plan::{MountPlan, PlannedMount},
};

/// The uid and gid of root inside the sandbox: with uid 0 and no capabilities, an adapter's
/// built-in sandbox cannot start.
const NOBODY_ID: u32 = 65534;
/// At the same depth as `/etc`, so that relative symlinks still resolve into `/usr`.
const COPY_MOUNT_POINT: &str = "/.etc";
/// An agent may run commands with the user's login shell, and models write commands for bash.
const LOGIN_SHELLS: [&str; 2] = ["/bin/bash", "/run/current-system/sw/bin/bash"];
const ACCOUNT_FILES: [&str; 2] = ["passwd", "group"];

pub(super) struct SandboxEtcDirectory {
    pub uid: u32,
    pub gid: u32,
    /// The directory of the packaged files, or `None` if the sandbox gets no copy.
    copy_directory: Option<PathBuf>,
    /// The directory of the certificates and alternatives, or `None` likewise.
    certificates_directory: Option<PathBuf>,
    /// The directory of this sandbox's `passwd` and `group`.
    accounts_directory: PathBuf,
    host: Arc<HostContext>,
}

impl SandboxEtcDirectory {
    pub fn new(sandbox: &Sandbox, job: &SandboxProcessSpec, temp_directory: &Path) -> Result<Self> {
        let (uid, gid) =
            if getuid().is_root() && job.policy.root_mode != RootFilesystemMode::HostReadOnly {
                (NOBODY_ID, NOBODY_ID)
            } else {
                (getuid().as_raw(), getgid().as_raw())
            };
        let home = job
            .env
            .get("HOME")
            .filter(|home| !home.contains([':', '\n']))
            .map_or("/tmp", String::as_str);
        let shell = LOGIN_SHELLS
            .into_iter()
            .find(|shell| Path::new(shell).exists())
            .unwrap_or("/bin/sh");
        let passwd = format!("root:x:0:0::/root:/bin/sh\nagent:x:{uid}:{gid}::{home}:{shell}\n");
        let group = format!("root:x:0:\nagent:x:{gid}:\n");
        let write_result = fs::write(temp_directory.join("passwd"), passwd)
            .and_then(|()| fs::write(temp_directory.join("group"), group));
        write_result.context("Cannot write the sandbox's passwd and group files")?;
        let has_copies =
            sandbox.has_etc_copies && job.policy.root_mode != RootFilesystemMode::HostReadOnly;
        Ok(Self {
            uid,
            gid,
            copy_directory: has_copies
                .then(|| copy::get_or_build_etc_copy(&sandbox.host))
                .transpose()?,
            certificates_directory: has_copies
                .then(|| certificates::get_or_build_copy(&sandbox.host))
                .transpose()?,
            accounts_directory: temp_directory.into(),
            host: sandbox.host.clone(),
        })
    }

    /// Adds the mounts that must precede the mounts of `plan`, and removes from `plan` the symlinks
    /// that these mounts provide.
    pub fn add_etc_mount_arguments(
        &self,
        policy: &FilesystemPolicy,
        plan: &mut MountPlan,
        bwrap: &mut Command,
    ) -> Result<()> {
        let etc = Path::new("/etc");
        if *policy.get_path_access(etc) != PathAccess::Hidden {
            return Ok(());
        }
        let mut layout = EtcLayout::default();
        for file in ACCOUNT_FILES {
            layout.add_path(&self.accounts_directory.join(file), &etc.join(file), plan);
        }
        for path in FILTERED_PATHS.map(Path::new) {
            if let Some(directory) = &self.certificates_directory
                && let source = copy::to_output_path(path, directory)
                && source.exists()
                && *policy.get_path_access(path) == PathAccess::Hidden
            {
                layout.add_path(&source, path, plan);
            }
        }
        for (path, mount) in plan.iter().filter(|(path, _)| path.starts_with(etc)) {
            let entry = match mount {
                PlannedMount::Symlink(target) => SkeletonEntry::Symlink(target.clone()),
                _ => SkeletonEntry::from_mount_source(path),
            };
            layout.entries.entry(path.clone()).or_insert(entry);
        }
        // A symlink in an enumerated directory is still created in that directory's tmpfs.
        let symlink_paths = plan.iter().filter(|(path, mount)| {
            matches!(mount, PlannedMount::Symlink(_))
                && path.starts_with(etc)
                && !path
                    .ancestors()
                    .skip(1)
                    .any(|parent| plan.contains_key(parent))
        });
        for path in Vec::from_iter(symlink_paths.map(|(path, _)| path.clone())) {
            plan.remove(&path);
        }
        if let Some(copy_directory) = &self.copy_directory {
            layout.add_copy_symlinks(copy_directory, Path::new(""));
            layout
                .mounts
                .push([copy_directory.clone(), COPY_MOUNT_POINT.into()]);
        }
        let skeleton = skeleton::get_or_build_skeleton(&self.host, layout.entries)?;
        for paths in [[skeleton, etc.into()]].into_iter().chain(layout.mounts) {
            bwrap.arg("--ro-bind").args(paths);
        }
        Ok(())
    }
}

#[derive(Default)]
struct EtcLayout {
    entries: SkeletonEntries,
    /// The source and the target of each read-only mount.
    mounts: Vec<[PathBuf; 2]>,
}

impl EtcLayout {
    /// Provides `source` at `target`. A directory that contains a mount of `plan` is built from the
    /// separate entries, so that the mount has a mount point.
    fn add_path(&mut self, source: &Path, target: &Path, plan: &MountPlan) {
        if plan.contains_key(target) {
            return;
        }
        let is_nested_mount = |(path, mount): (&PathBuf, &PlannedMount)| {
            path.starts_with(target) && !matches!(mount, PlannedMount::Symlink(_))
        };
        if let Ok(symlink_target) = fs::read_link(source) {
            self.entries
                .insert(target.into(), SkeletonEntry::Symlink(symlink_target));
        } else if plan.iter().any(is_nested_mount) {
            for entry in fs::read_dir(source).into_iter().flatten().flatten() {
                self.add_path(&entry.path(), &target.join(entry.file_name()), plan);
            }
        } else {
            self.entries
                .insert(target.into(), SkeletonEntry::from_mount_source(source));
            self.mounts.push([source.into(), target.into()]);
        }
    }

    /// Adds a symlink for each entry of `subdirectory` in `copy_directory` that the layout lacks.
    fn add_copy_symlinks(&mut self, copy_directory: &Path, subdirectory: &Path) {
        let entries = fs::read_dir(copy_directory.join(subdirectory));
        for entry in entries.into_iter().flatten().flatten() {
            let relative_path = subdirectory.join(entry.file_name());
            let path = Path::new("/etc").join(&relative_path);
            match self.entries.range(path.clone()..).next() {
                Some((next_path, _)) if *next_path == path => {}
                Some((next_path, _)) if next_path.starts_with(&path) => {
                    self.add_copy_symlinks(copy_directory, &relative_path);
                }
                _ => {
                    let target = Path::new(COPY_MOUNT_POINT).join(relative_path);
                    self.entries.insert(path, SkeletonEntry::Symlink(target));
                }
            }
        }
    }
}
