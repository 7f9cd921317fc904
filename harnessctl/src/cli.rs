//! The top-level command-line parser, and dispatch to each subcommand.

use clap::{CommandFactory, Parser, Subcommand};
use harness_proto::{Error, Result, v1::Empty};

use crate::{
    commands::{usage::TokenUsageArgs, *},
    context::{CliContext, GlobalCliOptions},
    top,
};

const EXIT_CODES_HELP: &str = "Exit codes: 0 done, 1 failed, 2 usage or settings, 3 human action \
                          required, 4 busy or conflict, 5 rejected by the hub, 6 daemon or hub \
                          unreachable, 7 task failed.";

/// Controls harnessd, which serves PrivOS chat rooms with your own coding agent. Begin with
/// `harnessctl setup`.
#[derive(Parser)]
#[command(name = "harnessctl", version, after_help = EXIT_CODES_HELP, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: CliCommand,
    #[command(flatten)]
    pub options: GlobalCliOptions,
}

#[derive(Subcommand)]
pub enum CliCommand {
    /// Set up this machine, step by step
    Setup(setup::SetupArgs),
    /// Pair with a hub, using the hub's pairing link
    #[command(after_help = "Example:\n  harnessctl pair LINK --repo ~/src/site --push")]
    Pair(pair::PairArgs),
    /// Store settings, and serve the agent from now on
    #[command(after_help = include_str!("commands/start-examples.txt"))]
    Start(start::StartAgentArgs),
    /// Stop serving the agent
    Stop,
    /// Delete the agent's pairing; keep the workspace
    Unpair,
    /// Show the status of the daemon, agents and rooms
    Status(status::StatusArgs),
    /// Watch agents, rooms and approvals on one live screen
    Top,
    /// Run all checks, and show how to fix each failure
    Doctor,
    /// Write a redacted file for a bug report
    Report(report::ReportArgs),
    /// Chat with the agent from this terminal
    Chat(chat::ChatArgs),
    /// List and manage rooms
    Rooms(rooms::RoomsArgs),
    /// Show live events
    Watch(watch::WatchEventsArgs),
    /// Show past turns, with senders and agent actions
    History(history::HistoryArgs),
    /// Show token usage by sender, room or day
    Usage(TokenUsageArgs),
    /// Store variables and keys for rooms
    #[command(subcommand)]
    Env(env::EnvCommand),
    /// List and update the hub's skills
    #[command(subcommand)]
    Skills(skills::SkillsCommand),
    /// Set this machine's policy and task harness
    #[command(subcommand)]
    Agent(agent::AgentPolicySubcommand),
    /// List the proposals that await approval
    Proposals(proposals::ProposalsArgs),
    /// Approve a proposal
    Approve(proposals::ApproveArgs),
    /// Reject a proposal
    Reject(proposals::RejectArgs),
    /// Run and schedule Agent Tasks
    #[command(subcommand, after_long_help = include_str!("commands/task-file.txt"))]
    Task(task::TaskSubcommand),
    /// Manage the harnessd service, and read the log
    #[command(subcommand)]
    Service(service::DaemonServiceSubcommand),
    /// Apply the settings file
    Reload,
    /// Print a shell's completions
    Completions(manual::CompletionsArgs),
    /// Write the man pages to a directory
    #[command(hide = true)]
    ManPages(manual::ManPagesArgs),
    #[command(hide = true)]
    Logs(MisplacedSubcommandArgs),
    #[command(hide = true)]
    Policy(MisplacedSubcommandArgs),
    #[command(hide = true)]
    Restart(MisplacedSubcommandArgs),
}

/// A command that users expect at the top level, but that is a subcommand of another command.
#[derive(clap::Args)]
pub struct MisplacedSubcommandArgs {
    #[arg(allow_hyphen_values = true)]
    _words: Vec<String>,
}

fn build_unknown_command_error(command_name: &str, hint: &str) -> Error {
    Error::invalid_usage(format!("There is no command `{command_name}`")).with_hint(hint)
}

impl CliCommand {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        match self {
            Self::Setup(command) => command.run(context).await,
            Self::Pair(command) => command.run(context).await,
            Self::Start(command) => command.run(context).await,
            Self::Stop => context.print_rpc_confirmation(
                context
                    .connect_to_daemon()
                    .await?
                    .stop(context.build_agent_selector_request())
                    .await,
            ),
            Self::Unpair => context.print_rpc_confirmation(
                context
                    .connect_to_daemon()
                    .await?
                    .unpair(context.build_agent_selector_request())
                    .await,
            ),
            Self::Status(command) => command.run(context).await,
            Self::Doctor => doctor::run_doctor(context).await,
            Self::Report(command) => command.run(context).await,
            Self::Chat(command) => command.run(context).await,
            Self::Rooms(command) => command.run(context).await,
            Self::Watch(command) => command.run(context).await,
            Self::History(command) => command.run(context).await,
            Self::Env(command) => command.run(context).await,
            Self::Skills(command) => command.run(context).await,
            Self::Agent(command) => command.run(context).await,
            Self::Proposals(command) => command.run(context).await,
            Self::Approve(command) => command.run(context).await,
            Self::Reject(command) => command.run(context).await,
            Self::Usage(command) => command.run(context).await,
            Self::Task(command) => command.run(context).await,
            Self::Service(command) => command.run(context).await,
            Self::Top => top::run_dashboard_command(context).await,
            Self::Logs(_) => Err(build_unknown_command_error(
                "logs",
                "Use `harnessctl service logs` for the daemon's log, or `harnessctl history` for \
                 past turns.",
            )),
            Self::Policy(_) => Err(build_unknown_command_error(
                "policy",
                "Use `harnessctl agent policy`.",
            )),
            Self::Restart(_) => Err(build_unknown_command_error(
                "restart",
                "Use `harnessctl service restart`.",
            )),
            Self::Reload => context
                .print_rpc_confirmation(context.connect_to_daemon().await?.reload(Empty {}).await),
            Self::Completions(command) => command.run(Cli::command()),
            Self::ManPages(command) => command.run(Cli::command()),
        }
    }
}
