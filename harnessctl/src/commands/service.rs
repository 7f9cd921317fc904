//! `harnessctl service`: manages harnessd as a systemd or launchd user service.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use clap::{Args, Subcommand};
use harness_proto::{
    Error, ErrorContext, Result,
    names::{RoomState, RunOutcome},
    service_manager::{
        LAUNCHD_LABEL, SYSTEMD_UNIT_NAME, USES_LAUNCHD, escape_plist_text, run_systemctl, {self},
    },
    v1::{AgentRequest, Done, Empty, Note},
};

use crate::{context::CliContext, formatting, output, prompt};

const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);

const UNIT_TEMPLATE: &str = include_str!("../../../systemd/harnessd.service");
const PLIST_TEMPLATE: &str = include_str!("../../../launchd/ai.privos.harnessd.plist");

#[derive(Subcommand)]
pub enum DaemonServiceSubcommand {
    /// Start harnessd now and at every login; after an upgrade, restart the daemon
    Install(ServiceRestartArgs),
    /// Restart harnessd; running turns and tasks get 20 s
    Restart(ServiceRestartArgs),
    /// Stop harnessd and remove the service; pairings and settings stay
    Uninstall,
    /// Show harnessd's log
    Logs {
        /// Keep printing new log lines
        #[arg(short, long)]
        follow: bool,
    },
}

#[derive(Args, Default)]
pub struct ServiceRestartArgs {
    /// First wait until no turn or task is running
    #[arg(long)]
    when_idle: bool,
}

impl DaemonServiceSubcommand {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        if let Self::Install(ServiceRestartArgs { when_idle: true })
        | Self::Restart(ServiceRestartArgs { when_idle: true }) = self
        {
            wait_until_daemon_idle(context).await?;
        }
        let done = match self {
            Self::Install(_) => install_service(context)?,
            Self::Restart(_) if !service_manager::is_daemon_service_installed() => {
                return Err(
                    Error::invalid_usage("The service is not installed").with_hint(
                        "Run `harnessctl service install`, or restart `harnessd` yourself.",
                    ),
                );
            }
            Self::Restart(_) => {
                restart_service(context).map(|()| Done::new("Restarted harnessd."))?
            }
            Self::Uninstall => uninstall_service(context)?,
            Self::Logs { follow } => return print_daemon_service_logs(context, follow),
        };
        context.print_rpc_confirmation(Ok(done.into()))
    }
}

/// Uses only RPCs that every daemon version supports, because the old version is still running.
async fn wait_until_daemon_idle(context: &CliContext) -> Result<()> {
    let Ok(mut api) = context.connect_to_daemon().await else {
        return Ok(());
    };
    let _spinner = context.start_spinner("Waiting until no turn or task is running");
    loop {
        let runs = api.list_tasks(Empty {}).await?.into_inner().runs;
        let agents = api
            .status(AgentRequest::default())
            .await?
            .into_inner()
            .agents;
        let mut rooms = agents.iter().flat_map(|agent| &agent.rooms);
        if runs.iter().all(|run| run.outcome != RunOutcome::Running)
            && rooms.all(|room| room.state != RoomState::Running && room.queued == 0)
        {
            return Ok(());
        }
        tokio::time::sleep(IDLE_POLL_INTERVAL).await;
    }
}

fn restart_service(context: &CliContext) -> Result<()> {
    let restarted = match USES_LAUNCHD {
        true => service_manager::load_launch_agent(LAUNCHD_LABEL, &get_service_unit_path(context)),
        false => run_systemctl(&["restart", SYSTEMD_UNIT_NAME]).map(drop),
    };
    restarted.map_err(|error| error.with_hint("`harnessctl service logs` shows the cause."))
}

fn install_service(context: &CliContext) -> Result<Done> {
    let sibling_executable = env::current_exe()
        .ok()
        .map(|current_executable| current_executable.with_file_name("harnessd"))
        .filter(|daemon_path| daemon_path.is_file());
    let daemon_path = sibling_executable
        .or_else(|| which::which("harnessd").ok())
        .ok_or_else(|| {
            Error::action_required("harnessd is not installed beside harnessctl or on the PATH")
        })?;
    let file = get_service_unit_path(context);
    let log = get_launchd_log_path(context);
    if !USES_LAUNCHD {
        run_systemctl(&["show-environment"]).map_err(|error| {
            error.with_hint(
                "Without a systemd user session, run `harnessd` in a terminal, or under your own \
             supervisor.",
            )
        })?;
    }
    let text = if USES_LAUNCHD {
        render_daemon_launchd_plist(&daemon_path, &log)
    } else {
        render_daemon_systemd_unit(&daemon_path)
    };
    let mut directories = [file.parent(), log.parent().filter(|_| USES_LAUNCHD)]
        .into_iter()
        .flatten();
    directories
        .try_for_each(fs::create_dir_all)
        .and_then(|()| fs::write(&file, text))
        .context(format_args!("Cannot write {}", file.display()))?;
    if !USES_LAUNCHD {
        run_systemctl(&["daemon-reload"])?;
        run_systemctl(&["enable", SYSTEMD_UNIT_NAME])?;
    }
    restart_service(context)?;
    let survives_logout = USES_LAUNCHD
        || service_manager::is_systemd_linger_enabled()
        || context.interactive
            && prompt::ask_confirmation("Keep harnessd running after you log out?", true)?
            && service_manager::enable_systemd_linger().is_ok();
    let notes = Vec::from_iter((!survives_logout).then(|| {
        Note::info("It stops when you log out, unless you run `loginctl enable-linger`.")
    }));
    Ok(Done {
        notes,
        ..Done::new("harnessd runs now, and at every login.")
    })
}

fn uninstall_service(context: &CliContext) -> Result<Done> {
    let file = get_service_unit_path(context);
    if !service_manager::is_daemon_service_installed() && !file.exists() {
        return Ok(Done::new("The service is not installed."));
    }
    match USES_LAUNCHD {
        true => service_manager::unload_launch_agent(LAUNCHD_LABEL),
        false => drop(run_systemctl(&["disable", "--now", SYSTEMD_UNIT_NAME])?),
    }
    if file.exists() {
        fs::remove_file(&file).context(format_args!("Cannot remove {}", file.display()))?;
    }
    Ok(Done::new(
        "Stopped harnessd and removed its service. Pairings, settings and workspaces stay.",
    ))
}

fn print_daemon_service_logs(context: &CliContext, follow: bool) -> Result<()> {
    if !service_manager::is_daemon_service_installed() && !get_service_unit_path(context).exists() {
        return Err(
            Error::invalid_usage("The service is not installed, so it has no log")
                .with_hint("When started manually, harnessd logs to standard error."),
        );
    }
    let mut reader = Command::new(if USES_LAUNCHD { "tail" } else { "journalctl" });
    reader.args(["-n", "200"]).args(follow.then_some("-f"));
    match USES_LAUNCHD {
        true => reader.arg(get_launchd_log_path(context)),
        false => reader
            .args(["--user-unit", SYSTEMD_UNIT_NAME, "--no-pager", "--quiet"])
            .args(["--output=json", "--all"]),
    };
    if USES_LAUNCHD || context.json {
        return Err(reader.exec()).context("Cannot read the log");
    }
    // The agent and the room are journal fields, which journalctl's default output omits.
    let mut reader = reader
        .stdout(Stdio::piped())
        .spawn()
        .context("Cannot read the log")?;
    let entries = reader
        .stdout
        .take()
        .into_iter()
        .flat_map(|entries| BufReader::new(entries).lines());
    for entry in entries.map_while(Result::ok) {
        let entry: serde_json::Value = serde_json::from_str(&entry).unwrap_or_default();
        let get_field = |name: &str| entry[name].as_str();
        let at_ms = get_field("__REALTIME_TIMESTAMP")
            .and_then(|at| at.parse::<i64>().ok())
            .unwrap_or(0)
            / 1000;
        let scope_prefix =
            Vec::from_iter(get_field("AGENT").into_iter().chain(get_field("ROOM"))).join("/");
        let scope_prefix = if scope_prefix.is_empty() {
            scope_prefix
        } else {
            scope_prefix + ": "
        };
        output::print_without_wrapping(&format!(
            "{} {scope_prefix}{}\n",
            formatting::format_local_time(at_ms, "%b %d %T"),
            get_field("MESSAGE").unwrap_or_default()
        ));
    }
    match reader.wait().context("Cannot read the log")?.success() {
        true => Ok(()),
        false => Err(Error::failed("journalctl failed")),
    }
}

/// Returns the last lines of the service's journal, without quoted text. `None` if there are none.
pub fn read_service_log_summaries() -> Option<Vec<String>> {
    if USES_LAUNCHD || !service_manager::is_daemon_service_installed() {
        return None;
    }
    let output = Command::new("journalctl")
        .args(["-n", "200", "--user-unit", SYSTEMD_UNIT_NAME])
        .args(["--no-pager", "--quiet", "--output=json", "--all"])
        .output()
        .ok()?;
    let format_entry = |line: &str| {
        let entry: serde_json::Value = serde_json::from_str(line).ok()?;
        let microseconds = entry["__REALTIME_TIMESTAMP"].as_str()?.parse().ok()?;
        let time = jiff::Timestamp::from_microsecond(microseconds).ok()?;
        let summary = harness_proto::text::remove_quoted_text(entry["MESSAGE"].as_str()?);
        Some(format!("{time:.0} {summary}"))
    };
    let stdout = String::from_utf8_lossy(&output.stdout);
    let lines: Vec<_> = stdout.lines().filter_map(format_entry).collect();
    (!lines.is_empty()).then_some(lines)
}

fn get_service_unit_path(context: &CliContext) -> PathBuf {
    service_manager::get_service_unit_directory(&context.app_paths).join(if USES_LAUNCHD {
        format!("{LAUNCHD_LABEL}.plist")
    } else {
        SYSTEMD_UNIT_NAME.into()
    })
}

fn get_launchd_log_path(context: &CliContext) -> PathBuf {
    context
        .app_paths
        .home
        .join("Library/Logs/harnessd/harnessd.log")
}

fn render_daemon_systemd_unit(daemon_path: &Path) -> String {
    UNIT_TEMPLATE.replace(
        "/usr/bin/harnessd",
        &service_manager::format_systemd_exec_start(&[&daemon_path.to_string_lossy()]),
    )
}

fn render_daemon_launchd_plist(daemon_path: &Path, log: &Path) -> String {
    let [daemon_path, log] =
        [daemon_path, log].map(|path| escape_plist_text(&path.to_string_lossy()));
    PLIST_TEMPLATE
        .replace("@LOG@", &log)
        .replacen("@HARNESSD@", &daemon_path, 1)
}

#[cfg(test)]
mod tests {
    use plist::Value;

    use super::*;

    #[test]
    fn launchd_plist_when_rendered_has_documented_keys_and_types() {
        let text = render_daemon_launchd_plist(Path::new("/a & <b>/harnessd"), Path::new("/log"));
        let expected = [
            ("Label", Value::from(LAUNCHD_LABEL)),
            (
                "ProgramArguments",
                vec![Value::from("/a & <b>/harnessd")].into(),
            ),
            ("RunAtLoad", true.into()),
            (
                "KeepAlive",
                Value::Dictionary([("SuccessfulExit", false)].into_iter().collect()),
            ),
            ("ThrottleInterval", 30.into()),
            ("ExitTimeOut", 45.into()),
            ("Umask", 0o077.into()),
            ("StandardErrorPath", "/log".into()),
        ];
        assert_eq!(
            Value::from_reader_xml(text.as_bytes()).unwrap(),
            Value::Dictionary(expected.into_iter().collect())
        );
    }
}
