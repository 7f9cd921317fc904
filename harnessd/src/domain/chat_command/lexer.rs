//! Splits a chat message into tokens, independent of letter case, character width and formatting.

use std::{iter::Peekable, str::CharIndices};

#[derive(Debug, PartialEq)]
pub enum TokenKind {
    ExclamationMark,
    Mention,
    /// Letters, digits, `-` and `_`, in lowercase.
    Word(String),
    /// Any other character that is not a separator.
    Symbol,
}

#[derive(Debug)]
pub struct Token {
    pub kind: TokenKind,
    /// The byte offset after the token's last character.
    pub end: usize,
    /// Whether a separator comes directly before the token.
    pub follows_separator: bool,
}

pub struct Lexer<'a> {
    characters: Peekable<CharIndices<'a>>,
    text_length: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            characters: text.char_indices().peekable(),
            text_length: text.len(),
        }
    }

    fn take_character_if(&mut self, predicate: impl Fn(char) -> bool) -> Option<char> {
        self.characters
            .next_if(|&(_, character)| predicate(normalize_character(character)))
            .map(|(_, character)| normalize_character(character))
    }
}

impl Iterator for Lexer<'_> {
    type Item = Token;

    fn next(&mut self) -> Option<Token> {
        let mut follows_separator = false;
        while self.take_character_if(is_separator).is_some() {
            follows_separator = true;
        }
        let kind = match self.take_character_if(|_| true)? {
            '!' => TokenKind::ExclamationMark,
            '@' => {
                let is_name_character = |next: char| !next.is_whitespace() && next != '!';
                while self.take_character_if(is_name_character).is_some() {}
                TokenKind::Mention
            }
            first if is_word_character(first) => {
                let rest = std::iter::from_fn(|| self.take_character_if(is_word_character));
                TokenKind::Word(std::iter::once(first).chain(rest).collect())
            }
            _ => TokenKind::Symbol,
        };
        let next_offset = self.characters.peek().map(|&(offset, _)| offset);
        Some(Token {
            kind,
            end: next_offset.unwrap_or(self.text_length),
            follows_separator,
        })
    }
}

/// Maps a full-width form to ASCII, and an ASCII letter to lowercase.
fn normalize_character(character: char) -> char {
    const FULL_WIDTH_OFFSET: u32 = '！' as u32 - '!' as u32;
    match character {
        '！'..='～' => char::from_u32(character as u32 - FULL_WIDTH_OFFSET).unwrap_or(character),
        _ => character,
    }
    .to_ascii_lowercase()
}

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '-' | '_')
}

/// White space, sentence punctuation, Markdown's code and emphasis marks, and the invisible
/// characters that keyboards insert.
fn is_separator(character: char) -> bool {
    character.is_whitespace()
        || "`*.,:;?…。、।".contains(character)
        || matches!(
            character,
            '\u{200b}'..='\u{200f}'
                | '\u{202a}'..='\u{202e}'
                | '\u{2060}'..='\u{2069}'
                | '\u{fe0f}'
                | '\u{feff}'
        )
}
