//! An allow-list of the `npm` and `pip` arguments that run no package code.

use crate::settings::HttpsOrigin;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PackageManager {
    Npm,
    Pip,
}

struct PackageManagerArgumentAllowlist {
    verbs: &'static [&'static str],
    flags: &'static [&'static str],
    /// Options that take a value.
    options: &'static [&'static str],
    /// The option that names the registry, and the path that a registry has by default.
    registry: (&'static str, &'static str),
    forced_flags: &'static [&'static str],
    /// Forced when no origin is allowed.
    offline_flag: &'static str,
}

const NPM_GRAMMAR: PackageManagerArgumentAllowlist = PackageManagerArgumentAllowlist {
    verbs: &[
        "install",
        "i",
        "add",
        "ci",
        "update",
        "uninstall",
        "remove",
        "prune",
        "dedupe",
        "ls",
        "list",
        "view",
        "info",
        "outdated",
    ],
    flags: &[
        "-g",
        "--global",
        "-D",
        "--save-dev",
        "-E",
        "--save-exact",
        "--save",
        "--no-save",
        "--no-package-lock",
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "--json",
        "--all",
        "--silent",
        "--quiet",
    ],
    options: &["--prefix", "--omit", "--depth"],
    registry: ("--registry", "/"),
    // npm runs the prepare scripts of a Git dependency even with --ignore-scripts.
    forced_flags: &[
        "--ignore-scripts",
        "--git=/usr/bin/false",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
    ],
    offline_flag: "--offline",
};

const PIP_GRAMMAR: PackageManagerArgumentAllowlist = PackageManagerArgumentAllowlist {
    verbs: &["install", "download"],
    flags: &[
        "-U",
        "--upgrade",
        "--no-deps",
        "--force-reinstall",
        "--no-cache-dir",
        "--no-compile",
        "-q",
        "--quiet",
    ],
    options: &[
        "--target",
        "-t",
        "--prefix",
        "--dest",
        "-d",
        "--only-binary",
    ],
    registry: ("--index-url", "/simple"),
    forced_flags: &[
        "--only-binary=:all:",
        "--isolated",
        "--no-input",
        "--disable-pip-version-check",
    ],
    offline_flag: "--no-index",
};

impl PackageManager {
    fn get_argument_allowlist(self) -> PackageManagerArgumentAllowlist {
        if self == Self::Npm {
            NPM_GRAMMAR
        } else {
            PIP_GRAMMAR
        }
    }

    /// Describes the allowed arguments in one sentence for the agent's prompt.
    pub fn describe_allowed_arguments(self) -> String {
        let PackageManagerArgumentAllowlist {
            verbs,
            flags,
            options,
            registry: (registry, _),
            ..
        } = self.get_argument_allowlist();
        let [verbs, flags, options] = [verbs, flags, options].map(|list| list.join(" "));
        format!(
            "{} takes only: one of the verbs {verbs}; names of packages in the registry; the \
            flags {flags}; and the options {options} {registry}, each with a value.",
            if self == Self::Npm { "npm" } else { "pip" }
        )
    }
    /// Returns `arguments` with the forced flags and the registry appended. The error is the
    /// rejected argument.
    pub fn harden_package_manager_arguments(
        self,
        arguments: &[String],
        origins: &[HttpsOrigin],
    ) -> Result<Vec<String>, String> {
        let grammar = self.get_argument_allowlist();
        let (registry_option, default_path) = grammar.registry;
        let mut registry = origins
            .first()
            .map(|origin| format!("{origin}{default_path}"));
        let mut hardened = Vec::new();
        let mut tokens = arguments.iter();
        let mut has_verb = false;
        while let Some(argument) = tokens.next() {
            let (option, inline_value) = argument
                .split_once('=')
                .map_or((argument.as_str(), None), |(option, value)| {
                    (option, Some(value))
                });
            let mut value = || {
                inline_value
                    .or_else(|| tokens.next().map(String::as_str))
                    .filter(|value| !value.starts_with('-'))
                    .ok_or(argument)
            };
            match option {
                _ if option == registry_option => registry = Some(value()?.to_owned()),
                _ if grammar.options.contains(&option) => {
                    hardened.extend([option.to_owned(), value()?.to_owned()])
                }
                _ if grammar.flags.contains(&argument.as_str())
                    || has_verb && is_registry_package_specifier(argument) =>
                {
                    hardened.push(argument.clone())
                }
                _ if !has_verb && grammar.verbs.contains(&argument.as_str()) => {
                    has_verb = true;
                    hardened.push(argument.clone());
                }
                _ => return Err(argument.clone()),
            }
        }
        let source = match registry {
            Some(url) if origins.iter().any(|origin| origin.is_origin_of_url(&url)) => {
                format!("{registry_option}={url}")
            }
            Some(url) => return Err(url),
            None => grammar.offline_flag.into(),
        };
        hardened.extend(
            grammar
                .forced_flags
                .iter()
                .map(ToString::to_string)
                .chain([source]),
        );
        if has_verb {
            Ok(hardened)
        } else {
            Err(arguments.join(" "))
        }
    }
}

/// Whether `argument` names a registry package, with or without a version, and not a file, a
/// directory, a URL or a repository.
fn is_registry_package_specifier(argument: &str) -> bool {
    let unscoped = argument
        .strip_prefix('@')
        .and_then(|scoped| scoped.split_once('/'))
        .map_or(argument, |(_, name)| name);
    unscoped.starts_with(|first: char| first.is_ascii_alphanumeric())
        && unscoped.chars().all(|character| {
            character.is_ascii_alphanumeric() || "-_.@^~=<>,[]*".contains(character)
        })
        && ![
            ".tgz", ".tar", ".gz", ".zip", ".bz2", ".xz", ".whl", "@.", "@..",
        ]
        .iter()
        .any(|suffix| argument.to_lowercase().ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn harden_arguments(manager: PackageManager, arguments: &str) -> Result<String, String> {
        let arguments: Vec<_> = arguments.split(' ').map(Into::into).collect();
        manager
            .harden_package_manager_arguments(
                &arguments,
                &["https://packages.example".to_owned().try_into().unwrap()],
            )
            .map(|tokens| tokens.join(" "))
    }

    #[test]
    fn package_install_pins_registry_and_disables_scripts() {
        let npm =
            harden_arguments(PackageManager::Npm, "install --prefix=/t @a/b@^1.2 -g").unwrap();
        assert!(
            npm.starts_with("install --prefix /t @a/b@^1.2 -g --ignore-scripts")
                && npm.ends_with("--registry=https://packages.example/")
        );
        let pip = harden_arguments(
            PackageManager::Pip,
            "install a==1 --index-url https://packages.example/py",
        )
        .unwrap();
        assert!(
            pip.starts_with("install a==1 --only-binary=:all:")
                && pip.ends_with("--index-url=https://packages.example/py")
        );
    }

    #[test]
    fn package_arguments_that_can_run_code_are_rejected() {
        let npm = [
            "run build",
            "exec a",
            "install --ignore-scripts=false",
            "install -- a",
            "install a/b",
            "install ./a",
            "install a@git:x",
            "install a.tgz",
            "install --registry https://packages.example.evil.example",
            "install --prefix",
            "--global",
        ];
        assert!(
            npm.iter()
                .all(|arguments| harden_arguments(PackageManager::Npm, arguments).is_err())
        );
        assert!(
            [
                "install -r a",
                "install -e .",
                "install a --no-binary a",
                "wheel a",
                "install a.tar.gz"
            ]
            .iter()
            .all(|arguments| harden_arguments(PackageManager::Pip, arguments).is_err())
        );
    }
}
