//! The isolation and the results of the owner's commands after an agent has changed files.

use devkit::environment::{CommandOutput, TestEnvironment};
use serde_json::{Value, json};

use super::transactions::ScriptHarnessFixture;
use crate::{assert_contains_all, assert_contains_none};

fn start_daemon() -> ScriptHarnessFixture {
    ScriptHarnessFixture::start_daemon(TestEnvironment::default())
}

/// Has the agent of task `t` replace `w/keep` with a script that writes outside the reach.
fn commit_agent_code(fixture: &ScriptHarnessFixture) {
    let edit = json!({"path": "keep", "old": null, "new": "touch ~/escaped # EDITED"});
    fixture.write_task_and_harness_script("grep EDITED keep", json!({"edits": [edit]}), json!({}));
    fixture.run_task().assert_exit_code(0);
}

/// Runs the task `name` from the file `project/NAME.json`, with the proof `script`.
fn run_other_task(
    env: &TestEnvironment,
    name: &str,
    script: &str,
    mut task: Value,
) -> CommandOutput {
    task["version"] = 1.into();
    task["name"] = name.into();
    task["goal"] = "".into();
    task["policy"] = "deterministic-only".into();
    task["proof"] = json!({"command": ["sh", "-c", script]});
    let file = format!("project/{name}.json");
    env.write_file(&file, task.to_string());
    env.run_harnessctl(&["task", "run", &file])
}

#[test]
fn implicit_sandbox_with_different_view_requires_human() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.write_file("notes/todo", "PASSWORD");
    let script = "name=notes; ! grep -rqs PASSWORD \"$HOME\"/$name";
    let in_reach = json!({"directory": "~/w"});
    run_other_task(env, "earlier", script, in_reach.clone()).assert_exit_code(3);
    commit_agent_code(&fixture);
    let backup =
        json!({"directory": "~", "actions": [["touch", "w/archive"]], "reach": {"paths": ["w"]}});
    for (name, script, fields, expected) in [
        ("earlier", script, in_reach.clone(), "until now"),
        ("home", "test -e w/archive", backup, "sandbox cannot read"),
        (
            "named",
            "! grep -rqs PASSWORD ${HOME}/notes",
            in_reach,
            "reach.read",
        ),
    ] {
        for _ in 0..2 {
            let output = run_other_task(env, name, script, fields.clone());
            assert_contains_all(output.assert_exit_code(3), &[expected, "task trust t"]);
        }
    }
    assert!(!env.home.join("w/archive").exists());
    let accepted = json!({"directory": "~/w", "sandbox": true});
    let output = run_other_task(env, "earlier", "true", accepted);
    assert_contains_all(output.assert_exit_code(0), &["sandboxed, since the agent"]);
}

#[test]
fn refused_task_does_not_record_reach() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.write_file(".ssh/config", "");
    commit_agent_code(&fixture);
    let fields = json!({"directory": "~", "reach": {"paths": [".ssh/config"]}});
    let output = run_other_task(env, "ssh", "true", fields);
    assert_contains_all(output.assert_exit_code(3), &["task trust t"]);
    let record_file = ".local/state/harnessd/agent-changes.json";
    assert_contains_none(env.read_file(record_file), &[".ssh"]);
    env.write_file(record_file, "");
    let output = fixture.run_task();
    assert_contains_all(output.stdout + &output.stderr, &["remove that file"]);
}

#[test]
fn proof_with_unreadable_second_condition_calls_no_harness() {
    let fixture = start_daemon();
    fixture.env.write_file("notes/todo", "PASSWORD");
    let script = "grep -q EDITED keep && ! grep -rqs PASSWORD ~/notes";
    fixture.write_task_and_harness_script(script, json!({}), json!({}));
    assert_contains_all(
        fixture.run_task().assert_exit_code(3),
        &["cannot judge", "notes"],
    );
    assert!(fixture.list_run_steps_by_kind("harness").is_empty());
}

#[test]
fn agent_code_reached_indirectly_does_not_run_unconfined() {
    let mut env = TestEnvironment::default();
    env.prepend_to_path(env.write_file("tools/other", "").parent().unwrap());
    let fixture = ScriptHarnessFixture::start_daemon(env);
    let env = &fixture.env;
    env.write_file("w/check.sh", ". \"$(dirname \"$0\")\"/keep");
    env.write_file("project/wrapper.sh", "tool");
    commit_agent_code(&fixture);
    env.run_host_shell("chmod +x w/keep; ln -s ../w/keep tools/tool");
    for (index, (setup, script, directory)) in [
        ("true", "timeout 5 tool", "."),
        ("true", "sh wrapper.sh", "."),
        ("true", "sh ~/w/check.sh", "."),
        ("mv w renamed", "sh check.sh", "~/renamed"),
        ("mkdir all; mv renamed all/site", "cd s*e; . ./k*p", "~/all"),
        ("mv all/site/keep project/moved", "cat m*d | sh", "."),
    ]
    .into_iter()
    .enumerate()
    {
        env.run_host_shell(setup);
        let fields = json!({"directory": directory});
        run_other_task(env, &format!("case{index}"), script, fields).assert_exit_code(3);
        assert!(!env.home.join("escaped").exists(), "{script}");
    }
    env.run_harnessctl_expecting_success(&["task", "trust", "t"]);
    run_other_task(env, "trusted", "cat m*d | sh", json!({})).assert_exit_code(0);
    assert!(env.home.join("escaped").exists());
}

#[test]
fn agent_change_to_included_git_config_sandboxes_every_task() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.write_file(".gitconfig", "[include]\npath = w/keep");
    commit_agent_code(&fixture);
    let output = run_other_task(env, "other", "true", json!({}));
    assert_contains_all(output.assert_exit_code(0), &["sandboxed, since the agent"]);
}

#[test]
fn sandbox_reads_xdg_symlinked_and_conditional_git_settings() {
    let mut env = TestEnvironment::default();
    env.set_env(
        "XDG_CONFIG_HOME",
        env.home.join(".config").display().to_string(),
    );
    let fixture = ScriptHarnessFixture::start_daemon(env);
    let env = &fixture.env;
    fixture.configure_task_harness("--allow-path ~");
    env.write_file("dotfiles/ignore", ".env");
    env.write_file(
        "dotfiles/work",
        "[core]\nexcludesFile = ~/dotfiles/ignore # comment",
    );
    env.write_file(
        "dotfiles/config",
        "[includeIf \"gitdir:~/w/\"]\npath = dotfiles/work",
    );
    env.run_host_shell("git init -q w; touch w/.env; mkdir -p xdg/git");
    let script = "test \"$XDG_CONFIG_HOME\" && git check-ignore .env";
    for (setup, variables) in [
        (
            "ln -s ../../dotfiles/ignore xdg/git",
            json!({"XDG_CONFIG_HOME": "~/xdg"}),
        ),
        ("ln -s dotfiles/config .gitconfig", json!({})),
    ] {
        env.run_host_shell(setup);
        let fields = json!({"directory": "~/w", "sandbox": true, "env": variables});
        run_other_task(env, "git", script, fields).assert_exit_code(0);
    }
}
