//! A real Gitea on the loopback interface, with the repository `owner/site`.

use std::{
    collections::HashMap,
    net::TcpStream,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use crate::{
    environment::TestEnvironment,
    forge::{GIT_PASSWORD, MockGitServer},
    machine,
    programs::{CommandOutput, find_binary_directory},
    wait::wait_until,
};

/// The network namespace is private, so the port is free.
const ADDRESS: &str = "127.0.0.1:3000";
/// In CI the tests run as root.
const CONFIG: &str = "\
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = 3000
ROOT_URL = http://127.0.0.1:3000/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
";

/// `owner` owns the repository, `reviewer` has write access, and `outsider` can only comment.
pub struct GiteaServer {
    pub repository_url: String,
    /// By account. Each has all scopes, except `reviewer`'s second one, under `read-only`.
    pub tokens: HashMap<&'static str, String>,
    process: Child,
    _directory: tempfile::TempDir,
}

impl GiteaServer {
    /// Publishes the teammate's checkout of [`MockGitServer`], with this server as the origin.
    pub fn start(env: &TestEnvironment) -> Self {
        machine::assert_network_is_loopback_only();
        let program = find_binary_directory().with_file_name("gitea/bin/gitea");
        assert!(program.exists(), "run devkit/scripts/prepare gitea");
        let directory = tempfile::tempdir_in("/var/tmp").unwrap();
        let config = directory.path().join("app.ini");
        std::fs::write(&config, CONFIG).unwrap();
        let build_command = |arguments: &str| {
            let mut command = Command::new(&program);
            command.arg("-c").arg(&config).args(arguments.split(' '));
            command.envs(["HOME", "GITEA_WORK_DIR"].map(|name| (name, directory.path())));
            command
        };
        let run_command = |arguments: &str| {
            CommandOutput::run_and_capture(&mut build_command(arguments), "").assert_exit_code(0)
        };
        let create_token = |user: &str, name: &str, scopes: &str| {
            let arguments = format!("-u {user} -t {name} --scopes {scopes} --raw");
            let output = run_command(&format!("admin user generate-access-token {arguments}"));
            output.split_whitespace().last().unwrap().to_owned()
        };
        run_command("migrate");
        let mut tokens = HashMap::new();
        for user in ["owner", "reviewer", "outsider"] {
            run_command(&format!(
                "admin user create --username {user} --password {GIT_PASSWORD} --email \
                 {user}@example.test --must-change-password=false"
            ));
            let scopes = if user == "owner" {
                "all"
            } else {
                "write:repository,write:issue"
            };
            tokens.insert(user, create_token(user, "main", scopes));
        }
        tokens.insert(
            "read-only",
            create_token("reviewer", "read", "read:repository,read:issue"),
        );
        let process = build_command("web").stdout(Stdio::null()).spawn().unwrap();
        let server = Self {
            repository_url: format!("http://{ADDRESS}/owner/site.git"),
            tokens,
            process,
            _directory: directory,
        };
        wait_until("Gitea's port", || TcpStream::connect(ADDRESS).is_ok());
        let repository = json!({"name": "site", "default_branch": "main"});
        assert_eq!(
            server
                .send_request("owner", "POST /user/repos", &repository)
                .0,
            201
        );
        server.call_api(
            "owner",
            "PUT /collaborators/reviewer",
            &json!({"permission": "write"}),
        );
        MockGitServer::start(env);
        env.write_file(
            ".git-credentials",
            format!("http://owner:{GIT_PASSWORD}@{ADDRESS}\n"),
        );
        let url = &server.repository_url;
        env.run_host_shell(&format!(
            "cd team/site; git remote set-url origin {url}; git push -q origin main"
        ));
        server
    }

    /// Calls `route`, a method and a path under the repository, as `user`. Asserts success.
    #[track_caller]
    pub fn call_api(&self, user: &str, route: &str, body: &Value) -> Value {
        let (status, response) =
            self.send_request(user, &route.replacen(' ', " /repos/owner/site", 1), body);
        assert!(status < 300, "{route}: {status} {response}");
        response
    }

    pub fn get_pull_request(&self, number: u64) -> Value {
        self.call_api("owner", &format!("GET /pulls/{number}"), &Value::Null)
    }

    /// Marks the pull request as ready, merges by squashing, and optionally deletes the branch.
    pub fn squash_merge(&self, number: u64, deletes_branch: bool) {
        self.call_api(
            "owner",
            &format!("PATCH /pulls/{number}"),
            &json!({"title": "Ready"}),
        );
        let route = format!("POST /repos/owner/site/pulls/{number}/merge");
        let options = json!({"Do": "squash", "delete_branch_after_merge": deletes_branch});
        // Gitea refuses until the test merge has finished.
        wait_until("the merge", || {
            self.send_request("owner", &route, &options).0 == 200
        });
    }

    fn send_request(&self, user: &str, route: &str, body: &Value) -> (u16, Value) {
        let (method, path) = route.split_once(' ').unwrap();
        let mut curl = Command::new("curl");
        curl.args([
            "-s",
            "-w",
            "\n%{http_code}",
            "-X",
            method,
            "-d",
            &body.to_string(),
        ])
        .args([
            "-H",
            "Content-Type: application/json",
            "--oauth2-bearer",
            &self.tokens[user],
        ])
        .arg(format!("http://{ADDRESS}/api/v1{path}"));
        let output = CommandOutput::run_and_capture(&mut curl, "").assert_exit_code(0);
        let (body, status) = output.rsplit_once('\n').unwrap();
        (
            status.parse().unwrap(),
            serde_json::from_str(body).unwrap_or_default(),
        )
    }
}

impl Drop for GiteaServer {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
