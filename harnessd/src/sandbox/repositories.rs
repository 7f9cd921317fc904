//! Prevents a sandbox from choosing the programs that the owner's Git runs.
//!
//! Too many files in a Git directory can name configuration or programs to protect each file
//! individually: `commondir`, `config.worktree`, the configuration of submodules and worktrees, a
//! rebase's todo list, and the index, which can add a submodule with separate configuration. So the
//! whole directory is read-only, as is every outside path that the directory references.

use std::{fs, path::Path};

use harness_proto::{Error, Result};

use super::{FilesystemPolicy, PathAccess};
use crate::util::{files, paths, paths::SymlinkResolution};

const MAX_SCANNED_DIRECTORIES: usize = 500_000;
/// Git's own depth limit for `include.path`.
const MAX_INCLUDE_DEPTH: usize = 10;

impl FilesystemPolicy {
    /// Protects each repository that currently exists under the writable directory `root`.
    pub(super) fn make_git_metadata_read_only(&mut self, root: &Path) -> Result<()> {
        // If `root` is inside a repository, `root` may hold files that the repository's config
        // references.
        for ancestor in root
            .ancestors()
            .skip(1)
            .filter(|ancestor| ancestor.join(".git").is_dir())
        {
            self.protect_git_directory(&ancestor.join(".git"), ancestor)?;
        }
        let mut pending_directories = vec![root.to_owned()];
        for _ in 0..MAX_SCANNED_DIRECTORIES {
            let Some(directory) = pending_directories.pop() else {
                return Ok(());
            };
            if *self.get_path_access(&directory) != PathAccess::Write {
                continue;
            }
            let entries: Vec<_> = fs::read_dir(&directory)
                .into_iter()
                .flatten()
                .flatten()
                .collect();
            let has_entry = |name: &str| entries.iter().any(|entry| entry.file_name() == name);
            if self.protect_repository(&directory, has_entry)? {
                continue;
            }
            let subdirectories = entries
                .iter()
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            pending_directories.extend(subdirectories.map(fs::DirEntry::path));
        }
        Err(Error::action_required(format!(
            "{} has over {MAX_SCANNED_DIRECTORIES} directories, too many to scan for repositories",
            root.display()
        ))
        .with_hint("The owner can make a narrower directory writable."))
    }

    /// Returns the values of `keys`, which are lowercase and have no section, in the Git config
    /// `file`.
    pub fn read_git_config_values(file: &Path, keys: &[&str]) -> Vec<String> {
        let entries = read_git_config(file).into_iter();
        let matches = entries.filter(|(key, _)| keys.contains(&key.as_str()));
        matches.map(|(_, value)| value).collect()
    }

    /// Protects the repositories at `directories`, and does not search below those directories.
    pub fn protect_repositories_at<'a>(
        &mut self,
        directories: impl IntoIterator<Item = &'a Path>,
    ) -> Result<()> {
        for directory in directories {
            let has_entry = |name: &str| directory.join(name).symlink_metadata().is_ok();
            self.protect_repository(directory, has_entry)?;
        }
        Ok(())
    }

    /// Protects the repository at `directory`, if any. Returns whether `directory` is a Git
    /// directory.
    fn protect_repository(
        &mut self,
        directory: &Path,
        has_entry: impl Fn(&str) -> bool,
    ) -> Result<bool> {
        let is_git_directory = has_entry("HEAD")
            && (has_entry("objects") && has_entry("refs") || has_entry("commondir"));
        if is_git_directory {
            self.protect_git_directory(directory, directory)?;
        } else if has_entry(".git") {
            self.protect_work_tree_git_metadata(directory)?;
        }
        Ok(is_git_directory)
    }

    fn protect_work_tree_git_metadata(&mut self, work_tree: &Path) -> Result<()> {
        let git_path = work_tree.join(".git");
        self.make_resolved_path_read_only(&git_path)?;
        let gitfile = read_text_or_empty(&git_path);
        let linked_git_directory = gitfile
            .strip_prefix("gitdir:")
            .map(|directory| work_tree.join(directory.trim()));
        self.protect_git_directory(&linked_git_directory.unwrap_or(git_path), work_tree)?;
        // In a submodule that is not checked out, a sandbox could create a repository.
        for (_, path) in read_git_config(&work_tree.join(".gitmodules"))
            .into_iter()
            .filter(|(key, _)| key == "path")
        {
            let submodule = work_tree.join(path);
            if submodule.is_dir() && !submodule.join(".git").exists() {
                self.make_resolved_path_read_only(&submodule)?;
            }
        }
        Ok(())
    }

    /// `work_tree` is the directory in which Git runs this repository's programs.
    fn protect_git_directory(&mut self, git_path: &Path, work_tree: &Path) -> Result<()> {
        if !git_path.exists() {
            return Ok(());
        }
        self.make_resolved_path_read_only(git_path)?;
        let common_directory =
            git_path.join(read_text_or_empty(&git_path.join("commondir")).trim());
        self.make_git_hooks_read_only(&common_directory.join("hooks"))?;
        for file in [
            common_directory.join("config"),
            git_path.join("config.worktree"),
        ] {
            self.protect_git_config_and_references(&file, work_tree, MAX_INCLUDE_DEPTH)?;
        }
        Ok(())
    }

    fn protect_git_config_and_references(
        &mut self,
        file: &Path,
        work_tree: &Path,
        remaining_depth: usize,
    ) -> Result<()> {
        self.make_resolved_path_read_only(file)?;
        let home = std::env::home_dir().unwrap_or_default();
        for (key, value) in read_git_config(file) {
            match key.as_str() {
                "hookspath" => self.make_git_hooks_read_only(&files::expand_to_absolute_path(
                    &value, work_tree, &home,
                ))?,
                "path" if remaining_depth > 0 => {
                    let included = files::expand_to_absolute_path(
                        &value,
                        file.parent().unwrap_or(work_tree),
                        &home,
                    );
                    self.protect_git_config_and_references(
                        &included,
                        work_tree,
                        remaining_depth - 1,
                    )?;
                }
                // A filter, a monitor or an alias may be a script in the tree.
                _ => {
                    let tokens = value
                        .split_whitespace()
                        .map(|token| token.trim_matches(['!', '"', '\'', '\\']));
                    let candidate_paths = tokens
                        .chain([value.as_str()])
                        .map(|token| files::expand_to_absolute_path(token, work_tree, &home));
                    candidate_paths
                        .filter(|file| file.is_file())
                        .try_for_each(|script| self.make_resolved_path_read_only(&script))?;
                }
            }
        }
        Ok(())
    }

    /// A hook may be a symlink to a script in the work tree.
    fn make_git_hooks_read_only(&mut self, directory: &Path) -> Result<()> {
        if *self.get_path_access(&paths::resolve_path_symlinks(directory)) == PathAccess::Write {
            fs::create_dir_all(directory).ok();
        }
        self.make_resolved_path_read_only(directory)?;
        fs::read_dir(directory)
            .into_iter()
            .flatten()
            .flatten()
            .try_for_each(|hook| self.make_resolved_path_read_only(&hook.path()))
    }

    /// Makes `path` read-only. Fails for a symlink or a missing file in a writable directory, which
    /// a mount cannot protect.
    fn make_resolved_path_read_only(&mut self, path: &Path) -> Result<()> {
        let SymlinkResolution {
            path: final_path,
            symlinks,
            ..
        } = SymlinkResolution::trace_symlink_resolution(path, &[]);
        let missing = Some(&final_path).filter(|final_path| !final_path.exists());
        let mut unprotectable = symlinks.iter().map(|(symlink, _)| symlink).chain(missing);
        if let Some(unprotectable) =
            unprotectable.find(|path| *self.get_path_access(path) == PathAccess::Write)
        {
            let message = format!(
                "Git would obey {}, which is a symlink or is missing, in a writable directory",
                unprotectable.display()
            );
            return Err(Error::action_required(message).with_hint(
                "The owner can create a regular file or directory there, or grant less.",
            ));
        }
        self.make_read_only(&final_path);
        Ok(())
    }
}

fn read_text_or_empty(file: &Path) -> String {
    files::read_optional_text_file(file)
        .ok()
        .flatten()
        .unwrap_or_default()
}

/// Returns each entry of the Git config `file`: the lowercase key without the section, and the
/// value.
fn read_git_config(file: &Path) -> Vec<(String, String)> {
    let parse_line = |line: &str| {
        let (key, value) = line
            .split_once('=')
            .filter(|_| !line.trim_start().starts_with(['#', ';']))?;
        let key = key.rsplit(']').next()?.trim().to_lowercase();
        Some((key, value.trim().trim_matches('"').to_owned()))
    };
    read_text_or_empty(file)
        .lines()
        .filter_map(parse_line)
        .filter(|(_, value)| !value.is_empty())
        .collect()
}
