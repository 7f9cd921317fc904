//! Describes Claude Code's tool calls and task list in ACP's terms.

use std::path::Path;

use serde_json::{Value, json};

use crate::engines::protocol::{get_text, iter_items};

/// Whether the tool `name` only maintains the plan, which is reported instead of the call.
pub fn is_plan_tool(name: &str) -> bool {
    matches!(
        name,
        "TodoWrite" | "TaskCreate" | "TaskUpdate" | "TaskList" | "TaskGet"
    )
}

/// Returns the ACP tool call. A tool that is not listed has the kind `other`, which the daemon
/// never treats as read-only. Titles show paths relative to `directory`.
pub fn describe_tool_call(id: &str, name: &str, input: &Value, directory: &Path) -> Value {
    // Claude Code accepts several names for some parameters.
    let find_text = |keys: &[&str]| keys.iter().find_map(|key| input[key].as_str());
    let file_path = find_text(&["file_path", "path"]);
    let search_path = find_text(&["path", "file_path"]);
    let display_path = file_path.map_or("File".into(), |path| {
        let path = Path::new(path);
        let relative_path = path.strip_prefix(directory).unwrap_or(path);
        relative_path.to_string_lossy()
    });
    let pattern = get_text(&input["pattern"]);
    let (kind, title, path) = match name {
        "Bash" | "PowerShell" => {
            let command = find_text(&["command"]).unwrap_or("Terminal");
            ("execute", command.into(), None)
        }
        "Read" => {
            let title = format!("Read {display_path}{}", format_line_range(input));
            ("read", title, file_path)
        }
        "Write" | "Edit" => ("edit", format!("{name} {display_path}"), file_path),
        "NotebookEdit" => ("other", name.into(), find_text(&["notebook_path"])),
        "Glob" => {
            let scope = search_path.map(|path| format!(" `{path}`"));
            let title = format!("Find{} `{pattern}`", scope.unwrap_or_default());
            ("search", title, search_path)
        }
        "Grep" => {
            let scope = search_path.map(|path| format!(" {path}"));
            let title = format!("grep \"{pattern}\"{}", scope.unwrap_or_default());
            ("search", title, search_path)
        }
        "WebFetch" => ("fetch", format!("Fetch {}", get_text(&input["url"])), None),
        "WebSearch" => {
            let title = format!("Search \"{}\"", get_text(&input["query"]));
            ("fetch", title, None)
        }
        "Agent" | "Task" => {
            let description = find_text(&["description"]).unwrap_or("Task");
            ("think", description.into(), None)
        }
        "Skill" => {
            let title = format!("Load skill: {}", get_text(&input["skill"]));
            ("other", title, None)
        }
        _ if is_plan_tool(name) => ("think", "Update the plan".into(), None),
        _ => {
            let mcp_name = name.strip_prefix("mcp__");
            let title = mcp_name.map_or(name.into(), |name| name.replacen("__", ": ", 1));
            ("other", title, None)
        }
    };
    let texts = match name {
        "Write" => Some((None, find_text(&["content", "file_text", "file_content"]))),
        "Edit" => Some((find_text(&["old_string"]), find_text(&["new_string"]))),
        _ => None,
    };
    // Without a diff, the owner reviews the raw input.
    let diff = texts.zip(path).and_then(|((old, new), path)| {
        Some(json!({"type": "diff", "path": path, "oldText": old, "newText": new?}))
    });
    json!({
        "toolCallId": id,
        "name": name,
        "kind": kind,
        "title": title,
        "status": "pending",
        "rawInput": input,
        "locations": Value::from_iter(path.map(|path| json!({"path": path}))),
        "content": Value::from_iter(diff),
        "_meta": {"claudeCode": {"toolName": name}},
    })
}

fn format_line_range(input: &Value) -> String {
    let get_positive = |key: &str| input[key].as_u64().filter(|&number| number > 0);
    match (get_positive("offset"), get_positive("limit")) {
        (offset, Some(limit)) => {
            let first_line = offset.unwrap_or(1);
            format!(" ({first_line} - {})", first_line.saturating_add(limit - 1))
        }
        (Some(offset), None) => format!(" (from line {offset})"),
        (None, None) => String::new(),
    }
}

/// The plan that the plan tools of one session maintain.
#[derive(Default)]
pub struct TaskList(Vec<PlanTask>);

struct PlanTask {
    id: Value,
    subject: String,
    status: String,
}

impl PlanTask {
    fn from_json(task: &Value) -> Self {
        let subject = task["subject"].as_str().or(task["content"].as_str());
        Self {
            id: task["id"].clone(),
            subject: subject.unwrap_or_default().into(),
            status: task["status"].as_str().unwrap_or("pending").into(),
        }
    }
}

impl TaskList {
    /// Applies a successful call of the plan tool `name`, and returns the entries of ACP's plan.
    pub fn apply_plan_tool_call(&mut self, name: &str, input: &Value, result: &Value) -> Value {
        let tasks = &mut self.0;
        match name {
            "TodoWrite" => {
                *tasks = Vec::from_iter(iter_items(&input["todos"]).map(PlanTask::from_json))
            }
            "TaskList" => {
                *tasks = Vec::from_iter(iter_items(&result["tasks"]).map(PlanTask::from_json))
            }
            "TaskCreate" => tasks.push(PlanTask::from_json(&result["task"])),
            "TaskUpdate" => {
                for task in tasks.iter_mut().filter(|task| task.id == input["taskId"]) {
                    if let Some(subject) = input["subject"].as_str() {
                        task.subject = subject.into();
                    }
                    if let Some(status) = input["status"].as_str() {
                        task.status = status.into();
                    }
                }
                tasks.retain(|task| task.status != "deleted");
            }
            _ => {}
        }
        let to_entry = |task: &PlanTask| json!({"content": task.subject, "status": task.status});
        tasks.iter().map(to_entry).collect()
    }
}
