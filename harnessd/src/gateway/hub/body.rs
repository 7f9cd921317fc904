//! Buffers the whole body of a hub call before forwarding, because the last field may name the
//! room.
//!
//! Only the canonical form of each encoding is accepted. Parsers disagree on other forms, so the
//! hub might find a field that the gateway did not check.

use std::path::Path;

use http_body_util::{BodyExt, Limited};
use hyper::{
    HeaderMap,
    body::{Body, Incoming},
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};

use super::{
    fields::{
        AMBIGUOUS_BODY_ERROR, HubRequestFieldChecker, MAX_TEXT_BYTES, is_utf8_charset_parameter,
    },
    routes::RequestFieldLocation,
    upload::SpooledMultipartUpload,
};

/// A buffered request body.
pub(super) enum BufferedHubRequestBody {
    Empty,
    Text { media_type: String, bytes: Vec<u8> },
    Upload(SpooledMultipartUpload),
}

impl BufferedHubRequestBody {
    /// Buffers `body` without parsing.
    pub async fn buffer_request_body(
        headers: &HeaderMap,
        body: Incoming,
        spool_directory: &Path,
    ) -> Result<Self, String> {
        if body.is_end_stream() {
            return Ok(Self::Empty);
        }
        if headers.get_all(CONTENT_TYPE).iter().count() != 1
            || headers.contains_key(CONTENT_ENCODING)
        {
            return Err("the body must have one Content-Type and no Content-Encoding".into());
        }
        let content_type = headers[CONTENT_TYPE]
            .to_str()
            .map_err(|_| AMBIGUOUS_BODY_ERROR)?;
        let (media_type, parameter) = content_type.split_once(';').unwrap_or((content_type, ""));
        let media_type = media_type.trim().to_lowercase();
        if media_type == "multipart/form-data" {
            let boundary = parameter
                .trim()
                .strip_prefix("boundary=")
                .ok_or(AMBIGUOUS_BODY_ERROR)?
                .trim_matches('"');
            let upload =
                SpooledMultipartUpload::spool_multipart_body(body, boundary, spool_directory).await;
            return upload.map(Self::Upload).map_err(|error| error.to_string());
        }

        let mut body = Limited::new(body, MAX_TEXT_BYTES);
        let mut bytes = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| {
                let limit = MAX_TEXT_BYTES >> 20;
                format!("the body is truncated, or exceeds the limit of {limit} MiB")
            })?;
            bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
        if !is_utf8_charset_parameter(parameter) {
            return Err("the body is not UTF-8".into());
        }
        Ok(Self::Text { media_type, bytes })
    }

    /// Parses the body into `fields`. Blocks.
    pub fn check_body_fields(&self, fields: &mut HubRequestFieldChecker) -> Result<(), String> {
        let (media_type, bytes) = match self {
            Self::Empty => return Ok(()),
            Self::Upload(upload) => {
                return upload
                    .check_multipart_fields(fields)
                    .map_err(|error| error.to_string());
            }
            Self::Text { media_type, bytes } => (media_type, bytes),
        };
        let text = str::from_utf8(bytes).map_err(|_| "the body is not UTF-8")?;
        let is_json = text
            .trim_start_matches('\u{feff}')
            .trim_start()
            .starts_with(['{', '[']);
        match media_type.as_str() {
            _ if text.is_empty() => Ok(()),
            "application/json" => fields.check_json_body_fields(text),
            "application/x-www-form-urlencoded" if !is_json => {
                fields.check_urlencoded_fields(RequestFieldLocation::Body, bytes)
            }
            _ => Err(
                "the body must be JSON, a form or a multipart form, with a matching Content-Type"
                    .into(),
            ),
        }
    }

    pub fn byte_count(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Text { bytes, .. } => bytes.len(),
            Self::Upload(upload) => upload.byte_count(),
        }
    }

    /// Returns the unmodified bytes, for forwarding to the hub.
    pub fn into_reqwest_body(self) -> Option<reqwest::Body> {
        match self {
            Self::Empty => None,
            Self::Text { bytes, .. } => Some(bytes.into()),
            Self::Upload(upload) => Some(upload.into_reqwest_body()),
        }
    }
}
