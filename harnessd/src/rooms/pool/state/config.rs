//! Applies a change of the agent's configuration to the pool.

use std::sync::Arc;

use harness_proto::{Error, names::MachinePolicy};

use super::RoomPoolState;
use crate::{
    domain::turn::TurnOutcome,
    rooms::{AgentConfig, turn::stop::TurnStopCause},
};

impl RoomPoolState {
    pub fn set_config(&mut self, config: Arc<AgentConfig>) {
        let isolation_may_change =
            !Arc::ptr_eq(&config.isolation_cache, &self.config.isolation_cache);
        // The hub sent the waiting turns under the stronger isolation, which lets more users prompt
        // the agent.
        if config.settings.isolation.get_isolation_strength()
            < self.config.settings.isolation.get_isolation_strength()
        {
            self.end_matching_queued_turns(|_| {
                Some(TurnOutcome::from_error(
                    &Error::failed("The owner changed the isolation").with_hint("Ask again."),
                ))
            });
        }
        self.config = config;
        self.stop_turns_from_blocked_senders();
        self.apply_room_spec_changes(isolation_may_change);
    }

    /// Replaces each worker whose spec has changed, and stops the running turn if the change
    /// revokes any access.
    fn apply_room_spec_changes(&mut self, should_restart_all: bool) {
        let is_deterministic_only = self.config.policy == MachinePolicy::DeterministicOnly;
        for (room, slot) in &mut self.slots {
            let spec = self.config.build_scope_spec(room);
            if let Some(running) = slot
                .running
                .as_ref()
                .filter(|running| is_deterministic_only || running.spec.is_access_reduced_by(&spec))
            {
                running
                    .stop_sender
                    .send_replace(Some(TurnStopCause::AccessRevoked));
            }
            if should_restart_all || is_deterministic_only || slot.spec.requires_restart_for(&spec)
            {
                slot.worker = None;
            }
            slot.spec = Arc::new(spec);
        }
        self.list_room_ids()
            .iter()
            .for_each(|room| self.start_next_turn(room));
        let recent = self
            .list_rooms_to_keep_warm()
            .into_iter()
            .filter_map(|room| Some((room.clone(), self.slots.get(room)?.session_key.clone())))
            .collect();
        self.warm_rooms(recent);
    }
}
