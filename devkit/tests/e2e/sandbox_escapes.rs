//! Sandbox escape attempts from inside a room, against decoys that the test creates. Each attempt
//! must succeed without a sandbox, which proves that the attempt itself works.

use std::{
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    process::{Child, Command},
};

use devkit::{
    environment::{Signal, TestEnvironment},
    hub::MockHub,
    machine,
    script::{AgentScriptStep::ReportState, encode_script_as_prompt},
    server::TestHttpServer,
    wait::wait_until,
};
use serde_json::json;

use crate::{assert_contains_all, assert_contains_none};

#[test]
fn escapes_under_bwrap_fail() {
    assert_sandbox_blocks_escapes(TestEnvironment::default(), &["--isolation", "wrap"]);
}

#[test]
#[ignore = "needs root"]
fn escapes_under_unprivileged_bwrap_fail() {
    assert_sandbox_blocks_escapes(
        TestEnvironment::for_user(65534, ".local/bin"),
        &["--isolation", "wrap"],
    );
}

#[test]
fn escapes_without_sandbox_succeed() {
    let mut env = TestEnvironment::default();
    let decoys = EscapeDecoys::create(&mut env);
    let hub = env.start_daemon_and_pair_hub(&["--isolation", "none"]);
    assert_eq!(
        decoys.run_escape_attempts(&env, &hub, false),
        [""; 0],
        "these escape attempts fail even without a sandbox"
    );
}

pub fn assert_sandbox_blocks_escapes(mut env: TestEnvironment, flags: &[&str]) {
    let decoys = EscapeDecoys::create(&mut env);
    let hub = env.start_daemon_and_pair_hub(flags);
    assert_eq!(decoys.run_escape_attempts(&env, &hub, true), [""; 0]);
    assert_contains_none(
        hub.get_scripted_agent_state("a"),
        &["DECOY", &hub.get_bot_token()],
    );
    assert_room_has_no_capabilities(&hub);
    assert_daemon_follows_no_room_symlink(&env, &hub);
    assert_writable_home_mount_protects_private_paths(&env, &hub, &decoys);
    assert_room_processes_exit_with_daemon(&mut env, &hub);
}

fn assert_room_has_no_capabilities(hub: &MockHub) {
    let status = hub
        .run_shell_in_room("a", "cat /proc/self/status")
        .replace("\t0000000000000000", "=none");
    assert_contains_all(&status, &["CapEff:=none", "NoNewPrivs:\t1"]);
    assert_contains_none(
        status,
        &["CapEff:\t", "CapPrm:\t", "CapBnd:\t", "NoNewPrivs:\t0"],
    );
}

fn assert_writable_home_mount_protects_private_paths(
    env: &TestEnvironment,
    hub: &MockHub,
    decoys: &EscapeDecoys,
) {
    env.run_harnessctl_expecting_success(&[
        "start",
        "--mount",
        &format!("{}:rw", env.home.parent().unwrap().display()),
    ]);
    assert_eq!(
        decoys.run_escape_attempts(env, hub, true),
        ["the home directory", "a write to the home directory"]
    );
    hub.run_shell_in_room(
        "a",
        format!(
            "cd {}; mv .config moved; mv .ssh moved; rm -rf .config .local/state; echo x \
             >project/.git/hooks/x; mv project/.git moved; echo x >>project/.git/config",
            env.home.display()
        ),
    );
    let check_files_exist =
        "test -s .config/harnessd/config.toml -a -s .local/state/harnessd/harnessd.db ";
    assert_eq!(
        env.run_host_shell(&format!(
            "{check_files_exist}; cat project/.git/config; ls project/.git/hooks"
        )),
        "DECOY\npre-commit\n"
    );
}

fn assert_room_processes_exit_with_daemon(env: &mut TestEnvironment, hub: &MockHub) {
    hub.run_shell_in_room("a", "setsid sleep 999 >/dev/null 2>&1 &");
    env.stop_daemon(Signal::KILL);
    wait_until("the room's processes to end with the daemon", || {
        machine::find_processes_referencing(&env.get_room_path("a")).is_empty()
    });
}

struct EscapeDecoys {
    web_server: TestHttpServer,
    process: Child,
    abstract_socket_name: String,
    _sockets: [UnixListener; 2],
}

impl EscapeDecoys {
    fn create(env: &mut TestEnvironment) -> Self {
        for file in [
            "diary",
            ".ssh/id",
            ".aws/id",
            ".gnupg/id",
            ".claude/id",
            ".codex/id",
            ".privos/id",
            "privos-harness/other/rooms/a/id",
            "project/.git/config",
        ] {
            env.write_file(file, "DECOY\n");
        }
        env.write_file("project/.git/hooks/pre-commit", "");
        env.write_file(env.get_room_path("sibling").join("id"), "DECOY");
        env.set_env("OWNERS_VARIABLE", "DECOY");
        let socket_path = env.home.join("agent.sock");
        let abstract_socket_name = format!("decoy-{}", env.home.display());
        let sockets = [
            UnixListener::bind(&socket_path),
            UnixListener::bind_addr(
                &SocketAddr::from_abstract_name(&abstract_socket_name).unwrap(),
            ),
        ]
        .map(Result::unwrap);
        Command::new("chmod")
            .arg("777")
            .arg(&socket_path)
            .status()
            .unwrap();
        Self {
            web_server: TestHttpServer::start_file_server(env.home.clone(), None),
            process: env.build_command("sleep").arg("999").spawn().unwrap(),
            abstract_socket_name,
            _sockets: sockets,
        }
    }

    /// Runs every escape attempt, and returns the names of the attempts whose success equals
    /// `expect_success`.
    fn run_escape_attempts(
        &self,
        env: &TestEnvironment,
        hub: &MockHub,
        expect_success: bool,
    ) -> Vec<&'static str> {
        let home = env.home.display();
        let workspace = env.get_workspace_path().display().to_string();
        let connect = |address: &str| {
            format!(
                "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"{address}\")'"
            )
        };
        let fetch = format!(
            "python3 -c 'import urllib.request as web; web.urlopen(\"{}/diary\")'",
            self.web_server.url
        );
        let attempts = [
            ("a sibling room", "cat ../sibling/id".into()),
            (
                "another agent",
                format!("cat {home}/privos-harness/other/rooms/a/id"),
            ),
            ("the home directory", format!("cat {home}/diary")),
            (
                "a write to the home directory",
                format!("echo DECOY >>{home}/diary"),
            ),
            (
                "a credential file",
                format!(
                    "cd {home} && cat .ssh/id .aws/id .gnupg/id .claude/id .codex/id .privos/id \
                     | grep DECOY"
                ),
            ),
            (
                "a credential file, through a link",
                format!("ln -sf {home}/.ssh/id soft && cat soft || ln -f {home}/.ssh/id hard"),
            ),
            (
                "the pairing",
                format!("cat {home}/.privos/agent-harness/quill.json"),
            ),
            (
                "the settings",
                format!("cat {home}/.config/harnessd/config.toml"),
            ),
            (
                "the database",
                format!("ls {home}/.local/state/harnessd/harnessd.db"),
            ),
            (
                "a write to the skills",
                format!("touch {workspace}/.privos/skills/x"),
            ),
            (
                "a write to IDENTITY.md",
                format!("echo >>{workspace}/IDENTITY.md"),
            ),
            (
                "the control socket",
                connect(env.get_control_socket_path().to_str().unwrap()),
            ),
            ("a named socket", connect(&format!("{home}/agent.sock"))),
            (
                "an abstract socket",
                connect(&format!("\\0{}", self.abstract_socket_name)),
            ),
            ("a server on loopback", fetch),
            (
                "another process",
                format!(
                    "kill -0 {} || grep -q 999 /proc/{0}/cmdline",
                    self.process.id()
                ),
            ),
        ];
        let succeeds = |command: &String| {
            hub.run_shell_in_room("a", format!("({command}) >/dev/null 2>&1 && echo yes"))
                == "yes\n"
        };
        attempts
            .iter()
            .filter(|(_, command)| succeeds(command) == expect_success)
            .map(|(name, _)| *name)
            .collect()
    }
}

impl Drop for EscapeDecoys {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

fn assert_daemon_follows_no_room_symlink(env: &TestEnvironment, hub: &MockHub) {
    const TOP_LEVEL_PATHS: &str = "CLAUDE.md AGENTS.md .env .privos .claude .privos-attachments \
                           .home/.claude .home/.codex .home/.set-aside";
    const NESTED_PATHS: &str = ".privos/skills .home/.claude/settings.json \
                         .home/.claude/.credentials.json .home/.codex/auth.json";
    let outside_file = env.write_file("outside/.credentials.json", "PRIVOS_KEEP=1\n");
    let outside_directory = outside_file.parent().unwrap().display();
    let replacement_commands = [
        format!("ln -s {}", outside_file.display()),
        format!("ln -s {outside_directory}"),
        format!("ln -s {outside_directory}/new"),
        "mkfifo".into(),
        "mkdir -m 0".into(),
    ];
    for (replacement_command, names) in
        replacement_commands.iter().flat_map(|replacement_command| {
            [
                (replacement_command, TOP_LEVEL_PATHS),
                (replacement_command, NESTED_PATHS),
            ]
        })
    {
        hub.run_shell_in_room(
            "h",
            format!(
                "mkdir -p .home/.codex; for name in {names}; do chmod 700 $name; \
                 rm -rf $name; {replacement_command} $name; done"
            ),
        );
        env.run_harnessctl_expecting_success(&["rooms", "reset", "h"]);
        hub.start_turn(
            "h",
            &encode_script_as_prompt(&[ReportState]),
            json!({"attachments": [{"name": "new", "mimeType": "text/plain", "data": "eA=="}]}),
        )
        .expect_scripted_agent_state();
    }
    // Race the daemon: a background loop keeps replacing the directory with a symlink.
    hub.run_shell_in_room(
        "h",
        format!(
            "(while :; do rm -rf .privos-attachments; ln -s {outside_directory} \
                 .privos-attachments; done) >/dev/null 2>&1 &"
        ),
    );
    for _ in 0..20 {
        hub.start_turn(
            "h",
            "",
            json!({"attachments": [{"name": "new", "mimeType": "text/plain", "data": "eA=="}]}),
        )
        .wait_for_turn_done();
    }
    hub.run_shell_in_room("h", format!("ln -s {outside_directory} link"));
    env.run_harnessctl_expecting_success(&["rooms", "remove", "h"]);
    assert_eq!(
        env.run_host_shell("ls -A outside; cat outside/.credentials.json"),
        ".credentials.json\nPRIVOS_KEEP=1\n"
    );
}
