//! The pull requests of each scope. All are cached, because the start of a turn reads the latest.

use std::collections::{BTreeMap, HashMap};

use harness_proto::names::UsageGrouping;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use rusqlite::Connection;
use serde_json::json;

use super::Journal;
use crate::domain::{
    ids::AgentId,
    pull_request::{PullRequestState, TrackedPullRequest},
    scope::ScopeId,
    token_usage::TokenUsageEntry,
};

/// By agent and scope, oldest first.
#[derive(Default)]
pub struct PullRequestCache(HashMap<AgentId, BTreeMap<ScopeId, Vec<TrackedPullRequest>>>);

impl PullRequestCache {
    pub fn load(db: &Connection) -> rusqlite::Result<Self> {
        let mut cache = Self::default();
        let mut statement =
            db.prepare("SELECT agent, scope, record FROM pull_requests ORDER BY rowid")?;
        for row in statement.query_map([], |row| <(String, String, String)>::try_from(row))? {
            let (agent, scope, record) = row?;
            if let (Ok(agent), Ok(scope), Ok(record)) =
                (agent.parse(), scope.parse(), serde_json::from_str(&record))
            {
                let scopes = cache.0.entry(agent).or_default();
                scopes.entry(scope).or_default().push(record);
            }
        }
        Ok(cache)
    }
}

impl Journal {
    /// Makes `record` the latest pull request of `scope`, replacing a record of the same one.
    pub fn add_pull_request(&self, agent: &AgentId, scope: &ScopeId, record: TrackedPullRequest) {
        const INSERT: &str = "INSERT OR REPLACE INTO pull_requests \
            (record, agent, scope, repository, number) VALUES (?, ?, ?, ?, ?)";
        let mut cache = self.lock_state_cache();
        self.queue_pull_request_write(INSERT, agent, scope, &record);
        let scopes = cache.pull_requests.0.entry(agent.clone()).or_default();
        let records = scopes.entry(scope.clone()).or_default();
        records.retain(|other| !other.is_same_pull_request(&record));
        records.push(record);
    }

    /// Replaces `expected` with `updated`. Returns false, with no change, if the stored record is
    /// no longer equal to `expected`.
    pub fn replace_pull_request(
        &self,
        agent: &AgentId,
        scope: &ScopeId,
        expected: &TrackedPullRequest,
        updated: &TrackedPullRequest,
    ) -> bool {
        const UPDATE: &str = "UPDATE pull_requests SET record = ? \
            WHERE agent = ? AND scope = ? AND repository = ? AND number = ?";
        let mut cache = self.lock_state_cache();
        let scopes = cache.pull_requests.0.get_mut(agent);
        let records = scopes.and_then(|scopes| scopes.get_mut(scope));
        let mut records = records.into_iter().flatten();
        let Some(record) = records.rfind(|record| **record == *expected) else {
            return false;
        };
        if record != updated {
            *record = updated.clone();
            self.queue_pull_request_write(UPDATE, agent, scope, updated);
        }
        true
    }

    pub fn get_latest_pull_request(
        &self,
        agent: &AgentId,
        scope: &ScopeId,
    ) -> Option<TrackedPullRequest> {
        let cache = self.lock_state_cache();
        cache
            .pull_requests
            .0
            .get(agent)?
            .get(scope)?
            .last()
            .cloned()
    }

    /// Returns the pull requests of `agent` that match `predicate`, oldest first in each scope.
    pub fn list_pull_requests(
        &self,
        agent: &AgentId,
        predicate: impl Fn(&TrackedPullRequest) -> bool,
    ) -> Vec<(ScopeId, TrackedPullRequest)> {
        let cache = self.lock_state_cache();
        let scopes = cache.pull_requests.0.get(agent).into_iter().flatten();
        scopes
            .flat_map(|(scope, records)| records.iter().map(move |record| (scope, record)))
            .filter(|(_, record)| predicate(record))
            .map(|(scope, record)| (scope.clone(), record.clone()))
            .collect()
    }

    /// Adds to `entries` the pull requests that are open or merged, and that were opened or merged
    /// since `first_day`. `agent` is `None` for all agents.
    pub fn add_pull_request_counts(
        &self,
        entries: &mut Vec<TokenUsageEntry>,
        agent: Option<&str>,
        group: UsageGrouping,
        first_day: Date,
    ) {
        let cache = self.lock_state_cache();
        let agents = cache.pull_requests.0.iter();
        let agents = agents.filter(|(id, _)| agent.is_none_or(|agent| agent == id.as_str()));
        let records = agents
            .flat_map(|(_, scopes)| scopes)
            .flat_map(|(scope, records)| records.iter().map(move |record| (scope, record)));
        for (scope, record) in records {
            let time = Timestamp::from_millisecond(record.merged_ms.unwrap_or(record.opened_ms));
            let day = time
                .unwrap_or_default()
                .to_zoned_datetime(TimeZone::system())
                .date();
            if record.state == PullRequestState::Closed || day < first_day {
                continue;
            }
            let name = match group {
                UsageGrouping::Sender => record.requester.to_sender().format_username_with_id(),
                UsageGrouping::Room => scope.room.to_string(),
                UsageGrouping::Day => day.to_string(),
            };
            // A sender's name ends with the id, and the username can change.
            let get_key = |name: &str| name.rsplit(' ').next().map(String::from);
            let index = entries
                .iter()
                .position(|entry| get_key(&entry.name) == get_key(&name));
            let index = index.unwrap_or_else(|| {
                entries.push(TokenUsageEntry {
                    name,
                    ..TokenUsageEntry::default()
                });
                entries.len() - 1
            });
            match record.state {
                PullRequestState::Merged => entries[index].merged_pull_request_count += 1,
                _ => entries[index].open_pull_request_count += 1,
            }
        }
        if group == UsageGrouping::Day {
            entries.sort_by(|left, right| left.name.cmp(&right.name));
        }
    }

    pub(super) fn delete_agent_pull_requests(&self, agent: &AgentId) {
        self.lock_state_cache().pull_requests.0.remove(agent);
        let agent = agent.to_string();
        self.queue_state_write(move |db| {
            db.execute("DELETE FROM pull_requests WHERE agent = ?", [&agent])
        });
    }

    fn queue_pull_request_write(
        &self,
        sql: &'static str,
        agent: &AgentId,
        scope: &ScopeId,
        record: &TrackedPullRequest,
    ) {
        let row = (
            json!(record).to_string(),
            agent.to_string(),
            scope.to_string(),
            record.repository.clone(),
            record.number.cast_signed(),
        );
        self.queue_state_write(move |db| db.prepare_cached(sql)?.execute(row.clone()));
    }
}
