//! Tokens and paths in command arguments.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::util::files;

const GLOB_CHARACTERS: [char; 3] = ['*', '?', '['];
const SEPARATORS: [char; 13] = [
    ' ', '\t', '\n', ';', '&', '|', '<', '>', '(', ')', '`', '"', '\'',
];

/// Returns each argument of `argv`, and each token of an inline script in `argv`.
pub fn list_tokens(argv: &[String]) -> BTreeSet<String> {
    let unquoted = argv
        .iter()
        .flat_map(|argument| shell_words::split(argument).unwrap_or_default());
    let arguments: Vec<_> = argv.iter().cloned().chain(unquoted).collect();
    arguments
        .iter()
        .flat_map(|argument| argument.split(SEPARATORS))
        .flat_map(|token| [token, token.split_once('=').map_or("", |(_, value)| value)])
        .chain(arguments.iter().map(String::as_str))
        .filter(|token| !token.is_empty())
        .map(String::from)
        .collect()
}

/// Returns every path that `argv` or an inline script in `argv` could name, with each glob reduced
/// to a directory. The result is an over-approximation: valid for restricting a command, never for
/// granting access.
pub fn extract_paths_from_argv(argv: &[String], directory: &Path, home: &Path) -> Vec<PathBuf> {
    convert_to_paths(list_tokens(argv), directory, home)
}

/// Like [`extract_paths_from_argv`], without the operands of `test` whose contents are not read, and
/// without the tokens that are usually patterns or shell syntax.
pub fn find_input_paths(argv: &[String], directory: &Path, home: &Path) -> Vec<PathBuf> {
    let sequence = argv.iter().flat_map(|argument| argument.split(SEPARATORS));
    let sequence = Vec::from_iter(sequence.filter(|token| !token.is_empty()));
    let mut is_metadata_only = BTreeMap::new();
    for (index, token) in sequence.iter().enumerate() {
        let is_operand = matches!(
            sequence[..index],
            [
                ..,
                "test" | "[" | "[[" | "!",
                "-e" | "-f" | "-d" | "-s" | "-L" | "-h"
            ]
        );
        *is_metadata_only.entry(*token).or_insert(true) &= is_operand;
    }
    let mut tokens = list_tokens(argv);
    tokens.retain(|token| {
        let is_pattern = token
            .split_once(GLOB_CHARACTERS)
            .is_some_and(|(prefix, _)| !prefix.contains('/'));
        token != "." && !is_pattern && is_metadata_only.get(token.as_str()) != Some(&true)
    });
    convert_to_paths(tokens, directory, home)
}

fn convert_to_paths(tokens: BTreeSet<String>, directory: &Path, home: &Path) -> Vec<PathBuf> {
    let to_path = |token: String| {
        let token = token.replacen("${HOME}", "~", 1).replacen("$HOME", "~", 1);
        let path = files::expand_to_absolute_path(token, directory, home);
        let is_literal =
            |prefix: &&Path| prefix.exists() || !prefix.to_string_lossy().contains(GLOB_CHARACTERS);
        let literal_prefix = path.ancestors().find(is_literal);
        literal_prefix.unwrap_or(&path).to_owned()
    };
    Vec::from_iter(BTreeSet::from_iter(tokens.into_iter().map(to_path)))
}
