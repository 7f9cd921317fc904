//! Claude Code, through the built-in engine or `claude-agent-acp`. Both take the same setup.

use std::path::Path;

use harness_proto::names::PermissionMode;
use serde_json::{Value, json};

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateLayout,
    AdapterStateStorage, CredentialSource, ModelConnectionConfig, ModelCredential, ModelProvider,
    PreambleDelivery, SinglePromptCliCommand, VendorCliInfo, account, credential, split_arguments,
};
use crate::util::sha256;

pub(super) const ANTHROPIC: ModelProvider = ModelProvider {
    name: "anthropic",
    key_variables: &["ANTHROPIC_API_KEY"],
    url_variable: "ANTHROPIC_BASE_URL",
    default_url: "https://api.anthropic.com",
    routes: &[
        "POST /v1/messages",
        "POST /v1/messages/count_tokens",
        "GET /v1/models",
        "GET /v1/models/*",
    ],
};

/// Tools that act unsupervised, between turns or in the owner's claude.ai account, or that approve
/// the agent's own plans.
const UNSUPERVISED_TOOLS: [&str; 8] = [
    "CronCreate",
    "CronDelete",
    "CronList",
    "EnterPlanMode",
    "ExitPlanMode",
    "Monitor",
    "RemoteTrigger",
    "ScheduleWakeup",
];

pub struct ClaudeDriver;

impl AdapterDriver for ClaudeDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &AdapterInfo {
            command: &["claude-agent-acp"],
            vendor_cli: Some(&VendorCliInfo {
                program: "claude",
                npm_package: "@anthropic-ai/claude-code",
                npm_executable_pattern: "claude",
                package_manifest: None,
                sibling_programs: &[],
                version_marker: "(Claude Code)",
                tested_version: "2.1.341",
                adapter_only_variables: &[
                    "CLAUDE_CODE_EXECUTABLE",
                    "CLAUDE_CODE_THINKING_DISPLAY",
                    "CLAUDE_MODEL_CONFIG",
                ],
                install_script: "curl -fsSL https://claude.ai/install.sh | bash",
            }),
            package: Some("@agentclientprotocol/claude-agent-acp@0.117.1"),
            install_hint: "Install Node 22 or later, then run `npm install -g \
                      @agentclientprotocol/claude-agent-acp@0.117.1`.",
            login_hint: "On the machine that runs harnessd, log in with `claude auth login`, or \
                         store a key with `harnessctl env set ANTHROPIC_API_KEY`. For an \
                         unattended machine, run `claude setup-token` and then `harnessctl env \
                         set CLAUDE_CODE_OAUTH_TOKEN`.",
            needs_install_script: false,
            needs_node: true,
            tested_versions: &["0.117.1", "0.76.0"],
            supports_steering: true,
            supports_session_loading: true,
            preamble_delivery: PreambleDelivery::SessionMeta,
            variable_prefixes: &["ANTHROPIC_", "CLAUDE_CODE_", "CLAUDE_CONFIG_DIR"],
            install_directories: &[],
            commands_survive_cancel: false,
            asks_only_for_sandbox_escalation: false,
            state: AdapterStateStorage::PerRoom(AdapterStateLayout {
                directory: ".claude",
                directory_variable: Some("CLAUDE_CONFIG_DIR"),
                credential_file: ".credentials.json",
                history_prefixes: &["projects", "todos", "tasks", "plans", "file-history"],
                disposable_prefixes: &[
                    ".claude.json.",
                    "backups",
                    "cache",
                    "debug",
                    "session-env",
                    "sessions",
                    "shell-snapshots",
                    "statsig",
                    "telemetry",
                ],
            }),
            providers: &[ModelProvider {
                key_variables: &[
                    "ANTHROPIC_AUTH_TOKEN",
                    "ANTHROPIC_API_KEY",
                    "CLAUDE_CODE_OAUTH_TOKEN",
                ],
                ..ANTHROPIC
            }],
        }
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let mut setup = AdapterLaunchConfig::default();
        setup.set_env("CLAUDE_CONFIG_DIR", context.home.join(".claude").display());
        // Attachments list skills, but also read `@/some/file` in chat text with no tool call.
        if context.permissions != PermissionMode::Auto || !context.is_sandboxed {
            setup.set_env("CLAUDE_CODE_DISABLE_ATTACHMENTS", 1);
        }
        setup.set_env_if_some("CLAUDE_CODE_EFFORT_LEVEL", context.effort.as_deref());
        setup.set_env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", 1);
        setup.set_env("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", 1);
        setup.set_env("CLAUDE_CODE_DISABLE_CRON", 1);
        // With a subscription, Claude would load the owner's claude.ai connectors as tools.
        setup.set_env("ENABLE_CLAUDEAI_MCP_SERVERS", false);
        setup.set_env_if_some("ANTHROPIC_MODEL", context.model.as_deref());
        setup.set_env_if_some("ANTHROPIC_BASE_URL", access.url);
        if access.service == super::ModelHostingKind::Local
            && !self.reports_accurate_cost(context.model.as_deref())
        {
            for family in ["HAIKU", "SONNET", "OPUS"] {
                setup.set_env_if_some(
                    &format!("ANTHROPIC_DEFAULT_{family}_MODEL"),
                    context.model.as_deref(),
                );
            }
        }

        // In the shipped mode, Claude decides permissions. In `default`, harnessd decides and
        // records each one.
        let sandbox = json!({
            "enabled": context.uses_builtin_sandbox,
            "allowUnsandboxedCommands": false,
            "autoAllowBashIfSandboxed": false,
        });
        // WebSearch runs at the model's service, unlike WebFetch.
        let web_tools = (!access.allows_web).then_some("WebSearch");
        let denied_tools: Vec<_> = UNSUPERVISED_TOOLS.into_iter().chain(web_tools).collect();
        let settings = json!({
            "permissions": {"defaultMode": "default", "deny": denied_tools},
            "sandbox": sandbox,
            // Before each fetch, Claude would check the host with Anthropic, which a room may be
            // unable to reach.
            "skipWebFetchPreflight": true,
        });
        setup
            .files
            .push((".claude/settings.json".into(), settings.to_string()));
        if context.permissions == PermissionMode::Auto {
            if context.can_read_ancestors {
                setup.session_meta =
                    json!({"claudeCode": {"options": build_ancestor_config_exclusions(context)}});
            }
            return setup;
        }
        // Claude runs `git status` without permission, and a repository's config can name programs
        // to run.
        setup.set_env("CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS", 1);
        setup.set_env("ENABLE_TOOL_SEARCH", false);
        let subagent_tools = ["Agent", "Task"];
        let mut options = json!({
            "settingSources": [],
            "strictMcpConfig": true,
            "settings": {
                "permissions": {"ask": ["*"]},
                "disableAllHooks": true,
                "sandbox": sandbox,
                "skipWebFetchPreflight": true,
            },
            // By default Claude searches with the shell, and exposes WebFetch only via tool search.
            "tools": [
                "Bash", "Edit", "Glob", "Grep", "NotebookEdit", "Read", "TodoWrite", "WebFetch",
                "WebSearch", "Write",
            ],
            // The subagent tool is of kind `think`, yet can make a Git worktree.
            "disallowedTools": Vec::from_iter(subagent_tools.into_iter().chain(web_tools)),
        });
        if context.permissions == PermissionMode::Deny {
            options["tools"] = json!([]);
        }
        setup.session_meta = json!({"claudeCode": {"options": options}});
        // A resumed session keeps the previous mode.
        setup
            .session_open_requests
            .push(("session/set_mode", json!({"modeId": "default"})));
        setup
    }

    fn supports_compact_command(&self) -> bool {
        true
    }

    fn reports_accurate_cost(&self, model: Option<&str>) -> bool {
        model.is_none_or(|model| {
            ["claude", "opus", "sonnet", "haiku", "default"]
                .iter()
                .any(|name| model.contains(name))
        })
    }

    fn parse_credential_file(&self, file: Value) -> Option<ModelCredential> {
        let original_oauth = &file["claudeAiOauth"];
        let mut oauth = credential::select_json_fields(
            original_oauth,
            &["accessToken", "scopes", "subscriptionType", "rateLimitTier"],
        );
        oauth["expiresAt"] = account::get_far_future_expiry();
        let credential = ModelCredential::from_file(
            CredentialSource::TokenFile,
            json!({"claudeAiOauth": oauth}),
            "/claudeAiOauth/accessToken",
        )?;
        Some(ModelCredential {
            expires_at: credential::parse_epoch_milliseconds(&original_oauth["expiresAt"]),
            ..credential
        })
    }

    fn get_api_key_settings_location(&self) -> Option<(&'static str, &'static str)> {
        Some((".claude.json", "primaryApiKey"))
    }

    fn build_keychain_command(&self, config_dir: Option<&str>) -> Option<Vec<String>> {
        let build_command = || {
            [
                split_arguments("/usr/bin/security find-generic-password -w -s"),
                vec![get_keychain_service_name(config_dir)],
            ]
            .concat()
        };
        cfg!(target_os = "macos").then(build_command)
    }

    fn build_single_prompt_command(
        &self,
        _home: &Path,
        schema: &Value,
    ) -> Option<SinglePromptCliCommand> {
        let mut arguments = split_arguments(
            "-p --output-format json --strict-mcp-config --no-session-persistence \
             --disable-slash-commands",
        );
        arguments.extend(
            [
                "--tools",
                "",
                "--setting-sources",
                "",
                "--json-schema",
                &schema.to_string(),
            ]
            .map(Into::into),
        );
        Some(SinglePromptCliCommand {
            cli: ("claude", &["--cli"]),
            arguments,
            ignore_settings_arguments: &[],
            files: Vec::new(),
            parse_response: |output| {
                serde_json::from_str::<Value>(output)
                    .ok()?
                    .get("structured_output")
                    .cloned()
            },
        })
    }
}

/// Returns session options that stop Claude from loading instructions and MCP servers from the
/// room's ancestor directories, which include the owner's home.
fn build_ancestor_config_exclusions(context: &AdapterLaunchContext) -> Value {
    let escape = |character: char| {
        if "\\*?[]{}()!+@|".contains(character) {
            format!("\\{character}")
        } else {
            character.into()
        }
    };
    let ancestor_prefixes = context.home.ancestors().skip(2).map(|directory| {
        directory
            .join("")
            .to_string_lossy()
            .chars()
            .map(escape)
            .collect::<String>()
    });
    let list_patterns = |directory| {
        [
            "CLAUDE*.md",
            "AGENTS.md",
            ".claude/*.md",
            ".claude/rules/**",
        ]
        .map(|name| format!("{directory}{name}"))
    };
    let mut options = json!({
        "settings": {"claudeMdExcludes": ancestor_prefixes.flat_map(list_patterns).collect::<Vec<_>>()},
        "strictMcpConfig": true,
    });
    let mcp_config_path = context.directory.join(".mcp.json");
    if mcp_config_path.is_file() {
        options["extraArgs"] = json!({"mcp-config": mcp_config_path.to_string_lossy()});
    }
    options
}

fn get_keychain_service_name(config_dir: Option<&str>) -> String {
    let suffix =
        config_dir.map(|directory| format!("-{}", &sha256::compute_sha256_hex(directory)[..8]));
    format!("Claude Code-credentials{}", suffix.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keychain_service_with_relocated_config_has_hash_suffix() {
        assert_eq!(get_keychain_service_name(None), "Claude Code-credentials");
        assert_eq!(
            get_keychain_service_name(Some("abc")),
            "Claude Code-credentials-ba7816bf"
        );
    }
}
