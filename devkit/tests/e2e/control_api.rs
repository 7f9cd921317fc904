//! The gRPC control API, as used by clients other than `harnessctl`, and version mismatches.

use std::{os::unix::process::CommandExt, process::Stdio};

use devkit::{
    environment::{CommandOutput, TestEnvironment},
    script::AgentScriptStep::SendUpdate,
    server::RUNTIME,
};
use futures_util::{StreamExt, stream};
use harness_proto::v1::{RoomRequest, harness_client::HarnessClient};
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::assert_contains_all;

fn connect_control_socket(env: &TestEnvironment) -> Channel {
    let endpoint = Endpoint::from_shared(format!(
        "unix://{}",
        env.get_control_socket_path().display()
    ))
    .unwrap();
    RUNTIME
        .block_on(endpoint.initial_stream_window_size(1 << 16).connect())
        .unwrap()
}

#[test]
fn socket_is_accessible_only_to_the_owner() {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    assert_eq!(
        env.run_host_shell("cd $XDG_RUNTIME_DIR; stat -c %a harnessd harnessd/control.sock"),
        "700\n600\n"
    );
}

#[test]
fn health_check_reports_serving() {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    let channel = connect_control_socket(&env);
    RUNTIME.block_on(async {
        let health = HealthClient::new(channel)
            .check(HealthCheckRequest {
                service: "harness.v1.Harness".into(),
            })
            .await
            .unwrap();
        assert_eq!(health.get_ref().status(), ServingStatus::Serving);
    });
}

#[test]
fn reflection_lists_the_services() {
    let mut env = TestEnvironment::default();
    env.start_daemon();
    let channel = connect_control_socket(&env);
    RUNTIME.block_on(async {
        let request = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let mut responses = ServerReflectionClient::new(channel)
            .server_reflection_info(stream::iter([request]))
            .await
            .unwrap()
            .into_inner();
        assert_contains_all(
            format!("{:?}", responses.next().await),
            &["harness.v1.Harness", "grpc.health.v1.Health"],
        );
    });
}

#[test]
#[ignore = "needs root"]
fn call_from_another_user_is_rejected_despite_file_mode() {
    let mut env = TestEnvironment::for_user(65534, "bin");
    env.start_daemon();
    assert_contains_all(
        CommandOutput::run_and_capture(
            env.build_command("harnessctl")
                .uid(0)
                .gid(0)
                .arg("status")
                .stdin(Stdio::null()),
            "",
        )
        .assert_exit_code(1),
        &["another user"],
    );
}

#[test]
fn stalled_watcher_gets_missed_event_and_blocks_no_turn() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let mut events = RUNTIME
        .block_on(HarnessClient::new(connect_control_socket(&env)).watch(RoomRequest::default()))
        .unwrap()
        .into_inner();
    let call = SendUpdate(serde_json::json!({
        "sessionUpdate": "tool_call",
        "toolCallId": "1",
        "title": "x".repeat(900),
        "status": "completed",
    }));
    hub.start_scripted_turn("a", &vec![call; 3000])
        .expect_completed_reply();
    let kinds = RUNTIME.block_on(async {
        let mut kinds = Vec::new();
        while kinds.last().is_none_or(|kind| kind != "done") {
            kinds.push(events.message().await.unwrap().unwrap().kind);
        }
        kinds.dedup();
        kinds
    });
    assert_eq!(kinds, ["turn", "tool", "missed", "tool", "done"]);
}

#[test]
fn command_against_older_daemon_prints_a_warning() {
    let mut env = TestEnvironment::default();
    // Like 0.1.0, this server reports no version.
    let socket = env.home.join("old.sock");
    let listener = RUNTIME.block_on(async { tokio::net::UnixListener::bind(&socket).unwrap() });
    let connections = stream::poll_fn(move |context| {
        listener
            .poll_accept(context)
            .map(|connection| Some(connection.map(|(stream, _)| stream)))
    });
    RUNTIME.spawn(
        tonic::transport::Server::builder()
            .add_service(tonic_health::server::health_reporter().1)
            .serve_with_incoming(connections),
    );
    assert_contains_all(
        env.run_harnessctl(&["rooms", "--socket", "old.sock"])
            .stderr,
        &["Warning: harnessd is older", "service restart"],
    );
    assert_contains_all(
        env.run_harnessctl(&["usage", "--socket", "old.sock"])
            .stderr,
        &["too old for this command"],
    );
    env.start_daemon();
    assert_eq!(env.run_harnessctl(&["rooms"]).stderr, "");
}
