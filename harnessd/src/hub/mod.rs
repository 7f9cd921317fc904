//! The client of the PrivOS hub: pairing, the skills download, the relay WebSocket and the outbox.
//!
//! The bot token is sent only in a header, only to the hub's origin, and never over plain HTTP to a
//! remote host unless `--insecure` is set. WebSocket upgrades stay within the hub's rate limit.

mod connect;
mod disconnect;
mod flow_control;
mod http;
mod outbox;
mod pairing;
mod rate_limit;
mod relay;
mod relayed_turn;
mod wire;
mod writer;

pub use disconnect::DisconnectReason;
use harness_proto::{Error, Result};
pub use http::{PlainHttpPolicy, require_secure_url_scheme};
pub use outbox::{OutboxContext, OutboxDestination};
pub use pairing::AgentPairingCredentials;
pub use rate_limit::compute_reconnect_backoff;
pub use relay::RelayConnection;
pub use relayed_turn::{RelayedTurn, UnreportedTurns};
use reqwest::StatusCode;
use url::Url;
pub use wire::{HelloCapabilities, HelloRequest, HelloSkillsVersion};
pub use writer::RelayDrainControl;

use crate::{secrets::Secret, store::Journal, util::net};

const MAX_BUNDLE_BYTES: usize = 10 << 20;

/// The HTTP client for all hubs.
pub struct HubClient {
    client: net::HttpClient,
    rate_limiter: rate_limit::ConnectRateLimiter,
}

/// A hub's URL, with one agent's bot token and transport policy.
#[derive(Clone, PartialEq)]
pub struct HubEndpoint {
    pub url: Url,
    pub token: Secret,
    pub plain_http: PlainHttpPolicy,
}

pub enum SkillsUpdateError {
    /// The hub is unreachable or rejects the token, which the connection's state reports too.
    Connection(Error),
    /// The bundle cannot be downloaded or installed.
    Bundle(Error),
}

impl From<Error> for SkillsUpdateError {
    fn from(error: Error) -> Self {
        Self::Bundle(error)
    }
}

impl SkillsUpdateError {
    pub fn into_error(self) -> Error {
        let (Self::Connection(error) | Self::Bundle(error)) = self;
        error
    }
}

impl HubEndpoint {
    fn build_hub_api_url(&self, name: &str) -> Result<Url> {
        net::append_url_path(&self.url, &format!("/api/v1/agents.harness.{name}"))
    }
}

impl HubClient {
    pub fn new(journal: Journal) -> Self {
        Self {
            client: net::HttpClient::default(),
            rate_limiter: rate_limit::ConnectRateLimiter::new(journal),
        }
    }

    /// Downloads the skills bundle from `download_url`, which pairing supplies, or else from the
    /// hub's skills route. Returns `None` if the hub has no bundle.
    pub async fn download_skills_bundle(
        &self,
        hub: &HubEndpoint,
        download_url: Option<Url>,
    ) -> Result<Option<Vec<u8>>, SkillsUpdateError> {
        let token = download_url.is_none().then_some(&hub.token);
        let url = download_url.map_or_else(|| hub.build_hub_api_url("skills"), Ok)?;
        let response = self.send_get_request(url, token, hub.plain_http).await;
        let response = response.map_err(SkillsUpdateError::Connection)?;
        match response.status() {
            StatusCode::OK => http::read_bounded_response_body(response, MAX_BUNDLE_BYTES)
                .await
                .map(Some)
                .map_err(|error| Error::failed(&error.message).with_source(error).into()),
            StatusCode::SERVICE_UNAVAILABLE => Ok(None),
            status => Err(match DisconnectReason::from_http_status(status) {
                DisconnectReason::Permanent(error) => SkillsUpdateError::Connection(error),
                DisconnectReason::Temporary(error) => Error::failed(&error.message)
                    .with_hint("Try `harnessctl skills update` later.")
                    .with_source(error)
                    .into(),
            }),
        }
    }

    /// Whether an HTTP server responds at `url`. No token is sent.
    pub async fn is_http_server_reachable(&self, url: Url) -> bool {
        let Ok(request) = self.client.build_http_request(reqwest::Method::HEAD, url) else {
            return false;
        };
        request
            .timeout(std::time::Duration::from_secs(2))
            .send()
            .await
            .is_ok()
    }
}
