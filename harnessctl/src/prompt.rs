//! Interactive terminal prompts. Callers must first check `CliContext::interactive`.

use harness_proto::{Error, ErrorContext, Result, names::MachinePolicy, text};
use rustyline::{Behavior, Config, DefaultEditor, error::ReadlineError};

use crate::output::{
    BOLD, PLAIN, {self},
};

const POLICY_DESCRIPTIONS: [(MachinePolicy, &str); 3] = [
    (MachinePolicy::DeterministicOnly, "No agent ever starts."),
    (
        MachinePolicy::AgentPropose,
        "Agents read and answer; each command or edit waits for you.",
    ),
    (
        MachinePolicy::AgentApply,
        "Agents run commands and edit files unattended, in their sandbox.",
    ),
];

/// Reads lines from the terminal, with line editing and history.
pub struct LineEditor(DefaultEditor);

impl LineEditor {
    pub fn new() -> Result<Self> {
        let config = Config::builder()
            .behavior(Behavior::PreferTerm)
            .auto_add_history(true)
            .build();
        DefaultEditor::with_config(config)
            .map(Self)
            .context("Cannot use the terminal")
    }

    /// Prints `question` and reads one line. Returns `None` on Ctrl-C or Ctrl-D.
    pub fn prompt_user_for_line(&mut self, question: &str) -> Result<Option<String>> {
        match self
            .0
            .readline(&format!("{} ", text::escape_to_single_line(question)))
        {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => Ok(None),
            line => line
                .map(|line| Some(line.trim().into()))
                .context("Cannot read the terminal"),
        }
    }
}

fn prompt_for_lowercase_input(question: &str) -> Result<String> {
    LineEditor::new()?
        .prompt_user_for_line(question)?
        .map(|response| response.to_lowercase())
        .ok_or_else(|| Error::failed("Stopped"))
}

pub fn ask_confirmation(question: &str, default_response: bool) -> Result<bool> {
    loop {
        match prompt_for_lowercase_input(&format!(
            "{question} {}",
            if default_response { "[Y/n]" } else { "[y/N]" }
        ))?
        .as_str()
        {
            "" => return Ok(default_response),
            "y" | "yes" => return Ok(true),
            "n" | "no" => return Ok(false),
            _ => {}
        }
    }
}

pub fn prompt_for_machine_policy() -> Result<MachinePolicy> {
    output::print_stderr(PLAIN, "", "What may agents do on this machine?");
    for ((policy, description), number) in POLICY_DESCRIPTIONS.iter().zip(1..) {
        output::print_stderr(BOLD, &format!("  {number} {policy:<19} "), description);
    }
    loop {
        let response = prompt_for_lowercase_input("Policy [1-3]:")?;
        if let Some((&(policy, _), _)) =
            POLICY_DESCRIPTIONS
                .iter()
                .zip(1..)
                .find(|((policy, _), number)| {
                    [policy.to_string(), format!("{number}")].contains(&response)
                })
        {
            return Ok(policy);
        }
    }
}
