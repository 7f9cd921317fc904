//! Objects on the hub that a call addresses by id alone, and their owners.

use serde_json::Value;

use super::ids::RoomId;

/// The `Display` text is stored in the database.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum HubObjectKind {
    Message,
    /// A conversation between bots, addressed by `correlationId`.
    Chain,
    /// A bot's request to be woken in a chain, addressed by `rowId`.
    Await,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HubObjectOwner {
    Daemon,
    Room(RoomId),
}

impl HubObjectKind {
    /// The id of this kind in the hub's `response` to a call that creates an object.
    pub fn find_created_hub_object_id(self, response: &Value) -> Option<&str> {
        let pointers: &[&str] = match self {
            Self::Message => &["/messageId", "/message/_id", "/data/messageId"],
            Self::Chain => &["/correlationId"],
            Self::Await => &["/rowId"],
        };
        pointers
            .iter()
            .find_map(|pointer| response.pointer(pointer)?.as_str())
    }
}
