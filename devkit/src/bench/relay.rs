//! Benchmarks turns through the relay, and the idle daemon.

use std::{thread, time::Duration};

use super::{
    baseline::BaselineAcpClient, measure_duration_ms, measure_median, print_benchmark_row,
    sort_samples,
};
use crate::{
    environment::{Signal, TestEnvironment},
    machine,
    script::{AgentScriptStep, build_text_step},
};

pub fn bench_turns() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--max-rooms", "80"]);
    let start_direct_client =
        || BaselineAcpClient::start(env.build_command("scripted-agent"), &env.home);
    let mut direct_client = start_direct_client();
    let hello = [build_text_step("x")];
    let cold_baseline = measure_median(15, |_| {
        measure_duration_ms(|| start_direct_client().measure_turn_duration_ms(&hello))
    });
    let first_activity_ms = measure_median(15, |room| {
        let turn = hub.start_scripted_turn(&format!("s{room}"), &hello);
        turn.expect_completed_reply();
        turn.wait_for_frame_containing("Starting").as_secs_f64() * 1000.0
    });
    print_benchmark_row(
        "new room to its first activity frame, ms",
        first_activity_ms,
        None,
        20.0,
    );
    print_benchmark_row(
        "new room to its first text, ms",
        measure_median(15, |room| {
            hub.start_scripted_turn(&format!("r{room}"), &hello)
                .wait_for_frame_containing("x")
                .as_secs_f64()
                * 1000.0
        }),
        cold_baseline,
        cold_baseline + 8.0,
    );

    for bytes in [1000, 10_000] {
        let steps = [build_text_step("x".repeat(bytes))];
        let warm_samples = sort_samples((0..1000).map(|_| {
            measure_duration_ms(|| {
                hub.start_scripted_turn("r0", &steps)
                    .expect_completed_reply()
            })
        }));
        print_benchmark_row(
            &format!("warm turn of {bytes} bytes, ms"),
            warm_samples[500],
            measure_median(1000, |_| direct_client.measure_turn_duration_ms(&steps)),
            None,
        );
        print_benchmark_row(
            &format!("warm turn of {bytes} bytes, 99th percentile, ms"),
            warm_samples[990],
            None,
            2.0,
        );
    }
    let paused = hub.start_scripted_turn(
        "r0",
        &[
            build_text_step("Let me "),
            AgentScriptStep::Sleep(1),
            build_text_step("look."),
            AgentScriptStep::Sleep(500),
        ],
    );
    print_benchmark_row(
        "text before a pause, ms",
        paused.wait_for_frame_containing("look.").as_secs_f64() * 1000.0,
        None,
        50.0,
    );
    paused.expect_completed_reply();

    for delta_count in [50_000, 500_000] {
        let steps = [AgentScriptStep::StreamText(
            "ten bytes ".into(),
            delta_count,
            0,
        )];
        let initial_value = machine::read_cpu_time_ms(env.get_daemon_pid());
        print_benchmark_row(
            &format!("{delta_count} deltas, ms"),
            measure_duration_ms(|| {
                hub.start_scripted_turn("r0", &steps)
                    .expect_completed_reply()
            }),
            direct_client.measure_turn_duration_ms(&steps),
            None,
        );
        print_benchmark_row(
            &format!("{delta_count} deltas, the daemon's CPU, ms"),
            machine::read_cpu_time_ms(env.get_daemon_pid()) - initial_value,
            None,
            None,
        );
    }
    for (room_count, target) in [(8, Some(1010.0)), (80, None)] {
        let run_in_all_rooms = |steps: &[AgentScriptStep]| {
            (0..room_count)
                .map(|room| hub.start_scripted_turn(&format!("r{room}"), steps))
                .collect::<Vec<_>>()
                .iter()
                .for_each(|turn| drop(turn.expect_completed_reply()))
        };
        run_in_all_rooms(&hello);
        print_benchmark_row(
            &format!("{room_count} rooms of one second each, ms"),
            measure_duration_ms(|| run_in_all_rooms(&[AgentScriptStep::Sleep(1000)])),
            1000.0,
            target,
        );
    }
}

pub fn bench_idle_daemon() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let startup_ms = measure_median(3, |number| {
        env.stop_daemon(Signal::TERM);
        measure_duration_ms(|| (env.start_daemon(), hub.wait_for_hello(number + 2)))
    });
    print_benchmark_row("start to hello, ms", startup_ms, None, 60.0);
    // Exceeds the keep-alive time of the runtime's idle blocking threads.
    thread::sleep(Duration::from_secs(15));
    let initial_value = machine::count_process_wakeups(env.get_daemon_pid());
    thread::sleep(Duration::from_secs(30));
    print_benchmark_row(
        "wake-ups in 30 s (3 pings, 3 pongs)",
        machine::count_process_wakeups(env.get_daemon_pid()) - initial_value,
        None,
        None,
    );
    print_benchmark_row(
        "memory, MiB",
        machine::read_process_memory_mib(env.get_daemon_pid(), "VmRSS"),
        None,
        11.0,
    );
    let with_self_test = measure_median(9, |_| {
        env.run_harnessctl_expecting_success(&["start", "--agent", "local", "--isolation", "none"]);
        measure_duration_ms(|| {
            env.run_harnessctl_expecting_success(&[
                "start",
                "--agent",
                "local",
                "--isolation",
                "wrap",
            ])
        })
    });
    print_benchmark_row(
        "`start` with the self-test of wrap, ms",
        with_self_test,
        None,
        50.0,
    );
}
