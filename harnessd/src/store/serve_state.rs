//! Each agent's persisted serve state, and the recent connection attempts of each token.

use std::collections::HashMap;

use super::Journal;
use crate::domain::ids::AgentId;

#[derive(Clone, Debug, PartialEq)]
pub enum AgentServeState {
    Stopped,
    Started,
    /// The hub closed the connection permanently. Holds the error message and hint.
    Terminated(String),
}

impl Journal {
    /// Returns the states by agent id. Omits agents that have never been served.
    pub fn get_serve_states(&self) -> HashMap<String, AgentServeState> {
        self.lock_state_cache().serve_states.clone()
    }

    pub fn set_serve_state(&self, agent: &AgentId, serve_state: AgentServeState) {
        self.lock_state_cache()
            .serve_states
            .insert(agent.to_string(), serve_state.clone());
        let row = match serve_state {
            AgentServeState::Stopped => (agent.to_string(), false, None),
            AgentServeState::Started => (agent.to_string(), true, None),
            AgentServeState::Terminated(reason) => (agent.to_string(), true, Some(reason)),
        };
        self.queue_state_write(move |db| {
            db.execute("REPLACE INTO agents VALUES (?, ?, ?)", row.clone())
        });
    }

    /// Deletes all records of `agent` except the history.
    pub fn delete_agent_records(&self, agent: &AgentId) {
        const DELETE_STATEMENTS: [&str; 7] = [
            "DELETE FROM agents WHERE id = ?",
            "DELETE FROM sessions WHERE agent = ?",
            "DELETE FROM reset_folders WHERE agent = ?",
            "DELETE FROM rooms WHERE agent = ?",
            "DELETE FROM hub_objects WHERE agent = ?",
            "DELETE FROM approved_commands WHERE agent = ?",
            "DELETE FROM refused_hosts WHERE agent = ?",
        ];
        self.delete_agent_outbox(agent);
        self.delete_agent_pull_requests(agent);
        self.clear_matching_conditions(agent, |_| true);
        let agent = agent.to_string();
        let mut cache = self.lock_state_cache();
        cache.serve_states.remove(&agent);
        cache.sessions.retain(|key, _| key.0 != agent);
        cache.reset_directories.retain(|key| key.0 != agent);
        cache.rooms.retain(|key, _| key.0 != agent);
        self.queue_state_write(move |db| {
            DELETE_STATEMENTS
                .iter()
                .map(|statement| db.execute(statement, [&agent]))
                .sum()
        });
    }

    /// Returns the timestamps of the token's attempts before this daemon started, oldest first.
    pub fn list_stored_connection_attempts(&self, token_digest: &str) -> Vec<i64> {
        self.lock_state_cache()
            .connection_attempts
            .iter()
            .filter(|(digest, _)| digest == token_digest)
            .map(|&(_, at_ms)| at_ms)
            .collect()
    }

    /// Records a connection attempt at `at_ms`, and deletes the attempts up to `cutoff_ms`.
    pub fn record_connection_attempt(&self, token_digest: String, at_ms: i64, cutoff_ms: i64) {
        self.queue_state_write(move |db| {
            db.execute("DELETE FROM attempts WHERE at_ms <= ?", [cutoff_ms])?;
            db.execute("INSERT INTO attempts VALUES (?, ?)", (&token_digest, at_ms))
        });
    }
}
