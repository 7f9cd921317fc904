//! The hub's `agents.harness` routes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    extract::{
        Request, {self},
    },
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::{
    AGENT_ROOM, MockHubState, bot,
    posts::{self, POST_ROUTES, build_error_response},
    relay,
};
use crate::wait::WaitableMutex;

const API_PREFIX: &str = "/api/v1/agents.harness.";

pub(super) fn build_mock_hub_router(state: Arc<WaitableMutex<MockHubState>>) -> Router {
    Router::new()
        .fallback(handle_mock_hub_request)
        .with_state(state)
}

async fn handle_mock_hub_request(
    extract::State(hub): extract::State<Arc<WaitableMutex<MockHubState>>>,
    mut request: Request,
) -> Response {
    let has_bot_token = hub.with_lock(|state| {
        state.violations.extend(
            request
                .uri()
                .to_string()
                .contains(&state.token)
                .then(|| "the token is in a URL".into()),
        );
        request
            .headers()
            .get("authorization")
            .is_some_and(|header| *header == format!("Bearer {}", state.token))
    });
    let path = request.uri().path().to_owned();
    if has_bot_token && let Some(route) = POST_ROUTES.iter().find(|route| path.ends_with(**route)) {
        return posts::handle_mock_post_request(&hub, route, request).await;
    }
    let Some(route) = path.strip_prefix(API_PREFIX) else {
        return if has_bot_token {
            bot::handle_mock_bot_api_request(request).await
        } else {
            build_error_response(401, "unauthorized")
        };
    };
    hub.with_lock(|state| match route {
        _ if route.starts_with("pairing.")
            && request.uri().query() != Some(&format!("token={}", state.pairing_token)) =>
        {
            build_error_response(400, "pairing_expired")
        }
        "pairing.guide" => state.build_pairing_guide(),
        "pairing.keys" if std::mem::replace(&mut state.keys_retrieved, true) => {
            build_error_response(400, "pairing_keys_already_retrieved")
        }
        "pairing.keys" => Json(json!({
            "hubUrl": state.url,
            "agentId": state.agent_id,
            "botId": state.agent_id,
            "agentRoomId": AGENT_ROOM,
            "botToken": state.token,
        }))
        .into_response(),
        "skills" | "relay" if !has_bot_token => build_error_response(401, "unauthorized"),
        "skills" | "pairing.skills" => state.skills_bundle.clone().map_or_else(
            || build_error_response(503, "skills_bundle_unavailable"),
            IntoResponse::into_response,
        ),
        "relay" => state.find_websocket_upgrade_rejection().unwrap_or_else(|| {
            let upgrade = hyper::upgrade::on(&mut request);
            let hub = hub.clone();
            tokio::spawn(async move {
                upgrade
                    .await
                    .map(|stream| tokio::spawn(relay::serve_mock_relay_websocket(stream, hub)))
            });
            let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
            (
                StatusCode::SWITCHING_PROTOCOLS,
                [
                    ("upgrade", "websocket"),
                    ("connection", "Upgrade"),
                    ("sec-websocket-accept", &accept),
                ],
            )
                .into_response()
        }),
        _ => build_error_response(404, "not_found"),
    })
}

impl MockHubState {
    fn build_pairing_guide(&self) -> Response {
        let build_url = |name| {
            format!(
                "{}{API_PREFIX}pairing.{name}?token={}",
                self.url, self.pairing_token
            )
        };
        let mut guide = json!({
            "steps": ["Keep harnessd running.", "Mention the bot in a room."],
            "isolationAdvice": "Use a sandbox before anyone else may prompt it.",
            "respondTo": "owner", "keysUrl": build_url("keys"), "skillsUrl": build_url("skills"),
        });
        self.adapter
            .iter()
            .for_each(|adapter| guide["adapter"] = adapter.as_str().into());
        Json(guide).into_response()
    }

    fn find_websocket_upgrade_rejection(&mut self) -> Option<Response> {
        self.upgrade_times.push(Instant::now());
        if self
            .upgrade_times
            .iter()
            .filter(|time| time.elapsed() < Duration::from_secs(60))
            .count()
            > 5
        {
            self.violations
                .push("over five upgrades in a minute".into());
            return Some(build_error_response(429, "too_many_requests"));
        }
        self.upgrade_error_status
            .map(|status| build_error_response(status, "refused"))
    }
}
