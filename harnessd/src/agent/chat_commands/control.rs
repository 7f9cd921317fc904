//! The commands that decide a proposal, allow a host or cancel turns, also when sent as a steer.

use futures_util::future::BoxFuture;
use harness_proto::{Error, Result, text};

use crate::{
    agent::AgentHandle,
    domain::{
        chat_command::ChatCommand,
        ids::{AgentId, RoomId, TurnId},
        outbox::{Conversation, OutboxPost, PostTarget},
        proposal::ProposalDecision,
        turn::{SteerTurnRequest, SteerTurnResponse, Turn, TurnRequestHandler},
    },
    gateway::is_private_host,
    store::RefusedHost,
    util::{log, net::NetworkDestination},
};

/// The only write access that a chat has to the settings file.
pub trait PublicHostEditor: Send + Sync {
    /// Adds `destination` to `--public-host` of `room`, and activates the change.
    fn add_public_host(
        &self,
        agent: AgentId,
        room: RoomId,
        destination: NetworkDestination,
    ) -> BoxFuture<'_, Result<()>>;
}

impl AgentHandle {
    fn require_owner(&self, turn: &Turn) -> Result<()> {
        if self.get_config().is_sender_an_owner(&turn.sender.id) {
            return Ok(());
        }
        Err(
            Error::action_required("Only the agent's owner can decide that")
                .with_hint("Set the owner with `harnessctl start --owner USER`."),
        )
    }

    pub(super) async fn decide_proposal(
        &self,
        turn: &Turn,
        id: &str,
        decision: ProposalDecision,
    ) -> Result<String> {
        self.require_owner(turn)?;
        let (journal, agent) = (&self.services.journal, Some(self.id.as_str()));
        let proposals = &self.services.proposals;
        let proposal = proposals.find_tool_call_proposal(id);
        if proposal.is_none()
            && crate::git::decide_push_proposal(journal, agent, id, &decision).await?
        {
            let reply = match decision.is_approval() {
                true => "Approved. The agent can now push that commit.",
                false => "Rejected.",
            };
            return Ok(reply.into());
        }
        let reply = match decision {
            ProposalDecision::Reject { .. } => "Rejected.",
            ProposalDecision::Approve => "Approved.",
            ProposalDecision::ApproveTurn => "Approved, with the rest of that turn's calls.",
            ProposalDecision::ApproveAlways
                if proposal.is_some_and(|call| call.is_shell_command) =>
            {
                "Approved. That exact command will not wait again in that conversation."
            }
            ProposalDecision::ApproveAlways => {
                "Approved once. `always` applies only to a shell command."
            }
        };
        if proposals.decide_tool_call_proposal(agent, id, decision) {
            Ok(reply.into())
        } else {
            Err(Error::invalid_usage("No tool call with that id is waiting"))
        }
    }

    pub(super) async fn allow_refused_host(&self, turn: &Turn, id: &str) -> Result<String> {
        self.require_owner(turn)?;
        let journal = &self.services.journal;
        let host = journal.find_refused_host(&self.id, id).await?;
        let host = host
            .filter(|host| !is_private_host(&host.destination.host))
            .ok_or_else(|| Error::invalid_usage("No refused host has that id"))?;
        let (room, destination) = (host.scope.room.clone(), host.destination.clone());
        self.public_host_editor
            .add_public_host(self.id.clone(), room.clone(), destination.clone())
            .await?;
        if !host.is_allowed {
            let notice = format!("The owner has allowed connections to {destination}.");
            journal.enqueue_agent_notice(&self.id, host.scope.clone(), notice);
            journal.store_refused_host(
                &self.id,
                &RefusedHost {
                    is_allowed: true,
                    ..host
                },
            );
        }
        Ok(format!(
            "Room `{room}` may now connect to `{destination}`, at public addresses only."
        ))
    }

    /// In a thread that has a directory or a slot, cancels only that thread's turns. A thread that
    /// starts with the command has neither, and addresses the whole room.
    pub(super) async fn cancel_turns_for_sender(&self, turn: &Turn) -> Result<String> {
        let config = self.get_config();
        let is_owner = config.is_sender_an_owner(&turn.sender.id);
        let mut scope = config.resolve_turn_scope(&self.services.journal, turn);
        if scope.thread.is_some() && self.pool.list_scopes_within(&scope).await?.is_empty() {
            scope.thread = None;
        }
        let scope_kind = scope.thread.as_ref().map_or("room", |_| "thread");
        let count = self
            .pool
            .cancel_turns_from_chat(scope, turn.sender.clone(), is_owner)
            .await?;
        Ok(match count {
            0 if is_owner => format!("No turn is running or waiting in this {scope_kind}."),
            0 => format!("No turn of yours is running or waiting in this {scope_kind}."),
            _ => format!(
                "Cancelled {}.",
                text::format_pluralized_count(count, "turn")
            ),
        })
    }

    /// Runs the commands in `steer` with the privilege of the running turn's sender, because a
    /// steer names no sender. Forwards any other text to the agent.
    pub(super) async fn handle_steer(
        &self,
        id: TurnId,
        steer: SteerTurnRequest,
    ) -> SteerTurnResponse {
        let (commands, is_whole_text) = ChatCommand::parse_steer_text(&steer.text);
        let turn = match &commands[..] {
            [] => None,
            // A compaction needs a turn.
            [ChatCommand::Compact] => return SteerTurnResponse::NotRunning,
            _ => self.pool.find_running_turn(id.clone()).await,
        };
        let Some(turn) = turn.filter(|turn| !turn.is_started_by_trigger()) else {
            return self.pool.steer_turn(id, steer).await;
        };
        let mut is_consumed = is_whole_text;
        for command in commands {
            let is_decision = matches!(command, ChatCommand::Decide(..));
            let result = self.run_chat_command(command, &turn).await;
            is_consumed |= result.is_ok();
            match result {
                Ok(_) if is_decision => {}
                Ok(reply) => self.reply_during_turn(&turn, reply).await,
                Err(error) => self.reply_during_turn(&turn, error.to_string()).await,
            }
        }
        let text = if is_consumed {
            String::new()
        } else {
            steer.text
        };
        self.pool
            .steer_turn(id, SteerTurnRequest { text, ..steer })
            .await
    }

    /// Posts `reply` in the turn's thread. With no thread, shows `reply` as the turn's activity.
    async fn reply_during_turn(&self, turn: &Turn, reply: String) {
        let conversation = Conversation::from_turn(turn);
        if conversation.thread.is_none() {
            return self.pool.send_turn_activity(turn.id.clone(), reply).await;
        }
        let post = OutboxPost::from_text(PostTarget::Conversation(conversation), reply);
        if let Err(error) = self.services.journal.enqueue_post(&self.id, post) {
            log::warn(error.with_context("Cannot answer a chat command"));
        }
    }
}
