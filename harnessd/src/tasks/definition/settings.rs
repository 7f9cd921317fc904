//! The machine's settings that apply to tasks.

use harness_proto::{Error, Result, names::MachinePolicy};

use crate::{
    sandbox::{ConfiguredHostDirectories, Sandbox},
    settings::TaskHarnessSettings,
    util::env::EnvVariableMap,
};

#[derive(Clone, Default)]
pub struct MachineTaskSettings {
    pub policy: MachinePolicy,
    pub harness: Option<TaskHarnessSettings>,
    /// The stored variables that hold the harness's credentials.
    pub variables: EnvVariableMap,
    pub host_paths: ConfiguredHostDirectories,
}

/// Returns `harness` if an agent may run. An error's message is a clause that completes the
/// caller's sentence.
pub fn authorize_task_repair_agent(
    policy: MachinePolicy,
    harness: Option<TaskHarnessSettings>,
    sandbox: &Result<Sandbox>,
) -> Result<TaskHarnessSettings> {
    if policy == MachinePolicy::DeterministicOnly {
        let problem = Error::action_required("the policy deterministic-only lets no agent try");
        return Err(problem.with_hint(
            "Repair it by hand, or allow an agent with `harnessctl agent policy` and the task's \
             own `policy`.",
        ));
    }
    let harness = harness.ok_or_else(|| {
        Error::action_required("no harness is set")
            .with_hint("Set one with `harnessctl agent harness`.")
    })?;
    match sandbox {
        Ok(_) => Ok(harness),
        Err(error) => Err(Error::action_required("an agent's actions need a sandbox")
            .with_hint(error.to_string())),
    }
}
