//! Benchmarks task repairs, with a script as the harness, and `harnessctl top`.

use std::fs;

use serde_json::{Value, json};

use super::{measure_duration_ms, measure_median, print_benchmark_row};
use crate::{
    environment::{MODEL_KEY, TestEnvironment},
    machine,
    script::{AgentScriptStep, build_text_step},
    terminal::TestTerminal,
};

pub fn bench_task_repairs() {
    let mut env = TestEnvironment::default();
    env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
    env.start_daemon();
    env.write_file("harness", "#!/bin/sh");
    env.run_host_shell(
        "mkdir root; harnessctl agent policy agent-apply; \
         harnessctl agent harness claude --executable ./harness \
         --allow-path root --allow-edit --allow-leaf-executable touch",
    );
    let reach = json!({"paths": ["root"], "edit": true, "executables": ["touch"]});
    let proof = json!({"command": ["test", "-e", "root/done"]});
    let task = json!({"version": 1, "name": "t", "goal": "", "reach": reach, "proof": proof});
    env.write_file("t.json", task.to_string());
    let set_harness_response = |mut response: Value| {
        response["summary"] = "".into();
        env.write_file(
            "harness",
            format!(
                "#!/bin/sh\necho '{}'",
                json!({"structured_output": response})
            ),
        );
    };
    let touch = |file| {
        json!({"actions": [{
            "executable": "touch",
            "arguments": [file],
            "paths": [],
            "origins": [],
            "capabilities": [],
        }]})
    };
    for file_count in [1000, 10_000] {
        for file in 0..file_count {
            let directory = env.home.join(format!("root/{}", file / 100));
            fs::create_dir_all(&directory)
                .and_then(|()| fs::write(directory.join(file.to_string()), [b'x'; 10_000]))
                .unwrap();
        }
        let baseline = measure_median(3, |_| {
            measure_duration_ms(|| env.run_host_shell("cp -a root copy; sync -f copy; rm -r copy"))
        });
        let measure_command = |name: &str, arguments: &[&str], exit_code| {
            let elapsed_ms =
                measure_duration_ms(|| env.run_harnessctl(arguments).assert_exit_code(exit_code));
            print_benchmark_row(
                &format!("{name}, {file_count} files of 10 kB, ms"),
                elapsed_ms,
                baseline,
                None,
            );
        };
        measure_command("task check", &["task", "check", "t.json"], 0);
        for (name, response) in [
            (
                "an edit",
                json!({"edits": [{"path": "root/done", "old": null, "new": ""}]}),
            ),
            ("a command", touch("root/done")),
        ] {
            set_harness_response(response);
            measure_command(&format!("repair by {name}"), &["task", "run", "t.json"], 0);
            measure_command("task undo", &["task", "undo", "t"], 0);
        }
        set_harness_response(touch("root/other"));
        measure_command("a failed attempt", &["task", "run", "t.json"], 7);
    }
    env.run_host_shell(
        "cd root; for n in $(seq 2900); do mkdir p$n; (cd p$n; touch $(seq 100)); done",
    );
    let proof = json!({"command": ["grep", "-x", "new", "root/setting"]});
    let task = json!({"version": 1, "name": "t", "goal": "", "reach": reach, "proof": proof});
    env.write_file("t.json", task.to_string());
    set_harness_response(json!({"edits": [{"path": "root/setting", "old": "old", "new": "new"}]}));
    env.run_harnessctl_expecting_success(&["task", "trust", "t"]);
    // After the first repair, the initial proof is sandboxed on the live tree.
    for name in ["a one-line edit", "a later one-line edit"] {
        // `sync` keeps the fixture's writeback out of the commit's `fsync`.
        env.run_host_shell("echo old >root/setting; sync -f root");
        let elapsed_ms = measure_duration_ms(|| {
            env.run_harnessctl_expecting_success(&["task", "run", "t.json"])
        });
        assert_eq!(env.read_file("root/setting"), "new\n");
        let label = format!("repair by {name}, 300000 files, ms");
        print_benchmark_row(&label, elapsed_ms, None, 2000.0);
    }
}

pub fn bench_top_command() {
    for room_count in [8, 80] {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--max-rooms", "80"]);
        (0..room_count).for_each(|room| {
            drop(
                hub.start_scripted_turn(&format!("r{room}"), &[build_text_step("first")])
                    .expect_completed_reply(),
            )
        });
        let mut top = None;
        let startup_ms = measure_duration_ms(|| {
            _ = top
                .insert(TestTerminal::spawn(&env, &["harnessctl", "top"]))
                .wait_for_screen_text("first")
        });
        let mut top = top.unwrap();
        print_benchmark_row(
            &format!("to its first whole screen, {room_count} rooms, ms"),
            startup_ms,
            None,
            None,
        );
        let latency_ms = measure_median(9, |number| {
            let marker = format!("mark{number}");
            let mut turn = None;
            let latency_ms = measure_duration_ms(|| {
                turn = Some(hub.start_scripted_turn(
                    "r0",
                    &[build_text_step(&marker), AgentScriptStep::Sleep(200)],
                ));
                top.wait_for_screen_text(&marker);
            });
            turn.unwrap().expect_completed_reply();
            latency_ms
        });
        print_benchmark_row(
            "a turn to its text on the screen, ms",
            latency_ms,
            None,
            50.0,
        );
        let initial_cpu_ms = machine::read_cpu_time_ms(top.get_pid());
        std::thread::sleep(std::time::Duration::from_secs(5));
        print_benchmark_row(
            "CPU time per idle second, ms",
            (machine::read_cpu_time_ms(top.get_pid()) - initial_cpu_ms) / 5.0,
            None,
            None,
        );
        top.send_keys("q").assert_exit_code(0);
    }
}
