//! Locates the files of the owner's global Git configuration.

use std::path::{Path, PathBuf};

use crate::{
    sandbox::FilesystemPolicy,
    tasks::definition::file::TaskDefinition,
    util::{env::read_daemon_environment_variables, files},
};

pub const CONFIG_HOME_VARIABLE: &str = "XDG_CONFIG_HOME";
/// Ends an include cycle.
const MAX_CONFIG_FILES: usize = 256;

pub struct GitSettings {
    /// The configuration files and their includes, whatever the include's condition.
    pub config_files: Vec<PathBuf>,
    /// The ignore and attributes files.
    pub pattern_files: Vec<PathBuf>,
}

impl GitSettings {
    /// Returns the paths that Git could read in a command of `task`. Some may not exist. Blocking.
    pub fn locate(task: &TaskDefinition, home: &Path) -> Self {
        let config_home = read_config_home(task).map_or(home.join(".config"), PathBuf::from);
        let directory = config_home.join("git");
        let mut config_files = vec![
            "/etc/gitconfig".into(),
            home.join(".gitconfig"),
            directory.join("config"),
        ];
        config_files.extend(task.env.get("GIT_CONFIG_GLOBAL").map(PathBuf::from));
        let mut pattern_files = vec![directory.join("ignore"), directory.join("attributes")];
        for index in 0..MAX_CONFIG_FILES {
            let Some(file) = config_files.get(index).cloned() else {
                break;
            };
            // Opening a FIFO would block.
            if !file.is_file() {
                continue;
            }
            let includes =
                list_referenced_files(&file, &["path"], file.parent().unwrap_or(home), home);
            for include in includes {
                if !config_files.contains(&include) {
                    config_files.push(include);
                }
            }
            let keys = ["excludesfile", "attributesfile"];
            pattern_files.extend(list_referenced_files(&file, &keys, home, home));
        }
        Self {
            config_files,
            pattern_files,
        }
    }
}

/// Returns the value of [`CONFIG_HOME_VARIABLE`] in an unconfined command of `task`.
pub fn read_config_home(task: &TaskDefinition) -> Option<String> {
    let inherited = read_daemon_environment_variables(|name| name == CONFIG_HOME_VARIABLE)
        .remove(CONFIG_HOME_VARIABLE);
    let value = task.env.get(CONFIG_HOME_VARIABLE).cloned().or(inherited);
    value.filter(|value| !value.is_empty())
}

/// Returns the values of `keys` in the config `file`, as paths relative to `directory`. A value
/// that may end in a comment yields a path for each reading.
fn list_referenced_files(
    file: &Path,
    keys: &[&str],
    directory: &Path,
    home: &Path,
) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for value in FilesystemPolicy::read_git_config_values(file, keys) {
        let without_comment = value.split(['#', ';']).next().unwrap_or_default();
        let readings = [value.as_str(), without_comment.trim().trim_matches('"')];
        paths.extend(readings.map(|path| files::expand_to_absolute_path(path, directory, home)));
    }
    paths.retain(|path| !path.is_dir());
    paths
}
