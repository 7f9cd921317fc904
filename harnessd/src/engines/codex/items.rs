//! Converts between ACP's content and tool calls, and the items of a Codex thread.

use serde_json::{Value, json};

use crate::engines::protocol::{self, PromptBlock, get_text, iter_items};

pub fn convert_prompt_blocks(blocks: Vec<PromptBlock>) -> Value {
    let build_text = |text: String| json!({"type": "text", "text": text, "text_elements": []});
    let convert_block = |block| match block {
        PromptBlock::Text { text } => build_text(text),
        PromptBlock::ResourceLink { name, uri } => {
            build_text(protocol::format_resource_link(&name, &uri))
        }
        PromptBlock::Image { mime_type, data } => {
            json!({"type": "image", "url": format!("data:{mime_type};base64,{data}")})
        }
    };
    blocks.into_iter().map(convert_block).collect()
}

/// Returns the ACP tool call for `item`, without a status. Returns `None` if `item` is no call.
pub fn describe_tool_call(item: &Value) -> Option<Value> {
    let mut call = match get_text(&item["type"]) {
        "commandExecution" => {
            describe_parsed_command(item).unwrap_or_else(|| describe_command(item))
        }
        "fileChange" => {
            let changes = || iter_items(&item["changes"]);
            let paths =
                changes().flat_map(|change| [&change["path"], &change["kind"]["move_path"]]);
            json!({
                "kind": "edit",
                "title": "Editing files",
                "locations": build_locations(paths),
                "content": Value::from_iter(changes().flat_map(convert_file_change)),
            })
        }
        "mcpToolCall" => {
            let [server, tool] = ["server", "tool"].map(|key| get_text(&item[key]));
            json!({
                "kind": "execute",
                "title": format!("{server}: {tool}"),
                "rawInput": {"server": server, "tool": tool, "arguments": item["arguments"]},
                "_meta": {"is_mcp_tool_call": true},
            })
        }
        "dynamicToolCall" => json!({
            "kind": "execute",
            "title": get_text(&item["tool"]),
            "rawInput": {"arguments": item["arguments"]},
        }),
        "collabAgentToolCall" => json!({
            "kind": "other",
            "title": get_text(&item["tool"]),
            "rawInput": {"prompt": item["prompt"]},
        }),
        "webSearch" => {
            let title = match (item["action"]["url"].as_str(), get_text(&item["query"])) {
                (Some(url), _) => format!("Open page: {url}"),
                (None, "") => "Web search".into(),
                (None, query) => format!("Web search: {query}"),
            };
            let input = json!({"query": item["query"], "action": item["action"]});
            json!({"kind": "search", "title": title, "rawInput": input})
        }
        "imageView" => json!({
            "kind": "read",
            "title": format!("View Image {}", get_text(&item["path"])),
            "locations": build_locations([&item["path"]]),
            "rawInput": {"path": item["path"]},
        }),
        "imageGeneration" => json!({"kind": "other", "title": "Image generation"}),
        "contextCompaction" => json!({"kind": "think", "title": "Compact conversation"}),
        _ => return None,
    };
    call["toolCallId"] = item["id"].as_str()?.into();
    Some(call)
}

/// Describes the `command` and `cwd` of an item or of an approval request.
pub fn describe_command(fields: &Value) -> Value {
    let command = extract_shell_script(get_text(&fields["command"]));
    let input = json!({"command": command, "cwd": fields["cwd"]});
    json!({"kind": "execute", "title": command, "rawInput": input})
}

/// Describes a command that Codex has parsed as one read, listing or search.
fn describe_parsed_command(item: &Value) -> Option<Value> {
    let [action] = &item["commandActions"].as_array()?[..] else {
        return None;
    };
    let path = action["path"].as_str();
    let scope = path.map(|path| format!(" in '{path}'")).unwrap_or_default();
    let (kind, title) = match (get_text(&action["type"]), action["query"].as_str()) {
        ("read", _) => ("read", format!("Read file '{}'", path?)),
        ("listFiles", _) => ("read", format!("List files{scope}")),
        ("search", Some(query)) => ("search", format!("Search for '{query}'{scope}")),
        ("search", None) => ("search", format!("Search{scope}")),
        _ => return None,
    };
    Some(json!({"kind": kind, "title": title, "locations": build_locations([&action["path"]])}))
}

/// Returns the script of `SHELL -c SCRIPT`, or else `command` unchanged. Only a system shell is
/// omitted, since any other program could do more than run the script.
fn extract_shell_script(command: &str) -> String {
    let is_system_shell = |program: &str| {
        let name = ["/bin/", "/usr/bin/"]
            .iter()
            .find_map(|prefix| program.strip_prefix(prefix));
        matches!(name, Some("bash" | "zsh" | "sh"))
    };
    match shell_words::split(command).as_deref() {
        Ok([shell, flag, script]) if is_system_shell(shell) && matches!(&**flag, "-c" | "-lc") => {
            script.clone()
        }
        _ => command.into(),
    }
}

/// Converts the strings among `paths` to ACP's locations.
pub fn build_locations<'a>(paths: impl IntoIterator<Item = &'a Value>) -> Value {
    let paths = paths.into_iter().filter_map(Value::as_str);
    paths.map(|path| json!({"path": path})).collect()
}

/// Returns ACP's diffs for one file. For an added or deleted file, `diff` is the whole content.
fn convert_file_change(change: &Value) -> Vec<Value> {
    let (path, diff) = (get_text(&change["path"]), get_text(&change["diff"]));
    match get_text(&change["kind"]["type"]) {
        "add" => vec![build_diff(path, None, diff)],
        "delete" => vec![build_diff(path, Some(diff), "")],
        _ => {
            let hunks = parse_unified_diff(diff);
            let move_path = change["kind"]["move_path"].as_str();
            let target_path = move_path.unwrap_or(path);
            let mut diffs = Vec::from_iter(
                hunks
                    .iter()
                    .map(|(old, new)| build_diff(target_path, Some(old), new)),
            );
            // A move names both files, even if the content is unchanged.
            if move_path.is_some() {
                diffs.insert(0, build_diff(path, Some(""), ""));
                if hunks.is_empty() {
                    diffs.push(build_diff(target_path, Some(""), ""));
                }
            }
            diffs
        }
    }
}

fn build_diff(path: &str, old: Option<&str>, new: &str) -> Value {
    json!({"type": "diff", "path": path, "oldText": old, "newText": new})
}

/// Returns the old and the new text of each hunk of one file's `diff`.
fn parse_unified_diff(diff: &str) -> Vec<(String, String)> {
    let mut hunks = Vec::<(String, String)>::new();
    for line in diff.split_inclusive('\n') {
        if line.starts_with("@@") {
            hunks.push(Default::default());
        } else if let Some(((old, new), (marker, text))) =
            hunks.last_mut().zip(line.split_at_checked(1))
        {
            if matches!(marker, " " | "-") {
                old.push_str(text);
            }
            if matches!(marker, " " | "+") {
                new.push_str(text);
            }
        }
    }
    hunks
}
