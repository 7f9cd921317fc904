//! Builds an agent's status for `harnessctl status`.

use harness_proto::Result;

use super::{AgentHandle, HubConnectionState, collect_agent_config_warnings};
use crate::{
    domain::{
        condition::Condition,
        status::{AgentStatus, RepositoryStatus, SettingsNotice},
    },
    git::GitUpstream,
    store::AgentServeState,
    util::files,
};

impl AgentHandle {
    /// Looks for the adapter first, so that the adapter's condition is current without a turn.
    pub async fn refresh_and_list_conditions(&self) -> Result<Vec<Condition>> {
        let (config, journal) = (self.get_config(), &self.services.journal);
        let spec = config.build_default_room_spec();
        let key = spec.build_adapter_condition_key();
        let isolation = config.isolation_cache.get_cached_isolation();
        match isolation.map(|isolation| isolation.sandbox.runs_host_programs()) {
            Some(true) => {
                let lookup =
                    files::run_blocking(move || Ok(spec.find_engine_cli_or_adapter())).await?;
                let is_served = self.has_hub_credentials()
                    && self.get_serve_state() == AgentServeState::Started;
                if is_served || lookup.is_ok() {
                    journal.update_condition(&self.id, key, &lookup);
                }
            }
            Some(false) => journal.clear_condition(&self.id, &key),
            None => {}
        }
        Ok(journal.list_conditions(&self.id))
    }

    pub async fn get_agent_status(&self) -> Result<AgentStatus> {
        let config = self.get_config();
        let settings = &config.settings;
        let connection = self.get_hub_connection_info();
        let hub = self.get_hub_endpoint().ok().map(|hub| hub.url);
        let is_hub_reachable = match hub
            .clone()
            .filter(|_| connection.state == HubConnectionState::Stopped)
        {
            Some(url) => Some(self.hub_client.is_http_server_reachable(url).await),
            None => None,
        };
        let mut warnings = collect_agent_config_warnings(config.clone()).await?;
        let conditions = self.refresh_and_list_conditions().await?;
        for condition in &conditions {
            warnings.retain(|warning| warning.text != condition.to_error().to_string());
        }
        let credential_check = config
            .build_default_room_spec()
            .find_model_credential(&self.services.host)
            .await;
        warnings.extend(credential_check.err().map(|error| {
            SettingsNotice::warning(format!(
                "{}, so turns will fail. `harnessctl doctor` says how to log in.",
                error.message
            ))
        }));
        warnings.extend(
            connection.skills_error.map(|error| {
                SettingsNotice::warning(format!("The skills were not updated. {error}"))
            }),
        );
        let engine_config = config.clone();
        let engine = files::run_blocking(move || Ok(engine_config.choose_default_engine())).await?;
        let repositories = config.list_repositories().into_iter();
        let repositories = repositories.map(|repository| RepositoryStatus {
            url: GitUpstream::from_repo(&repository.source).build_url_without_credentials(),
            room: repository.room,
            base: repository.base,
            can_push: repository.can_push,
        });
        let repositories = repositories.collect();
        Ok(AgentStatus {
            repositories,
            engine: engine.map(|choice| choice.format_description()),
            id: self.id.clone(),
            name: settings.name.clone(),
            hub,
            connection_state: connection.state.to_connection_status(),
            since: connection.since,
            reason: connection.state.as_error().cloned(),
            adapter: settings.adapter,
            command: settings.command.as_ref().map(|command| command.to_argv()),
            isolation: config
                .isolation_cache
                .get_cached_isolation()
                .map(|isolation| isolation.get_isolation_display_name(settings)),
            permissions: config.get_effective_permission_mode(None),
            network: settings.network,
            respond_to: self.get_allowed_senders_policy(),
            skills_version: self.read_skills_version().await?,
            rooms: self.pool.list_pooled_room_statuses().await?,
            notices: warnings,
            conditions,
            is_hub_reachable,
            pending_proposal_count: self
                .services
                .proposals
                .count_agent_tool_call_proposals(self.id.as_str()),
        })
    }
}
