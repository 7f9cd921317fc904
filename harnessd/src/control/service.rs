//! The state and the result types that all gRPC handlers share.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use harness_proto::{Error, Result};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};

use crate::{daemon::Daemon, secrets};

pub struct ControlGrpcService {
    pub daemon: Arc<Daemon>,
    pub shutdown: CancellationToken,
}

pub type RpcResult<T> = Result<Response<T>, Status>;
pub type RpcStream<T> = BoxStream<'static, Result<T, Status>>;

pub fn to_rpc_result<T>(result: Result<impl Into<T>>) -> RpcResult<T> {
    result
        .map(|value| Response::new(value.into()))
        .map_err(|mut error: Error| {
            error.message = secrets::redact_all_live_secrets(&error.message).into();
            error.into()
        })
}
