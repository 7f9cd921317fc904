//! Derives the URL of a forge's API, and the repository's path, from `--repo` and `--forge-url`.

use harness_proto::{Error, Result, names::ForgeKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use crate::{
    domain::condition::{Condition, ConditionKey, ConditionKind},
    secrets::{Redactor, Secret},
    settings::{AgentSettings, RepoSource},
};

/// The stored variable that has the forge's token.
pub const TOKEN_VARIABLE: &str = "FORGE_TOKEN";
const RESERVED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One repository on a forge, and the token for that forge.
#[derive(Clone, Debug, PartialEq)]
pub struct ForgeTarget {
    pub location: ForgeLocation,
    pub token: Secret,
}

impl ForgeTarget {
    pub fn build_condition_key(&self) -> ConditionKey {
        let inputs = format!(
            "{} {}",
            self.location.api_url,
            self.token.expose_plaintext()
        );
        ConditionKey::new(ConditionKind::ForgeToken, &inputs)
    }

    pub(super) fn build_rejected_token_condition(&self) -> Condition {
        let error = Error::action_required(format!("The forge rejects {TOKEN_VARIABLE}"))
            .with_hint(self.location.format_token_hint());
        Condition::new(self.build_condition_key(), &error)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForgeLocation {
    pub kind: ForgeKind,
    pub api_url: Url,
    /// `OWNER/NAME`. On GitLab, the owner can have subgroups.
    pub repository_path: String,
}

/// The web origin of a Git remote, and the segments of the remote's path.
struct GitRemote {
    origin: Url,
    segments: Vec<String>,
}

impl GitRemote {
    fn parse(remote: &str) -> Option<Self> {
        let url = match remote.split_once(':')? {
            (_, rest) if rest.starts_with("//") => Url::parse(remote),
            (host, path) => Url::parse(&format!("ssh://{host}/{path}")),
        };
        let url = url.ok()?;
        let origin = match (url.scheme(), url.host_str()?.to_lowercase().as_str()) {
            (_, "ssh.github.com" | "www.github.com") => "https://github.com".into(),
            (_, "altssh.gitlab.com") => "https://gitlab.com".into(),
            ("http" | "https", _) => url.origin().ascii_serialization(),
            // The port of an SSH URL is not the port of the API.
            (_, host) => format!("https://{host}"),
        };
        let path = percent_decode_str(url.path()).decode_utf8().ok()?;
        let path = path.trim_end_matches('/');
        let segments = path.strip_suffix(".git").unwrap_or(path).split('/');
        Some(Self {
            origin: Url::parse(&origin).ok()?,
            segments: segments
                .filter(|segment| !matches!(*segment, "" | "." | ".."))
                .map(Into::into)
                .collect(),
        })
    }
}

impl ForgeLocation {
    /// Returns `None` unless `settings` has both a forge and a repository.
    pub fn from_settings(settings: &AgentSettings) -> Option<Result<Self>> {
        let (kind, repo) = settings.forge.zip(settings.repo.as_ref())?;
        let api_url = settings.forge_url.as_ref().map(|url| &url.0);
        let location = match repo {
            RepoSource::Remote(remote, _) => Self::from_remote(kind, remote, api_url),
            RepoSource::Local(_) => None,
        };
        Some(location.ok_or_else(|| {
            Error::action_required(format!(
                "--forge {kind} needs a --repo that is the URL of a repository on that forge"
            ))
            .with_hint("Use https://HOST/OWNER/NAME.git or git@HOST:OWNER/NAME.git.")
        }))
    }

    fn from_remote(kind: ForgeKind, remote: &str, configured_url: Option<&Url>) -> Option<Self> {
        let GitRemote { origin, segments } = GitRemote::parse(remote)?;
        let (parents, owner_and_name) = segments.split_last_chunk::<2>()?;
        let host = origin.host_str()?;
        let mut api_url = match (configured_url, kind) {
            (Some(url), _) => url.clone(),
            (None, ForgeKind::Github) if host == "github.com" || host.ends_with(".ghe.com") => {
                Url::parse(&format!("https://api.{host}")).ok()?
            }
            (None, ForgeKind::Github) => origin.join("api/v3").ok()?,
            (None, ForgeKind::Gitlab) => origin,
            (None, ForgeKind::Gitea) => {
                let mut url = origin;
                url.set_path(&parents.join("/"));
                url
            }
        };
        let suffix = match kind {
            ForgeKind::Github => "",
            ForgeKind::Gitlab => "/api/v4",
            ForgeKind::Gitea => "/api/v1",
        };
        let path = api_url.path().trim_end_matches('/');
        let root = path.strip_suffix(suffix).unwrap_or(path).to_owned();
        api_url.set_path(&format!("{root}{suffix}"));
        api_url.set_query(None);
        api_url.set_fragment(None);
        let full_path = format!("/{}", segments.join("/"));
        let repository_path = match kind {
            // An HTTP remote starts with the path under which GitLab is installed.
            ForgeKind::Gitlab => full_path
                .strip_prefix(&format!("{root}/"))
                .filter(|path| path.contains('/'))
                .unwrap_or(&full_path[1..])
                .into(),
            ForgeKind::Github | ForgeKind::Gitea => owner_and_name.join("/"),
        };
        Some(Self {
            kind,
            api_url,
            repository_path,
        })
    }

    /// Returns the API URL of the repository, with no trailing slash.
    pub fn format_repository_url(&self) -> String {
        let api_url = self.api_url.as_str().trim_end_matches('/');
        let path = &self.repository_path;
        match (self.kind, path.split_once('/')) {
            (ForgeKind::Github | ForgeKind::Gitea, Some((owner, name))) => {
                let [owner, name] = [owner, name].map(encode_url_component);
                format!("{api_url}/repos/{owner}/{name}")
            }
            _ => format!("{api_url}/projects/{}", encode_url_component(path)),
        }
    }

    /// Returns the sentences that tell the owner which token to store.
    pub fn format_token_hint(&self) -> String {
        let scopes = match self.kind {
            ForgeKind::Github => {
                "the scope repo, or fine-grained: Pull requests (write), and Actions, Commit \
                 statuses, Contents and Issues (read)"
            }
            ForgeKind::Gitlab => "the scope api, and the role Developer",
            ForgeKind::Gitea => "the scopes write:repository and write:issue",
        };
        format!(
            "The owner can store a token with `harnessctl env set {TOKEN_VARIABLE}`. The token \
             needs {scopes}."
        )
    }
}

impl ForgeTarget {
    /// `token` is the value of [`TOKEN_VARIABLE`].
    pub fn new(location: ForgeLocation, token: Option<&str>) -> Result<Self> {
        let token = token
            .unwrap_or_default()
            .trim_start_matches('\u{feff}')
            .trim();
        let problem = if token.is_empty() {
            "is not set"
        } else if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            "has a space, a line break or a non-ASCII character"
        } else {
            let token = token.to_owned().into();
            return Ok(Self { location, token });
        };
        Err(
            Error::action_required(format!("{TOKEN_VARIABLE} {problem}"))
                .with_hint(location.format_token_hint()),
        )
    }

    pub fn redact_token(&self, text: &str) -> String {
        Redactor::from_iter([self.token.clone()])
            .redact_text(text)
            .into()
    }
}

/// Returns the forge of `repo`, if the host is a well-known one.
pub fn suggest_forge_kind(repo: &RepoSource) -> Option<ForgeKind> {
    let RepoSource::Remote(remote, _) = repo else {
        return None;
    };
    let origin = GitRemote::parse(remote)?.origin;
    match origin.host_str()?.split('.').next()? {
        "github" => Some(ForgeKind::Github),
        "gitlab" => Some(ForgeKind::Gitlab),
        "gitea" | "forgejo" | "codeberg" => Some(ForgeKind::Gitea),
        _ => None,
    }
}

/// Encodes `text` as one path segment or one query value.
pub(super) fn encode_url_component(text: &str) -> String {
    utf8_percent_encode(text, RESERVED_CHARACTERS).to_string()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn repository_url_follows_from_each_remote_form() {
        const CASES: &str = "\
            github https://github.com/o/r.git - https://api.github.com/repos/o/r
            github https://user:password@GitHub.com/o/r/ - https://api.github.com/repos/o/r
            github git@github.com:o/r.js.git - https://api.github.com/repos/o/r.js
            github ssh://git@ssh.github.com:443/o/r - https://api.github.com/repos/o/r
            github git@a.ghe.com:o/r - https://api.a.ghe.com/repos/o/r
            github git@git.example:/o/r - https://git.example/api/v3/repos/o/r
            github work:o/r https://api.github.com/ https://api.github.com/repos/o/r
            gitlab git@gitlab.com:g/s/r.git - https://gitlab.com/api/v4/projects/g%2Fs%2Fr
            gitlab ssh://git@h:2222/g/r - https://h/api/v4/projects/g%2Fr
            gitlab https://h/lab/g/r https://h/lab https://h/lab/api/v4/projects/g%2Fr
            gitlab git@h:lab/r https://h/lab/api/v4/ https://h/lab/api/v4/projects/lab%2Fr
            gitea http://h:3000/git/o/r.git - http://h:3000/git/api/v1/repos/o/r
            gitea git@h:o/r http://h:3000 http://h:3000/api/v1/repos/o/r";
        for case in CASES.lines() {
            let fields: Vec<_> = case.split_whitespace().collect();
            let (kind, api_url) = (fields[0].parse().unwrap(), Url::parse(fields[2]).ok());
            let location = ForgeLocation::from_remote(kind, fields[1], api_url.as_ref());
            assert_eq!(location.unwrap().format_repository_url(), fields[3]);
        }
        let without_owner = ForgeLocation::from_remote(ForgeKind::Gitea, "https://h/r.git", None);
        assert_eq!(without_owner, None);
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_forge_remotes(
            bytes in crate::testing::mutate_bytes(b"https://u:p@h:3000/git/owner/site.git".into()),
        ) {
            let remote = String::from_utf8_lossy(&bytes);
            let location = ForgeLocation::from_remote(ForgeKind::Gitea, &remote, None);
            let location = crate::testing::require_accepted(location)?;
            let url = Url::parse(&location.format_repository_url()).unwrap();
            prop_assert_eq!(url.origin(), location.api_url.origin());
            prop_assert_eq!((url.password(), url.query(), url.fragment()), (None, None, None));
            prop_assert_eq!(url.path().rsplit('/').nth(2), Some("repos"));
        }
    }
}
