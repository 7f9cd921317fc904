//! Opens a conversation's ACP session: reuses a live session, reopens a stored one, or creates one.
//!
//! Only `!new` discards a stored session outright. After a failure, a new session is a trial, and
//! the stored session stays until the trial has completed a turn.

use harness_proto::Error;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    adapter::{AdapterProcess, FatalAdapterError, OpenAdapterSession},
    project,
};
use crate::{
    acp::{
        MAX_ID_BYTES,
        messages::NewSessionResponse,
        {self},
    },
    adapters::PreambleDelivery,
    secrets,
    store::{Journal, StoredSession},
    util::{log, sha256},
};

/// Claude runs one process per live session.
const MAX_LIVE_SESSIONS: usize = 4;
/// An adapter that cannot close sessions is restarted at this session count.
const MAX_UNCLOSED_SESSIONS: usize = 32;

impl AdapterProcess {
    /// Whether opening a session for `key` would exceed `MAX_UNCLOSED_SESSIONS`.
    pub fn is_session_limit_reached(&self, key: &str) -> bool {
        self.sessions.len() >= MAX_UNCLOSED_SESSIONS
            && self.sessions.iter().all(|session| session.key != key)
    }

    /// Opens the session for `key`, and moves that session to the end of `sessions`.
    pub async fn open_session(
        &mut self,
        journal: &Journal,
        key: &str,
    ) -> Result<(), FatalAdapterError> {
        let (adapter, directory) = self.get_session_adapter_and_directory();
        let stored = journal.find_stored_session(&self.spec.agent, key, &adapter, &directory);
        let has_stored_session = stored
            .as_ref()
            .is_some_and(|stored| !stored.is_pending_restart());
        let restart = stored.filter(|_| !has_stored_session);
        if restart.is_some() {
            self.close_sessions(|session| session.key == key);
        }
        if let Some(index) = self.sessions.iter().position(|session| session.key == key) {
            self.sessions[index..].rotate_left(1);
            return Ok(());
        }
        if self.sessions.len() >= MAX_LIVE_SESSIONS && self.capabilities.supports_session_close() {
            let oldest_key = self.sessions[0].key.clone();
            self.close_sessions(|session| session.key == oldest_key);
        }
        let session = match self.reopen_stored_session(journal, key).await? {
            Some(StoredSession {
                acp_id: id,
                prompted,
                preamble,
                cost_usd,
                ..
            }) => {
                let needs_preamble = self.spec.get_adapter_info().preamble_delivery
                    != PreambleDelivery::SessionMeta
                    && preamble != Some(self.hash_preamble());
                OpenAdapterSession {
                    key: key.into(),
                    id,
                    is_fresh: !prompted,
                    needs_preamble,
                    needs_history: !prompted,
                    is_trial: false,
                    cost_usd,
                }
            }
            None => {
                let needs_history = restart.is_none_or(|restart| !restart.prompted);
                let session = self
                    .create_acp_session(key, needs_history, has_stored_session)
                    .await?;
                if !session.is_trial {
                    journal.store_session(&self.spec.agent, key, self.to_stored_session(&session));
                }
                session
            }
        };
        self.activate_session(session).await
    }

    /// Opens a trial session for `key` at the end of `sessions`, beside the current session.
    pub async fn open_trial_session(
        &mut self,
        key: &str,
        needs_history: bool,
    ) -> Result<(), FatalAdapterError> {
        let session = self.create_acp_session(key, needs_history, true).await?;
        self.activate_session(session).await
    }

    /// Closes the last session if that session is a trial beside another session of the same key.
    pub fn discard_trial_session(&mut self) {
        if let Some((last, others)) = self.sessions.split_last()
            && others.iter().any(|session| session.key == last.key)
            && let Some(trial) = self.sessions.pop()
        {
            self.send_close_request(&trial);
        }
    }

    /// If the last session is a trial, replaces the earlier session of the same key with the trial.
    pub fn commit_trial_session(&mut self, journal: &Journal) {
        let Some(mut session) = self.sessions.pop_if(|session| session.is_trial) else {
            return;
        };
        session.is_trial = false;
        self.close_sessions(|earlier| earlier.key == session.key);
        let replacement = StoredSession {
            preamble: Some(self.hash_preamble()),
            ..self.to_stored_session(&session)
        };
        journal.update_stored_session(&self.spec.agent, &session.key, |stored| {
            // A `!new` that arrived during the turn takes precedence.
            if !stored.is_pending_restart() {
                *stored = replacement;
            }
        });
        self.sessions.push(session);
    }

    fn close_sessions(&mut self, is_selected: impl Fn(&OpenAdapterSession) -> bool) {
        let selected: Vec<_> = self
            .sessions
            .extract_if(.., |session| is_selected(session))
            .collect();
        for session in &selected {
            self.send_close_request(session);
        }
    }

    fn send_close_request(&mut self, session: &OpenAdapterSession) {
        if self.capabilities.supports_session_close() {
            self.connection
                .send_request("session/close", json!({"sessionId": session.id}));
        }
    }

    /// Sends the driver's requests for an opened session, and appends `session` to `sessions`.
    async fn activate_session(
        &mut self,
        session: OpenAdapterSession,
    ) -> Result<(), FatalAdapterError> {
        for (method, mut params) in self.setup.session_open_requests.clone() {
            params["sessionId"] = session.id.clone().into();
            self.connection
                .send_request_and_wait::<IgnoredAny>(method, params)
                .await?;
        }
        if let Some((method, mut params)) = self
            .setup
            .optional_request
            .clone()
            .filter(|_| session.is_fresh)
        {
            params["sessionId"] = session.id.clone().into();
            self.connection.send_request(method, params);
        }
        self.sessions.push(session);
        Ok(())
    }

    /// Opens an unused session, to check that the adapter works.
    pub async fn open_probe_session(&mut self) -> Result<(), FatalAdapterError> {
        let params = self.build_acp_session_params(true);
        self.connection
            .send_request_and_wait::<NewSessionResponse>("session/new", params)
            .await?;
        Ok(())
    }

    /// Persists a turn's changes to the last session. `before` is the session at the turn's start.
    ///
    /// Unless the prompt `was_accepted`, the next prompt repeats the preamble and the history.
    pub fn persist_session_after_turn(
        &mut self,
        journal: &Journal,
        before: &OpenAdapterSession,
        was_accepted: bool,
    ) {
        let is_preamble_delivered = was_accepted && (before.is_fresh || before.needs_preamble);
        let digest = is_preamble_delivered.then(|| self.hash_preamble());
        let Some(session) = self.sessions.last_mut() else {
            return;
        };
        if was_accepted {
            session.is_fresh = false;
            session.needs_history = false;
            session.needs_preamble = false;
        }
        if !session.is_trial && (is_preamble_delivered || session.cost_usd != before.cost_usd) {
            journal.update_stored_session(&self.spec.agent, &session.key, |stored| {
                stored.prompted |= was_accepted;
                stored.preamble = digest.or(stored.preamble.take());
                stored.cost_usd = session.cost_usd;
            });
        }
    }

    async fn reopen_stored_session(
        &mut self,
        journal: &Journal,
        key: &str,
    ) -> Result<Option<StoredSession>, FatalAdapterError> {
        let Some(method) = self.capabilities.get_session_reopen_method() else {
            return Ok(None);
        };
        let (adapter, directory) = self.get_session_adapter_and_directory();
        let stored = journal.find_stored_session(&self.spec.agent, key, &adapter, &directory);
        // An adapter may keep a session's original working directory, and ignore a new `cwd`.
        let is_usable = |stored: &StoredSession| {
            !stored.is_pending_restart()
                && (self.is_session_directory_the_clone() || !stored.in_clone)
        };
        let Some(stored) = stored.filter(is_usable) else {
            return Ok(None);
        };
        let mut params = self.build_acp_session_params(stored.in_clone);
        params["sessionId"] = stored.acp_id.clone().into();
        match self
            .connection
            .send_request_and_wait::<IgnoredAny>(method, params)
            .await
        {
            Ok(_) => {
                if stored.adapter.is_none() || stored.directory.is_none() {
                    journal.update_stored_session(&self.spec.agent, key, |session| {
                        session.adapter = Some(adapter);
                        session.directory = Some(directory);
                    });
                }
                Ok(Some(stored))
            }
            // An authentication error is not a fault of the session, so the session is kept.
            Err(refusal @ acp::AcpError::ErrorResponse(_)) if !refusal.is_auth_required() => {
                let refusal = secrets::redact_and_truncate(&refusal.to_string(), 1000);
                log::info(format_args!(
                    "Starting a new session: on the request to reopen the stored session, the \
                     adapter {refusal}"
                ));
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn create_acp_session(
        &mut self,
        key: &str,
        needs_history: bool,
        is_trial: bool,
    ) -> Result<OpenAdapterSession, FatalAdapterError> {
        let NewSessionResponse { session_id } = self
            .connection
            .send_request_and_wait("session/new", self.build_acp_session_params(true))
            .await?;
        if session_id.len() > MAX_ID_BYTES {
            let message = format!("The adapter's session id is over {MAX_ID_BYTES} bytes");
            return Err(Error::failed(message).into());
        }
        let needs_preamble =
            self.spec.get_adapter_info().preamble_delivery == PreambleDelivery::FirstBlock;
        Ok(OpenAdapterSession {
            key: key.into(),
            id: session_id,
            is_fresh: true,
            needs_preamble,
            needs_history,
            is_trial,
            cost_usd: Some(0.0),
        })
    }

    /// Converts a `session` that this process has created.
    fn to_stored_session(&self, session: &OpenAdapterSession) -> StoredSession {
        let (adapter, directory) = self.get_session_adapter_and_directory();
        StoredSession {
            acp_id: session.id.clone(),
            adapter: Some(adapter),
            directory: Some(directory),
            prompted: !session.needs_history,
            cost_usd: session.cost_usd,
            in_clone: self.is_session_directory_the_clone(),
            preamble: None,
        }
    }

    /// Returns the digest that shows whether a stored session has received the current preamble.
    pub fn hash_preamble(&self) -> String {
        sha256::compute_short_sha256_hex(&self.preamble)
    }

    fn is_session_directory_the_clone(&self) -> bool {
        project::get_session_working_directory(&self.spec) != self.spec.get_room_directory()
    }

    fn get_session_adapter_and_directory(&self) -> (String, String) {
        (
            self.spec.settings.adapter.to_string(),
            self.spec.get_room_directory().display().to_string(),
        )
    }

    /// Builds the parameters for new, load and resume alike, because adapters do not persist them.
    fn build_acp_session_params(&self, in_clone: bool) -> Value {
        let directory = if in_clone {
            project::get_session_working_directory(&self.spec)
        } else {
            self.spec.get_room_directory()
        };
        let mut params =
            json!({"cwd": directory.display().to_string(), "mcpServers": self.mcp_servers});
        if !self.setup.session_meta.is_null() {
            params["_meta"] = self.setup.session_meta.clone();
        }
        if self.spec.get_adapter_info().preamble_delivery == PreambleDelivery::SessionMeta {
            params["_meta"]["systemPrompt"] = json!({"append": self.preamble});
        }
        params
    }
}
