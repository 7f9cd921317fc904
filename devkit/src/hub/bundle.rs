//! Builds valid and invalid skills bundles.

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use sha2::{Digest, Sha256};

pub fn build_skills_bundle(version: &str, files: &[(&str, &str)]) -> Vec<u8> {
    build_gzipped_tar(
        &[
            &[(
                "MANIFEST.json",
                build_skills_manifest(version, files).as_str(),
            )],
            files,
        ]
        .concat(),
    )
}

pub fn build_skills_manifest(version: &str, files: &[(&str, &str)]) -> String {
    let file_entries: Vec<_> = files
        .iter()
        .map(|(path, text)| json!({"path": path, "sha256": hex::encode(Sha256::digest(text))}))
        .collect();
    json!({
        "sandboxVersion": version,
        "builtAt": "2027-01-01T00:00:00.000Z",
        "skills": [],
        "allFiles": file_entries,
    })
    .to_string()
}

/// Builds a gzipped tar from the `(path, text)` pairs in `entries`, without validating the paths. A
/// text of the form `-> TARGET` creates a symlink.
pub fn build_gzipped_tar(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, text) in entries {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let contents = text.strip_prefix("-> ").map_or(text.as_bytes(), |target| {
            header.set_entry_type(tar::EntryType::Symlink);
            header.set_link_name(target).unwrap();
            &[]
        });
        header.set_size(contents.len() as u64);
        header.set_cksum();
        tar.append(&header, contents).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}
