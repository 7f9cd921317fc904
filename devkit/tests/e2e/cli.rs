//! The output of each command at 80 columns, and interactive behavior on a terminal.

use devkit::{
    environment::TestEnvironment,
    hub::{MockHub, build_skills_bundle},
    script::{AgentScriptStep::*, build_text_step, encode_script_as_prompt},
    terminal::TestTerminal,
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::assert_contains_all;

/// Patterns for output that varies between runs, each with a placeholder of the same width.
const SNAPSHOT_FILTERS: [(&str, &str); 14] = [
    (r"/var/tmp/hd\w{6}", "/var/tmp/hdXXXXXX"),
    (r"127\.0\.0\.1:\d+", "127.0.0.1:PPPPP"),
    (r"pair/\w+", "pair/TOKEN"),
    (r"\b[0-9a-f]{16}\b", "tttttttttttttttt"),
    (r"\b[0-9a-f]{13}\b", "ttttttttttttt"),
    (r"\b[0-9a-f]{8}\b", "iiiiiiii"),
    (r"\b[\d.]+ s\b", "0.0 s"),
    (r"(0\.0 s(?: ago)?)   ", "$1  "),
    (r"\d{4}-\d\d-\d\d", "YYYY-MM-DD"),
    (r"(\b[A-Z][a-z]{2} \d\d )\d\d:\d\d", "Mmm DD HH:MM"),
    (r"\d\d:\d\d:\d\d", "HH:MM:SS"),
    (r"[\d.]+ [KM]iB", "SIZE"),
    // A room's resource usage is first sampled one second after the room starts.
    (r"(SIZE +\d+%|- +-) +SIZE", "SIZE     0%   SIZE"),
    (r", SIZE, \d+% CPU", ""),
];

/// Starts a daemon with stub programs on `PATH`, so that the output of `doctor` does not depend on
/// the host.
fn start_with_stub_programs() -> TestEnvironment {
    let mut env = TestEnvironment::default();
    env.run_host_shell("mkdir bin; cp $(command -v scripted-agent) bin/agent");
    for engine in ["podman", "docker"] {
        env.write_file(
            format!("bin/{engine}"),
            "#!/bin/sh\necho no engine >&2; exit 1",
        );
    }
    // The stub hides the host's Node version from `doctor`.
    env.write_file("bin/node", "#!/bin/sh");
    env.prepend_to_path(&env.home.join("bin"));
    env.set_env("COLUMNS", "80");
    env.set_env("ANTHROPIC_API_KEY", "made-up-key");
    env.start_daemon();
    env
}

fn record_cli_transcript(env: &TestEnvironment, commands: &[&str]) -> String {
    let run = |command: &&str| {
        let output = env.run_harnessctl(&command.split(' ').collect::<Vec<_>>());
        let text = output.stdout + &output.stderr;
        assert!(
            text.lines().all(|line| line.chars().count() <= 80),
            "over 80 columns:\n{text}"
        );
        format!(
            "$ harnessctl {command}\n{text}{}\n",
            if output.exit_code == 0 {
                String::new()
            } else {
                format!("[exit {}]\n", output.exit_code)
            }
        )
    };
    commands.iter().map(run).collect()
}

fn assert_matches_snapshot(name: &str, text: &str) {
    insta::with_settings!({
        filters => SNAPSHOT_FILTERS,
        omit_expression => true,
        prepend_module_to_snapshot => false
    }, {
        insta::assert_snapshot!(name, text);
    });
}

#[test]
fn output_with_no_agent_matches_snapshot() {
    let commands = [
        "--help",
        "status",
        "rooms",
        "history",
        "skills list",
        "env list",
        "proposals",
        "task list",
        "agent policy",
        "agent harness",
        "agent policy --help",
        "logs -f",
        "policy agent-apply",
        "service restart",
        "chat hello",
        "unpair",
        "skills update",
        "approve 1",
        "history show 1",
        "task show 1",
        "task run absent.toml",
        "task unschedule a",
        "rooms cancel a",
        "status --agent nobody",
        "reload",
        "service uninstall",
        "setup",
    ];
    let env = start_with_stub_programs();
    assert_matches_snapshot("no-agent", &record_cli_transcript(&env, &commands));
}

#[test]
fn listing_with_json_flag_prints_an_object() {
    let env = start_with_stub_programs();
    for listing in [
        "status",
        "rooms",
        "history",
        "skills list",
        "env list",
        "proposals",
        "task list",
        "agent policy",
        "agent harness",
    ] {
        assert!(
            env.run_harnessctl_json(&listing.split(' ').collect::<Vec<_>>())
                .is_object()
        );
    }
}

#[test]
fn error_with_json_flag_includes_exit_code() {
    let env = start_with_stub_programs();
    let error: Value = serde_json::from_str(
        &env.run_harnessctl(&["--json", "unpair"])
            .assert_exit_code(2),
    )
    .unwrap();
    assert_eq!(error["exit"], 2);
}

#[test]
fn bash_completions_include_flags() {
    let env = start_with_stub_programs();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["completions", "bash"]),
        &["--allow-host"],
    );
}

#[test]
fn doctor_with_missing_credential_suggests_storing_shell_key() {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    let hub = MockHub::start("quill", None);
    assert_contains_all(env.pair_agent(&hub, &[]), &["There is no claude login"]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status"]),
        &["There is no claude login"],
    );
    env.set_env("ANTHROPIC_API_KEY", "only-in-this-shell");
    let doctor_output = env.run_harnessctl(&["doctor"]).assert_exit_code(1);
    env.run_host_shell(
        doctor_output
            .split("Store the variable with `")
            .nth(1)
            .unwrap()
            .split('`')
            .next()
            .unwrap(),
    );
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).stdout,
        &["ok   login", "ok   session"],
    );
}

#[test]
fn doctor_with_failing_adapter_reports_exit_status() {
    let mut env = TestEnvironment::default();
    env.set_env("ANTHROPIC_API_KEY", "made-up-key");
    let _hub = env.start_daemon_and_pair_hub(&[]);
    env.run_harnessctl_expecting_success(&["start", "--command", "false"]);
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).assert_exit_code(1),
        &["fail session", "exited with status 1"],
    );
}

#[test]
fn man_pages_document_task_keys() {
    let env = start_with_stub_programs();
    env.run_harnessctl_expecting_success(&["man-pages", "man"]);
    assert_contains_all(env.read_file("man/harnessctl-task.1"), &["proof.command"]);
}

#[test]
fn setup_with_json_flag_prints_json_lines() {
    let env = start_with_stub_programs();
    let run_setup = |command| {
        env.run_harnessctl(&[
            "setup",
            "--json",
            "--policy",
            "agent-apply",
            "--command",
            command,
        ])
    };
    let parse_json_lines = |stdout: &str| {
        stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>()
    };
    let failed = run_setup("absent");
    assert_eq!(
        (
            failed.exit_code,
            &parse_json_lines(&failed.stderr)[0]["exit"]
        ),
        (3, &json!(3))
    );
    assert_contains_all(
        &parse_json_lines(&failed.stdout)[0]["checks"],
        &[r#""result":"fail""#],
    );
    let passed = parse_json_lines(&run_setup("agent").assert_exit_code(0));
    assert!(passed[0]["checks"].is_array());
    assert_eq!(passed.last().unwrap()["status"], "completed");
}

#[test]
fn output_with_one_agent_matches_snapshot() {
    let env = start_with_stub_programs();
    let hub = MockHub::start("quill", None);
    hub.state.with_lock(|state| {
        state.skills_bundle = Some(build_skills_bundle("3.1", &[("skills/notes/SKILL.md", "")]))
    });
    env.write_file("site/index", "");
    env.write_file(
        "logs.toml",
        r#"version = 1
        name = "log-folder"
        goal = "There is a folder for logs."
        actions = [["mkdir", "site/logs"]]
        reach = { paths = ["site"], executables = ["cp", "ln"] }
        proof.command = ["test", "-d", "site/logs"]"#,
    );
    let mut text = record_cli_transcript(
        &env,
        &[
            &format!("pair {} --command agent", hub.get_pairing_url()),
            "agent policy agent-apply",
            "start --permissions ask",
            "chat hello",
        ],
    );

    let call = SendUpdate(json!({
        "sessionUpdate": "tool_call",
        "toolCallId": "1",
        "title": "Read notes.txt",
        "kind": "read",
        "status": "completed",
    }));
    let start_turn = |steps: &[_], display_prompt| {
        hub.start_turn(
            "GENERAL",
            &encode_script_as_prompt(steps),
            json!({"displayPrompt": display_prompt}),
        )
    };
    let first_turn = start_turn(
        &[call, RequestPermission("read".into()), build_text_step(".")],
        "What is in my notes?\u{1b}[2J",
    );
    first_turn.expect_completed_reply();
    start_turn(&[RequestPermission("execute".into())], "Tidy up")
        .wait_for_frame_containing("Waiting");
    start_turn(&[], "And then?").wait_for_jsonrpc_response();
    let id = env.run_harnessctl_json(&["proposals"])["proposals"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    text += &record_cli_transcript(
        &env,
        &[
            "status",
            "rooms",
            "proposals",
            &format!("proposals show {id}"),
            "skills update",
            "history",
            &format!("history show {}", first_turn.id),
            &format!("reject {id}"),
        ],
    );
    wait_until("the room to be idle", || {
        env.run_harnessctl_json(&["rooms"])["rooms"][0]["state"] == "idle"
    });
    text += &record_cli_transcript(
        &env,
        &[
            "rooms cancel GENERAL",
            "rooms set GENERAL --network listed",
            "rooms allow GENERAL git.example:22",
            "rooms reset GENERAL",
            "rooms prune --older-than 30d",
            "rooms remove terminal",
            "skills list",
            "env set EDITOR=vi",
            "env list",
            "env unset EDITOR",
            "agent harness claude --executable bin/agent --allow-path site \
             --allow-leaf-executable cp",
            "task check logs.toml",
            "task run logs.toml",
            "task list",
        ],
    );
    let run = env.run_harnessctl_json(&["task", "list"])["runs"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let doctor = record_cli_transcript(&env, &["doctor"]);
    // The list of missing skill dependencies depends on the host.
    text += doctor.split("warn skills").next().unwrap();
    assert_matches_snapshot(
        "one-agent",
        &(text
            + "\n"
            + &record_cli_transcript(
                &env,
                &[&format!("task show {run}"), "stop", "status", "unpair"],
            )),
    );
}

#[test]
fn output_with_five_agents_matches_snapshot() {
    let env = start_with_stub_programs();
    let hubs = ["ash", "birch", "cedar", "elm", "fir"].map(|agent| MockHub::start(agent, None));
    for hub in &hubs {
        env.pair_agent(hub, &[]);
        for room in 1..=8 {
            let turn = hub.start_scripted_turn(
                &format!("aB3xK9pQ7rT2mN5w{room}"),
                &[
                    build_text_step("begun"),
                    if room <= 2 {
                        WaitForInterrupt
                    } else {
                        build_text_step("")
                    },
                ],
            );
            if room <= 2 {
                _ = turn.wait_for_frame_containing("begun")
            } else {
                _ = turn.expect_completed_reply()
            }
        }
    }
    hubs[4].rotate_pairing_token();
    wait_until("the hub connection to close", || {
        env.run_harnessctl_json(&["status"])["agents"][4]["rooms"]
            .as_array()
            .unwrap()
            .iter()
            .all(|room| room["state"] == "idle")
    });
    assert_matches_snapshot(
        "five-agents",
        &record_cli_transcript(&env, &["status", "rooms", "stop"]),
    );
}

#[test]
fn pair_on_terminal_prompts_for_policy() {
    let env = start_with_stub_programs();
    let hub = MockHub::start("quill", None);
    TestTerminal::spawn(
        &env,
        &[
            "harnessctl",
            "pair",
            &hub.get_pairing_url(),
            "--command",
            "agent",
        ],
    )
    .wait_for_terminal_output("Policy [1-3]")
    .send_keys("3\n")
    .wait_for_terminal_output("runs unattended")
    .assert_exit_code(0);
}

#[test]
fn chat_on_terminal_runs_turns_that_watch_shows() {
    let env = start_with_stub_programs();
    let hub = MockHub::start("quill", None);
    env.pair_agent(&hub, &["--command", "agent"]);
    let mut watch = TestTerminal::spawn(&env, &["harnessctl", "watch", "--room", "terminal"]);
    watch.wait_for_terminal_output("Watching");
    let mut chat = TestTerminal::spawn(&env, &["harnessctl", "chat"]);
    chat.wait_for_terminal_output("> ")
        .send_keys(&format!(
            "{}\n",
            encode_script_as_prompt(&[build_text_step("begun\u{1b}[2J"), WaitForInterrupt])
        ))
        .wait_for_terminal_output("begun\\u{1b}[2J")
        .send_keys("\x03")
        .wait_for_terminal_output("cancelled");
    chat.wait_for_terminal_output("> ")
        .send_keys("again\n")
        .wait_for_terminal_output("Hello from the scripted agent")
        .wait_for_terminal_output("> ")
        .send_keys("\x04")
        .assert_exit_code(0);
    watch
        .wait_for_terminal_output("terminal turn")
        .wait_for_terminal_output("text")
        .wait_for_terminal_output("done     cancelled")
        .wait_for_terminal_output("done     completed")
        .send_keys("\x03");
}

#[test]
fn chat_on_terminal_prompts_for_approval() {
    let env = start_with_stub_programs();
    let hub = MockHub::start("quill", None);
    env.pair_agent(&hub, &["--command", "agent"]);
    env.run_harnessctl_expecting_success(&["start", "--permissions", "ask"]);
    TestTerminal::spawn(
        &env,
        &[
            "harnessctl",
            "chat",
            &encode_script_as_prompt(&[RequestPermission("edit".into())]),
        ],
    )
    .wait_for_terminal_output("Allow it?")
    .send_keys("y\n")
    .wait_for_terminal_output("allow_once")
    .assert_exit_code(0);
}
