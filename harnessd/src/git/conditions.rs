//! Raises a condition when the owner's Git cannot access an upstream.

use std::sync::Arc;

use harness_proto::{Error, Result};

use super::{command::HostGitRunner, upstream::GitUpstream};
use crate::{
    domain::{
        condition::{Condition, ConditionKey, ConditionKind},
        ids::AgentId,
    },
    store::Journal,
};

/// The messages of curl, OpenSSH and harnessd for an outage, which no locale translates. Every
/// other failure is reported to the owner.
const OUTAGE_MESSAGES: [&str; 20] = [
    "Connection reset",
    "kex_exchange_identification",
    "closed by remote host",
    "non-properly terminated",
    "Error in the pull function",
    "SSL_ERROR_SYSCALL",
    "unexpected eof while reading",
    "Send failure",
    "HTTP2 framing layer",
    "CONNECT tunnel failed, response 5",
    "Could not resolve",
    "Failed to connect",
    "connect to host",
    "timed out",
    "Operation too slow",
    "Recv failure",
    "Empty reply from server",
    "RPC failed; curl",
    "returned error: 429",
    "returned error: 5",
];

impl GitUpstream {
    pub fn build_condition_key(&self, kind: ConditionKind) -> ConditionKey {
        ConditionKey::new(kind, &self.url)
    }
}

/// `kind` is `GitFetch` or `GitPush`. `failure` is Git's error output, or `None` on success.
fn update_access_condition(
    journal: &Journal,
    agent: &AgentId,
    upstream: &GitUpstream,
    kind: ConditionKind,
    failure: Option<&str>,
) {
    let key = upstream.build_condition_key(kind);
    let Some(output) = failure else {
        return journal.clear_condition(agent, &key);
    };
    let is_outage = OUTAGE_MESSAGES.iter().any(|text| output.contains(text));
    if is_outage || upstream.local_path().is_some() {
        return;
    }
    let operation = match kind {
        ConditionKind::GitPush => "push to",
        _ => "fetch",
    };
    let name = upstream.get_repository_name();
    let error = Error::action_required(format!(
        "Git cannot {operation} the repository {name} with the owner's credentials"
    ))
    .with_hint(
        "Check the Git password, token or SSH key on the machine that runs harnessd. \
         `harnessctl doctor` tries again, and shows Git's error.",
    );
    journal.raise_condition(agent, Condition::new(key, &error));
}

impl HostGitRunner {
    /// Makes each fetch and push raise or clear a condition of `agent`.
    pub fn with_access_conditions(mut self, journal: &Journal, agent: &AgentId) -> Self {
        let (journal, agent) = (journal.clone(), agent.clone());
        self.access_observer = Some(Arc::new(move |url, kind, failure| {
            let upstream = GitUpstream {
                url: url.into(),
                is_named_by_remote: false,
            };
            update_access_condition(&journal, &agent, &upstream, kind, failure);
        }));
        self
    }

    pub(super) fn record_access<T>(
        &self,
        upstream: &GitUpstream,
        kind: ConditionKind,
        result: &Result<T>,
    ) {
        if let Some(observe) = &self.access_observer {
            let failure = result.as_ref().err().map(|error| error.message.as_str());
            observe(&upstream.url, kind, failure);
        }
    }

    /// A push is a success of access if the upstream reported on any ref, even with a rejection.
    pub(super) fn record_push_output(&self, upstream: &GitUpstream, stdout: &str, stderr: &str) {
        if let Some(observe) = &self.access_observer {
            let failure = (!stdout.contains('\t')).then_some(stderr);
            observe(&upstream.url, ConditionKind::GitPush, failure);
        }
    }
}
