//! Benchmarks each interface at a typical size and at ten times that size, against a baseline: the
//! same work without harnessd.

mod adapters;
mod baseline;
mod commands;
mod gateway;
mod projects;
mod pull_requests;
mod relay;
mod repairs;
mod threads;
mod uploads;

use std::time::Instant;

const GROUPS: [(&str, fn()); 13] = [
    ("adapters", adapters::bench_adapter_cold_start),
    ("repairs", repairs::bench_task_repairs),
    ("top", repairs::bench_top_command),
    ("relay", relay::bench_turns),
    ("idle", relay::bench_idle_daemon),
    ("commands", commands::bench_harnessctl_commands),
    ("gateway", gateway::bench_gateway_calls_and_tunnels),
    ("uploads", uploads::bench_reply_uploads),
    ("skills", commands::bench_skills_update),
    ("tasks", commands::bench_task_runs),
    ("projects", projects::bench_rooms_with_git_clones),
    ("threads", threads::bench_new_threads),
    ("pulls", pull_requests::bench_pull_request_polling),
];

pub fn run_benchmarks(group_prefix: &str) {
    println!(
        "{:<52}{:>10}{:>10}{:>10}",
        "", "harnessd", "baseline", "target"
    );
    for (name, measure) in GROUPS
        .iter()
        .filter(|(name, _)| name.starts_with(group_prefix))
    {
        println!("{name}");
        measure();
    }
}

/// Prints one result. `target` is the maximum acceptable value of `measured`.
fn print_benchmark_row(
    name: &str,
    measured: f64,
    baseline: impl Into<Option<f64>>,
    target: impl Into<Option<f64>>,
) {
    let format_cell =
        |value: Option<f64>| value.map_or_else(|| "-".into(), |value| format!("{value:.2}"));
    let target = target.into();
    let verdict = if target.is_some_and(|target| measured > target) {
        "  MISSED"
    } else {
        ""
    };
    println!(
        "  {name:<50}{measured:>10.2}{:>10}{:>10}{verdict}",
        format_cell(baseline.into()),
        format_cell(target)
    );
}

fn measure_duration_ms<T>(operation: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    operation();
    start.elapsed().as_secs_f64() * 1000.0
}

fn sort_samples(samples: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples
}

fn measure_median(run_count: usize, measure: impl FnMut(usize) -> f64) -> f64 {
    sort_samples((0..run_count).map(measure))[run_count / 2]
}
