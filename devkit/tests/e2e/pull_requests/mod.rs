//! Pull requests: the forge tools, polling, follow-up turns and the restart after a merge.

mod gitea;
mod polling;
mod real_adapters;
mod tools;

use devkit::{
    environment::TestEnvironment,
    forge_api::{FORGE_TOKEN, MockForge},
    hub::{MockHub, MockHubTurnHandle},
    script::{self, AgentScriptStep},
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::assert_contains_all;

const BRANCH: &str = "room/a--t1";

/// Defines a module `$check` with a test for each mock forge.
macro_rules! for_each_forge {
    ($($check:ident),+) => {$(
        mod $check {
            #[test]
            fn github() {
                super::$check("github");
            }

            #[test]
            fn gitlab() {
                super::$check("gitlab");
            }
        }
    )+};
}
use for_each_forge;

struct ForgeFixture {
    env: TestEnvironment,
    hub: MockHub,
    forge: MockForge,
}

impl ForgeFixture {
    fn start(kind: &'static str, flags: &[&str]) -> Self {
        let mut env = TestEnvironment::default();
        let forge = MockForge::start(&env, kind);
        let hub = env.start_daemon_and_pair_hub(&[&forge.get_flags(), flags].concat());
        env.store_secret("FORGE_TOKEN", FORGE_TOKEN);
        Self { env, hub, forge }
    }

    /// Starts the fixture, and opens pull request 1.
    fn start_with_pull_request(kind: &'static str, flags: &[&str]) -> Self {
        let fixture = Self::start(kind, flags);
        assert_contains_all(fixture.push_and_open("first"), &["Opened pull request #1"]);
        fixture
    }

    fn start_turn(&self, steps: &[AgentScriptStep]) -> MockHubTurnHandle {
        start_thread_turn(&self.hub, &script::encode_script_as_prompt(steps))
    }

    #[track_caller]
    fn run_shell(&self, command: &str) -> String {
        self.start_turn(&[script::build_shell_step(command)])
            .expect_completed_reply()
    }

    #[track_caller]
    fn call_tool(&self, tool: &str, arguments: Value) -> String {
        self.start_turn(&[script::build_forge_step(tool, arguments)])
            .expect_completed_reply()
    }

    /// Commits the new file `name`, pushes, and returns the result of `open_pull_request`.
    #[track_caller]
    fn push_and_open(&self, name: &str) -> String {
        self.run_shell(&format!("{} && git push -q", format_commit_command(name)));
        self.call_tool(
            "open_pull_request",
            json!({"title": name, "body": "The description."}),
        )
    }
}

fn format_commit_command(name: &str) -> String {
    format!("echo {name} >{name} && git add {name} && git commit -qm {name}")
}

/// Starts a turn by `ann` in the thread `t1` of the room `a`.
fn start_thread_turn(hub: &MockHub, prompt: &str) -> MockHubTurnHandle {
    let sender = json!({"_id": "id-ann", "username": "ann"});
    hub.start_turn(
        "a",
        prompt,
        json!({"threadId": "t1", "sessionKey": "a:t1", "sender": sender}),
    )
}

/// Returns the texts of the daemon's posts in the thread that contain `substring`.
fn list_thread_posts(hub: &MockHub, substring: &str) -> Vec<String> {
    hub.state.with_lock(|state| {
        let posts = state
            .posts
            .iter()
            .filter(|post| post["roomId"] == "a" && post["tmid"] == "t1");
        let texts = posts.filter_map(|post| post["text"].as_str());
        texts
            .filter(|text| text.contains(substring))
            .map(Into::into)
            .collect()
    })
}

#[track_caller]
fn wait_for_thread_post(hub: &MockHub, substring: &str) -> String {
    wait_until(&format!("a post with {substring:?}"), || {
        !list_thread_posts(hub, substring).is_empty()
    });
    list_thread_posts(hub, substring).remove(0)
}

/// Waits for exactly one proposal, and returns the id.
#[track_caller]
fn wait_for_single_proposal(env: &TestEnvironment) -> String {
    let list_proposals = || env.run_harnessctl_json(&["proposals"])["proposals"].take();
    wait_until("a proposal", || list_proposals()[0].is_object());
    let proposals = list_proposals();
    assert!(proposals[1].is_null(), "{proposals}");
    proposals[0]["id"].as_str().unwrap().into()
}
