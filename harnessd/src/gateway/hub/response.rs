//! The hub's response to a room's call: enforces size and idle limits, extracts object ids, and
//! filters out other rooms' rows.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use harness_proto::{Error, Result};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    body::{Body, Frame, SizeHint},
    header::{CONTENT_LENGTH, ETAG, TRANSFER_ENCODING},
};
use serde_json::Value;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, Sleep, sleep},
};

use super::routes::HubRouteObjectEffect;
use crate::{
    domain::{hub_object::HubObjectKind, ids::RoomId},
    gateway::GatewayResponse,
    util::files,
};

/// Above a full page of `agents.a2a.list`: 100 rows of 52,000 characters.
const MAX_INSPECTED_BYTES: usize = 16 << 20;

type ResponseBodyError = Box<dyn std::error::Error + Send + Sync>;
type HubObjectIds = Vec<(HubObjectKind, String)>;

/// Buffers a successful `response`. Returns the response filtered for `room`, and the objects that
/// `room` owns according to the response.
pub(super) async fn filter_response_and_extract_ids(
    response: GatewayResponse,
    effect: HubRouteObjectEffect,
    room: RoomId,
) -> Result<(GatewayResponse, HubObjectIds)> {
    let (mut head, mut body) = response.into_parts();
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Error::failed("the hub's response is truncated"))?;
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
        if bytes.len() > MAX_INSPECTED_BYTES {
            return Err(Error::failed(format!(
                "the hub's response exceeds the limit of {} MiB",
                MAX_INSPECTED_BYTES >> 20
            )));
        }
    }
    let (bytes, objects) = files::run_blocking(move || {
        let json: Option<Value> = serde_json::from_slice(&bytes).ok();
        match (effect, json) {
            (HubRouteObjectEffect::Creates(kind), Some(json)) => {
                let object = kind
                    .find_created_hub_object_id(&json)
                    .map(|id| (kind, id.to_owned()));
                Ok((bytes, Vec::from_iter(object)))
            }
            (HubRouteObjectEffect::ListsChainRows, Some(mut json)) => {
                let objects = filter_chain_rows_by_room(&mut json, &room);
                Ok((json.to_string().into(), objects))
            }
            (HubRouteObjectEffect::ListsChainRows, None) => {
                Err(Error::failed("the hub's response is not JSON"))
            }
            _ => Ok((bytes, Vec::new())),
        }
    })
    .await?;
    for name in [CONTENT_LENGTH, TRANSFER_ENCODING, ETAG] {
        head.headers.remove(name);
    }
    let body = Full::new(Bytes::from(bytes))
        .map_err(Into::into)
        .boxed_unsync();
    Ok((GatewayResponse::from_parts(head, body), objects))
}

/// Filters a `page` of `agents.a2a.list` to the rows of `room`. Returns the rows' chain and await
/// ids.
fn filter_chain_rows_by_room(page: &mut Value, room: &RoomId) -> HubObjectIds {
    let mut rows = match page.get_mut("rows").map(Value::take) {
        Some(Value::Array(rows)) => rows,
        _ => Vec::new(),
    };
    rows.retain(|row| row["roomId"] == room.as_str());
    let mut objects = HubObjectIds::new();
    for row in &rows {
        let chain = row["correlationId"]
            .as_str()
            .map(|id| (HubObjectKind::Chain, id.into()));
        let await_id = row["_id"].as_str().filter(|_| row["status"] == "awaiting");
        objects.extend(chain);
        objects.extend(await_id.map(|id| (HubObjectKind::Await, id.into())));
    }
    // `offset` and `total` keep the hub's unfiltered values, so that pagination reaches every row.
    let mut filtered = serde_json::json!({"success": true, "count": rows.len(), "rows": rows});
    for key in ["offset", "total"] {
        if let Some(number) = page[key].as_u64() {
            filtered[key] = number.into();
        }
    }
    *page = filtered;
    objects
}

/// Makes the body of `response` fail after `idle_timeout` without a frame. The body holds `permit`
/// until dropped.
pub(super) fn apply_body_idle_timeout(
    response: GatewayResponse,
    idle_timeout: Duration,
    permit: OwnedSemaphorePermit,
) -> GatewayResponse {
    response.map(|inner| {
        let body = IdleTimeoutBody {
            inner,
            idle_timeout,
            timer: Box::pin(sleep(idle_timeout)),
            _permit: permit,
        };
        body.boxed_unsync()
    })
}

struct IdleTimeoutBody {
    inner: UnsyncBoxBody<Bytes, ResponseBodyError>,
    idle_timeout: Duration,
    timer: Pin<Box<Sleep>>,
    _permit: OwnedSemaphorePermit,
}

impl Body for IdleTimeoutBody {
    type Data = Bytes;
    type Error = ResponseBodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, ResponseBodyError>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.inner).poll_frame(context) {
            let deadline = Instant::now() + self.idle_timeout;
            self.timer.as_mut().reset(deadline);
            return Poll::Ready(frame);
        }
        ready!(self.timer.as_mut().poll(context));
        Poll::Ready(Some(Err("the hub's response timed out".into())))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use futures_util::{StreamExt, stream};
    use http_body_util::StreamBody;
    use tokio::sync::Semaphore;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn response_body_when_idle_times_out() {
        let frames = stream::iter(0..3).then(|_| async {
            sleep(Duration::from_secs(7)).await;
            Ok::<_, ResponseBodyError>(Frame::data(Bytes::from_static(b"x")))
        });
        let body = StreamBody::new(frames.chain(stream::pending())).boxed_unsync();
        let permits = Arc::new(Semaphore::new(1));
        let permit = permits.clone().try_acquire_owned().unwrap();
        let mut body =
            apply_body_idle_timeout(GatewayResponse::new(body), Duration::from_secs(10), permit)
                .into_body();
        for _ in 0..3 {
            assert!(body.frame().await.unwrap().is_ok());
        }
        assert!(body.frame().await.unwrap().is_err());
        assert_eq!(permits.available_permits(), 0);
        drop(body);
        assert_eq!(permits.available_permits(), 1);
    }
}
