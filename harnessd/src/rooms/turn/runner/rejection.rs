//! Passes the owner's reason for a rejection to the agent.
//!
//! ACP's rejection has no text. Only some adapters take a message mid-turn, and Claude defers such
//! a message until the model has finished. The runner therefore cancels the prompt, and sends the
//! reason as a further prompt of the same turn.

use serde_json::{json, value::RawValue};

use super::TurnRunner;
use crate::{acp::AcpRequestId, rooms::turn::prompt, util::jsonrpc};

impl TurnRunner<'_> {
    /// Cancels the prompt if a rejection reason awaits delivery.
    pub(super) fn interrupt_prompt_for_rejection(&mut self) {
        if self.permissions.rejection_message.is_some() {
            let connection = &mut self.adapter.connection;
            connection.send_session_cancel(&self.session_id);
            self.permissions
                .withdraw_all_tool_call_proposals(connection);
        }
    }

    /// Sends the rejection reason, if any, after the `response` to the interrupted prompt.
    pub(super) fn send_rejection_prompt(&mut self, response: &RawValue) -> Option<AcpRequestId> {
        let is_running = self.pending_stop.is_none();
        let message = self.permissions.rejection_message.take_if(|_| is_running)?;
        if let Ok(response) = jsonrpc::decode_jsonrpc_payload(response) {
            self.add_reported_token_usage(&response);
        }
        self.record_unfinished_tool_calls();
        self.tools = Default::default();
        self.reply.end_current_reply_message();
        let tag = self.adapter.spec.source.get_prompt_wrapper_tag();
        let text = prompt::wrap_prompt_text_in_tag(tag, &self.job.turn, None, &message);
        let block = prompt::build_acp_text_block(text);
        let params = json!({"sessionId": self.session_id, "prompt": [block]});
        Some(
            self.adapter
                .connection
                .send_request("session/prompt", params),
        )
    }
}
