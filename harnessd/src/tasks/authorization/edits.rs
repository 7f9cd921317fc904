//! Computes in memory the file contents that an agent's edits produce. Writes no files.

use std::{collections::BTreeMap, path::PathBuf};

use imara_diff::{Algorithm, BasicLineDiffPrinter, Diff, InternedInput};
use memchr::memmem;

use crate::{
    domain::task_run::redact_secrets_and_url_credentials, secrets,
    tasks::definition::answer::FileEdit, util::sha256::compute_sha256_hex,
    workspace::directory::entry::read_editable_file,
};

const MAX_FILE_BYTES: u64 = 4 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub struct PendingFileEdits {
    by_path: BTreeMap<PathBuf, FileContentsBeforeAndAfter>,
    /// A unified diff of all files, with secrets redacted.
    diff: String,
}

struct FileContentsBeforeAndAfter {
    /// `None` for a new file.
    before: Option<Vec<u8>>,
    after: Vec<u8>,
}

impl PendingFileEdits {
    /// `edits` must have canonical paths. The error tells the agent why an edit does not apply.
    pub fn from_edits(edits: &[FileEdit]) -> Result<Self, String> {
        let mut files = BTreeMap::<_, FileContentsBeforeAndAfter>::new();
        for (FileEdit { path, old, new }, number) in edits.iter().zip(1..) {
            let format_error = |reason: &str| {
                format!(
                    "Edit {number} does not apply to {}: {reason}",
                    path.display()
                )
            };
            if !files.contains_key(path) {
                let before = read_editable_file(path, MAX_FILE_BYTES)
                    .map_err(|error| format_error(&error.to_string()))?;
                files.insert(
                    path.clone(),
                    FileContentsBeforeAndAfter {
                        after: before.clone().unwrap_or_default(),
                        before,
                    },
                );
            }
            if let Some(file) = files.get_mut(path) {
                file.after = apply_text_replacement(&file.after, old.as_deref(), new)
                    .map_err(format_error)?;
            }
        }
        Ok(Self {
            diff: files
                .iter()
                .map(|(path, file)| file.render_redacted_unified_diff(path))
                .collect(),
            by_path: files,
        })
    }

    pub fn diff(&self) -> &str {
        &self.diff
    }

    pub fn is_empty(&self) -> bool {
        self.by_path.is_empty()
    }

    pub fn list_edited_paths(&self) -> Vec<PathBuf> {
        self.by_path.keys().cloned().collect()
    }

    /// Returns each file's path and new contents.
    pub fn list_new_file_contents(&self) -> impl Iterator<Item = (&std::path::Path, &[u8])> {
        self.by_path
            .iter()
            .map(|(path, file)| (&**path, &file.after[..]))
    }

    /// Returns a file whose contents have changed since the edits were computed. Blocking.
    pub fn find_concurrently_modified_file(&self) -> Option<&PathBuf> {
        let is_stale = |(path, file): &(&PathBuf, &FileContentsBeforeAndAfter)| {
            !read_editable_file(path, MAX_FILE_BYTES).is_ok_and(|current| current == file.before)
        };
        self.by_path.iter().find(is_stale).map(|(path, _)| path)
    }

    /// Returns the concatenated digests of the original contents. Empty if no file is edited.
    pub fn hash_original_file_contents(&self) -> String {
        let digest = |file: &FileContentsBeforeAndAfter| {
            file.before
                .as_ref()
                .map_or("new".into(), compute_sha256_hex)
        };
        self.by_path.values().map(digest).collect()
    }
}

impl FileContentsBeforeAndAfter {
    fn render_redacted_unified_diff(&self, path: &std::path::Path) -> String {
        let to_redacted_text = |bytes: &[u8]| {
            redact_secrets_and_url_credentials(&String::from_utf8_lossy(bytes))
                .replace("\r\n", "\n")
        };
        let name = harness_proto::text::escape_to_single_line(&path.to_string_lossy());
        let before = to_redacted_text(self.before.as_deref().unwrap_or_default());
        let after = to_redacted_text(&self.after);
        let input = InternedInput::new(before.as_str(), after.as_str());
        let mut diff = Diff::compute(Algorithm::Histogram, &input);
        diff.postprocess_lines(&input);
        let old_name = if self.before.is_some() {
            &name
        } else {
            "/dev/null"
        };
        format!(
            "--- {old_name}\n+++ {name}\n{}",
            diff.unified_diff(
                &BasicLineDiffPrinter(&input.interner),
                Default::default(),
                &input
            )
        )
    }
}

/// Returns `contents` with `old` replaced by `new`. Preserves the line endings, the byte order
/// mark, and any bytes that are not UTF-8.
fn apply_text_replacement(
    contents: &[u8],
    old: Option<&str>,
    new: &str,
) -> Result<Vec<u8>, &'static str> {
    let contains_text = |part: &str| memmem::find(contents, part.as_bytes()).is_some();
    if new.contains(secrets::REDACTION_MARKER) && !contains_text(secrets::REDACTION_MARKER) {
        return Err("`new` contains the redaction marker for a secret; edit around the secret");
    }
    let line_count = memchr::memchr_iter(b'\n', contents).count();
    let is_crlf = 2 * memmem::find_iter(contents, "\r\n").count() > line_count;
    let convert_line_endings = |text: &str| match is_crlf {
        true => text.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => text.into(),
    };
    let new = convert_line_endings(new);
    let Some(old) = old else {
        let needs_byte_order_mark =
            contents.starts_with(BYTE_ORDER_MARK) && !new.starts_with('\u{feff}');
        return Ok([
            if needs_byte_order_mark {
                BYTE_ORDER_MARK
            } else {
                &[]
            },
            new.as_bytes(),
        ]
        .concat());
    };
    let old = Some(convert_line_endings(old))
        .filter(|old| contains_text(old))
        .unwrap_or(old.into());
    match (
        memmem::find(contents, old.as_bytes()),
        memmem::rfind(contents, old.as_bytes()),
    ) {
        (Some(first), Some(last)) if first == last => Ok([
            &contents[..first],
            new.as_bytes(),
            &contents[first + old.len()..],
        ]
        .concat()),
        (Some(_), _) => Err("`old` occurs more than once; give more of the lines around it"),
        (None, _) => Err("`old` does not occur; read the file again"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn edit_preserves_encoding_and_requires_unique_match() {
        let file = b"\xef\xbb\xbfa=caf\xe9\r\nb=1\r\nc=1\r\n";
        assert_eq!(
            apply_text_replacement(file, Some("b=1\nc"), "b=2\nd").unwrap(),
            b"\xef\xbb\xbfa=caf\xe9\r\nb=2\r\nd=1\r\n"
        );
        assert_eq!(
            apply_text_replacement(file, None, "x\n").unwrap(),
            b"\xef\xbb\xbfx\r\n"
        );
        for (old, new) in [
            ("=1", ""),
            ("absent", ""),
            ("", "x"),
            ("b=1", "b=[redacted]"),
        ] {
            assert!(
                apply_text_replacement(file, Some(old), new).is_err(),
                "{old}"
            );
        }
        assert!(apply_text_replacement(b"aaa", Some("aa"), "").is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_edits(
           file in "[abé\n]{0,24}",
           old in "[abé\n]{1,4}",
           new in "[abé\n]{0,4}",
           is_crlf: bool,
        ) {
           let encode = |text: &str| {
               if is_crlf && file.contains('\n') { text.replace('\n', "\r\n") } else { text.into() }
           };
           let occurrences =
               file.char_indices().filter(|(index, _)| file[*index..].starts_with(&old)).count();
           let expected =
               (occurrences == 1).then(|| encode(&file.replacen(&old, &new, 1)).into_bytes());
           prop_assert_eq!(apply_text_replacement(encode(&file).as_bytes(), Some(&old), &new).ok(), expected);
        }
    }
}
