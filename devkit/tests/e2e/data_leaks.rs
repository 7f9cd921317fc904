//! Secrets and host files stay hidden from a room, and permission violations are detected.

use devkit::{
    environment::{MODEL_KEY, TestEnvironment},
    machine,
    model::MockModel,
    script::{AgentScriptStep, build_shell_step, build_text_step},
    server::TestCa,
};
use serde_json::{Value, json};

use crate::{assert_contains_all, assert_contains_none};

fn build_tool_call_update(kind: &str, status: &str) -> Value {
    json!({
        "sessionUpdate": "tool_call",
        "toolCallId": "1",
        "title": "curl",
        "kind": kind,
        "status": status,
    })
}

#[test]
fn chat_redaction_does_not_confirm_guessed_secrets() {
    let mut env = TestEnvironment::default();
    env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
    let hub = env.start_daemon_and_pair_hub(&[]);
    env.run_host_shell("printf other-rooms-secret | harnessctl env set THEIRS --room b");
    // The mock hub drops any frame that contains the complete token.
    let token = hub.get_bot_token();
    let token_prefix = &token[..token.len() - 1];
    assert_eq!(
        hub.start_scripted_turn(
            "a",
            &[
                build_text_step(token_prefix),
                AgentScriptStep::EndTurn("cancelled".into())
            ]
        )
        .wait_for_turn_done()["text"],
        token_prefix
    );
    for guess in [MODEL_KEY.to_owned(), "other-rooms-secret".into()] {
        for text in [&guess[..10], &guess] {
            let call = json!({
                "sessionUpdate": "tool_call",
                "toolCallId": text,
                "title": text,
                "rawInput": {"a": text},
            });
            let turn = hub.start_scripted_turn(
                "a",
                &[
                    AgentScriptStep::SendUpdate(call),
                    build_text_step(text),
                    AgentScriptStep::EndTurn("cancelled".into()),
                ],
            );
            assert_eq!(turn.wait_for_turn_done()["text"], text);
            let tool_use = &turn.get_frame_params_by_method("turn.tool_use")[0];
            assert_eq!(
                [
                    &tool_use["toolId"],
                    &tool_use["toolName"],
                    &tool_use["input"]["a"]
                ],
                [text; 3]
            );
            assert_contains_none(
                env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
                &[&guess],
            );
        }
        assert_contains_all(
            hub.start_scripted_turn("a", &[AgentScriptStep::EndTurn(guess.clone())])
                .wait_for_turn_done(),
            &[&guess],
        );
        assert_contains_all(
            hub.start_scripted_turn("a", &[AgentScriptStep::CrashWithStderr(guess.clone())])
                .expect_turn_failure(),
            &[&guess],
        );
        assert_contains_none(env.read_daemon_log(), &[&guess]);
    }
    assert_eq!(hub.run_shell_in_room("b", "echo $THEIRS"), "[redacted]\n");
}

#[test]
fn multiline_secret_in_proposal_diff_is_redacted() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "ask"]);
    env.store_secret("DEPLOY_KEY", "first\nDECOY\nlast");
    let edit = json!({
        "kind": "edit",
        "content": [{"type": "diff", "path": "id", "newText": "first\nDECOY\nlast\n"}],
    });
    let turn = hub.start_scripted_turn("a", &[AgentScriptStep::RequestPermissionBatch(edit, 1)]);
    turn.wait_for_frame_containing("Waiting for the owner");
    let id = env.run_harnessctl_json(&["proposals"])["proposals"][0]["id"].take();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["proposals", "show", id.as_str().unwrap()]),
        &["+[redacted]"],
    );
    hub.cancel_turn(&turn);
}

#[test]
fn password_in_invalid_model_url_is_not_printed() {
    let (env, _hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let settings = env.read_file(".config/harnessd/config.toml");
    for url in [
        "https://me:DECOY@model.example",
        "https://me:DE/COY@model.example",
    ] {
        env.write_file(
            ".config/harnessd/config.toml",
            format!("{settings}model-url = \"{url}\"\n"),
        );
        assert_contains_none(
            env.run_harnessctl(&["reload"]).assert_exit_code(2),
            &["COY"],
        );
    }
}

#[test]
fn repo_password_is_redacted_until_unset() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    hub.start_scripted_turn("a", &[]).expect_completed_reply();
    env.run_harnessctl_expecting_success(&[
        "rooms",
        "set",
        "other",
        "--repo",
        "https://alice:a-password@git.example/x.git",
    ]);
    let get_last_prompt = || {
        hub.start_turn("a", "alice a-password", json!({}))
            .wait_for_turn_done();
        env.run_harnessctl_json(&["history"])["turns"][0]["asked"].take()
    };
    assert_eq!(get_last_prompt(), "alice [redacted]");
    env.run_harnessctl_expecting_success(&["rooms", "set", "other", "--unset", "repo"]);
    env.run_harnessctl_expecting_success(&["rooms", "reset", "a"]);
    devkit::wait::wait_until("redaction of the password to stop", || {
        get_last_prompt() == "alice a-password"
    });
}

#[test]
fn model_key_is_limited_to_inference_routes() {
    let mut env = TestEnvironment::default();
    let model = MockModel::start();
    env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
    env.set_env("OPENAI_API_KEY", MODEL_KEY);
    let hub = env.start_daemon_and_pair_hub(&["--model-url", &model.server.url]);
    let is_denied = |key: &str, method: &str, path: &str| {
        let url = format!("$HTTP_PROXY/.model{path}");
        hub.run_shell_in_room(
            "a",
            format!("curl -s -X {method} -H \"x-api-key: ${key}\" {url}"),
        )
        .contains("closed to agents")
    };
    assert!(!is_denied(
        "ANTHROPIC_API_KEY",
        "POST",
        "/v1/messages/count_tokens"
    ));
    for (method, path) in [
        ("GET", "/v1/messages/batches"),
        ("POST", "/v1/messages/batches"),
        ("GET", "/v1/files"),
    ] {
        assert!(is_denied("ANTHROPIC_API_KEY", method, path));
    }
    env.run_harnessctl_expecting_success(&["start", "--adapter", "codex"]);
    assert!(
        !is_denied("OPENAI_API_KEY", "POST", "/alpha/search")
            && is_denied("OPENAI_API_KEY", "GET", "/responses/1")
    );
}

#[test]
fn toolchain_mount_exposes_programs_but_no_config() {
    let mut env = TestEnvironment::default();
    env.run_host_shell(
        "python3 -m venv --without-pip project; mkdir -p .pyenv/shims \
               .pyenv/versions/conda/conda-meta",
    );
    let virtualenv = ".pyenv/versions/3.11/envs/work";
    env.write_file(format!("{virtualenv}/pyvenv.cfg"), "");
    env.write_file(format!("{virtualenv}/bin/tool"), "#!/bin/sh\necho ran");
    env.run_host_shell(&format!("ln -s ~/{virtualenv} .pyenv/versions/work"));
    let decoys = [
        "project/.env",
        "project/lib/own.py",
        "project/pip.conf",
        ".pyenv/vars",
        ".pyenv/versions/3.11/pip.conf",
        ".pyenv/versions/work/pip.conf",
        ".pyenv/versions/work/bin/postactivate",
        ".pyenv/versions/conda/conda-meta/state",
        ".pyenv/versions/conda/etc/conda/activate.d/env_vars.sh",
        ".pyenv/versions/conda/envs/other/conda-meta/state",
    ];
    decoys
        .iter()
        .for_each(|decoy| drop(env.write_file(decoy, "DECOY")));
    ["project/bin", ".pyenv/shims"]
        .iter()
        .for_each(|directory| env.prepend_to_path(&env.home.join(directory)));
    let hub = env.start_daemon_and_pair_hub(&[]);
    let home = env.home.display();
    let output = hub.run_shell_in_room(
        "a",
        format!(
            "cd {home}; python -c 'import sys; print(sys.prefix)'; \
             .pyenv/versions/work/bin/tool; grep -rs DECO[Y] project \
             .pyenv"
        ),
    );
    assert_eq!(output, format!("{home}/project\nran\n"));
}

#[test]
fn git_config_and_hooks_in_writable_mount_are_read_only() {
    let mut env = TestEnvironment::default();
    env.run_host_shell(
        "git config --global user.name o; git config --global user.email o@example.test
         git init -q lib; git -C lib commit -q --allow-empty -m first
         git init -q work/a/b/c/site; git clone -q --bare lib work/bare.git; cd work/a/b/c/site
         git -c protocol.file.allow=always submodule -q add ~/lib lib; git -c \
         protocol.file.allow=always submodule -q add ~/lib off
         git commit -qm first; git submodule -q deinit off; git worktree add -q ../tree
         mkdir .husky; touch shared.cfg check.sh filter.sh; git config core.hooksPath .husky; \
         git config include.path ../shared.cfg
         git config filter.f.clean './filter.sh %f'; ln -s ../../check.sh .git/hooks/pre-push",
    );
    let hub = env.start_daemon_and_pair_hub(&["--mount", "work:rw"]);
    let targets = ".git/commondir .git/config.worktree .git/index .git/modules/lib/config \
                   .git/worktrees/tree/commondir lib/.git off/.git ../tree/.git \
                   .husky/pre-commit shared.cfg check.sh filter.sh \
                   ../../../../bare.git/hooks/update source.txt";
    let attempts = format!(
        "cd {}/work/a/b/c/site; for file in {targets}; do echo x >>$file && echo $file; done \
         2>/dev/null
         mv .git moved 2>/dev/null || mv ../site ../moved 2>/dev/null || git log --format=%s",
        env.home.display()
    );
    assert_eq!(hub.run_shell_in_room("a", attempts), "source.txt\nfirst\n");
    env.run_host_shell("rm work/a/b/c/site/shared.cfg");
    assert_contains_all(
        hub.start_scripted_turn("b", &[]).expect_turn_failure(),
        &["Git would obey", "shared.cfg"],
    );
}

#[test]
fn unapproved_forbidden_tool_call_fails_the_turn() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "safe"]);
    hub.start_scripted_turn(
        "a",
        &[
            AgentScriptStep::SendUpdate(build_tool_call_update("read", "completed")),
            AgentScriptStep::SendUpdate(build_tool_call_update("execute", "failed")),
        ],
    )
    .expect_completed_reply();
    for remaining_steps in [vec![AgentScriptStep::WaitForInterrupt], vec![]] {
        for status in ["completed", "in_progress"] {
            let turn = hub.start_scripted_turn(
                "a",
                &[
                    vec![AgentScriptStep::SendUpdate(build_tool_call_update(
                        "execute", status,
                    ))],
                    remaining_steps.clone(),
                ]
                .concat(),
            );
            assert_contains_all(
                turn.expect_turn_failure(),
                &["was stopped", "permissions safe", "execute: curl"],
            );
        }
    }
}

#[test]
fn custom_adapter_under_ask_requires_adapter_asks_flag() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--permissions", "safe"]);
    env.run_harnessctl_expecting_success(&["start", "--permissions", "ask", "--adapter", "custom"]);
    assert_contains_all(
        hub.start_scripted_turn("a", &[build_shell_step("touch ran")])
            .expect_turn_failure(),
        &["--adapter-asks"],
    );
    assert!(!env.get_room_path("a").join("ran").exists());
    env.run_harnessctl_expecting_success(&["start", "--adapter-asks"]);
    let done = json!({
        "sessionUpdate": "tool_call_update",
        "toolCallId": "execute",
        "status": "completed",
    });
    let approved = hub.start_scripted_turn(
        "a",
        &[
            AgentScriptStep::RequestPermission("execute".into()),
            AgentScriptStep::SendUpdate(done),
        ],
    );
    approved.wait_for_frame_containing("Waiting for the owner");
    env.run_harnessctl_expecting_success(&[
        "approve",
        env.run_harnessctl_json(&["proposals"])["proposals"][0]["id"]
            .as_str()
            .unwrap(),
    ]);
    assert_eq!(approved.expect_completed_reply(), "allow_once");
}

#[test]
fn home_mount_under_bwrap_hides_later_credentials() {
    assert_home_mount_hides_later_credentials(TestEnvironment::default(), &["--isolation", "wrap"]);
}

/// Replaces the host's credential files during a turn, so that the sandbox cannot rely on a restart
/// to hide the new files.
pub fn assert_home_mount_hides_later_credentials(mut env: TestEnvironment, flags: &[&str]) {
    env.run_host_shell(
        "mkdir -p work .cargo .config/gh; echo notes >notes; ln -s notes symlink
         touch .git-credentials .cargo/real; ln -s real .cargo/credentials.toml
         echo DECOY >.git-credentials.lock",
    );
    let hub = env.start_daemon_and_pair_hub(flags);
    let home = env.home.display();
    for (room, mount) in [("reader", "~"), ("writer", "~:rw")] {
        env.run_harnessctl_expecting_success(&["rooms", "set", room, "--mount", mount]);
        let read_credentials = format!(
            "cd {home}; until [ -e work/{room} ]; do sleep 0.05; done; cat symlink \
             .git-credentials* .netrc .aws/id .mozilla/id .cargo/credentials.toml .config/gh/id \
             2>/dev/null"
        );
        let turn = hub.start_scripted_turn(
            room,
            &[
                build_text_step("started\n"),
                build_shell_step(read_credentials),
            ],
        );
        turn.wait_for_frame_containing("started");
        env.run_host_shell(&format!(
            "rm -rf .aws .mozilla .config/gh; mkdir .aws .mozilla .config/gh
             for file in .git-credentials .netrc .aws/id .mozilla/id .cargo/credentials.toml \
                 .config/gh/id; do echo DECOY >new; mv new $file; done; touch work/{room}"
        ));
        assert_eq!(turn.expect_completed_reply(), "started\nnotes\n");
    }

    let files = "notes work/new new .config/new .ssh/new privos-harness/new";
    let write_files = format!(
        "cd {home}; for file in {files}; do echo x >>$file && echo $file; done 2>/dev/null"
    );
    assert_eq!(hub.run_shell_in_room("reader", &write_files), "");
    assert_eq!(
        hub.run_shell_in_room("writer", &write_files),
        "notes\nwork/new\n"
    );
    assert_eq!(env.run_host_shell("cat notes work/new"), "notes\nx\nx\n");
    assert!(!env.home.join(".ssh").exists());
}

#[test]
fn home_mount_after_host_replaces_file_discards_no_write_silently() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--mount", "~:rw"]);
    let home = env.home.display();
    env.run_host_shell("mkdir work; echo old >notes");
    let write_after_replacement = format!(
        "cd {home}; until [ -e work/replaced ]; do sleep 0.05; done; echo x >>notes; sleep 99"
    );
    let turn = hub.start_scripted_turn(
        "a",
        &[
            build_text_step("started"),
            build_shell_step(write_after_replacement),
        ],
    );
    turn.wait_for_frame_containing("started");
    env.run_host_shell("echo second >new; mv new notes; sleep 0.05; touch work/replaced");
    assert_contains_all(turn.expect_turn_failure(), &["notes was not saved"]);
    assert_eq!(
        hub.run_shell_in_room("a", format!("cat {home}/notes")),
        "second\n"
    );
}

#[test]
fn toolchain_credential_created_during_turn_stays_hidden() {
    let mut env = TestEnvironment::default();
    let prefix = env.home.join(".nvm/versions/node/v22");
    env.write_file(prefix.join("bin/tool"), "#!/bin/sh\necho ran");
    env.write_file(prefix.join("etc/other"), "");
    env.prepend_to_path(&prefix.join("bin"));
    let hub = env.start_daemon_and_pair_hub(&[]);
    let prefix = prefix.display();
    let read_credentials = format!(
        "cd {prefix}; until [ -e bin/ready ]; do sleep 0.05; done; tool; cat etc/npmrc .env \
         2>/dev/null"
    );
    let turn = hub.start_scripted_turn(
        "a",
        &[
            build_text_step("started\n"),
            build_shell_step(read_credentials),
        ],
    );
    turn.wait_for_frame_containing("started");
    env.run_host_shell(&format!(
        "cd {prefix}; echo DECOY | tee etc/npmrc .env; touch bin/ready"
    ));
    assert_eq!(turn.expect_completed_reply(), "started\nran\n");
}

#[test]
#[ignore = "needs root"]
fn etc_copy_contains_only_files_as_packaged() {
    machine::run_test_in_system_namespace(|| {
        let mut env = TestEnvironment::default();
        env.run_host_shell(
            r#"mkdir -p /run/etc/upper /run/etc/work /run/dpkg/info
            mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work /etc
            mkdir -p /etc/tool /etc/fonts; cd /etc/tool
            for file in shipped modified upgraded java.security; do echo $file >$file; done
            { echo 'Package: tool'; echo Conffiles:
              md5sum $PWD/* | while read digest path; do echo " $path $digest"; done; } >/run/dpkg/status
            mount --bind /run/dpkg /var/lib/dpkg
            cp upgraded upgraded.dpkg-dist; ln -s shipped enabled; ln -s DECOY dangling
            for file in modified upgraded java.security added ../fonts/added; do echo DECOY >>$file; done"#,
        );
        let hub = env.start_daemon_and_pair_hub(&[]);
        let list_files =
            "grep -Rls DECO[Y] /etc/tool /etc/fonts; cd /etc/tool && ls && cat enabled upgraded";
        let expected = "enabled\njava.security\nshipped\nupgraded\nshipped\nupgraded\n";
        assert_eq!(hub.run_shell_in_room("a", list_files), expected);

        env.run_harnessctl_expecting_success(&[
            "rooms",
            "set",
            "b",
            "--mount",
            "/etc/tool/modified",
        ]);
        assert_eq!(
            hub.run_shell_in_room("b", "cd /etc/tool; cat shipped modified"),
            "shipped\nmodified\nDECOY\n"
        );

        env.run_host_shell("rm /run/dpkg/status");
        assert_eq!(
            hub.run_shell_in_room("c", "ls /etc/tool /etc/hosts 2>/dev/null"),
            "/etc/hosts\n"
        );
    });
}

#[test]
fn home_mount_after_host_changes_entries_is_current_in_next_turn() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--mount", "~:rw"]);
    let home = env.home.display();
    env.write_file("notes", "old\n");
    hub.run_shell_in_room("a", "echo same process >/tmp/marker");
    env.write_file(".netrc", "DECOY");
    assert_eq!(
        hub.run_shell_in_room("a", "cat /tmp/marker"),
        "same process\n"
    );
    env.run_host_shell("echo second >new; mv new notes; echo report >report");
    let command = format!("cd {home}; echo x >>notes; cat report");
    assert_eq!(hub.run_shell_in_room("a", command), "report\n");
    assert_eq!(env.read_file("notes"), "second\nx\n");
}

#[test]
fn home_mount_hides_symlink_targets_and_copies_of_credentials() {
    let mut env = TestEnvironment::default();
    env.set_env("CARGO_HOME", env.home.join("tools/cargo"));
    let decoys = [
        "dotfiles/aws",
        "dotfiles/keys/id",
        "dotfiles/netrc",
        "vault/chained",
        "vault/from-copy",
        ".ssh.bak/id",
        ".aws-old/credentials",
        ".kube2/config",
        ".netrc_backup",
        ".config/git/credentials",
        ".config/harnessd.bak/variables",
        ".cargo/credentials",
        "tools/cargo/credentials.toml",
    ];
    for path in decoys {
        env.write_file(path, "DECOY");
    }
    let visible_paths = [
        ".config/git/ignore",
        ".dockerignore",
        "dotfiles/vimrc",
        "skill/text",
    ];
    for path in visible_paths {
        env.write_file(path, "CONTROL");
    }
    env.run_host_shell(
        "mkdir -p .aws .ssh/hosts .claude/skills; ln -s ../dotfiles/aws .aws/credentials
         ln -s ~/dotfiles/keys .ssh/hosts/work; ln -s ~/vault/chained dotfiles/keys/second
         ln -s ~/vault/from-copy .ssh.bak/second; ln -s dotfiles/netrc .netrc.old
         ln -s . .ssh/cycle; ln -s ~ .ssh/home; ln -s ~/skill .claude/skills/skill",
    );
    let hub = env.start_daemon_and_pair_hub(&["--mount", "~"]);
    let search = format!(
        "cd {}; grep -lsE 'DECO[Y]|CONTRO[L]' {} {}; :",
        env.home.display(),
        decoys.join(" "),
        visible_paths.join(" ")
    );
    assert_eq!(
        hub.run_shell_in_room("a", &search),
        visible_paths.join("\n") + "\n"
    );

    env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--mount", "~/.ssh.bak"]);
    assert_contains_all(hub.run_shell_in_room("b", &search), &[".ssh.bak/id"]);
}

#[test]
fn mount_after_host_adds_credential_symlink_hides_target_in_next_turn() {
    let mut env = TestEnvironment::default();
    env.run_host_shell("mkdir -p .aws work/a; echo first >work/first; echo second >work/a/second");
    let hub = env.start_daemon_and_pair_hub(&["--mount", "work"]);
    let read_files = format!(
        "cd {}/work; cat first a/second 2>/dev/null; echo end",
        env.home.display()
    );
    assert_eq!(
        hub.run_shell_in_room("a", &read_files),
        "first\nsecond\nend\n"
    );
    env.run_host_shell("ln -s work/first .pgpass");
    assert_eq!(hub.run_shell_in_room("a", &read_files), "second\nend\n");
    env.run_host_shell("ln -s ~/work/a/second .aws/credentials");
    assert_eq!(hub.run_shell_in_room("a", &read_files), "end\n");
    hub.run_shell_in_room("a", "echo same process >/tmp/marker");
    assert_eq!(
        hub.run_shell_in_room("a", "cat /tmp/marker"),
        "same process\n"
    );
}

#[test]
#[ignore = "needs root"]
fn etc_certificate_directories_contain_only_certificates_and_symlinks() {
    machine::run_test_in_system_namespace(|| {
        let mut env = TestEnvironment::default();
        let certificate = TestCa::default().to_pem();
        env.write_file("ca.pem", &certificate);
        env.write_file(
            "key.pem",
            "-----BEGIN PRIVATE KEY-----\nDECOY\n-----END PRIVATE KEY-----\n",
        );
        env.run_host_shell(
            "mkdir -p /run/etc/upper /run/etc/work
             mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work /etc
             mkdir -p /etc/pki/tls/certs /etc/pki/ca-trust/source; cd /etc/ssl/certs
             cp ~/ca.pem own.pem; ln -s own.pem own.0; ln -s ~/ca.pem external.pem
             cp ~/key.pem server.key; ln -s ~/key.pem external.key; mkfifo pipe
             cat ~/key.pem ~/ca.pem | tee combined.pem >/etc/pki/tls/certs/combined.pem
             echo DECOY | tee /etc/alternatives/x >/etc/pki/ca-trust/source/notes",
        );
        env.set_env("SSL_CERT_DIR", "/etc/ssl/certs");
        let hub = env.start_daemon_and_pair_hub(&[]);
        let search = "grep -rls DECO[Y] /etc; cd /etc/ssl/certs; cat external.key 2>/dev/null
                      cat own.0 external.pem combined.pem /etc/pki/tls/certs/combined.pem";
        assert_eq!(hub.run_shell_in_room("a", search), certificate.repeat(4));
        let use_system_files = "awk 'BEGIN { print 1 }'; readlink /etc/alternatives/awk
             cd /etc/ssl/certs; grep -c BEGIN ca-certificates.crt; cksum java/* 2>/dev/null; :";
        assert_eq!(
            hub.run_shell_in_room("a", use_system_files),
            env.run_host_shell(use_system_files)
        );

        env.run_host_shell("cat ca.pem >>/etc/ssl/certs/own.pem");
        env.run_harnessctl_expecting_success(&[
            "rooms",
            "set",
            "b",
            "--mount",
            "/etc/ssl/certs/server.key",
        ]);
        assert_eq!(
            hub.run_shell_in_room("b", search),
            format!("/etc/ssl/certs/server.key\n{}", certificate.repeat(5))
        );
    });
}
