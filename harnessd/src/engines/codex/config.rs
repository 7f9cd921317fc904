//! The sandbox, approval policy and configuration with which Codex opens a thread and runs a turn.

use serde_json::{Map, Value, json};

use crate::engines::protocol::{McpTransport, SessionParams};

pub struct CodexSettings {
    sandbox_mode: &'static str,
    sandbox_policy: Value,
    approval_policy: &'static str,
    /// Settings that outrank a project's `.codex/config.toml`.
    overrides: Map<String, Value>,
}

impl CodexSettings {
    /// An unknown `mode` is read-only.
    pub fn new(mode: &str, overrides_json: &str) -> Self {
        let (sandbox_mode, approval_policy, sandbox_policy) = match mode {
            "agent-full-access" => {
                let policy = json!({"type": "dangerFullAccess"});
                ("danger-full-access", "never", policy)
            }
            "workspace-write" => {
                let policy = json!({
                    "type": "workspaceWrite",
                    "writableRoots": [],
                    "networkAccess": false,
                    "excludeTmpdirEnvVar": false,
                    "excludeSlashTmp": false,
                });
                ("workspace-write", "on-request", policy)
            }
            _ => {
                let policy = json!({"type": "readOnly", "networkAccess": false});
                ("read-only", "on-request", policy)
            }
        };
        Self {
            sandbox_mode,
            sandbox_policy,
            approval_policy,
            overrides: serde_json::from_str(overrides_json).unwrap_or_default(),
        }
    }

    /// Whether the overrides select the model provider. `account/read` ignores the overrides, and
    /// so cannot determine whether that provider requires a login.
    pub fn overrides_model_provider(&self) -> bool {
        self.overrides.contains_key("model_provider")
    }

    /// Returns the parameters that confine a turn. The reviewer `user` is the daemon, not a model.
    pub fn build_turn_policy(&self) -> Value {
        json!({
            "approvalPolicy": self.approval_policy,
            "approvalsReviewer": "user",
            "sandboxPolicy": self.sandbox_policy,
        })
    }

    /// Returns the method and parameters that start or resume the thread of `session`.
    pub fn build_thread_request(
        &self,
        session: &SessionParams,
        effective_config: &Value,
    ) -> (&'static str, Value) {
        let mut params = json!({
            "cwd": session.cwd,
            "approvalPolicy": self.approval_policy,
            "approvalsReviewer": "user",
            "sandbox": self.sandbox_mode,
            "config": self.build_thread_config(session, effective_config),
        });
        let Some(thread_id) = &session.session_id else {
            return ("thread/start", params);
        };
        // With an explicit provider, Codex uses the current model settings, not the stored ones.
        let provider = self.overrides.get("model_provider");
        let provider = provider.unwrap_or(&effective_config["model_provider"]);
        params["modelProvider"] = provider.as_str().unwrap_or("openai").into();
        params["threadId"] = thread_id.as_str().into();
        params["excludeTurns"] = true.into();
        ("thread/resume", params)
    }

    fn build_thread_config(&self, session: &SessionParams, effective_config: &Value) -> Value {
        let mut config = Value::Object(self.overrides.clone());
        let mut servers = config["mcp_servers"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        for server in &session.mcp_servers {
            let name = server.name.replace(char::is_whitespace, "_");
            // Codex would merge two servers of one name, field by field.
            if !effective_config["mcp_servers"][&name].is_null() {
                continue;
            }
            servers.entry(name).or_insert(match &server.transport {
                McpTransport::Stdio { command, args, env } => {
                    json!({"command": command, "args": args, "env": env})
                }
                McpTransport::Http { url, headers } => json!({"url": url, "http_headers": headers}),
            });
        }
        if !servers.is_empty() {
            config["mcp_servers"] = servers.into();
        }
        config
    }
}

/// Whether [`CodexSettings::build_thread_request`] reads `effective_config` for `session`.
pub fn needs_effective_config(session: &SessionParams) -> bool {
    session.session_id.is_some() || !session.mcp_servers.is_empty()
}
