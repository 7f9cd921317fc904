//! One update of a mirror from the upstream.

use std::{collections::BTreeSet, path::Path};

use harness_proto::Result;

use super::{
    GitMirror, PULL_REQUEST_NAMESPACES, RequiredMirrorRevision,
    store::{
        self, GitRefsSnapshot, MirrorMetadata, ObjectIdsByRefName, RepositoryRefsAndObjects,
        format_branch_ref,
    },
};
use crate::util::{
    files::{self, TempDirectory},
    log,
};

/// Each fetch adds a pack of up to three files. Past this count the mirror is repacked.
const MAX_OBJECT_FILE_COUNT: usize = 150;
/// The branch that points to the pinned commit in the mirror of a local submodule.
const PINNED_BRANCH: &str = "pinned";
/// Has a ref for each pinned commit of a submodule that no branch or tag has.
const PINNED_REF_PREFIX: &str = "refs/pinned/";

/// The upstream's refs, and a temporary repository with the objects that the mirror lacks.
struct StagedGitFetch {
    repository: TempDirectory,
    ref_state: GitRefsSnapshot,
    aliases: BTreeSet<String>,
    /// Whether `repository` has objects that `ref_state` may not reach.
    has_unreferenced_objects: bool,
}

impl GitMirror {
    /// With `should_read_default_branch`, also queries a remote upstream's default branch.
    pub(in crate::git) async fn fetch_into_mirror(
        &self,
        should_read_default_branch: bool,
    ) -> Result<()> {
        loop {
            let old = self.read_mirror_refs_and_objects().await?;
            let fetched = match (&self.tip, self.upstream.local_path()) {
                (RequiredMirrorRevision::Branch(base), Some(path)) => {
                    self.fetch_local_base_branch(path, base, &old).await?
                }
                (RequiredMirrorRevision::Commit(commit), Some(_)) => {
                    self.fetch_local_commit(commit, &old).await?
                }
                _ => {
                    self.fetch_all_remote_refs(&old, should_read_default_branch)
                        .await?
                }
            };
            if fetched.ref_state == old.ref_state && fetched.aliases == old.metadata.aliases {
                return Ok(());
            }
            let _write_permit = self.acquire_mirror_write_lock().await?;
            let current = self.read_mirror_refs_and_objects().await?;
            // Otherwise a repack has deleted objects that `fetched` may depend on.
            if current.object_files == old.object_files {
                if self.apply_fetch_to_mirror(fetched, current).await? > MAX_OBJECT_FILE_COUNT {
                    self.repack().await.unwrap_or_else(log::warn);
                }
                return Ok(());
            }
        }
    }

    /// Fetches every branch and tag.
    async fn fetch_all_remote_refs(
        &self,
        old: &RepositoryRefsAndObjects,
        should_read_default_branch: bool,
    ) -> Result<StagedGitFetch> {
        let refspecs = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"].map(Into::into);
        let is_first_fetch = old.ref_state.head.is_empty();
        let (mut fetched, mut default_branch) = tokio::try_join!(
            self.fetch_refspecs(old.ref_state.clone(), &refspecs),
            async {
                Ok(match should_read_default_branch || is_first_fetch {
                    true => Some(self.upstream.read_default_branch(&self.git).await),
                    false => None,
                })
            }
        )?;
        let GitRefsSnapshot { head, refs, .. } = &mut fetched.ref_state;
        if default_branch.is_none() && !refs.contains_key(&format_branch_ref(head)) {
            default_branch = Some(self.upstream.read_default_branch(&self.git).await);
        }
        match (default_branch, &self.tip) {
            (Some(Ok(branch)), _) => *head = branch,
            (Some(Err(_)), RequiredMirrorRevision::Branch(base)) if is_first_fetch => {
                head.clone_from(base)
            }
            (Some(Err(error)), _) if is_first_fetch => return Err(error),
            _ => {}
        }
        let target = head.clone();
        if let RequiredMirrorRevision::Commit(commit) = &self.tip {
            self.pin_commits(&mut fetched, commit).await?;
        }
        let mut former_defaults = self.list_tracked_default_branches(&old.metadata);
        former_defaults.extend((!is_first_fetch).then(|| old.ref_state.head.clone()));
        fetched.add_default_branch_aliases(former_defaults, &target);
        Ok(fetched)
    }

    /// Pins `own_commit` and the commits of the other submodules with this upstream, and unpins
    /// every other commit.
    async fn pin_commits(&self, fetched: &mut StagedGitFetch, own_commit: &str) -> Result<()> {
        let mut commits: BTreeSet<String> = {
            let queue = self.lock_fetch_queue();
            queue.pinned_commits.values().cloned().collect()
        };
        commits.insert(own_commit.into());
        let is_stale = |name: &&String| {
            let commit = name.strip_prefix(PINNED_REF_PREFIX);
            commit.is_some_and(|commit| !commits.contains(commit))
        };
        let stale_refs = Vec::from_iter(fetched.ref_state.refs.keys().filter(is_stale).cloned());
        for name in stale_refs {
            fetched.ref_state.refs.remove(&name);
            let arguments = ["update-ref", "-d", &name];
            let repository = fetched.repository.path();
            let command = self.git.build_git_command(repository, &arguments);
            command.run_for_stdout().await?;
        }
        for commit in &commits {
            self.pin_commit(fetched, commit).await?;
        }
        Ok(())
    }

    /// Adds `commit` to `fetched` if no branch or tag has `commit`, as for a submodule that is
    /// pinned to a pull request. Leaves `fetched` without `commit` if the upstream lacks `commit`.
    async fn pin_commit(&self, fetched: &mut StagedGitFetch, commit: &str) -> Result<()> {
        let repository = fetched.repository.path();
        let refs = &mut fetched.ref_state.refs;
        let pinned_ref = format!("{PINNED_REF_PREFIX}{commit}");
        if refs.contains_key(&pinned_ref) {
            return Ok(());
        }
        let is_reachable = async |exclusions: &[&str]| {
            let arguments = [&["rev-list", "--max-count=1", commit, "--not"], exclusions].concat();
            let command = self.git.build_git_command(repository, &arguments);
            let listing = command.run_for_stdout().await;
            listing.is_ok_and(|listing| listing.is_empty())
        };
        if is_reachable(&["--branches", "--tags"]).await {
            return Ok(());
        }
        let by_id = [format!("+{commit}:{pinned_ref}")];
        if self.run_git_fetch(repository, &by_id).await.is_err() {
            // A server may refuse a request by id for a commit that is not the tip of a ref.
            let refspecs = PULL_REQUEST_NAMESPACES.map(|prefix| format!("+{prefix}*:{prefix}*"));
            self.run_git_fetch(repository, &refspecs).await?;
            fetched.has_unreferenced_objects = true;
            if !is_reachable(&["--all"]).await {
                return Ok(());
            }
        }
        refs.insert(pinned_ref, commit.into());
        Ok(())
    }

    /// Returns a temporary repository with the mirror's refs, and with the upstream's refs that
    /// match `patterns`.
    pub(in crate::git) async fn fetch_beside_mirror(
        &self,
        patterns: &[String],
    ) -> Result<TempDirectory> {
        let ref_state = self.read_mirror_refs_and_objects().await?.ref_state;
        let repository = self.create_temporary_repository(ref_state).await?;
        let refspecs = Vec::from_iter(patterns.iter().map(|name| format!("+{name}:{name}")));
        if !refspecs.is_empty() {
            self.run_git_fetch(repository.path(), &refspecs).await?;
        }
        Ok(repository)
    }

    /// Fetches only `base` and the tags reachable from `base`, so that a room can read no other
    /// branch.
    async fn fetch_local_base_branch(
        &self,
        path: &Path,
        base: &str,
        old: &RepositoryRefsAndObjects,
    ) -> Result<StagedGitFetch> {
        let mut source = base.to_owned();
        let mut expected_refs = self.list_branch_and_reachable_tags(path, base).await;
        if expected_refs.is_err()
            && self
                .list_tracked_default_branches(&old.metadata)
                .contains(base)
        {
            source = self.upstream.read_default_branch(&self.git).await?;
            expected_refs = self.list_branch_and_reachable_tags(path, &source).await;
        }
        let expected_refs = expected_refs?;
        let mut ref_state = old.ref_state.clone();
        ref_state.head = base.into();
        let refs = &mut ref_state.refs;
        refs.retain(|name, id| expected_refs.get(name) == Some(id));
        let refspecs: Vec<_> = expected_refs
            .keys()
            .filter(|name| !refs.contains_key(*name))
            .map(|name| format!("+{name}:{name}"))
            .collect();
        let mut fetched = self.fetch_refspecs(ref_state, &refspecs).await?;
        fetched.add_default_branch_aliases([base.to_owned()].into(), &source);
        Ok(fetched)
    }

    async fn fetch_local_commit(
        &self,
        commit: &str,
        old: &RepositoryRefsAndObjects,
    ) -> Result<StagedGitFetch> {
        let ref_state = GitRefsSnapshot {
            head: PINNED_BRANCH.into(),
            ..old.ref_state.clone()
        };
        let refspecs = [format!("+{commit}:{}", format_branch_ref(PINNED_BRANCH))];
        let mut fetched = self.fetch_refspecs(ref_state, &refspecs).await?;
        self.pin_commits(&mut fetched, commit).await?;
        Ok(fetched)
    }

    /// Lists `branch` of the repository at `path`, and the tags that are reachable from `branch`.
    async fn list_branch_and_reachable_tags(
        &self,
        path: &Path,
        branch: &str,
    ) -> Result<ObjectIdsByRefName> {
        let name = format_branch_ref(branch);
        self.list_refs(path, &[&format!("--merged={name}"), &name, "refs/tags"])
            .await
    }

    /// Fetches into a temporary repository that starts with `ref_state`.
    async fn fetch_refspecs(
        &self,
        mut ref_state: GitRefsSnapshot,
        refspecs: &[String],
    ) -> Result<StagedGitFetch> {
        let repository = self.create_temporary_repository(ref_state.clone()).await?;
        if !refspecs.is_empty() {
            self.run_git_fetch(repository.path(), refspecs).await?;
            ref_state.refs = self.list_refs(repository.path(), &[]).await?;
            let path = repository.path().to_owned();
            ref_state.shallow = files::run_blocking(move || GitRefsSnapshot::read(&path))
                .await?
                .shallow;
        }
        Ok(StagedGitFetch {
            repository,
            ref_state,
            aliases: BTreeSet::new(),
            has_unreferenced_objects: false,
        })
    }

    async fn run_git_fetch(&self, repository: &Path, refspecs: &[String]) -> Result<()> {
        let mut arguments = vec![
            "fetch",
            "--progress",
            "--prune",
            "--update-shallow",
            "--no-write-fetch-head",
            "--no-recurse-submodules",
            "--no-auto-gc",
            "--stdin",
            "origin",
        ];
        arguments
            .extend(matches!(self.tip, RequiredMirrorRevision::Branch(_)).then_some("--no-tags"));
        self.git
            .build_git_command(repository, &arguments)
            .with_origin_remote(&self.upstream)
            .with_idle_timeout()
            .with_progress_sender(self.progress().clone())
            .with_stdin_lines(refspecs)
            .with_git_config("fetch.pruneTags", "false")
            .with_git_config("fetch.writeCommitGraph", "false")
            .with_git_config("fetch.unpackLimit", "1")
            .run_for_stdout()
            .await
            .map(drop)
    }

    /// Requires the write permit. Returns the mirror's object file count.
    async fn apply_fetch_to_mirror(
        &self,
        fetched: StagedGitFetch,
        old: RepositoryRefsAndObjects,
    ) -> Result<usize> {
        let source = fetched.repository.path().to_owned();
        let tips: BTreeSet<_> = fetched.ref_state.refs.values().collect();
        let old_tips = old.ref_state.refs.values();
        let dropped_tips: Vec<_> = old_tips.filter(|id| !tips.contains(id)).collect();
        let is_same_depth = old.ref_state.shallow == fetched.ref_state.shallow;
        let is_pruned = !fetched.has_unreferenced_objects
            && (old.object_files.is_empty()
                || old.metadata.is_pruned
                    && is_same_depth
                    && self.are_reachable(&source, &dropped_tips).await?);
        let (mirror, staging) = (self.directory.clone(), self.staging_directory.clone());
        files::run_blocking(move || {
            let new = RepositoryRefsAndObjects {
                object_files: &old.object_files | &store::list_git_object_files(&source)?,
                ref_state: fetched.ref_state,
                metadata: MirrorMetadata {
                    aliases: fetched.aliases,
                    is_pruned,
                },
            };
            if mirror.exists() {
                store::record_former_tips(&mirror, &old.ref_state.refs, &new.ref_state.refs)?;
                store::update_mirror_refs_and_objects(&mirror, &source, &old, &new)?;
            } else {
                store::create_directory_atomically(&staging, &mirror, |directory| {
                    store::create_empty_mirror(directory)?;
                    store::update_mirror_refs_and_objects(directory, &source, &old, &new)
                })?;
            }
            drop(fetched.repository);
            Ok(new.object_files.len())
        })
        .await
    }

    /// Whether all of `object_ids` are reachable from the refs of `repository`.
    async fn are_reachable(&self, repository: &Path, object_ids: &[&String]) -> Result<bool> {
        if object_ids.is_empty() {
            return Ok(true);
        }
        let arguments = [
            "rev-list",
            "--objects",
            "--max-count=1",
            "--stdin",
            "--not",
            "--all",
        ];
        let command = self.git.build_git_command(repository, &arguments);
        Ok(command
            .with_stdin_lines(object_ids)
            .run_for_stdout()
            .await?
            .is_empty())
    }
}

impl StagedGitFetch {
    /// Points each of `branches` that the upstream lacks at the branch `target`, so that the clones
    /// that track a renamed default branch still pull.
    fn add_default_branch_aliases(&mut self, branches: BTreeSet<String>, target: &str) {
        let refs = &mut self.ref_state.refs;
        let Some(id) = refs.get(&format_branch_ref(target)).cloned() else {
            return;
        };
        for branch in branches {
            let name = format_branch_ref(&branch);
            // Git cannot store both `a` and `a/b`.
            let conflicts = |other: &String| {
                Path::new(other).starts_with(&name) || Path::new(&name).starts_with(other)
            };
            if !refs.keys().any(conflicts) {
                refs.insert(name, id.clone());
                self.aliases.insert(branch);
            }
        }
    }
}
