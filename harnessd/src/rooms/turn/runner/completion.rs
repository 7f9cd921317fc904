//! Turn completion: handles model events and the prompt's response, and resolves the result.

use harness_proto::names::TurnStatus;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::TurnRunner;
use crate::{
    acp::{self, messages::AcpPromptResponse},
    adapters,
    domain::{token_usage::TokenUsage, turn::TurnEvent},
    gateway::{ModelCallEvent, ModelError},
    rooms::{
        process::adapter::FatalAdapterError,
        turn::{
            meter::TokenMeterEvent,
            model_failure::{ModelFailureState, describe_model_error},
            result::{
                ClassifiedTurnResult, FinalReplyEdit, PromptRequestOutcome,
                TurnOutcomeWithAdapterHealth, TurnStateAtPromptEnd, classify_turn_result,
            },
            stop::TurnStopCause,
        },
    },
    util::jsonrpc,
};

impl TurnRunner<'_> {
    pub(super) fn handle_model_event(&mut self, event: TokenMeterEvent) {
        if self.pending_stop.is_some() {
            return;
        }
        let event = match event {
            TokenMeterEvent::Call(event) => event,
            TokenMeterEvent::OverLimit(problem) => {
                self.model_failure = ModelFailureState::TokenLimit(problem);
                return self.request_turn_stop(TurnStopCause::ModelUnavailable);
            }
        };
        self.has_last_call_failed = matches!(
            &event,
            ModelCallEvent::Failed(error)
                if !matches!(error, ModelError::Truncated | ModelError::OutputLimit)
        );
        match &event {
            ModelCallEvent::Started => self.reply.mark_model_call_started(),
            ModelCallEvent::Streaming => self.last_activity = Instant::now(),
            ModelCallEvent::Failed(ModelError::Truncated) => {
                self.reply.mark_model_stream_truncated()
            }
            ModelCallEvent::Failed(error @ ModelError::Transient { retry_after, .. }) => {
                let login_hint = self.adapter.spec.get_adapter_info().login_hint;
                let cause = describe_model_error(error, login_hint, self.reply.redactor()).message;
                let delay = retry_after
                    .map(|delay| format!(" in {} s", delay.as_secs()))
                    .unwrap_or_default();
                self.reply
                    .queue_turn_event(TurnEvent::from_wait_reason(format!(
                        "{cause}. Trying again{delay}."
                    )));
            }
            ModelCallEvent::Failed(_) => {}
        }
        self.model_failure
            .apply_model_call_event(event, Instant::now());
    }

    pub(super) fn handle_prompt_response(
        &mut self,
        response: Result<Box<RawValue>, jsonrpc::JsonRpcError>,
    ) -> Result<PromptRequestOutcome, FatalAdapterError> {
        while let Ok(event) = self.model_events.try_recv() {
            self.handle_model_event(event);
        }
        let response = response.map_err(acp::AcpError::ErrorResponse)?;
        if let Some((tool, _)) = self
            .permissions
            .find_running_unapproved_tool_call(&self.tools)
            .filter(|_| self.pending_stop.is_none())
        {
            return Err(self.create_unapproved_tool_error(tool));
        }
        let response = jsonrpc::decode_jsonrpc_payload(&response).map_err(acp::AcpError::from)?;
        self.add_reported_token_usage(&response);
        // A pending steer request could start a new adapter turn that nothing would end.
        if !self.pending_steers.is_empty() {
            self.adapter
                .connection
                .send_session_cancel(&self.session_id);
        }
        Ok(PromptRequestOutcome::Response(response.stop_reason))
    }

    pub(super) fn add_reported_token_usage(&mut self, response: &AcpPromptResponse) {
        let get_count = |name: &str| {
            response.usage[name]
                .as_u64()
                .map(|count| count.min(u32::MAX.into()) as i64)
        };
        if let Some(input) = get_count("inputTokens") {
            *self.usage.tokens.get_or_insert_default() += TokenUsage {
                input,
                output: get_count("outputTokens").unwrap_or(0),
                cache_read: get_count("cachedReadTokens").unwrap_or(0),
                cache_write: get_count("cachedWriteTokens").unwrap_or(0),
            };
        }
    }

    fn update_model_conditions(
        &self,
        disposition: &TurnOutcomeWithAdapterHealth,
        reported_error: Option<ModelError>,
    ) {
        let (spec, journal) = (&self.adapter.spec, &self.services.journal);
        let status = match disposition {
            TurnOutcomeWithAdapterHealth::Clean(outcome)
            | TurnOutcomeWithAdapterHealth::Unclean(outcome) => outcome.status,
            TurnOutcomeWithAdapterHealth::Broken(_) => TurnStatus::Failed,
        };
        let call_error = self.model_failure.get_model_error();
        // Some adapters complete a turn although no model call has succeeded since the error.
        let is_unresolved = matches!(self.model_failure, ModelFailureState::Account { .. });
        if status == TurnStatus::Failed || is_unresolved {
            for cause in call_error.into_iter().chain(&reported_error) {
                let login_hint = spec.get_adapter_info().login_hint;
                let error = describe_model_error(cause, login_hint, self.reply.redactor());
                spec.raise_model_condition(journal, cause, &error);
            }
        } else if status == TurnStatus::Completed && !self.has_last_call_failed {
            spec.clear_model_conditions(journal);
        }
    }

    /// Classifies the turn, and applies the result's `reply_edit` to the reply.
    pub(super) fn classify_turn_and_edit_reply(
        &mut self,
        prompt_end: PromptRequestOutcome,
    ) -> ClassifiedTurnResult {
        let driver = adapters::get_adapter_driver(self.adapter.spec.settings.adapter);
        if self.has_last_call_failed
            && driver.hides_model_errors()
            && self.model_failure.get_model_error().is_some()
        {
            self.model_failure.mark_failure_reported_by_adapter();
        }
        let adapter_info = self.adapter.spec.get_adapter_info();
        let state = TurnStateAtPromptEnd {
            stop: self.pending_stop.map(|(stop, _)| stop),
            model_failure: &self.model_failure,
            tool_rejection: self.permissions.last_rejection.as_deref(),
            is_reply_empty: self.reply.is_empty(),
            has_uncancellable_command: adapter_info.commands_survive_cancel
                && self.tools.iter_unfinished_tool_calls().next().is_some(),
            login_hint: adapter_info.login_hint,
            redactor: self.reply.redactor(),
        };
        // Without the gateway, only the adapter's message shows an error of the account.
        let reported_error = match &prompt_end {
            PromptRequestOutcome::Failed(FatalAdapterError::Acp(
                error @ acp::AcpError::ErrorResponse(_),
            )) => ModelError::from_message(&error.to_string()),
            _ => None,
        };
        let result = classify_turn_result(prompt_end, &state);
        self.update_model_conditions(&result.disposition, reported_error);
        match &result.reply_edit {
            Some(FinalReplyEdit::RemoveRawError) => self.reply.discard_raw_model_error_text(),
            Some(FinalReplyEdit::Append(text)) => {
                self.reply.append_reply_text(text, None).unwrap_or_default()
            }
            None => {}
        }
        result
    }
}
