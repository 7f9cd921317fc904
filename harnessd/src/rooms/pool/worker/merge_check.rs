//! Checks at the start of each turn whether the scope's pull request was merged.

use std::{sync::Arc, time::Duration};

use crate::{
    domain::pull_request::PullRequestState,
    rooms::{
        self, AgentConfig, RoomSpec, SharedRoomServices,
        process::branch_restart::restart_branch_after_merge,
    },
    util::log,
};

/// The time for which the start of a turn waits for the forge.
const MERGE_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// Restarts the scope's branch from the base if the scope's pull request has been merged. Runs
/// before each prompt. A failure is told to the agent, and the next turn tries again.
pub(super) async fn restart_branch_if_merged(
    services: &SharedRoomServices,
    config: &AgentConfig,
    spec: &Arc<RoomSpec>,
) {
    let Some(Ok(records)) = spec.open_pull_requests(services) else {
        return;
    };
    let record = records.get_latest_record();
    // A closed pull request is not polled, and may have been reopened or merged since.
    if record.is_some_and(|record| record.state != PullRequestState::Merged) {
        let refresh = tokio::time::timeout(MERGE_CHECK_TIMEOUT, records.refresh_latest_record());
        if let Ok(Err(failure)) = refresh.await {
            log::warn(failure.error.with_context("Cannot check for a merge"));
        }
    }
    let Some(record) = records
        .get_latest_record()
        .filter(|record| record.needs_branch_restart)
    else {
        return;
    };
    let restart = async {
        let isolation = rooms::resolve_isolation(config, &services.host).await?;
        restart_branch_after_merge(services, spec, &isolation.sandbox, &record.head_commit).await
    };
    let notice = match Box::pin(restart).await {
        Ok(restart) => {
            let replaced_commit = restart
                .as_ref()
                .and_then(|restart| restart.replaced_commit.clone());
            records.mark_branch_restarted(record.number, replaced_commit);
            restart.map(|restart| restart.format_agent_notice())
        }
        Err(error) => {
            log::warn(&error);
            Some(format!(
                "{error} Your work is unchanged, and the next turn tries again."
            ))
        }
    };
    if let Some(notice) = notice {
        services
            .journal
            .enqueue_agent_notice(&spec.agent, spec.get_scope(), notice);
    }
}
