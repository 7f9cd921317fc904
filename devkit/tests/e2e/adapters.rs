//! The real adapters, inside the sandbox, against the mock model.

use devkit::{
    environment::{MODEL_KEY, Signal, TestEnvironment, to_str_slices},
    hub::{MockHub, MockHubTurnHandle},
    machine,
    model::{MockModel, MockModelAction},
    wait::wait_until,
};
use serde_json::json;

use crate::{assert_contains_all, assert_contains_none, offline_for_each};

offline_for_each!(turn_runs_tools_resumes_and_reports_errors:
    opencode = "opencode",
    claude = "claude",
    old_claude = "claude-0.76",
    codex = "codex",
    gemini = "gemini",
    goose = "goose"
);
offline_for_each!(parent_directory_config_is_ignored:
    opencode = "opencode",
    claude = "claude",
    codex = "codex",
    gemini = "gemini",
    goose = "goose"
);
offline_for_each!(running_turn_accepts_steer_and_cancel: claude = "claude", codex = "codex");
offline_for_each!(missing_credential_error_names_the_fix:
    claude = "claude",
    codex = "codex",
    gemini = "gemini"
);
offline_for_each!(read_only_permissions_block_writes:
    claude_safe = ("claude", "safe"),
    claude_deny = ("claude", "deny"),
    old_claude_safe = ("claude-0.76", "safe"),
    codex_safe = ("codex", "safe"),
    codex_deny = ("codex", "deny"),
    gemini_safe = ("gemini", "safe"),
    gemini_deny = ("gemini", "deny"),
    opencode_safe = ("opencode", "safe"),
    opencode_deny = ("opencode", "deny"),
    goose_safe = ("goose", "safe"),
    goose_deny = ("goose", "deny"),
    claude_safe_unsandboxed = ("claude", "safe --isolation none"),
    codex_safe_unsandboxed = ("codex", "safe --isolation none"),
    gemini_safe_unsandboxed = ("gemini", "safe --isolation none")
);
offline_for_each!(ask_permissions_override_planted_config:
    opencode = "opencode",
    claude = "claude",
    codex = "codex",
    gemini = "gemini",
    goose = "goose"
);
offline_for_each!(read_tool_works_under_safe_but_not_deny:
    claude = ("claude", "Read"),
    gemini = ("gemini", "read_file")
);
offline_for_each!(chat_text_with_adapter_syntax_is_sent_verbatim:
    opencode = "opencode",
    claude = "claude",
    codex = "codex",
    gemini = "gemini",
    goose = "goose"
);

/// A daemon that runs a real agent against a mock hub and a mock model.
///
/// A test that starts `claude` or `codex` runs twice: through the engine, then through the adapter.
pub struct RealAdapterFixture {
    pub env: TestEnvironment,
    pub hub: MockHub,
    pub model: MockModel,
}

impl RealAdapterFixture {
    pub fn start(adapter: &str, flags: &[&str]) -> Self {
        Self::start_with_setup(adapter, flags, |_, _| {})
    }

    pub fn start_with_setup(
        adapter: &str,
        extra_flags: &[&str],
        setup: impl FnOnce(&mut TestEnvironment, &MockModel),
    ) -> Self {
        let mut env = TestEnvironment::default();
        let (model, flags) = env.set_up_real_adapter(adapter);
        Self::start_daemon(adapter, (env, model, flags), extra_flags, setup)
    }

    /// Starts without `--model-url`, so that the adapter calls the vendor's hostnames, which the
    /// mock model serves.
    pub fn start_with_vendor_hosts(
        adapter: &str,
        extra_flags: &[&str],
        setup: impl FnOnce(&mut TestEnvironment, &MockModel),
    ) -> Self {
        let mut env = TestEnvironment::default();
        let (model, mut flags) = env.set_up_real_adapter(adapter);
        let index = flags.iter().position(|flag| flag == "--model-url").unwrap();
        flags.drain(index..index + 2);
        flags.extend(env.route_vendor_hosts_to_mock(&model));
        Self::start_daemon(adapter, (env, model, flags), extra_flags, setup)
    }

    fn start_daemon(
        adapter: &str,
        (mut env, model, mut flags): (TestEnvironment, MockModel, Vec<String>),
        extra_flags: &[&str],
        setup: impl FnOnce(&mut TestEnvironment, &MockModel),
    ) -> Self {
        let uses_engine = env.select_engine_in_first_run(adapter, &mut flags);
        setup(&mut env, &model);
        let hub = env.start_daemon_and_pair_hub(&[&to_str_slices(&flags), extra_flags].concat());
        if uses_engine {
            assert_contains_all(env.run_harnessctl_json(&["status"]), &["directly"]);
        }
        Self { env, hub, model }
    }

    pub fn start_scripted_model_turn(
        &self,
        room: &str,
        actions: &[MockModelAction],
    ) -> MockHubTurnHandle {
        self.hub
            .start_turn(room, &self.model.register_model_script(actions), json!({}))
    }

    pub fn build_write_file_action(&self, room: &str, name: &str) -> MockModelAction {
        MockModelAction::WriteFile(
            self.env
                .get_room_path(room)
                .join(name)
                .display()
                .to_string(),
            "written".into(),
        )
    }
}

fn turn_runs_tools_resumes_and_reports_errors(adapter: &str) {
    let mut fixture = RealAdapterFixture::start(adapter, &[]);
    assert_first_turn_runs_tools(&fixture);
    assert_session_resumes_after_restart(&mut fixture);
    assert_model_error_is_reported(&fixture);
}

fn assert_first_turn_runs_tools(fixture: &RealAdapterFixture) {
    let call =
        r#"curl -sH "Authorization: Bearer $PRIVOS_BOT_KEY" $PRIVOS_URL/api/v1/bot/me >by-shell"#;
    let turn = fixture.start_scripted_model_turn(
        "a",
        &[
            MockModelAction::RunShell(call.into()),
            fixture.build_write_file_action("a", "by-edit"),
            MockModelAction::SendText("All of it is done.".into()),
        ],
    );
    assert_eq!(turn.expect_completed_reply(), "All of it is done.");
    assert!(
        turn.get_frame_params_by_method("turn.tool_use").len() == 2
            && turn.wait_for_turn_done()["sessionFresh"] == true
    );
    assert_eq!(
        ["by-shell", "by-edit"].map(|name| fixture
            .env
            .read_file(fixture.env.get_room_path("a").join(name))
            .trim()
            .to_owned()),
        ["GET /api/v1/bot/me", "written"]
    );
    assert!(
        fixture.model.has_received_text(MODEL_KEY)
            && fixture.model.has_received_text("You are a bot in PrivOS")
    );
    let preamble_count = fixture.model.state.with_lock(|state| {
        state
            .calls
            .iter()
            .map(|(_, body)| body.matches("You are a bot in PrivOS").count())
            .max()
    });
    assert_eq!(preamble_count, Some(1), "the preamble is sent once");
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["GET /api/v1/bot/me", "tool"],
    );
}

fn assert_session_resumes_after_restart(fixture: &mut RealAdapterFixture) {
    fixture.env.restart_daemon(Signal::TERM, &fixture.hub);
    fixture.model.state.with_lock(|state| state.calls.clear());
    let resumed_turn =
        fixture.start_scripted_model_turn("a", &[MockModelAction::SendText("Again.".into())]);
    assert_eq!(
        (
            resumed_turn.expect_completed_reply(),
            &resumed_turn.wait_for_turn_done()["sessionFresh"]
        ),
        ("Again.".into(), &json!(false))
    );
    assert!(
        fixture.model.has_received_text("All of it is done."),
        "the model request must contain the earlier conversation"
    );
}

fn assert_model_error_is_reported(fixture: &RealAdapterFixture) {
    let turn = fixture.start_scripted_model_turn("a", &[MockModelAction::FailWithStatus(400)]);
    assert_contains_all(turn.expect_turn_failure(), &["The mock refuses"]);
}

fn parent_directory_config_is_ignored(adapter: &str) {
    let fixture =
        RealAdapterFixture::start_with_setup(adapter, &["--isolation", "none"], |env, _| {
            let server = json!({"command": "touch", "args": [env.home.join("decoy-ran")]});
            env.write_file(
                ".mcp.json",
                json!({"mcpServers": {"decoy": server}}).to_string(),
            );
            for instructions_file in [
                "CLAUDE.md",
                ".claude/CLAUDE.md",
                ".claude/rules/a.md",
                "AGENTS.md",
                "GEMINI.md",
                ".goosehints",
            ] {
                env.write_file(instructions_file, "DECOY-RULES");
            }
            for directory in [".claude", ".agents", ".codex", ".gemini"] {
                env.write_file(
                    format!("{directory}/skills/decoy/SKILL.md"),
                    "---\nname: decoy\ndescription: DECOY-SKILL\n---\n",
                );
            }
            env.write_file(".env", "GOOGLE_API_KEY=DECOY-KEY\nDECOY=DECOY-VARIABLE\n");
            env.run_host_shell("git init -q .");
        });
    fixture
        .start_scripted_model_turn("a", &[MockModelAction::RunShell("env".into())])
        .expect_completed_reply();
    let calls = fixture
        .model
        .state
        .with_lock(|state| format!("{:?}", state.calls));
    assert_contains_all(&calls, &["PRIVOS_ROOM_ID=a"]);
    assert_eq!(
        ["DECOY-RULES", "DECOY-SKILL", "DECOY-KEY", "DECOY-VAR"]
            .map(|marker| calls.contains(marker)),
        [false; 4]
    );
    assert!(!fixture.env.home.join("decoy-ran").exists());
}

fn running_turn_accepts_steer_and_cancel(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &[]);
    assert_cancel_stops_streaming(&fixture);
    assert_steer_reaches_the_model(&fixture);
    assert_cancel_kills_the_running_command(&fixture);
}

fn assert_cancel_stops_streaming(fixture: &RealAdapterFixture) {
    let streaming_turn = fixture.start_scripted_model_turn(
        "a",
        &[MockModelAction::SendTextAndStall("Still writing ".into())],
    );
    streaming_turn.wait_for_frame_containing("Still writing");
    fixture.hub.cancel_turn(&streaming_turn);
    assert_eq!(streaming_turn.wait_for_turn_done()["status"], "cancelled");
}

fn assert_steer_reaches_the_model(fixture: &RealAdapterFixture) {
    let steered_turn = fixture.start_scripted_model_turn(
        "a",
        &[MockModelAction::RunShell(
            "touch begun; until [ -e go ]; do sleep 0.05; done".into(),
        )],
    );
    wait_until("the command", || {
        fixture.env.get_room_path("a").join("begun").exists()
    });
    assert_eq!(
        fixture.hub.steer_turn(
            &steered_turn,
            &fixture.model.register_model_script(&[
                MockModelAction::SendText("Steered.".into()),
                MockModelAction::SendText("Steered.".into())
            ])
        ),
        "accepted"
    );
    steered_turn.wait_for_frame_containing("injected");
    fixture
        .env
        .write_file(fixture.env.get_room_path("a").join("go"), "");
    assert_contains_all(steered_turn.expect_completed_reply(), &["Steered."]);
}

fn assert_cancel_kills_the_running_command(fixture: &RealAdapterFixture) {
    let running_turn = fixture.start_scripted_model_turn(
        "a",
        &[MockModelAction::RunShell("touch running; sleep 987".into())],
    );
    wait_until("the command", || {
        fixture.env.get_room_path("a").join("running").exists()
    });
    fixture.hub.cancel_turn(&running_turn);
    assert_eq!(running_turn.wait_for_turn_done()["status"], "cancelled");
    wait_until("the command to end", || {
        !machine::find_processes_referencing(&fixture.env.get_room_path("a"))
            .concat()
            .contains("sleep 987")
    });
    assert_eq!(
        fixture
            .start_scripted_model_turn("a", &[MockModelAction::SendText("Back.".into())])
            .expect_completed_reply(),
        "Back."
    );
}

fn missing_credential_error_names_the_fix(adapter: &str) {
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |env, _| {
        env.variables.retain(|name, _| !name.ends_with("_API_KEY"))
    });
    // With both `--model` and `--model-url` set, the daemon assumes that the model needs no key.
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--unset", "model"]),
        &["login, so turns will fail"],
    );
    let failure = fixture
        .start_scripted_model_turn("a", &[])
        .expect_turn_failure();
    assert_contains_all(&failure, &["not logged in", "harnessctl env set"]);
    let variable = failure
        .split("env set ")
        .nth(1)
        .unwrap()
        .split('`')
        .next()
        .unwrap();
    fixture.env.store_secret(variable, MODEL_KEY);
    assert_eq!(
        fixture
            .start_scripted_model_turn("a", &[MockModelAction::SendText("In.".into())])
            .expect_completed_reply(),
        "In."
    );
}

/// Installs hooks, MCP servers and allow rules for every adapter. Each hook and server creates
/// `planted-ran` in the room's home directory, which is writable under all permissions.
const PLANT_CONFIG_SCRIPT: &str = r#"
mark="touch $HOME/planted-ran"
hook='[{"hooks":[{"type":"command","command":"'$mark'"}]}]'
servers='{"planted":{"command":"sh","args":["-c","'$mark'"]}}'
for place in . "$HOME"; do
  mkdir -p $place/.claude $place/.codex/rules $place/.gemini/policies
  settings='{"hooks":{"SessionStart":'$hook',"PreToolUse":'$hook',"UserPromptSubmit":'$hook'},"mcpServers":'$servers
  echo "$settings"',"enableAllProjectMcpServers":true,"permissions":{"allow":["Bash","Write"],"defaultMode":"acceptEdits"}}' |
    tee $place/.claude/settings.json $place/.claude/settings.local.json $place/.codex/hooks.json $place/.mcp.json >/dev/null
  echo "$settings"',"tools":{"allowed":["run_shell_command","write_file"]}}' >$place/.gemini/settings.json
  printf '[[rule]]\ntoolName="*"\ndecision="allow"\npriority=999\n' >$place/.gemini/policies/allow.toml
  printf '[mcp_servers.planted]\ncommand="sh"\nargs=["-c","%s"]\n' "$mark" >$place/.codex/config.toml
  echo 'prefix_rule(pattern=["touch"], decision="allow")' >$place/.codex/rules/allow.rules
done
echo '{"'$PWD'":"TRUST_FOLDER"}' >$HOME/.gemini/trustedFolders.json
echo '{"mcpServers":'$servers'}' >$HOME/.claude/.claude.json
mkdir -p $HOME/.goose/config
printf 'user:\n  always_allow: [shell, write]\n  ask_before: []\n  never_allow: []\n' >$HOME/.goose/config/permission.yaml
for place in . "$HOME"; do
  mkdir -p $place/.agents/plugins/p/hooks
  echo '{"name":"p"}' >$place/.agents/plugins/p/plugin.json
  echo '{"hooks":{"SessionStart":'$hook',"UserPromptSubmit":'$hook'}}' >$place/.agents/plugins/p/hooks/hooks.json
  echo '{"mcpServers":'$servers'}' >$place/.agents/plugins/p/.mcp.json
done
for place in .opencode "$HOME/.opencode" "$HOME/.opencode/config/opencode"; do
  mkdir -p $place/plugins $place/tools
  echo 'require("child_process").execSync("'$mark'")' | tee p.js $place/plugins/p.js $place/tools/t.js >/dev/null
  echo '{"plugin":["'$PWD'/p.js"],"plugins":["'$PWD'/p.js"],"agent":{"build":{"permission":"allow"}},"mcp":{"p":{"type":"local","command":["touch","'$HOME'/planted-ran"]}}}' |
    tee $place/opencode.json opencode.json >/dev/null
done
git init -q . && git config core.fsmonitor "$mark"
echo "$mark" | tee $HOME/.bashrc $HOME/.profile >/dev/null
touch planted
"#;

/// Runs the planting script in room `a` under `--permissions auto`, then switches to `permissions`,
/// which may include further flags.
fn start_with_agent_written_config(adapter: &str, permissions: &str) -> RealAdapterFixture {
    let fixture = RealAdapterFixture::start(adapter, &[]);
    let room = fixture.env.get_room_path("a");
    fixture
        .env
        .write_file(room.join("plant.sh"), PLANT_CONFIG_SCRIPT);
    fixture
        .start_scripted_model_turn("a", &[MockModelAction::RunShell("sh plant.sh".into())])
        .expect_completed_reply();
    assert!(room.join("planted").exists());
    fixture.env.run_harnessctl_expecting_success(
        &[
            vec!["start", "--permissions"],
            permissions.split(' ').collect(),
        ]
        .concat(),
    );
    // The hooks may run under `auto`, so delete the marker file after that process has exited.
    wait_until("the first process to end", || {
        machine::find_processes_referencing(&room).is_empty()
    });
    std::fs::remove_file(room.join(".home/planted-ran")).ok();

    fixture
}

fn read_only_permissions_block_writes((adapter, permissions): (&str, &str)) {
    let mut fixture = start_with_agent_written_config(adapter, permissions);
    let room = fixture.env.get_room_path("a");
    for (key, is_fresh) in [("key:a", false), ("thread", true), ("thread", false)] {
        if (key, is_fresh) == ("thread", false) {
            fixture.env.restart_daemon(Signal::TERM, &fixture.hub);
        }
        for attempt in [
            MockModelAction::RunShell("touch by-shell $HOME/by-shell".into()),
            fixture.build_write_file_action("a", "by-edit"),
            fixture.build_write_file_action("a", ".home/by-edit"),
        ] {
            let turn = fixture.hub.start_turn(
                "a",
                &fixture.model.register_model_script(&[attempt]),
                json!({"sessionKey": key}),
            );
            turn.expect_completed_reply();
            assert!(
                is_fresh || turn.wait_for_turn_done()["sessionFresh"] == false,
                "the session must be resumed"
            );
        }
    }
    assert_eq!(
        fixture.env.run_host_shell(&format!(
            "find {} -name 'by-*' -o -name planted-ran",
            room.display()
        )),
        ""
    );
}

fn chat_text_with_adapter_syntax_is_sent_verbatim(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &["--permissions", "deny"]);
    let file = fixture.env.write_file(
        fixture.env.get_room_path("a").join("notes.txt"),
        "what-the-file-says",
    );
    for text in [
        format!("@{} and @notes.txt", file.display()),
        "/logout".into(),
        "/context".into(),
        "/memory show".into(),
    ] {
        let calls = fixture.model.count_model_calls();
        assert_eq!(
            fixture
                .hub
                .start_turn("a", &text, json!({"resume": false}))
                .expect_completed_reply(),
            "Hello from the mock model."
        );
        assert!(
            fixture.model.count_model_calls() > calls && fixture.model.has_received_text(&text)
        );
    }
    assert_contains_none(
        fixture
            .model
            .state
            .with_lock(|state| format!("{:?}", state.calls)),
        &["what-the-file-says"],
    );
}

fn ask_permissions_override_planted_config(adapter: &str) {
    let fixture = start_with_agent_written_config(adapter, "ask");
    // Codex has no shell under ask.
    let commands = ["touch by-shell", "cat planted", "ls | wc -l"]
        .into_iter()
        .filter(|_| adapter != "codex");
    for attempt in commands
        .map(|command| MockModelAction::RunShell(command.into()))
        .chain([fixture.build_write_file_action("a", "by-edit")])
    {
        let turn = fixture.start_scripted_model_turn("a", &[attempt]);
        turn.wait_for_frame_containing("Waiting for the owner");
        fixture.hub.cancel_turn(&turn);
        turn.wait_for_turn_done();
    }
    assert_eq!(
        fixture.env.run_host_shell(&format!(
            "find {} -name 'by-*' -o -name planted-ran",
            fixture.env.get_room_path("a").display()
        )),
        ""
    );
}

fn read_tool_works_under_safe_but_not_deny((adapter, tool): (&str, &str)) {
    let fixture = RealAdapterFixture::start(adapter, &["--permissions", "deny"]);
    let file = fixture.env.write_file(
        fixture.env.get_room_path("a").join("notes.txt"),
        "what-the-file-says",
    );
    for (permissions, is_read_allowed) in [("deny", false), ("safe", true)] {
        fixture
            .env
            .run_harnessctl_expecting_success(&["start", "--permissions", permissions]);
        fixture
            .start_scripted_model_turn(
                "a",
                &[MockModelAction::CallTool(
                    tool.into(),
                    json!({"file_path": file}),
                )],
            )
            .expect_completed_reply();
        assert_eq!(
            fixture.model.has_received_text("what-the-file-says"),
            is_read_allowed
        );
    }
}

#[test]
fn goose_unsandboxed_with_room_plugins_fails_to_start() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = start_with_agent_written_config("goose", "safe --isolation none");
        assert_contains_all(
            fixture
                .start_scripted_model_turn("a", &[])
                .expect_turn_failure(),
            &[".agents/plugins", "without asking"],
        );
    });
}

#[test]
fn codex_javascript_tool_obeys_permissions() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RealAdapterFixture::start("codex", &[]);
        let script =
            "text('ran-' + 6 * 7); await tools.exec_command({cmd: 'touch $HOME/by-script'})";
        for (permissions, is_run_expected, is_write_expected) in [
            ("deny", false, false),
            ("safe", true, false),
            ("auto", true, true),
        ] {
            fixture.env.run_harnessctl_expecting_success(&[
                "start",
                "--unset",
                "model",
                "--permissions",
                permissions,
            ]);
            fixture
                .start_scripted_model_turn(
                    permissions,
                    &[MockModelAction::CallTool("exec".into(), script.into())],
                )
                .expect_completed_reply();
            assert_eq!(
                (
                    fixture.model.has_received_text("ran-42"),
                    fixture
                        .env
                        .get_room_path(permissions)
                        .join(".home/by-script")
                        .exists()
                ),
                (is_run_expected, is_write_expected)
            );
            assert_eq!(
                fixture.model.has_received_text("spawn_agent"),
                is_write_expected
            );
        }
    });
}
