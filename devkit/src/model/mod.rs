//! A mock of the Anthropic, OpenAI and Gemini APIs, and of a token server with single-use refresh
//! tokens.
//!
//! Under a vendor's host name, the mock responds with 401 to any credential except the owner's. At
//! the loopback URL, the mock acts as a third-party service that accepts any key.
//!
//! A prompt names a script, and the number of tool results since that prompt is the index of the
//! next action.

mod anthropic;
mod chat;
mod gemini;
mod openai;
mod tokens;
mod vendor;

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
};

use axum::{
    Json, Router,
    body::Body,
    extract::{
        Request, {self},
    },
    http::{HeaderMap, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
pub use tokens::MockOAuthTokens;
pub use vendor::RecordedModelRequest;

use crate::{
    server::{TestCa, TestHttpServer, VENDOR_HOSTS},
    wait::WaitableMutex,
};

pub const MODEL_KEY: &str = "made-up-model-key";
const SCRIPT_PREFIX: &str = "mock-script-";

#[derive(Clone, Debug)]
pub enum MockModelAction {
    SendText(String),
    /// Streams the text, and never ends the message.
    SendTextAndStall(String),
    /// Streams the text as reasoning, and never ends the message. For Anthropic and OpenAI only.
    SendThoughtAndStall(String),
    RunShell(String),
    WriteFile(String, String),
    /// Calls any other tool. The fields are the tool's name and input.
    CallTool(String, Value),
    /// The structured output of a one-shot call.
    SendStructuredOutput(Value),
    FailWithStatus(u16),
}

#[derive(Default)]
pub struct MockModelState {
    scripts: Vec<Vec<MockModelAction>>,
    /// Each model call's headers and body.
    pub calls: Vec<(HeaderMap, String)>,
    pub paths: Vec<String>,
    pub requests: Vec<RecordedModelRequest>,
    /// The owner's subscription. When set, the vendors' hosts accept only this access token.
    pub tokens: Option<MockOAuthTokens>,
    /// A text and an error message. Each model call whose body contains the text gets a 400.
    pub rejection: Option<(&'static str, &'static str)>,
}

impl MockModelState {
    /// Records the request, and returns whether the credential is valid for the requested host.
    fn record_and_authorize_request(&mut self, head: &Parts) -> bool {
        let host = head.headers.get("host").and_then(|host| host.to_str().ok());
        let host = host.unwrap_or_default().trim_end_matches(":443");
        let expected = self
            .tokens
            .as_ref()
            .map_or(MODEL_KEY, |tokens| &tokens.access_token);
        let is_authorized = !VENDOR_HOSTS.contains(&host)
            || vendor::has_expected_credential_header(&head.headers, expected);
        self.requests.push(RecordedModelRequest {
            host: host.into(),
            target: head.uri.to_string(),
            is_authorized,
        });
        is_authorized
    }
}

/// The request parser and the response builder of one API.
struct ModelApiDialect {
    /// Returns the user's texts, oldest first, with `None` for each tool result.
    parse_history: fn(&Value) -> Vec<Option<String>>,
    /// Returns the content events of a reply, and the terminating events.
    build_events: fn(&MockModelAction) -> [Vec<Value>; 2],
}

pub struct MockModel {
    pub state: Arc<WaitableMutex<MockModelState>>,
    pub server: TestHttpServer,
    /// The TLS server and the proxy of [`SimulatedRoomPool::start_mock_vendor_https_proxy`].
    vendor_servers: OnceLock<[TestHttpServer; 2]>,
}

impl MockModel {
    pub fn start() -> Self {
        let state = Arc::<WaitableMutex<MockModelState>>::default();
        Self {
            server: TestHttpServer::start(build_mock_model_router(&state), None),
            state,
            vendor_servers: OnceLock::new(),
        }
    }

    /// Starts a TLS server that shares this mock's state.
    pub fn start_tls_server(&self, ca: &TestCa) -> TestHttpServer {
        TestHttpServer::start(build_mock_model_router(&self.state), Some(ca))
    }

    /// Registers `actions`, and returns the marker that a prompt must contain to select the script.
    pub fn register_model_script(&self, actions: &[MockModelAction]) -> String {
        self.state.with_lock(|state| {
            state.scripts.push(actions.into());
            format!("{SCRIPT_PREFIX}{}-", state.scripts.len() - 1)
        })
    }

    pub fn count_model_calls(&self) -> usize {
        self.state.with_lock(|state| state.calls.len())
    }

    /// Whether the headers or the body of any call contained `text`.
    pub fn has_received_text(&self, text: &str) -> bool {
        self.state.with_lock(|state| {
            state
                .calls
                .iter()
                .any(|(headers, body)| body.contains(text) || format!("{headers:?}").contains(text))
        })
    }
}

fn build_mock_model_router(state: &Arc<WaitableMutex<MockModelState>>) -> Router {
    Router::new()
        .fallback(handle_mock_model_request)
        .with_state(state.clone())
}

async fn handle_mock_model_request(
    extract::State(state): extract::State<Arc<WaitableMutex<MockModelState>>>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    // Codex compresses request bodies when using a ChatGPT credential.
    let decompressed = ruzstd::decoding::StreamingDecoder::new(&bytes[..])
        .ok()
        .and_then(|decoder| std::io::read_to_string(decoder).ok());
    let text = decompressed.unwrap_or_else(|| String::from_utf8_lossy(&bytes).into());
    let path = head.uri.path();
    let body = serde_json::from_str::<Value>(&text).unwrap_or_default();
    if path.ends_with("/token") {
        return state
            .with_lock(|state| state.tokens.as_mut()?.handle_oauth_refresh_request(&text))
            .map_or_else(
                || build_error_response(400),
                |new_tokens| Json(new_tokens).into_response(),
            );
    }
    if !state.with_lock(|state| state.record_and_authorize_request(&head)) {
        return build_error_response(401);
    }
    if let Some(response) = vendor::serve_mock_vendor_account_route(path, &head.headers) {
        return response;
    }
    // With a Google credential, each Gemini request and response is wrapped in an outer object.
    let is_wrapped = path.contains("/v1internal:");
    let body = if is_wrapped {
        body["request"].clone()
    } else {
        body
    };
    let dialect = match path.rsplit(['/', ':']).next().unwrap_or_default() {
        _ if body.is_null() => return build_error_response(404),
        "messages" => anthropic::DIALECT,
        "completions" => chat::DIALECT,
        "responses" => openai::DIALECT,
        "streamGenerateContent" | "generateContent" => gemini::DIALECT,
        _ => return build_error_response(404),
    };
    let rejection = state.with_lock(|state| state.rejection);
    if let Some((_, message)) = rejection.filter(|(trigger, _)| text.contains(trigger)) {
        return build_error_with_message(400, message);
    }
    let action = state.with_lock(|state| {
        state.calls.push((head.headers.clone(), text));
        state.paths.push(path.into());
        select_next_scripted_action(&state.scripts, &body, (dialect.parse_history)(&body))
    });
    let action = match action {
        _ if to_content_blocks(&body["input"])
            .iter()
            .any(|item| item["type"] == "compaction_trigger") =>
        {
            MockModelAction::CallTool("compaction".into(), Value::Null)
        }
        MockModelAction::RunShell(command) if is_goose_adapter_request(&body) => {
            MockModelAction::CallTool("shell".into(), json!({"command": command}))
        }
        MockModelAction::WriteFile(path, text) if is_goose_adapter_request(&body) => {
            MockModelAction::CallTool("write".into(), json!({"path": path, "content": text}))
        }
        other => other,
    };
    let wrap = |event: Value| {
        if is_wrapped {
            json!({"response": event})
        } else {
            event
        }
    };
    let [events, final_events] = (dialect.build_events)(&action)
        .map(|events| events.into_iter().map(wrap).collect::<Vec<_>>());
    let format_event = |event: Value| {
        let data = event.as_str().map_or_else(|| event.to_string(), Into::into);
        Ok::<_, Infallible>(format!(
            "{}data: {data}\n\n",
            event["type"]
                .as_str()
                .map(|name| format!("event: {name}\n"))
                .unwrap_or_default()
        ))
    };
    let remaining_events = match action {
        MockModelAction::FailWithStatus(status) => return build_error_response(status),
        _ if path.ends_with(":generateContent") => return Json(&events[0]).into_response(),
        MockModelAction::SendTextAndStall(_) | MockModelAction::SendThoughtAndStall(_) => {
            stream::pending().boxed()
        }
        _ => stream::iter(final_events).boxed(),
    };
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(
            stream::iter(events)
                .chain(remaining_events)
                .map(format_event),
        ),
    )
        .into_response()
}

/// Goose uses Anthropic's API, with different tool names.
fn is_goose_adapter_request(body: &Value) -> bool {
    body["system"].to_string().contains("called goose")
}

fn select_next_scripted_action(
    scripts: &[Vec<MockModelAction>],
    body: &Value,
    history: Vec<Option<String>>,
) -> MockModelAction {
    // Claude and Codex generate each session's title with a separate call that quotes the prompt.
    if ["output_config", "text"]
        .iter()
        .any(|field| body[field]["format"]["schema"]["required"] == json!(["title"]))
    {
        return MockModelAction::SendText(r#"{"title":"A test"}"#.into());
    }
    let find_script = |entry: &Option<String>| {
        scripts.get(
            entry
                .as_ref()?
                .rsplit_once(SCRIPT_PREFIX)?
                .1
                .split_once('-')?
                .0
                .parse::<usize>()
                .ok()?,
        )
    };
    let Some(prompt_index) = history
        .iter()
        .rposition(|entry| find_script(entry).is_some())
    else {
        return MockModelAction::SendText("Hello from the mock model.".into());
    };
    let tool_result_count = history[prompt_index..]
        .iter()
        .filter(|entry| entry.is_none())
        .count();
    find_script(&history[prompt_index])
        .and_then(|actions| actions.get(tool_result_count))
        .cloned()
        .unwrap_or_else(|| MockModelAction::SendText("Finished.".into()))
}

fn build_error_response(status: u16) -> Response {
    build_error_with_message(status, "The mock refuses")
}

fn build_error_with_message(status: u16, message: &str) -> Response {
    let kind = match status {
        401 => "authentication_error",
        _ => "invalid_request_error",
    };
    let error = json!({
        "type": "error",
        "error": {"type": kind, "code": status, "message": message},
    });
    (StatusCode::from_u16(status).unwrap(), Json(error)).into_response()
}

/// Returns the elements of an array, or a plain string as one text block.
fn to_content_blocks(value: &Value) -> Vec<Value> {
    value
        .as_array()
        .cloned()
        .unwrap_or_else(|| vec![json!({"text": value})])
}

fn get_block_text(block: &Value) -> String {
    block["text"].as_str().unwrap_or_default().into()
}

fn generate_id(prefix: &str) -> String {
    format!("{prefix}_{}", hex::encode(rand::random::<[u8; 8]>()))
}
