//! The model's API. A proxy token is valid for the listed routes, with a body that passes the
//! allow-list, and for nothing else of the owner's account.

mod request;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::{
    Method, Request, StatusCode, body::Incoming, header::ACCEPT_ENCODING, http::request::Parts,
};

pub use self::request::RequestPolicy;
use self::request::{ModelEndpointKind, ModelRequestChecker};
use super::{
    AuthenticatedUpstream, GatewayRequestContext, GatewayResponse, GatewayService, RequestDenial,
    model_response::{ModelCallEvent, ModelCallObserver, ModelCallUsageRecorder, ModelError},
    upstream::UpstreamRequestUrl,
};
use crate::secrets::Secret;

/// The first attempt, one with the owner's current token, and one with a refreshed token.
const MAX_ATTEMPTS: usize = 3;

/// Replaces a credential that an [`AuthenticatedUpstream`] rejected. Resolves to `true` if the credential
/// was replaced.
type TokenRenewer = Box<dyn Fn(Secret) -> BoxFuture<'static, bool> + Send + Sync>;

pub struct ModelApiProxy {
    observer: Option<Arc<dyn ModelCallObserver>>,
    upstream: AuthenticatedUpstream,
    routes: &'static [&'static str],
    checker: ModelRequestChecker,
    renew_token: TokenRenewer,
}

impl ModelApiProxy {
    pub const MOUNT: &str = "/.model";

    /// Each of `routes` is a method and a path, in which one `*` matches a model name.
    pub fn new(
        upstream: AuthenticatedUpstream,
        routes: &'static [&'static str],
        policy: RequestPolicy,
        observer: Option<Arc<dyn ModelCallObserver>>,
        renew_token: TokenRenewer,
    ) -> Self {
        Self {
            observer,
            upstream,
            routes,
            checker: ModelRequestChecker::new(policy),
            renew_token,
        }
    }

    fn report_refusal(&self, refusal: ModelError) {
        if let Some(observer) = &self.observer {
            observer.record_model_call_event(ModelCallEvent::Failed(refusal));
        }
    }

    /// Authorizes and sends a call, and retries if a 401 response results in a new token.
    async fn send_with_token_renewal(
        &self,
        call: &GatewayRequestContext<'_>,
        unsigned_head: &Parts,
        body: &Bytes,
    ) -> Result<GatewayResponse, RequestDenial> {
        let mut attempt_count = 0;
        loop {
            let token = self.upstream.credential.borrow().clone();
            let mut head = unsigned_head.clone();
            let target = self
                .upstream
                .substitute_credential_and_resolve_url(call, &mut head)?;
            let body = (head.method != Method::GET).then(|| body.clone().into());
            let response = self
                .upstream
                .forward_and_rewrite_redirect(call, head, target, body)
                .await?;
            attempt_count += 1;
            if response.status() != StatusCode::UNAUTHORIZED
                || attempt_count == MAX_ATTEMPTS
                || !(self.renew_token)(token).await
            {
                return Ok(response);
            }
        }
    }
}

impl GatewayService for ModelApiProxy {
    fn url_path_prefix(&self) -> &str {
        Self::MOUNT
    }

    fn serve_request<'a>(
        &'a self,
        call: GatewayRequestContext<'a>,
        request: Request<Incoming>,
    ) -> BoxFuture<'a, Result<GatewayResponse, RequestDenial>> {
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let target = self
                .upstream
                .substitute_credential_and_resolve_url(&call, &mut head.clone())?;
            let endpoint = find_allowed_model_endpoint(self.routes, &head.method, &target)
                .ok_or_else(|| call.build_forbidden_route_denial())?;
            let body = self
                .checker
                .read_and_check_request_body(endpoint, &mut head.headers, body)
                .await
                .map_err(|error| {
                    if !endpoint.is_free_of_charge() {
                        self.report_refusal(error.to_model_error());
                    }
                    call.build_request_denial(error.get_http_status(), error)
                        .into_refusal()
                })?;
            let Some(observer) = self
                .observer
                .clone()
                .filter(|_| !endpoint.is_free_of_charge())
            else {
                return self
                    .send_with_token_renewal(&call, &head, &body.bytes)
                    .await;
            };
            let is_billable = matches!(endpoint, ModelEndpointKind::Generate(_));
            let recorder = ModelCallUsageRecorder::wait_for_model_call_admission(
                observer,
                is_billable,
                body.bytes.len(),
            )
            .await
            .map_err(|reason| call.build_request_denial(StatusCode::FORBIDDEN, reason))?;
            // `recorder` cannot parse a compressed response.
            head.headers.remove(ACCEPT_ENCODING);
            match self
                .send_with_token_renewal(&call, &head, &body.bytes)
                .await
            {
                Ok(response) => Ok(recorder.attach_usage_recorder_to_response(response).await),
                Err(denial) => {
                    recorder.record_send_failure(denial.status);
                    Err(denial)
                }
            }
        })
    }
}

fn find_allowed_model_endpoint(
    routes: &[&str],
    method: &Method,
    target: &UpstreamRequestUrl,
) -> Option<ModelEndpointKind> {
    let requested_route = format!("{method} {}", target.path);
    let is_model_name = |name: &str| {
        name.chars()
            .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    let is_match = |route: &&&str| match route.split_once('*') {
        Some((start, end)) => requested_route
            .strip_prefix(start)
            .and_then(|rest| rest.strip_suffix(end))
            .is_some_and(is_model_name),
        None => requested_route == **route,
    };
    // Google's APIs accept a method override in the `$httpMethod` parameter.
    let mut parameters = target.url.query_pairs();
    let overrides_method = parameters.any(|(key, _)| key.to_lowercase().ends_with("method"));
    let route = routes.iter().find(is_match).filter(|_| !overrides_method);
    ModelEndpointKind::from_route(route?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn model_endpoint_outside_listed_routes_is_rejected() {
        let is_allowed = |call: &str| {
            let (method, target) = call.split_once(' ').unwrap();
            let routes = ["POST /v1/messages", "POST /v1/models/*:generateContent"];
            UpstreamRequestUrl::resolve_under_base_url(
                &"https://model.example/".parse().unwrap(),
                target,
            )
            .and_then(|target| {
                find_allowed_model_endpoint(&routes, &method.parse().unwrap(), &target)
            })
            .is_some()
        };
        assert!(
            is_allowed("POST /v1/messages?beta=true")
                && is_allowed("POST /v1/models/m-1.5:generateContent")
        );
        for forbidden_call in [
            "GET /v1/messages",
            "POST /v1/messagesx",
            "POST /v1/messages/batches",
            "POST /v1/messages/../keys",
            "POST /v1/messages/..%2fkeys",
            "POST /v1/messages/%2e%2e/keys",
            "POST /v1/messages?$httpMethod=GET",
            "POST /v1/models/m/operations:generateContent",
            "POST /v1/models/m:batch:generateContent",
        ] {
            assert!(!is_allowed(forbidden_call), "{forbidden_call}");
        }
    }
}
