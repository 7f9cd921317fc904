//! Tracks a turn's tool calls. Adapters announce a call first and send the details later.

mod input;

use std::collections::VecDeque;

use harness_proto::text;
pub use input::ShellCall;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use crate::{
    acp::messages::SessionUpdatePayload,
    domain::{policy::AcpToolKind, turn::TurnEvent},
    secrets::Redactor,
    util::jsonrpc::TOO_LARGE_PLACEHOLDER,
};

/// The maximum number of tracked calls. Beyond this the oldest is evicted, and later updates treat
/// that call as having no kind.
const MAX_UNFINISHED_CALLS: usize = 64;
/// The maximum size of a call's input for the hub, and of a call's details for the owner.
const MAX_INPUT_BYTES: usize = 1 << 20;
const MAX_NAME_CHARACTERS: usize = 1000;

/// A tool call, stored unredacted because the chat and the owner use different redactors.
#[derive(Debug, Default)]
pub struct TrackedToolCall {
    pub id: String,
    /// The full title, because an adapter may send the command in no other field.
    title: String,
    pub kind: Option<AcpToolKind>,
    /// The files that the call accesses, according to the adapter.
    pub paths: Vec<String>,
    /// Whether the list of paths was too large to store.
    pub has_omitted_paths: bool,
    /// The call's raw input, as JSON text.
    input: Option<String>,
    /// The fields of earlier inputs that a later input omitted.
    earlier_fields: Map<String, Value>,
    /// Whether such a field was too large to store.
    has_omitted_fields: bool,
    edits: Vec<FileEdit>,
    /// Whether a detail was too large to store, so that the owner could not review the whole call.
    pub is_truncated: bool,
    pub is_recorded: bool,
    /// Whether the call must still be reported to the hub, once the input is known.
    pub is_unreported: bool,
    pub approval: ToolCallApprovalState,
}

/// Whether the adapter requested and received approval for a tool call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ToolCallApprovalState {
    #[default]
    NotRequested,
    /// The adapter made no request, and has reported the call as running since this time.
    RunningUnapproved(Instant),
    /// The request is pending, or was rejected.
    Requested,
    Granted,
}

#[derive(Debug)]
struct FileEdit {
    path: String,
    old: String,
    new: String,
}

#[derive(Default)]
pub struct ToolCallTracker(VecDeque<TrackedToolCall>);

impl ToolCallTracker {
    /// Merges `update` into the call with the same id, or into a new call.
    pub fn merge_tool_call_update(
        &mut self,
        update: SessionUpdatePayload,
        redactor: &Redactor,
    ) -> &mut TrackedToolCall {
        let id =
            redactor.redact_and_truncate(update.tool_call_id.as_deref().unwrap_or_default(), 200);
        let mut tool = self
            .remove_tool_call(&id)
            .unwrap_or_else(|| TrackedToolCall {
                id,
                title: "tool".into(),
                ..TrackedToolCall::default()
            });
        if let Some(title) = update.title {
            let is_within_limit = title.len() <= MAX_INPUT_BYTES;
            tool.title = if is_within_limit {
                title
            } else {
                redactor.redact_and_truncate(&title, MAX_NAME_CHARACTERS)
            };
            tool.is_truncated |= !is_within_limit;
        }
        // The kind `other` carries no information, so a known kind takes precedence.
        let kind = update
            .tool_kind
            .filter(|kind| *kind != AcpToolKind::Other || tool.kind.is_none());
        tool.kind = match kind {
            Some(AcpToolKind::Unlisted(name)) => Some(AcpToolKind::Unlisted(
                redactor.redact_and_truncate(&name, 40),
            )),
            kind => kind.or(tool.kind),
        };
        tool.is_truncated |=
            update.raw_input == TOO_LARGE_PLACEHOLDER || update.content == TOO_LARGE_PLACEHOLDER;
        tool.merge_tool_call_paths(&update.locations);
        tool.merge_tool_call_input(&update.raw_input);
        tool.merge_tool_call_file_edits(&update.content);
        self.0.truncate(MAX_UNFINISHED_CALLS - 1);
        self.0.push_front(tool);
        &mut self.0[0]
    }

    pub fn remove_tool_call(&mut self, id: &str) -> Option<TrackedToolCall> {
        self.0
            .iter()
            .position(|tool| tool.id == id)
            .and_then(|index| self.0.remove(index))
    }

    pub fn get_mut(&mut self, id: &str) -> Option<&mut TrackedToolCall> {
        self.0.iter_mut().find(|tool| tool.id == id)
    }

    /// Iterates over the unfinished calls, oldest first.
    pub fn iter_unfinished_tool_calls(&self) -> impl Iterator<Item = &TrackedToolCall> {
        self.0.iter().rev()
    }
}

impl TrackedToolCall {
    fn merge_tool_call_paths(&mut self, locations: &Value) {
        let paths: Vec<_> = locations
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|location| location["path"].as_str())
            .collect();
        if *locations == TOO_LARGE_PLACEHOLDER
            || paths.iter().map(|path| path.len()).sum::<usize>() > MAX_INPUT_BYTES
        {
            self.has_omitted_paths = true;
        } else if !paths.is_empty() {
            self.paths = paths.into_iter().map(Into::into).collect();
        }
    }

    fn merge_tool_call_input(&mut self, input: &Value) {
        if !input.is_null() && *input != json!({}) {
            self.retain_replaced_input_fields(input);
            self.input = Some(input.to_string()).filter(|text| text.len() <= MAX_INPUT_BYTES);
            self.is_truncated |= self.input.is_none();
        }
    }

    fn merge_tool_call_file_edits(&mut self, content: &Value) {
        let parse_edit = |block: &Value| {
            let path = block["path"]
                .as_str()
                .filter(|_| block["type"] == "diff")?
                .into();
            let [old, new] =
                ["oldText", "newText"].map(|side| block[side].as_str().unwrap_or_default());
            Some(FileEdit::from_texts(path, old, new))
        };
        let edits: Vec<_> = content
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(parse_edit)
            .collect();
        if edits
            .iter()
            .map(|edit| edit.path.len() + edit.old.len() + edit.new.len())
            .sum::<usize>()
            > MAX_INPUT_BYTES
        {
            self.is_truncated = true;
        } else if !edits.is_empty() {
            self.edits = edits;
        }
    }

    /// Returns the redacted title, truncated to `MAX_NAME_CHARACTERS`.
    pub fn format_redacted_tool_title(&self, redactor: &Redactor) -> String {
        redactor.redact_and_truncate(&self.title, MAX_NAME_CHARACTERS)
    }

    pub fn get_redacted_input(&self, redactor: &Redactor) -> Value {
        let input = self
            .input
            .as_ref()
            .and_then(|input| serde_json::from_str(input).ok());
        input.map_or_else(|| json!({}), |input| redactor.redact_json(input))
    }

    pub fn to_turn_event(&self, status: &str, redactor: &Redactor) -> TurnEvent {
        TurnEvent::Tool {
            id: self.id.clone(),
            name: self.format_redacted_tool_title(redactor),
            input: self.get_redacted_input(redactor).to_string(),
            status: redactor.redact_and_truncate(status, 40),
        }
    }

    pub fn is_running(&self) -> bool {
        matches!(
            self.approval,
            ToolCallApprovalState::RunningUnapproved(_) | ToolCallApprovalState::Granted
        )
    }

    pub fn has_input_or_file_edits(&self) -> bool {
        self.input.is_some() || !self.edits.is_empty()
    }

    pub fn format_tool_call_summary(&self, redactor: &Redactor) -> String {
        let title = self.format_redacted_tool_title(redactor);
        format!("{}: {title}", self.format_tool_kind())
    }

    pub fn format_tool_kind(&self) -> String {
        let kind = self.kind.as_ref();
        kind.map_or("tool".into(), AcpToolKind::to_string)
    }

    /// Returns the summary, with each changed file that the title does not name.
    pub fn format_history_entry(&self, redactor: &Redactor) -> String {
        let summary = self.format_tool_call_summary(redactor);
        let is_change = (self.kind.as_ref())
            .is_some_and(|kind| ["edit", "delete", "move"].contains(&kind.to_string().as_str()));
        let locations = self.paths.iter().filter(|_| is_change);
        let paths: std::collections::BTreeSet<_> = locations
            .chain(self.edits.iter().map(|edit| &edit.path))
            .map(String::as_str)
            .collect();
        let is_named = |path: &str| {
            let name = path.rsplit('/').next().unwrap_or_default();
            summary.split([' ', '/', '`']).any(|word| word == name)
        };
        match Vec::from_iter(paths)[..] {
            [] => summary,
            [path] if is_named(path) => summary,
            ref paths => format!("{summary} ({})", redactor.redact_text(&paths.join(", "))),
        }
    }

    /// Returns the first available of: the diff, the shell command, the input, and the title.
    pub fn format_tool_call_detail(&self, redactor: &Redactor) -> String {
        if !self.edits.is_empty() {
            return self
                .edits
                .iter()
                .map(|edit| edit.format_redacted_diff(redactor))
                .collect();
        }
        if self.input.is_none() {
            return redactor.redact_text(&self.title).into();
        }
        self.format_shell_command(redactor)
            .unwrap_or_else(|| format!("{:#}", self.get_redacted_input(redactor)))
    }
}

impl FileEdit {
    /// Omits the common leading and trailing lines of `old` and `new`.
    fn from_texts(path: String, old: &str, new: &str) -> Self {
        let lines = |text| str::split_inclusive(text, '\n');
        let get_common_length = |(old, new): (&str, &str)| (old == new).then_some(old.len());
        let prefix_length: usize = lines(old)
            .zip(lines(new))
            .map_while(get_common_length)
            .sum();
        let [old, new] = [&old[prefix_length..], &new[prefix_length..]];
        let suffix_length: usize = lines(old)
            .rev()
            .zip(lines(new).rev())
            .map_while(get_common_length)
            .sum();
        Self {
            path,
            old: old[..old.len() - suffix_length].into(),
            new: new[..new.len() - suffix_length].into(),
        }
    }

    fn format_redacted_diff(&self, redactor: &Redactor) -> String {
        let path = text::escape_to_single_line(&redactor.redact_text(&self.path));
        let mut diff = format!("--- {path}\n+++ {path}\n");
        for (prefix, text) in [("-", &self.old), ("+", &self.new)] {
            redactor
                .redact_text(text)
                .lines()
                .for_each(|line| diff.extend([prefix, line, "\n"]));
        }
        diff
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        acp::messages::SessionUpdate,
        util::jsonrpc::{
            JsonRpcMessage, {self},
        },
    };

    const SAMPLE_LINE: &str = concat!(
        r#"{"jsonrpc":"2.0","method":"session/update","params":{"sessionId":"s","#,
        r#""update":{"sessionUpdate":"tool_call","#,
        "\n",
        r#""toolCallId":"1","title":"é","kind":"edit","rawInput":{"command":"x"},"#,
        r#""content":[{"type":"diff","path":"/f","oldText":"a\nb\na","newText":"a\na"}]}}}"#,
    );

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_acp_lines(bytes in crate::testing::mutate_bytes(SAMPLE_LINE.into())) {
            let line = String::from_utf8_lossy(&bytes);
            let decoded = match JsonRpcMessage::parse(&line) {
                Some(JsonRpcMessage::Notification { params, .. }) => jsonrpc::decode_jsonrpc_payload(params).ok(),
                _ => None,
            };
            let SessionUpdate { update, .. } = crate::testing::require_accepted(decoded)?;
            let mut tools = ToolCallTracker::default();
            let redactor = Redactor::default();
            let tool = tools.merge_tool_call_update(update, &redactor);
            prop_assert!(!tool.get_redacted_input(&redactor).is_null());
            let output_length = tool.format_tool_call_detail(&redactor).len() + tool.format_tool_call_summary(&redactor).len();
            prop_assert!(output_length <= 8 * bytes.len());
        }
    }

    #[test]
    fn tool_call_detail_includes_later_updates() {
        let mut tools = ToolCallTracker::default();
        let redactor = Redactor::default();
        let mut merge_and_format = |update: Value| {
            tools
                .merge_tool_call_update(
                    serde_json::from_str(&update.to_string()).unwrap(),
                    &redactor,
                )
                .format_tool_call_detail(&redactor)
        };
        assert_eq!(
            merge_and_format(json!({"toolCallId": "1", "title": "Edit", "rawInput": {}})),
            "Edit"
        );
        let diff =
            json!({"type": "diff", "path": "/f", "oldText": "a\nb\nc", "newText": "a\nB\nc"});
        assert_eq!(
            merge_and_format(json!({"toolCallId": "1", "content": [diff]})),
            "--- /f\n+++ /f\n-b\n+B\n"
        );
        assert_eq!(
            merge_and_format(
                json!({"toolCallId": "2", "kind": "execute", "rawInput": {"command": "rm x"}})
            ),
            "rm x"
        );
    }
}
