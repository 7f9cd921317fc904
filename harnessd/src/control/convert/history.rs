//! Conversions for turns, events and token usage.

use harness_proto::{
    Result,
    names::{self, ChatEventKind},
    v1,
};

use super::common::{convert_vec_items, parse_room_filter, to_string_or_empty};
use crate::domain::{
    history::{HistoryEvent, HistoryFilter, HistoryListing, HistoryQuery, TurnDetail, TurnRecord},
    token_usage::TokenUsageEntry,
    turn::{AgentActivityKind, TurnEvent},
};

/// The result selects every agent.
pub fn parse_history_query(request: v1::HistoryRequest) -> Result<HistoryQuery> {
    let parse_status = |name: String| names::parse_enum_variant("turn status", &name);
    Ok(HistoryQuery {
        scope: HistoryFilter {
            agent: None,
            room: parse_room_filter(request.room),
        },
        limit: request.limit as usize,
        since_ms: request.since_ms,
        sender: request.sender,
        status: request.status.map(parse_status).transpose()?,
        search: request.search,
    })
}

/// Returns `None` for an event that the terminal does not display.
pub fn to_chat_event(turn_event: TurnEvent) -> Option<v1::ChatEvent> {
    let build_event = |kind: ChatEventKind, text, status| v1::ChatEvent {
        kind: kind.to_string(),
        text,
        status,
        ..Default::default()
    };
    Some(match turn_event {
        TurnEvent::Text(text) => build_event(ChatEventKind::Text, text, String::new()),
        TurnEvent::Tool { name, status, .. } => build_event(ChatEventKind::Tool, name, status),
        TurnEvent::Activity {
            kind: AgentActivityKind::Tool,
            status,
            message,
            proposal,
        } => v1::ChatEvent {
            proposal: to_string_or_empty(proposal),
            ..build_event(ChatEventKind::Activity, message, status)
        },
        TurnEvent::Done(outcome) => v1::ChatEvent {
            error: to_string_or_empty(outcome.error),
            ..build_event(
                ChatEventKind::Done,
                outcome.text,
                outcome.status.to_string(),
            )
        },
        TurnEvent::Activity { .. } | TurnEvent::Steered { .. } => return None,
    })
}

impl From<HistoryEvent> for v1::Event {
    fn from(
        HistoryEvent {
            at_ms,
            agent,
            room,
            thread,
            turn,
            kind,
            detail,
            remedy,
            sender,
        }: HistoryEvent,
    ) -> Self {
        let sender = sender.unwrap_or_default();
        Self {
            sender_id: sender.id,
            sender_username: sender.username,
            at_ms,
            agent: agent.unwrap_or_default(),
            room: room.unwrap_or_default(),
            thread: thread.unwrap_or_default(),
            turn: turn.unwrap_or_default(),
            kind: kind.to_string(),
            detail,
            remedy: remedy.unwrap_or_default(),
        }
    }
}

impl From<HistoryListing> for v1::HistoryReply {
    fn from(
        HistoryListing {
            turns,
            refusals,
            hub_calls: calls,
            room_stops: stops,
            pushes,
        }: HistoryListing,
    ) -> Self {
        Self {
            turns: convert_vec_items(turns),
            refusals: convert_vec_items(refusals),
            calls: convert_vec_items(calls),
            stops: convert_vec_items(stops),
            pushes: convert_vec_items(pushes),
        }
    }
}

impl From<TurnRecord> for v1::TurnRecord {
    fn from(turn: TurnRecord) -> Self {
        Self {
            id: turn.id,
            agent: turn.agent,
            room: turn.room,
            thread: turn.thread,
            sender: turn.sender,
            asked: turn.prompt_excerpt,
            started_ms: turn.started_ms,
            ended_ms: turn.ended_ms,
            status: turn.status.to_string(),
            error: turn.error,
            input_tokens: turn.usage.tokens.map(|tokens| tokens.input),
            output_tokens: turn.usage.tokens.map(|tokens| tokens.output),
            cache_read_tokens: turn.usage.tokens.map(|tokens| tokens.cache_read),
            cache_write_tokens: turn.usage.tokens.map(|tokens| tokens.cache_write),
            sender_id: turn.sender_id,
            sender_username: turn.sender_username,
            reply: turn.reply,
            cost_usd: turn.usage.cost_usd,
        }
    }
}

impl From<TurnDetail> for v1::TurnDetail {
    fn from(
        TurnDetail {
            turn,
            events,
            later_event_count: later_events,
        }: TurnDetail,
    ) -> Self {
        Self {
            turn: Some(turn.into()),
            events: convert_vec_items(events),
            later_events,
        }
    }
}

impl From<TokenUsageEntry> for v1::UsageRow {
    fn from(entry: TokenUsageEntry) -> Self {
        let tokens = entry.tokens;
        Self {
            name: entry.name,
            open_pull_requests: entry.open_pull_request_count,
            merged_pull_requests: entry.merged_pull_request_count,
            input_tokens: tokens.input,
            output_tokens: tokens.output,
            cache_read_tokens: tokens.cache_read,
            cache_write_tokens: tokens.cache_write,
            counted_tokens: tokens.compute_weighted_token_total(),
        }
    }
}
