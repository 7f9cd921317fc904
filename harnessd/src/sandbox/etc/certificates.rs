//! The copy of the certificates and alternatives in `/etc`.
//!
//! Owners also store private keys in these directories, often in one file with a certificate. The
//! copy therefore gets only symlinks, and the certificates that are parsed out of each file.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use harness_proto::Result;
use rustls::{pki_types::CertificateDer, server::ParsedCertificate};
use walkdir::{DirEntry, WalkDir};

use super::{
    copy::{self, CopyCache},
    filtered_paths::{ALTERNATIVES_DIRECTORY, FILTERED_PATHS},
};
use crate::sandbox::HostContext;

const PUBLIC_PEM_LABELS: [&str; 3] = ["CERTIFICATE", "TRUSTED CERTIFICATE", "X509 CRL"];
/// The magic number and version 2.
const JKS_HEADER: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const JKS_CERTIFICATE_TAG: usize = 2;
const JKS_TIMESTAMP_BYTES: usize = 8;
const JKS_DIGEST_BYTES: usize = 20;

static COPIES: CopyCache = CopyCache::new();

/// Returns the directory of a copy that has the host's current certificates and alternatives.
pub(super) fn get_or_build_copy(host: &HostContext) -> Result<PathBuf> {
    // The change time of a directory covers the symlinks in the directory.
    let fingerprint = list_entries()
        .filter(|entry| !entry.file_type().is_symlink())
        .map(|entry| copy::read_change_time(entry.path()))
        .collect();
    COPIES.get_or_build(host, fingerprint, |output_directory| {
        list_entries().try_for_each(|entry| copy_entry(&entry, output_directory))
    })
}

fn list_entries() -> impl Iterator<Item = DirEntry> {
    FILTERED_PATHS.into_iter().flat_map(WalkDir::new).flatten()
}

fn copy_entry(entry: &DirEntry, output_directory: &Path) -> io::Result<()> {
    let path = entry.path();
    let output_path = copy::to_output_path(path, output_directory);
    if entry.depth() > 0 && entry.path_is_symlink() && !is_external_certificate(path) {
        // The host may have deleted the symlink since the listing.
        fs::read_link(path).map_or(Ok(()), |target| symlink(target, output_path))
    } else if path.is_dir() {
        fs::create_dir_all(output_path)
    } else if path.is_file()
        && let Some(certificates) = copy::read_limited_file(path).and_then(extract_certificates)
    {
        copy::create_parent_directory(&output_path)?;
        fs::write(output_path, certificates)
    } else {
        Ok(())
    }
}

/// Whether `symlink_path` names a certificate file at a path that a sandbox does not have.
fn is_external_certificate(symlink_path: &Path) -> bool {
    let is_external = |target: PathBuf| {
        let mut visible_paths = FILTERED_PATHS.iter().chain(&["/usr"]);
        target.is_file() && !visible_paths.any(|path| target.starts_with(path))
    };
    // A symlink to a sibling, such as a hash name, resolves in the copy as well.
    let is_sibling = |target: PathBuf| target.parent() == Some(Path::new(""));
    !symlink_path.starts_with(ALTERNATIVES_DIRECTORY)
        && !fs::read_link(symlink_path).is_ok_and(is_sibling)
        && fs::canonicalize(symlink_path).is_ok_and(is_external)
}

/// Returns the certificates in `contents`, in the same format, or `None` if there is none.
fn extract_certificates(contents: Vec<u8>) -> Option<Vec<u8>> {
    if ParsedCertificate::try_from(&CertificateDer::from(&contents[..])).is_ok()
        || skip_jks_certificates(&contents).is_some_and(|rest| rest.len() == JKS_DIGEST_BYTES)
    {
        return Some(contents);
    }
    let blocks: String = String::from_utf8_lossy(&contents)
        .split("-----BEGIN ")
        .skip(1)
        .filter_map(format_public_pem_block)
        .collect();
    (!blocks.is_empty()).then(|| blocks.into_bytes())
}

/// `block` is the text that follows `-----BEGIN `.
fn format_public_pem_block(block: &str) -> Option<String> {
    let (label, rest) = block.split_once("-----")?;
    let (body, _) = rest.split_once(&format!("-----END {label}-----"))?;
    let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"+/= \t\r\n".contains(&byte);
    (PUBLIC_PEM_LABELS.contains(&label) && body.bytes().all(is_base64))
        .then(|| format!("-----BEGIN {label}-----{body}-----END {label}-----\n"))
}

/// Returns the bytes after the entries of the Java key store `contents`. Returns `None` if an entry
/// is not a trusted certificate.
fn skip_jks_certificates(contents: &[u8]) -> Option<&[u8]> {
    let (entry_count, mut rest) = split_integer(contents.strip_prefix(&JKS_HEADER)?, 4)?;
    for _ in 0..entry_count {
        let (JKS_CERTIFICATE_TAG, alias) = split_integer(rest, 4)? else {
            return None;
        };
        let certificate_type = skip_field(alias, 2)?.get(JKS_TIMESTAMP_BYTES..)?;
        rest = skip_field(skip_field(certificate_type, 2)?, 4)?;
    }
    Some(rest)
}

/// Splits a big-endian integer of `width` bytes from the start of `bytes`.
fn split_integer(bytes: &[u8], width: usize) -> Option<(usize, &[u8])> {
    let (digits, rest) = bytes.split_at_checked(width)?;
    let value = digits
        .iter()
        .fold(0, |value, &digit| (value << 8) | usize::from(digit));
    Some((value, rest))
}

/// Skips a field whose length prefix has `prefix_width` bytes.
fn skip_field(bytes: &[u8], prefix_width: usize) -> Option<&[u8]> {
    let (length, rest) = split_integer(bytes, prefix_width)?;
    rest.get(length..)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\r\nAAAA\r\n-----END CERTIFICATE-----\n";
    const OTHER_FRAGMENTS: [&str; 5] = [
        "-----BEGIN PRIVATE KEY-----\nDECOY\n-----END PRIVATE KEY-----\n",
        "-----BEGIN EC PRIVATE KEY-----\nDECOY\n",
        "-----BEGIN CERTIFICATE-----\ntruncated\n",
        "\u{feff}",
        "# password: DECOY\n",
    ];

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn extract_certificates_from_mixed_pem_keeps_only_certificates(
            indices in prop::collection::vec(0..=OTHER_FRAGMENTS.len(), 0..8),
        ) {
            let get_fragment = |&index: &usize| *OTHER_FRAGMENTS.get(index).unwrap_or(&CERTIFICATE);
            let contents: String = indices.iter().map(get_fragment).collect();
            let expected = CERTIFICATE.repeat(contents.matches(CERTIFICATE).count());
            let extracted = extract_certificates(contents.into_bytes()).unwrap_or_default();
            prop_assert_eq!(extracted, expected.into_bytes());
        }
    }

    #[test]
    fn extract_certificates_from_key_store_requires_only_certificates() {
        let build_store = |tag: u8, trailer: &[u8]| {
            let entry = b"\0\x01a12345678\0\x05X.509\0\0\0\x03der";
            [
                &JKS_HEADER[..],
                &[0, 0, 0, 1, 0, 0, 0, tag],
                entry,
                &[0; 20],
                trailer,
            ]
            .concat()
        };
        assert_eq!(
            extract_certificates(build_store(2, b"")),
            Some(build_store(2, b""))
        );
        assert_eq!(extract_certificates(build_store(1, b"")), None);
        assert_eq!(extract_certificates(build_store(2, b"DECOY")), None);
    }
}
