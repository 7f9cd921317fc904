//! `harnessctl usage`: token usage by sender, room or day.

use std::io::{IsTerminal, stdout};

use clap::Args;
use harness_proto::{
    Result,
    v1::{UsageReply, UsageRequest, UsageRow},
};
use jiff::SignedDuration;

use crate::{context::CliContext, formatting, output};

const MAX_BAR_WIDTH: i64 = 16;

#[derive(Args)]
pub struct TokenUsageArgs {
    /// How to group the rows
    #[arg(long, default_value = "day", value_parser = ["sender", "room", "day"])]
    by: String,
    /// The period to report, in whole days
    #[arg(long, value_name = "AGE", default_value = "7d", value_parser = formatting::parse_duration)]
    since: SignedDuration,
}

impl TokenUsageArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let heading = self.by.to_uppercase();
        let request = UsageRequest {
            agent: context.agent.clone(),
            by: self.by,
            since_ms: self.since.as_secs() * 1000,
        };
        context.print_rpc_response(
            context.connect_to_daemon().await?.usage(request).await,
            |reply| print_token_usage_table(reply, &heading),
        )
    }
}

fn print_token_usage_table(UsageReply { rows }: &UsageReply, heading: &str) {
    let Some(max_tokens) = rows.iter().map(|row| row.counted_tokens.max(1)).max() else {
        return output::print_line("No tokens were used in that time.");
    };
    let max_bar_width = if stdout().is_terminal() {
        MAX_BAR_WIDTH
    } else {
        0
    };
    let build_row = |row: &UsageRow| {
        let bar = "█".repeat((row.counted_tokens * max_bar_width / max_tokens) as usize);
        [
            row.name.clone(),
            row.input_tokens.to_string(),
            row.output_tokens.to_string(),
            row.cache_read_tokens.to_string(),
            row.cache_write_tokens.to_string(),
            row.open_pull_requests.to_string(),
            row.merged_pull_requests.to_string(),
            format!(
                "{:<width$} {bar}",
                row.counted_tokens,
                width = max_tokens.to_string().len()
            ),
        ]
    };
    let has_pull_requests = rows
        .iter()
        .any(|row| row.open_pull_requests + row.merged_pull_requests > 0);
    let [open, merged] = match has_pull_requests {
        true => ["OPEN PRS", "MERGED PRS"],
        false => ["", ""],
    };
    output::print_table(
        [
            heading,
            "IN",
            "OUT",
            "CACHE READ",
            "CACHE WRITE",
            open,
            merged,
            "COUNTED",
        ],
        rows.iter().map(build_row),
    );
}
