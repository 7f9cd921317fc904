//! A room's clone: the mirror, fetch and push, submodules, LFS, and the `rooms` commands.

mod mirror;
mod protected_files;
mod repositories;
mod shared_branches;
mod transfers;

use std::path::PathBuf;

use devkit::{
    environment::{Signal, TestEnvironment},
    forge::{FIX_COMMANDS, GIT_PASSWORD, MockGitServer, PROJECT_INSTRUCTIONS},
    hub::MockHub,
    model::MockModelAction,
    script::build_shell_step,
    wait::wait_until,
};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

const COMMIT_WORK: &str = "echo WORK >>work && git add work && git commit -qm work";

offline_for_each!(project_bug_fix_is_pushed_without_exposing_password:
    claude = "claude", codex = "codex"
);

fn project_bug_fix_is_pushed_without_exposing_password(adapter: &str) {
    let mut forge = None;
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |env, _| {
        forge = Some(MockGitServer::start(env))
    });
    let (forge, env) = (forge.unwrap(), &fixture.env);
    env.run_harnessctl_expecting_success(&["start", "--repo", &forge.url, "--push"]);
    fixture
        .start_scripted_model_turn("a", &[MockModelAction::SendText("Hello.".into())])
        .expect_completed_reply();
    forge.commit_and_push(env, "site", "echo >README", "Meanwhile");
    fixture
        .start_scripted_model_turn(
            "a",
            &FIX_COMMANDS.map(|command| MockModelAction::RunShell(command.into())),
        )
        .expect_completed_reply();
    for expected_text in [
        PROJECT_INSTRUCTIONS,
        "The test passes.",
        "https://git.example/site/compare/room/a",
    ] {
        assert!(
            fixture.model.has_received_text(expected_text),
            "{expected_text}"
        );
    }
    assert_eq!(
        env.run_host_shell("git -C forge/site.git log --format=%s room/a")
            .trim(),
        "Make add.sh add\nMeanwhile\nAdd add.sh"
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history"]),
        &["Pushed", "room/a at", "asked by"],
    );
    let dump_room_state = "git status --short | sed s/^/DIRTY/; env; cat $GIT_CONFIG_SYSTEM; grep \
                      -rs made-up-git ..; true";
    assert_contains_none(
        env.run_harnessctl_expecting_success(&[
            "rooms",
            "exec",
            "a",
            "--",
            "sh",
            "-c",
            dump_room_state,
        ]),
        &[GIT_PASSWORD, "DIRTY"],
    );
    assert!(!fixture.model.has_received_text(GIT_PASSWORD));
}

fn start_daemon_with_git_server(flags: &[&str]) -> (TestEnvironment, MockHub, MockGitServer) {
    let mut env = TestEnvironment::default();
    let forge = MockGitServer::start(&env);
    let hub = env.start_daemon_and_pair_hub(&[&["--repo", &forge.url], flags].concat());
    (env, hub, forge)
}

#[test]
fn push_needs_the_setting_of_its_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    assert_contains_all(
        hub.run_shell_in_room("a", format!("{COMMIT_WORK} && git push")),
        &["harnessctl rooms set a --push"],
    );
    env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--push"]);
    hub.run_shell_in_room("a", "git push");
    assert_eq!(
        env.run_host_shell("git -C forge/site.git show room/a:work"),
        "WORK\n"
    );
    assert_contains_all(
        hub.run_shell_in_room("b", format!("{COMMIT_WORK} && git push")),
        &["pushing is off"],
    );
}

#[test]
fn push_updates_only_the_branches_of_its_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--push"]);
    hub.run_shell_in_room("a", COMMIT_WORK);
    for refspec in [
        "HEAD:main",
        "HEAD:room/b",
        "HEAD:room/ab",
        "HEAD:refs/tags/room/a",
        "HEAD HEAD:main",
    ] {
        assert_contains_all(
            hub.run_shell_in_room("a", format!("git push origin {refspec}")),
            &["may push only"],
        );
    }
    hub.run_shell_in_room(
        "a",
        "git push && git commit --amend -qm again && git push -f origin HEAD \
                    HEAD:refs/heads/room/a--two",
    );
    assert_contains_all(
        hub.run_shell_in_room("a", "git push origin :room/a"),
        &["may not delete"],
    );
    let refs = env.run_host_shell(
        "git -C forge/site.git for-each-ref --format='%(refname:short) %(subject)'",
    );
    assert_eq!(
        refs.trim(),
        "main Add add.sh\nroom/a again\nroom/a--two again"
    );
}

/// Pushes, from room `a`, a tree with a `.git` entry whose blob is `UNPUSHED`. Asserts the refusal.
fn assert_malformed_push_is_refused(hub: &MockHub) {
    let bad_tree = "blob=$(echo UNPUSHED | git hash-object -w --stdin); \
                    tree=$(printf '100644 blob %s\\t.git\\n' $blob | git mktree)";
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            format!(
                "{bad_tree}; git push origin $(git commit-tree -m bad $tree):refs/heads/room/a"
            ),
        ),
        &["the pack is refused"],
    );
}

#[test]
fn malformed_pack_does_not_reach_the_upstream() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    assert_malformed_push_is_refused(&hub);
    assert_contains_none(
        env.run_host_shell("git -C forge/site.git branch"),
        &["room/a"],
    );
}

#[test]
fn refused_pack_is_unreadable_in_other_rooms() {
    let (_env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    assert_malformed_push_is_refused(&hub);
    let count_matches =
        "git fetch -q; git cat-file --batch-all-objects --batch | grep -ac UNPUSHED";
    assert_eq!(hub.run_shell_in_room("a", count_matches), "1\n");
    assert_eq!(hub.run_shell_in_room("b", count_matches), "0\n");
}

#[test]
fn unreachable_upstream_with_existing_mirror_blocks_no_room() {
    let (mut env, hub, forge) = start_daemon_with_git_server(&[]);
    hub.run_shell_in_room("a", "true");
    drop(forge);

    env.restart_daemon(Signal::KILL, &hub);
    for room in ["a", "new"] {
        assert_contains_all(
            hub.run_shell_in_room(room, "cat AGENTS.md; git fetch"),
            &[PROJECT_INSTRUCTIONS, "Cannot clone or fetch site"],
        );
    }
}

#[test]
fn staging_directory_of_killed_clone_is_deleted_after_restart() {
    let (mut env, hub, _forge) = start_daemon_with_git_server(&[]);
    hub.run_shell_in_room("a", "true");
    env.write_file("privos-harness/quill/.staging/killed/half", "");
    env.restart_daemon(Signal::KILL, &hub);
    hub.run_shell_in_room("new", "true");
    wait_until("an empty staging directory", || {
        env.run_host_shell("ls -A privos-harness/*/.staging")
            .is_empty()
    });
}

#[test]
fn first_clone_is_reported_and_continues_after_cancel() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let slow_ssh = "#!/bin/sh\nuntil [ -e ~/go ]; do sleep 0.05; done\n\
                    for last; do :; done\nexec sh -c \"$last\"";
    let slow_ssh = env.write_file("slow/ssh", slow_ssh);
    env.run_host_shell(&format!(
        "chmod +x slow/ssh; git config --global core.sshCommand {}",
        slow_ssh.display()
    ));
    env.run_harnessctl_expecting_success(&[
        "start",
        "--repo",
        &format!("forge.test:{}/forge/site.git", env.home.display()),
    ]);
    let turn = hub.start_scripted_turn("a", &[build_shell_step("true")]);
    wait_until("the activity frame of the clone", || {
        format!("{:?}", turn.get_frame_params_by_method("turn.activity")).contains("Cloning site")
    });
    hub.cancel_turn(&turn);
    turn.wait_for_turn_done();
    env.write_file("go", "");
    wait_until("the mirror to be created", || {
        env.get_workspace_path()
            .join(".mirrors")
            .read_dir()
            .is_ok_and(|mut entries| entries.next().is_some())
    });
    assert_contains_all(
        hub.run_shell_in_room("a", "cat AGENTS.md"),
        &[PROJECT_INSTRUCTIONS],
    );
}

#[test]
fn renamed_default_branch_is_tracked_by_new_rooms() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    let url_without_suffix = forge.url.trim_end_matches(".git");
    env.run_harnessctl_expecting_success(&["start", "--repo", url_without_suffix]);
    env.run_host_shell("git -C forge/site.git branch -m main trunk");
    assert_contains_all(
        hub.run_shell_in_room("a", "git status -sb"),
        &["origin/trunk"],
    );
    env.run_host_shell("git -C forge/site.git branch -m trunk next");
    hub.run_shell_in_room("a", "git fetch");
    assert_contains_all(
        hub.run_shell_in_room("b", "git status -sb"),
        &["origin/next"],
    );
}

#[test]
fn url_that_extends_the_repository_url_is_not_rewritten() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    let url_without_suffix = forge.url.trim_end_matches(".git");
    env.run_harnessctl_expecting_success(&["start", "--repo", url_without_suffix]);
    let port = format!("port {}", forge.server.port);
    assert_contains_all(
        hub.run_shell_in_room("a", format!("git ls-remote {url_without_suffix}-utils")),
        &[&port],
    );
}

/// Serves a project with LFS file `a.bin` and submodule `lib`, both checked out in room `a`.
fn start_submodule_and_lfs_project() -> (TestEnvironment, MockHub, MockGitServer) {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    forge.create_repository(&env, "lib");
    forge.commit_and_push(&env, "lib", "echo INNER >inner", "lib");
    let add_lfs_and_submodule = "git lfs install >/dev/null && git lfs track '*.bin' && echo LARGE >a.bin && git \
               submodule -q add ../lib.git";
    forge.commit_and_push(&env, "site", add_lfs_and_submodule, "more");
    assert_eq!(
        hub.run_shell_in_room("a", "cat a.bin lib/inner; git status --short"),
        "LARGE\nINNER\n"
    );
    (env, hub, forge)
}

#[test]
fn lfs_objects_are_pulled_and_pushed() {
    let (env, hub, forge) = start_submodule_and_lfs_project();
    forge.commit_and_push(&env, "site", "echo LATER >b.bin", "later");
    assert_contains_all(
        hub.run_shell_in_room("a", "git pull -q && cat b.bin"),
        &["LATER"],
    );
    let output = hub.run_shell_in_room(
        "a",
        "echo CHANGED >a.bin && git commit -qam change && git push -q; git show HEAD:a.bin",
    );
    assert_contains_all(output, &["oid sha256:"]);
    assert_eq!(
        env.run_host_shell("cd team/site && git pull -q origin room/a && cat a.bin")
            .trim(),
        "CHANGED"
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["b/a.bin"],
    );
}

#[test]
fn submodule_changes_are_in_diff_and_cannot_be_pushed() {
    let (env, hub, _forge) = start_submodule_and_lfs_project();
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            "echo EDITED >>lib/inner; echo FRESH >lib/new; git -C lib push origin \
             HEAD:refs/heads/room/a",
        ),
        &["not to a submodule"],
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "a"]),
        &["b/lib/inner", "+EDITED", "+FRESH"],
    );
}

#[test]
fn submodule_added_by_a_room_gets_no_credentials() {
    let (env, hub, forge) = start_submodule_and_lfs_project();
    forge.create_repository(&env, "private");
    forge.commit_and_push(&env, "private", "echo DECOY >decoy", "private");
    let output = hub.run_shell_in_room("a", "git submodule add ../private.git; cat private/decoy");
    assert_contains_all(&output, &["private/decoy: No such file"]);
    assert_contains_none(&output, &["DECOY"]);
}

#[test]
fn push_over_ssh_uses_owner_key_outside_the_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    env.run_host_shell(
        "mkdir .ssh; for key in id host; do ssh-keygen -qt ed25519 -N '' -f .ssh/$key; done",
    );
    let key_directory = env.home.join(".ssh");
    let key_directory = key_directory.display();
    // As root, sshd would need more privileges than a test has.
    let passwd_file = env.write_file(".ssh/passwd", "git:*:1000:1000::/:/bin/sh\n");
    let server = format!(
        "exec bwrap --unshare-user --uid 1000 --gid 1000 --dev-bind / / --ro-bind {} /etc/passwd \
     /usr/sbin/sshd -i -f /dev/null -h {key_directory}/host -o AuthorizedKeysFile={key_directory}/id.pub \
     -o StrictModes=no",
        passwd_file.display()
    );
    let mut sshd = env.build_command("sh");
    sshd.args(["-c", &server]);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener
            .incoming()
            .flatten()
            .map(std::os::fd::OwnedFd::from)
        {
            sshd.stdin(client.try_clone().unwrap())
                .stdout(client)
                .status()
                .unwrap();
        }
    });
    env.write_file(
        ".ssh/config",
        format!(
            "HostName 127.0.0.1\nPort {port}\nIdentityFile {key_directory}/id\n\
     UserKnownHostsFile {key_directory}/known\nStrictHostKeyChecking accept-new\n"
        ),
    );
    env.run_host_shell(&format!(
        "git config --global core.sshCommand 'ssh -F {key_directory}/config'"
    ));
    env.run_harnessctl_expecting_success(&[
        "start",
        "--repo",
        &format!("git@forge.test:{}/forge/site.git", env.home.display()),
    ]);
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            format!("{COMMIT_WORK} && git push; cat {key_directory}/id"),
        ),
        &["Open a pull request", "No such file"],
    );
    assert_eq!(
        env.run_host_shell("git -C forge/site.git show room/a:work")
            .trim(),
        "WORK"
    );
}

#[test]
fn local_repository_exposes_only_the_base_branch() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    env.run_host_shell(
        "cd team/site && git tag v1 && git checkout -qb draft && echo DECOY >draft && git \
               add . && git commit -qm draft && git tag v2",
    );
    env.run_harnessctl_expecting_success(&[
        "start",
        "--repo",
        &env.home.join("team/site").display().to_string(),
    ]);
    let list_tags_and_decoys =
        "git fetch -q --tags; git tag; git cat-file --batch-all-objects --batch | grep -a DECOY";
    assert_eq!(hub.run_shell_in_room("a", list_tags_and_decoys), "v1\n");
    hub.run_shell_in_room(
        "a",
        format!("{COMMIT_WORK} && git push && {COMMIT_WORK} && git push"),
    );
    assert_eq!(
        env.run_host_shell("git -C team/site show room/a:work")
            .trim(),
        "WORK\nWORK"
    );
    env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--base", "draft"]);
    assert_contains_all(hub.run_shell_in_room("b", "cat draft"), &["DECOY"]);
    assert_eq!(hub.run_shell_in_room("a", list_tags_and_decoys), "v1\n");
    env.run_harnessctl_expecting_success(&["rooms", "set", "c", "--base", "missing"]);
    assert_contains_all(
        hub.start_scripted_turn("c", &[build_shell_step("true")])
            .expect_turn_failure(),
        &["missing", "--base"],
    );
}

#[test]
fn repository_path_that_prefixes_the_workspace_path_works() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    env.run_host_shell("mv team/site privos");
    env.run_harnessctl_expecting_success(&["start", "--repo", "privos"]);
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            "git pull -q && git clone -q $PWD ../copy && cat ../copy/AGENTS.md",
        ),
        &[PROJECT_INSTRUCTIONS],
    );
}

#[test]
fn v0_1_clone_keeps_commits_and_pushes() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let clone = env.get_room_path("a").join("site");
    env.run_host_shell(&format!(
        "git clone -q {} {1} && cd {1} && git checkout -qB room/a && {COMMIT_WORK}",
        forge.url,
        clone.display()
    ));
    forge.commit_and_push(&env, "site", "echo >README", "Meanwhile");
    hub.run_shell_in_room("a", "git pull --rebase && git push");
    assert_eq!(
        env.run_host_shell("git -C forge/site.git log --format=%s room/a")
            .trim(),
        "work\nMeanwhile\nAdd add.sh"
    );
}

/// Leaves unpushed work in room `committed`, with Git settings that hide the work. Returns the
/// path of a marker file, which exists only if the room's `core.fsmonitor` has run on the host.
fn create_hidden_unpushed_work(env: &TestEnvironment, hub: &MockHub) -> PathBuf {
    let marker_path = env.home.join("ran");
    let hide_work = format!(
        "git config core.fsmonitor 'touch {}'; git config diff.external true; git update-ref \
         refs/remotes/origin/main HEAD",
        marker_path.display()
    );
    hub.run_shell_in_room(
        "committed",
        format!("{COMMIT_WORK}; echo NEW >new; git init -q empty; {hide_work}"),
    );
    marker_path
}

/// Commits in room `replaced`, and then changes the repository of that room.
fn commit_and_switch_room_repository(env: &TestEnvironment, hub: &MockHub, forge: &MockGitServer) {
    hub.run_shell_in_room("replaced", COMMIT_WORK);
    forge.create_repository(env, "other");
    forge.commit_and_push(env, "other", "echo OTHER >other", "other");
    env.run_harnessctl_expecting_success(&[
        "rooms",
        "set",
        "replaced",
        "--repo",
        &forge.url.replace("site", "other"),
    ]);
    hub.run_shell_in_room("replaced", "true");
}

#[test]
fn changed_repository_keeps_the_previous_clone() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    commit_and_switch_room_repository(&env, &hub, &forge);
    assert_contains_all(
        hub.run_shell_in_room("replaced", "cat other ../site.kept-*/work"),
        &["OTHER", "WORK"],
    );
}

#[test]
fn diff_shows_work_hidden_by_git_settings() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let marker_path = create_hidden_unpushed_work(&env, &hub);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "committed"]),
        &["+WORK", "+NEW"],
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "diff", "committed", "--stat"]),
        &["2 files changed"],
    );
    assert!(!marker_path.exists());
}

#[test]
fn remove_and_prune_keep_unpushed_work_unless_forced() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let marker_path = create_hidden_unpushed_work(&env, &hub);
    hub.run_shell_in_room("stashed", "echo >>add.sh; git stash");
    hub.run_shell_in_room(
        "tagged",
        "git tag mine $(git commit-tree -m tagged HEAD^{tree})",
    );
    hub.run_shell_in_room(
        "pushed",
        "git commit -q --allow-empty -m pushed && git push",
    );
    commit_and_switch_room_repository(&env, &hub, &forge);
    assert_contains_all(
        env.run_harnessctl(&["rooms", "remove", "stashed"])
            .assert_exit_code(3),
        &["not pushed", "--force"],
    );
    let prune = ["rooms", "prune", "--older-than", "1s"];
    wait_until("all 5 rooms to be older than 1s", || {
        env.run_harnessctl_expecting_success(&[&prune[..], &["--dry-run", "--force"]].concat())
            .contains("Would remove 5")
    });
    assert_contains_all(
        env.run_harnessctl_expecting_success(&prune),
        &[
            "Removed 1 room: pushed",
            "committed is kept",
            "replaced is kept",
            "stashed is kept",
            "tagged is kept",
        ],
    );
    env.run_harnessctl_expecting_success(&["rooms", "remove", "pushed", "--force"]);
    env.run_harnessctl_expecting_success(&[&prune[..], &["--force"]].concat());
    assert_eq!(
        env.run_host_shell("cd privos-harness/* && ls rooms && ls -A .mirrors"),
        ""
    );
    assert!(!marker_path.exists());
}

#[test]
fn exec_is_sandboxed_and_forwards_stdio_and_exit_code() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.run_shell_in_room("a", "true");
    let decoy = env.write_file("private", "DECOY");
    let script = format!(
        "echo in | harnessctl rooms exec a -- sh -c 'cat; whoami; cat {}; exit 7' 2>error || \
         echo $?; cat error",
        decoy.display()
    );
    assert_contains_all(
        env.run_host_shell(&script),
        &["in\nagent\n7\n", "No such file"],
    );
}

#[test]
fn exec_streams_large_input_and_output() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.run_shell_in_room("a", "true");
    assert_eq!(
        env.run_host_shell("head -c 50000000 /dev/zero | harnessctl rooms exec a -- cat | wc -c")
            .trim(),
        "50000000"
    );
}

#[test]
fn host_java_uses_room_home_and_gateway() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--network", "listed"]);
    let code = r#"System.out.println(System.getProperty("user.home"));
        new java.net.URL("https://web.test").openStream();"#;
    let output = hub.run_shell_in_room(
        "a",
        format!(
            "echo 'class A {{ public static void main(String[] a) \
                                       throws Exception {{ {code} }} }}' >A.java; java A.java"
        ),
    );
    assert_contains_all(
        output,
        &[
            &env.get_room_path("a").join(".home").display().to_string(),
            "Refused by harnessd",
        ],
    );
}

#[test]
fn room_etc_omits_private_host_files() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--network", "listed"]);
    let listing = hub.run_shell_in_room("a", "find -L /etc -maxdepth 2");
    assert_contains_all(&listing, &["/etc/passwd"]);
    assert_contains_none(
        &listing,
        &[
            "/etc/shadow",
            "ssh_host_",
            "/etc/machine-id",
            "/etc/apt/sources.list\n",
        ],
    );
}
