//! A task's paths as resolved on this host, and the confinement of one command.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{Error, Result};

use super::leaf_executables;
use crate::{
    domain::task_run::redact_secrets_and_url_credentials,
    sandbox::{
        HostContext, ProgramSearchPath, RootFilesystemMode,
        launcher::overlay::SubstituteMountSource,
    },
    tasks::definition::{
        arguments::extract_paths_from_argv,
        file::{CommandArgv, TaskDefinition, TaskNetworkOrigin},
        plan::TaskRunInputs,
        settings::MachineTaskSettings,
    },
    util::{env::EnvVariableMap, paths},
};

#[derive(Clone, Debug, PartialEq)]
pub struct CommandWithWorkingDirectory {
    pub argv: Vec<String>,
    pub directory: PathBuf,
}

/// The paths and origins that a sandboxed command may access.
#[derive(Clone, Default)]
pub struct CommandSandboxPermissions {
    pub writable: Vec<PathBuf>,
    /// Read-only, even under a writable path.
    pub readable: Vec<PathBuf>,
    /// Writable paths that are backed by harnessd's own directories, and are not searched for
    /// repositories.
    pub private: Vec<PathBuf>,
    /// The writable paths that are mounted from a different source.
    pub sources: Vec<(PathBuf, SubstituteMountSource)>,
    pub origins: Vec<TaskNetworkOrigin>,
    /// Variables that the task's `env` may override.
    pub env: EnvVariableMap,
    pub view: RootFilesystemMode,
    /// Whether the files that the owner's Git would execute stay read-only.
    pub guards_repositories: bool,
}

/// All paths are canonical, and are resolved once, before an action could retarget a symlink.
pub struct ResolvedTaskPaths {
    host: Arc<HostContext>,
    roots: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    untrusted: Vec<PathBuf>,
    room_writable: Vec<PathBuf>,
    owner_path: ProgramSearchPath,
    search_path: ProgramSearchPath,
    variables: EnvVariableMap,
}

impl ResolvedTaskPaths {
    /// Resolves the paths of the task in `plan`. Blocking.
    pub fn resolve_task_paths(
        plan: &TaskRunInputs,
        settings: &MachineTaskSettings,
        host: Arc<HostContext>,
    ) -> Self {
        let host_paths = &settings.host_paths;
        let roots = plan
            .task
            .resolve_writable_roots(&host_paths.list_sandbox_writable_directories());
        let home = paths::resolve_path_symlinks(&host.paths.home);
        let narrow_roots = roots.iter().filter(|root| !home.starts_with(root)).cloned();
        let plantable = Vec::from_iter(
            host_paths
                .list_untrusted_directories()
                .into_iter()
                .chain(narrow_roots),
        );
        let owner_path =
            ProgramSearchPath::new(Some(plan.task.env.get("PATH").unwrap_or(&plan.path)));
        Self {
            hidden: host_paths.list_hidden_paths(&host),
            untrusted: [
                host_paths.list_sandbox_writable_directories(),
                roots.clone(),
            ]
            .concat(),
            room_writable: [&host_paths.workspaces[..], &host_paths.room_directories].concat(),
            search_path: owner_path.exclude_directories(&plantable),
            variables: settings.variables.clone(),
            owner_path,
            roots,
            host,
        }
    }

    pub fn host(&self) -> &Arc<HostContext> {
        &self.host
    }

    pub fn home(&self) -> &Path {
        &self.host.paths.home
    }

    /// The task's `reach.paths`.
    pub fn writable_roots(&self) -> &[PathBuf] {
        &self.roots
    }

    /// The paths that are hidden from every sandbox.
    pub fn hidden_paths(&self) -> &[PathBuf] {
        &self.hidden
    }

    /// The paths that this task, or any room or agent, can write.
    pub fn untrusted_paths(&self) -> &[PathBuf] {
        &self.untrusted
    }

    pub fn room_writable_paths(&self) -> &[PathBuf] {
        &self.room_writable
    }

    /// The owner's whole PATH.
    pub fn owner_search_path(&self) -> &ProgramSearchPath {
        &self.owner_path
    }

    /// The PATH inside a sandbox, without the directories in which a sandbox could plant a program.
    pub fn search_path(&self) -> &ProgramSearchPath {
        &self.search_path
    }

    /// The stored variables. Only the certificate variables are passed to a command.
    pub fn variables(&self) -> &EnvVariableMap {
        &self.variables
    }

    /// Fails if the reach or proof of `task` names a hidden path. Blocking.
    pub fn check_task_paths_not_hidden(&self, task: &TaskDefinition) -> Result<()> {
        let proof_paths =
            extract_paths_from_argv(&task.proof.command.0, &task.directory, self.home());
        let mut referenced_paths = [
            &task.reach.paths,
            &task.reach.read,
            &task.proof.files,
            &proof_paths,
        ]
        .into_iter()
        .flatten();
        match referenced_paths.find(|path| {
            paths::is_path_under_any_root(&paths::resolve_path_symlinks(path), &self.hidden)
        }) {
            None => Ok(()),
            Some(path) => Err(Error::action_required(format!(
                "The task names {}, which is among the credentials, rooms, units and files of \
                 harnessd that no sandbox sees",
                path.display()
            ))
            .with_hint(
                "Repair it with your own actions, in a task that runs outside the sandbox.",
            )),
        }
    }
}

/// Refuses an owner's command `argv` that needs a capability which `task` forbids.
pub fn check_command_capabilities_not_forbidden(
    task: &TaskDefinition,
    CommandArgv(argv): &CommandArgv,
) -> Result<()> {
    let required = leaf_executables::infer_command_capabilities(&argv[0], &argv[1..]);
    match required
        .iter()
        .find(|capability| task.forbid.contains(capability))
    {
        None => Ok(()),
        Some(capability) => Err(Error::action_required(format!(
            "`{}` needs the capability {capability}, which the task forbids",
            shell_words::join(
                argv.iter()
                    .map(|argument| redact_secrets_and_url_credentials(argument))
            )
        ))
        .with_hint("Run it yourself, or change `forbid` in the task.")),
    }
}
