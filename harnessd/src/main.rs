//! The entry point: runs the mode that the arguments select, which by default is the daemon.

use std::{env, path::PathBuf, process::ExitCode};

use clap::Parser;

/// Serves PrivOS chat rooms with your own coding agent, one sandbox per room.
///
/// Runs in the foreground. `harnessctl service install` makes it a service, and `harnessctl`
/// controls it.
#[derive(Parser)]
#[command(version)]
struct DaemonArguments {
    /// The control socket [default: $XDG_RUNTIME_DIR/harnessd/control.sock]
    #[arg(long, env = "HARNESSD_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().collect();
    harnessd::sandbox::launcher::run_internal_command(&arguments)
        .or_else(|| harnessd::engines::run_engine_command(&arguments))
        .unwrap_or_else(|| {
            harnessd::service::run_daemon(DaemonArguments::parse().socket.as_deref())
        })
}
