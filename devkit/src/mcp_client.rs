//! A minimal client for an MCP server at a plain HTTP URL, for the scripted agent.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::{Value, json};

/// Sends one request to `server`, an entry of ACP's `mcpServers`. Returns the text of a tool's
/// result, or else the whole response.
pub fn send_mcp_request(server: &Value, method: &str, params: &Value) -> String {
    let Some(url) = server["url"].as_str() else {
        return "The session has no such MCP server.".into();
    };
    let (address, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string();
    let mut request = format!(
        "POST /{path} HTTP/1.0\r\ncontent-length: {}\r\n",
        body.len()
    );
    for header in server["headers"].as_array().unwrap() {
        let [name, value] = ["name", "value"].map(|field| header[field].as_str().unwrap());
        request.extend([name, ": ", value, "\r\n"]);
    }
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "{request}\r\n{body}").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (_, body) = response.split_once("\r\n\r\n").unwrap();
    let message: Value = serde_json::from_str(body).unwrap_or_default();
    message["result"]["content"][0]["text"]
        .as_str()
        .unwrap_or(body)
        .into()
}
