//! Read-only tools for adapters whose only tool is a shell.
//!
//! The tools are an MCP server on standard input and output, which the adapter starts in the room.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
    time::Duration,
};

use harness_proto::{Error, ErrorContext, Result, VERSION, text};
use serde_json::{Value, json};

use crate::util::{net, paths};

pub(super) const READ_TOOLS_FLAG: &str = "--internal-read-tools";
const MAX_RESPONSE_BYTES: usize = 100_000;
/// Appended to a truncated response.
pub const TRUNCATION_NOTICE: &str = "\n[Cut at 100,000 bytes.]";
const MAX_FILE_BYTES: u64 = 256 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
/// Each tool's name, ACP kind, string arguments and description.
const TOOLS: [(&str, &str, &[&str], &str); 4] = [
    (
        "read",
        "read",
        &["path"],
        "Read a text file, from line `first_line` on if that is given.",
    ),
    ("list", "read", &["path"], "List a directory."),
    (
        "search",
        "search",
        &["pattern", "path"],
        "Find the lines that match an extended regular expression, in a file or under a directory.",
    ),
    ("fetch", "fetch", &["url"], "Get a web page."),
];

/// Returns the command that serves the tools. The tools read only under `roots`, and resolve
/// relative paths against the first root.
pub fn build_read_tools_server_argv(
    harnessd: &Path,
    roots: impl Iterator<Item = PathBuf>,
) -> Vec<String> {
    [harnessd.into(), READ_TOOLS_FLAG.into()]
        .into_iter()
        .chain(roots)
        .map(|argument| argument.display().to_string())
        .collect()
}

/// Returns the ACP kind of `tool`.
pub fn get_acp_tool_kind(tool: &str) -> Option<&'static str> {
    TOOLS
        .iter()
        .find(|(name, ..)| *name == tool)
        .map(|&(_, kind, ..)| kind)
}

pub(super) fn serve_read_tools_over_stdio(roots: impl Iterator<Item = PathBuf>) -> ExitCode {
    let roots: Vec<_> = roots
        .map(|root| paths::resolve_path_symlinks(&root))
        .collect();
    for line in io::stdin().lines().map_while(Result::ok) {
        let request: Value = serde_json::from_str(&line).unwrap_or_default();
        let params = &request["params"];
        let (field, response) = match request["method"].as_str() {
            _ if request["id"].is_null() => continue,
            Some("initialize") => {
                let server = json!({"name": "harnessd", "version": VERSION});
                (
                    "result",
                    json!({
                        "protocolVersion": "2025-06-18",
                        "capabilities": {"tools": {}},
                        "serverInfo": server,
                    }),
                )
            }
            Some("ping") => ("result", json!({})),
            Some("tools/list") => (
                "result",
                json!({"tools": TOOLS.map(build_mcp_tool_definition)}),
            ),
            Some("tools/call") => {
                let response = run_read_only_tool(
                    params["name"].as_str().unwrap_or_default(),
                    &params["arguments"],
                    &roots,
                );
                let is_error = response.is_err();
                let output_text = response.map_or_else(|error| error.message, truncate_tool_output);
                (
                    "result",
                    json!({"content": [{"type": "text", "text": output_text}], "isError": is_error}),
                )
            }
            _ => (
                "error",
                json!({"code": -32601, "message": "No such method"}),
            ),
        };
        if writeln!(
            io::stdout(),
            "{}",
            json!({"jsonrpc": "2.0", "id": request["id"], field: response})
        )
        .is_err()
        {
            break;
        }
    }
    ExitCode::SUCCESS
}

fn build_mcp_tool_definition(
    (name, _, arguments, description): (&str, &str, &[&str], &str),
) -> Value {
    let mut properties: Value = arguments
        .iter()
        .map(|&name| (name, json!({"type": "string"})))
        .collect();
    if name == "read" {
        properties["first_line"] = json!({"type": "integer"});
    }
    let schema = json!({"type": "object", "properties": properties, "required": arguments});
    json!({
        "name": name,
        "description": description,
        "inputSchema": schema,
        "annotations": {"readOnlyHint": true},
    })
}

fn run_read_only_tool(tool: &str, arguments: &Value, roots: &[PathBuf]) -> Result<Vec<u8>> {
    let get_argument = |name: &str| {
        arguments[name]
            .as_str()
            .ok_or_else(|| Error::invalid_usage(format!("`{name}` is missing")))
    };
    if tool == "fetch" {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("Cannot start the async runtime")?;
        return runtime.block_on(fetch_url(get_argument("url")?));
    }
    let path = roots
        .first()
        .cloned()
        .unwrap_or_default()
        .join(get_argument("path")?);
    let path = path
        .canonicalize()
        .ok()
        .filter(|real_path| paths::is_path_under_any_root(real_path, roots));
    let path =
        path.ok_or_else(|| Error::invalid_usage("That path does not exist, or may not be read"))?;
    let mut response = Vec::new();
    let limit = MAX_RESPONSE_BYTES as u64 + 1;
    match tool {
        "read" if path.is_file() => {
            let mut file = BufReader::new(
                File::open(path)
                    .context("Cannot open the file at `path`")?
                    .take(MAX_FILE_BYTES),
            );
            let skipped_lines = arguments["first_line"]
                .as_u64()
                .unwrap_or(1)
                .saturating_sub(1);
            (0..skipped_lines).find(|_| !matches!(file.skip_until(b'\n'), Ok(1..)));
            file.take(limit)
                .read_to_end(&mut response)
                .context("Cannot read the file at `path`")?;
        }
        "read" | "list" => {
            let format_entry = |entry: fs::DirEntry| {
                format!(
                    "{}{}\n",
                    entry.file_name().display(),
                    if entry.path().is_dir() { "/" } else { "" }
                )
            };
            let mut names: Vec<_> = fs::read_dir(path)
                .context("Cannot list the directory at `path`")?
                .flatten()
                .map(format_entry)
                .collect();
            names.sort();
            response = names.concat().into();
        }
        "search" => {
            let mut grep = Command::new("grep");
            grep.args([
                "-rnHIE",
                "-D",
                "skip",
                "--exclude-dir=.git",
                "--exclude-dir=.home",
                "-e",
                get_argument("pattern")?,
                "--",
            ]);
            let mut grep = grep
                .arg(path)
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .spawn()
                .context("Cannot run grep")?;
            grep.stdout
                .take()
                .map(|stdout| stdout.take(limit).read_to_end(&mut response));
            if grep.wait().is_ok_and(|status| status.code() == Some(2)) && response.is_empty() {
                return Err(Error::invalid_usage(
                    "The pattern is not valid, or the path cannot be read",
                ));
            }
        }
        _ => return Err(Error::invalid_usage(format!("Unknown tool `{tool}`"))),
    }
    Ok(response)
}

async fn fetch_url(url: &str) -> Result<Vec<u8>> {
    let request = net::HttpClient::default().build_http_request(
        reqwest::Method::GET,
        url.parse().context("`url` is invalid")?,
    )?;
    let mut response = request
        .timeout(FETCH_TIMEOUT)
        .send()
        .await
        .context("Cannot fetch `url`")?;
    let location = response
        .headers()
        .get("location")
        .and_then(|header| header.to_str().ok())
        .unwrap_or_default();
    let mut page = format!("{} {location}\n", response.status()).into_bytes();
    while page.len() <= MAX_RESPONSE_BYTES
        && let Some(chunk) = response.chunk().await.context("Cannot fetch `url`")?
    {
        page.extend(chunk);
    }
    Ok(page)
}

fn truncate_tool_output(response: Vec<u8>) -> String {
    let suffix = if response.len() > MAX_RESPONSE_BYTES {
        TRUNCATION_NOTICE
    } else {
        ""
    };
    format!(
        "{}{suffix}",
        text::truncate_chars(&String::from_utf8_lossy(&response), MAX_RESPONSE_BYTES)
    )
}
