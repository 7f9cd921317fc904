//! Storage of the pushes that wait for the owner, and of the owner's decisions.

use harness_proto::Result;
use jiff::Timestamp;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Journal, tasks::parse_json_column};
use crate::domain::{outbox::Conversation, proposal::Proposal};

/// How long a proposal, or a decision, stays valid.
const RETENTION_MS: i64 = 30 * 24 * 3600 * 1000;

/// The push that a decision covers.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProposedPush {
    pub agent: String,
    pub scope: String,
    /// The upstream's URL, without credentials.
    pub source: String,
    pub branch: String,
    pub commit: String,
}

pub struct StoredPushProposal {
    pub id: String,
    /// `None` until the owner decides.
    pub is_approved: Option<bool>,
}

impl Journal {
    pub async fn find_push_proposal(
        &self,
        push: &ProposedPush,
    ) -> Result<Option<StoredPushProposal>> {
        let sql = "SELECT id, is_approved FROM push_proposals WHERE push = ? AND created_ms > ?";
        let parameters = (json!(push).to_string(), compute_cutoff_ms());
        self.run_query(move |db| {
            db.query_row(sql, parameters.clone(), |row| {
                Ok(StoredPushProposal {
                    id: row.get(0)?,
                    is_approved: row.get(1)?,
                })
            })
            .optional()
        })
        .await
    }

    /// Stores `proposal` in place of the branch's pending proposal. Returns `false`, and stores
    /// nothing, if the scope's other branches have `max_pending_count` pending proposals.
    pub async fn store_push_proposal(
        &self,
        push: ProposedPush,
        proposal: &Proposal,
        conversation: Option<&Conversation>,
        max_pending_count: u32,
    ) -> Result<bool> {
        let row = (
            proposal.id.clone(),
            json!(push).to_string(),
            proposal.created_ms,
            json!(proposal).to_string(),
            json!(conversation).to_string(),
        );
        self.run_query(move |db| {
            let in_scope = "is_approved IS NULL AND push ->> 'agent' = ? AND push ->> 'scope' = ?";
            db.execute(
                &format!(
                    "DELETE FROM push_proposals WHERE {in_scope} AND push ->> 'branch' = ? \
                     OR created_ms <= ?"
                ),
                (&push.agent, &push.scope, &push.branch, compute_cutoff_ms()),
            )?;
            let pending_count: u32 = db.query_row(
                &format!("SELECT count(*) FROM push_proposals WHERE {in_scope}"),
                (&push.agent, &push.scope),
                |row| row.get(0),
            )?;
            if pending_count >= max_pending_count {
                return Ok(false);
            }
            let sql = "REPLACE INTO push_proposals VALUES (?, ?, ?, ?, ?, NULL)";
            db.execute(sql, row.clone()).map(|_| true)
        })
        .await
    }

    pub(super) async fn list_pending_push_proposals(&self) -> Result<Vec<Proposal>> {
        let sql = "SELECT shown FROM push_proposals WHERE is_approved IS NULL AND created_ms > ?";
        self.run_query(move |db| {
            db.prepare_cached(sql)?
                .query_map([compute_cutoff_ms()], parse_json_column)?
                .collect()
        })
        .await
    }

    /// Decides the pending proposal `id`, restricted to `agent` if given. Returns the push and the
    /// conversation that requested the push.
    pub async fn store_push_decision(
        &self,
        agent: Option<&str>,
        id: &str,
        is_approved: bool,
    ) -> Result<Option<(ProposedPush, Option<Conversation>)>> {
        let sql = "UPDATE push_proposals SET is_approved = ?1, shown = '' \
                   WHERE id = ?2 AND is_approved IS NULL AND created_ms > ?4 \
                   AND (?3 IS NULL OR push ->> 'agent' = ?3) \
                   RETURNING json_array(json(push), json(conversation))";
        let agent = agent.map(String::from);
        let parameters = (is_approved, id.to_owned(), agent, compute_cutoff_ms());
        self.run_query(move |db| {
            db.query_row(sql, parameters.clone(), parse_json_column)
                .optional()
        })
        .await
    }
}

fn compute_cutoff_ms() -> i64 {
    Timestamp::now().as_millisecond() - RETENTION_MS
}
