//! A password-protected Git HTTP server with LFS, and a teammate's checkout of each repository.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{environment::TestEnvironment, server::TestHttpServer};

pub const GIT_PASSWORD: &str = "made-up-git-password";
pub const PROJECT_INSTRUCTIONS: &str = "Run ./test before each commit.";
/// The shell commands with which an agent fixes the bug in `site` and pushes the fix.
pub const FIX_COMMANDS: [&str; 3] = [
    "sed 's/ - / + /' add.sh >fixed && mv fixed add.sh && ./test",
    "git commit -qam 'Make add.sh add' && git pull --rebase",
    "git push",
];

pub struct MockGitServer {
    pub server: TestHttpServer,
    /// The directory of the bare repositories.
    pub root: PathBuf,
    pub url: String,
}

impl MockGitServer {
    /// Serves the repository `site`, which has a bug and a test. Stores the password in the owner's
    /// Git credential store.
    pub fn start(env: &TestEnvironment) -> Self {
        let root = env.home.join("forge");
        let server = TestHttpServer::start(
            Router::new()
                .fallback(handle_git_http_request)
                .with_state(root.clone()),
            None,
        );
        env.write_file(
            ".git-credentials",
            server
                .url
                .replace("://", &format!("://owner:{GIT_PASSWORD}@"))
                + "\n",
        );
        env.write_file(
            ".gitconfig",
            "[user]\nname = Owner\nemail = owner@example.org\n[credential]\nhelper = store\n",
        );
        let forge = Self {
            url: format!("{}/site.git", server.url),
            server,
            root,
        };
        forge.create_repository(env, "site");
        env.write_file(
            "forge/site.git/hooks/post-receive",
            "#!/bin/sh\nread -r _ _ ref\necho \"Open a pull request: \
             https://git.example/site/compare/${ref#refs/heads/}\"\n",
        );
        env.write_file("team/site/add.sh", "echo $(($1 - $2))\n");
        env.write_file(
            "team/site/test",
            "#!/bin/sh\n[ \"$(sh add.sh 2 3)\" = 5 ] && echo The test passes.\n",
        );
        for name in ["CLAUDE.md", "AGENTS.md", "GEMINI.md"] {
            env.write_file(format!("team/site/{name}"), PROJECT_INSTRUCTIONS);
        }
        forge.commit_and_push(
            env,
            "site",
            "chmod +x test ~/forge/site.git/hooks/post-receive",
            "Add add.sh",
        );
        forge
    }

    /// Creates the empty repository `name` and the teammate's checkout.
    pub fn create_repository(&self, env: &TestEnvironment, name: &str) {
        let url = &self.server.url;
        env.run_host_shell(&format!(
            "git init -q --bare -b main forge/{name}.git && git init -q -b main team/{name} && \
             git -C team/{name} remote add origin {url}/{name}.git"
        ));
    }

    /// Runs `script` in the teammate's checkout of `name`, commits, and pushes to `main`.
    pub fn commit_and_push(&self, env: &TestEnvironment, name: &str, script: &str, message: &str) {
        env.run_host_shell(&format!(
            "cd team/{name} && {script} && git add -A && git commit -qm \
                            '{message}' && git push -q origin HEAD:main"
        ));
    }
}

async fn handle_git_http_request(
    State(root): State<PathBuf>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Response {
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let header = |name: &str| {
        headers
            .get(name)
            .map_or("", |value| value.to_str().unwrap())
            .to_owned()
    };
    if header("authorization")
        != format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("owner:{GIT_PASSWORD}"))
        )
    {
        return (
            StatusCode::UNAUTHORIZED,
            [("www-authenticate", "Basic realm=forge")],
        )
            .into_response();
    }
    if let Some((_, route)) = uri.path().split_once("/info/lfs/") {
        return handle_lfs_request(
            &root,
            &method,
            route,
            &format!("http://{}/site.git/info/lfs", header("host")),
            &body,
        );
    }
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .env("GIT_PROJECT_ROOT", root)
        .envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "owner"),
            ("REQUEST_METHOD", method.as_str()),
            ("PATH_INFO", uri.path()),
            ("QUERY_STRING", uri.query().unwrap_or_default()),
            ("CONTENT_TYPE", &header("content-type")),
            ("HTTP_CONTENT_ENCODING", &header("content-encoding")),
        ]);
    tokio::task::spawn_blocking(move || run_cgi(backend, body))
        .await
        .unwrap()
}

fn run_cgi(mut program: Command, body: Bytes) -> Response {
    let mut child = program
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::spawn(move || stdin.write_all(&body));
    let output = child.wait_with_output().unwrap().stdout;
    let header_end = output
        .windows(4)
        .position(|bytes| bytes == b"\r\n\r\n")
        .unwrap();
    let mut response = Response::builder();
    for (name, value) in str::from_utf8(&output[..header_end])
        .unwrap()
        .lines()
        .filter_map(|line| line.split_once(": "))
    {
        response = if name == "Status" {
            response.status(&value[..3])
        } else {
            response.header(name, value)
        };
    }
    response
        .body(output[header_end + 4..].to_vec().into())
        .unwrap()
}

fn handle_lfs_request(
    root: &Path,
    method: &Method,
    route: &str,
    url: &str,
    body: &[u8],
) -> Response {
    match route.strip_prefix("objects/") {
        Some("batch") => {
            let mut batch: Value = serde_json::from_slice(body).unwrap();
            let operation = batch["operation"].as_str().unwrap().to_owned();
            for object in batch["objects"].as_array_mut().unwrap() {
                object["actions"][&operation] =
                    json!({"href": format!("{url}/objects/{}", object["oid"].as_str().unwrap())});
            }
            Json(batch).into_response()
        }
        Some(oid) if method == Method::PUT => fs::write(root.join(oid), body)
            .map_err(|_| StatusCode::BAD_REQUEST)
            .into_response(),
        Some(oid) => fs::read(root.join(oid))
            .map_err(|_| StatusCode::NOT_FOUND)
            .into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
