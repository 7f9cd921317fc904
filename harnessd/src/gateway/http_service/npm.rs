//! Keeps the gateway's URL out of npm's lock files.
//!
//! npm copies each tarball URL from the registry's metadata to the lock file. That metadata
//! therefore keeps the real URLs, and `replace-registry-host` sends the downloads to the gateway,
//! also for an existing lock file.

use hyper::{HeaderMap, header::ACCEPT};
use url::Url;

pub(super) const COMMAND_HEADER: &str = "npm-command";
/// The commands that download a tarball without applying `replace-registry-host` to the path.
const DIRECT_DOWNLOAD_COMMANDS: [&str; 3] = ["pack", "diff", "cache"];
/// The media type of the metadata for a package that the lock file lists without a URL.
const ABBREVIATED_METADATA_TYPE: &str = "application/vnd.npm.install";

pub(super) fn is_registry_variable(name: &str) -> bool {
    name.eq_ignore_ascii_case("NPM_CONFIG_REGISTRY")
}

pub(super) fn build_replace_host_variable(registry: &Url) -> (String, String) {
    let host = registry.host_str().unwrap_or_default();
    ("NPM_CONFIG_REPLACE_REGISTRY_HOST".into(), host.into())
}

/// Whether npm may write the URLs in the response to a lock file.
pub(super) fn is_lock_file_request(headers: &HeaderMap) -> bool {
    let get_header = |name: &str| headers.get(name)?.to_str().ok();
    get_header(COMMAND_HEADER).is_some_and(|command| !DIRECT_DOWNLOAD_COMMANDS.contains(&command))
        && !get_header(ACCEPT.as_str()).is_some_and(|list| list.contains(ABBREVIATED_METADATA_TYPE))
}

/// npm appends the whole path of a tarball's real URL to the gateway's URL. Returns `target`
/// without that second copy of `registry_path`.
pub(super) fn strip_registry_path<'a>(target: &'a str, registry_path: &str) -> &'a str {
    target
        .strip_prefix(registry_path)
        // `/NAME/-/FILE` is the tarball of a package whose name equals `registry_path`.
        .filter(|rest| rest.starts_with('/') && !rest.starts_with("/-/"))
        .unwrap_or(target)
}
