//! Adds the configured headers to a request, and removes the headers' secrets from the response.

use hyper::{
    HeaderMap, Method, StatusCode,
    header::{
        ACCEPT_ENCODING, AUTHORIZATION, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LENGTH,
        CONTENT_TYPE, HeaderName, HeaderValue, RANGE,
    },
    http::request::Parts,
};
use url::Url;

use super::{replacement::Replacement, replacer::StreamReplacer};
use crate::gateway::{GatewayRequestContext, GatewayResponse, RequestDenial, upstream};

pub struct UpstreamWithHeaders {
    pub url: Url,
    pub headers: HeaderMap,
    /// The secret values in `headers`.
    pub secrets: Vec<String>,
}

impl UpstreamWithHeaders {
    pub(super) async fn send_request(
        &self,
        call: &GatewayRequestContext<'_>,
        mut head: Parts,
        url: Url,
        body: Option<reqwest::Body>,
    ) -> Result<GatewayResponse, RequestDenial> {
        head.headers.remove(AUTHORIZATION);
        // A compressed body cannot be filtered.
        head.headers
            .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        head.headers.extend(self.headers.clone());
        let is_byte_range =
            |value: &HeaderValue| value.as_bytes().to_ascii_lowercase().starts_with(b"bytes");
        if !head.headers.get_all(RANGE).iter().any(is_byte_range) {
            return upstream::forward_upstream_request(call, head, url, body).await;
        }
        // A range can split a secret or a URL, so a document is requested again as a whole.
        let mut full_head = head.clone();
        full_head.headers.remove(RANGE);
        if head.method != Method::GET || body.is_some() {
            return upstream::forward_upstream_request(call, full_head, url, body).await;
        }
        let response = upstream::forward_upstream_request(call, head, url.clone(), None).await?;
        let content_type = get_lowercase_header(response.headers(), CONTENT_TYPE);
        if response.status() == StatusCode::PARTIAL_CONTENT
            && (is_document(&response) || content_type.starts_with("multipart/byteranges"))
        {
            drop(response);
            return upstream::forward_upstream_request(call, full_head, url, None).await;
        }
        Ok(response)
    }

    /// Redacts the secrets that `response` echoes, and applies `replacements` to a document.
    pub(super) fn filter_response(
        &self,
        mut response: GatewayResponse,
        mut replacements: Vec<Replacement>,
    ) -> GatewayResponse {
        let redactions: Vec<_> = self
            .secrets
            .iter()
            .flat_map(|secret| Replacement::list_redactions(secret))
            .collect();
        for value in response.headers_mut().values_mut() {
            StreamReplacer::replace_in_header(&redactions, value);
        }
        replacements.extend(redactions);
        if replacements.is_empty() || !is_document(&response) {
            return response;
        }
        response.headers_mut().remove(CONTENT_LENGTH);
        StreamReplacer::new(replacements).replace_in_body(response)
    }
}

/// Whether the body is an API's response or an error message. Any other body may be a file with a
/// checksum, and must not change.
fn is_document(response: &GatewayResponse) -> bool {
    let get_header = |name| get_lowercase_header(response.headers(), name);
    let content_type = get_header(CONTENT_TYPE);
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let is_api_response = ["json", "html", "event-stream"]
        .iter()
        .any(|suffix| media_type.ends_with(suffix))
        && !get_header(CONTENT_DISPOSITION).starts_with("attachment");
    ["", "identity"].contains(&get_header(CONTENT_ENCODING).as_str())
        && (is_api_response || !response.status().is_success())
}

/// Returns an empty string if `headers` lacks `name`.
fn get_lowercase_header(headers: &HeaderMap, name: HeaderName) -> String {
    let value = headers.get(name).map(HeaderValue::as_bytes);
    String::from_utf8_lossy(value.unwrap_or_default()).to_lowercase()
}
