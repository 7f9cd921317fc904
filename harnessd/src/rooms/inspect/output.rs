//! Runs a command in a room's sandbox, and streams the output.

use std::{os::unix::process::ExitStatusExt, time::Duration};

use futures_util::{Stream, StreamExt};
use harness_proto::Result;
use tokio::{
    io::AsyncWriteExt,
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::io::ReaderStream;

use crate::{
    domain::history::HistoryEventScope,
    launch::{LaunchSpec, LaunchedCommand, launch_command},
    rooms::{RoomSpec, SharedRoomServices, process::start},
};

/// The exit code of timeout(1).
const TIMEOUT_EXIT_CODE: i32 = 124;

pub enum RoomCommandOutput {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The last item. As in a shell, a signal's number is added to 128.
    Exit(i32),
}

/// The command counts against the room's memory and disk limits, and is killed when the receiver is
/// dropped or after `idle_timeout` with no output. A slow receiver does not cause that timeout.
pub(super) async fn spawn_and_stream_command_output(
    services: &SharedRoomServices,
    spec: &RoomSpec,
    launch_spec: LaunchSpec,
    input: impl Stream<Item = Vec<u8>> + Send + 'static,
    idle_timeout: Duration,
) -> Result<mpsc::Receiver<RoomCommandOutput>> {
    let (_, origin) = watch::channel(HistoryEventScope::from_scope(
        &spec.agent,
        &spec.get_scope(),
        None,
    ));
    stream_command_output_with_origin(services, spec, origin, launch_spec, input, idle_timeout)
        .await
}

/// Like [`spawn_and_stream_command_output`], and records the command's events under `origin`.
pub async fn stream_command_output_with_origin(
    services: &SharedRoomServices,
    spec: &RoomSpec,
    origin: watch::Receiver<HistoryEventScope>,
    mut launch_spec: LaunchSpec,
    input: impl Stream<Item = Vec<u8>> + Send + 'static,
    idle_timeout: Duration,
) -> Result<mpsc::Receiver<RoomCommandOutput>> {
    let (stderr_sender, mut stderr) = mpsc::channel(4);
    launch_spec.stderr = Some(stderr_sender);
    let LaunchedCommand {
        mut process,
        pipes,
        gateway,
    } = launch_command(&services.gateway, launch_spec).await?;
    // This fails only if the command has already exited.
    let monitored = services
        .monitor
        .monitor_process_resource_limits(origin.clone(), &process, spec)
        .ok();
    let gateway = gateway.map(|(handle, gateway_events)| {
        let journal = services.journal.clone();
        tokio::spawn(start::record_gateway_events(
            journal,
            gateway_events,
            origin,
        ));
        handle
    });

    let (sender, outputs) = mpsc::channel(4);
    let mut stdin = pipes.stdin;
    let write_input = async move {
        let mut input = std::pin::pin!(input);
        while let Some(chunk) = input.next().await
            && stdin.write_all(&chunk).await.is_ok()
        {}
        drop(stdin);
        std::future::pending().await
    };
    tokio::spawn(async move {
        let _gateway = gateway;
        let forward_output = async {
            let mut stdout = ReaderStream::with_capacity(pipes.stdout, 64 << 10);
            loop {
                let read_output = async {
                    tokio::select! {
                        Some(Ok(chunk)) = stdout.next() => Some(RoomCommandOutput::Stdout(chunk.into())),
                        Some(chunk) = stderr.recv() => Some(RoomCommandOutput::Stderr(chunk)),
                        else => None,
                    }
                };
                match timeout(idle_timeout, read_output).await {
                    Ok(Some(output)) => drop(sender.send(output).await),
                    Ok(None) => return Ok(()),
                    Err(elapsed) => return Err(elapsed),
                }
            }
        };
        let wait_for_exit = async {
            process.wait_for_exit().await;
            Ok(process
                .wait_then_kill_process_tree(Duration::ZERO)
                .await
                .status)
        };
        let result = tokio::select! {
            result = futures_util::future::try_join(forward_output, wait_for_exit) => result,
            () = sender.closed() => return,
            () = write_input => return,
        };
        let (exit_code, stop_reason) = match result {
            Ok(((), status)) => (
                status.and_then(|status| status.code().or_else(|| Some(128 + status.signal()?))),
                monitored.and_then(|monitored| monitored.stop_reason().map(ToString::to_string)),
            ),
            Err(_) => (
                Some(TIMEOUT_EXIT_CODE),
                Some(format!(
                    "The command timed out after {} s with no output.",
                    idle_timeout.as_secs()
                )),
            ),
        };
        if let Some(reason) = stop_reason {
            let line = format!("{reason}\n").into_bytes();
            sender.send(RoomCommandOutput::Stderr(line)).await.ok();
        }
        sender
            .send(RoomCommandOutput::Exit(exit_code.unwrap_or(1)))
            .await
            .ok();
    });
    Ok(outputs)
}
