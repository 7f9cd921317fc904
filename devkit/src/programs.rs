//! Locates the programs under test, and runs a command to completion.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn run_and_capture(command: &mut Command, input: &str) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).ok();
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self {
            exit_code: output.status.code().unwrap_or(-1),
            stdout,
            stderr,
        }
    }

    /// Asserts that the exit code is `expected_code`, and returns stdout followed by stderr.
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> String {
        assert_eq!(
            self.exit_code, expected_code,
            "{}{}",
            self.stdout, self.stderr
        );
        self.stdout + &self.stderr
    }
}

/// Returns the directory of the binaries from the same build as the current executable.
pub fn find_binary_directory() -> PathBuf {
    let current_executable = env::current_exe().unwrap();
    current_executable
        .ancestors()
        .find(|directory| directory.join("harnessd").is_file())
        .expect("build first: cargo build --workspace")
        .into()
}

pub fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn get_adapter_node_modules_directory() -> PathBuf {
    get_repository_root().join("devkit/adapters/node_modules")
}
