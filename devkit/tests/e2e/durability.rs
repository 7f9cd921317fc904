//! Data survives a restart, a full disk, a locked or corrupt database, and a slow hub.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::fs::FileExt,
    process::Stdio,
};

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::{MockHub, MockRelayCommand},
    machine,
    script::{AgentScriptStep, build_text_step},
    wait::wait_until,
};

use crate::{assert_contains_all, assert_contains_none};

const DATABASE_PATH: &str = ".local/state/harnessd/harnessd.db";

/// Returns a test environment whose home directory is a 24 MiB tmpfs. Needs a private mount
/// namespace.
pub fn create_environment_with_small_home() -> TestEnvironment {
    let env = TestEnvironment::default();
    env.run_host_shell("mount -t tmpfs -o size=24m tmpfs ~");
    env
}

fn fill_disk(env: &TestEnvironment) {
    env.run_host_shell("cat /dev/zero >>filler 2>/dev/null || true");
}

#[test]
fn room_files_survive_restarts() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.run_shell_in_room(
        "a",
        "echo PRIVOS_APP_ID=WORK-1 >.env; rm .claude/skills; mkdir .claude/skills; echo WORK-2 \
         >.claude/skills/own
         echo WORK-3 >>CLAUDE.md; rm AGENTS.md; mkdir AGENTS.md; echo WORK-4 >AGENTS.md/notes; \
         rm -r .privos
         echo WORK-5 >.privos; echo WORK-6 >~/.claude/settings.json; echo WORK-7 >~/.claude/.notes",
    );
    env.run_harnessctl_expecting_success(&["start", "--permissions", "safe"]);
    for _ in 0..2 {
        env.restart_daemon(Signal::TERM, &hub);
        assert_eq!(
            hub.run_shell_in_room(
                "a",
                "grep -rho 'WORK-.' . | sort | tr -d 'WORK\\n-'; cat .claude/skills/own"
            ),
            "1234567WORK-2\n"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn stop_and_cleanup_commands_work_on_a_full_disk() {
    machine::run_test_in_system_namespace(|| {
        let mut env = create_environment_with_small_home();
        let hub = env.start_daemon_and_pair_hub(&[]);
        for room in ["old", "gone", "used"] {
            hub.run_shell_in_room(room, "echo x >file");
        }
        env.store_secret("A_KEY", "some-secret");
        let other_hub = MockHub::start("other", None);
        fill_disk(&env);
        assert_contains_all(
            env.run_harnessctl(&["pair", &other_hub.get_pairing_url()])
                .assert_exit_code(1),
            &["No space"],
        );

        wait_until("the history to run out of space", || {
            assert_eq!(
                hub.start_scripted_turn("used", &[build_text_step("still here")])
                    .expect_completed_reply(),
                "still here"
            );
            fill_disk(&env);
            env.run_harnessctl_expecting_success(&["status"])
                .contains("Free some disk space")
        });
        let get_last_turn_ms = |env: &TestEnvironment| {
            env.run_harnessctl_json(&["rooms"])["rooms"][2]["last_turn_ms"].take()
        };
        let before = get_last_turn_ms(&env);
        env.stop_daemon(Signal::TERM);
        fill_disk(&env);
        env.start_daemon();
        assert_eq!(
            (get_last_turn_ms(&env), &hub.wait_for_hello(2)["isolation"]),
            (before, &"wrap".into())
        );

        let commands = [
            "rooms remove gone",
            "env unset A_KEY",
            "agent policy agent-propose",
            "stop",
        ];
        for command in commands
            .into_iter()
            .chain(["rooms prune --older-than 1s", "unpair"])
        {
            fill_disk(&env);
            env.run_harnessctl_expecting_success(&command.split(' ').collect::<Vec<_>>());
        }
        env.stop_daemon(Signal::KILL);
        fill_disk(&env);
        env.start_daemon();
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["status"]),
            &["agent-propose", "No agent is paired"],
        );
        env.run_host_shell("rm filler");
        env.pair_agent(&other_hub, &[]);
    });
}

#[test]
fn locked_database_blocks_no_turn_and_loses_no_write() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let lock_script = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1], timeout=60); \
                db.execute('BEGIN IMMEDIATE'); print(flush=True); input()";
    let mut python = env.build_command("python3");
    let mut lock_holder = python
        .args(["-c", lock_script, DATABASE_PATH])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(lock_holder.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    let session = hub.get_scripted_agent_state("a")["session"].take();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status"]),
        &["database is locked"],
    );
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).assert_exit_code(1),
        &["fail database"],
    );

    lock_holder.stdin.take().unwrap().write_all(b"\n").unwrap();
    lock_holder.wait().unwrap();
    wait_until("the turn in the history", || {
        env.run_harnessctl_expecting_success(&["history"])
            .contains("completed")
    });
    env.restart_daemon(Signal::KILL, &hub);
    assert_eq!(hub.get_scripted_agent_state("a")["session"], session);
}

#[test]
fn corrupt_database_page_loses_only_its_rows() {
    for table in ["sessions", "turns", "events_refused"] {
        let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
        let session = hub.get_scripted_agent_state("a")["session"].take();
        env.stop_daemon(Signal::TERM);
        let find_page_script = format!(
            "import sqlite3; db = sqlite3.connect('{DATABASE_PATH}'); db.execute('PRAGMA \
             wal_checkpoint(TRUNCATE)'); print(db.execute('SELECT rootpage FROM sqlite_schema \
             WHERE name = ?', ['{table}']).fetchone()[0])"
        );
        let page: u64 = env
            .run_host_shell(&format!("python3 -c \"{find_page_script}\""))
            .trim()
            .parse()
            .unwrap();
        let file = fs::File::options()
            .write(true)
            .open(env.home.join(DATABASE_PATH))
            .unwrap();
        file.write_all_at(&[0xff; 4096], (page - 1) * 4096).unwrap();

        env.start_daemon();
        hub.wait_for_hello(2);
        assert_eq!(
            hub.get_scripted_agent_state("a")["session"] == session,
            table != "sessions"
        );
        assert_contains_all(
            env.run_harnessctl(&["doctor"]).assert_exit_code(1),
            &["fail database", "damaged", "rebuilt"],
        );
        assert_eq!(
            env.run_harnessctl_json(&["history"])["turns"]
                .as_array()
                .unwrap()
                .len(),
            if table == "turns" { 1 } else { 2 }
        );
        env.run_host_shell(&format!("rm {DATABASE_PATH}.damaged-*"));
        let doctor_output = env.run_harnessctl(&["doctor"]).stdout;
        assert_contains_all(&doctor_output, &["ok   "]);
        assert_contains_none(doctor_output, &["database"]);
    }
}

#[test]
fn stalled_hub_receives_only_the_latest_text() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let wait_command = "touch waiting; until [ -e go ]; do sleep 0.01; done";
    let stream_step = AgentScriptStep::StreamText("x".repeat(20_000), 12, 120);
    let turn = hub.start_scripted_turn(
        "a",
        &[
            devkit::script::build_shell_step(wait_command),
            stream_step,
            devkit::script::build_shell_step("touch said"),
        ],
    );
    wait_until("the turn", || {
        env.get_room_path("a").join("waiting").exists()
    });
    hub.send_relay_command(MockRelayCommand::SetStalled(true));
    env.write_file(env.get_room_path("a").join("go"), "");
    wait_until("all the text", || {
        env.get_room_path("a").join("said").exists()
    });
    hub.send_relay_command(MockRelayCommand::SetStalled(false));
    assert_eq!(turn.expect_completed_reply().len(), 240_000);
    assert!(
        turn.get_frame_params_by_method("turn.chunk").len() <= 3,
        "stale copies were queued"
    );
}

#[test]
fn placeholder_directories_for_room_are_never_created() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.write_file("notes", "mounted\n");
    for (room, mount) in [("reader", "~"), ("writer", "~:rw")] {
        env.run_harnessctl_expecting_success(&["rooms", "set", room, "--mount", mount]);
        let command = format!("cat {}/notes", env.home.display());
        assert_eq!(hub.run_shell_in_room(room, command), "mounted\n");
        assert_contains_none(env.run_host_shell("ls -A"), &[".kube", ".ssh", ".aws"]);
    }
}

#[test]
fn placeholder_directories_for_task_are_removed_after_crash() {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    let marker = env.home.join("action-marker");
    let task = serde_json::json!({
        "version": 1,
        "name": "t",
        "goal": "",
        "sandbox": true,
        "reach": {"paths": [env.home]},
        "actions": [["sh", "-c", format!("sleep 99; : {}", marker.display())]],
        "proof": {"command": ["false"]},
    });
    env.write_file("t.json", task.to_string());
    env.run_host_shell("harnessctl task run t.json >/dev/null 2>&1 &");
    wait_until("the action to start", || {
        !machine::find_processes_referencing(&marker).is_empty()
    });
    env.stop_daemon(Signal::KILL);
    assert!(env.home.join(".kube").is_dir());
    env.write_file(".aws/credentials", "written by the owner");
    env.start_daemon();
    wait_until("removal of `.kube`", || !env.home.join(".kube").exists());
    assert_eq!(env.read_file(".aws/credentials"), "written by the owner");
}
