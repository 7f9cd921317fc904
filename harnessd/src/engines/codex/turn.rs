//! One ACP prompt, which is one turn of a Codex thread.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::items;
use crate::{
    engines::protocol::{self, EngineOutput, PromptBlock, TurnTokenCounts, get_text, iter_items},
    util::jsonrpc::{JsonRpcError, JsonRpcId},
};

pub struct CodexTurn {
    request_id: JsonRpcId,
    pub session_id: String,
    /// `None` until Codex has started the turn.
    pub id: Option<String>,
    pub is_cancelled: bool,
    /// The steering requests that wait for `id`.
    pub unsent_steers: Vec<(JsonRpcId, Vec<PromptBlock>)>,
    /// The unfinished ACP tool calls, by item id.
    pub open_calls: BTreeMap<String, OpenToolCall>,
    /// The unfinished messages of which some text has been sent.
    streamed_item_ids: BTreeSet<String>,
    usage: TurnTokenCounts,
}

pub struct OpenToolCall {
    pub description: Value,
    pub has_requested_approval: bool,
}

impl CodexTurn {
    pub fn new(request_id: JsonRpcId, session_id: String) -> Self {
        Self {
            request_id,
            session_id,
            id: None,
            is_cancelled: false,
            unsent_steers: Vec::new(),
            open_calls: BTreeMap::new(),
            streamed_item_ids: BTreeSet::new(),
            usage: TurnTokenCounts::default(),
        }
    }

    pub fn handle_turn_notification(
        &mut self,
        method: &str,
        params: &Value,
        output: &mut EngineOutput,
    ) {
        let item = &params["item"];
        let delta = get_text(&params["delta"]);
        match method {
            "item/started" => self.report_started_item(item, output),
            "item/completed" if item["type"] != "agentMessage" => {
                // The daemon checks every call of the turn, also one that had no start event.
                let is_open = self.open_calls.contains_key(get_text(&item["id"]));
                if !is_open && params["turnId"].as_str() == self.id.as_deref() {
                    self.report_started_item(item, output);
                }
                self.report_completed_item(item, output);
            }
            // A subagent's text is not part of the reply.
            _ if params["threadId"] != self.session_id => {}
            "item/completed" => {
                let was_streamed = self.streamed_item_ids.remove(get_text(&item["id"]));
                if !was_streamed {
                    output.send_reply_text(&self.session_id, &item["id"], get_text(&item["text"]));
                }
            }
            "item/agentMessage/delta" => {
                self.streamed_item_ids
                    .insert(get_text(&params["itemId"]).into());
                output.send_reply_text(&self.session_id, &params["itemId"], delta);
            }
            "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta" => {
                output.send_thought_text(&self.session_id, delta);
            }
            "item/reasoning/summaryPartAdded" => output.send_thought_text(&self.session_id, "\n\n"),
            "turn/plan/updated" => {
                let to_entry = |step: &Value| {
                    let status = get_text(&step["status"]).replace("inProgress", "in_progress");
                    json!({"content": step["step"], "status": status})
                };
                let entries = Value::from_iter(iter_items(&params["plan"]).map(to_entry));
                output.send_update(&self.session_id, "plan", json!({"entries": entries}));
            }
            _ => {}
        }
    }

    fn report_started_item(&mut self, item: &Value, output: &mut EngineOutput) {
        let Some(description) = items::describe_tool_call(item) else {
            return;
        };
        let mut update = description.clone();
        update["status"] = "in_progress".into();
        output.send_update(&self.session_id, "tool_call", update);
        let call = OpenToolCall {
            description,
            has_requested_approval: false,
        };
        self.open_calls.insert(get_text(&item["id"]).into(), call);
    }

    fn report_completed_item(&mut self, item: &Value, output: &mut EngineOutput) {
        // A command of an earlier turn can finish during this one.
        let Some(call) = self.open_calls.remove(get_text(&item["id"])) else {
            return;
        };
        // A web search has a query only on completion.
        let mut update = items::describe_tool_call(item)
            .filter(|description| *description != call.description)
            .unwrap_or_else(|| json!({"toolCallId": item["id"]}));
        let is_success = item["status"].is_null() || item["status"] == "completed";
        update["status"] = if is_success { "completed" } else { "failed" }.into();
        output.send_update(&self.session_id, "tool_call_update", update);
    }

    /// Adds the increase over `previous_total`, or the last model call if that total is unknown.
    pub fn add_token_usage(&mut self, params: &Value, previous_total: &Value) {
        if params["turnId"].as_str() != self.id.as_deref() {
            return;
        }
        let counts = &params["tokenUsage"][if previous_total.is_null() {
            "last"
        } else {
            "total"
        }];
        let keys = [
            "inputTokens",
            "outputTokens",
            "cachedInputTokens",
            "cacheWriteInputTokens",
        ];
        let [input, output, cache_read, cache_write] = keys.map(|key| {
            let [current, previous] =
                [counts, previous_total].map(|usage| usage[key].as_u64().unwrap_or(0));
            current.saturating_sub(previous)
        });
        let uncached_input = input.saturating_sub(cache_read).saturating_sub(cache_write);
        self.usage
            .add_token_counts([uncached_input, output, cache_read, cache_write]);
    }

    pub fn send_final_responses(
        self,
        outcome: Result<&str, JsonRpcError>,
        output: &mut EngineOutput,
    ) {
        for (id, _) in &self.unsent_steers {
            output.send_steer_response(id, false);
        }
        let outcome = if self.is_cancelled {
            Ok("cancelled")
        } else {
            outcome
        };
        output.send_prompt_response(&self.request_id, outcome, self.usage);
    }
}

/// Returns ACP's stop reason for the finished `turn`, or the error that fails the prompt.
pub fn classify_completed_turn(turn: &Value) -> Result<&'static str, JsonRpcError> {
    let error = &turn["error"];
    let category = &error["codexErrorInfo"];
    let mut details = category
        .as_object()
        .into_iter()
        .flat_map(|category| category.values());
    match get_text(&turn["status"]) {
        "completed" => Ok("end_turn"),
        "interrupted" => Ok("cancelled"),
        _ if category == "unauthorized"
            || details.any(|detail| detail["httpStatusCode"] == 401) =>
        {
            Err(protocol::create_auth_required_error())
        }
        status => {
            let texts = [&error["message"], &error["additionalDetails"]];
            let texts: Vec<_> = texts.into_iter().filter_map(Value::as_str).collect();
            Err(protocol::create_internal_error(if texts.is_empty() {
                format!("Codex ended the turn with the status {status}")
            } else {
                texts.join(": ")
            }))
        }
    }
}
