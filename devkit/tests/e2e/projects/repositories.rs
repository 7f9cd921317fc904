//! Repositories with unavailable parts, pull request refs, no commits, or partial history.

use devkit::{environment::TestEnvironment, forge::MockGitServer, script::build_shell_step};

use super::start_daemon_with_git_server;
use crate::{assert_contains_all, assert_contains_none};

const ADD_LFS_FILES: &str = "git lfs install >/dev/null && git lfs track '*.bin' && \
                             echo ONE >a.bin && echo TWO >b.bin && echo THREE >c.bin";

/// Adds the new repository `name` to `site` as a submodule, whose file `inner` contains `name`.
fn add_submodule(env: &TestEnvironment, forge: &MockGitServer, name: &str) {
    forge.create_repository(env, name);
    forge.commit_and_push(env, name, &format!("echo {name} >inner"), name);
    let script = format!("git submodule -q add ../{name}.git");
    forge.commit_and_push(env, "site", &script, name);
}

#[test]
fn unavailable_submodule_leaves_others_checked_out() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    for name in ["first", "gone", "last", "optional"] {
        add_submodule(&env, &forge, name);
    }
    let disable = "git config -f .gitmodules submodule.optional.update none";
    forge.commit_and_push(&env, "site", disable, "Skip a submodule");
    env.run_host_shell("rm -r forge/gone.git");
    let first_prompt = hub.get_scripted_agent_state("a")["blocks"].to_string();
    assert_eq!(hub.run_shell_in_room("a", "cat */inner"), "first\nlast\n");
    let count_mirrors = "ls -d privos-harness/*/.mirrors/*.git | wc -l";
    assert_eq!(env.run_host_shell(count_mirrors).trim(), "3");
    assert_contains_all(
        &first_prompt,
        &["the submodule site/gone", "Cannot clone or fetch gone"],
    );
    let check_out = "git submodule -q update --init --checkout optional; cat optional/inner";
    assert_eq!(hub.run_shell_in_room("a", check_out), "optional\n");
}

#[test]
fn submodule_pinned_to_pull_request_is_checked_out() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    add_submodule(&env, &forge, "lib");
    let pin = "(cd lib && echo PROPOSED >inner && git commit -qam one && \
               git push -q origin $(git commit-tree -m two -p HEAD HEAD^{tree}):refs/pull/7/head)";
    forge.commit_and_push(&env, "site", pin, "Pin a pull request");
    for room in ["a", "b"] {
        assert_eq!(hub.run_shell_in_room(room, "cat lib/inner"), "PROPOSED\n");
    }
}

#[test]
fn submodules_of_one_repository_each_get_pinned_commit() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    forge.create_repository(&env, "lib");
    forge.commit_and_push(&env, "lib", "echo 0 >inner", "First");
    for (number, path) in [(1, "a"), (2, "b\"c")] {
        let script = format!(
            "git submodule -q add --name {number} ../lib.git '{path}' && (cd '{path}' && \
             echo {number} >inner && git add . && git commit -qm pinned && git push -q origin \
             $(git commit-tree -m tip -p HEAD HEAD^{{tree}}):refs/pull/{number}/head)"
        );
        forge.commit_and_push(&env, "site", &script, "Pin a pull request");
    }
    for room in ["a", "b"] {
        assert_eq!(hub.run_shell_in_room(room, "cat */inner"), "1\n2\n");
    }
}

#[test]
fn pull_request_ref_is_fetched_only_into_requesting_room() {
    let (env, hub, _forge) = start_daemon_with_git_server(&[]);
    let propose = |ref_name: &str| {
        let script = format!(
            "cd team/site; git checkout -q --detach main; echo {ref_name} >proposed; git add .
             git commit -qm proposed; git push -q origin HEAD:refs/{ref_name}; git rev-parse HEAD"
        );
        env.run_host_shell(&script)
            .lines()
            .next()
            .unwrap()
            .to_owned()
    };
    let fetch = |source: &str| {
        let script = format!("git fetch -q origin {source} && git show FETCH_HEAD:proposed");
        hub.run_shell_in_room("a", script)
    };
    for ref_name in ["pull/7/head", "merge-requests/8/head"] {
        propose(ref_name);
        assert_eq!(fetch(ref_name).trim(), ref_name);
    }
    assert_eq!(fetch(&propose("pull/9/head")), "pull/9/head\n");
    assert_contains_all(fetch("pull/10/head"), &["pull/10/head"]);
    assert_contains_none(fetch(&propose("private/x")), &["private/x"]);
    let list_objects = "git fetch -q; git cat-file --batch-all-objects --batch | grep -ac proposed";
    assert_eq!(hub.run_shell_in_room("b", list_objects), "0\n");
}

#[test]
fn lfs_error_leaves_pointer_and_reports_message() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    forge.commit_and_push(&env, "site", ADD_LFS_FILES, "Add LFS files");
    let object = "forge/$(echo TWO | sha256sum | cut -c-64)";
    env.run_host_shell(&format!("mv {object} object"));
    let first_prompt = hub.get_scripted_agent_state("a")["blocks"].to_string();
    assert_contains_all(
        hub.run_shell_in_room("a", "cat *.bin; git status --short | wc -l"),
        &["ONE\nversion https://git-lfs", "THREE\n0\n"],
    );
    assert_contains_all(
        &first_prompt,
        &[
            "left as pointers",
            "cannot download the object from the upstream",
        ],
    );
    env.run_host_shell(&format!("mv object {object}"));
    assert_contains_all(
        hub.run_shell_in_room("a", "git lfs pull; cat b.bin"),
        &["TWO"],
    );
}

#[test]
fn lfs_fetchinclude_selects_files_and_blocks_no_download() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    let script = format!("{ADD_LFS_FILES} && git config -f .lfsconfig lfs.fetchinclude a.bin");
    forge.commit_and_push(&env, "site", &script, "Add LFS files");
    env.run_host_shell("git config --global lfs.fetchinclude other");
    assert_contains_all(
        hub.run_shell_in_room("a", "cat a.bin b.bin; git lfs pull -I c.bin; cat c.bin"),
        &["ONE\nversion https://git-lfs", "THREE"],
    );
}

#[test]
fn empty_or_partial_repository_gets_matching_advice() {
    let (env, hub, forge) = start_daemon_with_git_server(&[]);
    forge.create_repository(&env, "empty");
    forge.commit_and_push(&env, "site", "echo >add.sh", "Replace a file");
    env.run_host_shell(
        "git -C forge/site.git config uploadpack.allowFilter true
         git clone -q --filter=blob:none file://$PWD/forge/site.git partial",
    );
    let empty_url = forge.url.replace("site", "empty");
    for (flags, expected) in [
        (&["--repo", "partial"][..], "partial clone"),
        (&["--repo", "team/empty"], "repository is empty"),
        (&["--repo", &empty_url], "repository is empty"),
        (&["--base", "main"], "repository is empty"),
    ] {
        env.run_harnessctl_expecting_success(&[&["start"], flags].concat());
        let turn = hub.start_scripted_turn("a", &[build_shell_step("true")]);
        let error = turn.expect_turn_failure();
        assert_contains_all(&error, &[expected]);
        assert_contains_none(&error, &["--base"]);
    }
}

#[test]
fn doctor_reports_access_to_each_repository_and_signing() {
    let (env, _hub, forge) = start_daemon_with_git_server(&["--push"]);
    let other_url = forge.url.replace("site", "other");
    env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--repo", &other_url]);
    env.run_host_shell("git config --global commit.gpgSign yes");
    let run_doctor = || env.run_host_shell("harnessctl doctor --json || true");
    assert_contains_all(
        run_doctor(),
        &[
            "fetch main of site, and push",
            "Cannot fetch other",
            "commits are unsigned",
        ],
    );
    env.run_host_shell("git -C forge/site.git config http.receivepack false");
    assert_contains_all(run_doctor(), &["Cannot push to site"]);
    assert_eq!(
        env.run_host_shell("git -C forge/site.git branch"),
        "* main\n"
    );
}

#[test]
fn status_shows_repositories_without_password() {
    let (env, _hub, forge) = start_daemon_with_git_server(&[]);
    let url = forge.url.replace("://", "://owner:made-up-password@");
    env.run_harnessctl_expecting_success(&["start", "--repo", &url]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--push", "--base", "next"]);
    let status = env.run_harnessctl_expecting_success(&["status"]);
    let status = status.split_whitespace().collect::<Vec<_>>().join(" ");
    let url = &forge.url;
    assert_contains_all(
        status,
        &[
            &format!("{url}, may not push"),
            &format!("{url}, base next, may push (room b)"),
        ],
    );
}
