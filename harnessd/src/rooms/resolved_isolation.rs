//! The resolved isolation of an agent, and the cache for that result.

use harness_proto::{Error, names::PermissionMode};
use tokio::sync::OnceCell;

use crate::{
    adapters,
    sandbox::{Sandbox, SandboxBackend},
    settings::AgentSettings,
};

#[derive(Clone, Debug)]
pub struct ResolvedIsolation {
    pub sandbox: Sandbox,
    /// Whether the only confinement is the adapter's own sandbox and a policy in the prompt.
    pub is_prompt_isolation: bool,
    /// Why `auto` found no sandbox. Rooms then use no tools until the owner accepts the risk.
    pub fallback_reason: Option<Error>,
}

impl ResolvedIsolation {
    pub fn cap_permissions_on_isolation_fallback(
        &self,
        permissions: PermissionMode,
    ) -> PermissionMode {
        if self.fallback_reason.is_some() {
            PermissionMode::Deny
        } else {
            permissions
        }
    }

    /// Returns the name that is reported to the hub and to the owner.
    pub fn get_isolation_display_name(&self, settings: &AgentSettings) -> &'static str {
        let shares_state = adapters::get_adapter_driver(settings.adapter)
            .get_adapter_info()
            .get_per_room_state_layout()
            .is_none();
        match self.sandbox.backend {
            SandboxBackend::Bwrap(_) | SandboxBackend::Seatbelt if shares_state => {
                "wrap-shared-state"
            }
            SandboxBackend::Bwrap(_) | SandboxBackend::Seatbelt => "wrap",
            SandboxBackend::Container(_) => "container",
            SandboxBackend::Unsandboxed if self.is_prompt_isolation => "prompt",
            SandboxBackend::Unsandboxed => "none",
        }
    }
}

/// Caches the isolation for one set of settings, resolved on first use. A failure is not cached.
#[derive(Default)]
pub struct IsolationCache(pub(super) OnceCell<ResolvedIsolation>);

impl IsolationCache {
    pub fn get_cached_isolation(&self) -> Option<&ResolvedIsolation> {
        self.0.get()
    }
}
