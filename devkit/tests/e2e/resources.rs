//! Memory and disk limits, which protect the host and the other rooms from one room.

use devkit::{
    environment::TestEnvironment,
    machine,
    script::{AgentScriptStep, build_shell_step, build_text_step},
    wait::wait_until,
};

use crate::{assert_contains_all, durability::create_environment_with_small_home};

#[test]
fn memory_limit_stops_only_the_room_that_exceeds_it() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--room-memory", "100M"]);
    let other_room_turn = hub.start_scripted_turn(
        "b",
        &[
            build_shell_step("python3 -c 'print(1)'"),
            AgentScriptStep::WaitForInterrupt,
        ],
    );
    let allocate_memory = "python3 -c 'import time; held = b\"x\" * (70 << 20); time.sleep(99)'";
    for command in [
        format!("setsid {allocate_memory} & {allocate_memory}"),
        "head -c 150M /dev/zero >/tmp/large; sleep 99".into(),
    ] {
        assert_contains_all(
            hub.start_scripted_turn("a", &[build_shell_step(command)])
                .expect_turn_failure(),
            &["memory", "100.0 MiB", "--room-memory"],
        );
    }
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history"]),
        &["Stopped a"],
    );
    let get_usage =
        |room: usize| env.run_harnessctl_json(&["rooms"])["rooms"][room]["usage"].take();
    assert!(get_usage(0).is_null() && get_usage(1)["memory_bytes"].as_u64() > Some(0));
    hub.cancel_turn(&other_room_turn);
    assert_eq!(other_room_turn.wait_for_turn_done()["status"], "cancelled");
}

#[test]
fn memory_limit_counts_shared_pages_once() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--room-memory", "100M"]);
    let fork_script =
        "import os, time; held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(2.5)";
    assert_eq!(
        hub.run_shell_in_room("a", format!("python3 -c \"{fork_script}\"; echo shared")),
        "shared\n"
    );
}

#[test]
fn resource_monitor_thread_exits_when_agent_stops() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--room-memory", "100M"]);
    let is_monitor_running = || {
        env.run_host_shell(&format!(
            "cat /proc/{}/task/*/comm || true",
            env.get_daemon_pid()
        ))
        .contains("monitor")
    };
    hub.run_shell_in_room("a", "true");
    wait_until("the monitor thread to start", is_monitor_running);
    env.run_harnessctl_expecting_success(&["stop"]);
    wait_until("the monitor thread to exit", || !is_monitor_running());
}

#[test]
#[ignore = "needs root"]
fn disk_limit_stops_only_the_room_that_fills_the_disk() {
    machine::run_test_in_system_namespace(|| {
        let mut env = create_environment_with_small_home();
        let hub = env.start_daemon_and_pair_hub(&[]);
        let other_room_turn = hub.start_scripted_turn(
            "b",
            &[
                build_shell_step("echo x >small"),
                build_text_step("waiting"),
                AgentScriptStep::WaitForInterrupt,
            ],
        );
        other_room_turn.wait_for_frame_containing("waiting");
        for command in [
            "cat /dev/zero >large",
            "while fallocate -l 500k large-$((n+=1)); do :; done",
        ] {
            hub.run_shell_in_room("a", "sleep 1.1");
            assert_contains_all(
                hub.start_scripted_turn("a", &[build_shell_step(format!("{command}; sleep 99"))])
                    .expect_turn_failure(),
                &["filling the disk"],
            );
            env.run_host_shell(&format!("rm {}/large*", env.get_room_path("a").display()));
        }
        wait_until("the reason in the history", || {
            env.run_harnessctl_expecting_success(&["history"])
                .contains("filling the disk")
        });
        hub.cancel_turn(&other_room_turn);
        assert_eq!(other_room_turn.wait_for_turn_done()["status"], "cancelled");
    });
}

#[test]
fn large_json_line_uses_bounded_memory() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let update = r#"{"method":"session/update","params":{"sessionId":"x","update":{"FIELD":["#;
    let line_templates = ["rawInput", "content", "locations", "_meta"]
        .map(|field| (update.replace("FIELD", field), "0]}}}\n"));
    let error_response = (
        r#"{"id":999,"error":{"code":1,"data":["#.to_owned(),
        "0]}}\n",
    );
    let filler = r#"{"":0},"#.repeat(1000);
    for (head, tail) in line_templates.into_iter().chain([error_response]) {
        let line = [
            AgentScriptStep::WriteRaw(head, 1),
            AgentScriptStep::WriteRaw(filler.clone(), 1000),
            AgentScriptStep::WriteRaw(tail.into(), 1),
        ];
        hub.start_scripted_turn("a", &line).expect_completed_reply();
    }
    let frame = format!(
        r#"{{"id":"x","error":{{"code":1,"data":[{}0]}}}}"#,
        filler.repeat(1000)
    );
    hub.send_relay_command(devkit::hub::MockRelayCommand::Send(frame));
    hub.get_scripted_agent_state("a");
    let peak_mebibytes = machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM");
    assert!(
        peak_mebibytes > 0.0 && peak_mebibytes < 100.0,
        "{peak_mebibytes}"
    );
}

#[test]
fn hub_call_flood_uses_bounded_storage_until_room_removal() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let get_database_size = || {
        env.run_host_shell("cat .local/state/harnessd/harnessd.db* | wc -c")
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let route = format!(
        "$PRIVOS_URL/api/v1/internal/rooms/a/files/{}[1-4000]",
        "x".repeat(1900)
    );
    let turn = hub.start_scripted_turn(
        "a",
        &[build_shell_step(format!(
            "curl -sH \"Authorization: Bearer $PRIVOS_BOT_KEY\" {route} >/dev/null"
        ))],
    );
    turn.expect_completed_reply();
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["There were too many"],
    );
    assert!((1_000_000..4_000_000).contains(&get_database_size()));
    env.run_harnessctl_expecting_success(&["rooms", "remove", "a"]);
    assert!(get_database_size() < 500_000);
}

#[test]
fn prune_removes_deeply_nested_room() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    let nesting_script = "import os\nfor _ in range(20000): os.makedirs('d/beside'); \
                os.chdir('d')\nos.chmod('..', 0)";
    assert_eq!(
        hub.run_shell_in_room("a", format!("python3 -c \"{nesting_script}\"")),
        ""
    );
    hub.get_scripted_agent_state("b");
    wait_until("both rooms to be pruned", || {
        env.run_harnessctl_expecting_success(&["rooms", "prune", "--older-than", "1s"]);
        !env.get_room_path("a").exists() && !env.get_room_path("b").exists()
    });
}

/// Python that defines `fill`, which writes 150 MiB to a descriptor, and `libc`.
const ALLOCATION_PRELUDE: &str = "import ctypes, mmap, os, threading, time
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
fill = lambda descriptor: [os.write(descriptor, bytes(1 << 20)) for _ in range(150)]";

fn build_python_command(program: &str) -> String {
    format!("python3 -c \"{ALLOCATION_PRELUDE}\n{program}\"")
}

#[test]
fn memory_limit_counts_storage_outside_address_spaces() {
    assert_memory_limit_counts_storage(TestEnvironment::default());
}

#[test]
#[ignore = "needs root"]
fn memory_limit_for_ordinary_user_counts_storage() {
    assert_memory_limit_counts_storage(TestEnvironment::for_user(65534, ".local/bin"));
}

fn assert_memory_limit_counts_storage(mut env: TestEnvironment) {
    let hub = env.start_daemon_and_pair_hub(&["--room-memory", "100M"]);
    let programs = [
        "fill(os.memfd_create('m'))",
        "libc.prctl(4, 0); fill(os.memfd_create('non-dumpable'))",
        "fill(os.memfd_create('m')); threading.Thread(target=time.sleep, args=[20]).start(); \
         libc.pthread_exit(0)",
        "for _ in range(15): address = libc.shmat(libc.shmget(0, 10 << 20, 0o600), 0, 0); \
         ctypes.memset(address, 1, 10 << 20); libc.shmdt(ctypes.c_void_p(address))",
    ]
    .map(|program| build_python_command(&format!("{program}\ntime.sleep(20)")));
    let mounts = [
        ("-t tmpfs", ":"),
        ("-t tmpfs -o size=0", ":"),
        ("-t ramfs", ":"),
        ("-t tmpfs", "umount -l \"$PWD\""),
    ]
    .map(|(options, unmount)| {
        format!(
            "mkdir -p 'a b'; unshare -Urm sh -c 'mount {options} none \"a b\" && cd \"a b\" && \
             {unmount} && head -c 150M /dev/zero >large && sleep 20'"
        )
    });
    for command in programs.iter().chain(&mounts) {
        let result = hub
            .start_scripted_turn("a", &[build_shell_step(command)])
            .wait_for_turn_done()
            .to_string();
        assert!(result.contains("--room-memory"), "{command}: {result}");
    }

    let map_memfd = "descriptor = os.memfd_create('m'); os.ftruncate(descriptor, 60 << 20); \
                     pages = mmap.mmap(descriptor, 0); \
                     [pages.write(bytes(1 << 20)) for _ in range(60)]; time.sleep(2.5); \
                     print('counted once')";
    assert_eq!(
        hub.run_shell_in_room("a", build_python_command(map_memfd)),
        "counted once\n"
    );
}

#[test]
#[ignore = "needs root"]
fn disk_limit_counts_unlinked_file() {
    machine::run_test_in_system_namespace(|| {
        let mut env = create_environment_with_small_home();
        let hub = env.start_daemon_and_pair_hub(&[]);
        let command = "exec 3>large; rm large; cat /dev/zero >&3; sleep 99";
        assert_contains_all(
            hub.start_scripted_turn("a", &[build_shell_step(command)])
                .expect_turn_failure(),
            &["filling the disk"],
        );
    });
}

#[test]
fn memory_limit_is_shared_by_exec_and_adapter() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--room-memory", "100M"]);
    hub.run_shell_in_room("a", "head -c 40M /dev/zero >/tmp/large");
    let command = "head -c 70M /dev/zero >/tmp/large; sleep 20";
    let output = env.run_harnessctl(&["rooms", "exec", "a", "--", "sh", "-c", command]);
    assert_contains_all(output.assert_exit_code(137), &["--room-memory"]);
    assert_eq!(hub.run_shell_in_room("a", "ls /tmp/large"), "/tmp/large\n");
}
