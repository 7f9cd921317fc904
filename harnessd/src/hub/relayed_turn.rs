//! The turns that a relay connection has accepted, until the hub has received each outcome.
//!
//! The hub fails every unfinished turn at a disconnect. The connection therefore returns these
//! turns to the caller, which can post each reply in another way.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream::SelectAll};
use harness_proto::names::TurnStatus;
use tokio::time::Instant;

use crate::{
    domain::{
        ids::{AgentId, TurnId},
        outbox::{self, Conversation, PostContent, PostTarget},
        turn::{Turn, TurnEvent, TurnEventStream, TurnOutcome},
    },
    store::Journal,
};

/// A connection that outlives a frame by this long has delivered the frame, even with no pong.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(120);
/// Further held posts lead a later reply.
const MAX_LEAD_BYTES: usize = 1 << 20;

pub struct TurnAddress {
    pub id: TurnId,
    pub conversation: Conversation,
}

impl TurnAddress {
    pub(super) fn from_turn(turn: &Turn) -> Self {
        Self {
            id: turn.id.clone(),
            conversation: Conversation::from_turn(turn),
        }
    }
}

/// A turn's events, with the conversation's held posts at the start of the reply.
pub struct RelayedTurn {
    pub address: Arc<TurnAddress>,
    pub events: TurnEventStream,
    journal: Journal,
    agent: AgentId,
    /// The held posts' text at the time of the first chunk.
    streamed_lead: Option<String>,
}

impl RelayedTurn {
    /// Returns the row ids and the joined text of the conversation's held posts.
    fn read_held_text(&self) -> (Vec<i64>, String) {
        let target = PostTarget::Conversation(self.address.conversation.clone());
        let (mut ids, mut lead) = (Vec::new(), String::new());
        if !target.is_held() {
            return (ids, lead);
        }
        for (id, post) in self
            .journal
            .list_queued_posts(&self.agent, |post| post.target == target)
        {
            if let PostContent::Text(text) = &post.content
                && lead.len() < MAX_LEAD_BYTES
            {
                ids.push(id);
                lead.extend([text, "\n\n---\n\n"]);
            }
        }
        (ids, lead)
    }

    fn prepend_held_text(&mut self, event: &mut TurnEvent) {
        match event {
            TurnEvent::Text(text) if !outbox::is_suppressed_reply(text) => {
                let lead = self
                    .streamed_lead
                    .take()
                    .unwrap_or_else(|| self.read_held_text().1);
                text.insert_str(0, &lead);
                self.streamed_lead = Some(lead);
            }
            // The hub may not show the text of any other turn, so the posts stay stored.
            TurnEvent::Done(TurnOutcome {
                status: TurnStatus::Completed,
                text,
                ..
            }) if !outbox::is_suppressed_reply(text) => {
                let (ids, lead) = self.read_held_text();
                text.insert_str(0, &lead);
                for id in ids {
                    self.journal.delete_queued_post(&self.agent, id);
                }
            }
            _ => {}
        }
    }
}

impl Stream for RelayedTurn {
    type Item = (Arc<TurnAddress>, TurnEvent);

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event = ready!(self.events.poll_next_unpin(cx));
        Poll::Ready(event.map(|mut event| {
            self.prepend_held_text(&mut event);
            (self.address.clone(), event)
        }))
    }
}

/// An outcome that has been written to the socket.
struct SentOutcome {
    address: Arc<TurnAddress>,
    outcome: TurnOutcome,
    /// The connection's byte count after the frame.
    end_offset: u64,
    sent_at: Instant,
}

/// The turns of one connection whose outcome the hub is not known to have. Dropping this value
/// cancels the turns.
pub struct UnreportedTurns {
    journal: Journal,
    agent: AgentId,
    pub(super) unfinished: SelectAll<RelayedTurn>,
    sent_outcomes: VecDeque<SentOutcome>,
}

impl UnreportedTurns {
    pub fn new(journal: Journal, agent: AgentId) -> Self {
        Self {
            journal,
            agent,
            unfinished: SelectAll::new(),
            sent_outcomes: VecDeque::new(),
        }
    }

    pub(super) fn insert_turn(&mut self, address: TurnAddress, events: TurnEventStream) {
        self.unfinished.push(RelayedTurn {
            address: Arc::new(address),
            events,
            journal: self.journal.clone(),
            agent: self.agent.clone(),
            streamed_lead: None,
        });
    }

    pub(super) fn record_sent_outcome(
        &mut self,
        address: Arc<TurnAddress>,
        outcome: TurnOutcome,
        end_offset: u64,
    ) {
        self.sent_outcomes.push_back(SentOutcome {
            address,
            outcome,
            end_offset,
            sent_at: Instant::now(),
        });
    }

    /// Removes the outcomes within the first `acknowledged_bytes` of the connection.
    pub(super) fn remove_delivered_outcomes(&mut self, acknowledged_bytes: u64) {
        self.sent_outcomes.retain(|sent| {
            sent.end_offset > acknowledged_bytes && sent.sent_at.elapsed() < DELIVERY_TIMEOUT
        });
    }

    /// Returns the outcomes that may be lost, and the unfinished turns.
    pub fn into_outcomes_and_turns(
        self,
    ) -> (Vec<(Arc<TurnAddress>, TurnOutcome)>, Vec<RelayedTurn>) {
        let outcomes = self.sent_outcomes.into_iter();
        (
            outcomes.map(|sent| (sent.address, sent.outcome)).collect(),
            self.unfinished.into_iter().collect(),
        )
    }
}
