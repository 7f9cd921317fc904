//! The `chat` command: a turn from the terminal, served by the same pool as the hub's turns.

use harness_proto::{Error, Result, names::MachinePolicy};
use jiff::Timestamp;

use super::{AgentSelector, Daemon};
use crate::domain::{
    ids::{self, RoomId},
    policy,
    turn::{MessageSender, Turn, TurnEventStream, TurnRequestHandler},
};

impl Daemon {
    /// Starts a turn and returns the turn's event stream. Dropping the stream cancels the turn.
    pub async fn start_chat_turn(
        &self,
        agent: AgentSelector,
        room: RoomId,
        username: String,
        text: String,
    ) -> Result<TurnEventStream> {
        let agent = self.find_agent(agent).await?;
        if agent.get_config().policy == MachinePolicy::DeterministicOnly {
            return Err(policy::create_agents_disabled_error());
        }
        let turn = Turn {
            id: format!("chat-{}", ids::generate_short_id()).parse()?,
            session_key: format!("harnessctl:{room}"),
            room,
            thread: None,
            sender: MessageSender {
                id: "harnessctl".into(),
                username: Some(username),
                name: None,
            },
            prompt: text.clone(),
            prompt_full: String::new(),
            user_text: text,
            resume: false,
            deadline: Timestamp::MAX,
            attachments: Vec::new(),
        };
        match agent.create_chat_command_handler().start_turn(turn).await {
            Ok(accepted) => Ok(accepted.events),
            Err(refusal) => Err(Error::busy(format!("The agent is busy: {refusal}"))
                .with_hint("Try again in a moment.")),
        }
    }
}
