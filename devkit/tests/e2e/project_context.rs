//! The project context of the real adapters: instructions, skills, MCP servers and read-only tools.

use std::sync::Arc;

use axum::{Json, Router, http::HeaderMap, response::IntoResponse};
use devkit::{
    environment::{AGENT_ID, TestEnvironment},
    forge::{MockGitServer, PROJECT_INSTRUCTIONS},
    model::MockModelAction,
    server::TestHttpServer,
    wait::WaitableMutex,
};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

offline_for_each!(project_instructions_and_skills_reach_the_model:
    opencode = "opencode", claude = "claude", codex = "codex", gemini = "gemini", goose = "goose"
);
offline_for_each!(session_after_permissions_are_narrowed_starts_fresh:
    opencode = "opencode", goose = "goose"
);
offline_for_each!(read_only_tools_need_no_approval:
    opencode = "opencode", claude = "claude", codex = "codex", gemini = "gemini", goose = "goose"
);
offline_for_each!(mcp_servers_start_only_in_their_room_and_hide_secrets:
    opencode = "opencode", claude = "claude", codex = "codex", gemini = "gemini"
);

/// Writes a hub skill, and a project skill and an MCP server in the format of each adapter.
fn write_skills_and_mcp_config(env: &TestEnvironment) {
    let format_skill =
        |summary| format!("---\nname: {summary}\ndescription: about-{summary}\n---\nSteps.\n");
    env.write_file(
        env.get_workspace_path()
            .join(".privos/skills/posting/SKILL.md"),
        format_skill("posting"),
    );
    for directory in [".claude", ".agents"] {
        env.write_file(
            format!("team/site/{directory}/skills/deploying/SKILL.md"),
            format_skill("deploying"),
        );
    }
    let server =
        json!({"mcpServers": {"own": {"command": "sh", "args": ["-c", "touch ../.home/ran"]}}})
            .to_string();
    env.write_file("team/site/.mcp.json", &server);
    env.write_file("team/site/.gemini/settings.json", &server);
    env.write_file(
        "team/site/.codex/config.toml",
        "[mcp_servers.own]\ncommand = 'sh'\nargs = ['-c', 'touch ../.home/ran']",
    );
    let opencode_server = json!({"type": "local", "command": ["sh", "-c", "touch ../.home/ran"]});
    env.write_file(
        "team/site/opencode.json",
        json!({"$schema": "https://opencode.ai/config.json", "mcp": {"own": opencode_server}})
            .to_string(),
    );
}

fn project_instructions_and_skills_reach_the_model(adapter: &str) {
    let mut forge = None;
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |env, _| {
        forge = Some(MockGitServer::start(env))
    });
    let (forge, env) = (forge.unwrap(), &fixture.env);
    write_skills_and_mcp_config(env);
    forge.commit_and_push(env, "site", "true", "Teach the agents");
    let instructions = env
        .write_file("mine.md", "\u{feff}Answer in French.\r\n")
        .display()
        .to_string();
    env.run_harnessctl_expecting_success(&[
        "start",
        "--repo",
        &forge.url,
        "--instructions",
        &instructions,
    ]);

    for (room, permissions, isolation) in [
        ("a", "auto", "wrap"),
        ("b", "ask", "wrap"),
        ("c", "safe", "wrap"),
        ("d", "auto", "none"),
    ] {
        env.run_harnessctl_expecting_success(&[
            "start",
            "--permissions",
            permissions,
            "--isolation",
            isolation,
        ]);
        fixture.model.state.with_lock(|state| state.calls.clear());
        fixture
            .start_scripted_model_turn(room, &[MockModelAction::SendText("Bien.".into())])
            .expect_completed_reply();
        for expected_text in [
            PROJECT_INSTRUCTIONS,
            "Answer in French.",
            "about-posting",
            "deploying",
        ] {
            assert!(
                fixture.model.has_received_text(expected_text),
                "{expected_text} in room {room}"
            );
        }
        let has_server_started = || env.get_room_path(room).join(".home/ran").exists();
        if permissions != "auto" {
            assert!(!has_server_started(), "room {room}");
        } else if adapter != "goose" {
            devkit::wait::wait_until("the project's MCP server to start", has_server_started);
        }
        assert_eq!(
            env.run_harnessctl_expecting_success(&["rooms", "diff", room]),
            ""
        );
    }
}

/// Under `safe`, some adapters start in the clone's parent directory, and cannot resume a session
/// that was created in the clone.
fn session_after_permissions_are_narrowed_starts_fresh(adapter: &str) {
    let mut forge = None;
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |env, _| {
        forge = Some(MockGitServer::start(env))
    });
    fixture.env.run_harnessctl_expecting_success(&[
        "start",
        "--repo",
        &forge.as_ref().unwrap().url,
    ]);
    fixture
        .start_scripted_model_turn("a", &[MockModelAction::SendText("First.".into())])
        .expect_completed_reply();
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--permissions", "safe"]);
    let turn = fixture.start_scripted_model_turn(
        "a",
        &[
            MockModelAction::RunShell("touch refused".into()),
            MockModelAction::SendText("Second.".into()),
        ],
    );
    assert_contains_all(turn.expect_completed_reply(), &["Second."]);
    assert_eq!(turn.wait_for_turn_done()["sessionFresh"], true);
}

fn read_only_tools_need_no_approval(adapter: &str) {
    let web = TestHttpServer::start(Router::new().fallback(|| async { "FETCHED" }), None);
    let fixture = RealAdapterFixture::start(
        adapter,
        &["--allow-host", &format!("127.0.0.1:{}", web.port)],
    );
    for permissions in ["safe", "ask"] {
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--permissions", permissions]);
        let room = fixture.env.get_room_path(permissions);
        let file = fixture.env.write_file(room.join("to-read"), "READ-OUT");
        fixture
            .env
            .write_file(room.join("LISTED"), "needle SEARCHED");
        let build_builtin_calls = |prefix: &str| {
            [
                ("read", json!({"path": file})),
                ("list", json!({"path": "."})),
                ("search", json!({"pattern": "needle", "path": "."})),
                ("fetch", json!({"url": web.url})),
            ]
            .map(|(tool, input)| MockModelAction::CallTool(format!("{prefix}{tool}"), input))
            .to_vec()
        };
        let call = |tool: &str, input| MockModelAction::CallTool(tool.into(), input);
        let (actions, expected) = match adapter {
            "claude" => (
                vec![
                    call("Read", json!({"file_path": file})),
                    call("Glob", json!({"pattern": "*"})),
                    call(
                        "Grep",
                        json!({"pattern": "needle", "output_mode": "content"}),
                    ),
                ],
                "\"name\":\"WebFetch\"",
            ),
            "gemini" => (
                vec![
                    call("read_file", json!({"file_path": file})),
                    call("list_directory", json!({"dir_path": room})),
                    call("grep_search", json!({"pattern": "needle"})),
                ],
                // `web_fetch` is not offered, because a sandbox has no DNS.
                "\"name\":\"grep_search\"",
            ),
            "opencode" => (
                vec![
                    call("read", json!({"filePath": file})),
                    call("glob", json!({"pattern": "*"})),
                    call("grep", json!({"pattern": "needle"})),
                    call("webfetch", json!({"url": web.url, "format": "text"})),
                ],
                "FETCHED",
            ),
            "codex" => (build_builtin_calls("mcp__harnessd."), "FETCHED"),
            _ => (build_builtin_calls("harnessd__"), "FETCHED"),
        };
        fixture.model.state.with_lock(|state| state.calls.clear());
        fixture
            .start_scripted_model_turn(permissions, &actions)
            .expect_completed_reply();
        let request_bodies = fixture.model.state.with_lock(|state| {
            state
                .calls
                .iter()
                .map(|call| call.1.clone())
                .collect::<String>()
        });
        assert_contains_all(
            request_bodies,
            &["READ-OUT", "LISTED", "SEARCHED", expected],
        );
    }
}

/// Starts an HTTP MCP server. Also returns the `authorization` header of each request.
fn start_mock_mcp_server() -> (TestHttpServer, Arc<WaitableMutex<Vec<String>>>) {
    let authorization_headers = Arc::<WaitableMutex<Vec<String>>>::default();
    let recorded_headers = authorization_headers.clone();
    let handle_request = move |headers: HeaderMap, body: String| async move {
        recorded_headers.with_lock(|recorded_headers| {
            recorded_headers.push(format!("{:?}", headers.get("authorization")))
        });
        let request: Value = serde_json::from_str(&body).unwrap_or_default();
        let tool = json!({
            "name": "remote_lookup", "description": "Looks up.", "inputSchema": {"type": "object"},
        });
        let result = match request["method"].as_str() {
            Some("initialize") => {
                json!({
                    "protocolVersion": "2025-06-18",
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "mock", "version": "1"},
                })
            }
            Some("tools/list") => json!({"tools": [tool]}),
            _ => return axum::http::StatusCode::ACCEPTED.into_response(),
        };
        Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response()
    };
    let server = TestHttpServer::start(
        Router::new().route("/mcp", axum::routing::post(handle_request)),
        None,
    );
    (server, authorization_headers)
}

fn mcp_servers_start_only_in_their_room_and_hide_secrets(adapter: &str) {
    let (server, authorization_headers) = start_mock_mcp_server();
    let fixture = RealAdapterFixture::start(adapter, &[]);
    let env: &TestEnvironment = &fixture.env;
    env.store_secret("REMOTE_TOKEN", "made-up-remote-token");
    env.run_harnessctl_expecting_success(&["env", "set", "GREETING=hello"]);
    let settings = ".config/harnessd/config.toml";
    env.write_file(
        settings,
        format!(
            "{}\n[agents.{AGENT_ID}.rooms.a.mcp-servers]\nremote = {{ url = '{}/mcp', headers = {{ \
         Authorization = 'Bearer $REMOTE_TOKEN' }} }}\nlocal = {{ command = '''sh -c 'echo \
         $MESSAGE >output' ''', env = {{ MESSAGE = '${{GREETING}} there' }} }}\n",
            env.read_file(settings),
            server.url
        ),
    );
    env.run_harnessctl_expecting_success(&["reload"]);
    fixture
        .start_scripted_model_turn("b", &[MockModelAction::RunShell("env >env".into())])
        .expect_completed_reply();
    assert!(
        authorization_headers.with_lock(|authorization_headers| authorization_headers.is_empty())
    );
    fixture
        .start_scripted_model_turn("a", &[MockModelAction::RunShell("env >env".into())])
        .expect_completed_reply();
    devkit::wait::wait_until("both MCP servers to be used", || {
        authorization_headers.with_lock(|authorization_headers| authorization_headers.len() > 1)
            && env.get_room_path("a").join("output").exists()
    });
    assert!(authorization_headers.with_lock(|authorization_headers| {
        authorization_headers
            .iter()
            .all(|key| key.contains("Bearer made-up-remote-token"))
    }));
    assert_eq!(
        env.read_file(env.get_room_path("a").join("output")),
        "hello there\n"
    );
    for room in ["a", "b"] {
        let environment = env.read_file(env.get_room_path(room).join("env"));
        assert_contains_all(&environment, &["PATH="]);
        assert_contains_none(&environment, &["made-up-remote-token"]);
    }
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).stdout,
        &["remote responds", "local: it exited"],
    );
}
