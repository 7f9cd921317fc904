//! The repositories that a room may fetch: the project, and the submodules that the base branch
//! declares.
//!
//! The list is read from the mirror, never from a room's clone, so a room cannot add a repository.

use std::{collections::BTreeMap, path::Path};

use harness_proto::{Error, Result};

use super::{GitMirror, GitMirrorRegistry, GitProgressSender, GitUpstream};
use crate::util::{files, paths};

const MAX_REMOTES: usize = 200;

#[derive(Clone)]
pub(super) struct ServedGitRepository {
    pub mirror: GitMirror,
    /// The URL in the form that the room's Git will request.
    pub url: String,
    /// The name in `.gitmodules`, for a submodule.
    pub submodule: Option<String>,
    /// Identifies the project, the base, and the names of the submodules down to this repository.
    key: String,
    /// The LFS server URL in the repository's `.lfsconfig`.
    pub lfs_url: Option<String>,
    /// Whether a new clone checks the repository out. `update = none` turns that off.
    is_checked_out: bool,
    /// The reason why the mirror could not be prepared for a new clone.
    pub update_error: Option<Error>,
}

/// Returns `project`, followed by all submodules, recursively. With `progress`, each submodule's
/// mirror is first cloned or updated, and a failure is only recorded.
///
/// `untrusted_directories` are writable by a sandbox. Git is never run on a repository in such a
/// directory.
pub(super) async fn discover_project_and_submodules(
    project: &GitMirror,
    mirrors: &GitMirrorRegistry,
    untrusted_directories: &[std::path::PathBuf],
    progress: Option<&GitProgressSender>,
) -> Vec<ServedGitRepository> {
    let url = project.upstream.build_url_without_credentials();
    let mut remotes = vec![ServedGitRepository {
        mirror: project.clone(),
        url,
        submodule: None,
        key: format!(
            "{}\0{}",
            project.directory.display(),
            project.format_required_revision()
        ),
        lfs_url: None,
        is_checked_out: true,
        update_error: None,
    }];
    let mut index = 0;
    while let Some(parent) = remotes.get(index).cloned().filter(|_| index < MAX_REMOTES) {
        if let Some(progress) = progress.filter(|_| parent.is_checked_out) {
            remotes[index].update_error = update_mirror(&parent, progress).await.err();
        }
        let files = read_object_ids_by_path(&parent.mirror, &[".gitmodules", ".lfsconfig"]).await;
        if files.contains_key(".lfsconfig") {
            remotes[index].lfs_url = read_committed_git_config(&parent.mirror, ".lfsconfig")
                .await
                .remove("lfs.url");
        }
        if files.contains_key(".gitmodules") {
            let submodule_remotes = list_submodules(&parent, mirrors).await.into_iter();
            let untrusted = untrusted_directories.to_vec();
            let is_trusted =
                move |remote: &ServedGitRepository| {
                    remote.mirror.upstream.local_path().is_none_or(|path| {
                        !paths::resolves_into_untrusted_directory(path, &untrusted)
                    })
                };
            let filter_trusted = move || Ok(Vec::from_iter(submodule_remotes.filter(is_trusted)));
            remotes.extend(
                files::run_blocking(filter_trusted)
                    .await
                    .unwrap_or_default(),
            );
        }
        index += 1;
    }
    remotes
}

/// Prepares the mirror of `remote` for a new room. The project's mirror is already up to date.
async fn update_mirror(remote: &ServedGitRepository, progress: &GitProgressSender) -> Result<()> {
    let mirror = &remote.mirror;
    if remote.submodule.is_some() {
        mirror.refresh_mirror().await;
        mirror.prune_objects().await?;
    }
    mirror.fetch_if_revision_missing(progress).await
}

async fn list_submodules(
    parent: &ServedGitRepository,
    mirrors: &GitMirrorRegistry,
) -> Vec<ServedGitRepository> {
    let mirror = &parent.mirror;
    let modules = read_committed_git_config(mirror, ".gitmodules").await;
    let paths = modules.iter().filter_map(|(key, path)| {
        Some((key.strip_prefix("submodule.")?.strip_suffix(".path")?, path))
    });
    let commits = read_object_ids_by_path(
        mirror,
        &paths
            .clone()
            .map(|(_, path)| path.as_str())
            .collect::<Vec<_>>(),
    )
    .await;
    // The config of the owner's checkout may override a submodule URL from `.gitmodules`.
    let local_config = match mirror.upstream.local_path() {
        Some(path) => parse_git_config_listing(
            mirror
                .git
                .build_git_command(path, &["config", "--local", "--list", "-z"])
                .run_for_stdout()
                .await
                .ok(),
        ),
        None => BTreeMap::new(),
    };
    let build_remote = |(name, path): (&str, &String)| {
        let url_key = format!("submodule.{name}.url");
        let configured_url = modules.get(&url_key)?;
        let upstream = GitUpstream {
            url: local_config
                .get(&url_key)
                .cloned()
                .unwrap_or_else(|| resolve_submodule_url(&mirror.upstream.url, configured_url)),
            is_named_by_remote: mirror.upstream.local_path().is_none(),
        };
        let key = format!("{}\0{name}", parent.key);
        let mirror = mirror.open_submodule_mirror(mirrors, upstream, &key, commits.get(path)?);
        Some(ServedGitRepository {
            mirror,
            url: resolve_submodule_url(&parent.url, configured_url),
            submodule: Some(name.into()),
            key,
            lfs_url: None,
            is_checked_out: parent.is_checked_out
                && modules
                    .get(&format!("submodule.{name}.update"))
                    .is_none_or(|mode| mode != "none"),
            update_error: None,
        })
    };
    paths.filter_map(build_remote).collect()
}

/// Returns the object id of each of `paths` that exists at the mirror's tip.
async fn read_object_ids_by_path(mirror: &GitMirror, paths: &[&str]) -> BTreeMap<String, String> {
    if !mirror.exists().await {
        return BTreeMap::new();
    }
    let revision = mirror.format_required_revision();
    let arguments = [&["ls-tree", "-z", &revision, "--"], paths].concat();
    let listing = mirror
        .git
        .build_git_command(&mirror.directory, &arguments)
        .run_for_stdout()
        .await
        .unwrap_or_default();
    let parse_entry = |line: &str| {
        let (object, path) = line.split_once('\t')?;
        Some((path.into(), object.rsplit(' ').next()?.into()))
    };
    listing.split('\0').filter_map(parse_entry).collect()
}

async fn read_committed_git_config(mirror: &GitMirror, file: &str) -> BTreeMap<String, String> {
    let blob = format!("{}:{file}", mirror.format_required_revision());
    let command = mirror.git.build_git_command(
        &mirror.directory,
        &["config", "--no-includes", "--blob", &blob, "--list", "-z"],
    );
    parse_git_config_listing(command.run_for_stdout().await.ok())
}

pub(super) fn parse_git_config_listing(listing: Option<String>) -> BTreeMap<String, String> {
    let listing = listing.unwrap_or_default();
    let entries = listing
        .split('\0')
        .filter_map(|entry| entry.split_once('\n'));
    entries
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// Resolves a submodule's `configured_url`, which may be relative to the URL `parent`.
fn resolve_submodule_url(parent: &str, configured_url: &str) -> String {
    if !configured_url.starts_with("./") && !configured_url.starts_with("../") {
        return configured_url.into();
    }
    let mut base = parent.trim_end_matches('/');
    let mut separator = "/";
    let mut rest = configured_url;
    loop {
        rest = rest.trim_start_matches("./");
        let Some((remainder, separator_index)) =
            rest.strip_prefix("../").zip(base.rfind(['/', ':']))
        else {
            break;
        };
        separator = &base[separator_index..=separator_index];
        base = &base[..separator_index];
        rest = remainder;
    }
    format!("{base}{separator}{}", rest.trim_end_matches('/'))
}

impl ServedGitRepository {
    /// Converts a local path to a `file://` URL, because `git clone` checks for a local path before
    /// applying `insteadOf` rewrites.
    pub fn build_clone_url(&self) -> String {
        if Path::new(&self.url).is_absolute() {
            format!("file://{}", self.url)
        } else {
            self.url.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submodule_url_when_relative_resolves_against_parent() {
        assert_eq!(
            resolve_submodule_url("https://git.example/team/site.git/", "../lib.git"),
            "https://git.example/team/lib.git"
        );
        assert_eq!(
            resolve_submodule_url("git@git.example:team/site", "../../other/lib"),
            "git@git.example:other/lib"
        );
        assert_eq!(
            resolve_submodule_url("/src/site", "./vendor/lib"),
            "/src/site/vendor/lib"
        );
        assert_eq!(
            resolve_submodule_url("/src/site", "https://git.example/lib"),
            "https://git.example/lib"
        );
    }
}
