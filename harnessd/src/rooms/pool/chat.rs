//! The pool's operations for chat commands.

use harness_proto::Result;

use super::RoomPool;
use crate::domain::{
    ids::TurnId,
    scope::ScopeId,
    turn::{MessageSender, Turn},
};

impl RoomPool {
    /// Cancels the unfinished turns of `sender` within `scope`, or of every sender if `is_owner`.
    /// Returns the count.
    pub async fn cancel_turns_from_chat(
        &self,
        scope: ScopeId,
        sender: MessageSender,
        is_owner: bool,
    ) -> Result<usize> {
        self.state
            .call_actor(move |state| {
                let turns = state.list_turns_by_sender(|sender_id| {
                    is_owner || !sender_id.is_empty() && sender_id == sender.id
                });
                let reason = format!("by {}, with `!cancel`", sender.format_username_with_id());
                state.cancel_matching_turns(&reason, |turn_scope, id| {
                    scope.contains(turn_scope) && turns.contains(id)
                })
            })
            .await
    }

    /// Returns the running turn `id`, without the message's content.
    pub async fn find_running_turn(&self, id: TurnId) -> Option<Turn> {
        let found = self
            .state
            .call_actor(move |state| state.copy_running_turn(&id));
        found.await.ok()?
    }

    /// Shows `message` as the activity of the running turn `id`, if the turn's channel has capacity.
    pub async fn send_turn_activity(&self, id: TurnId, message: String) {
        self.state
            .send(move |state| state.send_turn_activity(&id, message))
            .await;
    }
}
