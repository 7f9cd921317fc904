//! An in-memory copy of the tables that turns and hub connections read, so that neither waits for
//! the database.

use std::collections::{HashMap, HashSet};

use rusqlite::{Connection, Row};

use super::{
    AgentServeState, StoredSession,
    conditions::ConditionCache,
    history::TurnEventByteQuota,
    outbox::OutboxCache,
    pull_requests::PullRequestCache,
    sessions::{CachedSession, RoomLastTurn},
    token_usage::DailyTokenUsage,
};

/// An agent's id, and a key within that agent.
pub type AgentScopedKey = (String, String);

pub struct DatabaseStateCache {
    pub serve_states: HashMap<String, AgentServeState>,
    /// The token digest and timestamp of each connection attempt.
    pub connection_attempts: Vec<(String, i64)>,
    pub sessions: HashMap<AgentScopedKey, CachedSession>,
    pub reset_directories: HashSet<AgentScopedKey>,
    pub rooms: HashMap<AgentScopedKey, RoomLastTurn>,
    pub token_usage: DailyTokenUsage,
    pub pull_requests: PullRequestCache,
    pub outbox: OutboxCache,
    pub conditions: ConditionCache,
    /// Event quotas by room. Not persisted.
    pub event_quotas: HashMap<AgentScopedKey, TurnEventByteQuota>,
}

impl DatabaseStateCache {
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        let parse_key = |row: &Row| Ok((row.get(0)?, row.get(1)?));
        Ok(Self {
            serve_states: query_all_rows(
                db,
                "SELECT id, started, ended_because FROM agents",
                |row| {
                    let serve_state = match (row.get(1)?, row.get(2)?) {
                        (_, Some(reason)) => AgentServeState::Terminated(reason),
                        (true, None) => AgentServeState::Started,
                        (false, None) => AgentServeState::Stopped,
                    };
                    Ok((row.get(0)?, serve_state))
                },
            )?,
            connection_attempts: query_all_rows(
                db,
                "SELECT * FROM attempts ORDER BY at_ms",
                |row| Ok((row.get(0)?, row.get(1)?)),
            )?,
            sessions: query_all_rows(db, "SELECT * FROM sessions", |row| {
                let session = StoredSession {
                    acp_id: row.get("acp_id")?,
                    adapter: row.get("adapter")?,
                    directory: row.get("folder")?,
                    prompted: row.get("prompted")?,
                    in_clone: row.get("in_clone")?,
                    preamble: row.get("preamble")?,
                    cost_usd: row.get("cost_usd")?,
                };
                let last_used_ms = row.get("last_used_ms")?;
                Ok((
                    parse_key(row)?,
                    CachedSession {
                        session,
                        last_used_ms,
                    },
                ))
            })?,
            reset_directories: query_all_rows(db, "SELECT * FROM reset_folders", parse_key)?,
            rooms: query_all_rows(db, "SELECT * FROM rooms", |row| {
                Ok((
                    parse_key(row)?,
                    RoomLastTurn {
                        session_key: row.get("session_key")?,
                        last_turn_ms: row.get("last_turn_ms")?,
                    },
                ))
            })?,
            token_usage: DailyTokenUsage::load(db)?,
            pull_requests: PullRequestCache::load(db)?,
            outbox: OutboxCache::load(db)?,
            conditions: ConditionCache::load(db)?,
            event_quotas: HashMap::new(),
        })
    }
}

fn query_all_rows<T, C: FromIterator<T>>(
    db: &Connection,
    sql: &str,
    parse_row: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> rusqlite::Result<C> {
    db.prepare(sql)?.query_map([], parse_row)?.collect()
}
