//! A turn's request, from the hub or `harnessctl chat`, and the events that a room sends in
//! response.
//!
//! An accepted turn is a [`TurnEventStream`], which always ends with exactly one
//! [`TurnEvent::Done`], even if the room fails.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    vec,
};

use futures_util::{FutureExt, Stream};
use harness_proto::{Error, names::TurnStatus};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use url::Url;

use super::ids::{RoomId, TurnId};

/// The number of events buffered for a slow reader before a room's text is coalesced.
const EVENT_CHANNEL_CAPACITY: usize = 2;

#[derive(Debug)]
pub struct Turn {
    pub id: TurnId,
    pub room: RoomId,
    pub session_key: String,
    pub thread: Option<String>,
    pub sender: MessageSender,
    pub prompt: String,
    /// The prompt with the conversation history, for a new session.
    pub prompt_full: String,
    /// The user's message as typed.
    pub user_text: String,
    pub resume: bool,
    pub deadline: Timestamp,
    pub attachments: Vec<Attachment>,
}

/// The author of a message. The hub authenticates `id`; users choose the names freely.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct MessageSender {
    #[serde(rename = "_id")]
    pub id: String,
    pub username: Option<String>,
    pub name: Option<String>,
}

impl MessageSender {
    /// Formats the username with the id, which cannot be spoofed.
    pub fn format_username_with_id(&self) -> String {
        format!(
            "{} ({})",
            self.username.as_deref().unwrap_or("no username"),
            self.id
        )
    }
    /// The name, else the username, else the id.
    pub fn get_display_name(&self) -> &str {
        [&self.name, &self.username]
            .into_iter()
            .flatten()
            .find(|name| !name.is_empty())
            .unwrap_or(&self.id)
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attachment {
    pub name: String,
    pub mime_type: String,
    #[serde(rename = "data")]
    pub base64: String,
}

impl Turn {
    /// Whether a trigger started the turn. A trigger's text can contain third-party input, so the
    /// text is never attributed to the sender.
    pub fn is_started_by_trigger(&self) -> bool {
        self.id.as_str().starts_with("trigger-")
    }
    /// Whether `harnessctl chat` started the turn.
    pub fn is_from_terminal(&self) -> bool {
        self.sender.id == "harnessctl" && self.session_key.starts_with("harnessctl:")
    }

    /// Copies the turn without the message's texts and attachments.
    pub fn copy_without_content(&self) -> Self {
        Self {
            id: self.id.clone(),
            room: self.room.clone(),
            session_key: self.session_key.clone(),
            thread: self.thread.clone(),
            sender: self.sender.clone(),
            prompt: String::new(),
            prompt_full: String::new(),
            user_text: String::new(),
            attachments: Vec::new(),
            ..*self
        }
    }

    /// The bytes of string data that the turn occupies while queued.
    pub fn estimate_memory_bytes(&self) -> usize {
        let texts = [
            &self.prompt,
            &self.prompt_full,
            &self.user_text,
            &self.session_key,
            &self.sender.id,
        ];
        let optional = [&self.thread, &self.sender.username, &self.sender.name]
            .into_iter()
            .flatten();
        let files = self
            .attachments
            .iter()
            .flat_map(|file| [&file.name, &file.mime_type, &file.base64]);
        texts
            .into_iter()
            .chain(optional)
            .chain(files)
            .map(String::len)
            .sum()
    }
}

#[derive(Debug)]
pub struct SteerTurnRequest {
    pub id: String,
    /// Empty if the message was a chat command, which is not sent to the agent.
    pub text: String,
    pub deadline: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum SteerTurnResponse {
    Accepted,
    NotRunning,
    Unsupported,
}

/// An event of a running turn. The room's secrets are already redacted.
#[derive(Debug, PartialEq)]
pub enum TurnEvent {
    /// All the text so far.
    Text(String),
    Tool {
        id: String,
        name: String,
        /// JSON text, which uses less memory in a queue than a parsed value.
        input: String,
        status: String,
    },
    Activity {
        kind: AgentActivityKind,
        status: String,
        message: String,
        /// The id of the pending proposal that this activity announces.
        proposal: Option<String>,
    },
    Steered {
        id: String,
        injected: bool,
    },
    Done(TurnOutcome),
}

impl TurnEvent {
    /// Creates an activity event whose `message` explains why the turn is waiting.
    pub fn from_wait_reason(message: impl Into<String>) -> Self {
        Self::Activity {
            kind: AgentActivityKind::Tool,
            status: "in_progress".into(),
            message: message.into(),
            proposal: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AgentActivityKind {
    Thinking,
    Tool,
    Plan,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TurnOutcome {
    pub status: TurnStatus,
    pub text: String,
    pub error: Option<String>,
    pub session_fresh: bool,
}

impl TurnOutcome {
    pub fn new(status: TurnStatus, error: Option<&str>) -> Self {
        Self {
            status,
            text: String::new(),
            error: error.map(Into::into),
            session_fresh: false,
        }
    }

    pub fn from_error(error: &Error) -> Self {
        Self::new(TurnStatus::Failed, Some(&error.to_string()))
    }
}

pub struct AcceptedTurn {
    /// The number of unfinished earlier turns in the same session.
    pub queued_count: usize,
    pub events: TurnEventStream,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TurnRejection {
    #[error("{0}")]
    Busy(&'static str),
    #[error("a turn with the same id is unfinished")]
    Duplicate,
}

/// The hub's response to the hello request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HubHandshakeResponse {
    pub respond_to: Option<String>,
    pub connect_url: Option<Url>,
}

/// Receives turns from a hub, and the requests that control turns.
pub trait TurnRequestHandler: Sync {
    fn start_turn(
        &self,
        turn: Turn,
    ) -> impl Future<Output = Result<AcceptedTurn, TurnRejection>> + Send;
    fn cancel_turn(&self, turn: TurnId) -> impl Future<Output = ()> + Send;
    fn steer_turn(
        &self,
        turn: TurnId,
        steer: SteerTurnRequest,
    ) -> impl Future<Output = SteerTurnResponse> + Send;
    fn reset_sessions(&self) -> impl Future<Output = ()> + Send;
}

/// The end of a turn: the events that did not fit in the channel, then the outcome.
#[derive(Debug)]
pub struct FinalTurnEventsAndOutcome {
    pub unsent_events: Vec<TurnEvent>,
    pub outcome: TurnOutcome,
}

impl From<TurnOutcome> for FinalTurnEventsAndOutcome {
    fn from(outcome: TurnOutcome) -> Self {
        Self {
            unsent_events: Vec::new(),
            outcome,
        }
    }
}

/// A turn's events in order. Dropping the stream cancels the turn.
pub struct TurnEventStream {
    live_events: mpsc::Receiver<TurnEvent>,
    completion: Option<oneshot::Receiver<FinalTurnEventsAndOutcome>>,
    final_events: vec::IntoIter<TurnEvent>,
}

impl TurnEventStream {
    /// Returns the event sender, the completion sender and the stream. The stream reads the
    /// completion after every event sender is dropped.
    pub fn create_turn_event_channel() -> (
        mpsc::Sender<TurnEvent>,
        oneshot::Sender<FinalTurnEventsAndOutcome>,
        Self,
    ) {
        let (event_sender, live_events) = mpsc::channel(EVENT_CHANNEL_CAPACITY);
        let (completion_sender, completion) = oneshot::channel();
        (
            event_sender,
            completion_sender,
            Self {
                live_events,
                completion: Some(completion),
                final_events: Vec::new().into_iter(),
            },
        )
    }
}

impl Stream for TurnEventStream {
    type Item = TurnEvent;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<TurnEvent>> {
        if let Some(event) = ready!(self.live_events.poll_recv(cx)) {
            return Poll::Ready(Some(event));
        }
        if let Some(completion) = &mut self.completion {
            let FinalTurnEventsAndOutcome {
                mut unsent_events,
                outcome,
            } = ready!(completion.poll_unpin(cx)).unwrap_or_else(|_| {
                TurnOutcome::from_error(&Error::failed("The agent was stopped")).into()
            });
            unsent_events.push(TurnEvent::Done(outcome));
            self.completion = None;
            self.final_events = unsent_events.into_iter();
        }
        Poll::Ready(self.final_events.next())
    }
}
