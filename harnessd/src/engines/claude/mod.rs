//! Translates ACP to Claude Code's `stream-json` protocol. Each session has one process.

mod launch;
mod tools;
mod turn;

use std::{collections::BTreeMap, path::PathBuf};

use serde_json::{Value, json};
use tools::TaskList;
use turn::ClaudeTurn;

use super::protocol::{
    self, ClientRequest, EngineAction, EngineOutput, EngineTranslator, ProcessId, PromptParams,
    SessionParams, get_text, iter_items,
};
use crate::util::jsonrpc::{JsonRpcError, JsonRpcId};

const INITIALIZE_REQUEST_ID: &str = "initialize";

#[derive(Default)]
pub struct ClaudeTranslator {
    sessions: BTreeMap<ProcessId, ClaudeSession>,
    process_count: ProcessId,
    /// The exit code of an open session's process. The engine exits once no turn is running.
    unexpected_exit_code: Option<u8>,
}

struct ClaudeSession {
    id: String,
    directory: PathBuf,
    is_resumed: bool,
    state: SessionState,
    tasks: TaskList,
    has_reported_mcp_failures: bool,
}

enum SessionState {
    /// Holds the id of the request that opens the session.
    Opening(JsonRpcId),
    Idle,
    Running(Box<ClaudeTurn>),
}

impl EngineTranslator for ClaudeTranslator {
    fn handle_client_request(
        &mut self,
        id: &JsonRpcId,
        request: ClientRequest,
        output: &mut EngineOutput,
    ) -> Result<(), JsonRpcError> {
        match request {
            ClientRequest::Initialize => output.send_capabilities(id),
            ClientRequest::OpenSession(params) => self.open_session(id, params, output)?,
            ClientRequest::CloseSession(reference) => {
                self.close_session(&reference.session_id, output);
                output.send_response(id, Ok(json!({})));
            }
            ClientRequest::Prompt(PromptParams { session_id, prompt }) => {
                let (process, session) = self
                    .find_session(&session_id)
                    .filter(|(_, session)| matches!(session.state, SessionState::Idle))
                    .ok_or_else(|| protocol::create_session_not_idle_error(&session_id))?;
                let directory = session.directory.clone();
                let mut turn = ClaudeTurn::new(id.clone(), process, session_id, directory);
                turn.send_user_message(prompt, output);
                session.state = SessionState::Running(turn.into());
            }
            ClientRequest::Steer(PromptParams { session_id, prompt }) => {
                let turn = self.find_running_turn(&session_id);
                let turn = turn.filter(|turn| !turn.is_cancelled());
                output.send_steer_response(id, turn.is_some());
                if let Some(turn) = turn {
                    turn.send_user_message(prompt, output);
                }
            }
            // Every process starts in this mode, also for a resumed session.
            ClientRequest::SetMode(mode) if mode.mode_id == launch::PERMISSION_MODE => {
                output.send_response(id, Ok(json!({})));
            }
            ClientRequest::SetMode(mode) => {
                let message = format!("The mode {} is not supported", mode.mode_id);
                return Err(protocol::create_invalid_params_error(message));
            }
        }
        Ok(())
    }

    fn cancel_turn(&mut self, session_id: &str, output: &mut EngineOutput) {
        if let Some(turn) = self.find_running_turn(session_id) {
            turn.send_interrupt(output);
        }
    }

    fn handle_process_message(
        &mut self,
        process: ProcessId,
        message: Value,
        output: &mut EngineOutput,
    ) {
        let Some(session) = self.sessions.get_mut(&process) else {
            return;
        };
        match (get_text(&message["type"]), &mut session.state) {
            ("control_request", SessionState::Running(turn))
                if turn.can_forward_request(&message["request"]) =>
            {
                turn.forward_permission_request(&message, output);
            }
            ("control_request", _) => {
                let response = json!({
                    "subtype": "error",
                    "request_id": message["request_id"],
                    "error": "The client refused this request",
                });
                let refusal = json!({"type": "control_response", "response": response});
                output.send_to_process(process, refusal);
            }
            ("control_cancel_request", _) => {
                output.withdraw_permission_request(process, &message["request_id"]);
            }
            ("control_response", SessionState::Opening(request_id))
                if message["response"]["request_id"] == INITIALIZE_REQUEST_ID =>
            {
                if message["response"]["subtype"] == "success" {
                    output.send_response(request_id, Ok(json!({"sessionId": session.id})));
                    session.state = SessionState::Idle;
                } else {
                    self.fail_opening(process, get_text(&message["response"]["error"]), output);
                }
            }
            ("result", SessionState::Opening(_)) => {
                self.fail_opening(process, &turn::format_result_error(&message), output);
            }
            ("system", _) if message["subtype"] == "init" => {
                session.report_mcp_failures(&message["mcp_servers"], output);
            }
            (_, SessionState::Running(turn)) => {
                let is_finished = turn.handle_turn_message(&message, &mut session.tasks, output);
                if is_finished {
                    session.state = SessionState::Idle;
                    self.exit_if_process_was_lost(output);
                }
            }
            _ => {}
        }
    }

    fn handle_process_exit(
        &mut self,
        process: ProcessId,
        exit_code: u8,
        output: &mut EngineOutput,
    ) {
        let Some(session) = self.sessions.get(&process) else {
            return;
        };
        match session.state {
            // The transcript may be the cause, and the daemon can still open a new session.
            SessionState::Opening(_) if session.is_resumed => {
                let cause = format!("Claude Code exited with status {exit_code}");
                self.fail_opening(process, &cause, output);
            }
            SessionState::Opening(_) | SessionState::Running(_) => {
                output.actions.push(EngineAction::Exit(exit_code));
            }
            SessionState::Idle => {
                self.unexpected_exit_code = Some(exit_code);
                self.exit_if_process_was_lost(output);
            }
        }
    }
}

impl ClaudeTranslator {
    fn open_session(
        &mut self,
        request_id: &JsonRpcId,
        params: SessionParams,
        output: &mut EngineOutput,
    ) -> Result<(), JsonRpcError> {
        let id = params
            .session_id
            .clone()
            .unwrap_or_else(turn::generate_uuid);
        let arguments = launch::build_arguments(&id, &params)?;
        self.close_session(&id, output);
        self.process_count += 1;
        let process = self.process_count;
        output.actions.push(EngineAction::Spawn {
            process,
            arguments,
            env: launch::ENVIRONMENT,
            directory: Some(params.cwd.clone()),
        });
        let request = json!({
            "type": "control_request",
            "request_id": INITIALIZE_REQUEST_ID,
            "request": launch::build_initialize_request(&params),
        });
        output.send_to_process(process, request);
        let session = ClaudeSession {
            id,
            directory: params.cwd,
            is_resumed: params.session_id.is_some(),
            state: SessionState::Opening(request_id.clone()),
            tasks: TaskList::default(),
            has_reported_mcp_failures: false,
        };
        self.sessions.insert(process, session);
        Ok(())
    }

    fn fail_opening(&mut self, process: ProcessId, cause: &str, output: &mut EngineOutput) {
        let state = self.sessions.remove(&process).map(|session| session.state);
        if let Some(SessionState::Opening(request_id)) = state {
            output.send_response(&request_id, Err(protocol::create_internal_error(cause)));
        }
        output.actions.push(EngineAction::CloseInput(process));
    }

    fn close_session(&mut self, session_id: &str, output: &mut EngineOutput) {
        if let Some((process, _)) = self.find_session(session_id) {
            self.sessions.remove(&process);
            output.actions.push(EngineAction::CloseInput(process));
        }
    }

    fn find_session(&mut self, session_id: &str) -> Option<(ProcessId, &mut ClaudeSession)> {
        let mut sessions = self.sessions.iter_mut();
        let (process, session) = sessions.find(|(_, session)| session.id == session_id)?;
        Some((*process, session))
    }

    fn find_running_turn(&mut self, session_id: &str) -> Option<&mut ClaudeTurn> {
        match &mut self.find_session(session_id)?.1.state {
            SessionState::Running(turn) => Some(turn),
            _ => None,
        }
    }

    fn exit_if_process_was_lost(&self, output: &mut EngineOutput) {
        let is_running =
            |session: &ClaudeSession| matches!(session.state, SessionState::Running(_));
        if let Some(exit_code) = self.unexpected_exit_code
            && !self.sessions.values().any(is_running)
        {
            output.actions.push(EngineAction::Exit(exit_code));
        }
    }
}

impl ClaudeSession {
    /// Claude Code lists `servers` at the start of every turn. Only the first list is reported.
    fn report_mcp_failures(&mut self, servers: &Value, output: &mut EngineOutput) {
        if std::mem::replace(&mut self.has_reported_mcp_failures, true) {
            return;
        }
        for server in iter_items(servers) {
            let cause = match get_text(&server["status"]) {
                "failed" => server["error"].as_str(),
                "needs-auth" => Some("The server requires authentication."),
                _ => continue,
            };
            let title = protocol::format_mcp_failure_title(get_text(&server["name"]));
            output.send_warning(&self.id, &title, cause);
        }
    }
}
