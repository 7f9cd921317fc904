//! Migration of the data that the Node bridge and 0.1.0 stored.

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::{MockHub, build_skills_bundle},
};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::assert_contains_all;

fn build_pairing_json(hub: &MockHub) -> String {
    let pairing = json!({
        "agentId": "quill",
        "hubUrl": hub.server.url,
        "botToken": hub.get_bot_token(),
        "agentRoomId": "home",
        "respondTo": "everyone",
    });
    pairing.to_string()
}

/// Writes the pairing, session, credentials and skills of the Node bridge, and starts the daemon.
fn start_daemon_with_legacy_data() -> (TestEnvironment, MockHub) {
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("quill", None);
    let room = env.home.join("old place/rooms/a");
    env.write_file(".privos/agent-harness/quill.json", build_pairing_json(&hub));
    env.write_file(
        ".privos/agent-harness/quill.sessions.json",
        json!({"key:a": {"acpSessionId": "old", "updatedAt": 1, "adapter": "codex", "cwd": room}})
            .to_string(),
    );
    env.write_file(room.join(".home/scripted-sessions/old/x"), "");
    env.write_file(room.join(".home/.codex/auth.json"), "old-refresh-token");
    env.write_file(
        "old place/.env",
        format!("PRIVOS_BOT_KEY={}\n", hub.get_bot_token()),
    );
    env.write_file(
        "old place/rooms/idle/.env",
        format!("MINE=1\nPRIVOS_BOT_KEY={}\n", hub.get_bot_token()),
    );
    env.write_file("old place/.privos/skills/a/SKILL.md", "as it lay");
    env.write_file(
        "old place/.privos/.skills-manifest.json",
        json!({"sandboxVersion": "7", "files": {}, "installedAt": "then"}).to_string(),
    );
    hub.state.with_lock(|state| {
        state.skills_bundle = Some(build_skills_bundle(
            "7",
            &[("skills/a/SKILL.md", "the hub's")],
        ))
    });

    env.start_daemon();
    (env, hub)
}

#[test]
fn node_bridge_pairing_is_imported_without_connecting() {
    let (env, hub) = start_daemon_with_legacy_data();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status"]),
        &["stopped; its hub answers", "everyone"],
    );
    assert!(
        hub.state.with_lock(|state| state.upgrade_times.is_empty()),
        "connecting would evict a Node bridge that still runs"
    );
}

fn start_agent_with_legacy_data() -> (TestEnvironment, MockHub) {
    let (env, hub) = start_daemon_with_legacy_data();
    env.run_harnessctl_expecting_success(&["stop"]);
    start_scripted_agent(&env, &[]);
    hub.wait_for_hello(1);
    (env, hub)
}

#[test]
fn node_bridge_adapter_workspace_session_and_skills_are_imported() {
    let (env, hub) = start_agent_with_legacy_data();
    assert_eq!(
        (
            &hub.wait_for_hello(1)["adapter"],
            &hub.wait_for_hello(1)["cwd"]
        ),
        (&json!("codex"), &json!(env.home.join("old place")))
    );
    assert_eq!(
        (
            &hub.get_scripted_agent_state("a")["session"],
            hub.run_shell_in_room("a", "cat .privos/skills/a/SKILL.md")
        ),
        (&json!("old"), "as it lay".into())
    );
}

#[test]
fn node_bridge_credential_copies_are_deleted() {
    let (env, hub) = start_agent_with_legacy_data();
    hub.get_scripted_agent_state("a");
    assert_eq!(
        [
            env.find_files_containing(&hub.get_bot_token()),
            env.find_files_containing("old-refresh-token")
        ]
        .concat(),
        [".privos/agent-harness/quill.json"]
    );
    assert_eq!(env.read_file("old place/rooms/idle/.env"), "MINE=1\n");
}

#[test]
fn node_bridge_session_is_cleared_by_reset_session() {
    let (env, hub) = start_agent_with_legacy_data();
    assert_eq!(hub.get_scripted_agent_state("a")["session"], "old");
    env.run_harnessctl_expecting_success(&["start", "--reset-session"]);
    assert_ne!(hub.get_scripted_agent_state("a")["session"], "old");
}

#[test]
fn session_without_directory_is_reset_only_by_its_room() {
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("quill", None);
    let rooms = ["reset", "removed", "kept"];
    let mut sessions = json!({});
    let write_session_state = |env: &TestEnvironment, room| {
        env.write_file(
            env.get_room_path(room)
                .join(format!(".home/scripted-sessions/old-{room}/x")),
            "",
        )
    };
    for room in rooms {
        sessions[format!("key:{room}")] =
            json!({"acpSessionId": format!("old-{room}"), "updatedAt": 1});
        write_session_state(&env, room);
    }
    env.write_file(".privos/agent-harness/quill.json", build_pairing_json(&hub));
    env.write_file(
        ".privos/agent-harness/quill.sessions.json",
        sessions.to_string(),
    );
    env.start_daemon();
    env.run_harnessctl_expecting_success(&[
        "start",
        "--command",
        "scripted-agent",
        "--policy",
        "agent-apply",
    ]);
    env.run_harnessctl_expecting_success(&["rooms", "reset", "reset"]);
    env.run_harnessctl_expecting_success(&["rooms", "remove", "removed"]);
    // Simulates an adapter that stores sessions outside the room directory.
    write_session_state(&env, "removed");
    env.restart_daemon(Signal::TERM, &hub);
    assert_eq!(
        rooms.map(|room| hub.get_scripted_agent_state(room)["session"] == format!("old-{room}")),
        [false, false, true]
    );
}

/// Pairs like the Node bridge and boots the daemon, which leaves the agent stopped.
fn start_daemon_with_legacy_pairing(env: &mut TestEnvironment) -> MockHub {
    let hub = MockHub::start("quill", None);
    env.write_file(".privos/agent-harness/quill.json", build_pairing_json(&hub));
    env.start_daemon();
    hub
}

fn start_scripted_agent(env: &TestEnvironment, flags: &[&str]) {
    let start = ["start", "--command=scripted-agent", "--policy=agent-apply"];
    env.run_harnessctl_expecting_success(&[&start, flags].concat());
}

#[test]
fn preamble_files_are_removed_once_after_start() {
    let mut env = TestEnvironment::default();
    let bridge_file = env.write_file(
        env.get_room_path("bridge").join("CLAUDE.md"),
        "bridge-preamble",
    );
    let generated_file = env.write_file(
        env.get_room_path("v1").join("CLAUDE.md"),
        "generated-preamble",
    );
    let user_file = env.write_file(env.get_room_path("v1").join("AGENTS.md"), "user-notes");
    env.write_file(
        env.get_room_path("v1").join(".home/.harnessd-written.json"),
        json!({"CLAUDE.md": hex::encode(Sha256::digest("generated-preamble"))}).to_string(),
    );
    let hub = start_daemon_with_legacy_pairing(&mut env);
    env.run_harnessctl_expecting_success(&["reload"]);
    assert!(bridge_file.exists(), "the Node bridge may still be running");

    start_scripted_agent(&env, &[]);
    assert!(!bridge_file.exists() && !generated_file.exists() && user_file.exists());
    assert_contains_all(
        env.find_files_containing("bridge-preamble").concat(),
        &[".set-aside"],
    );

    env.write_file(&bridge_file, "new-notes");
    env.restart_daemon(Signal::TERM, &hub);
    assert_eq!(
        hub.run_shell_in_room("bridge", "cat CLAUDE.md"),
        "new-notes"
    );
}

#[test]
fn skill_with_template_digest_is_updated_unless_edited() {
    for (suffix, expected_exit_code) in [("", 0), (" edited", 4)] {
        let mut env = TestEnvironment::default();
        let skill_directory = env.get_workspace_path().join(".privos/skills/a");
        let installed_text = format!("Run {}/run.sh{suffix}", skill_directory.display());
        let skill_file = env.write_file(skill_directory.join("SKILL.md"), &installed_text);
        let digest = hex::encode(Sha256::digest("Run ${PRIVOS_SKILL_DIR}/run.sh"));
        env.write_file(
            env.get_workspace_path()
                .join(".privos/.skills-manifest.json"),
            json!({"sandboxVersion": "7", "files": {"skills/a/SKILL.md": digest}}).to_string(),
        );
        let hub = start_daemon_with_legacy_pairing(&mut env);
        start_scripted_agent(&env, &[]);
        hub.state.with_lock(|state| {
            state.skills_bundle = Some(build_skills_bundle("8", &[("skills/a/SKILL.md", "new")]))
        });
        env.run_harnessctl(&["skills", "update"])
            .assert_exit_code(expected_exit_code);
        let expected_text = if suffix.is_empty() {
            "new"
        } else {
            &installed_text
        };
        assert_eq!(env.read_file(skill_file), expected_text);
    }
}

#[test]
fn clone_without_record_keeps_commits_and_tracks_base() {
    let mut env = TestEnvironment::default();
    env.write_file(
        ".gitconfig",
        "[user]\nname = Owner\nemail = owner@example.test\n",
    );
    env.run_host_shell(&format!(
        "git init -qb main site; git -C site commit -qm first --allow-empty
         git clone -q ~/site {0}; cd {0}
         git checkout -qb room/a; git commit -qm unpushed --allow-empty",
        env.get_room_path("a").join("site").display()
    ));
    let hub = start_daemon_with_legacy_pairing(&mut env);
    start_scripted_agent(&env, &["--repo", "site"]);
    assert_eq!(
        hub.run_shell_in_room("a", "git log --format=%s @{upstream}.."),
        "unpushed\n"
    );
}
