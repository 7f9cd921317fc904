//! Converts the mirrors of 0.2.0. Clones of that release borrow objects directly from the old
//! mirror, so the old mirror stays at the same path and serves as a snapshot.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use harness_proto::Result;

use crate::{git, util::files, workspace::AgentWorkspace};

/// Creates `DIGEST.v2.git` from each `DIGEST.git`. A failure does not skip the other mirrors.
pub(super) fn migrate_mirrors(workspace: &AgentWorkspace) -> Result<()> {
    let mut result = Ok(());
    for legacy in list_directory_entries(&workspace.mirrors_directory()) {
        let name = legacy.file_name().unwrap_or_default().to_string_lossy();
        let mirror = legacy.with_extension("v2.git");
        if matches!(name.split_once('.'), Some((_, "git"))) && !mirror.exists() {
            result = result.and(migrate_mirror(&legacy, &mirror, workspace));
        }
    }
    result
}

fn migrate_mirror(legacy: &Path, mirror: &Path, workspace: &AgentWorkspace) -> Result<()> {
    let is_partial_pack = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"tmp_")
    };
    list_directory_entries(&legacy.join("objects/pack"))
        .filter(is_partial_pack)
        .try_for_each(|path| files::remove_path_recursively(&path))?;
    let loose_refs = read_loose_refs(legacy);
    git::create_mirror_from_repository(legacy, loose_refs, mirror, &workspace.staging_directory())
}

/// Returns object ids by full ref name. Omits lock files and symbolic refs.
fn read_loose_refs(repository: &Path) -> BTreeMap<String, String> {
    let read_ref = |entry: walkdir::DirEntry| {
        let name = entry.path().strip_prefix(repository).ok()?.to_str()?;
        let id = fs::read_to_string(entry.path()).ok()?.trim().to_owned();
        let is_object_id = id.len() == 40 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_object_id && !name.ends_with(".lock")).then(|| (name.into(), id))
    };
    let entries = walkdir::WalkDir::new(repository.join("refs")).into_iter();
    entries.flatten().filter_map(read_ref).collect()
}

fn list_directory_entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    Vec::from_iter(entries.map(|entry| entry.path())).into_iter()
}
