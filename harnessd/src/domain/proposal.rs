//! Proposals: tool calls, pushes and task actions that await the owner's approval.

use harness_proto::{names::ProposalKind, text};
use serde::{Deserialize, Serialize};

use super::ids;

const MAX_REASON_CHARACTERS: usize = 4000;

#[derive(Clone, Debug, PartialEq)]
pub enum ProposalDecision {
    Reject {
        /// The owner's explanation, for the agent.
        reason: Option<String>,
    },
    Approve,
    /// Approves this tool call and all later calls of the same turn.
    ApproveTurn,
    /// Approves this shell command, and each exact repetition in the same conversation. Equivalent
    /// to `Approve` for any other proposal.
    ApproveAlways,
}

impl ProposalDecision {
    /// A blank `reason` counts as none.
    pub fn from_rejection_reason(reason: &str) -> Self {
        let reason = text::truncate_chars(reason.trim(), MAX_REASON_CHARACTERS);
        Self::Reject {
            reason: (!reason.is_empty()).then(|| reason.into()),
        }
    }

    pub fn is_approval(&self) -> bool {
        !matches!(self, Self::Reject { .. })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProposalSubject {
    ToolCall {
        agent: String,
        room: String,
        /// The requester's username and id.
        sender: String,
    },
    /// A push that changes protected files. `room` is `ROOM` or `ROOM/THREAD`.
    Push {
        agent: String,
        room: String,
        sender: String,
    },
    Task {
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "FlatProposal", into = "FlatProposal")]
pub struct Proposal {
    pub id: String,
    pub subject: ProposalSubject,
    pub summary: String,
    /// The command, the diff or the actions.
    pub detail: String,
    pub created_ms: i64,
    /// A tool call's summary and detail for the chat, with only the room's own secrets redacted.
    /// Never serialized.
    pub for_chat: String,
    /// Whether `ApproveAlways` applies. Never serialized.
    pub is_shell_command: bool,
}

impl Proposal {
    pub fn new(subject: ProposalSubject, summary: String, detail: String) -> Self {
        Self {
            id: ids::generate_short_id(),
            subject,
            summary,
            detail,
            created_ms: jiff::Timestamp::now().as_millisecond(),
            for_chat: String::new(),
            is_shell_command: false,
        }
    }

    pub fn is_tool_call_of(&self, agent_id: &str) -> bool {
        matches!(&self.subject, ProposalSubject::ToolCall { agent, .. } if agent == agent_id)
    }

    /// Returns `None` for a tool call or a push.
    pub fn get_task_name(&self) -> Option<&str> {
        match &self.subject {
            ProposalSubject::Task { name } => Some(name),
            ProposalSubject::ToolCall { .. } | ProposalSubject::Push { .. } => None,
        }
    }
}

/// The form of a proposal in the database, the API and the input of the `notify` command. A field
/// that does not apply to `kind` is empty.
#[derive(Serialize, Deserialize)]
pub struct FlatProposal {
    pub id: String,
    pub kind: ProposalKind,
    pub agent: String,
    pub room: String,
    #[serde(default)]
    pub sender: String,
    pub task: String,
    pub summary: String,
    pub detail: String,
    pub created_ms: i64,
}

impl From<Proposal> for FlatProposal {
    fn from(proposal: Proposal) -> Self {
        let (kind, (agent, room, sender), task) = match proposal.subject {
            ProposalSubject::ToolCall {
                agent,
                room,
                sender,
            } => (ProposalKind::Tool, (agent, room, sender), String::new()),
            ProposalSubject::Push {
                agent,
                room,
                sender,
            } => (ProposalKind::Push, (agent, room, sender), String::new()),
            ProposalSubject::Task { name } => (ProposalKind::Task, Default::default(), name),
        };
        Self {
            id: proposal.id,
            kind,
            agent,
            room,
            sender,
            task,
            summary: proposal.summary,
            detail: proposal.detail,
            created_ms: proposal.created_ms,
        }
    }
}

impl From<FlatProposal> for Proposal {
    fn from(flat: FlatProposal) -> Self {
        let subject = match flat.kind {
            ProposalKind::Tool => ProposalSubject::ToolCall {
                agent: flat.agent,
                room: flat.room,
                sender: flat.sender,
            },
            ProposalKind::Push => ProposalSubject::Push {
                agent: flat.agent,
                room: flat.room,
                sender: flat.sender,
            },
            ProposalKind::Task => ProposalSubject::Task { name: flat.task },
        };
        Self {
            id: flat.id,
            subject,
            summary: flat.summary,
            detail: flat.detail,
            created_ms: flat.created_ms,
            for_chat: String::new(),
            is_shell_command: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn proposal_json_round_trip_keeps_every_key() {
        for (kind, agent, room, sender, task) in [
            ("tool", "quill", "lobby", "ada (1)", ""),
            ("task", "", "", "", "lint"),
        ] {
            let stored = json!({
                "id": "0a1b2c3d", "kind": kind, "agent": agent, "room": room, "sender": sender,
                "task": task, "summary": "summary", "detail": "detail", "created_ms": 1,
            });
            let mut proposal = Proposal::deserialize(&stored).unwrap();
            assert_eq!(proposal.is_tool_call_of("quill"), kind == "tool");
            assert_eq!(proposal.get_task_name(), (kind == "task").then_some("lint"));
            proposal.for_chat = "private".into();
            assert_eq!(json!(proposal), stored);
        }
    }
}
