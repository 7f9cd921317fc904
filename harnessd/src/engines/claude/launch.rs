//! Converts a session's parameters to Claude Code's command line and `initialize` request.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    engines::protocol::{self, McpServerParams, McpTransport, SessionParams},
    util::jsonrpc::JsonRpcError,
};

/// The mode in which Claude Code leaves each permission to the client.
pub const PERMISSION_MODE: &str = "default";

pub const ENVIRONMENT: &[(&str, &str)] = &[
    // Reports a failed start, such as an unknown session, on standard output.
    ("CLAUDE_CODE_STARTUP_FAILURE_RESULTS", "1"),
    ("DISABLE_AUTOUPDATER", "1"),
    ("BUN_ENABLE_CRASH_REPORTING", "0"),
];

const PROTOCOL_ARGUMENTS: [&str; 7] = [
    "--print",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--verbose",
    "--include-partial-messages",
    "--permission-prompt-tool=stdio",
    "--await-initialize",
];

/// A chat has no form in which to respond to this tool.
const QUESTION_TOOL: &str = "AskUserQuestion";

/// `_meta.claudeCode.options`. These options confine the session, so an unknown one is an error.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct SessionOptions {
    setting_sources: Option<Vec<String>>,
    strict_mcp_config: bool,
    settings: Option<Value>,
    tools: Option<Vec<String>>,
    disallowed_tools: Vec<String>,
    extra_args: BTreeMap<String, String>,
}

pub fn build_arguments(
    session_id: &str,
    params: &SessionParams,
) -> Result<Vec<String>, JsonRpcError> {
    let mut options = Option::<SessionOptions>::deserialize(&params.meta["claudeCode"]["options"])
        .map_err(protocol::create_invalid_params_error)?
        .unwrap_or_default();
    options.disallowed_tools.push(QUESTION_TOOL.into());
    let session_flag = match params.session_id {
        Some(_) => "resume",
        None => "session-id",
    };
    let setting_sources = options.setting_sources.map(|sources| sources.join(","));
    let flags = [
        (session_flag, Some(session_id.to_owned())),
        ("permission-mode", Some(PERMISSION_MODE.into())),
        ("setting-sources", setting_sources),
        ("settings", options.settings.as_ref().map(Value::to_string)),
        ("tools", options.tools.map(|tools| tools.join(","))),
        ("disallowedTools", Some(options.disallowed_tools.join(","))),
    ];
    let extra_flags = options.extra_args.iter();
    let extra_flags = extra_flags.map(|(name, value)| (name.as_str(), Some(value.clone())));
    let mut arguments = Vec::from(PROTOCOL_ARGUMENTS.map(String::from));
    for (name, value) in flags.into_iter().chain(extra_flags) {
        arguments.extend(value.map(|value| format!("--{name}={value}")));
    }
    if options.strict_mcp_config {
        arguments.push("--strict-mcp-config".into());
    }
    Ok(arguments)
}

/// The request carries the values that are too long or too secret for a command line.
pub fn build_initialize_request(params: &SessionParams) -> Value {
    let servers = params.mcp_servers.iter().map(build_mcp_server_entry);
    let mut request = json!({"subtype": "initialize", "mcpServers": Value::from_iter(servers)});
    if let Some(preamble) = params.meta["systemPrompt"]["append"].as_str() {
        request["appendSystemPrompt"] = preamble.into();
    }
    request
}

fn build_mcp_server_entry(server: &McpServerParams) -> (&str, Value) {
    let config = match &server.transport {
        McpTransport::Stdio { command, args, env } => {
            json!({"type": "stdio", "command": command, "args": args, "env": env})
        }
        McpTransport::Http { url, headers } => {
            json!({"type": "http", "url": url, "headers": headers})
        }
    };
    (&server.name, config)
}
