//! The vendor-specific behaviour of each coding agent, one file each: command, setup, credential
//! and token refresh, and one-shot invocation.
//!
//! This module neither modifies a room nor starts a room's process: a driver returns an
//! [`AdapterLaunchConfig`] that the caller applies.

mod account;
mod claude;
mod codex;
mod credential;
mod cursor;
mod custom;
mod gemini;
mod goose;
mod opencode;
mod vendor_cli;

use std::path::Path;

pub use account::{
    CredentialChangeAction, CredentialLease, CredentialLeaseOptions, ModelAccount,
    collect_inherited_api_keys,
};
pub use credential::{CredentialSource, ModelCredential};
use harness_proto::{
    Error, Result,
    names::{AdapterKind, PermissionMode},
};
use serde_json::Value;
pub use vendor_cli::{AdapterReason, VendorCli, VendorCliInfo, clear_cli_query_cache};

use crate::{
    acp::messages::SessionUpdatePayload, settings::AgentSettings, util::env::EnvVariableMap,
};

/// The name of the MCP server that provides harnessd's read-only tools.
pub const READ_TOOLS_SERVER_NAME: &str = "harnessd";

pub fn get_adapter_driver(adapter: AdapterKind) -> &'static dyn AdapterDriver {
    match adapter {
        AdapterKind::Claude => &claude::ClaudeDriver,
        AdapterKind::Codex => &codex::CodexDriver,
        AdapterKind::Gemini => &gemini::GeminiDriver,
        AdapterKind::Cursor => &cursor::CursorDriver,
        AdapterKind::Goose => &goose::GooseDriver,
        AdapterKind::Opencode => &opencode::OpenCodeDriver,
        AdapterKind::Custom => &custom::CustomDriver,
    }
}

/// Returns the argv that starts the adapter in `settings`. The argv is never empty.
pub fn resolve_adapter_argv(settings: &AgentSettings) -> Result<Vec<String>> {
    match (
        &settings.command,
        get_adapter_driver(settings.adapter)
            .get_adapter_info()
            .command,
    ) {
        (Some(command), _) => Ok(command.to_argv()),
        (None, []) => Err(Error::invalid_usage("The custom adapter has no command")
            .with_hint("Give one with --command \"PROGRAM [ARGUMENTS]\".")),
        (None, argv) => Ok(argv.iter().map(ToString::to_string).collect()),
    }
}

pub trait AdapterDriver: Sync {
    fn get_adapter_info(&self) -> &'static AdapterInfo;

    fn build_adapter_setup(
        &self,
        context: &AdapterLaunchContext,
        access: &ModelConnectionConfig,
    ) -> AdapterLaunchConfig;

    /// Returns the provider that the adapter calls, given the adapter's `variables` and
    /// `credential_source`.
    fn select_model_provider(
        &self,
        variables: &EnvVariableMap,
        credential_source: Option<CredentialSource>,
    ) -> Option<&'static ModelProvider> {
        let info = self.get_adapter_info();
        info.find_provider_with_key(variables, credential_source)
            .or(info.providers.first())
    }

    /// Returns the directories and JSON files, relative to the working directory, from which the
    /// adapter runs programs without permission under any configuration.
    fn list_autoloaded_config_paths(&self, _has_mcp_servers: bool) -> &'static [&'static str] {
        &[]
    }

    /// Whether the adapter reads files only through a shell. Such an adapter gets
    /// [`READ_TOOLS_SERVER_NAME`] when shell commands require permission.
    fn lacks_file_read_tools(&self) -> bool {
        false
    }

    /// Whether the adapter accepts `/compact` as a prompt.
    fn supports_compact_command(&self) -> bool {
        false
    }

    /// Whether the cost that the adapter reports for `_model` is based on known prices.
    fn reports_accurate_cost(&self, _model: Option<&str>) -> bool {
        true
    }

    /// Corrects the fields of a tool call in `_update` where the adapter deviates from ACP.
    fn normalize_tool_call(&self, _update: &mut SessionUpdatePayload) {}

    /// Extracts the credential from the vendor's credential file, without the refresh token.
    fn parse_credential_file(&self, _file: Value) -> Option<ModelCredential> {
        None
    }

    /// Returns the name of a settings file and the JSON key that may hold an API key. The file is
    /// next to the state directory, or inside a relocated state directory.
    fn get_api_key_settings_location(&self) -> Option<(&'static str, &'static str)> {
        None
    }

    /// Returns the command that prints the credential file from the system keychain, if the vendor
    /// stores the file there.
    fn build_keychain_command(&self, _state_variable: Option<&str>) -> Option<Vec<String>> {
        None
    }

    /// Whether an update's `_meta` marks the turn as failed, although the adapter will report a
    /// normal stop reason.
    fn metadata_reports_turn_failure(&self, _meta: &Value) -> bool {
        false
    }

    /// Whether the adapter sends no `tool_call` update for a call that needs permission.
    fn omits_tool_call_before_permission(&self) -> bool {
        false
    }

    /// Whether the permission request for a shell call can precede the update that has the call's
    /// full input, such as the working directory.
    fn sends_shell_input_after_permission_request(&self) -> bool {
        false
    }

    /// Whether an update's `_meta` says that the adapter is repeating the current model call.
    fn reports_retry(&self, _meta: &Value) -> bool {
        false
    }

    /// Whether the adapter sends a failed model call's error only as reply text, with a normal stop
    /// reason. Such an adapter must make no auxiliary calls, since the last call decides the turn.
    fn hides_model_errors(&self) -> bool {
        false
    }

    /// Returns the invocation of the vendor's CLI that responds to one prompt on standard input,
    /// with no tools. The caller writes the invocation's files to `_home`.
    fn build_single_prompt_command(
        &self,
        _home: &Path,
        _schema: &Value,
    ) -> Option<SinglePromptCliCommand> {
        None
    }
}

pub struct AdapterInfo {
    /// Empty if the owner must configure the command.
    pub command: &'static [&'static str],
    /// The CLI that a built-in engine drives in preference to `command`.
    pub vendor_cli: Option<&'static VendorCliInfo>,
    /// The npm package, with the version to install.
    pub package: Option<&'static str>,
    pub install_hint: &'static str,
    /// Whether the package is unusable unless npm runs the install script.
    pub needs_install_script: bool,
    /// Whether the adapter requires Node 22 or later.
    pub needs_node: bool,
    pub login_hint: &'static str,
    pub tested_versions: &'static [&'static str],
    pub supports_steering: bool,
    pub supports_session_loading: bool,
    pub preamble_delivery: PreambleDelivery,
    /// The prefixes of the environment variables that configure the adapter.
    pub variable_prefixes: &'static [&'static str],
    /// The directories under the owner's home that the adapter must read, besides the program.
    pub install_directories: &'static [&'static str],
    /// Whether a running command continues after `session/cancel`.
    pub commands_survive_cancel: bool,
    /// Whether, under `auto`, the adapter requests permission only for a command that is to run
    /// outside the built-in sandbox.
    pub asks_only_for_sandbox_escalation: bool,
    pub state: AdapterStateStorage,
    /// The model providers that the gateway can proxy.
    pub providers: &'static [ModelProvider],
}

#[derive(Clone, Copy, PartialEq)]
pub enum PreambleDelivery {
    /// `_meta.systemPrompt.append` of the session.
    SessionMeta,
    FirstBlock,
}

pub enum AdapterStateStorage {
    /// Each room has separate state, whose layout is known well enough to enforce permissions.
    PerRoom(AdapterStateLayout),
    /// All rooms share these directories of the owner's home.
    Shared(&'static [&'static str]),
}

pub struct AdapterStateLayout {
    /// The state directory, relative to the home directory.
    pub directory: &'static str,
    /// The environment variable that relocates `directory`.
    pub directory_variable: Option<&'static str>,
    pub credential_file: &'static str,
    /// Prefixes of the entries that hold conversations and no configuration.
    pub history_prefixes: &'static [&'static str],
    /// Prefixes of the entries that the adapter regenerates.
    pub disposable_prefixes: &'static [&'static str],
}

/// A model API, with the variables that configure access.
pub struct ModelProvider {
    pub name: &'static str,
    /// The variables that hold a key, in the adapter's order of preference.
    pub key_variables: &'static [&'static str],
    pub url_variable: &'static str,
    pub default_url: &'static str,
    /// The routes under the base URL that a room's proxy token may call.
    pub routes: &'static [&'static str],
}

impl ModelProvider {
    /// Adds or removes the `/v1` suffix of `configured_url` to match `default_url`.
    fn normalize_base_url(&self, configured_url: &url::Url) -> url::Url {
        set_url_v1_suffix(configured_url, self.default_url.ends_with("/v1"))
    }
}

/// Adds or removes `/v1` according to `needs_version`. Any other path is specific to the service
/// and is preserved.
fn set_url_v1_suffix(configured_url: &url::Url, needs_version: bool) -> url::Url {
    let path = configured_url.path().trim_end_matches('/');
    let mut url = configured_url.clone();
    match path.strip_suffix("/v1") {
        Some(unversioned_path) if !needs_version => url.set_path(unversioned_path),
        None if needs_version && path.is_empty() => url.set_path("/v1"),
        _ => {}
    }
    url
}

impl AdapterInfo {
    /// Whether a room inherits the variable `name` from the daemon's environment.
    pub fn is_inherited_variable(&self, name: &str) -> bool {
        let mut prefixes = self.variable_prefixes.iter();
        prefixes.any(|prefix| name.starts_with(prefix))
    }

    /// Returns the first provider that has a key in `variables` or `credential_source`.
    fn find_provider_with_key(
        &self,
        variables: &EnvVariableMap,
        credential_source: Option<CredentialSource>,
    ) -> Option<&'static ModelProvider> {
        let is_set = |&key: &&'static str| {
            variables.contains_key(key)
                || credential_source == Some(CredentialSource::Variable(key))
        };
        self.providers
            .iter()
            .find(|provider| provider.key_variables.iter().any(is_set))
    }

    /// The variable to suggest for a plain API key.
    pub fn find_api_key_variable(&self) -> Option<&'static str> {
        self.list_api_key_variables()
            .rfind(|key| key.ends_with("_API_KEY"))
    }
    /// Returns the key variables of all providers.
    pub fn list_api_key_variables(
        &self,
    ) -> impl DoubleEndedIterator<Item = &'static str> + Clone + use<> {
        self.providers
            .iter()
            .flat_map(|provider| provider.key_variables)
            .copied()
    }
    /// Returns the directories of the owner's home that all of the adapter's rooms write.
    pub fn get_shared_state_directories(&self) -> &'static [&'static str] {
        if let AdapterStateStorage::Shared(directories) = self.state {
            directories
        } else {
            &[]
        }
    }
    pub fn get_per_room_state_layout(&self) -> Option<&AdapterStateLayout> {
        match &self.state {
            AdapterStateStorage::PerRoom(state) => Some(state),
            AdapterStateStorage::Shared(_) => None,
        }
    }
}

/// The directories, permissions and model with which an adapter starts.
pub struct AdapterLaunchContext {
    pub home: std::path::PathBuf,
    pub directory: std::path::PathBuf,
    pub permissions: PermissionMode,
    /// Whether the adapter's built-in sandbox is the only sandbox.
    pub uses_builtin_sandbox: bool,
    /// Whether the adapter can read the room's ancestor directories, which belong to the owner.
    pub can_read_ancestors: bool,
    pub is_sandboxed: bool,
    pub has_mcp_servers: bool,
    pub model: Option<String>,
    pub effort: Option<String>,
}

/// The endpoint and credential with which a process calls the model.
pub struct ModelConnectionConfig<'a> {
    pub provider: Option<&'static ModelProvider>,
    pub credential_source: Option<CredentialSource>,
    pub service: ModelHostingKind,
    /// The base URL, without a trailing slash. `None` selects the provider's default.
    pub url: Option<&'a str>,
    /// The proxy token, or else the real key.
    pub token: Option<&'a str>,
    /// Whether the adapter may offer tools that make the provider search or fetch from the web.
    pub allows_web: bool,
    /// Whether the process can resolve host names. False behind the gateway's proxy.
    pub has_dns: bool,
    /// The owner's variables for the adapter. A variable in [`AdapterLaunchConfig::env`] overrides these.
    pub variables: &'a EnvVariableMap,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ModelHostingKind {
    FirstParty,
    /// A service that the owner configured.
    ThirdParty,
    /// A loopback or keyless service, which has only the model that the owner configured.
    Local,
}

#[derive(Default)]
pub struct AdapterLaunchConfig {
    pub env: EnvVariableMap,
    pub arguments: Vec<String>,
    /// The path, relative to the home directory, and the contents of each file to write.
    pub files: Vec<(String, String)>,
    /// For every `session/new`, `session/load` and `session/resume`.
    pub session_meta: Value,
    /// Requests to send, with `sessionId` added, once a session is open. A failure ends the turn.
    pub session_open_requests: Vec<(&'static str, Value)>,
    /// A request to send for a new session, without waiting for the response.
    pub optional_request: Option<(&'static str, Value)>,
}

impl AdapterLaunchConfig {
    fn set_env(&mut self, name: &str, value: impl ToString) {
        self.env.insert(name.into(), value.to_string());
    }

    fn set_env_if_some(&mut self, name: &str, value: Option<&str>) {
        self.env
            .extend(value.map(|value| (name.into(), value.into())));
    }
}

pub struct SinglePromptCliCommand {
    /// The CLI's program name, and the arguments that make the adapter's program run the CLI.
    pub cli: (&'static str, &'static [&'static str]),
    pub arguments: Vec<String>,
    /// Extra arguments that disable the owner's settings when the CLI uses the owner's real state.
    pub ignore_settings_arguments: &'static [&'static str],
    pub files: Vec<(String, String)>,
    /// Extracts the response from the CLI's standard output.
    pub parse_response: fn(&str) -> Option<Value>,
}

fn split_arguments(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}
