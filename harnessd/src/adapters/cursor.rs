//! The driver for Cursor's CLI. Tested only against a scripted mock.

use super::{
    AdapterDriver, AdapterInfo, AdapterLaunchConfig, AdapterLaunchContext, AdapterStateStorage,
    ModelConnectionConfig, PreambleDelivery, custom,
};

pub struct CursorDriver;

impl AdapterDriver for CursorDriver {
    fn get_adapter_info(&self) -> &'static AdapterInfo {
        &AdapterInfo {
            command: &["agent", "acp"],
            install_hint: "Install the Cursor CLI, which provides `agent`.",
            login_hint: "On the machine that runs harnessd, log in with `agent login`.",
            supports_session_loading: true,
            preamble_delivery: PreambleDelivery::FirstBlock,
            variable_prefixes: &["CURSOR_"],
            install_directories: &[".local/share/cursor-agent"],
            state: AdapterStateStorage::Shared(&[".cursor", ".config/cursor"]),
            ..custom::DEFAULT_INFO
        }
    }

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig {
        let mut setup = AdapterLaunchConfig::default();
        setup.set_env_if_some("CURSOR_API_ENDPOINT", access.url);
        setup.session_open_requests.extend(
            context
                .model
                .as_deref()
                .map(custom::build_set_model_request),
        );
        setup
    }
}
