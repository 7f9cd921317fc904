//! Pairing: the exchange with the hub, and the pairing file, which the Node bridge also uses.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorCategory, ErrorContext, Result};
use jiff::Timestamp;
use reqwest::StatusCode;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use url::Url;

use super::{
    HubClient,
    http::{self, PlainHttpPolicy},
};
use crate::{domain::ids::AgentId, secrets::Secret, util::files};

pub(super) const PAIR_AGAIN_HINT: &str = "In the hub's Agent Settings choose Rotate harness pairing, \
                                     then run `harnessctl pair` with the new link.";
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const SESSIONS_SUFFIX: &str = ".sessions";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PairingGuide {
    #[serde(default)]
    pub steps: Vec<String>,
    pub isolation_advice: Option<String>,
    respond_to: Option<String>,
    keys_url: Url,
    pub skills_url: Option<Url>,
    pub adapter: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentPairingCredentials {
    pub agent_id: AgentId,
    /// Stored verbatim, because the Node bridge appends paths to this string.
    hub_url: String,
    #[serde(serialize_with = "Secret::serialize_exposed")]
    pub bot_token: Secret,
    pub agent_room_id: String,
    #[serde(default)]
    pub respond_to: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    paired_at: Option<String>,
}

impl HubClient {
    pub async fn fetch_pairing_guide(
        &self,
        pairing_url: &str,
        plain_http: PlainHttpPolicy,
    ) -> Result<PairingGuide> {
        let guide: PairingGuide = self
            .fetch_pairing_json(parse_pairing_guide_url(pairing_url)?, plain_http)
            .await?;
        [&guide.keys_url]
            .into_iter()
            .chain(&guide.skills_url)
            .try_for_each(|url| http::require_secure_url_scheme(url, plain_http))?;
        Ok(guide)
    }

    /// Fetches the agent's keys. The hub returns the keys only once.
    pub async fn fetch_pairing_keys(
        &self,
        guide: &PairingGuide,
        plain_http: PlainHttpPolicy,
    ) -> Result<AgentPairingCredentials> {
        let keys: AgentPairingCredentials = self
            .fetch_pairing_json(guide.keys_url.clone(), plain_http)
            .await?;
        let respond_to = guide.respond_to.clone().unwrap_or_else(|| "owner".into());
        Ok(AgentPairingCredentials {
            respond_to,
            paired_at: Some(format!("{:.3}", Timestamp::now())),
            ..keys
        })
    }

    async fn fetch_pairing_json<T: DeserializeOwned>(
        &self,
        url: Url,
        plain_http: PlainHttpPolicy,
    ) -> Result<T> {
        let response = self.send_get_request(url, None, plain_http).await?;
        let status = response.status();
        let body = http::read_bounded_response_body(response, MAX_RESPONSE_BYTES).await?;
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let rejected =
            |message| Error::new(ErrorCategory::Rejected, message).with_hint(PAIR_AGAIN_HINT);
        match (json["errorType"].as_str(), status) {
            (Some("pairing_keys_already_retrieved"), _) => Err(rejected(
                "This link was used before: keys already retrieved",
            )),
            (Some("pairing_expired"), _) | (_, StatusCode::NOT_FOUND | StatusCode::GONE) => {
                Err(rejected("This pairing link has expired, or is incomplete"))
            }
            (_, StatusCode::TOO_MANY_REQUESTS) => {
                Err(Error::busy("The hub allows ten pairing requests a minute")
                    .with_hint("Wait a minute."))
            }
            (_, StatusCode::OK) => serde_json::from_value(json).map_err(|error| {
                Error::failed(format!("The response is not from a PrivOS hub: {error}"))
                    .with_hint("Copy the whole link from the hub again.")
                    .with_source(error)
            }),
            (_, status) => Err(Error::new(
                ErrorCategory::Unreachable,
                format!("The hub answered {status}"),
            )
            .with_hint("Try again in a moment.")),
        }
    }
}

/// Returns the guide's API URL. `pairing_url` is either that URL or the pairing page's URL.
fn parse_pairing_guide_url(pairing_url: &str) -> Result<Url> {
    let mut url = Url::parse(pairing_url.trim())
        .ok()
        .filter(|url| url.has_host() && (url.path() != "/" || url.query().is_some()))
        .ok_or_else(|| {
            Error::invalid_usage("That is not a pairing link").with_hint(
                "Copy it whole from the hub's Create Agent dialog, and put it in quotes.",
            )
        })?;
    if let Some((base, token)) = url.path().to_owned().split_once("/agent-harness/pair/") {
        url.set_path(&format!("{base}/api/v1/agents.harness.pairing.guide"));
        url.set_query(Some(&format!("token={}", token.trim_end_matches('/'))));
    }
    Ok(url)
}

impl AgentPairingCredentials {
    /// Loads each pairing in `directory`. An invalid file yields an error for that agent only.
    pub fn load_all_pairings(directory: &Path) -> Result<BTreeMap<AgentId, Result<Self>>> {
        files::create_private_directory(directory)?;
        let entries = fs::read_dir(directory)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .context(format_args!("Cannot read {}", directory.display()))?;
        let names = entries
            .iter()
            .filter_map(|entry| entry.file_name().into_string().ok());
        let ids = names.filter_map(|name| {
            name.strip_suffix(".json")
                .filter(|id| !id.ends_with(SESSIONS_SUFFIX))?
                .parse::<AgentId>()
                .ok()
        });
        Ok(ids
            .filter(|id| !id.is_local())
            .map(|id| (id.clone(), Self::load_from_file(directory, &id)))
            .collect())
    }

    fn load_from_file(directory: &Path, id: &AgentId) -> Result<Self> {
        let path = build_pairing_file_path(directory, id, "");
        let invalid_pairing = |reason: String| {
            Error::action_required(format!("The pairing {} {reason}", path.display()))
                .with_hint(PAIR_AGAIN_HINT)
        };
        let text = files::read_optional_text_file(&path)?.unwrap_or_default();
        // The parser's message could quote the token.
        let pairing: Self = serde_json::from_str(&text)
            .map_err(|error| invalid_pairing(format!("is damaged at line {}", error.line())))?;
        if pairing.agent_id == *id && pairing.parse_hub_url().is_ok() {
            Ok(pairing)
        } else {
            Err(invalid_pairing("has an invalid agentId or hubUrl".into()))
        }
    }

    pub fn parse_hub_url(&self) -> Result<Url> {
        let url = self
            .hub_url
            .strip_prefix("ws")
            .map_or_else(|| self.hub_url.clone(), |rest| format!("http{rest}"));
        url.parse().context("The pairing's hubUrl is invalid")
    }

    pub fn save_to_file(&self, directory: &Path) -> Result<()> {
        if self.agent_id.is_local() || self.agent_id.as_str().ends_with(SESSIONS_SUFFIX) {
            return Err(Error::failed(format!(
                "The hub's agent id `{}` is a reserved name",
                self.agent_id
            )));
        }
        files::write_file_durably(
            &build_pairing_file_path(directory, &self.agent_id, ""),
            serde_json::to_vec_pretty(self).context("Cannot encode the pairing")?,
        )
    }

    /// The path of the Node bridge's sessions file for agent `id`.
    pub fn build_legacy_sessions_file_path(directory: &Path, id: &AgentId) -> PathBuf {
        build_pairing_file_path(directory, id, SESSIONS_SUFFIX)
    }

    pub fn remove_pairing_files(directory: &Path, id: &AgentId) -> Result<()> {
        ["", SESSIONS_SUFFIX].iter().try_for_each(|suffix| {
            files::remove_path_recursively(&build_pairing_file_path(directory, id, suffix))
        })
    }
}

fn build_pairing_file_path(directory: &Path, id: &AgentId, suffix: &str) -> PathBuf {
    directory.join(format!("{id}{suffix}.json"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairing_page_url_converts_to_guide_url() {
        let expected_url = "https://hub.example/chat/api/v1/agents.harness.pairing.guide?token=T";
        for pairing_url in [
            expected_url,
            " https://hub.example/chat/agent-harness/pair/T/\n",
        ] {
            assert_eq!(
                parse_pairing_guide_url(pairing_url).unwrap().as_str(),
                expected_url
            );
        }
        assert_eq!(
            parse_pairing_guide_url("hub.example:3000")
                .unwrap_err()
                .kind,
            ErrorCategory::Usage
        );
    }
}
