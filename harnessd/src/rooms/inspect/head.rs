//! Reads which branch a scope's clone has checked out, without running Git.

use harness_proto::text;

use crate::{
    rooms::RoomSpec,
    secrets,
    workspace::{directory::NoFollowDirectory, threads::CheckoutStage},
};

const MAX_BRANCH_CHARACTERS: usize = 255;
const SHORT_COMMIT_LENGTH: usize = 10;

/// Returns the branch that is checked out, or else the branch that the clone will start on. Returns
/// `None` if the room has no repository. Blocks on file I/O.
pub fn describe_checked_out_branch(spec: &RoomSpec) -> Option<String> {
    spec.settings.repo.as_ref()?;
    let (workspace, scope) = (&spec.workspace, spec.get_scope());
    let read_head = || {
        let clone = workspace.read_clone_record(&scope).ok()?.current?;
        let stage = workspace
            .get_thread_record(&scope)
            .map(|record| record.stage);
        if stage.unwrap_or_default() != CheckoutStage::InUse {
            return None;
        }
        let rooms = NoFollowDirectory::open_or_create(&workspace.resolve_rooms_directory()).ok()?;
        let name = workspace.get_directory_name(&scope);
        let git_directory =
            rooms.open_subdirectory(&format!("{name}/{}/.git", clone.directory_name));
        Some(git_directory.and_then(|directory| directory.read_small_text_file("HEAD")))
    };
    Some(match read_head() {
        Some(head) => describe_head_file(&head.unwrap_or_default()),
        None => spec.get_branch_name(),
    })
}

/// The room can write any text to `HEAD`.
fn describe_head_file(head: &str) -> String {
    let head = head.trim();
    let is_commit = head.len() >= 40 && head.bytes().all(|byte| byte.is_ascii_hexdigit());
    match head.strip_prefix("ref: refs/heads/") {
        // In a repository with the reftable format, `HEAD` names the branch `.invalid`.
        Some(branch) if !branch.starts_with('.') && !branch.contains(char::is_whitespace) => {
            text::escape_to_single_line(&secrets::redact_and_truncate(
                branch,
                MAX_BRANCH_CHARACTERS,
            ))
        }
        None if is_commit => format!("none (detached at {})", &head[..SHORT_COMMIT_LENGTH]),
        _ => "unknown".into(),
    }
}
