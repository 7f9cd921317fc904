//! A directory, a process and a branch for each thread.

mod setup;

use devkit::{
    environment::{Signal, TestEnvironment},
    forge::MockGitServer,
    hub::MockHub,
    model::MockModelAction,
    script::{AgentScriptStep, build_text_step, encode_script_as_prompt},
    wait::wait_until,
};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

const PRINT_BRANCH: &str = "git branch --show-current";

fn start_daemon_with_git_server(flags: &[&str]) -> (TestEnvironment, MockHub, MockGitServer) {
    let mut env = TestEnvironment::default();
    let forge = MockGitServer::start(&env);
    forge.commit_and_push(&env, "site", "echo ignored >.gitignore", "Ignore a file");
    let hub = env.start_daemon_and_pair_hub(&[&["--repo", &forge.url, "--push"], flags].concat());
    (env, hub, forge)
}

fn list_scope_ids(env: &TestEnvironment) -> Vec<String> {
    let listing = env.run_harnessctl_json(&["rooms"]);
    let rooms = listing["rooms"].as_array().unwrap().iter();
    rooms
        .map(|room| room["id"].as_str().unwrap().into())
        .collect()
}

fn format_commit_command(name: &str) -> String {
    format!("echo {name} >{name} && git add {name} && git commit -qm {name}")
}

fn build_blocking_prompt() -> String {
    encode_script_as_prompt(&[
        build_text_step("Working"),
        AgentScriptStep::WaitForInterrupt,
    ])
}

offline_for_each!(three_threads_install_fix_test_and_push_concurrently:
    claude = "claude", codex = "codex"
);

fn three_threads_install_fix_test_and_push_concurrently(adapter: &str) {
    const THREADS: [&str; 3] = ["one", "two", "three"];
    let mut forge = None;
    let RealAdapterFixture { env, hub, model } =
        RealAdapterFixture::start_with_setup(adapter, &[], |env, _| {
            forge = Some(MockGitServer::start(env))
        });
    let forge = forge.unwrap();
    env.write_file(
        "team/site/library/package.json",
        r#"{"name":"five","version":"1.0.0"}"#,
    );
    env.write_file("team/site/library/index.js", "module.exports = 5;\n");
    env.write_file(
        "team/site/package.json",
        r#"{"dependencies":{"five":"file:library"}}"#,
    );
    let add_bugs = "echo node_modules >.gitignore && \
                    for name in one two three; do echo 'module.exports = 4' >$name.js; done";
    forge.commit_and_push(&env, "site", add_bugs, "Add three bugs");
    let barrier = env.write_file("barrier/.keep", "").with_file_name("");
    let barrier = barrier.to_str().unwrap().trim_end_matches('/');
    let setup = "npm install --offline --no-audit --no-fund --no-package-lock";
    let mount = format!("{barrier}:rw");
    env.run_harnessctl_expecting_success(&[
        "start", "--repo", &forge.url, "--push", "--setup", setup, "--mount", &mount,
    ]);

    let turns = THREADS.map(|name| {
        // No thread commits before all three have edited a file.
        let command = format!(
            "echo 'module.exports = 5' >{name}.js && touch {barrier}/{name} && \
             until [ $(ls {barrier} | wc -l) = 3 ]; do sleep 0.2; done && \
             node -e 'process.exitCode = require(\"./{name}\") - require(\"five\")' && \
             git add -A && git commit -qm 'Fix {name}' && git push"
        );
        let prompt = model.register_model_script(&[MockModelAction::RunShell(command)]);
        hub.start_thread_turn("a", name, &prompt)
    });
    for (name, turn) in THREADS.iter().zip(turns) {
        turn.expect_completed_reply();
        let log = format!("git -C forge/site.git log --format=%s --name-only main..room/a--{name}");
        wait_until("the push", || {
            env.run_host_shell("git -C forge/site.git branch")
                .contains(&format!("--{name}"))
        });
        assert_eq!(
            env.run_host_shell(&log),
            format!("Fix {name}\n\n{name}.js\n")
        );
    }
}

#[test]
fn thread_cannot_read_other_scopes_or_push_other_branches() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let write_secret = "echo PRIVATE | tee draft >~/note; pwd";
    let room_path = hub.run_shell_in_room("a", write_secret);
    let thread_path = hub.run_shell_in_thread("a", "one", write_secret);
    let read_secrets = |path: &str| {
        let (path, root) = (path.trim(), env.get_workspace_path());
        format!(
            "cat {path}/draft {path}/../.home/note {}/.threads/* 2>&1; true",
            root.display()
        )
    };
    for output in [
        hub.run_shell_in_room("a", read_secrets(&thread_path)),
        hub.run_shell_in_thread("a", "one", &read_secrets(&room_path)),
        hub.run_shell_in_thread("a", "two", &read_secrets(&thread_path)),
    ] {
        assert_contains_all(&output, &["No such file"]);
        assert_contains_none(output, &["PRIVATE", "thread_id"]);
    }
    let push_all = "for name in a a--one a--one--x a--two a--two--x; do \
                    git push -q origin HEAD:room/$name; done; true";
    hub.run_shell_in_thread("a", "two", push_all);
    assert_eq!(
        env.run_host_shell("git -C forge/site.git branch --format='%(refname:short)'"),
        "main\nroom/a--two\nroom/a--two--x\n"
    );
}

#[test]
fn thread_with_unusual_id_gets_own_branch_and_keeps_files_after_restart() {
    let (mut env, hub, _forge) = start_daemon_with_git_server(&[]);
    hub.run_shell_in_room("a--b", "git push -q");
    let long_id = "x".repeat(900);
    let thread_ids = ["../../b", "é ü\n$(x)", &long_id, "b"];
    for (index, thread_id) in thread_ids.iter().enumerate() {
        let command = format!(
            "{} && git push -q",
            format_commit_command(&format!("file{index}"))
        );
        hub.run_shell_in_thread("a", thread_id, &command);
    }
    env.restart_daemon(Signal::KILL, &hub);
    for (index, thread_id) in thread_ids.iter().enumerate() {
        assert_eq!(
            hub.run_shell_in_thread("a", thread_id, "ls file*"),
            format!("file{index}\n")
        );
    }
    let branches = env.run_host_shell("git -C forge/site.git branch --list 'room/a--+*'");
    assert_eq!(branches.lines().count(), thread_ids.len(), "{branches}");
    let diff = env.run_harnessctl_expecting_success(&["rooms", "diff", "a/../../b"]);
    assert_contains_all(diff, &["+file0"]);
}

#[test]
fn conversation_stays_in_its_directory_when_scope_changes() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--scope", "room"]);
    let get_branch = |thread_id| hub.run_shell_in_thread("a", thread_id, PRINT_BRANCH);
    assert_eq!(get_branch("old"), "room/a\n");
    env.run_harnessctl_expecting_success(&["start", "--unset", "scope"]);
    assert_eq!(
        ["old", "new"].map(get_branch),
        ["room/a\n", "room/a--new\n"]
    );
    assert_eq!(hub.run_shell_in_room("a", PRINT_BRANCH), "room/a\n");
    env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--scope", "room"]);
    assert_eq!(
        ["new", "newest"].map(get_branch),
        ["room/a--new\n", "room/a\n"]
    );
}

#[test]
fn thread_over_max_rooms_waits_and_yields_to_other_room() {
    let (_env, hub) =
        TestEnvironment::start_daemon_with_mock_hub(&["--scope", "thread", "--max-rooms", "2"]);
    let start_turn =
        |room, thread_id| hub.start_thread_turn(room, thread_id, &build_blocking_prompt());
    let [first, second] = ["one", "two"].map(|thread_id| start_turn("a", thread_id));
    first.wait_for_frame_containing("Working");
    second.wait_for_frame_containing("Working");
    let [third, other_room] = [start_turn("a", "three"), start_turn("b", "one")];
    third.wait_for_frame_containing("--max-rooms");
    other_room.wait_for_frame_containing("--max-rooms");
    assert!(start_turn("c", "one").is_rejected_as_busy());
    hub.cancel_turn(&first);
    other_room.wait_for_frame_containing("Working");
    assert!(third.get_frame_params_by_method("turn.chunk").is_empty());
    hub.cancel_turn(&second);
    third.wait_for_frame_containing("Working");
}

#[test]
fn commands_address_one_thread_or_the_whole_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let run = |arguments: &[&str]| env.run_harnessctl_expecting_success(arguments);
    hub.start_thread_turn("a", "one", "Rename the button")
        .expect_completed_reply();
    let command = format!("git switch -qc topic && {}", format_commit_command("work"));
    hub.run_shell_in_thread("a", "one", &command);
    let [blocked, other] =
        ["two", "three"].map(|id| hub.start_thread_turn("a", id, &build_blocking_prompt()));
    blocked.wait_for_frame_containing("Working");
    other.wait_for_frame_containing("Working");

    assert_contains_all(
        run(&["rooms"]),
        &["\na\n  a/one ", "topic", "room/a--two", "Rename the"],
    );
    let get_reply = |thread_id, text| {
        hub.start_thread_turn("a", thread_id, text)
            .expect_completed_reply()
    };
    assert_contains_all(get_reply("one", "!status"), &["Branch: topic\n", "0 turns"]);
    assert_contains_all(
        get_reply("two", "!status"),
        &["Branch: room/a--two\n", "1 turn"],
    );
    assert_contains_all(get_reply("one", "!diff"), &["work", "topic"]);
    assert_contains_none(get_reply("two", "!diff"), &["work"]);
    assert_eq!(
        run(&["rooms", "exec", "a/one", "--", "cat", "work"]),
        "work\n"
    );
    run(&["rooms", "bundle", "a/one", "one.bundle"]);
    assert_contains_all(
        env.run_host_shell("git bundle list-heads one.bundle"),
        &["topic"],
    );
    let ambiguous = env.run_harnessctl(&["rooms", "diff", "a"]);
    assert_contains_all(ambiguous.stderr, &["only threads", "a/one"]);
    let history = run(&["history", "--room", "a/one"]);
    assert_contains_all(&history, &["Rename the", "a/one"]);
    assert_contains_none(history, &["a/two"]);
    assert_contains_all(run(&["history", "--room", "a"]), &["a/one", "a/two"]);

    assert_contains_all(run(&["rooms", "cancel", "a/two"]), &["1 turn"]);
    assert_eq!(blocked.wait_for_turn_done()["status"], "cancelled");
    assert!(other.get_frame_params_by_method("turn.done").is_empty());
    assert_contains_all(run(&["rooms", "cancel", "a"]), &["1 turn"]);
    assert_eq!(other.wait_for_turn_done()["status"], "cancelled");
}

#[test]
fn chat_cancel_in_existing_thread_stops_only_that_thread() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--scope", "thread"]);
    let [first, second] =
        ["one", "two"].map(|id| hub.start_thread_turn("a", id, &build_blocking_prompt()));
    first.wait_for_frame_containing("Working");
    second.wait_for_frame_containing("Working");
    let send_cancel = |thread_id| {
        hub.start_thread_turn("a", thread_id, "!cancel")
            .expect_completed_reply()
    };
    assert_eq!(send_cancel("one"), "Cancelled 1 turn.");
    assert_eq!(first.wait_for_turn_done()["status"], "cancelled");
    assert_contains_all(send_cancel("one"), &["No turn", "in this thread"]);
    assert_eq!(send_cancel("new"), "Cancelled 1 turn.");
    assert_eq!(second.wait_for_turn_done()["status"], "cancelled");
}

#[test]
fn room_removal_checks_trashes_and_restores_all_threads() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let run = |arguments: &[&str]| env.run_harnessctl_expecting_success(arguments);
    hub.run_shell_in_room("a", "true");
    hub.run_shell_in_thread("a", "earlier", "true");
    setup::wait_for_spare_count(&env, 1);
    let path = hub.run_shell_in_thread("a", "one", "echo KEPT >ignored; echo draft >draft; pwd");
    run(&["rooms", "remove", "a/earlier"]);
    let refusal = env.run_harnessctl(&["rooms", "remove", "a"]);
    assert_contains_all(refusal.stderr, &["a/one is kept"]);
    assert_eq!(list_scope_ids(&env), ["a", "a/one"]);

    hub.run_shell_in_thread("a", "one", "rm draft");
    run(&["rooms", "remove", "a"]);
    wait_until("the deletion of the spare", || {
        env.run_host_shell("ls privos-harness/*/rooms").is_empty()
    });
    run(&["rooms", "restore", "a"]);
    assert_eq!(list_scope_ids(&env), ["a", "a/one"]);
    let output = hub.run_shell_in_thread("a", "one", "cat ignored; git fsck --no-progress; pwd");
    assert_eq!(output, format!("KEPT\n{path}"));
    run(&["rooms", "restore", "a/earlier"]);
    run(&["rooms", "remove", "a", "--force"]);
    assert!(list_scope_ids(&env).is_empty());
}

#[test]
fn idle_thread_goes_to_trash_only_if_it_holds_no_work() {
    let (mut env, hub, _forge) =
        start_daemon_with_git_server(&["--setup", "echo SETUP-$((6 * 7))"]);
    let mut last_turn_id = String::new();
    let push = format!("{} && git push -q", format_commit_command("work"));
    let push_with_caches = format!("{push} && mkdir ~/.npm && echo x | tee ignored >~/.npm/cache");
    for (thread_id, command) in [
        ("commit", format_commit_command("work").as_str()),
        ("home", "echo note >~/note"),
        ("loose", "echo note >../note"),
        ("recent", "true"),
        ("upstream", &push_with_caches),
    ] {
        let turn = hub.start_shell_in_thread("a", thread_id, command);
        turn.expect_completed_reply();
        last_turn_id.clone_from(&turn.id);
    }
    hub.run_shell_in_room("a", "true");
    env.stop_daemon(Signal::TERM);
    env.run_host_shell(
        "python3 -c \"import sqlite3; db = sqlite3.connect('.local/state/harnessd/harnessd.db'); \
         db.execute('UPDATE rooms SET last_turn_ms = last_turn_ms - 86400000 * \
         iif(room = ?, 13, 15)', ['a/recent']); db.commit()\"",
    );
    let hello_count = hub.count_received_hellos();
    env.start_daemon();
    hub.wait_for_hello(hello_count + 1);
    // Threads are checked in the order of the ids.
    env.wait_for_text_in_file("../daemon.log", "Removed thread a/upstream");
    assert_eq!(
        list_scope_ids(&env),
        ["a", "a/commit", "a/home", "a/loose", "a/recent"]
    );
    let history = env.run_harnessctl_expecting_success(&["history", "show", &last_turn_id]);
    assert_contains_all(history, &["SETUP-42"]);
    let prompt = encode_script_as_prompt(&[AgentScriptStep::ReportState]);
    assert_contains_all(
        hub.start_thread_turn("a", "upstream", &prompt)
            .expect_scripted_agent_state(),
        &["already has your branch, room/a--upstream"],
    );
    let command = format!("ls ignored; {PRINT_BRANCH}; git pull -q && git log -1 --format=%s");
    let output = hub.run_shell_in_thread("a", "upstream", &command);
    assert_contains_all(output, &["No such file", "room/a--upstream\nwork\n"]);

    env.run_harnessctl_expecting_success(&["start", "--thread-days", "12"]);
    env.wait_for_text_in_file("../daemon.log", "Removed thread a/recent");
    env.run_harnessctl_expecting_success(&["rooms", "restore", "a/recent"]);
}

offline_for_each!(token_limit_of_room_counts_all_threads: claude = "claude");

fn token_limit_of_room_counts_all_threads(adapter: &str) {
    let RealAdapterFixture {
        env,
        hub,
        model: _model,
    } = RealAdapterFixture::start(adapter, &["--scope", "thread"]);
    hub.start_thread_turn("a", "one", "Hello")
        .expect_completed_reply();
    env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--daily-tokens", "1"]);
    let error = hub
        .start_thread_turn("a", "two", "Hello")
        .expect_turn_failure();
    assert_contains_all(error, &["tokens"]);
    hub.start_thread_turn("b", "two", "Hello")
        .expect_completed_reply();
}
