//! Parses instruction files and skills: the encoding, the imports and a skill's description.

use pulldown_cmark::{Event, Parser, Tag};

/// The characters of Windows-1252 for the bytes 0x80 to 0x9f. Other bytes are as in Latin-1.
const WINDOWS_1252_CHARACTERS: &str = "€�‚ƒ„…†‡ˆ‰Š‹Œ�Ž��‘’“”•–—˜™š›œ�žŸ";

/// The punctuation that can precede `@path`, end the path, or follow the path.
const IMPORT_OPENERS: [char; 8] = ['(', '[', '*', '_', '"', '\'', '“', '（'];
const IMPORT_TERMINATORS: [char; 6] = ['#', '。', '、', '，', '）', '”'];
const IMPORT_CLOSERS: [char; 12] = ['.', ',', ';', ':', '!', '?', ')', ']', '*', '_', '"', '\''];

/// Decodes UTF-16 with a byte order mark, or else UTF-8 in which each invalid byte is
/// Windows-1252. Returns `None` for binary data.
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    let decode_utf16 = |to_unit: fn([u8; 2]) -> u16| {
        let units = bytes
            .chunks_exact(2)
            .map(|pair| to_unit([pair[0], pair[1]]));
        String::from_utf16_lossy(&units.collect::<Vec<_>>())
    };
    let decode_byte = |&byte: &u8| {
        let index = usize::from(byte.wrapping_sub(0x80));
        WINDOWS_1252_CHARACTERS
            .chars()
            .nth(index)
            .unwrap_or(byte.into())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => decode_utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => decode_utf16(u16::from_be_bytes),
        _ => bytes
            .utf8_chunks()
            .flat_map(|chunk| {
                chunk
                    .valid()
                    .chars()
                    .chain(chunk.invalid().iter().map(decode_byte))
            })
            .collect(),
    };
    (!text.contains('\0')).then(|| text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Returns the path of each `@path` outside code and HTML comments. A backslash escapes a space.
pub fn list_import_paths(markdown: &str) -> Vec<String> {
    let mut prose = String::new();
    let mut position = 0;
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        let is_literal = match event {
            Event::Code(_) | Event::Start(Tag::CodeBlock(_)) => true,
            Event::InlineHtml(_) | Event::Start(Tag::HtmlBlock) => {
                markdown[range.clone()].trim_start().starts_with("<!--")
            }
            _ => false,
        };
        if is_literal && range.start >= position {
            prose.extend([&markdown[position..range.start], " "]);
            position = range.end;
        }
    }
    prose += &markdown[position..];
    let parse_import = |token: &str| {
        let path = token.trim_start_matches(IMPORT_OPENERS).strip_prefix('@')?;
        let path = path.split("](").next()?.split(IMPORT_TERMINATORS).next()?;
        let path = path.trim_end_matches(IMPORT_CLOSERS);
        (!path.is_empty()).then(|| path.replace('\0', " "))
    };
    let prose = prose.replace("\\ ", "\0");
    prose.split_whitespace().filter_map(parse_import).collect()
}

/// Parses `description` from a skill's front matter, including indented continuation lines.
pub fn parse_skill_description(skill: &str) -> String {
    let mut lines = skill
        .lines()
        .skip_while(|line| !line.starts_with("description:"));
    let first = lines
        .next()
        .unwrap_or_default()
        .trim_start_matches("description:");
    let lines: Vec<_> = [first]
        .into_iter()
        .chain(lines.take_while(|line| line.is_empty() || line.starts_with(' ')))
        .map(str::trim)
        .filter(|line| !line.is_empty())
        .collect();
    lines
        .join(" ")
        .trim_start_matches(['>', '|', '-', ' '])
        .trim_matches(['"', '\''])
        .into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn text_in_each_encoding_is_decoded() {
        for bytes in [
            "\u{feff}é’\r\n".as_bytes(),
            b"\xe9\x92\n",
            b"\xff\xfe\xe9\0\x19\x20\n\0",
            b"\xfe\xff\0\xe9\x20\x19\0\n",
        ] {
            assert_eq!(decode_text(bytes).unwrap(), "é’\n");
        }
        assert_eq!(decode_text(b"\x9f\xa0").unwrap(), "Ÿ\u{a0}");
        assert_eq!(decode_text(b"PNG\0"), None);
    }

    #[test]
    fn skill_description_with_paragraphs_is_complete() {
        let skill = "---\ndescription: >-\n  first\n\n  second\n\nname: a\n---\n";
        assert_eq!(parse_skill_description(skill), "first second");
    }

    const FRAGMENTS: [(&str, Option<&str>); 12] = [
        ("[@docs/link.md](docs/link.md)", Some("docs/link.md")),
        ("_@emphasis.md_", Some("emphasis.md")),
        ("\"@quoted.md\"", Some("quoted.md")),
        ("@規約.md。次に", Some("規約.md")),
        ("@docs/__a__.md", Some("docs/__a__.md")),
        ("- See @é.md#top.", Some("é.md")),
        ("(@my\\ notes.md),", Some("my notes.md")),
        ("write to a@b.example", None),
        ("run `npm i @code/span`", None),
        ("```\n@fenced.md\n```", None),
        ("<!--\n@comment.md\n-->", None),
        ("@", None),
    ];

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_instruction_imports(
            fragments in prop::collection::vec(prop::sample::select(&FRAGMENTS[..]), 0..8),
            mutated in crate::testing::mutate_bytes(FRAGMENTS.map(|entry| entry.0).join("\n").into()),
        ) {
            let (texts, imports): (Vec<_>, Vec<_>) = fragments.into_iter().unzip();
            let expected: Vec<_> = imports.into_iter().flatten().collect();
            prop_assert_eq!(list_import_paths(&texts.join("\n\n")), expected);
            let imports = list_import_paths(&decode_text(&mutated).unwrap_or_default());
            prop_assert!(imports.iter().all(|path| !path.is_empty() && !path.contains('\n')));
        }
    }
}
