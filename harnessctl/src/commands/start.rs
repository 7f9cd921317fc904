//! `harnessctl start`: stores settings and starts serving an agent.

use clap::Args;
use harness_proto::{
    Result,
    names::MachinePolicy,
    v1::{SettingChange, StartReply, StartRequest},
};
use strum::VariantNames;

use super::{agent, status};
use crate::{
    context::CliContext,
    flags::{
        AgentSettingFlags, {self},
    },
    output::{
        BOLD, {self},
    },
    prompt,
};

#[derive(Args)]
pub struct StartAgentArgs {
    /// Clear the stored ACP sessions, once
    #[arg(long)]
    reset_session: bool,
    #[command(flatten)]
    flags: AgentSettingFlags,
    /// Also set this machine's policy, which limits every agent
    #[arg(long, help_heading = flags::POLICY_HEADING)]
    #[arg(value_parser = flags::build_explained_value_parser("policy", MachinePolicy::VARIANTS))]
    policy: Option<String>,
}

impl StartAgentArgs {
    pub fn into_request(self, context: &CliContext) -> StartRequest {
        StartRequest {
            agent: context.agent.clone(),
            policy: self.policy.unwrap_or_default(),
            edits: self.flags.0,
            reset_sessions: self.reset_session,
            caller: context.capture_caller_environment(),
        }
    }

    pub async fn run(self, context: &CliContext) -> Result<()> {
        let request = self.into_request(context);
        let has_policy_flag = !request.policy.is_empty();
        let reply = context
            .call_with_spinner(
                "Starting",
                context.connect_to_daemon().await?.start(request),
            )
            .await?;
        context.print_as_json_or_text(&reply, |reply| {
            print_setting_changes(&reply.changes);
            print_agent_start_reply(reply);
        });
        ensure_connected_then_offer_policy(context, &reply, has_policy_flag).await
    }
}

fn print_setting_changes(changes: &[SettingChange]) {
    if changes.is_empty() {
        output::print_line("No setting changed.");
    }
    for change in changes {
        let [old_value, new_value] = [&change.old_value, &change.new_value]
            .map(|value| value.as_deref().unwrap_or("the default"));
        output::print_labelled_text(
            BOLD,
            "Changed ",
            &format!("{} from {old_value} to {new_value}", change.key),
        );
    }
    output::print_blank_line();
}

pub fn print_agent_start_reply(reply: &StartReply) {
    reply
        .agent
        .iter()
        .for_each(|agent| status::print_agent_status(agent, &reply.policy));
    output::print_severity_notes(&reply.notes, "  ");
    agent::print_unattended_access_warning(&reply.unattended);
}

/// Fails if the hub handshake has not completed. Otherwise, if the policy allows no agent to start
/// and `has_policy_flag` is false, asks the user to select another policy.
pub async fn ensure_connected_then_offer_policy(
    context: &CliContext,
    reply: &StartReply,
    has_policy_flag: bool,
) -> Result<()> {
    reply
        .agent
        .iter()
        .try_for_each(status::require_agent_hub_connection)?;
    if reply.policy != MachinePolicy::DeterministicOnly || has_policy_flag || context.json {
        return Ok(());
    }
    output::print_blank_line();
    if context.interactive {
        return agent::show_or_set_machine_policy(
            context,
            Some(prompt::prompt_for_machine_policy()?.to_string()),
        )
        .await;
    }
    output::print_line("The policy is deterministic-only, so no agent starts yet. Choose another:");
    output::print_labelled_text(
        BOLD,
        "  harnessctl agent policy agent-propose  ",
        "changes wait for your approval",
    );
    output::print_labelled_text(
        BOLD,
        "  harnessctl agent policy agent-apply    ",
        "changes run unattended",
    );
    Ok(())
}
