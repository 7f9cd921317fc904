//! Rooms in real containers.

use std::process::Command;

use devkit::{
    environment::{CommandOutput, Signal, TestEnvironment, find_binary_directory},
    hub::MockHub,
    machine,
    script::build_text_step,
    wait::wait_until,
};

use crate::{assert_contains_all, data_leaks, sandbox_escapes};

const CONTAINER_FLAGS: [&str; 4] = [
    "--isolation",
    "container",
    "--container-image",
    "localhost/room",
];
const ENGINE_SETTINGS: &str = "[containers]\ncgroups = 'disabled'\nnetns = \
                               'none'\ndefault_ulimits = []\n[engine]\ncgroup_manager = \
                               'cgroupfs'\nevents_logger = 'file'\nruntime = 'crun'\n";

/// Builds the image from the host's busybox, Python and scripted agent, without a registry.
const BUILD_IMAGE_SCRIPT: &str = r#"
mkdir -p /run/image/bin /run/image/usr/lib /run/image/etc && cd /run/image
cp "$(command -v busybox)" "$1" /usr/bin/python3 bin/
for tool in $(busybox --list); do ln -s busybox "bin/$tool" 2>/dev/null || true; done
library=$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')
cp -r "$library" usr/lib/
ldd "$1" /usr/bin/python3 | grep -o '/[^ ]*\.so[^ ]*' | xargs cp --parents -t .
tar -c . | $0 import --change 'ENV PATH=/bin' --change 'ENV PYTHONHOME=/usr' - localhost/room
"#;

fn set_up_container_engine(engine: &str) -> TestEnvironment {
    let mut env = TestEnvironment::default();
    env.variables.remove("CONTAINER_HOST");
    let storage =
        "[storage]\ndriver = 'overlay'\nrunroot = '/run/containers'\ngraphroot = '/run/storage'\n";
    for (variable, text) in [
        ("CONTAINERS_CONF", ENGINE_SETTINGS),
        ("CONTAINERS_STORAGE_CONF", storage),
    ] {
        env.set_env(variable, env.write_file(variable, text));
    }
    CommandOutput::run_and_capture(
        env.build_command("sh")
            .args(["-ec", BUILD_IMAGE_SCRIPT, engine])
            .arg(find_binary_directory().join("scripted-agent")),
        "",
    )
    .assert_exit_code(0);
    env
}

#[test]
#[ignore = "needs root"]
fn escapes_under_podman_fail() {
    machine::run_test_in_system_namespace(|| {
        sandbox_escapes::assert_sandbox_blocks_escapes(
            set_up_container_engine("podman"),
            &CONTAINER_FLAGS,
        )
    });
}

#[test]
#[ignore = "needs root"]
fn home_mount_under_podman_hides_later_credentials() {
    machine::run_test_in_system_namespace(|| {
        data_leaks::assert_home_mount_hides_later_credentials(
            set_up_container_engine("podman"),
            &CONTAINER_FLAGS,
        )
    });
}

#[test]
#[ignore = "needs root"]
fn container_reaches_gateway_and_is_always_removed() {
    machine::run_test_in_system_namespace(|| {
        let mut env = set_up_container_engine("podman");
        let hub = env.start_daemon_and_pair_hub(&CONTAINER_FLAGS);
        assert_container_reaches_gateway(&env, &hub);
        assert_shutdown_removes_container(&mut env);
        assert_startup_removes_orphaned_container(&mut env, &hub);
        assert_missing_image_is_rejected(&env);
    });
}

fn count_containers(env: &TestEnvironment) -> usize {
    env.run_host_shell("podman ps --all --quiet")
        .lines()
        .count()
}

fn assert_container_reaches_gateway(env: &TestEnvironment, hub: &MockHub) {
    let call = r#"python3 -c 'import os, urllib.request as web
print(web.urlopen(web.Request(os.environ["PRIVOS_URL"] + "/api/v1/bot/me",
    headers={"Authorization": "Bearer " + os.environ["PRIVOS_BOT_KEY"]})).read())'"#;
    assert_contains_all(hub.run_shell_in_room("a", call), &["GET /api/v1/bot/me"]);
    assert_eq!(
        (&hub.wait_for_hello(1)["isolation"], count_containers(env)),
        (&"container".into(), 1)
    );
}

fn assert_shutdown_removes_container(env: &mut TestEnvironment) {
    env.stop_daemon(Signal::TERM);
    assert_eq!(count_containers(env), 0);
}

/// Simulates a power failure: neither the daemon nor the container's supervisor can clean up.
fn assert_startup_removes_orphaned_container(env: &mut TestEnvironment, hub: &MockHub) {
    env.start_daemon();
    hub.wait_for_hello(2);
    hub.start_scripted_turn(
        "a",
        &[
            build_text_step("begun"),
            devkit::script::AgentScriptStep::Hang,
        ],
    )
    .wait_for_frame_containing("begun");
    Command::new("pkill")
        .args(["-KILL", "-f", "harnessd --internal-launch"])
        .status()
        .unwrap();
    env.restart_daemon(Signal::KILL, hub);
    wait_until("removal of the orphaned container", || {
        count_containers(env) == 0
    });
}

fn assert_missing_image_is_rejected(env: &TestEnvironment) {
    assert_contains_all(
        env.run_harnessctl(&["start", "--container-image", "localhost/absent"])
            .assert_exit_code(3),
        &["no image", "Containerfile"],
    );
}
