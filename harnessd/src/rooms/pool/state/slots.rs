//! Decides which scopes may have a process: permits, eviction and warming.

use std::time::Duration;

use harness_proto::names::MachinePolicy;
use tokio::time::Instant;

use super::{QueuedTurn, RoomPoolState, RoomSlot};
use crate::{
    domain::scope::ScopeId,
    rooms::{pool::worker::RoomWorkerCommand, turn::stop::TurnStopCause},
};

const ROOM_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

impl RoomPoolState {
    /// Gives the slot of `scope` a permit, and evicts the least recently used idle slots if
    /// necessary. Returns `false` if all permits belong to slots with unfinished turns.
    pub(super) fn try_acquire_process_permit(&mut self, scope: &ScopeId) -> bool {
        if self.get_or_create_room_slot(scope).has_process_permit {
            return true;
        }
        let holders = || {
            self.slots
                .iter()
                .filter(|(_, slot)| slot.has_process_permit)
        };
        let max_rooms = usize::from(self.config.settings.max_rooms.get());
        let eviction_count = (holders().count() + 1).saturating_sub(max_rooms);
        let mut idle_slots: Vec<_> = holders()
            .filter(|(_, slot)| slot.count_unfinished_turns() == 0)
            .collect();
        idle_slots.sort_by_key(|(_, slot)| slot.last_used);
        let Some(oldest) = idle_slots.get(..eviction_count) else {
            return false;
        };
        let evicted_scopes: Vec<ScopeId> = oldest.iter().map(|&(id, _)| id.clone()).collect();
        self.slots.retain(|id, _| !evicted_scopes.contains(id));
        let slot = self.get_or_create_room_slot(scope);
        slot.has_process_permit = true;
        slot.evicted_scopes = evicted_scopes;
        true
    }

    /// Gives the available permits to waiting slots. The room with the fewest running turns comes
    /// first, so that the threads of one room cannot starve another room.
    fn assign_available_process_permits(&mut self) {
        self.slots
            .retain(|_, slot| slot.has_process_permit || !slot.waiting.is_empty());
        loop {
            let count_running_turns = |scope: &ScopeId| {
                (self.slots.iter())
                    .filter(|(id, slot)| id.room == scope.room && slot.running.is_some())
                    .count()
            };
            let next_scope = (self.slots.iter())
                .filter(|(_, slot)| !slot.has_process_permit)
                .min_by_key(|(scope, slot)| (count_running_turns(scope), slot.last_used))
                .map(|(scope, _)| scope.clone());
            match next_scope {
                Some(scope) if self.try_acquire_process_permit(&scope) => {
                    self.start_next_turn(&scope)
                }
                _ => return,
            }
        }
    }

    /// Starts `rooms`, given most recent first, and opens the paired session in each. Limited by
    /// `--keep-warm` and by the free slots.
    pub fn warm_rooms(&mut self, rooms: Vec<(ScopeId, String)>) {
        let settings = &self.config.settings;
        let warm_count = usize::from(settings.keep_warm);
        let max_rooms = usize::from(settings.max_rooms.get());
        if self.is_closed || self.config.policy == MachinePolicy::DeterministicOnly {
            return;
        }
        for (room, session) in rooms.into_iter().take(warm_count.min(max_rooms)).rev() {
            if self
                .slots
                .get(&room)
                .map_or(self.slots.len() < max_rooms, |slot| {
                    slot.worker.is_none() && slot.count_unfinished_turns() == 0
                })
            {
                let slot = self.get_or_create_room_slot(&room);
                slot.has_process_permit = true;
                slot.session_key.clone_from(&session);
                self.send_room_worker_command(&room, RoomWorkerCommand::Warm(session));
            }
        }
    }

    pub(super) fn list_rooms_to_keep_warm(&self) -> Vec<&ScopeId> {
        let mut rooms: Vec<_> = self.slots.iter().collect();
        rooms.sort_by_key(|(_, slot)| std::cmp::Reverse(slot.last_used));
        rooms
            .into_iter()
            .take(self.config.settings.keep_warm.into())
            .map(|(room, _)| room)
            .collect()
    }

    /// Ends expired waiting turns, assigns permits and evicts idle slots. Returns the next
    /// expiry time.
    pub fn expire_turns_and_slots(&mut self, now: Instant) -> Option<Instant> {
        let is_expired =
            |waiting: &QueuedTurn| waiting.deadline <= now || waiting.events.is_closed();
        if self
            .slots
            .values()
            .flat_map(|slot| &slot.waiting)
            .any(is_expired)
        {
            self.end_matching_queued_turns(|waiting| {
                is_expired(waiting).then(|| {
                    if waiting.deadline <= now {
                        waiting.build_deadline_outcome()
                    } else {
                        TurnStopCause::Cancelled.to_outcome()
                    }
                })
            });
        }
        self.assign_available_process_permits();
        self.report_wait_reasons();
        let warm_rooms: Vec<ScopeId> = self
            .list_rooms_to_keep_warm()
            .into_iter()
            .cloned()
            .collect();
        let get_eviction_time = |room: &ScopeId, slot: &RoomSlot| {
            (slot.count_unfinished_turns() == 0 && !warm_rooms.contains(room))
                .then(|| slot.last_used + ROOM_IDLE_TIMEOUT)
        };
        self.slots.retain(|room, slot| {
            get_eviction_time(room, slot).is_none_or(|eviction_time| eviction_time > now)
        });
        let is_idle = self
            .slots
            .values()
            .all(|slot| slot.count_unfinished_turns() == 0);
        self.idle_sender
            .send_if_modified(|was_idle| std::mem::replace(was_idle, is_idle) != is_idle);
        let deadlines = self
            .slots
            .values()
            .flat_map(|slot| &slot.waiting)
            .map(|waiting| waiting.deadline);
        self.slots
            .iter()
            .filter_map(|(room, slot)| get_eviction_time(room, slot))
            .chain(deadlines)
            .min()
    }

    pub fn evict_idle_room_slots(&mut self) {
        self.slots
            .retain(|_, slot| slot.count_unfinished_turns() > 0);
    }
}
