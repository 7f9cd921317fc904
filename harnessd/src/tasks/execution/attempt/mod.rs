//! One attempt as a transaction: apply the agent's changes, verify, and commit or discard.

mod state;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
};

use harness_proto::{Error, Result, names::StepKind, text};

use self::state::{
    AttemptTransactionState, confirm_attempt_changes, locate_undo_directory,
    revert_attempt_changes, scan_attempt_changed_paths,
};
use super::{
    changes::{
        AttemptRollbackStrategy, ValidatedRepairPlan, is_service_manager_action,
        list_attempt_writable_roots,
    },
    context::TaskRunContext,
    executor::CommandIsolation,
    output::{build_failed_command_error, find_sandbox_denial_hint},
    recorder::{add_changed_paths_to_step, format_redacted_paths},
    steps::{ProofAndActionRunner, ProofRunPhase},
};
use crate::{
    domain::task_run::TaskRunStep,
    sandbox::file_writer,
    tasks::{
        authorization::{
            bounds::{AuthorizedAgentCommand, TaskAgentPermissions},
            protected_paths::AgentWriteProtectedPaths,
            repositories,
            scope::{CommandSandboxPermissions, CommandWithWorkingDirectory},
        },
        definition::{plan::build_stale_proposal_error, services::AllowedServiceManagerCommand},
        transaction::{
            backup::{HEARTBEAT_INTERVAL, PreAttemptFileBackup},
            commit::{FileCommitOutcome, build_file_conflict_error},
            snapshot::{FileMetadataSnapshot, has_file_changed_since},
            view::{StagedFilesystemView, StagingLayerKind},
        },
    },
    util::paths,
};

/// The result of an attempt. Exceeding a limit or a bound is an error instead.
pub enum AttemptResult {
    Converged,
    Failed(Error),
    /// The proof passed, but the files to save are over `limits.undo-bytes`. Nothing was changed.
    NeedsApproval,
    /// Another process changed one of the same paths. Nothing was changed.
    Conflict(Error),
}

pub struct RepairAttempt<'a> {
    context: &'a TaskRunContext,
    steps: &'a ProofAndActionRunner<'a>,
    bounds: &'a TaskAgentPermissions,
    changes: Arc<ValidatedRepairPlan>,
    /// Locked only on blocking threads.
    stage: Arc<Mutex<AttemptTransactionState>>,
    /// Whether each launch searches the reach for repositories, to mount those read-only. If
    /// `false`, the change list is checked before the commit instead.
    scans_repositories: AtomicBool,
}

/// Returns early from an attempt's phase with any result but `Converged`.
macro_rules! proceed_if_converged {
    ($phase:expr) => {
        match $phase {
            AttemptResult::Converged => {}
            other => return Ok(other),
        }
    };
}

impl<'a> RepairAttempt<'a> {
    pub fn new(
        context: &'a TaskRunContext,
        steps: &'a ProofAndActionRunner<'a>,
        bounds: &'a TaskAgentPermissions,
        changes: Arc<ValidatedRepairPlan>,
    ) -> Self {
        let is_overlay = matches!(changes.strategy(), AttemptRollbackStrategy::PrivateView(layers)
            if layers.iter().all(|(_, kind)| *kind == StagingLayerKind::Overlay));
        Self {
            scans_repositories: AtomicBool::new(!is_overlay),
            context,
            steps,
            bounds,
            changes,
            stage: Arc::default(),
        }
    }

    /// Runs the attempt. Unless the result is `Converged`, the live tree is restored, provided that
    /// the strategy supports undo.
    pub async fn run_repair_transaction(self) -> Result<AttemptResult> {
        let was_scanning = self.scans_repositories.load(Ordering::Relaxed);
        let result = self.execute_once().await?;
        if was_scanning == self.scans_repositories.load(Ordering::Relaxed) {
            return Ok(result);
        }
        // The write to a repository may have been optional, as Git's index refresh is.
        self.execute_once().await
    }

    async fn execute_once(&self) -> Result<AttemptResult> {
        let backup = self.begin_file_transaction().await?;
        let write_heartbeats = async {
            while let Some(backup) = backup.clone() {
                tokio::time::sleep(HEARTBEAT_INTERVAL).await;
                self.context
                    .run_blocking(move |_| backup.touch_backup_heartbeat())
                    .await
                    .ok();
            }
            std::future::pending().await
        };
        let mut result = tokio::select! {
            result = self.apply_changes_and_run_proof() => result,
            never = write_heartbeats => never,
        };
        if let Ok(AttemptResult::Converged) = result {
            result = self
                .update_transaction_state(confirm_attempt_changes)
                .await
                .map(|()| AttemptResult::Converged);
        }
        if !matches!(result, Ok(AttemptResult::Converged))
            && let Some(step) = self
                .update_transaction_state(revert_attempt_changes)
                .await?
        {
            self.context.recorder().record_step_finished(step).await;
        }
        result
    }

    async fn begin_file_transaction(&self) -> Result<Option<PreAttemptFileBackup>> {
        let changes = self.changes.clone();
        let roots = list_attempt_writable_roots(self.context, self.bounds);
        let guarded_paths = self.bounds.protected_paths().paths().to_vec();
        let open = move |context: &TaskRunContext, stage: &mut AttemptTransactionState| {
            let (hidden_paths, deadline) = (
                context.executor().scope().hidden_paths(),
                context.executor().deadline(),
            );
            let (watched_paths, backup) = match changes.strategy() {
                AttemptRollbackStrategy::PrivateView(layers) => {
                    let directory = context
                        .open_undo_store()
                        .allocate_staging_directory_path()?;
                    *stage =
                        AttemptTransactionState::Private(StagedFilesystemView::create_staged_view(
                            directory,
                            layers,
                            hidden_paths,
                            deadline,
                        )?);
                    return Ok(None);
                }
                AttemptRollbackStrategy::Backup(paths) => {
                    let directory = locate_undo_directory(context);
                    (
                        paths,
                        Some(PreAttemptFileBackup::create_full_backup(
                            directory,
                            paths,
                            hidden_paths,
                            deadline,
                        )?),
                    )
                }
                AttemptRollbackStrategy::UndoDisabled | AttemptRollbackStrategy::TooLarge => {
                    (&roots, None)
                }
            };
            let watched_paths = [&watched_paths[..], &guarded_paths].concat();
            let snapshot = FileMetadataSnapshot::capture_metadata_snapshot(
                &watched_paths,
                hidden_paths,
                deadline,
            )?;
            let recorded_paths = context
                .provenance()
                .record_agent_changed_paths(context.task().name.as_str(), &roots)?;
            *stage = AttemptTransactionState::InPlace(backup.clone(), snapshot, recorded_paths);
            Ok(backup)
        };
        self.update_transaction_state(open).await.map_err(|error| {
            match self
                .context
                .executor()
                .deadline()
                .check_deadline_not_expired()
            {
                Ok(()) => Error::action_required(format!("{}. Nothing was changed", error.message))
                    .with_hint("Narrow `reach.paths`, or set `undo = false` in the task."),
                Err(expired) => expired,
            }
        })
    }

    async fn apply_changes_and_run_proof(&self) -> Result<AttemptResult> {
        let (bounds, changes) = (self.bounds.clone(), self.changes.clone());
        let prepare_sandbox = move |_: &TaskRunContext, stage: &mut AttemptTransactionState| {
            let mut confinement = bounds.build_agent_sandbox_permissions();
            if let AttemptTransactionState::Private(view) = stage {
                confinement.sources = view.list_mount_sources();
            }
            let guard = bounds.protected_paths().without_installation_directories();
            let proof_mounts = Vec::from_iter(guard.list_read_only_mountable_paths());
            Ok((
                confinement,
                proof_mounts,
                changes.files().find_concurrently_modified_file().cloned(),
            ))
        };
        let (confinement, proof_mounts, stale_file) =
            self.update_transaction_state(prepare_sandbox).await?;
        let confinement = self.skip_repository_scan(confinement).await?;
        if let Some(path) = stale_file {
            let error = build_file_conflict_error(&path, "changed during the attempt");
            return Ok(AttemptResult::Conflict(error));
        }
        let (service_actions, file_actions): (Vec<_>, Vec<_>) = self
            .changes
            .actions()
            .iter()
            .partition(|action| is_service_manager_action(action));
        proceed_if_converged!(self.write_agent_file_edits(&confinement).await?);
        for action in file_actions {
            proceed_if_converged!(self.run_agent_action(action, &confinement).await?);
        }
        proceed_if_converged!(self.check_repositories().await?);
        self.check_proposal_targets_unchanged().await?;

        let mut proof = self.steps.build_proof_sandbox_permissions().await?;
        proof.guards_repositories = true;
        proof.readable.extend(proof_mounts);
        let roots = list_attempt_writable_roots(self.context, self.bounds);
        let reach = std::mem::replace(&mut proof.writable, roots.clone());
        let task = self.context.task();
        // A service sees only the live tree.
        let commits_first = !service_actions.is_empty()
            || !task.reach.services.is_empty()
            || AllowedServiceManagerCommand::parse(&task.proof.command.0).is_some();
        if commits_first {
            proceed_if_converged!(self.commit_staged_changes().await?);
            for action in service_actions {
                proceed_if_converged!(self.run_agent_action(action, &confinement).await?);
            }
        }
        if commits_first
            && matches!(
                self.changes.strategy(),
                AttemptRollbackStrategy::PrivateView(_)
            )
        {
            // The proof's writes would now be outside the commit, and could not be undone.
            proof.writable.clear();
        } else {
            proof.sources.extend(confinement.sources);
        }
        let read_only = reach
            .into_iter()
            .filter(|root| !paths::is_path_under_any_root(root, &proof.writable));
        proof.readable.extend(read_only);
        let proof = self.skip_repository_scan(proof).await?;
        proceed_if_converged!(self.run_proof_after_repair(proof).await?);
        self.commit_staged_changes().await
    }

    /// Returns `confinement` with writable paths that a launch does not search, unless
    /// `scans_repositories` is set.
    async fn skip_repository_scan(
        &self,
        mut confinement: CommandSandboxPermissions,
    ) -> Result<CommandSandboxPermissions> {
        if self.scans_repositories.load(Ordering::Relaxed) {
            return Ok(confinement);
        }
        let update = move |context: &TaskRunContext| {
            let writable = std::mem::take(&mut confinement.writable);
            let directory = &context.task().directory;
            let git_directories = repositories::list_nearest_git_directories(&writable, directory);
            confinement.readable.extend(git_directories);
            // The read grant keeps the credentials and sockets under each path hidden.
            confinement.readable.extend(writable.clone());
            confinement.private.extend(writable);
            Ok(confinement)
        };
        self.context.run_blocking(update).await
    }

    /// Returns the failure, and sets `scans_repositories`, if the view has changed a path that
    /// controls the owner's Git.
    async fn check_repositories(&self) -> Result<AttemptResult> {
        if self.scans_repositories.load(Ordering::Relaxed) {
            return Ok(AttemptResult::Converged);
        }
        let roots = list_attempt_writable_roots(self.context, self.bounds);
        let find_path =
            move |context: &TaskRunContext, stage: &mut AttemptTransactionState| match stage {
                AttemptTransactionState::Private(view) => {
                    repositories::find_protected_change(view, &roots, context.executor().scope())
                }
                _ => Ok(None),
            };
        let Some(path) = self.update_transaction_state(find_path).await? else {
            return Ok(AttemptResult::Converged);
        };
        self.scans_repositories.store(true, Ordering::Relaxed);
        let message = format!("The attempt changed {}, which Git obeys", path.display());
        Ok(AttemptResult::Failed(Error::failed(message)))
    }

    async fn write_agent_file_edits(
        &self,
        confinement: &CommandSandboxPermissions,
    ) -> Result<AttemptResult> {
        let files = self.changes.files();
        if files.is_empty() {
            return Ok(AttemptResult::Converged);
        }
        let executor = self.context.executor();
        let mut step = TaskRunStep::new(
            StepKind::Edit,
            &format_redacted_paths(&files.list_edited_paths()),
        );
        self.context.recorder().record_step_started(&step).await;
        let command = CommandWithWorkingDirectory {
            argv: file_writer::build_file_writer_argv(&executor.scope().host().launcher),
            directory: "/".into(),
        };
        let input = file_writer::encode_files_to_write(files.list_new_file_contents());
        let write_result = executor
            .run_agent_command(&command, confinement, &input, &mut step)
            .await;
        step.has_failed = step.exit_code != Some(0);
        let max_characters = self.context.task().limits.output_bytes as usize;
        step.stdout = text::truncate_chars(files.diff(), max_characters).into();
        let failure = format!("An edit could not be written: {}", step.stderr.trim());
        let failure = step.has_failed.then(|| Error::failed(failure));
        self.record_step_checking_protected_paths(
            step,
            write_result,
            self.bounds.protected_paths(),
        )
        .await?;
        Ok(failure.map_or(AttemptResult::Converged, AttemptResult::Failed))
    }

    async fn run_agent_action(
        &self,
        action: &AuthorizedAgentCommand,
        confinement: &CommandSandboxPermissions,
    ) -> Result<AttemptResult> {
        let (command, executor) = (&action.command, self.context.executor());
        let mut step = TaskRunStep::new(StepKind::Agent, &command.argv);
        self.context.recorder().record_step_started(&step).await;
        self.steps.track_service_start_command(&command.argv);
        let command_result = executor
            .run_agent_command(command, confinement, &[], &mut step)
            .await;
        step.has_failed = step.exit_code != Some(0);
        let failure = step
            .has_failed
            .then(|| match find_sandbox_denial_hint(&step) {
                Some(hint) if !is_service_manager_action(action) => {
                    build_failed_command_error(&step).with_hint(hint)
                }
                _ => build_failed_command_error(&step),
            });
        self.record_step_checking_protected_paths(
            step,
            command_result,
            self.bounds.protected_paths(),
        )
        .await?;
        Ok(failure.map_or(AttemptResult::Converged, AttemptResult::Failed))
    }

    async fn run_proof_after_repair(
        &self,
        confinement: CommandSandboxPermissions,
    ) -> Result<AttemptResult> {
        let isolation = CommandIsolation::Sandbox(confinement);
        let (step, output) = self
            .steps
            .poll_proof_until_stable(&isolation, ProofRunPhase::AfterChange)
            .await;
        let failure = step.has_failed.then(|| {
            let error = Error::failed("With the agent's changes, the proof still does not hold");
            match find_sandbox_denial_hint(&step) {
                Some(hint) => error.with_hint(hint),
                None => error,
            }
        });
        let guard = self
            .bounds
            .protected_paths()
            .without_installation_directories();
        self.record_step_checking_protected_paths(step, output.map(drop), &guard)
            .await?;
        Ok(failure.map_or(AttemptResult::Converged, AttemptResult::Failed))
    }

    /// Records `step` with the changed paths. Fails with the error of `result`, or if a changed
    /// path is under `guard`.
    async fn record_step_checking_protected_paths(
        &self,
        mut step: TaskRunStep,
        result: Result<()>,
        guard: &AgentWriteProtectedPaths,
    ) -> Result<()> {
        let changed_paths = self
            .update_transaction_state(scan_attempt_changed_paths)
            .await;
        if let Ok(changed_paths) = &changed_paths
            && step.kind != StepKind::Edit
        {
            add_changed_paths_to_step(&mut step, changed_paths);
        }
        self.context.recorder().record_step_finished(step).await;
        result?;
        match changed_paths?
            .iter()
            .find(|(path, _)| paths::is_path_under_any_root(path, guard.paths()))
        {
            None => Ok(()),
            Some((path, _)) => Err(Error::action_required(format!(
                "The agent changed what the proof relies on: {}",
                path.display()
            ))),
        }
    }

    /// Invalidates an approved proposal whose actions overwrote, in the view, a path that has
    /// changed since `proposed_at`. Edited files are compared by contents before the attempt.
    async fn check_proposal_targets_unchanged(&self) -> Result<()> {
        let Some(proposed_at) = self.context.executor().plan().proposed_at else {
            return Ok(());
        };
        let edited_paths = self.changes.files().list_edited_paths();
        let roots = list_attempt_writable_roots(self.context, self.bounds);
        let check = move |_: &TaskRunContext, stage: &mut AttemptTransactionState| {
            let AttemptTransactionState::Private(view) = stage else {
                return Ok(());
            };
            let mut targets = view
                .list_changed_paths()
                .filter(|path| !edited_paths.contains(path));
            let is_new = |path: &Path| has_file_changed_since(path, proposed_at);
            // A move sets the ctime of the moved directory and of the new parent, not of the files.
            let may_be_moved = |directory: &Path| {
                directory.parent().is_some_and(|parent| {
                    paths::is_path_under_any_root(parent, &roots) && is_new(parent)
                }) && is_new(directory)
            };
            let has_changed = |path: &&PathBuf| {
                is_new(path)
                    || path.symlink_metadata().is_ok() && path.ancestors().any(may_be_moved)
            };
            match targets.find(has_changed) {
                Some(path) => Err(build_stale_proposal_error(&format!(
                    "{} has changed",
                    path.display()
                ))),
                None => Ok(()),
            }
        };
        self.update_transaction_state(check).await
    }

    /// Applies the private view to the live tree. Does nothing unless the stage is `Private`.
    async fn commit_staged_changes(&self) -> Result<AttemptResult> {
        proceed_if_converged!(self.check_repositories().await?);
        let is_size_limited = self.changes.has_non_service_actions()
            && self.context.executor().plan().approved.is_none();
        let commit = move |context: &TaskRunContext, stage: &mut AttemptTransactionState| {
            let AttemptTransactionState::Private(view) = stage else {
                return Ok(AttemptResult::Converged);
            };
            let (task, deadline) = (context.task(), context.executor().deadline());
            let commit =
                view.build_commit_from_staged_changes(locate_undo_directory(context), deadline)?;
            if is_size_limited && commit.measure_backup_bytes() > task.limits.undo_bytes {
                return Ok(AttemptResult::NeedsApproval);
            }
            let provenance = context.provenance();
            let recorded_paths = provenance.record_agent_changed_paths(
                task.name.as_str(),
                &commit.list_outermost_changed_paths(),
            )?;
            match view.commit_to_live_files(commit, deadline)? {
                FileCommitOutcome::Committed(commit) => {
                    *stage = AttemptTransactionState::Committed(commit, recorded_paths)
                }
                FileCommitOutcome::Conflict(conflict) => {
                    provenance.retract_agent_changed_paths(recorded_paths)?;
                    return Ok(AttemptResult::Conflict(conflict));
                }
            }
            Ok(AttemptResult::Converged)
        };
        self.update_transaction_state(commit).await
    }

    async fn update_transaction_state<T: Send + 'static>(
        &self,
        update: impl FnOnce(&TaskRunContext, &mut AttemptTransactionState) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stage = self.stage.clone();
        let run_update = move |context: &TaskRunContext| {
            update(
                context,
                &mut stage.lock().unwrap_or_else(PoisonError::into_inner),
            )
        };
        self.context.run_blocking(run_update).await
    }
}
