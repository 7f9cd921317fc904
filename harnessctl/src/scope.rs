//! The ids of rooms and threads, which have the form `ROOM` or `ROOM/THREAD`.

/// `thread` is empty for the room's own directory.
pub fn format_scope_id(room: &str, thread: &str) -> String {
    match thread {
        "" => room.into(),
        _ => format!("{room}/{thread}"),
    }
}

/// Returns the room, and whether `id` names a thread.
pub fn split_scope_id(id: &str) -> (&str, bool) {
    id.split_once('/')
        .map_or((id, false), |(room, _)| (room, true))
}
