//! A bare copy of an upstream's committed history, and the queue of fetches into that copy.

mod fetch;
mod merge_test;
mod repack;
mod snapshot;
pub(super) mod store;
mod upstream_state;

use std::{
    collections::{BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use harness_proto::{Error, ErrorContext, Result};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use self::store::{
    GitRefsSnapshot, MirrorMetadata, ObjectIdsByRefName, RepositoryRefsAndObjects,
    format_branch_ref,
};
pub use self::upstream_state::UpstreamState;
use super::{GitProgressSender, GitUpstream, HostGitRunner, upstream::ACCESS_HINT};
use crate::{
    domain::condition::ConditionKind,
    domain::scope::ScopeId,
    util::{
        files::{self, TempDirectory},
        log, sha256,
    },
};

/// How long a new room waits for a remote upstream that reports no progress.
const REFRESH_IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// Concurrent Git and LFS requests of one room. Each runs processes outside the sandbox.
pub(super) const REQUEST_SLOT_COUNT: usize = 4;
/// Where GitHub and Gitea, GitLab, Bitbucket and Gerrit keep the commits of proposed changes.
pub(super) const PULL_REQUEST_NAMESPACES: [&str; 4] = [
    "refs/pull/",
    "refs/merge-requests/",
    "refs/pull-requests/",
    "refs/changes/",
];

type SharedGitFetchFuture = Shared<BoxFuture<'static, Result<()>>>;

/// The state that all rooms of this daemon share.
#[derive(Default)]
pub struct GitMirrorRegistry {
    /// By mirror directory.
    states: Mutex<HashMap<PathBuf, Arc<MirrorSynchronizationState>>>,
    /// By staging directory, which identifies the workspace, and room.
    request_slots: Mutex<HashMap<(PathBuf, ScopeId), Weak<Semaphore>>>,
}

struct MirrorSynchronizationState {
    queue: Mutex<MirrorFetchQueue>,
    progress: GitProgressSender,
    /// One permit, for changing the mirror's files or hard-linking the files into a snapshot.
    write_permits: Arc<Semaphore>,
}

/// A mirror's fetches. Fetches run one at a time, each in a separate task, so that the end of a
/// turn cancels no fetch.
#[derive(Default)]
struct MirrorFetchQueue {
    running: Option<SharedGitFetchFuture>,
    /// All callers that request a fetch while one is running share the next fetch.
    next: Option<SharedGitFetchFuture>,
    /// Whether the next fetch queries the upstream's default branch.
    should_read_default_branch: bool,
    /// The branches that rooms track because each was the default branch at a room's creation.
    default_branches: BTreeSet<String>,
    /// By submodule key. Several submodules can pin different commits of one repository.
    pinned_commits: HashMap<String, String>,
}

#[derive(Clone)]
pub struct GitMirror {
    pub(super) git: HostGitRunner,
    pub(super) upstream: GitUpstream,
    pub directory: PathBuf,
    /// The revision that the mirror must contain: a branch, or a commit for a submodule.
    pub(super) tip: RequiredMirrorRevision,
    /// A directory on the same file system, for temporary repositories.
    pub(super) staging_directory: PathBuf,
    state: Arc<MirrorSynchronizationState>,
    /// Whether this handle has waited for a fetch, so that [`GitMirror::refresh_mirror`] can skip
    /// fetching.
    is_refreshed: bool,
}

#[derive(Clone)]
pub(super) enum RequiredMirrorRevision {
    Branch(String),
    Commit(String),
    /// The branch that the remote's `HEAD` names.
    DefaultBranch,
}

impl GitMirrorRegistry {
    /// Returns the project's mirror under `parent`, and the base branch. The mirror may not have
    /// been cloned yet.
    pub async fn open_project_mirror(
        &self,
        git: &HostGitRunner,
        upstream: GitUpstream,
        base: Option<&str>,
        parent: &Path,
        staging_directory: &Path,
        progress: &GitProgressSender,
    ) -> Result<(GitMirror, String)> {
        let open_with_tip =
            |tip| self.open_mirror(git, upstream.clone(), tip, parent, staging_directory);
        let mut is_refreshed = false;
        let branch = match (base, upstream.local_path()) {
            (Some(branch), _) => branch.to_owned(),
            (None, Some(_)) => match upstream.read_default_branch(git).await {
                Ok(branch) => branch,
                Err(error) => return Err(build_git_fetch_error(git, &upstream, error).await),
            },
            (None, None) => {
                let remote = open_with_tip(RequiredMirrorRevision::DefaultBranch);
                remote.lock_fetch_queue().should_read_default_branch = true;
                remote.refresh_mirror().await;
                remote.fetch_if_revision_missing(progress).await?;
                is_refreshed = true;
                remote.read_mirror_refs_and_objects().await?.ref_state.head
            }
        };
        let project_mirror = GitMirror {
            is_refreshed,
            ..open_with_tip(RequiredMirrorRevision::Branch(branch.clone()))
        };
        Ok((project_mirror, branch))
    }

    /// The slots that all processes of `room` share, with the requests that outlive a process.
    pub(super) fn get_room_git_request_semaphore(
        &self,
        project: &GitMirror,
        room: &ScopeId,
    ) -> Arc<Semaphore> {
        let mut slots_by_room = self
            .request_slots
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        slots_by_room.retain(|_, slots| slots.strong_count() > 0);
        let entry = slots_by_room
            .entry((project.staging_directory.clone(), room.clone()))
            .or_default();
        entry.upgrade().unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(REQUEST_SLOT_COUNT));
            *entry = Arc::downgrade(&slots);
            slots
        })
    }

    pub(super) fn open_mirror(
        &self,
        git: &HostGitRunner,
        upstream: GitUpstream,
        tip: RequiredMirrorRevision,
        parent: &Path,
        staging_directory: &Path,
    ) -> GitMirror {
        // A local repository has a separate mirror for each base, because a room must not see other
        // branches.
        let discriminator = match (&tip, upstream.local_path()) {
            (_, None) | (RequiredMirrorRevision::DefaultBranch, _) => "",
            (RequiredMirrorRevision::Branch(base), _) => base,
            (RequiredMirrorRevision::Commit(_), _) => "a submodule",
        };
        let digest = sha256::compute_short_sha256_hex(format!(
            "{}\0{discriminator}",
            upstream.build_url_without_credentials()
        ));
        let directory = parent.join(format!("{digest}.v2.git"));
        let state = self
            .states
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(directory.clone())
            .or_insert_with(|| {
                Arc::new(MirrorSynchronizationState {
                    queue: Mutex::default(),
                    progress: GitProgressSender::default(),
                    write_permits: Arc::new(Semaphore::new(1)),
                })
            })
            .clone();
        GitMirror {
            git: git.clone(),
            upstream,
            directory,
            tip,
            staging_directory: staging_directory.into(),
            state,
            is_refreshed: false,
        }
    }
}

impl GitMirror {
    pub async fn exists(&self) -> bool {
        files::path_exists(&self.directory).await
    }

    pub fn has_local_upstream(&self) -> bool {
        self.upstream.local_path().is_some()
    }

    /// Fetches if the mirror lacks the tip revision. Otherwise returns without waiting for the
    /// upstream.
    pub async fn fetch_if_revision_missing(&self, progress: &GitProgressSender) -> Result<()> {
        if self.has_required_revision().await {
            return Ok(());
        }
        let mut lines = self.state.progress.subscribe();
        let forward_progress = async {
            while lines.changed().await.is_ok() {
                progress.send_replace(format!(
                    "Cloning {}: {}",
                    self.upstream.get_repository_name(),
                    *lines.borrow_and_update()
                ));
            }
            std::future::pending().await
        };
        progress.send_replace(format!("Cloning {}", self.upstream.get_repository_name()));
        let fetched = async {
            let running = self.lock_fetch_queue().running.clone();
            if let Some(running) = running {
                running.await?;
            }
            if self.has_required_revision().await {
                Ok(())
            } else {
                self.schedule_mirror_fetch().await
            }
        };
        tokio::select! {
            fetched = fetched => fetched?,
            never = forward_progress => never,
        }
        if self.has_required_revision().await {
            return Ok(());
        }
        let missing = Error::action_required(format!(
            "the repository has no {}",
            self.format_required_revision()
        ))
        .with_hint("The owner can check --base.");
        Err(build_git_fetch_error(&self.git, &self.upstream, missing).await)
    }

    /// Brings an existing mirror up to date. If the upstream is unavailable, the mirror is
    /// unchanged.
    pub async fn refresh_mirror(&self) {
        if self.is_refreshed || !self.exists().await {
            return;
        }
        let mut lines = self.state.progress.subscribe();
        let is_remote = self.upstream.local_path().is_none();
        let idle = async {
            while let Ok(Ok(())) = timeout(REFRESH_IDLE_TIMEOUT, lines.changed()).await {}
        };
        tokio::select! {
            result = self.schedule_mirror_fetch() => result.unwrap_or_else(log::warn),
            () = idle, if is_remote => log::warn(format_args!(
                "{} sent nothing for {} s, so the mirror's last state is used",
                self.upstream.get_repository_name(),
                REFRESH_IDLE_TIMEOUT.as_secs()
            )),
        }
    }

    /// Records that the base was chosen as the default branch, so that the base follows a rename.
    pub fn mark_base_as_default_branch(&self) {
        if let RequiredMirrorRevision::Branch(base) = &self.tip {
            self.lock_fetch_queue()
                .default_branches
                .insert(base.clone());
        }
    }

    /// Schedules a fetch that begins after this call. The future resolves to the fetch's result.
    pub(super) fn schedule_mirror_fetch(&self) -> SharedGitFetchFuture {
        let mut queue = self.lock_fetch_queue();
        if let Some(next) = &queue.next {
            return next.clone();
        }
        let previous_fetch = queue.running.clone();
        let mirror = self.clone();
        let task = tokio::spawn(async move {
            if let Some(previous_fetch) = previous_fetch {
                previous_fetch.await.ok();
            }
            let should_read_default_branch = {
                let mut queue = mirror.lock_fetch_queue();
                queue.running = queue.next.take();
                std::mem::take(&mut queue.should_read_default_branch)
            };
            let fetched = mirror.fetch_into_mirror(should_read_default_branch).await;
            if !matches!(mirror.tip, RequiredMirrorRevision::Commit(_)) {
                let git = &mirror.git;
                git.record_access(&mirror.upstream, ConditionKind::GitFetch, &fetched);
            }
            let fetched = match fetched {
                Ok(()) => Ok(()),
                Err(error) => {
                    Err(build_git_fetch_error(&mirror.git, &mirror.upstream, error).await)
                }
            };
            mirror.lock_fetch_queue().running = None;
            fetched
        });
        queue
            .next
            .insert(
                task.map(|result| result.context("The fetch stopped")?)
                    .boxed()
                    .shared(),
            )
            .clone()
    }

    /// Returns the mirror's tip as a ref name or a commit id.
    pub(super) fn format_required_revision(&self) -> String {
        match &self.tip {
            RequiredMirrorRevision::Branch(branch) => format_branch_ref(branch),
            RequiredMirrorRevision::Commit(commit) => commit.clone(),
            RequiredMirrorRevision::DefaultBranch => "HEAD".into(),
        }
    }

    /// The mirror of one of this repository's submodules. Each fetch of that mirror keeps `commit`,
    /// until a call with the same `submodule_key` replaces `commit`.
    pub(super) fn open_submodule_mirror(
        &self,
        mirrors: &GitMirrorRegistry,
        upstream: GitUpstream,
        submodule_key: &str,
        commit: &str,
    ) -> Self {
        let parent = self.directory.parent().unwrap_or(&self.directory);
        let mirror = mirrors.open_mirror(
            &self.git,
            upstream,
            RequiredMirrorRevision::Commit(commit.into()),
            parent,
            &self.staging_directory,
        );
        mirror
            .lock_fetch_queue()
            .pinned_commits
            .insert(submodule_key.into(), commit.into());
        mirror
    }

    async fn has_required_revision(&self) -> bool {
        let arguments = [
            "cat-file",
            "-e",
            "--end-of-options",
            &self.format_required_revision(),
        ];
        self.exists().await
            && self
                .git
                .build_git_command(&self.directory, &arguments)
                .run_for_stdout()
                .await
                .is_ok()
    }

    fn lock_fetch_queue(&self) -> std::sync::MutexGuard<'_, MirrorFetchQueue> {
        self.state
            .queue
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn progress(&self) -> &GitProgressSender {
        &self.state.progress
    }

    pub(super) async fn acquire_mirror_write_lock(&self) -> Result<OwnedSemaphorePermit> {
        let permits = self.state.write_permits.clone();
        permits
            .acquire_owned()
            .await
            .context("Cannot lock the mirror")
    }

    pub(super) async fn read_mirror_refs_and_objects(&self) -> Result<RepositoryRefsAndObjects> {
        let mirror = self.directory.clone();
        files::run_blocking(move || RepositoryRefsAndObjects::read(&mirror)).await
    }

    /// The branches that follow the default branch once deleted from the upstream.
    pub(super) fn list_tracked_default_branches(
        &self,
        metadata: &MirrorMetadata,
    ) -> BTreeSet<String> {
        &self.lock_fetch_queue().default_branches | &metadata.aliases
    }

    /// The refs of the aliases, except the one that is this room's base.
    pub(super) fn list_hidden_alias_refs(&self, metadata: &MirrorMetadata) -> Vec<String> {
        let names = metadata.aliases.iter().map(|name| format_branch_ref(name));
        names
            .filter(|name| *name != self.format_required_revision())
            .collect()
    }

    /// `filters` are arguments of `git for-each-ref`.
    pub(super) async fn list_refs(
        &self,
        repository: &Path,
        filters: &[&str],
    ) -> Result<ObjectIdsByRefName> {
        let arguments = [
            &["for-each-ref", "--format=%(objectname) %(refname)"],
            filters,
        ]
        .concat();
        let listing = self
            .git
            .build_git_command(repository, &arguments)
            .run_for_stdout()
            .await?;
        Ok(store::parse_refs(&listing))
    }

    /// A repository with `ref_state` that borrows the mirror's objects.
    pub(super) async fn create_temporary_repository(
        &self,
        ref_state: GitRefsSnapshot,
    ) -> Result<TempDirectory> {
        let (staging_directory, mirror) = (self.staging_directory.clone(), self.directory.clone());
        files::run_blocking(move || {
            store::create_temporary_repository(&staging_directory, &mirror, &ref_state)
        })
        .await
    }
}

async fn build_git_fetch_error(git: &HostGitRunner, upstream: &GitUpstream, error: Error) -> Error {
    let mut error = upstream.explain_fetch_error(git, error).await;
    if error.hint.is_none() {
        error = git.explain_ignored_config(error);
    }
    let hint = error.hint.clone().unwrap_or_else(|| ACCESS_HINT.into());
    error
        .with_context(format!(
            "Cannot clone or fetch {}",
            upstream.get_repository_name()
        ))
        .with_hint(hint)
}
