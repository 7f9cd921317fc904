//! The gRPC server on the Unix socket: the API, health and reflection services. Only the daemon's
//! own user is accepted.

mod api;
mod convert;
mod handlers;
mod service;

use std::sync::Arc;

use harness_proto::{
    ErrorContext, Result,
    v1::{DESCRIPTORS, harness_server::HarnessServer},
};
use hyper::Request;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::{
    Status,
    body::Body,
    transport::{Server, server::UdsConnectInfo},
};
use tower::filter::FilterLayer;

use crate::daemon::Daemon;

const MAX_REQUEST_BYTES: usize = 64 << 20;

/// Serves until `shutdown` is cancelled, and then until the calls in progress have completed.
pub async fn serve_control_socket(
    listener: UnixListener,
    daemon: Arc<Daemon>,
    shutdown: CancellationToken,
) -> Result<()> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter
        .set_serving::<HarnessServer<service::ControlGrpcService>>()
        .await;
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS);
        builder.register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Server::builder()
        .layer(tower::util::MapResponseLayer::new(add_version_header))
        .layer(FilterLayer::new(require_same_peer_uid))
        .add_service(
            HarnessServer::new(service::ControlGrpcService {
                daemon,
                shutdown: shutdown.clone(),
            })
            .max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(health)
        .add_service(
            reflection()
                .build_v1()
                .context("Cannot build the reflection service")?,
        )
        .serve_with_incoming_shutdown(
            UnixListenerStream::new(listener),
            shutdown.cancelled_owned(),
        )
        .await
        .context("The control socket failed")
}

fn add_version_header(mut response: hyper::Response<Body>) -> hyper::Response<Body> {
    let version = hyper::header::HeaderValue::from_static(harness_proto::VERSION);
    response
        .headers_mut()
        .insert(harness_proto::VERSION_HEADER, version);
    response
}

fn require_same_peer_uid(request: Request<Body>) -> Result<Request<Body>, Status> {
    let peer_uid = request
        .extensions()
        .get::<UdsConnectInfo>()
        .and_then(|info| info.peer_cred)
        .map(|credentials| credentials.uid());
    (peer_uid == Some(rustix::process::geteuid().as_raw()))
        .then_some(request)
        .ok_or_else(|| Status::permission_denied("This harnessd belongs to another user"))
}
