//! The owner's account with a model vendor: finds the credential and refreshes expiring tokens.

mod lease;
mod refresh;
mod settings_key;

use std::{path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use harness_proto::{Error, Result, names::AdapterKind};
use serde_json::Value;
use url::Url;

pub use self::lease::{CredentialChangeAction, CredentialLease, CredentialLeaseOptions};
use self::settings_key::SettingsKeyLocation;
use super::{
    AdapterDriver, AdapterStateLayout, ModelCredential, ModelProvider, credential,
    get_adapter_driver,
};
use crate::{
    sandbox::{HostContext, ProgramSearchPath},
    secrets::{Secret, is_secret_variable_name},
    settings::ServiceUrl,
    util::{
        env::{EnvVariableMap, read_daemon_environment_variables},
        files,
    },
};

const KEYCHAIN_TIMEOUT: Duration = Duration::from_secs(60);
/// 2100-01-01: a proxy token is valid for the lifetime of the room.
const FAR_FUTURE_EPOCH_MS: i64 = 4_102_444_800_000;

/// The key sent to a keyless service, since the adapters require a key.
const PLACEHOLDER_KEY: &str = "no-key-is-needed";
const KEYLESS_ORIGIN: &str = "none, as for a local model";

#[derive(Clone)]
pub struct ModelAccount {
    pub adapter: AdapterKind,
    /// The adapter's environment variables. Stored values override inherited values.
    env: EnvVariableMap,
    /// The keys in `env`, held so that the log and the store redact each one.
    _keys: Vec<Secret>,
    model_url: Option<Url>,
    /// The model that the owner configured. With a name, a third-party service may need no key.
    model: Option<String>,
    /// The top-level request fields that the owner added to the gateway's allow-list.
    allowed_fields: Vec<String>,
    /// The adapter's program, which can also run the vendor's CLI.
    program: String,
    /// Contains no directory that a sandbox can write.
    trusted_path: ProgramSearchPath,
    host: Arc<HostContext>,
}

impl ModelAccount {
    pub fn new(
        adapter: AdapterKind,
        stored_env: &EnvVariableMap,
        (model_url, model): (Option<&ServiceUrl>, Option<&str>),
        program: &str,
        trusted_path: ProgramSearchPath,
        host: &Arc<HostContext>,
    ) -> Result<Self> {
        let info = get_adapter_driver(adapter).get_adapter_info();
        let is_adapter_variable = |name: &str| info.is_inherited_variable(name);
        let mut env = read_daemon_environment_variables(is_adapter_variable);
        // A stored key takes precedence over any inherited key.
        if info
            .list_api_key_variables()
            .any(|key| stored_env.contains_key(key))
        {
            env.retain(|name, _| info.list_api_key_variables().all(|key| key != name));
        }
        env.extend(stored_env.clone());
        env.retain(|name, value| is_adapter_variable(name) && !value.is_empty());
        let model_url = model_url.map(|url| url.0.clone());
        Ok(Self {
            adapter,
            _keys: collect_secret_variable_values(&env),
            env,
            model: model.map(Into::into),
            allowed_fields: Vec::new(),
            model_url,
            program: program.into(),
            trusted_path,
            host: host.clone(),
        })
    }

    pub fn with_allowed_fields(self, fields: &[String]) -> Self {
        Self {
            allowed_fields: fields.into(),
            ..self
        }
    }

    pub fn get_driver(&self) -> &'static dyn AdapterDriver {
        get_adapter_driver(self.adapter)
    }

    /// Whether the account sets the variable `name`, so that a stored value must not be passed on.
    pub fn is_account_managed_variable(&self, name: &str) -> bool {
        let info = self.get_driver().get_adapter_info();
        let Some(state) = info.get_per_room_state_layout() else {
            return false;
        };
        info.providers
            .iter()
            .any(|provider| provider.key_variables.contains(&name) || provider.url_variable == name)
            || state.directory_variable == Some(name)
            || name.ends_with("_REFRESH_TOKEN")
            || ["CODEX_ACCESS_TOKEN", "GOOGLE_CLOUD_ACCESS_TOKEN"].contains(&name)
                && !matches!(self.find_third_party_model_url(), Ok(None))
    }

    /// Whether the owner chose a provider that takes no key, or one that harnessd does not know.
    pub fn has_keyless_or_unknown_provider(&self) -> bool {
        let provider = self.get_driver().select_model_provider(&self.env, None);
        let is_cloud = |name: &String| name.starts_with("CLAUDE_CODE_USE_");
        self.env.keys().any(is_cloud)
            || provider.map_or(
                self.env.keys().any(|name| name.ends_with("_PROVIDER")),
                |provider| provider.key_variables.is_empty(),
            )
    }

    /// Whether the model's URL is known, from `--model-url` or from a provider.
    pub fn has_model_endpoint(&self) -> bool {
        self.model_url.is_some()
            || self
                .get_driver()
                .select_model_provider(&self.env, None)
                .is_some()
    }

    /// Returns the URL that the owner configured for `provider`, by `--model-url` or by variable.
    fn resolve_configured_model_url(
        &self,
        provider: Option<&ModelProvider>,
    ) -> Result<Option<Url>> {
        let variable = provider.and_then(|provider| self.env.get_key_value(provider.url_variable));
        match variable.filter(|_| self.model_url.is_none()) {
            Some((name, url)) => ServiceUrl::try_from(url.clone())
                .map(|url| Some(url.0))
                .map_err(|reason| {
                    Error::invalid_usage(format!("{name} is not a valid model URL: {reason}"))
                }),
            None => Ok(self.model_url.clone()),
        }
    }

    /// Returns the URL that the owner configured, unless the origin belongs to the vendor.
    fn find_third_party_model_url(&self) -> Result<Option<Url>> {
        let url = self.resolve_configured_model_url(
            self.get_driver().select_model_provider(&self.env, None),
        )?;
        let providers = self.get_driver().get_adapter_info().providers.iter();
        let mut vendor_urls =
            providers.filter_map(|provider| Url::parse(provider.default_url).ok());
        Ok(url.filter(|url| {
            url.scheme() != "https"
                || !vendor_urls.any(|vendor_url| vendor_url.origin() == url.origin())
        }))
    }

    /// Reads the current credential without refreshing. Never returns a subscription token if the
    /// owner configured a third-party service.
    pub async fn read_credential(&self) -> Result<Option<ModelCredential>> {
        let Some(state) = self
            .get_driver()
            .get_adapter_info()
            .get_per_room_state_layout()
        else {
            return Ok(None);
        };
        let third_party_url = self.find_third_party_model_url()?;
        let is_withheld = |credential: &ModelCredential| {
            third_party_url.is_some() && credential.is_subscription_token()
        };
        let keys = self
            .get_driver()
            .select_model_provider(&self.env, None)
            .map_or(&[][..], |provider| provider.key_variables);
        let mut credentials: Vec<_> = keys
            .iter()
            .filter_map(|&name| {
                Some(ModelCredential::from_variable(
                    name,
                    self.env.get(name)?.clone(),
                ))
            })
            .collect();
        let relocated_directory = state.directory_variable.and_then(|name| self.env.get(name));
        let mut settings_key = None;
        if credentials.iter().all(is_withheld) {
            let stored_credential;
            (stored_credential, settings_key) = self
                .read_stored_credentials(state, relocated_directory, third_party_url.is_some())
                .await?;
            credentials.extend(stored_credential);
        }
        if let Some(credential) = credentials
            .iter()
            .find(|credential| !is_withheld(credential))
        {
            return Ok(Some(credential.clone()));
        }
        let fallback_key = settings_key.map(|key| (key, "the API key of your Console login"));
        let is_keyless = self.model.is_some()
            && third_party_url.is_some()
            && !self.has_keyless_or_unknown_provider();
        let fallback_key =
            fallback_key.or(is_keyless.then(|| (PLACEHOLDER_KEY.into(), KEYLESS_ORIGIN)));
        match (
            fallback_key.zip(self.get_driver().get_adapter_info().find_api_key_variable()),
            &third_party_url,
        ) {
            (Some(((key, origin), name)), _) => Ok(Some(ModelCredential {
                origin: Some(origin),
                ..ModelCredential::from_variable(name, key)
            })),
            (None, Some(url)) if !credentials.is_empty() => {
                Err(self.build_third_party_subscription_error(url))
            }
            (None, _) => Ok(None),
        }
    }

    fn build_third_party_subscription_error(&self, url: &Url) -> Error {
        let message = format!(
            "The owner's {} subscription is sent only to its vendor's host, and the model's URL \
             is at {}",
            self.adapter,
            url.origin().ascii_serialization()
        );
        Error::action_required(message).with_hint(format!(
            "Store that service's key with `harnessctl env set {}`. If it needs no key, name its \
             model with `--model`. To use the subscription, run `harnessctl start --unset \
             model-url`.",
            self.get_driver()
                .get_adapter_info()
                .find_api_key_variable()
                .unwrap_or("NAME")
        ))
    }

    /// Returns the credential file's credential, and the key in the settings file if that
    /// credential is missing or withheld. Each turn waits for this, so one blocking job reads both.
    async fn read_stored_credentials(
        &self,
        state: &AdapterStateLayout,
        relocated_directory: Option<&String>,
        withholds_subscription: bool,
    ) -> Result<(Option<ModelCredential>, Option<String>)> {
        let driver = self.get_driver();
        let key_location = driver.get_api_key_settings_location().map(|(file, field)| {
            let directory = relocated_directory.map_or(self.host.paths.home.clone(), PathBuf::from);
            SettingsKeyLocation {
                file: directory.join(file),
                field,
            }
        });
        let directory = relocated_directory
            .map_or_else(|| self.host.paths.home.join(state.directory), PathBuf::from);
        let text = match self
            .get_driver()
            .build_keychain_command(relocated_directory.map(String::as_str))
        {
            Some(command) => run_keychain_command(&command).await,
            None => None,
        };
        let path = directory.join(state.credential_file);
        files::run_blocking(move || {
            let text = match text {
                Some(text) => Some(text),
                None => files::read_optional_text_file(&path)?,
            };
            let file = text.and_then(|text| serde_json::from_str(&text).ok());
            let credential = file.and_then(|file| {
                Some(ModelCredential {
                    _other_tokens: credential::collect_credential_file_tokens(&file),
                    ..driver.parse_credential_file(file)?
                })
            });
            let needs_key = credential.as_ref().is_none_or(|credential| {
                withholds_subscription && credential.is_subscription_token()
            });
            let key = key_location
                .filter(|_| needs_key)
                .and_then(|location| location.read_key());
            Ok((credential, key))
        })
        .await
    }
}

/// The model keys in the daemon's own environment.
pub fn collect_inherited_api_keys() -> Vec<Secret> {
    let adapters = <AdapterKind as strum::VariantArray>::VARIANTS;
    collect_secret_variable_values(&read_daemon_environment_variables(|name| {
        adapters.iter().any(|&adapter| {
            get_adapter_driver(adapter)
                .get_adapter_info()
                .list_api_key_variables()
                .any(|key| key == name)
        })
    }))
}

fn collect_secret_variable_values(env: &EnvVariableMap) -> Vec<Secret> {
    env.iter()
        .filter(|(name, _)| is_secret_variable_name(name))
        .map(|(_, key)| key.clone().into())
        .collect()
}

async fn run_keychain_command(command: &[String]) -> Option<String> {
    let mut keychain_process = tokio::process::Command::new(&command[0]);
    keychain_process
        .args(&command[1..])
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(KEYCHAIN_TIMEOUT, keychain_process.output())
        .await
        .ok()?
        .ok()?;
    String::from_utf8(output.stdout)
        .ok()
        .filter(|_| output.status.success())
}

/// Returns the expiry to write in a room's credential file: the daemon, not the room, decides when
/// to refresh a token.
pub(super) fn get_far_future_expiry() -> Value {
    FAR_FUTURE_EPOCH_MS.into()
}
