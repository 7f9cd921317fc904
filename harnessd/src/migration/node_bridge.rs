//! Imports the Node bridge's sessions, and removes the bridge's credentials from the workspace.

use std::{collections::BTreeMap, io, path::Path};

use harness_proto::{Error, ErrorCategory, ErrorContext, Result, names::AdapterKind};
use serde::Deserialize;
use serde_json::Value;

use super::workspace::visit_room_directories;
use crate::{
    domain::ids::AgentId,
    store::{Journal, StoredSession},
    util::{files, paths},
    workspace::{AgentWorkspace, directory::NoFollowDirectory, prepare},
};

/// The variables that the Node bridge wrote to each `.env`, without their `PRIVOS_` prefix.
const BRIDGE_VARIABLES: [&str; 7] = [
    "URL",
    "BOT_KEY",
    "BOT_ID",
    "PROJECT_ID",
    "ROOM_ID",
    "CONNECT_URL",
    "AGENT_HARNESS",
];

/// The Node bridge's sessions with their session keys, newest first.
pub struct NodeBridgeSessions(Vec<(String, NodeBridgeSessionRecord)>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeBridgeSessionRecord {
    acp_session_id: String,
    #[serde(default)]
    updated_at: Value,
    adapter: Option<String>,
    cwd: Option<String>,
}

impl NodeBridgeSessions {
    /// Reads `sessions_file`, which need not exist. Blocks on file I/O.
    pub fn read_from_file(sessions_file: &Path) -> Result<Self> {
        let text = files::read_optional_text_file(sessions_file)?;
        let entries: BTreeMap<String, Value> =
            serde_json::from_str(text.as_deref().unwrap_or("{}"))
                .context(format_args!("{} is damaged", sessions_file.display()))
                .map_err(|error: Error| {
                    error.with_kind(ErrorCategory::Usage).with_hint(
                        "Repair the file, or remove the file to start with new sessions.",
                    )
                })?;
        let mut sessions: Vec<(_, NodeBridgeSessionRecord)> = entries
            .into_iter()
            .filter_map(|(key, entry)| Some((key, serde_json::from_value(entry).ok()?)))
            .collect();
        sessions.sort_by_key(|(_, session)| {
            std::cmp::Reverse((session.updated_at.as_i64(), session.updated_at.to_string()))
        });
        Ok(Self(sessions))
    }

    /// Returns the `adapter` and `workspace` settings that the sessions imply, by key.
    pub fn infer_settings_from_sessions(&self) -> impl Iterator<Item = (&'static str, String)> {
        let adapter = self
            .0
            .iter()
            .find_map(|(_, session)| session.adapter.clone())
            .filter(|name| name.parse::<AdapterKind>().is_ok());
        let workspace = self.0.iter().find_map(|(_, session)| {
            let rooms = Path::new(session.cwd.as_ref()?)
                .parent()
                .filter(|rooms| rooms.is_absolute() && rooms.ends_with("rooms"))?;
            Some(rooms.parent()?.display().to_string())
        });
        adapter
            .map(|name| ("adapter", name))
            .into_iter()
            .chain(workspace.map(|path| ("workspace", path)))
    }

    /// Stores the sessions for `agent`, and removes the credentials in `workspace`. Blocks on file
    /// I/O.
    pub fn import_sessions_and_remove_credentials(
        self,
        agent: &AgentId,
        adapter: AdapterKind,
        workspace: &AgentWorkspace,
        journal: &Journal,
    ) -> Result<()> {
        // Goose's session ids restart each day, so in a room's own state an imported id would
        // identify a different conversation.
        for (key, session) in self.0.into_iter().filter(|_| adapter != AdapterKind::Goose) {
            let resolve = |path: String| {
                paths::resolve_path_symlinks(Path::new(&path))
                    .display()
                    .to_string()
            };
            let stored_session = StoredSession {
                acp_id: session.acp_session_id,
                adapter: session.adapter,
                directory: session.cwd.map(resolve),
                prompted: true,
                ..StoredSession::default()
            };
            journal.store_session(agent, &key, stored_session);
        }
        NoFollowDirectory::open_or_create(workspace.root())
            .and_then(|root| remove_node_bridge_credentials(&root))
            .context(format_args!(
                "Cannot migrate {}",
                workspace.root().display()
            ))?;
        visit_room_directories(workspace, remove_node_bridge_credentials)
    }
}

/// Removes the model credentials in `directory`, and the bot token and other variables that the
/// Node bridge wrote to `.env`.
fn remove_node_bridge_credentials(directory: &NoFollowDirectory) -> io::Result<()> {
    prepare::remove_credential_files(directory)?;
    let text = directory.read_small_text_file(".env");
    let Some(text) = text.filter(|text| text.contains("PRIVOS_BOT_KEY=")) else {
        return Ok(());
    };
    let is_bridge_variable = |line: &str| {
        let assignment = line.trim_start().trim_start_matches("export ");
        let name = assignment.split('=').next();
        name.and_then(|name| name.strip_prefix("PRIVOS_"))
            .is_some_and(|name| BRIDGE_VARIABLES.contains(&name))
    };
    let remaining: String = text
        .split_inclusive('\n')
        .filter(|line| !is_bridge_variable(line))
        .collect();
    if remaining.trim().is_empty() {
        directory.remove_file_or_directory_tree(".env")
    } else {
        directory.write_file(".env", remaining)
    }
}
