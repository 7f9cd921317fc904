//! Definitions shared by the daemon and clients: the gRPC API, enumerated values, settings, the
//! error type, application paths, terminal escaping, and access to the user's service manager.

pub mod app_paths;
mod error;
pub mod names;
pub mod service_manager;
pub mod settings;
pub mod text;

pub use error::{Error, ErrorCategory, ErrorContext, Result};

/// The generated messages, client and server of package `harness.v1`.
pub mod v1 {
    tonic::include_proto!("harness.v1");

    /// The encoded descriptors, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

    impl Note {
        pub fn info(text: impl Into<String>) -> Self {
            Self {
                level: crate::names::NoteLevel::Info.to_string(),
                text: text.into(),
            }
        }
    }

    impl Done {
        pub fn new(message: impl Into<String>) -> Self {
            Self {
                message: message.into(),
                notes: Vec::new(),
            }
        }
    }
}

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The response header in which the API reports the daemon's version.
pub const VERSION_HEADER: &str = "harnessd-version";

/// The hint for a version mismatch between `harnessctl` and the running daemon.
pub const RESTART_HINT: &str = "Run `harnessctl service restart --when-idle`.";
