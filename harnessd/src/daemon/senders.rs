//! Converts the values of `--owner` and `--block-sender` to sender ids.
//!
//! A user chooses their own username, and can choose another user's id. A value is therefore never
//! replaced by a username's id unless it is written `@username`.

use harness_proto::{Error, Result};

use crate::{domain::ids::AgentId, settings::SettingEdit, store::Journal};

/// Rewrites the values of the `owner` and `block-sender` entries of `edits`.
pub async fn resolve_sender_usernames_to_ids(
    journal: &Journal,
    agent: &AgentId,
    edits: &mut [SettingEdit],
) -> Result<()> {
    for edit in edits {
        let is_block_list = match edit.key.as_str() {
            "owner" => false,
            "block-sender" => true,
            _ => continue,
        };
        for value in std::mem::take(&mut edit.values) {
            if let Some(username) = value.strip_prefix('@') {
                let ids = journal.find_sender_ids_by_username(agent, username).await?;
                edit.values.push(require_unique_sender_id(username, ids)?);
                continue;
            }
            // Blocking grants nothing, so an ambiguous value is blocked under both readings.
            if is_block_list && !journal.has_turn_from_sender(agent, &value).await? {
                let ids = journal.find_sender_ids_by_username(agent, &value).await?;
                edit.values.extend(ids);
            }
            edit.values.push(value);
        }
    }
    Ok(())
}

/// Returns a warning for each of `owners` that the history has as a username but not as an id.
pub async fn find_owner_username_warnings(
    journal: &Journal,
    agent: &AgentId,
    owners: &[String],
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for owner in owners {
        let ids = journal.find_sender_ids_by_username(agent, owner).await?;
        if !ids.is_empty() && !journal.has_turn_from_sender(agent, owner).await? {
            warnings.push(format!(
                "--owner {owner} is read as an id. The sender with the username {owner} has the \
                 id {} and is not an owner. To name a username, use --owner @USERNAME.",
                ids.join(", ")
            ));
        }
    }
    Ok(warnings)
}

fn require_unique_sender_id(username: &str, mut ids: Vec<String>) -> Result<String> {
    match (ids.pop(), ids.is_empty()) {
        (Some(id), true) => Ok(id),
        (Some(_), false) => Err(Error::invalid_usage(format!(
            "More than one sender has had the username {username}"
        ))
        .with_hint("Give the id that `harnessctl history show` prints.")),
        (None, _) => Err(Error::invalid_usage(format!(
            "No sender in the history has the username {username}"
        ))
        .with_hint("Have that user send the bot a message first, or give the user's id.")),
    }
}
