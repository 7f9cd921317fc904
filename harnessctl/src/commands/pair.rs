//! `harnessctl pair`: pairs an agent with a hub.

use clap::Args;
use harness_proto::{
    Result,
    v1::{PairReply, PairRequest},
};

use super::start::{
    StartAgentArgs, {self},
};
use crate::{
    context::CliContext,
    output::{
        BOLD, PLAIN, {self},
    },
};

#[derive(Args)]
pub struct PairArgs {
    /// The link from the hub's Create Agent dialog
    #[arg(value_name = "LINK")]
    url: String,
    #[command(flatten)]
    start: StartAgentArgs,
}

impl PairArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let start = self.start.into_request(context);
        let has_policy_flag = !start.policy.is_empty();
        let reply = context
            .call_with_spinner(
                "Pairing",
                context.connect_to_daemon().await?.pair(PairRequest {
                    url: self.url,
                    start: Some(start),
                }),
            )
            .await?;
        context.print_as_json_or_text(&reply, print_hub_pairing_reply);
        start::ensure_connected_then_offer_policy(
            context,
            &reply.started.unwrap_or_default(),
            has_policy_flag,
        )
        .await
    }
}

fn print_hub_pairing_reply(reply: &PairReply) {
    output::print_labelled_text(
        BOLD,
        "Paired. ",
        if reply.steps.is_empty() {
            ""
        } else {
            "The hub says:"
        },
    );
    for (step, number) in reply.steps.iter().zip(1..) {
        output::print_labelled_text(PLAIN, &format!("  {number}. "), step);
    }
    if !reply.isolation_advice.is_empty() {
        output::print_labelled_text(PLAIN, "  ", &reply.isolation_advice);
    }
    output::print_blank_line();
    reply
        .started
        .iter()
        .for_each(start::print_agent_start_reply);
}
