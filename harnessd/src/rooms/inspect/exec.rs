//! Implements `harnessctl rooms exec`.

use std::{sync::Arc, time::Duration};

use futures_util::Stream;
use harness_proto::{Error, Result};
use tokio::sync::mpsc;

use super::output::{RoomCommandOutput, spawn_and_stream_command_output};
use crate::{
    domain::scope::ScopeId,
    git::GitProgressSender,
    rooms::{self, AgentConfig, SharedRoomServices, process::start},
    workspace::threads::CheckoutStage,
};

/// Runs `argv` with the same access as the room's agent, until the command exits or the receiver is
/// dropped.
pub async fn exec_in_room(
    services: &SharedRoomServices,
    config: &AgentConfig,
    room: &ScopeId,
    argv: Vec<String>,
    input: impl Stream<Item = Vec<u8>> + Send + 'static,
) -> Result<mpsc::Receiver<RoomCommandOutput>> {
    let sandbox = &rooms::resolve_isolation(config, &services.host)
        .await?
        .sandbox;
    let spec = Arc::new(config.build_scope_spec(room));
    if (config.workspace.get_thread_record(room))
        .is_some_and(|record| record.stage != CheckoutStage::InUse)
    {
        return Err(Error::busy(format!("The checkout of {room} is not ready"))
            .with_hint("The thread's running or next turn finishes the checkout."));
    }
    let mut launch_spec =
        start::build_room_launch_spec(services, &spec, sandbox, &GitProgressSender::default())
            .await?;
    launch_spec.argv = argv;
    spawn_and_stream_command_output(services, &spec, launch_spec, input, Duration::MAX).await
}
