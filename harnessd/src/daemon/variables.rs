//! The `env` commands.

use harness_proto::{Error, Result, names::CredentialMode};

use super::{AgentSelector, Daemon, rooms::build_unknown_room_warning};
use crate::{
    agent::AgentHandle,
    domain::{
        ids::RoomId,
        status::{CommandConfirmation, SettingsNotice},
    },
    forge,
    secrets::{self},
    settings::{EnvVariableScope, StoredEnvVariable, VariableVisibility},
};

/// Minimum length at which the value of a variable with a key-like name is treated as a secret. A
/// shorter value is more likely a setting.
const MIN_KEY_LENGTH: usize = 12;

impl Daemon {
    /// If `room` is `None`, the variable applies to every room.
    pub async fn set_stored_variable(
        &self,
        agent: AgentSelector,
        room: Option<RoomId>,
        name: String,
        value: String,
        visibility: VariableVisibility,
    ) -> Result<CommandConfirmation> {
        let (agent, scope) = self.resolve_variable_scope(agent, room).await?;
        let is_exposed = visibility == VariableVisibility::Plain
            && secrets::is_secret_variable_name(&name)
            && value.len() >= MIN_KEY_LENGTH;
        let visibility = if is_exposed {
            VariableVisibility::Secret
        } else {
            visibility
        };
        let variable = StoredEnvVariable::new(scope.clone(), name.clone(), value, visibility)?;
        let mut notes = Vec::new();
        if is_exposed {
            notes.push(SettingsNotice::warning(format!(
                "{name} is kept as a secret, but the value is also in your shell's history. \
                 `harnessctl env set {name}` prompts for the value without echo."
            )));
        }
        if let Some(room) = &scope.room {
            notes.extend(build_unknown_room_warning(&agent, room).await);
        }
        self.registry
            .call_actor(|registry| {
                registry
                    .variables
                    .store_env_variable(variable)
                    .map(|()| registry.reconcile_agents())
            })
            .await??;

        let config = agent.get_config();
        let is_model_key = config
            .build_default_room_spec()
            .get_adapter_info()
            .list_api_key_variables()
            .any(|key| key == name);
        let uses_proxy_token =
            is_model_key && config.settings.credentials == CredentialMode::Gateway;
        if name == forge::TOKEN_VARIABLE && config.has_any_forge() {
            notes.push(SettingsNotice::info(
                "Only the daemon uses this token. No room gets the value.",
            ));
        } else if scope.room.is_none() && !agent.id.is_local() {
            let capability = if uses_proxy_token {
                "use the key, though rooms hold only a proxy token"
            } else {
                "read the value"
            };
            notes.push(SettingsNotice::info(format!(
                "Whoever can prompt this agent (respondTo: {}) can {capability}.",
                agent
                    .get_allowed_senders_policy()
                    .as_deref()
                    .unwrap_or("unknown")
            )));
        }
        let scope_description = scope
            .room
            .map_or_else(|| "every room".into(), |room| format!("room {room}"));
        Ok(CommandConfirmation {
            message: format!(
                "Stored {name} for {scope_description} of agent {}.",
                agent.id
            ),
            notices: notes,
        })
    }

    pub async fn unset_stored_variable(
        &self,
        agent: AgentSelector,
        room: Option<RoomId>,
        name: String,
    ) -> Result<CommandConfirmation> {
        let (_, scope) = self.resolve_variable_scope(agent, room).await?;
        let name_to_remove = name.clone();
        let removal = self.registry.call_actor(move |registry| {
            let removed = registry.variables.remove_matching_variables(|variable| {
                variable.scope == scope && variable.name == name_to_remove
            });
            removed.inspect(|_| registry.reconcile_agents())
        });
        if removal.await?? {
            return Ok(CommandConfirmation::new(format!("Removed {name}.")));
        }
        Err(
            Error::invalid_usage(format!("{name} is not stored for that agent and room"))
                .with_hint("`harnessctl env list` shows the agent and room of each variable."),
        )
    }

    pub async fn list_stored_variables(
        &self,
        agent: AgentSelector,
        room: Option<&str>,
    ) -> Result<Vec<StoredEnvVariable>> {
        let agent = self.resolve_optional_agent_id(agent).await?;
        let mut variables = self
            .registry
            .call_actor(|registry| registry.variables.as_slice().to_vec())
            .await?;
        variables.retain(|StoredEnvVariable { scope, .. }| {
            let is_in_room = room
                .zip(scope.room.as_ref())
                .is_none_or(|(room, variable_room)| variable_room.as_str() == room);
            is_in_room && agent.as_ref().is_none_or(|agent| *agent == scope.agent)
        });
        Ok(variables)
    }

    async fn resolve_variable_scope(
        &self,
        agent: AgentSelector,
        room: Option<RoomId>,
    ) -> Result<(AgentHandle, EnvVariableScope)> {
        let agent = self.find_agent(agent).await?;
        let scope = EnvVariableScope {
            agent: agent.id.clone(),
            room,
        };
        Ok((agent, scope))
    }
}
