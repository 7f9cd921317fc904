//! The mirror: dropped commits, interrupted fetches, default branches, and the layout of 0.2.0.

use std::fs;

use devkit::{
    environment::{Signal, TestEnvironment},
    forge::MockGitServer,
    hub::MockHub,
    machine,
    script::build_shell_step,
    wait::wait_until,
};
use serde_json::Value;

use super::{COMMIT_WORK, start_daemon_with_git_server};
use crate::{
    assert_contains_all, assert_contains_none, durability::create_environment_with_small_home,
};

const LIST_DECOYS: &str = "git cat-file --batch-all-objects --batch | grep -ao 'DECOY-[A-Z]*'";
const CHECK_INTEGRITY: &str = "git fsck --no-dangling --no-progress 2>&1 && echo INTACT";

/// Serves the teammate's checkout as a local repository, or the forge's URL.
fn start_daemon_with_repository(is_local: bool) -> (TestEnvironment, MockHub, MockGitServer) {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    if is_local {
        env.run_harnessctl_expecting_success(&["start", "--repo", "team/site"]);
    }
    (env, hub, forge)
}

#[test]
fn removed_commit_in_new_room_is_unreadable_and_old_clone_is_intact() {
    for is_local in [true, false] {
        let (env, hub, forge) = start_daemon_with_repository(is_local);
        // The second round removes a commit from the pack that the first round's repack reuses.
        for (old_room, new_room) in [("a", "b"), ("c", "d")] {
            forge.commit_and_push(&env, "site", "echo DECOY-REMOVED >.env", "Add a secret");
            let commit = env.run_host_shell(
                "cd team/site && git tag -am DECOY-TAG v1 && git push -q origin v1 HEAD:side && \
                 git rev-parse HEAD",
            );
            assert_contains_all(
                hub.run_shell_in_room(old_room, LIST_DECOYS),
                &["DECOY-REMOVED", "DECOY-TAG"],
            );
            env.run_host_shell("cd team/site && git push -q origin :side :v1 && git tag -d v1");
            let decoys = hub.run_shell_in_room(&format!("{old_room}2"), LIST_DECOYS);
            assert_contains_all(&decoys, &["DECOY-REMOVED"]);
            assert_contains_none(&decoys, &["DECOY-TAG"]);
            env.run_host_shell(
                "cd team/site && git tag local && git reset -q --hard HEAD~ && git push -qf origin \
                 main",
            );
            let probe = format!("git fetch -q origin {}; {LIST_DECOYS}", commit.trim());
            assert_contains_none(hub.run_shell_in_room(new_room, probe), &["DECOY"]);
            assert_eq!(hub.run_shell_in_room(new_room, CHECK_INTEGRITY), "INTACT\n");
            env.run_host_shell("git -C team/site tag -d local");
            env.run_harnessctl_expecting_success(&["rooms", "prune", "--older-than", "30d"]);
            assert_eq!(
                hub.run_shell_in_room(old_room, format!("git show HEAD:.env; {CHECK_INTEGRITY}")),
                "DECOY-REMOVED\nINTACT\n"
            );
        }
    }
}

#[test]
fn repack_after_deleted_side_branch_shares_the_base_pack() {
    let (env, hub, forge) = start_daemon_with_repository(false);
    forge.commit_and_push(
        &env,
        "site",
        "head -c 200000 /dev/urandom >large",
        "Add a file",
    );
    for room in ["a", "b", "c"] {
        env.run_host_shell(&format!(
            "cd team/site && git push -qf origin \
             $(git commit-tree -p HEAD -m {room} HEAD^{{tree}}):refs/heads/side"
        ));
        assert_eq!(
            hub.run_shell_in_room(room, "git log -1 --format=%s origin/side")
                .trim(),
            room
        );
    }
    // The pack of the first fetch, which only room a still borrows, and the base's pack.
    let list_pack_inodes = "ls -i $(find privos-harness/*/.mirrors -name '*.pack' -size +100k) | awk \
                  '{print $1}' | sort -u";
    assert_eq!(env.run_host_shell(list_pack_inodes).lines().count(), 2);
}

#[test]
fn many_fetches_are_repacked_and_keep_every_commit() {
    let (env, hub, _forge) = start_daemon_with_repository(true);
    hub.run_shell_in_room("a", "true");
    for index in 0..80 {
        env.run_host_shell(&format!(
            "git -C team/site commit -q --allow-empty -m {index}"
        ));
        hub.run_shell_in_room("a", "git ls-remote");
    }
    let packs = env.run_host_shell("ls privos-harness/*/.mirrors/*.git/objects/pack/*.pack");
    assert!(packs.lines().count() < 40, "{packs}");
    let count_commits = format!("git pull -q; git rev-list --count HEAD; {CHECK_INTEGRITY}");
    for room in ["a", "b"] {
        assert_eq!(hub.run_shell_in_room(room, &count_commits), "81\nINTACT\n");
    }
}

#[test]
fn fetch_killed_in_mid_transfer_leaves_nothing_and_next_fetch_works() {
    let (mut env, hub, forge) = start_daemon_with_repository(true);
    hub.run_shell_in_room("a", "true");
    forge.commit_and_push(
        &env,
        "site",
        "head -c 2000000 /dev/urandom >large",
        "Add a file",
    );
    let hook = env.write_file("stall", "#!/bin/sh\n\"$@\" | head -c 1000000\nsleep 600\n");
    env.run_host_shell(&format!(
        "git config --global uploadpack.packObjectsHook {}",
        hook.display()
    ));
    let _turn = hub.start_scripted_turn("a", &[build_shell_step("git fetch")]);
    let list_partial_packs = "find privos-harness/*/.mirrors privos-harness/*/.staging -name \
                              'tmp_pack_*' 2>/dev/null || true";
    wait_until("a partial pack", || {
        !env.run_host_shell(list_partial_packs).is_empty()
    });
    env.run_host_shell("git config --global --unset uploadpack.packObjectsHook");
    env.restart_daemon(Signal::KILL, &hub);
    wait_until("no partial pack", || {
        env.run_host_shell(list_partial_packs).is_empty()
    });
    assert_eq!(
        hub.run_shell_in_room("a", "git pull -q; wc -c <large"),
        "2000000\n"
    );
}

#[test]
#[ignore = "needs root"]
fn fetch_on_full_disk_releases_its_space() {
    machine::run_test_in_system_namespace(|| {
        let mut env = create_environment_with_small_home();
        let git = "git -C ../site -c user.name=Owner -c user.email=owner@example.org";
        env.run_host_shell(&format!(
            "git init -qb main ../site; {git} commit -q --allow-empty -m first"
        ));
        let hub = env.start_daemon_and_pair_hub(&["--repo", "../site"]);
        hub.run_shell_in_room("a", "true");
        env.run_host_shell(&format!(
            "head -c 30000000 /dev/urandom >../site/large; {git} add .; {git} commit -qm large"
        ));
        assert_contains_all(
            hub.run_shell_in_room("a", "git fetch"),
            &["Cannot clone or fetch site"],
        );
        wait_until("10 MB are free", || {
            env.run_host_shell("head -c 10000000 /dev/zero >filler && echo STORED; rm filler")
                .contains("STORED")
        });
        env.run_host_shell(&format!(
            "{git} reset -q --hard HEAD~; {git} commit -q --allow-empty -m second"
        ));
        assert_eq!(
            hub.run_shell_in_room("a", "git pull -q; git log -1 --format=%s"),
            "second\n"
        );
    });
}

#[test]
fn changed_default_branch_is_the_base_of_new_rooms() {
    let (env, hub, _forge) = start_daemon_with_repository(false);
    hub.run_shell_in_room("a", "true");
    env.run_host_shell(
        "cd forge/site.git && git branch develop && git symbolic-ref HEAD refs/heads/develop",
    );
    assert_contains_all(
        hub.run_shell_in_room("b", "git status -sb"),
        &["origin/develop"],
    );
    assert_contains_all(
        hub.run_shell_in_room("a", "git pull -q; git status -sb"),
        &["origin/main"],
    );
}

#[test]
fn renamed_default_branch_is_pulled_by_existing_room() {
    for is_local in [true, false] {
        let (mut env, hub, _forge) = start_daemon_with_repository(is_local);
        hub.run_shell_in_room("a", "true");
        env.run_host_shell(
            "git -C forge/site.git branch -m main trunk; git -C team/site branch -m trunk",
        );
        for subject in ["running", "restarted"] {
            env.run_host_shell(&format!(
                "cd team/site && git commit -q --allow-empty -m {subject} && \
                 git push -q origin trunk"
            ));
            assert_eq!(
                hub.run_shell_in_room("a", "git pull -q; git log -1 --format=%s")
                    .trim(),
                subject
            );
            let branches = hub.run_shell_in_room(subject, "git fetch -q; git branch -r");
            assert_contains_all(&branches, &["origin/trunk"]);
            assert_contains_none(&branches, &["origin/main"]);
            env.restart_daemon(Signal::TERM, &hub);
        }
    }
}

#[test]
fn clone_that_borrows_from_a_legacy_mirror_stays_intact() {
    let (mut env, hub, forge) = start_daemon_with_repository(false);
    forge.commit_and_push(&env, "site", "echo DECOY-REMOVED >.env", "Add a secret");
    hub.run_shell_in_room("a", COMMIT_WORK);
    env.stop_daemon(Signal::TERM);
    // The layout of 0.2.0: loose refs and objects, a stale lock, and no snapshot.
    let record_path = env.get_workspace_path().join(".clones/a.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&record_path).unwrap()).unwrap();
    let legacy_mirror = record["current"]["mirror"]
        .as_str()
        .unwrap()
        .replace(".v2.git", ".git");
    record["current"]
        .as_object_mut()
        .unwrap()
        .remove("snapshot");
    record["current"]["mirror"] = legacy_mirror.clone().into();
    record["mirrors"] = [legacy_mirror.clone()].into();
    fs::write(record_path, record.to_string()).unwrap();
    env.run_host_shell(&format!(
        "rm -rf privos-harness/*/.mirrors/* privos-harness/*/.migrated
         git init -q --bare -b main {legacy_mirror}
         git -C {legacy_mirror} fetch -q {} main:main; touch {legacy_mirror}/refs/heads/main.lock
         echo {legacy_mirror}/objects >{}/site/.git/objects/info/alternates
         cd team/site; git reset -q --hard HEAD~; git push -qf origin main",
        forge.url,
        env.get_room_path("a").display()
    ));
    let hello_count = hub.count_received_hellos();
    env.start_daemon();
    hub.wait_for_hello(hello_count + 1);

    assert_eq!(
        hub.run_shell_in_room("b", format!("{LIST_DECOYS}; {CHECK_INTEGRITY}")),
        "INTACT\n"
    );
    forge.commit_and_push(&env, "site", "echo >README", "Meanwhile");
    env.run_harnessctl_expecting_success(&["rooms", "prune", "--older-than", "30d"]);
    let check = format!(
        "git fetch -q; git log -1 --format=%s origin/main; git show HEAD:.env; {CHECK_INTEGRITY}"
    );
    assert_eq!(
        hub.run_shell_in_room("a", check),
        "Meanwhile\nDECOY-REMOVED\nINTACT\n"
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["+WORK"],
    );
}

#[test]
fn repack_after_force_push_shares_the_packs_of_other_branches() {
    let (env, hub, _forge) = start_daemon_with_repository(false);
    env.run_host_shell(
        "cd team/site; git checkout -qb pages; head -c 200000 /dev/urandom >large; git add .
         git commit -qm pages; git push -q origin pages; git checkout -q main",
    );
    for room in ["a", "b", "c", "d"] {
        let check = format!("git show origin/pages:large | wc -c; {CHECK_INTEGRITY}");
        assert_eq!(hub.run_shell_in_room(room, check), "200000\nINTACT\n");
        env.run_host_shell(&format!(
            "cd team/site && git push -qf origin \
             $(git commit-tree -p HEAD -m {room} HEAD^{{tree}}):refs/heads/side"
        ));
    }
    let list_pack_inodes = "find privos-harness/*/.mirrors -name '*.pack' -size +100k \
                            -printf '%i\\n' | sort -u";
    assert_eq!(env.run_host_shell(list_pack_inodes).lines().count(), 1);
}

#[test]
fn commit_removed_from_submodule_is_unreadable_in_new_room() {
    for is_local in [true, false] {
        let (env, hub, forge) = start_daemon_with_repository(is_local);
        forge.create_repository(&env, "lib");
        forge.commit_and_push(&env, "lib", "echo INNER >inner", "lib");
        forge.commit_and_push(&env, "lib", "echo DECOY-REMOVED >.env", "Add a secret");
        let url = if is_local { "~/team/lib" } else { "../lib.git" };
        let add = format!("git -c protocol.file.allow=always submodule -q add {url}");
        forge.commit_and_push(&env, "site", &add, "Add a submodule");
        assert_eq!(
            hub.run_shell_in_room("a", "cat lib/.env"),
            "DECOY-REMOVED\n"
        );
        let commit = env.run_host_shell(
            "cd team/lib; git rev-parse HEAD; git reset -q --hard HEAD~; git push -qf origin main",
        );
        forge.commit_and_push(&env, "site", "git -C lib checkout -q HEAD~", "Repin");
        let probe = format!(
            "cd lib; cat inner; git fetch -q origin {}; {LIST_DECOYS}",
            commit.trim()
        );
        let output = hub.run_shell_in_room("b", probe);
        assert_contains_all(&output, &["INNER"]);
        assert_contains_none(&output, &["DECOY"]);
    }
}

#[test]
fn commit_removed_from_base_is_not_in_the_diff() {
    let (env, hub, forge) = start_daemon_with_repository(false);
    hub.run_shell_in_room("pulled", "true");
    forge.commit_and_push(&env, "site", "echo DECOY-REMOVED >.env", "Add a secret");
    hub.run_shell_in_room("pulled", format!("git pull -q; {COMMIT_WORK}"));
    hub.run_shell_in_room("cloned", "true");
    env.run_host_shell("cd team/site; git reset -q --hard HEAD~; git push -qf origin main");
    hub.run_shell_in_room("new", "true");
    assert_eq!(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "cloned"]),
        ""
    );
    let diff = env.run_harnessctl_expecting_success(&["rooms", "diff", "pulled"]);
    assert_contains_all(&diff, &["+WORK"]);
    assert_contains_none(&diff, &["DECOY"]);
}
