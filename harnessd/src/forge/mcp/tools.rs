//! The names, descriptions and arguments of the forge tools.

use harness_proto::{Error, Result, text};
use serde::Deserialize;
use serde_json::{Value, json};

use super::SERVER_NAME;

pub const MAX_WAIT_SECONDS: u64 = 600;
/// The forges allow 255 characters, including the marker for a draft.
const MAX_TITLE_CHARACTERS: usize = 200;
/// GitHub allows 65,536 characters, including the attribution and the escapes.
const MAX_BODY_CHARACTERS: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum ForgeTool {
    OpenPullRequest,
    GetPullRequest,
    CommentOnPullRequest,
    GetIssue,
}

/// A tool with valid arguments.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ToolCall {
    OpenPullRequest { title: String, body: String },
    GetPullRequest { wait_seconds: Option<u64> },
    CommentOnPullRequest { body: String, reply_to: Option<u64> },
    GetIssue { number: u64 },
}

impl ForgeTool {
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::GetPullRequest | Self::GetIssue)
    }

    /// Returns the tool that an adapter reports with `title`. Each adapter joins the names of the
    /// server and the tool in a different way.
    pub fn from_call_title(title: &str) -> Option<Self> {
        let normalize = |text: &str| {
            text.replace(|character: char| !character.is_alphanumeric(), "")
                .to_lowercase()
        };
        // Goose appends the arguments.
        let title = normalize(text::truncate_chars(title, 100).split(" · ").next()?);
        let name = title
            .strip_prefix("mcp")
            .unwrap_or(&title)
            .strip_prefix(SERVER_NAME)?;
        let mut tools = <Self as strum::VariantArray>::VARIANTS.iter().copied();
        tools.find(|tool| normalize(&tool.to_string()) == name)
    }

    pub(super) fn build_definition(self) -> Value {
        let string = |description: &str| json!({"type": "string", "description": description});
        let integer = |description: &str| json!({"type": "integer", "description": description});
        let (description, properties, required): (_, _, &[&str]) = match self {
            Self::OpenPullRequest => (
                "Open a draft pull request for your branch, or replace the title and body of the \
                 open one. Commit and `git push` first. Returns the URL. A person reviews and \
                 merges.",
                json!({"title": string("One line."), "body": string("Markdown.")}),
                &["title", "body"],
            ),
            Self::GetPullRequest => (
                "Read your branch's pull request: state, conflicts, checks with the end of failed \
                 logs, reviews and comments.",
                json!({"wait_seconds": integer(&format!(
                    "First wait this long for the checks to finish. At most {MAX_WAIT_SECONDS}; \
                     use 50 if a longer call times out."
                ))}),
                &[],
            ),
            Self::CommentOnPullRequest => (
                "Comment on your branch's pull request. Mentions and slash commands are inert.",
                json!({
                    "body": string("Markdown."),
                    "reply_to": integer("The id of a comment from get_pull_request."),
                }),
                &["body"],
            ),
            Self::GetIssue => (
                "Read an issue or a pull request of this repository, with the comments.",
                json!({"number": integer("The number, as in #123.")}),
                &["number"],
            ),
        };
        json!({
            "name": self.to_string(),
            "description": description,
            "inputSchema": {"type": "object", "properties": properties, "required": required},
            "annotations": {"readOnlyHint": self.is_read_only()},
        })
    }
}

impl ToolCall {
    pub fn parse(tool: ForgeTool, arguments: &Value) -> Result<Self> {
        let arguments = if arguments.is_null() {
            &json!({})
        } else {
            arguments
        };
        let call = Self::deserialize(json!({tool.to_string(): arguments})).map_err(|error| {
            let reason = error.to_string();
            let reason = text::truncate_chars(&reason, 200);
            Error::invalid_usage(format!("The arguments of {tool} are invalid: {reason}"))
        })?;
        let check_length = |name: &str, value: &str, min: usize, max: usize| {
            let is_valid = value.trim().len() >= min && value.chars().count() <= max;
            is_valid.then_some(()).ok_or_else(|| {
                Error::invalid_usage(format!("`{name}` must have {min} to {max} characters"))
            })
        };
        match &call {
            Self::OpenPullRequest { title, body } => {
                check_length("title", title, 1, MAX_TITLE_CHARACTERS)?;
                check_length("body", body, 0, MAX_BODY_CHARACTERS)?;
            }
            Self::CommentOnPullRequest { body, .. } => {
                check_length("body", body, 1, MAX_BODY_CHARACTERS)?;
            }
            Self::GetPullRequest { .. } | Self::GetIssue { .. } => {}
        }
        Ok(call)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn call_title_matches_only_the_whole_name() {
        for title in [
            "mcp__forge__get_issue",
            "mcp.forge.get_issue",
            "forge: get issue · 7",
            "mcp_forge_get_issue",
        ] {
            assert_eq!(ForgeTool::from_call_title(title), Some(ForgeTool::GetIssue));
        }
        for title in [
            "get_issue",
            "mcp__other__get_issue",
            "forge_get_issue; rm x",
        ] {
            assert_eq!(ForgeTool::from_call_title(title), None);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_forge_calls(
            bytes in crate::testing::mutate_bytes(br#"{"body":"text","reply_to":12}"#.into()),
        ) {
            let arguments: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let call = ToolCall::parse(ForgeTool::CommentOnPullRequest, &arguments);
            let call = crate::testing::require_accepted(call.ok())?;
            let expected = ToolCall::CommentOnPullRequest {
                body: arguments["body"].as_str().unwrap().into(),
                reply_to: arguments["reply_to"].as_u64(),
            };
            prop_assert_eq!(call, expected);
        }
    }
}
