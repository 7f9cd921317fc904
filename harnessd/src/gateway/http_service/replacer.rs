//! Replaces byte strings in a stream, with memory that does not depend on the stream's length.

use std::cmp::Reverse;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{body::Frame, header::HeaderValue};

use super::replacement::Replacement;
use crate::gateway::GatewayResponse;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Replaces the leftmost match first, and of several at one offset the longest.
pub(super) struct StreamReplacer {
    replacements: Vec<Replacement>,
    max_match_length: usize,
    /// The end of the input, if the next chunk could complete a match there.
    pending: Vec<u8>,
}

impl StreamReplacer {
    pub(super) fn new(replacements: Vec<Replacement>) -> Self {
        let lengths = replacements
            .iter()
            .map(Replacement::compute_max_match_length);
        Self {
            max_match_length: lengths.max().unwrap_or(0),
            replacements,
            pending: Vec::new(),
        }
    }

    pub(super) fn replace_in_header(replacements: &[Replacement], value: &mut HeaderValue) {
        let output = Self::new(replacements.into()).replace_in_chunk(value.as_bytes(), true);
        *value = HeaderValue::from_bytes(&output).unwrap_or(HeaderValue::from_static(""));
    }

    pub(super) fn replace_in_body(self, response: GatewayResponse) -> GatewayResponse {
        response.map(|body| {
            let initial_state = Some((self, body.into_data_stream()));
            let frames = stream::try_unfold(initial_state, |state| async move {
                let Some((mut replacer, mut chunks)) = state else {
                    return Ok::<_, BoxError>(None);
                };
                let chunk = chunks.try_next().await?;
                let is_last = chunk.is_none();
                let output = replacer.replace_in_chunk(&chunk.unwrap_or_default(), is_last);
                let next_state = (!is_last).then_some((replacer, chunks));
                Ok(Some((Frame::data(Bytes::from(output)), next_state)))
            });
            StreamBody::new(frames).boxed_unsync()
        })
    }

    fn replace_in_chunk(&mut self, chunk: &[u8], is_last: bool) -> Vec<u8> {
        let input = [&self.pending, chunk].concat();
        let mut next_matches: Vec<_> = self
            .replacements
            .iter()
            .map(|replacement| (replacement.find_match(&input, 0), replacement))
            .collect();
        let find_output_end = |start| match is_last {
            true => input.len(),
            false => self.find_incomplete_match(&input, start),
        };
        let mut output = Vec::with_capacity(input.len());
        let mut position = 0;
        let mut output_end = find_output_end(0);
        while let Some(((start, end), replacement)) = next_matches
            .iter()
            .filter_map(|&(range, replacement)| Some((range?, replacement)))
            .min_by_key(|&((start, end), _)| (start, Reverse(end)))
            .filter(|&((start, _), _)| start < output_end)
        {
            output.extend(&input[position..start]);
            output.extend(replacement.substitute.as_bytes());
            position = end;
            if output_end < position {
                output_end = find_output_end(position);
            }
            for (range, replacement) in &mut next_matches {
                if range.is_some_and(|(start, _)| start < position) {
                    *range = replacement.find_match(&input, position);
                }
            }
        }
        output.extend(&input[position..output_end]);
        self.pending = input[output_end..].into();
        output
    }

    /// Returns the first offset from `start` at which the rest of `input` is a proper prefix of a
    /// match, or else the length of `input`.
    fn find_incomplete_match(&self, input: &[u8], start: usize) -> usize {
        (input.len().saturating_sub(self.max_match_length).max(start)..input.len())
            .find(|&offset| {
                let mut replacements = self.replacements.iter();
                replacements.any(|replacement| replacement.is_incomplete_match(&input[offset..]))
            })
            .unwrap_or(input.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_escaped_secrets(
            characters in prop::collection::vec(
                (prop::sample::select(&['a', 'b', '/', '+', '=', '%', '&'][..]), 0..5_u8),
                4..12,
            ),
            chunk_length in 1..9_usize,
        ) {
            let secret: String = characters.iter().map(|entry| entry.0).collect();
            let escape = |&(character, notation): &(char, u8)| {
                let code = u32::from(character);
                match notation {
                    _ if character.is_ascii_alphanumeric() => character.to_string(),
                    0 => format!("\\{character}"),
                    1 => format!("\\u{code:04X}"),
                    2 => format!("&#{code};"),
                    3 => format!("%{code:02x}"),
                    _ => character.to_string(),
                }
            };
            let input = format!("<{}>", characters.iter().map(escape).collect::<String>());
            let mut replacer = StreamReplacer::new(Replacement::list_redactions(&secret));
            let mut output = Vec::new();
            for chunk in input.as_bytes().chunks(chunk_length) {
                output.extend(replacer.replace_in_chunk(chunk, false));
            }
            prop_assert_eq!(String::from_utf8(output).unwrap(), "<[redacted]>");
        }

        #[test]
        fn fuzz_stream_replacements(
            mut patterns in prop::collection::vec("[ab]{1,4}", 0..4),
            chunks in prop::collection::vec("[abc]{0,6}", 0..6),
        ) {
            let replacements = patterns
                .iter()
                .map(|pattern| Replacement::new(pattern, &format!("<{pattern}>")));
            let mut replacer = StreamReplacer::new(replacements.collect());
            let mut output = Vec::new();
            for chunk in &chunks {
                output.extend(replacer.replace_in_chunk(chunk.as_bytes(), false));
                prop_assert!(!replacer.pending.contains(&b'c'));
            }
            output.extend(replacer.replace_in_chunk(&[], true));

            patterns.sort_by_key(String::len);
            let input = chunks.concat();
            let (mut rest, mut expected) = (input.as_str(), String::new());
            while !rest.is_empty() {
                let pattern = patterns.iter().rfind(|pattern| rest.starts_with(*pattern));
                expected += &pattern.map_or(rest[..1].into(), |pattern| format!("<{pattern}>"));
                rest = &rest[pattern.map_or(1, String::len)..];
            }
            prop_assert_eq!(String::from_utf8(output).unwrap(), expected);
        }
    }
}
