//! Forge APIs for tests: mocks of GitHub and GitLab over one state, and a real Gitea.
//!
//! A mock serves the repository `owner/site` of a [`MockGitServer`]. Each request that the real
//! service's description does not allow causes a panic when the mock is dropped.

mod gitea;
mod github;
mod gitlab;
mod openapi;
mod state;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Router,
    extract::{Query, State},
    http::{HeaderMap, Method, Uri},
    response::Response,
};
pub use gitea::GiteaServer;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
pub use state::{ISSUE_NUMBER, MockCheck, MockComment, MockForgeState, MockPullRequest};

use crate::{
    environment::TestEnvironment, forge::MockGitServer, model::MockModelAction,
    server::TestHttpServer, wait::WaitableMutex,
};

pub const FORGE_TOKEN: &str = "made-up-forge-token";
const MAX_PAGE_SIZE: usize = 100;

type SharedState = Arc<WaitableMutex<MockForgeState>>;

pub struct MockForge {
    /// The value of `--forge`.
    pub kind: &'static str,
    pub state: SharedState,
    pub git: MockGitServer,
    pub repository_url: String,
    pub api_url: String,
    _servers: [TestHttpServer; 2],
}

struct MockRequest {
    method: Method,
    /// The percent-decoded segments of the path under the API's URL.
    segments: Vec<String>,
    query: HashMap<String, String>,
    body: Value,
}

pub struct MockResponse {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    /// A string is sent as plain text.
    pub body: Value,
}

impl MockResponse {
    fn new(status: u16, body: Value) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body,
        }
    }

    pub fn from_message(status: u16, message: &str) -> Self {
        Self::new(status, json!({"message": message}))
    }

    fn from_option(body: Option<Value>) -> Self {
        body.map_or_else(
            || Self::from_message(404, "Not Found"),
            |body| Self::new(200, body),
        )
    }

    #[must_use]
    pub fn with_header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}

impl MockRequest {
    fn get_query_value(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    fn get_body_text(&self, name: &str) -> String {
        self.body[name].as_str().unwrap_or_default().into()
    }

    /// Responds with the requested page of `items`.
    fn build_page(&self, items: impl Iterator<Item = Value>) -> MockResponse {
        let page_size = self
            .get_query_value("per_page")
            .parse()
            .unwrap_or(20)
            .min(MAX_PAGE_SIZE);
        let page: usize = self.get_query_value("page").parse().unwrap_or(1);
        let mut items = items.skip((page - 1) * page_size);
        let response = MockResponse::new(200, items.by_ref().take(page_size).collect());
        match items.next() {
            Some(_) => response.with_header("link", format!("<?page={}>; rel=\"next\"", page + 1)),
            None => response,
        }
    }
}

impl MockForge {
    /// Starts the Git server and the API of `kind`, which is `github` or `gitlab`.
    pub fn start(env: &TestEnvironment, kind: &'static str) -> Self {
        let git = MockGitServer::start(env);
        env.run_host_shell("mkdir forge/owner && ln -s ../site.git forge/owner/site.git");
        let state = SharedState::default();
        let log_router = Router::new().fallback(serve_log).with_state(state.clone());
        let log_server = TestHttpServer::start(log_router, None);
        state.with_lock(|state| {
            state.git_directory = git.root.join("site.git");
            state.log_server_url = log_server.url.clone();
        });
        if kind == "github" {
            openapi::load_description();
        }
        let router = Router::new()
            .fallback(serve_api)
            .with_state((kind, state.clone()));
        let server = TestHttpServer::start(router, None);
        Self {
            kind,
            state,
            repository_url: format!("{}/owner/site.git", git.server.url),
            api_url: format!("{}{}", server.url, get_api_path(kind)),
            git,
            _servers: [server, log_server],
        }
    }

    /// Returns the flags of `harnessctl start` that select this forge.
    pub fn get_flags(&self) -> [&str; 9] {
        let (repository, api) = (&self.repository_url, &self.api_url);
        [
            "--repo",
            repository,
            "--push",
            "--forge",
            self.kind,
            "--forge-url",
            api,
            "--forge-poll",
            "1",
        ]
    }

    pub fn get_pull_request(&self, number: usize) -> MockPullRequest {
        self.state
            .with_lock(|state| state.pulls[number - 1].clone())
    }

    pub fn update_pull_request(&self, number: usize, update: impl FnOnce(&mut MockPullRequest)) {
        self.state
            .with_lock(|state| update(&mut state.pulls[number - 1]));
    }

    /// Replaces the checks of the newest commit of `branch`.
    pub fn set_checks(&self, branch: &str, checks: &[MockCheck]) {
        self.state.with_lock(|state| {
            let commit = state.read_branch_commit(branch).unwrap();
            state.checks.insert(commit, checks.into());
        });
    }

    /// Adds the pull request's change to `main` as one commit, and keeps the branch.
    pub fn squash_merge(&self, env: &TestEnvironment, number: usize) {
        let branch = self.get_pull_request(number).branch;
        let script = format!(
            "git pull -q origin main && git fetch -q origin {branch} && \
             git merge -q --squash FETCH_HEAD"
        );
        self.git
            .commit_and_push(env, "site", &script, &format!("Merge #{number}"));
        self.state.with_lock(|state| {
            state.pulls[number - 1].merged_commit = state.read_branch_commit(&branch);
        });
    }

    /// Waits until the daemon has completed a poll that started after this call.
    #[track_caller]
    pub fn wait_for_complete_poll(&self, number: usize) {
        let suffixes = [
            format!("/pulls/{number}"),
            format!("/merge_requests/{number}"),
        ];
        let first_index = self.state.with_lock(|state| state.requests.len());
        self.state.wait_for("two polls", |state| {
            let paths = state.requests[first_index..].iter().map(|(path, _)| path);
            paths
                .filter(|path| suffixes.iter().any(|end| path.ends_with(end)))
                .nth(1)
                .map(drop)
        });
    }
}

impl Drop for MockForge {
    fn drop(&mut self) {
        let violations = self.state.with_lock(|state| state.violations.clone());
        assert!(
            violations.is_empty(),
            "violations of the API of {}: {violations:#?}",
            self.kind
        );
    }
}

/// Returns the model's call of a forge tool, under the name that `adapter` gives the tool.
pub fn build_forge_action(adapter: &str, tool: &str, arguments: Value) -> MockModelAction {
    let prefix = match adapter {
        "claude" => "mcp__forge__",
        "codex" => "mcp__forge.",
        "gemini" => "mcp_forge_",
        "goose" => "forge__",
        _ => "forge_",
    };
    MockModelAction::CallTool(format!("{prefix}{tool}"), arguments)
}

fn get_api_path(kind: &str) -> &'static str {
    if kind == "github" {
        "/api/v3"
    } else {
        "/api/v4"
    }
}

fn decode_segment(segment: &str) -> String {
    let mut parts = segment.split('%');
    let mut bytes = Vec::from(parts.next().unwrap());
    for part in parts {
        bytes.extend(hex::decode(&part[..2]).unwrap());
        bytes.extend(part[2..].bytes());
    }
    String::from_utf8(bytes).unwrap()
}

async fn serve_api(
    State((kind, state)): State<(&'static str, SharedState)>,
    Query(query): Query<HashMap<String, String>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: String,
) -> Response {
    let get_header = |name: &str| {
        headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
    };
    let path = uri
        .path()
        .strip_prefix(get_api_path(kind))
        .unwrap_or(uri.path());
    let request = MockRequest {
        method,
        segments: path.split('/').skip(1).map(decode_segment).collect(),
        query,
        body: serde_json::from_str(&body).unwrap_or_default(),
    };
    state.with_lock(|state| {
        let mut response = if get_header("user-agent").is_empty() {
            MockResponse::from_message(403, "A User-Agent header is required")
        } else if get_header("authorization") != format!("Bearer {FORGE_TOKEN}") {
            MockResponse::from_message(401, "Bad credentials")
        } else if let Some(response) = state.take_injected_response(path) {
            response
        } else {
            let result = match kind {
                "github" => github::serve_request(state, &request),
                _ => gitlab::serve_request(state, &request),
            };
            result.unwrap_or_else(|violation| {
                state
                    .violations
                    .push(format!("{} {uri}: {violation}", request.method));
                MockResponse::from_message(400, &violation)
            })
        };
        let mut body = response
            .body
            .as_str()
            .map_or_else(|| response.body.to_string(), Into::into);
        if response.status == 200 && request.method == Method::GET {
            let tag = format!("W/\"{}\"", hex::encode(Sha256::digest(&body)));
            if get_header("if-none-match") == tag {
                (response, body) = (MockResponse::new(304, Value::Null), String::new());
            }
            response = response.with_header("etag", tag);
        }
        state
            .requests
            .push((format!("{} {path}", request.method), response.status));
        let builder = Response::builder().status(response.status);
        let headers = response.headers.into_iter();
        let builder = headers.fold(builder, |builder, (name, value)| {
            builder.header(name, value)
        });
        builder.body(body.into()).unwrap()
    })
}

/// The storage service to which a log's download redirects.
async fn serve_log(State(state): State<SharedState>, uri: Uri, headers: HeaderMap) -> String {
    state.with_lock(|state| {
        if format!("{uri} {headers:?}").contains(FORGE_TOKEN) {
            state
                .violations
                .push("the target of a redirect received the token".into());
        }
        state.find_log(&uri.path()[1..]).unwrap_or_default()
    })
}
