//! The copy of the files in `/etc` that are identical to the packaged versions.
//!
//! The copy contains nothing that was written on this machine, so an outdated copy discloses
//! nothing. The copy is rebuilt only when the package database changes.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{MetadataExt, OpenOptionsExt, symlink},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use harness_proto::{ErrorContext, Result};
use rustix::fs::OFlags;
use walkdir::{DirEntry, WalkDir};

use super::{
    FILTERED_PATHS,
    packages::{self, PackagedFileDigests},
};
use crate::{sandbox::HostContext, util::files::TempDirectory};

const MAX_FILE_BYTES: u64 = 8 << 20;
/// Package managers store the shipped version of a modified file under one of these suffixes.
const SHIPPED_VERSION_SUFFIXES: [&str; 5] = ["", ".dpkg-dist", ".ucf-dist", ".rpmnew", ".pacnew"];
/// Replacements, by file name, for modified files without which their programs fail.
const REPLACEMENTS: [(&str, &str); 2] = [
    ("java.security", include_str!("java.security")),
    ("openssl.cnf", include_str!("openssl.cnf")),
];

/// The change time of each source of a copy, or `None` for a missing source.
type Fingerprint = Vec<Option<(i64, i64)>>;

/// Every copy built so far, oldest first. Running sandboxes can still have an old one mounted.
pub(super) struct CopyCache(Mutex<Vec<(Fingerprint, TempDirectory)>>);

static COPIES: CopyCache = CopyCache::new();

impl CopyCache {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Returns the directory of the copy for `fingerprint`. `write_copy` fills a new directory.
    pub fn get_or_build(
        &self,
        host: &HostContext,
        fingerprint: Fingerprint,
        write_copy: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let mut copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((copy_fingerprint, copy)) = copies.last()
            && *copy_fingerprint == fingerprint
            && copy.path().exists()
        {
            return Ok(copy.path().into());
        }
        let copy = host.create_temp_directory()?;
        let directory = copy.path().to_owned();
        write_copy(&directory)
            .context(format_args!("Cannot copy /etc to {}", directory.display()))?;
        copies.push((fingerprint, copy));
        Ok(directory)
    }
}

/// Returns the directory of the copy for the current package database.
pub(super) fn get_or_build_etc_copy(host: &HostContext) -> Result<PathBuf> {
    let fingerprint = packages::DATABASE_PATHS.map(|path| read_change_time(Path::new(path)));
    COPIES.get_or_build(host, fingerprint.into(), |output_directory| {
        copy_unmodified_etc_files(&packages::read_packaged_etc_digests(), output_directory)
    })
}

pub(super) fn read_change_time(path: &Path) -> Option<(i64, i64)> {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.ctime(), metadata.ctime_nsec()))
}

/// Returns the location of `etc_path` in the copy at `output_directory`.
pub(super) fn to_output_path(etc_path: &Path, output_directory: &Path) -> PathBuf {
    output_directory.join(etc_path.strip_prefix("/etc").unwrap_or(etc_path))
}

/// Reads at most `MAX_FILE_BYTES` of `path`, and does not block on a FIFO.
pub(super) fn read_limited_file(path: &Path) -> Option<Vec<u8>> {
    let file = File::options()
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
        .open(path)
        .ok()?;
    let mut contents = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut contents).ok()?;
    Some(contents)
}

fn copy_unmodified_etc_files(
    digests: &PackagedFileDigests,
    output_directory: &Path,
) -> io::Result<()> {
    let to_output_path = |path: &Path| to_output_path(path, output_directory);
    let is_world_readable = |entry: &DirEntry| {
        fs::symlink_metadata(entry.path()).is_ok_and(|found| found.mode() & 0o004 != 0)
    };
    // The sandbox gets `FILTERED_PATHS` from the copy of the certificates.
    let is_candidate = |entry: &DirEntry| {
        !FILTERED_PATHS.map(Path::new).contains(&entry.path())
            && (entry.path_is_symlink() || is_world_readable(entry))
    };
    let mut symlinks = Vec::new();
    let entries = WalkDir::new("/etc").into_iter();
    for entry in entries.filter_entry(is_candidate).flatten() {
        let output_path = to_output_path(entry.path());
        if entry.path_is_symlink() {
            symlinks.push(entry.into_path());
        } else if let Some(digest) = digests.get(entry.path())
            && let Some(contents) = read_packaged_file_contents(entry.path(), digest)
            && let Ok(metadata) = fs::metadata(entry.path())
        {
            create_parent_directory(&output_path)?;
            fs::write(&output_path, contents)?;
            fs::set_permissions(&output_path, metadata.permissions())?;
        }
    }
    // Packages enable modules with symlinks, which have no digest and no contents of their own.
    let is_visible = |target: PathBuf| {
        target.starts_with("/usr") || target.starts_with("/etc") && to_output_path(&target).exists()
    };
    for path in symlinks.iter().filter(|_| !digests.is_empty()) {
        if fs::canonicalize(path).is_ok_and(is_visible)
            && let Ok(target) = fs::read_link(path)
        {
            let output_path = to_output_path(path);
            create_parent_directory(&output_path)?;
            symlink(target, output_path)?;
        }
    }
    Ok(())
}

pub(super) fn create_parent_directory(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Returns the contents that have `digest`, or else the replacement for `path`.
fn read_packaged_file_contents(path: &Path, digest: &str) -> Option<Vec<u8>> {
    let read_with_suffix = |suffix: &&str| {
        let mut candidate = path.as_os_str().to_owned();
        candidate.push(suffix);
        read_limited_file(Path::new(&candidate))
    };
    let find_replacement = || {
        let (_, contents) = REPLACEMENTS.iter().find(|(name, _)| path.ends_with(name))?;
        Some(contents.as_bytes().to_vec())
    };
    SHIPPED_VERSION_SUFFIXES
        .iter()
        .filter_map(read_with_suffix)
        .find(|contents| packages::contents_match_digest(contents, digest))
        .or_else(find_replacement)
}
