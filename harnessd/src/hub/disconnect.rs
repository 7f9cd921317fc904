//! The reasons for which a relay connection ends, classified as permanent or temporary.

use harness_proto::{Error, ErrorCategory, text};
use reqwest::StatusCode;
use tokio_tungstenite::tungstenite::{self, protocol::CloseFrame};

use super::pairing::PAIR_AGAIN_HINT;

const CLOSE_CODE_REVOKED: u16 = 4401;
const CLOSE_CODE_REPLACED: u16 = 4409;

/// The reason that a relay connection failed or ended.
#[derive(Debug, PartialEq)]
pub enum DisconnectReason {
    /// A retry would be rejected, or would evict another bridge.
    Permanent(Error),
    Temporary(Error),
}

impl DisconnectReason {
    pub fn into_error(self) -> Error {
        let (Self::Permanent(error) | Self::Temporary(error)) = self;
        error
    }

    pub(super) fn temporary(message: impl Into<String>) -> Self {
        Self::Temporary(Error::new(ErrorCategory::Unreachable, message))
    }

    fn permanent(message: impl Into<String>, hint: &str) -> Self {
        Self::Permanent(Error::new(ErrorCategory::Rejected, message).with_hint(hint))
    }

    pub(super) fn from_http_status(status: StatusCode) -> Self {
        match status {
            StatusCode::UNAUTHORIZED => Self::permanent(
                "The hub has revoked this agent's token (401)",
                PAIR_AGAIN_HINT,
            ),
            StatusCode::FORBIDDEN => Self::permanent(
                "This is no longer a harness agent on the hub (403)",
                "Make it one again in Agent Settings and run `harnessctl start`, or run \
                 `harnessctl unpair`.",
            ),
            status => Self::temporary(format!("The hub answered {status}")),
        }
    }

    pub(super) fn from_close_frame(frame: Option<CloseFrame>) -> Self {
        let Some(CloseFrame { code, reason }) = frame else {
            return Self::temporary("The hub closed the connection");
        };
        match (u16::from(code), text::escape_to_single_line(&reason)) {
            (CLOSE_CODE_REVOKED, _) => Self::permanent(
                "The hub has revoked this agent's token (4401)",
                PAIR_AGAIN_HINT,
            ),
            (CLOSE_CODE_REPLACED, reason) => Self::permanent(
                format!("Another bridge took this agent over: {reason}"),
                "Stop the other bridge, then run `harnessctl start` to reconnect.",
            ),
            (code, reason) => Self::temporary(
                format!("The hub closed the connection: {code} {reason}").trim_end(),
            ),
        }
    }
}

impl From<Error> for DisconnectReason {
    fn from(error: Error) -> Self {
        Self::Temporary(error)
    }
}

impl From<tungstenite::Error> for DisconnectReason {
    fn from(error: tungstenite::Error) -> Self {
        let message = format!("The connection to the hub failed: {error}");
        Self::Temporary(Error::new(ErrorCategory::Unreachable, message).with_source(error))
    }
}
