//! The mock hub's routes that post a message or a file. The caller has checked the bot token.

use std::time::{Duration, Instant};

use axum::{
    Json,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde_json::{Value, json};

use super::{MockHub, MockHubState};
use crate::wait::WaitableMutex;

pub(super) const POST_ROUTES: [&str; 5] = [
    "bot/sendMessage",
    "bot/sendPhoto",
    "bot/sendDocument",
    "chat.sendMessage",
    "chat.getMessage",
];
const MAX_REQUESTS_PER_MINUTE: usize = 120;
const MAX_MESSAGE_UNITS: usize = 5000;
const MAX_UPLOAD_BYTES: usize = 50 << 20;

/// The response that replaces the normal one, for the requests to one route for one room.
#[derive(Clone)]
pub struct MockPostFault {
    pub route: &'static str,
    pub room: &'static str,
    /// The body is an error, even with status 200.
    pub status: u16,
    /// Whether the hub accepts the post in spite of the response.
    pub is_accepted: bool,
}

#[derive(Default)]
pub struct MockPostLog {
    pub faults: Vec<MockPostFault>,
    pub fault_count: usize,
    /// The file of each upload, by the index in `MockHubState::posts`.
    pub files: std::collections::HashMap<usize, Bytes>,
    request_times: Vec<Instant>,
}

impl MockHub {
    /// Waits for the post at `index` among the posts in `room`. Returns the post's fields, and the
    /// uploaded file, which is empty for a message.
    #[track_caller]
    pub fn wait_for_room_post(&self, room: &str, index: usize) -> (Value, Bytes) {
        self.state.wait_for("a post in the room", |state| {
            let posts = state.posts.iter().enumerate();
            let (index, post) = posts
                .filter(|(_, post)| post["roomId"] == room)
                .nth(index)?;
            let file = state.post_log.files.get(&index);
            Some((post.clone(), file.cloned().unwrap_or_default()))
        })
    }
}

pub(super) async fn handle_mock_post_request(
    hub: &WaitableMutex<MockHubState>,
    route: &str,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let content_type = head.headers.get("content-type");
    let content_type = content_type
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let (post, file) = match route {
        "chat.getMessage" => {
            let id = head
                .uri
                .query()
                .unwrap_or_default()
                .trim_start_matches("msgId=");
            let is_known = hub.with_lock(|state| state.posts.iter().any(|post| post["_id"] == id));
            return if is_known {
                Json(json!({"success": true, "message": {"_id": id}})).into_response()
            } else {
                build_error_response(400, "error-message-not-found")
            };
        }
        "bot/sendMessage" => (json, None),
        "chat.sendMessage" => {
            let [id, room, thread, text] =
                ["_id", "rid", "tmid", "msg"].map(|key| &json["message"][key]);
            (
                json!({"_id": id, "roomId": room, "tmid": thread, "text": text}),
                None,
            )
        }
        _ => match parse_multipart_form(content_type, &body) {
            Some((fields, Some(file))) if file.len() <= MAX_UPLOAD_BYTES => (fields, Some(file)),
            _ => return build_error_response(400, "error-invalid-file"),
        },
    };
    hub.with_lock(|state| state.accept_post(route, post, file))
}

impl MockHubState {
    fn accept_post(&mut self, route: &str, post: Value, file: Option<Bytes>) -> Response {
        let log = &mut self.post_log;
        log.request_times
            .retain(|time| time.elapsed() < Duration::from_secs(60));
        log.request_times.push(Instant::now());
        if log.request_times.len() > MAX_REQUESTS_PER_MINUTE {
            self.violations.push("over 120 posts in a minute".into());
        }
        if self.rate_limited_post_count > 0 {
            self.rate_limited_post_count -= 1;
            return build_error_response(429, "too_many_requests");
        }
        if post["text"]
            .as_str()
            .unwrap_or_default()
            .encode_utf16()
            .count()
            > MAX_MESSAGE_UNITS
        {
            return build_error_response(400, "error-message-size-exceeded");
        }
        let is_match =
            |fault: &&MockPostFault| fault.route == route && post["roomId"] == fault.room;
        let fault = log.faults.iter().find(is_match).cloned();
        log.fault_count += usize::from(fault.is_some());
        let message_id = format!("message-{}", self.posts.len());
        // The hub accepts a message id that the caller chose.
        let response = match route {
            "chat.sendMessage" => {
                let id = post["_id"].as_str().unwrap_or(&message_id);
                json!({"success": true, "message": {"_id": id, "rid": post["roomId"]}})
            }
            _ => json!({"success": true, "messageId": message_id}),
        };
        if fault.as_ref().is_none_or(|fault| fault.is_accepted) {
            log.files.extend(file.map(|file| (self.posts.len(), file)));
            self.posts.push(post);
        }
        match fault {
            Some(fault) => build_error_response(fault.status, "error-injected"),
            None => Json(response).into_response(),
        }
    }
}

pub(super) fn build_error_response(status: u16, error_type: &str) -> Response {
    let body = Json(json!({"success": false, "errorType": error_type}));
    (StatusCode::from_u16(status).unwrap(), body).into_response()
}

/// Returns the form's fields, in which a file field has the file's name, and the file's contents.
fn parse_multipart_form(content_type: &str, body: &Bytes) -> Option<(Value, Option<Bytes>)> {
    let find_bytes = |bytes: &[u8], needle: &[u8]| memchr::memmem::find(bytes, needle);
    let delimiter = format!("\r\n--{}", content_type.split_once("boundary=")?.1);
    let mut rest = body.strip_prefix(&delimiter.as_bytes()[2..])?;
    let (mut fields, mut file) = (json!({}), None);
    while !rest.starts_with(b"--") {
        let (part, next) = rest.split_at(find_bytes(rest, delimiter.as_bytes())?);
        rest = &next[delimiter.len()..];
        let (headers, contents) = part.split_at(find_bytes(part, b"\r\n\r\n")? + 4);
        let headers = str::from_utf8(headers).ok()?;
        let get_parameter = |prefix: &str| headers.split_once(prefix)?.1.split('"').next();
        fields[get_parameter(" name=\"")?] = match get_parameter("filename=\"") {
            Some(file_name) => {
                file = Some(body.slice_ref(contents));
                file_name.into()
            }
            None => str::from_utf8(contents).ok()?.into(),
        };
    }
    Some((fields, file))
}
