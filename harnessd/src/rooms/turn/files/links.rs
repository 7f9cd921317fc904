//! Finds the Markdown links to local files in a reply, and replaces each with the file's name.

use std::{borrow::Cow, ops::Range};

use percent_encoding::percent_decode_str;
use pulldown_cmark::{Event, LinkType, Parser, Tag};
use serde_json::Value;

use crate::workspace::directory::sanitize_file_name;

/// Replaces a space in a link destination, where CommonMark allows none. Also one byte long.
const SPACE_PLACEHOLDER: &str = "\x7f";
/// The maximum length of a link that is withheld while incomplete, or repaired.
const MAX_LINK_BYTES: usize = 2000;

/// Returns the text of the ACP content block `block`. A block with a URI becomes a Markdown link.
pub fn format_content_block(block: &Value) -> Cow<'_, str> {
    match block["uri"].as_str().or(block["resource"]["uri"].as_str()) {
        Some(uri) if block["type"] != "text" => {
            let uri = uri.replace(['<', '>', '\n'], "");
            format!(" [{}](<{uri}>)", get_display_name(&uri)).into()
        }
        _ => block["text"].as_str().unwrap_or_default().into(),
    }
}

pub fn may_have_link(text: &str) -> bool {
    ["](", "]:", "<file:"]
        .iter()
        .any(|marker| text.contains(marker))
}

/// Returns `text` with a file name in place of each link to a local file, and the links' paths.
pub fn replace_file_links(text: &str) -> (Cow<'_, str>, Vec<String>) {
    if !may_have_link(text) {
        return (text.into(), Vec::new());
    }
    let source = mask_spaces_in_destinations(text);
    let mut events = Parser::new(&source).into_offset_iter();
    let mut edits: Vec<(Range<usize>, String)> = Vec::new();
    let mut paths = Vec::new();
    while let Some((event, mut range)) = events.next() {
        let Event::Start(
            Tag::Link {
                link_type,
                dest_url,
                id,
                ..
            }
            | Tag::Image {
                link_type,
                dest_url,
                id,
                ..
            },
        ) = event
        else {
            continue;
        };
        let Some(path) = parse_local_path(&dest_url).filter(|_| link_type != LinkType::Email)
        else {
            continue;
        };
        // `handlers[0](event)` and `[error]: timeout` have the syntax of a link too.
        let follows_word = text[..range.start].ends_with(|last: char| last.is_ascii_alphanumeric());
        let is_subscript = follows_word && !path.starts_with('/') && !path.contains('.');
        if is_subscript
            || !path.contains('/') && (follows_word || !id.is_empty() && !path.contains('.'))
        {
            continue;
        }
        if let Some(definition) = events.reference_definitions().get(&id) {
            edits.push((definition.span.clone(), String::new()));
        }
        paths.push(path.clone());
        let mut label = String::new();
        let mut depth = 1;
        while depth > 0
            && let Some((event, _)) = events.next()
        {
            match event {
                Event::Start(tag) => {
                    depth += 1;
                    if let Tag::Image { dest_url, .. } = tag {
                        paths.extend(parse_local_path(&dest_url));
                    }
                }
                Event::End(_) => depth -= 1,
                Event::Text(part) | Event::Code(part) => label.push_str(&part),
                _ => label.push(' '),
            }
        }
        if link_type == LinkType::Collapsed && text[range.end..].starts_with("[]") {
            range.end += 2;
        }
        let label = label.replace(SPACE_PLACEHOLDER, " ");
        edits.push((range, format_file_mention(label.trim(), &path)));
    }
    edits.sort_by_key(|(range, _)| range.start);
    let (mut output, mut offset) = (String::with_capacity(text.len()), 0);
    for (range, replacement) in edits {
        if let Some(unchanged) = text.get(offset..range.start) {
            output.extend([unchanged, &replacement]);
            offset = range.end;
        }
    }
    ((output + &text[offset..]).into(), paths)
}

/// Like [`replace_file_links`], for a reply in progress. Omits an incomplete link at the end.
pub fn replace_file_links_in_partial_text(text: &str) -> Cow<'_, str> {
    let window_start = text.ceil_char_boundary(text.len().saturating_sub(MAX_LINK_BYTES));
    let line_start = window_start
        + text[window_start..]
            .rfind('\n')
            .map_or(0, |index| index + 1);
    let line = &text[line_start..];
    let is_incomplete = |&(index, _): &(usize, &str)| {
        let rest = &line[index + 1..];
        if line[index..].starts_with('<') {
            return rest.starts_with("file:") && !rest.contains('>');
        }
        match rest.split_once(']') {
            None => true,
            Some((label, "")) => label.contains('/'),
            Some((_, suffix)) => {
                let mut depth = 0;
                suffix.starts_with('(')
                    && !suffix.bytes().any(|byte| {
                        depth += i32::from(byte == b'(') - i32::from(byte == b')');
                        depth == 0
                    })
            }
        }
    };
    let link_start = line.match_indices(['[', '<']).find(is_incomplete);
    let end = link_start.map_or(text.len(), |(index, _)| {
        line_start + index - usize::from(line[..index].ends_with('!'))
    });
    replace_file_links(&text[..end]).0
}

/// Returns `path` and the other paths that the author may mean: percent-decoded, and without a
/// query or a position such as `:12:3` or `#L12`. The last has all of these changes.
pub fn list_path_variants(path: &str) -> Vec<String> {
    let without_fragment = path.rsplit_once('#').map_or(path, |(path, _)| path);
    let mut without_position = without_fragment
        .rsplit_once('?')
        .map_or(without_fragment, |(path, _)| path);
    while let Some((path, position)) = without_position.rsplit_once(':')
        && position
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'-')
    {
        without_position = path;
    }
    let decode = |path| percent_decode_str(path).decode_utf8_lossy().into_owned();
    let mut variants = vec![
        path.into(),
        decode(path),
        without_position.into(),
        decode(without_position),
    ];
    variants.dedup();
    variants
}

/// Returns the name under which the chat sees the file of the link path `path`.
pub fn get_display_name(path: &str) -> String {
    let path = list_path_variants(path).pop().unwrap_or_default();
    sanitize_file_name(
        path.trim_end_matches('/')
            .rsplit('/')
            .next()
            .unwrap_or_default(),
    )
}

fn format_file_mention(label: &str, path: &str) -> String {
    let name = get_display_name(path);
    let has_absolute_path = label.match_indices('/').any(|(index, _)| {
        !label[..index].ends_with(|last: char| last.is_ascii_alphanumeric())
            && label[index + 1..].starts_with(|next: char| !next.is_whitespace())
    });
    if label.is_empty() || has_absolute_path {
        format!("`{name}`")
    } else if label.contains(&name) && !label.contains(['`', ' ']) {
        format!("`{label}`")
    } else {
        format!("{label} (`{name}`)")
    }
}

/// Returns the path in the link destination `destination`, or `None` for a URL or an anchor.
fn parse_local_path(destination: &str) -> Option<String> {
    let destination = destination.replace(SPACE_PLACEHOLDER, " ");
    // OpenAI's models write `sandbox:` before a path.
    let path = ["file://localhost", "file://", "file:", "sandbox:"]
        .iter()
        .find_map(|prefix| destination.strip_prefix(prefix))
        .unwrap_or(&destination);
    // A name with a line number, such as `main.rs:12`, also has the syntax of a URL.
    let has_scheme = path.split_once(':').is_some_and(|(scheme, rest)| {
        let is_position =
            scheme.contains('.') && rest.starts_with(|digit: char| digit.is_ascii_digit());
        !scheme.contains(['/', ' ']) && !is_position
    });
    let is_remote = has_scheme
        || ["#", "?", "//", "www."]
            .iter()
            .any(|start| path.starts_with(start));
    (!path.is_empty() && !is_remote).then(|| path.into())
}

/// Returns a text of equal length, in which `](a b.csv)` parses as a link.
fn mask_spaces_in_destinations(text: &str) -> String {
    let mut segments = text.split_inclusive("](");
    let mut masked = String::from(segments.next().unwrap_or_default());
    for segment in segments {
        let mut depth = 1;
        let end = segment.bytes().take(MAX_LINK_BYTES).position(|byte| {
            depth += i32::from(byte == b'(') - i32::from(byte == b')');
            depth == 0
        });
        let (destination, rest) = segment.split_at(end.unwrap_or(0));
        let has_extension = destination.rsplit_once('.').is_some_and(|(_, extension)| {
            !extension.is_empty() && extension.bytes().all(|byte| byte.is_ascii_alphanumeric())
        });
        if has_extension && !destination.starts_with(' ') && !destination.contains(['\n', '"', '<'])
        {
            masked.push_str(&destination.replace(' ', SPACE_PLACEHOLDER));
        } else {
            masked.push_str(destination);
        }
        masked.push_str(rest);
    }
    masked
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn link_to_local_file_is_replaced_with_name() {
        for (text, expected_text, expected_path) in [
            (
                "See [the report](out/r.csv).",
                "See the report (`r.csv`).",
                "out/r.csv",
            ),
            ("![](/w/a.png \"title\")", "`a.png`", "/w/a.png"),
            ("[/w/a.png](file:///w/a.png)", "`a.png`", "/w/a.png"),
            ("[path:/w/a.png](/w/a.png)", "`a.png`", "/w/a.png"),
            ("[\"/w/a.png\"](a.png)", "`a.png`", "a.png"),
            ("[x / y](a.png?raw=1)", "x / y (`a.png`)", "a.png?raw=1"),
            ("<file:///w/a%20b.png>", "`a_b.png`", "/w/a%20b.png"),
            ("[`main.rs:12`](main.rs:12)", "`main.rs:12`", "main.rs:12"),
            (
                "[x](/w/my café (1).csv)",
                "x (`my_café__1_.csv`)",
                "/w/my café (1).csv",
            ),
            ("[x](</w/a b.csv>)", "x (`a_b.csv`)", "/w/a b.csv"),
            ("[x][1]\n\n[1]: /w/a.md#L3", "x (`a.md`)\n\n", "/w/a.md#L3"),
            (
                "[![x](/w/a.png)](https://e.test)",
                "[x (`a.png`)](https://e.test)",
                "/w/a.png",
            ),
        ] {
            assert_eq!(
                replace_file_links(text),
                (expected_text.into(), vec![expected_path.into()])
            );
        }
    }

    #[test]
    fn link_to_url_or_inside_code_is_unchanged() {
        for text in [
            "[a](https://e.test/a b.png) [b](#top) [c](mailto:a@e.test) <a@e.test> [d](tel:1)",
            "Call a[i](x/y) and handlers[0](event.data).\n\n[error]: timeout\n\n[error] again",
            "`[a](a.txt)`\n```\nf[0](x + y.z)\n[b]: b.txt\n```",
        ] {
            assert_eq!(replace_file_links(text), (text.into(), Vec::new()));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_reply_links_any_text_is_processed(
            text in "(\\[|\\]|\\(|\\)|!|<|>|`|:|\n| |é|a\\.b|/|file:|\\\\|%){0,24}",
        ) {
            replace_file_links_in_partial_text(&text);
            for path in replace_file_links(&text).1 {
                prop_assert!(!get_display_name(&path).contains(['/', '`']));
            }
        }

        #[test]
        fn fuzz_reply_links_partial_text_hides_directory(
            links in prop::collection::vec(prop::sample::select(vec![
                "[a](/private/a (1).png) ",
                "![/private/é.png](file:///private/é.png)\n",
                "<file:///private/a.txt> ",
                "[b][1]\n\n[1]: /private/b.txt\n\n",
                "text [x] ",
            ]), 1..5),
        ) {
            let links = links.iter().enumerate();
            let text: String = links
                .map(|(index, link)| link.replace("[1]", &format!("[{index}]")))
                .collect();
            for (end, _) in text.char_indices() {
                let partial = replace_file_links_in_partial_text(&text[..end]);
                prop_assert!(!partial.contains("/p"), "{partial}");
            }
        }
    }
}
