//! The manual mentions each flag of `harnessctl`, and each key of the settings and task files.

use std::{collections::BTreeSet, fs};

use devkit::environment::{TestEnvironment, get_repository_root};
use serde_json::Value;

/// Returns each word of the code spans and code blocks in `docs/`.
fn read_manual_code_words() -> BTreeSet<String> {
    let mut words = BTreeSet::new();
    for entry in fs::read_dir(get_repository_root().join("docs")).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let page = fs::read_to_string(path).unwrap();
        let indented_lines = page.lines().filter(|line| line.starts_with("    "));
        for code in page.split('`').skip(1).step_by(2).chain(indented_lines) {
            let is_separator = |character: char| !character.is_alphanumeric() && character != '-';
            words.extend(code.split(is_separator).map(String::from));
        }
    }
    words
}

fn collect_schema_keys(schema: &Value, keys: &mut BTreeSet<String>) {
    let properties = schema["properties"].as_object().into_iter().flatten();
    keys.extend(properties.map(|(key, _)| key.clone()));
    let children = schema.as_object().into_iter().flat_map(|map| map.values());
    for child in children.chain(schema.as_array().into_iter().flatten()) {
        collect_schema_keys(child, keys);
    }
}

#[test]
fn manual_mentions_each_flag() {
    // The completion script has the flags of every subcommand.
    let script =
        TestEnvironment::default().run_harnessctl_expecting_success(&["completions", "fish"]);
    let parse_flag = |line: &str| {
        Some(format!(
            "--{}",
            line.split_once(" -l ")?.1.split(' ').next()?
        ))
    };
    let commands = script.lines().filter(|line| line.starts_with("complete "));
    let flags: BTreeSet<_> = commands.filter_map(parse_flag).collect();
    assert!(
        flags.contains("--allow-host") && flags.contains("--older-than"),
        "{flags:?}"
    );
    let mut words = read_manual_code_words();
    // The service's timer passes `--if-due`, which `--help` hides.
    words.insert("--if-due".into());
    assert_eq!(Vec::from_iter(flags.difference(&words)), [""; 0]);
}

#[test]
fn manual_mentions_each_settings_and_task_key() {
    let mut keys = BTreeSet::new();
    for name in ["settings", "task"] {
        let file = get_repository_root().join(format!("schemas/{name}.schema.json"));
        collect_schema_keys(
            &serde_json::from_slice(&fs::read(file).unwrap()).unwrap(),
            &mut keys,
        );
    }
    assert!(
        keys.contains("history-days") && keys.contains("stable-for"),
        "{keys:?}"
    );
    let words = read_manual_code_words();
    keys.retain(|key| !words.contains(key) && !words.contains(&format!("--{key}")));
    assert_eq!(Vec::from_iter(keys), [""; 0]);
}
