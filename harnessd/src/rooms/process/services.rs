//! Builds the gateway services for a room's HTTP services, and expands the headers of HTTP
//! services and of MCP servers.

use std::collections::BTreeMap;

use harness_proto::{Error, ErrorContext, Result, names::PermissionMode};
use hyper::header::{HeaderName, HeaderValue};
use url::Url;

use crate::{
    gateway::{
        GatewayService, ProxyToken,
        http_service::{HttpServiceProxy, HttpServiceRoute, PrefixRoute, UpstreamWithHeaders},
    },
    rooms::{AgentConfig, RoomSpec},
    secrets::Redactor,
    settings::{EnvVariableTemplate, HttpService},
    util::env::EnvVariableMap,
};

type VariableTemplateMap = BTreeMap<String, EnvVariableTemplate>;

/// Returns the services that the room may use, by name.
pub fn iter_http_services(spec: &RoomSpec) -> impl Iterator<Item = (&String, &HttpService)> {
    let services = spec.settings.services.iter();
    services.filter(|_| spec.settings.permissions != PermissionMode::Deny)
}

/// Returns each distinct error in the services of the agent, and of the rooms that have settings.
pub fn list_http_service_errors(config: &AgentConfig) -> Vec<Error> {
    let rooms = config.settings.rooms.keys();
    let specs = std::iter::once(config.build_default_room_spec())
        .chain(rooms.map(|room| config.build_room_spec(room)));
    let mut errors = Vec::new();
    for error in specs.filter_map(|spec| build_http_service_proxies(&spec).err()) {
        if !errors.contains(&error) {
            errors.push(error);
        }
    }
    errors
}

pub fn build_http_service_proxies(spec: &RoomSpec) -> Result<Vec<Box<dyn GatewayService>>> {
    let mut names_by_variable = BTreeMap::new();
    let mut proxies: Vec<Box<dyn GatewayService>> = Vec::new();
    for (name, service) in iter_http_services(spec) {
        if let Some(other_name) = names_by_variable.insert(&service.variable, name) {
            let message = format!(
                "The services {other_name} and {name} both set the variable {}",
                service.variable
            );
            return Err(Error::action_required(message)
                .with_hint("The owner can give one service another `variable`."));
        }
        let subject = format!("service {name}");
        proxies.push(Box::new(HttpServiceProxy {
            mount_path: format!("/.services/{}", proxies.len()),
            upstream: build_upstream(spec, &subject, &service.url, &service.headers)?,
            route: HttpServiceRoute::Prefix(PrefixRoute {
                name: name.clone(),
                proxy_token: ProxyToken::generate_random(),
                methods: service.methods.clone(),
                variable: service.variable.clone(),
                path: service.path.clone(),
            }),
        }));
    }
    Ok(proxies)
}

/// `subject` names the service or MCP server in an error.
pub fn build_upstream(
    spec: &RoomSpec,
    subject: &str,
    url: &Url,
    templates: &VariableTemplateMap,
) -> Result<UpstreamWithHeaders> {
    let build_header = |(name, value): (String, String)| {
        let error_context = format!("The header {name} of the {subject} is not valid in HTTP");
        let mut value = HeaderValue::try_from(value).context(&error_context)?;
        value.set_sensitive(true);
        Ok((HeaderName::try_from(name).context(&error_context)?, value))
    };
    let headers = expand_variable_templates(subject, templates, &spec.header_variables)?;
    let redactor = Redactor::for_all_live_secrets();
    let secrets = templates
        .values()
        .flat_map(EnvVariableTemplate::iter_variable_names)
        .filter_map(|name| spec.header_variables.get(name).cloned())
        .filter(|value| redactor.redact_text(value) != value.as_str());
    Ok(UpstreamWithHeaders {
        url: url.clone(),
        headers: headers
            .into_iter()
            .map(build_header)
            .collect::<Result<_>>()?,
        secrets: secrets.collect(),
    })
}

pub fn expand_variable_templates(
    subject: &str,
    templates: &VariableTemplateMap,
    variables: &EnvVariableMap,
) -> Result<EnvVariableMap> {
    let create_missing_error = |name: &str| {
        Error::action_required(format!(
            "The {subject} needs the variable {name}, which this room does not have"
        ))
        .with_hint(format!(
            "The owner can store the variable with `harnessctl env set {name}`. A variable that \
             is used in a header is available only to headers."
        ))
    };
    templates
        .iter()
        .map(|(key, template)| {
            let value = template.expand_variables(variables);
            Ok((key.clone(), value.map_err(create_missing_error)?))
        })
        .collect()
}
