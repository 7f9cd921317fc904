//! Drives the translators with messages that a real CLI cannot be made to send.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{
    claude::ClaudeTranslator,
    codex::CodexTranslator,
    protocol::{self, EngineAction, EngineOutput, EngineTranslator, ProcessId},
};
use crate::testing::{create_proptest_config, mutate_bytes};

const PROMPT_ID: &str = "prompt";

struct TranslatorFixture<T> {
    translator: T,
    output: EngineOutput,
    process: ProcessId,
}

/// The effects of one input.
#[derive(Debug, Default)]
struct Effects {
    to_client: Vec<Value>,
    to_process: Vec<Value>,
    arguments: Vec<String>,
    exit_code: Option<u8>,
}

impl<T: EngineTranslator> TranslatorFixture<T> {
    fn new(translator: T) -> Self {
        Self {
            translator,
            output: EngineOutput::default(),
            process: 0,
        }
    }

    fn take_effects(&mut self) -> Effects {
        let mut effects = Effects::default();
        for action in self.output.actions.drain(..) {
            match action {
                EngineAction::SendToClient(frame) => {
                    effects
                        .to_client
                        .push(serde_json::from_str(&frame).unwrap());
                }
                EngineAction::SendToProcess(_, message) => effects.to_process.push(message),
                EngineAction::Spawn {
                    process, arguments, ..
                } => {
                    (self.process, effects.arguments) = (process, arguments);
                }
                EngineAction::Exit(exit_code) => effects.exit_code = Some(exit_code),
                EngineAction::CloseInput(_) => {}
            }
        }
        effects
    }

    fn send_from_client(&mut self, message: &Value) -> Effects {
        protocol::dispatch_client_line(
            &mut self.translator,
            &message.to_string(),
            &mut self.output,
        );
        self.take_effects()
    }

    fn send_from_process(&mut self, line: impl ToString) -> Effects {
        let line = line.to_string();
        protocol::dispatch_process_line(
            &mut self.translator,
            self.process,
            &line,
            &mut self.output,
        );
        self.take_effects()
    }

    fn open_session(&mut self, meta: &Value) -> Effects {
        let params = json!({"sessionId": "s", "cwd": "/w", "mcpServers": [], "_meta": meta});
        self.send_from_client(&json!({"id": "open", "method": "session/resume", "params": params}))
    }

    fn send_prompt(&mut self, id: &str, method: &str) -> Effects {
        let params = json!({"sessionId": "s", "prompt": [{"type": "text", "text": "Hello"}]});
        self.send_from_client(&json!({"id": id, "method": method, "params": params}))
    }

    fn send_cancel(&mut self) -> Effects {
        self.send_from_client(&json!({"method": "session/cancel", "params": {"sessionId": "s"}}))
    }
}

/// Also returns the uuid of the prompt.
fn start_claude_turn() -> (TranslatorFixture<ClaudeTranslator>, Value) {
    let mut fixture = TranslatorFixture::new(ClaudeTranslator::default());
    fixture.open_session(&Value::Null);
    let response = json!({"subtype": "success", "request_id": "initialize"});
    fixture.send_from_process(json!({"type": "control_response", "response": response}));
    let uuid = fixture.send_prompt(PROMPT_ID, "session/prompt").to_process[0]["uuid"].clone();
    (fixture, uuid)
}

/// Codex has not yet started the turn.
fn start_codex_turn() -> TranslatorFixture<CodexTranslator> {
    let mut fixture = TranslatorFixture::new(CodexTranslator::new("read-only", "{}"));
    let mut effects = fixture.open_session(&Value::Null);
    while let Some(request) = effects.to_process.pop() {
        let result = json!({"thread": {"id": "s"}});
        effects = fixture.send_from_process(json!({"id": request["id"], "result": result}));
    }
    fixture.send_prompt(PROMPT_ID, "session/prompt");
    fixture
}

fn build_claude_request(subtype: &str, tool: &str) -> Value {
    let input = json!({"command": "ls"});
    let request =
        json!({"subtype": subtype, "tool_name": tool, "tool_use_id": "t", "input": input});
    json!({"type": "control_request", "request_id": "r", "request": request})
}

fn build_codex_item(item: &Value) -> Value {
    json!({"method": "item/started", "params": {"threadId": "s", "item": item}})
}

#[test]
fn unknown_engine_request_is_refused_without_asking() {
    let claude = start_claude_turn()
        .0
        .send_from_process(build_claude_request("new_kind", "Bash"));
    assert_eq!(claude.to_process[0]["response"]["subtype"], "error");
    let request =
        json!({"id": 7, "method": "item/new/requestApproval", "params": {"threadId": "s"}});
    let codex = start_codex_turn().send_from_process(request);
    assert_eq!(codex.to_process[0]["error"]["code"], -32601);
    assert!(claude.to_client.is_empty() && codex.to_client.is_empty());
}

#[test]
fn claude_permission_with_any_other_response_is_denied() {
    for (mut response, expected) in [
        (
            json!({"result": {"outcome": {"optionId": "allow"}}}),
            "allow",
        ),
        (
            json!({"result": {"outcome": {"optionId": "reject"}}}),
            "deny",
        ),
        (
            json!({"result": {"outcome": {"outcome": "cancelled"}}}),
            "deny",
        ),
        (json!({"error": {"code": 1}}), "deny"),
    ] {
        let (mut fixture, _) = start_claude_turn();
        let effects = fixture.send_from_process(build_claude_request("can_use_tool", "NewTool"));
        let request = effects.to_client.last().unwrap();
        assert_eq!(request["params"]["toolCall"]["kind"], "other");
        response["id"] = request["id"].clone();
        let decision = &fixture.send_from_client(&response).to_process[0];
        assert_eq!(decision["response"]["response"]["behavior"], expected);
    }
}

#[test]
fn claude_session_with_unknown_option_starts_no_process() {
    let mut fixture = TranslatorFixture::new(ClaudeTranslator::default());
    let effects = fixture.open_session(&json!({"claudeCode": {"options": {"newLimit": true}}}));
    assert!(effects.arguments.is_empty());
    assert!(
        effects.to_client[0]["error"]
            .to_string()
            .contains("newLimit")
    );
}

#[test]
fn claude_steer_with_separate_result_extends_the_turn() {
    let (mut fixture, prompt_uuid) = start_claude_turn();
    let steer_uuid =
        fixture.send_prompt("steer", "_session/steering").to_process[0]["uuid"].clone();
    let responses = [prompt_uuid, steer_uuid].map(|uuid| {
        let result =
            json!({"type": "result", "user_message_uuids": [uuid], "usage": {"input_tokens": 3}});
        let frames = fixture.send_from_process(result).to_client;
        frames.into_iter().find(|frame| frame["id"] == PROMPT_ID)
    });
    assert_eq!(responses[0], None);
    assert_eq!(
        responses[1].as_ref().unwrap()["result"]["usage"]["inputTokens"],
        6
    );
}

#[test]
fn claude_refusal_sends_the_explanation_and_the_fallback_notice() {
    let (mut fixture, uuid) = start_claude_turn();
    let fallback = json!({
        "type": "system",
        "subtype": "model_refusal_fallback",
        "original_model": "a",
        "fallback_model": "b",
    });
    let notice = json!({"type": "system", "subtype": "informational", "level": "notice"});
    for message in [fallback, notice] {
        let frames = fixture.send_from_process(message).to_client;
        assert_eq!(frames[0]["params"]["update"]["sessionUpdate"], "notice");
    }
    let result = json!({
        "type": "result",
        "user_message_uuids": [uuid],
        "stop_reason": "refusal",
        "is_error": true,
        "result": "Explanation",
    });
    let frames = fixture.send_from_process(result).to_client;
    assert_eq!(
        frames[0]["params"]["update"]["content"]["text"],
        "Explanation"
    );
    assert_eq!(frames.last().unwrap()["result"]["stopReason"], "refusal");
}

#[test]
fn codex_session_without_login_opens_only_with_an_overridden_provider() {
    for (overrides, is_refused) in [("{}", true), (r#"{"model_provider": "local"}"#, false)] {
        let mut fixture = TranslatorFixture::new(CodexTranslator::new("read-only", overrides));
        let id = fixture.open_session(&Value::Null).to_process[0]["id"].clone();
        let account = json!({"requiresOpenaiAuth": true, "account": null});
        let effects = fixture.send_from_process(json!({"id": id, "result": account}));
        assert_eq!(effects.to_process.is_empty(), is_refused);
        assert_eq!(effects.to_client.len(), usize::from(is_refused));
    }
}

#[test]
fn claude_exit_during_a_turn_ends_the_engine() {
    let (mut fixture, _) = start_claude_turn();
    fixture
        .translator
        .handle_process_exit(fixture.process, 137, &mut fixture.output);
    assert_eq!(fixture.take_effects().exit_code, Some(137));
}

#[test]
fn claude_text_with_lone_surrogate_is_delivered() {
    let line = r#"{"type": "stream_event",
        "event": {"type": "content_block_delta", "delta": {"text": "a\ud83d"}}}"#;
    let effects = start_claude_turn().0.send_from_process(line);
    assert_eq!(
        effects.to_client[0]["params"]["update"]["content"]["text"],
        "a\u{fffd}"
    );
}

#[test]
fn codex_cancel_before_turn_start_interrupts_on_start() {
    let mut fixture = start_codex_turn();
    assert!(fixture.send_cancel().to_process.is_empty());
    let params = json!({"threadId": "s", "turn": {"id": "t"}});
    let effects = fixture.send_from_process(json!({"method": "turn/started", "params": params}));
    assert_eq!(effects.to_process[0]["method"], "turn/interrupt");
}

#[test]
fn codex_patch_with_move_lists_both_paths() {
    let diff = "@@ -1,2 +1,2 @@\n same\n--- old\n+++ new\n\n\nMoved to: /b";
    let change = json!({"path": "/a", "kind": {"type": "update", "move_path": "/b"}, "diff": diff});
    let item = json!({"type": "fileChange", "id": "i", "changes": [change]});
    let effects = start_codex_turn().send_from_process(build_codex_item(&item));
    let call = &effects.to_client[0]["params"]["update"];
    assert_eq!(call["locations"], json!([{"path": "/a"}, {"path": "/b"}]));
    assert_eq!(call["content"][1]["oldText"], "same\n-- old\n");
    assert_eq!(call["content"][1]["newText"], "same\n++ new\n");
}

#[test]
fn codex_mcp_approval_among_parallel_calls_names_the_right_call() {
    let mut fixture = start_codex_turn();
    for id in ["a", "b"] {
        let item = json!({
            "type": "mcpToolCall",
            "id": id,
            "server": "m",
            "tool": "t",
            "arguments": {"x": id},
        });
        fixture.send_from_process(build_codex_item(&item));
    }
    let mut send_elicitation = |meta: Value| {
        let params = json!({"threadId": "s", "serverName": "m", "_meta": meta});
        let method = "mcpServer/elicitation/request";
        fixture.send_from_process(json!({"id": 1, "method": method, "params": params}))
    };
    let question = send_elicitation(Value::Null);
    assert_eq!(question.to_process[0]["result"]["action"], "decline");
    let approval = send_elicitation(json!({
            "codex_approval_kind": "mcp_tool_call",
        "tool_name": "t",
        "tool_params": {"x": "b"},
    }));
    assert_eq!(
        approval.to_client[0]["params"]["toolCall"]["toolCallId"],
        "b"
    );
}

fn list_sample_lines() -> Vec<Vec<u8>> {
    let input = json!({"file_path": "/w/a", "offset": 2, "limit": 3});
    let call = json!({"type": "tool_use", "id": "t", "name": "Read", "input": input});
    let change = json!({"path": "/a", "kind": {"type": "update"}, "diff": "@@\n-é\n+b\n"});
    let approval = json!({"threadId": "s", "itemId": "i", "command": "/bin/sh -c 'ls'"});
    let usage = json!({"threadId": "s", "tokenUsage": {"total": {"inputTokens": 4}}});
    let samples = [
        build_claude_request("can_use_tool", "Bash"),
        json!({"type": "assistant", "message": {"content": [call]}}),
        json!({"type": "user", "message": {"content": [{"tool_use_id": "t"}]}}),
        json!({"type": "result", "is_error": true, "errors": ["failed"]}),
        build_codex_item(&json!({"type": "fileChange", "id": "i", "changes": [change]})),
        json!({"id": 1, "method": "item/fileChange/requestApproval", "params": approval}),
        json!({"id": 2, "method": "item/commandExecution/requestApproval", "params": approval}),
        json!({"method": "thread/tokenUsage/updated", "params": usage}),
        json!({"method": "turn/completed", "params": {"threadId": "s", "turn": {}}}),
    ];
    samples.map(|sample| sample.to_string().into_bytes()).into()
}

proptest! {
    #![proptest_config(create_proptest_config())]
    #[test]
    fn fuzz_engine_lines_approve_nothing_and_end_a_turn_once(
        lines in prop::collection::vec(
            prop::sample::select(list_sample_lines()).prop_flat_map(mutate_bytes),
            1..12,
        ),
    ) {
        let (mut claude, mut codex) = (start_claude_turn().0, start_codex_turn());
        let mut response_counts = [0; 2];
        for line in &lines {
            let line = String::from_utf8_lossy(line);
            let all_effects = [claude.send_from_process(&line), codex.send_from_process(&line)];
            for (effects, count) in all_effects.iter().zip(&mut response_counts) {
                *count += effects.to_client.iter().filter(|frame| frame["id"] == PROMPT_ID).count();
                for message in &effects.to_process {
                    prop_assert_ne!(&message["response"]["response"]["behavior"], "allow");
                    prop_assert_ne!(&message["result"]["decision"], "accept");
                }
            }
        }
        prop_assert!(response_counts.iter().all(|&count| count <= 1));
    }
}
