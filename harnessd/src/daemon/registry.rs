//! The active settings, and the agents built from the settings and pairings.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use harness_proto::{Error, Result, app_paths::AppPaths};
use tokio::sync::watch;

use super::{AgentSelector, validation};
use crate::{
    agent::{AgentHandle, PublicHostEditor},
    domain::ids::{AgentId, RoomId},
    hub::{AgentPairingCredentials, HubClient},
    migration,
    rooms::{AgentConfig, AgentHubContext, SharedRoomServices},
    sandbox::{CREDENTIAL_DIRECTORY_VARIABLES, ConfiguredHostDirectories},
    settings::{AddedHostList, DaemonSettings, EditableSettingsDocument, EnvVariableStore},
    store::AgentServeState,
    tasks::MachineTaskSettings,
    util::{log, mailbox::ActorMailbox, net::NetworkDestination},
    workspace::AgentWorkspace,
};

pub struct AgentRegistry {
    services: Arc<SharedRoomServices>,
    hub_client: Arc<HubClient>,
    mailbox: ActorMailbox<Self>,
    pub settings: Arc<DaemonSettings>,
    pub variables: EnvVariableStore,
    pairings: BTreeMap<AgentId, Result<AgentPairingCredentials>>,
    /// One for each pairing, and `local`.
    agents: BTreeMap<AgentId, AgentHandle>,
    /// The states of agents that have not been created yet, or whose pairing file was removed.
    serve_states: HashMap<String, AgentServeState>,
    pub task_settings: watch::Sender<MachineTaskSettings>,
}

impl PublicHostEditor for ActorMailbox<AgentRegistry> {
    fn add_public_host(
        &self,
        agent: AgentId,
        room: RoomId,
        destination: NetworkDestination,
    ) -> BoxFuture<'_, Result<()>> {
        let edit = self.call_actor(move |registry| {
            registry.edit_and_save_settings(|draft| {
                draft.add_room_host((&agent, &room), AddedHostList::Public, &destination)
            })
        });
        Box::pin(async { edit.await? })
    }
}

impl AgentRegistry {
    pub fn new(
        services: Arc<SharedRoomServices>,
        hub_client: Arc<HubClient>,
        mailbox: ActorMailbox<Self>,
        settings: DaemonSettings,
        variables: EnvVariableStore,
        serve_states: HashMap<String, AgentServeState>,
    ) -> Result<Self> {
        validation::validate_settings(&settings, &services.host)?;
        let mut registry = Self {
            services,
            hub_client,
            mailbox,
            settings: Arc::new(settings),
            variables,
            pairings: BTreeMap::new(),
            agents: BTreeMap::new(),
            serve_states,
            task_settings: watch::Sender::default(),
        };
        registry.reload_pairings().map(|()| registry)
    }

    pub fn list_all_agents(&self) -> Vec<AgentHandle> {
        self.agents.values().cloned().collect()
    }

    /// Returns the agents that a listing shows. `local` is included if configured or used, or if no
    /// agent is paired.
    pub fn list_visible_agents(&self) -> Vec<AgentHandle> {
        let is_in_use = |agent: &AgentHandle| {
            self.pairings.is_empty()
                || self.settings.agents.contains_key(&agent.id)
                || agent.get_config().workspace.root().exists()
        };
        self.list_all_agents()
            .into_iter()
            .filter(|agent| !agent.id.is_local() || is_in_use(agent))
            .collect()
    }

    pub fn find_agent(&self, selector: &AgentSelector) -> Result<AgentHandle> {
        let has_name = |id: &AgentId, name: &String| {
            let settings = self.settings.agents.get(id);
            id.as_str() == name
                || settings.is_some_and(|agent_settings| agent_settings.name.as_ref() == Some(name))
        };
        let is_selected = |agent: &&AgentHandle| match selector {
            AgentSelector::Unspecified => agent.id.is_local() == self.pairings.is_empty(),
            AgentSelector::Named(name) => has_name(&agent.id, name),
        };
        let list_ids = || Vec::from_iter(self.agents.keys().map(AgentId::as_str)).join(", ");
        let selected: Vec<_> = self.agents.values().filter(is_selected).collect();
        match (&selected[..], selector) {
            (&[agent], _) => Ok(agent.clone()),
            ([], AgentSelector::Named(name)) => {
                Err(Error::invalid_usage(format!("There is no agent `{name}`"))
                    .with_hint(format!("Use one of: {}.", list_ids())))
            }
            _ => Err(Error::invalid_usage("Several agents are paired")
                .with_hint(format!("Name one with --agent: {}.", list_ids()))),
        }
    }

    /// Returns the validated draft and settings that result from `update`, without saving.
    pub fn build_validated_settings_draft(
        &self,
        update: impl FnOnce(&mut EditableSettingsDocument) -> Result<()>,
    ) -> Result<(EditableSettingsDocument, DaemonSettings)> {
        let mut draft = EditableSettingsDocument::from_file(self.get_app_paths().settings_file())?;
        update(&mut draft)?;
        let settings = draft.parse_settings()?;
        validation::validate_settings(&settings, &self.services.host).map(|()| (draft, settings))
    }

    /// Applies `update` to the settings file and activates the result, including manual edits. An
    /// invalid update has no effect.
    pub fn edit_and_save_settings(
        &mut self,
        update: impl FnOnce(&mut EditableSettingsDocument) -> Result<()>,
    ) -> Result<()> {
        let (draft, settings) = self.build_validated_settings_draft(update)?;
        draft.save_to_file()?;
        self.settings = Arc::new(settings);
        self.reconcile_agents();
        Ok(())
    }

    pub fn reload_settings(&mut self) -> Result<()> {
        self.settings = Arc::new(self.build_validated_settings_draft(|_| Ok(()))?.1);
        self.reload_pairings()
    }

    pub fn reload_pairings(&mut self) -> Result<()> {
        let result =
            AgentPairingCredentials::load_all_pairings(&self.get_app_paths().pairings_directory())
                .map(|pairings| self.pairings = pairings);
        self.reconcile_agents();
        result
    }

    /// Reconciles every agent, and the limits of tasks, with the settings, variables and pairings.
    pub fn reconcile_agents(&mut self) {
        for (id, agent) in self.agents.extract_if(.., |id, _| {
            !id.is_local() && !self.pairings.contains_key(id)
        }) {
            self.serve_states
                .insert(id.to_string(), agent.get_serve_state());
            tokio::spawn(async move { agent.shut_down(async {}).await });
        }
        for id in self.list_agent_ids() {
            let config = self.build_agent_config(&id, &self.settings);
            config.clear_outdated_conditions(&self.services.journal);
            let pairing = self.pairings.get(&id).cloned();
            let existing_agent = self.agents.get(&id);
            let serve_state = match existing_agent {
                Some(agent) => agent.get_serve_state(),
                None => match self.serve_states.remove(id.as_str()) {
                    Some(stored_state) => stored_state,
                    None if id.is_local() => AgentServeState::Started,
                    None => AgentServeState::Stopped,
                },
            };
            // The Node bridge may still be serving the workspace of a stopped agent.
            if serve_state != AgentServeState::Stopped {
                migration::migrate_workspace(&config.workspace).unwrap_or_else(log::warn);
            }
            if let Some(agent) = existing_agent {
                agent.apply_config_and_pairing(config, pairing);
                continue;
            }
            self.agents.insert(
                id,
                AgentHandle::spawn(
                    self.services.clone(),
                    self.hub_client.clone(),
                    Arc::new(self.mailbox.clone()),
                    config,
                    pairing,
                    serve_state,
                ),
            );
        }
        self.task_settings.send_replace(MachineTaskSettings {
            policy: self.settings.policy,
            harness: self.settings.harness.clone(),
            variables: self.collect_task_harness_environment(),
            host_paths: self.build_host_paths(&self.settings),
        });
    }

    /// Returns the variables of the first agent that has a key for the harness, overridden by the
    /// variables of `local`.
    fn collect_task_harness_environment(&self) -> crate::util::env::EnvVariableMap {
        let harness = self.settings.harness.as_ref();
        let is_key = |name: &str| {
            harness.is_some_and(|harness| {
                crate::adapters::get_adapter_driver(harness.kind)
                    .get_adapter_info()
                    .list_api_key_variables()
                    .any(|key| key == name)
            })
        };
        let agent_variables = self.variables.as_slice().iter();
        let agent_variables = agent_variables
            .filter(|stored| stored.scope.room.is_none() && !stored.scope.agent.is_local());
        let preferred_variable = agent_variables.min_by_key(|variable| !is_key(&variable.name));
        let owners = preferred_variable
            .map(|variable| variable.scope.agent.clone())
            .into_iter()
            .chain([AgentId::local()]);
        owners
            .flat_map(|agent| self.variables.build_room_env_variables(&agent, None))
            .collect()
    }

    pub fn build_agent_config(
        &self,
        id: &AgentId,
        global_settings: &DaemonSettings,
    ) -> AgentConfig {
        let settings = global_settings.get_agent_settings(id);
        let host_paths = self.build_host_paths(global_settings);
        let mut config = AgentConfig {
            agent: id.clone(),
            policy: global_settings.policy,
            workspace: AgentWorkspace::new(&validation::resolve_workspace_path(
                id,
                &settings,
                self.get_app_paths(),
            )),
            source: AgentHubContext::default(),
            variables: self.variables.clone(),
            trusted_path: host_paths.build_trusted_search_path(settings.path.as_deref()),
            host_paths,
            isolation_cache: Arc::default(),
            settings,
        };
        if let Some(existing_agent) = self.agents.get(id) {
            config.reuse_isolation_cache(&existing_agent.get_config());
        }
        config
    }

    pub fn build_host_paths(&self, settings: &DaemonSettings) -> ConfiguredHostDirectories {
        let credential_directory_variables =
            self.variables.as_slice().iter().filter(|variable| {
                CREDENTIAL_DIRECTORY_VARIABLES.contains(&variable.name.as_str())
            });
        ConfiguredHostDirectories {
            credential_directories: credential_directory_variables
                .map(|variable| variable.to_env_entry().1.into())
                .collect(),
            ..validation::build_host_paths_from_settings(settings, self.get_app_paths())
        }
    }

    fn list_agent_ids(&self) -> Vec<AgentId> {
        self.pairings
            .keys()
            .cloned()
            .chain([AgentId::local()])
            .collect()
    }

    fn get_app_paths(&self) -> &AppPaths {
        &self.services.host.paths
    }
}
