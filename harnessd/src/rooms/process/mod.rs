//! One room's adapter process: startup, mounts, preamble, project clone and sessions.

pub mod adapter;
mod approval_notes;
pub mod branch_restart;
mod engine_choice;
mod instructions;
mod markdown;
pub mod mcp;
pub mod mounts;
pub mod preamble;
pub mod project;
pub mod services;
pub mod sessions;
pub mod start;
mod tool_versions;
