//! The chat command `!files`.

use harness_proto::{Error, Result, names::PermissionMode};

use crate::{
    domain::{
        outbox::{Conversation, OutboxPost, PostTarget},
        turn::Turn,
    },
    rooms::AgentConfig,
    store::Journal,
};

/// Releases the conversation's held files for upload to the room.
pub(super) fn upload_held_files(
    journal: &Journal,
    config: &AgentConfig,
    turn: &Turn,
) -> Result<String> {
    if config.get_effective_permission_mode(Some(&turn.room)) == PermissionMode::Deny {
        return Err(
            Error::action_required("No file is uploaded under the permissions `deny`")
                .with_hint("The owner can change --permissions."),
        );
    }
    let conversation = Conversation::from_turn(turn);
    if conversation.thread.is_some() {
        return Ok("In a thread, the files that a reply links to are uploaded at once.".into());
    }
    let mut names = Vec::new();
    for (id, held) in journal.list_held_uploads(&config.agent, &conversation) {
        names.extend(
            held.content
                .as_file()
                .map(|file| format!("`{}`", file.display_name)),
        );
        let post = OutboxPost::new(PostTarget::Room(turn.room.clone()), held.content);
        journal.enqueue_post(&config.agent, post.with_deduplication_key(held.message_id))?;
        journal.delete_queued_post(&config.agent, id);
    }
    Ok(if names.is_empty() {
        "No file awaits an upload. Ask the agent to link to the file in a reply.".into()
    } else {
        format!("Uploading to the room: {}.", names.join(", "))
    })
}
