//! Gives the shims of mise and asdf the owner's default versions. Both programs read that selection
//! from the home directory, and a room has a different home.

use std::{env, io, path::PathBuf};

use harness_proto::{ErrorContext, Result, names::PermissionMode};
use toml::{Table, Value};

use crate::{
    rooms::RoomSpec,
    sandbox::HostContext,
    util::{env::EnvVariableMap, files, log, paths},
    workspace::{directory::NoFollowDirectory, prepare::HOME_DIRECTORY},
};

const TOOL_VERSIONS_FILE: &str = ".tool-versions";
/// Relative to the room's home.
const MISE_CONFIG_FILE: &str = ".config/mise/harnessd.toml";
/// Enables files such as `.nvmrc`.
const MISE_VERSION_FILES_SETTING: &str = "idiomatic_version_file_enable_tools";

/// Writes the owner's default versions to the room's home, and returns the variables for the shims.
/// Blocks on file I/O.
pub fn prepare_version_managers(spec: &RoomSpec, host: &HostContext) -> Result<EnvVariableMap> {
    let search_path = spec.get_program_search_path();
    let has_shims = |suffix| {
        search_path
            .directories()
            .iter()
            .any(|path| path.ends_with(suffix))
    };
    let has_mise = has_shims("mise/shims");
    if !has_mise && !has_shims(".asdf/shims") {
        return Ok(EnvVariableMap::new());
    }
    let writable_directories = spec.host_paths.list_untrusted_directories();
    let read_owner_file = |path: PathBuf| {
        // A room could point a symlink in such a directory at any of the owner's files.
        if paths::resolves_into_untrusted_directory(&path, &writable_directories) {
            return None;
        }
        files::read_optional_text_file(&path)
            .map_err(log::warn)
            .ok()?
    };
    let config_directory =
        env::var_os("XDG_CONFIG_HOME").map_or(host.paths.home.join(".config"), PathBuf::from);
    let mise_config = read_owner_file(config_directory.join("mise/config.toml"));
    let tool_versions = read_owner_file(host.paths.home.join(TOOL_VERSIONS_FILE));
    let room_directory = spec.get_room_directory();
    let write_files = || -> io::Result<()> {
        let home = NoFollowDirectory::open_or_create(&room_directory)?
            .ensure_subdirectory(HOME_DIRECTORY)?;
        if let Some(text) = tool_versions.filter(|_| !home.has_entry(TOOL_VERSIONS_FILE)) {
            home.write_file(TOOL_VERSIONS_FILE, text)?;
        }
        if has_mise {
            let text = select_mise_versions(&mise_config.unwrap_or_default());
            home.write_file(MISE_CONFIG_FILE, text)?;
        }
        Ok(())
    };
    write_files().context(format_args!("Cannot prepare {}", room_directory.display()))?;
    if !has_mise {
        return Ok(EnvVariableMap::new());
    }

    let config_file = room_directory.join(HOME_DIRECTORY).join(MISE_CONFIG_FILE);
    let mut variables = vec![("MISE_GLOBAL_CONFIG_FILE", config_file.display().to_string())];
    // A project's `mise.toml` can run commands when a shim starts, which needs approval under `ask`.
    if spec.settings.permissions == PermissionMode::Auto {
        variables.push((
            "MISE_TRUSTED_CONFIG_PATHS",
            room_directory.display().to_string(),
        ));
    } else {
        variables.extend([
            ("MISE_OVERRIDE_CONFIG_FILENAMES", "/dev/null/none".into()),
            ("MISE_OVERRIDE_TOOL_VERSIONS_FILENAMES", "none".into()),
        ]);
    }
    Ok(variables
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect())
}

/// Returns a mise configuration with only the versions in `config`. The other keys, such as `env`
/// and a tool's options, may hold secrets.
fn select_mise_versions(config: &str) -> String {
    fn select_version(value: &Value) -> Option<Value> {
        match value {
            Value::String(_) => Some(value.clone()),
            Value::Array(items) => Some(Value::Array(
                items.iter().filter_map(select_version).collect(),
            )),
            _ => select_version(value.get("version")?),
        }
    }
    let config: Table = config.parse().unwrap_or_default();
    let tools = config.get("tools").and_then(Value::as_table);
    let versions: Table = tools
        .into_iter()
        .flatten()
        .filter_map(|(name, value)| Some((name.clone(), select_version(value)?)))
        .collect();
    let settings: Table = config
        .get("settings")
        .and_then(|settings| settings.get(MISE_VERSION_FILES_SETTING))
        .map(|value| (MISE_VERSION_FILES_SETTING.to_owned(), value.clone()))
        .into_iter()
        .collect();
    let sections = [("tools", versions), ("settings", settings)];
    Table::from_iter(sections.map(|(name, table)| (name.to_owned(), Value::Table(table))))
        .to_string()
}
