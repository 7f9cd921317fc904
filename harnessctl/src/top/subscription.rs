//! Subscribes to the daemon's events, and reconnects after a restart. Each event marks an agent as
//! stale, and stale agents are queried again.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use harness_proto::{
    ErrorCategory, Result,
    names::EventKind,
    v1::{AgentRequest, Empty, HistoryRequest, IdRequest, Room, TurnRequest, UsageRequest},
};
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, sleep, sleep_until},
};

use super::state::DashboardUpdate;
use crate::context::{CliContext, DaemonGrpcClient};

const RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// The minimum time between refreshes, regardless of the event rate.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(100);
/// The interval at which the daemon samples memory and CPU usage. A sample produces no event.
const USAGE_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
/// The agent id that represents all displayed agents.
const ALL_AGENTS: &str = "";

struct DashboardEventSubscription<'a> {
    context: &'a CliContext,
    api: DaemonGrpcClient,
    updates: &'a Sender<DashboardUpdate>,
    /// For each agent, the ids of each live room and running turn at the last refresh.
    rooms: HashMap<String, Vec<(String, String)>>,
}

pub async fn subscribe_with_reconnect(context: &CliContext, updates: Sender<DashboardUpdate>) {
    loop {
        let subscription = async {
            let api = context.connect_with_version_check(false).await?;
            DashboardEventSubscription {
                context,
                api,
                updates: &updates,
                rooms: HashMap::new(),
            }
            .forward_events_to_dashboard()
            .await
        };
        let connection_error = subscription
            .await
            .err()
            .filter(|error| error.kind != ErrorCategory::Unreachable);
        updates
            .send(DashboardUpdate::Disconnected(
                connection_error.map(|error| error.to_string()),
            ))
            .await
            .ok();
        sleep(RECONNECT_DELAY).await;
    }
}

impl DashboardEventSubscription<'_> {
    async fn forward_events_to_dashboard(mut self) -> Result<()> {
        // Subscribe to all agents, because a task's events have no agent.
        let mut events = self
            .api
            .watch(harness_proto::v1::RoomRequest::default())
            .await?
            .into_inner();
        let mut stale_agents = BTreeSet::from([ALL_AGENTS.to_owned()]);
        let mut last_refresh = Instant::now() - MIN_REFRESH_INTERVAL;
        loop {
            let agents_with_rooms = || {
                self.rooms
                    .iter()
                    .filter(|(_, rooms)| !rooms.is_empty())
                    .map(|(agent, _)| agent.clone())
            };
            tokio::select! {
                            biased;
                            () = sleep_until(last_refresh + MIN_REFRESH_INTERVAL), if !stale_agents.is_empty() => {
                                self.refresh_agents_and_proposals(std::mem::take(&mut stale_agents)).await?;
                                last_refresh = Instant::now();
                            }
                            () = sleep_until(last_refresh + USAGE_REFRESH_INTERVAL),
                                if stale_agents.is_empty() && agents_with_rooms().next().is_some() =>
                            {
                                stale_agents.extend(agents_with_rooms());
                            }
                            event = events.message() => {
                                let Some(event) = event? else { return Ok(()) };
                                if event.kind != EventKind::Text {
                                    let is_known =
                                        self.rooms.contains_key(&event.agent) && event.kind != EventKind::Link;
                                    stale_agents.insert(
                                        if is_known { event.agent.clone() } else { ALL_AGENTS.into() },
                                    );
                                }
                                if event.kind == EventKind::Done {
                                    // Fetch the room's last turn again, even if no new turn has started.
            let scope = crate::scope::format_scope_id(&event.room, &event.thread);
                                    self.rooms
                                        .entry(event.agent.clone())
                                        .and_modify(|rooms| rooms.retain(|(room, _)| *room != scope));
                                }
                                self.send_dashboard_update(DashboardUpdate::Event(event)).await;
                            }
                        }
        }
    }

    async fn refresh_agents_and_proposals(&mut self, stale_agents: BTreeSet<String>) -> Result<()> {
        let covers_all_agents = stale_agents.contains(ALL_AGENTS);
        for agent in if covers_all_agents {
            [self.context.agent.clone()].into()
        } else {
            stale_agents
        } {
            let reply = self.api.status(AgentRequest { agent }).await?.into_inner();
            let agents = reply.agents.clone();
            self.send_dashboard_update(DashboardUpdate::Status {
                reply,
                covers_all_agents,
            })
            .await;
            for agent in agents {
                self.refresh_room_usage_and_turns(agent.id, agent.rooms)
                    .await?;
            }
        }
        let mut proposals = Vec::new();
        for listed in self
            .api
            .list_proposals(Empty {})
            .await?
            .into_inner()
            .proposals
        {
            // The proposal may have been decided after the listing.
            proposals.extend(
                self.api
                    .show_proposal(IdRequest { id: listed.id })
                    .await
                    .ok()
                    .map(|response| response.into_inner()),
            );
        }
        self.send_dashboard_update(DashboardUpdate::Proposals(proposals))
            .await;
        Ok(())
    }

    async fn refresh_room_usage_and_turns(
        &mut self,
        agent: String,
        rooms: Vec<Room>,
    ) -> Result<()> {
        let usage_request = UsageRequest {
            agent: agent.clone(),
            by: "room".into(),
            since_ms: 0,
        };
        let rows = self
            .api
            .usage(usage_request)
            .await
            .map(|reply| reply.into_inner().rows)
            .unwrap_or_default();
        self.send_dashboard_update(DashboardUpdate::Tokens(
            agent.clone(),
            rows.into_iter()
                .map(|row| (row.name, row.counted_tokens))
                .collect(),
        ))
        .await;
        let current_turns: Vec<_> = rooms
            .into_iter()
            .map(|room| (room.id, room.running))
            .collect();
        let previous_turns = self
            .rooms
            .insert(agent.clone(), current_turns.clone())
            .unwrap_or_default();
        for (room, mut id) in current_turns
            .into_iter()
            .filter(|room| !previous_turns.contains(room))
        {
            if id.is_empty() {
                let history = self
                    .api
                    .history(HistoryRequest {
                        agent: agent.clone(),
                        room,
                        limit: 1,
                        ..HistoryRequest::default()
                    })
                    .await;
                id = history
                    .ok()
                    .and_then(|history| history.into_inner().turns.pop())
                    .unwrap_or_default()
                    .id;
            }
            if !id.is_empty()
                && let Ok(turn) = self.api.show_turn(TurnRequest { id, skip: 0 }).await
            {
                self.send_dashboard_update(DashboardUpdate::Turn(turn.into_inner()))
                    .await;
            }
        }
        Ok(())
    }

    async fn send_dashboard_update(&self, update: DashboardUpdate) {
        self.updates.send(update).await.ok();
    }
}
