//! The system-level Git config of a room, which rewrites each upstream URL to the gateway.
//!
//! The clone keeps the upstream's real URL, and so needs no change when the gateway's port changes.

use std::{fmt::Write, path::Path};

use super::{mirror::REQUEST_SLOT_COUNT, remotes::ServedGitRepository};

/// Beside the system-level config of a room, which includes this file.
pub(super) const AUTHOR_CONFIG_FILE: &str = "author";

pub(super) fn render_git_config(
    remotes: &[ServedGitRepository],
    gateway_url: &str,
    proxy_token: &str,
    has_lfs: bool,
) -> String {
    // One slot stays free for the batch requests that Git LFS sends between transfers.
    let lfs_transfer_count = REQUEST_SLOT_COUNT - 1;
    let mut text = format!(
        "[include]\npath = /etc/gitconfig\npath = {AUTHOR_CONFIG_FILE}\n\
         [push]\ndefault = current\nautoSetupRemote = true\n[pull]\nrebase = false\n\
         [http \"{gateway_url}/\"]\nextraHeader = Authorization: Bearer {proxy_token}\n\
         [lfs]\nlocksverify = false\nactivitytimeout = 0\nskipdownloaderrors = true\n\
         concurrenttransfers = {lfs_transfer_count}\n"
    );
    if has_lfs {
        text += "[filter \"lfs\"]\nclean = git-lfs clean -- %f\nsmudge = git-lfs smudge -- \
                 %f\nprocess = git-lfs filter-process\nrequired = true\n";
    }
    // Git rewrites every URL that has an upstream's URL as a prefix, and uses the longest match.
    // This identity rule keeps a repository in `~/privos` from capturing paths in
    // `~/privos-harness`.
    if let Some(workspace) = remotes
        .first()
        .and_then(|project| project.mirror.directory.ancestors().nth(2))
    {
        let workspace = quote_git_config_value(&workspace.join("").to_string_lossy());
        writeln!(text, "[url {workspace}]\ninsteadOf = {workspace}").ok();
    }
    for remote in remotes {
        let served_url = format!("{gateway_url}/{}", remote.get_repository_path_segment());
        let mut write_entry = |section: &str, name: &str, proxy_token: &str, value: &str| {
            writeln!(
                text,
                "[{section} {}]\n{proxy_token} = {}",
                quote_git_config_value(name),
                quote_git_config_value(value)
            )
            .ok();
        };
        write_entry("url", &served_url, "insteadOf", &remote.url);
        let clone_url = remote.build_clone_url();
        if let Some(name) = remote
            .submodule
            .as_ref()
            .filter(|_| clone_url != remote.url)
        {
            write_entry("url", &served_url, "insteadOf", &clone_url);
            write_entry("submodule", name, "url", &clone_url);
        }
        if let Some(lfs_url) = &remote.lfs_url {
            write_entry(
                "url",
                &format!("{served_url}/info/lfs"),
                "insteadOf",
                lfs_url,
            );
        }
    }
    text
}

/// Writes `path` so that a running Git reads the old text or the new text. Blocks on file I/O.
pub(super) fn replace_config_file(path: &Path, text: &str) -> std::io::Result<()> {
    let temporary_path = path.with_extension("new");
    std::fs::write(&temporary_path, text)?;
    std::fs::rename(&temporary_path, path)
}

pub(super) fn quote_git_config_value(text: &str) -> String {
    format!(
        "\"{}\"",
        text.replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace(char::is_control, " ")
    )
}

impl ServedGitRepository {
    /// The path segment that identifies the repository on the gateway.
    pub(super) fn get_repository_path_segment(&self) -> String {
        self.mirror
            .directory
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    }
}
