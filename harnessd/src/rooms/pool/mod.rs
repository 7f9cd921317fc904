//! An agent's room pool, which assigns slots to rooms and queues turns. This file has the handle
//! and the task.

mod admission;
mod chat;
mod expiry;
mod inventory;
mod removal;
mod setup;
mod spares;
mod state;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::Arc;

use futures_util::StreamExt;
use harness_proto::{Error, Result};
pub use removal::{PruneExecution, RemovalMode, RoomRemovalOutcome};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    AgentConfig, SharedRoomServices,
    pool::{spares::SpareKeeper, state::RoomPoolState},
};
use crate::{
    domain::{
        ids::TurnId,
        scope::ScopeId,
        status::RoomStatus,
        turn::{
            AcceptedTurn, SteerTurnRequest, SteerTurnResponse, Turn, TurnRejection,
            TurnRequestHandler,
        },
    },
    util::{
        log,
        mailbox::{ActorMailbox, ActorOperation},
    },
};

#[derive(Clone)]
pub struct RoomPool {
    state: ActorMailbox<RoomPoolState>,
    services: Arc<SharedRoomServices>,
    config: watch::Sender<Arc<AgentConfig>>,
    idle_receiver: watch::Receiver<bool>,
    /// Wakes the task that purges the trash.
    trash_changes: mpsc::Sender<()>,
    spares: SpareKeeper,
    /// Stops the task that removes expired threads.
    shutdown_token: CancellationToken,
}

/// While this guard exists, turns are accepted but not started.
pub struct TurnPauseGuard {
    _drop_guard: DropGuard,
}

impl RoomPool {
    pub fn spawn(services: Arc<SharedRoomServices>, config: Arc<AgentConfig>) -> Self {
        config.workspace.clean_staging_directory();
        services.room_hosts.publish_config(&config);
        let (mailbox, messages) = ActorMailbox::new();
        let (config_sender, config_receiver) = watch::channel(config.clone());
        let spares = SpareKeeper::spawn(services.clone(), config_receiver.clone());
        let state = RoomPoolState::new(services.clone(), config, spares.clone());
        let idle_receiver = state.idle_sender.subscribe();
        let (trash_changes, trash_receiver) = mpsc::channel(1);
        let purger = removal::run_trash_purger(
            config_receiver.clone(),
            idle_receiver.clone(),
            trash_receiver,
        );
        tokio::spawn(purger);
        tokio::spawn(run_pool_loop(state, messages, config_receiver));
        let pool = Self {
            state: mailbox,
            services,
            config: config_sender,
            idle_receiver,
            trash_changes,
            spares,
            shutdown_token: CancellationToken::new(),
        };
        let expiry = pool.clone().run_thread_expiry_loop();
        tokio::spawn(
            pool.shutdown_token
                .clone()
                .run_until_cancelled_owned(expiry),
        );
        pool
    }

    pub fn get_config(&self) -> Arc<AgentConfig> {
        self.config.borrow().clone()
    }

    /// Replaces the configuration. Every later call on the pool sees `config`.
    pub fn set_config(&self, config: Arc<AgentConfig>) {
        self.services.room_hosts.publish_config(&config);
        self.config.send_replace(config);
    }

    /// Starts the most recently used rooms, up to `--keep-warm`, and builds the missing spares.
    pub async fn warm_recent_rooms(&self) {
        let threads = self.get_config().workspace.list_threads();
        self.spares
            .request_spares(threads.into_iter().map(|thread| thread.room).collect());
        let recent_rooms = self
            .services
            .journal
            .list_recent_rooms(&self.get_config().agent);
        self.state
            .send(|state| state.warm_rooms(recent_rooms))
            .await;
    }

    /// Returns the status of each room that has a slot in the pool.
    pub async fn list_pooled_room_statuses(&self) -> Result<Vec<RoomStatus>> {
        self.state
            .call_actor(|state| state.list_room_statuses())
            .await
    }

    /// Cancels the running and waiting turns within `room`, and returns their count.
    pub async fn cancel_room_turns(&self, room: ScopeId) -> Result<usize> {
        self.state
            .call_actor(move |state| {
                state.cancel_matching_turns(
                    "by the owner, with `harnessctl rooms cancel`",
                    |id, _| room.contains(id),
                )
            })
            .await
    }

    /// Clears the stored and live sessions within `room`, or of all rooms. A running turn finishes
    /// in the old session.
    pub async fn clear_sessions(&self, room: Option<ScopeId>) -> Result<()> {
        let config = self.get_config();
        let journal = &self.services.journal;
        match &room {
            None => journal.delete_stored_sessions(&config.agent, None),
            Some(room) => {
                let mut scopes = config.workspace.list_threads();
                scopes.retain(|thread| room.contains(thread) && thread != room);
                for scope in scopes.iter().chain([room]) {
                    let directory = config.workspace.room_directory(scope).display().to_string();
                    journal.delete_stored_sessions(&config.agent, Some(directory));
                }
            }
        }
        self.state
            .call_actor(move |state| state.request_room_workers_exit(room.as_ref()))
            .await
    }

    /// Pauses the start of new turns. If any turn is in flight, fails with the names of the rooms.
    pub async fn pause_new_turns(&self) -> Result<TurnPauseGuard> {
        let resume_token = CancellationToken::new();
        let pause = TurnPauseGuard {
            _drop_guard: resume_token.clone().drop_guard(),
        };
        self.state
            .call_actor(|state| state.pause_new_turns(resume_token))
            .await?
            .map(|()| pause)
            .map_err(|rooms| {
                let rooms: Vec<_> = rooms.iter().map(ScopeId::to_string).collect();
                Error::busy(format!("Turns are in flight in: {}", rooms.join(", "))).with_hint(
                    "Wait for the turns to finish, or run `harnessctl rooms cancel ROOM`.",
                )
            })
    }

    /// Rejects new turns, waits for running turns until `deadline` completes, and then stops all
    /// processes.
    pub async fn shut_down(&self, deadline: impl Future<Output = ()>) {
        self.shutdown_token.cancel();
        self.spares.stop_building();
        self.state
            .call_actor(RoomPoolState::stop_accepting_turns)
            .await
            .ok();
        tokio::select! {
            () = self.wait_until_idle() => {}
            () = deadline => {}
        }
        self.abort_all_turns().await;
    }

    /// Fails every turn, and waits until all processes have exited.
    pub async fn abort_all_turns(&self) {
        self.spares.stop_building();
        for exit_token in self
            .state
            .call_actor(RoomPoolState::stop_all_turns_and_workers)
            .await
            .unwrap_or_default()
        {
            exit_token.cancelled().await;
        }
        self.state
            .call_actor(RoomPoolState::evict_idle_room_slots)
            .await
            .ok();
    }

    pub fn is_idle(&self) -> bool {
        *self.idle_receiver.borrow()
    }

    async fn wait_until_idle(&self) {
        self.idle_receiver.clone().wait_for(|idle| *idle).await.ok();
    }
}

impl TurnRequestHandler for RoomPool {
    async fn start_turn(&self, turn: Turn) -> Result<AcceptedTurn, TurnRejection> {
        self.state
            .call_actor(|state| state.submit_turn(turn))
            .await
            .unwrap_or(Err(TurnRejection::Busy("harnessd is stopping")))
    }

    async fn cancel_turn(&self, turn: TurnId) {
        self.state
            .send(move |state| _ = state.cancel_matching_turns("by the hub", |_, id| *id == turn))
            .await;
    }

    async fn steer_turn(&self, turn: TurnId, steer: SteerTurnRequest) -> SteerTurnResponse {
        self.state
            .call_actor(move |state| state.steer_turn(&turn, steer))
            .await
            .unwrap_or(SteerTurnResponse::NotRunning)
    }

    async fn reset_sessions(&self) {
        if let Err(error) = self.clear_sessions(None).await {
            log::warn(format_args!("Cannot reset the sessions: {error}"));
        }
    }
}

/// Runs until the last handle is dropped.
async fn run_pool_loop(
    mut state: RoomPoolState,
    mut messages: mpsc::Receiver<ActorOperation<RoomPoolState>>,
    mut config_receiver: watch::Receiver<Arc<AgentConfig>>,
) {
    loop {
        let now = Instant::now();
        let next_deadline = state.expire_turns_and_slots(now);
        tokio::select! {
            biased;
            Ok(()) = config_receiver.changed() => state.set_config(config_receiver.borrow_and_update().clone()),
            Some(event) = state.events.next() => state.handle_pool_event(event),
            message = messages.recv() => match message {
                Some(message) => message(&mut state),
                None => return,
            },
            () = sleep_until(next_deadline.unwrap_or(now)), if next_deadline.is_some() => {}
        }
    }
}
