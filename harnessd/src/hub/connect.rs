//! The WebSocket upgrade that opens a relay connection.

use harness_proto::{Error, ErrorContext};
use reqwest::{
    StatusCode,
    header::{
        HeaderMap, HeaderValue, {self},
    },
};
use tokio::time::Instant;
use tokio_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};

use super::{DisconnectReason, HubClient, HubEndpoint, RelayConnection};

impl HubClient {
    /// The earliest time at which the hub's rate limit allows an upgrade with `hub.token`.
    pub fn get_next_allowed_connect_time(&self, hub: &HubEndpoint) -> Instant {
        self.rate_limiter.get_next_allowed_attempt_time(&hub.token)
    }

    /// Upgrades to a WebSocket without sending the hello. Closing the connection before the hello
    /// evicts no other bridge.
    pub async fn open_relay_websocket(
        &self,
        hub: &HubEndpoint,
    ) -> Result<RelayConnection, DisconnectReason> {
        if !self
            .rate_limiter
            .try_acquire_connect_attempt(&hub.token)
            .await
        {
            return Err(Error::busy(
                "The hub's rate limit of five connections a minute is reached",
            )
            .with_hint("Wait a minute.")
            .into());
        }
        let key = generate_key();
        let headers = HeaderMap::from_iter([
            (header::CONNECTION, HeaderValue::from_static("Upgrade")),
            (header::UPGRADE, HeaderValue::from_static("websocket")),
            (
                header::SEC_WEBSOCKET_VERSION,
                HeaderValue::from_static("13"),
            ),
            (
                header::SEC_WEBSOCKET_KEY,
                HeaderValue::try_from(&key).context("Cannot create a WebSocket key")?,
            ),
        ]);
        let response = self
            .send_get_with_headers(
                hub.build_hub_api_url("relay")?,
                Some(&hub.token),
                hub.plain_http,
                headers,
            )
            .await?;
        // The token was not sent to another origin, so a 401 from there does not mean revocation.
        if response.url().origin() != hub.url.origin() {
            return Err(DisconnectReason::temporary(format!(
                "The hub redirects to {}",
                response.url().origin().ascii_serialization()
            )));
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(DisconnectReason::from_http_status(response.status()));
        }
        if response
            .headers()
            .get(header::SEC_WEBSOCKET_ACCEPT)
            .is_none_or(|accept| *accept != derive_accept_key(key.as_bytes()))
        {
            return Err(DisconnectReason::temporary(
                "The hub's response is not a WebSocket handshake",
            ));
        }
        Ok(
            RelayConnection::from_upgraded(response.upgrade().await.context("The upgrade failed")?)
                .await,
        )
    }
}
