//! Runs a test in isolated namespaces, and reads process statistics from `/proc`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use crate::programs::{CommandOutput, get_repository_root};

const IN_NAMESPACE_VARIABLE: &str = "DEVKIT_INSIDE";
/// Printed by a test that has used a built-in engine. That test runs again through the adapter.
pub const ENGINE_RUN_MARKER: &str = "[devkit: through the engine]\n";
/// Set in the second run of a test that has printed [`ENGINE_RUN_MARKER`].
pub const ADAPTER_RUN_VARIABLE: &str = "DEVKIT_THROUGH_ADAPTER";

/// Re-executes the calling test to run `body` with an empty environment, a loopback-only network
/// namespace, and a private PID namespace.
pub fn run_test_in_offline_namespace(body: impl FnOnce()) {
    rerun_test_under_script("offline", body);
}

/// Like [`run_test_in_offline_namespace`], with a private `/run`, `/var/log`, user database and cgroup tree. Requires
/// root.
pub fn run_test_in_system_namespace(body: impl FnOnce()) {
    rerun_test_under_script("private-machine", body);
}

fn rerun_test_under_script(script: &str, body: impl FnOnce()) {
    if env::var_os(IN_NAMESPACE_VARIABLE).is_some() {
        return body();
    }
    let test_name = thread::current().name().unwrap().to_owned();
    let run_test = |variables: &[&str]| {
        let mut command = Command::new(get_repository_root().join("devkit/scripts").join(script));
        command
            .arg("env")
            .args(variables.iter().map(|name| format!("{name}=1")))
            .arg(env::current_exe().unwrap())
            .args([&test_name, "--exact", "--include-ignored"]);
        let output = CommandOutput::run_and_capture(&mut command, "").assert_exit_code(0);
        assert!(output.contains(" 1 passed"), "{output}");
        output
    };
    if run_test(&[IN_NAMESPACE_VARIABLE]).contains(ENGINE_RUN_MARKER) {
        println!("The test passed through the engine, and now runs through the adapter.");
        run_test(&[IN_NAMESPACE_VARIABLE, ADAPTER_RUN_VARIABLE]);
    }
}

/// Asserts that the network is loopback-only, so that a real adapter cannot reach a vendor's API.
pub fn assert_network_is_loopback_only() {
    let devices = fs::read_to_string("/proc/self/net/dev").unwrap();
    let routes = fs::read_to_string("/proc/self/net/route").unwrap();
    assert!(
        devices.contains("lo:") && routes.lines().count() <= 1,
        "a real adapter runs only under devkit/scripts/offline"
    );
}

/// Reads `field` of `/proc/PID/status`, in MiB.
pub fn read_process_memory_mib(pid: u32, field: &str) -> f64 {
    read_proc_status_field(&format!("/proc/{pid}"), field) / 1024.0
}

/// Sums the voluntary context switches of the threads of `pid`. Each implies one wake-up.
pub fn count_process_wakeups(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads
        .map(|thread| {
            read_proc_status_field(thread.path().to_str().unwrap(), "voluntary_ctxt_switches")
        })
        .sum()
}

fn read_proc_status_field(process_directory: &str, field: &str) -> f64 {
    let status = fs::read_to_string(format!("{process_directory}/status")).unwrap_or_default();
    status
        .lines()
        .find_map(|line| {
            line.strip_prefix(field)?
                .split_whitespace()
                .nth(1)?
                .parse()
                .ok()
        })
        .unwrap_or(0.0)
}

pub fn count_file_descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// Includes the threads that have exited, with a resolution of one clock tick.
pub fn read_process_cpu_time_ms(pid: u32) -> f64 {
    const CLOCK_TICK_MS: f64 = 10.0;
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let user_and_system_ticks = fields.skip(11).take(2);
    user_and_system_ticks
        .map(|ticks| ticks.parse::<f64>().unwrap() * CLOCK_TICK_MS)
        .sum()
}

/// Covers only the threads that still run, with a resolution of one nanosecond.
pub fn read_cpu_time_ms(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads
        .filter_map(|thread| {
            fs::read_to_string(thread.path().join("schedstat"))
                .ok()?
                .split(' ')
                .next()?
                .parse::<f64>()
                .ok()
        })
        .sum::<f64>()
        / 1e6
}

/// Returns the command lines of the processes whose command line or environment contains `path`.
pub fn find_processes_referencing(path: &Path) -> Vec<String> {
    list_process_directories_referencing(path)
        .map(|process_directory| read_proc_file(&process_directory, "cmdline"))
        .collect()
}

/// Sums the anonymous memory of the processes whose command line or environment contains `path`.
pub fn sum_private_memory_mib(path: &Path) -> f64 {
    list_process_directories_referencing(path)
        .map(|directory| read_proc_status_field(directory.to_str().unwrap(), "RssAnon") / 1024.0)
        .sum()
}

fn list_process_directories_referencing(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|process_directory| {
            ["cmdline", "environ"].iter().any(|file| {
                read_proc_file(process_directory, file).contains(path.to_str().unwrap())
            })
        })
}

fn read_proc_file(process_directory: &Path, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(process_directory.join(file)).unwrap_or_default())
        .replace('\0', " ")
}
