//! `harnessctl task`: runs, checks and schedules Agent Tasks.

use std::{
    fs::File,
    io::{ErrorKind, Write},
};

use clap::{ArgGroup, Subcommand};
use harness_proto::{
    Error, ErrorContext, Result,
    names::CheckResult,
    text,
    v1::{
        Done, Empty, IdRequest, Run, RunEvent, RunTaskRequest, ScheduleRequest, TaskList,
        TaskSummary,
    },
};
use jiff::SignedDuration;
use tonic::Streaming;

use super::{
    proposals,
    task_run::{
        ensure_task_run_converged, print_task_run_details, print_task_run_outcome,
        print_task_run_step,
    },
};
use crate::{
    context::CliContext,
    formatting,
    output::{self},
    prompt,
};

#[derive(Subcommand)]
pub enum TaskSubcommand {
    /// Run a task file to completion
    Run {
        file: String,
        /// Do nothing unless the schedule is due; used by the timer
        #[arg(long, hide = true)]
        if_due: bool,
    },
    /// Write NAME.toml, a commented task file to start from
    New { name: String },
    /// Report the permissions that a run would be denied, and the source of each denial
    Check { file: String },
    /// List the state of each task, and the most recent runs
    List,
    /// Show one run, with each step's output and changed paths
    Show {
        /// A run's id, or a task's name for the most recent run
        run: String,
    },
    /// Roll back an agent's changes in a run
    Undo {
        /// A run's id, or a task's name for the most recent repair
        run: String,
    },
    /// Mark the changes of a task's agent as reviewed, so that tasks run outside the sandbox again
    Trust { name: String },
    /// Run a copy of a task file on a schedule
    #[command(group(ArgGroup::new("when").required(true)))]
    Schedule {
        file: String,
        /// The interval between runs, such as 1h
        #[arg(long, group = "when", value_name = "TIME", value_parser = formatting::parse_duration)]
        every: Option<SignedDuration>,
        /// A local time, such as 03:00
        #[arg(long, group = "when", value_name = "HH:MM")]
        daily: Option<String>,
    },
    /// Remove a task's schedule
    Unschedule { name: String },
}

impl TaskSubcommand {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        if let Self::New { name } = &self {
            return create_task_template_file(context, name);
        }
        let mut api = context.connect_to_daemon().await?;
        let caller = context.capture_caller_environment();
        match self {
            Self::New { .. } => Ok(()),
            Self::Run { file, if_due } => {
                print_task_run_progress(
                    context,
                    api.follow_task(RunTaskRequest {
                        file,
                        caller,
                        if_due,
                    })
                    .await?
                    .into_inner(),
                )
                .await
            }
            Self::Check { file } => {
                let reply = context
                    .call_with_spinner(
                        "Checking",
                        api.check_task(RunTaskRequest {
                            file,
                            caller,
                            if_due: false,
                        }),
                    )
                    .await?;
                context.print_as_json_or_text(&reply, |reply| {
                    reply
                        .checks
                        .iter()
                        .for_each(super::doctor::print_doctor_check)
                });
                match reply
                    .checks
                    .iter()
                    .any(|check| check.result == CheckResult::Fail)
                {
                    true => Err(Error::action_required(
                        "A run of this task would be refused",
                    )),
                    false => Ok(()),
                }
            }
            Self::Undo { run } => {
                let run = context
                    .call_with_spinner("Rolling back", api.undo_run(IdRequest { id: run }))
                    .await?;
                context.print_as_json_or_text(&run, |run| {
                    run.steps
                        .last()
                        .into_iter()
                        .for_each(|step| print_task_run_step(step, false));
                    output::print_line(&format!("Undid run {} of task {}.", run.id, run.task));
                });
                Ok(())
            }
            Self::Trust { name } => {
                context.print_rpc_confirmation(api.trust_task(IdRequest { id: name }).await)
            }
            Self::List => context
                .print_rpc_response(api.list_tasks(Empty {}).await, print_task_and_run_tables),
            Self::Show { run } => context.print_rpc_response(
                api.show_run(IdRequest { id: run }).await,
                print_task_run_details,
            ),
            Self::Schedule { file, every, daily } => {
                let harnessctl = std::env::current_exe()
                    .context("Cannot find the harnessctl executable")?
                    .display()
                    .to_string();
                let every_seconds = every.map_or(0, |every| every.as_secs().unsigned_abs());
                context.print_rpc_confirmation(
                    api.schedule_task(ScheduleRequest {
                        file,
                        every_seconds,
                        daily: daily.unwrap_or_default(),
                        caller,
                        harnessctl,
                    })
                    .await,
                )
            }
            Self::Unschedule { name } => {
                context.print_rpc_confirmation(api.unschedule_task(IdRequest { id: name }).await)
            }
        }
    }
}

fn create_task_template_file(context: &CliContext, name: &str) -> Result<()> {
    let name = name.strip_suffix(".toml").unwrap_or(name);
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    if !name.starts_with(char::is_alphanumeric) || !name.chars().all(is_allowed) {
        return Err(Error::invalid_usage(format!("`{name}` cannot name a task"))
            .with_hint("Use letters, digits, `-`, `_` and `.`."));
    }
    let file = format!("{name}.toml");
    let text = include_str!("task.toml")
        .replace("NAME", name)
        .replace("FILE", &file);
    match File::create_new(&file).and_then(|mut new_file| new_file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            Err(Error::busy(format!("{file} exists already")).with_hint("Choose another name."))
        }
        write_result => {
            write_result.context(format_args!("Cannot write {file}"))?;
            let message =
                format!("Wrote {file}. Fill it in, then run `harnessctl task check {file}`.");
            context.print_rpc_confirmation(Ok(Done::new(message).into()))
        }
    }
}

async fn print_task_run_progress(
    context: &CliContext,
    mut events: Streaming<RunEvent>,
) -> Result<()> {
    let mut spinner = None;
    while let Some(RunEvent {
        started,
        finished,
        run,
    }) = events.message().await?
    {
        drop(spinner);
        spinner = started.and_then(|step| {
            context.start_spinner(&format!(
                "{} {}",
                step.kind,
                text::truncate_chars(&step.command.join(" "), 60)
            ))
        });
        finished
            .iter()
            .filter(|_| !context.json)
            .for_each(|step| print_task_run_step(step, false));
        if let Some(run) = run {
            return print_outcome_and_offer_proposal(context, run).await;
        }
    }
    Ok(())
}

async fn print_outcome_and_offer_proposal(context: &CliContext, run: Run) -> Result<()> {
    context.print_as_json_or_text(&run, print_task_run_outcome);
    if context.interactive && !run.proposal.is_empty() {
        output::print_blank_line();
        proposals::fetch_and_print_proposal(context, run.proposal.clone()).await?;
        if prompt::ask_confirmation("Apply it?", false)? {
            return proposals::submit_proposal_decision(context, run.proposal, true).await;
        }
    }
    ensure_task_run_converged(&run)
}

fn print_task_and_run_tables(
    TaskList {
        schedules,
        runs,
        tasks,
    }: &TaskList,
) {
    if tasks.is_empty() {
        return output::print_line(
            "No task has run or is scheduled. `harnessctl task new NAME` starts one.",
        );
    }
    let build_task_row = |task: &TaskSummary| {
        let schedule = schedules.iter().find(|schedule| schedule.task == task.name);
        let next = task
            .next_ms
            .map(|next| formatting::format_local_time(next, "%b %d %R"));
        [
            task.name.clone(),
            task.last_ms.map_or("not run yet".into(), |last| {
                format!("{}, {}", task.result, formatting::format_time_ago(last))
            }),
            next.map_or("-".into(), |next| {
                if task.missed {
                    format!("missed {next}")
                } else {
                    next
                }
            }),
            schedule.map_or("none".into(), |schedule| {
                format!("{}, from {}", schedule.when, schedule.file)
            }),
        ]
    };
    output::print_table(
        ["TASK", "LAST RESULT", "NEXT RUN", "SCHEDULE"],
        tasks.iter().map(build_task_row),
    );
    if !runs.is_empty() {
        output::print_blank_line();
        let build_run_row = |task_run: &Run| {
            [
                task_run.id.clone(),
                task_run.task.clone(),
                formatting::format_local_time(task_run.started_ms, "%b %d %R"),
                task_run.outcome.clone(),
            ]
        };
        output::print_table(
            ["RUN", "TASK", "WHEN", "OUTCOME"],
            runs.iter().map(build_run_row),
        );
    }
}
