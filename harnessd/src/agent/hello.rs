//! The hello message, which describes an agent to the hub.

use harness_proto::{
    VERSION,
    names::{MachinePolicy, PermissionMode},
};

use crate::{
    domain::policy,
    hub::{HelloCapabilities, HelloRequest, HelloSkillsVersion},
    rooms::{AgentConfig, ResolvedIsolation},
    skills::SkillStore,
    util::files,
};

/// Builds the hello, with the installed versions of the adapter and of the skills.
pub async fn build_hub_hello_request(
    config: &AgentConfig,
    isolation: &ResolvedIsolation,
) -> HelloRequest {
    let settings = &config.settings;
    let spec = config.build_default_room_spec();
    let info = spec.get_adapter_info();
    let runs_host_programs = isolation.sandbox.runs_host_programs();
    config.spawn_engine_choice_refresh();
    let read_versions = move || {
        let skills_version =
            SkillStore(spec.workspace.shared_skills_directory()).read_installed_bundle_version();
        Ok((
            spec.read_recorded_agent_version(runs_host_programs),
            skills_version,
        ))
    };
    let (adapter_version, skills_version) =
        files::run_blocking(read_versions).await.unwrap_or_default();
    // Under deterministic-only nothing runs, so the step to agent-apply needs no new hello.
    let capped_permissions = if config.policy == MachinePolicy::DeterministicOnly {
        settings.permissions
    } else {
        policy::cap_permissions_by_machine_policy(config.policy, settings.permissions)
    };
    HelloRequest {
        adapter: settings.adapter,
        adapter_version,
        bridge_version: VERSION,
        hostname: rustix::system::uname().nodename().to_string_lossy().into(),
        cwd: config.workspace.root().display().to_string(),
        permissions: match isolation.cap_permissions_on_isolation_fallback(capped_permissions) {
            PermissionMode::Ask => PermissionMode::Safe,
            other => other,
        },
        isolation: isolation.get_isolation_display_name(settings),
        skills_manifest: skills_version
            .map(|sandbox_version| HelloSkillsVersion { sandbox_version }),
        capabilities: HelloCapabilities {
            load_session: info.supports_session_loading,
        },
        steering: info.supports_steering,
    }
}

/// Whether `current` differs from `sent` enough to send a new hello. Each hello posts a chat
/// message, so version changes are ignored.
pub fn should_resend_hub_hello(current: &HelloRequest, sent: &HelloRequest) -> bool {
    (
        current.adapter,
        current.permissions,
        current.isolation,
        &current.cwd,
    ) != (sent.adapter, sent.permissions, sent.isolation, &sent.cwd)
}
