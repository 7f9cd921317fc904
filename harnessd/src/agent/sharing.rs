//! Notices about letting users other than the owner prompt an agent.

use harness_proto::{Error, names::AdapterKind};

use super::AgentHandle;
use crate::domain::status::SettingsNotice;

const OWNER_ONLY_POLICY: &str = "owner";

impl AgentHandle {
    pub fn is_shared_with_others(&self) -> bool {
        self.get_allowed_senders_policy()
            .is_some_and(|policy| policy != OWNER_ONLY_POLICY)
    }

    /// Says who may prompt the agent now, and how the owner lets teammates in.
    pub fn build_teammate_notice(&self) -> SettingsNotice {
        let steps = match self.get_allowed_senders_policy().as_deref() {
            None | Some(OWNER_ONLY_POLICY) => {
                "Only you can prompt this agent. To let teammates in, change who the agent \
                 responds to in the hub's Agent Settings, and add the bot to their rooms."
            }
            Some("everyone") => {
                "Everyone on the hub can prompt this agent. Teammates add the bot to a room and \
                 mention it. The hub's Agent Settings change who the agent responds to."
            }
            Some(_) => {
                "The members of the agent's own room can prompt this agent. To let a teammate \
                 in, add the teammate to that room. The hub's Agent Settings change this rule."
            }
        };
        SettingsNotice::info(steps)
    }

    /// Returns a warning if a subscription login pays for the turns of other users.
    pub async fn find_shared_subscription_warning(&self) -> Option<Error> {
        if !self.is_shared_with_others() {
            return None;
        }
        let spec = self.get_config().build_default_room_spec();
        let adapter = spec.settings.adapter;
        let terms_url = match adapter {
            AdapterKind::Claude => "https://code.claude.com/docs/en/legal-and-compliance",
            AdapterKind::Codex => "https://openai.com/policies/terms-of-use",
            AdapterKind::Gemini => "https://policies.google.com/terms",
            _ => return None,
        };
        let credential = spec.find_model_credential(&self.services.host).await;
        let key_variable = spec.get_adapter_info().find_api_key_variable()?;
        credential.ok()??.is_subscription_token().then(|| {
            Error::failed(format!(
                "Your {adapter} subscription login serves other users, which the vendor's terms \
                 may forbid: {terms_url} has the terms"
            ))
            .with_hint(format!(
                "Use an API key: `harnessctl env set {key_variable} --agent {}`.",
                self.id
            ))
        })
    }
}
