//! Finds the credentials of URLs in arbitrary text.

use std::ops::Range;

use super::REDACTION_MARKER;

/// Replaces the user and password of each URL in `text`, and keeps all other text.
pub fn redact_url_userinfo(text: &str) -> String {
    let mut redacted = String::new();
    let mut offset = 0;
    for range in find_userinfo_ranges(text) {
        redacted.extend([&text[offset..range.start], REDACTION_MARKER]);
        offset = range.end;
    }
    redacted + &text[offset..]
}

/// Whether a URL in `text` has a password that is not a variable reference.
pub fn has_url_password(text: &str) -> bool {
    find_userinfo_ranges(text)
        .filter_map(|range| text[range].split_once(':'))
        .any(|(_, password)| !password.starts_with('$'))
}

/// Yields ascending, disjoint ranges. A slash may be escaped with backslashes, as in JSON.
fn find_userinfo_ranges(text: &str) -> impl Iterator<Item = Range<usize>> {
    fn strip_slash(text: &str) -> Option<&str> {
        text.trim_start_matches('\\').strip_prefix('/')
    }
    let find_start = move |(colon_index, _): (usize, &str)| {
        let rest = strip_slash(strip_slash(&text[colon_index + 1..])?)?;
        Some((colon_index, text.len() - rest.len()))
    };
    let mut urls = text.match_indices(':').filter_map(find_start).peekable();
    std::iter::from_fn(move || {
        loop {
            let (_, start) = urls.next()?;
            // A separator inside the authority is the start of a password, as in `db://user://x@host`.
            urls.next_if(|&(index, _)| {
                !text[start..index].contains(|c: char| c == '/' || c == '"' || c.is_whitespace())
            });
            let end = urls.peek().map_or(text.len(), |(index, _)| *index);
            let url = text[start..end].split(char::is_whitespace).next()?;
            if let Some(length) = measure_userinfo(url) {
                return Some(start..start + length);
            }
        }
    })
}

/// Returns the length of the userinfo at the start of `url`, which has no scheme.
fn measure_userinfo(url: &str) -> Option<usize> {
    // A quote ends the URL, unless the quote can be part of a password.
    let url = match url.split_once('"') {
        Some((quoted, _))
            if quoted
                .rsplit_once(':')
                .is_none_or(|(_, port)| port.parse::<u16>().is_ok()) =>
        {
            quoted
        }
        _ => url,
    };
    let authority = url.split('/').next()?;
    let has_password = match authority.rsplit_once('@') {
        Some((userinfo, _)) => userinfo.contains(':'),
        // The text after the colon is a port, or the start of a password that contains a slash.
        None => authority.split_once(':').is_some_and(|(host, suffix)| {
            let suffix = suffix.trim_end_matches('\\');
            !host.contains(['[', '"']) && !suffix.starts_with('$') && suffix.parse::<u16>().is_err()
        }),
    };
    let unquoted = url.split('"').next().filter(|_| has_password);
    let extended_length = unquoted.and_then(|text| text.rfind('@'));
    authority.rfind('@').max(extended_length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn url_without_userinfo_is_unchanged() {
        for url in [
            "https://example.com/@scope/name@1",
            "http://localhost:4873/@scope/name",
            "http://[::1]:80/a@b",
            r#"{"url":"https://example.com","mail":"a@b"}"#,
        ] {
            assert_eq!(redact_url_userinfo(url), url);
            assert!(!has_url_password(url));
        }
        assert!(!has_url_password("ssh://git@host https://u:$TOKEN@host"));
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn url_password_with_reserved_characters_is_redacted(
            separator in r"://|:\\/\\/",
            password in "[A-Z/][A-Zé0-9/+=#@']{0,12}Z",
        ) {
            let build_text = |userinfo: &str| format!("é db{separator}{userinfo}@host/x a@b");
            let text = build_text(&format!("app:{password}"));
            prop_assert!(has_url_password(&text));
            prop_assert_eq!(redact_url_userinfo(&text), build_text(REDACTION_MARKER));
        }
    }
}
