//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::{MockModelAction, ModelApiDialect, generate_id, get_block_text, to_content_blocks};

pub(super) const DIALECT: ModelApiDialect = ModelApiDialect {
    parse_history: self::parse_anthropic_request_history,
    build_events: self::build_anthropic_stream_events,
};

fn parse_anthropic_request_history(body: &Value) -> Vec<Option<String>> {
    let blocks = to_content_blocks(&body["messages"])
        .into_iter()
        .filter(|message| message["role"] != "assistant")
        .flat_map(|message| to_content_blocks(&message["content"]));
    blocks
        .map(|block| (block["type"] != "tool_result").then(|| get_block_text(&block)))
        .collect()
}

fn build_anthropic_stream_events(action: &MockModelAction) -> [Vec<Value>; 2] {
    let build_tool_call = |name: &str, input: Value| {
        let delta = json!({"type": "input_json_delta", "partial_json": input.to_string()});
        (
            json!({"type": "tool_use", "id": generate_id("toolu"), "name": name, "input": {}}),
            vec![delta],
            "tool_use",
        )
    };
    let (block, deltas, stop_reason) = match action {
        MockModelAction::SendText(text) | MockModelAction::SendTextAndStall(text) => (
            json!({"type": "text", "text": ""}),
            text.split_inclusive(' ')
                .map(|word| json!({"type": "text_delta", "text": word}))
                .collect(),
            "end_turn",
        ),
        MockModelAction::SendThoughtAndStall(text) => (
            json!({"type": "thinking", "thinking": "", "signature": ""}),
            vec![json!({"type": "thinking_delta", "thinking": text})],
            "end_turn",
        ),
        MockModelAction::RunShell(command) => build_tool_call("Bash", json!({"command": command})),
        MockModelAction::WriteFile(path, content) => {
            build_tool_call("Write", json!({"file_path": path, "content": content}))
        }
        MockModelAction::CallTool(name, input) => build_tool_call(name, input.clone()),
        MockModelAction::SendStructuredOutput(structured_output) => {
            build_tool_call("StructuredOutput", structured_output.clone())
        }
        MockModelAction::FailWithStatus(_) => return Default::default(),
    };
    let message = json!({
        "id": generate_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": "mock",
        "content": [],
        "usage": {"input_tokens": 12, "output_tokens": 0},
    });
    let mut events = vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
    ];
    events.extend(
        deltas
            .into_iter()
            .map(|delta| json!({"type": "content_block_delta", "index": 0, "delta": delta})),
    );
    let final_events = vec![
        json!({"type": "content_block_stop", "index": 0}),
        json!({
            "type": "message_delta",
            "delta": {"stop_reason": stop_reason},
            "usage": {"output_tokens": 7},
        }),
        json!({"type": "message_stop"}),
    ];
    [events, final_events]
}
