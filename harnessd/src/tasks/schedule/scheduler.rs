//! Creates and removes schedules, and decides whether one is due.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{Error, ErrorContext, Result};
use jiff::Timestamp;

use super::{recurrence::TaskRecurrence, timer::ScheduledTaskTimerUnits};
use crate::{
    domain::{
        ids::TaskName,
        task_run::{TaskSchedule, redact_secrets_and_url_credentials},
    },
    sandbox::HostContext,
    secrets,
    store::Journal,
    tasks::definition::{file::TaskDefinition, plan::TaskRunInputs},
    util::{files, paths},
};

pub struct TaskScheduler {
    host: Arc<HostContext>,
    journal: Journal,
}

impl TaskScheduler {
    pub fn new(host: Arc<HostContext>, journal: Journal) -> Self {
        Self { host, journal }
    }

    /// Installs a timer that runs `harnessctl` on a copy of `plan`'s task, which was read from
    /// `original`. `harnessctl` must not be under one of `untrusted`.
    pub async fn install_task_schedule(
        &self,
        plan: TaskRunInputs,
        original: &Path,
        recurrence: TaskRecurrence,
        harnessctl: &str,
        untrusted: Vec<PathBuf>,
    ) -> Result<()> {
        let name = plan.task.name.clone();
        let copy = self.locate_scheduled_task_file(&name);
        let timer = ScheduledTaskTimerUnits::new(&name, &self.host.paths);
        let command = [
            harnessctl,
            "--socket",
            &self.host.paths.socket.to_string_lossy(),
            "--no-input",
            "task",
            "run",
            "--if-due",
            &copy.to_string_lossy(),
        ];
        let units = timer.render_timer_unit_files(recurrence, &command, &plan.path, plan.umask);
        let program = PathBuf::from(harnessctl);
        let write_copy = move || {
            if paths::is_path_under_any_root(&paths::resolve_path_symlinks(&program), &untrusted) {
                return Err(Error::invalid_usage(format!(
                    "{} is where a room or task can write, so no timer may run it",
                    program.display()
                )));
            }
            plan.task.check_task_paths_exist()?;
            files::write_file_durably(&copy, encode_redacted_task_json(plan.task)?)
        };
        files::run_blocking(write_copy).await?;
        if let Err(error) = files::run_blocking(move || timer.install_and_start_timer(&units)).await
        {
            // An earlier timer of this name was replaced, so that timer's schedule is stale.
            self.delete_schedule_and_timer(&name).await?;
            return Err(error.with_hint(
                "The task has no schedule now. Schedules need a systemd user session, or launchd.",
            ));
        }
        let schedule = TaskSchedule {
            task: name.to_string(),
            recurrence: recurrence.to_string(),
            file: original.display().to_string(),
            last_run_at: Timestamp::now(),
        };
        self.journal.store_task_schedule(schedule).await
    }

    pub async fn find_task_schedule(&self, name: &TaskName) -> Result<Option<TaskSchedule>> {
        let mut schedules = self.journal.list_task_schedules().await?.into_iter();
        Ok(schedules.find(|schedule| schedule.task == name.as_str()))
    }

    /// Whether a timer that fires now must run the task `name`.
    pub async fn is_scheduled_task_due(&self, name: &TaskName) -> Result<bool> {
        let Some(schedule) = self.find_task_schedule(name).await? else {
            return Ok(true);
        };
        let recurrence: TaskRecurrence = schedule.recurrence.parse()?;
        Ok(recurrence.is_scheduled_run_due(schedule.last_run_at, Timestamp::now()))
    }

    pub async fn unschedule_task(&self, name: &TaskName) -> Result<()> {
        match self.find_task_schedule(name).await? {
            Some(_) => self.delete_schedule_and_timer(name).await,
            None => Err(Error::invalid_usage(format!("Task {name} has no schedule"))
                .with_hint("`harnessctl task list` shows the scheduled tasks.")),
        }
    }

    /// Returns the path of the copy that the timer of the task `name` runs.
    pub fn locate_scheduled_task_file(&self, name: &TaskName) -> PathBuf {
        let state_directory = &self.host.paths.state_directory;
        state_directory.join(format!("schedules/{name}.json"))
    }

    async fn delete_schedule_and_timer(&self, name: &TaskName) -> Result<()> {
        let timer = ScheduledTaskTimerUnits::new(name, &self.host.paths);
        let copy = self.locate_scheduled_task_file(name);
        files::run_blocking(move || {
            timer
                .uninstall_timer_units()
                .and_then(|()| files::remove_path_recursively(&copy))
        })
        .await?;
        self.journal.delete_task_schedule(name.to_string()).await
    }
}

/// Encodes `task` with `goal` and `evidence` redacted. A secret in any other key is an error,
/// because a redacted command would not work.
fn encode_redacted_task_json(mut task: TaskDefinition) -> Result<String> {
    let task_json = serde_json::to_value(task.without_goal_and_evidence());
    if secrets::contains_secret(&task_json.context("Cannot copy the task")?) {
        let error = Error::invalid_usage(format!(
            "Task {} has a stored secret or a URL's password in a command or in `env`, which a \
             schedule would copy to disk",
            task.name
        ));
        return Err(error.with_hint("Have the command read the secret from a file."));
    }
    task.goal = redact_secrets_and_url_credentials(&task.goal);
    task.evidence = redact_secrets_and_url_credentials(&task.evidence);
    serde_json::to_string_pretty(&task).context("Cannot copy the task")
}
