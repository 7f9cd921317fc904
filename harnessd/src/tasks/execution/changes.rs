//! Validates an agent's answer into planned changes, and selects the isolation strategy.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{Error, ErrorContext, Result};

use super::context::TaskRunContext;
use crate::{
    sandbox::launcher::overlay::OverlayFsMount,
    tasks::{
        authorization::{
            bounds::{AuthorizedAgentCommand, TaskAgentPermissions},
            edits::PendingFileEdits,
        },
        definition::{answer::HarnessRepairResponse, services::AllowedServiceManagerCommand},
        transaction::{tree, view::StagingLayerKind},
    },
    workspace::directory::force_remove_directory_tree,
};

/// An answer that is within the bounds, resolved into file edits and actions.
pub struct ValidatedRepairPlan {
    answer: HarnessRepairResponse,
    files: PendingFileEdits,
    actions: Vec<AuthorizedAgentCommand>,
    strategy: AttemptRollbackStrategy,
}

pub enum AttemptRollbackStrategy {
    /// The attempt runs on a private view of these roots.
    PrivateView(Vec<(PathBuf, StagingLayerKind)>),
    /// The attempt writes the live tree, after a backup of these paths.
    Backup(Vec<PathBuf>),
    /// The task sets `undo = false`, so the attempt writes the live tree.
    UndoDisabled,
    /// There is no overlay, and a copy would be over `limits.undo-bytes`.
    TooLarge,
}

pub enum RepairValidationResult {
    Valid(Arc<ValidatedRepairPlan>),
    /// An edit does not apply, for this reason. The agent may correct the edit.
    EditMismatch(String),
}

impl ValidatedRepairPlan {
    pub fn answer(&self) -> &HarnessRepairResponse {
        &self.answer
    }

    pub fn files(&self) -> &PendingFileEdits {
        &self.files
    }

    pub fn actions(&self) -> &[AuthorizedAgentCommand] {
        &self.actions
    }

    pub fn strategy(&self) -> &AttemptRollbackStrategy {
        &self.strategy
    }

    pub fn can_undo(&self) -> bool {
        matches!(
            self.strategy,
            AttemptRollbackStrategy::PrivateView(_) | AttemptRollbackStrategy::Backup(_)
        )
    }

    /// Whether any action is not a service manager command.
    pub fn has_non_service_actions(&self) -> bool {
        self.actions
            .iter()
            .any(|action| !is_service_manager_action(action))
    }

    /// Returns the paths that the actions would write, as inferred from the arguments.
    pub fn list_paths_written_by_actions(&self) -> impl Iterator<Item = &PathBuf> {
        self.actions.iter().flat_map(|action| &action.written_paths)
    }
}

pub fn is_service_manager_action(action: &AuthorizedAgentCommand) -> bool {
    AllowedServiceManagerCommand::parse(&action.command.argv).is_some()
}

/// Returns the outermost paths that an attempt and the proof can write.
pub fn list_attempt_writable_roots(
    context: &TaskRunContext,
    bounds: &TaskAgentPermissions,
) -> Vec<PathBuf> {
    tree::retain_outermost_paths(match bounds.may_edit() {
        true => bounds.paths().into(),
        false => context.executor().scope().writable_roots().into(),
    })
}

/// Resolves `answer` into planned changes. Fails if `answer` exceeds `bounds`.
pub async fn validate_harness_response(
    context: &TaskRunContext,
    bounds: &TaskAgentPermissions,
    answer: HarnessRepairResponse,
) -> Result<RepairValidationResult> {
    if answer.actions.is_empty() && answer.edits.is_empty() {
        let error = Error::action_required(format!(
            "The harness proposed no action: {}",
            answer.summary
        ));
        return Err(error.with_hint(
            "Repair it manually, or widen the bounds that `harnessctl task check FILE` shows.",
        ));
    }
    let roots = list_attempt_writable_roots(context, bounds);
    let bounds = bounds.clone();
    let check = move |_: &TaskRunContext| {
        let (edits, actions) = bounds.authorize_proposed_changes(&answer)?;
        Ok(
            PendingFileEdits::from_edits(&edits).map(|files| ValidatedRepairPlan {
                answer,
                files,
                actions,
                strategy: AttemptRollbackStrategy::UndoDisabled,
            }),
        )
    };
    let mut changes = match context.run_blocking(check).await? {
        Ok(changes) => changes,
        Err(reason) => return Ok(RepairValidationResult::EditMismatch(reason)),
    };
    if context.task().undo || !changes.has_non_service_actions() {
        changes.strategy = select_rollback_strategy(context, roots, &changes).await?;
    }
    Ok(RepairValidationResult::Valid(changes.into()))
}

async fn select_rollback_strategy(
    context: &TaskRunContext,
    roots: Vec<PathBuf>,
    changes: &ValidatedRepairPlan,
) -> Result<AttemptRollbackStrategy> {
    let sandbox = context.executor().sandbox().clone()?;
    let edited_paths = changes.files.list_edited_paths();
    let targets = Vec::from_iter(
        edited_paths
            .iter()
            .chain(changes.list_paths_written_by_actions())
            .cloned(),
    );
    let mut layers = Vec::new();
    for root in &roots {
        let kind = match probe_overlay_mount_support(context, root.clone(), targets.clone()).await?
        {
            true => StagingLayerKind::Overlay,
            false => StagingLayerKind::Copy,
        };
        layers.push((root.clone(), kind));
    }
    let copied = layers
        .iter()
        .filter(|(_, kind)| *kind == StagingLayerKind::Copy);
    let copied_roots = Vec::from_iter(copied.map(|(root, _)| root.clone()));
    let is_within_limit = move |context: &TaskRunContext| {
        let hidden_paths = context.executor().scope().hidden_paths();
        Ok(tree::is_tree_within_size_limit(
            &copied_roots,
            hidden_paths,
            context.task().limits.undo_bytes,
        ))
    };
    Ok(match context.run_blocking(is_within_limit).await? {
        true if sandbox.supports_mount_substitutions() => {
            AttemptRollbackStrategy::PrivateView(layers)
        }
        true => AttemptRollbackStrategy::Backup(roots),
        false if changes.has_non_service_actions() => AttemptRollbackStrategy::TooLarge,
        false => AttemptRollbackStrategy::Backup(edited_paths),
    })
}

/// Whether an overlay can be mounted on `root`, and could write `targets`.
async fn probe_overlay_mount_support(
    context: &TaskRunContext,
    root: PathBuf,
    targets: Vec<PathBuf>,
) -> Result<bool> {
    let create_probe = move |context: &TaskRunContext| {
        // An unprivileged overlay cannot copy up files that another user or group owns.
        let owner = (
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        );
        let is_foreign = |path: &Path| {
            path.symlink_metadata()
                .is_ok_and(|metadata| (metadata.uid(), metadata.gid()) != owner)
        };
        let written_paths = targets.iter().flat_map(|target| target.ancestors());
        let is_suitable = root.is_dir()
            && !root.is_symlink()
            && !written_paths
                .filter(|path| path.starts_with(&root))
                .any(is_foreign);
        let directory = context
            .open_undo_store()
            .allocate_staging_directory_path()?;
        let overlay = is_suitable.then(|| OverlayFsMount::create(&directory, &root).ok());
        Ok((overlay.flatten(), directory, root))
    };
    let (overlay, directory, root) = context.run_blocking(create_probe).await?;
    let is_mountable = match overlay {
        Some(overlay) => context.executor().can_mount_overlay(root, overlay).await,
        None => false,
    };
    let remove_probe = move |_: &TaskRunContext| {
        force_remove_directory_tree(&directory).context("Cannot remove the overlay probe")
    };
    context
        .run_blocking(remove_probe)
        .await
        .map(|()| is_mountable)
}
