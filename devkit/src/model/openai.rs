//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::{MockModelAction, ModelApiDialect, generate_id, get_block_text, to_content_blocks};

pub(super) const DIALECT: ModelApiDialect = ModelApiDialect {
    parse_history: self::parse_openai_request_history,
    build_events: self::build_openai_stream_events,
};

fn parse_openai_request_history(body: &Value) -> Vec<Option<String>> {
    let parse_entry = |item: Value| match item["type"].as_str() {
        Some(kind) if kind.ends_with("_call_output") => Some(None),
        _ => (item["role"] == "user").then(|| {
            Some(
                to_content_blocks(&item["content"])
                    .iter()
                    .map(get_block_text)
                    .collect(),
            )
        }),
    };
    to_content_blocks(&body["input"])
        .into_iter()
        .filter_map(parse_entry)
        .collect()
}

fn build_openai_stream_events(action: &MockModelAction) -> [Vec<Value>; 2] {
    let mut events = vec![json!({"type": "response.created", "response": {"id": "resp"}})];
    let mut build_text = |text: &str| {
        let mut item = json!({"type": "message", "id": generate_id("msg"), "role": "assistant", "content": []});
        events.push(json!({"type": "response.output_item.added", "item": item}));
        events.extend(text.split_inclusive(' ').map(|word| {
            json!({"type": "response.output_text.delta", "item_id": item["id"], "delta": word})
        }));
        item["content"] = json!([{"type": "output_text", "text": text}]);
        item
    };
    let item = match action {
        MockModelAction::SendText(text) | MockModelAction::SendTextAndStall(text) => {
            build_text(text)
        }
        MockModelAction::SendStructuredOutput(structured_output) => {
            build_text(&structured_output.to_string())
        }
        MockModelAction::SendThoughtAndStall(text) => {
            let item = json!({"type": "reasoning", "id": generate_id("rs"), "summary": []});
            events.push(json!({"type": "response.output_item.added", "item": item}));
            events.extend([("delta", "delta"), ("done", "text")].map(|(stage, key)| {
                json!({
                    "type": format!("response.reasoning_summary_text.{stage}"),
                    "item_id": item["id"],
                    "summary_index": 0,
                    key: text,
                })
            }));
            item
        }
        MockModelAction::RunShell(command) => {
            json!({
                "type": "function_call",
                "call_id": generate_id("call"),
                "name": "exec_command",
                "arguments": json!({"cmd": command}).to_string(),
            })
        }
        MockModelAction::WriteFile(path, content) => {
            let patch = format!("*** Begin Patch\n*** Add File: {path}\n+{content}\n*** End Patch");
            json!({
                "type": "custom_tool_call",
                "call_id": generate_id("call"),
                "name": "apply_patch",
                "input": patch,
            })
        }
        MockModelAction::CallTool(name, _) if name == "compaction" => {
            json!({"type": "compaction", "encrypted_content": "short"})
        }
        // An MCP server's tool is named `NAMESPACE.TOOL`.
        MockModelAction::CallTool(name, input)
            if let Some((namespace, name)) = name.split_once('.') =>
        {
            json!({
                "type": "function_call",
                "call_id": generate_id("call"),
                "namespace": namespace,
                "name": name,
                "arguments": input.to_string(),
            })
        }
        MockModelAction::CallTool(name, input) => {
            json!({
                "type": "custom_tool_call",
                "call_id": generate_id("call"),
                "name": name,
                "input": input,
            })
        }
        MockModelAction::FailWithStatus(_) => Value::Null,
    };
    let usage = json!({"input_tokens": 12, "output_tokens": 7, "total_tokens": 19});
    let response = json!({"id": "resp", "usage": usage});
    [
        events,
        vec![
            json!({"type": "response.output_item.done", "item": item}),
            json!({"type": "response.completed", "response": response}),
        ],
    ]
}
