//! Probes each configured MCP server with an `initialize` request.

use std::{sync::Arc, time::Duration};

use harness_proto::{Error, ErrorContext, Result, VERSION};
use hyper::HeaderMap;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    time::timeout,
};
use url::Url;

use super::{
    AgentConfig, RoomSpec,
    isolation::build_temporary_room_launch_spec,
    process::{services, start},
};
use crate::{
    gateway::{GatewayRuntime, http_service::resolve_mcp_redirect},
    launch::{LaunchedCommand, launch_command},
    rooms,
    sandbox::HostContext,
    secrets::Redactor,
    settings::McpServer,
    util::net,
};

/// A server that `npx` starts may have to be downloaded first.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// Probes the agent's servers and each room's additional servers. Returns (name, result) pairs.
pub async fn probe_mcp_servers(
    config: &AgentConfig,
    host: &Arc<HostContext>,
) -> Vec<(String, Result<()>)> {
    let room_servers = config
        .settings
        .rooms
        .iter()
        .filter_map(|(room, overrides)| {
            Some((
                config.build_room_spec(room),
                overrides.mcp_servers.as_ref()?,
            ))
        });
    let mut probes = Vec::new();
    for (spec, servers) in [(
        config.build_default_room_spec(),
        &config.settings.mcp_servers,
    )]
    .into_iter()
    .chain(room_servers)
    {
        for (name, server) in servers {
            let spec = spec.clone();
            probes.push(async move {
                let result = timeout(
                    PROBE_TIMEOUT,
                    probe_mcp_server(config, spec, name, server, host),
                )
                .await;
                (
                    name.clone(),
                    result.unwrap_or_else(|_| {
                        let seconds = PROBE_TIMEOUT.as_secs();
                        Err(Error::failed(format!(
                            "it did not answer in {seconds} seconds"
                        )))
                    }),
                )
            });
        }
    }
    futures_util::future::join_all(probes).await
}

/// Posts `request_body` to `url`, and follows the redirects that the gateway follows.
async fn probe_url(mut url: Url, headers: &HeaderMap, request_body: &Value) -> Result<()> {
    let client = net::HttpClient::default();
    let mut redirect_count = 0;
    loop {
        let response = client
            .build_http_request(reqwest::Method::POST, url.clone())?
            .header("accept", "application/json, text/event-stream")
            .header("content-type", "application/json")
            .headers(headers.clone())
            .body(request_body.to_string())
            .send()
            .await
            .and_then(reqwest::Response::error_for_status)
            .context("it did not answer")?;
        let (status, response_headers) = (response.status(), response.headers());
        match resolve_mcp_redirect(&url, status, response_headers, redirect_count)? {
            Some(target) => url = target,
            None => return Ok(()),
        }
        redirect_count += 1;
    }
}

async fn probe_mcp_server(
    config: &AgentConfig,
    spec: RoomSpec,
    name: &str,
    server: &McpServer,
    host: &Arc<HostContext>,
) -> Result<()> {
    let client = json!({"name": "harnessd", "version": VERSION});
    let params = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client});
    let initialize_request =
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params});
    let subject = format!("MCP server {name}");
    let (command, env) = match server {
        McpServer::Command { command, env } => (command, env),
        McpServer::Url { url, headers } => {
            let upstream = services::build_upstream(&spec, &subject, &url.0, headers)?;
            return probe_url(upstream.url, &upstream.headers, &initialize_request).await;
        }
    };
    let sandbox = &rooms::resolve_isolation(config, host).await?.sandbox;
    let (_temporary_directory, mut launch_spec) =
        build_temporary_room_launch_spec(spec.clone(), sandbox, host, &[]).await?;
    launch_spec.argv = command.to_argv();
    launch_spec.env.extend(services::expand_variable_templates(
        &subject,
        env,
        &spec.variables,
    )?);
    launch_spec.network = Some(start::build_gateway_access(&spec, Vec::new(), Vec::new()));
    let LaunchedCommand {
        process,
        mut pipes,
        gateway: _gateway,
    } = launch_command(&GatewayRuntime::default(), launch_spec).await?;
    pipes
        .stdin
        .write_all(format!("{initialize_request}\n").as_bytes())
        .await
        .ok();
    let mut lines = BufReader::new(pipes.stdout.take(1 << 20)).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        if serde_json::from_str::<Value>(&line).is_ok_and(|response| response["result"].is_object())
        {
            return Ok(());
        }
    }
    let exit = process
        .wait_then_kill_process_tree(Duration::from_secs(1))
        .await;
    Err(Error::failed(format!(
        "it {}",
        exit.format_exit_summary(&Redactor::for_all_live_secrets())
    )))
}
