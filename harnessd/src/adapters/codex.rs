//! Codex, through the built-in engine or `codex-acp`. Both take the same setup.

use std::path::Path;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use harness_proto::names::PermissionMode;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateLayout,
    AdapterStateStorage, CredentialSource, ModelConnectionConfig, ModelCredential, ModelProvider,
    PreambleDelivery, READ_TOOLS_SERVER_NAME, SinglePromptCliCommand, VendorCliInfo, credential,
    split_arguments,
};
use crate::{acp::messages::SessionUpdatePayload, util::env::EnvVariableMap};

const OPENAI_API: ModelProvider = ModelProvider {
    name: "openai",
    key_variables: &["CODEX_API_KEY", "OPENAI_API_KEY"],
    url_variable: "OPENAI_BASE_URL",
    default_url: "https://api.openai.com/v1",
    routes: &[
        "POST /responses",
        "POST /responses/compact",
        "POST /alpha/search",
        "GET /models",
    ],
};
/// Codex selects account routes by whether `/backend-api` is in `chatgpt_base_url`, so that
/// segment is part of each route.
const CHATGPT: ModelProvider = ModelProvider {
    name: "chatgpt",
    default_url: "https://chatgpt.com",
    routes: &[
        "POST /backend-api/codex/responses",
        "POST /backend-api/codex/responses/compact",
        "POST /backend-api/codex/alpha/search",
        "GET /backend-api/codex/models",
        "GET /backend-api/wham/accounts/check",
        "GET /backend-api/wham/config/bundle",
        "GET /backend-api/wham/settings/user",
    ],
    ..OPENAI_API
};
/// Tools that run without requesting permission, under any configuration.
const UNGATED_TOOLS: [&str; 7] = [
    "shell_tool",
    "shell_snapshot",
    "view_image",
    "multi_agent",
    "goals",
    "hooks",
    "sleep_tool",
];

/// Features that use the owner's account beyond the model: ChatGPT apps and image generation.
const ACCOUNT_FEATURES: [&str; 3] = ["apps", "plugins", "image_generation"];
/// Former names of `ACCOUNT_FEATURES`, which Codex still accepts.
const ACCOUNT_FEATURE_ALIASES: [&str; 1] = ["connectors"];

pub struct CodexDriver;

impl AdapterDriver for CodexDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &AdapterInfo {
            command: &["codex-acp"],
            vendor_cli: Some(&VendorCliInfo {
                program: "codex",
                npm_package: "@openai/codex",
                npm_executable_pattern: "vendor/*/bin/codex",
                package_manifest: Some("codex-package.json"),
                sibling_programs: &["codex-code-mode-host"],
                version_marker: "codex-cli",
                tested_version: "0.177.4",
                adapter_only_variables: &["CODEX_PATH", "DEFAULT_AUTH_REQUEST", "MODEL_PROVIDER"],
                install_script: "curl -fsSL https://chatgpt.com/codex/install.sh | sh",
            }),
            package: Some("@agentclientprotocol/codex-acp@2.14.1"),
            install_hint: "Install Node 22 or later, then run `npm install -g \
                      @agentclientprotocol/codex-acp@2.14.1`.",
            login_hint: "On the machine that runs harnessd, log in with `codex login`, or store \
                         a key with `harnessctl env set OPENAI_API_KEY`, which suits an \
                         unattended machine.",
            needs_install_script: false,
            needs_node: true,
            tested_versions: &["2.14.1"],
            supports_steering: true,
            supports_session_loading: true,
            preamble_delivery: PreambleDelivery::FirstBlock,
            variable_prefixes: &["OPENAI_", "CODEX_"],
            install_directories: &[],
            commands_survive_cancel: true,
            asks_only_for_sandbox_escalation: true,
            state: AdapterStateStorage::PerRoom(AdapterStateLayout {
                directory: ".codex",
                directory_variable: Some("CODEX_HOME"),
                credential_file: "auth.json",
                history_prefixes: &[
                    "session",
                    "archived_sessions",
                    "state_",
                    "thread",
                    "history",
                    "installation_id",
                    "goals_",
                    "memories_",
                ],
                disposable_prefixes: &[
                    ".tmp",
                    "auth.lock",
                    "cache",
                    "log",
                    "models_cache",
                    "queue_",
                    "shell_snapshots",
                    "tmp",
                ],
            }),
            providers: &[OPENAI_API, CHATGPT],
        }
    }

    fn select_model_provider(
        &self,
        _: &EnvVariableMap,
        credential_source: Option<CredentialSource>,
    ) -> Option<&'static ModelProvider> {
        Some(if credential_source == Some(CredentialSource::TokenFile) {
            &CHATGPT
        } else {
            &OPENAI_API
        })
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let is_restricted = context.permissions != PermissionMode::Auto;
        let mut setup = AdapterLaunchConfig::default();
        setup.set_env("CODEX_HOME", context.home.join(".codex").display());
        // Inside harnessd's sandbox, the Codex sandbox would only block skills from the gateway.
        let mode = match (is_restricted, context.uses_builtin_sandbox) {
            (true, _) => "read-only",
            (false, true) => "workspace-write",
            (false, false) => "agent-full-access",
        };
        setup.set_env("INITIAL_AGENT_MODE", mode);

        // All settings go in the file: the hidden thread that titles a session ignores
        // `CODEX_CONFIG`.
        let mut config = json!({
            "check_for_update_on_startup": false,
            "cli_auth_credentials_store": "file",
            "analytics": {"enabled": false},
            "feedback": {"enabled": false},
            "sandbox_workspace_write": {"network_access": true},
        });
        for feature in ACCOUNT_FEATURES {
            config["features"][feature] = false.into();
        }
        // A trusted project's `.codex/config.toml` overrides the file, but not `CODEX_CONFIG`.
        let mut overrides = build_session_overrides(access.variables);
        if is_restricted || !access.allows_web {
            config["web_search"] = "disabled".into();
            overrides["web_search"] = "disabled".into();
        }
        setup.set_env("CODEX_CONFIG", overrides);
        if let Some(model) = context.model.as_deref() {
            config["model"] = model.into();
        }
        // The built-in provider does not accept a key from the environment alone, and tries
        // WebSockets first.
        if access.url.is_some()
            || matches!(
                access.credential_source,
                Some(CredentialSource::Variable(_))
            )
        {
            let mut provider = json!({
                "name": "OpenAI",
                "base_url": access.url.unwrap_or(OPENAI_API.default_url),
                "wire_api": "responses",
            });
            if let (Some(CredentialSource::TokenFile), Some(url)) =
                (access.credential_source, access.url)
            {
                provider["base_url"] = format!("{url}/backend-api/codex").into();
                // Codex redirects a provider at the origin of `chatgpt_base_url` to the origin that
                // the account names, past the gateway. Another host name makes the origins differ.
                let account_url = url.replacen("127.0.0.1", "localhost", 1);
                config["chatgpt_base_url"] = format!("{account_url}/backend-api").into();
            }
            match access.credential_source {
                Some(CredentialSource::Variable(name)) => provider["env_key"] = name.into(),
                _ => provider["requires_openai_auth"] = true.into(),
            }
            config["model_provider"] = "harnessd".into();
            config["model_providers"] = json!({"harnessd": provider});
        }
        // Ollama rejects any effort except `none` for a model without reasoning support.
        let is_local = access.service == super::ModelHostingKind::Local
            && context
                .model
                .as_ref()
                .is_some_and(|model| !model.starts_with("gpt-"));
        if let Some(effort) = context.effort.as_deref().or(is_local.then_some("none")) {
            config["model_reasoning_effort"] = effort.into();
        }
        for directory in context
            .home
            .parent()
            .into_iter()
            .chain([context.directory.as_path()])
        {
            config["projects"][directory.display().to_string()]["trust_level"] = if is_restricted {
                "untrusted"
            } else {
                "trusted"
            }
            .into();
        }
        if is_restricted {
            // The preamble has the project's instructions.
            config["project_doc_max_bytes"] = 0.into();
            config["agents"] = json!({"enabled": false});
            UNGATED_TOOLS
                .iter()
                .for_each(|tool| config["features"][tool] = false.into());
            // The newest models call every tool from JavaScript, which has no other access.
            config["features"]["code_mode_host"] =
                (context.permissions != PermissionMode::Deny).into();
        }
        // Otherwise Codex would call a second model to generate an unused title.
        setup.optional_request = Some(("session/set_title", json!({"title": "Chat"})));
        setup.files.push((
            ".codex/config.toml".into(),
            toml::to_string(&config).expect("the settings have no null"),
        ));
        setup
    }

    fn supports_compact_command(&self) -> bool {
        true
    }

    fn lacks_file_read_tools(&self) -> bool {
        true
    }

    fn normalize_tool_call(&self, update: &mut SessionUpdatePayload) {
        let tool_input = &update.raw_input;
        if update.meta["is_mcp_tool_call"] == true && tool_input["server"] == READ_TOOLS_SERVER_NAME
        {
            update.tool_kind = tool_input["tool"]
                .as_str()
                .and_then(crate::sandbox::read_tools::get_acp_tool_kind)
                .map(Into::into);
        }
    }

    fn parse_credential_file(&self, file: Value) -> Option<ModelCredential> {
        if !file["tokens"].is_object() || file["auth_mode"] == "apikey" {
            return ModelCredential::from_file(
                CredentialSource::KeyFile,
                credential::select_json_fields(&file, &["OPENAI_API_KEY"]),
                "/OPENAI_API_KEY",
            );
        }
        let mut tokens = credential::select_json_fields(
            &file["tokens"],
            &["access_token", "id_token", "account_id"],
        );
        tokens["refresh_token"] = "".into();
        // Codex reads the subscription plan from the id token. Without the signature, the token
        // cannot authenticate.
        if let Some((claims, _)) = tokens["id_token"]
            .as_str()
            .and_then(|token| token.rsplit_once('.'))
        {
            tokens["id_token"] = format!("{claims}.unsigned").into();
        }
        // In this mode Codex never calls the token server, and reads the file again after a 401.
        let file = json!({
            "auth_mode": "chatgptAuthTokens",
            "tokens": tokens,
            "last_refresh": Timestamp::now(),
        });
        let credential =
            ModelCredential::from_file(CredentialSource::TokenFile, file, "/tokens/access_token")?;
        Some(ModelCredential {
            expires_at: parse_jwt_expiry(credential.token.expose_plaintext()),
            ..credential
        })
    }

    fn metadata_reports_turn_failure(&self, meta: &Value) -> bool {
        meta["codex"]["threadStatus"]["type"] == "systemError"
    }

    fn build_single_prompt_command(
        &self,
        home: &Path,
        schema: &Value,
    ) -> Option<SinglePromptCliCommand> {
        let mut arguments = split_arguments(
            "exec --skip-git-repo-check --ephemeral --ignore-rules --sandbox read-only -c \
             web_search=\"disabled\"",
        );
        arguments.extend(
            UNGATED_TOOLS
                .iter()
                .chain(&ACCOUNT_FEATURES)
                .flat_map(|&tool| ["--disable".into(), tool.into()]),
        );
        arguments.extend([
            "--output-schema".into(),
            home.join("schema.json").display().to_string(),
            "-".into(),
        ]);
        Some(SinglePromptCliCommand {
            cli: ("codex", &["cli"]),
            arguments,
            ignore_settings_arguments: &["--ignore-user-config"],
            files: vec![("schema.json".into(), schema.to_string())],
            parse_response: |output| serde_json::from_str(output).ok(),
        })
    }
}

/// Returns the owner's `CODEX_CONFIG` from `variables`, with the account features disabled.
fn build_session_overrides(variables: &EnvVariableMap) -> Value {
    let mut overrides = variables
        .get("CODEX_CONFIG")
        .and_then(|json| serde_json::from_str(json).ok())
        .map_or_else(|| json!({}), Value::Object);
    if !overrides["features"].is_object() {
        overrides["features"] = json!({});
    }
    for feature in ACCOUNT_FEATURES.iter().chain(&ACCOUNT_FEATURE_ALIASES) {
        overrides["features"][feature] = false.into();
    }
    overrides
}

/// The `exp` claim of a JSON Web Token.
fn parse_jwt_expiry(token: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(token.split('.').nth(1)?)
        .ok()?;
    Timestamp::from_second(serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_i64()?).ok()
}
