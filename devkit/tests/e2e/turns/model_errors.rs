//! Errors, retries and slow streams of the model service.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use devkit::{
    environment::Signal, machine, script::build_shell_step, server::TestHttpServer,
    wait::WaitableMutex,
};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture,
    assert_contains_all, assert_contains_none, offline_for_each,
    token_usage::{MODEL_CALL_COMMAND, format_server_sent_events, start_daemon_with_model_router},
};

offline_for_each!(empty_balance_on_each_turn_keeps_the_session:
    claude = "claude", codex = "codex", gemini = "gemini", goose = "goose", opencode = "opencode");

offline_for_each!(account_error_with_any_wording_keeps_the_session:
    claude = "claude", codex = "codex", gemini = "gemini", goose = "goose", opencode = "opencode");
offline_for_each!(rejected_conversation_is_replaced_by_a_working_session:
    claude = ("claude", "Bad block."),
    codex = ("codex", "Bad block."),
    goose_overflow = ("goose", "The request exceeds the available context size."));

fn account_error_with_any_wording_keeps_the_session(adapter: &str) {
    let mut fixture = RealAdapterFixture::start(adapter, &[]);
    fixture
        .hub
        .start_turn("a", "FIRST-MESSAGE", json!({}))
        .expect_completed_reply();
    let set_rejection = |fixture: &RealAdapterFixture, rejection| {
        fixture.model.state.with_lock(|state| {
            state.rejection = rejection;
            state.calls.clear();
        });
    };
    set_rejection(&fixture, Some(("", "This organization has been disabled.")));
    let errors = [(); 2].map(|()| {
        fixture
            .hub
            .start_turn("a", "Hello", json!({}))
            .expect_turn_failure()
    });
    assert_contains_all(&errors[1], &["has been disabled", "conversation is kept"]);
    set_rejection(&fixture, None);
    // The first iteration uses the live session, and the second the stored session.
    for _ in 0..2 {
        let turn = fixture.hub.start_turn("a", "Hello", json!({}));
        turn.expect_completed_reply();
        assert_eq!(turn.wait_for_turn_done()["sessionFresh"], false);
        assert!(fixture.model.has_received_text("FIRST-MESSAGE"));
        fixture.env.restart_daemon(Signal::TERM, &fixture.hub);
        set_rejection(&fixture, None);
    }
}

fn rejected_conversation_is_replaced_by_a_working_session(
    (adapter, message): (&str, &'static str),
) {
    let mut fixture = RealAdapterFixture::start(adapter, &[]);
    fixture
        .hub
        .start_turn("a", "FIRST-MESSAGE", json!({}))
        .expect_completed_reply();
    fixture
        .model
        .state
        .with_lock(|state| state.rejection = Some(("FIRST-MESSAGE", message)));
    fixture
        .hub
        .start_turn("a", "Hello", json!({}))
        .expect_turn_failure();
    for is_fresh in [true, false] {
        let turn = fixture.hub.start_turn("a", "Hello", json!({}));
        assert_eq!(turn.expect_completed_reply(), "Hello from the mock model.");
        assert_eq!(turn.wait_for_turn_done()["sessionFresh"], is_fresh);
        fixture.env.restart_daemon(Signal::TERM, &fixture.hub);
    }
    let is_overflow = message.contains("context size");
    fixture.model.state.with_lock(|state| {
        let (_, body) = state.calls.last().unwrap();
        assert_eq!(body.contains("Earlier messages"), !is_overflow);
    });
}

#[test]
fn claude_overflow_with_failed_compaction_recovers_at_the_next_message() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start("claude", &[]);
        let start_turn = |text: &str| fixture.hub.start_turn("a", text, json!({}));
        start_turn("Hello").expect_completed_reply();
        let message = "prompt is too long: 250000 tokens > 200000 maximum";
        fixture
            .model
            .state
            .with_lock(|state| state.rejection = Some(("LARGE-MESSAGE", message)));
        let errors = ["LARGE-MESSAGE", "Hello"].map(|text| start_turn(text).expect_turn_failure());
        assert_contains_all(&errors[1], &["next message starts a new conversation"]);
        let turn = start_turn("Hello");
        assert_eq!(turn.expect_completed_reply(), "Hello from the mock model.");
        assert_eq!(turn.wait_for_turn_done()["sessionFresh"], true);
    });
}

#[test]
fn codex_incomplete_response_names_the_output_limit() {
    machine::run_test_in_offline_namespace(|| {
        let respond = || async {
            let item = json!({"type": "message", "id": "m", "role": "assistant", "content": []});
            let response =
                json!({"id": "r", "incomplete_details": {"reason": "max_output_tokens"}});
            build_event_stream_response(&[
                json!({"type": "response.created", "response": {"id": "r"}}),
                json!({"type": "response.output_item.added", "item": item}),
                json!({"type": "response.output_text.delta", "item_id": "m", "delta": "Part"}),
                json!({"type": "response.incomplete", "response": response}),
            ])
        };
        let (fixture, _server) =
            start_adapter_with_model_router("codex", Router::new().fallback(respond));
        let turn = fixture.hub.start_turn("a", "Hello", json!({}));
        assert_contains_all(turn.expect_turn_failure(), &["limit of output tokens"]);
        assert_eq!(
            turn.wait_for_turn_done()["text"].as_str().unwrap().trim(),
            "Part"
        );
    });
}

/// Starts `adapter` with `router` as the model service.
fn start_adapter_with_model_router(
    adapter: &str,
    router: Router,
) -> (RealAdapterFixture, TestHttpServer) {
    let server = TestHttpServer::start(router, None);
    let fixture = RealAdapterFixture::start(adapter, &[]);
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--model-url", &server.url]);
    (fixture, server)
}

fn build_event_stream_response(events: &[Value]) -> Response {
    (
        [("content-type", "text/event-stream")],
        format_server_sent_events(events),
    )
        .into_response()
}

fn empty_balance_on_each_turn_keeps_the_session(adapter: &str) {
    let respond = || async {
        let error = json!({"type": "invalid_request_error", "message": "Credit balance too low."});
        (
            StatusCode::BAD_REQUEST,
            Json(json!({"type": "error", "error": error})),
        )
    };
    let server = TestHttpServer::start(Router::new().fallback(respond), None);
    let fixture = RealAdapterFixture::start(adapter, &[]);
    fixture
        .hub
        .start_turn("a", "Hello", json!({}))
        .expect_completed_reply();
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--model-url", &server.url]);
    for _ in 0..3 {
        let turn = fixture.hub.start_turn("a", "Hello", json!({}));
        assert_contains_all(turn.expect_turn_failure(), &["has no credit balance"]);
        assert_contains_none(turn.expect_turn_failure(), &["afresh"]);
        assert_eq!(turn.wait_for_turn_done()["sessionFresh"], false);
    }
}

#[test]
fn codex_error_inside_a_stream_is_classified() {
    machine::run_test_in_offline_namespace(|| {
        let error_code = Arc::<WaitableMutex<&str>>::default();
        let current_code = error_code.clone();
        let respond = move || async move {
            let error = json!({"code": current_code.with_lock(|code| *code), "message": "Failed."});
            build_event_stream_response(&[
                json!({"type": "response.created", "response": {"id": "r"}}),
                json!({"type": "response.failed", "response": {"id": "r", "error": error}}),
            ])
        };
        let (fixture, _server) =
            start_adapter_with_model_router("codex", Router::new().fallback(respond));
        for (code, expected) in [
            ("insufficient_quota", "usage limit"),
            ("context_length_exceeded", "too long for the model"),
        ] {
            error_code.with_lock(|current| *current = code);
            assert_contains_all(
                fixture
                    .hub
                    .start_turn("a", "Hello", json!({}))
                    .expect_turn_failure(),
                &[expected],
            );
        }
    });
}

#[test]
fn gemini_retried_stream_replaces_the_partial_reply() {
    machine::run_test_in_offline_namespace(|| {
        let call_count = Arc::<WaitableMutex<usize>>::default();
        let counter = call_count.clone();
        let respond = move || async move {
            let index = counter.with_lock(|count| std::mem::replace(count, *count + 1));
            // Gemini retries the first two streams because of `finish_reason`.
            let (text, finish_reason) = match index {
                0 => ("The who", Value::Null),
                1 => ("The whole", json!("MALFORMED_FUNCTION_CALL")),
                _ => ("The whole reply.", json!("STOP")),
            };
            let content = json!({"role": "model", "parts": [{"text": text}]});
            let candidate = json!({"content": content, "finishReason": finish_reason});
            build_event_stream_response(&[json!({"candidates": [candidate]})])
        };
        let (fixture, _server) =
            start_adapter_with_model_router("gemini", Router::new().fallback(respond));
        assert_eq!(
            fixture
                .hub
                .start_turn("a", "Hello", json!({}))
                .expect_completed_reply(),
            "The whole reply."
        );
        assert_eq!(call_count.with_lock(|count| *count), 3);
    });
}

#[test]
fn stream_longer_than_the_idle_timeout_counts_as_activity() {
    let respond = || async {
        let events = stream::iter(0..25).then(|_| async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            Ok::<_, Infallible>(format_server_sent_events(&[
                json!({"type": "content_block_delta"}),
            ]))
        });
        Body::from_stream(events)
    };
    let (_env, hub, _server) =
        start_daemon_with_model_router(Router::new().fallback(respond), &["--idle-timeout", "4"]);
    assert_eq!(
        hub.start_scripted_turn("a", &[build_shell_step(MODEL_CALL_COMMAND)])
            .expect_completed_reply(),
        "200 "
    );
}
