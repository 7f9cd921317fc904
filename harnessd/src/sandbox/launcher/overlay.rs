//! Private views: writable paths that a bubblewrap sandbox gets from an overlay or another
//! directory.
//!
//! bubblewrap can mount overlays only from version 0.11. So an outer bubblewrap creates a user
//! namespace, `mount` creates the overlays in that namespace, and the inner sandbox bind-mounts the
//! merged directories.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use harness_proto::service_manager::SYSTEM_PATH;

use crate::{
    sandbox::{Sandbox, SandboxBackend},
    util::paths,
};

/// Arguments: a work directory name, the overlay directories, `--`, and the command to execute.
/// Layer paths are relative, and need no escaping. `volatile` avoids a `syncfs` at unmount, and
/// needs a new work directory for each mount.
const MOUNT_SCRIPT: &str = r#"set -e; work=work/$1; shift
while [ "$1" != -- ]; do
    cd "$1"; mkdir -p "$work"; shift
    options=lowerdir=lower,upperdir=upper,workdir=$work,userxattr,volatile
    mount -n -t overlay -o "$options" overlay merged
done
shift; cd /; exec "$@""#;

/// The directories of one overlay. Writes to the lower directory go to [`Self::upper_directory`].
#[derive(Clone, Debug, PartialEq)]
pub struct OverlayFsMount {
    directory: PathBuf,
}

/// Maps each writable path inside a sandbox to a source on the host. Only bubblewrap applies
/// substitutions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MountSubstitutions {
    /// Pairs of a real path in the sandbox and the source to mount there.
    sources: Vec<(PathBuf, SubstituteMountSource)>,
    /// Real paths that are never substituted, even under a substituted directory.
    excluded_paths: Vec<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SubstituteMountSource {
    Overlay(OverlayFsMount),
    Path(PathBuf),
}

impl OverlayFsMount {
    /// Prepares `directory` for an overlay on `lower`, and keeps an existing upper directory. Fails
    /// if the file system lacks the extended attributes that mark a replaced directory.
    pub fn create(directory: &Path, lower: &Path) -> io::Result<Self> {
        let overlay = Self {
            directory: directory.into(),
        };
        let upper = overlay.upper_directory();
        fs::create_dir_all(&upper)?;
        fs::create_dir_all(directory.join("merged"))?;
        let flags = rustix::fs::XattrFlags::empty();
        rustix::fs::setxattr(directory, "user.harnessd", b"overlay", flags)?;
        fs::set_permissions(&upper, fs::metadata(lower)?.permissions())?;
        fs::remove_file(directory.join("lower")).ok();
        symlink(lower, directory.join("lower"))?;
        Ok(overlay)
    }

    pub fn upper_directory(&self) -> PathBuf {
        self.directory.join("upper")
    }

    /// Holds one directory for each past mount. May be removed while the overlay is unmounted.
    pub fn work_directory(&self) -> PathBuf {
        self.directory.join("work")
    }
}

impl Sandbox {
    pub fn supports_mount_substitutions(&self) -> bool {
        matches!(self.backend, SandboxBackend::Bwrap(_))
    }
}

impl MountSubstitutions {
    pub fn new(
        sources: Vec<(PathBuf, SubstituteMountSource)>,
        excluded_paths: Vec<PathBuf>,
    ) -> Self {
        Self {
            sources,
            excluded_paths,
        }
    }

    /// Returns a command that mounts the overlays, if any, and executes `bwrap` with the arguments
    /// that the caller appends.
    pub(in crate::sandbox) fn build_bwrap_command(&self, bwrap: &Path) -> Command {
        let overlays = self.sources.iter().filter_map(|(_, source)| match source {
            SubstituteMountSource::Overlay(overlay) => Some(overlay),
            SubstituteMountSource::Path(_) => None,
        });
        match &overlays.collect::<Vec<_>>()[..] {
            [] => Command::new(bwrap),
            overlays => build_overlay_mount_command(bwrap, overlays),
        }
    }

    /// Returns the host path to bind at the writable real path `target`.
    pub(in crate::sandbox) fn resolve_bind_mount_source(&self, target: &Path) -> PathBuf {
        let substitution = self
            .sources
            .iter()
            .filter(|_| !paths::is_path_under_any_root(target, &self.excluded_paths))
            .find_map(|(root, source)| Some((target.strip_prefix(root).ok()?, source)));
        let Some((relative, source)) = substitution else {
            return target.into();
        };
        let (mounted_root, written_root) = match source {
            SubstituteMountSource::Overlay(overlay) => {
                (overlay.directory.join("merged"), overlay.upper_directory())
            }
            SubstituteMountSource::Path(path) => (path.clone(), path.clone()),
        };
        // bubblewrap would follow a symlink that an earlier command left in the view, and bind the
        // target writable. A source that cannot exist makes the launch fail instead.
        let mut prefixes = relative.ancestors().map(|prefix| written_root.join(prefix));
        if prefixes.any(|prefix| prefix.is_symlink()) {
            return Path::new("/dev/null/replaced-by-a-symlink").join(relative);
        }
        mounted_root
            .components()
            .chain(relative.components())
            .collect()
    }
}

fn build_overlay_mount_command(bwrap: &Path, overlays: &[&OverlayFsMount]) -> Command {
    let mut command = Command::new(bwrap);
    command
        .args(["--unshare-user", "--uid", "0", "--gid", "0"])
        .args([
            "--cap-add",
            "ALL",
            "--dev-bind",
            "/",
            "/",
            "--die-with-parent",
        ])
        .args(["--setenv", "PATH", SYSTEM_PATH])
        .args(["--", "/bin/sh", "-c", MOUNT_SCRIPT, "sh"])
        .arg(hex::encode(rand::random::<[u8; 8]>()))
        .args(overlays.iter().map(|overlay| &overlay.directory))
        .arg("--")
        .arg(bwrap);
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolve_source_symlink_in_view_is_not_followed() {
        let view = tempfile::tempdir().unwrap();
        symlink("/etc", view.path().join("replaced")).unwrap();
        let substitutions = MountSubstitutions::new(
            vec![(
                "/reach".into(),
                SubstituteMountSource::Path(view.path().into()),
            )],
            vec!["/reach/state".into()],
        );
        let resolve = |target: &str| substitutions.resolve_bind_mount_source(Path::new(target));
        assert_eq!(resolve("/reach"), view.path());
        assert_eq!(resolve("/reach/src"), view.path().join("src"));
        assert_eq!(resolve("/reach/state/tmp"), Path::new("/reach/state/tmp"));
        assert!(resolve("/reach/replaced/ssl").starts_with("/dev/null"));
    }
}
