//! The files of a bare repository that the daemon maintains. Every function blocks.
//!
//! Git never writes to a mirror. Git works in a temporary repository that borrows the mirror's
//! objects, and [`update_mirror_refs_and_objects`] moves the complete result in. A kill or a full disk therefore
//! leaves no lock file and no partial pack in the mirror.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use harness_proto::{ErrorContext, Result};
use serde::{Deserialize, Serialize};

use crate::util::files::{self, TempDirectory};

const METADATA_FILE: &str = "metadata.json";
/// Has an `ID NAME` line for each commit that a branch has moved away from, oldest first.
const FORMER_TIPS_FILE: &str = "former-tips";
const MAX_FORMER_TIP_COUNT: usize = 10_000;
const PUBLISH_ERROR: &str = "Cannot update the mirror";

/// Object ids by full ref name.
pub(in crate::git) type ObjectIdsByRefName = BTreeMap<String, String>;
/// Packs, pack indexes and loose objects, relative to a repository's `objects` directory.
pub(in crate::git) type GitObjectFilePaths = BTreeSet<PathBuf>;

/// The files that determine which objects of a repository are reachable.
#[derive(Clone, Default, PartialEq)]
pub(in crate::git) struct GitRefsSnapshot {
    /// The branch that `HEAD` names, without `refs/heads/`.
    pub head: String,
    pub refs: ObjectIdsByRefName,
    /// The text of the `shallow` file. Empty if the history is complete.
    pub shallow: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::git) struct MirrorMetadata {
    /// Former default branches that the upstream no longer has. Each follows the current one.
    pub aliases: BTreeSet<String>,
    /// Whether every object is known to be reachable from a ref.
    pub is_pruned: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(in crate::git) struct RepositoryRefsAndObjects {
    pub ref_state: GitRefsSnapshot,
    pub object_files: GitObjectFilePaths,
    pub metadata: MirrorMetadata,
}

pub(in crate::git) fn format_branch_ref(branch: &str) -> String {
    format!("refs/heads/{branch}")
}

/// Parses `ID NAME` lines, as in `packed-refs` and the output of `for-each-ref` and `ls-remote`.
pub(in crate::git) fn parse_refs(listing: &str) -> ObjectIdsByRefName {
    listing
        .lines()
        .filter_map(|line| line.split_once([' ', '\t']))
        .filter(|(_, name)| name.starts_with("refs/"))
        .map(|(id, name)| (name.into(), id.into()))
        .collect()
}

impl GitRefsSnapshot {
    pub fn read(repository: &Path) -> Result<Self> {
        let head = read_file_or_empty(&repository.join("HEAD"))?;
        Ok(Self {
            head: head.trim().trim_start_matches("ref: refs/heads/").into(),
            refs: parse_refs(&read_file_or_empty(&repository.join("packed-refs"))?),
            shallow: read_file_or_empty(&repository.join("shallow"))?,
        })
    }

    /// The name and text of each file, in an order that is safe for replacing one file at a time.
    pub fn render_git_ref_files(&self) -> [(&'static str, String); 3] {
        // Git requires a branch name, even in a repository that has no branch yet.
        let head = Some(self.head.as_str()).filter(|head| !head.is_empty());
        let lines = self.refs.iter().map(|(name, id)| format!("{id} {name}\n"));
        [
            ("shallow", self.shallow.clone()),
            ("packed-refs", lines.collect()),
            (
                "HEAD",
                format!("ref: refs/heads/{}\n", head.unwrap_or("none")),
            ),
        ]
    }
}

impl MirrorMetadata {
    /// A missing or damaged file gives the default, under which the mirror is pruned before use.
    pub fn read(mirror: &Path) -> Result<Self> {
        let text = read_file_or_empty(&mirror.join(METADATA_FILE))?;
        Ok(serde_json::from_str(&text).unwrap_or_default())
    }

    fn write(&self, mirror: &Path) -> Result<()> {
        let json = serde_json::to_string(self).context(PUBLISH_ERROR)?;
        write_or_delete_if_empty(&mirror.join(METADATA_FILE), &json)
    }
}

impl RepositoryRefsAndObjects {
    /// Empty if `repository` does not exist.
    pub fn read(repository: &Path) -> Result<Self> {
        Ok(Self {
            object_files: list_git_object_files(repository)?,
            ref_state: GitRefsSnapshot::read(repository)?,
            metadata: MirrorMetadata::read(repository)?,
        })
    }
}

/// Creates a bare repository, with none of the hooks that the owner's template might add.
pub(in crate::git) fn create_bare_repository(
    directory: &Path,
    ref_state: &GitRefsSnapshot,
) -> Result<()> {
    for subdirectory in ["refs", "objects/info", "objects/pack"] {
        files::create_private_directory(&directory.join(subdirectory))?;
    }
    // `lfs.storage` overrides the owner's global value. Set in the environment, the override would
    // also apply to a local upstream.
    let config = "[core]\nbare = true\n[lfs]\nstorage = lfs\n";
    ref_state
        .render_git_ref_files()
        .into_iter()
        .chain([("config", config.into())])
        .filter(|(_, text)| !text.is_empty())
        .try_for_each(|(name, text)| fs::write(directory.join(name), text))
        .context("Cannot create a repository")
}

/// Creates a repository in `staging` that reads the objects of `mirror`, if `mirror` exists.
pub(in crate::git) fn create_temporary_repository(
    staging: &Path,
    mirror: &Path,
    ref_state: &GitRefsSnapshot,
) -> Result<TempDirectory> {
    let repository = TempDirectory::new_in(staging, "")?;
    create_bare_repository(repository.path(), ref_state)?;
    if mirror.exists() {
        fs::write(
            repository.path().join("objects/info/alternates"),
            format!("{}/objects\n", mirror.display()),
        )
        .context("Cannot create a repository")?;
    }
    Ok(repository)
}

/// Builds a directory in `staging` with `populate`, then renames the result to `destination`.
pub(in crate::git) fn create_directory_atomically(
    staging: &Path,
    destination: &Path,
    populate: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let parent = TempDirectory::new_in(staging, "")?;
    let directory = parent.path().join("repository");
    populate(&directory)?;
    destination
        .parent()
        .map_or(Ok(()), files::create_private_directory)?;
    fs::rename(&directory, destination)
        .context(format_args!("Cannot create {}", destination.display()))
}

pub(in crate::git) fn list_git_object_files(repository: &Path) -> Result<GitObjectFilePaths> {
    let objects = repository.join("objects");
    let mut object_files = GitObjectFilePaths::new();
    if !objects.exists() {
        return Ok(object_files);
    }
    for entry in walkdir::WalkDir::new(&objects).min_depth(2).max_depth(2) {
        let entry = entry.context("Cannot list the mirror's objects")?;
        let name = entry.file_name().to_string_lossy();
        let is_object_file = match name.strip_prefix("pack-") {
            Some(rest) => [".pack", ".rev", ".idx"]
                .iter()
                .any(|extension| rest.ends_with(extension)),
            None => name.bytes().all(|byte| byte.is_ascii_hexdigit()),
        };
        if is_object_file {
            object_files.extend(entry.path().strip_prefix(&objects).map(Path::to_owned));
        }
    }
    Ok(object_files)
}

/// Hard-links `names` from `source` into `destination`, or copies where the file system cannot.
pub(in crate::git) fn hard_link_or_copy_files(
    source: &Path,
    destination: &Path,
    names: &GitObjectFilePaths,
) -> Result<()> {
    for name in names {
        let (from, to) = (source.join(name), destination.join(name));
        to.parent()
            .map_or(Ok(()), files::create_private_directory)?;
        fs::hard_link(&from, &to)
            .or_else(|_| reflink_copy::reflink_or_copy(&from, &to).map(drop))
            .context(format_args!("Cannot copy {}", from.display()))?;
    }
    Ok(())
}

/// Changes `mirror` from `old` to `new`, taking the added object files from the repository
/// `source`. After each step, all objects that the refs reach are present.
pub(in crate::git) fn update_mirror_refs_and_objects(
    mirror: &Path,
    source: &Path,
    old: &RepositoryRefsAndObjects,
    new: &RepositoryRefsAndObjects,
) -> Result<()> {
    if old == new {
        return Ok(());
    }
    let interim_metadata = MirrorMetadata {
        aliases: &old.metadata.aliases | &new.metadata.aliases,
        is_pruned: false,
    };
    interim_metadata.write(mirror)?;

    // Git finds a pack through the index file, so indexes are added last and deleted first.
    let is_index = |name: &&PathBuf| name.extension().is_some_and(|extension| extension == "idx");
    let objects = mirror.join("objects");
    let mut added: Vec<_> = new.object_files.difference(&old.object_files).collect();
    added.sort_by_key(is_index);
    for name in &added {
        let destination = objects.join(name);
        destination
            .parent()
            .map_or(Ok(()), files::create_private_directory)?;
        fs::rename(source.join("objects").join(name), destination).context(PUBLISH_ERROR)?;
    }
    if !added.is_empty() {
        fs::File::open(objects.join("pack"))
            .and_then(|directory| directory.sync_all())
            .context(PUBLISH_ERROR)?;
    }
    for (name, text) in new.ref_state.render_git_ref_files() {
        write_or_delete_if_empty(&mirror.join(name), &text)?;
    }
    let mut deleted: Vec<_> = old.object_files.difference(&new.object_files).collect();
    deleted.sort_by_key(|name| !is_index(name));
    for name in deleted {
        files::remove_path_recursively(&objects.join(name))?;
    }
    new.metadata.write(mirror)
}

/// Records the branch tips in `old` that differ in `new`. `rooms diff` reads the record, to tell a
/// commit that was removed from the base from a room's work.
pub(super) fn record_former_tips(
    mirror: &Path,
    old: &ObjectIdsByRefName,
    new: &ObjectIdsByRefName,
) -> Result<()> {
    let path = mirror.join(FORMER_TIPS_FILE);
    let text = read_file_or_empty(&path)?;
    let moved_tips = old
        .iter()
        .filter(|(name, id)| name.starts_with("refs/heads/") && new.get(*name) != Some(*id))
        .map(|(name, id)| format!("{id} {name}\n"));
    let lines = text.split_inclusive('\n').map(String::from);
    let lines: Vec<_> = lines.chain(moved_tips).collect();
    let first_index = lines.len().saturating_sub(MAX_FORMER_TIP_COUNT);
    write_or_delete_if_empty(&path, &lines[first_index..].concat())
}

/// Creates the mirror `directory` with no objects.
pub(in crate::git) fn create_empty_mirror(directory: &Path) -> Result<()> {
    create_bare_repository(directory, &GitRefsSnapshot::default())?;
    files::create_private_directory(&directory.join("refs/heads"))
}

/// Creates `mirror` with the refs, objects and LFS objects of the bare repository `source`, whose
/// files stay. `loose_refs` take precedence over the packed refs of `source`.
pub fn create_mirror_from_repository(
    source: &Path,
    loose_refs: BTreeMap<String, String>,
    mirror: &Path,
    staging: &Path,
) -> Result<()> {
    let mut ref_state = GitRefsSnapshot::read(source)?;
    ref_state.refs.extend(loose_refs);
    let lfs_objects = source.join("lfs/objects");
    let lfs_files: GitObjectFilePaths = walkdir::WalkDir::new(&lfs_objects)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file())
        .filter_map(|entry| Some(entry.path().strip_prefix(&lfs_objects).ok()?.into()))
        .collect();
    create_directory_atomically(staging, mirror, |directory| {
        create_empty_mirror(directory)?;
        hard_link_or_copy_files(&lfs_objects, &directory.join("lfs/objects"), &lfs_files)?;
        let (objects, names) = (source.join("objects"), list_git_object_files(source)?);
        hard_link_or_copy_files(&objects, &directory.join("objects"), &names)?;
        let old = RepositoryRefsAndObjects::read(directory)?;
        let new = RepositoryRefsAndObjects {
            ref_state,
            ..old.clone()
        };
        update_mirror_refs_and_objects(directory, source, &old, &new)
    })
}

/// Deletes the file if `text` is empty.
fn write_or_delete_if_empty(path: &Path, text: &str) -> Result<()> {
    if text.is_empty() {
        files::remove_path_recursively(path)
    } else if read_file_or_empty(path)? == text {
        Ok(())
    } else {
        files::write_file_durably(path, text)
    }
}

/// Empty if the file does not exist.
fn read_file_or_empty(path: &Path) -> Result<String> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        result => result
            .map(|bytes| String::from_utf8_lossy(&bytes).into())
            .context(format_args!("Cannot read {}", path.display())),
    }
}
