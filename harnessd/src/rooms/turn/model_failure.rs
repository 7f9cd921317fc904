//! The state machine for a turn's model failures, and their messages for the chat. No I/O.

use std::time::Duration;

use harness_proto::Error;
use jiff::tz::TimeZone;
use tokio::time::Instant;

use crate::{
    gateway::{ModelCallEvent, ModelError},
    secrets::Redactor,
};

/// Time after an authentication or billing error in which the adapter can renew the credential or
/// switch to another model. Some adapters would otherwise retry for minutes.
const ACCOUNT_ERROR_GRACE_PERIOD: Duration = Duration::from_secs(3);
const MAX_SERVICE_MESSAGE_CHARACTERS: usize = 300;

#[derive(Debug, Default)]
pub enum ModelFailureState {
    #[default]
    None,
    /// A call failed. The adapter decides whether to retry.
    Call(ModelError),
    /// An authentication or billing error with no successful response since.
    Account {
        error: ModelError,
        abort_at: Instant,
        /// Whether a later call is awaiting a response, which postpones the abort.
        is_retrying: bool,
    },
    /// The adapter reported in an update that the model failed, with the last call's error.
    AdapterReported(Option<ModelError>),
    /// The gateway refused a call because a daily token limit is exhausted.
    TokenLimit(Error),
}

impl ModelFailureState {
    pub fn apply_model_call_event(&mut self, event: ModelCallEvent, now: Instant) {
        *self = match (std::mem::take(self), event) {
            (state @ Self::TokenLimit(_), _) => state,
            (Self::AdapterReported(None), ModelCallEvent::Failed(error)) => {
                Self::AdapterReported(Some(error))
            }
            (state @ Self::AdapterReported(_), _) => state,
            (
                Self::Account {
                    error, abort_at, ..
                },
                ModelCallEvent::Started,
            ) => Self::Account {
                error,
                abort_at,
                is_retrying: true,
            },
            (state, ModelCallEvent::Started) => state,
            // The successful call can be an auxiliary one, such as for the conversation's title. So
            // an error that a retry does not resolve is kept until the agent makes progress.
            (state, ModelCallEvent::Streaming) => match state.get_model_error() {
                None
                | Some(
                    ModelError::Transient { .. }
                    | ModelError::Truncated
                    | ModelError::OutputLimit
                    | ModelError::Authentication,
                ) => Self::None,
                Some(error) => Self::Call(error.clone()),
            },
            (state, ModelCallEvent::Failed(error)) => state.with_call_error(error, now),
        };
    }

    fn with_call_error(self, new_error: ModelError, now: Instant) -> Self {
        let is_account_error =
            new_error.is_quota_or_credit_error() || new_error == ModelError::Authentication;
        let is_rejection = matches!(
            new_error,
            ModelError::InvalidRequest(_)
                | ModelError::Other(_)
                | ModelError::GatewayRefusal { .. }
        );
        let (error, abort_at) = match self {
            Self::Account { abort_at, .. } if is_account_error => (new_error, abort_at),
            // The rejection of an auxiliary call must not hide an account error.
            Self::Account {
                error, abort_at, ..
            } if is_rejection => (error, abort_at),
            _ if is_account_error => (new_error, now + ACCOUNT_ERROR_GRACE_PERIOD),
            _ => return Self::Call(new_error),
        };
        Self::Account {
            error,
            abort_at,
            is_retrying: false,
        }
    }

    pub fn mark_failure_reported_by_adapter(&mut self) {
        if !matches!(self, Self::TokenLimit(_)) {
            *self = Self::AdapterReported(self.get_model_error().cloned());
        }
    }

    /// Clears a call's error, because the agent has made progress since.
    pub fn clear_model_call_error(&mut self) {
        if matches!(self, Self::Call(_) | Self::Account { .. }) {
            *self = Self::None;
        }
    }

    pub fn get_model_error(&self) -> Option<&ModelError> {
        match self {
            Self::Call(error) | Self::Account { error, .. } => Some(error),
            Self::AdapterReported(error) => error.as_ref(),
            Self::None | Self::TokenLimit(_) => None,
        }
    }

    /// When the turn must be stopped, unless a call succeeds first.
    pub fn get_turn_abort_deadline(&self) -> Option<Instant> {
        match self {
            Self::Account {
                abort_at,
                is_retrying: false,
                ..
            } => Some(*abort_at),
            _ => None,
        }
    }
}

/// Builds the chat message for `error`. `login_hint` tells the owner how to log in to the adapter.
pub fn describe_model_error(error: &ModelError, login_hint: &str, redactor: &Redactor) -> Error {
    match error {
        ModelError::Transient { status, .. } => {
            let status = status.as_u16();
            let state = if status == 429 {
                "is limiting requests"
            } else {
                "is overloaded or unreachable"
            };
            Error::failed(format!("The model's service {state} (HTTP {status})"))
                .with_hint("Ask again later.")
        }
        ModelError::UsageLimit { resets_at } => {
            let hint = match resets_at {
                Some(time) => {
                    let local_time = jiff::ZonedDateTime::new(*time, TimeZone::system());
                    format!("It resets on {}.", local_time.strftime("%b %d at %R %Z"))
                }
                None => "The owner can check the quota and the spend limit of the account.".into(),
            };
            Error::failed("The owner's usage limit for the model is reached").with_hint(hint)
        }
        ModelError::InsufficientCredit => Error::action_required(
            "The owner's account with the model's service has no credit balance",
        )
        .with_hint("The owner can add credit, or check the billing settings of the account."),
        ModelError::Authentication => {
            Error::action_required("The model's service rejected the owner's key or login")
                .with_hint(login_hint)
        }
        ModelError::ContextOverflow => Error::failed("The conversation is too long for the model"),
        ModelError::InvalidRequest(message) | ModelError::Other(message) => {
            let message = redactor.redact_and_truncate(message, MAX_SERVICE_MESSAGE_CHARACTERS);
            Error::failed(format!(
                "The model's service refused the request: {message}"
            ))
        }
        ModelError::GatewayRefusal { reason, remedy } => {
            let [reason, remedy] = [reason, remedy]
                .map(|text| redactor.redact_and_truncate(text, MAX_SERVICE_MESSAGE_CHARACTERS));
            Error::action_required(format!(
                "harnessd did not forward the agent's request to the model: {reason}"
            ))
            .with_hint(remedy)
        }
        ModelError::OutputLimit => {
            Error::failed("The model's response reached the limit of output tokens")
                .with_hint("Ask for a shorter reply, or for the work in smaller steps.")
        }
        ModelError::Truncated => {
            Error::failed("The model's response was interrupted").with_hint("Ask again.")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::ModelCallEvent::{Failed, Started, Streaming};

    const NO_CREDIT: ModelCallEvent = Failed(ModelError::InsufficientCredit);

    /// Applies `events` one second apart, starting at `start`.
    fn build_failure_from_call_events(
        start: Instant,
        events: &[ModelCallEvent],
    ) -> ModelFailureState {
        let mut failure = ModelFailureState::None;
        for (second, event) in (0..).zip(events) {
            failure.apply_model_call_event(event.clone(), start + Duration::from_secs(second));
        }
        failure
    }

    #[test]
    fn account_error_on_each_retry_keeps_the_first_abort_time() {
        let start = Instant::now();
        let failure = build_failure_from_call_events(start, &[NO_CREDIT, Started, NO_CREDIT]);
        assert_eq!(
            failure.get_turn_abort_deadline(),
            Some(start + ACCOUNT_ERROR_GRACE_PERIOD)
        );
    }

    #[test]
    fn account_error_with_pending_or_successful_retry_does_not_abort() {
        for events in [&[NO_CREDIT, Started][..], &[NO_CREDIT, Started, Streaming]] {
            assert_eq!(
                build_failure_from_call_events(Instant::now(), events).get_turn_abort_deadline(),
                None
            );
        }
    }

    #[test]
    fn billing_error_before_an_auxiliary_call_is_kept() {
        for result in [Streaming, Failed(ModelError::InvalidRequest(String::new()))] {
            let failure =
                build_failure_from_call_events(Instant::now(), &[NO_CREDIT, Started, result]);
            assert_eq!(
                failure.get_model_error(),
                Some(&ModelError::InsufficientCredit)
            );
        }
    }

    #[test]
    fn retryable_error_before_a_successful_call_is_cleared() {
        for error in [ModelError::Truncated, ModelError::Authentication] {
            let failure = build_failure_from_call_events(
                Instant::now(),
                &[Failed(error), Started, Streaming],
            );
            assert_eq!(failure.get_model_error(), None);
        }
    }
}
