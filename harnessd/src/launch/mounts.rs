//! The host paths that a process may access, and the conversion to a filesystem policy.

use std::path::PathBuf;

use harness_proto::{Error, Result};

use crate::{
    sandbox::{
        FilesystemPolicy, PathAccess, ProgramSearchPath, RootFilesystemMode,
        launcher::overlay::MountSubstitutions,
    },
    util::env::EnvVariableMap,
};

pub struct SandboxFilesystemSpec {
    /// Real paths that stay hidden under any grant.
    pub hidden_paths: Vec<PathBuf>,
    /// The real directories that any sandbox can write. Symlinks in these are not followed.
    pub untrusted_directories: Vec<PathBuf>,
    pub root_mode: RootFilesystemMode,
    pub grants: Vec<PathGrant>,
    pub substitutions: MountSubstitutions,
    /// The PATH whose programs and toolchains are granted. `None` for a container, which uses the
    /// image's PATH.
    pub search_path: Option<ProgramSearchPath>,
    /// The stored variables, some of which may name certificates.
    pub stored_env: EnvVariableMap,
}

pub enum PathGrant {
    /// A directory that harnessd created for the process.
    Managed(PathBuf, PathAccess),
    /// A directory that the owner configured. If `path` does not exist, the launch fails with
    /// `missing_error`.
    Configured {
        path: PathBuf,
        access: PathAccess,
        /// Whether the repositories and sockets under `path` are protected.
        is_protected: bool,
        missing_error: Error,
    },
    /// An adapter's state directory, which is otherwise hidden and which all rooms write.
    SharedState(PathBuf),
    /// A path that is readable if present.
    Readable(PathBuf),
    /// A program, with the enclosing package and the interpreter.
    Program(PathBuf),
    /// Only the symlinks in the resolution of this path.
    Symlinks(PathBuf),
    /// An existing path in a managed directory, which the host does not replace.
    Hidden(PathBuf),
}

impl SandboxFilesystemSpec {
    /// Also returns the variables that the toolchains need. Walks directories, and so blocks.
    pub(super) fn build_filesystem_policy(self) -> Result<(FilesystemPolicy, EnvVariableMap)> {
        let mut policy = FilesystemPolicy::new(self.hidden_paths, self.untrusted_directories);
        policy.root_mode = self.root_mode;
        policy.substitutions = self.substitutions;
        for grant in self.grants {
            match grant {
                PathGrant::Managed(path, access) => drop(policy.grant_path_access(&path, access)),
                PathGrant::Configured {
                    path,
                    access,
                    is_protected,
                    missing_error,
                } => {
                    let granted = if is_protected {
                        policy.grant_directory_protecting_repositories(&path, access)?
                    } else {
                        policy.grant_path_access(&path, access)
                    };
                    granted.ok_or(missing_error)?;
                }
                PathGrant::SharedState(path) => {
                    policy.unhide_and_grant_writable_directory(&path)?
                }
                PathGrant::Readable(path) => policy.grant_read_access(&path),
                PathGrant::Program(program) => self
                    .search_path
                    .iter()
                    .for_each(|path| policy.grant_program_and_dependencies(&program, path)),
                PathGrant::Symlinks(path) => drop(policy.resolve_path_and_grant_symlinks(&path)),
                PathGrant::Hidden(path) => policy.hide_path_until_replaced(&path),
            }
        }
        let mut env = EnvVariableMap::new();
        if let Some(path) = &self.search_path {
            env.extend(policy.grant_toolchain_read_access(path));
            env.extend(policy.grant_ca_certificate_access(&self.stored_env));
            env.insert("PATH".into(), path.to_env_value());
        }
        Ok((policy, env))
    }
}
