//! Proposals: tool calls that wait for the owner's approval.

use devkit::{
    environment::{TestEnvironment, find_binary_directory},
    hub::{MockHub, MockHubTurnHandle},
    machine,
    model::MockModelAction,
    script::{
        AgentScriptStep::{self, RequestPermission, RequestPermissionBatch},
        build_text_step,
    },
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

offline_for_each!(proposal_for_long_command_is_not_truncated: claude = "claude", gemini = "gemini");

/// Returns the id of the first pending proposal of `room`.
pub fn get_pending_proposal_id(env: &TestEnvironment, room: &str) -> String {
    let list = env.run_harnessctl_json(&["proposals"]);
    list["proposals"]
        .as_array()
        .unwrap()
        .iter()
        .find(|proposal| proposal["room"] == room)
        .unwrap()["id"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn claude_edit_proposals_are_decided_per_room() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start("claude", &["--policy", "agent-propose"]);
        let [approved, rejected] = ["a", "b"].map(|room| {
            fixture.start_scripted_model_turn(
                room,
                &[
                    fixture.build_write_file_action(room, "first"),
                    fixture.build_write_file_action(room, "second"),
                ],
            )
        });
        for turn in [&approved, &rejected] {
            turn.wait_for_frame_containing("Waiting for the owner");
        }
        let env = &fixture.env;
        let id = get_pending_proposal_id(&fixture.env, "a");
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["status"]),
            &["2 proposals waiting"],
        );
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["proposals", "show", &id]),
            &["rooms/a/first", "+written"],
        );
        assert!(!env.get_room_path("a").join("first").exists());

        env.run_harnessctl_expecting_success(&["approve", &id]);
        env.run_harnessctl(&["approve", &id]).assert_exit_code(2);
        approved.wait_for_frame_containing("second");
        assert_eq!(
            env.read_file(env.get_room_path("a").join("first")),
            "written"
        );
        for room in ["b", "a", "b"] {
            wait_until("the next proposal", || {
                env.run_harnessctl_expecting_success(&["proposals"])
                    .contains(&format!("quill/{room}"))
            });
            env.run_harnessctl_expecting_success(&["reject", &get_pending_proposal_id(env, room)]);
        }
        assert_eq!(
            [
                approved.expect_completed_reply(),
                rejected.expect_completed_reply()
            ],
            ["Finished.", "Finished."]
        );
        assert_eq!(
            env.run_host_shell(
                "cd privos-harness/quill/rooms; ls */first */second 2>/dev/null || true"
            ),
            "a/first\n"
        );
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["history", "show", &approved.id]),
            &["allowed by the owner", "rejected by the owner"],
        );
    });
}

fn proposal_for_long_command_is_not_truncated(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &["--permissions", "ask"]);
    let turn = fixture.start_scripted_model_turn(
        "a",
        &[MockModelAction::RunShell(format!(
            "echo {}\ntouch its-end",
            "x".repeat(5000)
        ))],
    );
    turn.wait_for_frame_containing("Waiting for the owner");
    let id = get_pending_proposal_id(&fixture.env, "a");
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["proposals", "show", &id]),
        &["touch its-end"],
    );
    fixture
        .env
        .run_harnessctl_expecting_success(&["approve", &id]);
    turn.expect_completed_reply();
    assert!(fixture.env.get_room_path("a").join("its-end").exists());
}

#[test]
fn proposal_for_non_shell_tool_shows_every_argument() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "ask"]);
    let call =
        json!({"kind": "other", "title": "git", "rawInput": {"command": "push", "force": true}});
    hub.start_scripted_turn("a", &[RequestPermissionBatch(call, 1)])
        .wait_for_frame_containing("Waiting for the owner");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&[
            "proposals",
            "show",
            &get_pending_proposal_id(&env, "a"),
        ]),
        &["push", "force"],
    );
}

#[test]
fn codex_turn_with_rejected_proposal_is_completed() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start("codex", &["--permissions", "ask"]);
        let turn = fixture.start_scripted_model_turn(
            "a",
            &[
                fixture.build_write_file_action("a", "edit"),
                MockModelAction::SendText("Written.".into()),
            ],
        );
        turn.wait_for_frame_containing("Waiting for the owner");
        fixture.env.run_harnessctl_expecting_success(&[
            "reject",
            &get_pending_proposal_id(&fixture.env, "a"),
        ]);
        assert_contains_all(
            turn.wait_for_turn_done(),
            &[r#""status":"completed""#, "rejected by the owner"],
        );
        assert!(!fixture.env.get_room_path("a").join("edit").exists());
    });
}

/// Starts a turn in room `a` whose `execute` call becomes a proposal. Also returns the proposal id.
fn start_turn_with_proposal(env: &TestEnvironment, hub: &MockHub) -> (MockHubTurnHandle, String) {
    let turn = hub.start_scripted_turn(
        "a",
        &[
            RequestPermission("read".into()),
            RequestPermission("execute".into()),
        ],
    );
    turn.wait_for_frame_containing("Waiting for the owner");
    (turn, get_pending_proposal_id(env, "a"))
}

#[test]
fn room_cannot_approve_proposal_or_change_policy() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[
        "--policy",
        "agent-propose",
        "--mount",
        find_binary_directory().to_str().unwrap(),
    ]);
    let (_turn, id) = start_turn_with_proposal(&env, &hub);
    let ctl = format!(
        "harnessctl --socket {}",
        env.get_control_socket_path().display()
    );
    assert_eq!(
        hub.run_shell_in_room(
            "b",
            format!(
                "{ctl} approve {id} 2>/dev/null; echo $?; {ctl} agent \
                                       policy agent-apply 2>/dev/null; echo $?"
            )
        ),
        "6\n6\n"
    );
    assert_eq!(get_pending_proposal_id(&env, "a"), id);
}

#[test]
fn proposal_output_has_no_escape_character() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--policy", "agent-propose"]);
    let (_turn, id) = start_turn_with_proposal(&env, &hub);
    assert_contains_none(
        env.run_harnessctl_expecting_success(&["proposals", "show", &id]),
        &["\u{1b}"],
    );
}

#[test]
fn proposal_runs_the_notify_command() {
    let mut env = TestEnvironment::default();
    env.write_file(
        ".config/harnessd/config.toml",
        "notify = 'tee -a ~/notified'",
    );
    let hub = env.start_daemon_and_pair_hub(&["--policy", "agent-propose"]);
    let (_turn, id) = start_turn_with_proposal(&env, &hub);
    env.wait_for_text_in_file("notified", &id);
}

#[test]
fn proposal_outlasts_the_idle_timeout() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[
        "--policy",
        "agent-propose",
        "--idle-timeout",
        "4",
    ]);
    let (_turn, id) = start_turn_with_proposal(&env, &hub);

    // The idle timeout of room `b` expires while the proposal of room `a` is pending.
    assert_contains_all(
        hub.start_scripted_turn("b", &[AgentScriptStep::WaitForInterrupt])
            .expect_turn_failure(),
        &["idle"],
    );
    assert_eq!(get_pending_proposal_id(&env, "a"), id);
}

#[test]
fn proposal_of_cancelled_turn_is_removed() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--policy", "agent-propose"]);
    let (turn, _) = start_turn_with_proposal(&env, &hub);
    hub.cancel_turn(&turn);
    assert_eq!(
        (
            &turn.wait_for_turn_done()["text"],
            env.run_harnessctl_expecting_success(&["proposals"])
        ),
        (&"allow_once".into(), "Nothing is waiting.\n".into())
    );
}

/// Builds a step that writes the JSON-RPC `frame` and does not wait for a response.
fn build_raw_jsonrpc_frame_step(frame: &Value) -> AgentScriptStep {
    AgentScriptStep::WriteRaw(format!("{frame}\n"), 1)
}

fn build_permission_request_step(session: &Value, id: &str, command: &str) -> AgentScriptStep {
    let input = json!({"command": command});
    let call = json!({"toolCallId": id, "kind": "execute", "title": command, "rawInput": input});
    let options = json!([{"optionId": "allow", "kind": "allow_once"}]);
    let params = json!({"sessionId": session, "toolCall": call, "options": options});
    build_raw_jsonrpc_frame_step(
        &json!({"id": id, "method": "session/request_permission", "params": params}),
    )
}

fn build_tool_command_update_step(id: &str, command: &str) -> AgentScriptStep {
    let input = json!({"command": command});
    AgentScriptStep::SendUpdate(
        json!({"sessionUpdate": "tool_call_update", "toolCallId": id, "rawInput": input}),
    )
}

#[test]
fn permission_request_inside_a_message_adds_no_paragraph_break() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let steps = [
        build_text_step("one "),
        build_permission_request_step(&hub.get_scripted_agent_state("a")["session"], "call", "ls"),
        // Ends with the response to the request.
        AgentScriptStep::WaitForInterrupt,
        build_text_step("two"),
    ];
    let reply = hub
        .start_scripted_turn("a", &steps)
        .expect_completed_reply();
    assert_eq!(reply, "one two");
}

#[test]
fn proposal_changed_after_it_was_shown_needs_a_new_approval() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "ask"]);
    let steps = [
        build_permission_request_step(&hub.get_scripted_agent_state("a")["session"], "call", "ls"),
        AgentScriptStep::WaitForInterrupt,
        build_tool_command_update_step("call", "ls"),
        build_text_step("UNCHANGED"),
        AgentScriptStep::WaitForInterrupt,
        build_tool_command_update_step("call", "touch other"),
        build_text_step("REVISED"),
        AgentScriptStep::WaitForInterrupt,
    ];
    let turn = hub.start_scripted_turn("a", &steps);
    turn.wait_for_frame_containing("Waiting for the owner");
    let first_id = get_pending_proposal_id(&env, "a");
    hub.steer_turn(&turn, "continue");
    turn.wait_for_frame_containing("UNCHANGED");
    assert_eq!(get_pending_proposal_id(&env, "a"), first_id);

    hub.steer_turn(&turn, "continue");
    turn.wait_for_frame_containing("REVISED");
    env.run_harnessctl(&["approve", &first_id])
        .assert_exit_code(2);
    let second_id = get_pending_proposal_id(&env, "a");
    turn.wait_for_frame_containing(&format!("harnessctl approve {second_id}"));
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["proposals", "show", &second_id]),
        &["touch other"],
    );
    env.run_harnessctl_expecting_success(&["approve", &second_id]);
    turn.expect_completed_reply();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &[&second_id, "allowed by the owner"],
    );
}

#[test]
fn proposal_changed_more_than_eight_times_is_rejected() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "ask"]);
    let mut steps = vec![build_permission_request_step(
        &hub.get_scripted_agent_state("a")["session"],
        "call",
        "ls",
    )];
    steps
        .extend((0..9).map(|index| build_tool_command_update_step("call", &format!("ls {index}"))));
    steps.push(AgentScriptStep::WaitForInterrupt);
    let turn = hub.start_scripted_turn("a", &steps);
    turn.wait_for_turn_done();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["rejected because the approval request"],
    );
}

#[test]
fn proposal_cancelled_by_the_adapter_is_withdrawn() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "ask"]);
    let session = &hub.get_scripted_agent_state("a")["session"];
    let cancel = json!({"method": "$/cancel_request", "params": {"requestId": "first"}});
    let steps = [
        build_permission_request_step(session, "first", "cancelled-command"),
        build_permission_request_step(session, "second", "waiting-command"),
        build_raw_jsonrpc_frame_step(&cancel),
        // Ends with the response to the cancelled request.
        AgentScriptStep::WaitForInterrupt,
        build_text_step("RESPONDED"),
        AgentScriptStep::WaitForInterrupt,
    ];
    let turn = hub.start_scripted_turn("a", &steps);
    turn.wait_for_frame_containing("RESPONDED");
    let proposals = env.run_harnessctl_expecting_success(&["proposals"]);
    assert_contains_all(&proposals, &["waiting-command"]);
    assert_contains_none(&proposals, &["cancelled-command"]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["withdrawn by the adapter: execute: cancelled-command"],
    );
}
