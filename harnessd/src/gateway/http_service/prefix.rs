//! An HTTP service whose clients may request any path under the configured URL.
//!
//! A client gets only a URL, so the proxy token is the URL's last path segment. The gateway follows
//! no redirect: a client follows one within the prefix through the gateway, and any other without
//! the headers.

use std::time::Duration;

use hyper::{
    Method, StatusCode,
    body::Incoming,
    header::{HeaderValue, LINK, LOCATION, SET_COOKIE, VARY},
    http::request::Parts,
};
use tokio::time::timeout;
use url::{Position, Url};

use super::{
    npm, replacement::Replacement, replacer::StreamReplacer, upstream::UpstreamWithHeaders,
};
use crate::{
    gateway::{
        GatewayEvent, GatewayRequestContext, GatewayResponse, ProxyToken, RequestDenial,
        upstream::{UpstreamRequestUrl, into_streaming_body},
    },
    util::{env::EnvVariableMap, sha256},
};

/// The time for sending a request, and receiving the head of the response.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);
/// The text that precedes a URL with no origin, in HTML and in JSON.
const URL_DELIMITERS: [&str; 4] = ["href=\"", "href='", "\"url\":\"", "\"url\": \""];

pub struct PrefixRoute {
    /// The service's name in the settings.
    pub name: String,
    pub proxy_token: ProxyToken,
    pub methods: Vec<Method>,
    /// The variable that gets the gateway's URL, followed by `path`.
    pub variable: String,
    pub path: String,
}

impl PrefixRoute {
    pub(super) fn build_environment(&self, base: &Url, mount_url: &str) -> EnvVariableMap {
        let path = self.path.trim_start_matches('/');
        let has_slash = !path.is_empty() || base.path() != "/" && base.path().ends_with('/');
        let separator = if has_slash { "/" } else { "" };
        let url = format!("{mount_url}/{}{separator}{path}", self.proxy_token.as_str());
        let mut env = EnvVariableMap::from([(self.variable.clone(), url)]);
        if npm::is_registry_variable(&self.variable) {
            env.extend([npm::build_replace_host_variable(base)]);
            // Each install would otherwise add a refused audit request to the history.
            if !self.methods.contains(&Method::POST) {
                env.insert("NPM_CONFIG_AUDIT".into(), "false".into());
            }
        }
        env
    }

    pub(super) async fn forward_request(
        &self,
        upstream: &UpstreamWithHeaders,
        mut call: GatewayRequestContext<'_>,
        head: Parts,
        body: Incoming,
    ) -> Result<GatewayResponse, RequestDenial> {
        let base = &upstream.url;
        let Some(mut target) = self.strip_proxy_token(&call.target) else {
            let reason = format!("the service's URL is in the variable {}", self.variable);
            return Err(call.build_request_denial(StatusCode::UNAUTHORIZED, reason));
        };
        let is_npm = npm::is_registry_variable(&self.variable)
            && head.headers.contains_key(npm::COMMAND_HEADER);
        if is_npm {
            target = npm::strip_registry_path(target, base.path().trim_end_matches('/'));
        }
        let url = resolve_target_url(base, target);
        let base_text = base.as_str().trim_end_matches('/');
        call.request_line = format!("{} {base_text}{target}", head.method);
        let deny = |reason| call.build_request_denial(StatusCode::FORBIDDEN, reason);
        let name = &self.name;
        let url = url.ok_or_else(|| deny(format!("the path leaves the service {name}")))?;
        if !self.methods.contains(&head.method) {
            let method = &head.method;
            return Err(deny(format!(
                "`methods` of the service {name} does not list {method}"
            )));
        }
        if !head.method.is_safe() {
            let event = GatewayEvent::Called(format!("{} {url}", head.method));
            call.event_sender.send(event).await.ok();
        }

        let keeps_urls = is_npm && npm::is_lock_file_request(&head.headers);
        let request = upstream.send_request(&call, head, url.clone(), into_streaming_body(body));
        let mut response = timeout(RESPONSE_TIMEOUT, request).await.map_err(|_| {
            let reason = format!("no response in {} s", RESPONSE_TIMEOUT.as_secs());
            call.build_request_denial(StatusCode::GATEWAY_TIMEOUT, reason)
        })??;

        let gateway_url = format!("{}/{}", call.base_url, self.proxy_token.as_str());
        let mut replacements = list_url_replacements(base, &gateway_url);
        let headers = response.headers_mut();
        // A session cookie would be a credential for the whole site.
        headers.remove(SET_COOKIE);
        if let Some(location) = headers.get_mut(LOCATION)
            && let Some(rewritten) = rewrite_location(location, &url, base, &gateway_url)
        {
            *location = rewritten;
        }
        for (_, value) in headers.iter_mut().filter(|(name, _)| **name == LINK) {
            StreamReplacer::replace_in_header(&replacements, value);
        }
        if is_npm {
            headers.append(VARY, HeaderValue::from_static(npm::COMMAND_HEADER));
        }
        if keeps_urls {
            replacements.clear();
        }
        Ok(upstream.filter_response(response, replacements))
    }

    /// Digests are compared, so that timing reveals nothing about the token.
    fn strip_proxy_token<'a>(&self, target: &'a str) -> Option<&'a str> {
        let target = target.strip_prefix('/')?;
        let (token, rest) = target.split_at(target.find(['/', '?']).unwrap_or(target.len()));
        let expected_digest = sha256::compute_sha256_hex(self.proxy_token.as_str());
        (sha256::compute_sha256_hex(token) == expected_digest).then_some(rest)
    }
}

/// Returns `None` if a server could resolve `target`, a path and query, to a path outside `base`.
fn resolve_target_url(base: &Url, target: &str) -> Option<Url> {
    if !target.starts_with('/') {
        let mut url = base.clone();
        url.set_query(target.strip_prefix('?'));
        return Some(url);
    }
    let resolved = UpstreamRequestUrl::resolve_under_base_url(base, target)?;
    // Some servers accept overlong UTF-8, trim a segment, or end a decoded path at a delimiter.
    let is_delimiter = |character: char| character.is_control() || "/\\;?#".contains(character);
    let path = &resolved.decoded_path;
    let is_ambiguous = path.contains(char::REPLACEMENT_CHARACTER)
        || path.split(is_delimiter).any(|part| part.trim() == "..");
    (!is_ambiguous).then_some(resolved.url)
}

/// Returns the gateway's URL for a `location` under `base`, and else the absolute URL.
fn rewrite_location(
    location: &HeaderValue,
    request_url: &Url,
    base: &Url,
    gateway_url: &str,
) -> Option<HeaderValue> {
    let location = request_url
        .join(str::from_utf8(location.as_bytes()).ok()?)
        .ok()?;
    let rest = location
        .as_str()
        .strip_prefix(base.as_str().trim_end_matches('/'))
        .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']));
    let rewritten = match rest {
        Some(rest) => format!("{gateway_url}{rest}"),
        None => location.to_string(),
    };
    rewritten.try_into().ok()
}

/// Maps each notation of a URL under `base` to `gateway_url`.
fn list_url_replacements(base: &Url, gateway_url: &str) -> Vec<Replacement> {
    let path = base.path().trim_end_matches('/');
    let authority = &base[Position::BeforeHost..Position::AfterPort];
    let host = base.host_str().unwrap_or_default();
    let port = base.port_or_known_default().unwrap_or_default();
    let mut replacements = Vec::new();
    let mut add_replacement = |pattern: String, substitute: String| {
        let escape = |text: &str| text.replace('/', "\\/");
        replacements.push(Replacement::new(&escape(&pattern), &escape(&substitute)));
        replacements.push(Replacement::new(&pattern, &substitute));
    };
    // A server behind a TLS proxy often writes `http`, or the default port.
    for origin in [
        format!("https://{authority}"),
        format!("http://{authority}"),
        format!("{}://{host}:{port}", base.scheme()),
    ] {
        add_replacement(format!("{origin}{path}/"), format!("{gateway_url}/"));
    }
    for delimiter in URL_DELIMITERS {
        let root = format!("{delimiter}{path}/");
        // In a URL with no scheme, `//` precedes another host.
        add_replacement(format!("{root}/"), format!("{root}/"));
        add_replacement(root, format!("{delimiter}{gateway_url}/"));
    }
    replacements
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rewrite_text(base: &str, text: &'static str) -> String {
        let mut value = HeaderValue::from_static(text);
        let replacements = list_url_replacements(&base.parse().unwrap(), "G");
        StreamReplacer::replace_in_header(&replacements, &mut value);
        value.to_str().unwrap().into()
    }

    #[test]
    fn url_under_prefix_is_rewritten_in_each_notation() {
        for (text, expected) in [
            ("https://r.example/npm/a", "G/a"),
            ("http://r.example/npm/a", "G/a"),
            ("https://r.example:443/npm/a", "G/a"),
            (r"https:\/\/r.example\/npm\/a", r"G\/a"),
            ("<a href=\"/npm/a\"></a>", "<a href=\"G/a\"></a>"),
            (
                "https://r.example/npm-private/a",
                "https://r.example/npm-private/a",
            ),
        ] {
            assert_eq!(rewrite_text("https://r.example/npm", text), expected);
        }
        let text = "<a href=\"/a\"></a><a href=\"//cdn.example/a\">";
        assert_eq!(
            rewrite_text("https://r.example", text),
            text.replace("\"/a", "\"G/a")
        );
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn fuzz_service_targets(
            target in "(/|\\.|\\.\\.|\\\\|;|\\?|%2e|%252e|%2f|%5c|%20|%00|%c0%ae|npm|-x){0,7}",
        ) {
            let base = "https://r.example/npm".parse().unwrap();
            let url = crate::testing::require_accepted(resolve_target_url(&base, &target))?;
            let decoded = [("%25", "%"), ("%2e", "."), ("%2f", "/"), ("%5c", "/")]
                .iter()
                .fold(url.path().to_owned(), |path, (from, to)| path.replace(from, to));
            let url = Url::parse(&format!("https://r.example{decoded}/")).unwrap();
            prop_assert!(url.path().starts_with("/npm/"), "{url}");
        }
    }
}
