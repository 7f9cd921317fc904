//! Builds a spare checkout, and moves a claimed spare to the thread's branch and the newest base.

use std::{sync::Arc, time::Duration};

use harness_proto::{Error, Result};

use super::{SetupContext, command, inputs};
use crate::{
    git::{GitAccessLevel, GitUpstream},
    launch::launch_command,
    rooms::{
        RoomSpec,
        process::project::{self, RoomCloneWithMirror},
    },
    secrets::Redactor,
    util::{files, log, sha256},
    workspace::threads::{CheckoutStage, SpareBuildRecord},
};

const UPDATE_SCRIPT: &str = include_str!("update_spare.sh");
const UPDATE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_UPDATE_OUTPUT_BYTES: usize = 8 << 20;

/// Returns a digest of the settings and variables of `spec`. All scopes of a room have the same.
pub fn compute_spare_fingerprint(spec: &RoomSpec) -> String {
    let inputs = (&spec.settings, &spec.variables, &spec.header_variables);
    sha256::compute_sha256_hex(format!("{inputs:?}"))
}

/// Clones and sets up the spare of `spec`. After a failure, the spare's stage is `Unfinished`.
pub async fn build_spare_checkout(
    context: SetupContext<'_>,
    spec: &Arc<RoomSpec>,
    fingerprint: String,
) -> Result<()> {
    set_checkout_stage(spec, CheckoutStage::Unfinished).await?;
    let result = command::create_checkout_and_run_setup(context, spec).await;
    let (journal, scope) = (&context.services.journal, spec.get_scope());
    let notices = journal.list_agent_notices(&spec.agent, &scope);
    journal.delete_agent_notices(&spec.agent, &scope, i64::MAX);
    let result = result?;
    if let Some(failure) = result.as_ref().and_then(|result| result.failure.as_ref()) {
        return Err(Error::failed(format!("The setup command {failure}")));
    }
    let setup_log = result
        .map(|result| result.format_log_lines())
        .unwrap_or_default();
    let build = SpareBuildRecord {
        fingerprint,
        setup_log,
        agent_notices: notices.into_iter().map(|notice| notice.text).collect(),
    };
    set_checkout_stage(spec, CheckoutStage::ReadySpare(build)).await
}

/// Brings the thread's directory to the stage `InUse`. A spare that cannot be updated, or whose
/// update was interrupted, is deleted, so that the thread gets a new clone.
///
/// Returns whether the thread now has the spare's checkout, with no setup left to run.
pub async fn finish_spare_claim(context: SetupContext<'_>, spec: &RoomSpec) -> Result<bool> {
    let (workspace, scope) = (spec.workspace.clone(), spec.get_scope());
    let result = match workspace
        .get_thread_record(&scope)
        .map(|record| record.stage)
    {
        None | Some(CheckoutStage::InUse) => return Ok(false),
        Some(CheckoutStage::ClaimedSpare(build))
            if build.fingerprint == compute_spare_fingerprint(spec) =>
        {
            set_checkout_stage(spec, CheckoutStage::Unfinished).await?;
            update_claimed_spare(context, spec, build).await
        }
        Some(_) => Err(Error::failed("An earlier turn did not finish the update")),
    };
    if let Err(error) = &result {
        log::info(format_args!("The spare checkout is not used: {error}"));
        files::run_blocking(move || workspace.delete_scope_files(&scope)).await?;
    }
    set_checkout_stage(spec, CheckoutStage::InUse).await?;
    Ok(result.unwrap_or(false))
}

/// Returns whether the result of the spare's setup is still valid.
async fn update_claimed_spare(
    context: SetupContext<'_>,
    spec: &RoomSpec,
    SpareBuildRecord {
        mut setup_log,
        agent_notices,
        ..
    }: SpareBuildRecord,
) -> Result<bool> {
    let project = open_clone_with_current_mirror(context, spec).await?;
    let changed_paths = run_update_script(context, spec, &project).await?;
    let setup = spec.settings.setup.as_ref();
    let mut paths = changed_paths.split_terminator('\0');
    let changed_input =
        setup.and_then(|setup| paths.find(|path| inputs::is_setup_input(path, setup)));
    let has_run = !setup_log.is_empty();
    if let Some(path) = changed_input {
        command::set_setup_pending(spec, true).await?;
        setup_log = vec![format!(
            "{path} has changed since the spare checkout was made"
        )];
    } else if has_run {
        setup_log.insert(0, "The spare checkout was set up in advance".into());
    }
    command::record_setup_log(context, &setup_log);
    for notice in agent_notices {
        let journal = &context.services.journal;
        journal.enqueue_agent_notice(&spec.agent, spec.get_scope(), notice);
    }
    Ok(has_run && changed_input.is_none())
}

/// Fails if a new clone would have another base than the spare's clone.
async fn open_clone_with_current_mirror(
    context: SetupContext<'_>,
    spec: &RoomSpec,
) -> Result<RoomCloneWithMirror> {
    let (workspace, scope) = (spec.workspace.clone(), spec.get_scope());
    let record = files::run_blocking(move || workspace.read_clone_record(&scope)).await?;
    let (Some(clone), Some(repo)) = (record.current, &spec.settings.repo) else {
        return Err(Error::failed("The spare has no clone"));
    };
    let git = project::open_host_git(context.services, spec).await?;
    let (mirror, base) = (context.services.mirrors)
        .open_project_mirror(
            &git,
            GitUpstream::from_repo(repo),
            spec.settings.base.as_ref().map(|branch| branch.0.as_str()),
            &spec.workspace.mirrors_directory(),
            &spec.workspace.staging_directory(),
            context.progress,
        )
        .await?;
    if base != clone.base {
        return Err(Error::failed(format!("The default branch is now {base}")));
    }
    mirror.refresh_mirror().await;
    Ok(RoomCloneWithMirror { clone, mirror })
}

/// Returns the changed paths, each terminated by NUL.
async fn run_update_script(
    SetupContext {
        services, sandbox, ..
    }: SetupContext<'_>,
    spec: &RoomSpec,
    project: &RoomCloneWithMirror,
) -> Result<String> {
    let access = GitAccessLevel::MirrorOnly;
    let mut launch_spec = project
        .build_clone_update_launch_spec(services, spec, sandbox, UPDATE_SCRIPT, access)
        .await?;
    launch_spec
        .argv
        .extend([project.clone.base.clone(), spec.get_branch_name()]);
    let output = launch_command(&services.gateway, launch_spec)
        .await?
        .run_to_completion(
            &[],
            MAX_UPDATE_OUTPUT_BYTES,
            tokio::time::sleep(UPDATE_TIMEOUT),
        )
        .await;
    if output.exit.status.is_some_and(|status| status.success())
        && output.stdout.len() < MAX_UPDATE_OUTPUT_BYTES
    {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let summary = output
        .exit
        .format_exit_summary(&Redactor::for_all_live_secrets());
    Err(Error::failed(format!("The update {summary}")))
}

async fn set_checkout_stage(spec: &RoomSpec, stage: CheckoutStage) -> Result<()> {
    let (workspace, scope) = (spec.workspace.clone(), spec.get_scope());
    files::run_blocking(move || {
        workspace.update_thread_record(&scope, |record| record.stage = stage)
    })
    .await
}
