//! The MCP server `forge`, which a scope's gateway serves over Streamable HTTP.
//!
//! Any program in the sandbox can call this server, so the permissions are enforced here.

mod calls;
mod tools;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::BoxFuture, stream};
use harness_proto::{Result, VERSION, names::PermissionMode};
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::{
    Method, Request, StatusCode,
    body::{Frame, Incoming},
    header::{ACCEPT, CONTENT_TYPE, HeaderValue},
};
use serde_json::{Value, json, value::RawValue};
use strum::VariantArray;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::timeout,
};
pub use tools::ForgeTool;

use super::ScopePullRequests;
use crate::{
    domain::{history::HistoryEventScope, pull_request::PullRequestRequester},
    gateway::{GatewayRequestContext, GatewayResponse, GatewayService, ProxyToken, RequestDenial},
    store::Journal,
    util::jsonrpc::{self, JsonRpcError, JsonRpcMessage, SizeLimitedJson},
};

pub const SERVER_NAME: &str = "forge";
pub const MOUNT_PATH: &str = "/.forge";
/// Newest first. The server uses no feature in which these versions differ.
const PROTOCOL_VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];
const MAX_REQUEST_BYTES: usize = 1 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CONCURRENT_REQUESTS: usize = 16;
/// The interval of the comments that keep a client from timing out during a long call.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// The facts that harnessd fixes for a scope. The agent chooses none of these.
pub struct ForgeScope {
    /// An error here is the result of each call.
    pub records: Result<ScopePullRequests>,
    pub journal: Journal,
    pub branch: String,
    pub base: String,
    pub permissions: PermissionMode,
    pub can_push: bool,
}

/// The turn on whose behalf calls are made. The turn has ended once `approvals` is closed.
pub struct ForgeTurn {
    origin: HistoryEventScope,
    requester: PullRequestRequester,
    approvals: mpsc::Sender<ForgeApprovalRequest>,
    /// One permit for each remaining call of the turn.
    call_permits: Semaphore,
    /// One permit for each remaining call that changes the forge.
    write_permits: Semaphore,
}

pub type ForgeTurnSender = watch::Sender<Option<Arc<ForgeTurn>>>;

/// Asks the running turn whether the owner approves a call.
pub struct ForgeApprovalRequest {
    pub tool: ForgeTool,
    pub arguments: Value,
    /// Receives whether the call is approved.
    pub response: mpsc::Sender<bool>,
}

impl ForgeTurn {
    pub fn new(
        origin: HistoryEventScope,
        requester: PullRequestRequester,
        approvals: mpsc::Sender<ForgeApprovalRequest>,
    ) -> Self {
        Self {
            origin,
            requester,
            approvals,
            call_permits: Semaphore::new(calls::MAX_CALLS_PER_TURN),
            write_permits: Semaphore::new(calls::MAX_WRITES_PER_TURN),
        }
    }
}

pub struct ForgeMcpService {
    executor: Arc<calls::ToolExecutor>,
    proxy_token: ProxyToken,
    request_permits: Arc<Semaphore>,
}

impl ForgeMcpService {
    /// Also returns the sender with which each turn announces itself.
    pub fn new(scope: ForgeScope, proxy_token: ProxyToken) -> (Self, ForgeTurnSender) {
        let (turn_sender, turns) = watch::channel(None);
        let service = Self {
            executor: Arc::new(calls::ToolExecutor::new(scope, turns)),
            proxy_token,
            request_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REQUESTS)),
        };
        (service, turn_sender)
    }
}

impl GatewayService for ForgeMcpService {
    fn url_path_prefix(&self) -> &str {
        MOUNT_PATH
    }

    fn serve_request<'a>(
        &'a self,
        call: GatewayRequestContext<'a>,
        request: Request<Incoming>,
    ) -> BoxFuture<'a, Result<GatewayResponse, RequestDenial>> {
        Box::pin(async move {
            let (head, body) = request.into_parts();
            self.proxy_token
                .require_proxy_token_header(&call, &head.headers)?;
            // MCP's response for a server that has no notification stream and no sessions.
            if head.method != Method::POST {
                return Ok(build_json_response(
                    StatusCode::METHOD_NOT_ALLOWED,
                    String::new(),
                ));
            }
            let permit = self
                .request_permits
                .clone()
                .try_acquire_owned()
                .map_err(|_| {
                    let reason = format!("{MAX_CONCURRENT_REQUESTS} requests are already running");
                    call.build_request_denial(StatusCode::TOO_MANY_REQUESTS, reason)
                })?;
            let body = timeout(
                BODY_TIMEOUT,
                Limited::new(body, MAX_REQUEST_BYTES).collect(),
            )
            .await;
            let Ok(Ok(body)) = body else {
                let reason = format!(
                    "the body must be at most {} MiB, and complete within {} s",
                    MAX_REQUEST_BYTES >> 20,
                    BODY_TIMEOUT.as_secs()
                );
                return Err(call.build_request_denial(StatusCode::PAYLOAD_TOO_LARGE, reason));
            };
            let text = String::from_utf8_lossy(&body.to_bytes()).into_owned();
            let (id, method, params) = match JsonRpcMessage::parse(&text) {
                Some(JsonRpcMessage::Request { id, method, params }) => {
                    (id, method.into_owned(), decode_params(params))
                }
                Some(_) => return Ok(build_json_response(StatusCode::ACCEPTED, String::new())),
                None => {
                    let reason = "the body is not one JSON-RPC message";
                    return Err(call.build_request_denial(StatusCode::BAD_REQUEST, reason));
                }
            };
            let accepts_stream = head.headers.get_all(ACCEPT).iter().any(|value| {
                value
                    .to_str()
                    .is_ok_and(|value| value.contains("text/event-stream"))
            });
            let is_streamed = accepts_stream && method == "tools/call";
            let executor = self.executor.clone();
            let response = Box::pin(async move {
                let result = handle_mcp_request(&executor, &method, &params).await;
                drop(permit);
                jsonrpc::encode_jsonrpc_response(&id, result)
            });
            Ok(if is_streamed {
                build_event_stream_response(response)
            } else {
                build_json_response(StatusCode::OK, response.await)
            })
        })
    }
}

fn decode_params(params: &RawValue) -> Value {
    jsonrpc::decode_jsonrpc_payload::<SizeLimitedJson>(params)
        .unwrap_or_default()
        .0
}

async fn handle_mcp_request(
    executor: &Arc<calls::ToolExecutor>,
    method: &str,
    params: &Value,
) -> Result<Value, JsonRpcError> {
    match method {
        "initialize" => {
            let mut versions = PROTOCOL_VERSIONS.into_iter();
            let version = versions.find(|version| params["protocolVersion"] == *version);
            Ok(json!({
                "protocolVersion": version.unwrap_or(PROTOCOL_VERSIONS[0]),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": SERVER_NAME, "version": VERSION},
            }))
        }
        "ping" => Ok(json!({})),
        "tools/list" => {
            let tools = ForgeTool::VARIANTS
                .iter()
                .filter(|&&tool| executor.offers_tool(tool));
            Ok(json!({"tools": tools.map(|tool| tool.build_definition()).collect::<Value>()}))
        }
        "tools/call" => {
            let name = params["name"].as_str().unwrap_or_default();
            let tool = name.parse().map_err(|_| {
                JsonRpcError::new(
                    jsonrpc::INVALID_PARAMS,
                    "`name` is not a tool of this server",
                )
            })?;
            let result = executor.call_tool(tool, &params["arguments"]).await;
            let is_error = result.is_err();
            let text = result.unwrap_or_else(|error| error.to_string());
            Ok(json!({"content": [{"type": "text", "text": text}], "isError": is_error}))
        }
        _ => Err(JsonRpcError::new(
            jsonrpc::METHOD_NOT_FOUND,
            "No such method",
        )),
    }
}

fn build_json_response(status: StatusCode, body: String) -> GatewayResponse {
    let mut response = GatewayResponse::new(Full::from(body).map_err(Into::into).boxed_unsync());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Sends comments until `message` is ready, and then sends `message` as the only event.
fn build_event_stream_response(message: BoxFuture<'static, String>) -> GatewayResponse {
    let events = stream::unfold(Some(message), |message| async move {
        let mut message = message?;
        Some(match timeout(KEEPALIVE_INTERVAL, &mut message).await {
            Ok(text) => (format!("event: message\ndata: {text}\n\n"), None),
            Err(_) => (": waiting\n\n".into(), Some(message)),
        })
    });
    let frames = events.map(|text| Ok::<_, Infallible>(Frame::data(Bytes::from(text))));
    let mut response =
        GatewayResponse::new(StreamBody::new(frames).map_err(Into::into).boxed_unsync());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response
}
