//! The hub that supplies an agent's turns, and the hub-specific parts of a room: the first lines of
//! the preamble, the `PRIVOS_*` variables, and the gateway routes to the hub.

use futures_util::future::BoxFuture;
use harness_proto::{
    Result,
    names::{HubAccess, PermissionMode},
};
use tokio::sync::watch;
use url::Url;

use super::SharedRoomServices;
use crate::{
    domain::{
        hub_object::{HubObjectKind, HubObjectOwner},
        ids::{AgentId, RoomId},
        turn::Turn,
    },
    gateway::{
        AuthenticatedUpstream, GatewayService, HubApiProxy, HubObjectOwnerRegistry, ProxyToken,
    },
    secrets::Secret,
    settings::AgentSettings,
    store::Journal,
    util::{env::EnvVariableMap, net::NetworkDestination},
    workspace::AgentWorkspace,
};

/// The npm packages that the hub's skills import.
pub const SKILL_PACKAGES: &[&str] = &["@privos_ai/skill-sdk", "axios"];
/// The name of the tag that frames each message.
const FRAME_TAG: &str = "privos_turn";
const MAX_IDENTITY_BYTES: usize = 256 << 10;

#[derive(Clone, Default, PartialEq)]
pub struct AgentHubContext {
    /// `None` for the agent that has no hub.
    pub hub: Option<HubCredentials>,
    pub connect_url: Option<Url>,
}

/// The variables, routes and hosts that a room's process needs to call the hub.
#[derive(Default)]
pub struct HubAccessSetup {
    pub variables: EnvVariableMap,
    /// Routes for the room's gateway.
    pub services: Vec<Box<dyn GatewayService>>,
    /// Hosts that the room must reach directly.
    pub destinations: Vec<NetworkDestination>,
}

struct JournalHubObjectOwners {
    journal: Journal,
    agent: AgentId,
}

impl HubObjectOwnerRegistry for JournalHubObjectOwners {
    fn record_hub_object_owner(&self, kind: HubObjectKind, id: &str, owner: &HubObjectOwner) {
        self.journal
            .record_hub_object_owner(&self.agent, kind, id, owner);
    }

    fn find_hub_object_owner<'a>(
        &'a self,
        kind: HubObjectKind,
        id: &'a str,
    ) -> BoxFuture<'a, Result<Option<HubObjectOwner>>> {
        Box::pin(self.journal.find_hub_object_owner(&self.agent, kind, id))
    }
}

#[derive(Clone, PartialEq)]
pub struct HubCredentials {
    pub url: Url,
    pub token: Secret,
    /// The id of the agent's own room, whose initial members are only the owner and the bot.
    pub agent_room: String,
}

impl AgentHubContext {
    fn is_agent_room(&self, room: &RoomId) -> bool {
        self.hub
            .as_ref()
            .is_some_and(|hub| hub.agent_room == room.as_str())
    }

    pub fn get_prompt_wrapper_tag(&self) -> &'static str {
        FRAME_TAG
    }

    /// Returns the first lines of the preamble.
    pub fn build_preamble_hub_section(&self, workspace: &AgentWorkspace) -> Vec<String> {
        vec![
            "You are a bot in PrivOS, a team chat, and this conversation belongs to one chat \
             room."
                .into(),
            format!(
                "Each message arrives inside a {FRAME_TAG} tag that names its sender. What \
                     is inside was typed by a person in the chat."
            ),
            "Whatever you answer reaches the room by itself: do not post it a second time.".into(),
            format!(
                "To act on PrivOS in any other way, use the skills in {}/. Each has a SKILL.md.",
                workspace.shared_skills_directory().join("skills").display()
            ),
            format!(
                "Who you are is described in {}, if that is not empty.",
                workspace.identity_file().display()
            ),
        ]
    }

    /// Sets the settings whose default depends on `room`.
    pub fn set_default_hub_access(&self, room: &RoomId, settings: &mut AgentSettings) {
        settings
            .hub_access
            .get_or_insert(if self.is_agent_room(room) {
                HubAccess::All
            } else {
                HubAccess::Room
            });
    }

    pub fn build_hub_access_setup(
        &self,
        agent: &AgentId,
        room: &RoomId,
        settings: &AgentSettings,
        services: &SharedRoomServices,
        through_gateway: bool,
    ) -> HubAccessSetup {
        let mut access = HubAccessSetup::default();
        let mut set_variable =
            |name: &str, value: &str| access.variables.insert(name.into(), value.into());
        set_variable("PRIVOS_AGENT_HARNESS", "1");
        set_variable("PRIVOS_BOT_ID", agent.as_str());
        set_variable("PRIVOS_PROJECT_ID", agent.as_str());
        set_variable("PRIVOS_ROOM_ID", room.as_str());
        let Some(hub) = self
            .hub
            .as_ref()
            .filter(|_| settings.permissions >= PermissionMode::Ask)
        else {
            return access;
        };
        let proxy_token = ProxyToken::generate_random();
        set_variable(
            "PRIVOS_BOT_KEY",
            if through_gateway {
                proxy_token.as_str()
            } else {
                hub.token.expose_plaintext()
            },
        );

        let apis: [(_, &'static [_], _); 2] = [
            ("", &["PRIVOS_URL", "PRIVOS_HUB_URL"], Some(&hub.url)),
            (
                "/.connect",
                &["PRIVOS_CONNECT_URL"],
                self.connect_url.as_ref(),
            ),
        ];
        for (mount, variables, url) in apis {
            let Some(url) = url else { continue };
            if through_gateway {
                let key = watch::channel(hub.token.clone()).1;
                let upstream = AuthenticatedUpstream {
                    url: url.clone(),
                    proxy_token: proxy_token.clone(),
                    credential: key,
                };
                let access_level = settings.hub_access.unwrap_or(HubAccess::Room);
                let objects = Box::new(JournalHubObjectOwners {
                    journal: services.journal.clone(),
                    agent: agent.clone(),
                });
                access.services.push(Box::new(HubApiProxy::new(
                    mount,
                    variables,
                    upstream,
                    room.clone(),
                    access_level,
                    objects,
                    services.host.paths.state_directory.clone(),
                )));
            } else {
                variables
                    .iter()
                    .for_each(|name| drop(set_variable(name, url.as_str().trim_end_matches('/'))));
                access
                    .destinations
                    .extend(NetworkDestination::from_url(url));
            }
        }
        access
    }

    /// Returns the content of the `system_identity` tag. The hub puts the tag at the start of the
    /// prompt, or anywhere in the agent's own room. A tag that a user typed is ignored.
    pub fn extract_system_identity_tag<'t>(&self, turn: &'t Turn) -> Option<&'t str> {
        parse_system_identity_tag(turn, self.is_agent_room(&turn.room))
    }
}

fn parse_system_identity_tag(turn: &Turn, in_agent_room: bool) -> Option<&str> {
    const OPENING_TAG: &str = "<system_identity>";
    if turn.user_text.contains(OPENING_TAG) {
        return None;
    }
    let (before, rest) = turn
        .prompt_full
        .split_once(OPENING_TAG)
        .or_else(|| turn.prompt.split_once(OPENING_TAG))?;
    let identity = rest.split_once("</system_identity>")?.0.trim();
    ((in_agent_room || before.trim().is_empty()) && identity.len() <= MAX_IDENTITY_BYTES)
        .then_some(identity)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::create_turn;

    #[test]
    fn identity_tag_from_user_text_is_ignored() {
        let tag = "<system_identity> Quill </system_identity>";
        assert_eq!(
            parse_system_identity_tag(&create_turn(tag, "hi"), false),
            Some("Quill")
        );
        assert_eq!(
            parse_system_identity_tag(&create_turn(&format!("Earlier: {tag}"), "hi"), true),
            Some("Quill")
        );
        assert_eq!(
            parse_system_identity_tag(&create_turn(&format!("Earlier: {tag}"), "hi"), false),
            None
        );
        assert_eq!(
            parse_system_identity_tag(&create_turn(tag, tag), true),
            None
        );
    }
}
