//! Reads the body of a model request, and checks the body against the endpoint's allow-list.
//!
//! A body can make the service read the owner's stored files and conversations, work in the
//! background, or reach the web. Only listed fields, content types and tools are forwarded.

mod anthropic;
mod gemini;
mod openai;
mod schema;
#[cfg(test)]
mod tests;

use std::{io, io::Read, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    HeaderMap, StatusCode,
    body::{Body, Incoming},
    header::{
        CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HeaderValue, TRANSFER_ENCODING,
    },
};
use tokio::sync::{Semaphore, SemaphorePermit};

pub use self::schema::RequestPolicy;
use self::schema::{AllowListSchema, AllowListViolation};
use crate::gateway::ModelError;

/// Applies both before and after decompression. Exceeds the limit of each vendor's API.
const MAX_BODY_BYTES: usize = 64 << 20;
/// The total size of one sandbox's checked bodies that await a response.
const MAX_BUFFERED_BYTES: usize = 2 * MAX_BODY_BYTES;
const MAX_CONCURRENT_READS: usize = 2;
/// A larger or compressed body is checked on a blocking thread, not on the gateway's thread.
const MAX_INLINE_BYTES: usize = 16 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// The function of a model service's route, which determines the allow-list and the cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelEndpointKind {
    /// Reads the list of models or the account's plan.
    Metadata,
    CodeAssistSetup,
    Generate(ModelApiFormat),
    CountTokens(ModelApiFormat),
    WebSearch,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelApiFormat {
    Messages,
    Responses,
    ChatCompletions,
    Gemini,
}

impl ModelEndpointKind {
    /// `route` is a method and a path. Returns `None` if no allow-list exists for the route's body.
    pub(super) fn from_route(route: &str) -> Option<Self> {
        Some(match route.rsplit(['/', ':']).next()? {
            _ if route.starts_with("GET ") => Self::Metadata,
            "messages" => Self::Generate(ModelApiFormat::Messages),
            "count_tokens" => Self::CountTokens(ModelApiFormat::Messages),
            "responses" | "compact" => Self::Generate(ModelApiFormat::Responses),
            "completions" => Self::Generate(ModelApiFormat::ChatCompletions),
            "search" => Self::WebSearch,
            "generateContent" | "streamGenerateContent" => Self::Generate(ModelApiFormat::Gemini),
            "countTokens" => Self::CountTokens(ModelApiFormat::Gemini),
            "loadCodeAssist" | "retrieveUserQuota" | "listExperiments" | "fetchAdminControls" => {
                Self::CodeAssistSetup
            }
            _ => return None,
        })
    }

    /// Whether a call costs nothing, and so is also served outside a turn.
    pub(super) fn is_free_of_charge(self) -> bool {
        !matches!(self, Self::Generate(_) | Self::WebSearch)
    }

    fn get_allow_list_schema(self) -> &'static AllowListSchema {
        match self {
            Self::Metadata => &AllowListSchema::Object(&[]),
            Self::CodeAssistSetup => &gemini::SESSION_SETUP_REQUEST,
            Self::WebSearch => &openai::SEARCH_REQUEST,
            Self::Generate(format) | Self::CountTokens(format) => match format {
                ModelApiFormat::Messages => &anthropic::REQUEST,
                ModelApiFormat::Responses => &openai::RESPONSES_REQUEST,
                ModelApiFormat::ChatCompletions => &openai::CHAT_REQUEST,
                ModelApiFormat::Gemini => &gemini::REQUEST,
            },
        }
    }
}

/// Checks the model requests of one sandbox, and limits the memory used to buffer the bodies.
pub struct ModelRequestChecker {
    policy: Arc<RequestPolicy>,
    read_permits: Semaphore,
    buffer_permits: Semaphore,
}

/// A decompressed body that may be forwarded.
pub(super) struct CheckedModelRequestBody<'a> {
    pub bytes: Bytes,
    _buffer_permit: Option<SemaphorePermit<'a>>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ModelRequestBodyError {
    #[error("the body exceeds the limit of {} MiB", MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error("the body did not arrive within {} s", READ_TIMEOUT.as_secs())]
    Timeout,
    #[error("the body cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("Content-Encoding must be one of identity, gzip, deflate and zstd")]
    UnknownEncoding,
    #[error("this route {}", schema::WEB_ACCESS_ERROR)]
    WebRoute,
    #[error("{0}")]
    Violation(AllowListViolation),
}

impl ModelRequestBodyError {
    /// Never 401 or 403, which an adapter reports as a rejected credential.
    pub(super) fn get_http_status(&self) -> StatusCode {
        match self {
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Timeout => StatusCode::REQUEST_TIMEOUT,
            Self::UnknownEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Unreadable(_) | Self::WebRoute | Self::Violation(_) => StatusCode::BAD_REQUEST,
        }
    }

    pub(super) fn to_model_error(&self) -> ModelError {
        let remedy = match self {
            Self::Violation(AllowListViolation::UnlistedField(name)) => format!(
                "If the field is harmless, the owner can run `harnessctl start \
                 --allow-model-field {name}`."
            ),
            Self::WebRoute | Self::Violation(AllowListViolation::Forbidden { .. }) => {
                "If an earlier message is the cause, send `!new`. Otherwise the owner can change \
                 the setting or the adapter's configuration."
                    .into()
            }
            Self::TooLarge => "Send `!new` to start a new conversation.".into(),
            Self::Timeout | Self::Unreadable(_) => "Ask again.".into(),
            Self::UnknownEncoding | Self::Violation(_) => {
                "The owner can install a tested version of the adapter.".into()
            }
        };
        ModelError::GatewayRefusal {
            reason: self.to_string(),
            remedy,
        }
    }
}

impl ModelRequestChecker {
    pub fn new(policy: RequestPolicy) -> Self {
        Self {
            policy: Arc::new(policy),
            read_permits: Semaphore::new(MAX_CONCURRENT_READS),
            buffer_permits: Semaphore::new(MAX_BUFFERED_BYTES),
        }
    }

    /// Reads and checks `body`. Also rewrites `headers`, so that the service parses exactly the
    /// checked bytes, as JSON.
    pub(super) async fn read_and_check_request_body(
        &self,
        endpoint: ModelEndpointKind,
        headers: &mut HeaderMap,
        body: Incoming,
    ) -> Result<CheckedModelRequestBody<'_>, ModelRequestBodyError> {
        let _read_permit = self.read_permits.acquire().await;
        let bytes = self
            .buffer_decompress_and_check_body(endpoint, headers, body)
            .await?;
        for name in [CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING, EXPECT] {
            headers.remove(name);
        }
        if !bytes.is_empty() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        let buffer_permit = self.buffer_permits.acquire_many(bytes.len() as u32).await;
        Ok(CheckedModelRequestBody {
            bytes: bytes.into(),
            _buffer_permit: buffer_permit.ok(),
        })
    }

    async fn buffer_decompress_and_check_body(
        &self,
        endpoint: ModelEndpointKind,
        headers: &HeaderMap,
        body: Incoming,
    ) -> Result<Vec<u8>, ModelRequestBodyError> {
        let bytes = tokio::time::timeout(READ_TIMEOUT, read_size_limited_body(body))
            .await
            .map_err(|_| ModelRequestBodyError::Timeout)??;
        let encoding = ContentEncoding::from_headers(headers)?;
        if encoding == ContentEncoding::Identity && bytes.len() <= MAX_INLINE_BYTES {
            return check_body_against_allow_list(bytes, endpoint, &self.policy);
        }
        let policy = self.policy.clone();
        let check = move || {
            check_body_against_allow_list(encoding.decompress_body(bytes)?, endpoint, &policy)
        };
        let checked = tokio::task::spawn_blocking(check).await;
        checked.map_err(io::Error::other)?
    }
}

async fn read_size_limited_body(mut body: Incoming) -> Result<Vec<u8>, ModelRequestBodyError> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(ModelRequestBodyError::TooLarge);
    }
    let mut bytes = Vec::with_capacity(body.size_hint().lower() as usize);
    while let Some(frame) = body.frame().await {
        let data = frame.map_err(io::Error::other)?.into_data();
        let data = data.unwrap_or_default();
        if bytes.len() + data.len() > MAX_BODY_BYTES {
            return Err(ModelRequestBodyError::TooLarge);
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

fn check_body_against_allow_list(
    mut json: Vec<u8>,
    endpoint: ModelEndpointKind,
    policy: &RequestPolicy,
) -> Result<Vec<u8>, ModelRequestBodyError> {
    if endpoint == ModelEndpointKind::WebSearch && !policy.allows_web {
        return Err(ModelRequestBodyError::WebRoute);
    }
    if !json.is_empty() {
        schema::check_json_against_allow_list(&mut json, endpoint.get_allow_list_schema(), policy)
            .map_err(ModelRequestBodyError::Violation)?;
    }
    Ok(json)
}

#[derive(Clone, Copy, PartialEq)]
enum ContentEncoding {
    Identity,
    Gzip,
    Deflate,
    Zstd,
}

impl ContentEncoding {
    fn from_headers(headers: &HeaderMap) -> Result<Self, ModelRequestBodyError> {
        let name = headers.get(CONTENT_ENCODING).map(HeaderValue::as_bytes);
        match name.unwrap_or_default().to_ascii_lowercase().as_slice() {
            b"" | b"identity" => Ok(Self::Identity),
            b"gzip" | b"x-gzip" => Ok(Self::Gzip),
            b"deflate" => Ok(Self::Deflate),
            b"zstd" => Ok(Self::Zstd),
            _ => Err(ModelRequestBodyError::UnknownEncoding),
        }
    }

    fn decompress_body(self, encoded: Vec<u8>) -> Result<Vec<u8>, ModelRequestBodyError> {
        let mut decoded = Vec::new();
        let mut append = |decoder: &mut dyn Read| {
            let limit = MAX_BODY_BYTES + 1 - decoded.len();
            decoder.take(limit as u64).read_to_end(&mut decoded)?;
            if decoded.len() > MAX_BODY_BYTES {
                return Err(ModelRequestBodyError::TooLarge);
            }
            Ok(())
        };
        let mut input = encoded.as_slice();
        match self {
            Self::Identity => return Ok(encoded),
            Self::Gzip => append(&mut flate2::bufread::MultiGzDecoder::new(input))?,
            Self::Deflate => append(&mut flate2::bufread::ZlibDecoder::new(input))?,
            Self::Zstd => {
                // A decoder reads one frame.
                while !input.is_empty() {
                    let decoder = ruzstd::decoding::StreamingDecoder::new(&mut input);
                    append(&mut decoder.map_err(io::Error::other)?)?;
                }
            }
        }
        Ok(decoded)
    }
}
