//! Attributes a room's model calls to the running turn, and rejects calls outside a turn or over a
//! token limit.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use harness_proto::{Error, Result};
use tokio::{
    sync::{Semaphore, mpsc},
    time::Instant,
};

use crate::{
    domain::{
        ids::{AgentId, RoomId},
        token_usage::{DailyTokenLimits, TokenUsage},
        turn::MessageSender,
    },
    gateway::{ModelCallEvent, ModelCallObserver},
    rooms::conditions,
    store::Journal,
};

/// The time after a turn in which auxiliary calls, such as title generation, are still allowed.
const POST_TURN_GRACE_PERIOD: Duration = Duration::from_secs(5);
/// Concurrent model calls of one room while a token limit is set. Further calls wait, so at most
/// this many calls overshoot the limit.
const MAX_CONCURRENT_CALLS: usize = 8;
/// Exceeds the two or three events per call, multiplied by a gateway's connection limit.
const EVENT_CAPACITY: usize = 1024;

/// By agent and room. A room's threads share the room's semaphore.
static CALL_SEMAPHORES: Mutex<BTreeMap<(AgentId, RoomId), Weak<Semaphore>>> =
    Mutex::new(BTreeMap::new());

fn get_room_call_semaphore(agent: &AgentId, room: &RoomId) -> Arc<Semaphore> {
    let mut semaphores = CALL_SEMAPHORES
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
    let entry = semaphores.entry((agent.clone(), room.clone())).or_default();
    entry.upgrade().unwrap_or_else(|| {
        let semaphore = Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS));
        *entry = Arc::downgrade(&semaphore);
        semaphore
    })
}

pub enum TokenMeterEvent {
    Call(ModelCallEvent),
    OverLimit(Error),
}

pub struct TokenMeter {
    journal: Journal,
    agent: AgentId,
    room: RoomId,
    turn: Mutex<Option<MeteredTurn>>,
    call_semaphore: Arc<Semaphore>,
}

struct MeteredTurn {
    sender: MessageSender,
    limits: DailyTokenLimits,
    tokens: Option<TokenUsage>,
    events: mpsc::Sender<TokenMeterEvent>,
    ended_at: Option<Instant>,
}

impl TokenMeter {
    pub fn new(journal: Journal, agent: AgentId, room: RoomId) -> Self {
        Self {
            call_semaphore: get_room_call_semaphore(&agent, &room),
            journal,
            agent,
            room,
            turn: Mutex::default(),
        }
    }

    /// Starts metering a turn of `sender`. Fails if one of `limits` is already exhausted.
    pub fn begin_turn_metering(
        &self,
        sender: &MessageSender,
        limits: DailyTokenLimits,
    ) -> Result<mpsc::Receiver<TokenMeterEvent>> {
        self.check_daily_token_limits(sender, limits)?;
        let (events, receiver) = mpsc::channel(EVENT_CAPACITY);
        *self.lock_metered_turn() = Some(MeteredTurn {
            sender: sender.clone(),
            limits,
            tokens: None,
            events,
            ended_at: None,
        });
        Ok(receiver)
    }

    /// Returns the turn's token usage. The adapter's `reported_tokens` are used only if the gateway
    /// counted none.
    pub fn end_turn_metering(&self, reported_tokens: Option<TokenUsage>) -> Option<TokenUsage> {
        let counted_tokens = self.lock_metered_turn().as_mut().and_then(|turn| {
            turn.ended_at = Some(Instant::now());
            turn.tokens
        });
        counted_tokens
            .or_else(|| reported_tokens.inspect(|&tokens| self.record_token_usage(tokens)))
    }

    fn check_daily_token_limits(
        &self,
        sender: &MessageSender,
        limits: DailyTokenLimits,
    ) -> Result<()> {
        if limits.is_unlimited() {
            return Ok(());
        }
        let (journal, agent, room) = (&self.journal, &self.agent, &self.room);
        let used_today = journal.get_weighted_token_usage_today(agent, room, sender);
        limits
            .check_daily_token_limits(used_today)
            .inspect_err(|_| {
                conditions::raise_token_limit_conditions(journal, agent, room, limits, used_today)
            })
    }

    fn lock_metered_turn(&self) -> MutexGuard<'_, Option<MeteredTurn>> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ModelCallObserver for TokenMeter {
    fn get_model_call_semaphore(&self) -> Option<Arc<Semaphore>> {
        let is_unlimited = self.lock_metered_turn().as_ref()?.limits.is_unlimited();
        (!is_unlimited).then(|| self.call_semaphore.clone())
    }

    fn admit_model_call(&self) -> Result<(), String> {
        let turn = self.lock_metered_turn();
        let turn = turn.as_ref().filter(|turn| {
            turn.ended_at
                .is_none_or(|ended_at| ended_at.elapsed() < POST_TURN_GRACE_PERIOD)
        });
        let turn = turn.ok_or("the model may be called only during a turn")?;
        self.check_daily_token_limits(&turn.sender, turn.limits)
            .map_err(|error| {
                let reason = error.message.clone();
                turn.events.try_send(TokenMeterEvent::OverLimit(error)).ok();
                reason
            })
    }

    fn record_token_usage(&self, delta: TokenUsage) {
        if let Some(turn) = &mut *self.lock_metered_turn() {
            turn.tokens
                .get_or_insert_default()
                .apply_token_count_delta(delta);
            self.journal
                .record_token_usage(&self.agent, &self.room, &turn.sender, delta);
        }
    }

    fn record_model_call_event(&self, event: ModelCallEvent) {
        if let Some(turn) = &*self.lock_metered_turn() {
            // Half of the capacity is reserved for errors, in case the turn is not reading.
            let is_error = matches!(event, ModelCallEvent::Failed(_));
            if is_error || turn.events.capacity() > EVENT_CAPACITY / 2 {
                turn.events.try_send(TokenMeterEvent::Call(event)).ok();
            }
        }
    }
}
