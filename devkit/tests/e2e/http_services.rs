//! HTTP services: the gateway adds the credentials, and a room reaches only the service's prefix.

use std::{fs, path::Path, sync::Arc};

use axum::{
    Router,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use devkit::{
    environment::{AGENT_ID, TestEnvironment, get_repository_root},
    hub::MockHub,
    machine,
    server::{TestCa, TestHttpServer},
    wait::WaitableMutex,
};

use crate::{assert_contains_all, assert_contains_none, toolchains::install_node};

const TOKEN: &str = "made-up-registry-token";
const SETTINGS_FILE: &str = ".config/harnessd/config.toml";

/// Serves the files in `registry/`, only to a request that has [`TOKEN`].
struct RegistryFixture {
    env: TestEnvironment,
    hub: MockHub,
    server: TestHttpServer,
    /// The method and the target of each request.
    requests: Arc<WaitableMutex<Vec<String>>>,
}

fn serve_registry_request(root: &Path, request: &Request) -> Response {
    let authorization = request.headers().get("authorization");
    if authorization.is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let path = request.uri().path().replace("%2f", "/");
    if path.ends_with("/redirect") {
        let location = request.uri().query().unwrap_or_default();
        return (StatusCode::FOUND, [("location", location)]).into_response();
    }
    if path.ends_with("/echo") {
        let body = format!("{} {TOKEN}", TOKEN.replacen('-', "\\u002D", 2));
        let headers = [("content-type", "application/json")];
        return match request.headers().contains_key("range") {
            true => (StatusCode::PARTIAL_CONTENT, headers, TOKEN[..9].to_owned()).into_response(),
            false => (headers, body).into_response(),
        };
    }
    let file = root.join(&path[1..]);
    let candidates = [
        (file.join("index.json"), "application/json"),
        (file.join("index.html"), "text/html; charset=utf-8"),
        (file, "application/octet-stream"),
    ];
    for (file, content_type) in candidates {
        if let Ok(body) = fs::read(file) {
            return ([("content-type", content_type)], body).into_response();
        }
    }
    let headers = [("x-echo", TOKEN), ("set-cookie", "session=COOKIE")];
    (StatusCode::NOT_FOUND, headers, format!("not for {TOKEN}")).into_response()
}

impl RegistryFixture {
    fn start(mut env: TestEnvironment) -> Self {
        let requests = Arc::<WaitableMutex<Vec<String>>>::default();
        let (root, recorded_requests) = (env.home.join("registry"), requests.clone());
        let handle_request = move |request: Request| {
            let line = format!("{} {}", request.method(), request.uri());
            recorded_requests.with_lock(|requests| requests.push(line));
            std::future::ready(serve_registry_request(&root, &request))
        };
        let ca = TestCa::default();
        let server = TestHttpServer::start(Router::new().fallback(handle_request), Some(&ca));
        env.trust_ca(&ca);
        let hub = env.start_daemon_and_pair_hub(&[]);
        env.store_secret("NPM_TOKEN", TOKEN);
        env.write_file("initial.toml", env.read_file(SETTINGS_FILE));
        Self {
            env,
            hub,
            server,
            requests,
        }
    }

    fn write_settings(&self, tables: &str) {
        let tables = tables
            .replace("agents.ID", &format!("agents.{AGENT_ID}"))
            .replace("https://packages.example", &self.server.url);
        let initial = self.env.read_file("initial.toml");
        self.env
            .write_file(SETTINGS_FILE, format!("{initial}\n{tables}\n"));
    }

    fn configure_service(&self, table: &str, more_keys: &str) {
        self.write_settings(&format!(
            "[agents.ID.{table}]\nurl = 'https://packages.example/api'\nvariable = 'API'\n\
             headers = {{ Authorization = 'Bearer $NPM_TOKEN' }}\n{more_keys}"
        ));
        self.env.run_harnessctl_expecting_success(&["reload"]);
    }

    /// Applies the recipe of the manual that sets `variable`.
    fn configure_manual_recipe(&self, variable: &str) {
        let manual = fs::read_to_string(get_repository_root().join("docs/projects.md")).unwrap();
        let mut recipes = manual
            .split("```toml")
            .skip(1)
            .filter_map(|text| text.split("```").next());
        self.write_settings(recipes.find(|recipe| recipe.contains(variable)).unwrap());
        self.env.run_harnessctl_expecting_success(&["reload"]);
    }

    fn take_requests(&self) -> Vec<String> {
        self.requests.with_lock(std::mem::take)
    }
}

#[test]
fn npm_recipe_installs_and_keeps_real_urls_in_lock_file() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        install_node(&mut env, ".nvm/versions/node/v22");
        let fixture = RegistryFixture::start(env);
        let (env, url) = (&fixture.env, &fixture.server.url);
        let tarball_url = format!("{url}/npm/@team/pad/-/pad-1.0.0.tgz");
        let manifest = r#""name": "@team/pad", "version": "1.0.0""#;
        env.write_file("package/package.json", format!("{{{manifest}}}"));
        env.write_file("package/index.js", "module.exports = 6 * 7");
        env.write_file(
            "registry/npm/@team/pad/index.json",
            format!(
                r#"{{"name": "@team/pad", "dist-tags": {{"latest": "1.0.0"}}, "versions":
                {{"1.0.0": {{{manifest}, "dist": {{"tarball": "{tarball_url}"}}}}}}}}"#
            ),
        );
        env.run_host_shell(
            "cd registry/npm/@team/pad; mkdir ./-; tar czf ./-/pad-1.0.0.tgz -C ~ package",
        );
        fixture.configure_manual_recipe("NPM_CONFIG_REGISTRY");

        let run_npm = |room, script: &str| {
            let script = format!("{script} && node -p '\"result \" + require(\"@team/pad\")'");
            assert_contains_all(fixture.hub.run_shell_in_room(room, script), &["result 42"]);
        };
        run_npm(
            "a",
            "echo {} >package.json && npm pack @team/pad && npm install @team/pad",
        );
        let read_room_file = |room, name| env.read_file(env.get_room_path(room).join(name));
        let lock_file = read_room_file("a", "package-lock.json");
        assert_contains_all(&lock_file, &[&tarball_url]);
        // Each other room has an empty cache, and another URL for the service.
        let lock_file_without_url =
            lock_file.replace(&format!("\"resolved\": \"{tarball_url}\","), "");
        for (room, lock_file) in [("b", &lock_file), ("c", &lock_file_without_url)] {
            let directory = env.get_room_path(room);
            env.write_file(
                directory.join("package.json"),
                read_room_file("a", "package.json"),
            );
            env.write_file(directory.join("package-lock.json"), lock_file);
            run_npm(room, "npm ci");
        }
        assert_contains_none(
            env.run_harnessctl_expecting_success(&["history"]),
            &["Refused"],
        );
        let files = env.find_files_containing(TOKEN);
        assert!(
            files.iter().all(|file| file.ends_with("variables.json")),
            "{files:?}"
        );
    });
}

#[test]
fn pip_recipe_installs_from_each_kind_of_link() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = RegistryFixture::start(TestEnvironment::default());
        let env = &fixture.env;
        let absolute_url = format!("{}/pypi", fixture.server.url);
        for (name, prefix) in [
            ("absolute", &*absolute_url),
            ("rooted", "/pypi"),
            ("relative", "../.."),
        ] {
            let wheel = format!("{name}-1.0-py3-none-any.whl");
            let info = format!("{name}-1.0.dist-info");
            env.write_file(format!("{name}.py"), format!("print('imported {name}')"));
            env.write_file(
                format!("{info}/METADATA"),
                format!("Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"),
            );
            env.write_file(
                format!("{info}/WHEEL"),
                "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            );
            env.write_file(format!("{info}/RECORD"), "");
            env.write_file(
                format!("registry/pypi/simple/{name}/index.html"),
                format!("<!DOCTYPE html><a href=\"{prefix}/files/{wheel}\">{wheel}</a>"),
            );
            env.run_host_shell(&format!(
                "mkdir -p registry/pypi/files; python3 -m zipfile -c registry/pypi/files/{wheel} {name}.py {info}"
            ));
        }
        env.store_secret("PYPI_TOKEN", TOKEN);
        fixture.configure_manual_recipe("PIP_INDEX_URL");
        let script = "python3 -m venv venv && venv/bin/pip install absolute rooted relative && \
                      venv/bin/python -c 'import absolute, rooted, relative'";
        assert_contains_all(
            fixture.hub.run_shell_in_room("a", script),
            &["imported absolute", "imported rooted", "imported relative"],
        );
    });
}

#[test]
fn request_outside_prefix_or_methods_is_not_forwarded() {
    let fixture = RegistryFixture::start(TestEnvironment::default());
    fixture.env.write_file("registry/api/file", "CONTENT");
    fixture.configure_service("services.api", "");
    let get_status = |arguments: &str| {
        let command = format!("curl -s --path-as-is -o /dev/null -w '%{{http_code}}' {arguments}");
        fixture.hub.run_shell_in_room("a", command)
    };
    for path in [
        "..",
        "../api-private",
        "%2e%2e/x",
        "a/..%2f..%2fx",
        "%252e%252e/x",
        "..;/x",
        "..%5cx",
        "..%20/x",
    ] {
        assert_eq!(get_status(&format!("\"$API/{path}\"")), "403", "{path}");
    }
    assert_eq!(get_status("-X PUT $API/file"), "403");
    assert_eq!(get_status("${API%/*}/wrong-token/file"), "401");
    assert_eq!(get_status("-H 'Authorization: own' $API/file?a=1"), "200");
    assert_eq!(get_status("-I $API/file"), "200");
    assert_eq!(
        fixture.take_requests(),
        ["GET /api/file?a=1", "HEAD /api/file"]
    );

    fixture.configure_service("services.api", "methods = ['put']");
    assert_eq!(get_status("-X PUT -d body $API/file"), "200");
    assert_contains_all(
        fixture.hub.run_shell_in_room("a", "curl -s $API/file"),
        &["`methods` of the service api does not list GET"],
    );
    assert_eq!(fixture.take_requests(), ["PUT /api/file"]);
}

#[test]
fn redirect_gets_credentials_only_under_prefix() {
    let fixture = RegistryFixture::start(TestEnvironment::default());
    let url = &fixture.server.url;
    // A file with a checksum must not change.
    let contents = format!("{url}/api/file");
    fixture.env.write_file("registry/api/file", &contents);
    fixture.configure_service("services.api", "");
    let run_curl = |arguments: String| {
        fixture
            .hub
            .run_shell_in_room("a", format!("curl -s {arguments}"))
    };
    for location in [&contents, "/api/file", "file"] {
        assert_eq!(run_curl(format!("-L $API/redirect?{location}")), contents);
    }
    fixture.take_requests();
    for location in ["/api-private", "../api-private", "/api/%2e%2e/api-private"] {
        let target = run_curl(format!("-w '%{{redirect_url}}' $API/redirect?{location}"));
        assert_eq!(target, format!("{url}/api-private"));
        assert_eq!(fixture.take_requests().len(), 1);
    }
}

#[test]
fn header_variable_reaches_no_room_even_if_echoed() {
    let fixture = RegistryFixture::start(TestEnvironment::default());
    let env = &fixture.env;
    fixture.configure_service("rooms.a.services.api", "");
    let read_output = |room| {
        let script = "env >output; [ -z \"$API\" ] || curl -si $API/missing >>output";
        fixture.hub.run_shell_in_room(room, script);
        env.read_file(env.get_room_path(room).join("output"))
    };
    let output = read_output("a");
    assert_contains_all(
        &output,
        &[
            "API=http://127.0.0.1:",
            "x-echo: [redacted]",
            "not for [redacted]",
        ],
    );
    assert_contains_none(&output, &[TOKEN, "COOKIE"]);
    assert_contains_none(read_output("b"), &[TOKEN, "API=http"]);
    assert_contains_all(
        env.run_harnessctl_expecting_success(&[
            "rooms",
            "exec",
            "a",
            "--",
            "sh",
            "-c",
            "curl -s $API/missing",
        ]),
        &["not for [redacted]"],
    );
}

#[test]
fn echoed_secret_with_escapes_or_a_range_is_redacted() {
    let fixture = RegistryFixture::start(TestEnvironment::default());
    fixture.configure_service("services.api", "");
    for command in ["curl -s $API/echo", "curl -s -r 0-8 $API/echo"] {
        let script = format!("{command} >output");
        fixture.hub.run_shell_in_room("a", script);
        let output_file = fixture.env.get_room_path("a").join("output");
        assert_eq!(fixture.env.read_file(output_file), "[redacted] [redacted]");
    }
}

#[test]
fn missing_header_variable_fails_doctor_and_the_status_check() {
    let fixture = RegistryFixture::start(TestEnvironment::default());
    let env = &fixture.env;
    fixture.configure_service("services.api", "");
    env.run_harnessctl_expecting_success(&["env", "unset", "NPM_TOKEN"]);
    assert_contains_all(
        env.run_harnessctl(&["doctor"]).stdout,
        &["fail services", "NPM_TOKEN"],
    );
    fixture
        .hub
        .start_scripted_turn("a", &[])
        .expect_turn_failure();
    env.run_harnessctl(&["status", "--check"])
        .assert_exit_code(3);
    env.store_secret("NPM_TOKEN", TOKEN);
    env.run_harnessctl_expecting_success(&["status", "--check"]);
}

#[test]
fn invalid_service_setting_names_the_cause() {
    let fixture = RegistryFixture::start(TestEnvironment::default());
    for (url_suffix, keys, expected) in [
        ("?key=1", "variable = 'API'", "no query"),
        ("", "variable = 'PATH'", "sets PATH"),
        ("", "variable = 'A B'", "not a variable name"),
        (
            "",
            "variable = 'API'\nmethods = ['TRACE']",
            "`methods` may list",
        ),
        (
            "",
            "variable = 'API'\nheaders = { 'A B' = 'c' }",
            "header name",
        ),
    ] {
        fixture.write_settings(&format!(
            "[agents.ID.services.api]\nurl = 'https://packages.example/{url_suffix}'\n{keys}"
        ));
        let output = fixture.env.run_harnessctl(&["reload"]);
        assert_ne!(output.exit_code, 0);
        assert_contains_all(output.stderr, &[expected]);
    }
}
