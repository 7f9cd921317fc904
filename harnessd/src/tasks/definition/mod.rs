//! Task definitions: the task file, the limits, the run plan and the harness's response.

pub mod answer;
pub mod arguments;
pub mod deadline;
pub mod file;
pub mod plan;
pub mod services;
pub mod settings;
pub mod state;
