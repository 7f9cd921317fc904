//! The stored record of a pull request that the daemon follows.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::turn::{MessageSender, Turn};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum PullRequestState {
    #[default]
    Open,
    Merged,
    Closed,
}

/// The person who asked for a pull request, and the conversation of that request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PullRequestRequester {
    pub id: String,
    pub username: Option<String>,
    pub name: Option<String>,
    pub session_key: String,
    pub thread_id: Option<String>,
}

impl PullRequestRequester {
    pub fn from_turn(turn: &Turn) -> Self {
        Self {
            id: turn.sender.id.clone(),
            username: turn.sender.username.clone(),
            name: turn.sender.name.clone(),
            session_key: turn.session_key.clone(),
            thread_id: turn.thread.clone(),
        }
    }

    pub fn to_sender(&self) -> MessageSender {
        MessageSender {
            id: self.id.clone(),
            username: self.username.clone(),
            name: self.name.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrackedPullRequest {
    /// The API URL of the repository. With `number`, identifies the pull request.
    pub repository: String,
    pub number: u64,
    /// The URL of the pull request's web page.
    pub url: String,
    pub state: PullRequestState,
    pub head_commit: String,
    pub requester: PullRequestRequester,
    pub opened_ms: i64,
    pub merged_ms: Option<i64>,
    /// Whether the pull request is merged and the scope's branch has not restarted from the base.
    pub needs_branch_restart: bool,
    /// The commit that the upstream's branch had at the restart, and that the next push replaces.
    pub replaced_commit: Option<String>,
    pub follow_up_count: u16,
    /// The number of events that have been posted. Part of each post's deduplication key.
    pub event_count: u64,
    pub reported: ReportedFacts,
}

/// The facts that have been posted or followed up, so that neither happens twice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportedFacts {
    /// The names of the checks that fail on the head commit.
    pub failed_checks: BTreeSet<String>,
    /// The subset of `failed_checks` that also fails on the base.
    pub base_failures: BTreeSet<String>,
    /// The names of the head commit's checks for which a follow-up has started.
    pub followed_up_checks: BTreeSet<String>,
    pub have_checks_passed: bool,
    pub review_ids: BTreeSet<String>,
    pub followed_up_review_ids: BTreeSet<String>,
    pub has_conflict: bool,
    pub is_follow_up_limit_reached: bool,
    pub is_unreadable: bool,
}

impl TrackedPullRequest {
    pub fn is_same_pull_request(&self, other: &Self) -> bool {
        (&self.repository, self.number) == (&other.repository, other.number)
    }
}
