//! The spool directory: the private copies of the files that await an upload.

use std::{
    collections::HashSet,
    fs,
    io::{self, Read, Seek},
    path::PathBuf,
    time::Duration,
};

use harness_proto::Result;

use crate::{
    domain::{
        ids::AgentId,
        outbox::{Conversation, OutboxPost, PostContent, PostTarget, SpooledFile},
    },
    secrets::Redactor,
    store::{Journal, QueuedPost},
    util::{disk, files, log},
};

/// The hub's limit for one upload.
pub const MAX_UPLOAD_BYTES: u64 = 50_000_000;
/// The limit for an agent's files that await delivery.
const MAX_PENDING_BYTES: u64 = 2_000_000_000;
/// The limit for an agent's files that await `!files`. The oldest are deleted first.
const MAX_HELD_BYTES: u64 = 1_000_000_000;
/// A younger file with no post may be a copy in progress.
const MIN_ORPHAN_AGE: Duration = Duration::from_secs(600);

/// The reason that a file is not uploaded. The text is shown in a chat, and so names no path.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum SpoolError {
    #[error("larger than 50 MB")]
    TooLarge,
    #[error("contains a secret")]
    ContainsSecret,
    #[error("too many posts await delivery")]
    OutboxFull,
    #[error("the owner's disk is full")]
    DiskFull,
    #[error("could not be copied")]
    CopyFailed,
}

impl From<io::Error> for SpoolError {
    fn from(error: io::Error) -> Self {
        log::warn(format_args!("Cannot copy a file for upload: {error}"));
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => Self::CopyFailed,
        }
    }
}

impl Journal {
    pub fn get_spool_path(&self, file: &SpooledFile) -> PathBuf {
        self.spool_directory.join(&file.spool_name)
    }

    /// Copies `contents` to the spool directory, checks the copy for the secrets of `redactor`, and
    /// enqueues the copy. Blocks.
    pub fn enqueue_upload(
        &self,
        agent: &AgentId,
        target: PostTarget,
        display_name: &str,
        contents: impl Read,
        redactor: &Redactor,
    ) -> Result<(), SpoolError> {
        files::create_private_directory(&self.spool_directory).map_err(io::Error::other)?;
        let mut copy = tempfile::Builder::new()
            .prefix("upload-")
            .tempfile_in(&self.spool_directory)?;
        let size_bytes = io::copy(&mut contents.take(MAX_UPLOAD_BYTES + 1), copy.as_file_mut())?;
        if size_bytes > MAX_UPLOAD_BYTES {
            return Err(SpoolError::TooLarge);
        }
        let (free_bytes, reserved_bytes) =
            disk::read_free_and_reserved_space(&self.spool_directory);
        if free_bytes < reserved_bytes {
            return Err(SpoolError::DiskFull);
        }
        copy.rewind()?;
        if redactor.scan_for_secret(copy.as_file())? {
            return Err(SpoolError::ContainsSecret);
        }
        self.reserve_spool_capacity(agent, &target, size_bytes)?;
        let file = SpooledFile {
            spool_name: copy
                .path()
                .file_name()
                .unwrap_or_default()
                .display()
                .to_string(),
            display_name: display_name.into(),
            size_bytes,
        };
        self.enqueue_post(agent, OutboxPost::new(target, PostContent::File(file)))
            .map_err(|_| SpoolError::OutboxFull)?;
        copy.disable_cleanup(true);
        Ok(())
    }

    fn reserve_spool_capacity(
        &self,
        agent: &AgentId,
        target: &PostTarget,
        size_bytes: u64,
    ) -> Result<(), SpoolError> {
        let is_held = target.is_held();
        let uploads = self.list_queued_posts(agent, |post| {
            post.content.as_file().is_some() && post.target.is_held() == is_held
        });
        let get_size = |post: &QueuedPost| post.content.as_file().map_or(0, |file| file.size_bytes);
        let mut total_bytes =
            size_bytes + uploads.iter().map(|(_, post)| get_size(post)).sum::<u64>();
        if !is_held {
            return (total_bytes <= MAX_PENDING_BYTES)
                .then_some(())
                .ok_or(SpoolError::OutboxFull);
        }
        for (id, post) in uploads {
            if total_bytes <= MAX_HELD_BYTES {
                break;
            }
            total_bytes -= get_size(&post);
            self.delete_post_and_spooled_file(agent, id, &post);
        }
        Ok(())
    }

    /// Blocks.
    pub fn delete_post_and_spooled_file(&self, agent: &AgentId, id: i64, post: &QueuedPost) {
        self.delete_queued_post(agent, id);
        if let Some(file) = post.content.as_file() {
            files::remove_path_recursively(&self.get_spool_path(file)).unwrap_or_else(log::warn);
        }
    }

    /// Returns the files that await `!files` in `conversation`.
    pub fn list_held_uploads(
        &self,
        agent: &AgentId,
        conversation: &Conversation,
    ) -> Vec<(i64, QueuedPost)> {
        let target = PostTarget::Conversation(conversation.clone());
        self.list_queued_posts(agent, |post| {
            target.is_held() && post.target == target && post.content.as_file().is_some()
        })
    }

    /// Deletes the spooled files whose post has expired, or was lost in a crash.
    pub(in crate::store) async fn delete_orphaned_spool_files(&self) {
        let referenced_names: HashSet<_> = {
            let cache = self.lock_state_cache();
            let outboxes = cache.outbox.agents.values();
            outboxes
                .flat_map(|outbox| outbox.posts.values())
                .filter_map(|post| Some(post.content.as_file()?.spool_name.clone()))
                .collect()
        };
        let directory = self.spool_directory.clone();
        let deletion = files::run_blocking(move || {
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                let modified = entry.metadata().and_then(|metadata| metadata.modified());
                let age = modified.ok().and_then(|time| time.elapsed().ok());
                if age.is_some_and(|age| age > MIN_ORPHAN_AGE)
                    && !referenced_names.contains(&*entry.file_name().to_string_lossy())
                {
                    files::remove_path_recursively(&entry.path())?;
                }
            }
            Ok(())
        });
        deletion.await.unwrap_or_else(log::warn);
    }
}
