//! Builds one prompt, sends the prompt to the adapter, and stores the session's new state.

use std::time::Duration;

use harness_proto::{Error, Result, names::TurnStatus};
use tokio::sync::mpsc;

use super::RoomWorker;
use crate::{
    domain::{
        chat_command::ChatCommand,
        history::TurnTokensAndCost,
        turn::{FinalTurnEventsAndOutcome, Turn, TurnOutcome},
    },
    rooms::turn::{
        attachments,
        files::ReplyUploader,
        job::DispatchedTurn,
        meter::TokenMeterEvent,
        prompt,
        result::{ClassifiedTurnResult, SessionContentFault, TurnOutcomeWithAdapterHealth},
        runner::TurnRunner,
        stop::TurnStopCause,
    },
    util::{files, log},
};

/// The result of one prompt. A turn sends a second prompt only to a trial session.
pub(super) struct PromptAttempt {
    pub completion: FinalTurnEventsAndOutcome,
    pub usage: TurnTokensAndCost,
    pub session_fault: SessionContentFault,
    pub is_repeatable: bool,
}

impl From<TurnOutcome> for PromptAttempt {
    fn from(outcome: TurnOutcome) -> Self {
        Self {
            completion: outcome.into(),
            usage: TurnTokensAndCost::default(),
            session_fault: SessionContentFault::None,
            is_repeatable: false,
        }
    }
}

impl RoomWorker {
    pub(super) async fn save_attachments(&self, turn: &mut Turn) -> Result<Vec<serde_json::Value>> {
        if turn.attachments.is_empty() {
            return Ok(Vec::new());
        }
        let room_directory = self.spec.get_room_directory();
        let id = turn.id.clone();
        let files = std::mem::take(&mut turn.attachments);
        let supports_images = self
            .adapter
            .as_ref()
            .is_some_and(|adapter| adapter.capabilities.supports_images());
        files::run_blocking(move || {
            attachments::save_attachments(&room_directory, id.as_str(), files, supports_images)
        })
        .await
    }

    pub(super) async fn run_prompt_to_completion(
        &mut self,
        job: &mut DispatchedTurn,
        attachment_blocks: &[serde_json::Value],
        model_events: &mut mpsc::Receiver<TokenMeterEvent>,
    ) -> PromptAttempt {
        let Some((session, adapter)) = self
            .adapter
            .as_mut()
            .and_then(|adapter| Some((adapter.sessions.last()?.clone(), adapter)))
        else {
            return TurnStopCause::Shutdown.to_outcome().into();
        };
        let turn = &job.turn;
        let is_compaction = ChatCommand::from_turn(turn) == Some(ChatCommand::Compact);
        if let Some(identity) = self
            .spec
            .source
            .extract_system_identity_tag(turn)
            .map(str::to_owned)
        {
            let workspace = self.spec.workspace.clone();
            files::run_blocking(move || workspace.write_identity_file(&identity))
                .await
                .unwrap_or_else(log::warn);
        }
        let has_chat_owner = !self.config.settings.owner.is_empty();
        adapter
            .git_turns
            .begin_turn(turn, &adapter.redactor, has_chat_owner)
            .await
            .unwrap_or_else(log::warn);
        let mut blocks = Vec::new();
        if session.needs_preamble {
            blocks.push(prompt::build_acp_text_block(adapter.preamble.clone()));
        }
        let text = if session.needs_history && turn.resume {
            &turn.prompt_full
        } else {
            &turn.prompt
        };
        let tag = self.spec.source.get_prompt_wrapper_tag();
        let (journal, scope) = (&self.services.journal, self.spec.get_scope());
        let notices = journal.list_agent_notices(&self.spec.agent, &scope);
        if !notices.is_empty() {
            let texts = notices.iter().map(|notice| notice.text.as_str());
            blocks.push(prompt::build_acp_text_block(prompt::format_notice_frame(
                texts, tag,
            )));
        }
        blocks.push(prompt::build_acp_text_block(
            prompt::wrap_prompt_text_in_tag(tag, turn, Some(turn.sender.get_display_name()), text),
        ));
        blocks.extend_from_slice(attachment_blocks);
        if is_compaction {
            blocks = vec![prompt::build_acp_text_block("/compact".into())];
        }

        let origin = self.origin.borrow().clone();
        let mut runner = TurnRunner::new(&self.services, &origin, adapter, job, model_events);
        let ClassifiedTurnResult {
            disposition: mut end,
            session_fault,
            ..
        } = runner.run_prompt(blocks).await;
        // Claude reports a compaction as a tool call, and ends the turn normally after a failure.
        if let TurnOutcomeWithAdapterHealth::Clean(outcome) = &mut end
            && is_compaction
            && runner.has_failed_tool_call
            && outcome.status == TurnStatus::Completed
        {
            let error = Error::failed("The agent could not compact the conversation")
                .with_hint("Send `!compact` again later, or `!new` to start a new conversation.");
            *outcome = TurnOutcome::from_error(&error);
        }
        let usage = runner.usage;
        let is_repeatable = runner.is_repeatable && !is_compaction;
        let has_failed = match &end {
            TurnOutcomeWithAdapterHealth::Clean(outcome)
            | TurnOutcomeWithAdapterHealth::Unclean(outcome) => {
                outcome.status == TurnStatus::Failed
            }
            TurnOutcomeWithAdapterHealth::Broken(_) => true,
        };
        let is_completed = matches!(
            &end,
            TurnOutcomeWithAdapterHealth::Clean(outcome) if outcome.status == TurnStatus::Completed
        );
        if is_compaction && is_completed && runner.reply.is_empty() {
            runner
                .reply
                .append_reply_text("The conversation is compacted.", None)
                .ok();
        }
        // Any other turn may not have reached the model, so the next prompt repeats the notices.
        if let Some(last_notice) = notices.last().filter(|_| is_completed && !is_compaction) {
            journal.delete_agent_notices(&self.spec.agent, &scope, last_notice.id);
        }
        let images = std::mem::take(&mut runner.reply.images);
        let (mut text, unsent_events) = runner.finish_reply(is_completed);
        let (spec, redactor) = (&adapter.spec, &adapter.redactor);
        if let Some(uploader) = ReplyUploader::new(journal, spec, redactor, &job.turn, is_completed)
        {
            text = uploader.upload_reply_files(text, images).await;
        }
        adapter.persist_session_after_turn(
            &self.services.journal,
            &session,
            !has_failed && !is_compaction,
        );
        if is_completed && !is_compaction {
            adapter.commit_trial_session(&self.services.journal);
        }
        let outcome = match end {
            TurnOutcomeWithAdapterHealth::Clean(outcome) => outcome,
            TurnOutcomeWithAdapterHealth::Unclean(outcome) => {
                self.stop_adapter(Duration::ZERO).await;
                outcome
            }
            TurnOutcomeWithAdapterHealth::Broken(failure) => {
                TurnOutcome::from_error(&self.stop_adapter_after_failure(failure).await)
            }
        };
        PromptAttempt {
            completion: FinalTurnEventsAndOutcome {
                unsent_events,
                outcome: TurnOutcome {
                    text,
                    session_fresh: session.is_fresh,
                    ..outcome
                },
            },
            usage,
            session_fault,
            is_repeatable,
        }
    }
}
