//! The `skills` commands.

use harness_proto::Result;

use super::{AgentSelector, Daemon};
use crate::{
    domain::{ids::AgentId, status::CommandConfirmation},
    hub::SkillsUpdateError,
    migration,
    skills::EditedSkillFilePolicy,
    store::AgentServeState,
    util::files,
};

pub struct InstalledSkill {
    pub agent: AgentId,
    pub name: String,
    /// The bundle's version. `None` for a skill that the user added.
    pub version: Option<String>,
}

impl Daemon {
    pub async fn update_skills(
        &self,
        agent: AgentSelector,
        edited_files: EditedSkillFilePolicy,
    ) -> Result<CommandConfirmation> {
        let agent = self.find_agent(agent).await?;
        // The workspace of a stopped agent may not be migrated yet.
        if agent.get_serve_state() == AgentServeState::Stopped {
            let directory = agent.get_config().workspace.shared_skills_directory();
            files::run_blocking(move || migration::migrate_legacy_skill_digests(&directory))
                .await?;
        }
        agent
            .download_and_install_skills(None, edited_files)
            .await
            .map(CommandConfirmation::new)
            .map_err(SkillsUpdateError::into_error)
    }

    pub async fn list_skills(&self, agent: AgentSelector) -> Result<Vec<InstalledSkill>> {
        let mut skills = Vec::new();
        for agent in self.list_agents(agent).await? {
            let store = agent.get_skill_store();
            for (name, version) in files::run_blocking(move || Ok(store.list_skills())).await? {
                skills.push(InstalledSkill {
                    agent: agent.id.clone(),
                    name,
                    version,
                });
            }
        }
        Ok(skills)
    }
}
