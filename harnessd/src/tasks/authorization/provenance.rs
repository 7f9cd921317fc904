//! Records the paths that agents have changed, and uses that record to decide whether the owner's
//! commands could execute code that the owner did not write.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use harness_proto::{Error, ErrorContext, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    git_settings::GitSettings,
    protected_paths,
    relocation::{self, PathIdentities},
    scope::ResolvedTaskPaths,
};
use crate::{
    sandbox::ProgramSearchPath,
    tasks::definition::{
        arguments::{extract_paths_from_argv, list_tokens},
        file::TaskDefinition,
        state::PersistentTaskState,
    },
    util::{
        files,
        paths::{self, SymlinkResolution},
    },
};

/// The canonical paths that each task's agent has changed, by task name. The JSON encoding is a
/// stored format.
pub type AgentChangedPathsByTask = BTreeMap<String, BTreeSet<PathBuf>>;

/// The file of [`AgentChangedPathsByTask`]. All methods block.
#[derive(Clone)]
pub struct AgentChangedPathStore {
    file: PathBuf,
    /// Holds the [`PathIdentities`] of the recorded paths.
    identities_file: PathBuf,
    write_lock: Arc<Mutex<()>>,
}

/// The entries that [`AgentChangedPathStore::record_agent_changed_paths`] added.
pub struct NewlyRecordedAgentPaths {
    task: String,
    paths: Vec<PathBuf>,
    is_new_task: bool,
}

/// Why a task's own commands run in the sandbox.
#[derive(Clone, Debug, PartialEq)]
pub enum TaskSandboxingReason {
    /// The agent of `task` has changed `path`, or unknown paths.
    AgentChange {
        task: String,
        path: Option<PathBuf>,
    },
    RoomMount(PathBuf),
    Requested,
}

impl AgentChangedPathStore {
    pub fn new(state_directory: &Path) -> Self {
        Self {
            file: state_directory.join("agent-changes.json"),
            identities_file: state_directory.join("agent-change-inodes.json"),
            write_lock: Arc::default(),
        }
    }

    pub fn has_provenance_file(&self) -> bool {
        self.file.exists()
    }

    /// Creates the file with `changes`, unless the file exists.
    pub fn create_file_if_missing(&self, changes: AgentChangedPathsByTask) -> Result<()> {
        let _guard = self
            .write_lock
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        match self.has_provenance_file() {
            true => Ok(()),
            false => {
                self.write_identities(&changes)?;
                write_json(&self.file, &changes)
            }
        }
    }

    /// Returns the record, with the current location of each recorded path that was moved to where
    /// `task` touches.
    pub fn locate_changes(
        &self,
        task: &TaskDefinition,
        scope: &ResolvedTaskPaths,
    ) -> Result<AgentChangedPathsByTask> {
        let mut changes: AgentChangedPathsByTask = read_json(&self.file)?;
        if changes.is_empty() {
            return Ok(changes);
        }
        let identities: PathIdentities = read_json(&self.identities_file)?;
        let moves = relocation::find_moves(&identities, &list_task_code_source_paths(task, scope));
        for recorded in changes.values_mut() {
            let mut moved_paths = Vec::new();
            for (old_path, new_path) in &moves {
                let suffixes = recorded
                    .range(old_path.clone()..)
                    .map_while(|path| path.strip_prefix(old_path).ok());
                moved_paths.extend(suffixes.map(|suffix| {
                    PathBuf::from_iter(new_path.components().chain(suffix.components()))
                }));
            }
            recorded.extend(moved_paths);
        }
        Ok(changes)
    }

    /// Records the inodes that a commit has created at the recorded paths.
    pub fn record_identities(&self) -> Result<()> {
        self.update_agent_changed_paths(|changes| self.write_identities(changes))?
    }

    /// Records durably that the agent of `task` changes `paths`. Must be called before the change.
    pub fn record_agent_changed_paths(
        &self,
        task: &str,
        paths: &[PathBuf],
    ) -> Result<NewlyRecordedAgentPaths> {
        self.update_agent_changed_paths(|changes| {
            let is_new_task = !changes.contains_key(task);
            let mut added = Vec::new();
            for path in paths {
                // JSON holds only UTF-8, and a recorded ancestor covers all descendants.
                let path = path
                    .ancestors()
                    .find(|path| path.to_str().is_some())
                    .unwrap_or(path);
                let recorded = changes.entry(task.into()).or_default();
                if !path.ancestors().any(|parent| recorded.contains(parent)) {
                    recorded.insert(path.into());
                    added.push(path.into());
                }
            }
            NewlyRecordedAgentPaths {
                task: task.into(),
                paths: added,
                is_new_task,
            }
        })
    }

    /// Reverts [`Self::record_agent_changed_paths`], for changes that were not kept.
    pub fn retract_agent_changed_paths(&self, recorded: NewlyRecordedAgentPaths) -> Result<()> {
        self.update_agent_changed_paths(|changes| {
            if let Some(paths) = changes.get_mut(&recorded.task) {
                recorded
                    .paths
                    .iter()
                    .for_each(|path| _ = paths.remove(path));
                if paths.is_empty() && recorded.is_new_task {
                    changes.remove(&recorded.task);
                }
            }
        })
    }

    /// Removes the record of `task`, and returns the recorded paths.
    pub fn clear_task_changed_paths(&self, task: &str) -> Result<Option<BTreeSet<PathBuf>>> {
        self.update_agent_changed_paths(|changes| changes.remove(task))
    }

    fn update_agent_changed_paths<T>(
        &self,
        update: impl FnOnce(&mut AgentChangedPathsByTask) -> T,
    ) -> Result<T> {
        let _guard = self
            .write_lock
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let original: AgentChangedPathsByTask = read_json(&self.file)?;
        let mut changes = original.clone();
        let output = update(&mut changes);
        if changes != original {
            self.write_identities(&changes)?;
            write_json(&self.file, &changes)?;
        }
        Ok(output)
    }

    fn write_identities(&self, changes: &AgentChangedPathsByTask) -> Result<()> {
        let known: PathIdentities = read_json(&self.identities_file)?;
        match relocation::refresh_identities(&known, changes.values().flatten()) {
            identities if identities == known => Ok(()),
            identities => write_json(&self.identities_file, &identities),
        }
    }
}

fn read_json<T: DeserializeOwned + Default>(file: &Path) -> Result<T> {
    let value: std::io::Result<T> = match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(T::default()),
        bytes => bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    let value = value.context(format_args!("Cannot read {}", file.display()));
    value.map_err(|error| {
        error.with_hint(
            "Review the changes of your tasks' agents, then remove that file. The record is \
             rebuilt from the run history.",
        )
    })
}

fn write_json(file: &Path, value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(value).context("Cannot encode the agents' changes")?;
    files::write_file_durably(file, json)
}

impl TaskSandboxingReason {
    /// Returns the reason to sandbox the commands of `task`, if any. Blocking.
    pub fn from_task(
        task: &TaskDefinition,
        scope: &ResolvedTaskPaths,
        changes: &AgentChangedPathsByTask,
    ) -> Option<Self> {
        let touched = list_task_code_source_paths(task, scope);
        let overlaps = |path: &&PathBuf| {
            touched
                .iter()
                .any(|other| path.starts_with(other) || other.starts_with(path))
        };
        let own_record = changes.get_key_value(task.name.as_str());
        let agent_change = own_record
            .into_iter()
            .chain(changes)
            .find_map(|(name, paths)| {
                let path = paths.iter().find(overlaps).cloned();
                let task = (path.is_some() || name == task.name.as_str()).then(|| name.clone())?;
                Some(Self::AgentChange { task, path })
            });
        // Every home contains the workspaces and the adapters' state, so containing a hidden
        // directory does not count.
        let is_reached =
            |path: &&PathBuf| match paths::is_path_under_any_root(path, scope.hidden_paths()) {
                true => touched.iter().any(|other| other.starts_with(path)),
                false => overlaps(path),
            };
        let room_mount = scope.room_writable_paths().iter().find(is_reached).cloned();
        room_mount
            .map(Self::RoomMount)
            .or(agent_change)
            .or(task.sandbox.then_some(Self::Requested))
    }

    /// Fails if this reason would silently change the meaning of the commands of `task`: the owner
    /// did not ask for a sandbox, and no control run has compared the two environments. Blocking.
    pub fn check_applicable(
        &self,
        task: &TaskDefinition,
        scope: &ResolvedTaskPaths,
        state: &PersistentTaskState,
    ) -> Result<()> {
        let is_own_agent =
            matches!(self, Self::AgentChange { task: name, .. } if name == task.name.as_str());
        let directory = paths::resolve_path_symlinks(&task.directory);
        let read_paths = task
            .reach
            .read
            .iter()
            .map(|path| paths::resolve_path_symlinks(path));
        let readable = Vec::from_iter(read_paths.chain(scope.writable_roots().iter().cloned()));
        let is_directory_unreadable = paths::resolve_path_symlinks(scope.home())
            .starts_with(&directory)
            && !paths::is_path_under_any_root(&directory, &readable);
        // A mount is the owner's own setting, unlike a change by another task's agent.
        let is_agent_change = matches!(self, Self::AgentChange { .. });
        let cause = match task.sandbox || is_own_agent {
            false if state.was_unconfined => "ran outside the sandbox until now",
            false if is_agent_change && is_directory_unreadable => {
                "run in a directory that the sandbox cannot read"
            }
            _ => return Ok(()),
        };
        Err(Error::action_required(format!(
            "The task's commands need the sandbox, but {cause}. They could give a wrong result \
             there, so none was run"
        ))
        .with_hint("Set a narrower `directory`, or accept the sandbox with `sandbox = true`."))
    }

    /// Adds this reason and the remedy to the hint of `error`.
    pub fn annotate_error(&self, error: Error) -> Error {
        let hint = format!(
            "{} The task is sandboxed since {self}. {}",
            error.hint.as_deref().unwrap_or_default(),
            self.describe_unsandboxing_hint()
        );
        error.with_hint(hint.trim_start())
    }

    /// Returns how the owner can have the commands run outside the sandbox.
    pub fn describe_unsandboxing_hint(&self) -> String {
        match self {
            Self::AgentChange { task, .. } => {
                format!("Review the agent's changes, then run `harnessctl task trust {task}`.")
            }
            Self::RoomMount(_) => {
                "Move the task's files out of that directory, or mount it read-only.".into()
            }
            Self::Requested => "Remove `sandbox = true` from the task.".into(),
        }
    }
}

impl fmt::Display for TaskSandboxingReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AgentChange { task, path } => {
                let path = path.as_deref().unwrap_or(Path::new("files")).display();
                write!(f, "the agent of task {task} has changed {path}")
            }
            Self::RoomMount(path) => write!(f, "a room can write {}", path.display()),
            Self::Requested => f.write_str("the task says `sandbox = true`"),
        }
    }
}

/// Returns the owner's PATH without the directories that a room can write or an agent has changed,
/// or that have a symlink to such a path. Blocking.
pub fn build_trusted_search_path(
    scope: &ResolvedTaskPaths,
    changes: &AgentChangedPathsByTask,
) -> ProgramSearchPath {
    let changed = BTreeSet::from_iter(changes.values().flatten().map(PathBuf::as_path));
    let is_untrusted = |path: &Path| {
        paths::is_path_under_any_root(path, scope.room_writable_paths())
            || path.ancestors().any(|parent| changed.contains(parent))
    };
    let has_untrusted_entry = |directory: &PathBuf| {
        let mut entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.any(|entry| {
            let path = entry.path();
            changed.contains(&*path)
                || entry.file_type().is_ok_and(|kind| kind.is_symlink())
                    && fs::canonicalize(path).is_ok_and(|target| is_untrusted(&target))
        })
    };
    let directories = scope.owner_search_path().directories().iter();
    let directories =
        BTreeSet::from_iter(directories.map(|path| paths::resolve_path_symlinks(path)));
    let excluded = directories
        .into_iter()
        .filter(has_untrusted_entry)
        .chain(scope.room_writable_paths().iter().cloned())
        .chain(changes.values().flatten().cloned());
    scope
        .owner_search_path()
        .exclude_directories(&Vec::from_iter(excluded))
}

/// Returns the paths from which `script` could import a sibling: the script's directory, or only
/// the files of that directory if the directory contains `home`.
fn list_sibling_paths(script: &Path, home: &Path) -> Vec<PathBuf> {
    let script = paths::resolve_path_symlinks(script);
    match script.parent().filter(|_| script.is_file()) {
        Some(directory) if paths::resolve_path_symlinks(home).starts_with(directory) => {
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            let paths = entries.map(|entry| entry.path());
            paths.filter(|path| path.is_file()).collect()
        }
        directory => Vec::from_iter(directory.map(Path::to_owned)),
    }
}

/// Returns the canonical paths from which the commands of `task` could load code, and the symlinks
/// traversed to resolve each path.
fn list_task_code_source_paths(task: &TaskDefinition, scope: &ResolvedTaskPaths) -> Vec<PathBuf> {
    let mut referenced_paths =
        [&task.reach.paths[..], &task.reach.read, &task.proof.files].concat();
    referenced_paths.extend([task.directory.clone(), task.source.clone()]);
    let values = task.env.iter().filter(|(name, _)| *name != "PATH");
    let values = values
        .flat_map(|(_, value)| value.split(':'))
        .map(String::from);
    referenced_paths.extend(extract_paths_from_argv(
        &Vec::from_iter(values),
        &task.directory,
        scope.home(),
    ));
    for command in task.list_action_and_proof_commands() {
        referenced_paths.extend(extract_paths_from_argv(
            &command.0,
            &task.directory,
            scope.home(),
        ));
        let (search_path, home) = (scope.owner_search_path(), scope.home());
        // A wrapper such as `timeout`, or an inline script, looks up further programs.
        let tokens = list_tokens(&command.0);
        let programs = tokens
            .iter()
            .filter_map(|name| search_path.find_program(name));
        let scripts = protected_paths::find_command_programs_and_scripts(
            command,
            &task.directory,
            home,
            search_path,
        );
        for file in programs.chain(scripts) {
            referenced_paths.extend(search_path.find_shebang_interpreter(&file));
            referenced_paths.extend(list_sibling_paths(&file, home));
            referenced_paths.push(file);
        }
    }
    // Any command may start Git, whose configuration names programs.
    referenced_paths.extend(GitSettings::locate(task, scope.home()).config_files);
    let mut touched = Vec::new();
    // `/` is a common argument or operator, and contains every path.
    for path in referenced_paths
        .iter()
        .filter(|path| path.parent().is_some())
    {
        let SymlinkResolution {
            path: end,
            symlinks: links,
            ..
        } = SymlinkResolution::trace_symlink_resolution(path, &[]);
        touched.extend(crate::sandbox::find_installation_root(&end).map(Path::to_owned));
        touched.extend(links.into_iter().map(|(symlink, _)| symlink).chain([end]));
    }
    touched
}
