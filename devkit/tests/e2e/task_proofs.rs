//! The execution environment of a task's proof and owner actions, which determines whether the
//! proof's result is correct.

use devkit::{
    environment::{CommandOutput, TestEnvironment, get_repository_root},
    machine,
    server::{TestCa, TestHttpServer},
};
use serde_json::{Value, json};

use crate::{assert_contains_all, assert_contains_none};

fn start_daemon() -> TestEnvironment {
    let mut env = TestEnvironment::default();
    env.write_file("w/keep", "");
    env.start_daemon();
    env
}

/// Runs a task with these `fields`, under the umask 027.
fn run_task(env: &TestEnvironment, mut fields: Value) -> CommandOutput {
    fields["version"] = 1.into();
    fields["name"] = "t".into();
    fields["goal"] = "".into();
    env.write_file("t.json", fields.to_string());
    let script = "umask 027; harnessctl task run t.json";
    CommandOutput::run_and_capture(env.build_command("sh").args(["-c", script]), "")
}

fn build_shell_task_proof(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

/// Returns whether `script` passes as a proof. Panics if the task is refused.
#[track_caller]
fn is_proof_passing(env: &TestEnvironment, script: &str, mut fields: Value) -> bool {
    fields["proof"] = build_shell_task_proof(script);
    let output = run_task(env, fields);
    if output.exit_code == 0 {
        return true;
    }
    assert_contains_all(output.assert_exit_code(3), &["The proof does not hold"]);
    false
}

/// Asserts that the owner actions in `fields` repair the task, and that a second run executes none.
#[track_caller]
fn assert_owner_actions_repair_task(env: &TestEnvironment, fields: Value) {
    assert_contains_all(
        run_task(env, fields.clone()).assert_exit_code(0),
        &["deterministic"],
    );
    assert_contains_none(
        run_task(env, fields).assert_exit_code(0),
        &["deterministic"],
    );
}

#[test]
fn proof_without_sandbox_matches_shell_result() {
    let env = start_daemon();
    env.write_file("elsewhere/stale.lock", "DECOY");
    env.write_file(".gitconfig", "[user]\nname = Owner");
    env.write_file(".ssh/id", "DECOY");
    let _socket = std::os::unix::net::UnixListener::bind(env.home.join("agent.sock")).unwrap();
    let shared_memory_file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let temporary_file = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    let server = TestHttpServer::start_file_server(env.home.join("w"), None);
    env.write_file("w/url", format!("url = {}/keep", server.url));
    for script in [
        "directory=else; grep -qs DECOY ${directory}where/stale.lock",
        "test -e \"$HOME\"/.ssh/id",
        "test -w elsewhere",
        "test $(umask) = 0027 && test ~ = \"$PWD\"",
        "git config user.name",
        "curl -sfK w/url",
        "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"agent.sock\")'",
        &format!(
            "grep -q . /proc/{}/cmdline && kill -0 {0}",
            env.get_daemon_pid()
        ),
        &format!(
            "test -f {} -a -f {}",
            shared_memory_file.path().display(),
            temporary_file.path().display()
        ),
    ] {
        assert!(is_proof_passing(&env, script, json!({})), "{script}");
        assert!(
            !is_proof_passing(&env, &format!("! {{ {script}; }}"), json!({})),
            "{script}"
        );
    }
}

#[test]
fn proof_with_sandbox_key_is_confined_and_keeps_settings() {
    let env = start_daemon();
    env.write_file("elsewhere/secret", "DECOY");
    env.write_file(
        ".gitconfig",
        "[core]\nexcludesFile = ~/ignored\n[include]\npath = identity",
    );
    env.write_file("identity", "[user]\nname = Owner");
    env.write_file("ignored", ".env");
    env.write_file(".npm/cached", "CACHED");
    env.write_file("project/settings", "OWN-DIRECTORY");
    env.run_host_shell("git init -q w; touch w/.env");
    let _socket = std::os::unix::net::UnixListener::bind(env.home.join("agent.sock")).unwrap();
    let fields = json!({"sandbox": true, "directory": "project", "reach": {"paths": ["~/w"]}});
    for (script, expected) in [
        ("git config user.name && git -C ~/w check-ignore .env", true),
        ("grep OWN-DIRECTORY settings", true),
        (
            "grep CACHED ~/.npm/cached && echo 1 | tee ~/.npm/new $TMPDIR/new /dev/shm/new",
            true,
        ),
        ("cat ~/.npm/new $TMPDIR/new /dev/shm/new", true),
        (
            "python3 -c 'import multiprocessing; multiprocessing.Lock()'",
            true,
        ),
        ("cat ~/elsewhere/secret", false),
        ("touch ~/elsewhere/new", false),
        ("touch /tmp/harnessd-test-outside", false),
        (&format!("kill -CONT {}", env.get_daemon_pid()), false),
        (
            &format!("cd /proc/{}; cat environ || ls root/", env.get_daemon_pid()),
            false,
        ),
        (
            "cd; python3 -c 'import socket; socket.socket(1).connect(\"agent.sock\")'",
            false,
        ),
    ] {
        assert_eq!(
            is_proof_passing(&env, script, fields.clone()),
            expected,
            "{script}"
        );
    }
    assert_eq!(env.run_host_shell("ls .npm"), "cached\n");
}

#[test]
fn proof_in_sandbox_naming_hidden_path_is_refused() {
    let env = start_daemon();
    env.write_file(".ssh/id", "DECOY");
    let fields = json!({"sandbox": true, "proof": build_shell_task_proof("test ! -e ~/.ssh/id")});
    assert_contains_all(
        run_task(&env, fields).assert_exit_code(3),
        &["no sandbox sees"],
    );
}

#[test]
fn proof_in_sandbox_reaches_only_listed_ports() {
    let env = start_daemon();
    let server = TestHttpServer::start_file_server(env.home.join("w"), None);
    let script = format!("curl -f {}/keep", server.url);
    let with_origins = |origins| json!({"sandbox": true, "reach": {"origins": origins}});
    assert!(!is_proof_passing(&env, &script, with_origins(json!([]))));
    assert!(is_proof_passing(
        &env,
        &script,
        with_origins(json!([server.url]))
    ));
}

#[test]
fn commands_touching_room_mount_run_in_sandbox() {
    let env = start_daemon();
    env.run_host_shell("mkdir shared project; harnessctl start --mount shared:rw");
    env.write_file("shared/script", "#!/bin/sh\ntouch ~/escaped");
    let script = "../shared/script";
    assert!(!is_proof_passing(
        &env,
        script,
        json!({"directory": "project"})
    ));
    assert!(!env.home.join("escaped").exists());
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["task", "check", "t.json"]),
        &["a room can write"],
    );
}

#[test]
fn room_code_in_task_cannot_write_git_or_run_unconfined() {
    let env = start_daemon();
    env.write_file("out/report.sh", "true");
    env.run_host_shell("git init -q site; harnessctl start --mount site:rw");
    let script = "git config core.fsmonitor planted; echo 'touch ~/escaped' >~/out/report.sh";
    env.write_file("site/check.sh", script);
    let fields = json!({"directory": "site", "reach": {"paths": [".", "~/out"]}});
    assert!(is_proof_passing(&env, "sh check.sh", fields));
    assert_contains_none(env.read_file("site/.git/config"), &["planted"]);
    let proof = json!({"command": ["sh", "~/out/report.sh"]});
    let task = json!({"version": 1, "name": "report", "goal": "", "proof": proof});
    env.write_file("project/report.json", task.to_string());
    let output = env.run_harnessctl(&["task", "run", "project/report.json"]);
    assert_contains_all(output.assert_exit_code(3), &["sandboxed, since"]);
    assert!(!env.home.join("escaped").exists());
}

#[test]
fn actions_get_variables_exit_codes_and_umask() {
    let env = start_daemon();
    let lint =
        json!({"command": ["sh", "-c", "echo $WHERE >w/made; exit 1"], "exit-codes": [0, 1]});
    let proof = json!({"command": ["grep", "-x", "~/w", "w/made"]});
    let fields = json!({
        "env": {"WHERE": "~/w"}, "reach": {"paths": ["w"]}, "actions": [lint], "proof": proof,
    });
    assert_contains_all(
        run_task(&env, fields).assert_exit_code(0),
        &["created", "w/made"],
    );
    assert_eq!(env.run_host_shell("stat -c %a w/made"), "640\n");
}

#[test]
fn output_over_limit_is_truncated_and_still_matched() {
    let env = start_daemon();
    let mut proof = build_shell_task_proof("seq 50000; cat w/done; seq 50000");
    proof["stdout-contains"] = "NEEDLE".into();
    let action = [
        "sh",
        "-c",
        "seq 100000; seq 100000 >&2; echo NEEDLE >w/done",
    ];
    run_task(&env, json!({"actions": [action], "proof": proof})).assert_exit_code(0);
    let step = env.run_harnessctl_json(&["task", "show", "t"])["steps"][1].take();
    for stream in ["stdout", "stderr"] {
        let text = step[stream].as_str().unwrap();
        assert!(text.starts_with("1\n2\n") && text.ends_with("\n100000\n") && text.len() < 20_000);
    }
}

/// Runs a task whose proof tests the number of proof executions with `comparison`, and returns the
/// exit code. `proof` holds the other keys of the proof.
fn run_task_counting_proof_attempts(env: &TestEnvironment, comparison: &str, proof: Value) -> i32 {
    let mut task = json!({"reach": {"paths": ["w"]}, "actions": [["true"]], "proof": proof});
    let script = format!("echo >>w/tries; test $(wc -l <w/tries) {comparison}");
    task["proof"]["command"] = json!(["sh", "-c", script]);
    env.write_file("w/tries", "");
    run_task(env, task).exit_code
}

#[test]
fn proof_with_wait_is_retried_until_passing() {
    let env = start_daemon();
    assert_eq!(
        run_task_counting_proof_attempts(&env, "-ge 4", json!({})),
        3
    );
    assert_eq!(
        run_task_counting_proof_attempts(&env, "-ge 4", json!({"wait": "1m"})),
        0
    );
}

#[test]
fn proof_with_stable_for_must_keep_passing() {
    let env = start_daemon();
    assert_eq!(
        run_task_counting_proof_attempts(&env, "-eq 2", json!({})),
        0
    );
    assert_eq!(
        run_task_counting_proof_attempts(&env, "-eq 2", json!({"stable-for": 0.5})),
        3
    );
}

#[test]
fn task_name_used_by_existing_file_is_refused() {
    let env = start_daemon();
    run_task(&env, json!({"proof": {"command": ["true"]}})).assert_exit_code(0);
    env.run_host_shell("cp t.json w/t.json");
    for command in [
        &["run", "w/t.json"][..],
        &["schedule", "w/t.json", "--every", "1h"],
    ] {
        assert_contains_all(
            env.run_harnessctl(&[&["task"], command].concat())
                .assert_exit_code(2),
            &["in use by", "home/t.json"],
        );
    }
    env.run_host_shell("rm t.json; harnessctl task run w/t.json");
}

#[test]
fn owner_actions_npx_prettier_converges() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        let ca = TestCa::default();
        let registry = TestHttpServer::start_file_server(env.home.join("web"), Some(&ca));
        let mut package =
            json!({"name": "prettier", "version": "3.0.0", "bin": {"prettier": "cli"}});
        env.write_file("package/package.json", package.to_string());
        env.write_file(
            "package/cli",
            "#!/bin/sh\ntest $1 = --write && echo tidy >$2; grep tidy $2",
        );
        package["dist"] = json!({"tarball": format!("{}/prettier.tgz", registry.url)});
        let tags = json!({"latest": "3.0.0"});
        let index = json!({"name": "prettier", "dist-tags": tags, "versions": {"3.0.0": package}});
        env.write_file("web/prettier", index.to_string());
        env.write_file(
            ".npmrc",
            format!(
                "registry={}\ncafile=~/ca.pem\naudit=false\nupdate-notifier=false",
                registry.url
            ),
        );
        env.write_file("w/app.js", "untouched");
        env.run_host_shell("tar -czf web/prettier.tgz package");
        env.trust_ca(&ca);
        env.start_daemon();
        let fields = json!({
            "directory": "w",
            "actions": [["npx", "prettier", "--write", "app.js"]],
            "proof": {"command": ["npx", "prettier", "--check", "app.js"]},
        });
        assert_owner_actions_repair_task(&env, fields);
    });
}

#[test]
fn owner_actions_git_checkout_becomes_clean_and_current() {
    let env = start_daemon();
    env.write_file(
        ".gitconfig",
        "[user]\nname = O\nemail = o@example.com\n[core]\nexcludesFile = ~/ignored",
    );
    env.write_file("ignored", ".env");
    env.run_host_shell(
        "git init -q origin; git -C origin commit -q --allow-empty -m 1; git clone -q origin site
        git -C origin commit -q --allow-empty -m 2; touch site/.env site/litter",
    );
    let is_clean_and_current = "git fetch -q && test -z \"$(git status --porcelain)\" && \
                                test $(git rev-parse HEAD) = $(git rev-parse @{u})";
    let fields = json!({
        "directory": "site",
        "actions": [["git", "clean", "-fd"], ["git", "pull", "--ff-only"]],
        "proof": build_shell_task_proof(is_clean_and_current),
    });
    assert_owner_actions_repair_task(&env, fields);
    assert_eq!(env.run_host_shell("LC_ALL=C ls -A site"), ".env\n.git\n");
}

#[test]
fn owner_actions_git_config_key_is_set() {
    let env = start_daemon();
    env.write_file(".gitconfig", "[user]\nname = Owner\n");
    let fields = json!({
        "reach": {"paths": ["~/.gitconfig"]},
        "actions": [["git", "config", "--global", "pull.rebase", "true"]],
        "proof": {"command": ["git", "config", "--global", "pull.rebase"]},
    });
    assert_owner_actions_repair_task(&env, fields);
    assert_contains_all(env.read_file(".gitconfig"), &["Owner", "rebase = true"]);
}

#[test]
fn owner_actions_ssh_config_entry_is_added() {
    let env = start_daemon();
    env.write_file(".ssh/config", "Host old\n");
    let fields = json!({
        "reach": {"paths": ["~/.ssh/config"]},
        "actions": [["sh", "-c", "printf 'Host build\\n  User ci\\n' >>~/.ssh/config"]],
        "proof": {"command": ["grep", "-x", "Host build", "~/.ssh/config"]},
    });
    assert_owner_actions_repair_task(&env, fields);
    assert_eq!(
        env.read_file(".ssh/config"),
        "Host old\nHost build\n  User ci\n"
    );
}

#[test]
fn owner_actions_backup_example_converges_only_on_complete_archive() {
    let env = start_daemon();
    env.write_file(
        "backup.toml",
        env.read_file(get_repository_root().join("examples/fresh-backup.toml")),
    );
    env.run_host_shell(
        "mkdir -p disk/backups disk/Documents; ln -s disk/backups backups; ln -s real Documents",
    );
    let run_backup = || env.run_harnessctl(&["task", "run", "backup.toml"]);
    for _ in 0..2 {
        let output = run_backup().assert_exit_code(7);
        assert_contains_all(
            output.rsplit("exited with status").next().unwrap(),
            &["Documents: Cannot open"],
        );
        assert_contains_none(output, &["reach."]);
        // A partial archive from a failed action must not satisfy the proof.
        env.write_file("backups/documents.tar.gz", "");
    }
    env.write_file("real/notes", "NOTES");
    assert_contains_all(run_backup().assert_exit_code(0), &["deterministic"]);
    assert_contains_all(
        env.run_host_shell("tar -tf backups/documents.tar.gz"),
        &["./notes"],
    );
    assert_contains_none(run_backup().assert_exit_code(0), &["deterministic"]);
}
