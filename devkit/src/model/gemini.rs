//! Gemini's API.

use serde_json::{Value, json};

use super::{MockModelAction, ModelApiDialect, get_block_text, to_content_blocks};

pub(super) const DIALECT: ModelApiDialect = ModelApiDialect {
    parse_history: self::parse_gemini_request_history,
    build_events: self::build_gemini_stream_events,
};

fn parse_gemini_request_history(body: &Value) -> Vec<Option<String>> {
    let parts = to_content_blocks(&body["contents"])
        .into_iter()
        .filter(|content| content["role"] != "model")
        .flat_map(|content| to_content_blocks(&content["parts"]));
    parts
        .map(|part| {
            part.get("functionResponse")
                .is_none()
                .then(|| get_block_text(&part))
        })
        .collect()
}

fn build_gemini_stream_events(action: &MockModelAction) -> [Vec<Value>; 2] {
    let part = match action {
        MockModelAction::SendText(text) | MockModelAction::SendTextAndStall(text) => {
            json!({"text": text})
        }
        MockModelAction::SendStructuredOutput(structured_output) => {
            json!({"text": structured_output.to_string()})
        }
        MockModelAction::RunShell(command) => {
            json!({"functionCall": {"name": "run_shell_command", "args": {"command": command}}})
        }
        MockModelAction::WriteFile(path, content) => {
            let args = json!({"file_path": path, "content": content});
            json!({"functionCall": {"name": "write_file", "args": args}})
        }
        MockModelAction::CallTool(name, input) => {
            json!({"functionCall": {"name": name, "args": input}})
        }
        MockModelAction::SendThoughtAndStall(_) | MockModelAction::FailWithStatus(_) => Value::Null,
    };
    let usage = json!({"promptTokenCount": 12, "candidatesTokenCount": 7, "totalTokenCount": 19});
    let final_event = json!({
        "candidates": [{
            "content": {"role": "model", "parts": [{"text": ""}]},
            "finishReason": "STOP",
        }],
        "usageMetadata": usage,
    });
    [
        vec![json!({"candidates": [{"content": {"role": "model", "parts": [part]}}]})],
        vec![final_event],
    ]
}
