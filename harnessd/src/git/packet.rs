//! Git's pkt-line format, and the parsers for a fetch request and a push's commands. No I/O.

use std::collections::BTreeSet;

use bytes::{Buf, BytesMut};

use super::body::MAX_REQUEST_BYTES;

pub(super) const FLUSH_PACKET: &[u8] = b"0000";
pub(super) const NULL_OBJECT_ID: &str = "0000000000000000000000000000000000000000";
const MAX_DATA_BYTES: usize = 65_000;

/// The side-band channels that are multiplexed in one response.
#[derive(Clone, Copy)]
pub(super) enum GitSideBandChannel {
    Data = 1,
    /// Git prints these lines with the prefix `remote:`.
    Message = 2,
}

pub(super) fn encode_pkt_line(data: impl AsRef<[u8]>) -> Vec<u8> {
    [
        format!("{:04x}", data.as_ref().len() + 4).as_bytes(),
        data.as_ref(),
    ]
    .concat()
}

pub(super) fn encode_side_band_packets(band: GitSideBandChannel, data: &[u8]) -> Vec<u8> {
    data.chunks(MAX_DATA_BYTES)
        .flat_map(|chunk| encode_pkt_line([&[band as u8], chunk].concat()))
        .collect()
}

pub(super) fn encode_service_announcement(service: &str) -> Vec<u8> {
    let announcement = encode_pkt_line(format!("# service={service}\n"));
    [&announcement, FLUSH_PACKET].concat()
}

fn is_object_id(id: &str) -> bool {
    id.len() == NULL_OBJECT_ID.len() && id.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The parts of a request to `git upload-pack` that decide which refs the gateway needs.
#[derive(Debug, Default, PartialEq)]
pub(super) struct GitFetchRequest {
    pub lists_refs: bool,
    pub ref_prefixes: Vec<String>,
    pub object_ids: BTreeSet<String>,
}

/// Stops at a malformed line, which `git upload-pack` then reports.
pub(super) fn parse_fetch_request(mut bytes: &[u8]) -> GitFetchRequest {
    let mut request = GitFetchRequest::default();
    // A length under 4 marks a delimiter, which has no data.
    while let Some(Ok(prefix)) = bytes.get(..4).map(str::from_utf8)
        && let Ok(length) = usize::from_str_radix(prefix, 16)
        && let Some((line, rest)) = bytes.split_at_checked(length.max(4))
    {
        bytes = rest;
        let line = String::from_utf8_lossy(&line[4..]);
        let mut words = line.split_ascii_whitespace();
        match (words.next(), words.next()) {
            (Some("command=ls-refs"), _) => request.lists_refs = true,
            (Some("ref-prefix"), Some(prefix)) => request.ref_prefixes.push(prefix.into()),
            (Some("want"), Some(id)) if is_object_id(id) => {
                request.object_ids.insert(id.into());
            }
            _ => {}
        }
    }
    request
}

/// A ref update that a push requests.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct RefUpdate {
    pub old_id: String,
    pub new_id: String,
    pub name: String,
}

/// Parses the commands of a push incrementally.
#[derive(Default)]
pub(super) struct GitPushCommandParser {
    pub updates: Vec<RefUpdate>,
    byte_count: usize,
}

impl GitPushCommandParser {
    /// Consumes the complete pkt-lines in `buffer`. Returns `true` at the end of the commands, and
    /// the remainder of `buffer` is then the start of the pack.
    pub fn parse_ref_update_commands(
        &mut self,
        buffer: &mut BytesMut,
    ) -> Result<bool, &'static str> {
        const MALFORMED_PUSH_ERROR: &str = "the push has a malformed command";
        while let Some(length_prefix) = buffer.get(..4) {
            let length = str::from_utf8(length_prefix)
                .ok()
                .and_then(|length_prefix| usize::from_str_radix(length_prefix, 16).ok())
                .ok_or(MALFORMED_PUSH_ERROR)?;
            if length == 0 {
                buffer.advance(4);
                return Ok(true);
            }
            if buffer.len() < length {
                break;
            }
            let line = buffer.split_to(length);
            let text = str::from_utf8(line.get(4..).ok_or(MALFORMED_PUSH_ERROR)?)
                .map_err(|_| MALFORMED_PUSH_ERROR)?;
            self.byte_count += length;
            if self.byte_count > MAX_REQUEST_BYTES {
                return Err("the push's list of refs is over the limit of 8 MiB");
            }
            // The first command also has the client's capabilities.
            match text
                .split('\0')
                .next()
                .unwrap_or_default()
                .trim_end()
                .split(' ')
                .collect::<Vec<_>>()[..]
            {
                ["shallow", _] => {}
                [old_id, new_id, name]
                    if is_object_id(old_id) && is_object_id(new_id) && name.len() < 1024 =>
                {
                    self.updates.push(RefUpdate {
                        old_id: old_id.into(),
                        new_id: new_id.into(),
                        name: name.into(),
                    });
                }
                _ => return Err(MALFORMED_PUSH_ERROR),
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn build_sample_git_push_request() -> Vec<u8> {
        let command = format!(
            "{NULL_OBJECT_ID} {} refs/heads/room/a\0 report-status\n",
            "a".repeat(40)
        );
        [&encode_pkt_line(command), FLUSH_PACKET, b"PACK"].concat()
    }

    fn build_sample_fetch_request() -> Vec<u8> {
        let want = format!("want {} ofs-delta\n", "a".repeat(40));
        let lines = ["command=ls-refs\n", "ref-prefix refs/pull/7/head\n", &want];
        lines.map(encode_pkt_line).join(&b"0001"[..])
    }

    #[test]
    fn fetch_request_with_delimiters_gives_prefixes_and_ids() {
        let expected = GitFetchRequest {
            lists_refs: true,
            ref_prefixes: vec!["refs/pull/7/head".into()],
            object_ids: ["a".repeat(40)].into(),
        };
        assert_eq!(parse_fetch_request(&build_sample_fetch_request()), expected);
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_git_fetch_requests(
            bytes in crate::testing::mutate_bytes(build_sample_fetch_request()),
        ) {
            let request = parse_fetch_request(&bytes);
            prop_assert!(request.object_ids.iter().all(|id| id.len() == 40));
            prop_assert!(!request.ref_prefixes.concat().contains(['\n', ' ']));
        }

        #[test]
        fn fuzz_git_requests(
           bytes in crate::testing::mutate_bytes(build_sample_git_push_request()),
           cut in 0_usize..130,
        ) {
            let parse = |chunks: [&[u8]; 2]| {
                let mut commands = GitPushCommandParser::default();
                let mut buffer = BytesMut::new();
                for chunk in chunks {
                    buffer.extend_from_slice(chunk);
                    if commands.parse_ref_update_commands(&mut buffer)? {
                        return Ok(Some(commands.updates));
                    }
                }
                Ok::<_, &str>(None)
            };
            let (start, rest) = bytes.split_at(cut.min(bytes.len()));
            let unsplit = parse([&bytes, &[]]);
            prop_assert_eq!(&unsplit, &parse([start, rest]));
            for update in crate::testing::require_accepted(unsplit.ok().flatten())? {
                prop_assert!(update.new_id.len() == 40);
                prop_assert!(!update.name.contains([' ', '\0']));
            }
        }
    }
}
