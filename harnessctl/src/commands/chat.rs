//! `harnessctl chat`: runs turns from the terminal.

use std::{
    env,
    io::{
        Read, {self},
    },
};

use clap::Args;
use harness_proto::{
    Error, ErrorContext, Result,
    names::{ChatEventKind, TurnStatus},
    v1::{ChatEvent, ChatRequest},
};
use tokio::signal::ctrl_c;

use super::proposals;
use crate::{
    context::CliContext,
    output::{
        DIM, WARNING, {self},
    },
    prompt,
};

const MAX_INPUT_BYTES: usize = 32 << 20;

#[derive(Args)]
pub struct ChatArgs {
    /// The room in which to run the turn
    #[arg(long, default_value = "terminal")]
    room: String,
    /// The prompt [default: an interactive chat on a terminal, otherwise standard input]
    text: Vec<String>,
}

impl ChatArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let send_prompt = async |text| {
            send_prompt_and_print_reply(context, &context.agent, &self.room, text).await
        };
        if !self.text.is_empty() {
            return send_prompt(self.text.join(" ")).await;
        }
        if !context.interactive {
            return send_prompt(read_prompt_from_stdin()?).await;
        }
        context.connect_to_daemon().await?;
        output::print_stderr(DIM, "Ctrl-C cancels a turn, and Ctrl-D exits.", "");
        let mut editor = prompt::LineEditor::new()?;
        while let Some(text) = editor
            .prompt_user_for_line(">")?
            .filter(|text| !["exit", "/exit", "/quit"].contains(&text.as_str()))
        {
            if !text.is_empty() {
                send_prompt(text)
                    .await
                    .unwrap_or_else(|error| _ = output::print_error(&error, false));
            }
        }
        Ok(())
    }
}

fn read_prompt_from_stdin() -> Result<String> {
    let mut input = Vec::new();
    io::stdin()
        .take(MAX_INPUT_BYTES as u64 + 1)
        .read_to_end(&mut input)
        .context("Cannot read standard input")?;
    let input_error = |message: &str| {
        Error::invalid_usage(message)
            .with_hint("Save the input in a file that the room can read, and give the file's path.")
    };
    if input.len() > MAX_INPUT_BYTES {
        let limit_mib = MAX_INPUT_BYTES >> 20;
        return Err(input_error(&format!(
            "Standard input is over {limit_mib} MiB"
        )));
    }
    String::from_utf8(input).map_err(|_| input_error("Standard input is not UTF-8 text"))
}

/// Runs one turn and streams the reply. Closing the stream, by Ctrl-C or otherwise, cancels the
/// turn.
pub async fn send_prompt_and_print_reply(
    context: &CliContext,
    agent: &str,
    room: &str,
    text: String,
) -> Result<()> {
    if text.trim().is_empty() {
        return Err(Error::invalid_usage("The prompt is empty")
            .with_hint("Give the text as an argument, or on standard input."));
    }
    let request = ChatRequest {
        agent: agent.into(),
        room: room.into(),
        text,
        sender: env::var("USER").unwrap_or_else(|_| "owner".into()),
    };
    let mut events = context
        .connect_to_daemon()
        .await?
        .chat(request)
        .await?
        .into_inner();
    let mut printer = StreamingReplyPrinter::default();
    let stream_events = async {
        while let Some(event) = events.message().await? {
            context.print_as_json_or_text(&event, |event| printer.print_chat_event(event));
            if context.interactive && !event.proposal.is_empty() {
                prompt_for_approval(context, event.proposal).await?;
            }
            match (event.kind.parse(), event.status.parse()) {
                (Ok(ChatEventKind::Done), Ok(TurnStatus::Completed)) => return Ok(()),
                (Ok(ChatEventKind::Done), Ok(TurnStatus::Failed)) => {
                    return Err(Error::failed(event.error));
                }
                _ => {}
            }
        }
        Err(build_turn_cancelled_error())
    };
    let result = tokio::select! { result = stream_events => result, _ = ctrl_c() => Err(build_turn_cancelled_error()) };
    printer.terminate_partial_line();
    result
}

/// Prompts the user to approve `proposal`, unless the proposal has already been decided.
async fn prompt_for_approval(context: &CliContext, proposal: String) -> Result<()> {
    if proposals::fetch_and_print_proposal(context, proposal.clone())
        .await
        .is_err()
    {
        return Ok(());
    }
    let result = proposals::submit_proposal_decision(
        context,
        proposal,
        prompt::ask_confirmation("Allow it?", false)?,
    )
    .await;
    result.unwrap_or_else(|error| _ = output::print_error(&error, false));
    Ok(())
}

fn build_turn_cancelled_error() -> Error {
    Error::failed("The turn was cancelled")
}

/// Prints a streamed reply incrementally, and tracks the text printed so far.
#[derive(Default)]
struct StreamingReplyPrinter {
    printed_text: String,
    is_mid_line: bool,
}

impl StreamingReplyPrinter {
    fn print_chat_event(&mut self, event: &ChatEvent) {
        let kind = event.kind.parse();
        if let Ok(ChatEventKind::Text | ChatEventKind::Done) = kind {
            // Redaction can rewrite the last few characters.
            let common_prefix_length = self
                .printed_text
                .bytes()
                .zip(event.text.bytes())
                .take_while(|(old, new_text)| old == new_text)
                .count();
            let new_text = &event.text[event.text.floor_char_boundary(common_prefix_length)..];
            output::print_without_wrapping(new_text);
            self.is_mid_line = if new_text.is_empty() {
                self.is_mid_line
            } else {
                !new_text.ends_with('\n')
            };
            self.printed_text.clone_from(&event.text);
        }
        let (style, label, text) = match (kind, event.status.as_str()) {
            (Ok(ChatEventKind::Tool), _) => (DIM, "[tool] ", &event.text),
            (Ok(ChatEventKind::Activity), "pending") => (WARNING, "[waiting] ", &event.text),
            (Ok(ChatEventKind::Activity), "failed") => (WARNING, "[failed] ", &event.text),
            (Ok(ChatEventKind::Done), _)
                if event.status == TurnStatus::Completed && !event.error.is_empty() =>
            {
                (WARNING, "Note: ", &event.error)
            }
            _ => return,
        };
        self.terminate_partial_line();
        output::print_stderr(style, label, text);
    }

    fn terminate_partial_line(&mut self) {
        if std::mem::take(&mut self.is_mid_line) {
            output::print_blank_line();
        }
    }
}
