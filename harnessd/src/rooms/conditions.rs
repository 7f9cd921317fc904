//! Raises and clears the conditions of a room's start, the model and the token limits, and decides
//! which conditions still apply after a change of the settings.

use std::collections::BTreeSet;

use harness_proto::{Error, ErrorCategory, text};
use jiff::ZonedDateTime;

use super::spec::{AgentConfig, RoomSpec};
use crate::{
    domain::{
        condition::{Condition, ConditionKey, ConditionKind},
        ids::{AgentId, RoomId},
        token_usage::{DailyTokenLimits, PerAgentRoomAndSender},
    },
    gateway::ModelError,
    git::GitUpstream,
    secrets,
    store::Journal,
};

const MAX_CAUSE_CHARS: usize = 1000;
const MODEL_CONDITION_KINDS: [ConditionKind; 2] =
    [ConditionKind::ModelCredential, ConditionKind::ModelQuota];

impl RoomSpec {
    pub fn build_adapter_condition_key(&self) -> ConditionKey {
        let argv = self.build_adapter_argv().unwrap_or_default();
        ConditionKey::new(ConditionKind::Adapter, &format!("{:?}", argv.first()))
    }

    /// Rooms with equal settings and variables have the same key.
    pub(super) fn build_start_condition_key(&self) -> ConditionKey {
        let mut settings = self.settings.clone();
        // The agent's own room has another default.
        settings.hub_access = None;
        let inputs = (settings, &self.variables, &self.header_variables);
        ConditionKey::new(ConditionKind::RoomStart, &format!("{inputs:?}"))
    }

    /// Raises a condition if only the owner can fix `error`, which kept the room from starting.
    pub(super) fn raise_start_condition(&self, journal: &Journal, error: &Error) {
        let adapter_key = self.build_adapter_condition_key();
        let mut conditions = journal.list_conditions(&self.agent).into_iter();
        if error.kind != ErrorCategory::ActionRequired
            || conditions.any(|condition| condition.key == adapter_key)
        {
            return;
        }
        // The cause can quote a room's file name, and a bug report omits the hint.
        let cause = secrets::redact_url_userinfo(&error.to_string());
        let cause = secrets::redact_and_truncate(&cause, MAX_CAUSE_CHARS);
        let error = Error::action_required(format!("Room {} cannot start", self.room))
            .with_hint(text::escape_to_single_line(&cause));
        let condition = Condition::new(self.build_start_condition_key(), &error);
        journal.raise_condition(&self.agent, condition);
    }

    fn build_model_condition_key(&self, kind: ConditionKind) -> ConditionKey {
        let read_key = |name: &str| {
            let stored = self
                .variables
                .get(name)
                .or(self.machine_variables.get(name));
            stored.cloned().or_else(|| std::env::var(name).ok())
        };
        let key_names = self.get_adapter_info().list_api_key_variables();
        let keys: Vec<_> = key_names.map(read_key).collect();
        let settings = &self.settings;
        let url = settings.model_url.as_ref().map(|url| url.0.as_str());
        // A usage limit can apply to one model only.
        let model = settings.model.as_ref();
        let model = model.filter(|_| kind == ConditionKind::ModelQuota);
        let inputs = format!("{} {url:?} {model:?} {keys:?}", settings.adapter);
        ConditionKey::new(kind, &inputs)
    }

    /// Raises a condition if `cause` is an error of the owner's account. `error` describes `cause`.
    pub(super) fn raise_model_condition(
        &self,
        journal: &Journal,
        cause: &ModelError,
        error: &Error,
    ) {
        let (kind, expires_at) = match cause {
            ModelError::Authentication => (ConditionKind::ModelCredential, None),
            ModelError::InsufficientCredit => (ConditionKind::ModelQuota, None),
            ModelError::UsageLimit { resets_at } => (ConditionKind::ModelQuota, *resets_at),
            _ => return,
        };
        let condition = Condition::new(self.build_model_condition_key(kind), error);
        journal.raise_condition(&self.agent, condition.with_expiry(expires_at));
    }

    pub(super) fn raise_missing_login_condition(&self, journal: &Journal) {
        let message = format!("The {} adapter is not logged in", self.settings.adapter);
        let error = Error::action_required(message).with_hint(self.get_adapter_info().login_hint);
        self.raise_model_condition(journal, &ModelError::Authentication, &error);
    }

    pub(super) fn clear_model_conditions(&self, journal: &Journal) {
        for kind in MODEL_CONDITION_KINDS {
            journal.clear_condition(&self.agent, &self.build_model_condition_key(kind));
        }
    }
}

/// Returns the key and the error of each of `limits` that `used_today` has exhausted.
fn list_exhausted_token_limits(
    room: &RoomId,
    limits: DailyTokenLimits,
    used_today: PerAgentRoomAndSender<i64>,
) -> impl Iterator<Item = (ConditionKey, Error)> {
    let payers = [
        (
            limits.agent,
            used_today.agent,
            "This agent".to_owned(),
            "start --daily-tokens".to_owned(),
        ),
        (
            limits.room,
            used_today.room,
            format!("Room {room}"),
            format!("rooms set {room} --daily-tokens"),
        ),
        (
            limits.sender,
            used_today.sender,
            "A sender".into(),
            "start --sender-daily-tokens".into(),
        ),
    ];
    payers.into_iter().filter_map(|(limit, used, payer, flag)| {
        let limit = limit.filter(|&limit| used.unsigned_abs() >= limit)?;
        let message = format!("{payer} has used up the daily limit of {limit} tokens");
        let key = ConditionKey::new(ConditionKind::TokenLimit, &message);
        let hint = format!("The limit resets at midnight. `harnessctl {flag} N` raises the limit.");
        Some((key, Error::action_required(message).with_hint(hint)))
    })
}

pub(super) fn raise_token_limit_conditions(
    journal: &Journal,
    agent: &AgentId,
    room: &RoomId,
    limits: DailyTokenLimits,
    used_today: PerAgentRoomAndSender<i64>,
) {
    for (key, error) in list_exhausted_token_limits(room, limits, used_today) {
        let midnight = ZonedDateTime::now().end_of_day().ok();
        let expires_at = midnight.map(|midnight| midnight.timestamp());
        journal.raise_condition(agent, Condition::new(key, &error).with_expiry(expires_at));
    }
}

impl AgentConfig {
    /// Clears each condition whose inputs no room of the agent has any longer.
    pub fn clear_outdated_conditions(&self, journal: &Journal) {
        let variables = self.variables.as_slice().iter();
        let rooms: BTreeSet<_> = variables
            .filter_map(|variable| variable.scope.room.clone())
            .chain(self.settings.rooms.keys().cloned())
            .chain([RoomId::for_self_test()])
            .collect();
        // Evaluated only if the agent has a condition.
        let applicable_keys = std::cell::LazyCell::new(|| {
            let keys = rooms.iter().flat_map(|room| self.list_condition_keys(room));
            keys.collect::<BTreeSet<_>>()
        });
        for Condition { key, .. } in journal.list_conditions(&self.agent) {
            if !applicable_keys.contains(&key) {
                journal.clear_condition(&self.agent, &key);
            }
        }
    }

    /// Returns the key of each condition that `room` can raise.
    fn list_condition_keys(&self, room: &RoomId) -> Vec<ConditionKey> {
        let spec = self.build_room_spec(room);
        let mut keys = vec![
            spec.build_adapter_condition_key(),
            spec.build_start_condition_key(),
        ];
        if let Some(Ok(target)) = &spec.forge {
            keys.push(target.build_condition_key());
        }
        keys.extend(MODEL_CONDITION_KINDS.map(|kind| spec.build_model_condition_key(kind)));
        let maximum_usage = PerAgentRoomAndSender {
            agent: i64::MAX,
            room: i64::MAX,
            sender: i64::MAX,
        };
        let limits = list_exhausted_token_limits(room, self.get_token_limits(room), maximum_usage);
        keys.extend(limits.map(|(key, _)| key));
        if let Some(upstream) = spec.settings.repo.as_ref().map(GitUpstream::from_repo) {
            keys.push(upstream.build_condition_key(ConditionKind::GitFetch));
            let push_key = upstream.build_condition_key(ConditionKind::GitPush);
            keys.extend(spec.settings.push.then_some(push_key));
        }
        keys
    }
}
