//! Checks that the upstream has the LFS object of each pointer that a push adds.
//!
//! Only the `pre-push` hook uploads LFS objects, and a room can skip or replace that hook.

use std::{
    collections::HashSet,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use harness_proto::{Error, Result};

use super::{GitMirror, lfs::LfsObjectPointer};

/// Git LFS does not treat a blob of this size or more as a pointer.
const MAX_POINTER_BYTES: usize = 1024;
const MAX_REMEMBERED_UPLOAD_COUNT: usize = 100_000;
/// Keeps the output of one `git cat-file` under the limit of a command.
const BLOBS_PER_COMMAND: usize = 10_000;

/// The objects that a room's process has uploaded. Any other object is verified by a download.
#[derive(Clone, Default)]
pub(super) struct LfsUploads(Arc<Mutex<HashSet<LfsObjectPointer>>>);

impl LfsUploads {
    pub fn record_upload(&self, object: LfsObjectPointer) {
        let mut objects = self.lock_objects();
        if objects.len() < MAX_REMEMBERED_UPLOAD_COUNT {
            objects.insert(object);
        }
    }

    fn lock_objects(&self) -> MutexGuard<'_, HashSet<LfsObjectPointer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl GitMirror {
    /// Fails if the upstream lacks the object of a pointer in `revisions`, which are input lines of
    /// `git rev-list` in `repository`.
    pub(super) async fn check_lfs_pointers(
        &self,
        repository: &Path,
        revisions: Vec<String>,
        uploads: &LfsUploads,
    ) -> Result<()> {
        for object in self.list_lfs_pointers(repository, revisions).await? {
            if uploads.lock_objects().contains(&object) {
                continue;
            }
            if let Err(error) = self.download_lfs_object(&object).await {
                return Err(Error::invalid_usage(format!(
                    "the upstream lacks an LFS object of this push; run `git lfs push origin \
                     BRANCH`, then push again ({})",
                    error.message
                )));
            }
        }
        Ok(())
    }

    async fn list_lfs_pointers(
        &self,
        repository: &Path,
        revisions: Vec<String>,
    ) -> Result<HashSet<LfsObjectPointer>> {
        let run_git = |arguments: &[&str], lines: &[String]| {
            let command = self.git.build_git_command(repository, arguments);
            command.with_stdin_lines(lines).run_for_stdout()
        };
        let arguments = ["rev-list", "--objects", "--no-object-names", "--stdin"];
        let listing = run_git(&arguments, &revisions).await?;
        let object_ids: Vec<String> = listing.lines().map(Into::into).collect();
        let mut objects = HashSet::new();
        for object_ids in object_ids.chunks(BLOBS_PER_COMMAND) {
            let listing = run_git(&["cat-file", "--batch-check"], object_ids).await?;
            let parse_small_blob = |line: &str| {
                let (id, size) = line.split_once(" blob ")?;
                (size.parse::<usize>().ok()? < MAX_POINTER_BYTES).then(|| id.to_owned())
            };
            let blob_ids: Vec<_> = listing.lines().filter_map(parse_small_blob).collect();
            let blobs = run_git(&["cat-file", "--batch=%(objectname)"], &blob_ids).await?;
            // Each blob follows a line with the blob's id, which the blob itself cannot contain.
            let mut rest = blobs.as_str();
            for id in blob_ids.iter().rev() {
                let (previous_blobs, blob) = rest.rsplit_once(id.as_str()).unwrap_or_default();
                objects.extend(parse_pointer(blob));
                rest = previous_blobs;
            }
        }
        Ok(objects)
    }
}

fn parse_pointer(blob: &str) -> Option<LfsObjectPointer> {
    let mut lines = blob.trim().lines();
    lines.next()?.strip_prefix("version http")?;
    let oid = lines
        .find(|line| !line.starts_with("ext-"))?
        .strip_prefix("oid sha256:")?;
    let size = lines.next()?.strip_prefix("size ")?;
    // An empty file has no object.
    LfsObjectPointer::from_url_path(&format!("{oid}/{size}")).filter(|_| size != "0")
}
