//! `harnessctl agent`: the machine's policy and the task harness.

use clap::{Args, Subcommand};
use harness_proto::{
    Result,
    names::{HARNESS_KINDS, MachinePolicy, TaskCapability},
    v1::{HarnessBounds, PolicyRequest, TaskHarnessReply, TaskHarnessRequest},
};

use crate::{
    context::CliContext,
    flags::build_enum_flag_parser,
    formatting::format_list_or_none,
    output::{
        BOLD, PLAIN, {self},
    },
};

const POLICIES_HELP: &str = "\
Policies:
  deterministic-only  No agent starts. Tasks run only your own commands.
  agent-propose       Agents read and answer. Each change waits for your approval.
  agent-apply         Agents make changes unattended, inside their sandboxes and bounds.";

#[derive(Subcommand)]
pub enum AgentPolicySubcommand {
    /// Show or set the policy that limits every agent on this machine
    #[command(after_help = POLICIES_HELP)]
    Policy {
        #[arg(value_parser = build_enum_flag_parser::<MachinePolicy>())]
        name: Option<String>,
    },
    /// Show or replace the CLI that proposes a task's actions, and the bounds on the actions
    Harness(Box<TaskHarnessArgs>),
}

#[derive(Args)]
pub struct TaskHarnessArgs {
    #[arg(value_parser = HARNESS_KINDS, requires = "executable")]
    kind: Option<String>,
    /// The CLI's executable: a path, or a name on your PATH
    #[arg(long, value_name = "PATH", requires = "kind")]
    executable: Option<String>,
    /// A directory or file that an agent may write; repeatable
    #[arg(long, value_name = "PATH", requires = "kind")]
    allow_path: Vec<String>,
    /// A program that starts no other program; repeatable
    #[arg(long, value_name = "PROGRAM", requires = "kind")]
    allow_leaf_executable: Vec<String>,
    /// An origin that actions may connect to; repeatable
    #[arg(long, value_name = "https://HOST[:PORT]", requires = "kind")]
    allow_origin: Vec<String>,
    /// A privilege that actions may use in addition to files and origins; repeatable
    #[arg(long, value_name = "NAME", value_parser = build_enum_flag_parser::<TaskCapability>(), requires = "kind")]
    allow_capability: Vec<String>,
    /// Allow the agent to read and edit files in tasks that set `reach.edit = true`
    #[arg(long, requires = "kind")]
    allow_edit: bool,
    /// The maximum size of the input sent to the CLI [default: 1048576]
    #[arg(long, value_name = "N", requires = "kind")]
    maximum_input_bytes: Option<u64>,
    /// The model [default: the CLI's default]
    #[arg(long, requires = "kind")]
    model: Option<String>,
    /// An alternative model API endpoint
    #[arg(long, value_name = "URL", requires = "kind")]
    model_url: Option<String>,
}

impl AgentPolicySubcommand {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        match self {
            Self::Policy { name } => show_or_set_machine_policy(context, name).await,
            Self::Harness(harness) => {
                let request = TaskHarnessRequest {
                    harness: harness.into_harness_bounds(),
                    caller: context.capture_caller_environment(),
                };
                context.print_rpc_response(
                    context
                        .connect_to_daemon()
                        .await?
                        .task_harness(request)
                        .await,
                    print_task_harness_settings,
                )
            }
        }
    }
}

impl TaskHarnessArgs {
    fn into_harness_bounds(self) -> Option<HarnessBounds> {
        let Self {
            kind,
            executable,
            allow_path,
            allow_leaf_executable,
            allow_origin,
            allow_capability,
            allow_edit,
            maximum_input_bytes,
            model,
            model_url,
        } = self;
        Some(HarnessBounds {
            kind: kind?,
            executable: executable?,
            allow_path,
            allow_leaf_executable,
            allow_origin,
            allow_capability,
            allow_edit,
            maximum_input_bytes,
            model,
            model_url,
        })
    }
}

pub async fn show_or_set_machine_policy(context: &CliContext, name: Option<String>) -> Result<()> {
    let reply = context
        .connect_to_daemon()
        .await?
        .policy(PolicyRequest {
            policy: name.unwrap_or_default(),
        })
        .await?;
    context.print_as_json_or_text(reply.get_ref(), |reply| {
        output::print_line(&reply.policy);
        print_unattended_access_warning(&reply.unattended);
    });
    Ok(())
}

pub fn print_unattended_access_warning(lines: &[String]) {
    if !lines.is_empty() {
        output::print_blank_line();
        output::print_labelled_text(BOLD, "This now runs unattended:", "");
        lines
            .iter()
            .for_each(|line| output::print_labelled_text(PLAIN, "  - ", line));
        output::print_line(
            "Under permissions auto, whoever can prompt an agent can have it run any command in \
             its room.",
        );
    }
}

fn print_task_harness_settings(reply: &TaskHarnessReply) {
    let Some(harness) = &reply.harness else {
        return output::print_line(
            "No harness is set. `harnessctl agent harness --help` shows how to set one.",
        );
    };
    output::print_labelled_text(BOLD, &format!("{}  ", harness.kind), &harness.executable);
    let model = harness
        .model
        .iter()
        .chain(&harness.model_url)
        .cloned()
        .collect::<Vec<_>>();
    let fields = [
        ("Paths", format_list_or_none(&harness.allow_path)),
        (
            "Executables",
            format_list_or_none(&harness.allow_leaf_executable),
        ),
        (
            "Edits",
            if harness.allow_edit {
                "allowed"
            } else {
                "not allowed"
            }
            .into(),
        ),
        ("Origins", format_list_or_none(&harness.allow_origin)),
        (
            "Capabilities",
            format_list_or_none(&harness.allow_capability),
        ),
        (
            "Input",
            format!("at most {} bytes", harness.maximum_input_bytes()),
        ),
        (
            "Model",
            if model.is_empty() {
                "its own".into()
            } else {
                model.join(" at ")
            },
        ),
    ];
    output::print_aligned_fields(&fields);
}
