//! Validates an agent's proposed changes against the bounds of both the task and the harness.

use std::path::{Path, PathBuf};

use harness_proto::{Error, Result, names::TaskCapability};
use serde::Serialize;

use super::{
    leaf_executables::{self, LeafExecutable},
    protected_paths::AgentWriteProtectedPaths,
    scope::{CommandSandboxPermissions, CommandWithWorkingDirectory, ResolvedTaskPaths},
    write_targets::InferredWrittenPath,
};
use crate::{
    sandbox::{ProgramSearchPath, RootFilesystemMode},
    secrets,
    settings::{HttpsOrigin, TaskHarnessSettings},
    tasks::definition::{
        answer::{AgentProposedCommand, FileEdit, HarnessRepairResponse},
        file::{TaskDefinition, TaskNetworkOrigin},
        services::AllowedServiceManagerCommand,
    },
    util::{files, paths},
};

/// The maximum number of actions, and separately of edits, in one response.
const MAX_CHANGES: usize = 64;

/// An action that is within the bounds, resolved to the command to execute.
pub struct AuthorizedAgentCommand {
    pub command: CommandWithWorkingDirectory,
    /// Descriptions of the overwrites, moves and deletions inferred from the arguments.
    pub destructive_effects: Vec<String>,
    /// The canonical paths that the action would write, inferred from the arguments.
    pub written_paths: Vec<PathBuf>,
}

/// The intersection of the task's permissions and the harness's.
#[derive(Clone, Debug, Serialize)]
pub struct TaskAgentPermissions {
    /// The working directory of the owner's commands, and the default for an action.
    directory: PathBuf,
    paths: Vec<PathBuf>,
    origins: Vec<HttpsOrigin>,
    /// Additional read-only paths.
    readable: Vec<PathBuf>,
    executables: Vec<PathBuf>,
    capabilities: Vec<TaskCapability>,
    services: Vec<String>,
    #[serde(skip)]
    may_edit: bool,
    #[serde(skip)]
    guard: AgentWriteProtectedPaths,
    #[serde(skip)]
    hidden: Vec<PathBuf>,
    #[serde(skip)]
    home: PathBuf,
    #[serde(skip)]
    path: ProgramSearchPath,
}

impl TaskAgentPermissions {
    /// Intersects the permissions of `task` and `harness`. No path is protected yet. Blocking.
    pub fn from_task(
        task: &TaskDefinition,
        harness: &TaskHarnessSettings,
        scope: &ResolvedTaskPaths,
    ) -> Self {
        let (path, untrusted, task_roots) = (
            scope.search_path(),
            scope.untrusted_paths(),
            scope.writable_roots(),
        );
        let harness_roots =
            paths::resolve_writable_roots(harness.allow_path.iter().map(|path| &**path), untrusted);
        let intersection = task_roots
            .iter()
            .filter(|root| paths::is_path_under_any_root(root, &harness_roots))
            .chain(
                harness_roots
                    .iter()
                    .filter(|root| paths::is_path_under_any_root(root, task_roots)),
            );
        let mut paths: Vec<_> = intersection.cloned().collect();
        paths.sort();
        paths.dedup();
        let harness_path = ProgramSearchPath::new(harness.path.as_deref());
        let leaf_executables: Vec<_> = harness
            .allow_leaf_executable
            .iter()
            .filter_map(|name| harness_path.find_program(name))
            .collect();
        let executables = task
            .reach
            .executables
            .iter()
            .filter_map(|name| path.find_program(name));
        Self {
            executables: executables
                .filter(|program| {
                    leaf_executables
                        .iter()
                        .any(|leaf| is_same_program(leaf, program))
                })
                .collect(),
            origins: task
                .reach
                .origins
                .iter()
                .filter_map(TaskNetworkOrigin::as_https)
                .filter(|origin| harness.allow_origin.contains(origin))
                .cloned()
                .collect(),
            capabilities: harness
                .allow_capability
                .iter()
                .filter(|capability| !task.forbid.contains(capability))
                .copied()
                .collect(),
            services: task
                .reach
                .services
                .iter()
                .map(|name| name.trim_end_matches(".service").into())
                .collect(),
            readable: task.reach.read.clone(),
            may_edit: task.reach.edit && harness.allow_edit,
            guard: AgentWriteProtectedPaths::default(),
            hidden: scope.hidden_paths().into(),
            home: scope.home().into(),
            path: path.clone(),
            directory: task.directory.clone(),
            paths,
        }
    }

    #[must_use]
    pub fn with_protected_paths(self, guard: AgentWriteProtectedPaths) -> Self {
        Self { guard, ..self }
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    pub fn origins(&self) -> &[HttpsOrigin] {
        &self.origins
    }

    pub fn readable(&self) -> &[PathBuf] {
        &self.readable
    }

    pub fn executables(&self) -> &[PathBuf] {
        &self.executables
    }

    pub fn may_edit(&self) -> bool {
        self.may_edit
    }

    pub fn protected_paths(&self) -> &AgentWriteProtectedPaths {
        &self.guard
    }

    /// Refuses bounds within which no agent could change anything.
    pub fn check_permissions_allow_any_change(&self) -> Result<()> {
        let has_writable_paths = !self.paths.is_empty();
        let has_effects =
            has_writable_paths || !self.origins.is_empty() || !self.services.is_empty();
        if self.may_edit && has_writable_paths || !self.executables.is_empty() && has_effects {
            return Ok(());
        }
        Err(Error::action_required(
            "The agent is not started, because the task and the harness have no permissions in \
            common",
        )
        .with_hint("`harnessctl task check FILE` shows what each allows."))
    }

    /// Returns the sandbox permissions for an agent's edits and actions. Blocking.
    pub fn build_agent_sandbox_permissions(&self) -> CommandSandboxPermissions {
        CommandSandboxPermissions {
            writable: self.paths.clone(),
            readable: self
                .readable
                .iter()
                .cloned()
                .chain(self.guard.list_read_only_mountable_paths())
                .collect(),
            origins: self
                .origins
                .iter()
                .cloned()
                .map(TaskNetworkOrigin::Https)
                .collect(),
            view: RootFilesystemMode::Empty,
            guards_repositories: true,
            ..CommandSandboxPermissions::default()
        }
    }

    /// Makes an agent-supplied `path` absolute, using the task's directory and the home directory.
    pub fn to_absolute_path(&self, path: &Path) -> PathBuf {
        files::expand_to_absolute_path(path, &self.directory, &self.home)
    }

    /// Returns the allowed executable that is the same program as `program`.
    pub fn find_allowed_executable(&self, program: &Path) -> Option<&PathBuf> {
        self.executables
            .iter()
            .find(|allowed| is_same_program(allowed, program))
    }

    /// Rejects a `response` that reads, searches or edits files without permission.
    pub fn check_file_access_permitted(&self, response: &HarnessRepairResponse) -> Result<()> {
        if self.may_edit || !response.has_file_read_requests() && response.edits.is_empty() {
            return Ok(());
        }
        Err(Error::action_required(
            "The agent asked to read or edit files, which is not allowed by both the task and the \
            harness",
        )
        .with_hint("Set `reach.edit = true` in the task, and --allow-edit on the harness."))
    }

    /// Returns the edits with canonical paths, and the resolved actions. One denial rejects the
    /// whole `response`. Blocking.
    pub fn authorize_proposed_changes(
        &self,
        response: &HarnessRepairResponse,
    ) -> Result<(Vec<FileEdit>, Vec<AuthorizedAgentCommand>)> {
        self.check_file_access_permitted(response)?;
        if response.actions.len().max(response.edits.len()) > MAX_CHANGES {
            return Err(Error::failed(format!(
                "The harness proposed over {MAX_CHANGES} actions or edits"
            )));
        }
        let validate_edit = |(edit, number): (&FileEdit, usize)| {
            let path = paths::resolve_path_symlinks(&self.to_absolute_path(&edit.path));
            match self.check_agent_may_write_path(&path) {
                Ok(()) => Ok(FileEdit {
                    path,
                    ..edit.clone()
                }),
                Err(denial) => Err(Error::action_required(format!(
                    "Edit {number} is refused, so nothing was changed: {denial}"
                ))
                .with_hint("Repair it by hand, or widen the task and `harnessctl agent harness`.")),
            }
        };
        let validate_action = |(action, number): (&AgentProposedCommand, usize)| {
            self.authorize_agent_action(action).map_err(|denial| {
                let command = [&action.executable].into_iter().chain(&action.arguments);
                let command = shell_words::join(
                    command.map(|argument| secrets::redact_all_live_secrets(argument)),
                );
                let directory = self
                    .directory
                    .join(action.working_directory.clone().unwrap_or_default());
                Error::action_required(format!(
                    "Action {number} is refused, so none was run: {denial}"
                ))
                .with_hint(format!(
                    "If it is right, widen the task and `harnessctl agent harness`, or run it \
                     yourself in {}: {command}",
                    directory.display()
                ))
            })
        };
        let edits = response
            .edits
            .iter()
            .zip(1..)
            .map(validate_edit)
            .collect::<Result<_>>()?;
        Ok((
            edits,
            response
                .actions
                .iter()
                .zip(1..)
                .map(validate_action)
                .collect::<Result<_>>()?,
        ))
    }

    fn check_agent_may_write_path(&self, canonical_path: &Path) -> Result<(), String> {
        let is_git_directory = |directory: &Path| directory.ends_with(".git");
        let reason = if !paths::is_path_under_any_root(canonical_path, &self.paths) {
            "is not allowed by both the task and the harness"
        } else if paths::is_path_under_any_root(canonical_path, self.guard.paths()) {
            "belongs to the proof, or to a program that the run relies on"
        } else if paths::is_path_under_any_root(canonical_path, &self.hidden)
            || canonical_path.ancestors().any(is_git_directory)
        {
            "is one that no agent may change"
        } else if canonical_path
            .to_str()
            .is_none_or(|name| name.contains('\0'))
        {
            "is not valid UTF-8, or contains a NUL byte"
        } else {
            return Ok(());
        };
        Err(format!("the path {} {reason}", canonical_path.display()))
    }

    fn authorize_agent_action(
        &self,
        action: &AgentProposedCommand,
    ) -> Result<AuthorizedAgentCommand, String> {
        let executable = &action.executable;
        let expand_home = |argument: &String| match argument.strip_prefix("~/") {
            Some(rest) => self.home.join(rest).display().to_string(),
            None => argument.clone(),
        };
        let arguments = &Vec::from_iter(action.arguments.iter().map(expand_home));
        let argv = [std::slice::from_ref(executable), arguments].concat();
        if argv.iter().any(|argument| argument.contains('\0')) {
            return Err("an argument has a NUL byte".into());
        }
        self.check_action_capabilities_allowed(action, AllowedServiceManagerCommand::parse(&argv))?;
        let leaf = LeafExecutable::resolve_leaf_executable(executable, &self.path)
            .map_err(|reason| format!("the executable `{executable}` {reason}"))?;
        let program = self.find_allowed_executable(&leaf.program).ok_or_else(|| {
            format!("the executable `{executable}` is not allowed by both the task and the harness")
        })?;
        if let Some(option) = leaf.find_program_spawning_option(arguments) {
            return Err(format!(
                "the argument `{option}` makes {executable} run another program"
            ));
        }

        let directory = paths::resolve_path_symlinks(
            &self.to_absolute_path(
                action
                    .working_directory
                    .as_deref()
                    .unwrap_or(Path::new(".")),
            ),
        );
        let writes = leaf.infer_written_paths(arguments, &directory);
        let declared = action.paths.iter().map(|path| {
            let path = files::expand_to_absolute_path(path, &directory, &self.home);
            // The symlink may be the entry to replace, or the owner's alias for a path in the
            // reach.
            Some(paths::resolve_parent_symlinks(&path))
                .filter(|symlink| paths::is_path_under_any_root(symlink, &self.paths))
                .unwrap_or_else(|| paths::resolve_path_symlinks(&path))
        });
        let changed_directory = (directory != self.directory).then(|| directory.clone());
        let written = writes.iter().map(|write| write.path.clone());
        for path in declared.chain(changed_directory).chain(written) {
            self.check_agent_may_write_path(&path)?;
        }
        let urls = arguments
            .iter()
            .filter(|argument| argument.contains("://"))
            .map(|argument| {
                argument
                    .split_once('=')
                    .filter(|_| argument.starts_with('-'))
                    .map_or(argument.as_str(), |(_, url)| url)
            });
        let urls = urls
            .filter(|argument| url::Url::parse(argument).is_ok_and(|url| url.has_host()))
            .chain(action.origins.iter().map(String::as_str));
        if let Some(url) = { urls }.find(|url| {
            !self
                .origins
                .iter()
                .any(|origin| origin.is_origin_of_url(url))
        }) {
            return Err(format!(
                "the origin of {url} is not allowed by both the task and the harness"
            ));
        }
        let arguments = match leaf.manager {
            Some(manager) => manager
                .harden_package_manager_arguments(arguments, &self.origins)
                .map_err(|argument| {
                    format!("with `{argument}`, {executable} may run package code")
                })?,
            None => arguments.clone(),
        };
        let describe_effect = |InferredWrittenPath { path, effect: does }| {
            let kind = if path.symlink_metadata().ok()?.is_dir() {
                "what is in "
            } else {
                ""
            };
            Some(format!("It {} {kind}{}", does?, path.display()))
        };
        Ok(AuthorizedAgentCommand {
            command: CommandWithWorkingDirectory {
                argv: [vec![program.display().to_string()], arguments].concat(),
                directory,
            },
            written_paths: writes.iter().map(|write| write.path.clone()).collect(),
            destructive_effects: writes.into_iter().filter_map(describe_effect).collect(),
        })
    }

    fn check_action_capabilities_allowed(
        &self,
        action: &AgentProposedCommand,
        service_command: Option<AllowedServiceManagerCommand>,
    ) -> Result<(), String> {
        if leaf_executables::is_privilege_elevation_program(&action.executable) {
            return Err(format!(
                "`{}` needs the capability elevation, which always goes to a human",
                action.executable
            ));
        }
        if let Some(AllowedServiceManagerCommand { service, .. }) = service_command
            .as_ref()
            .filter(|command| !self.services.iter().any(|name| name == command.service))
        {
            return Err(format!(
                "the service `{service}` is not in the task's reach"
            ));
        }
        let required = [
            action.capabilities.clone(),
            leaf_executables::infer_command_capabilities(&action.executable, &action.arguments),
        ]
        .concat();
        if let Some(denied) = required
            .iter()
            .find(|capability| !self.capabilities.contains(capability))
        {
            return Err(format!(
                "the capability {denied} is not allowed by both the task and the harness"
            ));
        }
        if let Some(granted) = required
            .iter()
            .find(|&&capability| capability != TaskCapability::Restart || service_command.is_none())
        {
            return Err(format!(
                "the capability {granted} is allowed, but harnessd only restarts a named user \
                 service"
            ));
        }
        Ok(())
    }
}

/// Also compares the file names, because a multi-call binary implements many programs.
fn is_same_program(left: &Path, right: &Path) -> bool {
    left.file_name() == right.file_name()
        && paths::resolve_path_symlinks(left) == paths::resolve_path_symlinks(right)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RESPONSE_JSON: &str = concat!(
        r#"{"summary":"s","edits":[{"path":"~/e","old":null,"new":""}],"actions":["#,
        r#"{"executable":"cp","arguments":["a","d","--x=https://packages.example/b"],"#,
        r#""workingDirectory":"/srv/none/a","paths":["b/../c"],"#,
        r#""origins":["https://packages.example"],"capabilities":[]}]}"#,
    );

    fn parse_and_authorize_response(
        response: &[u8],
    ) -> Option<(HarnessRepairResponse, Vec<AuthorizedAgentCommand>)> {
        let path = ProgramSearchPath::new(Some(""));
        let origins = vec!["https://packages.example".to_owned().try_into().unwrap()];
        let bounds = TaskAgentPermissions {
            directory: "/srv/none".into(),
            paths: vec!["/srv/none".into()],
            origins,
            executables: vec![path.find_program("cp")?],
            capabilities: vec![],
            services: vec![],
            readable: vec![],
            may_edit: true,
            guard: AgentWriteProtectedPaths::from_paths(vec!["/srv/none/a/proof".into()]),
            hidden: vec!["/srv/none/.ssh".into()],
            home: "/srv/none".into(),
            path,
        };
        let response = serde_json::from_slice(response).ok()?;
        bounds
            .authorize_proposed_changes(&response)
            .ok()
            .map(|(_, actions)| (response, actions))
    }

    #[test]
    fn bounds_reject_each_single_violation() {
        assert!(parse_and_authorize_response(RESPONSE_JSON.as_bytes()).is_some());
        let changes = [
            ("\"cp\"", "\"mv\""),
            ("b/../c", "b/../../../c"),
            ("b/../c", "proof"),
            ("\"d\"", "\"/tmp/d\""),
            ("\"d\"", "\"proof\""),
            ("~/e", "~/../e"),
            ("~/e", "~/.ssh/e"),
            ("~/e", "a/proof"),
            ("~/e", ".git/config"),
            ("none/a", "nonesuch"),
            (".example/b", ".example:8/b"),
            ("[]}", "[\"restart\"]}"),
        ];
        for (old, new) in changes {
            assert!(
                parse_and_authorize_response(RESPONSE_JSON.replace(old, new).as_bytes()).is_none(),
                "{new}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_proposals(bytes in crate::testing::mutate_bytes(RESPONSE_JSON.into())) {
            let (response, commands) = crate::testing::require_accepted(parse_and_authorize_response(&bytes))?;
            for (action, AuthorizedAgentCommand { command, .. }) in response.actions.iter().zip(&commands) {
                prop_assert!(command.argv[0].ends_with("/cp") && action.capabilities.is_empty());
                prop_assert!(
                   action.working_directory.is_none() || command.directory.starts_with("/srv/none")
                );
            }
        }
    }
}
