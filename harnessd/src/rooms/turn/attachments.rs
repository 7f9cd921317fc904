//! Saves a turn's attachments in the room, and builds their prompt blocks.

use std::{io, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use harness_proto::{ErrorContext, Result};
use serde_json::{Value, json};

use super::prompt::build_acp_text_block;
use crate::{
    domain::turn::Attachment,
    workspace::directory::{NoFollowDirectory, sanitize_file_name},
};

pub const ATTACHMENTS_DIRECTORY: &str = ".privos-attachments";
/// The MIME type, offset and magic bytes of each image format that model services accept inline. An
/// oversized image, or one in another format, would fail every later turn of the session.
const INLINE_IMAGE_SIGNATURES: [(&str, usize, &[u8]); 4] = [
    ("image/png", 0, b"\x89PNG"),
    ("image/jpeg", 0, b"\xff\xd8\xff"),
    ("image/gif", 0, b"GIF8"),
    ("image/webp", 8, b"WEBPVP8"),
];
const MAX_INLINE_BYTES: usize = 5_000_000;

/// Writes `attachments` under `room_directory`, and returns the blocks that follow the prompt text.
pub fn save_attachments(
    room_directory: &Path,
    turn_id: &str,
    attachments: Vec<Attachment>,
    supports_images: bool,
) -> Result<Vec<Value>> {
    let open_directory = || {
        NoFollowDirectory::open_or_create(room_directory)?
            .ensure_subdirectory(ATTACHMENTS_DIRECTORY)?
            .ensure_subdirectory(turn_id)
    };
    let directory = open_directory().context("Cannot save the attachments")?;
    let mut blocks = Vec::new();
    let mut paths = Vec::new();
    for (
        Attachment {
            name,
            mime_type,
            base64,
        },
        number,
    ) in attachments.into_iter().zip(1..)
    {
        let name = format!("{number}-{}", sanitize_file_name(&name));
        let write_result = BASE64_STANDARD
            .decode(&base64)
            .map_err(io::Error::other)
            .and_then(|bytes| directory.write_file(&name, &bytes).map(|()| bytes));
        let bytes = write_result.context(format_args!("Cannot save the attachment {name}"))?;
        let image = INLINE_IMAGE_SIGNATURES
            .iter()
            .find(|(_, offset, signature)| {
                bytes
                    .get(*offset..)
                    .is_some_and(|rest| rest.starts_with(signature))
            });
        let path = room_directory
            .join(ATTACHMENTS_DIRECTORY)
            .join(turn_id)
            .join(&name);
        blocks.push(
            if supports_images
                && let Some((mime_type, ..)) = image
                && base64.len() <= MAX_INLINE_BYTES
            {
                json!({"type": "image", "mimeType": mime_type, "data": base64})
            } else {
                json!({
                    "type": "resource_link",
                    "name": name,
                    "mimeType": mime_type,
                    "uri": url::Url::from_file_path(&path).ok(),
                })
            },
        );
        paths.push(path.display().to_string());
    }
    blocks.push(build_acp_text_block(format!(
        "Attached files: {}",
        paths.join(", ")
    )));
    Ok(blocks)
}
