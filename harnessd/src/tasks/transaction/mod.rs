//! An agent's attempt as a transaction.
//!
//! The attempt writes to a private view. A commit applies the changes to the live tree, backs up
//! the replaced files, and can be rolled back at any point. If no private view is available, the
//! attempt writes in place, and a full backup is converted to a commit afterwards.
//!
//! All functions here block.

pub mod backup;
pub mod commit;
pub mod snapshot;
pub mod store;
#[cfg(test)]
mod tests;
pub mod tree;
pub mod view;
