//! Path resolution that does not trust the symlinks in directories that a sandbox can write.

use std::{
    collections::HashMap,
    fs,
    path::{Component, Path, PathBuf},
};

use crate::util::turn_thread;

/// The kernel's limit on symlinks in one path resolution.
const MAX_SYMLINKS: usize = 40;

/// An absolute path, resolved by the kernel's rules.
pub struct SymlinkResolution {
    /// The canonical path, as far as the components exist, or the symlink that was not followed.
    pub path: PathBuf,
    /// Each symlink that was followed, with the literal target.
    pub symlinks: Vec<(PathBuf, PathBuf)>,
    /// Whether resolution stopped at a symlink in an untrusted directory, or at a symlink loop.
    pub is_blocked: bool,
}

impl SymlinkResolution {
    /// Resolves `path` without following any symlink under `untrusted`, which must be canonical.
    #[track_caller]
    pub fn trace_symlink_resolution(path: &Path, untrusted: &[PathBuf]) -> Self {
        Self::trace_with_reader(path, untrusted, |path| fs::read_link(path).ok())
    }

    /// Resolves each of `paths` through every symlink. A shared ancestor is examined only once.
    #[track_caller]
    pub fn trace_all_paths(paths: &[PathBuf]) -> Vec<Self> {
        let mut targets: HashMap<PathBuf, Option<PathBuf>> = HashMap::new();
        let mut read_target = |path: &Path| {
            targets
                .entry(path.into())
                .or_insert_with(|| fs::read_link(path).ok())
                .clone()
        };
        paths
            .iter()
            .map(|path| Self::trace_with_reader(path, &[], &mut read_target))
            .collect()
    }

    /// `read_target` returns the target of a symlink, and `None` for any other path.
    #[track_caller]
    fn trace_with_reader(
        path: &Path,
        untrusted: &[PathBuf],
        mut read_target: impl FnMut(&Path) -> Option<PathBuf>,
    ) -> Self {
        turn_thread::assert_file_io_allowed();
        let mut path = path.to_owned();
        let mut symlinks = Vec::new();
        'again: loop {
            let mut current = PathBuf::new();
            let mut rest = path.components();
            while let Some(component) = rest.next() {
                if component == Component::ParentDir {
                    current.pop();
                    continue;
                }
                current.push(component);
                let Some(target) = read_target(&current) else {
                    continue;
                };
                if is_path_under_any_root(&current, untrusted) || symlinks.len() == MAX_SYMLINKS {
                    return Self {
                        path: current,
                        symlinks,
                        is_blocked: true,
                    };
                }
                path = current
                    .with_file_name("")
                    .join(&target)
                    .components()
                    .chain(rest)
                    .collect();
                symlinks.push((current, target));
                continue 'again;
            }
            return Self {
                path: current,
                symlinks,
                is_blocked: false,
            };
        }
    }
}

#[track_caller]
pub fn resolve_path_symlinks(path: &Path) -> PathBuf {
    resolve_trusted_symlinks(path, &[])
}

/// Resolves the parent of `path`. A symlink in the final component is not followed.
#[track_caller]
pub fn resolve_parent_symlinks(path: &Path) -> PathBuf {
    match path.parent().zip(path.file_name()) {
        Some((directory, name)) => resolve_path_symlinks(directory).join(name),
        None => resolve_path_symlinks(path),
    }
}

#[track_caller]
pub fn resolve_trusted_symlinks(path: &Path, untrusted: &[PathBuf]) -> PathBuf {
    SymlinkResolution::trace_symlink_resolution(path, untrusted).path
}

/// Whether `path` is under, or resolves to a path under, any directory in `untrusted`.
#[track_caller]
pub fn resolves_into_untrusted_directory(path: &Path, untrusted: &[PathBuf]) -> bool {
    turn_thread::assert_file_io_allowed();
    !untrusted.is_empty()
        && is_path_under_any_root(&resolve_trusted_symlinks(path, untrusted), untrusted)
}

/// Resolves `paths`, which are directories that sandboxes can write. Each may be nested in another,
/// or in `untrusted`.
#[track_caller]
pub fn resolve_writable_roots<'a>(
    paths: impl Iterator<Item = &'a Path> + Clone,
    untrusted: &[PathBuf],
) -> Vec<PathBuf> {
    turn_thread::assert_file_io_allowed();
    let untrusted_roots: Vec<_> = paths
        .clone()
        .map(|path| resolve_trusted_symlinks(path, untrusted))
        .chain(untrusted.iter().cloned())
        .collect();
    paths
        .map(|path| resolve_trusted_symlinks(path, &untrusted_roots))
        .collect()
}

/// Compares lexically, so `path` and `roots` must already be resolved.
pub fn is_path_under_any_root(path: &Path, roots: &[PathBuf]) -> bool {
    roots.iter().any(|root| path.starts_with(root))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn path_resolution_matches_kernel_except_untrusted_symlinks(
            symlinks in prop::collection::vec(("(a|b)/[xy]", "(\\.\\./)?[abxy](/[xy])?"), 0..5),
            path in "(a|b)(/[xy]){0,2}",
        ) {
            let temp_directory = tempfile::tempdir().unwrap();
            let root = temp_directory.path().canonicalize().unwrap();
            for directory in ["a", "b"] {
                fs::create_dir(root.join(directory)).unwrap();
            }
            for (symlink_path, target) in &symlinks {
                symlink(target, root.join(symlink_path)).ok();
            }
            let path = root.join(path);
            let untrusted = [root.join("b")];
            let resolution = SymlinkResolution::trace_symlink_resolution(&path, &untrusted);
            prop_assert!(!resolution.symlinks.iter().any(|(symlink_path, _)| is_path_under_any_root(symlink_path, &untrusted)));
            let real = crate::testing::require_accepted(path.canonicalize().ok())?;
            prop_assert_eq!(resolve_path_symlinks(&path), real.clone());
            let batch = SymlinkResolution::trace_all_paths(&[root.join("a/x/y"), path.clone()]);
            prop_assert_eq!(&batch[1].path, &real);
            if resolution.is_blocked {
                prop_assert!(is_path_under_any_root(&resolution.path, &untrusted));
            } else {
                prop_assert_eq!(resolution.path, real);
            }
        }
    }
}
