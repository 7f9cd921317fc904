//! Git's HTTP protocol on a room's gateway: fetches from the mirrors, pushes to the project, and
//! LFS.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures_util::future::BoxFuture;
use harness_proto::{Error, ErrorCategory, ErrorContext, Result};
use hyper::{Method, Request, StatusCode, body::Incoming, header::HeaderValue};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    GitMirror, GitMirrorRegistry, GitProgressSender, GitScopeContext,
    body::{GitRequestBody, build_buffered_http_response, build_streaming_http_response},
    config,
    lfs::{LfsBatchRequest, LfsObjectPointer, LfsOperation},
    lfs_pointers::LfsUploads,
    mirror::REQUEST_SLOT_COUNT,
    packet,
    push::GitPushHandler,
    remotes::{self, ServedGitRepository},
    upload_pack::{ExtraRefsCache, GitRequestPermit, UploadPackHandler},
};
use crate::{
    gateway::{
        DenialRemedy, GatewayRequestContext, GatewayResponse, GatewayService, ProxyToken,
        RequestDenial,
    },
    sandbox::HostContext,
    util::{
        env::EnvVariableMap,
        files::{self, TempDirectory},
    },
};

/// How long a request waits for one of the room's slots.
const SLOT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq)]
pub enum GitAccessLevel {
    /// For creating a room's clone. An existing mirror is served without a fetch from the upstream.
    MirrorOnly,
    Fetch,
    Push,
}

pub struct GitHttpService {
    project: GitMirror,
    mirrors: Arc<GitMirrorRegistry>,
    untrusted_directories: Vec<PathBuf>,
    remotes: Mutex<Vec<ServedGitRepository>>,
    context: Arc<GitScopeContext>,
    access: GitAccessLevel,
    proxy_token: ProxyToken,
    /// Contains the config file that the room's Git reads.
    config_directory: TempDirectory,
    request_slots: Arc<Semaphore>,
    lfs_uploads: LfsUploads,
    extra_refs: ExtraRefsCache,
}

impl GitHttpService {
    /// With `progress`, first clones each of the project's submodules that has no mirror.
    pub async fn new(
        project: GitMirror,
        mirrors: Arc<GitMirrorRegistry>,
        host: &Arc<HostContext>,
        untrusted_directories: Vec<PathBuf>,
        context: GitScopeContext,
        access: GitAccessLevel,
        progress: Option<&GitProgressSender>,
    ) -> Result<Self> {
        let host = host.clone();
        let config_directory = files::run_blocking(move || host.create_temp_directory()).await?;
        context.turns.set_config_directory(config_directory.path());
        if access != GitAccessLevel::MirrorOnly {
            project.track_existing_scope_branch(&context).await;
        }
        Ok(Self {
            remotes: Mutex::new(
                remotes::discover_project_and_submodules(
                    &project,
                    &mirrors,
                    &untrusted_directories,
                    progress,
                )
                .await,
            ),
            request_slots: mirrors.get_room_git_request_semaphore(&project, &context.policy.scope),
            lfs_uploads: LfsUploads::default(),
            extra_refs: ExtraRefsCache::default(),
            project,
            mirrors,
            untrusted_directories,
            context: Arc::new(context),
            access,
            proxy_token: ProxyToken::generate_random(),
            config_directory,
        })
    }

    /// A room needs read access to this directory to use the service.
    pub fn config_directory(&self) -> &std::path::Path {
        self.config_directory.path()
    }

    /// Returns the mirror directories of the project and all submodules.
    pub fn list_mirror_directories(&self) -> Vec<PathBuf> {
        self.lock_served_repositories()
            .iter()
            .map(|remote| remote.mirror.directory.clone())
            .collect()
    }

    fn lock_served_repositories(&self) -> std::sync::MutexGuard<'_, Vec<ServedGitRepository>> {
        self.remotes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_git_config(&self, url: &str) -> Result<PathBuf> {
        let text = config::render_git_config(
            &self.lock_served_repositories(),
            url,
            self.proxy_token.as_str(),
            self.project.git.find_lfs_program().is_some(),
        );
        let file = self.config_directory.path().join("gitconfig");
        config::replace_config_file(&file, &text).context("Cannot write the room's Git config")?;
        Ok(file)
    }

    async fn handle_git_http_request(
        &self,
        call: &GatewayRequestContext<'_>,
        request: Request<Incoming>,
    ) -> Result<GatewayResponse, RequestDenial> {
        let (head, body) = request.into_parts();
        let (id, route) = call
            .target
            .trim_start_matches('/')
            .split_once('/')
            .unwrap_or_default();
        // A rewritten URL may have a `.git` suffix after the prefix that `insteadOf` matched.
        let is_requested_remote = |remote: &&ServedGitRepository| {
            id.strip_prefix(&remote.get_repository_path_segment())
                .is_some_and(|rest| ["", ".git"].contains(&rest))
        };
        let Some(remote) = self
            .lock_served_repositories()
            .iter()
            .find(is_requested_remote)
            .cloned()
        else {
            return self.redirect_to_original_url(call);
        };
        let mirror = &remote.mirror;
        self.proxy_token
            .require_proxy_token_header(call, &head.headers)?;
        // Read before any wait, so that a push is recorded under the turn that started the push.
        let (origin, requester) = self.context.turns.get_current_turn();
        let slot = self.acquire_git_request_permit(call).await?;
        let body = GitRequestBody::new(body);
        let push = GitPushHandler {
            mirror: mirror.clone(),
            context: self.context.clone(),
            lfs_uploads: self.lfs_uploads.clone(),
            origin,
            requester,
        };
        let can_fetch = self.access != GitAccessLevel::MirrorOnly;
        let fetch = UploadPackHandler {
            mirror,
            scope: Some(&*self.context).filter(|_| can_fetch && remote.submodule.is_none()),
            cache: can_fetch.then_some(&self.extra_refs),
        };
        let result = match (head.method, route) {
            (Method::GET, "info/refs?service=git-upload-pack") => {
                match self.update_served_mirror(call, &remote, slot.clone()).await {
                    Ok(()) => fetch.serve_upload_pack(&head.headers, None, slot).await,
                    Err(error) => Err(error),
                }
            }
            (Method::POST, "git-upload-pack") => {
                match body.read_and_decompress_body(&head.headers).await {
                    Ok(request) => {
                        fetch
                            .serve_upload_pack(&head.headers, Some(request), slot)
                            .await
                    }
                    Err(error) => Err(error),
                }
            }
            (Method::GET, "info/refs?service=git-receive-pack") => {
                self.check_push_access(&remote)?;
                let refs = run_uncancellable_with_permit(slot, async move {
                    push.build_push_ref_advertisement().await
                })
                .await;
                refs.map(|refs| {
                    build_buffered_http_response(
                        "application/x-git-receive-pack-advertisement",
                        [
                            packet::encode_service_announcement("git-receive-pack"),
                            refs,
                        ]
                        .concat(),
                    )
                })
            }
            (Method::POST, "git-receive-pack") => {
                self.check_push_access(&remote)?;
                let report = run_uncancellable_with_permit(slot, push.serve_receive_pack(body));
                report.await.map(|report| {
                    build_buffered_http_response("application/x-git-receive-pack-result", report)
                })
            }
            (Method::POST, "info/lfs/objects/batch") => {
                let request = body.read_and_decompress_body(&head.headers).await;
                let batch = files::run_blocking(move || {
                    serde_json::from_slice::<LfsBatchRequest>(&request?)
                        .context("Invalid LFS batch request")
                })
                .await;
                let batch = batch.map_err(|error| {
                    call.build_request_denial(StatusCode::BAD_REQUEST, error.message)
                })?;
                if batch.operation == LfsOperation::Upload {
                    self.check_push_access(&remote)?;
                }
                let objects_url = format!("{}/{id}/info/lfs/objects", call.base_url);
                let result = mirror.handle_lfs_batch(batch, &objects_url).await;
                result.map(|json| {
                    build_buffered_http_response(
                        "application/vnd.git-lfs+json",
                        json.to_string().into(),
                    )
                })
            }
            (method, route) => match (
                method,
                route
                    .strip_prefix("info/lfs/objects/")
                    .and_then(LfsObjectPointer::from_url_path),
            ) {
                (Method::GET, Some(object)) => {
                    mirror.download_lfs_object(&object).await.map(|file| {
                        build_streaming_http_response("application/octet-stream", file, slot)
                    })
                }
                (Method::PUT, Some(object)) => {
                    self.check_push_access(&remote)?;
                    let result = mirror.upload_lfs_object(&object, body).await;
                    result
                        .map(|()| self.lfs_uploads.record_upload(object))
                        .map(|()| build_buffered_http_response("text/plain", Vec::new()))
                }
                _ => {
                    return Err(call.build_request_denial(
                        StatusCode::NOT_FOUND,
                        "the Git service has no such route",
                    ));
                }
            },
        };
        result.map_err(|error| {
            let status = if error.kind == ErrorCategory::Usage {
                StatusCode::BAD_REQUEST
            } else {
                StatusCode::FAILED_DEPENDENCY
            };
            call.build_request_denial(status, error.message)
        })
    }

    async fn acquire_git_request_permit(
        &self,
        call: &GatewayRequestContext<'_>,
    ) -> Result<GitRequestPermit, RequestDenial> {
        match timeout(SLOT_TIMEOUT, self.request_slots.clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(Arc::new(permit)),
            _ => Err(call.build_request_denial(
                StatusCode::TOO_MANY_REQUESTS,
                format!(
                    "this room is at its limit of {REQUEST_SLOT_COUNT} concurrent Git requests, \
                     and none ended within {} s",
                    SLOT_TIMEOUT.as_secs()
                ),
            )),
        }
    }

    /// Git also rewrites a URL that only has an upstream's URL as a prefix. Redirects such a
    /// request to the original URL, which the room may fetch directly.
    fn redirect_to_original_url(
        &self,
        call: &GatewayRequestContext,
    ) -> Result<GatewayResponse, RequestDenial> {
        let build_original_url = |remote: &ServedGitRepository| {
            let rest = call
                .target
                .trim_start_matches('/')
                .strip_prefix(&remote.get_repository_path_segment())?;
            HeaderValue::try_from(format!("{}{rest}", remote.url))
                .ok()
                .filter(|_| remote.url.starts_with("http"))
        };
        let url = self
            .lock_served_repositories()
            .iter()
            .find_map(build_original_url);
        let url = url.ok_or_else(|| {
            call.build_request_denial(StatusCode::NOT_FOUND, "the URL is not this room's project")
        })?;
        let mut response = build_buffered_http_response("text/plain", Vec::new());
        *response.status_mut() = StatusCode::TEMPORARY_REDIRECT;
        response.headers_mut().insert(hyper::header::LOCATION, url);
        Ok(response)
    }

    fn check_push_access(&self, remote: &ServedGitRepository) -> Result<(), RequestDenial> {
        let build_denial =
            |reason: &str| RequestDenial::new(StatusCode::FORBIDDEN, "git push", reason);
        if remote.submodule.is_some() {
            return Err(build_denial(
                "a room may push to its project, and not to a submodule",
            ));
        }
        if self.access == GitAccessLevel::Push {
            return Ok(());
        }
        let room = &self.context.policy.scope.room;
        let reason = format!(
            "pushing is off; the owner can turn it on with `harnessctl rooms set {room} --push`"
        );
        Err(build_denial(&reason).with_remedy(DenialRemedy::Push))
    }

    /// Updates the mirror from the upstream, for the first request of a fetch.
    async fn update_served_mirror(
        &self,
        call: &GatewayRequestContext<'_>,
        remote: &ServedGitRepository,
        slot: GitRequestPermit,
    ) -> Result<()> {
        if self.access != GitAccessLevel::MirrorOnly {
            run_uncancellable_with_permit(slot, remote.mirror.schedule_mirror_fetch()).await?;
            if remote.submodule.is_some() {
                remote.mirror.prune_objects().await?;
            }
            let remotes = remotes::discover_project_and_submodules(
                &self.project,
                &self.mirrors,
                &self.untrusted_directories,
                None,
            )
            .await;
            *self.lock_served_repositories() = remotes;
            self.write_git_config(&call.base_url)?;
        }
        remote.update_error.clone().map_or(Ok(()), Err)
    }
}

impl GatewayService for GitHttpService {
    fn url_path_prefix(&self) -> &str {
        "/.git"
    }

    fn build_client_environment(&self, url: &str) -> Result<EnvVariableMap> {
        Ok([(
            "GIT_CONFIG_SYSTEM".into(),
            self.write_git_config(url)?.display().to_string(),
        )]
        .into())
    }

    fn serve_request<'a>(
        &'a self,
        call: GatewayRequestContext<'a>,
        request: Request<Incoming>,
    ) -> BoxFuture<'a, Result<GatewayResponse, RequestDenial>> {
        Box::pin(async move { self.handle_git_http_request(&call, request).await })
    }
}

/// Runs `operation` to completion while holding `slot`, even if the client disconnects or the
/// room's process exits.
async fn run_uncancellable_with_permit<T: Send + 'static>(
    slot: GitRequestPermit,
    operation: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let task = tokio::spawn(async move {
        let _slot = slot;
        operation.await
    });
    task.await
        .map_err(|_| Error::failed("the request's task stopped"))?
}
