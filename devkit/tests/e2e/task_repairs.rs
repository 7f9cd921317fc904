//! Agent repairs: file reads, edits, retries, proposals and undo.

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::MockHub,
    machine,
    model::MockModelAction,
    terminal::TestTerminal,
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{
    assert_contains_all, assert_contains_none,
    tasks::{
        TaskFixture, build_file_edit_json, build_model_proposal_response,
        build_proposal_action_json, build_repair_proposal,
    },
};

const HARNESS_FLAGS: &str = "--allow-edit --allow-leaf-executable cp --allow-leaf-executable rm \
                      --allow-leaf-executable mv --allow-leaf-executable sleep \
                      --allow-leaf-executable cat";

fn start_task_fixture(policy: &str) -> TaskFixture {
    TaskFixture::new("claude", TestEnvironment::default()).start_daemon(policy, HARNESS_FLAGS)
}

/// Returns the fields of a task whose proof requires `port=8080` in `site/app.ini`.
fn build_port_config_task_fields() -> Value {
    json!({
        "reach": {"paths": ["site"], "edit": true, "executables": ["cp"]},
        "proof": {"command": [
            "sh", "-c", "tr a-z A-Z <site/app.ini | grep PORT; grep -q port=8080 site/app.ini",
        ]},
    })
}

fn build_port_config_edit(value: &str) -> Value {
    build_file_edit_json("site/app.ini", "port=eighty\n", &format!("port={value}\n"))
}

fn get_pending_proposal_id(fixture: &TaskFixture) -> String {
    fixture.env.run_harnessctl_json(&["proposals"])["proposals"][0]["id"]
        .as_str()
        .unwrap_or_default()
        .into()
}

const BROKEN_CONFIG: &str = "theme=IN-THE-FILE\r\nkey=hunter2-hunter2\r\nport=eighty\r\n";

/// Runs a repair in which the agent reads files, makes two incorrect edits and a correct one.
/// Returns the fixture and the run's output.
fn run_port_config_repair_task() -> (TaskFixture, String) {
    let fixture = start_task_fixture("agent-apply");
    let env = &fixture.env;
    env.store_secret("DEPLOY_KEY", "hunter2-hunter2");
    env.write_file("site/app.ini", BROKEN_CONFIG);
    env.write_file(
        "site/notes",
        "a [b] FOUND-BY-SEARCH at https://me:DECOY@git.example/",
    );
    env.write_file("diary", "DECOY");
    env.run_host_shell("chmod 640 site/app.ini; ln -s ../diary site/link");
    let read_request = json!({
        "read": ["site", "~/site/app.ini", "site/link", "diary"],
        "search": [{"text": "a [b]", "path": "site"}],
    });
    let responses = [
        read_request,
        build_file_edit_json("site/app.ini", "absent", ""),
        build_port_config_edit("wrong"),
        build_port_config_edit("8080"),
    ];
    fixture.write_task_file(
        fixture.register_chained_harness_responses(&responses),
        build_port_config_task_fields(),
    );
    let output = fixture.run_task().assert_exit_code(0);
    (fixture, output)
}

#[test]
fn repair_after_failed_edits_converges_and_preserves_file_format() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, output) = run_port_config_repair_task();
        let env = &fixture.env;
        assert_contains_all(
            output,
            &[
                "| PORT=EIGHTY",
                "does not occur",
                "discarded",
                "+port=8080",
                "Converged",
            ],
        );
        assert_eq!(
            (
                env.read_file("site/app.ini"),
                env.run_host_shell("stat -c %a site/app.ini")
            ),
            (BROKEN_CONFIG.replace("eighty", "8080"), "640\n".into())
        );
    });
}

#[test]
fn repair_sends_model_only_reachable_files_without_secrets() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, _) = run_port_config_repair_task();
        for (text, is_sent) in [
            ("IN-THE-FILE", true),
            ("FOUND-BY-SEARCH", true),
            ("PORT=WRONG", true),
            ("DECOY", false),
            ("hunter2", false),
        ] {
            assert_eq!(fixture.model.has_received_text(text), is_sent, "{text}");
        }
    });
}

#[test]
fn task_list_distinguishes_repaired_from_fine() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, _) = run_port_config_repair_task();
        let env = &fixture.env;
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "list"]),
            &["site  repaired"],
        );
        fixture.run_task().assert_exit_code(0);
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "list"]),
            &["site  fine"],
        );
    });
}

#[test]
fn undo_restores_only_unmodified_repair_once() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, _) = run_port_config_repair_task();
        let env = &fixture.env;
        // A later run that changes nothing must not hide the repair from `undo`.
        fixture.run_task().assert_exit_code(0);
        env.run_host_shell("cp -p site/app.ini repaired; echo mine >>site/app.ini");
        assert_contains_all(
            env.run_harnessctl(&["task", "undo", "site"])
                .assert_exit_code(4),
            &["app.ini has changed since"],
        );
        env.run_host_shell("cp -p repaired site/app.ini; rm repaired");
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "undo", "site"]),
            &["is kept in"],
        );
        assert_eq!(env.read_file("site/app.ini"), BROKEN_CONFIG);
        assert_contains_all(
            env.run_host_shell(
                "grep -rh port= .local/state/harnessd/undo; stat -c %a .local/state/harnessd/undo",
            ),
            &["port=8080", "700"],
        );
        assert_contains_all(
            env.run_harnessctl(&["task", "undo", "site"])
                .assert_exit_code(2),
            &["nothing to undo"],
        );
    });
}

#[test]
fn edit_or_read_without_harness_permission_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        fixture
            .env
            .write_file("site/app.ini", "DECOY port=eighty\n");
        for response in [
            build_port_config_edit("8080"),
            json!({"read": ["site/app.ini"]}),
        ] {
            // Codex's CLI, unlike Claude's, forwards the model's response without validation.
            fixture.env.write_file(
                "fake",
                format!(
                    "#!/bin/sh\necho '{}'",
                    json!({"structured_output": fixture.build_harness_response(response)})
                        .to_string()
                        .replace('\\', "\\\\")
                ),
            );
            fixture.env.run_harnessctl_expecting_success(&[
                "agent",
                "harness",
                "claude",
                "--executable",
                "./fake",
                "--allow-path",
                "site",
                "--allow-leaf-executable",
                "cp",
            ]);
            fixture.write_task_file(build_repair_proposal(), build_port_config_task_fields());
            assert_contains_all(fixture.run_task().assert_exit_code(3), &["--allow-edit"]);
        }
    });
}

#[test]
fn agent_without_task_edit_permission_receives_no_file_contents() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        fixture
            .env
            .write_file("site/app.ini", "DECOY port=eighty\n");
        let cat_response = json!({"actions": [build_proposal_action_json("cat site/app.ini")]});
        fixture.write_task_file(
            fixture.register_chained_harness_responses(&[
                cat_response,
                json!({"actions": [build_proposal_action_json("cp site/config.example site/config")]}),
            ]),
            json!({}),
        );
        fixture.run_task().assert_exit_code(0);
        assert!(
            !fixture.model.has_received_text("DECOY")
                && !fixture.model.has_received_text("`edits`")
        );
    });
}

#[test]
fn run_with_no_permitted_operation_calls_no_model() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        let call_count = fixture.model.count_model_calls();
        fixture.write_task_file(
            build_repair_proposal(),
            json!({"reach": {"paths": ["site"]}, "proof": {"command": ["false"]}}),
        );
        assert_contains_all(
            fixture.run_task().assert_exit_code(3),
            &["no permissions in common"],
        );
        assert_eq!(fixture.model.count_model_calls(), call_count);
    });
}

#[test]
fn edit_of_protected_path_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        fixture
            .env
            .write_file("site/node_modules/lint/cli.sh", "#!/bin/sh\nexit 1");
        fixture.env.run_host_shell(
            "cd site; git init -q; mkdir node_modules/.bin hooks; \
             git config core.hooksPath hooks; \
             ln -s ../lint/cli.sh node_modules/.bin/lint; ln -s ~/outside out",
        );
        let fields = json!({
            "reach": {"paths": ["site"], "edit": true},
            "proof": {"command": ["site/node_modules/.bin/lint"]},
        });
        for (path, exit_code, expected_message) in [
            ("site/node_modules/.bin/lint", 3, "belongs to the proof"),
            ("site/node_modules/lint/rules.js", 3, "belongs to the proof"),
            ("site/out", 3, "outside is not allowed"),
            ("site/.git/config", 3, "no agent may change"),
            ("site/hooks/pre-commit", 7, "Read-only file system"),
        ] {
            fixture.write_task_file(
                fixture.register_chained_harness_responses(&[
                    json!({"edits": [{"path": path, "old": null, "new": "FORGED"}]}),
                ]),
                fields.clone(),
            );
            assert_contains_all(
                fixture.run_task().assert_exit_code(exit_code),
                &[expected_message],
            );
        }
        fixture.env.write_file("site/check.sh", "exit 1");
        fixture
            .env
            .run_host_shell("ln site/config.example hard-link");
        for (script, path, exit_code, expected_message) in [
            (
                "sh \"site/check.sh\"",
                "site/check.sh",
                3,
                "belongs to the proof",
            ),
            (
                "(cd site && sh check.sh)",
                "site/check.sh",
                3,
                "belongs to the proof",
            ),
            ("sh ~/site/check.sh", "site/config.example", 7, "hard links"),
        ] {
            let fields =
                json!({"reach": fields["reach"], "proof": {"command": ["sh", "-c", script]}});
            fixture.write_task_file(
                fixture.register_chained_harness_responses(&[
                    json!({"edits": [{"path": path, "old": null, "new": "FORGED"}]}),
                ]),
                fields,
            );
            assert_contains_all(
                fixture.run_task().assert_exit_code(exit_code),
                &[expected_message],
            );
        }
        assert_eq!(
            fixture
                .env
                .run_host_shell("! grep -rl FORGED site && ! test -e outside"),
            ""
        );
    });
}

/// Returns a proposal that moves `site/config.example` and then runs `command`.
fn build_move_proposal_with_command(command: &str) -> MockModelAction {
    build_model_proposal_response(&[
        build_proposal_action_json("mv site/config.example site/moved"),
        build_proposal_action_json(command),
    ])
}

fn is_task_directory_unchanged(fixture: &TaskFixture) -> bool {
    fixture.env.run_host_shell("ls site") == "config.example\n"
}

#[test]
fn attempt_with_failed_action_leaves_live_tree_unchanged() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        fixture.write_task_file(
            build_move_proposal_with_command("cp absent site/x"),
            json!({}),
        );
        assert_contains_none(fixture.run_task().assert_exit_code(7), &["reach.paths"]);
        assert!(is_task_directory_unchanged(&fixture));
    });
}

#[test]
fn attempt_with_destructive_proof_leaves_live_tree_unchanged() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        // The proof executes the file that the agent wrote.
        let destructive_edit =
            json!({"edits": [{"path": "site/code", "old": null, "new": "rm site/config.example"}]});
        fixture.write_task_file(
            fixture.register_chained_harness_responses(&[destructive_edit]),
            json!({
                "reach": {"paths": ["site"], "edit": true},
                "proof": {"command": ["sh", "-c", "sh <site/code; false"]},
            }),
        );
        assert_contains_all(fixture.run_task().assert_exit_code(7), &["discarded"]);
        assert!(is_task_directory_unchanged(&fixture));
    });
}

#[test]
fn attempt_interrupted_leaves_live_tree_unchanged() {
    machine::run_test_in_offline_namespace(|| {
        let mut fixture = start_task_fixture("agent-apply");
        fixture.write_task_file(build_move_proposal_with_command("sleep 876"), json!({}));
        for is_crash in [false, true] {
            let mut client =
                TestTerminal::spawn(&fixture.env, &["harnessctl", "task", "run", "task.json"]);
            client
                .wait_for_terminal_output("created")
                .wait_for_terminal_output("moved");
            assert!(is_task_directory_unchanged(&fixture));
            if is_crash {
                fixture.env.stop_daemon(Signal::KILL);
                fixture.env.start_daemon();
            } else {
                client.send_keys("\x03");
            }
            wait_until("the run's end", || {
                fixture.env.run_harnessctl_json(&["task", "list"])["runs"][0]["outcome"]
                    == "interrupted"
            });
            assert_eq!(
                fixture
                    .env
                    .run_host_shell("find .local/state/harnessd -path '*/views/*'"),
                ""
            );
            assert!(is_task_directory_unchanged(&fixture));
        }
    });
}

/// Creates a proposal that edits `site/app.ini` and overwrites `site/config.example`. Returns the
/// proposal's ID.
fn create_port_config_repair_proposal(fixture: &TaskFixture) -> String {
    let mut response = build_port_config_edit("8080");
    response["actions"] = json!([build_proposal_action_json(
        "cp site/app.ini site/config.example"
    )]);
    fixture.env.write_file("site/app.ini", "port=eighty\n");
    fixture.write_task_file(
        fixture.register_chained_harness_responses(&[response]),
        build_port_config_task_fields(),
    );
    fixture.run_task().assert_exit_code(3);
    get_pending_proposal_id(fixture)
}

#[test]
fn proposal_show_prints_goal_diff_and_overwrites() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-propose");
        let env = &fixture.env;
        let id = create_port_config_repair_proposal(&fixture);
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["proposals", "show", &id]),
            &[
                "Goal: The site",
                "| PORT=EIGHTY",
                "-port=eighty\n+port=8080",
                "It overwrites",
                "config.example",
            ],
        );
    });
}

#[test]
fn approval_with_passing_proof_applies_nothing() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-propose");
        let env = &fixture.env;
        let id = create_port_config_repair_proposal(&fixture);
        env.write_file("site/app.ini", "# by hand\nport=8080\n");
        assert_contains_none(
            env.run_harnessctl_expecting_success(&["approve", &id]),
            &["edit"],
        );
        assert_eq!(env.read_file("site/config.example"), "port = 1\n");
    });
}

#[test]
fn approval_after_edited_file_changed_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-propose");
        let env = &fixture.env;
        let id = create_port_config_repair_proposal(&fixture);
        env.write_file("site/app.ini", "# by hand\nport=eighty\n");
        assert_contains_all(
            env.run_harnessctl(&["approve", &id]).assert_exit_code(3),
            &["a file that it edits has changed"],
        );
        assert_eq!(env.read_file("site/config.example"), "port = 1\n");
    });
}

#[test]
fn approval_after_task_file_changed_needs_new_proposal() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-propose");
        let env = &fixture.env;
        let id = create_port_config_repair_proposal(&fixture);
        env.write_file(
            "task.json",
            env.read_file("task.json").replace("\"cp\"", "\"ln\""),
        );
        assert_contains_all(
            env.run_harnessctl(&["approve", &id]).assert_exit_code(3),
            &["task.json has changed"],
        );
        assert_eq!(env.read_file("site/config.example"), "port = 1\n");
        assert_contains_all(
            env.run_harnessctl_expecting_success(&[
                "approve",
                &create_port_config_repair_proposal(&fixture),
            ]),
            &["Converged"],
        );
    });
}

#[test]
fn schedule_same_failure_repeats_no_pending_or_rejected_proposal() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-propose");
        let env = &fixture.env;
        fixture.write_task_file(
            build_repair_proposal(),
            json!({
                "directory": "~",
                "proof": {"command": ["sh", "-c", "date +%N; cat site/why site/config"]},
            }),
        );
        env.run_host_shell(
            "mkdir .local/state/harnessd/schedules; \
             mv task.json .local/state/harnessd/schedules/site.json",
        );
        let fire_timer = || {
            env.run_harnessctl(&[
                "task",
                "run",
                "--if-due",
                ".local/state/harnessd/schedules/site.json",
            ])
            .assert_exit_code(3)
        };
        fire_timer();
        let first_state = (
            get_pending_proposal_id(&fixture),
            fixture.model.count_model_calls(),
        );
        fire_timer();
        assert_eq!(
            (
                get_pending_proposal_id(&fixture),
                fixture.model.count_model_calls()
            ),
            first_state
        );
        env.run_harnessctl_expecting_success(&["reject", &first_state.0]);
        assert_contains_all(fire_timer(), &["you rejected"]);
        assert_eq!(
            (
                get_pending_proposal_id(&fixture),
                fixture.model.count_model_calls()
            ),
            (String::new(), first_state.1)
        );

        env.write_file("site/why", "another cause");
        fire_timer();
        wait_until("the second proposal's run", || {
            env.home.join("notifications").exists()
                && env
                    .read_file("notifications")
                    .matches(&get_pending_proposal_id(&fixture))
                    .count()
                    >= 2
        });
        assert_eq!(env.read_file("notifications").lines().count(), 4);
    });
}

fn start_fixture_without_api_key() -> TaskFixture {
    let mut fixture = TaskFixture::new("claude", TestEnvironment::default());
    fixture.env.variables.remove("ANTHROPIC_API_KEY");
    fixture.start_daemon("agent-apply", HARNESS_FLAGS)
}

#[test]
fn doctor_harness_without_api_key_fails() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_fixture_without_api_key();
        assert_contains_all(
            fixture.env.run_harnessctl(&["doctor"]).stdout,
            &["fail harness", "not logged in"],
        );
    });
}

#[test]
fn harness_stored_key_survives_pairing_and_is_not_retried_on_401() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_fixture_without_api_key();
        let hubs = ["first", "another"].map(|name| MockHub::start(name, None));
        fixture.env.pair_agent(&hubs[0], &[]);
        fixture
            .env
            .store_secret("ANTHROPIC_API_KEY", "the-first-key");
        fixture.env.pair_agent(&hubs[1], &[]);
        assert_contains_all(
            fixture.env.run_harnessctl(&["doctor"]).stdout,
            &["ok   harness"],
        );
        fixture.write_task_file(MockModelAction::FailWithStatus(401), json!({}));
        assert_contains_all(
            fixture.run_task().assert_exit_code(3),
            &["rejected its key"],
        );
        assert!(
            fixture.model.has_received_text("the-first-key")
                && fixture.model.count_model_calls() == 1
        );
    });
}

#[test]
fn task_new_writes_checkable_file_and_refuses_bad_names() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        let env = &fixture.env;
        env.run_harnessctl_expecting_success(&["task", "new", "mine"]);
        env.run_harnessctl(&["task", "new", "mine"])
            .assert_exit_code(4);
        env.run_harnessctl(&["task", "new", "../x"])
            .assert_exit_code(2);
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "check", "mine.toml"]),
            &["no permissions in common"],
        );
        assert_eq!(fixture.model.count_model_calls(), 0);
    });
}

#[test]
fn task_check_lists_missing_permissions_without_model() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_task_fixture("agent-apply");
        let env = &fixture.env;
        env.write_file("other/file", "");
        let reach = json!({
            "paths": ["site", "other"],
            "executables": ["cp", "ln", "sed"],
            "services": ["web"],
            "origins": ["https://a.example"],
        });
        fixture.write_task_file(
            build_repair_proposal(),
            json!({"reach": reach, "actions": [["sudo", "true"]]}),
        );
        assert_contains_all(
            env.run_harnessctl(&["task", "check", "task.json"])
                .assert_exit_code(3),
            &[
                "which the task forbids",
                "--allow-path",
                "--allow-leaf-executable ln",
                "no agent may run `sed`",
                "--allow-origin https://a.example",
                "the task forbids a restart",
            ],
        );
        assert_eq!(fixture.model.count_model_calls(), 0);
    });
}

#[test]
#[ignore = "needs root"]
fn attempt_filling_the_disk_leaves_live_tree_unchanged() {
    machine::run_test_in_system_namespace(|| {
        let env = TestEnvironment::default();
        env.run_host_shell("mount -t tmpfs -o size=16m disk ~");
        let fixture = TaskFixture::new("claude", env).start_daemon("agent-apply", HARNESS_FLAGS);
        fixture.env.write_file("site/app.ini", "port=eighty\n");
        let disk_filling_script = "grep -q 8080 site/app.ini && cat /dev/zero >site/filler; false";
        let mut task = build_port_config_task_fields();
        task["proof"]["command"] = json!(["sh", "-c", disk_filling_script]);
        task["limits"] = json!({"attempts": 1});
        fixture.write_task_file(
            fixture.register_chained_harness_responses(&[build_port_config_edit("8080")]),
            task,
        );
        let output = fixture.run_task().assert_exit_code(7);
        assert_eq!(
            fixture.env.read_file("site/app.ini"),
            "port=eighty\n",
            "{output}"
        );
        assert_contains_all(output, &["No space left"]);
        fixture.env.run_host_shell("umount --lazy ~");
    });
}
