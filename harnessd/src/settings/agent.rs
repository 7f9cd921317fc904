//! Agent and room settings, generated from the declaration in `harness_proto::settings`.

use std::{
    collections::BTreeMap,
    num::{NonZeroU16, NonZeroU32},
};

use harness_proto::names::{
    AdapterKind, CredentialMode, ForgeKind, HubAccess, IsolationMode, NetworkAccess,
    PermissionMode, ScopeMode,
};
use serde::Deserialize;

use super::{
    AbsolutePath, BranchName, BranchPrefix, ByteLimit, CommandLine, ContainerImage, GlobPattern,
    HttpService, McpServer, MountSetting, RepoSource, ServiceUrl, grants,
};
use crate::{
    domain::{ids::RoomId, policy::shell_command::CommandPrefix},
    util::net::NetworkDestination,
};

macro_rules! define_agent_settings {
    (
        room { $(
            #[$_r:meta] $room:ident: $room_type:ty = $room_default:expr,
            flag: $_rf:expr, grants: $room_grants:ident;
        )* }
        agent { $(
            #[$_a:meta] $agent:ident: $agent_type:ty = $agent_default:expr,
            flag: $_af:expr, grants: $agent_grants:ident;
        )* }
        pool { $(
            #[$_p:meta] $pool:ident: $pool_type:ty = $pool_default:expr,
            flag: $_pf:expr, grants: nothing;
        )* }
    ) => {
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        pub struct AgentSettings {
            $(pub $room: $room_type,)*
            $(pub $agent: $agent_type,)*
            $(pub $pool: $pool_type,)*
            pub rooms: BTreeMap<RoomId, RoomSettings>,
        }

        /// One room's overrides of the agent's settings.
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
        pub struct RoomSettings {
            $(pub $room: Option<$room_type>,)*
        }

        impl Default for AgentSettings {
            fn default() -> Self {
                Self {
                    $($room: $room_default,)*
                    $($agent: $agent_default,)*
                    $($pool: $pool_default,)*
                    rooms: BTreeMap::new(),
                }
            }
        }

        impl AgentSettings {
            /// Returns the effective settings of `room`. The pool and connection settings keep
            /// their defaults.
            pub fn resolve_for_room(&self, room: &RoomId) -> Self {
                let overrides = self.rooms.get(room).cloned().unwrap_or_default();
                Self {
                    $($room: overrides.$room.unwrap_or_else(|| self.$room.clone()),)*
                    $($agent: self.$agent.clone(),)*
                    ..Self::default()
                }
            }

            /// Whether `next` revokes any access that `self` grants.
            pub fn is_narrowed_by(&self, next: &Self) -> bool {
                $(grants::$room_grants(&self.$room, &next.$room))||*
                    || $(grants::$agent_grants(&self.$agent, &next.$agent))||*
            }
        }
    };
}

harness_proto::with_agent_settings!(define_agent_settings);

impl AgentSettings {
    /// The stored variables that a header of any MCP server or service references, in any room.
    pub fn list_header_variable_names(&self) -> Vec<&str> {
        let rooms = || self.rooms.values();
        let server_headers = rooms()
            .filter_map(|room| room.mcp_servers.as_ref())
            .chain([&self.mcp_servers])
            .flat_map(BTreeMap::values)
            .filter_map(|server| match server {
                McpServer::Url { headers, .. } => Some(headers),
                McpServer::Command { .. } => None,
            });
        rooms()
            .filter_map(|room| room.services.as_ref())
            .chain([&self.services])
            .flat_map(BTreeMap::values)
            .map(|service| &service.headers)
            .chain(server_headers)
            .flat_map(BTreeMap::values)
            .flat_map(|template| template.iter_variable_names())
            .collect()
    }

    /// The mounts of the agent and of every room.
    pub fn iter_all_mounts(&self) -> impl Iterator<Item = &MountSetting> {
        self.mount.iter().chain(
            self.rooms
                .values()
                .filter_map(|room| room.mount.as_ref())
                .flatten(),
        )
    }
}
