//! The bot API's routes, with the room field and the affected objects of each. No I/O.

use crate::{
    domain::{
        hub_object::HubObjectKind::{self, Await, Chain, Message},
        ids::RoomId,
    },
    gateway::upstream::UpstreamRequestUrl,
};
use RequestFieldLocation::{Body, Query};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RequestFieldLocation {
    Query,
    Body,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum HubRouteObjectEffect {
    None,
    /// The response has the id of a new object, which the calling room then owns.
    Creates(HubObjectKind),
    /// The request has the id of an object, which the calling room must own.
    Changes(HubObjectKind),
    /// The response has the bot's rows from all rooms, and must be filtered.
    ListsChainRows,
}

impl HubRouteObjectEffect {
    pub fn requires_response_inspection(&self) -> bool {
        matches!(self, Self::Creates(_) | Self::ListsChainRows)
    }

    /// The request keys whose values are object ids.
    pub fn get_object_id_field_names(self) -> &'static [&'static str] {
        match self {
            Self::Creates(Message) => &["_id"],
            Self::Changes(Message) => &["messageId", "message_id", "msgId"],
            Self::Changes(Chain) => &["correlationId"],
            Self::Changes(Await) => &["rowId"],
            _ => &[],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct HubRouteRule {
    /// The field that must name the calling room.
    pub room_field: Option<(RequestFieldLocation, &'static str)>,
    pub effect: HubRouteObjectEffect,
    /// A top-level JSON key whose value the hub stores uninterpreted.
    pub opaque_key: Option<&'static str>,
}

impl HubRouteRule {
    pub const fn new(effect: HubRouteObjectEffect) -> Self {
        Self {
            room_field: None,
            effect,
            opaque_key: None,
        }
    }

    pub const fn with_room_field(self, location: RequestFieldLocation, key: &'static str) -> Self {
        Self {
            room_field: Some((location, key)),
            ..self
        }
    }

    const fn with_opaque_key(self, key: &'static str) -> Self {
        Self {
            opaque_key: Some(key),
            ..self
        }
    }
}

/// The routes under `/api/v1/` that a room may call. `{room}` matches the calling room's id, and a
/// trailing `**` matches any subpath.
const ROUTES: &[(HubRouteRule, &[&str])] = &[
    (
        HubRouteRule::new(HubRouteObjectEffect::None),
        &[
            "internal/rooms/{room}/info/**",
            "internal/rooms/{room}/members/**",
            "internal/rooms/{room}/agentBots/**",
            "internal/rooms/{room}/lists/**",
            "internal/rooms/{room}/items/**",
            "internal/rooms/{room}/stages/**",
            "internal/rooms/{room}/documents/**",
            "internal/rooms/{room}/files/**",
            "internal/rooms/{room}/ai-chat-sessions/**",
            "file-management.folders.channel/{room}",
            "file-management.files.channel/{room}",
            "file-management.files.filter/{room}",
            "file-management.files.recent/{room}",
            "file-management.files.search/{room}",
            "file-management.folders.all/{room}",
            "file-management.folders.search/{room}",
            "file-management.stats/{room}",
            "file-management.uploaders/{room}",
            "file-management.users/{room}",
            "file-management.shared-folders.channel/{room}",
            "file-management.channels/{room}/root",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Creates(Message)),
        &["rooms.upload/{room}"],
    ),
    // The bot's profile and team rosters, which the hub also includes in each turn's prompt.
    (
        HubRouteRule::new(HubRouteObjectEffect::None),
        &[
            "bot/me",
            "agents.a2a.teams.mine",
            "agents.a2a.team.members",
            "agents.a2a.teams.workload",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Changes(Message)),
        &[
            "bot/editMessage",
            "bot/deleteMessage",
            "bot/streamChunk",
            "bot/endStreaming",
            "bot.editMessage",
            "bot.deleteMessage",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Changes(Message)).with_room_field(Body, "roomId"),
        &["chat.update", "chat.delete"],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::None).with_room_field(Query, "roomId"),
        &[
            "channels.messages",
            "groups.messages",
            "im.messages",
            "channels.members",
            "groups.members",
            "channels.info",
            "groups.info",
            "rooms.info",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::None).with_room_field(Body, "roomId"),
        &[
            "bot/setTypingStatus",
            "channels.invite",
            "channels.kick",
            "channels.archive",
            "channels.rename",
            "channels.setTopic",
            "channels.delete",
            "groups.invite",
            "groups.kick",
            "groups.archive",
            "groups.rename",
            "groups.setTopic",
            "groups.delete",
            "agents.sandbox.generate",
            "agents.sandbox.generate-async",
            "agents.sandbox.upload",
            "agents.sandbox.answer",
            "mcp-apps.tool-call",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Creates(Message)).with_room_field(Body, "roomId"),
        &[
            "bot/sendMessage",
            "bot/startStreaming",
            "bot/sendPhoto",
            "bot/sendAudio",
            "bot/sendVideo",
            "bot/sendVoice",
            "bot/sendDocument",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Creates(Message))
            .with_room_field(Body, "message.rid"),
        &["chat.sendMessage"],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::None).with_room_field(Body, "channelId"),
        &[
            "file-management.folders.create",
            "file-management.files.upload",
        ],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Creates(Chain))
            .with_room_field(Body, "roomId")
            .with_opaque_key("data"),
        &["agents.a2a.send"],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Creates(Await)).with_room_field(Body, "roomId"),
        &["agents.a2a.await"],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Changes(Await)),
        &["agents.a2a.await.cancel"],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::Changes(Chain)),
        &["agents.a2a.stop"],
    ),
    (
        HubRouteRule::new(HubRouteObjectEffect::ListsChainRows),
        &["agents.a2a.list"],
    ),
];

/// Routes that no room may call under any `--hub-access`: the relay, tokens, webhooks, calls of
/// arbitrary server methods, and bulk deletion, which would include the daemon's posts.
const CLOSED_ROUTES: &[&str] = &[
    "agents.harness",
    "bot.tokens",
    "session.token",
    "setWebhook",
    "getWebhookInfo",
    "deleteWebhook",
    "bot.functions",
    "users.createToken",
    "PersonalAccessToken",
    "/v1/integrations.",
    "/v1/method.call",
    ".cleanHistory",
];

/// The routes whose text the hub can deliver later as a turn from the owner: a room cron, or the
/// action of a message's button. The routes that create a message in `ROUTES` are also included.
const SCHEDULING_ROUTES: &[&str] = &["/v1/agents.", "agents.triggers", "chat.postMessage"];

pub(super) fn is_always_forbidden_route(decoded_path: &str) -> bool {
    path_contains_route_name(decoded_path, CLOSED_ROUTES)
}

/// Returns the route to check under `--hub-access all`. The checks protect chat approvals: a room
/// can neither change the daemon's posts nor schedule a decision.
pub(super) fn find_approval_protecting_route_rule(decoded_path: &str) -> Option<HubRouteRule> {
    let has_effect = |effect| {
        ROUTES.iter().any(|(route, paths)| {
            route.effect == effect && path_contains_route_name(decoded_path, paths)
        })
    };
    if has_effect(HubRouteObjectEffect::Changes(Message)) {
        return Some(HubRouteRule::new(HubRouteObjectEffect::Changes(Message)));
    }
    let can_schedule_text = has_effect(HubRouteObjectEffect::Creates(Message))
        || path_contains_route_name(decoded_path, SCHEDULING_ROUTES);
    can_schedule_text.then_some(HubRouteRule::new(HubRouteObjectEffect::None))
}

/// Whether `decoded_path` contains one of `names`, ignoring case. A dot in a name matches any one
/// character, because a router may interpret a route as a regular expression.
fn path_contains_route_name(decoded_path: &str, names: &[&str]) -> bool {
    let mut characters: Vec<char> = decoded_path
        .to_uppercase()
        .chars()
        .filter(|character| !character.is_control())
        .collect();
    characters.dedup_by(|next, last| (*next, *last) == ('/', '/'));
    names.iter().any(|name| {
        characters.windows(name.len()).any(|window| {
            window
                .iter()
                .zip(name.chars())
                .all(|(&character, expected)| {
                    character == expected.to_ascii_uppercase() || expected == '.'
                })
        })
    })
}

/// Returns the route of `target`, or the reason why `room` may not call the route.
pub(super) fn find_room_scoped_route(
    target: &UpstreamRequestUrl,
    room: &RoomId,
) -> Result<HubRouteRule, &'static str> {
    let unknown_route_error = "this route names another room, or is not known to be room-scoped";
    let segments: Vec<_> = target
        .path
        .strip_prefix("/api/v1/")
        .ok_or(unknown_route_error)?
        .split('/')
        .collect();
    let adds_segments =
        target.decoded_path.matches('/').count() != target.path.matches('/').count();
    if adds_segments
        || target
            .decoded_path
            .contains(|character: char| character.is_control() || "\\;?#".contains(character))
    {
        return Err("the path is ambiguous: the hub could parse it differently");
    }
    let is_match = |route: &&str| {
        let mut segments = segments.iter();
        for expected in route.split('/') {
            match expected {
                "**" => return true,
                "{room}" if segments.next() == Some(&room.as_str()) => {}
                _ if expected != "{room}" && segments.next() == Some(&expected) => {}
                _ => return false,
            }
        }
        segments.next().is_none()
    };
    let entry = ROUTES
        .iter()
        .find(|(_, routes)| routes.iter().any(is_match));
    entry.map(|(route, _)| *route).ok_or(unknown_route_error)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn resolve_hub_request_url(path: &str) -> Option<UpstreamRequestUrl> {
        UpstreamRequestUrl::resolve_under_base_url(
            &"https://hub.example/chat/".parse().unwrap(),
            path,
        )
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn closed_route_in_any_encoding_is_detected(
            prefix in "(/|//|/\\./|/x/\\.\\./|/x/%2e%2E/|/x%2f\\.\\.%2f|\\\\){1,3}",
            route in concat!(
               "agents\\.harness\\.relay|bot\\.tokens\\.list|bot/setWebhook|",
               "internal/rooms/a/session-token",
            ),
            encodings in prop::collection::vec(0_u8..5, 40),
        ) {
            let encode_character = |(character, encoding): (char, u8)| match encoding {
                0 => character.to_ascii_uppercase().to_string(),
                1 => format!("%{:02X}", character as u8),
                2 => format!("%25{:02x}", character as u8),
                _ => character.to_string(),
            };
            let route: String =
               route.chars().zip(encodings).map(encode_character).collect();
            let target = resolve_hub_request_url(&format!("/api/v1{prefix}{route}"));
            let target = crate::testing::require_accepted(target)?;
            prop_assert!(is_always_forbidden_route(&target.decoded_path));
        }

        #[test]
        fn fuzz_hub_routes(
           rest in "(mine|other)(/|/|\\.\\.|%2f|%2e|;|\\\\|mine|other|files|/files/|/info){0,7}",
        ) {
            let target = resolve_hub_request_url(&format!("/api/v1/internal/rooms/{rest}"));
            let target = crate::testing::require_accepted(target)?;
            prop_assume!(find_room_scoped_route(&target, &"mine".parse().unwrap()).is_ok());
            prop_assert!(target.decoded_path.starts_with("/api/v1/internal/rooms/mine/"));
            prop_assert!(!target.decoded_path.split('/').any(|segment| segment == ".."));
        }
    }
}
