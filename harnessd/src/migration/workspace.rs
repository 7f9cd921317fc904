//! Converts the files that the Node bridge or an earlier release left in a workspace.

use std::{fs, io, path::Path};

use harness_proto::{ErrorContext, Result};
use serde_json::Value;

use crate::{
    util::{files, sha256},
    workspace::{AgentWorkspace, directory::NoFollowDirectory, prepare},
};

/// Exists in the root of a migrated workspace, where no room can write.
const MARKER_FILE: &str = ".migrated";
/// The files in which the Node bridge and 0.1.0 repeated the preamble.
const PREAMBLE_FILES: [&str; 2] = ["CLAUDE.md", "AGENTS.md"];

/// Migrates `workspace`, unless already migrated or missing. Each step is idempotent, so the next
/// call completes a migration that failed. Blocks on file I/O.
pub fn migrate_workspace(workspace: &AgentWorkspace) -> Result<()> {
    let marker_file = workspace.root().join(MARKER_FILE);
    if marker_file.exists() || !workspace.root().exists() {
        return Ok(());
    }
    let mirror_result = super::mirror::migrate_mirrors(workspace);
    migrate_legacy_skill_digests(&workspace.shared_skills_directory())?;
    visit_room_directories(workspace, remove_preamble_files)?;
    mirror_result?;
    files::write_file_durably(&marker_file, "")
}

/// Calls `visit` with the directory of each room. A failure in one room does not skip the others.
pub(super) fn visit_room_directories(
    workspace: &AgentWorkspace,
    visit: impl Fn(&NoFollowDirectory) -> io::Result<()>,
) -> Result<()> {
    let mut result = Ok(());
    for path in workspace
        .list_scopes()
        .iter()
        .map(|room| workspace.room_directory(room))
    {
        if path.is_dir() && !path.is_symlink() {
            let visited =
                NoFollowDirectory::open_or_create(&path).and_then(|directory| visit(&directory));
            result = result.and(visited.context(format_args!("Cannot migrate {}", path.display())));
        }
    }
    result
}

/// Deletes the generated preamble files of `room`, and backs up any that may have been edited.
fn remove_preamble_files(room: &NoFollowDirectory) -> io::Result<()> {
    let written_digests = prepare::read_generated_file_digests(room);
    for name in PREAMBLE_FILES {
        match written_digests.as_ref().map(|digests| digests.get(name)) {
            // harnessd has prepared this room without the file, so the file is the room's own.
            Some(None) => {}
            digest => prepare::remove_or_quarantine_generated_file(room, name, digest.flatten())?,
        }
    }
    Ok(())
}

/// The Node bridge recorded the digest of a `SKILL.md` before expanding `${PRIVOS_SKILL_DIR}`.
/// Replaces each such digest with that of the installed file, which would otherwise count as
/// edited.
pub fn migrate_legacy_skill_digests(shared_directory: &Path) -> Result<()> {
    let manifest_file = shared_directory.join(".skills-manifest.json");
    // The skill store treats an unreadable manifest as empty.
    let text = files::read_optional_text_file(&manifest_file)
        .ok()
        .flatten();
    let Some(original) = text.and_then(|text| serde_json::from_str::<Value>(&text).ok()) else {
        return Ok(());
    };
    let mut manifest = original.clone();
    let digests = manifest.get_mut("files").and_then(Value::as_object_mut);
    for (path, digest) in digests.into_iter().flatten() {
        if let Some((skill_name, _)) = path.strip_prefix("skills/").and_then(|p| p.split_once('/'))
            && path.ends_with("/SKILL.md")
            && let Ok(contents) = fs::read(shared_directory.join(path))
        {
            let skill_directory = shared_directory.join("skills").join(skill_name);
            let template = String::from_utf8_lossy(&contents)
                .replace(&*skill_directory.to_string_lossy(), "${PRIVOS_SKILL_DIR}");
            if *digest == sha256::compute_sha256_hex(template) {
                *digest = sha256::compute_sha256_hex(&contents).into();
            }
        }
    }
    if manifest == original {
        return Ok(());
    }
    files::write_file_durably(&manifest_file, format!("{manifest:#}"))
}
