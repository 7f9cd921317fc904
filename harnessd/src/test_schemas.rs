//! Generates the JSON Schemas in `schemas/`, and tests that the committed files are current.
//!
//! A schema is derived from the type's `Deserialize` implementation, so that the two cannot
//! disagree: [`TypeProbe`] finds the type at a key, and offers sample values to that type.

use std::{fs, marker::PhantomData, path::PathBuf};

use harness_proto::settings::SETTINGS;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess,
    Visitor,
};
use serde_json::{Map, Value, json};

use crate::{settings::DaemonSettings, tasks::TaskDefinition};

/// The element of a key path that stands for any item of a list, or any key of a map.
const ANY_KEY: &str = "any";

/// Why a probe stopped. A probe never builds a value.
#[derive(Debug, thiserror::Error)]
#[error("{self:?}")]
enum ProbeOutcome {
    Struct(&'static [&'static str]),
    Enum(&'static [&'static str]),
    /// The name of a JSON Schema type.
    Type(&'static str),
    /// The type accepts several kinds of value.
    Untyped,
    SampleAccepted,
    SampleRejected(String),
}

impl de::Error for ProbeOutcome {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::SampleRejected(message.to_string())
    }
}

/// A deserializer that descends along `path`. At the end, offers `sample` if given, and otherwise
/// reports the requested type.
#[derive(Clone, Copy)]
struct TypeProbe<'a> {
    path: &'a [&'a str],
    sample: Option<&'a Value>,
}

impl TypeProbe<'_> {
    fn run_seed<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, ProbeOutcome> {
        match (self.path, self.sample) {
            ([], Some(sample)) => Err(match seed.deserialize(sample.clone()) {
                Ok(_) => ProbeOutcome::SampleAccepted,
                Err(error) => ProbeOutcome::SampleRejected(error.to_string()),
            }),
            _ => seed.deserialize(self),
        }
    }

    fn descend(self) -> Self {
        Self {
            path: &self.path[1..],
            ..self
        }
    }
}

macro_rules! report_type {
    ($name:literal: $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, ProbeOutcome> {
            Err(ProbeOutcome::Type($name))
        }
    )*};
}

impl<'de> Deserializer<'de> for TypeProbe<'_> {
    type Error = ProbeOutcome;

    report_type!("boolean": deserialize_bool);
    report_type!("string": deserialize_str deserialize_string);
    report_type!("integer": deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    report_type!("integer": deserialize_i64);
    serde::forward_to_deserialize_any! {
        i8 i16 i32 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier
        ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, ProbeOutcome> {
        Err(ProbeOutcome::Untyped)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ProbeOutcome> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, ProbeOutcome> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ProbeOutcome> {
        match self.path {
            [] => Err(ProbeOutcome::Type("array")),
            _ => visitor.visit_seq(self),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ProbeOutcome> {
        match self.path {
            [] => Err(ProbeOutcome::Type("object")),
            _ => visitor.visit_map(self),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ProbeOutcome> {
        match self.path {
            [] => Err(ProbeOutcome::Struct(fields)),
            _ => visitor.visit_map(self),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, ProbeOutcome> {
        Err(ProbeOutcome::Enum(variants))
    }
}

impl<'de> SeqAccess<'de> for TypeProbe<'_> {
    type Error = ProbeOutcome;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ProbeOutcome> {
        self.descend().run_seed(seed).map(Some)
    }
}

impl<'de> MapAccess<'de> for TypeProbe<'_> {
    type Error = ProbeOutcome;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ProbeOutcome> {
        seed.deserialize(self.path[0].into_deserializer()).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, ProbeOutcome> {
        self.descend().run_seed(seed)
    }
}

fn probe_type<T: DeserializeOwned>(path: &[&str], sample: Option<&Value>) -> ProbeOutcome {
    let result = TypeProbe { path, sample }.run_seed(PhantomData::<T>);
    result.err().unwrap()
}

/// Returns the schema of the value at `path` in `T`, and a value that the type may accept.
fn build_schema<T: DeserializeOwned>(path: &[&str]) -> (Value, Value) {
    let is_accepted = |sample: &Value| {
        matches!(
            probe_type::<T>(path, Some(sample)),
            ProbeOutcome::SampleAccepted
        )
    };
    let build_item_schema = || build_schema::<T>(&[path, &[ANY_KEY]].concat()).0;
    let schema = match probe_type::<T>(path, None) {
        ProbeOutcome::Struct(fields) => return build_struct_schema::<T>(path, fields),
        ProbeOutcome::Enum(variants) => return (json!({"enum": variants}), json!(variants[0])),
        ProbeOutcome::Type("integer") => {
            // The largest integer that every JSON parser represents exactly.
            let limit = 1_u64 << 53;
            let (mut accepted, mut rejected) = (1, limit + 1);
            while rejected - accepted > 1 {
                let middle = u64::midpoint(accepted, rejected);
                *(if is_accepted(&json!(middle)) {
                    &mut accepted
                } else {
                    &mut rejected
                }) = middle;
            }
            let mut schema =
                json!({"type": "integer", "minimum": u8::from(!is_accepted(&json!(0)))});
            if accepted < limit {
                schema["maximum"] = accepted.into();
            }
            schema
        }
        ProbeOutcome::Type("array") if !is_accepted(&json!([])) => {
            json!({"type": "array", "items": build_item_schema(), "minItems": 1})
        }
        ProbeOutcome::Type("array") => json!({"type": "array", "items": build_item_schema()}),
        ProbeOutcome::Type("object") => {
            json!({"type": "object", "additionalProperties": build_item_schema()})
        }
        ProbeOutcome::Type(name) => json!({"type": name}),
        ProbeOutcome::Untyped => build_untyped_schema(path),
        outcome => panic!("cannot probe {path:?}: {outcome}"),
    };
    let samples = [
        json!(1),
        json!("a"),
        json!("/a"),
        json!("https://a.example"),
        json!(["a"]),
    ];
    (
        schema,
        samples.into_iter().find(is_accepted).unwrap_or_default(),
    )
}

fn build_struct_schema<T: DeserializeOwned>(path: &[&str], fields: &[&str]) -> (Value, Value) {
    let get_rejection = |sample: &Value| match probe_type::<T>(path, Some(sample)) {
        ProbeOutcome::SampleRejected(message) => message,
        _ => String::new(),
    };
    let (mut properties, mut field_samples) = (Map::new(), Map::new());
    for &field in fields {
        let (mut schema, sample) = build_schema::<T>(&[path, &[field]].concat());
        let is_agent_or_room = matches!(path, ["agents", _] | ["agents", _, "rooms", _]);
        let setting = SETTINGS.iter().find(|setting| setting.key() == field);
        if let Some(setting) = setting.filter(|_| is_agent_or_room) {
            schema["description"] = setting.help.replace("; repeatable", "").into();
        }
        properties.insert(field.into(), schema);
        field_samples.insert(field.into(), sample);
    }
    let (mut sample, mut required) = (json!({}), Vec::new());
    while let Some(field) = fields
        .iter()
        .find(|field| get_rejection(&sample) == format!("missing field `{field}`"))
    {
        sample[field] = field_samples[*field].clone();
        assert!(
            !sample[field].is_null(),
            "no sample for {field} in {path:?}"
        );
        required.push(field);
    }
    let allows_other_keys = !get_rejection(&json!({"?": 1})).starts_with("unknown field");
    let mut schema = json!({
        "type": "object", "properties": properties, "additionalProperties": allows_other_keys,
    });
    if !required.is_empty() {
        schema["required"] = json!(required);
    }
    (schema, sample)
}

/// The types that inspect the value, and so declare no type to a deserializer.
fn build_untyped_schema(path: &[&str]) -> Value {
    match path {
        ["actions", ANY_KEY] => {
            let command = json!({"type": "array", "items": {"type": "string"}, "minItems": 1});
            let code = json!({"type": "integer", "minimum": 0, "maximum": 255});
            json!({"anyOf": [command, {
                "type": "object", "required": ["command"], "additionalProperties": false,
                "properties": {"command": command, "exit-codes": {"type": "array", "items": code}},
            }]})
        }
        ["proof", "wait" | "stable-for"] => {
            json!({"type": ["number", "string"], "minimum": 0, "maximum": 86_400})
        }
        _ => panic!("add a schema for {path:?}"),
    }
}

fn get_repository_path(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("CARGO_MANIFEST_DIR").unwrap())
        .join("..")
        .join(path)
}

/// Asserts that the committed schema `name` is current, and that the schema and `T` both accept
/// each of `valid_documents` and both reject each of `invalid_documents`.
fn check_schema<T: DeserializeOwned>(
    name: &str,
    valid_documents: &[String],
    invalid_documents: &[String],
) {
    let mut schema = build_schema::<T>(&[]).0;
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = format!("harnessd {name} file").into();
    let file = get_repository_path(&format!("schemas/{name}.schema.json"));
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        fs::write(&file, format!("{schema:#}\n")).unwrap();
    }
    let committed: Value = serde_json::from_str(&fs::read_to_string(&file).unwrap()).unwrap();
    assert!(
        committed == schema,
        "{name}: rerun with INSTA_UPDATE=always"
    );
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:schema", committed).unwrap();
    let index = compiler.compile("urn:schema", &mut schemas).unwrap();
    for (documents, expected) in [(valid_documents, true), (invalid_documents, false)] {
        for document in documents {
            let value: Value = toml::from_str(document).unwrap();
            let results = [
                schemas.validate(&value, index).is_ok(),
                toml::from_str::<T>(document).is_ok(),
            ];
            assert_eq!(results, [expected; 2], "{document}");
        }
    }
}

#[test]
fn settings_schema_is_current_and_accepts_the_manual_examples() {
    let page = fs::read_to_string(get_repository_path("docs/settings.md")).unwrap();
    let blocks = page.split("```toml\n").skip(1);
    let examples: Vec<_> = blocks
        .map(|block| block.split("```").next().unwrap().to_owned())
        .collect();
    assert!(!examples.is_empty());
    let invalid_documents = [
        "version = 2",
        "agents.a.permisions = 'safe'",
        "agents.a.permissions = 'all'",
        "agents.a.max-rooms = 0",
        "agents.a.rooms.r.max-rooms = 1",
        "harness.kind = 'claude'",
    ];
    check_schema::<DaemonSettings>("settings", &examples, &invalid_documents.map(Into::into));
}

#[test]
fn task_schema_is_current_and_accepts_the_examples() {
    let mut examples: Vec<_> = fs::read_dir(get_repository_path("examples"))
        .unwrap()
        .map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap())
        .collect();
    assert!(!examples.is_empty());
    let extend = |line: &str| format!("version = 1\nname = 'a'\ngoal = 'b'\n{line}");
    examples.push(extend(
        "actions = [{command = ['a'], exit-codes = [1]}]\nproof = {command = ['a'], wait = '2m'}",
    ));
    let invalid_documents = [
        "",
        "proof.command = []",
        "proof = {command = ['a'], exit-code = 256}",
        "proof.command = ['a']\nactions = [{exit-codes = [1]}]",
    ];
    check_schema::<TaskDefinition>("task", &examples, &invalid_documents.map(extend));
}
