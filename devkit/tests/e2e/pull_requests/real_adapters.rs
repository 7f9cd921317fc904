//! Each real adapter's own MCP client and permission requests, with the forge tools.

use devkit::forge_api::{
    FORGE_TOKEN, ISSUE_NUMBER, MockForge, MockPullRequest, build_forge_action,
};
use serde_json::{Value, json};

use super::{BRANCH, start_thread_turn, wait_for_single_proposal};
use crate::{adapters::RealAdapterFixture, offline_for_each};

offline_for_each!(write_under_ask_needs_one_approval_and_read_under_safe_needs_none:
    claude = "claude",
    codex = "codex",
    gemini = "gemini",
    goose = "goose",
    opencode = "opencode"
);

fn write_under_ask_needs_one_approval_and_read_under_safe_needs_none(adapter: &str) {
    let mut forge = None;
    let RealAdapterFixture { env, hub, model } =
        &RealAdapterFixture::start_with_setup(adapter, &["--permissions", "ask"], |env, _| {
            forge = Some(MockForge::start(env, "gitlab"));
        });
    let forge = forge.unwrap();
    env.store_secret("FORGE_TOKEN", FORGE_TOKEN);
    env.run_harnessctl_expecting_success(&[&["start"][..], &forge.get_flags()].concat());
    // A person has opened the branch's pull request.
    env.run_host_shell(&format!("git -C forge/site.git branch {BRANCH} main"));
    let pull = MockPullRequest {
        branch: BRANCH.into(),
        base: "main".into(),
        ..Default::default()
    };
    forge.state.with_lock(|state| state.pulls.push(pull));
    let start_call = |tool: &str, arguments: Value| {
        let action = build_forge_action(adapter, tool, arguments);
        start_thread_turn(hub, &model.register_model_script(&[action]))
    };

    let turn = start_call("comment_on_pull_request", json!({"body": "APPROVED-TEXT"}));
    let mut id = String::new();
    // An adapter may send the arguments after the request, which gives the proposal a new id.
    devkit::wait::wait_until("a proposal with the arguments", || {
        id = wait_for_single_proposal(env);
        env.run_harnessctl(&["proposals", "show", &id])
            .stdout
            .contains("APPROVED-TEXT")
    });
    assert!(forge.get_pull_request(1).comments.is_empty());
    env.run_harnessctl_expecting_success(&["approve", &id]);
    turn.expect_completed_reply();
    assert_eq!(forge.get_pull_request(1).comments.len(), 1);

    env.run_harnessctl_expecting_success(&["start", "--permissions", "safe"]);
    let number: u64 = ISSUE_NUMBER.parse().unwrap();
    start_call("get_issue", json!({"number": number})).expect_completed_reply();
    assert!(model.has_received_text("2 and 3 give -1"));
    assert!(!model.has_received_text(FORGE_TOKEN));
}
