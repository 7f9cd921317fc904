//! A branch to which other people push too: tracking, dropped changes, authors and branch names.

use devkit::{
    environment::TestEnvironment,
    hub::MockHub,
    script::{build_shell_step, encode_script_as_prompt},
    wait::wait_until,
};
use serde_json::{Value, json};

use super::{COMMIT_WORK, start_daemon_with_git_server};
use crate::{assert_contains_all, assert_contains_none};

const FORCE_PUSH: &str = "git push -qf && echo PUSHED";

fn run_shell_with_fields(hub: &MockHub, room: &str, command: &str, fields: Value) -> String {
    let prompt = encode_script_as_prompt(&[build_shell_step(command)]);
    hub.start_turn(room, &prompt, fields)
        .expect_completed_reply()
}

/// Commits the result of `script` to `room/a` of the repository `upstream`, as a reviewer.
fn push_as_reviewer(env: &TestEnvironment, upstream: &str, script: &str) {
    env.run_host_shell(&format!(
        "rm -rf review; git clone -q -b room/a {upstream} review; cd review; {script}
         git add -A; git commit -qm suggestion; git push -q"
    ));
}

#[test]
fn pull_after_push_gets_commit_of_reviewer() {
    for upstream in ["forge/site.git", "team/site"] {
        let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
        if upstream == "team/site" {
            env.run_harnessctl_expecting_success(&["start", "--repo", upstream]);
        }
        hub.run_shell_in_room("a", format!("{COMMIT_WORK}; git push"));
        push_as_reviewer(&env, upstream, "echo REVIEWED >review");
        assert_eq!(
            hub.run_shell_in_room("a", "git pull -q; cat review; git status -sb"),
            "REVIEWED\n## room/a...origin/room/a\n"
        );

        env.run_host_shell(&format!("git -C {upstream} branch -qD room/a"));
        assert_contains_all(
            hub.run_shell_in_room("a", "git fetch -q; git status -sb"),
            &["room/a...origin/main"],
        );
    }
}

#[test]
fn branch_of_local_repository_is_unreadable_in_other_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    env.run_harnessctl_expecting_success(&["start", "--repo", "team/site"]);
    hub.run_shell_in_room("a--b", format!("{COMMIT_WORK}; git push"));
    let commit = env.run_host_shell("git -C team/site rev-parse room/a--b");
    let script = format!(
        "git ls-remote; git fetch -q origin {} || echo REFUSED",
        commit.trim()
    );
    let output = hub.run_shell_in_room("a", script);
    assert_contains_all(&output, &["refs/heads/main", "REFUSED"]);
    assert_contains_none(&output, &["room/a--b"]);
}

#[test]
fn force_push_that_drops_foreign_change_is_refused() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let run = |script: &str| hub.run_shell_in_room("a", format!("{script}; {FORCE_PUSH}"));
    let refusal = ["someone else pushed", "Owner: suggestion"];
    run(COMMIT_WORK);
    push_as_reviewer(&env, "forge/site.git", "echo REVIEWED >review");
    assert_contains_all(run("git commit -q --amend -m amended"), &refusal);

    forge.commit_and_push(&env, "site", "echo >README", "Meanwhile");
    let rebase = "git fetch -q; git reset -q --hard origin/room/a; git rebase -q origin/main";
    assert_contains_all(run(rebase), &["PUSHED"]);
    // The rebased copy came from the room's own push, and is still the reviewer's change.
    assert_contains_all(run("git reset -q --hard HEAD~"), &refusal);
    let empty_the_commit = "git reset -q --hard origin/room/a; git rm -q review; echo >other; \
                            git add other; git commit -q --amend --no-edit";
    assert_contains_all(run(empty_the_commit), &refusal);

    let squash = "git reset -q --hard origin/room/a; git reset -q --soft origin/main; \
                  git commit -qm squashed";
    assert_contains_all(run(squash), &["PUSHED"]);
    assert_contains_all(run("git reset -q --hard HEAD~"), &["someone else pushed"]);
    assert_eq!(
        env.run_host_shell("git -C forge/site.git show room/a:review"),
        "REVIEWED\n"
    );
}

#[test]
fn rebase_that_resolves_conflict_in_foreign_commit_is_pushed() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    hub.run_shell_in_room("a", format!("{COMMIT_WORK}; git push"));
    push_as_reviewer(&env, "forge/site.git", "echo REVIEWED >add.sh");
    forge.commit_and_push(&env, "site", "echo BASE >add.sh", "Meanwhile");
    let rebase = "git pull -q; git rebase -q origin/main; echo BOTH >add.sh; git add .; \
                  GIT_EDITOR=true git rebase --continue";
    let output = hub.run_shell_in_room("a", format!("{rebase}; {FORCE_PUSH}"));
    assert_contains_all(output, &["CONFLICT", "PUSHED"]);
}

#[test]
fn rebase_that_drops_unconflicted_file_of_foreign_commit_is_refused() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    hub.run_shell_in_room("a", format!("{COMMIT_WORK}; git push"));
    push_as_reviewer(&env, "forge/site.git", "echo REVIEWED | tee add.sh >review");
    forge.commit_and_push(&env, "site", "echo BASE >add.sh", "Meanwhile");
    let rebase = "git pull -q; git rebase -q origin/main; echo BOTH >add.sh; rm review; \
                  git add -A; GIT_EDITOR=true git rebase --continue";
    let output = hub.run_shell_in_room("a", format!("{rebase}; {FORCE_PUSH}"));
    assert_contains_all(output, &["CONFLICT", "someone else pushed"]);
}

#[test]
fn rebase_over_foreign_merge_is_refused_only_if_edit_is_dropped() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let run = |script: &str| hub.run_shell_in_room("a", format!("{script}; {FORCE_PUSH}"));
    let merge = "git merge -q --no-commit origin/main";
    let rebase = "git pull -q; git rebase -q origin/main";
    run(COMMIT_WORK);
    forge.commit_and_push(&env, "site", "echo >first", "First");
    push_as_reviewer(&env, "forge/site.git", merge);
    assert_contains_all(run(rebase), &["PUSHED"]);

    forge.commit_and_push(&env, "site", "echo >second", "Second");
    let edit = format!("{merge}; echo REVIEWED >review");
    push_as_reviewer(&env, "forge/site.git", &edit);
    assert_contains_all(run(rebase), &["someone else pushed", "Owner: suggestion"]);
    let restore = "git checkout -q origin/room/a review; git commit -qm restored";
    assert_contains_all(run(restore), &["PUSHED"]);
}

#[test]
fn branch_without_upstream_is_tracked_after_push() {
    let (_env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let script = "git checkout -qb room/a--x; git push -q origin HEAD; git status -sb";
    assert_contains_all(
        hub.run_shell_in_room("a", script),
        &["## room/a--x...origin/room/a--x"],
    );
}

#[test]
fn doctor_without_owner_email_warns() {
    let (env, _hub, _forge) = start_daemon_with_git_server(&[]);
    let run_doctor = || env.run_harnessctl(&["doctor"]).stdout;
    assert_contains_none(run_doctor(), &["user.email"]);
    env.run_host_shell("git config --global --unset user.email");
    assert_contains_all(run_doctor(), &["lacks user.name or user.email for site"]);
}

#[test]
fn commit_author_is_sender_of_each_turn() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    env.write_file(".gitconfig-work", "[user]\nemail = owner@work.example\n");
    let condition = format!("hasconfig:remote.*.url:{}/**", forge.server.url);
    env.run_host_shell(&format!(
        "git config --global 'includeIf.{condition}.path' ~/.gitconfig-work"
    ));
    let commit = format!("{COMMIT_WORK}; git log -1 --format='%an|%ae|%cn|%ce'");
    for (name, username, author) in [
        ("Zoë Lee", "zoe", "Zoë Lee (zoe)"),
        (
            "B \"x\" <b@example.org> #; y",
            "bob",
            "B \"x\" b@example.org #; y (bob)",
        ),
    ] {
        let fields = json!({"sender": {"_id": username, "username": username, "name": name}});
        assert_eq!(
            run_shell_with_fields(&hub, "a", &commit, fields),
            format!("{author}|owner@work.example|Owner|owner@work.example\n")
        );
    }
}

#[test]
fn branch_of_thread_with_prefix_is_pushed_only_by_that_thread() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push", "--branch-prefix", "bot-"]);
    let in_thread = |command: &str| {
        let fields = json!({"threadId": "b", "sessionKey": "a:b"});
        run_shell_with_fields(&hub, "a", command, fields)
    };
    assert_contains_all(
        in_thread(&format!("{COMMIT_WORK}; git push origin HEAD:bot-a")),
        &["may push only the branches bot-a--b and"],
    );
    for room in ["a", "a--b"] {
        let output = hub.run_shell_in_room(room, "git push origin HEAD:bot-a--b");
        assert_contains_all(output, &["belongs to room a/b"]);
    }
    in_thread("git push origin HEAD HEAD:bot-a--b--second");
    assert_eq!(
        env.run_host_shell("git -C forge/site.git branch --format='%(refname:short)'"),
        "bot-a--b\nbot-a--b--second\nmain\n"
    );
}

#[test]
fn push_branch_setting_allows_only_fast_forward_of_existing_branch() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push", "--push-branch", "**"]);
    env.run_host_shell("git -C forge/site.git branch feature/x main");
    hub.run_shell_in_room("b", "git push");
    hub.run_shell_in_room("a", COMMIT_WORK);
    for (refspec, expected) in [
        ("HEAD:feature/x", "PUSHED"),
        ("+HEAD~:feature/x", "only be fast-forwarded"),
        (":feature/x", "may not delete"),
        (
            "HEAD:refs/heads/feature/new",
            "existing branches that match",
        ),
        ("HEAD:main", "may not push to its base"),
        ("HEAD:room/b", "belongs to room b"),
    ] {
        let script = format!("git push -q origin {refspec} && echo PUSHED");
        assert_contains_all(hub.run_shell_in_room("a", script), &[expected]);
    }
    assert_eq!(
        env.run_host_shell("git -C forge/site.git show feature/x:work"),
        "WORK\n"
    );
}

#[test]
fn push_refused_after_its_turn_is_attributed_to_that_turn() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let home = env.home.display();
    env.run_host_shell(&format!(
        "cd forge/site.git/hooks; echo '#!/bin/sh
         touch {home}/received; until [ -e {home}/resume ]; do sleep 0.05; done; exit 1' \
         >pre-receive; chmod +x pre-receive"
    ));
    let script = format!(
        "{COMMIT_WORK}; git push >/dev/null 2>&1 & until [ -e ../stop ]; do sleep 0.05; done"
    );
    let turn = hub.start_scripted_turn("a", &[build_shell_step(script)]);
    wait_until("the upstream's hook", || env.home.join("received").exists());
    env.write_file(env.get_room_path("a").join("stop"), "");
    turn.wait_for_turn_done();
    hub.run_shell_in_room("a", "true");
    env.write_file("resume", "");
    wait_until("the refusal in the turn's history", || {
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id])
            .contains("pre-receive")
    });
}
