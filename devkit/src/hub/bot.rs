//! Mock routes of the hub's bot API. The caller has already checked the bot token.

use std::convert::Infallible;

use axum::{
    Json,
    body::Body,
    extract::Request,
    response::{IntoResponse, Redirect, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;

static ZERO_MEGABYTE: [u8; 1_000_000] = [0; 1_000_000];

pub(super) async fn handle_mock_bot_api_request(request: Request) -> Response {
    let (head, body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default();
    match head.uri.path().rsplit('/').next().unwrap_or_default() {
        "echo" => (
            [("content-type", head.headers["content-type"].clone())],
            body,
        )
            .into_response(),
        "headers" => format!("{:?}", head.headers.keys().collect::<Vec<_>>()).into_response(),
        "upload" | "file-management.files.upload" => {
            let bytes = body.into_data_stream().fold(0, async |sum, chunk| {
                sum + chunk.map_or(0, |chunk| chunk.len())
            });
            bytes.await.to_string().into_response()
        }
        "download" => {
            let megabytes = stream::repeat(Ok::<_, Infallible>(Bytes::from_static(&ZERO_MEGABYTE)))
                .take(query.parse().unwrap());
            Body::from_stream(megabytes).into_response()
        }
        // The stream never ends, so the event arrives only if no proxy buffers the whole body.
        "events" => {
            let events =
                stream::iter([Ok::<_, Infallible>("data: first\n\n")]).chain(stream::pending());
            (
                [("content-type", "text/event-stream")],
                Body::from_stream(events),
            )
                .into_response()
        }
        "agents.a2a.send" => Json(json!({"correlationId": "c_sent"})).into_response(),
        "agents.a2a.await" => Json(json!({"rowId": "row-registered"})).into_response(),
        "agents.a2a.list" => {
            let rows = ["a", "b"].map(|room| {
                json!({
                    "_id": format!("row-{room}"), "correlationId": format!("c_{room}"),
                    "roomId": room, "status": "awaiting", "text": format!("text of {room}"),
                })
            });
            Json(json!({"rows": rows, "count": 2, "offset": 0, "total": 2})).into_response()
        }
        "redirect" => Redirect::temporary(query).into_response(),
        _ => format!("{} {}", head.method, head.uri).into_response(),
    }
}
