//! The gateway service for a URL with added headers: an MCP server, or any other HTTP service. The
//! headers contain credentials, and never enter the sandbox.

mod mcp;
mod npm;
mod prefix;
mod replacement;
mod replacer;
mod upstream;

use futures_util::future::BoxFuture;
use harness_proto::Result;
use hyper::{Request, body::Incoming};
pub use mcp::{McpRoute, resolve_mcp_redirect};
pub use prefix::PrefixRoute;
pub use upstream::UpstreamWithHeaders;

use super::{GatewayRequestContext, GatewayResponse, GatewayService, RequestDenial};
use crate::util::env::EnvVariableMap;

pub struct HttpServiceProxy {
    pub mount_path: String,
    pub upstream: UpstreamWithHeaders,
    pub route: HttpServiceRoute,
}

/// The requests that a sandbox may send to the upstream.
pub enum HttpServiceRoute {
    Mcp(McpRoute),
    Prefix(PrefixRoute),
}

impl GatewayService for HttpServiceProxy {
    fn url_path_prefix(&self) -> &str {
        &self.mount_path
    }

    fn build_client_environment(&self, url: &str) -> Result<EnvVariableMap> {
        Ok(match &self.route {
            HttpServiceRoute::Mcp(_) => EnvVariableMap::new(),
            HttpServiceRoute::Prefix(route) => route.build_environment(&self.upstream.url, url),
        })
    }

    fn serve_request<'a>(
        &'a self,
        call: GatewayRequestContext<'a>,
        request: Request<Incoming>,
    ) -> BoxFuture<'a, Result<GatewayResponse, RequestDenial>> {
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let upstream = &self.upstream;
            match &self.route {
                HttpServiceRoute::Mcp(route) => {
                    route.forward_request(upstream, &call, head, body).await
                }
                HttpServiceRoute::Prefix(route) => {
                    route.forward_request(upstream, call, head, body).await
                }
            }
        })
    }
}
