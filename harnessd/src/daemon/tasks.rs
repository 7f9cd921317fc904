//! The `task`, `agent harness`, `approve` and `reject` commands.

use std::{future::ready, path::PathBuf};

use futures_util::{
    FutureExt, Stream, StreamExt,
    stream::{self, BoxStream},
};
use harness_proto::{Result, names::IsolationMode};
use tokio::sync::watch;

use super::Daemon;
use crate::{
    domain::{
        proposal::ProposalDecision,
        status::{CommandConfirmation, DoctorCheckResult},
        task_run::{TaskRun, TaskRunEvent, TaskRunProgress},
    },
    sandbox::Sandbox,
    settings::{CliCallerEnvironment, SettingEdit, SettingsSection, TaskHarnessSettings},
    tasks::{self, TaskDefinition, TaskRecurrence, TaskRunInputs},
    util::files,
};

#[derive(Clone, Copy, PartialEq)]
pub enum TaskRunTrigger {
    Manual,
    /// The task runs only if the schedule is due.
    Timer,
}

impl Daemon {
    /// Applies `edits`, if given, and returns the active harness settings.
    pub async fn update_task_harness_settings(
        &self,
        edits: Option<Vec<SettingEdit>>,
        caller: CliCallerEnvironment,
    ) -> Result<Option<TaskHarnessSettings>> {
        if let Some(edits) = edits {
            if let Some(SettingEdit { key, .. }) = edits
                .iter()
                .find(|edit| edit.key != "path" && edit.values.iter().any(String::is_empty))
            {
                return Err(
                    harness_proto::Error::invalid_usage(format!("--{key} is empty"))
                        .with_hint("Give a value, or omit the flag."),
                );
            }
            let update = self.registry.call_actor(move |registry| {
                let (_, settings) = registry.build_validated_settings_draft(|draft| {
                    draft.apply_setting_edits(SettingsSection::Harness, &edits, &caller)
                })?;
                if let Some(harness) = &settings.harness {
                    tasks::validate_harness_settings(
                        harness,
                        &registry.build_host_paths(&settings),
                    )?;
                }
                registry.edit_and_save_settings(|draft| {
                    draft.apply_setting_edits(SettingsSection::Harness, &edits, &caller)
                })
            });
            update.await??;
        }
        Ok(self.get_settings().await?.harness.clone())
    }

    /// Runs the task in `file`, and streams an event for each step. Dropping the stream interrupts
    /// the run. For a timer, the stream is empty unless a scheduled run is due.
    pub async fn run_task(
        &self,
        file: &str,
        caller: CliCallerEnvironment,
        trigger: TaskRunTrigger,
    ) -> Result<BoxStream<'static, Result<TaskRunEvent>>> {
        let (plan, file) = load_task_run_plan(file, caller).await?;
        if trigger == TaskRunTrigger::Timer
            && !self
                .tasks
                .scheduler()
                .is_scheduled_task_due(&plan.task.name)
                .await?
        {
            return Ok(stream::empty().boxed());
        }
        let sandbox = self.resolve_task_sandbox().await;
        let tasks = self.tasks.clone();
        let (progress, progress_receiver) = watch::channel(TaskRunProgress::default());
        let run = async move {
            tasks
                .run_task(plan, &file, sandbox, progress)
                .await
                .map(TaskRunEvent::Ended)
        };
        // The run is polled together with the step stream. The final event follows the last step.
        let run = run.boxed().shared();
        let run_driver = stream::once(run.clone()).filter_map(|_| ready(None));
        Ok(stream::select(
            stream_task_step_events(progress_receiver).map(Ok),
            run_driver,
        )
        .chain(stream::once(run))
        .boxed())
    }

    pub async fn run_task_doctor_checks(
        &self,
        file: &str,
        caller: CliCallerEnvironment,
    ) -> Result<Vec<DoctorCheckResult>> {
        self.tasks
            .run_task_preflight_checks(
                load_task_run_plan(file, caller).await?.0,
                self.resolve_task_sandbox().await,
            )
            .await
    }

    pub async fn run_harness_doctor_check(&self) -> Option<DoctorCheckResult> {
        self.get_settings().await.ok()?.harness.as_ref()?;
        self.tasks
            .run_harness_doctor_check(self.resolve_task_sandbox().await)
            .await
    }

    pub async fn schedule_task(
        &self,
        file: &str,
        recurrence: TaskRecurrence,
        harnessctl: &str,
        caller: CliCallerEnvironment,
    ) -> Result<CommandConfirmation> {
        let (plan, file) = load_task_run_plan(file, caller).await?;
        let message = format!(
            "Task {} runs {recurrence}, from a copy of the file as it is now.",
            plan.task.name
        );
        self.tasks
            .schedule_task(plan, &file, recurrence, harnessctl)
            .await?;
        Ok(CommandConfirmation::new(message))
    }

    pub async fn unschedule_task(&self, name: String) -> Result<CommandConfirmation> {
        self.tasks
            .scheduler()
            .unschedule_task(&name.parse()?)
            .await?;
        Ok(CommandConfirmation::new(format!(
            "Task {name} no longer has a schedule."
        )))
    }

    pub async fn trust_task_agent_changes(&self, name: String) -> Result<CommandConfirmation> {
        let path_count = self
            .tasks
            .mark_agent_changes_reviewed(name.parse()?)
            .await?;
        Ok(CommandConfirmation::new(format!(
            "The changes that the agent of task {name} made in {} now count as yours.",
            harness_proto::text::format_pluralized_count(path_count, "path")
        )))
    }

    /// Applies `decision` to proposal `id`. Returns the resulting run if a task's proposal was
    /// approved.
    pub async fn apply_proposal_decision(
        &self,
        id: &str,
        decision: ProposalDecision,
    ) -> Result<Option<TaskRun>> {
        // A tool call is decided without the database, which may be locked or full.
        if self
            .services
            .proposals
            .find_tool_call_proposal(id)
            .is_none()
            && crate::git::decide_push_proposal(&self.services.journal, None, id, &decision).await?
        {
            return Ok(None);
        }
        let is_tool_call =
            self.services
                .proposals
                .decide_tool_call_proposal(None, id, decision.clone());
        match (is_tool_call, decision.is_approval()) {
            (true, _) => Ok(None),
            (false, true) => self
                .tasks
                .apply_approved_task_proposal(id, self.resolve_task_sandbox().await)
                .await
                .map(Some),
            (false, false) => self.tasks.reject_task_proposal(id).await.map(|()| None),
        }
    }

    /// Tasks run the host's programs, and therefore cannot use the container backend.
    async fn resolve_task_sandbox(&self) -> Result<Sandbox> {
        let config = self.find_agent("local".into()).await?.get_config();
        crate::rooms::run_sandbox_self_test(&config, IsolationMode::Wrap, &self.services.host)
            .await
            .into_sandbox()
    }
}

async fn load_task_run_plan(
    file: &str,
    caller: CliCallerEnvironment,
) -> Result<(TaskRunInputs, PathBuf)> {
    let file = files::expand_to_absolute_path(file, &caller.directory, &caller.home);
    files::run_blocking(move || {
        Ok((
            TaskRunInputs::new(TaskDefinition::load_task_file(&file, &caller.home)?, caller),
            file,
        ))
    })
    .await
}

/// Streams every finished step, and the running step whenever the reader has caught up.
fn stream_task_step_events(
    progress: watch::Receiver<TaskRunProgress>,
) -> impl Stream<Item = TaskRunEvent> {
    let next_events =
        async |(mut progress, reported_count): (watch::Receiver<TaskRunProgress>, usize)| {
            progress.changed().await.ok()?;
            let (events, reported_count) = {
                let TaskRunProgress { finished, current } = &*progress.borrow_and_update();
                let finished_events = finished[reported_count..]
                    .iter()
                    .cloned()
                    .map(TaskRunEvent::Finished);
                (
                    Vec::from_iter(
                        finished_events.chain(current.clone().map(TaskRunEvent::Started)),
                    ),
                    finished.len(),
                )
            };
            Some((stream::iter(events), (progress, reported_count)))
        };
    stream::unfold((progress, 0), next_events).flatten()
}
