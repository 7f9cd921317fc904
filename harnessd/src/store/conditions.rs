//! The active conditions of each agent. A condition is posted once, when the condition is raised.

use std::collections::{BTreeMap, HashMap};

use harness_proto::Result;
use rusqlite::{Connection, params};

use super::Journal;
use crate::{
    domain::{
        condition::{Condition, ConditionKey},
        ids::AgentId,
        outbox::{OutboxPost, PostTarget},
    },
    secrets,
    util::log,
};

#[derive(Default)]
pub struct ConditionCache {
    by_agent: HashMap<String, BTreeMap<ConditionKey, Condition>>,
}

impl ConditionCache {
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        let mut cache = Self::default();
        let mut statement = db.prepare("SELECT * FROM conditions")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let Ok(kind) = row.get::<_, String>("kind")?.parse() else {
                continue;
            };
            let condition = Condition {
                key: ConditionKey {
                    kind,
                    inputs_digest: row.get("inputs_digest")?,
                },
                message: row.get("message")?,
                hint: row.get("hint")?,
                raised_ms: row.get("raised_ms")?,
                expires_ms: row.get("expires_ms")?,
            };
            let conditions = cache.by_agent.entry(row.get("agent")?).or_default();
            conditions.insert(condition.key.clone(), condition);
        }
        Ok(cache)
    }
}

impl Journal {
    /// Stores `condition` and posts the condition in the agent's room. If a condition with the same
    /// key is active, posts nothing, and replaces that condition only if the hint differs.
    pub fn raise_condition(&self, agent: &AgentId, mut condition: Condition) {
        let message = secrets::redact_all_live_secrets(&condition.message);
        condition.message = secrets::redact_url_userinfo(&message);
        // An expiry in the past would make each repetition of the failure a new condition.
        if condition.is_expired() {
            condition.expires_ms = None;
        }
        let was_active = {
            let mut cache = self.lock_state_cache();
            let by_agent = &mut cache.conditions.by_agent;
            let conditions = by_agent.entry(agent.to_string()).or_default();
            let existing = conditions.get(&condition.key);
            let active = existing.filter(|existing| !existing.is_expired());
            if active.is_some_and(|active| active.hint == condition.hint) {
                return;
            }
            let was_active = active.is_some();
            conditions.insert(condition.key.clone(), condition.clone());
            was_active
        };
        let error = condition.to_error();
        log::warn(format_args!("Action required: {error}"));
        if !was_active && !agent.is_local() {
            let text = format!("The owner needs to act: {error}");
            let post = OutboxPost::from_text(PostTarget::AgentRoom, text);
            self.enqueue_post(agent, post).map_or_else(log::warn, drop);
        }
        let agent = agent.to_string();
        self.queue_state_write(move |db| {
            db.execute(
                "REPLACE INTO conditions VALUES (?, ?, ?, ?, ?, ?, ?)",
                params![
                    agent,
                    condition.key.kind.to_string(),
                    condition.key.inputs_digest,
                    condition.message,
                    condition.hint,
                    condition.raised_ms,
                    condition.expires_ms
                ],
            )
        });
    }

    pub fn clear_condition(&self, agent: &AgentId, key: &ConditionKey) {
        self.clear_matching_conditions(agent, |candidate| candidate == key);
    }

    /// Raises the condition `key` if `result` is an error, and otherwise clears the condition.
    pub fn update_condition<T>(&self, agent: &AgentId, key: ConditionKey, result: &Result<T>) {
        match result {
            Ok(_) => self.clear_condition(agent, &key),
            Err(error) => self.raise_condition(agent, Condition::new(key, error)),
        }
    }

    pub fn clear_matching_conditions(
        &self,
        agent: &AgentId,
        predicate: impl Fn(&ConditionKey) -> bool,
    ) {
        let mut cache = self.lock_state_cache();
        let Some(conditions) = cache.conditions.by_agent.get_mut(agent.as_str()) else {
            return;
        };
        for (key, _) in conditions.extract_if(.., |key, _| predicate(key)) {
            let row = [agent.to_string(), key.kind.to_string(), key.inputs_digest];
            self.queue_state_write(move |db| {
                db.execute(
                    "DELETE FROM conditions WHERE agent = ? AND kind = ? AND inputs_digest = ?",
                    row.clone(),
                )
            });
        }
    }

    /// Returns the conditions of `agent` that have not expired.
    pub fn list_conditions(&self, agent: &AgentId) -> Vec<Condition> {
        let cache = self.lock_state_cache();
        let conditions = cache.conditions.by_agent.get(agent.as_str());
        let conditions = conditions.into_iter().flat_map(BTreeMap::values);
        conditions
            .filter(|condition| !condition.is_expired())
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use harness_proto::Error;

    use super::*;
    use crate::domain::condition::ConditionKind;

    #[tokio::test]
    async fn condition_past_expiry_is_not_listed_and_can_be_raised_again() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal::open(&directory.path().join("db")).unwrap();
        let agent = AgentId::local();
        let key = ConditionKey::new(ConditionKind::TokenLimit, "limit");
        let raise = |message: &str| {
            let condition = Condition::new(key.clone(), &Error::failed(message));
            journal.raise_condition(&agent, condition);
            journal.list_conditions(&agent).remove(0).message
        };
        assert_eq!([raise("first"), raise("second")], ["first", "first"]);
        for conditions in journal.lock_state_cache().conditions.by_agent.values_mut() {
            conditions.get_mut(&key).unwrap().expires_ms = Some(0);
        }
        assert!(journal.list_conditions(&agent).is_empty());
        assert_eq!(raise("third"), "third");
    }
}
