//! The daemon's domain types, with no I/O. `control` converts these types to API messages.

pub mod chat_command;
pub mod condition;
pub mod history;
pub mod hub_object;
pub mod ids;
pub mod outbox;
pub mod policy;
pub mod proposal;
pub mod pull_request;
pub mod scope;
pub mod status;
pub mod task_run;
pub mod token_usage;
pub mod turn;
