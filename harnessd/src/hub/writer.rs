//! Writes the relay's frames in priority order: responses, turn events, and then reply text when
//! flow control allows.

use std::{collections::VecDeque, sync::Arc};

use futures_util::{Sink, SinkExt, StreamExt};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tokio_tungstenite::tungstenite::{
    Message, {self},
};

use super::{
    DisconnectReason,
    flow_control::RelayFlowControl,
    relayed_turn::{TurnAddress, UnreportedTurns},
    wire,
};
use crate::domain::{
    ids::TurnId,
    turn::{TurnEvent, TurnEventStream},
};

/// Controls whether the relay refuses new turns, and whether the relay disconnects when idle.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RelayDrainControl {
    pub refuses_turns: bool,
    pub disconnects_when_idle: bool,
}

/// A frame that is sent ahead of turn events, with the turn that the frame accepts, if any.
pub(super) type PriorityFrame = (Message, Option<(TurnAddress, TurnEventStream)>);

/// The send state of a turn's reply. Each chunk contains all the text so far.
struct ReplyStreamState {
    turn: TurnId,
    /// The latest text, or `None` if that text has been sent in full.
    pending_text: Option<String>,
    /// The length of the last chunk. No later chunk is truncated to less.
    sent_bytes: usize,
    chunk_count: u64,
}

pub(super) struct RelayWriter<'a, S> {
    sink: &'a mut S,
    flow_control: &'a watch::Sender<RelayFlowControl>,
    turns: &'a mut UnreportedTurns,
    /// In round-robin order: the turn that has waited longest is first.
    replies: VecDeque<ReplyStreamState>,
    is_flushed: bool,
}

impl<'a, S: Sink<Message, Error = tungstenite::Error> + Unpin> RelayWriter<'a, S> {
    pub fn new(
        sink: &'a mut S,
        flow_control: &'a watch::Sender<RelayFlowControl>,
        turns: &'a mut UnreportedTurns,
    ) -> Self {
        Self {
            turns,
            sink,
            flow_control,
            replies: VecDeque::new(),
            is_flushed: true,
        }
    }

    /// Returns `Ok` when `control` requests a disconnect and nothing remains to be sent.
    pub async fn run_write_loop(
        mut self,
        priority_frames: &mut mpsc::Receiver<PriorityFrame>,
        mut control: watch::Receiver<RelayDrainControl>,
    ) -> Result<(), DisconnectReason> {
        let mut pongs = self.flow_control.subscribe();
        loop {
            let is_idle = self.is_flushed
                && self.turns.unfinished.is_empty()
                && priority_frames.capacity() == priority_frames.max_capacity();
            if control.borrow_and_update().disconnects_when_idle && is_idle {
                return Ok(());
            }
            let can_accept_events = pongs.borrow_and_update().has_capacity_for_turn_events();
            self.turns
                .remove_delivered_outcomes(pongs.borrow().acknowledged_bytes());
            let has_turns = !self.turns.unfinished.is_empty();
            tokio::select! {
                biased;
                Some((message, accepted)) = priority_frames.recv() => {
                    if let Some((turn, events)) = accepted {
                        self.replies.push_back(ReplyStreamState {
                            turn: turn.id.clone(),
                            pending_text: None,
                            sent_bytes: 0,
                            chunk_count: 0,
                        });
                        self.turns.insert_turn(turn, events);
                    }
                    self.send_frame(message).await?;
                }
                event = self.turns.unfinished.next(), if has_turns && can_accept_events => {
                    if let Some((turn, event)) = event {
                        self.forward_turn_event_to_hub(turn, event).await?;
                    }
                }
                // Flushes only when nothing else is ready, so that frames are batched.
                flushed = self.sink.flush(), if !self.is_flushed => {
                    self.is_flushed = flushed.map(|()| true)?;
                }
                _ = pongs.changed() => {}
                Ok(()) = control.changed() => {}
            }
            while let Some(chunk) = self.take_next_reply_chunk() {
                self.send_frame(chunk.into()).await?;
            }
        }
    }

    async fn forward_turn_event_to_hub(
        &mut self,
        address: Arc<TurnAddress>,
        event: TurnEvent,
    ) -> Result<(), DisconnectReason> {
        let turn = &address.id;
        if let TurnEvent::Text(latest_text) = event {
            if let Some(reply) = self.replies.iter_mut().find(|reply| reply.turn == *turn) {
                reply.pending_text = Some(latest_text);
            }
            return Ok(());
        }
        let TurnEvent::Done(outcome) = &event else {
            return self
                .send_frame(wire::encode_turn_event(turn, event, 0).into())
                .await;
        };
        let outcome = outcome.clone();
        self.replies.retain(|reply| reply.turn != *turn);
        let frame = wire::encode_turn_event(turn, event, 0);
        let end_offset = self.flow_control.borrow().sent_bytes() + frame.len() as u64;
        self.turns.record_sent_outcome(address, outcome, end_offset);
        self.send_frame(frame.into()).await?;
        // A write to a dead connection succeeds, so only the pong proves the delivery.
        let ping = Message::Ping(end_offset.to_be_bytes().to_vec().into());
        Ok(self.sink.feed(ping).await?)
    }

    /// Encodes the next text chunk, truncated to the flow control limit. `turn.done` carries the
    /// full text.
    fn take_next_reply_chunk(&mut self) -> Option<String> {
        let chunk_limit = self.flow_control.borrow().get_max_text_chunk_bytes()?;
        let is_due = |reply: &ReplyStreamState| {
            reply.pending_text.as_ref().is_some_and(|pending| {
                pending.len() <= chunk_limit
                    || pending.floor_char_boundary(chunk_limit) > reply.sent_bytes
            })
        };
        let mut reply = self.replies.remove(self.replies.iter().position(is_due)?)?;
        let chunk = match &reply.pending_text {
            Some(full_text) if full_text.len() > chunk_limit => {
                full_text[..full_text.floor_char_boundary(chunk_limit)].to_owned()
            }
            _ => reply.pending_text.take()?,
        };
        reply.sent_bytes = chunk.len();
        let frame = wire::encode_turn_event(&reply.turn, TurnEvent::Text(chunk), reply.chunk_count);
        reply.chunk_count += 1;
        self.replies.push_back(reply);
        Some(frame)
    }

    async fn send_frame(&mut self, message: Message) -> Result<(), DisconnectReason> {
        let mut ping = None;
        self.flow_control.send_if_modified(|flow_control| {
            ping = flow_control.record_sent_frame(message.len(), Instant::now());
            false
        });
        self.is_flushed = false;
        self.sink.feed(message).await?;
        if let Some(payload) = ping {
            self.sink
                .feed(Message::Ping(payload.to_vec().into()))
                .await?;
        }
        Ok(())
    }
}
