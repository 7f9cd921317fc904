//! Handlers for stored variables.

use harness_proto::v1::*;

use crate::{
    control::{
        convert::{convert_vec_items, parse_optional_room_id, parse_room_filter},
        service::{ControlGrpcService, RpcResult, to_rpc_result},
    },
    settings::VariableVisibility,
};

impl ControlGrpcService {
    pub async fn handle_set_env(&self, request: SetEnvRequest) -> RpcResult<Done> {
        let SetEnvRequest {
            agent,
            room,
            name,
            value,
            secret,
        } = request;
        let visibility = match secret {
            true => VariableVisibility::Secret,
            false => VariableVisibility::Plain,
        };
        to_rpc_result(
            self.daemon
                .set_stored_variable(
                    agent.into(),
                    parse_optional_room_id(&room)?,
                    name,
                    value,
                    visibility,
                )
                .await,
        )
    }

    pub async fn handle_unset_env(&self, request: UnsetEnvRequest) -> RpcResult<Done> {
        let UnsetEnvRequest { agent, room, name } = request;
        to_rpc_result(
            self.daemon
                .unset_stored_variable(agent.into(), parse_optional_room_id(&room)?, name)
                .await,
        )
    }

    pub async fn handle_list_env(&self, request: RoomRequest) -> RpcResult<VariableList> {
        let RoomRequest { agent, room, .. } = request;
        let variables = self
            .daemon
            .list_stored_variables(agent.into(), parse_room_filter(room).as_deref())
            .await;
        to_rpc_result(variables.map(|variables| VariableList {
            variables: convert_vec_items(variables),
        }))
    }
}
