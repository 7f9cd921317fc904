//! The query of `harnessctl history`.

use std::collections::HashSet;

use harness_proto::Result;
use rusqlite::{Connection, OptionalExtension, params};
use unicode_normalization::UnicodeNormalization;

use super::{encode_column, parse_event_row, parse_turn_row};
use crate::{
    domain::history::{HistoryEvent, HistoryListing, HistoryQuery, TurnRecord},
    store::Journal,
};

const SCOPE_CONDITION: &str = "(?1 IS NULL OR agent = ?1) AND (?2 IS NULL OR room = ?2) \
                               AND (?3 IS NULL OR thread = ?3)";

/// An agent's id and a turn's id.
type TurnKey = (String, String);

impl Journal {
    pub async fn query_history(&self, query: HistoryQuery) -> Result<HistoryListing> {
        self.run_query(move |db| {
            let turns = query_turns(db, &query)?;
            let listed_turns: Option<HashSet<_>> = query.has_turn_filter().then(|| {
                let keys = turns
                    .iter()
                    .map(|turn| (turn.agent.clone(), turn.id.clone()));
                keys.collect()
            });
            let list_events = |condition| {
                let mut events = Vec::new();
                visit_events(db, &query, condition, |event| {
                    let keys = listed_turns.as_ref();
                    if keys.is_none_or(|keys| keys.contains(&get_turn_key(&event))) {
                        events.push(event);
                    }
                    events.len() < query.limit
                })
                .map(|()| events)
            };
            let mut pushes = list_events("kind = 'push'")?;
            for push in &mut pushes {
                push.detail += &describe_push_requester(db, push)?;
            }
            Ok(HistoryListing {
                pushes,
                refusals: list_events("kind = 'refused'")?,
                hub_calls: list_events("kind = 'call' AND turn = ''")?,
                room_stops: list_events("kind = 'stopped'")?,
                turns,
            })
        })
        .await
    }
}

/// Returns `text` in a form in which letter case and the composition of accents do not matter.
fn normalize_for_search(text: &str) -> String {
    match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        // Upper case unifies letters such as `σ` and `ς`. The lower case of `İ` has two characters.
        false => text
            .nfc()
            .map(|character| if character == 'İ' { 'i' } else { character })
            .flat_map(char::to_lowercase)
            .flat_map(char::to_uppercase)
            .flat_map(char::to_lowercase)
            .collect(),
    }
}

fn get_turn_key(event: &HistoryEvent) -> TurnKey {
    let [agent, turn] = [&event.agent, &event.turn].map(encode_column);
    (agent.into(), turn.into())
}

fn query_turns(db: &Connection, query: &HistoryQuery) -> rusqlite::Result<Vec<TurnRecord>> {
    let search = query.search.as_deref().map(normalize_for_search);
    let mut turns_with_matching_event = HashSet::new();
    if let Some(search) = &search {
        visit_events(db, query, "turn != ''", |event| {
            if normalize_for_search(&event.detail).contains(search) {
                turns_with_matching_event.insert(get_turn_key(&event));
            }
            true
        })?;
    }
    let has_search_text = |turn: &TurnRecord, search: &String| {
        turns_with_matching_event.contains(&(turn.agent.clone(), turn.id.clone()))
            || [&turn.prompt_excerpt, &turn.reply, &turn.error]
                .into_iter()
                .any(|text| normalize_for_search(text).contains(search))
    };
    let (room, thread) = query.scope.get_room_and_thread();
    let status = query.status.map(|status| status.to_string());
    let mut statement = db.prepare(&format!(
        "SELECT * FROM turns
         WHERE {SCOPE_CONDITION} AND started_ms >= ?4 AND (?5 IS NULL OR status = ?5)
         ORDER BY rowid DESC"
    ))?;
    let since_ms = query.since_ms.unwrap_or(i64::MIN);
    let parameters = params![query.scope.agent, room, thread, since_ms, status];
    let mut turns = Vec::new();
    for turn in statement.query_map(parameters, parse_turn_row)? {
        let turn = turn?;
        if query
            .sender
            .as_ref()
            .is_none_or(|sender| is_from_sender(&turn, sender))
            && search
                .as_ref()
                .is_none_or(|search| has_search_text(&turn, search))
        {
            turns.push(TurnRecord {
                reply: String::new(),
                ..turn
            });
        }
        if turns.len() >= query.limit {
            break;
        }
    }
    Ok(turns)
}

/// `sender` is an id, a username or a display name. `@NAME` is only a username.
fn is_from_sender(turn: &TurnRecord, sender: &str) -> bool {
    let is_equal =
        |name: &str, expected| normalize_for_search(name) == normalize_for_search(expected);
    match sender.strip_prefix('@') {
        Some(username) => is_equal(&turn.sender_username, username),
        None => {
            turn.sender_id == sender
                || is_equal(&turn.sender_username, sender)
                || is_equal(&turn.sender, sender)
        }
    }
}

/// Passes each event that meets the SQL `condition` to `visit`, newest first, until `visit` returns
/// `false`.
fn visit_events(
    db: &Connection,
    query: &HistoryQuery,
    condition: &str,
    mut visit: impl FnMut(HistoryEvent) -> bool,
) -> rusqlite::Result<()> {
    let (room, thread) = query.scope.get_room_and_thread();
    let mut statement = db.prepare(&format!(
        "SELECT * FROM events WHERE {condition} AND {SCOPE_CONDITION} AND at_ms >= ?4
         ORDER BY at_ms DESC"
    ))?;
    let since_ms = query.since_ms.unwrap_or(i64::MIN);
    let parameters = params![query.scope.agent, room, thread, since_ms];
    for event in statement.query_map(parameters, parse_event_row)? {
        if !visit(event?) {
            break;
        }
    }
    Ok(())
}

fn describe_push_requester(db: &Connection, push: &HistoryEvent) -> rusqlite::Result<String> {
    let mut statement = db.prepare_cached(
        "SELECT sender || ' (' || sender_id || ')' FROM turns INDEXED BY turns_by_id
         WHERE agent = ? AND id = ?",
    )?;
    let sender: Option<String> = statement
        .query_row(get_turn_key(push), |row| row.get(0))
        .optional()?;
    Ok(sender.map_or(", outside any turn".into(), |sender| {
        format!(", asked by {sender}")
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_text_in_another_letter_case_is_equal() {
        for pair in [
            ["ΟΔΟΣ", "οδος"],
            ["Straße", "STRASSE"],
            ["İstanbul", "istanbul"],
        ] {
            let [text, search] = pair.map(normalize_for_search);
            assert_eq!(text, search);
        }
    }
}
