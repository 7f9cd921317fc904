//! Inspection of a room from outside a turn: `rooms exec`, `rooms diff`, `rooms bundle`, and the
//! check for unpushed work.
//!
//! A room controls the repositories inside the room, so Git always runs in a sandbox.

mod changes;
mod exec;
mod git_script;
mod head;
mod loose_files;
mod output;
mod repositories;
mod unpushed;

pub use changes::{DiffFormat, stream_room_git_bundle, stream_room_git_diff};
pub use exec::exec_in_room;
pub use head::describe_checked_out_branch;
pub use loose_files::find_loose_file;
pub use output::{RoomCommandOutput, stream_command_output_with_origin};
pub use unpushed::UnpushedWorkFinder;
