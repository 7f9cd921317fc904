//! The model URL of the real adapters, and the requests that the gateway forwards to the model.

use devkit::{environment::TestEnvironment, hub::MockHub, machine, model::MockModelAction};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
    token_usage::start_daemon_with_mock_model,
};

offline_for_each!(local_model_needs_no_key:
    claude = "claude", codex = "codex", goose = "goose", opencode = "opencode"
);
offline_for_each!(model_url_query_reaches_the_service:
    claude = ("claude", "gateway"), codex_direct = ("codex", "direct")
);
offline_for_each!(web_search_is_offered_only_with_web_access:
    claude = ("claude", "WebSearch"), codex = ("codex", r#""type":"web_search""#),
    gemini = ("gemini", r#""name":"google_web_search""#)
);
offline_for_each!(image_attachment_passes_the_allow_list:
    claude = "claude", codex = "codex", gemini = "gemini", goose = "goose"
);

fn model_url_query_reaches_the_service((adapter, credentials): (&str, &str)) {
    let fixture = RealAdapterFixture::start(adapter, &["--credentials", credentials]);
    let url = format!("{}/v1?api-version=2027-01", fixture.model.server.url);
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--model-url", &url]);
    assert_eq!(
        fixture
            .start_scripted_model_turn("a", &[MockModelAction::SendText("Queried.".into())])
            .expect_completed_reply(),
        "Queried."
    );
    for request in fixture
        .model
        .state
        .with_lock(|state| state.requests.clone())
    {
        assert_contains_all(request.target, &["?api-version=2027-01"]);
    }
}

fn web_search_is_offered_only_with_web_access((adapter, tool): (&str, &str)) {
    let fixture = RealAdapterFixture::start(adapter, &[]);
    for (network, is_offered) in [("listed", false), ("public", true)] {
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--network", network]);
        let turn = fixture.start_scripted_model_turn(
            network,
            &[
                MockModelAction::RunShell("true".into()),
                MockModelAction::SendText("Done.".into()),
            ],
        );
        assert_eq!(turn.expect_completed_reply(), "Done.");
        assert_eq!(
            fixture.model.has_received_text(tool),
            is_offered,
            "--network {network}"
        );
    }
}

fn image_attachment_passes_the_allow_list(adapter: &str) {
    const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9\
                       awAAAABJRU5ErkJggg==";
    let fixture = RealAdapterFixture::start(adapter, &["--network", "listed"]);
    let prompt = fixture
        .model
        .register_model_script(&[MockModelAction::SendText("Seen.".into())]);
    let fields = json!({"attachments": [{"name": "a.png", "mimeType": "image/png", "data": PNG}]});
    assert_eq!(
        fixture
            .hub
            .start_turn("a", &prompt, fields)
            .expect_completed_reply(),
        "Seen."
    );
    assert!(fixture.model.has_received_text("iVBORw0KGgo"));
}

/// Posts `body` from `room` to the model API. `filter` is a shell command that encodes the body,
/// and `encoding` is the `content-encoding` header. Returns the response body and status.
fn post_model_request(
    env: &TestEnvironment,
    hub: &MockHub,
    room: &str,
    (filter, encoding): (&str, &str),
    body: &Value,
) -> String {
    env.write_file(env.get_room_path(room).join("body.json"), body.to_string());
    let command = format!(
        "{filter} <body.json | curl -sw ' status=%{{http_code}}' --data-binary @- -H \
         'content-encoding: {encoding}' -H \"x-api-key: $ANTHROPIC_API_KEY\" \
         $ANTHROPIC_BASE_URL/v1/messages"
    );
    hub.run_shell_in_room(room, command)
}

/// Pairs of an encoding command and a `content-encoding` value.
const SUPPORTED_ENCODINGS: [(&str, &str); 2] = [("cat", "identity"), ("gzip", "gzip")];

fn build_web_fetch_model_request() -> Value {
    json!({"system": "x".repeat(100_000), "tools": [{"type": "web_fetch_20260318"}]})
}

#[test]
fn model_request_with_field_outside_allow_list_is_refused() {
    let (env, hub, model) = start_daemon_with_mock_model(&[]);
    let body = json!({"messages": [], "container": "container_of_the_owner"});
    for encoding in SUPPORTED_ENCODINGS {
        assert_contains_all(
            post_model_request(&env, &hub, "public", encoding, &body),
            &["`body.container`", "status=400"],
        );
    }
    assert_eq!(model.count_model_calls(), 0);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history"]),
        &["`body.container`"],
    );
}

#[test]
fn model_request_with_web_tool_is_forwarded_only_with_web_access() {
    let (env, hub, model) = start_daemon_with_mock_model(&[]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "listed", "--network", "listed"]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "denied", "--permissions", "deny"]);
    let body = build_web_fetch_model_request();
    for encoding in SUPPORTED_ENCODINGS {
        for room in ["listed", "denied"] {
            assert_contains_all(
                post_model_request(&env, &hub, room, encoding, &body),
                &["`body.tools[0]`", "status=400"],
            );
        }
    }
    assert_eq!(model.count_model_calls(), 0);
    assert_contains_all(
        post_model_request(&env, &hub, "public", ("gzip", "gzip"), &body),
        &["status=200"],
    );
    assert!(model.has_received_text("web_fetch_20260318"));
}

#[test]
fn gateway_refusal_names_the_remedy_and_keeps_the_session() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start("claude", &[]);
        let start_turn = || fixture.hub.start_turn("a", "Hello", json!({}));
        start_turn().expect_completed_reply();
        fixture
            .env
            .store_secret("CLAUDE_CODE_EXTRA_BODY", r#"{"tenant":{"tier":"low"}}"#);
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--model", "other"]);
        for _ in 0..3 {
            let error = start_turn().expect_turn_failure();
            assert_contains_all(&error, &["harnessd did not", "--allow-model-field tenant"]);
            assert_contains_none(&error, &["authenticate", "new session"]);
        }
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--allow-model-field", "tenant"]);
        let turn = start_turn();
        turn.expect_completed_reply();
        assert_eq!(turn.wait_for_turn_done()["sessionFresh"], false);
        assert!(fixture.model.has_received_text("tenant"));
    });
}

#[test]
fn model_request_with_unsupported_encoding_is_refused() {
    let (env, hub, model) = start_daemon_with_mock_model(&[]);
    let body = build_web_fetch_model_request();
    assert_contains_all(
        post_model_request(&env, &hub, "public", ("cat", "br"), &body),
        &["status=415"],
    );
    assert_eq!(model.count_model_calls(), 0);
}

#[test]
fn model_request_over_size_limit_is_refused() {
    let (env, hub, model) = start_daemon_with_mock_model(&[]);
    let oversized = ("head -c 70000000 /dev/zero", "identity");
    assert_contains_all(
        post_model_request(&env, &hub, "public", oversized, &json!({})),
        &["64 MiB", "status=413"],
    );
    assert_eq!(model.count_model_calls(), 0);
}

fn local_model_needs_no_key(adapter: &str) {
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |env, _| {
        env.variables.retain(|name, _| !name.ends_with("_API_KEY"))
    });
    for (room, path) in [("a", ""), ("b", "/v1/")] {
        let url = format!("{}{path}", fixture.model.server.url);
        assert_contains_none(
            fixture.env.run_harnessctl_expecting_success(&[
                "start",
                "--model-url",
                &url,
                "--model",
                "tiny",
            ]),
            &[" login"],
        );
        assert_eq!(
            fixture
                .start_scripted_model_turn(
                    room,
                    &[
                        MockModelAction::RunShell("sleep 1".into()),
                        MockModelAction::SendText("Local.".into())
                    ]
                )
                .expect_completed_reply(),
            "Local."
        );
    }
    fixture.model.state.with_lock(|state| {
        assert!(!state.paths.is_empty() && !state.calls.is_empty());
        for (path, (_, body)) in state.paths.iter().zip(&state.calls) {
            assert!(
                path.starts_with("/v1/") && !path.starts_with("/v1/v1"),
                "{path}"
            );
            let body: serde_json::Value = serde_json::from_str(body).unwrap();
            assert_eq!(body["model"], "tiny");
            assert!(adapter != "codex" || body["reasoning"]["effort"] == "none");
        }
    });
    assert_contains_all(
        fixture.env.run_harnessctl(&["doctor"]).stdout,
        &["ok   login", "ok   session"],
    );
}

#[test]
fn claude_with_console_login_fetches_page_and_has_read_only_cache() {
    machine::run_test_in_offline_namespace(|| {
        let ca = devkit::server::TestCa::default();
        let web = devkit::server::TestHttpServer::start(
            axum::Router::new().fallback(|| async { "FETCHED" }),
            Some(&ca),
        );
        let proxy =
            devkit::server::TestHttpServer::start_http_connect_proxy(web.port, Default::default());
        let fixture = RealAdapterFixture::start_with_setup(
            "claude",
            &["--network", "listed", "--allow-host", "web.test"],
            |env, _| {
                env.variables.remove("ANTHROPIC_API_KEY");
                env.write_file(
                    ".claude.json",
                    json!({"primaryApiKey": "the-console-key", "projects": {}}).to_string(),
                );
                env.trust_ca(&ca);
                env.set_env("HTTPS_PROXY", &proxy.url);
            },
        );
        assert_contains_all(
            fixture.env.run_harnessctl(&["doctor"]).stdout,
            &["Console login", "ok   session"],
        );
        assert_eq!(fixture.model.count_model_calls(), 0);
        let fetch = MockModelAction::CallTool(
            "WebFetch".into(),
            json!({"url": "https://web.test/", "prompt": "Quote it."}),
        );
        let probe_cache = MockModelAction::RunShell(
            "find $NODE_COMPILE_CACHE -type f | wc -l >cached; \
             touch $NODE_COMPILE_CACHE/planted; env >env"
                .into(),
        );
        fixture
            .start_scripted_model_turn("a", &[fetch, probe_cache])
            .expect_completed_reply();
        assert!(
            fixture.model.has_received_text("FETCHED")
                && fixture.model.has_received_text("the-console-key")
        );
        let environment = fixture
            .env
            .read_file(fixture.env.get_room_path("a").join("env"));
        // Only the adapter runs on Node.
        let uses_adapter = std::env::var_os(machine::ADAPTER_RUN_VARIABLE).is_some();
        assert_eq!(environment.contains("NODE_COMPILE_CACHE="), uses_adapter);
        if uses_adapter {
            assert_compile_cache_is_read_only(&fixture.env);
        }
        assert_contains_none(&environment, &["the-console-key"]);
    });
}

/// Asserts that room `a` counted over 10 files in the compile cache, and could not add a file.
fn assert_compile_cache_is_read_only(env: &TestEnvironment) {
    let file_count = env.read_file(env.get_room_path("a").join("cached"));
    assert!(file_count.trim().parse::<u32>().unwrap() > 10);
    let cache_directory = env.get_workspace_path().join(".compiled");
    assert!(cache_directory.is_dir());
    assert!(!cache_directory.join("planted").exists());
}
