//! The engine mode of `harnessd`: an ACP agent that runs inside a room's sandbox, and translates
//! to the protocol of the vendor's CLI.
//!
//! Each translator is a state machine with no I/O. `runtime` owns the pipes and the processes. Only
//! the part of ACP that the daemon uses is implemented. An unknown notification from the CLI is
//! ignored, and an unknown request is refused.

mod claude;
mod codex;
mod protocol;
mod runtime;
#[cfg(test)]
mod tests;

use std::{env, ffi::OsString, path::Path, process::ExitCode};

use harness_proto::names::AdapterKind;

const ENGINE_FLAG: &str = "--internal-engine";

/// Returns the argv with which the `harnessd` binary at `launcher` drives the CLI at `executable`.
pub fn build_engine_argv(launcher: &Path, adapter: AdapterKind, executable: &Path) -> Vec<String> {
    vec![
        launcher.display().to_string(),
        ENGINE_FLAG.into(),
        adapter.to_string(),
        executable.display().to_string(),
    ]
}

/// Runs the engine that `arguments` selects. Returns `None` for any other command line.
pub fn run_engine_command(arguments: &[OsString]) -> Option<ExitCode> {
    let [_, flag, adapter, executable] = arguments else {
        return None;
    };
    if flag != ENGINE_FLAG {
        return None;
    }
    let executable = Path::new(executable);
    match adapter.to_str()?.parse().ok()? {
        AdapterKind::Claude => {
            let translator = claude::ClaudeTranslator::default();
            Some(runtime::serve_acp_over_stdio(translator, executable))
        }
        AdapterKind::Codex => {
            let [mode, overrides] = ["INITIAL_AGENT_MODE", "CODEX_CONFIG"]
                .map(|name| env::var(name).unwrap_or_default());
            let translator = codex::CodexTranslator::new(&mode, &overrides);
            Some(runtime::serve_acp_over_stdio(translator, executable))
        }
        _ => None,
    }
}
