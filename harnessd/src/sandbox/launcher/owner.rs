//! Starts one of the owner's own commands, with no sandbox and no loss of privileges.

use std::process::Command;

use harness_proto::Result;

use super::{
    LAUNCH_FLAG,
    protocol::{LaunchPlan, LauncherMode},
};
use crate::sandbox::{
    HostContext, Sandbox, SandboxProcessSpec, SandboxedProcess, StdioPipes,
    placeholders::PlaceholderDirectoryGuard,
};

impl Sandbox {
    /// Ignores the walls and network of `job`. The process tree still ends with the returned
    /// handle.
    pub async fn spawn_unsandboxed_as_owner(
        host: &HostContext,
        job: SandboxProcessSpec,
    ) -> Result<(SandboxedProcess, StdioPipes)> {
        let mut command = Command::new(&host.launcher);
        command.arg(LAUNCH_FLAG);
        let plan = LaunchPlan {
            umask: job.umask,
            mode: LauncherMode::KeepOwner,
            ..LaunchPlan::new_supervised(job.argv, job.env, job.working_directory)
        };
        let started = SandboxedProcess::spawn_launcher(
            command,
            &plan,
            None,
            PlaceholderDirectoryGuard::default(),
            job.stderr,
        );
        started.await.map(|(process, pipes, _)| (process, pipes))
    }
}
