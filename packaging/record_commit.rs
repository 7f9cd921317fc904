//! The build script of both programs. Sets `SOURCE_COMMIT`, which a bug report shows.

use std::{path::Path, process::Command};

fn run_git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    let stdout = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| stdout.trim().into())
}

fn read_source_commit() -> Option<String> {
    // Without this test, an unpacked archive would report the commit of an enclosing repository.
    Path::new("../.git").exists().then_some(())?;
    for name in ["HEAD", "logs/HEAD"] {
        let path = run_git(&["rev-parse", "--git-path", name])?;
        if Path::new(&path).exists() {
            println!("cargo::rerun-if-changed={path}");
        }
    }
    run_git(&["rev-parse", "--short=12", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-changed=../packaging/record_commit.rs");
    let commit = read_source_commit().unwrap_or_else(|| "unknown".into());
    println!("cargo::rustc-env=SOURCE_COMMIT={commit}");
}
