//! Validates requests and responses against GitHub's own OpenAPI description.

use std::{
    collections::HashMap,
    fs,
    sync::{Arc, LazyLock, Mutex},
};

use serde_json::{Value, json};

use super::{MockRequest, MockResponse};
use crate::programs::get_adapter_node_modules_directory;

static DESCRIPTION: LazyLock<Value> = LazyLock::new(|| {
    let path = "@octokit/openapi/generated/api.github.com.json";
    let text = fs::read_to_string(get_adapter_node_modules_directory().join(path));
    serde_json::from_str(&text.expect("run devkit/scripts/prepare adapters")).unwrap()
});

type CompiledSchema = Arc<(boon::Schemas, boon::SchemaIndex)>;

/// Parses the description, which would otherwise delay the first response.
pub fn load_description() {
    LazyLock::force(&DESCRIPTION);
}

pub struct Operation(&'static Value);

impl Operation {
    /// Finds the operation of `request`, and validates the query and the body.
    pub fn from_request(request: &MockRequest) -> Result<Self, String> {
        let matches_path = |template: &str| {
            let mut segments = request.segments.iter();
            let is_match = |part: &str| {
                segments
                    .next()
                    .is_some_and(|segment| part.starts_with('{') || part == segment)
            };
            template.split('/').skip(1).all(is_match) && segments.next().is_none()
        };
        let paths = DESCRIPTION["paths"].as_object().unwrap().iter();
        let operation = paths
            .filter(|(template, _)| matches_path(template))
            .min_by_key(|(template, _)| template.matches('{').count())
            .and_then(|(_, path)| path.get(request.method.as_str().to_lowercase()))
            .ok_or("no such operation")?;
        for (name, text) in &request.query {
            let parameters = operation["parameters"].as_array().into_iter().flatten();
            let parameter = parameters
                .map(resolve_reference)
                .find(|parameter| parameter["in"] == "query" && parameter["name"] == *name)
                .ok_or(format!("no parameter {name}"))?;
            let schema = &parameter["schema"];
            let number = text
                .parse::<i64>()
                .ok()
                .filter(|_| schema["type"] == "integer");
            validate_value(schema, &number.map_or(json!(text), Value::from))?;
        }
        if let Some(schema) = find_json_schema(&operation["requestBody"]) {
            validate_value(schema, &request.body)?;
            // Fails for a field that the schema does not name.
            fill_required_fields(schema, &mut request.body.clone())?;
        }
        Ok(Self(operation))
    }

    /// Adds the required fields that `response` lacks, and validates the result.
    pub fn complete_response(&self, response: &mut MockResponse) -> Result<(), String> {
        let definition = &self.0["responses"][response.status.to_string()];
        // Most operations do not list the responses for a missing or forbidden resource.
        if definition.is_null() && ![403, 404].contains(&response.status) {
            return Err(format!("no response {}", response.status));
        }
        find_json_schema(definition).map_or(Ok(()), |schema| {
            fill_required_fields(schema, &mut response.body)?;
            validate_value(schema, &response.body)
        })
    }
}

fn resolve_reference(value: &'static Value) -> &'static Value {
    match value["$ref"].as_str() {
        Some(reference) => resolve_reference(DESCRIPTION.pointer(&reference[1..]).unwrap()),
        None => value,
    }
}

fn find_json_schema(body: &'static Value) -> Option<&'static Value> {
    resolve_reference(body)["content"]["application/json"].get("schema")
}

/// Gives each missing required field a placeholder. Fails for a field that `schema` does not name.
fn fill_required_fields(schema: &'static Value, value: &mut Value) -> Result<(), String> {
    let schema = resolve_reference(schema);
    match value {
        Value::Array(items) => items
            .iter_mut()
            .try_for_each(|item| fill_required_fields(&schema["items"], item)),
        Value::Object(fields) => {
            for (name, field) in fields.iter_mut() {
                let field_schema = schema["properties"].get(name);
                fill_required_fields(field_schema.ok_or(format!("no field {name}"))?, field)?;
            }
            for name in schema["required"].as_array().into_iter().flatten() {
                let name = name.as_str().unwrap();
                fields
                    .entry(name)
                    .or_insert_with(|| build_placeholder(&schema["properties"][name]));
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

fn build_placeholder(schema: &'static Value) -> Value {
    let schema = resolve_reference(schema);
    let alternative = ["oneOf", "anyOf", "allOf"]
        .iter()
        .find_map(|key| schema[key].get(0));
    match (schema["type"].as_str(), alternative) {
        _ if schema["nullable"] == true => Value::Null,
        (_, Some(alternative)) => build_placeholder(alternative),
        _ if schema["enum"].is_array() => schema["enum"][0].clone(),
        (Some("string"), _) => json!("placeholder"),
        (Some("boolean"), _) => json!(false),
        (Some("integer" | "number"), _) => json!(1),
        (Some("array"), _) => json!([]),
        _ => {
            let mut object = json!({});
            fill_required_fields(schema, &mut object).unwrap();
            object
        }
    }
}

/// Converts an OpenAPI 3.0 schema to a JSON Schema with no references.
fn convert_to_json_schema(schema: &'static Value) -> Value {
    match resolve_reference(schema) {
        Value::Array(items) => items.iter().map(convert_to_json_schema).collect(),
        object @ Value::Object(fields) => {
            let fields = fields
                .iter()
                .filter(|(name, _)| !name.starts_with("example"));
            let converted: Value = fields
                .map(|(name, field)| (name.clone(), convert_to_json_schema(field)))
                .collect();
            if object["nullable"] == true {
                json!({"anyOf": [{"type": "null"}, converted]})
            } else {
                converted
            }
        }
        scalar => scalar.clone(),
    }
}

fn validate_value(schema: &'static Value, value: &Value) -> Result<(), String> {
    /// By the address of the schema in [`DESCRIPTION`].
    static COMPILED: LazyLock<Mutex<HashMap<usize, CompiledSchema>>> =
        LazyLock::new(Mutex::default);
    let compile = || {
        let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
        compiler
            .add_resource("urn:schema", convert_to_json_schema(schema))
            .unwrap();
        let index = compiler.compile("urn:schema", &mut schemas).unwrap();
        Arc::new((schemas, index))
    };
    let address = std::ptr::from_ref(schema).addr();
    let compiled = COMPILED
        .lock()
        .unwrap()
        .entry(address)
        .or_insert_with(compile)
        .clone();
    compiled
        .0
        .validate(value, compiled.1)
        .map_err(|error| format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_or_response_outside_the_description_is_rejected() {
        let parse = |path: &str, body: Value| {
            Operation::from_request(&MockRequest {
                method: axum::http::Method::POST,
                segments: format!("repos/o/r/{path}")
                    .split('/')
                    .map(Into::into)
                    .collect(),
                query: HashMap::new(),
                body,
            })
        };
        let operation = parse("pulls", json!({"head": "a", "base": "b"})).unwrap();
        assert!(parse("pull", json!({"head": "a", "base": "b"})).is_err());
        assert!(parse("pulls", json!({"head": "a"})).is_err());
        assert!(parse("pulls", json!({"head": "a", "base": "b", "is_draft": true})).is_err());
        let complete = |body| operation.complete_response(&mut MockResponse::new(201, body));
        assert_eq!(complete(json!({"state": "open"})), Ok(()));
        assert!(complete(json!({"state": "merged"})).is_err());
    }
}
