//! Selects the log's destination. If standard error is connected to journald, logs there with
//! `AGENT_ID`, `ROOM` and `TURN` as fields.

use std::{env, io};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

pub fn init_logging() {
    let stream = rustix::fs::fstat(io::stderr())
        .map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    let is_journald = stream
        .is_ok_and(|stream| env::var("JOURNAL_STREAM").is_ok_and(|journal| journal == stream));
    let journal = is_journald
        .then(tracing_journald::layer)
        .and_then(Result::ok)
        .map(|layer| layer.with_field_prefix(None));
    let stderr_layer = journal
        .is_none()
        .then(|| fmt::layer().with_writer(io::stderr).with_target(false));
    // Libraries' events are filtered out, because only `util::log` redacts secrets.
    tracing_subscriber::registry()
        .with(Targets::new().with_target("harnessd", Level::INFO))
        .with(journal)
        .with(stderr_layer)
        .init();
}
