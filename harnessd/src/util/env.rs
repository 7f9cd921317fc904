//! Environment variables.

use std::{collections::BTreeMap, env};

/// Environment variables by name, for a child process.
pub type EnvVariableMap = BTreeMap<String, String>;

/// Returns the daemon's environment variables whose names match `name_filter`.
pub fn read_daemon_environment_variables(name_filter: impl Fn(&str) -> bool) -> EnvVariableMap {
    let variables = env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    variables.filter(|(name, _)| name_filter(name)).collect()
}
