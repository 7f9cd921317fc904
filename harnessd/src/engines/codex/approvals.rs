//! Converts Codex's approval requests to ACP's permission requests. An approval covers one call.

use serde_json::{Value, json};

use super::{
    SERVER_PROCESS, items,
    turn::{CodexTurn, OpenToolCall},
};
use crate::engines::protocol::{EngineOutput, PendingPermission, get_text, iter_items};

/// Returns `false` for a request that the caller must refuse.
pub fn forward_approval_request(
    turn: &mut CodexTurn,
    id: &Value,
    method: &str,
    params: &Value,
    output: &mut EngineOutput,
) -> bool {
    // `cancel` also ends the turn.
    let decisions = ["accept", "cancel"].map(|decision| json!({"decision": decision}));
    let (call, [allow, reject]) = match method {
        "item/commandExecution/requestApproval" => (describe_command_request(params), decisions),
        "item/fileChange/requestApproval" => {
            let call = turn.open_calls.get(get_text(&params["itemId"]));
            let call = call.map(|call| call.description.clone());
            (call.filter(|call| call["kind"] == "edit"), decisions)
        }
        "item/permissions/requestApproval" => {
            let permissions = &params["permissions"];
            let call = json!({
                "toolCallId": params["itemId"],
                "kind": "other",
                "title": "Additional sandbox permissions",
                "rawInput": {"permissions": permissions, "cwd": params["cwd"]},
                "locations": list_permission_locations(permissions),
            });
            let grants = [permissions, &json!({})]
                .map(|grant| json!({"permissions": grant, "scope": "turn"}));
            (Some(call), grants)
        }
        "mcpServer/elicitation/request" => {
            let actions = ["accept", "decline"]
                .map(|action| json!({"action": action, "content": null, "_meta": null}));
            (claim_mcp_call(turn, params), actions)
        }
        _ => return false,
    };
    let reject_message = json!({"id": id, "result": reject});
    match call.filter(|_| !turn.is_cancelled) {
        Some(mut call) => {
            call["status"] = "pending".into();
            let pending = PendingPermission {
                process: SERVER_PROCESS,
                engine_request_id: id.clone(),
                allow_message: json!({"id": id, "result": allow}),
                reject_message,
            };
            output.request_permission(&turn.session_id, call, pending);
        }
        None => output.send_to_process(SERVER_PROCESS, reject_message),
    }
    true
}

/// The kind is always `execute`, since the command is to run outside Codex's sandbox.
fn describe_command_request(params: &Value) -> Option<Value> {
    let mut call = items::describe_command(params);
    call["toolCallId"] = params["itemId"].as_str()?.into();
    let network = &params["networkApprovalContext"];
    if network.is_object() {
        let [protocol, host] = ["protocol", "host"].map(|key| get_text(&network[key]));
        call["title"] = format!("{protocol} network access to {host}").into();
        call["rawInput"]["url"] = format!("{protocol}://{host}").into();
    } else if !params["command"].is_string() {
        return None;
    }
    let permissions = &params["additionalPermissions"];
    if !permissions.is_null() {
        call["rawInput"]["additionalPermissions"] = permissions.clone();
        call["locations"] = list_permission_locations(permissions);
    }
    Some(call)
}

fn list_permission_locations(permissions: &Value) -> Value {
    let file_system = &permissions["fileSystem"];
    let entries = iter_items(&file_system["entries"]).map(|entry| &entry["path"]["path"]);
    let listed_paths = iter_items(&file_system["read"]).chain(iter_items(&file_system["write"]));
    items::build_locations(listed_paths.chain(entries))
}

/// Returns the open MCP call that the elicitation `params` asks to approve. The request has no
/// call id, so the tool and the arguments must match. Returns `None` for a server's own question.
fn claim_mcp_call(turn: &mut CodexTurn, params: &Value) -> Option<Value> {
    let meta = &params["_meta"];
    if meta["codex_approval_kind"] != "mcp_tool_call" {
        return None;
    }
    let is_match = |call: &&mut OpenToolCall| {
        let input = &call.description["rawInput"];
        let has_no_arguments = input["arguments"] == json!({}) && meta["tool_params"].is_null();
        !call.has_requested_approval
            && input["server"] == params["serverName"]
            && input["tool"] == meta["tool_name"]
            && (has_no_arguments || input["arguments"] == meta["tool_params"])
    };
    let call = turn.open_calls.values_mut().find(is_match)?;
    call.has_requested_approval = true;
    Some(call.description.clone())
}
