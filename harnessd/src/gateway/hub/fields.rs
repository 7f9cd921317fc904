//! Checks that each field of a call which can name a room names the caller's own, and finds the
//! object ids and chat decisions in the call. No I/O. The cost is linear in the call's size.

use std::fmt;

use harness_proto::text;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::routes::{HubRouteRule, RequestFieldLocation};
use crate::domain::{chat_command::ChatCommand, ids::RoomId};

/// The limit for a JSON body, a form, or the sum of an upload's text fields.
pub(super) const MAX_TEXT_BYTES: usize = 16 << 20;
pub(super) const AMBIGUOUS_BODY_ERROR: &str =
    "the body is ambiguous: the hub could parse it differently";

/// Whether a content type with this parameter is in UTF-8.
pub(super) fn is_utf8_charset_parameter(parameter: &str) -> bool {
    ["", "charset=utf-8"].contains(&parameter.trim().to_lowercase().replace('"', "").as_str())
}

/// The keys that the hub reads as a room, in lowercase and without `_` and `-`.
const ROOM_KEYS: [&str; 4] = ["rid", "prid", "room", "channel"];
/// The suffixes of other room keys, such as `targetRoomId`.
const ROOM_KEY_SUFFIXES: [&str; 6] = [
    "roomid",
    "roomids",
    "roomname",
    "channelid",
    "channelids",
    "channelname",
];
/// The hub's parser drops fields after the first 1,000, so a later room field would be ignored.
const MAX_FORM_FIELDS: usize = 500;
const MAX_KEY_BYTES: usize = 1024;

const MAX_OBJECT_IDS: usize = 32;

/// The kind of entity that a key's value addresses.
#[derive(Clone, Copy, PartialEq)]
enum HubRequestFieldRole {
    Text,
    Room,
    ObjectId,
}

#[derive(Default)]
pub(super) struct HubFieldCheckResult {
    pub object_ids: Vec<String>,
    /// Whether a value contains a chat command that uses an owner's privilege.
    pub has_owner_command: bool,
}

pub(super) struct HubRequestFieldChecker {
    /// `None` if the call may name any room.
    room: Option<RoomId>,
    route: HubRouteRule,
    has_room_field: bool,
    form_field_count: usize,
    check_result: HubFieldCheckResult,
}

impl HubRequestFieldChecker {
    pub fn new(room: Option<RoomId>, route: HubRouteRule) -> Self {
        Self {
            room,
            route,
            has_room_field: false,
            form_field_count: 0,
            check_result: HubFieldCheckResult::default(),
        }
    }

    /// Adds the fields of a query string or a URL-encoded form.
    pub fn check_urlencoded_fields(
        &mut self,
        location: RequestFieldLocation,
        form: &[u8],
    ) -> Result<(), String> {
        if memchr::memchr2_iter(b'&', b';', form)
            .nth(MAX_FORM_FIELDS)
            .is_some()
        {
            return Err(format!("the call has over {MAX_FORM_FIELDS} fields"));
        }
        // Some parsers also split at semicolons. Such a field is checked, but does not count as the
        // route's room field.
        for (key, value) in form
            .split(|&byte| byte == b';')
            .skip(1)
            .flat_map(|rest| url::form_urlencoded::parse(rest).next())
        {
            self.check_field_value(self.classify_field_key(&key), None, &key, &value)?;
        }
        url::form_urlencoded::parse(form)
            .try_for_each(|(key, value)| self.check_form_field(location, &key, &value))
    }

    /// Adds one field of a query or a form. `key` may contain brackets, and `value` may be JSON.
    pub fn check_form_field(
        &mut self,
        location: RequestFieldLocation,
        key: &str,
        value: &str,
    ) -> Result<(), String> {
        self.form_field_count += 1;
        if self.form_field_count > MAX_FORM_FIELDS {
            return Err(format!("the call has over {MAX_FORM_FIELDS} fields"));
        }
        // These fields could override the method, inject a database query, or be decoded twice.
        if key == "_method"
            || key == "query" && value.contains('$')
            || key.contains('%')
            || key.len() > MAX_KEY_BYTES
        {
            return Err("a field is ambiguous: the hub could parse it differently".into());
        }
        self.check_field_value(self.classify_field_key(key), Some(location), key, value)?;
        let is_json = value.trim_start().starts_with(['{', '['])
            && serde_json::from_str::<&serde_json::value::RawValue>(value).is_ok();
        if is_json {
            self.check_json_fields_recursively(value, Some(key))
        } else {
            Ok(())
        }
    }

    pub fn check_json_body_fields(&mut self, json: &str) -> Result<(), String> {
        self.check_json_fields_recursively(json, None)
    }

    /// Fails if the route's room field was not among the fields.
    pub fn finish_field_checks(self) -> Result<HubFieldCheckResult, String> {
        match self.route.room_field.zip(self.room) {
            Some(((location, key), room)) if !self.has_room_field => {
                let location = match location {
                    RequestFieldLocation::Query => "query",
                    RequestFieldLocation::Body => "body",
                };
                Err(format!("`{key}` in the {location} must be {room}"))
            }
            _ => Ok(self.check_result),
        }
    }

    fn classify_field_key(&self, key: &str) -> HubRequestFieldRole {
        let id_keys = self.route.effect.get_object_id_field_names();
        let classify_segment = |segment: &str| {
            let segment = segment.trim();
            if self.room.is_some() && is_room_field_name(segment) {
                Some(HubRequestFieldRole::Room)
            } else {
                let is_id = id_keys.iter().any(|key| key.eq_ignore_ascii_case(segment));
                is_id.then_some(HubRequestFieldRole::ObjectId)
            }
        };
        key.split(['[', ']', '.'])
            .find_map(classify_segment)
            .unwrap_or(HubRequestFieldRole::Text)
    }

    /// `location` is `None` for a field that the hub may not see.
    fn check_field_value(
        &mut self,
        role: HubRequestFieldRole,
        location: Option<RequestFieldLocation>,
        key: &str,
        value: &str,
    ) -> Result<(), String> {
        // As in `roomId[$ne]`. Only the end is searched, because a JSON path can be long.
        let has_operator = || text::truncate_to_last_bytes(key, MAX_KEY_BYTES).contains('$');
        match (role, &self.room) {
            (HubRequestFieldRole::Room, Some(room)) if value != room.as_str() || has_operator() => {
                return Err(format!("`{}` is not {room}", text::truncate_chars(key, 40)));
            }
            (HubRequestFieldRole::Room, _) => {
                self.has_room_field |=
                    location.is_some_and(|location| self.route.room_field == Some((location, key)));
            }
            (HubRequestFieldRole::ObjectId, _) => {
                let ids = &mut self.check_result.object_ids;
                if has_operator() || value.len() > MAX_KEY_BYTES || ids.len() == MAX_OBJECT_IDS {
                    return Err(format!(
                        "`{}` is not a single id",
                        text::truncate_chars(key, 40)
                    ));
                }
                ids.push(value.into());
            }
            (HubRequestFieldRole::Text, _) => {
                self.check_result.has_owner_command |= ChatCommand::contains_owner_command(value)
            }
        }
        Ok(())
    }

    /// Visits every key, repeated ones too, and builds no tree. `field` is the form field that
    /// holds the JSON.
    fn check_json_fields_recursively(
        &mut self,
        json: &str,
        field: Option<&str>,
    ) -> Result<(), String> {
        let mut parser = serde_json::Deserializer::from_str(json);
        let mut path = field.map(|field| format!("{field}=")).unwrap_or_default();
        let result = JsonFieldVisitor {
            fields: self,
            path: &mut path,
            role: HubRequestFieldRole::Text,
            is_opaque: false,
        }
        .deserialize(&mut parser);
        result.and_then(|()| parser.end()).map_err(|error| {
            if error.is_data() {
                error.to_string()
            } else {
                format!("the JSON is invalid: {error}")
            }
        })
    }
}

/// Does not allocate, and stops at the first differing byte.
fn is_room_field_name(key: &str) -> bool {
    let reverse_bytes = || {
        let bytes = key.bytes().rev().filter(|byte| !b"_-".contains(byte));
        bytes.map(|byte| byte.to_ascii_lowercase())
    };
    ROOM_KEYS
        .iter()
        .any(|name| reverse_bytes().eq(name.bytes().rev()))
        || ROOM_KEY_SUFFIXES
            .iter()
            .any(|suffix| reverse_bytes().take(suffix.len()).eq(suffix.bytes().rev()))
}

struct JsonFieldVisitor<'a> {
    fields: &'a mut HubRequestFieldChecker,
    /// The keys from the root to the current value, joined by dots.
    path: &'a mut String,
    role: HubRequestFieldRole,
    /// Whether the value lies under the route's `opaque_key`, where no key has a role.
    is_opaque: bool,
}

impl JsonFieldVisitor<'_> {
    /// Called for a non-string value. Fails if a room or an object id is expected.
    fn reject_non_string_id<E: Error>(&self) -> Result<(), E> {
        match self.role {
            HubRequestFieldRole::Text => Ok(()),
            _ => Err(E::custom(format_args!(
                "`{}` is not a string",
                text::truncate_chars(self.path, 40)
            ))),
        }
    }
}

impl<'de> DeserializeSeed<'de> for JsonFieldVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonFieldVisitor<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.fields
            .check_field_value(
                self.role,
                Some(RequestFieldLocation::Body),
                self.path,
                value,
            )
            .map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        // A list is valid for rooms, as in `roomIds`.
        if self.role != HubRequestFieldRole::Room {
            self.reject_non_string_id()?;
        }
        let Self {
            fields,
            path,
            role,
            is_opaque,
        } = self;
        path.push_str("[]");
        while items
            .next_element_seed(JsonFieldVisitor {
                fields,
                path,
                role,
                is_opaque,
            })?
            .is_some()
        {}
        path.truncate(path.len() - 2);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.reject_non_string_id()?;
        let Self {
            fields,
            path,
            is_opaque,
            ..
        } = self;
        let length = path.len();
        while let Some(key) = entries.next_key::<String>()? {
            let is_opaque =
                is_opaque || length == 0 && fields.route.opaque_key == Some(key.as_str());
            let role = if is_opaque {
                HubRequestFieldRole::Text
            } else {
                fields.classify_field_key(&key)
            };
            // A key with a dot must not look like two levels, nor an empty key like zero levels.
            path.extend([
                if length == 0 && !key.is_empty() {
                    ""
                } else {
                    "."
                },
                &text::truncate_chars(&key, 100).replace('.', " "),
            ]);
            entries.next_value_seed(JsonFieldVisitor {
                fields,
                path,
                role,
                is_opaque,
            })?;
            path.truncate(length);
        }
        Ok(())
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.reject_non_string_id()
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        self.reject_non_string_id()
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        self.reject_non_string_id()
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<(), E> {
        self.reject_non_string_id()
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<(), E> {
        self.reject_non_string_id()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    use crate::{domain::hub_object::HubObjectKind, gateway::hub::routes::HubRouteObjectEffect};

    fn check_query_and_json_fields(
        query: &str,
        json: &str,
        route: HubRouteRule,
    ) -> Result<HubFieldCheckResult, String> {
        let mut fields = HubRequestFieldChecker::new("mine".parse().ok(), route);
        fields.check_urlencoded_fields(RequestFieldLocation::Query, query.as_bytes())?;
        fields.check_json_body_fields(json)?;
        fields.finish_field_checks()
    }

    fn passes_room_field_check(
        query: &str,
        json: &str,
        (location, key): (RequestFieldLocation, &'static str),
    ) -> bool {
        check_query_and_json_fields(
            query,
            json,
            HubRouteRule::new(HubRouteObjectEffect::None).with_room_field(location, key),
        )
        .is_ok()
    }

    #[test]
    fn object_ids_in_any_position_are_found() {
        let route = HubRouteRule::new(HubRouteObjectEffect::Changes(HubObjectKind::Message));
        let json = r#"{"messageId":"c","message\u0049d":"d","nested":{"msgId":"e"}}"#;
        let findings = check_query_and_json_fields("x=1;messageId=a&MSGID=b", json, route).unwrap();
        assert_eq!(findings.object_ids, ["a", "b", "c", "d", "e"]);
        for (query, json) in [
            ("messageId[$ne]=a", "{}"),
            ("", r#"{"messageId":{"$ne":"a"}}"#),
            ("", r#"{"messageId":["a"]}"#),
            ("", r#"{"messageId":null}"#),
        ] {
            assert!(
                check_query_and_json_fields(query, json, route).is_err(),
                "{query} {json}"
            );
        }
    }

    #[test]
    fn form_with_too_many_separators_is_refused() {
        let route = HubRouteRule::new(HubRouteObjectEffect::None);
        for field in ["a;", "a&"] {
            assert!(
                check_query_and_json_fields(&field.repeat(MAX_FORM_FIELDS), "{}", route).is_ok()
            );
            assert!(
                check_query_and_json_fields(&field.repeat(MAX_FORM_FIELDS + 1), "{}", route)
                    .is_err()
            );
        }
    }

    #[test]
    fn query_naming_another_room_is_rejected() {
        let room_field = (RequestFieldLocation::Query, "roomId");
        assert!(passes_room_field_check(
            "roomId=mine&count=5&sort={\"ts\":-1}",
            "{}",
            room_field
        ));
        for query in [
            "",
            "roomId=other",
            "a=1;roomId=mine",
            "roomId=mine&roomId=other",
            "roomId=mine&room%49d=other",
            "roomId=mine&roomName=general",
            "roomId[$ne]=mine",
            "roomId=mine&a=1;roomId=other",
            "roomId=mine&query={\"rid\":\"other\"}",
            "roomId=mine&_method=DELETE",
        ] {
            assert!(!passes_room_field_check(query, "{}", room_field), "{query}");
        }
    }

    #[test]
    fn json_naming_another_room_is_rejected() {
        let room_field = (RequestFieldLocation::Body, "message.rid");
        assert!(passes_room_field_check(
            "",
            r#"{"message":{"rid":"mine","msg":"{\"rid\":\"other\"}"}}"#,
            room_field
        ));
        for json in [
            r#"{"message.rid":"mine"}"#,
            r#"{"":{"message":{"rid":"mine"}}}"#,
            r#"{"message":{"rid":"other","rid":"mine"}}"#,
            r#"{"message":{"rid":"mine","\u0072id":"other"}}"#,
            r#"{"message":{"rid":{"$ne":"mine"}}}"#,
            r#"{"message":{"rid":["mine"]}}"#,
            r#"{"message":{"rid":"mine"},"arguments":[{"targetRoomId":"other"}]}"#,
            r#"{"message":{"rid":"mine"}} {}"#,
        ] {
            assert!(!passes_room_field_check("", json, room_field), "{json}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_hub_bodies(
           bytes in crate::testing::mutate_bytes(
               br#"{"a":[1,{"b":null}],"roomId":"mine","t":"x"}"#.into(),
           ),
        ) {
            let json = String::from_utf8_lossy(&bytes);
            prop_assume!(passes_room_field_check("", &json, (RequestFieldLocation::Body, "roomId")));
            let parsed = serde_json::from_str::<serde_json::Value>(&json).unwrap();
            prop_assert_eq!(&parsed["roomId"], "mine");
        }
    }
}
