//! A pattern and a substitute. A character of a pattern can have several notations.

use memchr::memmem;

use crate::secrets::REDACTION_MARKER;

const NAMED_HTML_ENTITIES: [(char, &str); 8] = [
    ('&', "&amp;"),
    ('<', "&lt;"),
    ('>', "&gt;"),
    ('"', "&quot;"),
    ('\'', "&apos;"),
    ('+', "&plus;"),
    ('/', "&sol;"),
    ('=', "&equals;"),
];

#[derive(Clone, Debug)]
pub(super) struct Replacement {
    /// The literal start of the pattern. Not empty.
    prefix: String,
    /// The notations of each character after `prefix`.
    suffix: Vec<Vec<String>>,
    pub substitute: String,
}

/// The result of matching a pattern at the start of an input.
#[derive(Default)]
struct PatternMatch {
    /// The length of the longest match.
    length: Option<usize>,
    /// Whether more input could produce a match, or a longer match.
    is_incomplete: bool,
}

impl Replacement {
    pub(super) fn new(pattern: &str, substitute: &str) -> Self {
        Self {
            prefix: pattern.into(),
            suffix: Vec::new(),
            substitute: substitute.into(),
        }
    }

    /// Returns the replacements that redact `secret`, with any escapes of JSON, HTML or a URL.
    pub(super) fn list_redactions(secret: &str) -> Vec<Self> {
        let literal_length = secret
            .find(|character: char| !character.is_ascii_alphanumeric())
            .unwrap_or(secret.len());
        let (literal, rest) = secret.split_at(literal_length);
        let mut notations = rest.chars().map(list_notations);
        let prefixes = match literal {
            "" => notations.next().unwrap_or_default(),
            _ => vec![literal.into()],
        };
        let suffix: Vec<_> = notations.collect();
        let build_redaction = |prefix| Self {
            prefix,
            suffix: suffix.clone(),
            substitute: REDACTION_MARKER.into(),
        };
        prefixes.into_iter().map(build_redaction).collect()
    }

    pub(super) fn compute_max_match_length(&self) -> usize {
        let find_max_length = |notations: &Vec<String>| notations.iter().map(String::len).max();
        self.prefix.len()
            + self
                .suffix
                .iter()
                .filter_map(find_max_length)
                .sum::<usize>()
    }

    /// Returns the start and the end of the first match in `input` at or after `start`.
    pub(super) fn find_match(&self, input: &[u8], mut start: usize) -> Option<(usize, usize)> {
        loop {
            start += memmem::find(input.get(start..)?, self.prefix.as_bytes())?;
            if let Some(length) = self.match_at_start(&input[start..]).length {
                return Some((start, start + length));
            }
            start += 1;
        }
    }

    /// Whether `input` is a proper prefix of a match.
    pub(super) fn is_incomplete_match(&self, input: &[u8]) -> bool {
        self.prefix.as_bytes().first() == input.first() && self.match_at_start(input).is_incomplete
    }

    fn match_at_start(&self, input: &[u8]) -> PatternMatch {
        let mut result = PatternMatch::default();
        // One notation can start with another, as `%25` does with `%`.
        let mut offsets = vec![0];
        let suffix = self.suffix.iter().map(Vec::as_slice);
        for notations in std::iter::once(std::slice::from_ref(&self.prefix)).chain(suffix) {
            for offset in std::mem::take(&mut offsets) {
                let rest = &input[offset..];
                for notation in notations.iter().map(String::as_bytes) {
                    if rest.starts_with(notation) {
                        offsets.push(offset + notation.len());
                    } else if notation.starts_with(rest) {
                        result.is_incomplete = true;
                    }
                }
            }
            if offsets.is_empty() {
                break;
            }
            offsets.sort_unstable();
            offsets.dedup();
        }
        result.length = offsets.last().copied();
        result
    }
}

/// Returns `character`, and each escape of `character` in JSON, HTML and URLs. Encoders do not
/// escape ASCII letters and digits.
fn list_notations(character: char) -> Vec<String> {
    let literal = character.to_string();
    if character.is_ascii_alphanumeric() {
        return vec![literal];
    }
    let code = u32::from(character);
    let mut notations = vec![
        format!("\\{character}"),
        format!("\\u{code:04x}"),
        format!("\\u{code:04X}"),
        format!("&#{code};"),
        format!("&#{code:03};"),
        format!("&#x{code:x};"),
        format!("&#x{code:X};"),
    ];
    // A URL in the query of another URL is encoded twice.
    for marker in ["%", "%25"] {
        let escapes = literal.bytes().map(|byte| format!("{marker}{byte:02X}"));
        let encoded = escapes.collect::<Vec<_>>().concat();
        notations.extend([encoded.to_lowercase(), encoded]);
    }
    let entity = NAMED_HTML_ENTITIES
        .iter()
        .find(|entry| entry.0 == character);
    notations.extend(entity.map(|entry| entry.1.to_owned()));
    notations.extend((character == ' ').then(|| "+".to_owned()));
    notations.push(literal);
    notations.sort();
    notations.dedup();
    notations
}
