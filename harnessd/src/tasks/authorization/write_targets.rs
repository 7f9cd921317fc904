//! Infers from the arguments which paths a leaf executable would write. The sandbox confines any
//! write that this analysis misses.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use crate::util::paths;

/// One executable's entry in the `[writes]` table of `leaves.toml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OutputPathArgumentSyntax {
    operands: Option<OutputOperandPosition>,
    targets: BTreeSet<String>,
    values: BTreeSet<String>,
    replaces: bool,
    moves: bool,
    does: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OutputOperandPosition {
    All,
    Rest,
    Last,
}

pub struct InferredWrittenPath {
    /// A canonical path.
    pub path: PathBuf,
    /// The verb for the effect on an existing file, if the effect is destructive.
    pub effect: Option<String>,
}

impl OutputPathArgumentSyntax {
    pub fn infer_written_paths(
        &self,
        arguments: &[String],
        directory: &Path,
    ) -> Vec<InferredWrittenPath> {
        let (mut operands, mut targets) = self.split_operands_and_output_paths(arguments);
        match self.operands {
            Some(OutputOperandPosition::All) => targets.append(&mut operands),
            Some(OutputOperandPosition::Rest) => targets.extend(operands.drain(..).skip(1)),
            Some(OutputOperandPosition::Last) if targets.is_empty() && operands.len() > 1 => {
                targets.extend(operands.pop())
            }
            Some(OutputOperandPosition::Last) => {}
            None => operands.clear(),
        }
        let resolve_target = |argument: &str| match self.replaces && !argument.ends_with('/') {
            true => paths::resolve_parent_symlinks(&directory.join(argument)),
            false => paths::resolve_path_symlinks(&directory.join(argument)),
        };
        let mut writes = Vec::new();
        for target in targets
            .into_iter()
            .filter(|argument| !["-", "/dev/null"].contains(argument))
            .map(resolve_target)
        {
            let is_directory = target
                .symlink_metadata()
                .is_ok_and(|metadata| metadata.is_dir());
            let names = operands
                .iter()
                .filter_map(|source| Path::new(source).file_name());
            let child_paths: Vec<_> = names
                .filter(|_| is_directory)
                .map(|name| target.join(name))
                .collect();
            let written = if child_paths.is_empty() {
                vec![target]
            } else {
                child_paths
            };
            writes.extend(written.into_iter().map(|path| InferredWrittenPath {
                path,
                effect: self.does.clone(),
            }));
        }
        let moved = operands.into_iter().filter(|_| self.moves);
        writes.extend(moved.map(|source| InferredWrittenPath {
            path: resolve_target(source),
            effect: Some("moves".into()),
        }));
        writes
    }

    /// Returns the operands, and the values of the options that name a write target.
    fn split_operands_and_output_paths<'a>(
        &self,
        arguments: &'a [String],
    ) -> (Vec<&'a str>, Vec<&'a str>) {
        let mut operands = Vec::new();
        let mut targets = Vec::new();
        let mut remaining = arguments.iter().map(String::as_str);
        while let Some(argument) = remaining.next() {
            // In a cluster of short options, only the last may take a value.
            let option = match argument
                .strip_prefix('-')
                .filter(|letters| !letters.starts_with('-'))
            {
                Some(letters) => letters
                    .chars()
                    .last()
                    .map(|last| format!("-{last}"))
                    .unwrap_or_default(),
                None => argument.into(),
            };
            match argument.split_once('=') {
                _ if argument == "--" => operands.extend(&mut remaining),
                Some((option, value)) if self.targets.contains(option) => targets.push(value),
                _ if self.targets.contains(&option) => targets.extend(remaining.next()),
                _ if self.values.contains(&option) => {
                    remaining.next();
                }
                _ if argument.starts_with('-') => {}
                _ => operands.push(argument),
            }
        }
        (operands, targets)
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        sandbox::ProgramSearchPath, tasks::authorization::leaf_executables::LeafExecutable,
    };

    #[test]
    fn write_targets_exclude_inputs_and_option_values() {
        let temporary_directory = tempfile::tempdir().unwrap();
        let root = temporary_directory.path().canonicalize().unwrap();
        std::fs::create_dir(root.join("directory")).unwrap();
        std::os::unix::fs::symlink("directory", root.join("link")).unwrap();
        for (command, expected) in [
            ("cp -p /etc/a b", "b"),
            ("cp /etc/a b link", "directory/a directory/b"),
            ("cp -t directory a", "directory/a"),
            ("ln -sfn /etc/a link", "link"),
            ("mv a b", "b a"),
            ("rm -rf -- -a link link/", "-a link directory"),
            ("mkdir -pm 700 a", "a"),
            ("chmod 600 link", "directory"),
            ("dd if=a of=b", "b"),
            ("sort -ro /dev/null a", ""),
            ("cat a", ""),
        ] {
            let argv: Vec<_> = command.split(' ').map(String::from).collect();
            let leaf = LeafExecutable::resolve_leaf_executable(
                &argv[0],
                &ProgramSearchPath::new(Some("")),
            )
            .unwrap();
            let written = leaf
                .infer_written_paths(&argv[1..], &root)
                .into_iter()
                .map(|write| write.path);
            let expected = expected.split_whitespace().map(|name| root.join(name));
            assert_eq!(
                Vec::from_iter(written),
                Vec::from_iter(expected),
                "{command}"
            );
        }
    }
}
