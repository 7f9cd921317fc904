//! The only network egress of a sandbox: an HTTP proxy that enforces an egress policy, and replaces
//! proxy tokens with real credentials.
//!
//! Each sandboxed process has a separate [`GatewayShutdownGuard`], with separate listeners, proxy tokens
//! and connection limit. A proxy token is therefore invalid at another gateway, and after the
//! handle is dropped. Gateways run on a dedicated thread, so that bulk traffic cannot delay a turn.

mod egress;
pub mod http_service;
mod hub;
mod model;
mod model_response;
mod proxy;
mod service;
mod tunnel;
mod upstream;

use std::{
    convert::Infallible,
    io::Write,
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use bytes::Bytes;
pub use egress::{EgressDecision, EgressExtension, EgressPolicy, is_private_host};
use harness_proto::{ErrorContext, Result};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
pub use hub::{HubApiProxy, HubObjectOwnerRegistry};
use hyper::{
    Method, Request, StatusCode, body::Incoming, server::conn::http1, service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
pub use model::{ModelApiProxy, RequestPolicy};
pub use model_response::{ModelCallEvent, ModelCallObserver, ModelError};
pub use service::{GatewayRequestContext, GatewayService};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};
use tokio_util::sync::{CancellationToken, DropGuard};
pub use upstream::{AuthenticatedUpstream, ProxyToken};
use url::Host;

use crate::{
    secrets,
    util::{
        env::EnvVariableMap,
        net::{
            NetworkDestination, {self},
        },
    },
};

const MAX_CONNECTIONS: usize = 256;
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEADER_BYTES: usize = 128 << 10;
const EVENT_CHANNEL_CAPACITY: usize = 64;
const CONNECTION_LIMIT_RESPONSE: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\n\
    harnessd: this sandbox is at its limit of 256 open connections.\n";
/// Ports below this cannot be bound inside a sandbox.
pub const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub type GatewayResponse =
    hyper::Response<UnsyncBoxBody<Bytes, Box<dyn std::error::Error + Send + Sync>>>;

/// The destinations and services that one gateway permits.
pub struct GatewayAccessRules {
    pub egress_policy: EgressPolicy,
    pub services: Vec<Box<dyn GatewayService>>,
}

/// An event that the gateway reports to the caller of [`GatewayRuntime::start_gateway_server`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum GatewayEvent {
    /// The method and path of a call that was forwarded with a real credential.
    Called(String),
    Refused {
        /// The refused request, followed by the reason in parentheses.
        description: String,
        remedy: Option<DenialRemedy>,
    },
}

/// The settings change that would permit a refused request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum DenialRemedy {
    /// Allow this `HOST:PORT`.
    AllowHost(String),
    HubAccessAll,
    Push,
}

/// The thread and HTTP client that all gateways share.
#[derive(Default)]
pub struct GatewayRuntime {
    runtime: OnceLock<Result<runtime::Handle>>,
    client: Arc<net::HttpClient>,
}

/// Dropping the handle closes the gateway's listeners and connections.
pub struct GatewayShutdownGuard {
    _shutdown_guard: DropGuard,
}

struct GatewayServer {
    rules: GatewayAccessRules,
    /// The port of the first listener, inside the sandbox.
    port: u16,
    client: Arc<net::HttpClient>,
    event_sender: mpsc::Sender<GatewayEvent>,
    connection_permits: Arc<Semaphore>,
    shutdown_token: CancellationToken,
}

impl GatewayRuntime {
    /// Serves HTTP on the first of `listeners`. Each other listener is forwarded to the same port
    /// on the host's loopback interface.
    pub fn start_gateway_server(
        &self,
        listeners: Vec<std::net::TcpListener>,
        rules: GatewayAccessRules,
    ) -> Result<(GatewayShutdownGuard, mpsc::Receiver<GatewayEvent>)> {
        let runtime = self
            .runtime
            .get_or_init(start_gateway_runtime_thread)
            .clone()?;
        let ports: Vec<_> = listeners
            .iter()
            .map(|listener| {
                listener
                    .set_nonblocking(true)
                    .and(listener.local_addr())
                    .map(|address| address.port())
            })
            .collect::<Result<_, _>>()
            .context("Cannot use the gateway's socket")?;
        let (event_sender, event_receiver) = mpsc::channel(EVENT_CHANNEL_CAPACITY);
        let server = Arc::new(GatewayServer {
            rules,
            port: ports.first().copied().unwrap_or_default(),
            client: self.client.clone(),
            event_sender,
            connection_permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            shutdown_token: CancellationToken::new(),
        });
        let _runtime_guard = runtime.enter();
        for (listener, port) in listeners.into_iter().zip(ports) {
            // Loopback has no congestion. Where BBR is the default algorithm, BBR's pacing would
            // halve download throughput.
            #[cfg(target_os = "linux")]
            rustix::net::sockopt::set_tcp_congestion(&listener, "reno").ok();
            let listener =
                TcpListener::from_std(listener).context("Cannot use the gateway's socket")?;
            server.spawn_until_shutdown(server.clone().accept_connections(listener, port));
        }
        Ok((
            GatewayShutdownGuard {
                _shutdown_guard: server.shutdown_token.clone().drop_guard(),
            },
            event_receiver,
        ))
    }
}

fn start_gateway_runtime_thread() -> Result<runtime::Handle> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("Cannot start the gateway")?;
    let handle = runtime.handle().clone();
    let run_forever = move || runtime.block_on(std::future::pending::<()>());
    thread::Builder::new()
        .name("gateway".into())
        .spawn(run_forever)
        .context("Cannot start the gateway")?;
    Ok(handle)
}

impl EgressPolicy {
    /// The host's loopback ports that are forwarded to the same ports inside the sandbox.
    pub fn list_forwarded_loopback_ports(&self) -> Vec<u16> {
        let mut ports: Vec<_> = self
            .allowed_destinations
            .iter()
            .filter_map(get_forwarded_loopback_port)
            .collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    /// The environment variables that direct a sandbox's HTTP clients to the gateway at `port`.
    ///
    /// Loopback addresses bypass the proxy, so that servers inside the sandbox stay reachable.
    pub fn build_proxy_environment(port: u16) -> EnvVariableMap {
        let no_proxy_hosts = "localhost,127.0.0.1,::1,0.0.0.0";
        // Maven 3.9 ignores the JVM's proxy properties without the last one.
        let java_options = format!(
            "-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort={port} -Dhttps.proxyHost=127.0.0.1 \
             -Dhttps.proxyPort={port} -Daether.connector.http.useSystemProperties=true"
        );
        let proxy = format!("http://127.0.0.1:{port}");
        let variables = [
            ("HTTP_PROXY", proxy.as_str()),
            ("HTTPS_PROXY", &proxy),
            ("NO_PROXY", no_proxy_hosts),
        ];
        variables
            .into_iter()
            .flat_map(|(name, value)| {
                [
                    (name.to_owned(), value.to_owned()),
                    (name.to_lowercase(), value.to_owned()),
                ]
            })
            .chain([
                ("NODE_USE_ENV_PROXY".into(), "1".into()),
                ("JAVA_TOOL_OPTIONS".into(), java_options),
                // Yarn 2 and later read only these two.
                ("YARN_HTTP_PROXY".into(), proxy.clone()),
                ("YARN_HTTPS_PROXY".into(), proxy.clone()),
            ])
            .collect()
    }
}

fn get_forwarded_loopback_port(destination: &NetworkDestination) -> Option<u16> {
    destination
        .port
        .filter(|&port| port >= FIRST_UNPRIVILEGED_PORT && net::is_localhost(&destination.host))
}

impl GatewayServer {
    /// Runs `future` until completion or until the gateway shuts down.
    fn spawn_until_shutdown<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) {
        tokio::spawn(
            self.shutdown_token
                .clone()
                .run_until_cancelled_owned(future),
        );
    }

    async fn accept_connections(self: Arc<Self>, listener: TcpListener, port: u16) {
        loop {
            let Ok((client, _)) = listener.accept().await else {
                // The likely cause is file descriptor exhaustion, so an immediate retry would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            client.set_nodelay(true).ok();
            match self.connection_permits.clone().try_acquire_owned() {
                Ok(permit) if port == self.port => self.spawn_until_shutdown(
                    self.clone().serve_http_connection(client, Arc::new(permit)),
                ),
                Ok(permit) => self.spawn_until_shutdown(
                    self.clone()
                        .forward_to_host_loopback_port(client, port, permit),
                ),
                Err(_) => drop(
                    client
                        .into_std()
                        .and_then(|mut client| client.write(CONNECTION_LIMIT_RESPONSE)),
                ),
            }
            tokio::task::yield_now().await;
        }
    }

    async fn serve_http_connection(
        self: Arc<Self>,
        client: TcpStream,
        permit: Arc<OwnedSemaphorePermit>,
    ) {
        let service = service_fn(|request| {
            let server = self.clone();
            let permit = permit.clone();
            async move { Ok::<_, Infallible>(server.route_gateway_request(request, permit).await) }
        });
        create_http_connection_builder()
            .serve_connection(TokioIo::new(client), service)
            .with_upgrades()
            .await
            .ok();
    }

    /// Serves the gateway's services over a CONNECT tunnel to the gateway's own address.
    async fn serve_http_over_connect_tunnel(
        self: Arc<Self>,
        client: OnUpgrade,
        _permit: Arc<OwnedSemaphorePermit>,
    ) -> hyper::Result<()> {
        let service = service_fn(|request| {
            let server = self.clone();
            async move {
                Ok::<_, Infallible>(
                    server
                        .convert_result_to_response(
                            server.dispatch_to_gateway_service(request).await,
                        )
                        .await,
                )
            }
        });
        create_http_connection_builder()
            .serve_connection(client.await?, service)
            .await
    }

    async fn route_gateway_request(
        self: Arc<Self>,
        request: Request<Incoming>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> GatewayResponse {
        let result = match proxy::parse_proxy_destination(request.uri()) {
            Ok(Some((host, port))) if request.method() == Method::CONNECT => {
                self.handle_http_connect(request, &host, port, permit).await
            }
            Ok(Some((host, port))) if !self.is_gateway_address(&host, port) => {
                self.proxy_plain_http_request(request, &host, port).await
            }
            Ok(_) => self.dispatch_to_gateway_service(request).await,
            Err(denial) => Err(denial),
        };
        self.convert_result_to_response(result).await
    }

    async fn convert_result_to_response(
        &self,
        result: Result<GatewayResponse, RequestDenial>,
    ) -> GatewayResponse {
        match result {
            Ok(response) => response,
            Err(denial) => self.report_denial_and_build_response(denial).await,
        }
    }

    fn is_gateway_address(&self, host: &Host, port: u16) -> bool {
        port == self.port && net::is_localhost(host)
    }

    async fn report_denial_and_build_response(
        &self,
        RequestDenial {
            status,
            subject,
            reason,
            remedy,
            is_refusal,
        }: RequestDenial,
    ) -> GatewayResponse {
        let body = Full::from(format!(
            "harnessd did not forward the request for {subject}: {reason}.\n"
        ));
        let mut response = GatewayResponse::new(body.map_err(Into::into).boxed_unsync());
        *response.status_mut() = status;
        // Git prints an error response's body only if the content type is `text/plain`.
        response.headers_mut().insert(
            hyper::header::CONTENT_TYPE,
            hyper::header::HeaderValue::from_static("text/plain"),
        );
        if is_refusal {
            // For a refused CONNECT, most clients print only the status line.
            if let Ok(reason_phrase) =
                hyper::ext::ReasonPhrase::try_from(format!("Refused by harnessd: {reason}"))
            {
                response.extensions_mut().insert(reason_phrase);
            }
            self.event_sender
                .send(GatewayEvent::Refused {
                    description: format!(
                        "{} ({reason})",
                        secrets::redact_and_truncate(&subject, 1000)
                    ),
                    remedy,
                })
                .await
                .ok();
        }
        response
    }
}

fn create_http_connection_builder() -> http1::Builder {
    let mut server = http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES);
    server
}

/// The status and reason of a request that the gateway refused or failed to forward.
#[derive(Debug)]
pub struct RequestDenial {
    status: StatusCode,
    subject: String,
    reason: String,
    remedy: Option<DenialRemedy>,
    /// Whether a policy forbids the request. The history has each refusal.
    is_refusal: bool,
}

impl RequestDenial {
    /// Marks a denial whose status is not 403 as a refusal.
    fn into_refusal(self) -> Self {
        Self {
            is_refusal: true,
            ..self
        }
    }

    pub fn with_remedy(self, remedy: DenialRemedy) -> Self {
        Self {
            remedy: Some(remedy),
            ..self
        }
    }

    pub fn new(status: StatusCode, subject: impl ToString, reason: impl ToString) -> Self {
        Self {
            status,
            subject: subject.to_string(),
            reason: reason.to_string(),
            remedy: None,
            is_refusal: status == StatusCode::FORBIDDEN,
        }
    }
}

/// Removes the hop-by-hop headers, which apply to a single connection.
fn strip_hop_headers(headers: &mut hyper::HeaderMap) {
    for name in [
        "connection",
        "keep-alive",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "upgrade",
    ] {
        headers.remove(name);
    }
}
