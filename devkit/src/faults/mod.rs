//! The fault injection test: five agents and 64 rooms on the real daemon, with rounds of seeded
//! faults. Must run under `scripts/private-machine`.
//!
//! After each round, every accepted turn on a live connection has ended exactly once, with no text
//! of another turn, and no session is lost. At the end, the pairings and settings are intact, no
//! process remains, and memory usage and the file descriptor count are stable.

mod random_turns;
mod scenarios;

use std::{collections::BTreeMap, fs, thread, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use self::{
    random_turns::{run_random_turns, verify_turn_text_and_status},
    scenarios::FaultInjectionScenarios,
};
use crate::{
    environment::{Signal, TestEnvironment},
    hub::{MockHub, MockRelayCommand, unix_ms_from_now},
    machine,
    script::{AgentScriptStep, build_text_step},
    wait::wait_until,
};

const ROOMS_PER_AGENT: [usize; 5] = [13, 13, 13, 13, 12];
const SETTINGS_PATH: &str = ".config/harnessd/config.toml";
const MAX_TURNS_PER_ROUND: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum InjectedFault {
    /// Only the crashes, invalid output, output floods and cancels that every round has.
    None,
    AdaptersHang,
    HubDisconnects,
    HubStalls,
    HubIsSlow,
    HubGoesSilent,
    HubFlaps,
    DiskFills,
    ClockJumps,
    DaemonIsKilled,
}

impl InjectedFault {
    fn drops_hub_connection(self) -> bool {
        matches!(
            self,
            Self::HubDisconnects | Self::HubFlaps | Self::HubGoesSilent | Self::DaemonIsKilled
        )
    }
}

const FAULTS: [InjectedFault; 10] = {
    use InjectedFault::*;
    [
        None,
        HubIsSlow,
        AdaptersHang,
        HubDisconnects,
        HubStalls,
        HubGoesSilent,
        HubFlaps,
        DiskFills,
        ClockJumps,
        DaemonIsKilled,
    ]
};

#[derive(Debug, Default)]
pub struct FaultInjectionReport {
    /// The number of turns and scenarios with each outcome.
    pub outcome_counts: BTreeMap<String, usize>,
    /// The daemon's anonymous memory in MiB and file descriptor count, after each of the four final
    /// rounds.
    pub resource_samples: Vec<(f64, usize)>,
}

struct FaultInjectionTest {
    env: TestEnvironment,
    hubs: Vec<MockHub>,
    scenarios: FaultInjectionScenarios,
    report: FaultInjectionReport,
}

pub fn run_fault_injection_test(turn_count: usize, seed: u64) -> FaultInjectionReport {
    let mut fault_test = FaultInjectionTest::set_up(turn_count);
    let mut rng = StdRng::seed_from_u64(seed);
    let settings = fault_test.env.read_file(SETTINGS_PATH);
    let cycle_count = turn_count.div_ceil(FAULTS.len() * MAX_TURNS_PER_ROUND);
    for _ in 0..cycle_count {
        let mut faults = FAULTS;
        faults.shuffle(&mut rng);
        for fault in faults {
            fault_test.run_fault_injection_round(
                fault,
                turn_count.div_ceil(cycle_count * FAULTS.len()),
                rng.random(),
            );
        }
    }
    // Checks for leaks: one daemon process serves a further 20% of `turn_count` without a restart.
    for _ in 0..4 {
        fault_test.run_fault_injection_round(InjectedFault::None, turn_count / 20, rng.random());
        fault_test.assert_all_sessions_resume();
        fault_test.report.resource_samples.push((
            machine::read_process_memory_mib(fault_test.env.get_daemon_pid(), "RssAnon"),
            machine::count_file_descriptors(fault_test.env.get_daemon_pid()),
        ));
    }
    let early_sample = fault_test.report.resource_samples[1];
    let late_sample = fault_test.report.resource_samples[3];
    assert!(
        late_sample.0 < early_sample.0 + 8.0 && late_sample.1 <= early_sample.1 + 16,
        "memory usage or file descriptor count is still growing: {:?}",
        fault_test.report
    );

    assert_eq!(fault_test.env.read_file(SETTINGS_PATH), settings);
    FaultInjectionScenarios::assert_only_token_limit_fails_status_check(&fault_test.env);
    assert!(
        fault_test.env.stop_daemon(Signal::TERM).success()
            && !fault_test.env.read_daemon_log().contains("panicked")
    );
    assert_eq!(
        machine::find_processes_referencing(&fault_test.env.home),
        [""; 0]
    );
    fault_test.env.run_host_shell("umount --lazy ~");
    fault_test.report
}

impl FaultInjectionTest {
    fn set_up(turn_count: usize) -> Self {
        let mut env = TestEnvironment::default();
        env.run_host_shell(&format!(
            "mount -t tmpfs -o size={}k disk ~",
            32_000 + turn_count
        ));
        // libfaketime shifts only the daemon's wall clock, and reads the offset from a file.
        let library = env.run_host_shell("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
        let clock = env.write_file("../clock", "+0");
        let variables = [
            ("LD_PRELOAD", library.trim()),
            ("FAKETIME_TIMESTAMP_FILE", clock.to_str().unwrap()),
            ("FAKETIME_CACHE_DURATION", "1"),
            ("DONT_FAKE_MONOTONIC", "1"),
        ];
        variables
            .iter()
            .for_each(|(name, value)| env.set_env(name, value));
        env.write_file(
            ".gitconfig",
            "[user]\nname = Owner\nemail = owner@example.test",
        );
        env.start_daemon();
        let hubs: Vec<_> = (0..ROOMS_PER_AGENT.len())
            .map(|agent| MockHub::start(&format!("agent{agent}"), None))
            .collect();
        for (hub, room_count) in hubs.iter().zip(ROOMS_PER_AGENT) {
            env.pair_agent(hub, &[]);
            (0..room_count).for_each(|room| {
                drop(
                    hub.start_scripted_turn(&format!("r{room}"), &[])
                        .expect_completed_reply(),
                )
            });
        }
        Self {
            scenarios: FaultInjectionScenarios::set_up(&env),
            env,
            hubs,
            report: FaultInjectionReport::default(),
        }
    }

    fn run_fault_injection_round(&mut self, fault: InjectedFault, turn_count: usize, seed: u64) {
        // A new token resets the hub's limit of five upgrades a minute, which avoids a wait.
        for hub in self
            .hubs
            .iter()
            .chain([&self.scenarios.hub])
            .filter(|hub| hub.state.with_lock(|state| state.upgrade_times.len() > 2))
        {
            hub.rotate_pairing_token();
            self.env
                .run_harnessctl_expecting_success(&["pair", &hub.get_pairing_url()]);
        }
        self.prepare_fault(fault);
        let scenarios = &self.scenarios;
        let commands = FaultInjectionScenarios::build_scenario_commands(&self.env);
        let env = &mut self.env;
        let target_hub = &self.hubs[seed as usize % ROOMS_PER_AGENT.len()];
        // Ensures that at least one turn is in flight when the connection drops.
        let pending_turn = fault
            .drops_hub_connection()
            .then(|| {
                target_hub.start_scripted_turn(
                    "r0",
                    &[build_text_step("held"), AgentScriptStep::WaitForInterrupt],
                )
            })
            .inspect(|turn| _ = turn.wait_for_frame_containing("held"));
        let mut outcomes = thread::scope(|scope| {
            let (started_sender, started_receiver) = std::sync::mpsc::channel();
            let drivers: Vec<_> = (self.hubs.iter().zip(ROOMS_PER_AGENT).zip(1..))
                .map(|((hub, room_count), number)| {
                    let started_sender = started_sender.clone();
                    scope.spawn(move || {
                        run_random_turns(
                            hub,
                            room_count,
                            turn_count / ROOMS_PER_AGENT.len(),
                            fault,
                            seed ^ number,
                            || started_sender.send(()).unwrap(),
                        )
                    })
                })
                .collect();
            let scenarios =
                scope.spawn(move || scenarios.run_all_scenarios_once(commands, fault, seed));
            started_receiver.recv().unwrap();
            inject_fault(fault, env, target_hub);
            // A turn that awaits an interrupt would otherwise occupy a room until the deadline.
            target_hub.cancel_disconnected_turns();
            drivers
                .into_iter()
                .chain([scenarios])
                .flat_map(|driver| driver.join().unwrap())
                .collect::<Vec<_>>()
        });
        outcomes.extend(
            pending_turn.and_then(|turn| verify_turn_text_and_status(&turn, "held", "lost", fault)),
        );
        outcomes
            .into_iter()
            .for_each(|outcome| *self.report.outcome_counts.entry(outcome).or_default() += 1);
        self.recover_from_fault(fault);
    }

    fn prepare_fault(&self, fault: InjectedFault) {
        match fault {
            InjectedFault::DiskFills => {
                self.env
                    .run_host_shell("cat /dev/zero >filler 2>/dev/null || true");
                self.env
                    .run_harnessctl(&["start", "--agent", "agent0", "--max-rooms", "9"])
                    .assert_exit_code(0);
                self.env.run_harnessctl_expecting_success(&[
                    "start",
                    "--agent",
                    "agent0",
                    "--unset",
                    "max-rooms",
                ]);
            }
            InjectedFault::AdaptersHang => {
                for (room, method) in ["initialize", "session/load", "session/prompt"]
                    .iter()
                    .cycle()
                    .take(9)
                    .enumerate()
                {
                    self.env.write_file(
                        format!(
                            "privos-harness/agent{}/rooms/r{room}/hang-at",
                            room % ROOMS_PER_AGENT.len()
                        ),
                        method,
                    );
                }
            }
            _ => {}
        }
    }

    fn recover_from_fault(&self, fault: InjectedFault) {
        self.env
            .run_host_shell("rm -f filler privos-harness/*/rooms/*/hang-at");
        if fault == InjectedFault::ClockJumps {
            let measure_clock_offset_days = || {
                let turn = self.hubs[0].start_scripted_turn("r0", &[]);
                turn.wait_for_turn_done();
                (self.env.run_harnessctl_json(&["history", "show", &turn.id])["turn"]["started_ms"]
                    .as_i64()
                    .unwrap()
                    - unix_ms_from_now(0) as i64)
                    / 80_000_000
            };
            for (offset, expected_days) in [("+1d", 1), ("+0", 0)] {
                fs::write(self.env.home.join("../clock"), offset).unwrap();
                wait_until("the daemon's clock to jump", || {
                    measure_clock_offset_days() == expected_days
                });
            }
        }
        wait_until("all hubs to be connected and all rooms idle", || {
            self.hubs
                .iter()
                .chain([&self.scenarios.hub])
                .all(MockHub::is_connected)
                && !self
                    .env
                    .run_harnessctl_expecting_success(&["status"])
                    .contains("running")
        });
        FaultInjectionScenarios::assert_task_attempt_rolled_back(&self.env);
    }

    fn assert_all_sessions_resume(&self) {
        for (hub, room_count) in self.hubs.iter().zip(ROOMS_PER_AGENT) {
            (0..room_count).for_each(|room| {
                assert_eq!(
                    hub.start_scripted_turn(&format!("r{room}"), &[])
                        .wait_for_turn_done()["sessionFresh"],
                    false
                )
            });
        }
    }
}

/// Injects `fault` while turns are in flight.
fn inject_fault(fault: InjectedFault, env: &mut TestEnvironment, target_hub: &MockHub) {
    let force_reconnect = |command| {
        let hello_count = target_hub.count_received_hellos();
        target_hub.send_relay_command(command);
        target_hub.wait_for_hello(hello_count + 1);
    };
    match fault {
        InjectedFault::HubDisconnects => force_reconnect(MockRelayCommand::Disconnect),
        InjectedFault::HubFlaps => [
            MockRelayCommand::Close(4408, "late".into()),
            MockRelayCommand::Close(1011, String::new()),
        ]
        .into_iter()
        .for_each(force_reconnect),
        InjectedFault::HubGoesSilent => force_reconnect(MockRelayCommand::SetStalled(true)),
        InjectedFault::HubStalls => {
            target_hub.send_relay_command(MockRelayCommand::SetStalled(true));
            thread::sleep(Duration::from_secs(2));
            target_hub.send_relay_command(MockRelayCommand::SetStalled(false));
        }
        InjectedFault::HubIsSlow => {
            for _ in 0..10 {
                target_hub.send_relay_command(MockRelayCommand::SetStalled(true));
                thread::sleep(Duration::from_millis(200));
                target_hub.send_relay_command(MockRelayCommand::SetStalled(false));
                thread::sleep(Duration::from_millis(2));
            }
        }
        InjectedFault::ClockJumps => {
            for offset in ["-30d", "+1d"] {
                fs::write(env.home.join("../clock"), offset).unwrap();
                thread::sleep(Duration::from_secs(1));
            }
        }
        InjectedFault::DaemonIsKilled => {
            wait_until("the task's attempt", || {
                let command_lines = machine::find_processes_referencing(&env.home);
                command_lines.iter().any(|line| line.contains("sleep 0.3"))
            });
            env.stop_daemon(Signal::KILL);
            wait_until("every room to end with the daemon", || {
                machine::find_processes_referencing(&env.home).is_empty()
            });
            env.start_daemon();
        }
        InjectedFault::None | InjectedFault::AdaptersHang | InjectedFault::DiskFills => {}
    }
}
