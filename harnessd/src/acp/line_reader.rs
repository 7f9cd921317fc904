//! Reads length-limited lines from a pipe, and batches the reads when the write rate is high.

use std::{io, os::fd::OwnedFd, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe,
    task::coop,
    time::{Instant, sleep_until},
};

use super::AcpError;

pub(super) const MAX_LINE_BYTES: usize = 32 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;
/// This many small reads within [`BATCH_INTERVAL`] start batching, because a wakeup for each line
/// would cost more than the parsing.
const FLOOD_READ_COUNT: u32 = 24;
const BATCH_INTERVAL: Duration = Duration::from_millis(1);

enum PipeRegistrationState {
    Registered(pipe::Receiver),
    /// Deregistered from the reactor, which would otherwise wake at every write.
    Paused {
        pipe: OwnedFd,
        until: Instant,
    },
    Closed,
}

pub struct BoundedPipeLineReader {
    pipe_state: PipeRegistrationState,
    buffer: BytesMut,
    /// The length of the prefix of `buffer` that is known to hold no newline.
    scanned_bytes: usize,
    read_burst: (Instant, u32),
}

impl BoundedPipeLineReader {
    pub fn new(pipe: pipe::Receiver) -> Self {
        Self {
            pipe_state: PipeRegistrationState::Registered(pipe),
            buffer: BytesMut::new(),
            scanned_bytes: 0,
            read_burst: (Instant::now(), 0),
        }
    }

    /// Returns the next line, including the newline. Cancel-safe.
    pub async fn read_bounded_line(&mut self) -> Result<BytesMut, AcpError> {
        coop::consume_budget().await;
        loop {
            let end = memchr::memchr(b'\n', &self.buffer[self.scanned_bytes..])
                .map(|offset| self.scanned_bytes + offset);
            if end.unwrap_or(self.buffer.len()) > MAX_LINE_BYTES {
                return Err(AcpError::LineTooLong);
            }
            if let Some(end) = end {
                self.scanned_bytes = 0;
                let line = self.buffer.split_to(end + 1);
                if line.len() > READ_BUFFER_BYTES {
                    // Release the memory that the long line needed.
                    self.buffer = BytesMut::from(&self.buffer[..]);
                }
                return Ok(line);
            }
            self.scanned_bytes = self.buffer.len();
            self.fill_buffer_from_pipe()
                .await
                .map_err(|_| AcpError::Closed)?;
        }
    }

    async fn fill_buffer_from_pipe(&mut self) -> io::Result<()> {
        let was_paused = matches!(self.pipe_state, PipeRegistrationState::Paused { .. });
        if let PipeRegistrationState::Paused { until, .. } = self.pipe_state {
            sleep_until(until).await;
            self.toggle_pipe_registration()?;
        }
        let PipeRegistrationState::Registered(pipe) = &mut self.pipe_state else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        self.buffer.reserve(READ_BUFFER_BYTES / 2);
        let bytes_read = pipe.read_buf(&mut self.buffer).await?;
        if bytes_read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let now = Instant::now();
        self.read_burst = if now - self.read_burst.0 < BATCH_INTERVAL {
            (self.read_burst.0, self.read_burst.1 + 1)
        } else {
            (now, 1)
        };
        let is_flooding = self.read_burst.1 >= FLOOD_READ_COUNT
            || was_paused && bytes_read > READ_BUFFER_BYTES / 16;
        // A nearly full pipe blocks the writer, so reading does not pause after a large read.
        if is_flooding
            && bytes_read < READ_BUFFER_BYTES / 2
            && self.buffer.len() < READ_BUFFER_BYTES
        {
            self.toggle_pipe_registration()?;
        }
        Ok(())
    }

    fn toggle_pipe_registration(&mut self) -> io::Result<()> {
        self.pipe_state =
            match std::mem::replace(&mut self.pipe_state, PipeRegistrationState::Closed) {
                PipeRegistrationState::Registered(pipe) => PipeRegistrationState::Paused {
                    pipe: pipe.into_nonblocking_fd()?,
                    until: Instant::now(),
                },
                PipeRegistrationState::Paused { pipe, .. } => PipeRegistrationState::Registered(
                    pipe::Receiver::from_owned_fd_unchecked(pipe)?,
                ),
                PipeRegistrationState::Closed => PipeRegistrationState::Closed,
            };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::AsyncWriteExt;

    use super::*;

    async fn read_all_lines(chunks: Vec<Vec<u8>>) -> (Vec<Vec<u8>>, AcpError) {
        let (mut writer, reader) = pipe::pipe().unwrap();
        tokio::spawn(async move {
            for chunk in chunks {
                writer.write_all(&chunk).await.ok();
                tokio::task::yield_now().await;
            }
        });
        let mut lines = BoundedPipeLineReader::new(reader);
        let mut received_lines = Vec::new();
        loop {
            match lines.read_bounded_line().await {
                Ok(line) => received_lines.push(line.to_vec()),
                Err(error) => return (received_lines, error),
            }
        }
    }

    #[tokio::test]
    async fn line_reader_at_length_limit_rejects_only_longer_lines() {
        let (received_lines, error) = read_all_lines(vec![
            vec![b'a'; MAX_LINE_BYTES],
            b"\n".into(),
            vec![b'b'; MAX_LINE_BYTES + 1],
        ])
        .await;
        assert_eq!(
            received_lines.iter().map(Vec::len).collect::<Vec<_>>(),
            [MAX_LINE_BYTES + 1]
        );
        assert!(matches!(error, AcpError::LineTooLong));
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn line_reader_with_any_chunking_returns_the_same_lines(
            chunks in prop::collection::vec(prop::collection::vec(8_u8..12, 0..6), 0..80),
        ) {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let input = chunks.concat();
            let expected: Vec<_> = input
                .split_inclusive(|&byte| byte == b'\n')
                .filter(|line| line.ends_with(b"\n"))
                .collect();
            prop_assert_eq!(runtime.block_on(read_all_lines(chunks)).0, expected);
        }
    }
}
