//! Runs the `--setup` command once in each new checkout.

use std::{sync::Arc, time::Duration};

use harness_proto::{
    Result,
    names::{EventKind, PermissionMode},
    text,
};
use tokio::time::{Instant, interval, sleep};

use super::SetupContext;
use crate::{
    rooms::{
        RoomCommandOutput, RoomSpec,
        inspect::stream_command_output_with_origin,
        process::{project::RoomCloneWithMirror, start},
    },
    secrets::{self, Redactor},
    util::files,
};

const SETUP_TIMEOUT: Duration = Duration::from_secs(20 * 60);
/// Each progress message also restarts the turn's idle timeout.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(200);
const PROGRESS_STEP_SECONDS: u64 = 5;
const MAX_OUTPUT_TAIL_BYTES: usize = 32 << 10;
const MAX_LOG_LINES: usize = 200;
const MAX_NOTICE_OUTPUT_BYTES: usize = 1500;
const MAX_NOTICE_COMMAND_CHARACTERS: usize = 300;
/// Merges standard error into standard output, which keeps the order of the lines.
const WRAPPER_SCRIPT: &str = r#"exec /bin/sh -c "$1" 2>&1"#;

/// The result of one run. Secrets are redacted.
pub(super) struct SetupResult {
    command: String,
    /// The end of the output.
    output: String,
    /// The predicate of a sentence, such as "exited with status 1". `None` on success.
    pub failure: Option<String>,
    duration: Duration,
}

impl SetupResult {
    pub fn format_log_lines(&self) -> Vec<String> {
        let lines: Vec<_> = self
            .output
            .lines()
            .filter(|line| !line.trim().is_empty())
            .collect();
        let last_lines = &lines[lines.len().saturating_sub(MAX_LOG_LINES)..];
        let mut log = vec![format!("$ {}", self.command)];
        log.extend(last_lines.iter().map(ToString::to_string));
        log.push(format!(
            "The command {} after {:.1} s",
            self.failure.as_deref().unwrap_or("succeeded"),
            self.duration.as_secs_f32()
        ));
        log
    }
}

/// Creates the checkout if missing, and runs `--setup` unless a run in that checkout has ended. A
/// failure of the command is reported to the agent, and is not an error.
pub async fn run_pending_setup_command(
    context: SetupContext<'_>,
    spec: &Arc<RoomSpec>,
) -> Result<()> {
    if spec.settings.setup.is_none() {
        return Ok(());
    }
    let Some(result) = create_checkout_and_run_setup(context, spec).await? else {
        return Ok(());
    };
    record_setup_log(context, &result.format_log_lines());
    if let Some(failure) = &result.failure {
        let notice = format!(
            "The owner's setup command, `{}`, {failure} in this checkout, so dependencies may be \
             missing. The end of the output:\n{}",
            text::truncate_chars(&result.command, MAX_NOTICE_COMMAND_CHARACTERS),
            text::truncate_to_last_bytes(result.output.trim_end(), MAX_NOTICE_OUTPUT_BYTES)
        );
        let journal = &context.services.journal;
        journal.enqueue_agent_notice(&spec.agent, spec.get_scope(), notice);
    }
    Ok(())
}

pub(super) fn record_setup_log(context: SetupContext<'_>, lines: &[String]) {
    let (journal, origin) = (&context.services.journal, context.origin.borrow());
    for line in lines {
        journal.record_history_event(&origin, EventKind::Setup, line);
    }
}

/// Returns `None` if no command had to run. A run that is interrupted stays pending.
pub(super) async fn create_checkout_and_run_setup(
    context: SetupContext<'_>,
    spec: &Arc<RoomSpec>,
) -> Result<Option<SetupResult>> {
    let SetupContext {
        services,
        sandbox,
        progress,
        ..
    } = context;
    start::create_room_directory(spec.clone()).await?;
    let clone =
        RoomCloneWithMirror::ensure_room_git_clone(services, spec, sandbox, progress).await?;
    let (workspace, scope) = (spec.workspace.clone(), spec.get_scope());
    let record = files::run_blocking(move || workspace.read_clone_record(&scope)).await?;
    let is_pending = clone.is_some()
        && record.is_setup_pending
        && spec.settings.permissions >= PermissionMode::Ask;
    let Some(command) = spec.settings.setup.as_ref().filter(|_| is_pending) else {
        return Ok(None);
    };
    let result = run_setup_command(context, spec, command).await?;
    set_setup_pending(spec, false).await?;
    Ok(Some(result))
}

pub(super) async fn set_setup_pending(spec: &RoomSpec, is_pending: bool) -> Result<()> {
    let (workspace, scope) = (spec.workspace.clone(), spec.get_scope());
    files::run_blocking(move || {
        workspace.update_clone_record(&scope, |record| {
            record.is_setup_pending = is_pending;
            Ok(())
        })
    })
    .await
}

async fn run_setup_command(
    SetupContext {
        services,
        sandbox,
        origin,
        progress,
    }: SetupContext<'_>,
    spec: &RoomSpec,
    command: &str,
) -> Result<SetupResult> {
    let mut spec = spec.clone();
    spec.settings.push = false;
    let spec = Arc::new(spec);
    let mut launch_spec = start::build_room_launch_spec(services, &spec, sandbox, progress).await?;
    launch_spec.argv = ["/bin/sh", "-c", WRAPPER_SCRIPT, "sh", command]
        .map(Into::into)
        .into();
    let visible_texts = launch_spec.env.values().map(String::as_str);
    let redactor = Redactor::default().with_secrets_found_in_texts(visible_texts);
    let (origin, input) = (origin.subscribe(), futures_util::stream::empty());
    let mut outputs = stream_command_output_with_origin(
        services,
        &spec,
        origin,
        launch_spec,
        input,
        Duration::MAX,
    )
    .await?;

    let start_time = Instant::now();
    let mut timeout = std::pin::pin!(sleep(SETUP_TIMEOUT));
    let mut heartbeat = interval(HEARTBEAT_INTERVAL);
    let mut tail = OutputTail::default();
    let failure = loop {
        tokio::select! {
            output = outputs.recv() => match output {
                Some(RoomCommandOutput::Stdout(chunk) | RoomCommandOutput::Stderr(chunk)) => {
                    tail.append_chunk(&chunk);
                }
                Some(RoomCommandOutput::Exit(0)) => break None,
                Some(RoomCommandOutput::Exit(code)) => {
                    break Some(format!("exited with status {code}"));
                }
                None => break Some("was stopped".into()),
            },
            () = &mut timeout => {
                break Some(format!("timed out at {} minutes", SETUP_TIMEOUT.as_secs() / 60));
            }
            _ = heartbeat.tick() => {
                progress.send_replace(format_progress_message(start_time.elapsed()));
            }
        }
    };
    Ok(SetupResult {
        command: secrets::redact_all_live_secrets(command).into(),
        output: secrets::redact_all_live_secrets(&redactor.redact_text(&tail.to_text())).into(),
        failure,
        duration: start_time.elapsed(),
    })
}

/// The message has no output of the command, because all members of the room can read the message.
fn format_progress_message(elapsed: Duration) -> String {
    match elapsed.as_secs() / PROGRESS_STEP_SECONDS * PROGRESS_STEP_SECONDS {
        0 => "Running the setup command".into(),
        seconds => format!("Running the setup command ({seconds} s)"),
    }
}

/// The end of a command's output.
#[derive(Default)]
struct OutputTail {
    bytes: Vec<u8>,
    is_truncated: bool,
}

impl OutputTail {
    fn append_chunk(&mut self, chunk: &[u8]) {
        self.bytes.extend_from_slice(chunk);
        if self.bytes.len() > 2 * MAX_OUTPUT_TAIL_BYTES {
            self.bytes.drain(..self.bytes.len() - MAX_OUTPUT_TAIL_BYTES);
            self.is_truncated = true;
        }
    }

    /// Omits a truncated first line, which could hold the end of a secret. A progress bar's
    /// carriage returns become line breaks.
    fn to_text(&self) -> String {
        let text = String::from_utf8_lossy(&self.bytes)
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        match self.is_truncated {
            true => text.split_once('\n').map_or("", |(_, rest)| rest).into(),
            false => text,
        }
    }
}
