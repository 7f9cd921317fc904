//! The command-line client of harnessd. The client has no business logic and no state: each command
//! calls the daemon's API and prints the response.

mod cli;
mod commands;
mod context;
mod flags;
mod formatting;
mod output;
mod prompt;
mod scope;
mod top;

use std::process::ExitCode;

use clap::Parser;
use harness_proto::{ErrorContext, Result};

use crate::{cli::Cli, context::CliContext};

fn main() -> ExitCode {
    let cli = Cli::parse();
    let json = cli.options.json;
    run_cli(cli).map_or_else(
        |error| output::print_error(&error, json).into(),
        |()| ExitCode::SUCCESS,
    )
}

fn run_cli(Cli { options, command }: Cli) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("Cannot start")?;
    runtime.block_on(command.run(&CliContext::new(options)?))
}
