//! A running adapter process, with the connection, gateway and credential lease of the same
//! lifetime.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use harness_proto::{Error, ErrorContext, Result, VERSION};
use serde_json::json;

use crate::{
    acp::{
        AcpConnection, IncomingAcpMessage,
        messages::AgentCapabilities,
        {self},
    },
    adapters::{
        AdapterLaunchConfig, CredentialChangeAction, CredentialLease, ModelCredential, VendorCli,
    },
    forge::ForgeTurnSender,
    gateway::GatewayShutdownGuard,
    rooms::{monitor::MonitoredProcessTree, spec::RoomSpec},
    sandbox::{ProcessExit, SandboxedProcess},
    secrets::Redactor,
    util::files,
    workspace::{directory::NoFollowDirectory, prepare::HOME_DIRECTORY},
};

/// The time that an adapter has to save the conversation after stdin is closed.
pub const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_millis(500);
/// The time for reading an exited adapter's output, in case another process holds stdout open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_DISCARDED_MESSAGES: usize = 10_000;

pub struct AdapterProcess {
    pub spec: Arc<RoomSpec>,
    pub connection: AcpConnection,
    pub capabilities: AgentCapabilities,
    pub setup: AdapterLaunchConfig,
    pub preamble: String,
    /// The value of ACP's `mcpServers` parameter.
    pub mcp_servers: serde_json::Value,
    /// Announces each turn to the forge tools. `None` if the process has none.
    pub forge_turns: Option<ForgeTurnSender>,
    /// Least recently used first.
    pub sessions: Vec<OpenAdapterSession>,
    pub process: SandboxedProcess,
    /// The CLI that the process drives, if the process is a built-in engine.
    pub vendor_cli: Option<Arc<VendorCli>>,
    pub lease: CredentialLease,
    /// Whether the adapter's own sandbox is the only one.
    pub is_prompt_isolation: bool,
    pub gateway: GatewayShutdownGuard,
    /// Redacts only the secrets that this process received.
    pub redactor: Redactor,
    pub monitored: Arc<MonitoredProcessTree>,
    pub git_turns: crate::git::GitTurnTracker,
}

#[derive(Clone)]
pub struct OpenAdapterSession {
    pub key: String,
    pub id: String,
    /// Whether the session has received no prompt yet.
    pub is_fresh: bool,
    /// Whether the preamble must be sent as the first block of the next prompt.
    pub needs_preamble: bool,
    /// The session's cumulative cost, as last reported by the adapter.
    pub cost_usd: Option<f64>,
    /// Whether the next prompt must include the conversation's history.
    pub needs_history: bool,
    /// Whether the store still has an earlier session for `key`. The session replaces the earlier
    /// one only after a completed turn.
    pub is_trial: bool,
}

/// An error after which an adapter is unusable. `AdapterProcess::shut_down_with_error` adds the
/// exit status and standard error to an `Acp` failure.
pub enum FatalAdapterError {
    Acp(acp::AcpError),
    Other(Error),
}

impl From<acp::AcpError> for FatalAdapterError {
    fn from(error: acp::AcpError) -> Self {
        Self::Acp(error)
    }
}

impl From<Error> for FatalAdapterError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl AdapterProcess {
    pub async fn initialize_acp_connection(&mut self) -> Result<(), FatalAdapterError> {
        // Without this capability, Codex sends warnings as reply text.
        let capabilities = json!({"session": {"notices": {}}});
        let client = json!({"name": "harnessd", "version": VERSION});
        let params =
            json!({"protocolVersion": 1, "clientCapabilities": capabilities, "clientInfo": client});
        self.capabilities = self
            .connection
            .send_request_and_wait("initialize", params)
            .await?;
        match self.capabilities.get_protocol_version() {
            Some(1) => Ok(()),
            _ => Err(
                Error::failed("The adapter does not support version 1 of ACP")
                    .with_hint(self.spec.get_adapter_info().install_hint)
                    .into(),
            ),
        }
    }

    /// Returns the next message, or `Closed` after the process has exited. Cancel-safe.
    pub async fn read_adapter_message(&mut self) -> Result<IncomingAcpMessage, acp::AcpError> {
        let wait_for_exit = async {
            self.process.wait_for_exit().await;
            tokio::time::sleep(OUTPUT_DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            incoming = self.connection.receive_message() => incoming,
            () = wait_for_exit => Err(acp::AcpError::Closed),
        }
    }

    /// Discards the messages received since the last turn. Fails if the adapter has exited.
    pub fn discard_pending_adapter_messages(&mut self) -> Result<(), acp::AcpError> {
        for _ in 0..MAX_DISCARDED_MESSAGES {
            let Some(incoming) =
                tokio::task::coop::unconstrained(self.read_adapter_message()).now_or_never()
            else {
                break;
            };
            self.connection.handle_message_outside_turn(incoming?);
        }
        Ok(())
    }

    /// Whether the host has changed a file on which the process depends, such as the vendor's CLI
    /// in a self-update. The process must then be replaced.
    pub async fn has_outdated_files(&self) -> Result<bool> {
        let is_cli_replaced = match self.vendor_cli.clone() {
            Some(cli) => files::run_blocking(move || Ok(cli.is_replaced())).await?,
            None => false,
        };
        Ok(is_cli_replaced || self.process.has_outdated_mounts().await?)
    }

    /// Renews the model credential if needed. Returns `false` if the process must be restarted.
    pub async fn renew_model_credential(&mut self) -> Result<bool> {
        let credential = self
            .lease
            .read_credential_after_delay(Duration::ZERO)
            .await?;
        self.apply_renewed_model_credential(credential).await
    }

    pub async fn apply_renewed_model_credential(
        &mut self,
        credential: Option<ModelCredential>,
    ) -> Result<bool> {
        match self.lease.update_credential(credential) {
            CredentialChangeAction::Continue => Ok(true),
            CredentialChangeAction::Restart => Ok(false),
            CredentialChangeAction::ReplaceFile(path, contents) => {
                self.redactor = self
                    .redactor
                    .with_secrets_found_in_texts([contents.as_str()].into_iter());
                let room_directory = self.spec.get_room_directory();
                files::run_blocking(move || {
                    NoFollowDirectory::open_or_create(&room_directory)
                        .and_then(|room| {
                            room.ensure_subdirectory(HOME_DIRECTORY)?
                                .write_file(&path, contents)
                        })
                        .context("Cannot renew the room's login")
                })
                .await?;
                Ok(true)
            }
        }
    }

    /// Kills the process tree, unless the adapter exits within `grace_period`.
    pub async fn shut_down(self, grace_period: Duration) -> ProcessExit {
        // Without a grace period, stdin stays open until the kill. An agent that reads EOF during a
        // permission request stores a refusal by the user in the conversation.
        let _open_connection = grace_period.is_zero().then_some(self.connection);
        drop(self.gateway);
        self.process.wait_then_kill_process_tree(grace_period).await
    }

    /// Stops the process, and converts `failure` to an error with a hint.
    pub async fn shut_down_with_error(self, failure: FatalAdapterError) -> Error {
        let name = self.spec.settings.adapter;
        let info = self.spec.get_adapter_info();
        let redactor = self.redactor.clone();
        let monitored = self.monitored.clone();
        let exit_description = self
            .shut_down(if matches!(failure, FatalAdapterError::Acp(_)) {
                SHUTDOWN_GRACE_PERIOD
            } else {
                Duration::ZERO
            })
            .await
            .format_exit_summary(&redactor);
        if let Some(problem) = monitored.stop_reason() {
            return problem.clone();
        }
        let format_error =
            |error: acp::AcpError| redactor.redact_and_truncate(&error.to_string(), 1000);
        match failure {
            FatalAdapterError::Other(problem) => problem,
            FatalAdapterError::Acp(error) if error.is_auth_required() => {
                Error::action_required(format!(
                    "The {name} adapter is not logged in: it {}",
                    format_error(error)
                ))
                .with_hint(info.login_hint)
            }
            FatalAdapterError::Acp(acp::AcpError::Closed) => {
                Error::failed(format!("The {name} adapter {exit_description}")).with_hint(
                    "The next turn restarts the adapter. If the failure repeats, the owner can \
                     run `harnessctl doctor`.",
                )
            }
            FatalAdapterError::Acp(error) => {
                Error::failed(format!("The {name} adapter {}", format_error(error)))
                    .with_hint("The next turn restarts the adapter.")
            }
        }
    }
}
