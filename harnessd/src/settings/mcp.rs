//! An MCP server's settings.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{CommandLine, ServiceUrl};
use crate::util::env::EnvVariableMap;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "McpServerFields")]
pub enum McpServer {
    /// Started by the adapter, inside the room.
    Command {
        command: CommandLine,
        env: BTreeMap<String, EnvVariableTemplate>,
    },
    Url {
        url: ServiceUrl,
        headers: BTreeMap<String, EnvVariableTemplate>,
    },
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct McpServerFields {
    command: Option<CommandLine>,
    env: BTreeMap<String, EnvVariableTemplate>,
    url: Option<ServiceUrl>,
    headers: BTreeMap<String, EnvVariableTemplate>,
}

impl TryFrom<McpServerFields> for McpServer {
    type Error = &'static str;

    fn try_from(
        McpServerFields {
            command,
            env,
            url,
            headers,
        }: McpServerFields,
    ) -> Result<Self, Self::Error> {
        match (command, url) {
            (Some(command), None) if headers.is_empty() => Ok(Self::Command { command, env }),
            (None, Some(url)) if env.is_empty() => Ok(Self::Url { url, headers }),
            _ => Err(
                "an MCP server has either a `command`, which may have `env`, or a `url`, which \
                 may have `headers`",
            ),
        }
    }
}

/// Text in which `$NAME` and `${NAME}` reference a stored variable.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct EnvVariableTemplate(String);

impl EnvVariableTemplate {
    /// Substitutes `variables`. The error is the name of the first undefined variable.
    pub fn expand_variables(&self, variables: &EnvVariableMap) -> Result<String, &str> {
        let mut text = String::new();
        for (literal, name) in self.split_literals_and_variables() {
            text += literal;
            text += name.map_or(Ok(""), |name| {
                variables.get(name).map(String::as_str).ok_or(name)
            })?;
        }
        Ok(text)
    }

    pub fn iter_variable_names(&self) -> impl Iterator<Item = &str> {
        let segments = self.split_literals_and_variables().into_iter();
        segments.filter_map(|(_, name)| name)
    }

    /// Splits the template into pairs of a literal and the variable name that follows, if any.
    fn split_literals_and_variables(&self) -> Vec<(&str, Option<&str>)> {
        let mut segments = Vec::new();
        let mut rest = self.0.as_str();
        while let Some((before, after)) = rest.split_once('$') {
            let end = after
                .find(|character: char| !character.is_ascii_alphanumeric() && character != '_')
                .unwrap_or(after.len());
            let braced = after
                .strip_prefix('{')
                .and_then(|inner| inner.split_once('}'));
            let (name, after) = braced.unwrap_or(after.split_at(end));
            segments.push(if name.is_empty() {
                (&rest[..=before.len()], None)
            } else {
                (before, Some(name))
            });
            rest = after;
        }
        segments.push((rest, None));
        segments
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn template_value_is_substituted_once_verbatim(
            before in "[^$]*",
            value in ".*",
            after in "[^$]*",
        ) {
            let variables = [("KEY".to_owned(), value.clone())].into();
            let template = EnvVariableTemplate(format!("{before}${{KEY}}{after} $KEY $ "));
            let expected = format!("{before}{value}{after} {value} $ ");
            prop_assert_eq!(template.expand_variables(&variables), Ok(expected));
            prop_assert_eq!(template.expand_variables(&EnvVariableMap::new()), Err("KEY"));
        }
    }
}
