//! The single code path from a launch specification to a running, sandboxed process.
//!
//! [`launch_command`] starts any program. [`launch_agent`] starts a coding agent, which also needs
//! a model credential and the adapter's files.

mod gateway_events;
mod mounts;
pub mod selftest;

use std::path::PathBuf;

pub use gateway_events::GatewayEventReceiver;
use harness_proto::{Result, names::PermissionMode};
pub use mounts::{PathGrant, SandboxFilesystemSpec};

use crate::{
    adapters::{
        AdapterLaunchConfig, AdapterLaunchContext, CredentialLease, CredentialLeaseOptions,
        ModelAccount,
    },
    gateway::{
        EgressPolicy, GatewayAccessRules, GatewayEvent, GatewayRuntime, GatewayService,
        GatewayShutdownGuard, ModelCallObserver,
    },
    sandbox::{
        ProcessExit, Sandbox, SandboxNetwork, SandboxProcessSpec, SandboxedProcess, StdioPipes,
    },
    secrets::{self, Redactor},
    util::{env::EnvVariableMap, files},
};

/// The maximum number of gateway denials that are appended to a command's standard error.
const MAX_REPORTED_DENIALS: usize = 10;

pub struct LaunchSpec {
    pub sandbox: Sandbox,
    pub argv: Vec<String>,
    pub working_directory: PathBuf,
    pub mounts: SandboxFilesystemSpec,
    pub env: EnvVariableMap,
    /// `None` inherits the daemon's umask.
    pub umask: Option<u16>,
    /// `None` for no network at all.
    pub network: Option<SandboxGatewayConfig>,
    /// Receives standard error incrementally.
    pub stderr: Option<tokio::sync::mpsc::Sender<Vec<u8>>>,
}

pub struct SandboxGatewayConfig {
    /// Whether the gateway is the only egress. Otherwise the process also has the host's network.
    pub is_isolated: bool,
    pub egress_policy: EgressPolicy,
    pub services: Vec<Box<dyn GatewayService>>,
}

pub struct AgentLaunchSpec {
    pub account: ModelAccount,
    /// Whether the process gets a proxy token instead of the model's key.
    pub uses_proxy_token: bool,
    pub observer: Option<std::sync::Arc<dyn ModelCallObserver>>,
    pub context: AdapterLaunchContext,
    /// Writes the adapter's files to the home directory. Runs before the filesystem policy is
    /// built, and may block.
    pub prepare_home: PrepareHomeFn,
}

pub type PrepareHomeFn = Box<dyn FnOnce(&AdapterLaunchConfig) -> Result<()> + Send>;

pub struct LaunchedCommand {
    pub process: SandboxedProcess,
    pub pipes: StdioPipes,
    /// `None` if the command has no network.
    pub gateway: Option<(GatewayShutdownGuard, GatewayEventReceiver)>,
}

pub struct LaunchedAgent {
    pub process: SandboxedProcess,
    pub pipes: StdioPipes,
    pub gateway: GatewayShutdownGuard,
    pub gateway_events: GatewayEventReceiver,
    pub gateway_port: u16,
    pub lease: CredentialLease,
    pub setup: AdapterLaunchConfig,
    /// Redacts the secrets that the process received.
    pub redactor: Redactor,
    pub env: EnvVariableMap,
}

/// A program's standard output and exit status.
pub struct ProcessOutput {
    pub stdout: Vec<u8>,
    pub exit: ProcessExit,
}

pub async fn launch_command(
    gateway: &GatewayRuntime,
    mut spec: LaunchSpec,
) -> Result<LaunchedCommand> {
    let sandbox = spec.sandbox.clone();
    let (job, rules) = files::run_blocking(move || {
        let (network, rules) = match spec.network.take() {
            Some(access) => {
                let network = access.create_network(&spec.sandbox)?;
                let rules = access.into_gateway_rules(&network, &mut spec.env)?;
                (network, Some(rules))
            }
            None => (SandboxNetwork::DISABLED, None),
        };
        Ok((spec.into_job(network)?, rules))
    })
    .await?;
    let (process, pipes, listeners) = sandbox.spawn_sandbox_process(job).await?;
    let server = rules
        .map(|rules| gateway.start_gateway_server(listeners, rules))
        .transpose()?;
    Ok(LaunchedCommand {
        process,
        pipes,
        gateway: server.map(|(handle, events)| (handle, GatewayEventReceiver::new(events))),
    })
}

/// If `spec` has no network, the agent reaches only the model.
pub async fn launch_agent(
    gateway: &GatewayRuntime,
    mut spec: LaunchSpec,
    agent: AgentLaunchSpec,
) -> Result<LaunchedAgent> {
    let AgentLaunchSpec {
        account,
        uses_proxy_token,
        observer,
        context,
        prepare_home,
    } = agent;
    let mut access = spec.network.take().unwrap_or_else(|| SandboxGatewayConfig {
        is_isolated: true,
        egress_policy: EgressPolicy::default(),
        services: Vec::new(),
    });
    let options = CredentialLeaseOptions {
        uses_proxy_token,
        reaches_gateway: spec.sandbox.can_reach_gateway(),
        allows_web: context.permissions != PermissionMode::Deny
            && access.egress_policy.allows_public_web,
    };
    let lease = account.acquire_credential_lease(options).await?;
    let destinations = &mut access.egress_policy.allowed_destinations;
    destinations.extend(lease.get_direct_model_destination());
    access
        .services
        .extend(lease.build_model_gateway_service(observer));

    let network = access.create_network(&spec.sandbox)?;
    let gateway_port = network.get_gateway_port();
    let sandbox = spec.sandbox.clone();
    let (job, setup, rules, lease) = files::run_blocking(move || {
        let setup = lease.build_adapter_setup_with_credential(&context, &network);
        spec.env
            .retain(|name, _| !lease.account.is_account_managed_variable(name));
        spec.env.extend(setup.env.clone());
        spec.argv.extend(setup.arguments.clone());
        let rules = access.into_gateway_rules(&network, &mut spec.env)?;

        prepare_home(&setup)?;
        Ok((spec.into_job(network)?, setup, rules, lease))
    })
    .await?;
    let env = job.env.clone();
    let file_contents = setup.files.iter().map(|(_, contents)| contents);
    let visible_texts = env.values().chain(&job.argv).chain(file_contents);
    let redactor =
        Redactor::default().with_secrets_found_in_texts(visible_texts.map(String::as_str));
    let (process, pipes, listeners) = sandbox.spawn_sandbox_process(job).await?;
    let (gateway, events) = gateway.start_gateway_server(listeners, rules)?;
    Ok(LaunchedAgent {
        process,
        pipes,
        gateway,
        gateway_events: GatewayEventReceiver::new(events),
        gateway_port,
        lease,
        setup,
        redactor,
        env,
    })
}

impl LaunchSpec {
    /// Builds the filesystem policy, and so blocks.
    fn into_job(self, network: SandboxNetwork) -> Result<SandboxProcessSpec> {
        let (policy, mut env) = self.mounts.build_filesystem_policy()?;
        env.extend(self.env);
        Ok(SandboxProcessSpec {
            policy,
            argv: self.argv,
            env,
            working_directory: self.working_directory,
            network,
            umask: self.umask,
            stderr: self.stderr,
        })
    }
}

impl SandboxGatewayConfig {
    fn create_network(&self, sandbox: &Sandbox) -> Result<SandboxNetwork> {
        sandbox.create_sandbox_network(
            self.is_isolated,
            &self.egress_policy.list_forwarded_loopback_ports(),
        )
    }

    /// Also adds the variables that point to the gateway to `env`. A service may write files.
    fn into_gateway_rules(
        self,
        network: &SandboxNetwork,
        env: &mut EnvVariableMap,
    ) -> Result<GatewayAccessRules> {
        let port = network.get_gateway_port();
        for service in &self.services {
            let url = format!("http://127.0.0.1:{port}{}", service.url_path_prefix());
            env.extend(service.build_client_environment(&url)?);
        }
        if !network.is_isolated {
            // This gateway is on the host's loopback, and must not be a proxy for other users.
            return Ok(GatewayAccessRules {
                egress_policy: EgressPolicy::default(),
                services: self.services,
            });
        }
        let existing_options = env.remove("JAVA_TOOL_OPTIONS");
        env.extend(EgressPolicy::build_proxy_environment(port));
        if let Some(options) = existing_options {
            env.entry("JAVA_TOOL_OPTIONS".into())
                .or_default()
                .extend([" ", &options]);
        }
        Ok(GatewayAccessRules {
            egress_policy: self.egress_policy,
            services: self.services,
        })
    }
}

impl LaunchedAgent {
    /// Like [`LaunchedCommand::run_to_completion`]. Holds the lease until the agent has exited.
    pub async fn run_to_completion(
        self,
        input: &[u8],
        max_output_bytes: usize,
        stop_signal: impl Future<Output = ()>,
    ) -> ProcessOutput {
        let _lease = self.lease;
        let command = LaunchedCommand {
            process: self.process,
            pipes: self.pipes,
            gateway: Some((self.gateway, self.gateway_events)),
        };
        command
            .run_to_completion(input, max_output_bytes, stop_signal)
            .await
    }
}

impl LaunchedCommand {
    /// Writes `input` to the program, and waits until the program exits, `stop_signal` resolves, or
    /// the output exceeds `max_output_bytes`.
    pub async fn run_to_completion(
        mut self,
        input: &[u8],
        max_output_bytes: usize,
        stop_signal: impl Future<Output = ()>,
    ) -> ProcessOutput {
        let mut denials = Vec::new();
        let collect_denials = async {
            while let Some((_, events)) = &mut self.gateway
                && let Some(event) = events.receive_event().await
            {
                if let (GatewayEvent::Refused { description, .. }, ..MAX_REPORTED_DENIALS) =
                    (event, denials.len())
                {
                    denials.push(format!(
                        "harnessd refused {}\n",
                        secrets::redact_and_truncate(&description, 300)
                    ));
                }
            }
            std::future::pending().await
        };
        let (stdout, mut exit) = tokio::select! {
            biased;
            never = collect_denials => never,
            result = self.process.run_to_completion(self.pipes, input, max_output_bytes, stop_signal) => result,
        };
        exit.stderr.extend(denials);
        ProcessOutput { stdout, exit }
    }
}
