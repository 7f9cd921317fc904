//! Installs the hub's skills bundle in a workspace.
//!
//! A bundle is fully verified before anything is written. The new trees are built in a staging
//! directory, and one rename commits the install. A crash before the rename changes nothing; after
//! the rename, [`SkillStore::finish_or_discard_pending_install`] completes the swap.

mod bundle;
mod store;

pub use bundle::SkillsBundle;
pub use store::{EditedSkillFilePolicy, SkillStore};
