//! One agent: the active settings, the room pool, and the task that maintains the hub connection.
//!
//! The connection task reconciles the connection with a [`DesiredHubConnection`]. A caller that
//! changes the desired state can wait until the task has applied the change.

mod chat_commands;
mod connection;
mod hello;
mod outbox;
mod owner_notifications;
mod pull_requests;
mod sharing;
mod skill_sync;
mod status;
mod warnings;

use std::{sync::Arc, time::Duration};

pub use chat_commands::PublicHostEditor;
pub use connection::{HubConnectionInfo, HubConnectionState};
use harness_proto::{Error, Result};
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;
pub use warnings::collect_agent_config_warnings;

use crate::{
    domain::ids::AgentId,
    hub::{AgentPairingCredentials, DisconnectReason, HubClient, HubEndpoint, PlainHttpPolicy},
    rooms::{AgentConfig, AgentHubContext, HubCredentials, RoomPool, SharedRoomServices},
    store::AgentServeState,
};

/// Maximum time that a command waits for the connection task. Covers a sandbox self-test, a skills
/// download and a connection attempt.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(45);
/// Time allowed for the last `turn.done` and the close frame to reach a slow hub.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct DesiredHubConnection {
    serve_state: AgentServeState,
    /// `None` for the agent that has no hub.
    pairing: Option<Result<AgentPairingCredentials>>,
    /// The URL of the Connect service, as last reported by the hub.
    connect_url: Option<url::Url>,
    /// Incremented at each change that the connection task must apply.
    generation: u64,
}

impl DesiredHubConnection {
    fn get_hub_credentials(&self) -> Option<HubCredentials> {
        let pairing = self.pairing.as_ref()?.as_ref().ok()?;
        Some(HubCredentials {
            url: pairing.parse_hub_url().ok()?,
            token: pairing.bot_token.clone(),
            agent_room: pairing.agent_room_id.clone(),
        })
    }

    /// Returns `config` with a turn source that gives rooms access to this connection's hub.
    fn build_config_with_hub_access(&self, config: AgentConfig) -> Arc<AgentConfig> {
        let source = AgentHubContext {
            hub: self.get_hub_credentials(),
            connect_url: self.connect_url.clone(),
        };
        Arc::new(AgentConfig { source, ..config })
    }
}

#[derive(Clone)]
pub struct AgentHandle {
    pub id: AgentId,
    pub pool: RoomPool,
    services: Arc<SharedRoomServices>,
    hub_client: Arc<HubClient>,
    public_host_editor: Arc<dyn PublicHostEditor>,
    desired: watch::Sender<DesiredHubConnection>,
    connection: watch::Sender<HubConnectionInfo>,
    /// Serializes skill updates.
    skill_update_lock: Arc<Semaphore>,
    shutdown_token: CancellationToken,
    task_tracker: TaskTracker,
}

impl AgentHandle {
    pub fn spawn(
        services: Arc<SharedRoomServices>,
        hub_client: Arc<HubClient>,
        public_host_editor: Arc<dyn PublicHostEditor>,
        config: AgentConfig,
        pairing: Option<Result<AgentPairingCredentials>>,
        serve_state: AgentServeState,
    ) -> Self {
        let desired = DesiredHubConnection {
            serve_state,
            pairing,
            connect_url: None,
            generation: 1,
        };
        let agent = Self {
            id: config.agent.clone(),
            pool: RoomPool::spawn(
                services.clone(),
                desired.build_config_with_hub_access(config),
            ),
            services,
            hub_client,
            public_host_editor,
            desired: watch::Sender::new(desired),
            connection: watch::Sender::default(),
            skill_update_lock: Arc::new(Semaphore::new(1)),
            shutdown_token: CancellationToken::new(),
            task_tracker: TaskTracker::new(),
        };
        agent.recover_interrupted_skills_install();
        let span = tracing::info_span!(parent: None, "link", agent = %agent.id);
        agent.task_tracker.spawn(
            agent
                .shutdown_token
                .clone()
                .run_until_cancelled_owned(agent.clone().maintain_hub_connection())
                .instrument(span),
        );
        let notifier = agent
            .clone()
            .run_owner_notifier(agent.services.journal.events().subscribe_alerts());
        agent.task_tracker.spawn(
            agent
                .shutdown_token
                .clone()
                .run_until_cancelled_owned(notifier),
        );
        agent.task_tracker.spawn(agent.clone().run_outbox());
        let poller = agent.clone().run_pull_request_poller();
        agent.task_tracker.spawn(
            agent
                .shutdown_token
                .clone()
                .run_until_cancelled_owned(poller),
        );
        agent.task_tracker.close();
        agent
    }

    pub fn get_config(&self) -> Arc<AgentConfig> {
        self.pool.get_config()
    }

    pub fn get_hub_connection_info(&self) -> HubConnectionInfo {
        self.connection.borrow().clone()
    }

    pub fn get_serve_state(&self) -> AgentServeState {
        self.desired.borrow().serve_state.clone()
    }

    /// Returns who may prompt the agent, as last reported by the hub. `None` if not reported.
    pub fn get_allowed_senders_policy(&self) -> Option<String> {
        self.get_hub_connection_info().respond_to.or_else(|| {
            let desired = self.desired.borrow();
            let pairing = desired.pairing.as_ref()?.as_ref().ok()?;
            Some(pairing.respond_to.clone()).filter(|policy| !policy.is_empty())
        })
    }

    pub fn apply_config_and_pairing(
        &self,
        config: AgentConfig,
        pairing: Option<Result<AgentPairingCredentials>>,
    ) {
        self.update_desired_connection(|desired| {
            desired.pairing = pairing;
            self.pool
                .set_config(desired.build_config_with_hub_access(config));
        });
    }

    /// Stores `url` without notifying the connection task, which does not depend on the URL.
    fn set_connect_url(&self, url: Option<url::Url>) {
        self.desired.send_if_modified(|desired| {
            desired.connect_url = url;
            self.pool.set_config(
                desired.build_config_with_hub_access(AgentConfig::clone(&self.get_config())),
            );
            false
        });
    }

    pub fn has_hub_credentials(&self) -> bool {
        self.desired.borrow().get_hub_credentials().is_some()
    }

    fn get_hub_endpoint(&self) -> Result<HubEndpoint> {
        let hub = self.desired.borrow().get_hub_credentials().ok_or_else(|| {
            Error::invalid_usage(format!("Agent {} has no hub", self.id))
                .with_hint("Pair one with `harnessctl pair`.")
        })?;
        Ok(HubEndpoint {
            url: hub.url,
            token: hub.token,
            plain_http: PlainHttpPolicy::from_settings(&self.get_config().settings),
        })
    }

    /// Starts serving the agent. The state persists across daemon restarts.
    pub async fn start_serving_agent(&self) {
        self.services
            .journal
            .set_serve_state(&self.id, AgentServeState::Started);
        self.services.journal.flush().await;
        self.update_desired_connection(|desired| desired.serve_state = AgentServeState::Started);
        self.wait_until_connection_reconciled().await;
        self.pool.warm_recent_rooms().await;
    }

    /// Stops serving the agent. The state persists across daemon restarts.
    pub async fn stop_serving_agent(&self) {
        // An agent that was never served gets no record, so that a first start can be detected.
        if self.get_serve_state() != AgentServeState::Stopped {
            self.services
                .journal
                .set_serve_state(&self.id, AgentServeState::Stopped);
        }
        self.disconnect_from_hub().await;
        self.services.journal.flush().await;
    }

    /// Lets running turns finish until `deadline`, then disconnects and stops all of the agent's
    /// tasks.
    pub async fn shut_down(&self, deadline: impl Future<Output = ()>) {
        self.pool.shut_down(deadline).await;
        self.disconnect_from_hub().await;
        self.shutdown_token.cancel();
        self.task_tracker.wait().await;
    }

    /// Waits until the connection task has applied every change so far, for at most
    /// `RECONCILE_TIMEOUT`.
    pub async fn wait_until_connection_reconciled(&self) {
        let generation = self.desired.borrow().generation;
        timeout(
            RECONCILE_TIMEOUT,
            self.connection
                .subscribe()
                .wait_for(|connection| connection.generation >= generation),
        )
        .await
        .ok();
    }

    /// Checks that the hub accepts the token. An established connection is sufficient; otherwise
    /// connects without a hello, which evicts no other client.
    pub async fn verify_hub_accepts_token(&self) -> Result<()> {
        if self.get_hub_connection_info().state != HubConnectionState::Connected {
            self.hub_client
                .open_relay_websocket(&self.get_hub_endpoint()?)
                .await
                .map_err(DisconnectReason::into_error)?
                .disconnect()
                .await;
        }
        Ok(())
    }

    async fn disconnect_from_hub(&self) {
        self.update_desired_connection(|desired| desired.serve_state = AgentServeState::Stopped);
        self.pool.abort_all_turns().await;
        timeout(
            DISCONNECT_TIMEOUT,
            self.connection
                .subscribe()
                .wait_for(|connection| connection.state != HubConnectionState::Connected),
        )
        .await
        .ok();
        timeout(DISCONNECT_TIMEOUT, self.wait_until_connection_reconciled())
            .await
            .ok();
    }

    fn update_desired_connection(&self, update: impl FnOnce(&mut DesiredHubConnection)) {
        self.desired.send_modify(|desired| {
            update(desired);
            desired.generation += 1;
        });
    }
}
