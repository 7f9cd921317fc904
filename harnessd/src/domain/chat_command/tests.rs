use proptest::prelude::*;

use super::*;

const ID: &str = "0a1b2c3d";

fn build_rejection(reason: Option<&str>) -> Option<ChatCommand> {
    let reason = reason.map(Into::into);
    Some(ChatCommand::Decide(
        ID.into(),
        ProposalDecision::Reject { reason },
    ))
}

#[test]
fn command_in_phone_keyboard_form_is_parsed() {
    for text in [
        "!Status",
        "@quill !STATUS.",
        "＠quill　！ｓｔａｔｕｓ。",
        "＠quill！status",
        "@quill: `!status`",
        "```\n!status\n```",
        "!status @quill",
        "!status@quill",
        "! Status",
        "\u{200e}!status!\u{a0}",
    ] {
        assert_eq!(
            ChatCommand::parse(text),
            Some(ChatCommand::Status),
            "{text}"
        );
    }
}

#[test]
fn sentence_or_unknown_name_is_not_a_command() {
    for text in [
        "",
        "status",
        "!important",
        "!status_code is false",
        "> !status",
        "try !status",
        "@quill! New idea: a cache",
    ] {
        assert_eq!(ChatCommand::parse(text), None, "{text}");
    }
}

#[test]
fn command_with_invalid_arguments_returns_usage() {
    for (text, expected_usage) in [
        ("!status please", "`!status`"),
        ("!approve", "`!approve ID [turn|always]`"),
        ("!approve 0a1b2c3d forever", "`!approve ID"),
        ("!approve 0a1b2c3d 0a1b2c3e", "`!approve ID"),
        ("!reject use make clean", "`!reject ID [REASON]`"),
    ] {
        let command = ChatCommand::parse(text);
        assert!(
            matches!(&command, Some(ChatCommand::InvalidArguments(usage))
                if usage.contains(expected_usage)),
            "{text}: {command:?}"
        );
    }
}

#[test]
fn rejection_reason_is_kept_as_typed() {
    for (text, expected_reason) in [
        ("!reject 0A1B2C3D. @quill", None),
        ("!Reject 0a1b2c3d: Use `make X`", Some("Use `make X`")),
        ("`!reject 0a1b2c3d` ask @Bob.", Some("ask @Bob.")),
        ("`!reject 0a1b2c3d 太危险了！`", Some("太危险了！")),
        ("!reject 0a1b2c3d ./run\ninstead", Some("./run\ninstead")),
    ] {
        assert_eq!(ChatCommand::parse(text), build_rejection(expected_reason));
    }
}

#[test]
fn cancel_and_allow_are_detected_as_owner_commands() {
    for text in [
        "@quill ！Cancel.",
        "first\n`!cancel`\nlast",
        "run !ALLOW 0a1b2c3d now",
    ] {
        assert!(ChatCommand::contains_owner_command(text), "{text}");
    }
    for text in [
        "Type `!cancel` to stop.",
        "Hello! Cancel the order.",
        "!allow ID",
    ] {
        assert!(!ChatCommand::contains_owner_command(text), "{text}");
    }
}

#[test]
fn help_text_contains_no_owner_command() {
    let help_text = ChatCommand::format_help_text();
    assert!(help_text.contains("`!approve ID"));
    assert!(!ChatCommand::contains_owner_command(&help_text));
}

proptest! {
    #![proptest_config(crate::testing::create_proptest_config())]
    #[test]
    fn command_allows_only_leading_mentions(
        mentions in "([@＠][a-z.]{1,8} ){0,3}",
        token in "[a-z>]{1,8}",
    ) {
        let approval = ChatCommand::Decide(ID.into(), ProposalDecision::ApproveTurn);
        let text = format!("{mentions}!approve {ID} turn\n");
        prop_assert_eq!(ChatCommand::parse(&text), Some(approval));
        prop_assert_eq!(ChatCommand::parse(&format!("{mentions}{token} !approve {ID}")), None);
    }

    #[test]
    fn owner_command_in_any_context_is_detected(
        before in ".{0,9}",
        name in "[!！] ?([aAａ]pprove|[rR]eject)",
        separator in "\\s{1,3}|` `|: | @quill ",
        id in "[0-9a-fA-F０-９]{8}",
        after in ".{0,9}",
    ) {
        let command = format!("{name}{separator}{id}");
        prop_assert!(matches!(ChatCommand::parse(&command), Some(ChatCommand::Decide(..))));
        let (embedded, placeholder) = (format!("{before}{command}{after}"), format!("{name} ID"));
        prop_assert!(ChatCommand::contains_owner_command(&embedded));
        prop_assert!(!ChatCommand::contains_owner_command(&placeholder));
    }

    #[test]
    fn fuzz_chat_commands(
        bytes in crate::testing::mutate_bytes("@quill `！reject 0a1b2c3d` Use make.".into()),
    ) {
        let text = String::from_utf8_lossy(&bytes);
        let id = crate::testing::require_accepted(match ChatCommand::parse(&text) {
            Some(ChatCommand::Decide(id, _)) => Some(id),
            _ => None,
        })?;
        let embedded = format!("first {text}");
        prop_assert!(ids::is_short_id(&id));
        prop_assert!(ChatCommand::contains_owner_command(&embedded));
        prop_assert_eq!(ChatCommand::parse(&embedded), None);
    }
}
