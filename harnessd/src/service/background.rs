//! The daemon's background jobs: watchdog keep-alives, history pruning and the `notify` command.

use std::{path::Path, sync::Arc, time::Duration};

use harness_proto::{Error, Result, names::RoomState, text};
use jiff::{SignedDuration, Timestamp};
use sd_notify::NotifyState;
use serde_json::Value;
use tokio::{
    sync::broadcast::{Receiver, error::RecvError},
    time::sleep,
};

use super::notify_systemd;
use crate::{
    agent::HubConnectionState,
    daemon::{AgentSelector, Daemon},
    sandbox::{Sandbox, SandboxProcessSpec},
    secrets::Redactor,
    util::log,
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(30);

/// Must be called before any request is served, or a new run would be marked as interrupted.
pub async fn spawn_background_jobs(daemon: &Arc<Daemon>) {
    sd_notify::watchdog_enabled().map(|watchdog_timeout| {
        tokio::spawn(run_systemd_watchdog_loop(
            daemon.clone(),
            watchdog_timeout / 3,
        ))
    });
    let journal = &daemon.services.journal;
    tokio::spawn(forward_alerts_to_notify_command(
        daemon.clone(),
        journal.events().subscribe_alerts(),
    ));
    daemon
        .tasks
        .recover_interrupted_runs()
        .await
        .unwrap_or_else(log::warn);
    tokio::spawn(run_history_pruning(daemon.clone()));
}

/// Each keep-alive first queries the registry and every pool, so that the service manager restarts
/// the daemon if one of these hangs.
async fn run_systemd_watchdog_loop(daemon: Arc<Daemon>, interval: Duration) {
    while let Ok(agents) = daemon.list_agents(AgentSelector::Unspecified).await {
        let mut running_count = 0;
        for agent in &agents {
            running_count += agent
                .pool
                .list_pooled_room_statuses()
                .await
                .unwrap_or_default()
                .iter()
                .filter(|room| room.state == RoomState::Running)
                .count();
        }
        let connected_count = agents
            .iter()
            .filter(|agent| agent.get_hub_connection_info().state == HubConnectionState::Connected)
            .count();
        notify_systemd(NotifyState::Status(&format!(
            "{} connected, {} running",
            text::format_pluralized_count(connected_count, "agent"),
            text::format_pluralized_count(running_count, "room")
        )));
        notify_systemd(NotifyState::Watchdog);
        sleep(interval).await;
    }
}

async fn run_history_pruning(daemon: Arc<Daemon>) {
    while let Ok(settings) = daemon.get_settings().await {
        let cutoff = Timestamp::now()
            - SignedDuration::from_hours(24 * i64::from(settings.history_days.get()));
        daemon
            .services
            .journal
            .delete_history_before(cutoff.as_millisecond())
            .await;
        daemon
            .tasks
            .delete_expired_run_files(cutoff)
            .await
            .unwrap_or_else(log::warn);
        sleep(PRUNE_INTERVAL).await;
    }
}

async fn forward_alerts_to_notify_command(daemon: Arc<Daemon>, mut alerts: Receiver<Value>) {
    loop {
        match alerts.recv().await {
            Ok(alert) => run_alert_notification_command(&daemon, &alert)
                .await
                .unwrap_or_else(log::warn),
            Err(RecvError::Lagged(missed_count)) => log::warn(format_args!(
                "The notify command is too slow, and missed {missed_count} events"
            )),
            Err(RecvError::Closed) => return,
        }
    }
}

async fn run_alert_notification_command(daemon: &Daemon, alert: &Value) -> Result<()> {
    let Some((command, path)) = daemon.resolve_notify_command().await? else {
        return Ok(());
    };
    let job = SandboxProcessSpec::new_for_host_program(command, &path, Path::new("/"));
    let (process, pipes, _) = Sandbox::new_unsandboxed(&daemon.services.host)
        .spawn_sandbox_process(job)
        .await?;
    match process
        .run_to_completion(
            pipes,
            format!("{alert}\n").as_bytes(),
            1 << 20,
            tokio::time::sleep(NOTIFY_TIMEOUT),
        )
        .await
        .1
    {
        exit if exit.status.is_some_and(|status| status.success()) => Ok(()),
        exit => Err(Error::failed(format!(
            "The notify command {}",
            exit.format_exit_summary(&Redactor::for_all_live_secrets())
        ))),
    }
}
