//! `harnessctl proposals`, `approve` and `reject`.

use clap::{Args, Subcommand};
use harness_proto::{
    Result,
    names::ProposalKind,
    text,
    v1::{DecideRequest, Empty, IdRequest, Proposal, ProposalList},
};

use super::task_run;
use crate::{
    context::CliContext,
    formatting,
    output::{
        BOLD, {self},
    },
};

#[derive(Args)]
pub struct ProposalsArgs {
    #[command(subcommand)]
    subcommand: Option<ProposalsSubcommand>,
}

#[derive(Subcommand)]
enum ProposalsSubcommand {
    /// List the proposals (the default)
    List,
    /// Show a proposal's command, diff or actions
    Show { id: String },
}

#[derive(Args)]
pub struct ApproveArgs {
    /// The proposal id, from `harnessctl proposals`
    id: String,
    /// Also allow the rest of that turn's tool calls
    #[arg(long)]
    turn: bool,
    /// Also allow that exact shell command for the rest of that conversation
    #[arg(long, conflicts_with = "turn")]
    always: bool,
}

#[derive(Args)]
pub struct RejectArgs {
    /// The proposal id, from `harnessctl proposals`
    id: String,
    /// Tell the agent why its tool call or push is rejected
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

impl ApproveArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let request = DecideRequest {
            id: self.id,
            approve: true,
            turn: self.turn,
            always: self.always,
            ..Default::default()
        };
        send_decide_request(context, request).await
    }
}

impl RejectArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let request = DecideRequest {
            id: self.id,
            reason: self.reason.unwrap_or_default(),
            ..Default::default()
        };
        send_decide_request(context, request).await
    }
}

impl ProposalsArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        match self.subcommand {
            Some(ProposalsSubcommand::Show { id }) => fetch_and_print_proposal(context, id).await,
            None | Some(ProposalsSubcommand::List) => context.print_rpc_response(
                context
                    .connect_to_daemon()
                    .await?
                    .list_proposals(Empty {})
                    .await,
                print_proposals_table,
            ),
        }
    }
}

pub async fn fetch_and_print_proposal(context: &CliContext, id: String) -> Result<()> {
    context.print_as_json_or_text(
        context
            .connect_to_daemon()
            .await?
            .show_proposal(IdRequest { id })
            .await?
            .get_ref(),
        |proposal| {
            output::print_labelled_text(
                BOLD,
                &format!("{}  ", proposal.id),
                &format!(
                    "from {}, {}",
                    format_proposal_source(proposal),
                    formatting::format_time_ago(proposal.created_ms)
                ),
            );
            output::print_line(&text::escape_to_single_line(&proposal.summary));
            output::print_blank_line();
            output::print_without_wrapping(proposal.detail.trim_end_matches('\n'));
            output::print_blank_line();
        },
    );
    Ok(())
}

pub async fn submit_proposal_decision(
    context: &CliContext,
    id: String,
    approve: bool,
) -> Result<()> {
    let request = DecideRequest {
        id,
        approve,
        ..Default::default()
    };
    send_decide_request(context, request).await
}

async fn send_decide_request(context: &CliContext, request: DecideRequest) -> Result<()> {
    let reply = context
        .call_with_spinner(
            "Deciding",
            context.connect_to_daemon().await?.decide(request),
        )
        .await?;
    context.print_as_json_or_text(&reply, |reply| {
        output::print_line(&reply.message);
        reply.run.iter().for_each(task_run::print_task_run_summary);
    });
    reply
        .run
        .iter()
        .try_for_each(task_run::ensure_task_run_converged)
}

fn print_proposals_table(ProposalList { proposals }: &ProposalList) {
    if proposals.is_empty() {
        return output::print_line("Nothing is waiting.");
    }
    let build_row = |proposal: &Proposal| {
        [
            proposal.id.clone(),
            format_proposal_source(proposal),
            formatting::format_time_since(proposal.created_ms),
            proposal.summary.clone(),
        ]
    };
    output::print_table(
        ["ID", "FROM", "WAITING", "WHAT"],
        proposals.iter().map(build_row),
    );
}

fn format_proposal_source(proposal: &Proposal) -> String {
    if proposal.kind == ProposalKind::Task {
        format!("task {}", proposal.task)
    } else {
        format!("{}/{}", proposal.agent, proposal.room)
    }
}
