//! The chat command `!diff`.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use harness_proto::{Error, Result, names::PermissionMode, text::format_code_block};
use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use crate::{
    domain::{
        outbox::{Conversation, PostTarget},
        scope::ScopeId,
        turn::Turn,
    },
    rooms::{AgentConfig, DiffFormat, RoomCommandOutput, SharedRoomServices, stream_room_git_diff},
    secrets::Redactor,
    store::{MAX_UPLOAD_BYTES, SpoolError},
    util::files,
};

const DIFF_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_STAT_BYTES: u64 = 16 << 20;
const PATCH_NAME: &str = "changes.patch";
const MAX_REPLY_LINES: usize = 60;
const OWNER_HINT: &str = "The owner can try `harnessctl rooms diff`.";

/// The directories of the rooms in which a `!diff` is running.
static ACTIVE_ROOMS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// Limits a room to one `!diff` at a time, since each starts a sandbox.
struct RoomDiffCommandPermit(PathBuf);

impl RoomDiffCommandPermit {
    fn try_acquire(room_directory: PathBuf) -> Result<Self> {
        let mut active_rooms = ACTIVE_ROOMS.lock().unwrap_or_else(PoisonError::into_inner);
        if active_rooms.insert(room_directory.clone()) {
            return Ok(Self(room_directory));
        }
        Err(Error::busy("Another `!diff` is running in this room")
            .with_hint("Ask again in a moment."))
    }
}

impl Drop for RoomDiffCommandPermit {
    fn drop(&mut self) {
        let mut active_rooms = ACTIVE_ROOMS.lock().unwrap_or_else(PoisonError::into_inner);
        active_rooms.remove(&self.0);
    }
}

pub(super) async fn build_diff_reply(
    services: &SharedRoomServices,
    config: &AgentConfig,
    turn: &Turn,
) -> Result<String> {
    let scope = config.resolve_turn_scope(&services.journal, turn);
    let _permit = RoomDiffCommandPermit::try_acquire(config.workspace.room_directory(&scope))?;
    let until_deadline = Duration::try_from(turn.deadline.duration_since(Timestamp::now()));
    let timeout = until_deadline.unwrap_or_default().min(DIFF_TIMEOUT);
    let deadline = Instant::now() + timeout;
    let diff_stat = timeout_at(deadline, read_room_diff_stat(services, config, &scope))
        .await
        .map_err(|_| {
            let seconds = timeout.as_secs_f32();
            Error::failed(format!("`!diff` timed out after {seconds:.0} s")).with_hint(OWNER_HINT)
        })?
        // The cause can contain host paths, so the reply omits the cause.
        .map_err(|_| Error::failed("The room's changes cannot be shown").with_hint(OWNER_HINT))?;
    let Some(diff_stat) = diff_stat else {
        return Ok("This room has no clone of a repository.".into());
    };

    let variables = config.build_scope_spec(&scope).variables;
    let redactor =
        Redactor::default().with_secrets_found_in_texts(variables.values().map(String::as_str));
    let conversation = Conversation::from_turn(turn);
    let mut patch_note = String::new();
    if conversation.thread.is_some() && !diff_stat.is_empty() {
        let upload = upload_patch(services, config, &scope, conversation, &redactor);
        patch_note = match timeout_at(deadline, upload).await {
            Ok(Ok(())) => format!("\nAttached: `{PATCH_NAME}`."),
            Ok(Err(cause)) => format!("\n`{PATCH_NAME}` was not sent: {cause}."),
            Err(_) => format!("\n`{PATCH_NAME}` was not sent: the diff timed out."),
        };
    }
    files::run_blocking(move || {
        Ok(format_diff_stat_reply(&redactor.redact_text(&diff_stat)) + &patch_note)
    })
    .await
}

/// The error is a cause that names no host path.
async fn upload_patch(
    services: &SharedRoomServices,
    config: &AgentConfig,
    scope: &ScopeId,
    conversation: Conversation,
    redactor: &Redactor,
) -> Result<(), String> {
    if config.get_effective_permission_mode(Some(&scope.room)) == PermissionMode::Deny {
        return Err("the permissions are `deny`".into());
    }
    let patch = read_room_diff(services, config, scope, DiffFormat::Patch, MAX_UPLOAD_BYTES)
        .await
        .map_err(|_| "the diff failed")?
        .ok_or_else(|| SpoolError::TooLarge.to_string())?;
    // The room's process may also hold the bot token and the model's key.
    let redactor = redactor.with_unguessable_live_secrets();
    let (journal, agent) = (services.journal.clone(), config.agent.clone());
    let target = PostTarget::Conversation(conversation);
    files::run_blocking(move || {
        Ok(journal.enqueue_upload(&agent, target, PATCH_NAME, &patch[..], &redactor))
    })
    .await
    .unwrap_or(Err(SpoolError::CopyFailed))
    .map_err(|error| error.to_string())
}

/// Returns `None` if the room has no clone.
async fn read_room_diff_stat(
    services: &SharedRoomServices,
    config: &AgentConfig,
    room: &ScopeId,
) -> Result<Option<String>> {
    let (workspace, room_id) = (config.workspace.clone(), room.clone());
    let record = files::run_blocking(move || workspace.read_clone_record(&room_id)).await?;
    if record.current.is_none() {
        return Ok(None);
    }
    let diff_stat =
        read_room_diff(services, config, room, DiffFormat::Stat, MAX_STAT_BYTES).await?;
    let diff_stat = diff_stat.ok_or_else(|| Error::failed("The diff is too large"))?;
    Ok(Some(String::from_utf8_lossy(&diff_stat).into()))
}

/// Returns `None` if the output exceeds `max_bytes`.
async fn read_room_diff(
    services: &SharedRoomServices,
    config: &AgentConfig,
    room: &ScopeId,
    format: DiffFormat,
    max_bytes: u64,
) -> Result<Option<Vec<u8>>> {
    let mut outputs = stream_room_git_diff(services, config, room, format).await?;
    let mut diff = Vec::new();
    while diff.len() as u64 <= max_bytes {
        match outputs.recv().await {
            Some(RoomCommandOutput::Stdout(chunk)) => diff.extend(chunk),
            Some(RoomCommandOutput::Stderr(_)) => {}
            Some(RoomCommandOutput::Exit(0)) => return Ok(Some(diff)),
            _ => return Err(Error::failed("The diff is incomplete")),
        }
    }
    Ok(None)
}

fn format_diff_stat_reply(diff_stat: &str) -> String {
    let mut lines: Vec<_> = diff_stat.lines().collect();
    if lines.is_empty() {
        return "This room has changed nothing.".into();
    }
    if lines.len() > MAX_REPLY_LINES {
        // The last line has the totals.
        lines.splice(MAX_REPLY_LINES - 1..lines.len() - 1, [" …"]);
    }
    format_code_block(&lines.join("\n"))
}
