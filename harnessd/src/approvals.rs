//! The tool calls and task repairs that await the owner's approval.
//!
//! A live proposal exists until the corresponding [`PendingApprovalHandle`] is dropped. A stored proposal
//! is persisted with a payload, which is returned once, to the caller that decides the proposal.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use harness_proto::{Error, Result, names::EventKind};
use tokio::sync::oneshot;

use crate::{
    domain::{
        ids,
        proposal::{Proposal, ProposalDecision},
    },
    secrets,
    store::Journal,
};

type ProposalWithDecisionSender = (Proposal, oneshot::Sender<ProposalDecision>);

#[derive(Clone)]
pub struct ProposalRegistry {
    journal: Journal,
    live_proposals: Arc<Mutex<Vec<ProposalWithDecisionSender>>>,
}

/// Handle to a live proposal. Dropping the handle withdraws the proposal.
pub struct PendingApprovalHandle {
    pub id: String,
    decision_receiver: oneshot::Receiver<ProposalDecision>,
    registry: ProposalRegistry,
}

impl ProposalRegistry {
    pub fn new(journal: Journal) -> Self {
        Self {
            journal,
            live_proposals: Arc::default(),
        }
    }

    pub fn submit_tool_call_proposal(&self, proposal: Proposal) -> PendingApprovalHandle {
        let proposal = self.redact_proposal_and_send_alert(proposal);
        let (decision_sender, decision_receiver) = oneshot::channel();
        let id = proposal.id.clone();
        self.lock_tool_call_proposals()
            .push((proposal, decision_sender));
        PendingApprovalHandle {
            id,
            decision_receiver,
            registry: self.clone(),
        }
    }

    /// Stores `proposal`, replacing any proposal of the same task, and returns the proposal's id.
    pub async fn store_task_proposal(&self, proposal: Proposal, payload: String) -> Result<String> {
        let proposal = self.redact_proposal_and_send_alert(proposal);
        let id = proposal.id.clone();
        let task = proposal
            .get_task_name()
            .ok_or_else(|| Error::failed(format!("Proposal `{id}` is not a task's")))?
            .to_owned();
        let detail = format!("{id}: task {task}: {}", proposal.summary);
        self.journal.store_proposal(task, proposal, payload).await?;
        self.journal
            .events()
            .broadcast_host_event(EventKind::Proposal, &detail);
        Ok(id)
    }

    /// Returns all proposals, oldest first, without `detail`, which may be large.
    pub async fn list_proposals(&self) -> Result<Vec<Proposal>> {
        let mut proposals: Vec<_> = self
            .journal
            .list_stored_proposals()
            .await?
            .iter()
            .map(copy_proposal_without_detail)
            .collect();
        proposals.extend(
            self.lock_tool_call_proposals()
                .iter()
                .map(|(proposal, _)| copy_proposal_without_detail(proposal)),
        );
        proposals.sort_by_key(|proposal| proposal.created_ms);
        Ok(proposals)
    }

    pub fn count_agent_tool_call_proposals(&self, agent: &str) -> usize {
        self.lock_tool_call_proposals()
            .iter()
            .filter(|(proposal, _)| proposal.is_tool_call_of(agent))
            .count()
    }

    pub async fn find_proposal(&self, id: &str) -> Result<Proposal> {
        if let Some(live) = self.find_tool_call_proposal(id) {
            return Ok(live);
        }
        self.journal
            .list_stored_proposals()
            .await?
            .into_iter()
            .find(|proposal| proposal.id == id)
            .ok_or_else(|| create_proposal_not_pending_error(id))
    }

    /// Returns the live proposal with `id`, if still pending.
    pub fn find_tool_call_proposal(&self, id: &str) -> Option<Proposal> {
        let live = self.lock_tool_call_proposals();
        let (proposal, _) = live.iter().find(|(proposal, _)| proposal.id == id)?;
        Some(proposal.clone())
    }

    /// Sends `decision` to the live proposal with `id`, restricted to `agent` if given. Returns
    /// whether such a proposal existed.
    pub fn decide_tool_call_proposal(
        &self,
        agent: Option<&str>,
        id: &str,
        decision: ProposalDecision,
    ) -> bool {
        let is_match = |(proposal, _): &mut ProposalWithDecisionSender| {
            proposal.id == id && agent.is_none_or(|agent| proposal.is_tool_call_of(agent))
        };
        let found = self
            .lock_tool_call_proposals()
            .extract_if(.., is_match)
            .next();
        found.is_some_and(|(_, decision_sender)| decision_sender.send(decision).is_ok())
    }

    pub async fn get_stored_proposal_payload(&self, id: &str) -> Result<String> {
        let proposal = self.find_proposal(id).await?;
        let task = proposal
            .get_task_name()
            .ok_or_else(|| create_proposal_not_pending_error(id))?;
        let stored = self
            .journal
            .find_proposal_by_task_name(task.to_owned())
            .await?;
        stored
            .filter(|(stored_id, _)| stored_id == id)
            .map(|(_, payload)| payload)
            .ok_or_else(|| create_proposal_not_pending_error(id))
    }

    /// Removes the stored proposal with `id` and returns the payload.
    pub async fn take_stored_proposal_payload(&self, id: &str) -> Result<String> {
        let payload = self
            .journal
            .take_stored_proposal_payload(id.to_owned())
            .await?
            .ok_or_else(|| create_proposal_not_pending_error(id))?;
        self.journal
            .events()
            .broadcast_host_event(EventKind::Decision, &format!("{id} is decided"));
        Ok(payload)
    }

    fn redact_proposal_and_send_alert(&self, proposal: Proposal) -> Proposal {
        let proposal = Proposal {
            summary: secrets::redact_all_live_secrets(&proposal.summary).into(),
            detail: secrets::redact_all_live_secrets(&proposal.detail).into(),
            ..proposal
        };
        self.journal.events().send_alert("proposal", &proposal);
        proposal
    }

    fn lock_tool_call_proposals(&self) -> MutexGuard<'_, Vec<ProposalWithDecisionSender>> {
        self.live_proposals
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl PendingApprovalHandle {
    /// Waits for the decision. Returns `None` if the proposal was withdrawn. Must not be called
    /// again after returning.
    pub async fn wait_for_decision(&mut self) -> Option<ProposalDecision> {
        (&mut self.decision_receiver).await.ok()
    }

    /// Whether the proposal is pending with a different `summary` or `detail`.
    pub fn has_proposal_content_changed(&self, summary: &str, detail: &str) -> bool {
        let (summary, detail) = (
            secrets::redact_all_live_secrets(summary),
            secrets::redact_all_live_secrets(detail),
        );
        self.registry
            .lock_tool_call_proposals()
            .iter()
            .any(|(proposal, _)| {
                proposal.id == self.id && (proposal.summary != summary || proposal.detail != detail)
            })
    }

    /// Replaces the proposal with one that has a new id. The content of an id never changes, so an
    /// approval covers only the content that the owner reviewed, in any client.
    pub fn reissue_proposal_with_new_id(&mut self, summary: &str, detail: &str, chat_text: String) {
        let mut live = self.registry.lock_tool_call_proposals();
        if let Some((proposal, _)) = live.iter_mut().find(|(proposal, _)| proposal.id == self.id) {
            self.id = ids::generate_short_id();
            *proposal = self.registry.redact_proposal_and_send_alert(Proposal {
                id: self.id.clone(),
                summary: summary.into(),
                detail: detail.into(),
                for_chat: chat_text,
                ..copy_proposal_without_detail(proposal)
            });
        }
    }

    pub fn withdraw_proposal(&self) {
        self.registry
            .lock_tool_call_proposals()
            .retain(|(proposal, _)| proposal.id != self.id);
    }
}

impl Drop for PendingApprovalHandle {
    fn drop(&mut self) {
        self.withdraw_proposal();
    }
}

/// Copies `proposal` without the detail and the chat text.
fn copy_proposal_without_detail(proposal: &Proposal) -> Proposal {
    Proposal {
        id: proposal.id.clone(),
        subject: proposal.subject.clone(),
        summary: proposal.summary.clone(),
        detail: String::new(),
        for_chat: String::new(),
        ..*proposal
    }
}

fn create_proposal_not_pending_error(id: &str) -> Error {
    Error::invalid_usage(format!("No proposal `{id}` is waiting")).with_hint(
        "`harnessctl proposals` lists the pending proposals. A changed call gets a new id.",
    )
}
