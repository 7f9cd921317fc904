//! Uploads of a reply's files and images, and the chat commands `!files` and `!diff`.

use std::io::Read;

use devkit::{
    environment::{Signal, TestEnvironment},
    forge::MockGitServer,
    hub::MockHub,
    model::MockModelAction,
    script::{AgentScriptStep, build_shell_step, build_text_step},
    wait::wait_until,
};
use serde_json::json;

use super::{build_thread_fields, count_posts, inject_post_fault, start_thread_turn};
use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
};

offline_for_each!(chromium_screenshot_arrives_in_thread: claude = "claude");

fn run_shell_in_thread(hub: &MockHub, script: &str) -> String {
    start_thread_turn(hub, "a", &[build_shell_step(script)]).expect_completed_reply()
}

fn wait_for_empty_spool_directory(env: &TestEnvironment) {
    wait_until("the spooled files to be deleted", || {
        env.run_host_shell("find .. -path '*/harnessd/outbox/*'")
            .is_empty()
    });
}

fn chromium_screenshot_arrives_in_thread(adapter: &str) {
    let fixture = RealAdapterFixture::start_with_setup(adapter, &[], |_, _| {});
    let script = "echo '<body bgcolor=#12ab34>' >index.html
        python3 -m http.server --bind 127.0.0.1 8123 >/dev/null 2>&1 &
        until curl -so /dev/null http://localhost:8123; do sleep 0.1; done
        chromium --headless --no-sandbox --screenshot=page.png http://localhost:8123";
    let prompt = fixture.model.register_model_script(&[
        MockModelAction::RunShell(script.into()),
        MockModelAction::SendText("![The page](page.png)".into()),
    ]);
    let turn = fixture
        .hub
        .start_turn("a", &prompt, build_thread_fields("a"));
    assert_eq!(turn.expect_completed_reply(), "The page (`page.png`)");
    assert!(
        fixture
            .model
            .has_received_text("Each linked file is uploaded")
    );

    let (post, png) = fixture.hub.wait_for_room_post("a", 0);
    assert_eq!(
        [&post["photo"], &post["reply_to_message_id"]],
        ["page.png", "t1"]
    );
    // The image data starts with a filter byte. No filter changes the first pixel.
    let data_offset = png.windows(4).position(|name| name == b"IDAT").unwrap() + 4;
    let mut first_bytes = [0; 4];
    flate2::read::ZlibDecoder::new(&png[data_offset..])
        .read_exact(&mut first_bytes)
        .unwrap();
    assert_eq!(first_bytes[1..], [0x12, 0xab, 0x34]);
}

#[test]
fn linked_files_and_images_are_uploaded_without_host_path() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let directory = env.get_room_path("a").display().to_string();
    let image = json!({"type": "image", "mimeType": "image/png", "data": "UE5H"});
    let turn = start_thread_turn(
        &hub,
        "a",
        &[
            build_shell_step("mkdir out; printf CSV >'out/café 1.csv'; printf CODE >main.rs"),
            build_text_step(format!("See [the report]({directory}/out/")),
            AgentScriptStep::Sleep(300),
            build_text_step("café%201.csv), [again](<out/café 1.csv>) and [main.rs:3](main.rs:3)."),
            AgentScriptStep::SendUpdate(
                json!({"sessionUpdate": "agent_message_chunk", "content": image}),
            ),
        ],
    );
    assert_eq!(
        turn.expect_completed_reply(),
        "See the report (`café_1.csv`), again (`café_1.csv`) and `main.rs:3`.\n\n\
         Attached: `image-1.png`."
    );
    let chunks = json!(turn.get_frame_params_by_method("turn.chunk"));
    assert_contains_all(&chunks, &["See "]);
    assert_contains_none(&chunks, &[&directory]);
    let expected_uploads = [
        ("photo", "image-1.png", "PNG"),
        ("document", "café_1.csv", "CSV"),
        ("document", "main.rs", "CODE"),
    ];
    for (index, (field, name, contents)) in expected_uploads.into_iter().enumerate() {
        let (post, file) = hub.wait_for_room_post("a", index);
        assert_eq!(
            post,
            json!({"roomId": "a", "reply_to_message_id": "t1", field: name})
        );
        assert_eq!(file, contents);
    }
    wait_for_empty_spool_directory(&env);
    assert_eq!(count_posts(&hub), 3);
}

#[test]
fn content_block_with_data_or_uri_is_uploaded() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    run_shell_in_thread(&hub, "printf FILE >a.png");
    let uri = format!("file://{}/a.png", env.get_room_path("a").display());
    let blocks = [
        json!({"type": "image", "mimeType": "image/png", "data": "RklMRQ=="}),
        json!({"type": "image", "mimeType": "image/png", "data": "RklMRQ"}),
        json!({"type": "image", "mimeType": "image/png", "data": "", "uri": uri}),
        json!({"type": "resource", "resource": {"uri": uri, "text": "FILE"}}),
    ];
    for (index, block) in blocks.into_iter().enumerate() {
        let update = json!({"sessionUpdate": "agent_message_chunk", "content": block});
        start_thread_turn(&hub, "a", &[AgentScriptStep::SendUpdate(update)])
            .expect_completed_reply();
        assert_eq!(hub.wait_for_room_post("a", index).1, "FILE");
    }
}

#[test]
fn ineligible_file_is_named_and_not_uploaded() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    env.store_secret("SERVICE_TOKEN", "made-up-service-token");
    hub.run_shell_in_room("b", "echo OTHER >other.txt");
    let host_file = env
        .write_file("host/host.txt", "HOST")
        .display()
        .to_string();
    let reply = run_shell_in_thread(
        &hub,
        &format!(
        "ln -s {host_file} symlink.txt; ln -s $(dirname {host_file}) parent; mkfifo fifo; mkdir dir
         truncate -s 50000001 large.bin; truncate -s 50000000 limit.bin
         (head -c 300000 /dev/urandom; echo $SERVICE_TOKEN) >secret.bin
         for path in {host_file} ../b/other.txt symlink.txt parent/host.txt fifo dir large.bin \
             secret.bin missing.txt limit.bin; do echo \"- [file]($path)\"; done"
    ),
    );
    assert_contains_all(
        &reply,
        &[
            "`host.txt` was not sent: outside",
            "`other.txt` was not sent: outside",
            "`symlink.txt` was not sent: not a regular file",
            "`host.txt` was not sent: not a regular file",
            "`fifo` was not sent: not a regular file",
            "`dir` was not sent: not a regular file",
            "`large.bin` was not sent: larger than 50 MB",
            "`secret.bin` was not sent: contains a secret",
            "`missing.txt` was not sent: not found",
        ],
    );
    assert_contains_none(&reply, &["/"]);
    assert_eq!(hub.wait_for_room_post("a", 0).1.len(), 50_000_000);

    let reply = run_shell_in_thread(
        &hub,
        "for n in $(seq 11); do touch f$n; echo \"[f](f$n)\"; done",
    );
    assert_contains_all(reply, &["`f11` was not sent: over the limit of 10 files"]);
    env.run_harnessctl_expecting_success(&["start", "--permissions", "deny"]);
    let reply =
        start_thread_turn(&hub, "a", &[build_text_step("[f](f1)")]).expect_completed_reply();
    assert_contains_all(reply, &["`f1` was not sent: the permissions are `deny`"]);
    wait_for_empty_spool_directory(&env);
    assert_eq!(count_posts(&hub), 11);
}

#[test]
fn upload_after_restart_has_contents_from_end_of_turn() {
    let (mut env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    inject_post_fault(&hub, "bot/sendDocument", "a", 503);
    run_shell_in_thread(
        &hub,
        "printf FIRST >a.png; cp a.png b.txt; echo '[b](b.txt) [a](a.png)'",
    );
    run_shell_in_thread(&hub, "printf SECOND | tee a.png b.txt");
    hub.state.wait_for("an attempt", |state| {
        (state.post_log.fault_count > 0).then_some(())
    });
    env.stop_daemon(Signal::KILL);
    assert_eq!(count_posts(&hub), 0);
    hub.state.with_lock(|state| state.post_log.faults.clear());
    inject_post_fault(&hub, "bot/sendPhoto", "a", 400);
    env.start_daemon();
    for (index, name) in ["b.txt", "a.png"].into_iter().enumerate() {
        let (post, file) = hub.wait_for_room_post("a", index);
        assert_eq!(
            (post["document"].as_str(), &file[..]),
            (Some(name), &b"FIRST"[..])
        );
    }

    hub.wait_for_hello(2);
    inject_post_fault(&hub, "bot/sendDocument", "a", 413);
    run_shell_in_thread(&hub, "echo '[b](b.txt)'");
    assert_contains_all(
        hub.wait_for_room_post("a", 2).0,
        &["`b.txt` was not sent", "tmid"],
    );
}

#[test]
fn file_without_thread_is_uploaded_only_on_files_command() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let request_files = |fields| {
        hub.start_turn("a", "!files", fields)
            .expect_completed_reply()
    };
    for name in ["old.txt", "new.txt"] {
        let reply = hub.run_shell_in_room("a", format!("printf TEXT >{name}; echo '[f]({name})'"));
        assert_contains_all(reply, &[&format!("Type `!files` to upload `{name}`")]);
    }
    assert_contains_all(request_files(json!({"sessionKey": "other"})), &["No file"]);
    assert_eq!(count_posts(&hub), 0);

    assert_eq!(
        request_files(json!({})),
        "Uploading to the room: `new.txt`."
    );
    let expected_post = json!({"roomId": "a", "document": "new.txt"});
    assert_eq!(
        hub.wait_for_room_post("a", 0),
        (expected_post, "TEXT".into())
    );
    assert_contains_all(request_files(json!({})), &["No file"]);
    wait_for_empty_spool_directory(&env);
    assert_eq!(count_posts(&hub), 1);
}

#[test]
fn diff_command_attaches_patch_only_in_thread_and_without_secret() {
    let mut env = TestEnvironment::default();
    let forge = MockGitServer::start(&env);
    let hub = env.start_daemon_and_pair_hub(&["--repo", &forge.url, "--credentials", "direct"]);
    let request_diff = |fields| {
        hub.start_turn("a", "!diff", fields)
            .expect_completed_reply()
    };
    hub.run_shell_in_room("a", "echo PRIVATE >private");
    assert_contains_none(request_diff(json!({})), &["changes.patch"]);

    run_shell_in_thread(&hub, "echo WORK >work");
    assert_contains_all(
        request_diff(build_thread_fields("a")),
        &["work", "Attached: `changes.patch`"],
    );
    let (post, patch) = hub.wait_for_room_post("a", 0);
    assert_eq!(post["reply_to_message_id"], "t1");
    assert_contains_all(String::from_utf8_lossy(&patch), &["diff --git", "+WORK"]);

    run_shell_in_thread(&hub, "echo $PRIVOS_BOT_KEY >work");
    assert_contains_all(
        request_diff(build_thread_fields("a")),
        &["not sent: contains a secret"],
    );
    wait_for_empty_spool_directory(&env);
    assert_eq!(count_posts(&hub), 1);
}
