//! The enumerated values that flags, the settings file and the API share.

use std::str::FromStr;

use strum::VariantNames;

use crate::{Error, Result};

macro_rules! string_enums {
    ($($(#[$meta:meta])* $name:ident { $($body:tt)* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::EnumString, strum::VariantNames, strum::VariantArray)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        $(#[$meta])*
        pub enum $name { $($body)* }

        /// Allows comparison with fields of API messages, which store these values as strings.
        impl PartialEq<$name> for String {
            fn eq(&self, variant: &$name) -> bool {
                self.parse() == Ok(*variant)
            }
        }
    )*};
}

string_enums! {
    /// The upper limit on the permissions of every agent on this machine, strictest first.
    #[derive(Default)]
    MachinePolicy { #[default] DeterministicOnly, AgentPropose, AgentApply }

    /// Which tools an agent may use, strictest first.
    #[derive(Default)]
    PermissionMode { Deny, Safe, Ask, #[default] Auto }

    /// The requested sandbox backend.
    #[derive(Default)]
    IsolationMode { #[default] Auto, Wrap, Container, Prompt, None }

    /// The network destinations that a room may connect to, narrowest first.
    #[derive(Default)]
    NetworkAccess { Listed, #[default] Public, Host }

    /// Which of the hub's rooms a room may act on, narrowest first.
    HubAccess { Room, All }

    /// The unit that gets a directory, a process and a branch.
    ScopeMode { Room, Thread }

    /// The API of the service that hosts a repository. Forgejo has Gitea's API.
    ForgeKind { Github, Gitlab, Gitea }

    /// Whether the real credentials stay in the gateway or are passed to the room.
    #[derive(Default)]
    CredentialMode { #[default] Gateway, Direct }

    #[derive(Default)]
    AdapterKind { #[default] Claude, Codex, Gemini, Cursor, Goose, Opencode, Custom }

    /// A privilege that a task's action may need in addition to file and origin access.
    TaskCapability { Elevation, Login, Restart, Reboot }

    HubConnectionStatus { Local, Stopped, Connecting, Connected, Retrying, Ended, Broken }

    /// An idle room occupies a pool slot. An asleep room has only a directory.
    RoomState { Running, Idle, Asleep }

    TurnStatus { Running, Completed, Failed, Cancelled, Interrupted }

    UsageGrouping { Sender, Room, Day }

    EventKind {
        Turn, Steer, Cancel, Text, Tool, Decision, Proposal, Call, Push, Refused, Stopped, Done,
        Link, Missed, Notice, Setup
    }

    ChatEventKind { Text, Tool, Activity, Done }

    ProposalKind { Tool, Task, Push }

    RunOutcome { Running, Converged, HumanActionRequired, Failed, Interrupted }

    /// The state of a task after the most recent run.
    TaskResult { Fine, Repaired, Waiting, Failed, Undone, Running }

    /// In order: the proof; an action from the task file; a service log read; a harness request;
    /// the agent's file reads, edits and commands; and the rollback of the agent's changes.
    StepKind { Verify, Deterministic, Log, Harness, Look, Edit, Agent, Undo }

    NoteLevel { Info, Warning, Danger }

    /// Only `Fail` means that a required component does not work.
    CheckResult { Ok, Warn, Fail }
}

impl IsolationMode {
    /// A higher value means stronger isolation.
    pub fn get_isolation_strength(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Prompt => 1,
            Self::Auto | Self::Wrap | Self::Container => 2,
        }
    }
}

/// The adapters whose CLI can be the task harness.
pub const HARNESS_KINDS: [&str; 3] = ["claude", "codex", "gemini"];

/// Parses `value` as a variant of `T`. The error names `type_description` and lists the variants.
pub fn parse_enum_variant<T: FromStr + VariantNames>(
    type_description: &str,
    value: &str,
) -> Result<T> {
    value.parse().map_err(|_| {
        Error::invalid_usage(format!("`{value}` is not a known {type_description}"))
            .with_hint(format!("Use one of: {}.", T::VARIANTS.join(", ")))
    })
}
