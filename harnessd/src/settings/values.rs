//! Value types of the settings and task files that need validation beyond their TOML type.

use std::{
    env, fmt,
    ops::Deref,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{secrets, secrets::Secret, util::files};

/// The file format version. Only version 1 exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct FileFormatVersion;

impl From<FileFormatVersion> for u32 {
    fn from(_: FileFormatVersion) -> Self {
        1
    }
}

impl TryFrom<u32> for FileFormatVersion {
    type Error = String;

    fn try_from(version: u32) -> Result<Self, String> {
        (version == 1).then_some(Self).ok_or(format!(
            "version {version} is not 1; it may be for a newer harnessd"
        ))
    }
}

/// Written as an absolute path, or one that starts with `~`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct AbsolutePath(PathBuf);

impl TryFrom<String> for AbsolutePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = files::expand_to_absolute_path(
            &text,
            Path::new(""),
            &env::home_dir().unwrap_or_default(),
        );
        if path.is_absolute() && !text.contains(char::is_control) {
            Ok(Self(path))
        } else {
            Err(format!(
                "{text:?} must be an absolute path, or start with `~/`"
            ))
        }
    }
}

impl Deref for AbsolutePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// `PATH`, `PATH:ro` or `PATH:rw`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct MountSetting {
    pub path: AbsolutePath,
    pub writable: bool,
}

impl MountSetting {
    pub(super) fn split_mount_mode_suffix(text: &str) -> (&str, bool) {
        text.strip_suffix(":rw")
            .map_or((text.strip_suffix(":ro").unwrap_or(text), false), |path| {
                (path, true)
            })
    }
}

impl TryFrom<String> for MountSetting {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (path, writable) = Self::split_mount_mode_suffix(&text);
        Ok(Self {
            path: path.to_owned().try_into()?,
            writable,
        })
    }
}

/// A Git repository to clone.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum RepoSource {
    Local(AbsolutePath),
    /// The URL and the URL's password, if any. The password is redacted while this value is alive.
    Remote(String, Option<Secret>),
}

impl RepoSource {
    /// Applies Git's rule: `text` is remote if a colon precedes any slash.
    pub(super) fn is_remote_git_url(text: &str) -> bool {
        text.split('/')
            .next()
            .is_some_and(|first| first.contains(':'))
    }
}

impl TryFrom<String> for RepoSource {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.strip_prefix("file://") {
            Some(path) => path.to_owned().try_into().map(Self::Local),
            None if Self::is_remote_git_url(&text) => {
                let password = Url::parse(&text)
                    .ok()
                    .and_then(|url| Some(url.password()?.to_owned().into()));
                Ok(Self::Remote(text, password))
            }
            None => text.try_into().map(Self::Local),
        }
    }
}

/// A program with arguments, written with shell quoting and run without a shell.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CommandLine {
    pub program: String,
    pub arguments: Vec<String>,
}

impl CommandLine {
    pub fn to_argv(&self) -> Vec<String> {
        [std::slice::from_ref(&self.program), &self.arguments].concat()
    }
}

impl TryFrom<String> for CommandLine {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let argv = shell_words::split(&text)
            .map_err(|error| format!("{text:?} is not a valid command: {error}"))?;
        let mut argv =
            argv.into_iter()
                .map(|argument| match AbsolutePath::try_from(argument.clone()) {
                    Ok(path) if argument.starts_with("~/") => path.display().to_string(),
                    _ => argument,
                });
        Ok(Self {
            program: argv.next().ok_or("the command is empty")?,
            arguments: argv.collect(),
        })
    }
}

/// The name of a Git branch.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct BranchName(pub String);

impl TryFrom<String> for BranchName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_special =
            |character: char| character.is_control() || " ~^:?*[\\".contains(character);
        let is_valid_component =
            |component: &str| !component.is_empty() && !component.starts_with('.');
        if name.starts_with('-')
            || name.contains(is_special)
            || name.contains("..")
            || name.contains("@{")
            || !name.split('/').all(is_valid_component)
        {
            return Err(format!("{name:?} is not a valid branch name"));
        }
        Ok(Self(name))
    }
}

/// An `http` or `https` URL without credentials.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ServiceUrl(pub Url);

impl TryFrom<String> for ServiceUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match Url::parse(&text) {
            Ok(url) if !url.username().is_empty() || url.password().is_some() => Err(
                "a URL must not contain a user or password; store keys with `harnessctl env set`"
                    .into(),
            ),
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            _ => Err(format!(
                "{:?} is not an http:// or https:// URL",
                secrets::redact_url_credentials(&text)
            )),
        }
    }
}

/// Exactly `https://host[:port]`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HttpsOrigin(Url);

impl HttpsOrigin {
    pub fn url(&self) -> &Url {
        &self.0
    }

    pub fn is_origin_of_url(&self, url: &str) -> bool {
        Url::parse(url).is_ok_and(|url| url.origin() == self.0.origin())
    }
}

impl Serialize for HttpsOrigin {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl TryFrom<String> for HttpsOrigin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const FORBIDDEN_PARTS: [(&[char], &str); 5] = [
            (&['/', '\\'], "a path, even `/`"),
            (&['?'], "a query"),
            (&['#'], "a fragment"),
            (&['@'], "a user"),
            (&['*'], "a wildcard"),
        ];
        let format_error = |reason: &str| {
            format!("the origin {text:?} must be exactly https://host[:port], but {reason}")
        };
        let authority = text
            .strip_prefix("https://")
            .ok_or_else(|| format_error("it is not https"))?;
        if let Some((_, part_name)) = FORBIDDEN_PARTS
            .iter()
            .find(|(delimiters, _)| authority.contains(*delimiters))
        {
            return Err(format_error(&format!("it has {part_name}")));
        }
        Url::parse(&text)
            .map(Self)
            .map_err(|error| format_error(&format!("it has an {error}")))
    }
}

impl fmt::Display for HttpsOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

/// A container image name, validated so that a container engine cannot parse the name as a flag.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ContainerImage(pub String);

impl Default for ContainerImage {
    fn default() -> Self {
        Self("node:22-bookworm".into())
    }
}

impl TryFrom<String> for ContainerImage {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && !name.contains(char::is_whitespace);
        if is_valid {
            Ok(Self(name))
        } else {
            Err(format!("{name:?} is not an image name"))
        }
    }
}

/// A number of bytes, such as `500M` or `4G`. The units are powers of 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct ByteLimit(pub u64);

impl TryFrom<String> for ByteLimit {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let binary_unit_text = format!(
            "{}iB",
            text.trim()
                .trim_end_matches(['b', 'B'])
                .trim_end_matches(['i', 'I'])
        );
        let size = binary_unit_text
            .parse::<bytesize::ByteSize>()
            .ok()
            .filter(|size| size.0 > 0);
        size.map(|size| Self(size.0))
            .ok_or(format!("{text:?} is not a size such as 500M or 4G"))
    }
}

/// The maximum size in bytes of a task's encoded input to the harness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct MaxHarnessInputBytes(pub usize);

impl Default for MaxHarnessInputBytes {
    fn default() -> Self {
        Self(1 << 20)
    }
}

impl TryFrom<i64> for MaxHarnessInputBytes {
    type Error = String;

    fn try_from(bytes: i64) -> Result<Self, String> {
        let allowed = usize::try_from(bytes)
            .ok()
            .filter(|bytes| (1..=Self::default().0).contains(bytes));
        allowed.map(Self).ok_or(format!(
            "the input byte limit must be from 1 to {}, got {bytes}",
            Self::default().0
        ))
    }
}
