//! What the owner does over time: conditions, changes of settings, history filters and bug reports.

mod manual;

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering},
};

use axum::{Json, Router, http::StatusCode};
use devkit::{
    environment::{Signal, TestEnvironment},
    forge::MockGitServer,
    hub::{AGENT_ROOM, MockHub},
    machine,
    model::MockModelAction,
    script::{AgentScriptStep::*, build_text_step, encode_script_as_prompt},
    server::TestHttpServer,
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture,
    assert_contains_all, assert_contains_none,
    token_usage::{MODEL_CALL_COMMAND, start_daemon_with_model_router},
};

fn list_condition_kinds(env: &TestEnvironment) -> Vec<String> {
    let status = env.run_harnessctl_json(&["status", "--agent", "quill"]);
    let conditions = status["agents"][0]["conditions"].as_array().unwrap().iter();
    conditions
        .map(|condition| condition["kind"].as_str().unwrap().into())
        .collect()
}

fn count_posts(hub: &MockHub, text: &str) -> usize {
    let is_match = |post: &&Value| post["roomId"] == AGENT_ROOM && post.to_string().contains(text);
    hub.state
        .with_lock(|state| state.posts.iter().filter(is_match).count())
}

/// Asserts the number of posts with `text`. Posts are delivered in order, so this function raises
/// another condition, and waits for that post first.
#[track_caller]
fn assert_final_post_count(env: &TestEnvironment, hub: &MockHub, text: &str, expected: usize) {
    env.run_harnessctl_expecting_success(&["start", "--command", "last-adapter"]);
    wait_until("the last post", || count_posts(hub, "last-adapter") == 1);
    assert_eq!(count_posts(hub, text), expected);
}

/// Serves a model that responds with the status in the returned value.
fn start_with_model_status(
    status: u16,
) -> (TestEnvironment, MockHub, Arc<AtomicU16>, TestHttpServer) {
    let status = Arc::new(AtomicU16::new(status));
    let shared_status = status.clone();
    let respond = move || {
        let status = StatusCode::from_u16(shared_status.load(Ordering::SeqCst)).unwrap();
        async move {
            (
                status,
                Json(json!({"usage": {"input_tokens": 50, "output_tokens": 50}})),
            )
        }
    };
    let (env, hub, server) = start_daemon_with_model_router(Router::new().fallback(respond), &[]);
    (env, hub, status, server)
}

fn call_model(hub: &MockHub, room: &str) {
    let turn = hub.start_scripted_turn(room, &[RunShell(MODEL_CALL_COMMAND.into())]);
    turn.wait_for_turn_done();
}

#[test]
fn rejected_key_is_posted_once_across_restarts_and_again_after_a_success() {
    let (mut env, hub, status, _server) = start_with_model_status(401);
    call_model(&hub, "a");
    wait_until("the post", || {
        count_posts(&hub, "rejected the owner's key") == 1
    });
    env.restart_daemon(Signal::TERM, &hub);
    assert_eq!(list_condition_kinds(&env), ["model-credential"]);
    call_model(&hub, "b");
    let output = env.run_harnessctl(&["status", "--check"]);
    assert_contains_all(&output.stdout, &["Action required: "]);
    output.assert_exit_code(3);
    status.store(200, Ordering::SeqCst);
    call_model(&hub, "a");
    env.run_harnessctl_expecting_success(&["status", "--check"]);
    status.store(401, Ordering::SeqCst);
    call_model(&hub, "a");
    assert_final_post_count(&env, &hub, "rejected the owner's key", 2);
}

#[test]
fn model_condition_is_cleared_by_a_new_key_but_not_by_a_room_with_another_key() {
    let (env, hub, status, _server) = start_with_model_status(402);
    call_model(&hub, "a");
    status.store(200, Ordering::SeqCst);
    env.run_host_shell("echo other-made-up-key | harnessctl env set ANTHROPIC_API_KEY --room b");
    call_model(&hub, "b");
    env.run_harnessctl_expecting_success(&["start", "--max-rooms", "3"]);
    assert_eq!(list_condition_kinds(&env), ["model-quota"]);
    env.store_secret("ANTHROPIC_API_KEY", "new-made-up-key");
    assert_eq!(list_condition_kinds(&env), [""; 0]);
}

#[test]
fn model_outage_raises_no_condition() {
    let (env, hub, _, _server) = start_with_model_status(503);
    call_model(&hub, "a");
    env.run_harnessctl_expecting_success(&["status", "--check"]);
}

#[test]
fn exhausted_token_limit_is_posted_once_and_cleared_by_a_higher_limit() {
    let (env, hub, _, _server) = start_with_model_status(200);
    env.run_harnessctl_expecting_success(&["start", "--daily-tokens", "10"]);
    for room in ["a", "a", "b"] {
        call_model(&hub, room);
    }
    assert_eq!(list_condition_kinds(&env), ["token-limit"]);
    env.run_harnessctl_expecting_success(&["start", "--daily-tokens", "1000"]);
    assert_eq!(list_condition_kinds(&env), [""; 0]);
    assert_final_post_count(&env, &hub, "daily limit of 10 tokens", 1);
}

#[test]
fn missing_adapter_fails_the_check_until_installed() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--command", "my-adapter"]);
    hub.start_scripted_turn("a", &[]).expect_turn_failure();
    env.run_harnessctl(&["status", "--check"])
        .assert_exit_code(3);
    env.write_file(".local/bin/my-adapter", "#!/bin/sh\n");
    env.run_harnessctl_expecting_success(&["status", "--check"]);
    assert_final_post_count(&env, &hub, "my-adapter", 1);
}

#[test]
fn deleted_instructions_file_is_posted_once_and_cleared_by_a_start() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.write_file("rules.md", "RULES");
    let file = env.home.join("rules.md").display().to_string();
    env.run_harnessctl_expecting_success(&["start", "--instructions", &file]);
    env.run_host_shell("rm rules.md");
    for room in ["a", "b", AGENT_ROOM] {
        hub.start_scripted_turn(room, &[]).expect_turn_failure();
    }
    assert_eq!(list_condition_kinds(&env), ["room-start"]);
    env.write_file("rules.md", "RULES");
    hub.run_shell_in_room("b", "echo started");
    assert_eq!(list_condition_kinds(&env), [""; 0]);
    assert_final_post_count(&env, &hub, "rules.md", 1);
}

#[test]
fn status_shows_the_latest_cause_of_a_failed_start() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.run_host_shell("mkdir data; echo RULES >rules.md");
    env.run_host_shell("harnessctl start --instructions ~/rules.md --mount ~/data");
    for (command, expected) in [
        ("rm rules.md", "The --instructions file"),
        ("echo RULES >rules.md; rmdir data", "The mount"),
    ] {
        env.run_host_shell(command);
        hub.start_scripted_turn("a", &[]).expect_turn_failure();
        let status = env.run_harnessctl_json(&["status", "--agent", "quill"]);
        assert_contains_all(status["agents"][0]["conditions"].to_string(), &[expected]);
    }
    env.run_host_shell("mkdir data");
    assert_final_post_count(&env, &hub, "cannot start", 1);
}

#[test]
fn dropped_git_connection_raises_no_condition() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/site.git", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::io::Read::read(&mut stream, &mut [0; 4096]).ok();
        }
    });
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--repo", &url]);
    hub.start_scripted_turn("a", &[]).expect_turn_failure();
    assert_eq!(list_condition_kinds(&env), [""; 0]);
}

#[test]
fn codex_with_no_login_raises_a_condition() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        let _model = env.set_up_real_adapter("codex");
        env.variables.remove("OPENAI_API_KEY");
        let hub = env.start_daemon_and_pair_hub(&["--adapter", "codex", "--command", "codex-acp"]);
        hub.start_turn("a", "Hello", json!({}))
            .expect_turn_failure();
        assert_eq!(list_condition_kinds(&env), ["model-credential"]);
    });
}

#[test]
fn expired_git_password_is_a_condition_and_fails_doctor() {
    let mut env = TestEnvironment::default();
    let forge = MockGitServer::start(&env);
    let hub = env.start_daemon_and_pair_hub(&["--repo", &forge.url]);
    let fetch = || hub.run_shell_in_room("a", "git fetch -q; echo exit=$?");
    assert_contains_all(fetch(), &["exit=0"]);
    let credentials = env.read_file(".git-credentials");
    env.write_file(
        ".git-credentials",
        credentials.replace("made-up", "expired"),
    );
    assert_contains_none(fetch() + &fetch(), &["exit=0"]);
    assert_eq!(list_condition_kinds(&env), ["git-fetch"]);
    let run_doctor = || env.run_harnessctl(&["doctor"]).stdout;
    assert_contains_all(run_doctor(), &["fail repo", "the minimum is 2.32"]);
    env.write_file(".git-credentials", credentials);
    assert_contains_all(run_doctor(), &["ok   repo"]);
    assert_eq!(list_condition_kinds(&env), [""; 0]);
    assert_final_post_count(&env, &hub, "cannot fetch the repository site", 1);
}

#[test]
fn history_marks_only_a_push_that_drops_commits_as_forced() {
    let mut env = TestEnvironment::default();
    let forge = MockGitServer::start(&env);
    let hub = env.start_daemon_and_pair_hub(&["--repo", &forge.url, "--push"]);
    let script = "for flag in --no-edit --no-edit --amend; do \
                  git commit -q --allow-empty $flag -m \"m$flag\" && git push -qf; done";
    let output = hub.run_shell_in_room("a", script);
    let history = env.run_harnessctl_json(&["history"]);
    let pushes = history["pushes"].as_array().unwrap().iter();
    let is_forced = pushes.map(|push| push["detail"].to_string().contains("(forced)"));
    assert_eq!(Vec::from_iter(is_forced), [true, false, false], "{output}");
}

#[test]
fn start_lists_each_changed_setting_without_passwords() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&["--max-rooms", "3"]);
    let start =
        |flags: &[&str]| env.run_harnessctl_expecting_success(&[&["start"], flags].concat());
    assert_contains_all(start(&["--max-rooms", "3"]), &["No setting changed."]);
    let output = start(&["--unset", "max-rooms", "--policy", "agent-propose"]);
    assert_contains_all(
        output,
        &[
            "Changed max-rooms from 3 to the default",
            r#"Changed policy from "agent-apply" to "agent-propose""#,
        ],
    );
    let output =
        start(&["--repo", "http://ann:PASSWORD@127.0.0.1:1/a"]) + &start(&["--unset", "repo"]);
    assert_contains_all(&output, &["Changed repo"]);
    assert_contains_none(output, &["PASSWORD"]);
}

#[test]
fn start_keeps_the_stored_path_unless_the_new_path_works_and_adds_a_directory() {
    let mut env = TestEnvironment::default();
    env.run_host_shell("mkdir node tools other; cp $(command -v scripted-agent) node/my-agent");
    let (base_path, home) = (
        env.variables["PATH"].clone(),
        env.home.display().to_string(),
    );
    let build_path = |names: &[&str]| {
        let directories = names.iter().map(|name| format!("{home}/{name}:"));
        directories.collect::<String>() + &base_path
    };
    env.set_env("PATH", build_path(&["node", "tools"]));
    let hub = env.start_daemon_and_pair_hub(&["--command", "my-agent"]);
    for (names, flags, is_stored) in [
        (&[][..], &[][..], false),
        (&["node"], &[], false),
        (&["other"], &[], false),
        (&["node", "other"], &[], true),
        (&["node"], &["--unset", "path"], true),
    ] {
        env.set_env("PATH", build_path(names));
        let output = env.run_harnessctl_expecting_success(&[&["start"], flags].concat());
        assert_eq!(
            output.contains("stored PATH is kept"),
            !is_stored,
            "{names:?}"
        );
        let settings = env.read_file(".config/harnessd/config.toml");
        assert_eq!(
            settings.contains(&format!("\"{}\"", build_path(names))),
            is_stored
        );
        hub.start_scripted_turn("a", &[]).expect_completed_reply();
    }
}

#[test]
fn history_filters_select_turns_before_the_limit() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let tool_call = json!({"sessionUpdate": "tool_call", "toolCallId": "1", "title": "make 100%"});
    for (username, prompt, step) in [
        ("ann", "Où est le CAFÉ?", build_text_step("Upstairs")),
        ("bob", "second", SendUpdate(tool_call)),
        ("bob", "third", Crash),
    ] {
        let sender = json!({"_id": format!("id-{username}"), "username": username});
        let fields = json!({"displayPrompt": prompt, "sender": sender});
        hub.start_turn("a", &encode_script_as_prompt(&[step]), fields)
            .wait_for_turn_done();
    }
    let first = "Où est le CAFÉ?";
    for (flags, expected) in [
        (&["--sender", "@Ann", "--limit", "1"][..], &[first][..]),
        (
            &["--sender", "id-bob", "--status", "completed"],
            &["second"],
        ),
        (&["--sender", "@id-bob"], &[]),
        (&["--status", "failed"], &["third"]),
        (&["--search", "cafe\u{301}", "--limit", "1"], &[first]),
        (&["--search", "upstairs"], &[first]),
        (&["--search", "%"], &["second"]),
        (&["--since", "1h"], &["third", "second", first]),
        (&["--since", "2999-01-01"], &[]),
    ] {
        let reply = env.run_harnessctl_json(&[&["history"], flags].concat());
        let turns = reply["turns"].as_array().unwrap().iter();
        assert_eq!(
            Vec::from_iter(turns.map(|turn| turn["asked"].as_str().unwrap())),
            expected,
            "{flags:?}"
        );
    }
    env.run_harnessctl(&["history", "--since", "soon"])
        .assert_exit_code(2);
}

#[test]
fn history_of_codex_names_edited_files_and_failed_commands() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start("codex", &[]);
        let patch =
            "apply_patch <<'END'\n*** Begin Patch\n*** Add File: notes.txt\n+a\n*** End Patch\nEND";
        let actions = [
            MockModelAction::RunShell(patch.into()),
            MockModelAction::RunShell("sh -c 'exit 3'".into()),
            MockModelAction::SendText("Done.".into()),
        ];
        let turn = fixture.start_scripted_model_turn("a", &actions);
        turn.expect_completed_reply();
        let detail = fixture
            .env
            .run_harnessctl_json(&["history", "show", &turn.id]);
        let has_event = |prefix: &str, text: &str| {
            let mut details = detail["events"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|event| event["detail"].as_str());
            details.any(|detail| detail.starts_with(prefix) && detail.contains(text))
        };
        assert!(
            has_event("edit: ", "notes.txt") && has_event("failed: ", "exit 3"),
            "{detail}"
        );
    });
}

#[test]
fn subscription_login_of_a_shared_agent_gets_a_terms_warning() {
    let mut env = TestEnvironment::default();
    env.set_env("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat-made-up");
    env.start_daemon();
    let hub = MockHub::start("quill", None);
    assert_contains_none(env.pair_agent(&hub, &[]), &["legal-and-compliance"]);
    hub.rotate_pairing_token();
    hub.state
        .with_lock(|state| state.respond_to = Some("agent-room-members"));
    assert_contains_all(
        env.pair_agent(&hub, &[]),
        &["teammate", "legal-and-compliance"],
    );
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).stdout,
        &["warn terms", "ANTHROPIC_API_KEY"],
    );
    env.store_secret("ANTHROPIC_API_KEY", "made-up-api-key");
    assert_contains_none(
        env.run_harnessctl_expecting_success(&["start"]),
        &["legal-and"],
    );
}

#[test]
fn report_has_diagnostics_but_no_secret_or_chat_text() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--verbose"]);
    env.store_secret("ANTHROPIC_API_KEY", "PRIVATE-stored-key");
    let steps = [
        build_text_step("PRIVATE reply"),
        WriteRaw("PRIVATE output\n".into(), 1),
        CrashWithStderr("PRIVATE stderr".into()),
    ];
    let fields = json!({"displayPrompt": "PRIVATE prompt"});
    hub.start_turn("a", &encode_script_as_prompt(&steps), fields)
        .expect_turn_failure();
    assert_contains_all(env.read_daemon_log(), &["PRIVATE output", "PRIVATE stderr"]);
    let file = ".config/harnessd/config.toml";
    let servers = r#"
        # PRIVATE comment
        [agents.quill.mcp-servers]
        a = { command = "absent-server --key PRIVATE-argument", env = { model = "PRIVATE-env" } }
        b = { url = "http://127.0.0.1:1/PRIVATE-url-path?k=PRIVATE-url-query", headers = { A = "PRIVATE" } }
    "#;
    env.write_file(file, env.read_file(file) + servers);
    env.run_harnessctl_expecting_success(&["reload"]);
    let write_report = |env: &TestEnvironment, name| {
        env.run_harnessctl_expecting_success(&["report", name]);
        let report = env.read_file(name);
        assert_contains_none(&report, &["PRIVATE", &hub.get_bot_token()]);
        report
    };
    assert_contains_all(
        write_report(&env, "a.md"),
        &[
            "harnessd 0.",
            ", commit ",
            "ok   hub",
            "verbose = true",
            "absent-server [redacted]",
            "Turn failed: The claude adapter exited",
        ],
    );
    env.run_harnessctl(&["report", "a.md"]).assert_exit_code(1);
    env.write_file(file, "history-days = 'PRIVATE'");
    assert_contains_all(write_report(&env, "b.md"), &["fail settings"]);
    env.stop_daemon(Signal::TERM);
    assert_contains_all(
        write_report(&env, "c.md"),
        &["harnessctl 0.", "does not answer"],
    );
}
