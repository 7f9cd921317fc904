//! Incremental parser for the body of a 200 response from a model service. No I/O.

use serde_json::Value;

use super::{error::ModelError, usage::ReportedTokenUsage};
use crate::domain::token_usage::TokenUsage;

/// A longer line or JSON body is forwarded without being parsed.
const MAX_BUFFER_BYTES: usize = 16 << 20;
/// Substrings that mark a stream's final event. Quotes in generated text are escaped, so generated
/// text matches no marker.
const FINAL_EVENT_MARKERS: [&str; 4] = [
    "\"message_stop\"",
    "\"response.completed\"",
    "\"response.incomplete\"",
    "\"finishReason\"",
];
/// Substrings that mark an event with usage or an error. No other event is parsed.
const PARSED_EVENT_MARKERS: [&str; 3] = ["\"usage", "\"error\"", "\"incomplete_details\""];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ModelResponseFormat {
    #[default]
    Json,
    EventStream,
}

#[derive(Default)]
pub struct ModelResponseParser {
    format: ModelResponseFormat,
    /// The incomplete last line of an event stream.
    line: Vec<u8>,
    /// JSON outside any event: the whole body, or the error with which Google ends a stream.
    json: Vec<u8>,
    usage: ReportedTokenUsage,
    error: Option<ModelError>,
    has_final_event: bool,
    event_count: i64,
}

impl ModelResponseParser {
    pub fn new(format: ModelResponseFormat) -> Self {
        Self {
            format,
            ..Self::default()
        }
    }

    /// The latest totals that the response has reported.
    pub fn get_reported_token_usage(&self) -> TokenUsage {
        self.usage.to_token_usage()
    }

    /// The first error in the body.
    pub fn error(&self) -> Option<&ModelError> {
        self.error.as_ref()
    }

    /// Whether the body is a stream whose final event has not arrived.
    pub fn is_stream_incomplete(&self) -> bool {
        self.format == ModelResponseFormat::EventStream && !self.has_final_event
    }

    /// The totals for a response that ends here. The input is `estimated_input` if no usage was
    /// reported, and each event of an incomplete stream counts as at least one output token.
    pub fn estimate_final_token_usage(&self, estimated_input: i64) -> TokenUsage {
        let mut tokens = self.get_reported_token_usage();
        if tokens == TokenUsage::default() {
            tokens.input = estimated_input;
        }
        if self.is_stream_incomplete() {
            tokens.output = tokens.output.max(self.event_count);
        }
        tokens
    }

    pub fn parse_response_chunk(&mut self, chunk: &[u8]) {
        if self.format == ModelResponseFormat::Json {
            append_bounded(&mut self.json, chunk);
            if matches!(chunk.trim_ascii_end().last(), Some(b'}' | b']')) {
                self.parse_buffered_json();
            }
            return;
        }
        for part in chunk.split_inclusive(|&byte| byte == b'\n') {
            append_bounded(&mut self.line, part);
            if part.ends_with(b"\n") {
                self.parse_sse_line();
            }
        }
    }

    /// Parses the buffered remainder at the end of the body.
    pub fn parse_remaining_buffer(&mut self) {
        self.parse_sse_line();
        self.parse_buffered_json();
    }

    fn parse_sse_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let Some(data) = line.strip_prefix(b"data:") else {
            if !self.json.is_empty() || line.starts_with(b"{") || line.starts_with(b"[") {
                append_bounded(&mut self.json, &line);
            }
            return;
        };
        let data = str::from_utf8(data).unwrap_or_default();
        self.event_count += 1;
        self.has_final_event |= data.trim() == "[DONE]"
            || FINAL_EVENT_MARKERS
                .iter()
                .any(|marker| data.contains(marker));
        if PARSED_EVENT_MARKERS
            .iter()
            .any(|marker| data.contains(marker))
            && let Ok(event) = serde_json::from_str(data)
        {
            self.extract_usage_and_error(&event);
        }
    }

    fn parse_buffered_json(&mut self) {
        match serde_json::from_slice(&self.json) {
            Ok(Value::Array(events)) => events
                .iter()
                .for_each(|event| self.extract_usage_and_error(event)),
            Ok(event) => self.extract_usage_and_error(&event),
            Err(_) => return,
        }
        self.json = Vec::new();
    }

    fn extract_usage_and_error(&mut self, event: &Value) {
        self.usage.update_usage_from_event(event);
        if self.error.is_none() {
            self.error = ModelError::from_event(event);
        }
    }
}

fn append_bounded(buffer: &mut Vec<u8>, bytes: &[u8]) {
    if buffer.len() <= MAX_BUFFER_BYTES {
        buffer.extend_from_slice(bytes);
    }
}

#[cfg(test)]
mod tests {
    use hyper::{HeaderMap, StatusCode};
    use proptest::prelude::*;

    use super::*;

    const STREAMS: [&str; 3] = [
        "data: {\"message\":{\"usage\":{\"input_tokens\":10,\"cache_read_input_tokens\":900,\
         \"output_tokens\":1}}}\n\ndata: {\"usage\":{\"output_tokens\":5}}\n\n\
         data: {\"type\":\"message_stop\"}\n\n",
        "data: {\"type\":\"response.completed\",\"response\":{\"usage\":{\"input_tokens\":910,\
         \"input_tokens_details\":{\"cached_tokens\":900},\"output_tokens\":5}}}\r\n\r\n",
        "data: {\"finishReason\":\"STOP\",\"usageMetadata\":{\"promptTokenCount\":910,\
         \"cachedContentTokenCount\":900,\"candidatesTokenCount\":3,\"thoughtsTokenCount\":2}}\n\n",
    ];
    const QUOTA_STREAMS: [&str; 3] = [
        "event: response.failed\ndata: {\"type\":\"response.failed\",\"response\":{\"usage\":null,\
         \"error\":{\"code\":\"insufficient_quota\"}}}\n\n",
        "data: {\"type\":\"error\",\"code\":\"insufficient_quota\"}",
        "data: {}\n\n{\n  \"error\": {\n    \"code\": 429,\n    \"quotaId\": \"PerDay\"\n  }\n}\n",
    ];

    fn parse_response_in_chunks(
        format: ModelResponseFormat,
        body: &[u8],
        chunk_size: usize,
    ) -> ModelResponseParser {
        let mut parser = ModelResponseParser::new(format);
        body.chunks(chunk_size)
            .for_each(|chunk| parser.parse_response_chunk(chunk));
        parser.parse_remaining_buffer();
        parser
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn stream_in_any_chunks_has_the_same_usage(index in 0..3_usize, size in 1..200_usize) {
            let parser = parse_response_in_chunks(ModelResponseFormat::EventStream, STREAMS[index].as_bytes(), size);
            let expected = TokenUsage { input: 10, output: 5, cache_read: 900, cache_write: 0 };
            prop_assert_eq!(parser.estimate_final_token_usage(1), expected);
            prop_assert!(!parser.is_stream_incomplete() && parser.error().is_none());
        }

        #[test]
        fn stream_in_any_chunks_has_the_same_error(index in 0..3_usize, size in 1..200_usize) {
            let parser = parse_response_in_chunks(ModelResponseFormat::EventStream, QUOTA_STREAMS[index].as_bytes(), size);
            prop_assert_eq!(parser.error(), Some(&ModelError::UsageLimit { resets_at: None }));
        }

        #[test]
        fn fuzz_model_usage(
            body in crate::testing::mutate_bytes([STREAMS, QUOTA_STREAMS].concat().concat().into()),
            size in 1..200_usize,
        ) {
            let tokens = parse_response_in_chunks(ModelResponseFormat::EventStream, &body, size).get_reported_token_usage();
            prop_assert_eq!(tokens.max_by_field(TokenUsage::default()), tokens);
            let unsplit = parse_response_in_chunks(ModelResponseFormat::EventStream, &body, usize::MAX);
            prop_assert_eq!(unsplit.get_reported_token_usage(), tokens);
            parse_response_in_chunks(ModelResponseFormat::Json, &body, size);
            ModelError::from_response(StatusCode::TOO_MANY_REQUESTS, &HeaderMap::new(), &body);
        }
    }
}
