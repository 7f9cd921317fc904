//! Prints task runs and steps.

use harness_proto::{
    Error, ErrorCategory, Result,
    names::{RunOutcome, StepKind},
    text,
    v1::{Run, Step},
};

use crate::{
    formatting,
    output::{self, DIM, PLAIN},
};

const SUMMARY_LINE_COUNT: usize = 8;

pub fn ensure_task_run_converged(run: &Run) -> Result<()> {
    let kind = match run.outcome.parse() {
        Ok(RunOutcome::Converged) => return Ok(()),
        Ok(RunOutcome::HumanActionRequired) => ErrorCategory::ActionRequired,
        _ => ErrorCategory::TaskFailed,
    };
    let error = Error::new(kind, &run.reason);
    Err(if run.fix.is_empty() {
        error
    } else {
        error.with_hint(&run.fix)
    })
}

pub fn print_task_run_summary(run: &Run) {
    run.steps
        .iter()
        .for_each(|step| print_task_run_step(step, false));
    print_task_run_outcome(run);
}

pub fn print_task_run_details(run: &Run) {
    run.steps
        .iter()
        .for_each(|step| print_task_run_step(step, true));
    print_task_run_outcome(run);
    output::print_aligned_fields(&[
        (
            "When",
            formatting::format_local_time(run.started_ms, "%F %T"),
        ),
        (
            "Tokens",
            Some(run.tokens)
                .filter(|&count| count > 0)
                .map(|count| count.to_string())
                .unwrap_or_default(),
        ),
        ("Why", run.reason.clone()),
        ("Fix", run.fix.clone()),
    ]);
}

pub fn print_task_run_outcome(run: &Run) {
    let outcome = match run.outcome.parse() {
        Ok(RunOutcome::Converged) => "Converged",
        Ok(RunOutcome::HumanActionRequired) => "Human Action Required",
        Ok(RunOutcome::Failed) => "Failed",
        Ok(RunOutcome::Interrupted) => "Interrupted",
        _ => "Running",
    };
    output::print_labelled_text(
        output::get_status_color_style(&run.outcome),
        &format!("{outcome}: "),
        &format!("task {}, run {}", run.task, run.id),
    );
}

/// Prints `step`. Unless `with_output` is true, prints only the last lines of the output, and only
/// for a step that failed or whose output explains the result.
pub fn print_task_run_step(step: &Step, with_output: bool) {
    let exit_status = step
        .exit_code
        .map_or_else(|| "stopped".into(), |code| format!("exit {code}"));
    output::print_labelled_text(
        PLAIN,
        &format!("{:<14}{exit_status:<9}", step.kind),
        &text::escape_to_single_line(&shell_words::join(&step.command)),
    );
    let max_paths = if with_output { usize::MAX } else { 5 };
    let modified_label = if step.kind == StepKind::Undo {
        "put back"
    } else {
        "modified"
    };
    let changes = [
        ("created", &step.created),
        (modified_label, &step.modified),
        ("deleted", &step.deleted),
    ];
    for (change, paths) in changes {
        paths.iter().take(max_paths).for_each(|path| {
            output::print_labelled_text(
                DIM,
                &format!("  {change:<9}"),
                &text::escape_to_single_line(path),
            )
        });
    }
    let unlisted_count = changes
        .iter()
        .map(|(_, paths)| paths.len().saturating_sub(max_paths))
        .sum::<usize>()
        + step.unlisted as usize;
    if unlisted_count > 0 {
        output::print_labelled_text(
            DIM,
            "  and ",
            &text::format_pluralized_count(unlisted_count, "more path"),
        );
    }
    let parse_summary = || {
        Some(
            serde_json::from_str::<serde_json::Value>(&step.stdout).ok()?["summary"]
                .as_str()?
                .to_owned(),
        )
    };
    match step.kind.parse() {
        _ if with_output => output::print_aligned_fields(&[
            ("stdout", step.stdout.clone()),
            ("stderr", step.stderr.clone()),
        ]),
        Ok(StepKind::Harness) => {
            print_output_tail(&parse_summary().unwrap_or_default(), SUMMARY_LINE_COUNT)
        }
        Ok(StepKind::Edit) if !step.failed => {
            print_output_tail(&step.stdout, 5 * SUMMARY_LINE_COUNT)
        }
        Ok(StepKind::Undo) => print_output_tail(&step.stdout, SUMMARY_LINE_COUNT),
        _ if step.failed => [&step.stdout, &step.stderr]
            .into_iter()
            .for_each(|text| print_output_tail(text, SUMMARY_LINE_COUNT)),
        Ok(StepKind::Verify) => print_output_tail(&step.stderr, SUMMARY_LINE_COUNT),
        _ => {}
    }
}

/// Prints the last `max_lines` lines of `text`, the output of a step.
fn print_output_tail(text: &str, max_lines: usize) {
    let lines: Vec<_> = text.trim_end().lines().collect();
    let skipped = lines.len().saturating_sub(max_lines);
    if skipped > 0 {
        output::print_labelled_text(
            DIM,
            "  | ",
            &format!(
                "({} before this; `harnessctl task show` has all)",
                text::format_pluralized_count(skipped, "line")
            ),
        );
    }
    lines[skipped..]
        .iter()
        .for_each(|line| output::print_labelled_text(DIM, "  | ", text::truncate_chars(line, 500)));
}
