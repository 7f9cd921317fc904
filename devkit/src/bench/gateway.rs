//! Benchmarks `curl` in a room, through the gateway, against the same command on the host.

use super::{measure_median, print_benchmark_row, sort_samples};
use crate::environment::TestEnvironment;

pub fn bench_gateway_calls_and_tunnels() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--credentials", "direct"]);
    let run_on_host = |script: &str| {
        env.run_host_shell(&format!(
            "PRIVOS_URL={} PRIVOS_BOT_KEY={}; {script}",
            hub.server.url,
            hub.get_bot_token()
        ))
    };
    let curl = r#"curl -sH "Authorization: Bearer $PRIVOS_BOT_KEY""#;
    let parse_median_ms = |output: String| {
        let times = sort_samples(
            output
                .lines()
                .map(|seconds| seconds.parse::<f64>().unwrap() * 1000.0),
        );
        times[times.len() / 2]
    };

    for megabytes in [200, 2000] {
        let download =
            format!("{curl} -o /dev/null -w '%{{time_total}}' $PRIVOS_URL/download?{megabytes}");
        let baseline = measure_median(5, |_| parse_median_ms(run_on_host(&download)));
        let tunnelled = measure_median(5, |_| {
            parse_median_ms(
                hub.run_shell_in_room("a", format!("{download} --proxytunnel --noproxy ''")),
            )
        });
        print_benchmark_row(
            &format!("{megabytes} MB through a tunnel, ms"),
            tunnelled,
            baseline,
            2.0 * baseline,
        );
    }
    env.run_harnessctl_expecting_success(&["start", "--credentials", "gateway"]);
    for bytes in [1000, 10_000] {
        let calls = format!(
            "{curl} -d {} -o /dev/null -w '%{{time_total}}\\n' \
             \"$PRIVOS_URL/api/v1/internal/rooms/a/items/echo?[1-2000]\"",
            "x".repeat(bytes)
        );
        let baseline = parse_median_ms(run_on_host(&calls));
        print_benchmark_row(
            &format!("hub call of {bytes} bytes each way, ms"),
            parse_median_ms(hub.run_shell_in_room("a", &calls)),
            baseline,
            baseline + 0.5,
        );
    }

    let model = crate::model::MockModel::start();
    env.store_secret("ANTHROPIC_API_KEY", crate::environment::MODEL_KEY);
    env.run_harnessctl_expecting_success(&["start", "--model-url", &model.server.url]);
    for bytes in [1000, 10_000] {
        let calls = format!(
            "curl -s -H \"x-api-key: $ANTHROPIC_API_KEY\" \
             -d '{{\"messages\":[],\"system\":\"{}\"}}' -o /dev/null \
             -w '%{{time_starttransfer}}\\n' \"$ANTHROPIC_BASE_URL/v1/messages?[1-1000]\"",
            "x".repeat(bytes)
        );
        let baseline = parse_median_ms(run_on_host(&format!(
            "ANTHROPIC_BASE_URL={}; {calls}",
            model.server.url
        )));
        print_benchmark_row(
            &format!("model call of {bytes} bytes, to the first byte, ms"),
            parse_median_ms(hub.run_shell_in_room("a", &calls)),
            baseline,
            baseline + 0.2,
        );
    }
}
