//! Handlers for rooms.

use std::future::ready;

use futures_util::StreamExt;
use harness_proto::v1::*;

use crate::{
    control::{
        convert::{convert_caller_environment, convert_vec_items},
        service::{ControlGrpcService, RpcResult, RpcStream, to_rpc_result},
    },
    rooms::{DiffFormat, PruneExecution, RemovalMode, RoomCommandOutput},
};

impl ControlGrpcService {
    pub async fn handle_list_rooms(&self, request: AgentRequest) -> RpcResult<RoomList> {
        let rooms = self.daemon.list_rooms(request.agent.into()).await;
        to_rpc_result(rooms.map(|rooms| RoomList {
            rooms: convert_vec_items(rooms),
        }))
    }

    pub async fn handle_set_room(&self, request: SetRoomRequest) -> RpcResult<Done> {
        let SetRoomRequest {
            agent,
            room,
            edits,
            caller: client,
        } = request;
        to_rpc_result(
            self.daemon
                .edit_room_settings(
                    agent.into(),
                    room.parse()?,
                    convert_caller_environment(client),
                    |_| convert_vec_items(edits),
                )
                .await,
        )
    }

    pub async fn handle_allow_host(&self, request: AllowHostRequest) -> RpcResult<Done> {
        let AllowHostRequest { agent, room, host } = request;
        to_rpc_result(
            self.daemon
                .add_room_allowed_host(agent.into(), room.parse()?, host)
                .await,
        )
    }

    pub async fn handle_cancel_room(&self, request: RoomRequest) -> RpcResult<Done> {
        let RoomRequest { agent, room, .. } = request;
        to_rpc_result(
            self.daemon
                .cancel_room_turns(agent.into(), room.parse()?)
                .await,
        )
    }

    pub async fn handle_reset_room(&self, request: RoomRequest) -> RpcResult<Done> {
        let RoomRequest { agent, room, .. } = request;
        to_rpc_result(
            self.daemon
                .reset_room_sessions(agent.into(), room.parse()?)
                .await,
        )
    }

    pub async fn handle_exec_in_room(
        &self,
        mut requests: tonic::Streaming<ExecRequest>,
    ) -> RpcResult<RpcStream<CommandOutput>> {
        let ExecRequest {
            agent,
            room,
            argv,
            input,
        } = requests.message().await?.unwrap_or_default();
        let remaining_input = requests
            .filter_map(|request| ready(request.ok()))
            .map(|request| request.input);
        let input = futures_util::stream::once(ready(input)).chain(remaining_input);
        to_rpc_result(
            self.daemon
                .exec_in_room(agent.into(), room.parse()?, argv, input)
                .await
                .map(|outputs| self.stream_command_output(outputs)),
        )
    }

    pub async fn handle_diff_room(
        &self,
        request: DiffRequest,
    ) -> RpcResult<RpcStream<CommandOutput>> {
        let DiffRequest { agent, room, stat } = request;
        let format = if stat {
            DiffFormat::Stat
        } else {
            DiffFormat::Patch
        };
        to_rpc_result(
            self.daemon
                .stream_room_git_diff(agent.into(), room.parse()?, format)
                .await
                .map(|outputs| self.stream_command_output(outputs)),
        )
    }

    pub async fn handle_bundle_room(
        &self,
        request: BundleRequest,
    ) -> RpcResult<RpcStream<CommandOutput>> {
        let BundleRequest {
            agent,
            room,
            directory,
        } = request;
        let outputs = self
            .daemon
            .stream_room_git_bundle(agent.into(), room.parse()?, directory)
            .await;
        to_rpc_result(outputs.map(|outputs| self.stream_command_output(outputs)))
    }

    pub async fn handle_restore_room(&self, request: RoomRequest) -> RpcResult<Done> {
        let RoomRequest { agent, room, .. } = request;
        to_rpc_result(
            self.daemon
                .restore_room_from_trash(agent.into(), room.parse()?)
                .await,
        )
    }

    pub async fn handle_remove_room(&self, request: RoomRequest) -> RpcResult<Done> {
        let RoomRequest { agent, room, force } = request;
        to_rpc_result(
            self.daemon
                .remove_room(agent.into(), room.parse()?, to_removal_mode(force))
                .await,
        )
    }

    pub async fn handle_prune_rooms(&self, request: PruneRequest) -> RpcResult<Done> {
        let PruneRequest {
            agent,
            older_than_ms,
            force,
            dry_run,
        } = request;
        let execution = match dry_run {
            true => PruneExecution::DryRun,
            false => PruneExecution::Apply,
        };
        to_rpc_result(
            self.daemon
                .prune_inactive_rooms(
                    agent.into(),
                    older_than_ms,
                    to_removal_mode(force),
                    execution,
                )
                .await,
        )
    }

    fn stream_command_output(
        &self,
        mut outputs: tokio::sync::mpsc::Receiver<RoomCommandOutput>,
    ) -> RpcStream<CommandOutput> {
        let outputs = futures_util::stream::poll_fn(move |context| outputs.poll_recv(context));
        outputs
            .take_until(self.shutdown.clone().cancelled_owned())
            .map(|output| Ok(output.into()))
            .boxed()
    }
}

fn to_removal_mode(force: bool) -> RemovalMode {
    match force {
        true => RemovalMode::Force,
        false => RemovalMode::Trash,
    }
}
