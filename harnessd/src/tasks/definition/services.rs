//! The allow-listed commands on user services. The daemon runs these outside the sandbox, because
//! no sandbox has access to the bus.

use harness_proto::service_manager;

const START_VERBS: [&str; 2] = ["start", "restart"];
const QUERY_VERBS: [&str; 3] = ["is-active", "is-enabled", "is-failed"];

#[derive(Debug, PartialEq)]
pub struct AllowedServiceManagerCommand<'a> {
    verb: &'a str,
    is_quiet: bool,
    /// The unit name. A `.service` suffix is removed, and a `.timer` suffix is retained.
    pub service: &'a str,
}

impl<'a> AllowedServiceManagerCommand<'a> {
    /// Returns `None` unless `argv` applies an allowed verb to one service other than harnessd's.
    pub fn parse(argv: &'a [String]) -> Option<Self> {
        let (program, arguments) = argv.split_first()?;
        let (mut flags, operands): (Vec<_>, Vec<_>) = arguments
            .iter()
            .map(String::as_str)
            .partition(|argument| argument.starts_with('-'));
        let is_quiet = flags
            .extract_if(.., |flag| ["-q", "--quiet"].contains(flag))
            .count()
            > 0;
        let (verb, service) = match (program.rsplit('/').next()?, &flags[..], &operands[..]) {
            ("systemctl", ["--user"], &[verb, unit])
                if !service_manager::USES_LAUNCHD
                    && (START_VERBS.contains(&verb) || QUERY_VERBS.contains(&verb)) =>
            {
                let is_timer_query = unit.ends_with(".timer") && QUERY_VERBS.contains(&verb);
                let name = match unit.strip_suffix(".service") {
                    Some(name) if name.ends_with(".timer") => None,
                    None if is_timer_query || !unit.contains('.') => Some(unit),
                    name => name,
                };
                (verb, name?)
            }
            ("launchctl", [] | ["-k"], ["kickstart", target]) if service_manager::USES_LAUNCHD => (
                if flags.is_empty() { "start" } else { "restart" },
                target
                    .strip_prefix(&service_manager::get_launchd_domain())?
                    .strip_prefix('/')?,
            ),
            _ => return None,
        };
        is_allowed_service_name(service).then_some(Self {
            verb,
            is_quiet,
            service,
        })
    }

    pub fn is_service_start_or_restart(&self) -> bool {
        START_VERBS.contains(&self.verb)
    }

    /// Rebuilds the argv from the parsed fields, with the system's service manager as the program.
    pub fn build_argv(&self) -> Vec<String> {
        let Self { verb, service, .. } = *self;
        let (command, flag, operand) = if service_manager::USES_LAUNCHD {
            let target = format!("{}/{service}", service_manager::get_launchd_domain());
            (
                &["launchctl", "kickstart"][..],
                (verb == "restart").then_some("-k"),
                target,
            )
        } else {
            let suffix = if service.ends_with(".timer") {
                ""
            } else {
                ".service"
            };
            let unit = format!("{service}{suffix}");
            (
                &["systemctl", "--user", verb][..],
                self.is_quiet.then_some("--quiet"),
                unit,
            )
        };
        let words = command.iter().copied().chain(flag);
        words.map(String::from).chain([operand]).collect()
    }

    /// Returns the command to run before a start, because systemd refuses to start a service that
    /// has failed too often.
    pub fn build_reset_failed_argv(&self) -> Option<Vec<String>> {
        (self.is_service_start_or_restart() && !service_manager::USES_LAUNCHD).then(|| {
            let unit = format!("{}.service", self.service);
            ["systemctl", "--user", "reset-failed", &unit]
                .map(String::from)
                .into()
        })
    }
}

/// Describes the irreversible effect of the agent's command `argv`, if any.
pub fn describe_irreversible_effect(argv: &[String]) -> Option<String> {
    match AllowedServiceManagerCommand::parse(argv) {
        Some(command) => command
            .is_service_start_or_restart()
            .then(|| format!("The start of {} cannot be undone.", command.service)),
        None => argv
            .iter()
            .any(|argument| argument.contains("https://"))
            .then(|| "A network call cannot be undone.".into()),
    }
}

/// Returns the command that prints the last log lines of `service`. launchd has no such log.
pub fn build_journalctl_tail_argv(service: &str) -> Option<Vec<String>> {
    let service = service.trim_end_matches(".service");
    (is_allowed_service_name(service) && !service_manager::USES_LAUNCHD).then(|| {
        let unit = format!("--unit={service}.service");
        [
            "journalctl",
            "--user",
            &unit,
            "--lines=30",
            "--quiet",
            "--no-pager",
            "--no-hostname",
        ]
        .map(String::from)
        .into()
    })
}

fn is_allowed_service_name(service: &str) -> bool {
    service.starts_with(|first: char| first.is_ascii_alphanumeric())
        && service
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-_.@".contains(character))
        && !service.contains("harnessd")
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn split_words(command: &str) -> Vec<String> {
        command.split(' ').map(String::from).collect()
    }

    #[test]
    fn service_command_accepts_only_allowed_verb_and_single_unit() {
        let rebuild_command = |command: &str| {
            AllowedServiceManagerCommand::parse(&split_words(command))
                .map(|parsed| parsed.build_argv().join(" "))
        };
        assert_eq!(
            rebuild_command("/tmp/systemctl --user restart web").unwrap(),
            "systemctl --user restart web.service"
        );
        assert_eq!(
            rebuild_command("systemctl -q is-active web --user").unwrap(),
            "systemctl --user is-active --quiet web.service"
        );
        assert_eq!(
            rebuild_command("systemctl --user is-active backup.timer").unwrap(),
            "systemctl --user is-active backup.timer"
        );
        for unit in [
            "backup.timer",
            "exit.target",
            "*",
            "-H",
            "a b",
            "harnessd",
            "../x.service",
            "web --force",
        ] {
            assert_eq!(
                rebuild_command(&format!("systemctl --user restart {unit}")),
                None,
                "{unit}"
            );
        }
        assert_eq!(
            rebuild_command("systemctl restart web")
                .or(rebuild_command("systemctl --user stop web")),
            None
        );
    }
}
