//! Follows a CLI's entry on the PATH, through shims and launchers, to the native executable.

use std::{
    env::consts::{ARCH, OS},
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{VendorCliInfo, parse_version, query_cache};
use crate::{
    sandbox::{self, ProgramSearchPath},
    util::paths,
};

/// Each of these keeps shims in a subdirectory of a root with that name, and has a `which` command.
const VERSION_MANAGERS: [&str; 4] = ["asdf", "mise", "nodenv", "volta"];
const MAX_SCRIPT_BYTES: u64 = 64 << 10;

pub struct CliLocation {
    pub executable: PathBuf,
    /// The version according to a manifest or to the executable's name.
    pub recorded_version: Option<String>,
}

/// Returns the program that `shim` selects for the owner. In a room, the shim would read another
/// home, and the project's own version files.
pub fn resolve_version_manager_shim(
    info: &VendorCliInfo,
    shim: &Path,
    trusted_path: &ProgramSearchPath,
) -> Option<PathBuf> {
    let root = shim.parent()?.parent()?;
    let name = root.file_name()?.to_str()?.trim_start_matches('.');
    if !VERSION_MANAGERS.contains(&name) {
        return None;
    }
    let manager = find_trusted_file(&root.join("bin").join(name), trusted_path)
        .or_else(|| trusted_path.find_program(name))?;
    let is_current = |output: &str| Path::new(output.trim()).exists();
    let output =
        query_cache::query_program(&manager, &["which", info.program], trusted_path, is_current)?;
    find_trusted_file(Path::new(output.trim()), trusted_path)
}

pub fn locate_native_executable(
    info: &VendorCliInfo,
    program: &Path,
    trusted_path: &ProgramSearchPath,
) -> CliLocation {
    let real_path = paths::resolve_path_symlinks(program);
    let launcher = find_pnpm_shim_target(info, &real_path).unwrap_or_else(|| real_path.clone());
    if let Some(version) = sandbox::read_npm_package_version(&launcher, info.npm_package) {
        return CliLocation {
            executable: find_platform_executable(info, &launcher, trusted_path)
                .unwrap_or(real_path),
            recorded_version: Some(version),
        };
    }
    let manifest_version = find_package_root(info, &real_path).and_then(|root| {
        let manifest = fs::read(root.join(info.package_manifest?)).ok()?;
        let manifest: Value = serde_json::from_slice(&manifest).ok()?;
        manifest["version"].as_str().map(String::from)
    });
    // Claude Code's installer names each executable after the version.
    let file_name = real_path
        .file_name()
        .map(|name| name.to_string_lossy().into_owned());
    let mut versions = manifest_version.into_iter().chain(file_name);
    CliLocation {
        recorded_version: versions.find(|version| parse_version(version).is_some()),
        executable: real_path,
    }
}

/// Lists single files, because a mounted file outlives the deletion of the package by an update.
pub fn list_support_files(info: &VendorCliInfo, executable: &Path) -> Vec<PathBuf> {
    let siblings = info
        .sibling_programs
        .iter()
        .map(|name| executable.with_file_name(name));
    let package_files = find_package_root(info, executable)
        .into_iter()
        .flat_map(|root| walkdir::WalkDir::new(root).max_depth(2))
        .filter_map(|entry| entry.ok().filter(|entry| entry.file_type().is_file()))
        .map(walkdir::DirEntry::into_path);
    // A wrapper script starts the real CLI by an absolute path.
    let script = read_script(executable).unwrap_or_default();
    let targets = split_script_tokens(&script)
        .map(PathBuf::from)
        .filter(|path| path.is_absolute() && path.ends_with(info.program) && path.is_file());
    siblings.chain(package_files).chain(targets).collect()
}

/// Returns the start of `path` if that file is a script.
pub fn read_script(path: &Path) -> Option<String> {
    let mut file = File::open(path).ok()?;
    let mut text = vec![0; 2];
    file.read_exact(&mut text).ok().filter(|()| text == b"#!")?;
    file.take(MAX_SCRIPT_BYTES).read_to_end(&mut text).ok()?;
    Some(String::from_utf8_lossy(&text).into())
}

fn split_script_tokens(script: &str) -> impl Iterator<Item = &str> {
    script
        .split_whitespace()
        .map(|token| token.trim_matches(['"', '\'']))
}

/// pnpm installs a shell script that names the package's launcher relative to `$basedir`.
fn find_pnpm_shim_target(info: &VendorCliInfo, shim: &Path) -> Option<PathBuf> {
    let script = read_script(shim)?;
    let relative_path = split_script_tokens(&script)
        .filter_map(|token| token.strip_prefix("$basedir/"))
        .find(|path| path.contains(info.npm_package))?;
    shim.with_file_name(relative_path).canonicalize().ok()
}

/// Finds the executable in npm's package for this platform, as Node would from `launcher`.
fn find_platform_executable(
    info: &VendorCliInfo,
    launcher: &Path,
    trusted_path: &ProgramSearchPath,
) -> Option<PathBuf> {
    let os = if OS == "macos" { "darwin" } else { OS };
    let architecture = match ARCH {
        "x86_64" => "x64",
        "aarch64" => "arm64",
        other => other,
    };
    // The final `*` also matches the suffix `-musl`.
    let pattern = format!(
        "node_modules/{}-{os}-{architecture}*/{}",
        info.npm_package, info.npm_executable_pattern
    );
    let executable = launcher.ancestors().skip(1).find_map(|directory| {
        let prefix = glob::Pattern::escape(directory.to_str()?);
        let mut matches = glob::glob(&format!("{prefix}/{pattern}")).ok()?.flatten();
        matches.find_map(|path| find_trusted_file(&path, trusted_path))
    })?;
    Some(paths::resolve_path_symlinks(&executable))
}

fn find_package_root<'a>(info: &VendorCliInfo, executable: &'a Path) -> Option<&'a Path> {
    let manifest = info.package_manifest?;
    let root = executable.parent()?.parent()?;
    root.join(manifest).is_file().then_some(root)
}

/// Returns `path` if that file is executable, and no room can write the file.
fn find_trusted_file(path: &Path, trusted_path: &ProgramSearchPath) -> Option<PathBuf> {
    trusted_path.find_program(path.to_str().filter(|_| path.is_absolute())?)
}
