//! The `rooms` commands.

use futures_util::future::try_join_all;
use harness_proto::{Error, Result, text};
use jiff::{SignedDuration, Timestamp};

use super::{
    AgentSelector, Daemon, replaced_clones::find_unpushed_replaced_clone_warnings, validation,
};
use crate::{
    agent::{
        AgentHandle, {self},
    },
    domain::{
        ids::RoomId,
        scope::ScopeId,
        status::{CommandConfirmation, RoomStatus, SettingsNotice},
    },
    rooms::{self, DiffFormat, PruneExecution, RemovalMode, RoomCommandOutput, RoomRemovalOutcome},
    settings::{AddedHostList, AgentSettings, CliCallerEnvironment, SettingEdit, SettingsSection},
    util::{
        files,
        net::{self, NetworkDestination},
    },
    workspace::trash::RETENTION_DAYS,
};

/// Warns if `room` has had no turn. A room can be configured before the first turn, so an unknown
/// name is accepted, but may be a typo.
pub(super) async fn build_unknown_room_warning(
    agent: &AgentHandle,
    room: &RoomId,
) -> Option<SettingsNotice> {
    let text = format!(
        "Room {room} has had no turn yet. If you meant another, `harnessctl rooms` lists the rooms."
    );
    let scopes = agent
        .pool
        .list_scopes_within(&room.clone().into())
        .await
        .ok()?;
    scopes.is_empty().then(|| SettingsNotice::warning(text))
}

fn format_room_restore_hint(room: &str) -> String {
    format!(
        "`harnessctl rooms restore {room}` reverses the removal within {RETENTION_DAYS} days, \
         unless the disk runs low."
    )
}

impl Daemon {
    pub async fn list_rooms(&self, agent: AgentSelector) -> Result<Vec<RoomStatus>> {
        let agents = self.list_agents(agent).await?;
        Ok(try_join_all(
            agents
                .iter()
                .map(|agent| agent.pool.list_all_room_statuses()),
        )
        .await?
        .concat())
    }

    pub async fn add_room_allowed_host(
        &self,
        agent: AgentSelector,
        room: RoomId,
        host: String,
    ) -> Result<CommandConfirmation> {
        let destination = NetworkDestination::try_from(host).map_err(Error::invalid_usage)?;
        let agent = self.find_agent(agent).await?;
        let mut message =
            format!("Room {room} may reach {destination}, besides the agent's hosts.");
        if net::is_localhost(&destination.host) {
            message +=
                " A running turn can use that port only through the proxy, as host.internal.";
        }
        let notices = Vec::from_iter(build_unknown_room_warning(&agent, &room).await);
        let edit = self.registry.call_actor(move |registry| {
            registry.edit_and_save_settings(|draft| {
                draft.add_room_host((&agent.id, &room), AddedHostList::Extra, &destination)
            })
        });
        edit.await??;
        Ok(CommandConfirmation { message, notices })
    }

    /// Applies the edits that `build_edits` computes from the room's current settings.
    pub async fn edit_room_settings(
        &self,
        agent: AgentSelector,
        room: RoomId,
        caller: CliCallerEnvironment,
        build_edits: impl FnOnce(AgentSettings) -> Vec<SettingEdit> + Send + 'static,
    ) -> Result<CommandConfirmation> {
        let agent = self.find_agent(agent).await?;
        let id = agent.id.clone();
        let previous_warnings = agent::collect_agent_config_warnings(agent.get_config()).await?;
        let new_room_warning = build_unknown_room_warning(&agent, &room).await;
        let host_paths = agent.get_config().host_paths.clone();
        let message = format!("Changed room {room} of agent {id}.");
        let edit = self.registry.call_actor(move |registry| {
            registry.edit_and_save_settings(|draft| {
                draft.apply_setting_edits(
                    SettingsSection::Room(&id, &room),
                    &build_edits(
                        draft
                            .parse_settings()?
                            .get_agent_settings(&id)
                            .resolve_for_room(&room),
                    ),
                    &caller,
                )?;
                let settings = draft
                    .parse_settings()?
                    .get_agent_settings(&id)
                    .resolve_for_room(&room);
                validation::check_configured_paths_exist(&settings)?;
                crate::rooms::read_owner_instructions_file(&settings, &host_paths).map(drop)
            })
        });
        let old_config = agent.get_config();
        edit.await??;
        let unpushed_work =
            find_unpushed_replaced_clone_warnings(&self.services, &old_config, &agent.get_config())
                .await?;
        Ok(CommandConfirmation {
            message,
            notices: agent::collect_agent_config_warnings(agent.get_config())
                .await?
                .into_iter()
                .filter(|note| !previous_warnings.contains(note))
                .chain(new_room_warning)
                .chain(unpushed_work)
                .collect(),
        })
    }

    pub async fn cancel_room_turns(
        &self,
        agent: AgentSelector,
        room: ScopeId,
    ) -> Result<CommandConfirmation> {
        let agent = self.find_agent_and_require_room(agent, &room).await?;
        let turn_count = agent.pool.cancel_room_turns(room.clone()).await?;
        Ok(CommandConfirmation::new(format!(
            "Cancelled {} in room {room}.",
            text::format_pluralized_count(turn_count, "turn")
        )))
    }

    pub async fn reset_room_sessions(
        &self,
        agent: AgentSelector,
        room: ScopeId,
    ) -> Result<CommandConfirmation> {
        let agent = self.find_agent_and_require_room(agent, &room).await?;
        agent
            .pool
            .clear_sessions(Some(room.clone()))
            .await
            .map(|()| {
                CommandConfirmation::new(format!("Room {room} starts new sessions from now on."))
            })
    }

    pub async fn exec_in_room(
        &self,
        agent: AgentSelector,
        room: ScopeId,
        argv: Vec<String>,
        input: impl futures_util::Stream<Item = Vec<u8>> + Send + 'static,
    ) -> Result<tokio::sync::mpsc::Receiver<RoomCommandOutput>> {
        if argv.is_empty() {
            return Err(Error::invalid_usage("No command was given")
                .with_hint("Give the command after `--`."));
        }
        let config = self
            .find_agent_and_require_directory(agent, &room)
            .await?
            .get_config();
        rooms::exec_in_room(&self.services, &config, &room, argv, input).await
    }

    pub async fn stream_room_git_diff(
        &self,
        agent: AgentSelector,
        room: ScopeId,
        format: DiffFormat,
    ) -> Result<tokio::sync::mpsc::Receiver<RoomCommandOutput>> {
        let config = self
            .find_agent_and_require_directory(agent, &room)
            .await?
            .get_config();
        rooms::stream_room_git_diff(&self.services, &config, &room, format).await
    }

    pub async fn stream_room_git_bundle(
        &self,
        agent: AgentSelector,
        room: ScopeId,
        directory: Option<String>,
    ) -> Result<tokio::sync::mpsc::Receiver<RoomCommandOutput>> {
        let config = self
            .find_agent_and_require_directory(agent, &room)
            .await?
            .get_config();
        rooms::stream_room_git_bundle(&self.services, &config, &room, directory).await
    }

    pub async fn remove_room(
        &self,
        agent: AgentSelector,
        room: ScopeId,
        mode: RemovalMode,
    ) -> Result<CommandConfirmation> {
        if mode == RemovalMode::Force
            && self
                .delete_trashed_room(agent.clone(), room.clone())
                .await?
        {
            return Ok(CommandConfirmation::new(format!(
                "Deleted room {room} from the trash."
            )));
        }
        let agent = self.find_agent_and_require_room(agent, &room).await?;
        let removal = agent.pool.remove_room(room.clone(), mode).await?;
        self.services.journal.vacuum_database().await;
        Ok(CommandConfirmation::new(match removal {
            RoomRemovalOutcome::Trashed => format!(
                "Moved room {room} to the trash. {}",
                format_room_restore_hint(&room.to_string())
            ),
            RoomRemovalOutcome::Deleted => format!("Deleted room {room}."),
            RoomRemovalOutcome::DeletedForSpace => {
                format!("Deleted room {room} permanently. The disk is too full to use the trash.")
            }
        }))
    }

    pub async fn restore_room_from_trash(
        &self,
        agent: AgentSelector,
        room: ScopeId,
    ) -> Result<CommandConfirmation> {
        let agent = self.find_agent(agent).await?;
        agent.pool.restore_room_from_trash(room.clone()).await?;
        Ok(CommandConfirmation::new(format!("Restored room {room}.")))
    }

    /// Deletes `room` if the room exists only in the trash. Returns whether the room was deleted.
    async fn delete_trashed_room(&self, agent: AgentSelector, room: ScopeId) -> Result<bool> {
        let agent = self.find_agent(agent).await?;
        let exists = !agent.pool.list_scopes_within(&room).await?.is_empty();
        let workspace = agent.get_config().workspace.clone();
        files::run_blocking(move || {
            if exists || workspace.list_last_removed_scopes(&room).is_empty() {
                return Ok(false);
            }
            workspace.delete_room_from_trash(&room).map(|()| true)
        })
        .await
    }

    pub async fn prune_inactive_rooms(
        &self,
        agent: AgentSelector,
        older_than_ms: i64,
        mode: RemovalMode,
        execution: PruneExecution,
    ) -> Result<CommandConfirmation> {
        let age = Some(SignedDuration::from_millis(older_than_ms)).filter(|age| age.is_positive());
        let cutoff = age
            .and_then(|age| Timestamp::now().checked_sub(age).ok())
            .ok_or_else(|| {
                Error::invalid_usage(format!(
                    "--older-than must be a positive duration, got {older_than_ms} ms"
                ))
            })?;
        let pruned = self
            .find_agent(agent)
            .await?
            .pool
            .prune_inactive_rooms(cutoff, mode, execution)
            .await?;
        self.services.journal.vacuum_database().await;
        let is_dry_run = execution == PruneExecution::DryRun;
        let message = match &pruned.removed[..] {
            [] if pruned.kept.is_empty() => "No room has been unused for that long.".into(),
            [] if is_dry_run => "No room would be removed.".into(),
            [] => "No room was removed.".into(),
            removed => {
                format!(
                    "{} {}: {}.",
                    if is_dry_run {
                        "Would remove"
                    } else {
                        "Removed"
                    },
                    text::format_pluralized_count(removed.len(), "room"),
                    removed
                        .iter()
                        .map(ScopeId::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
        };
        let restore_hint = match (mode, execution) {
            _ if pruned.removed.len() == pruned.deleted_for_space.len() => None,
            (RemovalMode::Force, _) => Some("With --force, rooms are deleted permanently.".into()),
            (RemovalMode::Trash, PruneExecution::Apply) => Some(format_room_restore_hint("ROOM")),
            (RemovalMode::Trash, PruneExecution::DryRun) => None,
        };
        let low_disk_warnings = pruned.deleted_for_space.iter().map(|room| {
            let verb = if is_dry_run { "would be" } else { "is" };
            SettingsNotice::warning(format!(
                "Room {room} {verb} deleted permanently. The disk is too full to use the trash."
            ))
        });
        Ok(CommandConfirmation {
            message,
            notices: pruned
                .kept
                .iter()
                .map(|reason| SettingsNotice::warning(reason.to_string()))
                .chain(low_disk_warnings)
                .chain(restore_hint.map(SettingsNotice::info))
                .collect(),
        })
    }

    /// Like [`Self::find_agent_and_require_room`], but a room with only threads is an error.
    async fn find_agent_and_require_directory(
        &self,
        agent: AgentSelector,
        room: &ScopeId,
    ) -> Result<AgentHandle> {
        let agent = self.find_agent_and_require_room(agent, room).await?;
        match agent.pool.list_scopes_within(room).await?.first() {
            Some(thread) if thread != room => Err(Error::invalid_usage(format!(
                "Room {room} has only threads, each with a separate directory"
            ))
            .with_hint(format!(
                "Name one, such as {thread}. `harnessctl rooms` lists the threads."
            ))),
            _ => Ok(agent),
        }
    }

    async fn find_agent_and_require_room(
        &self,
        agent: AgentSelector,
        room: &ScopeId,
    ) -> Result<AgentHandle> {
        let agent = self.find_agent(agent).await?;
        if !agent.pool.list_scopes_within(room).await?.is_empty() {
            return Ok(agent);
        }
        let (workspace, room_id) = (agent.get_config().workspace.clone(), room.clone());
        if files::run_blocking(move || Ok(!workspace.list_last_removed_scopes(&room_id).is_empty()))
            .await?
        {
            return Err(Error::invalid_usage(format!("Room {room} is in the trash"))
                .with_hint(format_room_restore_hint(&room.to_string())));
        }
        let mut hint = "`harnessctl rooms` lists the rooms.".to_owned();
        if room.thread.is_some() {
            hint += &format!(
                " A thread that began under `--scope room` or in 0.2.0 uses the directory of {}.",
                room.room
            );
        }
        Err(Error::invalid_usage(format!("Agent {} has no room {room}", agent.id)).with_hint(hint))
    }
}
