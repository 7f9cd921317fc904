//! The rules that replace approvals, the posts that request one, rejection reasons and timeouts.

use devkit::{
    environment::{Signal, TestEnvironment},
    forge::MockGitServer,
    hub::{AGENT_ROOM, MockHub, MockHubTurnHandle, unix_ms_from_now},
    machine,
    model::MockModelAction::{self, CallTool, RunShell, SendText, WriteFile},
    script::{AgentScriptStep, encode_script_as_prompt},
    wait::wait_until,
};
use serde_json::{Value, json};

use crate::{
    adapters::RealAdapterFixture,
    assert_contains_all, assert_contains_none,
    chat_commands::{build_sender_fields, wait_for_owner_chat_post},
    offline_for_each,
};

offline_for_each!(rules_allow_only_simple_commands_and_ordinary_edits:
    claude = "claude",
    old_claude = "claude-0.76",
    gemini = "gemini",
    goose = "goose",
    opencode = "opencode"
);
offline_for_each!(allowed_command_in_hidden_directory_waits:
    gemini = ("gemini", "run_shell_command", "dir_path"),
    opencode = ("opencode", "bash", "workdir")
);
offline_for_each!(rejection_reason_reaches_the_model_in_the_same_turn:
    claude = "claude",
    codex = "codex",
    gemini = "gemini",
    goose = "goose",
    opencode = "opencode"
);
offline_for_each!(approval_timeout_is_not_reported_as_a_refusal:
    claude = "claude",
    codex = "codex"
);

const ASK_FLAGS: [&str; 4] = ["--permissions", "ask", "--owner", "id-keeper"];

fn send_owner_command(hub: &MockHub, text: &str) -> String {
    hub.start_turn(AGENT_ROOM, text, build_sender_fields("keeper"))
        .expect_completed_reply()
}

/// Sends `command`, with `ID` replaced, for each proposal of `turn`. Returns the details.
fn decide_until_done(
    (env, hub): (&TestEnvironment, &MockHub),
    turn: &MockHubTurnHandle,
    command: &str,
) -> Vec<String> {
    let mut details = Vec::new();
    loop {
        // The adapter's progress shows in the frames, so `harnessctl` runs only once per proposal.
        let count_proposals = || {
            let activities = json!(turn.get_frame_params_by_method("turn.activity"));
            activities
                .to_string()
                .matches("Waiting for the owner")
                .count()
        };
        let is_done = || !turn.get_frame_params_by_method("turn.done").is_empty();
        wait_until("a proposal or the turn's end", || {
            is_done() || count_proposals() > details.len()
        });
        if is_done() {
            return details;
        }
        let proposal = env.run_harnessctl_json(&["proposals"])["proposals"][0].take();
        let id = proposal["id"].as_str().unwrap();
        let proposal = env.run_harnessctl_json(&["proposals", "show", id]);
        details.push(proposal["detail"].as_str().unwrap().to_owned());
        send_owner_command(hub, &command.replace("ID", id));
    }
}

/// Returns the flags of the example under the manual's heading "Fewer approvals".
fn read_recommended_flags() -> Vec<String> {
    let manual = include_str!("../../../../docs/chat.md");
    let (_, section) = manual.split_once("### Fewer approvals").unwrap();
    let (_, example) = section.split_once("harnessctl start ").unwrap();
    let (example, _) = example.split_once("\n\n").unwrap();
    let options = example.split("--").filter(|option| !option.is_empty());
    options
        .map(|option| {
            let option = option.trim_end_matches([' ', '\\', '\n']).replace('"', "");
            format!("--{}", option.replacen(' ', "=", 1))
        })
        .collect()
}

fn build_thirty_call_fix(checkout: &str) -> Vec<MockModelAction> {
    let shell = |command: &str| RunShell(command.into());
    let read = |name| {
        CallTool(
            "Read".into(),
            json!({"file_path": format!("{checkout}/{name}")}),
        )
    };
    let edit = |name, old, new| {
        let path = format!("{checkout}/{name}");
        let input = json!({"file_path": path, "old_string": old, "new_string": new});
        CallTool("Edit".into(), input)
    };
    let write = |name, text: &str| WriteFile(format!("{checkout}/{name}"), text.into());
    vec![
        shell("git status"),
        shell("ls -la"),
        shell("git log --oneline -5"),
        CallTool("Glob".into(), json!({"pattern": "**/*.sh"})),
        read("add.sh"),
        shell("cat test"),
        shell("./test 2>&1 | tail -20"),
        CallTool("Grep".into(), json!({"pattern": "add"})),
        shell(r#"grep -rn "add\.sh" . --include='*' --exclude-dir=.git"#),
        shell("git show --stat HEAD"),
        edit("add.sh", "$1 - $2", "$1 * $2"),
        shell("./test 2>&1 | tail -20"),
        edit("add.sh", "$1 * $2", "$1 + $2"),
        shell("./test"),
        write("tests/negative.sh", "[ \"$(sh add.sh -2 3)\" = 1 ]\n"),
        shell("ls tests"),
        shell("wc -l add.sh tests/negative.sh"),
        write("CHANGELOG.md", "- Fix the sum.\n"),
        shell("head -5 CHANGELOG.md"),
        edit("CHANGELOG.md", "the sum", "add.sh"),
        shell("./test 2>&1 | tail -20"),
        shell("git diff"),
        shell("git add add.sh tests CHANGELOG.md"),
        shell("git diff --cached --stat"),
        shell("git commit -m 'Make add.sh add\n\nThe operator was wrong.'"),
        shell("git log --oneline HEAD~1..HEAD"),
        shell("git pull --rebase && ./test"),
        shell("git status --short"),
        shell("git push"),
        shell("git status"),
    ]
}

#[test]
fn claude_fix_with_recommended_rules_needs_three_approvals() {
    machine::run_test_in_offline_namespace(|| {
        let mut forge = None;
        let fixture = RealAdapterFixture::start_with_setup("claude", &[], |env, _| {
            forge = Some(MockGitServer::start(env));
        });
        let (env, forge) = (&fixture.env, forge.unwrap());
        let recommended_flags = read_recommended_flags();
        let mut flags = vec!["start", "--policy", "agent-propose", "--owner", "id-keeper"];
        flags.extend(["--repo", &forge.url, "--push"]);
        flags.extend(recommended_flags.iter().map(String::as_str));
        env.run_harnessctl_expecting_success(&flags);
        let checkout = env.get_room_path("a").join("site");
        let mut actions = build_thirty_call_fix(checkout.to_str().unwrap());
        actions.push(SendText("Fixed.".into()));

        let turn = fixture.start_scripted_model_turn("a", &actions);
        let details = decide_until_done((env, &fixture.hub), &turn, "!approve ID always");
        assert_eq!(turn.expect_completed_reply(), "Fixed.");
        assert_eq!(turn.get_frame_params_by_method("turn.tool_use").len(), 30);
        let expected = [
            "./test 2>&1 | tail -20",
            "git pull --rebase && ./test",
            "git push",
        ];
        assert_eq!(details, expected);
        let pushed_file = env.run_host_shell("git -C forge/site.git show room/a:add.sh");
        assert_contains_all(pushed_file, &["$1 + $2"]);
        assert!(fixture.model.has_received_text("run with no approval"));
    });
}

fn rules_allow_only_simple_commands_and_ordinary_edits(adapter: &str) {
    let rules = ["--allow-command", "touch", "--allow-edits"];
    let fixture = RealAdapterFixture::start(adapter, &[&ASK_FLAGS[..], &rules].concat());
    let actions = [
        RunShell("touch 'by rule'".into()),
        fixture.build_write_file_action("a", "by-edit"),
        RunShell("touch first; touch second".into()),
        fixture.build_write_file_action("a", ".mcp.json"),
    ];
    let turn = fixture.start_scripted_model_turn("a", &actions);
    let details = decide_until_done((&fixture.env, &fixture.hub), &turn, "!approve ID");
    assert_eq!(details.len(), 2, "{details:?}");
    assert_contains_all(&details[0], &["touch second"]);
    assert_contains_all(&details[1], &[".mcp.json"]);
    for name in ["by rule", "by-edit", "second"] {
        assert!(fixture.env.get_room_path("a").join(name).exists(), "{name}");
    }
    assert_contains_all(
        fixture
            .env
            .run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["by --allow-command", "by --allow-edits"],
    );
}

fn allowed_command_in_hidden_directory_waits((adapter, tool, field): (&str, &str, &str)) {
    let rules = ["--allow-command", "mkdir"];
    let fixture = RealAdapterFixture::start(adapter, &[&ASK_FLAGS[..], &rules].concat());
    let run_in = |directory, command| {
        let input = json!({"command": command, "description": "Prepare", field: directory});
        CallTool(tool.into(), input)
    };
    let actions = [
        RunShell("mkdir src .hidden".into()),
        run_in("src", "mkdir first"),
        run_in(".hidden", "mkdir second"),
    ];
    let _turn = fixture.start_scripted_model_turn("a", &actions);
    let (post, _) = wait_for_owner_chat_post(&fixture.hub, 0);
    assert_contains_all(post, &["mkdir second", ".hidden", "Reason: Prepare"]);
    assert!(fixture.env.get_room_path("a").join("src/first").exists());
}

#[test]
fn codex_under_ask_edits_by_rule_and_is_told_of_no_shell() {
    machine::run_test_in_offline_namespace(|| {
        let mut forge = None;
        let fixture = RealAdapterFixture::start_with_setup("codex", &[], |env, _| {
            forge = Some(MockGitServer::start(env));
        });
        let forge = forge.unwrap();
        let flags = ["start", "--allow-edits", "--push", "--repo", &forge.url];
        let output = fixture
            .env
            .run_harnessctl(&[&flags[..], &ASK_FLAGS].concat());
        assert_contains_all(output.stdout + &output.stderr, &["Codex has no shell"]);
        let actions =
            ["site/new", "outside"].map(|name| fixture.build_write_file_action("a", name));
        let _turn = fixture.start_scripted_model_turn("a", &actions);
        assert_contains_all(wait_for_owner_chat_post(&fixture.hub, 0).0, &["a/outside"]);
        assert!(fixture.env.get_room_path("a").join("site/new").exists());
        assert!(fixture.model.has_received_text("You have no shell"));
        assert!(!fixture.model.has_received_text("`git push` works"));
    });
}

fn rejection_reason_reaches_the_model_in_the_same_turn(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &ASK_FLAGS);
    let turn = fixture.start_scripted_model_turn("a", &[fixture.build_write_file_action("a", "x")]);
    let (_, id) = wait_for_owner_chat_post(&fixture.hub, 0);
    // The reason selects the script with which the mock model continues.
    let reason = fixture
        .model
        .register_model_script(&[SendText("Understood.".into())]);
    send_owner_command(&fixture.hub, &format!("!Reject {id}: Use make, {reason}"));
    assert_contains_all(turn.expect_completed_reply(), &["Understood."]);
    assert!(
        fixture
            .model
            .has_received_text("The owner's reason: Use make")
    );
    assert!(!fixture.env.get_room_path("a").join("x").exists());
}

fn approval_timeout_is_not_reported_as_a_refusal(adapter: &str) {
    let fixture = RealAdapterFixture::start(adapter, &ASK_FLAGS);
    let run_text_turn = || fixture.start_scripted_model_turn("a", &[SendText("Hello.".into())]);
    run_text_turn().expect_completed_reply();
    let prompt = fixture
        .model
        .register_model_script(&[fixture.build_write_file_action("a", "x")]);
    let turn = fixture
        .hub
        .start_turn("a", &prompt, json!({"deadlineMs": unix_ms_from_now(5000)}));
    let next_turn = run_text_turn();
    assert_contains_all(turn.expect_turn_failure(), &["approval timed out"]);
    assert_eq!(next_turn.expect_completed_reply(), "Hello.");
    assert_eq!(fixture.env.run_harnessctl_json(&["status"])["proposals"], 0);
    assert!(fixture.model.has_received_text("Nobody made a decision"));
    for refusal in [
        "User refused",
        "want to proceed",
        "by user",
        "user interrupted the",
    ] {
        assert!(!fixture.model.has_received_text(refusal), "{refusal}");
    }
}

fn start_shell_call_turn(hub: &MockHub, session_key: &str, input: Value) -> MockHubTurnHandle {
    let call = json!({"kind": "execute", "title": input["command"], "rawInput": input});
    let prompt = encode_script_as_prompt(&[AgentScriptStep::RequestPermissionBatch(call, 1)]);
    let fields = json!({"sessionKey": session_key, "displayPrompt": "Please clean\nthe build"});
    hub.start_turn("a", &prompt, fields)
}

#[test]
fn approval_post_has_request_reason_and_command_once() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&ASK_FLAGS);
    let input = json!({"command": "rm -r out", "description": "Remove stale files"});
    let _turn = start_shell_call_turn(&hub, "first", input);
    let (post, id) = wait_for_owner_chat_post(&hub, 0);
    let always_command = format!("!approve {id} always");
    assert_contains_all(
        &post,
        &[
            "Request: Please clean the build",
            "Reason: Remove stale files",
            &always_command,
        ],
    );
    assert_eq!(post.matches("rm -r out").count(), 1, "{post}");
}

#[test]
fn approve_always_covers_one_exact_command_in_one_conversation() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&ASK_FLAGS);
    let count_proposals = |env: &TestEnvironment, session_key, input: &Value| {
        let turn = start_shell_call_turn(&hub, session_key, input.clone());
        decide_until_done((env, &hub), &turn, "!approve ID always").len()
    };
    let input = json!({"command": "make | tail"});
    assert_eq!(count_proposals(&env, "first", &input), 1);
    env.restart_daemon(Signal::TERM, &hub);
    assert_eq!(count_proposals(&env, "first", &input), 0);
    assert_eq!(count_proposals(&env, "second", &input), 1);
    for other_input in [
        json!({"command": "make | tail -1"}),
        json!({"command": "make | tail", "cwd": "src"}),
        json!({"command": "make | tail", "env": {"CC": "x"}}),
    ] {
        assert_eq!(
            count_proposals(&env, "first", &other_input),
            1,
            "{other_input}"
        );
    }
    hub.start_turn("a", "!new", json!({"sessionKey": "first"}))
        .expect_completed_reply();
    assert_eq!(count_proposals(&env, "first", &input), 1);
}

#[test]
fn cli_decision_takes_always_and_reason() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&ASK_FLAGS);
    let start_turn = |command| start_shell_call_turn(&hub, "first", json!({"command": command}));
    let decide = |post_index, verb, flag| {
        let (_, id) = wait_for_owner_chat_post(&hub, post_index);
        env.run_harnessctl_expecting_success(&[verb, &id, flag])
    };
    let turn = start_turn("make");
    assert_contains_none(decide(0, "approve", "--always"), &["once"]);
    turn.expect_completed_reply();
    assert_contains_all(start_turn("make").expect_completed_reply(), &["allow"]);

    let turn = start_turn("rm -r out");
    decide(1, "reject", "--reason=Use make clean");
    turn.wait_for_turn_done();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["the owner's reason: Use make clean"],
    );

    let edit_step = AgentScriptStep::RequestEditPermission("notes.txt".into());
    let _turn = hub.start_scripted_turn("a", &[edit_step]);
    assert_contains_all(
        decide(2, "approve", "--always"),
        &["only to a shell command"],
    );
}

#[test]
fn rules_under_safe_allow_nothing() {
    let flags = [
        "--permissions",
        "safe",
        "--allow-command",
        "ls",
        "--allow-edits",
    ];
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&flags);
    let shell_turn = start_shell_call_turn(&hub, "first", json!({"command": "ls"}));
    let edit_step = AgentScriptStep::RequestEditPermission("notes.txt".into());
    for turn in [shell_turn, hub.start_scripted_turn("a", &[edit_step])] {
        assert_contains_none(turn.expect_completed_reply(), &["allow"]);
    }
    assert_contains_all(
        env.run_harnessctl(&["start", "--allow-command", "make && make install"])
            .assert_exit_code(2),
        &["allow-command", "operator"],
    );
}
