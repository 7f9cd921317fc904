//! One-time conversion of the data that the Node bridge and earlier releases of harnessd stored.
//!
//! | Entry point | Runs |
//! |---|---|
//! | [`NodeBridgeSessions`] | at an agent's first start |
//! | [`migrate_workspace`] | before a workspace is first served; a marker file records that |
//! | [`adopt_unrecorded_clone`] | until the room has a clone record |
//!
//! The database has its own numbered migrations, in `store`.

mod clone;
mod mirror;
mod node_bridge;
mod workspace;

pub use clone::adopt_unrecorded_clone;
pub use node_bridge::NodeBridgeSessions;
pub use workspace::{migrate_legacy_skill_digests, migrate_workspace};
