//! Network access from a room through the gateway, and the credentials that the gateway adds.

use std::sync::Arc;

use devkit::{
    environment::TestEnvironment,
    hub::MockHub,
    machine,
    model::MockModelAction,
    script::{AgentScriptStep::WaitForInterrupt, build_shell_step},
    server::{TestCa, TestHttpServer},
    wait::WaitableMutex,
};

use crate::{
    adapters::RealAdapterFixture, assert_contains_all, assert_contains_none, offline_for_each,
    toolchains::install_node,
};

const CURL: &str = r#"curl -sH "Authorization: Bearer $PRIVOS_BOT_KEY""#;

offline_for_each!(adapter_with_direct_credentials_tunnels_to_allowed_host:
    claude = "claude",
    codex = "codex",
    gemini = "gemini"
);

/// Publishes the package `greeting` for npm and pip in the directory `web`, to be served at `url`.
/// The npm package's install script creates the file `script-ran`.
pub fn write_test_package_registry(env: &TestEnvironment, url: &str) {
    env.write_file(
        "package/package.json",
        r#"{"name": "greeting", "version": "1.0.0", "scripts": {"install": "touch script-ran"}}"#,
    );
    let version = serde_json::json!({
        "name": "greeting",
        "version": "1.0.0",
        "hasInstallScript": true,
        "dist": {"tarball": format!("{url}/greeting.tgz")},
    });
    let metadata = serde_json::json!({
        "name": "greeting",
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": version},
    });
    env.write_file("web/greeting", metadata.to_string());
    env.write_file(
        "web/simple/greeting/index.html",
        r#"<a href="/greeting-1-py3-none-any.whl">greeting-1-py3-none-any.whl</a>"#,
    );
    env.write_file(
        "greeting-1.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
    );
    env.write_file(
        "greeting-1.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    env.write_file("greeting-1.dist-info/RECORD", "");
    env.run_host_shell(
        "tar -czf web/greeting.tgz package; python3 -m zipfile -c \
               web/greeting-1-py3-none-any.whl greeting-1.dist-info",
    );
}

#[test]
fn common_clients_reach_allowed_host_with_and_without_upstream_proxy() {
    for uses_upstream_proxy in [false, true] {
        let mut env = TestEnvironment::default();
        let ca = TestCa::default();
        let proxied_hosts = Arc::<WaitableMutex<_>>::default();
        let web_server = TestHttpServer::start_file_server(env.home.join("web"), Some(&ca));
        let proxy =
            TestHttpServer::start_http_connect_proxy(web_server.port, proxied_hosts.clone());
        let (url, host) = if uses_upstream_proxy {
            ("https://web.test", "web.test")
        } else {
            (web_server.url.as_str(), web_server.get_host_and_port())
        };
        write_test_package_registry(&env, url);
        env.run_host_shell(
            "git init -q p; git -C p -c user.name=o -c user.email=o@example.test commit -q \
             --allow-empty -m first; git clone -q --bare p web/p.git; git -C web/p.git \
             update-server-info",
        );
        install_node(&mut env, ".nvm/versions/node/v22");
        env.trust_ca(&ca);
        env.set_env("HTTPS_PROXY", &proxy.url);
        let hub = env.start_daemon_and_pair_hub(&["--network", "listed", "--allow-host", host]);
        let clients = [
            format!("curl -sf {url}/greeting"),
            format!("git clone -q {url}/p.git"),
            format!("npm install --ignore-scripts --no-audit --registry {url} greeting"),
            format!(
                "python3 -m pip install --disable-pip-version-check --target py --index-url \
                 {url}/simple greeting"
            ),
            format!(
                "python3 -c 'import requests; requests.get(\"{url}/greeting\").raise_for_status()'"
            ),
            format!("node -e 'fetch(\"{url}/greeting\").then(answer => answer.json())'"),
        ];
        clients.iter().for_each(|client| {
            assert_contains_all(
                hub.run_shell_in_room("a", format!("{client} && echo it-worked")),
                &["it-worked"],
            )
        });
        assert_eq!(
            proxied_hosts.with_lock(|proxied_hosts| proxied_hosts.len() >= clients.len()),
            uses_upstream_proxy
        );
    }
}

fn adapter_with_direct_credentials_tunnels_to_allowed_host(adapter: &str) {
    let ca = TestCa::default();
    let proxied_hosts = Arc::<WaitableMutex<_>>::default();
    let mut servers = None;
    let fixture = RealAdapterFixture::start_with_setup(
        adapter,
        &[
            "--credentials",
            "direct",
            "--network",
            "listed",
            "--allow-host",
            "web.test",
        ],
        |env, model| {
            let tls_server = model.start_tls_server(&ca);
            let proxy =
                TestHttpServer::start_http_connect_proxy(tls_server.port, proxied_hosts.clone());
            env.trust_ca(&ca);
            env.set_env("HTTPS_PROXY", &proxy.url);
            servers = Some((tls_server, proxy));
        },
    );
    fixture.env.run_harnessctl_expecting_success(&[
        "start",
        "--model-url",
        if adapter == "codex" {
            "https://web.test/v1"
        } else {
            "https://web.test"
        },
    ]);
    assert_eq!(
        fixture
            .start_scripted_model_turn("a", &[MockModelAction::SendText("Tunnelled.".into())])
            .expect_completed_reply(),
        "Tunnelled."
    );
    assert!(
        proxied_hosts.with_lock(|proxied_hosts| !proxied_hosts.is_empty()
            && proxied_hosts.iter().all(|host| host == "web.test:443"))
    );
}

#[test]
fn unlisted_host_is_denied_until_the_suggested_command_runs() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    let unlisted_server = TestHttpServer::start_file_server(
        env.write_file("web/page", "the page")
            .parent()
            .unwrap()
            .into(),
        None,
    );
    let port = unlisted_server.port;
    for host in [
        "localhost",
        "127.0.0.1",
        "127.1",
        "0x7f000001",
        "[::ffff:127.0.0.1]",
        "LOCALHOST.",
    ] {
        assert_contains_none(
            hub.run_shell_in_room("a", format!("curl -gs http://{host}:{port}/page")),
            &["the page"],
        );
        assert_contains_all(
            hub.run_shell_in_room(
                "a",
                format!("curl -gs --noproxy '' http://{host}:{port}/page"),
            ),
            &["harnessd did not forward", "owner"],
        );
        assert_contains_all(
            hub.run_shell_in_room(
                "a",
                format!("curl -gsSp --noproxy '' http://{host}:{port}/page"),
            ),
            &["403"],
        );
    }
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            format!(
                "{CURL} -L --noproxy '' $PRIVOS_URL/redirect?{}/page",
                unlisted_server.url
            ),
        ),
        &["harnessd did not forward"],
    );
    assert_eq!(unlisted_server.connection_count(), 0);

    let history = env.run_harnessctl_expecting_success(&["history"]);
    env.run_host_shell(
        history
            .split("To allow it: ")
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap(),
    );
    let fetch = format!("curl -s {}/page", unlisted_server.url);
    assert_eq!(
        [
            hub.run_shell_in_room("a", &fetch),
            hub.run_shell_in_room("b", &fetch)
        ],
        ["the page", ""]
    );
    env.run_harnessctl_expecting_success(&["rooms", "set", "b", "--network", "host"]);
    assert_eq!(hub.run_shell_in_room("b", &fetch), "the page");
}

#[test]
fn hub_calls_are_forwarded_and_recorded() {
    let mut env = TestEnvironment::default();
    let hub = MockHub::start("quill", None);
    hub.state
        .with_lock(|state| state.connect_url = Some(format!("{}/connect", state.url)));
    env.start_daemon();
    env.pair_agent(&hub, &["--hub-access", "all"]);
    let turn = hub.start_scripted_turn(
        "a",
        &[build_shell_step(format!(
            "{CURL} --json '{{\"é\":1}}' $PRIVOS_URL/echo; {CURL} -X DELETE $PRIVOS_CONNECT_URL/x?y"
        ))],
    );
    assert_eq!(
        turn.expect_completed_reply(),
        "{\"é\":1}DELETE /connect/x?y"
    );
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            format!("echo part >f; {CURL} -F file=@f $PRIVOS_URL/echo"),
        ),
        &["filename=\"f\"", "part"],
    );
    assert_contains_all(
        env.run_harnessctl_expecting_success(&["history", "show", &turn.id]),
        &["POST /echo", "DELETE /.connect/x"],
    );
}

#[test]
fn hub_event_stream_is_forwarded_unbuffered() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    assert_eq!(
        hub.run_shell_in_room(
            "a",
            format!(
                "{CURL} -N $PRIVOS_URL/events >events & until [ -s events \
                 ]; do sleep 0.01; done; kill $!; cat events"
            )
        ),
        "data: first\n\n"
    );
}

#[test]
fn large_hub_transfers_use_bounded_memory() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    // Start the room first, so that the measurement covers only the transfers.
    assert_eq!(
        hub.run_shell_in_room("a", format!("{CURL} $PRIVOS_URL/me")),
        "GET /me"
    );
    let peak_before_mib = machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM");
    assert_eq!(
        hub.run_shell_in_room(
            "a",
            format!("head -c 200000000 /dev/zero | {CURL} -T - $PRIVOS_URL/upload")
        ),
        "200000000"
    );
    assert_eq!(
        hub.run_shell_in_room("a", format!("{CURL} $PRIVOS_URL/download?200 | wc -c")),
        "200000000\n"
    );
    assert!(
        machine::read_process_memory_mib(env.get_daemon_pid(), "VmHWM") - peak_before_mib < 10.0
    );
}

#[test]
fn hub_trace_request_is_denied() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    assert_contains_all(
        hub.run_shell_in_room("a", format!("{CURL} -X TRACE $PRIVOS_URL/me")),
        &["closed to agents"],
    );
}

#[test]
fn hub_call_between_turns_is_recorded() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    hub.run_shell_in_room(
        "a",
        format!(
            "(until [ -e go ]; do sleep 0.01; done; {CURL} \
             $PRIVOS_URL/afterwards) >/dev/null 2>&1 &"
        ),
    );
    env.write_file(env.get_room_path("a").join("go"), "");
    devkit::wait::wait_until("a call between turns in the history", || {
        env.run_harnessctl_expecting_success(&["history"])
            .contains("GET /afterwards")
    });
}

#[test]
fn percent_encoded_closed_route_is_denied() {
    let (_env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    assert_contains_all(
        hub.run_shell_in_room(
            "a",
            format!("{CURL} $PRIVOS_URL/api/v1/Agents%2eHarness.skills"),
        ),
        &["closed to agents"],
    );
}

#[test]
fn request_pipelined_after_connect_is_answered() {
    const PIPELINED_REQUEST_SCRIPT: &str = r#"
import os, socket
gate = os.environ["PRIVOS_URL"].removeprefix("http://")
line = socket.create_connection(("127.0.0.1", int(gate.split(":")[1])), timeout=10)
call = f"GET /me HTTP/1.1\r\nAuthorization: Bearer {os.environ['PRIVOS_BOT_KEY']}\r\nConnection: close\r\n\r\n"
line.sendall(f"CONNECT {gate} HTTP/1.1\r\n\r\n{call}".encode())
print(line.makefile().read().splitlines()[-1])
"#;
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    env.write_file(
        env.get_room_path("a").join("call.py"),
        PIPELINED_REQUEST_SCRIPT,
    );
    assert_eq!(hub.run_shell_in_room("a", "python3 call.py"), "GET /me\n");
}

#[test]
fn proxy_token_is_valid_only_in_its_running_room() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    let proxy_token = hub.run_shell_in_room("a", "printf $PRIVOS_BOT_KEY");
    let call = |url: &str| {
        format!(
            "curl -so /dev/null -w %{{http_code}} -H 'Authorization: Bearer {proxy_token}' {url}/me"
        )
    };
    assert_eq!(
        [
            hub.run_shell_in_room("a", call("$PRIVOS_URL")),
            hub.run_shell_in_room("b", call("$PRIVOS_URL")),
            env.run_host_shell(&call(&hub.server.url))
        ],
        ["200", "401", "401"]
    );
    env.run_harnessctl_expecting_success(&["rooms", "reset", "a"]);
    assert_eq!(hub.run_shell_in_room("a", call("$PRIVOS_URL")), "401");
}

#[test]
fn direct_credentials_give_the_room_the_hub_token() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    assert_ne!(
        hub.get_scripted_agent_state("a")["env"]["PRIVOS_BOT_KEY"],
        hub.get_bot_token()
    );
    env.run_harnessctl_expecting_success(&["start", "--credentials", "direct"]);
    assert_eq!(
        hub.get_scripted_agent_state("a")["env"]["PRIVOS_BOT_KEY"],
        hub.get_bot_token()
    );
    assert_eq!(
        hub.run_shell_in_room("a", format!("{CURL} $PRIVOS_URL/me")),
        "GET /me"
    );
}

#[test]
fn connection_flood_affects_only_its_room() {
    const FLOOD_SCRIPT: &str = r#"
import os, socket, time
address, held, refused = ("127.0.0.1", int(os.environ["PRIVOS_URL"].rsplit(":", 1)[1])), [], 0
for number in range(10000):
    held.append(socket.create_connection(address))
    if number >= 256:
        refused += b"its limit" in held.pop().recv(200)
print(refused, "refused", flush=True)
if os.fork() == 0:
    os.closerange(0, 3)
    time.sleep(999)
"#;
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&["--hub-access", "all"]);
    env.write_file(env.get_room_path("flood").join("flood.py"), FLOOD_SCRIPT);
    hub.start_scripted_turn(
        "flood",
        &[build_shell_step("python3 flood.py"), WaitForInterrupt],
    )
    .wait_for_frame_containing("9744 refused");
    assert_eq!(
        hub.run_shell_in_room("other", format!("{CURL} $PRIVOS_URL/me")),
        "GET /me"
    );
    assert!(machine::count_file_descriptors(env.get_daemon_pid()) < 400);
}
