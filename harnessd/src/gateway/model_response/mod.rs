//! The response side of a model call: reports token usage, errors and activity to a
//! [`ModelCallObserver`] while the body is forwarded.

mod error;
mod parser;
mod usage;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
pub use error::ModelError;
use http_body_util::{BodyExt, Full};
use hyper::{
    StatusCode,
    body::{Body, Frame},
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};
use parser::{ModelResponseFormat, ModelResponseParser};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::GatewayResponse;
use crate::domain::token_usage::TokenUsage;

const MAX_ERROR_BYTES: usize = 1 << 20;
/// Used to estimate the input of a call whose response reports no usage.
const BYTES_PER_TOKEN: i64 = 4;
/// Minimum time between two [`ModelCallEvent::Streaming`] events of one call.
const ACTIVITY_INTERVAL: Duration = Duration::from_millis(250);

/// Admits each model call, and receives the call's usage and events.
pub trait ModelCallObserver: Send + Sync {
    /// The semaphore that limits concurrent calls, or `None` for no limit. A call acquires a permit
    /// before `admit_call`, and holds the permit until usage is recorded.
    fn get_model_call_semaphore(&self) -> Option<Arc<Semaphore>> {
        None
    }

    /// The error is the reason for the refusal.
    fn admit_model_call(&self) -> Result<(), String>;

    /// A field of `delta` is negative if a stream lowers a previously reported count.
    fn record_token_usage(&self, delta: TokenUsage);

    fn record_model_call_event(&self, event: ModelCallEvent);
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModelCallEvent {
    /// The call was admitted, and the request is being sent.
    Started,
    /// A 2xx header or more bytes of the body arrived.
    Streaming,
    /// An error inside a stream is preceded by [`ModelError::Truncated`].
    Failed(ModelError),
}

/// Records one model call. Usage that the response did not report is estimated on drop, so that a
/// client cannot avoid a limit by disconnecting.
pub(super) struct ModelCallUsageRecorder {
    observer: Arc<dyn ModelCallObserver>,
    parser: ModelResponseParser,
    request_bytes: i64,
    recorded_tokens: TokenUsage,
    /// Whether unreported usage is estimated on drop.
    is_billable: bool,
    has_failed: bool,
    last_activity_event: Instant,
    _permit: Option<OwnedSemaphorePermit>,
}

impl ModelCallUsageRecorder {
    /// Waits until `observer` admits a call. The error is the reason for a refusal.
    pub async fn wait_for_model_call_admission(
        observer: Arc<dyn ModelCallObserver>,
        is_billable: bool,
        request_bytes: usize,
    ) -> Result<Self, String> {
        let permit = match observer.get_model_call_semaphore() {
            Some(semaphore) => Some(
                semaphore
                    .acquire_owned()
                    .await
                    .map_err(|error| error.to_string())?,
            ),
            None => None,
        };
        observer.admit_model_call()?;
        observer.record_model_call_event(ModelCallEvent::Started);
        Ok(Self {
            observer,
            parser: ModelResponseParser::default(),
            request_bytes: request_bytes as i64,
            recorded_tokens: TokenUsage::default(),
            is_billable,
            has_failed: false,
            last_activity_event: Instant::now(),
            _permit: permit,
        })
    }

    /// Records that the service sent no response. The client receives `status` instead.
    pub fn record_send_failure(mut self, status: StatusCode) {
        self.is_billable = false;
        self.report_model_error(ModelError::Transient {
            status,
            retry_after: None,
        });
    }

    /// Returns `response` with a body that is recorded during forwarding.
    pub async fn attach_usage_recorder_to_response(
        mut self,
        response: GatewayResponse,
    ) -> GatewayResponse {
        let (mut head, mut body) = response.into_parts();
        if !head.status.is_success() {
            self.is_billable = false;
            let mut error_body = Vec::new();
            while error_body.len() < MAX_ERROR_BYTES
                && let Some(Ok(frame)) = body.frame().await
            {
                error_body.extend(frame.into_data().unwrap_or_default());
            }
            self.report_model_error(ModelError::from_response(
                head.status,
                &head.headers,
                &error_body,
            ));
            head.headers.remove(CONTENT_LENGTH);
            let body = Full::from(error_body).map_err(Into::into).boxed_unsync();
            return GatewayResponse::from_parts(head, body);
        }
        self.emit_streaming_event();
        self.parser = ModelResponseParser::new(match head.headers.get(CONTENT_TYPE) {
            Some(value) if value.as_bytes().starts_with(b"application/json") => {
                ModelResponseFormat::Json
            }
            _ => ModelResponseFormat::EventStream,
        });
        let recorder = self;
        GatewayResponse::from_parts(
            head,
            UsageRecordingResponseBody { body, recorder }.boxed_unsync(),
        )
    }

    fn record_response_chunk_usage(&mut self, chunk: &[u8]) {
        if !self.has_failed && self.last_activity_event.elapsed() >= ACTIVITY_INTERVAL {
            self.emit_streaming_event();
        }
        self.parser.parse_response_chunk(chunk);
        self.report_parsed_usage_and_error();
    }

    fn finish_response_usage_recording(&mut self) {
        self.parser.parse_remaining_buffer();
        self.report_parsed_usage_and_error();
        if !self.has_failed && self.parser.is_stream_incomplete() {
            self.report_model_error(ModelError::Truncated);
        }
    }

    fn report_parsed_usage_and_error(&mut self) {
        self.record_token_usage_total(self.parser.get_reported_token_usage());
        if let Some(error) = self.parser.error().filter(|_| !self.has_failed).cloned() {
            // The service runs no model for these requests.
            self.is_billable &=
                !error.is_quota_or_credit_error() && error != ModelError::ContextOverflow;
            if self.parser.is_stream_incomplete() {
                self.report_model_error(ModelError::Truncated);
            }
            self.report_model_error(error);
        }
    }

    fn emit_streaming_event(&mut self) {
        self.last_activity_event = Instant::now();
        self.observer
            .record_model_call_event(ModelCallEvent::Streaming);
    }

    fn report_model_error(&mut self, error: ModelError) {
        self.has_failed = true;
        self.observer
            .record_model_call_event(ModelCallEvent::Failed(error));
    }

    fn record_token_usage_total(&mut self, total: TokenUsage) {
        if total != self.recorded_tokens {
            self.observer
                .record_token_usage(total - self.recorded_tokens);
            self.recorded_tokens = total;
        }
    }
}

impl Drop for ModelCallUsageRecorder {
    fn drop(&mut self) {
        if self.is_billable {
            let estimated_input = self.request_bytes / BYTES_PER_TOKEN;
            self.record_token_usage_total(self.parser.estimate_final_token_usage(estimated_input));
        }
    }
}

/// A response body that records each frame's usage and errors before the client receives the frame.
struct UsageRecordingResponseBody<B> {
    body: B,
    recorder: ModelCallUsageRecorder,
}

impl<B: Body<Data = Bytes> + Unpin> Body for UsageRecordingResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        let is_last_frame = match &frame {
            Some(Ok(frame)) => {
                self.recorder
                    .record_response_chunk_usage(frame.data_ref().map_or(&[], |data| data));
                // The server stops polling after the last byte of a `Content-Length`.
                self.body.is_end_stream()
            }
            Some(Err(_)) | None => true,
        };
        if is_last_frame {
            self.recorder.finish_response_usage_recording();
        }
        Poll::Ready(frame)
    }
}
