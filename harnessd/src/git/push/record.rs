//! The daemon's record of each branch that a scope owns, and the scope's view of the upstream's
//! branches.

use std::{collections::BTreeSet, path::PathBuf};

use harness_proto::{ErrorContext, Result};
use serde::{Deserialize, Serialize};

use super::BranchPushPolicy;
use crate::{
    git::{
        GitMirror,
        mirror::store::{self, GitRefsSnapshot, ObjectIdsByRefName},
    },
    util::files,
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct BranchRecord {
    /// The commit of the scope's last push.
    pub pushed_tip: Option<String>,
    /// The ancestors of `pushed_tip` that contain a change which someone else pushed.
    pub foreign_commits: BTreeSet<String>,
    /// The head of the branch's last merged pull request.
    pub merged_head: Option<String>,
    /// The upstream's commit when the scope restarted the branch. Cleared by the next push.
    pub replaced_tip: Option<String>,
}

/// The branches of the upstream that one scope can read.
pub(in crate::git) struct UpstreamBranches {
    pub refs: ObjectIdsByRefName,
    /// The commit of the scope's own branch, if that branch is merged and unchanged since the
    /// restart. `refs` then omits the branch, as if the forge had deleted the branch.
    pub replaced_tip: Option<String>,
}

impl BranchPushPolicy {
    pub async fn has_restarted_after(&self, merged_head: &str) -> Result<bool> {
        let record = self.read_branch_record(&self.format_own_ref()).await?;
        Ok(record.merged_head.as_deref() == Some(merged_head))
    }

    pub async fn record_restart(
        &self,
        merged_head: &str,
        upstream_tip: Option<String>,
    ) -> Result<()> {
        let ref_name = self.format_own_ref();
        let record = BranchRecord {
            merged_head: Some(merged_head.into()),
            replaced_tip: upstream_tip,
            ..self.read_branch_record(&ref_name).await?
        };
        self.write_branch_record(&ref_name, &record).await
    }

    /// A missing or damaged file gives the default, under which every commit counts as foreign.
    pub(super) async fn read_branch_record(&self, ref_name: &str) -> Result<BranchRecord> {
        let path = self.get_branch_record_file(ref_name);
        let text = files::run_blocking(move || files::read_optional_text_file(&path)).await?;
        Ok(serde_json::from_str(&text.unwrap_or_default()).unwrap_or_default())
    }

    pub(super) async fn write_branch_record(
        &self,
        ref_name: &str,
        record: &BranchRecord,
    ) -> Result<()> {
        let path = self.get_branch_record_file(ref_name);
        let json = serde_json::to_vec(record).context("Cannot record the branch")?;
        files::run_blocking(move || files::write_file_durably(&path, json)).await
    }

    fn get_branch_record_file(&self, ref_name: &str) -> PathBuf {
        self.get_branch_owner_file(ref_name).with_extension("json")
    }
}

impl GitMirror {
    /// Returns the upstream's current commit of the scope's own branch, hidden or not.
    pub async fn fetch_scope_branch_tip(
        &self,
        policy: &BranchPushPolicy,
    ) -> Result<Option<String>> {
        self.schedule_mirror_fetch().await?;
        let mut branches = self.list_upstream_branches(policy).await?;
        let visible_tip = branches.refs.remove(&policy.format_own_ref());
        Ok(visible_tip.or(branches.replaced_tip))
    }

    /// Returns the branches as of the mirror's last fetch. The mirror of a local repository has
    /// only the base, so the branches that the scope may push are read from that repository.
    pub(in crate::git) async fn list_upstream_branches(
        &self,
        policy: &BranchPushPolicy,
    ) -> Result<UpstreamBranches> {
        let mut local_refs = ObjectIdsByRefName::new();
        if self.has_local_upstream() {
            local_refs = self.query_upstream_heads().await?;
        }
        let (directory, filter) = (self.directory.clone(), policy.clone());
        let mut refs = files::run_blocking(move || {
            local_refs.retain(|name, _| filter.can_push_existing_ref(name));
            local_refs.extend(GitRefsSnapshot::read(&directory)?.refs);
            local_refs.retain(|name, _| name.starts_with("refs/heads/"));
            Ok(local_refs)
        })
        .await?;
        let own_ref = policy.format_own_ref();
        let mut replaced_tip = None;
        if let Some(tip) = refs.get(&own_ref)
            && policy
                .read_branch_record(&own_ref)
                .await?
                .replaced_tip
                .as_ref()
                == Some(tip)
        {
            replaced_tip = refs.remove(&own_ref);
        }
        Ok(UpstreamBranches { refs, replaced_tip })
    }

    pub(super) async fn query_upstream_heads(&self) -> Result<ObjectIdsByRefName> {
        self.query_upstream_refs(&["--heads", "origin"]).await
    }

    /// Runs `git ls-remote` with `arguments`.
    pub(in crate::git) async fn query_upstream_refs(
        &self,
        arguments: &[&str],
    ) -> Result<ObjectIdsByRefName> {
        let listing = self
            .git
            .build_git_command("/".as_ref(), &[&["ls-remote"], arguments].concat())
            .with_origin_remote(&self.upstream)
            .with_idle_timeout()
            .run_for_stdout()
            .await?;
        Ok(store::parse_refs(&listing))
    }
}
