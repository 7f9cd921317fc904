//! `harnessctl top`: a live dashboard. `subscription` receives updates from the daemon, `state`
//! stores the data, and `view` renders the state.

mod state;
mod subscription;
mod view;

use std::io::{self, IsTerminal};

use crossterm::event::{
    DisableBracketedPaste, EnableBracketedPaste, Event, EventStream, KeyCode, KeyEvent,
    KeyModifiers,
};
use futures_util::{StreamExt, stream::FuturesUnordered};
use harness_proto::{
    Error, ErrorContext, Result,
    names::RunOutcome,
    v1::{DecideRequest, RoomRequest},
};
use ratatui::DefaultTerminal;
use state::{DashboardRowId, DashboardState};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::context::CliContext;

/// An API call triggered by a key press.
enum DashboardKeyAction {
    Decide(DecideRequest),
    Cancel(RoomRequest),
}

pub async fn run_dashboard_command(context: &CliContext) -> Result<()> {
    if !context.interactive || !io::stdout().is_terminal() {
        return Err(Error::invalid_usage("`top` needs a terminal")
            .with_hint("In a script, use `status --json` or `watch --json`."));
    }
    context
        .connect_to_daemon()
        .await?
        .status(context.build_agent_selector_request())
        .await?;
    let mut terminal = ratatui::try_init().context("Cannot use this terminal")?;
    // Pasted text then arrives as one event, not as key presses that could approve a proposal.
    crossterm::execute!(io::stdout(), EnableBracketedPaste).ok();
    let result = run_dashboard_event_loop(context, &mut terminal).await;
    crossterm::execute!(io::stdout(), DisableBracketedPaste).ok();
    ratatui::try_restore().ok();
    result
}

async fn run_dashboard_event_loop(
    context: &CliContext,
    terminal: &mut DefaultTerminal,
) -> Result<()> {
    let register_signal = |kind| signal(kind).context("Cannot listen for signals");
    let mut terminate = register_signal(SignalKind::terminate())?;
    let mut interrupt = register_signal(SignalKind::interrupt())?;
    let mut keys = EventStream::new();
    let (sender, mut updates) = mpsc::channel(256);
    let mut subscription = Box::pin(subscription::subscribe_with_reconnect(context, sender));
    let mut requests = FuturesUnordered::new();
    let mut state = DashboardState::default();
    loop {
        // Keys act on the last rendered state, and a batch of updates is rendered once.
        terminal
            .draw(|frame| view::draw_dashboard(frame, &mut state))
            .context("Cannot draw")?;
        let mut update_batch = Vec::new();
        tokio::select! {
            biased;
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
            input = keys.next() => match input {
                Some(Ok(Event::Key(key))) if is_quit_key(key) => return Ok(()),
                // Ctrl-A is meant for screen or tmux, and must not approve.
                Some(Ok(Event::Key(key)))
                    if !key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT) =>
                {
                    let request = handle_dashboard_key(&mut state, key.code);
                    requests.extend(request.map(|request| send_dashboard_action(context, request)));
                }
                Some(Ok(_)) => {}
                _ => return Ok(()),
            },
            Some(response) = requests.next() => {
                state.status_message =
                    Result::unwrap_or_else(response, |error: Error| error.to_string());
            }
            _ = updates.recv_many(&mut update_batch, 256) => {
                update_batch.into_iter().for_each(|update| state.apply_dashboard_update(update));
            }
            () = &mut subscription => return Ok(()),
        }
    }
}

fn is_quit_key(key: KeyEvent) -> bool {
    matches!(
        (key.code, key.modifiers),
        (KeyCode::Char('q'), _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
    )
}

fn handle_dashboard_key(state: &mut DashboardState, key: KeyCode) -> Option<DashboardKeyAction> {
    state.daemon.as_ref()?;
    state.status_message.clear();
    match (key, state.selected.clone()) {
        (KeyCode::Down | KeyCode::Char('j') | KeyCode::Tab, _) => state.move_selection(1),
        (KeyCode::Up | KeyCode::Char('k') | KeyCode::BackTab, _) => state.move_selection(-1),
        (KeyCode::PageDown | KeyCode::Char(' '), _) => state.scroll_offset += state.page_height,
        (KeyCode::Home, _) => state.scroll_offset = 0,
        (KeyCode::End, _) => state.scroll_offset += state.lines_below,
        (KeyCode::PageUp, _) => {
            state.scroll_offset = state.scroll_offset.saturating_sub(state.page_height)
        }
        (KeyCode::Char('a'), Some(DashboardRowId::Proposal(_))) if state.lines_below > 0 => {
            state.status_message = "Scroll to its end first, with Space.".into();
        }
        (KeyCode::Char(key @ ('a' | 'r')), Some(DashboardRowId::Proposal(id))) => {
            state.status_message = format!("Deciding {id}.");
            return Some(DashboardKeyAction::Decide(DecideRequest {
                id,
                approve: key == 'a',
                ..Default::default()
            }));
        }
        (KeyCode::Char('c'), Some(DashboardRowId::Room(agent, room))) => {
            return Some(DashboardKeyAction::Cancel(RoomRequest {
                agent,
                room,
                force: false,
            }));
        }
        (KeyCode::Char('a' | 'r'), _) => state.status_message = "Select a proposal first.".into(),
        (KeyCode::Char('c'), _) => state.status_message = "Select a room first.".into(),
        _ => {}
    }
    None
}

/// Sends `request` to the daemon, and returns the message for the footer.
async fn send_dashboard_action(
    context: &CliContext,
    request: DashboardKeyAction,
) -> Result<String> {
    let mut api = context.connect_with_version_check(false).await?;
    Ok(match request {
        DashboardKeyAction::Cancel(request) => api.cancel_room(request).await?.into_inner().message,
        DashboardKeyAction::Decide(request) => {
            let reply = api.decide(request).await?.into_inner();
            match reply.run {
                Some(run) if run.outcome == RunOutcome::Converged => {
                    format!("Task {} converged.", run.task)
                }
                Some(run) => format!("Task {} did not converge: {}", run.task, run.reason),
                None => reply.message,
            }
        }
    })
}
