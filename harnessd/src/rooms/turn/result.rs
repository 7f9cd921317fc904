//! Classifies a turn's outcome, and the consequences for the adapter and the session. No I/O.

use harness_proto::{Error, names::TurnStatus};

use super::{
    model_failure::{ModelFailureState, describe_model_error},
    stop::TurnStopCause,
};
use crate::{
    acp, domain::turn::TurnOutcome, gateway::ModelError,
    rooms::process::adapter::FatalAdapterError, secrets::Redactor,
};

const MAX_STOP_REASON_CHARACTERS: usize = 100;

/// How a `session/prompt` request ended.
pub enum PromptRequestOutcome {
    /// The adapter responded with this `stopReason`.
    Response(String),
    /// The adapter responded with an error, exited, or violated the protocol or the permissions.
    Failed(FatalAdapterError),
    /// The adapter did not respond within the grace period of a stop.
    TimedOut(TurnStopCause),
}

/// The state of a turn at the end of the prompt.
pub struct TurnStateAtPromptEnd<'a> {
    /// The cause for which the daemon cancelled the prompt, if any.
    pub stop: Option<TurnStopCause>,
    pub model_failure: &'a ModelFailureState,
    /// Which tool call was last rejected, and why.
    pub tool_rejection: Option<&'a str>,
    pub is_reply_empty: bool,
    /// Whether a command keeps running if the prompt was cancelled.
    pub has_uncancellable_command: bool,
    pub login_hint: &'a str,
    pub redactor: &'a Redactor,
}

/// A turn's outcome, with the resulting state of the adapter.
pub enum TurnOutcomeWithAdapterHealth {
    /// The adapter can take the next turn.
    Clean(TurnOutcome),
    /// The adapter ignored a cancel request or left a command running, and must be killed.
    Unclean(TurnOutcome),
    /// The adapter must be killed, and the exit status is part of the error message.
    Broken(FatalAdapterError),
}

/// Whether the session's content can be the cause of a failed turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SessionContentFault {
    /// The turn did not fail, or the cause is transient or outside the session.
    None,
    /// If the next turn also fails with a fault, that turn is repeated in a trial session.
    Suspected,
    ContextOverflow,
}

#[derive(Debug, PartialEq)]
pub enum FinalReplyEdit {
    /// Removes a model error that the adapter sent as reply text.
    RemoveRawError,
    Append(String),
}

pub struct ClassifiedTurnResult {
    pub disposition: TurnOutcomeWithAdapterHealth,
    pub session_fault: SessionContentFault,
    pub reply_edit: Option<FinalReplyEdit>,
}

impl From<TurnOutcomeWithAdapterHealth> for ClassifiedTurnResult {
    fn from(end: TurnOutcomeWithAdapterHealth) -> Self {
        Self {
            disposition: end,
            session_fault: SessionContentFault::None,
            reply_edit: None,
        }
    }
}

impl SessionContentFault {
    fn from_error(error: Option<&ModelError>) -> Self {
        match error {
            None | Some(ModelError::InvalidRequest(_)) => Self::Suspected,
            Some(ModelError::ContextOverflow) => Self::ContextOverflow,
            Some(_) => Self::None,
        }
    }
}

pub fn classify_turn_result(
    prompt_end: PromptRequestOutcome,
    state: &TurnStateAtPromptEnd,
) -> ClassifiedTurnResult {
    match (prompt_end, state.stop) {
        (prompt_end @ PromptRequestOutcome::TimedOut(stop), _) | (prompt_end, Some(stop)) => {
            classify_stopped_turn(&prompt_end, stop, state)
        }
        (PromptRequestOutcome::Response(stop_reason), None) => {
            classify_prompt_stop_reason(&stop_reason, state)
        }
        (
            PromptRequestOutcome::Failed(FatalAdapterError::Acp(
                error @ acp::AcpError::ErrorResponse(_),
            )),
            None,
        ) => classify_prompt_error_response(error, state),
        (PromptRequestOutcome::Failed(failure), None) => {
            TurnOutcomeWithAdapterHealth::Broken(failure).into()
        }
    }
}

fn classify_stopped_turn(
    prompt_end: &PromptRequestOutcome,
    stop: TurnStopCause,
    state: &TurnStateAtPromptEnd,
) -> ClassifiedTurnResult {
    let model_error = state.model_failure.get_model_error();
    let is_model_stop = stop == TurnStopCause::ModelUnavailable;
    let outcome = match (state.model_failure, model_error) {
        (ModelFailureState::TokenLimit(problem), _) if is_model_stop => {
            TurnOutcome::from_error(problem)
        }
        (_, Some(error)) if is_model_stop => build_model_error_outcome(error, state),
        _ => stop.to_outcome(),
    };
    let is_adapter_reusable = match prompt_end {
        PromptRequestOutcome::Response(_) => !state.has_uncancellable_command,
        // An adapter can cache a rejected credential.
        PromptRequestOutcome::Failed(FatalAdapterError::Acp(acp::AcpError::ErrorResponse(_))) => {
            is_model_stop && model_error != Some(&ModelError::Authentication)
        }
        PromptRequestOutcome::Failed(_) | PromptRequestOutcome::TimedOut(_) => false,
    };
    ClassifiedTurnResult {
        disposition: if is_adapter_reusable {
            TurnOutcomeWithAdapterHealth::Clean(outcome)
        } else {
            TurnOutcomeWithAdapterHealth::Unclean(outcome)
        },
        session_fault: SessionContentFault::None,
        reply_edit: is_model_stop.then_some(FinalReplyEdit::RemoveRawError),
    }
}

fn classify_prompt_error_response(
    error: acp::AcpError,
    state: &TurnStateAtPromptEnd,
) -> ClassifiedTurnResult {
    let message_error = ModelError::from_message(&error.to_string());
    match (state.model_failure.get_model_error(), message_error) {
        (None, _) if error.is_auth_required() => {
            TurnOutcomeWithAdapterHealth::Broken(error.into()).into()
        }
        (None | Some(ModelError::InvalidRequest(_)), Some(ModelError::ContextOverflow)) => {
            build_model_error_turn_result(&ModelError::ContextOverflow, state)
        }
        (Some(ModelError::InvalidRequest(_)), Some(error)) if error.is_quota_or_credit_error() => {
            build_model_error_turn_result(&error, state)
        }
        (Some(error), _) => build_model_error_turn_result(error, state),
        // The gateway saw no error, for example under `--credentials direct`. The adapter's message
        // has the details, and is shown unchanged.
        (None, message_error) => ClassifiedTurnResult {
            session_fault: SessionContentFault::from_error(message_error.as_ref()),
            ..TurnOutcomeWithAdapterHealth::Broken(error.into()).into()
        },
    }
}

fn classify_prompt_stop_reason(
    stop_reason: &str,
    state: &TurnStateAtPromptEnd,
) -> ClassifiedTurnResult {
    // Some adapters respond with `end_turn` after a failed call.
    match state.model_failure {
        ModelFailureState::AdapterReported(Some(error)) => {
            return build_model_error_turn_result(error, state);
        }
        ModelFailureState::AdapterReported(None) => {
            let problem = Error::failed("The model's service answered with an error")
                .with_hint("The owner can check the login, --model and --model-url.");
            return ClassifiedTurnResult {
                session_fault: SessionContentFault::Suspected,
                ..TurnOutcomeWithAdapterHealth::Clean(TurnOutcome::from_error(&problem)).into()
            };
        }
        ModelFailureState::Account { error, .. } if error.is_quota_or_credit_error() => {
            return build_model_error_turn_result(error, state);
        }
        ModelFailureState::Call(error @ ModelError::ContextOverflow) if state.is_reply_empty => {
            return build_model_error_turn_result(error, state);
        }
        _ => {}
    }
    let (status, message) = match (stop_reason, state.tool_rejection) {
        ("end_turn", _) => (TurnStatus::Completed, None),
        // Codex responds with `cancelled` after a rejected tool call.
        ("cancelled", Some(rejection)) => {
            let message = format!("The agent stopped after a tool call was {rejection}");
            (TurnStatus::Completed, Some(message))
        }
        ("cancelled", None) => (TurnStatus::Cancelled, None),
        _ => {
            let reason = state
                .redactor
                .redact_and_truncate(stop_reason, MAX_STOP_REASON_CHARACTERS);
            (
                TurnStatus::Completed,
                Some(format!("The agent stopped early: {reason}")),
            )
        }
    };
    let reply_edit = state
        .tool_rejection
        .filter(|_| state.is_reply_empty)
        .map(|rejection| format!("I stopped, because a tool call was {rejection}"))
        .map(FinalReplyEdit::Append);
    ClassifiedTurnResult {
        reply_edit,
        ..TurnOutcomeWithAdapterHealth::Clean(TurnOutcome::new(status, message.as_deref())).into()
    }
}

fn build_model_error_turn_result(
    error: &ModelError,
    state: &TurnStateAtPromptEnd,
) -> ClassifiedTurnResult {
    ClassifiedTurnResult {
        disposition: TurnOutcomeWithAdapterHealth::Clean(build_model_error_outcome(error, state)),
        session_fault: SessionContentFault::from_error(Some(error)),
        reply_edit: Some(FinalReplyEdit::RemoveRawError),
    }
}

fn build_model_error_outcome(error: &ModelError, state: &TurnStateAtPromptEnd) -> TurnOutcome {
    TurnOutcome::from_error(&describe_model_error(
        error,
        state.login_hint,
        state.redactor,
    ))
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::{gateway::ModelCallEvent, util::jsonrpc};

    fn build_prompt_response_outcome(stop_reason: &str) -> PromptRequestOutcome {
        PromptRequestOutcome::Response(stop_reason.into())
    }

    fn build_prompt_error_outcome(message: &str) -> PromptRequestOutcome {
        PromptRequestOutcome::Failed(
            acp::AcpError::ErrorResponse(jsonrpc::JsonRpcError::new(-32603, message)).into(),
        )
    }

    fn build_model_failure_state(error: ModelError) -> ModelFailureState {
        let mut failure = ModelFailureState::None;
        failure.apply_model_call_event(ModelCallEvent::Failed(error), Instant::now());
        failure
    }

    fn classify_turn_with_edited_state(
        prompt_end: PromptRequestOutcome,
        model_failure: &ModelFailureState,
        edit_state: impl FnOnce(&mut TurnStateAtPromptEnd),
    ) -> ClassifiedTurnResult {
        let mut state = TurnStateAtPromptEnd {
            stop: None,
            model_failure,
            tool_rejection: None,
            is_reply_empty: true,
            has_uncancellable_command: false,
            login_hint: "Log in.",
            redactor: &Redactor::default(),
        };
        edit_state(&mut state);
        classify_turn_result(prompt_end, &state)
    }

    /// Formats the variant of `result.disposition`, the status and the error message as one line.
    fn format_turn_disposition(result: &ClassifiedTurnResult) -> String {
        let (variant, outcome) = match &result.disposition {
            TurnOutcomeWithAdapterHealth::Clean(outcome) => ("clean", outcome),
            TurnOutcomeWithAdapterHealth::Unclean(outcome) => ("unclean", outcome),
            TurnOutcomeWithAdapterHealth::Broken(_) => return "broken".into(),
        };
        let message = outcome.error.as_deref().unwrap_or_default();
        format!("{variant} {} {message}", outcome.status)
    }

    #[track_caller]
    fn assert_turn_result(
        result: &ClassifiedTurnResult,
        expected_prefix: &str,
        expected_fault: SessionContentFault,
    ) {
        let end = format_turn_disposition(result);
        assert!(end.starts_with(expected_prefix), "{end}");
        assert_eq!(result.session_fault, expected_fault, "{end}");
    }

    #[test]
    fn response_without_failure_follows_the_stop_reason() {
        for (stop_reason, expected) in [
            ("end_turn", "clean completed "),
            ("cancelled", "clean cancelled "),
            (
                "max_tokens",
                "clean completed The agent stopped early: max_tokens",
            ),
        ] {
            let result = classify_turn_with_edited_state(
                build_prompt_response_outcome(stop_reason),
                &ModelFailureState::None,
                |_| {},
            );
            assert_eq!(format_turn_disposition(&result), expected);
        }
    }

    #[test]
    fn cancelled_response_after_tool_rejection_completes_with_a_reply() {
        let result = classify_turn_with_edited_state(
            build_prompt_response_outcome("cancelled"),
            &ModelFailureState::None,
            |state| {
                state.tool_rejection = Some("rejected");
            },
        );
        assert_turn_result(
            &result,
            "clean completed The agent stopped after",
            SessionContentFault::None,
        );
        let expected = "I stopped, because a tool call was rejected";
        assert_eq!(
            result.reply_edit,
            Some(FinalReplyEdit::Append(expected.into()))
        );
    }

    #[test]
    fn billing_error_with_any_prompt_end_keeps_the_session() {
        for error in [
            ModelError::InsufficientCredit,
            ModelError::UsageLimit { resets_at: None },
        ] {
            for (prompt_end, stop, expected) in [
                (build_prompt_response_outcome("end_turn"), None, "clean"),
                (
                    build_prompt_response_outcome("cancelled"),
                    Some(TurnStopCause::ModelUnavailable),
                    "clean",
                ),
                (build_prompt_error_outcome("context window"), None, "clean"),
                (
                    PromptRequestOutcome::TimedOut(TurnStopCause::ModelUnavailable),
                    Some(TurnStopCause::ModelUnavailable),
                    "unclean",
                ),
            ] {
                let failure = build_model_failure_state(error.clone());
                let result = classify_turn_with_edited_state(prompt_end, &failure, |state| {
                    state.stop = stop
                });
                let expected = format!("{expected} failed The owner's");
                assert_turn_result(&result, &expected, SessionContentFault::None);
                assert_eq!(result.reply_edit, Some(FinalReplyEdit::RemoveRawError));
            }
        }
    }

    #[test]
    fn error_response_without_gateway_error_is_classified_by_its_message() {
        for (message, expected, expected_fault) in [
            (
                "Credit balance is too low",
                "broken",
                SessionContentFault::None,
            ),
            ("Rate limit exceeded", "broken", SessionContentFault::None),
            ("Internal error", "broken", SessionContentFault::Suspected),
            (
                "Prompt is too long",
                "clean failed",
                SessionContentFault::ContextOverflow,
            ),
        ] {
            let result = classify_turn_with_edited_state(
                build_prompt_error_outcome(message),
                &ModelFailureState::None,
                |_| {},
            );
            assert_turn_result(&result, expected, expected_fault);
        }
    }

    #[test]
    fn error_response_after_gateway_error_suspects_only_an_invalid_request() {
        for (error, expected_fault) in [
            (
                ModelError::InvalidRequest("bad".into()),
                SessionContentFault::Suspected,
            ),
            (
                ModelError::Other("forbidden".into()),
                SessionContentFault::None,
            ),
            (ModelError::Truncated, SessionContentFault::None),
            (ModelError::Authentication, SessionContentFault::None),
        ] {
            let result = classify_turn_with_edited_state(
                build_prompt_error_outcome(""),
                &build_model_failure_state(error),
                |_| {},
            );
            assert_turn_result(&result, "clean failed The model's", expected_fault);
        }
    }

    #[test]
    fn response_after_overflow_fails_only_with_an_empty_reply() {
        let failure = build_model_failure_state(ModelError::ContextOverflow);
        for (is_reply_empty, expected, expected_fault) in [
            (true, "clean failed", SessionContentFault::ContextOverflow),
            (false, "clean completed", SessionContentFault::None),
        ] {
            let result = classify_turn_with_edited_state(
                build_prompt_response_outcome("end_turn"),
                &failure,
                |state| {
                    state.is_reply_empty = is_reply_empty;
                },
            );
            assert_turn_result(&result, expected, expected_fault);
        }
    }

    #[test]
    fn response_after_adapter_reported_failure_fails() {
        let failure = ModelFailureState::AdapterReported(None);
        let result = classify_turn_with_edited_state(
            build_prompt_response_outcome("end_turn"),
            &failure,
            |_| {},
        );
        assert_turn_result(&result, "clean failed", SessionContentFault::Suspected);
    }

    #[test]
    fn stopped_turn_keeps_only_an_idle_adapter() {
        for (prompt_end, has_command, expected) in [
            (
                build_prompt_response_outcome("cancelled"),
                false,
                "clean cancelled",
            ),
            (
                build_prompt_response_outcome("cancelled"),
                true,
                "unclean cancelled",
            ),
            (
                build_prompt_error_outcome("aborted"),
                false,
                "unclean cancelled",
            ),
            (
                PromptRequestOutcome::TimedOut(TurnStopCause::Cancelled),
                false,
                "unclean cancelled",
            ),
        ] {
            let failure = build_model_failure_state(ModelError::ContextOverflow);
            let result = classify_turn_with_edited_state(prompt_end, &failure, |state| {
                state.stop = Some(TurnStopCause::Cancelled);
                state.has_uncancellable_command = has_command;
            });
            assert_turn_result(&result, expected, SessionContentFault::None);
        }
    }
}
