//! `harnessctl env`: stored variables and secrets.

use std::io::{
    IsTerminal, Read, {self},
};

use clap::Subcommand;
use harness_proto::{
    Error, ErrorContext, Result, text,
    v1::{SetEnvRequest, UnsetEnvRequest, Variable, VariableList},
};

use crate::{context::CliContext, output};

/// Above the daemon's limit, so that the daemon rejects an oversized value and reports the limit.
const MAX_READ_BYTES: u64 = 1 << 20;

#[derive(Subcommand)]
pub enum EnvCommand {
    /// Store a secret, from a hidden prompt or standard input; with =VALUE, a plain setting
    Set {
        #[arg(value_name = "NAME[=VALUE]")]
        name: String,
        /// Only for this room
        #[arg(long)]
        room: Option<String>,
    },
    /// Remove a variable
    Unset {
        name: String,
        /// The room for which the variable was stored
        #[arg(long)]
        room: Option<String>,
    },
    /// List the variables; secrets are not shown
    List {
        /// Only the variables that apply to this room
        #[arg(long)]
        room: Option<String>,
    },
}

impl EnvCommand {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let mut api = context.connect_to_daemon().await?;
        let agent = context.agent.clone();
        match self {
            Self::Set { name, room } => {
                let (name, value, secret) = match name.split_once('=') {
                    Some((name, value)) => (name.into(), value.into(), false),
                    None => (name.clone(), read_secret_from_user(context, &name)?, true),
                };
                context.print_rpc_confirmation(
                    api.set_env(SetEnvRequest {
                        agent,
                        room: room.unwrap_or_default(),
                        name,
                        value,
                        secret,
                    })
                    .await,
                )
            }
            Self::Unset { name, room } => context.print_rpc_confirmation(
                api.unset_env(UnsetEnvRequest {
                    agent,
                    room: room.unwrap_or_default(),
                    name,
                })
                .await,
            ),
            Self::List { room } => context.print_rpc_response(
                api.list_env(context.build_room_selector_request(room))
                    .await,
                print_env_variables_table,
            ),
        }
    }
}

fn read_secret_from_user(context: &CliContext, name: &str) -> Result<String> {
    let value = if context.interactive {
        rpassword::prompt_password(format!(
            "Value of {} (hidden): ",
            text::escape_to_single_line(name)
        ))
    } else if io::stdin().is_terminal() {
        return Err(
            Error::invalid_usage("Cannot prompt for the value in non-interactive mode")
                .with_hint("Give the value on standard input."),
        );
    } else {
        io::read_to_string(io::stdin().take(MAX_READ_BYTES))
    };
    Ok(value
        .context("Cannot read the value")?
        .trim_start_matches('\u{feff}')
        .trim()
        .into())
}

fn print_env_variables_table(VariableList { variables }: &VariableList) {
    if variables.is_empty() {
        return output::print_line("No variable is stored.");
    }
    let build_row = |variable: &Variable| {
        let room = if variable.room.is_empty() {
            "(all)".into()
        } else {
            variable.room.clone()
        };
        [
            variable.agent.clone(),
            room,
            variable.name.clone(),
            variable.value.clone().unwrap_or_else(|| "(secret)".into()),
        ]
    };
    output::print_table(
        ["AGENT", "ROOM", "NAME", "VALUE"],
        variables.iter().map(build_row),
    );
}
