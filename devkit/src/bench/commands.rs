//! Benchmarks `harnessctl` commands from process start to exit.

use std::fs;

use serde_json::json;

use super::{measure_duration_ms, measure_median, print_benchmark_row};
use crate::{
    environment::TestEnvironment,
    hub::build_skills_bundle,
    script::{AgentScriptStep, build_text_step, encode_script_as_prompt},
};

const COMMANDS: [&str; 20] = [
    "status",
    "rooms",
    "history",
    "history show TURN",
    "skills list",
    "env list",
    "env set A=1",
    "proposals",
    "task list",
    "agent policy",
    "agent policy agent-apply",
    "agent harness",
    "reload",
    "start",
    "rooms set r0 --network public",
    "rooms cancel r0",
    "rooms reset r0",
    "rooms prune --older-than 30d",
    "doctor",
    "completions bash",
];

pub fn bench_harnessctl_commands() {
    for (room_count, turn_count) in [(8, 1000), (80, 10_000)] {
        let mut env = TestEnvironment::default();
        // Lets `doctor` query the host's real container engine, as in normal use.
        env.variables.retain(|name, _| !name.ends_with("_HOST"));
        let hub = env.start_daemon_and_pair_hub(&["--max-rooms", "80"]);
        (0..turn_count).for_each(|turn| {
            drop(
                hub.start_scripted_turn(
                    &format!("r{}", turn % room_count),
                    &[build_text_step("x")],
                )
                .expect_completed_reply(),
            )
        });
        let last_turn = hub.start_scripted_turn("r0", &[]);
        let measure_command = |arguments: &[&str]| {
            measure_median(9, |_| measure_duration_ms(|| env.run_harnessctl(arguments)))
        };
        let baseline = measure_command(&["--version"]);
        let size = format!("{room_count} rooms");
        for command in COMMANDS {
            let arguments: Vec<_> = command
                .split(' ')
                .map(|argument| {
                    if argument == "TURN" {
                        &last_turn.id
                    } else {
                        argument
                    }
                })
                .collect();
            print_benchmark_row(
                &format!("{command}, {size}, ms"),
                measure_command(&arguments),
                baseline,
                (command == "status").then_some(8.0),
            );
        }
        print_benchmark_row(
            &format!("chat of {turn_count} deltas, ms"),
            measure_command(&[
                "chat",
                "--room",
                "r0",
                &encode_script_as_prompt(&[AgentScriptStep::StreamText(
                    "word ".into(),
                    turn_count,
                    0,
                )]),
            ]),
            baseline,
            None,
        );
    }
}

pub fn bench_skills_update() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    for file_count in [49, 490] {
        let files: Vec<_> = (0..file_count)
            .map(|file| {
                (
                    format!("skills/s{}/f{file}.md", file / 7),
                    hex::encode(rand::random::<[u8; 2000]>()),
                )
            })
            .collect();
        let archive = build_skills_bundle(
            "1",
            &files
                .iter()
                .map(|(path, text)| (path.as_str(), text.as_str()))
                .collect::<Vec<_>>(),
        );
        fs::write(env.home.join("bundle.tgz"), &archive).unwrap();
        hub.state
            .with_lock(|state| state.skills_bundle = Some(archive));
        let baseline = measure_median(5, |_| {
            measure_duration_ms(|| {
                env.run_host_shell(
                    "rm -rf plain; mkdir plain; tar -xzf bundle.tgz -C plain; find plain \
                           -exec sync {} +",
                )
            })
        });
        print_benchmark_row(
            &format!("update of {file_count} files, ms"),
            measure_median(5, |_| {
                measure_duration_ms(|| {
                    env.run_harnessctl_expecting_success(&["skills", "update", "--force"])
                })
            }),
            baseline,
            None,
        );
    }
}

pub fn bench_task_runs() {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    let measure_task = |action_count: usize| {
        let task = json!({
            "version": 1,
            "name": "t",
            "goal": "",
            "reach": {"paths": ["root"]},
            "actions": vec![["touch", "root/done"]; action_count],
            "proof": {"command": ["rm", "root/done"]},
        });
        env.write_file("t.json", task.to_string());
        measure_median(3, |_| {
            measure_duration_ms(|| env.run_harnessctl_expecting_success(&["task", "run", "t.json"]))
        })
    };
    for file_count in [10_000, 100_000] {
        for file in 0..file_count {
            let directory = env.home.join(format!("root/{}", file / 100));
            fs::create_dir_all(&directory)
                .and_then(|()| fs::write(directory.join(file.to_string()), ""))
                .unwrap();
        }
        let baseline = measure_median(3, |_| {
            measure_duration_ms(|| {
                env.run_host_shell(
                    "find root -printf %C@ >/dev/null; find root -printf %C@ >/dev/null",
                )
            })
        });
        let single_action_ms = measure_task(1);
        print_benchmark_row(
            &format!("run of one action, root of {file_count} files, ms"),
            single_action_ms,
            baseline,
            1000.0,
        );
        print_benchmark_row(
            &format!("each further action, root of {file_count} files, ms"),
            (measure_task(5) - single_action_ms) / 4.0,
            baseline / 2.0,
            1000.0,
        );
    }
}
