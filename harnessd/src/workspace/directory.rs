//! The daemon's only access to a directory that a room or a task's agent can write.
//!
//! Such a directory may contain symlinks and FIFOs, and may change concurrently. Each operation
//! therefore uses a directory handle and follows no symlink, and a file is replaced by a rename,
//! never opened for writing. A conflicting entry is renamed, not deleted.

pub mod entry;

use std::{
    ffi::{OsStr, OsString},
    io::{
        Read, Write, {self},
    },
    path::Path,
};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsSyncExt};
use cap_std::{
    ambient_authority,
    fs::{Dir, MetadataExt, OpenOptions, OpenOptionsExt, Permissions, PermissionsExt},
};

use crate::domain::ids;

const MAX_NAME_BYTES: usize = 120;
const MAX_READ_BYTES: u64 = 1 << 20;

pub struct NoFollowDirectory(Dir);

impl NoFollowDirectory {
    /// Opens the directory at `path`, which is created if missing. No room may have access to the
    /// parent of `path`.
    pub fn open_or_create(path: &Path) -> io::Result<Self> {
        let parent = Self(Dir::open_ambient_dir(
            path.parent().unwrap_or(path),
            ambient_authority(),
        )?);
        parent.ensure_subdirectory(&path.file_name().unwrap_or_default().to_string_lossy())
    }

    /// Opens the subdirectory `path`. Creates each missing component, after renaming any
    /// non-directory of the same name.
    pub fn ensure_subdirectory(&self, path: &str) -> io::Result<Self> {
        let (name, rest) = path.split_once('/').unwrap_or((path, ""));
        if !self
            .0
            .symlink_metadata(name)
            .is_ok_and(|metadata| metadata.is_dir())
        {
            self.rename_to_backup(name)?;
            self.0.create_dir(name)?;
        }
        let directory = self.restore_permissions_and_open_subdirectory(Path::new(name))?;
        if rest.is_empty() {
            Ok(directory)
        } else {
            directory.ensure_subdirectory(rest)
        }
    }

    /// Opens the subdirectory `path`. Returns `None` if a component is missing or not a directory.
    pub fn open_subdirectory(&self, path: &str) -> Option<Self> {
        path.split('/')
            .try_fold(Self(self.0.try_clone().ok()?), |directory, name| {
                directory
                    .restore_permissions_and_open_subdirectory(Path::new(name))
                    .ok()
            })
    }

    pub fn has_entry(&self, name: &str) -> bool {
        self.0.symlink_metadata(name).is_ok()
    }

    pub fn list_entry_names(&self) -> io::Result<Vec<String>> {
        Ok(self
            .0
            .entries()?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect())
    }

    /// Opens `name`, which must not be a symlink. A FIFO does not block the call.
    fn open_file_for_reading(&self, name: &Path) -> io::Result<std::fs::File> {
        let mut options = OpenOptions::new();
        options.read(true).follow(FollowSymlinks::No).nonblock(true);
        Ok(self.0.open_with(name, &options)?.into_std())
    }

    /// Returns the text of `name`, if `name` is a regular file of at most `MAX_READ_BYTES`.
    pub fn read_small_text_file(&self, name: &str) -> Option<String> {
        let file = self.open_file_for_reading(Path::new(name)).ok()?;
        file.metadata()
            .ok()
            .filter(|metadata| metadata.is_file() && metadata.len() <= MAX_READ_BYTES)?;
        let mut text = String::new();
        file.take(MAX_READ_BYTES)
            .read_to_string(&mut text)
            .ok()
            .map(|_| text)
    }

    pub fn write_file(&self, path: &str, contents: impl AsRef<[u8]>) -> io::Result<()> {
        self.replace_file_atomically(path, |directory, temporary_name| {
            directory
                .open_with(
                    temporary_name,
                    OpenOptions::new().write(true).create_new(true).mode(0o600),
                )?
                .write_all(contents.as_ref())
        })
    }

    /// Creates a symlink from `path` to `target`, unless `path` exists and is not a symlink.
    pub fn create_symlink(&self, path: &str, target: &Path) -> io::Result<()> {
        if let Some((parent, name)) = path.rsplit_once('/') {
            return self
                .ensure_subdirectory(parent)?
                .create_symlink(name, target);
        }
        match self.0.read_link_contents(path) {
            Ok(current_target) if current_target == target => return Ok(()),
            Ok(_) => self.rename_to_backup(path)?,
            Err(_) if self.has_entry(path) => return Ok(()),
            Err(_) => {}
        }
        self.0.symlink_contents(target, path)
    }

    /// Renames the entry `name`, if present, to `NAME.kept-ID`.
    pub fn rename_to_backup(&self, name: &str) -> io::Result<()> {
        if self.has_entry(name) {
            self.0.rename(
                name,
                &self.0,
                format!("{name}.kept-{}", ids::generate_short_id()),
            )
        } else {
            Ok(())
        }
    }

    /// Moves the entry `name` into `destination`, which must have no entry of that name.
    pub fn move_directory_entry(&self, name: &str, destination: &Self) -> io::Result<()> {
        // A directory can be renamed to another parent only if the directory is writable.
        self.restore_permissions_and_open_subdirectory(Path::new(name))
            .ok();
        self.0.rename(name, &destination.0, name)
    }

    /// Removes a file or a tree of any depth, with one directory open at a time.
    ///
    /// `remove_dir_all` is recursive, and fails on the read-only directories that some tools
    /// create.
    pub fn remove_file_or_directory_tree(&self, name: impl AsRef<Path>) -> io::Result<()> {
        let name = name.as_ref();
        match self.0.symlink_metadata(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Ok(metadata) if metadata.is_dir() => {}
            _ => return self.0.remove_file(name),
        }
        let mut current = Self(self.0.try_clone()?);
        // For each ancestor directory: the inode, and the remaining subdirectories. The last
        // subdirectory is the one being emptied.
        let mut stack = vec![(current.read_inode()?, vec![OsString::from(name)])];
        while let Some((_, remaining)) = stack.last() {
            if let Some(next) = remaining.last() {
                current = current.restore_permissions_and_open_subdirectory(Path::new(next))?;
                stack.push((
                    current.read_inode()?,
                    current.remove_files_and_list_subdirectories()?,
                ));
                continue;
            }
            stack.pop();
            let Some((inode, remaining)) = stack.last_mut() else {
                break;
            };
            current = Self(current.0.open_parent_dir(ambient_authority())?);
            if current.read_inode()? != *inode {
                return Err(io::Error::other("a directory was moved during deletion"));
            }
            current
                .0
                .remove_dir(remaining.pop().as_deref().unwrap_or(OsStr::new("")))?;
        }
        Ok(())
    }

    /// Removes every entry except the subdirectories, and returns the subdirectories' names.
    fn remove_files_and_list_subdirectories(&self) -> io::Result<Vec<OsString>> {
        let mut subdirectories = Vec::new();
        for entry in self.0.entries()? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                subdirectories.push(entry.file_name())
            } else {
                entry.remove_file()?
            }
        }
        Ok(subdirectories)
    }

    fn read_inode(&self) -> io::Result<u64> {
        Ok(self.0.dir_metadata()?.ino())
    }

    fn replace_file_atomically(
        &self,
        path: &str,
        create_file: impl FnOnce(&Dir, &str) -> io::Result<()>,
    ) -> io::Result<()> {
        if let Some((parent, name)) = path.rsplit_once('/') {
            return self
                .ensure_subdirectory(parent)?
                .replace_file_atomically(name, create_file);
        }
        let temporary_name = format!(".harnessd-{}", ids::generate_short_id());
        let result = create_file(&self.0, &temporary_name).and_then(|()| {
            if self
                .0
                .symlink_metadata(path)
                .is_ok_and(|metadata| metadata.is_dir())
            {
                self.rename_to_backup(path)?;
            }
            self.0.rename(&temporary_name, &self.0, path)
        });
        result.inspect_err(|_| drop(self.0.remove_file(&temporary_name)))
    }

    /// Opens the subdirectory `name`, after restoring any missing owner permission bits.
    fn restore_permissions_and_open_subdirectory(&self, name: &Path) -> io::Result<Self> {
        let metadata = self.0.symlink_metadata(name)?;
        let mode = metadata.permissions().mode();
        if metadata.is_dir() && mode & 0o700 != 0o700 {
            self.0
                .set_permissions(name, Permissions::from_mode(mode & 0o777 | 0o700))?;
        }
        self.0.open_dir_nofollow(name).map(Self)
    }
}

/// Removes the tree at `path`, if present, regardless of directory modes. No sandbox may have
/// access to the parent of `path`.
pub fn force_remove_directory_tree(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    match Dir::open_ambient_dir(parent, ambient_authority()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        parent => NoFollowDirectory(parent?).remove_file_or_directory_tree(name),
    }
}

/// Converts `name` to a single non-hidden file name that needs no quoting. Truncates at the start,
/// to keep the extension.
pub fn sanitize_file_name(name: &str) -> String {
    let name = name.replace(
        |character: char| {
            !character.is_alphanumeric()
                && !unicode_normalization::char::is_combining_mark(character)
                && !"._-".contains(character)
        },
        "_",
    );
    let name = name[name.ceil_char_boundary(name.len().saturating_sub(MAX_NAME_BYTES))..]
        .trim_start_matches(['.', '-']);
    if name.is_empty() {
        "unnamed".into()
    } else {
        name.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn sanitized_name_is_one_safe_path_component(
           name in "(\\.|/|\\\\|-|\0|é|@| |a{200}){0,6}",
        ) {
            let sanitized = sanitize_file_name(&name);
            prop_assert!(sanitized.len() <= MAX_NAME_BYTES);
            prop_assert!(!sanitized.starts_with(['.', '-']));
            prop_assert!(!sanitized.contains(['/', '\\', '\0', '@', ' ']));
            prop_assert!(!sanitized.is_empty());
        }
    }
}
