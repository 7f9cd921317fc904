//! ACP sessions, indexed by the hub's session key, and the time of each room's last turn.

use std::collections::HashSet;

use jiff::Timestamp;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::Journal;
use crate::domain::{ids::AgentId, scope::ScopeId};

/// A session imported from the Node bridge may have no `adapter` and no `directory`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StoredSession {
    /// Stored as an empty string for a pending restart. See [`Self::is_pending_restart`].
    pub acp_id: String,
    pub adapter: Option<String>,
    #[serde(rename = "folder")]
    pub directory: Option<String>,
    /// Whether the session has received a prompt, and therefore has the conversation's history.
    pub prompted: bool,
    /// Whether the session was created in the room's clone. An adapter can resume a session only
    /// from the same working directory.
    pub in_clone: bool,
    /// Digest of the last preamble that was sent in a prompt.
    pub preamble: Option<String>,
    /// The session's cost, as last reported by the adapter.
    pub cost_usd: Option<f64>,
}

impl StoredSession {
    /// Whether the next turn must create a new session.
    pub fn is_pending_restart(&self) -> bool {
        self.acp_id.is_empty()
    }
}

pub struct CachedSession {
    pub session: StoredSession,
    pub last_used_ms: i64,
}

#[derive(Clone)]
pub struct RoomLastTurn {
    pub session_key: String,
    pub last_turn_ms: i64,
}

impl Journal {
    /// Returns the session for `key`, unless the session belongs to another `adapter` or
    /// `directory`.
    pub fn find_stored_session(
        &self,
        agent: &AgentId,
        key: &str,
        adapter: &str,
        directory: &str,
    ) -> Option<StoredSession> {
        let cache = self.lock_state_cache();
        let session = &cache
            .sessions
            .get(&(agent.to_string(), key.into()))?
            .session;
        let matches_directory = match &session.directory {
            Some(session_directory) => session_directory == directory,
            None => !cache
                .reset_directories
                .contains(&(agent.to_string(), directory.into())),
        };
        (matches_directory
            && session
                .adapter
                .as_deref()
                .is_none_or(|session_adapter| session_adapter == adapter))
        .then(|| session.clone())
    }

    /// Whether the conversation `key` has a session in `directory`, with any adapter.
    pub fn has_session_in_directory(&self, agent: &AgentId, key: &str, directory: &str) -> bool {
        let cache_key = (agent.to_string(), key.to_owned());
        let adapter = (self.lock_state_cache().sessions.get(&cache_key))
            .and_then(|cached| cached.session.adapter.clone());
        self.find_stored_session(agent, key, &adapter.unwrap_or_default(), directory)
            .is_some()
    }

    /// Returns the key and session of each session in a room's `directory`.
    pub fn list_stored_room_sessions(
        &self,
        agent: &AgentId,
        directory: &str,
    ) -> Vec<(String, StoredSession)> {
        let cache = self.lock_state_cache();
        let sessions = cache
            .sessions
            .iter()
            .map(|(key, cached)| (key, &cached.session));
        sessions
            .filter(|(key, session)| {
                key.0 == agent.as_str() && session.directory.as_deref() == Some(directory)
            })
            .map(|(key, session)| (key.1.clone(), session.clone()))
            .collect()
    }

    pub fn store_session(&self, agent: &AgentId, key: &str, session: StoredSession) {
        let key = (agent.to_string(), key.to_owned());
        let last_used_ms = Timestamp::now().as_millisecond();
        let cached = CachedSession {
            session: session.clone(),
            last_used_ms,
        };
        self.lock_state_cache().sessions.insert(key.clone(), cached);
        self.queue_state_write(move |db| {
            let StoredSession {
                acp_id,
                adapter,
                directory,
                prompted,
                in_clone,
                preamble,
                cost_usd,
            } = &session;
            db.prepare_cached("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(params![
                    key.0,
                    key.1,
                    acp_id,
                    adapter,
                    directory,
                    prompted,
                    in_clone,
                    preamble,
                    cost_usd,
                    last_used_ms
                ])
        });
        self.thread.unpark();
    }

    /// Makes the next turn for `key` create a new session, without the earlier messages.
    pub fn mark_session_for_restart(
        &self,
        agent: &AgentId,
        key: &str,
        directory: &std::path::Path,
    ) {
        let directory = Some(directory.display().to_string());
        self.store_session(
            agent,
            key,
            StoredSession {
                directory,
                prompted: true,
                ..StoredSession::default()
            },
        );
    }

    /// Applies `update` to the session for `key`. Does nothing if the session has been deleted.
    pub fn update_stored_session(
        &self,
        agent: &AgentId,
        key: &str,
        update: impl FnOnce(&mut StoredSession),
    ) {
        let stored = self
            .lock_state_cache()
            .sessions
            .get(&(agent.to_string(), key.into()))
            .map(|cached| cached.session.clone());
        if let Some(mut session) = stored {
            update(&mut session);
            self.store_session(agent, key, session);
        }
    }

    /// Deletes the sessions in `directory`, or all sessions of `agent` if `directory` is `None`.
    pub fn delete_stored_sessions(&self, agent: &AgentId, directory: Option<String>) {
        let agent = agent.to_string();
        let mut cache = self.lock_state_cache();
        cache.sessions.retain(|key, cached| {
            key.0 != agent || directory.is_some() && cached.session.directory != directory
        });
        let has_session_without_directory = cache
            .sessions
            .iter()
            .any(|(key, cached)| key.0 == agent && cached.session.directory.is_none());
        let reset_key = directory
            .clone()
            .filter(|_| has_session_without_directory)
            .map(|directory| (agent.clone(), directory));
        cache.reset_directories.extend(reset_key.clone());
        self.queue_state_write(move |db| {
            db.execute(
                "DELETE FROM sessions WHERE agent = ?1 AND (?2 IS NULL OR folder = ?2)",
                (&agent, &directory),
            )?;
            reset_key.clone().map_or(Ok(0), |reset_key| {
                db.execute("REPLACE INTO reset_folders VALUES (?, ?)", reset_key)
            })
        });
    }

    /// Deletes the sessions last used before `cutoff_ms`, except each room's most recent one.
    pub(super) fn delete_expired_sessions(&self, cutoff_ms: i64) {
        let cache = &mut *self.lock_state_cache();
        let most_recent: HashSet<_> = cache
            .rooms
            .iter()
            .map(|((agent, _), activity)| (agent.clone(), activity.session_key.clone()))
            .collect();
        cache
            .sessions
            .retain(|key, cached| cached.last_used_ms >= cutoff_ms || most_recent.contains(key));
        cache.sessions.shrink_to_fit();
        self.queue_state_write(move |db| {
            db.execute(
                "DELETE FROM sessions WHERE last_used_ms < ?
                 AND (agent, session_key) NOT IN (SELECT agent, session_key FROM rooms)",
                [cutoff_ms],
            )
        });
    }

    pub(super) fn record_room_last_turn(&self, agent: &str, room: &str, activity: RoomLastTurn) {
        let key = (agent.to_owned(), room.to_owned());
        let mut cache = self.lock_state_cache();
        cache.rooms.insert(key.clone(), activity.clone());
        if let Some(cached) = cache
            .sessions
            .get_mut(&(key.0.clone(), activity.session_key.clone()))
        {
            cached.last_used_ms = activity.last_turn_ms;
        }
        self.queue_state_write(move |db| {
            db.prepare_cached(
                "UPDATE sessions SET last_used_ms = ? WHERE agent = ? AND session_key = ?",
            )?
            .execute(params![activity.last_turn_ms, key.0, activity.session_key])?;
            db.prepare_cached("REPLACE INTO rooms VALUES (?, ?, ?, ?)")?
                .execute(params![
                    key.0,
                    key.1,
                    activity.session_key,
                    activity.last_turn_ms
                ])
        });
    }

    pub fn get_last_turn_timestamp_ms(&self, agent: &AgentId, room: &ScopeId) -> Option<i64> {
        self.lock_state_cache()
            .rooms
            .get(&(agent.to_string(), room.to_string()))
            .map(|activity| activity.last_turn_ms)
    }

    /// Returns each room and the last session key used there, most recently used first.
    pub fn list_recent_rooms(&self, agent: &AgentId) -> Vec<(ScopeId, String)> {
        let cache = self.lock_state_cache();
        let mut rooms: Vec<_> = cache
            .rooms
            .iter()
            .filter(|(key, _)| key.0 == agent.as_str())
            .collect();
        rooms.sort_by_key(|(_, activity)| std::cmp::Reverse(activity.last_turn_ms));
        rooms
            .into_iter()
            .filter_map(|(key, activity)| Some((key.1.parse().ok()?, activity.session_key.clone())))
            .collect()
    }

    /// Deletes the record of the room's last turn.
    pub fn delete_room_record(&self, agent: &AgentId, room: &ScopeId) {
        let key = (agent.to_string(), room.to_string());
        self.lock_state_cache().rooms.remove(&key);
        self.lock_state_cache().event_quotas.remove(&key);
        self.queue_state_write(move |db| {
            db.execute(
                "DELETE FROM rooms WHERE agent = ? AND room = ?",
                key.clone(),
            )
        });
    }

    /// Deletes the room's events. The room's turns and push events stay in the history.
    pub fn delete_room_events(&self, agent: &AgentId, room: &ScopeId) {
        let thread = room.thread.as_ref().map_or("", |key| key.as_str());
        let events_key = [agent.as_str(), room.room.as_str(), thread].map(String::from);
        self.queue_history_write(move |db| {
            db.execute(
                "DELETE FROM events WHERE agent = ? AND room = ? AND thread = ? AND kind != 'push'",
                events_key.clone(),
            )
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn session_expiry_keeps_recent_and_last_per_room() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("db");
        let journal = Journal::open(&file).unwrap();
        let agent = AgentId::local();
        let activities = [
            ("a", "recent", 200),
            ("a", "expired", 50),
            ("a", "last", 60),
        ];
        for (room, key, last_turn_ms) in activities {
            journal.store_session(&agent, key, StoredSession::default());
            let session = key.into();
            journal.record_room_last_turn(
                agent.as_str(),
                room,
                RoomLastTurn {
                    session_key: session,
                    last_turn_ms,
                },
            );
        }
        journal.delete_history_before(100).await;
        let reopened = Journal::open(&file).unwrap();
        for journal in [journal, reopened] {
            let is_stored = activities
                .map(|(_, key, _)| journal.find_stored_session(&agent, key, "", "").is_some());
            assert_eq!(is_stored, [true, false, true]);
        }
    }
}
