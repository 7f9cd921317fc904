//! `harnessctl watch`: prints live events.

use clap::Args;
use harness_proto::{Error, ErrorCategory, Result, names::EventKind, text, v1::Event};

use crate::{
    context::CliContext,
    formatting,
    output::{
        DIM, PLAIN, WARNING, {self},
    },
};

#[derive(Args)]
pub struct WatchEventsArgs {
    /// Only this room, or this ROOM/THREAD
    #[arg(long)]
    room: Option<String>,
}

impl WatchEventsArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let mut events = context
            .connect_to_daemon()
            .await?
            .watch(context.build_room_selector_request(self.room))
            .await?
            .into_inner();
        output::print_stderr(DIM, "Watching. Ctrl-C exits.", "");
        while let Some(event) = events.message().await? {
            context.print_as_json_or_text(&event, |event| {
                let scope = crate::scope::format_scope_id(&event.room, &event.thread);
                print_history_event_line(
                    event,
                    if event.room.is_empty() {
                        &event.agent
                    } else {
                        &scope
                    },
                )
            });
        }
        Err(Error::new(
            ErrorCategory::Unreachable,
            "harnessd has stopped",
        ))
    }
}

pub fn print_history_event_line(event: &Event, source: &str) {
    let style = match event.kind.parse() {
        Ok(EventKind::Proposal | EventKind::Refused | EventKind::Stopped | EventKind::Missed) => {
            WARNING
        }
        Ok(EventKind::Text) => DIM,
        _ => PLAIN,
    };
    let label = format!(
        "{} {source}{}{:<9}",
        formatting::format_local_time(event.at_ms, "%T"),
        if source.is_empty() { "" } else { " " },
        event.kind
    );
    output::print_labelled_text(
        style,
        &label,
        &text::escape_to_single_line(&crate::formatting::append_sender_identity(
            &event.detail,
            &event.sender_username,
            &event.sender_id,
        )),
    );
}
