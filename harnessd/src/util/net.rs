//! The daemon's outbound networking: HTTP with the system's root certificates, through the proxy
//! from the environment.

use std::{
    fmt,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use harness_proto::{ErrorContext, Result};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use serde::Deserialize;
use url::{Host, Url};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The name of the host's loopback interface inside a sandbox, where `localhost` is the sandbox.
const HOST_LOOPBACK_ALIAS: &str = "host.internal";

/// An HTTP client that follows no redirects. Each runtime needs a separate client, because a pooled
/// connection belongs to one runtime.
#[derive(Default)]
pub struct HttpClient {
    /// Indexed by `HttpClientKind`. Built lazily, because loading root certificates costs time and
    /// memory.
    clients: [OnceLock<Result<reqwest::Client>>; 3],
}

#[derive(Clone, Copy)]
enum HttpClientKind {
    PlainLoopback,
    SecureLoopback,
    Remote,
}

impl HttpClient {
    pub fn build_http_request(
        &self,
        method: reqwest::Method,
        url: Url,
    ) -> Result<reqwest::RequestBuilder> {
        let transport = match (
            url.host().is_some_and(|host| is_loopback(&host)),
            url.scheme(),
        ) {
            (true, "http") => HttpClientKind::PlainLoopback,
            (true, _) => HttpClientKind::SecureLoopback,
            (false, _) => HttpClientKind::Remote,
        };
        let client = self.clients[transport as usize].get_or_init(|| {
            let builder = reqwest::Client::builder()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT);
            // Loopback bypasses the proxy, which would resolve the address to the proxy's own host.
            let builder = match transport {
                HttpClientKind::PlainLoopback => builder.no_proxy().tls_certs_only([]),
                HttpClientKind::SecureLoopback => builder.no_proxy(),
                HttpClientKind::Remote => builder,
            };
            builder
                .build()
                .context("Cannot load the system's certificates")
        });
        Ok(client.as_ref().map_err(Clone::clone)?.request(method, url))
    }
}

pub fn is_loopback(host: &Host<impl AsRef<str>>) -> bool {
    match host {
        Host::Domain(name) => name.as_ref() == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.to_canonical().is_loopback(),
    }
}

/// Returns the proxy that the daemon's environment specifies for `host` and `port`, if any.
pub fn find_environment_http_proxy(host: &Host, port: u16) -> Option<Intercept> {
    static PROXIES: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);
    let scheme = if port == 80 { "http" } else { "https" };
    let destination = format!("{scheme}://{host}:{port}").parse().ok()?;
    PROXIES
        .intercept(&destination)
        .filter(|_| !is_loopback(host))
}

/// Appends `path`, which starts with a slash, to `base`. Unlike [`Url::join`], preserves the path
/// of `base`.
pub fn append_url_path(base: &Url, path: &str) -> Result<Url> {
    Url::parse(&format!("{}{path}", base.as_str().trim_end_matches('/')))
        .context("Cannot build a URL")
}

/// `HOST[:PORT]`, with the host normalized. A destination without a port matches every port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct NetworkDestination {
    pub host: Host,
    pub port: Option<u16>,
}

impl NetworkDestination {
    pub fn from_url(url: &Url) -> Option<Self> {
        Some(Self {
            host: parse_canonical_hostname(url.host_str()?)?,
            port: url.port_or_known_default(),
        })
    }

    pub fn matches_host(&self, host: &Host) -> bool {
        self.host == *host || is_localhost(&self.host) && is_localhost(host)
    }

    pub fn matches_host_port(&self, host: &Host, port: u16) -> bool {
        self.matches_host(host) && self.port.is_none_or(|own_port| own_port == port)
    }
}

pub fn is_localhost(host: &Host) -> bool {
    matches!(host.to_string().as_str(), "localhost" | "127.0.0.1")
}

impl TryFrom<String> for NetworkDestination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parse = || match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => Some(Self {
                host: parse_destination_host(host)?,
                port: Some(port.parse().ok().filter(|&port| port > 0)?),
            }),
            None => Some(Self {
                host: parse_destination_host(&text)?,
                port: None,
            }),
        };
        parse().ok_or_else(|| {
            format!(
                "{text:?} is not HOST or HOST:PORT (no scheme, path or wildcard; IPv6 in brackets)"
            )
        })
    }
}

impl fmt::Display for NetworkDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.host)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

/// Like [`parse_canonical_hostname`], but maps `HOST_LOOPBACK_ALIAS` to `localhost`.
pub fn parse_destination_host(text: &str) -> Option<Host> {
    parse_canonical_hostname(text).map(|host| match host {
        Host::Domain(name) if name == HOST_LOOPBACK_ALIAS => Host::Domain("localhost".into()),
        host => host,
    })
}

/// Parses `text` as a host in canonical form: lowercase, without a trailing dot, and with any
/// notation of an IP address (`0x7f.1`, `[::ffff:7f00:1]`) converted to that address.
pub fn parse_canonical_hostname(text: &str) -> Option<Host> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    match Host::parse(text.strip_suffix('.').unwrap_or(text)).ok()? {
        Host::Domain(name) if !name.split('.').all(is_label) => None,
        Host::Ipv6(address) => Some(
            address
                .to_ipv4_mapped()
                .map_or(Host::Ipv6(address), Host::Ipv4),
        ),
        host => Some(host),
    }
}
