//! Copies bytes in both directions between two TCP streams until both reach end of file.

use std::io;

use tokio::net::TcpStream;

#[cfg(not(target_os = "linux"))]
pub(super) async fn copy_bidirectional(
    mut client: TcpStream,
    mut server: TcpStream,
) -> io::Result<()> {
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 64 << 10, 64 << 10)
        .await
        .map(drop)
}

#[cfg(target_os = "linux")]
pub(super) async fn copy_bidirectional(client: TcpStream, server: TcpStream) -> io::Result<()> {
    tokio::try_join!(
        splice_stream(&client, &server),
        splice_stream(&server, &client)
    )
    .map(drop)
}

/// Zero-copy transfer from `source` to `destination` through a pipe. The pipe is closed whenever
/// `source` is idle.
#[cfg(target_os = "linux")]
async fn splice_stream(source: &TcpStream, destination: &TcpStream) -> io::Result<()> {
    use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
    use tokio::{io::Interest, sync::Semaphore};

    const PIPE_BYTES: usize = 1 << 20;
    /// Once a user's pipes exceed 64 MiB in total, the kernel shrinks each new pipe of that user.
    static LARGE_PIPE_PERMITS: Semaphore = Semaphore::const_new(8);
    loop {
        source.readable().await?;
        let (pipe_reader, pipe_writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let _large_pipe_permit = LARGE_PIPE_PERMITS
            .try_acquire()
            .inspect(|_| _ = fcntl_setpipe_size(&pipe_writer, PIPE_BYTES));
        loop {
            let fill_pipe = || {
                Ok(splice(
                    source,
                    None,
                    &pipe_writer,
                    None,
                    PIPE_BYTES,
                    SpliceFlags::NONBLOCK,
                )?)
            };
            let mut buffered_bytes = match source.try_io(Interest::READABLE, fill_pipe) {
                Ok(0) => {
                    return Ok(rustix::net::shutdown(
                        destination,
                        rustix::net::Shutdown::Write,
                    )?);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                result => result?,
            };
            while buffered_bytes > 0 {
                buffered_bytes -= destination
                    .async_io(Interest::WRITABLE, || {
                        Ok(splice(
                            &pipe_reader,
                            None,
                            destination,
                            None,
                            buffered_bytes,
                            SpliceFlags::NONBLOCK,
                        )?)
                    })
                    .await?;
            }
        }
    }
}
