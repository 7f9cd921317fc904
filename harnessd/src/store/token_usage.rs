//! Daily token usage by agent, room and sender.

use std::collections::HashMap;

use harness_proto::{Result, names::UsageGrouping, text};
use jiff::{ZonedDateTime, civil::Date};
use rusqlite::{Connection, Row, params};

use super::Journal;
use crate::domain::{
    ids::{AgentId, RoomId},
    token_usage::{PerAgentRoomAndSender, TokenUsage, TokenUsageEntry},
    turn::MessageSender,
};

/// Today's rows, by agent, room and sender.
#[derive(Default)]
pub struct DailyTokenUsage {
    day: Date,
    rows: HashMap<[String; 3], TokenUsage>,
}

impl DailyTokenUsage {
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        let day = ZonedDateTime::now().date();
        let mut rows = db.prepare(
            "SELECT input, output, cache_read, cache_write, agent, room, \
                                   sender_id FROM spending WHERE day = ?",
        )?;
        let rows = rows.query_map([day.to_string()], |row| {
            Ok((
                [row.get(4)?, row.get(5)?, row.get(6)?],
                parse_token_usage_row(row)?,
            ))
        })?;
        Ok(Self {
            day,
            rows: rows.collect::<Result<_, _>>()?,
        })
    }

    fn reset_if_new_day(&mut self) -> &mut Self {
        let day = ZonedDateTime::now().date();
        if day != self.day {
            *self = Self {
                day,
                rows: HashMap::new(),
            };
        }
        self
    }
}

impl Journal {
    /// Adds `delta` to today's usage of `sender` in `room`. The fields of `delta` can be negative.
    pub fn record_token_usage(
        &self,
        agent: &AgentId,
        room: &RoomId,
        sender: &MessageSender,
        delta: TokenUsage,
    ) {
        let key = [agent.to_string(), room.to_string(), sender.id.clone()];
        let label = text::escape_to_single_line(text::truncate_chars(
            &sender.format_username_with_id(),
            200,
        ));
        let mut cache = self.lock_state_cache();
        let today = cache.token_usage.reset_if_new_day();
        let day = today.day.to_string();
        let total = today.rows.entry(key.clone()).or_default();
        total.apply_token_count_delta(delta);
        let TokenUsage {
            input,
            output,
            cache_read,
            cache_write,
        } = *total;
        self.queue_state_write(move |db| {
            db.prepare_cached("REPLACE INTO spending VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(params![
                    day,
                    key[0],
                    key[1],
                    key[2],
                    label,
                    input,
                    output,
                    cache_read,
                    cache_write
                ])
        });
    }

    /// Returns today's usage of `agent`, `room` and `sender`, weighted as for the token limits.
    pub fn get_weighted_token_usage_today(
        &self,
        agent: &AgentId,
        room: &RoomId,
        sender: &MessageSender,
    ) -> PerAgentRoomAndSender<i64> {
        let mut usage = PerAgentRoomAndSender::<TokenUsage>::default();
        let mut cache = self.lock_state_cache();
        for (key, &tokens) in cache
            .token_usage
            .reset_if_new_day()
            .rows
            .iter()
            .filter(|(key, _)| key[0] == agent.as_str())
        {
            usage.agent += tokens;
            if key[1] == room.as_str() {
                usage.room += tokens;
            }
            if key[2] == sender.id {
                usage.sender += tokens;
            }
        }
        PerAgentRoomAndSender {
            agent: usage.agent.compute_weighted_token_total(),
            room: usage.room.compute_weighted_token_total(),
            sender: usage.sender.compute_weighted_token_total(),
        }
    }

    /// Returns usage since `first_day`, aggregated by `group`. Days are sorted by date, and other
    /// groups by descending usage. If `agent` is `None`, covers all agents.
    pub async fn query_token_usage(
        &self,
        agent: Option<String>,
        group: UsageGrouping,
        first_day: Date,
    ) -> Result<Vec<TokenUsageEntry>> {
        let usage_descending = "sum(input + output + cache_write + cache_read / 10) DESC";
        let (name, key, order) = match group {
            UsageGrouping::Sender => ("sender", "sender_id", usage_descending),
            UsageGrouping::Room => ("room", "room", usage_descending),
            UsageGrouping::Day => ("day", "day", "day"),
        };
        self.run_query(move |db| {
            let mut rows = db.prepare(&format!(
                "SELECT sum(input), sum(output), sum(cache_read), sum(cache_write), {name} \
                 FROM spending
                 WHERE (?1 IS NULL OR agent = ?1) AND day >= ?2 GROUP BY {key} ORDER BY {order}"
            ))?;
            rows.query_map((&agent, first_day.to_string()), |row| {
                Ok(TokenUsageEntry {
                    name: row.get(4)?,
                    tokens: parse_token_usage_row(row)?,
                    ..TokenUsageEntry::default()
                })
            })?
            .collect()
        })
        .await
    }
}

fn parse_token_usage_row(row: &Row) -> rusqlite::Result<TokenUsage> {
    Ok(TokenUsage {
        input: row.get(0)?,
        output: row.get(1)?,
        cache_read: row.get(2)?,
        cache_write: row.get(3)?,
    })
}
