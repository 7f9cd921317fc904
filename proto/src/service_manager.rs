//! The user's service manager, systemd or launchd: unit file locations, quoting rules, and wrappers
//! for `systemctl`, `loginctl` and `launchctl`.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::{Error, ErrorContext, Result, app_paths::AppPaths};

pub const USES_LAUNCHD: bool = cfg!(target_os = "macos");
pub const SYSTEMD_UNIT_NAME: &str = "harnessd.service";
pub const LAUNCHD_LABEL: &str = "ai.privos.harnessd";
/// The `PATH` for the service manager's programs. No room can write to these directories.
pub const SYSTEM_PATH: &str = "/usr/bin:/bin:/run/current-system/sw/bin";

const LAUNCHD_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Returns the directory of the user's systemd units or launch agents.
pub fn get_service_unit_directory(app_paths: &AppPaths) -> PathBuf {
    if USES_LAUNCHD {
        app_paths.home.join("Library/LaunchAgents")
    } else {
        app_paths.user_config.join("systemd/user")
    }
}

/// Quotes `argument` for a unit file, so that systemd neither splits the value nor expands
/// specifiers.
pub fn quote_systemd_argument(argument: &str) -> String {
    let mut quoted = String::from('"');
    for character in argument.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            '%' => quoted.push_str("%%"),
            control if control.is_ascii_control() => {
                quoted.push_str(&format!("\\x{:02x}", u32::from(control)))
            }
            other => quoted.push(other),
        }
    }
    quoted + "\""
}

/// Formats `argv` as an `ExecStart=` value. The leading colon disables the expansion of `$`.
pub fn format_systemd_exec_start(argv: &[&str]) -> String {
    format!(
        ":{}",
        argv.iter()
            .map(|argument| quote_systemd_argument(argument))
            .collect::<Vec<_>>()
            .join(" ")
    )
}

/// Escapes `text` as XML character data for a property list.
pub fn escape_plist_text(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

/// Returns the launchd domain of this user's login session.
pub fn get_launchd_domain() -> String {
    format!("gui/{}", rustix::process::getuid().as_raw())
}

pub fn run_systemctl(arguments: &[&str]) -> Result<String> {
    run_service_manager_tool("systemctl", &[&["--user"], arguments].concat())
}

pub fn run_launchctl(arguments: &[&str]) -> Result<String> {
    run_service_manager_tool("launchctl", arguments)
}

/// Stops a launch agent and waits until launchd has released `label`. `bootout` does not wait.
pub fn unload_launch_agent(label: &str) {
    let target = format!("{}/{label}", get_launchd_domain());
    run_launchctl(&["bootout", &target]).ok();
    // The daemon's own `ExitTimeOut` is 45 s.
    let deadline = Instant::now() + Duration::from_secs(50);
    while run_launchctl(&["print", &target]).is_ok() && Instant::now() < deadline {
        thread::sleep(LAUNCHD_POLL_INTERVAL);
    }
}

/// Starts the launch agent defined by `plist`, replacing any loaded agent with the same `label`.
pub fn load_launch_agent(label: &str, plist: &Path) -> Result<()> {
    unload_launch_agent(label);
    let bootstrap =
        || run_launchctl(&["bootstrap", &get_launchd_domain(), &plist.to_string_lossy()]);
    // `bootstrap` can fail briefly even after the label is released, so retry.
    for _ in 0..20 {
        if bootstrap().is_ok() {
            return Ok(());
        }
        thread::sleep(LAUNCHD_POLL_INTERVAL);
    }
    bootstrap().map(drop)
}

/// Whether harnessd starts at login.
pub fn is_daemon_service_installed() -> bool {
    if USES_LAUNCHD {
        run_launchctl(&[
            "print",
            &format!("{}/{LAUNCHD_LABEL}", get_launchd_domain()),
        ])
    } else {
        run_systemctl(&["is-enabled", SYSTEMD_UNIT_NAME])
    }
    .is_ok()
}

/// Whether this user's services keep running after the last logout.
pub fn is_systemd_linger_enabled() -> bool {
    let user_id = rustix::process::getuid().as_raw().to_string();
    run_service_manager_tool(
        "loginctl",
        &["show-user", &user_id, "--property=Linger", "--value"],
    )
    .is_ok_and(|value| value == "yes")
}

pub fn enable_systemd_linger() -> Result<String> {
    run_service_manager_tool("loginctl", &["enable-linger"])
}

fn run_service_manager_tool(program: &str, arguments: &[&str]) -> Result<String> {
    let command_line = format!("`{program} {}`", arguments.join(" "));
    let output = Command::new(program)
        .args(arguments)
        .env("PATH", SYSTEM_PATH)
        .stdin(Stdio::null())
        .output()
        .context(format_args!("Cannot run {command_line}"))?;
    if output.status.success() {
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    } else {
        let error_output = [output.stderr, output.stdout].concat();
        Err(Error::failed(format!(
            "{command_line} failed: {}",
            String::from_utf8_lossy(&error_output).trim()
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unit_command_with_special_characters_is_escaped() {
        assert_eq!(
            format_systemd_exec_start(&["/a b/100%/d", "$X\"\n;"]),
            r#":"/a b/100%%/d" "$X\"\x0a;""#
        );
    }
}
