//! Handlers for turns, live events, the history and token usage.

use std::future::ready;

use futures_util::StreamExt;
use harness_proto::{Error, v1::*};

use crate::control::{
    convert::{self, convert_vec_items, parse_room_filter},
    service::{ControlGrpcService, RpcResult, RpcStream, to_rpc_result},
};

impl ControlGrpcService {
    pub async fn handle_chat(&self, request: ChatRequest) -> RpcResult<RpcStream<ChatEvent>> {
        let ChatRequest {
            agent,
            room,
            text,
            sender,
        } = request;
        let events = self
            .daemon
            .start_chat_turn(agent.into(), room.parse()?, sender, text)
            .await;
        to_rpc_result(events.map(|events| {
            events
                .filter_map(|event| ready(convert::to_chat_event(event).map(Ok)))
                .boxed()
        }))
    }

    pub async fn handle_watch(&self, request: RoomRequest) -> RpcResult<RpcStream<Event>> {
        let RoomRequest { agent, room, .. } = request;
        let shutdown = self.shutdown.clone().cancelled_owned();
        let events = self
            .daemon
            .stream_history_events(agent.into(), parse_room_filter(room))
            .await;
        to_rpc_result(events.map(|events| {
            events
                .take_until(shutdown)
                .map(|event| Ok(event.into()))
                .boxed()
        }))
    }

    pub async fn handle_history(&self, request: HistoryRequest) -> RpcResult<HistoryReply> {
        let agent = request.agent.clone();
        let query = convert::parse_history_query(request)?;
        to_rpc_result(
            self.daemon
                .get_turn_and_event_history(agent.into(), query)
                .await,
        )
    }

    pub async fn handle_show_turn(&self, request: TurnRequest) -> RpcResult<TurnDetail> {
        let TurnRequest { id, skip } = request;
        to_rpc_result(self.daemon.services.journal.get_turn_detail(id, skip).await)
    }

    pub async fn handle_usage(&self, request: UsageRequest) -> RpcResult<UsageReply> {
        let UsageRequest {
            agent,
            by,
            since_ms,
        } = request;
        let group = by.parse().map_err(|_| {
            Error::invalid_usage(format!("`by` must be sender, room or day, got `{by}`"))
        })?;
        to_rpc_result(
            self.daemon
                .get_token_usage(agent.into(), group, since_ms)
                .await
                .map(|rows| UsageReply {
                    rows: convert_vec_items(rows),
                }),
        )
    }
}
