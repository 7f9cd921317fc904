//! The mock hub's side of the relay WebSocket.

use std::{sync::Arc, time::Instant};

use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::sync::mpsc::{
    UnboundedSender, {self},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{CloseFrame, Role, WebSocketConfig},
    },
};

use super::{AGENT_ROOM, MockHubState};
use crate::wait::WaitableMutex;

/// The fields of each method's params. A field is a string unless a colon and a type or a list of
/// values follow the name. A `?` suffix marks an optional field.
const FRAME_SCHEMAS: [(&str, &str); 6] = [
    (
        "harness.hello",
        "adapter adapterVersion? bridgeVersion hostname cwd permissions:auto|safe|deny \
         steering:bool capabilities:object skillsManifest?:object \
         isolation:wrap|wrap-shared-state|container|prompt|none",
    ),
    ("turn.chunk", "turnId chunk index:number isComplete:bool"),
    ("turn.tool_use", "turnId toolId toolName input:any status"),
    (
        "turn.activity",
        "turnId kind:thinking|tool|plan status message timestamp",
    ),
    (
        "turn.steer-result",
        "turnId steerId outcome:injected|dropped",
    ),
    (
        "turn.done",
        "turnId status:completed|failed|cancelled text errorMessage? sessionFresh:bool",
    ),
];

pub enum MockRelayCommand {
    Send(String),
    Close(u16, String),
    /// Closes the connection without a close frame.
    Disconnect,
    /// While true, the hub reads no frames, and so does not respond to pings.
    SetStalled(bool),
}

pub(super) async fn serve_mock_relay_websocket(
    stream: Upgraded,
    state: Arc<WaitableMutex<MockHubState>>,
) {
    let config = WebSocketConfig::default()
        .max_frame_size(None)
        .max_message_size(None)
        .read_buffer_size(16 << 10);
    let mut socket =
        WebSocketStream::from_raw_socket(TokioIo::new(stream), Role::Server, Some(config)).await;
    let (connection, mut commands) = mpsc::unbounded_channel();
    let mut is_stalled = false;
    let mut has_received_hello = false;
    loop {
        tokio::select! {
            Some(command) = commands.recv() => match command {
                MockRelayCommand::Send(text) => drop(socket.send(text.into()).await),
                MockRelayCommand::Close(code, reason) => {
                    let frame = CloseFrame { code: code.into(), reason: reason.into() };
                    socket.close(Some(frame)).await.ok();
                    break;
                }
                MockRelayCommand::Disconnect => break,
                MockRelayCommand::SetStalled(should_stall) => is_stalled = should_stall,
            },
            message = socket.next(), if !is_stalled => match message {
                Some(Ok(Message::Text(text))) => state.with_lock(|state| {
                    let has_received_hello = std::mem::replace(&mut has_received_hello, true);
                    if let Err(violation) = state.handle_daemon_frame(&text, &connection, has_received_hello) {
                        state.violations.push(format!("{violation}: {:.300}", text.as_str()));
                    }
                }),
                Some(Ok(Message::Close(Some(frame)))) => {
                    state.with_lock(|state| state.close_codes.push(frame.code.into()));
                }
                Some(Ok(_)) => {}
                Some(Err(_)) | None => break,
            },
        }
    }
    state.with_lock(|state| {
        if state
            .connection
            .as_ref()
            .is_some_and(|current| current.same_channel(&connection))
        {
            state.disconnect_and_fail_pending_turns();
        }
    });
}

impl MockHubState {
    fn handle_daemon_frame(
        &mut self,
        text: &str,
        connection: &UnboundedSender<MockRelayCommand>,
        has_received_hello: bool,
    ) -> Result<(), String> {
        let mut frame: Value = serde_json::from_str(text).map_err(|_| "not JSON")?;
        let method = frame["method"].as_str().unwrap_or_default().to_owned();
        let params = frame.get_mut("params").map(Value::take).unwrap_or_default();
        if frame["jsonrpc"] != "2.0"
            || has_received_hello == (method == "harness.hello")
            || text.contains(&self.token)
        {
            return Err("not JSON-RPC 2.0, missing or repeated hello, or leaked token".into());
        }
        let id = frame["id"]
            .as_str()
            .or(params["turnId"].as_str())
            .unwrap_or_default()
            .to_owned();
        if method.is_empty() {
            let record = if frame["result"]["accepted"] == true {
                self.pending_requests.get(&id).cloned()
            } else {
                self.pending_requests.remove(&id)
            };
            record
                .iter()
                .for_each(|record| record.with_lock(|record| record.response = Some(frame.take())));
            return Ok(());
        }
        validate_frame_params_against_schema(&method, &params)?;
        if method == "harness.hello" {
            self.disconnect_and_fail_pending_turns().map(|previous| {
                previous.send(MockRelayCommand::Close(
                    4409,
                    format!("replaced by {}", params["hostname"].as_str().unwrap()),
                ))
            });
            let respond_to = self.respond_to.unwrap_or("owner");
            let mut result = json!({"agentRoomId": AGENT_ROOM, "respondTo": respond_to});
            self.connect_url
                .iter()
                .for_each(|url| result["connectUrl"] = url.as_str().into());
            connection
                .send(MockRelayCommand::Send(
                    json!({"jsonrpc": "2.0", "id": id, "result": result}).to_string(),
                ))
                .ok();
            self.connection = Some(connection.clone());
            self.hellos.push(params);
            return Ok(());
        }
        let record = if method == "turn.done" {
            self.pending_requests.remove(&id)
        } else {
            self.pending_requests.get(&id).cloned()
        };
        record
            .ok_or("the turn is unknown or has ended")?
            .with_lock(|record| {
                if record.response.is_none()
                    || method == "turn.chunk"
                        && params["index"] != record.filter_frames_by_method("turn.chunk").count()
                {
                    return Err("frame precedes the turn's acceptance, or is out of order".into());
                }
                record.frames.push((Instant::now(), method, params));
                Ok(())
            })
    }

    /// Fails every unfinished turn, as the real hub does.
    fn disconnect_and_fail_pending_turns(&mut self) -> Option<UnboundedSender<MockRelayCommand>> {
        self.disconnected_turn_ids
            .extend(self.pending_requests.keys().cloned());
        self.pending_requests
            .drain()
            .for_each(|(_, record)| record.with_lock(|record| record.disconnected = true));
        self.connection.take()
    }
}

fn validate_frame_params_against_schema(method: &str, params: &Value) -> Result<(), String> {
    let (_, fields) = FRAME_SCHEMAS
        .iter()
        .find(|(schema_method, _)| *schema_method == method)
        .ok_or("unknown method")?;
    fields.split_whitespace().try_for_each(|field| {
        let (name, kind) = field.split_once(':').unwrap_or((field, "text"));
        let is_valid = match (params.get(name.trim_end_matches('?')), kind) {
            (None, _) => name.ends_with('?'),
            (Some(Value::Null), _) => false,
            (Some(Value::String(_)), "text")
            | (Some(Value::Bool(_)), "bool")
            | (Some(Value::Number(_)), "number") => true,
            (Some(Value::Object(_)), "object") | (_, "any") => true,
            (Some(value), choices) => choices.split('|').any(|choice| value == choice),
        };
        is_valid.then_some(()).ok_or(format!("{name} is malformed"))
    })
}
