//! Installs the real Claude Code and Codex CLIs in a test's home, so that a built-in engine runs.

use std::{
    env,
    io::{self, Write},
    path::PathBuf,
};

use crate::{
    environment::TestEnvironment,
    machine::{ADAPTER_RUN_VARIABLE, ENGINE_RUN_MARKER},
    programs::get_adapter_node_modules_directory,
};

/// Returns the native executable of `claude`, or the root of the native package of `codex`.
pub fn get_vendor_package_path(adapter: &str) -> PathBuf {
    get_adapter_node_modules_directory().join(match adapter {
        "claude" => "@anthropic-ai/claude-agent-sdk-linux-x64/claude",
        _ => "@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl",
    })
}

/// Makes `flags`, from [`TestEnvironment::set_up_real_adapter`], leave the command unset.
pub fn remove_command_flag(flags: &mut [String]) {
    let index = flags.iter().position(|flag| flag == "--command").unwrap();
    flags[index..index + 2].clone_from_slice(&["--unset".into(), "command".into()]);
}

impl TestEnvironment {
    /// Adds `claude` to `~/.local/bin`. npm's launcher for `codex` is already beside the adapters.
    pub fn install_claude_symlink(&self) {
        let executable = get_vendor_package_path("claude");
        self.run_host_shell(&format!(
            "mkdir -p .local/bin; ln -sf '{}' .local/bin/claude",
            executable.display()
        ));
    }

    /// In the first run of an offline test, switches `flags` to the engine if `adapter` has one,
    /// and requests a second run of the test through the adapter. Returns whether the engine runs.
    pub fn select_engine_in_first_run(&self, adapter: &str, flags: &mut [String]) -> bool {
        if !["claude", "codex"].contains(&adapter) || env::var_os(ADAPTER_RUN_VARIABLE).is_some() {
            return false;
        }
        // A direct write, which the test harness does not capture.
        io::stdout()
            .write_all(ENGINE_RUN_MARKER.as_bytes())
            .unwrap();
        self.install_claude_symlink();
        remove_command_flag(flags);
        true
    }
}
