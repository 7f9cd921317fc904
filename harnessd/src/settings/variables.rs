//! The variables set with `harnessctl env set`, stored in one file with mode 0600.

use std::path::PathBuf;

use harness_proto::{Error, ErrorContext, Result};
use serde::{Deserialize, Serialize};

use crate::{
    domain::ids::{AgentId, RoomId},
    secrets::{MIN_SECRET_BYTES, Secret},
    util::{env::EnvVariableMap, files},
};

const MAX_VALUE_BYTES: usize = 64 << 10;
const MAX_FILE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvVariableScope {
    pub agent: AgentId,
    /// `None` applies to every room of the agent.
    pub room: Option<RoomId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredEnvVariable {
    #[serde(flatten)]
    pub scope: EnvVariableScope,
    pub name: String,
    #[serde(flatten)]
    value: PlainOrSecretValue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum PlainOrSecretValue {
    Plain(String),
    Secret(#[serde(serialize_with = "Secret::serialize_exposed")] Secret),
}

/// Fails unless the owner may set the variable `name` in a room.
pub(super) fn validate_variable_name(name: &str) -> Result<()> {
    let mut characters = name.chars();
    let has_valid_start = characters
        .next()
        .is_some_and(|first| first.is_ascii_alphabetic() || first == '_');
    if !has_valid_start
        || !characters.all(|character| character.is_ascii_alphanumeric() || character == '_')
    {
        return Err(
            Error::invalid_usage(format!("{name:?} is not a variable name"))
                .with_hint("Use letters, digits and `_`, with no digit first."),
        );
    }
    if name == "HOME" || name == "PATH" || name.starts_with("PRIVOS_") {
        return Err(Error::invalid_usage(format!(
            "harnessd sets {name} for each room itself"
        )));
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub enum VariableVisibility {
    Plain,
    /// The value is never listed, and is redacted from all output.
    Secret,
}

impl StoredEnvVariable {
    pub fn new(
        scope: EnvVariableScope,
        name: String,
        value: String,
        visibility: VariableVisibility,
    ) -> Result<Self> {
        validate_variable_name(&name)?;
        if value.len() > MAX_VALUE_BYTES || value.contains('\0') {
            return Err(Error::invalid_usage(format!(
                "The value of {name} is over {} KiB or has a NUL byte",
                MAX_VALUE_BYTES >> 10
            )));
        }
        if visibility == VariableVisibility::Secret && value.len() < MIN_SECRET_BYTES {
            return Err(Error::invalid_usage(format!(
                "The value of {name} is too short to be kept secret"
            ))
            .with_hint(format!(
                "If the value is not a secret, use `harnessctl env set {name}=VALUE`."
            )));
        }
        Ok(Self {
            scope,
            name,
            value: match visibility {
                VariableVisibility::Secret => PlainOrSecretValue::Secret(value.into()),
                VariableVisibility::Plain => PlainOrSecretValue::Plain(value),
            },
        })
    }

    /// The value, or `None` for a secret.
    pub fn as_plain_value(&self) -> Option<&str> {
        match &self.value {
            PlainOrSecretValue::Plain(value) => Some(value),
            PlainOrSecretValue::Secret(_) => None,
        }
    }

    pub fn to_env_entry(&self) -> (String, String) {
        match &self.value {
            PlainOrSecretValue::Plain(value) => (self.name.clone(), value.clone()),
            PlainOrSecretValue::Secret(secret) => {
                (self.name.clone(), secret.expose_plaintext().to_owned())
            }
        }
    }
}

#[derive(Clone)]
pub struct EnvVariableStore {
    file: PathBuf,
    variables: Vec<StoredEnvVariable>,
}

impl EnvVariableStore {
    pub fn load_from_file(file: PathBuf) -> Result<Self> {
        let variables = match files::read_optional_text_file(&file)? {
            // The parser's message could quote a secret.
            Some(text) => serde_json::from_str(&text).map_err(|error| {
                Error::invalid_usage(format!(
                    "{} is damaged at line {}",
                    file.display(),
                    error.line()
                ))
                .with_hint(
                    "Repair the file, or remove the file and store the variables again with \
                     `harnessctl env set`.",
                )
            })?,
            None => Vec::new(),
        };
        Ok(Self { file, variables })
    }

    pub fn as_slice(&self) -> &[StoredEnvVariable] {
        &self.variables
    }

    /// Returns the variables of `agent` that apply to every room, overridden by the variables of
    /// `room`.
    pub fn build_room_env_variables(
        &self,
        agent: &AgentId,
        room: Option<&RoomId>,
    ) -> EnvVariableMap {
        let filter_by_room = |room| {
            self.variables.iter().filter(move |entry| {
                entry.scope.agent == *agent && entry.scope.room.as_ref() == room
            })
        };
        filter_by_room(None)
            .chain(filter_by_room(room))
            .map(StoredEnvVariable::to_env_entry)
            .collect()
    }

    pub fn store_env_variable(&mut self, variable: StoredEnvVariable) -> Result<()> {
        let others = self
            .variables
            .iter()
            .filter(|entry| (&entry.scope, &entry.name) != (&variable.scope, &variable.name));
        self.save_to_file(others.cloned().chain([variable.clone()]).collect())
    }

    /// Removes the variables that match `predicate`. Returns whether any matched.
    pub fn remove_matching_variables(
        &mut self,
        predicate: impl Fn(&StoredEnvVariable) -> bool,
    ) -> Result<bool> {
        let has_match = self.variables.iter().any(&predicate);
        if has_match {
            self.save_to_file(
                self.variables
                    .iter()
                    .filter(|entry| !predicate(entry))
                    .cloned()
                    .collect(),
            )?;
        }
        Ok(has_match)
    }

    fn save_to_file(&mut self, variables: Vec<StoredEnvVariable>) -> Result<()> {
        let text = serde_json::to_vec_pretty(&variables).context("Cannot encode the variables")?;
        if text.len() > MAX_FILE_BYTES {
            return Err(Error::invalid_usage(format!(
                "The stored variables would be over {} MiB",
                MAX_FILE_BYTES >> 20
            ))
            .with_hint("Unset some variables first."));
        }
        files::write_file_durably(&self.file, text)?;
        self.variables = variables;
        Ok(())
    }
}
