//! Handles the adapter's messages during a turn: text, tool calls and permission requests.

use harness_proto::{Error, names::EventKind};
use serde_json::json;
use tokio::time::Instant;

use super::TurnRunner;
use crate::{
    acp::{
        IncomingAcpMessage,
        messages::{SessionUpdateKind, SessionUpdatePayload, ToolCallStatus},
    },
    adapters,
    domain::turn::TurnEvent,
    rooms::{
        process::adapter::FatalAdapterError,
        turn::{
            files::{is_inline_image, links},
            permissions::ToolPermissionRequest,
            reply::MAX_REPLY_BYTES,
            tools::ToolCallApprovalState,
        },
    },
    secrets::Redactor,
    util::jsonrpc,
};

const MAX_DEFERRED_REQUESTS: usize = 64;

impl TurnRunner<'_> {
    /// Handles `incoming`, and then each deferred permission request whose call is now complete.
    pub(super) async fn handle_adapter_message(
        &mut self,
        incoming: IncomingAcpMessage,
    ) -> Result<(), FatalAdapterError> {
        let deferred_requests = std::mem::take(&mut self.deferred_requests);
        for message in std::iter::once(incoming).chain(deferred_requests) {
            if self.should_defer_request(&message) {
                self.deferred_requests.push(message);
            } else {
                self.dispatch_adapter_message(message).await?;
            }
        }
        Ok(())
    }

    /// Neither a rule nor the owner can decide a shell call before the working directory is known.
    fn should_defer_request(&self, message: &IncomingAcpMessage) -> bool {
        let IncomingAcpMessage::PermissionRequest(_, request) = message else {
            return false;
        };
        let driver = adapters::get_adapter_driver(self.adapter.spec.settings.adapter);
        let call_id = request.tool_call.tool_call_id.as_deref();
        driver.sends_shell_input_after_permission_request()
            && self.pending_stop.is_none()
            && self.deferred_requests.len() < MAX_DEFERRED_REQUESTS
            && self.tools.iter_unfinished_tool_calls().any(|tool| {
                call_id == Some(tool.id.as_str())
                    && self.permissions.lacks_required_approval(tool)
                    && tool.lacks_shell_command()
            })
    }

    async fn dispatch_adapter_message(
        &mut self,
        incoming: IncomingAcpMessage,
    ) -> Result<(), FatalAdapterError> {
        match incoming {
            IncomingAcpMessage::Update(update) if update.session_id == self.session_id => {
                self.last_activity = Instant::now();
                self.apply_acp_session_update(update.update)?;
            }
            IncomingAcpMessage::PermissionRequest(id, mut request)
                if request.session_id == self.session_id
                    && self.pending_stop.is_none()
                    && self.permissions.rejection_message.is_none() =>
            {
                self.last_activity = Instant::now();
                self.is_repeatable = false;
                let driver = adapters::get_adapter_driver(self.adapter.spec.settings.adapter);
                driver.normalize_tool_call(&mut request.tool_call);
                if driver.omits_tool_call_before_permission() {
                    self.reply.end_current_reply_message();
                }
                self.forge_calls.classify_tool_call(&mut request.tool_call);
                let tool = self
                    .tools
                    .merge_tool_call_update(request.tool_call, self.reply.redactor());
                self.forge_calls.defer_call_without_arguments(tool);
                self.permissions
                    .reissue_changed_tool_call_proposals(tool, &mut self.reply);
                if std::mem::take(&mut tool.is_unreported) {
                    self.reply
                        .queue_turn_event(tool.to_turn_event("pending", self.reply.redactor()));
                }
                let request = ToolPermissionRequest::new(id, &request.options);
                self.permissions
                    .handle_tool_permission_request(
                        request,
                        tool,
                        &mut self.adapter.connection,
                        &mut self.reply,
                    )
                    .await;
            }
            IncomingAcpMessage::CancelRequest(cancel) => {
                self.last_activity = Instant::now();
                self.permissions
                    .handle_permission_request_cancellation(&cancel, &mut self.adapter.connection);
            }
            IncomingAcpMessage::Response(request, result) => {
                let Some((_, id)) = self
                    .pending_steers
                    .extract_if(.., |(sent_request_id, _)| *sent_request_id == request)
                    .next()
                else {
                    return Ok(());
                };
                let jsonrpc::SizeLimitedJson(response) = result
                    .ok()
                    .and_then(|result| jsonrpc::decode_jsonrpc_payload(&result).ok())
                    .unwrap_or_default();
                if response["outcome"] == "startedNewTurn" {
                    self.adapter
                        .connection
                        .send_session_cancel(&self.session_id);
                }
                self.reply.queue_turn_event(TurnEvent::Steered {
                    id,
                    injected: response["outcome"] == "injected",
                });
            }
            other => self.adapter.connection.handle_message_outside_turn(other),
        }
        Ok(())
    }

    fn apply_acp_session_update(
        &mut self,
        update: SessionUpdatePayload,
    ) -> Result<(), FatalAdapterError> {
        let driver = adapters::get_adapter_driver(self.adapter.spec.settings.adapter);
        if driver.metadata_reports_turn_failure(&update.meta) {
            self.model_failure.mark_failure_reported_by_adapter();
        }
        if driver.reports_retry(&update.meta) {
            self.reply.discard_unfinished_reply_message();
        }
        match update.kind {
            SessionUpdateKind::AgentMessageChunk if is_inline_image(&update.content) => {
                self.reply.images.push_image_block(update.content)
            }
            SessionUpdateKind::AgentMessageChunk => self
                .reply
                .append_reply_text(
                    &links::format_content_block(&update.content),
                    update.message_id.as_deref(),
                )
                .map_err(|_| {
                    let limit_mib = MAX_REPLY_BYTES >> 20;
                    Error::failed(format!("The agent's reply is over {limit_mib} MiB"))
                        .with_hint("Ask for a shorter reply, or for a file.")
                })?,
            SessionUpdateKind::AgentThoughtChunk => {
                self.reply.append_thought(update.get_content_text())
            }
            SessionUpdateKind::Notice => {
                let notice = update.format_notice();
                self.services
                    .journal
                    .record_history_event(self.origin, EventKind::Notice, &notice);
            }
            SessionUpdateKind::Plan => {
                let entries = update
                    .entries
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|entry| entry["status"] != "completed");
                self.reply.set_agent_plan_text(
                    &entries
                        .filter_map(|entry| entry["content"].as_str())
                        .collect::<Vec<_>>()
                        .join("; "),
                );
            }
            SessionUpdateKind::ToolCall | SessionUpdateKind::ToolCallUpdate => {
                self.track_tool_call(update)?
            }
            SessionUpdateKind::UsageUpdate => {
                let total = update.cost["amount"]
                    .as_f64()
                    .filter(|_| update.cost["currency"] == "USD");
                let settings = &self.adapter.spec.settings;
                let total = total.filter(|&total| {
                    total > 0.0
                        && adapters::get_adapter_driver(settings.adapter)
                            .reports_accurate_cost(settings.model.as_deref())
                });
                // `total` is cumulative for the session, unless the adapter has reset the counter.
                if let Some((total, session)) = total.zip(self.adapter.sessions.last_mut())
                    && let Some(previous_total) = session.cost_usd.replace(total)
                {
                    *self.usage.cost_usd.get_or_insert(0.0) += if total < previous_total {
                        total
                    } else {
                        total - previous_total
                    };
                }
            }
            SessionUpdateKind::Other => {}
        }
        Ok(())
    }

    fn track_tool_call(
        &mut self,
        mut update: SessionUpdatePayload,
    ) -> Result<(), FatalAdapterError> {
        adapters::get_adapter_driver(self.adapter.spec.settings.adapter)
            .normalize_tool_call(&mut update);
        self.forge_calls.classify_tool_call(&mut update);
        self.is_repeatable = false;
        let is_new = update.kind == SessionUpdateKind::ToolCall;
        let status = update.status.take();
        self.has_failed_tool_call |= status == Some(ToolCallStatus::Failed);
        let is_finished = matches!(
            status,
            Some(ToolCallStatus::Completed | ToolCallStatus::Failed)
        );
        let redactor = self.reply.redactor().clone();
        // Claude announces a call with an empty input, and sends the real one later.
        let awaits_input = update.raw_input == json!({}) && !is_finished;
        let tool = self.tools.merge_tool_call_update(update, &redactor);
        if is_new {
            self.model_failure.clear_model_call_error();
            self.reply.end_current_reply_message();
            tool.is_unreported = true;
        }
        if tool.is_unreported {
            tool.is_unreported = awaits_input;
            if !awaits_input {
                self.reply.queue_turn_event(
                    tool.to_turn_event(
                        &status
                            .clone()
                            .unwrap_or(ToolCallStatus::Pending)
                            .to_string(),
                        &redactor,
                    ),
                );
            }
        } else {
            self.reply.queue_tool_activity(
                &status
                    .clone()
                    .unwrap_or(ToolCallStatus::InProgress)
                    .to_string(),
                &tool.format_redacted_tool_title(&redactor),
            );
        }
        if status == Some(ToolCallStatus::InProgress)
            && tool.approval == ToolCallApprovalState::NotRequested
        {
            tool.approval = ToolCallApprovalState::RunningUnapproved(Instant::now());
        }
        self.permissions
            .reissue_changed_tool_call_proposals(tool, &mut self.reply);
        if !tool.is_recorded && (is_finished || tool.has_input_or_file_edits()) {
            tool.is_recorded = true;
            self.services.journal.record_history_event(
                self.origin,
                EventKind::Tool,
                &tool.format_history_entry(&Redactor::for_all_live_secrets()),
            );
        }
        // A rejected call has the status `failed` too, and is recorded as a decision.
        if status == Some(ToolCallStatus::Failed)
            && tool.approval != ToolCallApprovalState::Requested
        {
            let entry = tool.format_history_entry(&Redactor::for_all_live_secrets());
            let journal = &self.services.journal;
            journal.record_history_event(self.origin, EventKind::Tool, &format!("failed: {entry}"));
        }
        let id = tool.id.clone();
        if is_finished
            && let Some(tool) = self.tools.remove_tool_call(&id)
            && status == Some(ToolCallStatus::Completed)
            && self.permissions.lacks_required_approval(&tool)
        {
            return Err(self.create_unapproved_tool_error(&tool));
        }
        Ok(())
    }
}
