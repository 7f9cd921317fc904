//! The current binaries read and use the data that each release stored.
//!
//! `released/0.1.0/` has the files that 0.1.0 wrote, with `@ROOT@` for the test's root directory.
//!
//! `released/0.2.0/home.tar.gz` is a home directory that 0.2.0 wrote, and `json-output.json` is the
//! `--json` output for that home, by command. The home has agent `quill` with a commit in room `a`
//! and settings for room `b`, and three tasks: `move` converged and has an undo record, `edit` has
//! a pending proposal, and `nightly` has a schedule. Never edit these files.

use std::{
    fs,
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::{fs::symlink, net::UnixStream},
    },
    path::PathBuf,
};

use devkit::{
    environment::{CommandOutput, TestEnvironment, find_binary_directory, get_repository_root},
    hub::MockHub,
};
use serde_json::{Map, Value, json};

use crate::assert_contains_all;

/// The root directory in which 0.2.0 ran. The stored digests include absolute paths, so the
/// archive is valid only there.
const RECORDED_ROOT_NAME: &str = "harnessd-upgrade";
/// The ACP session of room `a` in the 0.2.0 database.
const RECORDED_SESSION_ID: &str = "67bade41cfbe9994";
/// Values that depend on the clock, the version or the host. Only the keys are compared.
const VOLATILE_VALUES: [&str; 8] = [
    "status/version",
    "status/started_ms",
    "status/agents/0/hub",
    "status/agents/0/since_ms",
    "status/agents/0/notes",
    "rooms/rooms/0/disk_bytes",
    "task list/tasks/2/next_ms",
    "task list/tasks/2/missed",
];

fn get_released_version_fixture_path(name: &str) -> PathBuf {
    get_repository_root()
        .join("devkit/tests/e2e/released")
        .join(name)
}

/// Asserts that `actual` has every key and value of `expected`. Additional keys are allowed.
/// `pointer` locates both values in the output.
fn assert_json_superset(pointer: &str, expected: &Value, actual: Option<&Value>) {
    let actual = actual.unwrap_or_else(|| panic!("{pointer} is missing"));
    match (expected, actual) {
        _ if VOLATILE_VALUES.contains(&pointer) => {}
        (Value::Object(fields), Value::Object(_)) => {
            for (key, value) in fields {
                assert_json_superset(&format!("{pointer}/{key}"), value, actual.get(key));
            }
        }
        (Value::Array(items), Value::Array(actual_items)) => {
            assert_eq!(items.len(), actual_items.len(), "{pointer}: {actual}");
            for (index, item) in items.iter().enumerate() {
                assert_json_superset(&format!("{pointer}/{index}"), item, actual.get(index));
            }
        }
        _ => assert_eq!(expected, actual, "{pointer}"),
    }
}

/// Runs each key of `outputs` as a command with `--json`, and compares the output with the value.
fn assert_cli_json_outputs_match(env: &TestEnvironment, outputs: &Map<String, Value>) {
    assert!(!outputs.is_empty());
    for (command, expected) in outputs {
        let arguments: Vec<_> = command.split(' ').chain(["--json"]).collect();
        let output = env.run_harnessctl(&arguments);
        // An error is printed on standard error, and includes the exit code.
        let (text, expected_exit_code) = match expected["exit"].as_i64() {
            Some(exit_code) => (output.stderr, exit_code),
            None => (output.stdout, 0),
        };
        assert_eq!(i64::from(output.exit_code), expected_exit_code, "{command}");
        let actual: Value = serde_json::from_str(&text).unwrap();
        assert_json_superset(command, expected, Some(&actual));
    }
}

/// Starts the current daemon in the home directory of 0.2.0, and waits for the hub connection.
fn start_in_v0_2_home() -> (TestEnvironment, MockHub) {
    let mut env = TestEnvironment::with_fixed_root(RECORDED_ROOT_NAME);
    let mut extract = env.build_command("tar");
    extract
        .args(["--no-same-owner", "-xpzf"])
        .arg(get_released_version_fixture_path("0.2.0/home.tar.gz"));
    CommandOutput::run_and_capture(&mut extract, "").assert_exit_code(0);
    for name in ["harnessd", "harnessctl", "scripted-agent"] {
        let installed_path = env.home.join(".local/bin").join(name);
        symlink(find_binary_directory().join(name), installed_path).unwrap();
    }
    let hub = MockHub::start("quill", None);
    let pairing_file = ".privos/agent-harness/quill.json";
    let mut pairing: Value = serde_json::from_str(&env.read_file(pairing_file)).unwrap();
    pairing["hubUrl"] = json!(hub.server.url);
    pairing["botToken"] = json!(hub.get_bot_token());
    env.write_file(pairing_file, pairing.to_string());
    env.start_daemon();
    hub.wait_for_hello(1);
    (env, hub)
}

fn get_pending_proposal_id(env: &TestEnvironment) -> String {
    let proposals = env.run_harnessctl_json(&["proposals"]);
    proposals["proposals"][0]["id"].as_str().unwrap().into()
}

#[test]
fn v0_2_json_output_keeps_keys_and_values() {
    let (env, _hub) = start_in_v0_2_home();
    devkit::wait::wait_until("the connection", || {
        env.run_harnessctl(&["status", "--check"]).exit_code == 0
    });
    let outputs = fs::read(get_released_version_fixture_path("0.2.0/json-output.json")).unwrap();
    assert_cli_json_outputs_match(&env, &serde_json::from_slice(&outputs).unwrap());
}

#[test]
fn v0_2_settings_apply_to_agent_and_room() {
    let (env, hub) = start_in_v0_2_home();
    assert_eq!(
        hub.run_shell_in_room("a", "cat ../../../../../notes/readme"),
        "NOTES"
    );
    assert_contains_all(hub.get_scripted_agent_state("a"), &["Answer briefly."]);
    hub.get_scripted_agent_state("b");
    let rooms = env.run_harnessctl_json(&["rooms", "--agent", "writer"]);
    assert_eq!(rooms["rooms"][1]["permissions"], "safe", "{rooms}");
}

#[test]
fn v0_2_variables_reach_only_their_scope() {
    let (_env, hub) = start_in_v0_2_home();
    let [own_room, other_room] =
        ["a", "new"].map(|room| hub.get_scripted_agent_state(room)["env"].take());
    assert_eq!(own_room["DEPLOY_TOKEN"], "made-up-0123456789");
    assert_eq!(other_room["DEPLOY_TOKEN"], Value::Null);
    assert_eq!([&own_room["EDITOR"], &other_room["EDITOR"]], ["vi", "vi"]);
}

#[test]
fn v0_2_session_is_resumed() {
    let (env, hub) = start_in_v0_2_home();
    let adapter_state = format!(".home/scripted-sessions/{RECORDED_SESSION_ID}/x");
    env.write_file(env.get_room_path("a").join(adapter_state), "");
    assert_eq!(
        hub.get_scripted_agent_state("a")["session"],
        RECORDED_SESSION_ID
    );
}

#[test]
fn v0_2_clone_record_keeps_clone_and_base() {
    let (env, hub) = start_in_v0_2_home();
    // The recorded base is `main`, also after the default branch of the upstream changes.
    env.run_host_shell(
        "git -C src/site checkout -q --orphan other; git -C src/site commit -qm other",
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["+WORK"],
    );
    assert_eq!(
        hub.run_shell_in_room("a", "git push -q && git log --format=%s"),
        "stored-work\nadd first\n"
    );
    assert_eq!(
        env.run_host_shell("git -C src/site log -1 --format=%s room/a"),
        "stored-work\n"
    );
}

#[test]
fn v0_2_undo_record_restores_files() {
    let (env, _hub) = start_in_v0_2_home();
    env.run_harnessctl_expecting_success(&["task", "undo", "move"]);
    assert_eq!(env.read_file("w/old"), "OLD");
    assert!(!env.home.join("w/moved").exists());
}

#[test]
fn v0_2_proposal_is_applied_on_approval() {
    let (env, _hub) = start_in_v0_2_home();
    env.run_harnessctl_expecting_success(&["approve", &get_pending_proposal_id(&env)]);
    assert_eq!(env.read_file("w/app.ini"), "port=80\n");
    assert_eq!(env.read_file("w/copy"), "KEEP");
}

#[test]
fn v0_2_proposal_with_changed_precondition_is_refused() {
    for (change, expected_message) in [
        (
            "echo host=a >>w/app.ini",
            "a file that it edits has changed",
        ),
        ("rm edit.json", "edit.json no longer exists"),
    ] {
        let (env, _hub) = start_in_v0_2_home();
        env.run_host_shell(change);
        let output = env.run_harnessctl(&["approve", &get_pending_proposal_id(&env)]);
        assert_contains_all(output.assert_exit_code(3), &[expected_message]);
        assert!(!env.home.join("w/copy").exists());
    }
}

#[test]
fn v0_2_schedule_command_runs_task() {
    let (env, _hub) = start_in_v0_2_home();
    let unit = env.read_file(".config/systemd/user/harnessd-task-nightly.service");
    let command = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart=:"));
    env.run_host_shell(command.unwrap());
    assert_eq!(env.read_file("w/scheduled"), "KEEP");
}

/// Starts the current daemon on the files of 0.1.0. Also returns the `--json` output of 0.1.0, by
/// command.
fn start_in_v0_1_home() -> (TestEnvironment, MockHub, Map<String, Value>) {
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("quill", None);
    let root = env.home.parent().unwrap().display().to_string();
    let path = env.variables["PATH"].clone();
    let read_fixture = |name: &str| {
        let text =
            fs::read_to_string(get_released_version_fixture_path("0.1.0").join(name)).unwrap();
        text.replace("@ROOT@", &root).replace("@PATH@", &path)
    };
    // The recorded history is old, and must not expire.
    env.write_file(
        ".config/harnessd/config.toml",
        format!("history-days = 65535\n{}", read_fixture("config.toml")),
    );
    env.write_file(
        ".local/state/harnessd/variables.json",
        read_fixture("variables.json"),
    );
    env.write_file("dump.sql", read_fixture("database.sql"));
    env.run_host_shell(
        "python3 -c \"import sqlite3; \
               sqlite3.connect('.local/state/harnessd/harnessd.db')\
               .executescript(open('dump.sql').read())\"",
    );
    let pairing = json!({
        "agentId": "quill", "hubUrl": hub.server.url, "botToken": hub.get_bot_token(),
        "agentRoomId": "home",
    });
    env.write_file(".privos/agent-harness/quill.json", pairing.to_string());
    env.write_file("w/keep", "KEEP");
    let recorded_outputs: Map<String, Value> =
        serde_json::from_str(&read_fixture("answers.json")).unwrap();
    let session = read_fixture("session");
    env.write_file(
        env.get_room_path("a")
            .join(format!(".home/scripted-sessions/{session}/x")),
        "",
    );

    env.start_daemon();
    (env, hub, recorded_outputs)
}

#[test]
fn v0_1_json_output_and_history_are_preserved() {
    let (env, _hub, recorded_outputs) = start_in_v0_1_home();
    assert_cli_json_outputs_match(&env, &recorded_outputs);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history"]),
        &["To allow it: harnessctl rooms allow a localhost:9 --agent quill"],
    );
}

#[test]
fn v0_1_settings_session_and_variables_apply_to_room() {
    let (_env, hub, _) = start_in_v0_1_home();
    let session = fs::read_to_string(get_released_version_fixture_path("0.1.0/session")).unwrap();
    assert_eq!(hub.wait_for_hello(1)["permissions"], "safe");
    let report = hub.get_scripted_agent_state("a");
    assert_eq!(report["session"], session);
    assert_eq!(
        [&report["env"]["DEPLOY_TOKEN"], &report["env"]["EDITOR"]],
        ["made-up-0123456789", "vi"]
    );
}

#[test]
fn v0_1_proposal_is_applied_on_approval() {
    let (env, _hub, recorded_outputs) = start_in_v0_1_home();
    env.run_harnessctl_expecting_success(&[
        "approve",
        recorded_outputs["proposals"]["proposals"][0]["id"]
            .as_str()
            .unwrap(),
    ]);
    assert_eq!(env.read_file("w/copy"), "KEEP");
}

#[test]
fn launcher_with_other_plan_version_asks_for_restart() {
    let env = TestEnvironment::default();
    let (mut daemon_socket, launcher_socket) = UnixStream::pair().unwrap();
    let plan = json!({"version": 999, "unknown": []}).to_string();
    daemon_socket.write_all(&plan.len().to_le_bytes()).unwrap();
    daemon_socket.write_all(plan.as_bytes()).unwrap();
    let status = env
        .build_command("harnessd")
        .arg("--internal-launch")
        .stderr(OwnedFd::from(launcher_socket))
        .status()
        .unwrap();
    assert_eq!(status.code(), Some(127));
    assert_contains_all(
        io::read_to_string(daemon_socket).unwrap(),
        &["launch plan version 999", "harnessctl service restart"],
    );
}
