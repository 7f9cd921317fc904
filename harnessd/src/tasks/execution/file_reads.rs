//! Reads and searches files for the agent, with the rooms' read tools, in a read-only sandbox.

use harness_proto::{Error, Result, names::StepKind};
use serde_json::{Value, json};

use super::executor::TaskCommandExecutor;
use crate::{
    domain::task_run::{TaskRunStep, redact_secrets_and_url_credentials},
    sandbox::read_tools,
    secrets::Redactor,
    tasks::{
        authorization::{
            bounds::TaskAgentPermissions,
            scope::{CommandSandboxPermissions, CommandWithWorkingDirectory},
        },
        definition::answer::HarnessRepairResponse,
    },
    util::paths,
};

const MAX_REQUESTS: usize = 32;
/// Each response of the tools is at most 100,000 bytes, which JSON may encode six times as long.
const MAX_STDOUT_BYTES: usize = MAX_REQUESTS * 700_000;

/// Returns a step for each read and search in `answer`, with about `max_bytes` of output in total.
pub async fn run_agent_reads_and_searches(
    executor: &TaskCommandExecutor,
    bounds: &TaskAgentPermissions,
    answer: &HarnessRepairResponse,
    max_bytes: usize,
) -> Result<Vec<TaskRunStep>> {
    let reads = answer.read.iter().map(|path| ("read", None, path));
    let searches = answer
        .search
        .iter()
        .map(|search| ("search", Some(&search.text), &search.path));
    let requests: Vec<_> = reads
        .chain(searches)
        .map(|(tool, text, path)| {
            (
                tool,
                text,
                bounds.to_absolute_path(path).display().to_string(),
            )
        })
        .collect();
    if requests.len() > MAX_REQUESTS {
        let message = format!(
            "The harness requested {} reads and searches; the limit is {MAX_REQUESTS}",
            requests.len()
        );
        return Err(Error::failed(message));
    }
    let encode_request = |(tool, text, path): &(&str, Option<&String>, String)| {
        let arguments = json!({"path": path, "pattern": text.map(|text| escape_regex(text))});
        let parameters = json!({"name": tool, "arguments": arguments});
        format!(
            "{}\n",
            json!({"id": 0, "method": "tools/call", "params": parameters})
        )
    };
    let input: String = requests.iter().map(encode_request).collect();
    let readable = [bounds.paths(), bounds.readable()].concat();
    let build_command = move |executor: &TaskCommandExecutor| {
        let roots = readable
            .iter()
            .map(|path| paths::resolve_path_symlinks(path));
        let command = CommandWithWorkingDirectory {
            argv: read_tools::build_read_tools_server_argv(
                &executor.scope().host().launcher,
                roots,
            ),
            directory: "/".into(),
        };
        let confinement = CommandSandboxPermissions {
            readable,
            view: crate::sandbox::RootFilesystemMode::Empty,
            guards_repositories: true,
            ..CommandSandboxPermissions::default()
        };
        Ok((command, confinement))
    };
    let (command, confinement) = executor.run_blocking(build_command).await?;
    let finished =
        executor.run_sandboxed_command(&command, &confinement, input.as_bytes(), MAX_STDOUT_BYTES);
    let stdout = finished.await?.stdout;
    executor.deadline().check_deadline_not_expired()?;

    let mut responses = serde_json::Deserializer::from_slice(&stdout).into_iter::<Value>();
    let mut remaining_bytes = max_bytes;
    let mut steps = Vec::new();
    for (index, (tool, text, path)) in requests.iter().enumerate() {
        let result = responses.next().and_then(Result::ok).unwrap_or_default()["result"].take();
        let contents = result["content"][0]["text"]
            .as_str()
            .unwrap_or("It could not be read");
        let argv = [*tool]
            .into_iter()
            .chain(text.map(String::as_str))
            .chain([path.as_str()]);
        let mut step = TaskRunStep::new(StepKind::Look, &Vec::from_iter(argv.map(String::from)));
        step.has_failed = result["isError"] != false;
        step.exit_code = Some(step.has_failed.into());
        step.stdout =
            redact_and_truncate_file_contents(contents, remaining_bytes / (requests.len() - index));
        remaining_bytes = remaining_bytes.saturating_sub(step.stdout.len());
        steps.push(step);
    }
    Ok(steps)
}

/// Returns an extended regular expression that matches exactly `text`.
fn escape_regex(text: &str) -> String {
    let escape = |character| {
        let backslash = r"\.[(){*+?^$|".contains(character).then_some('\\');
        backslash.into_iter().chain([character])
    };
    text.chars().flat_map(escape).collect()
}

fn redact_and_truncate_file_contents(contents: &str, max_bytes: usize) -> String {
    let truncated_contents = contents.strip_suffix(read_tools::TRUNCATION_NOTICE);
    let mut text = match truncated_contents {
        Some(head) => Redactor::for_all_live_secrets()
            .redact_truncated_text(&redact_secrets_and_url_credentials(head)),
        None => redact_secrets_and_url_credentials(contents),
    };
    if truncated_contents.is_some() || text.len() > max_bytes {
        text.truncate(text.floor_char_boundary(max_bytes));
        text += "\n[The rest is left out. Search to see a part of it.]";
    }
    text
}
