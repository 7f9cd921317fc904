//! The lines of the preamble that tell the agent which calls wait for the owner.

use harness_proto::names::PermissionMode;

use crate::rooms::RoomSpec;

pub fn build_approval_notes(spec: &RoomSpec) -> Vec<String> {
    let settings = &spec.settings;
    if settings.permissions != PermissionMode::Ask {
        return Vec::new();
    }
    let mut lines = vec![
        "A command or an edit waits for the owner's approval. Give each a short reason.".to_owned(),
    ];
    if settings.allow_edits {
        lines.push("Edits of ordinary files in the project are exempt.".into());
    }
    if !spec.has_shell() {
        lines.push("You have no shell, so you cannot run tests, commit or push.".into());
    } else if !settings.allow_command.is_empty() {
        let prefixes = settings.allow_command.iter();
        let prefixes: Vec<_> = prefixes.map(|prefix| format!("`{prefix}`")).collect();
        lines.push(format!(
            "Commands that start with these words run with no approval: {}. Send one such command \
             per call, with literal arguments: `&&`, `;`, a pipe, a redirection, `$`, a \
             here-document, an unquoted wildcard or an assignment makes the command wait.",
            prefixes.join(", ")
        ));
    }
    lines
}
