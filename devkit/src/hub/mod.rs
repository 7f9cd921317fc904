//! A mock hub for one agent that enforces the real hub's rules: single-use keys, five WebSocket
//! upgrades a minute, `harness.hello` first, one connection at a time, and no malformed frame. Each
//! violation is recorded, and causes a panic when the hub is dropped.

mod bot;
mod bundle;
mod posts;
mod relay;
mod routes;
mod turn;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

pub use bundle::{build_gzipped_tar, build_skills_bundle, build_skills_manifest};
pub use posts::MockPostFault;
pub use relay::MockRelayCommand;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
pub use turn::MockHubTurnHandle;

use crate::{
    script::{
        AgentScriptStep, {self},
    },
    server::{TestCa, TestHttpServer},
    wait::WaitableMutex,
};

pub const AGENT_ROOM: &str = "agent-room";

#[derive(Default)]
pub struct MockHubState {
    pub agent_id: String,
    pub url: String,
    pub token: String,
    pairing_token: String,
    keys_retrieved: bool,
    /// The adapter that the pairing guide recommends.
    pub adapter: Option<String>,
    pub connect_url: Option<String>,
    /// Who may prompt the agent, as the hello reports. `None` means `owner`.
    pub respond_to: Option<&'static str>,
    pub skills_bundle: Option<Vec<u8>>,
    /// If set, WebSocket upgrades get this HTTP status instead of 101.
    pub upgrade_error_status: Option<u16>,
    /// The times of the upgrade requests that used the current token.
    pub upgrade_times: Vec<Instant>,
    pub hellos: Vec<Value>,
    /// The WebSocket close codes received from the daemon.
    pub close_codes: Vec<u16>,
    pub violations: Vec<String>,
    /// The ids of the requests that were unfinished at a disconnect.
    pub disconnected_turn_ids: Vec<String>,
    /// The fields of each message and upload, under the names of `bot/sendMessage`. A message in a
    /// thread has `tmid`. The post at index N has the id `message-N`, unless the post has `_id`.
    pub posts: Vec<Value>,
    pub post_log: posts::MockPostLog,
    /// The number of upcoming posts to reject with status 429.
    pub rate_limited_post_count: usize,
    connection: Option<UnboundedSender<MockRelayCommand>>,
    /// Keyed by request id. For `turn.start`, the request id is the turn id.
    pending_requests: HashMap<String, Arc<WaitableMutex<turn::RecordedTurnFrames>>>,
}

pub struct MockHub {
    pub state: Arc<WaitableMutex<MockHubState>>,
    pub server: TestHttpServer,
}

impl MockHub {
    pub fn start(agent_id: &str, ca: Option<&TestCa>) -> Self {
        let state = Arc::<WaitableMutex<MockHubState>>::default();
        let hub = Self {
            server: TestHttpServer::start(routes::build_mock_hub_router(state.clone()), ca),
            state,
        };
        hub.state.with_lock(|state| {
            (state.agent_id, state.url) = (agent_id.into(), hub.server.url.clone())
        });
        hub.rotate_pairing_token();
        hub
    }

    /// Simulates "Rotate harness pairing": revokes the token, and creates a new pairing URL.
    pub fn rotate_pairing_token(&self) {
        self.send_relay_command(MockRelayCommand::Close(4401, "revoked".into()));
        let random_hex = || hex::encode(rand::random::<[u8; 16]>());
        self.state.with_lock(|state| {
            (
                state.token,
                state.pairing_token,
                state.keys_retrieved,
                state.upgrade_times,
            ) = (
                format!("privos_{}", random_hex()),
                random_hex(),
                false,
                Vec::new(),
            )
        });
    }

    /// Returns the URL of the pairing page, in the form that users copy.
    pub fn get_pairing_url(&self) -> String {
        self.state
            .with_lock(|state| format!("{}/agent-harness/pair/{}", state.url, state.pairing_token))
    }

    pub fn get_agent_id(&self) -> String {
        self.state.with_lock(|state| state.agent_id.clone())
    }

    pub fn get_bot_token(&self) -> String {
        self.state.with_lock(|state| state.token.clone())
    }

    pub fn count_received_hellos(&self) -> usize {
        self.state.with_lock(|state| state.hellos.len())
    }

    /// Waits for the `harness.hello` with the one-based index `number`, and returns the params.
    #[track_caller]
    pub fn wait_for_hello(&self, number: usize) -> Value {
        self.state
            .wait_for("a hello", |state| state.hellos.get(number - 1).cloned())
    }

    pub fn is_connected(&self) -> bool {
        self.state.with_lock(|state| state.connection.is_some())
    }

    pub fn send_relay_command(&self, command: MockRelayCommand) {
        self.state.with_lock(|state| {
            state
                .connection
                .as_ref()
                .map(|connection| connection.send(command))
        });
    }

    pub fn send_jsonrpc_notification(&self, method: &str, params: Value) {
        self.send_relay_command(MockRelayCommand::Send(
            json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string(),
        ));
    }

    /// Sends a request, and waits for the complete JSON-RPC response.
    pub fn call_jsonrpc_method(&self, method: &str, params: Value) -> Value {
        self.send_jsonrpc_request(method, |_| params)
            .wait_for_jsonrpc_response()
    }

    pub fn start_scripted_turn(&self, room: &str, steps: &[AgentScriptStep]) -> MockHubTurnHandle {
        self.start_turn(room, &script::encode_script_as_prompt(steps), json!({}))
    }

    /// Starts a turn. The fields of `overrides` replace the default params of `turn.start`.
    pub fn start_turn(&self, room: &str, prompt: &str, overrides: Value) -> MockHubTurnHandle {
        self.send_jsonrpc_request("turn.start", |id| {
            let mut params = json!({
                "turnId": id,
                "sessionKey": format!("key:{room}"),
                "roomId": room,
                "resume": true,
                "deadlineMs": unix_ms_from_now(600_000),
                "prompt": prompt,
                "promptFull": format!("Earlier messages. {prompt}"),
                "displayPrompt": prompt,
                "sender": {"_id": "u1", "username": "owner"},
            });
            params
                .as_object_mut()
                .unwrap()
                .extend(overrides.as_object().cloned().unwrap());
            params
        })
    }

    pub fn cancel_turn(&self, turn: &MockHubTurnHandle) {
        self.send_jsonrpc_notification("turn.cancel", json!({"turnId": turn.id}));
    }

    /// Cancels each turn that has outlasted a connection.
    pub fn cancel_disconnected_turns(&self) {
        for id in self
            .state
            .with_lock(|state| std::mem::take(&mut state.disconnected_turn_ids))
        {
            self.send_jsonrpc_notification("turn.cancel", json!({"turnId": id}));
        }
    }

    pub fn steer_turn(&self, turn: &MockHubTurnHandle, text: &str) -> Value {
        let params = json!({
            "turnId": turn.id,
            "roomId": "any",
            "steerId": "s1",
            "text": text,
            "deadlineMs": unix_ms_from_now(600_000),
        });
        self.call_jsonrpc_method("turn.steer", params)["result"]["outcome"].take()
    }

    /// Runs `command` in `room` through the scripted agent, and returns the output.
    #[track_caller]
    pub fn run_shell_in_room(&self, room: &str, command: impl Into<String>) -> String {
        self.start_scripted_turn(room, &[script::build_shell_step(command)])
            .expect_completed_reply()
    }

    #[track_caller]
    pub fn get_scripted_agent_state(&self, room: &str) -> Value {
        self.start_scripted_turn(room, &[AgentScriptStep::ReportState])
            .expect_scripted_agent_state()
    }

    fn send_jsonrpc_request(
        &self,
        method: &str,
        params: impl FnOnce(&str) -> Value,
    ) -> MockHubTurnHandle {
        let mut turn = MockHubTurnHandle::new();
        let params = params(&turn.id);
        if method == "turn.start"
            && let Some(id) = params["turnId"].as_str()
        {
            turn.id = id.into();
        }
        let frame = json!({"jsonrpc": "2.0", "id": turn.id, "method": method, "params": params})
            .to_string();
        self.state.with_lock(|state| match &state.connection {
            Some(connection) => {
                state
                    .pending_requests
                    .insert(turn.id.clone(), turn.record.clone());
                connection.send(MockRelayCommand::Send(frame)).ok();
            }
            None => turn.record.with_lock(|record| record.disconnected = true),
        });
        turn
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.send_relay_command(MockRelayCommand::Disconnect);
        let violations = self.state.with_lock(|state| state.violations.clone());
        assert!(
            violations.is_empty() || std::thread::panicking(),
            "the daemon violated the hub protocol: {violations:?}"
        );
    }
}

/// Returns the Unix time, in milliseconds, `offset_ms` from now.
pub fn unix_ms_from_now(offset_ms: u64) -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_millis() as u64
        + offset_ms
}
