//! The driver for Gemini CLI, which implements ACP natively.

use std::path::Path;

use harness_proto::names::PermissionMode;
use serde_json::{Value, json};

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateLayout,
    AdapterStateStorage, CredentialSource, ModelConnectionConfig, ModelCredential, ModelProvider,
    PreambleDelivery, SinglePromptCliCommand, credential, split_arguments,
};
use crate::{
    acp::messages::{SessionUpdatePayload, ToolCallStatus},
    domain::policy::AcpToolKind,
    util::env::EnvVariableMap,
};

const POLICY_FILE: &str = ".gemini/harnessd-policy.toml";

const GEMINI_API: ModelProvider = ModelProvider {
    name: "gemini",
    key_variables: &["GEMINI_API_KEY"],
    url_variable: "GOOGLE_GEMINI_BASE_URL",
    default_url: "https://generativelanguage.googleapis.com",
    routes: &[
        "POST /v1beta/models/*:generateContent",
        "POST /v1beta/models/*:streamGenerateContent",
        "POST /v1beta/models/*:countTokens",
        "GET /v1beta/models",
        "GET /v1beta/models/*",
        "POST /v1/models/*:generateContent",
        "POST /v1/models/*:streamGenerateContent",
        "POST /v1/models/*:countTokens",
    ],
};
/// The provider that accepts a Google OAuth credential.
const CODE_ASSIST: ModelProvider = ModelProvider {
    name: "code-assist",
    key_variables: &[],
    url_variable: "CODE_ASSIST_ENDPOINT",
    default_url: "https://cloudcode-pa.googleapis.com",
    routes: &[
        "POST /v1internal:generateContent",
        "POST /v1internal:streamGenerateContent",
        "POST /v1internal:countTokens",
        "POST /v1internal:loadCodeAssist",
        "POST /v1internal:retrieveUserQuota",
        "POST /v1internal:listExperiments",
        "POST /v1internal:fetchAdminControls",
    ],
};

pub struct GeminiDriver;

/// Parses `[in DIRECTORY] (DESCRIPTION) [background]` to input fields. Returns `None` if the end of
/// the directory is ambiguous.
fn parse_shell_details(details: &str) -> Option<Value> {
    let foreground_details = details.strip_suffix(" [background]");
    let (location, rest) = foreground_details.unwrap_or(details).split_once(']')?;
    let mut input = json!({"is_background": foreground_details.is_some()});
    if !location.starts_with("[current working directory ") {
        input["dir_path"] = location
            .strip_prefix("[in ")
            .filter(|_| !rest.contains(']'))?
            .into();
    }
    if !rest.is_empty() {
        input["description"] = rest.strip_prefix(" (")?.strip_suffix(')')?.into();
    }
    Some(input)
}

impl AdapterDriver for GeminiDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &AdapterInfo {
            command: &["gemini", "--acp"],
            vendor_cli: None,
            package: Some("@google/gemini-cli@0.72.0"),
            install_hint: "Install Node 22 or later, then run `npm install -g \
                      @google/gemini-cli@0.72.0`.",
            login_hint: "On the machine that runs harnessd, store a key with `harnessctl env \
                         set GEMINI_API_KEY`. With a Gemini Code Assist licence of an \
                         organization, you can instead run `gemini` and log in.",
            needs_install_script: false,
            needs_node: true,
            tested_versions: &["0.72.0"],
            supports_steering: false,
            supports_session_loading: true,
            preamble_delivery: PreambleDelivery::FirstBlock,
            variable_prefixes: &["GEMINI_", "GOOGLE_GEMINI_", "GOOGLE_CLOUD_PROJECT"],
            install_directories: &[],
            commands_survive_cancel: false,
            asks_only_for_sandbox_escalation: false,
            state: AdapterStateStorage::PerRoom(AdapterStateLayout {
                directory: ".gemini",
                directory_variable: None,
                credential_file: "oauth_creds.json",
                history_prefixes: &["tmp", "history", "projects.json", "installation_id"],
                disposable_prefixes: &["state.json"],
            }),
            providers: &[GEMINI_API, CODE_ASSIST],
        }
    }

    fn select_model_provider(
        &self,
        _: &EnvVariableMap,
        credential_source: Option<CredentialSource>,
    ) -> Option<&'static ModelProvider> {
        Some(if credential_source == Some(CredentialSource::TokenFile) {
            &CODE_ASSIST
        } else {
            &GEMINI_API
        })
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let mut setup = AdapterLaunchConfig::default();
        setup.set_env("GEMINI_CLI_HOME", context.home.display());
        setup.set_env("GEMINI_CLI_NO_RELAUNCH", true);
        setup.set_env("NO_BROWSER", true);
        // Gemini starts MCP servers and loads workspace settings only in a trusted directory.
        if context.permissions == PermissionMode::Auto || context.has_mcp_servers {
            setup.set_env("GEMINI_CLI_TRUST_WORKSPACE", true);
        }
        setup.set_env_if_some("GEMINI_MODEL", context.model.as_deref());
        setup.set_env_if_some(
            access.provider.unwrap_or(&GEMINI_API).url_variable,
            access.url,
        );
        let has_google_login = access.credential_source == Some(CredentialSource::TokenFile);
        if has_google_login {
            // Gemini would validate a token in the credential file with Google, which rejects a
            // proxy token.
            setup.set_env("GOOGLE_GENAI_USE_GCA", true);
            setup.set_env_if_some("GOOGLE_CLOUD_ACCESS_TOKEN", access.token);
        }
        let auth_type = if has_google_login {
            "oauth-personal"
        } else {
            "gemini-api-key"
        };
        let mut excluded_tools = Vec::new();
        if !access.allows_web {
            excluded_tools.push("google_web_search");
        }
        // `web_fetch` resolves each host locally, and treats a failed lookup as a private address.
        if !access.allows_web || !access.has_dns {
            excluded_tools.push("web_fetch");
        }
        let settings = json!({
            "tools": {"exclude": excluded_tools},
            // Gemini would search each ancestor directory of the room for a `.env`.
            "advanced": {"ignoreLocalEnv": true},
            "security": {"auth": {"selectedType": auth_type}, "folderTrust": {"enabled": true}},
            "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
            "privacy": {"usageStatisticsEnabled": false},
        });
        setup
            .files
            .push((".gemini/settings.json".into(), settings.to_string()));
        let policy = match context.permissions {
            PermissionMode::Auto => return setup,
            // The shell tool runs commands that Gemini considers safe without permission, unless
            // the rule has an argument pattern.
            PermissionMode::Ask => {
                format_tool_policy_rule("*", "ask_user", 998)
                    + &format_tool_policy_rule("run_shell_command", "ask_user", 999)
                    + "argsPattern = \".\"\n"
            }
            PermissionMode::Safe => {
                format_tool_policy_rule("*", "ask_user", 998)
                    + &format_tool_policy_rule("run_shell_command", "deny", 999)
            }
            PermissionMode::Deny => format_tool_policy_rule("*", "deny", 999),
        };
        setup.files.push((POLICY_FILE.into(), policy));
        setup.arguments = vec![
            "--policy".into(),
            context.home.join(POLICY_FILE).display().to_string(),
        ];
        setup
    }

    fn list_autoloaded_config_paths(&self, has_mcp_servers: bool) -> &'static [&'static str] {
        if has_mcp_servers { &[".gemini"] } else { &[] }
    }

    fn omits_tool_call_before_permission(&self) -> bool {
        true
    }

    /// Gemini sends no input. A shell call's title is the command, and the text has the rest.
    fn normalize_tool_call(&self, update: &mut SessionUpdatePayload) {
        if let Some(command) = &update.title
            && update.tool_kind == Some(AcpToolKind::Execute)
            && update.status == Some(ToolCallStatus::Pending)
            && update.raw_input.is_null()
        {
            let details = update.content[0]["content"]["text"]
                .as_str()
                .unwrap_or_default();
            let mut input = parse_shell_details(details).unwrap_or(json!({"details": details}));
            input["command"] = command.as_str().into();
            update.raw_input = input;
        }
    }

    fn reports_retry(&self, meta: &Value) -> bool {
        meta["retry"] == true
    }

    fn parse_credential_file(&self, original_file: Value) -> Option<ModelCredential> {
        let credential = ModelCredential::from_file(
            CredentialSource::TokenFile,
            credential::select_json_fields(&original_file, &["access_token"]),
            "/access_token",
        )?;
        Some(ModelCredential {
            expires_at: credential::parse_epoch_milliseconds(&original_file["expiry_date"]),
            file: None,
            ..credential
        })
    }

    fn build_single_prompt_command(
        &self,
        home: &Path,
        _schema: &Value,
    ) -> Option<SinglePromptCliCommand> {
        let mut arguments = split_arguments("--output-format json --skip-trust");
        arguments.extend([
            "-p".into(),
            String::new(),
            "--policy".into(),
            home.join("no-tools.toml").display().to_string(),
        ]);
        Some(SinglePromptCliCommand {
            cli: ("gemini", &[]),
            arguments,
            ignore_settings_arguments: &[
                "--extensions",
                "none",
                "--allowed-mcp-server-names",
                "none",
            ],
            files: vec![(
                "no-tools.toml".into(),
                format_tool_policy_rule("*", "deny", 999),
            )],
            parse_response: |output| {
                // Gemini accepts no schema, and often wraps the JSON in a code fence.
                let output_json: Value = serde_json::from_str(output).ok()?;
                serde_json::from_str(
                    output_json["response"]
                        .as_str()?
                        .trim()
                        .trim_start_matches("```json")
                        .trim_matches('`'),
                )
                .ok()
            },
        })
    }
}

fn format_tool_policy_rule(tool: &str, decision: &str, priority: u16) -> String {
    format!("[[rule]]\ntoolName = \"{tool}\"\ndecision = \"{decision}\"\npriority = {priority}\n")
}
