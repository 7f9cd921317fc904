//! Runs one prompt, from the request until the adapter responds or times out.

mod completion;
mod forge_calls;
mod rejection;
mod updates;

use std::time::Duration;

use harness_proto::{Error, names::EventKind, text};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use crate::{
    acp::{AcpRequestId, IncomingAcpMessage},
    domain::{
        history::{HistoryEventScope, TurnTokensAndCost},
        turn::{SteerTurnRequest, TurnEvent},
    },
    rooms::{
        SharedRoomServices,
        process::adapter::{AdapterProcess, FatalAdapterError},
        turn::{
            files,
            forge_approvals::ForgeCallApprovals,
            job::DispatchedTurn,
            meter::TokenMeterEvent,
            model_failure::ModelFailureState,
            permissions::ToolPermissionHandler,
            prompt,
            reply::ReplyBuffer,
            result::{ClassifiedTurnResult, PromptRequestOutcome},
            stop::{
                TurnStopCause, {self},
            },
            tools::{ToolCallTracker, TrackedToolCall},
        },
    },
    secrets::{
        Redactor, {self},
    },
    util::log,
};

/// The interval at which a long turn checks whether the model credential needs renewal.
const CREDENTIAL_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// The maximum number of steer requests that await the adapter's response.
const MAX_PENDING_STEERS: usize = 64;
/// The maximum length of each new text chunk in a live event and in the log.
const MAX_TEXT_EVENT_CHARACTERS: usize = 1000;

pub struct TurnRunner<'a> {
    services: &'a SharedRoomServices,
    origin: &'a HistoryEventScope,
    adapter: &'a mut AdapterProcess,
    job: &'a mut DispatchedTurn,
    session_id: String,
    pub reply: ReplyBuffer,
    pub usage: TurnTokensAndCost,
    /// Whether the prompt can be sent again: the turn has had no tool call and no steer request.
    pub is_repeatable: bool,
    pub has_failed_tool_call: bool,
    tools: ToolCallTracker,
    permissions: ToolPermissionHandler<'a>,
    forge_calls: ForgeCallApprovals,
    pending_steers: Vec<(AcpRequestId, String)>,
    /// The permission requests that await the input of a shell call.
    deferred_requests: Vec<IncomingAcpMessage>,
    last_activity: Instant,
    /// The cause of a requested stop, and the end of the adapter's grace period.
    pending_stop: Option<(TurnStopCause, Instant)>,
    model_events: &'a mut tokio::sync::mpsc::Receiver<TokenMeterEvent>,
    model_failure: ModelFailureState,
    /// Whether the last model call ended in an error that left the adapter no usable response.
    has_last_call_failed: bool,
    /// The length of the reply prefix that has been published to event subscribers.
    published_bytes: usize,
}

impl<'a> TurnRunner<'a> {
    /// Creates a runner that prompts the last session in `adapter.sessions`.
    pub fn new(
        services: &'a SharedRoomServices,
        origin: &'a HistoryEventScope,
        adapter: &'a mut AdapterProcess,
        job: &'a mut DispatchedTurn,
        model_events: &'a mut tokio::sync::mpsc::Receiver<TokenMeterEvent>,
    ) -> Self {
        if adapter
            .sessions
            .last()
            .is_none_or(|session| session.is_fresh)
        {
            let journal = &services.journal;
            journal.delete_approved_commands(&origin.agent, &job.turn.session_key);
        }
        Self {
            session_id: adapter
                .sessions
                .last()
                .map(|session| session.id.clone())
                .unwrap_or_default(),
            permissions: ToolPermissionHandler::new(
                services,
                origin,
                adapter.spec.clone(),
                adapter.is_prompt_isolation,
                &job.turn,
                &adapter.redactor,
            ),
            forge_calls: ForgeCallApprovals::new(
                adapter.forge_turns.as_ref(),
                adapter.spec.settings.adapter,
                origin,
                &job.turn,
            ),
            reply: ReplyBuffer::new(adapter.redactor.clone()),
            services,
            origin,
            adapter,
            job,
            usage: TurnTokensAndCost::default(),
            has_failed_tool_call: false,
            tools: ToolCallTracker::default(),
            pending_steers: Vec::new(),
            deferred_requests: Vec::new(),
            last_activity: Instant::now(),
            pending_stop: None,
            model_events,
            model_failure: ModelFailureState::None,
            has_last_call_failed: false,
            is_repeatable: true,
            published_bytes: 0,
        }
    }

    pub async fn run_prompt(&mut self, blocks: Vec<Value>) -> ClassifiedTurnResult {
        for notice in self.adapter.connection.take_pending_notices() {
            self.services
                .journal
                .record_history_event(self.origin, EventKind::Notice, &notice);
        }
        let params = Value::from_iter([
            ("sessionId", self.session_id.clone().into()),
            ("prompt", Value::Array(blocks)),
        ]);
        let request_id = self
            .adapter
            .connection
            .send_request("session/prompt", params);
        self.job.is_steerable.get_or_init(|| {
            self.adapter.spec.get_adapter_info().supports_steering
                && self.adapter.capabilities.supports_steering()
        });
        let prompt_end = self
            .run_prompt_loop(request_id)
            .await
            .unwrap_or_else(PromptRequestOutcome::Failed);

        self.permissions
            .withdraw_all_tool_call_proposals(&mut self.adapter.connection);
        self.permissions.defer_rejection_message();
        self.record_unfinished_tool_calls();
        self.job.steers.close();
        let unsent_ids =
            std::iter::from_fn(|| self.job.steers.try_recv().ok()).map(|steer| steer.id);
        for id in self
            .pending_steers
            .drain(..)
            .map(|(_, id)| id)
            .chain(unsent_ids)
        {
            self.reply.queue_turn_event(TurnEvent::Steered {
                id,
                injected: false,
            });
        }
        self.classify_turn_and_edit_reply(prompt_end)
    }

    async fn run_prompt_loop(
        &mut self,
        mut request_id: AcpRequestId,
    ) -> Result<PromptRequestOutcome, FatalAdapterError> {
        let mut credential_check = Box::pin(
            self.adapter
                .lease
                .read_credential_after_delay(CREDENTIAL_CHECK_INTERVAL),
        );
        // All deadlines share one timer, which is reset only to an earlier time or after expiry, so
        // that frequent updates do not cause frequent resets.
        let timer = sleep_until(self.get_next_turn_timeout().1);
        tokio::pin!(timer);
        loop {
            let now = Instant::now();
            let unapproved_tool = self
                .permissions
                .find_running_unapproved_tool_call(&self.tools)
                .filter(|_| self.pending_stop.is_none());
            if let Some((tool, _)) = unapproved_tool.filter(|(_, deadline)| *deadline <= now) {
                return Err(self.create_unapproved_tool_error(tool));
            }
            let permission_request_deadline = unapproved_tool.map(|(_, deadline)| deadline);
            let next_deadline = self.get_next_turn_timeout();
            let due_time = self.reply.get_next_event_send_time(now);
            if now >= next_deadline.1 {
                match self.pending_stop {
                    Some((stop, _)) => return Ok(PromptRequestOutcome::TimedOut(stop)),
                    None if next_deadline.0 == TurnStopCause::ApprovalTimeout => {
                        self.permissions.expire_all_tool_call_proposals();
                        return Ok(PromptRequestOutcome::TimedOut(next_deadline.0));
                    }
                    None => self.request_turn_stop(next_deadline.0),
                }
                continue;
            }
            let wake_time = due_time
                .filter(|&due_time| due_time > now)
                .into_iter()
                .chain(permission_request_deadline)
                .fold(next_deadline.1, Instant::min);
            if wake_time < timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(wake_time);
            }
            tokio::select! {
                biased;
                Ok(()) = self.job.stop_receiver.changed() => {
                    let stop = *self.job.stop_receiver.borrow();
                    self.request_turn_stop(stop.unwrap_or(TurnStopCause::Cancelled));
                }
                () = self.job.events.closed(), if self.pending_stop.is_none() => {
                    let reason = "because the hub connection or the terminal closed";
                    self.services.journal.record_history_event(self.origin, EventKind::Cancel, reason);
                    self.request_turn_stop(TurnStopCause::Cancelled);
                }
                Some(event) = self.model_events.recv(), if !self.reply.is_event_backlog_full() => {
                    self.handle_model_event(event);
                }
                permit = self.job.events.clone().reserve_owned(),
                    if due_time.is_some_and(|due_time| due_time <= now) =>
                {
                    // Time spent waiting for the hub does not count as idle.
                    if self.reply.is_event_backlog_full() {
                        self.last_activity = Instant::now();
                    }
                    let event = self.reply.take_event_ready_to_send(Instant::now());
                    if let Some((report, permit)) = event.zip(permit.ok()) {
                        self.broadcast_text_from_turn_event(&report);
                        permit.send(files::hide_paths_in_event(report, &self.job.turn));
                    }
                }
                Some(steer) = self.job.steers.recv(), if !self.reply.is_event_backlog_full() => {
                    self.send_steer_to_adapter(steer);
                }
                decision = self.permissions.wait_for_next_approval_decision(),
                    if self.permissions.has_calls_awaiting_approval() =>
                {
                    self.permissions.apply_approval_decision(
                        decision,
                        &mut self.tools,
                        &mut self.adapter.connection,
                        &mut self.reply,
                    );
                    self.forge_calls.record_approved_calls(&mut self.tools);
                    self.interrupt_prompt_for_rejection();
                    self.last_activity = Instant::now();
                }
                request = self.forge_calls.receive_request() => {
                    self.handle_forge_approval_request(request).await;
                }
                credential = &mut credential_check => {
                    let adopted = async { self.adapter.apply_renewed_model_credential(credential?).await };
                    adopted.await.map_err(log::warn).ok();
                    self.reply.set_redactor(self.adapter.redactor.clone());
                    let next_check = self.adapter.lease.read_credential_after_delay(CREDENTIAL_CHECK_INTERVAL);
                    credential_check.set(next_check);
                }
                incoming = self.adapter.read_adapter_message(), if !self.reply.is_event_backlog_full() => match incoming? {
                    IncomingAcpMessage::Response(id, result) if id == request_id => {
                        match result.as_ref().ok().and_then(|result| self.send_rejection_prompt(result)) {
                            Some(next_id) => request_id = next_id,
                            None => return self.handle_prompt_response(result),
                        }
                    }
                    incoming => self.handle_adapter_message(incoming).await?,
                },
                () = &mut timer => {}
            }
        }
    }

    fn record_unfinished_tool_calls(&self) {
        let tools = self.tools.iter_unfinished_tool_calls();
        for tool in tools.filter(|tool| !tool.is_recorded) {
            self.services.journal.record_history_event(
                self.origin,
                EventKind::Tool,
                &tool.format_history_entry(&Redactor::for_all_live_secrets()),
            );
        }
    }

    /// Returns the cause and time of the next timeout. After a stop request, that time is the end
    /// of the grace period.
    fn get_next_turn_timeout(&self) -> (TurnStopCause, Instant) {
        let idle_timeout =
            Duration::from_secs(self.adapter.spec.settings.idle_timeout.get().into());
        let idle_deadline = self.last_activity + idle_timeout;
        let is_blocked = self.reply.is_event_backlog_full()
            || self
                .tools
                .iter_unfinished_tool_calls()
                .any(TrackedToolCall::is_running);
        match self.pending_stop {
            Some(stopping) => stopping,
            None if let Some(abort_at) = self.model_failure.get_turn_abort_deadline() => {
                (TurnStopCause::ModelUnavailable, abort_at)
            }
            None if let Some(deadline) = self.permissions.get_approval_deadline() => (
                TurnStopCause::ApprovalTimeout,
                deadline.min(self.job.deadline),
            ),
            None if idle_deadline < self.job.deadline && !is_blocked => {
                (TurnStopCause::IdleTimeout(idle_timeout), idle_deadline)
            }
            None => (TurnStopCause::Deadline, self.job.deadline),
        }
    }

    /// Creates the failure for an adapter that ran `tool` without the required approval. Such an
    /// adapter is not trusted to honour a cancel request.
    fn create_unapproved_tool_error(&self, tool: &TrackedToolCall) -> FatalAdapterError {
        let cause = format!(
            "The turn was stopped: the agent ran a tool that the permissions {} do not allow \
             without approval ({})",
            self.adapter.spec.settings.permissions,
            tool.format_tool_call_summary(self.reply.redactor())
        );
        Error::failed(cause)
            .with_hint("The owner can have the adapter ask before it acts, or widen --permissions.")
            .into()
    }

    fn request_turn_stop(&mut self, stop: TurnStopCause) {
        let deadline = Instant::now() + stop.get_stop_grace_period();
        match &mut self.pending_stop {
            Some((_, current_deadline)) => *current_deadline = deadline.min(*current_deadline),
            None => {
                self.pending_stop = Some((stop, deadline));
                self.adapter
                    .connection
                    .send_session_cancel(&self.session_id);
                self.permissions
                    .withdraw_all_tool_call_proposals(&mut self.adapter.connection);
            }
        }
    }

    fn send_steer_to_adapter(&mut self, SteerTurnRequest { id, text, deadline }: SteerTurnRequest) {
        let is_closed =
            self.pending_stop.is_some() || self.pending_steers.len() >= MAX_PENDING_STEERS;
        if is_closed && !text.is_empty() {
            return self.reply.queue_turn_event(TurnEvent::Steered {
                id,
                injected: false,
            });
        }
        self.job.deadline = stop::to_monotonic_deadline(deadline);
        self.last_activity = Instant::now();
        if text.is_empty() {
            return self
                .reply
                .queue_turn_event(TurnEvent::Steered { id, injected: true });
        }
        self.services
            .journal
            .record_history_event(self.origin, EventKind::Steer, &text);
        self.is_repeatable = false;
        let block = prompt::build_acp_text_block(prompt::wrap_prompt_text_in_tag(
            self.adapter.spec.source.get_prompt_wrapper_tag(),
            &self.job.turn,
            None,
            &text,
        ));
        let params = json!({
            "sessionId": self.session_id,
            "prompt": [block],
            "_meta": {"steering": {"idleBehavior": "promptRequired"}},
        });
        self.pending_steers.push((
            self.adapter
                .connection
                .send_request("_session/steering", params),
            id,
        ));
    }

    fn broadcast_text_from_turn_event(&mut self, report: &TurnEvent) {
        if let TurnEvent::Text(text) = report {
            self.broadcast_new_reply_text(text);
        }
    }

    fn broadcast_new_reply_text(&mut self, full_text: &str) {
        let Some(new_text) = full_text
            .get(std::mem::replace(&mut self.published_bytes, full_text.len())..)
            .filter(|new_text| !new_text.is_empty())
        else {
            return;
        };
        let new_text = secrets::redact_all_live_secrets(new_text);
        let excerpt = text::truncate_chars(&new_text, MAX_TEXT_EVENT_CHARACTERS);
        self.services.journal.events().broadcast_event(
            self.origin,
            EventKind::Text,
            &format!(
                "{excerpt}{}",
                if excerpt.len() < new_text.len() {
                    "…"
                } else {
                    ""
                }
            ),
        );
        if self.adapter.spec.settings.verbose {
            log::info(format_args!("ACP text: {excerpt}"));
        }
    }

    /// Publishes the remaining text, and returns the full reply with the unsent events.
    pub fn finish_reply(mut self, is_complete: bool) -> (String, Vec<TurnEvent>) {
        let (text, unsent_events) =
            std::mem::take(&mut self.reply).into_text_and_events(is_complete);
        self.broadcast_new_reply_text(&text);
        (text, unsent_events)
    }
}
