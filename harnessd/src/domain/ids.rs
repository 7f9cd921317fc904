//! External identifiers that are used as directory names. Each is validated on construction, so an
//! id cannot cause path traversal.

use std::{fmt, path::Path, str::FromStr, sync::Arc};

use harness_proto::{Error, text};
use serde::{Deserialize, Serialize};

const MAX_ID_BYTES: usize = 128;
const SHORT_ID_BYTES: usize = 4;
const THREAD_DIRECTORY_INFIX: &str = "-thread-";
const THREAD_DIRECTORY_DIGEST_LENGTH: usize = 16;

fn is_valid_id(id: &str) -> bool {
    (1..=MAX_ID_BYTES).contains(&id.len())
        && !id.starts_with('.')
        && id
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !is_thread_directory_name(id)
}

/// Returns a name that is never a valid id, and so never the name of a room's directory. The name
/// has only the characters of an id, because build tools put unescaped paths into regular
/// expressions and URLs. `digest` is hexadecimal.
pub fn format_thread_directory_name(room: &RoomId, digest: &str) -> String {
    format!("{room}{THREAD_DIRECTORY_INFIX}{digest:.THREAD_DIRECTORY_DIGEST_LENGTH$}")
}

/// Ignores case, as the default file system of macOS does.
fn is_thread_directory_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.rsplit_once(THREAD_DIRECTORY_INFIX)
        .is_some_and(|(_, digest)| {
            digest.len() == THREAD_DIRECTORY_DIGEST_LENGTH
                && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
}

macro_rules! define_id_types {
    ($($name:ident: $description:literal),*) => {$(
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(id: &str) -> Result<Self, Error> {
                if is_valid_id(id) {
                    return Ok(Self(id.into()));
                }
                let id_prefix = text::truncate_chars(id, MAX_ID_BYTES);
                Err(Error::invalid_usage(format!("{id_prefix:?} is not a usable {}", $description))
                    .with_hint(format!("Use 1 to {} ASCII letters, digits, `-`, `_` or `.`, \
                        with no `.` first, and no `{}` with {} hexadecimal digits last.",
                        MAX_ID_BYTES, THREAD_DIRECTORY_INFIX, THREAD_DIRECTORY_DIGEST_LENGTH)))
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(id: String) -> Result<Self, Error> {
                id.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                Path::new(&*self.0)
            }
        }
    )*};
}

define_id_types!(AgentId: "agent id", RoomId: "room id", TurnId: "turn id", TaskName: "task name");

impl AgentId {
    /// The agent that has no hub.
    pub fn local() -> Self {
        Self("local".into())
    }

    pub fn is_local(&self) -> bool {
        self.as_str() == "local"
    }
}

impl RoomId {
    /// The self-test's room. No external id can collide, because none starts with a dot.
    pub fn for_self_test() -> Self {
        Self(".self-test".into())
    }

    /// The room under which the tokens of Agent Tasks are counted.
    pub fn for_tasks() -> Self {
        Self(".tasks".into())
    }
}

/// Generates a random id that is short enough to type.
pub fn generate_short_id() -> String {
    hex::encode(rand::random::<[u8; SHORT_ID_BYTES]>())
}

pub fn is_short_id(text: &str) -> bool {
    text.len() == 2 * SHORT_ID_BYTES && starts_with_short_id(text)
}

/// Whether `text` starts with an id of the form that [`generate_short_id`] returns.
pub fn starts_with_short_id(text: &str) -> bool {
    text.as_bytes()
        .get(..2 * SHORT_ID_BYTES)
        .is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn id_in_hub_format_is_accepted() {
        for id in ["GENERAL", "aB3xK9", "agent-room-bot_1.x"] {
            assert_eq!(id.parse::<RoomId>().unwrap().as_str(), id);
        }
    }

    #[test]
    fn thread_directory_name_is_rejected_as_room_id() {
        let room = "a-thread-1".parse().unwrap();
        let name = format_thread_directory_name(&room, "0123456789abcdef0123");
        assert_eq!(name, "a-thread-1-thread-0123456789abcdef");
        for id in [name.to_uppercase(), name] {
            assert!(id.parse::<RoomId>().is_err(), "{id}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn id_when_accepted_is_one_visible_path_component(id in "[a./\\\\\0 é-]{0,5}") {
            let room = crate::testing::require_accepted(id.parse::<RoomId>().ok())?;
            let components: Vec<_> = room.as_ref().components().collect();
            prop_assert_eq!(components, [Component::Normal(id.as_ref())]);
            prop_assert!(!id.starts_with('.'));
        }
    }
}
