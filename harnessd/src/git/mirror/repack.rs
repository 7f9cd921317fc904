//! Deletes a mirror's unreachable objects, and merges small packs.
//!
//! Snapshots hard-link the mirror's packs, so each rewritten pack costs a second copy. A large pack
//! is therefore rewritten only if the pack contains an unreachable object.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use harness_proto::{ErrorContext, Result};

use super::{
    GitMirror,
    store::{
        self, GitObjectFilePaths, GitRefsSnapshot, MirrorMetadata, RepositoryRefsAndObjects,
        format_branch_ref,
    },
};
use crate::{
    git::command::TRANSFER_TIMEOUT,
    util::{
        files::{self, TempDirectory},
        sha256,
    },
};

const MAX_REUSED_PACK_COUNT: usize = 16;
const MIN_REUSED_PACK_BYTES: u64 = 64 << 10;
/// The refs other than `HEAD` are spread over this many packs, so that the deletion of one branch
/// invalidates only one pack.
const REF_GROUP_COUNT: u8 = 8;

impl GitMirror {
    /// Deletes the objects that no ref reaches, so that no room can fetch one by id.
    pub(in crate::git) async fn prune_objects(&self) -> Result<()> {
        let mirror = self.clone();
        // A separate task holds the write permit until completion, even if the turn is cancelled.
        let task = tokio::spawn(async move {
            let _write_permit = mirror.acquire_mirror_write_lock().await?;
            mirror.repack_unless_pruned().await
        });
        task.await.context("The repack task stopped")?
    }

    /// Requires the write permit.
    pub(super) async fn repack_unless_pruned(&self) -> Result<()> {
        if !self.exists().await
            || self
                .read_mirror_refs_and_objects()
                .await?
                .metadata
                .is_pruned
        {
            return Ok(());
        }
        self.repack().await
    }

    /// Replaces the mirror's object files with packs of the reachable objects. Requires the write
    /// permit.
    pub(super) async fn repack(&self) -> Result<()> {
        let old = self.read_mirror_refs_and_objects().await?;
        let repository = self
            .create_temporary_repository(old.ref_state.clone())
            .await?;
        let mut object_files = self.find_reusable_packs(&old.object_files).await?;
        self.link_object_files(repository.path(), &object_files)
            .await?;
        for revisions in group_revisions(&old.ref_state) {
            object_files = self
                .pack_revisions(repository.path(), revisions, &object_files)
                .await?;
        }
        let new = RepositoryRefsAndObjects {
            ref_state: old.ref_state.clone(),
            object_files,
            metadata: MirrorMetadata {
                aliases: old.metadata.aliases.clone(),
                is_pruned: true,
            },
        };
        let mirror = self.directory.clone();
        files::run_blocking(move || {
            store::update_mirror_refs_and_objects(&mirror, repository.path(), &old, &new)
        })
        .await
    }

    /// Returns the files of the largest packs that contain only reachable objects.
    async fn find_reusable_packs(
        &self,
        object_files: &GitObjectFilePaths,
    ) -> Result<GitObjectFilePaths> {
        let mut reusable_files = GitObjectFilePaths::new();
        let Ok(unreachable_ids) = self.list_unreachable_objects().await else {
            return Ok(reusable_files);
        };
        let (objects, names) = (self.directory.join("objects"), object_files.clone());
        for pack in files::run_blocking(move || list_largest_packs(&objects, &names)).await? {
            let is_pack_file = |name: &&PathBuf| name.file_stem() == pack.file_stem();
            let pack_files = object_files.iter().filter(is_pack_file).cloned().collect();
            if !self.contains_any(&pack_files, &unreachable_ids).await? {
                reusable_files.extend(pack_files);
            }
        }
        Ok(reusable_files)
    }

    async fn list_unreachable_objects(&self) -> Result<Vec<String>> {
        let arguments = [
            "fsck",
            "--connectivity-only",
            "--unreachable",
            "--no-reflogs",
            "--no-progress",
        ];
        let command = self.git.build_git_command(&self.directory, &arguments);
        let listing = command.run_for_stdout().await?;
        // The words before the id depend on the locale.
        let words = listing.split(|character: char| !character.is_ascii_hexdigit());
        Ok(words.filter(|id| id.len() == 40).map(Into::into).collect())
    }

    /// Whether the pack that consists of `pack_files` contains one of `object_ids`.
    async fn contains_any(
        &self,
        pack_files: &GitObjectFilePaths,
        object_ids: &[String],
    ) -> Result<bool> {
        let staging = self.staging_directory.clone();
        let repository = files::run_blocking(move || {
            let repository = TempDirectory::new_in(&staging, "")?;
            store::create_bare_repository(repository.path(), &GitRefsSnapshot::default())?;
            Ok(repository)
        })
        .await?;
        self.link_object_files(repository.path(), pack_files)
            .await?;
        let listing = self
            .git
            .build_git_command(repository.path(), &["cat-file", "--batch-check"])
            .with_stdin_lines(object_ids)
            .run_for_stdout()
            .await?;
        Ok(!listing.lines().all(|line| line.ends_with(" missing")))
    }

    async fn link_object_files(&self, repository: &Path, names: &GitObjectFilePaths) -> Result<()> {
        let (source, destination) = (self.directory.join("objects"), repository.join("objects"));
        let names = names.clone();
        files::run_blocking(move || store::hard_link_or_copy_files(&source, &destination, &names))
            .await
    }

    /// Packs the objects of `revisions` that are not in `packed_files` into `repository`. Returns
    /// all object files of `repository`, excluding alternates.
    async fn pack_revisions(
        &self,
        repository: &Path,
        revisions: Vec<String>,
        packed_files: &GitObjectFilePaths,
    ) -> Result<GitObjectFilePaths> {
        let keep_options: Vec<_> = list_packs(packed_files)
            .filter_map(|pack| Some(format!("--keep-pack={}", pack.file_name()?.to_str()?)))
            .collect();
        let mut arguments = vec![
            "pack-objects",
            "--quiet",
            "--revs",
            "--non-empty",
            "--delta-base-offset",
        ];
        arguments.extend(keep_options.iter().map(String::as_str));
        arguments.push("objects/pack/pack");
        self.git
            .build_git_command(repository, &arguments)
            .with_stdin_lines(revisions)
            .with_timeout(TRANSFER_TIMEOUT)
            .run_for_stdout()
            .await?;
        let repository = repository.to_owned();
        files::run_blocking(move || store::list_git_object_files(&repository)).await
    }
}

/// Returns the revisions of each new pack: first the history of `HEAD`, then groups of other refs.
fn group_revisions(GitRefsSnapshot { head, refs, .. }: &GitRefsSnapshot) -> Vec<Vec<String>> {
    let head_id = refs.get(&format_branch_ref(head));
    let mut groups: BTreeMap<u8, Vec<String>> = BTreeMap::new();
    for (name, id) in refs.iter().filter(|(_, id)| Some(*id) != head_id) {
        let name_hash = sha256::compute_sha256_hex(name)
            .bytes()
            .fold(0, u8::wrapping_add);
        groups
            .entry(name_hash % REF_GROUP_COUNT)
            .or_insert_with(|| head_id.iter().map(|id| format!("^{id}")).collect())
            .push(id.clone());
    }
    let head_group = head_id.map(|id| vec![id.clone()]);
    head_group.into_iter().chain(groups.into_values()).collect()
}

/// Lists the packs in `object_files` that have an index.
fn list_packs(object_files: &GitObjectFilePaths) -> impl Iterator<Item = &PathBuf> {
    object_files.iter().filter(|name| {
        name.extension()
            .is_some_and(|extension| extension == "pack")
            && object_files.contains(&name.with_extension("idx"))
    })
}

fn list_largest_packs(objects: &Path, object_files: &GitObjectFilePaths) -> Result<Vec<PathBuf>> {
    let mut packs = Vec::new();
    for pack in list_packs(object_files) {
        let metadata = objects.join(pack).metadata();
        let byte_count = metadata.context("Cannot read the mirror's packs")?.len();
        if byte_count >= MIN_REUSED_PACK_BYTES {
            packs.push((byte_count, pack.clone()));
        }
    }
    packs.sort();
    let largest_packs = packs.into_iter().rev().take(MAX_REUSED_PACK_COUNT);
    Ok(largest_packs.map(|(_, pack)| pack).collect())
}
