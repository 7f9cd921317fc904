//! Redacts a given set of secrets from text.

use std::{
    borrow::Cow,
    cmp::Reverse,
    io::{self, Read},
    sync::Arc,
};

use harness_proto::text;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::{MIN_SECRET_BYTES, REDACTION_MARKER, Secret};

const SCAN_BUFFER_BYTES: u64 = 256 << 10;
/// A secret of this length is a generated key, which no list of guesses contains.
const MIN_UNGUESSABLE_BYTES: usize = 24;

/// Replaces secrets with a marker. Redact before truncating, quoting or indenting, because a
/// partial or altered secret is not recognised.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Redactor(Arc<[Secret]>);

impl FromIterator<Secret> for Redactor {
    fn from_iter<I: IntoIterator<Item = Secret>>(secrets: I) -> Self {
        Self(secrets.into_iter().collect())
    }
}

impl Redactor {
    /// Returns a redactor that also redacts each live secret which occurs in `texts`.
    #[must_use]
    pub fn with_secrets_found_in_texts<'a>(
        &self,
        texts: impl Iterator<Item = &'a str> + Clone,
    ) -> Self {
        let occurs_in_texts = |secret: &&Secret| {
            let single_redactor = Self::from_iter([(*secret).clone()]);
            !self.0.contains(secret)
                && texts
                    .clone()
                    .any(|text| matches!(single_redactor.redact_text(text), Cow::Owned(_)))
        };
        Self::for_all_live_secrets()
            .0
            .iter()
            .filter(occurs_in_texts)
            .chain(self.0.iter())
            .cloned()
            .collect()
    }

    /// Returns a redactor that also redacts each live secret which is too long to be guessed.
    #[must_use]
    pub fn with_unguessable_live_secrets(&self) -> Self {
        let is_unguessable =
            |secret: &&Secret| secret.expose_plaintext().len() >= MIN_UNGUESSABLE_BYTES;
        let live_secrets = Self::for_all_live_secrets();
        let secrets = live_secrets.0.iter().filter(is_unguessable);
        secrets.chain(self.0.iter()).cloned().collect()
    }

    /// Whether the bytes of `reader` contain a secret. Uses a buffer of constant size.
    pub fn scan_for_secret(&self, mut reader: impl Read) -> io::Result<bool> {
        let Some(overlap_bytes) = self.iter_secret_patterns().map(str::len).max() else {
            return Ok(false);
        };
        let mut buffer = Vec::new();
        while reader
            .by_ref()
            .take(SCAN_BUFFER_BYTES)
            .read_to_end(&mut buffer)?
            > 0
        {
            let is_in_buffer =
                |pattern: &str| memchr::memmem::find(&buffer, pattern.as_bytes()).is_some();
            if self.iter_secret_patterns().any(is_in_buffer) {
                return Ok(true);
            }
            buffer.drain(..buffer.len().saturating_sub(overlap_bytes));
        }
        Ok(false)
    }

    pub fn redact_text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let is_in_text =
            |pattern: &&str| memchr::memmem::find(text.as_bytes(), pattern.as_bytes()).is_some();
        let mut matched_patterns: Vec<_> = self.iter_secret_patterns().filter(is_in_text).collect();
        // Longest first, so that a secret which contains another is fully redacted.
        matched_patterns.sort_by_key(|pattern| Reverse(pattern.len()));
        matched_patterns
            .into_iter()
            .fold(Cow::Borrowed(text), |text, pattern| {
                text.replace(pattern, REDACTION_MARKER).into()
            })
    }

    /// Redacts incomplete or truncated `text`, and removes a suffix that could be the start of a
    /// secret.
    pub fn redact_truncated_text(&self, text: &str) -> String {
        let mut text = self.redact_text(text).into_owned();
        let find_prefix_length = |pattern: &str| {
            let ends_with_prefix = |&length: &usize| {
                pattern
                    .get(..length)
                    .is_some_and(|prefix| text.ends_with(prefix))
            };
            (MIN_SECRET_BYTES..pattern.len())
                .rev()
                .find(ends_with_prefix)
        };
        let withheld_bytes = self
            .iter_secret_patterns()
            .filter_map(find_prefix_length)
            .max()
            .unwrap_or(0);
        text.truncate(text.len() - withheld_bytes);
        text
    }

    /// Redacts `text`, then truncates the result to `max_characters`.
    pub fn redact_and_truncate(&self, text: &str, max_characters: usize) -> String {
        text::truncate_chars(&self.redact_text(text), max_characters).to_owned()
    }

    /// Redacts secrets in every string and key of `value`.
    pub fn redact_json(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.redact_text(&text).into(),
            Value::Array(items) => items
                .into_iter()
                .map(|item| self.redact_json(item))
                .collect(),
            Value::Object(fields) => {
                let redact_field = |(key, value): (String, _)| {
                    (self.redact_text(&key).into(), self.redact_json(value))
                };
                Value::Object(fields.into_iter().map(redact_field).collect())
            }
            other => other,
        }
    }

    fn iter_secret_patterns(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .flat_map(|secret| &secret.0.patterns)
            .map(ExposeSecret::expose_secret)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn scan_with_secret_across_buffers_finds_secret() {
        let redactor = Redactor::from_iter([Secret::from(String::from("XS-secret"))]);
        for offset in SCAN_BUFFER_BYTES - 10..=SCAN_BUFFER_BYTES {
            let scan = |suffix: &[u8]| {
                redactor.scan_for_secret(io::repeat(0xff).take(offset).chain(suffix))
            };
            assert!(scan(b"XS-secret").unwrap() && !scan(b"XS-secre").unwrap());
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn redactor_truncated_stream_leaks_no_secret(
            before in "[a-zé ]{0,9}",
            after in "[a-zé ]{0,9}",
            length in 0_usize..60,
        ) {
            let secret = Secret::from(String::from("XK-é-0123456789"));
            let full_text = format!("{before}{}{after}", secret.expose_plaintext());
            let text = &full_text[..full_text.floor_char_boundary(length)];
            let redactor = Redactor::from_iter([secret]);
            prop_assert!(!redactor.redact_truncated_text(text).contains("XK-é"));
            let expected = format!("{before}{REDACTION_MARKER}{after}");
            prop_assert_eq!(redactor.redact_text(&full_text), expected);
            prop_assert_eq!(Redactor::default().redact_truncated_text(text), text);
        }
    }
}
