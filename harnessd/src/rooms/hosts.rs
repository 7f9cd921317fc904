//! The hosts that the owner adds to a running room, and the posts about refused hosts.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use harness_proto::Result;
use jiff::Timestamp;
use url::Host;

use super::{AgentConfig, RoomSpec, SharedRoomServices};
use crate::{
    domain::{
        ids::{self, AgentId, RoomId},
        outbox::{OutboxPost, PostTarget},
        scope::ScopeId,
    },
    gateway::{EgressDecision, EgressExtension},
    secrets,
    settings::AddedHostList,
    store::{Journal, RefusedHost},
    util::{log, net::NetworkDestination},
};

const MAX_POSTS_PER_ROOM_AND_DAY: usize = 20;
const DAY_MS: i64 = 24 * 3600 * 1000;
/// The number of distinct refused destinations that one process can report.
const MAX_REPORTS_PER_PROCESS: usize = 256;
/// The length of the longest DNS name.
const MAX_HOST_BYTES: usize = 253;

/// Gives each gateway the current configuration of the gateway's agent.
#[derive(Default)]
pub struct RoomHostRegistry {
    configs: Mutex<HashMap<AgentId, Weak<AgentConfig>>>,
    /// Serializes the check for an earlier post with the new post.
    post_lock: tokio::sync::Mutex<()>,
}

impl RoomHostRegistry {
    pub fn publish_config(&self, config: &Arc<AgentConfig>) {
        let mut configs = self.configs.lock().unwrap_or_else(PoisonError::into_inner);
        configs.insert(config.agent.clone(), Arc::downgrade(config));
    }

    fn find_config(&self, agent: &AgentId) -> Option<Arc<AgentConfig>> {
        let configs = self.configs.lock().unwrap_or_else(PoisonError::into_inner);
        configs.get(agent)?.upgrade()
    }
}

/// The [`EgressExtension`] of one process.
pub struct RoomHostAccess {
    registry: Arc<RoomHostRegistry>,
    journal: Journal,
    agent: AgentId,
    scope: ScopeId,
    /// Each reported destination, with the number of entries for the same host that were listed at
    /// the time. A new entry therefore lets the host's other ports be reported again.
    reported_destinations: Mutex<HashSet<(NetworkDestination, usize)>>,
}

impl RoomHostAccess {
    pub fn new(services: &SharedRoomServices, spec: &RoomSpec) -> Self {
        Self {
            registry: services.room_hosts.clone(),
            journal: services.journal.clone(),
            agent: spec.agent.clone(),
            scope: spec.get_scope(),
            reported_destinations: Mutex::default(),
        }
    }

    fn can_post_to_owner(&self) -> bool {
        // The id of a self-test's room is not a valid external id.
        self.scope.room.as_str().parse::<RoomId>().is_ok()
            && self
                .registry
                .find_config(&self.agent)
                .is_some_and(|config| {
                    !config.settings.owner.is_empty() && config.source.hub.is_some()
                })
    }

    /// Lists the entries for `host` in the room's host lists.
    fn list_allowed_destinations(&self, host: &Host) -> Vec<NetworkDestination> {
        let Some(config) = self.registry.find_config(&self.agent) else {
            return Vec::new();
        };
        let (settings, room) = (&config.settings, &self.scope.room);
        let room_settings = settings.rooms.get(room);
        let allowed_hosts = room_settings.and_then(|room| room.allow_host.as_ref());
        (allowed_hosts.unwrap_or(&settings.allow_host).iter())
            .chain(settings.iter_added_hosts(AddedHostList::Extra, room))
            .chain(settings.iter_added_hosts(AddedHostList::Public, room))
            .filter(|entry| entry.matches_host(host))
            .cloned()
            .collect()
    }

    fn mark_destination_reported(
        &self,
        destination: &NetworkDestination,
        entry_count: usize,
    ) -> bool {
        let lock = self.reported_destinations.lock();
        let mut reported = lock.unwrap_or_else(PoisonError::into_inner);
        reported.len() < MAX_REPORTS_PER_PROCESS
            && reported.insert((destination.clone(), entry_count))
    }
}

impl EgressExtension for RoomHostAccess {
    fn find_added_destination(&self, host: &Host, port: u16) -> Option<EgressDecision> {
        let config = self.registry.find_config(&self.agent)?;
        let is_listed = |list| {
            let mut destinations = config.settings.iter_added_hosts(list, &self.scope.room);
            destinations.any(|destination| destination.matches_host_port(host, port))
        };
        if is_listed(AddedHostList::Extra) {
            Some(EgressDecision::Allowed)
        } else {
            is_listed(AddedHostList::Public).then_some(EgressDecision::AllowedIfPublic)
        }
    }

    fn report_refusal(&self, destination: NetworkDestination, is_private: bool) {
        let allowed_destinations = self.list_allowed_destinations(&destination.host);
        if destination.host.to_string().len() > MAX_HOST_BYTES
            || destination.port == Some(0)
            || !self.can_post_to_owner()
            || !self.mark_destination_reported(&destination, allowed_destinations.len())
        {
            return;
        }
        let host = RefusedHost {
            id: ids::generate_short_id(),
            scope: self.scope.clone(),
            destination,
            is_allowed: false,
            created_ms: Timestamp::now().as_millisecond(),
        };
        let (registry, journal) = (self.registry.clone(), self.journal.clone());
        let agent = self.agent.clone();
        tokio::spawn(async move {
            let _guard = registry.post_lock.lock().await;
            let result =
                post_refused_host(&journal, &agent, &host, is_private, &allowed_destinations).await;
            result.unwrap_or_else(|error| {
                log::warn(error.with_context("Cannot post a refused host"))
            });
        });
    }
}

/// Posts `host`, unless the room has posted the same host or is at the daily limit. After the owner
/// has allowed one port, another port of the host is posted.
async fn post_refused_host(
    journal: &Journal,
    agent: &AgentId,
    host: &RefusedHost,
    is_private: bool,
    allowed_destinations: &[NetworkDestination],
) -> Result<()> {
    let earlier_hosts = journal.list_refused_hosts(agent, &host.scope).await?;
    let is_duplicate = earlier_hosts.iter().any(|earlier| {
        let is_allowed = earlier.is_allowed
            || (allowed_destinations.iter()).any(|entry| entry.port == earlier.destination.port);
        earlier.destination.host == host.destination.host
            && (!is_allowed || earlier.destination == host.destination)
    });
    let is_recent = |earlier: &&RefusedHost| host.created_ms - earlier.created_ms < DAY_MS;
    let recent_count = earlier_hosts.iter().filter(is_recent).count();
    // A host name that holds a secret is neither stored nor posted.
    let destination = host.destination.to_string();
    let has_secret = secrets::redact_all_live_secrets(&destination) != destination;
    if is_duplicate || has_secret || recent_count >= MAX_POSTS_PER_ROOM_AND_DAY {
        return Ok(());
    }
    // While writes are deferred, `earlier_hosts` is incomplete and would not bound the posts.
    journal.get_database_write_error().map_or(Ok(()), Err)?;
    let mut text = format_refused_host_post(agent, host, is_private);
    if recent_count + 1 == MAX_POSTS_PER_ROOM_AND_DAY {
        text += &format!(
            "\nThis room has reached the limit of {MAX_POSTS_PER_ROOM_AND_DAY} such posts a day. \
             `harnessctl history` shows further refusals."
        );
    }
    journal.enqueue_post(agent, OutboxPost::from_text(PostTarget::AgentRoom, text))?;
    journal.store_refused_host(agent, host);
    Ok(())
}

fn format_refused_host_post(agent: &AgentId, host: &RefusedHost, is_private: bool) -> String {
    let destination = host.destination.to_string();
    let (id, room) = (&host.id, &host.scope.room);
    let remedy = if is_private {
        let arguments = [
            "rooms",
            "allow",
            room.as_str(),
            &destination,
            "--agent",
            agent.as_str(),
        ];
        format!(
            "That address is private, and can be opened only on the machine: \
             `harnessctl {}`.",
            shell_words::join(arguments)
        )
    } else {
        format!("Answer `!allow {id}` to let that room connect, also in a running turn.")
    };
    format!("Room `{room}` was refused a connection to `{destination}`. {remedy}")
}
