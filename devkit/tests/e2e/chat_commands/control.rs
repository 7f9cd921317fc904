//! `!cancel`, `!allow`, commands in a steer, and the messages of a waiting turn.

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::{AGENT_ROOM, MockHub, MockHubTurnHandle, unix_ms_from_now},
    machine,
    script::{AgentScriptStep, build_shell_step, build_text_step, encode_script_as_prompt},
    server::TestHttpServer,
};
use serde_json::{Value, json};

use crate::{
    assert_contains_all, assert_contains_none,
    chat_commands::{build_sender_fields, wait_for_owner_chat_post},
};

const LISTED_FLAGS: [&str; 4] = ["--network", "listed", "--owner", "id-keeper"];

/// Starts a turn that stays unfinished, in a conversation of the sender's own.
fn start_endless_turn(hub: &MockHub, room: &str, username: &str) -> MockHubTurnHandle {
    let wait = AgentScriptStep::WaitForInterrupt;
    let prompt = encode_script_as_prompt(&[build_text_step("busy"), wait]);
    let mut fields = build_sender_fields(username);
    fields["sessionKey"] = format!("{room}:{username}").into();
    hub.start_turn(room, &prompt, fields)
}

fn send_command(hub: &MockHub, room: &str, username: &str, text: &str) -> MockHubTurnHandle {
    hub.start_turn(room, text, build_sender_fields(username))
}

fn assert_cancelled(turn: &MockHubTurnHandle) {
    assert_eq!(turn.wait_for_turn_done()["status"], "cancelled");
}

#[test]
fn cancel_stops_own_turns_and_an_owners_stops_any() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--owner", "id-keeper"]);
    let [running, second, third, other_room] =
        [("a", "ann"), ("a", "bob"), ("a", "cy"), ("b", "bob")]
            .map(|(room, username)| start_endless_turn(&hub, room, username));
    running.wait_for_frame_containing("busy");
    third.wait_for_frame_containing("another conversation in this room: 2 turns ahead");
    let cancel = |username| send_command(&hub, "a", username, "！Cancel.").expect_completed_reply();
    assert_contains_all(cancel("dee"), &["No turn of yours"]);
    assert_eq!(cancel("bob"), "Cancelled 1 turn.");
    assert_cancelled(&second);
    third.wait_for_frame_containing("1 turn ahead");
    assert_eq!(cancel("keeper"), "Cancelled 2 turns.");
    [running, third].iter().for_each(assert_cancelled);

    other_room.wait_for_frame_containing("busy");
    hub.steer_turn(&other_room, "The user adds:\n!cancel\n");
    assert_cancelled(&other_room);
}

#[test]
fn command_with_wrong_arguments_gets_usage_and_starts_no_agent() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let reply = send_command(&hub, "a", "ann", "＠quill `!Approve` @bob").expect_completed_reply();
    assert_contains_all(reply, &["Usage: `!approve ID"]);
    assert!(!env.get_room_path("a").exists());

    let turn = start_endless_turn(&hub, "a", "ann");
    turn.wait_for_frame_containing("busy");
    assert_eq!(hub.steer_turn(&turn, "!status please"), "accepted");
    turn.wait_for_frame_containing("Usage: `!status`");
    hub.steer_turn(&turn, "ordinary text");
    assert_contains_none(turn.expect_completed_reply(), &["!status"]);
}

#[test]
fn deadline_error_says_whether_the_turn_started() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.run_shell_in_room("a", "true");
    let prompt = encode_script_as_prompt(&[AgentScriptStep::WaitForInterrupt]);
    let [running, queued] = [3000, 500].map(|timeout_ms| {
        hub.start_turn(
            "a",
            &prompt,
            json!({"deadlineMs": unix_ms_from_now(timeout_ms)}),
        )
    });
    assert_contains_all(
        queued.expect_turn_failure(),
        &[
            "never started",
            "earlier message in this conversation: 1 turn ahead",
        ],
    );
    assert_contains_all(
        running.expect_turn_failure(),
        &["while the agent was working"],
    );
}

/// Builds a command that prints the gateway's status for `url`. The gateway answers 403 for a
/// refused host, and 502 for an allowed name that does not resolve.
fn build_status_probe(url: &str) -> String {
    format!("curl -s --noproxy '' -o /dev/null -w '%{{http_code}} ' {url}")
}

fn wait_for_host_post(hub: &MockHub, index: usize) -> (String, String) {
    let (text, _) = wait_for_owner_chat_post(hub, index);
    let (_, rest) = text.split_once("`!allow ").unwrap_or_default();
    let id = rest.split('`').next().unwrap().to_owned();
    (text, id)
}

fn get_process_id(hub: &MockHub, room: &str) -> Value {
    hub.get_scripted_agent_state(room)["process"].take()
}

#[test]
fn allow_opens_refused_host_for_one_room_with_no_restart() {
    machine::run_test_in_offline_namespace(|| {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&LISTED_FLAGS);
        let process_id = get_process_id(&hub, "a");
        let probe = build_status_probe("http://packages.test/");
        let script = format!("{probe}; until [ -e continue ]; do sleep 0.05; done; {probe}");
        let turn = hub.start_scripted_turn("a", &[build_shell_step(script)]);
        let (text, id) = wait_for_host_post(&hub, 0);
        assert_contains_all(text, &["Room `a`", "packages.test:80"]);
        let allow = |username| send_command(&hub, AGENT_ROOM, username, &format!("!allow {id}"));
        assert_contains_all(
            allow("ann").expect_turn_failure(),
            &["Only the agent's owner"],
        );
        allow("keeper").expect_completed_reply();
        env.write_file(env.get_room_path("a").join("continue"), "");
        assert_contains_all(turn.expect_completed_reply(), &["403 502"]);
        assert_eq!(get_process_id(&hub, "a"), process_id);
        assert_contains_all(hub.run_shell_in_room("b", &probe), &["403"]);
        assert_contains_all(
            env.read_file(".config/harnessd/config.toml"),
            &[r#"public-host = ["packages.test:80"]"#],
        );

        env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--public-host", ""]);
        assert_contains_all(hub.run_shell_in_room("a", &probe), &["403"]);
    });
}

#[test]
fn refused_host_posts_are_unique_and_bounded_across_restarts() {
    machine::run_test_in_offline_namespace(|| {
        let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&LISTED_FLAGS);
        hub.run_shell_in_room("a", build_status_probe("'http://h0.test:[80-83]/'"));
        let (_, id) = wait_for_host_post(&hub, 0);
        env.restart_daemon(Signal::TERM, &hub);
        hub.run_shell_in_room("a", build_status_probe("'http://h[0-40].test/'"));
        hub.run_shell_in_room("b", build_status_probe("http://h0.test/"));
        let posts = Vec::from_iter((0..21).map(|index| wait_for_host_post(&hub, index).0));
        assert_contains_all(&posts[19], &["h19.test", "limit of 20"]);
        assert_contains_all(&posts[20], &["Room `b`"]);
        let reply = send_command(&hub, "c", "keeper", &format!("!allow {id}"));
        assert_contains_all(reply.expect_completed_reply(), &["Room `a`", "h0.test:80"]);
    });
}

#[test]
fn second_refused_port_is_posted_after_the_first_is_allowed() {
    machine::run_test_in_offline_namespace(|| {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&LISTED_FLAGS);
        let probe = build_status_probe("'http://packages.test:[80-82]/'");
        hub.run_shell_in_room("a", &probe);
        let (_, id) = wait_for_host_post(&hub, 0);
        send_command(&hub, AGENT_ROOM, "keeper", &format!("!allow {id}")).expect_completed_reply();
        hub.run_shell_in_room("a", &probe);
        assert_contains_all(wait_for_host_post(&hub, 1).0, &["packages.test:81"]);
        env.run_harnessctl_expecting_success(&["rooms", "allow", "a", "packages.test:81"]);
        hub.run_shell_in_room("a", &probe);
        assert_contains_all(wait_for_host_post(&hub, 2).0, &["packages.test:82"]);
    });
}

#[test]
fn rooms_allow_accepts_the_loopback_alias() {
    machine::run_test_in_offline_namespace(|| {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&LISTED_FLAGS);
        let file = env.write_file("web/index", "text");
        let server = TestHttpServer::start_file_server(file.parent().unwrap().into(), None);
        let (_, port) = server.get_host_and_port().rsplit_once(':').unwrap();
        let host = format!("host.internal:{port}");
        let probe = build_status_probe(&format!("http://{host}/index"));
        assert_contains_all(hub.run_shell_in_room("a", &probe), &["403"]);
        env.run_harnessctl_expecting_success(&["rooms", "allow", "a", &host]);
        assert_contains_all(hub.run_shell_in_room("a", &probe), &["200"]);
    });
}

#[test]
fn private_host_is_opened_only_by_rooms_allow() {
    machine::run_test_in_offline_namespace(|| {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&LISTED_FLAGS);
        let file = env.write_file("web/index", "text");
        let server = TestHttpServer::start_file_server(file.parent().unwrap().into(), None);
        let (host, probe) = (
            server.get_host_and_port(),
            build_status_probe(&format!("{}/index", server.url)),
        );
        env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--public-host", host]);
        assert_contains_all(hub.run_shell_in_room("a", &probe), &["403"]);
        let (text, id) = wait_for_host_post(&hub, 0);
        assert_contains_all(text, &["harnessctl rooms allow a"]);
        assert_eq!((id.as_str(), server.connection_count()), ("", 0));

        env.run_harnessctl_expecting_success(&["rooms", "allow", "a", host]);
        env.run_harnessctl_expecting_success(&["start", "--allow-host", "later.test"]);
        let later_probe = build_status_probe("http://later.test/");
        let output = hub.run_shell_in_room("a", format!("{probe}; {later_probe}"));
        assert_contains_all(output, &["200 502"]);
    });
}
