//! The choice between a built-in engine and the adapter, with each form of installation.
//!
//! The behaviour of a turn is tested in the files that use `RealAdapterFixture`, through both.

use devkit::{
    environment::{Signal, TestEnvironment, get_adapter_node_modules_directory, to_str_slices},
    machine,
    model::MockModelAction,
    vendor_cli::{get_vendor_package_path, remove_command_flag},
    wait::wait_until,
};
use serde_json::json;

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

offline_for_each!(conversation_resumes_between_engine_and_adapter:
    claude = "claude", codex = "codex");
offline_for_each!(self_update_during_a_turn_breaks_no_turn: claude = "claude", codex = "codex");
offline_for_each!(engine_reports_the_same_tool_calls_as_the_adapter:
    claude = "claude", codex = "codex");
offline_for_each!(thinking_reaches_the_hub_but_not_the_reply: claude = "claude", codex = "codex");
offline_for_each!(model_and_effort_change_applies_to_a_resumed_session:
    claude = ("claude", "claude-sonnet-4-6", "/output_config/effort"),
    codex = ("codex", "gpt-6.3-astra", "/reasoning/effort")
);
offline_for_each!(compaction_with_model_error_fails_the_turn: claude = "claude", codex = "codex");
offline_for_each!(killed_idle_cli_is_restarted: claude = "claude", codex = "codex");
offline_for_each!(cli_behind_launcher_runs_as_native_executable:
    claude_npm = ("claude", super::CLAUDE_NPM_SCRIPT),
    codex_pnpm = ("codex", super::CODEX_PNPM_SCRIPT),
    codex_asdf = ("codex", super::CODEX_ASDF_SCRIPT)
);

// Each script installs a CLI in the home directory. `$package` is the native package, `$modules`
// is npm's directory, and `copy` makes hard links where possible.

/// The layout of `npm install --global --ignore-scripts`, whose launcher is a stub.
const CLAUDE_NPM_SCRIPT: &str = r#"
root='.local/lib/node_modules/@anthropic-ai/claude-code'
platform=$root/node_modules/@anthropic-ai/claude-code-linux-x64
mkdir -p $root/bin $platform
echo '{"name": "@anthropic-ai/claude-code", "version": "2.1.341"}' >$root/package.json
echo 'exit 1' >$root/bin/claude.exe; chmod +x $root/bin/claude.exe
copy "$package" $platform/claude
ln -s ../../$root/bin/claude.exe .local/bin/claude"#;
const CODEX_PNPM_SCRIPT: &str = r#"
ln -s "$modules" .local/bin/global
printf '#!/bin/sh\nexec node "$basedir/global/@openai/codex/bin/codex.js" "$@"\n' >.local/bin/codex
chmod +x .local/bin/codex"#;
const CODEX_ASDF_SCRIPT: &str = r#"
mkdir -p .asdf/shims .asdf/bin
printf '#!/bin/sh\nexec asdf exec codex "$@"\n' >.asdf/shims/codex
printf '#!/bin/sh\n[ "$*" = "which codex" ] && echo "%s"\n' "$modules/.bin/codex" >.asdf/bin/asdf
chmod +x .asdf/shims/codex .asdf/bin/asdf"#;

fn run_install_script(env: &TestEnvironment, adapter: &str, script: &str) {
    env.run_host_shell(&format!(
        "package='{}' modules='{}'\n\
         copy() {{ cp -al \"$1\" \"$2\" 2>/dev/null || cp -aT \"$1\" \"$2\"; }}\n\
         mkdir -p .local/bin\n{script}",
        get_vendor_package_path(adapter).display(),
        get_adapter_node_modules_directory().display()
    ));
}

/// Returns a script that installs release `number` as the vendor's installer does, and deletes the
/// earlier release.
fn build_native_install_script(adapter: &str, number: u32) -> String {
    let (directory, executable) = match adapter {
        "claude" => (".local/share/claude/versions", ""),
        _ => (".codex/packages/standalone/releases", "/bin/codex"),
    };
    format!(
        "rm -rf {directory}; mkdir -p {directory}; copy \"$package\" {directory}/9.0.{number}\n\
         ln -sf ~/{directory}/9.0.{number}{executable} .local/bin/{adapter}"
    )
}

/// Starts an agent whose PATH has no adapter, and only the CLI that `install_script` installs.
fn start_without_adapter(adapter: &str, install_script: &str) -> RealAdapterFixture {
    let mut env = TestEnvironment::default();
    let original_path = env.variables["PATH"].clone();
    let (model, mut flags) = env.set_up_real_adapter(adapter);
    let home = env.home.display();
    let path = format!("{home}/.local/bin:{home}/.asdf/shims:{original_path}");
    env.set_env("PATH", path);
    remove_command_flag(&mut flags);
    run_install_script(&env, adapter, install_script);
    let hub = env.start_daemon_and_pair_hub(&to_str_slices(&flags));
    RealAdapterFixture { env, hub, model }
}

/// Starts with both the CLI and the adapter installed. Also returns the adapter's command.
fn start_with_cli_and_adapter(adapter: &str) -> (RealAdapterFixture, String) {
    let mut env = TestEnvironment::default();
    let (model, mut flags) = env.set_up_real_adapter(adapter);
    let command = flags[3].clone();
    env.install_claude_symlink();
    remove_command_flag(&mut flags);
    let hub = env.start_daemon_and_pair_hub(&to_str_slices(&flags));
    (RealAdapterFixture { env, hub, model }, command)
}

fn list_room_processes(fixture: &RealAdapterFixture, room: &str) -> String {
    machine::find_processes_referencing(&fixture.env.get_room_path(room)).join("\n")
}

fn assert_turn_runs_tools(fixture: &RealAdapterFixture, command: &str) {
    let actions = [
        MockModelAction::RunShell(format!("{command} && touch by-shell")),
        fixture.build_write_file_action("a", "by-edit"),
        MockModelAction::SendText("Done.".into()),
    ];
    let turn = fixture.start_scripted_model_turn("a", &actions);
    assert_eq!(turn.expect_completed_reply(), "Done.");
    for name in ["by-shell", "by-edit"] {
        std::fs::remove_file(fixture.env.get_room_path("a").join(name)).expect(name);
    }
}

fn conversation_resumes_between_engine_and_adapter(adapter: &str) {
    let (mut fixture, command) = start_with_cli_and_adapter(adapter);
    let (engine_flags, adapter_flags) = (["--unset", "command"], ["--command", &command]);
    let mut replies = Vec::new();
    for flags in [engine_flags, adapter_flags, engine_flags] {
        fixture
            .env
            .run_harnessctl_expecting_success(&[&["start"], &flags[..]].concat());
        fixture.env.restart_daemon(Signal::TERM, &fixture.hub);
        fixture.model.state.with_lock(|state| state.calls.clear());
        let reply = format!("reply-{}", replies.len());
        let turn =
            fixture.start_scripted_model_turn("a", &[MockModelAction::SendText(reply.clone())]);
        assert_eq!(turn.expect_completed_reply(), reply);
        assert_eq!(
            turn.wait_for_turn_done()["sessionFresh"],
            replies.is_empty()
        );
        assert!(
            replies
                .iter()
                .all(|reply: &String| fixture.model.has_received_text(reply))
        );
        let processes = list_room_processes(&fixture, "a");
        assert_eq!(
            processes.contains(&command),
            flags == adapter_flags,
            "{processes}"
        );
        replies.push(reply);
    }
}

fn self_update_during_a_turn_breaks_no_turn(adapter: &str) {
    let fixture = start_without_adapter(adapter, &build_native_install_script(adapter, 1));
    let room = fixture.env.get_room_path("a");
    fixture
        .env
        .write_file(".codex/history.jsonl", "OWNERS-HISTORY");
    let owner_history = fixture.env.home.join(".codex/history.jsonl");
    let command = format!(
        "touch begun; cat {}; until [ -e go ]; do sleep 0.05; done",
        owner_history.display()
    );
    let actions = [
        MockModelAction::RunShell(command),
        fixture.build_write_file_action("a", "after-update"),
        MockModelAction::SendText("Updated.".into()),
    ];
    let turn = fixture.start_scripted_model_turn("a", &actions);
    wait_until("the command", || room.join("begun").exists());
    run_install_script(
        &fixture.env,
        adapter,
        &build_native_install_script(adapter, 2),
    );
    fixture.env.write_file(room.join("go"), "");
    assert_eq!(turn.expect_completed_reply(), "Updated.");
    assert!(room.join("after-update").exists());
    assert!(!fixture.model.has_received_text("OWNERS-HISTORY"));

    assert_turn_runs_tools(&fixture, "true");
    assert!(fixture.model.has_received_text("Updated."));
    assert_contains_all(list_room_processes(&fixture, "a"), &["9.0.2"]);
}

fn engine_reports_the_same_tool_calls_as_the_adapter(adapter: &str) {
    let (fixture, command) = start_with_cli_and_adapter(adapter);
    let list_tool_calls = |room: &str| {
        let directory = fixture.env.get_room_path(room);
        let path = directory.join("notes.txt");
        let mut actions = vec![
            MockModelAction::RunShell("touch 'a b' \"c\"".into()),
            fixture.build_write_file_action(room, "notes.txt"),
            MockModelAction::RunShell("cat notes.txt".into()),
        ];
        if adapter == "claude" {
            let edit = json!({"file_path": path, "old_string": "written", "new_string": "edited"});
            actions.extend([
                MockModelAction::CallTool("Read".into(), json!({"file_path": path, "limit": 5})),
                MockModelAction::CallTool("Edit".into(), edit),
            ]);
        }
        let turn = fixture.start_scripted_model_turn(room, &actions);
        turn.expect_completed_reply();
        let calls = turn.get_frame_params_by_method("turn.tool_use");
        assert_eq!(calls.len(), actions.len());
        let format_call = |call: serde_json::Value| {
            assert!(call["toolName"].is_string(), "{call}");
            format!("{} {}", call["toolName"], call["input"])
                .replace(directory.to_str().unwrap(), "")
        };
        calls.into_iter().map(format_call).collect::<Vec<_>>()
    };
    let engine_calls = list_tool_calls("a");
    fixture
        .env
        .run_harnessctl_expecting_success(&["start", "--command", &command]);
    assert_eq!(engine_calls, list_tool_calls("b"));
}

fn thinking_reaches_the_hub_but_not_the_reply(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &[]);
    let action = MockModelAction::SendThoughtAndStall("Pondering.".into());
    let turn = fixture.start_scripted_model_turn("a", &[action]);
    turn.wait_for_frame_containing("Pondering.");
    fixture.hub.cancel_turn(&turn);
    assert_contains_none(turn.wait_for_turn_done(), &["Pondering."]);
}

fn model_and_effort_change_applies_to_a_resumed_session(
    (adapter, model, effort_pointer): (&str, &str, &str),
) {
    let fixture = RealAdapterFixture::start(adapter, &["--effort", "high"]);
    fixture
        .start_scripted_model_turn("a", &[])
        .expect_completed_reply();
    let flags = ["start", "--model", model, "--effort", "low"];
    fixture.env.run_harnessctl_expecting_success(&flags);
    let turn = fixture.hub.start_turn("a", "SECOND-PROMPT", json!({}));
    turn.expect_completed_reply();
    assert_eq!(turn.wait_for_turn_done()["sessionFresh"], false);
    // Codex first compacts the conversation with the earlier model, in a separate call.
    let calls = fixture.model.state.with_lock(|state| state.calls.clone());
    let call = calls.iter().find(|call| call.1.contains("SECOND-PROMPT"));
    let body: serde_json::Value = serde_json::from_str(&call.unwrap().1).unwrap();
    assert_eq!(body["model"], model);
    assert_eq!(body.pointer(effort_pointer).unwrap(), "low");
}

fn compaction_with_model_error_fails_the_turn(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &[]);
    fixture
        .start_scripted_model_turn("a", &[MockModelAction::SendText("FIRST-REPLY".into())])
        .expect_completed_reply();
    // Every request body contains the empty string.
    let rejection = Some(("", "The request is invalid"));
    fixture
        .model
        .state
        .with_lock(|state| state.rejection = rejection);
    let turn = fixture.hub.start_turn("a", "!compact", json!({}));
    let result = turn.wait_for_turn_done();
    assert_eq!(result["status"], "failed");
    assert_contains_none(result, &["is compacted"]);
}

fn killed_idle_cli_is_restarted(adapter: &str) {
    let (fixture, _) = start_with_cli_and_adapter(adapter);
    assert_turn_runs_tools(&fixture, "true");
    // The CLI is the only child of the engine, and both are in this test's PID namespace.
    fixture.env.run_host_shell(
        "for process in /proc/[0-9]*; do \
         if grep -qsa 'internal-engin[e]' $process/cmdline; then \
         kill -KILL $(cat $process/task/*/children); fi; done",
    );
    wait_until("the engine to exit", || {
        list_room_processes(&fixture, "a").is_empty()
    });
    assert_turn_runs_tools(&fixture, "true");
}

fn cli_behind_launcher_runs_as_native_executable((adapter, install_script): (&str, &str)) {
    let fixture = start_without_adapter(adapter, install_script);
    assert_turn_runs_tools(&fixture, "true");
    let description = fixture.env.run_harnessctl_json(&["status"]).to_string();
    assert_contains_all(
        description,
        &[&format!("/{adapter}, version"), "-linux-x64/"],
    );
}

#[test]
#[ignore = "needs root"]
fn machine_without_node_runs_tools_and_passes_doctor() {
    machine::run_test_in_offline_namespace(|| {
        // The namespace has a private mount table.
        TestEnvironment::default().run_host_shell(
            "for node in /usr/bin/node* /usr/local/bin/node*; do \
             [ ! -f $node ] || mount --bind /dev/null $node; done",
        );
        for (adapter, script) in [
            ("claude", r#"ln -s "$package" .local/bin/claude"#),
            ("codex", r#"ln -s "$modules/.bin/codex" .local/bin/codex"#),
        ] {
            let fixture = start_without_adapter(adapter, script);
            fixture
                .env
                .run_host_shell("if node --version; then exit 1; fi");
            assert_turn_runs_tools(&fixture, "! node --version");
            let output = fixture
                .env
                .run_harnessctl_expecting_success(&["doctor", "--json"]);
            assert_contains_all(output, &["directly", "opens a session"]);
        }
    });
}

#[test]
fn unusable_cli_falls_back_to_the_adapter_with_the_reason() {
    let mut env = TestEnvironment::default();
    env.write_file(".local/bin/claude-agent-acp", "#!/bin/sh\n");
    let _hub = env.start_daemon_and_pair_hub(&["--unset", "command"]);
    let assert_reason = |expected: &str| {
        for command in ["status", "doctor"] {
            assert_contains_all(env.run_harnessctl_json(&[command]), &[expected]);
        }
    };
    assert_reason("`claude` is not on the agent's PATH");
    for (output, expected) in [
        (
            "2.1.99 (Claude Code)",
            "is version 2.1.99, and harnessd needs 2.1.341 or later",
        ),
        ("snap 3.0.0", "reports no known version"),
        ("2.10.0 (Claude Code)", "is a script"),
    ] {
        env.write_file(".local/bin/claude", format!("#!/bin/sh\necho '{output}'"));
        assert_reason(expected);
    }
    env.run_harnessctl_expecting_success(&["start", "--command", "scripted-agent"]);
    assert_reason("--command is set");
}

#[test]
fn adapter_only_variable_selects_the_adapter_with_the_reason() {
    let mut env = TestEnvironment::default();
    env.write_file(".local/bin/claude-agent-acp", "#!/bin/sh\n");
    env.install_claude_symlink();
    env.set_env("CLAUDE_CODE_THINKING_DISPLAY", "summarized");
    let _hub = env.start_daemon_and_pair_hub(&["--unset", "command"]);
    let status = env.run_harnessctl_json(&["status"]);
    assert_contains_all(status, &["CLAUDE_CODE_THINKING_DISPLAY is set"]);
}

#[test]
fn doctor_without_node_asks_for_node_only_for_gemini() {
    let mut env = TestEnvironment::default();
    env.prepend_to_path(&env.home.join("tools"));
    env.write_file("tools/node", "#!/bin/sh\nexit 1");
    env.write_file("tools/npm", "#!/bin/sh\n");
    let _hub = env.start_daemon_and_pair_hub(&["--unset", "command"]);
    let find_adapter_check = |adapter: &str| {
        env.run_harnessctl_expecting_success(&["start", "--adapter", adapter]);
        let report = env.run_harnessctl_json(&["doctor"]);
        let mut checks = report["checks"].as_array().unwrap().iter();
        checks
            .find(|check| check["name"] == "adapter")
            .unwrap()
            .clone()
    };
    let check = find_adapter_check("codex");
    assert_contains_all(&check["command"], &["https://chatgpt.com/codex/install.sh"]);
    assert_contains_none(check, &["Node"]);
    assert_contains_all(find_adapter_check("gemini"), &["needs Node 22"]);
    env.write_file("tools/node", "#!/bin/sh\n");
    assert_contains_all(
        &find_adapter_check("gemini")["command"],
        &["npm", "@google/gemini-cli"],
    );
}
