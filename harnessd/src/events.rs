//! The live event feed and the alerts. Nothing here is stored: a subscriber receives only the
//! messages that are sent after the subscription.

use harness_proto::names::EventKind;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::broadcast;

use crate::{
    domain::{
        history::{HistoryEvent, HistoryEventScope},
        ids::{RoomId, TurnId},
    },
    secrets,
};

/// Number of events that a subscriber may lag behind before events are dropped.
const EVENT_CHANNEL_CAPACITY: usize = 1024;
/// Holds the 32 approvals that each of 32 rooms can request at once.
const ALERT_CHANNEL_CAPACITY: usize = 1024;
const MAX_DETAIL_CHARACTERS: usize = 2000;

#[derive(Clone)]
pub struct EventBus {
    event_sender: broadcast::Sender<HistoryEvent>,
    alert_sender: broadcast::Sender<Value>,
}

impl Default for EventBus {
    fn default() -> Self {
        Self {
            event_sender: broadcast::Sender::new(EVENT_CHANNEL_CAPACITY),
            alert_sender: broadcast::Sender::new(ALERT_CHANNEL_CAPACITY),
        }
    }
}

impl EventBus {
    pub fn subscribe_events(&self) -> broadcast::Receiver<HistoryEvent> {
        self.event_sender.subscribe()
    }

    /// Subscribes to the alerts that are passed to the `notify` command.
    pub fn subscribe_alerts(&self) -> broadcast::Receiver<Value> {
        self.alert_sender.subscribe()
    }

    pub fn send_alert(&self, event: &str, details: impl Serialize) {
        let alert = secrets::redact_json(json!({"event": event, event: details}));
        self.alert_sender.send(alert).ok();
    }

    /// Sends `event`, which [`HistoryEventScope::build_event`] has redacted, to the subscribers.
    pub fn send_event(&self, event: HistoryEvent) {
        self.event_sender.send(event).ok();
    }

    /// Builds an event and sends the event to the subscribers, if any exist.
    pub fn broadcast_event(&self, origin: &HistoryEventScope, kind: EventKind, detail: &str) {
        if self.event_sender.receiver_count() > 0 {
            self.send_event(origin.build_event(kind, detail));
        }
    }

    /// Broadcasts an event that belongs to no agent, such as a task's proposal.
    pub fn broadcast_host_event(&self, kind: EventKind, detail: &str) {
        self.send_event(build_redacted_event(kind, detail));
    }
}

impl HistoryEventScope {
    /// Builds an event with the current time, and with `detail` redacted and truncated.
    pub fn build_event(&self, kind: EventKind, detail: &str) -> HistoryEvent {
        HistoryEvent {
            agent: Some(self.agent.to_string()),
            room: self.room.as_ref().map(RoomId::to_string),
            thread: self.thread.as_ref().map(|key| key.as_str().into()),
            turn: self.turn.as_ref().map(TurnId::to_string),
            ..build_redacted_event(kind, detail)
        }
    }
}

fn build_redacted_event(kind: EventKind, detail: &str) -> HistoryEvent {
    HistoryEvent::new(
        kind,
        secrets::redact_and_truncate(detail, MAX_DETAIL_CHARACTERS),
    )
}
