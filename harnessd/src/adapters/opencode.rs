//! The driver for OpenCode, which implements ACP natively.

use harness_proto::names::PermissionMode;
use serde_json::{Value, json};

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateLayout,
    AdapterStateStorage, ModelConnectionConfig, ModelHostingKind, ModelProvider, claude, custom,
};

const STATE_DIRECTORY: &str = ".opencode";

pub struct OpenCodeDriver;

impl AdapterDriver for OpenCodeDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &AdapterInfo {
            command: &["opencode", "acp"],
            package: Some("opencode-ai@1.19.5"),
            install_hint: "Run `npm install -g opencode-ai@1.19.5`.",
            login_hint: "On the machine that runs harnessd, store a key with `harnessctl env \
                         set OPENAI_API_KEY` or `harnessctl env set ANTHROPIC_API_KEY`, and name \
                         a model with `harnessctl start --model`.",
            tested_versions: &["1.19.5"],
            supports_session_loading: true,
            needs_install_script: true,
            variable_prefixes: &["ANTHROPIC_", "OPENAI_"],
            state: AdapterStateStorage::PerRoom(AdapterStateLayout {
                directory: STATE_DIRECTORY,
                directory_variable: None,
                credential_file: "auth.json",
                history_prefixes: &["sessions.db"],
                disposable_prefixes: &["cache", "data", "state"],
            }),
            providers: &[
                claude::ANTHROPIC,
                ModelProvider {
                    name: "openai",
                    key_variables: &["OPENAI_API_KEY"],
                    url_variable: "OPENAI_BASE_URL",
                    default_url: "https://api.openai.com/v1",
                    routes: &["POST /chat/completions", "POST /responses", "GET /models"],
                },
            ],
            ..custom::DEFAULT_INFO
        }
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let mut setup = AdapterLaunchConfig::default();
        let state = context.home.join(STATE_DIRECTORY);
        // All state is in one directory, so that executable configuration is easy to quarantine.
        for part in ["cache", "config", "data", "state"] {
            setup.set_env(
                &format!("XDG_{}_HOME", part.to_uppercase()),
                state.join(part).display(),
            );
        }
        setup.set_env("OPENCODE_DB", state.join("sessions.db").display());
        setup.set_env("OPENCODE_DISABLE_MODELS_FETCH", 1);
        setup.set_env("OPENCODE_DISABLE_DEFAULT_PLUGINS", 1);

        let mut config = json!({
            "autoupdate": false,
            "share": "disabled",
            "snapshot": false,
            "experimental": {"continue_loop_on_deny": true},
            "agent": {"title": {"disable": true}},
            "permission": match context.permissions {
                PermissionMode::Auto => json!({"*": "allow", "question": "deny"}),
                // Subagents would request permission in separate sessions, which harnessd ignores.
                PermissionMode::Ask | PermissionMode::Safe => {
                    json!({
                        "*": "ask", "external_directory": "allow", "question": "deny",
                        "skill": "deny", "task": "deny", "todowrite": "deny",
                    })
                }
                PermissionMode::Deny => json!({"*": "deny"}),
            },
        });
        // Outside a repository, OpenCode loads instructions and skills from every ancestor
        // directory.
        let reads_ancestors =
            context.can_read_ancestors && context.home.parent() == Some(&context.directory);
        if context.permissions != PermissionMode::Auto || reads_ancestors {
            [
                "PURE",
                "DISABLE_PROJECT_CONFIG",
                "DISABLE_EXTERNAL_SKILLS",
                "DISABLE_CLAUDE_CODE",
            ]
            .iter()
            .for_each(|name| setup.set_env(&format!("OPENCODE_{name}"), 1));
            // These run the project's own programs whenever a file is read or edited.
            config["lsp"] = false.into();
            config["formatter"] = false.into();
        }
        if let Some(provider) = access.provider {
            add_model_provider_config(&mut config, provider, context, access);
        }
        setup.set_env("OPENCODE_CONFIG_CONTENT", config);
        setup
    }

    /// OpenCode loads the plugins that these paths name, even with project settings disabled.
    fn sends_shell_input_after_permission_request(&self) -> bool {
        true
    }

    fn list_autoloaded_config_paths(&self, _: bool) -> &'static [&'static str] {
        &[".opencode", "opencode.json", "opencode.jsonc"]
    }
}

fn add_model_provider_config(
    config: &mut Value,
    provider: &ModelProvider,
    context: &AdapterLaunchContext,
    access: &ModelConnectionConfig,
) {
    let is_anthropic = provider.name == claude::ANTHROPIC.name;
    // Third-party OpenAI-compatible services commonly implement only Chat Completions.
    let is_compatible = !is_anthropic && access.service != ModelHostingKind::FirstParty;
    let provider_id = if is_compatible {
        "harnessd"
    } else {
        provider.name
    };
    config["enabled_providers"] = json!([provider_id]);
    let url = access.url.unwrap_or(provider.default_url);
    let provider_config = &mut config["provider"][provider_id];
    provider_config["options"] = json!({
        "baseURL": format!("{url}{}", if is_anthropic { "/v1" } else { "" }),
        "apiKey": access.token.unwrap_or_default(),
    });
    if is_compatible {
        provider_config["npm"] = "@ai-sdk/openai-compatible".into();
    }
    if let Some(model) = &context.model {
        let name = model
            .strip_prefix(&format!("{provider_id}/"))
            .unwrap_or(model);
        provider_config["models"][name] = match &context.effort {
            Some(effort) if is_anthropic => json!({"options": {"effort": effort}}),
            Some(effort) => json!({"options": {"reasoningEffort": effort}}),
            None => json!({}),
        };
        config["model"] = format!("{provider_id}/{name}").into();
    }
}
