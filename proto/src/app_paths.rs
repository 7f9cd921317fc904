//! The paths of harnessd's files and directories, derived from the XDG environment variables.

use std::{
    env,
    path::{Path, PathBuf},
};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct AppPaths {
    pub home: PathBuf,
    /// `$XDG_CONFIG_HOME`.
    pub user_config: PathBuf,
    pub state_directory: PathBuf,
    /// The directory for files that are needed only while the daemon runs.
    pub runtime_directory: PathBuf,
    pub socket: PathBuf,
}

impl AppPaths {
    pub fn from_environment(socket: Option<&Path>) -> Result<Self> {
        let read_directory_variable = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let home = env::home_dir()
            .filter(|home| home.is_absolute())
            .ok_or_else(|| {
                Error::invalid_usage("Cannot determine the home directory")
                    .with_hint("Set HOME to an absolute path.")
            })?;
        let state_directory = read_directory_variable("XDG_STATE_HOME")
            .unwrap_or_else(|| home.join(".local/state"))
            .join("harnessd");
        let runtime_directory = read_directory_variable("XDG_RUNTIME_DIR").map_or_else(
            || state_directory.clone(),
            |runtime_directory| runtime_directory.join("harnessd"),
        );
        Ok(Self {
            user_config: read_directory_variable("XDG_CONFIG_HOME")
                .unwrap_or_else(|| home.join(".config")),
            socket: socket
                .and_then(|path| std::path::absolute(path).ok())
                .unwrap_or_else(|| runtime_directory.join("control.sock")),
            home,
            state_directory,
            runtime_directory,
        })
    }

    pub fn config_directory(&self) -> PathBuf {
        self.user_config.join("harnessd")
    }

    pub fn settings_file(&self) -> PathBuf {
        self.config_directory().join("config.toml")
    }

    pub fn database_file(&self) -> PathBuf {
        self.state_directory.join("harnessd.db")
    }

    pub fn pairings_directory(&self) -> PathBuf {
        self.home.join(".privos/agent-harness")
    }

    /// The parent of every default workspace.
    pub fn workspaces_directory(&self) -> PathBuf {
        self.home.join("privos-harness")
    }

    /// Emptied each time the daemon starts.
    pub fn temporary_directory(&self) -> PathBuf {
        self.runtime_directory.join("scratch")
    }
}
