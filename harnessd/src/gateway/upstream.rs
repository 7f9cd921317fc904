//! Forwards a request to an external service, with the real credential substituted for the
//! sandbox's proxy token.

use harness_proto::{Error, ErrorContext};
use http_body_util::BodyExt;
use hyper::{
    Method, StatusCode,
    header::{HOST, HeaderValue, LOCATION},
    http::request::Parts,
};
use percent_encoding::percent_decode;
use tokio::sync::watch;
use url::{Url, form_urlencoded};

use super::{GatewayRequestContext, GatewayResponse, RequestDenial, strip_hop_headers};
use crate::{
    secrets::Secret,
    util::{net, sha256},
};

/// The only headers that receive a real credential. A service might echo any other header.
const CREDENTIAL_HEADERS: [&str; 4] = [
    "authorization",
    "x-api-key",
    "x-goog-api-key",
    "x-auth-token",
];
/// Headers that make a server use a different method or path than the gateway checked.
const OVERRIDE_HEADERS: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];
const MISSING_TOKEN_ERROR: &str = "the request does not have this sandbox's proxy token";
/// More passes of percent-decoding than any server applies.
const MAX_DECODING_PASSES: usize = 8;

/// A random token that is valid only at one gateway.
#[derive(Clone)]
pub struct ProxyToken(String);

impl ProxyToken {
    pub fn generate_random() -> Self {
        Self(format!(
            "stand-in-{}",
            hex::encode(rand::random::<[u8; 16]>())
        ))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Fails unless the `Authorization` header in `headers` has this token.
    pub fn require_proxy_token_header(
        &self,
        call: &GatewayRequestContext,
        headers: &hyper::HeaderMap,
    ) -> Result<(), RequestDenial> {
        let scheme = headers
            .get(hyper::header::AUTHORIZATION)
            .and_then(|header| self.extract_scheme_if_token_matches(header));
        scheme
            .map(drop)
            .ok_or_else(|| call.build_request_denial(StatusCode::UNAUTHORIZED, MISSING_TOKEN_ERROR))
    }

    /// Returns the prefix of `header` before this token, or `None` if `header` does not end with
    /// the token. Digests are compared, so that timing reveals nothing about the token.
    fn extract_scheme_if_token_matches<'a>(&self, header: &'a HeaderValue) -> Option<&'a str> {
        let text = header.to_str().ok()?;
        let (scheme, token) = text.split_at(text.rfind(' ').map_or(0, |space| space + 1));
        (sha256::compute_sha256_hex(token) == sha256::compute_sha256_hex(&self.0)).then_some(scheme)
    }
}

pub struct AuthenticatedUpstream {
    pub url: Url,
    pub proxy_token: ProxyToken,
    pub credential: watch::Receiver<Secret>,
}

/// The resolved URL of a call.
pub(super) struct UpstreamRequestUrl {
    pub url: Url,
    /// The path as sent, relative to the upstream's base path.
    pub path: String,
    /// `path` with all levels of percent-encoding removed.
    pub decoded_path: String,
}

impl UpstreamRequestUrl {
    /// Returns `None` if `target`, a path and query, could resolve to a URL outside `base`.
    pub(super) fn resolve_under_base_url(base: &Url, target: &str) -> Option<Self> {
        let mut url = net::append_url_path(&strip_url_query_and_fragment(base), target).ok()?;
        if let Some(base_query) = base.query() {
            // The owner configured the parameters of `base`, so the sandbox must not override any.
            let is_permitted = |pair: &&str| {
                let mut pairs = form_urlencoded::parse(pair.as_bytes());
                pairs.next().is_some_and(|(name, _)| {
                    base.query_pairs().all(|(base_name, _)| base_name != name)
                })
            };
            let request_pairs = url
                .query()
                .unwrap_or_default()
                .split('&')
                .filter(is_permitted);
            let query = Vec::from_iter([base_query].into_iter().chain(request_pairs)).join("&");
            url.set_query(Some(&query));
        }
        let path = url
            .path()
            .strip_prefix(base.path().trim_end_matches('/'))?
            .to_owned();
        let decoded = percent_decode_repeatedly(&path)?;
        // URL parsing has resolved literal `..` segments. Encoded segments remain, and a server
        // that decodes before routing would resolve the encoded form too.
        let has_parent_segment = decoded
            .split(['/', '\\', ';'])
            .any(|segment| segment == "..");
        let is_under_base =
            target.starts_with('/') && path.starts_with('/') && url.origin() == base.origin();
        (is_under_base && !has_parent_segment).then_some(Self {
            url,
            path,
            decoded_path: decoded,
        })
    }
}

fn strip_url_query_and_fragment(url: &Url) -> Url {
    let mut url = url.clone();
    url.set_query(None);
    url.set_fragment(None);
    url
}

fn percent_decode_repeatedly(path: &str) -> Option<String> {
    let mut bytes = path.as_bytes().to_vec();
    for _ in 0..MAX_DECODING_PASSES {
        let decoded: Vec<u8> = percent_decode(&bytes).collect();
        if decoded == bytes {
            return Some(String::from_utf8_lossy(&bytes).into());
        }
        bytes = decoded;
    }
    None
}

impl AuthenticatedUpstream {
    /// Replaces the proxy token in `head` with the real credential, and resolves the call's URL.
    pub(super) fn substitute_credential_and_resolve_url(
        &self,
        call: &GatewayRequestContext,
        head: &mut Parts,
    ) -> Result<UpstreamRequestUrl, RequestDenial> {
        let mut is_authorized = false;
        for name in CREDENTIAL_HEADERS {
            let Some(header) = head.headers.get_mut(name) else {
                continue;
            };
            let Some(scheme) = self.proxy_token.extract_scheme_if_token_matches(header) else {
                continue;
            };
            if let Ok(credential_header) = HeaderValue::try_from(format!(
                "{scheme}{}",
                self.credential.borrow().expose_plaintext()
            )) {
                *header = credential_header;
                header.set_sensitive(true);
                is_authorized = true;
            }
        }
        if !is_authorized {
            return Err(call.build_request_denial(StatusCode::UNAUTHORIZED, MISSING_TOKEN_ERROR));
        }
        // TRACE makes a server echo the request, including the real credential.
        UpstreamRequestUrl::resolve_under_base_url(&self.url, &call.target)
            .filter(|_| head.method != Method::TRACE)
            .ok_or_else(|| call.build_forbidden_route_denial())
    }

    /// Sends an authorized call. The request and response bodies are streamed.
    pub(super) async fn forward_and_rewrite_redirect(
        &self,
        call: &GatewayRequestContext<'_>,
        head: Parts,
        target: UpstreamRequestUrl,
        body: Option<reqwest::Body>,
    ) -> Result<GatewayResponse, RequestDenial> {
        let mut response = forward_upstream_request(call, head, target.url, body).await?;
        if let Some(location) = response.headers_mut().get_mut(LOCATION)
            && let Some(rewritten) = self.rewrite_redirect_to_gateway(call, location)
        {
            *location = rewritten;
        }
        Ok(response)
    }

    /// Rewrites a redirect `location` within the service to the matching gateway URL.
    fn rewrite_redirect_to_gateway(
        &self,
        call: &GatewayRequestContext,
        location: &HeaderValue,
    ) -> Option<HeaderValue> {
        let location = location
            .to_str()
            .ok()
            .filter(|text| text.starts_with('/') || text.contains("://"))?;
        let location = self.url.join(location).ok()?;
        let rest = location.as_str().strip_prefix(
            strip_url_query_and_fragment(&self.url)
                .as_str()
                .trim_end_matches('/'),
        )?;
        format!("{}{rest}", call.base_url)
            .try_into()
            .ok()
            .filter(|_| rest.starts_with('/'))
    }
}

/// Forwards a request to `url`, without the headers that could override the host, method or path.
pub(super) async fn forward_upstream_request(
    call: &GatewayRequestContext<'_>,
    mut head: Parts,
    url: Url,
    body: Option<reqwest::Body>,
) -> Result<GatewayResponse, RequestDenial> {
    strip_hop_headers(&mut head.headers);
    head.headers.remove(HOST);
    OVERRIDE_HEADERS
        .iter()
        .for_each(|&name| drop(head.headers.remove(name)));
    let build_denial =
        |error: Error| call.build_request_denial(StatusCode::BAD_GATEWAY, error.message);
    let mut request = call
        .client
        .build_http_request(head.method, url)
        .map_err(build_denial)?
        .headers(head.headers);
    if let Some(body) = body {
        request = request.body(body);
    }
    // The URL's query may contain one of the owner's credentials.
    let upstream_response = request.send().await.map_err(reqwest::Error::without_url);
    let upstream_response =
        ErrorContext::context(upstream_response, "the upstream service did not respond");
    let upstream_response = hyper::Response::from(upstream_response.map_err(build_denial)?);
    let mut response = upstream_response.map(|body| body.map_err(Into::into).boxed_unsync());
    strip_hop_headers(response.headers_mut());
    Ok(response)
}

/// Wraps `body` for streaming. Returns `None` if `body` is empty.
pub(super) fn into_streaming_body(body: hyper::body::Incoming) -> Option<reqwest::Body> {
    (!hyper::body::Body::is_end_stream(&body)).then(|| reqwest::Body::wrap(body))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn resolve_upstream_request_url(target: &str) -> Option<String> {
        UpstreamRequestUrl::resolve_under_base_url(
            &Url::parse("https://hub.example/chat/").unwrap(),
            target,
        )
        .map(|target| target.url.into())
    }

    #[test]
    fn target_without_traversal_is_unchanged() {
        for target in [
            "/api/v1/bot/me?q=agents.harness",
            "/api/v1/agents.list",
            "/file/a%20b/100%25.txt",
        ] {
            assert_eq!(
                resolve_upstream_request_url(target),
                Some(format!("https://hub.example/chat{target}"))
            );
        }
    }

    #[test]
    fn base_query_is_kept_and_cannot_be_overridden() {
        let base = Url::parse("https://model.example/v1/?version=1#top").unwrap();
        for (target, query) in [
            ("/responses", "version=1"),
            ("/responses?beta=true&vers%69on=2", "version=1&beta=true"),
        ] {
            let target = UpstreamRequestUrl::resolve_under_base_url(&base, target).unwrap();
            assert_eq!(target.path, "/responses");
            assert_eq!(
                target.url.as_str(),
                format!("https://model.example/v1/responses?{query}")
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_gateway_targets(
           target in "(/|\\.\\.|@|:|\\\\|#|\\?|%2e|%2f|evil\\.example|chat|é){0,7}",
        ) {
            let url = crate::testing::require_accepted(resolve_upstream_request_url(&target))?;
            prop_assert!(url.starts_with("https://hub.example/chat/"), "{url}");
        }
    }
}
