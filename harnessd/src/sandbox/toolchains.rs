//! Grants read access to the system's files and to the toolchains on the owner's PATH.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use super::{
    FilesystemPolicy, PathAccess, ProgramSearchPath, etc::FILTERED_PATHS,
    programs::find_python_environment_root,
};
use crate::util::env::{EnvVariableMap, read_daemon_environment_variables};

const LINUX_SYSTEM_PATHS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/run/current-system/sw",
    "/etc/ld.so.cache",
    "/etc/nsswitch.conf",
    "/etc/hosts",
    "/etc/protocols",
    "/etc/services",
    "/etc/resolv.conf",
    "/etc/localtime",
    "/etc/timezone",
    "/etc/os-release",
    "/etc/crypto-policies",
];
const MACOS_SYSTEM_PATHS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/System/Library",
    "/System/Cryptexes",
    "/System/Volumes/Preboot/Cryptexes",
    "/Library/Apple",
    "/Library/Developer",
    "/Library/Frameworks",
    "/Library/Java",
    "/Applications/Xcode.app",
    "/etc/ssl/cert.pem",
    "/etc/ssl/openssl.cnf",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/etc/localtime",
    "/var/db/timezone",
    "/var/db/dyld",
    "/var/db/xcode_select_link",
    "/var/select",
];

/// The variables that name a file or directory of CA certificates.
const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
];

/// The paths that programs need in a Python environment, which may be a project's root directory. A
/// trailing `*` matches any suffix.
const VENV_PATTERNS: &[&str] = &[
    "bin",
    "pyvenv.cfg",
    "lib/python*",
    "lib/pypy*",
    "lib64/python*",
    "include/site",
];
/// The rest of a conda environment holds settings, variables and other environments.
const CONDA_PATTERNS: &[&str] = &[
    "bin",
    "sbin",
    "condabin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "ssl",
    "fonts",
    "go",
    "jre",
    "compiler_compat",
    "x86_64-conda*",
    "aarch64-conda*",
    "etc/fonts",
];
/// The files that hold credentials and variables inside an installation of any kind.
const PRIVATE_PATTERNS: &[&str] = &[
    "etc/npmrc",
    "etc/gemrc",
    ".env*",
    ".npmrc",
    ".condarc",
    "condarc",
    "pip.conf",
    ".rbenv-vars",
    "init.d",
    "conf/settings*",
    "conf/settings.xml",
    "gradle.properties",
];
/// Likewise, in directories that have too many entries to mount each one.
const MASKED_PATTERNS: &[&str] = &[
    "lib/node_modules/npm/npmrc",
    "bin/activate*",
    "bin/postactivate",
    "bin/preactivate",
];

struct ToolchainLayout {
    /// The toolchain's root is the ancestor of a PATH entry that ends with this suffix.
    root_suffix: &'static str,
    /// The version manager's programs and version selection.
    patterns: &'static [&'static str],
    /// The installations that the version manager maintains.
    installation_patterns: &'static [&'static str],
    /// The variable that gives shims the root, since HOME differs in the sandbox.
    root_variable: Option<&'static str>,
}

const fn define_toolchain_layout(
    root_suffix: &'static str,
    patterns: &'static [&'static str],
) -> ToolchainLayout {
    ToolchainLayout {
        root_suffix,
        patterns,
        installation_patterns: &[],
        root_variable: None,
    }
}

const fn define_version_manager_layout(
    root_suffix: &'static str,
    variable: Option<&'static str>,
    patterns: &'static [&'static str],
    installation_patterns: &'static [&'static str],
) -> ToolchainLayout {
    ToolchainLayout {
        root_suffix,
        patterns,
        installation_patterns,
        root_variable: variable,
    }
}

const HOMEBREW_PATTERNS: &[&str] = &[
    "bin",
    "sbin",
    "lib",
    "libexec",
    "include",
    "opt",
    "share",
    "Cellar",
    "Frameworks",
    "etc/ca-certificates",
    "etc/openssl@3",
];
const RBENV_PATTERNS: &[&str] = &[
    "bin", "libexec", "shims", "plugins", "version", "pyenv.d", "rbenv.d", "nodenv.d",
];
/// The version managers that an installer puts in a general directory, such as `~/.local/bin`.
const STANDALONE_MANAGERS: [&str; 4] = ["asdf", "mise", "uv", "uvx"];
const TOOLCHAINS: [ToolchainLayout; 22] = [
    define_toolchain_layout(".cargo", &["bin"]),
    define_version_manager_layout(
        ".pyenv",
        Some("PYENV_ROOT"),
        RBENV_PATTERNS,
        &["versions/*"],
    ),
    define_version_manager_layout(
        ".rbenv",
        Some("RBENV_ROOT"),
        RBENV_PATTERNS,
        &["versions/*"],
    ),
    define_version_manager_layout(
        ".nodenv",
        Some("NODENV_ROOT"),
        RBENV_PATTERNS,
        &["versions/*"],
    ),
    define_version_manager_layout(
        ".asdf",
        Some("ASDF_DATA_DIR"),
        &["bin", "lib", "shims", "plugins"],
        &["installs/*/*"],
    ),
    define_version_manager_layout(
        ".volta",
        Some("VOLTA_HOME"),
        &[
            "bin",
            "layout.*",
            "tmp",
            "tools/user",
            "tools/inventory",
            "tools/shared",
        ],
        &["tools/image/*/*"],
    ),
    define_version_manager_layout(
        ".local/share/mise",
        Some("MISE_DATA_DIR"),
        // Each shim is a symlink to mise.
        &["shims", "shims/*"],
        &["installs/*/*"],
    ),
    define_version_manager_layout("nvm/versions/node", None, &[], &["*"]),
    define_version_manager_layout(".nvm/versions/node", None, &[], &["*"]),
    define_version_manager_layout("fnm/node-versions", None, &[], &["*/installation"]),
    define_version_manager_layout(".sdkman/candidates", None, &[], &["*/*"]),
    define_version_manager_layout(".local/share/pnpm", None, &["*"], &["nodejs/*"]),
    define_version_manager_layout("uv/python", None, &[], &["*"]),
    define_version_manager_layout("uv/tools", None, &[], &["*"]),
    define_version_manager_layout("pipx/venvs", None, &[], &["*"]),
    define_toolchain_layout(".npm-global", &["bin", "lib/node_modules"]),
    define_toolchain_layout(".bun", &["bin", "install/global"]),
    define_toolchain_layout(".deno", &["bin"]),
    define_toolchain_layout("go", &["bin"]),
    define_toolchain_layout(".nix-profile", &["bin"]),
    define_toolchain_layout(".linuxbrew", HOMEBREW_PATTERNS),
    define_toolchain_layout("opt/homebrew", HOMEBREW_PATTERNS),
];

impl FilesystemPolicy {
    /// Grants the runtime files of the installation or environment at `prefix`, but no settings.
    pub(super) fn grant_toolchain_installation_access(&mut self, prefix: &Path) {
        // A prefix that is already granted, for example by a mount, keeps that access.
        let Some(prefix) = self
            .resolve_path_for_read_grant(prefix)
            .filter(|real_path| *self.get_path_access(real_path) == PathAccess::Hidden)
        else {
            return;
        };
        let patterns = if prefix.join("pyvenv.cfg").exists() {
            VENV_PATTERNS
        } else if prefix.join("conda-meta").exists() {
            CONDA_PATTERNS
        } else {
            &["."]
        };
        expand_glob_patterns(&prefix, patterns)
            .iter()
            .for_each(|subpath| self.grant_read_access(subpath));
        if patterns == ["."] {
            // Nested environments are granted individually, and only if the version manager lists
            // each one.
            expand_glob_patterns(&prefix, &["envs/*"])
                .iter()
                .for_each(|environment| self.hide_path_permanently(environment));
        }
        let literal_paths = PRIVATE_PATTERNS
            .iter()
            .filter(|subpath| !subpath.ends_with('*'))
            .map(|subpath| prefix.join(subpath));
        literal_paths
            .chain(expand_glob_patterns(&prefix, PRIVATE_PATTERNS))
            .filter(|subpath| !subpath.is_symlink())
            .for_each(|subpath| self.hide_path_permanently(&subpath));
        expand_glob_patterns(&prefix, MASKED_PATTERNS)
            .iter()
            .filter(|subpath| !subpath.is_symlink())
            .for_each(|subpath| self.hide_path_until_replaced(subpath));
    }

    pub(super) fn grant_system_path_access(&mut self) {
        let system_paths = if cfg!(target_os = "macos") {
            MACOS_SYSTEM_PATHS
        } else {
            LINUX_SYSTEM_PATHS
        };
        for path in system_paths {
            self.grant_path_access(Path::new(path), PathAccess::Read);
        }
    }

    /// Grants the known toolchains on `path`, and returns the variables that the toolchains need.
    pub fn grant_toolchain_read_access(&mut self, path: &ProgramSearchPath) -> EnvVariableMap {
        let mut variables = EnvVariableMap::new();
        let mut set_variable = |variable: &str, root: &Path| {
            variables.insert(variable.into(), root.display().to_string())
        };
        for entry in path.directories() {
            let Ok(real_path) = entry.canonicalize() else {
                continue;
            };
            let is_system_directory = LINUX_SYSTEM_PATHS
                .iter()
                .any(|root| real_path.starts_with(root));
            if !is_system_directory {
                self.grant_symlinked_installations(entry);
                for manager in STANDALONE_MANAGERS.map(|name| entry.join(name)) {
                    if manager.is_file() {
                        self.grant_read_access(&manager);
                    }
                }
            }
            let known_toolchain = TOOLCHAINS.iter().find_map(|toolchain| {
                let mut directories = entry.ancestors().chain(real_path.ancestors());
                Some((
                    toolchain,
                    directories.find(|directory| directory.ends_with(toolchain.root_suffix))?,
                ))
            });
            if let Some((toolchain, root)) = known_toolchain {
                expand_glob_patterns(root, toolchain.patterns)
                    .iter()
                    .for_each(|subpath| self.grant_read_access(subpath));
                expand_glob_patterns(root, toolchain.installation_patterns)
                    .iter()
                    .for_each(|prefix| self.grant_toolchain_installation_access(prefix));
                toolchain
                    .root_variable
                    .map(|variable| set_variable(variable, root));
                expand_glob_patterns(root, &["etc/npmrc", "lib/node_modules/npm/npmrc"])
                    .iter()
                    .for_each(|credential_file| self.hide_path_until_replaced(credential_file));
            } else if find_python_environment_root(&entry.join("program")).is_none() {
                continue;
            }
            if let Some(prefix) = find_python_environment_root(&entry.join("program")) {
                self.grant_toolchain_installation_access(prefix);
            }
            self.resolve_path_for_read_grant(entry);
            if let Some(rustup) = find_rustup_home(entry) {
                ["toolchains", "settings.toml", "update-hashes"]
                    .iter()
                    .for_each(|subpath| self.grant_read_access(&rustup.join(subpath)));
                set_variable("RUSTUP_HOME", &rustup);
            }
        }
        variables
    }

    /// Grants each symlink in `directory` that names a program in a version manager's installation,
    /// with that installation. A virtual environment has such a symlink to the interpreter.
    fn grant_symlinked_installations(&mut self, directory: &Path) {
        let mut pending = vec![directory.to_owned()];
        let mut granted_prefixes = Vec::new();
        while let Some(directory) = pending.pop() {
            for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
                if entry
                    .file_type()
                    .is_ok_and(|file_type| file_type.is_symlink())
                    && let Ok(target) = fs::read_link(entry.path())
                    && let Some(prefix) = find_managed_installation(&directory.join(target))
                    && self.resolve_path_for_read_grant(&entry.path()).is_some()
                    && let Ok(real_prefix) = prefix.canonicalize()
                    && !granted_prefixes.contains(&real_prefix)
                {
                    self.grant_toolchain_installation_access(&prefix);
                    pending.push(real_prefix.join("bin"));
                    granted_prefixes.push(real_prefix);
                }
            }
        }
    }

    /// Grants the certificates named by the daemon's CA variables or by `stored_env`, and returns
    /// these variables.
    pub fn grant_ca_certificate_access(&mut self, stored_env: &EnvVariableMap) -> EnvVariableMap {
        let mut ca_variables =
            read_daemon_environment_variables(|name| CA_VARIABLES.contains(&name));
        ca_variables.extend(
            CA_VARIABLES
                .iter()
                .filter_map(|&name| Some((name.into(), stored_env.get(name)?.clone()))),
        );
        // A grant would replace the filtered copy with the host's files.
        let is_filtered = |path: &Path| {
            cfg!(target_os = "linux") && FILTERED_PATHS.iter().any(|root| path.starts_with(root))
        };
        ca_variables
            .values()
            .map(Path::new)
            .filter(|path| !is_filtered(path))
            .for_each(|path| self.grant_read_access(path));
        ca_variables
    }
}

/// Returns the installation of a known version manager that contains `program`.
fn find_managed_installation(program: &Path) -> Option<PathBuf> {
    TOOLCHAINS.iter().find_map(|toolchain| {
        let root = program
            .ancestors()
            .find(|directory| directory.ends_with(toolchain.root_suffix))?;
        let mut prefixes = expand_glob_patterns(root, toolchain.installation_patterns).into_iter();
        prefixes.find(|prefix| program.starts_with(prefix))
    })
}

/// The paths under `root` that exist and match any of `patterns`, in which a name may end in `*`.
fn expand_glob_patterns(root: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let expand_component = |directories: Vec<PathBuf>, name: &str| match name.strip_suffix('*') {
        Some(prefix) => {
            let entries = directories
                .iter()
                .flat_map(std::fs::read_dir)
                .flatten()
                .flatten();
            entries
                .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
                .map(|entry_match| entry_match.path())
                .collect()
        }
        None => directories
            .iter()
            .map(|directory| directory.join(name))
            .filter(|path| path.exists())
            .collect(),
    };
    patterns
        .iter()
        .flat_map(|pattern| {
            pattern
                .split('/')
                .fold(vec![root.to_owned()], expand_component)
        })
        .collect()
}

fn find_rustup_home(entry: &Path) -> Option<PathBuf> {
    let default_home = entry
        .parent()
        .filter(|_| entry.ends_with(".cargo/bin"))?
        .with_file_name(".rustup");
    Some(env::var_os("RUSTUP_HOME").map_or(default_home, PathBuf::from))
        .filter(|home| home.is_dir())
}
