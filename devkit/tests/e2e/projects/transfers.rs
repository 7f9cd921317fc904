//! Pushes and LFS transfers: branch ownership, limits, and clients that disconnect or stall.

use devkit::{script::build_shell_step, wait::wait_until};

use super::{COMMIT_WORK, start_daemon_with_git_server};
use crate::{assert_contains_all, assert_contains_none};

#[test]
fn lfs_with_local_repository_downloads_and_stores_objects() {
    for (repository, storage) in [
        ("team/site", "team/site/.git/lfs"),
        ("bare.git", "bare.git/lfs"),
    ] {
        let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
        let add_lfs_files = "git lfs install >/dev/null && git lfs track '*.bin' && echo ONE >a.bin && echo \
                   TWO >b.bin";
        forge.commit_and_push(&env, "site", add_lfs_files, "Add LFS files");
        env.run_host_shell(
            "git clone -q --bare team/site bare.git; cp -r team/site/.git/lfs bare.git",
        );
        env.run_harnessctl_expecting_success(&["start", "--repo", repository]);
        assert_eq!(hub.run_shell_in_room("a", "cat a.bin b.bin"), "ONE\nTWO\n");
        let push = "echo CHANGED >a.bin && git commit -qam change && git push -q && echo PUSHED";
        assert_contains_all(hub.run_shell_in_room("a", push), &["PUSHED"]);
        env.run_host_shell(&format!("grep -rq CHANGED {storage}/objects"));
    }
}

#[test]
fn branch_in_nested_namespace_is_pushed_only_by_its_owner() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let force_push = |room: &str, branch: &str| {
        let commit = format!("git commit -q --allow-empty -m {room}");
        hub.run_shell_in_room(
            room,
            format!("{commit}; git push -f origin HEAD:refs/heads/{branch}"),
        )
    };
    hub.run_shell_in_room("a--b", "true");
    assert_contains_all(force_push("a", "room/a--b"), &["belongs to room a--b"]);
    force_push("a--b", "room/a--b");
    assert_contains_all(force_push("a", "room/a--b--x"), &["belongs to room a--b"]);
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a--b", "--force"]);
    assert_contains_all(force_push("a", "room/a--b"), &["belongs to room a--b"]);

    force_push("a", "room/a--c");
    assert_contains_all(force_push("a--c", "room/a--c"), &["belongs to room a;"]);
    assert_contains_none(force_push("a", "room/a--c"), &["belongs"]);
    assert_eq!(
        env.run_host_shell(
            "git -C forge/site.git branch --list 'room/*' --format='%(refname) %(subject)'"
        ),
        "refs/heads/room/a--b a--b\nrefs/heads/room/a--c a\n"
    );
}

#[test]
fn push_after_client_exit_and_room_removal_is_in_history() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let resume = env.home.join("resume");
    env.write_file(
        "forge/site.git/hooks/post-receive",
        format!(
            "#!/bin/sh\nuntil [ -e {} ]; do sleep 0.05; done\n",
            resume.display()
        ),
    );
    let _turn =
        hub.start_scripted_turn("a", &[build_shell_step(format!("{COMMIT_WORK}; git push"))]);
    wait_until("the branch in the upstream", || {
        env.run_host_shell("git -C forge/site.git branch")
            .contains("room/a")
    });
    env.run_harnessctl_expecting_success(&["rooms", "cancel", "a"]);
    wait_until("the room's removal", || {
        env.run_harnessctl(&["rooms", "remove", "a", "--force"]);
        !env.get_room_path("a").exists()
    });
    env.write_file("resume", "");
    wait_until("the push in the history", || {
        env.run_harnessctl_expecting_success(&["history"])
            .contains("room/a at")
    });
}

#[test]
fn push_over_branch_limit_is_refused() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let push_branches = |count: usize| {
        let refspecs = format!("$(seq -f HEAD:refs/heads/room/a--%g {count})");
        hub.run_shell_in_room("a", format!("git push origin {refspecs}"))
    };
    assert_contains_all(
        push_branches(65),
        &["65 refs, and the limit is 64 branches"],
    );

    assert_eq!(
        env.run_host_shell("git -C forge/site.git branch")
            .lines()
            .count(),
        1
    );
    push_branches(64);
    assert_eq!(
        env.run_host_shell("git -C forge/site.git branch")
            .lines()
            .count(),
        65
    );
}

#[test]
fn push_over_size_limit_is_refused() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let large_blob = "truncate -s 513M large && git -c core.compression=1 add large && rm large && \
                      git commit -qm large && git push";
    assert_contains_all(
        hub.run_shell_in_room("a", large_blob),
        &["over the limit of 512 MiB"],
    );
    assert_eq!(
        env.run_host_shell("git -C forge/site.git branch")
            .lines()
            .count(),
        1
    );
}

#[test]
fn unread_responses_hold_four_processes_and_block_no_other_room() {
    const STALLING_CLIENT_SCRIPT: &str = r#"
import os, re, select, socket, subprocess, time, urllib.parse
config = open(os.environ["GIT_CONFIG_SYSTEM"]).read()
url = urllib.parse.urlsplit(re.search('url "(http[^"]+)"', config)[1])
key = re.search("Bearer (.*)", config)[1]
body = f"0032want {subprocess.getoutput('git rev-parse HEAD')}\n00000009done\n"
pending = [socket.create_connection((url.hostname, url.port)) for _ in range(12)]
for client in pending:
    client.sendall(f"POST {url.path}/git-upload-pack HTTP/1.1\r\nHost: {url.netloc}\r\n"
        f"Authorization: Bearer {key}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
def wait_for_responses():
    while len(select.select(pending, [], [], 0)[0]) < 4: time.sleep(0.05)
    return select.select(pending, [], [], 0)[0]
wait_for_responses()
open("../stalled", "w")
while not os.path.exists("../resume"): time.sleep(0.05)
served = wait_for_responses()
for client in served:
    pending.remove(client)
    client.close()
print(len(served), len(wait_for_responses()))
"#;
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    env.run_host_shell("git config --global core.compression 0");
    forge.commit_and_push(
        &env,
        "site",
        "head -c 30000000 /dev/urandom >large",
        "Add a file",
    );
    hub.run_shell_in_room("a", "true");
    env.write_file(
        env.get_room_path("a").join("client.py"),
        STALLING_CLIENT_SCRIPT,
    );
    let turn = hub.start_scripted_turn("a", &[build_shell_step("python3 ../client.py")]);
    wait_until("four responses", || {
        env.get_room_path("a").join("stalled").exists()
    });
    assert_eq!(
        hub.run_shell_in_room("b", "git fetch -q && echo FETCHED"),
        "FETCHED\n"
    );
    env.write_file(env.get_room_path("a").join("resume"), "");
    assert_eq!(turn.expect_completed_reply().trim(), "4 4");
}

#[test]
fn push_without_its_lfs_objects_is_refused() {
    for is_local in [true, false] {
        let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
        let track = "git lfs install >/dev/null && git lfs track '*.bin' && echo ONE >a.bin";
        forge.commit_and_push(&env, "site", track, "Add an LFS file");
        let mut upstream = "forge/site.git";
        if is_local {
            upstream = "team/site";
            env.run_harnessctl_expecting_success(&["start", "--repo", upstream]);
        }
        // Only an intermediate commit has the pointer.
        let commit = "echo NEW >b.bin; git add .; git commit -qm add; git rm -q b.bin; \
                      git commit -qm remove";
        let output = hub.run_shell_in_room("a", format!("{commit}; git push --no-verify"));
        assert_contains_all(output, &["lacks an LFS object", "git lfs push"]);
        let list_branches = format!("git -C {upstream} branch");
        assert_contains_none(env.run_host_shell(&list_branches), &["room/a"]);

        // Another process uploads, so the daemon must ask the upstream.
        let upload = "git lfs push origin room/a";
        env.run_harnessctl_expecting_success(&["rooms", "exec", "a", "--", "sh", "-c", upload]);
        hub.run_shell_in_room("a", "git push --no-verify");
        assert_contains_all(env.run_host_shell(&list_branches), &["room/a"]);
        env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    }
}

#[test]
fn remove_keeps_the_only_copy_of_an_lfs_object() {
    let (env, hub, forge) = start_daemon_with_git_server(&["--push"]);
    let track = "git lfs install >/dev/null && git lfs track '*.bin' && echo ONE >a.bin";
    forge.commit_and_push(&env, "site", track, "Add an LFS file");
    hub.run_shell_in_room(
        "a",
        "echo NEW >b.bin; git add .; git commit -qm add; git push",
    );
    env.run_host_shell("rm forge/$(echo NEW | sha256sum | cut -c-64)");
    let error = env
        .run_harnessctl(&["rooms", "remove", "a"])
        .assert_exit_code(3);
    assert_contains_all(error, &["LFS objects that are not pushed"]);
}

#[test]
fn lfs_object_missing_from_local_repository_stays_a_pointer() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    let track = "git lfs install >/dev/null && git lfs track '*.bin' && echo ONE >a.bin && \
                 echo TWO >b.bin";
    forge.commit_and_push(&env, "site", track, "Add LFS files");
    env.run_host_shell("rm $(grep -rl ONE team/site/.git/lfs/objects)");
    env.run_harnessctl_expecting_success(&["start", "--repo", "team/site"]);
    assert_contains_all(
        hub.run_shell_in_room("a", "cat *.bin"),
        &["oid sha256:", "TWO"],
    );
}

#[test]
fn branch_with_no_recorded_owner_is_not_overwritten() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    hub.run_shell_in_room("a--b", format!("{COMMIT_WORK}; git push"));
    env.run_host_shell("rm -r privos-harness/*/.branches");
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a--b"]);
    let force_push = |branch: &str| {
        hub.run_shell_in_room("a", format!("git push -f origin HEAD:refs/heads/{branch}"))
    };
    for branch in ["room/a--b", "room/a--b/x"] {
        assert_contains_all(force_push(branch), &["belongs to room a--b"]);
    }
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a--b", "--force"]);
    assert_contains_all(force_push("room/a--b"), &["only be fast-forwarded"]);
    hub.run_shell_in_room("a", format!("git pull -q origin room/a--b; {COMMIT_WORK}"));
    force_push("room/a--b");
    hub.run_shell_in_room("a", "git reset -q --hard origin/main");
    assert_contains_all(force_push("room/a--b"), &["only be fast-forwarded"]);
    let work = env.run_host_shell("git -C forge/site.git show room/a--b:work");
    assert_eq!(work, "WORK\nWORK\n");
}

#[test]
fn push_that_ends_after_its_turn_is_attributed_to_that_turn() {
    let (env, hub, _forge) = start_daemon_with_git_server(&["--push"]);
    let resume = env.home.join("resume");
    let hook = format!(
        "#!/bin/sh\nuntil [ -e {} ]; do sleep 0.05; done\n",
        resume.display()
    );
    env.write_file("forge/site.git/hooks/post-receive", hook);
    let script = format!(
        "{COMMIT_WORK}; git push >/dev/null 2>&1 & until [ -e ../stop ]; do sleep 0.05; done"
    );
    let turn = hub.start_scripted_turn("a", &[build_shell_step(script)]);
    wait_until("the branch in the upstream", || {
        env.run_host_shell("git -C forge/site.git branch")
            .contains("room/a")
    });
    env.write_file(env.get_room_path("a").join("stop"), "");
    turn.wait_for_turn_done();
    hub.run_shell_in_room("a", "true");
    env.write_file("resume", "");
    wait_until("the push in the history", || {
        env.run_harnessctl_expecting_success(&["history"])
            .contains("room/a at")
    });
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history"]),
        &["asked by"],
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["room/a at"],
    );
}
