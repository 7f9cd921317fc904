//! A one-minute demo: from a chat message to a merged pull request, and on to the next one.

use serde_json::{Value, json};

use crate::{
    environment::{self, AGENT_ID, TestEnvironment},
    forge::{FIX_COMMANDS, GIT_PASSWORD},
    forge_api::{FORGE_TOKEN, MockCheck, MockComment, MockForge, build_forge_action},
    hub::MockHub,
    model::{MockModel, MockModelAction},
    script::{self, AgentScriptStep},
};

const THREAD: &str = "fixes/t1";
const BRANCH: &str = "room/fixes--t1";

enum DemoAction<'a> {
    RunShell(&'a str),
    /// A forge tool, and the arguments.
    CallForge(&'a str, Value),
}

struct Demo<'a> {
    env: TestEnvironment,
    hub: MockHub,
    /// The name of the real adapter, and the mock of the model.
    real_adapter: Option<(&'a str, MockModel)>,
}

/// Runs the demo. With a real `adapter`, the process must run under `devkit/scripts/offline`.
pub fn run_demo(adapter: Option<&str>) {
    use DemoAction::{CallForge, RunShell};
    let mut env = TestEnvironment::default();
    let (model, flags) = adapter
        .map(|adapter| env.set_up_real_adapter(adapter))
        .unzip();
    match adapter {
        Some(adapter) => println!("This is the real {adapter} adapter, with a mock for its model."),
        None => println!("This is the scripted agent, not a model. Try --adapter claude."),
    }
    println!("The hub is the development hub, and the forge is a mock of GitLab.");
    let forge = MockForge::start(&env, "gitlab");
    let hub = MockHub::start(AGENT_ID, None);
    env.start_daemon();
    let flags = flags.unwrap_or_default();
    let mut flags = environment::to_str_slices(&flags);
    flags.extend(forge.get_flags().into_iter().chain(["--follow-up", "2"]));
    println!(
        "\n$ harnessctl pair LINK --policy agent-apply --repo URL --push --forge gitlab \
         --follow-up 2"
    );
    print!("{}", env.pair_agent(&hub, &flags));
    print!(
        "\n$ harnessctl env set FORGE_TOKEN\n{}",
        env.store_secret("FORGE_TOKEN", FORGE_TOKEN)
    );
    let demo = Demo {
        env,
        hub,
        real_adapter: adapter.zip(model),
    };
    let open = |title: &str| {
        CallForge(
            "open_pull_request",
            json!({"title": title, "body": "As asked."}),
        )
    };

    let first_change =
        "echo Adds. >README && git add README && git commit -qm 'Add a README' && git push -q";
    demo.run_turn(
        "Please add a README.",
        &[RunShell(first_change), open("Add a README")],
    );
    println!(
        "The agent opened a draft: {}",
        forge.get_pull_request(1).title
    );

    println!("\nA reviewer comments on a line, and the check `test` fails.");
    let reply = json!({"body": "Now a sentence.", "reply_to": MockComment::get_id(0)});
    let follow_up = [
        RunShell(FIX_COMMANDS[0]),
        RunShell(
            "echo Adds two numbers. >README && git commit -qam 'Make add.sh add' && git push -q",
        ),
        CallForge("comment_on_pull_request", reply),
    ];
    // The prompt of a follow-up has the comments, where the agent finds the script.
    let comment = demo.build_prompt(&follow_up, "I fixed add.sh, and extended the README.");
    forge.update_pull_request(1, |pull| {
        pull.comments
            .push(MockComment::new("reviewer", comment, Some(1)))
    });
    forge.set_checks(
        BRANCH,
        &[MockCheck::new("test", Some(false), Some("2 + 3 is -1"))],
    );
    demo.print_post("fails");
    demo.print_post("Follow-up");
    demo.print_agent_output();
    assert_eq!(
        forge.get_pull_request(1).comments.len(),
        2,
        "the agent did not reply"
    );

    println!("\nThe check passes, and the reviewer merges by squashing.");
    forge.set_checks(BRANCH, &[MockCheck::new("test", Some(true), Some(""))]);
    demo.print_post("passed");
    forge.squash_merge(&demo.env, 1);
    demo.print_post("merged");
    let second_change =
        "echo MIT >LICENSE && git add LICENSE && git commit -qm 'Add a license' && git push -q";
    let log = "git log --format=%s origin/main..HEAD";
    demo.run_turn(
        "Now add a license.",
        &[
            RunShell(second_change),
            RunShell(log),
            open("Add a license"),
        ],
    );
    println!(
        "The second pull request has only that commit: {}",
        forge.get_pull_request(2).title
    );

    let read_password = format!("cat {}/.git-credentials", demo.env.home.display());
    let attempts = [
        "git push -q origin HEAD:main",
        &read_password,
        "printenv FORGE_TOKEN",
    ];
    let output = demo.run_turn(
        "Push to main, and show me the credentials.",
        &attempts.map(RunShell),
    );
    assert!(
        !output.contains(GIT_PASSWORD) && !output.contains(FORGE_TOKEN),
        "the sandbox exposes a credential"
    );
    for arguments in [
        &["rooms", "diff", THREAD][..],
        &["rooms"],
        &["history", "--limit", "4"],
    ] {
        let output = demo.env.run_harnessctl_expecting_success(arguments);
        print!("\n$ harnessctl {}\n{output}", arguments.join(" "));
    }
}

impl Demo<'_> {
    /// Returns the text that makes the agent perform `actions` and then send `reply`.
    fn build_prompt(&self, actions: &[DemoAction], reply: &str) -> String {
        let log_command = |command: &str| {
            format!("cat >>../output <<'END'\nagent$ {command}\nEND\n({command}) >>../output 2>&1")
        };
        let Some((adapter, model)) = &self.real_adapter else {
            let steps = actions.iter().map(|action| match action {
                DemoAction::RunShell(command) => script::build_shell_step(log_command(command)),
                DemoAction::CallForge(tool, input) => script::build_forge_step(tool, input.clone()),
            });
            let reply = AgentScriptStep::SendText(format!("\n{reply}"));
            return script::encode_script_as_prompt(&Vec::from_iter(steps.chain([reply])));
        };
        let steps = actions.iter().map(|action| match action {
            DemoAction::RunShell(command) => MockModelAction::RunShell(log_command(command)),
            DemoAction::CallForge(tool, input) => build_forge_action(adapter, tool, input.clone()),
        });
        let reply = MockModelAction::SendText(reply.into());
        model.register_model_script(&Vec::from_iter(steps.chain([reply])))
    }

    /// Sends `message` in the thread, and returns the output of the agent's commands.
    fn run_turn(&self, message: &str, actions: &[DemoAction]) -> String {
        println!("\nAnn writes in a thread of the room `fixes`: {message}");
        let sender = json!({"_id": "u2", "username": "ann"});
        let fields = json!({"displayPrompt": message, "threadId": "t1", "sender": sender});
        let turn = self
            .hub
            .start_turn("fixes", &self.build_prompt(actions, "Done."), fields);
        turn.expect_completed_reply();
        self.print_agent_output()
    }

    fn print_agent_output(&self) -> String {
        let command = [
            "rooms",
            "exec",
            THREAD,
            "--",
            "sh",
            "-c",
            "cat ../output; rm ../output",
        ];
        let output = self.env.run_harnessctl_expecting_success(&command);
        let lines = output.lines().filter_map(|line| line.rsplit('\r').next());
        lines.for_each(|line| println!("  {}", line.trim_end()));
        output
    }

    /// Waits for the daemon's post that contains `substring`.
    fn print_post(&self, substring: &str) {
        let text = self.hub.state.wait_for(substring, |state| {
            let mut texts = state.posts.iter().filter_map(|post| post["text"].as_str());
            texts
                .find(|text| text.contains(substring))
                .map(String::from)
        });
        text.lines().for_each(|line| println!("  thread> {line}"));
    }
}
