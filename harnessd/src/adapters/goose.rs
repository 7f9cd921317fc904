//! The driver for Goose, which implements ACP natively.

use harness_proto::names::PermissionMode;
use serde_json::json;

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateLayout,
    AdapterStateStorage, CredentialSource, ModelConnectionConfig, ModelProvider,
    READ_TOOLS_SERVER_NAME, claude, custom,
};
use crate::{acp::messages::SessionUpdatePayload, sandbox::read_tools, util::env::EnvVariableMap};

pub struct GooseDriver;

impl AdapterDriver for GooseDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &AdapterInfo {
            command: &["goose", "acp"],
            package: Some("@aaif/goose-acp@1.50.0"),
            install_hint: "Run `npm install -g @aaif/goose-acp@1.50.0`.",
            login_hint: "On the machine that runs harnessd, store a key with `harnessctl env \
                         set OPENAI_API_KEY` or `harnessctl env set ANTHROPIC_API_KEY`, and name \
                         a model with `harnessctl start --model`.",
            tested_versions: &["1.50.0"],
            supports_session_loading: true,
            variable_prefixes: &["GOOSE_", "ANTHROPIC_", "OPENAI_", "OLLAMA_"],
            state: AdapterStateStorage::PerRoom(AdapterStateLayout {
                directory: ".goose",
                directory_variable: Some("GOOSE_PATH_ROOT"),
                credential_file: "secrets.yaml",
                history_prefixes: &["data"],
                disposable_prefixes: &["state"],
            }),
            providers: &[
                ModelProvider {
                    name: "anthropic",
                    key_variables: &["ANTHROPIC_API_KEY"],
                    url_variable: "ANTHROPIC_HOST",
                    default_url: "https://api.anthropic.com",
                    routes: claude::ANTHROPIC.routes,
                },
                ModelProvider {
                    name: "openai",
                    key_variables: &["OPENAI_API_KEY"],
                    url_variable: "OPENAI_HOST",
                    default_url: "https://api.openai.com",
                    routes: &[
                        "POST /v1/chat/completions",
                        "POST /v1/responses",
                        "GET /v1/models",
                    ],
                },
                ModelProvider {
                    name: "ollama",
                    key_variables: &[],
                    url_variable: "OLLAMA_HOST",
                    default_url: "http://localhost:11434",
                    routes: &[],
                },
            ],
            ..custom::DEFAULT_INFO
        }
    }

    /// Returns the provider that `GOOSE_PROVIDER` names, else the first provider that has a key.
    fn select_model_provider(
        &self,
        variables: &EnvVariableMap,
        credential_source: Option<CredentialSource>,
    ) -> Option<&'static ModelProvider> {
        let info = self.get_adapter_info();
        match variables.get("GOOSE_PROVIDER") {
            Some(name) => info.providers.iter().find(|provider| provider.name == name),
            None => info.find_provider_with_key(variables, credential_source),
        }
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let mut setup = AdapterLaunchConfig::default();
        setup.set_env("GOOSE_PATH_ROOT", context.home.join(".goose").display());
        setup.set_env("GOOSE_DISABLE_KEYRING", 1);
        setup.set_env("GOOSE_DISABLE_SESSION_NAMING", true);
        setup.set_env_if_some("GOOSE_MODEL", context.model.as_deref());
        setup.set_env_if_some("GOOSE_THINKING_EFFORT", context.effort.as_deref());
        if let Some(provider) = access.provider {
            setup.set_env("GOOSE_PROVIDER", provider.name);
            setup.set_env_if_some(provider.url_variable, access.url);
        }
        let mode = match context.permissions {
            PermissionMode::Auto => "auto",
            PermissionMode::Ask | PermissionMode::Safe => "approve",
            PermissionMode::Deny => "chat",
        };
        setup.set_env("GOOSE_MODE", mode);
        // A resumed session keeps the initial mode.
        setup
            .session_open_requests
            .push(("session/set_mode", json!({"modeId": mode})));
        setup
    }

    fn list_autoloaded_config_paths(&self, _: bool) -> &'static [&'static str] {
        &[".agents/plugins"]
    }

    fn hides_model_errors(&self) -> bool {
        true
    }

    fn lacks_file_read_tools(&self) -> bool {
        true
    }

    fn normalize_tool_call(&self, update: &mut SessionUpdatePayload) {
        let kind = match update.meta["goose"]["toolCall"]["toolName"].as_str() {
            Some("shell") => Some("execute"),
            Some("write" | "edit") => Some("edit"),
            Some("tree" | "read_image" | "load_skill") => Some("read"),
            Some("todo__todo_write") => Some("think"),
            name => name.and_then(|name| {
                read_tools::get_acp_tool_kind(
                    name.strip_prefix(READ_TOOLS_SERVER_NAME)?
                        .strip_prefix("__")?,
                )
            }),
        };
        update.tool_kind = kind.map(Into::into).or(update.tool_kind.take());
        let result = update.content[0]["content"]["text"]
            .as_str()
            .unwrap_or_default();
        if result.starts_with("Let the user know the tool call was skipped in goose chat mode") {
            update.status = Some("failed".into());
        }
    }
}
