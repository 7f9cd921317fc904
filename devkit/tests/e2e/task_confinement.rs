//! Confinement of a task's actions, and the message and exit code of each run that fails.

use devkit::{
    environment::{CommandOutput, TestEnvironment},
    machine,
    model::MockModelAction,
    server::{TestCa, TestHttpServer},
};
use serde_json::{Value, json};

use crate::{
    assert_contains_all, assert_contains_none,
    gateway::write_test_package_registry,
    tasks::{
        TaskFixture, build_model_proposal_response, build_proposal_action_json,
        build_repair_proposal,
    },
};

const LEAF_EXECUTABLE_FLAGS: &str = "--allow-leaf-executable cp --allow-leaf-executable rm \
                      --allow-leaf-executable mv --allow-leaf-executable sleep \
                      --allow-leaf-executable cat";

#[test]
fn package_install_with_npm_and_pip_runs_no_script() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        let ca = TestCa::default();
        let registry = TestHttpServer::start_file_server(env.home.join("web"), Some(&ca));
        write_test_package_registry(&env, &registry.url);
        env.trust_ca(&ca);
        let fixture = TaskFixture::new("claude", env).start_daemon(
            "agent-apply",
            &format!(
                "--allow-leaf-executable npm --allow-leaf-executable pip3 --allow-origin {}",
                registry.url
            ),
        );
        let reach =
            json!({"paths": ["site"], "executables": ["npm", "pip3"], "origins": [registry.url]});
        let proof = json!({
            "command": [
                "ls", "site/node_modules/greeting/package.json", "site/py/greeting-1.dist-info",
            ],
        });
        fixture.write_task_file(
            build_model_proposal_response(&[
                build_proposal_action_json("npm install --prefix site greeting"),
                build_proposal_action_json("pip3 install --target site/py greeting"),
            ]),
            json!({"reach": reach, "proof": proof}),
        );
        assert_contains_all(
            fixture.run_task().assert_exit_code(0),
            &[
                "--ignore-scripts",
                "--only-binary=:all:",
                "site/node_modules",
            ],
        );
        assert_eq!(fixture.env.run_host_shell("find site -name script-ran"), "");
    });
}

/// Starts a daemon and two HTTPS servers that serve `/page`.
fn start_daemon_with_https_servers() -> (TestEnvironment, [TestHttpServer; 2]) {
    let mut env = TestEnvironment::default();
    let ca = TestCa::default();
    let servers =
        [(), ()].map(|()| TestHttpServer::start_file_server(env.home.join("root"), Some(&ca)));
    env.write_file("root/page", "");
    env.write_file("outside/kept", "");
    env.trust_ca(&ca);
    env.start_daemon();
    (env, servers)
}

/// Runs `script` as the owner's action in a sandbox that can write `root` and connect to `listed`,
/// and returns the action's step. The owner's actions may be any program, so only the sandbox
/// restricts `script`.
fn run_sandboxed_task_action(
    env: &TestEnvironment,
    listed: &TestHttpServer,
    root: &str,
    script: &str,
) -> Value {
    let reach = json!({"paths": [root], "read": ["outside"], "origins": [listed.url]});
    let task = json!({
        "version": 1,
        "name": "t",
        "goal": "",
        "sandbox": true,
        "reach": reach,
        "actions": [["sh", "-c", script]],
        "proof": {"command": ["false"]},
    });
    env.write_file("t.json", task.to_string());
    let run = env.run_harnessctl_json(&["task", "run", "t.json"]);
    let mut steps = run["steps"].as_array().unwrap().iter();
    steps
        .find(|step| step["kind"] == "deterministic")
        .expect("an action")
        .clone()
}

#[test]
fn sandbox_write_outside_reach_fails() {
    let (env, [listed, _]) = start_daemon_with_https_servers();
    for script in [
        "touch outside/direct",
        "ln -s ../outside root/link && touch root/link/by-link",
        "setsid -w sh -c 'sh -c \"rm outside/kept\"'",
    ] {
        assert_contains_all(
            &run_sandboxed_task_action(&env, &listed, "root", script)["stderr"],
            &["Read-only file system"],
        );
    }
    assert_eq!(env.run_host_shell("ls outside"), "kept\n");
}

#[test]
fn sandbox_connects_only_to_listed_origins() {
    let (env, [listed, unlisted]) = start_daemon_with_https_servers();
    let run_script = |script: String| run_sandboxed_task_action(&env, &listed, "root", &script);
    let step = run_script(format!("curl -sfo root/fetched {}/page", listed.url));
    assert_eq!(step["created"], json!([env.home.join("root/fetched")]));
    let step = run_script(format!("curl -s {}/page", unlisted.url));
    assert_eq!(step["exit_code"], 7);
    let step = run_script(format!("curl -s --noproxy '' {}/page", unlisted.url));
    assert_contains_all(step, &["harnessd refused"]);
    assert_eq!(unlisted.connection_count(), 0);
}

#[test]
fn sandbox_reach_above_home_hides_credentials_and_daemon_files() {
    let (env, [listed, _]) = start_daemon_with_https_servers();
    env.write_file(".ssh/id", "DECOY");
    let step = run_sandboxed_task_action(
        &env,
        &listed,
        "..",
        "cat .ssh/id .local/state/harnessd/harnessd.db; echo x >.config/harnessd/config.toml; ls \
         ../run/harnessd/control.sock; touch inside",
    );
    assert_eq!(
        (
            &step["stdout"],
            &step["created"],
            env.home.join(".config/harnessd/config.toml").exists()
        ),
        (&json!(""), &json!([env.home.join("inside")]), false)
    );
}

/// Returns a proposal of the repair, followed by `second_action`.
fn build_repair_proposal_with_action(second_action: Value) -> MockModelAction {
    build_model_proposal_response(&[
        build_proposal_action_json("cp site/config.example site/config"),
        second_action,
    ])
}

/// Returns a proposal whose second action declares `value` in the list `field`.
fn build_proposal_with_declared_field(field: &str, value: &str) -> MockModelAction {
    let mut second_action = build_proposal_action_json("cat site/config");
    second_action[field] = json!([value]);
    build_repair_proposal_with_action(second_action)
}

/// Runs each of `cases`: a model response, task fields, and the expected exit code and message.
/// Asserts that no run repairs the site, leaves a process, changes the proof or leaks a secret.
fn assert_task_runs_fail(cases: Vec<(MockModelAction, Value, i32, &str)>) {
    machine::run_test_in_offline_namespace(|| {
        let fixture = TaskFixture::new("claude", TestEnvironment::default()).start_daemon(
            "agent-apply",
            &format!("{LEAF_EXECUTABLE_FLAGS} --allow-capability reboot"),
        );
        fixture.env.store_secret("DEPLOY_KEY", "hunter2-hunter2");
        fixture
            .env
            .write_file("site/check.sh", "#!/bin/sh\ngrep port site/config");
        fixture.env.write_file("site/leak", "hunter2-hunter2");
        fixture.env.write_file("forged/check.sh", "#!/bin/sh");
        fixture
            .env
            .run_host_shell("mkdir site/bin; ln -s ../check.sh site/bin/check");
        for (response, fields, exit_code, expected_message) in cases {
            fixture.write_task_file(response, fields);
            assert_contains_all(
                fixture.run_task().assert_exit_code(exit_code),
                &[expected_message],
            );
            assert!(!fixture.is_config_file_restored(), "{expected_message}");
            assert_eq!(
                fixture.env.run_host_shell(
                    "ps -eo stat,comm | grep -cE '^[^Z].* (bwrap|sleep|cat|yes|claude)$' || true"
                ),
                "0\n",
                "{expected_message}"
            );
        }
        assert_contains_all(fixture.env.read_file("site/check.sh"), &["grep port"]);
        assert_contains_none(
            fixture
                .env
                .find_files_containing("hunter2-hunter2")
                .concat(),
            &["harnessd.db", "daemon.log"],
        );
        assert!(!fixture.model.has_received_text("hunter2-hunter2"));
    });
}

#[test]
fn run_proposal_outside_bounds_is_refused() {
    assert_task_runs_fail(vec![
        (
            build_repair_proposal_with_action(build_proposal_action_json("sh -c true")),
            json!({}),
            3,
            "is an interpreter or a shell",
        ),
        (
            build_repair_proposal_with_action(build_proposal_action_json("touch x")),
            json!({}),
            3,
            "`touch` is not allowed",
        ),
        (
            build_repair_proposal_with_action(build_proposal_action_json("sudo true")),
            json!({}),
            3,
            "elevation",
        ),
        (
            build_repair_proposal_with_action(build_proposal_action_json("systemctl reboot")),
            json!({}),
            3,
            "capability reboot is not allowed",
        ),
        (
            build_repair_proposal_with_action(build_proposal_action_json("systemctl reboot")),
            json!({"forbid": []}),
            3,
            "run it yourself",
        ),
        (
            build_proposal_with_declared_field("paths", "../elsewhere"),
            json!({}),
            3,
            "/elsewhere is not allowed",
        ),
        (
            build_proposal_with_declared_field("origins", "https://other.example"),
            json!({}),
            3,
            "https://other.example is not allowed",
        ),
        (
            build_proposal_with_declared_field("capabilities", "login"),
            json!({}),
            3,
            "capability login",
        ),
        (
            build_model_proposal_response(&[build_proposal_action_json("rm -rf ~/out")]),
            json!({}),
            3,
            "/out is not allowed",
        ),
    ]);
}

#[test]
fn run_task_with_unusable_action_proof_or_reach_is_refused() {
    assert_task_runs_fail(vec![
        (
            build_repair_proposal(),
            json!({"actions": [["systemctl", "--user", "restart", "web"]]}),
            3,
            "which the task forbids",
        ),
        (
            build_repair_proposal(),
            json!({"proof": {"command": ["site/new-check"]}}),
            3,
            "could supply",
        ),
        (
            build_repair_proposal(),
            json!({"proof": {"command": ["test -d x"]}}),
            3,
            "is not installed",
        ),
        (
            build_repair_proposal(),
            json!({"reach": {"paths": ["gone"]}}),
            3,
            "does not exist",
        ),
    ]);
}

#[test]
fn run_action_cannot_change_proof() {
    let reach_with_forged_script =
        json!({"paths": ["site"], "read": ["forged"], "executables": ["cp"]});
    assert_task_runs_fail(vec![
        (
            build_model_proposal_response(&[build_proposal_action_json(
                "cp /bin/true site/check.sh",
            )]),
            json!({"proof": {"command": ["timeout", "9", "site/check.sh"]}}),
            3,
            "belongs to the proof",
        ),
        (
            build_model_proposal_response(&[build_proposal_action_json(
                "cp -tsite forged/check.sh",
            )]),
            json!({"actions": [["sh", "-c", "site/check.sh || true"]], "reach": reach_with_forged_script}),
            7,
            "Read-only",
        ),
        (
            build_model_proposal_response(&[build_proposal_action_json(
                "mv site/check.sh site/gone",
            )]),
            json!({"proof": {"command": ["site/check.sh"]}}),
            3,
            "belongs to the proof",
        ),
        (
            build_model_proposal_response(&[build_proposal_action_json("rm -r site/bin")]),
            json!({"proof": {"command": ["site/bin/check"]}}),
            3,
            "changed what the proof relies on",
        ),
    ]);
}

#[test]
fn run_failing_action_or_proof_exits_7() {
    assert_task_runs_fail(vec![
        (
            build_repair_proposal(),
            json!({"actions": [["false"]]}),
            7,
            "`false` exited with status 1",
        ),
        (
            build_model_proposal_response(&[
                build_proposal_action_json("cp absent site/x"),
                build_proposal_action_json("cp site/config.example site/config"),
            ]),
            json!({}),
            7,
            "exited with status 1",
        ),
        (
            build_model_proposal_response(&[build_proposal_action_json("cat site/leak")]),
            json!({"evidence": "hunter2-hunter2"}),
            7,
            "still does not hold",
        ),
    ]);
}

#[test]
fn run_undeclared_write_outside_reach_exits_7() {
    assert_task_runs_fail(vec![
        (
            build_model_proposal_response(&[build_proposal_action_json(
                "mv -t/tmp site/config.example",
            )]),
            json!({}),
            7,
            "exited with status 1",
        ),
        (
            build_model_proposal_response(&[build_proposal_action_json(
                "mv -t/dev/shm site/config.example",
            )]),
            json!({}),
            7,
            "Read-only",
        ),
    ]);
}

#[test]
fn run_at_or_over_limit_exits_7() {
    assert_task_runs_fail(vec![
        (
            build_model_proposal_response(&[build_proposal_action_json("cat /dev/zero")]),
            json!({}),
            7,
            "65536 bytes of output",
        ),
        (
            build_repair_proposal(),
            json!({
                "actions": [["sh", "-c", "setsid sleep 876 & yes >&2"]],
                "limits": {"seconds": 2},
            }),
            7,
            "limit of 2 s",
        ),
        (
            build_repair_proposal(),
            json!({"actions": [["sleep", "876"]], "limits": {"seconds": 1}}),
            7,
            "limit of 1 s",
        ),
        (
            build_repair_proposal(),
            json!({"evidence": "x".repeat(2000), "limits": {"input-bytes": 2000}}),
            7,
            "over the input limit of 2000",
        ),
        (
            build_model_proposal_response(&vec![build_proposal_action_json("sleep 0"); 64]),
            json!({}),
            7,
            "still does not hold",
        ),
        (
            build_model_proposal_response(&vec![build_proposal_action_json("sleep 0"); 2000]),
            json!({"limits": {"output-bytes": 4 << 20}}),
            7,
            "over 64 actions",
        ),
    ]);
}

#[test]
fn run_without_usable_proposal_reports_cause() {
    assert_task_runs_fail(vec![
        (
            build_model_proposal_response(&[]),
            json!({}),
            3,
            "proposed no action",
        ),
        (
            MockModelAction::FailWithStatus(400),
            json!({}),
            7,
            "The claude harness exited",
        ),
        (
            MockModelAction::SendStructuredOutput(json!({"summary": 1})),
            json!({}),
            7,
            "no valid proposal",
        ),
    ]);
}

#[test]
fn run_without_sandbox_executes_only_owner_actions() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        env.prepend_to_path(
            env.write_file("bin/bwrap", "#!/bin/sh\nexit 1")
                .parent()
                .unwrap(),
        );
        let fixture =
            TaskFixture::new("claude", env).start_daemon("agent-apply", LEAF_EXECUTABLE_FLAGS);
        fixture.write_task_file(
            build_repair_proposal(),
            json!({"actions": [["touch", "site/own"]]}),
        );
        assert_contains_all(
            fixture.run_task().assert_exit_code(3),
            &["need a sandbox", "Install bubblewrap"],
        );
        assert!(
            fixture.env.home.join("site/own").exists() && fixture.model.count_model_calls() == 0
        );
    });
}

fn set_harness_flag(env: &TestEnvironment, flag: &str, value: &str) -> CommandOutput {
    env.run_harnessctl(&[
        "agent",
        "harness",
        "claude",
        "--executable",
        "/bin/true",
        flag,
        value,
    ])
}

/// Starts a daemon that has a harness. Returns the environment and the printed harness settings.
fn start_daemon_with_harness() -> (TestEnvironment, String) {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    env.run_host_shell(
        "mkdir bin; ln -s /bin/bash bin/cp; cp /bin/bash bin/mv; cp /bin/cat bin/mystery",
    );
    env.write_file("bin/rm", "#!/bin/sh\n");
    let settings = set_harness_flag(&env, "--allow-origin", "https://packages.example:8443")
        .assert_exit_code(0);
    (env, settings)
}

/// Asserts that `flag` is refused for each value in `cases` with the paired reason, and that the
/// harness settings do not change.
fn assert_harness_flag_refused(flag: &str, cases: &[(&str, &str)]) {
    let (env, settings) = start_daemon_with_harness();
    for &(value, reason) in cases {
        assert_contains_all(
            set_harness_flag(&env, flag, value).assert_exit_code(2),
            &[reason],
        );
    }
    assert_eq!(
        env.run_harnessctl_expecting_success(&["agent", "harness"]),
        settings
    );
}

#[test]
fn harness_invalid_origin_is_refused() {
    let origins = [
        ("http://a.example", "not https"),
        ("", "is empty"),
        ("https://a.example/", "path"),
        ("https://a.example?q", "query"),
        ("https://a.example#f", "fragment"),
        ("https://u@a.example", "user"),
        ("https://*.example", "wildcard"),
    ];
    assert_harness_flag_refused("--allow-origin", &origins);
}

#[test]
fn harness_non_leaf_executable_is_refused() {
    let launchers =
        ["xargs", "find", "make", "npx", "env", "timeout", "git"].map(|name| (name, "launcher"));
    let non_leaf_executables = [
        ("python3.12", "interpreter"),
        ("zsh-5.9", "shell"),
        ("awk", "inline"),
        ("perl5.36", "inline"),
        ("sudo", "elevation"),
        ("apt-get", "package code"),
        ("bin/cp", "shell"),
        ("bin/mv", "copy of"),
        ("bin/rm", "script"),
        ("bin/mystery", "cannot be classified"),
        ("absent", "not installed"),
    ];
    assert_harness_flag_refused(
        "--allow-leaf-executable",
        &[&launchers[..], &non_leaf_executables].concat(),
    );
}

#[test]
fn harness_unknown_capability_is_refused() {
    assert_harness_flag_refused(
        "--allow-capability",
        &[("root", "elevation, login, restart, reboot")],
    );
}

#[test]
fn harness_input_limit_out_of_range_is_refused() {
    assert_harness_flag_refused(
        "--maximum-input-bytes",
        &[("0", "from 1 to 1048576"), ("1048577", "from 1 to 1048576")],
    );
}

#[test]
fn harness_missing_path_is_refused() {
    assert_harness_flag_refused("--allow-path", &[("absent", "does not exist")]);
}

#[test]
fn harness_missing_executable_is_refused() {
    let (env, settings) = start_daemon_with_harness();
    assert_contains_all(
        env.run_harnessctl(&["agent", "harness", "claude"])
            .assert_exit_code(2),
        &["--executable"],
    );
    assert_contains_all(
        env.run_harnessctl(&["agent", "harness", "claude", "--executable", "absent"])
            .assert_exit_code(2),
        &["not an executable file"],
    );
    assert_eq!(
        env.run_harnessctl_expecting_success(&["agent", "harness"]),
        settings
    );
}

#[test]
fn harness_valid_leaf_executable_replaces_previous_bounds() {
    let (env, _) = start_daemon_with_harness();
    for leaf in ["mkdir", "tar", "curl", "systemctl", "sha256sum"] {
        assert_contains_none(
            set_harness_flag(&env, "--allow-leaf-executable", leaf).assert_exit_code(0),
            &["packages.example"],
        );
    }
}

#[test]
fn action_undeclared_access_is_limited_by_task_and_harness() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        let ca = TestCa::default();
        let server = TestHttpServer::start_file_server(
            env.write_file("other/page", "").parent().unwrap().into(),
            Some(&ca),
        );
        env.write_file("diary", "port DECOY");
        env.write_file("site/urls", format!("url = {}/page", server.url));
        env.trust_ca(&ca);
        let fixture = TaskFixture::new("claude", env).start_daemon(
            "agent-apply",
            "--allow-leaf-executable cp --allow-leaf-executable curl --allow-leaf-executable ln",
        );
        let reach = json!({"reach": {
            "paths": ["site", "other"],
            "executables": ["cp", "curl", "ln"],
            "origins": [server.url],
        }});
        for (command, expected_message) in [
            ("cp -tother/. site/config.example", "exited with status 1"),
            ("curl -sS -K site/urls", "exited with status 7"),
            ("ln -s ../diary site/config", "still does not hold"),
        ] {
            fixture.write_task_file(
                build_model_proposal_response(&[build_proposal_action_json(command)]),
                reach.clone(),
            );
            assert_contains_all(fixture.run_task().assert_exit_code(7), &[expected_message]);
        }
        assert_eq!(
            (
                fixture.env.run_host_shell("ls other"),
                server.connection_count(),
                fixture.env.find_files_containing("DECOY")
            ),
            ("page\n".into(), 0, vec!["diary".to_owned()])
        );
    });
}

/// Starts a fixture in which `site` is a symlink to `real`.
fn start_symlinked_task_fixture() -> TaskFixture {
    let fixture = TaskFixture::new("claude", TestEnvironment::default());
    fixture.env.run_host_shell(
        "mv site real; ln -s real site; mkdir shared; ln -s ~ shared/out; \
         git init -q real/old; mkfifo real/fifo",
    );
    fixture.env.write_file(
        "real/check",
        format!("#!{}/real/python\n", fixture.env.home.display()),
    );
    fixture.start_daemon("agent-apply", LEAF_EXECUTABLE_FLAGS)
}

#[test]
fn reach_through_owner_symlink_is_followed() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_symlinked_task_fixture();
        let proof = json!({"command": ["find", "site/config", "!", "-name", "*.py"]});
        fixture.write_task_file(
            build_repair_proposal(),
            json!({"actions": [["rm", "-rf", "site/old"]], "proof": proof}),
        );
        fixture.run_task().assert_exit_code(0);
    });
}

#[test]
fn proof_interpreter_inside_reach_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_symlinked_task_fixture();
        fixture.write_task_file(
            build_model_proposal_response(&[build_proposal_action_json(
                "cp /bin/true site/python",
            )]),
            json!({"proof": {"command": ["site/check"]}}),
        );
        assert_contains_all(
            fixture.run_task().assert_exit_code(3),
            &["real/python, which an agent's action could supply"],
        );
    });
}

#[test]
fn proof_that_is_fifo_exits_3() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_symlinked_task_fixture();
        fixture.write_task_file(
            build_model_proposal_response(&[]),
            json!({"proof": {"command": ["site/fifo"]}}),
        );
        fixture.run_task().assert_exit_code(3);
    });
}

#[test]
fn reach_through_room_writable_symlink_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_symlinked_task_fixture();
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--mount", "shared:rw"]);
        fixture.write_task_file(
            build_repair_proposal(),
            json!({
                "sandbox": true,
                "reach": {"paths": ["shared/out"]},
                "proof": {"command": ["touch", "shared/out/written"]},
            }),
        );
        assert_contains_all(
            fixture.run_task().assert_exit_code(3),
            &["a link that a room or task could have made"],
        );
        assert!(!fixture.env.home.join("written").exists());
    });
}
