//! The rules that let a call run under `ask` without waiting: `--allow-command`, `--allow-edits`
//! and `!approve ID always`.

use std::sync::Arc;

use super::checkout::CheckoutPaths;
use crate::{
    domain::policy::shell_command::parse_simple_command,
    rooms::{
        spec::RoomSpec,
        turn::tools::{ShellCall, TrackedToolCall},
    },
    store::Journal,
    util::{files, sha256::compute_sha256_hex},
};

/// The rules of one conversation.
pub struct ApprovalRules {
    journal: Journal,
    spec: Arc<RoomSpec>,
    session_key: String,
}

impl ApprovalRules {
    pub fn new(journal: Journal, spec: Arc<RoomSpec>, session_key: &str) -> Self {
        Self {
            journal,
            spec,
            session_key: session_key.into(),
        }
    }

    /// Returns the description of a rule that allows `tool`, for the history.
    pub async fn find_matching_rule(&self, tool: &TrackedToolCall) -> Option<String> {
        if let Some(call) = tool.parse_shell_call() {
            if let Some(rule) = self.find_allow_command_rule(call).await {
                return Some(rule);
            }
            let digest = self.compute_command_digest(tool)?;
            let is_approved = self
                .journal
                .is_command_approved(&self.spec.agent, &self.session_key, digest)
                .await;
            return (is_approved == Ok(true)).then(|| "by the owner, for the conversation".into());
        }
        let paths = self
            .spec
            .settings
            .allow_edits
            .then(|| tool.list_edited_paths())??;
        self.check_checkout(move |checkout| {
            paths.iter().all(|path| checkout.is_editable_file(path))
        })
        .await
        .then(|| "by --allow-edits".into())
    }

    async fn find_allow_command_rule(&self, call: ShellCall) -> Option<String> {
        let words = parse_simple_command(&call.command)?;
        let mut prefixes = self.spec.settings.allow_command.iter();
        let prefix = prefixes.find(|prefix| prefix.matches_words(&words))?;
        let directories = call.directories;
        let is_in_checkout = directories.is_empty()
            || self
                .check_checkout(move |checkout| {
                    directories
                        .iter()
                        .all(|path| checkout.is_working_directory(path))
                })
                .await;
        is_in_checkout.then(|| format!("by --allow-command \"{prefix}\""))
    }

    async fn check_checkout(
        &self,
        check: impl FnOnce(&CheckoutPaths) -> bool + Send + 'static,
    ) -> bool {
        let spec = self.spec.clone();
        files::run_blocking(move || Ok(check(&CheckoutPaths::from_spec(&spec))))
            .await
            .unwrap_or(false)
    }

    /// Identifies the exact shell command of `tool`, in the same scope and working directory.
    pub fn compute_command_digest(&self, tool: &TrackedToolCall) -> Option<String> {
        let call = tool.parse_shell_call()?;
        let scope = self.spec.get_scope().to_string();
        let identity = serde_json::json!([scope, call.directories, call.command]);
        Some(compute_sha256_hex(identity.to_string()))
    }

    pub fn approve_command_for_conversation(&self, digest: String) {
        self.journal
            .record_approved_command(&self.spec.agent, &self.session_key, digest);
    }
}
