//! The commands that the owner approved for a conversation, and the refused hosts that were posted
//! to the owner.

use harness_proto::Result;
use jiff::Timestamp;
use rusqlite::OptionalExtension;

use super::Journal;
use crate::{
    domain::{ids::AgentId, scope::ScopeId},
    util::net::NetworkDestination,
};

/// Past this count, a room's oldest refused hosts are deleted.
const MAX_REFUSED_HOSTS_PER_ROOM: usize = 1000;

/// A destination that a scope's gateway refused.
#[derive(Clone, Debug)]
pub struct RefusedHost {
    pub id: String,
    pub scope: ScopeId,
    pub destination: NetworkDestination,
    pub is_allowed: bool,
    pub created_ms: i64,
}

impl Journal {
    pub fn record_approved_command(&self, agent: &AgentId, session_key: &str, digest: String) {
        let now_ms = Timestamp::now().as_millisecond();
        let row = (agent.to_string(), session_key.to_owned(), digest, now_ms);
        self.queue_state_write(move |db| {
            db.execute(
                "REPLACE INTO approved_commands VALUES (?, ?, ?, ?)",
                row.clone(),
            )
        });
    }

    pub async fn is_command_approved(
        &self,
        agent: &AgentId,
        session_key: &str,
        digest: String,
    ) -> Result<bool> {
        const SELECT: &str =
            "SELECT 1 FROM approved_commands WHERE agent = ? AND session = ? AND digest = ?";
        let key = [agent.to_string(), session_key.to_owned(), digest];
        // A deferred deletion could otherwise leave a former conversation's approval in effect.
        let is_found = self.run_query(move |db| db.prepare_cached(SELECT)?.exists(key.clone()));
        Ok(is_found.await? && self.get_database_write_error().is_none())
    }

    pub fn delete_approved_commands(&self, agent: &AgentId, session_key: &str) {
        let key = [agent.to_string(), session_key.to_owned()];
        self.queue_state_write(move |db| {
            db.prepare_cached("DELETE FROM approved_commands WHERE agent = ? AND session = ?")?
                .execute(key.clone())
        });
    }

    /// Stores `host`, replacing the record with the same id.
    pub fn store_refused_host(&self, agent: &AgentId, host: &RefusedHost) {
        let room_key = (agent.to_string(), host.scope.room.to_string());
        let row = (
            room_key.0.clone(),
            host.id.clone(),
            room_key.1.clone(),
            host.scope.to_string(),
            host.destination.to_string(),
            host.is_allowed,
            host.created_ms,
        );
        self.queue_state_write(move |db| {
            db.execute(
                "REPLACE INTO refused_hosts VALUES (?, ?, ?, ?, ?, ?, ?)",
                row.clone(),
            )?;
            db.execute(
                "DELETE FROM refused_hosts WHERE agent = ?1 AND id IN (SELECT id FROM refused_hosts
                 WHERE agent = ?1 AND room = ?2 ORDER BY created_ms DESC LIMIT -1 OFFSET ?3)",
                (&room_key.0, &room_key.1, MAX_REFUSED_HOSTS_PER_ROOM as i64),
            )
        });
    }

    /// Lists the refused hosts of the room of `scope`.
    pub async fn list_refused_hosts(
        &self,
        agent: &AgentId,
        scope: &ScopeId,
    ) -> Result<Vec<RefusedHost>> {
        let key = [agent.to_string(), scope.room.to_string()];
        self.run_query(move |db| {
            db.prepare_cached("SELECT * FROM refused_hosts WHERE agent = ? AND room = ?")?
                .query_map(key.clone(), parse_refused_host_row)?
                .filter_map(|row| row.transpose())
                .collect()
        })
        .await
    }

    pub async fn find_refused_host(
        &self,
        agent: &AgentId,
        id: &str,
    ) -> Result<Option<RefusedHost>> {
        const SELECT: &str = "SELECT * FROM refused_hosts WHERE agent = ? AND id = ?";
        let key = [agent.to_string(), id.to_owned()];
        self.run_query(move |db| {
            db.query_row(SELECT, key.clone(), parse_refused_host_row)
                .optional()
        })
        .await
        .map(Option::flatten)
    }
}

/// Returns `None` for a row whose scope or destination is invalid.
fn parse_refused_host_row(row: &rusqlite::Row) -> rusqlite::Result<Option<RefusedHost>> {
    let scope = row.get::<_, String>("scope")?.parse();
    let destination = row.get::<_, String>("destination")?.try_into();
    let (Ok(scope), Ok(destination)) = (scope, destination) else {
        return Ok(None);
    };
    Ok(Some(RefusedHost {
        id: row.get("id")?,
        scope,
        destination,
        is_allowed: row.get("is_allowed")?,
        created_ms: row.get("created_ms")?,
    }))
}
