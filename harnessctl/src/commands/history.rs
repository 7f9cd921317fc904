//! `harnessctl history`: past turns and recorded events.

use clap::{Args, Subcommand};
use harness_proto::{
    Result,
    names::TurnStatus,
    text,
    v1::{Event, HistoryReply, HistoryRequest, TurnDetail, TurnRecord, TurnRequest},
};

use super::watch;
use crate::{
    context::CliContext,
    flags, formatting,
    output::{
        BOLD, {self},
    },
    scope::format_scope_id,
};

/// The length of a turn id prefix that is long enough to be unique.
const SHORT_ID_LENGTH: usize = 13;

#[derive(Args)]
pub struct HistoryArgs {
    /// Only this room, or this ROOM/THREAD
    #[arg(long)]
    room: Option<String>,
    /// Only since this long ago, such as 2h or 7d, or since a local date or time
    #[arg(long, value_name = "WHEN", value_parser = formatting::parse_past_time_ms)]
    since: Option<i64>,
    /// Only this sender: an id, a username or a display name
    #[arg(long, value_name = "USER")]
    sender: Option<String>,
    /// Only turns with this status
    #[arg(long, value_parser = flags::build_enum_flag_parser::<TurnStatus>())]
    status: Option<String>,
    /// Only turns with this text in the message, reply, error or an event, in any letter case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    search: Option<String>,
    /// The maximum number of turns, newest first
    #[arg(long, value_name = "N", default_value_t = 20)]
    limit: u32,
    #[command(subcommand)]
    subcommand: Option<HistorySubcommand>,
}

#[derive(Subcommand)]
enum HistorySubcommand {
    /// Show one turn, with tool calls, decisions and network events
    Show {
        /// The turn id, or a prefix of the id
        turn: String,
        /// Skip the first N events, for a turn with over 10,000 events
        #[arg(long, value_name = "N", default_value_t = 0)]
        skip: u32,
    },
}

impl HistoryArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let mut api = context.connect_to_daemon().await?;
        let request = HistoryRequest {
            agent: context.agent.clone(),
            room: self.room.unwrap_or_default(),
            limit: self.limit,
            since_ms: self.since,
            sender: self.sender,
            status: self.status,
            search: self.search,
        };
        match self.subcommand {
            Some(HistorySubcommand::Show { turn, skip }) => context.print_rpc_response(
                api.show_turn(TurnRequest { id: turn, skip }).await,
                |detail| print_turn_details(detail, skip),
            ),
            None => context.print_rpc_response(api.history(request).await, print_turn_history),
        }
    }
}

fn print_turn_history(
    HistoryReply {
        turns,
        refusals,
        calls,
        stops,
        pushes,
    }: &HistoryReply,
) {
    let build_row = |turn: &TurnRecord| {
        let id = text::truncate_chars(&turn.id, SHORT_ID_LENGTH).into();
        let start_time = formatting::format_local_time(turn.started_ms, "%b %d %R");
        [
            id,
            start_time,
            format_scope_id(&turn.room, &turn.thread),
            format_turn_duration(turn),
            turn.status.clone(),
            format!(
                "{}: {}",
                [&turn.sender_username, &turn.sender_id]
                    .into_iter()
                    .find(|name| !name.is_empty())
                    .unwrap_or(&turn.sender),
                turn.asked
            ),
        ]
    };
    match turns.is_empty() {
        true => output::print_line("There are no such turns in the journal."),
        false => output::print_table(
            ["TURN", "WHEN", "ROOM", "TOOK", "STATUS", "ASKED"],
            turns.iter().map(build_row),
        ),
    }
    if !calls.is_empty() {
        output::print_blank_line();
        output::print_labelled_text(BOLD, "Hub calls between turns:", "");
        calls.iter().for_each(|call| {
            watch::print_history_event_line(call, &format_scope_id(&call.room, &call.thread))
        });
    }
    for (label, events) in [("Pushed ", pushes), ("Stopped ", stops)] {
        for event in events {
            output::print_blank_line();
            output::print_labelled_text(
                BOLD,
                label,
                &format!(
                    "{}, {}: {}",
                    format_scope_id(&event.room, &event.thread),
                    formatting::format_time_ago(event.at_ms),
                    event.detail
                ),
            );
        }
    }
    let mut seen = std::collections::HashSet::new();
    for refusal in refusals
        .iter()
        .filter(|candidate| seen.insert((&candidate.agent, &candidate.room, &candidate.detail)))
    {
        output::print_blank_line();
        output::print_labelled_text(
            BOLD,
            "Refused ",
            &format!(
                "in {}, {}: {}",
                refusal.room,
                formatting::format_time_ago(refusal.at_ms),
                text::escape_to_single_line(&refusal.detail)
            ),
        );
        print_refusal_remedy(refusal);
    }
}

fn print_refusal_remedy(refusal: &Event) {
    if !refusal.remedy.is_empty() {
        output::print_without_wrapping(&format!("  To allow it: {}\n", refusal.remedy));
    }
}

fn print_turn_details(
    TurnDetail {
        turn,
        events,
        later_events,
    }: &TurnDetail,
    skipped: u32,
) {
    let Some(turn) = turn else { return };
    output::print_labelled_text(
        output::get_status_color_style(&turn.status),
        &format!("{}  ", turn.id),
        &format!("{}, {}", turn.status, format_turn_duration(turn)),
    );
    let tokens = turn
        .input_tokens
        .zip(turn.output_tokens)
        .map(|(input, output)| format!("{input} tokens in, {output} out"));
    let format_cache_usage = |direction, tokens: Option<i64>| {
        tokens
            .filter(|&count| count > 0)
            .map(|tokens| format!("{tokens} {direction} the cache"))
    };
    let fields = [
        (
            "Room",
            format!(
                "{} of agent {}",
                format_scope_id(&turn.room, &turn.thread),
                turn.agent
            ),
        ),
        (
            "When",
            formatting::format_local_time(turn.started_ms, "%F %T"),
        ),
        (
            "Sender",
            text::escape_to_single_line(&formatting::append_sender_identity(
                &turn.sender,
                &turn.sender_username,
                &turn.sender_id,
            )),
        ),
        ("Asked", turn.asked.clone()),
        ("Reply", turn.reply.clone()),
        ("Error", turn.error.clone()),
        (
            "Usage",
            tokens
                .into_iter()
                .chain(format_cache_usage("read from", turn.cache_read_tokens))
                .chain(format_cache_usage("written to", turn.cache_write_tokens))
                .chain(turn.cost_usd.map(|cost| format!("${cost:.4}")))
                .collect::<Vec<_>>()
                .join(", "),
        ),
    ];
    output::print_aligned_fields(&fields);
    if !events.is_empty() {
        output::print_blank_line();
    }
    for event in events {
        watch::print_history_event_line(event, "");
        print_refusal_remedy(event);
    }
    if *later_events > 0 {
        let more = text::format_pluralized_count(*later_events as usize, "more event");
        let next_skip = skipped as usize + events.len();
        output::print_without_wrapping(&format!(
            "{more}: harnessctl history show --skip {next_skip} -- {}\n",
            turn.id
        ));
    }
}

fn format_turn_duration(turn: &TurnRecord) -> String {
    turn.ended_ms.map_or_else(
        || "-".into(),
        |ended_ms| formatting::format_duration(ended_ms - turn.started_ms),
    )
}
