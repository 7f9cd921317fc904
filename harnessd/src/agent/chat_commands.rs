//! Chat commands that the daemon handles directly, without a model call or a slot in a room's
//! queue.

mod control;
mod diff;
mod files;

pub use control::PublicHostEditor;
use harness_proto::{Result, names::TurnStatus, text};

use super::AgentHandle;
use crate::{
    adapters,
    domain::{
        chat_command::ChatCommand,
        history::{HistoryEventScope, TurnTokensAndCost},
        ids::TurnId,
        policy,
        turn::{
            AcceptedTurn, SteerTurnRequest, SteerTurnResponse, Turn, TurnEventStream, TurnOutcome,
            TurnRejection, TurnRequestHandler,
        },
    },
    store::TurnRequestSummary,
};

/// A [`TurnRequestHandler`] that handles chat commands and forwards all other turns to the pool.
pub struct ChatCommandHandler(AgentHandle);

impl AgentHandle {
    pub fn create_chat_command_handler(&self) -> ChatCommandHandler {
        ChatCommandHandler(self.clone())
    }

    async fn run_chat_command(&self, command: ChatCommand, turn: &Turn) -> Result<String> {
        let config = self.get_config();
        match command {
            ChatCommand::Help => Ok(ChatCommand::format_help_text()),
            ChatCommand::InvalidArguments(usage) => Ok(usage),
            ChatCommand::Status => self.build_status_reply(turn).await,
            ChatCommand::PullRequest => self.build_pull_request_reply(turn).await,
            ChatCommand::Diff => {
                let reply = diff::build_diff_reply(&self.services, &config, turn).await?;
                let scope = config.resolve_turn_scope(&self.services.journal, turn);
                Ok(match self.pool.read_checked_out_branch(&scope).await? {
                    Some(branch) => format!("Branch: {branch}\n{reply}"),
                    None => reply,
                })
            }
            ChatCommand::Files => files::upload_held_files(&self.services.journal, &config, turn),
            ChatCommand::Compact => {
                Ok("This agent cannot compact a conversation. `!new` starts a new one.".into())
            }
            ChatCommand::NewSession => {
                self.services.journal.mark_session_for_restart(
                    &self.id,
                    &turn.session_key,
                    &config
                        .workspace
                        .room_directory(&config.resolve_turn_scope(&self.services.journal, turn)),
                );
                Ok("Your next message starts a fresh conversation. The room's files stay.".into())
            }
            ChatCommand::Decide(id, decision) => self.decide_proposal(turn, &id, decision).await,
            ChatCommand::AllowHost(id) => self.allow_refused_host(turn, &id).await,
            ChatCommand::Cancel => self.cancel_turns_for_sender(turn).await,
        }
    }

    async fn build_status_reply(&self, turn: &Turn) -> Result<String> {
        let Turn { room, sender, .. } = turn;
        let config = self.get_config();
        let scope = config.resolve_turn_scope(&self.services.journal, turn);
        let settings = config.settings.resolve_for_room(room);
        let live_room = self
            .pool
            .list_pooled_room_statuses()
            .await?
            .into_iter()
            .find(|live_room| live_room.id == scope);
        let turn_count = live_room.map_or(0, |live_room| {
            live_room.queued_count + usize::from(live_room.running_turn.is_some())
        });
        let used_tokens = self
            .services
            .journal
            .get_weighted_token_usage_today(&self.id, room, sender)
            .room;
        let limit = config
            .get_token_limits(room)
            .room
            .map(|limit| format!(" of {limit}"))
            .unwrap_or_default();
        let branch = self.pool.read_checked_out_branch(&scope).await?;
        let branch = branch.as_deref().unwrap_or("none");
        Ok(format!(
            "Model: {}\nPermissions: {}\nBranch: {branch}\nRunning or waiting: {}\nTokens \
             today: {used_tokens}{limit}",
            settings
                .model
                .unwrap_or_else(|| format!("the default of {}", settings.adapter)),
            config.get_effective_permission_mode(Some(room)),
            text::format_pluralized_count(turn_count, "turn"),
        ))
    }
}

impl TurnRequestHandler for ChatCommandHandler {
    async fn start_turn(&self, turn: Turn) -> Result<AcceptedTurn, TurnRejection> {
        let agent = self.0.clone();
        let settings = &agent.get_config().settings;
        let command = match ChatCommand::from_turn(&turn) {
            _ if settings.block_sender.contains(&turn.sender.id) => {
                Err(policy::create_sender_blocked_error())
            }
            Some(ChatCommand::Compact)
                if adapters::get_adapter_driver(settings.adapter).supports_compact_command() =>
            {
                return agent.pool.start_turn(turn).await;
            }
            Some(command) => Ok(command),
            None => return agent.pool.start_turn(turn).await,
        };
        let scope = agent
            .get_config()
            .resolve_turn_scope(&agent.services.journal, &turn);
        let origin = HistoryEventScope::from_scope(&agent.id, &scope, Some(&turn.id));
        agent.services.journal.record_turn_start(
            &origin,
            TurnRequestSummary::from_turn(&turn).without_room_activity(),
        );
        let (_, completion_sender, events) = TurnEventStream::create_turn_event_channel();
        tokio::spawn(async move {
            let result = async { agent.run_chat_command(command?, &turn).await }.await;
            let outcome = result.map_or_else(
                |error| TurnOutcome::from_error(&error),
                |text| TurnOutcome {
                    text,
                    ..TurnOutcome::new(TurnStatus::Completed, None)
                },
            );
            agent
                .services
                .journal
                .record_turn_end(&origin, &outcome, TurnTokensAndCost::default());
            completion_sender.send(outcome.into()).ok();
        });
        Ok(AcceptedTurn {
            queued_count: 0,
            events,
        })
    }

    async fn cancel_turn(&self, turn: TurnId) {
        self.0.pool.cancel_turn(turn).await;
    }

    async fn steer_turn(&self, turn: TurnId, steer: SteerTurnRequest) -> SteerTurnResponse {
        self.0.handle_steer(turn, steer).await
    }

    async fn reset_sessions(&self) {
        self.0.pool.reset_sessions().await;
    }
}
