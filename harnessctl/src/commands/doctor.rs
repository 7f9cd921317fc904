//! `harnessctl doctor`: runs the daemon's checks and prints the results.

use harness_proto::{
    Error, Result, VERSION,
    names::CheckResult,
    text,
    v1::{Check, DoctorReply, DoctorRequest},
};

use crate::{
    context::CliContext,
    output::{
        BOLD, FAILURE, SUCCESS, {self},
    },
};

pub async fn run_doctor(context: &CliContext) -> Result<()> {
    let reply = request_doctor_checks(context, &context.agent).await?;
    context.print_as_json_or_text(&reply, print_doctor_checks);
    match reply
        .checks
        .iter()
        .filter(|check| check.result == CheckResult::Fail)
        .count()
    {
        0 => Ok(()),
        failed_count => Err(Error::failed(format!(
            "{} failed",
            text::format_pluralized_count(failed_count, "check")
        ))
        .with_hint("Each has its fix above, and `harnessctl setup` offers them.")),
    }
}

pub fn build_doctor_request(agent: &str) -> DoctorRequest {
    DoctorRequest {
        agent: agent.into(),
        version: VERSION.into(),
        variables: std::env::vars_os()
            .filter(|(_, value)| !value.is_empty())
            .filter_map(|(name, _)| name.into_string().ok())
            .collect(),
    }
}

pub async fn request_doctor_checks(context: &CliContext, agent: &str) -> Result<DoctorReply> {
    let mut api = context.connect_to_daemon().await?;
    context
        .call_with_spinner("Checking", api.doctor(build_doctor_request(agent)))
        .await
}

fn print_doctor_checks(reply: &DoctorReply) {
    for checks in reply
        .checks
        .chunk_by(|previous, next| previous.agent == next.agent)
    {
        if !checks[0].agent.is_empty() {
            output::print_blank_line();
            output::print_labelled_text(BOLD, "Agent ", &checks[0].agent);
        }
        for check in checks {
            print_doctor_check(check);
            for probe in &check.probes {
                let (style, mark) = if probe.passed {
                    (SUCCESS, "ok  ")
                } else {
                    (FAILURE, "fail")
                };
                output::print_labelled_text(
                    style,
                    &format!("{:16}{mark} ", ""),
                    &format!("a room {}", probe.name),
                );
            }
        }
    }
}

pub fn print_doctor_check(check: &Check) {
    output::print_labelled_text(
        output::get_status_color_style(&check.result),
        &format!("{:<5}{:<11}", check.result, check.name),
        &check.detail,
    );
    if !check.fix.is_empty() {
        output::print_labelled_text(BOLD, &format!("{:16}Fix: ", ""), &check.fix);
    }
}
