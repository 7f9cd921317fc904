//! Which agents a command applies to.

/// The value of `--agent`.
#[derive(Clone, Debug, PartialEq)]
pub enum AgentSelector {
    /// A change applies to the only paired agent, or to `local` if none is paired. A listing covers
    /// all agents.
    Unspecified,
    /// An agent's id or name.
    Named(String),
}

impl From<String> for AgentSelector {
    /// The API represents an omitted `--agent` as an empty string.
    fn from(name: String) -> Self {
        if name.is_empty() {
            Self::Unspecified
        } else {
            Self::Named(name)
        }
    }
}

impl From<&str> for AgentSelector {
    fn from(name: &str) -> Self {
        name.to_owned().into()
    }
}
