//! The service under a real `systemd --user` and journald, as an unprivileged user.

use std::{path::Path, process::Command};

use devkit::{
    environment::{
        CommandOutput, TestEnvironment, find_binary_directory, get_adapter_node_modules_directory,
        get_repository_root, to_str_slices,
    },
    hub::MockHub,
    machine,
    script::{AgentScriptStep::WaitForInterrupt, build_text_step},
    terminal::TestTerminal,
    wait::wait_until,
};
use serde_json::json;

use crate::{
    assert_contains_all, assert_contains_none,
    tasks::{
        TaskFixture, build_model_proposal_response, build_proposal_action_json,
        build_repair_proposal,
    },
};

/// Starts journald and `systemd --user`. Needs root. Both exit with the test's PID namespace.
const START_SYSTEMD_SCRIPT: &str = r#"
mkdir -p /var/log/journal /run/systemd/system /run/systemd/journald.conf.d /run/user/4242
printf '[Journal]\nReadKMsg=no\nAudit=\n' >/run/systemd/journald.conf.d/private.conf
/lib/systemd/systemd-journald >/dev/null 2>&1 &
until [ -S /run/systemd/journal/socket ]; do sleep 0.02; done
journalctl --flush
group=/sys/fs/cgroup/user.slice/user-4242.slice/user@4242.service
mkdir -p "$group" /sys/fs/cgroup/init.scope
chown -R tester /run/user/4242 "$group"
chmod 700 /run/user/4242
sh -c 'echo $$ >"$0/cgroup.procs"; exec "$@"' "$group" \
    env -i HOME="$1" XDG_RUNTIME_DIR=/run/user/4242 \
    setpriv --reuid tester --regid tester --init-groups \
    /lib/systemd/systemd --user --log-target=journal >/dev/null 2>&1 &
until [ -S /run/user/4242/bus ]; do sleep 0.02; done
"#;

fn run_as_root(script: &str, argument: &Path) {
    CommandOutput::run_and_capture(
        Command::new("timeout")
            .args(["120", "sh", "-ec", script, "sh"])
            .arg(argument),
        "",
    )
    .assert_exit_code(0);
}

/// Starts a login session for a user with the binaries in `bin_directory`, relative to the home.
fn start_systemd_user_session(bin_directory: &str) -> TestEnvironment {
    let mut env = TestEnvironment::for_user(4242, bin_directory);
    run_as_root(START_SYSTEMD_SCRIPT, &env.home);
    // The checkout may be in a directory that only root can read.
    run_as_root(
        r#"mkdir /run/node_modules; mount --bind "$1" /run/node_modules"#,
        &get_adapter_node_modules_directory(),
    );
    env.set_env("XDG_RUNTIME_DIR", "/run/user/4242");
    env
}

fn get_systemd_unit_property(env: &TestEnvironment, name: &str) -> String {
    env.run_host_shell(&format!("systemctl --user show --value -p {name} harnessd"))
        .trim()
        .into()
}

#[test]
#[ignore = "needs root"]
fn service_lifecycle_under_systemd_works() {
    machine::run_test_in_system_namespace(|| {
        let env = start_systemd_user_session("my tools/100% $HOME");
        env.write_file(
            ".config/systemd/user/harnessd.service.d/quick.conf",
            "[Service]\nWatchdogSec=4\nWatchdogSignal=KILL\nRestartSec=0",
        );
        assert_service_installs(&env);
        let hub = MockHub::start("quill", None);
        env.pair_agent(&hub, &[]);
        assert_turn_is_served_and_logged(&env, &hub);
        assert_restart_drains_turns(&env, &hub);
        assert_restart_when_idle_keeps_serving(&env, &hub);
        assert_watchdog_restarts_daemon(&env, &hub);
        assert_invalid_settings_prevent_restart(&env);
        env.run_harnessctl_expecting_success(&["service", "uninstall"]);
        env.run_host_shell("! systemctl --user is-enabled harnessd");
    });
}

fn assert_service_installs(env: &TestEnvironment) {
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["service", "install"]),
        &["runs now", "enable-linger"],
    );
    assert_eq!(
        env.run_host_shell("systemd-analyze --user --recursive-errors=no verify harnessd.service"),
        ""
    );
}

fn assert_turn_is_served_and_logged(env: &TestEnvironment, hub: &MockHub) {
    assert_eq!(
        (
            hub.start_scripted_turn("lobby", &[build_text_step("hi")])
                .expect_completed_reply(),
            &hub.wait_for_hello(1)["isolation"]
        ),
        ("hi".into(), &json!("wrap"))
    );
    wait_until("the turn in the journal", || {
        env.run_host_shell("journalctl --user -o cat ROOM=lobby AGENT=quill")
            .contains("Turn completed")
    });
    wait_until("the status text", || {
        get_systemd_unit_property(env, "StatusText").contains("1 agent connected")
    });
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["service", "logs"]),
        &["Link connected", "quill/lobby: Turn completed"],
    );
    let journal = env.run_host_shell("journalctl --user -o export");
    assert_contains_all(&journal, &["Turn completed"]);
    assert_contains_none(&journal, &[&hub.get_bot_token()]);
}

fn assert_restart_drains_turns(env: &TestEnvironment, hub: &MockHub) {
    let turn = hub.start_scripted_turn("lobby", &[build_text_step("begun"), WaitForInterrupt]);
    turn.wait_for_frame_containing("begun");
    env.run_host_shell(
        "systemctl --user reload harnessd; systemctl --user restart --no-block harnessd",
    );
    wait_until("new turns to be busy", || {
        hub.start_scripted_turn("other", &[]).is_rejected_as_busy()
    });
    hub.steer_turn(&turn, "finish");
    assert_contains_all(turn.expect_completed_reply(), &["finish"]);
    hub.wait_for_hello(2);
}

fn assert_restart_when_idle_keeps_serving(env: &TestEnvironment, hub: &MockHub) {
    let turn = hub.start_scripted_turn("lobby", &[build_text_step("begun"), WaitForInterrupt]);
    turn.wait_for_frame_containing("begun");
    let mut restart = TestTerminal::spawn(
        env,
        &[
            "env",
            "--unset=NO_COLOR",
            "TERM=xterm",
            "harnessctl",
            "service",
            "restart",
            "--when-idle",
        ],
    );
    restart.wait_for_terminal_output("Waiting until");
    assert_eq!(
        hub.start_scripted_turn("other", &[build_text_step("still serving")])
            .expect_completed_reply(),
        "still serving"
    );
    hub.steer_turn(&turn, "finish");
    assert_contains_all(turn.expect_completed_reply(), &["finish"]);
    restart.assert_exit_code(0);
    hub.wait_for_hello(3);
}

fn assert_watchdog_restarts_daemon(env: &TestEnvironment, hub: &MockHub) {
    env.run_host_shell(&format!(
        "kill -STOP {}",
        get_systemd_unit_property(env, "MainPID")
    ));
    hub.wait_for_hello(4);
    assert_eq!(get_systemd_unit_property(env, "NRestarts"), "1");
}

fn assert_invalid_settings_prevent_restart(env: &TestEnvironment) {
    env.write_file(".config/harnessd/config.toml", "nonsense = 1");
    env.run_host_shell("! systemctl --user restart harnessd");
    assert_eq!(
        ["ActiveState", "ExecMainStatus", "NRestarts"]
            .map(|name| get_systemd_unit_property(env, name)),
        ["failed", "78", "0"]
    );
    wait_until("the reason in the log", || {
        env.run_harnessctl_expecting_success(&["service", "logs"])
            .contains("line 1")
    });
}

#[test]
#[ignore = "needs root"]
fn deb_package_installs_a_working_service() {
    machine::run_test_in_system_namespace(|| {
        let env = start_systemd_user_session("agent");
        let build = format!(
            "{}/packaging/deb \"$1\" /run",
            get_repository_root().display()
        );
        run_as_root(&build, &find_binary_directory());
        // dpkg writes to overlays of /usr and /var/lib/dpkg, which are discarded after the test.
        let install = "for tree in /usr /var/lib/dpkg; do mkdir -p /run/up$tree /run/work$tree
            mount -t overlay -o lowerdir=$tree,upperdir=/run/up$tree,workdir=/run/work$tree \
                overlay $tree; done
            dpkg --no-triggers --path-include='/usr/share/*' --install /run/harnessd_*.deb
            rm \"$1\"/agent/harness*";
        run_as_root(install, &env.home);
        env.run_host_shell(
            "systemctl --user daemon-reload; systemctl --user enable --now harnessd; test -s \
             /usr/share/man/man1/harnessctl-pair.1.gz; \
             test -s /usr/share/doc/harnessd/examples/unit-test.toml",
        );
        assert_eq!(get_systemd_unit_property(&env, "ActiveState"), "active");
        let hub = MockHub::start("quill", None);
        env.pair_agent(&hub, &[]);
        assert_eq!(
            hub.start_scripted_turn("a", &[build_text_step("packaged")])
                .expect_completed_reply(),
            "packaged"
        );
    });
}

#[test]
#[ignore = "needs root"]
fn release_archive_installs_a_working_service_without_rust() {
    machine::run_test_in_system_namespace(|| {
        let mut env = start_systemd_user_session("agent");
        let build = format!(
            "{}/packaging/tarball \"$1\" /run/release; chmod -R a+rX /run/release",
            get_repository_root().display()
        );
        run_as_root(&build, &find_binary_directory());
        env.write_file("agent/cargo", "#!/bin/sh\nexit 1");
        env.run_host_shell(
            "rm agent/harness*; mkdir 'my downloads'; cd 'my downloads'; cp /run/release/* .
             sha256sum -c harnessd-*.sha256; tar -xzf harnessd-*.tar.gz; harnessd-*/install
             cd; rm -r 'my downloads'; cd .local/share
             test -s man/man1/harnessctl-report.1; test -s harnessd/schemas/task.schema.json",
        );
        assert_eq!(get_systemd_unit_property(&env, "ActiveState"), "active");
        env.prepend_to_path(&env.home.join(".local/bin"));
        let hub = MockHub::start("quill", None);
        env.pair_agent(&hub, &[]);
        let turn = hub.start_scripted_turn("a", &[build_text_step("installed")]);
        assert_eq!(turn.expect_completed_reply(), "installed");
    });
}

/// No registry is reachable, so `sudo apt-get` and `curl` are stubs that install the real programs
/// from local copies.
#[test]
#[ignore = "needs root"]
fn setup_in_empty_home_completes_a_test_turn() {
    machine::run_test_in_system_namespace(|| {
        let mut env = start_systemd_user_session(".local/bin");
        let (model, flags) = env.set_up_real_adapter("claude");
        env.variables.remove("ANTHROPIC_API_KEY");
        env.set_env(
            "PATH",
            format!("{}/.local/bin:/usr/bin:/bin", env.home.display()),
        );
        run_as_root(
            "cp /usr/bin/bwrap /run/bwrap; mount --bind /dev/null /usr/bin/bwrap",
            Path::new("/"),
        );
        env.write_file(".local/bin/sudo", "#!/bin/sh\ncp /run/bwrap ~/.local/bin/");
        env.write_file(
            ".local/bin/curl",
            "#!/bin/sh\necho 'ln -s /run/node_modules/@*/*-sdk-linux-x64/claude ~/.local/bin/'",
        );
        env.write_file(".local/bin/node", "#!/bin/sh\nexit 1");

        let setup = [&["harnessctl", "setup"], &to_str_slices(&flags)[4..]].concat();
        let mut terminal = TestTerminal::spawn(&env, &setup);
        terminal
            .wait_for_terminal_output("Install it as a service")
            .send_keys("\n")
            .wait_for_terminal_output("after you log out?")
            .send_keys("n\n");
        terminal
            .wait_for_terminal_output("Run `sudo apt-get install -y bubblewrap`?")
            .send_keys("\n");
        terminal
            .wait_for_terminal_output("Run `sh -c 'curl")
            .wait_for_terminal_output("[Y/n]")
            .send_keys("\n");
        terminal
            .wait_for_terminal_output("Run `harnessctl env set ANTHROPIC_API_KEY")
            .send_keys("\n")
            .wait_for_terminal_output("(hidden)")
            .wait_for_echo_off()
            .send_keys("typed-key\n");
        terminal
            .wait_for_terminal_output("Policy [1-3]")
            .send_keys("2\n")
            .wait_for_terminal_output("Hello from the mock model.")
            .wait_for_terminal_output("harnessctl pair LINK");
        assert_contains_none(terminal.assert_exit_code(0), &["typed-key"]);
        assert!(model.has_received_text("typed-key"));
        assert_contains_none(
            TestTerminal::spawn(&env, &setup).assert_exit_code(0),
            &["[Y/n]"],
        );
    });
}

#[test]
#[ignore = "needs root"]
fn timer_runs_stored_task_copy_under_each_policy() {
    machine::run_test_in_system_namespace(|| {
        let bounds = "--allow-path site --allow-leaf-executable cp \
                      --allow-leaf-executable systemctl --allow-capability restart";
        let fixture = create_systemd_task_fixture("my tools/100%", bounds);
        let env = &fixture.env;
        fixture.write_task_file(build_repair_proposal(), json!({}));
        env.run_harnessctl_expecting_success(&[
            "task",
            "schedule",
            "task.json",
            "--daily",
            "03:00",
        ]);
        assert_contains_all(
            env.run_host_shell("systemctl --user list-timers"),
            &["03:00:00", "harnessd-task-site.timer"],
        );
        env.run_harnessctl_expecting_success(&["task", "schedule", "task.json", "--every", "1s"]);
        env.write_file("task.json", "no longer a task");
        for (policy, reason) in [
            ("deterministic-only", "lets no agent try"),
            ("agent-propose", "A proposal waits"),
            ("agent-apply", "\"converged\""),
        ] {
            assert!(!fixture.is_config_file_restored());
            env.run_harnessctl_expecting_success(&["agent", "policy", policy]);
            wait_until(reason, || {
                env.run_harnessctl_json(&["task", "list"])
                    .to_string()
                    .contains(reason)
            });
        }
        env.run_harnessctl_expecting_success(&["task", "unschedule", "site"]);
        assert_contains_none(
            env.run_host_shell("systemctl --user list-timers --all"),
            &["harnessd"],
        );

        env.run_harnessctl_expecting_success(&["task", "trust", "site"]);
        assert_task_controls_only_services_in_reach(&fixture);
    });
}

fn assert_task_controls_only_services_in_reach(fixture: &TaskFixture) {
    fixture.env.write_file(
        ".config/systemd/user/web.service",
        "[Service]\nExecStart=sleep 999",
    );
    let fields = json!({
        "name": "web",
        "forbid": [],
        "reach": {"executables": ["systemctl"], "services": ["web"]},
        "proof": {"command": ["systemctl", "--user", "is-active", "web"]},
    });
    fixture.write_task_file(
        build_model_proposal_response(&[build_proposal_action_json(
            "systemctl --user restart dbus",
        )]),
        fields.clone(),
    );
    assert_contains_all(
        fixture.run_task().assert_exit_code(3),
        &["`dbus` is not in the task's reach"],
    );
    fixture.write_task_file(
        build_model_proposal_response(&[build_proposal_action_json("systemctl --user start web")]),
        fields,
    );
    fixture.run_task().assert_exit_code(0);
}

/// Creates a fixture whose daemon is a service, and whose harness is Claude with `bounds`.
fn create_systemd_task_fixture(bin_directory: &str, bounds: &str) -> TaskFixture {
    let fixture = TaskFixture::new("claude", start_systemd_user_session(bin_directory));
    fixture
        .env
        .run_harnessctl_expecting_success(&["service", "install"]);
    fixture.env.store_secret("ANTHROPIC_API_KEY", "made-up-key");
    let claude = "/run/node_modules/@anthropic-ai/claude-agent-sdk-linux-x64/claude";
    let url = &fixture.model.server.url;
    fixture.env.run_host_shell(&format!(
        "mkdir -p .config/web; harnessctl agent harness claude --executable {claude} \
         --model-url {url} {bounds}"
    ));
    fixture
}

#[test]
#[ignore = "needs root"]
fn user_service_example_repairs_a_crashing_service() {
    machine::run_test_in_system_namespace(|| {
        let fixture = create_systemd_task_fixture(
            ".local/bin",
            "--allow-path ~ --allow-edit --allow-leaf-executable systemctl \
             --allow-capability restart",
        );
        let env = &fixture.env;
        env.run_harnessctl_expecting_success(&["agent", "policy", "agent-apply"]);
        env.write_file(".config/web/port", "eighty\n");
        env.write_file(
            "web",
            "#!/bin/sh\ngrep -q 80 ~/.config/web/port && exec sleep 999\n\
             echo NO-PORT; sleep 0.5; exit 1",
        );
        env.write_file(
            ".config/systemd/user/web.service",
            "[Service]\nExecStart=%h/web",
        );
        let mut response = crate::tasks::build_file_edit_json("~/.config/web/port", "eighty", "80");
        response["actions"] = json!([build_proposal_action_json("systemctl --user restart web")]);
        fixture
            .run_example_task("user-service.toml", &[response])
            .assert_exit_code(0);
        assert!(fixture.model.has_received_text("NO-PORT"));
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "undo", "user-service"]),
            &["The start of web cannot be undone"],
        );
    });
}

#[test]
#[ignore = "needs root"]
fn schedule_with_long_interval_counts_from_last_run_and_reports_missed_run() {
    machine::run_test_in_system_namespace(|| {
        let fixture = create_systemd_task_fixture(".local/bin", "--allow-path ~");
        let env = &fixture.env;
        fixture.write_task_file(
            build_repair_proposal(),
            json!({"proof": {"command": ["true"]}}),
        );
        env.run_harnessctl_expecting_success(&["task", "schedule", "task.json", "--every", "7d"]);
        assert_contains_all(
            env.run_host_shell("systemctl --user show harnessd-task-site.timer"),
            &["OnActiveUSec=10min"],
        );
        let fire_timer_and_list_tasks = || {
            env.run_host_shell("systemctl --user start harnessd-task-site.service");
            env.run_harnessctl_expecting_success(&["task", "list"])
        };
        assert_contains_all(fire_timer_and_list_tasks(), &["not run yet"]);
        env.run_host_shell(
            "systemctl --user stop harnessd
            python3 -c \"import sqlite3; \
                sqlite3.connect('.local/state/harnessd/harnessd.db')\
                .executescript('UPDATE schedules SET last_ms = last_ms - 8 * 86400000')\"
            systemctl --user start harnessd",
        );
        assert_contains_all(
            env.run_harnessctl_expecting_success(&["task", "list"]),
            &["missed"],
        );
        let task_list = fire_timer_and_list_tasks();
        assert_contains_all(&task_list, &["site"]);
        assert_contains_none(&task_list, &["not run yet", "missed"]);
    });
}
