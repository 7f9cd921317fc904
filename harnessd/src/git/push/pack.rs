//! Receives the pack of a push.

use std::path::Path;

use bytes::BytesMut;
use harness_proto::{Error, Result};
use tokio::io::AsyncWriteExt;

use super::GitPushHandler;
use crate::{
    git::{body::GitRequestBody, command::TRANSFER_TIMEOUT},
    secrets::Redactor,
};

const MAX_PACK_BYTES: usize = 1 << 30;
/// A small pack can unpack to an object of any size.
const MAX_OBJECT_BYTES: usize = 512 << 20;

impl GitPushHandler {
    /// Indexes the pack in `quarantine`. `--strict` rejects malformed objects, dangerous paths, and
    /// references to objects that the room cannot read.
    pub(super) async fn index_pack(
        &self,
        quarantine: &Path,
        pack_prefix: BytesMut,
        body: &mut GitRequestBody,
    ) -> Result<()> {
        let arguments = ["index-pack", "--stdin", "--fix-thin", "--strict"];
        let (process, mut pipes) = self
            .mirror
            .git
            .build_git_command(quarantine, &arguments)
            // Git allocates one byte more than an object's size. A blob over `bigFileThreshold`
            // would be streamed, with no allocation to refuse.
            .with_env("GIT_ALLOC_LIMIT", &(MAX_OBJECT_BYTES + 1).to_string())
            .with_git_config("core.bigFileThreshold", &i64::MAX.to_string())
            .spawn()
            .await?;
        let mut chunk = Some(pack_prefix.freeze());
        let mut byte_count = 0;
        while let Some(bytes) = chunk {
            byte_count += bytes.len();
            if byte_count > MAX_PACK_BYTES {
                return Err(Error::invalid_usage(format!(
                    "the pack is over the limit of {} GiB",
                    MAX_PACK_BYTES >> 30
                )));
            }
            if pipes.stdin.write_all(&bytes).await.is_err() {
                break;
            }
            chunk = body.read_chunk().await?;
        }
        let (_, exit) = process
            .run_to_completion(pipes, &[], 1 << 20, tokio::time::sleep(TRANSFER_TIMEOUT))
            .await;
        if exit.status.is_some_and(|status| status.success()) {
            return Ok(());
        }
        if exit.stderr.contains("fatal: attempting to allocate") {
            return Err(Error::invalid_usage(format!(
                "an object is over the limit of {} MiB; store large files with Git LFS",
                MAX_OBJECT_BYTES >> 20
            )));
        }
        Err(Error::failed(format!(
            "the pack is refused: git {}",
            exit.format_exit_summary(&Redactor::default())
        )))
    }
}
