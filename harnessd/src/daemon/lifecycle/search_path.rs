//! Decides whether the PATH of the caller of `pair` or `start` replaces the stored PATH.

use std::{
    env,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use crate::{domain::status::SettingsNotice, sandbox::ProgramSearchPath};

/// The directories that cron, sudo and a non-interactive SSH session put on PATH.
const DEFAULT_DIRECTORIES: [&str; 9] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
    "/usr/local/games",
    "/usr/games",
    "/snap/bin",
];

/// Returns a notice if `stored_path` must be kept: only that PATH can start one of
/// `agent_programs`, or `caller_path` loses directories and adds none.
pub fn explain_keeping_stored_path(
    stored_path: &str,
    caller_path: &str,
    agent_programs: &[&str],
) -> Option<SettingsNotice> {
    let [stored, caller] =
        [stored_path, caller_path].map(|path| ProgramSearchPath::new(Some(path)));
    let list_extra_directories = |path: &str, other: &ProgramSearchPath| -> Vec<PathBuf> {
        env::split_paths(path)
            .filter(|directory| directory.is_absolute() && directory.is_dir())
            .filter(|directory| !other.directories().contains(directory))
            .filter(|directory| !DEFAULT_DIRECTORIES.map(PathBuf::from).contains(directory))
            .collect()
    };
    let lost_directories = list_extra_directories(stored_path, &caller);
    // A program can be a script, which also needs the interpreter.
    let rank_availability = |path: &ProgramSearchPath, name: &str| {
        let program = path.find_program(name);
        program.map(|program| {
            path.find_shebang_interpreter(&program).is_some() || !is_script(&program)
        })
    };
    let loses_program = agent_programs
        .iter()
        .any(|name| rank_availability(&stored, name) > rank_availability(&caller, name));
    let lost_directory = match loses_program {
        // The program can be in one of the default directories, such as `/snap/bin`.
        true => lost_directories.first().or_else(|| {
            let mut directories = stored.directories().iter();
            directories.find(|directory| !caller.directories().contains(directory))
        }),
        false => lost_directories
            .first()
            .filter(|_| list_extra_directories(caller_path, &stored).is_empty()),
    }?;
    Some(SettingsNotice::info(format!(
        "The stored PATH is kept, because this shell's PATH lacks {}. `harnessctl start --unset \
         path` stores this shell's PATH anyway.",
        lost_directory.display()
    )))
}

fn is_script(program: &Path) -> bool {
    let mut magic = [0; 2];
    let result = File::open(program).and_then(|mut file| file.read_exact(&mut magic));
    result.is_ok() && magic == *b"#!"
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn stored_path_with_the_program_in_a_default_directory_is_kept() {
        let is_kept = |program| explain_keeping_stored_path("/sbin", "/bin", &[program]).is_some();
        assert!(!is_kept("sh"));
        // Some distributions merge `/sbin` into `/bin`.
        assert_eq!(is_kept("ldconfig"), !Path::new("/bin/ldconfig").exists());
    }
}
