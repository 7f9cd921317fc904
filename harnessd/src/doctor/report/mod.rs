//! The daemon's part of a bug report, which has no secret and no text from a chat.

mod settings;

use harness_proto::{Result, names::CheckResult};

use self::settings::RedactedSettings;
use crate::{
    daemon::Daemon,
    domain::status::DoctorCheckResult,
    secrets,
    util::{files, log},
};

pub struct BugReport {
    pub checks: Vec<DoctorCheckResult>,
    /// The settings file as TOML.
    pub settings: String,
    pub log_lines: Vec<String>,
}

/// Builds the report from the results of `doctor`.
pub async fn build_bug_report(
    daemon: &Daemon,
    mut checks: Vec<DoctorCheckResult>,
) -> Result<BugReport> {
    let file = daemon.services.host.paths.settings_file();
    let contents = files::run_blocking(move || files::read_optional_text_file(&file)).await;
    let settings = RedactedSettings::from_toml(&contents.ok().flatten().unwrap_or_default());
    let redact = |text: &str| {
        let text = secrets::redact_url_credentials(&secrets::redact_all_live_secrets(text));
        settings.remove_omitted_values(&text)
    };
    for check in &mut checks {
        // A hint adds nothing to the detail, and can quote a line of the settings file.
        (check.hint, check.fix_command) = (None, Vec::new());
        check.detail = match check.name.as_str() {
            "settings" if check.result == CheckResult::Fail => "the file is invalid".into(),
            _ => redact(&check.detail),
        };
    }
    Ok(BugReport {
        checks,
        settings: secrets::redact_all_live_secrets(&settings.toml).into(),
        log_lines: log::list_recent_log_summaries(),
    })
}
