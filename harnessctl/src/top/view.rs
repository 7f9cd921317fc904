//! Renders the dashboard. All untrusted text passes through `text::escape_to_single_line` or
//! `text::escape_controls_keeping_newlines`.

use harness_proto::{
    VERSION,
    names::{HubConnectionStatus, ProposalKind, RoomState},
    text,
    v1::{AgentStatus, Proposal, Room},
};
use ratatui::{
    Frame,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::{Style, Stylize},
    text::{Line, Span},
    widgets::{Block, Borders, Paragraph, Row as Cells, Table, TableState},
};

use super::state::{DashboardRowId, DashboardState};
use crate::formatting;

const KEY_HELP: &str =
    "↑↓ select   a approve   r reject   c cancel turn   Space/PgUp scroll   q quit";

pub fn draw_dashboard(frame: &mut Frame, state: &mut DashboardState) {
    let Some((version, policy)) = &state.daemon else {
        let reason = state
            .connection_error
            .as_deref()
            .unwrap_or("Waiting for harnessd.");
        let lines = wrap_styled_lines(
            &format!("{reason} Press q to quit."),
            frame.area().width,
            |_| Style::new().yellow(),
        );
        return frame.render_widget(Paragraph::new(lines), frame.area());
    };
    // Limit the list heights, so that about half of the screen remains for the details pane.
    let screen_height = usize::from(frame.area().height);
    let list_height =
        |rows: usize, divisor: usize| Length(rows.min((screen_height / divisor).max(2)) as u16);
    let [
        title,
        agents_area,
        rooms_area,
        proposals_area,
        details_area,
        footer,
    ] = Layout::vertical([
        Length(1),
        list_height(state.agents.len(), 8),
        list_height(state.list_rooms_running_first().count().max(1) + 2, 3),
        list_height(
            state.proposals.len() + usize::from(!state.proposals.is_empty()),
            6,
        ),
        Fill(1),
        Length(1),
    ])
    .areas(frame.area());

    let mut heading = Line::from(vec![
        "harnessd ".bold(),
        text::escape_to_single_line(&format!("{version}, policy {policy}")).into(),
    ]);
    if state.agents.len() > agents_area.height.into() {
        heading.push_span(format!(
            ", {} of {} agents",
            agents_area.height,
            state.agents.len()
        ));
    }
    if version != VERSION {
        heading.push_span(format!("  harnessctl is {VERSION}").yellow());
    }
    frame.render_widget(heading, title);
    let mut disconnected_first = Vec::from_iter(state.agents.values());
    disconnected_first.sort_by_key(|agent| {
        agent.link == HubConnectionStatus::Connected || agent.link == HubConnectionStatus::Local
    });
    frame.render_widget(
        Paragraph::new(Vec::from_iter(
            disconnected_first.into_iter().map(build_agent_status_line),
        )),
        agents_area,
    );
    draw_rooms_table(frame, state, rooms_area);
    draw_proposals_table(frame, state, proposals_area);
    draw_selected_row_details(frame, state, details_area);
    let message = Some(&state.status_message).filter(|message| !message.is_empty());
    frame.render_widget(
        message.map_or(KEY_HELP.dim(), |message| {
            text::escape_to_single_line(message).bold()
        }),
        footer,
    );
}

fn build_agent_status_line(agent: &AgentStatus) -> Line<'static> {
    let style = match agent.link.parse() {
        Ok(HubConnectionStatus::Connected) => Style::new().green(),
        Ok(HubConnectionStatus::Local) => Style::new(),
        Ok(HubConnectionStatus::Ended | HubConnectionStatus::Broken) => Style::new().red(),
        _ => Style::new().yellow(),
    };
    let name = if agent.name.is_empty() {
        &agent.id
    } else {
        &agent.name
    };
    let summary = if agent.reason.is_empty() {
        format!("{}, permissions {}", agent.adapter, agent.permissions)
    } else {
        agent.reason.clone()
    };
    Line::from(vec![
        format!("{} ", text::escape_to_single_line(name)).into(),
        Span::styled(text::escape_to_single_line(&agent.link), style),
        format!("  {}", text::escape_to_single_line(&summary)).dim(),
    ])
}

fn draw_rooms_table(frame: &mut Frame, state: &DashboardState, area: Rect) {
    let build_row = |room: &Room| {
        let turn = state.find_latest_room_turn(&room.agent, &room.id);
        let is_running = room.state == RoomState::Running;
        let cells = [
            state.format_room_name(&room.agent, &room.id),
            if room.queued > 0 {
                format!("{}+{}", room.state, room.queued)
            } else {
                room.state.clone()
            },
            turn.map(|turn| turn.sender.clone()).unwrap_or_default(),
            turn.filter(|_| is_running)
                .map(|turn| turn.tool.clone())
                .filter(|tool| !tool.is_empty())
                .unwrap_or_else(|| room.first_message.clone()),
            formatting::format_compact_number(state.get_room_tokens_today(room)),
            room.usage
                .map(|usage| formatting::format_byte_size(usage.memory_bytes))
                .unwrap_or_default(),
            room.usage
                .map(|usage| format!("{}%", usage.cpu_percent))
                .unwrap_or_default(),
            formatting::format_pull_request(room),
        ];
        Cells::new(cells.map(|cell| text::escape_to_single_line(&cell))).style(if is_running {
            Style::new().green()
        } else {
            Style::new()
        })
    };
    let has_pull_requests = state
        .list_rooms_running_first()
        .any(|room| room.pull_request.is_some());
    let widths = [
        Fill(3),
        Length(10),
        Fill(2),
        Fill(5),
        Length(6),
        Length(7),
        Length(4),
    ];
    // The table omits a column that has no width.
    let widths = widths
        .into_iter()
        .chain(has_pull_requests.then_some(Length(13)));
    let has_threads = state
        .list_rooms_running_first()
        .any(|room| !room.thread_id.is_empty());
    let tool = if has_threads {
        "TOOL OR FIRST MESSAGE"
    } else {
        "TOOL"
    };
    let header = Cells::new([
        "ROOM",
        "STATE",
        "SENDER",
        tool,
        "TOKENS",
        "MEMORY",
        "CPU",
        "PULL REQUEST",
    ])
    .dim();
    let selected = state.list_rooms_running_first().position(|room| {
        state.selected == Some(DashboardRowId::Room(room.agent.clone(), room.id.clone()))
    });
    let title = match state.list_rooms_running_first().count() {
        0 => "No room has a process".into(),
        count => format!("Rooms: {count}"),
    };
    draw_selectable_table(
        frame,
        Table::new(state.list_rooms_running_first().map(build_row), widths).header(header),
        &title,
        selected,
        area,
    );
}

fn draw_proposals_table(frame: &mut Frame, state: &DashboardState, area: Rect) {
    let build_row = |proposal: &Proposal| {
        let source = match proposal.kind == ProposalKind::Task {
            true => format!("task {}", proposal.task),
            false => state.format_room_name(&proposal.agent, &proposal.room),
        };
        Cells::new(
            [&proposal.id, &source, &proposal.summary]
                .map(|cell| text::escape_to_single_line(cell)),
        )
        .yellow()
    };
    let selected = state
        .proposals
        .iter()
        .position(|proposal| state.selected == Some(DashboardRowId::Proposal(proposal.id.clone())));
    let table = Table::new(
        state.proposals.iter().map(build_row),
        [Length(8), Fill(1), Fill(4)],
    );
    draw_selectable_table(
        frame,
        table,
        &format!("Waiting for you: {}", state.proposals.len()),
        selected,
        area,
    );
}

fn draw_selectable_table(
    frame: &mut Frame,
    table: Table,
    title: &str,
    selected: Option<usize>,
    area: Rect,
) {
    let table = table
        .block(build_titled_pane_border(title))
        .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(selected));
}

fn draw_selected_row_details(frame: &mut Frame, state: &mut DashboardState, area: Rect) {
    let height = usize::from(area.height.saturating_sub(1));
    state.lines_below = 0;
    state.page_height = height.max(1);
    let (title, lines) = match &state.selected {
        Some(DashboardRowId::Room(agent, room)) => {
            let turn = state.find_latest_room_turn(agent, room);
            let text = turn
                .map(|turn| format!("{}\n{}", turn.reply, turn.error))
                .unwrap_or_default();
            let mut lines = wrap_styled_lines(text.trim(), area.width, |_| Style::new());
            lines.drain(..lines.len().saturating_sub(height));
            let thread = (state.list_rooms_running_first()).find(|live| {
                live.agent == *agent && live.id == *room && !live.thread_id.is_empty()
            });
            let name = match thread.filter(|thread| !thread.branch.is_empty()) {
                Some(thread) => format!("{room} on {}", thread.branch),
                None => room.clone(),
            };
            (
                turn.map_or(name.clone(), |turn| format!("{name}: {}", turn.prompt)),
                lines,
            )
        }
        Some(DashboardRowId::Proposal(id))
            if let Some(proposal) = state.proposals.iter().find(|proposal| proposal.id == *id) =>
        {
            let mut lines = wrap_styled_lines(
                &format!("{}\n{}", proposal.summary, proposal.detail.trim_end()),
                area.width,
                get_diff_line_style,
            );
            let max_scroll = lines.len().saturating_sub(height);
            state.scroll_offset = state.scroll_offset.min(max_scroll);
            state.lines_below = max_scroll - state.scroll_offset;
            lines.drain(..state.scroll_offset);
            lines.truncate(height);
            let sender_suffix = if proposal.sender.is_empty() {
                String::new()
            } else {
                format!(", asked by {}", proposal.sender)
            };
            let overflow_suffix = if state.lines_below > 0 {
                format!(
                    " ({} below)",
                    text::format_pluralized_count(state.lines_below, "line")
                )
            } else {
                String::new()
            };
            (format!("{id}{overflow_suffix}{sender_suffix}"), lines)
        }
        _ => Default::default(),
    };
    frame.render_widget(
        Paragraph::new(lines).block(build_titled_pane_border(&title)),
        area,
    );
}

fn get_diff_line_style(line: &str) -> Style {
    match line.chars().next() {
        Some('+') => Style::new().green(),
        Some('-') => Style::new().red(),
        Some('@') => Style::new().cyan(),
        _ => Style::new(),
    }
}

/// Escapes `text` and wraps each line to `width`. Each segment gets the style of the full line.
fn wrap_styled_lines(text: &str, width: u16, get_style: fn(&str) -> Style) -> Vec<Line<'static>> {
    let options = textwrap::Options::new(width.max(1).into())
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    let wrap_line = |line: &str| {
        Vec::from_iter(
            textwrap::wrap(line, &options)
                .into_iter()
                .map(|segment| Line::styled(segment.into_owned(), get_style(line))),
        )
    };
    text::escape_controls_keeping_newlines(text)
        .replace('\t', "    ")
        .lines()
        .flat_map(wrap_line)
        .collect()
}

fn build_titled_pane_border(title: &str) -> Block<'static> {
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(Style::new().dim());
    if title.is_empty() {
        block
    } else {
        block.title(
            format!("{} ", text::escape_to_single_line(title))
                .bold()
                .not_dim(),
        )
    }
}
