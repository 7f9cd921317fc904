//! Decides whether a path is an ordinary part of a scope's checkout. Every function blocks.
//!
//! An ordinary path has no symlink, no `..` and no hidden component, is outside every Git
//! directory, and is not named by the configuration of Git or of the adapter.

use std::{
    fs::{self, Metadata},
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use harness_proto::names::AdapterKind;
use strum::VariantArray;

use crate::{
    adapters,
    rooms::{
        process::{mounts, project},
        spec::RoomSpec,
    },
    util::paths::resolve_path_symlinks,
    workspace::{directory::NoFollowDirectory, prepare::HOME_DIRECTORY},
};

/// The hidden files that cannot name a program.
const INERT_HIDDEN_FILES: [&str; 3] = [".dockerignore", ".editorconfig", ".gitignore"];
/// Git treats a directory of any name as a repository only if the directory has this file.
const GIT_HEAD_FILE: &str = "HEAD";
/// Bun, the runtime of several adapters, preloads the scripts that this file names.
const BUN_CONFIG_FILE: &str = "bunfig.toml";
/// A repository past either limit has no editable files.
const MAX_GIT_CONFIG_FILES: usize = 16;
const MAX_GIT_REFERENCES: usize = 20_000;

pub struct CheckoutPaths {
    /// The scope's directory, as configured and as resolved.
    configured_root: PathBuf,
    root: PathBuf,
    /// Relative to the root.
    checkout: PathBuf,
    session_directory: PathBuf,
    /// The arguments of the adapter's and the MCP servers' commands.
    program_arguments: Vec<String>,
}

impl CheckoutPaths {
    pub fn from_spec(spec: &RoomSpec) -> Self {
        let configured_root = spec.get_room_directory();
        let to_relative = |path: PathBuf| {
            let relative_path = path.strip_prefix(&configured_root);
            relative_path.unwrap_or(&path).to_owned()
        };
        Self {
            checkout: to_relative(project::get_clone_path(spec)),
            session_directory: to_relative(project::get_session_working_directory(spec)),
            root: resolve_path_symlinks(&configured_root),
            configured_root,
            program_arguments: mounts::list_adapter_and_mcp_commands(spec)
                .flatten()
                .collect(),
        }
    }

    pub fn is_working_directory(&self, path: &str) -> bool {
        self.to_absolute_path(path).is_some_and(|directory| {
            directory == self.root.join(&self.session_directory)
                || self.is_ordinary_directory(&directory)
        })
    }

    pub fn is_editable_file(&self, path: &str) -> bool {
        let check_file = |file: PathBuf| {
            let (directory, name) = (file.parent()?, file.file_name()?.to_str()?);
            let is_ordinary = (is_ordinary_name(name) || INERT_HIDDEN_FILES.contains(&name))
                && !name.eq_ignore_ascii_case(GIT_HEAD_FILE)
                && self.is_ordinary_directory(directory)
                && is_missing_or(&file, |file| file.is_file() && file.nlink() == 1);
            let references = is_ordinary.then(|| self.list_referenced_paths(directory))??;
            // The filesystem may ignore letter case.
            let to_lowercase = |path: &Path| PathBuf::from(path.to_string_lossy().to_lowercase());
            let file = to_lowercase(&file);
            Some(
                !references
                    .iter()
                    .any(|path| file.starts_with(to_lowercase(path))),
            )
        };
        self.to_absolute_path(path).and_then(check_file) == Some(true)
    }

    /// Returns `path` under the resolved root, or `None` if `path` is outside or has `..`.
    fn to_absolute_path(&self, path: &str) -> Option<PathBuf> {
        // Some adapters expand these prefixes.
        if path.starts_with(['~', '$', '@']) || path.starts_with("file:") {
            return None;
        }
        let path = self.root.join(&self.session_directory).join(path);
        let relative_path = path
            .strip_prefix(&self.root)
            .or_else(|_| path.strip_prefix(&self.configured_root))
            .ok()?;
        let mut components = relative_path.components();
        components
            .all(|component| matches!(component, Component::Normal(_)))
            .then(|| {
                self.root
                    .components()
                    .chain(relative_path.components())
                    .collect()
            })
    }

    /// Lists `directory` and the ancestors up to the checkout. Empty outside the checkout.
    fn list_checkout_ancestors<'a>(&self, directory: &'a Path) -> Vec<&'a Path> {
        let checkout = self.root.join(&self.checkout);
        let ancestors = directory.ancestors();
        ancestors
            .take_while(|path| path.starts_with(&checkout))
            .collect()
    }

    fn is_ordinary_directory(&self, directory: &Path) -> bool {
        let ancestors = self.list_checkout_ancestors(directory);
        let Some((_, subdirectories)) = ancestors.split_last() else {
            return false;
        };
        let has_ordinary_name = |path: &&Path| {
            let name = path.file_name().and_then(|name| name.to_str());
            name.is_some_and(is_ordinary_name)
        };
        subdirectories.iter().all(has_ordinary_name)
            && ancestors.iter().all(|path| {
                is_missing_or(path, Metadata::is_dir)
                    && is_missing_or(&path.join(GIT_HEAD_FILE), Metadata::is_dir)
            })
    }

    /// Lists the paths that the adapter's commands name, and the paths that each repository around
    /// `directory` names. Returns `None` if a configuration cannot be read.
    fn list_referenced_paths(&self, directory: &Path) -> Option<Vec<PathBuf>> {
        let session_directory = self.root.join(&self.session_directory);
        let arguments = self.program_arguments.iter();
        let mut paths: Vec<_> = arguments
            .flat_map(|argument| split_path_candidates(argument))
            .map(|word| resolve_path_symlinks(&session_directory.join(word)))
            .filter(|path| !path.is_dir())
            .collect();
        for work_tree in self.list_checkout_ancestors(directory) {
            if work_tree.join(".git").symlink_metadata().is_ok() {
                let references = self.list_git_references(work_tree)?.into_iter();
                paths.extend(references.filter(|path| !work_tree.starts_with(path)));
            }
        }
        Some(paths)
    }

    /// Lists the targets of the hooks, and each word of a configuration value as a path. That
    /// covers `core.hooksPath`, filters and includes, with no list of Git's keys.
    fn list_git_references(&self, work_tree: &Path) -> Option<Vec<PathBuf>> {
        let mut git_directory = resolve_path_symlinks(&work_tree.join(".git"));
        if !git_directory.is_dir() {
            let text = self.read_text_file(&git_directory)?;
            let target = text.strip_prefix("gitdir:")?.trim();
            git_directory = resolve_path_symlinks(&work_tree.join(target));
        }
        let hooks_directory = git_directory.join("hooks");
        let hooks = fs::read_dir(&hooks_directory)
            .into_iter()
            .flatten()
            .flatten();
        let mut paths: Vec<_> = hooks
            .map(|hook| hook.path())
            .take(MAX_GIT_REFERENCES)
            .collect();
        paths.push(hooks_directory);
        let mut config_files = vec![
            git_directory.join("config"),
            self.root.join(HOME_DIRECTORY).join(".gitconfig"),
        ];
        for _ in 0..MAX_GIT_CONFIG_FILES {
            let Some(config_file) = config_files.pop() else {
                return Some(
                    paths
                        .iter()
                        .map(|path| resolve_path_symlinks(path))
                        .collect(),
                );
            };
            let text = self.read_text_file(&resolve_path_symlinks(&config_file))?;
            for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
                if key.trim().eq_ignore_ascii_case("path") {
                    config_files.push(config_file.with_file_name(value.trim().trim_matches('"')));
                }
                let words = split_path_candidates(value).take(MAX_GIT_REFERENCES);
                paths.extend(words.map(|word| work_tree.join(word)));
                if paths.len() >= MAX_GIT_REFERENCES {
                    return None;
                }
            }
            paths.push(config_file);
        }
        None
    }

    /// Returns the empty string for a missing file, and `None` for a file outside the root.
    fn read_text_file(&self, path: &Path) -> Option<String> {
        let relative_path = path.strip_prefix(&self.root).ok()?.to_str()?;
        if is_missing_or(path, |_| false) {
            return Some(String::new());
        }
        let (directory, name) = relative_path
            .rsplit_once('/')
            .unwrap_or((".", relative_path));
        NoFollowDirectory::open_or_create(&self.root)
            .ok()?
            .open_subdirectory(directory)?
            .read_small_text_file(name)
    }
}

fn is_missing_or(path: &Path, predicate: impl Fn(&Metadata) -> bool) -> bool {
    path.symlink_metadata().map_or_else(
        |error| error.kind() == ErrorKind::NotFound,
        |metadata| predicate(&metadata),
    )
}

fn is_ordinary_name(name: &str) -> bool {
    let adapter_files = AdapterKind::VARIANTS
        .iter()
        .flat_map(|&kind| adapters::get_adapter_driver(kind).list_autoloaded_config_paths(true));
    let mut reserved_names = adapter_files.chain(&[BUN_CONFIG_FILE]);
    // An adapter may trim a name, or convert a backslash to a separator.
    let is_unambiguous = name.trim() == name && !name.contains(['\\', '\u{feff}']);
    is_unambiguous
        && !name.starts_with('.')
        && !reserved_names.any(|reserved| reserved.eq_ignore_ascii_case(name))
}

/// Returns `text` as one path, and each word of `text` as a shell command.
fn split_path_candidates(text: &str) -> impl Iterator<Item = &str> {
    let is_delimiter =
        |character: char| character.is_whitespace() || "\"'!=;&|".contains(character);
    let words = text
        .split(is_delimiter)
        .chain([text.trim().trim_matches('"')]);
    words.filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn create_checkout() -> (tempfile::TempDir, CheckoutPaths) {
        let temporary_directory = tempfile::tempdir().unwrap();
        let root = temporary_directory.path().canonicalize().unwrap();
        let checkout = root.join("site");
        for (path, text) in [
            (
                ".git/config",
                "[core]\nhooksPath = \"my hooks\"\n[include]\npath = ../shared.conf",
            ),
            (".git/hooks/sample", ""),
            (".git/modules/lib/config", "[core]\nfsmonitor = ./watch"),
            (
                "shared.conf",
                "[filter \"x\"]\nclean = sh tools/clean.sh %f",
            ),
            ("lib/.git", "gitdir: ../.git/modules/lib\n"),
            ("bare/HEAD", ""),
            ("src/main.rs", ""),
            ("original", ""),
        ] {
            fs::create_dir_all(checkout.join(path).parent().unwrap()).unwrap();
            fs::write(checkout.join(path), text).unwrap();
        }
        symlink("../../tools/lint", checkout.join(".git/hooks/pre-commit")).unwrap();
        symlink("..", checkout.join("up")).unwrap();
        symlink(".git/new", checkout.join("dangling")).unwrap();
        fs::hard_link(checkout.join("original"), checkout.join("linked")).unwrap();
        let paths = CheckoutPaths {
            configured_root: root.clone(),
            root,
            checkout: "site".into(),
            session_directory: "site".into(),
            program_arguments: vec!["node".into(), "tools/server.js".into(), "src".into()],
        };
        (temporary_directory, paths)
    }

    #[test]
    fn ordinary_file_in_checkout_is_editable() {
        let (_directory, paths) = create_checkout();
        let absolute_path = paths.root.join("site/src/main.rs").display().to_string();
        for path in [
            &absolute_path,
            "./new/é x.rs",
            "tools/other",
            "lib/a.c",
            "components/Head/index.tsx",
            ".gitignore",
        ] {
            assert!(paths.is_editable_file(path), "{path}");
        }
    }

    #[test]
    fn file_outside_checkout_or_run_as_program_is_not_editable() {
        let (_directory, paths) = create_checkout();
        let sibling_path = paths.root.join("site2/a").display().to_string();
        let outside = [
            &sibling_path,
            "",
            "/tmp/a",
            "../a",
            "src/../a",
            "~/a",
            "up/a",
            "src",
        ];
        let aliased = ["dangling", "linked", " .git/config", "a\\.git\\config"];
        let git = [
            ".git/config",
            "src/.GIT/x",
            "src/HEAD",
            "bare/config",
            ".gitattributes",
        ];
        let named = [
            "my hooks/pre-push",
            "shared.conf",
            "tools/clean.sh",
            "tools/lint",
            "lib/watch",
        ];
        let adapter = [
            ".claude/settings.json",
            ".mcp.json",
            "opencode.json",
            "tools/server.js",
        ];
        for path in [&outside[..], &aliased, &git, &named, &adapter].concat() {
            assert!(!paths.is_editable_file(path), "{path}");
        }
    }

    #[test]
    fn working_directory_must_be_ordinary() {
        let (_directory, paths) = create_checkout();
        assert!(paths.is_working_directory(".") && paths.is_working_directory("src/"));
        for path in ["..", "/tmp", "up", ".git", "bare"] {
            assert!(!paths.is_working_directory(path), "{path}");
        }
    }
}
