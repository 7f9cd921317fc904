//! Inspection of a room's work with `rooms diff`, `!diff` and `rooms bundle`.

use devkit::{
    environment::TestEnvironment,
    forge::MockGitServer,
    hub::{MockHub, MockHubTurnHandle, unix_ms_from_now},
    wait::wait_until,
};
use serde_json::json;

use crate::{assert_contains_all, assert_contains_none};

pub const COMMIT_WORK: &str = "echo WORK >>work && git add work && git commit -qm work";

pub fn start_daemon_with_git_server(flags: &[&str]) -> (TestEnvironment, MockHub, MockGitServer) {
    let mut env = TestEnvironment::default();
    let forge = MockGitServer::start(&env);
    let hub = env.start_daemon_and_pair_hub(&[&["--repo", &forge.url], flags].concat());
    (env, hub, forge)
}

/// Runs `script` in `room`. Panics if any command fails or prints output.
#[track_caller]
pub fn assert_script_succeeds_in_room(hub: &MockHub, room: &str, script: &str) {
    let output = hub.run_shell_in_room(room, format!("set -e; {script}; echo DONE"));
    assert_eq!(output, "DONE\n", "{script}");
}

fn send_diff_chat_command(hub: &MockHub, room: &str) -> MockHubTurnHandle {
    hub.start_turn(room, "!diff", json!({}))
}

#[test]
fn diff_shows_work_wherever_git_keeps_it() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let scripts = [
        "$COMMIT; git checkout -q --detach origin/main",
        "git checkout -qb other; $COMMIT; git checkout -q -",
        "$COMMIT; git tag -am note mine; git reset -q --hard HEAD^",
        "$COMMIT; git rm -q work",
        "echo WORK >>add.sh; git stash -q; echo >>test; git stash -q",
        "echo WORK >work; git stash -qu",
        "echo WORK >work; git add work; rm work",
        "git init -q nested; echo WORK >nested/work",
        "git clone -q . ../second; echo WORK >../second/work",
        "$COMMIT; git clone -q --bare . ~/b; git reset -q --hard HEAD^",
        "git worktree add -q ~/linked; echo WORK >~/linked/work",
        "git update-index --assume-unchanged add.sh; echo WORK >>add.sh",
        "echo work >.git/info/exclude; echo WORK >work",
        "echo '* binary' >.gitattributes; echo WORK >'é \"work'",
    ];
    for (index, script) in scripts.iter().enumerate() {
        let room = format!("r{index}");
        let script = script.replace("$COMMIT", COMMIT_WORK);
        assert_script_succeeds_in_room(&hub, &room, &format!("mkdir -p .git/info; {script}"));
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["rooms", "diff", &room]),
            &["+WORK"],
        );
        assert_contains_all(
            send_diff_chat_command(&hub, &room).expect_completed_reply(),
            &["changed,"],
        );
    }
}

#[test]
fn diff_follows_edits_between_runs() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    assert_script_succeeds_in_room(&hub, "a", "true");
    assert_contains_all(
        send_diff_chat_command(&hub, "a").expect_completed_reply(),
        &["changed nothing"],
    );
    let index = env.get_workspace_path().join(".indexes/a/index");
    assert!(index.exists());

    // The edit keeps the file's inode, size and modification time.
    let edit = "cp -p add.sh ~/old; sed 's/ - / + /' ~/old >add.sh; touch -r ~/old add.sh";
    assert_script_succeeds_in_room(&hub, "a", edit);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["+echo $(($1 + $2))"],
    );
    env.write_file(index, "corrupt");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["+echo $(($1 + $2))"],
    );
    assert_script_succeeds_in_room(&hub, "a", "cp ~/old add.sh");
    assert_eq!(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        ""
    );
    assert_script_succeeds_in_room(&hub, "a", "echo '*' >.gitignore");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["b/.gitignore"],
    );
}

#[test]
fn diff_fails_if_work_is_unreadable() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let scripts = [
        "echo WORK >work; chmod 0 work",
        "mkdir locked; echo WORK >locked/work; chmod 0 locked",
        "echo corrupt >.git/refs/heads/other",
        "rm -rf .git",
    ];
    for (index, script) in scripts.iter().enumerate() {
        let room = format!("r{index}");
        assert_script_succeeds_in_room(&hub, &room, script);
        env.run_harnessctl(&["rooms", "diff", &room])
            .assert_exit_code(1);
        let failure = send_diff_chat_command(&hub, &room).expect_turn_failure();
        assert_contains_all(failure, &["cannot be shown"]);
    }
}

#[test]
fn inspection_runs_no_program_that_the_room_configured() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    forge.create_repository(&env, "lib");
    forge.commit_and_push(&env, "lib", "echo INNER >inner", "lib");
    forge.commit_and_push(&env, "site", "git submodule -q add ../lib.git", "submodule");
    let configure = format!(
        "{COMMIT_WORK}; echo EDITED >>work; echo '* filter=x diff=x' >.gitattributes
         for key in core.fsmonitor diff.external diff.x.textconv filter.x.clean; do
           git config $key 'echo EXECUTED >&2; exit 1;'
         done"
    );
    assert_script_succeeds_in_room(&hub, "a", &format!("(cd lib; {configure}); {configure}"));
    let diff = env.run_harnessctl(&["rooms", "diff", "a"]);
    assert_eq!(diff.stderr, "");
    assert_contains_all(
        diff.assert_exit_code(0),
        &["b/work", "b/lib/work", "+EDITED"],
    );
    let error = env
        .run_harnessctl(&["rooms", "remove", "a"])
        .assert_exit_code(3);
    assert_contains_all(&error, &["site has changes", "site/lib has commits"]);
    assert_contains_none(error, &["cannot be checked"]);
}

#[test]
fn hung_chat_diff_times_out_and_blocks_only_its_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    assert_script_succeeds_in_room(&hub, "b", COMMIT_WORK);
    assert_script_succeeds_in_room(&hub, "a", "mv .git/HEAD ~; mkfifo .git/HEAD");
    let index_directory = env.get_workspace_path().join(".indexes/a");
    env.run_host_shell("rm -rf privos-harness/*/.indexes/a");
    let fields = json!({"sessionKey": "hung", "deadlineMs": unix_ms_from_now(5000)});
    let hung_turn = hub.start_turn("a", "!diff", fields);
    wait_until("the diff to start", || index_directory.exists());
    assert_contains_all(
        send_diff_chat_command(&hub, "a").expect_turn_failure(),
        &["Another `!diff`"],
    );
    assert_contains_all(
        send_diff_chat_command(&hub, "b").expect_completed_reply(),
        &["1 file changed"],
    );
    assert_contains_all(hung_turn.expect_turn_failure(), &["timed out"]);
    assert_script_succeeds_in_room(&hub, "a", "mv ~/HEAD .git");
    assert_contains_all(
        send_diff_chat_command(&hub, "a").expect_completed_reply(),
        &["changed nothing"],
    );
}

#[test]
fn bundle_has_branches_and_stashes() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    assert_script_succeeds_in_room(&hub, "a", "true");
    let bundle_arguments = ["rooms", "bundle", "a", "my work.bundle"];
    env.write_file("my work.bundle", "OLD");
    assert_contains_all(
        env.run_harnessctl(&bundle_arguments).assert_exit_code(1),
        &["no commits"],
    );
    assert_eq!(env.read_file("my work.bundle"), "OLD");

    let script = format!("{COMMIT_WORK}; echo STASHED >>work; git stash -q");
    assert_script_succeeds_in_room(&hub, "a", &script);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&bundle_arguments),
        &["git fetch"],
    );
    let fetch = "cd team/site; git fetch -q ~/'my work.bundle' room/a:got refs/stashes/0:stashed
                 git show got:work stashed:work";
    assert_eq!(env.run_host_shell(fetch), "WORK\nWORK\nSTASHED\n");
    let output = env.run_harnessctl(&["rooms", "bundle", "a", "team"]);
    assert_contains_all(output.assert_exit_code(2), &["not a regular file"]);
}

#[test]
fn bundle_cannot_read_another_rooms_commits() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    assert_script_succeeds_in_room(&hub, "b", COMMIT_WORK);
    env.run_harnessctl_expecting_success(&["rooms", "bundle", "b", "b.bundle"]);
    let other_git_directory = env
        .get_room_path("b")
        .join("site/.git")
        .display()
        .to_string();
    let commit = env.read_file(format!("{other_git_directory}/refs/heads/room/b"));
    let script = format!(
        "echo {other_git_directory}/objects >>.git/objects/info/alternates; echo {} >.git/refs/heads/room/a",
        commit.trim()
    );
    assert_script_succeeds_in_room(&hub, "a", &script);
    env.run_harnessctl(&["rooms", "bundle", "a", "a.bundle"])
        .assert_exit_code(1);
    assert!(!env.home.join("a.bundle").exists());
}

#[test]
fn repo_or_base_change_names_rooms_with_unpushed_work() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    env.run_host_shell("git -C forge/site.git branch next main");
    assert_script_succeeds_in_room(&hub, "clean", "true");
    assert_script_succeeds_in_room(&hub, "committed", COMMIT_WORK);
    assert_script_succeeds_in_room(&hub, "edited", "echo >>add.sh");
    hub.run_shell_in_room("pushed", format!("{COMMIT_WORK} && git push"));
    assert_contains_none(
        env.run_harnessctl_expecting_success(&["start", "--base", "main"]),
        &["unpushed"],
    );

    let output =
        env.run_harnessctl_expecting_success(&["rooms", "set", "edited", "--base", "next"]);
    assert_contains_all(&output, &["Room edited has unpushed work"]);
    assert_contains_none(output, &["Room committed"]);
    forge.create_repository(&env, "other");
    forge.commit_and_push(&env, "other", "echo OTHER >other", "other");
    let output = env.run_harnessctl_expecting_success(&[
        "start",
        "--repo",
        &forge.url.replace("site", "other"),
    ]);
    assert_contains_all(&output, &["Room committed has unpushed work"]);
    assert_contains_none(output, &["Room clean", "Room pushed"]);

    assert_script_succeeds_in_room(&hub, "committed", "test -e other");
    let recover = "cd privos-harness/*/rooms/committed; old=$(echo site*); cd
                   harnessctl rooms bundle committed old.bundle --directory $old >/dev/null
                   git clone -q old.bundle recovered 2>/dev/null; cat recovered/work";
    assert_eq!(env.run_host_shell(recover), "WORK\n");
}

#[test]
fn diff_and_bundle_include_work_that_another_upstream_branch_contains() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    hub.run_shell_in_room("a", format!("{COMMIT_WORK}; git push"));
    env.run_host_shell("git -C forge/site.git branch review room/a");
    assert_script_succeeds_in_room(
        &hub,
        "a",
        "git fetch -q; git checkout -q --detach origin/main",
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["+WORK"],
    );
    env.run_harnessctl_expecting_success(&["rooms", "bundle", "a", "a.bundle"]);
}

#[test]
fn submodule_commit_is_reported_with_or_without_a_work_tree() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    forge.create_repository(&env, "lib");
    forge.commit_and_push(&env, "lib", "echo INNER >inner", "lib");
    forge.commit_and_push(&env, "site", "git submodule -q add ../lib.git", "submodule");
    let deinit = "git submodule -q deinit -f lib";
    assert_script_succeeds_in_room(&hub, "clean", deinit);
    assert_eq!(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "clean"]),
        ""
    );
    env.run_harnessctl_expecting_success(&["rooms", "remove", "clean"]);

    assert_script_succeeds_in_room(
        &hub,
        "a",
        &format!("(cd lib; {COMMIT_WORK}); git commit -qam bump"),
    );
    let output = env.run_harnessctl_expecting_success(&["rooms", "bundle", "a", "a.bundle"]);
    assert_contains_all(output, &["site/lib"]);
    assert_script_succeeds_in_room(&hub, "a", &format!("git reset -q --hard HEAD^; {deinit}"));
    let diff = env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]);
    assert_contains_all(&diff, &["+WORK"]);
    assert_contains_none(&diff, &["+INNER"]);
    let error = env
        .run_harnessctl(&["rooms", "remove", "a"])
        .assert_exit_code(3);
    assert_contains_all(error, &["site/.git/modules/lib has commits"]);
}

#[test]
fn sparse_checkout_is_not_a_change() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    let add_directories = "mkdir one two; echo >one/file; echo >'two/é \"file'";
    forge.commit_and_push(&env, "site", add_directories, "Add directories");
    assert_script_succeeds_in_room(&hub, "a", "git sparse-checkout set one; test ! -e two");
    assert_eq!(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        ""
    );
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    assert_script_succeeds_in_room(&hub, "b", "git sparse-checkout set one; rm one/file");
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "b"]),
        &["a/one/file"],
    );
}
