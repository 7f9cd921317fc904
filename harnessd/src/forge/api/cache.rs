//! The state that all requests with one token share: the cached responses, and the rate limit.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use hyper::{HeaderMap, StatusCode};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};

const MAX_CACHED_BYTES: usize = 16 << 20;
const MAX_CACHED_RESPONSES: usize = 4096;
/// The delay after a rate limit response that names no reset time.
const DEFAULT_RATE_LIMIT_DELAY: Duration = Duration::from_secs(60);
const MAX_RATE_LIMIT_DELAY: Duration = Duration::from_secs(3600);

pub struct ApiResponse {
    pub headers: HeaderMap,
    pub body: Bytes,
}

#[derive(Default)]
pub struct ApiSessionState {
    /// By URL, each response that has an `ETag`, and the time of the last use.
    responses: HashMap<String, (Arc<ApiResponse>, Instant)>,
    cached_byte_count: usize,
    /// No request is sent before this time.
    pub blocked_until: Option<Instant>,
}

impl ApiSessionState {
    pub fn get_cached_response(&mut self, url: &str) -> Option<Arc<ApiResponse>> {
        let (response, used_at) = self.responses.get_mut(url)?;
        *used_at = Instant::now();
        Some(response.clone())
    }

    /// Stores `response`, and evicts the least recently used responses beyond the limits.
    pub fn cache_response(&mut self, url: &str, response: Arc<ApiResponse>) {
        self.evict_response(url);
        self.cached_byte_count += response.body.len();
        self.responses
            .insert(url.into(), (response, Instant::now()));
        while (self.cached_byte_count > MAX_CACHED_BYTES
            || self.responses.len() > MAX_CACHED_RESPONSES)
            && let Some((url, _)) = self.responses.iter().min_by_key(|(_, entry)| entry.1)
        {
            self.evict_response(&url.clone());
        }
    }

    fn evict_response(&mut self, url: &str) {
        if let Some((response, _)) = self.responses.remove(url) {
            self.cached_byte_count -= response.body.len();
        }
    }
}

pub fn get_header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns the time that the next request must wait, if the response shows that the rate limit is
/// reached. `message` is the error text of the response.
pub fn compute_rate_limit_delay(
    status: StatusCode,
    headers: &HeaderMap,
    message: &str,
) -> Option<Duration> {
    let get_text = |name: &str| get_header_text(headers, name);
    let get_limit_field = |field: &str| {
        let text = get_text(&format!("x-ratelimit-{field}"));
        let text = text.or_else(|| get_text(&format!("ratelimit-{field}")));
        text?.parse::<i64>().ok()
    };
    let parse_date = |text| {
        Some(
            DateTimeParser::new()
                .parse_timestamp(text)
                .ok()?
                .as_second(),
        )
    };
    // A reset time is compared with the server's clock, from which the local clock may differ.
    let now = get_text("date").and_then(parse_date);
    let now = now.unwrap_or_else(|| Timestamp::now().as_second());
    let retry_seconds = get_text("retry-after")
        .filter(|_| status.is_client_error() || status.is_server_error())
        .and_then(|text| text.parse().ok().or_else(|| Some(parse_date(text)? - now)));
    let is_exhausted = get_limit_field("remaining") == Some(0);
    let reset_seconds = get_limit_field("reset")
        .filter(|_| is_exhausted)
        .map(|reset| reset.saturating_sub(now));
    let is_limited = status == StatusCode::TOO_MANY_REQUESTS
        || status == StatusCode::FORBIDDEN && (is_exhausted || message.contains("rate limit"));
    match retry_seconds.max(reset_seconds) {
        Some(seconds) => {
            Some(Duration::from_secs(seconds.max(1).unsigned_abs()).min(MAX_RATE_LIMIT_DELAY))
        }
        None => is_limited.then_some(DEFAULT_RATE_LIMIT_DELAY),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_limit_delay_uses_the_server_clock() {
        for (status, lines, message, expected_seconds) in [
            (
                403,
                "x-ratelimit-remaining=0|x-ratelimit-reset=100",
                "",
                Some(90),
            ),
            (
                200,
                "x-ratelimit-remaining=0|x-ratelimit-reset=100",
                "",
                Some(90),
            ),
            (
                200,
                "x-ratelimit-remaining=1|x-ratelimit-reset=100",
                "",
                None,
            ),
            (403, "x-ratelimit-remaining=9|retry-after=7", "", Some(7)),
            (
                403,
                "x-ratelimit-remaining=9",
                "a secondary rate limit",
                Some(60),
            ),
            (
                403,
                "x-ratelimit-remaining=9",
                "Resource not accessible",
                None,
            ),
            (429, "ratelimit-remaining=0|ratelimit-reset=5", "", Some(1)),
            (
                429,
                "retry-after=Thu, 01 Jan 1970 00:00:30 GMT",
                "",
                Some(20),
            ),
            (429, "retry-after=99999999999", "", Some(3600)),
            (429, "retry-after=soon", "", Some(60)),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("date", "Thu, 01 Jan 1970 00:00:10 GMT".parse().unwrap());
            for (name, value) in lines.split('|').filter_map(|line| line.split_once('=')) {
                headers.insert(name, value.parse().unwrap());
            }
            let delay = compute_rate_limit_delay(status.try_into().unwrap(), &headers, message);
            assert_eq!(
                delay.map(|delay| delay.as_secs()),
                expected_seconds,
                "{lines}"
            );
        }
    }

    #[test]
    fn cache_past_the_byte_limit_evicts_the_least_recently_used() {
        let mut state = ApiSessionState::default();
        let response = Arc::new(ApiResponse {
            headers: HeaderMap::new(),
            body: vec![0; MAX_CACHED_BYTES / 2].into(),
        });
        for url in ["a", "b", "a", "c"] {
            state.cache_response(url, response.clone());
        }
        let cached = ["a", "b", "c"].map(|url| state.get_cached_response(url).is_some());
        assert_eq!(cached, [true, false, true]);
    }
}
