//! Escapes and truncates untrusted text, to prevent terminal control sequences and forged log
//! lines.

/// Escapes every control character in `text`, so the result is a single line.
pub fn escape_to_single_line(text: &str) -> String {
    escape_control_characters(text, &[])
}

/// Escapes every control character in `text` except line breaks and tabs.
pub fn escape_controls_keeping_newlines(text: &str) -> String {
    escape_control_characters(text, &['\n', '\t'])
}

/// Returns the first `max_chars` characters of `text`.
pub fn truncate_chars(text: &str, max_chars: usize) -> &str {
    text.char_indices()
        .nth(max_chars)
        .map_or(text, |(end, _)| &text[..end])
}

/// Returns the longest suffix of `text` that has at most `max_bytes` bytes.
pub fn truncate_to_last_bytes(text: &str, max_bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(max_bytes))..]
}

/// Formats `count` with the singular or plural of `noun`, such as `1 room` and `2 rooms`.
pub fn format_pluralized_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Returns the start of one of the daemon's messages, up to the first character that can introduce
/// text from elsewhere, such as a colon, a quote or a slash.
pub fn remove_quoted_text(message: &str) -> String {
    /// Another message of the daemon follows each of these labels.
    const LABELS: [&str; 7] = [
        "Action required: ",
        "Between turns: ",
        "Cannot keep the room warm: ",
        "Link broken: ",
        "Link ended: ",
        "Link retrying: ",
        "Turn failed: ",
    ];
    let label = LABELS.into_iter().find(|label| message.starts_with(label));
    let (label, rest) = message.split_at(label.map_or(0, str::len));
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || " ,.;'-".contains(character);
    let kept = rest.split(|character| !is_plain(character)).next();
    match truncate_chars(kept.unwrap_or_default(), 200) {
        kept if kept.len() == rest.len() => message.into(),
        kept => format!("{label}{} [omitted]", kept.trim_end()),
    }
}

fn escape_control_characters(text: &str, preserved: &[char]) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        let is_bidi_control =
            matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (character.is_control() || is_bidi_control) && !preserved.contains(&character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Wraps `text` in a chat's code block. A zero-width space after each backtick and `@` prevents
/// `text` from closing the block or mentioning a user.
pub fn format_code_block(text: &str) -> String {
    format!(
        "```\n{}\n```",
        escape_controls_keeping_newlines(text)
            .trim_end_matches('\n')
            .replace('`', "`\u{200b}")
            .replace('@', "@\u{200b}")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_with_control_characters_makes_them_visible() {
        assert_eq!(
            escape_to_single_line("a\n\x1b[2Jé\u{202e}"),
            r"a\n\u{1b}[2Jé\u{202e}"
        );
        assert_eq!(
            escape_controls_keeping_newlines("a\n\tb\r\u{9b}"),
            "a\n\tb\\r\\u{9b}"
        );
    }
}
