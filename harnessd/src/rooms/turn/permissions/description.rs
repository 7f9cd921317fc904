//! Describes a tool call for the owner, the chat and the history.

use harness_proto::text;

use crate::{
    rooms::turn::{reply::ReplyBuffer, tools::TrackedToolCall},
    secrets::Redactor,
};

/// The maximum length of the request, and of the agent's reason, in a post.
const MAX_CONTEXT_CHARACTERS: usize = 500;

/// A one-line description of a call, redacted separately for the owner and for the chat.
pub struct ToolCallSummary {
    pub for_owner: String,
    pub for_chat: String,
}

impl ToolCallSummary {
    pub fn from_tool_call(tool: &TrackedToolCall, reply: &ReplyBuffer) -> Self {
        Self {
            for_owner: tool.format_tool_call_summary(&Redactor::for_all_live_secrets()),
            for_chat: tool.format_tool_call_summary(reply.redactor()),
        }
    }
}

/// Returns a redacted excerpt on one line, which therefore cannot imitate another part of a post.
pub fn format_excerpt(text: &str, redactor: &Redactor) -> String {
    let redacted = redactor.redact_truncated_text(text);
    let excerpt = text::truncate_chars(redacted.trim(), MAX_CONTEXT_CHARACTERS);
    let ellipsis = if excerpt.len() < redacted.trim().len() {
        "…"
    } else {
        ""
    };
    let words: Vec<_> = excerpt.split_whitespace().collect();
    text::escape_to_single_line(&words.join(" ")) + ellipsis
}

/// Formats the body of the post to the owner. `request` is the excerpt of the user's message. The
/// reason is the call's description, or else the agent's last message.
pub fn format_post_body(request: &str, tool: &TrackedToolCall, reply: &ReplyBuffer) -> String {
    let redactor = reply.redactor();
    let description = tool.find_description();
    let reason = description
        .as_deref()
        .unwrap_or(reply.get_last_reply_message());
    let mut body = String::new();
    for (label, excerpt) in [
        ("Request", request),
        ("Reason", &format_excerpt(reason, redactor)),
    ] {
        if !excerpt.is_empty() {
            body += &format!("{label}: {excerpt}\n");
        }
    }
    let detail = tool.format_tool_call_detail(redactor);
    // A shell call's title repeats the command.
    let heading = if tool.format_shell_command(redactor).is_some()
        || detail.starts_with(&tool.format_redacted_tool_title(redactor))
    {
        format!("{}:", tool.format_tool_kind())
    } else {
        tool.format_tool_call_summary(redactor)
    };
    format!("{body}\n{heading}\n{detail}").trim_start().into()
}
