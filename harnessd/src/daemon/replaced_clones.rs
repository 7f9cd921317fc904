//! Warns about unpushed work in the clones that a change of `--repo` or `--base` replaces.

use harness_proto::Result;

use crate::{
    domain::{scope::ScopeId, status::SettingsNotice},
    git::GitUpstream,
    rooms::{AgentConfig, SharedRoomServices, UnpushedWorkFinder},
    util::files,
    workspace::clones::RoomCloneMetadata,
};

/// Returns one warning for each room that has unpushed work in a clone which `new` does not use.
pub(super) async fn find_unpushed_replaced_clone_warnings(
    services: &SharedRoomServices,
    old: &AgentConfig,
    new: &AgentConfig,
) -> Result<Vec<SettingsNotice>> {
    let (old_config, new_config) = (old.clone(), new.clone());
    let clones =
        files::run_blocking(move || Ok(list_clones_replaced_by_config(&old_config, &new_config)))
            .await?;
    let mut finder = UnpushedWorkFinder::new(services, old);
    let mut notes = Vec::new();
    for (
        room,
        RoomCloneMetadata {
            directory_name: directory,
            ..
        },
    ) in clones
    {
        if let Some(work) = finder
            .describe_unpushed_work_in_directory(&room, &directory)
            .await
        {
            notes.push(SettingsNotice::warning(format!(
                "Room {room} has unpushed work in a clone that it will no longer use: {work}. The \
                 files stay in the room. Before its next turn, `harnessctl rooms bundle {room} \
                 FILE` saves the commits."
            )));
        }
    }
    Ok(notes)
}

fn list_clones_replaced_by_config(
    old: &AgentConfig,
    new: &AgentConfig,
) -> Vec<(ScopeId, RoomCloneMetadata)> {
    let find_replaced_clone = |room: ScopeId| {
        let [old_settings, new_settings] =
            [old, new].map(|config| config.settings.resolve_for_room(&room.room));
        if (&old_settings.repo, &old_settings.base) == (&new_settings.repo, &new_settings.base) {
            return None;
        }
        let clone = old.workspace.read_clone_record(&room).ok()?.current?;
        let source = new_settings
            .repo
            .map(|repo| GitUpstream::from_repo(&repo).build_url_without_credentials());
        let has_same_base = match &new_settings.base {
            Some(base) => base.0 == clone.base,
            None => clone.is_default_base,
        };
        (source.as_ref() != Some(&clone.source) || !has_same_base).then_some((room, clone))
    };
    let rooms = old.workspace.list_scopes().into_iter();
    rooms.filter_map(find_replaced_clone).collect()
}
