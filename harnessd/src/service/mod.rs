//! The process: start-up, signals, notifications to the service manager, and shutdown.

mod background;
mod logging;
mod socket;

use std::{path::Path, process::ExitCode, time::Duration};

use harness_proto::{ErrorCategory, ErrorContext, Result, VERSION, app_paths::AppPaths, text};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    control,
    daemon::Daemon,
    util::{log, turn_thread::TurnThreadGuard},
};

/// `EX_CONFIG`. The systemd unit does not restart the daemon after this exit code.
const EXIT_CODE_INVALID_SETTINGS: u8 = 78;
const TURN_SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(20);
/// The time allowed for the last responses to reach `harnessctl`.
const RESPONSE_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// Every room may have 256 connections, each of up to six descriptors.
const MAX_OPEN_FILES: u64 = 1 << 16;

pub fn run_daemon(socket: Option<&Path>) -> ExitCode {
    logging::init_logging();
    let served = || {
        drop_capabilities_and_raise_rlimit()?;
        // Single-threaded: `bwrap --die-with-parent` watches the spawning thread, and a turn needs
        // no cross-thread handoff.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("Cannot start")?;
        let served = runtime.block_on(serve_until_shutdown(AppPaths::from_environment(socket)?));
        runtime.shutdown_background();
        served
    };
    served().map_or_else(
        |error| {
            // Uses stderr: journald may read a datagram after the sender has exited, and then
            // cannot attribute the datagram to a unit.
            eprintln!(
                "{}",
                text::escape_to_single_line(&crate::secrets::redact_all_live_secrets(
                    &error.to_string()
                ))
            );
            notify_systemd(NotifyState::Status(&text::escape_to_single_line(
                &error.to_string(),
            )));
            if error.kind == ErrorCategory::Usage {
                EXIT_CODE_INVALID_SETTINGS.into()
            } else {
                ExitCode::FAILURE
            }
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Drops capabilities and raises the open file limit. Must run before any thread starts, because
/// capabilities are per thread.
fn drop_capabilities_and_raise_rlimit() -> Result<()> {
    #[cfg(target_os = "linux")]
    crate::sandbox::launcher::drop_linux_capabilities().context("Cannot drop capabilities")?;
    let file_limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: file_limit
                .maximum
                .map_or(Some(MAX_OPEN_FILES), |hard_limit| {
                    Some(hard_limit.min(MAX_OPEN_FILES))
                }),
            ..file_limit
        },
    )
    .ok();
    Ok(())
}

async fn serve_until_shutdown(paths: AppPaths) -> Result<()> {
    let listen = |kind| signal(kind).context("Cannot listen for signals");
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut hang_up = listen(SignalKind::hangup())?;
    let mut wait_for_stop_signal =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let (listener, _socket_lock) = socket::bind_control_socket(&paths)?;
    let daemon = Daemon::start(paths.clone()).await?;
    let _turn_thread = TurnThreadGuard::mark_current_thread();
    let server_shutdown = CancellationToken::new();
    background::spawn_background_jobs(&daemon).await;
    let mut server = tokio::spawn(control::serve_control_socket(
        listener,
        daemon.clone(),
        server_shutdown.clone(),
    ));
    log::info(format_args!(
        "harnessd {VERSION} listens on {}",
        paths.socket.display()
    ));
    notify_systemd(NotifyState::Ready);

    let reload = async {
        while hang_up.recv().await.is_some() {
            daemon
                .reload_settings()
                .await
                .map_or_else(log::warn, |response| log::info(response.message));
        }
    };
    tokio::select! {
        () = wait_for_stop_signal() => {}
        () = reload => {}
        server_result = &mut server => return server_result.context("The control socket failed")?,
    }

    log::info("Stopping");
    notify_systemd(NotifyState::Stopping);
    let grace_expired = CancellationToken::new();
    let grace_timer = async {
        tokio::select! {
            () = sleep(TURN_SHUTDOWN_GRACE_PERIOD) => {}
            () = wait_for_stop_signal() => {}
        }
        grace_expired.cancel();
        std::future::pending().await
    };
    tokio::select! { () = daemon.shut_down(&grace_expired) => {}, () = grace_timer => {} }
    server_shutdown.cancel();
    timeout(RESPONSE_DRAIN_TIMEOUT, server).await.ok();
    Ok(())
}

/// Does nothing outside systemd.
fn notify_systemd(state: NotifyState) {
    sd_notify::notify(&[state]).ok();
}
