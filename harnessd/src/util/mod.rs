//! Utilities that do not depend on rooms, tasks or hubs.

pub mod disk;
pub mod disk_reserve;
pub mod env;
pub mod files;
pub mod jsonrpc;
pub mod log;
pub mod mailbox;
pub mod net;
pub mod paths;
pub mod sha256;
pub mod turn_thread;
