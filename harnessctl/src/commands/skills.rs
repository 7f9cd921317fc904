//! `harnessctl skills`: lists and updates the hub's skills.

use clap::Subcommand;
use harness_proto::{
    Result,
    v1::{Skill, SkillList, UpdateSkillsRequest},
};

use crate::{context::CliContext, output};

#[derive(Subcommand)]
pub enum SkillsCommand {
    /// Install the hub's current skills
    Update {
        /// Replace files that were edited locally
        #[arg(long)]
        force: bool,
    },
    /// List the installed skills
    List,
}

impl SkillsCommand {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let mut api = context.connect_to_daemon().await?;
        match self {
            Self::Update { force } => context.print_rpc_confirmation(
                api.update_skills(UpdateSkillsRequest {
                    agent: context.agent.clone(),
                    force,
                })
                .await,
            ),
            Self::List => context.print_rpc_response(
                api.list_skills(context.build_agent_selector_request())
                    .await,
                print_skills_table,
            ),
        }
    }
}

fn print_skills_table(SkillList { skills }: &SkillList) {
    if skills.is_empty() {
        return output::print_line("No skill is installed.");
    }
    let build_row = |skill: &Skill| {
        [
            skill.agent.clone(),
            skill.name.clone(),
            skill.version.clone().unwrap_or_else(|| "(your own)".into()),
        ]
    };
    output::print_table(
        [
            output::get_agent_column_heading(skills.iter().map(|skill| &skill.agent)),
            "SKILL",
            "VERSION",
        ],
        skills.iter().map(build_row),
    );
}
