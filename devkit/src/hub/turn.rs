//! Records the response and the frames that the mock hub receives for one request.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::wait::WaitableMutex;

#[derive(Default)]
pub(super) struct RecordedTurnFrames {
    pub response: Option<Value>,
    pub frames: Vec<(Instant, String, Value)>,
    pub disconnected: bool,
}

impl RecordedTurnFrames {
    pub fn filter_frames_by_method<'a>(
        &'a self,
        method: &'a str,
    ) -> impl DoubleEndedIterator<Item = (Instant, &'a Value)> {
        self.frames
            .iter()
            .filter(move |frame| frame.1 == method)
            .map(|(received_at, _, params)| (*received_at, params))
    }
}

pub struct MockHubTurnHandle {
    pub id: String,
    sent_at: Instant,
    pub(super) record: Arc<WaitableMutex<RecordedTurnFrames>>,
}

impl MockHubTurnHandle {
    pub(super) fn new() -> Self {
        Self {
            id: hex::encode(rand::random::<[u8; 8]>()),
            sent_at: Instant::now(),
            record: Arc::default(),
        }
    }

    /// Waits for the JSON-RPC response. Returns null if the connection closes first.
    #[track_caller]
    pub fn wait_for_jsonrpc_response(&self) -> Value {
        self.record.wait_for("a JSON-RPC response", |record| {
            record
                .response
                .clone()
                .or(record.disconnected.then_some(Value::Null))
        })
    }

    pub fn is_rejected_as_busy(&self) -> bool {
        self.wait_for_jsonrpc_response()["error"]["data"]["code"] == "harness_busy"
    }

    pub fn get_frame_params_by_method(&self, method: &str) -> Vec<Value> {
        self.record.with_lock(|record| {
            record
                .filter_frames_by_method(method)
                .map(|(_, params)| params.clone())
                .collect()
        })
    }

    /// Waits for a frame that contains `text`, and returns the frame's latency since `turn.start`.
    #[track_caller]
    pub fn wait_for_frame_containing(&self, text: &str) -> Duration {
        self.record.wait_for(text, |record| {
            let matching_frame = record.frames.iter().find(|(_, _, params)| {
                params
                    .as_object()
                    .unwrap()
                    .values()
                    .any(|value| value.as_str().is_some_and(|string| string.contains(text)))
            });
            let done = record.filter_frames_by_method("turn.done").next();
            assert!(
                matching_frame.is_some() || done.is_none(),
                "the turn ended without a frame that contains {text:?}: {done:?}"
            );
            matching_frame.map(|(received_at, ..)| *received_at - self.sent_at)
        })
    }

    /// Waits for the params of `turn.done`. Returns `None` if the turn was rejected, or if the
    /// connection closes first.
    #[track_caller]
    pub fn try_wait_for_turn_done(&self) -> Option<Value> {
        self.wait_for_jsonrpc_response().get("result")?;
        self.record.wait_for("turn.done", |record| {
            record
                .filter_frames_by_method("turn.done")
                .next()
                .map(|(_, done)| Some(done.clone()))
                .or(record.disconnected.then_some(None))
        })
    }

    #[track_caller]
    pub fn wait_for_turn_done(&self) -> Value {
        self.try_wait_for_turn_done().unwrap_or_else(|| {
            panic!(
                "no turn.done; the response was {}",
                self.wait_for_jsonrpc_response()
            )
        })
    }

    /// Asserts that the turn completes, and returns the reply text.
    #[track_caller]
    pub fn expect_completed_reply(&self) -> String {
        let done = self.wait_for_turn_done();
        assert_eq!(done["status"], "completed", "{done}");
        done["text"].as_str().unwrap().into()
    }

    /// Asserts that the turn fails, and returns the error message.
    #[track_caller]
    pub fn expect_turn_failure(&self) -> String {
        let done = self.wait_for_turn_done();
        assert_eq!(done["status"], "failed", "{done}");
        done["errorMessage"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn expect_scripted_agent_state(&self) -> Value {
        serde_json::from_slice(&hex::decode(self.expect_completed_reply()).unwrap()).unwrap()
    }
}
