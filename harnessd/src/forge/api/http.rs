//! Requests to a forge's API: authentication, conditional requests, paging and the rate limit.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use harness_proto::{Error, ErrorContext, VERSION, names::ForgeKind, text};
use hyper::{Method, StatusCode, header};
use reqwest::{RequestBuilder, Response};
use serde_json::Value;
use url::Url;

use super::cache::{ApiResponse, ApiSessionState, compute_rate_limit_delay, get_header_text};
use crate::{forge::ForgeTarget, util::net::HttpClient};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 16 << 20;
const MAX_LIST_ITEMS: usize = 3000;
const MAX_LIST_BYTES: usize = 32 << 20;
const MAX_LOG_REDIRECTS: usize = 3;
/// The size of the end of a log that is kept while the log is downloaded.
const LOG_TAIL_BYTES: usize = 64 << 10;

thread_local! {
    /// The turns' thread and the gateway's thread each have a runtime, and so need a client each.
    static HTTP_CLIENT: HttpClient = HttpClient::default();
}

#[derive(Debug)]
pub struct ApiError {
    /// The status of the forge's response. `None` for a rate limit, or if there was no response.
    pub status: Option<u16>,
    /// The time until the rate limit is reset.
    pub retry_delay: Option<Duration>,
    pub error: Error,
}

pub type ApiResult<T> = Result<T, ApiError>;

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self {
            status: None,
            retry_delay: None,
            error,
        }
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        error.error
    }
}

impl ApiError {
    fn from_rate_limit(delay: Duration) -> Self {
        let error = Error::busy("The forge's rate limit is reached")
            .with_hint(format!("Try again in {} s.", delay.as_secs().max(1)));
        Self {
            retry_delay: Some(delay),
            ..error.into()
        }
    }
}

/// Converts a response with one of `statuses` to `None`.
pub fn ignore_statuses<T>(statuses: &[u16], result: ApiResult<T>) -> ApiResult<Option<T>> {
    match result {
        Err(error)
            if error
                .status
                .is_some_and(|status| statuses.contains(&status)) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Sends requests for one repository. Each `path` is relative to the repository's API URL.
pub struct RepositoryApi {
    pub target: ForgeTarget,
    state: Arc<Mutex<ApiSessionState>>,
}

impl RepositoryApi {
    pub fn new(target: ForgeTarget, state: Arc<Mutex<ApiSessionState>>) -> Self {
        Self { target, state }
    }

    pub async fn get_json(&self, path: &str) -> ApiResult<Value> {
        parse_json(&self.get_response(&self.format_url(path)).await?.body)
    }

    /// Returns the items of all pages. `pointer` is the JSON pointer of each page's array.
    ///
    /// The page number is counted here, so that a `Link` header cannot direct the token elsewhere.
    pub async fn list_items(&self, path: &str, pointer: &str) -> ApiResult<Vec<Value>> {
        let (parameter, page_size) = match self.target.location.kind {
            ForgeKind::Gitea => ("limit", 50),
            ForgeKind::Github | ForgeKind::Gitlab => ("per_page", 100),
        };
        let separator = if path.contains('?') { '&' } else { '?' };
        let url = self.format_url(&format!("{path}{separator}{parameter}={page_size}"));
        let (mut items, mut byte_count) = (Vec::new(), 0);
        for page_number in 1.. {
            let response = self
                .get_response(&format!("{url}&page={page_number}"))
                .await?;
            let page = match parse_json(&response.body)?
                .pointer_mut(pointer)
                .map(Value::take)
            {
                Some(Value::Array(page)) => page,
                Some(Value::Null) => Vec::new(),
                _ => return Err(create_format_error("a list")),
            };
            let page_length = page.len();
            items.extend(page);
            byte_count += response.body.len();
            if items.len() > MAX_LIST_ITEMS || byte_count > MAX_LIST_BYTES {
                let mebibytes = MAX_LIST_BYTES >> 20;
                let message = format!("{path} has over {MAX_LIST_ITEMS} items or {mebibytes} MiB");
                return Err(Error::failed(message).into());
            }
            let get_text = |name| get_header_text(&response.headers, name).unwrap_or_default();
            // A full page that is unchanged may have gained a successor since the cached headers.
            let has_next_page = page_length >= page_size
                || get_text("link").contains("rel=\"next\"")
                || get_text("x-total-count").parse().unwrap_or(0_usize) > items.len();
            if page_length == 0 || !has_next_page {
                break;
            }
        }
        Ok(items)
    }

    pub async fn send_json(&self, method: Method, path: &str, body: Value) -> ApiResult<Value> {
        let request = self
            .build_authorized_request(method, &self.format_url(path))?
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.to_string());
        let response = self.send_request(request).await?;
        parse_json(&self.read_successful_response(response).await?.body)
    }

    /// Returns the end of the log at `path`. A redirect is followed without the token.
    pub async fn read_log_tail(&self, path: &str) -> ApiResult<String> {
        let request = self.build_authorized_request(Method::GET, &self.format_url(path))?;
        let mut response = self.send_request(request).await?;
        for _ in 0..MAX_LOG_REDIRECTS {
            let location = get_header_text(response.headers(), "location")
                .filter(|_| response.status().is_redirection())
                .and_then(|location| response.url().join(location).ok())
                .filter(|url| ["https", response.url().scheme()].contains(&url.scheme()));
            let Some(url) = location else { break };
            response = send_without_url_in_error(build_request(Method::GET, url)?).await?;
        }
        if !response.status().is_success() {
            let status = response.status();
            return Err(ApiError {
                status: Some(status.as_u16()),
                ..Error::failed(format!("The log's download got HTTP {status}")).into()
            });
        }
        let mut tail = Vec::new();
        while let Some(chunk) = response.chunk().await.context("Cannot read the log")? {
            tail.extend_from_slice(&chunk);
            if tail.len() > 2 * LOG_TAIL_BYTES {
                tail.drain(..tail.len() - LOG_TAIL_BYTES);
            }
        }
        Ok(self.target.redact_token(&String::from_utf8_lossy(&tail)))
    }

    /// Sends an unconditional request for `url`, which must be under the API's URL.
    pub async fn get_fresh_response(&self, url: &str) -> ApiResult<ApiResponse> {
        let response = self
            .send_request(self.build_authorized_request(Method::GET, url)?)
            .await?;
        self.read_successful_response(response).await
    }

    /// Sends a conditional request, if a response for `url` is cached.
    async fn get_response(&self, url: &str) -> ApiResult<Arc<ApiResponse>> {
        let cached = self.lock_state().get_cached_response(url);
        let mut request = self.build_authorized_request(Method::GET, url)?;
        if let Some(tag) = cached
            .as_ref()
            .and_then(|old| old.headers.get(header::ETAG))
        {
            request = request.header(header::IF_NONE_MATCH, tag);
        }
        let response = self.send_request(request).await?;
        if let Some(cached) = cached.filter(|_| response.status() == StatusCode::NOT_MODIFIED) {
            return Ok(cached);
        }
        let response = Arc::new(self.read_successful_response(response).await?);
        if response.headers.contains_key(header::ETAG) {
            self.lock_state().cache_response(url, response.clone());
        }
        Ok(response)
    }

    pub fn format_url(&self, path: &str) -> String {
        self.target.location.format_repository_url() + path
    }

    fn build_authorized_request(&self, method: Method, url: &str) -> ApiResult<RequestBuilder> {
        let url = Url::parse(url).context("Cannot build the URL of a forge request")?;
        let request = build_request(method, url)?.bearer_auth(self.target.token.expose_plaintext());
        Ok(match self.target.location.kind {
            ForgeKind::Github => request
                .header(header::ACCEPT, "application/vnd.github+json")
                .header("x-github-api-version", "2022-11-28"),
            ForgeKind::Gitlab | ForgeKind::Gitea => request,
        })
    }

    /// Sends `request`, unless the rate limit is reached.
    async fn send_request(&self, request: RequestBuilder) -> ApiResult<Response> {
        let blocked_until = self.lock_state().blocked_until;
        if let Some(delay) =
            blocked_until.and_then(|end| end.checked_duration_since(Instant::now()))
        {
            return Err(ApiError::from_rate_limit(delay));
        }
        let response = send_without_url_in_error(request).await?;
        self.block_for(compute_rate_limit_delay(
            response.status(),
            response.headers(),
            "",
        ));
        Ok(response)
    }

    async fn read_successful_response(&self, mut response: Response) -> ApiResult<ApiResponse> {
        let (status, headers) = (response.status(), response.headers().clone());
        let mut body = Vec::new();
        while let Some(chunk) = response
            .chunk()
            .await
            .context("Cannot read from the forge")?
        {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_RESPONSE_BYTES {
                let limit = MAX_RESPONSE_BYTES >> 20;
                return Err(Error::failed(format!("The forge sent over {limit} MiB")).into());
            }
        }
        if status.is_success() {
            let body = body.into();
            return Ok(ApiResponse { headers, body });
        }
        let message = self.target.redact_token(&extract_error_message(&body));
        if let Some(delay) = compute_rate_limit_delay(status, &headers, &message) {
            self.block_for(Some(delay));
            return Err(ApiError::from_rate_limit(delay));
        }
        let location = &self.target.location;
        let error = Error::failed(format!(
            "The forge answered HTTP {} for {}: {}",
            status.as_u16(),
            location.repository_path,
            text::escape_to_single_line(text::truncate_chars(&message, 400))
        ));
        let error = match status.as_u16() {
            300..=399 => error.with_hint(
                "The repository or the API has moved. The owner can update --repo or --forge-url.",
            ),
            401 | 403 => error.with_hint(location.format_token_hint()),
            _ => error,
        };
        Err(ApiError {
            status: Some(status.as_u16()),
            ..error.into()
        })
    }

    fn block_for(&self, delay: Option<Duration>) {
        let mut state = self.lock_state();
        state.blocked_until = state
            .blocked_until
            .max(delay.map(|delay| Instant::now() + delay));
    }

    fn lock_state(&self) -> MutexGuard<'_, ApiSessionState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn build_request(method: Method, url: Url) -> ApiResult<RequestBuilder> {
    let request = HTTP_CLIENT.with(|client| client.build_http_request(method, url))?;
    Ok(request
        .header(header::USER_AGENT, format!("harnessd/{VERSION}"))
        .timeout(REQUEST_TIMEOUT))
}

/// The URL of a log's download contains a signature.
async fn send_without_url_in_error(request: RequestBuilder) -> ApiResult<Response> {
    let response = request.send().await.map_err(reqwest::Error::without_url);
    Ok(response.context("Cannot reach the forge")?)
}

pub fn parse_json(body: &[u8]) -> ApiResult<Value> {
    serde_json::from_slice(body).map_err(|_| create_format_error("JSON"))
}

pub fn create_format_error(expected: &str) -> ApiError {
    Error::failed(format!("The forge's response is not {expected}"))
        .with_hint("The owner can check --forge and --forge-url.")
        .into()
}

/// Joins the fields in which the three forges describe an error.
fn extract_error_message(body: &[u8]) -> String {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let parts: Vec<_> = ["message", "errors", "error", "error_description"]
        .iter()
        .map(|field| &body[field])
        .filter(|value| !value.is_null())
        .map(|value| value.as_str().map_or_else(|| value.to_string(), Into::into))
        .collect();
    if parts.is_empty() {
        "no message".into()
    } else {
        parts.join(" ")
    }
}
