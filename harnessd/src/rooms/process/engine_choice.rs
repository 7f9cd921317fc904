//! Chooses between the built-in engine and the adapter, for an agent whose vendor has both.
//!
//! The functions of this module perform file I/O.

use std::{
    env,
    path::{Path, PathBuf},
};

use harness_proto::{
    Result,
    names::{IsolationMode, MachinePolicy},
};

use crate::{
    adapters::{self, AdapterReason, VendorCli, VendorCliInfo},
    engines,
    launch::{LaunchSpec, PathGrant},
    rooms::{AgentConfig, RoomSpec},
};

pub struct EngineChoice {
    pub info: &'static VendorCliInfo,
    /// The CLI that the engine drives, or the reason that the adapter runs.
    pub cli: Result<VendorCli, AdapterReason>,
}

impl EngineChoice {
    /// Says which of the two runs, and why.
    pub fn format_description(&self) -> String {
        match &self.cli {
            Ok(cli) => format!("{cli}, directly: no adapter or Node is needed"),
            Err(reason) => format!(
                "the adapter, because {}",
                self.info.format_adapter_reason(reason)
            ),
        }
    }
}

impl AgentConfig {
    /// Whether rooms run the host's programs, as far as known without a self-test.
    pub fn runs_host_programs(&self) -> bool {
        self.isolation_cache.get_cached_isolation().map_or(
            self.settings.isolation != IsolationMode::Container,
            |isolation| isolation.sandbox.runs_host_programs(),
        )
    }

    pub fn choose_default_engine(&self) -> Option<EngineChoice> {
        self.build_default_room_spec()
            .choose_engine(self.runs_host_programs())
    }

    /// Queries the vendor's CLI again in the background, so that no room's start has to.
    pub fn spawn_engine_choice_refresh(&self) {
        if self.policy != MachinePolicy::DeterministicOnly {
            let config = self.clone();
            tokio::task::spawn_blocking(move || {
                adapters::clear_cli_query_cache();
                config.choose_default_engine();
            });
        }
    }
}

impl RoomSpec {
    /// Returns `None` if the vendor has no engine.
    pub fn choose_engine(&self, runs_host_programs: bool) -> Option<EngineChoice> {
        let info = self.get_adapter_info().vendor_cli?;
        let cli = match self.find_configured_adapter_reason(runs_host_programs) {
            Some(reason) => Err(reason),
            None => match info.find_vendor_cli(&self.trusted_path) {
                Ok(cli) if cli.is_wrapper_script && self.find_adapter_executable().is_ok() => {
                    Err(AdapterReason::WrapperScript(cli.executable))
                }
                other => other,
            },
        };
        Some(EngineChoice { info, cli })
    }

    /// Returns the host's CLI that the engine drives, or `None` if the adapter runs. Fails if
    /// neither is installed.
    pub fn find_engine_cli_or_adapter(&self) -> Result<Option<VendorCli>> {
        let unavailable_error = match self.choose_engine(true) {
            Some(EngineChoice { cli: Ok(cli), .. }) => return Ok(Some(cli)),
            Some(EngineChoice {
                info,
                cli: Err(reason),
            }) if self.settings.command.is_none() => Some(info.create_unavailable_error(&reason)),
            _ => None,
        };
        self.find_adapter_executable()
            .map(|_| None)
            .map_err(|error| unavailable_error.unwrap_or(error))
    }

    /// Reads the version of the CLI or adapter that runs, where a file records that version. Runs
    /// no program.
    pub fn read_recorded_agent_version(&self, runs_host_programs: bool) -> Option<String> {
        let info = self.get_adapter_info().vendor_cli;
        let Some((info, program)) = info
            .filter(|_| {
                self.find_configured_adapter_reason(runs_host_programs)
                    .is_none()
            })
            .and_then(|info| Some((info, self.trusted_path.find_program(info.program)?)))
        else {
            return self.read_adapter_version();
        };
        let version = info.read_recorded_version(&program, &self.trusted_path)?;
        if info.is_version_supported(&version) {
            Some(version)
        } else {
            self.read_adapter_version()
        }
    }

    fn find_configured_adapter_reason(&self, runs_host_programs: bool) -> Option<AdapterReason> {
        if self.settings.command.is_some() {
            Some(AdapterReason::CommandIsSet)
        } else if !runs_host_programs {
            Some(AdapterReason::Container)
        } else {
            self.find_adapter_only_variable()
                .filter(|_| self.find_adapter_executable().is_ok())
                .map(AdapterReason::VariableIsSet)
        }
    }

    /// Returns the first of `adapter_only_variables` that is stored, or inherited from the daemon.
    fn find_adapter_only_variable(&self) -> Option<&'static str> {
        let info = self.get_adapter_info();
        let is_set = |name: &&str| match self.variables.get(*name) {
            Some(value) => !value.is_empty(),
            None => {
                info.is_inherited_variable(name)
                    && env::var_os(name).is_some_and(|value| !value.is_empty())
            }
        };
        let mut names = info.vendor_cli?.adapter_only_variables.iter().copied();
        names.find(is_set)
    }
}

/// Makes `launch_spec` run the engine in the `harnessd` binary at `launcher`, with access to `cli`.
pub fn set_engine_command(
    launch_spec: &mut LaunchSpec,
    spec: &RoomSpec,
    launcher: &Path,
    cli: &VendorCli,
) {
    launch_spec.argv = engines::build_engine_argv(launcher, spec.settings.adapter, &cli.executable);
    let to_grant = |path: &PathBuf| {
        // A native executable does not need the rest of npm's directory.
        let is_in_npm_directory = path.iter().any(|name| name == "node_modules");
        if is_in_npm_directory && !cli.is_wrapper_script {
            PathGrant::Readable(path.clone())
        } else {
            PathGrant::Program(path.clone())
        }
    };
    let grants = &mut launch_spec.mounts.grants;
    grants.push(PathGrant::Readable(launcher.into()));
    grants.extend(
        cli.support_files
            .iter()
            .chain([&cli.executable])
            .map(to_grant),
    );
}
