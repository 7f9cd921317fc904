//! Handles the gateway's request for the owner's approval of a forge call.

use super::TurnRunner;
use crate::{
    forge::ForgeApprovalRequest,
    rooms::turn::{permissions::ToolPermissionRequest, tools::ToolCallTracker},
};

impl TurnRunner<'_> {
    pub(super) async fn handle_forge_approval_request(&mut self, request: ForgeApprovalRequest) {
        if self.pending_stop.is_some() {
            return;
        }
        self.is_repeatable = false;
        let Some(call) = self.forge_calls.resolve_request(&request, &mut self.tools) else {
            return;
        };
        // The adapter never reports the end of this call, so the turn's tracker must not have it.
        let mut tracker = ToolCallTracker::default();
        let tool = tracker.merge_tool_call_update(call, self.reply.redactor());
        let connection = &mut self.adapter.connection;
        let (id, options) = connection.register_local_permission_request(request.response);
        let request = ToolPermissionRequest::new(id, &options);
        self.permissions
            .handle_tool_permission_request(request, tool, connection, &mut self.reply)
            .await;
    }
}
