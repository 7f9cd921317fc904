//! Protects the files that a task's proof and the owner's actions depend on from agent changes.

use std::path::{Path, PathBuf};

use harness_proto::{Error, Result};

use super::{leaf_executables, scope::ResolvedTaskPaths};
use crate::{
    sandbox::{self, ProgramSearchPath},
    settings::TaskHarnessSettings,
    tasks::definition::{
        arguments::extract_paths_from_argv,
        file::{CommandArgv, TaskDefinition},
    },
    util::paths::{self, SymlinkResolution},
};

const SCRIPT_EXTENSIONS: [&str; 10] = [
    "sh", "bash", "zsh", "py", "js", "mjs", "ts", "rb", "pl", "awk",
];

/// The files that define the commands behind `make check` or `npm test`.
const BUILD_FILES: [(&str, &str); 3] = [
    ("make", "Makefile"),
    ("npm test", "package.json"),
    ("npm run", "package.json"),
];

/// The paths that an agent may not change, mounted read-only in the agent's sandbox. A mount cannot
/// protect a symlink or a missing file, so each attempt's change list is also checked.
#[derive(Clone, Debug, Default)]
pub struct AgentWriteProtectedPaths {
    /// Canonical paths and the symlinks traversed to resolve each, all in the agent's reach.
    paths: Vec<PathBuf>,
    /// The protected files that the task names.
    scripts: Vec<PathBuf>,
    /// The packages and environments that contain `scripts`. A proof may write caches there.
    installations: Vec<PathBuf>,
}

impl AgentWriteProtectedPaths {
    /// Protects the task file, `proof.files`, and the programs and scripts of the owner's commands,
    /// each with the enclosing package or environment. Blocking.
    pub fn from_task(
        task: &TaskDefinition,
        harness: &TaskHarnessSettings,
        scope: &ResolvedTaskPaths,
        writable: &[PathBuf],
    ) -> Result<Self> {
        let path = scope.search_path();
        let proof = &task.proof.command;
        check_program_installed(proof, path)?;
        let installed = Some(PathBuf::from(&proof.0[0])).filter(|_| task.proof.installs_program);
        let code_files = task.list_action_and_proof_commands().flat_map(|command| {
            find_command_programs_and_scripts(command, &task.directory, scope.home(), path)
        });
        let referenced_paths = code_files
            .filter(|file| Some(file) != installed.as_ref())
            .chain(task.proof.files.iter().cloned())
            .chain(task.source.exists().then(|| task.source.clone()));

        let mut guard = Self::default();
        for file in referenced_paths {
            let canonical_path = guard.add_write_protected_path(&file, writable);
            if paths::is_path_under_any_root(&canonical_path, writable)
                && (!canonical_path.exists() || writable.contains(&canonical_path))
            {
                let message = format!(
                    "The task relies on {}, which an agent's action could supply",
                    file.display()
                );
                return Err(Error::action_required(message).with_hint(
                    "Use an existing file. If the task installs the proof's program, set \
                    `proof.installs-program = true`.",
                ));
            }
            let installations = [&file, &canonical_path]
                .into_iter()
                .filter_map(|path| sandbox::find_installation_root(path));
            guard
                .installations
                .extend(installations.map(paths::resolve_path_symlinks));
            guard.scripts.extend(
                Some(canonical_path).filter(|canonical_path| {
                    paths::is_path_under_any_root(canonical_path, writable)
                }),
            );
        }
        // These programs are in the reach only if the reach contains the whole home directory.
        let harness = harness.executable.to_path_buf();
        let programs = path
            .find_shebang_interpreter(&harness)
            .into_iter()
            .chain([harness, scope.host().launcher.clone()]);
        for program in path.directories().iter().cloned().chain(programs) {
            guard.add_write_protected_path(&program, writable);
        }
        Ok(guard)
    }

    /// Protects `file` if under `writable`, and returns the canonical path of `file`.
    fn add_write_protected_path(&mut self, file: &Path, writable: &[PathBuf]) -> PathBuf {
        let SymlinkResolution {
            path: end,
            symlinks: links,
            ..
        } = SymlinkResolution::trace_symlink_resolution(file, &[]);
        let installations = [file, &end]
            .into_iter()
            .filter_map(sandbox::find_installation_root)
            .map(paths::resolve_path_symlinks);
        let installations = installations.filter(|parent| !writable.contains(parent));
        let candidates = links
            .into_iter()
            .map(|(symlink, _)| symlink)
            .chain(installations)
            .chain([end.clone()]);
        self.paths
            .extend(candidates.filter(|path| paths::is_path_under_any_root(path, writable)));
        end
    }

    #[cfg(test)]
    pub fn from_paths(paths: Vec<PathBuf>) -> Self {
        Self {
            paths,
            ..Self::default()
        }
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub fn scripts(&self) -> &[PathBuf] {
        &self.scripts
    }

    /// Returns the protected paths for the proof, which may write caches in `installations`.
    pub fn without_installation_directories(&self) -> Self {
        let mut guard = self.clone();
        guard
            .paths
            .retain(|path| !self.installations.contains(path));
        guard
    }

    /// Returns the paths that a read-only mount can protect: existing, and not symlinks.
    pub fn list_read_only_mountable_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.paths
            .iter()
            .filter(|path| {
                path.symlink_metadata()
                    .is_ok_and(|metadata| !metadata.is_symlink())
            })
            .cloned()
    }
}

pub fn check_program_installed(
    CommandArgv(argv): &CommandArgv,
    search_path: &ProgramSearchPath,
) -> Result<()> {
    let program = &argv[0];
    if program.contains('/') || search_path.find_program(program).is_some() {
        return Ok(());
    }
    Err(Error::action_required(format!(
        "The program `{program}` is not installed, or only where a room or task can write"
    ))
    .with_hint(
        "Install the program, or give its path. Each argument must be a separate list item.",
    ))
}

/// Returns the program of `command`, the program's interpreter, and each script in the arguments.
pub fn find_command_programs_and_scripts(
    command: &CommandArgv,
    directory: &Path,
    home: &Path,
    search_path: &ProgramSearchPath,
) -> Vec<PathBuf> {
    let CommandArgv(argv) = command;
    let program = search_path
        .find_program(&argv[0])
        .unwrap_or_else(|| directory.join(&argv[0]));
    let mut code_files = Vec::from_iter(search_path.find_shebang_interpreter(&program));
    if leaf_executables::can_program_run_arbitrary_code(&program) || program.ends_with("npm") {
        let referenced_paths = extract_paths_from_argv(&argv[1..], directory, home);
        let has_interpreter = argv
            .iter()
            .any(|argument| leaf_executables::is_shell_or_interpreter(Path::new(argument)));
        let script_argument = argv
            .get(1)
            .filter(|_| leaf_executables::is_shell_or_interpreter(&program))
            .map(|argument| directory.join(argument));
        let directories: Vec<_> = referenced_paths
            .iter()
            .filter(|parent| parent.is_dir())
            .collect();
        for file in &referenced_paths {
            // An inline script may have changed to one of the directories in the arguments.
            let find_in_named_directories = || {
                directories
                    .iter()
                    .filter_map(|parent| Some(parent.join(file.strip_prefix(directory).ok()?)))
                    .find(|file| file.is_file())
            };
            let file = Some(file.clone())
                .filter(|file| file.exists())
                .or_else(find_in_named_directories)
                .unwrap_or(file.clone());
            let has_extension = file
                .extension()
                .is_some_and(|extension| SCRIPT_EXTENSIONS.iter().any(|known| extension == *known));
            // An inline script may end in text that resembles a file extension.
            let is_file_name = file.exists()
                || !file
                    .strip_prefix(directory)
                    .unwrap_or(&file)
                    .to_string_lossy()
                    .contains(' ');
            if which::which(&file).is_ok()
                || script_argument.as_ref() == Some(&file) && file.is_file()
                || has_interpreter && has_extension && is_file_name
            {
                code_files.push(file);
            }
        }
        let invokes =
            |runner: &str| format!(" {} ", argv.join(" ")).contains(&format!(" {runner} "));
        let build_files = BUILD_FILES
            .iter()
            .filter(|(runner, _)| invokes(runner))
            .map(|(_, file)| directory.join(file));
        code_files.extend(build_files.filter(|file| file.is_file()));
    }
    code_files.push(program);
    code_files
}
