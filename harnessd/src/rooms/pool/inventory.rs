//! Lists the rooms on disk, including rooms that have no slot in the pool.

use harness_proto::{Result, names::RoomState};

use crate::{
    domain::{
        scope::ScopeId,
        status::{RoomDirectorySummary, RoomStatus},
    },
    rooms::{AgentConfig, RoomPool, inspect::describe_checked_out_branch},
    store::Journal,
    util::files,
};

impl RoomPool {
    /// Returns the branch that `scope` has checked out, or `None` if the room has no repository.
    pub async fn read_checked_out_branch(&self, scope: &ScopeId) -> Result<Option<String>> {
        let spec = self.get_config().build_scope_spec(scope);
        files::run_blocking(move || Ok(describe_checked_out_branch(&spec))).await
    }

    /// Returns the scopes within `scope` that have a directory or a slot, sorted.
    pub async fn list_scopes_within(&self, scope: &ScopeId) -> Result<Vec<ScopeId>> {
        let workspace = self.get_config().workspace.clone();
        let mut scopes = files::run_blocking(move || Ok(workspace.list_scopes())).await?;
        let live_rooms = self.list_pooled_room_statuses().await?;
        scopes.extend(live_rooms.into_iter().map(|room| room.id));
        scopes.retain(|other| scope.contains(other));
        scopes.sort();
        scopes.dedup();
        Ok(scopes)
    }

    /// Returns the status of every room that has a directory or a slot.
    pub async fn list_all_room_statuses(&self) -> Result<Vec<RoomStatus>> {
        let config = self.get_config();
        let mut live_rooms = self.list_pooled_room_statuses().await?;
        let journal = self.services.journal.clone();
        files::run_blocking(move || {
            let mut ids = config.workspace.list_scopes();
            ids.extend(live_rooms.iter().map(|room| room.id.clone()));
            ids.sort();
            ids.dedup();
            let build_status = |id: ScopeId| {
                let build_asleep_status = || build_asleep_room_status(&config, &journal, &id);
                let on_disk = Some(RoomDirectorySummary {
                    directory: config.workspace.room_directory(&id),
                    size_bytes: config.workspace.measure_room_disk_usage(&id),
                    last_turn_ms: journal.get_last_turn_timestamp_ms(&config.agent, &id),
                });
                RoomStatus {
                    on_disk,
                    branch: describe_checked_out_branch(&config.build_scope_spec(&id)),
                    ..live_rooms
                        .extract_if(.., |room| room.id == id)
                        .next()
                        .unwrap_or_else(build_asleep_status)
                }
            };
            Ok(ids.into_iter().map(build_status).collect())
        })
        .await
    }
}

/// Builds the status that `scope` has without a slot in the pool. Does no I/O.
pub(super) fn build_asleep_room_status(
    config: &AgentConfig,
    journal: &Journal,
    scope: &ScopeId,
) -> RoomStatus {
    let spec = config.build_scope_spec(scope);
    let (thread_id, first_message) = (config.workspace.get_thread_record(scope))
        .map(|record| (record.thread_id, record.first_message))
        .unwrap_or_default();
    RoomStatus {
        agent: config.agent.clone(),
        id: scope.clone(),
        branch: spec.settings.repo.as_ref().map(|_| spec.get_branch_name()),
        thread_id,
        first_message,
        pull_request: journal.get_latest_pull_request(&config.agent, scope),
        state: RoomState::Asleep,
        running_turn: None,
        queued_count: 0,
        permissions: config.get_effective_permission_mode(Some(&scope.room)),
        usage: None,
        on_disk: None,
    }
}
