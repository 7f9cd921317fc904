//! Git LFS for a room. The host's `git lfs` transfers each object between the mirror and the
//! upstream.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorContext, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{fs::File, io::AsyncWriteExt};

use super::{
    GitMirror,
    body::GitRequestBody,
    command::{GitCommand, TRANSFER_TIMEOUT},
    mirror::store::{self, GitRefsSnapshot},
};
use crate::{
    secrets,
    util::{
        files::{self, TempDirectory},
        sha256,
    },
};

const MAX_OBJECT_BYTES: u64 = 4 << 30;
const OBJECT_SIZE_ERROR: &str = "the object is over the limit of 4 GiB";
const MAX_BATCH_OBJECT_COUNT: usize = 1000;

#[derive(Deserialize)]
pub(super) struct LfsBatchRequest {
    pub operation: LfsOperation,
    objects: Vec<LfsObjectPointer>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum LfsOperation {
    Download,
    Upload,
}

#[derive(PartialEq, Eq, Hash, Deserialize)]
pub struct LfsObjectPointer {
    oid: LfsObjectId,
    size: u64,
}

/// The SHA-256 digest of an object, which is also the object's file name.
#[derive(PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
struct LfsObjectId(String);

impl TryFrom<String> for LfsObjectId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_digest = text.len() == 64
            && text
                .bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        is_digest
            .then_some(Self(text))
            .ok_or("an LFS object id must be 64 lowercase hexadecimal digits")
    }
}

impl LfsObjectPointer {
    /// Parses `OID/SIZE`, the last segments of an object URL in a batch response.
    pub fn from_url_path(path: &str) -> Option<Self> {
        let (oid, size) = path.split_once('/')?;
        Some(Self {
            oid: oid.to_owned().try_into().ok()?,
            size: size.parse().ok()?,
        })
    }

    fn get_lfs_object_path(&self, repository: &Path) -> PathBuf {
        let oid = &self.oid.0;
        repository
            .join("lfs/objects")
            .join(&oid[..2])
            .join(&oid[2..4])
            .join(oid)
    }
}

impl GitMirror {
    /// Builds the batch response, with a transfer URL under `objects_url` for each object. For a
    /// download, first fetches the missing objects, and reports an error for each failure.
    pub(super) async fn handle_lfs_batch(
        &self,
        batch: LfsBatchRequest,
        objects_url: &str,
    ) -> Result<Value> {
        if batch.objects.len() > MAX_BATCH_OBJECT_COUNT {
            return Err(Error::invalid_usage(format!(
                "the LFS batch has {} objects, and the limit is {MAX_BATCH_OBJECT_COUNT}",
                batch.objects.len()
            )));
        }
        if batch.operation == LfsOperation::Download {
            let paths: Vec<_> = batch
                .objects
                .iter()
                .map(|object| object.get_lfs_object_path(&self.directory))
                .collect();
            let missing_count =
                files::run_blocking(move || Ok(paths.iter().filter(|path| !path.exists()).count()));
            if missing_count.await? > 1 {
                let repository = self
                    .create_temporary_lfs_repository(batch.operation)
                    .await?;
                self.build_lfs_command(
                    &["fetch", "origin", &self.format_required_revision()],
                    &repository,
                )
                .await?
                .run_and_capture_output()
                .await?;
            }
        }
        let mut objects = Vec::new();
        let mut download_error = None;
        for object in &batch.objects {
            let (oid, size) = (&object.oid.0, object.size);
            let mut object_error = None;
            if batch.operation == LfsOperation::Download
                && !files::path_exists(object.get_lfs_object_path(&self.directory)).await
            {
                // Each further request to a failing remote upstream could take minutes.
                if download_error.is_none() || self.has_local_upstream() {
                    download_error = self.download_lfs_object(object).await.err();
                }
                object_error = download_error.as_ref();
            }
            let error = match object_error {
                Some(error) => Some((404, error.message.as_str())),
                None => (batch.operation == LfsOperation::Upload && size > MAX_OBJECT_BYTES)
                    .then_some((422, OBJECT_SIZE_ERROR)),
            };
            objects.push(match error {
                Some((code, message)) => {
                    json!({"oid": oid, "size": size, "error": {"code": code, "message": message}})
                }
                None => {
                    let action = json!({"href": format!("{objects_url}/{oid}/{size}")});
                    let actions = json!({batch.operation.to_string(): action});
                    json!({"oid": oid, "size": size, "authenticated": true, "actions": actions})
                }
            });
        }
        Ok(json!({"transfer": "basic", "objects": objects}))
    }

    pub(super) async fn download_lfs_object(&self, object: &LfsObjectPointer) -> Result<File> {
        let file = object.get_lfs_object_path(&self.directory);
        if !files::path_exists(&file).await {
            // Smudging a pointer is the only way to fetch an object by id. `git lfs smudge` stores
            // the object, and also writes the contents to stdout.
            let pointer = format!(
                "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n",
                object.oid.0, object.size
            );
            let repository = self
                .create_temporary_lfs_repository(LfsOperation::Download)
                .await?;
            let smudge = self.build_lfs_command(&["smudge"], &repository).await?;
            // The room's own Git LFS has applied the filters, and `smudge` would ignore an object
            // that a filter excludes.
            let (mut process, mut pipes) = smudge
                .with_git_config("lfs.fetchinclude", "")
                .with_git_config("lfs.fetchexclude", "")
                .with_env("GIT_LFS_SKIP_SMUDGE", "0")
                .spawn()
                .await?;
            pipes.stdin.write_all(pointer.as_bytes()).await.ok();
            drop(pipes.stdin);
            let mut sink = tokio::io::sink();
            let drain = tokio::io::copy(&mut pipes.stdout, &mut sink);
            tokio::select! {
                _ = tokio::time::timeout(TRANSFER_TIMEOUT, drain) => {}
                () = process.wait_for_exit() => {}
            }
            let stderr = process
                .wait_then_kill_process_tree(std::time::Duration::from_secs(5))
                .await
                .stderr;
            if !files::path_exists(&file).await {
                let reason = stderr
                    .lines()
                    .find(|line| line.starts_with("Error"))
                    .unwrap_or_default();
                // Git LFS repeats the object's id before the server's message.
                let after_id = format!("{}): ", object.oid.0);
                let reason = reason.rsplit(&after_id).next().unwrap_or(reason);
                return Err(Error::failed(format!(
                    "cannot download the object from the upstream: {}",
                    secrets::redact_url_credentials(reason)
                )));
            }
        }
        File::open(file).await.context("Cannot read the object")
    }

    /// Forwards `object` to the upstream. No copy stays in the mirror, which other rooms can read.
    pub(super) async fn upload_lfs_object(
        &self,
        object: &LfsObjectPointer,
        mut body: GitRequestBody,
    ) -> Result<()> {
        const STORE_ERROR: &str = "Cannot store the object";
        let repository = self
            .create_temporary_lfs_repository(LfsOperation::Upload)
            .await?;
        let path = object.get_lfs_object_path(repository.path());
        tokio::fs::create_dir_all(path.parent().unwrap_or(&path))
            .await
            .context(STORE_ERROR)?;
        let mut file = File::create(&path).await.context(STORE_ERROR)?;
        let mut byte_count = 0;
        while let Some(chunk) = body.read_chunk().await? {
            byte_count += chunk.len() as u64;
            if byte_count > MAX_OBJECT_BYTES {
                return Err(Error::invalid_usage(OBJECT_SIZE_ERROR));
            }
            file.write_all(&chunk).await.context(STORE_ERROR)?;
        }
        file.flush().await.context(STORE_ERROR)?;
        let digest = files::run_blocking(move || hash_file(&path).context(STORE_ERROR)).await?;
        if digest != object.oid.0 {
            return Err(Error::invalid_usage(
                "the object's SHA-256 does not match its id",
            ));
        }
        self.build_lfs_command(&["push", "--object-id", "origin", &digest], &repository)
            .await?
            .run_for_stdout()
            .await
            .map(drop)
    }

    /// Creates a temporary copy of the mirror for one `git lfs` command. Dropping the copy deletes
    /// partial transfers. Complete downloads are stored in the mirror.
    async fn create_temporary_lfs_repository(
        &self,
        operation: LfsOperation,
    ) -> Result<TempDirectory> {
        let (staging, mirror) = (self.staging_directory.clone(), self.directory.clone());
        files::run_blocking(move || {
            if !mirror.exists() {
                return Err(Error::failed("the repository has not been fetched yet"));
            }
            let ref_state = GitRefsSnapshot::read(&mirror)?;
            let repository = store::create_temporary_repository(&staging, &mirror, &ref_state)?;
            if operation == LfsOperation::Download {
                let (cache, storage) = (mirror.join("lfs/objects"), repository.path().join("lfs"));
                files::create_private_directory(&cache)?;
                files::create_private_directory(&storage)?;
                std::os::unix::fs::symlink(cache, storage.join("objects"))
                    .context("Cannot create a repository")?;
            }
            Ok(repository)
        })
        .await
    }

    async fn build_lfs_command(
        &self,
        arguments: &[&str],
        repository: &TempDirectory,
    ) -> Result<GitCommand> {
        let git = self.git.clone();
        files::run_blocking(move || Ok(git.find_lfs_program()))
            .await?
            .ok_or_else(|| {
                Error::action_required("git-lfs is not installed on the owner's machine")
            })?;
        let mut upstream = self.upstream.clone();
        if let Some(path) = upstream.local_path() {
            upstream.url = format!("file://{}", path.display());
        }
        let command = self
            .git
            .build_git_command(repository.path(), &[&["lfs"], arguments].concat())
            .with_origin_remote(&upstream);
        // With the default of 8 retries, a missing object is reported only after a minute.
        let command = command.with_git_config("lfs.transfer.maxretries", "3");
        Ok(command.with_git_config("lfs.locksverify", "false"))
    }
}

fn hash_file(path: &Path) -> std::io::Result<String> {
    let mut file = std::fs::File::open(path)?;
    let mut digest = sha256::Sha256Hasher::default();
    let mut buffer = vec![0; 64 << 10];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(digest.into_hex()),
            byte_count => digest.update(&buffer[..byte_count]),
        }
    }
}
