//! The task that keeps one spare checkout for each room that has threads. Builds one at a time.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use harness_proto::{
    Error, Result,
    names::{MachinePolicy, ScopeMode},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
};

use crate::{
    domain::{
        history::HistoryEventScope,
        ids::RoomId,
        scope::{ScopeId, ThreadKey},
    },
    rooms::{
        self, AgentConfig, SharedRoomServices,
        pool::setup::{self, SetupContext},
    },
    util::{disk, files, log},
    workspace::threads::CheckoutStage,
};

const COMMAND_CAPACITY: usize = 256;
/// The time for an aborted build's processes and file operations to end before the deletion.
const ABORT_GRACE_PERIOD: Duration = Duration::from_secs(1);

enum SpareCommand {
    Build(Vec<RoomId>),
    Reconcile,
    StopBuilding,
}

/// The task exits when the last handle is dropped.
#[derive(Clone)]
pub struct SpareKeeper(mpsc::Sender<SpareCommand>);

impl SpareKeeper {
    pub fn spawn(
        services: Arc<SharedRoomServices>,
        config_receiver: watch::Receiver<Arc<AgentConfig>>,
    ) -> Self {
        let (sender, commands) = mpsc::channel(COMMAND_CAPACITY);
        let state = SpareKeeperState {
            services,
            queued_rooms: VecDeque::new(),
            build: None,
            is_serving: false,
        };
        tokio::spawn(state.run_spare_keeper_loop(config_receiver, commands));
        Self(sender)
    }

    /// Builds a spare for each of `rooms` that needs one. A failed build is not retried before the
    /// next request.
    pub fn request_spares(&self, rooms: Vec<RoomId>) {
        self.0.try_send(SpareCommand::Build(rooms)).ok();
    }

    /// Aborts the running build if the room no longer needs a spare.
    pub fn request_reconciliation(&self) {
        self.0.try_send(SpareCommand::Reconcile).ok();
    }

    /// Aborts the running build, and starts none before the next request.
    pub fn stop_building(&self) {
        self.0.try_send(SpareCommand::StopBuilding).ok();
    }
}

struct RunningBuild {
    scope: ScopeId,
    fingerprint: String,
    task: JoinHandle<()>,
}

impl Drop for RunningBuild {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct SpareKeeperState {
    services: Arc<SharedRoomServices>,
    queued_rooms: VecDeque<RoomId>,
    build: Option<RunningBuild>,
    is_serving: bool,
}

impl SpareKeeperState {
    async fn run_spare_keeper_loop(
        mut self,
        mut config_receiver: watch::Receiver<Arc<AgentConfig>>,
        mut commands: mpsc::Receiver<SpareCommand>,
    ) {
        loop {
            let config = config_receiver.borrow_and_update().clone();
            self.abort_outdated_build(&config).await;
            self.delete_unusable_spares(&config).await;
            self.start_next_build(&config);
            let wait_for_build = async { Some((&mut self.build.as_mut()?.task).await) };
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(SpareCommand::Build(rooms)) => {
                        self.is_serving = true;
                        rooms.into_iter().for_each(|room| self.enqueue_room(room));
                    }
                    Some(SpareCommand::Reconcile) => {}
                    Some(SpareCommand::StopBuilding) => {
                        self.is_serving = false;
                        self.queued_rooms.clear();
                    }
                    None => return,
                },
                Ok(()) = config_receiver.changed() => {}
                Some(_) = wait_for_build => self.build = None,
            }
        }
    }

    fn enqueue_room(&mut self, room: RoomId) {
        if self.is_serving && !self.queued_rooms.contains(&room) {
            self.queued_rooms.push_back(room);
        }
    }

    async fn abort_outdated_build(&mut self, config: &AgentConfig) {
        let is_serving = self.is_serving;
        let outdated = self.build.take_if(|build| {
            let fingerprint = find_required_fingerprint(config, &build.scope.room);
            !is_serving || fingerprint.as_ref() != Some(&build.fingerprint)
        });
        if let Some(room) = outdated.map(|build| build.scope.room.clone()) {
            self.enqueue_room(room);
            tokio::time::sleep(ABORT_GRACE_PERIOD).await;
        }
    }

    /// Deletes each spare that is unfinished, outdated, missing on disk or no longer needed.
    async fn delete_unusable_spares(&mut self, config: &AgentConfig) {
        for spare in config.workspace.list_spare_records() {
            let (workspace, scope) = (config.workspace.clone(), spare.get_scope());
            let is_building = self
                .build
                .as_ref()
                .is_some_and(|build| build.scope == scope);
            let fingerprint = find_required_fingerprint(config, &spare.room);
            let is_usable = fingerprint.is_some_and(|digest| spare.is_ready_spare(&digest))
                && files::path_exists(workspace.room_directory(&scope)).await;
            if is_building || is_usable {
                continue;
            }
            let deletion = files::run_blocking(move || workspace.delete_unclaimed_spare(&scope));
            deletion.await.unwrap_or_else(log::warn);
            if matches!(spare.stage, CheckoutStage::ReadySpare(_)) {
                self.enqueue_room(spare.room);
            }
        }
    }

    fn start_next_build(&mut self, config: &Arc<AgentConfig>) {
        while self.build.is_none()
            && let Some(room) = self.queued_rooms.pop_front()
        {
            let spares = config.workspace.list_spare_records();
            let has_spare = spares.iter().any(|spare| spare.room == room);
            let Some(fingerprint) = find_required_fingerprint(config, &room).filter(|_| !has_spare)
            else {
                continue;
            };
            let scope = ScopeId {
                room,
                thread: Some(ThreadKey::generate_for_spare()),
            };
            let (services, config, spare) = (self.services.clone(), config.clone(), scope.clone());
            let task = tokio::spawn(async move {
                let room = &spare.room;
                match build_spare(&services, &config, &spare).await {
                    Ok(()) => log::info(format_args!("Room {room} has a spare checkout")),
                    Err(error) => {
                        log::warn(format_args!("Room {room} has no spare checkout: {error}"))
                    }
                }
            });
            self.build = Some(RunningBuild {
                scope,
                fingerprint,
                task,
            });
        }
    }
}

/// Returns the fingerprint that the spare of `room` must have, or `None` if `room` needs no spare.
pub(super) fn find_required_fingerprint(config: &AgentConfig, room: &RoomId) -> Option<String> {
    let spec = config.build_room_spec(room);
    let needs_spare = config.policy != MachinePolicy::DeterministicOnly
        && spec.settings.repo.is_some()
        && config.get_scope_mode(room) == ScopeMode::Thread
        && config
            .workspace
            .list_threads()
            .iter()
            .any(|thread| thread.room == *room);
    needs_spare.then(|| setup::compute_spare_fingerprint(&spec))
}

async fn build_spare(
    services: &SharedRoomServices,
    config: &AgentConfig,
    scope: &ScopeId,
) -> Result<()> {
    let rooms_directory = config.workspace.root().join("rooms");
    let (free_bytes, reserve_bytes) =
        files::run_blocking(move || Ok(disk::read_free_and_reserved_space(&rooms_directory)))
            .await?;
    if free_bytes / 2 < reserve_bytes {
        return Err(Error::failed("The disk is nearly full"));
    }
    let isolation = rooms::resolve_isolation(config, &services.host).await?;
    let mut spec = config.build_scope_spec(scope);
    let fingerprint = setup::compute_spare_fingerprint(&spec);
    spec.settings.permissions =
        isolation.cap_permissions_on_isolation_fallback(spec.settings.permissions);
    let context = SetupContext {
        services,
        sandbox: &isolation.sandbox,
        origin: &watch::Sender::new(HistoryEventScope::from_scope(&config.agent, scope, None)),
        progress: &Default::default(),
    };
    setup::build_spare_checkout(context, &Arc::new(spec), fingerprint).await
}
