//! The daemon's own paths, and the protection of the private paths in each sandbox.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use harness_proto::{Error, ErrorContext, Result, app_paths::AppPaths, service_manager};

use super::{
    FilesystemPolicy, PathAccess, RootFilesystemMode,
    credentials::{self, CREDENTIAL_DIRECTORIES},
    filesystem_policy::CredentialLocation,
    placeholders::{self, PlaceholderDirectoryGuard},
};
use crate::util::{
    files::{self, TempDirectory},
    log,
    paths::{self, SymlinkResolution},
};

const PLACEHOLDER_LIST_FILE: &str = "placeholders";

/// The paths and the launcher that every sandbox on this machine shares.
#[derive(Debug)]
pub struct HostContext {
    pub paths: AppPaths,
    /// The path of the `harnessd` binary, which is also the launcher.
    pub launcher: PathBuf,
}

impl HostContext {
    pub fn new(app_paths: AppPaths) -> Result<Arc<Self>> {
        let launcher = std::env::current_exe()
            .and_then(std::fs::canonicalize)
            .context("Cannot resolve the path of the harnessd executable")?;
        placeholders::remove_stale_placeholder_directories(
            &app_paths.temporary_directory().join(PLACEHOLDER_LIST_FILE),
        );
        files::create_private_directory(&app_paths.temporary_directory())?;
        remove_stale_temporary_files(&app_paths.temporary_directory())?;
        Ok(Arc::new(Self {
            paths: app_paths,
            launcher,
        }))
    }

    /// Returns the daemon's files, and the directories that would let a process reach the daemon's
    /// files or start programs as the owner.
    pub fn list_daemon_and_credential_paths(&self) -> Vec<PathBuf> {
        let app_paths = &self.paths;
        let session_directory = app_paths
            .runtime_directory
            .parent()
            .filter(|_| app_paths.runtime_directory != app_paths.state_directory)
            .map(Path::to_owned);
        let daemon_paths = [
            app_paths.config_directory(),
            app_paths.settings_file(),
            app_paths.state_directory.clone(),
            app_paths.socket.clone(),
            app_paths.workspaces_directory(),
        ];
        daemon_paths
            .into_iter()
            .chain(session_directory)
            .chain([service_manager::get_service_unit_directory(app_paths)])
            .chain(self.list_credential_paths())
            .collect()
    }

    /// Returns the paths of the owner's credentials.
    pub fn list_credential_paths(&self) -> impl Iterator<Item = PathBuf> {
        let locations = credentials::list_locations(&self.paths.home);
        locations.into_iter().map(|location| location.path)
    }

    /// Keeps credentials hidden and harnessd's programs read-only, even under a mount of the whole
    /// home.
    pub(super) fn protect_private_paths(
        &self,
        policy: &mut FilesystemPolicy,
    ) -> Result<PlaceholderDirectoryGuard> {
        // A symlink cannot be a mount point, so the sandbox could substitute a directory for the
        // symlink.
        policy.private_symlinks =
            SymlinkResolution::trace_all_paths(&self.list_daemon_and_credential_paths())
                .into_iter()
                .flat_map(|resolved_path| resolved_path.symlinks)
                .map(|(symlink, _)| symlink)
                .collect();
        let mut symlinks = policy.private_symlinks.iter();
        if let Some(symlink) =
            symlinks.find(|symlink| *policy.get_path_access(symlink) == PathAccess::Write)
        {
            return Err(Error::action_required(format!(
                "The symlink {} resolves to a private path, and is in a writable directory",
                symlink.display()
            ))
            .with_hint("The owner can grant a narrower directory, or remove the symlink."));
        }
        [&self.launcher, &self.launcher.with_file_name("harnessctl")]
            .iter()
            .for_each(|program| policy.make_file_read_only(program));
        // A proof must see the same files as the owner's programs.
        if policy.root_mode != RootFilesystemMode::HostReadOnly {
            policy.credential_locations = credentials::list_locations(&self.paths.home);
            policy.credential_locations.extend([
                CredentialLocation::new(self.paths.config_directory(), 1),
                CredentialLocation::new(self.paths.state_directory.clone(), 0),
            ]);
            for path in policy.find_exposed_credentials() {
                policy.hide_path_permanently(&path);
            }
        }
        let mut placeholders = PlaceholderDirectoryGuard::from_list_file(
            self.paths.temporary_directory().join(PLACEHOLDER_LIST_FILE),
        );
        let directories = CREDENTIAL_DIRECTORIES
            .iter()
            .map(|name| self.paths.home.join(name));
        for directory in
            directories.chain([service_manager::get_service_unit_directory(&self.paths)])
        {
            if policy.root_mode != RootFilesystemMode::PrivateTmp
                && paths::resolve_path_symlinks(&directory)
                    .parent()
                    .is_some_and(|parent| *policy.get_path_access(parent) == PathAccess::Write)
            {
                placeholders.acquire_placeholder_directory(&directory);
            }
        }
        Ok(placeholders)
    }

    pub fn create_temp_directory(&self) -> Result<TempDirectory> {
        TempDirectory::new_in(
            &paths::resolve_path_symlinks(&self.paths.temporary_directory()),
            "",
        )
    }
}

/// Removes the entries that an earlier process left in `directory`. The subdirectories have random
/// names and many files, and are therefore removed in the background.
fn remove_stale_temporary_files(directory: &Path) -> Result<()> {
    let entries = std::fs::read_dir(directory)
        .context(format_args!("Cannot read {}", directory.display()))?;
    let (subdirectories, other_paths): (Vec<_>, Vec<_>) = entries
        .flatten()
        .map(|entry| entry.path())
        .partition(|path| path.is_dir());
    other_paths
        .iter()
        .try_for_each(|path| files::remove_path_recursively(path))?;
    if !subdirectories.is_empty() {
        tokio::task::spawn_blocking(move || {
            for path in subdirectories {
                files::remove_path_recursively(&path).unwrap_or_else(log::warn);
            }
        });
    }
    Ok(())
}
