//! Edits to the settings file, which are validated together before any is saved.

use std::{collections::BTreeMap, path::PathBuf};

use harness_proto::{
    Error, Result,
    settings::{CliFlagDefinition, SETTINGS, ValueFormat, repeatable_flag, single_value_flag},
};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use super::{
    DaemonSettings, MountSetting, RepoSource, build_toml_parse_error, parse_toml,
    simplify_toml_error_message,
};
use crate::{
    domain::ids::{AgentId, RoomId},
    util::files,
};

const NEW_FILE_TEMPLATE: &str =
    "# Settings of harnessd. After editing by hand, run `harnessctl reload`.\nversion = 1\n";
/// The keys of `[harness]` whose values are not plain strings.
const HARNESS_FLAGS: [(&str, Option<CliFlagDefinition>); 7] = [
    ("allow-edit", harness_proto::settings::SWITCH),
    (
        "executable",
        single_value_flag("PATH", ValueFormat::Executable),
    ),
    ("allow-path", repeatable_flag("PATH", ValueFormat::Path)),
    (
        "allow-leaf-executable",
        repeatable_flag("PROGRAM", ValueFormat::Program),
    ),
    ("allow-origin", repeatable_flag("ORIGIN", ValueFormat::Text)),
    (
        "allow-capability",
        repeatable_flag("NAME", ValueFormat::Text),
    ),
    (
        "maximum-input-bytes",
        single_value_flag("N", ValueFormat::Number),
    ),
];

/// A change to one key, from a command-line flag.
#[derive(Clone)]
pub struct SettingEdit {
    pub key: String,
    /// One value, or the items of a list. An empty vector resets the key to the default.
    pub values: Vec<String>,
}

/// The environment of the calling `harnessctl`, for resolving relative paths and program names.
#[derive(Clone, Default)]
pub struct CliCallerEnvironment {
    pub directory: PathBuf,
    pub home: PathBuf,
    /// The caller's PATH.
    pub search_path: String,
    pub umask: u16,
}

/// The umask for a caller that sends none.
pub const DEFAULT_UMASK: u16 = 0o22;

#[derive(Clone, Copy)]
pub enum SettingsSection<'a> {
    Global,
    Harness,
    Agent(&'a AgentId),
    Room(&'a AgentId, &'a RoomId),
}

impl<'a> SettingsSection<'a> {
    fn find_flag_definition(self, key: &str) -> Option<CliFlagDefinition> {
        match self {
            Self::Harness => {
                HARNESS_FLAGS
                    .iter()
                    .find(|(flag_key, _)| *flag_key == key)?
                    .1
            }
            _ => SETTINGS.iter().find(|setting| setting.key() == key)?.flag,
        }
    }

    fn to_toml_key_path(self) -> Vec<&'a str> {
        match self {
            Self::Global => vec![],
            Self::Harness => vec!["harness"],
            Self::Agent(agent) => vec!["agents", agent.as_str()],
            Self::Room(agent, room) => vec!["agents", agent.as_str(), "rooms", room.as_str()],
        }
    }
}

/// The settings file's TOML document, with unsaved changes.
pub struct EditableSettingsDocument {
    file: PathBuf,
    document: DocumentMut,
}

impl EditableSettingsDocument {
    pub fn from_file(file: PathBuf) -> Result<Self> {
        let text =
            files::read_optional_text_file(&file)?.unwrap_or_else(|| NEW_FILE_TEMPLATE.into());
        parse_toml::<DaemonSettings>(&file, &text)?;
        let document = text.parse().map_err(|error: toml_edit::TomlError| {
            build_toml_parse_error(&file, &text, error.span(), error.message())
        })?;
        Ok(Self { file, document })
    }

    pub fn contains_key(&mut self, section: SettingsSection, key: &str) -> bool {
        self.get_or_create_toml_table(&section.to_toml_key_path())
            .is_ok_and(|table| table.contains_key(key))
    }

    fn find_toml_table(&self, section: SettingsSection) -> Option<&dyn TableLike> {
        let mut keys = section.to_toml_key_path().into_iter();
        keys.try_fold(self.document.as_item(), |item, key| item.get(key))?
            .as_table_like()
    }

    /// Returns the keys of `section` other than tables, with each value as one line of TOML.
    pub fn list_section_values(&self, section: SettingsSection) -> BTreeMap<String, String> {
        let entries = self
            .find_toml_table(section)
            .into_iter()
            .flat_map(|table| table.iter());
        entries
            .filter_map(|(key, item)| Some((key.into(), format_toml_value(item.as_value()?)?)))
            .collect()
    }

    pub fn set_setting_value(
        &mut self,
        section: SettingsSection,
        key: &str,
        value: impl Into<Value>,
    ) -> Result<()> {
        let table = self.get_or_create_toml_table(&section.to_toml_key_path())?;
        let mut value = value.into();
        match table.get_mut(key) {
            Some(item) => {
                // The trailing comment is attached to the old value, so copy the comment.
                *value.decor_mut() = item
                    .as_value()
                    .map(Value::decor)
                    .cloned()
                    .unwrap_or_default();
                *item = Item::Value(value);
            }
            None => drop(table.insert(key, Item::Value(value))),
        }
        Ok(())
    }

    pub fn apply_setting_edits(
        &mut self,
        section: SettingsSection,
        edits: &[SettingEdit],
        caller: &CliCallerEnvironment,
    ) -> Result<()> {
        for SettingEdit { key, values } in edits {
            let flag = section.find_flag_definition(key);
            let parse_value = |text: &String| {
                convert_flag_to_toml_value(
                    flag.map_or(ValueFormat::Text, |flag| flag.value_format),
                    text,
                    caller,
                )
            };
            match values.last() {
                None => drop(
                    self.get_or_create_toml_table(&section.to_toml_key_path())?
                        .remove(key),
                ),
                // An empty argument gives an empty list. For a room, an empty list differs from
                // inheriting the agent's list.
                Some(_) if flag.is_some_and(|flag| flag.is_list) => {
                    self.set_setting_value(
                        section,
                        key,
                        values
                            .iter()
                            .filter(|text| !text.is_empty())
                            .map(parse_value)
                            .collect::<Array>(),
                    )?;
                }
                Some(text) => self.set_setting_value(section, key, parse_value(text))?,
            }
        }
        Ok(())
    }

    pub fn remove_settings_section(&mut self, section: SettingsSection) -> Result<()> {
        if let Some((last, parents)) = section.to_toml_key_path().split_last() {
            self.get_or_create_toml_table(parents)?.remove(last);
        }
        Ok(())
    }

    pub fn remove_all_agent_settings(&mut self) -> Result<()> {
        self.get_or_create_toml_table(&[])
            .map(|table| drop(table.remove("agents")))
    }

    pub fn parse_settings(&self) -> Result<DaemonSettings> {
        let text = self.document.to_string();
        toml::from_str(&text).map_err(|error| {
            let before = &text[..error.span().map_or(0, |span| span.start)];
            let key = before
                .rsplit('\n')
                .next()
                .and_then(|line| line.split_once('='))
                .map(|(key, _)| key.trim());
            Error::invalid_usage(format!(
                "Cannot set {}: {}",
                key.unwrap_or("the value"),
                simplify_toml_error_message(error.message())
            ))
        })
    }

    pub fn save_to_file(&self) -> Result<()> {
        let text = self.document.to_string();
        match files::read_optional_text_file(&self.file)? {
            Some(saved) if saved == text => Ok(()),
            _ => files::write_file_durably(&self.file, text),
        }
    }

    fn get_or_create_toml_table(&mut self, keys: &[&str]) -> Result<&mut dyn TableLike> {
        let mut item = self.document.as_item_mut();
        for key in keys {
            let mut table = Table::new();
            table.set_implicit(true);
            let empty = if item.is_inline_table() {
                toml_edit::value(table.into_inline_table())
            } else {
                Item::Table(table)
            };
            item = item[key].or_insert(empty);
        }
        item.as_table_like_mut()
            .ok_or_else(|| Error::invalid_usage(format!("`{}` must be a table", keys.join("."))))
    }
}

/// Formats `value` without the file's comments and quoting style. Returns `None` for a table.
fn format_toml_value(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(serde_json::Value::from(text.value().as_str()).to_string()),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().filter_map(format_toml_value).collect();
            Some(format!("[{}]", items.join(", ")))
        }
        Value::InlineTable(_) => None,
        scalar => Some(scalar.clone().decorated("", "").to_string()),
    }
}

/// Converts a flag's `text` to a TOML value of type `form`. Invalid text stays a string, which the
/// settings parser then rejects.
fn convert_flag_to_toml_value(
    form: ValueFormat,
    text: &str,
    caller: &CliCallerEnvironment,
) -> Value {
    let to_absolute =
        |path: &str| files::expand_to_absolute_path(path, &caller.directory, &caller.home);
    let to_absolute_text = |path: &str| to_absolute(path).display().to_string();
    match form {
        ValueFormat::Number => text.parse::<i64>().map_or(text.into(), Value::from),
        ValueFormat::Switch => text.parse::<bool>().map_or(text.into(), Value::from),
        ValueFormat::Executable if !text.contains('/') => {
            which::which_in(text, Some(&caller.search_path), &caller.directory)
                .map_or_else(
                    |_| to_absolute_text(text),
                    |executable| executable.display().to_string(),
                )
                .into()
        }
        ValueFormat::Path | ValueFormat::Executable => to_absolute_text(text).into(),
        ValueFormat::Repo if !RepoSource::is_remote_git_url(text) => to_absolute_text(text).into(),
        ValueFormat::Program if text.contains('/') => to_absolute_text(text).into(),
        ValueFormat::Mount => match MountSetting::split_mount_mode_suffix(text) {
            (path, true) => format!("{}:rw", to_absolute_text(path)).into(),
            (path, false) => to_absolute_text(path).into(),
        },
        ValueFormat::Command => shell_words::split(text).map_or(text.into(), |argv| {
            let is_file_argument = |index, argument: &str| {
                (index > 0 || argument.contains('/')) && to_absolute(argument).is_file()
            };
            let argv = argv.iter().enumerate().map(|(index, argument)| {
                if is_file_argument(index, argument) {
                    to_absolute_text(argument)
                } else {
                    argument.clone()
                }
            });
            shell_words::join(argv).into()
        }),
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn create_edited_settings_document(
        text: &str,
        key: &str,
        values: &[&str],
    ) -> (EditableSettingsDocument, AgentId) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut draft = EditableSettingsDocument::from_file(file.path().into()).unwrap();
        let agent = "a.b".parse().unwrap();
        let edit = SettingEdit {
            key: key.into(),
            values: values.iter().map(|&value| value.into()).collect(),
        };
        let caller = CliCallerEnvironment {
            umask: DEFAULT_UMASK,
            directory: "/cwd".into(),
            home: "/me".into(),
            search_path: String::new(),
        };
        draft
            .apply_setting_edits(SettingsSection::Agent(&agent), &[edit], &caller)
            .unwrap();
        (draft, agent)
    }

    #[test]
    fn settings_edit_preserves_comments() {
        let (draft, _) = create_edited_settings_document(
            "\u{feff}# top\n[agents.'a.b']\n# why\nmax-rooms = 2 # few\n",
            "max-rooms",
            &["3"],
        );
        assert_eq!(
            draft.document.to_string(),
            "# top\n[agents.'a.b']\n# why\nmax-rooms = 3 # few\n"
        );
    }

    #[test]
    fn settings_edit_relative_path_resolves_against_caller() {
        let (draft, _) = create_edited_settings_document("", "mount", &["./x:rw", "~/y:ro"]);
        assert_eq!(
            draft.document.to_string(),
            "[agents.\"a.b\"]\nmount = [\"/cwd/x:rw\", \"/me/y\"]\n"
        );
    }

    #[test]
    fn settings_edit_invalid_value_reports_key() {
        assert!(
            create_edited_settings_document("", "max-rooms", &["0"])
                .0
                .parse_settings()
                .unwrap_err()
                .message
                .starts_with("Cannot set max-rooms")
        );
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn settings_edit_arbitrary_text_round_trips(
            model in "(?s).{0,12}",
            file in prop::sample::select(vec!["", "agents = {}", "agents.x.verbose = true"]),
        ) {
            let (draft, agent) = create_edited_settings_document(file, "model", &[&model]);
            prop_assert_eq!(draft.parse_settings().unwrap().get_agent_settings(&agent).model, Some(model));
        }
    }
}
