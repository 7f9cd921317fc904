//! The pool's state: the room slots, with the running and waiting turns of each. Owned by the pool
//! task.

mod config;
mod control;
mod slots;
mod wait_reason;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, OnceLock},
};

use futures_util::{FutureExt, future::BoxFuture, stream::FuturesUnordered};
use harness_proto::{
    Error,
    names::{MachinePolicy, RoomState},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    domain::{
        history::{HistoryEventScope, TurnTokensAndCost},
        ids::{RoomId, TurnId},
        policy,
        scope::ScopeId,
        status::RoomStatus,
        turn::{
            AcceptedTurn, FinalTurnEventsAndOutcome, SteerTurnRequest, Turn, TurnEvent,
            TurnEventStream, TurnOutcome, TurnRejection,
        },
    },
    rooms::{
        AgentConfig, SharedRoomServices,
        pool::{
            admission::{self, RoomQueueLoad},
            spares::SpareKeeper,
            worker::{RoomWorker, RoomWorkerCommand},
        },
        spec::RoomSpec,
        turn::{
            job::DispatchedTurn,
            stop::{
                TurnStopCause, {self},
            },
        },
    },
    store::TurnRequestSummary,
};

const STEER_CHANNEL_CAPACITY: usize = 16;

struct QueuedTurn {
    scope: ScopeId,
    turn: Turn,
    deadline: Instant,
    reported_wait_reason: Option<wait_reason::WaitReason>,
    events: mpsc::Sender<TurnEvent>,
    completion_sender: oneshot::Sender<FinalTurnEventsAndOutcome>,
}

struct RunningTurn {
    id: TurnId,
    /// The spec at the start of the turn.
    spec: Arc<RoomSpec>,
    session_key: String,
    /// The turn without the message's content.
    metadata: Turn,
    events: mpsc::WeakSender<TurnEvent>,
    stop_sender: watch::Sender<Option<TurnStopCause>>,
    steers: mpsc::Sender<SteerTurnRequest>,
    is_steerable: Arc<OnceLock<bool>>,
    completion_sender: oneshot::Sender<FinalTurnEventsAndOutcome>,
}

struct RoomSlot {
    /// The spec of the current worker, or of the next worker if there is none.
    spec: Arc<RoomSpec>,
    /// Dropping this sender makes the worker exit after the current turn.
    worker: Option<mpsc::Sender<RoomWorkerCommand>>,
    /// Whether the slot counts against `--max-rooms`. Without a permit, the slot's turns wait.
    has_process_permit: bool,
    /// The scopes whose workers must exit before the next worker starts.
    evicted_scopes: Vec<ScopeId>,
    running: Option<RunningTurn>,
    waiting: VecDeque<QueuedTurn>,
    last_used: Instant,
    /// The session key of the last turn, which is opened when the room is warmed.
    session_key: String,
}

impl RoomSlot {
    fn count_unfinished_turns(&self) -> usize {
        self.waiting.len() + usize::from(self.running.is_some())
    }

    fn measure_queue_load<'a>(
        &self,
        room: &'a RoomId,
        session_key: &str,
    ) -> RoomQueueLoad<&'a RoomId> {
        let waiting_turns = || self.waiting.iter().map(|waiting| &waiting.turn);
        let session_keys = (self.running.iter().map(|running| &running.session_key))
            .chain(waiting_turns().map(|turn| &turn.session_key));
        RoomQueueLoad {
            room,
            unfinished_count: self.count_unfinished_turns(),
            session_turn_count: session_keys.filter(|key| *key == session_key).count(),
            waiting_bytes: waiting_turns().map(Turn::estimate_memory_bytes).sum(),
        }
    }

    fn iter_turn_ids(&self) -> impl Iterator<Item = &TurnId> {
        let running = self.running.iter().map(|running| &running.id);
        running.chain(self.waiting.iter().map(|waiting| &waiting.turn.id))
    }
}

pub enum RoomPoolEvent {
    TurnFinished(
        ScopeId,
        Option<(FinalTurnEventsAndOutcome, TurnTokensAndCost)>,
    ),
    Resumed,
}

pub struct RoomPoolState {
    services: Arc<SharedRoomServices>,
    config: Arc<AgentConfig>,
    spares: SpareKeeper,
    slots: HashMap<ScopeId, RoomSlot>,
    /// For each room, a token that is cancelled when the last worker has exited or the room's
    /// removal is complete. The next worker waits for that token.
    exit_tokens: HashMap<ScopeId, CancellationToken>,
    pub events: FuturesUnordered<BoxFuture<'static, RoomPoolEvent>>,
    /// While above zero, turns are accepted and wait.
    pause_count: usize,
    is_closed: bool,
    /// Whether no turn is unfinished.
    pub idle_sender: watch::Sender<bool>,
}

impl RoomPoolState {
    pub fn new(
        services: Arc<SharedRoomServices>,
        config: Arc<AgentConfig>,
        spares: SpareKeeper,
    ) -> Self {
        Self {
            services,
            config,
            spares,
            slots: HashMap::new(),
            exit_tokens: HashMap::new(),
            events: FuturesUnordered::new(),
            pause_count: 0,
            is_closed: false,
            idle_sender: watch::Sender::new(true),
        }
    }

    pub fn submit_turn(&mut self, turn: Turn) -> Result<AcceptedTurn, TurnRejection> {
        if self.is_closed {
            return Err(TurnRejection::Busy("harnessd is stopping"));
        }
        if self
            .slots
            .values()
            .flat_map(RoomSlot::iter_turn_ids)
            .any(|id| *id == turn.id)
        {
            return Err(TurnRejection::Duplicate);
        }
        let room = self
            .config
            .resolve_turn_scope(&self.services.journal, &turn);
        let loads: Vec<_> = (self.slots.iter())
            .map(|(scope, slot)| slot.measure_queue_load(&scope.room, &turn.session_key))
            .collect();
        let max_rooms = self.config.settings.max_rooms.get().into();
        let turn_bytes = turn.estimate_memory_bytes();
        let queued = admission::decide_turn_admission(&loads, max_rooms, &turn.room, turn_bytes)
            .map_err(TurnRejection::Busy)?;
        self.services.journal.record_turn_start(
            &self.build_event_origin(&room, &turn.id),
            TurnRequestSummary::from_turn(&turn),
        );
        let (reports, completion_sender, accepted) = TurnEventStream::create_turn_event_channel();
        self.try_acquire_process_permit(&room);
        let waiting = QueuedTurn {
            scope: room.clone(),
            reported_wait_reason: None,
            deadline: stop::to_monotonic_deadline(turn.deadline),
            turn,
            events: reports,
            completion_sender,
        };
        self.get_or_create_room_slot(&room)
            .waiting
            .push_back(waiting);
        self.stop_turns_from_blocked_senders();
        self.start_next_turn(&room);
        Ok(AcceptedTurn {
            queued_count: queued,
            events: accepted,
        })
    }

    fn get_or_create_room_slot(&mut self, room: &ScopeId) -> &mut RoomSlot {
        self.slots.entry(room.clone()).or_insert_with(|| RoomSlot {
            spec: Arc::new(self.config.build_scope_spec(room)),
            worker: None,
            has_process_permit: false,
            evicted_scopes: Vec::new(),
            running: None,
            waiting: VecDeque::new(),
            last_used: Instant::now(),
            session_key: String::new(),
        })
    }

    /// Starts the next turn of `room`, unless a turn is running, the slot has no permit, or the
    /// pool is paused.
    fn start_next_turn(&mut self, room: &ScopeId) {
        if self.config.policy == MachinePolicy::DeterministicOnly {
            self.end_matching_queued_turns(|_| {
                Some(TurnOutcome::from_error(
                    &policy::create_agents_disabled_error(),
                ))
            });
            return self.slots.retain(|_, slot| slot.running.is_some());
        }
        let Some(slot) = self.slots.get_mut(room).filter(|slot| {
            slot.has_process_permit && slot.running.is_none() && self.pause_count == 0
        }) else {
            return;
        };
        let Some(QueuedTurn {
            turn,
            deadline,
            events: reports,
            completion_sender,
            ..
        }) = slot.waiting.pop_front()
        else {
            return;
        };
        let (stop_sender, stop_receiver) = watch::channel(None);
        let (steer_sender, steers) = mpsc::channel(STEER_CHANNEL_CAPACITY);
        let (result_sender, result_receiver) = oneshot::channel();
        let id = turn.id.clone();
        let session = turn.session_key.clone();
        let is_steerable = Arc::default();
        slot.session_key.clone_from(&session);
        slot.running = Some(RunningTurn {
            id,
            spec: slot.spec.clone(),
            session_key: session,
            metadata: turn.copy_without_content(),
            events: reports.downgrade(),
            stop_sender,
            steers: steer_sender,
            is_steerable: Arc::clone(&is_steerable),
            completion_sender,
        });
        self.send_room_worker_command(
            room,
            RoomWorkerCommand::Run(
                Box::new(DispatchedTurn {
                    limits: self.config.get_token_limits(&room.room),
                    turn,
                    deadline,
                    events: reports,
                    stop_receiver,
                    steers,
                    is_steerable,
                }),
                result_sender,
            ),
        );
        let room = room.clone();
        self.events.push(
            result_receiver
                .map(|result| RoomPoolEvent::TurnFinished(room, result.ok()))
                .boxed(),
        );
    }

    fn send_room_worker_command(&mut self, room: &ScopeId, command: RoomWorkerCommand) {
        let Some(slot) = self.slots.get_mut(room) else {
            return;
        };
        let worker = slot
            .worker
            .take()
            .filter(|worker| !worker.is_closed())
            .unwrap_or_else(|| {
                self.exit_tokens
                    .retain(|_, exit_token| !exit_token.is_cancelled());
                let predecessors = std::mem::take(&mut slot.evicted_scopes)
                    .iter()
                    .chain([room])
                    .filter_map(|room| self.exit_tokens.get(room).cloned())
                    .collect();
                let (worker, exit_token) = RoomWorker::spawn(
                    self.services.clone(),
                    self.config.clone(),
                    slot.spec.clone(),
                    self.spares.clone(),
                    predecessors,
                );
                self.exit_tokens.insert(room.clone(), exit_token);
                worker
            });
        // A worker receives one turn at a time, so the channel has capacity. If the send fails
        // anyway, the turn fails.
        slot.worker.insert(worker).try_send(command).ok();
    }

    pub fn handle_pool_event(&mut self, event: RoomPoolEvent) {
        match event {
            RoomPoolEvent::TurnFinished(room, result) => {
                let Some(slot) = self.slots.get_mut(&room) else {
                    return;
                };
                slot.last_used = Instant::now();
                let Some(running) = slot.running.take() else {
                    return;
                };
                let build_failure_result = || {
                    (
                        TurnOutcome::from_error(
                            &Error::failed("The room failed unexpectedly").with_hint("Ask again."),
                        )
                        .into(),
                        TurnTokensAndCost::default(),
                    )
                };
                let (completion, usage) = result.unwrap_or_else(build_failure_result);
                self.record_and_send_turn_completion(
                    &room,
                    &running.id,
                    running.completion_sender,
                    completion,
                    usage,
                );
                self.start_next_turn(&room);
            }
            RoomPoolEvent::Resumed => {
                self.pause_count -= 1;
                self.list_room_ids()
                    .iter()
                    .for_each(|room| self.start_next_turn(room));
            }
        }
    }

    fn record_and_send_turn_completion(
        &mut self,
        room: &ScopeId,
        turn: &TurnId,
        completion_sender: oneshot::Sender<FinalTurnEventsAndOutcome>,
        completion: FinalTurnEventsAndOutcome,
        usage: TurnTokensAndCost,
    ) {
        self.services.journal.record_turn_end(
            &self.build_event_origin(room, turn),
            &completion.outcome,
            usage,
        );
        completion_sender.send(completion).ok();
    }

    /// Ends each waiting turn for which `outcome` returns `Some`, and returns the count.
    fn end_matching_queued_turns(
        &mut self,
        outcome: impl Fn(&QueuedTurn) -> Option<TurnOutcome>,
    ) -> usize {
        let mut ended_turns = Vec::new();
        for slot in self.slots.values_mut() {
            for waiting in std::mem::take(&mut slot.waiting) {
                match outcome(&waiting) {
                    Some(outcome) => ended_turns.push((waiting, outcome)),
                    None => slot.waiting.push_back(waiting),
                }
            }
        }
        let count = ended_turns.len();
        for (
            QueuedTurn {
                scope,
                turn,
                completion_sender,
                ..
            },
            outcome,
        ) in ended_turns
        {
            self.record_and_send_turn_completion(
                &scope,
                &turn.id,
                completion_sender,
                outcome.into(),
                TurnTokensAndCost::default(),
            );
        }
        count
    }

    pub fn list_room_statuses(&self) -> Vec<RoomStatus> {
        let build_status = |room: ScopeId| {
            let slot = &self.slots[&room];
            RoomStatus {
                state: if slot.count_unfinished_turns() > 0 {
                    RoomState::Running
                } else {
                    RoomState::Idle
                },
                running_turn: slot.running.as_ref().map(|running| running.id.clone()),
                queued_count: slot.waiting.len(),
                usage: self
                    .services
                    .monitor
                    .get_room_resource_usage(&self.config.agent, &room),
                ..super::inventory::build_asleep_room_status(
                    &self.config,
                    &self.services.journal,
                    &room,
                )
            }
        };
        self.list_room_ids().into_iter().map(build_status).collect()
    }

    fn list_room_ids(&self) -> Vec<ScopeId> {
        let mut rooms: Vec<_> = self.slots.keys().cloned().collect();
        rooms.sort();
        rooms
    }

    fn build_event_origin(&self, room: &ScopeId, turn: &TurnId) -> HistoryEventScope {
        HistoryEventScope::from_scope(&self.config.agent, room, Some(turn))
    }
}
