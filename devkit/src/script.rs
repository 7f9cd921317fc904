//! The steps of the scripted agent, and their encoding in a prompt.

use serde::{Deserialize, Serialize};
use serde_json::Value;

const SCRIPT_PREFIX: &str = "SCRIPT=";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AgentScriptStep {
    SendText(String),
    /// Sends a text repeatedly. The fields are the text, the count and the interval in ms.
    StreamText(String, usize, u64),
    /// Sends a `session/update` with this content.
    SendUpdate(Value),
    /// Writes a text, which may be invalid ACP, to stdout. The fields are the text and the count.
    WriteRaw(String, usize),
    /// Runs a shell command and sends the output.
    RunShell(String),
    /// Requests permission for a tool of this kind, and sends the kind of the selected option.
    RequestPermission(String),
    /// Sends the received methods, parameters and environment, hex-encoded to bypass redaction.
    ReportState,
    /// Sends the type of each content block of the prompt.
    ReportBlockTypes,
    /// Sleeps for this many milliseconds, or until the next frame.
    Sleep(u64),
    /// Ends the turn with this stop reason.
    EndTurn(String),
    /// Like `RequestPermission`, for an edit of the file at this path.
    RequestEditPermission(String),
    /// Sends the given number of permission requests for this tool call before reading any
    /// response, then sends each selected option on a separate line.
    RequestPermissionBatch(Value, usize),
    /// Waits for a cancel or a steering message. Echoes the steering message.
    WaitForInterrupt,
    /// Stops handling frames permanently.
    Hang,
    Crash,
    /// Writes this text to stderr, then exits with an error.
    CrashWithStderr(String),
    /// Sends a request to an MCP server of the session, and sends the result. The fields are the
    /// server's name, the method and the params.
    SendMcpRequest(String, String, Value),
}

pub fn build_text_step(text: impl Into<String>) -> AgentScriptStep {
    AgentScriptStep::SendText(text.into())
}

pub fn build_shell_step(command: impl Into<String>) -> AgentScriptStep {
    AgentScriptStep::RunShell(command.into())
}

pub fn build_forge_step(tool: &str, arguments: Value) -> AgentScriptStep {
    let params = serde_json::json!({"name": tool, "arguments": arguments});
    AgentScriptStep::SendMcpRequest("forge".into(), "tools/call".into(), params)
}

/// Encodes `steps` as prompt text, in hexadecimal so that framing and redaction change nothing.
pub fn encode_script_as_prompt(steps: &[AgentScriptStep]) -> String {
    format!(
        "{SCRIPT_PREFIX}{}.",
        hex::encode(serde_json::to_vec(steps).unwrap())
    )
}

/// Decodes the last script in `prompt`.
pub fn decode_script_from_prompt(prompt: &str) -> Option<Vec<AgentScriptStep>> {
    serde_json::from_slice(
        &hex::decode(prompt.rsplit_once(SCRIPT_PREFIX)?.1.split_once('.')?.0).ok()?,
    )
    .ok()
}
