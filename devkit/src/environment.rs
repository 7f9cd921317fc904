//! Runs the real binaries in a temporary home directory, with a minimal environment.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{
        File, {self},
    },
    os::unix::{fs::PermissionsExt, net::UnixStream, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::{
    hub::MockHub,
    machine,
    model::MockModel,
    server::{TestCa, VENDOR_HOSTS},
    wait::wait_until,
};
pub use crate::{
    model::MODEL_KEY,
    programs::{
        CommandOutput, find_binary_directory, get_adapter_node_modules_directory,
        get_repository_root,
    },
};

pub const AGENT_ID: &str = "quill";
/// Not `/tmp`, because each room has a private `/tmp`.
const ROOT_PARENT: &str = "/var/tmp";

pub struct TestEnvironment {
    root: tempfile::TempDir,
    pub home: PathBuf,
    pub variables: BTreeMap<String, String>,
    /// The uid that all commands run as. `None` means the current user.
    pub user: Option<u32>,
    daemon: Option<Child>,
    /// Declared after `root`, so that the directory is removed before the lock is released.
    _root_lock: Option<File>,
}

impl Default for TestEnvironment {
    fn default() -> Self {
        let root = tempfile::Builder::new()
            .prefix("hd")
            .tempdir_in(ROOT_PARENT);
        Self::new(root.unwrap(), None)
    }
}

impl TestEnvironment {
    /// Uses the same root directory, `name`, on every run. Tests that share `name` run serially.
    pub fn with_fixed_root(name: &str) -> Self {
        let path = Path::new(ROOT_PARENT).join(name);
        let lock_path = path.with_extension("lock");
        // Another user's lock file can be opened only for reading.
        let lock = File::create(&lock_path).or_else(|_| File::open(&lock_path));
        let lock = lock.unwrap();
        lock.lock().unwrap();
        // Removes the directory that a killed test may have left.
        fs::remove_dir_all(&path).ok();
        let root = tempfile::Builder::new()
            .prefix(name)
            .rand_bytes(0)
            .tempdir_in(ROOT_PARENT);
        Self::new(root.unwrap(), Some(lock))
    }

    fn new(root: tempfile::TempDir, root_lock: Option<File>) -> Self {
        // A background job inherits an ignored SIGINT, as would the programs that a test
        // interrupts. Installing a handler restores the default action in child processes.
        static SIGINT_HANDLER_INIT: std::sync::Once = std::sync::Once::new();
        let always_true = std::sync::Arc::new(true.into());
        SIGINT_HANDLER_INIT.call_once(|| {
            drop(signal_hook::flag::register_conditional_default(
                signal_hook::consts::SIGINT,
                always_true,
            ))
        });

        let [home, runtime_directory] = ["home", "run"].map(|name| root.path().join(name));
        [&home, &runtime_directory]
            .iter()
            .for_each(|directory| fs::create_dir(directory).unwrap());
        let path = format!("{}:/usr/bin:/bin", find_binary_directory().display());
        // Prevents tests from using the host's container engines.
        let missing_engine_socket = format!("unix://{}/no-engine", runtime_directory.display());
        let variables = [
            ("HOME", home.to_str().unwrap()),
            ("XDG_RUNTIME_DIR", runtime_directory.to_str().unwrap()),
            ("PATH", &path),
            ("LANG", "C.UTF-8"),
            ("TZ", "UTC"),
            ("DOCKER_HOST", &missing_engine_socket),
            ("CONTAINER_HOST", &missing_engine_socket),
        ];
        Self {
            variables: variables
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
            root,
            home,
            user: None,
            daemon: None,
            _root_lock: root_lock,
        }
    }

    /// Runs all commands as the unprivileged `user`, with copies of the binaries in
    /// `bin_directory`, relative to the home directory. Requires root.
    pub fn for_user(user: u32, bin_directory: &str) -> Self {
        let mut env = Self::default();
        env.user = Some(user);
        let bin = env.home.join(bin_directory);
        fs::create_dir_all(&bin).unwrap();
        // Copies in a child process: a concurrent fork would inherit a writable descriptor, and
        // executing the copy would fail with ETXTBSY.
        CommandOutput::run_and_capture(
            Command::new("cp")
                .args(
                    ["harnessd", "harnessctl", "scripted-agent"]
                        .map(|name| find_binary_directory().join(name)),
                )
                .arg(&bin),
            "",
        )
        .assert_exit_code(0);
        env.set_env("PATH", format!("{}:/usr/bin:/bin", bin.display()));
        env.chown_test_directory_to_user();
        env
    }

    /// Starts a daemon and a mock hub, and pairs the two with [`Self::pair_agent`].
    pub fn start_daemon_with_mock_hub(flags: &[&str]) -> (Self, MockHub) {
        let mut env = Self::default();
        let hub = env.start_daemon_and_pair_hub(flags);
        (env, hub)
    }

    pub fn start_daemon_and_pair_hub(&mut self, flags: &[&str]) -> MockHub {
        let hub = MockHub::start(AGENT_ID, None);
        self.start_daemon();
        self.pair_agent(&hub, flags);
        hub
    }

    /// Pairs with `hub`. Uses the scripted agent and `agent-apply` unless `flags` override the
    /// command or the policy.
    #[track_caller]
    pub fn pair_agent(&self, hub: &MockHub, flags: &[&str]) -> String {
        let defaults = [["--command", "scripted-agent"], ["--policy", "agent-apply"]]
            .into_iter()
            .filter(|[flag, _]| !flags.contains(flag))
            .filter(|[flag, _]| !flags.windows(2).any(|pair| pair == ["--unset", &flag[2..]]));
        self.run_harnessctl_expecting_success(
            &[
                &["pair", &hub.get_pairing_url()],
                flags,
                &defaults.flatten().collect::<Vec<_>>(),
            ]
            .concat(),
        )
    }

    /// Adds the real adapters to `PATH`. Returns a mock model, and the flags that run `adapter`
    /// against that model.
    pub fn set_up_real_adapter(&mut self, adapter: &str) -> (MockModel, Vec<String>) {
        machine::assert_network_is_loopback_only();
        self.prepend_to_path(&get_adapter_node_modules_directory().join(".bin"));
        let model = MockModel::start();
        let old_claude = get_adapter_node_modules_directory()
            .join("claude-agent-acp-0.76/dist/index.js")
            .display()
            .to_string();
        // OpenCode's npm package would need an install script, only to locate this executable.
        let opencode = format!(
            "{}/opencode-linux-x64/bin/opencode acp",
            get_adapter_node_modules_directory().display()
        );
        let (kind, command, key, route, model_name) = match adapter {
            "claude" => ("claude", "claude-agent-acp", "ANTHROPIC_API_KEY", "", None),
            "claude-0.76" => ("claude", old_claude.as_str(), "ANTHROPIC_API_KEY", "", None),
            "codex" => (
                "codex",
                "codex-acp",
                "OPENAI_API_KEY",
                "/v1",
                Some("gpt-5.5"),
            ),
            "gemini" => (
                "gemini",
                "gemini --acp",
                "GEMINI_API_KEY",
                "",
                Some("gemini-2.5-pro"),
            ),
            "goose" => (
                "goose",
                "goose acp",
                "ANTHROPIC_API_KEY",
                "",
                Some("claude-sonnet-4-5"),
            ),
            "opencode" => (
                "opencode",
                opencode.as_str(),
                "OPENAI_API_KEY",
                "",
                Some("any-model"),
            ),
            other => panic!("{other} is not claude, codex, gemini, goose or opencode"),
        };
        self.set_env(key, MODEL_KEY);
        let url = format!("{}{route}", model.server.url);
        let flags = ["--adapter", kind, "--command", command, "--model-url", &url]
            .into_iter()
            .chain(
                model_name
                    .into_iter()
                    .flat_map(|model_name| ["--model", model_name]),
            );
        let flags = flags.map(Into::into).collect();
        (model, flags)
    }

    /// Routes the HTTPS traffic of the daemon and the rooms to `model`. Returns the flags that let
    /// a room reach [`VENDOR_HOSTS`] without DNS, as `--network public` does with DNS.
    pub fn route_vendor_hosts_to_mock(&mut self, model: &MockModel) -> Vec<String> {
        let ca = TestCa::default();
        self.set_env("HTTPS_PROXY", model.start_mock_vendor_https_proxy(&ca));
        self.trust_ca(&ca);
        let flags = VENDOR_HOSTS.map(|host| ["--allow-host".into(), format!("{host}:443")]);
        flags.concat()
    }

    pub fn set_env(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.variables
            .insert(name.into(), value.as_ref().to_str().unwrap().into());
    }

    pub fn prepend_to_path(&mut self, directory: &Path) {
        self.set_env(
            "PATH",
            format!("{}:{}", directory.display(), self.variables["PATH"]),
        );
    }

    /// Makes the daemon and the rooms trust `ca` instead of the system's CAs.
    pub fn trust_ca(&mut self, ca: &TestCa) {
        let file = self.write_file("ca.pem", ca.to_pem());
        [
            "SSL_CERT_FILE",
            "NODE_EXTRA_CA_CERTS",
            "REQUESTS_CA_BUNDLE",
            "GIT_SSL_CAINFO",
            "PIP_CERT",
        ]
        .iter()
        .for_each(|name| self.set_env(name, &file));
    }

    pub fn build_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(&self.variables)
            .current_dir(&self.home)
            .stdin(Stdio::null());
        self.user.map(|user| command.uid(user).gid(user));
        command
    }

    pub fn run_harnessctl(&self, arguments: &[&str]) -> CommandOutput {
        CommandOutput::run_and_capture(self.build_command("harnessctl").args(arguments), "")
    }

    #[track_caller]
    pub fn run_harnessctl_expecting_success(&self, arguments: &[&str]) -> String {
        self.run_harnessctl(arguments).assert_exit_code(0)
    }

    /// Runs `harnessctl` with `arguments` and `--json`, and parses stdout. Ignores the exit code.
    #[track_caller]
    pub fn run_harnessctl_json(&self, arguments: &[&str]) -> Value {
        let output = self.run_harnessctl(&[arguments, &["--json"]].concat());
        serde_json::from_str(&output.stdout)
            .unwrap_or_else(|_| panic!("no JSON: {}{}", output.stdout, output.stderr))
    }

    /// Runs `script` on the host, asserts success, and returns the output.
    #[track_caller]
    pub fn run_host_shell(&self, script: &str) -> String {
        CommandOutput::run_and_capture(self.build_command("sh").args(["-ec", script]), "")
            .assert_exit_code(0)
    }

    #[track_caller]
    pub fn store_secret(&self, name: &str, value: &str) -> String {
        CommandOutput::run_and_capture(
            self.build_command("harnessctl").args(["env", "set", name]),
            value,
        )
        .assert_exit_code(0)
    }

    /// Writes `text` to `path`, relative to the home directory. The file is executable if `text`
    /// starts with `#!`.
    pub fn write_file(&self, path: impl AsRef<Path>, text: impl AsRef<str>) -> PathBuf {
        let file = self.home.join(path);
        let text = text.as_ref();
        let write_script = r#"mkdir -p "${0%/*}"; cat >"$0""#;
        CommandOutput::run_and_capture(
            self.build_command("sh")
                .args(["-ec", write_script])
                .arg(&file),
            text,
        )
        .assert_exit_code(0);
        if text.starts_with("#!") {
            fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
        }
        file
    }

    /// Returns the contents of `path`, relative to the home directory. Panics on a read error.
    #[track_caller]
    pub fn read_file(&self, path: impl AsRef<Path>) -> String {
        let path = self.home.join(path);
        match fs::read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into(),
            Err(error) => panic!("cannot read {}: {error}", path.display()),
        }
    }

    /// Waits until the file at `path` exists and contains `expected_text`.
    #[track_caller]
    pub fn wait_for_text_in_file(&self, path: impl AsRef<Path>, expected_text: &str) {
        let path = self.home.join(path);
        wait_until(&format!("{expected_text:?} in {}", path.display()), || {
            path.exists() && self.read_file(&path).contains(expected_text)
        });
    }

    pub fn get_workspace_path(&self) -> PathBuf {
        self.home.join("privos-harness").join(AGENT_ID)
    }

    pub fn get_room_path(&self, room: &str) -> PathBuf {
        self.get_workspace_path().join("rooms").join(room)
    }

    pub fn get_control_socket_path(&self) -> PathBuf {
        Path::new(&self.variables["XDG_RUNTIME_DIR"]).join("harnessd/control.sock")
    }

    pub fn read_daemon_log(&self) -> String {
        self.read_file("../daemon.log")
    }

    /// Returns the files under the temporary root that contain `text`, relative to the home
    /// directory.
    pub fn find_files_containing(&self, text: &str) -> Vec<String> {
        let grep_output = CommandOutput::run_and_capture(
            Command::new("grep")
                .args(["-rlFD", "skip", "-e", text])
                .arg(self.root.path()),
            "",
        );
        grep_output
            .stdout
            .lines()
            .map(|file| file.replace(&format!("{}/", self.home.display()), ""))
            .collect()
    }

    /// Starts the daemon if not already running, and waits for the control socket.
    pub fn start_daemon(&mut self) {
        if self.daemon.is_none() {
            let log = File::options()
                .create(true)
                .append(true)
                .open(self.root.path().join("daemon.log"))
                .unwrap();
            self.daemon = Some(
                self.build_command("harnessd")
                    .stderr(log)
                    .process_group(0)
                    .spawn()
                    .unwrap(),
            );
            wait_until("the daemon's socket", || {
                assert!(
                    self.daemon.as_mut().unwrap().try_wait().unwrap().is_none(),
                    "the daemon did not start"
                );
                UnixStream::connect(self.get_control_socket_path()).is_ok()
            });
        }
    }

    pub fn get_daemon_pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().id()
    }

    pub fn signal_daemon(&self, signal: Signal) {
        kill_process(Pid::from_child(self.daemon.as_ref().unwrap()), signal).unwrap();
    }

    pub fn stop_daemon(&mut self, signal: Signal) -> ExitStatus {
        self.signal_daemon(signal);
        self.wait_for_daemon_exit()
    }

    pub fn wait_for_daemon_exit(&mut self) -> ExitStatus {
        self.daemon.take().unwrap().wait().unwrap()
    }

    /// Stops the daemon with `signal`, starts a new one, and waits until `hub` receives a new
    /// hello.
    pub fn restart_daemon(&mut self, signal: Signal, hub: &MockHub) {
        self.stop_daemon(signal);
        let hello_count = hub.count_received_hellos();
        self.start_daemon();
        hub.wait_for_hello(hello_count + 1);
    }

    fn chown_test_directory_to_user(&self) {
        CommandOutput::run_and_capture(
            Command::new("chown")
                .args(["-R", &format!("{0}:{0}", self.user.unwrap())])
                .arg(self.root.path()),
            "",
        )
        .assert_exit_code(0);
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        if self.daemon.is_some() {
            self.stop_daemon(Signal::KILL);
        }
        if std::thread::panicking() && self.root.path().join("daemon.log").exists() {
            let log = self.read_daemon_log();
            eprintln!(
                "The end of the daemon's log:\n{}",
                &log[log.ceil_char_boundary(log.len().saturating_sub(3000))..]
            );
        }
        // A removed room can be too deep for the recursive deletion of the temporary directory.
        let trash = self.get_workspace_path().join("rooms/.trash");
        if trash.exists() {
            Command::new("rm").arg("-rf").arg(trash).output().ok();
        }
    }
}

pub fn to_str_slices(strings: &[String]) -> Vec<&str> {
    strings.iter().map(String::as_str).collect()
}
