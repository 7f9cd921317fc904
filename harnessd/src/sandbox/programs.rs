//! Finds programs on a search path, and grants the files that each program needs to start.

use std::{
    env,
    fs::File,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::OFlags;

use super::{FilesystemPolicy, PathAccess};
use crate::util::{files, paths};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// A script, the script's interpreter, and that interpreter's interpreter.
const MAX_INTERPRETER_DEPTH: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct ProgramSearchPath {
    /// Absolute paths, in search order.
    directories: Vec<PathBuf>,
    /// A program that is in, or resolves into, one of these directories is skipped.
    excluded_directories: Vec<PathBuf>,
}

impl ProgramSearchPath {
    /// Searches `recorded_path` (the PATH of the owner's shell), or else the daemon's PATH; then
    /// the system directories and `~/.local/bin`.
    pub fn new(recorded_path: Option<&str>) -> Self {
        let primary_path =
            recorded_path.map_or_else(|| env::var("PATH").unwrap_or_default(), str::to_owned);
        let mut directories = Vec::new();
        let local_bin = env::home_dir().map(|home| home.join(".local/bin"));
        for directory in env::split_paths(&primary_path)
            .chain(env::split_paths(SYSTEM_PATH))
            .chain(local_bin)
        {
            if directory.is_absolute() && !directories.contains(&directory) {
                directories.push(directory);
            }
        }
        Self {
            directories,
            excluded_directories: Vec::new(),
        }
    }

    /// Returns a search path that skips everything under `writable_directories`, for programs that
    /// run outside a sandbox or are trusted inside one.
    #[must_use]
    pub fn exclude_directories(&self, writable_directories: &[PathBuf]) -> Self {
        let directories = self
            .directories
            .iter()
            .filter(|directory| {
                !paths::resolves_into_untrusted_directory(directory, writable_directories)
            })
            .cloned()
            .collect();
        Self {
            directories,
            excluded_directories: writable_directories.into(),
        }
    }

    pub fn directories(&self) -> &[PathBuf] {
        &self.directories
    }

    pub fn contains_program_directory(&self, program: &Path) -> bool {
        self.directories
            .iter()
            .any(|directory| program.parent() == Some(directory))
    }

    pub fn to_env_value(&self) -> String {
        env::join_paths(&self.directories)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }

    pub fn find_program(&self, program: &str) -> Option<PathBuf> {
        which::which_in_all(program, Some(self.to_env_value()), "/")
            .ok()?
            .find(|candidate| {
                !paths::resolves_into_untrusted_directory(candidate, &self.excluded_directories)
            })
    }

    /// Returns the program that the `#!` line of `script` names, directly or through `env`.
    pub fn find_shebang_interpreter(&self, script: &Path) -> Option<PathBuf> {
        // Non-blocking, since a sandbox may have replaced `script` with a FIFO.
        let file = File::options()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
            .open(script)
            .ok()?;
        let mut head = Vec::new();
        file.take(256).read_to_end(&mut head).ok()?;
        let line = String::from_utf8_lossy(head.strip_prefix(b"#!")?)
            .lines()
            .next()?
            .to_owned();
        let interpreter = line.split_whitespace().find(|token| {
            !token.ends_with("/env") && !token.starts_with('-') && !token.contains('=')
        })?;
        if interpreter.starts_with('/') {
            Some(interpreter.into())
        } else {
            self.find_program(interpreter)
        }
    }
}

impl FilesystemPolicy {
    /// Grants `program`, the enclosing package or environment, and the interpreter.
    pub fn grant_program_and_dependencies(
        &mut self,
        program: &Path,
        search_path: &ProgramSearchPath,
    ) {
        let mut next_program = Some(program.to_owned());
        for _ in 0..MAX_INTERPRETER_DEPTH {
            let Some(program) = next_program else { return };
            let Some(real_path) = self
                .resolve_path_for_read_grant(&program)
                .or_else(|| self.resolve_trusted_program(&program, search_path))
                .filter(|real_path| real_path.is_file())
            else {
                return;
            };
            // A script that a sandbox can write could name any program.
            next_program = search_path
                .find_shebang_interpreter(&real_path)
                .filter(|interpreter| {
                    !self.is_in_untrusted_directory(&real_path)
                        || search_path.contains_program_directory(interpreter)
                });
            // A virtual environment's `python` is a symlink to another installation, so both are
            // granted.
            let environments = [
                find_python_environment_root(&program),
                find_python_environment_root(&real_path),
            ];
            environments
                .into_iter()
                .flatten()
                .for_each(|prefix| self.grant_toolchain_installation_access(prefix));
            self.grant_read_access(find_node_modules_root(&real_path).unwrap_or(&real_path));
        }
    }

    /// A symlink on a trusted PATH belongs to the owner, even if tasks may write the whole home.
    fn resolve_trusted_program(
        &mut self,
        program: &Path,
        search_path: &ProgramSearchPath,
    ) -> Option<PathBuf> {
        let is_trusted = !search_path.excluded_directories.is_empty()
            && search_path.contains_program_directory(program);
        is_trusted.then(|| {
            self.grant_traversed_symlinks(paths::SymlinkResolution::trace_symlink_resolution(
                program,
                &search_path.excluded_directories,
            ))
        })?
    }

    /// Ensures that `path` is readable. A writable path stays writable.
    pub fn grant_read_access(&mut self, path: &Path) {
        if let Some(real_path) = self
            .resolve_path_for_read_grant(path)
            .filter(|real_path| *self.get_path_access(real_path) == PathAccess::Hidden)
        {
            self.grant_path_access(&real_path, PathAccess::Read);
        }
    }
}

/// Returns the version of the npm package `name`, if `program` is part of that package.
pub fn read_npm_package_version(program: &Path, name: &str) -> Option<String> {
    let real_path = program.canonicalize().ok()?;
    let read_manifest = |directory: &Path| {
        serde_json::from_str::<serde_json::Value>(
            &files::read_optional_text_file(&directory.join("package.json")).ok()??,
        )
        .ok()
    };
    let package = real_path
        .ancestors()
        .skip(1)
        .take(3)
        .filter_map(read_manifest)
        .find(|package| package["name"] == name)?;
    package["version"].as_str().map(Into::into)
}

/// Returns the `node_modules` directory or the environment that contains `program`.
pub fn find_installation_root(program: &Path) -> Option<&Path> {
    find_node_modules_root(program).or_else(|| find_python_environment_root(program))
}

/// Returns the outermost `node_modules`, where a package's dependencies and engines are installed.
fn find_node_modules_root(file: &Path) -> Option<&Path> {
    file.ancestors()
        .filter(|directory| directory.ends_with("node_modules"))
        .last()
}

/// The conda or Python environment whose `bin` holds `program`.
pub(super) fn find_python_environment_root(program: &Path) -> Option<&Path> {
    let prefix = program
        .parent()
        .filter(|directory| directory.ends_with("bin"))?
        .parent()?;
    let is_environment = ["conda-meta", "pyvenv.cfg"]
        .iter()
        .any(|marker| prefix.join(marker).exists());
    // An environment whose prefix is the home or `~/.local` must not expose that whole directory.
    let is_too_broad = env::home_dir().is_some_and(|home| home.join(".local").starts_with(prefix));
    (is_environment && !is_too_broad).then_some(prefix)
}
