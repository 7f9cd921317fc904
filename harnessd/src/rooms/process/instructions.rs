//! Reads instruction files and skills from a directory that a room can write.
//!
//! Every path is resolved beneath one directory handle, so a symlink or an import reaches only the
//! files in that directory. Each file that is omitted or truncated gets a notice.

use std::{
    collections::{BTreeMap, HashSet, VecDeque},
    io::{self, ErrorKind, Read},
    path::{Path, PathBuf},
};

use cap_fs_ext::{DirExt, OpenOptionsSyncExt};
use cap_std::{
    ambient_authority,
    fs::{Dir, OpenOptions},
};
use harness_proto::text;

use super::markdown::{decode_text, list_import_paths, parse_skill_description};

/// The files in which repositories keep instructions for coding agents.
const INSTRUCTION_FILES: [&str; 4] = ["AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md", "GEMINI.md"];
/// Each Markdown file under this directory has instructions too.
const RULES_DIRECTORY: &str = ".claude/rules";
const MAX_FILE_CHARS: usize = 64 << 10;
const MAX_TOTAL_CHARS: usize = 256 << 10;
/// Enough for one more than [`MAX_FILE_CHARS`] in any encoding.
const MAX_READ_BYTES: u64 = 4 * (MAX_FILE_CHARS as u64 + 2);
/// The most files, imports and directory entries that are examined.
const MAX_PATHS: usize = 1000;
const MAX_DESCRIPTION_CHARS: usize = 1024;

pub struct InstructionReader<'a> {
    root: Dir,
    root_path: PathBuf,
    /// Receives one line for each omission.
    notices: &'a mut Vec<String>,
}

impl<'a> InstructionReader<'a> {
    /// Opens the directory `root_path`, unless the last component is a symlink. No room may be able
    /// to replace an ancestor of `root_path`.
    pub fn open(root_path: &Path, notices: &'a mut Vec<String>) -> Option<Self> {
        let parent = Dir::open_ambient_dir(root_path.parent()?, ambient_authority()).ok()?;
        Some(Self {
            root: parent.open_dir_nofollow(root_path.file_name()?).ok()?,
            root_path: root_path.into(),
            notices,
        })
    }

    /// Returns the path and the text of each instruction file, and of each file that one imports.
    pub fn read_instructions(&mut self) -> Vec<(PathBuf, String)> {
        let mut pending: VecDeque<PathBuf> = INSTRUCTION_FILES
            .iter()
            .map(PathBuf::from)
            .filter(|path| self.has_entry(path))
            .collect();
        pending.extend(self.list_rule_files());
        let mut files: Vec<(PathBuf, String)> = Vec::new();
        let mut visited_paths = HashSet::new();
        let mut remaining_chars = MAX_TOTAL_CHARS;
        while let Some(path) = pending.pop_front() {
            // An import is relative to the real file.
            let path = self.root.canonicalize(&path).unwrap_or(path);
            if !visited_paths.insert(path.clone()) {
                continue;
            }
            if visited_paths.len() > MAX_PATHS {
                let reason = format!("and later files are omitted: the limit is {MAX_PATHS} files");
                self.add_notice(&path, &reason);
                break;
            }
            let Some(contents) = self.read_text_or_add_notice(&path) else {
                continue;
            };
            let included = text::truncate_chars(&contents, MAX_FILE_CHARS.min(remaining_chars));
            let char_count = included.chars().count();
            if included.len() < contents.len() {
                let reason =
                    format!("is truncated to {char_count} characters: read the rest there");
                self.add_notice(&path, &reason);
            }
            let directory = path.parent().unwrap_or(Path::new(""));
            let imports = list_import_paths(included);
            pending.extend(
                imports
                    .iter()
                    .filter_map(|import| self.resolve_import(directory, import)),
            );
            remaining_chars -= char_count;
            if !included.is_empty() && files.iter().all(|(_, earlier)| earlier != included) {
                files.push((self.root_path.join(&path), included.into()));
            }
        }
        files
    }

    /// Returns one line for each skill in `directory`, by the skill's name.
    pub fn read_skill_summaries(&mut self, directory: &str) -> BTreeMap<String, String> {
        let mut summaries = BTreeMap::new();
        for skill in self.list_directory(Path::new(directory)) {
            let file = skill.join("SKILL.md");
            let is_skill = match self.root.metadata(&skill) {
                Ok(metadata) => metadata.is_dir() && self.has_entry(&file),
                // The symlink does not resolve, so the read below adds a notice.
                Err(_) => true,
            };
            if is_skill && let Some(contents) = self.read_text_or_add_notice(&file) {
                let name = skill.file_name().unwrap_or_default().to_string_lossy();
                let line = format!(
                    "- {name}: {} ({})",
                    text::truncate_chars(
                        &parse_skill_description(&contents),
                        MAX_DESCRIPTION_CHARS
                    ),
                    self.root_path.join(&file).display()
                );
                summaries.insert(name.into(), text::escape_to_single_line(&line));
            }
        }
        summaries
    }

    /// Returns `None` if `import` is not a path, such as `@alice` or `@types/node`.
    fn resolve_import(&self, directory: &Path, import: &str) -> Option<PathBuf> {
        let path = directory.join(import);
        let is_path = match self.root.metadata(&path) {
            Ok(metadata) => !metadata.is_dir(),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                import.contains('.') || self.has_entry(&path)
            }
            Err(_) => true,
        };
        match import.starts_with("~/") {
            true => Some(import.into()),
            false => is_path.then_some(path),
        }
    }

    fn list_rule_files(&mut self) -> Vec<PathBuf> {
        let mut paths = self.list_directory(Path::new(RULES_DIRECTORY));
        // A symlink can resolve to a directory that was already listed.
        let mut visited_paths: HashSet<_> = self
            .root
            .canonicalize(RULES_DIRECTORY)
            .into_iter()
            .collect();
        let mut index = 0;
        while let Some(path) = paths
            .get(index)
            .filter(|_| paths.len() <= MAX_PATHS)
            .cloned()
        {
            if path.extension().is_none_or(|extension| extension != "md")
                && visited_paths.insert(self.root.canonicalize(&path).unwrap_or(path.clone()))
            {
                paths.extend(self.list_directory(&path));
            }
            index += 1;
        }
        if index < paths.len() {
            let reason = format!("has over {MAX_PATHS} nested entries: some are omitted");
            self.add_notice(Path::new(RULES_DIRECTORY), &reason);
        }
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "md"));
        paths
    }

    /// Returns the sorted paths of the entries, or none if `directory` is not a directory.
    fn list_directory(&mut self, directory: &Path) -> Vec<PathBuf> {
        let entries = match self.root.read_dir(directory) {
            Ok(entries) => entries.flatten().take(MAX_PATHS + 1),
            Err(error) => {
                let is_absent = error.kind() == ErrorKind::NotADirectory
                    || error.kind() == ErrorKind::NotFound && !self.has_entry(directory);
                if !is_absent {
                    self.add_error_notice(directory, &error);
                }
                return Vec::new();
            }
        };
        let mut paths: Vec<_> = entries
            .map(|entry| directory.join(entry.file_name()))
            .collect();
        if paths.len() > MAX_PATHS {
            self.add_notice(
                directory,
                &format!("has over {MAX_PATHS} entries: some are omitted"),
            );
        }
        paths.sort();
        paths
    }

    /// Whether `path` exists, or may exist behind a symlink that is not followed.
    fn has_entry(&self, path: &Path) -> bool {
        self.root.symlink_metadata(path).map_or_else(
            |error| ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()),
            |_| true,
        )
    }

    fn read_text_or_add_notice(&mut self, path: &Path) -> Option<String> {
        let result = self.read_text(path);
        result
            .inspect_err(|error| self.add_error_notice(path, error))
            .ok()
    }

    fn read_text(&self, path: &Path) -> io::Result<String> {
        if path.starts_with("~") {
            return Err(ErrorKind::PermissionDenied.into());
        }
        let file = self
            .root
            .open_with(path, OpenOptions::new().read(true).nonblock(true))?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        let mut bytes = Vec::new();
        file.take(MAX_READ_BYTES).read_to_end(&mut bytes)?;
        decode_text(&bytes).ok_or_else(|| io::Error::other("not a text file"))
    }

    fn add_error_notice(&mut self, path: &Path, error: &io::Error) {
        // cap-std reports a path that leaves `root` with this kind, and no error number.
        let reason =
            if error.kind() == ErrorKind::PermissionDenied && error.raw_os_error().is_none() {
                format!(
                    "the path is absolute, or leaves {}",
                    self.root_path.display()
                )
            } else {
                error.to_string()
            };
        self.add_notice(path, &format!("is omitted: {reason}"));
    }

    fn add_notice(&mut self, path: &Path, reason: &str) {
        let path = match path.starts_with("~") {
            true => path.into(),
            false => self.root_path.join(path),
        };
        let path = path.to_string_lossy();
        let line = format!(
            "{} {reason}",
            text::truncate_chars(&path, MAX_DESCRIPTION_CHARS)
        );
        self.notices.push(text::escape_to_single_line(&line));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_directory_with_a_symlink_cycle_is_read_once() {
        let root = tempfile::tempdir().unwrap();
        let rules = root.path().join(RULES_DIRECTORY);
        std::fs::create_dir_all(&rules).unwrap();
        std::fs::write(rules.join("a.md"), "RULE").unwrap();
        std::os::unix::fs::symlink("..", rules.join("cycle")).unwrap();
        let mut notices = Vec::new();
        let files = InstructionReader::open(root.path(), &mut notices)
            .unwrap()
            .read_instructions();
        assert_eq!(files, [(rules.join("a.md"), "RULE".to_owned())]);
        assert_eq!(notices, [""; 0]);
    }
}
