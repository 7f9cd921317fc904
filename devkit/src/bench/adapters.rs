//! Benchmarks a room's cold start and private memory with each real agent, through the built-in
//! engine and through the adapter. The baseline is the adapter without harnessd. Must run under
//! `scripts/offline`.

use std::{path::PathBuf, process::Command, thread, time::Duration};

use serde_json::json;

use super::{baseline::BaselineAcpClient, measure_duration_ms, print_benchmark_row, sort_samples};
use crate::{
    environment::{MODEL_KEY, TestEnvironment, to_str_slices},
    hub::MockHub,
    machine,
    model::MockModel,
    vendor_cli::remove_command_flag,
};

const RUN_COUNT: usize = 7;
/// Lets the processes of the previous sample exit.
const SETTLE_DELAY: Duration = Duration::from_secs(2);

/// The maximum time as a fraction of the baseline's, and the maximum private memory in MiB.
type Targets = (f64, Option<f64>);
const ADAPTER_TARGETS: Targets = (0.8, None);
/// Each agent, with the targets of the engine if the agent has one.
const AGENTS: [(&str, Option<Targets>); 3] = [
    ("claude", Some((0.35, Some(35.0)))),
    ("codex", Some((0.55, None))),
    ("gemini", None),
];

struct ColdStartSample {
    first_text_ms: f64,
    private_mib: f64,
}

struct AgentFixture {
    env: TestEnvironment,
    hub: MockHub,
    model: MockModel,
    adapter_command: String,
}

pub fn bench_adapter_cold_start() {
    for (adapter, engine_targets) in AGENTS {
        let variants = engine_targets.map(|targets| ("engine", targets));
        let mut variants: Vec<_> = variants
            .into_iter()
            .chain([("adapter", ADAPTER_TARGETS)])
            .map(|(name, targets)| {
                (
                    name,
                    targets,
                    AgentFixture::start(adapter, name == "engine"),
                    Vec::new(),
                )
            })
            .collect();
        let mut baseline_samples = Vec::new();
        for run in 0..RUN_COUNT {
            baseline_samples.push(variants[0].2.measure_baseline(run));
            for (_, _, fixture, samples) in &mut variants {
                samples.push(fixture.measure_cold_room(run));
            }
        }
        let baseline = compute_medians(&baseline_samples);
        for (name, (time_ratio, memory_target), _, samples) in variants {
            let measured = compute_medians(&samples);
            print_benchmark_row(
                &format!("cold room to its first text, {adapter} {name}, ms"),
                measured.first_text_ms,
                baseline.first_text_ms,
                time_ratio * baseline.first_text_ms,
            );
            print_benchmark_row(
                &format!("private memory of that room, {adapter} {name}, MiB"),
                measured.private_mib,
                baseline.private_mib,
                memory_target,
            );
        }
    }
}

fn compute_medians(samples: &[ColdStartSample]) -> ColdStartSample {
    let compute_median = |get_value: fn(&ColdStartSample) -> f64| {
        sort_samples(samples.iter().map(get_value))[samples.len() / 2]
    };
    ColdStartSample {
        first_text_ms: compute_median(|sample| sample.first_text_ms),
        private_mib: compute_median(|sample| sample.private_mib),
    }
}

impl AgentFixture {
    /// Also fills the caches that an agent's first room and `doctor` fill.
    fn start(adapter: &str, uses_engine: bool) -> Self {
        let mut env = TestEnvironment::default();
        let (model, mut flags) = env.set_up_real_adapter(adapter);
        let adapter_command = flags[3].clone();
        if uses_engine {
            env.install_claude_symlink();
            remove_command_flag(&mut flags);
        }
        let hub = env.start_daemon_and_pair_hub(
            &[&to_str_slices(&flags)[..], &["--max-rooms", "1"]].concat(),
        );
        hub.start_turn("first", "Hello", json!({}))
            .expect_completed_reply();
        env.run_harnessctl(&["doctor"]);
        Self {
            env,
            hub,
            model,
            adapter_command,
        }
    }

    fn measure_cold_room(&self, run: usize) -> ColdStartSample {
        thread::sleep(SETTLE_DELAY);
        let room = format!("r{run}");
        let turn = self.hub.start_turn(&room, "Hello", json!({}));
        let first_text_ms = turn.wait_for_frame_containing("Hello").as_secs_f64() * 1000.0;
        turn.expect_completed_reply();
        thread::sleep(SETTLE_DELAY);
        let private_mib = machine::sum_private_memory_mib(&self.env.get_room_path(&room));
        self.env
            .run_harnessctl_expecting_success(&["rooms", "remove", &room]);
        ColdStartSample {
            first_text_ms,
            private_mib,
        }
    }

    fn measure_baseline(&self, run: usize) -> ColdStartSample {
        let (command, home) = self.build_baseline_command(run);
        thread::sleep(SETTLE_DELAY);
        let mut client = None;
        let first_text_ms = measure_duration_ms(|| {
            client
                .insert(BaselineAcpClient::start(command, &home))
                .prompt_and_await_first_text()
        });
        thread::sleep(SETTLE_DELAY);
        let private_mib = machine::sum_private_memory_mib(&home);
        ColdStartSample {
            first_text_ms,
            private_mib,
        }
    }

    /// Returns the adapter's command, and the new home directory in which that command runs.
    fn build_baseline_command(&self, run: usize) -> (Command, PathBuf) {
        let Self {
            env,
            model,
            adapter_command,
            ..
        } = self;
        let url = &model.server.url;
        let codex_config = format!(
            "model = 'gpt-5.5'\nmodel_provider = 'mock'\nfeatures.plugins = false\n\
                 model_providers.mock = {{ name = 'mock', base_url = '{url}/v1', \
                 env_key = 'OPENAI_API_KEY' }}"
        );
        let config_path = env.write_file(format!("bare{run}/.codex/config.toml"), codex_config);
        let home = config_path.parent().unwrap().with_file_name("");
        let gemini_settings = json!({
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "model": {"name": "gemini-2.5-pro"},
            "privacy": {"usageStatisticsEnabled": false},
        });
        env.write_file(
            home.join(".gemini/settings.json"),
            gemini_settings.to_string(),
        );
        let mut argv = adapter_command.split(' ');
        let mut command = env.build_command(argv.next().unwrap());
        command
            .args(argv)
            .current_dir(&home)
            .env("HOME", &home)
            .envs([
                ("ANTHROPIC_BASE_URL", url.as_str()),
                ("GOOGLE_GEMINI_BASE_URL", url),
                ("OPENAI_API_KEY", MODEL_KEY),
                ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
                ("GEMINI_CLI_NO_RELAUNCH", "true"),
            ]);
        (command, home)
    }
}
