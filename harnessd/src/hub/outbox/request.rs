//! The bot API's requests for one post, and the classification of the hub's responses.

use std::{io::Cursor, path::Path, time::Duration};

use harness_proto::{Error, ErrorContext, Result, text};
use jiff::Timestamp;
use reqwest::{
    Body, Method, RequestBuilder, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, RETRY_AFTER},
};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use crate::{
    domain::outbox::{self, SpooledFile},
    hub::{HubClient, HubEndpoint, http},
    util::net,
};

const MAX_RESPONSE_BYTES: usize = 1 << 20;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The lowest throughput at which an upload does not time out.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 50_000;
const UPLOAD_BUFFER_BYTES: usize = 256 << 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// A form in which the hub may accept a post.
#[derive(Clone, Copy)]
pub enum PostRequest<'a> {
    /// `chat.sendMessage`, in the thread of the parent message, with the message id.
    ThreadMessage {
        text: &'a str,
        message_id: &'a str,
    },
    /// `bot/sendMessage`, which quotes the parent message, if any.
    BotMessage(&'a str),
    Photo(&'a SpooledFile, &'a Path),
    Document(&'a SpooledFile, &'a Path),
    /// `chat.getMessage`, for a message id.
    Lookup(&'a str),
}

pub struct PostAddress<'a> {
    pub room: &'a str,
    pub parent_message_id: Option<&'a str>,
}

#[derive(Debug, PartialEq)]
pub enum PostFailure {
    /// The hub will refuse a repetition too.
    Refused(String),
    /// The request may be at fault, and may have taken effect.
    Failed(String),
    /// The hub serves no request at present.
    Unavailable(String),
    /// Holds the delay that the hub has specified.
    RateLimited(Option<Duration>),
}

impl HubClient {
    /// Sends `request`, and returns the JSON response.
    pub(super) async fn send_post_request(
        &self,
        hub: &HubEndpoint,
        address: &PostAddress<'_>,
        request: PostRequest<'_>,
    ) -> Result<Value, PostFailure> {
        let is_upload = matches!(request, PostRequest::Photo(..) | PostRequest::Document(..));
        let request = self.build_post_request(hub, address, request).await;
        let response = request?.send().await.map_err(|error| {
            let is_connect_error = error.is_connect();
            let cause = Error::failed("No response").with_source(error.without_url());
            let causes: Vec<_> = cause
                .iter_error_sources()
                .map(ToString::to_string)
                .collect();
            if is_connect_error {
                PostFailure::Unavailable(causes.join(": "))
            } else {
                PostFailure::Failed(causes.join(": "))
            }
        })?;
        let (status, retry_after) = (response.status(), parse_retry_delay(response.headers()));
        // With a success status, an unreadable body is no reason to repeat the post.
        let body = http::read_bounded_response_body(response, MAX_RESPONSE_BYTES).await;
        classify_response(status, retry_after, &body.unwrap_or_default(), is_upload)
    }

    async fn build_post_request(
        &self,
        hub: &HubEndpoint,
        address: &PostAddress<'_>,
        request: PostRequest<'_>,
    ) -> Result<RequestBuilder, PostFailure> {
        let create_request = |method, route: &str| {
            let build = || {
                let mut url = net::append_url_path(&hub.url, &format!("/api/v1/{route}"))?;
                http::require_secure_url_scheme(&url, hub.plain_http)?;
                if let PostRequest::Lookup(message_id) = request {
                    url.query_pairs_mut().append_pair("msgId", message_id);
                }
                self.client.build_http_request(method, url)
            };
            let builder = build().map_err(|error| PostFailure::Unavailable(error.to_string()))?;
            Ok(builder
                .bearer_auth(hub.token.expose_plaintext())
                .timeout(REQUEST_TIMEOUT))
        };
        let create_json_request = |route, body: Value| {
            let builder: RequestBuilder = create_request(Method::POST, route)?;
            Ok(builder
                .header(CONTENT_TYPE, "application/json")
                .body(body.to_string()))
        };
        let (route, field, file, path) = match request {
            PostRequest::Lookup(_) => return create_request(Method::GET, "chat.getMessage"),
            PostRequest::ThreadMessage { text, message_id } => {
                let (room, thread) = (address.room, address.parent_message_id);
                let message = json!({"_id": message_id, "rid": room, "tmid": thread, "msg": text});
                return create_json_request("chat.sendMessage", json!({"message": message}));
            }
            PostRequest::BotMessage(text) => {
                let mut body = json!({"roomId": address.room, "text": text});
                if let Some(parent) = address.parent_message_id {
                    body["reply_to_message_id"] = parent.into();
                }
                return create_json_request("bot/sendMessage", body);
            }
            PostRequest::Photo(file, path) => ("bot/sendPhoto", "photo", file, path),
            PostRequest::Document(file, path) => ("bot/sendDocument", "document", file, path),
        };
        attach_multipart_body(
            create_request(Method::POST, route)?,
            address,
            field,
            file,
            path,
        )
        .await
        .map_err(|error| PostFailure::Refused(error.to_string()))
    }
}

/// Streams the file at `path` as the form field `field`, after the fields of `address`.
async fn attach_multipart_body(
    builder: RequestBuilder,
    address: &PostAddress<'_>,
    field: &str,
    file: &SpooledFile,
    path: &Path,
) -> Result<RequestBuilder> {
    let contents = tokio::fs::File::open(path).await;
    let contents = contents.context("Cannot read the spooled copy")?;
    let metadata = contents.metadata().await;
    if metadata.ok().map(|metadata| metadata.len()) != Some(file.size_bytes) {
        return Err(Error::failed("The spooled copy is incomplete"));
    }
    let boundary = hex::encode(rand::random::<[u8; 16]>());
    let disposition = format!("--{boundary}\r\nContent-Disposition: form-data; name=");
    let mut head = format!("{disposition}\"roomId\"\r\n\r\n{}\r\n", address.room);
    if let Some(parent) = address.parent_message_id {
        head += &format!("{disposition}\"reply_to_message_id\"\r\n\r\n{parent}\r\n");
    }
    let name = file.display_name.replace(['"', '\\', '\r', '\n'], "_");
    let media_type = outbox::get_media_type(&name);
    head += &format!(
        "{disposition}\"{field}\"; filename=\"{name}\"\r\nContent-Type: {media_type}\r\n\r\n"
    );
    let tail = format!("\r\n--{boundary}--\r\n");
    let length = (head.len() + tail.len()) as u64 + file.size_bytes;
    let body = Cursor::new(head).chain(contents).chain(Cursor::new(tail));
    Ok(builder
        .header(
            CONTENT_TYPE,
            format!("multipart/form-data; boundary={boundary}"),
        )
        .header(CONTENT_LENGTH, length)
        .timeout(REQUEST_TIMEOUT + Duration::from_secs(length / MIN_UPLOAD_BYTES_PER_SECOND))
        .body(Body::wrap_stream(ReaderStream::with_capacity(
            body,
            UPLOAD_BUFFER_BYTES,
        ))))
}

/// Reads `Retry-After` in seconds, or else Rocket.Chat's `X-RateLimit-Reset` in Unix milliseconds.
fn parse_retry_delay(headers: &HeaderMap) -> Option<Duration> {
    let parse_header = |name: &str| headers.get(name)?.to_str().ok()?.trim().parse::<u64>().ok();
    let parse_reset_time = || {
        let now_ms = Timestamp::now().as_millisecond().unsigned_abs();
        parse_header("x-ratelimit-reset")?.checked_sub(now_ms)
    };
    let delay = parse_header(RETRY_AFTER.as_str()).map(Duration::from_secs);
    delay
        .or_else(|| parse_reset_time().map(Duration::from_millis))
        .map(|delay| delay.min(MAX_RETRY_AFTER))
}

fn classify_response(
    status: StatusCode,
    retry_after: Option<Duration>,
    body: &[u8],
    is_upload: bool,
) -> Result<Value, PostFailure> {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let error_text = ["errorType", "error", "message"]
        .iter()
        .filter_map(|key| json[key].as_str())
        .collect::<Vec<_>>()
        .join(": ");
    let excerpt = text::escape_to_single_line(text::truncate_chars(&error_text, 200));
    let cause = format!("The hub answered {status} {excerpt}")
        .trim_end()
        .to_owned();
    let has_error_body = json["success"] == false
        || json["ok"] == false
        || json["status"] == "error"
        || json["success"] != true && !json["error"].is_null();
    let is_rate_limit_error = error_text.replace('_', "-").contains("too-many-requests");
    Err(match status.as_u16() {
        429 => PostFailure::RateLimited(retry_after),
        _ if has_error_body && is_rate_limit_error => PostFailure::RateLimited(retry_after),
        200..300 if has_error_body => PostFailure::Refused(cause),
        // A captive portal or the hub's web application has answered in place of the API.
        200..300 if body.trim_ascii_start().starts_with(b"<") => {
            PostFailure::Failed(format!("{cause} with a web page"))
        }
        200..300 => return Ok(json),
        // A reverse proxy may fail every attempt at a large upload, even one that the hub stores.
        502 | 504 if is_upload => PostFailure::Failed(cause),
        502..=504 => PostFailure::Unavailable(cause),
        // The relay detects a revoked token, which suspends delivery.
        401 | 408 => PostFailure::Failed(cause),
        400..500 => PostFailure::Refused(cause),
        _ => PostFailure::Failed(cause),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_is_read_from_either_header_and_capped() {
        let parse_header = |name: &'static str, value: i64| {
            let mut headers = HeaderMap::new();
            headers.insert(name, value.into());
            parse_retry_delay(&headers)
        };
        let tomorrow_ms = Timestamp::now().as_millisecond() + 86_400_000;
        assert_eq!(parse_header("retry-after", 7), Some(Duration::from_secs(7)));
        assert_eq!(parse_header("x-ratelimit-reset", 1), None);
        let delay = parse_header("x-ratelimit-reset", tomorrow_ms);
        assert_eq!(delay, Some(MAX_RETRY_AFTER));
    }

    #[test]
    fn gateway_error_counts_as_failed_attempt_only_for_upload() {
        let is_failed_attempt = |status, is_upload| {
            let result = classify_response(status, None, b"", is_upload);
            matches!(result, Err(PostFailure::Failed(_)))
        };
        for status in [StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT] {
            assert!(is_failed_attempt(status, true) && !is_failed_attempt(status, false));
        }
        assert!(!is_failed_attempt(StatusCode::SERVICE_UNAVAILABLE, true));
    }

    #[test]
    fn response_is_classified_by_status_and_body() {
        for (status, body, expected) in [
            (200, r#"{"success":true,"message":{"_id":"m"}}"#, "Ok"),
            (200, r#"{"messageId":"m"}"#, "Ok"),
            (200, "", "Ok"),
            (200, r#"{"success":false}"#, "Err(Refused"),
            (200, r#"{"error":"not allowed"}"#, "Err(Refused"),
            (
                200,
                r#"{"success":false,"error":"[error-too-many-requests]"}"#,
                "Err(RateLimited",
            ),
            (200, "\n<!doctype html>", "Err(Failed"),
            (302, "", "Err(Failed"),
            (413, "<html>", "Err(Refused"),
            (429, "", "Err(RateLimited"),
            (500, "[]", "Err(Failed"),
            (503, "", "Err(Unavailable"),
        ] {
            let result =
                classify_response(status.try_into().unwrap(), None, body.as_bytes(), false);
            assert!(
                format!("{result:?}").starts_with(expected),
                "{status} {body}: {result:?}"
            );
        }
    }
}
