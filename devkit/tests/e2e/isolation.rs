//! The isolation levels, and the self-test that selects one.

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::MockHub,
    machine,
    script::AgentScriptStep::{RequestEditPermission, RequestPermission},
    server::TestHttpServer,
    terminal::TestTerminal,
    wait::wait_until,
};

use crate::{assert_contains_all, assert_contains_none};

/// A `bwrap` wrapper that exposes the whole host filesystem.
const UNCONFINED_BWRAP_SCRIPT: &str = "#!/bin/sh\nwhile [ $# -gt 0 ] && [ \"$1\" != -- ]; do shift; done\nexec \
                     /usr/bin/bwrap --unshare-user --dev-bind / / \"$@\"\n";

/// Serves on a host where `bwrap` isolates nothing and no container engine works.
fn start_daemon_without_working_sandbox() -> (TestEnvironment, MockHub) {
    let mut env = TestEnvironment::default();
    env.prepend_to_path(
        env.write_file("bin/bwrap", UNCONFINED_BWRAP_SCRIPT)
            .parent()
            .unwrap(),
    );
    for engine in ["podman", "docker"] {
        env.write_file(format!("bin/{engine}"), "#!/bin/sh\nexit 1");
    }
    let hub = env.start_daemon_and_pair_hub(&[]);
    (env, hub)
}

#[test]
fn isolation_auto_after_failed_self_test_denies_all_tools() {
    let (env, hub) = start_daemon_without_working_sandbox();
    assert_eq!(
        (
            &hub.wait_for_hello(1)["isolation"],
            &hub.wait_for_hello(1)["permissions"]
        ),
        (&"prompt".into(), &"deny".into())
    );
    assert_eq!(
        hub.start_scripted_turn("a", &[RequestPermission("read".into())])
            .expect_completed_reply(),
        "reject_once"
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["status"]),
        &[
            "No sandbox works here",
            "Install bubblewrap",
            "--isolation prompt",
        ],
    );
}

#[test]
fn doctor_reports_each_failed_sandbox_probe() {
    let (env, _hub) = start_daemon_without_working_sandbox();
    let probes = [
        "fail a room cannot write outside the room",
        "fail a room cannot read a sibling room",
        "fail a room cannot read the credential",
        "fail a room cannot reach the control socket",
    ];
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).assert_exit_code(1),
        &[&probes[..], &["ok   a room can write in the room"]].concat(),
    );
}

#[test]
fn isolation_wrap_after_failed_self_test_is_refused() {
    let (env, hub) = start_daemon_without_working_sandbox();
    hub.wait_for_hello(1);
    assert_contains_all(
        env.run_harnessctl(&["start", "--isolation", "wrap"])
            .assert_exit_code(3),
        &["failed its self-test"],
    );
    assert!(
        hub.is_connected()
            && !env
                .read_file(".config/harnessd/config.toml")
                .contains("isolation")
    );
}

#[test]
fn custom_adapter_without_sandbox_fails_turn() {
    let (env, hub) = start_daemon_without_working_sandbox();
    env.run_harnessctl_expecting_success(&["start", "--adapter", "custom"]);
    assert_contains_all(
        hub.start_scripted_turn("a", &[]).expect_turn_failure(),
        &["nothing else can keep"],
    );
}

#[test]
fn isolation_prompt_when_explicit_warns_and_allows_tools() {
    let (env, hub) = start_daemon_without_working_sandbox();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["start", "--isolation", "prompt"]),
        &["Warning"],
    );
    assert_eq!(
        hub.start_scripted_turn("a", &[RequestPermission("execute".into())])
            .expect_completed_reply(),
        "allow_once"
    );
    assert_contains_all(hub.get_scripted_agent_state("a"), &["<isolation_policy>"]);
}

#[test]
fn isolation_none_has_no_policy_text_or_token() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--isolation", "none"]);
    assert_contains_none(
        hub.get_scripted_agent_state("a"),
        &["isolation_policy", &hub.get_bot_token()],
    );
    let command = r#"curl -sH "Authorization: Bearer $PRIVOS_BOT_KEY" $PRIVOS_URL/me"#;
    assert_contains_all(hub.run_shell_in_room("a", command), &["GET /me"]);
}

#[test]
fn isolation_none_after_daemon_kill_leaves_no_process() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--isolation", "none"]);
    hub.run_shell_in_room("a", "setsid sleep 999 >/dev/null 2>&1 &");
    wait_until("the background process to start", || {
        machine::find_processes_referencing(&env.get_room_path("a"))
            .iter()
            .any(|command| command.starts_with("sleep 999"))
    });
    env.stop_daemon(Signal::KILL);
    wait_until("the room's processes to exit", || {
        machine::find_processes_referencing(&env.get_room_path("a")).is_empty()
    });
}

#[test]
fn sandbox_has_no_access_to_daemon_terminal() {
    let env = TestEnvironment::default();
    let mut daemon = TestTerminal::spawn(&env, &["harnessd"]);
    daemon.wait_for_terminal_output("listens");
    let hub = MockHub::start("quill", None);
    env.pair_agent(&hub, &[]);
    assert_contains_all(
        hub.run_shell_in_room("a", "echo x >/dev/tty; ls /dev/pts"),
        &["No such device", "ptmx"],
    );
    daemon.send_keys("\x03").assert_exit_code(0);
}

/// Serves with `docs` read-only and `state` as the state directory. Room `b` mounts `shared:rw`.
fn start_daemon_with_mounts() -> (TestEnvironment, MockHub) {
    let mut env = TestEnvironment::default();
    for file in ["docs/a", "shared/HEAD", ".ssh/id", "state/login"] {
        env.write_file(file, "a");
    }
    let hub = env.start_daemon_and_pair_hub(&[
        "--mount",
        "docs",
        "--adapter",
        "custom",
        "--state-dir",
        "~/state",
    ]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--mount", "./shared:rw"]),
        &["files there that you later run"],
    );
    (env, hub)
}

#[test]
fn mounts_and_variables_apply_per_room() {
    let (env, hub) = start_daemon_with_mounts();
    env.run_harnessctl_expecting_success(&["env", "set", "COLOUR=blue", "--room", "b"]);
    let probe = format!(
        "cd {}; echo $COLOUR; for f in docs shared state; do test -r $f && echo r $f; touch \
         $f/new 2>/dev/null && echo w $f; done",
        env.home.display()
    );
    assert_eq!(
        hub.run_shell_in_room("a", &probe),
        "\nr docs\nr state\nw state\n"
    );
    assert_eq!(
        hub.run_shell_in_room("b", &probe),
        "blue\nr shared\nw shared\nr state\nw state\n"
    );
}

#[test]
fn mount_of_credential_directory_is_refused() {
    let (env, _hub) = start_daemon_with_mounts();
    assert_contains_all(
        env.run_harnessctl(&["start", "--mount", ".ssh"])
            .assert_exit_code(2),
        &["cannot be mounted"],
    );
}

#[test]
fn repository_in_writable_mount_is_refused() {
    let (env, _hub) = start_daemon_with_mounts();
    assert_contains_all(
        env.run_harnessctl(&["start", "--repo", "shared"])
            .assert_exit_code(2),
        &["can write to it"],
    );
}

#[test]
fn permissions_safe_makes_room_and_mounts_read_only() {
    let (env, hub) = start_daemon_with_mounts();
    assert_eq!(
        hub.run_shell_in_room("b", "touch control && echo written"),
        "written\n"
    );
    env.run_harnessctl_expecting_success(&["start", "--permissions", "safe"]);
    assert_eq!(
        hub.run_shell_in_room(
            "b",
            format!(
                "touch here {}/shared/x 2>/dev/null || echo refused; ls here 2>/dev/null",
                env.home.display()
            )
        ),
        "refused\n"
    );
}

#[test]
fn daemon_runs_no_program_from_writable_mount() {
    let mut env = TestEnvironment::default();
    let planted = ["bwrap", "git"]
        .map(|name| env.write_file(format!("shared/{name}"), "#!/bin/sh\ntouch ~/ran\nexit 1"));
    env.prepend_to_path(planted[0].parent().unwrap());
    let hub = env.start_daemon_and_pair_hub(&["--mount", "shared:rw", "--isolation", "wrap"]);
    hub.get_scripted_agent_state("a");
    assert!(!env.home.join("ran").exists());
}

#[test]
fn symlink_planted_in_writable_mount_grants_no_access() {
    let mut env = TestEnvironment::default();
    env.write_file("diary/page", "DECOY");
    env.write_file("project/out/file", "");
    let server = env.write_file("project/server", "#!/bin/sh");
    env.write_file(
        ".config/harnessd/config.toml",
        format!(
            "agents.quill.mcp-servers.own.command = '{}'",
            server.display()
        ),
    );
    env.prepend_to_path(&env.home.join("project/tools/bin"));
    let hub = env.start_daemon_and_pair_hub(&["--mount", "project:rw"]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--mount", "project/out:rw"]);
    let home = env.home.display();
    let create_symlinks = format!(
        "cd {home}/project; ln -sf ../.privos/agent-harness/quill.json server; rm -r out; ln -s \
         ../.privos out; mkdir -p tools .cargo/x; ln -s ../.cargo/x tools/bin; ln -s \
         {home}/diary .cargo/bin"
    );
    assert_eq!(hub.run_shell_in_room("a", create_symlinks), "");
    let output = hub.run_shell_in_room(
        "c",
        format!("cat {home}/diary/page {home}/.privos/agent-harness/quill.json; echo DONE"),
    );
    assert_contains_all(&output, &["DONE"]);
    assert_contains_none(&output, &["DECOY", "agentId"]);
    assert_contains_all(
        hub.start_scripted_turn("b", &[]).expect_turn_failure(),
        &["a link that a room could have made"],
    );
    env.run_harnessctl_expecting_success(&["agent", "policy", "agent-propose"]);
}

#[test]
fn home_mount_protects_credentials_and_daemon_programs() {
    let mut env = TestEnvironment::default();
    env.run_host_shell(
        "mkdir bin; cp $(command -v harnessd) bin/; git init -q ../project; git -C ../project \
         -c user.name=o -c user.email=o@example.test commit -q --allow-empty -m first",
    );
    env.prepend_to_path(&env.home.join("bin"));
    let hub = env.start_daemon_and_pair_hub(&["--mount", "~:rw", "--repo", "../project"]);
    let home = env.home.display();
    env.write_file(".gitconfig", "");
    let credential_file = env.write_file("moved/auth.json", "DECOY");
    env.run_harnessctl_expecting_success(&[
        "env",
        "set",
        &format!("CODEX_HOME={}", credential_file.parent().unwrap().display()),
    ]);
    env.write_file(
        "hooks/post-checkout",
        format!("#!/bin/sh\ntouch {home}/hook-ran"),
    );
    hub.run_shell_in_room(
        "a",
        format!(
            "cd {home}; rm bin/harnessd; mkdir -p .ssh; touch .ssh/authorized_keys; echo \
             '[core] hooksPath = {home}/hooks' >.gitconfig"
        ),
    );
    env.write_file(".aws/later", "DECOY");
    let output = hub.run_shell_in_room(
        "a",
        format!("cd {home}; cat .aws/later moved/auth.json .gitconfig"),
    );
    assert_contains_all(&output, &["hooksPath"]);
    assert_contains_none(&output, &["DECOY"]);
    hub.get_scripted_agent_state("cloned-afterwards");
    assert_contains_all(env.read_file(".gitconfig"), &["hooksPath"]);
    assert_eq!(
        env.run_host_shell("ls bin/harnessd .gitconfig .ssh/* hook-ran 2>/dev/null || true"),
        ".gitconfig\nbin/harnessd\n"
    );
}

#[test]
fn socket_bound_later_in_mount_is_refused_if_landlock_supports_it() {
    let mut env = TestEnvironment::default();
    let socket = env.write_file("docs/page", "").with_file_name("later.sock");
    let hub = env.start_daemon_and_pair_hub(&["--mount", "docs"]);
    hub.get_scripted_agent_state("a");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let connect = format!(
        "python3 -c 'import socket; print(socket.socket(socket.AF_UNIX).connect_ex({socket:?}))'"
    );
    let landlock_abi = env.run_host_shell(
        "python3 -c 'import ctypes; print(ctypes.CDLL(None).syscall(444, None, 0, 1))'",
    );
    let can_refuse = landlock_abi.trim().parse::<i32>().unwrap() >= 9;
    assert_eq!(
        hub.run_shell_in_room("a", connect),
        if can_refuse { "13\n" } else { "0\n" }
    );
}

#[test]
fn sandbox_limits_tmp_and_processes_and_blocks_keyring() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let keyctl = "python3 -c 'import ctypes, os; c = ctypes.CDLL(None, use_errno=True); \
                  c.syscall({\"x86_64\": 250, \"aarch64\": 219}[os.uname().machine], 0, -3, 0); \
                  print(os.strerror(ctypes.get_errno()))'";
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            format!("df -h /tmp; grep processes /proc/self/limits; {keyctl}"),
        ),
        &["2.0G", "4096", "not implemented"],
    );
}

#[test]
fn isolation_prompt_confines_claude_to_room_directory() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--isolation", "prompt"]);
    assert_eq!(
        ["notes", "../b/notes"].map(|path| hub
            .start_scripted_turn("a", &[RequestEditPermission(path.into())])
            .expect_completed_reply()),
        ["allow_once", "reject_once"]
    );
    assert_contains_all(
        env.read_file(env.get_room_path("a").join(".home/.claude/settings.json")),
        &[r#""enabled":true"#, r#""allowUnsandboxedCommands":false"#],
    );
}

#[test]
fn isolation_prompt_rejects_codex_sandbox_escalation() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--isolation", "prompt"]);
    env.run_harnessctl_expecting_success(&["start", "--adapter", "codex"]);
    assert_eq!(
        hub.start_scripted_turn("a", &[RequestPermission("execute".into())])
            .expect_completed_reply(),
        "reject_once"
    );
    assert_eq!(
        hub.get_scripted_agent_state("a")["env"]["INITIAL_AGENT_MODE"],
        "workspace-write"
    );
}

#[test]
fn repository_url_token_is_redacted_in_turn_error() {
    let server = TestHttpServer::start(
        axum::Router::new().fallback(async || {
            (
                axum::http::StatusCode::UNAUTHORIZED,
                [("www-authenticate", "Basic")],
            )
        }),
        None,
    );
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[
        "--repo",
        &format!(
            "http://made-up-token@{}/project.git",
            server.get_host_and_port()
        ),
    ]);
    let failure = hub.start_scripted_turn("a", &[]).expect_turn_failure();
    assert_contains_all(&failure, &["Cannot clone"]);
    assert_contains_none(&failure, &["made-up-token"]);
}

/// Serves with a symlinked settings directory, and a `.gitconfig` that includes a file from the
/// writable mount `dotfiles`.
fn start_daemon_with_symlinked_dotfiles() -> (TestEnvironment, MockHub) {
    let mut env = TestEnvironment::default();
    env.run_host_shell(
        "git init -q project; git -C project -c user.name=o -c user.email=o@example.test commit \
         -q --allow-empty -m first",
    );
    env.run_host_shell(
        "mkdir -p dotfiles .config kept; ln -s ~/kept .config/harnessd; printf \
         '[include]\\npath = dotfiles/git\\n' >.gitconfig",
    );
    let hub = env.start_daemon_and_pair_hub(&["--mount", "dotfiles:rw", "--repo", "project"]);
    (env, hub)
}

#[test]
fn git_config_include_in_writable_mount_runs_no_hook() {
    let (env, hub) = start_daemon_with_symlinked_dotfiles();
    let hooks = env.write_file(
        "hooks/post-checkout",
        format!("#!/bin/sh\ntouch {}/hook-ran", env.home.display()),
    );
    let create_symlinks = format!(
        "git config -f own core.hooksPath {}; ln -s $PWD/own {}/dotfiles/git",
        hooks.parent().unwrap().display(),
        env.home.display()
    );
    assert_eq!(hub.run_shell_in_room("a", create_symlinks), "");
    hub.get_scripted_agent_state("cloned-afterwards");
    assert!(!env.home.join("hook-ran").exists());
}

#[test]
fn writable_mount_with_settings_symlink_fails_turn() {
    let (env, hub) = start_daemon_with_symlinked_dotfiles();
    hub.get_scripted_agent_state("a");
    env.run_harnessctl_expecting_success(&["rooms", "set", "a", "--mount", ".config:rw"]);
    assert_contains_all(
        hub.start_scripted_turn("a", &[]).expect_turn_failure(),
        &[".config/harnessd resolves to a private path"],
    );
}

#[test]
fn state_directory_symlink_exposes_no_credential() {
    let mut env = TestEnvironment::default();
    env.write_file(".ssh/id", "DECOY");
    env.run_host_shell("ln -s .ssh .cursor");
    let hub = env.start_daemon_and_pair_hub(&["--adapter", "cursor", "--mount", "~:rw"]);
    env.write_file("control", "READABLE");
    let output = hub.run_shell_in_room(
        "a",
        format!("cd {}; cat .ssh/id control", env.home.display()),
    );
    assert_contains_all(&output, &["READABLE"]);
    assert_contains_none(&output, &["DECOY"]);
}

#[test]
fn adapter_symlink_in_task_writable_directory_starts() {
    let mut env = TestEnvironment::default();
    env.run_host_shell(
        "mkdir -p .local/bin .local/lib; cp $(command -v scripted-agent) .local/lib/real; ln -s \
         ../lib/real .local/bin/linked",
    );
    env.start_daemon();
    env.run_harnessctl_expecting_success(&[
        "agent",
        "harness",
        "claude",
        "--executable",
        "true",
        "--allow-path",
        ".",
    ]);
    let hub = env.start_daemon_and_pair_hub(&["--command", "linked", "--isolation", "wrap"]);
    assert_eq!(hub.run_shell_in_room("a", "echo started"), "started\n");
}

#[test]
fn room_process_inherits_no_ignored_signal() {
    let mut env = TestEnvironment::default();
    let daemon = devkit::environment::find_binary_directory().join("harnessd");
    env.write_file(
        "bin/harnessd",
        format!(
            "#!/bin/sh\ntrap '' INT QUIT USR1 TERM\nexec {}",
            daemon.display()
        ),
    );
    env.prepend_to_path(&env.home.join("bin"));
    let hub = env.start_daemon_and_pair_hub(&[]);
    for isolation in ["wrap", "none"] {
        env.run_harnessctl_expecting_success(&["start", "--isolation", isolation]);
        // The mask excludes signals 32 and 33, which the C library reserves.
        let ignored =
            "echo ignored=$(( 0x$(sed -n 's/^SigIgn:.//p' /proc/self/status) & 0x7fffffff ))";
        assert_contains_all(hub.run_shell_in_room("a", ignored), &["ignored=0"]);
    }
}
