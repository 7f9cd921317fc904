//! The daemon. `docs/architecture.md` lists each module's responsibility and the allowed imports.

mod acp;
mod adapters;
mod agent;
mod approvals;
mod control;
mod daemon;
mod doctor;
mod domain;
pub mod engines;
mod events;
mod forge;
mod gateway;
mod git;
mod hub;
mod launch;
mod migration;
mod rooms;
pub mod sandbox;
mod secrets;
pub mod service;
mod settings;
mod skills;
mod store;
mod tasks;
#[cfg(test)]
mod test_schemas;
#[cfg(test)]
mod testing;
mod util;
mod workspace;
