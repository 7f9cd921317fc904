//! File operations on a name in an open directory. No symlink in the path is followed, even if a
//! sandboxed process modifies the tree concurrently.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{File, Permissions},
    io::{self, ErrorKind, Read},
    os::unix::fs::{MetadataExt as _, PermissionsExt, fchown},
    path::{Component, Path, PathBuf},
    rc::Rc,
};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use rustix::{
    fs::{
        RenameFlags, SeekFrom, XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr,
        renameat_with, seek,
    },
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::NoFollowDirectory;
use crate::util::sha256::Sha256Hasher;

pub const OWNER_RWX: u32 = 0o700;
const MAX_DEPTH: usize = 256;
/// Linux's size limit for one extended attribute, and for the list of attribute names.
const MAX_XATTR_BYTES: usize = 64 << 10;

pub struct NoFollowDirectoryEntry {
    parent: Rc<NoFollowDirectory>,
    name: OsString,
}

/// The type, mode and contents at a path. The JSON encoding is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FilesystemNodeState {
    Absent,
    File {
        mode: u32,
        sha256: String,
    },
    Directory {
        mode: u32,
    },
    Symlink(OsString),
    /// Only on Linux.
    Fifo {
        mode: u32,
    },
    /// A socket or device. A commit can delete one, but cannot create one.
    Special,
}

impl FilesystemNodeState {
    /// Reads the state of the real path `path`. Returns `Absent` if a parent is not a directory.
    pub fn read_node_state(path: &Path) -> io::Result<Self> {
        let state = NoFollowDirectoryEntry::open_if_parent_exists(path)?
            .map_or(Ok(Self::Absent), |entry| entry.read_node_state());
        state.map_err(prefix_error_with_path(path))
    }

    pub fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    pub fn is_file(&self) -> bool {
        matches!(self, Self::File { .. })
    }

    /// Whether `actual` equals this state. A directory may also have [`OWNER_RWX`], which a commit
    /// adds temporarily.
    pub fn matches_actual_node_state(&self, actual: &Self) -> bool {
        match (self, actual) {
            (Self::Directory { mode }, Self::Directory { mode: actual }) => {
                [*mode, mode | OWNER_RWX].contains(actual)
            }
            _ => self == actual,
        }
    }
}

impl NoFollowDirectoryEntry {
    /// Opens the parent of the real path `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        if path.components().count() > MAX_DEPTH {
            return Err(io::Error::other(format!(
                "the path has more than {MAX_DEPTH} components"
            )));
        }
        let mut parent = Dir::open_ambient_dir("/", cap_std::ambient_authority())?;
        for component in path.parent().unwrap_or(path).components() {
            if let Component::Normal(name) = component {
                parent = parent.open_dir_nofollow(name)?;
            }
        }
        Ok(Self {
            parent: NoFollowDirectory(parent).into(),
            name: path.file_name().unwrap_or(".".as_ref()).into(),
        })
    }

    /// Like [`Self::open`], but returns `None` if a parent is missing or is not a directory.
    pub fn open_if_parent_exists(path: &Path) -> io::Result<Option<Self>> {
        match Self::open(path) {
            Ok(entry) => Ok(Some(entry)),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
                _ => Err(prefix_error_with_path(path)(error)),
            },
        }
    }

    pub fn to_sibling_entry(&self, name: impl Into<OsString>) -> Self {
        Self {
            parent: Rc::clone(&self.parent),
            name: name.into(),
        }
    }

    pub fn read_metadata(&self) -> io::Result<Option<Metadata>> {
        match self.parent.0.symlink_metadata(&self.name) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            metadata => metadata.map(Some),
        }
    }

    pub fn read_node_state(&self) -> io::Result<FilesystemNodeState> {
        let Some(metadata) = self.read_metadata()? else {
            return Ok(FilesystemNodeState::Absent);
        };
        let mode = metadata.mode() & 0o7777;
        Ok(if metadata.is_file() {
            let mut hasher = Sha256Hasher::default();
            self.hash_file_contents(&mut hasher)?;
            let sha256 = hasher.into_hex();
            FilesystemNodeState::File { mode, sha256 }
        } else if metadata.is_dir() {
            FilesystemNodeState::Directory { mode }
        } else if metadata.is_symlink() {
            FilesystemNodeState::Symlink(self.parent.0.read_link_contents(&self.name)?.into())
        } else if cfg!(target_os = "linux")
            && cap_std::fs::FileTypeExt::is_fifo(&metadata.file_type())
        {
            FilesystemNodeState::Fifo { mode }
        } else {
            FilesystemNodeState::Special
        })
    }

    pub fn hash_file_contents(&self, hasher: &mut Sha256Hasher) -> io::Result<()> {
        let mut file = self.open_for_reading()?;
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..length]);
        }
        Ok(())
    }

    pub fn open_for_reading(&self) -> io::Result<File> {
        self.parent.open_file_for_reading(self.name.as_ref())
    }

    /// Returns the names in this directory, or an empty set if the entry is not a directory.
    pub fn list_child_names(&self) -> io::Result<BTreeSet<OsString>> {
        if !self
            .read_metadata()?
            .is_some_and(|metadata| metadata.is_dir())
        {
            return Ok(BTreeSet::new());
        }
        let children = self.parent.0.open_dir_nofollow(&self.name)?.entries()?;
        children.map(|child| Ok(child?.file_name())).collect()
    }

    pub fn set_permission_bits(&self, mode: u32) -> io::Result<()> {
        let permissions = cap_std::fs::Permissions::from_std(Permissions::from_mode(mode));
        self.parent.0.set_permissions(&self.name, permissions)
    }

    pub fn create_directory(&self, mode: u32) -> io::Result<()> {
        self.parent.0.create_dir(&self.name)?;
        self.set_permission_bits(mode)
    }

    pub fn create_fifo(&self, mode: u32) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::mkfifoat(&self.parent.0, &self.name, rustix::fs::Mode::RUSR)?;
        self.set_permission_bits(mode)
    }

    /// Copies the attributes and the modification time of the directory `source`, as far as the
    /// file system and the modes permit.
    pub fn copy_directory_metadata(&self, source: &Self) {
        if let (Ok(source), Ok(target)) = (source.open_for_reading(), self.open_for_reading())
            && let (Ok(metadata), Ok(original)) = (source.metadata(), target.metadata())
            && metadata.is_dir()
            && original.is_dir()
        {
            copy_ownership_and_xattrs(&source, &target).ok();
            // Setting an ACL changes the mode.
            target.set_permissions(original.permissions()).ok();
            metadata
                .modified()
                .and_then(|time| target.set_modified(time))
                .ok();
        }
    }

    pub fn create_symlink(&self, target: impl AsRef<Path>) -> io::Result<()> {
        self.parent.0.symlink_contents(target, &self.name)
    }

    pub fn create_hard_link(&self, source: &Self) -> io::Result<()> {
        source
            .parent
            .0
            .hard_link(&source.name, &self.parent.0, &self.name)
    }

    /// Creates this entry as a copy of the regular file `source`, with the same mode, modification
    /// time, and the attributes that the file system supports. A failure leaves no file.
    pub fn copy_file_from(&self, source: &Self) -> io::Result<File> {
        let input = source.open_for_reading()?;
        let metadata = input.metadata()?;
        // On Linux, `io::copy` creates a reflink if the file system supports reflinks.
        if cfg!(target_os = "macos")
            && reflink_copy::reflink_file_to_dir(&input, &self.parent.0, &self.name).is_ok()
        {
            return self.open_for_reading();
        }
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        let output = self.parent.0.open_with(&self.name, &options)?.into_std();
        let copy = || {
            copy_contents(&input, &output)?;
            copy_ownership_and_xattrs(&input, &output).ok();
            output.set_permissions(metadata.permissions())?;
            output.set_modified(metadata.modified()?)
        };
        copy().inspect_err(|_| drop(self.remove_file_or_empty_directory()))?;
        Ok(output)
    }

    /// Removes a file, a symlink or an empty directory.
    pub fn remove_file_or_empty_directory(&self) -> io::Result<()> {
        match self.read_metadata()? {
            None => Ok(()),
            Some(metadata) if metadata.is_dir() => self.parent.0.remove_dir(&self.name),
            Some(_) => self.parent.0.remove_file(&self.name),
        }
    }

    /// Renames this entry to `target`. Fails with `AlreadyExists` if `target` exists.
    pub fn rename_no_replace(&self, target: &Self) -> io::Result<()> {
        match self.rename_with_flags(target, RenameFlags::NOREPLACE) {
            Err(Errno::INVAL | Errno::NOTSUP) => match target.read_metadata()? {
                Some(_) => Err(ErrorKind::AlreadyExists.into()),
                None => self
                    .parent
                    .0
                    .rename(&self.name, &target.parent.0, &target.name),
            },
            renamed => Ok(renamed?),
        }
    }

    /// Exchanges this entry with `other`. The exchange is atomic, except on file systems such as
    /// NFS, where `other` is temporarily renamed to [`Self::to_swap_temporary_entry`].
    pub fn swap_paths_with(&self, other: &Self) -> io::Result<()> {
        match self.rename_with_flags(other, RenameFlags::EXCHANGE) {
            Err(Errno::INVAL | Errno::NOTSUP) => {
                let swap = self.to_swap_temporary_entry();
                other.rename_no_replace(&swap)?;
                self.rename_no_replace(other)?;
                swap.rename_no_replace(self)
            }
            exchanged => Ok(exchanged?),
        }
    }

    pub fn to_swap_temporary_entry(&self) -> Self {
        self.to_sibling_entry(Path::new(&self.name).with_extension("swap"))
    }

    fn rename_with_flags(&self, target: &Self, flags: RenameFlags) -> Result<(), Errno> {
        renameat_with(
            &self.parent.0,
            &self.name,
            &target.parent.0,
            &target.name,
            flags,
        )
    }
}

/// Copies the contents of `input` to the empty file `output`, and keeps the holes of a sparse file.
fn copy_contents(mut input: &File, mut output: &File) -> io::Result<()> {
    let metadata = input.metadata()?;
    if metadata.blocks() * 512 >= metadata.len() {
        return io::copy(&mut input, &mut output).map(drop);
    }
    let mut offset = 0;
    loop {
        let start = match seek(input, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return output.set_len(metadata.len()),
            start => start?,
        };
        offset = seek(input, SeekFrom::Hole(start))?;
        seek(input, SeekFrom::Start(start))?;
        seek(output, SeekFrom::Start(start))?;
        io::copy(&mut input.take(offset - start), &mut output)?;
    }
}

/// Copies the owner, group and extended attributes, including the ACL, from `source` to `target`.
pub fn copy_ownership_and_xattrs(source: &File, target: &File) -> io::Result<()> {
    let mut buffer = vec![0; MAX_XATTR_BYTES];
    let mut list_names = |file: &File| {
        let length = flistxattr(file, &mut buffer[..]).unwrap_or(0);
        let names = buffer[..length].split(|&byte| byte == 0);
        let is_copied = |name: &&[u8]| !name.is_empty() && !name.starts_with(b"user.overlay.");
        BTreeSet::from_iter(names.filter(is_copied).map(<[u8]>::to_vec))
    };
    let (source_names, target_names) = (list_names(source), list_names(target));
    for name in target_names.difference(&source_names) {
        fremovexattr(target, &name[..]).ok();
    }
    for name in &source_names {
        let length = fgetxattr(source, &name[..], &mut buffer[..])?;
        let result = fsetxattr(target, &name[..], &buffer[..length], XattrFlags::empty());
        // The system assigns security labels, which an unprivileged process may not set.
        if !name.starts_with(b"security.") {
            result?;
        }
    }
    let read_owner = |file: &File| {
        file.metadata()
            .map(|metadata| (metadata.uid(), metadata.gid()))
    };
    match read_owner(source)? {
        owner if owner == read_owner(target)? => Ok(()),
        (uid, gid) => fchown(target, Some(uid), Some(gid)),
    }
}

/// Returns the contents of the regular file at the real path `path`, or `None` if no file exists.
pub fn read_editable_file(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    let entry = match NoFollowDirectoryEntry::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        entry => entry?,
    };
    match entry.read_metadata()? {
        None => Ok(None),
        Some(metadata) if !metadata.is_file() || metadata.len() > max_bytes => {
            Err(io::Error::other(format!(
                "the path is not a regular file of at most {max_bytes} bytes"
            )))
        }
        Some(metadata) if metadata.nlink() > 1 => Err(io::Error::other(
            "the file has hard links, which an edit would change or break",
        )),
        Some(_) => {
            let mut contents = Vec::new();
            let mut file = entry.open_for_reading()?.take(max_bytes);
            file.read_to_end(&mut contents).map(|_| Some(contents))
        }
    }
}

/// Returns the names in the real path `path`, or an empty set if `path` is not a directory.
pub fn list_child_names(path: &Path) -> io::Result<BTreeSet<OsString>> {
    let names =
        NoFollowDirectoryEntry::open_if_parent_exists(path)?.map(|entry| entry.list_child_names());
    Ok(names
        .transpose()
        .map_err(prefix_error_with_path(path))?
        .unwrap_or_default())
}

/// Returns the path under `directory` that mirrors the absolute path `path`.
pub fn nest_absolute_path_under(directory: &Path, path: &Path) -> PathBuf {
    directory.join(path.strip_prefix("/").unwrap_or(path))
}

/// Returns a function that prefixes an error's message with `path`.
pub fn prefix_error_with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
