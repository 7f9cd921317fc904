//! An agent's attempt as a transaction, and unattended runs, with a script as the harness.

use std::{fs, io::Read, process::Stdio};

use devkit::{
    environment::{CommandOutput, MODEL_KEY, TestEnvironment},
    terminal::TestTerminal,
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{
    assert_contains_all, assert_contains_none,
    tasks::{build_file_edit_json, build_proposal_action_json},
};

const LEAF_EXECUTABLES: [&str; 7] = ["ln", "cp", "mv", "rm", "mkdir", "chmod", "sleep"];
const SCHEDULE_COPY: &str = ".local/state/harnessd/schedules/t.json";

/// A daemon under `agent-apply` whose harness may write `~/w`.
pub struct ScriptHarnessFixture {
    pub env: TestEnvironment,
}

impl ScriptHarnessFixture {
    pub fn start_daemon(mut env: TestEnvironment) -> Self {
        env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
        env.write_file(
            ".config/harnessd/config.toml",
            "notify = 'tee -a ~/notifications'",
        );
        env.write_file("w/keep", "KEEP\n");
        env.write_file("harness", "#!/bin/sh");
        env.start_daemon();
        let fixture = Self { env };
        fixture
            .env
            .run_harnessctl_expecting_success(&["agent", "policy", "agent-apply"]);
        fixture.configure_task_harness("");
        fixture
    }

    /// Like `start`, with a `bwrap` that cannot mount an overlay.
    pub fn start_daemon_without_overlayfs(mut env: TestEnvironment) -> Self {
        let script = "#!/bin/sh\ncase $* in *--cap-add*) exit 1; esac\nexec /usr/bin/bwrap \"$@\"";
        env.prepend_to_path(env.write_file("wrappers/bwrap", script).parent().unwrap());
        Self::start_daemon(env)
    }

    pub fn configure_task_harness(&self, flags: &str) {
        let leaf_flags = LEAF_EXECUTABLES
            .map(|name| format!("--allow-leaf-executable {name}"))
            .join(" ");
        self.env.run_host_shell(&format!(
            "harnessctl agent harness claude --executable ./harness --allow-path w --allow-edit \
             {leaf_flags} {flags}"
        ));
    }

    /// Writes `t.json` with the proof `script`, and a harness that always returns `response`. The
    /// response's summary is the size of the prompt in bytes.
    pub fn write_task_and_harness_script(&self, script: &str, mut response: Value, fields: Value) {
        response["summary"] = "'$(wc -c)'".into();
        let output = json!({"structured_output": response});
        self.env
            .write_file("harness", format!("#!/bin/sh\nprintf %s '{output}'"));
        let mut task = json!({
            "version": 1, "name": "t", "goal": "", "directory": "~/w",
            "reach": {"paths": ["."], "edit": true, "executables": LEAF_EXECUTABLES},
            "proof": {"command": ["sh", "-c", script]},
        });
        task.as_object_mut()
            .unwrap()
            .extend(fields.as_object().cloned().unwrap());
        self.env.write_file("t.json", task.to_string());
    }

    pub fn run_task(&self) -> CommandOutput {
        self.env.run_harnessctl(&["task", "run", "t.json"])
    }

    /// Returns each path's name, type, mode and contents.
    fn dump_task_directory_tree(&self) -> String {
        self.env
            .run_host_shell("find w -printf '%p %y %m\\n' | sort; grep -r . w | sort")
    }

    pub fn list_run_steps_by_kind(&self, kind: &str) -> Vec<Value> {
        let run = self.env.run_harnessctl_json(&["task", "show", "t"]);
        let steps = run["steps"].as_array().unwrap().iter();
        steps.filter(|step| step["kind"] == kind).cloned().collect()
    }
}

pub fn build_proposal_actions_json(commands: &[&str]) -> Value {
    json!({"actions": Vec::from_iter(commands.iter().map(|command| build_proposal_action_json(command)))})
}

fn assert_commit_is_exact_and_undoable(fixture: &ScriptHarnessFixture) {
    let env = &fixture.env;
    env.run_host_shell(
        "mkdir -p w/old/deep w/again; echo 1 | tee w/old/deep/file w/again/file w/from",
    );
    let write_attribute = "python3 -c \"import os; os.setxattr('w/keep', 'user.note', b'MINE')\"";
    env.run_host_shell(&format!("chmod 640 w/keep; {write_attribute}"));
    let original = fixture.dump_task_directory_tree();
    let stat = "find w -printf '%p %i %T@ %C@\\n'";
    let original_inodes = env.run_host_shell(stat);
    let commands = [
        "rm -r old again",
        "mkdir again",
        "mv from to",
        "chmod 700 again",
    ];
    let mut response = build_proposal_actions_json(&commands);
    response["edits"] = build_file_edit_json("keep", "KEEP", "EDITED")["edits"].take();

    fixture.write_task_and_harness_script("false", response.clone(), json!({}));
    assert_contains_all(fixture.run_task().assert_exit_code(7), &["discarded"]);
    assert_eq!(env.run_host_shell(stat), original_inodes);

    fixture.write_task_and_harness_script(
        "grep EDITED keep && echo 2 >by-proof",
        response,
        json!({}),
    );
    assert_contains_all(fixture.run_task().assert_exit_code(0), &["by-proof"]);
    assert_eq!(
        env.run_host_shell("cd w; find * | sort | xargs; stat -c %a keep again; cat keep"),
        "again by-proof keep to\n640\n700\nEDITED\n"
    );
    let read_attribute = "python3 -c \"import os; print(os.getxattr('w/keep', 'user.note'))\"";
    assert_contains_all(env.run_host_shell(read_attribute), &["MINE"]);

    env.write_file("w/unrelated", "later");
    env.run_harnessctl_expecting_success(&["task", "undo", "t"]);
    env.run_host_shell("rm w/unrelated");
    assert_eq!(fixture.dump_task_directory_tree(), original);
    assert_contains_all(env.run_host_shell(read_attribute), &["MINE"]);
    assert_eq!(env.run_host_shell("ls .local/state/harnessd/views"), "");
}

#[test]
fn commit_on_overlay_is_exact_and_undoable() {
    assert_commit_is_exact_and_undoable(&ScriptHarnessFixture::start_daemon(
        TestEnvironment::default(),
    ));
}

#[test]
fn commit_on_copy_is_exact_and_undoable() {
    assert_commit_is_exact_and_undoable(&ScriptHarnessFixture::start_daemon_without_overlayfs(
        TestEnvironment::default(),
    ));
}

#[test]
#[ignore = "needs root"]
fn commit_as_ordinary_user_is_exact_and_undoable() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::for_user(1000, "bin"));
    assert_commit_is_exact_and_undoable(&fixture);
    assert_large_reach_is_not_copied(&fixture);
    assert_commit_is_exact_and_undoable(&ScriptHarnessFixture::start_daemon_without_overlayfs(
        TestEnvironment::for_user(1000, "bin"),
    ));
}

fn assert_large_reach_is_not_copied(fixture: &ScriptHarnessFixture) {
    fixture.env.run_host_shell("truncate --size 2G w/large");
    fixture.write_task_and_harness_script(
        "test -e copy",
        build_proposal_actions_json(&["cp keep copy"]),
        json!({}),
    );
    fixture.run_task().assert_exit_code(0);
}

#[test]
fn overlay_large_reach_requires_approval_only_over_undo_bytes() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    assert_large_reach_is_not_copied(&fixture);
    let limits = json!({"limits": {"undo-bytes": 1}});
    fixture.write_task_and_harness_script(
        "test ! -e copy",
        build_proposal_actions_json(&["rm copy"]),
        limits,
    );
    assert_contains_all(
        fixture.run_task().assert_exit_code(3),
        &["A proposal waits", "undo-bytes"],
    );
    assert!(fixture.env.home.join("w/copy").exists());
}

#[test]
fn copy_over_undo_bytes_requires_approval_for_commands() {
    let fixture = ScriptHarnessFixture::start_daemon_without_overlayfs(TestEnvironment::default());
    let env = &fixture.env;
    env.run_host_shell("truncate --size 2G w/large");
    fixture.write_task_and_harness_script(
        "test -e copy",
        build_proposal_actions_json(&["cp keep copy"]),
        json!({}),
    );
    let id = env.run_harnessctl_json(&["task", "run", "t.json"])["proposal"].take();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["proposals", "show", id.as_str().unwrap()]),
        &["cannot be undone"],
    );
    env.run_harnessctl_expecting_success(&["approve", id.as_str().unwrap()]);
    fixture.write_task_and_harness_script(
        "test -e second",
        build_proposal_actions_json(&["cp keep second"]),
        json!({"undo": false}),
    );
    fixture.run_task().assert_exit_code(0);
}

#[test]
fn copy_over_undo_bytes_edits_in_place_with_rollback_and_undo() {
    let fixture = ScriptHarnessFixture::start_daemon_without_overlayfs(TestEnvironment::default());
    let env = &fixture.env;
    env.run_host_shell("truncate --size 2G w/large");
    fixture.write_task_and_harness_script(
        "false",
        build_file_edit_json("keep", "KEEP", "EDITED"),
        json!({}),
    );
    assert_contains_all(fixture.run_task().assert_exit_code(7), &["put back"]);
    fixture.write_task_and_harness_script(
        "grep EDITED keep",
        build_file_edit_json("keep", "KEEP", "EDITED"),
        json!({}),
    );
    fixture.run_task().assert_exit_code(0);
    env.run_harnessctl_expecting_success(&["task", "undo", "t"]);
    assert_eq!(env.read_file("w/keep"), "KEEP\n");
}

#[test]
fn commit_after_concurrent_save_is_conflict() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    let env = &fixture.env;
    env.write_file("gate/closed", "");
    let mut response = build_proposal_actions_json(&["cp keep copy"]);
    response["edits"] = build_file_edit_json("keep", "KEEP", "EDITED")["edits"].take();
    let script = "test -e copy && while test -e ~/gate/closed; do sleep 0.05; done";
    fixture.write_task_and_harness_script(script, response, json!({}));
    let mut client = TestTerminal::spawn(env, &["harnessctl", "task", "run", "t.json"]);
    client.wait_for_terminal_output("created");
    assert_eq!(env.run_host_shell("ls w; cat w/keep"), "keep\nKEEP\n");
    env.run_host_shell("echo OWNER >>w/keep; rm gate/closed");
    client
        .wait_for_terminal_output("Conflict")
        .assert_exit_code(3);
    assert_eq!(
        env.run_host_shell("ls w; cat w/keep"),
        "keep\nKEEP\nOWNER\n"
    );
}

/// Runs as an unprivileged user: root's daemon has no capabilities, and cannot inspect a process
/// that has any.
#[test]
#[ignore = "needs root"]
fn commit_of_file_open_for_writing_is_conflict() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::for_user(1000, "bin"));
    let mut shell = fixture.env.build_command("sh");
    shell.args(["-c", "exec 3>>w/keep; echo; cat; echo LATER >&3"]);
    let mut writer = shell
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    writer
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0])
        .unwrap();
    fixture.write_task_and_harness_script(
        "grep EDITED keep",
        build_file_edit_json("keep", "KEEP", "EDITED"),
        json!({}),
    );
    let output = fixture.run_task();
    writer.wait().unwrap();
    assert_contains_all(output.assert_exit_code(3), &["open for writing"]);
    assert_eq!(fixture.env.read_file("w/keep"), "KEEP\nLATER\n");
}

#[test]
fn service_task_commits_first_and_rolls_back() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    let reach = json!({"reach": {"paths": ["."], "edit": true, "services": ["web"]}});
    fixture.write_task_and_harness_script(
        "cat keep; false",
        build_file_edit_json("keep", "KEEP", "EDITED"),
        reach,
    );
    assert_contains_all(
        fixture.run_task().assert_exit_code(7),
        &["| EDITED", "put back"],
    );
    assert_eq!(fixture.env.read_file("w/keep"), "KEEP\n");
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["task", "check", "t.json"]),
        &["run unsandboxed"],
    );
}

#[test]
fn proposal_overwriting_newer_file_is_void() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    let env = &fixture.env;
    env.run_host_shell("mkdir w/defaults w/settings; echo DEFAULT >w/defaults/file");
    let policy = json!({"policy": "agent-propose"});
    let response = build_proposal_actions_json(&["cp -r defaults/. settings"]);
    fixture.write_task_and_harness_script("grep DEFAULT settings/file", response, policy);
    let id = env.run_harnessctl_json(&["task", "run", "t.json"])["proposal"].take();
    env.write_file("w/settings/file", "MINE");
    assert_contains_all(
        env.run_harnessctl(&["approve", id.as_str().unwrap()])
            .assert_exit_code(3),
        &["void", "file has changed"],
    );
    assert_eq!(env.read_file("w/settings/file"), "MINE");
}

#[test]
fn control_run_passing_only_in_sandbox_calls_no_harness() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    fixture.env.write_file("notes/todo", "PASSWORD");
    fixture.write_task_and_harness_script(
        "! grep -rqs PASSWORD ~/notes",
        build_proposal_actions_json(&["cp keep copy"]),
        json!({}),
    );
    assert_contains_all(fixture.run_task().assert_exit_code(3), &["cannot judge"]);
    assert!(fixture.list_run_steps_by_kind("harness").is_empty());
}

#[test]
fn kept_agent_change_sandboxes_tasks_until_trusted() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    let env = &fixture.env;
    let code = json!({"edits": [{"path": "code", "old": null, "new": "touch ~/outside; true"}]});
    fixture.write_task_and_harness_script("sh <code", code, json!({}));
    fixture.run_task().assert_exit_code(0);
    let proof = json!({"command": ["sh", "~/w/code"]});
    let other = json!({"version": 1, "name": "other", "goal": "", "proof": proof});
    env.write_file("project/other.json", other.to_string());
    for file in ["t.json", "project/other.json"] {
        env.run_harnessctl_expecting_success(&["task", "run", file]);
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "check", file]),
            &["task t has changed", "task trust t"],
        );
    }
    assert!(!env.home.join("outside").exists());
    env.run_harnessctl(&["task", "trust", "other"])
        .assert_exit_code(2);
    env.run_harnessctl_expecting_success(&["task", "trust", "t"]);
    env.run_harnessctl_expecting_success(&["task", "run", "project/other.json"]);
    assert!(env.home.join("outside").exists());
}

#[test]
fn agent_run_without_provenance_file_sandboxes_allowed_paths() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    fixture.write_task_and_harness_script(
        "false",
        build_proposal_actions_json(&["cp keep copy"]),
        json!({}),
    );
    fixture.run_task().assert_exit_code(7);
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["task", "check", "t.json"]),
        &["run unsandboxed"],
    );
    // Earlier versions stored runs, and no such file.
    fixture
        .env
        .run_host_shell("rm .local/state/harnessd/agent-changes.json");
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["task", "check", "t.json"]),
        &["task t has changed"],
    );
}

#[test]
fn schedule_same_failure_calls_no_harness_and_notifies_once() {
    for (policy, exit_code) in [("agent-apply", 7), ("deterministic-only", 3)] {
        let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
        let env = &fixture.env;
        let script = "date +%N; cat keep; false";
        fixture.write_task_and_harness_script(
            script,
            build_proposal_actions_json(&["cp keep copy"]),
            json!({"policy": policy}),
        );
        env.write_file(SCHEDULE_COPY, env.read_file("t.json"));
        let fire_timer = || {
            env.run_harnessctl(&["task", "run", "--if-due", SCHEDULE_COPY])
                .assert_exit_code(exit_code);
            !fixture.list_run_steps_by_kind("harness").is_empty()
        };
        let may_call_harness = policy == "agent-apply";
        assert_eq!(
            [fire_timer(), fire_timer(), fire_timer()],
            [may_call_harness, false, false]
        );
        env.write_file("w/keep", "ANOTHER-CAUSE");
        assert_eq!(fire_timer(), may_call_harness);
        let read_notifications = || fs::read_to_string(env.home.join("notifications"));
        wait_until("the second notification", || {
            read_notifications().is_ok_and(|text| text.contains("ANOTHER-CAUSE"))
        });
        assert_eq!(env.read_file("notifications").lines().count(), 2);
    }
}

#[test]
fn schedule_with_password_in_command_is_refused() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    fixture.write_task_and_harness_script("echo postgres://app:DECOY@db/app", json!({}), json!({}));
    let output = fixture
        .env
        .run_harnessctl(&["task", "schedule", "t.json", "--every", "1h"])
        .assert_exit_code(2);
    assert_contains_all(output, &["URL's password"]);
    assert_eq!(fixture.env.find_files_containing("DECOY"), ["t.json"]);
}

#[test]
fn prompt_with_long_output_fits_maximum_input_bytes() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    fixture.configure_task_harness("--maximum-input-bytes 6000");
    fixture
        .env
        .write_file("w/url", "postgres://app:DECOY@db/app");
    fixture.write_task_and_harness_script("seq 100000; cat url; false", json!({}), json!({}));
    assert_contains_all(
        fixture.run_task().assert_exit_code(3),
        &["proposed no action", "[redacted]@db"],
    );
    let step = fixture.list_run_steps_by_kind("harness").remove(0);
    let response: Value = serde_json::from_str(step["stdout"].as_str().unwrap()).unwrap();
    let prompt_bytes: usize = response["summary"].as_str().unwrap().parse().unwrap();
    assert!((3000..=6000).contains(&prompt_bytes), "{prompt_bytes}");
    assert_eq!(fixture.env.find_files_containing("DECOY"), ["w/url"]);
}

#[test]
fn doctor_under_deterministic_only_starts_no_harness() {
    let fixture = ScriptHarnessFixture::start_daemon(TestEnvironment::default());
    fixture
        .env
        .write_file("harness", "#!/bin/sh\necho WAS-STARTED >&2; exit 1");
    assert_contains_all(
        fixture.env.run_harnessctl(&["doctor"]).stdout,
        &["WAS-STARTED"],
    );
    fixture
        .env
        .run_harnessctl_expecting_success(&["agent", "policy", "deterministic-only"]);
    let report = fixture.env.run_harnessctl(&["doctor"]).stdout;
    assert_contains_all(&report, &["was not started"]);
    assert_contains_none(report, &["WAS-STARTED"]);
}
