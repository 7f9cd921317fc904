//! A room's clone of the project: created from the mirror, and replaced when `--repo` or `--base`
//! changes.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use harness_proto::{Error, ErrorContext, Result, names::PermissionMode};
use tokio::sync::watch;

use super::mounts;
use crate::{
    domain::history::HistoryEventScope,
    gateway::EgressPolicy,
    git::{
        BranchPushPolicy, GitAccessLevel, GitConfigEdit, GitHttpService, GitMirror,
        GitProgressSender, GitScopeContext, GitTurnTracker, GitUpstream, HostGitRunner,
        read_owner_identity_variables,
    },
    launch::{LaunchSpec, PathGrant, SandboxGatewayConfig, launch_command},
    rooms::{RoomSpec, SharedRoomServices},
    sandbox::{PathAccess, Sandbox},
    secrets::Redactor,
    util::{
        env::EnvVariableMap,
        files::{self, TempDirectory},
        log,
    },
    workspace::{
        clones::{RoomCloneMetadata, RoomCloneRecord},
        directory::{NoFollowDirectory, sanitize_file_name},
    },
};

/// The timeout for checking out the base branch, including LFS files and submodules.
const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(3600);
const CLONE_SCRIPT: &str = include_str!("scripts/clone.sh");
/// Starts each line in which the script names a part that is not checked out.
const INCOMPLETE_CHECKOUT_MARKER: &str = "Not checked out: ";
const UNMERGED_BRANCH_MARKER: &[u8] = b"unmerged\n";
const MAX_CHECKOUT_ERROR_BYTES: usize = 1500;

pub struct RoomCloneWithMirror {
    pub clone: RoomCloneMetadata,
    pub mirror: GitMirror,
}

/// Returns the name of the clone's directory, if the room has a repository.
pub fn get_clone_directory_name(spec: &RoomSpec) -> Option<String> {
    Some(sanitize_file_name(
        GitUpstream::from_repo(spec.settings.repo.as_ref()?).get_repository_name(),
    ))
}

/// Returns the working directory of the room's sessions: the clone, unless the adapter would then
/// run the repository's plugins without approval.
pub fn get_session_working_directory(spec: &RoomSpec) -> PathBuf {
    if spec.get_unapproved_autorun_paths().is_empty() {
        get_clone_path(spec)
    } else {
        spec.get_room_directory()
    }
}

/// Returns the path of the clone, or the room's directory if the room has no repository.
pub fn get_clone_path(spec: &RoomSpec) -> PathBuf {
    let mut path = spec.get_room_directory();
    path.extend(get_clone_directory_name(spec));
    path
}

pub async fn open_host_git(
    services: &SharedRoomServices,
    spec: &RoomSpec,
) -> Result<HostGitRunner> {
    let writable_directories = spec.host_paths.list_sandbox_writable_directories();
    let git = HostGitRunner::new(&services.host, &spec.trusted_path, &writable_directories).await?;
    Ok(git.with_access_conditions(&services.journal, &spec.agent))
}

/// Returns the variables that name the author and the committer. In a process that runs turns on a
/// clone, the author's name is not a variable, because each turn has its own author.
pub async fn build_git_identity_variables(
    services: &SharedRoomServices,
    spec: &RoomSpec,
    runs_turns: bool,
) -> EnvVariableMap {
    let upstream = spec.settings.repo.as_ref().map(GitUpstream::from_repo);
    let open_git = open_host_git(services, spec);
    let mut variables = read_owner_identity_variables(open_git, upstream.as_ref()).await;
    if runs_turns && upstream.is_some() {
        variables.remove("GIT_AUTHOR_NAME");
    }
    variables
}

pub fn build_branch_push_policy(spec: &RoomSpec) -> BranchPushPolicy {
    let workspace = spec.workspace.clone();
    BranchPushPolicy {
        scope: spec.get_scope(),
        branch_prefix: spec.settings.branch_prefix.as_str().into(),
        shared_branch_patterns: spec.settings.push_branch.clone(),
        owners_directory: workspace.branch_owners_directory(),
        list_scopes: Arc::new(move || {
            workspace
                .list_scopes_including_trash()
                .into_iter()
                .collect()
        }),
    }
}

impl RoomCloneWithMirror {
    /// Creates or adopts the room's clone. Returns `None` if the room has no repository.
    pub async fn ensure_room_git_clone(
        services: &SharedRoomServices,
        spec: &Arc<RoomSpec>,
        sandbox: &Sandbox,
        progress: &GitProgressSender,
    ) -> Result<Option<Self>> {
        let (Some(repo), Some(directory_name)) =
            (&spec.settings.repo, get_clone_directory_name(spec))
        else {
            return Ok(None);
        };
        let (workspace, upstream) = (&spec.workspace, GitUpstream::from_repo(repo));
        let source = upstream.build_url_without_credentials();
        let read_record = {
            let spec = spec.clone();
            move || spec.workspace.read_clone_record(&spec.get_scope())
        };
        let current = files::run_blocking(read_record).await?.current;
        // A room keeps the default branch from the time of cloning.
        let recorded_base = current
            .as_ref()
            .filter(|recorded| recorded.source == source && recorded.is_default_base)
            .map(|recorded| recorded.base.as_str());
        let base = spec
            .settings
            .base
            .as_ref()
            .map(|branch| branch.0.as_str())
            .or(recorded_base);

        let git = open_host_git(services, spec).await?;
        let (mirror, base) = services
            .mirrors
            .open_project_mirror(
                &git,
                upstream,
                base,
                &workspace.mirrors_directory(),
                &workspace.staging_directory(),
                progress,
            )
            .await?;
        let clone = RoomCloneMetadata {
            source,
            base,
            is_default_base: spec.settings.base.is_none(),
            mirror: mirror.directory.clone(),
            snapshot: None,
            directory_name,
        };
        if clone.is_default_base {
            mirror.mark_base_as_default_branch();
        }
        let mut project = Self { clone, mirror };

        let expected = project.clone.clone();
        let existing = update_clone_record(spec, move |room, record, branch| {
            record.mirrors.insert(expected.mirror.clone());
            adopt_existing_git_clone(room, record, &expected, branch)
        });
        project.clone = match existing.await? {
            Some(clone) => {
                let ensure_result = project.mirror.fetch_if_revision_missing(progress).await;
                ensure_result.unwrap_or_else(log::warn);
                clone
            }
            None => {
                project.mirror.refresh_mirror().await;
                project.mirror.fetch_if_revision_missing(progress).await?;
                project
                    .create_room_git_clone(services, spec, sandbox, progress)
                    .await?
            }
        };
        Ok(Some(project))
    }

    /// Adds to `launch_spec` access to the clone's history, and to the upstream as far as the
    /// settings allow.
    pub async fn grant_git_repository_access(
        &self,
        services: &SharedRoomServices,
        spec: &RoomSpec,
        turns: Option<GitTurnTracker>,
        launch_spec: &mut LaunchSpec,
    ) -> Result<()> {
        self.grant_snapshot_access(launch_spec);
        let access = match spec.settings.push {
            _ if spec.settings.permissions < PermissionMode::Ask => return Ok(()),
            true => GitAccessLevel::Push,
            false => GitAccessLevel::Fetch,
        };
        self.add_git_gateway_service(services, spec, access, None, turns, launch_spec)
            .await
            .map(drop)
    }

    /// Builds a launch spec that runs the daemon's `script` in the clone. Whatever the agent's
    /// permissions are, the script can write the scope's directory, and reach only the Git service.
    pub async fn build_clone_update_launch_spec(
        &self,
        services: &SharedRoomServices,
        spec: &RoomSpec,
        sandbox: &Sandbox,
        script: &str,
        access: GitAccessLevel,
    ) -> Result<LaunchSpec> {
        let host = &services.host;
        let mut launch_spec =
            mounts::build_readonly_script_launch_spec(spec, sandbox, host, script, &[]).await?;
        launch_spec.working_directory = get_clone_path(spec);
        let room_directory = spec.get_room_directory();
        for grant in &mut launch_spec.mounts.grants {
            if let PathGrant::Managed(path, path_access) = grant
                && *path == room_directory
            {
                *path_access = PathAccess::Write;
            }
        }
        launch_spec.network = Some(SandboxGatewayConfig {
            is_isolated: true,
            egress_policy: EgressPolicy::default(),
            services: Vec::new(),
        });
        self.grant_snapshot_access(&mut launch_spec);
        self.add_git_gateway_service(services, spec, access, None, None, &mut launch_spec)
            .await?;
        Ok(launch_spec)
    }

    fn grant_snapshot_access(&self, launch_spec: &mut LaunchSpec) {
        if let Some(snapshot) = &self.clone.snapshot {
            let grant = PathGrant::Managed(snapshot.join("objects"), PathAccess::Read);
            launch_spec.mounts.grants.push(grant);
        }
    }

    /// Adds the Git service to `launch_spec`, and returns the directories of the served mirrors.
    /// `turns` is `None` for a process that runs no turns.
    async fn add_git_gateway_service(
        &self,
        services: &SharedRoomServices,
        spec: &RoomSpec,
        access: GitAccessLevel,
        progress: Option<&GitProgressSender>,
        turns: Option<GitTurnTracker>,
        launch_spec: &mut LaunchSpec,
    ) -> Result<Vec<PathBuf>> {
        let (mirrors, untrusted) = (
            services.mirrors.clone(),
            spec.host_paths.list_sandbox_writable_directories(),
        );
        let origin = HistoryEventScope::from_scope(&spec.agent, &spec.get_scope(), None);
        let room_directory = spec.get_room_directory();
        let git_directory = format!("{}/.git", self.clone.directory_name);
        let context = GitScopeContext {
            policy: build_branch_push_policy(spec),
            protected_patterns: spec.settings.protect.clone(),
            edit_clone_config: Arc::new(move |edit: GitConfigEdit| {
                edit_clone_config(&room_directory, &git_directory, edit)
                    .context("Cannot edit the clone's Git config")
            }),
            turns: turns.unwrap_or_else(|| GitTurnTracker::new(watch::channel(origin).1)),
            journal: services.journal.clone(),
        };
        let api = GitHttpService::new(
            self.mirror.clone(),
            mirrors,
            &services.host,
            untrusted,
            context,
            access,
            progress,
        )
        .await?;
        let mirror_directories = api.list_mirror_directories();
        launch_spec.mounts.grants.push(PathGrant::Managed(
            api.config_directory().into(),
            PathAccess::Read,
        ));
        if let Some(network) = &mut launch_spec.network {
            network.services.push(Box::new(api));
        }
        Ok(mirror_directories)
    }

    /// Runs Git in a sandboxed staging directory, and moves the finished clone into the room.
    async fn create_room_git_clone(
        &self,
        services: &SharedRoomServices,
        spec: &Arc<RoomSpec>,
        sandbox: &Sandbox,
        progress: &GitProgressSender,
    ) -> Result<RoomCloneMetadata> {
        let snapshot = self.mirror.create_mirror_snapshot().await?;
        // Recorded first, so that `rooms prune` does not delete the snapshot during the checkout.
        let snapshot_path = snapshot.clone();
        update_clone_record(spec, move |_, record, _| {
            Ok(record.mirrors.insert(snapshot_path))
        })
        .await?;
        let parent = spec.workspace.staging_directory();
        let staging_directory =
            files::run_blocking(move || TempDirectory::new_in(&parent, "")).await?;
        let RoomCloneMetadata {
            source,
            base,
            directory_name,
            ..
        } = &self.clone;
        let arguments: [&str; 5] = [
            &snapshot.display().to_string(),
            directory_name,
            source,
            base,
            &spec.get_branch_name(),
        ];
        let mut launch_spec = mounts::build_readonly_script_launch_spec(
            spec,
            sandbox,
            &services.host,
            CLONE_SCRIPT,
            &arguments,
        )
        .await?;
        launch_spec.working_directory = staging_directory.path().into();
        launch_spec.mounts.grants.extend([
            PathGrant::Managed(staging_directory.path().into(), PathAccess::Write),
            PathGrant::Managed(snapshot.clone(), PathAccess::Read),
        ]);
        launch_spec.network = Some(SandboxGatewayConfig {
            is_isolated: true,
            egress_policy: EgressPolicy::default(),
            services: Vec::new(),
        });
        let mirrors = self
            .add_git_gateway_service(
                services,
                spec,
                GitAccessLevel::MirrorOnly,
                Some(progress),
                None,
                &mut launch_spec,
            )
            .await?;
        let output = launch_command(&services.gateway, launch_spec)
            .await?
            .run_to_completion(&[], 1 << 20, tokio::time::sleep(CHECKOUT_TIMEOUT))
            .await;
        let exit = output.exit;
        if !exit.status.is_some_and(|status| status.success()) {
            let reason = exit.format_exit_summary(&Redactor::default());
            return Err(
                Error::failed(format!("Cannot check out {base}: git {reason}"))
                    .with_hint("The next turn retries the checkout."),
            );
        }
        if exit.stderr.contains(INCOMPLETE_CHECKOUT_MARKER) {
            let stderr = Redactor::for_all_live_secrets()
                .redact_text(exit.stderr.trim())
                .to_string();
            let notice = format!(
                "The checkout of {base} is incomplete. `git lfs pull` and `git submodule update \
                 --init` try again. Git reported:\n{}",
                harness_proto::text::truncate_to_last_bytes(&stderr, MAX_CHECKOUT_ERROR_BYTES)
            );
            log::warn(&notice);
            let journal = &services.journal;
            journal.enqueue_agent_notice(&spec.agent, spec.get_scope(), notice);
        }
        if output.stdout.ends_with(UNMERGED_BRANCH_MARKER) {
            let notice = format!(
                "This is a new checkout of {base}. The upstream already has your branch, {}, with \
                 earlier commits that this checkout lacks. To continue that work, run `git pull` \
                 before you edit. A forced push would delete these commits.",
                spec.get_branch_name()
            );
            let journal = &services.journal;
            journal.enqueue_agent_notice(&spec.agent, spec.get_scope(), notice);
        }
        let expected = RoomCloneMetadata {
            snapshot: Some(snapshot),
            ..self.clone.clone()
        };
        let (workspace, room_id) = (spec.workspace.clone(), spec.get_scope());
        let has_setup_command = spec.settings.setup.is_some();
        let staged_clone = staging_directory.path().join(&expected.directory_name);
        files::run_blocking(move || workspace.save_initial_git_index(&room_id, &staged_clone))
            .await
            .unwrap_or_else(log::warn);
        update_clone_record(spec, move |room, record, branch| {
            record.mirrors.extend(mirrors);
            // Another command may have made the same clone meanwhile.
            if let Some(existing) = adopt_existing_git_clone(room, record, &expected, branch)? {
                return Ok(existing);
            }
            record
                .current
                .iter()
                .chain([&expected])
                .try_for_each(|old| room.rename_to_backup(&old.directory_name))?;
            NoFollowDirectory::open_or_create(staging_directory.path())?
                .move_directory_entry(&expected.directory_name, room)?;
            record.is_setup_pending = has_setup_command;
            Ok(record.current.insert(expected).clone())
        })
        .await
    }
}

/// Does nothing if `git_directory` of the room has no readable config.
fn edit_clone_config(
    room_directory: &Path,
    git_directory: &str,
    edit: GitConfigEdit,
) -> std::io::Result<()> {
    if room_directory.is_dir()
        && let Some(directory) =
            NoFollowDirectory::open_or_create(room_directory)?.open_subdirectory(git_directory)
        && let Some(config) = directory.read_small_text_file("config")
        && let Some(edited) = edit(&config)
    {
        directory.write_file("config", edited)?;
    }
    Ok(())
}

/// Applies `update` to the clone record. `update` also receives the room's directory and branch.
async fn update_clone_record<T: Send + 'static>(
    spec: &Arc<RoomSpec>,
    update: impl FnOnce(&NoFollowDirectory, &mut RoomCloneRecord, &str) -> std::io::Result<T>
    + Send
    + 'static,
) -> Result<T> {
    let spec = spec.clone();
    files::run_blocking(move || {
        spec.workspace
            .update_clone_record(&spec.get_scope(), |record| {
                NoFollowDirectory::open_or_create(&spec.get_room_directory())
                    .and_then(|room| update(&room, record, &spec.get_branch_name()))
                    .context("Cannot install the clone in the room's directory")
            })
    })
    .await
}

/// Returns the room's existing clone, if the source and base match `expected`.
fn adopt_existing_git_clone(
    room: &NoFollowDirectory,
    record: &mut RoomCloneRecord,
    expected: &RoomCloneMetadata,
    branch: &str,
) -> std::io::Result<Option<RoomCloneMetadata>> {
    let Some(clone) = room.open_subdirectory(&expected.directory_name) else {
        return Ok(None);
    };
    if let Some(current) = &mut record.current {
        if (&current.source, &current.base) != (&expected.source, &expected.base) {
            return Ok(None);
        }
        if current.mirror != expected.mirror {
            // A clone of 0.2.0 borrows from the mirror of that release.
            let old_mirror = std::mem::replace(&mut current.mirror, expected.mirror.clone());
            if current.snapshot.is_none() && old_mirror.exists() {
                current.snapshot = Some(old_mirror);
            }
        }
        return Ok(Some(current.clone()));
    }
    let is_adopted = crate::migration::adopt_unrecorded_clone(&clone, expected, branch)?;
    record.current = is_adopted.then(|| expected.clone());
    Ok(record.current.clone())
}
