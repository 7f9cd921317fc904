//! The project's instructions and skills that harnessd sends under `ask` and `safe`.

use devkit::environment::TestEnvironment;

use crate::{assert_contains_all, assert_contains_none};

/// Commits the files that `script` creates, and returns the text that a new room's agent receives.
fn read_preamble_of_project(permissions: &str, script: &str) -> String {
    let mut env = TestEnvironment::default();
    env.write_file("private/SKILL.md", "description: DECOY");
    env.run_host_shell(&format!(
        "git init -q project; cd project; mkdir -p docs .claude/skills .claude/rules/web; {script}
         git add .; git -c user.name=Owner -c user.email=owner@example.test commit -qm first"
    ));
    let hub = env.start_daemon_and_pair_hub(&["--repo", "project", "--permissions", permissions]);
    let state = hub.get_scripted_agent_state("a");
    format!("{}{}", state["opened"], state["blocks"])
}

#[test]
fn imports_and_symlinks_inside_checkout_are_sent_once() {
    for permissions in ["ask", "safe"] {
        let preamble = read_preamble_of_project(
            permissions,
            r"echo 'TOP-RULE @style.md, ask @alice. `@quoted.md`' >docs/main.md
              ln -s docs/main.md AGENTS.md; ln -s AGENTS.md CLAUDE.md
              printf 'caf\351-RULE @../CLAUDE.md @style.md @deep.txt' >docs/style.md
              printf '\377\376W\0I\0D\0E\0' >docs/deep.txt; echo DECOY >docs/quoted.md
              echo NESTED-RULE >.claude/rules/web/css.md
              mkdir docs/deploy; printf 'description: d\351ploie' >docs/deploy/SKILL.md
              ln -s ../../docs/deploy .claude/skills/deploy",
        );
        assert_contains_all(
            &preamble,
            &["café-RULE", "WIDE", "NESTED-RULE", "- deploy: déploie"],
        );
        assert_eq!(preamble.matches("TOP-RULE").count(), 1);
        assert_contains_none(&preamble, &["DECOY", "incomplete"]);
    }
}

#[test]
fn omitted_or_truncated_file_is_named() {
    let preamble = read_preamble_of_project(
        "ask",
        r#"echo "@missing.md @~/private/SKILL.md @$HOME/private/SKILL.md @docs/outside.md" >CLAUDE.md
           echo @../../../../../private/SKILL.md @docs/image.png >>CLAUDE.md
           ln -s ../../../../../../private/SKILL.md docs/outside.md; printf 'PNG\0' >docs/image.png
           ln -s ~/private/SKILL.md GEMINI.md; ln -s ~/private .claude/skills/outside
           { echo FIRST-RULE; head -c 2000000 /dev/zero | tr '\0' x; } >AGENTS.md"#,
    );
    assert_contains_none(&preamble, &["DECOY"]);
    assert_contains_all(
        &preamble,
        &[
            "FIRST-RULE",
            "AGENTS.md is truncated to 65536 characters",
            "missing.md is omitted: No such file",
            "image.png is omitted: not a text file",
            "~/private/SKILL.md is omitted",
            "home/private/SKILL.md is omitted: the path is absolute",
            "../private/SKILL.md is omitted",
            "docs/outside.md is omitted",
            "GEMINI.md is omitted",
            "skills/outside/SKILL.md is omitted",
        ],
    );
}
