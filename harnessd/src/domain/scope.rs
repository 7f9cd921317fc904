//! A scope is the unit that has a directory, a process and a branch: a room, or one thread of a
//! room.

use std::{fmt, str::FromStr, sync::Arc};

use harness_proto::Error;
use serde::{Deserialize, Serialize};

use super::ids::{self, RoomId};
use crate::util::sha256::compute_sha256_hex;

const MAX_THREAD_KEY_BYTES: usize = 64;
const DIGEST_PREFIX: char = '+';
const DIGEST_LENGTH: usize = 24;
/// No `threadId` has a key with this prefix.
const SPARE_PREFIX: &str = "+spare-";

/// The form of the hub's `threadId` that is safe in a path and in a branch name. A short id of
/// ASCII letters, digits, `_` and single inner `-` is its own key. Any other id gets a digest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ThreadKey(Arc<str>);

impl ThreadKey {
    pub fn from_thread_id(thread_id: &str) -> Self {
        let is_word = |word: &str| {
            let is_word_byte = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
            !word.is_empty() && word.bytes().all(is_word_byte)
        };
        if thread_id.len() <= MAX_THREAD_KEY_BYTES && thread_id.split('-').all(is_word) {
            return Self(thread_id.into());
        }
        Self::from_thread_id_digest(thread_id)
    }

    pub fn from_thread_id_digest(thread_id: &str) -> Self {
        let digest = &compute_sha256_hex(thread_id)[..DIGEST_LENGTH];
        Self(format!("{DIGEST_PREFIX}{digest}").into())
    }

    /// Accepts a key, as harnessd prints and stores keys, or the hub's `threadId`.
    pub fn from_key_or_thread_id(text: &str) -> Self {
        let is_digest = text.strip_prefix(DIGEST_PREFIX).is_some_and(|digest| {
            digest.len() == DIGEST_LENGTH && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
        });
        if is_digest {
            Self(text.into())
        } else {
            Self::from_thread_id(text)
        }
    }

    /// The temporary key of a spare checkout.
    pub fn generate_for_spare() -> Self {
        let id = ids::generate_short_id() + &ids::generate_short_id();
        Self(format!("{SPARE_PREFIX}{id}").into())
    }

    pub fn is_spare(&self) -> bool {
        self.0.starts_with(SPARE_PREFIX)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Written as `ROOM` or `ROOM/THREAD`. A room sorts directly before its threads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ScopeId {
    pub room: RoomId,
    pub thread: Option<ThreadKey>,
}

impl ScopeId {
    /// Whether `other` is this scope, or a thread of this scope.
    pub fn contains(&self, other: &Self) -> bool {
        self.room == other.room && (self.thread.is_none() || self.thread == other.thread)
    }

    /// Returns `PREFIXROOM` or `PREFIXROOM--THREAD`.
    pub fn format_branch_name(&self, prefix: &str) -> String {
        let mut room = self.room.to_string();
        // Git rejects these names. The replacement is unambiguous, because no room id contains `+`.
        if room.contains("..") || room.ends_with('.') || room.ends_with(".lock") {
            room = room.replace('.', "+");
        }
        match &self.thread {
            Some(thread) => format!("{prefix}{room}--{}", thread.as_str()),
            None => format!("{prefix}{room}"),
        }
    }
}

impl From<RoomId> for ScopeId {
    fn from(room: RoomId) -> Self {
        Self { room, thread: None }
    }
}

impl FromStr for ScopeId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (room, thread) = text.split_once('/').unwrap_or((text, ""));
        Ok(Self {
            room: room.parse()?,
            thread: (!thread.is_empty()).then(|| ThreadKey::from_key_or_thread_id(thread)),
        })
    }
}

impl fmt::Display for ScopeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.thread {
            Some(thread) => write!(formatter, "{}/{}", self.room, thread.as_str()),
            None => write!(formatter, "{}", self.room),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn thread_id_of_any_form_yields_safe_key_that_parses_back(
            thread_id in "(a|-|\\.|/|\\+|é| |\\+spare-|b{70}){1,6}",
        ) {
            let key = ThreadKey::from_thread_id(&thread_id);
            let is_safe_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"_-+".contains(&byte);
            prop_assert!(key.as_str().bytes().all(is_safe_byte) && !key.as_str().contains("--"));
            prop_assert!(key.as_str().len() <= MAX_THREAD_KEY_BYTES && !key.is_spare());
            let scope = ScopeId { room: "r".parse().unwrap(), thread: Some(key) };
            for text in [scope.to_string(), format!("r/{thread_id}")] {
                prop_assert_eq!(&text.parse::<ScopeId>().unwrap(), &scope);
            }
        }
    }
}
