//! Which scope may push which branch.
//!
//! A scope's namespace is the scope's branch and each name that appends `--NAME` to that branch.
//! Namespaces can nest, so each branch has one owner: the scope that pushed the branch, or else the
//! scope with the innermost namespace that contains the branch. An existing branch with no record
//! of an owner may hold another scope's work, and can only be fast-forwarded.

use std::{path::PathBuf, sync::Arc};

use harness_proto::{Error, Result};

use crate::{
    domain::scope::ScopeId,
    git::{
        mirror::store::format_branch_ref,
        packet::{NULL_OBJECT_ID, RefUpdate},
    },
    settings::GlobPattern,
    util::{files, sha256},
};

/// The push permissions of one scope. The methods that are not `async` may block on file I/O.
#[derive(Clone)]
pub struct BranchPushPolicy {
    pub scope: ScopeId,
    pub branch_prefix: String,
    /// The value of `--push-branch`.
    pub shared_branch_patterns: Vec<GlobPattern>,
    /// Has a file for each pushed branch, with the owning scope's id. The file outlives the scope.
    pub owners_directory: PathBuf,
    /// Lists the scopes that currently exist, including the scopes in the trash.
    pub list_scopes: Arc<dyn Fn() -> Vec<ScopeId> + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BranchAccess {
    /// The scope may rewrite the branch, as long as the changes of others are kept.
    Owned,
    FastForwardOnly,
}

impl BranchPushPolicy {
    pub(in crate::git) fn format_own_branch(&self) -> String {
        self.scope.format_branch_name(&self.branch_prefix)
    }

    pub(in crate::git) fn format_own_ref(&self) -> String {
        format_branch_ref(&self.format_own_branch())
    }

    /// Fails with the reason if the scope may not make `update`.
    pub(super) fn resolve_branch_access(&self, update: &RefUpdate) -> Result<BranchAccess> {
        // The push's lease guarantees that a branch with no old commit is absent from the upstream.
        let access = self.resolve_ref_access(&update.name, update.old_id != NULL_OBJECT_ID)?;
        if update.new_id == NULL_OBJECT_ID {
            return Err(Error::invalid_usage("a room may not delete a branch"));
        }
        Ok(access)
    }

    /// Whether the scope may push to `ref_name`, which exists in the upstream.
    pub(in crate::git) fn can_push_existing_ref(&self, ref_name: &str) -> bool {
        self.resolve_ref_access(ref_name, true).is_ok()
    }

    fn resolve_ref_access(&self, ref_name: &str, exists: bool) -> Result<BranchAccess> {
        let own_branch = self.format_own_branch();
        let branch = ref_name.strip_prefix("refs/heads/").unwrap_or_default();
        let is_in_namespace = is_in_branch_namespace(branch, &own_branch);
        let patterns = &self.shared_branch_patterns;
        let is_shared =
            exists && !branch.is_empty() && patterns.iter().any(|glob| glob.is_match(branch));
        if !is_in_namespace && !is_shared {
            let mut reason =
                format!("this room may push only the branches {own_branch} and {own_branch}--NAME");
            if !patterns.is_empty() {
                let patterns: Vec<_> = patterns.iter().map(GlobPattern::as_str).collect();
                reason += &format!(", and existing branches that match {}", patterns.join(" "));
            }
            return Err(Error::invalid_usage(reason));
        }
        let recorded_owner = match exists {
            true => files::read_optional_text_file(&self.get_branch_owner_file(ref_name))?,
            false => None,
        };
        let is_owned =
            is_in_namespace && (!exists || recorded_owner.is_some()) || branch == own_branch;
        match recorded_owner.or_else(|| self.find_branch_namespace_owner(branch)) {
            Some(owner) if owner != self.scope.to_string() => Err(Error::invalid_usage(format!(
                "{branch} belongs to room {owner}; push to another name, {own_branch}--NAME"
            ))),
            _ if is_owned => Ok(BranchAccess::Owned),
            _ => Ok(BranchAccess::FastForwardOnly),
        }
    }

    pub(super) fn record_branch_owner(&self, ref_name: &str) -> Result<()> {
        let (path, owner) = (self.get_branch_owner_file(ref_name), self.scope.to_string());
        if files::read_optional_text_file(&path)?.as_ref() == Some(&owner) {
            return Ok(());
        }
        files::write_file_durably(&path, owner)
    }

    fn find_branch_namespace_owner(&self, branch: &str) -> Option<String> {
        // Git cannot store both `room/x` and `room/x/y`, so both names have the same owner.
        let name = branch.strip_prefix(&self.branch_prefix)?;
        let name_length = name.find('/').unwrap_or(name.len());
        let branch = &branch[..self.branch_prefix.len() + name_length];
        let scopes = (self.list_scopes)();
        scopes
            .iter()
            .chain([&self.scope])
            .map(|scope| (scope.format_branch_name(&self.branch_prefix), scope))
            .filter(|(own_branch, _)| is_in_branch_namespace(branch, own_branch))
            // The room `a--b` and the thread `a/b` have one namespace. The thread gets the branch
            // itself, and any other name goes to the first scope that pushes the name.
            .max_by_key(|(own_branch, scope)| {
                let wins_tie = match own_branch == branch {
                    true => scope.thread.is_some(),
                    false => **scope == self.scope,
                };
                (own_branch.len(), wins_tie)
            })
            .map(|(_, scope)| scope.to_string())
    }

    pub(super) fn get_branch_owner_file(&self, ref_name: &str) -> PathBuf {
        self.owners_directory
            .join(sha256::compute_sha256_hex(ref_name))
    }
}

fn is_in_branch_namespace(branch: &str, own_branch: &str) -> bool {
    let is_allowed_character =
        |character: char| character.is_alphanumeric() || "-_./+".contains(character);
    branch.strip_prefix(own_branch).is_some_and(|suffix| {
        suffix.is_empty()
            || suffix.starts_with("--")
                && suffix.chars().all(is_allowed_character)
                && !suffix.contains("..")
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn list_scopes_that_may_create(scopes: &[ScopeId], prefix: &str, branch: &str) -> Vec<String> {
        let may_create = |scope: &&ScopeId| {
            let scopes = scopes.to_vec();
            let policy = BranchPushPolicy {
                scope: (*scope).clone(),
                branch_prefix: prefix.into(),
                shared_branch_patterns: Vec::new(),
                owners_directory: PathBuf::new(),
                list_scopes: Arc::new(move || scopes.clone()),
            };
            let ref_name = format_branch_ref(branch);
            policy.resolve_ref_access(&ref_name, false).is_ok()
        };
        let scopes = scopes.iter().filter(may_create);
        scopes.map(ToString::to_string).collect()
    }

    #[test]
    fn branch_of_thread_is_refused_to_every_room() {
        let scopes = ["a", "a--b", "a/b", "a/c"].map(|id| id.parse().unwrap());
        let list_owners = |branch| list_scopes_that_may_create(&scopes, "room/", branch);
        assert_eq!(list_owners("room/a--b"), ["a/b"]);
        assert_eq!(list_owners("room/a--c--fix"), ["a/c"]);
        assert_eq!(list_owners("room/a--b--fix"), ["a--b", "a/b"]);
        assert_eq!(list_owners("room/a"), ["a"]);
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn branch_in_nested_namespaces_has_one_owner(
            ids in prop::collection::btree_set("a(-|--|b){0,3}(/t)?", 1..6),
            prefix in "room/|bot-|team/bot/",
            suffix in "(--[b-]{0,3}(/b)?)?",
        ) {
            let scopes: Vec<ScopeId> = ids.iter().map(|id| id.parse().unwrap()).collect();
            for scope in &scopes {
                let branch = scope.format_branch_name(&prefix) + &suffix;
                let owners = list_scopes_that_may_create(&scopes, &prefix, &branch);
                // No scope may push a name that would block a scope's own branch.
                let blocks_own_branch = scopes
                    .iter()
                    .any(|scope| branch.starts_with(&(scope.format_branch_name(&prefix) + "/")));
                prop_assert_eq!(owners.len(), usize::from(!blocks_own_branch));
                prop_assert!(!suffix.is_empty() || owners[0] == scope.to_string());
            }
        }
    }
}
