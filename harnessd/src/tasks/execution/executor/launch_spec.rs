//! Builds the launch spec of a task's sandboxed command.

use std::path::{Path, PathBuf};

use harness_proto::{Error, Result};
use tokio::net::TcpStream;

use super::TaskCommandExecutor;
use crate::{
    gateway::EgressPolicy,
    launch::{LaunchSpec, PathGrant, SandboxFilesystemSpec, SandboxGatewayConfig},
    sandbox::{PathAccess, RootFilesystemMode, launcher::overlay::MountSubstitutions},
    tasks::{
        authorization::scope::{CommandSandboxPermissions, CommandWithWorkingDirectory},
        definition::file::TaskNetworkOrigin,
    },
    util::{
        env::{EnvVariableMap, read_daemon_environment_variables},
        files::TempDirectory,
        paths,
    },
};

impl TaskCommandExecutor {
    /// Like [`Self::prepare_sandbox_launch_spec`], with the task's variables and a new temporary
    /// directory.
    pub(super) async fn prepare_task_command_launch_spec(
        &self,
        command: &CommandWithWorkingDirectory,
        confinement: &CommandSandboxPermissions,
    ) -> Result<(LaunchSpec, TempDirectory)> {
        let temporary_directory = self.create_temporary_directory().await?;
        let mut launch_spec = self
            .prepare_sandbox_launch_spec(command, temporary_directory.path(), confinement)
            .await?;
        let task_env = self
            .plan
            .task
            .env
            .iter()
            .filter(|(name, _)| *name != "PATH");
        launch_spec.env.insert(
            "TMPDIR".into(),
            temporary_directory.path().display().to_string(),
        );
        launch_spec.env.extend(confinement.env.clone());
        launch_spec
            .env
            .extend(task_env.map(|(name, value)| (name.clone(), value.clone())));
        launch_spec.umask = Some(self.plan.umask);
        // The gateway would accept a connection to a forwarded port even if nothing listens there.
        for origin in &confinement.origins {
            if let (TaskNetworkOrigin::Loopback(port), Some(network)) =
                (origin, &mut launch_spec.network)
                && TcpStream::connect(("localhost", *port)).await.is_err()
            {
                let allowed = &mut network.egress_policy.allowed_destinations;
                allowed.retain(|allowed| Some(allowed) != origin.to_network_destination().as_ref());
            }
        }
        Ok((launch_spec, temporary_directory))
    }

    /// Builds the launch spec of `command` under `confinement`, with `temporary_directory` as
    /// `HOME`.
    pub async fn prepare_sandbox_launch_spec(
        &self,
        command: &CommandWithWorkingDirectory,
        temporary_directory: &Path,
        confinement: &CommandSandboxPermissions,
    ) -> Result<LaunchSpec> {
        let (command, confinement) = (command.clone(), confinement.clone());
        let temporary_directory = temporary_directory.to_owned();
        self.run_blocking(move |executor| {
            executor.build_sandbox_launch_spec(command, temporary_directory, confinement)
        })
        .await
    }

    fn build_sandbox_launch_spec(
        &self,
        command: CommandWithWorkingDirectory,
        temporary_directory: PathBuf,
        confinement: CommandSandboxPermissions,
    ) -> Result<LaunchSpec> {
        let scope = &self.scope;
        let mut env: EnvVariableMap =
            read_daemon_environment_variables(|name| name == "LANG" || name == "TZ");
        env.insert("HOME".into(), temporary_directory.display().to_string());
        let mut grants = self.list_sandbox_path_grants(&command, &confinement);
        grants.push(PathGrant::Managed(temporary_directory, PathAccess::Write));

        let allowed = confinement
            .origins
            .iter()
            .filter_map(TaskNetworkOrigin::to_network_destination);
        Ok(LaunchSpec {
            sandbox: self.sandbox.clone()?,
            argv: command.argv,
            working_directory: command.directory,
            mounts: SandboxFilesystemSpec {
                hidden_paths: scope.hidden_paths().into(),
                untrusted_directories: scope.untrusted_paths().into(),
                root_mode: confinement.view,
                grants,
                substitutions: MountSubstitutions::new(
                    confinement.sources.clone(),
                    scope.hidden_paths().into(),
                ),
                search_path: Some(scope.search_path().clone()),
                stored_env: scope.variables().clone(),
            },
            env,
            umask: None,
            network: Some(SandboxGatewayConfig {
                is_isolated: true,
                egress_policy: EgressPolicy {
                    allows_public_web: false,
                    allowed_destinations: allowed.collect(),
                    extension: None,
                },
                services: Vec::new(),
            }),
            stderr: None,
        })
    }

    fn list_sandbox_path_grants(
        &self,
        command: &CommandWithWorkingDirectory,
        confinement: &CommandSandboxPermissions,
    ) -> Vec<PathGrant> {
        let writable = confinement
            .writable
            .iter()
            .map(|path| (path, PathAccess::Write));
        let readable = confinement
            .readable
            .iter()
            .map(|path| (path, PathAccess::Read));
        let to_grant = |(path, access): (&PathBuf, _)| PathGrant::Configured {
            path: path.clone(),
            access,
            is_protected: confinement.guards_repositories,
            missing_error: Error::action_required(format!(
                "{} is missing, or is reached by a link that a room or task could have made",
                path.display()
            ))
            .with_hint("Inspect the path, and set its real path in the task."),
        };
        let mut grants: Vec<_> = writable
            .chain(readable)
            .filter(|(path, _)| {
                !paths::is_path_under_any_root(
                    &paths::resolve_path_symlinks(path),
                    self.scope.hidden_paths(),
                )
            })
            .map(to_grant)
            .collect();
        // The unresolved `reach.paths`, so that the symlinks in each path work inside the sandbox.
        grants.extend(
            self.plan
                .task
                .reach
                .paths
                .iter()
                .cloned()
                .map(PathGrant::Symlinks),
        );
        let private = confinement.private.iter().cloned();
        grants.extend(private.map(|path| PathGrant::Managed(path, PathAccess::Write)));
        let program = match &command.argv[0] {
            absolute if absolute.starts_with('/') => Some(absolute.into()),
            name => self.scope.search_path().find_program(name),
        };
        // The owner may name a symlink in the reach to an external program, such as
        // `.venv/bin/python`.
        let target = program
            .iter()
            .filter(|_| confinement.view == RootFilesystemMode::HostReadOnly)
            .filter_map(|symlink: &PathBuf| {
                which::which(paths::resolve_path_symlinks(symlink)).ok()
            });
        grants.extend(target.chain(program.clone()).map(PathGrant::Program));
        grants
    }
}
