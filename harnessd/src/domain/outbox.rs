//! The daemon's own posts and uploads, and the form in which a post's text reaches a chat.

use serde::{Deserialize, Serialize};

use super::{ids::RoomId, scope::ScopeId, turn::Turn};

/// Maximum UTF-16 code units of one message. Rocket.Chat's default limit is 5,000.
const MAX_MESSAGE_UNITS: usize = 4900;
/// Maximum bytes of the line that reopens a code block in the next message.
const MAX_FENCE_BYTES: usize = 40;
const BULK_MENTIONS: [&str; 4] = ["all", "here", "everyone", "channel"];
/// The extensions and media types that a chat can preview. HTML and SVG are omitted, because a
/// browser would run the scripts in such a file.
const MEDIA_TYPES: [(&str, &str); 14] = [
    ("png", "image/png"),
    ("jpg", "image/jpeg"),
    ("jpeg", "image/jpeg"),
    ("gif", "image/gif"),
    ("webp", "image/webp"),
    ("mp4", "video/mp4"),
    ("webm", "video/webm"),
    ("pdf", "application/pdf"),
    ("json", "application/json"),
    ("csv", "text/csv"),
    ("txt", "text/plain"),
    ("log", "text/plain"),
    ("md", "text/plain"),
    ("patch", "text/plain"),
];

/// A conversation on the hub. A conversation with no `thread` may be private.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Conversation {
    pub room: RoomId,
    pub session_key: String,
    /// The hub's `threadId`.
    pub thread: Option<String>,
}

impl Conversation {
    pub fn from_turn(turn: &Turn) -> Self {
        Self {
            room: turn.room.clone(),
            session_key: turn.session_key.clone(),
            thread: turn.thread.clone().filter(|thread| !thread.is_empty()),
        }
    }
}

/// Posts with equal targets are delivered in order, except that approval requests have a lower
/// priority. The serialized form is stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PostTarget {
    /// The agent's own room, which the owner reads.
    AgentRoom,
    /// The conversation's thread. With no thread, the text leads the conversation's next reply.
    Conversation(Conversation),
    /// The whole room. Only for an upload that a user of a conversation with no thread requested.
    Room(RoomId),
}

impl PostTarget {
    /// Whether a post waits for the conversation's next reply or for `!files`.
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Conversation(Conversation { thread: None, .. }))
    }

    /// Returns `None` for the agent's own room.
    pub fn get_room(&self) -> Option<&RoomId> {
        match self {
            Self::AgentRoom => None,
            Self::Conversation(Conversation { room, .. }) | Self::Room(room) => Some(room),
        }
    }

    pub fn get_thread(&self) -> Option<&str> {
        match self {
            Self::Conversation(conversation) => conversation.thread.as_deref(),
            Self::AgentRoom | Self::Room(_) => None,
        }
    }
}

/// The serialized form is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PostContent {
    Text(String),
    File(SpooledFile),
}

impl PostContent {
    pub fn as_file(&self) -> Option<&SpooledFile> {
        match self {
            Self::File(file) => Some(file),
            Self::Text(_) => None,
        }
    }
}

/// A file in the spool directory, which no room can reach.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpooledFile {
    pub spool_name: String,
    /// The file name that the chat shows.
    pub display_name: String,
    pub size_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct OutboxPost {
    pub target: PostTarget,
    pub content: PostContent,
    /// A post is ignored if the agent has already enqueued a post with this key.
    pub deduplication_key: Option<String>,
    /// A notice that is stored in the same database write as the post.
    pub agent_notice: Option<(ScopeId, String)>,
    /// The post is discarded once this tool call proposal is no longer pending.
    pub proposal_id: Option<String>,
    /// Whether the room's own redactor has processed the text. If not, every live secret is
    /// redacted.
    pub is_redacted: bool,
}

impl OutboxPost {
    pub fn new(target: PostTarget, content: PostContent) -> Self {
        Self {
            target,
            content,
            deduplication_key: None,
            agent_notice: None,
            proposal_id: None,
            is_redacted: false,
        }
    }

    pub fn from_text(target: PostTarget, text: impl Into<String>) -> Self {
        Self::new(target, PostContent::Text(text.into()))
    }

    #[must_use]
    pub fn with_deduplication_key(mut self, key: impl Into<String>) -> Self {
        self.deduplication_key = Some(key.into());
        self
    }

    /// Adds a notice for the agent in `scope`, which the deduplication key covers too.
    #[must_use]
    pub fn with_agent_notice(mut self, scope: ScopeId, text: impl Into<String>) -> Self {
        self.agent_notice = Some((scope, text.into()));
        self
    }

    #[must_use]
    pub fn with_proposal_id(mut self, proposal_id: impl Into<String>) -> Self {
        self.proposal_id = Some(proposal_id.into());
        self
    }

    /// Declares that the text comes from a room and has passed the room's redactor. Redacting other
    /// secrets would let the room test guesses of a secret.
    #[must_use]
    pub fn with_room_redaction(mut self) -> Self {
        self.is_redacted = true;
        self
    }
}

pub fn get_media_type(file_name: &str) -> &'static str {
    let (_, file_extension) = file_name.rsplit_once('.').unwrap_or_default();
    MEDIA_TYPES
        .iter()
        .find(|(extension, _)| extension.eq_ignore_ascii_case(file_extension))
        .map_or("application/octet-stream", |(_, media_type)| media_type)
}

pub fn get_file_extension(media_type: &str) -> &'static str {
    let entry = MEDIA_TYPES
        .iter()
        .find(|(_, known_type)| *known_type == media_type);
    let fallback = if media_type == "image/svg+xml" {
        "svg"
    } else {
        "bin"
    };
    entry.map_or(fallback, |(extension, _)| extension)
}

/// Whether the hub drops the reply `text`.
pub fn is_suppressed_reply(text: &str) -> bool {
    text.starts_with("NO_REPORT")
}

/// Inserts a zero-width space after the `@` of each mention that notifies a whole room.
pub fn escape_bulk_mentions(text: &str) -> String {
    let is_bulk_mention = |suffix: &str| {
        let name_length = suffix
            .find(|character: char| !character.is_ascii_alphanumeric())
            .unwrap_or(suffix.len());
        BULK_MENTIONS
            .iter()
            .any(|name| name.eq_ignore_ascii_case(&suffix[..name_length]))
    };
    let mut escaped = String::with_capacity(text.len());
    for (index, segment) in text.split('@').enumerate() {
        if index > 0 {
            escaped.push('@');
            if is_bulk_mention(segment) {
                escaped.push('\u{200b}');
            }
        }
        escaped.push_str(segment);
    }
    escaped
}

/// Splits `text` into messages within the hub's length limit, at line ends where possible. A code
/// block that spans messages is closed and reopened. No message has a bulk mention.
pub fn split_into_messages(text: &str) -> Vec<String> {
    // Escaping comes before the measurement, and again after a cut, which can shorten a name.
    let text = escape_bulk_mentions(text);
    let count_units = |text: &str| text.encode_utf16().count();
    if count_units(&text) <= MAX_MESSAGE_UNITS {
        return Vec::from_iter((!text.trim().is_empty()).then_some(text));
    }
    let body_limit = MAX_MESSAGE_UNITS - 2 * (MAX_FENCE_BYTES + 2);
    let mut messages = Vec::new();
    let (mut message, mut unit_count) = (String::new(), 0);
    let mut open_fence: Option<&str> = None;
    for line in text.split_inclusive('\n') {
        let mut remainder = line;
        while !remainder.is_empty() {
            // A UTF-8 byte never needs more than one UTF-16 code unit.
            let (segment, rest) = remainder.split_at(remainder.floor_char_boundary(body_limit));
            remainder = rest;
            if unit_count + count_units(segment) > body_limit {
                let mut next_message = String::new();
                if let Some(fence) = open_fence {
                    message.truncate(message.trim_end_matches('\n').len());
                    message.extend(["\n", get_fence_marker(fence)]);
                    next_message.extend([fence, "\n"]);
                }
                messages.push(std::mem::replace(&mut message, next_message));
                unit_count = 0;
            }
            message.push_str(segment);
            unit_count += count_units(segment);
        }
        let line = line.trim();
        open_fence = match open_fence {
            Some(fence) if line.starts_with(get_fence_marker(fence)) => {
                (line != get_fence_marker(line)).then_some(fence)
            }
            None if get_fence_marker(line).len() >= 3
                && line.len() <= MAX_FENCE_BYTES
                && !line.trim_start_matches('`').contains('`') =>
            {
                Some(line)
            }
            unchanged => unchanged,
        };
    }
    messages.push(message);
    messages
        .iter()
        .filter(|message| !message.trim().is_empty())
        .map(|message| escape_bulk_mentions(message))
        .collect()
}

/// Returns the backticks at the start of `line`.
fn get_fence_marker(line: &str) -> &str {
    &line[..line.len() - line.trim_start_matches('`').len()]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn mention_of_whole_room_is_escaped() {
        assert_eq!(
            escape_bulk_mentions("@all, @HERE. @allan a@b.example @"),
            "@\u{200b}all, @\u{200b}HERE. @allan a@b.example @"
        );
    }

    #[test]
    fn split_inside_code_block_reopens_block() {
        let messages = split_into_messages(&format!("```sh\n{}```\nend", "line\n".repeat(1500)));
        assert_eq!(messages.len(), 2);
        assert!(messages[0].ends_with("line\n```"));
        assert!(messages[1].starts_with("```sh\nline\n") && messages[1].ends_with("```\nend"));
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn split_of_any_text_keeps_content_within_limit(
            runs in prop::collection::vec(("x|é|😀|\n|```\n|@all |x\n", 1_usize..1500), 0..8),
        ) {
            let text: String = runs.iter().map(|(run, count)| run.repeat(*count)).collect();
            let messages = split_into_messages(&text);
            for message in &messages {
                prop_assert!(message.encode_utf16().count() <= MAX_MESSAGE_UNITS);
                prop_assert!(!message.contains("@all"));
            }
            let strip_markup = |text: &str| text.replace(['`', '\n', ' ', '\u{200b}'], "");
            prop_assert_eq!(strip_markup(&messages.concat()), strip_markup(&text));
        }
    }
}
