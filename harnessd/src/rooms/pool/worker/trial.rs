//! Recovers a conversation whose session fails repeatedly, by trying a new session.

use std::time::Duration;

use harness_proto::names::{EventKind, TurnStatus};
use tokio::sync::mpsc;

use super::{RoomWorker, prompt::PromptAttempt};
use crate::{
    domain::{
        chat_command::ChatCommand,
        turn::{TurnEvent, TurnOutcome},
    },
    rooms::turn::{job::DispatchedTurn, meter::TokenMeterEvent, result::SessionContentFault},
};

const OVERFLOW_NOTICE: &str = " If your next message does not fit either, the conversation starts \
                               afresh, without the history.";
const DEFERRED_TRIAL_NOTICE: &str = " Your next message starts a new conversation.";

/// A session that has had a `SessionContentFault` since the last completed turn.
pub(super) struct FaultySession {
    id: String,
    /// The fault of a second failed prompt that was not repeatable. The next prompt is a trial.
    deferred_trial_fault: Option<SessionContentFault>,
}

impl RoomWorker {
    /// Sends the prompt. On a session's second fault, repeats the prompt in a trial session. If the
    /// failed prompt had side effects, the trial receives the next prompt instead.
    ///
    /// The trial replaces the session only by completing a prompt.
    /// An error of the account or the service fails both, so the conversation is kept.
    pub(super) async fn send_prompt_with_fallback(
        &mut self,
        job: &mut DispatchedTurn,
        attachment_blocks: &[serde_json::Value],
        model_events: &mut mpsc::Receiver<TokenMeterEvent>,
    ) -> PromptAttempt {
        let key = job.turn.session_key.clone();
        let session_id = self.get_session_id().unwrap_or_default().to_owned();
        let earlier = self
            .faulty_sessions
            .get_mut(&key)
            .filter(|faulty| faulty.id == session_id);
        let has_earlier_fault = earlier.is_some();
        if ChatCommand::from_turn(&job.turn).is_none()
            && let Some(fault) = earlier.and_then(|faulty| faulty.deferred_trial_fault.take())
        {
            return self
                .run_trial(job, attachment_blocks, model_events, (&session_id, fault))
                .await;
        }
        let mut attempt = self
            .run_prompt_to_completion(job, attachment_blocks, model_events)
            .await;
        let fault = attempt.session_fault;
        if fault != SessionContentFault::None {
            let is_trial_deferred = has_earlier_fault && !attempt.is_repeatable;
            let faulty = FaultySession {
                id: session_id.clone(),
                deferred_trial_fault: is_trial_deferred.then_some(fault),
            };
            self.faulty_sessions.insert(key.clone(), faulty);
            if has_earlier_fault && !is_trial_deferred {
                let mut trial = self
                    .run_trial(job, attachment_blocks, model_events, (&session_id, fault))
                    .await;
                let earlier_events = attempt.completion.unsent_events.into_iter();
                let steer_results =
                    earlier_events.filter(|event| matches!(event, TurnEvent::Steered { .. }));
                trial.completion.unsent_events.extend(steer_results);
                attempt = trial;
            } else if let Some(error) = &mut attempt.completion.outcome.error {
                if is_trial_deferred {
                    error.push_str(DEFERRED_TRIAL_NOTICE);
                } else if fault == SessionContentFault::ContextOverflow {
                    error.push_str(OVERFLOW_NOTICE);
                }
            }
        }
        if attempt.completion.outcome.status == TurnStatus::Completed {
            self.faulty_sessions.remove(&key);
        }
        attempt
    }

    /// Sends the prompt to a trial session that may replace the session `failed_id`.
    async fn run_trial(
        &mut self,
        job: &mut DispatchedTurn,
        attachment_blocks: &[serde_json::Value],
        model_events: &mut mpsc::Receiver<TokenMeterEvent>,
        (failed_id, fault): (&str, SessionContentFault),
    ) -> PromptAttempt {
        let mut trial = match self.prepare_trial_session(job, failed_id, fault).await {
            Ok(()) => {
                self.run_prompt_to_completion(job, attachment_blocks, model_events)
                    .await
            }
            Err(outcome) => outcome.into(),
        };
        self.finish_trial(&mut trial.completion.outcome);
        trial
    }

    /// Returns the id of the session that receives the next prompt.
    fn get_session_id(&self) -> Option<&str> {
        Some(&self.adapter.as_ref()?.sessions.last()?.id)
    }

    /// Opens a trial for the session `failed_id`. The error is the turn's outcome.
    async fn prepare_trial_session(
        &mut self,
        job: &mut DispatchedTurn,
        failed_id: &str,
        fault: SessionContentFault,
    ) -> Result<(), TurnOutcome> {
        let key = job.turn.session_key.clone();
        let (idle_timeout, progress) = (self.get_idle_timeout(), self.progress.subscribe());
        let open_trial = async {
            self.ensure_adapter_and_open_session(&key).await?;
            // After `!new`, or with an adapter that cannot reopen a session, the session is new.
            let is_failed_session = self.get_session_id() == Some(failed_id);
            match self.adapter.as_mut().filter(|_| is_failed_session) {
                Some(adapter) => {
                    let needs_history = fault != SessionContentFault::ContextOverflow;
                    adapter.open_trial_session(&key, needs_history).await
                }
                None => Ok(()),
            }
        };
        let opened = tokio::select! {
            biased;
            stop = job.wait_for_stop_before_prompt(idle_timeout, progress) => Err(stop),
            opened = open_trial => Ok(opened),
        };
        match opened {
            Ok(Ok(())) => Ok(()),
            Ok(Err(failure)) => Err(TurnOutcome::from_error(
                &self.stop_adapter_after_failure(failure).await,
            )),
            Err(stop) => {
                self.stop_adapter(Duration::ZERO).await;
                Err(stop.to_outcome())
            }
        }
    }

    /// Reports the result of a trial session, and closes a trial that did not complete.
    fn finish_trial(&mut self, outcome: &mut TurnOutcome) {
        if outcome.status == TurnStatus::Completed {
            let notice = "The session failed twice, and a new session replaced that session";
            self.services.journal.record_history_event(
                &self.origin.borrow(),
                EventKind::Notice,
                notice,
            );
            return;
        }
        outcome.session_fresh = false;
        if let Some(error) = &mut outcome.error {
            error.push_str(" A new session failed too, so the conversation is kept.");
        }
        if let Some(adapter) = &mut self.adapter {
            adapter.discard_trial_session();
        }
    }
}
