//! The only logging interface, enforced by Clippy. Each message is redacted, and escaped so that
//! the message cannot forge a log line.

use std::{
    collections::VecDeque,
    fmt::Display,
    sync::{Mutex, PoisonError},
};

use harness_proto::text;
use tracing::Level;

use crate::secrets;

const MAX_RECENT_LINE_COUNT: usize = 200;

/// The time and the text of the latest lines, without quoted text, for a bug report.
static RECENT_LINES: Mutex<VecDeque<(jiff::Timestamp, String)>> = Mutex::new(VecDeque::new());

pub fn info(message: impl Display) {
    let line = redact_and_escape_log_message(message);
    record_recent_line(Level::INFO, &line);
    tracing::event!(Level::INFO, "{line}");
}

pub fn warn(message: impl Display) {
    let line = redact_and_escape_log_message(message);
    record_recent_line(Level::WARN, &line);
    tracing::event!(Level::WARN, "{line}");
}

fn redact_and_escape_log_message(message: impl Display) -> String {
    text::escape_to_single_line(&secrets::redact_all_live_secrets(&message.to_string()))
}

fn record_recent_line(level: Level, line: &str) {
    let summary = format!("{level} {}", text::remove_quoted_text(line));
    let mut lines = RECENT_LINES.lock().unwrap_or_else(PoisonError::into_inner);
    // The lines of `--verbose` have equal summaries, which must not evict the other lines.
    let is_repeated = lines.iter().rev().take(3).any(|(_, line)| *line == summary);
    if is_repeated && line.starts_with("ACP") {
        return;
    }
    if lines.len() == MAX_RECENT_LINE_COUNT {
        lines.pop_front();
    }
    lines.push_back((jiff::Timestamp::now(), summary));
}

pub fn list_recent_log_summaries() -> Vec<String> {
    let lines = RECENT_LINES.lock().unwrap_or_else(PoisonError::into_inner);
    let format_line = |(time, line): &(jiff::Timestamp, String)| format!("{time:.0} {line}");
    lines.iter().map(format_line).collect()
}
