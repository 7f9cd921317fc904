//! Connects a scope to the forge: the target, the facts that the tools need, and the test merge.

use std::sync::Arc;

use harness_proto::{Error, Result, names::PermissionMode};

use super::{AgentConfig, RoomSpec, SharedRoomServices};
use crate::{
    domain::ids::RoomId,
    forge::{ForgeLocation, ForgeScope, ForgeTarget, ScopePullRequests, TOKEN_VARIABLE},
    git::{GitProgressSender, GitUpstream, HostGitRunner},
    settings::AgentSettings,
    util::files,
};

impl AgentConfig {
    /// Whether the agent or any room has a forge, so that no room may get the forge's token.
    pub fn has_any_forge(&self) -> bool {
        let mut rooms = self.settings.rooms.values();
        self.settings.forge.is_some() || rooms.any(|room| room.forge.flatten().is_some())
    }

    /// Returns the forge of `room`, whose effective settings are `settings`.
    pub(super) fn resolve_forge_target(
        &self,
        room: &RoomId,
        settings: &AgentSettings,
    ) -> Option<Result<ForgeTarget>> {
        let location = ForgeLocation::from_settings(settings)?;
        let find_token = |room: Option<&RoomId>| {
            let mut variables = self.variables.as_slice().iter();
            let variable = variables.find(|variable| {
                variable.name == TOKEN_VARIABLE
                    && variable.scope.agent == self.agent
                    && variable.scope.room.as_ref() == room
            });
            variable.map(|variable| variable.to_env_entry().1)
        };
        Some(location.and_then(|location| {
            let room_token = find_token(Some(room));
            let origin = location.api_url.origin();
            if room_token.is_none()
                && let Some(Ok(agent_location)) = ForgeLocation::from_settings(&self.settings)
                && agent_location.api_url.origin() != origin
            {
                return Err(Error::action_required(format!(
                    "The agent's {TOKEN_VARIABLE} is not sent to {}, the forge of room {room}",
                    origin.ascii_serialization()
                ))
                .with_hint(format!(
                    "The owner can run `harnessctl env set {TOKEN_VARIABLE} --room {room}`."
                )));
            }
            ForgeTarget::new(location, room_token.or_else(|| find_token(None)).as_deref())
        }))
    }
}

impl RoomSpec {
    /// Whether sessions get the MCP server `forge`.
    pub fn has_forge_tools(&self) -> bool {
        let settings = &self.settings;
        settings.forge.is_some()
            && settings.repo.is_some()
            && settings.permissions != PermissionMode::Deny
    }

    pub fn has_mcp_servers(&self) -> bool {
        !self.settings.mcp_servers.is_empty() || self.has_forge_tools()
    }

    /// Returns `None` if the room has no forge.
    pub fn open_pull_requests(
        &self,
        services: &SharedRoomServices,
    ) -> Option<Result<ScopePullRequests>> {
        let (forges, journal, scope) = (&services.forges, &services.journal, self.get_scope());
        let open = |target| ScopePullRequests::new(forges, journal, target, &self.agent, &scope);
        Some(self.forge.clone()?.map(open))
    }
}

/// Describes the scope to the forge tools. The scope's clone must exist.
pub(super) async fn build_forge_scope(
    services: &SharedRoomServices,
    spec: &Arc<RoomSpec>,
) -> Result<Option<ForgeScope>> {
    let Some(records) = spec
        .open_pull_requests(services)
        .filter(|_| spec.has_forge_tools())
    else {
        return Ok(None);
    };
    let (workspace, scope) = (spec.workspace.clone(), spec.get_scope());
    let record = files::run_blocking(move || workspace.read_clone_record(&scope)).await?;
    Ok(record.current.map(|clone| ForgeScope {
        records,
        journal: services.journal.clone(),
        branch: spec.get_branch_name(),
        base: clone.base,
        permissions: spec.settings.permissions,
        can_push: spec.settings.push,
    }))
}

/// Whether a merge of `commits` conflicts. The first commit is on the branch `base`.
pub async fn detect_merge_conflict(
    services: &SharedRoomServices,
    spec: &RoomSpec,
    base: &str,
    commits: &[String; 2],
) -> Result<bool> {
    let repo = spec.settings.repo.as_ref();
    let repo = repo.ok_or_else(|| Error::failed("The room has no repository"))?;
    let untrusted = spec.host_paths.list_sandbox_writable_directories();
    let git = HostGitRunner::new(&services.host, &spec.trusted_path, &untrusted).await?;
    let (mirror, _) = services
        .mirrors
        .open_project_mirror(
            &git,
            GitUpstream::from_repo(repo),
            Some(base),
            &spec.workspace.mirrors_directory(),
            &spec.workspace.staging_directory(),
            &GitProgressSender::default(),
        )
        .await?;
    mirror.detect_merge_conflict(commits).await
}
