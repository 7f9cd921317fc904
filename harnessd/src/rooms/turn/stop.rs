//! The causes for which the daemon stops a turn before the adapter responds.

use std::time::Duration;

use harness_proto::{Error, names::TurnStatus};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::domain::{policy, turn::TurnOutcome};

/// The time within which an adapter must honour `session/cancel`.
const CANCEL_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// Later deadlines are clamped to this duration, because they could overflow the timer.
const MAX_TURN_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TurnStopCause {
    Cancelled,
    /// The deadline passed while the prompt was running.
    Deadline,
    /// The deadline passed before the prompt was sent.
    DeadlineBeforeStart,
    /// A tool call got no decision within the approval timeout or before the deadline.
    ApprovalTimeout,
    IdleTimeout(Duration),
    /// Model calls fail, and the adapter would keep retrying.
    ModelUnavailable,
    /// The owner revoked a permission or an access that the turn started with.
    AccessRevoked,
    /// The turn's sender is in `--block-sender`.
    SenderBlocked,
    /// The agent, or the whole daemon, is being stopped.
    Shutdown,
}

impl TurnStopCause {
    pub fn get_stop_grace_period(self) -> Duration {
        match self {
            Self::Cancelled | Self::Deadline | Self::IdleTimeout(_) => CANCEL_GRACE_PERIOD,
            Self::ModelUnavailable => Duration::from_secs(2),
            Self::DeadlineBeforeStart
            | Self::ApprovalTimeout
            | Self::AccessRevoked
            | Self::SenderBlocked
            | Self::Shutdown => Duration::ZERO,
        }
    }

    pub fn to_outcome(self) -> TurnOutcome {
        let error = match self {
            Self::Cancelled => return TurnOutcome::new(TurnStatus::Cancelled, None),
            Self::ModelUnavailable => Error::failed("The model cannot be called"),
            Self::Deadline => {
                Error::failed("The turn reached its deadline while the agent was working")
                    .with_hint("The work so far is kept. Ask the agent to continue.")
            }
            Self::DeadlineBeforeStart => Error::failed(
                "The turn reached its deadline and never started, so nothing was done",
            )
            .with_hint("Ask again."),
            Self::ApprovalTimeout => Error::failed(
                "The request for the owner's approval timed out, so that tool call did not run",
            )
            .with_hint("The work so far is kept. Ask again when the owner is available."),
            Self::IdleTimeout(timeout) => Error::failed(format!(
                "The agent was inactive for {} s and reached its idle time-out",
                timeout.as_secs()
            ))
            .with_hint("The owner can raise it with `harnessctl start --idle-timeout SECONDS`."),
            Self::AccessRevoked => {
                Error::failed("The owner narrowed what the agent may do or reach during the turn")
                    .with_hint("Ask again.")
            }
            Self::SenderBlocked => policy::create_sender_blocked_error(),
            Self::Shutdown => Error::failed("harnessd stopped serving this agent during the turn")
                .with_hint("Ask again after the agent restarts."),
        };
        TurnOutcome::from_error(&error)
    }
}

/// Converts the wall-clock `deadline` to the monotonic clock, so that a later change of the system
/// time cannot end a turn.
pub fn to_monotonic_deadline(deadline: Timestamp) -> Instant {
    Instant::now()
        + Duration::try_from(deadline.duration_since(Timestamp::now()))
            .unwrap_or_default()
            .min(MAX_TURN_DURATION)
}
