//! The input and output of a command that runs in a room.

use std::io::{self, IsTerminal, Read, Write};

use harness_proto::{
    Error, Result, text,
    v1::{CommandOutput, ExecRequest},
};
use tokio::sync::mpsc;
use tonic::{Streaming, codegen::tokio_stream::wrappers::ReceiverStream};

use crate::{context::CliContext, output};

/// Returns a stream of `first_request`, followed by one request per chunk of standard input.
pub fn stream_stdin_as_exec_requests(first_request: ExecRequest) -> ReceiverStream<ExecRequest> {
    let (sender, requests) = mpsc::channel(4);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        let mut request = first_request;
        while sender.blocking_send(request).is_ok()
            && let Ok(length @ 1..) = io::stdin().read(&mut buffer)
        {
            request = ExecRequest {
                input: buffer[..length].into(),
                ..ExecRequest::default()
            };
        }
    });
    ReceiverStream::new(requests)
}

/// Prints `outputs`, and returns the command's exit code.
pub async fn print_room_command_output(
    context: &CliContext,
    mut outputs: Streaming<CommandOutput>,
) -> Result<i32> {
    let mut collected_output = CommandOutput::default();
    while let Some(CommandOutput {
        stdout,
        stderr,
        exit_code,
    }) = outputs.message().await?
    {
        if context.json {
            collected_output.stdout.extend(stdout);
            collected_output.stderr.extend(stderr);
        } else if write_escaped_if_terminal(io::stdout(), &stdout)
            .and(write_escaped_if_terminal(io::stderr(), &stderr))
            .is_err()
        {
            // The reader, such as `head`, has closed the pipe.
            return Ok(0);
        }
        if let Some(code) = exit_code {
            if context.json {
                let [stdout, stderr] = [&collected_output.stdout, &collected_output.stderr]
                    .map(|bytes| String::from_utf8_lossy(bytes));
                output::print_json(
                    &serde_json::json!({"stdout": stdout, "stderr": stderr, "exit_code": code}),
                );
            }
            return Ok(code);
        }
    }
    Err(Error::failed("harnessd stopped before the command ended"))
}

/// Escapes control characters if `stream` is a terminal, because a room's output is untrusted.
fn write_escaped_if_terminal(mut stream: impl Write + IsTerminal, bytes: &[u8]) -> io::Result<()> {
    if stream.is_terminal() {
        stream.write_all(
            text::escape_controls_keeping_newlines(&String::from_utf8_lossy(bytes)).as_bytes(),
        )?;
    } else {
        stream.write_all(bytes)?;
    }
    stream.flush()
}
