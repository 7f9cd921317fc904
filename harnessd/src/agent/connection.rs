//! The task that keeps a started agent connected to the hub.
//!
//! ```text
//! Stopped ─start─▶ Connecting ─hello─▶ Connected ─lost─▶ Retrying ─▶ Connected
//!                      └──────────────────┴─ 401, 403, 4401, 4409 ─▶ Ended, until `pair` or `start`
//! ```

use std::{convert::Infallible, future::pending, time::Duration};

use harness_proto::{
    Error, ErrorCategory,
    names::{EventKind, HubConnectionStatus},
};
use jiff::Timestamp;
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{AgentHandle, DesiredHubConnection, hello};
use crate::{
    domain::history::HistoryEventScope,
    hub::{
        DisconnectReason, HelloRequest, HubEndpoint, RelayDrainControl, UnreportedTurns, {self},
    },
    rooms,
    store::AgentServeState,
    util::log,
};

/// A connection that lasts this long counts as stable, and resets the backoff.
const STABLE_CONNECTION_DURATION: Duration = Duration::from_secs(60);

/// The connection's state, with the error for each failure state.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum HubConnectionState {
    Local,
    Stopped,
    #[default]
    Connecting,
    Connected,
    Retrying(Error),
    Ended(Error),
    /// A local error, such as an invalid setting, prevents the connection.
    Broken(Error),
}

#[derive(Clone, Default)]
pub struct HubConnectionInfo {
    pub state: HubConnectionState,
    pub since: Timestamp,
    pub(super) respond_to: Option<String>,
    /// The error of the last skills update, if that update failed.
    pub(super) skills_error: Option<Error>,
    /// The last generation of the desired state that was applied.
    pub(super) generation: u64,
}

impl HubConnectionState {
    pub fn to_connection_status(&self) -> HubConnectionStatus {
        match self {
            Self::Local => HubConnectionStatus::Local,
            Self::Stopped => HubConnectionStatus::Stopped,
            Self::Connecting => HubConnectionStatus::Connecting,
            Self::Connected => HubConnectionStatus::Connected,
            Self::Retrying(_) => HubConnectionStatus::Retrying,
            Self::Ended(_) => HubConnectionStatus::Ended,
            Self::Broken(_) => HubConnectionStatus::Broken,
        }
    }
    pub fn as_error(&self) -> Option<&Error> {
        match self {
            Self::Retrying(error) | Self::Ended(error) | Self::Broken(error) => Some(error),
            _ => None,
        }
    }
}

impl AgentHandle {
    pub(super) async fn maintain_hub_connection(self) {
        let mut changes = self.desired.subscribe();
        let mut failure_count = 0;
        loop {
            let DesiredHubConnection {
                serve_state,
                pairing,
                generation,
                ..
            } = changes.borrow_and_update().clone();
            let idle_state = match (pairing, serve_state) {
                (None, _) => HubConnectionState::Local,
                (Some(Err(error)), _) => HubConnectionState::Broken(error),
                (_, AgentServeState::Stopped) => HubConnectionState::Stopped,
                (_, AgentServeState::Terminated(reason)) => {
                    HubConnectionState::Ended(Error::new(ErrorCategory::Rejected, reason))
                }
                (_, AgentServeState::Started) => {
                    self.attempt_hub_connection(&mut changes, generation, &mut failure_count)
                        .await;
                    continue;
                }
            };
            self.publish_connection_state(idle_state, generation);
            failure_count = 0;
            changes.changed().await.ok();
        }
    }

    /// Makes one connection attempt, serves the connection, and waits for the backoff after a
    /// failure.
    async fn attempt_hub_connection(
        &self,
        changes: &mut watch::Receiver<DesiredHubConnection>,
        generation: u64,
        failure_count: &mut u32,
    ) {
        let started_at = Instant::now();
        let address = self.get_hub_endpoint();
        let attempt = async {
            self.connect_and_serve_turns(&address.clone()?, changes, generation)
                .await
        };
        let Err(disconnect) = Box::pin(attempt).await else {
            return;
        };
        if self.get_hub_connection_info().state == HubConnectionState::Connected
            && started_at.elapsed() > STABLE_CONNECTION_DURATION
        {
            *failure_count = 0;
        }
        let state = match disconnect {
            DisconnectReason::Permanent(error) => {
                return self
                    .record_permanent_hub_disconnect(address.ok(), error)
                    .await;
            }
            DisconnectReason::Temporary(error)
                if matches!(
                    error.kind,
                    ErrorCategory::Usage | ErrorCategory::ActionRequired
                ) =>
            {
                HubConnectionState::Broken(error)
            }
            DisconnectReason::Temporary(error) => HubConnectionState::Retrying(error),
        };
        self.publish_connection_state(state, generation);
        let delay = hub::compute_reconnect_backoff(*failure_count, rand::random());
        *failure_count += 1;
        let generation = self.get_hub_connection_info().generation;
        tokio::select! {
            () = sleep(delay) => {}
            _ = changes.wait_for(|desired| desired.generation > generation) => {}
        }
    }

    /// Connects to `hub` and serves turns. Returns `Ok` when a change of the desired state ends the
    /// connection.
    async fn connect_and_serve_turns(
        &self,
        hub: &HubEndpoint,
        changes: &mut watch::Receiver<DesiredHubConnection>,
        generation: u64,
    ) -> Result<(), DisconnectReason> {
        if !matches!(
            self.get_hub_connection_info().state,
            HubConnectionState::Retrying(_) | HubConnectionState::Broken(_)
        ) {
            self.publish_connection_state(HubConnectionState::Connecting, 0);
        }
        let config = &self.get_config();
        let handshake = async {
            let (isolation, ()) = tokio::join!(
                rooms::resolve_isolation(config, &self.services.host),
                self.update_skills_with_timeout(None)
            );
            let hello = hello::build_hub_hello_request(config, isolation?).await;
            let next_dial_at = self.hub_client.get_next_allowed_connect_time(hub);
            if next_dial_at > Instant::now() {
                let rate_limit_error = Error::busy("The hub allows five connections a minute")
                    .with_hint("harnessd connects within a minute.");
                self.publish_connection_state(
                    HubConnectionState::Retrying(rate_limit_error),
                    generation,
                );
                sleep_until(next_dial_at).await;
            }
            let mut relay = self.hub_client.open_relay_websocket(hub).await?;
            let hello_response = relay.perform_hello_handshake(&hello).await?;
            Ok::<_, DisconnectReason>((relay, hello, hello_response))
        };
        // Only these changes abort the attempt. Other changes are applied once connected, because
        // attempts are rate-limited.
        let should_abort = |desired: &DesiredHubConnection| {
            let is_same_hub = desired.get_hub_credentials().is_some_and(|credentials| {
                credentials.url == hub.url && credentials.token == hub.token
            });
            desired.serve_state != AgentServeState::Started
                || !is_same_hub
                || hub::PlainHttpPolicy::from_settings(&self.get_config().settings)
                    != hub.plain_http
        };
        let (relay, sent_hello, hello_response) = tokio::select! {
            handshake = handshake => handshake?,
            _ = changes.wait_for(should_abort) => return Ok(()),
        };
        // The token is also sent to `connect_url`, so the rule against plain HTTP applies.
        let connect_url = hello_response
            .connect_url
            .filter(|url| hub::require_secure_url_scheme(url, hub.plain_http).is_ok());
        self.set_connect_url(connect_url);
        self.connection
            .send_modify(|connection| connection.respond_to = hello_response.respond_to);
        self.publish_connection_state(HubConnectionState::Connected, generation);

        let command_handler = self.create_chat_command_handler();
        let (control, control_receiver) = watch::channel(RelayDrainControl::default());
        let mut turns = UnreportedTurns::new(self.services.journal.clone(), self.id.clone());
        let result = tokio::select! {
            biased;
            never = self.run_relay_control_loop(hub, &sent_hello, changes, &control) => match never {},
            result = relay.serve_hub_requests(&command_handler, control_receiver, &mut turns) => result,
        };
        if let Err(DisconnectReason::Temporary(_)) = result {
            self.detach_running_turns(turns).await;
        }
        result
    }

    /// After each change of the desired state, tells the relay through `control` whether to refuse
    /// turns or to reconnect because `sent_hello` is outdated.
    async fn run_relay_control_loop(
        &self,
        hub: &HubEndpoint,
        sent_hello: &HelloRequest,
        changes: &mut watch::Receiver<DesiredHubConnection>,
        control: &watch::Sender<RelayDrainControl>,
    ) -> Infallible {
        const CLOSE_RELAY: RelayDrainControl = RelayDrainControl {
            refuses_turns: true,
            disconnects_when_idle: true,
        };
        loop {
            let DesiredHubConnection {
                serve_state,
                generation,
                ..
            } = changes.borrow_and_update().clone();
            let config = self.get_config();
            let reconcile = async {
                if serve_state != AgentServeState::Started
                    || self.get_hub_endpoint().as_ref() != Ok(hub)
                {
                    return control.send_modify(|control| *control = CLOSE_RELAY);
                }
                let Ok(isolation) = rooms::resolve_isolation(&config, &self.services.host).await
                else {
                    return control.send_modify(|control| *control = CLOSE_RELAY);
                };
                let hello = hello::build_hub_hello_request(&config, isolation).await;
                // The hub lets more users prompt a sandboxed agent, so turns are refused until the
                // hub has learned that the sandbox is disabled.
                let refuses_turns =
                    hello.isolation != sent_hello.isolation && !isolation.sandbox.is_sandboxed();
                control.send_replace(RelayDrainControl {
                    refuses_turns,
                    disconnects_when_idle: false,
                });
                let is_outdated = hello::should_resend_hub_hello(&hello, sent_hello);
                let next_dial_at = self.hub_client.get_next_allowed_connect_time(hub);
                if !is_outdated || next_dial_at > Instant::now() || !self.pool.is_idle() {
                    self.publish_connection_state(HubConnectionState::Connected, generation);
                }
                if is_outdated {
                    sleep_until(next_dial_at).await;
                    control.send_replace(RelayDrainControl {
                        refuses_turns,
                        disconnects_when_idle: true,
                    });
                }
            };
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = async { reconcile.await; pending().await } => {}
            }
        }
    }

    async fn record_permanent_hub_disconnect(&self, address: Option<HubEndpoint>, error: Error) {
        if self.get_hub_endpoint().ok() != address
            || self.desired.borrow().serve_state != AgentServeState::Started
        {
            return;
        }
        let serve_state = AgentServeState::Terminated(error.to_string());
        self.desired
            .send_modify(|desired| desired.serve_state = serve_state.clone());
        self.services.journal.events().send_alert(
            "link",
            json!({"agent": self.id, "reason": error.to_string()}),
        );
        self.services.journal.set_serve_state(&self.id, serve_state);
        self.services.journal.flush().await;
    }

    fn publish_connection_state(&self, state: HubConnectionState, generation: u64) {
        let previous_state = self.get_hub_connection_info().state;
        if previous_state != state {
            let public_state = state.to_connection_status();
            let description = state.as_error().map_or_else(
                || public_state.to_string(),
                |error| format!("{public_state}: {error}"),
            );
            match state {
                HubConnectionState::Local => {}
                HubConnectionState::Retrying(_)
                | HubConnectionState::Ended(_)
                | HubConnectionState::Broken(_) => log::warn(format_args!("Link {description}")),
                _ => log::info(format_args!("Link {description}")),
            }
            self.services.journal.events().broadcast_event(
                &HistoryEventScope::from_agent(&self.id),
                EventKind::Link,
                &description,
            );
        }
        self.connection.send_modify(|connection| {
            if connection.generation == 0
                || previous_state.to_connection_status() != state.to_connection_status()
            {
                connection.since = Timestamp::now();
            }
            connection.state = state;
            connection.generation = connection.generation.max(generation);
        });
    }
}
