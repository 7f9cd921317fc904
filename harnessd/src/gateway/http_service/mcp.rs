//! An MCP server as an HTTP service. A client requests only the configured URL, and the gateway
//! follows the redirects within the origin of that URL.

use std::time::Duration;

use bytes::Bytes;
use harness_proto::{Error, Result};
use http_body_util::{BodyExt, Limited};
use hyper::{
    HeaderMap, Method, StatusCode,
    body::{Body, Incoming},
    header::{LOCATION, TRANSFER_ENCODING},
    http::request::Parts,
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};
use url::Url;

use super::upstream::UpstreamWithHeaders;
use crate::gateway::{GatewayRequestContext, GatewayResponse, ProxyToken, RequestDenial};

const MAX_REDIRECTS: usize = 5;
/// A request body is buffered, so that the request can be repeated after a redirect.
const MAX_BODY_BYTES: u32 = 16 << 20;
/// Total size of one server's buffered request bodies. Further requests wait.
const MAX_BUFFERED_BYTES: usize = 4 * MAX_BODY_BYTES as usize;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct McpRoute {
    /// The client sends the token in the `Authorization` header.
    proxy_token: ProxyToken,
    /// One permit for each byte of [`MAX_BUFFERED_BYTES`].
    buffer_semaphore: Semaphore,
}

impl McpRoute {
    pub fn new(proxy_token: ProxyToken) -> Self {
        Self {
            proxy_token,
            buffer_semaphore: Semaphore::new(MAX_BUFFERED_BYTES),
        }
    }

    pub(super) async fn forward_request(
        &self,
        upstream: &UpstreamWithHeaders,
        call: &GatewayRequestContext<'_>,
        mut head: Parts,
        body: Incoming,
    ) -> Result<GatewayResponse, RequestDenial> {
        self.proxy_token
            .require_proxy_token_header(call, &head.headers)?;
        if !call.target.is_empty()
            || ![Method::GET, Method::POST, Method::DELETE].contains(&head.method)
        {
            return Err(call.build_forbidden_route_denial());
        }
        head.headers.remove(TRANSFER_ENCODING);
        let (body, _permit) = self.buffer_body(call, body).await?;
        let mut url = upstream.url.clone();
        let mut redirect_count = 0;
        loop {
            let body = (!body.is_empty()).then(|| body.clone().into());
            let response = upstream
                .send_request(call, head.clone(), url.clone(), body)
                .await?;
            let (status, headers) = (response.status(), response.headers());
            match resolve_mcp_redirect(&url, status, headers, redirect_count) {
                Ok(Some(target)) => url = target,
                Ok(None) => return Ok(upstream.filter_response(response, Vec::new())),
                Err(error) => {
                    return Err(call.build_request_denial(StatusCode::FORBIDDEN, error.message));
                }
            }
            redirect_count += 1;
        }
    }

    /// Buffers `body`. Returns the bytes, with one permit for each byte.
    async fn buffer_body(
        &self,
        call: &GatewayRequestContext<'_>,
        body: Incoming,
    ) -> Result<(Bytes, SemaphorePermit<'_>), RequestDenial> {
        let deny_body = |status| {
            let reason = format!(
                "its body must be at most {} MiB, and complete within {} s",
                MAX_BODY_BYTES >> 20,
                BODY_TIMEOUT.as_secs()
            );
            call.build_request_denial(status, reason)
        };
        let byte_count = body
            .size_hint()
            .upper()
            .map_or(MAX_BODY_BYTES, |byte_count| {
                byte_count.min(MAX_BODY_BYTES.into()) as u32
            });
        let mut permit = self
            .buffer_semaphore
            .acquire_many(byte_count)
            .await
            .map_err(|error| call.build_request_denial(StatusCode::SERVICE_UNAVAILABLE, error))?;
        let body = timeout(
            BODY_TIMEOUT,
            Limited::new(body, byte_count as usize).collect(),
        )
        .await
        .map_err(|_| deny_body(StatusCode::REQUEST_TIMEOUT))?
        .map_err(|_| deny_body(StatusCode::PAYLOAD_TOO_LARGE))?
        .to_bytes();
        drop(permit.split(byte_count as usize - body.len()));
        Ok((body, permit))
    }
}

/// The URL at which to repeat a request for `url` that has been redirected `redirect_count`
/// times. `None` if `status` and `headers` are not a redirect.
pub fn resolve_mcp_redirect(
    url: &Url,
    status: StatusCode,
    headers: &HeaderMap,
    redirect_count: usize,
) -> Result<Option<Url>> {
    let Some(location) = headers.get(LOCATION).filter(|_| status.is_redirection()) else {
        return Ok(None);
    };
    let target = location
        .to_str()
        .ok()
        .and_then(|location| url.join(location).ok());
    let reason = match target {
        None => "to an invalid URL".into(),
        Some(target) if target.origin() != url.origin() => {
            format!(
                "to another origin, {}",
                target.origin().ascii_serialization()
            )
        }
        Some(_) if status == StatusCode::SEE_OTHER => {
            "with HTTP 303, which discards the request body".into()
        }
        Some(_) if redirect_count >= MAX_REDIRECTS => {
            format!("more than {MAX_REDIRECTS} times")
        }
        Some(target) => return Ok(Some(target)),
    };
    Err(Error::invalid_usage(format!(
        "the MCP server redirects {reason}; set its `url` to the final URL"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_redirect_location(
        status: u16,
        location: &str,
        redirect_count: usize,
    ) -> Result<Option<Url>> {
        resolve_mcp_redirect(
            &"https://mcp.example/mcp".parse().unwrap(),
            StatusCode::from_u16(status).unwrap(),
            &HeaderMap::from_iter([(LOCATION, location.parse().unwrap())]),
            redirect_count,
        )
    }

    #[test]
    fn redirect_within_the_origin_is_followed() {
        for status in [301, 302, 307, 308] {
            for location in ["/mcp/", "mcp/", "https://mcp.example:443/mcp/"] {
                let target = resolve_redirect_location(status, location, 0)
                    .unwrap()
                    .unwrap();
                assert_eq!(target.as_str(), "https://mcp.example/mcp/");
            }
        }
        assert_eq!(resolve_redirect_location(201, "/mcp/", 0).unwrap(), None);
    }

    #[test]
    fn redirect_to_another_origin_or_past_the_limit_is_refused() {
        for (status, location, redirect_count, expected) in [
            (307, "http://mcp.example/mcp/", 0, "another origin"),
            (307, "https://mcp.example:8443/", 0, "another origin"),
            (307, "//other.example/mcp", 0, "another origin"),
            (303, "/mcp/", 0, "303"),
            (307, "/mcp/", MAX_REDIRECTS, "more than 5 times"),
        ] {
            let cause = resolve_redirect_location(status, location, redirect_count)
                .unwrap_err()
                .message;
            assert!(cause.contains(expected), "{location}: {cause}");
        }
    }
}
