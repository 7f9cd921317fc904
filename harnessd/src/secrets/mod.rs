//! Secret values, and their redaction from the daemon's output.
//!
//! A [`Secret`] cannot be printed, and while alive is redacted from the log and the database. Chat
//! text uses the room's own [`Redactor`] instead: redacting a secret that the room never received
//! would let the room test guesses of that secret.

mod redactor;
mod urls;

use std::{
    borrow::Cow,
    fmt,
    sync::{Arc, PoisonError, RwLock, Weak},
};

pub use redactor::Redactor;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use urls::redact_url_userinfo;

pub const REDACTION_MARKER: &str = "[redacted]";
/// Redacting a shorter value would corrupt ordinary text, and thereby reveal the value.
pub const MIN_SECRET_BYTES: usize = 4;
/// A shorter line of a multi-line secret, such as `}`, is not redacted separately.
const MIN_LINE_BYTES: usize = 16;

/// The registry of all live secrets.
static LIVE_SECRETS: RwLock<Vec<Weak<SecretWithRedactionPatterns>>> = RwLock::new(Vec::new());

#[derive(Clone, Deserialize)]
#[serde(from = "String")]
pub struct Secret(Arc<SecretWithRedactionPatterns>);

/// A secret value and the strings to redact for that value.
struct SecretWithRedactionPatterns {
    value: SecretString,
    /// The literal value, the JSON-escaped value, and each long line.
    patterns: Vec<SecretString>,
}

impl Secret {
    pub fn expose_plaintext(&self) -> &str {
        self.0.value.expose_secret()
    }

    /// Serializes the plaintext. Only for files that are meant to store a secret.
    pub fn serialize_exposed<S: serde::Serializer>(
        &self,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        self.expose_plaintext().serialize(serializer)
    }
}

impl From<String> for Secret {
    fn from(value: String) -> Self {
        let quoted = Value::from(value.as_str()).to_string();
        let mut patterns = vec![value.as_str(), &quoted[1..quoted.len() - 1]];
        patterns.extend(
            value
                .lines()
                .map(str::trim)
                .filter(|line| line.len() >= MIN_LINE_BYTES),
        );
        patterns.retain(|pattern| pattern.len() >= MIN_SECRET_BYTES);
        patterns.dedup();
        let patterns = patterns.into_iter().map(SecretString::from).collect();
        let inner = Arc::new(SecretWithRedactionPatterns {
            value: value.into(),
            patterns,
        });

        let mut live_secrets = LIVE_SECRETS.write().unwrap_or_else(PoisonError::into_inner);
        live_secrets.retain(|secret| secret.strong_count() > 0);
        live_secrets.push(Arc::downgrade(&inner));
        Self(inner)
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose_plaintext() == other.expose_plaintext()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTION_MARKER)
    }
}

impl Redactor {
    /// Redacts every live secret. Only for text that no room or chat can read.
    pub fn for_all_live_secrets() -> Self {
        let live_secrets = LIVE_SECRETS.read().unwrap_or_else(PoisonError::into_inner);
        live_secrets
            .iter()
            .filter_map(Weak::upgrade)
            .map(Secret)
            .collect()
    }
}

pub fn is_secret_variable_name(name: &str) -> bool {
    ["_KEY", "_TOKEN", "_SECRET", "_PASSWORD"]
        .iter()
        .any(|suffix| name.ends_with(suffix))
}

/// Redacts every live secret in `text`. See [`Redactor::for_owner`].
pub fn redact_all_live_secrets(text: &str) -> Cow<'_, str> {
    Redactor::for_all_live_secrets().redact_text(text)
}

/// Redacts every live secret in `text`, then truncates to `max_characters`.
pub fn redact_and_truncate(text: &str, max_characters: usize) -> String {
    Redactor::for_all_live_secrets().redact_and_truncate(text, max_characters)
}

/// Redacts every live secret in the strings and keys of `value`.
pub fn redact_json(value: Value) -> Value {
    Redactor::for_all_live_secrets().redact_json(value)
}

/// Whether a string in `value` contains a live secret or the password of a URL.
pub fn contains_secret(value: &Value) -> bool {
    match value {
        Value::String(text) => {
            redact_all_live_secrets(text) != *text || urls::has_url_password(text)
        }
        Value::Array(items) => items.iter().any(contains_secret),
        Value::Object(fields) => fields
            .iter()
            .any(|(key, value)| redact_all_live_secrets(key) != *key || contains_secret(value)),
        _ => false,
    }
}

/// Redacts the URL user and password in each line of `text`: from `://` to the last `@`.
///
/// For messages that quote a rejected URL, whose password never became a [`Secret`].
pub fn redact_url_credentials(text: &str) -> String {
    let redact_line = |line: &str| {
        let (scheme, rest) = line.split_once("://")?;
        let (_, host) = rest.rsplit_once('@')?;
        Some(format!("{scheme}://{REDACTION_MARKER}@{host}"))
    };
    text.split_inclusive('\n')
        .map(|line| redact_line(line).unwrap_or_else(|| line.into()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_json_escaped_is_redacted() {
        let secret = Secret::from(String::from("QZ\"quoted\nline"));
        assert_eq!(format!("{secret:?}"), REDACTION_MARKER);
        assert_eq!(
            redact_all_live_secrets(&Value::from(secret.expose_plaintext()).to_string()),
            "\"[redacted]\""
        );
        assert_eq!(
            redact_json(
                serde_json::json!({secret.expose_plaintext(): [secret.expose_plaintext()]})
            ),
            serde_json::json!({REDACTION_MARKER: [REDACTION_MARKER]})
        );
    }

    #[test]
    fn secret_after_last_drop_is_unregistered() {
        let secret = Secret::from(String::from("QY-for-a-while"));
        assert_eq!(redact_all_live_secrets("QY-for-a-while"), REDACTION_MARKER);
        drop(secret);
        // A concurrent test's redactor may still hold a reference to the secret.
        while redact_all_live_secrets("QY-for-a-while") == REDACTION_MARKER {
            std::thread::yield_now();
        }
    }

    #[test]
    fn secret_long_line_is_redacted_separately() {
        let _secret = Secret::from(String::from("{\nQX-0123456789abcdef\n}"));
        assert_eq!(
            redact_all_live_secrets("2 QX-0123456789abcdef\n3 }"),
            "2 [redacted]\n3 }"
        );
    }
}
