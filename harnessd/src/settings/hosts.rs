//! The host lists in which a room's entries add to the agent's entries.

use super::{AgentSettings, EditableSettingsDocument, SettingsSection};
use crate::{
    domain::ids::{AgentId, RoomId},
    util::net::{self, NetworkDestination},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AddedHostList {
    /// `--extra-host`: any address.
    Extra,
    /// `--public-host`: public addresses only.
    Public,
}

impl AgentSettings {
    fn get_room_added_hosts(&self, list: AddedHostList, room: &RoomId) -> &[NetworkDestination] {
        let hosts = self.rooms.get(room).and_then(|room| match list {
            AddedHostList::Extra => room.extra_host.as_deref(),
            AddedHostList::Public => room.public_host.as_deref(),
        });
        hosts.unwrap_or_default()
    }

    /// Iterates over the agent's entries of `list`, and then over the entries of `room`.
    pub fn iter_added_hosts(
        &self,
        list: AddedHostList,
        room: &RoomId,
    ) -> impl Iterator<Item = &NetworkDestination> {
        let agent_hosts = match list {
            AddedHostList::Extra => &self.extra_host,
            AddedHostList::Public => &self.public_host,
        };
        agent_hosts
            .iter()
            .chain(self.get_room_added_hosts(list, room))
    }

    /// Stores both merged lists of `room` in `resolved`. A port of `localhost` is forwarded from the
    /// start of a process, so such an entry also joins `allow_host`.
    pub fn merge_added_hosts(&self, room: &RoomId, resolved: &mut Self) {
        let collect_hosts = |list| self.iter_added_hosts(list, room).cloned().collect();
        resolved.extra_host = collect_hosts(AddedHostList::Extra);
        resolved.public_host = collect_hosts(AddedHostList::Public);
        let local_hosts = resolved
            .extra_host
            .iter()
            .filter(|entry| net::is_localhost(&entry.host));
        resolved.allow_host.extend(local_hosts.cloned());
    }
}

impl EditableSettingsDocument {
    /// Appends `destination` to the room's own entries of `list`, unless present.
    pub fn add_room_host(
        &mut self,
        (agent, room): (&AgentId, &RoomId),
        list: AddedHostList,
        destination: &NetworkDestination,
    ) -> harness_proto::Result<()> {
        let settings = self.parse_settings()?.get_agent_settings(agent);
        let other_hosts = settings.get_room_added_hosts(list, room).iter();
        let hosts = other_hosts
            .filter(|other| *other != destination)
            .chain([destination]);
        let key = match list {
            AddedHostList::Extra => "extra-host",
            AddedHostList::Public => "public-host",
        };
        let hosts: toml_edit::Array = hosts.map(ToString::to_string).collect();
        self.set_setting_value(SettingsSection::Room(agent, room), key, hosts)
    }
}
