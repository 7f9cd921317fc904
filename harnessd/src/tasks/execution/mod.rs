//! One run: the proof, the owner's actions, the conversation with the harness, and its attempts.

mod attempt;
mod changes;
pub mod context;
mod conversation;
pub mod executor;
mod file_reads;
pub mod harness;
mod output;
mod owner;
mod proposal;
pub mod recorder;
mod repair;
pub mod run;
mod steps;
