//! Generates shell completions and man pages.

use std::{fs, path::PathBuf};

use clap::Args;
use clap_complete::Shell;
use harness_proto::{ErrorContext, Result};

use crate::output;

#[derive(Args)]
pub struct CompletionsArgs {
    shell: Shell,
}

#[derive(Args)]
pub struct ManPagesArgs {
    output_directory: PathBuf,
}

impl CompletionsArgs {
    pub fn run(self, mut cli: clap::Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "harnessctl", &mut script);
        output::print_without_wrapping(&String::from_utf8_lossy(&script));
        Ok(())
    }
}

impl ManPagesArgs {
    pub fn run(self, cli: clap::Command) -> Result<()> {
        fs::create_dir_all(&self.output_directory)
            .and_then(|()| clap_mangen::generate_to(cli, &self.output_directory))
            .context("Cannot write the man pages")
    }
}
