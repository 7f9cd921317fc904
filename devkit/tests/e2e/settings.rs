//! The settings file, and the daemon's start-up.

use devkit::{
    environment::{CommandOutput, Signal, TestEnvironment},
    wait::wait_until,
};

use crate::{assert_contains_all, assert_contains_none};

const SETTINGS_FILE: &str = ".config/harnessd/config.toml";

#[test]
fn invalid_settings_prevent_start() {
    let env = TestEnvironment::default();
    env.write_file(SETTINGS_FILE, "# mine\npolcy = 'agent-apply'\n");
    assert_contains_all(
        CommandOutput::run_and_capture(&mut env.build_command("harnessd"), "").assert_exit_code(78),
        &["line 2", "polcy"],
    );
}

#[test]
fn status_without_daemon_suggests_service_install() {
    let env = TestEnvironment::default();
    assert_contains_all(
        env.run_harnessctl(&["status"]).assert_exit_code(6),
        &["harnessctl service install"],
    );
}

/// Starts the daemon with a settings file that has a byte order mark, CRLF and comments.
fn start_daemon_with_commented_settings() -> TestEnvironment {
    let mut env = TestEnvironment::default();
    env.write_file(
        SETTINGS_FILE,
        "\u{feff}# café\r\npolicy = 'agent-propose' # why\r\n",
    );
    env.start_daemon();
    env
}

#[test]
fn second_daemon_refuses_to_start() {
    let env = start_daemon_with_commented_settings();
    assert_contains_all(
        CommandOutput::run_and_capture(&mut env.build_command("harnessd"), "").assert_exit_code(1),
        &["Another harnessd"],
    );
}

#[test]
fn settings_update_preserves_comments() {
    let env = start_daemon_with_commented_settings();
    env.run_harnessctl_expecting_success(&["agent", "policy", "agent-apply"]);
    assert_contains_all(
        env.read_file(SETTINGS_FILE),
        &["# café", "policy = \"agent-apply\" # why"],
    );
}

#[test]
fn reload_with_invalid_settings_changes_nothing() {
    let env = start_daemon_with_commented_settings();
    env.run_harnessctl_expecting_success(&["agent", "policy", "agent-apply"]);
    env.write_file(SETTINGS_FILE, "policy = 'all'");
    assert_contains_all(
        env.run_harnessctl(&["reload"]).assert_exit_code(2),
        &["line 1", "The active settings are unchanged"],
    );
    assert_eq!(
        env.run_harnessctl_expecting_success(&["agent", "policy"]),
        "agent-apply\n"
    );
}

#[test]
fn sighup_reloads_settings() {
    let env = start_daemon_with_commented_settings();
    env.run_harnessctl_expecting_success(&["agent", "policy", "agent-apply"]);
    env.write_file(SETTINGS_FILE, "policy = 'agent-propose'");
    env.signal_daemon(Signal::HUP);
    wait_until("the reload", || {
        env.run_harnessctl_expecting_success(&["agent", "policy"]) == "agent-propose\n"
    });
}

#[test]
fn start_flags_are_stored_replaced_and_unset() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&[
        "--allow-host",
        "a.test",
        "--allow-host",
        "b.test:22",
        "--verbose",
        "--max-rooms",
        "3",
    ]);
    assert_contains_all(
        env.read_file(SETTINGS_FILE),
        &[r#"allow-host = ["a.test", "b.test:22"]"#, "verbose = true"],
    );
    env.run_harnessctl_expecting_success(&[
        "start",
        "--allow-host",
        "c.test",
        "--unset",
        "verbose",
    ]);
    assert_contains_all(
        env.read_file(SETTINGS_FILE),
        &[r#"allow-host = ["c.test"]"#, "max-rooms = 3"],
    );
    assert_contains_none(env.read_file(SETTINGS_FILE), &["verbose"]);
}

#[test]
fn start_with_invalid_flag_changes_no_setting() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&[
        "--allow-host",
        "c.test",
        "--max-rooms",
        "3",
    ]);
    let before = env.read_file(SETTINGS_FILE);
    assert_contains_all(
        env.run_harnessctl(&[
            "start",
            "--max-rooms",
            "4",
            "--allow-host",
            "https://d.test",
        ])
        .assert_exit_code(2),
        &["allow-host", "HOST:PORT"],
    );
    assert_eq!(env.read_file(SETTINGS_FILE), before);
}

#[test]
fn damaged_pairing_stops_only_its_agent() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.write_file(
        ".privos/agent-harness/other.json",
        r#"{"agentId": "other", "botToken": "made-up-token"#,
    );
    env.restart_daemon(Signal::TERM, &hub);
    let status = env
        .run_harnessctl(&["status", "--check"])
        .assert_exit_code(3);
    assert_contains_all(&status, &["other  broken", "damaged", "quill  connected"]);
    assert_contains_none(&status, &["made-up-token"]);
}

#[test]
fn restored_pairing_file_is_served_after_reload() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.run_host_shell("mv .privos/agent-harness/quill.json .");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["reload"]),
        &["[agents.quill] has no effect"],
    );
    env.run_host_shell("mv quill.json .privos/agent-harness/; harnessctl reload");
    hub.wait_for_hello(2);
}

#[test]
fn doctor_reports_invalid_settings_notify_and_mount() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.write_file(
        SETTINGS_FILE,
        "notify = '~/absent'\nagents.quill.mount = ['~/gone']",
    );
    env.run_harnessctl_expecting_success(&["reload"]);
    env.write_file(SETTINGS_FILE, "nonsense = 1");
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).assert_exit_code(1),
        &["fail settings", "fail notify", "fail mount"],
    );
}
