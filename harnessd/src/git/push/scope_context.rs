//! The settings and callbacks of the scope that a Git service serves.

use std::sync::Arc;

use harness_proto::Result;

use super::branches::BranchPushPolicy;
use crate::{git::GitTurnTracker, settings::GlobPattern, store::Journal};

/// Maps the text of a config file to the new text, or to `None` for no change.
pub type GitConfigEdit<'a> = &'a dyn Fn(&str) -> Option<String>;
/// Applies an edit to `.git/config` of the scope's clone. Blocks on file I/O.
pub type CloneConfigEditor = Arc<dyn Fn(GitConfigEdit) -> Result<()> + Send + Sync>;

/// The scope that a Git service serves.
pub struct GitScopeContext {
    pub policy: BranchPushPolicy,
    /// The value of `--protect`.
    pub protected_patterns: Vec<GlobPattern>,
    pub edit_clone_config: CloneConfigEditor,
    pub turns: GitTurnTracker,
    pub journal: Journal,
}
