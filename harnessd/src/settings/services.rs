//! An HTTP service's settings.

use std::collections::BTreeMap;

use hyper::Method;
use serde::Deserialize;
use url::Url;

use super::{EnvVariableTemplate, ServiceUrl, variables::validate_variable_name};

/// TRACE is omitted, because a server then echoes the headers.
const SUPPORTED_METHODS: [Method; 7] = [
    Method::GET,
    Method::HEAD,
    Method::OPTIONS,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
];

/// A URL prefix that a room reaches through the gateway, which adds `headers` to each request.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "HttpServiceFields")]
pub struct HttpService {
    /// Has no query and no fragment.
    pub url: Url,
    /// The room's variable that gets the gateway's URL for the service, followed by `path`.
    pub variable: String,
    pub path: String,
    pub headers: BTreeMap<String, EnvVariableTemplate>,
    pub methods: Vec<Method>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HttpServiceFields {
    url: ServiceUrl,
    variable: String,
    #[serde(default)]
    path: String,
    #[serde(default)]
    headers: BTreeMap<String, EnvVariableTemplate>,
    methods: Option<Vec<String>>,
}

impl TryFrom<HttpServiceFields> for HttpService {
    type Error = String;

    fn try_from(fields: HttpServiceFields) -> Result<Self, String> {
        let url = fields.url.0;
        if url.query().is_some() || url.fragment().is_some() {
            return Err(
                "a service's `url` must have no query or fragment; put a key in `headers`".into(),
            );
        }
        validate_variable_name(&fields.variable)
            .map_err(|error| format!("a service's `variable` is invalid: {}", error.message))?;
        if fields
            .path
            .contains(|character: char| !character.is_ascii_graphic())
        {
            return Err(format!(
                "a service's `path` must be percent-encoded, got {:?}",
                fields.path
            ));
        }
        if let Some(name) = fields
            .headers
            .keys()
            .find(|name| hyper::header::HeaderName::try_from(*name).is_err())
        {
            return Err(format!("{name:?} in `headers` is not an HTTP header name"));
        }
        let methods = match fields.methods {
            Some(names) => names.iter().map(|name| parse_method(name)).collect(),
            None => Ok(vec![Method::GET, Method::HEAD]),
        }?;
        Ok(Self {
            url,
            variable: fields.variable,
            path: fields.path,
            headers: fields.headers,
            methods,
        })
    }
}

fn parse_method(name: &str) -> Result<Method, String> {
    let is_match = |method: &Method| method.as_str().eq_ignore_ascii_case(name);
    SUPPORTED_METHODS.into_iter().find(is_match).ok_or_else(|| {
        let supported = SUPPORTED_METHODS.map(|method| method.to_string());
        format!("`methods` may list {}, got {name:?}", supported.join(", "))
    })
}
