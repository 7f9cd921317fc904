//! Conversions between the daemon's domain types and the API's protobuf messages, which only
//! `control` uses.

mod agents;
mod common;
mod history;
mod rooms;
mod tasks;

pub use agents::{parse_agent_start_options, parse_optional_machine_policy};
pub use common::{
    convert_caller_environment, convert_vec_items, parse_optional_room_id, parse_room_filter,
};
pub use history::{parse_history_query, to_chat_event};
pub use tasks::build_harness_setting_edits;
