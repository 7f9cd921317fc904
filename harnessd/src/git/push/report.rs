//! The result of a push, for the room's Git and for the history.

use harness_proto::text;

use super::MAX_BRANCH_COUNT;
use crate::git::packet::{self, FLUSH_PACKET, GitSideBandChannel, NULL_OBJECT_ID, RefUpdate};

#[derive(Clone, Copy)]
pub(super) enum RefUpdateKind {
    Ordinary,
    /// The update dropped commits from the branch.
    Forced,
}

/// The result for each ref of a push.
pub(super) struct GitPushResult {
    /// The error is the reason for a refusal.
    pub results: Vec<(RefUpdate, Result<RefUpdateKind, String>)>,
    /// The upstream's `remote:` messages, such as a URL for opening a pull request.
    pub messages: String,
}

impl GitPushResult {
    /// Encodes the `report-status` response for the room's Git.
    pub fn encode_push_status_report(&self) -> Vec<u8> {
        let mut report = packet::encode_pkt_line("unpack ok\n");
        for (update, result) in &self.results {
            report.extend(packet::encode_pkt_line(match result {
                Ok(_) => format!("ok {}\n", update.name),
                Err(reason) => format!(
                    "ng {} {}\n",
                    update.name,
                    text::escape_to_single_line(text::truncate_chars(reason, 1000))
                ),
            }));
        }
        report.extend(FLUSH_PACKET);
        [
            &packet::encode_side_band_packets(
                GitSideBandChannel::Message,
                self.messages.as_bytes(),
            ),
            &packet::encode_side_band_packets(GitSideBandChannel::Data, &report),
            FLUSH_PACKET,
        ]
        .concat()
    }

    /// Returns a history line for each ref: `Ok` if the ref was updated, `Err` if refused.
    pub fn summarize_ref_updates(&self) -> impl Iterator<Item = Result<String, String>> {
        self.results.iter().take(MAX_BRANCH_COUNT).map(
            |(
                RefUpdate {
                    old_id: old,
                    new_id: new,
                    name,
                },
                result,
            )| {
                let name = name.trim_start_matches("refs/heads/");
                match result {
                    Ok(_) if old == NULL_OBJECT_ID => Ok(format!("{name} at {}", &new[..12])),
                    Ok(kind) => {
                        let suffix = match kind {
                            RefUpdateKind::Forced => " (forced)",
                            RefUpdateKind::Ordinary => "",
                        };
                        Ok(format!(
                            "{name} from {} to {}{suffix}",
                            &old[..12],
                            &new[..12]
                        ))
                    }
                    Err(reason) => Err(format!("git push {name} ({reason})")),
                }
            },
        )
    }
}
