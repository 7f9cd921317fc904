//! `harnessctl top`, on a pseudo-terminal of 80 columns and 24 rows.

use devkit::{
    environment::{Signal, TestEnvironment},
    script::{AgentScriptStep, build_text_step, encode_script_as_prompt},
    terminal::TestTerminal,
    wait::wait_until,
};
use serde_json::json;

use crate::{assert_contains_all, assert_contains_none, chat_commands::build_sender_fields};

fn start_harnessctl_top(env: &TestEnvironment) -> TestTerminal {
    let mut top = TestTerminal::spawn(env, &["harnessctl", "top"]);
    top.wait_for_screen_text("quill connected");
    top
}

#[test]
fn top_at_start_shows_previous_reply() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.start_scripted_turn("earlier", &[build_text_step("Earlier reply.")])
        .expect_completed_reply();
    let mut top = start_harnessctl_top(&env);
    top.wait_for_screen_text("Earlier reply.");
}

#[test]
fn top_with_running_turn_shows_escaped_output_and_cancels() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.start_scripted_turn("earlier", &[build_text_step("Earlier reply.")])
        .expect_completed_reply();
    let mut top = start_harnessctl_top(&env);
    top.wait_for_screen_text("Earlier reply.");
    let tool = json!({
        "sessionUpdate": "tool_call", "toolCallId": "1", "kind": "execute",
        "title": "make\u{1b}[2J", "rawInput": {"command": "make"},
    });
    let steps = [
        AgentScriptStep::SendUpdate(tool),
        build_text_step("line\n".repeat(40) + "\u{1b}]0;TITLE\u{7}The end"),
        AgentScriptStep::WaitForInterrupt,
    ];
    let turn = hub.start_turn(
        "lobby",
        &encode_script_as_prompt(&steps),
        build_sender_fields("tester"),
    );
    top.wait_for_screen_text("tester")
        .send_keys("j")
        .wait_for_screen_text("The end");
    wait_until("the room's row", || {
        let screen = top.get_screen().contents();
        let row = screen
            .lines()
            .find(|line| line.starts_with("lobby "))
            .unwrap_or_default()
            .to_owned();
        ["running", "tester", "make", "iB", "%"]
            .iter()
            .all(|cell| row.contains(cell))
    });
    top.send_keys("c");
    assert_eq!(turn.wait_for_turn_done()["status"], "cancelled");

    top.send_keys("q");
    assert_contains_none(
        top.assert_exit_code(0),
        &["\u{1b}]0;TITLE", "make\u{1b}[2J"],
    );
    assert!(top.is_terminal_mode_restored());
}

#[test]
fn top_after_daemon_restart_reconnects() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.start_scripted_turn("lobby", &[build_text_step("\u{1b}]0;TITLE\u{7}The end")])
        .expect_completed_reply();
    let mut top = start_harnessctl_top(&env);
    top.wait_for_screen_text("The end");
    env.stop_daemon(Signal::KILL);
    top.wait_for_screen_text("Waiting for harnessd");
    env.start_daemon();
    top.wait_for_screen_text("quill connected").send_keys("q");
    assert_contains_none(top.assert_exit_code(0), &["\u{1b}]0;TITLE"]);
    assert!(top.is_terminal_mode_restored());
}

#[test]
fn top_decides_proposal_only_when_selected_and_scrolled_to_end() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "ask"]);
    let mut top = start_harnessctl_top(&env);
    let new_text = "new\n".repeat(15) + "LAST\n";
    let diff = json!({"type": "diff", "path": "a", "oldText": "old\n", "newText": new_text});
    let edit = AgentScriptStep::RequestPermissionBatch(
        json!({"toolCallId": "1", "kind": "edit", "title": "Edit a", "content": [diff]}),
        1,
    );
    for (refusal, key, expected_option) in [
        ("Select a proposal first", "a", "allow_once"),
        ("No proposal", "\x01r", "reject_once"),
    ] {
        let turn = hub.start_scripted_turn("lobby", std::slice::from_ref(&edit));
        top.wait_for_screen_text("Waiting for you: 1")
            .send_keys("a")
            .wait_for_screen_text(refusal);
        top.send_keys("k")
            .wait_for_screen_text("-old")
            .send_keys("a")
            .wait_for_screen_text("Scroll to its end");
        // A key inside a bracketed paste must not approve or reject the proposal.
        top.send_keys(" \x1b[F")
            .wait_for_screen_text("+LAST")
            .send_keys(&format!(
                "\x1b[200~{}\x1b[201~",
                if key == "a" { "r" } else { "a" }
            ))
            .send_keys(key);
        assert_contains_all(turn.expect_completed_reply(), &[expected_option]);
        wait_until("the proposal to disappear", || {
            !top.get_screen().contents().contains("Waiting for you")
        });
    }
}

#[test]
fn top_on_sigterm_restores_terminal() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let mut top = start_harnessctl_top(&env);
    env.run_host_shell(&format!("kill {}", top.get_pid()));
    top.assert_exit_code(0);
    assert!(top.is_terminal_mode_restored());
}

#[test]
fn top_without_terminal_is_refused() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    assert_contains_all(
        env.run_harnessctl(&["top"]).assert_exit_code(2),
        &["needs a terminal"],
    );
}

#[test]
fn top_readme_picture_renders() {
    assert_contains_all(
        devkit::screenshot::capture_top_screenshot_svg(),
        &["release", "tester", "+echo"],
    );
}
