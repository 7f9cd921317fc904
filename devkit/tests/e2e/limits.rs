//! Each documented limit, with input just under and far over the limit, on a daemon with capped
//! memory.

use devkit::{
    environment::{CommandOutput, TestEnvironment},
    hub::{MockHub, MockRelayCommand, build_skills_bundle},
    machine,
    script::{AgentScriptStep::*, build_text_step, encode_script_as_prompt},
};
use serde_json::json;

use crate::{assert_contains_all, proposals::get_pending_proposal_id};

const MIB: usize = 1 << 20;

fn start_daemon_with_memory_limit() -> (TestEnvironment, MockHub) {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    CommandOutput::run_and_capture(
        env.build_command("prlimit").args([
            format!("--pid={}", env.get_daemon_pid()),
            format!("--data={}", 1024 * MIB),
        ]),
        "",
    )
    .assert_exit_code(0);
    (env, hub)
}

#[track_caller]
fn assert_peak_memory_is_bounded(env: &TestEnvironment) {
    assert!(machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM") < 250.0);
}

#[test]
fn adapter_line_over_32_mib_fails_the_turn() {
    let (env, hub) = start_daemon_with_memory_limit();
    let line = |kibibytes| WriteRaw("x".repeat(1024), kibibytes);
    assert_eq!(
        hub.start_scripted_turn(
            "a",
            &[
                line(32 * 1024),
                WriteRaw("\n".into(), 1),
                build_text_step("fine")
            ]
        )
        .expect_completed_reply(),
        "fine"
    );
    assert_contains_all(
        hub.start_scripted_turn("a", &[line(4 << 20)])
            .expect_turn_failure(),
        &["32 MiB"],
    );
    assert_peak_memory_is_bounded(&env);
}

#[test]
fn reply_over_8_mib_fails_the_turn() {
    let (env, hub) = start_daemon_with_memory_limit();
    let chunk = "x".repeat(1024);
    assert_eq!(
        hub.start_scripted_turn("a", &[StreamText(chunk.clone(), 8 * 1024, 0)])
            .expect_completed_reply()
            .len(),
        8 * MIB
    );
    assert_contains_all(
        hub.start_scripted_turn("a", &[StreamText(chunk, 4 << 20, 0)])
            .expect_turn_failure(),
        &["8 MiB"],
    );
    assert_peak_memory_is_bounded(&env);
}

#[test]
fn adapter_stderr_flood_uses_bounded_memory() {
    let (env, hub) = start_daemon_with_memory_limit();
    assert_eq!(
        hub.run_shell_in_room(
            "a",
            "head -c 300000000 /dev/zero >/proc/$PPID/fd/2 2>/dev/null; echo fine"
        )
        .lines()
        .last(),
        Some("fine")
    );
    assert_peak_memory_is_bounded(&env);
}

#[test]
fn queued_bytes_over_limit_return_busy() {
    let (_env, hub) = start_daemon_with_memory_limit();
    hub.start_scripted_turn("a", &[build_text_step("begun"), WaitForInterrupt])
        .wait_for_frame_containing("begun");
    let start_large_turn = |key: &str| {
        hub.start_turn(
            "a",
            "",
            json!({"sessionKey": key, "promptFull": "x".repeat(100 * MIB - 1000)}),
        )
    };
    assert_eq!(
        ["1", "2", "3"].map(|key| start_large_turn(key).is_rejected_as_busy()),
        [false, false, true]
    );
}

#[test]
fn hub_frame_over_100_mib_causes_a_reconnect() {
    let (_env, hub) = start_daemon_with_memory_limit();
    hub.start_scripted_turn("a", &[build_text_step("begun"), WaitForInterrupt])
        .wait_for_frame_containing("begun");
    hub.send_relay_command(MockRelayCommand::Send("x".repeat(101 * MIB)));
    hub.wait_for_hello(2);
    // The turn in room `a` outlasts the connection, and still occupies that room.
    assert_eq!(
        hub.start_scripted_turn("b", &[build_text_step("fine")])
            .expect_completed_reply(),
        "fine"
    );
}

#[test]
fn queued_turns_over_limit_return_busy() {
    let (_env, hub) = start_daemon_with_memory_limit();
    let find_first_busy_index = |keys: &mut dyn Iterator<Item = usize>, room: &str| {
        let turns: Vec<_> = keys
            .map(|key| {
                hub.start_turn(
                    room,
                    &encode_script_as_prompt(&[WaitForInterrupt]),
                    json!({"sessionKey": format!("{room}{key}")}),
                )
            })
            .collect();
        turns.iter().position(|turn| turn.is_rejected_as_busy())
    };
    assert_eq!(
        [
            find_first_busy_index(&mut std::iter::repeat_n(0, 2000), "a"),
            find_first_busy_index(&mut (0..2000), "b")
        ],
        [Some(5), Some(50)]
    );
}

#[test]
fn turn_with_oversized_field_is_rejected() {
    let (_env, hub) = start_daemon_with_memory_limit();
    let is_accepted = |fields| {
        hub.start_turn("c", "", fields)
            .try_wait_for_turn_done()
            .is_some()
    };
    assert_eq!(
        [1024, MIB].map(|bytes| is_accepted(json!({"sessionKey": "k".repeat(bytes)}))),
        [true, false]
    );
    assert_eq!(
        [256, 9999].map(|files| is_accepted(
            json!({"attachments": vec![json!({"name": "", "mimeType": "", "data": ""}); files]})
        )),
        [true, false]
    );
    assert_eq!(
        [128, 9999].map(|bytes| is_accepted(json!({"roomId": "r".repeat(bytes)}))),
        [true, false]
    );
}

#[test]
fn pending_approvals_over_limit_are_rejected() {
    let (env, hub) = start_daemon_with_memory_limit();
    env.run_harnessctl_expecting_success(&["start", "--permissions", "ask"]);
    let turn = hub.start_scripted_turn(
        "a",
        &[RequestPermissionBatch(json!({"kind": "execute"}), 2000)],
    );
    turn.wait_for_frame_containing(&"reject_once\n".repeat(2000 - 32));
    assert_eq!(env.run_harnessctl_json(&["status"])["proposals"], 32);
}

#[test]
fn approval_over_1_mib_is_rejected() {
    let (env, hub) = start_daemon_with_memory_limit();
    env.run_harnessctl_expecting_success(&["start", "--permissions", "ask"]);
    let build_calls = |bytes| {
        let text = format!("{}end", "x".repeat(bytes));
        [
            json!({"title": text}),
            json!({"rawInput": {"command": text}}),
            json!({"content": [{"type": "diff", "path": "f", "newText": text}]}),
        ]
    };
    for (within_limit, too_large) in build_calls(MIB - 100).into_iter().zip(build_calls(8 * MIB)) {
        assert_eq!(
            hub.start_scripted_turn("b", &[RequestPermissionBatch(too_large, 1)])
                .expect_completed_reply(),
            "reject_once\n"
        );
        let turn = hub.start_scripted_turn("b", &[RequestPermissionBatch(within_limit, 1)]);
        turn.wait_for_frame_containing("Waiting for the owner");
        let id = get_pending_proposal_id(&env, "b");
        assert!(
            env.run_harnessctl_expecting_success(&["proposals", "show", &id])
                .contains("xend")
        );
        env.run_harnessctl_expecting_success(&["approve", &id]);
        assert_eq!(turn.expect_completed_reply(), "allow_once\n");
    }
}

#[test]
fn maximum_size_approvals_from_several_rooms_are_listed() {
    let (env, hub) = start_daemon_with_memory_limit();
    env.run_harnessctl_expecting_success(&["start", "--permissions", "ask"]);
    let call = json!({"kind": "execute", "rawInput": {"command": "x".repeat(MIB - 100)}});
    for room in ["a", "b", "c"] {
        hub.start_scripted_turn(room, &[RequestPermissionBatch(call.clone(), 33)])
            .wait_for_frame_containing("reject_once");
    }
    assert_eq!(
        env.run_harnessctl_json(&["proposals"])["proposals"]
            .as_array()
            .unwrap()
            .len(),
        96
    );
}

#[test]
fn turn_events_over_page_size_are_paginated() {
    let (env, hub) = start_daemon_with_memory_limit();
    let call =
        |title: &str| json!({"sessionUpdate": "tool_call", "title": title, "status": "completed"});
    let params =
        json!({"sessionId": hub.get_scripted_agent_state("a")["session"], "update": call("noise")});
    let noise = json!({"jsonrpc": "2.0", "method": "session/update", "params": params});
    let turn = hub.start_scripted_turn(
        "a",
        &[
            WriteRaw(format!("{noise}\n"), 10_000),
            SendUpdate(call("the last call")),
        ],
    );
    turn.expect_completed_reply();
    let first_page = env.run_harnessctl_expecting_success(&["history", "show", &turn.id]);
    let (_, command) = first_page
        .split_once("1 more event: ")
        .expect("the output must name the command for the next page");
    assert_contains_all(env.run_host_shell(command), &["the last call"]);
}

#[test]
fn unclosable_sessions_over_limit_restart_the_adapter() {
    let (env, hub) = start_daemon_with_memory_limit();
    env.run_harnessctl_expecting_success(&["start", "--command", "scripted-agent --never-close"]);
    let report = |thread: usize| {
        hub.start_turn(
            "a",
            &encode_script_as_prompt(&[ReportState]),
            json!({"sessionKey": thread.to_string()}),
        )
        .expect_scripted_agent_state()
    };
    let reports: Vec<_> = (0..100).map(report).collect();
    let by_process: Vec<_> = reports
        .chunk_by(|previous, next| previous["process"] == next["process"])
        .map(<[_]>::len)
        .collect();
    assert_eq!(by_process, [32, 32, 32, 4]);
    assert_eq!(report(0)["session"], reports[0]["session"]);
}

#[test]
fn image_over_inline_limit_is_sent_as_resource_link() {
    let (_env, hub) = start_daemon_with_memory_limit();
    let get_content_types = |bytes| {
        let image = json!({
            "name": "a.png",
            "mimeType": "image/png",
            "data": format!("iVBORw0KGgoA{}", "A".repeat(bytes - 12)),
        });
        hub.start_turn(
            "a",
            &encode_script_as_prompt(&[ReportBlockTypes]),
            json!({"attachments": [image]}),
        )
        .expect_completed_reply()
    };
    assert_eq!(
        [5_000_000, 90 * MIB].map(get_content_types),
        ["text image text", "text resource_link text"]
    );
}

#[test]
fn stalled_hub_keeps_memory_bounded() {
    let (env, hub) = start_daemon_with_memory_limit();
    let update = json!({
        "jsonrpc": "2.0",
        "method": "session/update",
        "params": {
            "sessionId": hub.get_scripted_agent_state("a")["session"],
            "update": {
                "sessionUpdate": "tool_call",
                "toolCallId": "1",
                "rawInput": {"text": "x".repeat(50_000)},
            },
        },
    });
    let turn = hub.start_scripted_turn(
        "a",
        &[
            WriteRaw(format!("{update}\n"), 2000),
            build_text_step("end"),
        ],
    );
    turn.wait_for_jsonrpc_response();
    hub.send_relay_command(MockRelayCommand::SetStalled(true));
    let mut previous_cpu_ms = 0.0;
    devkit::wait::wait_until("the daemon to stop using CPU", || {
        let cpu_ms = machine::read_cpu_time_ms(env.get_daemon_pid());
        std::mem::replace(&mut previous_cpu_ms, cpu_ms) == cpu_ms
    });
    hub.send_relay_command(MockRelayCommand::SetStalled(false));
    assert_eq!(
        (
            turn.expect_completed_reply(),
            turn.get_frame_params_by_method("turn.tool_use").len()
        ),
        ("end".into(), 2000)
    );
    assert!(
        machine::read_process_memory_mib(env.get_daemon_pid(), "RssAnon") < 30.0
            && machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM") < 70.0
    );
}

#[test]
fn variable_over_64_kib_is_rejected() {
    let (env, _hub) = start_daemon_with_memory_limit();
    let set_variable = |bytes| {
        CommandOutput::run_and_capture(
            env.build_command("harnessctl").args(["env", "set", "BIG"]),
            &"v".repeat(bytes),
        )
    };
    set_variable(64 << 10).assert_exit_code(0);
    assert_contains_all(set_variable(50 * MIB).assert_exit_code(2), &["64 KiB"]);
}

#[test]
fn task_file_over_4_mib_is_rejected() {
    let (env, _hub) = start_daemon_with_memory_limit();
    let task = |bytes| {
        format!(
            "version = 1\nname = 't'\ngoal = '{}'\nproof.command = ['true']",
            "g".repeat(bytes)
        )
    };
    env.write_file("task.toml", task(4 * MIB - 100));
    env.run_harnessctl_expecting_success(&["task", "run", "task.toml"]);
    env.run_host_shell("truncate --size 10G task.toml; mkfifo pipe.toml");
    ["task.toml", "pipe.toml"].iter().for_each(|file| {
        assert_contains_all(
            env.run_harnessctl(&["task", "run", file])
                .assert_exit_code(2),
            &["at most 4 MiB"],
        )
    });
}

/// A twentieth of the path limit must use well under a twentieth of the memory cap, regardless of
/// the length of the directory path.
#[test]
fn task_with_100000_paths_uses_bounded_memory() {
    let (env, _hub) = start_daemon_with_memory_limit();
    let directory = format!("root/{}", "long-name/".repeat(30));
    env.run_host_shell(&format!(
        "mkdir -p {directory}; cd {directory}; seq -f file-number-%g 100000 | xargs touch"
    ));
    let task = json!({
        "version": 1,
        "name": "t",
        "goal": "",
        "reach": {"paths": ["root"]},
        "actions": [["mv", "root/long-name", "root/moved"]],
        "proof": {"command": ["test", "-e", "root/moved"]},
    });
    env.write_file("t.json", task.to_string());
    let peak_before_mib = machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM");
    assert_eq!(
        env.run_harnessctl_json(&["task", "run", "t.json"])["steps"][1]["unlisted"],
        2 * (100_030 - 200)
    );
    assert!(
        machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM") - peak_before_mib < 30.0
    );
}

#[test]
fn owner_command_output_over_limit_is_truncated() {
    let (env, _hub) = start_daemon_with_memory_limit();
    let task = json!({
        "version": 1,
        "name": "t",
        "goal": "",
        "limits": {"output-bytes": 4 * MIB},
        "proof": {"command": ["head", "-c", (300 * MIB).to_string(), "/dev/zero"]},
    });
    env.write_file("t.json", task.to_string());
    let run = env.run_harnessctl_json(&["task", "run", "t.json"]);
    assert_eq!(run["outcome"], "converged");
    let stdout_bytes = run["steps"][0]["stdout"].as_str().unwrap().len();
    assert!((1..=4 * MIB).contains(&stdout_bytes), "{stdout_bytes}");
    assert_peak_memory_is_bounded(&env);
}

#[test]
fn skills_bundle_over_limit_is_rejected() {
    let (env, hub) = start_daemon_with_memory_limit();
    let update_skills = |files: usize, bytes: usize| {
        let names = (0..files)
            .map(|file| format!("skills/a/{file}"))
            .collect::<Vec<_>>();
        let text = "x".repeat(bytes);
        let files: Vec<_> = names
            .iter()
            .map(|name| (name.as_str(), text.as_str()))
            .collect();
        hub.state.with_lock(|state| {
            state.skills_bundle = Some(build_skills_bundle(
                &format!("{}.{bytes}", names.len()),
                &files,
            ))
        });
        env.run_harnessctl(&["skills", "update"])
    };
    update_skills(499, 10_000).assert_exit_code(0);
    assert_contains_all(update_skills(5000, 1).assert_exit_code(1), &["500 entries"]);
    assert_contains_all(
        update_skills(4, 5 * MIB).assert_exit_code(1),
        &["over 5 MiB"],
    );
}

#[test]
fn chat_input_oversized_or_not_utf8_is_rejected() {
    let (env, _hub) = start_daemon_with_memory_limit();
    let run_chat = |input: &str| {
        CommandOutput::run_and_capture(
            env.build_command("sh")
                .args(["-c", &format!("{input} | harnessctl chat")]),
            "",
        )
    };
    run_chat("yes | head -c 32M").assert_exit_code(0);
    assert_contains_all(run_chat("yes é").assert_exit_code(2), &["over 32 MiB"]);
    assert_contains_all(
        run_chat(r"printf 'caf\351'").assert_exit_code(2),
        &["not UTF-8"],
    );
}
