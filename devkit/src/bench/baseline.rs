//! A minimal ACP client that drives an adapter without harnessd, to measure the baseline.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, ChildStdout, Command, Stdio},
};

use serde_json::{Value, json};

use super::measure_duration_ms;
use crate::script::{self, AgentScriptStep};

pub struct BaselineAcpClient {
    agent: Child,
    output: BufReader<ChildStdout>,
    session: Value,
}

impl BaselineAcpClient {
    pub fn start(mut command: Command, directory: &Path) -> Self {
        let mut agent = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut client = Self {
            output: BufReader::new(agent.stdout.take().unwrap()),
            agent,
            session: Value::Null,
        };
        client.send_request(
            "initialize",
            json!({"protocolVersion": 1, "clientCapabilities": {}}),
            is_jsonrpc_response,
        );
        let mut response = client.send_request(
            "session/new",
            json!({"cwd": directory, "mcpServers": []}),
            is_jsonrpc_response,
        );
        client.session = response["result"]["sessionId"].take();
        client
    }

    pub fn measure_turn_duration_ms(&mut self, steps: &[AgentScriptStep]) -> f64 {
        measure_duration_ms(|| {
            self.send_prompt(&script::encode_script_as_prompt(steps), is_jsonrpc_response)
        })
    }

    pub fn prompt_and_await_first_text(&mut self) {
        self.send_prompt("Hello", |frame| {
            assert!(!is_jsonrpc_response(frame), "no text before {frame}");
            frame["params"]["update"]["sessionUpdate"] == "agent_message_chunk"
        });
    }

    fn send_prompt(&mut self, text: &str, is_awaited: fn(&Value) -> bool) {
        self.send_request(
            "session/prompt",
            json!({"sessionId": self.session, "prompt": [{"type": "text", "text": text}]}),
            is_awaited,
        );
    }

    fn send_request(
        &mut self,
        method: &str,
        params: Value,
        is_awaited: fn(&Value) -> bool,
    ) -> Value {
        let request = format!(
            "{}\n",
            json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        );
        self.agent
            .stdin
            .as_ref()
            .unwrap()
            .write_all(request.as_bytes())
            .unwrap();
        let mut frames = (&mut self.output)
            .lines()
            .map(|line| serde_json::from_str(&line.unwrap()).unwrap());
        frames.find(is_awaited).unwrap()
    }
}

fn is_jsonrpc_response(frame: &Value) -> bool {
    frame["id"] == 1
}

impl Drop for BaselineAcpClient {
    fn drop(&mut self) {
        self.agent.wait().unwrap();
    }
}
