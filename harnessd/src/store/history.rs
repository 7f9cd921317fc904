//! The history of turns and events: recording, queries and retention.

mod listing;

use std::collections::HashMap;

use harness_proto::{Error, Result, names::EventKind, text};
use rusqlite::{OptionalExtension, Row, params};

use super::{Journal, sessions::RoomLastTurn};
use crate::{
    domain::{
        history::{
            EventSender, HistoryEvent, HistoryEventScope, TurnDetail, TurnRecord, TurnTokensAndCost,
        },
        ids::AgentId,
        token_usage::TokenUsage,
        turn::{Turn, TurnOutcome},
    },
    secrets,
};

const MAX_PROMPT_CHARACTERS: usize = 500;
const MAX_REPLY_CHARACTERS: usize = 20_000;
const EVENT_PAGE_SIZE: usize = 10_000;
/// Bytes stored per event kind in one turn, or in the interval between two turns.
const MAX_BYTES_PER_EVENT_KIND: usize = 1 << 20;
/// Database size above which the oldest events are deleted before the retention period ends.
const MAX_DATABASE_BYTES: i64 = 1 << 30;

/// Bytes of events that a room has stored in the current turn. Each kind has a separate quota, so
/// that a flood of one kind cannot suppress another.
#[derive(Default)]
pub struct TurnEventByteQuota {
    turn_id: Option<String>,
    bytes_by_kind: HashMap<EventKind, usize>,
}

impl TurnEventByteQuota {
    /// Charges `event` to the quota. Returns `event` if within the quota, a truncation notice for
    /// the first event over the quota, and `None` afterwards.
    fn charge_event_to_quota(&mut self, event: HistoryEvent) -> Option<HistoryEvent> {
        if self.turn_id != event.turn {
            *self = Self {
                turn_id: event.turn.clone(),
                bytes_by_kind: HashMap::new(),
            };
        }
        let used_bytes = self.bytes_by_kind.entry(event.kind).or_default();
        if *used_bytes > MAX_BYTES_PER_EVENT_KIND {
            return None;
        }
        let texts = [&event.agent, &event.room, &event.turn, &event.remedy];
        let optional_bytes: usize = texts.into_iter().flatten().map(String::len).sum();
        *used_bytes += optional_bytes + event.detail.len() + 24;
        if *used_bytes <= MAX_BYTES_PER_EVENT_KIND {
            return Some(event);
        }
        let detail =
            "There were too many. No more of this kind are recorded until the next turn.".into();
        Some(HistoryEvent {
            detail,
            remedy: None,
            ..event
        })
    }
}

/// The stored fields of a turn's request.
pub struct TurnRequestSummary {
    sender: String,
    sender_id: String,
    sender_username: String,
    prompt_excerpt: String,
    /// `None` if the turn does not count as room activity.
    session_key: Option<String>,
}

impl TurnRequestSummary {
    pub fn from_turn(turn: &Turn) -> Self {
        let sender = secrets::redact_and_truncate(turn.sender.get_display_name(), 100);
        let prompt_excerpt = secrets::redact_and_truncate(&turn.user_text, MAX_PROMPT_CHARACTERS);
        Self {
            sender,
            prompt_excerpt,
            sender_id: text::truncate_chars(&turn.sender.id, 200).into(),
            sender_username: text::truncate_chars(
                turn.sender.username.as_deref().unwrap_or_default(),
                100,
            )
            .into(),
            session_key: Some(turn.session_key.clone()),
        }
    }

    /// Marks a turn that the daemon handles without the room's process.
    pub fn without_room_activity(self) -> Self {
        Self {
            session_key: None,
            ..self
        }
    }
}

impl Journal {
    /// Broadcasts and stores an event.
    pub fn record_history_event(&self, origin: &HistoryEventScope, kind: EventKind, detail: &str) {
        self.broadcast_and_store_event(origin.build_event(kind, detail));
    }

    /// Records a refused operation. `remedy` is the command that would allow the operation.
    pub fn record_refused_operation(
        &self,
        origin: &HistoryEventScope,
        detail: &str,
        remedy: Option<String>,
    ) {
        self.broadcast_and_store_event(HistoryEvent {
            remedy,
            ..origin.build_event(EventKind::Refused, detail)
        });
    }

    fn broadcast_and_store_event(&self, event: HistoryEvent) {
        self.events.send_event(event.clone());
        let room_key = (encode_column(&event.agent).to_owned(), event.format_scope());
        let Some(event) = self
            .lock_state_cache()
            .event_quotas
            .entry(room_key)
            .or_default()
            .charge_event_to_quota(event)
        else {
            return;
        };
        self.queue_history_write(move |db| {
            let HistoryEvent {
                at_ms,
                agent,
                room,
                thread,
                turn,
                kind,
                detail,
                remedy,
                ..
            } = &event;
            db.prepare_cached("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(params![
                    at_ms,
                    encode_column(agent),
                    encode_column(room),
                    encode_column(turn),
                    kind.to_string(),
                    detail,
                    encode_column(remedy),
                    encode_column(thread)
                ])
        });
    }

    pub fn record_turn_start(
        &self,
        origin: &HistoryEventScope,
        TurnRequestSummary {
            sender,
            sender_id,
            sender_username,
            prompt_excerpt,
            session_key,
        }: TurnRequestSummary,
    ) {
        let event = HistoryEvent {
            sender: Some(EventSender {
                id: sender_id.clone(),
                username: sender_username.clone(),
            }),
            ..origin.build_event(EventKind::Turn, &format!("{sender}: {prompt_excerpt}"))
        };
        self.events.send_event(event.clone());
        if let Some(session_key) = session_key {
            self.record_room_last_turn(
                origin.agent.as_str(),
                &event.format_scope(),
                RoomLastTurn {
                    session_key,
                    last_turn_ms: event.at_ms,
                },
            );
        }
        self.queue_history_write(move |db| {
            db.prepare_cached(
                "INSERT INTO turns
                 (id, agent, room, sender, asked, started_ms, sender_id, sender_username, thread,
                  status)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'running')",
            )?
            .execute(params![
                encode_column(&event.turn),
                encode_column(&event.agent),
                encode_column(&event.room),
                sender,
                prompt_excerpt,
                event.at_ms,
                sender_id,
                sender_username,
                encode_column(&event.thread)
            ])
        });
    }

    pub fn record_turn_end(
        &self,
        origin: &HistoryEventScope,
        outcome: &TurnOutcome,
        usage: TurnTokensAndCost,
    ) {
        let status = outcome.status.to_string();
        let event = origin.build_event(
            EventKind::Done,
            outcome.error.as_deref().unwrap_or_default(),
        );
        self.events.broadcast_event(
            origin,
            EventKind::Done,
            format!("{status} {}", event.detail).trim_end(),
        );
        let TurnTokensAndCost { tokens, cost_usd } = usage;
        let row = (
            status,
            event.detail,
            event.at_ms,
            tokens.map(|counts| counts.input),
            tokens.map(|counts| counts.output),
            tokens.map(|counts| counts.cache_read),
            tokens.map(|counts| counts.cache_write),
            cost_usd,
            secrets::redact_all_live_secrets(text::truncate_chars(
                &outcome.text,
                MAX_REPLY_CHARACTERS,
            ))
            .into_owned(),
            origin.agent.to_string(),
            encode_column(&event.turn).to_owned(),
        );
        self.queue_history_write(move |db| {
            db.prepare_cached(
                "UPDATE turns
                 SET status = ?, error = ?, ended_ms = ?, input_tokens = ?, output_tokens = ?,
                     cache_read_tokens = ?, cache_write_tokens = ?, cost_usd = ?, reply = ?
                 WHERE agent = ? AND id = ? AND status = 'running'",
            )?
            .execute(row.clone())
        });
    }

    /// Returns the newest turn whose id starts with `id`, omitting the first `event_offset` events.
    pub async fn get_turn_detail(&self, id: String, event_offset: u32) -> Result<TurnDetail> {
        let not_found_error = Error::invalid_usage(format!("The journal has no turn `{id}`"))
            .with_hint("`harnessctl history` lists the turns.");
        let detail = self.run_query(move |db| {
            let sql = "SELECT * FROM turns WHERE instr(id, ?1) = 1 ORDER BY id = ?1 DESC, \
                          rowid DESC LIMIT 1";
            let Some(turn) = db.query_row(sql, [&id], parse_turn_row).optional()? else {
                return Ok(None);
            };
            let mut rows = db.prepare(
                "SELECT * FROM events WHERE agent = ? AND turn = ? ORDER \
                                       BY rowid LIMIT -1 OFFSET ?",
            )?;
            let mut rows =
                rows.query_map(params![turn.agent, turn.id, event_offset], parse_event_row)?;
            let events = rows
                .by_ref()
                .take(EVENT_PAGE_SIZE)
                .collect::<Result<_, _>>()?;
            Ok(Some(TurnDetail {
                turn,
                events,
                later_event_count: rows.count() as u32,
            }))
        });
        detail.await?.ok_or(not_found_error)
    }

    /// Returns the ids of the senders in the history who have used `username`.
    pub async fn find_sender_ids_by_username(
        &self,
        agent: &AgentId,
        username: &str,
    ) -> Result<Vec<String>> {
        let key = [agent.to_string(), username.into()];
        self.run_query(move |db| {
            let mut ids = db.prepare(
                "SELECT DISTINCT sender_id FROM turns
                 WHERE agent = ? AND sender_username = ? AND sender_username != ''",
            )?;
            ids.query_map(key.clone(), |row| row.get(0))?.collect()
        })
        .await
    }

    /// Whether the history has a turn from `sender_id`.
    pub async fn has_turn_from_sender(&self, agent: &AgentId, sender_id: &str) -> Result<bool> {
        let key = [agent.to_string(), sender_id.into()];
        self.run_query(move |db| {
            db.prepare("SELECT 1 FROM turns WHERE agent = ? AND sender_id = ?")?
                .exists(key.clone())
        })
        .await
    }

    pub async fn delete_history_before(&self, cutoff_ms: i64) {
        self.delete_expired_sessions(cutoff_ms);
        self.delete_expired_outbox_records();
        self.delete_orphaned_spool_files().await;
        self.queue_history_write(move |db| {
            db.execute("DELETE FROM hub_objects WHERE created_ms < ?", [cutoff_ms])?;
            db.execute("DELETE FROM approved_commands WHERE created_ms < ?", [cutoff_ms])?;
            db.execute("DELETE FROM events WHERE at_ms < ?", [cutoff_ms])?;
            db.execute(
                "DELETE FROM spending WHERE day < date(? / 1000, 'unixepoch', '-1 day')",
                [cutoff_ms],
            )?;
            db.execute("DELETE FROM runs WHERE started_ms < ?", [cutoff_ms])?;
            db.execute("DELETE FROM turns WHERE started_ms < ?", [cutoff_ms])?;
            let size_sql = "SELECT (page_count - freelist_count) * page_size
                        FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
            let delete_oldest_sql = "DELETE FROM events WHERE rowid IN (SELECT rowid FROM events ORDER BY \
                          rowid LIMIT 10000)";
            while db.query_row(size_sql, [], |row| row.get::<_, i64>(0))? > MAX_DATABASE_BYTES
                && db.execute(delete_oldest_sql, [])? > 0
            {}
            Ok(0)
        });
        self.vacuum_database().await;
    }

    /// Returns the space of deleted rows to the filesystem. Errors are ignored.
    pub async fn vacuum_database(&self) {
        let vacuum = self.run_query(|db| {
            let read_pragma = |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
            if read_pragma("freelist_count")? < 16 {
                return Ok(());
            }
            // A format 1 file needs one full `VACUUM` to enable incremental vacuuming.
            if read_pragma("auto_vacuum")? == 0 {
                db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")?;
            }
            db.prepare("PRAGMA incremental_vacuum")?
                .query_map([], |_| Ok(()))?
                .count();
            db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))
        });
        vacuum.await.ok();
    }
}

fn parse_turn_row(row: &Row) -> rusqlite::Result<TurnRecord> {
    let get_count = |column| row.get::<_, Option<i64>>(column);
    let tokens = TokenUsage {
        input: get_count("input_tokens")?.unwrap_or(0),
        output: get_count("output_tokens")?.unwrap_or(0),
        cache_read: get_count("cache_read_tokens")?.unwrap_or(0),
        cache_write: get_count("cache_write_tokens")?.unwrap_or(0),
    };
    Ok(TurnRecord {
        sender_id: row.get("sender_id")?,
        sender_username: row.get("sender_username")?,
        reply: row.get("reply")?,
        id: row.get("id")?,
        agent: row.get("agent")?,
        room: row.get("room")?,
        thread: row.get("thread")?,
        sender: row.get("sender")?,
        prompt_excerpt: row.get("asked")?,
        started_ms: row.get("started_ms")?,
        ended_ms: row.get("ended_ms")?,
        status: parse_enum_column(row, "status")?,
        error: row.get("error")?,
        usage: TurnTokensAndCost {
            tokens: get_count("input_tokens")?.map(|_| tokens),
            cost_usd: row.get("cost_usd")?,
        },
    })
}

/// Parses `column` as the name of an enum variant.
pub(super) fn parse_enum_column<T: std::str::FromStr<Err = strum::ParseError>>(
    row: &Row,
    column: &str,
) -> rusqlite::Result<T> {
    let text: String = row.get(column)?;
    text.parse().map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, Box::new(error))
    })
}

/// The text columns are `NOT NULL`, and store `None` as an empty string.
fn encode_column(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or_default()
}

/// The inverse of [`encode_column`].
fn decode_column(row: &Row, column: &str) -> rusqlite::Result<Option<String>> {
    Ok(Some(row.get::<_, String>(column)?).filter(|text| !text.is_empty()))
}

fn parse_event_row(row: &Row) -> rusqlite::Result<HistoryEvent> {
    Ok(HistoryEvent {
        at_ms: row.get("at_ms")?,
        agent: decode_column(row, "agent")?,
        room: decode_column(row, "room")?,
        thread: decode_column(row, "thread")?,
        turn: decode_column(row, "turn")?,
        kind: parse_enum_column(row, "kind")?,
        detail: row.get("detail")?,
        remedy: decode_column(row, "remedy")?,
        sender: None,
    })
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::domain::history::HistoryQuery;

    #[tokio::test]
    async fn history_retention_deletes_only_rows_before_cutoff() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal::open(&directory.path().join("db")).unwrap();
        let turn = crate::testing::create_turn("", "");
        let origin = HistoryEventScope {
            agent: AgentId::local(),
            room: Some(turn.room.clone()),
            thread: None,
            turn: Some(turn.id.clone()),
        };
        journal.record_turn_start(&origin, TurnRequestSummary::from_turn(&turn));
        journal.record_history_event(&origin, EventKind::Refused, "a host");
        for (cutoff, expected_count) in [(-60_000, 1), (60_000, 0)] {
            journal
                .delete_history_before(Timestamp::now().as_millisecond() + cutoff)
                .await;
            let history = journal
                .query_history(HistoryQuery {
                    limit: 9,
                    ..HistoryQuery::default()
                })
                .await
                .unwrap();
            assert_eq!(
                [history.turns.len(), history.refusals.len()],
                [expected_count; 2]
            );
        }
    }
}
