//! The task that owns one room: starts the adapter on demand, and runs the room's turns
//! sequentially.

mod checkout;
mod merge_check;
mod prompt;
mod thread;
mod trial;

use std::{collections::HashMap, sync::Arc, time::Duration};

use harness_proto::{Error, Result};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    domain::{
        history::{HistoryEventScope, TurnTokensAndCost},
        turn::{FinalTurnEventsAndOutcome, TurnEvent, TurnOutcome},
    },
    git::GitProgressSender,
    rooms::{
        self, AgentConfig, SharedRoomServices,
        pool::spares::SpareKeeper,
        process::{
            adapter::{AdapterProcess, FatalAdapterError, SHUTDOWN_GRACE_PERIOD},
            start::{AdapterStartOptions, start_adapter},
        },
        spec::RoomSpec,
        turn::{
            job::DispatchedTurn,
            meter::{TokenMeter, TokenMeterEvent},
        },
    },
    sandbox::PathAccess,
    util::log,
};

pub enum RoomWorkerCommand {
    Run(
        Box<DispatchedTurn>,
        oneshot::Sender<(FinalTurnEventsAndOutcome, TurnTokensAndCost)>,
    ),
    /// Start the adapter, and open the session with this key.
    Warm(String),
}

/// Runs one room's turns. The pool replaces the worker when the room's spec changes.
pub struct RoomWorker {
    services: Arc<SharedRoomServices>,
    config: Arc<AgentConfig>,
    spec: Arc<RoomSpec>,
    origin: watch::Sender<HistoryEventScope>,
    adapter: Option<AdapterProcess>,
    meter: Arc<TokenMeter>,
    /// By session key.
    faulty_sessions: HashMap<String, trial::FaultySession>,
    progress: GitProgressSender,
    spares: SpareKeeper,
    needs_new_spare: bool,
    checkout_task: Option<checkout::CheckoutTask>,
}

impl RoomWorker {
    /// The worker starts when all of `predecessors` are cancelled, and exits when the returned
    /// sender is dropped. The returned token is cancelled after the exit.
    pub fn spawn(
        services: Arc<SharedRoomServices>,
        config: Arc<AgentConfig>,
        spec: Arc<RoomSpec>,
        spares: SpareKeeper,
        predecessors: Vec<CancellationToken>,
    ) -> (mpsc::Sender<RoomWorkerCommand>, CancellationToken) {
        // Capacity 2: one `Run` command and one pending `Warm` command.
        let (sender, commands) = mpsc::channel(2);
        let exit_token = CancellationToken::new();
        let scope = spec.get_scope();
        let span = tracing::info_span!(parent: None, "room", agent = %spec.agent, room = %scope);
        let origin = watch::Sender::new(HistoryEventScope::from_scope(
            &spec.agent,
            &spec.get_scope(),
            None,
        ));
        let worker = Self {
            meter: Arc::new(TokenMeter::new(
                services.journal.clone(),
                spec.agent.clone(),
                spec.room.clone(),
            )),
            faulty_sessions: HashMap::new(),
            services,
            config,
            spec,
            origin,
            adapter: None,
            spares,
            needs_new_spare: false,
            checkout_task: None,
            progress: Default::default(),
        };
        let exit_guard = exit_token.clone().drop_guard();
        let task = async move {
            for predecessor in predecessors {
                predecessor.cancelled().await;
            }
            worker.run_room_worker_loop(commands).await;
            drop(exit_guard);
        };
        tokio::spawn(task.instrument(span));
        (sender, exit_token)
    }

    async fn run_room_worker_loop(mut self, mut commands: mpsc::Receiver<RoomWorkerCommand>) {
        let mut command = self.wait_for_worker_command(&mut commands).await;
        loop {
            command = match command {
                Some(RoomWorkerCommand::Run(job, result_sender)) => {
                    let span = tracing::info_span!("turn", turn = %job.turn.id);
                    let was_cold = self.adapter.is_none();
                    result_sender
                        .send(
                            self.run_turn_with_token_metering(*job)
                                .instrument(span)
                                .await,
                        )
                        .ok();
                    let is_node =
                        |adapter: &AdapterProcess| adapter.spec.get_adapter_info().needs_node;
                    if was_cold && self.adapter.as_ref().is_some_and(is_node) {
                        let (config, services) = (self.config.clone(), self.services.clone());
                        tokio::spawn(crate::rooms::adapter_probe::fill_adapter_compile_cache(
                            config, services,
                        ));
                    }
                    self.wait_for_worker_command(&mut commands).await
                }
                Some(RoomWorkerCommand::Warm(session)) => {
                    self.warm_session(&session, &mut commands).await
                }
                None => {
                    self.abort_checkout_task().await;
                    return self.stop_adapter(SHUTDOWN_GRACE_PERIOD).await;
                }
            };
        }
    }

    /// Waits for the next command, and discards the adapter's messages in the meantime.
    async fn wait_for_worker_command(
        &mut self,
        commands: &mut mpsc::Receiver<RoomWorkerCommand>,
    ) -> Option<RoomWorkerCommand> {
        while let Some(adapter) = &mut self.adapter {
            tokio::select! {
                biased;
                command = commands.recv() => return command,
                incoming = adapter.read_adapter_message() => match incoming {
                    Ok(incoming) => adapter.connection.handle_message_outside_turn(incoming),
                    Err(error) => {
                        let reported_error = self.stop_adapter_after_failure(error.into()).await;
                        log::warn(format_args!("Between turns: {reported_error}"));
                    }
                },
            }
        }
        commands.recv().await
    }

    /// Opens `session`, and returns the next command. If a `Run` command arrives first, warming
    /// continues until that turn is interrupted.
    async fn warm_session(
        &mut self,
        session: &str,
        commands: &mut mpsc::Receiver<RoomWorkerCommand>,
    ) -> Option<RoomWorkerCommand> {
        let idle_timeout = self.get_idle_timeout();
        let progress = self.progress.subscribe();
        let mut warm_future = Box::pin(self.ensure_adapter_and_open_session(session));
        let (mut warm_result, mut command) = tokio::select! {
            warm_result = &mut warm_future => (Some(warm_result), None),
            command = commands.recv() => (None, command),
        };
        if let Some(RoomWorkerCommand::Run(job, _)) = &mut command {
            warm_result = tokio::select! {
                warm_result = &mut warm_future => Some(warm_result),
                _ = job.wait_for_stop_before_prompt(idle_timeout, progress) => None,
            };
        }
        drop(warm_future);
        match warm_result {
            Some(Ok(())) => {}
            Some(Err(failure)) => log::warn(format_args!(
                "Cannot keep the room warm: {}",
                self.stop_adapter_after_failure(failure).await
            )),
            None => self.stop_adapter(Duration::ZERO).await,
        }
        if command.is_some() {
            command
        } else {
            self.wait_for_worker_command(commands).await
        }
    }

    async fn run_turn_with_token_metering(
        &mut self,
        mut job: DispatchedTurn,
    ) -> (FinalTurnEventsAndOutcome, TurnTokensAndCost) {
        self.origin
            .send_modify(|origin| origin.turn = Some(job.turn.id.clone()));
        let result = match self.meter.begin_turn_metering(&job.turn.sender, job.limits) {
            Ok(model_events) => {
                let (completion, usage) = self.execute_turn(&mut job, model_events).await;
                (
                    completion,
                    TurnTokensAndCost {
                        tokens: self.meter.end_turn_metering(usage.tokens),
                        ..usage
                    },
                )
            }
            Err(problem) => (
                TurnOutcome::from_error(&problem).into(),
                TurnTokensAndCost::default(),
            ),
        };
        self.origin.send_modify(|origin| origin.turn = None);
        let outcome = &result.0.outcome;
        match &outcome.error {
            Some(error) => log::warn(format_args!("Turn {}: {error}", outcome.status)),
            None => log::info(format_args!("Turn {}", outcome.status)),
        }
        result
    }

    async fn execute_turn(
        &mut self,
        job: &mut DispatchedTurn,
        mut model_events: mpsc::Receiver<TokenMeterEvent>,
    ) -> (FinalTurnEventsAndOutcome, TurnTokensAndCost) {
        let session = job.turn.session_key.clone();
        if let Err(error) = self.record_new_thread(&job.turn).await {
            return (
                TurnOutcome::from_error(&error).into(),
                TurnTokensAndCost::default(),
            );
        }
        let idle_timeout = self.get_idle_timeout();
        let was_running = self.adapter.is_some();
        let progress = self.progress.subscribe();
        if !was_running {
            job.events
                .try_send(TurnEvent::from_wait_reason("Starting"))
                .ok();
        }
        let mut has_started = false;
        let ready = async {
            has_started = true;
            self.ensure_adapter_and_open_session(&session).await?;
            merge_check::restart_branch_if_merged(&self.services, &self.config, &self.spec).await;
            Ok::<_, FatalAdapterError>(())
        };
        let ready = tokio::select! {
            biased;
            stop = job.wait_for_stop_before_prompt(idle_timeout, progress) => Err(stop),
            ready = ready => Ok(ready),
        };
        let outcome = match ready {
            Ok(Ok(())) => match self.save_attachments(&mut job.turn).await {
                Ok(attachment_blocks) => {
                    let attempt = self
                        .send_prompt_with_fallback(job, &attachment_blocks, &mut model_events)
                        .await;
                    return (attempt.completion, attempt.usage);
                }
                Err(error) => TurnOutcome::from_error(&error),
            },
            Ok(Err(failure)) => {
                TurnOutcome::from_error(&self.stop_adapter_after_failure(failure).await)
            }
            Err(stop) => {
                // Stop an adapter that was interrupted during preparation. If preparation never
                // started, a running adapter stays usable.
                if has_started || !was_running {
                    self.stop_adapter(Duration::ZERO).await;
                }
                self.handle_stop_before_prompt(stop).await
            }
        };
        self.request_spare_if_needed();
        (outcome.into(), TurnTokensAndCost::default())
    }

    /// Ensures that an adapter is running with a valid credential, and opens `session`.
    async fn ensure_adapter_and_open_session(
        &mut self,
        session: &str,
    ) -> Result<(), FatalAdapterError> {
        if let Some(adapter) = &mut self.adapter
            && (adapter.discard_pending_adapter_messages().is_err()
                || adapter.is_session_limit_reached(session)
                || adapter.has_outdated_files().await?
                || !adapter.renew_model_credential().await?)
        {
            self.stop_adapter(SHUTDOWN_GRACE_PERIOD).await;
        }
        let adapter = match &mut self.adapter {
            Some(adapter) => adapter,
            None => {
                let config = self.config.clone();
                let isolation = rooms::resolve_isolation(&config, &self.services.host).await?;
                if let Some(fallback_reason) = isolation.fallback_reason.as_ref().filter(|_| {
                    self.spec
                        .get_adapter_info()
                        .get_per_room_state_layout()
                        .is_none()
                }) {
                    let cause = format!(
                        "No sandbox works here, and nothing else can keep the {} adapter from \
                         using tools",
                        self.spec.settings.adapter
                    );
                    return Err(Error::action_required(cause)
                        .with_hint(format!(
                            "{fallback_reason} Or accept the risk with --isolation prompt."
                        ))
                        .into());
                }
                let mut spec = RoomSpec::clone(&self.spec);
                spec.settings.permissions =
                    isolation.cap_permissions_on_isolation_fallback(spec.settings.permissions);
                spec.check_adapter_supports_approval()?;
                let spec = Arc::new(spec);
                self.start_checkout_task(spec.clone(), isolation.sandbox.clone());
                self.wait_for_checkout_task().await?;
                let options = AdapterStartOptions {
                    origin: self.origin.subscribe(),
                    progress: &self.progress,
                    observer: self.meter.clone(),
                    compile_cache: (spec.workspace.compile_cache_directory(), PathAccess::Read),
                };
                let adapter = self
                    .adapter
                    .insert(start_adapter(&self.services, &spec, isolation, options).await?);
                let condition_key = self.spec.build_start_condition_key();
                self.services
                    .journal
                    .clear_condition(&spec.agent, &condition_key);
                adapter.initialize_acp_connection().await?;
                adapter
            }
        };
        adapter
            .open_session(&self.services.journal, session)
            .await?;
        self.request_spare_if_needed();
        Ok(())
    }

    async fn stop_adapter_after_failure(&mut self, failure: FatalAdapterError) -> Error {
        if matches!(&failure, FatalAdapterError::Acp(error) if error.is_auth_required()) {
            self.spec
                .raise_missing_login_condition(&self.services.journal);
        }
        match (self.adapter.take(), failure) {
            (Some(adapter), failure) => adapter.shut_down_with_error(failure).await,
            (None, FatalAdapterError::Other(error)) => {
                self.spec
                    .raise_start_condition(&self.services.journal, &error);
                error
            }
            (None, FatalAdapterError::Acp(error)) => Error::failed(format!("The adapter {error}")),
        }
    }

    /// Closes the adapter's input, and kills the adapter if still running after `grace_period`.
    async fn stop_adapter(&mut self, grace_period: Duration) {
        if let Some(adapter) = self.adapter.take() {
            adapter.shut_down(grace_period).await;
        }
    }

    fn get_idle_timeout(&self) -> Duration {
        Duration::from_secs(self.spec.settings.idle_timeout.get().into())
    }
}
