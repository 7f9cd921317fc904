//! Token usage is counted at the gateway, which enforces the daily limits.

use std::sync::Arc;

use axum::Router;
use devkit::{
    environment::{MODEL_KEY, Signal, TestEnvironment},
    hub::MockHub,
    model::{MockModel, MockModelAction},
    script::{AgentScriptStep, build_shell_step, encode_script_as_prompt},
    server::TestHttpServer,
    wait::{WaitableMutex, wait_until},
};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, chat_commands::build_sender_fields,
    offline_for_each,
};

/// Uses 12 tokens of input and 7 of output, and prints the HTTP status.
pub const MODEL_CALL_COMMAND: &str = concat!(
    r#"curl -so /dev/null -w '%{http_code} ' -H "x-api-key: $ANTHROPIC_API_KEY" "#,
    r#"-d '{"stream":true,"messages":[]}' $ANTHROPIC_BASE_URL/v1/messages"#
);

offline_for_each!(token_usage_is_counted_for_each_call:
    opencode = "opencode", claude = "claude", codex = "codex", gemini = "gemini", goose = "goose"
);

fn token_usage_is_counted_for_each_call(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &[]);
    fixture
        .start_scripted_model_turn(
            "a",
            &[
                MockModelAction::RunShell("true".into()),
                MockModelAction::SendText("Done.".into()),
            ],
        )
        .expect_completed_reply();
    wait_until("the usage of each call to be recorded", || {
        fixture.env.run_harnessctl_json(&["usage"])["rows"][0]["counted_tokens"]
            == 19 * fixture.model.count_model_calls()
    });
}

/// Serves the scripted agent, with the mock model as the model service.
pub fn start_daemon_with_mock_model(flags: &[&str]) -> (TestEnvironment, MockHub, MockModel) {
    let (mut env, model) = (TestEnvironment::default(), MockModel::start());
    env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
    let hub = env
        .start_daemon_and_pair_hub(&[&["--model-url", model.server.url.as_str()], flags].concat());
    (env, hub, model)
}

#[test]
fn daily_limits_apply_per_scope_and_persist_across_restart() {
    let (mut env, hub, model) =
        start_daemon_with_mock_model(&["--sender-daily-tokens", "30", "--daily-tokens", "70"]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "small", "--daily-tokens", "10"]);
    let start_turn = |room, sender, count| start_turn_with_model_calls(&hub, room, sender, count);
    assert_contains_all(
        start_turn("a", "eager", 3).expect_turn_failure(),
        &["Your daily limit of 30", "midnight"],
    );
    assert_eq!(
        start_turn("small", "second", 1).expect_completed_reply(),
        "200 "
    );
    env.restart_daemon(Signal::TERM, &hub);
    assert_contains_all(
        start_turn("small", "second", 1).expect_turn_failure(),
        &["This room's daily limit of 10"],
    );
    assert_eq!(
        start_turn("a", "second", 1).expect_completed_reply(),
        "200 "
    );
    assert_contains_all(
        start_turn("a", "third", 1).expect_turn_failure(),
        &["This agent's daily limit of 70"],
    );
    assert_eq!(model.count_model_calls(), 4);
}

#[test]
fn usage_report_groups_by_sender_and_room() {
    let (mut env, hub, _model) = start_daemon_with_mock_model(&["--sender-daily-tokens", "30"]);
    start_turn_with_model_calls(&hub, "a", "eager", 3).expect_turn_failure();
    start_turn_with_model_calls(&hub, "small", "second", 1).expect_completed_reply();
    env.restart_daemon(Signal::TERM, &hub);
    start_turn_with_model_calls(&hub, "a", "second", 1).expect_completed_reply();
    start_turn_with_model_calls(&hub, "a", "eager", 1).expect_turn_failure();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["usage", "--by", "sender"]),
        &["eager (id-eager)", "38"],
    );
    assert_eq!(
        env.run_harnessctl_json(&["usage", "--by", "room"])["rows"][0]["counted_tokens"],
        57
    );
}

fn start_turn_with_model_calls(
    hub: &MockHub,
    room: &str,
    sender: &str,
    count: usize,
) -> devkit::hub::MockHubTurnHandle {
    hub.start_turn(
        room,
        &encode_script_as_prompt(&[build_shell_step(vec![MODEL_CALL_COMMAND; count].join("; "))]),
        build_sender_fields(sender),
    )
}

#[test]
fn model_call_between_turns_is_refused() {
    let (env, hub, _model) = start_daemon_with_mock_model(&[]);
    hub.run_shell_in_room(
        "a",
        format!(
            "(while [ \"$({MODEL_CALL_COMMAND})\" = '200 ' ]; do sleep 0.2; done) >/dev/null 2>&1 &"
        ),
    );
    wait_until("the refused call in the history", || {
        env.run_harnessctl_expecting_success(&["history"])
            .contains("only during a turn")
    });
}

#[test]
fn session_cost_after_reopening_is_recorded_once() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    for total in 1..=3 {
        let cost =
            json!({"sessionUpdate": "usage_update", "cost": {"amount": total, "currency": "USD"}});
        hub.start_scripted_turn("a", &[AgentScriptStep::SendUpdate(cost)])
            .expect_completed_reply();
        assert_eq!(
            env.run_harnessctl_json(&["history"])["turns"][0]["cost_usd"],
            1.0
        );
        env.restart_daemon(Signal::TERM, &hub);
    }
}

/// Serves the scripted agent, with `router` as the model service.
pub fn start_daemon_with_model_router(
    router: Router,
    flags: &[&str],
) -> (TestEnvironment, MockHub, TestHttpServer) {
    let server = TestHttpServer::start(router, None);
    let mut env = TestEnvironment::default();
    env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
    let hub =
        env.start_daemon_and_pair_hub(&[&["--model-url", server.url.as_str()], flags].concat());
    (env, hub, server)
}

pub fn format_server_sent_events(events: &[Value]) -> String {
    events
        .iter()
        .map(|event| format!("data: {event}\n\n"))
        .collect()
}

#[test]
fn usage_lowered_by_a_later_chunk_takes_the_final_counts() {
    let usage = json!({"input_tokens": 100, "cache_read_input_tokens": 9900, "output_tokens": 50});
    let events = [
        json!({"message": {"usage": {"input_tokens": 10_000}}}),
        json!({"usage": usage}),
        json!({"type": "message_stop"}),
    ];
    let respond = move || async move {
        let chunks =
            events.map(|event| Ok::<_, std::io::Error>(format_server_sent_events(&[event])));
        axum::body::Body::from_stream(futures_util::stream::iter(chunks))
    };
    let (env, hub, _server) = start_daemon_with_model_router(Router::new().fallback(respond), &[]);
    assert_eq!(hub.run_shell_in_room("a", MODEL_CALL_COMMAND), "200 ");
    assert_eq!(
        env.run_harnessctl_json(&["history"])["turns"][0]["input_tokens"],
        100
    );
    assert_eq!(
        env.run_harnessctl_json(&["usage"])["rows"][0]["counted_tokens"],
        100 + 990 + 50
    );
}

#[test]
fn parallel_calls_under_a_token_limit_overshoot_by_at_most_eight() {
    let call_count = Arc::<WaitableMutex<usize>>::default();
    let counter = call_count.clone();
    let respond = move || async move {
        counter.with_lock(|count| *count += 1);
        // The latency of a model, during which the other calls reach the gateway.
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        axum::Json(json!({"usage": {"input_tokens": 50}}))
    };
    let (_env, hub, _server) =
        start_daemon_with_model_router(Router::new().fallback(respond), &["--daily-tokens", "40"]);
    let command = format!("{MODEL_CALL_COMMAND}?n=[1-40] -Z --parallel-immediate");
    assert_contains_all(
        hub.start_scripted_turn("a", &[build_shell_step(command)])
            .expect_turn_failure(),
        &["daily limit of 40"],
    );
    assert_eq!(call_count.with_lock(|count| *count), 8);
}
