//! `harnessctl setup`: installs the service, runs the checks, and runs a test turn.

use std::{collections::HashSet, env, process::Command, time::Duration};

use clap::Args;
use harness_proto::{
    Error, ErrorContext, Result,
    names::{CheckResult, MachinePolicy},
    v1::{Check, StartReply, StartRequest},
};

use super::{agent, chat, doctor, service::DaemonServiceSubcommand, start::StartAgentArgs};
use crate::{
    context::CliContext,
    output::{
        BOLD, SUCCESS, {self},
    },
    prompt,
};

/// The agent that has no hub. A key stored for this agent is also the fallback for each paired
/// agent without a key.
const LOCAL_AGENT_ID: &str = "local";
const TEST_PROMPT: &str = "This is a test of the set-up. Answer with one short, friendly sentence.";

#[derive(Args)]
pub struct SetupArgs {
    #[command(flatten)]
    start: StartAgentArgs,
}

impl SetupArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        ensure_daemon_running(context).await?;
        let request = StartRequest {
            agent: LOCAL_AGENT_ID.into(),
            ..self.start.into_request(context)
        };
        let policy = run_doctor_until_passing(context, &request).await?;
        if context.json {
            return chat::send_prompt_and_print_reply(
                context,
                LOCAL_AGENT_ID,
                "setup",
                TEST_PROMPT.into(),
            )
            .await;
        }
        if policy == MachinePolicy::DeterministicOnly && context.interactive {
            output::print_blank_line();
            agent::show_or_set_machine_policy(
                context,
                Some(prompt::prompt_for_machine_policy()?.to_string()),
            )
            .await?;
        }
        output::print_blank_line();
        output::print_labelled_text(BOLD, "A trial turn:", "");
        chat::send_prompt_and_print_reply(context, LOCAL_AGENT_ID, "setup", TEST_PROMPT.into())
            .await?;
        output::print_blank_line();
        output::print_labelled_text(
            SUCCESS,
            "Ready. ",
            "Create an agent on your hub, and pair it with the link that you get:",
        );
        let flags = env::args()
            .skip_while(|argument| argument != "setup")
            .skip(1);
        output::print_without_wrapping(&format!(
            "  {}\n",
            shell_words::join(
                ["harnessctl", "pair", "LINK"]
                    .map(String::from)
                    .into_iter()
                    .chain(flags)
            )
        ));
        Ok(())
    }
}

async fn ensure_daemon_running(context: &CliContext) -> Result<()> {
    let Err(connection_error) = context.connect_to_daemon().await else {
        return Ok(());
    };
    if !context.interactive
        || !prompt::ask_confirmation(
            "harnessd is not running. Install it as a service, which starts at login?",
            true,
        )?
    {
        return Err(connection_error);
    }
    DaemonServiceSubcommand::Install(Default::default())
        .run(context)
        .await?;
    // launchd returns before the daemon listens.
    for _ in 0..50 {
        if context.connect_to_daemon().await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Err(connection_error)
}

/// Offers the fix of each failing check until none fails. Returns the policy.
async fn run_doctor_until_passing(context: &CliContext, request: &StartRequest) -> Result<String> {
    let mut printed_checks = HashSet::new();
    loop {
        // Call `Start` on every iteration, because `Start` makes the daemon detect the sandbox
        // backend again.
        let StartReply { policy, notes, .. } = context
            .connect_to_daemon()
            .await?
            .start(request.clone())
            .await?
            .into_inner();
        let reply = doctor::request_doctor_checks(context, LOCAL_AGENT_ID).await?;
        let failing = reply
            .checks
            .iter()
            .find(|check| check.result == CheckResult::Fail);
        context.print_as_json_or_text(&reply, |reply| {
            let passed = reply
                .checks
                .iter()
                .take_while(|check| Some(*check) != failing);
            let is_new_result = |check: &&Check| {
                check.name != "policy"
                    && printed_checks.insert((check.name.clone(), check.result.clone()))
            };
            passed
                .filter(is_new_result)
                .chain(failing)
                .for_each(doctor::print_doctor_check);
        });
        let Some(check) = failing else {
            if !context.json {
                output::print_severity_notes(&notes, "");
            }
            return Ok(policy);
        };
        if !context.interactive || !prompt_to_fix_failed_check(context, check)? {
            return Err(
                Error::action_required(format!("The {} check fails", check.name))
                    .with_hint("Apply its fix, then run `harnessctl setup` again."),
            );
        }
    }
}

/// Offers to run the fix for `check`. Returns whether to check again, which is false after Ctrl-C.
fn prompt_to_fix_failed_check(context: &CliContext, check: &Check) -> Result<bool> {
    match check.command.split_first() {
        Some((program, arguments))
            if prompt::ask_confirmation(
                &format!("Run `{}`?", shell_words::join(&check.command)),
                true,
            )? =>
        {
            let current_executable = env::current_exe().ok().filter(|_| program == "harnessctl");
            let mut fix_command =
                Command::new(current_executable.unwrap_or_else(|| program.into()));
            fix_command
                .args(arguments)
                .env("HARNESSD_SOCKET", &context.app_paths.socket)
                .status()
                .context(format_args!("Cannot run {program}"))
                .map(|status| status.code().is_some())
        }
        _ => prompt::ask_confirmation(
            "When you have fixed it in another terminal: check again?",
            true,
        ),
    }
}
