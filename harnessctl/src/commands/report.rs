//! `harnessctl report`: writes a file for a bug report, with no secret and no text from a chat.

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt, path::PathBuf};

use clap::Args;
use harness_proto::{
    ErrorContext, Result, VERSION, text,
    v1::{Check, Done, ReportReply},
};

use super::{doctor, service};
use crate::{context::CliContext, formatting};

#[derive(Args)]
pub struct ReportArgs {
    /// The new file to write [default: harnessd-report-DATE-TIME.md]
    file: Option<PathBuf>,
}

impl ReportArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let reply = async {
            let request = doctor::build_doctor_request(&context.agent);
            let mut api = context.connect_to_daemon().await?;
            context
                .call_with_spinner("Checking", api.report(request))
                .await
        };
        let reply = match reply.await {
            Err(error) if error.kind == harness_proto::ErrorCategory::Usage => return Err(error),
            reply => reply,
        };
        let home = format!("{}/", context.app_paths.home.display());
        let report = format_report(&reply).replace(&home, "~/");
        let file = self.file.unwrap_or_else(|| {
            let now_ms = jiff::Timestamp::now().as_millisecond();
            formatting::format_local_time(now_ms, "harnessd-report-%Y%m%d-%H%M%S.md").into()
        });
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&file)
            .and_then(|mut output| output.write_all(report.as_bytes()))
            .context(format_args!("Cannot create {}", file.display()))?;
        let message = format!(
            "Wrote {}. It has no keys and no chat text, but it names paths, hosts and room ids: \
             read it before you share it.",
            file.display()
        );
        context.print_rpc_confirmation(Ok(Done::new(message).into()))
    }
}

fn format_report(reply: &Result<ReportReply>) -> String {
    let system = rustix::system::uname();
    let [name, release, machine] =
        [system.sysname(), system.release(), system.machine()].map(|part| part.to_string_lossy());
    let daemon_version = match reply {
        Ok(reply) => format!("harnessd {}, commit {}", reply.version, reply.commit),
        Err(error) => text::remove_quoted_text(&error.message),
    };
    let versions = format!(
        "harnessctl {VERSION}, commit {}\n{daemon_version}\n{name} {release} {machine}",
        env!("SOURCE_COMMIT")
    );
    let mut sections = vec![("Versions", versions)];
    if let Ok(reply) = reply {
        sections.push(("Doctor", reply.checks.iter().map(format_check).collect()));
        sections.push(("Settings", reply.settings.clone()));
    }
    // Only the service's log has the lines of earlier runs, and of a daemon that does not start.
    let log_lines = service::read_service_log_summaries()
        .or_else(|| Some(reply.as_ref().ok()?.log.clone()))
        .unwrap_or_default();
    sections.push(("Recent log", log_lines.join("\n")));
    let mut report = String::from("# harnessd bug report\n");
    for (title, body) in sections {
        report += &format!("\n## {title}\n\n");
        let body = text::escape_controls_keeping_newlines(&body);
        report.extend(body.lines().map(|line| format!("    {line}\n")));
    }
    report
}

fn format_check(check: &Check) -> String {
    let mut lines = format!(
        "{:<5}{:<11}{} {}\n",
        check.result, check.name, check.agent, check.detail
    );
    for probe in check.probes.iter().filter(|probe| !probe.passed) {
        lines += &format!("{:16}fail a room {}\n", "", probe.name);
    }
    lines
}
