//! Reads, from the system's package database, the digests of the files shipped in `/etc`.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use md5::{Digest, Md5};

use crate::util::sha256;

const DPKG_STATUS: &str = "/var/lib/dpkg/status";
const DPKG_INFO: &str = "/var/lib/dpkg/info";
const UCF_HASHES: &str = "/var/lib/ucf/hashfile";
const PACMAN_PACKAGES: &str = "/var/lib/pacman/local";
const RPM: &str = "/usr/bin/rpm";
/// A package installation or removal modifies at least one of these paths.
pub(super) const DATABASE_PATHS: [&str; 5] = [
    DPKG_STATUS,
    PACMAN_PACKAGES,
    "/var/lib/rpm/rpmdb.sqlite",
    "/var/lib/rpm/Packages",
    "/var/lib/rpm/Packages.db",
];

/// The hexadecimal MD5 or SHA-256 digest of each shipped file, by absolute path.
pub(super) type PackagedFileDigests = HashMap<PathBuf, String>;

/// Returns an empty map if the system has no dpkg, pacman or RPM database.
pub(super) fn read_packaged_etc_digests() -> PackagedFileDigests {
    let mut digests: PackagedFileDigests =
        parse_dpkg_conffile_digests(&read_file_lossy(DPKG_STATUS)).collect();
    digests.extend(read_ucf_digests());
    for package in list_directory(PACMAN_PACKAGES) {
        digests.extend(parse_pacman_backup_digests(&read_file_lossy(
            package.join("files"),
        )));
    }
    digests.extend(parse_digest_lines(&query_rpm_file_digests()));
    digests
}

pub(super) fn contents_match_digest(contents: &[u8], expected_digest: &str) -> bool {
    expected_digest == hex::encode(Md5::digest(contents))
        || expected_digest == sha256::compute_sha256_hex(contents)
}

/// ucf also registers files that an installation script generated, which can contain passwords.
/// Only the digests that a package's `md5sums` file lists too are returned.
fn read_ucf_digests() -> PackagedFileDigests {
    let mut digests: PackagedFileDigests =
        parse_digest_lines(&read_file_lossy(UCF_HASHES)).collect();
    let mut unverified: HashSet<String> = digests.values().cloned().collect();
    let lists = list_directory(DPKG_INFO)
        .filter(|path| path.extension().is_some_and(|name| name == "md5sums"));
    for list in lists {
        if unverified.is_empty() {
            break;
        }
        let text = read_file_lossy(list);
        for (digest, _) in text.lines().filter_map(|line| line.split_once(' ')) {
            unverified.remove(digest);
        }
    }
    digests.retain(|_, digest| !unverified.contains(digest));
    digests
}

fn query_rpm_file_digests() -> String {
    Command::new(RPM)
        .args(["--query", "--all", "--nodigest", "--nosignature"])
        .args(["--queryformat", "[%{FILEDIGESTS} %{FILENAMES}\n]"])
        .env_clear()
        .stdin(Stdio::null())
        .output()
        .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
        .unwrap_or_default()
}

/// Parses the ` PATH DIGEST [FLAG...]` lines of each `Conffiles` field.
fn parse_dpkg_conffile_digests(status: &str) -> impl Iterator<Item = (PathBuf, String)> {
    status
        .split("\nConffiles:\n")
        .skip(1)
        .flat_map(|field| field.lines().map_while(|line| line.strip_prefix(' ')))
        .map(|line| line.trim_end_matches(" remove-on-upgrade"))
        .filter_map(|line| line.trim_end_matches(" obsolete").rsplit_once(' '))
        .filter_map(|(path, digest)| to_etc_digest_entry(path.into(), digest))
}

/// Parses the `RELATIVE_PATH<tab>DIGEST` lines of the `%BACKUP%` section.
fn parse_pacman_backup_digests(files: &str) -> impl Iterator<Item = (PathBuf, String)> {
    files
        .lines()
        .skip_while(|line| *line != "%BACKUP%")
        .filter_map(|line| line.split_once('\t'))
        .filter_map(|(path, digest)| to_etc_digest_entry(Path::new("/").join(path), digest))
}

/// Parses `DIGEST PATH` lines.
fn parse_digest_lines(text: &str) -> impl Iterator<Item = (PathBuf, String)> {
    text.lines()
        .filter_map(|line| line.split_once(' '))
        .filter_map(|(digest, path)| to_etc_digest_entry(path.trim_start().into(), digest))
}

fn to_etc_digest_entry(path: PathBuf, digest: &str) -> Option<(PathBuf, String)> {
    (path.starts_with("/etc") && !digest.is_empty()).then(|| (path, digest.into()))
}

fn read_file_lossy(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn list_directory(directory: &str) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parsers_of_each_database_return_only_etc_files() {
        let expected = [(PathBuf::from("/etc/a b"), "0f".to_owned())];
        let status = "Package: p\nConffiles:\n /etc/a b 0f obsolete\n /usr/c 1e\n\
                      Description: p\n /etc/text 2d\n";
        assert_eq!(
            Vec::from_iter(parse_dpkg_conffile_digests(status)),
            expected
        );
        let files = "%FILES%\netc/\netc/a b\n\n%BACKUP%\netc/a b\t0f\nusr/c\t1e\n";
        assert_eq!(Vec::from_iter(parse_pacman_backup_digests(files)), expected);
        for lines in [
            " /etc/directory\n0f /etc/a b\n1e /usr/c\n",
            "0f  /etc/a b\n",
        ] {
            assert_eq!(Vec::from_iter(parse_digest_lines(lines)), expected);
        }
    }

    #[test]
    fn has_digest_with_md5_or_sha256_matches_only_the_same_contents() {
        for digest in [
            "900150983cd24fb0d6963f7d28e17f72",
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
        ] {
            assert!(
                contents_match_digest(b"abc", digest) && !contents_match_digest(b"abd", digest)
            );
        }
    }
}
