//! Authorizes an agent's changes, and decides whether the owner's commands need the sandbox.

pub mod bounds;
pub mod edits;
pub mod git_settings;
pub mod leaf_executables;
mod package_managers;
pub mod protected_paths;
pub mod provenance;
mod relocation;
pub mod repositories;
pub mod scope;
mod write_targets;
