//! Serves a fetch with `git upload-pack`.
//!
//! All rooms read the mirror, so the mirror holds only the refs that every room gets. Other refs
//! are fetched on request into a temporary repository of the one scope: the refs of pull requests,
//! and the branches of a local repository that the scope may push.

use std::{
    collections::BTreeSet,
    io::Cursor,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
};

use harness_proto::Result;
use hyper::HeaderMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    GitMirror, GitScopeContext,
    body::build_streaming_http_response,
    mirror::{
        PULL_REQUEST_NAMESPACES,
        store::{MirrorMetadata, ObjectIdsByRefName},
    },
    packet::{self, GitFetchRequest},
    push::tracking,
};
use crate::{
    gateway::GatewayResponse,
    util::files::{self, TempDirectory},
};

/// One of a room's request slots, held until the request's last process has exited.
pub(super) type GitRequestPermit = Arc<tokio::sync::OwnedSemaphorePermit>;

/// The temporary repository of a scope's latest fetch, which spans several requests.
pub(super) type ExtraRefsCache = Mutex<Option<Arc<TempDirectory>>>;

pub(super) struct UploadPackHandler<'a> {
    pub mirror: &'a GitMirror,
    /// `None` for a submodule, and while a clone is created.
    pub scope: Option<&'a GitScopeContext>,
    /// `None` if the upstream must not be contacted.
    pub cache: Option<&'a ExtraRefsCache>,
}

impl UploadPackHandler<'_> {
    /// Advertises the refs if `request` is `None`.
    pub async fn serve_upload_pack(
        &self,
        headers: &HeaderMap,
        request: Option<Vec<u8>>,
        slot: GitRequestPermit,
    ) -> Result<GatewayResponse> {
        let is_version_2 = headers
            .get("git-protocol")
            .is_some_and(|protocol| protocol == "version=2");
        let fetch_request = match &request {
            Some(request) => packet::parse_fetch_request(request),
            None => GitFetchRequest {
                lists_refs: !is_version_2,
                ..GitFetchRequest::default()
            },
        };
        let mirror = self.mirror;
        let directory = mirror.directory.clone();
        let metadata = files::run_blocking(move || MirrorMetadata::read(&directory)).await?;
        let mut hidden_refs = mirror.list_hidden_alias_refs(&metadata);
        let repository = match fetch_request.lists_refs {
            true => {
                let prefixes = &fetch_request.ref_prefixes;
                self.prepare_ref_listing(prefixes, &mut hidden_refs).await?
            }
            false => self.prepare_objects(&fetch_request.object_ids).await?,
        };

        let mut arguments = vec!["upload-pack", "--stateless-rpc", "--timeout=300"];
        arguments.extend(request.is_none().then_some("--advertise-refs"));
        arguments.push(".");
        let directory = repository.as_deref().map(TempDirectory::path);
        let mut command = mirror
            .git
            .build_git_command(directory.unwrap_or(&mirror.directory), &arguments)
            .with_git_config("uploadpack.allowAnySHA1InWant", "true");
        for name in hidden_refs {
            command = command.with_git_config("uploadpack.hideRefs", &name);
        }
        let (process, mut pipes) = command
            .with_env("GIT_PROTOCOL", if is_version_2 { "version=2" } else { "" })
            .spawn()
            .await?;
        let guard = (process, slot, repository);
        let Some(request) = request else {
            let service_header = match is_version_2 {
                true => Vec::new(),
                false => packet::encode_service_announcement("git-upload-pack"),
            };
            return Ok(build_streaming_http_response(
                "application/x-git-upload-pack-advertisement",
                Cursor::new(service_header).chain(pipes.stdout),
                guard,
            ));
        };
        tokio::spawn(async move { pipes.stdin.write_all(&request).await });
        Ok(build_streaming_http_response(
            "application/x-git-upload-pack-result",
            pipes.stdout,
            guard,
        ))
    }

    /// Returns the repository to list, or `None` for the mirror.
    async fn prepare_ref_listing(
        &self,
        prefixes: &[String],
        hidden_refs: &mut Vec<String>,
    ) -> Result<Option<Arc<TempDirectory>>> {
        let mut patterns = Vec::new();
        if let Some(scope) = self.scope {
            let branches = self.mirror.list_upstream_branches(&scope.policy).await?;
            let (own, base) = (
                scope.policy.format_own_ref(),
                self.mirror.format_required_revision(),
            );
            if !branches.refs.contains_key(&own) {
                tracking::replace_tracked_ref(&scope.edit_clone_config, &own, &own, &base).await;
            }
            hidden_refs.extend(branches.replaced_tip.map(|_| own));
            if self.mirror.has_local_upstream() {
                patterns.extend(branches.refs.into_keys().filter(|name| *name != base));
            }
        }
        if !self.mirror.has_local_upstream() {
            let prefixes = prefixes.iter().filter(|prefix| is_pull_request_ref(prefix));
            patterns.extend(prefixes.map(|prefix| format!("{prefix}*")));
        }
        self.fetch_extra_refs(&patterns).await
    }

    /// Returns the repository that has `object_ids`, or `None` for the mirror. An object that the
    /// mirror lacks is fetched only as the tip of a ref that the scope may read.
    async fn prepare_objects(
        &self,
        object_ids: &BTreeSet<String>,
    ) -> Result<Option<Arc<TempDirectory>>> {
        let (mirror, Some(cache)) = (self.mirror, self.cache) else {
            return Ok(None);
        };
        if self.has_objects(&mirror.directory, object_ids).await {
            return Ok(None);
        }
        let cached = cache.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(repository) = cached
            && self.has_objects(repository.path(), object_ids).await
        {
            return Ok(Some(repository));
        }
        let mut refs = ObjectIdsByRefName::new();
        if !mirror.has_local_upstream() {
            refs = mirror.query_upstream_refs(&["origin"]).await?;
            refs.retain(|name, _| is_pull_request_ref(name));
        } else if let Some(scope) = self.scope {
            let branches = mirror.list_upstream_branches(&scope.policy).await?;
            refs = branches.refs;
            refs.extend((branches.replaced_tip).map(|tip| (scope.policy.format_own_ref(), tip)));
        }
        refs.retain(|_, id| object_ids.contains(id));
        self.fetch_extra_refs(&Vec::from_iter(refs.into_keys()))
            .await
    }

    async fn fetch_extra_refs(&self, patterns: &[String]) -> Result<Option<Arc<TempDirectory>>> {
        let Some(cache) = self.cache.filter(|_| !patterns.is_empty()) else {
            return Ok(None);
        };
        let repository = Arc::new(self.mirror.fetch_beside_mirror(patterns).await?);
        let mut cached = cache.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Some(cached.insert(repository).clone()))
    }

    async fn has_objects(&self, repository: &Path, object_ids: &BTreeSet<String>) -> bool {
        if object_ids.is_empty() {
            return true;
        }
        let git = &self.mirror.git;
        let command = git.build_git_command(repository, &["cat-file", "--batch-check"]);
        let listing = command.with_stdin_lines(object_ids).run_for_stdout().await;
        listing.is_ok_and(|listing| !listing.contains(" missing"))
    }
}

/// Also accepts the start of such a ref. Accepts no character that has a meaning in a refspec.
fn is_pull_request_ref(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-/".contains(&byte);
    let mut namespaces = PULL_REQUEST_NAMESPACES.iter();
    namespaces.any(|namespace| name.starts_with(namespace)) && name.bytes().all(is_plain)
}
