//! The commands that apply to all agents: `agent policy` and `reload`.

use harness_proto::{Error, Result, names::MachinePolicy};

use super::{
    AgentRegistry, AgentSelector, Daemon, replaced_clones::find_unpushed_replaced_clone_warnings,
};
use crate::{
    domain::status::{CommandConfirmation, SettingsNotice},
    sandbox::ProgramSearchPath,
    settings::SettingsSection,
};

impl Daemon {
    pub async fn reload_settings(&self) -> Result<CommandConfirmation> {
        let add_context = |error: Error| error.with_context("The active settings are unchanged");
        let old_agents = self
            .registry
            .call_actor(|registry| registry.list_all_agents())
            .await?;
        let old_configs: Vec<_> = old_agents.iter().map(|agent| agent.get_config()).collect();
        self.registry
            .call_actor(AgentRegistry::reload_settings)
            .await?
            .map_err(add_context)?;
        self.wait_until_all_connections_reconciled().await?;
        let settings = self.get_settings().await?;
        let agents = self
            .registry
            .call_actor(|registry| registry.list_all_agents())
            .await?;
        let unpaired_ids = settings
            .agents
            .keys()
            .filter(|id| agents.iter().all(|agent| agent.id != **id));
        let mut notes: Vec<_> = unpaired_ids
            .map(|id| {
                SettingsNotice::warning(format!(
                    "[agents.{id}] has no effect: no agent with this id is paired."
                ))
            })
            .collect();
        for (agent, old_config) in old_agents.iter().zip(old_configs) {
            let new_config = agent.get_config();
            notes.extend(
                find_unpushed_replaced_clone_warnings(&self.services, &old_config, &new_config)
                    .await?,
            );
        }
        Ok(CommandConfirmation {
            notices: notes,
            ..CommandConfirmation::new("Applied the settings.")
        })
    }

    /// Fails if the settings file on disk is not valid.
    pub async fn validate_settings_file(&self) -> Result<()> {
        self.registry
            .call_actor(|registry| {
                registry
                    .build_validated_settings_draft(|_| Ok(()))
                    .map(drop)
            })
            .await?
    }

    /// Returns the argv of the owner's `notify` command, if set, and the command's PATH.
    pub async fn resolve_notify_command(&self) -> Result<Option<(Vec<String>, ProgramSearchPath)>> {
        self.registry
            .call_actor(|registry| find_notify_command(registry))
            .await?
    }

    /// Sets `policy`, if given. Returns the active policy and, if `policy` is `agent-apply`, a
    /// description of everything that now runs unattended.
    pub async fn update_machine_policy(
        &self,
        policy: Option<MachinePolicy>,
    ) -> Result<(MachinePolicy, Vec<String>)> {
        let mut unattended = Vec::new();
        if let Some(policy) = policy {
            self.registry
                .call_actor(move |registry| {
                    registry.edit_and_save_settings(|draft| {
                        draft.set_setting_value(
                            SettingsSection::Global,
                            "policy",
                            policy.to_string(),
                        )
                    })
                })
                .await??;
            self.wait_until_all_connections_reconciled().await?;
            if policy == MachinePolicy::AgentApply {
                unattended = self.describe_unattended_access().await?;
            }
        }
        Ok((self.get_settings().await?.policy, unattended))
    }

    pub(super) async fn describe_unattended_access(&self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for agent in self.list_agents(AgentSelector::Unspecified).await? {
            let config = agent.get_config();
            let isolation = config.isolation_cache.get_cached_isolation().map_or_else(
                || config.settings.isolation.to_string(),
                |resolved| resolved.get_isolation_display_name(&config.settings).into(),
            );
            let prompted_by = if agent.id.is_local() {
                "you, with `harnessctl chat`".into()
            } else {
                agent
                    .get_allowed_senders_policy()
                    .unwrap_or_else(|| "unknown".into())
            };
            lines.push(format!(
                "Agent {}: permissions {}, isolation {isolation}, prompted by {prompted_by}",
                agent.id,
                config.get_effective_permission_mode(None)
            ));
            let overridden_rooms = config.settings.rooms.keys().filter(|room| {
                config.get_effective_permission_mode(Some(room))
                    != config.get_effective_permission_mode(None)
            });
            lines.extend(overridden_rooms.map(|room| {
                format!(
                    "Room {room} of {}: permissions {}",
                    agent.id,
                    config.get_effective_permission_mode(Some(room))
                )
            }));
        }
        lines.extend(self.get_settings().await?.harness.iter().map(|harness| {
            format!(
                "Harness {}: paths {}; executables {}; origins {}; capabilities {}{}",
                harness.kind,
                format_comma_separated_list(harness.allow_path.iter().map(|path| path.display())),
                format_comma_separated_list(&harness.allow_leaf_executable),
                format_comma_separated_list(&harness.allow_origin),
                format_comma_separated_list(&harness.allow_capability),
                if harness.allow_edit {
                    "; reads and edits files"
                } else {
                    ""
                }
            )
        }));
        lines.extend(
            self.services
                .journal
                .list_task_schedules()
                .await?
                .iter()
                .map(|schedule| format!("Task {}: {}", schedule.task, schedule.recurrence)),
        );
        Ok(lines)
    }
}

fn format_comma_separated_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}

fn find_notify_command(
    registry: &super::AgentRegistry,
) -> Result<Option<(Vec<String>, ProgramSearchPath)>> {
    let Some(command) = &registry.settings.notify else {
        return Ok(None);
    };
    let path = registry
        .build_host_paths(&registry.settings)
        .build_trusted_search_path(None);
    let program = path.find_program(&command.program).ok_or_else(|| {
        Error::failed(format!(
            "The notify command `{}` is not installed, or is where a room or task can write",
            command.program
        ))
        .with_hint("Correct `notify` in the settings file.")
    })?;
    Ok(Some((
        [
            vec![program.display().to_string()],
            command.arguments.clone(),
        ]
        .concat(),
        path,
    )))
}
