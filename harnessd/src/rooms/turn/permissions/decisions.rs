//! Resolves a waiting call: by the owner's decision, by a timeout, or by withdrawal.

use futures_util::future::select_all;
use harness_proto::names::EventKind;
use tokio::time::Instant;

use super::{ToolCallAwaitingApproval, ToolPermissionHandler};
use crate::{
    acp::{AcpConnection, messages::CancelRequestParams},
    domain::proposal::ProposalDecision,
    rooms::turn::{
        reply::ReplyBuffer,
        tools::{ToolCallApprovalState, ToolCallTracker},
    },
};

impl ToolPermissionHandler<'_> {
    /// Waits for the next resolved proposal. The decision is `None` after a withdrawal.
    /// Cancel-safe. Panics if no call is waiting.
    pub async fn wait_for_next_approval_decision(
        &mut self,
    ) -> (ToolCallAwaitingApproval, Option<ProposalDecision>) {
        if self.is_turn_approved && !self.is_prompt_isolation {
            return (
                self.waiting_calls.remove(0),
                Some(ProposalDecision::Approve),
            );
        }
        let decisions = self
            .waiting_calls
            .iter_mut()
            .map(|call| Box::pin(call.pending.wait_for_decision()));
        let (decision, index, _) = select_all(decisions).await;
        self.last_decision_time = Instant::now();
        (self.waiting_calls.remove(index), decision)
    }

    pub fn apply_approval_decision(
        &mut self,
        (call, owner_decision): (ToolCallAwaitingApproval, Option<ProposalDecision>),
        tools: &mut ToolCallTracker,
        connection: &mut AcpConnection,
        reply: &mut ReplyBuffer,
    ) {
        let is_allowed = owner_decision
            .as_ref()
            .is_some_and(ProposalDecision::is_approval);
        if is_allowed && let Some(tool) = tools.get_mut(&call.tool_id) {
            tool.approval = ToolCallApprovalState::Granted;
        }
        let reason = match owner_decision {
            Some(_) => "by the owner",
            None => "because the approval request was withdrawn",
        };
        let (request, summary) = (&call.request, &call.summary);
        self.send_permission_response(request, summary, is_allowed, reason, connection, reply);
        match (owner_decision, call.command_digest) {
            (Some(ProposalDecision::ApproveTurn), _) => self.is_turn_approved = true,
            (Some(ProposalDecision::ApproveAlways), Some(digest)) => {
                self.rules.approve_command_for_conversation(digest);
            }
            (
                Some(ProposalDecision::Reject {
                    reason: Some(reason),
                }),
                _,
            ) => {
                self.record_decision(&format!("the owner's reason: {reason}"));
                self.rejection_message = Some(format!(
                    "The owner rejected this tool call, which did not run: {}\n\nThe owner's \
                     reason: {reason}\n\nContinue with the request, and follow that reason.",
                    summary.for_chat
                ));
            }
            _ => {}
        }
    }

    /// Returns the time at which the oldest waiting call times out.
    pub fn get_approval_deadline(&self) -> Option<Instant> {
        self.waiting_calls.iter().map(|call| call.deadline).min()
    }

    /// Withdraws all proposals after a timeout, and sends no response: Claude and Codex report a
    /// cancellation to the model as a person's decision. The adapter must then be killed.
    pub fn expire_all_tool_call_proposals(&mut self) {
        let mut notice =
            "The previous turn ended because a request for the owner's approval timed \
                          out. Nobody made a decision, and you may request these calls again. \
                          None of these calls ran:"
                .to_owned();
        for call in std::mem::take(&mut self.waiting_calls) {
            self.record_decision(&format!("timed out: {}", call.summary.for_owner));
            notice.extend(["\n- ", &call.summary.for_chat]);
        }
        self.enqueue_agent_notice(&notice);
    }

    /// Keeps an undelivered rejection reason for the next turn.
    pub fn defer_rejection_message(&mut self) {
        if let Some(message) = self.rejection_message.take() {
            self.enqueue_agent_notice(&message);
        }
    }

    /// Withdraws all proposals, because the prompt is ending.
    pub fn withdraw_all_tool_call_proposals(&mut self, connection: &mut AcpConnection) {
        let decision = match self.rejection_message {
            Some(_) => "withdrawn because the owner rejected another call",
            None => "rejected because the turn ended",
        };
        for call in std::mem::take(&mut self.waiting_calls) {
            self.withdraw_tool_call_proposal(call, decision, connection);
        }
    }

    /// Withdraws the proposal of the permission request that the adapter has cancelled.
    pub fn handle_permission_request_cancellation(
        &mut self,
        cancel: &CancelRequestParams,
        connection: &mut AcpConnection,
    ) {
        let is_cancelled =
            |call: &ToolCallAwaitingApproval| cancel.matches_request_id(&call.request.id);
        if let Some(index) = self.waiting_calls.iter().position(is_cancelled) {
            let call = self.waiting_calls.remove(index);
            self.last_decision_time = Instant::now();
            self.withdraw_tool_call_proposal(call, "withdrawn by the adapter", connection);
        }
    }

    fn withdraw_tool_call_proposal(
        &self,
        call: ToolCallAwaitingApproval,
        decision: &str,
        connection: &mut AcpConnection,
    ) {
        connection.respond_to_permission(&call.request.id, None);
        self.record_decision(&format!("{decision}: {}", call.summary.for_owner));
    }

    pub(super) fn record_decision(&self, detail: &str) {
        self.services
            .journal
            .record_history_event(self.origin, EventKind::Decision, detail);
    }

    fn enqueue_agent_notice(&self, text: &str) {
        self.services
            .journal
            .enqueue_agent_notice(&self.spec.agent, self.spec.get_scope(), text);
    }
}
