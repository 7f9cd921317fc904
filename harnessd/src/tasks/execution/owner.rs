//! Selects the isolation for the owner's commands, and builds the sandbox if one is required.

use std::{
    fs::File,
    ops::ControlFlow,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorContext, Result};
use tokio::sync::OnceCell;
use walkdir::WalkDir;

use super::{context::TaskRunContext, executor::CommandIsolation};
use crate::{
    sandbox::{
        RootFilesystemMode,
        launcher::overlay::{OverlayFsMount, SubstituteMountSource},
    },
    tasks::{
        authorization::{
            git_settings::{self, GitSettings},
            protected_paths,
            provenance::{self, TaskSandboxingReason},
            scope::{CommandSandboxPermissions, CommandWithWorkingDirectory},
        },
        definition::{arguments::find_input_paths, file::CommandArgv, state::SandboxStorageOwner},
    },
    util::{
        files,
        paths::{self, SymlinkResolution},
    },
    workspace::directory::force_remove_directory_tree,
};

/// Caches in the home directory that hold no credentials, each with the variable that relocates the
/// cache. A sandbox reads the owner's cache, and writes to a per-task overlay.
const WRITABLE_CACHES: [(&str, &str); 4] = [
    (".npm", "npm_config_cache"),
    (".cache/pip", "PIP_CACHE_DIR"),
    (".cache/uv", "UV_CACHE_DIR"),
    (".cache/go-build", "GOCACHE"),
];
/// Caches in the home that hold no credentials, and that a sandbox only reads.
const READABLE_CACHES: [&str; 2] = [".cargo/registry", "go/pkg/mod"];
const KERNEL_DIRECTORIES: [&str; 3] = ["/dev", "/proc", "/sys"];
/// The limits of the read check, for each path that a command names.
const MAX_SAMPLED_FILES: usize = 8;
const MAX_SAMPLED_ENTRIES: usize = 1000;
/// Prints the zero-based index of the first argument that cannot be opened for reading.
const READ_CHECK_SCRIPT: &str =
    r#"index=0; for file; do true <"$file" || { echo $index; exit; }; index=$((index+1)); done"#;
const SHARED_MEMORY: &str = "/dev/shm";

pub struct OwnerCommandSandboxBuilder<'a> {
    context: &'a TaskRunContext,
    sandbox_user: SandboxStorageOwner,
    /// The confinement that all sandboxed commands of the run share.
    base_confinement: OnceCell<CommandSandboxPermissions>,
}

impl<'a> OwnerCommandSandboxBuilder<'a> {
    pub fn new(context: &'a TaskRunContext, sandbox_user: SandboxStorageOwner) -> Self {
        Self {
            context,
            sandbox_user,
            base_confinement: OnceCell::new(),
        }
    }

    /// Returns the isolation for `argv`, and the reason if `argv` is sandboxed. Called for each
    /// command, because another task's agent may have changed files since the run began.
    pub async fn select_command_isolation(
        &self,
        argv: &CommandArgv,
    ) -> Result<(CommandIsolation, Option<TaskSandboxingReason>)> {
        let resolve_isolation = |context: &TaskRunContext| {
            let (task, scope) = (context.task(), context.executor().scope());
            let changes = context.provenance().locate_changes(task, scope)?;
            Ok(
                match TaskSandboxingReason::from_task(task, scope, &changes) {
                    Some(reason) => ControlFlow::Continue(reason),
                    None => {
                        ControlFlow::Break(provenance::build_trusted_search_path(scope, &changes))
                    }
                },
            )
        };
        let (isolation, reason) = match self.context.run_blocking(resolve_isolation).await? {
            ControlFlow::Break(trusted_path) => (CommandIsolation::Host(trusted_path), None),
            ControlFlow::Continue(reason) => {
                let confinement = self.confine_command(argv, reason.clone()).await;
                let confinement = confinement.map_err(|error| reason.annotate_error(error))?;
                (CommandIsolation::Sandbox(confinement), Some(reason))
            }
        };
        let is_unconfined = reason.is_none();
        self.context
            .update_persistent_task_state(move |state| state.was_unconfined = is_unconfined)
            .await?;
        Ok((isolation, reason))
    }

    /// Returns the sandbox for running `argv` on the live tree, and records the reach as changed
    /// if an agent's or a room's code may run.
    async fn confine_command(
        &self,
        argv: &CommandArgv,
        reason: TaskSandboxingReason,
    ) -> Result<CommandSandboxPermissions> {
        let (context, task) = (self.context, self.context.task());
        if let Err(error) = context.executor().sandbox() {
            let message = format!("The task's commands need a sandbox, since {reason}");
            return Err(Error::action_required(message).with_hint(error.to_string()));
        }
        let mut confinement = self.build_command_sandbox_permissions(argv).await?;
        let record_name = match &reason {
            TaskSandboxingReason::AgentChange { task, .. } => task.clone(),
            TaskSandboxingReason::RoomMount(_) => task.name.to_string(),
            TaskSandboxingReason::Requested => {
                confinement.guards_repositories = task.reach.edit && argv.0 == task.proof.command.0;
                return Ok(confinement);
            }
        };
        let check_reason = move |context: &TaskRunContext| {
            let state = context.open_task_state_store().read_task_state()?;
            reason.check_applicable(context.task(), context.executor().scope(), &state)
        };
        context.run_blocking(check_reason).await?;
        self.check_inputs_readable(argv, &confinement).await?;
        let record_reach = move |context: &TaskRunContext| {
            let scope = context.executor().scope();
            let home = paths::resolve_path_symlinks(scope.home());
            let roots = scope
                .writable_roots()
                .iter()
                .filter(|root| !home.starts_with(root));
            let roots = Vec::from_iter(roots.cloned());
            context
                .provenance()
                .record_agent_changed_paths(&record_name, &roots)
        };
        context.run_blocking(record_reach).await?;
        confinement.guards_repositories = true;
        Ok(confinement)
    }

    /// Fails if `argv` names a path that the owner can read and `confinement` cannot, because the
    /// command could hide the read error. `sandbox = true` disables the check.
    pub async fn check_inputs_readable(
        &self,
        argv: &CommandArgv,
        confinement: &CommandSandboxPermissions,
    ) -> Result<()> {
        if self.context.task().sandbox {
            return Ok(());
        }
        let argv = argv.clone();
        let granted = [&confinement.writable[..], &confinement.readable].concat();
        let sample =
            move |context: &TaskRunContext| Ok(sample_input_files(context, &argv, &granted));
        let samples = self.context.run_blocking(sample).await?;
        if samples.is_empty() {
            return Ok(());
        }
        let files = samples.iter().map(|(_, file)| file.as_str());
        let arguments = ["/bin/sh", "-c", READ_CHECK_SCRIPT, "sh"].into_iter();
        let command = CommandWithWorkingDirectory {
            argv: arguments.chain(files).map(String::from).collect(),
            directory: "/".into(),
        };
        let executor = self.context.executor();
        let output = executor
            .run_sandboxed_command(&command, confinement, &[], 1 << 16)
            .await?;
        executor.deadline().check_deadline_not_expired()?;
        if !output.exit.status.is_some_and(|status| status.success()) {
            return Err(Error::failed("The sandbox's read check did not finish"));
        }
        let index = String::from_utf8_lossy(&output.stdout)
            .trim()
            .parse::<usize>();
        match index.ok().and_then(|index| samples.get(index)) {
            None => Ok(()),
            Some((path, _)) => Err(Error::action_required(format!(
                "The sandbox cannot judge this task: a command names {}, which the sandbox cannot \
                 read",
                path.display()
            ))
            .with_hint("Add that path to `reach.read`.")),
        }
    }

    /// Returns the sandbox for `argv`: the reach is writable, and the task's directory, the owner's
    /// settings, the command's scripts and the path arguments are readable.
    pub async fn build_command_sandbox_permissions(
        &self,
        argv: &CommandArgv,
    ) -> Result<CommandSandboxPermissions> {
        let base = self
            .base_confinement
            .get_or_try_init(|| self.build_shared_sandbox_permissions());
        let mut confinement = base.await?.clone();
        let argv = argv.clone();
        let add_arguments = move |context: &TaskRunContext| {
            let (task, scope) = (context.task(), context.executor().scope());
            let (directory, home) = (&task.directory, scope.home());
            let arguments = argv.0[1..]
                .iter()
                .map(|path| files::expand_to_absolute_path(path, directory, home));
            let scripts = protected_paths::find_command_programs_and_scripts(
                &argv,
                directory,
                home,
                scope.search_path(),
            );
            let untrusted = list_plantable_paths(context)?;
            let readable = arguments
                .chain(scripts)
                .filter_map(|path| resolve_grant(context, &path, &untrusted));
            confinement.readable.extend(readable);
            Ok(confinement)
        };
        self.context.run_blocking(add_arguments).await
    }

    async fn build_shared_sandbox_permissions(&self) -> Result<CommandSandboxPermissions> {
        let sandbox_user = self.sandbox_user;
        let prepared = self.context.run_blocking(move |context| {
            prepare_sandbox_directories_and_caches(context, sandbox_user)
        });
        let (mut confinement, caches) = prepared.await?;
        let executor = self.context.executor();
        for (cache, variable, overlay) in caches {
            if executor
                .can_mount_overlay(cache.clone(), overlay.clone())
                .await
            {
                confinement.env.remove(variable);
                confinement.private.push(cache.clone());
                confinement
                    .sources
                    .push((cache, SubstituteMountSource::Overlay(overlay)));
            }
        }
        Ok(confinement)
    }
}

/// A cache's real path, environment variable and overlay.
type PackageCacheOverlay = (PathBuf, &'static str, OverlayFsMount);

/// Creates the task's persistent temporary directories, so that no write in the sandbox is
/// discarded.
fn prepare_sandbox_directories_and_caches(
    context: &TaskRunContext,
    sandbox_user: SandboxStorageOwner,
) -> Result<(CommandSandboxPermissions, Vec<PackageCacheOverlay>)> {
    let (task, scope) = (context.task(), context.executor().scope());
    scope.check_task_paths_not_hidden(task)?;
    let directory = paths::resolve_path_symlinks(
        &context
            .open_task_state_store()
            .locate_sandbox_storage_directory(sandbox_user),
    );
    if matches!(sandbox_user, SandboxStorageOwner::Attempt) {
        force_remove_directory_tree(&directory)
            .context("Cannot remove an earlier attempt's files")?;
    }
    let [temporary, shared_memory, caches] =
        ["tmp", "shm", "caches"].map(|name| directory.join(name));
    [&temporary, &shared_memory, &caches]
        .into_iter()
        .try_for_each(|path| files::create_private_directory(path))?;

    let untrusted = list_plantable_paths(context)?;
    let git_settings = GitSettings::locate(task, scope.home());
    let git_files = [git_settings.config_files, git_settings.pattern_files].concat();
    let is_denied = |file: &&PathBuf| {
        let resolved = SymlinkResolution::trace_symlink_resolution(file, &untrusted);
        let real_path = paths::resolve_path_symlinks(file);
        file.is_file()
            && (paths::is_path_under_any_root(&real_path, scope.hidden_paths())
                || resolved.is_blocked
                    && !paths::is_path_under_any_root(&real_path, scope.writable_roots()))
    };
    if let Some(file) = git_files.iter().find(is_denied) {
        return Err(Error::action_required(format!(
            "The sandbox may not read the Git settings in {}, so Git would not work there",
            file.display()
        ))
        .with_hint(
            "Use a file outside the hidden directories, and no symlink that a room or agent \
             could have made.",
        ));
    }
    let readable_caches = READABLE_CACHES.iter().map(|name| scope.home().join(name));
    let readable = readable_caches
        .chain(git_files.into_iter().filter(|file| file.is_file()))
        .chain(task.proof.files.iter().cloned())
        .chain([task.directory.clone()])
        .filter_map(|path| resolve_grant(context, &path, &untrusted));
    let mut confinement = CommandSandboxPermissions {
        writable: scope.writable_roots().into(),
        readable: readable.chain(task.reach.read.iter().cloned()).collect(),
        private: vec![temporary.clone()],
        origins: task.reach.origins.clone(),
        view: RootFilesystemMode::HostReadOnly,
        ..CommandSandboxPermissions::default()
    };
    let display = |path: &Path| path.display().to_string();
    confinement.env.extend([
        ("HOME".into(), display(scope.home())),
        ("TMPDIR".into(), display(&temporary)),
        // Bytecode would be committed, and a later run that rewrites the bytecode would block undo.
        ("PYTHONDONTWRITEBYTECODE".into(), "1".into()),
    ]);
    let config_home = git_settings::read_config_home(task);
    confinement
        .env
        .extend(config_home.map(|value| (git_settings::CONFIG_HOME_VARIABLE.into(), value)));
    let granted_paths = [
        &confinement.writable[..],
        &confinement.readable,
        &[directory],
    ]
    .concat();
    let is_unused = |path: &Path| {
        !paths::is_path_under_any_root(path, scope.writable_roots())
            && !granted_paths
                .iter()
                .any(|granted_path| granted_path.starts_with(path))
    };
    let sandbox = context.executor().sandbox().clone()?;
    if sandbox.supports_mount_substitutions() && is_unused(Path::new(SHARED_MEMORY)) {
        confinement.private.push(SHARED_MEMORY.into());
        confinement.sources.push((
            SHARED_MEMORY.into(),
            SubstituteMountSource::Path(shared_memory),
        ));
    }
    let mut overlays = Vec::new();
    for (name, variable) in WRITABLE_CACHES {
        confinement
            .env
            .insert(variable.into(), display(&temporary.join(variable)));
        let cache = scope.home().join(name);
        let cache = paths::resolve_trusted_symlinks(&cache, scope.untrusted_paths());
        if cache
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir())
            && is_unused(&cache)
            && let Ok(overlay) = OverlayFsMount::create(&caches.join(variable), &cache)
        {
            force_remove_directory_tree(&overlay.work_directory())
                .context("Cannot reuse a cache layer")?;
            overlays.push((cache, variable, overlay));
        }
    }
    Ok((confinement, overlays))
}

/// Returns the paths under which a room or an agent may have created a symlink. If the whole home
/// is writable, only the recorded changes count, because dotfiles are commonly symlinks.
fn list_plantable_paths(context: &TaskRunContext) -> Result<Vec<PathBuf>> {
    let scope = context.executor().scope();
    let home = paths::resolve_path_symlinks(scope.home());
    let changes = context.provenance().locate_changes(context.task(), scope)?;
    let narrow_paths = scope
        .untrusted_paths()
        .iter()
        .filter(|path| !home.starts_with(path));
    let paths = narrow_paths.chain(scope.room_writable_paths()).cloned();
    Ok(paths.chain(changes.into_values().flatten()).collect())
}

/// Returns the real path of `path`, if that exists outside the reach and may be granted for
/// reading. A directory that contains the home is too wide, and a symlink under `untrusted` grants
/// nothing.
fn resolve_grant(context: &TaskRunContext, path: &Path, untrusted: &[PathBuf]) -> Option<PathBuf> {
    let scope = context.executor().scope();
    let SymlinkResolution {
        path, is_blocked, ..
    } = SymlinkResolution::trace_symlink_resolution(path, untrusted);
    let is_grantable = !is_blocked
        && (path.is_file()
            || path.is_dir() && !paths::resolve_path_symlinks(scope.home()).starts_with(&path))
        && !paths::is_path_under_any_root(&path, scope.writable_roots())
        && !is_kernel_path(&path);
    is_grantable.then_some(path)
}

fn is_kernel_path(path: &Path) -> bool {
    KERNEL_DIRECTORIES
        .iter()
        .any(|directory| path.starts_with(directory))
}

/// Returns pairs of a path that `argv` names, and a file at or below that path which the owner can
/// read and which is not under `granted`.
fn sample_input_files(
    context: &TaskRunContext,
    argv: &CommandArgv,
    granted: &[PathBuf],
) -> Vec<(PathBuf, String)> {
    let scope = context.executor().scope();
    let granted = Vec::from_iter(
        granted
            .iter()
            .map(|path| paths::resolve_path_symlinks(path)),
    );
    let mut samples = Vec::new();
    for path in find_input_paths(&argv.0[1..], &context.task().directory, scope.home()) {
        // A symlink in the reach is not followed, because the repair may replace the symlink.
        let real_path = paths::resolve_trusted_symlinks(&path, scope.writable_roots());
        if real_path.parent().is_none() || is_kernel_path(&path) || is_kernel_path(&real_path) {
            continue;
        }
        let files = WalkDir::new(real_path)
            .follow_root_links(false)
            .into_iter()
            .filter_entry(|entry| !paths::is_path_under_any_root(entry.path(), &granted))
            .flatten()
            .take(MAX_SAMPLED_ENTRIES)
            .filter(|entry| entry.file_type().is_file() && File::open(entry.path()).is_ok())
            .filter_map(|entry| entry.path().to_str().map(String::from));
        samples.extend(
            files
                .take(MAX_SAMPLED_FILES)
                .map(|file| (path.clone(), file)),
        );
    }
    samples
}
