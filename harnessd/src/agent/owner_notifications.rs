//! Posts pending approvals and task results to the owner, in the agent's own room.

use std::{collections::HashSet, time::Duration};

use harness_proto::{Error, Result, text};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::broadcast::{Receiver, error::RecvError},
    time::sleep,
};

use super::AgentHandle;
use crate::{
    domain::{
        outbox::{OutboxPost, PostTarget},
        proposal::{Proposal, ProposalSubject},
        task_run::TaskRun,
    },
    store::AgentServeState,
    util::log,
};

/// Delay before a call is posted. Some adapters send the details just after the permission request.
const CALL_DETAILS_DELAY: Duration = Duration::from_millis(200);
/// Maximum characters of quoted text in one message. Escaping can double the length.
const MAX_PART_CHARACTERS: usize = 2000;
/// The delay before another attempt at the proposals for which the outbox had no capacity.
const REPOST_DELAY: Duration = Duration::from_secs(10);
const MAX_PARTS: usize = 16;

impl AgentHandle {
    /// Posts each finished task run in `alerts`, and each tool call that waits for approval.
    ///
    /// The calls are read from the proposal registry, and an alert only triggers that read. A call
    /// is therefore posted even if an alert was missed or an earlier attempt failed.
    pub(super) async fn run_owner_notifier(self, mut alerts: Receiver<Value>) {
        let log_failure =
            |error: Error| log::warn(error.with_context("Cannot notify the owner in the chat"));
        let mut settings_changes = self.desired.subscribe();
        let mut posted_ids = HashSet::new();
        let mut needs_retry = false;
        loop {
            let run = tokio::select! {
                alert = alerts.recv() => match alert {
                    Ok(alert) => TaskRun::deserialize(&alert["run"]).ok(),
                    Err(RecvError::Lagged(count)) => {
                        log::warn(format_args!(
                            "The posts to the owner are {count} alerts behind, and may omit a \
                             task's result"
                        ));
                        None
                    }
                    Err(RecvError::Closed) => return,
                },
                Ok(()) = settings_changes.changed() => None,
                () = sleep(REPOST_DELAY), if needs_retry => None,
            };
            needs_retry = false;
            if !self.should_notify_owner_in_chat() {
                continue;
            }
            if let Some(run) = run {
                self.enqueue_owner_post(format_task_run_notification(&run), None)
                    .unwrap_or_else(log_failure);
            }
            let result = self.post_pending_approval_requests(&mut posted_ids).await;
            needs_retry = result.map_err(log_failure).is_err();
        }
    }

    fn should_notify_owner_in_chat(&self) -> bool {
        !self.get_config().settings.owner.is_empty()
            && self.get_serve_state() == AgentServeState::Started
            && self.has_hub_credentials()
    }

    /// Posts this agent's waiting calls that are not in `posted_ids`, and updates `posted_ids`.
    /// Tries every call, and returns the last failure.
    async fn post_pending_approval_requests(&self, posted_ids: &mut HashSet<String>) -> Result<()> {
        let mut proposals = self.services.proposals.list_proposals().await?;
        proposals.retain(|proposal| proposal.is_tool_call_of(self.id.as_str()));
        let previous_ids = std::mem::take(posted_ids);
        let mut result = Ok(());
        for proposal in proposals {
            if !previous_ids.contains(&proposal.id)
                && let Err(error) = self.post_tool_approval_request(&proposal).await
            {
                result = Err(error);
                continue;
            }
            posted_ids.insert(proposal.id);
        }
        result
    }

    async fn post_tool_approval_request(&self, proposal: &Proposal) -> Result<()> {
        let age_ms = jiff::Timestamp::now()
            .as_millisecond()
            .abs_diff(proposal.created_ms);
        sleep(CALL_DETAILS_DELAY.saturating_sub(Duration::from_millis(age_ms))).await;
        let current = self
            .services
            .proposals
            .find_tool_call_proposal(&proposal.id);
        for message in current
            .as_ref()
            .map(format_approval_request)
            .unwrap_or_default()
        {
            self.enqueue_owner_post(message, Some(&proposal.id))?;
        }
        Ok(())
    }

    fn enqueue_owner_post(&self, message: String, proposal_id: Option<&str>) -> Result<()> {
        let mut post = OutboxPost::from_text(PostTarget::AgentRoom, message);
        if let Some(id) = proposal_id {
            post = post.with_proposal_id(id).with_room_redaction();
        }
        self.services.journal.enqueue_post(&self.id, post).map(drop)
    }
}

fn format_approval_request(
    Proposal {
        id,
        subject,
        for_chat: chat_text,
        is_shell_command,
        ..
    }: &Proposal,
) -> Vec<String> {
    let ProposalSubject::ToolCall { room, sender, .. } = subject else {
        return Vec::new();
    };
    let requester = text::escape_to_single_line(&format!(
        "{} in room {room}",
        text::truncate_chars(sender, 200)
    ));
    let heading = format!(
        "A tool call waits for you. It was asked for by:\n{}",
        text::format_code_block(&requester)
    );
    let characters: Vec<char> = text::escape_controls_keeping_newlines(chat_text)
        .chars()
        .collect();
    if characters.len() > MAX_PART_CHARACTERS * MAX_PARTS {
        return vec![format!(
            "{heading}\nIt is too long to show here. On the machine, run `harnessctl proposals \
             show {id}`."
        )];
    }
    let mut parts: Vec<_> = characters
        .chunks(MAX_PART_CHARACTERS)
        .map(|part| text::format_code_block(&String::from_iter(part)))
        .collect();
    let always_option = match is_shell_command {
        true => format!("`!approve {id} always` to allow this command in that conversation, "),
        false => String::new(),
    };
    let last_part = parts.pop().unwrap_or_default();
    parts.push(format!(
        "{last_part}\nAnswer `!approve {id}`, `!approve {id} turn` to allow the rest of that \
         turn too, {always_option}or, with a reason if you like, `!reject {id}`."
    ));
    parts[0].insert_str(0, &format!("{heading}\n"));
    parts
}

fn format_task_run_notification(run: &TaskRun) -> String {
    let details = text::format_code_block(text::truncate_chars(
        &format!("{}\n{}\n{}", run.task, run.reason, run.fix),
        MAX_PART_CHARACTERS,
    ));
    format!(
        "An Agent Task ended as {}. Its repairs are approved only on the machine.\n{details}",
        run.outcome
    )
}
