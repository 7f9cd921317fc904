//! Tests of the pool and of approval timeouts, on a paused clock. The adapter is not installed, so
//! a turn that starts fails immediately.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use harness_proto::{
    app_paths::AppPaths,
    names::{IsolationMode, MachinePolicy, PermissionMode},
};
use proptest::prelude::*;
use strum::VariantArray;
use tokio::time::{Instant, advance};

use super::RoomPool;
use crate::{
    acp::AcpConnection,
    approvals::ProposalRegistry,
    domain::{
        history::HistoryEventScope,
        ids::AgentId,
        turn::{Turn, TurnEvent, TurnRequestHandler},
    },
    rooms::{
        AgentConfig, ResourceMonitor, SharedRoomServices,
        turn::{
            permissions::{ToolPermissionHandler, ToolPermissionRequest},
            reply::ReplyBuffer,
            tools::TrackedToolCall,
        },
    },
    sandbox::{HostContext, ProgramSearchPath},
    settings::{AgentSettings, EnvVariableStore},
    store::Journal,
    testing,
    workspace::AgentWorkspace,
};

const MINUTE: Duration = Duration::from_secs(60);

fn create_room_pool_fixture(
    settings: AgentSettings,
) -> (tempfile::TempDir, Arc<SharedRoomServices>, AgentConfig) {
    let temporary_directory = tempfile::tempdir().unwrap();
    let get_path = |name| temporary_directory.path().join(name);
    let paths = AppPaths {
        home: get_path("home"),
        user_config: get_path("config"),
        state_directory: get_path("state"),
        runtime_directory: get_path("run"),
        socket: get_path("socket"),
    };
    let journal = Journal::open(&get_path("db")).unwrap();
    let services = SharedRoomServices {
        host: HostContext::new(paths).unwrap(),
        gateway: Arc::default(),
        proposals: ProposalRegistry::new(journal.clone()),
        monitor: ResourceMonitor::new(journal.clone()),
        mirrors: Default::default(),
        forges: Default::default(),
        room_hosts: Default::default(),
        journal,
    };
    let config = AgentConfig {
        agent: AgentId::local(),
        settings: AgentSettings {
            isolation: IsolationMode::None,
            command: "/not/installed".to_owned().try_into().ok(),
            ..settings
        },
        policy: MachinePolicy::AgentApply,
        workspace: AgentWorkspace::new(&get_path("workspace")),
        source: Default::default(),
        variables: EnvVariableStore::load_from_file(get_path("variables")).unwrap(),
        host_paths: Default::default(),
        trusted_path: ProgramSearchPath::new(None),
        isolation_cache: Arc::default(),
    };
    (temporary_directory, Arc::new(services), config)
}

fn build_test_turn(id: usize, room: u8) -> Turn {
    Turn {
        id: format!("t{id}").parse().unwrap(),
        room: format!("r{room}").parse().unwrap(),
        ..testing::create_turn("", "")
    }
}

#[tokio::test(start_paused = true)]
async fn pool_evicts_idle_room_unless_kept_warm() {
    let (_temporary_directory, services, config) = create_room_pool_fixture(AgentSettings {
        keep_warm: 1,
        ..AgentSettings::default()
    });
    let pool = RoomPool::spawn(services, Arc::new(config));
    for room in [1, 2] {
        pool.start_turn(build_test_turn(room.into(), room))
            .await
            .unwrap()
            .events
            .count()
            .await;
        advance(MINUTE).await;
    }
    for (delay, expected) in [(7 * MINUTE, &["r1", "r2"][..]), (60 * MINUTE, &["r2"])] {
        advance(delay).await;
        // The first call wakes the pool task, and the second observes the eviction.
        pool.list_pooled_room_statuses().await.unwrap();
        assert_eq!(
            pool.list_pooled_room_statuses()
                .await
                .unwrap()
                .iter()
                .map(|room| room.id.to_string())
                .collect::<Vec<_>>(),
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn tool_proposal_expires_after_ten_minutes() {
    let (_temporary_directory, services, config) = create_room_pool_fixture(AgentSettings {
        permissions: PermissionMode::Ask,
        ..AgentSettings::default()
    });
    let origin = HistoryEventScope::from_agent(&AgentId::local());
    let (stdin, stdout) = tokio::net::unix::pipe::pipe().unwrap();
    let mut permissions = ToolPermissionHandler::new(
        &services,
        &origin,
        Arc::new(config.build_default_room_spec()),
        false,
        &build_test_turn(0, 0),
        &Default::default(),
    );
    let request = ToolPermissionRequest::default();
    let start_time = Instant::now();
    permissions
        .handle_tool_permission_request(
            request,
            &mut TrackedToolCall::default(),
            &mut AcpConnection::new(stdin, stdout, false),
            &mut ReplyBuffer::default(),
        )
        .await;
    assert_eq!(
        permissions.get_approval_deadline(),
        Some(start_time + 10 * MINUTE)
    );
    permissions.expire_all_tool_call_proposals();
    assert_eq!(services.proposals.list_proposals().await.unwrap(), []);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..testing::create_proptest_config() })]
    #[test]
    fn pool_ends_each_accepted_turn_exactly_once(
        steps in prop::collection::vec((0_u8..12, 0_u8..4), 0..60),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let event_lists = runtime.block_on(async {
            let settings =
                AgentSettings { max_rooms: 2.try_into().unwrap(), ..AgentSettings::default() };
            let (_temporary_directory, services, config) = create_room_pool_fixture(settings);
            let pool = RoomPool::spawn(services, Arc::new(config.clone()));
            let mut accepted = Vec::new();
            let mut pause = None;
            for (number, (step, room)) in steps.into_iter().enumerate() {
                match step {
                    0 => {
                        let turn_number = number.saturating_sub(room.into());
                        pool.cancel_turn(build_test_turn(turn_number, 0).id).await;
                    }
                    1 if pause.is_some() => pause = None,
                    1 => pause = pool.pause_new_turns().await.ok(),
                    2 | 3 => {
                        let policy = MachinePolicy::VARIANTS[usize::from(room).min(2)];
                        pool.set_config(Arc::new(AgentConfig { policy, ..config.clone() }));
                    }
                    4 => pool.abort_all_turns().await,
                    5 => {
                        let scope = build_test_turn(0, room).room.into();
                        drop(pool.remove_room(scope, crate::rooms::RemovalMode::Trash).await)
                    }
                    _ => accepted.extend(pool.start_turn(build_test_turn(number, room)).await),
                }
                assert!(pool.list_pooled_room_statuses().await.unwrap().len() <= 2);
            }
            drop(pause);
            let streams = accepted.into_iter().map(|turn| turn.events.collect::<Vec<_>>());
            let event_lists = futures_util::future::join_all(streams);
            tokio::time::timeout(MINUTE, event_lists).await.unwrap()
        });
        for reports in event_lists {
            let is_activity = |event: &TurnEvent| matches!(event, TurnEvent::Activity { .. });
            let has_one_completion = matches!(
                &reports[..],
                [earlier @ .., TurnEvent::Done(_)] if earlier.iter().all(is_activity)
            );
            prop_assert!(has_one_completion, "{:?}", reports);
        }
    }
}
