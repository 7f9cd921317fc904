//! One module per command, with the arguments, the API call and the output formatting.

pub mod agent;
mod bundle;
pub mod chat;
pub mod doctor;
pub mod env;
mod exec;
pub mod history;
pub mod manual;
pub mod pair;
pub mod proposals;
pub mod report;
pub mod rooms;
pub mod service;
pub mod setup;
pub mod skills;
pub mod start;
pub mod status;
pub mod task;
mod task_run;
pub mod usage;
pub mod watch;
