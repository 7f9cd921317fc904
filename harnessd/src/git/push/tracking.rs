//! Sets the branch that `git pull` follows in a scope's clone: the base until the first push, and
//! the pushed branch from then on.
//!
//! The clone's config is edited as text, because the host's Git never runs on a clone.

use super::scope_context::{CloneConfigEditor, GitScopeContext};
use crate::{
    git::{GitMirror, config::quote_git_config_value},
    util::{files, log},
};

impl GitMirror {
    /// Makes the scope's branch follow the upstream's branch of the same name, if an earlier clone
    /// or an earlier release has pushed that branch. Contacts no remote upstream.
    pub(in crate::git) async fn track_existing_scope_branch(&self, scope: &GitScopeContext) {
        let (own, base) = (
            scope.policy.format_own_ref(),
            self.format_required_revision(),
        );
        let branches = self.list_upstream_branches(&scope.policy).await;
        if !branches.is_ok_and(|branches| branches.refs.contains_key(&own)) {
            return;
        }
        let policy = scope.policy.clone();
        let is_owner = move || Ok(policy.can_push_existing_ref(&policy.format_own_ref()));
        if files::run_blocking(is_owner).await.unwrap_or(false) {
            replace_tracked_ref(&scope.edit_clone_config, &own, &base, &own).await;
        }
    }
}

/// Makes the local branch `branch_ref` follow `new_ref`, if that branch follows `old_ref`. Any
/// other upstream was chosen in the clone, and stays.
pub(in crate::git) async fn replace_tracked_ref(
    editor: &CloneConfigEditor,
    branch_ref: &str,
    old_ref: &str,
    new_ref: &str,
) {
    let branch = branch_ref.trim_start_matches("refs/heads/").to_owned();
    let [old_ref, new_ref] = [old_ref, new_ref].map(String::from);
    edit_clone_config(editor, move |config| {
        replace_merge_value(config, &branch, &old_ref, &new_ref)
    })
    .await;
}

/// Makes the local branch `branch_ref` follow the upstream's branch of the same name, if the local
/// branch follows `base_ref` or has no upstream.
pub(super) async fn track_pushed_branch(
    editor: &CloneConfigEditor,
    branch_ref: &str,
    base_ref: &str,
) {
    let [branch_ref, base_ref] = [branch_ref, base_ref].map(String::from);
    edit_clone_config(editor, move |config| {
        let branch = branch_ref.trim_start_matches("refs/heads/");
        let section = format_branch_section(branch);
        if config.lines().any(|line| line.trim() == section) {
            return replace_merge_value(config, branch, &base_ref, &branch_ref);
        }
        let (config, merge) = (config.trim_end(), quote_git_config_value(&branch_ref));
        Some(format!(
            "{config}\n{section}\n\tremote = origin\n\tmerge = {merge}\n"
        ))
    })
    .await;
}

async fn edit_clone_config(
    editor: &CloneConfigEditor,
    edit: impl Fn(&str) -> Option<String> + Send + 'static,
) {
    let editor = editor.clone();
    let result = files::run_blocking(move || editor(&edit)).await;
    result.unwrap_or_else(log::warn);
}

fn format_branch_section(branch: &str) -> String {
    format!("[branch {}]", quote_git_config_value(branch))
}

fn replace_merge_value(config: &str, branch: &str, old_ref: &str, new_ref: &str) -> Option<String> {
    let section = format_branch_section(branch);
    let new_line = format!("\tmerge = {}\n", quote_git_config_value(new_ref));
    let mut is_in_section = false;
    let mut edited = String::new();
    for line in config.split_inclusive('\n') {
        if line.trim_start().starts_with('[') {
            is_in_section = line.trim() == section;
        }
        let is_old_value = line.split_once('=').is_some_and(|(key, value)| {
            key.trim() == "merge" && value.trim().trim_matches('"') == old_ref
        });
        edited += if is_in_section && is_old_value {
            &new_line
        } else {
            line
        };
    }
    (edited != config).then_some(edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merge_value_changes_only_in_section_of_branch() {
        let config = "[branch \"main\"]\n\tmerge = base\n[branch \"a\"]\n\tmerge = base\n";
        let edited = replace_merge_value(config, "a", "base", "own").unwrap();
        assert_eq!(
            edited,
            "[branch \"main\"]\n\tmerge = base\n[branch \"a\"]\n\tmerge = \"own\"\n"
        );
        assert_eq!(replace_merge_value(&edited, "a", "base", "other"), None);
        assert!(replace_merge_value(&edited, "a", "own", "base").is_some());
    }
}
