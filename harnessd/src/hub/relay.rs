//! One upgraded relay connection: the hello handshake, then inbound calls and outbound turn events.
//!
//! The reader, the writer and the heartbeat are coupled only through one bounded queue. Turn events
//! are pulled at the connection's delivery rate, so a slow hub applies backpressure.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{SinkExt, Stream, StreamExt};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message, Utf8Bytes,
        protocol::{CloseFrame, Role, WebSocketConfig, frame::coding::CloseCode},
        {self},
    },
};
use tokio_util::io::InspectReader;

use super::{
    DisconnectReason,
    flow_control::RelayFlowControl,
    relayed_turn::{TurnAddress, UnreportedTurns},
    wire::{
        HelloRequest, IncomingHubCall, {self},
    },
    writer::{PriorityFrame, RelayDrainControl, RelayWriter},
};
use crate::{
    domain::turn::{
        AcceptedTurn, HubHandshakeResponse, SteerTurnResponse, TurnEventStream, TurnRejection,
        TurnRequestHandler,
    },
    util::{
        jsonrpc::{
            JsonRpcMessage, {self},
        },
        log,
    },
};

const MAX_FRAME_BYTES: usize = 100 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(10);
const READ_IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const HELLO_TIMEOUT: Duration = Duration::from_secs(15);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The capacity of the response queue. When the queue is full, inbound frames are not read.
const MAX_QUEUED_FRAMES: usize = 256;

type RelayWebSocket =
    WebSocketStream<InspectReader<reqwest::Upgraded, Box<dyn FnMut(&[u8]) + Send>>>;

pub struct RelayConnection {
    socket: RelayWebSocket,
    /// Ping intervals since the last received byte. Bytes are counted, not frames, so that a large
    /// frame on a slow connection does not cause a timeout.
    idle_intervals: Arc<AtomicU32>,
    /// Calls received before the hello response.
    early_frames: Vec<Utf8Bytes>,
}

impl RelayConnection {
    pub(super) async fn from_upgraded(stream: reqwest::Upgraded) -> Self {
        let idle_intervals = Arc::new(AtomicU32::new(0));
        let reader_idle_intervals = idle_intervals.clone();
        let stream = InspectReader::new(
            stream,
            Box::new(move |_: &[u8]| reader_idle_intervals.store(0, Relaxed)) as _,
        );
        let config = WebSocketConfig::default()
            .read_buffer_size(16 << 10)
            .max_frame_size(Some(MAX_FRAME_BYTES))
            .max_message_size(Some(MAX_FRAME_BYTES));
        Self {
            socket: WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await,
            idle_intervals,
            early_frames: Vec::new(),
        }
    }

    pub async fn perform_hello_handshake(
        &mut self,
        hello: &HelloRequest,
    ) -> Result<HubHandshakeResponse, DisconnectReason> {
        let handshake = async {
            self.socket
                .send(jsonrpc::encode_jsonrpc_request("hello", "harness.hello", hello).into())
                .await?;
            loop {
                let text = read_text_frame(&mut self.socket, |_| {}).await?;
                match JsonRpcMessage::parse(&text) {
                    Some(JsonRpcMessage::Response { result, .. }) => {
                        return result.map(wire::parse_hello_response).map_err(|error| {
                            DisconnectReason::temporary(format!(
                                "The hub refused the hello: {error}"
                            ))
                        });
                    }
                    Some(_)
                        if self
                            .early_frames
                            .iter()
                            .fold(text.len(), |sum, frame| sum + frame.len())
                            <= MAX_FRAME_BYTES
                            && self.early_frames.len() < MAX_QUEUED_FRAMES =>
                    {
                        self.early_frames.push(text.clone());
                    }
                    _ => {}
                }
            }
        };
        timeout(HELLO_TIMEOUT, handshake)
            .await
            .map_err(|_| DisconnectReason::temporary("The hub did not answer the hello"))?
    }

    /// Serves the hub's requests until the connection is lost, or `control` requests a disconnect.
    /// Afterwards, `turns` has the accepted turns whose outcome the hub may lack.
    pub async fn serve_hub_requests(
        self,
        turn_sink: &impl TurnRequestHandler,
        control: watch::Receiver<RelayDrainControl>,
        turns: &mut UnreportedTurns,
    ) -> Result<(), DisconnectReason> {
        let (mut sink, mut stream) = self.socket.split();
        let (outbox, mut outbox_receiver) = mpsc::channel(MAX_QUEUED_FRAMES);
        let flow_control = watch::Sender::new(RelayFlowControl::default());
        let on_pong = |payload: &[u8]| {
            flow_control.send_modify(|flow_control| {
                flow_control.record_pong(payload, tokio::time::Instant::now())
            })
        };
        let read_loop = async {
            for text in self.early_frames {
                handle_hub_jsonrpc_frame(text, turn_sink, &control, &outbox).await;
            }
            loop {
                handle_hub_jsonrpc_frame(
                    read_text_frame(&mut stream, on_pong).await?,
                    turn_sink,
                    &control,
                    &outbox,
                )
                .await;
            }
        };
        let heartbeat = async {
            loop {
                sleep(PING_INTERVAL).await;
                let idle_duration = PING_INTERVAL * (self.idle_intervals.fetch_add(1, Relaxed) + 1);
                if idle_duration
                    >= READ_IDLE_TIMEOUT + flow_control.borrow().estimate_backlog_drain_time()
                {
                    return Err(DisconnectReason::temporary(format!(
                        "The hub has been silent for {} s",
                        READ_IDLE_TIMEOUT.as_secs()
                    )));
                }
                outbox
                    .try_send((Message::Ping(Default::default()), None))
                    .ok();
            }
        };
        let write_loop = RelayWriter::new(&mut sink, &flow_control, turns)
            .run_write_loop(&mut outbox_receiver, control.clone());
        // The reader is polled first, so that a response is queued before any turn event that the
        // request causes.
        let result = tokio::select! {
            biased;
            disconnect = read_loop => disconnect,
            write_result = write_loop => write_result,
            disconnect = heartbeat => disconnect,
        };
        while let Ok((_, accepted)) = outbox_receiver.try_recv() {
            if let Some((address, events)) = accepted {
                turns.insert_turn(address, events);
            }
        }
        turns.remove_delivered_outcomes(flow_control.borrow().acknowledged_bytes());
        if let Ok(socket) = stream.reunite(sink) {
            close_websocket_gracefully(socket).await;
        }
        result
    }

    pub async fn disconnect(self) {
        close_websocket_gracefully(self.socket).await;
    }
}

async fn close_websocket_gracefully(mut socket: RelayWebSocket) {
    let close_handshake = async {
        socket
            .close(Some(CloseFrame {
                code: CloseCode::Normal,
                reason: "".into(),
            }))
            .await
            .ok();
        // Closing with unread data would reset the connection, and could lose the last frames.
        while let Some(Ok(message)) = socket.next().await
            && !message.is_close()
        {}
    };
    timeout(CLOSE_TIMEOUT, close_handshake).await.ok();
}

async fn read_text_frame(
    stream: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
    on_pong: impl Fn(&[u8]),
) -> Result<Utf8Bytes, DisconnectReason> {
    loop {
        match stream.next().await.transpose()? {
            Some(Message::Text(text)) => return Ok(text),
            Some(Message::Pong(payload)) => on_pong(&payload),
            Some(Message::Close(frame)) => return Err(DisconnectReason::from_close_frame(frame)),
            None => return Err(DisconnectReason::from_close_frame(None)),
            Some(_) => {}
        }
    }
}

async fn handle_hub_jsonrpc_frame(
    text: Utf8Bytes,
    turn_sink: &impl TurnRequestHandler,
    control: &watch::Receiver<RelayDrainControl>,
    outbox: &mpsc::Sender<PriorityFrame>,
) {
    let (id, call) = match JsonRpcMessage::parse(&text) {
        Some(JsonRpcMessage::Request { id, method, params }) => {
            (Some(id), IncomingHubCall::parse(&method, params))
        }
        Some(JsonRpcMessage::Notification { method, params }) => {
            (None, IncomingHubCall::parse(&method, params))
        }
        Some(JsonRpcMessage::Response { .. }) | None => return,
    };
    drop(text);
    let Some(id) = id else {
        if let Ok(call @ (IncomingHubCall::Cancel(_) | IncomingHubCall::ResetSessions)) = call {
            dispatch_hub_call(call, turn_sink, false).await.ok();
        }
        return;
    };
    // While this permit is held, the writer does not consider the connection idle.
    let Ok(permit) = outbox.reserve().await else {
        return;
    };
    let refuses_turns = control.borrow().refuses_turns;
    let response = match call {
        Ok(call) => dispatch_hub_call(call, turn_sink, refuses_turns).await,
        Err(error) => Err(error).inspect_err(|error| {
            log::warn(format_args!("Refused a request from the hub: {error}"))
        }),
    };
    let (result, accepted_turn) = response.map_or_else(
        |error| (Err(error), None),
        |(result, accepted_turn)| (Ok(result), accepted_turn),
    );
    permit.send((
        jsonrpc::encode_jsonrpc_response(&id, result).into(),
        accepted_turn,
    ));
}

async fn dispatch_hub_call(
    call: IncomingHubCall,
    turn_sink: &impl TurnRequestHandler,
    refuses_turns: bool,
) -> Result<(Value, Option<(TurnAddress, TurnEventStream)>), jsonrpc::JsonRpcError> {
    match call {
        IncomingHubCall::Start(turn) => {
            let room = turn.room.clone();
            let address = TurnAddress::from_turn(&turn);
            let start_result = if refuses_turns {
                Err(TurnRejection::Busy("the hub connection is closing"))
            } else {
                turn_sink.start_turn(*turn).await
            };
            let AcceptedTurn {
                queued_count: queued,
                events,
            } = start_result.inspect_err(|reason| {
                log::info(format_args!("Refused a turn in {room}: {reason}"))
            })?;
            return Ok((
                json!({"accepted": true, "queued": queued}),
                Some((address, events)),
            ));
        }
        IncomingHubCall::Steer(Some(turn), steer) => {
            return Ok((
                json!({"outcome": turn_sink.steer_turn(turn, steer).await}),
                None,
            ));
        }
        IncomingHubCall::Steer(None, _) => {
            return Ok((json!({"outcome": SteerTurnResponse::NotRunning}), None));
        }
        IncomingHubCall::Cancel(turn) => turn_sink.cancel_turn(turn).await,
        IncomingHubCall::ResetSessions => turn_sink.reset_sessions().await,
    }
    Ok((json!({}), None))
}
