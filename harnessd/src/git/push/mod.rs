//! A room's push. The refs are checked, the pack is indexed in a quarantine repository, and only
//! then does the host's Git push to the upstream.
//!
//! No pushed object enters the mirror, which other rooms read, until the upstream has the object.

mod approval;
mod branches;
mod foreign_commits;
mod pack;
mod path_patterns;
mod protected_changes;
mod quarantine;
mod record;
mod report;
mod scope_context;
pub(super) mod tracking;

use std::{path::Path, sync::Arc};

use bytes::BytesMut;
use harness_proto::{Error, Result, names::EventKind};

pub use self::{
    approval::decide_push_proposal,
    branches::BranchPushPolicy,
    scope_context::{GitConfigEdit, GitScopeContext},
};
use self::{
    branches::BranchAccess,
    quarantine::QuarantineRepository,
    record::BranchRecord,
    report::{GitPushResult, RefUpdateKind},
};
use super::{
    GitMirror,
    body::GitRequestBody,
    identity::TurnRequester,
    lfs_pointers::LfsUploads,
    mirror::store::{GitRefsSnapshot, format_branch_ref},
    packet::{self, FLUSH_PACKET, GitPushCommandParser, NULL_OBJECT_ID, RefUpdate},
};
use crate::{
    domain::history::HistoryEventScope,
    util::{files, log},
};

const MAX_BRANCH_COUNT: usize = 64;
const SIBLING_ERROR: &str = "another branch of this push was refused";

/// The result for each ref, and the upstream's messages. An error is the reason for a refusal.
type RefResultsAndMessages = (Vec<Result<RefUpdateKind, String>>, String);

/// Serves one request.
pub(super) struct GitPushHandler {
    pub mirror: GitMirror,
    pub context: Arc<GitScopeContext>,
    pub lfs_uploads: LfsUploads,
    /// The turn that was running when the request arrived.
    pub origin: HistoryEventScope,
    pub requester: Option<TurnRequester>,
}

impl GitPushHandler {
    /// Advertises the upstream's branches that the room can read. The room need not send the
    /// history of these branches.
    pub async fn build_push_ref_advertisement(&self) -> Result<Vec<u8>> {
        if !self.mirror.has_local_upstream() {
            self.mirror.schedule_mirror_fetch().await?;
        }
        let policy = &self.context.policy;
        let refs = self.mirror.list_upstream_branches(policy).await?.refs;
        let mut advertisement = Vec::new();
        for (index, (name, id)) in refs.iter().enumerate() {
            // `delete-refs` is advertised so that a deletion is refused later, with a reason that
            // Git prints.
            let capabilities = if index == 0 {
                "\0report-status side-band-64k ofs-delta delete-refs"
            } else {
                ""
            };
            advertisement.extend(packet::encode_pkt_line(format!(
                "{id} {name}{capabilities}\n"
            )));
        }
        Ok([&advertisement, FLUSH_PACKET].concat())
    }

    /// Forwards the push in `body`, records the result, and returns the response.
    pub async fn serve_receive_pack(self, body: GitRequestBody) -> Result<Vec<u8>> {
        let Some(result) = self.receive_and_forward_git_push(body).await? else {
            return Ok(FLUSH_PACKET.into());
        };
        let (journal, origin) = (&self.context.journal, &self.origin);
        for summary in result.summarize_ref_updates() {
            match summary {
                Ok(update) => journal.record_history_event(origin, EventKind::Push, &update),
                Err(refusal) => journal.record_refused_operation(origin, &refusal, None),
            }
        }
        Ok(result.encode_push_status_report())
    }

    /// Returns `None` for the empty probe request that Git sends before a large push.
    async fn receive_and_forward_git_push(
        &self,
        mut body: GitRequestBody,
    ) -> Result<Option<GitPushResult>> {
        let mut commands = GitPushCommandParser::default();
        let mut buffer = BytesMut::new();
        while !commands
            .parse_ref_update_commands(&mut buffer)
            .map_err(Error::invalid_usage)?
        {
            let chunk = body.read_chunk().await?;
            let chunk = chunk.ok_or_else(|| Error::invalid_usage("the push is truncated"))?;
            buffer.extend_from_slice(&chunk);
        }
        let mut updates = commands.updates;
        if updates.is_empty() {
            return Ok(None);
        }
        let outcome = self.check_and_push(&mut updates, buffer, &mut body).await;
        // Git reads the response only after sending the whole request.
        while let Ok(Some(_)) = body.read_chunk().await {}
        let (results, messages) = outcome
            .unwrap_or_else(|error| (vec![Err(error.message); updates.len()], String::new()));
        Ok(Some(GitPushResult {
            results: updates.into_iter().zip(results).collect(),
            messages,
        }))
    }

    async fn check_and_push(
        &self,
        updates: &mut [RefUpdate],
        pack_prefix: BytesMut,
        body: &mut GitRequestBody,
    ) -> Result<RefResultsAndMessages> {
        if updates.len() > MAX_BRANCH_COUNT {
            return Err(Error::invalid_usage(format!(
                "this push has {} refs, and the limit is {MAX_BRANCH_COUNT} branches",
                updates.len()
            )));
        }
        let (mirror, policy) = (&self.mirror, &self.context.policy);
        let (own_ref, base_ref) = (policy.format_own_ref(), mirror.format_required_revision());
        let branches = mirror.list_upstream_branches(policy).await?;
        let replaced_tip = branches.replaced_tip.as_ref();
        for update in updates.iter_mut() {
            if let Some(tip) = replaced_tip
                && update.name == own_ref
                && update.old_id == NULL_OBJECT_ID
            {
                update.old_id.clone_from(tip);
            }
        }
        let updates = &*updates;
        let mirror_state = mirror.read_mirror_refs_and_objects().await?.ref_state;
        let base_refs = [base_ref.clone(), format_branch_ref(&mirror_state.head)];
        let accesses = self.resolve_branch_accesses(updates, base_refs).await?;
        let accesses = match require_all_allowed(accesses) {
            Ok(accesses) => accesses,
            Err(refusals) => return Ok(refusals),
        };

        let repository = if mirror.has_local_upstream() {
            // The pack builds on earlier pushes, which the mirror of a local repository lacks.
            let names = branches.refs.keys().chain(replaced_tip.map(|_| &own_ref));
            let names: Vec<_> = names.filter(|name| **name != base_ref).cloned().collect();
            mirror.fetch_beside_mirror(&names).await?
        } else {
            let ref_state = GitRefsSnapshot {
                shallow: mirror_state.shallow,
                ..GitRefsSnapshot::default()
            };
            mirror.create_temporary_repository(ref_state).await?
        };
        let quarantine = QuarantineRepository {
            git: &mirror.git,
            directory: repository.path(),
            base_tip: branches.refs.get(&base_ref).map(String::as_str),
        };
        self.index_pack(repository.path(), pack_prefix, body)
            .await?;
        self.check_lfs_objects(repository.path(), updates).await?;
        let mut records = Vec::new();
        for (update, access) in updates.iter().zip(accesses) {
            let old = branches.refs.get(&update.name).map(String::as_str);
            records.push(self.check_update(&quarantine, update, access, old).await);
        }
        let records = match require_all_allowed(records) {
            Ok(records) => records,
            Err(refusals) => return Ok(refusals),
        };

        let (results, messages) = self.push_to_upstream(repository.path(), updates).await?;
        for ((update, record), result) in updates.iter().zip(records).zip(&results) {
            if result.is_ok() {
                let recorded = self.record_pushed_branch(&update.name, record).await;
                recorded.unwrap_or_else(log::warn);
            }
        }
        Ok((results, messages))
    }

    /// `base_refs` are the base and the default branch, which no setting opens to a push.
    async fn resolve_branch_accesses(
        &self,
        updates: &[RefUpdate],
        base_refs: [String; 2],
    ) -> Result<Vec<Result<BranchAccess>>> {
        let (policy, updates) = (self.context.policy.clone(), updates.to_vec());
        let resolve_access = move |update: &RefUpdate| {
            let access = policy.resolve_branch_access(update)?;
            if base_refs.contains(&update.name) {
                return Err(Error::invalid_usage(
                    "a room may not push to its base or to the default branch",
                ));
            }
            Ok(access)
        };
        files::run_blocking(move || Ok(updates.iter().map(resolve_access).collect())).await
    }

    /// Checks the commits of `update`. Returns the branch's record after `update`, if the scope
    /// owns the branch. `visible_tip` is the branch's commit in the advertisement.
    async fn check_update(
        &self,
        quarantine: &QuarantineRepository<'_>,
        update: &RefUpdate,
        access: BranchAccess,
        visible_tip: Option<&str>,
    ) -> Result<Option<BranchRecord>> {
        let branch = update.name.trim_start_matches("refs/heads/");
        let (old, new) = (&update.old_id, &update.new_id);
        if quarantine.run_git(&["cat-file", "-t", new]).await? != "commit" {
            return Err(Error::invalid_usage(format!("{new} is not a commit")));
        }
        let mut new_record = None;
        if access == BranchAccess::Owned {
            let record = self.context.policy.read_branch_record(&update.name).await?;
            new_record = Some(BranchRecord {
                pushed_tip: Some(new.clone()),
                foreign_commits: quarantine.check_foreign_commits(update, &record).await?,
                replaced_tip: None,
                ..record
            });
        } else if visible_tip != Some(old) || !quarantine.is_ancestor(old, new).await {
            return Err(Error::invalid_usage(format!(
                "{branch} is not known to belong to this room, so it can only be \
                 fast-forwarded; pull first, or push to another name"
            )));
        }
        self.require_push_approval(quarantine, visible_tip, update)
            .await?;
        Ok(new_record)
    }

    /// A fast-forward of a branch that the scope does not own has no `record`, and gives no claim.
    async fn record_pushed_branch(&self, name: &str, record: Option<BranchRecord>) -> Result<()> {
        let GitScopeContext {
            policy,
            edit_clone_config,
            ..
        } = &*self.context;
        let base_ref = self.mirror.format_required_revision();
        tracking::track_pushed_branch(edit_clone_config, name, &base_ref).await;
        let Some(record) = record else {
            return Ok(());
        };
        let (owner, ref_name) = (policy.clone(), name.to_owned());
        files::run_blocking(move || owner.record_branch_owner(&ref_name)).await?;
        policy.write_branch_record(name, &record).await
    }

    async fn check_lfs_objects(&self, quarantine: &Path, updates: &[RefUpdate]) -> Result<()> {
        let mirror = &self.mirror;
        let mut upstream_refs = mirror.read_mirror_refs_and_objects().await?.ref_state.refs;
        upstream_refs.extend(mirror.list_refs(quarantine, &[]).await?);
        let excluded = upstream_refs.into_values().map(|id| format!("^{id}"));
        let new_ids = updates.iter().map(|update| update.new_id.clone());
        let revisions = new_ids.chain(excluded).collect();
        mirror
            .check_lfs_pointers(quarantine, revisions, &self.lfs_uploads)
            .await
    }

    async fn push_to_upstream(
        &self,
        quarantine: &Path,
        updates: &[RefUpdate],
    ) -> Result<RefResultsAndMessages> {
        let GitMirror { git, upstream, .. } = &self.mirror;
        let mut arguments: Vec<_> =
            "push --porcelain --progress --no-verify --no-follow-tags --no-signed \
             --recurse-submodules=no"
                .split(' ')
                .map(String::from)
                .collect();
        // The room's Git has decided whether to force, based on the advertised commit. The lease
        // fails the push if the upstream's ref has changed since.
        let format_lease = |update: &RefUpdate| {
            format!(
                "--force-with-lease={}:{}",
                update.name,
                if update.old_id == NULL_OBJECT_ID {
                    ""
                } else {
                    &update.old_id
                }
            )
        };
        arguments.extend(updates.iter().map(format_lease));
        arguments.push("origin".into());
        arguments.extend(
            updates
                .iter()
                .map(|update| format!("{}:{}", update.new_id, update.name)),
        );
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        let output = git
            .build_git_command(quarantine, &arguments)
            .with_origin_remote(upstream)
            .with_idle_timeout()
            .run_and_capture_output()
            .await?;
        git.record_push_output(upstream, &output.stdout, &output.stderr);

        let parse_result = |update: &RefUpdate| {
            let refspec = format!("{}:{}", update.new_id, update.name);
            let mut lines = output
                .stdout
                .lines()
                .map(|line| line.split('\t').collect::<Vec<_>>());
            match lines
                .find(|fields| fields.get(1) == Some(&refspec.as_str()))
                .as_deref()
            {
                Some(["!", _, reason]) => Err(format!("the upstream reported {reason}")),
                Some(["+", ..]) => Ok(RefUpdateKind::Forced),
                Some(_) => Ok(RefUpdateKind::Ordinary),
                None => Err(output
                    .stderr
                    .lines()
                    .rfind(|line| line.starts_with("fatal:"))
                    .unwrap_or("the push failed")
                    .into()),
            }
        };
        let mut results: Vec<_> = updates.iter().map(parse_result).collect();
        if !output.succeeded {
            // The connection can fail after the upstream has moved a branch.
            let branches = self.mirror.query_upstream_heads().await.unwrap_or_default();
            for (update, result) in updates.iter().zip(&mut results) {
                if update.old_id != update.new_id
                    && branches.get(&update.name) == Some(&update.new_id)
                {
                    *result = result.clone().or(Ok(RefUpdateKind::Ordinary));
                }
            }
        }
        let messages = output
            .stderr
            .lines()
            // A carriage return marks a progress meter.
            .filter(|line| !line.contains('\r'))
            .filter_map(|line| line.strip_prefix("remote:"));
        let messages = messages.map(|line| format!("{}\n", line.trim())).collect();
        Ok((results, messages))
    }
}

/// Returns the values of `results`, or else a refusal of every ref.
fn require_all_allowed<T>(results: Vec<Result<T>>) -> Result<Vec<T>, RefResultsAndMessages> {
    if results.iter().all(Result::is_ok) {
        return Ok(results.into_iter().flatten().collect());
    }
    let to_refusal = |result: Result<T>| {
        Err(result
            .err()
            .map_or(SIBLING_ERROR.into(), |error| error.message))
    };
    Err((results.into_iter().map(to_refusal).collect(), String::new()))
}
