//! Snapshots of a mirror, from which clones borrow objects.
//!
//! A snapshot is immutable and consists of hard links to the mirror's packs. The mirror can
//! therefore delete the objects that the upstream has dropped, and existing clones stay intact.

use std::path::PathBuf;

use harness_proto::{ErrorContext, Result};

use super::{
    GitMirror,
    store::{self, RepositoryRefsAndObjects},
};
use crate::util::{files, sha256};

impl GitMirror {
    /// Returns a bare repository beside the mirror that has only the objects reachable from the
    /// mirror's refs. Rooms that are created from the same refs share one snapshot.
    pub async fn create_mirror_snapshot(&self) -> Result<PathBuf> {
        let mirror = self.clone();
        // A separate task holds the write permit until completion, even if the turn is cancelled.
        let task = tokio::spawn(async move {
            let _write_permit = mirror.acquire_mirror_write_lock().await?;
            mirror.repack_unless_pruned().await?;
            files::run_blocking(move || mirror.create_hard_linked_mirror_snapshot()).await
        });
        task.await
            .context("The snapshot task stopped")?
            .map_err(|error| error.with_context("Cannot create a snapshot of the mirror"))
    }

    fn create_hard_linked_mirror_snapshot(&self) -> Result<PathBuf> {
        let mut contents = RepositoryRefsAndObjects::read(&self.directory)?;
        for name in self.list_hidden_alias_refs(&contents.metadata) {
            contents.ref_state.refs.remove(&name);
        }
        let mut identity = contents
            .ref_state
            .render_git_ref_files()
            .map(|(_, text)| text)
            .concat();
        identity.extend(
            contents
                .object_files
                .iter()
                .map(|name| name.to_string_lossy()),
        );
        let extension = format!("{}.snapshot", sha256::compute_short_sha256_hex(identity));
        let snapshot = self.directory.with_extension(extension);
        if !snapshot.exists() {
            store::create_directory_atomically(&self.staging_directory, &snapshot, |directory| {
                store::create_bare_repository(directory, &contents.ref_state)?;
                let (source, destination) =
                    (self.directory.join("objects"), directory.join("objects"));
                store::hard_link_or_copy_files(&source, &destination, &contents.object_files)
            })?;
        }
        Ok(snapshot)
    }
}
