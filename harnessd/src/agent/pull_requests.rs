//! Runs the agent's poller, answers `!pr`, and checks the forge settings.

use std::time::Duration;

use futures_util::future::join_all;
use harness_proto::{Error, Result, names::CheckResult};

use super::AgentHandle;
use crate::{
    domain::{
        ids::RoomId,
        scope::ScopeId,
        status::{DoctorCheckResult, SettingsNotice},
        turn::{Turn, TurnEventStream, TurnRequestHandler},
    },
    forge::{self, ForgeTarget, PollerHost, PullRequestPoller},
    rooms::{self, RoomSpec},
    store::AgentServeState,
};

const CHECK_NAME: &str = "forge";
const CHECK_TIMEOUT: Duration = Duration::from_secs(15);

impl AgentHandle {
    pub(super) async fn run_pull_request_poller(self) {
        let settings_changes = self.desired.subscribe();
        let poller = PullRequestPoller {
            agent: self.id.clone(),
            registry: self.services.forges.clone(),
            journal: self.services.journal.clone(),
            host: self,
        };
        poller.run_poll_loop(settings_changes).await;
    }

    pub(super) async fn build_pull_request_reply(&self, turn: &Turn) -> Result<String> {
        let config = self.get_config();
        let spec =
            config.build_scope_spec(&config.resolve_turn_scope(&self.services.journal, turn));
        let Some(records) = spec.open_pull_requests(&self.services) else {
            return Ok("This room has no forge. The owner can set --repo and --forge.".into());
        };
        let records = records?;
        match (
            forge::format_chat_summary(&records).await,
            records.get_latest_record(),
        ) {
            (Ok(Some(summary)), _) => Ok(summary),
            (Err(failure), Some(record)) => Ok(format!(
                "Pull request #{} was {} when last read. The forge cannot be read now: {}\n{}",
                record.number,
                record.state,
                forge::format_inline_code(&failure.error.message),
                record.url
            )),
            _ => Ok("There is no pull request here yet. Ask the agent to open one.".into()),
        }
    }

    /// Returns the results of [`Self::run_forge_checks`] as notices for `start`.
    pub async fn list_forge_notices(&self) -> Vec<SettingsNotice> {
        let build_notice = |check: DoctorCheckResult| {
            let error = Error::failed(check.detail);
            let text = check
                .hint
                .into_iter()
                .fold(error, Error::with_hint)
                .to_string();
            match check.result {
                CheckResult::Ok => SettingsNotice::info(text),
                CheckResult::Warn | CheckResult::Fail => SettingsNotice::warning(text),
            }
        };
        self.run_forge_checks()
            .await
            .into_iter()
            .map(build_notice)
            .collect()
    }

    /// Checks each distinct forge of the agent and of the rooms that have settings or variables.
    pub async fn run_forge_checks(&self) -> Vec<DoctorCheckResult> {
        let config = self.get_config();
        let variables = config.variables.as_slice().iter().filter(|variable| {
            variable.scope.agent == self.id && variable.name == forge::TOKEN_VARIABLE
        });
        let rooms = variables.filter_map(|variable| variable.scope.room.as_ref());
        let mut specs = vec![config.build_default_room_spec()];
        for room in rooms.chain(config.settings.rooms.keys()) {
            let spec = config.build_room_spec(room);
            let is_same = |other: &RoomSpec| {
                other.forge == spec.forge && other.settings.repo == spec.settings.repo
            };
            if !specs.iter().any(is_same) {
                specs.push(spec);
            }
        }
        if config.has_any_forge() && specs.iter().all(|spec| spec.forge.is_none()) {
            let error = Error::action_required("--forge has no effect without --repo");
            return vec![DoctorCheckResult::warn(CHECK_NAME, &error)];
        }
        let checks = join_all(specs.iter().map(|spec| self.check_forge_of_room(spec))).await;
        checks.into_iter().flatten().collect()
    }

    async fn check_forge_of_room(&self, spec: &RoomSpec) -> Option<DoctorCheckResult> {
        let settings = &spec.settings;
        let target = match &spec.forge {
            Some(Ok(target)) => target,
            Some(Err(error)) => return Some(DoctorCheckResult::fail(CHECK_NAME, error)),
            None => {
                let kind = forge::suggest_forge_kind(settings.repo.as_ref()?)?;
                let advice = format!("With --forge {kind}, the agent can open pull requests");
                return Some(DoctorCheckResult::ok(CHECK_NAME, advice));
            }
        };
        let check = self.services.forges.check_token_access(target);
        let result = tokio::time::timeout(CHECK_TIMEOUT, check)
            .await
            .unwrap_or_else(|_| {
                let (url, seconds) = (&target.location.api_url, CHECK_TIMEOUT.as_secs());
                Err(Error::failed(format!(
                    "{url} did not answer within {seconds} s"
                )))
            });
        let detail = format!(
            "The forge token has access to {}",
            target.location.repository_path
        );
        let check = DoctorCheckResult::from_result(CHECK_NAME, result, &detail);
        if check.result == CheckResult::Ok && !settings.push {
            let error = Error::action_required(format!("{detail}, and --push is off"))
                .with_hint("To let the agent open pull requests, run `harnessctl start --push`.");
            return Some(DoctorCheckResult::warn(CHECK_NAME, &error));
        }
        Some(check)
    }
}

impl PollerHost for AgentHandle {
    fn get_poll_interval(&self) -> Option<Duration> {
        let seconds = self.get_config().settings.forge_poll.get();
        let is_served = self.id.is_local() || self.get_serve_state() == AgentServeState::Started;
        is_served.then_some(Duration::from_secs(seconds.into()))
    }

    fn get_forge_target(&self, room: &RoomId) -> Option<ForgeTarget> {
        self.get_config().build_room_spec(room).forge?.ok()
    }

    fn get_follow_up_limit(&self, room: &RoomId) -> u16 {
        let spec = self.get_config().build_room_spec(room);
        if spec.has_forge_tools() {
            spec.settings.follow_up
        } else {
            0
        }
    }

    async fn is_scope_idle(&self, scope: &ScopeId) -> bool {
        self.pool
            .list_pooled_room_statuses()
            .await
            .is_ok_and(|rooms| {
                let room = rooms.iter().find(|room| room.id == *scope);
                room.is_none_or(|room| room.running_turn.is_none() && room.queued_count == 0)
            })
    }

    async fn start_follow_up_turn(&self, turn: Turn) -> Option<TurnEventStream> {
        let accepted = self.create_chat_command_handler().start_turn(turn).await;
        Some(accepted.ok()?.events)
    }

    async fn detect_merge_conflict(
        &self,
        scope: &ScopeId,
        base: &str,
        commits: &[String; 2],
    ) -> Result<bool> {
        let spec = self.get_config().build_scope_spec(scope);
        rooms::detect_merge_conflict(&self.services, &spec, base, commits).await
    }
}
