//! Updates an agent's skills. The pool is paused meanwhile, so no turn sees a partial update.

use std::time::Duration;

use harness_proto::{ErrorContext, Result};
use tokio::time::timeout;
use tracing::Instrument;
use url::Url;

use super::AgentHandle;
use crate::{
    hub::SkillsUpdateError,
    skills::{EditedSkillFilePolicy, SkillStore, SkillsBundle},
    util::{files, log},
};

const SKILL_UPDATE_TIMEOUT: Duration = Duration::from_secs(10);

impl AgentHandle {
    pub fn get_skill_store(&self) -> SkillStore {
        SkillStore(self.get_config().workspace.shared_skills_directory())
    }

    pub(super) async fn read_skills_version(&self) -> Result<Option<String>> {
        let skill_store = self.get_skill_store();
        files::run_blocking(move || Ok(skill_store.read_installed_bundle_version())).await
    }

    /// Downloads the skills bundle, from `bundle_url` if given, and installs the bundle. Returns a
    /// summary for the user.
    pub async fn download_and_install_skills(
        &self,
        bundle_url: Option<Url>,
        edited_files: EditedSkillFilePolicy,
    ) -> Result<String, SkillsUpdateError> {
        let config = self.get_config();
        let skill_store = self.get_skill_store();
        let Some(archive) = self
            .hub_client
            .download_skills_bundle(&self.get_hub_endpoint()?, bundle_url)
            .await?
        else {
            return Ok("The hub has no skills bundle.".into());
        };
        let bundle = files::run_blocking(move || SkillsBundle::from_archive(&archive)).await?;
        let update_permit = self
            .skill_update_lock
            .clone()
            .acquire_owned()
            .await
            .context("Cannot update the skills")?;
        let version = bundle.version.clone();
        if edited_files == EditedSkillFilePolicy::Refuse
            && self.read_skills_version().await?.as_ref() == Some(&version)
        {
            return Ok(format!("The skills are up to date, at version {version}."));
        }
        let pause_guard = self.pool.pause_new_turns().await?;
        // The job owns both guards, so both are held until the job ends even if the caller is
        // cancelled.
        files::run_blocking(move || {
            config
                .workspace
                .create_workspace_directory_layout()
                .and_then(|()| skill_store.install_skills_bundle(&bundle, edited_files))
                .map(|()| drop((pause_guard, update_permit)))
        })
        .await?;
        self.connection
            .send_modify(|connection| connection.skills_error = None);
        Ok(format!("Installed the skills, version {version}."))
    }

    /// Updates the skills at pairing, start and connection. A failure is only recorded. After
    /// `SKILL_UPDATE_TIMEOUT`, the update continues in the background.
    pub async fn update_skills_with_timeout(&self, bundle_url: Option<Url>) {
        timeout(
            SKILL_UPDATE_TIMEOUT,
            tokio::spawn(
                self.clone()
                    .update_skills_and_record_error(bundle_url)
                    .in_current_span(),
            ),
        )
        .await
        .ok();
    }

    async fn update_skills_and_record_error(self, bundle_url: Option<Url>) {
        let config = self.get_config();
        if config.settings.no_skills || !self.has_hub_credentials() {
            return;
        }
        let update = self.download_and_install_skills(bundle_url, EditedSkillFilePolicy::Refuse);
        let error = match update.await {
            Err(SkillsUpdateError::Bundle(error)) => Some(error),
            Ok(_) | Err(SkillsUpdateError::Connection(_)) => None,
        };
        error
            .iter()
            .for_each(|error| log::warn(format_args!("The skills were not updated: {error}")));
        self.connection
            .send_modify(|connection| connection.skills_error = error);
    }

    pub(super) fn recover_interrupted_skills_install(&self) {
        self.get_skill_store()
            .finish_or_discard_pending_install()
            .unwrap_or_else(log::warn);
    }
}
