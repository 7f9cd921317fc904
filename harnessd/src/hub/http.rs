//! HTTP requests to a hub. Each redirect target gets the same transport check as the initial URL.

use std::time::Duration;

use harness_proto::{Error, ErrorCategory, ErrorContext, Result};
use reqwest::{
    Method, Response,
    header::{HeaderMap, LOCATION},
};
use tokio::time::timeout;
use url::Url;

use super::HubClient;
use crate::{secrets::Secret, settings::AgentSettings, util::net};

const MAX_REDIRECTS: usize = 5;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// The hosts to which plain HTTP is allowed.
#[derive(Clone, Copy, PartialEq)]
pub enum PlainHttpPolicy {
    LoopbackOnly,
    AnyHost,
}

impl PlainHttpPolicy {
    pub fn from_settings(settings: &AgentSettings) -> Self {
        match settings.insecure {
            true => Self::AnyHost,
            false => Self::LoopbackOnly,
        }
    }
}

impl HubClient {
    pub(super) async fn send_get_request(
        &self,
        url: Url,
        token: Option<&Secret>,
        plain_http: PlainHttpPolicy,
    ) -> Result<Response> {
        self.send_get_with_headers(url, token, plain_http, HeaderMap::new())
            .await
    }

    pub(super) async fn send_get_with_headers(
        &self,
        mut url: Url,
        token: Option<&Secret>,
        plain_http: PlainHttpPolicy,
        headers: HeaderMap,
    ) -> Result<Response> {
        let initial_origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            require_secure_url_scheme(&url, plain_http)?;
            let mut request = self
                .client
                .build_http_request(Method::GET, url.clone())?
                .headers(headers.clone());
            if let Some(token) = token.filter(|_| url.origin() == initial_origin) {
                request = request.bearer_auth(token.expose_plaintext());
            }
            let response =
                await_http_request_with_timeout(RESPONSE_TIMEOUT, &url, request.send()).await?;
            let redirect_url = response
                .headers()
                .get(LOCATION)
                .and_then(|location| url.join(location.to_str().ok()?).ok());
            match redirect_url.filter(|_| response.status().is_redirection()) {
                Some(redirect_url) => url = redirect_url,
                None => return Ok(response),
            }
        }
        Err(Error::failed(format!(
            "The hub redirected more than {MAX_REDIRECTS} times"
        )))
    }
}

pub fn require_secure_url_scheme(url: &Url, plain_http: PlainHttpPolicy) -> Result<()> {
    match url.scheme() {
        "https" => Ok(()),
        "http"
            if plain_http == PlainHttpPolicy::AnyHost
                || url.host().is_some_and(|host| net::is_loopback(&host)) =>
        {
            Ok(())
        }
        "http" => Err(Error::invalid_usage(format!(
            "{} is plain HTTP, which would send the keys unencrypted",
            format_url_origin(url)
        ))
        .with_hint("Use the hub's https:// address, or accept the risk with --insecure.")),
        other => Err(Error::invalid_usage(format!(
            "The hub URL scheme {other}:// is not supported"
        ))
        .with_hint("Use the hub's https:// address.")),
    }
}

pub(super) async fn read_bounded_response_body(
    mut response: Response,
    max_bytes: usize,
) -> Result<Vec<u8>> {
    let url = response.url().clone();
    let mut body = Vec::new();
    let read = async {
        while let Some(chunk) = response.chunk().await?.filter(|_| body.len() <= max_bytes) {
            body.extend_from_slice(&chunk);
        }
        Ok(())
    };
    await_http_request_with_timeout(BODY_TIMEOUT, &url, read).await?;
    if body.len() > max_bytes {
        return Err(Error::failed(format!(
            "The hub's response is over {} MiB",
            max_bytes >> 20
        )));
    }
    Ok(body)
}

/// Awaits `request` for at most `duration`. Errors name only the origin of `url`, because a pairing
/// URL contains a token.
async fn await_http_request_with_timeout<T>(
    duration: Duration,
    url: &Url,
    request: impl Future<Output = reqwest::Result<T>>,
) -> Result<T> {
    let context = format!("Cannot reach {}", format_url_origin(url));
    let result = match timeout(duration, request).await {
        Ok(result) => result.map_err(reqwest::Error::without_url).context(context),
        Err(_) => Err(Error::failed(format!(
            "{context}: no response in {} s",
            duration.as_secs()
        ))),
    };
    result.map_err(|error| {
        let hint = if error.iter_error_sources().any(is_certificate_error) {
            "If the hub has a private CA, add it to the system's certificate store and restart \
             harnessd."
        } else {
            "Check the hub's address, the network, and harnessd's proxy variables."
        };
        error.with_kind(ErrorCategory::Unreachable).with_hint(hint)
    })
}

/// Unwraps I/O errors explicitly, because `io::Error::source` skips the wrapped error.
fn is_certificate_error(error: &(dyn std::error::Error + 'static)) -> bool {
    match error
        .downcast_ref::<std::io::Error>()
        .and_then(std::io::Error::get_ref)
    {
        Some(inner) => is_certificate_error(inner),
        None => matches!(
            error.downcast_ref(),
            Some(rustls::Error::InvalidCertificate(_))
        ),
    }
}

fn format_url_origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transport_plain_http_requires_loopback_or_insecure() {
        let is_allowed = |url: &str, plain_http| {
            require_secure_url_scheme(&url.parse().unwrap(), plain_http).is_ok()
        };
        assert!(
            [
                "https://hub.example",
                "http://localhost:1",
                "http://127.0.0.9",
                "http://[::1]"
            ]
            .iter()
            .all(|url| is_allowed(url, PlainHttpPolicy::LoopbackOnly))
        );
        for url in [
            "http://hub.example",
            "http://localhost.example",
            "http://127.0.0.1@hub.example",
        ] {
            assert!(
                !is_allowed(url, PlainHttpPolicy::LoopbackOnly)
                    && is_allowed(url, PlainHttpPolicy::AnyHost),
                "{url}"
            );
        }
        assert!(!is_allowed("ftp://localhost", PlainHttpPolicy::AnyHost));
    }
}
