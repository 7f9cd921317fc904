//! Polls an agent's open pull requests, and starts the follow-up turns. The decisions are in
//! [`super::tracking`].

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use harness_proto::{Result, names::TurnStatus};
use jiff::{SignedDuration, Timestamp};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    ForgeRegistry, ForgeTarget, ScopePullRequests,
    api::{ApiError, ApiResult, Comment, Mergeability, PullRequest, Review},
    report::{self, WriteAccessFilter},
    text::{ATTRIBUTION_PREFIX, format_inline_code},
    tracking::{self, Observation, PullRequestEvent},
};
use crate::{
    domain::{
        ids::{self, AgentId, RoomId},
        outbox::OutboxPost,
        pull_request::{PullRequestState, TrackedPullRequest},
        scope::ScopeId,
        turn::{Turn, TurnEvent, TurnEventStream},
    },
    store::Journal,
    util::log,
};

const MAX_CONCURRENT_POLLS: usize = 4;
const MAX_BACKOFF: Duration = Duration::from_secs(900);
const FOLLOW_UP_TIMEOUT: SignedDuration = SignedDuration::from_hours(1);

/// The agent whose pull requests a poller follows.
pub trait PollerHost: Sync {
    /// Returns `None` while the agent is stopped.
    fn get_poll_interval(&self) -> Option<Duration>;

    fn get_forge_target(&self, room: &RoomId) -> Option<ForgeTarget>;

    /// Returns the number of follow-up turns that a pull request of `room` may have.
    fn get_follow_up_limit(&self, room: &RoomId) -> u16;

    /// Whether `scope` has no running or waiting turn.
    fn is_scope_idle(&self, scope: &ScopeId) -> impl Future<Output = bool> + Send;

    /// Returns `None` if the agent is too busy to accept `turn`.
    fn start_follow_up_turn(
        &self,
        turn: Turn,
    ) -> impl Future<Output = Option<TurnEventStream>> + Send;

    /// Whether a merge of `commits` conflicts. The first commit is on the branch `base`.
    fn detect_merge_conflict(
        &self,
        scope: &ScopeId,
        base: &str,
        commits: &[String; 2],
    ) -> impl Future<Output = Result<bool>> + Send;
}

pub struct PullRequestPoller<H> {
    pub host: H,
    pub agent: AgentId,
    pub registry: ForgeRegistry,
    pub journal: Journal,
}

/// The state of one pull request that is not stored.
#[derive(Default)]
struct PollState {
    failure_count: u32,
    /// The time before which the pull request is not polled, after a failure.
    retry_at: Option<Instant>,
    /// The base and head commits of the last conflict test, and the result.
    conflict_test: Option<([String; 2], Mergeability)>,
}

impl<H: PollerHost> PullRequestPoller<H> {
    /// Polls until `settings_changes` closes. Sets no timer while no pull request is open.
    pub async fn run_poll_loop<T: Send + Sync>(self, mut settings_changes: watch::Receiver<T>) {
        let mut openings = self.registry.openings.subscribe();
        let mut states = HashMap::new();
        let mut last_round_at = None::<Instant>;
        loop {
            let interval = self.host.get_poll_interval();
            let interval = interval.filter(|_| !self.list_open_pull_requests().is_empty());
            let round_at = last_round_at
                .zip(interval)
                .map(|(last, interval)| last + interval);
            tokio::select! {
                change = settings_changes.changed() => match change {
                    // A new token or URL may have removed the cause of a backoff.
                    Ok(()) => states.clear(),
                    Err(_) => return,
                },
                _ = openings.changed() => {}
                () = sleep_until(round_at.unwrap_or_else(Instant::now)), if interval.is_some() => {
                    states = self.run_poll_round(states, interval.unwrap_or_default()).await;
                    last_round_at = Some(Instant::now());
                }
            }
        }
    }

    /// Returns each scope whose latest pull request is open, with that pull request.
    fn list_open_pull_requests(&self) -> Vec<(ScopeId, ScopePullRequests, TrackedPullRequest)> {
        let is_open = |record: &TrackedPullRequest| record.state == PullRequestState::Open;
        let mut targets = HashMap::new();
        let open_records = self
            .journal
            .list_pull_requests(&self.agent, is_open)
            .into_iter();
        open_records
            .filter_map(|(scope, record)| {
                let target = targets.entry(scope.room.clone());
                let target = target.or_insert_with(|| self.host.get_forge_target(&scope.room));
                let (registry, journal) = (&self.registry, &self.journal);
                let records =
                    ScopePullRequests::new(registry, journal, target.clone()?, &self.agent, &scope);
                let is_latest = records.get_latest_record()?.is_same_pull_request(&record);
                is_latest.then_some((scope, records, record))
            })
            .collect()
    }

    /// Polls each pull request that is due. `states` and the result are keyed by URL.
    async fn run_poll_round(
        &self,
        mut states: HashMap<String, PollState>,
        interval: Duration,
    ) -> HashMap<String, PollState> {
        let mut polls = Vec::new();
        for (scope, records, record) in self.list_open_pull_requests() {
            let mut state = states.remove(&record.url).unwrap_or_default();
            polls.push(Box::pin(async move {
                if state
                    .retry_at
                    .is_none_or(|retry_at| retry_at <= Instant::now())
                {
                    let result = self
                        .poll_pull_request(&scope, &records, &record, &mut state)
                        .await;
                    // One failure can be transient, so only a repeated one raises the condition.
                    if result.is_ok() || state.failure_count > 0 {
                        records.update_token_condition(&result);
                    }
                    match result {
                        Ok(()) => (state.failure_count, state.retry_at) = (0, None),
                        Err(failure) => state.record_failure(&records, &record, failure, interval),
                    }
                }
                (record.url, state)
            }));
        }
        stream::iter(polls)
            .buffer_unordered(MAX_CONCURRENT_POLLS)
            .collect()
            .await
    }

    async fn poll_pull_request(
        &self,
        scope: &ScopeId,
        records: &ScopePullRequests,
        record: &TrackedPullRequest,
        state: &mut PollState,
    ) -> ApiResult<()> {
        let follow_up_limit = self.host.get_follow_up_limit(&scope.room);
        let mut pull = records.forge.get_pull_request(record.number).await?;
        let observation = if pull.state == PullRequestState::Open {
            self.resolve_conflict_with_git(scope, &mut pull, state)
                .await;
            read_observation(records, record, pull, follow_up_limit).await?
        } else {
            Observation {
                pull,
                ..Observation::default()
            }
        };
        let mut causes = None;
        let initial = (&record.head_commit, record.state);
        let updated = records.update_record(record.number, |record| {
            // A tool call may have stored a newer state during this poll.
            if (&record.head_commit, record.state) != initial {
                return Vec::new();
            }
            let now_ms = Timestamp::now().as_millisecond();
            let mut events = tracking::apply_observation(record, &observation, now_ms);
            causes = tracking::find_follow_up_causes(record, &observation);
            if causes.is_some()
                && (1..=record.follow_up_count).contains(&follow_up_limit)
                && !std::mem::replace(&mut record.reported.is_follow_up_limit_reached, true)
            {
                events.push(PullRequestEvent::FollowUpLimitReached);
            }
            events
        });
        let updated = updated.filter(|record| record.follow_up_count < follow_up_limit);
        // A running turn may be fixing the cause already.
        if let Some((record, causes)) = updated.zip(causes)
            && self.host.is_scope_idle(scope).await
        {
            let Observation { pull, checks, .. } = observation;
            let report = report::build_pull_request_report(records, &pull, checks).await?;
            let turn = build_follow_up_turn(scope, &record, causes.format_reason(), &report)?;
            // The count is stored first, so that no crash can exceed the limit.
            let counted = records.update_record(record.number, |record| {
                causes.mark_started(record);
                Vec::new()
            });
            if counted.is_some_and(|record| record.state == PullRequestState::Open) {
                self.journal.flush().await;
                match self.host.start_follow_up_turn(turn).await {
                    Some(events) => self.spawn_reply_poster(records, &record, events),
                    None => drop(records.update_record(record.number, |record| {
                        causes.mark_not_started(record);
                        Vec::new()
                    })),
                }
            }
        }
        Ok(())
    }

    /// Sets the mergeability of `pull` by a test merge, where the forge reports none.
    async fn resolve_conflict_with_git(
        &self,
        scope: &ScopeId,
        pull: &mut PullRequest,
        state: &mut PollState,
    ) {
        let Some(base_commit) = pull.unverified_base_commit.clone() else {
            return;
        };
        let commits = [base_commit, pull.head_commit.clone()];
        pull.mergeability = match state.conflict_test.take() {
            Some((tested_commits, result)) if tested_commits == commits => result,
            _ => match self
                .host
                .detect_merge_conflict(scope, &pull.base, &commits)
                .await
            {
                Ok(true) => Mergeability::Conflict,
                Ok(false) => Mergeability::NoConflict,
                Err(error) => {
                    log::warn(error.with_context(format_args!("Cannot test merging {}", pull.url)));
                    Mergeability::Unknown
                }
            },
        };
        state.conflict_test = Some((commits, pull.mergeability));
    }

    /// Posts the outcome of the follow-up turn that produces `events`.
    fn spawn_reply_poster(
        &self,
        records: &ScopePullRequests,
        record: &TrackedPullRequest,
        mut events: TurnEventStream,
    ) {
        let (journal, agent) = (self.journal.clone(), self.agent.clone());
        let (target, number) = (records.build_post_target(record), record.number);
        tokio::spawn(async move {
            while let Some(event) = events.next().await {
                let heading = format!("Follow-up on pull request #{number}");
                let mut proposal_id = None;
                let text = match event {
                    TurnEvent::Activity {
                        proposal: Some(id),
                        message,
                        ..
                    } => {
                        proposal_id = Some(id);
                        format!("{heading}: {}", format_inline_code(&message))
                    }
                    TurnEvent::Done(outcome) if outcome.status == TurnStatus::Completed => {
                        format!("{heading}:\n{}", outcome.text)
                    }
                    TurnEvent::Done(outcome) => {
                        let error = outcome.error.unwrap_or_default();
                        format!("{heading}: {}. {error}\n{}", outcome.status, outcome.text)
                    }
                    _ => continue,
                };
                let post = OutboxPost::from_text(target.clone(), text.trim_end());
                let post = OutboxPost {
                    proposal_id,
                    ..post.with_room_redaction()
                };
                journal.enqueue_post(&agent, post).map_err(log::warn).ok();
            }
        });
    }
}

impl PollState {
    fn record_failure(
        &mut self,
        records: &ScopePullRequests,
        record: &TrackedPullRequest,
        failure: ApiError,
        interval: Duration,
    ) {
        if self.failure_count == 0 {
            log::warn(format_args!(
                "Cannot poll {}: {}",
                record.url, failure.error
            ));
        }
        self.failure_count = self.failure_count.saturating_add(1);
        let backoff = interval.saturating_mul(2_u32.saturating_pow(self.failure_count));
        let delay = failure.retry_delay.unwrap_or(backoff.min(MAX_BACKOFF));
        self.retry_at = Some(Instant::now() + delay);
        // One failure can be a fault of the forge, so only a repeated refusal is posted.
        if let Some(status @ (300..=399 | 401 | 403 | 404)) = failure.status
            && self.failure_count == 2
        {
            records.update_record(record.number, |record| {
                let is_new = !std::mem::replace(&mut record.reported.is_unreadable, true);
                Vec::from_iter(is_new.then_some(PullRequestEvent::Unreadable(status)))
            });
        }
    }
}

/// Reads the checks and the reviews of the open pull request `pull`.
async fn read_observation(
    records: &ScopePullRequests,
    record: &TrackedPullRequest,
    pull: PullRequest,
    follow_up_limit: u16,
) -> ApiResult<Observation> {
    let (forge, reported) = (&*records.forge, &record.reported);
    let checks = forge.list_checks(&pull.checked_commit).await?;
    let needs_base = tracking::list_failed_check_names(&checks)
        .iter()
        .any(|name| {
            let may_follow_up = record.follow_up_count < follow_up_limit
                && !reported.followed_up_checks.contains(name);
            may_follow_up
                || pull.head_commit != record.head_commit
                || !reported.failed_checks.contains(name)
        });
    let mut base_failures = None;
    if needs_base && let Some(commit) = forge.find_branch_commit(&pull.base).await? {
        base_failures = Some(tracking::list_failed_check_names(
            &forge.list_checks(&commit).await?,
        ));
    }
    let mut filter = WriteAccessFilter::new(forge);
    let (mut reviews, mut ignored_review_ids) = (Vec::new(), BTreeSet::new());
    let all_reviews = forge.list_reviews(pull.number).await?;
    let needs_comments = all_reviews
        .iter()
        .any(|review| review.has_only_line_comments() && !reported.review_ids.contains(&review.id));
    let mut comments = Vec::new();
    if needs_comments {
        comments = forge.list_comments(pull.number).await?;
    }
    for review in all_reviews {
        if !reported.review_ids.contains(&review.id) {
            match filter.check_write_access(&review.author).await? {
                Some(true) if !is_agent_reply(&review, &comments) => {}
                Some(_) => drop(ignored_review_ids.insert(review.id.clone())),
                // The next poll asks again.
                None => continue,
            }
        }
        reviews.push(review);
    }
    Ok(Observation {
        pull,
        checks,
        base_failures,
        reviews,
        ignored_review_ids,
    })
}

/// A forge stores an agent's reply to a line comment as a review. The author does not identify such
/// a review, because the token's account may be a person who also reviews.
fn is_agent_reply(review: &Review, comments: &[Comment]) -> bool {
    let mut review_comments = comments
        .iter()
        .filter(|comment| comment.review_id.as_ref() == Some(&review.id))
        .peekable();
    review.has_only_line_comments()
        && review_comments.peek().is_some()
        && review_comments.all(|comment| comment.body.starts_with(ATTRIBUTION_PREFIX))
}

fn build_follow_up_turn(
    scope: &ScopeId,
    record: &TrackedPullRequest,
    reason: &str,
    report: &str,
) -> Result<Turn> {
    let (number, requester) = (record.number, &record.requester);
    Ok(Turn {
        id: format!("follow-up-{}", ids::generate_short_id()).parse()?,
        room: scope.room.clone(),
        session_key: requester.session_key.clone(),
        thread: requester.thread_id.clone(),
        sender: requester.to_sender(),
        prompt: format!(
            "The sender did not type this message. harnessd started this turn because {reason} on \
             your pull request #{number}. Run `git pull`, fix the problems that belong to your \
             change, push, and answer the review comments with comment_on_pull_request. End with \
             a short summary for the chat.\n\n{report}"
        ),
        prompt_full: String::new(),
        user_text: format!("Follow-up on pull request #{number}: {reason}"),
        resume: false,
        deadline: Timestamp::now() + FOLLOW_UP_TIMEOUT,
        attachments: Vec::new(),
    })
}
