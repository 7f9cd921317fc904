//! The entry points for tasks: running, approving, undoing, scheduling, and recovery at start-up.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{Error, ErrorContext, Result, names::StepKind};
use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    authorization::{
        provenance::{AgentChangedPathStore, AgentChangedPathsByTask},
        scope::ResolvedTaskPaths,
    },
    check,
    definition::{
        deadline::TaskRunDeadline,
        file::TaskDefinition,
        plan::TaskRunInputs,
        settings::{MachineTaskSettings, authorize_task_repair_agent},
        state::{TaskStateStore, list_expired_sandbox_files},
    },
    execution::{
        context::TaskRunContext,
        executor::TaskCommandExecutor,
        recorder::{TaskRunRecorder, build_rollback_step_record},
        run::execute_task_run,
    },
    locks::{TaskLock, TaskLockTable},
    outcome::record_run_outcome_and_notify,
    overview,
    schedule::{recurrence::TaskRecurrence, scheduler::TaskScheduler},
    transaction::{store::TaskRunUndoStore, tree},
};
use crate::{
    approvals::ProposalRegistry,
    domain::{
        ids::TaskName,
        status::DoctorCheckResult,
        task_run::{TaskRun, TaskRunProgress, TaskSummary},
    },
    gateway::GatewayRuntime,
    sandbox::{HostContext, Sandbox},
    settings::CliCallerEnvironment,
    store::Journal,
    util::{files, log, paths},
    workspace::directory::force_remove_directory_tree,
};

/// In each method, the `sandbox` parameter is a sandbox that passed the self-test, or the error
/// that explains why none is available.
pub struct TaskManager {
    host_context: Arc<HostContext>,
    gateway: Arc<GatewayRuntime>,
    journal: Journal,
    proposals: ProposalRegistry,
    settings: watch::Receiver<MachineTaskSettings>,
    provenance: AgentChangedPathStore,
    scheduler: TaskScheduler,
    locks: TaskLockTable,
    run_tracker: TaskTracker,
    shutdown: CancellationToken,
}

impl TaskManager {
    pub fn new(
        host_context: Arc<HostContext>,
        gateway: Arc<GatewayRuntime>,
        journal: Journal,
        proposals: ProposalRegistry,
        settings: watch::Receiver<MachineTaskSettings>,
    ) -> Arc<Self> {
        Arc::new(Self {
            provenance: AgentChangedPathStore::new(&host_context.paths.state_directory),
            scheduler: TaskScheduler::new(host_context.clone(), journal.clone()),
            host_context,
            gateway,
            journal,
            proposals,
            settings,
            locks: TaskLockTable::default(),
            run_tracker: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        })
    }

    pub fn scheduler(&self) -> &TaskScheduler {
        &self.scheduler
    }

    /// Runs `plan`, which was read from `file`, and reports each step to `progress`.
    pub async fn run_task(
        self: &Arc<Self>,
        mut plan: TaskRunInputs,
        file: &Path,
        sandbox: Result<Sandbox>,
        progress: watch::Sender<TaskRunProgress>,
    ) -> Result<TaskRun> {
        plan.is_scheduled = file == self.scheduler.locate_scheduled_task_file(&plan.task.name);
        let executor = self.create_task_executor(plan, sandbox).await?;
        let task = &executor.plan().task;
        let lock =
            self.acquire_task_lock(task.name.as_str(), executor.scope().writable_roots().into())?;
        match executor.plan().is_scheduled {
            true => self
                .journal
                .update_schedule_last_run_time(task.name.to_string()),
            false => self.bind_task_name_to_file(task).await?,
        }
        self.spawn_and_await_task_run(lock, executor, progress)
            .await
    }

    /// Applies the stored proposal `id`, once, unless the proof passes already.
    pub async fn apply_approved_task_proposal(
        self: &Arc<Self>,
        id: &str,
        sandbox: Result<Sandbox>,
    ) -> Result<TaskRun> {
        // Check for transient errors first, because a proposal can be taken only once.
        let mut plan =
            TaskRunInputs::from_json(&self.proposals.get_stored_proposal_payload(id).await?)?;
        plan.proposed_at = self.journal.get_proposal_creation_time(id.into()).await?;
        let executor = self.create_task_executor(plan, sandbox).await?;
        let name = executor.plan().task.name.as_str();
        let lock = self.acquire_task_lock(name, executor.scope().writable_roots().into())?;
        let MachineTaskSettings {
            policy, harness, ..
        } = self.settings.borrow().clone();
        authorize_task_repair_agent(policy, harness, executor.sandbox())
            .map_err(|error| error.with_context("It cannot be applied now"))?;
        self.proposals.take_stored_proposal_payload(id).await?;
        self.spawn_and_await_task_run(lock, executor, watch::Sender::default())
            .await
    }

    /// Deletes the stored proposal `id`. Scheduled runs make no new proposal while the proof fails
    /// with the same digest.
    pub async fn reject_task_proposal(&self, id: &str) -> Result<()> {
        if let Ok(plan) =
            TaskRunInputs::from_json(&self.proposals.take_stored_proposal_payload(id).await?)
        {
            self.journal
                .store_task_proposal_rejection(plan.task.name.to_string(), plan.basis.failure);
        }
        Ok(())
    }

    pub async fn schedule_task(
        &self,
        plan: TaskRunInputs,
        original_file: &Path,
        recurrence: TaskRecurrence,
        harnessctl: &str,
    ) -> Result<()> {
        self.bind_task_name_to_file(&plan.task).await?;
        let untrusted_paths = self
            .settings
            .borrow()
            .host_paths
            .list_untrusted_directories();
        self.scheduler
            .install_task_schedule(plan, original_file, recurrence, harnessctl, untrusted_paths)
            .await
    }

    pub async fn list_task_summaries(&self) -> Result<Vec<TaskSummary>> {
        overview::summarize_tasks(&self.journal).await
    }

    /// Returns the checks that a run of `plan` would pass or fail, without running any command.
    pub async fn run_task_preflight_checks(
        &self,
        plan: TaskRunInputs,
        sandbox: Result<Sandbox>,
    ) -> Result<Vec<DoctorCheckResult>> {
        let name_conflict = self.check_task_name_available(&plan.task).await.err();
        let executor = self.create_task_executor(plan, sandbox).await?;
        let (settings, provenance) = (self.settings.borrow().clone(), self.provenance.clone());
        let check_task = move |executor: &TaskCommandExecutor| {
            let task = &executor.plan().task;
            let changes = provenance.locate_changes(task, executor.scope())?;
            let state_directory = &executor.scope().host().paths.state_directory;
            let state = TaskStateStore::new(state_directory, &task.name).read_task_state()?;
            let mut checks =
                check::build_task_preflight_checks(executor, &settings, &changes, &state);
            checks.extend(name_conflict.map(|error| DoctorCheckResult::fail("name", &error)));
            Ok(checks)
        };
        executor.run_blocking(check_task).await
    }

    /// The `doctor` check that the harness has credentials and starts in the sandbox. Returns
    /// `None` if no harness is configured.
    pub async fn run_harness_doctor_check(
        &self,
        sandbox: Result<Sandbox>,
    ) -> Option<DoctorCheckResult> {
        let settings = self.settings.borrow().clone();
        let harness = settings.harness.as_ref()?;
        let probe = async {
            let argv = [harness.executable.display().to_string(), "--version".into()];
            let caller = CliCallerEnvironment {
                search_path: harness.path.clone().unwrap_or_default(),
                ..CliCallerEnvironment::default()
            };
            let plan =
                TaskRunInputs::new(TaskDefinition::from_proof_command("doctor", &argv)?, caller);
            check::probe_harness_in_sandbox(
                &self.create_task_executor(plan, sandbox).await?,
                harness,
                &settings,
            )
            .await
        };
        Some(match probe.await {
            Ok(detail) => DoctorCheckResult::ok("harness", detail),
            Err(error) => DoctorCheckResult::fail("harness", &error),
        })
    }

    /// Clears the provenance record of the task `name`. Returns the number of cleared paths.
    pub async fn mark_agent_changes_reviewed(&self, name: TaskName) -> Result<usize> {
        self.seed_provenance_from_history().await?;
        let _lock = self.acquire_task_lock(name.as_str(), Vec::new())?;
        let provenance = self.provenance.clone();
        let clear = move || match provenance.clear_task_changed_paths(name.as_str())? {
            Some(paths) => Ok(paths.len()),
            None => Err(Error::invalid_usage(format!(
                "No agent's change is recorded for task {name}"
            ))
            .with_hint("`harnessctl task check FILE` says why a task runs in the sandbox.")),
        };
        files::run_blocking(clear).await
    }

    /// Rolls back an agent's changes. `run_or_task` is a run id, or a task name that selects the
    /// task's newest undoable run.
    pub async fn undo_task_run_changes(self: &Arc<Self>, run_or_task: String) -> Result<TaskRun> {
        let undoable_runs = self
            .with_undo_store(|store| Ok(store.list_undoable_runs()))
            .await?;
        let run = self
            .journal
            .find_task_run(run_or_task, Some(undoable_runs))
            .await?;
        let run_id = run.id.clone();
        let record = self
            .with_undo_store(move |store| store.load_undo_record(&run_id))
            .await?;
        let record = record.ok_or_else(|| {
            Error::invalid_usage(format!("Run {} has nothing to undo", run.id)).with_hint(
                "Only an agent's changes are saved, and they can be undone once. `harnessctl task \
                 show` has the run's steps.",
            )
        })?;
        let lock = self.acquire_task_lock(&run.task, record.list_affected_root_paths())?;
        let tasks = self.clone();
        let undo = async move {
            lock.wait_for_overlapping_path_locks().await;
            tasks.roll_back_and_record_run(run.id).await
        };
        self.run_tracker
            .spawn(undo)
            .await
            .context("The undo aborted")?
    }

    /// Marks the previous daemon's unfinished runs as interrupted, and rolls back the unconfirmed
    /// commits. Must complete before any run starts.
    pub async fn recover_interrupted_runs(&self) -> Result<()> {
        let interrupted_runs = self.journal.mark_interrupted_task_runs().await;
        let list_unfinished = |store: TaskRunUndoStore| {
            store
                .remove_leftover_staging_directories()
                .unwrap_or_else(log::warn);
            Ok(store.list_runs_needing_rollback())
        };
        for run_id in self.with_undo_store(list_unfinished).await? {
            self.roll_back_and_record_run(run_id)
                .await
                .map_or_else(log::warn, drop);
        }
        interrupted_runs?
            .iter()
            .for_each(|run| self.journal.events().send_alert("run", run));
        // Initialize provenance before the run history expires. With no runs, no file is needed
        // yet.
        match self.journal.list_recent_task_runs().await?.is_empty() {
            true => Ok(()),
            false => self.seed_provenance_from_history().await,
        }
    }

    /// Removes the undo data and the sandboxes' temporary files from before `cutoff`.
    pub async fn delete_expired_run_files(&self, cutoff: Timestamp) -> Result<()> {
        let state_directory = self.host_context.paths.state_directory.clone();
        let expire = move |store: TaskRunUndoStore| {
            for path in list_expired_sandbox_files(&state_directory, cutoff) {
                force_remove_directory_tree(&path)
                    .context("Cannot remove a task's temporary files")?;
            }
            store.delete_expired_undo_data(cutoff)
        };
        self.with_undo_store(expire).await
    }

    /// Waits for the active runs until `deadline` completes, then interrupts the remaining runs.
    pub async fn shut_down(&self, deadline: impl Future<Output = ()>) {
        self.run_tracker.close();
        tokio::select! {
            () = self.run_tracker.wait() => {}
            () = deadline => self.shutdown.cancel(),
        }
        self.run_tracker.wait().await;
    }

    pub fn is_shutting_down(&self) -> bool {
        self.run_tracker.is_closed()
    }

    fn acquire_task_lock(&self, name: &str, roots: Vec<PathBuf>) -> Result<TaskLock> {
        match self.is_shutting_down() {
            true => Err(Error::busy("harnessd is stopping")),
            false => self.locks.acquire_task_lock(name, roots),
        }
    }

    async fn with_undo_store<T: Send + 'static>(
        &self,
        operation: impl FnOnce(TaskRunUndoStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (host_context, host_paths) = (
            self.host_context.clone(),
            self.settings.borrow().host_paths.clone(),
        );
        let open_store = move || {
            TaskRunUndoStore::new(
                &host_context.paths.state_directory,
                host_paths.list_hidden_paths(&host_context),
            )
        };
        files::run_blocking(move || operation(open_store())).await
    }

    async fn roll_back_and_record_run(&self, run_id: String) -> Result<TaskRun> {
        let id = run_id.clone();
        let roll_back = move |store: TaskRunUndoStore| {
            store
                .load_undo_record(&id)?
                .map(|record| record.undo_file_changes())
                .transpose()
        };
        let report = self.with_undo_store(roll_back).await?;
        let mut run = self.journal.find_task_run(run_id, None).await?;
        run.steps
            .push(build_rollback_step_record(report.as_ref(), &run.steps));
        self.journal.store_task_run(&run).await;
        Ok(run)
    }

    /// Creates the provenance file from the runs of earlier versions. Earlier versions did not
    /// record every changed path, so each run counts as changing all paths that the harness allows.
    async fn seed_provenance_from_history(&self) -> Result<()> {
        let provenance = self.provenance.clone();
        if files::run_blocking(move || Ok(provenance.has_provenance_file())).await? {
            return Ok(());
        }
        let runs = self.journal.list_runs_with_agent_steps().await?;
        let (provenance, harness) = (
            self.provenance.clone(),
            self.settings.borrow().harness.clone(),
        );
        let initialize = move || {
            let allowed_paths = harness.iter().flat_map(|harness| &harness.allow_path);
            let allowed_paths =
                Vec::from_iter(allowed_paths.map(|path| paths::resolve_path_symlinks(path)));
            let mut changes = AgentChangedPathsByTask::new();
            for run in runs {
                let listed_paths = run.steps.iter().flat_map(|step| match step.kind {
                    StepKind::Edit => step.command.clone(),
                    StepKind::Agent => [&step.created[..], &step.modified, &step.deleted].concat(),
                    _ => Vec::new(),
                });
                let all_paths = listed_paths.map(PathBuf::from).chain(allowed_paths.clone());
                let outermost = tree::retain_outermost_paths(all_paths.collect());
                changes.entry(run.task).or_default().extend(outermost);
            }
            provenance.create_file_if_missing(changes)
        };
        files::run_blocking(initialize).await
    }

    /// Fails if another existing task file has been run or scheduled under the name of `task`.
    async fn check_task_name_available(&self, task: &TaskDefinition) -> Result<()> {
        // Earlier versions recorded a task's file only in the schedule or the proposal.
        let schedule = self.scheduler.find_task_schedule(&task.name).await?;
        let proposal = self
            .journal
            .find_proposal_by_task_name(task.name.to_string())
            .await?;
        let proposal_source =
            proposal.and_then(|(_, payload)| TaskRunInputs::from_json(&payload).ok());
        let earlier_source = schedule
            .map(|schedule| PathBuf::from(schedule.file))
            .or(proposal_source.map(|plan| plan.task.source));
        let store = TaskStateStore::new(&self.host_context.paths.state_directory, &task.name);
        let (name, source) = (task.name.clone(), task.source.clone());
        let home = self.host_context.paths.home.clone();
        let check = move || {
            let is_other_holder = |file: &PathBuf| {
                file.exists()
                    && paths::resolve_path_symlinks(file) != source
                    && !TaskDefinition::load_task_file(file, &home)
                        .is_ok_and(|other| other.name != name)
            };
            match store
                .read_task_state()?
                .source
                .or(earlier_source)
                .filter(is_other_holder)
            {
                None => Ok(()),
                Some(file) => Err(Error::invalid_usage(format!(
                    "The task name `{name}` is in use by {}",
                    file.display()
                ))
                .with_hint("Give one of the two files another `name`.")),
            }
        };
        files::run_blocking(check).await
    }

    async fn bind_task_name_to_file(&self, task: &TaskDefinition) -> Result<()> {
        self.check_task_name_available(task).await?;
        let store = TaskStateStore::new(&self.host_context.paths.state_directory, &task.name);
        let source = Some(task.source.clone()).filter(|source| source.to_str().is_some());
        files::run_blocking(move || store.update_task_state(|state| state.source = source)).await
    }

    async fn create_task_executor(
        &self,
        plan: TaskRunInputs,
        sandbox: Result<Sandbox>,
    ) -> Result<TaskCommandExecutor> {
        let deadline = TaskRunDeadline::new(plan.task.limits.seconds.get(), &self.shutdown);
        self.seed_provenance_from_history().await?;
        let (host_context, gateway) = (self.host_context.clone(), self.gateway.clone());
        let settings = self.settings.borrow().clone();
        let create = move || {
            let scope = ResolvedTaskPaths::resolve_task_paths(&plan, &settings, host_context);
            Ok(TaskCommandExecutor::new(
                plan.into(),
                scope,
                gateway,
                sandbox,
                deadline,
            ))
        };
        files::run_blocking(create).await
    }

    /// Spawns the run as a tokio task, so that after the caller disconnects the run still rolls
    /// back and is recorded as interrupted.
    async fn spawn_and_await_task_run(
        self: &Arc<Self>,
        lock: TaskLock,
        executor: TaskCommandExecutor,
        progress: watch::Sender<TaskRunProgress>,
    ) -> Result<TaskRun> {
        let tasks = self.clone();
        let deadline = executor.deadline().clone();
        let _interrupt_on_drop = deadline.create_interrupt_drop_guard();
        let run = async move {
            let progress = Arc::new(progress);
            let run = TaskRun::new(&executor.plan().task.name);
            let context = TaskRunContext::new(
                executor,
                TaskRunRecorder::start_recording_task_run(tasks.journal.clone(), run, &progress)
                    .await,
                tasks.journal.clone(),
                tasks.proposals.clone(),
                tasks.provenance.clone(),
            );
            let mut failure_digest = String::new();
            let result = match deadline
                .run_until_deadline(lock.wait_for_overlapping_path_locks())
                .await
            {
                Ok(()) => {
                    Box::pin(execute_task_run(
                        &context,
                        tasks.settings.clone(),
                        &mut failure_digest,
                    ))
                    .await
                }
                Err(expired) => Err(expired),
            };
            let run = record_run_outcome_and_notify(&context, result, &failure_digest).await;
            drop(lock);
            run
        };
        self.run_tracker.spawn(run).await.context("The run aborted")
    }
}
