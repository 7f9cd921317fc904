//! A client of the Agent Client Protocol, version 1, over a child's pipes.
//!
//! The adapter is untrusted and may deviate from the protocol: non-ACP output is dropped, every
//! buffer is bounded, and writes never block. No `fs` or `terminal` capability is offered, since
//! the daemon is outside the sandbox.

mod line_reader;
pub mod messages;

use std::{collections::VecDeque, io};

use bytes::{Buf, Bytes};
use line_reader::{BoundedPipeLineReader, MAX_LINE_BYTES};
use messages::{
    CancelRequestParams, PermissionOption, PermissionRequest, SessionUpdate, SessionUpdateKind,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{json, value::RawValue};
use tokio::{net::unix::pipe, sync::mpsc};

use crate::{
    secrets,
    util::{
        jsonrpc::{
            JsonRpcMessage, {self},
        },
        log,
    },
};

/// The maximum number of frames queued for an adapter that is not reading standard input.
const MAX_PENDING_FRAMES: usize = 4096;
/// The adapter chooses ids, which the daemon stores and echoes, so the length is limited.
pub const MAX_ID_BYTES: usize = 1024;
/// Notices that are kept for the next turn. Further ones are dropped.
const MAX_PENDING_NOTICES: usize = 32;
const AUTH_REQUIRED: i64 = -32000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AcpRequestId(u64);

#[derive(Debug, thiserror::Error)]
pub enum AcpError {
    #[error("closed its output")]
    Closed,
    #[error("wrote a line of more than {} MiB", MAX_LINE_BYTES >> 20)]
    LineTooLong,
    #[error("stopped reading its input")]
    InputStalled,
    #[error("sent a response that is not ACP: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("answered with an error: {}", format_rpc_error(.0))]
    ErrorResponse(jsonrpc::JsonRpcError),
}

impl AcpError {
    pub fn is_auth_required(&self) -> bool {
        matches!(self, Self::ErrorResponse(error) if error.code == AUTH_REQUIRED || error.code == 401)
    }
}

fn format_rpc_error(error: &jsonrpc::JsonRpcError) -> String {
    if error.data.is_null() {
        error.message.clone()
    } else {
        format!("{error} {}", error.data)
    }
}

pub enum IncomingAcpMessage {
    Update(Box<SessionUpdate>),
    PermissionRequest(jsonrpc::JsonRpcId, Box<PermissionRequest>),
    CancelRequest(CancelRequestParams),
    Response(AcpRequestId, Result<Box<RawValue>, jsonrpc::JsonRpcError>),
}

pub struct AcpConnection {
    lines: BoundedPipeLineReader,
    stdin: pipe::Sender,
    pending_frames: VecDeque<Bytes>,
    request_count: u64,
    is_verbose: bool,
    dropped_count: u64,
    /// Notices that arrived outside a turn, such as during `session/new`.
    pending_notices: Vec<String>,
    /// The id and the response channel of each permission request that the daemon made itself.
    local_requests: Vec<(jsonrpc::JsonRpcId, mpsc::Sender<bool>)>,
}

impl AcpConnection {
    pub fn new(stdin: pipe::Sender, stdout: pipe::Receiver, is_verbose: bool) -> Self {
        Self {
            lines: BoundedPipeLineReader::new(stdout),
            stdin,
            pending_frames: VecDeque::new(),
            request_count: 0,
            is_verbose,
            dropped_count: 0,
            pending_notices: Vec::new(),
            local_requests: Vec::new(),
        }
    }

    pub fn send_request(&mut self, method: &str, params: impl Serialize) -> AcpRequestId {
        self.request_count += 1;
        self.enqueue_and_flush_frame(jsonrpc::encode_jsonrpc_request(
            self.request_count,
            method,
            params,
        ));
        AcpRequestId(self.request_count)
    }

    pub fn send_session_cancel(&mut self, session_id: &str) {
        self.enqueue_and_flush_frame(jsonrpc::encode_jsonrpc_notification(
            "session/cancel",
            json!({"sessionId": session_id}),
        ));
    }

    /// Creates the id and the options of a permission request whose decision goes to `response`,
    /// and not to the adapter. The adapter cannot guess the id.
    pub fn register_local_permission_request(
        &mut self,
        response: mpsc::Sender<bool>,
    ) -> (jsonrpc::JsonRpcId, [PermissionOption; 1]) {
        let id = serde_json::value::to_raw_value(&rand::random::<u128>()).unwrap_or_default();
        self.local_requests
            .retain(|(_, response)| !response.is_closed());
        self.local_requests.push((id.clone(), response));
        (id, [PermissionOption::for_local_approval()])
    }

    /// Responds to a permission request with `option_id`, or with `cancelled` for `None`.
    pub fn respond_to_permission(
        &mut self,
        request_id: &jsonrpc::JsonRpcId,
        option_id: Option<&str>,
    ) {
        let mut local_requests = self.local_requests.iter();
        if let Some((_, response)) = local_requests.find(|(id, _)| id.get() == request_id.get()) {
            response.try_send(option_id.is_some()).ok();
            return;
        }
        let outcome = option_id.map_or(
            json!({"outcome": "cancelled"}),
            |id| json!({"outcome": "selected", "optionId": id}),
        );
        self.enqueue_and_flush_frame(jsonrpc::encode_jsonrpc_response(
            request_id,
            Ok(json!({"outcome": outcome})),
        ));
    }

    /// Sends a request outside any turn and waits for the response. Other messages that arrive
    /// meanwhile, such as a replayed history, are discarded.
    pub async fn send_request_and_wait<T: DeserializeOwned>(
        &mut self,
        method: &str,
        params: impl Serialize,
    ) -> Result<T, AcpError> {
        let request_id = self.send_request(method, params);
        loop {
            match self.receive_message().await? {
                IncomingAcpMessage::Response(id, result) if id == request_id => {
                    return Ok(jsonrpc::decode_jsonrpc_payload(
                        &result.map_err(AcpError::ErrorResponse)?,
                    )?);
                }
                other => self.handle_message_outside_turn(other),
            }
        }
    }

    pub fn take_pending_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.pending_notices)
    }

    /// Handles a message that belongs to no turn: a notice is kept, a permission request is
    /// cancelled, and any other message is dropped.
    pub fn handle_message_outside_turn(&mut self, incoming: IncomingAcpMessage) {
        match incoming {
            IncomingAcpMessage::PermissionRequest(request_id, _) => {
                self.respond_to_permission(&request_id, None)
            }
            IncomingAcpMessage::Update(update)
                if update.update.kind == SessionUpdateKind::Notice
                    && self.pending_notices.len() < MAX_PENDING_NOTICES =>
            {
                self.pending_notices.push(update.update.format_notice());
            }
            IncomingAcpMessage::Update(update) => {
                self.log_dropped_message(&format!("{:?} outside a turn", update.update.kind))
            }
            IncomingAcpMessage::CancelRequest(_) | IncomingAcpMessage::Response(..) => {}
        }
    }

    /// Returns the next message that the caller must handle. Cancel-safe.
    pub async fn receive_message(&mut self) -> Result<IncomingAcpMessage, AcpError> {
        loop {
            if self.pending_frames.len() > MAX_PENDING_FRAMES {
                return Err(AcpError::InputStalled);
            }
            let line = tokio::select! {
                biased;
                _ = self.stdin.writable(), if !self.pending_frames.is_empty() => {
                    self.flush_frames();
                    continue;
                }
                line = self.lines.read_bounded_line() => line?,
            };
            if let Some(incoming) = self.handle_json_rpc_line(&String::from_utf8_lossy(&line)) {
                return Ok(incoming);
            }
        }
    }

    fn handle_json_rpc_line(&mut self, line: &str) -> Option<IncomingAcpMessage> {
        let incoming = match JsonRpcMessage::parse(line) {
            Some(JsonRpcMessage::Notification { method, params }) if method == "session/update" => {
                jsonrpc::decode_jsonrpc_payload(params)
                    .ok()
                    .map(IncomingAcpMessage::Update)
            }
            Some(JsonRpcMessage::Notification { method, params })
                if method == "$/cancel_request" =>
            {
                jsonrpc::decode_jsonrpc_payload(params)
                    .ok()
                    .map(IncomingAcpMessage::CancelRequest)
            }
            Some(JsonRpcMessage::Notification { .. }) => return None,
            Some(JsonRpcMessage::Response { id, result }) => id.get().parse().ok().map(|id| {
                IncomingAcpMessage::Response(AcpRequestId(id), result.map(RawValue::to_owned))
            }),
            Some(JsonRpcMessage::Request { id, .. }) if id.get().len() >= MAX_ID_BYTES => None,
            Some(JsonRpcMessage::Request { id, method, params }) => {
                let rpc_error = match (&*method, jsonrpc::decode_jsonrpc_payload(params)) {
                    ("session/request_permission", Ok(request)) => {
                        return Some(IncomingAcpMessage::PermissionRequest(id, request));
                    }
                    ("session/request_permission", Err(error)) => {
                        jsonrpc::JsonRpcError::new(jsonrpc::INVALID_PARAMS, error.to_string())
                    }
                    _ => jsonrpc::JsonRpcError::new(jsonrpc::METHOD_NOT_FOUND, "Method not found"),
                };
                self.enqueue_and_flush_frame(jsonrpc::encode_jsonrpc_response(
                    &id,
                    Err::<(), _>(rpc_error),
                ));
                None
            }
            None => None,
        };
        match &incoming {
            None => self.log_dropped_message(line),
            // Content is not logged: a secret that is split across chunks cannot be redacted.
            Some(IncomingAcpMessage::Update(update)) if self.is_verbose => {
                log::info(format_args!("ACP update: {}", update.update))
            }
            Some(_) if self.is_verbose => log::info(format_args!(
                "ACP: {}",
                secrets::redact_and_truncate(line.trim_end(), 2000)
            )),
            Some(_) => {}
        }
        incoming
    }

    /// Logs only at each power of two, so that a noisy adapter cannot flood the log.
    fn log_dropped_message(&mut self, message: &str) {
        self.dropped_count += 1;
        if self.dropped_count.is_power_of_two() {
            let excerpt = secrets::redact_and_truncate(message.trim_end(), 200);
            log::info(format_args!(
                "Dropped from the adapter ({} so far): {excerpt}",
                self.dropped_count
            ));
        }
    }

    fn enqueue_and_flush_frame(&mut self, frame: String) {
        self.pending_frames.push_back((frame + "\n").into());
        self.flush_frames();
    }

    fn flush_frames(&mut self) {
        while let Some(frame) = self.pending_frames.front_mut() {
            match self.stdin.try_write(frame) {
                Ok(written) if written < frame.len() => frame.advance(written),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // An adapter's exit is detected by EOF on standard output.
                Ok(_) | Err(_) => drop(self.pending_frames.pop_front()),
            }
        }
    }
}
