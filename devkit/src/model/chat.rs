//! OpenAI's Chat Completions, with the tools of OpenCode.

use serde_json::{Value, json};

use super::{MockModelAction, ModelApiDialect, generate_id, get_block_text, to_content_blocks};

pub(super) const DIALECT: ModelApiDialect = ModelApiDialect {
    parse_history: self::parse_chat_completions_history,
    build_events: self::build_chat_completions_stream_events,
};

fn parse_chat_completions_history(body: &Value) -> Vec<Option<String>> {
    let parse_entry = |message: Value| match message["role"].as_str()? {
        "tool" => Some(None),
        "user" => Some(Some(
            to_content_blocks(&message["content"])
                .iter()
                .map(get_block_text)
                .collect(),
        )),
        _ => None,
    };
    to_content_blocks(&body["messages"])
        .into_iter()
        .filter_map(parse_entry)
        .collect()
}

fn build_chat_completions_stream_events(action: &MockModelAction) -> [Vec<Value>; 2] {
    let build_chunk = |delta: Value, finish_reason: Value| {
        json!({
            "id": "chat",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "mock",
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
        })
    };
    let build_tool_call = |name: &str, input: Value| {
        let function = json!({"name": name, "arguments": input.to_string()});
        let tool_call = json!({"index": 0, "id": generate_id("call"), "type": "function", "function": function});
        (vec![json!({"tool_calls": [tool_call]})], "tool_calls")
    };
    let build_text = |text: &str| {
        (
            text.split_inclusive(' ')
                .map(|word| json!({"content": word}))
                .collect(),
            "stop",
        )
    };
    let (deltas, finish_reason) = match action {
        MockModelAction::SendText(text) | MockModelAction::SendTextAndStall(text) => {
            build_text(text)
        }
        MockModelAction::SendStructuredOutput(structured_output) => {
            build_text(&structured_output.to_string())
        }
        MockModelAction::RunShell(command) => {
            build_tool_call("bash", json!({"command": command, "description": "A test"}))
        }
        MockModelAction::WriteFile(path, content) => {
            build_tool_call("write", json!({"filePath": path, "content": content}))
        }
        MockModelAction::CallTool(name, input) => build_tool_call(name, input.clone()),
        MockModelAction::SendThoughtAndStall(_) | MockModelAction::FailWithStatus(_) => {
            return Default::default();
        }
    };
    let mut final_chunk = build_chunk(json!({}), finish_reason.into());
    final_chunk["usage"] = json!({"prompt_tokens": 12, "completion_tokens": 7, "total_tokens": 19});
    [
        deltas
            .into_iter()
            .map(|delta| build_chunk(delta, Value::Null))
            .collect(),
        vec![final_chunk, "[DONE]".into()],
    ]
}
