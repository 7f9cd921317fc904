//! Saves the output of `rooms bundle` to a file.

use std::{io::Write, path::Path};

use harness_proto::{Error, ErrorContext, Result, v1::CommandOutput};
use tonic::Streaming;

/// Creates or replaces `file`, only once the whole bundle has arrived. Returns the warnings
/// about work that the bundle lacks.
pub async fn save_git_bundle(
    mut outputs: Streaming<CommandOutput>,
    file: &Path,
) -> Result<Vec<String>> {
    let write_error = format!("Cannot write {}", file.display());
    if file
        .symlink_metadata()
        .is_ok_and(|metadata| !metadata.is_file())
    {
        let message = format!("{} is not a regular file", file.display());
        return Err(
            Error::invalid_usage(message).with_hint("Give the name of the bundle file to write.")
        );
    }
    let path = std::path::absolute(file).context(&write_error)?;
    let mut temporary_file =
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).context(&write_error)?;
    let mut stderr = Vec::new();
    loop {
        let Some(output) = outputs.message().await? else {
            return Err(Error::failed("harnessd stopped before the bundle ended"));
        };
        temporary_file
            .write_all(&output.stdout)
            .context(&write_error)?;
        stderr.extend(output.stderr);
        match output.exit_code {
            None => {}
            Some(0) => break,
            Some(_) => {
                let stderr = String::from_utf8_lossy(&stderr);
                let reason = harness_proto::text::truncate_to_last_bytes(stderr.trim(), 1000);
                return Err(Error::failed(format!("No bundle was written: {reason}")));
            }
        }
    }
    temporary_file.as_file().sync_all().context(&write_error)?;
    temporary_file.persist(path).context(&write_error)?;
    Ok(String::from_utf8_lossy(&stderr)
        .lines()
        .map(Into::into)
        .collect())
}
