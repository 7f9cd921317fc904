//! Classifies a program as a leaf executable, one that starts no other program, by the program's
//! name and by the file that the name resolves to.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{
        File, {self},
    },
    io::Read,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use harness_proto::names::TaskCapability;
use serde::Deserialize;

use super::{
    package_managers::PackageManager,
    write_targets::{InferredWrittenPath, OutputPathArgumentSyntax},
};
use crate::sandbox::{
    ProgramSearchPath, {self},
};

/// The magic numbers of ELF, and of thin and universal Mach-O.
const NATIVE_MAGIC_NUMBERS: [&[u8]; 3] = [b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"];
const SERVICE_TOOLS: [&str; 3] = ["systemctl", "launchctl", "loginctl"];
const INTERPRETER_CLASSES: [&str; 2] = [
    "an interpreter or a shell",
    "a program that runs inline programs",
];
const ELEVATION_CLASS: &str = "an elevation wrapper";

#[derive(Deserialize)]
struct ExecutableClassificationTable {
    refused: BTreeMap<String, BTreeSet<String>>,
    leaves: LeafExecutableAllowlist,
    implies: BTreeMap<TaskCapability, BTreeSet<String>>,
    writes: BTreeMap<String, OutputPathArgumentSyntax>,
}

#[derive(Deserialize)]
struct LeafExecutableAllowlist {
    plain: BTreeSet<String>,
    except: BTreeMap<String, BTreeSet<String>>,
}

static EXECUTABLE_TABLE: LazyLock<ExecutableClassificationTable> = LazyLock::new(|| {
    toml::from_str(include_str!("leaves.toml")).expect("the table is well formed")
});

#[derive(Debug, PartialEq)]
pub struct LeafExecutable {
    /// The file name without a version suffix.
    pub name: String,
    pub program: PathBuf,

    pub manager: Option<PackageManager>,
}

impl LeafExecutable {
    /// The error is a predicate that completes a sentence whose subject is `executable`.
    pub fn resolve_leaf_executable(
        executable: &str,
        path: &ProgramSearchPath,
    ) -> Result<Self, String> {
        let name = get_unversioned_program_name(Path::new(executable));
        if let Some(class) = find_denied_executable_class(&name) {
            return Err(format!("is {class}"));
        }
        let program = path
            .find_program(executable)
            .ok_or("is not installed, or only where a room or task can write")?;
        let canonical_path = program
            .canonicalize()
            .map_err(|error| format!("cannot be read: {error}"))?;
        let mut header = Vec::new();
        File::open(&canonical_path)
            .and_then(|file| file.take(1024).read_to_end(&mut header))
            .map_err(|error| format!("cannot be read: {error}"))?;
        let manager = match name.as_str() {
            "npm"
                if canonical_path.ends_with("bin/npm-cli.js")
                    && sandbox::read_npm_package_version(&canonical_path, "npm").is_some() =>
            {
                Some(PackageManager::Npm)
            }
            "pip"
                if String::from_utf8_lossy(&header)
                    .contains("\nfrom pip._internal.cli.main import main\n") =>
            {
                Some(PackageManager::Pip)
            }
            _ => None,
        };
        if manager.is_none() {
            check_native_leaf_executable(&name, &canonical_path, &header, path)?;
        }
        Ok(Self {
            name,
            program,
            manager,
        })
    }

    pub fn infer_written_paths(
        &self,
        arguments: &[String],
        directory: &Path,
    ) -> Vec<InferredWrittenPath> {
        let syntax = EXECUTABLE_TABLE.writes.get(&self.name);
        syntax
            .map(|syntax| syntax.infer_written_paths(arguments, directory))
            .unwrap_or_default()
    }

    /// Returns the first of `arguments` that would make this executable run another program.
    pub fn find_program_spawning_option<'a>(&self, arguments: &'a [String]) -> Option<&'a str> {
        let options = EXECUTABLE_TABLE.leaves.except.get(&self.name)?;
        let is_exec_option = |(index, argument): &(usize, &String)| {
            let token = argument.split('=').next().unwrap_or_default();
            // tar parses the first argument as options even without a dash.
            let letters = token
                .strip_prefix('-')
                .or((*index == 0 && self.name == "tar").then_some(token))
                .filter(|_| !token.starts_with("--"));
            options.iter().any(|option| match letters {
                Some(letters) => option.len() == 2 && letters.contains(&option[1..]),
                None => token.len() > 2 && option.starts_with(token),
            })
        };
        arguments
            .iter()
            .enumerate()
            .find(is_exec_option)
            .map(|(_, argument)| argument.as_str())
    }
}

fn check_native_leaf_executable(
    name: &str,
    canonical_path: &Path,
    header: &[u8],
    path: &ProgramSearchPath,
) -> Result<(), String> {
    let canonical_name = get_unversioned_program_name(canonical_path);
    if let Some(class) = find_denied_executable_class(&canonical_name) {
        return Err(format!(
            "resolves to {}, which is {class}",
            canonical_path.display()
        ));
    }
    if !NATIVE_MAGIC_NUMBERS
        .iter()
        .any(|magic| header.starts_with(magic))
    {
        return Err("is a script, which an interpreter runs".into());
    }
    let is_leaf = |name: &str| {
        EXECUTABLE_TABLE.leaves.plain.contains(name)
            || EXECUTABLE_TABLE.leaves.except.contains_key(name)
    };
    // Invoked as `coreutils`, the multi-call binary can also act as `env`.
    if !is_leaf(name) || !is_leaf(&canonical_name) && canonical_name != "coreutils" {
        return Err(
            "cannot be classified as a leaf executable, which starts no other program".into(),
        );
    }
    // Where the core utilities are hard links to one binary, each is identical to `env`, so only
    // the name is checked.
    if canonical_path
        .parent()
        .is_some_and(|directory| directory.ends_with("coreutils"))
    {
        return Ok(());
    }
    let read_size = |file: &Path| fs::metadata(file).map(|metadata| metadata.len()).ok();
    // A symlink to the same file is not a copy: a multi-call binary implements both leaf
    // executables and launchers.
    let is_copy = |other: &PathBuf| {
        other
            .canonicalize()
            .is_ok_and(|other| other != canonical_path)
            && read_size(other) == read_size(canonical_path)
            && fs::read(other).ok() == fs::read(canonical_path).ok()
    };
    let refused = EXECUTABLE_TABLE
        .refused
        .values()
        .flatten()
        .map(String::as_str)
        .chain(["python3"]);
    match refused
        .filter_map(|name| path.find_program(name))
        .find(is_copy)
    {
        Some(original) => Err(format!("is a copy of {}", original.display())),
        None => Ok(()),
    }
}

/// Returns the capabilities that a command requires, regardless of the declared ones.
pub fn infer_command_capabilities(executable: &str, arguments: &[String]) -> Vec<TaskCapability> {
    let name = get_unversioned_program_name(Path::new(executable));
    let verbs = arguments
        .iter()
        .filter(|_| SERVICE_TOOLS.contains(&name.as_str()));
    // `reboot.target` and `systemd-reboot.service` are aliases of the verb `reboot`.
    let verbs = verbs.map(|verb| {
        verb.trim_start_matches("systemd-")
            .split('.')
            .next()
            .unwrap_or_default()
            .trim_end_matches(char::is_numeric)
    });
    let tokens: Vec<_> = verbs
        .chain((name != "sleep").then_some(name.as_str()))
        .collect();
    let implied = EXECUTABLE_TABLE
        .implies
        .iter()
        .filter(|(_, list)| tokens.iter().any(|token| list.contains(*token)))
        .map(|(&capability, _)| capability);
    implied
        .chain(is_privilege_elevation_program(executable).then_some(TaskCapability::Elevation))
        .chain((name == "su").then_some(TaskCapability::Login))
        .collect()
}

pub fn is_privilege_elevation_program(executable: &str) -> bool {
    find_denied_executable_class(&get_unversioned_program_name(Path::new(executable)))
        == Some(ELEVATION_CLASS)
}

/// Whether `program` executes code from the arguments, directly or through another program.
pub fn can_program_run_arbitrary_code(program: &Path) -> bool {
    find_denied_executable_class(&get_unversioned_program_name(program)).is_some()
}

pub fn is_shell_or_interpreter(program: &Path) -> bool {
    find_denied_executable_class(&get_unversioned_program_name(program))
        .is_some_and(|class| INTERPRETER_CLASSES.contains(&class))
}

fn find_denied_executable_class(name: &str) -> Option<&'static str> {
    EXECUTABLE_TABLE
        .refused
        .iter()
        .find(|(_, names)| names.contains(name))
        .map(|(class, _)| class.as_str())
}

fn get_unversioned_program_name(program: &Path) -> String {
    program
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .trim_end_matches(|character: char| character.is_ascii_digit() || ".-".contains(character))
        .into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn split_arguments(text: &str) -> Vec<String> {
        text.split(' ').map(Into::into).collect()
    }

    #[test]
    fn leaf_classification_rejects_renamed_shells_and_scripts() {
        let directory = tempfile::tempdir().unwrap();
        let path = ProgramSearchPath::new(Some(""));
        let build_path = |name| directory.path().join(name);
        symlink("/bin/sh", build_path("cp")).unwrap();
        fs::copy("/bin/bash", build_path("mv")).unwrap();
        fs::write(build_path("rm"), "#!/bin/sh\n").unwrap();
        fs::set_permissions(build_path("rm"), fs::Permissions::from_mode(0o755)).unwrap();
        fs::copy("/bin/cat", build_path("frobnicate")).unwrap();
        for (name, expected) in [
            ("cp", "a shell"),
            ("mv", "a copy of"),
            ("rm", "a script"),
            ("frobnicate", "classified"),
            ("python3.13", "interpreter"),
        ] {
            let refusal =
                LeafExecutable::resolve_leaf_executable(build_path(name).to_str().unwrap(), &path)
                    .unwrap_err();
            assert!(refusal.contains(expected), "{name} {refusal}");
        }
    }

    #[test]
    fn exec_option_is_found_when_abbreviated_or_clustered() {
        let tar = LeafExecutable::resolve_leaf_executable("tar", &ProgramSearchPath::new(Some("")))
            .unwrap();
        for arguments in [
            "-xf a --to-command=sh",
            "-xf a --to-com sh",
            "-xIsh",
            "xIf sh a",
        ] {
            assert!(
                tar.find_program_spawning_option(&split_arguments(arguments))
                    .is_some(),
                "{arguments}"
            );
        }
        assert_eq!(
            tar.find_program_spawning_option(&split_arguments(
                "-xzf Index.tgz --directory=Files -- x"
            )),
            None
        );
    }

    #[test]
    fn capabilities_are_inferred_from_program_and_verb() {
        use TaskCapability::*;
        let cases: [(_, &[_]); 7] = [
            ("systemctl --user restart web", &[Restart]),
            ("systemctl start reboot.target", &[Restart, Reboot]),
            ("systemctl start runlevel6.target", &[Restart, Reboot]),
            ("/sbin/shutdown now", &[Reboot]),
            ("su me", &[Elevation, Login]),
            ("touch reboot", &[]),
            ("sleep 1", &[]),
        ];
        for (command, expected) in cases {
            assert_eq!(
                infer_command_capabilities(
                    &split_arguments(command)[0],
                    &split_arguments(command)[1..]
                ),
                expected,
                "{command}"
            );
        }
    }
}
