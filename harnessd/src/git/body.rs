//! The HTTP bodies of a room's Git and LFS requests. A client that stops sending or reading is
//! timed out, which ends the request's process and frees the request's slot.

use std::{
    io::{self, Read},
    pin::pin,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use harness_proto::{Error, ErrorContext, Result};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::{
    HeaderMap,
    body::{Frame, Incoming},
    header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue},
};
use tokio::{
    io::AsyncRead,
    sync::mpsc,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::io::ReaderStream;

use super::command::TRANSFER_TIMEOUT;
use crate::{gateway::GatewayResponse, util::files};

/// Applies to all request data except packs and LFS objects.
pub(super) const MAX_REQUEST_BYTES: usize = 8 << 20;
const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct GitRequestBody {
    body: Incoming,
    deadline: Instant,
}

impl GitRequestBody {
    pub fn new(body: Incoming) -> Self {
        Self {
            body,
            deadline: Instant::now() + TRANSFER_TIMEOUT,
        }
    }

    /// `None` at the end of the body.
    pub async fn read_chunk(&mut self) -> Result<Option<Bytes>> {
        let deadline = self.deadline.min(Instant::now() + CLIENT_IDLE_TIMEOUT);
        match timeout_at(deadline, self.body.frame()).await {
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) => Err(Error::invalid_usage("the request body is truncated")),
            Err(_) => {
                self.deadline = deadline;
                Err(Error::invalid_usage("timed out reading the request body"))
            }
        }
    }

    /// Reads the whole body, and decompresses the gzip encoding that Git uses for long requests.
    pub async fn read_and_decompress_body(mut self, headers: &HeaderMap) -> Result<Vec<u8>> {
        let check_size = |bytes: &[u8]| match bytes.len() {
            ..=MAX_REQUEST_BYTES => Ok(()),
            _ => Err(Error::invalid_usage(format!(
                "the request is over the limit of {} MiB",
                MAX_REQUEST_BYTES >> 20
            ))),
        };
        let mut bytes = Vec::new();
        while let Some(chunk) = self.read_chunk().await? {
            bytes.extend_from_slice(&chunk);
            check_size(&bytes)?;
        }
        if !headers.contains_key(CONTENT_ENCODING) {
            return Ok(bytes);
        }
        files::run_blocking(move || {
            let mut decoded = Vec::new();
            flate2::read::GzDecoder::new(&bytes[..])
                .take(MAX_REQUEST_BYTES as u64 + 1)
                .read_to_end(&mut decoded)
                .context("the request is not gzip")?;
            check_size(&decoded).map(|()| decoded)
        })
        .await
    }
}

pub(super) fn build_buffered_http_response(
    content_type: &'static str,
    body: Vec<u8>,
) -> GatewayResponse {
    let mut response = GatewayResponse::new(Full::from(body).map_err(Into::into).boxed_unsync());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Responds with the bytes of `reader`. `guard` is dropped when the response is complete, or the
/// client disconnects or times out.
pub(super) fn build_streaming_http_response(
    content_type: &'static str,
    reader: impl AsyncRead + Send + 'static,
    guard: impl Send + 'static,
) -> GatewayResponse {
    // `None` marks the end, so that an aborted response does not look complete.
    let (sender, receiver) = mpsc::channel::<Option<Bytes>>(1);
    // The server does not poll a body while the socket is full, so the timeouts need a separate
    // task.
    tokio::spawn(async move {
        let _guard = guard;
        let copy = async {
            let mut chunks = pin!(ReaderStream::with_capacity(reader, 64 << 10));
            while let Ok(chunk) = chunks.next().await.transpose() {
                let is_end = chunk.is_none();
                let sent = sender.send_timeout(chunk, CLIENT_IDLE_TIMEOUT).await;
                if is_end || sent.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            _ = timeout(TRANSFER_TIMEOUT, copy) => {}
            () = sender.closed() => {}
        }
    });
    let frames = stream::try_unfold(receiver, |mut receiver| async move {
        match receiver.recv().await {
            Some(chunk) => Ok(chunk.map(|chunk| (Frame::data(chunk), receiver))),
            None => Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
        }
    });
    build_buffered_http_response(content_type, Vec::new())
        .map(|_| BodyExt::boxed_unsync(StreamBody::new(frames)))
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn unread_response_after_idle_timeout_drops_its_guard_and_fails() {
        let (guard, guard_dropped) = oneshot::channel::<()>();
        let start = Instant::now();
        let response = build_streaming_http_response("text/plain", tokio::io::repeat(0), guard);
        assert!(guard_dropped.await.is_err());
        assert_eq!(start.elapsed().as_secs(), CLIENT_IDLE_TIMEOUT.as_secs());
        assert!(response.into_body().collect().await.is_err());
    }
}
