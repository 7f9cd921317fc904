//! Control operations of the hub and the owner on a pool: stop, steer, suspend and pause.

use std::collections::HashSet;

use futures_util::FutureExt;
use harness_proto::names::EventKind;
use tokio_util::sync::CancellationToken;

use super::{RoomPoolEvent, RoomPoolState, RunningTurn};
use crate::{
    domain::{
        ids::TurnId,
        scope::ScopeId,
        turn::{SteerTurnRequest, SteerTurnResponse, Turn, TurnEvent},
    },
    rooms::turn::stop::TurnStopCause,
};

/// The scope has an unfinished turn.
pub struct ScopeIsBusy;

impl RoomPoolState {
    /// Cancels the turns that match `is_selected`, records `reason` for each, and returns the
    /// count.
    pub fn cancel_matching_turns(
        &mut self,
        reason: &str,
        is_selected: impl Fn(&ScopeId, &TurnId) -> bool,
    ) -> usize {
        for (room, slot) in &self.slots {
            for turn in slot.iter_turn_ids().filter(|turn| is_selected(room, turn)) {
                self.services.journal.record_history_event(
                    &self.build_event_origin(room, turn),
                    EventKind::Cancel,
                    reason,
                );
            }
        }
        self.stop_matching_turns(TurnStopCause::Cancelled, is_selected)
    }

    /// Stops the running and waiting turns that match `is_selected`, and returns the count.
    pub fn stop_matching_turns(
        &mut self,
        cause: TurnStopCause,
        is_selected: impl Fn(&ScopeId, &TurnId) -> bool,
    ) -> usize {
        let mut stopped_count = self.end_matching_queued_turns(|waiting| {
            is_selected(&waiting.scope, &waiting.turn.id).then(|| cause.to_outcome())
        });
        for (room, slot) in &self.slots {
            if let Some(running) = slot
                .running
                .as_ref()
                .filter(|running| is_selected(room, &running.id))
            {
                running.stop_sender.send_replace(Some(cause));
                stopped_count += 1;
            }
        }
        stopped_count
    }

    /// Lists the running and waiting turns whose sender's id matches `is_selected`.
    pub fn list_turns_by_sender(&self, is_selected: impl Fn(&str) -> bool) -> HashSet<TurnId> {
        let turns = self.slots.values().flat_map(|slot| {
            let running = slot.running.iter().map(|running| &running.metadata);
            running.chain(slot.waiting.iter().map(|waiting| &waiting.turn))
        });
        turns
            .filter(|turn| is_selected(&turn.sender.id))
            .map(|turn| turn.id.clone())
            .collect()
    }

    /// Stops the running and waiting turns whose sender is in `--block-sender`.
    pub(super) fn stop_turns_from_blocked_senders(&mut self) {
        let blocked_ids = &self.config.settings.block_sender;
        let blocked_turns =
            self.list_turns_by_sender(|id| blocked_ids.iter().any(|blocked_id| blocked_id == id));
        if !blocked_turns.is_empty() {
            self.stop_matching_turns(TurnStopCause::SenderBlocked, |_, turn| {
                blocked_turns.contains(turn)
            });
        }
    }

    fn find_running_turn(&self, id: &TurnId) -> Option<&RunningTurn> {
        let mut turns = self.slots.values().filter_map(|slot| slot.running.as_ref());
        turns.find(|running| running.id == *id)
    }

    pub fn copy_running_turn(&self, id: &TurnId) -> Option<Turn> {
        Some(self.find_running_turn(id)?.metadata.copy_without_content())
    }

    pub fn send_turn_activity(&self, id: &TurnId, message: String) {
        let running = self.find_running_turn(id);
        if let Some(events) = running.and_then(|running| running.events.upgrade()) {
            events.try_send(TurnEvent::from_wait_reason(message)).ok();
        }
    }

    pub fn steer_turn(&self, turn: &TurnId, steer: SteerTurnRequest) -> SteerTurnResponse {
        let running = self.find_running_turn(turn);
        match running.map(|running| (running.is_steerable.get(), running)) {
            // A chat command, which the runner only acknowledges.
            Some((Some(_), running)) if steer.text.is_empty() => {
                match running.steers.try_send(steer) {
                    Ok(()) => SteerTurnResponse::Accepted,
                    Err(_) => SteerTurnResponse::NotRunning,
                }
            }
            Some((Some(false), _)) => SteerTurnResponse::Unsupported,
            Some((Some(true), running))
                if running.stop_sender.borrow().is_none()
                    && running.steers.try_send(steer).is_ok() =>
            {
                SteerTurnResponse::Accepted
            }
            _ => SteerTurnResponse::NotRunning,
        }
    }

    /// Makes the workers within `room`, or all workers, exit after the current turn. That discards
    /// the live sessions.
    pub fn request_room_workers_exit(&mut self, room: Option<&ScopeId>) {
        self.slots
            .iter_mut()
            .filter(|(id, _)| room.is_none_or(|room| room.contains(id)))
            .for_each(|(_, slot)| slot.worker = None);
    }

    /// Removes the idle `room` from the pool. No new worker starts until `resume_token` is
    /// cancelled.
    ///
    /// Returns a token that is cancelled when the room's worker has exited.
    pub fn suspend_idle_room(
        &mut self,
        room: &ScopeId,
        resume_token: CancellationToken,
    ) -> Result<Option<CancellationToken>, ScopeIsBusy> {
        if self
            .slots
            .get(room)
            .is_some_and(|slot| slot.count_unfinished_turns() > 0)
        {
            return Err(ScopeIsBusy);
        }
        self.slots.remove(room);
        Ok(self.exit_tokens.insert(room.clone(), resume_token))
    }

    /// Defers new turns until `resume_token` is cancelled. If turns are in flight, fails with the
    /// ids of their rooms.
    pub fn pause_new_turns(&mut self, resume_token: CancellationToken) -> Result<(), Vec<ScopeId>> {
        let busy_rooms: Vec<_> = self
            .list_room_ids()
            .into_iter()
            .filter(|room| self.slots[room].count_unfinished_turns() > 0)
            .collect();
        if !busy_rooms.is_empty() {
            return Err(busy_rooms);
        }
        self.pause_count += 1;
        self.events.push(
            resume_token
                .cancelled_owned()
                .map(|()| RoomPoolEvent::Resumed)
                .boxed(),
        );
        Ok(())
    }

    /// Rejects new turns, and fails the waiting turns.
    pub fn stop_accepting_turns(&mut self) {
        self.is_closed = true;
        self.end_matching_queued_turns(|_| Some(TurnStopCause::Shutdown.to_outcome()));
    }

    /// Stops every turn and worker. Returns one token per worker, which is cancelled when that
    /// worker has exited.
    pub fn stop_all_turns_and_workers(&mut self) -> Vec<CancellationToken> {
        self.stop_matching_turns(TurnStopCause::Shutdown, |_, _| true);
        self.request_room_workers_exit(None);
        self.exit_tokens.values().cloned().collect()
    }
}
