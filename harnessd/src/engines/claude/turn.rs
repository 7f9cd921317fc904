//! One ACP prompt: the user messages that were sent to Claude Code, and the resulting output.

use std::{collections::BTreeMap, path::PathBuf};

use serde_json::{Value, json};

use super::tools::{self, TaskList};
use crate::{
    engines::protocol::{
        self, EngineOutput, PendingPermission, ProcessId, PromptBlock, TurnTokenCounts, get_text,
        iter_items,
    },
    util::jsonrpc::{JsonRpcError, JsonRpcId},
};

const COMPACTION_CALL_ID: &str = "compaction";

pub struct ClaudeTurn {
    request_id: JsonRpcId,
    process: ProcessId,
    session_id: String,
    directory: PathBuf,
    /// The uuids of the prompt and the steering messages that Claude Code has not finished. A
    /// steering message either joins the current run, or gets a separate run and `result`.
    pending_messages: Vec<String>,
    /// The stop reason or the error of the latest `result`.
    outcome: Option<Result<&'static str, JsonRpcError>>,
    usage: TurnTokenCounts,
    is_cancelled: bool,
    is_compacting: bool,
    /// The id of the model's message that is being streamed.
    streamed_message_id: Value,
    /// The category of the latest model error, such as `rate_limit`.
    error_kind: Value,
    open_calls: BTreeMap<String, OpenToolCall>,
}

enum OpenToolCall {
    /// The daemon knows the call, and expects a final status.
    Reported,
    Plan {
        name: String,
        input: Value,
        /// Whether a permission request has made the call known to the daemon.
        is_reported: bool,
    },
}

impl ClaudeTurn {
    pub fn new(
        request_id: JsonRpcId,
        process: ProcessId,
        session_id: String,
        directory: PathBuf,
    ) -> Self {
        Self {
            request_id,
            process,
            session_id,
            directory,
            pending_messages: Vec::new(),
            outcome: None,
            usage: TurnTokenCounts::default(),
            is_cancelled: false,
            is_compacting: false,
            streamed_message_id: Value::Null,
            error_kind: Value::Null,
            open_calls: BTreeMap::new(),
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    /// Sends the prompt, or on a later call a steering message.
    pub fn send_user_message(&mut self, blocks: Vec<PromptBlock>, output: &mut EngineOutput) {
        let uuid = generate_uuid();
        let mut message = json!({"type": "user", "uuid": uuid, "origin": {"kind": "human"}});
        let content = blocks.into_iter().map(convert_prompt_block).collect();
        message["message"] =
            Value::from_iter([("role", "user".into()), ("content", Value::Array(content))]);
        if !self.pending_messages.is_empty() {
            // `later` leaves a pending permission request undisturbed.
            let is_waiting = output.has_pending_permission(self.process);
            message["priority"] = if is_waiting { "later" } else { "next" }.into();
        }
        self.pending_messages.push(uuid);
        output.send_to_process(self.process, message);
    }

    pub fn send_interrupt(&mut self, output: &mut EngineOutput) {
        self.is_cancelled = true;
        let message = json!({
            "type": "control_request",
            "request_id": generate_uuid(),
            "request": {"subtype": "interrupt", "cancel_queued": true},
        });
        output.send_to_process(self.process, message);
    }

    /// Whether `request` is a complete request for a tool's permission.
    pub fn can_forward_request(&self, request: &Value) -> bool {
        !self.is_cancelled
            && request["subtype"] == "can_use_tool"
            && request["tool_use_id"].is_string()
            && request["input"].is_object()
    }

    pub fn forward_permission_request(&mut self, message: &Value, output: &mut EngineOutput) {
        let request = &message["request"];
        let (id, input) = (get_text(&request["tool_use_id"]), &request["input"]);
        let name = get_text(&request["tool_name"]);
        self.report_tool_call(id, name, input, output);
        if let Some(OpenToolCall::Plan { is_reported, .. }) = self.open_calls.get_mut(id) {
            *is_reported = true;
        }
        let mut call = tools::describe_tool_call(id, name, input, &self.directory);
        if let Some(path) = request["blocked_path"].as_str()
            && let Some(locations) = call["locations"].as_array_mut()
            && locations.iter().all(|location| location["path"] != path)
        {
            locations.push(json!({"path": path}));
        }
        let build_response = |mut decision: Value| {
            decision["toolUseID"] = id.into();
            let response = json!({
                "subtype": "success",
                "request_id": message["request_id"],
                "response": decision,
            });
            json!({"type": "control_response", "response": response})
        };
        let rejection =
            json!({"behavior": "deny", "message": "Permission for this call was refused"});
        let pending = PendingPermission {
            process: self.process,
            engine_request_id: message["request_id"].clone(),
            allow_message: build_response(json!({"behavior": "allow", "updatedInput": input})),
            reject_message: build_response(rejection),
        };
        output.request_permission(&self.session_id, call, pending);
    }

    /// Returns whether `message` finished the turn, in which case the prompt has been answered.
    pub fn handle_turn_message(
        &mut self,
        message: &Value,
        tasks: &mut TaskList,
        output: &mut EngineOutput,
    ) -> bool {
        let is_from_subagent = !message["parent_tool_use_id"].is_null();
        match get_text(&message["type"]) {
            "stream_event" if !is_from_subagent => {
                self.handle_stream_event(&message["event"], output)
            }
            "assistant" => self.handle_assistant_message(message, is_from_subagent, output),
            "user" => self.handle_tool_results(message, tasks, output),
            "tool_progress" => {
                let id = get_text(&message["tool_use_id"]);
                if let Some(OpenToolCall::Reported) = self.open_calls.get(id) {
                    output.send_tool_status(&self.session_id, id, "in_progress");
                }
            }
            "system" => self.handle_system_message(message, output),
            "result" => self.handle_result(message, output),
            "command_lifecycle" => self.handle_lifecycle_event(message),
            _ => {}
        }
        if !self.pending_messages.is_empty() {
            return false;
        }
        let outcome = match self.outcome.take() {
            _ if self.is_cancelled => Ok("cancelled"),
            Some(outcome) => outcome,
            None => Err(protocol::create_internal_error(
                "Claude Code discarded the prompt",
            )),
        };
        output.send_prompt_response(&self.request_id, outcome, self.usage);
        true
    }

    fn handle_stream_event(&mut self, event: &Value, output: &mut EngineOutput) {
        if event["type"] == "message_start" {
            self.streamed_message_id = event["message"]["id"].clone();
        } else if event["type"] == "content_block_delta" {
            self.send_block_text(&event["delta"], &self.streamed_message_id, output);
        } else if event["type"] == "content_block_start" {
            self.send_block_text(&event["content_block"], &self.streamed_message_id, output);
        }
    }

    /// `block` is a content block or a delta.
    fn send_block_text(&self, block: &Value, message_id: &Value, output: &mut EngineOutput) {
        let [text, thought] = ["text", "thinking"].map(|key| get_text(&block[key]));
        if !text.is_empty() {
            output.send_reply_text(&self.session_id, message_id, text);
        }
        if !thought.is_empty() {
            output.send_thought_text(&self.session_id, thought);
        }
    }

    fn handle_assistant_message(
        &mut self,
        message: &Value,
        is_from_subagent: bool,
        output: &mut EngineOutput,
    ) {
        let message_id = &message["message"]["id"];
        if !is_from_subagent {
            self.error_kind = message["error"].clone();
        }
        // The `result` repeats the text of a model error.
        let has_new_text = !is_from_subagent
            && message["error"].is_null()
            && *message_id != self.streamed_message_id;
        for block in iter_items(&message["message"]["content"]) {
            if block["type"] == "tool_use" {
                let [id, name] = ["id", "name"].map(|key| get_text(&block[key]));
                self.report_tool_call(id, name, &block["input"], output);
            } else if has_new_text {
                self.send_block_text(block, message_id, output);
            }
        }
    }

    /// Does nothing for a call that is already open.
    fn report_tool_call(&mut self, id: &str, name: &str, input: &Value, output: &mut EngineOutput) {
        if self.open_calls.contains_key(id) {
            return;
        }
        let call = if tools::is_plan_tool(name) {
            OpenToolCall::Plan {
                name: name.into(),
                input: input.clone(),
                is_reported: false,
            }
        } else {
            let call = tools::describe_tool_call(id, name, input, &self.directory);
            output.send_update(&self.session_id, "tool_call", call);
            OpenToolCall::Reported
        };
        self.open_calls.insert(id.into(), call);
    }

    fn handle_tool_results(
        &mut self,
        message: &Value,
        tasks: &mut TaskList,
        output: &mut EngineOutput,
    ) {
        for block in iter_items(&message["message"]["content"]) {
            let id = get_text(&block["tool_use_id"]);
            let is_failed = block["is_error"] == true;
            let needs_status = match self.open_calls.remove(id) {
                None => false,
                Some(OpenToolCall::Reported) => true,
                Some(OpenToolCall::Plan {
                    name,
                    input,
                    is_reported,
                }) => {
                    if !is_failed {
                        let result = &message["tool_use_result"];
                        let entries = tasks.apply_plan_tool_call(&name, &input, result);
                        output.send_update(&self.session_id, "plan", json!({"entries": entries}));
                    }
                    is_reported
                }
            };
            if needs_status {
                let status = if is_failed { "failed" } else { "completed" };
                output.send_tool_status(&self.session_id, id, status);
            }
        }
    }

    fn handle_system_message(&mut self, message: &Value, output: &mut EngineOutput) {
        let session_id = &self.session_id;
        match get_text(&message["subtype"]) {
            "status" if message["status"] == "compacting" && !self.is_compacting => {
                self.is_compacting = true;
                let call = json!({
                    "toolCallId": COMPACTION_CALL_ID,
                    "kind": "think",
                    "title": "Compact conversation",
                    "status": "in_progress",
                });
                output.send_update(session_id, "tool_call", call);
            }
            "status" if message["compact_result"].is_string() && self.is_compacting => {
                self.is_compacting = false;
                let is_success = message["compact_result"] == "success";
                let status = if is_success { "completed" } else { "failed" };
                output.send_tool_status(session_id, COMPACTION_CALL_ID, status);
            }
            "local_command_output" => {
                output.send_reply_text(session_id, &message["uuid"], get_text(&message["content"]));
            }
            "informational" if message["level"] != "info" => {
                output.send_warning(session_id, get_text(&message["content"]), None);
            }
            "model_refusal_fallback" => {
                let [original, fallback] =
                    ["original_model", "fallback_model"].map(|key| get_text(&message[key]));
                let title = format!("{original} refused the request, and {fallback} responded");
                let explanation = message["api_refusal_explanation"].as_str();
                output.send_warning(session_id, &title, explanation);
            }
            _ => {}
        }
    }

    fn handle_result(&mut self, result: &Value, output: &mut EngineOutput) {
        let pending_count = self.pending_messages.len();
        let finished = &result["user_message_uuids"];
        if finished.is_null() && result["is_error"] == true {
            self.pending_messages.clear();
        }
        self.pending_messages
            .retain(|uuid| iter_items(finished).all(|finished| finished != uuid));
        // A result that names only other messages belongs to a run that Claude Code started.
        if finished.is_null() || self.pending_messages.len() < pending_count {
            let outcome = classify_result(result, &self.error_kind);
            // A stop reason such as `refusal` has no field for the error's explanation.
            if outcome.is_ok() && result["is_error"] == true && !self.is_cancelled {
                let explanation = format_result_error(result);
                output.send_reply_text(&self.session_id, &result["uuid"], &explanation);
            }
            self.outcome = Some(outcome);
        }
        let keys = [
            "input_tokens",
            "output_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
        ];
        let counts = keys.map(|key| result["usage"][key].as_u64().unwrap_or(0));
        self.usage.add_token_counts(counts);
        let cost = json!({"cost": {"amount": result["total_cost_usd"], "currency": "USD"}});
        output.send_update(&self.session_id, "usage_update", cost);
    }

    fn handle_lifecycle_event(&mut self, event: &Value) {
        // The last message stays pending until the `result`, which holds the outcome.
        let awaits_result = self.outcome.is_none() && self.pending_messages.len() == 1;
        let is_finished = match get_text(&event["state"]) {
            "completed" => !awaits_result,
            "cancelled" | "discarded" | "refused" => true,
            _ => false,
        };
        if is_finished {
            self.pending_messages
                .retain(|uuid| event["command_uuid"] != *uuid);
        }
    }
}

/// Returns ACP's stop reason for `result`, or the error that fails the prompt.
fn classify_result(result: &Value, error_kind: &Value) -> Result<&'static str, JsonRpcError> {
    match (get_text(&result["stop_reason"]), result["is_error"] == true) {
        ("refusal", _) => Ok("refusal"),
        ("max_tokens", _) => Ok("max_tokens"),
        (_, false) if get_text(&result["subtype"]).starts_with("error_max") => {
            Ok("max_turn_requests")
        }
        (_, false) => Ok("end_turn"),
        (_, true) => {
            let mut error = protocol::create_internal_error(format_result_error(result));
            if error_kind == "authentication_failed"
                || error.message.to_lowercase().contains("run /login")
            {
                // Claude Code's own text names a command that a chat cannot run.
                error = protocol::create_auth_required_error();
            } else if error_kind.is_string() {
                error.data = json!({"errorKind": error_kind});
            }
            Err(error)
        }
    }
}

pub fn format_result_error(result: &Value) -> String {
    let texts = iter_items(&result["errors"]).chain([&result["result"]]);
    let texts: Vec<_> = texts.filter_map(Value::as_str).collect();
    if texts.is_empty() {
        get_text(&result["subtype"]).into()
    } else {
        texts.join(", ")
    }
}

fn convert_prompt_block(block: PromptBlock) -> Value {
    match block {
        PromptBlock::Text { text } => json!({"type": "text", "text": text}),
        PromptBlock::ResourceLink { name, uri } => {
            json!({"type": "text", "text": protocol::format_resource_link(&name, &uri)})
        }
        PromptBlock::Image { mime_type, data } => {
            let source = json!({"type": "base64", "media_type": mime_type, "data": data});
            Value::from_iter([("type", "image".into()), ("source", source)])
        }
    }
}

/// Returns a random UUID of version 4.
pub fn generate_uuid() -> String {
    let mut bytes: [u8; 16] = rand::random();
    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    [0..4, 4..6, 6..8, 8..10, 10..16]
        .map(|range| hex::encode(&bytes[range]))
        .join("-")
}
