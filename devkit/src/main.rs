//! The `devkit` command line.

use std::io;

use clap::Parser;
use devkit::{bench, demo, faults, hub::MockHub};
use serde_json::json;

/// Tools for developing harnessd.
#[derive(Parser)]
enum DevkitCommand {
    /// Run the demo, with the scripted agent or a real adapter
    Demo {
        #[arg(long, value_parser = ["claude", "codex", "gemini"])]
        adapter: Option<String>,
    },
    /// Run the mock hub: print a pairing URL, and send each input line, `ROOM TEXT`, as a turn
    Hub {
        #[arg(default_value = "dev")]
        agent: String,
    },
    /// Benchmark each interface against a baseline without harnessd
    Bench {
        /// Run only the groups whose names have this prefix
        group: Option<String>,
    },
    /// Print a screenshot of `harnessctl top` as SVG
    Picture,
    /// Run five agents and 64 rooms with seeded fault injection
    Faults {
        #[arg(long, default_value_t = 100_000)]
        turns: usize,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

fn main() {
    match DevkitCommand::parse() {
        DevkitCommand::Demo { adapter } => demo::run_demo(adapter.as_deref()),
        DevkitCommand::Hub { agent } => run_interactive_mock_hub(&MockHub::start(&agent, None)),
        DevkitCommand::Bench { group } => bench::run_benchmarks(&group.unwrap_or_default()),
        DevkitCommand::Picture => println!("{}", devkit::screenshot::capture_top_screenshot_svg()),
        DevkitCommand::Faults { turns, seed } => {
            println!("{:#?}", faults::run_fault_injection_test(turns, seed))
        }
    }
}

fn run_interactive_mock_hub(hub: &MockHub) {
    println!("harnessctl pair {}", hub.get_pairing_url());
    for line in io::stdin().lines().map_while(Result::ok) {
        let (room, text) = line.split_once(' ').unwrap_or((&line, ""));
        let turn = hub.start_turn(room, text, json!({}));
        println!(
            "{}",
            turn.try_wait_for_turn_done()
                .unwrap_or_else(|| turn.wait_for_jsonrpc_response())
        );
    }
}
