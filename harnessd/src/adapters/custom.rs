//! The driver for any command that implements ACP.

use serde_json::{Value, json};

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateStorage,
    ModelConnectionConfig, PreambleDelivery,
};

/// The defaults for an unknown adapter.
pub(super) const DEFAULT_INFO: AdapterInfo = AdapterInfo {
    command: &[],
    vendor_cli: None,
    package: None,
    install_hint: "Install it, or name another with `harnessctl start --command \"PROGRAM \
              [ARGUMENTS]\"`.",
    login_hint: "Log in with the adapter's own program and name its state directory with \
                 `harnessctl start --state-dir`, or store its key with `harnessctl env set`.",
    needs_install_script: false,
    needs_node: false,
    tested_versions: &[],
    supports_steering: false,
    supports_session_loading: false,
    preamble_delivery: PreambleDelivery::FirstBlock,
    variable_prefixes: &[],
    install_directories: &[],
    commands_survive_cancel: false,
    asks_only_for_sandbox_escalation: false,
    state: AdapterStateStorage::Shared(&[]),
    providers: &[],
};

pub struct CustomDriver;

impl AdapterDriver for CustomDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &DEFAULT_INFO
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let mut setup = AdapterLaunchConfig::default();
        if let Some(url) = access.url.and_then(|url| url.parse().ok()) {
            for (name, has_version) in [("ANTHROPIC_BASE_URL", false), ("OPENAI_BASE_URL", true)] {
                setup.set_env(
                    name,
                    super::set_url_v1_suffix(&url, has_version)
                        .as_str()
                        .trim_end_matches('/'),
                );
            }
        }
        setup
            .session_open_requests
            .extend(context.model.as_deref().map(build_set_model_request));
        setup
    }
}

/// Returns the method and parameters of the standard ACP request that selects `model`.
pub(super) fn build_set_model_request(model: &str) -> (&'static str, Value) {
    (
        "session/set_config_option",
        json!({"configId": "model", "value": model}),
    )
}
