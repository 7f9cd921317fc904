//! Agent Tasks under each policy, with the real CLIs, and the fixture that the task tests share.

mod commits;
mod provenance;
mod transactions;

use devkit::{
    environment::{
        CommandOutput, MODEL_KEY, Signal, TestEnvironment, get_adapter_node_modules_directory,
        get_repository_root,
    },
    machine,
    model::{MockModel, MockModelAction},
    terminal::TestTerminal,
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{assert_contains_all, offline_for_each};

/// A directory `site` without the file `config`, and a daemon whose harness may write `site`.
pub struct TaskFixture {
    pub env: TestEnvironment,
    pub model: MockModel,
    harness_arguments: Vec<String>,
}

pub fn build_proposal_action_json(command: &str) -> Value {
    let argv: Vec<_> = command.split(' ').collect();
    json!({
        "executable": argv[0],
        "arguments": argv[1..],
        "workingDirectory": null,
        "paths": [],
        "origins": [],
        "capabilities": [],
    })
}

pub fn build_model_proposal_response(actions: &[Value]) -> MockModelAction {
    MockModelAction::SendStructuredOutput(json!({"summary": "Restore it.", "actions": actions}))
}

pub fn build_file_edit_json(path: &str, old: &str, new: &str) -> Value {
    json!({"edits": [{"path": path, "old": old, "new": new}]})
}

impl TaskFixture {
    /// Returns a harness response with `fields`, and defaults for the other required fields.
    pub fn build_harness_response(&self, fields: Value) -> Value {
        let mut response = json!({"summary": "Repair it.", "actions": []});
        let lists = ["read", "search", "edits"];
        if lists.iter().any(|list| fields.get(list).is_some()) {
            lists.iter().for_each(|list| response[list] = json!([]));
        }
        response
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().cloned().unwrap());
        response
    }

    /// Returns the first of `responses`. Each summary holds the mock model's script for the next.
    pub fn register_chained_harness_responses(&self, responses: &[Value]) -> MockModelAction {
        let mut response = self.build_harness_response(responses[0].clone());
        if responses.len() > 1 {
            response["summary"] = self
                .model
                .register_model_script(&[self.register_chained_harness_responses(&responses[1..])])
                .into();
        }
        MockModelAction::SendStructuredOutput(response)
    }

    /// Copies the example with the base name of `file` to `file`, with a goal that makes the mock
    /// model return `responses`.
    pub fn write_example_task_file<'a>(&self, file: &'a str, responses: &[Value]) -> &'a str {
        let example = get_repository_root()
            .join("examples")
            .join(file.rsplit('/').next().unwrap());
        let goal = format!(
            "goal = \"{} ",
            self.model
                .register_model_script(&[self.register_chained_harness_responses(responses)])
        );
        self.env.write_file(
            file,
            self.env.read_file(example).replace("goal = \"", &goal),
        );
        file
    }

    pub fn run_example_task(&self, file: &str, responses: &[Value]) -> CommandOutput {
        self.env
            .run_harnessctl(&["task", "run", self.write_example_task_file(file, responses)])
    }

    pub fn new(kind: &str, mut env: TestEnvironment) -> Self {
        let (model, flags) = env.set_up_real_adapter(kind);
        let program = if kind == "claude" {
            "@anthropic-ai/claude-agent-sdk-linux-x64/claude".into()
        } else {
            format!(".bin/{kind}")
        };
        let harness_arguments = [
            "agent",
            "harness",
            kind,
            "--executable",
            get_adapter_node_modules_directory()
                .join(program)
                .to_str()
                .unwrap(),
            "--allow-path",
            "site",
        ]
        .map(String::from);
        env.write_file(
            ".config/harnessd/config.toml",
            "notify = 'tee -a ~/notifications'",
        );
        env.write_file("site/config.example", "port = 1\n");
        Self {
            harness_arguments: [&harness_arguments, &flags[4..]].concat(),
            env,
            model,
        }
    }

    pub fn start_daemon(mut self, policy: &str, bound_flags: &str) -> Self {
        self.env.start_daemon();
        self.configure_task_harness(bound_flags).assert_exit_code(0);
        self.env
            .run_harnessctl_expecting_success(&["agent", "policy", policy]);
        self
    }

    pub fn configure_task_harness(&self, bound_flags: &str) -> CommandOutput {
        self.env.run_harnessctl(
            &self
                .harness_arguments
                .iter()
                .map(String::as_str)
                .chain(bound_flags.split_whitespace())
                .collect::<Vec<_>>(),
        )
    }

    /// Writes `task.json` with a goal that makes the mock model return `response`. `fields`
    /// override the default keys.
    pub fn write_task_file(&self, response: MockModelAction, fields: Value) {
        let mut task = json!({
            "version": 1, "name": "site",
            "goal": format!("The site has its config. {}", self.model.register_model_script(&[response])),
            "reach": {"paths": ["site"], "executables": ["cp", "rm", "mv", "sleep", "cat"]},
            "proof": {"command": ["grep", "port", "site/config"]},
        });
        task.as_object_mut()
            .unwrap()
            .extend(fields.as_object().cloned().unwrap());
        self.env.write_file("task.json", task.to_string());
    }

    pub fn run_task(&self) -> CommandOutput {
        self.env.run_harnessctl(&["task", "run", "task.json"])
    }

    pub fn is_config_file_restored(&self) -> bool {
        self.env.home.join("site/config").exists()
    }
}

pub fn build_repair_proposal() -> MockModelAction {
    build_model_proposal_response(&[build_proposal_action_json(
        "cp site/config.example site/config",
    )])
}

offline_for_each!(policy_deterministic_only_calls_no_model:
    claude = "claude", codex = "codex", gemini = "gemini");

fn policy_deterministic_only_calls_no_model(kind: &str) {
    let fixture = TaskFixture::new(kind, TestEnvironment::default())
        .start_daemon("deterministic-only", "--allow-leaf-executable cp");
    fixture.write_task_file(build_repair_proposal(), json!({}));
    assert_contains_all(
        fixture.run_task().assert_exit_code(3),
        &["Human Action Required", "deterministic-only"],
    );
    assert_eq!(fixture.model.count_model_calls(), 0);
}

offline_for_each!(policy_agent_propose_keeps_proposal_until_approved:
    claude = "claude", codex = "codex", gemini = "gemini");

fn policy_agent_propose_keeps_proposal_until_approved(kind: &str) {
    let mut fixture = TaskFixture::new(kind, TestEnvironment::default())
        .start_daemon("agent-propose", "--allow-leaf-executable cp");
    fixture.write_task_file(build_repair_proposal(), json!({}));
    fixture.run_task().assert_exit_code(3);
    let id = fixture
        .env
        .run_harnessctl_json(&["task", "run", "task.json"])["proposal"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(!fixture.is_config_file_restored() && fixture.model.has_received_text(MODEL_KEY));
    fixture.env.stop_daemon(Signal::KILL);
    fixture.env.start_daemon();
    assert_eq!(
        fixture.env.run_harnessctl_json(&["proposals"])["proposals"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["proposals", "show", &id]),
        &["cp site/config.example site/config"],
    );
    let call_count = fixture.model.count_model_calls();
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["approve", &id]),
        &["Converged", "created", "site/config"],
    );
    fixture
        .env
        .run_harnessctl(&["approve", &id])
        .assert_exit_code(2);
    assert_eq!(
        fixture.model.count_model_calls(),
        call_count,
        "approval must not call the model"
    );
}

offline_for_each!(policy_agent_apply_runs_owner_actions_first:
    claude = "claude", codex = "codex", gemini = "gemini");

fn policy_agent_apply_runs_owner_actions_first(kind: &str) {
    let fixture = TaskFixture::new(kind, TestEnvironment::default())
        .start_daemon("agent-apply", "--allow-leaf-executable cp");
    fixture.write_task_file(
        build_repair_proposal(),
        json!({"actions": [["cp", "site/config.example", "site/config"]]}),
    );
    fixture.run_task().assert_exit_code(0);
    assert_eq!(
        fixture.model.count_model_calls(),
        0,
        "a repair by an owner action must not call the model"
    );
}

offline_for_each!(policy_agent_apply_repairs_and_records_usage:
    claude = "claude", codex = "codex", gemini = "gemini");

fn policy_agent_apply_repairs_and_records_usage(kind: &str) {
    let fixture = TaskFixture::new(kind, TestEnvironment::default())
        .start_daemon("agent-propose", "--allow-leaf-executable cp");
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["agent", "policy", "agent-apply"]),
        &["unattended", "executables cp"],
    );
    fixture.write_task_file(build_repair_proposal(), json!({}));
    assert_contains_all(fixture.run_task().assert_exit_code(0), &["Converged"]);
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["task", "show", "site"]),
        &["Tokens"],
    );
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["usage", "--by", "sender"]),
        &["task:site"],
    );
}

offline_for_each!(harness_response_without_proposal_fails_and_runs_no_tool:
    claude = "claude", codex = "codex", gemini = "gemini");

fn harness_response_without_proposal_fails_and_runs_no_tool(kind: &str) {
    let fixture = TaskFixture::new(kind, TestEnvironment::default())
        .start_daemon("agent-apply", "--allow-leaf-executable cp");
    fixture.write_task_file(MockModelAction::SendText("No idea.".into()), json!({}));
    assert_contains_all(
        fixture.run_task().assert_exit_code(7),
        &["no valid proposal"],
    );
    // If the tool had run, the model would have received the output `tool-42`.
    fixture.write_task_file(
        MockModelAction::RunShell("echo tool-$((6 * 7))".into()),
        json!({}),
    );
    fixture.run_task().assert_exit_code(7);
    assert!(!fixture.model.has_received_text("tool-42"));
    fixture
        .env
        .wait_for_text_in_file("notifications", "no valid proposal");
}

#[test]
fn approval_after_terminal_prompt_rechecks_bounds() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = TaskFixture::new("claude", TestEnvironment::default())
            .start_daemon("agent-apply", "--allow-leaf-executable cp");
        fixture.write_task_file(build_repair_proposal(), json!({"policy": "agent-propose"}));
        let run_in_terminal =
            || TestTerminal::spawn(&fixture.env, &["harnessctl", "task", "run", "task.json"]);
        run_in_terminal()
            .wait_for_terminal_output("cp site/config.example site/config")
            .wait_for_terminal_output("Apply it?")
            .send_keys("\n")
            .assert_exit_code(3);
        fixture
            .configure_task_harness("--allow-leaf-executable mv")
            .assert_exit_code(0);
        let id = fixture.env.run_harnessctl_json(&["proposals"])["proposals"][0]["id"].take();
        assert_contains_all(
            fixture
                .env
                .run_harnessctl(&["approve", id.as_str().unwrap()])
                .assert_exit_code(3),
            &["`cp` is not allowed"],
        );
        assert!(!fixture.is_config_file_restored());
        fixture
            .configure_task_harness("--allow-leaf-executable cp")
            .assert_exit_code(0);
        run_in_terminal()
            .wait_for_terminal_output("Apply it?")
            .send_keys("y\n")
            .wait_for_terminal_output("Converged")
            .assert_exit_code(0);
    });
}

#[test]
fn approval_after_symlink_retarget_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = TaskFixture::new("claude", TestEnvironment::default())
            .start_daemon("agent-propose", "--allow-leaf-executable cp");
        fixture
            .env
            .run_host_shell("mkdir site/one site/two; ln -s one site/current");
        let mut copy_action = build_proposal_action_json("cp ../config.example copy");
        copy_action["workingDirectory"] = "site/current".into();
        fixture.write_task_file(build_model_proposal_response(&[copy_action]), json!({}));
        let id = fixture
            .env
            .run_harnessctl_json(&["task", "run", "task.json"])["proposal"]
            .take();
        fixture.env.run_host_shell("ln -sfn two site/current");
        assert_contains_all(
            fixture
                .env
                .run_harnessctl(&["approve", id.as_str().unwrap()])
                .assert_exit_code(3),
            &["no longer run as they were shown"],
        );
        assert_eq!(fixture.env.run_host_shell("find site -name copy"), "");
    });
}

/// Starts a run whose action sleeps, and waits for that action. Also returns the run's client.
fn start_sleeping_task_run() -> (TaskFixture, TestTerminal) {
    let fixture = TaskFixture::new("claude", TestEnvironment::default())
        .start_daemon("agent-apply", "--allow-leaf-executable sleep");
    fixture.write_task_file(
        build_model_proposal_response(&[build_proposal_action_json("sleep 876")]),
        json!({}),
    );
    let client = TestTerminal::spawn(&fixture.env, &["harnessctl", "task", "run", "task.json"]);
    wait_until("the action", || {
        CommandOutput::run_and_capture(
            fixture.env.build_command("pgrep").args(["-f", "sleep 876"]),
            "",
        )
        .exit_code
            == 0
    });
    (fixture, client)
}

/// Asserts that the run ends with `outcome`, is recorded and notified, and leaves no process.
fn assert_task_run_ends_with(fixture: &TaskFixture, outcome: &str) {
    wait_until(outcome, || {
        fixture.env.run_harnessctl_json(&["task", "list"])["runs"][0]["outcome"] == outcome
    });
    let run_id = fixture.env.run_harnessctl_json(&["task", "list"])["runs"][0]["id"].take();
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["task", "show", run_id.as_str().unwrap()]),
        &["sleep 876"],
    );
    fixture
        .env
        .wait_for_text_in_file("notifications", run_id.as_str().unwrap());
    wait_until("the action to end", || {
        CommandOutput::run_and_capture(
            fixture.env.build_command("pgrep").args(["-f", "sleep 876"]),
            "",
        )
        .exit_code
            == 1
    });
}

#[test]
fn run_of_running_task_is_refused() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, _client) = start_sleeping_task_run();
        assert_contains_all(fixture.run_task().assert_exit_code(4), &["running already"]);
    });
}

#[test]
fn run_ends_on_policy_change() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, _client) = start_sleeping_task_run();
        fixture
            .env
            .run_harnessctl_expecting_success(&["agent", "policy", "agent-propose"]);
        assert_task_run_ends_with(&fixture, "human-action-required");
    });
}

#[test]
fn run_ends_on_client_interrupt() {
    machine::run_test_in_offline_namespace(|| {
        let (fixture, mut client) = start_sleeping_task_run();
        client.send_keys("\x03");
        assert_task_run_ends_with(&fixture, "interrupted");
    });
}

#[test]
fn run_ends_on_daemon_crash() {
    machine::run_test_in_offline_namespace(|| {
        let (mut fixture, _client) = start_sleeping_task_run();
        fixture.env.stop_daemon(Signal::KILL);
        fixture.env.start_daemon();
        assert_task_run_ends_with(&fixture, "interrupted");
    });
}
