//! The posts about an open pull request, the follow-up turns, and the restart after a merge.

use std::time::Duration;

use devkit::{
    environment::Signal,
    forge_api::{MockCheck, MockComment, MockResponse},
    hub::unix_ms_from_now,
    script::{self, AgentScriptStep},
};
use serde_json::json;

use super::{
    BRANCH, ForgeFixture, for_each_forge, format_commit_command, list_thread_posts,
    start_thread_turn, wait_for_thread_post,
};
use crate::{assert_contains_all, assert_contains_none};

for_each_forge!(
    each_event_is_posted_once_across_restarts,
    rate_limit_pauses_requests_until_the_reset
);

fn each_event_is_posted_once_across_restarts(kind: &'static str) {
    let mut fixture = ForgeFixture::start_with_pull_request(kind, &[]);
    fixture
        .forge
        .set_checks(BRANCH, &[MockCheck::new("unit `@all`", Some(false), None)]);
    assert_contains_none(
        wait_for_thread_post(&fixture.hub, "#1 fails `unit"),
        &["@all"],
    );
    let summary = start_thread_turn(&fixture.hub, "!pr").expect_completed_reply();
    assert_contains_all(
        summary,
        &["#1 is open, as a draft", "1 failed", ".example/owner/site"],
    );
    let first_index = fixture.forge.state.with_lock(|state| state.requests.len());
    fixture.forge.wait_for_complete_poll(1);
    let requests = fixture
        .forge
        .state
        .with_lock(|state| state.requests[first_index..].to_vec());
    assert!(
        requests.iter().all(|(_, status)| *status == 304),
        "{requests:?}"
    );

    fixture.env.restart_daemon(Signal::KILL, &fixture.hub);
    let ForgeFixture { env, hub, forge } = &fixture;
    forge.wait_for_complete_poll(1);
    forge.set_checks(BRANCH, &[MockCheck::new("unit", Some(true), None)]);
    forge.update_pull_request(1, |pull| {
        (pull.reviews, pull.has_conflict) = (vec![("outsider", false), ("reviewer", true)], true);
    });
    wait_for_thread_post(hub, "conflict");
    forge.wait_for_complete_poll(1);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms"]),
        &["#1 open"],
    );
    forge.update_pull_request(1, |pull| pull.is_closed = true);
    wait_for_thread_post(hub, "was closed");
    let events = [
        "#1 fails",
        "passed all checks",
        "`reviewer` approved",
        "conflict",
        "was closed",
    ];
    assert_eq!(
        events.map(|event| list_thread_posts(hub, event).len()),
        [1; 5]
    );
    assert_eq!(list_thread_posts(hub, "outsider"), [""; 0]);
    let state = fixture
        .start_turn(&[AgentScriptStep::ReportState])
        .expect_scripted_agent_state();
    assert_contains_all(&state["blocks"], &events);
}

fn rate_limit_pauses_requests_until_the_reset(kind: &'static str) {
    let fixture = ForgeFixture::start_with_pull_request(kind, &[]);
    let forge = &fixture.forge;
    for status in [403, 429] {
        // A request of the previous poll cannot follow the injected response.
        forge.wait_for_complete_poll(1);
        let reset_ms = unix_ms_from_now(6000);
        let response = MockResponse::from_message(status, "API rate limit exceeded");
        let prefixed_names = ["x-ratelimit-remaining", "x-ratelimit-reset"];
        let [remaining, reset] =
            prefixed_names.map(|name| &name[if kind == "github" { 0 } else { 2 }..]);
        let response = match status {
            403 => response
                .with_header(remaining, 0)
                .with_header(reset, reset_ms / 1000),
            _ => response.with_header("retry-after", 4),
        };
        forge
            .state
            .with_lock(|state| state.injected_response = Some(("", response)));
        let delay = forge.state.wait_for("a request after the limit", |state| {
            let (limited_at, resumed_at) = state.injection_times;
            state
                .injected_response
                .is_none()
                .then_some(resumed_at? - limited_at?)
        });
        match status {
            403 => assert!(unix_ms_from_now(0) / 1000 >= reset_ms / 1000),
            _ => assert!(delay >= Duration::from_secs(4), "{delay:?}"),
        }
    }
    forge.set_checks(BRANCH, &[MockCheck::new("unit", Some(true), None)]);
    wait_for_thread_post(&fixture.hub, "passed all checks");
    assert_eq!(list_thread_posts(&fixture.hub, "").len(), 1);
}

#[test]
fn expired_token_is_posted_once_and_a_new_token_resumes_polling() {
    let fixture = ForgeFixture::start_with_pull_request("gitlab", &[]);
    fixture
        .env
        .store_secret("FORGE_TOKEN", "made-up-expired-token");
    wait_for_thread_post(&fixture.hub, "HTTP 401");
    let check_status = || fixture.env.run_harnessctl(&["status", "--check"]);
    assert_contains_all(check_status().stdout, &["The forge rejects FORGE_TOKEN"]);
    fixture
        .env
        .store_secret("FORGE_TOKEN", devkit::forge_api::FORGE_TOKEN);
    check_status().assert_exit_code(0);
    fixture
        .forge
        .update_pull_request(1, |pull| pull.is_closed = true);
    wait_for_thread_post(&fixture.hub, "was closed");
    assert_eq!(list_thread_posts(&fixture.hub, "HTTP 401").len(), 1);
}

#[test]
fn follow_up_skips_a_base_failure_and_stops_at_the_limit() {
    let fixture = ForgeFixture::start_with_pull_request("gitlab", &["--follow-up", "2"]);
    let ForgeFixture { env, hub, forge } = &fixture;
    let failure = [MockCheck::new("unit", Some(false), None)];
    forge.set_checks("main", &failure);
    forge.set_checks(BRANCH, &failure);
    forge.update_pull_request(1, |pull| pull.reviews.push(("outsider", false)));
    wait_for_thread_post(hub, "The base branch fails `unit` too");
    forge.wait_for_complete_poll(1);
    assert_contains_none(env.run_harnessctl_json(&["history"]), &["Follow-up"]);

    // The prompt of a follow-up has the comments, where the scripted agent finds this script.
    let prompt = script::encode_script_as_prompt(&[script::build_text_step("I looked.")]);
    forge.update_pull_request(1, |pull| {
        pull.comments
            .push(MockComment::new("reviewer", prompt, None))
    });
    forge.set_checks("main", &[]);
    assert_contains_all(
        wait_for_thread_post(hub, "Follow-up on pull request #1"),
        &["I looked."],
    );
    forge.update_pull_request(1, |pull| pull.reviews.push(("reviewer", false)));
    devkit::wait::wait_until("the second follow-up", || {
        list_thread_posts(hub, "I looked.").len() == 2
    });
    forge.set_checks(BRANCH, &[MockCheck::new("lint", Some(false), None)]);
    wait_for_thread_post(hub, "used all of its follow-up turns");
    forge.wait_for_complete_poll(1);
    let turns = env.run_harnessctl_json(&["history"])["turns"].take();
    let turns = turns.as_array().unwrap().iter();
    let follow_ups: Vec<_> = turns
        .filter(|turn| turn.to_string().contains("Follow-up"))
        .collect();
    assert_eq!(follow_ups.len(), 2);
    assert_contains_all(follow_ups[0], &["id-ann", "a reviewer requested changes"]);
}

#[test]
fn follow_up_for_a_blocked_requester_does_not_run() {
    let fixture = ForgeFixture::start_with_pull_request("gitlab", &["--follow-up", "1"]);
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--block-sender", "id-ann"]);
    fixture
        .forge
        .set_checks(BRANCH, &[MockCheck::new("unit", Some(false), None)]);
    assert_contains_all(
        wait_for_thread_post(&fixture.hub, "Follow-up"),
        &["failed", "blocked"],
    );
}

#[test]
fn turn_after_an_unpolled_merge_restarts_the_branch_with_unpushed_work() {
    let fixture = ForgeFixture::start_with_pull_request("gitlab", &[]);
    let ForgeFixture { env, hub, forge } = &fixture;
    env.run_harnessctl_expecting_success(&["start", "--forge-poll", "3600"]);
    fixture.push_and_open("second");
    fixture.run_shell(&format!(
        "{} && echo DRAFT >notes",
        format_commit_command("unpushed")
    ));
    forge.squash_merge(env, 1);

    let output = fixture.run_shell("git log --format=%s origin/main..HEAD; cat notes first");
    assert_eq!(output, "unpushed\nDRAFT\nfirst\n");
    wait_for_thread_post(hub, "#1 was merged");
    let arguments = json!({"title": "Early", "body": ""});
    assert_contains_all(
        fixture.call_tool("open_pull_request", arguments),
        &["no pushed change"],
    );
    assert_contains_all(fixture.push_and_open("next"), &["Opened pull request #2"]);
    let subjects = env.run_host_shell(&format!(
        "git -C forge/site.git log --format=%s main..{BRANCH}"
    ));
    assert_eq!(subjects, "next\nunpushed\n");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms"]),
        &["#2 open"],
    );
    let usage = env.run_harnessctl_json(&["usage"])["rows"][0].take();
    let counts = (&usage["open_pull_requests"], &usage["merged_pull_requests"]);
    assert_eq!(counts, (&json!(1), &json!(1)), "{usage}");
}

#[test]
fn failed_job_of_a_superseded_workflow_run_is_ignored() {
    for lacks_check_run_access in [false, true] {
        let fixture = ForgeFixture::start_with_pull_request("github", &[]);
        fixture.forge.state.with_lock(|state| {
            state.has_superseded_run = true;
            state.lacks_check_run_access = lacks_check_run_access;
        });
        let checks = [MockCheck::new("unit", Some(true), Some("log"))];
        fixture.forge.set_checks(BRANCH, &checks);
        wait_for_thread_post(&fixture.hub, "passed all checks");
        assert_eq!(list_thread_posts(&fixture.hub, "superseded"), [""; 0]);
    }
}

#[test]
fn token_rejected_in_a_tool_call_raises_the_condition() {
    let fixture = ForgeFixture::start("gitlab", &[]);
    let env = &fixture.env;
    env.store_secret("FORGE_TOKEN", "made-up-expired-token");
    assert_contains_all(
        fixture.call_tool("get_issue", json!({"number": 1})),
        &["HTTP 401"],
    );
    let status = env.run_harnessctl(&["status", "--check"]);
    assert_contains_all(status.stdout, &["The forge rejects FORGE_TOKEN"]);
}
