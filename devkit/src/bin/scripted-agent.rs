//! An ACP agent without a model, which runs the script that is encoded in the prompt.
//!
//! - A file `hang-at` in the working directory names a method on which the agent hangs, once.
//! - A file `session-notice` contains the title of a notice to send during `session/new`.
//! - `--never-close` removes the capability to close sessions.
//! - `--steer-anew` responds to a steering request with `startedNewTurn`.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::{
    collections::HashMap,
    env, fs,
    io::{
        Write, {self},
    },
    path::PathBuf,
    process::{
        Command, Stdio, {self},
    },
    sync::mpsc::{
        Receiver, Sender, {self},
    },
    thread,
    time::Duration,
};

use devkit::script::{
    AgentScriptStep, {self},
};
use serde_json::{Value, json};

struct ScriptedAgent {
    frames: Receiver<Value>,
    /// A random process identifier, since PIDs are not unique across PID namespaces.
    instance_id: u32,
    received_methods: Vec<String>,
    session_params: HashMap<String, Value>,
}

fn main() {
    let (sender, frames) = mpsc::channel();
    thread::spawn(move || forward_stdin_jsonrpc_frames(&sender));
    let mut agent = ScriptedAgent {
        frames,
        instance_id: rand::random(),
        received_methods: Vec::new(),
        session_params: HashMap::new(),
    };
    while let Ok(frame) = agent.frames.recv() {
        agent.handle_acp_frame(&frame);
    }
}

fn forward_stdin_jsonrpc_frames(frames: &Sender<Value>) {
    io::stdin()
        .lines()
        .map_while(Result::ok)
        .for_each(|line| frames.send(serde_json::from_str(&line).unwrap()).unwrap());
    process::exit(0);
}

fn write_stdout(text: &str) {
    let mut stdout = io::stdout().lock();
    stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
        .unwrap_or_else(|_| process::exit(1));
}

fn write_jsonrpc_frame_to_stdout(mut frame: Value) {
    frame["jsonrpc"] = "2.0".into();
    write_stdout(&format!("{frame}\n"));
}

fn format_session_update_frame(session: &str, update: &Value) -> String {
    let params = json!({"sessionId": session, "update": update});
    let frame = json!({"jsonrpc": "2.0", "method": "session/update", "params": params});
    format!("{frame}\n")
}

fn format_message_chunk_frame(session: &str, text: &str) -> String {
    format_session_update_frame(
        session,
        &json!({
            "sessionUpdate": "agent_message_chunk",
            "content": {"type": "text", "text": text},
        }),
    )
}

fn hang_forever() -> ! {
    loop {
        thread::park();
    }
}

fn exit_with_error(message: &str) -> ! {
    eprintln!("{message}");
    process::exit(3)
}

fn has_command_line_flag(flag: &str) -> bool {
    env::args().any(|argument| argument == flag)
}

fn send_permission_request(session: &str, id: usize, call: &Value) {
    let options = ["allow_always", "reject_once", "allow_once"]
        .map(|kind| json!({"optionId": kind, "name": kind, "kind": kind}));
    let params = json!({"sessionId": session, "toolCall": call, "options": options});
    write_jsonrpc_frame_to_stdout(
        json!({"id": id, "method": "session/request_permission", "params": params}),
    );
}

fn get_session_file_path(session: &str) -> PathBuf {
    env::home_dir()
        .unwrap()
        .join("scripted-sessions")
        .join(session)
}

impl ScriptedAgent {
    fn handle_acp_frame(&mut self, frame: &Value) {
        let (Some(method), params) = (frame["method"].as_str(), &frame["params"]) else {
            return;
        };
        self.received_methods.push(method.into());
        if fs::read_to_string("hang-at").is_ok_and(|hang_method| hang_method == method) {
            fs::remove_file("hang-at").ok();
            hang_forever();
        }
        let session = params["sessionId"]
            .as_str()
            .map_or_else(|| format!("s{}", rand::random::<u64>()), Into::into);
        if method == "session/new"
            && let Ok(title) = fs::read_to_string("session-notice")
        {
            let notice = json!({"sessionUpdate": "notice", "severity": "info", "title": title});
            write_stdout(&format_session_update_frame(&session, &notice));
        }
        let session_capabilities = if has_command_line_flag("--never-close") {
            json!({})
        } else {
            json!({"close": {}})
        };
        let result = match method {
            "initialize" => Some(json!({
                "protocolVersion": 1,
                "agentCapabilities": {
                    "loadSession": true,
                    "promptCapabilities": {"image": true},
                    "sessionCapabilities": session_capabilities,
                },
                "_meta": {"steering": {"supported": true}},
            })),
            "session/new" => fs::create_dir_all(get_session_file_path(&session))
                .ok()
                .map(|()| json!({"sessionId": session})),
            "session/load" if get_session_file_path(&session).exists() => {
                Some(json!({})).inspect(|_| {
                    write_stdout(&format_message_chunk_frame(&session, "replayed history"))
                })
            }
            "session/prompt" => {
                let stop_reason = self.run_prompt_script_steps(&session, &params["prompt"]);
                Some(json!({"stopReason": stop_reason.as_deref().unwrap_or("cancelled")}))
            }
            "_session/steering" => Some(json!({"outcome": "promptRequired"})),
            "session/set_mode" | "session/set_config_option" | "session/close" => Some(json!({})),
            _ => None,
        };
        if params.get("cwd").is_some() {
            self.session_params.insert(session, params.clone());
        }
        match (&frame["id"], result) {
            (Value::Null, _) => {}
            (id, Some(result)) => {
                write_jsonrpc_frame_to_stdout(json!({"id": id, "result": result}))
            }
            (id, None) => write_jsonrpc_frame_to_stdout(
                json!({"id": id, "error": {"code": -32602, "message": "refused"}}),
            ),
        }
    }

    /// Runs the script in `blocks`. Returns the stop reason, or `None` if the turn was cancelled.
    fn run_prompt_script_steps(&mut self, session: &str, blocks: &Value) -> Option<String> {
        let send_text = |text: &str| write_stdout(&format_message_chunk_frame(session, text));
        let steps = blocks
            .as_array()?
            .iter()
            .find_map(|block| script::decode_script_from_prompt(block["text"].as_str()?));
        for step in steps.unwrap_or_else(|| {
            vec![script::build_text_step(
                "Hello from the scripted agent, which has no model.",
            )]
        }) {
            match step {
                AgentScriptStep::SendText(text) => send_text(&text),
                AgentScriptStep::StreamText(text, count, interval_ms) => {
                    let line = format_message_chunk_frame(session, &text);
                    for _ in 0..count {
                        write_stdout(&line);
                        if interval_ms > 0 {
                            self.receive_frame_unless_cancelled(
                                session,
                                Duration::from_millis(interval_ms),
                            )?;
                        }
                    }
                }
                AgentScriptStep::SendUpdate(content) => {
                    write_stdout(&format_session_update_frame(session, &content))
                }
                AgentScriptStep::WriteRaw(text, count) => {
                    (0..count).for_each(|_| write_stdout(&text))
                }
                AgentScriptStep::RunShell(command) => {
                    let output = Command::new("sh")
                        .args(["-c", &format!("exec 2>&1; {command}")])
                        .stdin(Stdio::null())
                        .output()
                        .unwrap();
                    send_text(&String::from_utf8_lossy(&output.stdout));
                }
                AgentScriptStep::RequestPermission(kind) => {
                    send_text(&self.request_tool_permission(session, &kind, json!([]))?)
                }
                AgentScriptStep::RequestEditPermission(path) => send_text(
                    &self.request_tool_permission(session, "edit", json!([{"path": path}]))?,
                ),
                AgentScriptStep::RequestPermissionBatch(call, count) => {
                    for id in 0..count {
                        let mut call = call.clone();
                        call["toolCallId"] = id.to_string().into();
                        send_permission_request(session, id, &call);
                    }
                    for _ in 0..count {
                        send_text(&format!(
                            "{}\n",
                            self.wait_for_selected_permission_option(session)?
                        ));
                    }
                }
                AgentScriptStep::EndTurn(reason) => return Some(reason),
                AgentScriptStep::ReportState => {
                    let env: HashMap<_, _> = env::vars().collect();
                    let report = json!({
                        "process": self.instance_id,
                        "session": session,
                        "methods": self.received_methods,
                        "blocks": blocks,
                        "opened": self.session_params.get(session),
                        "env": env,
                    });
                    send_text(&hex::encode(report.to_string()));
                }
                AgentScriptStep::ReportBlockTypes => {
                    let kinds: Vec<_> = blocks
                        .as_array()?
                        .iter()
                        .filter_map(|block| block["type"].as_str())
                        .collect();
                    send_text(&kinds.join(" "));
                }
                AgentScriptStep::Sleep(milliseconds) => drop(self.receive_frame_unless_cancelled(
                    session,
                    Duration::from_millis(milliseconds),
                )?),
                AgentScriptStep::WaitForInterrupt => {
                    drop(self.receive_frame_unless_cancelled(session, Duration::MAX)?)
                }
                AgentScriptStep::SendMcpRequest(name, method, params) => {
                    let servers = self.session_params.get(session)?["mcpServers"].as_array()?;
                    let server = servers.iter().find(|server| server["name"] == name);
                    send_text(&devkit::mcp_client::send_mcp_request(
                        server.unwrap_or(&Value::Null),
                        &method,
                        &params,
                    ));
                }
                AgentScriptStep::Hang => hang_forever(),
                AgentScriptStep::Crash => exit_with_error("the script says to crash"),
                AgentScriptStep::CrashWithStderr(text) => exit_with_error(&text),
            }
        }
        Some("end_turn".into())
    }

    fn request_tool_permission(
        &mut self,
        session: &str,
        kind: &str,
        locations: Value,
    ) -> Option<String> {
        let title = format!("A call of kind {kind}");
        let input = json!({"command": "rm \u{1b}[2J"});
        let call = json!({
            "toolCallId": kind,
            "title": title,
            "kind": kind,
            "rawInput": input,
            "locations": locations,
        });
        send_permission_request(session, 0, &call);
        self.wait_for_selected_permission_option(session)
    }

    fn wait_for_selected_permission_option(&mut self, session: &str) -> Option<String> {
        self.receive_frame_unless_cancelled(session, Duration::MAX)?["result"]["outcome"]["optionId"]
            .as_str()
            .map(Into::into)
    }

    /// Returns the next frame, null after `timeout`, or `None` for `session/cancel`.
    fn receive_frame_unless_cancelled(
        &mut self,
        session: &str,
        timeout: Duration,
    ) -> Option<Value> {
        let frame = self.frames.recv_timeout(timeout).unwrap_or_default();
        if frame["method"] == "_session/steering" {
            if has_command_line_flag("--steer-anew") {
                write_jsonrpc_frame_to_stdout(
                    json!({"id": frame["id"], "result": {"outcome": "startedNewTurn"}}),
                );
                return self.receive_frame_unless_cancelled(session, timeout);
            }
            write_jsonrpc_frame_to_stdout(
                json!({"id": frame["id"], "result": {"outcome": "injected"}}),
            );
            write_stdout(&format_message_chunk_frame(
                session,
                frame["params"]["prompt"][0]["text"].as_str()?,
            ));
        }
        (frame["method"] != "session/cancel").then_some(frame)
    }
}
