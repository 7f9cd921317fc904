//! The locations of the owner's credentials, and the other paths that hold the same secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use super::filesystem_policy::{CredentialLocation, FilesystemPolicy};
use crate::util::paths;

/// The directories of the home that hold credentials. Each stays hidden even under a mount.
pub(super) const CREDENTIAL_DIRECTORIES: &[&str] = &[
    ".ssh",
    ".aws",
    ".gnupg",
    ".claude",
    ".codex",
    ".gemini",
    ".privos",
    ".azure",
    ".kube",
    ".docker",
    ".config/gh",
    ".config/gcloud",
    ".local/share/keyrings",
    ".password-store",
];
const OTHER_CREDENTIAL_PATHS: &[&str] = &[
    ".claude.json",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".git-credentials",
    ".config/git/credentials",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".gem/credentials",
    ".terraform.d/credentials.tfrc.json",
    ".pgpass",
    ".my.cnf",
    ".vault-token",
    ".s3cfg",
    ".boto",
    ".config/containers/auth.json",
    ".config/hub",
    ".config/glab-cli",
    ".config/rclone",
    ".mozilla",
    ".config/google-chrome",
    ".config/chromium",
    "Library/Keychains",
];
/// Each variable, and the path in the home that the variable's value replaces.
const RELOCATION_VARIABLES: &[(&str, &str)] = &[
    ("CLAUDE_CONFIG_DIR", ".claude"),
    ("CODEX_HOME", ".codex"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
    ("CARGO_HOME", ".cargo"),
    ("GNUPGHOME", ".gnupg"),
    ("DOCKER_CONFIG", ".docker"),
    ("GH_CONFIG_DIR", ".config/gh"),
    ("CLOUDSDK_CONFIG", ".config/gcloud"),
    ("AZURE_CONFIG_DIR", ".azure"),
    ("PASSWORD_STORE_DIR", ".password-store"),
    ("NETRC", ".netrc"),
    ("PGPASSFILE", ".pgpass"),
];
/// The maximum depth of a symlink in a credential directory whose target is hidden.
const MAX_SYMLINK_DEPTH: usize = 4;
/// The directories whose credentials are all at depth 1. Deeper symlinks name skills and projects.
const AGENT_DIRECTORIES: [&str; 3] = [".claude", ".codex", ".gemini"];

/// Returns the default locations under `home`, and the locations that the daemon's variables name.
pub(super) fn list_locations(home: &Path) -> Vec<CredentialLocation> {
    let mut locations = Vec::new();
    for name in CREDENTIAL_DIRECTORIES.iter().chain(OTHER_CREDENTIAL_PATHS) {
        let search_depth = if AGENT_DIRECTORIES.contains(name) {
            1
        } else {
            MAX_SYMLINK_DEPTH
        };
        let relocate = |(variable, prefix): &(&str, &str)| {
            let suffix = Path::new(name).strip_prefix(prefix).ok()?;
            let base = PathBuf::from(env::var_os(variable)?);
            let path: PathBuf = base.components().chain(suffix.components()).collect();
            // A value such as `NETRC=/dev/null` disables the file, and names no credential.
            (path.is_absolute() && !path.starts_with("/dev")).then_some(path)
        };
        let relocated_paths = RELOCATION_VARIABLES.iter().filter_map(relocate);
        let all_paths = [home.join(name)].into_iter().chain(relocated_paths);
        locations.extend(all_paths.map(|path| CredentialLocation::new(path, search_depth)));
    }
    locations
}

impl FilesystemPolicy {
    /// Returns the real paths that hold secrets and that a mount still exposes: the credential
    /// locations, the backup copies beside each, and the targets of the symlinks inside either.
    pub(super) fn find_exposed_credentials(&self) -> Vec<PathBuf> {
        if self.mounted_directories.is_empty() {
            return Vec::new();
        }
        let mut pending = self.credential_locations.clone();
        pending.extend(find_backup_copies(&self.credential_locations));
        let mut searched_depths = BTreeMap::new();
        while let Some(CredentialLocation { path, search_depth }) = pending.pop() {
            let real_path = paths::resolve_path_symlinks(&path);
            // A sandbox could have created the symlinks in a shared directory.
            if self.contains_shared_directory(&real_path)
                || searched_depths.get(&real_path) >= Some(&search_depth)
            {
                continue;
            }
            let entries = WalkDir::new(&real_path).max_depth(search_depth);
            for entry in entries.into_iter().flatten() {
                if entry.depth() > 0 && entry.path_is_symlink() {
                    let remaining_depth = search_depth - entry.depth();
                    pending.push(CredentialLocation::new(entry.into_path(), remaining_depth));
                }
            }
            searched_depths.insert(real_path, search_depth);
        }
        searched_depths
            .into_keys()
            .filter(|path| self.is_granted_only_by_mount(path))
            .collect()
    }
}

fn find_backup_copies(locations: &[CredentialLocation]) -> Vec<CredentialLocation> {
    let parents: BTreeSet<_> = locations
        .iter()
        .filter_map(|location| location.path.parent())
        .collect();
    let siblings = parents
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    siblings
        .filter_map(|entry| {
            let path = entry.path();
            let original = locations
                .iter()
                .find(|original| is_backup_of(&path, &original.path))?;
            Some(CredentialLocation::new(path, original.search_depth))
        })
        .collect()
}

/// Whether `path` is `original` plus a suffix that does not start with a letter, as in `.ssh.bak`,
/// `.aws-old` and `.kube2`, but not `.dockerignore`.
fn is_backup_of(path: &Path, original: &Path) -> bool {
    path.as_os_str()
        .as_encoded_bytes()
        .strip_prefix(original.as_os_str().as_encoded_bytes())
        .and_then(<[u8]>::first)
        .is_some_and(|byte| !byte.is_ascii_alphabetic())
}
