//! Benchmarks rooms on a repository with a long history and a 5 MB tree of 500 files.

use super::{measure_duration_ms, measure_median, print_benchmark_row};
use crate::environment::TestEnvironment;

pub fn bench_rooms_with_git_clones() {
    for megabytes in [10, 100] {
        let mut env = TestEnvironment::default();
        env.write_file(
            ".gitconfig",
            "[user]\nname = Owner\nemail = owner@example.org\n[maintenance]\nauto = false\n",
        );
        env.run_host_shell(&format!(
            "git init -q -b main site && cd site && for n in $(seq {}); do \
             base64 /dev/urandom | head -c 5000000 | split -b 10000 -a 3; \
             git add . && git commit -qm $n; done && git gc -q",
            // Each commit packs to 3.8 MB.
            megabytes * 10 / 38 + 1
        ));
        let hub = env.start_daemon_and_pair_hub(&["--repo", "site", "--push"]);
        let baseline = measure_median(3, |index| {
            measure_duration_ms(|| {
                env.run_host_shell(&format!("git clone -q --no-local site plain{index}"))
            })
        });
        let measure_turn = |room: &str, command: &str| {
            measure_duration_ms(|| hub.run_shell_in_room(room, command))
        };
        print_benchmark_row(
            &format!("first room on {megabytes} MB of history, ms"),
            measure_turn("first", "true"),
            baseline,
            None,
        );
        print_benchmark_row(
            "each of ten more, ms",
            measure_median(10, |index| measure_turn(&format!("r{index}"), "true")),
            baseline,
            baseline / 2.0,
        );
        let disk_usage = env.run_host_shell("du -sm privos-harness | cut -f1");
        print_benchmark_row(
            "the workspace with all eleven, MiB",
            disk_usage.trim().parse().unwrap(),
            None,
            None,
        );
        print_benchmark_row(
            "git fetch, ms",
            measure_median(5, |_| measure_turn("r9", "git fetch")),
            None,
            None,
        );
        let push = "git commit -q --allow-empty -m more && git push";
        print_benchmark_row(
            "git commit and push, ms",
            measure_median(5, |_| measure_turn("r9", push)),
            None,
            None,
        );
        for command in [
            &["rooms", "diff", "r9"][..],
            &["rooms", "exec", "r9", "--", "true"],
        ] {
            print_benchmark_row(
                &format!("rooms {}, ms", command[1]),
                measure_median(5, |_| {
                    measure_duration_ms(|| env.run_harnessctl_expecting_success(command))
                }),
                None,
                None,
            );
        }
    }
}
