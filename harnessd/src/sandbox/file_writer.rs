//! Writes files from inside a sandbox, so that the filesystem policy applies to each write.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

pub(super) const WRITE_FILES_FLAG: &str = "--internal-write";

/// Returns the command that writes the files which [`encode_files_to_write`] describes.
pub fn build_file_writer_argv(harnessd: &Path) -> Vec<String> {
    vec![harnessd.display().to_string(), WRITE_FILES_FLAG.into()]
}

pub fn encode_files_to_write<'a>(files: impl Iterator<Item = (&'a Path, &'a [u8])>) -> Vec<u8> {
    let encode = |(path, contents): (&Path, _)| {
        json!([path.to_string_lossy(), BASE64_STANDARD.encode(contents)])
    };
    serde_json::Value::from_iter(files.map(encode))
        .to_string()
        .into()
}

pub(super) fn write_files_from_stdin() -> ExitCode {
    let write_all = || {
        let files: Vec<(PathBuf, String)> = serde_json::from_reader(io::stdin().lock())?;
        files.iter().try_for_each(|(path, contents)| {
            let contents = BASE64_STANDARD.decode(contents).map_err(io::Error::other)?;
            overwrite_file_in_place(path, &contents)
                .map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
        })
    };
    match write_all() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

/// Overwrites `path` in place, which preserves the mode and owner, and works if only that file is
/// writable.
fn overwrite_file_in_place(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut file = File::create(path)?;
    file.write_all(contents)?;
    file.sync_all()
}
