//! `rooms remove`, `prune` and `restore`: the check for unpushed work, and the trash.

use std::fs;

use devkit::{
    environment::{Signal, TestEnvironment},
    machine,
    wait::wait_until,
};

use crate::{
    assert_contains_all,
    durability::create_environment_with_small_home,
    inspection::{COMMIT_WORK, assert_script_succeeds_in_room, start_daemon_with_git_server},
};

const TRASH_DIRECTORY: &str = "privos-harness/quill/rooms/.trash";

/// Returns the rooms in the trash, oldest first.
fn list_trashed_rooms(env: &TestEnvironment) -> Vec<String> {
    let names = env.run_host_shell(&format!("ls {TRASH_DIRECTORY} | cut -d- -f2-"));
    names.lines().map(Into::into).collect()
}

#[test]
fn restore_returns_files_clone_and_conversation() {
    let (mut env, hub, _forge) = start_daemon_with_git_server(&[]);
    assert_script_succeeds_in_room(&hub, "a", "echo REPORT >../report");
    let session = hub.get_scripted_agent_state("a")["session"].take();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]),
        &["rooms restore a"],
    );
    assert!(!env.get_room_path("a").exists());
    // `prune` deletes the mirrors that no room uses.
    env.run_harnessctl_expecting_success(&["rooms", "prune", "--older-than", "30d"]);
    env.restart_daemon(Signal::KILL, &hub);
    assert_contains_all(
        env.run_harnessctl(&["rooms", "restore", "b"])
            .assert_exit_code(2),
        &["has: a"],
    );

    env.run_harnessctl_expecting_success(&["rooms", "restore", "a"]);
    assert_eq!(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        ""
    );
    assert_eq!(hub.get_scripted_agent_state("a")["session"], session);
    let output = hub.run_shell_in_room("a", "cat ../report; git log --format=%s; ls ..");
    assert_eq!(output, "REPORT\nAdd add.sh\nreport\nsite\n");
    assert!(list_trashed_rooms(&env).is_empty());
}

#[test]
fn restore_does_not_overwrite_a_new_room() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    assert_script_succeeds_in_room(&hub, "a", "echo OLD >file");
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    assert_script_succeeds_in_room(&hub, "a", "test ! -e file; echo NEW >file");
    assert_contains_all(
        env.run_harnessctl(&["rooms", "restore", "a"])
            .assert_exit_code(3),
        &[TRASH_DIRECTORY],
    );
    assert_eq!(hub.run_shell_in_room("a", "cat file"), "NEW\n");

    env.run_harnessctl_expecting_success(&["rooms", "remove", "a", "--force"]);
    env.run_harnessctl_expecting_success(&["rooms", "restore", "a"]);
    assert_eq!(hub.run_shell_in_room("a", "cat file"), "OLD\n");
}

#[test]
fn remove_with_force_deletes_trashed_room() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    assert_script_succeeds_in_room(&hub, "a", "echo OLD >file");
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    assert_eq!(list_trashed_rooms(&env), ["a"]);
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a", "--force"]);
    assert!(list_trashed_rooms(&env).is_empty());
}

#[test]
fn trash_deletes_a_deep_unreadable_tree() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let nesting_script =
        "import os\nfor _ in range(5000): os.mkdir('d'); os.chdir('d')\nos.chmod('..', 0)";
    assert_script_succeeds_in_room(&hub, "a", &format!("python3 -c \"{nesting_script}\""));
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    assert_eq!(list_trashed_rooms(&env), ["a"]);
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a", "--force"]);
    assert!(list_trashed_rooms(&env).is_empty());
}

#[test]
fn trash_deletes_expired_and_incomplete_entries() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    for (room, age_hours) in [("expired", 7 * 24 + 1), ("recent", 7 * 24 - 1)] {
        assert_script_succeeds_in_room(&hub, room, "true");
        env.run_harnessctl_expecting_success(&["rooms", "remove", room]);
        env.stop_daemon(Signal::TERM);
        env.run_host_shell(&format!(
            "cd {TRASH_DIRECTORY}; mv *-{room} $(date -d '{age_hours} hours ago' +%s)000-{room}
             mkdir -p $(date +%s)000-incomplete/deleted"
        ));
        let hello_count = hub.count_received_hellos();
        env.start_daemon();
        hub.wait_for_hello(hello_count + 1);
    }
    wait_until("the trash to be purged", || {
        list_trashed_rooms(&env) == ["recent"]
    });
}

#[test]
#[ignore = "needs root"]
fn trash_deletes_oldest_first_when_disk_is_low() {
    machine::run_test_in_system_namespace(|| {
        let mut env = create_environment_with_small_home();
        let hub = env.start_daemon_and_pair_hub(&[]);
        for room in ["older", "newer"] {
            assert_script_succeeds_in_room(&hub, room, "head -c 4000000 /dev/zero >large");
            env.run_harnessctl_expecting_success(&["rooms", "remove", room]);
        }
        assert_script_succeeds_in_room(&hub, "active", "true");
        assert_eq!(list_trashed_rooms(&env), ["older", "newer"]);
        // The reserve is 2.4 MiB, and the filler leaves 1 MiB.
        let disk = rustix::fs::statvfs(&env.home).unwrap();
        let filler_bytes = disk.f_bavail * disk.f_frsize - (1 << 20);
        fs::write(env.home.join("filler"), vec![0; filler_bytes as usize]).unwrap();
        assert_script_succeeds_in_room(&hub, "active", "true");
        wait_until("the trash to be purged", || {
            list_trashed_rooms(&env) == ["newer"]
        });
        env.run_harnessctl_expecting_success(&["rooms", "restore", "newer"]);
    });
}

#[test]
fn remove_refuses_work_that_the_upstream_lacks() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let scripts = [
        "git clone -q . ~/copy; cd ~/copy; $COMMIT",
        "$COMMIT; git update-ref refs/remotes/origin/main HEAD",
        "$COMMIT; git init -q --bare ~/b; git push -q ~/b HEAD; git reset -q --hard HEAD^",
        "git init -q --bare ~/b; git init -q ~/new; cd ~/new; $COMMIT
         git remote add origin ~/b; git push -q origin HEAD; rm -rf ~/b",
        "git update-index --skip-worktree add.sh; echo WORK >>add.sh",
        "git config status.showUntrackedFiles no; echo WORK >work",
        "echo WORK >work; git add work; rm work",
        "$COMMIT; git revert --no-edit HEAD >/dev/null",
        "echo corrupt >.git/HEAD",
    ];
    for (index, script) in scripts.iter().enumerate() {
        let room = format!("r{index}");
        assert_script_succeeds_in_room(&hub, &room, &script.replace("$COMMIT", COMMIT_WORK));
        assert_contains_all(
            env.run_harnessctl(&["rooms", "remove", &room])
                .assert_exit_code(3),
            &["is kept"],
        );
    }
}

#[test]
fn remove_accepts_caches_and_unchanged_clones_of_other_projects() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    forge.create_repository(&env, "tool");
    forge.commit_and_push(&env, "tool", "echo TOOL >tool", "tool");
    assert_script_succeeds_in_room(&hub, "a", "git clone -q . ~/copy");
    let home = env.get_room_path("a").join(".home").display().to_string();
    let url = forge.url.replace("site", "tool");
    env.run_host_shell(&format!("git clone -q {url} {home}/tool"));
    let script = format!("git init -q ~/.cache/tool; cd ~/.cache/tool; {COMMIT_WORK}");
    assert_script_succeeds_in_room(&hub, "a", &script);
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
}

#[test]
fn remove_accepts_squash_merged_work() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let work = format!("{COMMIT_WORK}; {COMMIT_WORK}");
    let rooms = ["merged", "pulled", "continued"];
    for room in rooms {
        assert_script_succeeds_in_room(&hub, room, &work);
    }
    assert_script_succeeds_in_room(&hub, "continued", COMMIT_WORK);
    hub.run_shell_in_room("merged", "git push");
    // The pull request is closed, and the branch is deleted.
    env.run_host_shell("git -C forge/site.git branch -m room/merged pull-request");
    env.run_host_shell(
        "cd team/site; git fetch -q origin pull-request; git push -q origin :pull-request",
    );
    env.run_harnessctl(&["rooms", "remove", "merged"])
        .assert_exit_code(3);

    forge.commit_and_push(&env, "site", "git checkout FETCH_HEAD -- work", "Squashed");
    assert_script_succeeds_in_room(&hub, "pulled", "git pull -q --no-edit");
    forge.commit_and_push(&env, "site", "echo REWRITTEN >work", "Later");
    let exit_codes = [0, 0, 3];
    for (room, exit_code) in rooms.into_iter().zip(exit_codes) {
        env.run_harnessctl(&["rooms", "remove", room])
            .assert_exit_code(exit_code);
    }
}

#[test]
fn remove_accepts_work_pushed_to_a_local_repository() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    env.run_harnessctl_expecting_success(&["start", "--repo", "team/site"]);
    assert_script_succeeds_in_room(&hub, "a", COMMIT_WORK);
    env.run_harnessctl(&["rooms", "remove", "a"])
        .assert_exit_code(3);
    assert_script_succeeds_in_room(&hub, "a", "git push -q");
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
}

#[test]
fn remove_accepts_work_pushed_to_a_repository_with_alternates() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    env.run_host_shell("git clone -q --shared team/site shared/site");
    env.run_harnessctl_expecting_success(&["start", "--repo", "shared/site"]);
    assert_script_succeeds_in_room(&hub, "a", &format!("{COMMIT_WORK}; git push -q"));
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    let error = env
        .run_harnessctl(&["rooms", "diff", "a"])
        .assert_exit_code(2);
    assert_contains_all(error, &["in the trash", "rooms restore a"]);
}

#[test]
fn remove_ignores_the_room_branch_in_an_outdated_mirror() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    env.run_host_shell("git -C forge/site.git branch next main");
    hub.run_shell_in_room("a", format!("{COMMIT_WORK}; git push"));
    env.run_host_shell("git -C forge/site.git branch review room/a");
    // The snapshot of the second clone has both branches.
    env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--base", "next"]);
    assert_script_succeeds_in_room(&hub, "a", "true");
    env.run_host_shell("git -C forge/site.git branch -D room/a review");
    let error = env
        .run_harnessctl(&["rooms", "remove", "a"])
        .assert_exit_code(3);
    assert_contains_all(error, &["site.kept-", "not pushed"]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["+WORK"],
    );
}

#[test]
#[ignore = "needs root"]
fn remove_and_prune_on_low_disk_report_permanent_deletion() {
    machine::run_test_in_system_namespace(|| {
        let mut env = create_environment_with_small_home();
        let hub = env.start_daemon_and_pair_hub(&[]);
        for room in ["a", "b"] {
            assert_script_succeeds_in_room(&hub, room, "echo REPORT >report");
        }
        let disk = rustix::fs::statvfs(&env.home).unwrap();
        let filler_bytes = disk.f_bavail * disk.f_frsize - (1 << 20);
        fs::write(env.home.join("filler"), vec![0; filler_bytes as usize]).unwrap();
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["rooms", "remove", "b"]),
            &["Deleted room b permanently", "too full"],
        );
        assert!(!env.get_room_path("b").exists());
        let prune = ["rooms", "prune", "--older-than", "1s"];
        wait_until("the room to be older than 1s", || {
            env.run_harnessctl_expecting_success(&[&prune[..], &["--dry-run"]].concat())
                .contains("Room a would be deleted permanently")
        });
        assert!(env.get_room_path("a").join("report").exists());
        let output = env.run_harnessctl_expecting_success(&prune);
        assert_contains_all(&output, &["Room a is deleted permanently", "too full"]);
        assert!(!output.contains("restore"), "{output}");
        assert!(!env.get_room_path("a").exists());
    });
}
