//! The trait for services at the gateway's own address, and the routing of requests to a service by
//! path prefix.

use futures_util::future::BoxFuture;
use harness_proto::Result;
use hyper::{Request, StatusCode, body::Incoming};
use tokio::sync::mpsc;

use super::{GatewayEvent, GatewayResponse, GatewayServer, RequestDenial};
use crate::util::{env::EnvVariableMap, net};

pub trait GatewayService: Send + Sync {
    /// The service's path prefix on the gateway: empty, or a path with no trailing slash. The
    /// service with the longest matching prefix handles a request.
    fn url_path_prefix(&self) -> &str;

    /// The environment variables that direct a sandbox's clients to the service at `url`.
    fn build_client_environment(&self, _url: &str) -> Result<EnvVariableMap> {
        Ok(EnvVariableMap::new())
    }

    fn serve_request<'a>(
        &'a self,
        call: GatewayRequestContext<'a>,
        request: Request<Incoming>,
    ) -> BoxFuture<'a, Result<GatewayResponse, RequestDenial>>;
}

/// One request to a service, with the gateway resources for handling the request.
pub struct GatewayRequestContext<'a> {
    /// The method, path and query, for the history and for error messages.
    pub request_line: String,
    /// The path and query, relative to the service's mount path.
    pub target: String,
    /// The service's URL inside the sandbox.
    pub base_url: String,
    pub client: &'a net::HttpClient,
    pub event_sender: &'a mpsc::Sender<GatewayEvent>,
}

impl GatewayRequestContext<'_> {
    pub fn build_request_denial(&self, status: StatusCode, reason: impl ToString) -> RequestDenial {
        RequestDenial::new(status, &self.request_line, reason)
    }

    /// The denial for a route that no setting can allow.
    pub fn build_forbidden_route_denial(&self) -> RequestDenial {
        self.build_request_denial(StatusCode::FORBIDDEN, "this route is closed to agents")
    }
}

impl GatewayServer {
    pub(super) async fn dispatch_to_gateway_service(
        &self,
        request: Request<Incoming>,
    ) -> Result<GatewayResponse, RequestDenial> {
        let target = request
            .uri()
            .path_and_query()
            .map_or("/", |target| target.as_str());
        let request_line = format!("{} {target}", request.method());
        let matching_services = self
            .rules
            .services
            .iter()
            .filter(|service| has_url_path_prefix(target, service.url_path_prefix()));
        let Some(service) = matching_services.max_by_key(|service| service.url_path_prefix().len())
        else {
            let reason = "this sandbox has no such service; under the permissions safe and deny \
                       the hub is closed";
            return Err(RequestDenial::new(
                StatusCode::FORBIDDEN,
                request_line,
                reason,
            ));
        };
        let call = GatewayRequestContext {
            request_line,
            target: target[service.url_path_prefix().len()..].into(),
            base_url: format!(
                "http://127.0.0.1:{}{}",
                self.port,
                service.url_path_prefix()
            ),
            client: &self.client,
            event_sender: &self.event_sender,
        };
        service.serve_request(call, request).await
    }
}

/// Whether `target` equals `mount_path` or continues with a subpath or a query.
fn has_url_path_prefix(target: &str, mount_path: &str) -> bool {
    target
        .strip_prefix(mount_path)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?']))
}
