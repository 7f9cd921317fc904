//! All printed output. Text is escaped here, so that no command can omit escaping. Lines are
//! wrapped only for a terminal.

use std::{
    env,
    io::{
        Write, {self},
    },
};

use anstyle::{AnsiColor, Style};
use harness_proto::{Error, ErrorCategory, names::NoteLevel, text, v1::Note};
use serde::Serialize;
use textwrap::{Options, WordSplitter, core::display_width};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = PLAIN.bold();
pub const DIM: Style = PLAIN.dimmed();
pub const SUCCESS: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const FAILURE: Style = AnsiColor::Red.on_default().bold();
const MAX_WRAP_WIDTH: usize = 100;

fn get_terminal_width() -> Option<usize> {
    let query_terminal = || {
        rustix::termios::tcgetwinsize(io::stdout())
            .ok()
            .map(|size| usize::from(size.ws_col))
    };
    env::var("COLUMNS")
        .ok()
        .and_then(|columns| columns.parse().ok())
        .or_else(query_terminal)
        .filter(|&width| width >= 40)
}

/// Exits the process if the write fails, such as when `head` has closed the pipe.
fn write_stdout(text: &str) {
    let mut stdout = anstream::stdout().lock();
    if stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .is_err()
    {
        std::process::exit(get_error_exit_code(ErrorCategory::Failed).into());
    }
}

fn write_stderr(text: &str) {
    anstream::stderr().write_all(text.as_bytes()).ok();
}

/// Formats `label` followed by `text`, with continuation lines indented to the label's width.
fn format_wrapped_labelled_text(style: Style, label: &str, text: &str) -> String {
    let label = text::escape_to_single_line(label);
    let text = text::escape_controls_keeping_newlines(text.trim_end());
    let available_width = get_terminal_width().map_or(usize::MAX, |width| {
        width
            .min(MAX_WRAP_WIDTH)
            .saturating_sub(display_width(&label))
            .max(20)
    });
    let lines = textwrap::wrap(
        &text,
        Options::new(available_width)
            .break_words(false)
            .word_splitter(WordSplitter::NoHyphenation),
    );
    format!(
        "{style}{label}{style:#}{}\n",
        lines.join(&format!("\n{}", " ".repeat(display_width(&label))))
    )
}

pub fn print_labelled_text(style: Style, label: &str, text: &str) {
    write_stdout(&format_wrapped_labelled_text(style, label, text));
}

/// Prints the `fields` that have a non-empty value, indented and with the values aligned.
pub fn print_aligned_fields(fields: &[(&str, String)]) {
    let width = fields
        .iter()
        .map(|(label, _)| label.len())
        .fold(6, usize::max)
        + 2;
    fields
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .for_each(|(label, value)| print_labelled_text(DIM, &format!("  {label:<width$}"), value));
}

pub fn print_line(text: &str) {
    print_labelled_text(PLAIN, "", text);
}

pub fn print_blank_line() {
    write_stdout("\n");
}

/// Prints escaped `text` without wrapping and without a trailing newline.
pub fn print_without_wrapping(text: &str) {
    write_stdout(&text::escape_controls_keeping_newlines(text));
}

/// Prints to standard error, for messages that are not part of the command's result.
pub fn print_stderr(style: Style, label: &str, text: &str) {
    write_stderr(&format_wrapped_labelled_text(style, label, text));
}

/// Prints `value` on one line, so that successive calls produce JSON Lines. Also escapes the
/// control characters that JSON allows unescaped but a terminal interprets.
pub fn print_json(value: &impl Serialize) {
    write_stdout(&format_json_line(value));
}

fn format_json_line(value: &impl Serialize) -> String {
    let mut line = String::new();
    for character in serde_json::to_string(value).unwrap_or_default().chars() {
        if character.is_control() {
            line += &format!("\\u{:04x}", u32::from(character))
        } else {
            line.push(character)
        }
    }
    line + "\n"
}

pub fn print_severity_notes(notes: &[Note], indent: &str) {
    for note in notes {
        let (style, label) = match note.level.parse() {
            Ok(NoteLevel::Danger) => (FAILURE, "Danger"),
            Ok(NoteLevel::Warning) => (WARNING, "Warning"),
            _ => (BOLD, "Note"),
        };
        print_labelled_text(style, &format!("{indent}{label}: "), &note.text);
    }
}

fn get_error_exit_code(kind: ErrorCategory) -> u8 {
    match kind {
        ErrorCategory::Failed => 1,
        ErrorCategory::Usage => 2,
        ErrorCategory::ActionRequired => 3,
        ErrorCategory::Busy => 4,
        ErrorCategory::Rejected => 5,
        ErrorCategory::Unreachable => 6,
        ErrorCategory::TaskFailed => 7,
    }
}

/// Prints `error` to standard error, and returns the corresponding exit code.
pub fn print_error(error: &Error, as_json: bool) -> u8 {
    if as_json {
        write_stderr(&format_json_line(&serde_json::json!({
            "error": error.message,
            "fix": error.hint,
            "exit": get_error_exit_code(error.kind),
        })));
    } else {
        let label = if error.kind == ErrorCategory::ActionRequired {
            "Needs you: "
        } else {
            "Error: "
        };
        print_stderr(
            FAILURE,
            label,
            &format!("{}.", error.message.trim_end_matches('.')),
        );
        error
            .hint
            .iter()
            .for_each(|hint| print_stderr(BOLD, "Fix: ", hint));
    }
    get_error_exit_code(error.kind)
}

/// Omits each column with an empty heading. Truncates the last column to the terminal width.
pub fn print_table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    let rows: Vec<_> = [headings.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| text::escape_to_single_line(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| display_width(&row[column]))
            .max()
            .unwrap_or(0)
    });
    let max_width = get_terminal_width().unwrap_or(usize::MAX);
    let mut rendered = String::new();
    for (row_index, row) in rows.iter().enumerate() {
        let cells = (0..N).filter(|&column| !headings[column].is_empty());
        let mut cells: Vec<_> = cells
            .map(|column| {
                row[column].clone() + &" ".repeat(widths[column] - display_width(&row[column]))
            })
            .collect();
        let last_cell = cells.pop().unwrap_or_default();
        let leading_cells = cells.iter().fold(String::new(), |leading_cells, cell| {
            leading_cells + cell + "  "
        });
        let last_cell = last_cell.trim_end();
        let available_width = max_width
            .saturating_sub(display_width(&leading_cells))
            .max(10);
        let last_cell = if display_width(last_cell) > available_width {
            format!("{}…", text::truncate_chars(last_cell, available_width - 1))
        } else {
            last_cell.into()
        };
        let style = if row_index == 0 { DIM } else { PLAIN };
        rendered += &format!(
            "{style}{}{style:#}\n",
            (leading_cells + &last_cell).trim_end()
        );
    }
    write_stdout(&rendered);
}

/// Returns the agent column's heading, or "" to omit the column if all `agents` are the same.
pub fn get_agent_column_heading<'a>(mut agents: impl Iterator<Item = &'a String>) -> &'static str {
    let first = agents.next();
    if agents.any(|agent| Some(agent) != first) {
        "AGENT"
    } else {
        ""
    }
}

pub fn get_status_color_style(state: &str) -> Style {
    match state {
        "connected" | "completed" | "converged" | "ok" | "fine" | "repaired" => SUCCESS,
        "ended" | "broken" | "failed" | "fail" => FAILURE,
        "local" | "running" => BOLD,
        _ => WARNING,
    }
}
