//! Accumulates a turn's reply, and schedules the events that stream the reply. No I/O; the caller
//! supplies the time.
//!
//! Only the latest text and activity are stored, so a slow receiver queues nothing but a bounded
//! number of tool events.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::files::ReplyImages;
use crate::{
    domain::turn::{AgentActivityKind, TurnEvent},
    secrets::Redactor,
};

pub const MAX_REPLY_BYTES: usize = 8 << 20;
/// The interval between events for a text shorter than `SHORT_TEXT_BYTES`.
const SHORT_TEXT_INTERVAL: Duration = Duration::from_millis(40);
const MIN_LONG_TEXT_INTERVAL: Duration = Duration::from_millis(100);
const SHORT_TEXT_BYTES: usize = 500;
/// Each event repeats the whole text, so this caps a long reply's bandwidth on the hub connection.
const BYTES_PER_MILLISECOND: usize = 512;
const MAX_ACTIVITY_CHARACTERS: usize = 200;
/// Longer than any secret, so that the tail of a thought can be redacted before truncation.
const RETAINED_THOUGHT_BYTES: usize = 128 << 10;
/// Prefixes of the model errors that adapters forward as reply text.
const RAW_ERROR_PREFIXES: [&str; 8] = [
    "Incomplete response returned",
    "Ran into this error",
    "API Error",
    "Failed to authenticate",
    "unexpected status",
    "exceeded retry limit",
    "stream disconnected",
    "{\"",
];
const MAX_BACKLOG_EVENTS: usize = 16;

#[derive(Debug, PartialEq)]
pub struct ReplyTooLongError;

/// Text whose first change is sent immediately, and later changes at most once per interval.
#[derive(Default)]
struct ThrottledText {
    text: String,
    is_changed: bool,
    next_send_time: Option<Instant>,
}

impl ThrottledText {
    fn get_next_send_time(&self, now: Instant) -> Option<Instant> {
        self.is_changed.then(|| self.next_send_time.unwrap_or(now))
    }

    fn get_throttle_interval(&self) -> Duration {
        match self.text.len() {
            ..SHORT_TEXT_BYTES => SHORT_TEXT_INTERVAL,
            bytes => MIN_LONG_TEXT_INTERVAL.max(Duration::from_millis(
                (bytes / BYTES_PER_MILLISECOND) as u64,
            )),
        }
    }

    fn take_text_ready_to_send(&mut self, now: Instant) -> Option<&str> {
        self.get_next_send_time(now).filter(|&due| due <= now)?;
        self.is_changed = false;
        self.next_send_time = Some(now + self.get_throttle_interval());
        Some(&self.text)
    }
}

#[derive(Default)]
pub struct ReplyBuffer {
    pub images: ReplyImages,
    redactor: Redactor,
    text: ThrottledText,
    thought: ThrottledText,
    plan: ThrottledText,
    message_id: Option<String>,
    /// The byte offset of the last message in `text`.
    message_start: usize,
    /// The offset of the last appended chunk.
    chunk_start: usize,
    /// Whether the last message was truncated, so that the next message replaces it.
    is_retried: bool,
    /// Whether a model stream ended early, with no model call or tool call since.
    is_stream_truncated: bool,
    /// Whether the next text starts a new message.
    is_message_ended: bool,
    backlog: VecDeque<TurnEvent>,
    /// Whether the backlog is deferred until the preceding text is sent, so that a tool call does
    /// not split a sentence.
    is_backlog_deferred: bool,
}

impl ReplyBuffer {
    pub fn new(redactor: Redactor) -> Self {
        Self {
            redactor,
            ..Self::default()
        }
    }

    pub fn redactor(&self) -> &Redactor {
        &self.redactor
    }

    /// Replaces the redactor, after the room has received a new secret.
    pub fn set_redactor(&mut self, redactor: Redactor) {
        self.redactor = redactor;
    }

    pub fn append_reply_text(
        &mut self,
        text: &str,
        message_id: Option<&str>,
    ) -> Result<(), ReplyTooLongError> {
        if text.is_empty() {
            return Ok(());
        }
        if message_id.is_some() && message_id != self.message_id.as_deref() {
            self.is_message_ended |= self.message_id.is_some();
            self.message_id = message_id.map(Into::into);
        }
        if self.is_message_ended && std::mem::take(&mut self.is_retried) {
            self.discard_last_message();
        }
        let starts_message = self.is_message_ended;
        let reply = &mut self.text.text;
        let newline_count = reply
            .bytes()
            .rev()
            .take(2)
            .take_while(|&byte| byte == b'\n')
            .count();
        let separator = if std::mem::take(&mut self.is_message_ended) && !reply.is_empty() {
            &"\n\n"[newline_count..]
        } else {
            ""
        };
        if reply.len() + separator.len() + text.len() > MAX_REPLY_BYTES {
            return Err(ReplyTooLongError);
        }
        if starts_message {
            self.message_start = reply.len() + separator.len();
        }
        self.chunk_start = reply.len() + separator.len();
        reply.extend([separator, text]);
        self.text.is_changed = true;
        Ok(())
    }

    /// Records that a model stream ended early. If the adapter then starts a new message without a
    /// tool call in between, that message replaces the current one.
    pub fn mark_model_stream_truncated(&mut self) {
        self.is_stream_truncated = true;
        self.is_retried = !self.is_message_ended;
    }

    /// Records the start of a model call. The adapter can send a truncated stream's text after
    /// `mark_stream_truncated`, but always before the retry.
    pub fn mark_model_call_started(&mut self) {
        if std::mem::take(&mut self.is_stream_truncated) {
            self.is_retried = !self.is_message_ended;
        }
    }

    /// Discards the text since the last tool call or message boundary, because the adapter is
    /// repeating the model call that generated that text.
    pub fn discard_unfinished_reply_message(&mut self) {
        if !self.is_message_ended {
            self.discard_last_message();
        }
    }

    /// Discards the open message, or else the last chunk, if that text starts with one of
    /// `RAW_ERROR_PREFIXES`.
    pub fn discard_raw_model_error_text(&mut self) {
        let is_raw_error = |&start: &usize| {
            let text = self.text.text.get(start..).unwrap_or_default().trim_start();
            RAW_ERROR_PREFIXES
                .iter()
                .any(|prefix| text.starts_with(prefix))
        };
        let error_start = [self.message_start, self.chunk_start]
            .into_iter()
            .find(is_raw_error);
        if let Some(start) = error_start.filter(|_| !self.is_message_ended) {
            self.text.text.truncate(start);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.text.text.trim().is_empty() && self.images.is_empty()
    }

    pub fn get_last_reply_message(&self) -> &str {
        self.text.text.get(self.message_start..).unwrap_or_default()
    }

    fn discard_last_message(&mut self) {
        self.text.text.truncate(self.message_start);
    }

    /// Ends the current message, as a tool call does.
    pub fn end_current_reply_message(&mut self) {
        self.is_stream_truncated = false;
        self.is_retried = false;
        self.is_message_ended = true;
    }

    pub fn append_thought(&mut self, text: &str) {
        let thought = &mut self.thought.text;
        thought.push_str(text);
        if thought.len() > 2 * RETAINED_THOUGHT_BYTES {
            thought.drain(..thought.ceil_char_boundary(thought.len() - RETAINED_THOUGHT_BYTES));
        }
        self.thought.is_changed = true;
    }

    pub fn set_agent_plan_text(&mut self, plan: &str) {
        self.plan.text = self
            .redactor
            .redact_and_truncate(plan, MAX_ACTIVITY_CHARACTERS);
        self.plan.is_changed = true;
    }

    pub fn queue_tool_activity(&mut self, status: &str, message: &str) {
        let status = self.redactor.redact_and_truncate(status, 40);
        let message = self
            .redactor
            .redact_and_truncate(message, MAX_ACTIVITY_CHARACTERS);
        self.queue_turn_event(TurnEvent::Activity {
            kind: AgentActivityKind::Tool,
            status,
            message,
            proposal: None,
        });
    }

    /// Queues an activity event for a tool call that awaits the approval of `proposal`.
    pub fn queue_approval_notice(&mut self, proposal: &str, summary: &str) {
        let message = format!("Waiting for the owner (harnessctl approve {proposal}): {summary}");
        self.queue_turn_event(TurnEvent::Activity {
            kind: AgentActivityKind::Tool,
            status: "pending".into(),
            message: self
                .redactor
                .redact_and_truncate(&message, MAX_ACTIVITY_CHARACTERS),
            proposal: Some(proposal.into()),
        });
    }

    pub fn queue_turn_event(&mut self, event: TurnEvent) {
        let is_due_soon =
            self.text.is_changed && self.text.get_throttle_interval() <= MIN_LONG_TEXT_INTERVAL;
        self.is_backlog_deferred |= self.backlog.is_empty() && is_due_soon;
        self.backlog.push_back(event);
    }

    /// Whether reading from the adapter must pause until the receiver drains the backlog.
    pub fn is_event_backlog_full(&self) -> bool {
        self.backlog.len() >= MAX_BACKLOG_EVENTS
    }

    /// Returns the time at which the next event is due, or `None` if there is no event to send.
    pub fn get_next_event_send_time(&self, now: Instant) -> Option<Instant> {
        let throttled = [&self.text, &self.thought, &self.plan]
            .into_iter()
            .filter_map(|throttled| throttled.get_next_send_time(now));
        throttled
            .chain(
                self.backlog
                    .front()
                    .filter(|_| !self.is_backlog_deferred)
                    .map(|_| now),
            )
            .min()
    }

    pub fn take_event_ready_to_send(&mut self, now: Instant) -> Option<TurnEvent> {
        let build_activity = |kind, message: &str| TurnEvent::Activity {
            kind,
            status: "in_progress".into(),
            message: message.into(),
            proposal: None,
        };
        let build_thinking_activity = |thought: &str| {
            let thought = self.redactor.redact_truncated_text(thought);
            let start = thought
                .char_indices()
                .rev()
                .nth(MAX_ACTIVITY_CHARACTERS - 1)
                .map_or(0, |(start, _)| start);
            build_activity(AgentActivityKind::Thinking, &thought[start..])
        };
        let text = self
            .text
            .take_text_ready_to_send(now)
            .map(|text| TurnEvent::Text(self.redactor.redact_truncated_text(text)));
        self.is_backlog_deferred &= text.is_none();
        text.or_else(|| {
            self.thought
                .take_text_ready_to_send(now)
                .map(build_thinking_activity)
        })
        .or_else(|| {
            self.plan
                .take_text_ready_to_send(now)
                .map(|plan| build_activity(AgentActivityKind::Plan, plan))
        })
        .or_else(|| self.backlog.pop_front_if(|_| !self.is_backlog_deferred))
    }

    /// Returns the redacted text and the unsent events. Unless `is_complete`, the text may end in a
    /// prefix of a secret, which is also redacted.
    pub fn into_text_and_events(self, is_complete: bool) -> (String, Vec<TurnEvent>) {
        // The hub suppresses a reply only if `NO_REPORT` is at the very start.
        let last = self.get_last_reply_message().trim_start();
        let text = if last.starts_with("NO_REPORT") {
            last
        } else {
            &self.text.text
        };
        (
            if is_complete {
                self.redactor.redact_text(text).into()
            } else {
                self.redactor.redact_truncated_text(text)
            },
            self.backlog.into(),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reply_messages_are_joined_by_one_blank_line() {
        let mut reply = ReplyBuffer::default();
        reply.end_current_reply_message();
        for (text, id) in [
            ("a", Some("1")),
            ("b", Some("1")),
            ("c\n", Some("2")),
            ("d", Some("3")),
            ("e", None),
        ] {
            reply.append_reply_text(text, id).unwrap();
        }
        reply.end_current_reply_message();
        reply.append_reply_text("f", None).unwrap();
        assert_eq!(reply.into_text_and_events(true).0, "ab\n\nc\n\nde\n\nf");
    }

    #[test]
    fn reply_on_adapter_retry_discards_only_open_message() {
        let mut reply = ReplyBuffer::default();
        reply.append_reply_text("Before the tool.", None).unwrap();
        reply.end_current_reply_message();
        reply.discard_unfinished_reply_message();
        reply.append_reply_text("Part", None).unwrap();
        reply.discard_unfinished_reply_message();
        reply.append_reply_text("Whole.", None).unwrap();
        assert_eq!(
            reply.into_text_and_events(true).0,
            "Before the tool.\n\nWhole."
        );
    }

    #[test]
    fn reply_text_arriving_after_truncation_is_replaced() {
        let mut reply = ReplyBuffer::default();
        reply.end_current_reply_message();
        reply.mark_model_stream_truncated();
        reply.append_reply_text("Part", Some("1")).unwrap();
        reply.mark_model_call_started();
        reply.append_reply_text("Whole.", Some("2")).unwrap();
        assert_eq!(reply.into_text_and_events(true).0, "Whole.");
    }

    #[test]
    fn reply_tool_activity_follows_preceding_text() {
        let mut reply = ReplyBuffer::default();
        let now = Instant::now();
        reply.append_reply_text("I ", None).unwrap();
        reply.take_event_ready_to_send(now).unwrap();
        reply.append_reply_text("will look.", None).unwrap();
        reply.queue_tool_activity("pending", "Read");
        assert_eq!(
            (
                reply.take_event_ready_to_send(now),
                reply.get_next_event_send_time(now)
            ),
            (None, Some(now + SHORT_TEXT_INTERVAL))
        );
        assert_eq!(
            reply.take_event_ready_to_send(now + SHORT_TEXT_INTERVAL),
            Some(TurnEvent::Text("I will look.".into()))
        );
        assert!(matches!(
            reply.take_event_ready_to_send(now + SHORT_TEXT_INTERVAL),
            Some(TurnEvent::Activity { .. })
        ));
    }

    #[test]
    fn reply_over_size_limit_is_rejected() {
        let mut reply = ReplyBuffer::default();
        assert_eq!(
            [
                reply.append_reply_text(&"a".repeat(MAX_REPLY_BYTES), None),
                reply.append_reply_text("b", None)
            ],
            [Ok(()), Err(ReplyTooLongError)]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn reply_text_is_throttled_with_bounded_delay(
            steps in prop::collection::vec((0_u64..150, "[é!]{0,3}"), 1..60),
        ) {
            let mut reply = ReplyBuffer::default();
            let mut now = Instant::now();
            let mut full_text = String::new();
            let mut sent: Vec<(Instant, String)> = Vec::new();
            for (gap, text) in steps.into_iter().chain([(100, String::new())]) {
                let next = now + Duration::from_millis(gap);
                while let Some(due) = reply.get_next_event_send_time(now).filter(|&due| due <= next) {
                    prop_assert!(due <= now + SHORT_TEXT_INTERVAL);
                    prop_assert!(!sent.is_empty() || due == now);
                    now = now.max(due);
                    let Some(TurnEvent::Text(text)) = reply.take_event_ready_to_send(now) else {
                        panic!("no text event was due")
                    };
                    prop_assert_eq!(&text, &full_text);
                    sent.push((now, text));
                }
                now = next;
                reply.append_reply_text(&text, None).unwrap();
                full_text += &text;
            }
            for pair in sent.windows(2) {
                prop_assert!(pair[1].0 - pair[0].0 >= SHORT_TEXT_INTERVAL);
            }
            prop_assert_eq!(sent.last().map_or("", |last| &last.1), full_text);
        }
    }
}
