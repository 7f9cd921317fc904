//! A sixth agent and a task, which run realistic scenarios during each round of faults: a Git push,
//! a task rollback, a chat approval and a token limit.

use std::process::Command;

use serde_json::json;

use super::InjectedFault;
use crate::{
    environment::{CommandOutput, MODEL_KEY, TestEnvironment},
    hub::{AGENT_ROOM, MockHub, MockHubTurnHandle},
    model::MockModel,
    script::{AgentScriptStep, build_shell_step, encode_script_as_prompt},
};

const MODEL_CALL_COMMAND: &str = concat!(
    r#"curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" "#,
    r#"-d '{"messages":[]}' $ANTHROPIC_BASE_URL/v1/messages"#,
);

pub(super) struct FaultInjectionScenarios {
    pub hub: MockHub,
    model: MockModel,
}

impl FaultInjectionScenarios {
    pub fn set_up(env: &TestEnvironment) -> Self {
        let scenarios = Self {
            hub: MockHub::start("worker", None),
            model: MockModel::start(),
        };
        env.run_host_shell("git init -q site; git -C site commit -q --allow-empty -m first");
        env.pair_agent(
            &scenarios.hub,
            &[
                "--model-url",
                &scenarios.model.server.url,
                "--owner",
                "keeper",
                "--sender-daily-tokens",
                "30",
            ],
        );
        env.run_host_shell(&format!(
            "echo {MODEL_KEY} | harnessctl env set ANTHROPIC_API_KEY --agent worker
            harnessctl rooms set pushes --repo site --push --agent worker
            harnessctl rooms set asks --permissions ask --agent worker"
        ));

        let build_action = |argv: &[&str]| {
            json!({
                "executable": argv[0],
                "arguments": argv[1..],
                "paths": [],
                "origins": [],
                "capabilities": [],
            })
        };
        let actions = [
            build_action(&["mv", "reach/kept", "reach/moved"]),
            build_action(&["sleep", "0.3"]),
        ];
        let response = json!({"summary": "", "actions": actions});
        env.write_file(
            "harness",
            format!(
                "#!/bin/sh\necho '{}'",
                json!({"structured_output": response})
            ),
        );
        env.write_file("reach/kept", "KEPT");
        let reach = json!({"paths": ["reach"], "executables": ["mv", "sleep"]});
        let task = json!({
            "version": 1,
            "name": "t",
            "goal": "",
            "reach": reach,
            "proof": {"command": ["false"]},
        });
        env.write_file("task.json", task.to_string());
        env.run_host_shell(
            "harnessctl agent harness claude --executable ./harness --allow-path reach \
             --allow-leaf-executable mv --allow-leaf-executable sleep",
        );
        scenarios
    }

    /// Builds the commands of one round in advance, since the round borrows `env` mutably.
    pub fn build_scenario_commands(env: &TestEnvironment) -> [Command; 2] {
        let mut task = env.build_command("harnessctl");
        task.args(["task", "run", "task.json"]);
        let mut log = env.build_command("git");
        log.args(["-C", "site", "log", "-1", "--format=%s", "room/pushes"]);
        [task, log]
    }

    /// Returns the names of the scenarios that succeeded.
    pub fn run_all_scenarios_once(
        &self,
        [mut task, mut log]: [Command; 2],
        fault: InjectedFault,
        round: u64,
    ) -> Vec<String> {
        let may_fail = matches!(
            fault,
            InjectedFault::DaemonIsKilled | InjectedFault::DiskFills | InjectedFault::ClockJumps
        );
        let push = self.start_turn(
            "pushes",
            "mate",
            &[build_shell_step(format!(
                "git commit -q --allow-empty -m r{round} && git push -q && echo PUSHED"
            ))],
        );
        let task_output = CommandOutput::run_and_capture(&mut task, "");
        let is_discarded = task_output.stdout.contains("The attempt is discarded");
        assert!(
            is_discarded || may_fail,
            "{}{}",
            task_output.stdout,
            task_output.stderr
        );
        let is_pushed = push
            .try_wait_for_turn_done()
            .is_some_and(|params| params["text"] == "PUSHED\n");
        assert!(
            is_pushed || may_fail,
            "a push failed under {fault:?}: {:?}",
            push.try_wait_for_turn_done()
        );
        assert!(
            !is_pushed
                || CommandOutput::run_and_capture(&mut log, "").stdout == format!("r{round}\n")
        );
        let mut outcomes = vec![("push", is_pushed), ("attempt rolled back", is_discarded)];

        if !matches!(
            fault,
            InjectedFault::DaemonIsKilled | InjectedFault::ClockJumps
        ) {
            let approval_turn = self.start_turn(
                "asks",
                "mate",
                &[AgentScriptStep::RequestPermission("execute".into())],
            );
            approval_turn.wait_for_frame_containing("harnessctl approve");
            let activity_json =
                json!(approval_turn.get_frame_params_by_method("turn.activity")).to_string();
            let id = activity_json
                .split("harnessctl approve ")
                .nth(1)
                .and_then(|rest| rest.split(')').next())
                .unwrap();
            self.hub
                .start_turn(
                    AGENT_ROOM,
                    &format!("!approve {id}"),
                    build_sender_params("keeper"),
                )
                .expect_completed_reply();
            assert_eq!(approval_turn.expect_completed_reply(), "allow_once");

            let call_count = self.model.count_model_calls();
            self.start_turn(
                "spends",
                &format!("eager{round}"),
                &vec![build_shell_step(MODEL_CALL_COMMAND); 4],
            )
            .wait_for_turn_done();
            assert_eq!(
                self.model.count_model_calls(),
                call_count + 2,
                "the budget under {fault:?}"
            );
            outcomes.extend([("chat approval", true), ("budget enforced", true)]);
        }
        outcomes
            .into_iter()
            .filter(|(_, succeeded)| *succeeded)
            .map(|(name, _)| format!("scenario: {name}"))
            .collect()
    }

    /// Asserts that the task's attempt was rolled back, whichever fault was injected.
    pub fn assert_task_attempt_rolled_back(env: &TestEnvironment) {
        env.run_harnessctl_expecting_success(&["task", "list"]);
        assert_eq!(env.run_host_shell("ls reach; cat reach/kept"), "kept\nKEPT");
    }

    /// Asserts that the only condition is the token limit that each round exhausts, and that
    /// `status --check` passes with a higher limit.
    pub fn assert_only_token_limit_fails_status_check(env: &TestEnvironment) {
        let status = env.run_harnessctl_json(&["status"]);
        let agents = status["agents"].as_array().unwrap().iter();
        let condition_kinds: Vec<_> = agents
            .flat_map(|agent| agent["conditions"].as_array().unwrap())
            .map(|condition| condition["kind"].as_str().unwrap())
            .collect();
        assert_eq!(condition_kinds, ["token-limit"], "{status}");
        env.run_host_shell("harnessctl start --agent worker --sender-daily-tokens 1000");
        env.run_harnessctl_expecting_success(&["status", "--check"]);
    }

    fn start_turn(
        &self,
        room: &str,
        sender_id: &str,
        steps: &[AgentScriptStep],
    ) -> MockHubTurnHandle {
        self.hub.start_turn(
            room,
            &encode_script_as_prompt(steps),
            build_sender_params(sender_id),
        )
    }
}

fn build_sender_params(id: &str) -> serde_json::Value {
    json!({"sender": {"_id": id, "username": id, "name": id}})
}
