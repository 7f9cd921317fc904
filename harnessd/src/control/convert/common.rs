//! Conversions that several subjects use.

use harness_proto::{Result, v1};

use crate::{
    domain::{
        ids::RoomId,
        status::{CommandConfirmation, SettingsNotice},
    },
    settings::{CliCallerEnvironment, SettingEdit},
};

pub fn convert_vec_items<T: Into<U>, U>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(Into::into).collect()
}

/// The API represents a missing value as an empty string.
pub fn to_string_or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn to_strings<T: ToString>(values: &[T]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

pub fn convert_caller_environment(caller: Option<v1::Caller>) -> CliCallerEnvironment {
    let v1::Caller {
        directory,
        home,
        path,
        umask,
    } = caller.unwrap_or_default();
    CliCallerEnvironment {
        directory: directory.into(),
        home: home.into(),
        umask: umask.map_or(crate::settings::DEFAULT_UMASK, |mask| (mask & 0o777) as u16),
        search_path: path,
    }
}

impl From<v1::Edit> for SettingEdit {
    fn from(v1::Edit { key, values }: v1::Edit) -> Self {
        Self { key, values }
    }
}

impl From<CommandConfirmation> for v1::Done {
    fn from(
        CommandConfirmation {
            message,
            notices: notes,
        }: CommandConfirmation,
    ) -> Self {
        Self {
            message,
            notes: convert_vec_items(notes),
        }
    }
}

impl From<SettingsNotice> for v1::Note {
    fn from(SettingsNotice { level, text }: SettingsNotice) -> Self {
        Self {
            level: level.to_string(),
            text,
        }
    }
}

/// The API represents "every room" as an empty string.
pub fn parse_optional_room_id(room: &str) -> Result<Option<RoomId>> {
    (!room.is_empty()).then(|| room.parse()).transpose()
}

/// Like [`parse_optional_room_id`], but accepts any name: an invalid name matches no room.
pub fn parse_room_filter(room: String) -> Option<String> {
    (!room.is_empty()).then_some(room)
}
