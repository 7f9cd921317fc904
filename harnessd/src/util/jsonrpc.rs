//! The JSON-RPC 2.0 envelope, which the hub and ACP both use.

use std::borrow::Cow;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error as _},
};
use serde_json::{Value, value::RawValue};

pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INVALID_PARAMS: i64 = -32602;
/// Replaces a value that exceeds the limit of [`deserialize_bounded`].
pub const TOO_LARGE_PLACEHOLDER: &str = "[too large to read]";
/// The memory limit for one parsed value, excluding string contents.
const MAX_TREE_BYTES: usize = 4 << 20;

/// A request id, stored as raw JSON so that a response echoes the id verbatim.
pub type JsonRpcId = Box<RawValue>;

#[derive(Debug, Deserialize, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct JsonRpcError {
    pub code: i64,
    #[serde(default)]
    pub message: String,
    #[serde(
        default,
        skip_serializing_if = "Value::is_null",
        deserialize_with = "deserialize_bounded"
    )]
    pub data: Value,
}

impl JsonRpcError {
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            data: Value::Null,
        }
    }
}

pub enum JsonRpcMessage<'a> {
    Request {
        id: JsonRpcId,
        method: Cow<'a, str>,
        params: &'a RawValue,
    },
    Notification {
        method: Cow<'a, str>,
        params: &'a RawValue,
    },
    Response {
        id: &'a RawValue,
        result: Result<&'a RawValue, JsonRpcError>,
    },
}

impl<'a> JsonRpcMessage<'a> {
    /// Returns `None` if `text` is not a single JSON-RPC object.
    pub fn parse(text: &'a str) -> Option<Self> {
        #[derive(Deserialize)]
        struct IncomingJsonRpcFields<'a> {
            #[serde(borrow)]
            id: Option<&'a RawValue>,
            method: Option<Cow<'a, str>>,
            params: Option<&'a RawValue>,
            result: Option<&'a RawValue>,
            error: Option<JsonRpcError>,
        }
        if !text.trim_start().starts_with('{') {
            return None;
        }
        let fields: IncomingJsonRpcFields = serde_json::from_str(text).ok()?;
        let params = fields.params.unwrap_or(RawValue::NULL);
        match (fields.id, fields.method) {
            (Some(id), Some(method)) => Some(Self::Request {
                id: id.to_owned(),
                method,
                params,
            }),
            (None, Some(method)) => Some(Self::Notification { method, params }),
            (Some(id), None) => Some(Self::Response {
                id,
                result: fields
                    .error
                    .map_or(Ok(fields.result.unwrap_or(RawValue::NULL)), Err),
            }),
            (None, None) => None,
        }
    }
}

/// Decodes params or a result. A lone surrogate, which JavaScript produces when truncating a
/// string, becomes U+FFFD.
pub fn decode_jsonrpc_payload<T: DeserializeOwned>(raw: &RawValue) -> serde_json::Result<T> {
    serde_json::from_str(raw.get())
        .or_else(|_| serde_json::from_str(&replace_lone_surrogates(raw.get())))
}

/// Arbitrary JSON from a peer, parsed by [`deserialize_bounded`].
#[derive(Debug, Default, Deserialize)]
pub struct SizeLimitedJson(#[serde(deserialize_with = "deserialize_bounded")] pub Value);

/// Deserializes arbitrary JSON, or returns [`TOO_LARGE_PLACEHOLDER`] above `MAX_TREE_BYTES`.
///
/// Parsed, `[{"":0},…]` uses a hundred times the memory of the text, so the size is estimated
/// before parsing.
pub fn deserialize_bounded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    let raw = <&RawValue>::deserialize(deserializer)?;
    if estimate_parsed_json_memory(raw.get()) > MAX_TREE_BYTES {
        return Ok(TOO_LARGE_PLACEHOLDER.into());
    }
    serde_json::from_str(raw.get()).map_err(D::Error::custom)
}

/// Estimates the memory that the objects, arrays and items of valid `json` use as a [`Value`].
fn estimate_parsed_json_memory(json: &str) -> usize {
    let mut bytes = json.bytes();
    let mut in_string = false;
    let mut total = 0;
    while let Some(byte) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => drop(bytes.next()),
            (false, b'{') => total += 640,
            (false, b'[') => total += 128,
            (false, b',') => total += 64,
            _ => {}
        }
    }
    total
}

fn replace_lone_surrogates(mut json: &str) -> String {
    let parse_code_unit =
        |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut output = String::with_capacity(json.len());
    while let Some(index) = json.find('\\') {
        let (before, escape) = json.split_at(index);
        output.push_str(before);
        let (length, replacement) = match (
            parse_code_unit(escape),
            escape.get(6..).and_then(parse_code_unit),
        ) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, None),
            (Some(0xd800..=0xdfff), _) => (6, Some("\\ufffd")),
            _ => (escape.ceil_char_boundary(2), None),
        };
        output.push_str(replacement.unwrap_or(&escape[..length]));
        json = &escape[length..];
    }
    output + json
}

pub fn encode_jsonrpc_request(id: impl Serialize, method: &str, params: impl Serialize) -> String {
    encode_jsonrpc_message(Some(id), Some(method), JsonRpcMessageBody::Params(params))
}

pub fn encode_jsonrpc_notification(method: &str, params: impl Serialize) -> String {
    encode_jsonrpc_message(None::<()>, Some(method), JsonRpcMessageBody::Params(params))
}

pub fn encode_jsonrpc_response(
    id: &JsonRpcId,
    result: Result<impl Serialize, JsonRpcError>,
) -> String {
    encode_jsonrpc_message(
        Some(id),
        None,
        result.map_or_else(JsonRpcMessageBody::Error, JsonRpcMessageBody::Result),
    )
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum JsonRpcMessageBody<T> {
    Params(T),
    Result(T),
    Error(JsonRpcError),
}

fn encode_jsonrpc_message(
    id: Option<impl Serialize>,
    method: Option<&str>,
    body: JsonRpcMessageBody<impl Serialize>,
) -> String {
    #[derive(Serialize)]
    struct OutgoingJsonRpcFields<'a, I, T> {
        jsonrpc: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<I>,
        #[serde(skip_serializing_if = "Option::is_none")]
        method: Option<&'a str>,
        #[serde(flatten)]
        body: JsonRpcMessageBody<T>,
    }
    serde_json::to_string(&OutgoingJsonRpcFields {
        jsonrpc: "2.0",
        id,
        method,
        body,
    })
    .expect("frames have only string keys")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn jsonrpc_id_is_echoed_verbatim() {
        let Some(JsonRpcMessage::Request { id, .. }) =
            JsonRpcMessage::parse(r#"{"id":1.50,"method":"m"}"#)
        else {
            panic!()
        };
        assert_eq!(
            encode_jsonrpc_response(&id, Ok(true)),
            r#"{"jsonrpc":"2.0","id":1.50,"result":true}"#
        );
    }

    #[test]
    fn jsonrpc_value_limit_counts_structure_not_strings() {
        let read = |json: String| serde_json::from_str::<SizeLimitedJson>(&json).unwrap().0;
        assert_eq!(
            read(format!("[{}0]", r#"{"":0},"#.repeat(10_000))),
            TOO_LARGE_PLACEHOLDER
        );
        assert!(read(format!(r#"["\"{}"]"#, "{[,".repeat(100_000))).is_array());
    }

    #[test]
    fn jsonrpc_invalid_frame_is_rejected() {
        for invalid_text in [
            "",
            "no",
            "[1,\"m\",null,null,null]",
            "{}",
            r#"{"method":7}"#,
        ] {
            assert!(
                JsonRpcMessage::parse(invalid_text).is_none(),
                "{invalid_text}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn jsonrpc_any_utf16_string_decodes(
            units in prop::collection::vec(prop_oneof![0xd7fe_u16..0xe001, 0x5b_u16..0x76], 0..8),
        ) {
            let escaped: String = units.iter().map(|unit| format!("\\u{unit:04x}")).collect();
            let raw = RawValue::from_string(format!("\"\\\\ud800{escaped}\"")).unwrap();
            let expected = format!("\\ud800{}", String::from_utf16_lossy(&units));
            prop_assert_eq!(decode_jsonrpc_payload::<String>(&raw).unwrap(), expected);
        }
    }
}
