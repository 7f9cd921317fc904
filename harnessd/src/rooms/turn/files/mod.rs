//! Uploads the images of a turn's reply, and the files that the reply links to.

pub mod links;

use std::{
    collections::HashSet,
    fs::File,
    io::Read,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use base64::{prelude::BASE64_STANDARD_NO_PAD, read::DecoderReader};
use harness_proto::names::PermissionMode;
use serde_json::Value;

use crate::{
    domain::{
        outbox::{self, Conversation, PostTarget},
        turn::{Turn, TurnEvent},
    },
    rooms::{RoomSpec, process::project},
    secrets::Redactor,
    store::{Journal, MAX_UPLOAD_BYTES, SpoolError},
    util::{files, log, paths},
    workspace::{directory::entry::NoFollowDirectoryEntry, prepare::HOME_DIRECTORY},
};

const MAX_FILES_PER_TURN: usize = 10;
/// Further links are counted as not sent, without a look at the disk.
const MAX_EXAMINED_LINKS: usize = 100;
const MAX_LISTED_FAILURES: usize = 10;
/// The limit for the base64 text of a turn's image blocks, which is held in memory.
const MAX_IMAGE_BLOCK_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
enum UploadError {
    #[error("not found")]
    NotFound,
    #[error("outside the agent's directory")]
    OutsideDirectory,
    #[error("not a regular file, or behind a symlink")]
    NotRegularFile,
    #[error("not readable")]
    Unreadable,
    #[error("over the limit of 10 files")]
    TooManyFiles,
    #[error("over the limit for a reply's images")]
    TooManyImages,
    #[error("the permissions are `deny`")]
    PermissionDenied,
    #[error("the turn did not complete")]
    TurnIncomplete,
    #[error(transparent)]
    Spool(#[from] SpoolError),
}

/// The image blocks of a reply.
#[derive(Default)]
pub struct ReplyImages {
    /// The file name and the base64 data of each image.
    images: Vec<(String, String)>,
    dropped_count: usize,
}

/// Whether the ACP content block `block` has an image's data, and not only a URI.
pub fn is_inline_image(block: &Value) -> bool {
    block["type"] == "image" && block["data"].as_str().is_some_and(|data| !data.is_empty())
}

impl ReplyImages {
    pub fn push_image_block(&mut self, mut block: Value) {
        let Some(Value::String(mut data)) = block.get_mut("data").map(Value::take) else {
            return;
        };
        data.retain(|character| !character.is_ascii_whitespace() && character != '=');
        let stored_bytes: usize = self.images.iter().map(|(_, data)| data.len()).sum();
        if self.images.len() == MAX_FILES_PER_TURN
            || stored_bytes + data.len() > MAX_IMAGE_BLOCK_BYTES
        {
            self.dropped_count += 1;
            return;
        }
        let extension = outbox::get_file_extension(block["mimeType"].as_str().unwrap_or_default());
        self.images
            .push((format!("image-{}.{extension}", self.images.len() + 1), data));
    }

    pub fn is_empty(&self) -> bool {
        self.images.is_empty()
    }
}

/// The files of one reply, and all that an upload depends on.
pub struct ReplyUploader {
    journal: Journal,
    spec: Arc<RoomSpec>,
    redactor: Redactor,
    conversation: Conversation,
    /// The reason that the turn can upload no file at all.
    prohibition: Option<UploadError>,
    sent_names: Vec<String>,
    failures: Vec<(String, UploadError)>,
}

impl ReplyUploader {
    /// Returns `None` for a turn from the terminal, whose user can open the paths.
    pub fn new(
        journal: &Journal,
        spec: &Arc<RoomSpec>,
        redactor: &Redactor,
        turn: &Turn,
        is_completed: bool,
    ) -> Option<Self> {
        let prohibition = match spec.settings.permissions {
            PermissionMode::Deny => Some(UploadError::PermissionDenied),
            _ => (!is_completed).then_some(UploadError::TurnIncomplete),
        };
        (!turn.is_from_terminal()).then(|| Self {
            journal: journal.clone(),
            spec: spec.clone(),
            redactor: redactor.clone(),
            conversation: Conversation::from_turn(turn),
            prohibition,
            sent_names: Vec::new(),
            failures: Vec::new(),
        })
    }

    /// Enqueues the uploads, and returns `text` as the chat should see the reply.
    pub async fn upload_reply_files(self, text: String, images: ReplyImages) -> String {
        if outbox::is_suppressed_reply(&text) || images.is_empty() && !links::may_have_link(&text) {
            return text;
        }
        let text: Arc<str> = text.into();
        let shared_text = text.clone();
        files::run_blocking(move || Ok(self.process_reply(&shared_text, &images)))
            .await
            .map_err(log::warn)
            .unwrap_or_else(|()| text.to_string())
    }

    fn process_reply(mut self, text: &str, images: &ReplyImages) -> String {
        let (text, mut link_paths) = links::replace_file_links(text);
        let agent = self.spec.agent.clone();
        let superseded_uploads = self.journal.list_held_uploads(&agent, &self.conversation);
        for (name, data) in &images.images {
            self.upload_file(
                name,
                Ok(DecoderReader::new(data.as_bytes(), &BASE64_STANDARD_NO_PAD)),
            );
        }
        let sent_image_names = self.sent_names.clone();
        if images.dropped_count > 0 {
            let name = format!("{} more images", images.dropped_count);
            self.failures.push((name, UploadError::TooManyImages));
        }
        let mut seen_links = HashSet::new();
        link_paths.retain(|path| seen_links.insert(path.clone()));
        let mut seen_paths = HashSet::new();
        for (index, link_path) in link_paths.iter().enumerate() {
            let path = match self.prohibition {
                Some(error) => Err(error),
                None if index >= MAX_EXAMINED_LINKS => Err(UploadError::TooManyFiles),
                None => self.resolve_link_path(link_path),
            };
            if path
                .as_ref()
                .is_ok_and(|path| !seen_paths.insert(path.clone()))
            {
                continue;
            }
            let file = path.and_then(|path| open_regular_file(&path));
            self.upload_file(&links::get_display_name(link_path), file);
        }
        if !self.sent_names.is_empty() {
            for (id, post) in superseded_uploads {
                self.journal.delete_post_and_spooled_file(&agent, id, &post);
            }
        }
        let notes = self.format_notes(&sent_image_names);
        if notes.is_empty() {
            return text.into();
        }
        format!("{}\n\n{}", text.trim_end(), notes.join("\n"))
            .trim_start_matches('\n')
            .into()
    }

    fn upload_file(&mut self, name: &str, contents: Result<impl Read, UploadError>) {
        let name = self.redactor.redact_text(name).into_owned();
        let enqueue = || {
            self.prohibition.map_or(Ok(()), Err)?;
            let contents = contents?;
            if self.sent_names.len() == MAX_FILES_PER_TURN {
                return Err(UploadError::TooManyFiles);
            }
            let (agent, redactor) = (&self.spec.agent, &self.redactor);
            let target = PostTarget::Conversation(self.conversation.clone());
            Ok(self
                .journal
                .enqueue_upload(agent, target, &name, contents, redactor)?)
        };
        match enqueue() {
            Ok(()) => self.sent_names.push(name),
            Err(error) => self.failures.push((name, error)),
        }
    }

    /// Returns the existing entry of the scope's directory that `link_path` names.
    fn resolve_link_path(&self, link_path: &str) -> Result<PathBuf, UploadError> {
        let root = self.spec.get_room_directory();
        // No room can write to an ancestor of the scope's directory.
        let real_root = paths::resolve_parent_symlinks(&root);
        let home = root.join(HOME_DIRECTORY);
        let base_directories = [
            project::get_session_working_directory(&self.spec),
            project::get_clone_path(&self.spec),
            root.clone(),
        ];
        let mut error = UploadError::OutsideDirectory;
        for variant in links::list_path_variants(link_path) {
            for base_directory in &base_directories {
                let path = files::expand_to_absolute_path(&variant, base_directory, &home);
                let path = remove_parent_components(&path);
                let Ok(relative_path) = path.strip_prefix(&root).or(path.strip_prefix(&real_root))
                else {
                    continue;
                };
                let path = real_root.join(relative_path);
                match NoFollowDirectoryEntry::open(&path).and_then(|entry| entry.read_metadata()) {
                    Ok(Some(_)) => return Ok(path),
                    Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                        error = UploadError::NotRegularFile;
                    }
                    _ if error == UploadError::OutsideDirectory => error = UploadError::NotFound,
                    _ => {}
                }
            }
        }
        Err(error)
    }

    fn format_notes(&self, sent_image_names: &[String]) -> Vec<String> {
        let format_names = |names: &[String]| format!("`{}`", names.join("`, `"));
        let mut notes = Vec::new();
        if self.conversation.thread.is_none() && !self.sent_names.is_empty() {
            notes.push(format!(
                "Type `!files` to upload {} to the room, for all of the room's members.",
                format_names(&self.sent_names)
            ));
        } else if !sent_image_names.is_empty() {
            notes.push(format!("Attached: {}.", format_names(sent_image_names)));
        }
        for (name, error) in self.failures.iter().take(MAX_LISTED_FAILURES) {
            notes.push(format!("`{name}` was not sent: {error}."));
        }
        if let count @ 1.. = self.failures.len().saturating_sub(MAX_LISTED_FAILURES) {
            notes.push(format!("Further files that were not sent: {count}."));
        }
        notes
    }
}

/// Replaces the links to local files in the streamed text of `turn`.
pub fn hide_paths_in_event(event: TurnEvent, turn: &Turn) -> TurnEvent {
    match event {
        TurnEvent::Text(text) if !turn.is_from_terminal() => {
            TurnEvent::Text(links::replace_file_links_in_partial_text(&text).into())
        }
        event => event,
    }
}

/// Resolves each `..` of the absolute path `path` lexically.
fn remove_parent_components(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normalized.pop()),
            component => normalized.push(component),
        }
    }
    normalized
}

/// Opens `path` without following a symlink in any component.
fn open_regular_file(path: &Path) -> Result<File, UploadError> {
    let entry = NoFollowDirectoryEntry::open(path).map_err(|_| UploadError::NotRegularFile)?;
    if !matches!(entry.read_metadata(), Ok(Some(metadata)) if metadata.is_file()) {
        return Err(UploadError::NotRegularFile);
    }
    let file = entry
        .open_for_reading()
        .map_err(|_| UploadError::Unreadable)?;
    // The room may have replaced the entry since the first check.
    match file.metadata() {
        Ok(metadata) if metadata.len() > MAX_UPLOAD_BYTES => Err(SpoolError::TooLarge.into()),
        Ok(metadata) if metadata.is_file() => Ok(file),
        _ => Err(UploadError::NotRegularFile),
    }
}
