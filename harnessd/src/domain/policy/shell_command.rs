//! The grammar of the shell commands that `--allow-command` can match.
//!
//! The grammar is an allow-list: one simple command of literal words, which sh, bash and zsh all
//! split in the same way. Any other syntax is a parse failure.

use std::str::Chars;

/// The characters, besides letters and digits, that are literal anywhere in an unquoted word.
const LITERAL_PUNCTUATION: &str = "-_./:,@%+";

/// The leading words of the commands that need no approval. Never empty.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct CommandPrefix(Vec<String>);

impl CommandPrefix {
    pub fn matches_words(&self, words: &[String]) -> bool {
        words.starts_with(&self.0)
    }
}

impl TryFrom<String> for CommandPrefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_simple_command(&text).map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not the literal first words of one command, such as \"git status\" \
                 (no operator, substitution, redirection, wildcard or assignment)"
            )
        })
    }
}

impl std::fmt::Display for CommandPrefix {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&shell_words::join(&self.0))
    }
}

/// Returns the words of `command` with the quotes removed, or `None` if `command` is empty or has
/// any syntax outside the grammar.
pub fn parse_simple_command(command: &str) -> Option<Vec<String>> {
    let is_forbidden = |character: char| character.is_control() && !"\t\n".contains(character);
    if command.contains(is_forbidden) {
        return None;
    }
    let mut characters = command.trim_matches([' ', '\t', '\n']).chars();
    let mut words = Vec::new();
    let mut current_word: Option<String> = None;
    while let Some(character) = characters.next() {
        if matches!(character, ' ' | '\t') {
            words.extend(current_word.take());
            continue;
        }
        let word = current_word.get_or_insert_default();
        match character {
            '\'' => read_single_quoted_text(&mut characters, word)?,
            '"' => read_double_quoted_text(&mut characters, word)?,
            _ if is_unquoted_literal(character, word, words.is_empty()) => word.push(character),
            _ => return None,
        }
    }
    words.push(current_word?);
    Some(words)
}

fn is_unquoted_literal(character: char, word_prefix: &str, is_first_word: bool) -> bool {
    let is_name_character = |character: char| character.is_alphanumeric() || character == '_';
    match character {
        // `NAME=` is an assignment, also as an argument of `env` or `make`. Zsh expands `=WORD`.
        '=' => {
            let name = word_prefix.trim_end_matches(['+', ':']);
            !is_first_word && !name.chars().all(is_name_character)
        }
        // Literal in `HEAD~1` and `HEAD^`, and an expansion at the start of a word or a value.
        '~' | '^' => !word_prefix.is_empty() && !word_prefix.ends_with(['=', ':']),
        _ => character.is_alphanumeric() || LITERAL_PUNCTUATION.contains(character),
    }
}

fn read_single_quoted_text(characters: &mut Chars, word: &mut String) -> Option<()> {
    loop {
        match characters.next()? {
            // In fish, a backslash would escape the closing quote.
            '\'' => return (!word.ends_with('\\')).then_some(()),
            character => word.push(character),
        }
    }
}

fn read_double_quoted_text(characters: &mut Chars, word: &mut String) -> Option<()> {
    loop {
        match characters.next()? {
            '"' => return Some(()),
            '$' | '`' => return None,
            '\\' => match characters.next()? {
                '\n' => return None,
                escaped @ ('"' | '\\' | '$' | '`') => word.push(escaped),
                other => word.extend(['\\', other]),
            },
            character => word.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn is_allowed(prefix: &str, command: &str) -> bool {
        let prefix = CommandPrefix::try_from(prefix.to_owned()).unwrap();
        parse_simple_command(command).is_some_and(|words| prefix.matches_words(&words))
    }

    #[test]
    fn command_with_the_same_first_words_matches() {
        for command in [
            "git log",
            " git \t'log' --format=%h HEAD~2..HEAD^ -- src/é.rs\n",
            r#"git log --grep "a; b | \$(c) \d" --author 'x`y` > z'"#,
            "git log --grep 'first\nsecond' ''",
        ] {
            assert!(is_allowed("git log", command), "{command}");
        }
    }

    #[test]
    fn command_with_other_first_words_does_not_match() {
        for command in ["git", "git logs", "git -C x log", "./git log", "'git log'"] {
            assert!(!is_allowed("git log", command), "{command}");
        }
    }

    #[test]
    fn command_with_other_syntax_is_not_parsed() {
        let suffixes = [
            "; b", "&& b", "| b", "&", "\nb", "\rb", "> b", "2>&1", "< b", "<(b)", "$(b)", "`b`",
            "$B", "\"$B\"", "\"`b`\"", "$'b'", "~/b", "--x=~", "*", "{b,c}", "(b)", "# b", "\\; b",
            "\\\nb", "'b", "\"b", "'b\\'", "B=c", "B+=c", "=b", "\u{a0}b", "!b", "\0",
        ];
        for suffix in suffixes {
            assert_eq!(
                parse_simple_command(&format!("a {suffix}")),
                None,
                "{suffix}"
            );
        }
        for command in ["", " ", "A=b c", "A+=b c", "a-b=c"] {
            assert_eq!(parse_simple_command(command), None, "{command}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_shell_commands(
            bytes in crate::testing::mutate_bytes(br#"git -m "a \"b\" \c" 'd; $e' --f=g~1"#.into()),
        ) {
            let command = String::from_utf8_lossy(&bytes);
            let words = crate::testing::require_accepted(parse_simple_command(&command))?;
            prop_assert_eq!(shell_words::split(&command).ok(), Some(words));
        }
    }
}
