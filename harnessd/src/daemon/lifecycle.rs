//! The `pair`, `start`, `stop` and `unpair` commands.

mod changes;
mod search_path;

use std::{path::Path, sync::Arc};

use harness_proto::{
    Error, ErrorContext, Result,
    names::{AdapterKind, IsolationMode, MachinePolicy, PermissionMode},
};

use self::changes::SettingsSnapshot;
use super::{
    AgentRegistry, AgentSelector, Daemon, replaced_clones::find_unpushed_replaced_clone_warnings,
    senders, validation,
};
use crate::{
    adapters,
    agent::{AgentHandle, HubConnectionState},
    domain::{
        ids::{
            AgentId, {self},
        },
        status::{AgentStatus, CommandConfirmation, SettingChange, SettingsNotice},
    },
    hub::{AgentPairingCredentials, PlainHttpPolicy},
    migration::{self, NodeBridgeSessions},
    rooms::{self, AgentConfig},
    settings::{CliCallerEnvironment, EditableSettingsDocument, SettingEdit, SettingsSection},
    util::files,
};

/// Key and value of each setting that applies unless the agent already has a value.
type DefaultSettingPairs = Vec<(&'static str, String)>;

/// The arguments of `pair` and `start`.
#[derive(Clone)]
pub struct AgentStartOptions {
    pub agent: AgentSelector,
    pub policy: Option<MachinePolicy>,
    pub edits: Vec<SettingEdit>,
    pub reset_sessions: bool,
    pub caller: CliCallerEnvironment,
}

pub struct AgentStartOutcome {
    pub agent: AgentStatus,
    pub policy: MachinePolicy,
    pub notes: Vec<SettingsNotice>,
    /// If the request chose `agent-apply`, one line for each thing that now runs unattended.
    pub unattended: Vec<String>,
    pub changes: Vec<SettingChange>,
}

/// The result of storing the arguments of `pair` or `start`.
#[derive(Default)]
struct StoredStartOptions {
    changes: Vec<SettingChange>,
    /// Says why the caller's PATH was not stored.
    search_path_notice: Option<SettingsNotice>,
}

pub struct AgentPairingOutcome {
    /// The setup instructions from the hub.
    pub steps: Vec<String>,
    pub isolation_advice: Option<String>,
    pub started: AgentStartOutcome,
}

impl Daemon {
    /// Pairs with the hub at `pairing_url`, in a separate task. The hub returns the keys only once,
    /// so a client that disconnects must not prevent the keys from being stored.
    pub async fn pair_agent(
        self: &Arc<Self>,
        pairing_url: String,
        options: AgentStartOptions,
    ) -> Result<AgentPairingOutcome> {
        let daemon = self.clone();
        tokio::spawn(async move { daemon.pair_and_start_agent(&pairing_url, options).await })
            .await
            .context("The pairing stopped")?
    }

    async fn pair_and_start_agent(
        &self,
        pairing_url: &str,
        options: AgentStartOptions,
    ) -> Result<AgentPairingOutcome> {
        let host = &self.services.host;
        let placeholder_id = format!("new-{}", ids::generate_short_id()).parse()?;
        let candidate_config = self
            .preview_agent_config(&placeholder_id, &options, DefaultSettingPairs::new())
            .await?;
        validation::validate_instructions_file(&candidate_config).await?;
        rooms::resolve_isolation(&candidate_config, host).await?;
        let workspace = candidate_config.workspace.clone();
        let directories = [
            host.paths.pairings_directory(),
            host.paths.config_directory(),
        ];
        files::run_blocking(move || {
            directories
                .iter()
                .try_for_each(|directory| files::check_directory_writable(directory))?;
            let existing_ancestor = workspace.root().ancestors().find(|path| path.exists());
            files::check_directory_writable(existing_ancestor.unwrap_or(Path::new("/")))
        })
        .await?;
        let plain_http = PlainHttpPolicy::from_settings(&candidate_config.settings);
        let guide = self
            .hub_client
            .fetch_pairing_guide(pairing_url, plain_http)
            .await?;
        let hub_defaults = DefaultSettingPairs::from_iter(
            guide
                .adapter
                .clone()
                .filter(|name| name.parse::<AdapterKind>().is_ok())
                .map(|name| ("adapter", name)),
        );
        // The hub's default adapter may require `--command`, unless an existing agent, which may be
        // this one, already has a command.
        if self
            .get_settings()
            .await?
            .agents
            .values()
            .all(|agent| agent.command.is_none())
        {
            self.preview_agent_config(&placeholder_id, &options, hub_defaults.clone())
                .await?;
        }
        let pairing = self
            .hub_client
            .fetch_pairing_keys(&guide, plain_http)
            .await?;
        let id = pairing.agent_id.to_string();
        let directory = host.paths.pairings_directory();
        files::run_blocking(move || pairing.save_to_file(&directory)).await?;
        let agent = self
            .reload_pairings_and_find_agent(AgentSelector::Named(id.clone()))
            .await?;
        let add_context =
            |error: Error| error.with_context(format!("Agent {id} is paired, and not started"));
        let stored = self
            .store_agent_start_options(&agent, &options, hub_defaults)
            .await
            .map_err(add_context)?;
        agent.update_skills_with_timeout(guide.skills_url).await;
        let mut started = self
            .start_agent_and_build_outcome(&agent, &options, stored)
            .await?;
        started.notes.push(agent.build_teammate_notice());
        Ok(AgentPairingOutcome {
            steps: guide.steps,
            isolation_advice: guide.isolation_advice,
            started,
        })
    }

    pub async fn start_agent(&self, options: AgentStartOptions) -> Result<AgentStartOutcome> {
        let agent = self
            .reload_pairings_and_find_agent(options.agent.clone())
            .await?;
        let old_config = agent.get_config();
        let stored = self
            .store_agent_start_options(&agent, &options, DefaultSettingPairs::new())
            .await?;
        if agent.get_hub_connection_info().state == HubConnectionState::Connected {
            agent.update_skills_with_timeout(None).await;
        }
        let mut started = self
            .start_agent_and_build_outcome(&agent, &options, stored)
            .await?;
        let unpushed_work =
            find_unpushed_replaced_clone_warnings(&self.services, &old_config, &agent.get_config())
                .await?;
        started.notes.extend(unpushed_work);
        Ok(started)
    }

    pub async fn stop_agent(&self, agent: AgentSelector) -> Result<CommandConfirmation> {
        let agent = self.find_agent(agent).await?;
        if agent.id.is_local() {
            agent.pool.abort_all_turns().await;
            return Ok(CommandConfirmation::new(
                "Stopped the turns and rooms of agent local. The agent has no hub, so \
                 `harnessctl chat` still works.",
            ));
        }
        agent.stop_serving_agent().await;
        Ok(CommandConfirmation::new(format!(
            "Stopped agent {0}. `harnessctl start --agent {0}` serves it again.",
            agent.id
        )))
    }

    pub async fn unpair_agent(&self, agent: AgentSelector) -> Result<CommandConfirmation> {
        let agent = self.find_agent(agent).await?;
        if agent.id.is_local() {
            return Err(Error::invalid_usage("There is no pairing to remove"));
        }
        let id = agent.id.clone();
        let workspace = agent.get_config().workspace.root().display().to_string();
        // Detect an invalid settings file before anything is removed.
        self.validate_settings_file().await?;
        agent.stop_serving_agent().await;
        let (directory, paired_id) = (self.services.host.paths.pairings_directory(), id.clone());
        files::run_blocking(move || {
            AgentPairingCredentials::remove_pairing_files(&directory, &paired_id)
        })
        .await?;
        self.services.journal.delete_agent_records(&id);
        let removal = self.registry.call_actor(move |registry| {
            registry
                .variables
                .remove_matching_variables(|variable| variable.scope.agent == id)?;
            registry.reload_pairings()?;
            registry.edit_and_save_settings(|draft| {
                draft.remove_settings_section(SettingsSection::Agent(&id))
            })
        });
        removal.await??;
        let notes = vec![SettingsNotice::info(
            "The token stays valid on the hub until you choose Rotate harness pairing there.",
        )];
        Ok(CommandConfirmation {
            notices: notes,
            ..CommandConfirmation::new(format!(
                "Unpaired agent {}. The workspace stays in {workspace}.",
                agent.id
            ))
        })
    }

    async fn reload_pairings_and_find_agent(&self, agent: AgentSelector) -> Result<AgentHandle> {
        self.registry
            .call_actor(AgentRegistry::reload_pairings)
            .await??;
        self.find_agent(agent).await
    }

    /// Returns the configuration that agent `id` would have if `options` were stored.
    async fn preview_agent_config(
        &self,
        id: &AgentId,
        options: &AgentStartOptions,
        defaults: DefaultSettingPairs,
    ) -> Result<AgentConfig> {
        let id = id.clone();
        let options = options.clone();
        let preview = self.registry.call_actor(move |registry| {
            // The real id is not known yet, and may belong to the agent that already has this name
            // or workspace, so the other agents are left out.
            let (_, settings) = registry.build_validated_settings_draft(|draft| {
                draft.remove_all_agent_settings()?;
                apply_start_options_to_settings(draft, &id, &options, defaults).map(drop)
            })?;
            Ok::<_, Error>(registry.build_agent_config(&id, &settings))
        });
        preview.await?
    }

    /// Stores `options`. For an agent that has never been served, also imports the Node bridge's
    /// state.
    async fn store_agent_start_options(
        &self,
        agent: &AgentHandle,
        options: &AgentStartOptions,
        mut defaults: DefaultSettingPairs,
    ) -> Result<StoredStartOptions> {
        let journal = &self.services.journal;
        let host = &self.services.host;
        let is_new = !journal.get_serve_states().contains_key(agent.id.as_str());
        let sessions_file = AgentPairingCredentials::build_legacy_sessions_file_path(
            &host.paths.pairings_directory(),
            &agent.id,
        );
        let read_legacy = move || {
            is_new
                .then(|| NodeBridgeSessions::read_from_file(&sessions_file))
                .transpose()
        };
        let legacy = files::run_blocking(read_legacy).await?;
        defaults.extend(
            legacy
                .iter()
                .flat_map(NodeBridgeSessions::infer_settings_from_sessions),
        );
        defaults.retain(|_| is_new);
        let id = agent.id.clone();
        let mut resolved_options = options.clone();
        senders::resolve_sender_usernames_to_ids(journal, &agent.id, &mut resolved_options.edits)
            .await?;
        let update = move |draft: &mut EditableSettingsDocument| {
            apply_start_options_to_settings(draft, &id, &resolved_options, defaults.clone())
        };

        // Reject an unusable isolation before storing the setting, which would otherwise take a
        // working agent offline.
        let id = agent.id.clone();
        let candidate_update = update.clone();
        let candidate_config = self
            .registry
            .call_actor(move |registry| {
                registry
                    .build_validated_settings_draft(|draft| candidate_update(draft).map(drop))
                    .map(|(_, settings)| registry.build_agent_config(&id, &settings))
            })
            .await??;
        validation::validate_instructions_file(&candidate_config).await?;
        if matches!(
            candidate_config.settings.isolation,
            IsolationMode::Wrap | IsolationMode::Container
        ) {
            rooms::resolve_isolation(&candidate_config, host).await?;
        }
        let save = self.registry.call_actor(move |registry| {
            let mut stored = StoredStartOptions::default();
            registry
                .edit_and_save_settings(|draft| update(draft).map(|result| stored = result))
                .map(|()| stored)
        });
        let stored = save.await??;
        let (config, journal) = (agent.get_config(), journal.clone());
        files::run_blocking(move || {
            let workspace = &config.workspace;
            workspace.create_workspace_directory_layout()?;
            if let Some(legacy) = legacy {
                legacy.import_sessions_and_remove_credentials(
                    &config.agent,
                    config.settings.adapter,
                    workspace,
                    &journal,
                )?;
            }
            migration::migrate_workspace(workspace)
        })
        .await?;
        if options.reset_sessions {
            agent.pool.clear_sessions(None).await?;
        }
        Ok(stored)
    }

    async fn start_agent_and_build_outcome(
        &self,
        agent: &AgentHandle,
        options: &AgentStartOptions,
        stored: StoredStartOptions,
    ) -> Result<AgentStartOutcome> {
        rooms::resolve_isolation(&agent.get_config(), &self.services.host).await?;
        agent.start_serving_agent().await;
        let config = agent.get_config();
        let scope_description = if config
            .isolation_cache
            .get_cached_isolation()
            .is_some_and(|isolation| isolation.sandbox.is_sandboxed())
        {
            "inside their room's sandbox"
        } else {
            "as you"
        };
        let auto_notice = format!(
            "Permissions auto: people who can prompt this agent can have it run any command and \
             edit any file {scope_description}, without approval."
        );
        let unattended = if options.policy == Some(MachinePolicy::AgentApply) {
            self.describe_unattended_access().await?
        } else {
            Vec::new()
        };
        let mut notes = Vec::from_iter(
            (config.get_effective_permission_mode(None) == PermissionMode::Auto
                && unattended.is_empty())
            .then(|| SettingsNotice::info(auto_notice)),
        );
        let settings = &config.settings;
        let has_limit = settings
            .daily_tokens
            .or(settings.sender_daily_tokens)
            .is_some();
        if !has_limit && agent.is_shared_with_others() {
            notes.push(SettingsNotice::info(
                "Others can spend your model quota. `harnessctl start --daily-tokens N` caps that.",
            ));
        }
        for (key, ids) in [
            ("owner", &settings.owner),
            ("block-sender", &settings.block_sender),
        ] {
            if !ids.is_empty() && options.edits.iter().any(|edit| edit.key == key) {
                let ids = ids.join(", ");
                notes.push(SettingsNotice::info(format!(
                    "--{key} is stored as the id {ids}."
                )));
            }
        }
        if options.edits.iter().any(|edit| edit.key == "owner") {
            let journal = &self.services.journal;
            let warnings =
                senders::find_owner_username_warnings(journal, &agent.id, &settings.owner);
            notes.extend(warnings.await?.into_iter().map(SettingsNotice::warning));
        }
        let subscription_warning = agent.find_shared_subscription_warning().await;
        notes.extend(subscription_warning.map(|error| SettingsNotice::warning(error.to_string())));
        notes.extend(agent.list_forge_notices().await);
        notes.extend(stored.search_path_notice);
        Ok(AgentStartOutcome {
            changes: stored.changes,
            agent: agent.get_agent_status().await?,
            policy: config.policy,
            notes,
            unattended,
        })
    }
}

fn apply_start_options_to_settings(
    draft: &mut EditableSettingsDocument,
    id: &AgentId,
    options: &AgentStartOptions,
    defaults: DefaultSettingPairs,
) -> Result<StoredStartOptions> {
    let section = SettingsSection::Agent(id);
    let old_snapshot = SettingsSnapshot::from_document(draft, id);
    let caller = options.caller.clone();
    if let Some(policy) = options.policy {
        draft.set_setting_value(SettingsSection::Global, "policy", policy.to_string())?;
    }
    for (key, value) in defaults {
        if !draft.contains_key(section, key) {
            draft.set_setting_value(section, key, value)?;
        }
    }
    draft.apply_setting_edits(section, &options.edits, &caller)?;
    let settings = draft.parse_settings()?.get_agent_settings(id);
    let argv = adapters::resolve_adapter_argv(&settings)?;
    validation::check_configured_paths_exist(&settings)?;
    let adapter_info = adapters::get_adapter_driver(settings.adapter).get_adapter_info();
    let vendor_cli = adapter_info
        .vendor_cli
        .filter(|_| settings.command.is_none());
    let mut programs = vec![argv[0].as_str()];
    programs.extend(vendor_cli.map(|cli| cli.program));
    let search_path_notice = settings.path.as_deref().and_then(|stored_path| {
        search_path::explain_keeping_stored_path(stored_path, &caller.search_path, &programs)
    });
    if search_path_notice.is_none() && !caller.search_path.is_empty() {
        draft.set_setting_value(section, "path", caller.search_path)?;
    }
    Ok(StoredStartOptions {
        changes: old_snapshot.list_changes(&SettingsSnapshot::from_document(draft, id)),
        search_path_notice,
    })
}
