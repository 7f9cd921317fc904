//! The headings of the settings' flags in `--help`, and the explanation of each enumerated value.

pub const POLICY_HEADING: &str = "Permissions and approvals";

/// Each heading with the flags under the heading, in display order.
const FLAG_GROUPS: [(&str, &[&str]); 7] = [
    (
        "Coding agent",
        &[
            "adapter",
            "command",
            "model",
            "effort",
            "instructions",
            "model-url",
            "allow-model-field",
            "state-dir",
            "no-skills",
            "verbose",
        ],
    ),
    (
        POLICY_HEADING,
        &[
            "permissions",
            "allow-command",
            "allow-edits",
            "adapter-asks",
            "owner",
            "block-sender",
        ],
    ),
    (
        "Repository",
        &[
            "repo",
            "base",
            "scope",
            "setup",
            "push",
            "branch-prefix",
            "push-branch",
            "protect",
            "thread-days",
        ],
    ),
    (
        "Pull requests",
        &["forge", "forge-url", "follow-up", "forge-poll"],
    ),
    (
        "Sandbox and network",
        &[
            "isolation",
            "container-image",
            "workspace",
            "mount",
            "network",
            "allow-host",
            "extra-host",
            "public-host",
            "credentials",
        ],
    ),
    (
        "Limits",
        &[
            "daily-tokens",
            "sender-daily-tokens",
            "max-rooms",
            "keep-warm",
            "room-memory",
            "idle-timeout",
        ],
    ),
    ("Hub", &["name", "hub-access", "insecure"]),
];

/// A flag, a value of the flag, and the meaning of the value.
#[rustfmt::skip]
const VALUE_HELP: &[(&str, &str, &str)] = &[
    ("policy", "deterministic-only", "No agent may start"),
    ("policy", "agent-propose", "Each change waits for your approval"),
    ("policy", "agent-apply", "Agents run unattended, with their own permissions"),
    ("permissions", "deny", "No tools; the agent only writes text"),
    ("permissions", "safe", "Only tools that read, search or fetch"),
    ("permissions", "ask", "As safe, and any other call waits for approval"),
    ("permissions", "auto", "Every tool, with no approval"),
    ("adapter", "claude", "Claude Code"),
    ("adapter", "codex", "OpenAI Codex"),
    ("adapter", "gemini", "Gemini CLI"),
    ("adapter", "cursor", "Cursor's agent; all rooms share your login"),
    ("adapter", "goose", "Goose"),
    ("adapter", "opencode", "OpenCode"),
    ("adapter", "custom", "Any ACP agent, started with --command"),
    ("scope", "room", "All threads of a room share one directory and branch"),
    ("scope", "thread", "Each thread has its own directory and branch"),
    ("forge", "github", "GitHub or GitHub Enterprise"),
    ("forge", "gitlab", "GitLab"),
    ("forge", "gitea", "Gitea or Forgejo"),
    ("isolation", "auto", "The first of wrap and container that works"),
    ("isolation", "wrap", "bubblewrap on Linux, Seatbelt on macOS"),
    ("isolation", "container", "Podman or Docker"),
    ("isolation", "prompt", "Only the agent's own sandbox and instructions"),
    ("isolation", "none", "No sandbox; commands run as you"),
    ("network", "listed", "Only the hub, the model and each --allow-host"),
    ("network", "public", "Also the public internet, but no private address"),
    ("network", "host", "Everything that this machine can reach"),
    ("credentials", "gateway", "Rooms get proxy tokens, and harnessd adds the real keys"),
    ("credentials", "direct", "Rooms get the real bot token and model key"),
    ("hub-access", "room", "Only the room that the turn came from"),
    ("hub-access", "all", "Every room that the bot can access"),
];

/// Returns the heading of `flag`, and a number by which flags are sorted.
pub fn find_flag_heading(flag: &str) -> Option<(usize, &'static str)> {
    let flags = FLAG_GROUPS
        .iter()
        .flat_map(|(heading, flags)| flags.iter().map(move |flag| (*flag, *heading)));
    flags
        .enumerate()
        .find_map(|(index, (name, heading))| (name == flag).then_some((index, heading)))
}

pub fn find_value_help(flag: &str, value: &str) -> Option<&'static str> {
    VALUE_HELP
        .iter()
        .find_map(|entry| ((entry.0, entry.1) == (flag, value)).then_some(entry.2))
}

#[cfg(test)]
mod tests {
    use harness_proto::settings::{SETTINGS, ValueFormat};

    use super::*;

    #[test]
    fn setting_with_a_flag_has_a_heading_and_help_for_each_value() {
        for setting in SETTINGS {
            let (key, Some(flag)) = (setting.key(), setting.flag) else {
                continue;
            };
            assert!(find_flag_heading(&key).is_some(), "--{key} has no heading");
            if let ValueFormat::OneOf(values) = flag.value_format {
                for value in values {
                    assert!(find_value_help(&key, value).is_some(), "--{key} {value}");
                }
            }
        }
    }
}
