//! A multipart form, spooled to disk while the fields are checked.
//!
//! Multipart parsers tolerate malformed input, each in a different way. This parser is strict:
//! every occurrence of the boundary must start a part, and every part must have exactly the form
//! that browsers and HTTP libraries write.

use std::{
    io::{Error, Result},
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::{
    fs::File,
    io::{AsyncSeekExt, AsyncWriteExt},
};
use tokio_util::io::ReaderStream;

use super::{
    fields::{
        AMBIGUOUS_BODY_ERROR, HubRequestFieldChecker, MAX_TEXT_BYTES, is_utf8_charset_parameter,
    },
    routes::RequestFieldLocation,
};

pub(super) const MAX_UPLOAD_BYTES: usize = 512 << 20;
const MAX_PARTS: usize = 500;
const MAX_HEADER_BYTES: usize = 8 << 10;

pub(super) struct SpooledMultipartUpload {
    /// Positioned at offset 0.
    file: std::fs::File,
    byte_count: usize,
    /// The byte range of each `--boundary`.
    delimiters: Vec<Range<usize>>,
}

impl SpooledMultipartUpload {
    pub async fn spool_multipart_body(
        body: Incoming,
        boundary: &str,
        directory: &Path,
    ) -> Result<Self> {
        let is_boundary_character =
            |character: char| character.is_ascii_alphanumeric() || "-_.+=".contains(character);
        require_canonical_multipart(
            (1..=100).contains(&boundary.len()) && boundary.chars().all(is_boundary_character),
        )?;
        let delimiter = format!("--{boundary}");
        let directory = directory.to_owned();
        let file = tokio::task::spawn_blocking(|| tempfile::tempfile_in(directory)).await??;
        let mut file = File::from_std(file);
        let mut byte_count = 0;
        let mut delimiters = Vec::new();
        let mut body = Limited::new(body, MAX_UPLOAD_BYTES);
        // The newest chunk, preceded by enough earlier bytes to match a delimiter across chunks.
        let mut window = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| {
                Error::other(format!(
                    "the upload is truncated, or exceeds the limit of {} MiB",
                    MAX_UPLOAD_BYTES >> 20
                ))
            })?;
            let Ok(data) = frame.into_data() else {
                continue;
            };
            file.write_all(&data).await?;
            let offset = byte_count - window.len();
            byte_count += data.len();
            window.extend_from_slice(&data);
            let delimiter_offsets =
                memchr::memmem::find_iter(&window, &delimiter).map(|index| offset + index);
            delimiters.extend(delimiter_offsets.map(|start| start..start + delimiter.len()));
            window.drain(..window.len().saturating_sub(delimiter.len() - 1));
            if delimiters.len() > MAX_PARTS {
                return Err(Error::other(format!(
                    "the upload exceeds the limit of {MAX_PARTS} parts"
                )));
            }
        }
        file.flush().await?;
        file.rewind().await?;
        Ok(Self {
            file: file.into_std().await,
            byte_count,
            delimiters,
        })
    }

    pub fn byte_count(&self) -> usize {
        self.byte_count
    }

    /// Parses each part into `fields`. Blocks on file I/O.
    pub fn check_multipart_fields(&self, fields: &mut HubRequestFieldChecker) -> Result<()> {
        let delimiters = &self.delimiters;
        require_canonical_multipart(delimiters.first().is_some_and(|first| first.start == 0))?;
        let end = delimiters[delimiters.len() - 1].end;
        require_canonical_multipart(
            self.byte_count - end <= 4
                && matches!(
                    &self.read_file_range(end..self.byte_count)?[..],
                    b"--" | b"--\r\n"
                ),
        )?;

        let mut text_bytes = 0;
        for pair in delimiters.windows(2) {
            // A CRLF precedes and follows each part.
            let part = pair[0].end + 2..pair[1].start.saturating_sub(2);
            require_canonical_multipart(part.start < part.end)?;
            for line_end_offset in [part.start - 2, part.end] {
                require_canonical_multipart(
                    self.read_file_range(line_end_offset..line_end_offset + 2)? == b"\r\n",
                )?;
            }
            let head =
                self.read_file_range(part.start..part.end.min(part.start + MAX_HEADER_BYTES))?;
            let MultipartPartHeaders {
                name,
                is_file,
                byte_count: header_bytes,
            } = MultipartPartHeaders::parse(&head)
                .ok_or_else(|| Error::other(AMBIGUOUS_BODY_ERROR))?;
            let value = if is_file {
                0..0
            } else {
                part.start + header_bytes..part.end
            };
            text_bytes += value.len();
            if text_bytes > MAX_TEXT_BYTES {
                return Err(Error::other(format!(
                    "the upload's text fields exceed the limit of {} MiB",
                    MAX_TEXT_BYTES >> 20
                )));
            }
            fields
                .check_form_field(
                    RequestFieldLocation::Body,
                    name,
                    &String::from_utf8_lossy(&self.read_file_range(value)?),
                )
                .map_err(Error::other)?;
        }
        Ok(())
    }

    pub fn into_reqwest_body(self) -> reqwest::Body {
        let stream = ReaderStream::with_capacity(File::from_std(self.file), 256 << 10);
        reqwest::Body::wrap_stream(stream)
    }

    fn read_file_range(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.file.read_exact_at(&mut bytes, range.start as u64)?;
        Ok(bytes)
    }
}

fn require_canonical_multipart(condition: bool) -> Result<()> {
    if condition {
        Ok(())
    } else {
        Err(Error::other(AMBIGUOUS_BODY_ERROR))
    }
}

/// The headers of a part.
struct MultipartPartHeaders<'a> {
    name: &'a str,
    is_file: bool,
    byte_count: usize,
}

impl<'a> MultipartPartHeaders<'a> {
    fn parse(part: &'a [u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 3];
        let httparse::Status::Complete((header_bytes, headers)) =
            httparse::parse_headers(part, &mut headers).ok()?
        else {
            return None;
        };
        let has_crlf_line_ends = part[..header_bytes]
            .split_inclusive(|&byte| byte == b'\n')
            .all(|line| line.ends_with(b"\r\n"));
        let is_named = |name: &'static str| {
            move |header: &&httparse::Header| header.name.eq_ignore_ascii_case(name)
        };
        let [disposition] = headers
            .iter()
            .filter(is_named("content-disposition"))
            .collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (name, rest) = str::from_utf8(disposition.value)
            .ok()?
            .strip_prefix("form-data; name=\"")?
            .split_once('"')?;
        let file_name = rest
            .strip_prefix("; filename=\"")
            .and_then(|rest| rest.strip_suffix('"'));
        let is_file = file_name.is_some_and(|file| !file.is_empty() && !file.contains(['"', '\\']));
        let is_known = |header: &httparse::Header| match header.name.to_lowercase().as_str() {
            "content-disposition" | "content-length" => true,
            "content-type" => {
                is_file
                    || is_utf8_charset_parameter(
                        String::from_utf8_lossy(header.value)
                            .split_once(';')
                            .unwrap_or_default()
                            .1,
                    )
            }
            _ => false,
        };
        let has_canonical_name =
            name.is_ascii() && !name.contains('\\') && (is_file || rest.is_empty());
        (has_crlf_line_ends && has_canonical_name && headers.iter().all(is_known)).then_some(Self {
            name,
            is_file,
            byte_count: header_bytes,
        })
    }
}
