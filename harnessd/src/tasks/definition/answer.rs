//! The harness's response, and the JSON schema that the response must match.

use std::path::PathBuf;

use harness_proto::names::TaskCapability;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HarnessRepairResponse {
    pub summary: String,
    #[serde(default)]
    pub actions: Vec<AgentProposedCommand>,
    #[serde(default)]
    pub read: Vec<PathBuf>,
    #[serde(default)]
    pub search: Vec<FileSearchRequest>,
    #[serde(default)]
    pub edits: Vec<FileEdit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct AgentProposedCommand {
    pub executable: String,
    pub arguments: Vec<String>,
    pub working_directory: Option<PathBuf>,
    pub paths: Vec<PathBuf>,
    pub origins: Vec<String>,
    pub capabilities: Vec<TaskCapability>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileSearchRequest {
    pub text: String,
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileEdit {
    pub path: PathBuf,
    /// `None` to write the whole file.
    pub old: Option<String>,
    pub new: String,
}

impl HarnessRepairResponse {
    pub fn has_file_read_requests(&self) -> bool {
        !self.read.is_empty() || !self.search.is_empty()
    }

    pub fn has_same_actions_and_edits(&self, other: &Self) -> bool {
        self.actions == other.actions && self.edits == other.edits
    }

    /// Returns the JSON schema. Every key is required, as OpenAI's strict schemas demand.
    pub fn build_response_json_schema(may_edit: bool) -> Value {
        let array_schema = |items: Value| json!({"type": "array", "items": items});
        let object_schema = |properties: Value| {
            let names = Vec::from_iter(
                properties
                    .as_object()
                    .into_iter()
                    .flat_map(|keys| keys.keys()),
            );
            json!({
               "type": "object",
               "properties": properties,
               "required": names,
               "additionalProperties": false,
            })
        };
        let string_schema = json!({"type": "string"});
        let nullable_string_schema = json!({"type": ["string", "null"]});
        let action = object_schema(json!({
            "executable": string_schema,
            "arguments": array_schema(string_schema.clone()),
            "workingDirectory": nullable_string_schema,
            "paths": array_schema(string_schema.clone()),
            "origins": array_schema(string_schema.clone()),
            "capabilities": array_schema(json!({
               "type": "string",
               "enum": ["elevation", "login", "restart", "reboot"],
            })),
        }));
        let mut response_properties =
            json!({"summary": string_schema, "actions": array_schema(action)});
        if may_edit {
            response_properties["read"] = array_schema(string_schema.clone());
            response_properties["search"] = array_schema(object_schema(
                json!({"text": string_schema, "path": string_schema}),
            ));
            response_properties["edits"] = array_schema(object_schema(
                json!({"path": string_schema, "old": nullable_string_schema, "new": string_schema}),
            ));
        }
        object_schema(response_properties)
    }
}
