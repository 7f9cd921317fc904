//! The delivery of the daemon's posts, and turns that outlast a hub connection.

mod uploads;

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::{
        AGENT_ROOM, MockHub, MockHubTurnHandle, MockPostFault, MockRelayCommand, unix_ms_from_now,
    },
    script::{self, AgentScriptStep, build_shell_step, build_text_step},
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{assert_contains_all, assert_contains_none};

const THREAD_ROUTE: &str = "chat.sendMessage";

fn start_thread_turn(hub: &MockHub, room: &str, steps: &[AgentScriptStep]) -> MockHubTurnHandle {
    hub.start_turn(
        room,
        &script::encode_script_as_prompt(steps),
        build_thread_fields(room),
    )
}

fn build_thread_fields(room: &str) -> Value {
    json!({"threadId": "t1", "sessionKey": format!("{room}:t1")})
}

/// Starts a turn that replies with `reply` after [`release_blocked_turn`].
fn start_blocked_turn(hub: &MockHub, room: &str, reply: &str, fields: Value) -> MockHubTurnHandle {
    let steps = [
        build_text_step("begun "),
        build_shell_step("until test -e released; do sleep 0.1; done"),
        build_text_step(reply),
    ];
    let turn = hub.start_turn(room, &script::encode_script_as_prompt(&steps), fields);
    turn.wait_for_frame_containing("begun");
    turn
}

fn release_blocked_turn(env: &TestEnvironment, room: &str) {
    env.write_file(env.get_room_path(room).join("released"), "");
}

fn disconnect_and_wait_for_hello(hub: &MockHub) {
    let hello_count = hub.count_received_hellos();
    hub.send_relay_command(MockRelayCommand::Disconnect);
    hub.wait_for_hello(hello_count + 1);
}

fn wait_for_turn_status(env: &TestEnvironment, turn: &MockHubTurnHandle, status: &str) {
    wait_until(status, || {
        env.run_harnessctl_json(&["history", "show", &turn.id])["turn"]["status"] == status
    });
}

fn inject_post_fault(hub: &MockHub, route: &'static str, room: &'static str, status: u16) {
    let fault = MockPostFault {
        route,
        room,
        status,
        is_accepted: false,
    };
    hub.state
        .with_lock(|state| state.post_log.faults.push(fault));
}

fn count_posts(hub: &MockHub) -> usize {
    hub.state.with_lock(|state| state.posts.len())
}

#[test]
fn late_reply_in_thread_is_posted_in_order_without_secret_or_bulk_mention() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.store_secret("SERVICE_TOKEN", "made-up-service-token");
    start_thread_turn(&hub, "b", &[build_text_step("reported")]).expect_completed_reply();
    let reply = format!(
        "@all made-up-service-token\n{}END",
        "0123456789\n".repeat(600)
    );
    start_blocked_turn(&hub, "a", &reply, build_thread_fields("a"));
    let queued_turn = start_thread_turn(&hub, "a", &[build_shell_step("touch ran")]);
    queued_turn.wait_for_jsonrpc_response();
    disconnect_and_wait_for_hello(&hub);
    release_blocked_turn(&env, "a");

    let [first, second] = [0, 1].map(|index| hub.wait_for_room_post("a", index).0);
    assert_eq!([&first["tmid"], &second["tmid"]], ["t1", "t1"]);
    let expected_start = "begun @\u{200b}all [redacted]";
    assert_contains_all(&first["text"], &["connection was lost", expected_start]);
    assert!(second["text"].as_str().unwrap().ends_with("END"));
    wait_for_turn_status(&env, &queued_turn, "cancelled");
    assert!(!env.get_room_path("a").join("ran").exists());
    assert_eq!(count_posts(&hub), 2);
}

#[test]
fn reply_written_to_dead_connection_is_posted() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let turn = start_blocked_turn(&hub, "a", "RESULT", build_thread_fields("a"));
    hub.send_relay_command(MockRelayCommand::SetStalled(true));
    release_blocked_turn(&env, "a");
    wait_for_turn_status(&env, &turn, "completed");
    disconnect_and_wait_for_hello(&hub);
    assert_contains_all(hub.wait_for_room_post("a", 0).0, &["RESULT"]);
}

#[test]
fn late_reply_without_thread_leads_next_reply_once_after_restart() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let turn = start_blocked_turn(&hub, "a", "PRIVATE", json!({}));
    disconnect_and_wait_for_hello(&hub);
    release_blocked_turn(&env, "a");
    wait_for_turn_status(&env, &turn, "completed");
    env.restart_daemon(Signal::TERM, &hub);

    let prompt = script::encode_script_as_prompt(&[build_text_step("next")]);
    let request_reply = |fields| {
        hub.start_turn("a", &prompt, fields)
            .expect_completed_reply()
    };
    assert_eq!(request_reply(json!({"sessionKey": "other"})), "next");
    assert!(request_reply(json!({})).ends_with("begun PRIVATE\n\n---\n\nnext"));
    assert_eq!(request_reply(json!({})), "next");
    assert_eq!(count_posts(&hub), 0);
}

#[test]
fn detached_turn_at_deadline_is_reported() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    start_thread_turn(&hub, "a", &[build_text_step("warm")]).expect_completed_reply();
    let mut fields = build_thread_fields("a");
    fields["deadlineMs"] = unix_ms_from_now(5000).into();
    let steps = [build_text_step("begun"), AgentScriptStep::WaitForInterrupt];
    hub.start_turn("a", &script::encode_script_as_prompt(&steps), fields)
        .wait_for_frame_containing("begun");
    disconnect_and_wait_for_hello(&hub);
    assert_contains_all(
        hub.wait_for_room_post("a", 0).0,
        &["failed", "deadline", "begun"],
    );
}

#[test]
fn final_close_or_stop_ends_turn_without_post() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let start_turn = || {
        let steps = [build_text_step("begun"), AgentScriptStep::WaitForInterrupt];
        let turn = start_thread_turn(&hub, "a", &steps);
        turn.wait_for_frame_containing("begun");
        turn
    };
    let detached_turn = start_turn();
    disconnect_and_wait_for_hello(&hub);
    hub.send_relay_command(MockRelayCommand::Close(4409, "replaced by other".into()));
    wait_for_turn_status(&env, &detached_turn, "cancelled");

    env.run_harnessctl_expecting_success(&["start"]);
    let stopped_turn = start_turn();
    disconnect_and_wait_for_hello(&hub);
    env.run_harnessctl_expecting_success(&["stop"]);
    let record = env.run_harnessctl_json(&["history", "show", &stopped_turn.id]);
    assert_ne!(record["turn"]["status"], "running");

    // A post for either turn would precede this upload.
    env.run_harnessctl_expecting_success(&["start"]);
    start_thread_turn(&hub, "a", &[build_shell_step("touch f; echo '[f](f)'")])
        .expect_completed_reply();
    assert_eq!(hub.wait_for_room_post("a", 0).0["document"], "f");
}

#[test]
fn post_failure_affects_only_own_conversation() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--max-rooms", "4"]);
    inject_post_fault(&hub, THREAD_ROUTE, "unavailable", 503);
    inject_post_fault(&hub, THREAD_ROUTE, "quoted", 200);
    inject_post_fault(&hub, THREAD_ROUTE, "refused", 403);
    inject_post_fault(&hub, "bot/sendMessage", "refused", 403);
    let lost_response = MockPostFault {
        route: THREAD_ROUTE,
        room: "timeout",
        status: 504,
        is_accepted: true,
    };
    hub.state
        .with_lock(|state| state.post_log.faults.push(lost_response));
    let rooms = ["unavailable", "refused", "timeout", "quoted"];
    let turns =
        rooms.map(|room| start_blocked_turn(&hub, room, "RESULT", build_thread_fields(room)));
    disconnect_and_wait_for_hello(&hub);
    for (room, turn) in rooms.iter().zip(&turns) {
        release_blocked_turn(&env, room);
        wait_for_turn_status(&env, turn, "completed");
    }
    assert_eq!(
        hub.wait_for_room_post("quoted", 0).0["reply_to_message_id"],
        "t1"
    );
    hub.wait_for_room_post("timeout", 0);
    wait_until("the refusal to be logged", || {
        env.read_daemon_log()
            .contains("A post was not delivered: The hub answered 403")
    });
    // An upload is delivered only after the room's earlier post has been deleted.
    let upload_steps = [build_shell_step("touch f; echo '[f](f)'")];
    for (room, index) in [("timeout", 1), ("quoted", 1), ("refused", 0)] {
        start_thread_turn(&hub, room, &upload_steps).expect_completed_reply();
        assert_eq!(hub.wait_for_room_post(room, index).0["document"], "f");
    }

    env.restart_daemon(Signal::TERM, &hub);
    env.stop_daemon(Signal::KILL);
    hub.state.with_lock(|state| state.post_log.faults.clear());
    env.start_daemon();
    let (post, _) = hub.wait_for_room_post("unavailable", 0);
    assert_contains_all(&post, &["RESULT", "tmid"]);
    assert_contains_none(&post, &["reply_to_message_id"]);
    assert_eq!(count_posts(&hub), 6);
}

#[test]
fn post_refused_during_outage_is_delivered_after_reconnect() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    start_blocked_turn(&hub, "a", "[f](released)", build_thread_fields("a"));
    for route in [THREAD_ROUTE, "bot/sendMessage", "bot/sendDocument"] {
        inject_post_fault(&hub, route, "a", 404);
    }
    hub.state
        .with_lock(|state| state.upgrade_error_status = Some(404));
    hub.send_relay_command(MockRelayCommand::Disconnect);
    wait_until("the reconnect attempts", || {
        env.run_harnessctl(&["status"]).stdout.contains("retrying")
    });
    release_blocked_turn(&env, "a");
    hub.state.wait_for("two attempts", |state| {
        (state.post_log.fault_count > 1).then_some(())
    });
    hub.state.with_lock(|state| {
        state.post_log.faults.clear();
        state.upgrade_error_status = None;
    });
    assert_eq!(hub.wait_for_room_post("a", 0).0["document"], "released");
    assert_contains_all(hub.wait_for_room_post("a", 1).0, &["begun", "tmid"]);
}

#[test]
fn approval_burst_delays_neither_upload_nor_condition() {
    let flags = ["--permissions", "ask", "--owner", "u1"];
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&flags);
    let steps = [AgentScriptStep::RequestPermissionBatch(
        json!({"kind": "execute"}),
        30,
    )];
    let _turns = ["a", "b", "c"].map(|room| hub.start_scripted_turn(room, &steps));
    wait_until("90 calls to wait", || {
        env.run_harnessctl_json(&["status"])["proposals"] == 90
    });
    hub.wait_for_room_post(AGENT_ROOM, 79);

    start_thread_turn(&hub, "d", &[build_shell_step("touch f; echo '[f](f)'")])
        .expect_completed_reply();
    hub.wait_for_room_post("d", 0);
    env.run_harnessctl(&["start", "--command", "missing-adapter"]);
    env.run_harnessctl(&["status", "--check"])
        .assert_exit_code(3);
    assert_contains_all(
        hub.wait_for_room_post(AGENT_ROOM, 80).0,
        &["missing-adapter"],
    );
    assert_eq!(env.run_harnessctl_json(&["status"])["proposals"], 90);
}

#[test]
fn agent_notice_is_repeated_until_a_turn_completes() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.run_host_shell(
        "python3 - \"$(find .. -name harnessd.db)\" <<'END'
import sqlite3, sys, time
with sqlite3.connect(sys.argv[1]) as database:
    row = ('quill', 'a', 'CHECK FAILED', time.time_ns() // 1000000)
    database.execute('INSERT INTO agent_notices VALUES (1000, ?, ?, ?, ?)', row)
END",
    );
    env.restart_daemon(Signal::TERM, &hub);
    let read_prompt = |room| hub.get_scripted_agent_state(room)["blocks"].to_string();
    assert_contains_none(read_prompt("b"), &["CHECK FAILED"]);
    hub.start_scripted_turn("a", &[AgentScriptStep::Crash])
        .expect_turn_failure();
    assert_contains_all(read_prompt("a"), &["<harnessd_notice>", "CHECK FAILED"]);
    assert_contains_none(read_prompt("a"), &["CHECK FAILED"]);
}
