//! The gRPC handlers, by subject. Each converts a request, calls the daemon, and converts the
//! result.

mod agents;
mod history;
mod proposals;
mod rooms;
mod skills;
mod tasks;
mod variables;
