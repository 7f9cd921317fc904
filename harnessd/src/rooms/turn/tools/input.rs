//! Interprets a tool call's input: the command that runs, the directory, and the edited files.
//!
//! The field names are an allow-list. An unknown field could change the effect of a call, so a call
//! with such a field matches no approval rule.

use serde_json::{Map, Value};

use super::TrackedToolCall;
use crate::{domain::policy::AcpToolKind, secrets::Redactor};

/// Limits on the fields that are retained from a call's earlier inputs.
const MAX_EARLIER_FIELDS: usize = 32;
const MAX_EARLIER_FIELD_BYTES: usize = 4096;

const COMMAND_FIELD: &str = "command";
const DESCRIPTION_FIELD: &str = "description";
const TIMEOUT_FIELDS: [&str; 2] = ["timeout", "timeout_secs"];
const DIRECTORY_FIELDS: [&str; 3] = ["cwd", "workdir", "dir_path"];
const PATH_FIELDS: [&str; 5] = ["file_path", "filePath", "filepath", "notebook_path", "path"];
/// The fields of an edit that determine only a file's new content.
const CONTENT_FIELDS: &[&str] = &[
    "after",
    "before",
    "cell_id",
    "cell_type",
    "content",
    "diff",
    "edit_mode",
    "newString",
    "new_source",
    "new_string",
    "oldString",
    "old_string",
    "replaceAll",
    "replace_all",
];

/// A shell call whose input has only known fields.
#[derive(Debug, PartialEq)]
pub struct ShellCall {
    pub command: String,
    /// Each working directory that the input names.
    pub directories: Vec<String>,
}

/// Whether the field `name` of a shell call can change the command's effect or directory.
fn is_shell_option(name: &str, value: &Value) -> bool {
    let is_unset = matches!(value, Value::Null | Value::Bool(false));
    !is_unset
        && ![COMMAND_FIELD, DESCRIPTION_FIELD].contains(&name)
        && !TIMEOUT_FIELDS.contains(&name)
}

impl TrackedToolCall {
    /// Retains the fields of the current input that `next_input` omits. OpenCode's permission
    /// request repeats a command without the working directory.
    pub(super) fn retain_replaced_input_fields(&mut self, next_input: &Value) {
        let current_input = self.input.as_deref().map(serde_json::from_str);
        let Some(Ok(Value::Object(fields))) = current_input else {
            return;
        };
        for (name, value) in fields {
            if next_input.get(&name).is_some() || CONTENT_FIELDS.contains(&name.as_str()) {
                continue;
            }
            if self.earlier_fields.len() < MAX_EARLIER_FIELDS
                && name.len() + value.to_string().len() <= MAX_EARLIER_FIELD_BYTES
            {
                self.earlier_fields.insert(name, value);
            } else {
                self.has_omitted_fields = true;
            }
        }
    }

    /// Returns the latest value of every field, or `None` if the input is not a JSON object.
    fn parse_input_fields(&self) -> Option<Map<String, Value>> {
        let mut fields = self.earlier_fields.clone();
        if let Some(input) = &self.input {
            fields.extend(serde_json::from_str::<Map<_, _>>(input).ok()?);
        }
        Some(fields)
    }

    /// Returns the fields of a call of `kind`, if every detail of the call is stored.
    fn parse_complete_input(&self, kind: &AcpToolKind) -> Option<Map<String, Value>> {
        let is_complete = !self.is_truncated && !self.has_omitted_paths && !self.has_omitted_fields;
        (is_complete && self.kind.as_ref() == Some(kind)).then(|| self.parse_input_fields())?
    }

    /// Whether the call is a shell call whose command has not been reported yet.
    pub fn lacks_shell_command(&self) -> bool {
        self.parse_complete_input(&AcpToolKind::Execute)
            .is_some_and(|fields| !fields.contains_key(COMMAND_FIELD))
    }

    pub fn parse_shell_call(&self) -> Option<ShellCall> {
        let fields = self.parse_complete_input(&AcpToolKind::Execute)?;
        let directories = fields
            .iter()
            .filter(|(name, value)| is_shell_option(name, value))
            .map(|(name, value)| {
                let directory = value.as_str()?;
                DIRECTORY_FIELDS
                    .contains(&name.as_str())
                    .then(|| directory.to_owned())
            });
        Some(ShellCall {
            command: fields.get(COMMAND_FIELD)?.as_str()?.into(),
            directories: directories.collect::<Option<_>>()?,
        })
    }

    /// Returns every path that an edit names in the input, the locations and the diffs. Returns
    /// `None` if there is no path, or if the input has an unknown field.
    pub fn list_edited_paths(&self) -> Option<Vec<String>> {
        let mut paths = self.paths.clone();
        paths.extend(self.edits.iter().map(|edit| edit.path.clone()));
        for (name, value) in self.parse_complete_input(&AcpToolKind::Edit)? {
            if PATH_FIELDS.contains(&name.as_str()) {
                paths.push(value.as_str()?.into());
            } else if name != DESCRIPTION_FIELD && !CONTENT_FIELDS.contains(&name.as_str()) {
                return None;
            }
        }
        paths.sort();
        paths.dedup();
        (!paths.is_empty()).then_some(paths)
    }

    /// Returns the agent's own description of the call.
    pub fn find_description(&self) -> Option<String> {
        let fields = self.parse_input_fields()?;
        let description = fields.get(DESCRIPTION_FIELD)?.as_str()?.trim();
        (!description.is_empty()).then(|| description.into())
    }

    /// Returns a shell call's command, after a comment line for each option of the call.
    pub fn format_shell_command(&self, redactor: &Redactor) -> Option<String> {
        let is_execute = self.kind == Some(AcpToolKind::Execute);
        let fields = is_execute.then(|| self.parse_input_fields())??;
        let command = redactor.redact_text(fields.get(COMMAND_FIELD)?.as_str()?);
        let mut text = String::new();
        for (name, value) in fields
            .iter()
            .filter(|(name, value)| is_shell_option(name, value))
        {
            let name = redactor.redact_text(name);
            let value = redactor.redact_json(value.clone());
            text += &format!("# {}: {value}\n", name.escape_debug());
        }
        Some(text + &command)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::ToolCallTracker, *};

    fn merge_inputs(kind: &str, inputs: &[Value]) -> TrackedToolCall {
        let mut tools = ToolCallTracker::default();
        for input in inputs {
            let update = json!({"toolCallId": "1", "kind": kind, "title": "ls", "rawInput": input});
            let update = serde_json::from_str(&update.to_string()).unwrap();
            tools.merge_tool_call_update(update, &Redactor::default());
        }
        tools.remove_tool_call("1").unwrap()
    }

    #[test]
    fn shell_call_keeps_directory_of_earlier_input() {
        let inputs = [
            json!({"command": "a", "workdir": "/w", "timeout": 5, "run_in_background": false}),
            json!({"command": "b"}),
        ];
        let tool = merge_inputs("execute", &inputs);
        let expected = ShellCall {
            command: "b".into(),
            directories: vec!["/w".into()],
        };
        assert_eq!(tool.parse_shell_call(), Some(expected));
        assert_eq!(
            tool.format_tool_call_detail(&Redactor::default()),
            "# workdir: \"/w\"\nb"
        );
    }

    #[test]
    fn call_with_unknown_field_or_kind_is_not_interpreted() {
        for (kind, input) in [
            ("execute", json!({"command": "ls", "env": {"PATH": "."}})),
            ("execute", json!({"command": "ls", "shell": "./x"})),
            (
                "execute",
                json!({"command": "ls", "dangerouslyDisableSandbox": true}),
            ),
            ("execute", json!({"command": ["ls"]})),
            ("execute", json!({"cmd": "ls"})),
            ("execute", Value::Null),
            ("other", json!({"command": "ls"})),
            ("edit", json!({"path": "a", "move_to": "b"})),
            ("edit", json!({"content": "a"})),
            ("delete", json!({"path": "a"})),
        ] {
            let tool = merge_inputs(kind, std::slice::from_ref(&input));
            assert_eq!(tool.parse_shell_call(), None, "{input}");
            assert_eq!(tool.list_edited_paths(), None, "{input}");
        }
    }
}
