//! The settings file for a bug report. A string is omitted unless the key is known to hold no
//! secret, because a command, a header or a URL can contain one. Comments are dropped.

use harness_proto::settings::{SETTINGS, ValueFormat};
use toml::Value;
use url::Url;

use crate::secrets::REDACTION_MARKER;

/// The keys with a harmless string, other than the enumerations and paths in [`SETTINGS`].
const PLAIN_KEYS: [&str; 19] = [
    "allow-capability",
    "allow-host",
    "allow-leaf-executable",
    "allow-model-field",
    "allow-path",
    "base",
    "branch-prefix",
    "container-image",
    "effort",
    "executable",
    "extra-host",
    "kind",
    "model",
    "path",
    "policy",
    "protect",
    "public-host",
    "push-branch",
    "room-memory",
];
/// The tables in which the owner chooses the keys, and any value can be a secret.
const VARIABLE_TABLES: [&str; 2] = ["env", "headers"];
/// A shorter part of an omitted value would also match ordinary words.
const MIN_OMITTED_PART_BYTES: usize = 12;

pub struct RedactedSettings {
    pub toml: String,
    omitted_parts: Vec<String>,
}

impl RedactedSettings {
    pub fn from_toml(text: &str) -> Self {
        let mut settings = Self {
            toml: "# The file is not valid TOML.\n".into(),
            omitted_parts: Vec::new(),
        };
        if let Ok(mut table) = text.parse::<toml::Table>() {
            for (key, value) in &mut table {
                settings.redact_value(Some(key), value);
            }
            settings.toml = table.to_string();
        }
        settings
    }

    /// Redacts each long part of an omitted value in `text`, such as a key that an error quotes.
    pub fn remove_omitted_values(&self, text: &str) -> String {
        let parts = self.omitted_parts.iter();
        parts.fold(text.into(), |text, part| {
            text.replace(part, REDACTION_MARKER)
        })
    }

    /// `key` is `None` inside one of the [`VARIABLE_TABLES`].
    fn redact_value(&mut self, key: Option<&str>, value: &mut Value) {
        match value {
            Value::Table(table) => {
                let has_known_keys = key.is_some_and(|key| !VARIABLE_TABLES.contains(&key));
                for (key, value) in table {
                    self.redact_value(has_known_keys.then_some(key.as_str()), value);
                }
            }
            Value::Array(items) => items
                .iter_mut()
                .for_each(|item| self.redact_value(key, item)),
            Value::String(_) if key.is_some_and(is_plain_key) => {}
            Value::String(text) => {
                let kept = key
                    .map(|key| extract_safe_prefix(key, text))
                    .unwrap_or_default();
                if kept == *text {
                    return;
                }
                let is_separator = |character: char| {
                    !character.is_ascii_alphanumeric() && !"-_".contains(character)
                };
                let parts = text.split(is_separator);
                let parts = parts.filter(|part| part.len() >= MIN_OMITTED_PART_BYTES);
                let parts = parts.filter(|part| !kept.contains(part));
                self.omitted_parts.extend(parts.map(String::from));
                *text = format!("{kept} {REDACTION_MARKER}").trim_start().into();
            }
            _ if key.is_none() => *value = REDACTION_MARKER.into(),
            _ => {}
        }
    }
}

fn is_plain_key(key: &str) -> bool {
    let setting = SETTINGS.iter().find(|setting| setting.key() == key);
    let format = setting.and_then(|setting| Some(setting.flag?.value_format));
    PLAIN_KEYS.contains(&key)
        || matches!(
            format,
            Some(ValueFormat::OneOf(_) | ValueFormat::Path | ValueFormat::Mount)
        )
}

/// Returns the program of a command, the origin of a URL, the path of a local repository, or an
/// empty string.
fn extract_safe_prefix(key: &str, text: &str) -> String {
    match key {
        "command" | "notify" | "allow-command" => {
            let program = text.split_whitespace().next();
            program
                .filter(|program| !program.contains('='))
                .unwrap_or_default()
                .into()
        }
        "repo" if text.starts_with(['/', '~']) => text.into(),
        "repo" | "url" | "model-url" | "forge-url" | "allow-origin" => Url::parse(text)
            .ok()
            .and_then(|url| Some(format!("{}://{}", url.scheme(), url.host_str()?)))
            .unwrap_or_default(),
        _ => String::new(),
    }
}
