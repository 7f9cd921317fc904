//! The names on a scope's commits. The author is the person who asked. The committer and the email
//! are the owner's, as the owner's Git resolves the identity for the repository.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use harness_proto::{ErrorContext, Result, text};
use tokio::sync::watch;

use super::{
    GitUpstream, HostGitRunner,
    config::{AUTHOR_CONFIG_FILE, quote_git_config_value},
};
use crate::{
    domain::{
        history::HistoryEventScope,
        outbox::Conversation,
        turn::{MessageSender, Turn},
    },
    secrets::Redactor,
    util::{env::EnvVariableMap, files},
};

const IDENTITY_CACHE_TTL: Duration = Duration::from_secs(60);
const MAX_AUTHOR_NAME_CHARACTERS: usize = 100;

/// By repository URL, which is empty for no repository.
static IDENTITY_CACHE: Mutex<BTreeMap<String, (Instant, EnvVariableMap)>> =
    Mutex::new(BTreeMap::new());

/// Tells the Git service of an adapter's process which turn is running.
#[derive(Clone)]
pub struct GitTurnTracker {
    origin: watch::Receiver<HistoryEventScope>,
    state: Arc<Mutex<GitTurnState>>,
}

#[derive(Default)]
struct GitTurnState {
    /// `None` if the process has no Git service.
    config_directory: Option<PathBuf>,
    /// The content of the author file.
    author_config: String,
    requester: Option<TurnRequester>,
}

#[derive(Clone)]
pub(super) struct TurnRequester {
    /// The username and id.
    pub sender: String,
    pub conversation: Conversation,
    pub redactor: Redactor,
    /// Whether an owner can decide a proposal in the agent's room.
    pub has_chat_owner: bool,
}

impl GitTurnTracker {
    pub fn new(origin: watch::Receiver<HistoryEventScope>) -> Self {
        Self {
            origin,
            state: Arc::default(),
        }
    }

    /// Makes the sender of `turn` the author of the process's next commits.
    pub async fn begin_turn(
        &self,
        turn: &Turn,
        redactor: &Redactor,
        has_chat_owner: bool,
    ) -> Result<()> {
        let name = quote_git_config_value(&format_author_name(&turn.sender));
        let config = format!("[author]\nname = {name}\n");
        let directory = {
            let mut state = self.lock_state();
            state.requester = Some(TurnRequester {
                sender: turn.sender.format_username_with_id(),
                conversation: Conversation::from_turn(turn),
                redactor: redactor.clone(),
                has_chat_owner,
            });
            let directory = state.config_directory.clone();
            directory.filter(|_| state.author_config != config)
        };
        let Some(directory) = directory else {
            return Ok(());
        };
        let tracker = self.clone();
        files::run_blocking(move || {
            super::config::replace_config_file(&directory.join(AUTHOR_CONFIG_FILE), &config)
                .context("Cannot set the author of the turn's commits")?;
            tracker.lock_state().author_config = config;
            Ok(())
        })
        .await
    }

    pub(super) fn set_config_directory(&self, directory: &Path) {
        self.lock_state().config_directory = Some(directory.into());
    }

    /// Returns the running turn, and the requester of the latest turn.
    pub(super) fn get_current_turn(&self) -> (HistoryEventScope, Option<TurnRequester>) {
        let requester = self.lock_state().requester.clone();
        (self.origin.borrow().clone(), requester)
    }

    fn lock_state(&self) -> MutexGuard<'_, GitTurnState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns `NAME (USERNAME)`, without the characters that Git forbids in a name.
fn format_author_name(sender: &MessageSender) -> String {
    let sanitize = |name: &str| {
        let name = text::truncate_chars(name, MAX_AUTHOR_NAME_CHARACTERS);
        let name = text::escape_to_single_line(name.replace(['<', '>'], "").trim());
        name.contains(char::is_alphanumeric).then_some(name)
    };
    let name = sender.name.as_deref().and_then(sanitize);
    match (name, sender.username.as_deref().and_then(sanitize)) {
        (Some(name), Some(username)) if name != username => format!("{name} ({username})"),
        (Some(name), _) | (None, Some(name)) => name,
        (None, None) => sanitize(&sender.id).unwrap_or_else(|| "unknown".into()),
    }
}

/// Returns the owner's names and emails as Git's environment variables. `open_git` is awaited only
/// if the cache has no result. Empty if Git is not installed.
pub async fn read_owner_identity_variables(
    open_git: impl Future<Output = Result<HostGitRunner>>,
    upstream: Option<&GitUpstream>,
) -> EnvVariableMap {
    let lock_cache = || {
        IDENTITY_CACHE
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    };
    let key = upstream.map(GitUpstream::build_url_without_credentials);
    let key = key.unwrap_or_default();
    lock_cache().retain(|_, (cached_at, _)| cached_at.elapsed() < IDENTITY_CACHE_TTL);
    if let Some((_, variables)) = lock_cache().get(&key) {
        return variables.clone();
    }
    let Ok(git) = open_git.await else {
        return EnvVariableMap::new();
    };
    let pattern = r"^(user|author|committer)\.(name|email)$";
    let arguments = ["--get-regexp", pattern];
    let config = git.query_owner_config(upstream, &arguments).await;
    let mut variables = EnvVariableMap::new();
    for role in ["author", "committer"] {
        for field in ["name", "email"] {
            let get_value = |section| config.get(&format!("{section}.{field}"));
            if let Some(value) = get_value(role).or_else(|| get_value("user")) {
                variables.insert(format!("GIT_{role}_{field}").to_uppercase(), value.clone());
            }
        }
    }
    lock_cache().insert(key, (Instant::now(), variables.clone()));
    variables
}

impl HostGitRunner {
    pub async fn has_committer_identity(&self, upstream: &GitUpstream) -> bool {
        let arguments = ["--get-regexp", r"^(user|committer)\.(name|email)$"];
        let config = self.query_owner_config(Some(upstream), &arguments).await;
        let has_field = |suffix: &str| config.keys().any(|key| key.ends_with(suffix));
        has_field(".name") && has_field(".email")
    }

    pub async fn is_commit_signing_enabled(&self, upstream: &GitUpstream) -> bool {
        let arguments = ["--type=bool", "--get-regexp", r"^commit\.gpgsign$"];
        let config = self.query_owner_config(Some(upstream), &arguments).await;
        config.values().any(|value| value == "true")
    }

    /// Runs `git config` with `arguments` where the conditions of `includeIf` hold as for a clone
    /// of `upstream`: inside a local repository, and otherwise with the URL as a remote.
    pub(super) async fn query_owner_config(
        &self,
        upstream: Option<&GitUpstream>,
        arguments: &[&str],
    ) -> BTreeMap<String, String> {
        let local_path = upstream.and_then(GitUpstream::local_path);
        let arguments = [&["config", "-z"], arguments].concat();
        let mut command = self.build_git_command(local_path.unwrap_or("/".as_ref()), &arguments);
        if let Some(upstream) = upstream.filter(|_| local_path.is_none()) {
            let url = upstream.build_url_without_credentials();
            command = command.with_git_config("remote.origin.url", &url);
        }
        super::remotes::parse_git_config_listing(command.run_for_stdout().await.ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn author_name_from_any_sender_is_valid_for_git() {
        for (name, username, expected) in [
            (Some("Zoë Lee"), Some("zoe"), "Zoë Lee (zoe)"),
            (
                Some("Owner <owner@example.org>"),
                None,
                "Owner owner@example.org",
            ),
            (Some("..."), Some("zoe"), "zoe"),
            (None, None, "u1"),
        ] {
            let sender = MessageSender {
                id: "u1".into(),
                name: name.map(Into::into),
                username: username.map(Into::into),
            };
            assert_eq!(format_author_name(&sender), expected);
        }
    }
}
