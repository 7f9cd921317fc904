//! The flags that correspond to keys of the settings file. The flags are sent as `Edit` messages,
//! and the daemon validates the values.

mod help;

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches,
    builder::{PossibleValue, PossibleValuesParser},
};
use harness_proto::{
    settings::{CliFlagDefinition, SETTINGS, SettingDefinition, ValueFormat},
    v1::Edit,
};
pub use help::POLICY_HEADING;
use strum::VariantNames;

const UNSET_FLAG: &str = "unset";

pub fn build_enum_flag_parser<T: VariantNames>() -> PossibleValuesParser {
    PossibleValuesParser::new(T::VARIANTS)
}

/// Accepts `values`, each with the explanation that `--help` shows for `flag`.
pub fn build_explained_value_parser(flag: &str, values: &[&'static str]) -> PossibleValuesParser {
    PossibleValuesParser::new(values.iter().map(|&value| {
        match help::find_value_help(flag, value) {
            Some(explanation) => PossibleValue::new(value).help(explanation),
            None => PossibleValue::new(value),
        }
    }))
}

/// An edit for each key to unset, and then one for each flag that was given.
pub struct SettingFlags<const FOR_ROOM: bool>(pub Vec<Edit>);

pub type AgentSettingFlags = SettingFlags<false>;
pub type RoomSettingFlags = SettingFlags<true>;

impl<const FOR_ROOM: bool> SettingFlags<FOR_ROOM> {
    fn list_settings_with_flags()
    -> impl Iterator<Item = (&'static SettingDefinition, CliFlagDefinition)> {
        let applicable = SETTINGS
            .iter()
            .filter(|setting| setting.is_per_room || !FOR_ROOM);
        applicable.filter_map(|setting| Some((setting, setting.flag?)))
    }
}

fn build_clap_setting_argument((setting, flag): (&SettingDefinition, CliFlagDefinition)) -> Arg {
    let argument = Arg::new(setting.key())
        .long(setting.key())
        .help(setting.help)
        .help_heading(help::find_flag_heading(&setting.key()).map(|(_, heading)| heading));
    let action = if flag.is_list {
        ArgAction::Append
    } else {
        ArgAction::Set
    };
    match flag.value_format {
        ValueFormat::Switch => argument
            .action(ArgAction::Set)
            .num_args(0)
            .default_missing_value("true"),
        ValueFormat::OneOf(variants) => argument
            .value_name(flag.value_name)
            .value_parser(build_explained_value_parser(&setting.key(), variants)),
        _ => argument.value_name(flag.value_name).action(action),
    }
}

impl<const FOR_ROOM: bool> Args for SettingFlags<FOR_ROOM> {
    fn augment_args(command: Command) -> Command {
        let mut settings: Vec<_> = Self::list_settings_with_flags().collect();
        settings.sort_by_key(|(setting, _)| help::find_flag_heading(&setting.key()));
        let keys = settings.iter().map(|(setting, _)| setting.key());
        // `path` has no flag. Unsetting the key stores the caller's PATH.
        let keys = PossibleValuesParser::new(keys.chain((!FOR_ROOM).then(|| "path".into())));
        let help = if FOR_ROOM {
            "Reset a flag to the agent's setting; repeatable"
        } else {
            "Reset a flag to the default; repeatable"
        };
        let unset = Arg::new(UNSET_FLAG)
            .long(UNSET_FLAG)
            .help(help)
            .value_name("FLAG")
            .value_parser(keys);
        command
            .args(settings.into_iter().map(build_clap_setting_argument))
            .arg(unset.action(ArgAction::Append).hide_possible_values(true))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const FOR_ROOM: bool> FromArgMatches for SettingFlags<FOR_ROOM> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let get_values = |key: &str| {
            matches
                .get_many::<String>(key)
                .into_iter()
                .flatten()
                .cloned()
                .collect::<Vec<_>>()
        };
        let unset = get_values(UNSET_FLAG).into_iter().map(|key| Edit {
            key,
            values: Vec::new(),
        });
        let provided = Self::list_settings_with_flags().map(|(setting, _)| Edit {
            values: get_values(&setting.key()),
            key: setting.key(),
        });
        Ok(Self(
            unset
                .chain(provided.filter(|edit| !edit.values.is_empty()))
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
