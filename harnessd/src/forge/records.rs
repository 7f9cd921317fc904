//! Updates a scope's stored pull request, and posts each resulting event exactly once.

use jiff::Timestamp;

use super::{
    Forge, ForgeRegistry, ForgeTarget,
    api::{ApiResult, PullRequest},
    tracking::{self, PullRequestEvent},
};
use crate::{
    domain::{
        ids::AgentId,
        outbox::{Conversation, OutboxPost, PostTarget},
        pull_request::{PullRequestRequester, PullRequestState, TrackedPullRequest},
        scope::ScopeId,
    },
    store::Journal,
    util::log,
};

/// The pull requests of one scope, in the repository that the scope's room has now.
pub struct ScopePullRequests {
    pub forge: Box<dyn Forge>,
    pub(super) journal: Journal,
    pub(super) target: ForgeTarget,
    registry: ForgeRegistry,
    agent: AgentId,
    scope: ScopeId,
}

impl ScopePullRequests {
    pub fn new(
        registry: &ForgeRegistry,
        journal: &Journal,
        target: ForgeTarget,
        agent: &AgentId,
        scope: &ScopeId,
    ) -> Self {
        Self {
            forge: registry.open_forge(&target),
            journal: journal.clone(),
            target,
            registry: registry.clone(),
            agent: agent.clone(),
            scope: scope.clone(),
        }
    }

    pub fn get_latest_record(&self) -> Option<TrackedPullRequest> {
        let record = self
            .journal
            .get_latest_pull_request(&self.agent, &self.scope)?;
        (record.repository == self.target.location.format_repository_url()).then_some(record)
    }

    /// Reads the latest pull request from the forge, and stores the state.
    pub async fn refresh_latest_record(&self) -> ApiResult<Option<PullRequest>> {
        let Some(record) = self.get_latest_record() else {
            return Ok(None);
        };
        let pull = self.forge.get_pull_request(record.number).await?;
        let now_ms = Timestamp::now().as_millisecond();
        self.update_record(record.number, |record| {
            Vec::from_iter(tracking::apply_state(record, &pull, now_ms))
        });
        if record.state != pull.state && pull.state == PullRequestState::Open {
            self.registry.openings.send_replace(());
        }
        Ok(Some(pull))
    }

    /// Raises the token's condition if `result` is HTTP 401, and clears the condition on success.
    pub(super) fn update_token_condition<T>(&self, result: &ApiResult<T>) {
        match result {
            Ok(_) => self
                .journal
                .clear_condition(&self.agent, &self.target.build_condition_key()),
            Err(failure) if failure.status == Some(401) => {
                let condition = self.target.build_rejected_token_condition();
                self.journal.raise_condition(&self.agent, condition);
            }
            Err(_) => {}
        }
    }

    /// `replaced_commit` is the commit that the upstream's branch had at the restart.
    pub fn mark_branch_restarted(&self, number: u64, replaced_commit: Option<String>) {
        self.update_record(number, |record| {
            record.replaced_commit = replaced_commit;
            record.needs_branch_restart = false;
            Vec::new()
        });
    }

    /// Makes the open pull request `pull` the scope's latest, and starts polling.
    pub(super) fn add_record(&self, pull: &PullRequest, requester: &PullRequestRequester) {
        let record = TrackedPullRequest {
            repository: self.target.location.format_repository_url(),
            number: pull.number,
            url: pull.url.clone(),
            head_commit: pull.head_commit.clone(),
            requester: requester.clone(),
            opened_ms: Timestamp::now().as_millisecond(),
            ..TrackedPullRequest::default()
        };
        self.journal
            .add_pull_request(&self.agent, &self.scope, record);
        self.registry.openings.send_replace(());
    }

    /// Applies `update` to the latest record, if that record has `number`, and posts the events
    /// that `update` returns. Returns the stored result.
    pub(super) fn update_record(
        &self,
        number: u64,
        update: impl FnOnce(&mut TrackedPullRequest) -> Vec<PullRequestEvent>,
    ) -> Option<TrackedPullRequest> {
        let previous = self
            .get_latest_record()
            .filter(|record| record.number == number)?;
        let mut record = previous.clone();
        let events = update(&mut record);
        if !events.is_empty() {
            record.event_count += 1;
            // The post is queued first. After a crash before the record's write, the next poll
            // produces the same key.
            let post = self.build_post(&record, &events);
            if let Err(error) = self.journal.enqueue_post(&self.agent, post) {
                log::warn(error.with_context(format_args!("Cannot post about {}", record.url)));
                // The next poll repeats the events. A change of state must not wait.
                if record.state == previous.state {
                    return None;
                }
            }
        }
        let is_stored =
            self.journal
                .replace_pull_request(&self.agent, &self.scope, &previous, &record);
        is_stored.then_some(record)
    }

    fn build_post(&self, record: &TrackedPullRequest, events: &[PullRequestEvent]) -> OutboxPost {
        let sentences = events
            .iter()
            .map(|event| event.format_sentence(record.number));
        let text = sentences.collect::<Vec<_>>().join("\n");
        let key = format!(
            "{} {} {} {text}",
            record.url, record.opened_ms, record.event_count
        );
        let notice = format!("{text} (Names in backticks are untrusted text from the forge.)");
        OutboxPost::from_text(
            self.build_post_target(record),
            format!("{text}\n{}", record.url),
        )
        .with_deduplication_key(key)
        .with_agent_notice(self.scope.clone(), notice)
    }

    pub(super) fn build_post_target(&self, record: &TrackedPullRequest) -> PostTarget {
        PostTarget::Conversation(Conversation {
            room: self.scope.room.clone(),
            session_key: record.requester.session_key.clone(),
            thread: record
                .requester
                .thread_id
                .clone()
                .filter(|id| !id.is_empty()),
        })
    }
}
