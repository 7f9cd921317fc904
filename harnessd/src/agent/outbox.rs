//! Runs the agent's outbox, and posts the replies of the turns that outlast a hub connection.

use std::future::{pending, ready};

use futures_util::{FutureExt, StreamExt};
use harness_proto::names::{EventKind, TurnStatus};

use super::{AgentHandle, HubConnectionState};
use crate::{
    domain::{
        history::HistoryEventScope,
        outbox::{self, Conversation, OutboxPost, PostTarget},
        turn::{TurnEvent, TurnEventStream, TurnOutcome},
    },
    hub::{OutboxContext, OutboxDestination, RelayedTurn, UnreportedTurns},
    store::AgentServeState,
    util::log,
};

const DISCONNECT_NOTICE: &str =
    "The hub connection was lost. The turn continues, and the reply will be posted.";

impl OutboxContext for AgentHandle {
    async fn wait_for_destination(&self) -> OutboxDestination {
        let mut changes = self.desired.subscribe();
        loop {
            let desired = changes.borrow_and_update().clone();
            if desired.serve_state == AgentServeState::Started
                && let Some(credentials) = desired.get_hub_credentials()
                && let Ok(hub) = self.get_hub_endpoint()
            {
                let agent_room = credentials.agent_room;
                return OutboxDestination { hub, agent_room };
            }
            if changes.changed().await.is_err() {
                return pending().await;
            }
        }
    }

    async fn wait_for_reconnect(&self) {
        let mut changes = self.connection.subscribe();
        for is_connected in [false, true] {
            let transition = changes.wait_for(|connection| {
                (connection.state == HubConnectionState::Connected) == is_connected
            });
            transition.await.ok();
        }
    }

    fn is_reconnecting(&self) -> bool {
        matches!(
            self.connection.borrow().state,
            HubConnectionState::Connecting | HubConnectionState::Retrying(_)
        )
    }

    fn is_proposal_pending(&self, proposal_id: &str) -> bool {
        let proposals = &self.services.proposals;
        proposals.find_tool_call_proposal(proposal_id).is_some()
    }
}

impl AgentHandle {
    pub(super) async fn run_outbox(self) {
        let (journal, shutdown_token) = (&self.services.journal, self.shutdown_token.clone());
        self.hub_client
            .run_outbox(journal, &self.id, &self, shutdown_token)
            .await;
    }

    /// After a temporary disconnect, lets the running turns continue and cancels the queued turns.
    pub(super) async fn detach_running_turns(&self, turns: UnreportedTurns) {
        let (outcomes, turns) = turns.into_outcomes_and_turns();
        for (address, outcome) in outcomes {
            self.post_late_reply(&address.conversation, outcome);
        }
        let rooms = self
            .pool
            .list_pooled_room_statuses()
            .await
            .unwrap_or_default();
        for RelayedTurn {
            address,
            mut events,
            ..
        } in turns
        {
            let is_running_here =
                |running_turn: &Option<_>| running_turn.as_ref() == Some(&address.id);
            let Some(room) = rooms
                .iter()
                .find(|room| is_running_here(&room.running_turn))
            else {
                // The turn is either queued, or has ended and has the outcome ready.
                let outcome = tokio::task::coop::unconstrained(wait_for_outcome(&mut events));
                if let Some(outcome) = outcome.now_or_never().flatten() {
                    self.post_late_reply(&address.conversation, outcome);
                }
                continue;
            };
            let origin = HistoryEventScope::from_scope(&self.id, &room.id, Some(&address.id));
            let journal = &self.services.journal;
            journal.record_history_event(&origin, EventKind::Notice, DISCONNECT_NOTICE);
            let agent = self.clone();
            self.task_tracker.spawn(async move {
                let mut changes = agent.desired.subscribe();
                let stop = changes
                    .wait_for(|desired| desired.serve_state != AgentServeState::Started)
                    .map(drop);
                tokio::select! {
                    biased;
                    Some(outcome) = wait_for_outcome(&mut events) => {
                        agent.post_late_reply(&address.conversation, outcome);
                    }
                    () = stop => {}
                }
            });
        }
    }

    fn post_late_reply(&self, conversation: &Conversation, outcome: TurnOutcome) {
        let Some(text) = format_late_reply(outcome) else {
            return;
        };
        let post = OutboxPost::from_text(PostTarget::Conversation(conversation.clone()), text);
        if let Err(error) = self
            .services
            .journal
            .enqueue_post(&self.id, post.with_room_redaction())
        {
            log::warn(error.with_context("Cannot post a reply after a disconnect"));
        }
    }
}

async fn wait_for_outcome(events: &mut TurnEventStream) -> Option<TurnOutcome> {
    let mut outcomes = events.filter_map(|event| match event {
        TurnEvent::Done(outcome) => ready(Some(outcome)),
        _ => ready(None),
    });
    outcomes.next().await
}

/// Returns `None` for an outcome that needs no post.
fn format_late_reply(
    TurnOutcome {
        status,
        text,
        error,
        ..
    }: TurnOutcome,
) -> Option<String> {
    let result = match (status, error) {
        (TurnStatus::Cancelled, _) => return None,
        (_, Some(error)) => format!("The turn continued, and then failed: {error}"),
        _ if outbox::is_suppressed_reply(&text) => return None,
        _ => "The turn continued, and has completed.".into(),
    };
    let reply = format!("The connection was lost during a turn. {result}\n\n{text}");
    Some(reply.trim_end().into())
}
