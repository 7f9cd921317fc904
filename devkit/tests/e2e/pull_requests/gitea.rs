//! The whole path from a message to a merge, on a real Gitea.

use devkit::{
    environment::TestEnvironment,
    forge::FIX_COMMANDS,
    forge_api::{GiteaServer, build_forge_action},
    machine::run_test_in_offline_namespace,
    model::MockModelAction::{self, RunShell, SendText},
    script,
};
use serde_json::{Value, json};

use super::{format_commit_command, list_thread_posts, start_thread_turn, wait_for_thread_post};
use crate::{adapters::RealAdapterFixture, assert_contains_all, assert_contains_none};

fn select_gitea(env: &TestEnvironment, gitea: &GiteaServer, token_name: &str) -> String {
    env.store_secret("FORGE_TOKEN", &gitea.tokens[token_name]);
    let flags = "--push --forge gitea --forge-poll 1 --follow-up 1".split(' ');
    let arguments = ["start", "--repo", &gitea.repository_url]
        .into_iter()
        .chain(flags);
    env.run_harnessctl_expecting_success(&Vec::from_iter(arguments))
}

fn build_open_actions(name: &str) -> [MockModelAction; 2] {
    [
        RunShell(format!("{} && git push -q", format_commit_command(name))),
        build_forge_action(
            "claude",
            "open_pull_request",
            json!({"title": name, "body": "Why."}),
        ),
    ]
}

#[test]
fn claude_carries_a_change_from_a_message_to_a_second_pull_request() {
    run_test_in_offline_namespace(|| {
        let RealAdapterFixture { env, hub, model } = &RealAdapterFixture::start("claude", &[]);
        let gitea = GiteaServer::start(env);
        select_gitea(env, &gitea, "owner");
        let run_turn = |actions: &[MockModelAction]| {
            start_thread_turn(hub, &model.register_model_script(actions)).expect_completed_reply()
        };
        let set_status = |state: &str| {
            let commit = gitea.get_pull_request(1)["head"]["sha"].take();
            let status =
                json!({"state": state, "context": "ci/test", "description": "2 + 3 is -1"});
            gitea.call_api(
                "owner",
                &format!("POST /statuses/{}", commit.as_str().unwrap()),
                &status,
            );
        };
        run_turn(&build_open_actions("notes"));
        let pull = gitea.get_pull_request(1);
        assert_eq!(pull["draft"], true);
        assert!(model.has_received_text(pull["html_url"].as_str().unwrap()));

        let line_comment = json!({"path": "notes", "new_position": 1, "body": "Write a sentence."});
        let review = json!({"event": "COMMENT", "comments": [line_comment]});
        gitea.call_api("reviewer", "POST /pulls/1/reviews", &review);
        wait_for_thread_post(hub, "`reviewer` commented");
        let list_line_comments = |review_id: u64| {
            gitea.call_api(
                "owner",
                &format!("GET /pulls/1/reviews/{review_id}/comments"),
                &Value::Null,
            )
        };
        let reply = json!({"body": "Now a sentence.", "reply_to": list_line_comments(1)[0]["id"]});
        let fix = format!(
            "{} && echo Adds. >notes && git commit -qam fix && git push -q",
            FIX_COMMANDS[0]
        );
        // The prompt of the follow-up has the comments, where the mock model finds this script.
        let marker = model.register_model_script(&[
            RunShell(fix),
            build_forge_action("claude", "comment_on_pull_request", reply),
            SendText("Both are fixed.".into()),
        ]);
        gitea.call_api(
            "reviewer",
            "POST /issues/1/comments",
            &json!({"body": marker}),
        );
        gitea.call_api(
            "outsider",
            "POST /issues/1/comments",
            &json!({"body": "OUTSIDER-TEXT"}),
        );
        set_status("failure");
        wait_for_thread_post(hub, "fails `ci/test`");
        wait_for_thread_post(hub, "Both are fixed.");
        assert!(
            model.has_received_text("Write a sentence.") && model.has_received_text("2 + 3 is -1")
        );
        assert_contains_all(
            &list_line_comments(2)[0],
            &["Now a sentence.", "\"path\":\"notes\""],
        );
        devkit::wait::wait_until("the new head", || {
            gitea.get_pull_request(1)["head"] != pull["head"]
        });
        set_status("success");
        wait_for_thread_post(hub, "passed all checks");
        gitea.squash_merge(1, true);
        wait_for_thread_post(hub, "#1 was merged");
        assert_eq!(list_thread_posts(hub, "has a review").len(), 1);

        run_turn(&build_open_actions("next"));
        let commits = gitea.call_api("owner", "GET /pulls/2/commits", &Value::Null);
        assert_eq!(
            (&commits[0]["commit"]["message"], &commits[1]),
            (&json!("next\n"), &Value::Null)
        );
        run_turn(&[RunShell(
            "./test >../dump; cat /proc/*/environ /proc/*/cmdline >>../dump".into(),
        )]);
        let token = &gitea.tokens["owner"];
        assert!(
            env.find_files_containing("The test passes.")
                .iter()
                .any(|file| file.ends_with("/dump"))
        );
        let files = env.find_files_containing(token);
        assert!(
            files.len() == 1 && files[0].ends_with("variables.json"),
            "{files:?}"
        );
        assert!(!model.has_received_text(token) && !model.has_received_text("OUTSIDER-TEXT"));
    });
}

#[test]
fn token_without_admin_access_filters_comments_and_sees_the_conflict_of_a_draft() {
    run_test_in_offline_namespace(|| {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
        let gitea = GiteaServer::start(&env);
        assert_contains_all(
            select_gitea(&env, &gitea, "read-only"),
            &["HTTP 403", "write:issue"],
        );
        assert_contains_none(select_gitea(&env, &gitea, "reviewer"), &["FORGE_TOKEN"]);
        let run_turn = |steps: &[_]| {
            start_thread_turn(&hub, &script::encode_script_as_prompt(steps))
                .expect_completed_reply()
        };
        run_turn(&[
            script::build_shell_step(format!("{} && git push -q", format_commit_command("notes"))),
            script::build_forge_step("open_pull_request", json!({"title": "Notes", "body": ""})),
        ]);
        for user in ["owner", "outsider"] {
            gitea.call_api(
                user,
                "POST /issues/1/comments",
                &json!({"body": format!("by {user}")}),
            );
        }
        let read_report = || run_turn(&[script::build_forge_step("get_pull_request", json!({}))]);
        let report = read_report();
        assert_contains_all(&report, &["by owner", "Left out: 1 comment"]);
        assert_contains_none(&report, &["by outsider", "\"conflict\""]);
        env.run_host_shell("cd team/site; echo other >notes; git add .; git commit -qm other");
        env.run_host_shell("git -C team/site push -q origin main");
        wait_for_thread_post(&hub, "has a conflict");
        assert_contains_all(read_report(), &["\"conflict\""]);
    });
}

#[test]
fn token_owners_reviews_and_a_commit_pushed_after_the_merge_are_kept() {
    run_test_in_offline_namespace(|| {
        let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
        let gitea = GiteaServer::start(&env);
        select_gitea(&env, &gitea, "owner");
        let run_step = |step| {
            start_thread_turn(&hub, &script::encode_script_as_prompt(&[step]))
                .expect_completed_reply()
        };
        let open_pull_request = || {
            let arguments = json!({"title": "Notes", "body": ""});
            run_step(script::build_forge_step("open_pull_request", arguments))
        };
        let commit_command = format_commit_command("notes");
        run_step(script::build_shell_step(format!(
            "{commit_command} && git push -q"
        )));
        open_pull_request();
        let create_review = |event: &str, body: &str| {
            let comment = json!({"path": "notes", "new_position": 1, "body": "Why?"});
            let review = json!({"event": event, "body": body, "comments": [comment]});
            gitea.call_api("owner", "POST /pulls/1/reviews", &review);
        };
        create_review("COMMENT", "");
        wait_for_thread_post(&hub, "`owner` commented");

        create_review("PENDING", "Unfinished");
        let get_json = |path: &str| gitea.call_api("owner", &format!("GET {path}"), &Value::Null);
        let comments = get_json("/pulls/1/reviews/1/comments");
        let reply = json!({"body": "The reason.", "reply_to": comments[0]["id"]});
        run_step(script::build_forge_step("comment_on_pull_request", reply));
        assert_eq!(get_json("/pulls/1/reviews/2")["state"], "PENDING");
        assert_contains_all(get_json("/issues/1/comments"), &["The reason."]);

        env.run_harnessctl_expecting_success(&["start", "--forge-poll", "3600"]);
        gitea.squash_merge(1, false);
        env.run_host_shell(&format!(
            "cd team/site; git fetch -q; git checkout -q {}; {}; git push -q origin HEAD",
            super::BRANCH,
            format_commit_command("late")
        ));
        let subjects = run_step(script::build_shell_step(
            "git log --format=%s origin/main..HEAD",
        ));
        assert_eq!(subjects, "late\n");
        assert_contains_all(open_pull_request(), &["no pushed change"]);
    });
}
