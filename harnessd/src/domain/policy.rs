//! Decides whether a tool call is allowed, rejected or proposed, from the policy, the permissions
//! and the tool kind. No I/O.

pub mod shell_command;

use harness_proto::{
    Error,
    names::{MachinePolicy, PermissionMode},
};

/// ACP's category of a tool call.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, strum::Display, strum::EnumString)]
#[serde(from = "String")]
#[strum(serialize_all = "snake_case")]
pub enum AcpToolKind {
    Read,
    Search,
    Think,
    Fetch,
    Edit,
    Execute,
    /// ACP's own value for a call that has no category.
    Other,
    /// Any kind that needs no special handling, with the kind's wire name.
    #[strum(default)]
    Unlisted(String),
}

impl From<String> for AcpToolKind {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl AcpToolKind {
    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Read | Self::Search | Self::Think | Self::Fetch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolPermissionVerdict {
    Allow,
    Reject,
    Propose,
}

/// Returns the effective permissions: `requested`, limited by the host's `policy`.
pub fn cap_permissions_by_machine_policy(
    policy: MachinePolicy,
    requested: PermissionMode,
) -> PermissionMode {
    match policy {
        MachinePolicy::DeterministicOnly => PermissionMode::Deny,
        MachinePolicy::AgentPropose => requested.min(PermissionMode::Ask),
        MachinePolicy::AgentApply => requested,
    }
}

pub fn evaluate_tool_permission(
    permissions: PermissionMode,
    kind: Option<&AcpToolKind>,
) -> ToolPermissionVerdict {
    let is_read_only = kind.is_some_and(AcpToolKind::is_read_only);
    match (permissions, is_read_only) {
        (PermissionMode::Auto, _) | (PermissionMode::Ask | PermissionMode::Safe, true) => {
            ToolPermissionVerdict::Allow
        }
        (PermissionMode::Ask, false) => ToolPermissionVerdict::Propose,
        (PermissionMode::Safe, false) | (PermissionMode::Deny, _) => ToolPermissionVerdict::Reject,
    }
}

/// The error for starting an agent under the `deterministic-only` policy.
pub fn create_agents_disabled_error() -> Error {
    Error::action_required("This machine's policy is deterministic-only, so no agent may start")
        .with_hint(
            "Its owner can run `harnessctl agent policy agent-propose` (changes wait for approval) \
         or `harnessctl agent policy agent-apply` (changes run unattended).",
        )
}

pub fn create_sender_blocked_error() -> Error {
    Error::failed("The owner has blocked you from using this agent")
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn policy_change_requires_agent_apply_and_auto() {
        for (&policy, &requested) in MachinePolicy::VARIANTS
            .iter()
            .flat_map(|p| PermissionMode::VARIANTS.iter().map(move |w| (p, w)))
        {
            for kind in [Some("edit"), Some("execute"), Some("Read"), Some(""), None] {
                let kind = kind.map(AcpToolKind::from);
                let allowed = evaluate_tool_permission(
                    cap_permissions_by_machine_policy(policy, requested),
                    kind.as_ref(),
                ) == ToolPermissionVerdict::Allow;
                assert_eq!(
                    allowed,
                    (policy, requested) == (MachinePolicy::AgentApply, PermissionMode::Auto)
                );
            }
            assert!(cap_permissions_by_machine_policy(policy, requested) <= requested);
        }
    }

    #[test]
    fn policy_agent_propose_proposes_edits() {
        let capped =
            cap_permissions_by_machine_policy(MachinePolicy::AgentPropose, PermissionMode::Auto);
        assert_eq!(
            [AcpToolKind::Read, AcpToolKind::Edit]
                .map(|kind| evaluate_tool_permission(capped, Some(&kind))),
            [ToolPermissionVerdict::Allow, ToolPermissionVerdict::Propose]
        );
    }
}
