//! Conversions for the daemon, agents, checks, variables and skills.

use harness_proto::{Result, VERSION, names, v1};

use super::common::{convert_caller_environment, convert_vec_items, to_string_or_empty};
use crate::{
    daemon::{
        AgentPairingOutcome, AgentStartOptions, AgentStartOutcome, DaemonStatus, InstalledSkill,
    },
    doctor::BugReport,
    domain::{
        condition::Condition,
        status::{AgentStatus, DoctorCheckResult, RepositoryStatus, SettingChange},
    },
    secrets,
    settings::StoredEnvVariable,
};

pub fn parse_optional_machine_policy(name: &str) -> Result<Option<names::MachinePolicy>> {
    (!name.is_empty())
        .then(|| names::parse_enum_variant("policy", name))
        .transpose()
}

pub fn parse_agent_start_options(request: v1::StartRequest) -> Result<AgentStartOptions> {
    Ok(AgentStartOptions {
        agent: request.agent.into(),
        policy: parse_optional_machine_policy(&request.policy)?,
        edits: convert_vec_items(request.edits),
        reset_sessions: request.reset_sessions,
        caller: convert_caller_environment(request.caller),
    })
}

impl From<DaemonStatus> for v1::StatusReply {
    fn from(status: DaemonStatus) -> Self {
        Self {
            version: VERSION.into(),
            started_ms: status.started_at.as_millisecond(),
            policy: status.policy.to_string(),
            agents: convert_vec_items(status.agents),
            proposals: status.proposal_count as u32,
            stopping: status.is_stopping,
            notes: convert_vec_items(status.notes),
        }
    }
}

impl From<AgentStatus> for v1::AgentStatus {
    fn from(agent: AgentStatus) -> Self {
        let command = agent.command.unwrap_or_default();
        Self {
            id: agent.id.to_string(),
            name: to_string_or_empty(agent.name),
            hub: to_string_or_empty(agent.hub).trim_end_matches('/').into(),
            link: agent.connection_state.to_string(),
            since_ms: agent.since.as_millisecond(),
            reason: secrets::redact_all_live_secrets(&to_string_or_empty(agent.reason)).into(),
            adapter: agent.adapter.to_string(),
            engine: to_string_or_empty(agent.engine),
            command: shell_words::join(
                command
                    .iter()
                    .map(|argument| secrets::redact_all_live_secrets(argument)),
            ),
            isolation: to_string_or_empty(agent.isolation),
            permissions: agent.permissions.to_string(),
            network: agent.network.to_string(),
            respond_to: to_string_or_empty(agent.respond_to),
            conditions: convert_vec_items(agent.conditions),
            repositories: convert_vec_items(agent.repositories),
            skills_version: to_string_or_empty(agent.skills_version),
            rooms: convert_vec_items(agent.rooms),
            notes: convert_vec_items(agent.notices),
            hub_answers: agent.is_hub_reachable,
            proposals: agent.pending_proposal_count as u32,
        }
    }
}

impl From<AgentStartOutcome> for v1::StartReply {
    fn from(
        AgentStartOutcome {
            agent,
            policy,
            notes,
            unattended,
            changes,
        }: AgentStartOutcome,
    ) -> Self {
        Self {
            agent: Some(agent.into()),
            policy: policy.to_string(),
            notes: convert_vec_items(notes),
            unattended,
            changes: convert_vec_items(changes),
        }
    }
}

impl From<AgentPairingOutcome> for v1::PairReply {
    fn from(
        AgentPairingOutcome {
            steps,
            isolation_advice,
            started,
        }: AgentPairingOutcome,
    ) -> Self {
        Self {
            steps,
            isolation_advice: to_string_or_empty(isolation_advice),
            started: Some(started.into()),
        }
    }
}

impl From<DoctorCheckResult> for v1::Check {
    fn from(check: DoctorCheckResult) -> Self {
        let probes = check.probes.into_iter();
        Self {
            agent: to_string_or_empty(check.agent),
            name: check.name,
            result: check.result.to_string(),
            detail: check.detail,
            fix: to_string_or_empty(check.hint),
            command: check.fix_command,
            probes: probes
                .map(|probe| v1::Probe {
                    name: probe.name,
                    passed: probe.passed,
                })
                .collect(),
        }
    }
}

impl From<StoredEnvVariable> for v1::Variable {
    fn from(variable: StoredEnvVariable) -> Self {
        Self {
            value: variable.as_plain_value().map(Into::into),
            agent: variable.scope.agent.to_string(),
            room: to_string_or_empty(variable.scope.room),
            name: variable.name,
        }
    }
}

impl From<InstalledSkill> for v1::Skill {
    fn from(
        InstalledSkill {
            agent,
            name,
            version,
        }: InstalledSkill,
    ) -> Self {
        Self {
            agent: agent.to_string(),
            name,
            version,
        }
    }
}

impl From<RepositoryStatus> for v1::Repository {
    fn from(repository: RepositoryStatus) -> Self {
        Self {
            room: to_string_or_empty(repository.room),
            url: repository.url,
            base: to_string_or_empty(repository.base),
            can_push: repository.can_push,
        }
    }
}

impl From<Condition> for v1::Condition {
    fn from(condition: Condition) -> Self {
        Self {
            kind: condition.key.kind.to_string(),
            message: condition.message,
            fix: to_string_or_empty(condition.hint),
            since_ms: condition.raised_ms,
        }
    }
}

impl From<SettingChange> for v1::SettingChange {
    fn from(change: SettingChange) -> Self {
        Self {
            key: change.key,
            old_value: change.old_value,
            new_value: change.new_value,
        }
    }
}

impl From<BugReport> for v1::ReportReply {
    fn from(report: BugReport) -> Self {
        Self {
            version: VERSION.into(),
            commit: env!("SOURCE_COMMIT").into(),
            checks: convert_vec_items(report.checks),
            settings: report.settings,
            log: report.log_lines,
        }
    }
}
