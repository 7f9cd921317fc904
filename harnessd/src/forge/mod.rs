//! Pull requests on GitHub, GitLab and Gitea: the tools that a session gets, and the polling of
//! open pull requests. The forge's token stays in the daemon.

mod api;
mod mcp;
mod poller;
mod records;
mod report;
mod target;
mod text;
mod tracking;

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
};

use api::ApiSessionState;
pub use api::Forge;
use harness_proto::Result;
pub use mcp::{
    ForgeApprovalRequest, ForgeMcpService, ForgeScope, ForgeTool, ForgeTurn, ForgeTurnSender,
    MOUNT_PATH, SERVER_NAME,
};
pub use poller::{PollerHost, PullRequestPoller};
pub use records::ScopePullRequests;
pub use report::format_chat_summary;
pub use target::{ForgeLocation, ForgeTarget, TOKEN_VARIABLE, suggest_forge_kind};
pub use text::format_inline_code;
use tokio::sync::watch;

use crate::secrets::Secret;

/// The number of tokens whose cache and rate limit are kept. The least recently used is evicted.
const MAX_SESSIONS: usize = 32;

type ApiSession = ((url::Url, Secret), Arc<Mutex<ApiSessionState>>);

/// The daemon's connections to forges. Users of one token share a cache and a rate limit.
#[derive(Clone, Default)]
pub struct ForgeRegistry {
    sessions: Arc<Mutex<VecDeque<ApiSession>>>,
    /// Changes when a pull request becomes open, which wakes the pollers.
    openings: watch::Sender<()>,
}

impl ForgeRegistry {
    pub fn open_forge(&self, target: &ForgeTarget) -> Box<dyn Forge> {
        let key = (target.location.api_url.clone(), target.token.clone());
        let mut sessions = self.sessions.lock().unwrap_or_else(PoisonError::into_inner);
        let index = sessions.iter().position(|(other, _)| *other == key);
        let session = index.and_then(|index| sessions.remove(index));
        let state = session.map(|(_, state)| state).unwrap_or_default();
        sessions.truncate(MAX_SESSIONS - 1);
        sessions.push_front((key, state.clone()));
        api::create_forge(target.clone(), state)
    }

    /// Checks that the token of `target` can open pull requests.
    pub async fn check_token_access(&self, target: &ForgeTarget) -> Result<()> {
        let result = self.open_forge(target).check_token_access().await;
        result.map_err(|failure| match failure.status {
            Some(404) => failure.error.with_hint(format!(
                "Check --repo, --forge and --forge-url, and that the token can see the \
                 repository. {}",
                target.location.format_token_hint()
            )),
            _ => failure.error,
        })
    }
}
