//! The task file. A loaded [`Task`] has only absolute paths, so a copy is independent of the file's
//! location.

use std::{
    num::{NonZeroU8, NonZeroU32},
    path::{Path, PathBuf},
    time::Duration,
};

use harness_proto::{
    Error, Result,
    names::{MachinePolicy, TaskCapability},
};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::{
    domain::ids::TaskName,
    settings::{
        FileFormatVersion, HttpsOrigin, MaxHarnessInputBytes, {self},
    },
    util::{env::EnvVariableMap, files, net::NetworkDestination, paths},
};

/// Upper bound of `limits.output-bytes`. A run record includes the output, and must fit in one API
/// message.
const MAX_OUTPUT_BYTES: u32 = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct TaskDefinition {
    version: FileFormatVersion,
    pub name: TaskName,
    pub goal: String,
    #[serde(default)]
    pub evidence: String,
    /// The working directory of the owner's commands, and the base of relative paths. Defaults to
    /// the task file's directory.
    #[serde(default)]
    pub directory: PathBuf,
    #[serde(default)]
    pub actions: Vec<TaskFileAction>,
    #[serde(default)]
    pub env: EnvVariableMap,
    /// Whether an agent's commands run as a transaction. If false, the live tree is written.
    #[serde(default = "default_undo")]
    pub undo: bool,
    /// Whether the owner's commands always run in the sandbox. Like each key added after 0.2.0, the
    /// key is omitted at the default value, so that the digests of older tasks do not change.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sandbox: bool,
    #[serde(default)]
    pub reach: TaskAccessGrants,
    #[serde(default = "list_all_capabilities")]
    pub forbid: Vec<TaskCapability>,
    #[serde(default)]
    pub limits: TaskLimits,
    pub proof: TaskProofCommand,
    pub policy: Option<MachinePolicy>,
    /// The canonical path of the file that the task was first read from.
    #[serde(default)]
    pub source: PathBuf,
}

/// A program followed by arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct CommandArgv(pub Vec<String>);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, rename_all_fields = "kebab-case")]
#[serde(expecting = "an action is a list that starts with a program, or \
                 { command = [\"…\"], exit-codes = [0, 1] }")]
pub enum TaskFileAction {
    Plain(CommandArgv),
    Lenient {
        command: CommandArgv,
        #[serde(default)]
        exit_codes: Vec<u8>,
    },
}

/// A network origin that a task's commands may connect to.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum TaskNetworkOrigin {
    Https(HttpsOrigin),
    /// A localhost port, for the owner's commands only.
    Loopback(u16),
}

/// A duration, written as a number of seconds or as a string such as `"500ms"`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value", into = "f64")]
pub struct TaskFileDuration(Duration);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskAccessGrants {
    pub paths: Vec<PathBuf>,
    pub read: Vec<PathBuf>,
    pub executables: Vec<String>,
    pub origins: Vec<TaskNetworkOrigin>,
    pub services: Vec<String>,
    pub edit: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct TaskLimits {
    pub seconds: NonZeroU32,
    pub input_bytes: MaxHarnessInputBytes,
    pub output_bytes: u32,
    pub attempts: NonZeroU8,
    pub undo_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct TaskProofCommand {
    pub command: CommandArgv,
    #[serde(default)]
    pub exit_code: u8,
    #[serde(default)]
    pub stdout_contains: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub stdout_starts_with: String,
    /// The proof's dependencies other than the program. An agent may not change these files.
    #[serde(default)]
    pub files: Vec<PathBuf>,
    /// Whether the proof's program is the tool that the task installs.
    #[serde(default)]
    pub installs_program: bool,
    pub wait: Option<TaskFileDuration>,
    pub stable_for: Option<TaskFileDuration>,
}

impl Default for TaskLimits {
    fn default() -> Self {
        Self {
            seconds: const { NonZeroU32::new(300).unwrap() },
            input_bytes: MaxHarnessInputBytes::default(),
            output_bytes: 64 << 10,
            attempts: const { NonZeroU8::new(3).unwrap() },
            undo_bytes: 1 << 30,
        }
    }
}

fn list_all_capabilities() -> Vec<TaskCapability> {
    TaskCapability::VARIANTS.into()
}

fn default_undo() -> bool {
    true
}

impl TaskFileAction {
    pub fn command(&self) -> &CommandArgv {
        let (Self::Plain(command) | Self::Lenient { command, .. }) = self;
        command
    }

    /// Returns the exit codes that count as success.
    pub fn accepted_exit_codes(&self) -> &[u8] {
        match self {
            Self::Lenient { exit_codes, .. } if !exit_codes.is_empty() => exit_codes,
            _ => &[0],
        }
    }
}

impl TaskNetworkOrigin {
    pub fn as_https(&self) -> Option<&HttpsOrigin> {
        match self {
            Self::Https(origin) => Some(origin),
            Self::Loopback(_) => None,
        }
    }

    pub fn to_network_destination(&self) -> Option<NetworkDestination> {
        NetworkDestination::from_url(&String::from(self.clone()).parse().ok()?)
    }
}

impl TryFrom<String> for TaskNetworkOrigin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let port = text
            .strip_prefix("http://localhost:")
            .or(text.strip_prefix("http://127.0.0.1:"));
        match port.and_then(|port| port.parse().ok()) {
            Some(port) => Ok(Self::Loopback(port)),
            None => text
                .try_into()
                .map(Self::Https)
                .map_err(|reason| format!("{reason}. A task may also name http://localhost:PORT")),
        }
    }
}

impl From<TaskNetworkOrigin> for String {
    fn from(origin: TaskNetworkOrigin) -> Self {
        match origin {
            TaskNetworkOrigin::Https(origin) => origin.to_string(),
            TaskNetworkOrigin::Loopback(port) => format!("http://localhost:{port}"),
        }
    }
}

impl TryFrom<serde_json::Value> for TaskFileDuration {
    type Error = &'static str;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        let parse_duration_text = || {
            Some(
                value
                    .as_str()?
                    .parse::<jiff::SignedDuration>()
                    .ok()?
                    .as_secs_f64(),
            )
        };
        let seconds = value
            .as_f64()
            .or_else(parse_duration_text)
            .filter(|seconds| (0.0..=86_400.0).contains(seconds));
        seconds
            .map(|seconds| Self(Duration::from_secs_f64(seconds)))
            .ok_or("expected a duration of at most one day, in seconds or like \"500ms\" or \"2m\"")
    }
}

impl From<TaskFileDuration> for f64 {
    fn from(TaskFileDuration(duration): TaskFileDuration) -> Self {
        duration.as_secs_f64()
    }
}

impl From<TaskFileDuration> for Duration {
    fn from(TaskFileDuration(duration): TaskFileDuration) -> Self {
        duration
    }
}

impl TryFrom<Vec<String>> for CommandArgv {
    type Error = &'static str;

    fn try_from(argv: Vec<String>) -> Result<Self, Self::Error> {
        let is_valid = argv.first().is_some_and(|program| !program.is_empty())
            && !argv.iter().any(|argument| argument.contains('\0'));
        is_valid
            .then_some(Self(argv))
            .ok_or("a command is a list that starts with a program, and has no NUL")
    }
}

impl TaskDefinition {
    pub fn load_task_file(file: &Path, home: &Path) -> Result<Self> {
        let text = files::read_optional_text_file(file)?.ok_or_else(|| {
            Error::invalid_usage(format!("There is no task file {}", file.display()))
        })?;
        let mut task: Self =
            if text.trim_start().starts_with('{') || file.extension() == Some("json".as_ref()) {
                serde_json::from_str(&text)
                    .map_err(|error| Error::invalid_usage(format!("{}: {error}", file.display())))?
            } else {
                settings::parse_toml(file, &text)?
            };
        if task.limits.output_bytes > MAX_OUTPUT_BYTES {
            return Err(Error::invalid_usage(format!(
                "{}: output-bytes is over {MAX_OUTPUT_BYTES}, got {}",
                file.display(),
                task.limits.output_bytes
            )));
        }
        let is_invalid = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        if let Some((name, _)) = task.env.iter().find(is_invalid) {
            return Err(Error::invalid_usage(format!(
                "{}: {name:?} in `env` is not a valid environment variable",
                file.display()
            )));
        }
        task.directory = paths::resolve_path_symlinks(&files::expand_to_absolute_path(
            &task.directory,
            file.parent().unwrap_or(file),
            home,
        ));
        let to_absolute = |path: &Path| files::expand_to_absolute_path(path, &task.directory, home);
        for path in task
            .reach
            .paths
            .iter_mut()
            .chain(&mut task.reach.read)
            .chain(&mut task.proof.files)
        {
            *path = to_absolute(path);
        }
        let arguments = task
            .actions
            .iter_mut()
            .map(
                |(TaskFileAction::Plain(command) | TaskFileAction::Lenient { command, .. })| {
                    command
                },
            )
            .chain([&mut task.proof.command])
            .flat_map(|CommandArgv(arguments)| arguments.iter_mut().enumerate());
        for (index, argument) in arguments.chain(
            task.reach
                .executables
                .iter_mut()
                .map(|program| (0, program)),
        ) {
            if argument == "~" || argument.starts_with("~/") || index == 0 && argument.contains('/')
            {
                *argument = to_absolute(Path::new(argument)).display().to_string();
            }
        }
        for value in task.env.values_mut() {
            let expand_home = |part: &str| match part.strip_prefix('~') {
                Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                    format!("{}{rest}", home.display())
                }
                _ => part.into(),
            };
            *value = Vec::from_iter(value.split(':').map(expand_home)).join(":");
        }
        if task.source.as_os_str().is_empty() {
            task.source = paths::resolve_path_symlinks(file);
        }
        Ok(task)
    }

    /// Returns a task with an empty reach, and with `argv` as the proof.
    pub fn from_proof_command(name: &str, argv: &[String]) -> Result<Self> {
        let task =
            serde_json::json!({"version": 1, "name": name, "goal": "", "proof": {"command": argv}});
        harness_proto::ErrorContext::context(serde_json::from_value(task), "Invalid command")
    }

    /// Returns a copy without `goal` and `evidence`, which grant nothing and may contain secrets.
    pub fn without_goal_and_evidence(&self) -> Self {
        Self {
            goal: String::new(),
            evidence: String::new(),
            ..self.clone()
        }
    }

    /// Returns the owner's commands: the actions, then the proof.
    pub fn list_action_and_proof_commands(&self) -> impl Iterator<Item = &CommandArgv> {
        let actions = self.actions.iter().map(TaskFileAction::command);
        actions.chain([&self.proof.command])
    }

    pub fn resolve_effective_policy(&self, machine_policy: MachinePolicy) -> MachinePolicy {
        self.policy.map_or(machine_policy, |task_policy| {
            task_policy.min(machine_policy)
        })
    }

    pub fn check_task_paths_exist(&self) -> Result<()> {
        match self
            .reach
            .paths
            .iter()
            .chain(&self.reach.read)
            .chain(&self.proof.files)
            .find(|path| !path.exists())
        {
            Some(path) => Err(Error::action_required(format!(
                "The task names {}, which does not exist",
                path.display()
            ))
            .with_hint(
                "Create the path, or correct the task. Relative paths start from the task file's \
                directory.",
            )),
            None => Ok(()),
        }
    }

    /// Returns the canonical writable directories. `untrusted` lists the paths that other sandboxes
    /// can write.
    pub fn resolve_writable_roots(&self, untrusted: &[PathBuf]) -> Vec<PathBuf> {
        paths::resolve_writable_roots(self.reach.paths.iter().map(PathBuf::as_path), untrusted)
    }
}
