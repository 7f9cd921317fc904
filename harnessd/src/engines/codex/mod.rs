//! Translates ACP to the JSON-RPC protocol of `codex app-server`. One process serves all sessions,
//! and a session's id is the id of a Codex thread.

mod approvals;
mod config;
mod items;
mod turn;

use std::collections::BTreeMap;

use config::CodexSettings;
use harness_proto::VERSION;
use serde_json::{Value, json};
use turn::CodexTurn;

use super::protocol::{
    self, ClientRequest, EngineAction, EngineOutput, EngineTranslator, ProcessId, PromptBlock,
    PromptParams, SessionParams, get_text,
};
use crate::util::jsonrpc::{self, JsonRpcError, JsonRpcId};

const SERVER_PROCESS: ProcessId = 0;
/// Frequent notifications that have no use for the daemon.
const UNUSED_NOTIFICATIONS: [&str; 2] = ["item/commandExecution/outputDelta", "turn/diff/updated"];
/// The maximum number of warnings that are kept until the next turn. Further ones are dropped.
const MAX_DEFERRED_WARNINGS: usize = 32;

pub struct CodexTranslator {
    settings: CodexSettings,
    sessions: BTreeMap<String, CodexSession>,
    pending_requests: BTreeMap<u64, PendingRequest>,
    request_count: u64,
    /// Whether the account is an API key, for which reasoning summaries can be refused.
    is_api_key_account: bool,
    /// The titles and descriptions of the warnings that arrived outside a turn.
    deferred_warnings: Vec<(String, Option<String>)>,
}

#[derive(Default)]
struct CodexSession {
    has_reasoning_summary: bool,
    /// The thread's cumulative token counts, as last reported.
    total_usage: Value,
    turn: Option<CodexTurn>,
}

/// The purpose of a request to Codex, with the id of the ACP request that awaits the response.
enum PendingRequest {
    Initialize(JsonRpcId),
    ReadAccount(JsonRpcId, SessionParams),
    ReadConfig(JsonRpcId, SessionParams),
    OpenThread(JsonRpcId),
    /// Holds the session's id.
    StartTurn(String),
    Steer(JsonRpcId),
    Unobserved,
}

impl EngineTranslator for CodexTranslator {
    fn handle_client_request(
        &mut self,
        id: &JsonRpcId,
        request: ClientRequest,
        output: &mut EngineOutput,
    ) -> Result<(), JsonRpcError> {
        match request {
            ClientRequest::Initialize => self.start_server(id, output),
            ClientRequest::OpenSession(params) => {
                let pending = PendingRequest::ReadAccount(id.clone(), params);
                self.send_request(
                    "account/read",
                    json!({"refreshToken": false}),
                    pending,
                    output,
                );
            }
            ClientRequest::CloseSession(reference) => {
                self.sessions.remove(&reference.session_id);
                for method in ["thread/backgroundTerminals/clean", "thread/unsubscribe"] {
                    let params = json!({"threadId": reference.session_id});
                    self.send_request(method, params, PendingRequest::Unobserved, output);
                }
                output.send_response(id, Ok(json!({})));
            }
            ClientRequest::Prompt(params) => self.start_turn(id, params, output)?,
            ClientRequest::Steer(PromptParams { session_id, prompt }) => {
                match self
                    .find_turn(&session_id)
                    .filter(|turn| !turn.is_cancelled)
                {
                    Some(turn) => turn.unsent_steers.push((id.clone(), prompt)),
                    None => output.send_steer_response(id, false),
                }
                self.send_turn_controls(&session_id, output);
            }
            ClientRequest::SetMode(_) => {
                return Err(protocol::create_invalid_params_error(
                    "The mode cannot change",
                ));
            }
        }
        Ok(())
    }

    fn cancel_turn(&mut self, session_id: &str, output: &mut EngineOutput) {
        if let Some(turn) = self.find_turn(session_id) {
            turn.is_cancelled = true;
            self.send_turn_controls(session_id, output);
        }
    }

    fn handle_process_message(&mut self, _: ProcessId, message: Value, output: &mut EngineOutput) {
        let (id, params) = (&message["id"], &message["params"]);
        match message["method"].as_str() {
            Some(method) if id.is_null() => self.handle_notification(method, params, output),
            Some(method) => {
                let turn = self.find_turn_for_thread(params);
                let is_handled = turn.is_some_and(|turn| {
                    approvals::forward_approval_request(turn, id, method, params, output)
                });
                if !is_handled {
                    let error = json!({
                        "code": jsonrpc::METHOD_NOT_FOUND,
                        "message": "The client refused this request",
                    });
                    output.send_to_process(SERVER_PROCESS, json!({"id": id, "error": error}));
                }
            }
            None => {
                if let Some(pending) = id.as_u64().and_then(|id| self.pending_requests.remove(&id))
                {
                    let result = match &message["error"] {
                        Value::Null => Ok(&message["result"]),
                        error => Err(protocol::create_internal_error(get_text(&error["message"]))),
                    };
                    self.handle_response(pending, result, output);
                }
            }
        }
    }

    fn handle_process_exit(&mut self, _: ProcessId, exit_code: u8, output: &mut EngineOutput) {
        output.actions.push(EngineAction::Exit(exit_code));
    }
}

impl CodexTranslator {
    /// `mode` and `overrides_json` are the values of `INITIAL_AGENT_MODE` and `CODEX_CONFIG`.
    pub fn new(mode: &str, overrides_json: &str) -> Self {
        Self {
            settings: CodexSettings::new(mode, overrides_json),
            sessions: BTreeMap::new(),
            pending_requests: BTreeMap::new(),
            request_count: 0,
            is_api_key_account: false,
            deferred_warnings: Vec::new(),
        }
    }

    fn start_server(&mut self, id: &JsonRpcId, output: &mut EngineOutput) {
        output.actions.push(EngineAction::Spawn {
            process: SERVER_PROCESS,
            arguments: vec!["app-server".into()],
            env: &[],
            directory: None,
        });
        let params = json!({
            "clientInfo": {"name": "harnessd", "version": VERSION},
            "capabilities": {
                "experimentalApi": true,
                "requestAttestation": false,
                "optOutNotificationMethods": UNUSED_NOTIFICATIONS,
            },
        });
        self.send_request(
            "initialize",
            params,
            PendingRequest::Initialize(id.clone()),
            output,
        );
    }

    fn send_request(
        &mut self,
        method: &str,
        params: Value,
        pending: PendingRequest,
        output: &mut EngineOutput,
    ) {
        self.request_count += 1;
        self.pending_requests.insert(self.request_count, pending);
        let mut request = json!({"id": self.request_count, "method": method});
        request["params"] = params;
        output.send_to_process(SERVER_PROCESS, request);
    }

    fn handle_response(
        &mut self,
        pending: PendingRequest,
        result: Result<&Value, JsonRpcError>,
        output: &mut EngineOutput,
    ) {
        match (pending, result) {
            (PendingRequest::Initialize(id), Ok(_)) => output.send_capabilities(&id),
            (PendingRequest::ReadAccount(id, _), Ok(result))
                if result["requiresOpenaiAuth"] == true
                    && result["account"].is_null()
                    && !self.settings.overrides_model_provider() =>
            {
                let error = protocol::create_auth_required_error();
                output.send_response(&id, Err(error));
            }
            (PendingRequest::ReadAccount(id, session), Ok(result)) => {
                self.is_api_key_account = result["account"]["type"] == "apiKey";
                if config::needs_effective_config(&session) {
                    let params = json!({"includeLayers": false, "cwd": session.cwd});
                    let pending = PendingRequest::ReadConfig(id, session);
                    self.send_request("config/read", params, pending, output);
                } else {
                    self.open_thread(id, &session, &Value::Null, output);
                }
            }
            (PendingRequest::ReadConfig(id, session), Ok(result)) => {
                self.open_thread(id, &session, &result["config"], output);
            }
            (PendingRequest::OpenThread(id), Ok(result)) => {
                let session_id = get_text(&result["thread"]["id"]);
                let session = CodexSession {
                    has_reasoning_summary: !self.is_api_key_account
                        && result["reasoningEffort"] != "none",
                    ..CodexSession::default()
                };
                self.sessions.insert(session_id.into(), session);
                output.send_response(&id, Ok(json!({"sessionId": session_id})));
            }
            (
                PendingRequest::Initialize(id)
                | PendingRequest::ReadAccount(id, _)
                | PendingRequest::ReadConfig(id, _)
                | PendingRequest::OpenThread(id),
                Err(error),
            ) => output.send_response(&id, Err(error)),
            (PendingRequest::StartTurn(session_id), Err(error)) => {
                self.finish_turn(&session_id, Err(error), output);
            }
            (PendingRequest::Steer(id), result) => output.send_steer_response(&id, result.is_ok()),
            (PendingRequest::StartTurn(_), Ok(_)) | (PendingRequest::Unobserved, _) => {}
        }
    }

    fn open_thread(
        &mut self,
        id: JsonRpcId,
        session: &SessionParams,
        effective_config: &Value,
        output: &mut EngineOutput,
    ) {
        let (method, params) = self
            .settings
            .build_thread_request(session, effective_config);
        self.send_request(method, params, PendingRequest::OpenThread(id), output);
    }

    fn start_turn(
        &mut self,
        id: &JsonRpcId,
        PromptParams { session_id, prompt }: PromptParams,
        output: &mut EngineOutput,
    ) -> Result<(), JsonRpcError> {
        let session = self.sessions.get_mut(&session_id);
        let session = session
            .filter(|session| session.turn.is_none())
            .ok_or_else(|| protocol::create_session_not_idle_error(&session_id))?;
        session.turn = Some(CodexTurn::new(id.clone(), session_id.clone()));
        for (title, description) in self.deferred_warnings.drain(..) {
            output.send_warning(&session_id, &title, description.as_deref());
        }
        let (method, mut params) = match &prompt[..] {
            [PromptBlock::Text { text }] if text == "/compact" => {
                ("thread/compact/start", json!({}))
            }
            _ => {
                let mut params = self.settings.build_turn_policy();
                params["input"] = items::convert_prompt_blocks(prompt);
                let has_summary = session.has_reasoning_summary;
                params["summary"] = if has_summary { "auto" } else { "none" }.into();
                ("turn/start", params)
            }
        };
        params["threadId"] = session_id.as_str().into();
        self.send_request(
            method,
            params,
            PendingRequest::StartTurn(session_id),
            output,
        );
        Ok(())
    }

    /// Sends the steering messages and the interrupt, which Codex accepts only for a started turn.
    fn send_turn_controls(&mut self, session_id: &str, output: &mut EngineOutput) {
        let Some(turn) = self.find_turn(session_id) else {
            return;
        };
        let Some(turn_id) = turn.id.clone() else {
            return;
        };
        if turn.is_cancelled {
            let params = json!({"threadId": session_id, "turnId": turn_id});
            return self.send_request("turn/interrupt", params, PendingRequest::Unobserved, output);
        }
        for (id, prompt) in std::mem::take(&mut turn.unsent_steers) {
            let mut params = json!({"threadId": session_id, "expectedTurnId": turn_id});
            params["input"] = items::convert_prompt_blocks(prompt);
            self.send_request("turn/steer", params, PendingRequest::Steer(id), output);
        }
    }

    fn handle_notification(&mut self, method: &str, params: &Value, output: &mut EngineOutput) {
        let thread_id = get_text(&params["threadId"]);
        let turn_id = params["turn"]["id"].as_str();
        match method {
            "turn/started" => {
                if let Some(turn) = self.find_turn(thread_id).filter(|turn| turn.id.is_none()) {
                    turn.id = turn_id.map(Into::into);
                    self.send_turn_controls(thread_id, output);
                }
            }
            "turn/completed" => {
                let is_current =
                    |turn: &mut CodexTurn| turn.id.is_none() || turn.id.as_deref() == turn_id;
                if self.find_turn(thread_id).is_some_and(is_current) {
                    let outcome = turn::classify_completed_turn(&params["turn"]);
                    self.finish_turn(thread_id, outcome, output);
                }
            }
            "thread/tokenUsage/updated" => {
                if let Some(session) = self.sessions.get_mut(thread_id) {
                    let usage = &params["tokenUsage"];
                    let previous =
                        std::mem::replace(&mut session.total_usage, usage["total"].clone());
                    if let Some(turn) = &mut session.turn {
                        turn.add_token_usage(params, &previous);
                    }
                }
            }
            "serverRequest/resolved" => {
                output.withdraw_permission_request(SERVER_PROCESS, &params["requestId"]);
            }
            "warning" => self.report_warning(get_text(&params["message"]), None, params, output),
            "configWarning" | "deprecationNotice" => {
                let details = params["details"].as_str();
                self.report_warning(get_text(&params["summary"]), details, params, output);
            }
            "mcpServer/startupStatus/updated" if params["status"] == "failed" => {
                let title = protocol::format_mcp_failure_title(get_text(&params["name"]));
                self.report_warning(&title, params["error"].as_str(), params, output);
            }
            _ => {
                if let Some(turn) = self.find_turn_for_thread(params) {
                    turn.handle_turn_notification(method, params, output);
                }
            }
        }
    }

    fn report_warning(
        &mut self,
        title: &str,
        description: Option<&str>,
        params: &Value,
        output: &mut EngineOutput,
    ) {
        if let Some(turn) = self.find_turn_for_thread(params) {
            output.send_warning(&turn.session_id, title, description);
        } else if self.deferred_warnings.len() < MAX_DEFERRED_WARNINGS {
            let warning = (title.into(), description.map(Into::into));
            self.deferred_warnings.push(warning);
        }
    }

    fn finish_turn(
        &mut self,
        session_id: &str,
        outcome: Result<&str, JsonRpcError>,
        output: &mut EngineOutput,
    ) {
        let session = self.sessions.get_mut(session_id);
        if let Some(turn) = session.and_then(|session| session.turn.take()) {
            turn.send_final_responses(outcome, output);
        }
    }

    fn find_turn(&mut self, session_id: &str) -> Option<&mut CodexTurn> {
        self.sessions.get_mut(session_id)?.turn.as_mut()
    }

    /// Returns the turn of the thread that `params` names. A thread that is no session is a
    /// subagent of the running turn, since the daemon runs one turn at a time.
    fn find_turn_for_thread(&mut self, params: &Value) -> Option<&mut CodexTurn> {
        let thread_id = get_text(&params["threadId"]);
        if self.sessions.contains_key(thread_id) {
            return self.find_turn(thread_id);
        }
        let mut sessions = self.sessions.values_mut();
        sessions.find_map(|session| session.turn.as_mut())
    }
}
