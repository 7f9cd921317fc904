//! Runs the host's `git` program on the daemon's repositories.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use harness_proto::{Error, Result};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};

use crate::{
    domain::condition::ConditionKind,
    sandbox::{
        HostContext, ProgramSearchPath, Sandbox, SandboxProcessSpec, SandboxedProcess, StdioPipes,
    },
    secrets,
    util::{files, paths},
};

/// For a command that only queries a local repository.
const QUERY_TIMEOUT: Duration = Duration::from_secs(600);
/// For a whole clone, push, repack or LFS transfer.
pub(super) const TRANSFER_TIMEOUT: Duration = Duration::from_secs(4 * 3600);
/// How long a transfer may report no progress. Over SSH, Git has no such timeout.
const UPSTREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// Publishes the latest progress line of a transfer.
pub type GitProgressSender = watch::Sender<String>;

/// Receives an upstream's URL, the kind of access, and Git's error output after a failure.
pub(super) type UpstreamAccessObserver = dyn Fn(&str, ConditionKind, Option<&str>) + Send + Sync;

#[derive(Clone)]
pub struct HostGitRunner {
    host: Arc<HostContext>,
    /// The path of `git` in `search_path`.
    program: String,
    /// Contains no directory that a sandbox can write.
    search_path: ProgramSearchPath,
    uses_global_config: bool,
    pub(super) access_observer: Option<Arc<UpstreamAccessObserver>>,
}

/// The builder for one Git invocation.
pub(super) struct GitCommand {
    job: SandboxProcessSpec,
    host: Arc<HostContext>,
    config_entries: Vec<(String, String)>,
    input: Vec<u8>,
    timeout: Duration,
    /// The longest time with no output on standard error.
    idle_timeout: Option<Duration>,
    progress: Option<GitProgressSender>,
}

pub(super) struct GitOutput {
    pub succeeded: bool,
    pub stdout: String,
    /// With secrets and URL credentials redacted.
    pub stderr: String,
}

impl HostGitRunner {
    /// `sandbox_writable_directories` are the owner's directories that a sandbox can write.
    pub async fn new(
        host: &Arc<HostContext>,
        trusted_path: &ProgramSearchPath,
        sandbox_writable_directories: &[PathBuf],
    ) -> Result<Self> {
        let search_path = trusted_path.clone();
        let program = files::run_blocking(move || Ok(search_path.find_program("git")))
            .await?
            .ok_or_else(|| Error::action_required("--repo needs Git, which is not installed"))?;
        let mut git = Self {
            host: host.clone(),
            program: program.display().to_string(),
            search_path: trusted_path.clone(),
            uses_global_config: true,
            access_observer: None,
        };
        // The owner's global config can name programs to run, so Git reads that config only if no
        // sandbox can write any of the config files.
        if !sandbox_writable_directories.is_empty() {
            let arguments = [
                "config",
                "--global",
                "--includes",
                "--list",
                "--show-origin",
                "--null",
            ];
            let listing = git
                .build_git_command(Path::new("/"), &arguments)
                .run_and_capture_output()
                .await?
                .stdout;
            let config_files = git.list_global_git_config_files(&listing);
            let writable = sandbox_writable_directories.to_vec();
            git.uses_global_config = files::run_blocking(move || {
                Ok(!config_files
                    .iter()
                    .any(|file| paths::resolves_into_untrusted_directory(file, &writable)))
            })
            .await?;
        }
        Ok(git)
    }

    /// Adds a hint to `error` if the owner's global config, which may name the credential helper,
    /// is not read.
    pub(super) fn explain_ignored_config(&self, error: Error) -> Error {
        if self.uses_global_config {
            return error;
        }
        error.with_hint(
            "The owner's global Git config, with its credential helpers, is ignored because a \
             room can write it. The owner can make that --mount read-only, or narrow it.",
        )
    }

    pub fn find_lfs_program(&self) -> Option<PathBuf> {
        self.search_path.find_program("git-lfs")
    }

    pub(super) fn build_git_command(&self, directory: &Path, arguments: &[&str]) -> GitCommand {
        let argv = [self.program.as_str()]
            .iter()
            .chain(arguments)
            .map(ToString::to_string)
            .collect();
        let mut job = SandboxProcessSpec::new_for_host_program(argv, &self.search_path, directory);
        job.env.retain(|name, _| {
            !["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"].contains(&name.as_str())
        });
        let mut command = GitCommand {
            job,
            host: self.host.clone(),
            config_entries: Vec::new(),
            input: Vec::new(),
            timeout: QUERY_TIMEOUT,
            idle_timeout: None,
            progress: None,
        }
        .with_env("GIT_TERMINAL_PROMPT", "0")
        .with_git_config("safe.bareRepository", "all")
        .with_git_config("http.lowSpeedLimit", "1")
        .with_git_config("http.lowSpeedTime", "120");
        if !self.uses_global_config {
            command = command.with_env("GIT_CONFIG_GLOBAL", "/dev/null");
        }
        command
    }

    /// Returns the paths of the global config files, existing or not, and of the files that
    /// `listing` includes.
    fn list_global_git_config_files(&self, listing: &str) -> Vec<PathBuf> {
        let app_paths = &self.host.paths;
        let fields: Vec<_> = listing.split('\0').collect();
        let included = fields.chunks_exact(2).filter_map(|entry| {
            let origin = Path::new(entry[0].strip_prefix("file:")?);
            let (key, value) = entry[1].split_once('\n')?;
            key.starts_with("include")
                .then_some(files::expand_to_absolute_path(
                    value,
                    origin.parent()?,
                    &app_paths.home,
                ))
        });
        included
            .chain([
                app_paths.home.join(".gitconfig"),
                app_paths.user_config.join("git/config"),
            ])
            .collect()
    }
}

impl GitCommand {
    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.job.env.insert(name.into(), value.into());
        self
    }

    pub fn with_git_config(mut self, key: &str, value: &str) -> Self {
        self.config_entries.push((key.into(), value.into()));
        self
    }

    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Kills Git after [`UPSTREAM_IDLE_TIMEOUT`] without progress.
    pub fn with_idle_timeout(mut self) -> Self {
        self.idle_timeout = Some(UPSTREAM_IDLE_TIMEOUT);
        self
    }

    pub fn with_progress_sender(mut self, progress: GitProgressSender) -> Self {
        self.progress = Some(progress);
        self
    }

    pub fn with_stdin_lines(mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for line in lines {
            self.input.extend(line.as_ref().bytes().chain([b'\n']));
        }
        self
    }

    /// Git and all descendants are killed when the returned process is dropped or the daemon exits.
    pub async fn spawn(mut self) -> Result<(SandboxedProcess, StdioPipes)> {
        // Config is passed in the environment, because other users can read a command line.
        self.job.env.insert(
            "GIT_CONFIG_COUNT".into(),
            self.config_entries.len().to_string(),
        );
        for (index, (key, value)) in self.config_entries.into_iter().enumerate() {
            self.job.env.insert(format!("GIT_CONFIG_KEY_{index}"), key);
            self.job
                .env
                .insert(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        let (process, pipes, _) = Sandbox::new_unsandboxed(&self.host)
            .spawn_sandbox_process(self.job)
            .await?;
        Ok((process, pipes))
    }

    pub async fn run_and_capture_output(mut self) -> Result<GitOutput> {
        let (stderr_sender, stderr) = mpsc::channel(4);
        self.job.stderr = Some(stderr_sender);
        let input = std::mem::take(&mut self.input);
        let total_timeout = self.timeout;
        let idle_timeout = self.idle_timeout.unwrap_or(total_timeout);
        let idle = forward_progress_until_idle_timeout(stderr, idle_timeout, self.progress.take());
        let mut timeout_message = String::new();
        let timed_out = async {
            timeout_message = match timeout(total_timeout, idle).await {
                Ok(()) => format!("no progress for {} s", idle_timeout.as_secs()),
                Err(_) => format!("not finished after {} s", total_timeout.as_secs()),
            };
        };
        let (process, pipes) = self.spawn().await?;
        let (stdout, mut exit) = process
            .run_to_completion(pipes, &input, MAX_OUTPUT_BYTES, timed_out)
            .await;
        if !timeout_message.is_empty() {
            exit.stderr += &format!("\nfatal: timed out: {timeout_message}\n");
        }
        let is_truncated = stdout.len() > MAX_OUTPUT_BYTES;
        if is_truncated {
            let limit = MAX_OUTPUT_BYTES >> 20;
            exit.stderr += &format!("\nfatal: Git's output is over the limit of {limit} MiB\n");
        }
        Ok(GitOutput {
            succeeded: !is_truncated && exit.status.is_some_and(|status| status.success()),
            stdout: String::from_utf8_lossy(&stdout).into(),
            stderr: secrets::redact_url_credentials(&exit.stderr),
        })
    }

    /// Returns stdout if Git succeeds, or else an error with the last lines of stderr.
    pub async fn run_for_stdout(self) -> Result<String> {
        let output = self.run_and_capture_output().await?;
        if output.succeeded {
            return Ok(output.stdout);
        }
        // Each line of progress ends in a carriage return, and is overwritten by the next.
        let lines: Vec<_> = output
            .stderr
            .lines()
            .filter_map(|line| line.rsplit('\r').next())
            .collect();
        Err(Error::failed(
            lines[lines.len().saturating_sub(6)..].join("\n").trim(),
        ))
    }
}

/// Passes the percentages in `stderr` to `progress`, and returns after `idle_timeout` of no output.
async fn forward_progress_until_idle_timeout(
    mut stderr: mpsc::Receiver<Vec<u8>>,
    idle_timeout: Duration,
    progress: Option<GitProgressSender>,
) {
    while let Ok(chunk) = timeout(idle_timeout, stderr.recv()).await {
        let Some(chunk) = chunk else {
            return std::future::pending().await;
        };
        let text = String::from_utf8_lossy(&chunk);
        if let Some(progress) = &progress
            && let Some(line) = text.rsplit(['\r', '\n']).find(|line| line.contains("% ("))
        {
            let line = line.trim_start_matches("remote: ").trim();
            progress.send_replace(secrets::redact_url_credentials(line));
        }
    }
}
