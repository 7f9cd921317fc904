//! Resolves the MCP servers that are passed to a room's sessions.

use harness_proto::{Result, names::PermissionMode};
use serde_json::{Value, json};

use super::{
    project,
    services::{build_upstream, expand_variable_templates},
};
use crate::{
    adapters::{self, READ_TOOLS_SERVER_NAME},
    forge::{self, ForgeMcpService, ForgeScope, ForgeTurnSender},
    gateway::{
        GatewayService, ProxyToken,
        http_service::{HttpServiceProxy, HttpServiceRoute, McpRoute},
    },
    rooms::RoomSpec,
    sandbox::{HostContext, read_tools},
    settings::McpServer,
    util::env::EnvVariableMap,
};

/// Suffixes of the room's variables that a server needs for network access. Some adapters pass only
/// explicitly listed variables to a server.
const NETWORK_VARIABLE_SUFFIXES: [&str; 4] = ["_PROXY", "_CERTS", "_CERT_FILE", "_CA_BUNDLE"];

/// A room's MCP servers, as (name, endpoint) pairs.
pub struct RoomMcpServers(Vec<(String, McpEndpoint)>);

enum McpEndpoint {
    Command(Vec<String>, EnvVariableMap),
    Url(String),
    /// A path on the gateway, which replaces the proxy token with the configured headers.
    Gateway(String, ProxyToken),
}

impl RoomMcpServers {
    /// Also returns the services that the room's gateway must host for the servers.
    pub fn from_spec(
        spec: &RoomSpec,
        host: &HostContext,
    ) -> Result<(Self, Vec<Box<dyn GatewayService>>)> {
        let permissions = spec.settings.permissions;
        let mut servers = Vec::new();
        let mut services: Vec<Box<dyn GatewayService>> = Vec::new();
        for (name, server) in spec
            .settings
            .mcp_servers
            .iter()
            .filter(|_| permissions != PermissionMode::Deny)
        {
            let subject = format!("MCP server {name}");
            let server = match server {
                McpServer::Command { command, env } => McpEndpoint::Command(
                    command.to_argv(),
                    expand_variable_templates(&subject, env, &spec.variables)?,
                ),
                McpServer::Url { url, headers } if headers.is_empty() => {
                    McpEndpoint::Url(url.0.to_string())
                }
                McpServer::Url { url, headers } => {
                    let (mount, key) = (
                        format!("/.mcp/{}", servers.len()),
                        ProxyToken::generate_random(),
                    );
                    services.push(Box::new(HttpServiceProxy {
                        mount_path: mount.clone(),
                        upstream: build_upstream(spec, &subject, &url.0, headers)?,
                        route: HttpServiceRoute::Mcp(McpRoute::new(key.clone())),
                    }));
                    McpEndpoint::Gateway(mount, key)
                }
            };
            servers.push((name.clone(), server));
        }
        if matches!(permissions, PermissionMode::Safe | PermissionMode::Ask)
            && adapters::get_adapter_driver(spec.settings.adapter).lacks_file_read_tools()
        {
            let mounts = spec
                .settings
                .mount
                .iter()
                .map(|mount| mount.path.to_path_buf());
            let roots = [
                project::get_session_working_directory(spec),
                spec.get_room_directory(),
                spec.workspace.shared_skills_directory(),
                spec.workspace.identity_file(),
            ];
            let command = read_tools::build_read_tools_server_argv(
                &host.launcher,
                roots.into_iter().chain(mounts),
            );
            servers.push((
                READ_TOOLS_SERVER_NAME.into(),
                McpEndpoint::Command(command, EnvVariableMap::new()),
            ));
        }
        Ok((Self(servers), services))
    }

    /// Adds the server `forge`, which replaces a configured server of that name.
    pub fn add_forge_server(
        &mut self,
        scope: ForgeScope,
        services: &mut Vec<Box<dyn GatewayService>>,
    ) -> ForgeTurnSender {
        let token = ProxyToken::generate_random();
        let (service, turns) = ForgeMcpService::new(scope, token.clone());
        services.push(Box::new(service));
        self.0.retain(|(name, _)| name != forge::SERVER_NAME);
        let endpoint = McpEndpoint::Gateway(forge::MOUNT_PATH.into(), token);
        self.0.push((forge::SERVER_NAME.into(), endpoint));
        turns
    }

    /// Converts the servers to ACP's `mcpServers`, for a process with the variables `room_env`.
    pub fn into_acp_json(self, room_env: &EnvVariableMap, gateway_port: u16) -> Value {
        let to_json_pair =
            |(name, value): (&String, &String)| json!({"name": name, "value": value});
        let is_needed = |name: &str| {
            NETWORK_VARIABLE_SUFFIXES
                .iter()
                .any(|suffix| name.to_uppercase().ends_with(suffix))
        };
        let to_json = |(name, server)| match server {
            McpEndpoint::Command(argv, env) => {
                let network = room_env
                    .iter()
                    .filter(|(name, _)| is_needed(name) && !env.contains_key(*name));
                let env: Value = network.chain(&env).map(to_json_pair).collect();
                json!({"name": name, "command": argv[0], "args": argv[1..], "env": env})
            }
            McpEndpoint::Url(url) => {
                json!({"name": name, "type": "http", "url": url, "headers": []})
            }
            McpEndpoint::Gateway(mount, key) => {
                let key =
                    json!({"name": "Authorization", "value": format!("Bearer {}", key.as_str())});
                let url = format!("http://127.0.0.1:{gateway_port}{mount}");
                json!({"name": name, "type": "http", "url": url, "headers": [key]})
            }
        };
        self.0.into_iter().map(to_json).collect()
    }
}
