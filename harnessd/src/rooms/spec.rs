//! An agent's configuration, and the subset on which one room's process depends.

use std::{path::PathBuf, sync::Arc};

use harness_proto::{
    Error, Result,
    names::{MachinePolicy, PermissionMode, ScopeMode},
};

use super::{AgentHubContext, resolved_isolation::IsolationCache};
use crate::{
    adapters::{
        AdapterInfo, ModelAccount, {self},
    },
    domain::{
        ids::{AgentId, RoomId},
        policy,
        scope::{ScopeId, ThreadKey},
        token_usage::DailyTokenLimits,
        turn::Turn,
    },
    forge::{ForgeTarget, TOKEN_VARIABLE},
    sandbox::{
        ConfiguredHostDirectories, HostContext, ProgramSearchPath, {self},
    },
    settings::{AgentSettings, EnvVariableStore},
    store::Journal,
    util::env::EnvVariableMap,
    workspace::AgentWorkspace,
};

/// An agent's effective configuration.
#[derive(Clone)]
pub struct AgentConfig {
    pub agent: AgentId,
    pub settings: AgentSettings,
    pub policy: MachinePolicy,
    pub workspace: AgentWorkspace,
    pub source: AgentHubContext,
    pub variables: EnvVariableStore,
    pub host_paths: ConfiguredHostDirectories,
    /// The owner's PATH, without the directories that a room or a task can write.
    pub trusted_path: ProgramSearchPath,
    pub isolation_cache: Arc<IsolationCache>,
}

#[derive(Clone, PartialEq)]
pub struct ConfiguredRepository {
    /// `None` for the agent's setting.
    pub room: Option<RoomId>,
    pub source: crate::settings::RepoSource,
    pub base: Option<String>,
    pub can_push: bool,
}

/// All inputs of a room's process. When the spec changes, the process is replaced.
#[derive(Clone, PartialEq)]
pub struct RoomSpec {
    pub agent: AgentId,
    pub room: RoomId,
    pub thread: Option<ThreadKey>,
    /// The settings with the room's overrides applied, and `permissions` capped by the policy.
    pub settings: AgentSettings,
    pub workspace: AgentWorkspace,
    pub source: AgentHubContext,
    pub variables: EnvVariableMap,
    /// The variables that a header references. Only the gateway receives these.
    pub header_variables: EnvVariableMap,
    /// `None` if the room has no forge. Only the daemon uses the token.
    pub forge: Option<Result<ForgeTarget>>,
    /// The variables stored for `local`, whose model credentials are the default for all agents.
    pub machine_variables: EnvVariableMap,
    pub host_paths: ConfiguredHostDirectories,
    pub trusted_path: ProgramSearchPath,
}

impl AgentConfig {
    pub fn build_room_spec(&self, room: &RoomId) -> RoomSpec {
        let mut settings = self.settings.resolve_for_room(room);
        settings.permissions =
            policy::cap_permissions_by_machine_policy(self.policy, settings.permissions);
        self.source.set_default_hub_access(room, &mut settings);
        // Each turn carries the token limits, so a change of limit does not replace the process.
        settings.daily_tokens = None;
        self.settings.merge_added_hosts(room, &mut settings);
        settings.mcp_servers = self
            .settings
            .mcp_servers
            .clone()
            .into_iter()
            .chain(settings.mcp_servers)
            .collect();
        let services = self.settings.services.clone().into_iter();
        settings.services = services.chain(settings.services).collect();
        let header_variable_names = self.settings.list_header_variable_names();
        let stored = self
            .variables
            .build_room_env_variables(&self.agent, Some(room))
            .into_iter();
        let (header_variables, mut variables): (EnvVariableMap, EnvVariableMap) =
            stored.partition(|(name, _)| header_variable_names.contains(&name.as_str()));
        if self.has_any_forge() {
            variables.remove(TOKEN_VARIABLE);
        }
        RoomSpec {
            forge: self.resolve_forge_target(room, &settings),
            agent: self.agent.clone(),
            room: room.clone(),
            thread: None,
            settings,
            workspace: self.workspace.clone(),
            source: self.source.clone(),
            variables,
            header_variables,
            machine_variables: self
                .variables
                .build_room_env_variables(&AgentId::local(), None),
            host_paths: self.host_paths.clone(),
            trusted_path: self.trusted_path.clone(),
        }
    }

    /// A thread has the settings, variables and hub access of the thread's room.
    pub fn build_scope_spec(&self, scope: &ScopeId) -> RoomSpec {
        RoomSpec {
            thread: scope.thread.clone(),
            ..self.build_room_spec(&scope.room)
        }
    }

    /// Returns the scope that serves `turn`. An existing conversation keeps the current directory,
    /// whatever `--scope` is now. Does no I/O.
    pub fn resolve_turn_scope(&self, journal: &Journal, turn: &Turn) -> ScopeId {
        let room_scope = ScopeId::from(turn.room.clone());
        let Some(thread_id) = &turn.thread else {
            return room_scope;
        };
        let thread_scope = self.resolve_thread_scope(journal, &turn.room, thread_id);
        let is_in_room_directory = || {
            let directory = self
                .workspace
                .room_directory(&room_scope)
                .display()
                .to_string();
            journal.has_session_in_directory(&self.agent, &turn.session_key, &directory)
        };
        if self.workspace.get_thread_record(&thread_scope).is_some()
            || self.get_scope_mode(&turn.room) == ScopeMode::Thread && !is_in_room_directory()
        {
            thread_scope
        } else {
            room_scope
        }
    }

    /// The key of a new thread is a digest if the plain key would name the branch of the existing
    /// room `ROOM--THREAD`.
    fn resolve_thread_scope(&self, journal: &Journal, room: &RoomId, thread_id: &str) -> ScopeId {
        let [plain, digest] =
            [ThreadKey::from_thread_id, ThreadKey::from_thread_id_digest].map(|create_key| {
                ScopeId {
                    room: room.clone(),
                    thread: Some(create_key(thread_id)),
                }
            });
        let is_recorded = |scope| self.workspace.get_thread_record(scope).is_some();
        let has_conflict = plain
            .format_branch_name("")
            .parse()
            .is_ok_and(|other: ScopeId| {
                journal
                    .get_last_turn_timestamp_ms(&self.agent, &other)
                    .is_some()
            });
        match !is_recorded(&plain) && (has_conflict || is_recorded(&digest)) {
            true => digest,
            false => plain,
        }
    }

    pub fn get_scope_mode(&self, room: &RoomId) -> ScopeMode {
        let settings = self.settings.resolve_for_room(room);
        settings.scope.unwrap_or(match settings.repo {
            Some(_) => ScopeMode::Thread,
            None => ScopeMode::Room,
        })
    }

    pub fn get_token_limits(&self, room: &RoomId) -> DailyTokenLimits {
        let settings = &self.settings;
        DailyTokenLimits {
            agent: settings.daily_tokens,
            room: settings
                .rooms
                .get(room)
                .and_then(|overrides| overrides.daily_tokens?),
            sender: settings.sender_daily_tokens,
        }
    }

    pub fn is_sender_an_owner(&self, sender_id: &str) -> bool {
        !sender_id.is_empty() && self.settings.owner.iter().any(|owner| owner == sender_id)
    }

    /// Builds the spec of a room that has no overrides.
    pub fn build_default_room_spec(&self) -> RoomSpec {
        self.build_room_spec(&RoomId::for_self_test())
    }

    /// Lists the agent's repository, and then that of each room whose use of a repository differs.
    pub fn list_repositories(&self) -> Vec<ConfiguredRepository> {
        let describe = |room: Option<&RoomId>| {
            let room_settings = room.map(|room| self.settings.resolve_for_room(room));
            let settings = room_settings.as_ref().unwrap_or(&self.settings);
            let can_write = self.get_effective_permission_mode(room) >= PermissionMode::Ask;
            Some(ConfiguredRepository {
                room: None,
                source: settings.repo.clone()?,
                base: settings.base.as_ref().map(|base| base.0.clone()),
                can_push: settings.push && can_write,
            })
        };
        let default = describe(None);
        let overrides = self.settings.rooms.keys().filter_map(|room| {
            let repository = describe(Some(room)).filter(|own| Some(own) != default.as_ref())?;
            Some(ConfiguredRepository {
                room: Some(room.clone()),
                ..repository
            })
        });
        default.iter().cloned().chain(overrides).collect()
    }

    /// Returns the effective permissions of `room`, or of the agent if `room` is `None`.
    pub fn get_effective_permission_mode(&self, room: Option<&RoomId>) -> PermissionMode {
        let room_permissions = room.and_then(|room| self.settings.rooms.get(room)?.permissions);
        let capped = policy::cap_permissions_by_machine_policy(
            self.policy,
            room_permissions.unwrap_or(self.settings.permissions),
        );
        self.isolation_cache
            .get_cached_isolation()
            .map_or(capped, |isolation| {
                isolation.cap_permissions_on_isolation_fallback(capped)
            })
    }
}

impl RoomSpec {
    pub fn get_adapter_info(&self) -> &'static AdapterInfo {
        adapters::get_adapter_driver(self.settings.adapter).get_adapter_info()
    }

    pub fn get_room_directory(&self) -> PathBuf {
        self.workspace.room_directory(&self.get_scope())
    }

    pub fn get_scope(&self) -> ScopeId {
        ScopeId {
            room: self.room.clone(),
            thread: self.thread.clone(),
        }
    }

    /// Returns the name of the branch that the scope's checkout starts on.
    pub fn get_branch_name(&self) -> String {
        self.get_scope()
            .format_branch_name(self.settings.branch_prefix.as_str())
    }

    pub fn get_program_search_path(&self) -> ProgramSearchPath {
        ProgramSearchPath::new(self.settings.path.as_deref())
    }

    /// Returns the adapter's argv, which is never empty.
    pub fn build_adapter_argv(&self) -> Result<Vec<String>> {
        adapters::resolve_adapter_argv(&self.settings)
    }

    /// Returns the paths, relative to the working directory, from which the adapter would run
    /// programs without the required approval.
    pub fn get_unapproved_autorun_paths(&self) -> &'static [&'static str] {
        match self.settings.permissions {
            PermissionMode::Auto => &[],
            _ => adapters::get_adapter_driver(self.settings.adapter)
                .list_autoloaded_config_paths(self.has_mcp_servers()),
        }
    }

    /// Fails if the permissions are `ask` and the adapter cannot be made to request approval.
    pub fn check_adapter_supports_approval(&self) -> Result<()> {
        let settings = &self.settings;
        if settings.permissions != PermissionMode::Ask
            || settings.adapter_asks
            || self
                .get_adapter_info()
                .get_per_room_state_layout()
                .is_some()
        {
            return Ok(());
        }
        let cause = format!(
            "Changes must wait for the owner here, and harnessd cannot make the {} adapter ask \
             first",
            settings.adapter
        );
        Err(Error::action_required(cause).with_hint(
            "If the adapter is configured to request approval, the owner can declare that with \
             `harnessctl start --adapter-asks`. Otherwise use --permissions safe.",
        ))
    }

    /// Finds the adapter's executable on the host.
    pub fn find_adapter_executable(&self) -> Result<PathBuf> {
        let name = &self.build_adapter_argv()?[0];
        self.get_program_search_path()
            .find_program(name)
            .ok_or_else(|| {
                let is_default_command =
                    self.get_adapter_info().command.first() == Some(&name.as_str());
                let install = if is_default_command {
                    self.get_adapter_info().install_hint
                } else {
                    "Install it, or correct --command."
                };
                let cause = format!(
                    "The adapter `{name}` is not installed on the machine that runs harnessd"
                );
                Error::action_required(cause).with_hint(format!(
                    "{install} If it is installed, run `harnessctl start` from a shell that has it \
                 on its PATH."
                ))
            })
    }

    /// Reads the version of the npm package that contains the adapter, if that package is the
    /// vendor's.
    pub fn read_adapter_version(&self) -> Option<String> {
        let (name, _) = self.get_adapter_info().package?.rsplit_once('@')?;
        sandbox::read_npm_package_version(&self.find_adapter_executable().ok()?, name)
    }

    pub fn build_model_account(&self, host: &Arc<HostContext>) -> Result<ModelAccount> {
        let has_own_credential = self
            .get_adapter_info()
            .list_api_key_variables()
            .any(|key| self.variables.contains_key(key));
        let mut stored = self.machine_variables.clone();
        stored.retain(|name, _| {
            self.get_adapter_info()
                .list_api_key_variables()
                .any(|key| key == name)
                && !has_own_credential
        });
        stored.extend(self.variables.clone());
        let settings = &self.settings;
        let program = &self.build_adapter_argv()?[0];
        ModelAccount::new(
            settings.adapter,
            &stored,
            (settings.model_url.as_ref(), settings.model.as_deref()),
            program,
            self.trusted_path.clone(),
            host,
        )
        .map(|account| account.with_allowed_fields(&settings.allow_model_field))
    }

    /// Returns the model credential, or `None` if harnessd cannot determine whether one exists.
    pub async fn find_model_credential(
        &self,
        host: &Arc<HostContext>,
    ) -> Result<Option<adapters::ModelCredential>> {
        let info = self.get_adapter_info();
        let Some(account) = self.build_model_account(host).ok().filter(|account| {
            info.get_per_room_state_layout().is_some() && !account.has_keyless_or_unknown_provider()
        }) else {
            return Ok(None);
        };
        let create_missing_error = || {
            Error::failed(format!("There is no {} login", self.settings.adapter))
                .with_hint(info.login_hint)
        };
        account
            .read_credential()
            .await?
            .ok_or_else(create_missing_error)
            .map(Some)
    }

    /// Whether a process that has this spec must be replaced for `next`. A gateway reads the added
    /// hosts while running, so only the removal of such a host needs a new process.
    pub fn requires_restart_for(&self, next: &Self) -> bool {
        let mut comparable = next.clone();
        comparable
            .settings
            .extra_host
            .clone_from(&self.settings.extra_host);
        comparable
            .settings
            .public_host
            .clone_from(&self.settings.public_host);
        *self != comparable || self.is_access_reduced_by(next)
    }

    /// Whether the agent can run a shell command, with or without an approval.
    pub fn has_shell(&self) -> bool {
        match self.settings.permissions {
            PermissionMode::Auto => true,
            PermissionMode::Ask => !self.get_adapter_info().asks_only_for_sandbox_escalation,
            PermissionMode::Safe | PermissionMode::Deny => false,
        }
    }

    /// Whether `next` revokes any access that this spec grants, in which case a running turn must
    /// stop.
    pub fn is_access_reduced_by(&self, next: &Self) -> bool {
        self.settings.is_narrowed_by(&next.settings)
            || matches!((&self.forge, &next.forge), (Some(Ok(_)), Some(Err(_))))
            || !self
                .variables
                .keys()
                .all(|name| next.variables.contains_key(name))
    }
}
