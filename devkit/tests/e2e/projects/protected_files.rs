//! Pushes that change the files of `--protect`.

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::{AGENT_ROOM, MockHub},
};
use serde_json::{Value, json};

use super::{COMMIT_WORK, start_daemon_with_git_server};
use crate::{assert_contains_all, assert_contains_none};

const WORKFLOW: &str = ".github/workflows/ci.yml";
const ADD_WORKFLOW: &str = "mkdir -p .github/workflows && seq 20 >.github/workflows/ci.yml";
const COMMIT_ALL: &str = "git add -A; git commit -qm change";

fn run_and_push(hub: &MockHub, script: &str) -> String {
    hub.run_shell_in_room("a", format!("{script}; git push -qf && echo PUSHED"))
}

fn get_only_proposal_id(env: &TestEnvironment) -> String {
    let output = env.run_harnessctl_expecting_success(&["proposals", "--json"]);
    let list: Value = serde_json::from_str(&output).unwrap();
    let [proposal] = &list["proposals"].as_array().unwrap()[..] else {
        panic!("expected one proposal in {list}");
    };
    assert_eq!(proposal["kind"], "push");
    proposal["id"].as_str().unwrap().into()
}

#[test]
fn approval_covers_one_commit_across_restart() {
    let (mut env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let output = run_and_push(&hub, &format!("{ADD_WORKFLOW}; {COMMIT_ALL}"));
    let id = get_only_proposal_id(&env);
    assert_contains_all(output, &[WORKFLOW, &id]);
    assert_contains_all(run_and_push(&hub, "true"), &[&id]);
    env.restart_daemon(Signal::KILL, &hub);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["proposals", "show", &id]),
        &["room/a", WORKFLOW, "+20"],
    );
    env.run_harnessctl_expecting_success(&["approve", &id]);

    let edit = format!("printf 'HIDDEN\\0\\n' >>{WORKFLOW}; {COMMIT_ALL}");
    assert_contains_all(run_and_push(&hub, &edit), &["waits for the owner"]);
    let id = get_only_proposal_id(&env);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["proposals", "show", &id]),
        &["+HIDDEN", "one by one"],
    );
    env.run_harnessctl_expecting_success(&["reject", &id]);
    assert_contains_all(run_and_push(&hub, "true"), &["the owner rejected"]);
    assert_contains_none(
        env.run_host_shell("git -C forge/site.git branch"),
        &["room/a"],
    );

    assert_contains_all(run_and_push(&hub, "git reset -q --hard HEAD~"), &["PUSHED"]);
    assert_contains_all(run_and_push(&hub, COMMIT_WORK), &["PUSHED"]);
}

#[test]
fn indirect_change_of_protected_file_is_refused() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let setup = format!("{ADD_WORKFLOW} && echo job >jobs.yml && ln -s jobs.yml .gitlab-ci.yml");
    forge.commit_and_push(&env, "site", &setup, "Add CI");
    let edit_on_base = format!("echo fixed >>{WORKFLOW}");
    forge.commit_and_push(&env, "site", &edit_on_base, "Fix CI");
    let add_gitlink =
        "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),.gitea; git commit -qm x";
    let discard_base = format!(
        "git reset -q --hard HEAD~; {COMMIT_WORK}; git merge -q --no-edit -s ours origin/main"
    );
    let edit_in_merge = format!(
        "git reset -q --hard HEAD~; {COMMIT_WORK}; git merge -q --no-commit origin/main; \
         echo x >>{WORKFLOW}; {COMMIT_ALL}; git checkout -q origin/main {WORKFLOW}"
    );
    let revert = format!("echo x >>{WORKFLOW}; {COMMIT_ALL}; git revert --no-edit HEAD");
    for (script, path) in [
        ("git mv .github/workflows/ci.yml moved.yml", WORKFLOW),
        ("git rm -qr .github", WORKFLOW),
        ("chmod +x .github/workflows/ci.yml", WORKFLOW),
        ("ln -s other .forgejo", ".forgejo"),
        (&format!("{add_gitlink}; mkdir .gitea"), ".gitea"),
        (
            "mkdir .CircleCI; echo x >.CircleCI/config.yml",
            ".CircleCI/config.yml",
        ),
        ("echo x >>jobs.yml", "jobs.yml"),
        (&revert, WORKFLOW),
        (&discard_base, WORKFLOW),
        (&edit_in_merge, WORKFLOW),
        (
            "git reset -q --soft $(git commit-tree -m root HEAD~^{tree})",
            WORKFLOW,
        ),
    ] {
        let script = format!("git reset -q --hard origin/main; {script}; {COMMIT_ALL}");
        let output = run_and_push(&hub, &script);
        let expected = format!("protected files: {path}");
        assert!(output.contains(&expected), "{script}: {output}");
    }
    assert_contains_none(
        env.run_host_shell("git -C forge/site.git branch"),
        &["room/a"],
    );
}

#[test]
fn change_from_base_needs_no_approval() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    assert_contains_all(run_and_push(&hub, COMMIT_WORK), &["PUSHED"]);
    forge.commit_and_push(&env, "site", ADD_WORKFLOW, "Add CI");
    let merge = "git pull -q --no-edit origin main";
    assert_contains_all(run_and_push(&hub, merge), &["PUSHED"]);

    run_and_push(&hub, &format!("echo room >>{WORKFLOW}; {COMMIT_ALL}"));
    env.run_harnessctl_expecting_success(&["approve", &get_only_proposal_id(&env)]);
    assert_contains_all(run_and_push(&hub, "true"), &["PUSHED"]);
    for update in [merge, "git pull -q --rebase origin main"] {
        let edit = format!("sed 1d {WORKFLOW} >edited && mv edited {WORKFLOW}");
        forge.commit_and_push(&env, "site", &edit, "Edit CI");
        assert_contains_all(run_and_push(&hub, update), &["PUSHED"]);
    }
}

#[test]
fn every_push_under_double_star_waits_for_owner_in_chat() {
    let flags = ["--push", "--protect", "**", "--owner", "olga"];
    let (env, hub, _forge) = start_daemon_with_git_server(&flags);
    let output = run_and_push(&hub, "git commit -q --allow-empty -m empty");
    assert_contains_all(output, &["waits for the owner"]);
    run_and_push(&hub, COMMIT_WORK);
    let approve = format!("!approve {}", get_only_proposal_id(&env));
    let (post, _) = hub.wait_for_room_post(AGENT_ROOM, 1);
    assert_contains_all(post.to_string(), &[&approve, "+WORK"]);
    let send_approval =
        |sender: &str| hub.start_turn("a", &approve, json!({"sender": {"_id": sender}}));
    send_approval("mallory").expect_turn_failure();
    assert_contains_none(run_and_push(&hub, "true"), &["PUSHED"]);
    send_approval("olga").expect_completed_reply();
    assert_contains_all(run_and_push(&hub, "true"), &["PUSHED"]);

    env.run_harnessctl_expecting_success(&["start", "--protect", ""]);
    let script = format!("{ADD_WORKFLOW}; {COMMIT_ALL}");
    assert_contains_all(run_and_push(&hub, &script), &["PUSHED"]);
}
