//! Proposals for the pushes that change protected files. A decision covers one commit on one
//! branch of one scope.

use harness_proto::{Error, Result, names::EventKind, text};

use super::{
    GitPushHandler, protected_changes::ProtectedChanges, quarantine::QuarantineRepository,
};
use crate::{
    domain::{
        history::HistoryEventScope,
        ids::AgentId,
        outbox::{OutboxPost, PostTarget},
        proposal::{Proposal, ProposalDecision, ProposalSubject},
        scope::ScopeId,
    },
    git::packet::RefUpdate,
    secrets,
    store::{Journal, ProposedPush},
    util::log,
};

const MAX_PENDING_PROPOSAL_COUNT: u32 = 10;
const MAX_NAMED_PATH_COUNT: usize = 8;
const MAX_POSTED_DIFF_CHARACTERS: usize = 16_000;

impl GitPushHandler {
    /// Succeeds if `update` changes no protected file, or if the owner has approved `update`.
    /// Otherwise submits a proposal. `old` is the commit that the scope knows the branch to have.
    pub(super) async fn require_push_approval(
        &self,
        quarantine: &QuarantineRepository<'_>,
        old: Option<&str>,
        update: &RefUpdate,
    ) -> Result<()> {
        let (patterns, new) = (&self.context.protected_patterns, &update.new_id);
        let Some(changes) = quarantine
            .find_protected_changes(patterns, old, new)
            .await?
        else {
            return Ok(());
        };
        let push = ProposedPush {
            agent: self.origin.agent.to_string(),
            scope: self.context.policy.scope.to_string(),
            source: self.mirror.upstream.build_url_without_credentials(),
            branch: update.name.trim_start_matches("refs/heads/").into(),
            commit: new.clone(),
        };
        let subject = describe_changes(&changes);
        let id = match self.context.journal.find_push_proposal(&push).await? {
            Some(stored) => match stored.is_approved {
                Some(true) => return Ok(()),
                Some(false) => {
                    let reason = format!("the owner rejected this commit, which {subject}");
                    return Err(Error::action_required(reason));
                }
                None => stored.id,
            },
            None => {
                let diff = quarantine.render_protected_diff(&changes, old, new).await?;
                self.submit_push_proposal(push, &subject, &diff).await?
            }
        };
        Err(Error::action_required(format!(
            "this push waits for the owner as proposal {id}; push the same commit again after the \
             approval. The push {subject}"
        )))
    }

    async fn submit_push_proposal(
        &self,
        push: ProposedPush,
        subject: &str,
        diff: &str,
    ) -> Result<String> {
        let (journal, requester) = (&self.context.journal, self.requester.as_ref());
        let summary = format!("push of {:.12} to {} {subject}", push.commit, push.branch);
        let sender = requester.map(|requester| requester.sender.clone());
        let sender = sender.unwrap_or_default();
        let proposal = Proposal::new(
            ProposalSubject::Push {
                agent: push.agent.clone(),
                room: push.scope.clone(),
                sender: sender.clone(),
            },
            secrets::redact_all_live_secrets(&summary).into(),
            secrets::redact_all_live_secrets(diff).into(),
        );
        let conversation = requester.map(|requester| &requester.conversation);
        let limit = MAX_PENDING_PROPOSAL_COUNT;
        if !(journal.store_push_proposal(push, &proposal, conversation, limit)).await? {
            return Err(Error::action_required(format!(
                "{limit} pushes of this room already wait for the owner, and this one {subject}"
            )));
        }
        journal.events().send_alert("proposal", &proposal);
        let id = proposal.id;
        journal.record_history_event(
            &self.origin,
            EventKind::Proposal,
            &format!("{id}: {summary}"),
        );
        if let Some(requester) = requester.filter(|requester| requester.has_chat_owner) {
            let redactor = &requester.redactor;
            let summary = text::escape_to_single_line(&redactor.redact_text(&summary));
            let sender = text::escape_to_single_line(text::truncate_chars(&sender, 200));
            let heading = text::format_code_block(&format!("{summary}\nasked by {sender}"));
            let body = match diff.chars().nth(MAX_POSTED_DIFF_CHARACTERS) {
                None => format!(
                    "{}\nAnswer `!approve {id}` or `!reject {id}`.",
                    text::format_code_block(&redactor.redact_text(diff))
                ),
                Some(_) => format!(
                    "The diff is too long to show here. On the machine, run `harnessctl \
                     proposals show {id}`."
                ),
            };
            let text = format!("A push waits for you.\n{heading}\n{body}");
            let post = OutboxPost::from_text(PostTarget::AgentRoom, text).with_room_redaction();
            let result = journal.enqueue_post(&self.origin.agent, post);
            result.map(drop).unwrap_or_else(log::warn);
        }
        Ok(id)
    }
}

/// Decides the pending push proposal `id`, restricted to `agent` if given, and tells the agent and
/// the conversation. Returns whether such a proposal existed.
pub async fn decide_push_proposal(
    journal: &Journal,
    agent: Option<&str>,
    id: &str,
    decision: &ProposalDecision,
) -> Result<bool> {
    let is_approved = decision.is_approval();
    let Some((push, conversation)) = journal.store_push_decision(agent, id, is_approved).await?
    else {
        return Ok(false);
    };
    let (agent, scope): (AgentId, ScopeId) = (push.agent.parse()?, push.scope.parse()?);
    let (verb, consequence) = match is_approved {
        true => ("approved", "That commit can now be pushed again."),
        false => ("rejected", "That commit cannot be pushed."),
    };
    let ProposedPush { branch, commit, .. } = push;
    let mut text = format!("The owner {verb} the push of {commit:.12} to `{branch}`.");
    let origin = HistoryEventScope::from_scope(&agent, &scope, None);
    journal.record_history_event(&origin, EventKind::Decision, &format!("{id}: {text}"));
    text.extend([" ", consequence]);
    if let ProposalDecision::Reject {
        reason: Some(reason),
    } = decision
    {
        text.extend([" The owner's reason: ", reason]);
    }
    journal.enqueue_agent_notice(&agent, scope, &text);
    if let Some(conversation) = conversation.filter(|conversation| conversation.thread.is_some()) {
        let post = OutboxPost::from_text(PostTarget::Conversation(conversation), text);
        let result = journal.enqueue_post(&agent, post);
        result.map(drop).unwrap_or_else(log::warn);
    }
    Ok(true)
}

fn describe_changes(ProtectedChanges { paths, .. }: &ProtectedChanges) -> String {
    let named_paths = paths.iter().take(MAX_NAMED_PATH_COUNT);
    let named_paths: Vec<_> = named_paths.map(String::as_str).collect();
    let names = named_paths.join(", ");
    match paths.len() - named_paths.len() {
        _ if paths.is_empty() => "needs approval under --protect '**'".into(),
        0 => format!("changes protected files: {names}"),
        omitted_count => format!("changes protected files: {names} and {omitted_count} more"),
    }
}
