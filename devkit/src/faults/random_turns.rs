//! Sends turns with random scripts, and checks each turn's text and status.

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::InjectedFault;
use crate::{
    hub::{MockHub, MockHubTurnHandle, unix_ms_from_now},
    script::{AgentScriptStep, build_text_step, encode_script_as_prompt},
    wait::wait_until,
};

/// The limit applies to each hub separately.
const MAX_TURNS_IN_FLIGHT: usize = 12;

/// Sends turns until `turn_count` have been accepted, and returns the outcome of each.
pub(super) fn run_random_turns(
    hub: &MockHub,
    room_count: usize,
    turn_count: usize,
    fault: InjectedFault,
    seed: u64,
    notify_started: impl Fn(),
) -> Vec<String> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut outcomes = Vec::new();
    while outcomes.len() < turn_count {
        wait_until("the hub connection", || hub.is_connected());
        // The window of active rooms moves as the round progresses.
        let first_room = outcomes.len() / 50;
        let batch: Vec<_> = (0..MAX_TURNS_IN_FLIGHT.min(turn_count - outcomes.len()))
            .map(|_| {
                start_random_turn(
                    hub,
                    (first_room + rng.random_range(0..9)) % room_count,
                    fault,
                    &mut rng,
                )
            })
            .collect();
        batch[0].0.wait_for_jsonrpc_response();
        notify_started();
        outcomes.extend(
            batch
                .iter()
                .filter_map(|(turn, expected_text, expected_status)| {
                    verify_turn_text_and_status(turn, expected_text, expected_status, fault)
                }),
        );
    }
    outcomes
}

/// Starts a turn with a random script. Returns the turn, the complete expected text, and the status
/// expected in the absence of faults.
fn start_random_turn(
    hub: &MockHub,
    room: usize,
    fault: InjectedFault,
    rng: &mut StdRng,
) -> (MockHubTurnHandle, String, &'static str) {
    let tag = format!("<{} r{room} {}>", hub.get_agent_id(), rng.random::<u32>());
    let (step, repeat_count, expected_status) = match rng.random_range(0..100) {
        0..2 => (AgentScriptStep::Crash, 0, "failed"),
        2..5 => (
            AgentScriptStep::WriteRaw("{\"not\": acp\n\u{0}\n".into(), 200),
            0,
            "completed",
        ),
        5..7 => (
            AgentScriptStep::StreamText(tag.clone(), 2000, 0),
            2000,
            "completed",
        ),
        7..12 => (AgentScriptStep::WaitForInterrupt, 0, "cancelled"),
        12..15 if fault == InjectedFault::AdaptersHang => (AgentScriptStep::Hang, 0, "failed"),
        _ => (build_text_step(&tag), 1, "completed"),
    };
    let timeout_ms = if fault == InjectedFault::AdaptersHang {
        1000
    } else {
        600_000
    };
    let turn = hub.start_turn(
        &format!("r{room}"),
        &encode_script_as_prompt(&[build_text_step(&tag), step]),
        json!({"deadlineMs": unix_ms_from_now(timeout_ms)}),
    );
    if expected_status == "cancelled" {
        hub.cancel_turn(&turn);
    }
    (turn, tag.repeat(repeat_count + 1), expected_status)
}

/// Checks the text and status of `turn`, and returns the outcome, or `None` if the turn was
/// rejected.
pub(super) fn verify_turn_text_and_status(
    turn: &MockHubTurnHandle,
    expected_text: &str,
    expected_status: &str,
    fault: InjectedFault,
) -> Option<String> {
    use InjectedFault::*;
    turn.wait_for_jsonrpc_response().get("result")?;
    let outcome = turn.try_wait_for_turn_done();
    let received_text = turn
        .get_frame_params_by_method("turn.chunk")
        .into_iter()
        .map(|mut chunk| chunk["chunk"].take())
        .chain(outcome.iter().map(|done| done["text"].clone()));
    received_text.for_each(|received_text| {
        assert!(
            expected_text.starts_with(&remove_late_replies(received_text.as_str().unwrap())),
            "another turn's text: {received_text}"
        )
    });
    let Some(done) = outcome else {
        assert!(
            fault.drops_hub_connection(),
            "unexpected disconnect under {fault:?}"
        );
        return Some("disconnected".into());
    };
    assert_eq!(
        done["sessionFresh"], false,
        "a session was lost under {fault:?}"
    );
    let text = done["text"].as_str()?;
    if let Some(agent_and_room) = expected_text
        .split(['<', '>'])
        .nth(1)
        .and_then(|tag| tag.rsplit_once(' '))
    {
        let room_prefix = format!("<{} ", agent_and_room.0);
        assert_eq!(
            text.matches('<').count(),
            text.matches(&room_prefix).count(),
            "another room's late reply"
        );
    }
    assert!(
        done["status"] != "completed" || remove_late_replies(text) == expected_text,
        "text is missing under {fault:?}"
    );
    assert!(
        done["status"] == expected_status || matches!(fault, AdaptersHang | DiskFills | ClockJumps),
        "expected status {expected_status} under {fault:?}, got {done}"
    );
    Some(done["status"].as_str()?.into())
}

/// Removes the replies of the turns that outlasted a connection from the start of `text`.
fn remove_late_replies(text: &str) -> String {
    let parts = text.split("\n\n---\n\n");
    parts
        .filter(|part| !part.starts_with("The connection was lost"))
        .collect()
}
