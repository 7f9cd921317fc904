//! Human-readable formatting and parsing of times, sizes and lists.

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp, ZonedDateTime, tz::TimeZone};

/// Formats the latest pull request of `room`, such as `#12 open`. Empty if there is none.
pub fn format_pull_request(room: &harness_proto::v1::Room) -> String {
    let pull = room.pull_request.as_ref();
    pull.map(|pull| format!("#{} {}", pull.number, pull.state))
        .unwrap_or_default()
}

pub fn format_duration(milliseconds: i64) -> String {
    match milliseconds.max(0) / 1000 {
        0..10 => format!("{:.1} s", milliseconds.max(0) as f64 / 1000.0),
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// Formats `bytes` in at most seven characters.
pub fn format_byte_size(bytes: u64) -> String {
    let mut size = bytes as f64 / 1024.0;
    let mut units = ["KiB", "MiB", "GiB", "TiB"].into_iter();
    while size >= 999.5 && units.len() > 1 {
        size /= 1024.0;
        units.next();
    }
    format!(
        "{size:.*} {}",
        usize::from(size < 9.95),
        units.next().unwrap_or_default()
    )
}

/// Formats `number` as, for example, `950`, `12k` or `3.4M`.
pub fn format_compact_number(number: i64) -> String {
    match number {
        ..10_000 => number.to_string(),
        10_000..1_000_000 => format!("{}k", number / 1000),
        _ => format!("{:.1}M", number as f64 / 1e6),
    }
}

pub fn format_time_since(timestamp_ms: i64) -> String {
    format_duration(Timestamp::now().as_millisecond() - timestamp_ms)
}

pub fn format_time_ago(timestamp_ms: i64) -> String {
    format_time_since(timestamp_ms) + " ago"
}

/// Formats `timestamp_ms` in the local time zone, with the strftime pattern `format`.
pub fn format_local_time(timestamp_ms: i64, format: &str) -> String {
    ZonedDateTime::new(
        Timestamp::from_millisecond(timestamp_ms).unwrap_or_default(),
        TimeZone::system(),
    )
    .strftime(format)
    .to_string()
}

pub fn parse_duration(text: &str) -> Result<SignedDuration, String> {
    let duration = text
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    duration
        .ok()
        .filter(|duration| duration.as_secs() > 0)
        .ok_or_else(|| "expected a duration of at least 1s, such as 90s, 15m, 1h or 30d".into())
}

/// Parses a duration before now, a local date or time, or a time with an offset.
pub fn parse_past_time_ms(text: &str) -> Result<i64, String> {
    let from_duration = || {
        Timestamp::now()
            .checked_sub(parse_duration(text).ok()?)
            .ok()
    };
    let from_local_time = || {
        let time = text.parse::<jiff::civil::DateTime>().ok()?;
        TimeZone::system().to_timestamp(time).ok()
    };
    let time = text.parse::<Timestamp>().ok();
    time.or_else(from_local_time)
        .or_else(from_duration)
        .map(Timestamp::as_millisecond)
        .ok_or_else(|| "expected a duration such as 2h or 7d, or a date such as 2026-03-31".into())
}

/// Appends the sender's `username` and `id`, as reported by the hub, to `text`.
pub fn append_sender_identity(text: &str, username: &str, id: &str) -> String {
    if id.is_empty() {
        text.into()
    } else {
        format!("{text} (username {username}, id {id})")
    }
}

pub fn format_list_or_none(items: &[String]) -> String {
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}
