//! Delivers an agent's stored posts and uploads to the hub.
//!
//! Each target has one future, which delivers the target's posts in order, so a post that fails
//! delays no other target. Approval requests can arrive in bursts, and so have a lower priority.
//! With no deliverable post, no timer is set.

mod request;

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use harness_proto::names::EventKind;
use jiff::Timestamp;
use request::{PostAddress, PostFailure, PostRequest};
use serde_json::Value;
use tokio::{
    sync::{Mutex, Semaphore, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{HubClient, HubEndpoint, compute_reconnect_backoff};
use crate::{
    domain::{
        history::HistoryEventScope,
        hub_object::{HubObjectKind, HubObjectOwner},
        ids::AgentId,
        outbox::{self, OutboxPost, PostContent, PostTarget},
    },
    store::{Journal, QueuedPost},
    util::{files, log},
};

/// The hub allows 120 requests a minute, which the rooms' skills use too.
const MAX_REQUESTS_PER_WINDOW: usize = 100;
/// At this many requests in the window, no further approval request is started.
const APPROVAL_THROTTLE_REQUEST_COUNT: usize = 80;
const RATE_LIMIT_WINDOW: Duration = Duration::from_secs(61);
const MAX_CONCURRENT_REQUESTS: u32 = 4;
const MAX_CONCURRENT_UPLOADS: usize = 2;
/// The number of `PostFailure::Failed` results after which a request counts as refused.
const MAX_FAILED_ATTEMPTS: u32 = 7;
/// The time for a request in flight to finish at shutdown, so that a restart repeats no post.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct OutboxDestination {
    pub hub: HubEndpoint,
    pub agent_room: String,
}

/// The agent's state that delivery depends on.
pub trait OutboxContext: Sync {
    /// Waits until the agent is served.
    fn wait_for_destination(&self) -> impl Future<Output = OutboxDestination> + Send;
    /// Waits for the next successful hello.
    fn wait_for_reconnect(&self) -> impl Future<Output = ()> + Send;
    /// Whether the agent is trying to connect to the relay.
    fn is_reconnecting(&self) -> bool;
    fn is_proposal_pending(&self, proposal_id: &str) -> bool;
}

struct OutboxSender<'a, C> {
    client: &'a HubClient,
    journal: &'a Journal,
    agent: &'a AgentId,
    context: &'a C,
    started_ms: i64,
    /// The times of the recent requests. The mutex is fair, so targets take turns.
    request_times: Mutex<VecDeque<Instant>>,
    /// The end of the pause that the hub has demanded.
    resume_time: watch::Sender<Instant>,
    request_permits: Semaphore,
    upload_permits: Semaphore,
}

impl HubClient {
    /// Delivers the posts of `agent` until `shutdown_token` is cancelled.
    pub async fn run_outbox(
        &self,
        journal: &Journal,
        agent: &AgentId,
        context: &impl OutboxContext,
        shutdown_token: CancellationToken,
    ) {
        let sender = OutboxSender {
            client: self,
            journal,
            agent,
            context,
            started_ms: Timestamp::now().as_millisecond(),
            request_times: Mutex::default(),
            resume_time: watch::Sender::new(Instant::now()),
            request_permits: Semaphore::new(MAX_CONCURRENT_REQUESTS as usize),
            upload_permits: Semaphore::new(MAX_CONCURRENT_UPLOADS),
        };
        let shutdown = async {
            shutdown_token.cancelled().await;
            let all_permits = sender.request_permits.acquire_many(MAX_CONCURRENT_REQUESTS);
            timeout(SHUTDOWN_GRACE_PERIOD, all_permits).await.ok();
        };
        tokio::select! {
            biased;
            () = sender.deliver_all_targets() => {}
            () = shutdown => {}
        }
    }
}

impl<C: OutboxContext> OutboxSender<'_, C> {
    async fn deliver_all_targets(&self) {
        let mut changes = self.journal.subscribe_to_outbox(self.agent);
        let mut active_targets = HashSet::new();
        let mut deliveries = FuturesUnordered::new();
        loop {
            changes.mark_unchanged();
            let first_posts = self.journal.list_queued_posts(self.agent, |post| {
                !post.target.is_held()
                    && !active_targets.contains(&post.target)
                    && active_targets.insert(post.target.clone())
            });
            for (_, post) in first_posts {
                deliveries.push(self.deliver_target_posts(post.target));
            }
            tokio::select! {
                Some(target) = deliveries.next() => drop(active_targets.remove(&target)),
                Ok(()) = changes.changed() => {}
                else => return,
            }
        }
    }

    /// Delivers the posts for `target` until none remains, and returns `target`.
    async fn deliver_target_posts(&self, target: PostTarget) -> PostTarget {
        let mut changes = self.journal.subscribe_to_outbox(self.agent);
        let mut current_proposal_id = None;
        loop {
            changes.mark_unchanged();
            let Some((id, post)) = self.find_next_post(&target, &current_proposal_id) else {
                return target;
            };
            if post.proposal_id.is_some()
                && post.proposal_id != current_proposal_id
                && !self.is_obsolete(&post)
                && let Some(throttle_end) = self.get_approval_throttle_end().await
            {
                tokio::select! {
                    () = sleep_until(throttle_end) => {}
                    Ok(()) = changes.changed() => {}
                }
                continue;
            }
            current_proposal_id.clone_from(&post.proposal_id);
            // Commits the deduplication key, and the deletion of the previous post.
            self.journal.flush().await;
            if let Err(cause) = self.deliver_post(&post).await {
                self.report_refused_post(&post, &cause);
            }
            self.journal.delete_queued_post(self.agent, id);
            if let Some(file) = post.content.as_file() {
                self.journal.flush().await;
                let path = self.journal.get_spool_path(file);
                let removal = files::run_blocking(move || files::remove_path_recursively(&path));
                removal.await.unwrap_or_else(log::warn);
            }
        }
    }

    /// Returns the next part of the approval request for `current_proposal_id`, or else the oldest
    /// post that is no approval request, or else the oldest post.
    fn find_next_post(
        &self,
        target: &PostTarget,
        current_proposal_id: &Option<String>,
    ) -> Option<(i64, QueuedPost)> {
        let find_oldest = |predicate: &dyn Fn(&QueuedPost) -> bool| {
            let mut is_first = true;
            let mut posts = self.journal.list_queued_posts(self.agent, |post| {
                post.target == *target && predicate(post) && std::mem::take(&mut is_first)
            });
            posts.pop()
        };
        find_oldest(&|post| post.proposal_id == *current_proposal_id)
            .or_else(|| find_oldest(&|post| post.proposal_id.is_none()))
            .or_else(|| find_oldest(&|_| true))
    }

    /// Returns `None` if an approval request may be started now.
    async fn get_approval_throttle_end(&self) -> Option<Instant> {
        let request_times = self.request_times.lock().await;
        let request_time = request_times
            .iter()
            .nth_back(APPROVAL_THROTTLE_REQUEST_COUNT - 1)?;
        Some(*request_time + RATE_LIMIT_WINDOW).filter(|end| *end > Instant::now())
    }

    fn is_obsolete(&self, post: &QueuedPost) -> bool {
        let proposal_id = post.proposal_id.as_deref();
        proposal_id.is_some_and(|id| !self.context.is_proposal_pending(id))
    }

    /// Tries each form of `post`. The error is the cause of the last refusal.
    async fn deliver_post(&self, post: &QueuedPost) -> Result<(), String> {
        let spool_path;
        let (preferred, fallback) = match &post.content {
            PostContent::Text(text) => {
                let message_id = &post.message_id;
                let in_thread = PostRequest::ThreadMessage { text, message_id };
                (
                    post.target.get_thread().map(|_| in_thread),
                    PostRequest::BotMessage(text),
                )
            }
            PostContent::File(file) => {
                spool_path = self.journal.get_spool_path(file);
                let is_image = outbox::get_media_type(&file.display_name).starts_with("image/");
                let photo = is_image.then_some(PostRequest::Photo(file, &spool_path));
                (photo, PostRequest::Document(file, &spool_path))
            }
        };
        if let Some(request) = preferred
            && self.send_with_retries(post, request).await.is_ok()
        {
            return Ok(());
        }
        self.send_with_retries(post, fallback).await
    }

    async fn send_with_retries(
        &self,
        post: &QueuedPost,
        request: PostRequest<'_>,
    ) -> Result<(), String> {
        // An earlier daemon may have exited between the hub's response and the post's deletion.
        let mut may_be_delivered = post.created_ms < self.started_ms;
        let (mut attempt_count, mut failure_count) = (0, 0);
        loop {
            let backoff = compute_reconnect_backoff(attempt_count, rand::random());
            let cause = match self.attempt_delivery(post, request, may_be_delivered).await {
                Ok(()) => return Ok(()),
                Err(PostFailure::Refused(cause)) => return Err(cause),
                Err(PostFailure::Failed(cause)) => {
                    may_be_delivered = true;
                    failure_count += 1;
                    if failure_count == MAX_FAILED_ATTEMPTS {
                        return Err(cause);
                    }
                    cause
                }
                Err(PostFailure::Unavailable(cause)) => {
                    may_be_delivered = true;
                    cause
                }
                Err(PostFailure::RateLimited(delay)) => {
                    let resume_time = Instant::now() + delay.unwrap_or(backoff);
                    self.resume_time
                        .send_modify(|time| *time = resume_time.max(*time));
                    "The hub limits the request rate".into()
                }
            };
            if attempt_count == 0 {
                log::warn(format_args!("A post will be retried: {cause}"));
            }
            attempt_count += 1;
            tokio::select! {
                () = sleep(backoff) => {}
                () = self.context.wait_for_reconnect() => {}
            }
        }
    }

    async fn attempt_delivery(
        &self,
        post: &QueuedPost,
        request: PostRequest<'_>,
        may_be_delivered: bool,
    ) -> Result<(), PostFailure> {
        if let PostRequest::ThreadMessage { message_id, .. } = request {
            self.record_message_owner(message_id);
            if may_be_delivered {
                match self
                    .send_request(post, PostRequest::Lookup(message_id))
                    .await
                {
                    Ok(response) if response["message"]["_id"] == message_id => return Ok(()),
                    Ok(_) | Err(PostFailure::Refused(_) | PostFailure::Failed(_)) => {}
                    Err(failure) => return Err(failure),
                }
            }
        }
        let response = self.send_request(post, request).await?;
        if let Some(message_id) = HubObjectKind::Message.find_created_hub_object_id(&response) {
            self.record_message_owner(message_id);
        }
        Ok(())
    }

    /// Sends `request` within the limits. Returns null, with no request, for an obsolete post.
    async fn send_request(
        &self,
        post: &QueuedPost,
        request: PostRequest<'_>,
    ) -> Result<Value, PostFailure> {
        if self.is_obsolete(post) {
            return Ok(Value::Null);
        }
        let _upload_permit = match post.content {
            PostContent::File(_) => self.upload_permits.acquire().await.ok(),
            PostContent::Text(_) => None,
        };
        let mut request_times = self.request_times.lock().await;
        if request_times.len() == MAX_REQUESTS_PER_WINDOW
            && let Some(oldest_time) = request_times.pop_front()
        {
            sleep_until(oldest_time + RATE_LIMIT_WINDOW).await;
        }
        let resume_time = *self.resume_time.borrow();
        sleep_until(resume_time).await;
        let destination = self.context.wait_for_destination().await;
        let _request_permit = self.request_permits.acquire().await;
        request_times.push_back(Instant::now());
        drop(request_times);
        if self.is_obsolete(post) {
            return Ok(Value::Null);
        }
        let address = PostAddress {
            room: post
                .target
                .get_room()
                .map_or(&destination.agent_room, |room| room.as_str()),
            parent_message_id: post.target.get_thread(),
        };
        let was_reconnecting = self.context.is_reconnecting();
        let result = self
            .client
            .send_post_request(&destination.hub, &address, request)
            .await;
        result.map_err(|failure| match failure {
            // During an outage, a reverse proxy or a captive portal can respond with any status.
            PostFailure::Refused(cause) | PostFailure::Failed(cause)
                if was_reconnecting || self.context.is_reconnecting() =>
            {
                PostFailure::Unavailable(cause)
            }
            failure => failure,
        })
    }

    /// Records the daemon as the owner, so that no room can edit the message.
    fn record_message_owner(&self, message_id: &str) {
        let (kind, owner) = (HubObjectKind::Message, HubObjectOwner::Daemon);
        self.journal
            .record_hub_object_owner(self.agent, kind, message_id, &owner);
    }

    /// Records the loss in the history, and reports a lost upload to the upload's target.
    fn report_refused_post(&self, post: &QueuedPost, cause: &str) {
        let origin = HistoryEventScope {
            agent: self.agent.clone(),
            room: post.target.get_room().cloned(),
            thread: None,
            turn: None,
        };
        let detail = match &post.content {
            PostContent::Text(_) => format!("A post was not delivered: {cause}"),
            PostContent::File(file) => {
                let text = format!("`{}` was not sent: the upload failed.", file.display_name);
                let notice = OutboxPost::from_text(post.target.clone(), text).with_room_redaction();
                self.journal
                    .enqueue_post(self.agent, notice)
                    .map_err(log::warn)
                    .ok();
                format!("The upload of {} failed: {cause}", file.display_name)
            }
        };
        log::warn(&detail);
        self.journal
            .record_history_event(&origin, EventKind::Notice, &detail);
    }
}
