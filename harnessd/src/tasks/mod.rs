//! Agent Tasks: run the proof, then the owner's actions, and then an agent if the policy allows.
//!
//! Actions are parsed only to give clear errors; the sandbox enforces the bounds. A run converges,
//! and an agent's attempt is committed, only if the task's proof passes. Runs with the same name or
//! overlapping directories are serialized, and no process outlives the run.

mod authorization;
mod check;
mod definition;
mod execution;
mod locks;
mod manager;
mod outcome;
mod overview;
mod schedule;
mod transaction;

pub use definition::{file::TaskDefinition, plan::TaskRunInputs, settings::MachineTaskSettings};
pub use execution::harness::validate_harness_settings;
pub use manager::TaskManager;
pub use schedule::recurrence::TaskRecurrence;
