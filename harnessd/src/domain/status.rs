//! The status types that commands return for agents, rooms and the host.

use std::path::PathBuf;

use harness_proto::{
    Error,
    names::{
        AdapterKind, CheckResult, HubConnectionStatus, NetworkAccess, NoteLevel, PermissionMode,
        RoomState,
    },
};
use jiff::Timestamp;
use url::Url;

use super::{
    ids::{AgentId, TurnId},
    pull_request::TrackedPullRequest,
    scope::ScopeId,
};

/// The response to a command that changes state.
pub struct CommandConfirmation {
    /// A one-sentence summary of the change.
    pub message: String,
    pub notices: Vec<SettingsNotice>,
}

/// A notice to the owner about the effective settings.
#[derive(Clone, PartialEq)]
pub struct SettingsNotice {
    pub level: NoteLevel,
    pub text: String,
}

pub struct AgentStatus {
    pub id: AgentId,
    pub name: Option<String>,
    pub hub: Option<Url>,
    pub connection_state: HubConnectionStatus,
    pub since: Timestamp,
    /// The reason that the agent is not connected to the hub.
    pub reason: Option<Error>,
    pub adapter: AdapterKind,
    /// `None` for the adapter's default command.
    pub command: Option<Vec<String>>,
    /// Whether the built-in engine or the adapter runs, and why. `None` if there is no such engine.
    pub engine: Option<String>,
    /// The isolation name reported to the hub. `None` until the self-test has passed.
    pub isolation: Option<&'static str>,
    pub permissions: PermissionMode,
    pub network: NetworkAccess,
    /// `None` for an agent with no hub.
    pub respond_to: Option<String>,
    pub skills_version: Option<String>,
    pub rooms: Vec<RoomStatus>,
    pub notices: Vec<SettingsNotice>,
    /// For a stopped agent, whether the hub responds to HTTP.
    pub is_hub_reachable: Option<bool>,
    /// The number of tool calls that await the owner's approval.
    pub pending_proposal_count: usize,
    pub conditions: Vec<super::condition::Condition>,
    pub repositories: Vec<RepositoryStatus>,
}

pub struct RepositoryStatus {
    /// `None` for the agent's setting.
    pub room: Option<super::ids::RoomId>,
    /// Without credentials.
    pub url: String,
    pub base: Option<String>,
    pub can_push: bool,
}

/// Each value is TOML, and `None` means the default.
pub struct SettingChange {
    pub key: String,
    pub old_value: Option<String>,
    pub new_value: Option<String>,
}

#[derive(Clone)]
pub struct RoomStatus {
    pub agent: AgentId,
    pub id: ScopeId,
    /// The branch on which the checkout starts. `None` if the room has no repository.
    pub branch: Option<String>,
    /// The hub's `threadId`.
    pub thread_id: Option<String>,
    /// The start of a thread's first message.
    pub first_message: String,
    pub pull_request: Option<TrackedPullRequest>,
    pub state: RoomState,
    pub running_turn: Option<TurnId>,
    pub queued_count: usize,
    pub permissions: PermissionMode,
    pub usage: Option<RoomResourceUsage>,
    /// Set only in a listing of all rooms, which reads the disk.
    pub on_disk: Option<RoomDirectorySummary>,
}

#[derive(Clone)]
pub struct RoomDirectorySummary {
    pub directory: PathBuf,
    pub size_bytes: u64,
    pub last_turn_ms: Option<i64>,
}

#[derive(Clone, Copy)]
pub struct RoomResourceUsage {
    pub memory_bytes: u64,
    /// As a percentage of one core.
    pub cpu_percent: u32,
    pub written_bytes: u64,
}

pub struct DoctorCheckResult {
    /// `None` for a check of the host.
    pub agent: Option<AgentId>,
    pub name: String,
    pub result: CheckResult,
    pub detail: String,
    pub hint: Option<String>,
    /// A command that applies the fix. Empty if there is none.
    pub fix_command: Vec<String>,
    pub probes: Vec<IsolationProbeResult>,
}

/// The result of one probe of the isolation self-test.
pub struct IsolationProbeResult {
    pub name: String,
    pub passed: bool,
}

impl DoctorCheckResult {
    pub fn ok(name: &str, detail: impl Into<String>) -> Self {
        Self {
            agent: None,
            name: name.into(),
            result: CheckResult::Ok,
            detail: detail.into(),
            hint: None,
            fix_command: Vec::new(),
            probes: Vec::new(),
        }
    }

    pub fn warn(name: &str, error: &Error) -> Self {
        Self {
            result: CheckResult::Warn,
            hint: error.hint.clone(),
            ..Self::ok(
                name,
                crate::secrets::redact_all_live_secrets(&error.message),
            )
        }
    }

    pub fn fail(name: &str, error: &Error) -> Self {
        Self {
            result: CheckResult::Fail,
            ..Self::warn(name, error)
        }
    }

    /// Converts `result` to a check. `detail` is used only on success.
    pub fn from_result(name: &str, result: Result<(), Error>, detail: impl Into<String>) -> Self {
        result.map_or_else(
            |error| Self::fail(name, &error),
            |()| Self::ok(name, detail),
        )
    }
}

impl CommandConfirmation {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            notices: Vec::new(),
        }
    }
}

impl SettingsNotice {
    pub fn info(text: impl Into<String>) -> Self {
        Self {
            level: NoteLevel::Info,
            text: text.into(),
        }
    }

    pub fn warning(text: impl Into<String>) -> Self {
        Self {
            level: NoteLevel::Warning,
            text: text.into(),
        }
    }

    pub fn danger(text: impl Into<String>) -> Self {
        Self {
            level: NoteLevel::Danger,
            text: text.into(),
        }
    }
}
