//! The state of the dashboard, and the effect of each update on that state. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use harness_proto::{
    names::{EventKind, RoomState},
    text,
    v1::{AgentStatus, Event, Proposal, Room, StatusReply, TurnDetail},
};

use crate::scope::{format_scope_id, split_scope_id};

/// The maximum number of trailing bytes kept of each room's reply.
const MAX_REPLY_BYTES: usize = 8 << 10;

pub enum DashboardUpdate {
    /// The daemon is unreachable (`None`), or returned this error.
    Disconnected(Option<String>),
    /// The status of all agents if `covers_all_agents` is true, otherwise of one agent.
    Status {
        reply: StatusReply,
        covers_all_agents: bool,
    },
    /// An agent's token usage today, by room.
    Tokens(String, HashMap<String, i64>),
    /// The pending proposals, including details.
    Proposals(Vec<Proposal>),
    Turn(TurnDetail),
    Event(Event),
}

#[derive(Clone, PartialEq)]
pub enum DashboardRowId {
    /// The agent id and the room id.
    Room(String, String),
    Proposal(String),
}

/// A room's running turn, or the most recent turn if none is running.
#[derive(Default)]
pub struct DashboardTurnState {
    id: String,
    pub sender: String,
    pub prompt: String,
    pub tool: String,
    pub reply: String,
    pub error: String,
}

#[derive(Default)]
pub struct DashboardState {
    /// The daemon's version and policy. `None` while disconnected.
    pub daemon: Option<(String, String)>,
    pub connection_error: Option<String>,
    pub agents: BTreeMap<String, AgentStatus>,
    pub proposals: Vec<Proposal>,
    tokens: HashMap<String, HashMap<String, i64>>,
    turns: HashMap<(String, String), DashboardTurnState>,
    /// Initially the first room. Only the user moves the selection, even if the selected row is
    /// removed, so that a key never acts on a row that the user did not select.
    pub selected: Option<DashboardRowId>,
    /// The number of lines of the selected proposal above, and then below, the visible area.
    pub scroll_offset: usize,
    pub lines_below: usize,
    /// The number of lines that fit in the details pane.
    pub page_height: usize,
    /// The result of the last key press, shown in the footer.
    pub status_message: String,
}

impl DashboardState {
    pub fn apply_dashboard_update(&mut self, update: DashboardUpdate) {
        match update {
            DashboardUpdate::Disconnected(connection_error) => {
                *self = Self {
                    connection_error,
                    ..Self::default()
                }
            }
            DashboardUpdate::Status {
                reply,
                covers_all_agents,
            } => {
                self.daemon = Some((reply.version, reply.policy));
                self.agents.retain(|_, _| !covers_all_agents);
                self.agents.extend(
                    reply
                        .agents
                        .into_iter()
                        .map(|agent| (agent.id.clone(), agent)),
                );
                let agents = &self.agents;
                self.turns.retain(|(agent, room), _| {
                    agents
                        .get(agent)
                        .is_some_and(|agent| agent.rooms.iter().any(|live| live.id == *room))
                });
            }
            DashboardUpdate::Tokens(agent, by_room) => drop(self.tokens.insert(agent, by_room)),
            DashboardUpdate::Proposals(mut proposals) => {
                // A task's proposal has no agent.
                proposals.retain(|proposal| {
                    proposal.agent.is_empty() || self.agents.contains_key(&proposal.agent)
                });
                self.proposals = proposals;
            }
            DashboardUpdate::Turn(TurnDetail {
                turn: Some(turn),
                events,
                ..
            }) => {
                let scope = format_scope_id(&turn.room, &turn.thread);
                let view = self.get_or_insert_turn_state(turn.agent, scope, turn.id);
                view.sender = if turn.sender_username.is_empty() {
                    turn.sender
                } else {
                    turn.sender_username
                };
                view.prompt = turn.asked;
                view.error = turn.error;
                if let Some(tool) = events
                    .into_iter()
                    .rfind(|event| event.kind == EventKind::Tool)
                    .filter(|_| view.tool.is_empty())
                {
                    view.tool = tool.detail;
                }
                if !turn.reply.is_empty() {
                    view.reply = text::truncate_to_last_bytes(&turn.reply, MAX_REPLY_BYTES).into();
                }
            }
            DashboardUpdate::Turn(_) => {}
            DashboardUpdate::Event(event) => match event.kind.parse() {
                Ok(EventKind::Tool) => {
                    self.get_or_insert_turn_state(
                        event.agent,
                        format_scope_id(&event.room, &event.thread),
                        event.turn,
                    )
                    .tool = event.detail
                }
                Ok(EventKind::Text) => {
                    let view = self.get_or_insert_turn_state(
                        event.agent,
                        format_scope_id(&event.room, &event.thread),
                        event.turn,
                    );
                    view.reply += &event.detail;
                    view.reply = text::truncate_to_last_bytes(&view.reply, MAX_REPLY_BYTES).into();
                }
                _ => return,
            },
        }
        if self.selected.is_none() {
            self.selected = self
                .list_selectable_rows()
                .into_iter()
                .find(|row| matches!(row, DashboardRowId::Room(..)));
        }
    }

    pub fn move_selection(&mut self, step: isize) {
        let rows = self.list_selectable_rows();
        let current_index = rows
            .iter()
            .position(|row| Some(row) == self.selected.as_ref());
        let initial_index = if step < 0 {
            rows.len().saturating_sub(1)
        } else {
            0
        };
        let next_index = current_index.map_or(initial_index, |current_index| {
            (current_index + rows.len()).saturating_add_signed(step) % rows.len()
        });
        self.selected = rows.into_iter().nth(next_index);
        self.scroll_offset = 0;
    }

    /// Lists the live rooms of all agents, running rooms first. The threads of a room stay together,
    /// after the room.
    pub fn list_rooms_running_first(&self) -> impl Iterator<Item = &Room> {
        let mut rooms = Vec::from_iter(self.agents.values().flat_map(|agent| &agent.rooms));
        let get_room_key =
            |room: &Room| (room.agent.clone(), split_scope_id(&room.id).0.to_owned());
        let running = rooms.iter().filter(|room| room.state == RoomState::Running);
        let running_rooms: HashSet<_> = running.map(|room| get_room_key(room)).collect();
        rooms.sort_by_cached_key(|room| !running_rooms.contains(&get_room_key(room)));
        rooms.into_iter()
    }

    /// Formats `room`, followed by the agent's name if several agents are shown.
    pub fn format_room_name(&self, agent: &str, room: &str) -> String {
        if self.agents.len() == 1 {
            return room.into();
        }
        let name = self.agents.get(agent).map(|agent| agent.name.as_str());
        format!(
            "{room} ({})",
            name.filter(|name| !name.is_empty()).unwrap_or(agent)
        )
    }

    pub fn find_latest_room_turn(&self, agent: &str, room: &str) -> Option<&DashboardTurnState> {
        self.turns.get(&(agent.into(), room.into()))
    }

    pub fn get_room_tokens_today(&self, room: &Room) -> i64 {
        self.tokens
            .get(&room.agent)
            .and_then(|by_room| by_room.get(split_scope_id(&room.id).0))
            .copied()
            .unwrap_or(0)
    }

    fn list_selectable_rows(&self) -> Vec<DashboardRowId> {
        let rooms = self
            .list_rooms_running_first()
            .map(|room| DashboardRowId::Room(room.agent.clone(), room.id.clone()));
        rooms
            .chain(
                self.proposals
                    .iter()
                    .map(|proposal| DashboardRowId::Proposal(proposal.id.clone())),
            )
            .collect()
    }

    fn get_or_insert_turn_state(
        &mut self,
        agent: String,
        room: String,
        id: String,
    ) -> &mut DashboardTurnState {
        let view = self.turns.entry((agent, room)).or_default();
        if view.id != id {
            *view = DashboardTurnState {
                id,
                ..DashboardTurnState::default()
            };
        }
        view
    }
}
