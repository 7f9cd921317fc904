//! Parses chat commands, such as `!status`.
//!
//! To add a command, add a variant to [`ChatCommand`] and an entry to [`COMMANDS`]. The help text,
//! the usage message and the gateway's check are derived from that entry.

mod lexer;
#[cfg(test)]
mod tests;

use lexer::{Lexer, TokenKind};

use super::{ids, proposal::ProposalDecision, turn::Turn};

/// The maximum number of arguments that are read. No command takes this many words.
const MAX_ARGUMENTS: usize = 8;
const MAX_COMMANDS_PER_STEER: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub enum ChatCommand {
    Help,
    Status,
    NewSession,
    Compact,
    Diff,
    PullRequest,
    Files,
    /// A proposal's id, and the decision on that proposal.
    Decide(String, ProposalDecision),
    Cancel,
    /// The id of a refused host.
    AllowHost(String),
    /// A known command with invalid arguments. Holds the usage message.
    InvalidArguments(String),
}

struct CommandDefinition {
    name: &'static str,
    /// The arguments in the help text, with a leading space.
    argument_syntax: &'static str,
    description: &'static str,
    /// Whether the command can do more when an owner is the sender.
    uses_owner_privilege: bool,
    /// Returns `None` for invalid arguments.
    parse: fn(&CommandArguments) -> Option<ChatCommand>,
}

const COMMANDS: &[CommandDefinition] = &[
    CommandDefinition {
        name: "help",
        argument_syntax: "",
        description: "lists these commands",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::Help),
    },
    CommandDefinition {
        name: "status",
        argument_syntax: "",
        description: "shows the model, permissions, branch, queue and token usage today",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::Status),
    },
    CommandDefinition {
        name: "new",
        argument_syntax: "",
        description: "starts a new conversation in this thread, without the earlier messages",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::NewSession),
    },
    CommandDefinition {
        name: "compact",
        argument_syntax: "",
        description: "compacts the conversation's context",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::Compact),
    },
    CommandDefinition {
        name: "diff",
        argument_syntax: "",
        description: "lists the files that the agent has changed here, and attaches the patch in \
                      a thread",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::Diff),
    },
    CommandDefinition {
        name: "pr",
        argument_syntax: "",
        description: "shows this thread's pull request and its checks",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::PullRequest),
    },
    CommandDefinition {
        name: "files",
        argument_syntax: "",
        description: "uploads the last reply's files to the room, from a conversation with no \
                      thread",
        uses_owner_privilege: false,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::Files),
    },
    CommandDefinition {
        name: "cancel",
        argument_syntax: "",
        description: "stops your running and waiting turns in this room, or everyone's for an owner",
        uses_owner_privilege: true,
        parse: |arguments| arguments.is_empty().then_some(ChatCommand::Cancel),
    },
    CommandDefinition {
        name: "allow",
        argument_syntax: " ID",
        description: "lets an owner open a refused host for the room that requested the host",
        uses_owner_privilege: true,
        parse: |arguments| {
            let id = arguments.parse_id().filter(|_| arguments.words.len() == 1);
            id.map(ChatCommand::AllowHost)
        },
    },
    CommandDefinition {
        name: "approve",
        argument_syntax: " ID [turn|always]",
        description: "lets an owner allow a waiting call, with the rest of that turn or each \
                      repetition of that command",
        uses_owner_privilege: true,
        parse: |arguments| {
            let decision = match arguments.list_words().get(1..)? {
                [] => ProposalDecision::Approve,
                ["turn"] => ProposalDecision::ApproveTurn,
                ["always"] => ProposalDecision::ApproveAlways,
                _ => return None,
            };
            Some(ChatCommand::Decide(arguments.parse_id()?, decision))
        },
    },
    CommandDefinition {
        name: "reject",
        argument_syntax: " ID [REASON]",
        description: "lets an owner reject a waiting call, and tells the agent the reason",
        uses_owner_privilege: true,
        parse: |arguments| {
            let reason = arguments.get_text_after_first_word().unwrap_or_default();
            let decision = ProposalDecision::from_rejection_reason(reason);
            Some(ChatCommand::Decide(arguments.parse_id()?, decision))
        },
    },
];

impl CommandDefinition {
    fn find(name: &str) -> Option<&'static Self> {
        COMMANDS.iter().find(|command| command.name == name)
    }

    fn format_help_line(&self) -> String {
        format!(
            "`!{}{}` {}.",
            self.name, self.argument_syntax, self.description
        )
    }
}

/// The tokens after a command's name, without mentions and exclamation marks.
struct CommandArguments<'a> {
    message: &'a str,
    /// Each token's text, which is empty for a symbol, and end offset in `message`.
    words: Vec<(String, usize)>,
}

impl<'a> CommandArguments<'a> {
    fn from_lexer(message: &'a str, lexer: Lexer) -> Self {
        let words = lexer.filter_map(|token| match token.kind {
            TokenKind::Word(word) => Some((word, token.end)),
            TokenKind::Symbol => Some((String::new(), token.end)),
            TokenKind::Mention | TokenKind::ExclamationMark => None,
        });
        Self {
            message,
            words: words.take(MAX_ARGUMENTS).collect(),
        }
    }

    fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    fn list_words(&self) -> Vec<&str> {
        self.words.iter().map(|(word, _)| word.as_str()).collect()
    }

    /// Returns the first word, if that word has the form of a short id.
    fn parse_id(&self) -> Option<String> {
        let (word, _) = self.words.first()?;
        ids::is_short_id(word).then(|| word.clone())
    }

    /// Returns the rest of the message as typed, without the command's own formatting.
    fn get_text_after_first_word(&self) -> Option<&'a str> {
        let [(_, end), _, ..] = &self.words[..] else {
            return None;
        };
        let (command, rest) = self.message.split_at(*end);
        let mut rest = rest.trim_end();
        // An open code span closes either directly after the first word or at the message's end.
        if command.matches('`').count() % 2 == 1 {
            rest = if rest.starts_with('`') {
                rest.trim_start_matches('`')
            } else {
                rest.trim_end_matches('`')
            };
        }
        Some(rest.trim_start_matches([',', ':', ';', '.', '，', '：', '。']))
    }
}

impl ChatCommand {
    /// Parses `text`, which is a command if only mentions precede a known `!NAME`.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_with_definition(text).map(|(command, _)| command)
    }

    fn parse_with_definition(text: &str) -> Option<(Self, &'static CommandDefinition)> {
        let mut lexer = Lexer::new(text);
        lexer
            .find(|token| token.kind != TokenKind::Mention)
            .filter(|token| token.kind == TokenKind::ExclamationMark)?;
        let name_token = lexer.next()?;
        let TokenKind::Word(name) = &name_token.kind else {
            return None;
        };
        let definition = CommandDefinition::find(name)?;
        let command = match (definition.parse)(&CommandArguments::from_lexer(text, lexer)) {
            Some(command) => command,
            // Some keyboards add a space after `!`, but `@bot! New idea: ...` is a sentence.
            None if name_token.follows_separator => return None,
            None => Self::InvalidArguments(format!("Usage: {}", definition.format_help_line())),
        };
        Some((command, definition))
    }

    pub fn from_turn(turn: &Turn) -> Option<Self> {
        Self::parse(&turn.user_text).filter(|_| !turn.is_started_by_trigger())
    }

    /// Parses `text` only as a valid command that can use an owner's privilege.
    fn parse_owner_command(text: &str) -> Option<Self> {
        let (command, definition) = Self::parse_with_definition(text)?;
        let is_valid = !matches!(command, Self::InvalidArguments(_));
        (definition.uses_owner_privilege && is_valid).then_some(command)
    }

    /// Returns the commands of a steer, and whether the text has nothing else. The hub may frame a
    /// steer's text, so an owner's command also counts on a line of a longer text.
    pub fn parse_steer_text(text: &str) -> (Vec<Self>, bool) {
        let line_commands = text.lines().filter_map(Self::parse_owner_command);
        let line_commands: Vec<_> = line_commands.take(MAX_COMMANDS_PER_STEER).collect();
        match Self::parse(text) {
            Some(Self::InvalidArguments(_)) if !line_commands.is_empty() => (line_commands, false),
            Some(command) if line_commands.len() < 2 => (vec![command], true),
            _ => (line_commands, false),
        }
    }

    /// Whether `text`, or a part that the hub could deliver as a message, would use an owner's
    /// privilege. Takes linear time.
    pub fn contains_owner_command(text: &str) -> bool {
        let mut candidates = std::iter::once(text).chain(text.lines());
        text.contains(['!', '！'])
            && (candidates.any(|text| Self::parse_owner_command(text).is_some())
                || contains_owner_command_with_id(text))
    }

    pub fn format_help_text() -> String {
        let lines = COMMANDS.iter().map(CommandDefinition::format_help_line);
        let lines: Vec<_> = lines.collect();
        format!("{}\nAnything else goes to the agent.", lines.join("\n"))
    }
}

/// Whether a privileged `!NAME` and an id are consecutive words anywhere in `text`.
fn contains_owner_command_with_id(text: &str) -> bool {
    let mut expects_name = false;
    let mut expects_id = false;
    for token in Lexer::new(text) {
        if let TokenKind::Word(word) = &token.kind {
            if expects_id && ids::starts_with_short_id(word) {
                return true;
            }
            expects_id = expects_name
                && CommandDefinition::find(word).is_some_and(|found| found.uses_owner_privilege);
        }
        expects_name = token.kind == TokenKind::ExclamationMark;
    }
    false
}
