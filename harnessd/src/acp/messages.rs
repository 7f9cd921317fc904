//! The parts of ACP's messages that harnessd reads. Fields that an adapter may omit are optional,
//! and unknown kinds are accepted.

use serde::Deserialize;
use serde_json::Value;

use super::MAX_ID_BYTES;
use crate::{
    domain::policy::AcpToolKind,
    secrets,
    util::jsonrpc::{self, deserialize_bounded},
};

const MAX_NOTICE_CHARACTERS: usize = 1000;

#[derive(Debug, Default, Deserialize)]
pub struct AgentCapabilities(#[serde(deserialize_with = "deserialize_bounded")] Value);

impl AgentCapabilities {
    pub fn get_protocol_version(&self) -> Option<u64> {
        self.0["protocolVersion"].as_u64()
    }

    /// The method that reopens a stored session, if there is one.
    pub fn get_session_reopen_method(&self) -> Option<&'static str> {
        let load_method = self
            .has_capability("/agentCapabilities/loadSession")
            .then_some("session/load");
        self.has_capability("/agentCapabilities/sessionCapabilities/resume")
            .then_some("session/resume")
            .or(load_method)
    }

    pub fn supports_session_close(&self) -> bool {
        self.has_capability("/agentCapabilities/sessionCapabilities/close")
    }

    pub fn supports_images(&self) -> bool {
        self.has_capability("/agentCapabilities/promptCapabilities/image")
    }

    pub fn supports_steering(&self) -> bool {
        self.has_capability("/_meta/steering/supported")
    }

    /// A capability is advertised as `true` or as an object.
    fn has_capability(&self, pointer: &str) -> bool {
        matches!(
            self.0.pointer(pointer),
            Some(Value::Bool(true) | Value::Object(_))
        )
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionUpdate {
    pub session_id: String,
    pub update: SessionUpdatePayload,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionUpdateKind {
    AgentMessageChunk,
    AgentThoughtChunk,
    Notice,
    Plan,
    ToolCall,
    ToolCallUpdate,
    UsageUpdate,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Deserialize, strum::Display, strum::EnumString)]
#[serde(from = "String")]
#[strum(serialize_all = "snake_case")]
pub enum ToolCallStatus {
    Pending,
    InProgress,
    Completed,
    Failed,
    /// A status that ACP does not define, with the wire name.
    #[strum(default)]
    Unknown(String),
}

impl From<String> for ToolCallStatus {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

/// Every kind of update in one flat struct, which parses in one pass. Also represents the tool call
/// of a permission request.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SessionUpdatePayload {
    #[serde(rename = "sessionUpdate")]
    pub kind: SessionUpdateKind,
    /// One block for a chunk, a list for a tool call.
    #[serde(deserialize_with = "deserialize_bounded")]
    pub content: Value,
    pub message_id: Option<String>,
    pub tool_call_id: Option<String>,
    pub title: Option<String>,
    #[serde(rename = "kind")]
    pub tool_kind: Option<AcpToolKind>,
    pub status: Option<ToolCallStatus>,
    #[serde(deserialize_with = "deserialize_bounded")]
    pub severity: Value,
    #[serde(deserialize_with = "deserialize_bounded")]
    pub description: Value,
    #[serde(deserialize_with = "deserialize_bounded")]
    pub raw_input: Value,
    #[serde(deserialize_with = "deserialize_bounded")]
    pub locations: Value,
    #[serde(deserialize_with = "deserialize_bounded")]
    pub entries: Value,
    #[serde(deserialize_with = "deserialize_bounded")]
    pub cost: Value,
    #[serde(rename = "_meta", deserialize_with = "deserialize_bounded")]
    pub meta: Value,
}

/// Formats a summary that omits the content.
impl std::fmt::Display for SessionUpdatePayload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{:?} with {} bytes of text",
            self.kind,
            self.get_content_text().len()
        )?;
        let details = [
            &self.tool_call_id,
            &self.tool_kind.as_ref().map(AcpToolKind::to_string),
            &self.status.as_ref().map(ToolCallStatus::to_string),
            &self.title,
        ];
        details
            .into_iter()
            .flatten()
            .try_for_each(|detail| write!(f, ", {}", secrets::redact_and_truncate(detail, 500)))
    }
}

impl SessionUpdatePayload {
    pub fn get_content_text(&self) -> &str {
        self.content["text"].as_str().unwrap_or_default()
    }

    /// A notice's severity, title and description, as one redacted text of bounded length.
    pub fn format_notice(&self) -> String {
        let parts = [
            self.severity.as_str(),
            self.title.as_deref(),
            self.description.as_str(),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        secrets::redact_and_truncate(&parts.join(": "), MAX_NOTICE_CHARACTERS)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PermissionRequest {
    pub session_id: String,
    #[serde(default)]
    pub tool_call: SessionUpdatePayload,
    #[serde(default)]
    pub options: Vec<PermissionOption>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PermissionOption {
    option_id: String,
    kind: PermissionOptionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PermissionOptionKind {
    AllowOnce,
    RejectOnce,
    /// An option that outlasts the call. harnessd never selects one.
    #[serde(other)]
    Other,
}

impl PermissionOption {
    /// The only option of a permission request that the daemon makes itself.
    pub(super) fn for_local_approval() -> Self {
        Self {
            option_id: "allow".into(),
            kind: PermissionOptionKind::AllowOnce,
        }
    }

    /// Returns the id of the first of `options` that has `kind`. Ids and order vary by adapter.
    pub fn find_option_id_by_kind(options: &[Self], kind: PermissionOptionKind) -> Option<String> {
        let usable = options
            .iter()
            .filter(|option| option.option_id.len() < MAX_ID_BYTES);
        usable
            .filter(|option| option.kind == kind)
            .map(|option| option.option_id.clone())
            .next()
    }
}

/// The params of `$/cancel_request`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CancelRequestParams {
    #[serde(deserialize_with = "deserialize_bounded")]
    request_id: Value,
}

impl CancelRequestParams {
    /// Compares ids as JSON values, since one string can be escaped in several ways.
    pub fn matches_request_id(&self, request_id: &jsonrpc::JsonRpcId) -> bool {
        jsonrpc::decode_jsonrpc_payload::<Value>(request_id).is_ok_and(|id| id == self.request_id)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSessionResponse {
    pub session_id: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AcpPromptResponse {
    pub stop_reason: String,
    #[serde(default, deserialize_with = "deserialize_bounded")]
    pub usage: Value,
}
