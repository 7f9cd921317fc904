//! The turn and event records that the database stores.

use harness_proto::names::{EventKind, TurnStatus};

use super::{
    ids::{AgentId, RoomId, TurnId},
    scope::{ScopeId, ThreadKey},
    token_usage::TokenUsage,
};

/// The agent, room and turn in which an event occurred.
#[derive(Clone, Debug)]
pub struct HistoryEventScope {
    pub agent: AgentId,
    pub room: Option<RoomId>,
    pub thread: Option<ThreadKey>,
    pub turn: Option<TurnId>,
}

impl HistoryEventScope {
    pub fn from_agent(agent: &AgentId) -> Self {
        Self {
            agent: agent.clone(),
            room: None,
            thread: None,
            turn: None,
        }
    }

    pub fn from_scope(agent: &AgentId, scope: &ScopeId, turn: Option<&TurnId>) -> Self {
        Self {
            agent: agent.clone(),
            room: Some(scope.room.clone()),
            thread: scope.thread.clone(),
            turn: turn.cloned(),
        }
    }

    pub fn get_scope(&self) -> Option<ScopeId> {
        Some(ScopeId {
            room: self.room.clone()?,
            thread: self.thread.clone(),
        })
    }
}

/// Selects events and turns. A field that is `None` matches every value.
#[derive(Default)]
pub struct HistoryFilter {
    pub agent: Option<String>,
    /// `ROOM`, which includes the room's threads, or `ROOM/THREAD`.
    pub room: Option<String>,
}

impl HistoryFilter {
    pub fn get_room_and_thread(&self) -> (Option<String>, Option<String>) {
        match self.room.as_deref().map(str::parse::<ScopeId>) {
            Some(Ok(ScopeId { room, thread })) => (
                Some(room.to_string()),
                thread.map(|key| key.as_str().into()),
            ),
            _ => (self.room.clone(), None),
        }
    }

    pub fn matches_event(&self, event: &HistoryEvent) -> bool {
        let (room, thread) = self.get_room_and_thread();
        (self.agent.is_none() || self.agent == event.agent)
            && (room.is_none() || room == event.room)
            && (thread.is_none() || thread == event.thread)
    }
}

/// The arguments of `harnessctl history`. A field that is `None` matches every turn.
#[derive(Default)]
pub struct HistoryQuery {
    pub scope: HistoryFilter,
    /// The maximum length of each list in the result.
    pub limit: usize,
    pub since_ms: Option<i64>,
    pub sender: Option<String>,
    pub status: Option<TurnStatus>,
    pub search: Option<String>,
}

impl HistoryQuery {
    /// Whether the query selects turns by a property that events do not have.
    pub fn has_turn_filter(&self) -> bool {
        self.sender.is_some() || self.status.is_some() || self.search.is_some()
    }
}

/// A stored or live event. `agent`, `room` and `turn` are `None` if not applicable.
#[derive(Clone, Debug)]
pub struct HistoryEvent {
    pub at_ms: i64,
    pub agent: Option<String>,
    pub room: Option<String>,
    pub thread: Option<String>,
    pub turn: Option<String>,
    pub kind: EventKind,
    pub detail: String,
    /// For a refusal, the shell command that would allow the refused operation.
    pub remedy: Option<String>,
    /// Set only for the live event that starts a turn.
    pub sender: Option<EventSender>,
}

#[derive(Clone, Debug, Default)]
pub struct EventSender {
    pub id: String,
    pub username: String,
}

impl HistoryEvent {
    /// Returns `ROOM`, `ROOM/THREAD`, or an empty string.
    pub fn format_scope(&self) -> String {
        let room = self.room.as_deref().unwrap_or_default();
        self.thread
            .as_ref()
            .map_or(room.into(), |thread| format!("{room}/{thread}"))
    }

    /// Creates an event with the current time that belongs to no agent.
    pub fn new(kind: EventKind, detail: String) -> Self {
        Self {
            at_ms: jiff::Timestamp::now().as_millisecond(),
            agent: None,
            room: None,
            thread: None,
            turn: None,
            kind,
            detail,
            remedy: None,
            sender: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TurnTokensAndCost {
    pub tokens: Option<TokenUsage>,
    pub cost_usd: Option<f64>,
}

pub struct TurnRecord {
    pub id: String,
    pub agent: String,
    pub room: String,
    /// Empty for a turn in the room's own directory.
    pub thread: String,
    pub sender: String,
    pub sender_id: String,
    pub sender_username: String,
    /// Empty in a listing.
    pub reply: String,
    /// The start of the user's message.
    pub prompt_excerpt: String,
    pub started_ms: i64,
    pub ended_ms: Option<i64>,
    pub status: TurnStatus,
    pub error: String,
    pub usage: TurnTokensAndCost,
}

/// Each list is ordered newest first.
pub struct HistoryListing {
    pub turns: Vec<TurnRecord>,
    pub refusals: Vec<HistoryEvent>,
    /// Hub calls that rooms made between turns.
    pub hub_calls: Vec<HistoryEvent>,
    /// Rooms that were stopped for exceeding a resource limit.
    pub room_stops: Vec<HistoryEvent>,
    /// Git pushes. Each event names the requester.
    pub pushes: Vec<HistoryEvent>,
}

pub struct TurnDetail {
    pub turn: TurnRecord,
    pub events: Vec<HistoryEvent>,
    /// The number of events after the last one in `events`.
    pub later_event_count: u32,
}
