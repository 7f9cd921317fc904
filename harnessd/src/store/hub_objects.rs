//! The owner of each message, chain and await that an agent created on the hub.

use harness_proto::Result;
use jiff::Timestamp;
use rusqlite::OptionalExtension;

use super::Journal;
use crate::domain::{
    hub_object::{HubObjectKind, HubObjectOwner},
    ids::AgentId,
};

impl Journal {
    /// Has no effect if `id` already has an owner.
    pub fn record_hub_object_owner(
        &self,
        agent: &AgentId,
        kind: HubObjectKind,
        id: &str,
        owner: &HubObjectOwner,
    ) {
        let room = match owner {
            HubObjectOwner::Daemon => None,
            HubObjectOwner::Room(room) => Some(room.to_string()),
        };
        let row = (
            agent.to_string(),
            kind.to_string(),
            id.to_owned(),
            room,
            Timestamp::now().as_millisecond(),
        );
        self.queue_state_write(move |db| {
            db.prepare_cached("INSERT OR IGNORE INTO hub_objects VALUES (?, ?, ?, ?, ?)")?
                .execute(row.clone())
        });
    }

    pub async fn find_hub_object_owner(
        &self,
        agent: &AgentId,
        kind: HubObjectKind,
        id: &str,
    ) -> Result<Option<HubObjectOwner>> {
        const SELECT: &str = "SELECT room FROM hub_objects WHERE agent = ? AND kind = ? AND id = ?";
        let key = [agent.to_string(), kind.to_string(), id.to_owned()];
        let row: Option<Option<String>> = self
            .run_query(move |db| {
                db.query_row(SELECT, key.clone(), |row| row.get(0))
                    .optional()
            })
            .await?;
        row.map(|room| match room {
            Some(room) => room.parse().map(HubObjectOwner::Room),
            None => Ok(HubObjectOwner::Daemon),
        })
        .transpose()
    }
}
