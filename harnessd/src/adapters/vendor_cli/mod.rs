//! Finds the vendor's own CLI, and decides whether an engine can drive that CLI with no adapter.

mod locate;
mod query_cache;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use harness_proto::Error;
use locate::CliLocation;
use query_cache::FileFingerprint;
pub use query_cache::clear_cli_query_cache;

use crate::sandbox::ProgramSearchPath;

pub struct VendorCliInfo {
    pub program: &'static str,
    pub npm_package: &'static str,
    /// A glob for the native executable inside npm's package for one platform.
    pub npm_executable_pattern: &'static str,
    /// The manifest in the root of a native package, which is the parent of the executable's `bin`.
    pub package_manifest: Option<&'static str>,
    /// The programs beside the executable that the executable starts.
    pub sibling_programs: &'static [&'static str],
    /// A text in the output of `--version` that identifies the product.
    pub version_marker: &'static str,
    /// The oldest version that an engine drives.
    pub tested_version: &'static str,
    /// The environment variables that the adapter implements, and that the CLI and engine ignore.
    pub adapter_only_variables: &'static [&'static str],
    /// The shell command of the vendor's installer.
    pub install_script: &'static str,
}

/// An installation that an engine can drive.
#[derive(Clone)]
pub struct VendorCli {
    /// The real path of the executable.
    pub executable: PathBuf,
    pub version: String,
    /// The other files that the executable needs.
    pub support_files: Vec<PathBuf>,
    /// Whether `executable` is a script that does not lead to a known native executable.
    pub is_wrapper_script: bool,
    fingerprint: Option<FileFingerprint>,
}

/// The reason that an agent with an engine runs through the adapter.
pub enum AdapterReason {
    CommandIsSet,
    VariableIsSet(&'static str),
    Container,
    NotInstalled,
    UnknownVersion(PathBuf),
    OldVersion(PathBuf, String),
    WrapperScript(PathBuf),
}

impl VendorCliInfo {
    /// Finds the CLI on `trusted_path`. May run the CLI on the host, once for each installed file.
    pub fn find_vendor_cli(
        &self,
        trusted_path: &ProgramSearchPath,
    ) -> Result<VendorCli, AdapterReason> {
        let program = trusted_path.find_program(self.program);
        let program = program.ok_or(AdapterReason::NotInstalled)?;
        let target = locate::resolve_version_manager_shim(self, &program, trusted_path);
        let CliLocation {
            executable,
            recorded_version,
        } = locate::locate_native_executable(
            self,
            target.as_ref().unwrap_or(&program),
            trusted_path,
        );
        let fingerprint = FileFingerprint::read_from_path(&executable);
        let version = recorded_version
            .or_else(|| self.query_version(&executable, trusted_path))
            .ok_or_else(|| AdapterReason::UnknownVersion(program.clone()))?;
        if !self.is_version_supported(&version) {
            return Err(AdapterReason::OldVersion(program, version));
        }
        Ok(VendorCli {
            support_files: locate::list_support_files(self, &executable),
            is_wrapper_script: locate::read_script(&executable).is_some(),
            executable,
            version,
            fingerprint,
        })
    }

    /// Returns the version that the installation's files record. Runs no program.
    pub fn read_recorded_version(
        &self,
        program: &Path,
        path: &ProgramSearchPath,
    ) -> Option<String> {
        locate::locate_native_executable(self, program, path).recorded_version
    }

    pub fn is_version_supported(&self, version: &str) -> bool {
        parse_version(version) >= parse_version(self.tested_version)
    }

    fn query_version(&self, executable: &Path, trusted_path: &ProgramSearchPath) -> Option<String> {
        let output =
            query_cache::query_program(executable, &["--version"], trusted_path, |_| true)?;
        let line = output
            .lines()
            .find(|line| line.contains(self.version_marker))?;
        let mut tokens = line.split_whitespace();
        tokens
            .find(|token| parse_version(token).is_some())
            .map(Into::into)
    }

    pub fn format_adapter_reason(&self, reason: &AdapterReason) -> String {
        match reason {
            AdapterReason::CommandIsSet => "--command is set".into(),
            AdapterReason::VariableIsSet(name) => {
                format!("{name} is set, which only the adapter reads")
            }
            AdapterReason::Container => "a container runs the image's programs".into(),
            AdapterReason::NotInstalled => format!("`{}` is not on the agent's PATH", self.program),
            AdapterReason::UnknownVersion(program) => {
                format!("`{} --version` reports no known version", program.display())
            }
            AdapterReason::OldVersion(program, version) => format!(
                "{} is version {version}, and harnessd needs {} or later",
                program.display(),
                self.tested_version
            ),
            AdapterReason::WrapperScript(program) => {
                format!(
                    "{} is a script, which may not work in a room",
                    program.display()
                )
            }
        }
    }

    /// Returns the argv of the command that removes `reason`.
    pub fn build_fix_command(&self, reason: &AdapterReason) -> Vec<String> {
        match reason {
            AdapterReason::OldVersion(program, _) => {
                vec![program.display().to_string(), "update".into()]
            }
            _ => ["sh", "-c", self.install_script].map(Into::into).into(),
        }
    }

    /// Creates the error for a machine on which `reason` applies and the adapter is missing.
    pub fn create_unavailable_error(&self, reason: &AdapterReason) -> Error {
        let fix = match reason {
            AdapterReason::OldVersion(..) => format!("run `{} update`", self.program),
            _ => format!("install the CLI with `{}`", self.install_script),
        };
        let message = format!(
            "The {} CLI is not installed or not usable: {}",
            self.program,
            self.format_adapter_reason(reason)
        );
        Error::action_required(message).with_hint(format!(
            "On the machine that runs harnessd, {fix}. If that is done, run `harnessctl start` \
             from a shell that has the CLI on its PATH."
        ))
    }
}

impl VendorCli {
    /// Whether an update has replaced or deleted the executable. Performs file I/O.
    pub fn is_replaced(&self) -> bool {
        FileFingerprint::read_from_path(&self.executable) != self.fingerprint
    }
}

impl fmt::Display for VendorCli {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, version {}", self.executable.display(), self.version)
    }
}

/// Parses `MAJOR.MINOR.PATCH`, with an optional suffix. The flag is false for a pre-release, which
/// therefore sorts before the release.
fn parse_version(text: &str) -> Option<([u64; 3], bool)> {
    let release = text.split('+').next()?;
    let numbers = release.split('-').next()?;
    let parsed: Option<Vec<u64>> = numbers
        .split('.')
        .map(|number| number.parse().ok())
        .collect();
    Some((parsed?.try_into().ok()?, numbers == release))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_with_suffixes_sort_numerically() {
        let versions = [
            "x",
            "0.99.0",
            "0.177.4-alpha.1",
            "0.177.4",
            "0.177.10+a-b",
            "1.0.0",
        ];
        let parsed = versions.map(parse_version);
        assert!(parsed.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!(
            ["1.2", "1.2.3.4", "v1.2.3", ""].map(parse_version),
            [None; 4]
        );
    }
}
