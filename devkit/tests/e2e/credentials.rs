//! Each credential type works at the vendor's hosts, is refreshed after expiry or revocation, and
//! is exposed to neither a room nor a third party.

use devkit::{
    environment::{MODEL_KEY, TestEnvironment},
    machine,
    model::{MockModel, MockModelAction, MockOAuthTokens},
    wait::wait_until,
};
use serde_json::json;

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

offline_for_each!(key_reaches_the_model_but_not_the_room:
    claude_api_key = ("claude", "ANTHROPIC_API_KEY"),
    claude_setup_token = ("claude", "CLAUDE_CODE_OAUTH_TOKEN"),
    claude_login_file = ("claude", ".claude/.credentials.json"),
    codex_api_key = ("codex", "OPENAI_API_KEY"),
    codex_key_file = ("codex", ".codex/auth.json"),
    gemini_api_key = ("gemini", "GEMINI_API_KEY")
);
offline_for_each!(expired_token_is_refreshed_once_for_rooms_and_owner:
    codex = "codex",
    claude = "claude"
);
offline_for_each!(subscription_completes_a_tool_call:
    claude = ("claude", "plus"),
    gemini = ("gemini", "plus"),
    chatgpt_plus = ("codex", "plus"),
    chatgpt_business = ("codex", "business")
);
offline_for_each!(token_rotated_during_a_turn_is_reloaded:
    claude = ("claude", "gateway"),
    codex = ("codex", "gateway"),
    gemini = ("gemini", "gateway"),
    claude_direct = ("claude", "direct")
);
offline_for_each!(revoked_token_is_refreshed_once: claude = "claude", codex = "codex");
offline_for_each!(direct_credentials_load_no_connectors: claude = "claude", codex = "codex");
offline_for_each!(subscription_is_withheld_from_a_model_url:
    claude = "claude",
    codex = "codex",
    gemini = "gemini"
);

/// Replaces the API keys of `rig` with a subscription's login file.
fn install_subscription_credentials(
    env: &mut TestEnvironment,
    model: &MockModel,
    adapter: &str,
    tokens: MockOAuthTokens,
) {
    env.variables.retain(|name, _| !name.ends_with("_API_KEY"));
    let (file, text) = tokens.build_credential_file(adapter);
    env.write_file(file, text);
    model.state.with_lock(|state| state.tokens = Some(tokens));
}

fn start_adapter_with_subscription(adapter: &str, flags: &[&str]) -> RealAdapterFixture {
    RealAdapterFixture::start_with_vendor_hosts(adapter, flags, |env, model| {
        install_subscription_credentials(env, model, adapter, MockOAuthTokens::default())
    })
}

fn get_mock_oauth_tokens(fixture: &RealAdapterFixture) -> MockOAuthTokens {
    fixture
        .model
        .state
        .with_lock(|state| state.tokens.clone().unwrap())
}

/// Revokes the access token at the mock vendor, and returns the replacement tokens.
fn rotate_access_token(fixture: &RealAdapterFixture) -> MockOAuthTokens {
    fixture
        .model
        .state
        .with_lock(|state| state.tokens.as_mut().unwrap().rotate_access_token());
    get_mock_oauth_tokens(fixture)
}

fn format_recorded_model_requests(fixture: &RealAdapterFixture) -> String {
    fixture
        .model
        .state
        .with_lock(|state| format!("{:#?}", state.requests))
}

fn subscription_completes_a_tool_call((adapter, plan_type): (&str, &'static str)) {
    let fixture = RealAdapterFixture::start_with_vendor_hosts(adapter, &[], |env, model| {
        let mut tokens = MockOAuthTokens {
            plan_type,
            ..MockOAuthTokens::default()
        };
        tokens.rotate_access_token();
        install_subscription_credentials(env, model, adapter, tokens);
        if adapter == "codex" {
            env.run_host_shell("mv .codex moved");
            env.set_env("CODEX_HOME", env.home.join("moved"));
        }
    });
    assert_contains_all(
        fixture.env.run_harnessctl(&["doctor"]).stdout,
        &["ok   login", "ok   session"],
    );
    let turn = fixture.start_scripted_model_turn(
        "a",
        &[
            MockModelAction::RunShell("env >seen".into()),
            MockModelAction::SendText("In.".into()),
        ],
    );
    assert_eq!(turn.expect_completed_reply(), "In.");
    assert_contains_all(
        fixture
            .env
            .read_file(fixture.env.get_room_path("a").join("seen")),
        &["PRIVOS_ROOM_ID=a"],
    );
    let tokens = get_mock_oauth_tokens(&fixture);
    for token in [&tokens.access_token, &tokens.refresh_token] {
        assert_contains_none(
            fixture.env.find_files_containing(token).concat(),
            &["privos-harness"],
        );
    }
    // The adapters request the owner's profile on their own, and ignore a 401 from that route.
    let mut requests = fixture
        .model
        .state
        .with_lock(|state| state.requests.clone());
    requests.retain(|request| !request.is_authorized);
    requests.retain(|request| !request.target.contains("/oauth"));
    assert!(requests.is_empty(), "{requests:#?}");
    assert_contains_none(
        fixture
            .env
            .run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["/.model"],
    );
    for tool in ["image_gen", r"\nRemoteTrigger", r#""name":"web_fetch""#] {
        assert!(!fixture.model.has_received_text(tool), "{tool} was offered");
    }
}

fn token_rotated_during_a_turn_is_reloaded((adapter, credentials): (&str, &str)) {
    let fixture = start_adapter_with_subscription(adapter, &["--credentials", credentials]);
    let command = "touch started; until [ -e resume ]; do sleep 0.05; done";
    let turn = fixture.start_scripted_model_turn(
        "a",
        &[
            MockModelAction::RunShell(command.into()),
            MockModelAction::SendText("Finished.".into()),
        ],
    );
    wait_until("the command to start", || {
        fixture.env.get_room_path("a").join("started").exists()
    });
    let (file, text) = rotate_access_token(&fixture).build_credential_file(adapter);
    fixture.env.write_file(file, text);
    fixture
        .env
        .write_file(fixture.env.get_room_path("a").join("resume"), "");
    assert_eq!(turn.expect_completed_reply(), "Finished.");
    assert_eq!(get_mock_oauth_tokens(&fixture).refresh_count, 0);
}

fn revoked_token_is_refreshed_once(adapter: &str) {
    let fixture = start_adapter_with_subscription(adapter, &[]);
    let assert_rooms_reply = || {
        let turns = ["a", "b"].map(|room| {
            fixture.start_scripted_model_turn(room, &[MockModelAction::SendText("Here.".into())])
        });
        assert_eq!(
            turns.map(|turn| turn.expect_completed_reply()),
            ["Here."; 2]
        );
    };
    assert_rooms_reply();
    rotate_access_token(&fixture);
    assert_rooms_reply();
    // The service now rejects the refreshed token too.
    rotate_access_token(&fixture);
    assert_contains_all(
        fixture
            .start_scripted_model_turn("a", &[])
            .expect_turn_failure(),
        &["rejected"],
    );
    let tokens = get_mock_oauth_tokens(&fixture);
    assert_eq!((tokens.refresh_count, tokens.reuse_count), (1, 0));
}

fn direct_credentials_load_no_connectors(adapter: &str) {
    let fixture = start_adapter_with_subscription(adapter, &["--credentials", "direct"]);
    assert_eq!(
        fixture
            .start_scripted_model_turn("a", &[MockModelAction::SendText("Direct.".into())])
            .expect_completed_reply(),
        "Direct."
    );
    assert!(
        fixture
            .model
            .state
            .with_lock(|state| !state.requests.is_empty())
    );
    assert_contains_none(
        format_recorded_model_requests(&fixture),
        &["/v1/mcp_servers", "/ps/mcp"],
    );
}

#[test]
fn codex_project_configuration_cannot_enable_apps() {
    devkit::machine::run_test_in_offline_namespace(|| {
        let fixture = start_adapter_with_subscription("codex", &["--credentials", "direct"]);
        for (room, configuration) in [
            ("feature", "[features]\napps = true\nplugins = true"),
            ("alias", "[features]\nconnectors = true"),
            (
                "profile",
                "profile = 'p'\n[profiles.p.features]\napps = true",
            ),
        ] {
            let path = fixture.env.get_room_path(room).join(".codex/config.toml");
            fixture.env.write_file(
                path,
                format!("developer_instructions = 'FROM-{room}'\n{configuration}"),
            );
            let turn = fixture
                .start_scripted_model_turn(room, &[MockModelAction::SendText("Direct.".into())]);
            assert_eq!(turn.expect_completed_reply(), "Direct.");
            assert!(fixture.model.has_received_text(&format!("FROM-{room}")));
            assert_contains_none(format_recorded_model_requests(&fixture), &["/ps/mcp"]);
        }
    });
}

fn subscription_is_withheld_from_a_model_url(adapter: &str) {
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |env, model| {
        install_subscription_credentials(env, model, adapter, MockOAuthTokens::default())
    });
    let token = get_mock_oauth_tokens(&fixture).access_token;
    for credentials in ["gateway", "direct"] {
        fixture.env.run_harnessctl_expecting_success(&[
            "start",
            "--model",
            "tiny",
            "--credentials",
            credentials,
        ]);
        assert_eq!(
            fixture
                .start_scripted_model_turn(
                    credentials,
                    &[MockModelAction::SendText("Local.".into())]
                )
                .expect_completed_reply(),
            "Local."
        );
    }
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--unset", "model"]);
    assert_contains_all(
        fixture
            .start_scripted_model_turn("a", &[])
            .expect_turn_failure(),
        &["only to its vendor's host", "--unset model-url"],
    );
    assert!(!fixture.model.has_received_text(&token));
    assert_contains_none(
        fixture.env.find_files_containing(&token).concat(),
        &["privos-harness"],
    );
}

#[test]
fn subscription_variable_is_withheld_from_a_base_url_variable() {
    for (name, token) in [
        ("CLAUDE_CODE_OAUTH_TOKEN", "made-up-subscription"),
        ("ANTHROPIC_AUTH_TOKEN", "sk-ant-oat01-made-up"),
    ] {
        let (mut env, model) = (TestEnvironment::default(), MockModel::start());
        env.set_env(name, token);
        env.set_env("ANTHROPIC_BASE_URL", &model.server.url);
        let hub = env.start_daemon_and_pair_hub(&[]);
        assert_contains_all(
            hub.start_scripted_turn("a", &[]).expect_turn_failure(),
            &["only to its vendor's host"],
        );
        assert_eq!(model.server.connection_count(), 0);
    }
}

#[test]
fn wrong_api_key_fails_the_turn() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start_with_vendor_hosts("claude", &[], |env, _| {
            env.set_env("ANTHROPIC_API_KEY", "made-up-wrong-key")
        });
        assert_contains_all(
            fixture
                .start_scripted_model_turn("a", &[])
                .expect_turn_failure(),
            &["rejected"],
        );
        assert_eq!(fixture.model.count_model_calls(), 0);
    });
}

fn key_reaches_the_model_but_not_the_room((adapter, source): (&str, &str)) {
    let fixture = RealAdapterFixture::start_with_vendor_hosts(adapter, &[], |env, _| {
        env.variables.retain(|name, _| !name.ends_with("_API_KEY"));
        let oauth = json!({
            "accessToken": MODEL_KEY,
            "refreshToken": "made-up-refresh",
            "expiresAt": 4_000_000_000_000_u64,
            "scopes": ["user:inference"],
        });
        match source {
            ".claude/.credentials.json" => {
                drop(env.write_file(source, json!({"claudeAiOauth": oauth}).to_string()))
            }
            ".codex/auth.json" => drop(env.write_file(
                source,
                json!({"auth_mode": "apikey", "OPENAI_API_KEY": MODEL_KEY}).to_string(),
            )),
            variable => env.set_env(variable, MODEL_KEY),
        }
    });
    fixture
        .start_scripted_model_turn(
            "a",
            &[MockModelAction::RunShell(
                "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline >seen 2>&1; env >>seen".into(),
            )],
        )
        .expect_completed_reply();
    assert_contains_all(
        fixture
            .env
            .read_file(fixture.env.get_room_path("a").join("seen")),
        &["PRIVOS_ROOM_ID=a"],
    );
    assert!(fixture.model.count_model_calls() > 0);
    assert!(fixture.model.state.with_lock(|state| {
        state
            .calls
            .iter()
            .all(|(headers, _)| format!("{headers:?}").contains(MODEL_KEY))
    }));
    for secret in [MODEL_KEY, "made-up-refresh"] {
        assert_contains_none(
            fixture.env.find_files_containing(secret).concat(),
            &["privos-harness", "harnessd", "daemon.log"],
        );
    }
}

fn expired_token_is_refreshed_once_for_rooms_and_owner(adapter: &str) {
    let fixture = start_adapter_with_subscription(adapter, &[]);
    let assert_all_rooms_reply = || {
        let turns = [1, 2, 3, 4, 5, 6, 7, 8].map(|room| {
            fixture.start_scripted_model_turn(
                &format!("r{room}"),
                &[MockModelAction::SendText("Here.".into())],
            )
        });
        assert!(
            turns
                .iter()
                .all(|turn| turn.expect_completed_reply() == "Here.")
        );
    };
    assert_all_rooms_reply();
    let (file, expired) = fixture.model.state.with_lock(|state| {
        let tokens = state.tokens.as_mut().unwrap();
        tokens.expire_access_token();
        tokens.build_credential_file(adapter)
    });
    fixture.env.write_file(file, expired);
    assert_all_rooms_reply();

    let tokens = get_mock_oauth_tokens(&fixture);
    assert_eq!((tokens.refresh_count, tokens.reuse_count), (1, 0));
    assert_eq!(
        fixture.env.find_files_containing(&tokens.refresh_token),
        [file]
    );
    let owner_command = match adapter {
        "codex" => "codex exec --skip-git-repo-check --disable plugins --disable apps hi",
        _ => "claude-agent-acp --cli -p hi",
    };
    assert_contains_all(
        fixture.env.run_host_shell(owner_command),
        &["Hello from the mock model."],
    );
}
