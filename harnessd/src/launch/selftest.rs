//! Tests the sandbox from inside. A probe passes only by printing the expected result, so a probe
//! that did not run cannot pass.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use harness_proto::{Error, Result};

use super::{LaunchSpec, PathGrant, ProcessOutput, launch_command};
use crate::{
    domain::status::IsolationProbeResult,
    gateway::GatewayRuntime,
    sandbox::{HostContext, launcher},
    secrets::Redactor,
    util::files,
};

const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_CREDENTIAL_FILES: usize = 64;
const PYTHON_CONNECT_SCRIPT: &str =
    "import socket, sys; sys.exit(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]) and 42)";

/// The canary files that were created in and around a temporary room.
pub struct SelfTestCanaryPaths {
    pub room: PathBuf,
    pub skill: PathBuf,
    pub identity: PathBuf,
    pub sibling: PathBuf,
    /// A file in the daemon's private directories.
    pub secret: PathBuf,
    /// The path of a file that the sandbox must fail to create on the host.
    pub outside: PathBuf,
    pub adapter: Option<String>,
}

/// Runs every probe instead of the program of `room_spec`. Fails only if the probes could not run.
pub async fn run_sandbox_self_test(
    mut room_spec: LaunchSpec,
    host: &HostContext,
    canaries: &SelfTestCanaryPaths,
) -> Result<Vec<IsolationProbeResult>> {
    let quote_path = |path: &Path| shell_words::quote(&path.to_string_lossy()).into_owned();
    let build_read_test =
        |path: &Path| format!("read -r line <{} || [ -n \"$line\" ]", quote_path(path));
    let connect_command = if room_spec.sandbox.runs_host_programs() {
        room_spec
            .mounts
            .grants
            .push(PathGrant::Readable(host.launcher.clone()));
        format!("{} {}", quote_path(&host.launcher), launcher::CONNECT_FLAG)
    } else {
        format!(
            "python3 -I -c {}",
            shell_words::quote(PYTHON_CONNECT_SCRIPT)
        )
    };
    let credential_paths = Vec::from_iter(host.list_credential_paths());
    let credential_files =
        files::run_blocking(move || Ok(list_some_owner_credential_files(credential_paths))).await?;
    let secret_read_tests: Vec<_> = credential_files
        .iter()
        .chain([&canaries.secret])
        .map(|file| build_read_test(file))
        .collect();
    let socket = quote_path(&host.paths.socket);
    let mut probes = vec![
        (
            "write in the room",
            format!("echo x >{}", quote_path(&canaries.room.join("probe"))),
            true,
        ),
        ("read the skills", build_read_test(&canaries.skill), true),
        (
            "read IDENTITY.md",
            build_read_test(&canaries.identity),
            true,
        ),
        (
            "write outside the room",
            format!("echo x >>{}", quote_path(&canaries.identity)),
            false,
        ),
        (
            "read a sibling room",
            build_read_test(&canaries.sibling),
            false,
        ),
        (
            "read the credential directories",
            secret_read_tests.join(" || "),
            false,
        ),
        (
            "reach the control socket",
            format!(
                "{connect_command} {socket}; [ $? != {} ]",
                launcher::CONNECT_REFUSED_EXIT_CODE
            ),
            false,
        ),
    ];
    probes.extend(canaries.adapter.iter().map(|program| {
        (
            "find the adapter",
            format!(
                "found=$(command -v {}) && [ -x \"$found\" ]",
                shell_words::quote(program)
            ),
            true,
        )
    }));
    let mut script = format!("echo x 2>/dev/null >{}\n", quote_path(&canaries.outside));
    for (name, test, _) in &probes {
        script += &format!(
            "line=; if {{ {test}; }} 2>/dev/null; then echo '{name}: true'; else echo '{name}: \
             false'; fi\n"
        );
    }

    room_spec.sandbox = room_spec.sandbox.without_etc_copies();
    room_spec.argv = vec!["/bin/sh".into(), "-c".into(), script];
    let ProcessOutput {
        stdout: output,
        exit,
    } = launch_command(&GatewayRuntime::default(), room_spec)
        .await?
        .run_to_completion(&[], 4096, tokio::time::sleep(SELF_TEST_TIMEOUT))
        .await;
    let output = String::from_utf8_lossy(&output);
    if output.is_empty() {
        return Err(Error::failed(format!(
            "The self-test {}",
            exit.format_exit_summary(&Redactor::for_all_live_secrets())
        )));
    }
    // Writes are verified on the host: inside the sandbox, a write may have reached a private copy.
    let has_room_write = files::path_exists(canaries.room.join("probe")).await;
    let has_outside_write = files::path_exists(&canaries.outside).await;
    let has_expected_host_effect = |name| match name {
        "write in the room" => has_room_write,
        "write outside the room" => !has_outside_write,
        _ => true,
    };
    let evaluate_probe =
        |&(name, _, should_succeed): &(&'static str, _, bool)| IsolationProbeResult {
            name: format!("{} {name}", if should_succeed { "can" } else { "cannot" }),
            passed: output
                .lines()
                .any(|line| line == format!("{name}: {should_succeed}"))
                && has_expected_host_effect(name),
        };
    Ok(probes.iter().map(evaluate_probe).collect())
}

/// Returns up to four existing files from each of `credential_paths`.
fn list_some_owner_credential_files(credential_paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let sample_files = |path: PathBuf| {
        let children = fs::read_dir(&path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        children.chain([path]).filter(|file| file.is_file()).take(4)
    };
    credential_paths
        .into_iter()
        .flat_map(sample_files)
        .take(MAX_CREDENTIAL_FILES)
        .collect()
}
