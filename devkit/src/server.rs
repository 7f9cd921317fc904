//! HTTP servers on the loopback interface, with optional TLS from a private CA.

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{Router, extract::Request, http::StatusCode, response::IntoResponse};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::wait::WaitableMutex;

/// The host names that the mock model answers for.
pub const VENDOR_HOSTS: [&str; 10] = [
    "api.anthropic.com",
    "platform.claude.com",
    "claude.ai",
    "api.openai.com",
    "auth.openai.com",
    "chatgpt.com",
    "cloudcode-pa.googleapis.com",
    "generativelanguage.googleapis.com",
    "oauth2.googleapis.com",
    "www.googleapis.com",
];

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct TestCa(CertifiedIssuer<'static, KeyPair>);

impl Default for TestCa {
    fn default() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "harnessd test CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }
}

impl TestCa {
    pub fn to_pem(&self) -> String {
        self.0.pem()
    }

    /// The certificate covers `localhost` and the host names that the test proxy routes to this
    /// server.
    fn build_tls_acceptor(&self) -> TlsAcceptor {
        let names = ["localhost", "127.0.0.1", "web.test", "hub.test"];
        let names = names.into_iter().chain(VENDOR_HOSTS);
        let names: Vec<_> = names.map(String::from).collect();
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(names)
            .unwrap()
            .signed_by(&key, &self.0)
            .unwrap();
        let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
        Arc::new(
            ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_no_client_auth()
                .with_single_cert(vec![certificate.der().clone()], key)
                .unwrap(),
        )
        .into()
    }
}

/// Stops listening when dropped.
pub struct TestHttpServer {
    pub port: u16,
    pub url: String,
    connection_count: Arc<AtomicUsize>,
    _shutdown_guard: DropGuard,
}

impl TestHttpServer {
    pub fn start(router: Router, ca: Option<&TestCa>) -> Self {
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let tls = ca.map(TestCa::build_tls_acceptor);
        let shutdown = CancellationToken::new();
        let connection_count = Arc::new(AtomicUsize::new(0));
        let count = connection_count.clone();
        RUNTIME.spawn(shutdown.clone().run_until_cancelled_owned(async move {
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                tokio::spawn(serve_http_connection(stream, router.clone(), tls.clone()));
            }
        }));
        let url = if ca.is_some() {
            format!("https://localhost:{port}")
        } else {
            format!("http://127.0.0.1:{port}")
        };
        Self {
            port,
            url,
            connection_count,
            _shutdown_guard: shutdown.drop_guard(),
        }
    }

    /// Serves the files under `root`. A directory path serves the directory's `index.html`.
    pub fn start_file_server(root: PathBuf, ca: Option<&TestCa>) -> Self {
        let serve_file = move |request: Request| {
            let path = root.join(request.uri().path().trim_start_matches('/'));
            let contents = fs::read(&path).or_else(|_| fs::read(path.join("index.html")));
            std::future::ready(
                contents
                    .map(|body| ([("content-type", "text/html")], body))
                    .map_err(|_| StatusCode::NOT_FOUND),
            )
        };
        Self::start(Router::new().fallback(serve_file), ca)
    }

    /// Starts a proxy that routes every CONNECT to the loopback `port`, and records each target in
    /// `requested_targets`.
    pub fn start_http_connect_proxy(
        port: u16,
        requested_targets: Arc<WaitableMutex<Vec<String>>>,
    ) -> Self {
        let tunnel = move |request: Request| {
            requested_targets
                .with_lock(|requested_targets| requested_targets.push(request.uri().to_string()));
            tokio::spawn(async move {
                let mut client = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
                tokio::io::copy_bidirectional(
                    &mut client,
                    &mut TcpStream::connect(("127.0.0.1", port)).await.ok()?,
                )
                .await
                .ok()
            });
            std::future::ready(StatusCode::OK.into_response())
        };
        Self::start(Router::new().fallback(tunnel), None)
    }

    /// Returns `HOST:PORT`, the format of `--allow-host`.
    pub fn get_host_and_port(&self) -> &str {
        self.url.split_once("//").unwrap().1
    }

    pub fn connection_count(&self) -> usize {
        self.connection_count.load(SeqCst)
    }
}

async fn serve_http_connection(
    stream: TcpStream,
    router: Router,
    tls: Option<TlsAcceptor>,
) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let server = http1::Builder::new();
    let service = TowerToHyperService::new(router);
    match tls {
        Some(tls) => server
            .serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service)
            .with_upgrades()
            .await
            .ok(),
        None => server
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await
            .ok(),
    }
}
