//! Support code for the tests, the demo and the benchmark: a mock hub, a scripted agent, a mock
//! model, and an environment that runs the real binaries in a temporary home directory. This crate
//! is never shipped, and uses only the loopback interface.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

pub mod bench;
pub mod demo;
pub mod environment;
pub mod faults;
pub mod forge;
pub mod forge_api;
pub mod hub;
pub mod machine;
pub mod mcp_client;
pub mod model;
mod programs;
pub mod screenshot;
pub mod script;
pub mod server;
pub mod terminal;
mod thread_turns;
pub mod vendor_cli;
pub mod wait;
