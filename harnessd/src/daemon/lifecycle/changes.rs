//! Lists the settings that `pair` or `start` changed.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    domain::{ids::AgentId, status::SettingChange},
    secrets,
    settings::{EditableSettingsDocument, SettingsSection},
};

/// The machine's policy and the agent's own keys, with each value as TOML.
pub struct SettingsSnapshot(BTreeMap<String, String>);

impl SettingsSnapshot {
    pub fn from_document(document: &EditableSettingsDocument, agent: &AgentId) -> Self {
        let mut values = document.list_section_values(SettingsSection::Global);
        values.retain(|key, _| key == "policy");
        values.extend(document.list_section_values(SettingsSection::Agent(agent)));
        Self(values)
    }

    pub fn list_changes(&self, new: &Self) -> Vec<SettingChange> {
        let keys: BTreeSet<_> = self.0.keys().chain(new.0.keys()).collect();
        let redact =
            |value: &String| secrets::redact_url_userinfo(&secrets::redact_all_live_secrets(value));
        keys.into_iter()
            .filter(|key| self.0.get(*key) != new.0.get(*key))
            .map(|key| SettingChange {
                key: key.clone(),
                old_value: self.0.get(key).map(redact),
                new_value: new.0.get(key).map(redact),
            })
            .collect()
    }
}
