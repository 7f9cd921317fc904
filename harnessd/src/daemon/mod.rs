//! The implementation of each command, across all agents.
//!
//! One thread owns the [`AgentRegistry`]: the active settings and the agents built from the
//! settings. That thread reads and writes files, and is therefore separate from the thread that
//! serves turns. Waiting for a hub, a sandbox or a turn happens in the caller, on a clone of the
//! agent's handle.

mod chat;
mod global_commands;
mod history;
mod lifecycle;
mod registry;
mod replaced_clones;
mod rooms;
mod selector;
mod senders;
mod skills;
mod tasks;
mod validation;
mod variables;

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use harness_proto::{ErrorContext, Result, app_paths::AppPaths, names::MachinePolicy};
use jiff::Timestamp;
pub use lifecycle::{AgentPairingOutcome, AgentStartOptions, AgentStartOutcome};
use registry::AgentRegistry;
pub use selector::AgentSelector;
pub use skills::InstalledSkill;
pub use tasks::TaskRunTrigger;
use tokio_util::sync::CancellationToken;

use crate::{
    adapters,
    agent::AgentHandle,
    approvals::ProposalRegistry,
    domain::{
        ids::AgentId,
        status::{AgentStatus, SettingsNotice},
    },
    gateway::GatewayRuntime,
    hub::HubClient,
    rooms::{ResourceMonitor, SharedRoomServices},
    sandbox::HostContext,
    secrets::Secret,
    settings::{DaemonSettings, EnvVariableStore},
    store::{AgentServeState, Journal},
    tasks::TaskManager,
    util::{disk_reserve, mailbox::ActorMailbox},
};

pub struct Daemon {
    pub services: Arc<SharedRoomServices>,
    hub_client: Arc<HubClient>,
    pub tasks: Arc<TaskManager>,
    registry: ActorMailbox<AgentRegistry>,
    started_at: Timestamp,
    /// The model keys in the daemon's environment, held so that the log and the journal redact the
    /// values.
    _redacted_keys: Vec<Secret>,
}

pub struct DaemonStatus {
    pub started_at: Timestamp,
    pub policy: MachinePolicy,
    pub agents: Vec<AgentStatus>,
    pub proposal_count: usize,
    pub is_stopping: bool,
    pub notes: Vec<SettingsNotice>,
}

impl Daemon {
    /// Starts the daemon. The control socket must already be listening, because the sandbox
    /// self-test tries to connect to the socket.
    pub async fn start(paths: AppPaths) -> Result<Arc<Self>> {
        let settings = DaemonSettings::load_from_file(&paths.settings_file())?;
        let variables =
            EnvVariableStore::load_from_file(paths.state_directory.join("variables.json"))?;
        disk_reserve::allocate_disk_reserve_file(&paths.state_directory.join("reserve"));
        let journal = Journal::open(&paths.database_file())?;
        let host = HostContext::new(paths)?;
        let gateway = Arc::new(GatewayRuntime::default());
        let proposals = ProposalRegistry::new(journal.clone());
        let services = Arc::new(SharedRoomServices {
            host: host.clone(),
            gateway: gateway.clone(),
            journal: journal.clone(),
            proposals: proposals.clone(),
            monitor: ResourceMonitor::new(journal.clone()),
            mirrors: Default::default(),
            forges: Default::default(),
            room_hosts: Default::default(),
        });
        let hub_client = Arc::new(HubClient::new(journal.clone()));
        let (registry, mut messages) = ActorMailbox::new();
        let mut registry_state = AgentRegistry::new(
            services.clone(),
            hub_client.clone(),
            registry.clone(),
            settings,
            variables,
            journal.get_serve_states(),
        )?;
        let tasks = TaskManager::new(
            host,
            gateway,
            journal,
            proposals,
            registry_state.task_settings.subscribe(),
        );
        let agents = registry_state.list_all_agents();
        let runtime = tokio::runtime::Handle::current();
        let run_registry_thread = move || {
            let _runtime_guard = runtime.enter();
            while let Some(message) = messages.blocking_recv() {
                message(&mut registry_state);
            }
        };
        std::thread::Builder::new()
            .name("settings".into())
            .spawn(run_registry_thread)
            .context("Cannot start the settings thread")?;
        for agent in agents
            .iter()
            .filter(|agent| agent.get_serve_state() == AgentServeState::Started)
        {
            agent.pool.warm_recent_rooms().await;
        }
        Ok(Arc::new(Self {
            services,
            hub_client,
            tasks,
            registry,
            started_at: Timestamp::now(),
            _redacted_keys: adapters::collect_inherited_api_keys(),
        }))
    }

    /// Lets running turns and tasks finish until `deadline` is cancelled. On return, no child
    /// process is left and the journal is flushed.
    pub async fn shut_down(&self, deadline: &CancellationToken) {
        let agents = self
            .registry
            .call_actor(|registry| registry.list_all_agents())
            .await
            .unwrap_or_default();
        tokio::join!(
            join_all(
                agents
                    .iter()
                    .map(|agent| agent.shut_down(deadline.cancelled()))
            ),
            self.tasks.shut_down(deadline.cancelled())
        );
        self.services.journal.flush().await;
    }

    pub async fn get_daemon_status(&self, agent: AgentSelector) -> Result<DaemonStatus> {
        let write_error = self.services.journal.get_database_write_error();
        Ok(DaemonStatus {
            started_at: self.started_at,
            policy: self.get_settings().await?.policy,
            agents: try_join_all(
                self.list_agents(agent)
                    .await?
                    .iter()
                    .map(AgentHandle::get_agent_status),
            )
            .await?,
            proposal_count: self
                .services
                .proposals
                .list_proposals()
                .await
                .map_or(0, |pending| pending.len()),
            is_stopping: self.tasks.is_shutting_down(),
            notes: Vec::from_iter(
                write_error.map(|write_error| SettingsNotice::warning(write_error.to_string())),
            ),
        })
    }

    pub async fn get_settings(&self) -> Result<Arc<DaemonSettings>> {
        self.registry
            .call_actor(|registry| registry.settings.clone())
            .await
    }

    /// Returns the agent that a change applies to.
    pub async fn find_agent(&self, selector: AgentSelector) -> Result<AgentHandle> {
        self.registry
            .call_actor(move |registry| registry.find_agent(&selector))
            .await?
    }

    /// Returns the agents that a listing covers.
    pub async fn list_agents(&self, selector: AgentSelector) -> Result<Vec<AgentHandle>> {
        match selector {
            AgentSelector::Unspecified => {
                self.registry
                    .call_actor(|registry| registry.list_visible_agents())
                    .await
            }
            named => Ok(vec![self.find_agent(named).await?]),
        }
    }

    /// Returns the id of the named agent, or `None` if `selector` names none.
    async fn resolve_optional_agent_id(&self, selector: AgentSelector) -> Result<Option<AgentId>> {
        match selector {
            AgentSelector::Unspecified => Ok(None),
            named => Ok(Some(self.find_agent(named).await?.id)),
        }
    }

    /// Waits until every agent's connection task has applied the current settings.
    async fn wait_until_all_connections_reconciled(&self) -> Result<()> {
        join_all(
            self.registry
                .call_actor(|registry| registry.list_all_agents())
                .await?
                .iter()
                .map(AgentHandle::wait_until_connection_reconciled),
        )
        .await;
        Ok(())
    }
}
