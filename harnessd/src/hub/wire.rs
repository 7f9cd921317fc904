//! The relay's wire format. The hub drops a frame that has a `null` field, so absent fields are
//! omitted.

use harness_proto::{
    names::{AdapterKind, PermissionMode},
    text,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use crate::{
    domain::{
        ids::{RoomId, TurnId},
        turn::{
            Attachment, HubHandshakeResponse, MessageSender, SteerTurnRequest, Turn, TurnEvent,
            TurnOutcome, TurnRejection,
        },
    },
    util::jsonrpc::{
        JsonRpcError, {self},
    },
};

const BUSY_ERROR_CODE: i64 = -32000;
/// A session key is stored for the session's lifetime, so the frame size limit is not enough.
const MAX_SESSION_KEY_BYTES: usize = 1024;
const MAX_ATTACHMENTS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HelloRequest {
    pub adapter: AdapterKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_version: Option<String>,
    pub bridge_version: &'static str,
    pub hostname: String,
    pub cwd: String,
    pub permissions: PermissionMode,
    pub isolation: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skills_manifest: Option<HelloSkillsVersion>,
    pub capabilities: HelloCapabilities,
    pub steering: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HelloSkillsVersion {
    pub sandbox_version: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HelloCapabilities {
    pub load_session: bool,
}

pub fn parse_hello_response(result: &RawValue) -> HubHandshakeResponse {
    let jsonrpc::SizeLimitedJson(result) =
        jsonrpc::decode_jsonrpc_payload(result).unwrap_or_default();
    let get_string = |name: &str| result[name].as_str().map(str::to_owned);
    HubHandshakeResponse {
        respond_to: get_string("respondTo"),
        connect_url: get_string("connectUrl").and_then(|url| url.parse().ok()),
    }
}

/// A request or notification from the hub.
pub enum IncomingHubCall {
    Start(Box<Turn>),
    Cancel(TurnId),
    Steer(Option<TurnId>, SteerTurnRequest),
    ResetSessions,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TurnStartParams {
    turn_id: TurnId,
    session_key: String,
    room_id: RoomId,
    thread_id: Option<String>,
    prompt: String,
    prompt_full: String,
    display_prompt: String,
    sender: MessageSender,
    resume: bool,
    deadline_ms: f64,
    attachments: Option<Vec<Attachment>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TurnCancelParams {
    turn_id: TurnId,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TurnSteerParams {
    turn_id: String,
    steer_id: String,
    text: String,
    deadline_ms: f64,
}

impl IncomingHubCall {
    pub fn parse(method: &str, params: &RawValue) -> Result<Self, JsonRpcError> {
        let invalid_params = |reason: &str| {
            JsonRpcError::new(jsonrpc::INVALID_PARAMS, text::truncate_chars(reason, 500))
        };
        let malformed = |error: serde_json::Error| invalid_params(&error.to_string());
        match method {
            "turn.start" => {
                let turn = Turn::from(
                    jsonrpc::decode_jsonrpc_payload::<TurnStartParams>(params)
                        .map_err(malformed)?,
                );
                if turn.session_key.len() > MAX_SESSION_KEY_BYTES
                    || turn.attachments.len() > MAX_ATTACHMENTS
                {
                    return Err(invalid_params(&format!(
                        "sessionKey is limited to {MAX_SESSION_KEY_BYTES} bytes, and attachments to \
                         {MAX_ATTACHMENTS} items"
                    )));
                }
                Ok(Self::Start(Box::new(turn)))
            }
            "turn.cancel" => Ok(Self::Cancel(
                jsonrpc::decode_jsonrpc_payload::<TurnCancelParams>(params)
                    .map_err(malformed)?
                    .turn_id,
            )),
            "turn.steer" => {
                let TurnSteerParams {
                    turn_id,
                    steer_id,
                    text,
                    deadline_ms,
                } = jsonrpc::decode_jsonrpc_payload(params).map_err(malformed)?;
                Ok(Self::Steer(
                    turn_id.parse().ok(),
                    SteerTurnRequest {
                        id: steer_id,
                        text,
                        deadline: timestamp_from_millis(deadline_ms),
                    },
                ))
            }
            "harness.resetSessions" => Ok(Self::ResetSessions),
            _ => Err(JsonRpcError::new(
                jsonrpc::METHOD_NOT_FOUND,
                "Method not found",
            )),
        }
    }
}

impl From<TurnStartParams> for Turn {
    fn from(params: TurnStartParams) -> Self {
        Self {
            id: params.turn_id,
            room: params.room_id,
            session_key: params.session_key,
            thread: params.thread_id.filter(|thread| !thread.is_empty()),
            sender: params.sender,
            prompt: params.prompt,
            prompt_full: params.prompt_full,
            user_text: params.display_prompt,
            resume: params.resume,
            deadline: timestamp_from_millis(params.deadline_ms),
            attachments: params.attachments.unwrap_or_default(),
        }
    }
}

fn timestamp_from_millis(milliseconds: f64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds.max(0.0) as i64).unwrap_or(Timestamp::MAX)
}

impl From<TurnRejection> for JsonRpcError {
    fn from(rejection: TurnRejection) -> Self {
        match rejection {
            TurnRejection::Busy(_) => Self {
                data: json!({"code": "harness_busy"}),
                ..Self::new(BUSY_ERROR_CODE, "harness_busy")
            },
            TurnRejection::Duplicate => Self::new(
                jsonrpc::INVALID_PARAMS,
                "A turn with this turnId is unfinished",
            ),
        }
    }
}

/// Encodes `event` as a JSON-RPC notification. `index` is the sequence number of a text chunk.
pub fn encode_turn_event(turn: &TurnId, event: TurnEvent, index: u64) -> String {
    // Long strings are moved in afterwards, because `json!` copies each argument.
    let (method, mut params, text) = match event {
        TurnEvent::Text(text) => (
            "turn.chunk",
            json!({"index": index, "isComplete": false}),
            Some(("chunk", text)),
        ),
        TurnEvent::Tool {
            id,
            name,
            input,
            status,
        } => {
            let input: Value = serde_json::from_str(&input).unwrap_or_default();
            (
                "turn.tool_use",
                json!({"toolId": id, "toolName": name, "input": input, "status": status}),
                None,
            )
        }
        TurnEvent::Activity {
            kind,
            status,
            message,
            ..
        } => {
            let timestamp = format!("{:.3}", Timestamp::now());
            (
                "turn.activity",
                json!({"kind": kind, "status": status, "message": message, "timestamp": timestamp}),
                None,
            )
        }
        TurnEvent::Steered { id, injected } => (
            "turn.steer-result",
            json!({"steerId": id, "outcome": if injected { "injected" } else { "dropped" }}),
            None,
        ),
        TurnEvent::Done(TurnOutcome {
            status,
            text,
            error,
            session_fresh,
        }) => {
            let mut params = json!({"status": status, "sessionFresh": session_fresh});
            if let Some(error) = error {
                params["errorMessage"] = error.into();
            }
            ("turn.done", params, Some(("text", text)))
        }
    };
    params["turnId"] = turn.as_str().into();
    if let Some((name, text)) = text {
        params[name] = text.into();
    }
    jsonrpc::encode_jsonrpc_notification(method, params)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{testing::mutate_bytes, util::jsonrpc::JsonRpcMessage};

    const START_REQUEST: &str = r#"{"id":1,"method":"turn.start","params":{"turnId":"t","sessionKey":"k",
        "roomId":"r","threadId":null,"prompt":"p","promptFull":"f","displayPrompt":"d",
        "sender":{"_id":"u","username":"sam","name":""},"resume":true,"deadlineMs":1e300,
        "attachments":[{"name":"a","mimeType":"b","data":"AA=="}],"new":[]}}"#;

    fn parse_turn_start_request(text: &str) -> Option<Box<Turn>> {
        let JsonRpcMessage::Request { method, params, .. } = JsonRpcMessage::parse(text)? else {
            return None;
        };
        let Ok(IncomingHubCall::Start(turn)) = IncomingHubCall::parse(&method, params) else {
            return None;
        };
        Some(turn)
    }

    #[test]
    fn turn_start_with_empty_name_uses_username() {
        let turn = parse_turn_start_request(START_REQUEST).unwrap();
        assert_eq!(
            (
                turn.sender.get_display_name(),
                turn.thread.clone(),
                turn.deadline
            ),
            ("sam", None, Timestamp::MAX)
        );
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_hub_frames(bytes in mutate_bytes(START_REQUEST.into())) {
            let turn = crate::testing::require_accepted(parse_turn_start_request(&String::from_utf8_lossy(&bytes)))?;
            prop_assert_eq!(turn.room.as_ref().components().count(), 1);
            prop_assert!(turn.estimate_memory_bytes() <= 3 * bytes.len());
        }
    }
}
