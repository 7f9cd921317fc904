//! The `--setup` command and the spare checkout.

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::unix_ms_from_now,
    script::{AgentScriptStep, encode_script_as_prompt},
    wait::wait_until,
};
use serde_json::json;

use super::{PRINT_BRANCH, start_daemon_with_git_server};
use crate::{assert_contains_all, assert_contains_none};

/// Appends the branch and the directory of each run to an ignored file.
const LOGGING_SETUP: &str =
    "echo $(git branch --show-current) $PWD length=${#FLAVOR} | tee -a ignored";

/// Waits until the daemon has finished `count` spares in all.
pub fn wait_for_spare_count(env: &TestEnvironment, count: usize) {
    wait_until("a spare", || {
        env.read_daemon_log()
            .matches("has a spare checkout")
            .count()
            >= count
    });
}

#[test]
fn spare_is_moved_to_newest_base_and_set_up_again_only_after_manifest_change() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--setup", LOGGING_SETUP]);
    let first_log = hub.run_shell_in_thread("a", "one", "cat ignored");
    assert!(first_log.starts_with("room/a--one "), "{first_log}");

    wait_for_spare_count(&env, 1);
    forge.commit_and_push(&env, "site", "echo NEWER >README", "Add a file");
    let command = format!(
        "cat README; {PRINT_BRANCH}; git status --short; git diff main; git push -q 2>/dev/null; \
         grep -c \"spare.* $PWD \" ignored; wc -l <ignored"
    );
    let turn = hub.start_shell_in_thread("a", "two", &command);
    assert_eq!(turn.expect_completed_reply(), "NEWER\nroom/a--two\n1\n1\n");
    let history = env.run_harnessctl_expecting_success(&["history", "show", &turn.id]);
    assert_contains_all(history, &["in advance", "+spare-", "succeeded"]);
    assert_contains_all(
        env.run_host_shell("git -C forge/site.git branch"),
        &["room/a--two"],
    );
    assert_eq!(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a/two"]),
        ""
    );

    wait_for_spare_count(&env, 2);
    forge.commit_and_push(
        &env,
        "site",
        "mkdir web && echo {} >web/package-lock.json",
        "Add a lock file",
    );
    let log = hub.run_shell_in_thread("a", "three", "cat ignored");
    assert_contains_all(&log, &["+spare-", "\nroom/a--three "]);

    env.run_harnessctl_expecting_success(&["rooms", "reset", "a"]);
    assert_eq!(
        hub.run_shell_in_thread("a", "one", "cat ignored"),
        first_log
    );
}

#[test]
fn spare_is_not_used_after_change_of_variable_history_or_default_branch() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--setup", LOGGING_SETUP]);
    hub.run_shell_in_thread("a", "one", "true");
    wait_for_spare_count(&env, 1);
    env.store_secret("FLAVOR", "mint");
    wait_for_spare_count(&env, 2);
    assert_contains_all(
        hub.run_shell_in_thread("a", "two", "cat ignored"),
        &["+spare-", "length=4"],
    );

    wait_for_spare_count(&env, 3);
    env.run_host_shell(
        "cd team/site && git commit -q --amend -m Rewritten && git push -qf origin main",
    );
    let show_state = "cat ignored; git log --format=%s";
    let output = hub.run_shell_in_thread("a", "three", show_state);
    assert_contains_all(&output, &["room/a--three", "Rewritten"]);
    assert_contains_none(output, &["+spare-", "Ignore a file"]);

    wait_for_spare_count(&env, 4);
    env.run_host_shell(
        "cd team/site && git commit -q --allow-empty -m Next && git push -q origin HEAD:next && \
         git -C ~/forge/site.git symbolic-ref HEAD refs/heads/next",
    );
    let output = hub.run_shell_in_thread("a", "four", show_state);
    assert_contains_all(&output, &["room/a--four", "Next"]);
    assert_contains_none(output, &["+spare-"]);
}

#[test]
fn setup_interrupted_by_crash_is_repeated_and_leaves_no_spare_behind() {
    let (mut env, hub, _forge) = start_daemon_with_git_server(&[]);
    let control = env.write_file("control/.keep", "").with_file_name("");
    let control = control.to_str().unwrap().trim_end_matches('/');
    let setup = format!(
        "echo started >>ignored; git branch --show-current >>{control}/log; \
         until rm {control}/permit 2>/dev/null; do sleep 0.1; done; echo ended >>ignored"
    );
    env.run_harnessctl_expecting_success(&[
        "start",
        "--setup",
        &setup,
        "--mount",
        &format!("{control}:rw"),
    ]);
    hub.start_shell_in_thread("a", "one", "true")
        .wait_for_frame_containing("Running the setup command");
    env.wait_for_text_in_file("control/log", "room/a--one");
    env.restart_daemon(Signal::KILL, &hub);

    env.wait_for_text_in_file("control/log", "+spare-");
    env.restart_daemon(Signal::KILL, &hub);
    wait_until("the second spare", || {
        env.read_file("control/log").matches("+spare-").count() == 2
    });
    env.write_file("control/permit", "");
    wait_for_spare_count(&env, 1);
    assert_eq!(
        env.run_host_shell("ls privos-harness/*/rooms | wc -l"),
        "2\n"
    );

    env.write_file("control/permit", "");
    assert_eq!(
        hub.run_shell_in_thread("a", "one", "cat ignored"),
        "started\nstarted\nended\n"
    );
    assert_eq!(
        hub.run_shell_in_thread("a", "two", "cat ignored"),
        "started\nended\n"
    );
}

#[test]
fn setup_that_outlasts_turn_deadline_continues_and_runs_once() {
    let setup = "echo started >>ignored; until [ -e ../permit ]; do sleep 0.1; done";
    let (env, hub, _forge) = start_daemon_with_git_server(&["--setup", setup]);
    let fields = json!({"deadlineMs": unix_ms_from_now(5000)});
    let error = hub.start_turn("a", "Hello", fields).expect_turn_failure();
    assert_contains_all(error, &["deadline", "The setup continues"]);
    let room_directory = env.get_workspace_path().join("rooms/a");
    wait_until("the start of the setup", || {
        room_directory.join("site/ignored").exists()
    });
    let turn = hub.start_scripted_turn("a", &[AgentScriptStep::RunShell("cat ignored".into())]);
    turn.wait_for_frame_containing("Running the setup command");
    std::fs::write(room_directory.join("permit"), "").unwrap();
    assert_eq!(turn.expect_completed_reply(), "started\n");
}

#[test]
fn spare_is_not_used_after_change_of_git_attributes() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    hub.run_shell_in_thread("a", "one", "true");
    wait_for_spare_count(&env, 1);
    let command = "echo '.gitignore eol=crlf' >.gitattributes";
    forge.commit_and_push(&env, "site", command, "Change the line endings");
    assert_contains_all(
        hub.run_shell_in_thread("a", "two", "git ls-files --eol .gitignore"),
        &["w/crlf"],
    );
}

#[test]
fn setup_failure_reaches_agent_and_history_without_secrets() {
    let setup =
        "seq 200000; git push 2>&1 | tail -n 1; echo \"MISSING-$((6 * 7)) $NPM_TOKEN\" >&2; exit 7";
    let (env, hub, _forge) = start_daemon_with_git_server(&["--setup", setup]);
    env.store_secret("NPM_TOKEN", "made-up-0123456789");
    let prompt = encode_script_as_prompt(&[AgentScriptStep::ReportState]);
    let turn = hub.start_thread_turn("a", "one", &prompt);
    assert_contains_all(
        turn.expect_scripted_agent_state(),
        &["MISSING-42", "status 7"],
    );
    let history = env.run_harnessctl_expecting_success(&["history", "show", &turn.id]);
    assert_contains_all(&history, &["200000", "MISSING-42", "exited with status 7"]);
    assert_contains_none(&history, &["made-up-0123456789"]);
    assert!(history.lines().count() < 250);
    env.wait_for_text_in_file("../daemon.log", "has no spare checkout");
    assert_contains_none(
        env.run_host_shell("git -C forge/site.git branch"),
        &["room/"],
    );
}

#[test]
fn setup_runs_only_in_new_checkout_that_may_be_written() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    hub.run_shell_in_room("old", "true");
    env.run_harnessctl_expecting_success(&["start", "--setup", "echo RAN >>ignored"]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "safe", "--permissions", "safe"]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "ask", "--permissions", "ask"]);
    for (room, expected) in [
        ("old", ""),
        ("safe", ""),
        ("ask", "RAN\n"),
        ("auto", "RAN\n"),
    ] {
        assert_eq!(
            hub.run_shell_in_room(room, "cat ignored 2>/dev/null; true"),
            expected,
            "{room}"
        );
    }
}

#[test]
fn spare_is_used_under_safe_permissions_and_while_upstream_is_unavailable() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--permissions", "safe"]);
    hub.run_shell_in_thread("a", "one", "true");
    wait_for_spare_count(&env, 1);
    forge.commit_and_push(&env, "site", "echo NEWER >README", "Add a file");
    let show_state =
        format!("cat README; {PRINT_BRANCH}; git reflog $({PRINT_BRANCH}) | grep -c renamed");
    assert_eq!(
        hub.run_shell_in_thread("a", "two", &show_state),
        "NEWER\nroom/a--two\n1\n"
    );
    wait_for_spare_count(&env, 2);
    env.run_host_shell("mv forge/site.git forge/moved.git");
    assert_eq!(
        hub.run_shell_in_thread("a", "three", &show_state),
        "NEWER\nroom/a--three\n1\n"
    );
}
