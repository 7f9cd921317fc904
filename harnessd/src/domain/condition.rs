//! Conditions: failures that persist until the owner acts, such as a rejected key.

use harness_proto::Error;
use jiff::Timestamp;

use crate::util::sha256::compute_short_sha256_hex;

/// The names are stored, and are part of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum ConditionKind {
    /// The adapter's program is not installed.
    Adapter,
    /// The model's service rejects the credential, or the adapter has none.
    ModelCredential,
    /// The model's account has no credit, or has reached a usage limit.
    ModelQuota,
    /// A daily token limit is exhausted.
    TokenLimit,
    GitFetch,
    GitPush,
    /// The forge rejects the token.
    ForgeToken,
    /// A room's process cannot start, for a cause that has no other kind.
    RoomStart,
}

/// Identifies one condition of an agent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConditionKey {
    pub kind: ConditionKind,
    /// A digest of the settings and credentials that failed. Rooms with equal inputs share a
    /// condition, and a success with other inputs does not clear the condition.
    pub inputs_digest: String,
}

impl ConditionKey {
    pub fn new(kind: ConditionKind, inputs: &str) -> Self {
        Self {
            kind,
            inputs_digest: compute_short_sha256_hex(inputs),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub key: ConditionKey,
    /// One sentence, without the final period. The text is posted and is put in bug reports, and so
    /// must not quote a chat, an agent or a remote service.
    pub message: String,
    pub hint: Option<String>,
    pub raised_ms: i64,
    /// When the condition ends with no action, as a daily limit does.
    pub expires_ms: Option<i64>,
}

impl Condition {
    pub fn new(key: ConditionKey, error: &Error) -> Self {
        Self {
            key,
            message: error.message.clone(),
            hint: error.hint.clone(),
            raised_ms: Timestamp::now().as_millisecond(),
            expires_ms: None,
        }
    }

    #[must_use]
    pub fn with_expiry(self, expires_at: Option<Timestamp>) -> Self {
        Self {
            expires_ms: expires_at.map(Timestamp::as_millisecond),
            ..self
        }
    }

    pub fn is_expired(&self) -> bool {
        self.expires_ms
            .is_some_and(|expires_ms| expires_ms <= Timestamp::now().as_millisecond())
    }

    pub fn to_error(&self) -> Error {
        let mut error = Error::action_required(&self.message);
        error.hint.clone_from(&self.hint);
        error
    }
}
