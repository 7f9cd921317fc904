//! The vendors' routes other than the model API: authentication and account information.

use axum::{
    Json,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{MockModel, tokens::ACCOUNT_ID};
use crate::server::{TestCa, TestHttpServer};

/// Any request that reached the mock.
#[derive(Clone, Debug)]
pub struct RecordedModelRequest {
    pub host: String,
    /// The path and query.
    pub target: String,
    pub is_authorized: bool,
}

impl MockModel {
    /// Starts a proxy that routes all HTTPS traffic to the mock, with a certificate from `ca`.
    /// Returns the proxy's URL.
    pub fn start_mock_vendor_https_proxy(&self, ca: &TestCa) -> String {
        let tls_server = self.start_tls_server(ca);
        let proxy = TestHttpServer::start_http_connect_proxy(tls_server.port, Default::default());
        let url = proxy.url.clone();
        self.vendor_servers.set([tls_server, proxy]).ok().unwrap();
        url
    }
}

pub(super) fn has_expected_credential_header(headers: &HeaderMap, expected: &str) -> bool {
    ["authorization", "x-api-key", "x-goog-api-key"]
        .iter()
        .filter_map(|&name| headers.get(name)?.to_str().ok())
        .any(|value| value.trim_start_matches("Bearer ") == expected)
}

/// Returns the response to an authorized request, if `path` is an account route.
pub(super) fn serve_mock_vendor_account_route(path: &str, headers: &HeaderMap) -> Option<Response> {
    // Codex falls back from WebSockets at once on this status.
    if headers.contains_key("upgrade") {
        return Some(StatusCode::UPGRADE_REQUIRED.into_response());
    }
    let body = match path {
        "/backend-api/wham/accounts/check" => json!({
            "accounts": [{
                "id": ACCOUNT_ID,
                "structure": "personal",
                "account_routing_override": "NO_CONSTRAINT",
                "workspace_backend_origin": "https://chatgpt.com",
            }],
            "account_ordering": [ACCOUNT_ID],
            "default_account_id": ACCOUNT_ID,
        }),
        "/v1internal:loadCodeAssist" => {
            json!({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "mock"})
        }
        "/backend-api/wham/config/bundle"
        | "/backend-api/wham/settings/user"
        | "/v1internal:retrieveUserQuota"
        | "/v1internal:listExperiments"
        | "/v1internal:fetchAdminControls" => json!({}),
        _ => return None,
    };
    Some(Json(body).into_response())
}
