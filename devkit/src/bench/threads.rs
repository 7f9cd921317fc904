//! Benchmarks a new thread with and without a spare checkout, with the real Claude and a setup
//! command that takes 30 s. Must run under `scripts/offline`.

use super::{measure_duration_ms, print_benchmark_row};
use crate::{
    environment::{TestEnvironment, to_str_slices},
    wait::wait_until,
};

/// Writes 20 MB of ignored files.
const SETUP_COMMAND: &str =
    "sleep 30; mkdir modules; cd modules; head -c 20000000 /dev/urandom | split -b 10000 -a 3";

pub fn bench_new_threads() {
    for megabytes in [5, 50] {
        let mut env = TestEnvironment::default();
        env.write_file(
            ".gitconfig",
            "[user]\nname = Owner\nemail = owner@example.org\n[maintenance]\nauto = false\n",
        );
        env.run_host_shell(&format!(
            "git init -q -b main site && cd site && echo modules >.gitignore && \
             base64 /dev/urandom | head -c {megabytes}000000 | split -b 10000 -a 3 && \
             git add . && git commit -qm first && git gc -q"
        ));
        let (model, flags) = env.set_up_real_adapter("claude");
        let project_flags = ["--repo", "site", "--setup", SETUP_COMMAND];
        let hub =
            env.start_daemon_and_pair_hub(&[&to_str_slices(&flags), &project_flags[..]].concat());
        let measure_first_model_call = |thread_id: &str| {
            let marker = format!("First message of {thread_id}");
            let mut turn = None;
            let duration_ms = measure_duration_ms(|| {
                turn = Some(hub.start_thread_turn("a", thread_id, &marker));
                wait_until("the first model call", || model.has_received_text(&marker));
            });
            turn.unwrap().expect_completed_reply();
            duration_ms
        };
        let without_spare_ms = measure_first_model_call("first");
        wait_until("the spare", || {
            env.read_daemon_log().contains("has a spare checkout")
        });
        env.run_host_shell("cd site && echo new >new && git add new && git commit -qm second");
        let with_spare_ms = measure_first_model_call("second");

        let name = format!("thread on a {megabytes} MB tree, no spare, ms");
        print_benchmark_row(&name, without_spare_ms, None, None);
        print_benchmark_row("with a spare, ms", with_spare_ms, None, 2000.0);
        let listing = env.run_harnessctl_json(&["rooms"]);
        let names = ["disk of the thread with no spare, MiB", "with a spare, MiB"];
        for (name, thread) in names.iter().zip(listing["rooms"].as_array().unwrap()) {
            let mebibytes = thread["disk_bytes"].as_f64().unwrap() / f64::from(1 << 20);
            print_benchmark_row(name, mebibytes, None, None);
        }
    }
}
