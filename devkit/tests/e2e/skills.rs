//! Installation and atomic update of the hub's skills bundle.

use std::{os::unix::process::CommandExt, thread};

use devkit::{
    environment::{CommandOutput, Signal, TestEnvironment},
    hub::{MockHub, build_gzipped_tar, build_skills_bundle, build_skills_manifest},
    script::build_shell_step,
    wait::wait_until,
};

use crate::assert_contains_all;

const READ_SKILL_FILES: &str =
    "cat .privos/skills/a/SKILL.md .privos/skills/b/SKILL.md .privos/skill-sdk/sdk.py";

/// Builds a bundle in which the version and the content of each file are `name`.
fn build_versioned_skills_bundle(name: &str) -> Option<Vec<u8>> {
    Some(build_skills_bundle(
        name,
        &[
            "skills/a/SKILL.md",
            "agent-room/skills/b/SKILL.md",
            "skill-sdk/sdk.py",
        ]
        .map(|path| (path, name)),
    ))
}

fn start_daemon_with_skills(skills: Option<Vec<u8>>, flags: &[&str]) -> (TestEnvironment, MockHub) {
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("quill", None);
    hub.state.with_lock(|state| state.skills_bundle = skills);
    env.start_daemon();
    env.pair_agent(&hub, flags);
    (env, hub)
}

/// Returns each line of each installed file, prefixed with the path.
fn dump_installed_skills(env: &TestEnvironment) -> String {
    env.run_host_shell("cd privos-harness/quill/.privos; find . -type f | sort | xargs grep -H ''")
}

fn start_daemon_with_initial_skills() -> (TestEnvironment, MockHub) {
    start_daemon_with_skills(
        Some(build_skills_bundle(
            "1",
            &[
                ("skills/old/SKILL.md", "in ${PRIVOS_SKILL_DIR}"),
                ("skills/a/run.sh", ""),
            ],
        )),
        &[],
    )
}

#[test]
fn skills_install_expands_templates_and_sets_modes() {
    let (env, hub) = start_daemon_with_initial_skills();
    let skills = env.get_workspace_path().join(".privos/skills");
    assert_eq!(
        hub.run_shell_in_room(
            "a",
            "cd .claude/skills; cat old/SKILL.md; stat -c ' %a' old/SKILL.md a/run.sh"
        ),
        format!("in {}/old 644\n 755\n", skills.display())
    );
    assert_eq!(
        hub.wait_for_hello(1)["skillsManifest"]["sandboxVersion"],
        "1"
    );
}

#[test]
fn skills_update_with_same_version_is_up_to_date() {
    let (env, hub) = start_daemon_with_initial_skills();
    hub.get_scripted_agent_state("a");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["skills", "update"]),
        &["up to date"],
    );
}

#[test]
fn skills_update_keeps_user_files_and_overwrites_edits_only_if_forced() {
    let (env, hub) = start_daemon_with_initial_skills();
    hub.get_scripted_agent_state("a");
    let skills = env.get_workspace_path().join(".privos/skills");
    env.write_file(skills.join("mine/SKILL.md"), "mine");
    env.write_file(skills.join("a/run.sh"), "edited");
    hub.state
        .with_lock(|state| state.skills_bundle = build_versioned_skills_bundle("2"));
    assert_contains_all(
        env.run_harnessctl(&["skills", "update"])
            .assert_exit_code(4),
        &["skills/a/run.sh", "--force"],
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["start"]),
        &["The skills were not updated"],
    );
    env.run_harnessctl_expecting_success(&["skills", "update", "--force"]);
    assert_eq!(
        hub.run_shell_in_room("a", format!("{READ_SKILL_FILES}; ls .privos/skills/")),
        "222a\nb\nmine\n"
    );
    assert_eq!(hub.count_received_hellos(), 1);
}

#[test]
fn skills_bundle_invalid_at_start_is_reported_and_blocks_no_turn() {
    let (env, hub) = start_daemon_with_skills(Some(b"no archive".into()), &[]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status", "--check"]),
        &["The skills were not updated"],
    );
    assert_eq!(hub.run_shell_in_room("a", "echo fine"), "fine\n");
}

#[test]
fn no_skills_flag_installs_nothing() {
    let (env, hub) = start_daemon_with_skills(build_versioned_skills_bundle("1"), &["--no-skills"]);
    assert!(
        hub.wait_for_hello(1).get("skillsManifest").is_none()
            && env.run_harnessctl_json(&["skills", "list"])["skills"] == serde_json::json!([])
    );
}

#[test]
fn skills_update_with_invalid_bundle_changes_nothing() {
    let (env, hub) = start_daemon_with_skills(build_versioned_skills_bundle("1"), &[]);
    let before = dump_installed_skills(&env);
    let complete = build_versioned_skills_bundle("2").unwrap();
    let manifest_json = build_skills_manifest("2", &[("skills/a/x", "x")]);
    let invalid_bundles = [
        (complete[..complete.len() / 2].to_vec(), "refused"),
        (complete[..complete.len() - 4].to_vec(), "refused"),
        (vec![0; 11 << 20], "over 10 MiB"),
        (
            build_skills_bundle("2", &[("skills/a/x", &"0".repeat(6 << 20))]),
            "over 5 MiB",
        ),
        (
            build_gzipped_tar(&[("MANIFEST.json", &manifest_json), ("skills/a/x", "y")]),
            "digest",
        ),
        (
            build_gzipped_tar(&[("MANIFEST.json", &manifest_json)]),
            "missing",
        ),
        (
            build_gzipped_tar(&[
                ("MANIFEST.json", &manifest_json),
                ("skills/a/x", "x"),
                ("skills/a/y", "y"),
            ]),
            "not listed",
        ),
        (
            build_skills_bundle("2", &[("skills/a/x", "-> /etc/hostname")]),
            "link",
        ),
        (
            build_skills_bundle("2", &[("skills/a/../../../x", "x")]),
            "`..`",
        ),
        (build_skills_bundle("2", &[("/x", "x")]), "absolute"),
        (
            build_skills_bundle("2", &[("skills/a\\b", "x")]),
            "backslash",
        ),
        (
            build_skills_bundle("2", &[("skills/a/x", "x"), ("skills/a/x/y", "y")]),
            "Cannot prepare",
        ),
    ];
    for (archive, expected_error) in invalid_bundles {
        hub.state
            .with_lock(|state| state.skills_bundle = Some(archive));
        assert_contains_all(
            env.run_harnessctl(&["skills", "update"])
                .assert_exit_code(1),
            &[expected_error],
        );
        assert_eq!(dump_installed_skills(&env), before, "{expected_error}");
    }
}

#[test]
fn skills_update_killed_at_any_step_leaves_one_complete_version() {
    let (mut env, hub) = start_daemon_with_skills(build_versioned_skills_bundle("1"), &[]);
    env.write_file(
        env.get_workspace_path()
            .join(".privos/skills/mine/SKILL.md"),
        "mine",
    );
    env.run_harnessctl_expecting_success(&["stop"]);
    let old_files = dump_installed_skills(&env);
    env.run_host_shell("cp -a privos-harness/quill/.privos saved");
    hub.state
        .with_lock(|state| state.skills_bundle = build_versioned_skills_bundle("2"));
    env.run_harnessctl_expecting_success(&["skills", "update"]);
    let new_files = dump_installed_skills(&env);
    let mut observed_versions = Vec::new();

    for syscall in ["/^mkdir", "/^link", "/^rename", "/^unlink"] {
        for nth in 1.. {
            env.run_host_shell(
                "rm -r privos-harness/quill/.privos; cp -a saved privos-harness/quill/.privos",
            );
            // strace kills the daemon on entry to the nth matching system call.
            let inject = format!("--inject={syscall}:signal=KILL:when={nth}");
            env.stop_daemon(Signal::TERM);
            let mut traced = env
                .build_command("strace")
                .args(["-fo", "/dev/null", &inject, "harnessd"])
                .stderr(std::process::Stdio::null())
                .process_group(0)
                .spawn()
                .unwrap();
            wait_until("the daemon", || {
                env.run_harnessctl(&["agent", "policy"]).exit_code == 0
                    || traced.try_wait().unwrap().is_some()
            });
            let is_update_complete = env.run_harnessctl(&["skills", "update"]).exit_code == 0;
            CommandOutput::run_and_capture(
                env.build_command("kill")
                    .args(["-KILL", "--", &format!("-{}", traced.id())]),
                "",
            );
            traced.wait().unwrap();
            wait_until("the traced daemon to exit", || {
                devkit::machine::find_processes_referencing(&env.home).is_empty()
            });
            env.start_daemon();
            env.run_harnessctl_expecting_success(&["agent", "policy"]);
            observed_versions.push(
                [&old_files, &new_files]
                    .iter()
                    .position(|complete| **complete == dump_installed_skills(&env))
                    .unwrap_or_else(|| panic!("partial update after a kill at {syscall} {nth}")),
            );
            if is_update_complete {
                break;
            }
        }
    }
    assert!(
        observed_versions.len() > 20
            && observed_versions.contains(&0)
            && observed_versions.contains(&1),
        "{observed_versions:?}"
    );
}

#[test]
fn skills_update_during_turns_is_atomic() {
    let (env, hub) = start_daemon_with_skills(build_versioned_skills_bundle("0"), &[]);
    let mut versions = std::collections::BTreeSet::new();
    for round in 1..=25_u64 {
        hub.state.with_lock(|state| {
            state.skills_bundle = build_versioned_skills_bundle(&round.to_string())
        });
        let mut update = env
            .build_command("harnessctl")
            .args(["skills", "update"])
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap();
        // The delay varies the point of the update at which the turns arrive.
        thread::sleep(std::time::Duration::from_millis(round * 2));
        for turn in ["a", "b", "c", "d"]
            .map(|room| hub.start_scripted_turn(room, &[build_shell_step(READ_SKILL_FILES)]))
        {
            let contents = turn.expect_completed_reply();
            assert!(contents.parse::<u64>().is_ok(), "{contents}");
            assert_eq!(contents, contents[..contents.len() / 3].repeat(3));
            versions.insert(contents);
        }
        if !update.wait().unwrap().success() {
            env.run_harnessctl_expecting_success(&["skills", "update"]);
        }
    }
    assert!(versions.len() > 10);
}
