//! The execution of one turn, from the prompt to the result.

pub mod attachments;
pub mod files;
mod forge_approvals;
pub mod job;
pub mod meter;
pub mod model_failure;
pub mod permissions;
pub mod prompt;
pub mod reply;
pub mod result;
pub mod runner;
pub mod stop;
pub mod tools;
