//! An allow-list for JSON, and the check of a document against one. No I/O.
//!
//! The check reads only the values that an [`AllowListSchema`] describes, and builds no tree.

use std::{cell::RefCell, collections::BTreeMap, fmt, ops::Range};

use harness_proto::text;
use serde::{
    Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;
use url::Url;

/// Limits for the objects that a schema describes. Opaque values are not limited.
const MAX_DEPTH: usize = 12;
const MAX_FIELD_COUNT: usize = 128;
/// The maximum length of a field name or tag that an error message quotes.
const MAX_QUOTED_CHARACTERS: usize = 60;
/// Values that neither enable a feature nor name an object. An empty object can enable a tool.
const EMPTY_VALUES: [&str; 4] = ["null", "false", "\"\"", "[]"];

/// The permissions of one sandbox's model requests.
#[derive(Clone, Default)]
pub struct RequestPolicy {
    /// Whether a request may make the service search and fetch from the web.
    pub allows_web: bool,
    /// Top-level fields that the owner permits with any value.
    pub allowed_fields: Vec<String>,
    /// The model that the owner configured on a local service. The name implies no web search.
    pub local_model: Option<String>,
}

/// Pairs of names and a schema; the first match applies. A trailing `*` in a name matches any
/// suffix.
pub type AllowListRules = &'static [(&'static [&'static str], &'static AllowListSchema)];

/// The permitted values at one position. `null` is always permitted, and an array is permitted if
/// every element is permitted. An unlisted field must have one of `EMPTY_VALUES`.
pub enum AllowListSchema {
    /// Opaque data, on which the service does not act.
    Any,
    False,
    /// A `data:` URL, or with web access an HTTP URL.
    Url,
    /// Base64 data, or else a [`Self::Url`].
    Base64OrUrl,
    /// With web access, an HTTP URL that does not address a file in the owner's Google account.
    NonGoogleUrl,
    /// Without web access, no model whose name declares a built-in search.
    ModelName,
    /// An object, with rules by field name.
    Object(AllowListRules),
    /// An object, with rules by the value of the `type` field, which is `""` when absent.
    Tagged(AllowListRules),
    /// An object in which at least one of these fields is not empty.
    WithOneOf(&'static [&'static str], &'static AllowListSchema),
    /// Like [`Self::WithOneOf`], but an array element without these fields is removed.
    OmittedWithout(&'static [&'static str], &'static AllowListSchema),
    /// A string that satisfies the first schema, or another value that satisfies the second.
    StringOr(&'static AllowListSchema, &'static AllowListSchema),
    /// Permitted only with web access.
    Web(&'static AllowListSchema),
}

#[derive(Debug, PartialEq)]
pub enum AllowListViolation {
    InvalidJson(String),
    /// The top-level field with this name is not listed.
    UnlistedField(String),
    /// The enclosing array can omit the value.
    EmptyItem,
    /// `path` locates the value in the document, as in `messages[0].content`.
    Forbidden {
        path: String,
        reason: String,
    },
}

impl AllowListViolation {
    fn new(reason: impl Into<String>) -> Self {
        Self::Forbidden {
            path: String::new(),
            reason: reason.into(),
        }
    }

    fn with_parent_path_segment(mut self, segment: fmt::Arguments) -> Self {
        if let Self::Forbidden { path, .. } = &mut self {
            path.insert_str(0, &segment.to_string());
        }
        self
    }
}

impl From<serde_json::Error> for AllowListViolation {
    fn from(error: serde_json::Error) -> Self {
        Self::InvalidJson(text::truncate_chars(&error.to_string(), 200).into())
    }
}

impl fmt::Display for AllowListViolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidJson(error) => write!(f, "the body is not valid JSON: {error}"),
            Self::UnlistedField(name) => write!(f, "`body.{name}` {NOT_LISTED_ERROR}"),
            Self::EmptyItem => write!(f, "an item without content {NOT_LISTED_ERROR}"),
            Self::Forbidden { path, reason } => write!(f, "`body{path}` {reason}"),
        }
    }
}

pub const WEB_ACCESS_ERROR: &str = "makes the model's service search or fetch from the web, which \
                             `--network listed` and `--permissions deny` forbid";
const NOT_LISTED_ERROR: &str = "is not on the gateway's allow-list for model requests";

/// Checks `json`, and overwrites each omitted array element with whitespace.
pub fn check_json_against_allow_list(
    json: &mut [u8],
    schema: &AllowListSchema,
    policy: &RequestPolicy,
) -> Result<(), AllowListViolation> {
    let omitted_ranges = RefCell::default();
    let checker = JsonAllowListChecker {
        policy,
        document_address: json.as_ptr().addr(),
        omitted_ranges: &omitted_ranges,
        depth: 0,
    };
    checker.check_value_or_array_elements(serde_json::from_slice(json)?, schema)?;
    for range in omitted_ranges.into_inner() {
        erase_element(json, range);
    }
    Ok(())
}

/// Overwrites the array element at `range`, and one adjacent comma, with spaces.
fn erase_element(json: &mut [u8], range: Range<usize>) {
    json[range.clone()].fill(b' ');
    let (before, after) = json.split_at_mut(range.end);
    let is_token = |byte: &&mut u8| !byte.is_ascii_whitespace();
    let comma = match after.iter_mut().find(is_token) {
        Some(next) if *next == b',' => Some(next),
        _ => before
            .iter_mut()
            .rfind(is_token)
            .filter(|previous| **previous == b','),
    };
    if let Some(comma) = comma {
        *comma = b' ';
    }
}

type RawJsonObjectFields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Clone, Copy)]
struct JsonAllowListChecker<'a> {
    policy: &'a RequestPolicy,
    /// The address of the first byte. Each `RawValue` is a slice of the document.
    document_address: usize,
    omitted_ranges: &'a RefCell<Vec<Range<usize>>>,
    /// The number of enclosing objects.
    depth: usize,
}

impl JsonAllowListChecker<'_> {
    fn check_value_or_array_elements(
        self,
        value: &RawValue,
        schema: &AllowListSchema,
    ) -> Result<(), AllowListViolation> {
        if matches!(schema, AllowListSchema::Any) || !value.get().starts_with('[') {
            return self.check_json_value(value, schema);
        }
        value.deserialize_seq(ArrayElementCheckVisitor(self, schema))?
    }

    fn check_json_value(
        self,
        value: &RawValue,
        schema: &AllowListSchema,
    ) -> Result<(), AllowListViolation> {
        let json = value.get();
        match schema {
            _ if json == "null" => Ok(()),
            AllowListSchema::Any => Ok(()),
            AllowListSchema::False if json == "false" => Ok(()),
            AllowListSchema::StringOr(string, _) if json.starts_with('"') => {
                self.check_json_value(value, string)
            }
            AllowListSchema::StringOr(_, other) => self.check_json_value(value, other),
            AllowListSchema::Web(inner) => self
                .require_web_access()
                .and(self.check_json_value(value, inner)),
            AllowListSchema::Url => match serde_json::from_str::<String>(json)?.split_once(':') {
                Some(("data", _)) => Ok(()),
                Some(("http" | "https", _)) => self.require_web_access(),
                _ => Err(AllowListViolation::new("is not a data, http or https URL")),
            },
            AllowListSchema::Base64OrUrl => {
                let is_base64 =
                    |byte: u8| byte.is_ascii_alphanumeric() || b"+/-_=\r\n".contains(&byte);
                if serde_json::from_str::<String>(json)?.bytes().all(is_base64) {
                    return Ok(());
                }
                self.check_json_value(value, &AllowListSchema::Url)
            }
            AllowListSchema::NonGoogleUrl => {
                if !is_non_google_url(&serde_json::from_str::<String>(json)?) {
                    return Err(AllowListViolation::new(
                        "can refer to a file stored in the owner's account",
                    ));
                }
                self.require_web_access()
            }
            AllowListSchema::ModelName => {
                let name = serde_json::from_str::<String>(json)?;
                if self.policy.local_model.as_ref() != Some(&name) && is_search_model(&name) {
                    self.require_web_access()?;
                }
                Ok(())
            }
            _ if json.starts_with('{') => {
                self.check_json_object(&value.deserialize_map(UniqueJsonFieldCollector)?, schema)
            }
            _ => Err(AllowListViolation::new(format!(
                "has a value that {NOT_LISTED_ERROR}"
            ))),
        }
    }

    fn check_json_object(
        self,
        fields: &RawJsonObjectFields,
        schema: &AllowListSchema,
    ) -> Result<(), AllowListViolation> {
        match schema {
            AllowListSchema::Any => Ok(()),
            _ if self.depth >= MAX_DEPTH => Err(AllowListViolation::new(format!(
                "is nested in more than {MAX_DEPTH} objects"
            ))),
            AllowListSchema::Web(inner) => self
                .require_web_access()
                .and(self.check_json_object(fields, inner)),
            AllowListSchema::Object(rules) => fields
                .iter()
                .try_for_each(|(name, value)| self.check_member(name, value, rules)),
            AllowListSchema::Tagged(rules) => {
                let tag = fields.get("type").map_or("null", |tag| tag.get());
                let tag = serde_json::from_str::<Option<String>>(tag)?.unwrap_or_default();
                let schema = find_schema_by_name(rules, &tag).ok_or_else(|| {
                    let tag = truncate_and_escape_name(&tag);
                    AllowListViolation::new(format!(
                        "has the type `{tag}`, which {NOT_LISTED_ERROR}"
                    ))
                })?;
                self.check_json_object(fields, schema)
            }
            AllowListSchema::WithOneOf(names, inner) => {
                if are_all_empty(fields, names) {
                    return Err(AllowListViolation::new(format!(
                        "has no `{}`, so it refers to an item stored in the owner's account",
                        names.join("` or `")
                    )));
                }
                self.check_json_object(fields, inner)
            }
            AllowListSchema::OmittedWithout(names, _) if are_all_empty(fields, names) => {
                Err(AllowListViolation::EmptyItem)
            }
            AllowListSchema::OmittedWithout(_, inner) => self.check_json_object(fields, inner),
            _ => Err(AllowListViolation::new(format!(
                "has a value that {NOT_LISTED_ERROR}"
            ))),
        }
    }

    /// Checks the field `name` of an object that has `rules`.
    fn check_member(
        self,
        name: &str,
        value: &RawValue,
        rules: AllowListRules,
    ) -> Result<(), AllowListViolation> {
        let is_top_level = self.depth == 0;
        if is_top_level && self.policy.allowed_fields.iter().any(|field| field == name) {
            return Ok(());
        }
        let nested = Self {
            depth: self.depth + 1,
            ..self
        };
        match find_schema_by_name(rules, name) {
            Some(schema) => nested.check_value_or_array_elements(value, schema),
            None if EMPTY_VALUES.contains(&value.get()) => Ok(()),
            None if !is_top_level => Err(AllowListViolation::new(NOT_LISTED_ERROR)),
            // A number is a sampling option. Without web access, a number could enable a search.
            None if self.policy.allows_web && value.get().parse::<f64>().is_ok() => Ok(()),
            None => Err(AllowListViolation::UnlistedField(
                truncate_and_escape_name(name).to_string(),
            )),
        }
        .map_err(|error| {
            error.with_parent_path_segment(format_args!(".{}", truncate_and_escape_name(name)))
        })
    }

    fn check_element(
        self,
        element: &RawValue,
        schema: &AllowListSchema,
    ) -> Result<(), AllowListViolation> {
        match self.check_json_value(element, schema) {
            Err(AllowListViolation::EmptyItem) => {
                let start = element.get().as_ptr().addr() - self.document_address;
                let range = start..start + element.get().len();
                self.omitted_ranges.borrow_mut().push(range);
                Ok(())
            }
            result => result,
        }
    }

    fn require_web_access(self) -> Result<(), AllowListViolation> {
        if self.policy.allows_web {
            Ok(())
        } else {
            Err(AllowListViolation::new(WEB_ACCESS_ERROR))
        }
    }
}

fn are_all_empty(fields: &RawJsonObjectFields, names: &[&str]) -> bool {
    let mut values = names.iter().filter_map(|&name| fields.get(name));
    values.all(|value| EMPTY_VALUES.contains(&value.get()))
}

fn is_search_model(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut segments = name.split(['-', ':', '/']);
    segments.any(|segment| matches!(segment, "search" | "online" | "sonar"))
}

/// Google reads the URLs of the Files API and of Cloud Storage with the caller's credential.
fn is_non_google_url(text: &str) -> bool {
    let is_google_storage = |text: &str| {
        ["googleapis.com", "cloud.google.com", "/v1beta/files/"]
            .iter()
            .any(|marker| text.to_lowercase().contains(marker))
    };
    Url::parse(text).is_ok_and(|url| {
        matches!(url.scheme(), "http" | "https")
            && !is_google_storage(text)
            && !is_google_storage(url.as_str())
    })
}

fn find_schema_by_name(rules: AllowListRules, name: &str) -> Option<&'static AllowListSchema> {
    let is_match = |pattern: &&str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        // Some servers match field names in any case, so `Content` is checked as `content` is.
        None => name.eq_ignore_ascii_case(pattern),
    };
    let rule = rules.iter().find(|(names, _)| names.iter().any(is_match));
    rule.map(|&(_, schema)| schema)
}

fn truncate_and_escape_name(name: &str) -> impl fmt::Display {
    text::truncate_chars(name, MAX_QUOTED_CHARACTERS).escape_default()
}

/// Checks each element of an array during parsing.
struct ArrayElementCheckVisitor<'a>(JsonAllowListChecker<'a>, &'a AllowListSchema);

impl<'de> Visitor<'de> for ArrayElementCheckVisitor<'_> {
    type Value = Result<(), AllowListViolation>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Self::Value, A::Error> {
        let mut result = Ok(());
        let mut index = 0_usize;
        while let Some(element) = elements.next_element()? {
            result = result.and_then(|()| {
                let checked = self.0.check_element(element, self.1);
                checked.map_err(|error| error.with_parent_path_segment(format_args!("[{index}]")))
            });
            index += 1;
        }
        Ok(result)
    }
}

/// Collects an object's fields. Fails on names that two JSON parsers could read differently.
struct UniqueJsonFieldCollector;

impl<'de> Visitor<'de> for UniqueJsonFieldCollector {
    type Value = RawJsonObjectFields<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut fields = RawJsonObjectFields::new();
        while let Some((name, value)) = entries.next_entry::<String, _>()? {
            let is_misspelled_tag = name != "type" && name.eq_ignore_ascii_case("type");
            if !name.is_ascii() || is_misspelled_tag || fields.contains_key(&name) {
                return Err(de::Error::custom(format_args!(
                    "the field name `{}` is repeated or ambiguous",
                    truncate_and_escape_name(&name)
                )));
            }
            if fields.len() == MAX_FIELD_COUNT {
                return Err(de::Error::custom(format_args!(
                    "an object has more than {MAX_FIELD_COUNT} fields"
                )));
            }
            fields.insert(name, value);
        }
        Ok(fields)
    }
}
