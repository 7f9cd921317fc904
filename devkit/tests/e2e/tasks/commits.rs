//! The committed tree equals the view on which the proof passed, and nothing else changes.

use devkit::environment::TestEnvironment;
use serde_json::json;

use super::{
    build_file_edit_json,
    transactions::{ScriptHarnessFixture, build_proposal_actions_json},
};
use crate::{assert_contains_all, assert_contains_none};

fn start_daemon() -> ScriptHarnessFixture {
    ScriptHarnessFixture::start_daemon(TestEnvironment::default())
}

#[test]
fn attempt_does_not_see_temporary_files_of_discarded_attempt() {
    let fixture = start_daemon();
    let script = "cp *.conf $TMPDIR; cd $TMPDIR && ls a.conf b.conf";
    let script = format!("test -e a.conf -o -e b.conf || exit 1; {script}");
    for command in ["cp keep a.conf", "cp keep b.conf"] {
        fixture.write_task_and_harness_script(
            &script,
            build_proposal_actions_json(&[command]),
            json!({}),
        );
        fixture.run_task().assert_exit_code(7);
    }
}

#[test]
fn commit_keeps_new_hard_link_and_spares_outside_link() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.run_host_shell("touch private; chmod 600 private; ln private w/shared");
    let response = build_proposal_actions_json(&["ln keep link", "chmod 777 shared"]);
    fixture.write_task_and_harness_script("test link -ef keep", response, json!({}));
    fixture.run_task().assert_exit_code(0);
    let modes = env.run_host_shell("test w/link -ef w/keep && stat -c %a private w/shared");
    assert_eq!(modes, "600\n777\n");
}

#[test]
fn directory_rename_and_undo_keep_metadata() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.run_host_shell(
        "mkdir -p w/old/sub; cd w/old; echo 1 >first; ln first second; mkfifo fifo
        truncate -s 20M sparse; echo end >>sparse; touch -d 2020-01-01 sub .
        python3 -c \"import os; os.setxattr('.', 'user.tag', b'TAG')\"",
    );
    let describe_directory = |name: &str| {
        env.run_host_shell(&format!(
            "cd w/{name}; find . -printf '%p %y %n %m\\n' | sort; stat -c %Y . sub; cksum sparse
            find sparse -printf '%S' | cut -c1-3; python3 -c \"import os; print(os.listxattr('.'))\""
        ))
    };
    let expected = describe_directory("old");
    fixture.write_task_and_harness_script(
        "test -d new",
        build_proposal_actions_json(&["mv old new"]),
        json!({}),
    );
    fixture.run_task().assert_exit_code(0);
    assert_eq!(describe_directory("new"), expected);
    env.run_harnessctl_expecting_success(&["task", "undo", "t"]);
    assert_eq!(describe_directory("old"), expected);
}

#[test]
fn attempt_writing_absent_hidden_path_does_not_converge() {
    let fixture = start_daemon();
    fixture.configure_task_harness("--allow-path ~");
    fixture.env.write_file("template/.netrc", "LOGIN");
    let fields = json!({"directory": "~", "reach": {"paths": ["~"], "executables": ["cp"]}});
    let response = build_proposal_actions_json(&["cp -rT template ."]);
    fixture.write_task_and_harness_script("ls -A | grep netrc", response, fields);
    let output = fixture.run_task().assert_exit_code(3);
    assert_contains_all(output, &[".netrc, which no agent may change"]);
}

#[test]
fn attempt_on_overlay_cannot_change_nested_repository() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.run_host_shell(
        "git init -q w/a/b; mkdir w/hooks; git -C w/a/b config core.hooksPath ~/w/hooks",
    );
    for (index, write) in [
        "git -C a/b config user.name planted",
        "cp /bin/true hooks/planted",
    ]
    .iter()
    .enumerate()
    {
        let script = format!("test -e copy{index} && {{ {write}; true; }}");
        let response = build_proposal_actions_json(&[&format!("cp keep copy{index}")]);
        fixture.write_task_and_harness_script(&script, response, json!({}));
        fixture.run_task().assert_exit_code(0);
        assert_contains_none(
            env.run_host_shell("cat w/a/b/.git/config; ls w/hooks"),
            &["planted"],
        );
    }
}

#[test]
fn proposal_deleting_directory_moved_in_later_is_void() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.write_file("w/old/file", "");
    env.write_file("precious/data", "ONLY-COPY");
    let policy = json!({"policy": "agent-propose"});
    fixture.write_task_and_harness_script(
        "test ! -e old",
        build_proposal_actions_json(&["rm -r old"]),
        policy,
    );
    let id = env.run_harnessctl_json(&["task", "run", "t.json"])["proposal"].take();
    env.run_host_shell("mv precious w/old");
    let output = env.run_harnessctl(&["approve", id.as_str().unwrap()]);
    assert_contains_all(output.assert_exit_code(3), &["void"]);
    assert_eq!(env.read_file("w/old/precious/data"), "ONLY-COPY");
}

#[test]
fn proposal_with_url_password_is_not_stored() {
    let fixture = start_daemon();
    let variables = json!({"DATABASE_URL": "postgres://app:ab/DECOY@db/app"});
    let fields = json!({"policy": "agent-propose", "env": variables});
    let script = "echo $DATABASE_URL; false";
    fixture.write_task_and_harness_script(
        script,
        build_file_edit_json("keep", "KEEP", "EDITED"),
        fields,
    );
    assert_contains_all(fixture.run_task().assert_exit_code(3), &["URL's password"]);
    assert_eq!(fixture.env.find_files_containing("DECOY"), ["t.json"]);
}

#[test]
fn undo_after_parent_rename_is_refused() {
    let fixture = start_daemon();
    let env = &fixture.env;
    env.write_file("w/parent/file", "DATA");
    let response = build_proposal_actions_json(&["rm parent/file"]);
    fixture.write_task_and_harness_script("test ! -e parent/file", response, json!({}));
    fixture.run_task().assert_exit_code(0);
    env.run_host_shell("mv w/parent w/renamed");
    env.run_harnessctl(&["task", "undo", "t"])
        .assert_exit_code(4);
    env.run_host_shell("mv w/renamed w/parent; harnessctl task undo t");
    assert_eq!(env.read_file("w/parent/file"), "DATA");
}
