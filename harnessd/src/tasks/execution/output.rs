//! Captures a command's output as a bounded head and tail, and describes a failed command.

use std::collections::VecDeque;

use harness_proto::{Error, text};
use serde_json::Value;

use crate::{
    domain::task_run::{TaskRunStep, redact_secrets_and_url_credentials},
    secrets::Redactor,
    tasks::definition::file::TaskProofCommand,
    util::sha256::Sha256Hasher,
};

/// Extra bytes captured past each truncation point, so that a secret which crosses the point is
/// still redacted.
const REDACTION_MARGIN_BYTES: usize = 16 << 10;
const QUOTED_STDERR_LINES: usize = 6;

/// One output stream of any length, in bounded memory.
pub struct HeadTailOutputBuffer {
    max_bytes: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total_bytes: usize,
    /// Hashes the whole stream, excluding digits.
    hasher: Sha256Hasher,
}

/// Checks a whole stream against a proof's `stdout-contains` and `stdout-starts-with`.
pub struct ProofStdoutMatcher<'a> {
    proof: &'a TaskProofCommand,
    prefix: Vec<u8>,
    /// The end of the stream so far, in which a match could still begin.
    window: Vec<u8>,
    has_match: bool,
}

impl HeadTailOutputBuffer {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            head: Vec::new(),
            tail: VecDeque::new(),
            total_bytes: 0,
            hasher: Sha256Hasher::default(),
        }
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        let capacity = self.max_bytes + REDACTION_MARGIN_BYTES;
        self.total_bytes += bytes.len();
        bytes
            .split(u8::is_ascii_digit)
            .for_each(|part| self.hasher.update(part));
        self.head
            .extend_from_slice(&bytes[..bytes.len().min(capacity - self.head.len())]);
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(capacity));
    }

    /// Returns the redacted text, truncated to a head and a tail. `is_complete` is `false` if the
    /// process was killed, so that the text could end in part of a secret.
    pub fn render_redacted_output(&self, is_complete: bool) -> String {
        let redact = |bytes: &[u8], is_complete: bool| {
            let text = redact_secrets_and_url_credentials(&String::from_utf8_lossy(bytes));
            match is_complete {
                true => text,
                false => Redactor::for_all_live_secrets().redact_truncated_text(&text),
            }
        };
        if self.total_bytes <= self.max_bytes {
            return redact(&self.head, is_complete);
        }
        let head = redact(&self.head, false);
        let tail = redact(&Vec::from(self.tail.clone()), is_complete);
        join_with_omission_marker(&head, &tail, self.total_bytes, self.max_bytes)
    }

    /// Returns text that is equal for two streams that differ only in numbers.
    pub fn fingerprint_output_ignoring_digits(self, rendered: &str) -> String {
        match self.total_bytes <= self.max_bytes {
            true => rendered.replace(char::is_numeric, ""),
            false => self.hasher.into_hex(),
        }
    }
}

impl<'a> ProofStdoutMatcher<'a> {
    pub fn new(proof: &'a TaskProofCommand) -> Self {
        Self {
            proof,
            prefix: Vec::new(),
            window: Vec::new(),
            has_match: proof.stdout_contains.is_empty(),
        }
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        let missing_bytes = self.proof.stdout_starts_with.len() - self.prefix.len();
        self.prefix.extend(bytes.iter().take(missing_bytes));
        if !self.has_match {
            let expected = self.proof.stdout_contains.as_bytes();
            self.window.extend_from_slice(bytes);
            self.has_match = memchr::memmem::find(&self.window, expected).is_some();
            self.window
                .drain(..self.window.len().saturating_sub(expected.len()));
        }
    }

    /// Returns a line that describes the proof's unmet stdout expectation, if any.
    pub fn describe_stdout_mismatch(&self) -> Option<String> {
        let mismatch = if !self.has_match {
            format!("lacks {:?}", self.proof.stdout_contains)
        } else if self.prefix != self.proof.stdout_starts_with.as_bytes() {
            format!("does not start with {:?}", self.proof.stdout_starts_with)
        } else {
            return None;
        };
        Some(redact_secrets_and_url_credentials(&format!(
            "harnessd: the output {mismatch}\n"
        )))
    }
}

/// Truncates the redacted `text` to a head and a tail of `max_bytes` in total.
pub fn truncate_middle(text: &str, max_bytes: usize) -> String {
    match text.len() <= max_bytes {
        true => text.into(),
        false => join_with_omission_marker(text, text, text.len(), max_bytes),
    }
}

fn join_with_omission_marker(
    head: &str,
    tail: &str,
    total_bytes: usize,
    max_bytes: usize,
) -> String {
    format!(
        "{}\n[{} bytes are left out]\n{}",
        &head[..head.floor_char_boundary(max_bytes / 2)],
        total_bytes - max_bytes,
        text::truncate_to_last_bytes(tail, max_bytes / 2)
    )
}

/// Applies [`redact_secrets_and_url_credentials`] to every string in `value`.
pub fn redact_json_strings(value: Value) -> Value {
    match value {
        Value::String(text) => redact_secrets_and_url_credentials(&text).into(),
        Value::Array(items) => items.into_iter().map(redact_json_strings).collect(),
        Value::Object(fields) => {
            let redact_field = |(key, value): (String, _)| {
                (
                    redact_secrets_and_url_credentials(&key),
                    redact_json_strings(value),
                )
            };
            Value::Object(fields.into_iter().map(redact_field).collect())
        }
        other => other,
    }
}

/// Describes the failed command of `step`. Quotes the first and last lines of stderr, because many
/// programs print the cause first and end with a summary.
pub fn build_failed_command_error(step: &TaskRunStep) -> Error {
    let lines = step
        .stderr
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty());
    let mut lines = Vec::from_iter(lines.map(|line| text::truncate_chars(line, 200)));
    if lines.len() > QUOTED_STDERR_LINES {
        lines.splice(
            QUOTED_STDERR_LINES / 2..lines.len() - QUOTED_STDERR_LINES / 2,
            ["…"],
        );
    }
    let exit_description = step.exit_code.map_or("was killed".into(), |code| {
        format!("exited with status {code}")
    });
    let separator = if lines.is_empty() { "" } else { ": " };
    let command = shell_words::join(&step.command);
    Error::failed(format!(
        "`{command}` {exit_description}{separator}{}",
        lines.join(" | ")
    ))
}

/// Returns a hint for the sandbox restriction that the stderr of `step` indicates, if any.
pub fn find_sandbox_denial_hint(step: &TaskRunStep) -> Option<&'static str> {
    const HINTS: [(&str, &str); 3] = [
        (
            "harnessd refused",
            "In the sandbox, a command connects only to `reach.origins`.",
        ),
        (
            "Read-only file system",
            "In the sandbox, a command writes only in `reach.paths`, and needs a file's directory \
             there to replace that file. An agent's code cannot change the proof's files or a \
             `.git` directory.",
        ),
        (
            "Permission denied",
            "In the sandbox, a command reads only its reach and `reach.read`.",
        ),
    ];
    let hint = HINTS
        .iter()
        .find(|(message, _)| step.stderr.contains(message));
    hint.map(|(_, hint)| *hint)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn matcher_any_chunk_size_agrees_with_whole_text(
            text in "[ab]{0,20}",
            contains in "[ab]{0,4}",
            prefix in "[ab]{0,2}",
            size in 1_usize..5,
        ) {
            let proof = serde_json::json!({
                "command": ["true"], "stdout-contains": contains, "stdout-starts-with": prefix,
            });
            let proof = serde_json::from_value(proof).unwrap();
            let mut matcher = ProofStdoutMatcher::new(&proof);
            text.as_bytes().chunks(size).for_each(|chunk| matcher.push_bytes(chunk));
            let expected = text.contains(&contains) && text.starts_with(&prefix);
            prop_assert_eq!(matcher.describe_stdout_mismatch().is_none(), expected);
        }

        #[test]
        fn capture_cut_at_any_offset_shows_no_password(max_bytes in 20_usize..200) {
            let mut capture = HeadTailOutputBuffer::new(max_bytes);
            (0..2000).for_each(|_| capture.push_bytes(b"pg://app:QQQQQQ@db/app\n"));
            let text = capture.render_redacted_output(true);
            prop_assert!(!text.contains('Q') && text.len() < max_bytes + 40, "{}", text);
            prop_assert!(text.starts_with("pg://") && text.ends_with("db/app\n"));
        }
    }
}
