//! `harnessctl status`: the state of the daemon, agents and rooms.

use clap::Args;
use harness_proto::{
    Error, ErrorCategory, Result,
    names::{HubConnectionStatus, MachinePolicy, RoomState},
    text,
    v1::{AgentStatus, Repository, Room, StatusReply},
};

use crate::{
    context::CliContext,
    formatting,
    output::{
        BOLD, DIM, FAILURE, WARNING, {self},
    },
};

#[derive(Args)]
pub struct StatusArgs {
    /// Fail unless every started agent is connected, and needs no action from you
    #[arg(long)]
    check: bool,
}

impl StatusArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let status = context
            .connect_to_daemon()
            .await?
            .status(context.build_agent_selector_request())
            .await?
            .into_inner();
        context.print_as_json_or_text(&status, |status| {
            print_daemon_status(status, context.agent.is_empty())
        });
        if !self.check {
            return Ok(());
        }
        let agents = status.agents.iter();
        let agents = agents.filter(|agent| agent.link != HubConnectionStatus::Stopped);
        agents.clone().try_for_each(require_agent_hub_connection)?;
        // Beside a paired agent, `local` may only have run the trial turn of `setup`.
        agents
            .filter(|agent| agent.link != HubConnectionStatus::Local || status.agents.len() == 1)
            .try_for_each(require_no_condition)
    }
}

fn require_no_condition(agent: &AgentStatus) -> Result<()> {
    agent.conditions.first().map_or(Ok(()), |condition| {
        Err(Error::action_required(&condition.message)
            .with_context(format!("Agent {}", agent.id))
            .with_hint(&condition.fix))
    })
}

pub fn require_agent_hub_connection(agent: &AgentStatus) -> Result<()> {
    let status_hint = "`harnessctl status` has the reason and the remedy.";
    let (kind, hint) = match agent.link.parse() {
        Ok(HubConnectionStatus::Connected | HubConnectionStatus::Local) => return Ok(()),
        Ok(HubConnectionStatus::Ended) => (ErrorCategory::Rejected, status_hint),
        Ok(HubConnectionStatus::Broken) => (ErrorCategory::ActionRequired, status_hint),
        _ => (
            ErrorCategory::Unreachable,
            "harnessd keeps retrying. `harnessctl status` shows the connection state.",
        ),
    };
    Err(Error::new(kind, format!("Agent {} is not connected", agent.id)).with_hint(hint))
}

fn print_daemon_status(status: &StatusReply, covers_all_agents: bool) {
    output::print_labelled_text(
        BOLD,
        "harnessd ",
        &format!(
            "{}, up {}, policy {}",
            status.version,
            formatting::format_time_since(status.started_ms),
            status.policy
        ),
    );
    if status.stopping {
        output::print_labelled_text(
            WARNING,
            "Stopping: ",
            "running turns may finish, and new turns are rejected as busy.",
        );
    }
    output::print_severity_notes(&status.notes, "");
    if status.policy == MachinePolicy::DeterministicOnly {
        output::print_labelled_text(
            WARNING,
            "No agent may start: ",
            "change that with `harnessctl agent policy`.",
        );
    }
    if status.proposals > 0 {
        output::print_labelled_text(
            WARNING,
            &format!(
                "{} waiting: ",
                text::format_pluralized_count(status.proposals as usize, "proposal")
            ),
            "see `harnessctl proposals`.",
        );
    }
    for agent in &status.agents {
        output::print_blank_line();
        print_agent_status(agent, &status.policy);
    }
    if covers_all_agents
        && status
            .agents
            .iter()
            .all(|agent| agent.link == HubConnectionStatus::Local)
    {
        output::print_blank_line();
        output::print_line(
            "No agent is paired. Run `harnessctl setup`, then `harnessctl pair LINK`.",
        );
    }
}

fn format_repository(repository: &Repository) -> String {
    let mut text = repository.url.clone();
    if !repository.base.is_empty() {
        text.extend([", base ", &repository.base]);
    }
    text += match repository.can_push {
        true => ", may push",
        false => ", may not push",
    };
    if !repository.room.is_empty() {
        text.extend([" (room ", &repository.room, ")"]);
    }
    text
}

pub fn print_agent_status(agent: &AgentStatus, policy: &str) {
    let title = if agent.name.is_empty() {
        agent.id.clone()
    } else {
        format!("{} ({})", agent.name, agent.id)
    };
    let state = match (agent.link.parse(), agent.hub_answers) {
        (Ok(HubConnectionStatus::Local), _) => "no hub; for `harnessctl chat`".into(),
        (Ok(HubConnectionStatus::Stopped), is_hub_reachable) => format!(
            "stopped; its hub {}. `harnessctl start` serves it.",
            if is_hub_reachable == Some(true) {
                "answers"
            } else {
                "does not answer"
            }
        ),
        _ => format!(
            "{} for {}",
            agent.link,
            formatting::format_time_since(agent.since_ms)
        ),
    };
    output::print_labelled_text(
        output::get_status_color_style(&agent.link),
        &format!("{title}  "),
        &state,
    );
    let isolation = if agent.isolation.is_empty() {
        "resolved at first use"
    } else {
        &agent.isolation
    };
    let adapter = if agent.command.is_empty() {
        agent.adapter.clone()
    } else {
        format!("{} (`{}`)", agent.adapter, agent.command)
    };
    let permissions = if policy.parse() == Ok(MachinePolicy::DeterministicOnly) {
        "not started under this policy".into()
    } else {
        format!("permissions {}", agent.permissions)
    };
    let mut fields = vec![
        ("Why", agent.reason.clone()),
        (
            "Hub",
            if agent.hub.is_empty() {
                String::new()
            } else {
                format!("{}, responds to {}", agent.hub, agent.respond_to)
            },
        ),
        ("Agent", format!("{adapter}, {permissions}")),
        ("Runs", agent.engine.clone()),
        (
            "Sandbox",
            format!("isolation {isolation}, network {}", agent.network),
        ),
        ("Skills", agent.skills_version.clone()),
        (
            "Waits",
            if agent.proposals > 0 {
                text::format_pluralized_count(agent.proposals as usize, "proposal")
            } else {
                String::new()
            },
        ),
    ];
    let repositories = agent.repositories.iter().map(format_repository);
    fields.extend(repositories.map(|text| ("Repo", text)));
    output::print_aligned_fields(&fields);
    let (running_rooms, idle_rooms): (Vec<&Room>, Vec<_>) = agent
        .rooms
        .iter()
        .partition(|room| room.state == RoomState::Running);
    for room in running_rooms {
        let queued = if room.queued > 0 {
            format!(", {} queued", room.queued)
        } else {
            String::new()
        };
        let usage = room.usage.map(|usage_sample| {
            format!(
                ", {}, {}% CPU",
                formatting::format_byte_size(usage_sample.memory_bytes),
                usage_sample.cpu_percent
            )
        });
        let line = format!(
            "{}: running {}{queued}{}",
            room.id,
            room.running,
            usage.unwrap_or_default()
        );
        output::print_labelled_text(DIM, "  Room     ", &line);
    }
    if !idle_rooms.is_empty() {
        output::print_labelled_text(
            DIM,
            "  Idle     ",
            &idle_rooms
                .iter()
                .map(|room| room.id.as_str())
                .collect::<Vec<_>>()
                .join(", "),
        );
    }
    for condition in &agent.conditions {
        let age = formatting::format_time_ago(condition.since_ms);
        output::print_labelled_text(
            FAILURE,
            "  Action required: ",
            &format!(
                "{} (first seen {age}). {}",
                condition.message, condition.fix
            ),
        );
    }
    output::print_severity_notes(&agent.notes, "  ");
}
