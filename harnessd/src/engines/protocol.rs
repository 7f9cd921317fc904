//! The agent's side of ACP, which both translators share. No I/O.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::util::jsonrpc::{self, JsonRpcError, JsonRpcId, JsonRpcMessage};

const AUTH_REQUIRED: i64 = -32000;
const INTERNAL_ERROR: i64 = -32603;
const ALLOW_OPTION_ID: &str = "allow";

/// Identifies one process of the vendor's CLI.
pub type ProcessId = u64;

/// An effect that a translator requests from the runtime.
#[derive(Debug)]
pub enum EngineAction {
    SendToClient(String),
    Spawn {
        process: ProcessId,
        arguments: Vec<String>,
        env: &'static [(&'static str, &'static str)],
        /// `None` inherits the working directory.
        directory: Option<PathBuf>,
    },
    SendToProcess(ProcessId, Value),
    /// Closes the standard input, after which the process exits.
    CloseInput(ProcessId),
    /// Exits with this code. The daemon then reports standard error, and starts a new engine.
    Exit(u8),
}

pub trait EngineTranslator {
    /// Responds to `id`, now or later, unless the result is an error.
    fn handle_client_request(
        &mut self,
        id: &JsonRpcId,
        request: ClientRequest,
        output: &mut EngineOutput,
    ) -> Result<(), JsonRpcError>;

    fn cancel_turn(&mut self, session_id: &str, output: &mut EngineOutput);

    fn handle_process_message(
        &mut self,
        process: ProcessId,
        message: Value,
        output: &mut EngineOutput,
    );

    fn handle_process_exit(&mut self, process: ProcessId, exit_code: u8, output: &mut EngineOutput);
}

pub enum ClientRequest {
    Initialize,
    /// Creates a session, or resumes the one that `session_id` names.
    OpenSession(SessionParams),
    CloseSession(SessionReference),
    Prompt(PromptParams),
    Steer(PromptParams),
    SetMode(SetModeParams),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionParams {
    pub session_id: Option<String>,
    pub cwd: PathBuf,
    pub mcp_servers: Vec<McpServerParams>,
    #[serde(default, rename = "_meta")]
    pub meta: Value,
}

#[derive(Deserialize)]
pub struct McpServerParams {
    pub name: String,
    #[serde(flatten)]
    pub transport: McpTransport,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum McpTransport {
    Stdio {
        command: String,
        args: Vec<String>,
        env: NameValueList,
    },
    Http {
        url: String,
        headers: NameValueList,
    },
}

/// Deserializes from ACP's list of pairs, and serializes as an object.
#[derive(Deserialize, Serialize)]
#[serde(from = "Vec<NameValuePair>")]
pub struct NameValueList(BTreeMap<String, String>);

#[derive(Deserialize)]
struct NameValuePair {
    name: String,
    value: String,
}

impl From<Vec<NameValuePair>> for NameValueList {
    fn from(pairs: Vec<NameValuePair>) -> Self {
        let entries = pairs.into_iter().map(|pair| (pair.name, pair.value));
        Self(entries.collect())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionReference {
    pub session_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SetModeParams {
    pub mode_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PromptParams {
    pub session_id: String,
    pub prompt: Vec<PromptBlock>,
}

#[derive(Deserialize)]
#[serde(
    tag = "type",
    rename_all = "snake_case",
    rename_all_fields = "camelCase"
)]
pub enum PromptBlock {
    Text { text: String },
    Image { mime_type: String, data: String },
    ResourceLink { name: String, uri: String },
}

pub fn format_resource_link(name: &str, uri: &str) -> String {
    format!("[@{name}]({uri})")
}

pub fn format_mcp_failure_title(server_name: &str) -> String {
    format!("MCP server \"{server_name}\" failed to start")
}

/// The token counts of a turn. `input_tokens` excludes the cached tokens.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TurnTokenCounts {
    input_tokens: u64,
    output_tokens: u64,
    cached_read_tokens: u64,
    cached_write_tokens: u64,
}

impl TurnTokenCounts {
    pub fn add_token_counts(&mut self, [input, output, cache_read, cache_write]: [u64; 4]) {
        self.input_tokens = self.input_tokens.saturating_add(input);
        self.output_tokens = self.output_tokens.saturating_add(output);
        self.cached_read_tokens = self.cached_read_tokens.saturating_add(cache_read);
        self.cached_write_tokens = self.cached_write_tokens.saturating_add(cache_write);
    }
}

/// A CLI's request for permission, with the message to send for each decision.
pub struct PendingPermission {
    pub process: ProcessId,
    /// The id that the CLI gave the request.
    pub engine_request_id: Value,
    pub allow_message: Value,
    pub reject_message: Value,
}

/// Collects a translator's actions, and tracks the permission requests that await the daemon.
#[derive(Default)]
pub struct EngineOutput {
    pub actions: Vec<EngineAction>,
    permissions: BTreeMap<u64, PendingPermission>,
    request_count: u64,
}

impl EngineOutput {
    pub fn send_to_process(&mut self, process: ProcessId, message: Value) {
        self.actions
            .push(EngineAction::SendToProcess(process, message));
    }

    pub fn send_response(&mut self, id: &JsonRpcId, result: Result<Value, JsonRpcError>) {
        let frame = jsonrpc::encode_jsonrpc_response(id, result);
        self.actions.push(EngineAction::SendToClient(frame));
    }

    pub fn send_capabilities(&mut self, id: &JsonRpcId) {
        let capabilities = json!({
            "protocolVersion": 1,
            "agentCapabilities": {
                "promptCapabilities": {"image": true},
                "mcpCapabilities": {"http": true},
                "sessionCapabilities": {"resume": {}, "close": {}},
            },
            "_meta": {"steering": {"supported": true}},
        });
        self.send_response(id, Ok(capabilities));
    }

    pub fn send_prompt_response(
        &mut self,
        id: &JsonRpcId,
        stop_reason: Result<&str, JsonRpcError>,
        usage: TurnTokenCounts,
    ) {
        let result = stop_reason.map(|reason| json!({"stopReason": reason, "usage": usage}));
        self.send_response(id, result);
    }

    pub fn send_steer_response(&mut self, id: &JsonRpcId, is_injected: bool) {
        let outcome = if is_injected {
            "injected"
        } else {
            "promptRequired"
        };
        self.send_response(id, Ok(json!({"outcome": outcome})));
    }

    /// Sends a `session/update` of `kind`. `fields` must be an object.
    pub fn send_update(&mut self, session_id: &str, kind: &str, mut fields: Value) {
        fields["sessionUpdate"] = kind.into();
        let params = Value::from_iter([("sessionId", session_id.into()), ("update", fields)]);
        self.send_notification("session/update", params);
    }

    pub fn send_reply_text(&mut self, session_id: &str, message_id: &Value, text: &str) {
        let fields = json!({"messageId": message_id, "content": {"type": "text", "text": text}});
        self.send_update(session_id, "agent_message_chunk", fields);
    }

    pub fn send_thought_text(&mut self, session_id: &str, text: &str) {
        let fields = json!({"content": {"type": "text", "text": text}});
        self.send_update(session_id, "agent_thought_chunk", fields);
    }

    pub fn send_warning(&mut self, session_id: &str, title: &str, description: Option<&str>) {
        let fields = json!({"severity": "warning", "title": title, "description": description});
        self.send_update(session_id, "notice", fields);
    }

    pub fn send_tool_status(&mut self, session_id: &str, tool_call_id: &str, status: &str) {
        let fields = json!({"toolCallId": tool_call_id, "status": status});
        self.send_update(session_id, "tool_call_update", fields);
    }

    pub fn request_permission(
        &mut self,
        session_id: &str,
        tool_call: Value,
        pending: PendingPermission,
    ) {
        self.request_count += 1;
        self.permissions.insert(self.request_count, pending);
        let params = json!({
            "sessionId": session_id,
            "toolCall": tool_call,
            "options": [
                {"optionId": ALLOW_OPTION_ID, "name": "Allow", "kind": "allow_once"},
                {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
            ],
        });
        let method = "session/request_permission";
        let frame = jsonrpc::encode_jsonrpc_request(self.request_count, method, params);
        self.actions.push(EngineAction::SendToClient(frame));
    }

    pub fn has_pending_permission(&self, process: ProcessId) -> bool {
        self.permissions
            .values()
            .any(|pending| pending.process == process)
    }

    /// Withdraws the request `engine_request_id` of `process`, if the daemon has not responded.
    pub fn withdraw_permission_request(&mut self, process: ProcessId, engine_request_id: &Value) {
        let is_withdrawn = |_: &u64, pending: &mut PendingPermission| {
            pending.process == process && pending.engine_request_id == *engine_request_id
        };
        let withdrawn = self.permissions.extract_if(.., is_withdrawn).next();
        if let Some((id, _)) = withdrawn {
            self.send_notification("$/cancel_request", json!({"requestId": id}));
        }
    }

    /// Any response except the selection of the allow option is a rejection.
    fn forward_permission_decision(&mut self, id: &RawValue, result: Option<&RawValue>) {
        let id = id.get().parse().ok();
        let Some(pending) = id.and_then(|id| self.permissions.remove(&id)) else {
            return;
        };
        let is_allowed = result
            .and_then(|result| jsonrpc::decode_jsonrpc_payload::<Value>(result).ok())
            .is_some_and(|result| result["outcome"]["optionId"] == ALLOW_OPTION_ID);
        let message = if is_allowed {
            pending.allow_message
        } else {
            pending.reject_message
        };
        self.send_to_process(pending.process, message);
    }

    fn send_notification(&mut self, method: &str, params: Value) {
        let frame = jsonrpc::encode_jsonrpc_notification(method, params);
        self.actions.push(EngineAction::SendToClient(frame));
    }
}

pub fn create_internal_error(message: impl Into<String>) -> JsonRpcError {
    JsonRpcError::new(INTERNAL_ERROR, message)
}

pub fn create_auth_required_error() -> JsonRpcError {
    JsonRpcError::new(AUTH_REQUIRED, "Authentication required")
}

pub fn create_invalid_params_error(message: impl ToString) -> JsonRpcError {
    JsonRpcError::new(jsonrpc::INVALID_PARAMS, message.to_string())
}

pub fn create_session_not_idle_error(session_id: &str) -> JsonRpcError {
    create_invalid_params_error(format!(
        "The session {session_id} is not open, or has a running turn"
    ))
}

/// Returns the string in `value`, or an empty string for any other type.
pub fn get_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Iterates over the array in `value`. Any other type has no items.
pub fn iter_items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn dispatch_client_line(
    translator: &mut impl EngineTranslator,
    line: &str,
    output: &mut EngineOutput,
) {
    match JsonRpcMessage::parse(line) {
        Some(JsonRpcMessage::Request { id, method, params }) => {
            if let Err(error) = parse_client_request(&method, params)
                .and_then(|request| translator.handle_client_request(&id, request, output))
            {
                output.send_response(&id, Err(error));
            }
        }
        Some(JsonRpcMessage::Notification { method, params }) if method == "session/cancel" => {
            if let Ok(SessionReference { session_id }) = jsonrpc::decode_jsonrpc_payload(params) {
                translator.cancel_turn(&session_id, output);
            }
        }
        Some(JsonRpcMessage::Response { id, result }) => {
            output.forward_permission_decision(id, result.ok());
        }
        Some(JsonRpcMessage::Notification { .. }) | None => {}
    }
}

/// Drops a `line` that is not a JSON object.
pub fn dispatch_process_line(
    translator: &mut impl EngineTranslator,
    process: ProcessId,
    line: &str,
    output: &mut EngineOutput,
) {
    let message = serde_json::from_str(line)
        .or_else(|_| serde_json::from_str(line).and_then(jsonrpc::decode_jsonrpc_payload));
    if let Ok(message @ Value::Object(_)) = message {
        translator.handle_process_message(process, message, output);
    }
}

fn parse_client_request(method: &str, params: &RawValue) -> Result<ClientRequest, JsonRpcError> {
    use jsonrpc::decode_jsonrpc_payload as decode;
    let request = match method {
        "initialize" => Ok(ClientRequest::Initialize),
        "session/new" | "session/resume" => decode(params).map(ClientRequest::OpenSession),
        "session/close" => decode(params).map(ClientRequest::CloseSession),
        "session/prompt" => decode(params).map(ClientRequest::Prompt),
        "_session/steering" => decode(params).map(ClientRequest::Steer),
        "session/set_mode" => decode(params).map(ClientRequest::SetMode),
        _ => {
            let message = format!("The method {method} is not supported");
            return Err(JsonRpcError::new(jsonrpc::METHOD_NOT_FOUND, message));
        }
    };
    request.map_err(create_invalid_params_error)
}
