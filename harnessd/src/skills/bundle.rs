//! A skills archive, unpacked in memory and verified.

use std::{collections::BTreeMap, io::Read};

use flate2::read::GzDecoder;
use harness_proto::{Error, Result, text};
use serde::Deserialize;

use crate::util::sha256;

const MAX_ENTRIES: usize = 500;
const MAX_UNPACKED_BYTES: u64 = 5 << 20;
/// Also bounds the bytes that entry sizes exclude: headers, long names and padding.
const MAX_TAR_BYTES: u64 = 2 * MAX_UNPACKED_BYTES;
const MANIFEST_FILE: &str = "MANIFEST.json";

#[derive(Debug)]
pub struct SkillsBundle {
    pub version: String,
    /// File contents by path under `skills/<name>/` or `skill-sdk/`.
    pub(super) files: BTreeMap<String, Vec<u8>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SkillsBundleManifest {
    sandbox_version: String,
    all_files: Vec<SkillsManifestEntry>,
}

#[derive(Deserialize)]
struct SkillsManifestEntry {
    path: String,
    sha256: String,
}

impl SkillsBundle {
    pub fn from_archive(archive: &[u8]) -> Result<Self> {
        unpack_tar_in_memory(GzDecoder::new(archive))
            .and_then(verify_bundle_against_manifest)
            .map_err(|error| {
                Error::failed(format!(
                    "The hub's skills bundle is refused: {}",
                    text::truncate_chars(&error.to_string(), 300)
                ))
                .with_hint(
                    "Nothing was changed. If it happens again, tell the hub's administrator.",
                )
            })
    }
}

type SkillsBundleError = Box<dyn std::error::Error>;

fn create_unpacked_size_error() -> SkillsBundleError {
    let max_mib = MAX_UNPACKED_BYTES >> 20;
    format!("the archive unpacks to over {max_mib} MiB").into()
}

fn unpack_tar_in_memory(tar: impl Read) -> Result<BTreeMap<String, Vec<u8>>, SkillsBundleError> {
    let mut archive = tar::Archive::new(tar.take(MAX_TAR_BYTES));
    let mut files = BTreeMap::new();
    let mut remaining_bytes = MAX_UNPACKED_BYTES;
    for (index, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        let path = String::from_utf8(entry.path_bytes().into())?;
        let kind = entry.header().entry_type();
        let path = normalize_archive_entry_path(&path)?.to_owned();
        if index >= MAX_ENTRIES {
            return Err(format!("the archive has over {MAX_ENTRIES} entries").into());
        }
        if kind.is_dir() {
            continue;
        }
        if !kind.is_file() {
            return Err(format!("{path} is a link or a special file").into());
        }
        remaining_bytes = remaining_bytes
            .checked_sub(entry.size())
            .ok_or_else(create_unpacked_size_error)?;
        let mut contents = Vec::new();
        entry.read_to_end(&mut contents)?;
        if files.insert(path.clone(), contents).is_some() {
            return Err(format!("{path} occurs twice in the archive").into());
        }
    }
    // Reads to the end, where the gzip checksum detects a truncated download.
    let mut rest = archive.into_inner();
    std::io::copy(&mut rest, &mut std::io::sink())?;
    if rest.limit() == 0 {
        Err(create_unpacked_size_error())
    } else {
        Ok(files)
    }
}

/// Strips a leading `./` and a trailing slash from `path`. Fails if `path` is absolute or could
/// escape the destination.
fn normalize_archive_entry_path(path: &str) -> Result<&str, SkillsBundleError> {
    let normalized = path.strip_prefix("./").unwrap_or(path);
    let normalized = normalized
        .strip_suffix('/')
        .filter(|directory| !directory.is_empty())
        .unwrap_or(normalized);
    let is_root = normalized.is_empty() || normalized == ".";
    let is_invalid = |component: &str| {
        matches!(component, "" | "." | "..")
            || component.contains(|character: char| character == '\\' || character.is_control())
    };
    if is_root || !normalized.split('/').any(is_invalid) {
        Ok(normalized)
    } else {
        Err(format!("the path {path:?} is absolute, or has `..` or a backslash").into())
    }
}

fn verify_bundle_against_manifest(
    mut unpacked: BTreeMap<String, Vec<u8>>,
) -> Result<SkillsBundle, SkillsBundleError> {
    let manifest: SkillsBundleManifest = serde_json::from_slice(
        &unpacked
            .remove(MANIFEST_FILE)
            .ok_or("MANIFEST.json is missing")?,
    )?;
    let mut files = BTreeMap::new();
    for SkillsManifestEntry { path, sha256 } in manifest
        .all_files
        .iter()
        .filter(|entry| entry.path != MANIFEST_FILE)
    {
        let path = normalize_archive_entry_path(path)?;
        let contents = unpacked
            .remove(path)
            .ok_or_else(|| format!("{path} is in the manifest but missing from the archive"))?;
        if !sha256::compute_sha256_hex(&contents).eq_ignore_ascii_case(sha256) {
            return Err(format!("{path} does not match its digest").into());
        }
        let target = path
            .strip_prefix("agent-room/")
            .filter(|rest| rest.starts_with("skills/"))
            .unwrap_or(path);
        let is_installable = target.starts_with("skill-sdk/") || target.starts_with("skills/");
        if is_installable
            && *files
                .entry(target.to_owned())
                .or_insert_with(|| contents.clone())
                != contents
        {
            return Err(format!("the archive has two different files for {target}").into());
        }
    }
    match unpacked.into_keys().next() {
        Some(path) => Err(format!("{path} is not listed in its manifest").into()),
        None => Ok(SkillsBundle {
            version: manifest.sandbox_version,
            files,
        }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn build_skills_bundle_tar(files: &[(&str, &[u8])]) -> Vec<u8> {
        let entries: Vec<_> = files
            .iter()
            .map(|(path, contents)| json!({"path": path, "sha256": sha256::compute_sha256_hex(contents)}))
            .collect();
        let manifest = json!({"sandboxVersion": "1", "allFiles": entries}).to_string();
        let mut tar = tar::Builder::new(Vec::new());
        for (path, contents) in [(MANIFEST_FILE, manifest.as_bytes())].iter().chain(files) {
            let mut header = tar::Header::new_gnu();
            header.set_size(contents.len() as u64);
            tar.append_data(&mut header, path, *contents).unwrap();
        }
        tar.into_inner().unwrap()
    }

    fn unpack_and_verify_skills_tar(tar: &[u8]) -> Result<SkillsBundle, SkillsBundleError> {
        unpack_tar_in_memory(tar).and_then(verify_bundle_against_manifest)
    }

    #[test]
    fn skills_bundle_over_limits_is_rejected() {
        let names: Vec<_> = (0..MAX_ENTRIES)
            .map(|number| format!("skills/a/{number}"))
            .collect();
        let files: Vec<_> = names
            .iter()
            .map(|name| (name.as_str(), &b"x"[..]))
            .collect();
        assert!(
            unpack_and_verify_skills_tar(&build_skills_bundle_tar(&files[1..])).is_ok()
                && unpack_and_verify_skills_tar(&build_skills_bundle_tar(&files)).is_err()
        );
        let large = vec![0; MAX_UNPACKED_BYTES as usize];
        assert!(
            unpack_and_verify_skills_tar(&build_skills_bundle_tar(&[(
                "skills/a/b",
                &large[500..]
            )]))
            .is_ok()
                && unpack_and_verify_skills_tar(&build_skills_bundle_tar(&[(
                    "skills/a/b",
                    &large
                )]))
                .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_bundles(
            bytes in crate::testing::mutate_bytes(build_skills_bundle_tar(&[
                ("agent-room/skills/a/SKILL.md", b"one"),
                ("skill-sdk/b.py", b"two"),
            ])),
        ) {
            let bundle = crate::testing::require_accepted(unpack_and_verify_skills_tar(&bytes).ok())?;
            let files: Vec<_> = bundle
                .files
                .iter()
                .map(|(path, contents)| (path.as_str(), &contents[..]))
                .collect();
            let expected = [("skill-sdk/b.py", &b"two"[..]), ("skills/a/SKILL.md", b"one")];
            prop_assert_eq!(files, expected);
        }

        #[test]
        fn skills_bundle_rejects_path_traversal(path in "(/|\\.|\\.\\.|\\\\|a){0,7}") {
            let normalized = crate::testing::require_accepted(normalize_archive_entry_path(&path).ok())?;
            let mut parts = std::path::Path::new(normalized).components();
            let is_normal = parts.all(|component| matches!(component, std::path::Component::Normal(_)));
            prop_assert!(normalized == "." || is_normal);
        }
    }
}
