//! Tells each waiting turn the cause of the wait, and the number of turns ahead.

use harness_proto::{Error, text};

use super::{QueuedTurn, RoomPoolState};
use crate::domain::turn::{TurnEvent, TurnOutcome};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct WaitReason {
    cause: &'static str,
    ahead_count: usize,
}

impl std::fmt::Display for WaitReason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let turns = text::format_pluralized_count(self.ahead_count, "turn");
        write!(formatter, "{}: {turns} ahead", self.cause)
    }
}

impl QueuedTurn {
    pub(super) fn build_deadline_outcome(&self) -> TurnOutcome {
        let outcome = super::TurnStopCause::DeadlineBeforeStart.to_outcome();
        match (self.reported_wait_reason, &outcome.error) {
            (Some(reason), Some(error)) => TurnOutcome::from_error(&Error::failed(format!(
                "{error} The turn was waiting for {reason}."
            ))),
            _ => outcome,
        }
    }
}

impl RoomPoolState {
    /// Sends an activity to each waiting turn whose reason has changed.
    pub(super) fn report_wait_reasons(&mut self) {
        let is_paused = self.pause_count > 0;
        let permit_queue: Vec<_> = (self.slots.values())
            .filter(|slot| !slot.has_process_permit)
            .map(|slot| slot.last_used)
            .collect();
        for slot in self.slots.values_mut() {
            let earlier_slot_count = match slot.has_process_permit {
                true => 0,
                // One running turn must also finish.
                false => {
                    1 + permit_queue
                        .iter()
                        .filter(|&&since| since < slot.last_used)
                        .count()
                }
            };
            let running_key = slot.running.as_ref().map(|running| &running.session_key);
            for (index, waiting) in slot.waiting.iter_mut().enumerate() {
                let cause = match running_key {
                    Some(key) if *key == waiting.turn.session_key => {
                        "an earlier message in this conversation"
                    }
                    Some(_) => "another conversation in this room",
                    None if is_paused => "an update of the agent's skills",
                    None => "another thread to finish (`--max-rooms`)",
                };
                let ahead_count = earlier_slot_count + usize::from(running_key.is_some()) + index;
                let reason = WaitReason { cause, ahead_count };
                if waiting.reported_wait_reason != Some(reason) {
                    let event = TurnEvent::from_wait_reason(format!("Waiting for {reason}."));
                    // After a failed send, the pool's next event repeats the attempt.
                    if waiting.events.try_send(event).is_ok() {
                        waiting.reported_wait_reason = Some(reason);
                    }
                }
            }
        }
    }
}
