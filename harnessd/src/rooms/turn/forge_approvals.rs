//! Makes the owner decide each changing forge call exactly once.
//!
//! The gateway asks the turn about every such call. If the owner has approved the adapter's own
//! request for the same arguments, that approval is used. Otherwise the gateway's request becomes
//! the proposal, and the adapter's report of the call needs no approval.

use std::{collections::VecDeque, future::pending, sync::Arc};

use harness_proto::names::AdapterKind;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::{
    acp::messages::SessionUpdatePayload,
    domain::{
        history::HistoryEventScope, ids, policy::AcpToolKind, pull_request::PullRequestRequester,
        turn::Turn,
    },
    forge::{ForgeApprovalRequest, ForgeTool, ForgeTurn, ForgeTurnSender, SERVER_NAME},
    rooms::turn::tools::{ToolCallApprovalState, ToolCallTracker, TrackedToolCall},
    secrets::Redactor,
};

/// The maximum number of reported calls, and of unused approvals, that are kept.
const MAX_TRACKED_CALLS: usize = 64;

/// The forge calls of one turn. Dropping this value ends the turn for the forge tools.
#[derive(Default)]
pub struct ForgeCallApprovals {
    adapter: AdapterKind,
    /// `None` if the scope has no forge tools.
    requests: Option<mpsc::Receiver<ForgeApprovalRequest>>,
    /// The id and tool of each changing call that the adapter has reported, and that is undecided.
    reported_calls: VecDeque<(String, ForgeTool)>,
    /// The tool of each approved call, and the input that the owner was shown.
    approved_calls: VecDeque<(ForgeTool, Value)>,
}

impl ForgeCallApprovals {
    /// Announces `turn` to the forge tools behind `turns`.
    pub fn new(
        turns: Option<&ForgeTurnSender>,
        adapter: AdapterKind,
        origin: &HistoryEventScope,
        turn: &Turn,
    ) -> Self {
        let requests = turns.map(|turns| {
            let (sender, receiver) = mpsc::channel(1);
            let requester = PullRequestRequester::from_turn(turn);
            turns.send_replace(Some(Arc::new(ForgeTurn::new(
                origin.clone(),
                requester,
                sender,
            ))));
            receiver
        });
        Self {
            requests,
            adapter,
            ..Self::default()
        }
    }

    /// Notes the forge call in `update`, if any, and gives a reading call a read-only kind.
    pub fn classify_tool_call(&mut self, update: &mut SessionUpdatePayload) {
        // The title of a shell call or an edit is text that the model chose.
        let is_mcp_call = update.tool_kind == Some(AcpToolKind::Other)
            || update.meta["is_mcp_tool_call"] == true
            || update.tool_kind.is_none() && update.meta["goose"].is_object();
        let name = match self.adapter {
            // Gemini builds the title from the arguments, and starts the id with the tool's name.
            AdapterKind::Gemini => update
                .tool_call_id
                .as_deref()
                .and_then(|id| id.split("__").next()),
            _ => update.title.as_deref(),
        };
        match name
            .filter(|_| is_mcp_call && self.requests.is_some())
            .and_then(ForgeTool::from_call_title)
            .zip(update.tool_call_id.clone())
        {
            Some((tool, _)) if tool.is_read_only() => update.tool_kind = Some(AcpToolKind::Fetch),
            Some((tool, id)) => {
                self.reported_calls.retain(|(other_id, _)| *other_id != id);
                self.reported_calls.truncate(MAX_TRACKED_CALLS - 1);
                self.reported_calls.push_front((id, tool));
            }
            None => {}
        }
    }

    /// Leaves the decision on `call` to the gateway, if `call` is a forge call whose arguments the
    /// adapter does not show.
    pub fn defer_call_without_arguments(&self, call: &mut TrackedToolCall) {
        let is_forge_call = self.reported_calls.iter().any(|(id, _)| *id == call.id);
        if is_forge_call && parse_shown_input(call).is_none() {
            call.kind = Some(AcpToolKind::Fetch);
        }
    }

    /// Stores the input of each newly approved call, before the adapter can change that input.
    pub fn record_approved_calls(&mut self, calls: &mut ToolCallTracker) {
        self.reported_calls.retain(|(id, tool)| {
            let call = calls.get_mut(id).filter(|call| {
                call.approval == ToolCallApprovalState::Granted
                    && call.kind != Some(AcpToolKind::Fetch)
            });
            let Some(call) = call else { return true };
            if let Some(input) = parse_shown_input(call) {
                self.approved_calls.truncate(MAX_TRACKED_CALLS - 1);
                self.approved_calls.push_front((*tool, input));
            }
            false
        });
    }

    /// Waits for the gateway's next request. Cancel-safe.
    pub async fn receive_request(&mut self) -> ForgeApprovalRequest {
        match async { self.requests.as_mut()?.recv().await }.await {
            Some(request) => request,
            None => pending().await,
        }
    }

    /// Answers `request` from an earlier approval. Otherwise returns the call to propose.
    pub fn resolve_request(
        &mut self,
        request: &ForgeApprovalRequest,
        calls: &mut ToolCallTracker,
    ) -> Option<SessionUpdatePayload> {
        // Codex wraps the arguments, together with the names of the server and the tool.
        let index = self.approved_calls.iter().position(|(tool, input)| {
            *tool == request.tool && [input, &input["arguments"]].contains(&&request.arguments)
        });
        if index
            .and_then(|index| self.approved_calls.remove(index))
            .is_some()
        {
            request.response.try_send(true).ok();
            return None;
        }
        for (id, _) in self
            .reported_calls
            .iter()
            .filter(|(_, tool)| *tool == request.tool)
        {
            if let Some(call) = calls.get_mut(id)
                && call.approval != ToolCallApprovalState::Requested
            {
                call.kind = Some(AcpToolKind::Fetch);
            }
        }
        Some(SessionUpdatePayload {
            tool_call_id: Some(format!("{SERVER_NAME}-{}", ids::generate_short_id())),
            title: Some(format!("{SERVER_NAME}: {}", request.tool)),
            tool_kind: Some(AcpToolKind::Other),
            raw_input: request.arguments.clone(),
            ..SessionUpdatePayload::default()
        })
    }
}

/// Returns the JSON object that a proposal of `call` shows, if the proposal shows one.
fn parse_shown_input(call: &TrackedToolCall) -> Option<Value> {
    let detail = call.format_tool_call_detail(&Redactor::default());
    serde_json::from_str(&detail).ok().filter(Value::is_object)
}
