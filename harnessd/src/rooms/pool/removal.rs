//! Removes rooms to the trash, restores them, and empties the trash.

use std::{sync::Arc, time::Duration};

use harness_proto::{Error, ErrorContext, Result, text};
use jiff::Timestamp;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    domain::scope::ScopeId,
    rooms::{
        AgentConfig, RoomPool,
        inspect::{UnpushedWorkFinder, find_loose_file},
        pool::spares::find_required_fingerprint,
    },
    store::{Journal, StoredSession},
    util::{disk, files, log},
    workspace::{AgentWorkspace, threads::CheckoutStage},
};

/// During a turn the trash is purged at least as often as the monitor checks the disk, because the
/// monitor stops rooms.
const BUSY_PURGE_INTERVAL: Duration = Duration::from_millis(500);
const IDLE_PURGE_INTERVAL: Duration = Duration::from_secs(10);
/// The space that a trash entry's own files may need.
const TRASH_ENTRY_BYTES: u64 = 1 << 20;

/// The outcome for several scopes is the greatest of the single outcomes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum RoomRemovalOutcome {
    Deleted,
    Trashed,
    /// Free disk space is under the reserve, so the trash cannot keep the room.
    DeletedForSpace,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RemovalMode {
    /// Moves a room to the trash, unless the room has unpushed work.
    Trash,
    /// Deletes a room permanently.
    Force,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PruneExecution {
    Apply,
    /// Only lists the rooms that would be removed.
    DryRun,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RemovalCondition {
    /// The scope is deleted permanently.
    Forced,
    HasNoUnpushedWork,
    /// The scope also has no files outside the repositories, apart from caches.
    HasOnlyPushedWork,
}

#[derive(Clone, Copy)]
pub(super) struct RemovalRequest {
    pub condition: RemovalCondition,
    /// If set, a scope that was used at or after this time is kept.
    pub unused_since: Option<Timestamp>,
    /// Scopes that have the same removal time are restored together.
    pub removed_at: Timestamp,
}

impl RemovalRequest {
    fn new(mode: RemovalMode, unused_since: Option<Timestamp>) -> Self {
        let condition = match mode {
            RemovalMode::Force => RemovalCondition::Forced,
            RemovalMode::Trash => RemovalCondition::HasNoUnpushedWork,
        };
        Self {
            condition,
            unused_since,
            removed_at: Timestamp::now(),
        }
    }
}

pub(super) enum RemovalAttempt {
    Removed(RoomRemovalOutcome),
    /// This scope has an unfinished turn.
    Busy(ScopeId),
    RecentlyUsed,
}

#[derive(Default)]
pub struct RoomPruneResult {
    pub removed: Vec<ScopeId>,
    /// The rooms of `removed` that are deleted permanently because the disk is low.
    pub deleted_for_space: Vec<ScopeId>,
    /// For each expired room that was not removed, the reason.
    pub kept: Vec<Error>,
}

impl RoomPool {
    /// Moves `room` and the threads of `room` to the trash, unless one has unpushed work. With
    /// `Force`, or if the disk is low, deletes all permanently.
    pub async fn remove_room(
        &self,
        room: ScopeId,
        mode: RemovalMode,
    ) -> Result<RoomRemovalOutcome> {
        let config = self.get_config();
        let mut finder = UnpushedWorkFinder::new(&self.services, &config);
        let scopes = self.list_scopes_within(&room).await?;
        match self
            .try_remove_scopes(scopes, RemovalRequest::new(mode, None), &mut finder)
            .await?
        {
            RemovalAttempt::Removed(outcome) => Ok(outcome),
            RemovalAttempt::Busy(scope) => Err(create_busy_error(&scope)),
            RemovalAttempt::RecentlyUsed => Err(create_busy_error(&room)),
        }
    }

    /// Reverses the last removal within `room`. A scope that cannot be restored does not stop the
    /// restoration of the others.
    pub async fn restore_room_from_trash(&self, room: ScopeId) -> Result<()> {
        let workspace = self.get_config().workspace.clone();
        let scopes = files::run_blocking(move || {
            let scopes = workspace.list_last_removed_scopes(&room);
            Ok(if scopes.is_empty() {
                vec![room]
            } else {
                scopes
            })
        });
        let mut result = Ok(());
        for scope in scopes.await? {
            result = result.and(self.restore_scope_from_trash(scope).await);
        }
        result
    }

    async fn restore_scope_from_trash(&self, room: ScopeId) -> Result<()> {
        let (config, journal) = (self.get_config(), self.services.journal.clone());
        let guard = self
            .suspend_idle_room(&room)
            .await?
            .ok_or_else(|| create_busy_error(&room))?;
        files::run_blocking(move || {
            let _guard = guard;
            let Some(json) = config.workspace.restore_room_from_trash(&room)? else {
                return Ok(());
            };
            let sessions: Vec<(String, StoredSession)> = serde_json::from_str(&json).context(
                format_args!("Room {room} is restored without its conversations"),
            )?;
            for (key, session) in sessions {
                journal.store_session(&config.agent, &key, session);
            }
            Ok(())
        })
        .await
    }

    /// Removes the rooms whose last turn, or else last change, was before `cutoff`.
    pub async fn prune_inactive_rooms(
        &self,
        cutoff: Timestamp,
        mode: RemovalMode,
        execution: PruneExecution,
    ) -> Result<RoomPruneResult> {
        let config = self.get_config();
        let mut finder = UnpushedWorkFinder::new(&self.services, &config);
        let mut pruned = RoomPruneResult::default();
        let workspace = config.workspace.clone();
        let request = RemovalRequest::new(mode, Some(cutoff));
        for room in files::run_blocking(move || Ok(workspace.list_scopes())).await? {
            let result = match execution {
                PruneExecution::Apply => {
                    self.try_remove_scopes(vec![room.clone()], request, &mut finder)
                        .await
                }
                PruneExecution::DryRun => {
                    self.predict_scope_removal(&room, request, &mut finder)
                        .await
                }
            };
            match result {
                Ok(RemovalAttempt::Removed(outcome)) => {
                    if outcome == RoomRemovalOutcome::DeletedForSpace {
                        pruned.deleted_for_space.push(room.clone());
                    }
                    pruned.removed.push(room);
                }
                Ok(RemovalAttempt::Busy(_) | RemovalAttempt::RecentlyUsed) => {}
                Err(error) => pruned.kept.push(error),
            }
        }
        if execution == PruneExecution::Apply {
            let workspace = config.workspace.clone();
            let result = files::run_blocking(move || {
                purge_room_trash(&workspace)?;
                workspace.remove_unused_mirrors()
            });
            pruned.kept.extend(result.await.err());
        }
        Ok(pruned)
    }

    /// Removes all of `scopes` if each meets the conditions of `request`, and otherwise none.
    pub(super) async fn try_remove_scopes(
        &self,
        scopes: Vec<ScopeId>,
        request: RemovalRequest,
        finder: &mut UnpushedWorkFinder<'_>,
    ) -> Result<RemovalAttempt> {
        let (config, journal) = (self.get_config(), self.services.journal.clone());
        let mut guards = Vec::new();
        for scope in &scopes {
            if self.is_recently_used(scope, request).await? {
                return Ok(RemovalAttempt::RecentlyUsed);
            }
            match self.suspend_idle_room(scope).await? {
                Some(guard) => guards.push(guard),
                None => return Ok(RemovalAttempt::Busy(scope.clone())),
            }
        }
        for scope in &scopes {
            check_removal_condition(&config, scope, request.condition, finder).await?;
            // A turn may have arrived during the check.
            if self.is_recently_used(scope, request).await? {
                return Ok(RemovalAttempt::RecentlyUsed);
            }
        }
        let (trash_changes, spares) = (self.trash_changes.clone(), self.spares.clone());
        files::run_blocking(move || {
            let _guards = guards;
            let removal = scopes
                .iter()
                .try_fold(RoomRemovalOutcome::Deleted, |outcome, scope| {
                    remove_room_files_and_records(&config, &journal, scope, request)
                        .map(|scope_outcome| outcome.max(scope_outcome))
                });
            delete_unneeded_ready_spares(&config).unwrap_or_else(log::warn);
            spares.request_reconciliation();
            trash_changes.try_send(()).ok();
            removal.map(RemovalAttempt::Removed)
        })
        .await
    }

    /// Returns the result that removing `scope` would have now.
    async fn predict_scope_removal(
        &self,
        scope: &ScopeId,
        request: RemovalRequest,
        finder: &mut UnpushedWorkFinder<'_>,
    ) -> Result<RemovalAttempt> {
        if self.is_recently_used(scope, request).await? {
            return Ok(RemovalAttempt::RecentlyUsed);
        }
        let config = self.get_config();
        check_removal_condition(&config, scope, request.condition, finder).await?;
        files::run_blocking(move || {
            Ok(RemovalAttempt::Removed(match request.condition {
                RemovalCondition::Forced => RoomRemovalOutcome::Deleted,
                _ if has_space_for_trash_entry(&config.workspace) => RoomRemovalOutcome::Trashed,
                _ => RoomRemovalOutcome::DeletedForSpace,
            }))
        })
        .await
    }

    /// Stops the process of `room`. New turns of the room wait until the guard is dropped. Returns
    /// `None` if `room` has an unfinished turn.
    async fn suspend_idle_room(&self, room: &ScopeId) -> Result<Option<DropGuard>> {
        let resume_token = CancellationToken::new();
        let guard = resume_token.clone().drop_guard();
        let room = room.clone();
        let request = self
            .state
            .call_actor(move |state| state.suspend_idle_room(&room, resume_token));
        let Ok(exit_token) = request.await? else {
            return Ok(None);
        };
        if let Some(exit_token) = exit_token {
            exit_token.cancelled().await;
        }
        Ok(Some(guard))
    }

    async fn is_recently_used(&self, scope: &ScopeId, request: RemovalRequest) -> Result<bool> {
        let Some(cutoff) = request.unused_since else {
            return Ok(false);
        };
        let last_use = self.read_room_last_use_time(scope).await?;
        Ok(last_use.is_none_or(|last_use| last_use >= cutoff))
    }

    async fn read_room_last_use_time(&self, room: &ScopeId) -> Result<Option<Timestamp>> {
        let config = self.get_config();
        if let Some(milliseconds) = self
            .services
            .journal
            .get_last_turn_timestamp_ms(&config.agent, room)
        {
            return Ok(Timestamp::from_millisecond(milliseconds).ok());
        }
        let directory = config.workspace.room_directory(room);
        files::run_blocking(move || {
            let modified = directory
                .metadata()
                .and_then(|metadata| metadata.modified());
            Ok(modified.ok().and_then(|time| time.try_into().ok()))
        })
        .await
    }
}

fn create_busy_error(room: &ScopeId) -> Error {
    Error::busy(format!("Room {room} has a turn in flight"))
        .with_hint(format!("Wait, or run `harnessctl rooms cancel {room}`."))
}

async fn check_removal_condition(
    config: &AgentConfig,
    room: &ScopeId,
    condition: RemovalCondition,
    finder: &mut UnpushedWorkFinder<'_>,
) -> Result<()> {
    let mut work = None;
    if condition == RemovalCondition::HasOnlyPushedWork {
        let directory = config.workspace.room_directory(room);
        let file = files::run_blocking(move || Ok(find_loose_file(&directory))).await?;
        let path = file.map(|file| text::escape_to_single_line(&file.to_string_lossy()));
        work = path.map(|path| format!("{path} is in no repository"));
    }
    if work.is_none() && condition != RemovalCondition::Forced {
        work = finder.describe_unpushed_work_in_room(room).await;
    }
    work.map_or(Ok(()), |work| {
        Err(
            Error::action_required(format!("Room {room} is kept: {work}")).with_hint(format!(
                "`harnessctl rooms diff {room}` shows its work, and `rooms bundle` \
             saves commits. --force deletes the room."
            )),
        )
    })
}

/// Deletes the ready spare of each room that has no threads left.
fn delete_unneeded_ready_spares(config: &AgentConfig) -> Result<()> {
    let mut spares = config
        .workspace
        .list_spare_records()
        .into_iter()
        .filter(|spare| {
            matches!(spare.stage, CheckoutStage::ReadySpare(_))
                && find_required_fingerprint(config, &spare.room).is_none()
        });
    spares.try_for_each(|spare| config.workspace.delete_unclaimed_spare(&spare.get_scope()))
}

fn remove_room_files_and_records(
    config: &AgentConfig,
    journal: &Journal,
    room: &ScopeId,
    request: RemovalRequest,
) -> Result<RoomRemovalOutcome> {
    let force = request.condition == RemovalCondition::Forced;
    let AgentConfig {
        agent, workspace, ..
    } = config;
    let directory = workspace.room_directory(room);
    let session_directory = directory.display().to_string();
    // The files are deleted first, because the database write may need the disk space.
    let result = if force || directory.symlink_metadata().is_err() {
        workspace
            .delete_room(room)
            .map(|()| RoomRemovalOutcome::Deleted)
    } else {
        let sessions = journal.list_stored_room_sessions(agent, &session_directory);
        let sessions = serde_json::to_string(&sessions).context("Cannot save the sessions")?;
        // Older entries are deleted first, in case the disk has no space for this one.
        purge_room_trash(workspace).unwrap_or_else(log::warn);
        if has_space_for_trash_entry(workspace)
            && workspace
                .move_room_to_trash(room, &sessions, request.removed_at)?
                .is_some()
        {
            Ok(RoomRemovalOutcome::Trashed)
        } else {
            workspace
                .delete_room(room)
                .map(|()| RoomRemovalOutcome::DeletedForSpace)
        }
    };
    journal.delete_stored_sessions(agent, Some(session_directory));
    result.inspect(|_| {
        journal.delete_room_record(agent, room);
        // Expiry is automatic, so the thread's events stay for `history-days`.
        if request.condition != RemovalCondition::HasOnlyPushedWork {
            journal.delete_room_events(agent, room);
        }
    })
}

/// Whether free disk space is far enough above the reserve for the trash to keep a new entry.
fn has_space_for_trash_entry(workspace: &AgentWorkspace) -> bool {
    let (free_bytes, reserve_bytes) =
        disk::read_free_and_reserved_space(&workspace.root().join("rooms"));
    free_bytes >= reserve_bytes + TRASH_ENTRY_BYTES
}

fn purge_room_trash(workspace: &AgentWorkspace) -> Result<()> {
    workspace.purge_expired_or_excess_trash(|| {
        let (free_bytes, reserve_bytes) =
            disk::read_free_and_reserved_space(&workspace.trash_directory());
        free_bytes < reserve_bytes
    })
}

/// Purges the trash until the pool is dropped. An empty trash is not polled.
pub(super) async fn run_trash_purger(
    mut config_receiver: watch::Receiver<Arc<AgentConfig>>,
    mut idle_receiver: watch::Receiver<bool>,
    mut trash_changes: mpsc::Receiver<()>,
) {
    let mut last_error = None;
    loop {
        let workspace = config_receiver.borrow_and_update().workspace.clone();
        let purge = files::run_blocking(move || {
            purge_room_trash(&workspace).map(|()| !workspace.list_trashed_rooms().is_empty())
        });
        let result = purge.await;
        let has_entries = result != Ok(false);
        if result.as_ref().err() != last_error.as_ref() {
            last_error = result.err().inspect(|error| log::warn(error));
        }
        let interval = match *idle_receiver.borrow_and_update() {
            true => IDLE_PURGE_INTERVAL,
            false => BUSY_PURGE_INTERVAL,
        };
        tokio::select! {
            change = trash_changes.recv() => if change.is_none() { return },
            Ok(()) = config_receiver.changed() => {}
            Ok(()) = idle_receiver.changed(), if has_entries => {}
            () = sleep(interval), if has_entries => {}
        }
    }
}
