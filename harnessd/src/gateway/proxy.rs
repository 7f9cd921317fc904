//! The gateway's forward proxy: relays plain HTTP, and tunnels other protocols without inspection.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::future::select_ok;
use http_body_util::{BodyExt, Empty};
use hyper::{
    Method, Request, StatusCode, Uri,
    body::{Body, Incoming},
    client::conn::http1,
    header::{HOST, PROXY_AUTHORIZATION},
    upgrade,
};
use hyper_util::{client::proxy::matcher::Intercept, rt::TokioIo};
use ipnet::IpNet;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, lookup_host},
    sync::OwnedSemaphorePermit,
    time::{Duration, sleep, timeout},
};
use url::Host;

use super::{
    DenialRemedy, GatewayResponse, GatewayServer, RequestDenial,
    egress::{EgressDecision, require_public_addresses},
    get_forwarded_loopback_port, strip_hop_headers, tunnel,
};
use crate::util::net;

/// The delay between connection attempts to successive addresses, so that an unreachable IPv6
/// address adds little latency.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Returns the host and port of `uri`, or `None` if the request is for the gateway's services.
pub(super) fn parse_proxy_destination(uri: &Uri) -> Result<Option<(Host, u16)>, RequestDenial> {
    let Some(authority) = uri.authority() else {
        return Ok(None);
    };
    let port = match uri.scheme_str() {
        None => authority.port_u16(),
        Some("http") => authority.port_u16().or(Some(80)),
        Some(_) => {
            return Err(RequestDenial::new(
                StatusCode::BAD_REQUEST,
                authority.host(),
                "a scheme other than http requires CONNECT",
            ));
        }
    };
    let destination = net::parse_destination_host(authority.host()).zip(port);
    destination.map(Some).ok_or_else(|| {
        RequestDenial::new(
            StatusCode::BAD_REQUEST,
            authority.host(),
            "the destination is not a valid HOST:PORT",
        )
    })
}

impl GatewayServer {
    pub(super) async fn handle_http_connect(
        self: &Arc<Self>,
        request: Request<Incoming>,
        host: &Host,
        port: u16,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Result<GatewayResponse, RequestDenial> {
        let client = upgrade::on(request);
        if self.is_gateway_address(host, port) {
            self.spawn_until_shutdown(self.clone().serve_http_over_connect_tunnel(client, permit));
        } else {
            self.spawn_until_shutdown(relay_connect_tunnel(
                client,
                self.connect_to_destination(host, port).await?,
                permit,
            ));
        }
        Ok(GatewayResponse::new(
            Empty::new().map_err(Into::into).boxed_unsync(),
        ))
    }

    pub(super) async fn forward_to_host_loopback_port(
        self: Arc<Self>,
        client: TcpStream,
        port: u16,
        _permit: OwnedSemaphorePermit,
    ) -> Option<()> {
        let destination = self
            .rules
            .egress_policy
            .allowed_destinations
            .iter()
            .find(|destination| get_forwarded_loopback_port(destination) == Some(port))?;
        tunnel::copy_bidirectional(
            client,
            self.check_egress_and_connect(&destination.host, port)
                .await
                .ok()?
                .0,
        )
        .await
        .ok()
    }

    pub(super) async fn proxy_plain_http_request(
        &self,
        mut request: Request<Incoming>,
        host: &Host,
        port: u16,
    ) -> Result<GatewayResponse, RequestDenial> {
        let (server, proxy) = self.check_egress_and_connect(host, port).await?;
        strip_hop_headers(request.headers_mut());
        let send_request = async {
            let authority = if port == 80 {
                host.to_string()
            } else {
                format!("{host}:{port}")
            };
            let target = request
                .uri()
                .path_and_query()
                .map_or("/", |target| target.as_str());
            *request.uri_mut() = if proxy.is_some() {
                format!("http://{authority}{target}").parse()?
            } else {
                target.parse()?
            };
            request.headers_mut().insert(HOST, authority.try_into()?);
            self.send_http_request_over_stream(server, request, proxy.as_ref())
                .await
        };
        let mut response = send_request
            .await
            .map_err(|error| build_unreachable_denial(host, port, &error))?;
        strip_hop_headers(response.headers_mut());
        Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
    }

    /// Returns a stream to the destination, tunnelled through the daemon's proxy if one is
    /// configured, and any bytes already read from the stream.
    async fn connect_to_destination(
        &self,
        host: &Host,
        port: u16,
    ) -> Result<(TcpStream, Bytes), RequestDenial> {
        let (stream, proxy) = self.check_egress_and_connect(host, port).await?;
        let Some(proxy) = proxy else {
            return Ok((stream, Bytes::new()));
        };
        let connect_through_proxy = async {
            let authority = format!("{host}:{port}");
            let request = Request::builder()
                .method(Method::CONNECT)
                .uri(&authority)
                .header(HOST, &authority);
            let response = self
                .send_http_request_over_stream(
                    stream,
                    request.body(Empty::<Bytes>::new())?,
                    Some(&proxy),
                )
                .await?;
            if !response.status().is_success() {
                return Err(format!("the owner's proxy returned {}", response.status()).into());
            }
            into_tcp_stream(upgrade::on(response).await?)
        };
        connect_through_proxy
            .await
            .map_err(|error: BoxError| build_unreachable_denial(host, port, &error))
    }

    /// Checks `host` and `port` against the egress policy. Then connects to the daemon's proxy if
    /// one is configured, or else to the destination.
    async fn check_egress_and_connect(
        &self,
        host: &Host,
        port: u16,
    ) -> Result<(TcpStream, Option<Intercept>), RequestDenial> {
        let policy = &self.rules.egress_policy;
        let build_policy_denial = |reason, has_private_address| {
            policy.report_refusal(host, port, has_private_address);
            let destination = format!("{host}:{port}");
            let denial = RequestDenial::new(StatusCode::FORBIDDEN, &destination, reason);
            RequestDenial {
                remedy: Some(DenialRemedy::AllowHost(destination)),
                ..denial
            }
        };
        let build_connect_denial = |error: BoxError| build_unreachable_denial(host, port, &error);
        let checked_addresses = match policy
            .check_egress_destination(host, port)
            .map_err(|reason| build_policy_denial(reason, false))?
        {
            EgressDecision::Allowed => None,
            EgressDecision::AllowedIfPublic => {
                let addresses = resolve_host_addresses(&host.to_string(), port)
                    .await
                    .map_err(build_connect_denial)?;
                let ips: Vec<IpAddr> = addresses.iter().map(SocketAddr::ip).collect();
                require_public_addresses(
                    &ips,
                    &list_host_interface_networks().map_err(build_connect_denial)?,
                )
                .map_err(|reason| build_policy_denial(reason, true))?;
                Some(addresses)
            }
        };
        let proxy = net::find_environment_http_proxy(host, port);
        let addresses = match (proxy.as_ref().map(Intercept::uri), checked_addresses) {
            (Some(proxy), _) if proxy.scheme_str() != Some("http") => {
                Err("the owner's proxy is not an http:// proxy".into())
            }
            (Some(proxy), _) => {
                resolve_host_addresses(
                    proxy.host().unwrap_or_default(),
                    proxy.port_u16().unwrap_or(80),
                )
                .await
            }
            (None, Some(addresses)) => Ok(addresses),
            (None, None) => resolve_host_addresses(&host.to_string(), port).await,
        };
        Ok((
            connect_to_any_address(&addresses.map_err(build_connect_denial)?)
                .await
                .map_err(build_connect_denial)?,
            proxy,
        ))
    }

    async fn send_http_request_over_stream<B>(
        &self,
        stream: TcpStream,
        mut request: Request<B>,
        proxy: Option<&Intercept>,
    ) -> Result<hyper::Response<Incoming>, BoxError>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        request.headers_mut().extend(
            proxy
                .and_then(Intercept::basic_auth)
                .map(|auth| (PROXY_AUTHORIZATION, auth.clone())),
        );
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        self.spawn_until_shutdown(connection.with_upgrades());
        Ok(sender.send_request(request).await?)
    }
}

async fn relay_connect_tunnel(
    client: upgrade::OnUpgrade,
    (mut server, server_bytes): (TcpStream, Bytes),
    _permit: Arc<OwnedSemaphorePermit>,
) -> Result<(), BoxError> {
    let (mut client, client_bytes) = into_tcp_stream(client.await?)?;
    server.write_all(&client_bytes).await?;
    client.write_all(&server_bytes).await?;
    Ok(tunnel::copy_bidirectional(client, server).await?)
}

fn build_unreachable_denial(host: &Host, port: u16, error: &BoxError) -> RequestDenial {
    RequestDenial::new(
        StatusCode::BAD_GATEWAY,
        format_args!("{host}:{port}"),
        error,
    )
}

fn into_tcp_stream(upgraded: upgrade::Upgraded) -> Result<(TcpStream, Bytes), BoxError> {
    let parts = upgraded
        .downcast::<TokioIo<TcpStream>>()
        .map_err(|_| "the connection is not TCP")?;
    // Copied, so that a long-lived tunnel does not retain the whole read buffer.
    Ok((
        parts.io.into_inner(),
        Bytes::copy_from_slice(&parts.read_buf),
    ))
}

async fn resolve_host_addresses(host: &str, port: u16) -> Result<Vec<SocketAddr>, BoxError> {
    let addresses: Vec<_> = lookup_host(format!("{host}:{port}"))
        .await?
        .take(MAX_ADDRESSES)
        .collect();
    if addresses.is_empty() {
        Err(format!("the host name {host} resolves to no address").into())
    } else {
        Ok(addresses)
    }
}

async fn connect_to_any_address(addresses: &[SocketAddr]) -> Result<TcpStream, BoxError> {
    let attempts = addresses.iter().zip(0..).map(|(address, index)| {
        Box::pin(async move {
            // A connection to a closed loopback port fails immediately, so no delay is needed.
            if index > 0 && !address.ip().is_loopback() {
                sleep(CONNECTION_ATTEMPT_DELAY * index).await;
            }
            TcpStream::connect(address).await
        })
    });
    let (stream, _) = timeout(net::CONNECT_TIMEOUT, select_ok(attempts)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn list_host_interface_networks() -> Result<Vec<IpNet>, BoxError> {
    let to_network = |interface: if_addrs::Interface| match interface.addr {
        if_addrs::IfAddr::V4(address) => IpNet::new(address.ip.into(), address.prefixlen),
        if_addrs::IfAddr::V6(address) => IpNet::new(address.ip.into(), address.prefixlen),
    };
    Ok(if_addrs::get_if_addrs()?
        .into_iter()
        .map(to_network)
        .collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn destination_with_empty_label_is_rejected() {
        for target in ["..:80", "localhost..:80", "a..b:80"] {
            assert!(
                parse_proxy_destination(&target.parse().unwrap()).is_err(),
                "{target}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_gateway_destinations(
            target in concat!(
               "(http://|https://)?([a-cA.@:%-]|0x7f|127|\\[::1\\]|\\[::ffff:1.2.3.4\\]){1,6}",
               "(:[0-9]{1,6})?(/x)?",
            ),
        ) {
            let uri = target.parse::<Uri>().ok();
            let parsed = uri.and_then(|uri| parse_proxy_destination(&uri).ok().flatten());
            let (host, port) = crate::testing::require_accepted(parsed)?;
            let authority = format!("{host}:{}", port.max(1));
            let reparsed = net::NetworkDestination::try_from(authority).unwrap();
            prop_assert_eq!(reparsed.host, host);
        }
    }
}
