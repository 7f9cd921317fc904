//! Performs a translator's I/O, with blocking threads: an async runtime would add start-up time and
//! memory to every room.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Command, ExitCode, Stdio},
    sync::mpsc::{self, Sender, SyncSender},
    thread,
};

use serde_json::Value;

use super::protocol::{self, EngineAction, EngineOutput, EngineTranslator, ProcessId};

/// Above a prompt with the largest attachments, which a CLI may also echo.
const MAX_LINE_BYTES: u64 = 256 << 20;
/// The readers block at this many unhandled lines, which in turn blocks the CLI.
const MAX_QUEUED_EVENTS: usize = 64;
const SIGNAL_EXIT_BASE: i32 = 128;

enum RuntimeEvent {
    ClientLine(String),
    ClientClosed,
    ProcessLine(ProcessId, String),
    ProcessExited(ProcessId, u8),
    ReadFailed(io::Error),
}

/// Serves ACP until the daemon closes standard input and every process of `executable` has exited.
pub fn serve_acp_over_stdio(translator: impl EngineTranslator, executable: &Path) -> ExitCode {
    run_event_loop(translator, executable).unwrap_or_else(|error| {
        eprintln!("{error}");
        ExitCode::FAILURE
    })
}

fn run_event_loop(
    mut translator: impl EngineTranslator,
    executable: &Path,
) -> io::Result<ExitCode> {
    let (event_sender, events) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
    let client_sender = event_sender.clone();
    thread::Builder::new().spawn(move || {
        forward_lines(io::stdin().lock(), &client_sender, RuntimeEvent::ClientLine);
        client_sender.send(RuntimeEvent::ClientClosed).ok();
    })?;
    // The value is `None` once the standard input of the process is closed.
    let mut process_inputs = BTreeMap::<ProcessId, Option<Sender<Value>>>::new();
    let mut output = EngineOutput::default();
    let mut stdout = io::stdout().lock();
    for event in &events {
        match event {
            RuntimeEvent::ClientLine(line) => {
                protocol::dispatch_client_line(&mut translator, &line, &mut output);
            }
            RuntimeEvent::ProcessLine(process, line) => {
                protocol::dispatch_process_line(&mut translator, process, &line, &mut output);
            }
            RuntimeEvent::ProcessExited(process, exit_code) => {
                process_inputs.remove(&process);
                translator.handle_process_exit(process, exit_code, &mut output);
            }
            RuntimeEvent::ClientClosed => break,
            RuntimeEvent::ReadFailed(error) => return Err(error),
        }
        for action in output.actions.drain(..) {
            match action {
                EngineAction::SendToClient(frame) => {
                    // A closed pipe is followed by `ClientClosed`.
                    stdout.write_all((frame + "\n").as_bytes()).ok();
                }
                EngineAction::Spawn {
                    process,
                    arguments,
                    env,
                    directory,
                } => {
                    let mut command = Command::new(executable);
                    command.args(arguments).envs(env.iter().copied());
                    if let Some(directory) = directory {
                        command.current_dir(directory);
                    }
                    let input = spawn_process(command, process, event_sender.clone());
                    let input = input.map_err(|error| {
                        io::Error::other(format!("cannot run {}: {error}", executable.display()))
                    })?;
                    process_inputs.insert(process, Some(input));
                }
                EngineAction::SendToProcess(process, message) => {
                    if let Some(Some(input)) = process_inputs.get(&process) {
                        input.send(message).ok();
                    }
                }
                EngineAction::CloseInput(process) => {
                    process_inputs.get_mut(&process).map(Option::take);
                }
                EngineAction::Exit(exit_code) => return Ok(exit_code.into()),
            }
        }
    }
    // Each CLI saves the conversation before exiting. The daemon limits this wait.
    let process_count = process_inputs.len();
    drop(process_inputs);
    let is_exit = |event: &RuntimeEvent| matches!(event, RuntimeEvent::ProcessExited(..));
    let exits = events.iter().filter(is_exit);
    exits.take(process_count).for_each(drop);
    Ok(ExitCode::SUCCESS)
}

/// Returns the sender of messages for the process's standard input. A separate thread writes, so
/// that a CLI that is blocked on standard output cannot deadlock the event loop.
fn spawn_process(
    mut command: Command,
    process: ProcessId,
    events: SyncSender<RuntimeEvent>,
) -> io::Result<Sender<Value>> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let pipes = child.stdin.take().zip(child.stdout.take());
    let (mut stdin, stdout) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
    let (input, messages) = mpsc::channel::<Value>();
    thread::Builder::new().spawn(move || {
        let write_message = |message| stdin.write_all(format!("{message}\n").as_bytes());
        messages.iter().try_for_each(write_message)
    })?;
    thread::Builder::new().spawn(move || {
        let to_event = |line| RuntimeEvent::ProcessLine(process, line);
        forward_lines(BufReader::new(stdout), &events, to_event);
        let exit_code = child.wait().ok().and_then(|status| {
            let signal_code = status.signal().map(|signal| SIGNAL_EXIT_BASE + signal);
            u8::try_from(status.code().or(signal_code)?).ok()
        });
        let event = RuntimeEvent::ProcessExited(process, exit_code.unwrap_or(1));
        events.send(event).ok();
    })?;
    Ok(input)
}

/// Sends each line of `reader` to `events`, until the end of the input or an error.
fn forward_lines(
    mut reader: impl BufRead,
    events: &SyncSender<RuntimeEvent>,
    to_event: impl Fn(String) -> RuntimeEvent,
) {
    let error = loop {
        let mut line = Vec::new();
        match (&mut reader)
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
        {
            Ok(0) => return,
            Ok(length) if length as u64 == MAX_LINE_BYTES => {
                let limit_mib = MAX_LINE_BYTES >> 20;
                break io::Error::other(format!("a message is over {limit_mib} MiB"));
            }
            Ok(_) => {
                let text = String::from_utf8(line)
                    .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into());
                events.send(to_event(text)).ok();
            }
            Err(error) => break error,
        }
    };
    events.send(RuntimeEvent::ReadFailed(error)).ok();
}
