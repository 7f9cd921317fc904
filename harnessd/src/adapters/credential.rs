//! A model credential as a room may hold one: an API key or access token, never a refresh token.

use jiff::Timestamp;
use serde_json::Value;

use crate::secrets::Secret;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CredentialSource {
    Variable(&'static str),
    /// A credential file that holds a plain API key.
    KeyFile,
    /// A credential file that holds a subscription's access token.
    TokenFile,
}

#[derive(Clone)]
pub struct ModelCredential {
    pub source: CredentialSource,
    /// A description of the credential's origin, if `source` only specifies how the adapter
    /// receives the credential.
    pub origin: Option<&'static str>,
    pub(super) token: Secret,
    /// The credential file, and the JSON pointer of the token in that file.
    pub(super) file: Option<(Value, &'static str)>,
    pub expires_at: Option<Timestamp>,
    /// The other tokens of the credential file, held so that the log and the store redact each one.
    pub(super) _other_tokens: Vec<Secret>,
}

impl ModelCredential {
    pub(super) fn from_variable(name: &'static str, key: String) -> Self {
        Self {
            source: CredentialSource::Variable(name),
            origin: None,
            token: key.into(),
            file: None,
            expires_at: None,
            _other_tokens: Vec::new(),
        }
    }

    /// `file` must be built field by field from the original, so that no unknown field reaches a
    /// room.
    pub(super) fn from_file(
        source: CredentialSource,
        file: Value,
        token_pointer: &'static str,
    ) -> Option<Self> {
        let token = file
            .pointer(token_pointer)?
            .as_str()
            .filter(|token| !token.is_empty())?
            .to_owned()
            .into();
        Some(Self {
            source,
            origin: None,
            token,
            file: Some((file, token_pointer)),
            expires_at: None,
            _other_tokens: Vec::new(),
        })
    }

    /// Whether this is a subscription's OAuth token, which only the vendor's host may receive.
    pub fn is_subscription_token(&self) -> bool {
        matches!(
            self.source,
            CredentialSource::TokenFile | CredentialSource::Variable("CLAUDE_CODE_OAUTH_TOKEN")
        ) || self.token.expose_plaintext().starts_with("sk-ant-oat")
    }

    /// Returns the contents of the room's credential file, with `token` inserted.
    pub(super) fn render_credential_file_with_token(&self, token: &str) -> Option<String> {
        let (mut file, token_pointer) = self.file.clone()?;
        *file.pointer_mut(token_pointer)? = token.into();
        Some(file.to_string())
    }
}

/// Returns every string in `file` whose key ends with `token`, at any depth.
pub(super) fn collect_credential_file_tokens(file: &Value) -> Vec<Secret> {
    let collect_from_field = |(name, value): (&String, &Value)| match value {
        Value::String(token) if name.to_lowercase().ends_with("token") => {
            vec![token.clone().into()]
        }
        other => collect_credential_file_tokens(other),
    };
    file.as_object()
        .into_iter()
        .flatten()
        .flat_map(collect_from_field)
        .collect()
}

/// Returns a copy of `object` with only the fields in `names`.
pub(super) fn select_json_fields(object: &Value, names: &[&str]) -> Value {
    let fields = object.as_object().into_iter().flatten();
    Value::Object(
        fields
            .filter(|(name, _)| names.contains(&name.as_str()))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect(),
    )
}

pub(super) fn parse_epoch_milliseconds(time: &Value) -> Option<Timestamp> {
    Timestamp::from_millisecond(time.as_f64()? as i64).ok()
}
