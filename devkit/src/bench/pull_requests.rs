//! Benchmarks the polling of open pull requests, against the mock of GitLab.

use std::{thread, time::Duration};

use serde_json::json;

use super::{measure_duration_ms, measure_median, print_benchmark_row};
use crate::{
    environment::TestEnvironment,
    forge_api::{FORGE_TOKEN, MockForge},
    machine, script,
};

const MEASUREMENT_TIME: Duration = Duration::from_secs(10);

pub fn bench_pull_request_polling() {
    let mut env = TestEnvironment::default();
    let forge = MockForge::start(&env, "gitlab");
    let hub = env.start_daemon_and_pair_hub(&forge.get_flags());
    env.store_secret("FORGE_TOKEN", FORGE_TOKEN);
    let measure_turn = || {
        hub.run_shell_in_room("other", "true");
        measure_median(21, |_| {
            measure_duration_ms(|| hub.run_shell_in_room("other", "true"))
        })
    };
    let baseline_ms = measure_turn();
    let steps = [
        script::build_shell_step("git commit -q --allow-empty -m change && git push -q"),
        script::build_forge_step("open_pull_request", json!({"title": "Change", "body": ""})),
    ];
    let pid = env.get_daemon_pid();
    for (previous_count, count) in [(0, 10), (10, 100)] {
        for index in previous_count..count {
            let turn = hub.start_scripted_turn(&format!("r{index}"), &steps);
            assert!(turn.expect_completed_reply().contains("Opened"));
        }
        forge.wait_for_complete_poll(count);
        let first_index = forge.state.with_lock(|state| state.requests.len());
        let initial_cpu_ms = machine::read_process_cpu_time_ms(pid);
        thread::sleep(MEASUREMENT_TIME);
        let cpu_ms = machine::read_process_cpu_time_ms(pid) - initial_cpu_ms;
        let requests = forge
            .state
            .with_lock(|state| state.requests[first_index..].to_vec());
        let poll_count = requests
            .iter()
            .filter(|(path, _)| path.ends_with("/approvals"))
            .count();
        let full_count = requests.iter().filter(|(_, status)| *status != 304).count();
        let [request_count, full_count, poll_count] =
            [requests.len(), full_count, poll_count].map(|count| count as f64);
        let rows = [
            ("CPU for one poll, ms", cpu_ms / poll_count, None, None),
            (
                "requests for one poll",
                request_count / poll_count,
                None,
                None,
            ),
            ("responses other than 304", full_count, None, Some(0.0)),
            (
                "memory, MiB",
                machine::read_process_memory_mib(pid, "VmRSS"),
                None,
                None,
            ),
            (
                "a turn in another room, ms",
                measure_turn(),
                Some(baseline_ms),
                None,
            ),
        ];
        for (name, measured, baseline, target) in rows {
            print_benchmark_row(&format!("{count} open: {name}"), measured, baseline, target);
        }
    }
}
