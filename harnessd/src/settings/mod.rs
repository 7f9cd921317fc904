//! The settings file: schema, parsing, and edits that preserve comments and formatting.
//!
//! A [`DaemonSettings`] is valid by construction: parsing rejects an invalid key or value, and
//! reports the line number.

mod agent;
mod branches;
mod edit;
pub mod grants;
mod hosts;
mod mcp;
mod services;
mod values;
mod variables;

use std::{collections::BTreeMap, num::NonZeroU16, path::Path};

pub use agent::AgentSettings;
pub use branches::{BranchPrefix, GlobPattern};
pub use edit::{
    CliCallerEnvironment, DEFAULT_UMASK, EditableSettingsDocument, SettingEdit, SettingsSection,
};
use harness_proto::{
    Error, Result,
    names::{AdapterKind, MachinePolicy, TaskCapability},
    text,
};
pub use hosts::AddedHostList;
pub use mcp::{EnvVariableTemplate, McpServer};
use serde::{Deserialize, de::DeserializeOwned};
pub use services::HttpService;
pub use values::{
    AbsolutePath, BranchName, ByteLimit, CommandLine, ContainerImage, FileFormatVersion,
    HttpsOrigin, MaxHarnessInputBytes, MountSetting, RepoSource, ServiceUrl,
};
pub use variables::{EnvVariableScope, EnvVariableStore, StoredEnvVariable, VariableVisibility};

use crate::{domain::ids::AgentId, secrets, util::files};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct DaemonSettings {
    pub version: FileFormatVersion,
    pub policy: MachinePolicy,
    pub history_days: NonZeroU16,
    pub notify: Option<CommandLine>,
    pub harness: Option<TaskHarnessSettings>,
    pub agents: BTreeMap<AgentId, AgentSettings>,
}

/// The CLI that proposes a task's actions, and the upper bounds on the actions.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct TaskHarnessSettings {
    pub kind: AdapterKind,
    pub executable: AbsolutePath,
    pub model: Option<String>,
    pub model_url: Option<ServiceUrl>,
    pub path: Option<String>,
    #[serde(default)]
    pub allow_path: Vec<AbsolutePath>,
    #[serde(default)]
    pub allow_leaf_executable: Vec<String>,
    #[serde(default)]
    pub allow_origin: Vec<HttpsOrigin>,
    #[serde(default)]
    pub allow_capability: Vec<TaskCapability>,
    #[serde(default)]
    pub allow_edit: bool,
    #[serde(default)]
    pub maximum_input_bytes: MaxHarnessInputBytes,
}

impl Default for DaemonSettings {
    fn default() -> Self {
        Self {
            version: FileFormatVersion,
            policy: MachinePolicy::default(),
            history_days: const { NonZeroU16::new(30).unwrap() },
            notify: None,
            harness: None,
            agents: BTreeMap::new(),
        }
    }
}

impl DaemonSettings {
    pub fn load_from_file(file: &Path) -> Result<Self> {
        parse_toml(
            file,
            &files::read_optional_text_file(file)?.unwrap_or_default(),
        )
    }

    pub fn get_agent_settings(&self, id: &AgentId) -> AgentSettings {
        self.agents.get(id).cloned().unwrap_or_default()
    }
}

/// Parses `text`, the contents of the hand-written TOML `file`. An error names the invalid line.
pub fn parse_toml<T: DeserializeOwned>(file: &Path, text: &str) -> Result<T> {
    toml::from_str(text)
        .map_err(|error| build_toml_parse_error(file, text, error.span(), error.message()))
}

/// Replaces the Rust and serde type names in `message` with descriptions of the TOML values.
fn simplify_toml_error_message(message: &str) -> String {
    const REPLACEMENTS: [(&str, &str); 9] = [
        ("a nonzero u8", "a whole number from 1 to 255"),
        ("expected u64", "expected a whole number"),
        ("a nonzero u16", "a whole number from 1 to 65535"),
        ("a nonzero u32", "a whole number above 0"),
        ("expected u16", "expected a whole number from 0 to 65535"),
        ("expected u32", "expected a whole number"),
        ("a sequence", "a list, such as [\"a\", \"b\"]"),
        ("unknown variant", "unknown value"),
        ("unknown field", "unknown key"),
    ];
    REPLACEMENTS.iter().fold(
        secrets::redact_url_credentials(message.trim_end()),
        |message, (pattern, replacement)| message.replace(pattern, replacement),
    )
}

fn build_toml_parse_error(
    file: &Path,
    text: &str,
    span: Option<std::ops::Range<usize>>,
    message: &str,
) -> Error {
    // A missing top-level key has no line number.
    let Some(span) = span.filter(|span| span.start > 0 || !message.starts_with("missing field"))
    else {
        return Error::invalid_usage(format!("{}: {message}", file.display()))
            .with_hint("Add the key.");
    };
    let line_index = text[..text.floor_char_boundary(span.start)]
        .matches('\n')
        .count();
    let line = secrets::redact_and_truncate(
        &secrets::redact_url_credentials(text.lines().nth(line_index).unwrap_or_default().trim()),
        120,
    );
    // A no-break space can be the cause of the error, so the message makes the character visible.
    let line = text::escape_to_single_line(&line).replace('\u{a0}', "<no-break space>");
    Error::invalid_usage(format!(
        "{}, line {}: {}",
        file.display(),
        line_index + 1,
        simplify_toml_error_message(message)
    ))
    .with_hint(format!("Correct the line `{line}`."))
}

#[cfg(test)]
mod tests {
    use harness_proto::names::NetworkAccess;

    use super::*;

    fn parse_settings(text: &str) -> Result<DaemonSettings> {
        parse_toml(Path::new("config.toml"), text)
    }

    #[test]
    fn settings_invalid_value_reports_line() {
        let cases = [
            ("permisions = 'safe'", "permisions"),
            ("permissions = 'all'", "all"),
            ("max-rooms = 0", "from 1 to"),
            ("mount = ['relative']", "absolute"),
            ("allow-host = ['https://a.example/']", "HOST"),
            ("command = \"a 'b\"", "quote"),
            ("container-image = '--privileged'", "image"),
        ];
        for (line, expected_text) in cases {
            let error = parse_settings(&format!("# café\r\n[agents.a]\r\n{line}\r\n")).unwrap_err();
            assert!(
                error.message.contains("line 3") && error.message.contains(expected_text),
                "{error}"
            );
        }
        assert!(
            parse_settings("version = 2")
                .unwrap_err()
                .message
                .contains("newer")
        );
    }

    #[test]
    fn settings_room_value_overrides_agent_value() {
        let agent =
            parse_settings("[agents.a]\nmount = ['/a']\nnetwork = 'host'\nrooms.r.mount = []")
                .unwrap()
                .get_agent_settings(&"a".parse().unwrap());
        let room = agent.resolve_for_room(&"r".parse().unwrap());
        assert_eq!((room.mount.len(), room.network), (0, NetworkAccess::Host));
        assert_eq!(
            agent
                .resolve_for_room(&"other".parse().unwrap())
                .mount
                .len(),
            1
        );
    }
}
