//! The lease on an account that one sandboxed process gets.

use std::{sync::Arc, time::Duration};

use harness_proto::{Error, Result};
use tokio::{runtime, sync::watch, time::Instant};
use url::Url;

use super::{KEYLESS_ORIGIN, ModelAccount, refresh::GatewayTokenRenewer};
use crate::{
    adapters::{
        AdapterLaunchConfig, AdapterLaunchContext, AdapterStateLayout, CredentialSource,
        ModelConnectionConfig, ModelCredential, ModelHostingKind, ModelProvider,
    },
    gateway::{
        AuthenticatedUpstream, GatewayService, ModelApiProxy, ModelCallObserver, ProxyToken,
        RequestPolicy,
    },
    sandbox::SandboxNetwork,
    secrets::{Secret, is_secret_variable_name},
    util::net::NetworkDestination,
};

/// How often the owner's credential is read during a turn whose 401 responses no gateway sees.
const DIRECT_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct CredentialLeaseOptions {
    /// Whether the process gets a proxy token in place of the real key.
    pub uses_proxy_token: bool,
    /// Whether the sandbox backend can reach a gateway.
    pub reaches_gateway: bool,
    /// Whether the process may make the model's service search and fetch from the web.
    pub allows_web: bool,
}

/// One process's access to an account, with a proxy token or else the real key.
pub struct CredentialLease {
    pub account: ModelAccount,
    provider: Option<&'static ModelProvider>,
    /// The base URL that the owner configured. `None` selects the provider's default.
    service_url: Option<Url>,
    credential: Option<ModelCredential>,
    /// The process's proxy token, and the real token that the gateway substitutes.
    token_exchange: Option<(ProxyToken, watch::Sender<Secret>)>,
    options: CredentialLeaseOptions,
}

/// The action that the holder of a lease must take after the owner's credential has changed.
pub enum CredentialChangeAction {
    Continue,
    /// Replace the file at this path, relative to the home directory, with these contents.
    ReplaceFile(String, String),
    /// The owner has logged out, or now has another kind of credential.
    Restart,
}

impl ModelAccount {
    pub async fn acquire_credential_lease(
        self,
        options: CredentialLeaseOptions,
    ) -> Result<CredentialLease> {
        let credential = self.read_credential_refreshing_if_expiring().await?;
        let provider = self.get_driver().select_model_provider(
            &self.env,
            credential.as_ref().map(|credential| credential.source),
        );
        let is_subscription = credential
            .as_ref()
            .is_some_and(ModelCredential::is_subscription_token);
        let service_url = self
            .resolve_configured_model_url(provider)?
            .filter(|_| !is_subscription);
        let service_url = service_url.map(|url| match provider {
            Some(provider) => provider.normalize_base_url(&url),
            None => url,
        });
        // An adapter appends each route to the base URL as text, so only the gateway can preserve a
        // query.
        let has_query = service_url
            .as_ref()
            .is_some_and(|url| url.query().is_some());
        if has_query && credential.is_some() && !options.reaches_gateway {
            return Err(Error::invalid_usage(
                "--model-url has a query, which needs the gateway, and this sandbox has none",
            )
            .with_hint("Give a URL without a query, or use another --isolation."));
        }
        let token_exchange = credential
            .as_ref()
            .filter(|_| options.uses_proxy_token || has_query);
        let token_exchange = token_exchange.map(|credential| {
            (
                ProxyToken::generate_random(),
                watch::Sender::new(credential.token.clone()),
            )
        });
        Ok(CredentialLease {
            account: self,
            provider,
            service_url,
            credential,
            token_exchange,
            options,
        })
    }
}

impl CredentialLease {
    fn get_adapter_state_layout(&self) -> Option<&'static AdapterStateLayout> {
        self.account
            .get_driver()
            .get_adapter_info()
            .get_per_room_state_layout()
    }

    pub fn get_credential_source(&self) -> Option<CredentialSource> {
        self.credential.as_ref().map(|credential| credential.source)
    }

    fn classify_service(&self) -> ModelHostingKind {
        let is_keyless = self
            .credential
            .as_ref()
            .is_some_and(|credential| credential.origin == Some(KEYLESS_ORIGIN));
        match self.service_url.as_ref().and_then(Url::host) {
            Some(host) if is_keyless || crate::util::net::is_loopback(&host) => {
                ModelHostingKind::Local
            }
            Some(_) => ModelHostingKind::ThirdParty,
            None => ModelHostingKind::FirstParty,
        }
    }

    fn get_model_upstream_url(&self) -> Option<Url> {
        self.service_url
            .clone()
            .or_else(|| self.provider?.default_url.parse().ok())
    }

    /// Returns the gateway's model service, if this lease has a proxy token.
    pub fn build_model_gateway_service(
        &self,
        observer: Option<Arc<dyn ModelCallObserver>>,
    ) -> Option<Box<dyn GatewayService>> {
        let (proxy_token, real_token) = self.token_exchange.as_ref()?;
        let upstream = AuthenticatedUpstream {
            url: self.get_model_upstream_url()?,
            proxy_token: proxy_token.clone(),
            credential: real_token.subscribe(),
        };
        let renewer = GatewayTokenRenewer {
            account: self.account.clone(),
            source: self.get_credential_source()?,
            token: real_token.clone(),
            runtime: runtime::Handle::current(),
        };
        let is_local = self.classify_service() == ModelHostingKind::Local;
        let policy = RequestPolicy {
            allows_web: self.options.allows_web,
            allowed_fields: self.account.allowed_fields.clone(),
            local_model: self.account.model.clone().filter(|_| is_local),
        };
        Some(Box::new(ModelApiProxy::new(
            upstream,
            self.provider?.routes,
            policy,
            observer,
            Box::new(move |rejected| renewer.replace_rejected_token(rejected)),
        )))
    }

    /// Returns the model service's address, if the process must connect directly.
    pub fn get_direct_model_destination(&self) -> Option<NetworkDestination> {
        NetworkDestination::from_url(
            &self
                .get_model_upstream_url()
                .filter(|_| self.token_exchange.is_none())?,
        )
    }

    /// Returns the base URL at which the process calls the model, or `None` for the vendor's
    /// default.
    fn build_sandbox_model_url(&self, gateway_port: u16) -> Option<String> {
        match &self.token_exchange {
            Some(_) => Some(format!(
                "http://127.0.0.1:{gateway_port}{}",
                ModelApiProxy::MOUNT
            )),
            None => self
                .service_url
                .as_ref()
                .map(|url| url.as_str().trim_end_matches('/').into()),
        }
    }

    /// Returns the driver's setup, with the account's variables and the credential added.
    pub fn build_adapter_setup_with_credential(
        &self,
        context: &AdapterLaunchContext,
        network: &SandboxNetwork,
    ) -> AdapterLaunchConfig {
        let url = self.build_sandbox_model_url(network.get_gateway_port());
        let access = ModelConnectionConfig {
            service: self.classify_service(),
            provider: self.provider,
            credential_source: self.get_credential_source(),
            url: url.as_deref(),
            token: self.get_proxy_or_real_token(),
            allows_web: self.options.allows_web,
            has_dns: !network.is_isolated,
            variables: &self.account.env,
        };
        let mut setup = self
            .account
            .get_driver()
            .build_adapter_setup(context, &access);
        let is_withheld = |name: &str| {
            self.account.is_account_managed_variable(name)
                || self.options.uses_proxy_token
                    && self.provider.is_some()
                    && is_secret_variable_name(name)
        };
        for (name, value) in self
            .account
            .env
            .iter()
            .filter(|(name, _)| !is_withheld(name))
        {
            setup
                .env
                .entry(name.clone())
                .or_insert_with(|| value.clone());
        }
        if let Some((CredentialSource::Variable(name), token)) = self
            .get_credential_source()
            .zip(self.get_proxy_or_real_token())
        {
            setup.set_env(name, token);
        }
        setup.files.extend(self.render_credential_file());
        setup
    }

    /// Resolves to the owner's credential after `delay`, refreshed if due. The future borrows
    /// nothing, so a turn can run concurrently. If the process holds the real token, the future
    /// resolves as soon as that token changes.
    pub fn read_credential_after_delay(
        &self,
        delay: Duration,
    ) -> impl Future<Output = Result<Option<ModelCredential>>> + use<> {
        let can_change = self.get_adapter_state_layout().is_some()
            && !matches!(
                self.get_credential_source(),
                Some(CredentialSource::Variable(_))
            );
        let account = can_change.then(|| self.account.clone());
        let current_credential = self.credential.clone();
        let real_token = current_credential
            .as_ref()
            .filter(|_| self.token_exchange.is_none());
        let real_token = real_token.map(|credential| credential.token.clone());
        async move {
            let deadline = Instant::now() + delay;
            while Instant::now() < deadline {
                let Some((account, token)) = account.as_ref().zip(real_token.as_ref()) else {
                    tokio::time::sleep_until(deadline).await;
                    break;
                };
                tokio::time::sleep(DIRECT_POLL_INTERVAL).await;
                if matches!(account.read_credential().await, Ok(Some(credential)) if credential.token != *token)
                {
                    break;
                }
            }
            match account {
                Some(account) => account.read_credential_refreshing_if_expiring().await,
                None => Ok(current_credential),
            }
        }
    }

    pub fn update_credential(
        &mut self,
        credential: Option<ModelCredential>,
    ) -> CredentialChangeAction {
        match (&self.credential, credential) {
            (None, None) => CredentialChangeAction::Continue,
            (Some(old), Some(new)) if old.token == new.token => CredentialChangeAction::Continue,
            (Some(old), Some(new))
                if old.source == new.source
                    && (self.token_exchange.is_some() || new.file.is_some()) =>
            {
                self.token_exchange
                    .iter()
                    .for_each(|(_, real_token)| drop(real_token.send_replace(new.token.clone())));
                self.credential = Some(new);
                self.render_credential_file()
                    .map_or(CredentialChangeAction::Continue, |(name, contents)| {
                        CredentialChangeAction::ReplaceFile(name, contents)
                    })
            }
            _ => CredentialChangeAction::Restart,
        }
    }

    fn get_proxy_or_real_token(&self) -> Option<&str> {
        self.token_exchange
            .as_ref()
            .map(|(proxy_token, _)| proxy_token.as_str())
            .or(self
                .credential
                .as_ref()
                .map(|credential| credential.token.expose_plaintext()))
    }

    fn render_credential_file(&self) -> Option<(String, String)> {
        let layout = self.get_adapter_state_layout()?;
        Some((
            format!("{}/{}", layout.directory, layout.credential_file),
            self.credential
                .as_ref()?
                .render_credential_file_with_token(self.get_proxy_or_real_token()?)?,
        ))
    }
}
