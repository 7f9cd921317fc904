//! Pairing, and the WebSocket connection to the hub.

use std::sync::Arc;

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::{MockHub, MockRelayCommand},
    script::{AgentScriptStep::*, build_shell_step, build_text_step},
    server::{TestCa, TestHttpServer},
    wait::{WaitableMutex, wait_until},
};
use serde_json::json;

use crate::assert_contains_all;

fn get_hub_connection_state(env: &TestEnvironment, agent: &str) -> String {
    env.run_harnessctl_json(&["status", "--agent", agent])["agents"][0]["link"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn pairing_with_private_ca_requires_trust() {
    let ca = TestCa::default();
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("secure", Some(&ca));
    env.start_daemon();
    assert_contains_all(
        env.run_harnessctl(&["pair", &hub.get_pairing_url()])
            .assert_exit_code(6),
        &["certificate", "private CA"],
    );
    env.stop_daemon(Signal::TERM);
    env.trust_ca(&ca);
    env.start_daemon();
    env.pair_agent(&hub, &[]);
    assert_eq!(
        hub.run_shell_in_room(
            "a",
            r#"curl -sH "Authorization: Bearer $PRIVOS_BOT_KEY" $PRIVOS_URL/api/v1/bot/me"#
        ),
        "GET /api/v1/bot/me"
    );
}

#[test]
fn connection_uses_https_proxy() {
    let ca = TestCa::default();
    let mut env = TestEnvironment::default();
    let proxied_hosts = Arc::<WaitableMutex<_>>::default();
    let hub = MockHub::start("proxied", Some(&ca));
    hub.state
        .with_lock(|state| state.url = "https://hub.test".into());
    let proxy = TestHttpServer::start_http_connect_proxy(hub.server.port, proxied_hosts.clone());
    env.trust_ca(&ca);
    env.set_env("HTTPS_PROXY", &proxy.url);
    env.start_daemon();
    env.pair_agent(&hub, &[]);
    assert_eq!(
        hub.start_scripted_turn("a", &[build_text_step("through")])
            .expect_completed_reply(),
        "through"
    );
    assert_eq!(
        proxied_hosts.with_lock(|proxied_hosts| proxied_hosts[0].clone()),
        "hub.test:443"
    );
}

#[test]
fn revocation_disconnects_only_the_revoked_agent() {
    let (mut env, first_hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let second_hub = MockHub::start("second", None);
    env.pair_agent(&second_hub, &["--name", "spare"]);
    let turns = [&first_hub, &second_hub].map(|hub| {
        hub.start_scripted_turn(
            "a",
            &[build_text_step(hub.get_agent_id()), WaitForInterrupt],
        )
    });
    turns[0].wait_for_frame_containing("quill");
    turns[1].wait_for_frame_containing("second");
    assert_contains_all(
        env.run_harnessctl(&["stop"]).assert_exit_code(2),
        &["--agent"],
    );

    first_hub.rotate_pairing_token();
    wait_until("the hub connection to close", || {
        get_hub_connection_state(&env, "quill") == "ended"
    });
    second_hub.steer_turn(&turns[1], "still here");
    assert_contains_all(turns[1].expect_completed_reply(), &["still here"]);
    env.restart_daemon(Signal::KILL, &second_hub);
    assert_contains_all(
        env.run_harnessctl(&["status", "--check"])
            .assert_exit_code(5),
        &["revoked", "Rotate harness pairing"],
    );
    assert!(
        first_hub
            .state
            .with_lock(|state| state.upgrade_times.is_empty())
    );

    env.run_harnessctl_expecting_success(&["pair", &first_hub.get_pairing_url()]);
    assert_contains_all(
        &first_hub.get_scripted_agent_state("a")["methods"],
        &["session/load"],
    );
    env.run_harnessctl_expecting_success(&["status", "--check"]);
}

#[test]
fn rejected_upgrade_is_retried_depending_on_status() {
    for (status, connection_state, exit_code, expected_text) in [
        (401, "ended", 5, "revoked"),
        (403, "ended", 5, "no longer a harness agent"),
        (503, "retrying", 6, "503"),
    ] {
        let mut env = TestEnvironment::default();
        let hub = MockHub::start("quill", None);
        hub.state
            .with_lock(|state| state.upgrade_error_status = Some(status));
        env.start_daemon();
        assert_contains_all(
            env.run_harnessctl(&["pair", &hub.get_pairing_url()])
                .assert_exit_code(exit_code),
            &[connection_state, expected_text],
        );
        hub.state
            .with_lock(|state| state.upgrade_error_status = None);
        if connection_state == "ended" {
            env.run_harnessctl_expecting_success(&["start"]);
        }
        hub.wait_for_hello(1);
    }
}

#[test]
fn replaced_connection_notifies_owner_with_hostname() {
    let mut env = TestEnvironment::default();
    env.write_file(".config/harnessd/config.toml", "notify = 'tee -a ~/told'");
    let hub = env.start_daemon_and_pair_hub(&[]);
    hub.send_relay_command(MockRelayCommand::Close(
        4409,
        "replaced by attic\u{1b}[2J".into(),
    ));
    env.wait_for_text_in_file("told", "attic");
    assert_contains_all(env.read_file("told"), &[r#""event":"link""#]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status"]),
        &["replaced by attic\\u{1b}[2J"],
    );
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).assert_exit_code(1),
        &["The token is valid"],
    );
    assert_eq!(hub.count_received_hellos(), 1);
}

#[test]
fn pairing_with_invalid_url_or_flag_does_not_consume_keys() {
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("quill", None);
    env.start_daemon();
    assert_contains_all(
        env.run_harnessctl(&["pair", &format!("{}x", hub.get_pairing_url())])
            .assert_exit_code(5),
        &["expired", "Rotate harness pairing"],
    );
    assert_contains_all(
        env.run_harnessctl(&["pair", "hub.invalid"])
            .assert_exit_code(2),
        &["not a pairing link"],
    );
    assert_contains_all(
        env.run_harnessctl(&["pair", "http://hub.invalid/agent-harness/pair/x"])
            .assert_exit_code(2),
        &["--insecure"],
    );
    let redirect = TestHttpServer::start(
        axum::Router::new().fallback(async || axum::response::Redirect::to("http://hub.invalid/")),
        None,
    );
    assert_contains_all(
        env.run_harnessctl(&["pair", &format!("{}/link", redirect.url)])
            .assert_exit_code(2),
        &["--insecure"],
    );
    for (flags, code) in [
        (["--max-rooms", "0"], 2),
        (["--mount", "absent"], 2),
        (["--adapter", "custom"], 2),
        (["--workspace", "/proc/x"], 1),
    ] {
        env.run_harnessctl(&[&["pair", &hub.get_pairing_url()], &flags[..]].concat())
            .assert_exit_code(code);
    }
    hub.state
        .with_lock(|state| state.adapter = Some("custom".into()));
    assert_contains_all(
        env.run_harnessctl(&["pair", &hub.get_pairing_url()])
            .assert_exit_code(2),
        &["--command"],
    );
    hub.state
        .with_lock(|state| state.adapter = Some("codex".into()));
    env.pair_agent(&hub, &[]);
    assert_eq!(hub.wait_for_hello(1)["adapter"], "codex");
    assert_contains_all(
        env.run_harnessctl(&["pair", &hub.get_pairing_url()])
            .assert_exit_code(5),
        &["keys already retrieved", "Rotate harness pairing"],
    );
}

#[test]
fn malformed_frames_get_errors_and_keep_the_connection() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    for malformed_frame in [
        "",
        "{",
        "[1]",
        r#"{"method":"turn.cancel"}"#,
        r#"{"id":7,"result":1}"#,
        &"[".repeat(100_000),
    ] {
        hub.send_relay_command(MockRelayCommand::Send(malformed_frame.into()));
    }
    assert_eq!(
        hub.call_jsonrpc_method("turn.invent", json!({}))["error"]["code"],
        -32601
    );
    for (field, id) in [
        ("roomId", "../x"),
        ("roomId", ""),
        ("roomId", ".."),
        ("turnId", "a/b"),
    ] {
        let error = hub
            .start_turn("a", "", json!({field: id}))
            .wait_for_jsonrpc_response()["error"]
            .take();
        assert_eq!(error["code"], -32602);
        assert_contains_all(error, &["is not a usable"]);
    }
    assert_eq!(
        (
            hub.start_scripted_turn("a", &[build_text_step("fine")])
                .expect_completed_reply(),
            hub.count_received_hellos()
        ),
        ("fine".into(), 1)
    );
    assert_eq!(env.run_host_shell("ls privos-harness/quill/rooms"), "a\n");
}

#[test]
fn disconnect_drops_queued_turns_and_keeps_sessions() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let session = hub.get_scripted_agent_state("a")["session"].take();
    let running_turn = hub.start_scripted_turn("a", &[build_text_step("begun"), WaitForInterrupt]);
    let queued_turn = hub.start_scripted_turn("a", &[build_shell_step("touch ran")]);
    running_turn.wait_for_frame_containing("begun");
    queued_turn.wait_for_jsonrpc_response();
    hub.send_relay_command(MockRelayCommand::Disconnect);
    hub.wait_for_hello(2);
    let record = env.run_harnessctl_json(&["history", "show", &running_turn.id]);
    assert_eq!(record["turn"]["status"], "running");
    env.run_harnessctl_expecting_success(&["rooms", "cancel", "a"]);
    assert_eq!(hub.get_scripted_agent_state("a")["session"], session);
    assert!(!env.get_room_path("a").join("ran").exists());
    assert_eq!(
        env.run_harnessctl_json(&["history", "show", &running_turn.id])["turn"]["status"],
        "cancelled"
    );
}

#[test]
fn unresponsive_hub_causes_a_reconnect() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.send_relay_command(MockRelayCommand::SetStalled(true));
    hub.wait_for_hello(2);
    assert_contains_all(env.read_daemon_log(), &["silent"]);
}

#[test]
fn repeated_restarts_respect_connection_rate_limit() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    (0..4).for_each(|_| env.restart_daemon(Signal::KILL, &hub));
    env.stop_daemon(Signal::KILL);
    env.start_daemon();
    wait_until("the connection rate limit to apply", || {
        env.run_harnessctl_expecting_success(&["status"])
            .contains("five connections a minute")
    });
    assert_contains_all(env.run_harnessctl(&["doctor"]).stdout, &["warn hub"]);
    assert_eq!(hub.state.with_lock(|state| state.upgrade_times.len()), 5);
}

#[test]
fn settings_change_reconnects_only_if_hello_differs() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.run_harnessctl_expecting_success(&["start", "--max-rooms", "3"]);
    env.run_harnessctl(&["doctor"]);
    assert_eq!(hub.state.with_lock(|state| state.upgrade_times.len()), 1);
    env.run_harnessctl_expecting_success(&["agent", "policy", "agent-propose"]);
    assert_eq!(
        (
            hub.count_received_hellos(),
            &hub.wait_for_hello(2)["permissions"]
        ),
        (2, &json!("safe"))
    );
}

#[test]
fn isolation_change_rejects_turns_until_reconnect() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.run_harnessctl_expecting_success(&["agent", "policy", "agent-propose"]);
    hub.wait_for_hello(2);
    let running_turn = hub.start_scripted_turn("a", &[build_text_step("begun"), WaitForInterrupt]);
    running_turn.wait_for_frame_containing("begun");
    let queued_turn = hub.start_scripted_turn("a", &[]);
    queued_turn.wait_for_jsonrpc_response();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["start", "--isolation", "none"]),
        &["Danger"],
    );
    assert_contains_all(
        queued_turn.expect_turn_failure(),
        &["changed the isolation"],
    );
    assert!(
        hub.start_scripted_turn("b", &[]).is_rejected_as_busy(),
        "no turn may run unsandboxed while the last hello reports a sandbox"
    );
    hub.steer_turn(&running_turn, "end");
    running_turn.expect_completed_reply();
    assert_eq!(hub.wait_for_hello(3)["isolation"], "none");
}

#[test]
fn stopped_agent_stays_stopped_after_restart() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let running_turn = hub.start_scripted_turn("a", &[build_text_step("begun"), WaitForInterrupt]);
    running_turn.wait_for_frame_containing("begun");
    env.run_harnessctl_expecting_success(&["stop"]);
    assert_contains_all(running_turn.expect_turn_failure(), &["stopped serving"]);
    env.stop_daemon(Signal::TERM);
    env.start_daemon();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status", "--check"]),
        &["stopped; its hub answers"],
    );
    env.run_harnessctl_expecting_success(&["start"]);
    assert_eq!(hub.count_received_hellos(), 2);
}

#[test]
fn unpair_deletes_secrets_and_keeps_the_workspace() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.start_scripted_turn("a", &[]).expect_completed_reply();
    env.store_secret("KEY", "made-up-value");
    assert!(!env.find_files_containing(&hub.get_bot_token()).is_empty());
    assert!(!env.find_files_containing("made-up-value").is_empty());
    env.run_harnessctl_expecting_success(&["unpair"]);
    assert_eq!(
        [
            env.find_files_containing(&hub.get_bot_token()),
            env.find_files_containing("made-up-value")
        ]
        .concat(),
        [""; 0]
    );
    assert!(env.get_room_path("a").exists());
}

#[test]
fn shutdown_waits_for_turns_until_second_signal() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let [finishing_turn, endless_turn] = ["a", "b"]
        .map(|room| hub.start_scripted_turn(room, &[build_text_step("begun"), WaitForInterrupt]));
    for turn in [&finishing_turn, &endless_turn] {
        turn.wait_for_frame_containing("begun");
    }
    env.signal_daemon(Signal::TERM);
    wait_until("new turns to be busy", || {
        hub.start_scripted_turn("c", &[]).is_rejected_as_busy()
    });
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status"]),
        &["Stopping"],
    );
    hub.steer_turn(&finishing_turn, "end");
    finishing_turn.expect_completed_reply();
    assert!(env.stop_daemon(Signal::TERM).success());
    assert_contains_all(endless_turn.expect_turn_failure(), &["stopped serving"]);
    assert_eq!(
        hub.state
            .wait_for("the close", |state| state.close_codes.first().copied()),
        1000
    );
    assert_eq!(
        devkit::machine::find_processes_referencing(&env.home),
        [""; 0]
    );
}
