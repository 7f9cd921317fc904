//! The hub's bot API. Checks a room's call and adds the bot's credential.
//!
//! The hub restricts a bot only by room membership. Without `--hub-access all`, a call is therefore
//! forwarded only if the route is known, every room id in the call is the caller's, and every
//! object that the call changes was created by the caller.
//!
//! All rooms share the gateway's thread, so bodies are parsed on the blocking pool.

mod body;
mod fields;
mod response;
mod routes;
mod upload;

use std::{path::PathBuf, sync::Arc, time::Duration};

use body::BufferedHubRequestBody;
use fields::HubRequestFieldChecker;
use futures_util::future::BoxFuture;
use harness_proto::{Result, names::HubAccess, text};
use hyper::{
    Request, StatusCode,
    body::{Body, Incoming},
    header::ACCEPT_ENCODING,
    http::request::Parts,
};
use routes::{HubRouteObjectEffect, HubRouteRule, RequestFieldLocation};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    AuthenticatedUpstream, DenialRemedy, GatewayEvent, GatewayRequestContext, GatewayResponse,
    GatewayService, RequestDenial,
    upstream::{UpstreamRequestUrl, into_streaming_body},
};
use crate::{
    domain::{
        hub_object::{HubObjectKind, HubObjectOwner},
        ids::RoomId,
    },
    util::{env::EnvVariableMap, files},
};

/// Per room. A call counts until the response has been read completely.
const MAX_CALLS_IN_FLIGHT: usize = 32;
/// How long a call waits for one of the room's `MAX_CALLS_IN_FLIGHT` permits.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
/// Per room. Bounds the memory, disk and parser threads that buffered request bodies use.
const MAX_BUFFERED_BODIES: usize = 2;
/// A body of up to this size stops counting against `MAX_BUFFERED_BODIES` after the check.
const SMALL_BODY_BYTES: usize = 256 << 10;
/// Applies to the response headers, and then to each frame of the response body.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);
/// The timeout grows by one second for this many bytes of request body.
const MIN_UPLOAD_BYTES_PER_SECOND: u64 = 128 << 10;

/// Stores the owners of one agent's objects on the hub.
pub trait HubObjectOwnerRegistry: Send + Sync {
    /// Has no effect if `id` already has an owner.
    fn record_hub_object_owner(&self, kind: HubObjectKind, id: &str, owner: &HubObjectOwner);

    fn find_hub_object_owner<'a>(
        &'a self,
        kind: HubObjectKind,
        id: &'a str,
    ) -> BoxFuture<'a, Result<Option<HubObjectOwner>>>;
}

pub struct HubApiProxy {
    mount_path: &'static str,
    url_variables: &'static [&'static str],
    upstream: AuthenticatedUpstream,
    room: RoomId,
    access: HubAccess,
    objects: Box<dyn HubObjectOwnerRegistry>,
    /// Stores an upload until the last field has been checked.
    spool_directory: PathBuf,
    call_permits: Arc<Semaphore>,
    body_permits: Arc<Semaphore>,
}

/// A request body that passed the checks.
struct CheckedHubRequestBody {
    body: Option<reqwest::Body>,
    /// The object ids that the request names.
    object_ids: Vec<String>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl HubApiProxy {
    pub fn new(
        mount_path: &'static str,
        url_variables: &'static [&'static str],
        upstream: AuthenticatedUpstream,
        room: RoomId,
        access: HubAccess,
        objects: Box<dyn HubObjectOwnerRegistry>,
        spool_directory: PathBuf,
    ) -> Self {
        Self {
            mount_path,
            url_variables,
            upstream,
            room,
            access,
            objects,
            spool_directory,
            call_permits: Arc::new(Semaphore::new(MAX_CALLS_IN_FLIGHT)),
            body_permits: Arc::new(Semaphore::new(MAX_BUFFERED_BODIES)),
        }
    }

    async fn handle_hub_api_request(
        &self,
        call: GatewayRequestContext<'_>,
        request: Request<Incoming>,
    ) -> Result<GatewayResponse, RequestDenial> {
        let (mut head, body) = request.into_parts();
        let target = self
            .upstream
            .substitute_credential_and_resolve_url(&call, &mut head)?;
        if routes::is_always_forbidden_route(&target.decoded_path) {
            return Err(call.build_forbidden_route_denial());
        }
        // The hub trusts these headers to identify the calling room and user.
        let identity_headers: Vec<_> = head
            .headers
            .keys()
            .filter(|name| name.as_str().replace('_', "-").starts_with("x-privos-"))
            .cloned()
            .collect();
        for name in identity_headers {
            head.headers.remove(name);
        }

        let permit = timeout(QUEUE_TIMEOUT, self.call_permits.clone().acquire_owned()).await;
        let Ok(Ok(permit)) = permit else {
            let reason =
                format!("this room is at the limit of {MAX_CALLS_IN_FLIGHT} hub calls in flight");
            return Err(call.build_request_denial(StatusCode::TOO_MANY_REQUESTS, reason));
        };
        let call_timeout = compute_timeout_for_body_size(body.size_hint().exact());
        let response = timeout(
            call_timeout,
            self.check_and_forward_hub_request(&call, head, target, body),
        )
        .await
        .map_err(|_| {
            let reason = format!("the call timed out after {} s", call_timeout.as_secs());
            call.build_request_denial(StatusCode::GATEWAY_TIMEOUT, reason)
        })??;
        Ok(response::apply_body_idle_timeout(
            response,
            RESPONSE_TIMEOUT,
            permit,
        ))
    }

    async fn check_and_forward_hub_request(
        &self,
        call: &GatewayRequestContext<'_>,
        mut head: Parts,
        target: UpstreamRequestUrl,
        body: Incoming,
    ) -> Result<GatewayResponse, RequestDenial> {
        let route = match self.access {
            HubAccess::All => routes::find_approval_protecting_route_rule(&target.decoded_path),
            HubAccess::Room => Some(
                routes::find_room_scoped_route(&target, &self.room)
                    .map_err(|reason| self.build_hub_access_denial(call, reason))?,
            ),
        };
        let checked = match route {
            Some(route) => {
                self.check_hub_request_fields(call, route, &head, &target, body)
                    .await?
            }
            None => CheckedHubRequestBody {
                body: into_streaming_body(body),
                object_ids: Vec::new(),
                _permit: None,
            },
        };
        let effect = route
            .map(|route| route.effect)
            .filter(HubRouteObjectEffect::requires_response_inspection);
        if effect.is_some() {
            head.headers.remove(ACCEPT_ENCODING);
        }
        let method_and_path = call.request_line.split('?').next().unwrap_or_default();
        call.event_sender
            .send(GatewayEvent::Called(method_and_path.into()))
            .await
            .ok();
        let response = self
            .upstream
            .forward_and_rewrite_redirect(call, head, target, checked.body)
            .await?;
        let Some(effect) = effect.filter(|_| response.status().is_success()) else {
            return Ok(response);
        };
        let (response, objects) =
            response::filter_response_and_extract_ids(response, effect, self.room.clone())
                .await
                .map_err(|error| {
                    call.build_request_denial(StatusCode::BAD_GATEWAY, error.message)
                })?;
        let owner = HubObjectOwner::Room(self.room.clone());
        for (kind, id) in objects {
            // An id that the caller chose may be an existing object's, echoed by the hub.
            if !checked.object_ids.contains(&id) {
                self.objects.record_hub_object_owner(kind, &id, &owner);
            }
        }
        Ok(response)
    }

    /// Buffers `body`, and checks `body` and the query against `route`.
    async fn check_hub_request_fields(
        &self,
        call: &GatewayRequestContext<'_>,
        route: HubRouteRule,
        head: &Parts,
        target: &UpstreamRequestUrl,
        body: Incoming,
    ) -> Result<CheckedHubRequestBody, RequestDenial> {
        let permit = if body.is_end_stream() {
            None
        } else {
            self.body_permits.clone().acquire_owned().await.ok()
        };
        let payload =
            BufferedHubRequestBody::buffer_request_body(&head.headers, body, &self.spool_directory)
                .await
                .map_err(|reason| self.build_hub_access_denial(call, reason))?;
        let query = target.url.query().unwrap_or_default().to_owned();
        let room = (self.access == HubAccess::Room).then(|| self.room.clone());
        // The closure owns `permit`, because the closure keeps running after a client disconnect.
        let parse = move || {
            let mut fields = HubRequestFieldChecker::new(room, route);
            fields.check_urlencoded_fields(RequestFieldLocation::Query, query.as_bytes())?;
            payload.check_body_fields(&mut fields)?;
            let permit = permit.filter(|_| payload.byte_count() > SMALL_BODY_BYTES);
            Ok::<_, String>((fields.finish_field_checks()?, payload, permit))
        };
        let (findings, payload, permit) = files::run_blocking(|| Ok(parse()))
            .await
            .map_err(|error| {
                call.build_request_denial(StatusCode::INTERNAL_SERVER_ERROR, error.message)
            })?
            .map_err(|reason| self.build_hub_access_denial(call, reason))?;
        if findings.has_owner_command {
            let reason = "the call contains an owner's chat command, such as `!approve ID`, which \
                         the hub could deliver as a message from the owner";
            return Err(call.build_request_denial(StatusCode::FORBIDDEN, reason));
        }
        if let HubRouteObjectEffect::Changes(kind) = route.effect {
            self.check_hub_object_ownership(call, kind, &findings.object_ids)
                .await?;
        }
        Ok(CheckedHubRequestBody {
            body: payload.into_reqwest_body(),
            object_ids: findings.object_ids,
            _permit: permit,
        })
    }

    async fn check_hub_object_ownership(
        &self,
        call: &GatewayRequestContext<'_>,
        kind: HubObjectKind,
        ids: &[String],
    ) -> Result<(), RequestDenial> {
        if ids.is_empty() {
            return Err(self.build_hub_access_denial(call, format!("the call has no {kind} id")));
        }
        for id in ids {
            let owner = self
                .objects
                .find_hub_object_owner(kind, id)
                .await
                .map_err(|_| {
                    let reason = format!("the database lookup of the {kind}'s owner failed");
                    call.build_request_denial(StatusCode::SERVICE_UNAVAILABLE, reason)
                })?;
            let id = text::truncate_chars(id, 40);
            match owner {
                Some(HubObjectOwner::Daemon) => {
                    let reason = format!("{kind} {id:?} was posted by harnessd for the owner");
                    return Err(call.build_request_denial(StatusCode::FORBIDDEN, reason));
                }
                Some(HubObjectOwner::Room(room)) if room == self.room => {}
                _ if self.access == HubAccess::All => {}
                _ => {
                    let reason = format!("the room did not create {kind} {id:?}");
                    return Err(self.build_hub_access_denial(call, reason));
                }
            }
        }
        Ok(())
    }

    /// Builds a 403, with `--hub-access all` as the remedy if the room has only room access.
    fn build_hub_access_denial(
        &self,
        call: &GatewayRequestContext,
        reason: impl std::fmt::Display,
    ) -> RequestDenial {
        match self.access {
            HubAccess::All => call.build_request_denial(StatusCode::FORBIDDEN, reason),
            HubAccess::Room => {
                let reason = format!("this room may act only on itself, and {reason}");
                call.build_request_denial(StatusCode::FORBIDDEN, reason)
                    .with_remedy(DenialRemedy::HubAccessAll)
            }
        }
    }
}

/// The time allowed to upload `body_bytes` (`None` if unknown) and get the response's headers.
fn compute_timeout_for_body_size(body_bytes: Option<u64>) -> Duration {
    let body_bytes = body_bytes
        .unwrap_or(u64::MAX)
        .min(upload::MAX_UPLOAD_BYTES as u64);
    RESPONSE_TIMEOUT + Duration::from_secs(body_bytes / MIN_UPLOAD_BYTES_PER_SECOND)
}

impl GatewayService for HubApiProxy {
    fn url_path_prefix(&self) -> &str {
        self.mount_path
    }

    fn build_client_environment(&self, url: &str) -> Result<EnvVariableMap> {
        Ok(self
            .url_variables
            .iter()
            .map(|&name| (name.into(), url.into()))
            .collect())
    }

    fn serve_request<'a>(
        &'a self,
        call: GatewayRequestContext<'a>,
        request: Request<Incoming>,
    ) -> BoxFuture<'a, Result<GatewayResponse, RequestDenial>> {
        Box::pin(self.handle_hub_api_request(call, request))
    }
}
